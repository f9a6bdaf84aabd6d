"""Likelihood-ratio (LR) and Lagrange multiplier (LM) tests, and profile likelihoods."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Self, cast

import numpy as np

from mlreg._typing import Bools, Floats
from mlreg.compute.blocks import Block
from mlreg.errors import ConvergenceError, MLRegError, format_values
from mlreg.estimation.collinearity import apply_bases
from mlreg.estimation.constrained import ConstrainedOptimizer, maximize_constrained
from mlreg.estimation.linalg import VariableElimination, compute_column_scales
from mlreg.estimation.newton import mark_active_bounds
from mlreg.estimation.problem import InformationType, Problem, evaluate_objective
from mlreg.estimation.solution import Coefficients, SeparationFilter, Solution
from mlreg.estimation.solver import find_identified_bases, solve_problem
from mlreg.inference.constraints import (
    Constraint,
    check_dispersion,
    get_parameter_bounds,
)
from mlreg.inference.covariance import Covariance
from mlreg.inference.goodness_of_fit import LocalMaximumError, compute_lr_statistic
from mlreg.inference.hypothesis_parser import Hypothesis
from mlreg.inference.wald import compute_wald_statistic

#: The bounds on g′H⁻¹g for the first refit of an endpoint search, and for later refits.
_FIRST_REFIT_TOLERANCE, _REFIT_TOLERANCE = 1e-2, 1e-8
#: At this error in the signed root, one more Newton step has an error of about 1e-9.
_ROOT_TOLERANCE = 3e-5
#: An endpoint beyond this distance, in standard errors, is reported as infinite.
_MAX_ENDPOINT_DISTANCE = 1e8
_MAX_ENDPOINT_ITERATIONS = 100


@dataclass(frozen=True, eq=False)
class ConstrainedRefit:
    """A fit that constrains a diverging coefficient, with separation re-detected."""

    problem: Problem  #: The original unaliased columns, on the unseparated rows.
    params: Floats  #: The constrained maximum of `problem`.
    loglike: float
    #: Returns a mask of the rows that are in `problem`. None if no row is separated.
    separation_filter: Callable[[Block], Bools] | None = None

    @classmethod
    def from_constraint(cls, solution: Solution, constraint: Constraint) -> Self:
        """Eliminate a parameter for each restriction, and fit on all the rows."""
        is_retained, hypothesis = ~solution.coefficients.is_aliased, constraint.original
        problem = solution.original_problem.select_parameters(is_retained)
        scales = 1 / solution.coefficients.basis.column_scales[is_retained]
        elimination = VariableElimination.from_constraints(
            hypothesis.matrix[:, is_retained], hypothesis.values, scales
        )
        transform_block = elimination.build_block_transform(problem.layout)
        if transform_block is None:
            raise constraint.create_error(
                "under separation, one restriction can't involve both a diverging "
                "coefficient and a parameter of another predictor."
            )
        layout = problem.layout.select_parameters(elimination.is_free)
        rows = problem.rows.map_blocks(transform_block)
        refit = solve_problem(replace(problem, layout=layout, rows=rows))
        free_params = refit.coefficients.basis.to_original(refit.point.params)
        params, loglike = elimination.expand_params(free_params), refit.point.value
        if (row_filter := refit.separation_filter) is None:
            return cls(problem, params, loglike)
        rows = row_filter.reduce_rows(problem.rows, transform_block)
        problem = problem.replace_rows(rows)
        return cls(problem, params, loglike, lambda b: row_filter(transform_block(b)))


def check_nonrobust(covariance: Covariance, caller: str) -> None:
    """Raise an error that names `caller` if `covariance` is robust."""
    if covariance.is_robust:
        raise MLRegError(
            f"{caller} is not valid under a robust covariance ({covariance.cov_type}), "
            "which allows for a misspecified likelihood. Wald tests and intervals are "
            "valid, and so is the LM test."
        )


def is_satisfied(solution: Solution, constraint: Constraint) -> bool:
    """Return whether `solution` satisfies `constraint` exactly."""
    if constraint.working is None:
        return False
    matrix, values = constraint.working.matrix, constraint.working.values
    is_used = matrix.any(axis=0)
    return bool((matrix[:, is_used] @ solution.point.params[is_used] == values).all())


def compute_constrained_loglike(solution: Solution, constraint: Constraint) -> float:
    """Maximise the log-likelihood under `constraint`, with the full model's penalty."""
    check_dispersion(solution.coefficients)
    # A feasible solution may be on a bound, where Newton's method can't converge.
    if not constraint.df or is_satisfied(solution, constraint):
        return solution.point.value
    if constraint.working is None:
        return ConstrainedRefit.from_constraint(solution, constraint).loglike
    return _maximize_from_boundary(solution, constraint)[1]


def compute_constraint_lr_statistic(
    solution: Solution, constraint: Constraint, restricted_loglike: float
) -> float:
    """Return the LR statistic, given the maximum log-likelihood under `constraint`."""

    def compute_start_params() -> Floats:
        params, _ = _maximize_from_boundary(solution, constraint)
        return _convert_to_start_params(solution, params)

    callback = None if constraint.working is None else compute_start_params
    return compute_lr_statistic(solution.point.value, restricted_loglike, callback)


def _convert_to_start_params(solution: Solution, working_params: Floats) -> Floats:
    """Convert `working_params` to the coordinates and scale of ``start_params``."""
    params = solution.coefficients.basis.to_original(working_params)
    return solution.coefficients.layout.to_reported_scale(params)


def check_boundary(solution: Solution, constraint: Constraint) -> None:
    """Raise an error unless the LR statistic on a boundary has the χ² mixture."""
    if len(constraint.boundary) > 1:
        raise constraint.create_error(
            f"it puts {len(constraint.boundary)} parameters on their bounds, and the "
            "p-value is implemented for one. Test each separately."
        )
    problem, params = solution.working_problem, _move_to_boundary(solution, constraint)
    point = evaluate_objective(problem, params)
    if not np.isfinite(point.value):
        raise constraint.create_error("the log-likelihood is not finite on that bound.")
    information = np.abs(point.information.diagonal())
    is_unidentified = information <= 1e-10 * solution.point.information.diagonal()
    is_unidentified &= ~mark_active_bounds(problem.layout.ranges, params)
    if is_unidentified.any():
        names = format_values(compress(problem.layout.labels, is_unidentified))
        raise constraint.create_error(
            f"on that bound the likelihood does not depend on {names}, so the LR "
            "statistic has no standard distribution. Simulate it from the restricted "
            "model."
        )


def _move_to_boundary(solution: Solution, constraint: Constraint) -> Floats:
    """Return the working estimate, with the bounds that `constraint` imposes."""
    params = solution.point.params.copy()
    for index, bound in constraint.boundary.items():
        params[solution.coefficients.basis.is_retained[:index].sum()] = bound
    return params


def _maximize_from_boundary(
    solution: Solution, constraint: Constraint
) -> tuple[Floats, float]:
    hypothesis = constraint.working
    assert hypothesis is not None
    start_params = _move_to_boundary(solution, constraint)
    return maximize_constrained(
        solution, hypothesis.matrix, hypothesis.values, start_params
    )


def compute_score_statistic(
    solution: Solution, covariance: Covariance, constraint: Constraint
) -> float:
    """Return the LM statistic, in its robust form if `covariance` is robust.

    It is the Wald statistic of the scoring step I⁻¹g from the constrained maximum.
    """
    check_dispersion(solution.coefficients)
    constraint.check_interior("LM")
    if solution.original_problem.penalty:
        raise MLRegError("A fit with Firth's penalty has no LM test. Use the LR test.")
    if constraint.working is None:
        solution, constraint = _refit_under_separation(solution, constraint)
        params = solution.point.params
    else:
        solution, params = _refit_with_active_bounds(solution, constraint)
    assert constraint.working is not None
    problem, information_type = solution.working_problem, InformationType.OBSERVED
    if problem.likelihood.has_method("expected_information"):
        information_type = InformationType.EXPECTED
    point = evaluate_objective(problem, params, information_type)
    if (inverse := solution.invert_information(point.information)) is None:
        raise constraint.create_error(
            f"the {information_type.name.lower()} information is not positive definite "
            "at the restricted estimate, as the LM test requires. Use the Wald or the "
            "LR test."
        )
    is_free = ~solution.coefficients.is_at_bound
    step, variance = inverse @ np.where(is_free, point.gradient, 0), inverse
    if covariance.is_robust:
        meat = covariance.create_estimator(solution).compute_meat(params)
        variance = inverse @ np.where(np.outer(is_free, is_free), meat, 0) @ inverse
    hypothesis = replace(constraint.working, values=np.zeros(constraint.df))
    return compute_wald_statistic(step, variance, hypothesis, covariance.max_rank)


def _refit_with_active_bounds(
    solution: Solution, constraint: Constraint
) -> tuple[Solution, Floats]:
    """Return `solution` with the constrained maximum's bounds, and that maximum."""
    assert constraint.working is not None
    matrix, values = constraint.working.matrix, constraint.working.values
    coefficients, problem = solution.coefficients, solution.working_problem
    is_used = matrix.any(axis=0)
    if is_satisfied(solution, constraint):
        params, is_at_bound = solution.point.params, coefficients.is_at_bound
    else:
        params, _ = maximize_constrained(solution, matrix, values)
        is_at_bound = mark_active_bounds(problem.layout.ranges, params)
        is_at_bound |= coefficients.is_at_bound & ~is_used & problem.has_closed_form
    if (is_at_bound & is_used).any():
        raise constraint.create_error(
            "the restricted estimate lies on a bound, so it has no LM test. Use the LR "
            "test."
        )
    coefficients = replace(coefficients, is_at_bound=is_at_bound)
    return replace(solution, coefficients=coefficients), params


def _refit_under_separation(
    solution: Solution, constraint: Constraint
) -> tuple[Solution, Constraint]:
    """Evaluate the full model at the constrained maximum, on its unseparated rows."""
    refit = ConstrainedRefit.from_constraint(solution, constraint)
    is_retained = ~solution.coefficients.is_aliased
    original = solution.original_problem.select_parameters(is_retained)
    bases, basis = find_identified_bases(refit.problem)
    problem, params = apply_bases(refit.problem, bases), basis.to_working(refit.params)
    is_at_bound = mark_active_bounds(problem.layout.ranges, params)
    is_aliased = ~basis.is_retained
    coefficients = Coefficients(
        original.layout, bases, params, is_at_bound, is_aliased, basis.null_vectors
    )
    matrix = constraint.original.matrix[:, is_retained]
    hypothesis = replace(constraint.original, matrix=matrix)
    constraint = Constraint.from_hypothesis(coefficients, hypothesis)
    if constraint.working is None:
        raise constraint.create_error(
            "the restricted fit is separated in rows that the hypothesis involves, so "
            "it has no LM test. Use the LR test."
        )
    point = evaluate_objective(problem, params)
    # Only the meat reads this solution's filter, and only as a predicate.
    row_filter = cast("SeparationFilter | None", refit.separation_filter)
    return Solution(original, problem, coefficients, point, 0, row_filter), constraint


class ProfileLikelihood:
    """The LR statistic as a function of ψ = c′β, where c is `weights`.

    β holds the original parameters: ancillary ones on the predictor scale, and aliased
    ones at zero. `estimate` is ±∞ if ψ diverges, and NaN if it can diverge in both
    directions. `step_scale` is its standard error, or a scale from the design if the
    standard error is undefined.
    """

    def __init__(self, solution: Solution, weights: Floats, label: str) -> None:
        coefficients, basis = solution.coefficients, solution.coefficients.basis
        check_dispersion(coefficients)
        self._solution, self._label = solution, label
        self._warm_start: Floats | None = None
        self._optimizer: ConstrainedOptimizer | None = None
        self._weights = weights = np.where(coefficients.is_aliased, 0, weights)
        self._working_weights = working_weights = basis.transform_combinations(weights)
        scale = float(np.abs(weights / basis.column_scales).max())
        is_used = working_weights != 0
        self.estimate = float(working_weights[is_used] @ solution.point.params[is_used])
        self.step_scale = (
            math.sqrt(working_weights @ solution.covariance @ working_weights) or scale
        )
        limiting_value = 0.0
        if limit := coefficients.limit:
            derivatives = limit.directions @ weights / scale
            limiting_value = float(limit.compute_limits(derivatives[None])[0])
        if limiting_value:
            self.estimate, self.step_scale = limiting_value, scale
        else:
            self._optimizer = ConstrainedOptimizer(solution, working_weights[None])

    def compute_statistic(
        self, value: float, tol: float = _REFIT_TOLERANCE
    ) -> tuple[float, float]:
        """Return the LR statistic for ψ = `value`, and its derivative in ψ."""
        solution, values, callback = self._solution, np.array([value]), None
        if self._optimizer is not None:
            point = self._optimizer.maximize_objective(values, self._warm_start, tol)
            self._warm_start = point.params
            weights, loglike = self._working_weights, point.value
            scales = 1 / compute_column_scales(point.information)
            callback = partial(_convert_to_start_params, solution, point.params)
        else:
            hypothesis = Hypothesis(self._weights[None], values, (self._label,))
            refit = ConstrainedRefit.from_constraint(solution, Constraint(hypothesis))
            problem, params = refit.problem, refit.params
            point = evaluate_objective(problem, params, InformationType.NONE)
            is_retained = ~solution.coefficients.is_aliased
            weights, loglike = self._weights[is_retained], refit.loglike
            scales = 1 / solution.coefficients.basis.column_scales[is_retained]
        statistic = compute_lr_statistic(solution.point.value, loglike, callback, tol)
        # At a constrained maximum, the score is c times the derivative of the profile.
        pivot_index = np.argmax(np.abs(weights * scales))
        return statistic, -2 * float(point.gradient[pivot_index] / weights[pivot_index])

    def compute_interval(self, cutoff: float) -> tuple[float, float]:
        """Return the two values of ψ at which the statistic equals `cutoff`."""
        if math.isnan(self.estimate):
            return -math.inf, math.inf
        (low, high), z = self._compute_bounds(), math.sqrt(cutoff)
        return -self._find_endpoint(-1, z, -low), self._find_endpoint(1, z, high)

    def create_grid(self, cutoff: float, point_count: int = 41) -> Floats:
        """Return values of ψ that cover the statistic up to `cutoff`, for a plot."""
        low, high = self.compute_interval(cutoff)
        minimum, maximum = self._compute_bounds()
        interior_points = [
            t for t in (low, self.estimate, high) if minimum < t < maximum
        ]
        interior_points, half_width = interior_points or [0.0], 6 * self.step_scale
        if not low > minimum:
            low = max(interior_points[0] - half_width, minimum + 1e-9 * half_width)
        if not high < maximum:
            high = min(interior_points[-1] + half_width, maximum - 1e-9 * half_width)
        self._warm_start = None
        return np.linspace(low, high, point_count)

    def _compute_bounds(self) -> tuple[float, float]:
        """Return the range of ψ that the parameters' bounds allow."""
        layout = self._solution.original_problem.layout
        indices = np.flatnonzero(self._weights)
        bounds = np.array([get_parameter_bounds(layout, j) for j in indices.tolist()])
        terms = self._weights[indices, None] * bounds
        return float(terms.min(axis=1).sum()), float(terms.max(axis=1).sum())

    def _find_endpoint(self, sign: int, z: float, bound: float) -> float:
        """Solve √LR(t) = `z` for t = `sign` × ψ, between the estimate and `bound`.

        √LR is nearly linear in t, so this is Newton's method, safeguarded by bisection
        of the bracket [low, high]. Until the root is bracketed, the step limit triples.
        """
        low, high, max_step = sign * self.estimate, bound, z * self.step_scale
        if low >= bound:
            return bound
        t = low + max_step if math.isfinite(low) else 0.0
        initial_t = t = t if t < bound else (low + bound) / 2
        max_t = bound - 1e-10 * (bound - initial_t) if math.isfinite(bound) else bound
        self._warm_start = None
        for iteration in range(_MAX_ENDPOINT_ITERATIONS):
            tol = _REFIT_TOLERANCE if iteration else _FIRST_REFIT_TOLERANCE
            error, step = self._compute_newton_step(sign, t, z, tol)
            is_converged = abs(error) < _ROOT_TOLERANCE and abs(step) < self.step_scale
            if iteration and is_converged:
                return t + step
            if error < 0 and t >= max_t:
                return bound
            if iteration or math.isinf(error):
                low, high = (t, high) if error < 0 else (low, t)
            if error < 0 and high - t < 1e-2 * step:
                high = bound  # The refit at `high` converged to a local maximum.
            if abs(step) < max_step and low < t + step < high:
                t += step
            elif high != bound and math.isfinite(low):
                t = (low + high) / 2
            elif abs(t - initial_t) > _MAX_ENDPOINT_DISTANCE * self.step_scale:
                return math.copysign(math.inf, -error)
            else:
                t = min(max(t - math.copysign(max_step, error), (low + t) / 2), max_t)
                max_step *= 3
        raise ConvergenceError(
            f"An endpoint of the profile interval of {self._label} was not found, "
            'since a refit did not converge. method="wald" requires no refit, but is '
            "unreliable where the log-likelihood is far from quadratic."
        )

    def _compute_newton_step(
        self, sign: int, t: float, z: float, tol: float
    ) -> tuple[float, float]:
        """Return √LR(t) − `z`, and the Newton step: NaN unless √LR is increasing."""
        try:
            statistic, derivative = self.compute_statistic(sign * t, tol)
        except LocalMaximumError:
            raise
        except ConvergenceError:
            return math.inf, math.nan
        root, derivative = math.sqrt(statistic), sign * derivative
        is_increasing = derivative > 0 and root > 0
        step = 2 * root * (z - root) / derivative if is_increasing else math.nan
        return root - z, step
