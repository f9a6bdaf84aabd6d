"""The search for other local maxima of a log-likelihood that is not concave.

They have two causes. An ancillary parameter can have a multimodal profile, which is
scanned on a grid. Influential rows can be either fitted or treated as outliers, so
Newton's method restarts from a fit without them, and from distant points.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, product
from typing import Self

import numpy as np
import scipy

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.blocks import Block, BlockSource
from mlreg.compute.design_matrix import ConstantColumn, DenseColumns
from mlreg.estimation import linalg
from mlreg.estimation.collinearity import mark_columns_by_type
from mlreg.estimation.newton import (
    Iterate,
    Ranges,
    iterate_bounded_newton,
    iterate_newton,
    mark_active_bounds,
)
from mlreg.estimation.problem import (
    InformationType,
    Objective,
    Point,
    Problem,
    evaluate_objective,
)
from mlreg.estimation.start_params import (
    add_ridge_penalty,
    compute_start_params,
    count_nonzero_rows,
    regress_constant,
)

#: The bound on g′H⁻¹g for a restart, whose result the caller refines.
_RESTART_TOLERANCE = 1e-6
_MAX_RESTART_ITERATIONS = 30
#: A profile scan increases its step size after this decrease in the log-likelihood.
_LARGE_DECREASE = 6.0
#: A profile is flat where the absolute value of its derivative is below this.
_FLAT_DERIVATIVE = 0.05
_MAX_SCAN_POINTS = 16
#: An ancillary parameter is ill-determined if its predictor's variance exceeds this.
_LARGE_ANCILLARY_VARIANCE = 0.1
#: Above this leverage, a row is also trimmed separately.
_HIGH_LEVERAGE = 0.2
#: The maximum number of restart directions, and the displacements in standard errors.
_MAX_DIRECTIONS, _DISPLACEMENTS = 3, (-1.5, 1.5, -4, 4, -10, 10)
#: A column with fewer nonzero rows in the subsample is not estimated from it.
_MIN_NONZERO_ROWS = 30


def is_higher(point: Point, other: Point) -> bool:
    """Return whether `point` exceeds `other` by more than rounding error."""
    return point.value > other.value + 1e-9 + 1e-13 * abs(other.value)


def is_ill_determined(problem: Problem, params: Floats, covariance: Floats) -> bool:
    """Return whether other maxima may lie within a few standard errors of `params`."""
    ranges = problem.layout.ranges
    is_imprecise = covariance.diagonal()[list(ranges)] > _LARGE_ANCILLARY_VARIANCE
    if mark_active_bounds(ranges, params).any() or is_imprecise.any():
        return True
    if problem.is_concave_in_coefficients:
        return False
    # A link is nonlinear over a change of 1 in the linear predictor.
    return _compute_max_distance(problem, covariance) > 1


@dataclass(frozen=True)
class MultiStart:
    """A deterministic multistart search over the free parameters of a problem."""

    problem: Problem
    #: Returns the objective in the free parameters, for `problem` on any rows.
    build_objective: Callable[[Problem], Objective]
    #: The indices of the free parameters among those of `problem`.
    free: Ints
    #: The range of each bounded free parameter, by its index in `free`.
    ranges: Ranges

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        """Return the search over all the parameters."""
        free_indices, ranges = np.arange(problem.layout.size), problem.layout.ranges
        return cls(
            problem, lambda p: partial(evaluate_objective, p), free_indices, ranges
        )

    def find_starts(self, point: Point, subsample: BlockSource | None) -> list[Floats]:
        """Return starts near the maxima that may be higher than the maximum `point`.

        If `subsample` is representative, the search uses only its rows. A subsample
        can't rank the maxima, so a start is then returned for each maximum.
        """
        if not len(self.free):
            return []
        search = None if subsample is None else self._build_subsearch(point, subsample)
        if search:
            *_, reference = search._run_newton(self._move_to_interior(point.params))
            if reference.is_converged:
                return [start for start, _ in search._find_maxima(reference.point)]
        maxima = self._find_maxima(point)
        return [start for start, maximum in maxima if is_higher(maximum, point)]

    def find_starts_after_divergence(self, start: Floats) -> list[Floats]:
        """Return starts near maxima above the limit to which `start` diverges."""
        *_, (limit, _, is_converged) = self._run_newton(start)
        maxima = self._find_maxima(limit, origin=start) if is_converged else []
        return [restart for restart, maximum in maxima if is_higher(maximum, limit)]

    def _build_subsearch(self, point: Point, subsample: BlockSource) -> Self | None:
        """Return the search on `subsample`; None unless it is representative."""
        stride = len(subsample) // max(3000, 60 * len(self.free))
        if subsample.is_local and stride > 1:  # A smaller sample is sufficient.
            subsample = subsample.sample_rows(stride)
        problem, subproblem = self.problem, self.problem.replace_rows(subsample)
        is_common = count_nonzero_rows(subsample) >= _MIN_NONZERO_ROWS
        is_compared = is_common & _mark_numeric_columns(problem)
        if problem.is_concave_in_coefficients:
            is_compared[problem.layout.coefficient_count :] = False
            is_compared = is_compared[self.free]
            objective = self.build_objective(subproblem)
            information = objective(point.params, InformationType.OBSERVED).information
            weight_ratio = problem.rows.sum_weights() / subsample.sum_weights()
            matrices = point.information, information * weight_ratio
        else:
            matrices = _compute_joint_gram(problem.rows), _compute_joint_gram(subsample)
        # The two quadratic forms must agree within a factor of 2 in every direction.
        full_matrix, sample_matrix = (
            linalg.select_submatrix(m, is_compared) for m in matrices
        )
        differences = 2 * full_matrix - sample_matrix, 2 * sample_matrix - full_matrix
        if not all(map(linalg.factorize_cholesky, differences)):
            return None
        # A rare level may be absent or separated, so add a ridge penalty.
        ridge = ~is_common[self.free] * np.abs(point.information.diagonal())

        def build_objective(problem: Problem) -> Objective:
            return add_ridge_penalty(self.build_objective(problem), point.params, ridge)

        return replace(self, problem=subproblem, build_objective=build_objective)

    def _find_maxima(
        self, point: Point, origin: Floats | None = None
    ) -> list[tuple[Floats, Point]]:
        """Return (start, maximum) pairs in descending order, excluding `point`."""
        maxima, results = [point], []
        origin = self._move_to_interior(point.params if origin is None else origin)
        profile_starts = self._scan_profiles(point, origin)
        # A user-defined likelihood may raise an exception far from the estimate.
        with suppress(ArithmeticError, ValueError):
            for start in chain(profile_starts, self._generate_restarts(maxima)):
                if maximum := self._find_new_maximum(start, maxima):
                    maxima.append(maximum)
                    restart = self._move_to_interior(maximum.params, start)
                    results.append((restart, maximum))
        return sorted(results, key=lambda result: -result[1].value)

    def _run_newton(
        self, start: Floats, tol: float = _RESTART_TOLERANCE
    ) -> Iterator[Iterate]:
        objective = self.build_objective(self.problem)
        iterates = iterate_bounded_newton(self.ranges, objective, start, tol)
        return islice(iterates, _MAX_RESTART_ITERATIONS)

    def _find_new_maximum(self, start: Floats, maxima: Sequence[Point]) -> Point | None:
        """Return the maximum from `start`; None if it fails or is one of `maxima`."""
        for point, decrement, is_converged in self._run_newton(start):
            if any(self._is_in_basin(point, decrement, maximum) for maximum in maxima):
                return None
            if is_converged:
                return point
        return None

    def _is_in_basin(self, point: Point, decrement: float, maximum: Point) -> bool:
        """Return whether the quadratic model at `maximum` is accurate at `point`."""
        is_at_bound = mark_active_bounds(self.ranges, maximum.params)
        if any(is_at_bound != mark_active_bounds(self.ranges, point.params)):
            return False
        difference = point.params - maximum.params
        distance = float(difference @ maximum.information @ difference)
        decrease = 2 * (maximum.value - point.value)
        error = max(abs(decrease - distance), abs(decrement - distance))
        return distance < 1e-3 or error < 0.2 * distance < 2

    def _move_to_interior(self, params: Floats, start: Floats | None = None) -> Floats:
        """Replace each parameter on a bound by its value in `start` or the default."""
        if not (is_at_bound := mark_active_bounds(self.ranges, params)).any():
            return params
        if start is None:
            start = compute_start_params(self.problem)[self.free]
        return np.where(is_at_bound, start, params)

    def _scan_profiles(self, point: Point, origin: Floats) -> Iterator[Floats]:
        """Yield starts from the profile of each log or logit parameter or intercept."""
        layout, intercept_indices = self.problem.layout, []
        for i in () if layout.likelihood.concave else layout.likelihood.get_ranges():
            if layout.names[i] and not layout.is_scalar[i]:
                coefficients, has_constant = regress_constant(self.problem, i)
                if has_constant:
                    intercept_indices.append(
                        layout.slices[i].start + coefficients.argmax()
                    )
        indices = [i for i, bounds in self.ranges.items() if not bounds.is_transformed]
        indices += np.flatnonzero(np.isin(self.free, intercept_indices)).tolist()
        for index, sign in product(indices, (-1, 1)):
            yield from self._scan_profile(point, origin, index, sign)

    def _scan_profile(
        self, point: Point, origin: Floats, index: int, sign: int
    ) -> Iterator[Floats]:
        """Yield points where the profile starts increasing or exceeds `point`."""
        params, min_value = origin.copy(), point.value - _LARGE_DECREASE
        was_increasing = was_above = was_flat = False
        is_precise = point.information[index, index] * _LARGE_ANCILLARY_VARIANCE > 2
        step = 2.0 if is_precise else 1.0
        if sign > 0 and origin[index] != point.params[index]:
            params[index] -= step  # The origin is itself a grid point.
        for _ in range(_MAX_SCAN_POINTS):
            params[index] += sign * step
            params, value, derivative = self._estimate_profile(params, index, min_value)
            if not math.isfinite(value + derivative):
                return
            is_increasing = derivative * (params[index] - point.params[index]) > 0
            is_above = value > point.value + 1e-3
            # The profile is flat towards a bound, but also at a local minimum.
            is_flat, is_low = abs(derivative) < _FLAT_DERIVATIVE, value < min_value
            # A small derivative has an uncertain sign: retry towards the lower bound.
            is_retried = sign < 0 and is_flat and was_flat
            is_new_increase = is_increasing and (not was_increasing or is_retried)
            if is_new_increase or (is_above and not was_above):
                yield params.copy()
            if is_flat and (was_flat or is_low):
                return
            if is_low and sign > 0 and params[index] > 1:
                return
            was_increasing, was_above, was_flat = is_increasing, is_above, is_flat
            step = min(2 * step, 4.0) if is_low or is_flat else 1.0

    def _estimate_profile(
        self, params: Floats, index: int, min_value: float
    ) -> tuple[Floats, float, float]:
        """Return the maximiser at ``params[index]``, the profile and its derivative.

        They are extrapolated from the last Newton step, which is the first one if the
        profile is predicted to be below `min_value`.
        """
        free = np.flatnonzero(np.arange(len(params)) != index)
        elimination = linalg.VariableElimination(
            free, np.array([index]), params[[index]], np.zeros((1, len(free)))
        )
        full_objective = self.build_objective(self.problem)
        objective = linalg.ReducedObjective(full_objective, elimination)
        for point, decrement, _ in islice(iterate_newton(objective, params[free]), 10):
            if decrement < 0.1 or point.value + 2 * decrement < min_value:
                break
        params, value, gradient, information = objective.last_point
        if (factor := linalg.factorize_symmetric(point.information)) is None:
            return params, value, gradient[index]
        step = factor.solve_system(point.gradient)
        derivative = gradient[index] - information[index, free] @ step
        params = elimination.expand_params(point.params + step * (decrement < 1))
        return params, point.value + decrement / 2, derivative

    def _generate_restarts(self, maxima: Sequence[Point]) -> Iterator[Floats]:
        """Yield starts that fit the influential rows differently from `maxima`."""
        if (problem := self.problem).is_concave_in_coefficients:
            return
        gram = _compute_joint_gram(problem.rows)
        params = self._move_to_interior(maxima[0].params)
        default_start = compute_start_params(problem)[self.free]
        for subproblem in _generate_trimmed_problems(problem, gram):
            iterates = replace(self, problem=subproblem)._run_newton(params, tol=1.0)
            *_, last_iterate = islice(iterates, 12)
            yield self._move_to_interior(last_iterate.point.params, params)
        for _ in range(3):  # The caller appends to `maxima` during the iteration.
            best_point = max(maxima, key=lambda point: point.value)
            starts = self._generate_distant_starts(best_point, gram, default_start)
            yield from (
                start for start in starts if self._is_nonconcave(start, best_point)
            )
            if not any(is_higher(point, best_point) for point in maxima):
                return

    def _is_nonconcave(self, start: Floats, maximum: Point) -> bool:
        """Return whether the objective may be nonconcave from `start` to `maximum`."""
        point = self.build_objective(self.problem)(start, InformationType.NONE)
        is_at_bound = mark_active_bounds(self.ranges, maximum.params)
        derivative = point.gradient @ np.where(is_at_bound, 0, maximum.params - start)
        # The ratio of derivative to gain is 2 for a quadratic, and ≥ 1 if concave.
        return bool(derivative < 1.3 * (maximum.value - point.value))

    def _generate_distant_starts(
        self, point: Point, gram: Floats, default_start: Floats
    ) -> Iterator[Floats]:
        """Yield starts, if some row's linear predictor has a variance above 1."""
        is_interior = ~mark_active_bounds(self.ranges, point.params)
        indices = np.ix_(self.free[is_interior], self.free[is_interior])
        information = linalg.select_submatrix(point.information, is_interior)
        if (inverse := linalg.invert_positive_definite_matrix(information)) is None:
            return
        covariance = np.zeros_like(gram)
        covariance[indices] = inverse
        if not _compute_max_distance(self.problem, covariance) > 1:
            return
        params = np.where(is_interior, point.params, default_start)
        yield default_start
        is_coefficient = self.free < self.problem.layout.coefficient_count
        for multiplier in (0, 4):
            yield np.where(is_coefficient, multiplier * params, params)
        # The leading generalised eigenvectors maximise ‖ΔXβ‖ per standard error.
        directions = scipy.linalg.eigh(gram[indices], information)[1].T[::-1]
        for direction in directions[:_MAX_DIRECTIONS]:
            # At `zero_distance`, the rows that dominate `direction` have η near 0.
            moments = gram[indices] @ direction
            zero_distance = -(moments @ params[is_interior]) / (moments @ direction)
            for distance in (zero_distance, *_DISPLACEMENTS):
                start = params.copy()
                start[is_interior] += distance * direction
                yield start


def _mark_numeric_columns(problem: Problem) -> Bools:
    """Return the mask of the parameters that are not levels of a factor."""
    designs, types = problem.rows.prototype.designs, DenseColumns | ConstantColumn
    return np.concatenate([mark_columns_by_type(design, types) for design in designs])


def _compute_joint_gram(rows: BlockSource) -> Floats:
    """Return the block-diagonal matrix of each design's X′WX / Σw."""

    def sum_block(block: Block) -> tuple[Floats | float, ...]:
        grams = [x.compute_gram(block.apply_weights(1.0)) for x in block.designs]
        return *grams, block.sum_weighted(1.0)

    *grams, total_weight = rows.map_reduce(sum_block)
    return scipy.linalg.block_diag(*grams) / total_weight


def _generate_trimmed_problems(problem: Problem, gram: Floats) -> Iterator[Problem]:
    """Yield `problem` without its rows of highest leverage, at several cutoffs."""
    is_numeric = _mark_numeric_columns(problem)
    if (metric := linalg.invert_submatrix(gram, is_numeric)) is None:
        return
    max_distance = _compute_max_distance(problem, metric)
    mean_distance = float(is_numeric.sum())

    def trim_block(cutoff: float, block: Block) -> Block:
        is_retained = _compute_distances(problem, metric, block) < cutoff
        return replace(block, weights=block.apply_weights(1.0 * is_retained))

    cutoffs = [1.25 * mean_distance]
    if max_distance > _HIGH_LEVERAGE * len(problem.rows):
        cutoffs += [0.999 * max_distance, np.sqrt(mean_distance * max_distance)]
    for cutoff in cutoffs:
        if cutoff < max_distance:
            rows = problem.rows.map_blocks(partial(trim_block, cutoff))
            yield problem.replace_rows(rows)


def _compute_distances(problem: Problem, metric: Floats, block: Block) -> Floats:
    """Return each row's squared Mahalanobis distance x′Mx, summed over the designs."""
    pairs = zip(block.designs, problem.layout.slices, strict=True)
    quadratic_forms = [x.compute_bilinear_form(metric[s, s], x) for x, s in pairs]
    return np.sum(quadratic_forms, axis=0)


def _compute_max_distance(problem: Problem, metric: Floats) -> float:
    compute_distances = partial(_compute_distances, problem, metric)
    return float(max(problem.rows.map_reduce(lambda b: [compute_distances(b).max()])))
