"""Starting values for Newton's method. For a closed form, they are the estimate."""

from dataclasses import replace
from itertools import islice

import numpy as np

from mlreg._typing import Floats, RowValues
from mlreg.compute.blocks import MIN_SAMPLE_STRIDE, Block, BlockSource
from mlreg.estimation.linalg import compute_column_scales, factorize_symmetric
from mlreg.estimation.newton import iterate_bounded_newton, mark_active_bounds
from mlreg.estimation.problem import (
    InformationType,
    Objective,
    Point,
    Problem,
    evaluate_objective,
)

_MIN_SUBSAMPLE_ROWS, _MIN_SUBSAMPLE_ROWS_PER_PARAMETER = 1500, 30
_MAX_SUBSAMPLE_ITERATIONS = 30
_MAX_REFINEMENT_STEPS = 4


def draw_subsample(problem: Problem) -> BlockSource | None:
    """Return a systematic subsample of the rows; None if it gives no speedup."""
    row_count, parameter_count = len(problem.rows), problem.layout.size
    required_row_count = _MIN_SUBSAMPLE_ROWS_PER_PARAMETER * parameter_count
    min_row_count = MIN_SAMPLE_STRIDE * max(_MIN_SUBSAMPLE_ROWS, required_row_count)
    if row_count < min_row_count or not problem.likelihood.n_predictors:
        return None
    if problem.has_closed_form:  # A closed form requires X′X of all the rows.
        return None
    stride = MIN_SAMPLE_STRIDE * (2 if row_count > 20 * min_row_count else 1)
    subsample = problem.rows.sample_rows(stride)
    return subsample if len(subsample) else None


def compute_start_params(problem: Problem) -> Floats:
    """Return starting values by least squares and moments, with 0 as the fallback."""
    params, is_perfect_fit = _solve_least_squares(problem)
    params = initialize_ancillary(problem, params)
    if is_perfect_fit and problem.likelihood.dispersion:
        params[problem.layout.coefficient_count :] = -np.inf
    return params


def initialize_ancillary(problem: Problem, params: Floats) -> Floats:
    """Estimate the ancillary parameters by moments, at the coefficients in `params`."""
    likelihood, layout = problem.likelihood, problem.layout
    if not (names := list(likelihood.ancillary)):
        return params
    params = params.copy()
    params[layout.slices[likelihood.n_predictors].start :] = 0

    def sum_moments(block: Block) -> tuple[Floats, float]:
        moments = problem.call_likelihood(likelihood.moments, params, block)
        totals = [block.sum_weighted(moments.get(name, np.nan)) for name in names]
        return np.array(totals), block.sum_weighted(1.0)

    totals, total_weight = problem.rows.map_reduce(sum_moments)
    means = totals / total_weight
    if likelihood.shift_invariant:
        means = _align_with_fixed_cuts(problem, means)
    pairs = zip(likelihood.get_scales(), means, strict=True)
    for i, (scale, mean) in enumerate(pairs, likelihood.n_predictors):
        if layout.names[i] and np.isfinite(predictor := scale.to_predictor(mean)):
            params[layout.slices[i]] = predictor * regress_constant(problem, i)[0]
    return params


def _align_with_fixed_cuts(problem: Problem, cuts: Floats) -> Floats:
    """Shift `cuts` monotonically to match the cut-points that are fixed by offsets."""
    fixed_indices = [i for i, names in enumerate(problem.layout.names[1:]) if not names]
    offsets = (problem.rows.prototype.offsets[i + 1] for i in fixed_indices)
    fixed_cuts = np.array([0.0 if x is None else float(x.mean()) for x in offsets])
    if not fixed_indices or (np.diff(fixed_cuts) <= 0).any():
        return cuts
    return cuts + np.interp(cuts, cuts[fixed_indices], fixed_cuts - cuts[fixed_indices])


def regress_constant(problem: Problem, index: int) -> tuple[Floats, bool]:
    """Return the b that minimises ‖Xb − 1‖ for design `index`, and whether Xb = 1."""
    if problem.rows.prototype.designs[index].is_constant:
        return np.ones(1), True
    gram, column_sums = problem.rows.map_reduce(
        lambda b: (b.designs[index].compute_gram(), b.designs[index].transpose_dot(1.0))
    )
    scales = compute_column_scales(gram)
    scaled_gram = gram / np.outer(scales, scales)
    coefficients = np.linalg.lstsq(scaled_gram, column_sums / scales)[0] / scales
    rss = problem.rows.map_reduce(
        lambda block: ((block.designs[index].dot(coefficients) - 1) ** 2).sum()
    )
    return coefficients, bool(rss < 1e-16 * len(problem.rows))


def fit_subsample(
    problem: Problem, subsample: BlockSource
) -> tuple[Floats, Floats | None]:
    """Return starting values for `problem`, and an approximate information or None."""
    subproblem = replace(problem, rows=subsample, penalty=None)
    start = compute_start_params(subproblem)
    if not np.isfinite(start).all():
        return compute_start_params(problem), None
    information_type = InformationType.OBSERVED_FLOAT32
    start_point = evaluate_objective(subproblem, start, information_type)
    # A rare level may be absent or separated, so add a ridge penalty equal to the
    # information of 2 rows.
    row_counts = count_nonzero_rows(subsample)
    diagonal = np.abs(start_point.information.diagonal())
    ridge = np.where(row_counts < len(subsample) / 2, 2 * diagonal / row_counts, 0)
    ridge[row_counts == 0] = 1

    def evaluate_subsample(params: Floats, _: InformationType) -> Point:
        if (params == start).all():
            return start_point
        return evaluate_objective(subproblem, params, information_type)

    # The sampling error corresponds to a decrement of about 1 for each parameter.
    mean_weight = subsample.map_reduce(lambda b: b.sum_weighted(1.0)) / len(subsample)
    tol, ranges = len(start) * mean_weight / 2, problem.layout.ranges
    objective = add_ridge_penalty(evaluate_subsample, start, ridge)
    iterates = iterate_bounded_newton(ranges, objective, start, tol)
    *_, (point, _, is_converged) = islice(iterates, _MAX_SUBSAMPLE_ITERATIONS)
    if not is_converged:
        return start, None
    if (is_at_bound := mark_active_bounds(ranges, point.params)).any():
        return np.where(is_at_bound, start, point.params), None
    return point.params, point.information * (len(problem.rows) / len(subsample))


def count_nonzero_rows(rows: BlockSource) -> Floats:
    """Return, for each parameter, the number of rows in which its column is not 0."""
    return rows.map_reduce(
        lambda block: np.concatenate([x.count_nonzero() for x in block.designs])
    )


def add_ridge_penalty(objective: Objective, center: Floats, ridge: Floats) -> Objective:
    """Return `objective` minus ``ridge @ (params - center)**2 / 2``."""

    def evaluate_point(params: Floats, information_type: InformationType) -> Point:
        _, value, gradient, information = objective(params, information_type)
        penalty_gradient = ridge * (params - center)
        value -= float(penalty_gradient @ (params - center)) / 2
        if information.size:
            information = information + np.diag(ridge)
        return Point(params, value, gradient - penalty_gradient, information)

    return evaluate_point


def _solve_least_squares(problem: Problem) -> tuple[Floats, bool]:
    """Regress the working response on X, and return β and whether the RSS is zero.

    It solves the normal equations, with iterative refinement for a closed form.
    """
    likelihood, indices = problem.likelihood, problem.layout.slices[0]
    params = np.zeros(problem.layout.size)
    if not likelihood.has_method("least_squares"):
        return params, False

    def compute_residuals(block: Block) -> tuple[Floats, Floats, RowValues]:
        predictors = problem.compute_predictors(params, block)
        eta, ancillary = likelihood.build_arguments(predictors)
        response, weights = likelihood.least_squares(block.y, **ancillary)
        return response, response - eta, block.apply_weights(weights)

    def sum_normal_equations(block: Block) -> tuple[Floats, Floats, float]:
        response, residuals, weights = compute_residuals(block)
        gram = block.designs[0].compute_gram(weights)
        gradient = block.designs[0].transpose_dot(weights * residuals)
        return gram, gradient, float(response @ (weights * response))

    def sum_residuals(block: Block) -> tuple[Floats, float]:
        _, residuals, weights = compute_residuals(block)
        scores = weights * residuals
        return block.designs[0].transpose_dot(scores), float(scores @ residuals)

    gram, gradient, sum_of_squares = problem.rows.map_reduce(sum_normal_equations)
    if (factor := factorize_symmetric(gram)) is None:
        return params, False
    params[indices] = factor.solve_system(gradient)
    if not likelihood.closed_form:
        return params, False
    for _ in range(_MAX_REFINEMENT_STEPS):
        gradient, rss = problem.rows.map_reduce(sum_residuals)
        step = factor.solve_system(gradient)
        params[indices] += step
        if step @ gradient <= 1e-16 * rss:
            break
    norm = np.sqrt(sum_of_squares) + np.abs(params[indices]) @ np.sqrt(gram.diagonal())
    return params, bool(np.sqrt(rss) <= 4 * np.finfo(float).eps * norm)
