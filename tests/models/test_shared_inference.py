"""The generic tests, covariances and effects, checked on every model."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mlreg
from tests.likelihoods.cases import CASES, DATA, create_builder

BUILDERS = {
    name: case.build_model for name, case in CASES.items() if name != "proportion"
}
BUILDERS["alpha on its bound"] = create_builder(mlreg.NegativeBinomial, "wins ~ x + g")
FORMULA_CASES = [name for name in BUILDERS if "function" not in name]

parametrize_models = pytest.mark.parametrize("name", BUILDERS)


@cache
def fit_case(name):
    return BUILDERS[name](DATA).fit()


def get_all_params(result):
    return np.r_[result.params, result.ancillary.estimate]


def build_last_coefficient_hypothesis(result, value):
    """Return the hypothesis that the last coefficient has a value."""
    return np.eye(len(result.params))[-1:], [value]


@parametrize_models
def test_summary_has_every_parameter(name):
    result = fit_case(name)
    summary = result.summary()
    for text in summary.as_text(), summary.as_html(), summary.as_csv():
        for label in [*result.params.index, *result.ancillary.index]:
            assert (label if isinstance(label, str) else label[-1]) in text


@parametrize_models
def test_start_params_may_omit_ancillary_parameters(name):
    refit = fit_case(name).model.fit(start_params=fit_case(name).params)
    assert_allclose(get_all_params(refit), get_all_params(fit_case(name)), rtol=1e-7)


@parametrize_models
def test_wald_lr_and_lm_agree_near_the_estimate(name):
    result = fit_case(name)
    hypothesis = build_last_coefficient_hypothesis(
        result, result.params.iloc[-1] + result.bse.iloc[-1] / 100
    )
    assert result.wald_test(hypothesis).statistic == pytest.approx(1e-4)
    assert result.lr_test(hypothesis).statistic == pytest.approx(1e-4, rel=0.01)
    # The LM test uses the expected information, where there is one.
    assert result.lm_test(hypothesis).statistic == pytest.approx(1e-4, rel=0.25)


@parametrize_models
def test_profile_interval_inverts_the_lr_test(name):
    result = fit_case(name)
    for endpoint in result.conf_int(method="profile").iloc[-1]:
        statistic = result.lr_test(
            build_last_coefficient_hypothesis(result, endpoint)
        ).statistic
        assert statistic == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-5)


@pytest.mark.parametrize("name", FORMULA_CASES)
def test_lr_test_of_term_equals_refit_without_it(name):
    result = fit_case(name)
    reduced = result.update(". ~ . - g")
    statistic = 2 * (result.llf - reduced.llf)
    assert result.lr_test("g").statistic == pytest.approx(statistic)
    assert result.lr_test(reduced).df == len(result.params) - len(reduced.params)
    assert reduced.add1("g").statistic["g"] == pytest.approx(statistic)


@parametrize_models
def test_sandwich_covariances_match_score_products(name):
    result, coefficients = fit_case(name), slice(len(fit_case(name).params))
    is_free = np.isfinite(np.r_[result.bse, result.ancillary.std_error])
    with np.errstate(all="ignore"):
        scores = result.model.score_obs(get_all_params(result))[:, is_free]
    bread = result.cov_params(full=True).to_numpy()[np.ix_(is_free, is_free)]
    groups = np.arange(len(DATA)) // 3
    sums = np.add.reduceat(scores, np.arange(0, len(DATA), 3))
    for robust, expected in [
        (result.with_cov("opg"), np.linalg.inv(scores.T @ scores)),
        (result.with_cov("HC0"), bread @ scores.T @ scores @ bread),
        (
            result.with_cov("cluster", groups=groups),
            bread @ sums.T @ sums @ bread * 50 / 49,
        ),
    ]:
        assert_allclose(
            robust.bse, np.sqrt(expected.diagonal())[coefficients], rtol=1e-6
        )


@parametrize_models
def test_bootstrap_errors_approximate_hc0(name):
    result = fit_case(name)
    ratio = (
        result.with_cov("bootstrap", reps=20, seed=1).bse / result.with_cov("HC0").bse
    )
    assert ((ratio > 0.5) & (ratio < 2)).all()


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "function"])
def test_predictions_match_fitted_values(name):
    result, rows = fit_case(name), DATA[:4]
    predicted = result.predict(rows)
    assert_allclose(predicted, result.fittedvalues[:4])
    table = result.get_prediction(rows).summary_frame()
    assert_allclose(np.sort(table.estimate), np.sort(np.ravel(predicted)))
    assert (
        (table.conf_low < table.estimate) & (table.estimate < table.conf_high)
    ).all()


@pytest.mark.parametrize("name", FORMULA_CASES)
def test_marginal_effects_match_differences_of_predictions(name):
    result = fit_case(name)
    for variable in "x", "z":
        if variable == "z" and ":z" not in "".join(result.ancillary.index):
            continue
        forward, backward = (
            result.predict(DATA.assign(**{variable: DATA[variable] + step})).mean()
            for step in (1e-5, -1e-5)
        )
        effects = result.get_margeff(variables=[variable]).summary_frame()
        assert_allclose(
            effects.estimate, (forward - backward) / 2e-5, rtol=1e-6, atol=1e-9
        )
        assert np.isfinite(effects.std_error).all()
