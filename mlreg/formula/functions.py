"""The stateless operators and functions of a formula, with R's semantics.

A condition is a boolean array, or a Factor of False and True if it has missing values.
The caller prefixes an error message with the name of the term, to which "it" refers.
Parameter names are those that a formula passes by keyword.
"""

import datetime
import functools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from mlreg._typing import Bools, Floats, Ints
from mlreg.errors import DataError, FormulaError, format_values
from mlreg.frames.columns import (
    as_array,
    as_factor,
    build_boolean_column,
    decode_column,
    factorize_column,
    is_boolean_column,
    to_floats,
)
from mlreg.frames.factor import (
    Column,
    Factor,
    find_level_indices,
    format_level,
    normalize_level,
)
from mlreg.limits import MAX_COEFFICIENTS

#: The value of a subexpression: one element per row, a scalar, or a list of constants.
type Value = Column | pd.Series | float | str | Sequence[object]
type Levels = tuple[Hashable, ...]
type Columns = Mapping[str, Column]
#: The user's functions and constants, by name.
type Scope = Mapping[str, object]
#: An array of numbers, booleans or dates.
type _Array = np.ndarray | pd.api.extensions.ExtensionArray

_BOOLEAN_LABELS = {"True": True, "TRUE": True, "False": False, "FALSE": False}
#: The number of decimal digits that a float64 always preserves.
_FLOAT64_DIGITS = 15
#: The fraction of a step by which ``seq`` may exceed its end, as in R.
_SEQUENCE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class RContrast:
    """A contrast whose full-rank coding is by indicators, unlike patsy's."""

    #: The reduced-rank coding, or the index of the reference level.
    coding: patsy.Sum | patsy.Poly | patsy.Helmert | int
    #: The level count that the user stated, as in ``contr.sum(3)``.
    n: int | None = None


def create_treatment_contrast(n: int | None = None, base: int = 1) -> RContrast:
    """Return R's ``contr.treatment``, whose `base` is 1-based."""
    return RContrast(int(base) - 1, n)


def is_numeric(values: Value) -> bool:
    """Whether `values` are numbers or booleans, some of which may be missing."""
    if isinstance(values, Factor):
        return is_boolean_column(values)
    dtype = values.dtype if hasattr(values, "dtype") else np.asarray(values).dtype
    return dtype.kind in "biuf"


def is_text(values: Value) -> bool:
    """Whether `values` are labels: text, categories or other objects."""
    if isinstance(values, Factor):
        return not is_boolean_column(values)
    kind = getattr(getattr(values, "dtype", None), "kind", "f")
    return isinstance(values, str) or kind in "OU"


def is_na(values: Value) -> Bools:
    """Return the mask of missing values."""
    if isinstance(values, Factor):
        return values.codes < 0
    return np.asarray(pd.isna(values))


def _is_categorical(values: Value) -> bool:
    if isinstance(values, Factor):
        return values.is_declared
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)


def _has_bool_dtype(values: Value) -> bool:
    return getattr(values, "dtype", None) == np.dtype(bool)


def _is_temporal(array: _Array) -> bool:
    return array.dtype.kind in "mM" or isinstance(array.dtype, pd.PeriodDtype)


def require_floats(values: Value) -> Floats:
    """Convert numbers or booleans to floats. Text is an error, and is not parsed."""
    if not is_numeric(values):
        raise DataError("it requires numbers, not text or a factor")
    if isinstance(values, Factor):
        return to_floats(values, "it")
    if isinstance(values, pd.Series):
        return pd.Series.to_numpy(values, float, na_value=np.nan)
    return np.asarray(values, float)


def require_finite(values: Value) -> Floats:
    """Convert `values` to floats, all of which must be finite."""
    array = require_floats(values)
    if not np.isfinite(array).all():
        raise DataError("its argument is infinite or NaN in some rows")
    return array


def require_count(value: float, name: str, minimum: int = 1) -> int:
    """Convert the argument `name` to an integer from `minimum` to the column limit."""
    if np.ndim(value) or not minimum <= value <= MAX_COEFFICIENTS or value % 1:
        bounds = f"from {minimum} to {MAX_COEFFICIENTS:,}"
        raise FormulaError(f"{name} must be an integer {bounds}, not {value}")
    return int(value)


def require_factor(values: Value) -> Factor:
    """Convert `values` to a factor with no missing value and a bounded level count."""
    factor = factorize_column(as_array(values), "its argument")
    if len(factor.levels) > MAX_COEFFICIENTS:
        limit_note = f"the limit is {MAX_COEFFICIENTS:,} coefficients"
        raise DataError(f"it has {len(factor.levels):,} levels, and {limit_note}")
    if factor.codes.min(initial=0) < 0:
        raise DataError("its argument is missing or NaN in some rows")
    return factor if factor is values else factor.sort_levels()


def read_labels(values: Sequence[Hashable]) -> Levels:
    """Normalize a ``labels=`` argument, which is a sequence or a scalar."""
    is_scalar = np.ndim(values) == 0  # type: ignore[arg-type]
    return tuple(map(normalize_level, [values] if is_scalar else values))


def read_levels(values: Sequence[Hashable]) -> Levels:
    """Normalize a ``levels=`` argument, whose elements must be distinct."""
    levels = read_labels(values)
    if len(set(levels)) < len(levels):
        raise FormulaError(f"the levels {format_values(levels)} must be distinct")
    return levels


def _read_condition(values: Value) -> Bools | Floats:
    """Return booleans, or floats that are 0, 1 or NaN."""
    if _has_bool_dtype(values):
        return np.asarray(values)
    array = require_floats(values)
    if not ((array == 0) | (array == 1) | np.isnan(array)).all():
        raise DataError("a condition must be true or false, such as (x > 0)")
    return array


def promote_booleans(values: Value) -> Value:
    """Convert booleans to floats, and return other values unchanged."""
    if isinstance(values, Factor) and is_boolean_column(values):
        return require_floats(values)
    return operator.mul(values, 1.0) if _has_bool_dtype(values) else values


def apply_arithmetic(name: str, *operands: Value) -> Value:
    """Apply ``operator.<name>`` in floating point, so that True + True is 2."""
    function = getattr(operator, name)
    if name == "add" and all(isinstance(x, list) or is_text(x) for x in operands):
        arrays = (np.asarray(x) if isinstance(x, Factor) else x for x in operands)
        return function(*arrays)
    if any(isinstance(x, pd.Series) for x in operands):  # A Series may contain dates.
        return function(*map(promote_booleans, operands))
    result = function(*map(require_floats, operands))
    if all(type(x) is int for x in operands) and abs(result) < 2**53:
        return int(result) if result % 1 == 0 else result
    return result


def combine_conditions(name: str, *operands: Value) -> Column:
    """Apply "logical_and", "logical_or" or "logical_not" in three-valued logic."""
    conditions = [_read_condition(operand) for operand in operands]
    if name == "logical_not":
        return build_boolean_column(conditions[0] == 0, np.isnan(conditions[0]))
    if all(condition.dtype == bool for condition in conditions):
        return functools.reduce(getattr(np, name), conditions)
    absorbing = name == "logical_or"  # TRUE | NA is TRUE, and FALSE & NA is FALSE.
    is_absorbed = functools.reduce(np.logical_or, (x == absorbing for x in conditions))
    is_missing = functools.reduce(np.logical_or, map(np.isnan, conditions))
    return build_boolean_column(is_absorbed == absorbing, is_missing & ~is_absorbed)


def ifelse(test: Value, yes: Value, no: Value) -> Column:
    """Select `yes` or `no` in each row: R's ``ifelse``."""
    for branch, other in (yes, no), (no, yes):
        if _is_categorical(branch) and (_is_categorical(other) or not is_text(other)):
            raise DataError(
                "R would return the integer codes of the factor, not its labels; wrap "
                "the factor in as.character() for labels, or as.numeric() for codes"
            )
    return select_values(_read_condition(test), yes, no)


def select_values(test: Value, yes: Value, no: Value) -> Column:
    """Return ``np.where(test, yes, no)``, but missing where `test` is missing."""
    condition = np.asarray(test) if _has_bool_dtype(test) else require_floats(test)
    is_missing = np.isnan(condition)
    if not (is_numeric(yes) and is_numeric(no)):
        values = np.where(condition, np.asarray(yes, object), np.asarray(no, object))
        return np.where(is_missing, np.nan, values)
    values = np.where(condition, require_floats(yes), require_floats(no))
    if is_missing.any():
        values = np.where(is_missing, np.nan, values)
    # As in R, the constant NA is a boolean.
    if all(is_boolean_column(branch) or branch is np.nan for branch in (yes, no)):
        return build_boolean_column(values == 1, np.isnan(values))
    return values


def compare_values(name: str, left: Value, right: Value) -> Column:
    """Apply ``operator.<name>``, "in" or "not in".

    As in R, a comparison with a missing value is missing, and membership never is.
    Operands of different types are an error, since the result would be constant.
    """
    if name in ("in", "not in"):
        return _test_membership(left, right) == (name == "in")
    if name in ("is_", "is_not"):
        raise FormulaError("'is' does not compare rows; use == or is.na()")
    is_missing = is_na(left) | is_na(right)
    if is_missing.all():  # An all-missing column has no type to check.
        return build_boolean_column(is_missing, is_missing)
    arrays = _coerce_operands(left, right, is_ordering=name not in ("eq", "ne"))
    # A pandas array broadcasts a scalar, but not an array of length 1.
    is_broadcast = len(arrays[0]) != len(arrays[1])
    operands = (x[0] if is_broadcast and len(x) == 1 else x for x in arrays)
    return build_boolean_column(getattr(operator, name)(*operands), is_missing)


def _test_membership(values: Value, members: Any) -> Bools:
    if isinstance(members, Factor):
        raise FormulaError("%in% must be followed by constants, such as c('a', 'b')")
    is_list = np.iterable(members) and not isinstance(members, str)
    series = pd.Series(list(members) if is_list else [members], dtype=object)
    is_missing = is_na(values)
    is_member = is_missing & series.isna().any()
    if series.notna().any() and not is_missing.all():
        left, right = _coerce_operands(values, series.dropna().infer_objects())
        return is_member | (pd.Index(left).isin(right) & ~is_missing)
    return is_member


def _coerce_operands(
    left: Value, right: Value, is_ordering: bool = False
) -> tuple[_Array, _Array]:
    """Return arrays whose comparison equals that of the non-missing operands."""
    first, second = _read_operand(left, is_ordering), _read_operand(right, is_ordering)
    if is_swapped := _get_type_precedence(second) > _get_type_precedence(first):
        first, second = second, first
    arrays: tuple[_Array, _Array]
    if not isinstance(first, Factor):
        if _is_temporal(first) != _is_temporal(second):
            raise DataError("it compares dates or durations with numbers")
        arrays = first, second
    elif is_ordering and first.is_declared:
        arrays = _rank_categories(first, factorize_column(second, "its argument"))
    elif not isinstance(second, Factor):
        arrays = _coerce_labels(first, second, is_ordering)
    elif is_ordering:
        arrays = _rank_text(first, second)
    else:
        recoded_codes = find_level_indices(first.levels, second.levels)[first.codes]
        arrays = recoded_codes, second.codes
    return arrays[::-1] if is_swapped else arrays


def _read_operand(values: Value, is_ordering: bool) -> _Array | Factor:
    """Return an array of numbers, booleans or dates if possible, or else a Factor."""
    array = as_array(values)
    if not isinstance(array, Factor):
        array = array if array.ndim else array.reshape(1)
        if _is_temporal(array):
            return pd.array(array, copy=False)
        array = array if array.ndim > 1 else decode_column(array, "its argument")
    if not isinstance(array, Factor) or (is_ordering and array.is_declared):
        return array
    if any(isinstance(level, str) for level in array.levels):
        return array
    levels = pd.Index(array.levels, tupleize_cols=False)
    if all(type(level) is datetime.date for level in array.levels):
        levels = pd.to_datetime(levels)
    if _is_temporal(levels):
        return levels.array[array.codes]
    return levels.to_numpy()[array.codes] if levels.dtype.kind in "biuf" else array


def _get_type_precedence(operand: _Array | Factor) -> int:
    """Return 2 for a declared factor, 1 for text and 0 for other values."""
    return 1 + operand.is_declared if isinstance(operand, Factor) else 0


def _coerce_labels(
    labels: Factor, values: _Array, is_ordering: bool
) -> tuple[_Array, _Array]:
    """Parse `labels` as the type of `values`, or else match `values` by their text."""
    try:
        if _is_temporal(values):
            return pd.array(labels.levels, values.dtype)[labels.codes], values
        if not is_ordering:  # R would order numbers as text, so that 10 < "9".
            parsed_levels = [
                _BOOLEAN_LABELS.get(str(level), level) for level in labels.levels
            ]
            return pd.to_numeric(np.array(parsed_levels, object))[labels.codes], values
    except TypeError, ValueError:
        pass
    factor = factorize_column(values, "its argument")
    codes = find_level_indices(factor.levels, labels.levels)
    if is_ordering or codes.min() < 0:
        text_levels = [level for level in labels.levels if isinstance(level, str)]
        raise DataError(
            f"it compares text ({format_values(text_levels or labels.levels, 4)}) with "
            f"values of another type ({format_values(factor.levels, 4)}); put a label "
            "in quotes, or convert the column (pd.read_stata and pd.read_spss keep the "
            "numbers with convert_categoricals=False)"
        )
    return labels.codes, codes[factor.codes]


def _rank_categories(left: Factor, right: Factor) -> tuple[Ints, Ints]:
    """Rank the labels of both operands in the declared order of `left`."""
    if not left.is_ordered:
        raise DataError("the levels of an unordered factor have no order to compare")
    levels = left.categories or left.levels
    return left.recode_levels(levels, "it"), right.recode_levels(
        levels, "the comparison"
    )


def _rank_text(left: Factor, right: Factor) -> tuple[Ints, Ints]:
    """Rank the labels of both operands in collation order."""
    levels = tuple(dict.fromkeys(left.levels + right.levels))
    if len(set(map(type, levels))) > 1:
        examples = format_values(levels, 4)
        raise DataError(f"it orders values of different types: {examples}")
    sorted_levels = Factor(np.arange(len(levels)), levels).sort_levels().levels
    return left.recode_levels(sorted_levels, "it"), right.recode_levels(
        sorted_levels, "it"
    )


def as_numeric(x: Value) -> Floats:
    """Parse text as numbers. As in R, a declared factor yields 1-based codes."""
    if not is_text(x):
        return require_floats(x)
    factor = as_factor(x)
    if factor.is_declared:
        codes = factor.recode_levels(factor.categories or factor.levels, "it")
        return np.where(codes < 0, np.nan, codes + 1.0)
    values = pd.to_numeric(np.array(factor.levels, object), errors="coerce")
    if invalid_labels := [factor.levels[i] for i in np.flatnonzero(pd.isna(values))]:
        raise DataError(f"{format_values(invalid_labels)} can't be parsed as a number")
    return np.append(values, np.nan)[factor.codes]


def as_character(x: Value) -> Factor:
    """Convert `x` to text. As in R, booleans are "TRUE" and "FALSE"."""
    factor = as_factor(x)
    labels = tuple(
        str(level).upper() if type(level) is bool else format_level(level)
        for level in factor.levels
    )
    return Factor(factor.codes, labels).sort_levels()


def declare_factor(
    data: Value, contrast: object = None, levels: Sequence[Hashable] | None = None
) -> Factor:
    """Convert `data` to a declared factor: patsy's ``C``."""
    factor = require_factor(data)
    if levels is not None:
        levels = read_levels(levels)
        factor = Factor(factor.recode_levels(levels, "it"), levels)
    contrast = factor.contrast if contrast is None else contrast
    return replace(factor, is_declared=True, contrast=contrast)


def cross_factors(*columns: Value, sep: str = ".", drop: bool = True) -> Factor:
    """Combine factors, with the first varying fastest: R's ``interaction``."""
    first, *other_factors = map(require_factor, columns)
    codes, labels = first.codes, [format_level(level) for level in first.levels]
    for factor in other_factors:
        cell_codes = factor.codes * len(labels) + codes
        cells, codes = np.unique(cell_codes, return_inverse=True)
        pairs = (divmod(cell, len(labels)) for cell in cells.tolist())
        labels = [labels[i] + sep + format_level(factor.levels[j]) for j, i in pairs]
    if len(set(labels)) < len(labels):
        raise FormulaError(f"two combinations have the same name; change {sep=}")
    return Factor(codes, tuple(labels), is_declared=True)


def concatenate_values(*values: np.ndarray | float | str) -> np.ndarray:
    """Concatenate scalars and lists into one vector: R's ``c``."""
    items = [item for value in values for item in np.atleast_1d(value).tolist()]
    return np.array(items, object if any(isinstance(v, str) for v in items) else None)


def create_sequence(
    start: float, to: float, by: float | None = None, length_out: int | None = None
) -> Floats:
    """Return evenly spaced numbers, including both endpoints: R's ``seq``."""
    if np.ndim(start) or np.ndim(to):
        raise FormulaError(
            "the endpoints of a sequence must be scalars; for a product, write a * b"
        )
    if length_out is not None:
        return np.linspace(start, to, require_count(length_out, "length.out"))
    step = (1.0 if to >= start else -1.0) if by is None else by
    step_count = np.floor((to - start) / step + _SEQUENCE_TOLERANCE)
    length = require_count(step_count + 1, "the length of a sequence")
    return start + step * np.arange(length, dtype=float)


def stack_columns(*columns: np.ndarray) -> Floats:
    """Stack columns into a matrix, and broadcast scalars: R's ``cbind``."""
    if not (lengths := [len(column) for column in columns if np.ndim(column)]):
        raise FormulaError("cbind requires a column")
    arrays = map(require_floats, columns)
    return np.column_stack([x if x.ndim else np.full(max(lengths), x) for x in arrays])


def compute_log(x: Value, base: float | None = None) -> Floats:
    """Return the logarithm of `x`, natural by default."""
    logarithm = np.log(require_floats(x))
    return logarithm if base is None else logarithm / np.log(base)


def round_to_digits(x: Value, digits: float = 0) -> Floats:
    """Round as R 4 does: to the nearer of the two adjacent decimals, ties to even.

    ``np.round(0.15, 1)`` is 0.2, although the float 0.15 is nearer to 0.1.
    """
    x, digits = require_floats(x), math.floor(digits + 0.5)
    if digits == 0:
        return np.rint(x)
    magnitude, scale = np.abs(x), 10.0**digits
    lower_integer = np.floor(magnitude * scale)
    lower, upper = lower_integer / scale, np.ceil(magnitude * scale) / scale
    lower_error, upper_error = magnitude - lower, upper - magnitude
    is_even_tie = (lower_error == upper_error) & (lower_integer % 2 == 0)
    is_lower = (lower_error < upper_error) | is_even_tie
    # Rounding to more significant digits than a float has leaves `x` unchanged.
    is_exact = digits + (np.frexp(x)[1] - 0.5) * math.log10(2) > _FLOAT64_DIGITS
    return np.where(is_exact, x, np.copysign(np.where(is_lower, lower, upper), x))


def create_row_reducer(ufunc: np.ufunc, na_rm_ufunc: np.ufunc) -> Callable[..., Floats]:
    """Create R's ``pmin`` or ``pmax``. `na_rm_ufunc` is `ufunc`, but ignores NaN."""
    return lambda *columns, na_rm=False: functools.reduce(
        na_rm_ufunc if na_rm else ufunc, map(require_floats, columns)
    )
