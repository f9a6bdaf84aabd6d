"""Checks for an estimate that diverges in a way that `separation` does not detect.

The log-likelihood then tends to a constant, and Newton's method can report convergence.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from mlreg._typing import Bools, Floats
from mlreg.compute.blocks import Block, BlockSource
from mlreg.errors import ConvergenceError, format_values
from mlreg.estimation import linalg
from mlreg.estimation.newton import Iterate, iterate_bounded_newton, mark_active_bounds
from mlreg.estimation.problem import Point, Problem, evaluate_objective
from mlreg.estimation.separation import mark_escape_parameters
from mlreg.estimation.start_params import regress_constant
from mlreg.likelihoods.base import Scale
from mlreg.likelihoods.outcomes import CategoricalLikelihood

#: A maximum is verified if the iteration count or a variance ratio exceeds its limit.
_MAX_REGULAR_ITERATIONS, _MAX_VARIANCE_RATIO = 15, 1e3
#: An ancillary parameter is also verified if its predictor's variance exceeds this.
_MAX_ANCILLARY_VARIANCE = 1e6
_MAX_VERIFIED_PARAMETERS = 6
#: The objective is evaluated this many standard errors to each side of the maximum.
_VERIFICATION_HALF_WIDTH = 2e-3
#: In a failed fit, a parameter diverges if its log or logit changed by more than this.
_MAX_PREDICTOR_CHANGE = 10
#: A fit on a bound is skipped if its subsample log-likelihood is lower by this margin.
_SUBSAMPLE_LOGLIKE_MARGIN = 20.0


def check_divergence(
    problem: Problem, start: Point, iterate: Iterate, iteration_count: int
) -> None:
    """Raise `ConvergenceError` if a parameter diverges from `start` to `iterate`."""
    point, _, is_converged = iterate
    if is_converged:
        names = _find_flat_parameters(problem, start, point, iteration_count)
    else:
        _check_cut_order(problem, point.params)
        names = _find_diverging_parameters(problem, start, point)
    if names:
        raise ConvergenceError(
            f"There is no finite estimate of {format_values(names)}: after "
            f"{iteration_count} iterations the log-likelihood, {point.value:.8g}, "
            "still does not decrease as the estimate diverges. Check for separation, "
            "simplify the model, or pass different start_params."
        )


def check_ancillary_bounds(
    problem: Problem, point: Point, subsample: BlockSource | None
) -> None:
    """Raise `ConvergenceError` if an ancillary formula has its supremum on a bound.

    No finite coefficients attain that supremum, so `MultiStart` can't return it.
    """
    layout, likelihood, params = problem.layout, problem.likelihood, point.params
    ranges = {} if likelihood.concave else likelihood.get_ranges()
    for i, (low, high, _) in ranges.items():
        has_formula = layout.names[i] and not layout.is_scalar[i]
        if not (has_formula and regress_constant(problem, i)[1]):
            continue
        for bound in filter(np.isfinite, (low, high)):
            if subsample is not None:
                subproblem = problem.replace_rows(subsample)
                min_loglike = (
                    _compute_loglike(subproblem, params) - _SUBSAMPLE_LOGLIKE_MARGIN
                )
                if not _is_higher_on_bound(subproblem, params, i, bound, min_loglike):
                    continue
            if _is_higher_on_bound(problem, params, i, bound, point.value + 1e-6):
                name = [*likelihood.ancillary][i - likelihood.n_predictors]
                raise ConvergenceError(
                    f"There is no finite estimate of the formula for {name!r}: the "
                    f"log-likelihood is higher with {name!r} on its bound in every "
                    f"row than at the local maximum {point.value:.8g}. Remove "
                    f"{name!r} from ancillary=, so that its estimate can equal the "
                    "bound."
                )


def _is_higher_on_bound(
    problem: Problem, params: Floats, index: int, bound: float, min_value: float
) -> bool:
    """Return whether the maximum with predictor `index` at `bound` is > `min_value`."""

    def fix_predictor(block: Block) -> Block:
        offsets = list(block.offsets)
        offsets[index] = np.full(len(block), bound)
        return replace(block, offsets=tuple(offsets))

    is_free = np.ones(len(params), bool)
    is_free[problem.layout.slices[index]] = False
    rows = problem.rows.map_blocks(fix_predictor)
    subproblem = problem.replace_rows(rows).select_parameters(is_free)
    objective, ranges = (
        partial(evaluate_objective, subproblem),
        subproblem.layout.ranges,
    )
    iterates = iterate_bounded_newton(ranges, objective, params[is_free], tol=1e-8)
    with suppress(ArithmeticError, ValueError):  # From a user-defined likelihood.
        for point, decrement, _ in islice(iterates, 50):
            if not point.value <= min_value <= point.value + 4 * decrement:
                return bool(min_value < point.value < np.inf)
    return False


def _check_cut_order(problem: Problem, params: Floats) -> None:
    """Raise `ConvergenceError` if two cut-points of an ordered model coincide."""
    likelihood = problem.likelihood
    if not (isinstance(likelihood, CategoricalLikelihood) and likelihood.cuts):
        return
    tie_counts = problem.rows.map_reduce(
        lambda b: 1 * problem.call_likelihood(likelihood.find_tied_cuts, params, b)
    )
    for j in np.flatnonzero(tie_counts).tolist():
        lower, upper = likelihood.cuts[j : j + 2]
        raise ConvergenceError(
            f"The cut-points {lower!r} and {upper!r} cross: the likelihood increases "
            "towards a negative probability of the outcome between them in some rows. "
            "Move terms from their formulas in ancillary= to the main formula, merge "
            "that outcome with an adjacent one, or use MNLogit."
        )


def _find_flat_parameters(
    problem: Problem, start: Point, end: Point, iteration_count: int
) -> list[Hashable]:
    """List the parameters in which `end` is not a strict local maximum."""
    is_free = ~mark_active_bounds(problem.layout.ranges, end.params)
    is_unverified = is_free & ~mark_escape_parameters(problem, end.params)
    if not is_unverified.any():
        return []
    covariance = _compute_covariance(end, is_free)
    ratios = covariance.diagonal() / _compute_covariance(start, is_free).diagonal()
    # A restart can begin where the likelihood is already flat, with a ratio near 1.
    for i in problem.likelihood.get_ranges():
        variances = covariance.diagonal()[problem.layout.slices[i]]
        ratios[problem.layout.slices[i]][variances > _MAX_ANCILLARY_VARIANCE] = np.inf
    is_slow = iteration_count > _MAX_REGULAR_ITERATIONS
    indices = np.flatnonzero(is_unverified & ((ratios > _MAX_VARIANCE_RATIO) | is_slow))
    indices = indices[np.argsort(-ratios[indices])][:_MAX_VERIFIED_PARAMETERS]
    if not len(indices):
        return []
    loglike = _compute_loglike(problem, end.params)
    # The predicted decrease, half_width² / 2, must exceed the rounding error.
    half_width = max(_VERIFICATION_HALF_WIDTH, 1e-6 * np.sqrt(abs(loglike)))

    def is_strict_maximum(j: int) -> bool:
        step = half_width * covariance[j] / np.sqrt(covariance[j, j])
        loglikes = [_compute_loglike(problem, end.params + s * step) for s in (1, -1)]
        decreases = (loglike - np.array(loglikes)) / (half_width**2 / 2)
        # One trial point may be out of range, if the other has the predicted decrease.
        return bool((decreases > 0.05).all() or (np.abs(decreases - 1) < 0.5).any())

    labels = problem.layout.labels
    return [labels[j] for j in sorted(indices.tolist()) if not is_strict_maximum(j)]


def _find_diverging_parameters(
    problem: Problem, start: Point, end: Point
) -> list[Hashable]:
    """Return the labels of the parameters that diverged before the optimiser failed."""
    likelihood, points = problem.likelihood, (start, end)

    def has_diverged(i: int, scale: Scale, block: Block) -> bool:
        start_eta, end_eta = (
            problem.compute_predictors(p.params, block)[i] for p in points
        )
        change = scale.to_predictor(end_eta) - scale.to_predictor(start_eta)
        return bool(np.any(np.abs(change) > _MAX_PREDICTOR_CHANGE))

    names: list[Hashable] = [
        [*likelihood.ancillary][i - likelihood.n_predictors]
        for i, (_, _, scale) in likelihood.get_ranges().items()
        if problem.rows.has_matching_row(partial(has_diverged, i, scale))
    ]
    matrices = start.information, end.information
    if names or not all(m.size and np.isfinite(m).all() for m in matrices):
        return names
    is_free = np.ones(problem.layout.size, bool)
    initial_variances, final_variances = (
        _compute_covariance(p, is_free).diagonal() for p in points
    )
    is_diverging = final_variances > _MAX_VARIANCE_RATIO**2 * initial_variances
    is_diverging |= end.information.diagonal() == 0
    return [problem.layout.labels[j] for j in np.flatnonzero(is_diverging)]


def _compute_covariance(point: Point, is_free: Bools) -> Floats:
    """Invert the modified information. Parameters that are not free get variance 1."""
    covariance, indices = np.diag(1.0 * ~is_free), np.ix_(is_free, is_free)
    information = point.information[indices]
    if (inverse := linalg.invert_positive_definite_matrix(information)) is None:
        inverse = np.linalg.inv(linalg.make_positive_definite(information))
    covariance[indices] = inverse
    return covariance


def _compute_loglike(problem: Problem, params: Floats) -> float:
    loglike = partial(problem.call_likelihood, problem.likelihood.loglike, params)
    return problem.rows.map_reduce(lambda block: block.sum_weighted(loglike(block)))
