"""The multinomial and ordered likelihoods."""

from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from mlreg._typing import Bools, Floats, RowValues, ValuesByName
from mlreg.likelihoods.base import Derivatives, Escape, Information
from mlreg.likelihoods.links import Link
from mlreg.likelihoods.outcomes import (
    CategoricalLikelihood,
    PredictorContrast,
    attach_support,
    split_support,
)

#: Infinite predictors are clipped to this value, so that no difference is ∞ − ∞.
_MAX_PREDICTOR = 1e300
#: Cut-points that differ by less than this are equal within the optimiser's error.
_CUT_TOLERANCE = 1e-6


class MultinomialLikelihood(CategoricalLikelihood):
    """Outcomes whose log odds against outcome 0 are each a linear predictor."""

    saved_name = "multinomial"
    saved_keys = frozendict(n_outcomes=int)

    def __init__(self, n_outcomes: int) -> None:
        self.n_outcomes, self.n_predictors = n_outcomes, n_outcomes - 1

    def loglike(self, y: Floats, eta: RowValues, /, **limit: RowValues) -> Floats:
        log_odds, _, log_total = self._compute_softmax(y, eta, limit)
        return _select_observed(log_odds, y) - log_total

    def derivatives(
        self, y: Floats, eta: RowValues, /, **limit: RowValues
    ) -> Derivatives:
        log_odds, p, log_total = self._compute_softmax(y, eta, limit)
        complement, indicators = _compute_complement(p)[1:], self.get_outcome(y)[0][1:]
        score = indicators * complement - (1 - indicators) * p[1:]
        value = _select_observed(log_odds, y) - log_total
        return Derivatives(value, list(score), _compute_information(p[1:], complement))

    def expected_information(
        self, y: Floats, eta: RowValues, /, **limit: RowValues
    ) -> Information:
        p = self._compute_softmax(y, eta, limit)[1]
        return _compute_information(p[1:], _compute_complement(p)[1:])

    def mean(self, eta: RowValues, /, **limit: RowValues) -> Floats:
        return self._compute_softmax(None, eta, limit)[1]

    def escapes(self, y: Floats, eta: RowValues) -> list[Escape]:
        # A row can be separated from each alternative outcome independently.
        p, observed = self._compute_softmax(y, eta, {})[1], self.get_outcome(y)[0]
        support, escapes = split_support(y)[1], []
        for shift in range(1, self.n_outcomes):
            alternative = np.roll(observed, shift, axis=0)
            direction = (observed - alternative)[1:]
            if support is not None:
                direction *= (alternative * support).sum(axis=0)
            max_gain = (alternative * p).sum(axis=0)
            escapes.append(Escape(dict(enumerate(direction)), max_gain))
        return escapes

    def list_contrasts(self) -> Sequence[PredictorContrast]:
        indices = [None, *range(self.n_predictors)]
        pairs = combinations(range(self.n_outcomes), 2)
        return [PredictorContrast(a, b, indices[a], indices[b]) for a, b in pairs]

    def _compute_softmax(
        self, y: Floats | None, eta: RowValues, limit: ValuesByName
    ) -> tuple[Floats, Floats, Floats]:
        """Return the log odds against the mode, the probabilities, and log Σ odds."""
        eta, _, support = self._resolve_limit(y, eta, limit)
        predictors = [eta] if self.n_predictors == 1 else eta
        log_odds = np.array(np.broadcast_arrays(0.0, *predictors))
        if support is not None:
            log_odds = np.where(support, log_odds, -np.inf)
        np.minimum(log_odds, _MAX_PREDICTOR, out=log_odds)
        log_odds -= log_odds.max(axis=0)
        odds, is_mode = np.exp(log_odds), log_odds == 0
        total_minus_one = (odds - is_mode).sum(axis=0) + (is_mode.sum(axis=0) - 1)
        odds /= 1 + total_minus_one
        if support is not None:
            odds[~support] = 0  # This includes rows with NaN probabilities.
        return log_odds, odds, np.log1p(total_minus_one)


def _select_observed(values: Floats, y: Floats) -> Floats:
    """Return ``values[y[row], row]`` for each row."""
    codes = split_support(y)[0].astype(np.intp)
    return values.take(codes * len(codes) + np.arange(len(codes)))


def _compute_complement(p: Floats) -> Floats:
    """Return 1 − p as the sum over the other outcomes, which is accurate near p = 1."""
    return (1 - np.eye(len(p))) @ p


def _compute_information(p: Floats, complement: Floats) -> Information:
    """Return diag(p) − pp′, where `complement` is 1 − p."""
    off_diagonal = {(i, j): -p[i] * p[j] for i, j in combinations(range(len(p)), 2)}
    return {(i, i): values for i, values in enumerate(p * complement)} | off_diagonal


class _IntervalDerivatives(NamedTuple):
    """log(F(upper) − F(lower)), and its derivatives. Each pair is (lower, upper)."""

    value: Floats
    scores: tuple[Floats, Floats]
    informations: tuple[Floats, Floats]
    cross_information: Floats
    shift_information: Floats  # For a common shift of both endpoints.


class OrderedLikelihood(CategoricalLikelihood):
    """Outcomes that partition a latent η + ε into intervals. F must be symmetric."""

    shift_invariant = True
    saved_name = "ordered"
    saved_keys = frozendict(link=Link, cuts=Sequence[str])

    def __init__(self, link: Link, cuts: Sequence[str]) -> None:
        self.link = self.latent_link = link
        self.cuts, self.n_outcomes = cuts, len(cuts) + 1
        self.ancillary = dict.fromkeys(cuts, "real")

    def loglike(self, y: Floats, eta: Floats, /, **cuts: RowValues) -> Floats:
        return self._differentiate_interval(y, eta, cuts).value

    def derivatives(self, y: Floats, eta: Floats, /, **cuts: RowValues) -> Derivatives:
        interval = self._differentiate_interval(y, eta, cuts)
        value, scores, diagonal, cross_info, shift_info = interval
        score, information = [-scores[0] - scores[1]], {(0, 0): shift_info}
        eta_cut_info = [-cross_info - values for values in diagonal]
        # A cut-point is the lower endpoint of the outcome above it, and vice versa.
        for j, (is_below, is_above) in enumerate(pairwise(self.get_outcome(y)[0]), 1):
            score.append(is_above * scores[0] + is_below * scores[1])
            information[0, j] = is_above * eta_cut_info[0] + is_below * eta_cut_info[1]
            information[j, j] = is_above * diagonal[0] + is_below * diagonal[1]
            if j > 1:
                information[j - 1, j] = is_below * cross_info
        return Derivatives(value, score, information)

    def expected_information(
        self, y: Floats, eta: Floats, /, **cuts: RowValues
    ) -> Information:
        expected: dict[tuple[int, int], Floats] = {}
        codes, support = split_support(y)
        for j in range(self.n_outcomes):
            # An impossible outcome has NaN derivatives, so substitute the observed one.
            is_possible = True if support is None else support[j]
            outcome = attach_support(np.where(is_possible, j, codes), support)
            value, _, information = self.derivatives(outcome, eta, **cuts)
            p = np.exp(value) * is_possible
            for pair, values in (information or {}).items():
                expected[pair] = expected.get(pair, 0.0) + p * values
        return expected

    def mean(self, eta: Floats, /, **cuts: RowValues) -> Floats:
        eta, finite_cuts, support = self._resolve_limit(None, eta, cuts)
        thresholds = (cut - eta for cut in self._stack_cuts(finite_cuts, support))
        intervals = pairwise([-np.inf, *thresholds, np.inf])
        reflected = (_reflect_interval(lower, upper) for lower, upper in intervals)
        cdf = self.link.compute_cdf
        p = np.array([cdf(high) - cdf(low) for low, high in reflected])
        return p if support is None else np.where(support, p, 0)

    def moments(self, y: Floats, eta: Floats, /, **cuts: RowValues) -> ValuesByName:
        # A linear approximation to F⁻¹ of the cumulative proportions. Shrinking them
        # towards equal spacing separates the cut-points around an absent outcome.
        width, y = 3.5 * np.sqrt(self.link.variance), split_support(y)[0]
        return {
            name: eta + width * (0.9 * (y < j) + 0.1 * j / self.n_outcomes - 0.5)
            for j, name in enumerate(self.ancillary, 1)
        }

    def escapes(self, y: Floats, eta: Floats, /, **cuts: RowValues) -> list[Escape]:
        lower, upper = self._compute_endpoints(y, eta, cuts)
        indicators = self.get_outcome(y)[0]
        is_lower, is_upper = indicators[1:], indicators[:-1]
        # A cut-point is finite if it is between two possible outcomes.
        is_finite = np.ones((len(self.cuts), 1), bool)
        if (support := split_support(y)[1]) is not None:
            is_finite = support[1:] & support[:-1]
            is_lower, is_upper = is_lower * is_finite, is_upper * is_finite
        lower_direction = {0: is_lower.sum(axis=0)} | dict(enumerate(-is_lower, 1))
        upper_direction = {0: -is_upper.sum(axis=0)} | dict(enumerate(is_upper, 1))
        escapes = [
            Escape(lower_direction, self.link.compute_cdf(lower)),
            Escape(upper_direction, self.link.compute_cdf(-upper)),
        ]
        if any(map(np.ndim, cuts.values())):
            # Cut-points that vary by row must be ordered in every row.
            zeros = np.zeros_like(lower)
            for j, (is_below, is_above) in enumerate(pairwise(is_finite), 1):
                multiplier = zeros + (is_below & is_above)
                escapes.append(Escape({j: -multiplier, j + 1: multiplier}, zeros))
        return escapes

    def list_contrasts(self) -> Sequence[PredictorContrast]:
        return [PredictorContrast(j - 1, j, j, 0) for j in range(1, self.n_outcomes)]

    def find_tied_cuts(self, y: Floats, eta: Floats, /, **cuts: RowValues) -> Bools:
        _, finite_cuts, support = self._resolve_limit(y, eta, cuts)
        widths = np.diff(self._stack_cuts(finite_cuts, support), axis=0)
        return np.array([np.any(width < _CUT_TOLERANCE) for width in widths], bool)

    def _stack_cuts(self, cuts: ValuesByName, support: Bools | None) -> Floats:
        """Stack `cuts` along the first axis, with NaN in rows where they are unordered.

        A cut-point below all outcomes of `support` is −∞, and one above all is +∞.
        """
        cut_rows = np.array(np.broadcast_arrays(*(cuts[name] for name in self.cuts)))
        if support is not None:
            count_below = support.cumsum(axis=0)
            cut_rows = np.select(
                [count_below[:-1] == 0, count_below[:-1] == count_below[-1]],
                [-np.inf, np.inf],
                cut_rows.reshape(len(cut_rows), -1),
            )
        return np.where((cut_rows[1:] >= cut_rows[:-1]).all(axis=0), cut_rows, np.nan)

    def _compute_endpoints(
        self, y: Floats, eta: Floats, cuts: ValuesByName
    ) -> tuple[Floats, Floats]:
        """Return the endpoints of the interval that contains each row's ε."""
        eta, cuts, support = self._resolve_limit(y, eta, cuts)
        cut_rows = self._stack_cuts(cuts, support)
        codes = split_support(y)[0].astype(np.intp)
        infinity = np.full((1, *cut_rows.shape[1:]), np.inf)
        edges = np.concatenate([-infinity, cut_rows, infinity])
        rows = (np.arange(len(codes)),) * (edges.ndim - 1)
        eta = np.clip(eta, -_MAX_PREDICTOR, _MAX_PREDICTOR)
        lower, upper = edges[codes, *rows] - eta, edges[codes + 1, *rows] - eta
        if support is not None:  # `_differentiate_interval` requires a finite bound.
            upper[support.sum(axis=0) == 1] = _MAX_PREDICTOR
        return lower, upper

    def _differentiate_interval(
        self, y: Floats, eta: Floats, cuts: ValuesByName
    ) -> _IntervalDerivatives:
        """Differentiate log F(high) − log(1 + odds) on the reflected interval.

        Here odds = F(low) / (F(high) − F(low)), which is computed from log F.
        """
        differentiate = self.link.differentiate_log_prob
        lower, upper = self._compute_endpoints(y, eta, cuts)
        low, high = _reflect_interval(lower, upper)
        is_unbounded = np.isinf(low)
        log_high, score_high, info_high = differentiate(1, high)
        log_low, score_low, info_low = differentiate(1, np.where(is_unbounded, 0, low))
        odds = 1 / np.expm1(np.where(is_unbounded, np.inf, log_high - log_low))
        odds_plus_one = 1 + odds
        odds_product = odds * odds_plus_one
        info_high, info_low = info_high * odds_plus_one, info_low * odds
        shift_info = info_high - info_low + odds_product * (score_high - score_low) ** 2
        info_high = info_high + odds_product * score_high**2
        info_low = odds_product * score_low**2 - info_low
        cross_info = -odds_product * score_high * score_low
        score_high, score_low = score_high * odds_plus_one, score_low * odds
        is_original = (high == upper).astype(float)
        is_reflected = 1 - is_original
        scores = (
            -is_original * score_low - is_reflected * score_high,
            is_original * score_high + is_reflected * score_low,
        )
        informations = (
            is_original * info_low + is_reflected * info_high,
            is_original * info_high + is_reflected * info_low,
        )
        value = log_high - np.log1p(odds)
        return _IntervalDerivatives(value, scores, informations, cross_info, shift_info)


def _reflect_interval(lower: RowValues, upper: RowValues) -> tuple[Floats, Floats]:
    """Reflect an interval into the lower tail, where F has full relative precision."""
    return np.minimum(lower, -upper), np.minimum(upper, -lower)
