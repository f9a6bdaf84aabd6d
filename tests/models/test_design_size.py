"""Designs with more columns than rows, and the limit on coefficients."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlreg
from mlreg import DataError, LinearML, Logit, MNLogit, OrderedLogit, Poisson
from tests.partitioned.support import split_table
from tests.support import convert_to_patsy_names, load_reference

REFERENCE = load_reference("wide_designs")
DATA, CELLS = pd.DataFrame(REFERENCE["data"]), pd.DataFrame(REFERENCE["cells"])
on_both_backends = pytest.mark.parametrize("convert", [pd.DataFrame, split_table])


def fit_with_aliasing(model, formula, data, **options):
    with pytest.warns(mlreg.CollinearityWarning):
        return model.from_formula(formula, data, **options).fit()


def assert_matches_r(result, expected, factors):
    coefficients = expected["coefficients"]
    # A nesting factor has a column for each level, which patsy names without "T.".
    params = result.params.rename(lambda name: name.replace("[T.", "["))
    actual = params[convert_to_patsy_names(coefficients, factors, full=factors)]
    assert_allclose(actual, list(coefficients.values()), atol=1e-6)
    assert_allclose(result.llf, expected["loglike"])


@on_both_backends
@pytest.mark.parametrize(
    ("name", "response"),
    [
        ("LinearML", "level"),
        ("Poisson", "count"),
        ("Logit", "passed"),
        ("NegativeBinomial", "count"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*incidental-parameter bias")
def test_nested_factors_match_r(name, response, convert):
    formula = f"{response} ~ x + state/county"
    result = fit_with_aliasing(getattr(mlreg, name), formula, convert(DATA))
    assert len(result.params) == 401
    assert_matches_r(result, REFERENCE[name], ["state", "county"])
    assert result.df_resid == REFERENCE["df_resid"]


@pytest.mark.parametrize(
    ("name", "response", "options"),
    [
        ("Tobit", "censored", {"left": -1}),
        ("OrderedLogit", "grade", {}),
        ("MNLogit", "grade", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*incidental-parameter bias")
def test_nested_factors_match_the_full_rank_design(name, response, options):
    formula = f"{response} ~ x + state/county"
    result = fit_with_aliasing(getattr(mlreg, name), formula, DATA, **options)
    slopes = result.params[result.params.index.get_level_values(-1) == "x"]
    assert_allclose(slopes, list(REFERENCE[name]["coefficients"].values()), atol=1e-6)
    assert_allclose(result.llf, REFERENCE[name]["loglike"])


@pytest.mark.parametrize(
    ("model", "response", "key"),
    [
        (Poisson, "count", "saturated_poisson"),
        (Logit, "cbind(count, 40 - count)", "saturated_binomial"),
    ],
)
def test_saturated_table_with_empty_cells_matches_r(model, response, key):
    result = fit_with_aliasing(model, f"{response} ~ a * b", CELLS)
    assert_matches_r(result, REFERENCE[key], ["a", "b"])
    assert result.df_resid == 0


def test_dense_design_of_low_rank_keeps_the_first_columns():
    rng = np.random.default_rng(0)
    basis, y = rng.normal(size=(30, 5)), rng.normal(size=30)
    exog = np.hstack([basis, basis @ rng.normal(size=(5, 75))])
    with pytest.warns(mlreg.CollinearityWarning):
        params = LinearML(y, exog).fit().params
    assert_allclose(params[:5], np.linalg.lstsq(basis, y)[0])
    assert params[5:].isna().all()


@on_both_backends
@pytest.mark.parametrize(
    "model", [LinearML, Logit, mlreg.NegativeBinomial, MNLogit, OrderedLogit]
)
def test_saturated_wide_design_is_rejected(model, convert):
    data = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 50))).add_prefix("x")
    with pytest.raises(DataError, match=r"than rows \(20.*saturated"):
        model.from_formula("y ~ .", convert(data.assign(y=np.arange(20) % 2)))


def test_huge_wide_design_is_rejected():
    exog = np.random.default_rng(0).normal(size=(10, 2001))
    with pytest.raises(DataError, match="at most 2,000 nonzero columns"):
        Poisson(np.arange(10), exog)


@on_both_backends
def test_limit_counts_every_outcome_and_ancillary_formula(convert):
    rows = np.arange(6000)
    data = convert(pd.DataFrame({"y": rows % 50, "g": rows % 300, "h": rows % 5001}))
    with pytest.raises(DataError, match=r"14,700 coefficients \(300 for.*10,000"):
        MNLogit.from_formula("y ~ C(g)", data)
    with pytest.raises(DataError, match=r"10,002 coefficients \(5,001 of.*10,000"):
        LinearML.from_formula("y ~ C(h)", data, ancillary={"sigma2": "~ C(h)"})


@on_both_backends
def test_limit_applies_to_arrays(convert):
    exog = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 110)))
    data = convert(exog.add_prefix("x").assign(y=np.arange(300) % 100))
    with pytest.raises(DataError, match=r"10,890 coefficients.*10,000"):
        MNLogit(data.y, data.drop(columns="y"))


@on_both_backends
@pytest.mark.parametrize("model", [MNLogit, OrderedLogit])
def test_continuous_response_is_rejected(model, convert):
    with pytest.raises(DataError, match="100 outcomes"):
        model.from_formula("level ~ x", convert(DATA))
