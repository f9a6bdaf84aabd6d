"""The model frame of a Dask DataFrame, its group index, and lazy predictions."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, override

import numpy as np
import pandas as pd
lazy import dask.dataframe as dd

from mlreg._typing import Bools, Ints, UserInput
from mlreg.compute.blocks import AuxiliaryColumn, Block, BlockSource
from mlreg.errors import DataError
from mlreg.formula.design_spec import DesignSpec
from mlreg.formula.model_frame import (
    BlockFactory,
    GroupIndex,
    InMemoryModelFrame,
    ModelFrame,
    RowFunction,
    RowLabeler,
)
from mlreg.formula.query import list_auxiliary_variables
from mlreg.frames.adapter import FrameAdapter, describe_argument, is_column_name
from mlreg.frames.columns import as_factor, factorize_column
from mlreg.partitioned.blocks import (
    BlockLoader,
    LazyColumn,
    PartitionedBlockSource,
    PartitionReader,
    require_column_name,
)
from mlreg.partitioned.scheduler import PartitionedTable, PartitionSampler
from mlreg.partitioned.summaries import ColumnKind

#: The number of rows from which the kind of a partition's labels is inferred.
_KIND_INFERENCE_ROWS = 1000
#: A pandas Index builds its hash table on the first lookup, which is not thread-safe.
_FIRST_LOOKUP_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class PartitionedModelFrame(ModelFrame):
    """A `ModelFrame` whose arrays exist for one partition at a time.

    `examples` has a few rows, with design specs that were fitted on all the rows.
    """

    table: PartitionedTable
    reader: PartitionReader
    sampler: PartitionSampler
    examples: InMemoryModelFrame
    row_count: int
    auxiliary_sums: Mapping[str, float]

    def __len__(self) -> int:
        return self.row_count

    @override
    def get_examples(self) -> InMemoryModelFrame:
        return self.examples

    @override
    def sum_auxiliary(self, role: str) -> float:
        return self.auxiliary_sums[role]

    @override
    def build_group_index(self, columns: Sequence[UserInput], role: str) -> GroupIndex:
        table, reader = self.table, self.reader
        for name in filter(is_column_name, columns):
            FrameAdapter(table.header).get_column(str(name))  # Validates the name.
        names = tuple(
            str(column) if is_column_name(column) else table.attach_series(column, role)
            for column in columns
        )

        def count_cells(partition: pd.DataFrame) -> tuple[object, _CellCounts] | None:
            if not len(indices := reader.read_row_indices(partition)):
                return None
            frame = FrameAdapter(partition, snapshot=False)
            kinds = tuple(_infer_kind(frame, name, role, indices) for name in names)
            labels = _read_labels(partition, indices, names)
            return kinds, _CellCounts.from_rows(labels, np.ones(len(labels), np.intp))

        # `ColumnKind.__add__` raises if the kinds differ between partitions.
        _, cells = table.map_reduce(count_cells, (*names, *reader.names))
        factors = (as_factor(c).drop_unused_levels() for _, c in cells.labels.items())
        find_cells = partial(_find_cells, _create_index(cells.labels), names, role)
        cell_column = LazyColumn(names, find_cells, np.zeros(1, np.intp))
        return PartitionedGroupIndex(tuple(factors), cells.counts, cell_column)

    @override
    def build_blocks(self, builder: BlockFactory) -> BlockSource:
        weight_sum = self.auxiliary_sums.get("freq_weights", self.row_count)
        create_source = partial(
            PartitionedBlockSource, self.table, self.sampler, self.row_count, weight_sum
        )
        loader = BlockLoader(self.reader, self.examples, builder)
        specs = self.design_specs.values()
        # The right-hand sides are unnecessary unless they exclude rows or have offsets.
        if not specs or not self.reader.selects_all or any(s.offsets for s in specs):
            return create_source(loader)
        variables = self.reader.response.compiled.variables
        reader = replace(self.reader.drop_subset(), variables=variables)
        response_loader = BlockLoader(reader, self.examples.drop_designs(), builder)
        return create_source(loader, create_source(response_loader))

    @override
    def map_rows(
        self, rows: BlockSource, function: RowFunction, label_rows: RowLabeler
    ) -> dd.Series | dd.DataFrame:
        assert isinstance(rows, PartitionedBlockSource)
        return rows.map_rows(function, label_rows)


@dataclass(frozen=True, eq=False)
class PartitionedGroupIndex(GroupIndex):
    """One cell for each combination of labels that occurs in any partition.

    `counts` has the number of rows in each cell, and `cell_column` each row's cell.
    """

    counts: Ints
    cell_column: LazyColumn

    @property
    @override
    def row_count(self) -> int:
        return int(self.counts.sum())

    @override
    def count_rows(self, groups: Ints) -> Ints:
        return np.bincount(groups, self.counts).astype(np.intp)

    @override
    def expand_to_rows(self, values: Ints) -> LazyColumn:
        names, find_cells = self.cell_column.names, self.cell_column.read
        return LazyColumn(names, lambda *args: values[find_cells(*args)], values[:1])

    @override
    def filter_rows(
        self, rows: BlockSource, predicate: Callable[[Block], Bools]
    ) -> Self:
        key, cell_count = AuxiliaryColumn.CELL, len(self.counts)
        rows = rows.attach_columns({key: self.cell_column}).filter_rows(predicate)
        counts = rows.map_reduce(
            lambda b: np.bincount(b.columns[key], minlength=cell_count)
        )
        cells = np.flatnonzero(counts)
        factors = tuple(factor[cells].drop_unused_levels() for factor in self.factors)
        # An empty cell requires a valid code: its rows are read before the filter.
        codes = np.maximum(np.cumsum(counts > 0) - 1, 0)
        return type(self)(factors, counts[cells], self.expand_to_rows(codes))


@dataclass(frozen=True, eq=False)
class _CellCounts:
    """The distinct combinations of `labels`, and the number of rows with each."""

    labels: pd.DataFrame
    counts: Ints

    @classmethod
    def from_rows(cls, labels: pd.DataFrame, counts: Ints) -> Self:
        groups = labels.groupby([*labels.columns], sort=False, observed=True)
        cells = groups.ngroup().to_numpy()
        row_indices = np.empty(groups.ngroups, np.intp)
        row_indices[cells] = np.arange(len(cells))
        return cls(labels.take(row_indices), np.bincount(cells, counts).astype(np.intp))

    def __add__(self, other: Self) -> Self:
        labels = pd.concat([self.labels, other.labels], ignore_index=True)
        return self.from_rows(labels, np.concatenate([self.counts, other.counts]))


def _infer_kind(frame: FrameAdapter, name: str, role: str, rows: Ints) -> ColumnKind:
    values = frame.get_column(name)
    if pd.isna(values)[rows].any():
        frame.read_column(name, role, rows, as_factor=True)  # Raises a DataError.
    first_values = values[rows[:_KIND_INFERENCE_ROWS]]
    factor = factorize_column(first_values, describe_argument(name, role))
    return ColumnKind.from_column(name, factor)


def _read_labels(
    partition: pd.DataFrame, row_indices: Ints | None, names: Sequence[str]
) -> pd.DataFrame:
    frame = FrameAdapter(partition, snapshot=False)
    columns = (frame.resolve_values(name, "", row_indices) for name in names)
    # A pandas Index does not support float16.
    columns = (c.astype(float) if c.dtype == np.float16 else c for c in columns)
    return pd.DataFrame(dict(enumerate(columns)), copy=False)


def _create_index(labels: pd.DataFrame) -> pd.Index:
    return labels.set_index([*labels.columns]).index


def _find_cells(
    cell_index: pd.Index,
    names: Sequence[str],
    role: str,
    partition: pd.DataFrame,
    row_indices: Ints | None,
) -> Ints:
    """Return the index in `cell_index` of the labels of each of `row_indices`."""
    labels = _create_index(_read_labels(partition, row_indices, names))
    with _FIRST_LOOKUP_LOCK:
        cell_index.get_indexer(labels[:1])
    if (codes := cell_index.get_indexer(labels)).min() < 0:
        raise DataError(
            f"The data has changed since it was first read: {role} now has "
            f"{labels[[codes.argmin()]].tolist()[0]!r}."
        )
    return codes


def predict_partitions(
    predict: Callable[[pd.DataFrame], object],
    design_specs: Mapping[str, DesignSpec],
    data: UserInput,
    arguments: Mapping[str, object],
    defaults: Mapping[str, str | None],
) -> dd.Series | dd.DataFrame:
    """Return ``predict(partition)`` for each partition, as a lazy Series or DataFrame.

    `arguments` and `defaults` map roles to the user's and the fit's auxiliary columns.
    """
    table = PartitionedTable(data)
    header = FrameAdapter(table.header)
    auxiliary = {
        role: require_column_name(value, role)
        for role, value in (*defaults.items(), *arguments.items())
        if value is not None
    }
    names = [name for spec in design_specs.values() for name in spec.variables]
    names += list_auxiliary_variables(auxiliary, header)
    for name in names:
        header.get_column(name)  # Raises DataError if the column is unknown.
    return table.map_partitions(predict, names, predict(table.header))
