"""Stateful transforms: functions whose parameters are fitted to the training rows.

The keys of a state are part of the saved format. The parameter names of a ``_fit_``
function are the keywords of the formula function, with underscores for R's dots.
"""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import patsy
from numpy.typing import ArrayLike
lazy from scipy.interpolate import BSpline

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.quantiles import compute_order_statistics
from mlreg.errors import DataError, FormulaError, format_values
from mlreg.formula.functions import (
    Value,
    read_labels,
    read_levels,
    require_count,
    require_factor,
    require_finite,
    require_floats,
)
from mlreg.frames.factor import Column, Factor, find_level_indices
from mlreg.limits import check_basis_size

#: The fitted parameters of one call of a transform, by saved key.
type State = dict[str, Any]
#: The pairs (a_k, b_k) of `_fit_recurrence`, for k from 0 to the degree.
type _Recurrence = list[list[float]]
#: Linear constraints on spline coefficients, or "center".
type _Constraints = Floats | str | None

#: `find_unique_values` examines this many rows before it sorts all of them.
_UNIQUE_PREFIX_LENGTH = 1000
#: As in R, ``cut(x, n)`` extends the outer breaks by this fraction of the range.
_CUT_MARGIN = 0.001
#: As in R, a knot at a boundary moves this fraction of the distance to the next knot.
_TIED_KNOT_SHIFT = 1 / 8


@dataclass(frozen=True)
class Transform:
    """A function that is fitted to the training rows, and is then row-wise."""

    #: ``fit(statistics, *args, **kwargs)`` returns the state.
    fit: Callable[..., State]
    #: ``apply(state, *args)`` returns the values.
    apply: Callable[..., Column]


class ColumnStatistics:
    """Reductions over the training rows (axis 0), weighted by `freq_weights`.

    Transforms aggregate rows only through these methods, so a subclass can reduce over
    partitions by overriding those from `compute_sum_and_count` to `repeat_rows`.
    """

    def __init__(self, freq_weights: Floats | None = None) -> None:
        self.freq_weights = freq_weights

    def compute_sum_and_count(self, x: Floats) -> tuple[Floats, float]:
        """Return the sum of `x` and the number of rows."""
        if self.freq_weights is None:
            return x.sum(axis=0), len(x)
        return self.freq_weights @ x, float(self.freq_weights.sum())

    def compute_range(self, x: Floats) -> tuple[Floats, Floats]:
        """Return the minimum and the maximum of `x`."""
        return x.min(axis=0, initial=np.inf), x.max(axis=0, initial=-np.inf)

    def find_unique_values(self, x: Floats, min_count: int | None = None) -> Floats:
        """Return sorted distinct values, stopping early if `min_count` are found."""
        if not min_count:
            return np.unique(x)
        values = np.unique(x[:_UNIQUE_PREFIX_LENGTH])
        return values if len(values) >= min_count else np.unique(x)

    def compute_order_statistics(
        self, x: Floats, ranks: Floats, where: Bools | None
    ) -> Floats:
        """Return the values of ``x[where]`` that have the 0-based `ranks`."""
        x, weights = self._filter_rows(x, where)
        return compute_order_statistics(x, ranks, weights)

    def collect_levels(self, factor: Factor) -> Factor:
        """Return a factor with the levels of all training rows, and arbitrary codes."""
        return factor

    def repeat_rows(self, args: tuple) -> tuple:
        """Expand the weights into repeated rows, for a user's unweighted transform."""
        if (weights := self.freq_weights) is None:
            return args
        rows = np.repeat(np.arange(len(weights)), weights.astype(np.intp))
        return tuple(
            arg.take(rows, axis=0) if np.shape(arg)[:1] == weights.shape else arg
            for arg in args
        )

    def select_rows(self, is_selected: Bools) -> Self:
        """Return the statistics of a subset of the rows."""
        subset_statistics = copy.copy(self)
        if self.freq_weights is not None:
            subset_statistics.freq_weights = self.freq_weights[is_selected]
        return subset_statistics

    def count_rows(self, x: Floats, where: Bools | None = None) -> float:
        """Return the number of rows of ``x[where]``."""
        indicator = np.ones(len(x)) if where is None else 1.0 * where
        return float(self.compute_sum(indicator))

    def compute_sum(self, x: Floats) -> Floats:
        """Return the sum of `x`."""
        return self.compute_sum_and_count(x)[0]

    def compute_mean(self, x: Floats) -> Floats:
        """Return the mean of `x`."""
        total, row_count = self.compute_sum_and_count(x)
        return total / row_count

    def compute_variance(self, x: Floats, ddof: float = 1) -> Floats:
        """Return the variance of `x`, with the divisor ``row_count - ddof``."""
        total, row_count = self.compute_sum_and_count((x - self.compute_mean(x)) ** 2)
        return total / (row_count - ddof)

    def compute_quantiles(
        self, x: Floats, probs: ArrayLike, where: Bools | None = None
    ) -> Floats:
        """Return quantiles of ``x[where]`` by linear interpolation (R's type 7)."""
        probs = np.asarray(probs, float)
        if not ((probs >= 0) & (probs <= 1)).all():
            raise FormulaError(f"probs must be between 0 and 1, not {probs.tolist()}")
        if not probs.size:
            return probs
        if x.ndim != 1 or not (row_count := self.count_rows(x, where)):
            raise FormulaError(
                "a quantile requires one column, with at least one row in range"
            )
        fractional_ranks = (row_count - 1) * probs
        ranks = np.array([np.floor(fractional_ranks), np.ceil(fractional_ranks)])
        values = self.compute_order_statistics(x, ranks.ravel(), where)
        lower, upper = values.reshape(ranks.shape)
        return lower + fractional_ranks % 1 * (upper - lower)

    def _filter_rows(
        self, x: Floats, where: Bools | None
    ) -> tuple[Floats, Floats | None]:
        if where is None:
            return x, self.freq_weights
        return x[where], None if self.freq_weights is None else self.freq_weights[where]


def _fit_factor(
    statistics: ColumnStatistics,
    x: Value,
    levels: Sequence[Hashable] | None = None,
    labels: Sequence[Hashable] | None = None,
    ordered: bool | None = None,
) -> State:
    factor = statistics.collect_levels(require_factor(x))
    levels = (
        factor.drop_unused_levels().levels if levels is None else read_levels(levels)
    )
    labels = levels if labels is None else read_labels(labels)
    if len(labels) != len(levels):
        raise FormulaError(f"it has {len(labels)} labels for {len(levels)} levels")
    ordered = factor.is_ordered if ordered is None else bool(ordered)
    return {"levels": levels, "labels": labels, "ordered": ordered}


def _fit_relevel(statistics: ColumnStatistics, x: Value, ref: Any) -> State:
    factor = statistics.collect_levels(require_factor(x))
    levels, categories = factor.levels, factor.categories or factor.levels
    # As in R, a number is a 1-based index. An out-of-range number is a label.
    if not isinstance(ref, str | bool) and ref in range(1, len(categories) + 1):
        ref = categories[int(ref) - 1]
    (index,) = find_level_indices([ref], levels)
    if index < 0:
        raise FormulaError(f"{ref!r} is not among the levels {format_values(levels)}")
    levels = (levels[index], *levels[:index], *levels[index + 1 :])
    return {"levels": levels, "labels": levels, "ordered": False}


def _apply_factor(state: State, x: Value, *_: object) -> Factor:
    codes = require_factor(x).recode_levels(tuple(state["levels"]), "it")
    return _create_factor(state, codes)


def _create_factor(state: State, codes: Ints) -> Factor:
    """Return a declared factor, in which codes with equal labels are merged."""
    levels = tuple(dict.fromkeys(labels := state["labels"]))
    if len(levels) < len(labels):
        codes = find_level_indices(labels, levels)[codes]
    return Factor(codes, levels, is_declared=True, is_ordered=bool(state["ordered"]))


def _fit_cut(
    statistics: ColumnStatistics,
    x: Value,
    breaks: Value,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    dig_lab: int = 3,
    ordered_result: bool = False,
) -> State:
    breaks = np.sort(require_floats(breaks).ravel())
    if len(breaks) == 1:
        lower, upper = statistics.compute_range(require_finite(x))
        break_count = require_count(float(breaks[0]), "breaks", 2) + 1
        breaks = np.linspace(cast(float, lower), cast(float, upper), break_count)
        breaks[[0, -1]] += (upper - lower) * np.array([-_CUT_MARGIN, _CUT_MARGIN])
    if not (np.diff(breaks) > 0).all():
        raise DataError(f"the breaks {breaks.tolist()} must be distinct")
    interval_count = len(breaks) - 1
    if labels is None:
        digits = require_count(dig_lab, "dig.lab")
        labels = _format_intervals(breaks, right, include_lowest, digits)
    elif labels is not False and len(labels := read_labels(labels)) != interval_count:
        raise FormulaError(
            f"it has {len(labels)} labels for {interval_count} intervals"
        )
    endpoint_options = {"right": bool(right), "include_lowest": bool(include_lowest)}
    return {
        "breaks": breaks,
        "labels": labels,
        "ordered": ordered_result,
        **endpoint_options,
    }


def _format_intervals(
    breaks: Floats, right: bool, include_lowest: bool, digits: int
) -> list[str]:
    """Label intervals as R does, adding `digits` until the endpoints are distinct."""
    while len({f"{value:.{digits}g}" for value in breaks}) < len(breaks):
        digits += 1
    infinities = {-np.inf: "-Inf", np.inf: " Inf"}
    endpoints = [infinities.get(value, f"{value + 0.0:.{digits}g}") for value in breaks]
    template = "({},{}]" if right else "[{},{})"
    labels = [template.format(*pair) for pair in itertools.pairwise(endpoints)]
    if include_lowest:
        closed_index = 0 if right else -1
        labels[closed_index] = f"[{labels[closed_index][1:-1]}]"
    return labels


def _apply_cut(state: State, x: Value, *_: object) -> Column:
    x, breaks, right = require_floats(x), state["breaks"], state["right"]
    max_code = len(breaks) - 2
    codes = np.searchsorted(breaks, x, side="left" if right else "right") - 1
    if state["include_lowest"]:
        codes[x == breaks[0 if right else -1]] = 0 if right else max_code
    if (is_outside := (codes < 0) | (codes > max_code)).any():
        raise DataError(
            f"the values {format_values(np.unique(x[is_outside]))} lie outside the "
            "breaks; extend the breaks to -Inf and Inf, or pass include.lowest=TRUE"
        )
    return codes + 1.0 if state["labels"] is False else _create_factor(state, codes)


def _fit_center(statistics: ColumnStatistics, x: Value) -> State:
    return {"center": statistics.compute_mean(require_finite(x)), "scale": 1.0}


def _fit_scale(
    statistics: ColumnStatistics, x: Value, center: Value = True, scale: Value = True
) -> State:
    """Fit R's ``scale``, whose divisor is the root mean square about `center`."""
    x = require_finite(x)
    center = statistics.compute_mean(x) if center is True else require_floats(center)
    if scale is True:
        sum_of_squares, row_count = statistics.compute_sum_and_count((x - center) ** 2)
        scale = np.sqrt(sum_of_squares / (row_count - 1))
        _check_nonzero_range(statistics, x - center)
    return {"center": center, "scale": 1.0 if scale is False else require_floats(scale)}


def _fit_standardize(
    statistics: ColumnStatistics,
    x: Value,
    center: bool = True,
    rescale: bool = True,
    ddof: float = 0,
) -> State:
    x = require_finite(x)
    if rescale:
        _check_nonzero_range(statistics, x)
    return {
        "center": statistics.compute_mean(x) if center else 0.0,
        "scale": np.sqrt(statistics.compute_variance(x, ddof)) if rescale else 1.0,
    }


def _check_nonzero_range(statistics: ColumnStatistics, x: Floats) -> None:
    if np.any(np.equal(*statistics.compute_range(x))):
        raise DataError("a constant can't be scaled")


def _apply_scaling(state: State, x: Value, *_: object) -> Floats:
    return (require_floats(x) - state["center"]) / state["scale"]


def _create_statistic(compute_value: Callable[..., Floats]) -> Transform:
    """Create a transform that returns ``compute_value(statistics, x)`` as fitted."""

    def fit_state(
        statistics: ColumnStatistics,
        x: Value,
        *args: object,
        na_rm: bool = False,
        **kwargs: object,
    ) -> State:
        x = require_floats(x)
        if na_rm and x.ndim == 1 and not (is_present := ~np.isnan(x)).all():
            x, statistics = x[is_present], statistics.select_rows(is_present)
        return {"value": compute_value(statistics, require_finite(x), *args, **kwargs)}

    return Transform(fit_state, lambda state, *_: require_floats(state["value"]))


def _create_extremum(range_index: int, reduce: Callable[..., Floats]) -> Transform:
    def compute_value(statistics: ColumnStatistics, x: Floats, *args: object) -> Floats:
        if args:
            raise FormulaError("to compare values within each row, use pmin or pmax")
        return reduce(statistics.compute_range(x)[range_index])

    return _create_statistic(compute_value)


def _fit_poly(
    statistics: ColumnStatistics,
    x: Floats,
    *others: Any,
    degree: int = 1,
    raw: bool = False,
) -> State:
    if len(others) == 1 and np.ndim(others[0]) == 0:
        degree, others = others[0], ()
    if any(np.ndim(column) != 1 for column in (x, *others)):
        raise FormulaError(
            "write poly(x, 2), poly(x, 2, raw=True) or poly(x, z, degree=2)"
        )
    degree = require_count(degree, "degree")
    check_basis_size(math.comb(degree + len(others) + 1, degree) - 1, degree)
    columns = [require_finite(column) for column in (x, *others)]
    recurrences = [
        None if raw else _fit_recurrence(statistics, column, degree)
        for column in columns
    ]
    return {"degree": degree, "recurrences": recurrences}


def _fit_recurrence(
    statistics: ColumnStatistics, x: Floats, degree: int
) -> _Recurrence:
    """Fit polynomials that are orthonormal on `x`, by the Stieltjes procedure.

    With p_0 = 1 / b_0, they satisfy b_k p_k = (x - a_k) p_{k-1} - b_{k-1} p_{k-2},
    where a_k = sum(x p_{k-1}²) is the shift and b_k the norm of the right-hand side.
    """
    if len(statistics.find_unique_values(x, degree + 1)) <= degree:
        raise DataError(
            "the degree must be less than the number of distinct values, "
            f"but degree={degree}"
        )
    norm = math.sqrt(statistics.count_rows(x))
    recurrence, polynomial = [[0.0, norm]], np.full(len(x), 1 / norm)
    previous_polynomial: Floats | float = 0.0
    for _ in range(degree):
        shift = float(statistics.compute_sum(x * polynomial**2))
        next_polynomial = (x - shift) * polynomial - norm * previous_polynomial
        norm = math.sqrt(statistics.compute_sum(next_polynomial**2))
        recurrence.append([shift, norm])
        previous_polynomial, polynomial = polynomial, next_polynomial / norm
    return recurrence


def _evaluate_polynomials(
    x: Floats, degree: int, recurrence: _Recurrence | None
) -> list[Floats | float]:
    """Return 1 and p_1 to p_degree, which are raw powers if `recurrence` is None."""
    if recurrence is None:
        return [1.0, *(x**power for power in range(1, degree + 1))]
    values: list[Floats | float] = [0.0, 1 / recurrence[0][1]]
    for (_, previous_norm), (shift, norm) in itertools.pairwise(recurrence):
        values.append(((x - shift) * values[-1] - previous_norm * values[-2]) / norm)
    return [1.0, *values[2:]]


def _apply_poly(state: State, *columns: Value) -> Floats:
    """Return the products of polynomials whose total degree is from 1 to the degree."""
    degree = require_count(state["degree"], "degree")
    products: list[tuple[int, Floats | float]] = [(0, 1.0)]
    for x, recurrence in zip(columns, state["recurrences"], strict=False):
        polynomials = _evaluate_polynomials(require_floats(x), degree, recurrence)
        products = [
            (product_degree + power, product * polynomial)
            for power, polynomial in enumerate(polynomials)
            for product_degree, product in products
            if product_degree + power <= degree
        ]
    return np.array([product for _, product in products[1:]]).T


def _fit_bs(
    statistics: ColumnStatistics,
    x: Value,
    df: int | None = None,
    knots: Value | None = None,
    degree: int = 3,
    intercept: bool = False,
    boundary_knots: Value | None = None,
    *,
    include_intercept: bool = False,
    lower_bound: Floats | None = None,
    upper_bound: Floats | None = None,
) -> State:
    x, degree = require_finite(x), require_count(degree, "degree")
    check_basis_size(degree, degree)
    intercept = bool(intercept or include_intercept)
    if boundary_knots is None:
        boundary_knots = _compute_bounds(statistics, x, lower_bound, upper_bound)
    knots = _compute_knots(statistics, x, df, knots, boundary_knots, degree + intercept)
    return {"knots": knots, "degree": degree, "intercept": intercept}


def _fit_ns(
    statistics: ColumnStatistics,
    x: Value,
    df: int | None = None,
    knots: Value | None = None,
    intercept: bool = False,
    boundary_knots: Value | None = None,
) -> State:
    x, intercept = require_finite(x), bool(intercept)
    bounds = statistics.compute_range(x) if boundary_knots is None else boundary_knots
    knots = _compute_knots(statistics, x, df, knots, bounds, 1 + intercept)
    return {"knots": knots, "intercept": intercept}


def _compute_bounds(
    statistics: ColumnStatistics, x: Floats, lower: Floats | None, upper: Floats | None
) -> tuple[Floats, Floats]:
    minimum, maximum = statistics.compute_range(x)
    return minimum if lower is None else lower, maximum if upper is None else upper


def _compute_knots(
    statistics: ColumnStatistics,
    x: Floats,
    df: int | None,
    knots: Value | None,
    bounds: Value,
    min_df: int,
) -> Floats:
    """Return the boundary and interior knots. `knots` defaults to quantiles."""
    lower, upper = np.sort(require_finite(bounds))
    if lower == upper:
        raise DataError(
            "a spline requires more than one distinct value, "
            f"but both boundary knots are {lower:g}"
        )
    if knots is not None:
        interior_knots = np.sort(require_finite(knots).ravel())
        check_basis_size(len(interior_knots) + min_df)
    else:
        df = min_df if df is None else require_count(df, "df", min_df)
        check_basis_size(df)
        probs = np.linspace(0, 1, df - min_df + 2)[1:-1]
        interior_knots = statistics.compute_quantiles(
            x, probs, (x >= lower) & (x <= upper)
        )
        for bound, select_nearest_knot in (lower, np.min), (upper, np.max):
            if (is_tied := interior_knots == bound).any() and not is_tied.all():
                distance = select_nearest_knot(interior_knots[~is_tied]) - bound
                interior_knots[is_tied] += distance * _TIED_KNOT_SHIFT
    if np.any((interior_knots <= lower) | (interior_knots >= upper)):
        raise DataError(
            f"the knots {interior_knots.tolist()} must lie strictly between the "
            f"boundaries {lower:g} and {upper:g}; pass other knots= or "
            "Boundary.knots="
        )
    return np.concatenate([[lower], interior_knots, [upper]])


def _create_bspline_basis(state: State, degree: int) -> BSpline:
    """Return the vector of B-splines, which extrapolates its boundary polynomials."""
    knots = require_floats(state["knots"])
    padded_knots = np.pad(knots, require_count(degree, "degree"), mode="edge")
    coefficients = np.eye(len(padded_knots) - degree - 1)[
        :, 0 if state["intercept"] else 1 :
    ]
    return BSpline(padded_knots, coefficients, degree)


def _apply_bs(state: State, x: Value, *_: object) -> Floats:
    return _create_bspline_basis(state, state["degree"])(require_floats(x))


def _apply_ns(state: State, x: Value, *_: object) -> Floats:
    """Evaluate the natural cubic splines, which are linear outside the boundaries."""
    x, basis = require_floats(x), _create_bspline_basis(state, 3)
    bounds = [state["knots"][0], state["knots"][-1]]
    # The null space of the second derivatives at the boundaries. Adding 0.0 turns -0.0
    # into 0.0, so that the Householder reflections have the same signs as R's.
    null_space = np.linalg.qr(basis(bounds, 2).T + 0.0, mode="complete").Q[:, 2:]
    clipped_x = x.clip(*bounds)
    values = basis(clipped_x)
    rows = np.flatnonzero(x != clipped_x)
    values[rows] += (x - clipped_x)[rows, None] * basis(clipped_x[rows], 1)
    return values @ null_space


def _create_cubic_spline(spline: Callable[..., Floats], fixed_df: int) -> Transform:
    """Wrap patsy's `cr` or `cc`, whose df is `fixed_df` + the interior knot count."""

    def fit_state(
        statistics: ColumnStatistics,
        x: Value,
        df: int | None = None,
        knots: Floats | None = None,
        lower_bound: Floats | None = None,
        upper_bound: Floats | None = None,
        constraints: _Constraints = None,
    ) -> State:
        x = require_finite(x)
        lower, upper = _compute_bounds(statistics, x, lower_bound, upper_bound)
        if df is None:
            check_basis_size(np.asarray(knots).size + fixed_df)
        else:
            check_basis_size(require_count(df, "df"))
            removed_df = 0 if constraints is None else len(np.atleast_2d(constraints))
            min_df = fixed_df - removed_df
            knot_count = require_count(df, "df", max(min_df, 1)) - min_df
            if knots is None:
                values = statistics.find_unique_values(x[(x >= lower) & (x <= upper)])
                knots = np.quantile(values, np.linspace(0, 1, knot_count + 2)[1:-1])
            elif len(np.unique(knots)) != knot_count:
                raise FormulaError(
                    f"df={df} requires {knot_count} knots, not {len(np.unique(knots))}"
                )
        state = {"knots": knots, "lower_bound": lower, "upper_bound": upper}
        if _is_centering(constraints):
            constraints = statistics.compute_mean(spline(x, **state))
        return {**state, "constraints": constraints}

    return Transform(fit_state, lambda state, x, *_: spline(require_floats(x), **state))


def _fit_te(
    statistics: ColumnStatistics, *bases: Floats, constraints: _Constraints = None
) -> State:
    check_basis_size(math.prod(math.prod(np.shape(basis)[1:]) for basis in bases))
    if _is_centering(constraints):
        constraints = statistics.compute_mean(patsy.te(*map(require_finite, bases)))
    return {"constraints": constraints}


def _apply_te(state: State, *bases: Value) -> Floats:
    return patsy.te(*map(require_floats, bases), constraints=state["constraints"])


def _is_centering(constraints: _Constraints) -> bool:
    return isinstance(constraints, str) and constraints == "center"


#: The transforms, by their names in a formula.
TRANSFORMS = frozendict(
    factor=Transform(_fit_factor, _apply_factor),
    as_factor=Transform(_fit_factor, _apply_factor),
    ordered=Transform(
        lambda *args, **kwargs: _fit_factor(*args, **kwargs) | {"ordered": True},
        _apply_factor,
    ),
    relevel=Transform(_fit_relevel, _apply_factor),
    cut=Transform(_fit_cut, _apply_cut),
    center=Transform(_fit_center, _apply_scaling),
    scale=Transform(_fit_scale, _apply_scaling),
    standardize=Transform(_fit_standardize, _apply_scaling),
    poly=Transform(_fit_poly, _apply_poly),
    bs=Transform(_fit_bs, _apply_bs),
    ns=Transform(_fit_ns, _apply_ns),
    cr=_create_cubic_spline(patsy.cr, fixed_df=2),
    cc=_create_cubic_spline(patsy.cc, fixed_df=1),
    te=Transform(_fit_te, _apply_te),
    mean=_create_statistic(lambda stats, x: stats.compute_mean(x)),
    var=_create_statistic(lambda stats, x: stats.compute_variance(x)),
    sd=_create_statistic(lambda stats, x: np.sqrt(stats.compute_variance(x))),
    median=_create_statistic(lambda stats, x: stats.compute_quantiles(x, 0.5)),
    quantile=_create_statistic(
        lambda stats, x, probs=(0, 0.25, 0.5, 0.75, 1): stats.compute_quantiles(
            x, probs
        )
    ),
    min=_create_extremum(0, np.min),
    max=_create_extremum(1, np.max),
)
