"""The distribution functions F in P(y = 1) = F(η), evaluated on the log scale."""

import math
from abc import ABC, abstractmethod
from operator import attrgetter

import numpy as np
import scipy

from mlreg._typing import Floats, RowValues, UserInput
from mlreg.errors import MLRegError, format_values

#: A log probability, its first derivative, and minus its second derivative.
type LogDerivatives = tuple[Floats, Floats, Floats]

_LOG_SQRT_TWO_PI = math.log(2 * math.pi) / 2
#: Above this z, log Φ(z) and its derivatives underflow to 0.
_MAX_PROBIT_ARGUMENT = 100.0
#: Below this z, φ(z)/Φ(z) + z cancels, and a continued fraction replaces it.
_CONTINUED_FRACTION_THRESHOLD = -8
_CONTINUED_FRACTION_DEPTH = 20
#: Above this log hazard, exp(−hazard) underflows to 0.
_MAX_LOG_HAZARD = 7


class Link(ABC):
    """A continuous distribution function F.

    In each method, `sign` is +1 for the probability F(x) and −1 for 1 − F(x).
    """

    #: The value of ``link=`` that selects this link.
    name: str | None = None
    #: The variance of the latent error.
    variance: float
    #: Whether log F and log(1 − F) are guaranteed to be concave.
    is_log_concave = True
    #: The least-squares targets for y = 0 and y = 1 that initialise a fit. For the
    #: logit and the probit, they are the working responses at p = ¼ and ¾.
    start_targets: tuple[float, float] = (0.0, 0.0)

    @abstractmethod
    def compute_cdf(self, x: Floats) -> Floats:
        """Return F(x)."""

    def compute_log_prob(self, sign: RowValues, x: Floats) -> Floats:
        """Return log F(x) or log(1 − F(x))."""
        return self.differentiate_log_prob(sign, x)[0]

    @abstractmethod
    def differentiate_log_prob(self, sign: RowValues, x: Floats) -> LogDerivatives:
        """Return the log probability, with its score and information in `x`."""

    def compute_fisher_information(self, x: Floats) -> Floats:
        """Return f² / (F (1 − F)), which is minus the product of the two scores."""
        success = self.differentiate_log_prob(1, x)[1]
        failure = self.differentiate_log_prob(-1, x)[1]
        return np.where((success == 0) | (failure == 0), 0, -success * failure)


class LogitLink(Link):
    """The logistic distribution."""

    name = "logit"
    variance = math.pi**2 / 3
    start_targets = (-2.43, 2.43)

    def compute_cdf(self, x: Floats) -> Floats:
        return scipy.special.expit(x)

    def compute_log_prob(self, sign: RowValues, x: Floats) -> Floats:
        return self._compute_log_cdf(sign * x)[0]

    def differentiate_log_prob(self, sign: RowValues, x: Floats) -> LogDerivatives:
        # This dominates the cost of a logit, so arrays are updated in place.
        z = sign * x
        is_negative = z < 0
        value, odds = self._compute_log_cdf(z)
        max_probability = np.reciprocal(odds + 1)
        score = np.maximum(odds, is_negative)
        score *= max_probability
        score *= sign
        odds *= max_probability
        odds *= max_probability
        return value, score, odds

    def compute_fisher_information(self, x: Floats) -> Floats:
        # The link is canonical, so this equals the observed information.
        return self.differentiate_log_prob(1, x)[2]

    @staticmethod
    def _compute_log_cdf(z: Floats) -> tuple[Floats, Floats]:
        """Return log F(z), which overwrites `z`, and the odds exp(−|z|)."""
        odds = np.copysign(z, -1.0)
        np.exp(odds, out=odds)
        np.minimum(z, 0.0, out=z)
        z -= np.log1p(odds)
        return z, odds


class ProbitLink(Link):
    """The standard normal distribution."""

    name = "probit"
    variance = 1.0
    start_targets = (-1.46, 1.46)

    def compute_cdf(self, x: Floats) -> Floats:
        return scipy.special.ndtr(x)

    def compute_log_prob(self, sign: RowValues, x: Floats) -> Floats:
        return scipy.special.log_ndtr(sign * x)

    def differentiate_log_prob(self, sign: RowValues, x: Floats) -> LogDerivatives:
        z = np.minimum(sign * x, _MAX_PROBIT_ARGUMENT)  # An infinite z gives 0 × ∞.
        value = scipy.special.log_ndtr(z)
        inverse_mills = np.exp(-0.5 * z * z - _LOG_SQRT_TWO_PI - value)
        mean_excess = inverse_mills + z
        if (is_tail := z < _CONTINUED_FRACTION_THRESHOLD).any():
            mean_excess[is_tail] = _compute_mean_excess(-z[is_tail])
            inverse_mills[is_tail] = mean_excess[is_tail] - z[is_tail]
        return value, sign * inverse_mills, inverse_mills * mean_excess


def _compute_mean_excess(t: Floats) -> Floats:
    """Return φ(t)/Φ(−t) − t by Laplace's continued fraction 1/(t + 2/(t + ...))."""
    fraction = np.zeros_like(t)
    for depth in range(_CONTINUED_FRACTION_DEPTH, 0, -1):
        fraction = depth / (t + fraction)
    return fraction


class GumbelLink(Link):
    """F(x) = 1 − exp(−exp(x)) if `orientation` is 1, and exp(−exp(−x)) if it is −1."""

    variance = math.pi**2 / 6

    def __init__(self, orientation: int) -> None:
        self.orientation = orientation
        self.name = "cloglog" if orientation > 0 else "loglog"

    def compute_cdf(self, x: Floats) -> Floats:
        hazard = np.exp(np.minimum(self.orientation * x, _MAX_LOG_HAZARD))
        return -np.expm1(-hazard) if self.orientation > 0 else np.exp(-hazard)

    def differentiate_log_prob(self, sign: RowValues, x: Floats) -> LogDerivatives:
        z, is_survival = self.orientation * x, self.orientation * sign < 0
        hazard = np.exp(np.where(is_survival, z, np.minimum(z, _MAX_LOG_HAZARD)))
        # Outside these limits, the failure probability rounds to exp(z) or to 1.
        t = np.clip(hazard, 1e-300, 1e3)
        survival, failure = np.exp(-t), -np.expm1(-t)
        ratio = failure / t
        score = survival / ratio
        is_small = t < 0.01  # t + score − 1 cancels at small t, so use its series.
        log_failure = np.log1p(-np.minimum(survival, 0.999))
        value = np.where(is_small, z + np.log(ratio), log_failure)
        series = hazard * (0.5 + t / 12 * (1 - t * t / 60))
        information = score * np.where(is_small, series, t + score - 1)
        return (
            np.where(is_survival, -hazard, value),
            self.orientation * np.where(is_survival, -hazard, score),
            np.where(is_survival, hazard, information),
        )


class CauchitLink(Link):
    """The Cauchy distribution."""

    name = "cauchit"
    variance = math.inf
    is_log_concave = False

    def compute_cdf(self, x: Floats) -> Floats:
        return np.arctan2(1, -x) / np.pi

    def differentiate_log_prob(self, sign: RowValues, x: Floats) -> LogDerivatives:
        z = sign * x
        tail_probability = self.compute_cdf(-np.abs(z))
        probability = np.where(z < 0, tail_probability, 1 - tail_probability)
        kernel = 1 / (1 + z * z)
        score = kernel / (np.pi * probability)
        information = score * (score + 2 * np.minimum(z, 1e300) * kernel)
        value = np.where(z < 0, np.log(probability), np.log1p(-tail_probability))
        return value, sign * score, information


class DistributionLink(Link):
    """A continuous distribution of scipy.stats, with its accuracy in the tails."""

    is_log_concave = False

    def __init__(self, distribution: UserInput) -> None:
        self.distribution = distribution
        # The newer interface of scipy.stats, as in Normal, renames three methods.
        method_names = ("logsf", "var", "ppf")
        if not hasattr(distribution, "logsf"):
            method_names = ("logccdf", "variance", "icdf")
        self._log_survival, variance, quantile = attrgetter(*method_names)(distribution)
        self.variance = float(variance())
        median = float(distribution.median())
        self.start_targets = median, median
        self._step = float(quantile(0.75) - median) / 2**17

    def compute_cdf(self, x: Floats) -> Floats:
        return self.distribution.cdf(x)

    def compute_log_prob(self, sign: RowValues, x: Floats) -> Floats:
        is_lower_tail, value = np.broadcast_to(sign > 0, x.shape), np.empty_like(x)
        value[is_lower_tail] = self.distribution.logcdf(x[is_lower_tail])
        value[~is_lower_tail] = self._log_survival(x[~is_lower_tail])
        return value

    def differentiate_log_prob(self, sign: RowValues, x: Floats) -> LogDerivatives:
        value, logpdf = self.compute_log_prob(sign, x), self.distribution.logpdf
        score = sign * np.exp(logpdf(x) - value)
        # scipy.stats has no derivative of the density, so use a central difference.
        forward, backward = x + self._step, x - self._step
        density_score = (logpdf(forward) - logpdf(backward)) / (forward - backward)
        density_score = np.where(np.isfinite(density_score), density_score, 0)
        return value, score, score * (score - density_score)


LINKS: dict[str, Link] = {
    "logit": LogitLink(),
    "probit": ProbitLink(),
    "cloglog": GumbelLink(1),
    "loglog": GumbelLink(-1),
    "cauchit": CauchitLink(),
}


def resolve_link(link: UserInput) -> Link:
    """Convert the name of a link, or a distribution of scipy.stats, to a `Link`."""
    if isinstance(link, str) and link in LINKS:
        return LINKS[link]
    if not _is_continuous_distribution(link):
        raise MLRegError(
            f"link must be one of {format_values(LINKS)}, or a continuous distribution "
            f"such as scipy.stats.t(4) or scipy.stats.Normal(), not {link!r}."
        )
    if getattr(link, "numargs", 0) or np.ndim(link.median()) or np.isnan(link.median()):
        raise MLRegError(
            "link must have one valid value for each parameter of its distribution, "
            f"as in scipy.stats.t(4), not {link!r}."
        )
    return DistributionLink(_freeze_distribution(link))


def _freeze_distribution(link: UserInput) -> UserInput:
    """Return an equivalent frozen distribution (serialisable by name), or `link`."""
    stats = scipy.stats
    if type(link) in (stats.Normal, type(stats.Normal())):
        return stats.norm(float(link.mu), float(link.sigma))
    if type(link) is stats.Uniform:
        return stats.uniform(float(link.a), float(link.b - link.a))
    return stats.logistic() if type(link) is stats.Logistic else link


def _is_continuous_distribution(link: UserInput) -> bool:
    """Return whether `link` is an instance with either interface of scipy.stats."""
    has_methods = hasattr(link, "logcdf") and hasattr(link, "logpdf")
    if isinstance(link, type) or not has_methods:
        return False
    # In the newer interface, a discrete distribution has an infinite logpdf.
    return hasattr(link, "logsf") or (
        hasattr(link, "logccdf") and not np.isposinf(link.logpdf(link.median())).any()
    )
