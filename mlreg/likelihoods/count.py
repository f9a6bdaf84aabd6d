"""The Poisson and negative binomial likelihoods.

In the negative binomial, u = αμ or αy, and `shrinkage` is 1 / (1 + u).
"""

from collections.abc import Callable

import numpy as np
import scipy

from mlreg._typing import Floats, Ints, RowValues, ValuesByName
from mlreg.likelihoods.base import Derivatives, Escape, Information, Likelihood

type Terms = tuple[Floats, ...]

#: The coefficients of 1/x, 1/x³, 1/x⁵ ... in log Γ(x) minus Stirling's formula.
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
#: Below this α = 1/x, Stirling's series is exact to rounding error.
_MAX_STIRLING_ALPHA = 0.05
#: Terms of size y log y cancel in the direct formulas. Above this count the error would
#: exceed 1e-10, so a row's value is its saturated value minus half its deviance.
_LARGE_COUNT = 1e5
#: η is clipped to this so that exp(η) is finite. Log terms are extrapolated linearly.
_MAX_ETA = 600.0
_MIN_FLOAT = np.finfo(float).min


class _CountLikelihood(Likelihood):
    """A count with mean exp(η). Rows with y = 0 can be separated."""

    response_type = "count"
    mean_link = "log"
    separation_advice = (
        "Those rows hold only zero counts. Merge the levels of these terms."
    )

    def mean(self, eta: Floats, **ancillary: RowValues) -> Floats:
        return np.exp(eta)

    def mean_derivatives(self, eta: Floats, **ancillary: RowValues) -> Derivatives:
        mean = self.mean(eta)
        return Derivatives(mean, [mean, *[0.0] * len(ancillary)], {(0, 0): -mean})

    def least_squares(self, y: Floats, **ancillary: RowValues) -> tuple[Floats, Floats]:
        # One IRLS step, from the midpoint of y and its average.
        mean = (y + (y.mean() or 1.0)) / 2
        return np.log(mean) + y / mean - 1, mean

    def escapes(self, y: Floats, eta: Floats, **ancillary: RowValues) -> list[Escape]:
        return [Escape({0: -1.0}, np.where(y > 0, np.inf, np.exp(eta)))]


class PoissonLikelihood(_CountLikelihood):
    """A count whose variance equals its mean."""

    concave = True
    has_fixed_dispersion = True
    has_incidental_parameter_bias = False
    saved_name = "poisson"

    def loglike(self, y: Floats, eta: Floats) -> Floats:
        return self.derivatives(y, eta).value

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        mean = np.exp(eta)
        log_factorial = _tabulate_function(_compute_log_factorial, y)
        value = _multiply_log(y, eta) - mean - log_factorial
        if len(rows := np.flatnonzero(y > _LARGE_COUNT)):
            counts = y[rows]
            saturated_loglike = -np.log(2 * np.pi * counts) / 2 - 1 / (12 * counts)
            half_deviance = counts * _compute_exp_remainder(eta[rows] - np.log(counts))
            value[rows] = saturated_loglike - half_deviance
        return Derivatives(value, [y - mean], {(0, 0): mean})

    def expected_information(self, y: Floats, eta: Floats) -> Information:
        return {(0, 0): np.exp(eta)}

    def variance(self, eta: Floats) -> Floats:
        return np.exp(eta)

    def deviance(self, y: Floats, eta: Floats) -> Floats:
        half = scipy.special.xlogy(y, y) - _multiply_log(y, eta) - (y - np.exp(eta))
        if len(rows := np.flatnonzero(y > _LARGE_COUNT)):
            half[rows] = y[rows] * _compute_exp_remainder(eta[rows] - np.log(y[rows]))
        return np.maximum(2 * half, 0)


class NegativeBinomialLikelihood(_CountLikelihood):
    """A count with mean μ and variance μ + αμ². At α = 0 it is Poisson.

    ℓ = Σ_{j<y} log(1 + jα) − log y! + y (η − log(1 + αμ)) + log P(y = 0).
    """

    ancillary = frozendict(alpha="positive")
    concave_in_eta = True
    saved_name = "negative_binomial"

    def loglike(self, y: Floats, eta: Floats, alpha: RowValues) -> Floats:
        return self.derivatives(y, eta, alpha).value

    def derivatives(self, y: Floats, eta: Floats, alpha: RowValues) -> Derivatives:
        def compute_count_terms(y: Floats) -> Floats:
            terms = _differentiate_log_rising_factorial(y, alpha)
            terms[0] -= _compute_log_factorial(y)
            return terms

        if np.ndim(alpha):
            value, slope, curvature = compute_count_terms(y)
        else:
            value, slope, curvature = _tabulate_function(compute_count_terms, y)
        log_inflation, shrinkage, weight, log_p0 = _compute_mean_terms(eta, alpha)
        score, excess_fraction = y * shrinkage - weight, alpha * weight
        cross_info = excess_fraction * score
        value = value + _multiply_log(y, eta - log_inflation) + log_p0
        alpha_score = slope - log_p0 - weight - y * excess_fraction
        alpha_info = cross_info - log_p0 - weight - curvature
        if len(rows := np.flatnonzero(y > _LARGE_COUNT)):
            terms = _differentiate_large_counts(*_select_rows(rows, y, eta, alpha))
            value[rows], alpha_score[rows], alpha_info[rows] = terms
        eta_info = weight * shrinkage * (1 + alpha * y)
        information = {(0, 0): eta_info, (0, 1): cross_info, (1, 1): alpha_info}
        return Derivatives(value, [score, alpha_score], information)

    def expected_information(
        self, y: Floats, eta: Floats, alpha: RowValues
    ) -> Information:
        # For α it is an infinite series, so use the observed value, as R's glm.nb does.
        observed = self.derivatives(y, eta, alpha).information
        assert observed is not None
        return {(0, 0): _compute_mean_terms(eta, alpha)[2], (1, 1): observed[1, 1]}

    def variance(self, eta: Floats, alpha: RowValues) -> Floats:
        mean = np.exp(eta)
        return mean * (1 + alpha * mean)

    def deviance(self, y: Floats, eta: Floats, alpha: RowValues) -> Floats:
        def compute_kernel(eta: Floats) -> Floats:
            log_inflation, _, _, log_p0 = _compute_mean_terms(eta, alpha)
            return _multiply_log(y, eta - log_inflation) + log_p0

        saturated_eta = np.log(y, out=np.full_like(y, -np.inf), where=y > 0)
        half = compute_kernel(saturated_eta) - compute_kernel(eta)
        if len(rows := np.flatnonzero(y > _LARGE_COUNT)):
            half[rows] = _compute_half_deviance(*_select_rows(rows, y, eta, alpha))[0]
        return np.maximum(2 * half, 0)

    def moments(self, y: Floats, eta: Floats, alpha: RowValues) -> ValuesByName:
        mean = np.exp(eta)
        alpha_estimate = np.mean((y - mean) ** 2 - mean) / np.mean(mean**2)
        return {"alpha": np.clip(alpha_estimate, 0.1 / (1 + mean.mean()), 10)}


def _compute_mean_terms(eta: Floats, alpha: RowValues) -> Terms:
    """Return log(1 + αμ), 1 / (1 + αμ), the IRLS weight μ / (1 + αμ), and log P(0)."""
    mean, eta_excess = np.exp(np.minimum(eta, _MAX_ETA)), np.maximum(eta - _MAX_ETA, 0)
    u = alpha * mean
    ratio, shrinkage = _compute_log1p_ratio(u), 1 / (1 + u)
    log_p0 = -mean * ratio - eta_excess / np.maximum(alpha, np.finfo(float).tiny)
    return u * ratio + eta_excess, shrinkage, mean * shrinkage, log_p0


def _differentiate_log_rising_factorial(y: Floats, alpha: RowValues) -> Floats:
    """Stack Σ log(1 + jα) over j < y, and its first two derivatives in log α."""
    y, alpha = np.broadcast_arrays(y, alpha)
    terms, is_small = np.empty((3, len(y))), alpha < _MAX_STIRLING_ALPHA
    cases = (is_small, _compute_stirling_sum), (~is_small, _compute_gamma_sum)
    for rows, sum_logs in cases:
        if rows.any():
            terms[:, rows] = sum_logs(y[rows], alpha[rows])
    return terms


def _compute_gamma_sum(y: Floats, alpha: Floats) -> Terms:
    """Return Σ log(1 + jα) as log Γ(y + θ) − log Γ(θ) + y log α, where θ = 1/α."""
    theta, special = 1 / alpha, scipy.special
    value = special.gammaln(y + theta) - special.gammaln(theta) + y * np.log(alpha)
    slope = theta * (special.digamma(y + theta) - special.digamma(theta))
    curvature = theta**2 * (special.zeta(2, y + theta) - special.zeta(2, theta))
    return value, y - slope, slope + curvature


def _compute_stirling_sum(y: Floats, alpha: Floats) -> Terms:
    """Return Σ log(1 + jα) by Stirling's series, to avoid cancellation at small α."""
    u = y * alpha
    ratio, shrinkage = _compute_log1p_ratio(u), 1 / (1 + u)
    value = y * (ratio - 1) + (y - 0.5) * np.log1p(u)
    slope = y * (1 - ratio) - 0.5 * u * shrinkage
    curvature = y * (ratio - shrinkage) - 0.5 * u * shrinkage**2
    for n, coefficient in zip(range(1, 10, 2), _STIRLING_COEFFICIENTS, strict=True):
        term, power = coefficient * alpha**n, shrinkage**n
        value += term * (power - 1)
        slope += n * term * (power * shrinkage - 1)
        curvature += n * term * (power * shrinkage * ((n + 1) * shrinkage - 1) - n)
    return value, slope, curvature


def _differentiate_large_counts(y: Floats, eta: Floats, alpha: RowValues) -> Terms:
    """Return the log-likelihood, and its score and information in log α."""
    value, slope, curvature = _differentiate_saturated_loglike(y, alpha)
    half_deviance, alpha_term, log_ratio = _compute_half_deviance(y, eta, alpha)
    _, shrinkage, weight, _ = _compute_mean_terms(eta, alpha)
    remainder = _compute_exp_remainder(-np.abs(log_ratio))
    information = np.where(  # Equivalent forms that avoid cancellation and overflow.
        log_ratio > 0,
        alpha * weight * alpha_term - shrinkage * remainder / np.maximum(alpha, 1e-300),
        alpha_term - alpha * (y * shrinkage - weight) ** 2 / (1 + alpha * y),
    )
    return value - half_deviance, slope + alpha_term, information - curvature


def _compute_half_deviance(y: Floats, eta: Floats, alpha: RowValues) -> Terms:
    """Return half the deviance D, −∂D/∂log α, and log((1 + αy) / (1 + αμ))."""
    log_inflation, shrinkage, weight, _ = _compute_mean_terms(eta, alpha)
    score = y * shrinkage - weight
    log_ratio = np.where(
        alpha * score > -0.5,
        np.log1p(np.maximum(alpha * score, -0.5)),
        np.log1p(alpha * y) - log_inflation,
    )
    alpha_term = _compute_exp_remainder(log_ratio) / np.maximum(alpha, 1e-300)
    count_term = y * _compute_exp_remainder(eta - np.log(y) + log_ratio)
    return count_term + alpha_term, alpha_term, log_ratio


def _differentiate_saturated_loglike(y: Floats, alpha: RowValues) -> Terms:
    """Return log P(y) at μ = y, and two derivatives in log α, for `y` above 1e4."""
    u = alpha * y
    shrinkage = 1 / (1 + u)
    correction = alpha * shrinkage / 12  # Stirling's series of log Γ(y + 1/α).
    value, first, second = _compute_stirling_error(np.atleast_1d(alpha))
    value = value + (np.log(2 * np.pi * y) + np.log1p(u)) / 2 + 1 / (12 * y)
    first = first + u * shrinkage / 2
    second = second + u * shrinkage**2 / 2
    correction_first = correction * shrinkage
    correction_second = correction_first * (2 * shrinkage - 1)
    return correction - value, correction_first - first, correction_second - second


def _compute_stirling_error(alpha: Floats) -> Floats:
    """Stack log Γ(1/α) minus Stirling's formula, and two derivatives in log α."""
    theta, powers = 1 / np.maximum(alpha, _MAX_STIRLING_ALPHA), np.arange(1, 10, 2)
    value = scipy.special.gammaln(theta) - (theta - 0.5) * np.log(theta) + theta
    slope = theta * (np.log(theta) - scipy.special.digamma(theta)) - 0.5
    curvature = theta**2 * scipy.special.zeta(2, theta) - theta - 0.5 - slope
    coefficients = powers ** np.arange(3)[:, None] * _STIRLING_COEFFICIENTS
    series = coefficients @ alpha ** powers[:, None]
    exact = [value - np.log(2 * np.pi) / 2, slope, curvature]
    return np.where(alpha < _MAX_STIRLING_ALPHA, series, exact)


def _tabulate_function(function: Callable[[Floats], Floats], y: Floats) -> Floats:
    """Return ``function(y)``, from a lookup table if max(y) is less than len(y)."""
    max_count = y.max(initial=0)
    if max_count < len(y) and ((counts := y.astype(np.intp)) == y).all():
        return function(np.arange(max_count + 1)).take(counts, axis=-1)
    return function(y)


def _select_rows(rows: Ints, *arrays: RowValues) -> list[RowValues]:
    """Index each of `arrays` by `rows`, except for scalars."""
    return [np.take(array, rows) if np.ndim(array) else array for array in arrays]


def _compute_log_factorial(y: Floats) -> Floats:
    return scipy.special.gammaln(y + 1)


def _compute_log1p_ratio(u: Floats) -> Floats:
    """Return log(1 + u) / u, which is 1 at 0."""
    u = u + np.finfo(float).tiny
    return np.log1p(u) / u


def _compute_exp_remainder(x: Floats) -> Floats:
    """Return exp(x) − 1 − x, to full relative precision near 0."""
    series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720))))
    return np.where(np.abs(x) < 0.01, series, np.expm1(x) - x)


def _multiply_log(y: Floats, logarithm: Floats) -> Floats:
    """Return ``y * logarithm``, with 0 × −∞ = 0."""
    return y * np.maximum(logarithm, _MIN_FLOAT)
