"""Uniform access to a user's table: pandas, polars, Arrow or a mapping of arrays."""

import copy
import unicodedata
from collections.abc import Collection, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from mlreg._typing import Ints, UserInput
from mlreg.errors import DataError, format_values, suggest_names
from mlreg.frames.columns import (
    as_array,
    copy_column,
    copy_frame_arrays,
    decode_column,
    factorize_column,
    find_missing,
    freeze_column,
    get_column_array,
    is_arrow_array,
    is_dask,
    is_polars_series,
)
from mlreg.frames.factor import Column, Factor
from mlreg.frames.snapshot import Snapshot, find_shared_columns
from mlreg.frames.validation import format_row_labels

#: The maximum number of values to copy. Up to this limit, a copy is faster than a
#: checksum.
MAX_COPIED_VALUES = 50_000


class FrameAdapter:
    """The columns of a table by name, protected against later edits by the user.

    `data` is a pandas or polars frame, an Arrow table, a structured array, or a mapping
    of names to arrays and scalars. `index` labels the rows of a table that has none.
    `snapshot` calls `take_snapshot`, which is unnecessary for a table read only once.
    """

    def __init__(
        self, data: UserInput, index: pd.Index | None = None, snapshot: bool = True
    ) -> None:
        if _is_structured(data):
            data = {name: data[name] for name in data.dtype.names}
        values = data.values() if isinstance(data, Mapping) else ()
        if any(isinstance(column, pd.Series) for column in values):
            data = _join_series(data)
        if is_dask(data):
            raise DataError(
                f"The data must be in memory here, not a Dask {type(data).__name__}. "
                "Pass data.compute(), or a sample if that is too large."
            )
        self._row_labels = index
        # The columns that were converted to new arrays, which the user can't edit.
        self._private_positions: Collection[int] = ()
        if isinstance(data, pd.DataFrame):
            names, self._columns = data.columns.tolist(), data
            self._row_labels, self._row_count = data.index.view(), len(data.index)
        elif isinstance(data, Mapping):
            names, self._columns = list(data), [*map(_detach_column, data.values())]
            self._row_count = _infer_row_count(names, self._columns, index)
            self._private_positions = {
                position
                for position, value in enumerate(data.values())
                if isinstance(value, list | tuple | range | str | int | float)
            }
        elif hasattr(data, "get_columns"):  # polars
            names, self._columns = data.columns, data.get_columns()
            self._row_count = len(data)
        elif hasattr(data, "column_names") and hasattr(data, "columns"):  # Arrow
            names, self._columns = data.column_names, data.columns
            self._row_count = len(data)
        else:
            raise DataError(
                "The data must be a pandas or polars DataFrame, an Arrow table or a "
                f"dict of arrays, not {type(data).__name__}."
            )
        self.names = tuple(map(str, names))
        self._positions = {name: i for i, name in enumerate(self.names)}
        self._accessed_positions: set[int] = set()
        self._copies: dict[int, object] = {}
        self._snapshot: Snapshot | None = None
        self._has_snapshot = self._is_guarded = False
        if snapshot:
            self.take_snapshot({}, None)

    def __len__(self) -> int:
        return self._row_count

    def __contains__(self, name: object) -> bool:
        names = self._positions
        return isinstance(name, str) and match_name(name, names) in names

    @cached_property
    def index(self) -> pd.Index:
        """The row labels."""
        labels = self._row_labels
        return pd.RangeIndex(len(self)) if labels is None else labels

    def get_column(self, name: str) -> UserInput:
        """Return a column as a NumPy or pandas array, possibly in the user's memory."""
        if (name := match_name(name, self._positions)) not in self._positions:
            hint = explain_unknown_column(name, self.names)
            raise DataError(f"The data has no column {name!r}.{hint}")
        if len(self._positions) < len(self.names) and self.names.count(name) > 1:
            raise DataError(f"Several columns are named {name!r}. Rename or drop one.")
        position = self._positions[name]
        if self._snapshot is None:
            self._accessed_positions.add(position)
        elif self._is_guarded:
            self._snapshot.check_column(position, name, self._get_array)
        else:
            self._snapshot.record_column(position)
        if getattr(array := self._get_array(position), "ndim", 1) > 1:
            raise DataError(
                f"{name!r} must hold one value in each row, but has ndim={array.ndim}."
            )
        return array

    def take_snapshot(
        self, model_columns: Mapping[str, object], rows: Ints | None
    ) -> None:
        """Copy or checksum the columns that the user can edit in place, at most once.

        `model_columns` are the model's copies of `rows` of some columns, which replace
        their checksums.
        """
        if self._has_snapshot:
            return
        self._has_snapshot = True
        if is_pandas := isinstance(self._columns, pd.DataFrame):
            self._columns = self._columns.copy(deep=False)
            if len(self) * len(self.names) <= MAX_COPIED_VALUES:
                self._copies, columns = copy_frame_arrays(self._columns)
            else:
                columns = find_shared_columns(self._columns)
        else:
            items = enumerate(self._columns)
            columns = {i: c for i, c in items if i not in self._private_positions}
        if len(self) * len(columns) <= MAX_COPIED_VALUES:
            for position in [i for i, c in columns.items() if type(c) is np.ndarray]:
                self._copies[position] = columns.pop(position).copy()
        if not columns:
            return
        references = {
            position: column
            for name, column in model_columns.items()
            if isinstance(column, np.ndarray)
            and (position := self._positions.get(name, -1)) in columns
        }
        self._snapshot = Snapshot(
            columns, self._copies, len(self), not is_pandas, references, rows
        )
        for position in self._accessed_positions:
            self._snapshot.record_column(position)

    def guard_edits(self) -> Self:
        """Return an adapter for reads after the model is built.

        Its `get_column` returns the values at build time, or raises a `DataError`.
        """
        guarded_adapter = copy.copy(self)
        guarded_adapter._is_guarded = True
        return guarded_adapter

    def resolve_values(
        self, value: UserInput, role: str, positions: Ints | None = None
    ) -> UserInput:
        """Return the array for an argument, with parameters as in `read_column`."""
        if isinstance(value, int | float | np.number) and str(value) not in self:
            raise DataError(
                f"{role} is the number {value}, but must be a column's name or have "
                f"one value for each row, as np.full({len(self)}, {value}) has."
            )
        if is_column_name(value):
            array = self.get_column(str(value))
        elif isinstance(value, pd.Series) and self._row_labels is not None:
            return self._align_series(value, role, positions)
        else:
            array = as_array(value)
            shape = getattr(array, "shape", (len(self),))
            if positions is not None and shape == positions.shape != (len(self),):
                return array
            if shape != (len(self),):
                raise DataError(
                    f"{role} must be a column's name or have one value for each of "
                    f"the {len(self):,} rows, but its shape is {shape}."
                )
        return array if positions is None else array[positions]

    def read_column(
        self,
        value: UserInput,
        role: str,
        positions: Ints | None = None,
        as_factor: bool = False,
    ) -> Column:
        """Return a read-only copy of a column, which must have no missing values.

        `value` is a column's name, a Series to align by index, or an array with a value
        for each row of the table or of `positions`, the rows to read (None for all).
        `role` is the argument's name, for error messages. `as_factor` returns a Factor
        for any dtype, as for cluster ids.
        """
        description = describe_argument(value, role)
        array = self.guard_edits().resolve_values(value, role, positions)
        raw_column = (factorize_column if as_factor else decode_column)(
            array, description
        )
        if (is_missing := find_missing(raw_column)).any():
            labels = format_row_labels(self.index, positions, is_missing)
            raise DataError(
                f"{description} is missing in {labels}. Impute the missing values, or "
                "fit the model without those rows."
            )
        if as_factor and isinstance(raw_column, Factor):
            column: Column = raw_column.drop_unused_levels()
        else:
            column = copy_column(raw_column, None)
        if isinstance(column, Factor):
            column = column.sort_levels()
        return freeze_column(column)

    def to_pandas(self) -> pd.DataFrame:
        """Return the table as a pandas frame, which may share the user's memory."""
        if isinstance(self._columns, pd.DataFrame):
            return self._columns.copy(deep=False)
        arrays = map(self._get_array, range(len(self.names)))
        columns = {
            name: np.fromiter(array, object) if array.ndim > 1 else array
            for name, array in zip(self.names, arrays, strict=True)
        }
        return pd.DataFrame(columns, self.index, copy=False)

    def _get_array(self, position: int) -> UserInput:
        if position in self._copies:
            array = as_array(self._copies[position])
        elif isinstance(self._columns, pd.DataFrame):
            array = as_array(get_column_array(self._columns, position))
        else:
            array = as_array(self._columns[position])
        return array if getattr(array, "ndim", 1) else array.repeat(len(self))

    def _align_series(
        self, series: pd.Series, role: str, positions: Ints | None
    ) -> UserInput:
        array = as_array(series)
        if series.index.equals(self.index):
            return array if positions is None else array[positions]
        labels = self.index if positions is None else self.index[positions]
        if series.index.equals(labels):
            return array
        if not (series.index.is_unique and self.index.is_unique):
            reason = "labels are repeated"
        elif series.index.nlevels != labels.nlevels:
            reason = "their indexes have different levels"
        elif (indexer := series.index.get_indexer(labels)).min(initial=0) < 0:
            reason = f"it lacks {format_row_labels(labels, None, indexer < 0)}"
        else:
            return array[indexer]
        raise DataError(
            f"{role} can't be aligned with the data by index, since {reason}. Reindex "
            "it to the data's index, or pass .to_numpy() to match rows by position."
        )


def is_table(data: object) -> bool:
    """Whether `data` has named columns."""
    has_columns = hasattr(type(data), "columns")
    return isinstance(data, Mapping) or has_columns or _is_structured(data)


def match_name(name: str, names: Collection[str]) -> str:
    """Return the item of `names` canonically equivalent to `name`, or else `name`."""
    if name in names or name.isascii():
        return name
    nfc_name = unicodedata.normalize("NFC", name)
    return next((n for n in names if unicodedata.normalize("NFC", n) == nfc_name), name)


def is_column_name(value: object) -> bool:
    """Whether `value` is the name of a column, as opposed to its values."""
    return isinstance(value, str | int | np.integer) and not isinstance(value, bool)


def describe_argument(value: object, role: str) -> str:
    """Return `role` for an error message, with `value` if that is a column's name."""
    return f"{role} ({value!r})" if is_column_name(value) else role


def explain_unknown_column(name: str, names: tuple[str, ...]) -> str:
    """Return a hint on why `name` is not in `names`: a typo, or a misparsed file."""
    for header in names:
        for separator in ";\t,|":
            fields = [field.strip(' "') for field in header.split(separator)]
            if separator in header and name in fields:
                return (
                    f" One column is named {header[:60]!r}: read the file with "
                    f"sep={separator!r}."
                )
    if suggestion := suggest_names(name, names):
        return suggestion
    if 2 * sum(n.startswith("Unnamed: ") for n in names) >= max(len(names), 1):
        return " Most columns are unnamed: if the file has a title, use skiprows=."
    return f" The columns are {format_values(names)}." if names else ""


def _is_structured(data: object) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.names is not None


def _detach_column(values: UserInput) -> UserInput:
    """Return a mapping's column, with polars and Arrow data converted only if read."""
    if is_polars_series(values):
        return values.clone()  # It shares the buffers, which polars copies on write.
    if isinstance(getattr(values, "dtype", None), pd.ArrowDtype):
        return pd.array(values, copy=False).__arrow_array__()
    return values if is_arrow_array(values) else as_array(values)


def _join_series(data: Mapping[Hashable, UserInput]) -> pd.DataFrame:
    first_index, *other_indexes = (
        c.index for c in data.values() if isinstance(c, pd.Series)
    )
    if not all(first_index.equals(index) for index in other_indexes):
        raise DataError(
            "The Series in the data have different indexes. Join them into one "
            "DataFrame first."
        )
    try:
        return pd.DataFrame(dict(data), copy=False)
    except ValueError as error:
        raise DataError(f"Can't build a DataFrame from the data: {error}.") from None


def _infer_row_count(
    names: Iterable[Hashable], columns: list[UserInput], index: pd.Index | None
) -> int:
    """Return the common length of `columns`; if all are scalars, that of `index`."""
    named_columns = zip(names, columns, strict=True)
    name_by_length = {
        len(c): name for name, c in named_columns if getattr(c, "ndim", 1)
    }
    if len(name_by_length) > 1:
        sizes = ", ".join(f"{name!r} has {n:,}" for n, name in name_by_length.items())
        raise DataError(f"The columns must have the same number of rows, but {sizes}.")
    return next(iter(name_by_length), 1 if index is None else len(index))
