"""Refits of a solution under linear constraints Rθ = q, or with columns dropped."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import numpy as np
import scipy

from mlreg._typing import Bools, Floats
from mlreg.compute.blocks import Block, BlockSource
from mlreg.errors import ConvergenceError
from mlreg.estimation import linalg
from mlreg.estimation.collinearity import ZERO_TOLERANCE
from mlreg.estimation.multistart import MultiStart, is_higher, is_ill_determined
from mlreg.estimation.newton import iterate_bounded_newton
from mlreg.estimation.problem import (
    DEFAULT_TOLERANCE,
    InformationType,
    OptimizerOptions,
    Point,
    Problem,
    evaluate_objective,
)
from mlreg.estimation.solution import Solution
from mlreg.estimation.solver import choose_update_policy, solve_problem
from mlreg.estimation.start_params import (
    compute_start_params,
    draw_subsample,
    initialize_ancillary,
    regress_constant,
)

#: With this bound on g′H⁻¹g, the maximum value is accurate to about 1e-11.
_VALUE_TOLERANCE = 1e-7


class ConstrainedOptimizer:
    """Maximisation under Rθ = q by variable elimination, for one R and any q.

    R is in working coordinates, and has full row rank. A parameter of a closed form
    that lies on a bound is fixed there, unless R involves it.
    """

    def __init__(self, solution: Solution, matrix: Floats) -> None:
        self._solution, self._matrix = solution, matrix
        self._problem = problem = solution.working_problem
        is_at_bound = solution.coefficients.is_at_bound
        covariance = solution.covariance + np.diag(is_at_bound)
        zeros, scales = np.zeros(len(matrix)), np.sqrt(covariance.diagonal())
        is_fixed = is_at_bound & ~matrix.any(axis=0) & problem.has_closed_form
        elimination = linalg.VariableElimination.from_constraints(matrix, zeros, scales)
        self._elimination = elimination.fix_parameters(is_fixed, solution.point.params)
        self._ranges = ranges = {} if problem.has_closed_form else problem.layout.ranges
        index_pairs = enumerate(self._elimination.free)
        self._free_ranges = {i: ranges[j] for i, j in index_pairs if j in ranges}
        self._dependent_inverse = np.linalg.inv(matrix[:, elimination.dependent])
        # (RVR′)⁻¹RV for the covariance V, by QR factorisation of the scaled R′.
        q_factor, r_factor = np.linalg.qr((matrix * scales).T)
        product = q_factor.T / scales @ covariance
        projection = np.linalg.solve(product / scales @ q_factor, product)
        self._projection = np.linalg.solve(r_factor, projection)

    def project_params(self, values: Floats, params: Floats) -> Floats:
        """Project onto Rθ = q in the metric V⁻¹: θ − VR′(RVR′)⁻¹(Rθ − q)."""
        params = np.where(np.isfinite(params), params, 0)
        return params - (self._matrix @ params - values) @ self._projection

    def maximize_objective(
        self,
        values: Floats,
        start: Floats | None = None,
        tol: float = DEFAULT_TOLERANCE,
    ) -> Point:
        """Return the maximum under Rθ = `values`, from `start` or from the solution."""
        constant = self._elimination.constant.copy()
        constant[: len(values)] = self._dependent_inverse @ values
        elimination = replace(self._elimination, constant=constant)
        run_newton = partial(self._run_newton, elimination, tol)
        with np.errstate(all="ignore"):
            starts = self._generate_starts(values, start)
            maxima = (run_newton(params[elimination.free]) for params in starts)
            if (best_point := next(filter(None, maxima), None)) is None:
                raise ConvergenceError(
                    "The fit under the restriction did not converge. The restriction "
                    "may be outside the range of a parameter, or too far from the "
                    "estimate. wald_test does not require a refit."
                )
            for restart in self._find_restarts(elimination, best_point):
                if (point := run_newton(restart)) and is_higher(point, best_point):
                    best_point = point
            return best_point

    def _build_objective(
        self, elimination: linalg.VariableElimination, problem: Problem
    ) -> linalg.ReducedObjective:
        """Return the reduced objective, which is −∞ outside a parameter's range."""

        def evaluate_point(params: Floats, information_type: InformationType) -> Point:
            point = evaluate_objective(problem, params, information_type)
            if all(r.low <= params[j] <= r.high for j, r in self._ranges.items()):
                return point
            return point._replace(value=-np.inf)

        return linalg.ReducedObjective(evaluate_point, elimination)

    def _run_newton(
        self, elimination: linalg.VariableElimination, tol: float, start: Floats
    ) -> Point | None:
        """Maximise from the free parameters `start`; None without convergence."""
        problem, ranges = self._problem, self._free_ranges
        options = problem.refit_options or OptimizerOptions()
        objective = self._build_objective(elimination, problem)
        policy = choose_update_policy(problem)
        iterates = iterate_bounded_newton(ranges, objective, start, tol, policy)
        *_, (point, decrement, is_converged) = islice(iterates, 2 * options.maxiter)
        # Numerical noise may prevent convergence to a `tol` below `options.tol`.
        is_converged = is_converged or (options.tol > tol and decrement < options.tol)
        if not (is_converged and np.isfinite(point.value)):
            return None
        params, last = elimination.expand_params(point.params), objective.last_point
        if not last.information.size:
            return evaluate_objective(problem, params)
        # The objective is not evaluated after the last step, so extrapolate.
        gradient = last.gradient - last.information @ (params - last.params)
        return Point(params, point.value, gradient, last.information)

    def _generate_starts(
        self, values: Floats, start: Floats | None
    ) -> Iterator[Floats]:
        problem = self._problem
        start = self._solution.point.params if start is None else start
        start = self.project_params(values, start)
        yield initialize_ancillary(problem, start) if problem.has_closed_form else start
        yield (start := compute_start_params(problem))
        if problem.likelihood.shift_invariant:
            # A common shift of the cut-points preserves their order.
            shift = np.zeros(len(start))
            for i, parameter_slice in enumerate(problem.layout.slices[1:], 1):
                if problem.layout.names[i]:
                    shift[parameter_slice] = regress_constant(problem, i)[0]
            residual = values - self._matrix @ start
            step_size = np.linalg.lstsq(self._matrix @ shift[:, None], residual)[0]
            yield start + shift * step_size

    def _find_restarts(
        self, elimination: linalg.VariableElimination, point: Point
    ) -> list[Floats]:
        """Return free parameters that may lead to a higher maximum than `point`."""
        if not self._problem.needs_multistart:
            return []
        # The diagonal of HV is 1 if the Hessian is the same as at the solution.
        diagonal = (point.information * self._solution.covariance).sum(axis=1)
        if all(abs(diagonal - 1) < 0.5) and not self._is_ill_determined:
            return []
        build_objective = partial(self._build_objective, elimination)
        search = MultiStart(
            self._problem, build_objective, elimination.free, self._free_ranges
        )
        return search.find_starts(elimination.reduce_point(point), self._subsample)

    @cached_property
    def _is_ill_determined(self) -> bool:
        params, covariance = self._solution.point.params, self._solution.covariance
        return is_ill_determined(self._problem, params, covariance)

    @cached_property
    def _subsample(self) -> BlockSource | None:
        return draw_subsample(self._problem)


def maximize_constrained(
    solution: Solution, matrix: Floats, values: Floats, start: Floats | None = None
) -> tuple[Floats, float]:
    """Return the maximiser θ under ``matrix @ θ = values``, and the maximum."""
    return ConstrainedOptimizer(solution, matrix).maximize_objective(values, start)[:2]


def fit_without_columns(solution: Solution, is_dropped: Bools) -> Solution:
    """Refit without the columns `is_dropped`, repeating rank and separation tests."""
    if not is_dropped.any():
        return solution
    problem = solution.original_problem.select_parameters(~is_dropped)
    with suppress(ConvergenceError, np.linalg.LinAlgError):
        if optimizer := _constrain_params(solution, is_dropped):
            zeros = np.zeros(is_dropped.sum())
            projection = optimizer.project_params(zeros, solution.point.params)
            start = solution.coefficients.basis.to_original(projection)[~is_dropped]
            return solve_problem(problem, start=start)
    return solve_problem(problem)


def maximize_without_columns(solution: Solution, is_dropped: Bools) -> float:
    """Return only the maximum value of `fit_without_columns`, in fewer iterations."""
    with suppress(ConvergenceError, np.linalg.LinAlgError):
        if is_dropped.any() and (optimizer := _constrain_params(solution, is_dropped)):
            zeros = np.zeros(is_dropped.sum())
            return optimizer.maximize_objective(zeros, tol=_VALUE_TOLERANCE).value
    return fit_without_columns(solution, is_dropped).point.value


def _constrain_params(solution: Solution, mask: Bools) -> ConstrainedOptimizer | None:
    """Constrain ``β[mask]`` to 0; None if that differs from dropping the columns."""
    basis = solution.coefficients.basis
    is_singular = len(basis.null_vectors) or solution.coefficients.is_at_bound.any()
    if is_singular or solution.working_problem.has_closed_form:
        return None
    matrix = basis.transform_combinations(np.eye(len(mask))[mask])
    return ConstrainedOptimizer(solution, matrix)


def fix_ancillary_parameters(solution: Solution) -> Problem:
    """Return the problem with the fitted ancillary predictors as offsets."""
    problem, coefficients = solution.original_problem, solution.coefficients
    first_ancillary = problem.likelihood.n_predictors

    def set_offsets(block: Block) -> Block:
        predictors = coefficients.compute_predictors(block.designs, block.offsets)
        offsets = [np.zeros(len(block)) + x for x in predictors[first_ancillary:]]
        return replace(block, offsets=(*block.offsets[:first_ancillary], *offsets))

    is_coefficient = np.arange(problem.layout.size) < problem.layout.coefficient_count
    rows = problem.rows.map_blocks(set_offsets)
    return problem.replace_rows(rows).select_parameters(is_coefficient)


def build_null_constraints(solution: Solution) -> Floats:
    """Return the R for which Rθ = 0 is the null model, in working coordinates."""
    problem, submatrices = solution.working_problem, []
    scales = linalg.compute_column_scales(solution.point.information)
    for i, parameter_slice in enumerate(problem.layout.slices):
        matrix = np.eye(parameter_slice.stop - parameter_slice.start)
        if problem.layout.is_scalar[i]:
            matrix = matrix[:0]
        elif len(matrix):
            coefficients, has_constant = regress_constant(problem, i)
            if has_constant:  # θ must be proportional to the b with Xb = 1.
                magnitudes = np.abs(coefficients) * scales[parameter_slice]
                pivot = np.argmax(magnitudes)
                is_nonzero = magnitudes > ZERO_TOLERANCE * magnitudes[pivot]
                coefficients = np.where(is_nonzero, coefficients, 0)
                matrix[:, pivot] = -coefficients / coefficients[pivot]
                matrix = np.delete(matrix, pivot, axis=0)
        submatrices.append(matrix)
    return scipy.linalg.block_diag(*submatrices)


def maximize_null_objective(solution: Solution) -> float:
    """Return the null model's maximum under the penalty of the full model."""
    if not len(matrix := build_null_constraints(solution)):
        return solution.point.value
    return maximize_constrained(solution, matrix, np.zeros(len(matrix)))[1]
