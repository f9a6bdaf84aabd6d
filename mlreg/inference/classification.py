"""The discrimination and calibration of fitted probabilities."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple, Self

import numpy as np

from mlreg._typing import Floats, Ints
from mlreg.compute.blocks import Block, require_in_memory
from mlreg.errors import DataError, MLRegError
from mlreg.estimation.solution import Solution
from mlreg.inference.fitted_values import compute_fitted_mean
from mlreg.inference.wald import Test, UntestableError

#: The fitted values of identical rows have a relative rounding error below this.
_TIE_TOLERANCE = 1e-13


def _compute_dense_ranks(x: Floats) -> Ints:
    """Return the index of each value of `x` among its sorted distinct values."""
    order = np.argsort(x)
    sorted_x = x[order]
    is_distinct = np.diff(sorted_x) > _TIE_TOLERANCE * np.abs(sorted_x[1:])
    ranks = np.zeros(len(x), np.intp)
    ranks[order[1:]] = np.cumsum(is_distinct)
    return ranks


@dataclass(frozen=True, slots=True, eq=False)
class QuantileBins:
    """Each row's bin and weight, and each bin's total weight. Ties are in one bin."""

    codes: Ints
    weights: Floats
    bin_weights: Floats

    @classmethod
    def from_values(cls, x: Floats, weights: Floats, max_bin_count: int) -> Self:
        """Bin finite `x` at R's default quantiles, with `weights` as frequencies."""
        if not len(x):
            raise DataError("Binning requires at least 1 row of finite values, not 0.")
        ranks = _compute_dense_ranks(x)
        rank_weights = np.bincount(ranks, weights)
        rank_offsets = np.cumsum(rank_weights) - rank_weights
        max_offset = max(rank_weights.sum() - 1, 1)
        bins = np.ceil(rank_offsets * min(max_bin_count, max_offset + 1) / max_offset)
        codes = np.unique(np.maximum(bins, 1), return_inverse=True)[1][ranks]
        return cls(codes, weights, np.bincount(codes, weights).astype(float))

    def compute_means(self, values: Floats) -> Floats:
        """Return the weighted mean of `values` in each bin."""
        return np.bincount(self.codes, self.weights * values) / self.bin_weights


class BinaryPredictions(NamedTuple):
    """The observed proportion and the predicted probability of each row.

    `weights` is the row's weight times its trial count. `counts` is the same product
    without sampling weights.
    """

    observed: Floats
    predicted: Floats
    weights: Floats
    counts: Floats

    @classmethod
    def from_solution(cls, solution: Solution, function_name: str) -> Self:
        """Collect the predictions, or raise an error that names `function_name`."""
        problem = solution.original_problem
        _check_binary_response(solution, function_name)

        def stack_fields(block: Block) -> Floats:
            observed, trials = problem.likelihood.get_outcome(block.y)
            weights = block.apply_weights(trials)
            counts = trials if problem.weighting == "sampling" else weights
            fields = observed, compute_fitted_mean(solution, block), weights, counts
            return np.array(np.broadcast_arrays(*fields), float)

        rows = require_in_memory(problem.rows, "Ranking the fitted probabilities")
        return cls(*rows.collect_values(stack_fields))


def has_binary_response(solution: Solution) -> bool:
    """Return whether the response is 0 or 1, or counts successes in trials."""
    problem = solution.original_problem

    def has_nonbinary_values(block: Block) -> bool:
        y = problem.likelihood.get_outcome(block.y)[0]
        return np.ndim(y) != 1 or bool(((y != 0) & (y != 1)).any())

    is_binomial = problem.likelihood.response_type == "binomial"
    return is_binomial or not problem.rows.map_reduce(has_nonbinary_values)


def _check_binary_response(solution: Solution, function_name: str) -> None:
    if not has_binary_response(solution):
        raise MLRegError(
            f"{function_name} requires a binary response, with only the values 0 and 1."
        )


def compute_confusion_matrix(solution: Solution, threshold: float) -> Floats:
    """Return counts with a row for each outcome and a column for each prediction."""
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise MLRegError(f"threshold must be between 0 and 1, not {threshold!r}.")
    likelihood = solution.original_problem.likelihood
    if not (is_categorical := likelihood.response_type == "categorical"):
        _check_binary_response(solution, "pred_table")
    elif threshold != 0.5:
        raise MLRegError(
            "With multiple outcomes, pred_table predicts the most probable outcome. "
            f"Omit threshold={threshold!r}."
        )

    def count_outcomes(block: Block) -> Floats:
        observed, trials = likelihood.get_outcome(block.y)
        probabilities = compute_fitted_mean(solution, block)
        if is_categorical:
            predicted = probabilities.argmax(axis=0)
        else:
            observed = np.array([1 - observed, observed])
            predicted = probabilities > threshold
        counts = observed * block.apply_weights(trials)
        return np.array([np.bincount(predicted, row, len(counts)) for row in counts])

    return solution.original_problem.rows.map_reduce(count_outcomes)


def compute_brier_score(solution: Solution) -> float:
    """Return the mean squared error of the probabilities, summed over categories."""
    likelihood = solution.original_problem.likelihood
    if likelihood.response_type != "categorical":
        _check_binary_response(solution, "brier_score")

    def sum_errors(block: Block) -> tuple[float, float]:
        observed, trials = likelihood.get_outcome(block.y)
        predicted = compute_fitted_mean(solution, block)
        squared_errors = observed * (1 - predicted) ** 2 + (1 - observed) * predicted**2
        return block.sum_weighted(trials * squared_errors), block.sum_weighted(trials)

    total_error, trial_count = solution.original_problem.rows.map_reduce(sum_errors)
    return total_error / trial_count


class RocCurve(NamedTuple):
    """The vertices of the ROC curve, in order of decreasing threshold."""

    false_positive_rates: Floats
    true_positive_rates: Floats

    @classmethod
    def from_predictions(
        cls, observed: Floats, predicted: Floats, weights: Floats
    ) -> Self:
        """Compute the curve. Tied predictions form one segment."""
        ranks = _compute_dense_ranks(-predicted)
        rates: list[Floats] = []
        for proportions in (1 - observed, observed):
            if not (rank_weights := np.bincount(ranks, weights * proportions)).any():
                raise DataError(
                    "An ROC curve requires both event rows and non-event rows, but "
                    f"the response is {0 if rates else 1} in every row."
                )
            rates.append(np.append(0.0, np.cumsum(rank_weights) / rank_weights.sum()))
        return cls(*rates)

    @property
    def area(self) -> float:
        """The area under the curve, by the trapezoidal rule."""
        x, y = self
        return float(np.diff(x) @ (y[1:] + y[:-1]) / 2)


def bin_probabilities(
    predicted: Floats, weights: Floats, groups: int, min_bin_count: int
) -> QuantileBins:
    """Validate `groups`, and bin the rows by the quantiles of `predicted`."""
    if not isinstance(groups, Integral) or groups < min_bin_count:
        raise MLRegError(
            f"groups must be an integer >= {min_bin_count}, not {groups!r}."
        )
    return QuantileBins.from_values(predicted, weights, groups)


def run_hosmer_lemeshow_test(predictions: BinaryPredictions, group_count: int) -> Test:
    """Test Σ n (ȳ − p̄)² / (p̄ (1 − p̄)) over G quantile bins against χ²(G − 2)."""
    observed, predicted, weights, _ = predictions
    if ((predicted < 0) | (predicted > 1)).any():
        raise UntestableError(
            "The Hosmer–Lemeshow test requires probabilities, but the fitted values "
            f"range from {predicted.min():.4g} to {predicted.max():.4g}, which is "
            "outside [0, 1]. Use Logit or Probit."
        )
    bins = bin_probabilities(predicted, weights, group_count, min_bin_count=3)
    variances = bins.compute_means(predicted) * bins.compute_means(1 - predicted)
    is_used = variances > 0  # A bin of separated rows has zero variance.
    if (bin_count := int(is_used.sum())) < 3:
        raise UntestableError(
            "The Hosmer–Lemeshow test requires at least 3 quantile groups, but the "
            f"fitted probabilities form only {bin_count}. Test against a larger model "
            "instead."
        )
    squared_errors = bins.bin_weights * bins.compute_means(observed - predicted) ** 2
    statistic = float((squared_errors[is_used] / variances[is_used]).sum())
    hypothesis = f"the probabilities are right in each of {bin_count} groups by risk"
    return Test.from_statistic(
        "Hosmer–Lemeshow test", hypothesis, statistic, bin_count - 2
    )
