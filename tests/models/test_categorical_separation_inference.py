"""Margins and profiles of ordered and multinomial fits under separation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from mlreg import MLRegError, MNLogit, OrderedLogit, OrderedProbit
from tests.estimation.test_categorical_separation import CASES, TABLE, fit_case

pytestmark = pytest.mark.filterwarnings("ignore::mlreg.SeparationWarning")


@pytest.mark.parametrize("name", CASES)
def test_average_slopes_match_r(name):
    result = fit_case(name)
    table = result.get_margeff(variables=["x"]).summary_frame()
    assert_allclose(table.estimate, CASES[name]["slopes"], atol=1e-5)
    assert_allclose(table.std_error, CASES[name]["slope_errors"], atol=1e-5)
    assert_allclose(result.resid_generalized.sum(), 0, atol=1e-8)


@pytest.mark.parametrize("model", [MNLogit, OrderedLogit, OrderedProbit])
def test_saturated_model_has_binomial_standard_errors(model):
    result, levels = model.from_formula("y ~ g", TABLE).fit(), {"g": ["a", "b"]}
    error_a, error_b = np.sqrt([0.5 * 0.5 / 4, 0.4 * 0.6 / 5])
    for estimates in (result.get_prediction(levels), result.predictive_margins(levels)):
        table = estimates.summary_frame()
        assert_allclose(table.estimate, [0.5, 0, 0.5, 0.4, 0, 0.6])
        assert_allclose(
            table.std_error, [error_a, np.nan, error_a, error_b, np.nan, error_b]
        )


def test_standard_error_at_an_inflection_point():
    result = MNLogit.from_formula("y ~ 1", {"y": [0, 1, 1, 2]}).fit()
    table = result.get_prediction().summary_frame()
    expected = np.sqrt(table.estimate * (1 - table.estimate) / 4)
    assert_allclose(table.std_error, expected, rtol=2e-5)  # A finite difference.


def test_profile_of_a_diverging_coefficient():
    result = MNLogit.from_formula("y ~ g", TABLE).fit()
    low, high = result.conf_int(method="profile").loc[1, "g[T.b]"]

    def compute_loss(intercept):
        # Outcome 2 is saturated, which leaves a logit of outcome 1 against outcome 0.
        logits = [intercept, -intercept, intercept + low]
        return -2 * special.log_expit(logits).sum()

    statistic = 2 * (optimize.minimize_scalar(compute_loss).fun + 4 * np.log(0.5))
    assert statistic == pytest.approx(stats.chi2.ppf(0.95, 1))
    assert high == np.inf


def test_link_test_raises_if_cuts_diverge_from_each_other():
    with pytest.raises(MLRegError, match="cut-points diverge"):
        fit_case("diverging_cuts").link_test()
