"""Newton's method with Hessian modification, a backtracking line search and bounds.

The objective is maximised. With gradient g and negative Hessian H, the step is H⁻¹g,
and the decrement is g′H⁻¹g: the squared length of the step in standard errors. Terms
follow Nocedal and Wright, *Numerical Optimization*.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np

from mlreg._typing import Bools, Floats
from mlreg.estimation import linalg
from mlreg.estimation.problem import (
    DEFAULT_TOLERANCE,
    InformationType,
    Objective,
    Point,
)
from mlreg.likelihoods.base import PredictorRange

#: A decrement below this that no longer decreases is limited by rounding error.
_ROUNDING_DECREMENT = 1e-8
#: From this iteration on, the line search may lengthen a step.
_FIRST_EXTRAPOLATION_ITERATION = 5
_MAX_BACKTRACKS = 100
#: The step contraction factor after a non-finite value, and its lower bound otherwise.
_NONFINITE_CONTRACTION, _MIN_CONTRACTION = 1 / 16, 0.1
#: A step correction c is rejected unless c′Hc is below this fraction of s′Hs.
_MAX_RELATIVE_CORRECTION = 0.01
#: The objective is flat near a bound, so a step towards one is clipped to this length.
_MAX_STEP_TO_BOUND = 3.0
#: A bound is tested if the decrement is small although the step towards it is long.
_BOUND_TEST_DECREMENT, _BOUND_TEST_STEP = 1e-2, 0.2

type Ranges = Mapping[int, PredictorRange]


class Iterate(NamedTuple):
    """The state of the optimiser after an iteration."""

    point: Point
    decrement: float
    is_converged: bool = False


@dataclass(frozen=True)
class HessianUpdatePolicy:
    """The rule for reusing the Hessian of an earlier iterate (the chord method)."""

    #: The cost of a Hessian in gradient evaluations; 0 computes it in every iteration.
    hessian_cost: float = 0.0
    #: A step with decrement d changes the Hessian by about √(d / row_count).
    row_count: int = 1

    def predict_rate(
        self, decrement: float, previous_decrement: float, previous_rate: float | None
    ) -> float:
        """Predict the factor by which a step with this Hessian reduces the decrement.

        `previous_rate` is the last prediction if the Hessian is reused, else None.
        """
        ratio = decrement / previous_decrement if previous_decrement else 1.0
        if previous_rate is None:  # Newton's method converges quadratically.
            return min(max(ratio * ratio, decrement / self.row_count), 1.0)
        return min(max(ratio, previous_rate or decrement / self.row_count), 1.0)

    def choose_information_type(
        self, decrement: float, rate: float, tol: float
    ) -> InformationType:
        """Reuse the Hessian if that reaches `tol` within 3 + `hessian_cost` steps."""
        if not self.hessian_cost or decrement * rate <= tol:
            return InformationType.OBSERVED
        if decrement * rate ** (3 + self.hessian_cost) <= tol:
            return InformationType.NONE
        if self.hessian_cost > 2:
            return InformationType.OBSERVED_FLOAT32
        return InformationType.OBSERVED


def iterate_newton(
    objective: Objective,
    start: Floats,
    tol: float = DEFAULT_TOLERANCE,
    policy: HessianUpdatePolicy = HessianUpdatePolicy(),
    initial_information: Floats | None = None,
    subsample_objective: Objective | None = None,
) -> Iterator[Iterate]:
    """Yield `start` and each iterate, until convergence or failure of the line search.

    `initial_information` approximates H in the first iterations. Convergence requires
    an exact, positive definite H. `subsample_objective` is used to correct each step.
    """
    factor = None
    if initial_information is not None:
        factor = linalg.factorize_symmetric(initial_information)
    hessian_type = InformationType.NONE if factor else InformationType.OBSERVED
    point, previous_decrement, rate = objective(start, hessian_type), math.inf, 0.0
    for iteration in count():
        if hessian_type is not InformationType.NONE:
            factor = linalg.factorize_symmetric(point.information)
        if factor is None and hessian_type is InformationType.OBSERVED_FLOAT32:
            # Use float64 for all the remaining iterations.
            hessian_type, policy = InformationType.OBSERVED, HessianUpdatePolicy()
            point = objective(point.params, hessian_type)
            factor = linalg.factorize_symmetric(point.information)
        is_exact = factor is not None and hessian_type is InformationType.OBSERVED
        if factor is None and _is_finite(point):
            modified_information = linalg.make_positive_definite(point.information)
            factor = linalg.factorize_symmetric(modified_information)
        if factor is None:
            yield Iterate(point, math.nan)
            return
        step = factor.solve_system(point.gradient)
        decrement = float(step @ point.gradient)
        is_stalled = previous_decrement <= decrement <= _ROUNDING_DECREMENT
        if is_exact and (decrement <= tol or is_stalled):
            # The quadratic model is accurate for this step, so skip the evaluation.
            params, value = point.params + step, point.value + decrement / 2
            yield Iterate(point._replace(params=params, value=value), decrement, True)
            return
        yield Iterate(point, decrement)
        if decrement <= tol and hessian_type is InformationType.OBSERVED:
            return  # A stationary point at which H is not positive definite.
        previous_rate = rate if hessian_type is InformationType.NONE else None
        rate = policy.predict_rate(decrement, previous_decrement, previous_rate)
        hessian_type = policy.choose_information_type(decrement, rate, tol)
        if subsample_objective and is_exact and decrement > _ROUNDING_DECREMENT:
            step = _correct_step_on_subsample(subsample_objective, point.params, step)
        can_extrapolate = iteration >= _FIRST_EXTRAPOLATION_ITERATION
        next_point = _search_line(objective, point, step, hessian_type, can_extrapolate)
        if next_point is None:
            return
        point, previous_decrement = next_point, decrement


def _correct_step_on_subsample(
    subsample_objective: Objective, params: Floats, step: Floats
) -> Floats:
    """Add a higher-order correction c to the step s, estimated on the subsample.

    Two fixed-point iterations solve c = H⁻¹(g(θ + s + c) − g(θ) + H(s + c)).
    """
    _, _, gradient, information = subsample_objective(params, InformationType.OBSERVED)
    # The ridge regularises the parameters whose columns are zero in the subsample.
    ridge = np.diag(1e-8 * linalg.compute_column_scales(information) ** 2)
    if (factor := linalg.factorize_symmetric(information + ridge)) is None:
        return step
    correction = np.zeros_like(step)
    max_norm = _MAX_RELATIVE_CORRECTION * (step @ information @ step)
    for _ in range(2):
        corrected_step = step + correction
        trial = subsample_objective(params + corrected_step, InformationType.NONE)
        residual = trial.gradient - gradient + information @ corrected_step
        correction = factor.solve_system(residual)
        if not correction @ residual < max_norm:
            return step
    return step + correction


def _search_line(
    objective: Objective,
    point: Point,
    step: Floats,
    information_type: InformationType,
    can_extrapolate: bool,
) -> Point | None:
    """Backtrack by quadratic interpolation until the objective does not decrease."""
    # Where the objective is almost linear, a step can be 1e100 times too long.
    max_derivative = 4 * (abs(point.value) + 1)
    for attempt in range(_MAX_BACKTRACKS):
        trial = objective(point.params + step, information_type)
        derivative, gain = float(point.gradient @ step), trial.value - point.value
        if not (math.isfinite(gain) and np.isfinite(trial.gradient).all()):
            contraction = _NONFINITE_CONTRACTION
        elif gain > 0.6 * derivative > 10 and can_extrapolate and not attempt:
            # The gain exceeds that of the quadratic model, which is derivative / 2.
            return _extrapolate_step(objective, trial, step, information_type)
        elif gain >= 0 or _satisfies_approximate_wolfe(derivative, gain, trial, step):
            return trial
        else:
            contraction = max(derivative / (2 * (derivative - gain)), _MIN_CONTRACTION)
        if contraction * derivative > max_derivative:
            contraction = max_derivative / derivative
        step = step * contraction
    return None


def _satisfies_approximate_wolfe(
    derivative: float, gain: float, trial: Point, step: Floats
) -> bool:
    """Test directional derivatives where `gain` is within the rounding error."""
    trial_derivative = float(trial.gradient @ step)
    # Large response counts increase the rounding error, so the tolerance is larger at
    # a stationary point.
    is_stationary = abs(trial_derivative) < derivative / 10
    absolute_tolerance = 0.1 + 1e-12 * abs(trial.value) if is_stationary else 1e-4
    is_ascent = trial_derivative > -derivative or derivative < _ROUNDING_DECREMENT
    return max(derivative, -gain) < absolute_tolerance and is_ascent


def _extrapolate_step(
    objective: Objective, point: Point, step: Floats, information_type: InformationType
) -> Point:
    """Double `step` while the objective increases by more than 1.

    Newton steps are too short where ``exp(eta)`` dominates.
    """
    while True:
        trial = objective(point.params + step, information_type)
        if not (trial.value > point.value + 1 and _is_finite(trial)):
            return point
        point, step = trial, 2 * step


def _is_finite(point: Point) -> bool:
    return math.isfinite(point.value + point.gradient.sum() + point.information.sum())


def iterate_bounded_newton(
    ranges: Ranges,
    objective: Objective,
    start: Floats,
    tol: float = DEFAULT_TOLERANCE,
    policy: HessianUpdatePolicy = HessianUpdatePolicy(),
    initial_information: Floats | None = None,
    subsample_objective: Objective | None = None,
) -> Iterator[Iterate]:
    """Run `iterate_newton` with each parameter j within ``ranges[j]``.

    A change of variables maps the bounds to ±∞. If a parameter tends to a bound, that
    bound is tested as an active constraint. A start on a bound is moved to the
    interior. Until convergence, derivatives are in the transformed variables.
    """
    options = tol, policy, initial_information
    if not ranges:
        yield from iterate_newton(objective, start, *options, subsample_objective)
        return
    transform, tested_bounds = _BoundTransform(ranges, start), set()
    transformed_objective = partial(transform.evaluate_objective, objective)
    if subsample_objective:
        subsample_objective = partial(transform.evaluate_objective, subsample_objective)
    start = transform.last_params
    for iterate in iterate_newton(
        transformed_objective, start, *options, subsample_objective
    ):
        point = iterate.point
        step, transform.last_params = point.params - transform.last_params, point.params
        is_flat = iterate.decrement < _BOUND_TEST_DECREMENT
        for j, (low, high, _) in ranges.items():
            bound = low if step[j] < 0 else high
            is_approaching = abs(step[j]) > _BOUND_TEST_STEP and math.isfinite(bound)
            if is_flat and is_approaching and (j, bound) not in tested_bounds:
                tested_bounds.add((j, bound))
                iterates = _solve_on_bound(objective, transform, point, j, bound, tol)
                if iterates:
                    yield from iterates
                    return
        point = point._replace(params=transform.to_bounded(point.params))
        if iterate.is_converged and any(r.is_transformed for r in ranges.values()):
            point = objective(point.params, InformationType.OBSERVED)
        yield iterate._replace(point=point)


def mark_active_bounds(ranges: Ranges, params: Floats) -> Bools:
    """Return the mask of the parameters that equal a bound of their range."""
    is_at_bound = np.zeros(len(params), bool)
    for j, (low, high, _) in ranges.items():
        is_at_bound[j] = params[j] in (low, high)
    return is_at_bound


class _BoundTransform:
    """The change of variables θ = f(u), u unbounded. `last_params` is the last u."""

    def __init__(self, ranges: Ranges, start: Floats) -> None:
        self.ranges, self.last_params = ranges, start.copy()
        for j, (low, high, scale) in ranges.items():
            is_interior = low < start[j] < high
            self.last_params[j] = scale.to_predictor(start[j]) if is_interior else 0.0

    def to_bounded(self, unbounded: Floats) -> Floats:
        params = unbounded.copy()
        for j, (_, _, scale) in self.ranges.items():
            params[j] = scale.to_parameter(unbounded[j])
        return params

    def evaluate_objective(
        self, objective: Objective, unbounded: Floats, information_type: InformationType
    ) -> Point:
        """Clip the step to u; return the gradient gf′ and information f′Hf′ − gf″."""
        unbounded = unbounded.copy()
        jacobian, second_derivatives = np.ones(len(unbounded)), np.zeros(len(unbounded))
        for j, (low, high, scale) in self.ranges.items():
            if math.isfinite(low):
                unbounded[j] = max(
                    unbounded[j], self.last_params[j] - _MAX_STEP_TO_BOUND
                )
            if math.isfinite(high):
                unbounded[j] = min(
                    unbounded[j], self.last_params[j] + _MAX_STEP_TO_BOUND
                )
            jacobian[j] = scale.first_derivative(unbounded[j])
            second_derivatives[j] = scale.second_derivative(unbounded[j])
        params = self.to_bounded(unbounded)
        _, value, gradient, information = objective(params, information_type)
        if information.size:
            information = information * np.outer(jacobian, jacobian)
            information -= np.diag(gradient * second_derivatives)
        return Point(unbounded, value, gradient * jacobian, information)


def _solve_on_bound(
    objective: Objective,
    transform: _BoundTransform,
    point: Point,
    index: int,
    bound: float,
    tol: float,
) -> list[Iterate]:
    """Return the iterates with ``params[index] = bound``; [] unless that is optimal."""

    def evaluate_point(params: Floats, information_type: InformationType) -> Point:
        full_params = np.insert(params, index, bound)
        _, value, gradient, information = objective(full_params, information_type)
        if information.size:
            information = np.delete(np.delete(information, index, 0), index, 1)
        return Point(params, value, np.delete(gradient, index), information)

    def expand_iterate(iterate: Iterate) -> Iterate:
        params, value, gradient, information = iterate.point
        params = np.insert(params, index, bound)
        gradient = np.insert(gradient, index, 0)
        information = np.insert(np.insert(information, index, 0, 0), index, 0, 1)
        return iterate._replace(point=Point(params, value, gradient, information))

    ranges = {j - (j > index): r for j, r in transform.ranges.items() if j != index}
    start = np.delete(transform.to_bounded(point.params), index)
    reduced_iterates = iterate_bounded_newton(ranges, evaluate_point, start, tol)
    iterates = list(map(expand_iterate, islice(reduced_iterates, 100)))
    maximum, _, is_converged = iterates[-1]
    rounding_error = 1e-14 * (abs(point.value) + 1)
    if not (is_converged and maximum.value >= point.value - rounding_error):
        return []
    # The bound is active unless the objective is higher at a nearby interior point.
    interior_params, (low, _, scale) = maximum.params.copy(), transform.ranges[index]
    step = -6 if bound == low else 6
    interior_params[index] = scale.to_parameter(point.params[index] + step)
    gain = objective(interior_params, InformationType.NONE).value - maximum.value
    return [] if gain > rounding_error else iterates
