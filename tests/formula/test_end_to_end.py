"""Formulas and data frames, tested through a model's fit and predictions."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mlreg import DataError, LinearML, Logit
from tests.formula.test_against_r import load_case_data, parametrize_r_cases
from tests.support import load_dataset

BIRTHS = load_dataset("birthwt").assign(
    race=lambda d: d.race.map({1: "white", 2: "black", 3: "other"})
)
FORMULA = "low ~ race + smoke + ns(age, 2) + log(lwt)"


def fit_logit(data, formula=FORMULA, **options):
    return Logit.from_formula(formula, data, **options).fit()


@parametrize_r_cases
def test_linear_model_matches_r(case):
    data, new = load_case_data(case)
    result = LinearML.from_formula(case["formula"], data).fit()
    assert result.nobs == case["nobs"]
    assert_allclose(result.ssr, case["rss"], rtol=1e-9)
    assert_allclose(result.predict(new), case["predicted"], rtol=1e-7)
    if case["same"]:
        assert_allclose(result.params, case["coefficients"], rtol=1e-7, atol=1e-12)


def test_fit_is_invariant_to_dtypes_row_order_and_csv_round_trip():
    text = BIRTHS.assign(lwt=BIRTHS.lwt * 1.0).to_csv(sep=";", decimal=",") + ";;;\n"
    expected = fit_logit(BIRTHS).params
    for data in (
        BIRTHS.convert_dtypes(),
        BIRTHS.sample(frac=1, random_state=0),
        pd.read_csv(io.StringIO(text), sep=";", decimal=","),
    ):
        assert_allclose(fit_logit(data).params, expected, rtol=1e-8)


def test_polars_fit_matches_pandas():
    data = pytest.importorskip("polars").DataFrame(BIRTHS.to_dict("list"))
    assert_allclose(fit_logit(data).params, fit_logit(BIRTHS).params, rtol=1e-8)


def test_predictions_are_invariant_to_reference_level():
    releveled = fit_logit(BIRTHS, FORMULA.replace("race", "relevel(race, 'white')"))
    assert_allclose(
        releveled.predict(BIRTHS), fit_logit(BIRTHS).fittedvalues, rtol=1e-8
    )


def test_predict_returns_nan_for_missing_values_and_rejects_unseen_levels():
    result = fit_logit(BIRTHS)
    new = BIRTHS[:3].assign(age=[np.nan, *BIRTHS.age[1:3]]).set_axis(list("abc"))
    predicted = result.predict(new)
    assert list(predicted.index) == list("abc")
    assert_allclose(predicted, [np.nan, *result.fittedvalues[1:3]])
    with pytest.raises(DataError, match="'race' has the value 'White'"):
        result.predict(new.assign(race="White"))


def test_mutating_data_and_constants_does_not_change_result():
    data, knots = BIRTHS.copy(), [22.0]
    result = Logit.from_formula("low ~ lwt + ns(age, knots=knots)", data).fit()
    expected = result.predict(BIRTHS)
    data.loc[:, ["lwt", "age"]] = 0
    knots[0] = 30.0
    assert_allclose(result.fittedvalues, expected)
    assert_allclose(pickle.loads(pickle.dumps(result)).predict(BIRTHS), expected)
