"""Tests of models that are nested on a boundary, or through their cut-points."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import mlreg
from mlreg import MLModel, NegativeBinomial, OrderedLogit, Poisson, Tobit
from tests.support import load_dataset, load_reference

REFERENCE = load_reference("nesting")
QUINE = load_dataset("quine")


def fit_count_models(formula, data):
    return [m.from_formula(formula, data).fit() for m in (Poisson, NegativeBinomial)]


def assert_test_matches(test, expected):
    for name, value in expected.items():
        assert_allclose(getattr(test, name), value, rtol=1e-6)


@pytest.mark.parametrize("case", ["quine", "mild"])
def test_overdispersion_test_matches_pscl(case):
    mild = load_dataset("warpbreaks").query("wool == 'B' and tension == 'H'")
    formula, data = {
        "quine": ("Days ~ Eth + Sex", QUINE),
        "mild": ("breaks ~ 1", mild),
    }[case]
    poisson, negbin = fit_count_models(formula, data)
    for test in (
        negbin.lr_test(poisson),
        poisson.lr_test(negbin),
        negbin.lr_test("alpha = 0"),
    ):
        assert_test_matches(test, REFERENCE[case])
        assert test.hypothesis == ("alpha = 0",)
        assert test.distribution == "½χ²(0) + ½χ²(1)"
    assert mlreg.anova(poisson, negbin).p_value[2] == pytest.approx(
        test.pvalue, 1e-6, 0
    )


def test_boundary_with_additional_restrictions_matches_r():
    poisson, negbin = fit_count_models("Days ~ Eth + Sex", QUINE)
    smaller = poisson.update(". ~ Eth")
    for hypothesis in (smaller, "2*alpha = 0, Sex", "alpha = Sex[T.M] = 0"):
        assert_test_matches(negbin.lr_test(hypothesis), REFERENCE["joint"])


def test_boundary_test_on_dask_matches_r():
    dd = pytest.importorskip("dask.dataframe")
    poisson, negbin = fit_count_models("Days ~ Eth + Sex", dd.from_pandas(QUINE, 2))
    assert_test_matches(negbin.lr_test(poisson), REFERENCE["quine"])


def test_estimate_on_boundary_has_pvalue_one():
    data = {"x": np.arange(12.0), "y": [2, 3] * 6}
    poisson, negbin = fit_count_models("y ~ x", data)
    for hypothesis in (poisson, "alpha = 0"):
        test = negbin.lr_test(hypothesis)
        assert (test.statistic, test.pvalue) == (0, 1)
    expected = poisson.lr_test("x").statistic
    assert_allclose(negbin.lr_test("alpha = 0, x").statistic, expected, rtol=1e-6)


def test_boundary_test_is_valid_under_separation():
    data = QUINE.assign(Days=QUINE.Days.where(QUINE.Age != "F3", 0))
    with pytest.warns(mlreg.SeparationWarning):
        poisson, negbin = fit_count_models("Days ~ Age", data)
    null = stats.poisson.logpmf(data.Days, data.Days.mean()).sum()
    for hypothesis, restricted in [
        (poisson, poisson.llf),
        ("alpha = 0", poisson.llf),
        ("alpha = 0, Age", null),
    ]:
        test = negbin.lr_test(hypothesis)
        assert_allclose(test.statistic, 2 * (negbin.llf - restricted))
        assert test.distribution.startswith("½")


@pytest.mark.parametrize("method", ["wald_test", "lm_test"])
def test_wald_and_lm_reject_boundary(method):
    poisson, negbin = fit_count_models("Days ~ Eth", QUINE)
    for hypothesis in (poisson, "alpha = 0"):
        with pytest.raises(mlreg.MLRegError, match=r"on a bound.*lr_test"):
            getattr(negbin, method)(hypothesis)


def test_invalid_boundaries_are_rejected():
    poisson, negbin = fit_count_models("Days ~ Eth", QUINE)
    with pytest.raises(mlreg.MLRegError, match="between 0 and inf"):
        negbin.lr_test("alpha = -1")
    with pytest.raises(mlreg.MLRegError, match="not finite on that bound"):
        Tobit.from_formula("Days ~ Eth", QUINE).fit().lr_test("sigma = 0")
    model = NegativeBinomial.from_formula(
        "Days ~ Eth", QUINE, ancillary={"alpha": "~ Sex"}
    )
    with pytest.raises(mlreg.DataError, match="'alpha' is constant"):
        model.fit().lr_test(poisson)


def test_bounded_means_have_closed_form():
    y = np.random.default_rng(0).normal([0.5, 0.3], size=(40, 2))
    result = MLModel.from_function(
        lambda data, a, b: stats.norm.logpdf(data.u, a) + stats.norm.logpdf(data.v, b),
        pd.DataFrame(y, columns=["u", "v"]),
        {"a": 0.5, "b": 0.5},
        {"a": (0, 1), "b": (0, None)},
    ).fit()
    for bound in (0, 1):
        expected = stats.norm.sf(abs(y[:, 0].mean() - bound) * np.sqrt(len(y)))
        assert_allclose(result.lr_test(f"a = {bound}").pvalue, expected, rtol=1e-6)
    with pytest.raises(mlreg.MLRegError, match="2 parameters on their bounds"):
        result.lr_test("a = b = 0")


def test_unidentified_parameter_on_boundary_is_rejected():
    def compute_mixture(data, weight, mean):
        first, second = stats.norm.pdf(data.y), stats.norm.pdf(data.y, mean)
        return np.log((1 - weight) * first + weight * second)

    y = np.random.default_rng(0).normal(np.repeat([0, 3], [70, 30]))
    start, bounds = {"weight": 0.5, "mean": 2}, {"weight": (0, 1)}
    result = MLModel.from_function(compute_mixture, {"y": y}, start, bounds).fit()
    with pytest.raises(mlreg.MLRegError, match="does not depend on 'mean'"):
        result.lr_test("weight = 0")


def test_boundary_test_supports_custom_unit_interval_parameter():
    class ZeroInflated(mlreg.Likelihood):
        ancillary = {"inflation": "unit"}  # noqa: RUF012

        def loglike(self, y, eta, inflation):
            count = stats.poisson.pmf(y, np.exp(eta))
            return np.log(inflation * (y == 0) + (1 - inflation) * count)

    y = np.repeat([0.0, 1, 2, 3, 4], [20, 14, 12, 7, 3])
    full = MLModel.from_formula("y ~ 1", {"y": y}, likelihood=ZeroInflated()).fit()
    maximum = -optimize.minimize(
        lambda p: -ZeroInflated().loglike(y, *p).sum(),
        [0, 0.1],
        bounds=[(-2, 2), (0, 0.9)],
    ).fun
    statistic = 2 * (maximum - stats.poisson.logpmf(y, y.mean()).sum())
    expected = {"statistic": statistic, "pvalue": stats.chi2.sf(statistic, 1) / 2}
    for hypothesis in (Poisson.from_formula("y ~ 1", {"y": y}).fit(), "inflation = 0"):
        assert_test_matches(full.lr_test(hypothesis), expected)


def fit_ordered(formula, nominal=None):
    ancillary = nominal and dict.fromkeys(["Low|Medium", "Medium|High"], nominal)
    options = {"freq_weights": "Freq", "ancillary": ancillary}
    return OrderedLogit.from_formula(formula, load_dataset("housing"), **options).fit()


def test_partial_proportional_odds_matches_clm():
    proportional = fit_ordered("Sat ~ Infl + Type + Cont")
    one_nominal = fit_ordered("Sat ~ Infl + Type", "~ Cont")
    two_nominal = fit_ordered("Sat ~ Infl", "~ Cont + Type")
    assert_test_matches(one_nominal.lr_test(proportional), REFERENCE["nominal_cont"])
    assert_test_matches(two_nominal.lr_test(proportional), REFERENCE["nominal_both"])
    assert_test_matches(two_nominal.lr_test(one_nominal), REFERENCE["nominal_pair"])
    explicit = "`Low|Medium:Cont[T.High]` = `Medium|High:Cont[T.High]`"
    for method in (one_nominal.wald_test, one_nominal.lm_test):
        assert_allclose(method(proportional).statistic, method(explicit).statistic)
    with pytest.raises(mlreg.DataError, match="not nested"):
        fit_ordered("Sat ~ Cont", "~ Type").lr_test(fit_ordered("Sat ~ Infl"))
