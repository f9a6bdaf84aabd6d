"""Missing values propagate through expressions as in R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlreg
from mlreg import DataError, FormulaError, LinearML, Logit
from tests.support import load_dataset, load_reference

EXPECTED = load_reference("expressions")
DATA = pd.DataFrame(EXPECTED["frame"])
VALUES = {
    text: np.array(values, float)
    for text, values in (EXPECTED["numbers"] | EXPECTED["conditions"]).items()
}


def create_dask_frame(data):
    dd = pytest.importorskip("dask.dataframe")
    return dd.from_pandas(data.astype({"b": "boolean"}), npartitions=5)


def fit_offset(text, data):
    """Fit a model whose prediction is its intercept plus the expression."""
    return LinearML.from_formula(f"y ~ offset({text})", data).fit()


def assert_matches_r(result, values):
    is_complete = ~np.isnan(values)
    assert (result.nobs, result.n_dropped) == (is_complete.sum(), (~is_complete).sum())
    intercept = np.nanmean(DATA.y.to_numpy() - values)
    assert_allclose(result.params["Intercept"], intercept, atol=1e-12)
    assert_allclose(result.predict(DATA), intercept + values, atol=1e-12)


@pytest.mark.parametrize("text", VALUES)
def test_expression_matches_r_in_fit_and_prediction(text):
    if np.isnan(VALUES[text]).all():
        with pytest.raises(DataError, match="no rows"):
            fit_offset(text, DATA)
        return
    result = fit_offset(text, DATA)
    assert_matches_r(result, VALUES[text])
    single_rows = [result.predict(DATA.iloc[[row]]).item() for row in range(4)]
    assert_allclose(single_rows, result.predict(DATA)[:4], atol=1e-12)


@pytest.mark.parametrize("text", [*VALUES][::6])
def test_expression_matches_r_on_dask_and_after_loading(text, tmp_path):
    result = fit_offset(text, create_dask_frame(DATA))
    assert_matches_r(result, VALUES[text])
    result.save(tmp_path / "result.json")
    assert_matches_r(mlreg.load(tmp_path / "result.json"), VALUES[text])


@pytest.mark.parametrize("text", EXPECTED["conditions"])
def test_subset_rows_match_r(text):
    expected = np.flatnonzero(VALUES[text] == 1)
    for data in DATA, DATA.convert_dtypes():
        model = mlreg.Bernoulli.from_formula(
            "u > 1 ~ 1", data, subset=f"{text} | index == 0"
        )
        assert_array_equal(model.fit().fittedvalues.index, np.union1d(expected, [0]))


@pytest.mark.parametrize("formula", EXPECTED["fits"])
@pytest.mark.parametrize("is_partitioned", [False, True])
def test_fit_matches_r(formula, is_partitioned):
    data = create_dask_frame(DATA) if is_partitioned else DATA
    result = LinearML.from_formula(formula, data).fit()
    assert result.nobs == EXPECTED["fits"][formula]["nobs"]
    coefficients = result.params.drop("sigma2", errors="ignore")
    assert_allclose(coefficients, EXPECTED["fits"][formula]["coefficients"], 1e-9)


@pytest.mark.parametrize(
    ("text", "r_text"),
    [
        ("np.where(k == 1, z, 0)", "ifelse(k == 1, z, 0)"),
        ("z.where(k == 1, 0)", "ifelse(k == 1, z, 0)"),
        ("z.mask(k != 1, other=0)", "ifelse(k == 1, z, 0)"),
        ("ifelse(test=k == 1, no=0, yes=double_values(z) / 2)", "ifelse(k == 1, z, 0)"),
        ("np.where(k == 3, np.nan, k)", "ifelse(k == 3, NA_real_, k)"),
        ("x.fillna(mean(x, na.rm=True))", "ifelse(is.na(x), mean(x, na.rm=TRUE), x)"),
        ("g.fillna('none') == 'none'", "ifelse(is.na(g), 'none', g) == 'none'"),
        ("g.isna()", "ifelse(is.na(g), 'none', g) == 'none'"),
        ("np.logical_or(True, b)", "(TRUE | b)"),
        ("x.isin([1])", "(x %in% 1)"),
    ],
)
def test_numpy_and_pandas_counterparts_match_r(text, r_text):
    def double_values(values):
        assert values.notna().all()
        return 2 * values

    model = LinearML.from_formula(
        f"y ~ offset({text})", DATA, namespace={"double_values": double_values}
    )
    assert_matches_r(model.fit(), VALUES[r_text])


def test_ifelse_equals_imputed_column():
    mroz = load_dataset("mroz")
    actual = LinearML.from_formula("hours ~ ifelse(inlf == 1, lwage, 0)", mroz).fit()
    expected = LinearML.from_formula("hours ~ lwage", mroz.fillna({"lwage": 0})).fit()
    assert actual.nobs == 753
    assert_allclose(actual.params, expected.params)


def test_missing_raise_names_only_a_missing_term():
    formula = "y ~ ifelse(is.na(x), 0, x)"
    assert LinearML.from_formula(formula, DATA, missing="raise").fit().nobs == len(DATA)
    with pytest.raises(DataError, match=r"ifelse\(u > 1, z, 0\) is missing in rows"):
        LinearML.from_formula("y ~ ifelse(u > 1, z, 0)", DATA, missing="raise")


def test_statistic_that_determines_missing_rows_is_rejected():
    with pytest.raises(FormulaError, match="missing rows depend on a statistic"):
        LinearML.from_formula("y ~ ifelse(u > median(u), z, 0)", DATA)


def test_condition_is_not_evaluated_outside_the_subset():
    data = DATA.assign(flag=np.resize([0, 1, 9], len(DATA)))
    result = LinearML.from_formula(
        "y ~ ifelse(flag, z, 0)", data, subset="flag < 9"
    ).fit()
    assert result.nobs == ((data.flag == 0) | (data.flag == 1) & data.z.notna()).sum()


def test_marginal_effect_of_a_partly_missing_variable():
    rng = np.random.default_rng(0)
    smoker = rng.random(300) < 0.5
    cigs = np.where(smoker, rng.integers(1, 30, 300), np.nan)
    data = pd.DataFrame({"smoker": smoker, "cigs": cigs, "age": rng.normal(size=300)})
    data["y"] = rng.random(300) < 0.2 + 0.02 * np.nan_to_num(cigs)
    result = Logit.from_formula("y ~ age + ifelse(smoker, cigs, 0)", data).fit()
    density = (result.fittedvalues * (1 - result.fittedvalues)).to_numpy()
    effects = result.get_margeff(variables=["age", "cigs"]).summary_frame()
    expected = result.params.iloc[1:] * [density.mean(), (density * smoker).mean()]
    assert_allclose(effects.estimate, expected, 1e-6)
    elasticity = result.get_margeff(method="dyex", variables="cigs").summary_frame()
    expected = result.params.iloc[2] * (density * np.nan_to_num(cigs)).mean()
    assert_allclose(elasticity.estimate, expected, 1e-6)
    assert result.update(". ~ . - age").nobs == 300
    with pytest.raises(DataError, match=r"'cigs' is missing.*no mean or median"):
        result.get_margeff(at="mean", variables="age")
    with pytest.raises(DataError, match=r"groups.*is missing"):
        result.model.fit(cov_type="cluster", cov_kwds={"groups": "cigs"})


@pytest.mark.parametrize("is_partitioned", [False, True])
@pytest.mark.parametrize(
    "centred", ["(u - mean(u))", "center(u)", "(u - scale(u, scale=F) * 0 - mean(u))"]
)
def test_statistic_in_branch_is_fitted_to_all_rows(centred, is_partitioned):
    data = create_dask_frame(DATA) if is_partitioned else DATA
    result = fit_offset(f"ifelse(is.na(x), 0, x * {centred})", data)
    assert_matches_r(result, (DATA.x * (DATA.u - DATA.u.mean())).fillna(0).to_numpy())


def test_where_returns_a_series():
    result = fit_offset("x.where(u > 1, 0).abs()", DATA)
    assert_matches_r(result, DATA.x.where(DATA.u > 1, 0).abs().to_numpy())


def test_nonliteral_na_rm_is_rejected():
    with pytest.raises(FormulaError, match="TRUE or FALSE"):
        LinearML.from_formula("y ~ pmax(x, 0, na.rm=flag)", DATA, namespace={"flag": 1})
