"""Central finite differences of a row-wise function in its linear predictors.

The cost grows with the number of predictors, and not with the number of coefficients.
"""

from collections.abc import Callable, Collection
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlreg._typing import Floats, Predictors, RowValues

type RowFunction = Callable[[Predictors], RowValues]

_INITIAL_STEP = 2.0**-7
_MAX_STEP_TRIALS = 12
#: A second difference below this fraction of the values is dominated by rounding error.
_ROUNDING_TOLERANCE = 1e-7
#: A step is too large if its fourth difference exceeds this fraction of its second.
_TRUNCATION_TOLERANCE = 5e-4


class CentralDifferences(NamedTuple):
    """Estimates of h f′, h² f″ and h⁴ f⁗ for one step h."""

    first: Floats
    second: Floats
    fourth: Floats


def compute_finite_differences(
    function: RowFunction,
    point: Predictors,
    second_order: bool,
    fixed_indices: Collection[int],
) -> tuple[Floats, list[Floats], dict[tuple[int, int], Floats] | None]:
    """Return the value, the gradient and, if `second_order`, minus the Hessian.

    Derivatives in the predictors whose indices are in `fixed_indices` are 0.
    """
    value = function(point)
    score, steps, axial = [], {}, {}
    for i in range(len(point)):
        if i in fixed_indices:
            score.append(np.zeros_like(value))
        else:
            steps[i], axial[i] = _select_step(function, point, value, i)
            score.append(axial[i].first / steps[i])
    if not second_order:
        return value, score, None
    information = {(i, i): np.zeros_like(value) for i in fixed_indices}
    information |= {(i, i): axial[i].second / -(steps[i] ** 2) for i in steps}
    for i, j in combinations(steps, 2):
        # The second difference along (hᵢ, hⱼ) is hᵢ² fᵢᵢ + 2 hᵢ hⱼ fᵢⱼ + hⱼ² fⱼⱼ.
        direction = {i: steps[i], j: steps[j]}
        diagonal = _apply_stencil(function, point, value, direction)
        cross_term = axial[i].second + axial[j].second - diagonal.second
        information[i, j] = cross_term / (2 * steps[i] * steps[j])
    return value, score, information


def _select_step(
    function: RowFunction, point: Predictors, value: Floats, index: int
) -> tuple[float, CentralDifferences]:
    """Select a step for predictor `index` to balance truncation and rounding error."""
    value_norm = _compute_l1_norm(value)
    rounding_error = _ROUNDING_TOLERANCE * value_norm
    step, can_increase, previous_trial = _INITIAL_STEP, True, None
    for _ in range(_MAX_STEP_TRIALS):
        differences = _apply_stencil(function, point, value, {index: step})
        current_trial = step, differences
        first, second, fourth = map(_compute_l1_norm, differences)
        if not np.isfinite(value_norm):
            break
        if can_increase and previous_trial is not None:
            # At an inflection point, only the first difference detects a large step.
            error = _compute_l1_norm(differences.first - 16 * previous_trial[1].first)
            if error > _TRUNCATION_TOLERANCE * first + rounding_error:
                return previous_trial
        previous_trial = current_trial
        if not np.isfinite(second + fourth) or second > value_norm / 16:
            step, can_increase = step / 16, False
        elif second < rounding_error and can_increase:
            step *= 16
        elif fourth > _TRUNCATION_TOLERANCE * second and second > 16 * rounding_error:
            step, can_increase = step / 4, False
        else:
            break
    return current_trial


def _apply_stencil(
    function: RowFunction, point: Predictors, value: Floats, steps: dict[int, float]
) -> CentralDifferences:
    """Apply the five-point stencil along `steps`, or seven points for scalars."""

    def evaluate_offset(multiple: int) -> Floats:
        shifted = {i: point[i] + multiple * step for i, step in steps.items()}
        return function([shifted.get(i, values) for i, values in enumerate(point)])

    def compute_parity_terms(multiple: int) -> tuple[Floats, Floats]:
        forward, backward = evaluate_offset(multiple), evaluate_offset(-multiple)
        return forward - backward, forward + backward - doubled_value

    doubled_value = 2 * value
    (odd1, even1), (odd2, even2) = compute_parity_terms(1), compute_parity_terms(2)
    fourth = even2 - 4 * even1
    first, second = odd1 * (2 / 3) - odd2 / 12, even1 - fourth / 12
    if np.ndim(point[0]):
        return CentralDifferences(first, second, fourth)
    # Scalar parameters are not orthogonalised, and their correlation amplifies errors.
    # Two more points reduce truncation error. A smaller step would add rounding error.
    odd3, even3 = compute_parity_terms(3)
    fifth = (odd3 - 4 * odd2 + 5 * odd1) / 2
    sixth = even3 - 9 * even1 - 6 * fourth
    return CentralDifferences(first + fifth / 30, second + sixth / 90, fourth)


def _compute_l1_norm(values: Floats) -> float:
    return float(np.abs(values).sum())
