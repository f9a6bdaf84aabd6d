"""Hypothesis tests, term tables, stepwise selection and intervals, against R."""

import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mlreg
from mlreg import Bernoulli, LinearML, Logit, MLModel, Probit
from tests.support import load_dataset, load_reference

REFERENCE = load_reference("inference")
TERMS = "age + lwt + race + smoke + ht + race:smoke"
SCOPE = "~ . + ui + ptl + age:race + lwt:smoke"
EQUALITY_HYPOTHESIS = "age = 2*lwt, ht = 1"
parametrize_families = pytest.mark.parametrize(
    "family", ["logit", "probit", "gaussian"]
)


@functools.cache
def fit_birthwt(family, terms=TERMS):
    births = load_dataset("birthwt").astype({"race": "category"})
    if family == "gaussian":
        return LinearML.from_formula(f"bwt ~ {terms}", births).fit(small_sample=True)
    model = {"logit": Logit, "probit": Probit}[family]
    return model.from_formula(f"low ~ {terms}", births).fit(information="expected")


def convert_to_chi_square(test):
    return test.statistic * (test.df if test.df_denom else 1)


def normalize_terms(terms):
    return {frozenset(term.strip().split(":")) for term in terms}


@parametrize_families
def test_wald_lr_and_lm_match_r(family):
    full, small, reference = (
        fit_birthwt(family),
        fit_birthwt(family, "age + lwt + smoke"),
        REFERENCE["models"][family],
    )
    robust = full.with_cov("HC0")
    tests = {
        "lr_nested": full.lr_test(small),
        "lr_tied": full.lr_test(EQUALITY_HYPOTHESIS),
        "wald_nested": small.wald_test(full),
        "wald_tied": full.wald_test(EQUALITY_HYPOTHESIS),
        "robust_tied": robust.wald_test(EQUALITY_HYPOTHESIS),
        "robust_overall": robust.wald_test(fit_birthwt(family, "1")),
    }
    if family != "gaussian":
        tests |= {
            "lm_nested": full.lm_test(small),
            "lm_tied": full.lm_test(EQUALITY_HYPOTHESIS),
        }
    for name, test in tests.items():
        assert convert_to_chi_square(test) == pytest.approx(
            reference[name], rel=1e-8
        ), name
    assert tests["lr_nested"].df == 5
    overall = tests["robust_overall"]
    assert f"Wald {overall.distribution}" in robust.summary().as_text()
    assert robust._state.overall_wald_test.statistic == pytest.approx(overall.statistic)


TABLES = [
    (family, name)
    for family, outputs in REFERENCE["models"].items()
    for name in outputs
    if name.startswith(("anova", "drop1", "add1"))
]


@pytest.mark.parametrize(("family", "name"), TABLES)
def test_term_tables_match_r(family, name):
    result, (method, test) = fit_birthwt(family), name.split("_")
    if test == "robust":
        result, test = result.with_cov("HC0"), None
    table = {
        "anova1": lambda: result.anova(type=1, test=test),
        "anova2": lambda: result.anova(test=test),
        "drop1": lambda: result.drop1(test),
        "add1": lambda: result.add1(SCOPE, test),
    }[method]()
    expected = pd.DataFrame(REFERENCE["models"][family][name]).set_index("term")
    assert list(table.index) == list(expected.index)
    assert_allclose(table[expected.columns], expected, rtol=1e-7)


@parametrize_families
def test_anova_of_model_sequence_matches_r(family):
    results = (
        fit_birthwt(family, "age"),
        fit_birthwt(family, "age + lwt + smoke"),
        fit_birthwt(family),
    )
    table = mlreg.anova(*results)
    assert_allclose(
        table.statistic.iloc[1:], REFERENCE["models"][family]["sequence"], rtol=1e-8
    )
    assert list(table.df_resid) == [187, 185, 180]
    reversed_table = mlreg.anova(*results[::-1])
    assert_allclose(
        reversed_table.p_value.iloc[1:], table.p_value.iloc[:0:-1], rtol=1e-12
    )


@parametrize_families
def test_step_matches_r(family):
    large, small = (
        fit_birthwt(family).update(SCOPE),
        fit_birthwt(family, "age + lwt + smoke"),
    )
    scope = "(age + lwt + smoke + race + ui + ht)^2"
    results = {
        "backward": large.step(),
        "bic": large.step(criterion="bic"),
        "both": small.step("both", scope=scope),
    }
    for name, result in results.items():
        terms = result.formula.split("~")[1].split("+")
        assert normalize_terms(terms) == normalize_terms(
            REFERENCE["models"][family][name] or "1"
        ), name
        assert (
            result._state.covariance.information == large._state.covariance.information
        )


@parametrize_families
def test_profile_intervals_match_r(family):
    result = fit_birthwt(family).model.fit()
    errors = result.conf_int(method="profile") - np.array(
        REFERENCE["models"][family]["profile"]
    )
    assert errors.div(result.bse, axis=0).abs().max(axis=None) < 1e-7


def test_small_sample_profile_equals_t_interval():
    actual = fit_birthwt("gaussian").conf_int(method="profile")
    assert_allclose(actual, REFERENCE["models"]["gaussian"]["confint"], rtol=1e-7)


def maximize_with_fixed_coefficient(index, value, data):
    x = np.column_stack([np.ones(len(data)), data.x, data.z])

    def compute_loss(free_params):
        eta = x @ np.insert(free_params, index, value)
        weights = special.expit(eta) * special.expit(-eta)
        penalty = np.linalg.slogdet(x.T * weights @ x)[1] / 2
        return -special.log_expit((2 * data.y.to_numpy() - 1) * eta).sum() - penalty

    starts = [np.delete([a, 3.5, z], index) for a in (-20, -16) for z in (-2, 2, 6)]
    return -min(optimize.minimize(compute_loss, start).fun for start in starts)


@pytest.mark.parametrize("name", ["sex2", "separated"])
def test_firth_matches_logistf(name):
    formula, data = "case ~ age + oc + vic + vicl + vis + dia", load_dataset("sex2")
    if name == "separated":
        z = [0, 1, 1, 0, 0, 1, 0, 1, 1, 1]
        formula, data = "y ~ x + z", {"y": [0] * 5 + [1] * 5, "x": range(1, 11), "z": z}
    result = Logit.from_formula(formula, pd.DataFrame(data)).fit(penalty="firth")
    reference = REFERENCE["firth"][name]
    if name == "separated":
        # At two endpoints logistf converges to the lower of two restricted maxima.
        intervals, expected = (
            result.conf_int().to_numpy(),
            np.array(reference["conf_int"]),
        )
        for j, side in (0, 0), (1, 1):
            assert abs(intervals[j, side]) > abs(expected[j, side])
            loglike_decrease = result.llf - maximize_with_fixed_coefficient(
                j, intervals[j, side], pd.DataFrame(data)
            )
            assert 2 * loglike_decrease == pytest.approx(
                stats.chi2.ppf(0.95, 1), rel=1e-7
            )
            expected[j, side] = intervals[j, side]
        reference = reference | {"conf_int": expected}
    for field in ("params", "bse", "pvalues", "llf", "llnull"):
        assert_allclose(
            getattr(result, field), reference[field], rtol=1e-7, err_msg=field
        )
    assert_allclose(result.conf_int(), reference["conf_int"], rtol=1e-6)
    assert_allclose(
        result.summary_frame().iloc[:, -2:], reference["conf_int"], rtol=1e-6
    )
    first, second = result.params.index[1:3]
    joint = result.lr_test(f"{first} = 0.5, {second} = 0")
    assert joint.statistic == pytest.approx(reference["joint"], rel=1e-7)
    assert_allclose(result.drop1().p_value, reference["pvalues"][1:], rtol=1e-7)
    nested = result.lr_test(result.update(f". ~ . - {first}"))
    assert nested.pvalue == pytest.approx(reference["pvalues"][1], rel=1e-7)
    assert "penalised profile" in " ".join(result.summary().as_text().split())


class Weibull(mlreg.Likelihood):
    ancillary = {"shape": "positive"}  # noqa: RUF012

    def loglike(self, y, eta, shape):
        z = shape * (np.log(y) - eta)
        return np.log(shape / y) + z - np.exp(z)


def test_custom_likelihood_matches_r():
    data, reference = load_dataset("veteran"), REFERENCE["weibull"]
    result = MLModel.from_formula(
        "time ~ karno + age", data, likelihood=Weibull()
    ).fit()
    assert_allclose(
        result.wald_test("shape = 1").statistic, reference["wald_shape"], 1e-6
    )
    assert_allclose(result.lr_test("shape = 1").statistic, reference["lr_shape"], 1e-6)
    assert_allclose(result.lr_test("karno").statistic, reference["lr_karno"], 1e-6)
    intervals = result.conf_int(method="profile", full=True)
    assert_allclose(
        intervals.loc[["karno", "shape"]],
        [reference["karno"], reference["shape"]],
        1e-6,
    )

    # At shape = 1 the model is exponential, and its derivatives have closed forms.
    x = np.column_stack([np.ones(len(data)), data.karno, data.age])
    beta = result.params.to_numpy()
    for _ in range(20):
        w = data.time.to_numpy() * np.exp(-x @ beta)
        beta = beta + np.linalg.solve(x.T * w @ x, x.T @ (w - 1))
    z = np.log(w)
    cross_information, shape_information = (
        x.T @ (w - 1 + w * z),
        (z * z * w + z * w - z).sum(),
    )
    variance = shape_information - cross_information @ np.linalg.solve(
        x.T * w @ x, cross_information
    )
    expected = (1 + z - z * w).sum() ** 2 / variance
    assert_allclose(result.lm_test("shape = 1").statistic, expected, 1e-6)


@pytest.mark.parametrize(
    "r", REFERENCE["proportions"], ids=lambda r: f"{r['x']} of {r['n']}"
)
def test_proportion_intervals_match_r(r):
    result = Bernoulli(np.arange(r["n"]) < r["x"]).fit()
    assert_allclose(result.conf_int().loc["p"], r["wilson"], atol=1e-14)
    assert_allclose(result.summary_frame().iloc[0, -2:], r["wilson"], atol=1e-14)
    assert_allclose(result.conf_int(method="exact").loc["p"], r["exact"], atol=1e-14)
