"""Count likelihoods stay accurate where terms of size y log y cancel."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import mlreg
from mlreg.likelihoods.count import NegativeBinomialLikelihood, PoissonLikelihood

COUNTS = [99_999.0, 100_001.0, 3e8, 1e12, 1e15]
LOG_MEAN_RATIOS = [-30.0, -1.0, 1e-6, 0.3, 30.0]


def compute_exact_loglike(count, eta, log_alpha=None):
    count, eta = mpmath.mpf(count), mpmath.mpf(eta)
    if log_alpha is None:
        return count * eta - mpmath.exp(eta) - mpmath.loggamma(count + 1)
    theta = mpmath.exp(-log_alpha)
    return (
        mpmath.loggamma(count + theta)
        - mpmath.loggamma(theta)
        - mpmath.loggamma(count + 1)
        + count * (eta + log_alpha)
        - (count + theta) * mpmath.log1p(mpmath.exp(eta + log_alpha))
    )


@pytest.mark.parametrize("alpha", [1e-13, 1e-6, 0.04, 0.5, 30.0])
@pytest.mark.parametrize("count", COUNTS[1:])
def test_negative_binomial_derivatives_match_mpmath(count, alpha):
    eta = np.log(count) + np.array(LOG_MEAN_RATIOS)
    value, score, information = NegativeBinomialLikelihood().derivatives(
        np.full(len(eta), count), eta, np.float64(alpha)
    )
    actual = [value, *score, *(-information[ij] for ij in [(0, 0), (0, 1), (1, 1)])]
    orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (0, 2)]
    with mpmath.workdps(60):
        expected = [
            [
                float(
                    mpmath.diff(
                        lambda *x: compute_exact_loglike(count, *x),
                        (eta_value, mpmath.log(alpha)),
                        order,
                    )
                )
                for eta_value in eta
            ]
            for order in orders
        ]
    # At the log ratio 1e-6, one rounding error of eta is 4e-9 of the residual.
    assert_allclose(actual, expected, rtol=2e-8)
    assert_allclose(np.delete(actual, 2, 1), np.delete(expected, 2, 1), rtol=1e-11)


@pytest.mark.parametrize("count", COUNTS)
def test_poisson_loglike_and_deviance_match_mpmath(count):
    eta = np.log(count) + np.array([-3, 1, 30]) / np.sqrt(count)
    y = np.full(3, count)
    with mpmath.workdps(60):
        values = [compute_exact_loglike(count, eta_value) for eta_value in eta]
        saturated = compute_exact_loglike(count, mpmath.log(count))
        expected = np.array(
            [[value, 2 * (saturated - value)] for value in values], float
        ).T
    tolerance = max(1e-9, 1e-14 * np.sqrt(count))
    for likelihood, ancillary in (
        (PoissonLikelihood(), ()),
        (NegativeBinomialLikelihood(), (0.0,)),
    ):
        actual = (
            likelihood.loglike(y, eta, *ancillary),
            likelihood.deviance(y, eta, *ancillary),
        )
        assert_allclose(actual, expected, rtol=tolerance)


@pytest.mark.parametrize("scale", [1e9, 1e12, 1e15])
def test_negative_binomial_fit_approaches_gamma_regression(scale):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = np.round(scale * np.exp(0.3 * x) * rng.gamma(2, 0.5, 200))
    design = np.c_[np.ones(200), x]
    expected = optimize.fsolve(
        lambda params: design.T @ (y / np.exp(design @ params) - 1),
        [np.log(scale), 0.3],
    )
    result = mlreg.NegativeBinomial.from_formula("y ~ x", {"x": x, "y": y}).fit()
    assert_allclose(result.params, expected, rtol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_equidispersed_large_counts_converge(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=50)
    data = {"x": x, "y": rng.poisson(1e12 * np.exp(0.3 * x))}
    result = mlreg.Poisson.from_formula("y ~ x", data).fit()
    eta = result.params["Intercept"] + result.params["x"] * x
    with mpmath.workdps(60):
        expected = sum(map(compute_exact_loglike, data["y"].tolist(), eta, strict=True))
    assert_allclose(result.llf, float(expected), rtol=1e-9)
    assert (
        mlreg.NegativeBinomial.from_formula("y ~ x", data).fit().llf > result.llf - 1e-6
    )
