"""Numerical derivatives of formula terms, and detection of their discontinuities."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mlreg._typing import Bools, Floats, Ints
from mlreg.errors import MLRegError
from mlreg.formula.design_spec import DesignSpec
from mlreg.formula.expression import Expression
from mlreg.frames.factor import Column, Factor

#: ``function(rows, x)`` evaluates `rows` at `x`, and has shape (rows, outputs).
type PointwiseFunction = Callable[[Ints, Floats], Floats]
#: ``filter(differences, values)`` is true where a difference exceeds rounding error.
type _NoiseFilter = Callable[[Floats, Floats], Bools]

_EPSILON = np.finfo(float).eps
#: Not a round number, so that a step is not a multiple of a seasonal term's period.
_INITIAL_RELATIVE_STEP = 0.00069053
_STEP_DIVISOR = 16
_MAX_REFINEMENTS = 12
#: The maximum differences, relative to the derivative, at which a step is accepted.
_THIRD_DIFFERENCE_TOLERANCE = 1e-4
_FOURTH_DIFFERENCE_TOLERANCE = 1e-8
#: The relative rounding error of a function that computes in float32, and in float64.
_FLOAT32_TOLERANCE = 1e-6
_FLOAT64_TOLERANCE = 1e-12
#: A difference above this fraction of a function's range is never float32 rounding.
_MAX_ROUNDING_FRACTION = 1e-3

_GRID_SIZE = 256
_PROBE_ROW_COUNT = 12
_SUBINTERVALS = 8
#: The subdivision depth at which a grid interval reaches the resolution of float64.
_MAX_DEPTH = 14
#: A one-sided limit has converged if, over `_DEPTH_LAG` subdivisions, it changes by
#: less than `_MAX_LIMIT_DRIFT` times the size of the jump discontinuity.
_DEPTH_LAG = 4
_MAX_LIMIT_DRIFT = 0.1


class _Stencil(NamedTuple):
    """Five-point central differences and their errors, divided by the step."""

    derivative: Floats
    truncation_error: Floats
    rounding_error: Floats
    is_accurate: Bools


def bind_expression(
    spec: DesignSpec, expression: Expression, name: str, columns: Mapping[str, Column]
) -> PointwiseFunction:
    """Return `expression` as a function of `name`, with the other columns fixed."""
    other_names = [other for other in expression.compiled.variables if other != name]

    def evaluate_rows(rows: Ints, x: Floats) -> Floats:
        inputs = {other: columns[other][rows] for other in other_names} | {name: x}
        values = expression.evaluate(inputs, spec.namespace)
        return np.asarray(values, float).reshape(len(x), -1)

    return evaluate_rows


@np.errstate(all="ignore")
def differentiate_pointwise(
    function: PointwiseFunction, x: Floats, range_width: float
) -> Floats:
    """Differentiate `function` at each `x` by adaptive five-point central differences.

    f′(x) ≈ (8 (f(x + h) − f(x − h)) − (f(x + 2h) − f(x − 2h))) / 12h. Each row's step h
    starts at a fraction of `range_width`, the width of the range of x, and shrinks
    until the third and fourth differences are negligible.
    """
    rows = all_rows = np.arange(len(x))
    values = function(rows, x)

    def evaluate_stencil(rows: Ints, steps: Floats) -> _Stencil:
        points, center = x[rows], values[rows]
        plus_h, minus_h, plus_2h, minus_2h = (
            function(rows, points + k * steps) - center for k in (1, -1, 2, -2)
        )
        step, diff_h, diff_2h = steps[:, None], plus_h - minus_h, plus_2h - minus_2h
        derivative = (8 * diff_h - diff_2h) / (12 * step)
        scale = np.abs(center) + np.abs(plus_2h) + np.abs(points[:, None] * derivative)
        third_diff = np.abs(diff_2h - 2 * diff_h) / step
        fourth_diff = np.abs(plus_2h + minus_2h - 4 * (plus_h + minus_h)) / step
        rounding_error = 4 * _EPSILON * scale / step
        magnitude, noise = np.abs(derivative), 8 * rounding_error
        is_accurate = third_diff <= _THIRD_DIFFERENCE_TOLERANCE * magnitude + noise
        is_accurate &= fourth_diff <= _FOURTH_DIFFERENCE_TOLERANCE * magnitude + noise
        return _Stencil(
            derivative, third_diff + fourth_diff, rounding_error, is_accurate
        )

    steps = np.full(len(x), range_width * _INITIAL_RELATIVE_STEP)
    best = evaluate_stencil(rows, steps)
    is_active = ~best.is_accurate & np.isfinite(values) & ~np.isnan(x)[:, None]
    max_increment = np.fmax.reduce(np.abs(best.derivative) * steps[:, None], initial=0)
    for _ in range(_MAX_REFINEMENTS):
        if not len(rows := np.flatnonzero(is_active.any(axis=1))):
            break
        steps[rows] /= _STEP_DIVISOR
        # A point outside the domain usually has the wrong sign, as in log(x).
        nan_rows = rows[np.isnan(best.derivative[rows]).any(axis=1) & (x[rows] != 0)]
        max_steps = np.abs(x[nan_rows]) * _INITIAL_RELATIVE_STEP
        steps[nan_rows] = np.minimum(steps[nan_rows], max_steps)
        trial_stencil = evaluate_stencil(rows, steps[rows])
        # A small error that grows as the step shrinks is rounding inside `function`.
        noise = _FLOAT32_TOLERANCE * (np.abs(values[rows]) + max_increment)
        is_rounding = trial_stencil.truncation_error > best.truncation_error[rows]
        is_rounding &= trial_stencil.truncation_error < noise / steps[rows, None]
        is_improved = is_active[rows] & ~is_rounding
        for best_field, trial_field in zip(best, trial_stencil, strict=True):
            best_field[rows] = np.where(is_improved, trial_field, best_field[rows])
        is_active[rows] = is_improved & ~trial_stencil.is_accurate
    # A large power of 2 is an exact step for a polynomial, even in a calendar year.
    steps = np.full(len(x), 2.0 ** np.floor(np.log2(range_width / _STEP_DIVISOR)))
    coarse_derivative = evaluate_stencil(all_rows, steps).derivative
    is_consistent = np.abs(coarse_derivative - best.derivative) <= best.rounding_error
    return np.where(is_consistent, coarse_derivative, best.derivative)


def has_jump(
    spec: DesignSpec,
    expression: Expression,
    name: str,
    columns: Mapping[str, Column],
    limits: tuple[float, float],
) -> bool:
    """Return whether `expression` has a jump discontinuity in `name`.

    The expression is tested at each row and between `limits`. Discontinuous
    derivatives, poles and rounding error are not jump discontinuities.
    """
    if not len(rows := np.flatnonzero(~np.isnan(np.asarray(columns[name], float)))):
        return False
    columns = {key: column[rows] for key, column in columns.items()}
    function = bind_expression(spec, expression, name, columns)
    x = np.asarray(columns[name], float)
    low, high = min(limits[0], x.min()), max(limits[1], x.max())
    observed_points = x[_select_distinct_rows(x, _GRID_SIZE)]
    grid = np.union1d(np.linspace(low, high, _GRID_SIZE), observed_points)
    probe_rows = np.zeros(1, np.intp)
    for key in columns.keys() - {name}:
        distinct_rows = _select_distinct_rows(columns[key], _PROBE_ROW_COUNT)
        probe_rows = np.union1d(probe_rows, distinct_rows)
    # An error for arguments outside the domain does not imply a discontinuity.
    with np.errstate(all="ignore"), suppress(MLRegError):
        values = function(np.arange(len(x)), x)
        is_significant = _create_noise_filter(values)
        if _has_jump_at_rows(function, x, values, high - low or 1.0, is_significant):
            return True
        return _has_jump_on_grid(function, probe_rows, grid, is_significant)
    return False


def _create_noise_filter(row_values: Floats) -> _NoiseFilter:
    """Return a filter that ignores float32 rounding if small relative to the range."""
    median_magnitude = np.median(np.abs(row_values), axis=0)
    max_tolerance = _MAX_ROUNDING_FRACTION * np.ptp(row_values, axis=0)
    max_tolerance[max_tolerance == 0] = np.inf

    def is_significant(differences: Floats, values: Floats) -> Bools:
        magnitude = np.abs(values) + median_magnitude
        tolerance = np.minimum(_FLOAT32_TOLERANCE * magnitude, max_tolerance)
        return np.abs(differences) > tolerance + _FLOAT64_TOLERANCE * magnitude

    return is_significant


def _select_distinct_rows(column: Column, max_count: int) -> Ints:
    """Return rows of distinct values at evenly spaced ranks from minimum to maximum."""
    values = column.codes if isinstance(column, Factor) else column
    rows = np.unique(values, return_index=True)[1]
    return rows[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int)]


def _has_jump_at_rows(
    function: PointwiseFunction,
    x: Floats,
    values: Floats,
    range_width: float,
    is_significant: _NoiseFilter,
) -> bool:
    """Return whether f(x ± h) − f(x), for h near 1 ulp, exceeds half that at 4096h."""
    rows = np.arange(len(x))
    step = np.maximum(1e-15 * np.abs(x), 1e-30 * range_width)
    is_isolated = np.isfinite(values)
    for sign in (-1, 1):
        near, far = (function(rows, x + sign * k * step) - values for k in (1, 4096))
        if (is_significant(near, values) & (np.abs(near) > np.abs(far) / 2)).any():
            return True
        is_isolated &= np.isnan(near)  # A lookup table is defined only at its keys.
    return bool(is_isolated.any())


def _has_jump_on_grid(
    function: PointwiseFunction, rows: Ints, grid: Floats, is_significant: _NoiseFilter
) -> bool:
    """Subdivide each interval of `grid` repeatedly, at its most irregular increment."""
    intervals = np.tile(np.column_stack([grid[:-1], grid[1:]]), (len(rows), 1))
    rows = rows.repeat(len(grid) - 1)
    history: list[Floats] = []  # The values at the endpoints of `intervals`, by depth.
    while len(rows):
        x = np.linspace(intervals[:, 0], intervals[:, 1], _SUBINTERVALS + 1, axis=1)
        values = function(rows.repeat(x.shape[1]), x.ravel()).reshape(*x.shape, -1)
        increments = np.diff(values, axis=1)
        # Subtract a local quadratic, fitted by medians to be robust to a discontinuity.
        curvature = np.median(np.diff(increments, axis=1), axis=1, keepdims=True)
        increments -= curvature * np.arange(_SUBINTERVALS)[:, None]
        excess = np.abs(increments - np.median(increments, axis=1, keepdims=True))
        excess = np.where(is_significant(excess, values[:, 1:]), excess, 0).max(axis=2)
        endpoints = np.arange(len(x))[:, None], excess.argmax(axis=1)[:, None] + [0, 1]
        intervals, history = x[endpoints], [*history, values[endpoints]]
        resolution = 2 * _SUBINTERVALS * np.spacing(np.abs(intervals).max(axis=1))
        is_irregular = excess.any(axis=1)
        is_final = np.ptp(intervals, axis=1) < resolution
        is_final |= len(history) == _MAX_DEPTH
        if len(history) > _DEPTH_LAG:
            # Both one-sided limits converge at a jump discontinuity, but not at a pole.
            drift = np.abs(history[-1] - history[-1 - _DEPTH_LAG]).max(axis=1)
            jump_size = np.diff(history[-1], axis=1)[:, 0]
            is_jump = is_significant(jump_size, history[-1][:, 0])
            is_jump &= drift < _MAX_LIMIT_DRIFT * np.abs(jump_size)
            if (is_jump.any(axis=1) & is_irregular & is_final).any():
                return True
        is_active = is_irregular & ~is_final
        rows, intervals = rows[is_active], intervals[is_active]
        history = [endpoint_values[is_active] for endpoint_values in history]
    return False
