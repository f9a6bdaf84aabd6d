"""Likelihoods of a 0/1 response, and of the number of successes in several trials."""

from typing import Literal

import numpy as np
import scipy

from mlreg._typing import Floats, RowValues
from mlreg.likelihoods.base import Derivatives, Escape, Information, Likelihood
from mlreg.likelihoods.links import Link


class IndicatorLikelihood(Likelihood):
    """A response of 0/1 indicators. `mean` is their probability."""

    response_type: Literal["binary", "categorical"] = "binary"

    def variance(self, /, *arguments: RowValues, **ancillary: RowValues) -> Floats:
        p = self.mean(*arguments, **ancillary)
        return p * (1 - p)

    def deviance(self, /, *arguments: RowValues, **ancillary: RowValues) -> Floats:
        return -2 * self.loglike(*arguments, **ancillary)


class BinaryLikelihood(IndicatorLikelihood):
    """A 0/1 response with P(y = 1) = F(η)."""

    separation_advice = 'Logit\'s fit(penalty="firth") gives finite estimates.'
    saved_name = "binary"
    saved_keys = frozendict(link=Link)

    def __init__(self, link: Link) -> None:
        self.link = self.latent_link = link
        self.concave = link.is_log_concave

    def loglike(self, y: Floats, eta: Floats) -> Floats:
        return self.link.compute_log_prob(2 * y - 1, eta)

    def derivatives(self, y: Floats, eta: Floats) -> Derivatives:
        value, score, information = self.link.differentiate_log_prob(2 * y - 1, eta)
        return Derivatives(value, [score], {(0, 0): information})

    def expected_information(self, y: Floats, eta: Floats) -> Information:
        return {(0, 0): self.link.compute_fisher_information(eta)}

    def mean(self, eta: Floats) -> Floats:
        return self.link.compute_cdf(eta)

    def mean_derivatives(self, eta: Floats) -> Derivatives:
        p = self.mean(eta)
        _, score, information = self.link.differentiate_log_prob(1, eta)
        slope, minus_curvature = p * score, p * (information - score * score)
        slope[p == 0] = minus_curvature[p == 0] = 0
        return Derivatives(p, [slope], {(0, 0): minus_curvature})

    def variance(self, eta: Floats) -> Floats:
        compute_log_prob = self.link.compute_log_prob
        return np.exp(compute_log_prob(1, eta) + compute_log_prob(-1, eta))

    def least_squares(self, y: Floats) -> tuple[Floats, float]:
        failure_target, success_target = self.link.start_targets
        return failure_target + (success_target - failure_target) * y, 1.0

    def escapes(self, y: Floats, eta: Floats) -> list[Escape]:
        return [Escape({0: 2 * y - 1}, -self.loglike(y, eta))]


class ScaledBinaryLikelihood(IndicatorLikelihood):
    """A 0/1 response with P(y = 1) = F(η / scale): the heteroskedastic model."""

    ancillary = frozendict(scale="positive")
    saved_name = "scaled_binary"
    saved_keys = frozendict(link=Link)

    def __init__(self, link: Link) -> None:
        self.link = self.latent_link = link
        self._unscaled = BinaryLikelihood(link)

    def loglike(self, y: Floats, eta: Floats, scale: RowValues) -> Floats:
        return self._unscaled.loglike(y, eta / scale)

    def derivatives(self, y: Floats, eta: Floats, scale: RowValues) -> Derivatives:
        z = eta / scale
        return _apply_chain_rule(self._unscaled.derivatives(y, z), z, scale)

    def expected_information(
        self, y: Floats, eta: Floats, scale: RowValues
    ) -> Information:
        z = eta / scale
        info = self._unscaled.expected_information(y, z)[0, 0]
        z[np.isinf(z)] = 0
        mixed = -info * z
        return {(0, 0): info / scale**2, (0, 1): mixed / scale, (1, 1): -mixed * z}

    def mean(self, eta: Floats, scale: RowValues) -> Floats:
        return self._unscaled.mean(eta / scale)

    def mean_derivatives(self, eta: Floats, scale: RowValues) -> Derivatives:
        z = eta / scale
        return _apply_chain_rule(self._unscaled.mean_derivatives(z), z, scale)

    def variance(self, eta: Floats, scale: RowValues) -> Floats:
        return self._unscaled.variance(eta / scale)

    def escapes(self, y: Floats, eta: Floats, scale: RowValues) -> list[Escape]:
        return self._unscaled.escapes(y, eta / scale)


def _apply_chain_rule(in_z: Derivatives, z: Floats, scale: RowValues) -> Derivatives:
    """Convert derivatives in z = η / scale to derivatives in η and log scale."""
    assert in_z.information is not None
    score, info = in_z.score[0], in_z.information[0, 0]
    z[np.isinf(z)] = 0  # In a separated row, z multiplies only zeros.
    mixed = score - info * z
    information = {(0, 0): info / scale**2, (0, 1): mixed / scale, (1, 1): -mixed * z}
    return Derivatives(in_z.value, [score / scale, -score * z], information)


class ProportionLikelihood(IndicatorLikelihood):
    """A 0/1 response whose linear predictor is the probability `p`."""

    closed_form = True
    concave = True
    bounds = (0.0, 1.0)
    mean_link = "identity"
    saved_name = "proportion"

    def loglike(self, y: Floats, p: Floats) -> Floats:
        value = scipy.special.xlogy(y, p) + scipy.special.xlog1py(1 - y, -p)
        return np.where((p < 0) | (p > 1), np.nan, value)

    def derivatives(self, y: Floats, p: Floats) -> Derivatives:
        score = 1 / (p - (1 - y))
        return Derivatives(self.loglike(y, p), [score], {(0, 0): score**2})

    def expected_information(self, y: Floats, p: Floats) -> Information:
        # A p of 0 or 1 is fixed at its bound, and is excluded from inference.
        return {(0, 0): 1 / np.where(p * (1 - p) > 0, p * (1 - p), np.inf)}

    def mean(self, p: Floats) -> Floats:
        return p

    def least_squares(self, y: Floats) -> tuple[Floats, float]:
        return y, 1.0


class BinomialLikelihood(Likelihood):
    """Independent trials of a 0/1 likelihood. `y` stacks successes and failures."""

    response_type = "binomial"
    has_fixed_dispersion = True
    saved_name = "binomial"
    saved_keys = frozendict(trial=Likelihood)

    def __init__(self, trial: Likelihood) -> None:
        self.trial = trial
        self.ancillary, self.bounds = trial.ancillary, trial.bounds
        self.closed_form = trial.closed_form
        self.concave, self.concave_in_eta = trial.concave, trial.concave_in_eta
        self.mean_link, self.latent_link = trial.mean_link, trial.latent_link
        self.separation_advice = trial.separation_advice

    def has_method(self, name: str) -> bool:
        return name == "get_outcome" or self.trial.has_method(name)

    def loglike(self, y: Floats, eta: Floats, **ancillary: RowValues) -> Floats:
        kernel = self._compute_kernel(y, eta, **ancillary)
        return kernel + self.compute_log_multiplicity(y)

    def derivatives(
        self, y: Floats, eta: Floats, **ancillary: RowValues
    ) -> Derivatives | None:
        success = self.trial.derivatives(np.ones_like(y[0]), eta, **ancillary)
        failure = self.trial.derivatives(np.zeros_like(y[0]), eta, **ancillary)
        if not (success and success.information and failure and failure.information):
            return None
        kernel = _sum_trials(y, success.value, failure.value)
        score_pairs = zip(success.score, failure.score, strict=True)
        score = [_sum_trials(y, *pair) for pair in score_pairs]
        information = {
            pair: _sum_trials(y, values, failure.information[pair])
            for pair, values in success.information.items()
        }
        value = kernel + self.compute_log_multiplicity(y)
        return Derivatives(value, score, information)

    def expected_information(
        self, y: Floats, eta: Floats, **ancillary: RowValues
    ) -> Information | None:
        proportion, trials = self.get_outcome(y)
        per_trial = self.trial.expected_information(proportion, eta, **ancillary)
        return per_trial and {pair: trials * per_trial[pair] for pair in per_trial}

    def mean(self, eta: Floats, **ancillary: RowValues) -> Floats:
        return self.trial.mean(eta, **ancillary)

    def mean_derivatives(
        self, eta: Floats, **ancillary: RowValues
    ) -> Derivatives | None:
        return self.trial.mean_derivatives(eta, **ancillary)

    def variance(self, eta: Floats, **ancillary: RowValues) -> Floats:
        return self.trial.variance(eta, **ancillary)

    def deviance(self, y: Floats, eta: Floats, **ancillary: RowValues) -> Floats:
        saturated_kernel = scipy.special.xlogy(y, y / y.sum(axis=0)).sum(axis=0)
        kernel = self._compute_kernel(y, eta, **ancillary)
        return np.maximum(2 * (saturated_kernel - kernel), 0)

    def get_outcome(self, y: Floats) -> tuple[Floats, Floats]:
        trials = y.sum(axis=0)
        return y[0] / trials, trials

    def least_squares(self, y: Floats, **ancillary: RowValues) -> tuple[Floats, Floats]:
        proportion, trials = self.get_outcome(y)
        return self.trial.least_squares(proportion, **ancillary)[0], trials

    def escapes(self, y: Floats, eta: Floats, **ancillary: RowValues) -> list[Escape]:
        has_both_outcomes = y.all(axis=0)
        trial_escapes = self.trial.escapes((y[0] > 0).astype(float), eta, **ancillary)
        return [
            Escape(direction, np.where(has_both_outcomes, np.inf, max_gain))
            for direction, max_gain in trial_escapes
        ]

    def compute_log_multiplicity(self, y: Floats) -> Floats:
        """Return the log of the binomial coefficient."""
        return -np.log1p(y.sum(axis=0)) - scipy.special.betaln(y[0] + 1, y[1] + 1)

    def _compute_kernel(self, y: Floats, eta: Floats, **ancillary: RowValues) -> Floats:
        """Return the log-likelihood without the binomial coefficient."""
        success = self.trial.loglike(np.ones_like(y[0]), eta, **ancillary)
        failure = self.trial.loglike(np.zeros_like(y[0]), eta, **ancillary)
        return _sum_trials(y, success, failure)


def _sum_trials(y: Floats, success: RowValues, failure: RowValues) -> Floats:
    """Weight `success` and `failure` by their counts in `y`, with 0 × ∞ = 0."""
    return y[0] * np.where(y[0] > 0, success, 0) + y[1] * np.where(y[1] > 0, failure, 0)
