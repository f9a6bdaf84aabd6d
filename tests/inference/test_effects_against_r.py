"""Agreement with marginaleffects, car::deltaMethod and predict."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mlreg import LinearML, Logit, Poisson, Probit
from tests.inference.effects_support import RHS
from tests.support import load_dataset, load_reference

REFERENCE = load_reference("effects")
MODELS = ["Logit", "Probit", "LinearML"]
NEW_DATA = pd.DataFrame(
    {"age": [17, 25, 50], "lwt": [90, 130, 260], "smoke": [0, 1, 1], "race": [1, 3, 2]}
)
NUMERIC_VARIABLES = ["age", "lwt"]
TABLE_FACTORIES = {
    "overall": lambda result: result.get_margeff(),
    "eyex": lambda result: result.get_margeff(
        method="eyex", variables=NUMERIC_VARIABLES
    ),
    "eydx": lambda result: result.get_margeff(
        method="eydx", variables=NUMERIC_VARIABLES
    ),
    "dyex": lambda result: result.get_margeff(
        method="dyex", variables=NUMERIC_VARIABLES
    ),
    "by": lambda result: result.get_margeff(variables="age", by="race"),
    "at": lambda result: result.get_margeff({"lwt": [100, 150]}, variables="age"),
    "robust": lambda result: result.with_cov("HC0").get_margeff(),
    "pair": lambda result: result.get_margeff(variables={"age": (25, 35)}),
    "margins": lambda result: result.predictive_margins({"smoke": [0, 1]}),
    "margins_by": lambda result: result.predictive_margins(by="race"),
    "peak": lambda result: result.delta_method("-age / (2 * `I(age ** 2)`)"),
    "nonlinear": lambda result: result.delta_method(
        lambda b: np.exp(b.iloc[3]) * b.iloc[4] ** 2 / np.sqrt(1 + b.iloc[5] ** 2)
    ),
}


@functools.cache
def fit_model(name):
    if name == "LinearML":
        return LinearML.from_formula("bwt" + RHS, load_dataset("birthwt")).fit(
            small_sample=True
        )
    model = {"Logit": Logit, "Probit": Probit}[name]
    return model.from_formula("low" + RHS, load_dataset("birthwt")).fit(
        information="expected"
    )


def assert_columns_close(frame, expected):
    for column, values in expected.items():
        assert_allclose(frame[column], values, rtol=1e-6, err_msg=column)


@pytest.mark.parametrize("table", TABLE_FACTORIES)
@pytest.mark.parametrize("model", MODELS)
def test_table_matches_r(model, table):
    assert_columns_close(
        TABLE_FACTORIES[table](fit_model(model)).summary_frame(),
        REFERENCE[model][table],
    )


@pytest.mark.parametrize("model", MODELS)
def test_ratio_of_margins_matches_r(model):
    margins = fit_model(model).predictive_margins({"smoke": [0, 1]})
    ratio = margins.contrast("ratio").summary_frame()
    logs = {
        "estimate": np.log(ratio.estimate),
        "std_error": ratio.std_error / ratio.estimate,
    }
    assert_columns_close(logs, REFERENCE[model]["log_ratio"])


@pytest.mark.parametrize("model", MODELS)
def test_predictions_match_r(model):
    frame = fit_model(model).get_prediction(NEW_DATA).summary_frame(alpha=0.1)
    assert list(frame.columns) == list(REFERENCE[model]["prediction"])
    assert_columns_close(frame, REFERENCE[model]["prediction"])


def test_prediction_interval_uses_var_weights_of_new_rows():
    data = load_dataset("birthwt").assign(w=lambda d: d.lwt)
    model = LinearML.from_formula("bwt" + RHS, data, var_weights="w")
    result = model.fit(small_sample=True)
    for table in (
        result.get_prediction(NEW_DATA.assign(w=NEW_DATA.lwt)),
        result.get_prediction(NEW_DATA, var_weights=NEW_DATA.lwt),
    ):
        assert_columns_close(table.summary_frame(0.1), REFERENCE["weighted"])
    unweighted = result.get_prediction(NEW_DATA)
    assert "pred_low" not in unweighted.summary_frame()
    assert "var_weights=" in repr(unweighted)


@pytest.mark.parametrize(
    ("offset", "options"),
    [("+ offset(log(Holders))", {}), ("", {"exposure": "Holders"})],
)
def test_poisson_effects_with_exposure_match_r(offset, options):
    formula = "Claims ~ Age + Group" + offset
    result = Poisson.from_formula(formula, load_dataset("insurance"), **options).fit()
    frame = result.get_margeff(variables="Age").summary_frame()
    # marginaleffects sorts the levels as text.
    expected = pd.DataFrame(REFERENCE["poisson"]).sort_values("estimate")
    assert_columns_close(frame.sort_values("estimate"), expected)
    # The mean is proportional to the exposure.
    elasticity = result.get_margeff(method="eyex", variables="Holders").summary_frame()
    assert_allclose(elasticity.estimate, 1, rtol=1e-8)


def test_risk_ratio_matches_katz_interval():
    result = Logit.from_formula("low ~ smoke", load_dataset("birthwt")).fit()
    ratio = result.predictive_margins({"smoke": [0, 1]}).contrast("ratio")
    row = ratio.summary_frame().loc["smoke[1] / smoke[0]"]
    actual = row[["estimate", "conf_low", "conf_high"]].round(2).tolist()
    assert actual == [1.61, 1.06, 2.44]
    # Katz's interval for 30 of 74 against 29 of 115.
    std_error = np.sqrt(1 / 30 - 1 / 74 + 1 / 29 - 1 / 115)
    assert_allclose(row.statistic, np.log(30 / 74 * 115 / 29) / std_error, rtol=1e-8)
