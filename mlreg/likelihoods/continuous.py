"""The normal and censored normal likelihoods."""

import math

import numpy as np
import scipy

from mlreg._typing import Floats, RowValues, ValuesByName
from mlreg.likelihoods.base import Derivatives, Escape, Information, Likelihood
from mlreg.likelihoods.links import ProbitLink

_SQRT_TWO_PI = math.sqrt(2 * math.pi)
#: Beyond this many standard deviations, the normal density underflows to 0.
_MAX_Z_SCORE = 40.0
_differentiate_log_cdf = ProbitLink().differentiate_log_prob


class NormalLikelihood(Likelihood):
    """A normal response with mean η and variance σ²."""

    ancillary = frozendict(sigma2="positive")
    closed_form = True
    concave = True  # In β/σ and 1/σ.
    mean_link = "identity"
    dispersion = "sigma2"
    has_normal_errors = True
    saved_name = "normal"

    def loglike(self, y: Floats, eta: Floats, sigma2: RowValues) -> Floats:
        return -0.5 * (np.log(2 * np.pi * sigma2) + (y - eta) ** 2 / sigma2)

    def derivatives(self, y: Floats, eta: Floats, sigma2: RowValues) -> Derivatives:
        residual = y - eta
        score = residual / sigma2
        half_squared_z = 0.5 * residual * score
        value = -0.5 * np.log(2 * np.pi * sigma2) - half_squared_z
        information = {(0, 0): 1 / sigma2, (0, 1): score, (1, 1): half_squared_z}
        return Derivatives(value, [score, half_squared_z - 0.5], information)

    def expected_information(
        self, y: Floats, eta: Floats, sigma2: RowValues
    ) -> Information:
        return {(0, 0): 1 / sigma2, (1, 1): 0.5}

    def mean(self, eta: Floats, sigma2: RowValues) -> Floats:
        return eta

    def mean_derivatives(self, eta: Floats, sigma2: RowValues) -> Derivatives:
        return Derivatives(eta, [1.0, 0.0], {})

    def variance(self, eta: Floats, sigma2: RowValues) -> RowValues:
        return sigma2

    def deviance(self, y: Floats, eta: Floats, sigma2: RowValues) -> Floats:
        return (y - eta) ** 2 / sigma2

    def least_squares(self, y: Floats, sigma2: RowValues) -> tuple[Floats, RowValues]:
        return y, 1 / sigma2

    def moments(self, y: Floats, eta: Floats, sigma2: RowValues) -> ValuesByName:
        return {"sigma2": (y - eta) ** 2 / sigma2}


class CensoredLikelihood(Likelihood):
    """A latent normal η + σε, which is observed after clipping to [left, right]."""

    ancillary = frozendict(sigma="positive")
    concave = True  # In β/σ and 1/σ.
    mean_link = "identity"
    separation_advice = "Those rows are all censored. Merge the levels of these terms."
    saved_name = "censored"
    saved_keys = frozendict(left=float, right=float)

    def __init__(self, left: float = -math.inf, right: float = math.inf) -> None:
        if not left < right:
            raise ValueError(f"left must be less than right, but {left=} and {right=}.")
        self.left, self.right = self.censoring_limits = left, right

    def loglike(self, y: Floats, eta: Floats, sigma: RowValues) -> Floats:
        return self.derivatives(y, eta, sigma).value

    def derivatives(self, y: Floats, eta: Floats, sigma: RowValues) -> Derivatives:
        z, sign = (y - eta) / sigma, self._get_censoring_sign(y)
        # Differentiate the log density in z, or the log tail probability if censored.
        value = -0.5 * z * z - np.log(_SQRT_TWO_PI * sigma)
        score, z_information, rows = -z, np.ones_like(z), np.flatnonzero(sign)
        tail_derivatives = _differentiate_log_cdf(sign[rows], z[rows])
        value[rows], score[rows], z_information[rows] = tail_derivatives
        z[np.isinf(z)] = 0  # In a separated row, z multiplies only zeros.
        cross_information = z_information * z - score
        scores = [score / -sigma, np.abs(sign) - 1 - score * z]
        information_by_pair = {
            (0, 0): z_information / sigma**2,
            (0, 1): cross_information / sigma,
            (1, 1): cross_information * z,
        }
        return Derivatives(value, scores, information_by_pair)

    def expected_information(
        self, y: Floats, eta: Floats, sigma: RowValues
    ) -> Information:
        lower_z, upper_z = self._standardize_limits(eta, sigma)
        cdf = scipy.special.ndtr
        uncensored_prob = cdf(np.minimum(upper_z, -lower_z)) - cdf(
            np.minimum(lower_z, -upper_z)
        )
        eta_info = uncensored_prob
        cross_information, sigma_information = 0 * eta_info, 2 * eta_info
        for sign, z in (1, lower_z), (-1, upper_z):
            inverse_mills = _differentiate_log_cdf(sign, z)[1]
            density = sign * _compute_density(z)
            eta_info = eta_info + density * (inverse_mills + z)
            tail_term = density * (z * (inverse_mills + z) + 1)
            cross_information = cross_information + tail_term
            sigma_information = sigma_information + tail_term * z
        return {
            (0, 0): eta_info / sigma**2,
            (0, 1): cross_information / sigma,
            (1, 1): sigma_information,
        }

    def mean(self, eta: Floats, sigma: RowValues) -> Floats:
        limits = self._standardize_limits(eta, sigma)
        loss_left, loss_right = (_compute_normal_loss(np.abs(z)) for z in limits)
        return np.clip(eta, self.left, self.right) + sigma * (loss_left - loss_right)

    def variance(self, eta: Floats, sigma: RowValues) -> Floats:
        lower_z, upper_z = self._standardize_limits(eta, sigma)
        # Moments about the median avoid cancellation when η is far outside the limits.
        median = np.clip(0, lower_z, upper_z)
        upper_moments = _compute_clipped_moments(median, upper_z)
        lower_moments = _compute_clipped_moments(-median, -lower_z)
        mean = upper_moments[0] - lower_moments[0]
        return sigma**2 * (upper_moments[1] + lower_moments[1] - mean**2)

    def deviance(self, y: Floats, eta: Floats, sigma: RowValues) -> Floats:
        z, sign = (y - eta) / sigma, self._get_censoring_sign(y)
        return np.where(sign, -2 * scipy.special.log_ndtr(sign * z), z * z)

    def least_squares(self, y: Floats, sigma: RowValues) -> tuple[Floats, float]:
        return y, 1.0

    def moments(self, y: Floats, eta: Floats, sigma: RowValues) -> ValuesByName:
        return {"sigma": 1.5 * np.abs(y - eta) / sigma}

    def escapes(self, y: Floats, eta: Floats, sigma: RowValues) -> list[Escape]:
        sign = self._get_censoring_sign(y)
        max_gain = np.where(sign, scipy.special.ndtr(sign * (eta - y) / sigma), np.inf)
        return [Escape({0: np.where(sign > 0, -1.0, 1.0)}, max_gain)]

    def _get_censoring_sign(self, y: Floats) -> Floats:
        """Return 1 for a row at the left limit, −1 at the right, and 0 between."""
        return (y <= self.left).astype(float) - (y >= self.right)

    def _standardize_limits(self, eta: Floats, sigma: RowValues) -> list[Floats]:
        """Return (left − η) / σ and (right − η) / σ."""
        eta = np.clip(eta, -1e300, 1e300)  # An infinite predictor would give ∞ − ∞.
        z_scores = (self.left - eta) / sigma, (self.right - eta) / sigma
        return [np.clip(z, -_MAX_Z_SCORE, _MAX_Z_SCORE) for z in z_scores]


def _compute_density(z: Floats) -> Floats:
    return np.exp(-0.5 * z * z) / _SQRT_TWO_PI


def _compute_normal_loss(t: Floats) -> Floats:
    """Return the standard normal loss function E max(ε − t, 0) = φ(t) − t Φ(−t)."""
    return _compute_density(t) - t * scipy.special.ndtr(-t)


def _compute_clipped_moments(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    """Return the mean and the mean square of clip(ε, low, high) − low."""
    loss_low, loss_high = _compute_normal_loss(low), _compute_normal_loss(high)
    probability = scipy.special.ndtr(-low) - scipy.special.ndtr(-high)
    mean_square = probability - low * loss_low + (2 * low - high) * loss_high
    return loss_low - loss_high, mean_square
