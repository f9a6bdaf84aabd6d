"""The interface of likelihoods with several outcomes, and their separation limits."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from mlreg._typing import Bools, Floats, Predictors, RowValues, ValuesByName
from mlreg.likelihoods.base import Derivatives
from mlreg.likelihoods.binary import IndicatorLikelihood


class PredictorContrast(NamedTuple):
    """The difference of the predictors at indices `plus` and `minus`; None means zero.

    At +∞ the outcome `second` has probability 0, and at −∞ the outcome `first`.
    """

    first: int
    second: int
    plus: int | None
    minus: int | None


class LimitPredictors(list[RowValues]):
    """The limits of the linear predictors under separation, which may be infinite.

    The limits alone do not determine the probabilities, because the difference of two
    infinite predictors can be finite. The `finite` predictors determine them within
    `support`, which marks each (outcome, row) whose probability can be positive.
    """

    def __init__(self, limits: Predictors, finite: Predictors, support: Bools) -> None:
        super().__init__(limits)
        self.finite, self.support = finite, support


def attach_support(y: Floats, support: Bools | None) -> Floats:
    """Return a response array of the outcome codes `y`, followed by `support`."""
    return y if support is None else np.vstack([y, support])


def split_support(y: Floats) -> tuple[Floats, Bools | None]:
    """Invert `attach_support`."""
    return (y, None) if y.ndim == 1 else (y[0], y[1:] > 0)


class CategoricalLikelihood(IndicatorLikelihood):
    """One of several outcomes, coded 0, 1, ... `mean` has the shape (outcomes, rows).

    Under separation each row has a support: the outcomes that are still possible. It is
    passed in `y` (see `attach_support`) or in the predictors (see `LimitPredictors`).
    """

    concave = True
    response_type = "categorical"
    separation_advice = "Merge the levels of these terms, or outcomes that are rare."
    #: The names of the ancillary parameters that must be in increasing order.
    cuts: Sequence[str] = ()
    n_outcomes: int

    def list_contrasts(self) -> Sequence[PredictorContrast]:
        """Return the differences of predictors that determine the probabilities."""
        raise NotImplementedError(f"{type(self).__name__} must define list_contrasts.")

    def find_tied_cuts(self, y: Floats, eta: Floats, /, **cuts: RowValues) -> Bools:
        """Return whether each of `cuts` equals the next one in some row."""
        raise NotImplementedError(f"{type(self).__name__} must define find_tied_cuts.")

    def build_arguments(self, predictors: Predictors) -> tuple[RowValues, ValuesByName]:
        eta, ancillary = super().build_arguments(predictors)
        if isinstance(predictors, LimitPredictors):
            return eta, {**ancillary, "limit": predictors}
        return eta, ancillary

    def get_outcome(self, y: Floats) -> tuple[Floats, float]:
        codes = split_support(y)[0]
        return (codes == np.arange(self.n_outcomes)[:, None]).astype(float), 1.0

    def differentiate_limit_mean(
        self, limit: LimitPredictors, second_order: bool
    ) -> Derivatives:
        """Return `mean` at `limit`, with its derivatives in the finite predictors.

        They follow from p = exp(ℓ) for each outcome in turn. `information` is empty
        unless `second_order` is true.
        """
        eta, ancillary = self.build_arguments(limit)
        p = self.mean(eta, **ancillary)
        pairs = combinations_with_replacement(range(len(limit) * second_order), 2)
        score = np.zeros((len(limit), *p.shape))
        information = {pair: np.zeros_like(p) for pair in pairs}
        for code, probability in enumerate(p):
            log_p = self.derivatives(np.full_like(probability, code), eta, **ancillary)
            assert log_p is not None
            assert log_p.information is not None
            score[:, code] = probability * np.array(log_p.score)
            for (i, j), values in information.items():
                outer = log_p.score[i] * log_p.score[j]
                values[code] = probability * (log_p.information.get((i, j), 0) - outer)
        for values in (*score, *information.values()):
            values[p == 0] = 0
        return Derivatives(p, list(score), information)

    def _resolve_limit(
        self, y: Floats | None, eta: RowValues, ancillary: ValuesByName
    ) -> tuple[RowValues, ValuesByName, Bools | None]:
        """Return the finite `eta` and `ancillary`, and the support if there is one."""
        if (limit := ancillary.get("limit")) is not None:
            return *self.build_arguments(limit.finite), limit.support
        return eta, ancillary, None if y is None else split_support(y)[1]
