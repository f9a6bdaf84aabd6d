"""Summaries of one partition, whose sum is the summary of all the partitions.

Each partition runs a transform's in-memory code. At the first statistic that is not yet
cached, it raises `ReductionRequired` with its partial result. The sum of these results
is cached, and in the next pass the code runs again and proceeds to the next statistic.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, NoReturn, Self, override

import numpy as np
import pandas as pd

from mlreg._typing import Bools, Floats
from mlreg.compute.blocks import add_partial_results
from mlreg.compute.quantiles import select_order_statistics
from mlreg.errors import DataError, FormulaError
from mlreg.formula.expression import Expression
from mlreg.formula.transforms import ColumnStatistics
from mlreg.frames.factor import Column, Factor
from mlreg.limits import MAX_COEFFICIENTS
from mlreg.partitioned.scheduler import sum_partial_results

#: One more than the level limit, which suffices to detect that it is exceeded.
_MAX_LEVELS = MAX_COEFFICIENTS + 1
#: The maximum number of unique values that a transform may request.
_MAX_UNIQUE_VALUES = 100_000


class SumDict[Key, Value](dict[Key, Value]):
    """A dict whose ``+`` merges the keys, and adds the values of common keys."""

    def __add__(self, other: Self) -> Self:
        sums = {k: add_partial_results(self[k], other[k]) for k in self if k in other}
        return type(self)({**self, **other, **sums})


@dataclass(frozen=True)
class LevelCounts:
    """The number of rows with each level of a factor, for up to `_MAX_LEVELS` levels.

    `order` has the declared levels, if any, and `is_consistent` is whether every
    partition declares the same levels.
    """

    counts: Counter[Hashable]
    order: tuple[Hashable, ...] | None
    is_consistent: bool = True

    @classmethod
    def from_factor(cls, factor: Factor) -> Self:
        """Count the levels in one partition."""
        level_counts = zip(factor.levels, factor.count_rows().tolist(), strict=True)
        counts = islice(((level, n) for level, n in level_counts if n), _MAX_LEVELS)
        order = (factor.categories or factor.levels) if factor.has_level_order else None
        return cls(Counter(dict(counts)), order)

    def __add__(self, other: Self) -> Self:
        counts = islice((self.counts + other.counts).items(), _MAX_LEVELS)
        checks = self.is_consistent, other.is_consistent, self.order == other.order
        return type(self)(Counter(dict(counts)), self.order, all(checks))

    def to_factor(self) -> Factor:
        """Return a factor with one row for each level that occurs."""
        if self.order is None:
            return Factor(np.arange(len(self.counts)), tuple(self.counts)).sort_levels()
        codes = np.flatnonzero([level in self.counts for level in self.order])
        return Factor(codes, self.order, is_declared=True).drop_unused_levels()


@dataclass(frozen=True)
class FirstRowByValue:
    """The index of the first row with each value of a column, for `max_count` values.

    For a numeric column, these are the smallest values and the maximum.
    """

    rows: dict[Any, int]
    max_count: int
    is_numeric: bool

    @classmethod
    def from_column(cls, column: Column, max_count: int = _MAX_LEVELS) -> Self:
        """Find the first row with each value in one partition's `column`."""
        if isinstance(column, Factor):
            codes = pd.Series(column.codes).drop_duplicates()
            codes = codes[codes >= 0].iloc[:max_count]
            rows = {column.levels[code]: row for row, code in codes.items()}
            return cls(rows, max_count, is_numeric=False)
        indices = [int(column.argmin()), int(column.argmax())]
        if np.isnan(column[indices[0]]):
            if not len(valid_indices := np.flatnonzero(~np.isnan(column))):
                return cls({}, max_count, is_numeric=True)
            return cls.from_column(column[valid_indices], max_count).renumber_rows(
                valid_indices.item
            )
        if max_count > 2 and not np.isin(column, column[indices]).all():
            unique_values = pd.Series(column).drop_duplicates()
            sorted_rows = unique_values.index.to_numpy()[
                unique_values.to_numpy().argsort()
            ]
            indices = [*sorted_rows[: max_count - 1], sorted_rows[-1]]
        rows = dict(zip(column[indices].tolist(), indices, strict=True))
        return cls(rows, max_count, is_numeric=True)

    def renumber_rows(self, renumber: Callable[[int], int]) -> Self:
        """Replace each row index by ``renumber(index)``."""
        return replace(self, rows={v: renumber(row) for v, row in self.rows.items()})

    def __add__(self, other: Self) -> Self:
        rows = self.rows | other.rows | self.rows  # Keep the order and rows of `self`.
        if self.is_numeric and other.is_numeric:
            values = sorted(rows)
            values = values[: self.max_count - 1] + values[-1:]
        else:
            values = list(islice(rows, self.max_count))
        return replace(self, rows={value: rows[value] for value in values})


#: The first rows of several columns, expressions and auxiliary columns.
type FirstRows = Mapping[Hashable, FirstRowByValue]


@dataclass(frozen=True)
class ExampleRows:
    """A `table` of the rows that `first_rows` refers to."""

    table: pd.DataFrame
    first_rows: FirstRows

    @classmethod
    def from_table(cls, table: pd.DataFrame, first_rows: FirstRows) -> Self:
        """Select the rows of `table` that `first_rows` refers to."""
        row_indices = sorted(
            {i for first in first_rows.values() for i in first.rows.values()}
        )
        renumber = {row: index for index, row in enumerate(row_indices)}.__getitem__
        renumbered_rows = {k: v.renumber_rows(renumber) for k, v in first_rows.items()}
        return cls(table.take(row_indices), renumbered_rows)

    def __add__(self, other: Self) -> Self:
        add_row_offset = partial(operator.add, len(self.table))
        shifted_rows = {
            k: v.renumber_rows(add_row_offset) for k, v in other.first_rows.items()
        }
        table = pd.concat([self.table, other.table])
        return self.from_table(table, SumDict(self.first_rows) + SumDict(shifted_rows))


@dataclass(frozen=True)
class ColumnKind:
    """The kind of values in a column. Adding different kinds raises an error."""

    name: str
    kind: str

    @classmethod
    def from_column(cls, name: str, raw_column: Column) -> Self:
        """Classify a column. Integers are numbers, as NaN converts them to floats."""
        if not isinstance(raw_column, Factor):
            return cls(name, "booleans" if raw_column.dtype == bool else "numbers")
        if raw_column.is_declared:
            return cls(
                name, "ordered categories" if raw_column.is_ordered else "categories"
            )
        if all(isinstance(level, bool) for level in raw_column.levels):
            return cls(name, "booleans")
        is_numeric = all(isinstance(level, Real) for level in raw_column.levels)
        return cls(name, "numbers" if is_numeric else "text")

    def __add__(self, other: Self) -> Self:
        if self != other:
            raise DataError(
                f"The partitions differ in the dtype of {self.name!r}: some contain "
                f"{self.kind} and others {other.kind}. Set one dtype, with dtype= "
                "when the files are read, or with astype."
            )
        return self


@dataclass(frozen=True)
class CategoryUnion:
    """The union of the categories that the partitions declare for a column."""

    name: str
    dtype: pd.CategoricalDtype
    is_consistent: bool = True

    def __add__(self, other: Self) -> Self:
        left, right = self.dtype.categories, other.dtype.categories
        if left.equals(right):
            return self if other.is_consistent else replace(self, is_consistent=False)
        # astype("category") sorts each partition's values, so their union is sorted.
        if left.is_monotonic_increasing and right.is_monotonic_increasing:
            union = left.union(right)
        else:
            union = max(left, right, key=len)
            if not all(union[union.isin(c)].equals(c) for c in (left, right)):
                raise DataError(
                    f"The partitions differ in the categories of {self.name!r}. Set "
                    "them with astype(pd.CategoricalDtype([...]))."
                )
        dtype = pd.CategoricalDtype(union, self.dtype.ordered)
        return type(self)(self.name, dtype, is_consistent=False)


@dataclass
class PartitionSummary:
    """The result of one pass of a scan.

    `dropped_count` counts the rows with a missing value. `missing_counts` counts those
    values by column, only in partitions with no selected row. `reductions` has the next
    statistic of each expression that requires one, by its source code.
    `auxiliary_sums` is keyed by role, and the other dicts by column name.
    """

    read_count: int = 0
    selected_count: int = 0
    dropped_count: int = 0
    missing_counts: Counter[str] = field(default_factory=Counter)
    kinds: SumDict[str, ColumnKind] = field(default_factory=SumDict)
    categories: SumDict[str, CategoryUnion] = field(default_factory=SumDict)
    levels: SumDict[str, LevelCounts] = field(default_factory=SumDict)
    auxiliary_sums: SumDict[str, float] = field(default_factory=SumDict)
    reductions: SumDict[str, object] = field(default_factory=SumDict)
    examples: ExampleRows | None = None

    def __add__(self, other: Self) -> Self:
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return type(self)(*map(sum_partial_results, pairs))


class ReductionRequired(BaseException):
    """Interrupts a transform that requires a statistic of all the partitions."""

    def __init__(self, partial_result: object) -> None:
        self.partial_result = partial_result


@dataclass(frozen=True)
class ReductionCache:
    """The statistics computed so far for each expression, in order, by source code."""

    results: Mapping[str, tuple[object, ...]] = field(default_factory=dict)

    def __call__(
        self, expression: Expression, freq_weights: Floats | None
    ) -> ColumnStatistics:
        """Return the statistics for `expression` on one partition."""
        return _CachedStatistics(freq_weights, self.results.get(expression.source, ()))

    def append_results(self, results: Mapping[str, object]) -> Self:
        """Return a cache that also has the `results` of one pass."""
        extended_results = {
            k: (*self.results.get(k, ()), v) for k, v in results.items()
        }
        return type(self)({**self.results, **extended_results})


class _CachedStatistics(ColumnStatistics):
    """Returns the cached statistics in order, and then raises `ReductionRequired`."""

    def __init__(self, freq_weights: Floats | None, results: Sequence[Any]) -> None:
        super().__init__(freq_weights)
        self._results = iter(results)

    @override
    def compute_sum_and_count(self, x: Floats) -> tuple[Floats, float]:
        return self._reduce_partitions(partial(super().compute_sum_and_count, x))

    @override
    def compute_range(self, x: Floats) -> tuple[Floats, Floats]:
        compute_range = super().compute_range
        value_range = self._reduce_partitions(lambda: _ValueRange(*compute_range(x)))
        return value_range.minimum, value_range.maximum

    @override
    def find_unique_values(self, x: Floats, min_count: int | None = None) -> Floats:
        find_values = super().find_unique_values
        max_count = min_count or _MAX_UNIQUE_VALUES + 1
        unique_values = self._reduce_partitions(
            lambda: _UniqueValues(find_values(x, min_count)[:max_count], max_count)
        )
        if min_count is None and len(unique_values.values) == max_count:
            raise DataError(
                f"on a Dask DataFrame, it can place knots among {_MAX_UNIQUE_VALUES:,} "
                "distinct values at most; give knots=, or use ns or bs"
            )
        return unique_values.values

    @override
    def compute_order_statistics(
        self, x: Floats, ranks: Floats, where: Bools | None
    ) -> Floats:
        x, counts = self._filter_rows(x, where)
        weights = np.ones(len(x)) if counts is None else counts
        return select_order_statistics(
            ranks, lambda build: self._reduce_partitions(partial(build, x, weights))
        )

    @override
    def collect_levels(self, factor: Factor) -> Factor:
        levels = self._reduce_partitions(partial(LevelCounts.from_factor, factor))
        if len(levels.counts) > MAX_COEFFICIENTS:
            raise DataError(f"it has more than {MAX_COEFFICIENTS:,} levels")
        if factor.is_declared and not levels.is_consistent:
            raise FormulaError(
                "the levels of its argument differ between partitions; make that a "
                "column of the data"
            )
        return replace(levels.to_factor(), is_ordered=factor.is_ordered)

    @override
    def repeat_rows(self, args: tuple[object, ...]) -> NoReturn:
        raise FormulaError(
            "a stateful_transform can't be fitted on a Dask DataFrame; use center, "
            "scale, poly, ns or bs, or compute it as a column of the data"
        )

    def _reduce_partitions[Sum](self, compute_partial_result: Callable[[], Sum]) -> Sum:
        if (result := next(self._results, None)) is None:
            raise ReductionRequired(compute_partial_result())
        return result


@dataclass(frozen=True)
class _ValueRange:
    minimum: Floats
    maximum: Floats

    def __add__(self, other: Self) -> Self:
        minimum = np.minimum(self.minimum, other.minimum)
        return type(self)(minimum, np.maximum(self.maximum, other.maximum))


@dataclass(frozen=True)
class _UniqueValues:
    values: Floats
    max_count: int

    def __add__(self, other: Self) -> Self:
        return replace(
            self, values=np.union1d(self.values, other.values)[: self.max_count]
        )
