"""Intervals and tests of estimates near or at a bound of their range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from mlreg import LinearML, Logit, MLRegError, Poisson

CRITICAL_Z = stats.norm.isf(0.025)
#: 10 and 20 events in two groups of 50 rows.
GROUPED_DATA = {
    "y": np.repeat([1, 0, 1, 0], [10, 40, 20, 30]),
    "g": np.repeat([0, 1], 50),
}


@pytest.mark.parametrize(
    ("expression", "value", "derivative"),
    [
        ("Intercept^2", 0.04, 0.4),
        ("abs(Intercept)", 0.2, 1),
        ("(Intercept - 0.5)^2", 0.09, 0.6),
    ],
)
def test_function_near_an_attained_bound_has_a_truncated_interval(
    expression, value, derivative
):
    result = LinearML.from_formula("y ~ 1", {"y": [-0.8, 1.2] * 2}).fit()
    row = result.delta_method(expression).summary_frame().iloc[0]
    std_error = 0.5  # σ = 1 and n = 4.
    assert_allclose(
        [row.conf_low, row.conf_high], [0, value + CRITICAL_Z * derivative * std_error]
    )


@pytest.mark.parametrize("model", [Logit, Poisson])
def test_margin_has_no_test_against_a_bound(model):
    margins = model.from_formula("y ~ g", GROUPED_DATA).fit().predictive_margins(by="g")
    assert np.isnan(margins.t_test("g[0] = 0").summary_frame().statistic.iloc[0])
    with pytest.raises(MLRegError, match="range"):
        margins.wald_test("g[0] = 0")


def test_wald_test_of_margins_is_on_the_link_scale():
    margins = Logit.from_formula("y ~ g", GROUPED_DATA).fit().predictive_margins(by="g")
    risks = np.array([0.2, 0.4])
    expected = (
        (special.logit(risks) - special.logit(0.3)) ** 2 * 50 * risks * (1 - risks)
    )
    z = margins.t_test("g[0] = 0.3").summary_frame().statistic.iloc[0]
    assert_allclose(z**2, expected[0], 1e-6)
    assert_allclose(margins.wald_test("g[0] = 0.3").statistic, expected[0], 1e-6)
    for hypothesis in (
        "g[0] = 0.3, g[1] = 0.3",
        "g[0] = 0.3, 2 * g[0] = 0.6, g[1] = 0.3",
    ):
        assert_allclose(margins.wald_test(hypothesis).statistic, expected.sum(), 1e-6)


@pytest.mark.parametrize("slope", [0.01, -1, 1])
def test_function_that_changes_sign_has_a_symmetric_interval(slope):
    result = Logit.from_formula("y ~ g", GROUPED_DATA).fit()
    row = result.delta_method(f"Intercept^2 + {slope} * g").summary_frame().iloc[0]
    assert_allclose(
        [row.conf_low, row.conf_high],
        row.estimate + row.std_error * np.array([-CRITICAL_Z, CRITICAL_Z]),
    )
