"""The fit of a problem: rank analysis, starting values, Newton's method, separation."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mlreg._typing import Bools, Floats
from mlreg.compute.blocks import BlockSource
from mlreg.compute.design_matrix import DenseColumns, DesignMatrix
from mlreg.compute.parallel import limit_blas_threads
from mlreg.errors import ConvergenceError, SeparationError, format_values
from mlreg.estimation import linalg
from mlreg.estimation.collinearity import Basis, apply_bases, find_bases
from mlreg.estimation.cones import find_cone_generators
from mlreg.estimation.divergence import check_ancillary_bounds, check_divergence
from mlreg.estimation.multistart import MultiStart, is_higher
from mlreg.estimation.newton import (
    HessianUpdatePolicy,
    Iterate,
    iterate_bounded_newton,
    mark_active_bounds,
)
from mlreg.estimation.problem import (
    InformationType,
    OptimizerOptions,
    Point,
    Problem,
    evaluate_objective,
)
from mlreg.estimation.separation import (
    Separation,
    collect_constraints,
    find_redundant_parameters,
    find_separating_columns,
    find_separation,
)
from mlreg.estimation.solution import (
    Coefficients,
    SeparationFilter,
    SeparationLimit,
    Solution,
)
from mlreg.estimation.start_params import (
    compute_start_params,
    draw_subsample,
    fit_subsample,
    regress_constant,
)
from mlreg.likelihoods.outcomes import CategoricalLikelihood, split_support

#: The number of iterations between tests for separation. Most fits require fewer.
_SEPARATION_CHECK_INTERVAL = 10
#: An escape with a smaller remaining gain in log-likelihood is saturated.
_SATURATION_GAIN = 1e-3
#: A Hessian costs 1 + (dense column count / this constant) gradient evaluations.
_COLUMNS_PER_GRADIENT_COST = 40


class _OptimizerResult(NamedTuple):
    point: Point
    iteration_count: int
    separation: Separation | None = None


def solve_problem(
    problem: Problem,
    options: OptimizerOptions | None = None,
    start: Floats | None = None,
) -> Solution:
    """Maximise the likelihood, or raise `ConvergenceError` or `SeparationError`.

    `start` has the original parameters, on the linear predictor's scale.
    """
    options = options or problem.refit_options or OptimizerOptions()
    blas_context = limit_blas_threads if problem.rows.uses_thread_pool else nullcontext
    with np.errstate(all="ignore"), blas_context():
        subsample = draw_subsample(problem)
        solution, separation = _solve_in_basis(problem, options, start, subsample)
        return _solve_limit(solution, separation, options) if separation else solution


def _solve_in_basis(
    original: Problem,
    options: OptimizerOptions,
    start: Floats | None,
    subsample: BlockSource | None,
) -> tuple[Solution, Separation | None]:
    """Maximise in working coordinates, until convergence or detection of separation."""
    bases, basis = find_identified_bases(original, subsample)
    problem = apply_bases(original, bases)
    if subsample is not None:
        subsample = apply_bases(original.replace_rows(subsample), bases).rows
    if problem.has_closed_form:
        point, is_at_bound = _solve_closed_form(problem)
        iteration_count, separation = 0, None
    else:
        params = None if start is None else basis.to_working(start)
        result = run_optimizer(problem, options, params, subsample)
        point, iteration_count, separation = result
        is_at_bound = mark_active_bounds(problem.layout.ranges, point.params)
    indices = [] if separation else _find_ill_conditioned_indices(point, ~is_at_bound)
    if indices:
        if subsample is not None:  # It may omit the rows that cause ill-conditioning.
            return _solve_in_basis(original, options, start, None)
        names = format_values([problem.layout.labels[j] for j in indices])
        raise ConvergenceError(
            f"The likelihood is almost flat in {names}, given the preceding parameters "
            f"(condition number > {linalg.MAX_CONDITION_NUMBER:g}). Simplify the "
            "model, or check for extreme weights."
        )
    is_aliased, null_vectors = ~basis.is_retained, basis.null_vectors
    coefficients = Coefficients(
        original.layout, bases, point.params, is_at_bound, is_aliased, null_vectors
    )
    return Solution(original, problem, coefficients, point, iteration_count), separation


def find_identified_bases(
    problem: Problem, subsample: BlockSource | None = None
) -> tuple[tuple[Basis, ...], Basis]:
    """Return the basis of each linear predictor, and their joint basis.

    A null vector involves several designs if separation has removed outcomes, or
    if a term is in the main formula and in that of every cut-point.
    """
    bases = find_bases(problem, subsample)
    joint_basis, likelihood = Basis.from_bases(bases), problem.likelihood
    if not isinstance(likelihood, CategoricalLikelihood):
        return bases, joint_basis
    has_support = split_support(problem.rows.prototype.y)[1] is not None
    is_scalar = problem.layout.is_scalar
    has_cut_formulas = likelihood.shift_invariant and not any(is_scalar[1:])
    if not (has_support or has_cut_formulas):
        return bases, joint_basis
    working_problem = apply_bases(problem, bases)
    is_redundant, vectors = find_redundant_parameters(working_problem)
    if not is_redundant.any():
        return bases, joint_basis
    if not has_support:  # X′X can't distinguish ill-conditioning from dependence.
        norms = np.abs(joint_basis.to_original(vectors)) @ joint_basis.column_scales
        params = np.zeros(working_problem.layout.size)
        if len(collect_constraints(working_problem, params, vectors / norms[:, None])):
            return bases, joint_basis
    pairs = zip(bases, working_problem.layout.slices, strict=True)
    bases = tuple(b.drop_working_columns(is_redundant[s]) for b, s in pairs)
    reduced_basis = Basis.from_bases(bases)
    null_vectors = np.zeros_like(reduced_basis.null_vectors)
    is_new = joint_basis.is_retained[~reduced_basis.is_retained]
    null_vectors[is_new] = joint_basis.to_original(vectors)
    null_vectors[~is_new] = joint_basis.null_vectors
    null_vectors = linalg.normalize_combinations(
        null_vectors, joint_basis.column_scales
    )
    return bases, replace(reduced_basis, null_vectors=null_vectors)


def _solve_closed_form(problem: Problem) -> tuple[Point, Bools]:
    """Return the maximum, and the mask of the parameters that lie on a bound."""
    # At the maximum, the expected information equals the observed information and is
    # faster to compute.
    params = compute_start_params(problem)
    point = evaluate_objective(problem, params, InformationType.EXPECTED)
    if np.isneginf(params).any():  # A perfect fit: the dispersion is zero.
        return point._replace(value=np.inf), np.ones(len(params), bool)
    low, high = problem.likelihood.bounds
    return point, (params <= low) | (params >= high)


def _find_ill_conditioned_indices(point: Point, is_free: Bools) -> list[int]:
    """Return the free parameters whose condition number exceeds the maximum."""
    matrix = point.information
    matrix = matrix if is_free.all() else linalg.select_submatrix(matrix, is_free)
    condition_numbers = linalg.compute_condition_numbers(matrix)
    is_acceptable = condition_numbers < linalg.MAX_CONDITION_NUMBER
    return np.flatnonzero(is_free)[~is_acceptable].tolist()


def run_optimizer(
    problem: Problem,
    options: OptimizerOptions,
    start: Floats | None,
    subsample: BlockSource | None,
) -> _OptimizerResult:
    """Run Newton's method from `start` and any restarts; return the highest maximum."""
    run_newton, result = partial(_run_newton, problem, options), None
    if start is None and subsample is not None:
        start, information = fit_subsample(problem, subsample)
        try:
            result = run_newton(start, subsample, information, is_subsample_start=True)
        except ConvergenceError:
            # Influential rows are missing from the subsample, or overweighted in it.
            start = subsample = None
    if result is None:
        start = compute_start_params(problem) if start is None else start
        try:
            result = run_newton(start, subsample)
        except ConvergenceError:
            if not problem.needs_multistart:
                raise
            search = MultiStart.from_problem(problem)
            for restart in search.find_starts_after_divergence(start):
                with suppress(ConvergenceError):
                    return run_newton(restart, subsample)
            raise
    if result.separation or not problem.needs_multistart:
        return result
    search = MultiStart.from_problem(problem)
    for restart in search.find_starts(result.point, subsample):
        with suppress(ConvergenceError):
            candidate = run_newton(restart, subsample)
            if is_higher(candidate.point, result.point):
                is_free = candidate.point.information.any(axis=0)
                if not _find_ill_conditioned_indices(candidate.point, is_free):
                    result = candidate
    if not result.separation:
        check_ancillary_bounds(problem, result.point, subsample)
    return result


def choose_update_policy(problem: Problem) -> HessianUpdatePolicy:
    """Estimate the cost of a Hessian. Small or penalised problems never reuse one."""
    if not problem.rows.uses_thread_pool or problem.penalty:
        return HessianUpdatePolicy()
    parts = [part for design in problem.rows.prototype.designs for part in design.parts]
    column_count = sum(len(p.columns) for p in parts if isinstance(p, DenseColumns))
    hessian_cost = 1 + column_count / _COLUMNS_PER_GRADIENT_COST
    return HessianUpdatePolicy(hessian_cost, problem.nobs)


def _run_newton(
    problem: Problem,
    options: OptimizerOptions,
    start: Floats,
    subsample: BlockSource | None,
    initial_information: Floats | None = None,
    is_subsample_start: bool = False,
) -> _OptimizerResult:
    """Run Newton's method from `start`, with tests for separation and divergence."""

    def detect_separation(iterate: Iterate) -> Separation | None:
        point, decrement, is_converged = iterate
        if problem.penalty or not np.isfinite(point.value):
            return None
        min_gain = max(_SATURATION_GAIN, 100 * decrement if is_converged else 0)
        return find_separation(problem, point.params, min_gain, subsample)

    subsample_objective = None
    if subsample is not None and not problem.rows.is_local:
        # Reading the partitions costs more than a Hessian, so minimise data passes.
        subproblem = replace(problem, rows=subsample, penalty=None)
        subsample_objective = partial(evaluate_objective, subproblem)
        initial_information = None
    iterates = iterate_bounded_newton(
        problem.layout.ranges,
        partial(evaluate_objective, problem),
        start,
        options.tol,
        choose_update_policy(problem),
        initial_information,
        subsample_objective,
    )
    for iteration, iterate in enumerate(iterates):
        point = iterate.point
        if not iteration:
            start_point = point
            if initial_information is not None and not point.information.size:
                start_point = point._replace(information=initial_information)
            # From a valid start, the predicted gain is a small fraction of the value.
            max_decrement = max(abs(point.value), len(problem.rows)) / 2
            if is_subsample_start and not iterate.decrement < max_decrement:
                raise _build_convergence_error(iterate.decrement, iteration, options)
        if options.disp:
            print(f"Iteration {iteration}: log-likelihood = {point.value:.10g}")
        if iterate.is_converged or iteration >= options.maxiter:
            break
        is_check_due = iteration and not iteration % _SEPARATION_CHECK_INTERVAL
        if is_check_due and (separation := detect_separation(iterate)):
            return _OptimizerResult(point, iteration, separation)
    if separation := detect_separation(iterate):
        return _OptimizerResult(point, iteration, separation)
    # With one linear predictor that has escapes, only separation causes divergence.
    has_escapes = problem.likelihood.has_method("escapes")
    if not (iterate.is_converged and has_escapes and len(problem.layout.names) == 1):
        check_divergence(problem, start_point, iterate, iteration)
    if not iterate.is_converged:
        raise _build_convergence_error(iterate.decrement, iteration, options)
    return _OptimizerResult(point, iteration)


def _build_convergence_error(
    decrement: float, iteration: int, options: OptimizerOptions
) -> ConvergenceError:
    if not np.isfinite(decrement):
        location = f"iteration {iteration}" if iteration else "the starting values"
        return ConvergenceError(
            f"The log-likelihood or its derivatives are not finite at {location}. "
            "Check the range of the response, or pass start_params."
        )
    if iteration >= options.maxiter:
        cause, advice = f"in maxiter={iteration} iterations", "Increase maxiter"
    else:
        cause = f"after {iteration} iterations: no step increases the log-likelihood"
        advice = "Check that every parameter is identified"
    return ConvergenceError(
        f"The fit did not converge {cause} (g′H⁻¹g = {decrement:.3g}, "
        f"tol={options.tol:g}). {advice}, or pass different start_params."
    )


def _solve_limit(
    first_fit: Solution, initial_separation: Separation, options: OptimizerOptions
) -> Solution:
    """Remove separated rows or outcomes and refit, until no separation remains."""
    problem, is_aliased = first_fit.original_problem, first_fit.coefficients.is_aliased
    has_support = isinstance(problem.likelihood, CategoricalLikelihood)
    separations: list[tuple[Separation, Coefficients]] = []
    escapes = initial_separation.mark_escapes(first_fit.working_problem.rows.prototype)
    if len(escapes) > 1 and not has_support:
        raise _build_partial_separation_error(first_fit, initial_separation)
    solution, iteration_count = first_fit, first_fit.iteration_count
    separation: Separation | None = initial_separation
    while separation:
        separations.append((separation, solution.coefficients))
        row_filter = SeparationFilter(has_support, tuple(separations))
        subproblem = problem.replace_rows(row_filter.reduce_rows(problem.rows))
        if not len(subproblem.rows):
            raise _build_complete_separation_error(first_fit)
        start = solution.coefficients.basis.to_original(solution.point.params)
        previous_rank = len(solution.point.params)
        subsample = draw_subsample(subproblem)
        solution, separation = _solve_in_basis(subproblem, options, start, subsample)
        iteration_count += solution.iteration_count
        if len(solution.point.params) >= previous_rank:
            raise _build_partial_separation_error(first_fit, initial_separation)
    final = solution.coefficients
    # A column can be zero in the remaining rows, so its scale is that of all the rows.
    pairs = zip(final.bases, first_fit.coefficients.bases, strict=True)
    new_bases = {b: replace(b, column_scales=full.column_scales) for b, full in pairs}
    directions = final.null_vectors[~is_aliased[final.is_aliased]]
    scales = first_fit.coefficients.basis.column_scales
    directions = linalg.normalize_combinations(directions, scales)
    separated_rows = problem.rows.filter_rows(row_filter.mark_separated_rows)
    separated = problem.replace_rows(separated_rows)
    constraints = collect_constraints(separated, np.zeros(len(scales)), directions)
    rays = find_cone_generators(constraints)
    coefficients = replace(
        final,
        bases=tuple(new_bases[basis] for basis in final.bases),
        is_aliased=is_aliased,
        null_vectors=first_fit.coefficients.null_vectors,
        limit=SeparationLimit(directions, rays, separated.nobs),
    )
    working, point = solution.working_problem, solution.point
    return Solution(problem, working, coefficients, point, iteration_count, row_filter)


def _build_complete_separation_error(solution: Solution) -> SeparationError:
    problem, basis = solution.original_problem, solution.coefficients.basis
    params = basis.to_original(solution.point.params)
    names = format_values(find_separating_columns(problem, params, basis.column_scales))
    return SeparationError(
        f"Complete separation: the response is predicted perfectly by {names}, so the "
        f"likelihood has no maximum. {problem.likelihood.separation_advice}"
    )


def _build_partial_separation_error(
    solution: Solution, separation: Separation
) -> SeparationError:
    problem, basis = solution.original_problem, solution.coefficients.basis
    weights = 0.5 ** np.arange(len(separation.directions))  # Each dominates the next.
    direction = weights @ separation.directions @ separation.null_vectors
    magnitudes = np.abs(basis.to_original(direction)) * basis.column_scales
    indices = np.flatnonzero(magnitudes > 1e-6 * magnitudes.max())
    names = format_values([problem.layout.labels[j] for j in indices])
    row_count = solution.working_problem.rows.map_reduce(
        lambda block: separation.mark_escapes(block).any(axis=0).sum()
    )
    return SeparationError(
        f"Separation: {names} can exclude some outcome in {row_count:,} rows, "
        f"so the likelihood has no maximum. {problem.likelihood.separation_advice}"
    )


def build_null_problem(problem: Problem, has_intercept: list[bool]) -> Problem:
    """Make each linear predictor a constant, or 0 if its design spans no constant."""
    layout, has_constant = problem.layout, has_intercept
    if problem.implies_intercept:
        has_constant = [False] + [True] * len(has_intercept[1:])
    elif not all(has_intercept):
        working = apply_bases(problem, find_bases(problem))
        pairs = enumerate(has_intercept)
        has_constant = [flag or regress_constant(working, i)[1] for i, flag in pairs]
    null_names = tuple(
        names if layout.is_scalar[i] else ("Intercept",) * has_constant[i]
        for i, names in enumerate(layout.names)
    )

    def build_design(i: int, design: DesignMatrix) -> DesignMatrix:
        if has_constant[i]:
            return DesignMatrix.from_constant(design.row_count)
        return DesignMatrix((), design.row_count, 0)

    problem = problem.replace_rows(problem.rows.drop_terms())
    layout = replace(layout, names=null_names)
    return problem.replace_designs(layout, build_design, has_constant)
