"""Conversion of columns of any library and dtype to numbers, booleans or factors.

A `RawColumn` may have missing values (NaN, or the code -1), be of any numeric dtype and
share the user's memory. `copy_column` converts it to a `Column`.
"""

from collections.abc import Callable, Hashable
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
lazy import polars as pl
lazy import pyarrow as pa  # type: ignore[import-untyped]
lazy import pyarrow.compute as pc  # type: ignore[import-untyped]

from mlreg._typing import Bools, Floats, Ints, UserInput
from mlreg.errors import DataError
from mlreg.frames.factor import Column, Factor, normalize_level

#: Every float32 of at least this magnitude is an integer, and is not rounded.
_MIN_INTEGER_MAGNITUDE = 2**23
#: float32 preserves any six significant digits, and nine identify any float32.
_DIGIT_COUNTS = 6, 7, 8, 9
#: An ordered numeric Categorical with more levels is treated as a labelled number.
_MAX_ORDINAL_LEVELS = 30

type RawColumn = np.ndarray | Factor


def is_dask(data: object) -> bool:
    """Whether `data` is a Dask collection."""
    return hasattr(type(data), "__dask_graph__")


def get_backing_array(values: pd.Series | pd.Index) -> UserInput:
    """Return the NumPy or pandas array that stores `values`."""
    return values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array


def get_column_array(frame: pd.DataFrame, position: int) -> UserInput:
    """Return the array of one column of `frame`, without a copy."""
    # The public accessors build a Series, which takes 30 µs instead of 0.6 µs.
    return frame._get_column_array(position)


def copy_frame_arrays(
    frame: pd.DataFrame,
) -> tuple[dict[int, object], dict[int, UserInput]]:
    """Return copies of the mutable columns, and the ArrowDtype columns, by position."""
    copies: dict[int, object] = {}
    arrow_columns = {}
    # DataFrame.copy also consolidates the blocks, which takes several times as long.
    for block in frame._mgr.blocks:
        values, positions = block.values, block.mgr_locs.as_array.tolist()
        if values.ndim == 2:
            for i, position in enumerate(positions):
                copies[position] = values[i].copy()
        elif isinstance(values.dtype, pd.ArrowDtype):
            arrow_columns[positions[0]] = values.__arrow_array__()
        elif not isinstance(values, pd.arrays.ArrowExtensionArray):
            copies[positions[0]] = values.copy()
    return copies, arrow_columns


def round_to_float32_decimal(values: ArrayLike) -> Floats:
    """Return the shortest decimal that has the same float32 as each value.

    Stata stores 0.1 as the float32 0.10000000149, which is not the float64 0.1.
    """
    with np.errstate(all="ignore"):
        float32_values = np.array(values, np.float32).ravel()
        rounded_values = float32_values.astype(float)
        magnitude = np.abs(rounded_values)
        pending_indices = np.flatnonzero(
            (magnitude > 0) & (magnitude < _MIN_INTEGER_MAGNITUDE)
        )
        exponent = np.floor(np.log10(magnitude[pending_indices]))
        for digit_count in _DIGIT_COUNTS:
            scale = 10.0 ** np.maximum(digit_count - 1 - exponent, 0)
            decimal = np.rint(rounded_values[pending_indices] * scale) / scale
            is_match = decimal.astype(np.float32) == float32_values[pending_indices]
            rounded_values[pending_indices[is_match]] = decimal[is_match]
            pending_indices, exponent = pending_indices[~is_match], exponent[~is_match]
    return rounded_values.reshape(np.shape(values))


def restore_decimals(values: Floats) -> Floats:
    """Replace each value that is exactly a float32 by its shortest decimal."""
    with np.errstate(over="ignore"):
        is_float32 = values.astype(np.float32) == values
    return np.where(is_float32, round_to_float32_decimal(values), values)


def as_array(values: UserInput) -> UserInput:
    """Return a NumPy or pandas array for any library's column, a list or a scalar."""
    if type(values) is np.ndarray or isinstance(values, Factor):
        return values
    if isinstance(values, float | int):
        return np.asarray(values)
    if isinstance(values, pd.Series | pd.Index):
        return as_array(get_backing_array(values))
    if isinstance(values, pd.api.extensions.ExtensionArray):
        is_arrow = isinstance(values.dtype, pd.ArrowDtype)
        return _convert_arrow(values.__arrow_array__()) if is_arrow else values
    if isinstance(values, np.ma.MaskedArray):
        if values.dtype.kind in "fmM":
            return values.filled(np.array(None, values.dtype)[()])  # NaN or NaT.
        return np.where(values.mask, None, values.data)  # type: ignore[call-overload]
    if is_dask(values):  # np.asarray would compute it implicitly.
        raise DataError(
            f"A Dask {type(values).__name__} can't be used as an array. Pass its Dask "
            "DataFrame to from_formula and name the column, or call .compute()."
        )
    if is_arrow_array(values):
        return _convert_arrow(values)
    if is_polars_series(values):
        return _convert_polars(values)
    try:
        array = np.asarray(values)
    except ValueError:  # Ragged lists.
        return np.fromiter(values, object)
    # NumPy coerces NaN to text among strings, and booleans to floats next to NaN.
    is_mixed = array.dtype.kind in "US" or (
        array.dtype.kind == "f" and isinstance(values, list) and np.isnan(array).any()
    )
    return np.asarray(values, object) if is_mixed else array


def is_arrow_array(values: object) -> bool:
    """Whether `values` is a pyarrow Array or ChunkedArray."""
    library = type(values).__module__.partition(".")[0]
    return library == "pyarrow" and hasattr(values, "null_count")


def is_polars_series(values: object) -> bool:
    """Whether `values` is a polars Series."""
    library = type(values).__module__.partition(".")[0]
    return library == "polars" and hasattr(values, "dtype")


def has_inexact_integers(raw: RawColumn) -> bool:
    """Whether `raw` has values of at least 2⁵³, where float64 can merge integers."""
    if not isinstance(raw, np.ndarray) or raw.dtype.itemsize < 8:
        return False
    return bool(np.any((np.abs(raw) >= 2**53) & np.isfinite(raw)))


def _convert_arrow(values: pa.Array | pa.ChunkedArray) -> UserInput:
    dtype = values.type
    if pa.types.is_run_end_encoded(dtype):
        return _convert_arrow(pc.run_end_decode(values))
    if pa.types.is_dictionary(dtype) and not dtype.ordered:
        # The dictionary is in order of first appearance, so it is discarded.
        chunks = getattr(values, "chunks", [values])
        decoded_chunks = [_decode_dictionary(chunk) for chunk in chunks]
        array = _convert_arrow(pa.chunked_array(decoded_chunks or [pa.nulls(0)]))
        is_numeric = pa.types.is_integer(dtype.value_type) or array.dtype.kind == "f"
        return pd.Categorical(array) if is_numeric else array
    if isinstance(dtype, pa.Bool8Type):
        return _convert_arrow(values.cast(pa.int8()).cast(pa.bool_()))
    if pa.types.is_nested(dtype) or isinstance(dtype, pa.BaseExtensionType):
        return np.fromiter(values.to_pylist(), object)
    if pa.types.is_time64(dtype):  # datetime.time has no nanoseconds.
        values = values.cast(pa.time64("us"), safe=False)
    array = get_backing_array(values.to_pandas(date_as_object=False))
    is_integer = pa.types.is_integer(dtype)
    return _restore_integers(array, values.to_pylist) if is_integer else array


def _decode_dictionary(chunk: pa.DictionaryArray) -> pa.Array:
    """Return the value in each row of a DictionaryArray."""
    dictionary = chunk.dictionary
    if dictionary.type == "string_view":  # take() has no kernel for views.
        dictionary = dictionary.cast("large_string")
    return dictionary.take(chunk.indices)


def _convert_polars(values: pl.Series) -> UserInput:
    dtype = values.dtype
    if isinstance(dtype, pl.Enum):
        codes = values.to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        return pd.Categorical.from_codes(codes, dtype.categories.to_list(), True)
    if isinstance(dtype, pl.BaseExtension):
        return _convert_polars(values.ext.storage())
    if dtype in (pl.Int128, pl.UInt128):  # NumPy has no 128-bit integers.
        int64_values = values.cast(pl.Int64, strict=False)
        if int64_values.null_count() == values.null_count():
            return _convert_polars(int64_values)
    if dtype.is_nested() or dtype in (pl.Int128, pl.UInt128, pl.Null):
        return np.fromiter(values.to_list(), object)
    array = values.to_numpy()
    if time_zone := getattr(dtype, "time_zone", None):
        return pd.array(array).tz_localize("UTC").tz_convert(time_zone)
    if dtype == pl.Date:
        return array.astype("datetime64[s]")
    if dtype.is_integer() and array.dtype.kind == "f":
        # polars gives float32 for 8- and 16-bit integers with nulls, which is exact.
        return _restore_integers(array.astype(float, copy=False), values.to_list)
    return array


def _restore_integers(
    array: np.ndarray, to_list: Callable[[], list[int | None]]
) -> np.ndarray:
    """Return exact integers if nulls forced `array` to floats that round them."""
    is_rounded = array.dtype.kind == "f" and has_inexact_integers(array)
    return np.array(to_list(), object) if is_rounded else array


def is_float32(values: object) -> bool:
    """Whether an array or a raw column holds single-precision floats."""
    dtype = getattr(values, "dtype", None)
    return getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) == np.float32


def decode_column(values: UserInput, description: str) -> RawColumn:
    """Convert a one-dimensional array to a raw column, without a copy if possible."""
    if isinstance(values, Factor):
        return values
    dtype = values.dtype
    if isinstance(dtype, pd.ArrowDtype):
        return decode_column(as_array(values), description)
    if dtype.kind == "c":
        raise DataError(
            f"{description} holds complex numbers. Use their real part or modulus."
        )
    if dtype.kind in "biuf":
        if isinstance(values, np.ndarray):
            return values
        if not values.isna().any():
            return values.to_numpy(getattr(dtype, "numpy_dtype", None))
        if dtype.kind != "b":
            float_type = np.float32 if is_float32(values) else float
            return values.to_numpy(float_type, na_value=np.nan)
    factor = factorize_column(values, description)
    if not factor.has_level_order and all(map(is_number, factor.levels)):
        return to_floats(factor, description)
    return factor


def factorize_column(values: UserInput, description: str) -> Factor:
    """Encode an array of any dtype as a factor with unsorted levels."""
    if isinstance(values, Factor):
        return values
    if isinstance(values, pd.Categorical):
        return _factorize_categorical(values)
    if values.dtype.kind == "b" and isinstance(values, np.ndarray):
        return Factor(values.astype(np.intp), (False, True))
    if len(values) == 1 and isinstance(values[0], str):
        return Factor(np.zeros(1, np.intp), (normalize_level(str(values[0])),))
    if values.dtype.kind in "mM" and isinstance(values, np.ndarray):
        values = pd.Series(values, copy=False).array
    try:
        codes, uniques = pd.factorize(values)
    except (TypeError, NotImplementedError) as error:
        raise DataError(
            f"{description} must hold one value in each row: {error}."
        ) from None
    return Factor(*_normalize_levels(codes, uniques))


def _factorize_categorical(values: pd.Categorical) -> Factor:
    """Return a declared factor, unless `values` is a number with value labels.

    pandas reads such a column of a Stata or SPSS file as a Categorical in which the
    unlabelled values stay numbers. From Stata it is ordered, even if no label occurs.
    """
    codes, levels = _normalize_levels(values.codes, values.categories)
    is_ordered = bool(values.ordered)
    if values.categories.dtype.kind in "iuf":
        is_labelled = is_ordered and len(levels) > _MAX_ORDINAL_LEVELS
    else:
        is_labelled = (
            values.categories.dtype == object
            and any(isinstance(level, str) for level in levels)
            and any(map(is_number, levels))
        )
    categories = levels if is_labelled else ()
    return Factor(codes, levels, not is_labelled, is_ordered, categories)


def _normalize_levels(
    codes: np.ndarray, uniques: UserInput
) -> tuple[Ints, tuple[Hashable, ...]]:
    """Return the codes and normalized levels, merging canonically equivalent text."""
    if is_float32(uniques):
        uniques = round_to_float32_decimal(np.asarray(uniques))
    codes, raw_levels = codes.astype(np.intp, copy=False), tuple(uniques.tolist())
    if uniques.dtype.kind in "iu":
        return codes, raw_levels
    levels = tuple(map(normalize_level, raw_levels))
    if levels == raw_levels:
        return codes, levels
    code_by_level = {level: code for code, level in enumerate(dict.fromkeys(levels))}
    new_codes = np.array([*map(code_by_level.get, levels), -1], np.intp)
    return new_codes[codes], tuple(code_by_level)


def as_factor(values: UserInput, description: str = "The value") -> Factor:
    """Convert `values` of any dtype to a factor with sorted levels."""
    if isinstance(values, Factor):
        return values
    array = as_array(values)
    array = array if array.ndim else array.reshape(1)
    return factorize_column(array, description).sort_levels()


def to_floats(factor: Factor, description: str) -> Floats:
    """Convert a factor with numeric levels to floats, with NaN for missing values."""
    try:
        return np.array((*factor.levels, np.nan), float)[factor.codes]
    except OverflowError:
        raise DataError(f"{description} has a number too large for float64.") from None


def find_missing(raw: RawColumn) -> Bools:
    """Return the mask of missing values."""
    return raw.codes < 0 if isinstance(raw, Factor) else np.isnan(raw)


def copy_column(raw: RawColumn, positions: Ints | None) -> Column:
    """Copy the complete rows `positions`. A factor drops its unused levels."""
    if not isinstance(raw, Factor):
        dtype = bool if raw.dtype == bool else float
        if positions is None:
            return raw.astype(dtype)
        return raw[positions].astype(dtype, copy=False)
    factor = raw if positions is None else raw[positions]
    return convert_boolean_factor(factor.drop_unused_levels())


def convert_boolean_factor(factor: Factor) -> Column:
    """Convert `factor` to a boolean column if all its levels are booleans."""
    if not is_boolean_column(factor):
        return factor
    values = np.array((*factor.levels, False))[factor.codes]
    return build_boolean_column(values, factor.codes < 0)


def build_boolean_column(values: ArrayLike, is_missing: Bools) -> Column:
    """Return booleans as an array, or as a Factor if some are missing."""
    if not is_missing.any():
        return np.asarray(values)
    return Factor(np.where(is_missing, -1, values), (False, True))


def is_boolean_column(values: object) -> bool:
    """Whether `values` are booleans, some of which may be missing."""
    if isinstance(values, Factor):
        is_boolean = (isinstance(level, bool) for level in values.levels)
        return not values.is_declared and all(is_boolean)
    kind = getattr(getattr(values, "dtype", None), "kind", None)
    return isinstance(values, bool) or kind == "b"


def freeze_column[T: Column | None](column: T) -> T:
    """Make `column` read-only, and return it."""
    if column is not None:
        (column.codes if isinstance(column, Factor) else column).setflags(write=False)
    return column


def is_number(value: object) -> bool:
    """Whether `value` is a number, as opposed to a boolean, text or a date."""
    return isinstance(value, Real | Decimal) and not isinstance(value, bool)
