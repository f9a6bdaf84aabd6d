"""Check that a function's value in each row is independent of the other rows.

A row-wise function commutes with indexing: ``f(data[rows]) == f(data)[rows]`` for any
`rows`. Each check evaluates selections of rows for which some kind of dependence breaks
that identity. Formula terms and users' likelihoods share these checks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd

from mlreg._typing import Floats, Ints, RowIndexer
from mlreg.errors import DataError

_MAX_SAMPLE_SIZE = 1000
_MAX_SINGLE_ROWS = 8
#: One row among this many copies of another is over 5 standard deviations from them.
_REPEAT_COUNT = 30


@dataclass(frozen=True, eq=False)
class RowIndependenceCheck:
    """A function of some columns, with its values on all the rows."""

    #: ``evaluate(rows, overrides)`` returns the values on `rows`, or None if the
    #: function raises. `overrides` maps a column's index to the rows that replace it.
    evaluate: Callable[[RowIndexer, dict[int, Ints]], Floats | None]
    #: Rows are along the first axis. Labels are represented by their codes.
    values: Floats
    #: A numeric key for each input column. Its minimum and maximum identify outliers.
    sort_keys: Sequence[np.ndarray]

    def passes_all_checks(self) -> bool:
        """Return whether every check passes. It costs about two full evaluations."""
        return (
            self.passes_single_rows()
            and all(map(self._passes_selection, self._generate_selections()))
            and self._passes_synthetic_rows()
        )

    def passes_single_rows(self) -> bool:
        """Evaluate each extreme row in isolation, which changes column statistics."""
        for row in self._extreme_rows[:_MAX_SINGLE_ROWS]:
            rows = slice(row, row + 1)
            actual = self.evaluate(rows, {})
            if actual is None or not self._is_consistent(actual, rows):
                return False
        return True

    def _passes_selection(self, rows: RowIndexer) -> bool:
        """Evaluate reordered or repeated `rows`. The function may reject them."""
        actual = self.evaluate(rows, {})
        return actual is None or self._is_consistent(actual, rows)

    def _generate_selections(self) -> Iterator[RowIndexer]:
        # Every row is evaluated twice in reverse order: without its adjacent rows, and
        # without the distant ones. A sample would omit the neighbours of a rare event.
        if middle := len(self.values) // 2:
            yield from (slice(-1, None, -2), slice(-2, None, -2))
            yield from (slice(None, middle - 1, -1), slice(middle - 1, None, -1))
        # Trimming at a quantile or a z-score may have no effect without an outlier.
        extreme_rows = _find_extreme_rows(self.values)[:2]
        yield np.repeat(extreme_rows, [_REPEAT_COUNT, 1])
        yield np.repeat(extreme_rows, [1, _REPEAT_COUNT])

    def _passes_synthetic_rows(self) -> bool:
        """Evaluate a sample between two copies of it that differ in one column.

        The copies simulate members of a row's group that are absent, because they
        are in another partition or in new data.
        """
        row_count = len(self.values)
        stride = max(row_count // _MAX_SAMPLE_SIZE + 1, 10)
        rows = np.concatenate([self._extreme_rows, np.arange(0, row_count, stride)])
        rotated_rows = np.concatenate([np.roll(rows, -1), rows, np.roll(rows, 1)])
        originals = slice(len(rows), 2 * len(rows))
        for column_index in range(len(self.sort_keys)):
            actual = self.evaluate(np.tile(rows, 3), {column_index: rotated_rows})
            if actual is not None and not self._is_consistent(actual[originals], rows):
                return False
        return True

    @cached_property
    def _extreme_rows(self) -> list[int]:
        columns = self.values, *self.sort_keys
        return [*dict.fromkeys(chain.from_iterable(map(_find_extreme_rows, columns)))]

    def _is_consistent(self, actual: Floats, rows: RowIndexer) -> bool:
        expected = self.values[rows]
        if actual.shape != expected.shape:
            return False
        if (actual == expected).all():
            return True
        with np.errstate(all="ignore"):
            tolerance = _estimate_rounding_error(self.values, expected)
            return bool(np.isclose(actual, expected, 0, tolerance, True).all())


def compute_level_frequencies(codes: Ints) -> Ints:
    """Return the frequency of each row's label, as a sort key. Code -1 is missing."""
    return np.bincount(codes + 1)[codes + 1]


def check_frame_function(
    function: Callable[[pd.DataFrame], Floats], data: pd.DataFrame, values: Floats
) -> None:
    """Raise unless `function`, which returns `values` for `data`, is row-wise."""

    def evaluate(rows: RowIndexer, overrides: dict[int, Ints]) -> Floats | None:
        selection = data.iloc[rows].copy(deep=False)
        for column_index, other_rows in overrides.items():
            selection.isetitem(column_index, data.iloc[other_rows, column_index].array)
        with suppress(Exception):
            return function(selection)
        return None

    sort_keys = [_compute_sort_key(column) for _, column in data.items()]
    if not RowIndependenceCheck(evaluate, values, sort_keys).passes_all_checks():
        raise DataError(
            "The function's value in a row depends on other rows, and a Dask DataFrame "
            "is read one partition at a time. Compute lags, means and group totals as "
            "columns of the data first, or pass data.compute()."
        )


def _compute_sort_key(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    try:
        return compute_level_frequencies(column.factorize()[0])
    except TypeError, NotImplementedError:  # Lists and structs are not hashable.
        return np.zeros(1)


def _find_extreme_rows(values: np.ndarray) -> list[int]:
    """Return the rows of the first column's minimum, maximum and first NaN, if any."""
    column = values.reshape(len(values), -1)[:, 0]
    rows = [column.argmin(), column.argmax()]  # Both stop at the first NaN.
    if np.isnan(column[rows[0]]) and not np.isnan(column).all():
        rows = [np.nanargmin(column), np.nanargmax(column), rows[0]]
    return [int(row) for row in rows]


def _estimate_rounding_error(values: Floats, expected: Floats) -> Floats:
    """Bound the rounding error of `expected`, which is a selection of `values`.

    BLAS and SIMD kernels round differently by position and batch size. The bound uses
    deviations from the median, so that it is robust to units, offsets and outliers.
    """
    sample = values[:: len(values) // _MAX_SAMPLE_SIZE + 1]
    sample = np.nan_to_num(sample, posinf=0, neginf=0)
    expected = np.nan_to_num(expected, posinf=0, neginf=0)
    center = np.median(sample, axis=0)
    deviation = np.abs(expected - center) + np.median(np.abs(sample - center), axis=0)
    magnitude = np.abs(expected) + np.abs(sample).mean(axis=0)
    if (sample.astype(np.float32) == sample).all() and (sample % 1).any():
        return 1e-4 * deviation + 1e-6 * magnitude  # Computed in single precision.
    # An intermediate result may still have been in single precision.
    return 3e-6 * deviation + 1e-12 * magnitude
