"""Reading the partitions of a Dask DataFrame, and building blocks in each pass."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import starmap
from numbers import Real
from typing import Any, Self, override

import numpy as np
import pandas as pd
lazy import dask.dataframe as dd

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.blocks import (
    AuxiliaryColumn,
    Block,
    BlockSource,
    ColumnKey,
    DesignValuesFunction,
    InMemoryBlockSource,
    SparseGroupSums,
    align_blocks,
    compute_block_size,
    count_values_per_row,
    split_rows,
)
from mlreg.errors import DataError, FormulaError, raise_requires_local_data
from mlreg.formula.design_spec import SelectedRows
from mlreg.formula.expression import Expression
from mlreg.formula.model_frame import (
    BlockFactory,
    InMemoryModelFrame,
    RowFilter,
    RowFunction,
    RowLabeler,
    bind_float32,
    copy_auxiliary,
    copy_sorted_column,
    list_formula_columns,
    read_formula_columns,
)
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.parser import Formula, collect_variables
from mlreg.formula.query import Query, evaluate_auxiliary, list_auxiliary_variables
from mlreg.frames.adapter import FrameAdapter, is_column_name
from mlreg.frames.factor import Column
from mlreg.limits import MAX_COEFFICIENTS
from mlreg.partitioned.scheduler import (
    MAX_SAMPLE_VALUES,
    PartitionedTable,
    PartitionSampler,
    PersistedValue,
    sum_partial_results,
)
from mlreg.partitioned.summaries import ReductionCache, ReductionRequired

#: The minimum sample row count per column. It overrides `MAX_SAMPLE_VALUES`.
_MIN_SAMPLE_ROWS_PER_COLUMN = 30

type _Transform = Callable[[InMemoryBlockSource], InMemoryBlockSource]


@dataclass(frozen=True, eq=False)
class PartitionReader:
    """Decodes a partition and selects its rows, as for a table in memory.

    `selects_all` is whether an earlier pass has shown that the filter excludes no row.
    `categories` has the common dtype of each column whose categories vary by partition.
    """

    formulas: Mapping[str, Formula]
    row_filter: RowFilter
    namespace: Mapping[str, object]
    variables: tuple[str, ...]  # The columns that `formulas` use.
    subset_columns: tuple[str, ...]
    auxiliary_columns: Mapping[str, tuple[str, ...]]  # Keyed by role.
    passthrough_columns: tuple[str, ...] = ()  # For a user's function; not decoded.
    parent: PartitionReader | None = None  # Selects the rows of an earlier model.
    reductions: ReductionCache = field(default_factory=ReductionCache)
    categories: Mapping[str, pd.CategoricalDtype] = field(default_factory=dict)
    selects_all: bool = False

    @classmethod
    def from_formulas(
        cls,
        formulas: Mapping[str, Formula],
        header: FrameAdapter,
        row_filter: RowFilter,
        namespace: Mapping[str, object],
    ) -> Self:
        """Check that every argument can be evaluated on one partition at a time."""
        auxiliary_columns = {}
        for role, value in row_filter.auxiliary.items():
            if isinstance(value, Real) and str(value) not in header:
                raise DataError(
                    f"{role} is the number {value}, but must have a value for each "
                    f"row. Add a column, as data.assign({role}={value}) does."
                )
            evaluate_auxiliary(header, require_column_name(value, role), role)
            auxiliary_columns[role] = list_auxiliary_variables({role: value}, header)
        names = list_formula_columns(formulas.values())
        columns = {name: header.get_column(name) for name in names}
        formulas = bind_float32(formulas, columns, namespace)
        subset = _list_subset_columns(row_filter.subset, header)
        return cls(
            formulas, row_filter, namespace, (*names,), subset, auxiliary_columns
        )

    @property
    def response(self) -> Expression:
        """The left-hand side of the main formula."""
        return self.formulas[MAIN_KEY].response[0]

    @property
    def has_cbind_response(self) -> bool:
        """Whether the response is read and calls ``cbind(successes, failures)``."""
        compiled = self.response.compiled
        is_read = {*compiled.variables} <= {*self.variables}
        return is_read and "cbind" in compiled.called_names

    @cached_property
    def model_columns(self) -> tuple[str, ...]:
        """The columns that are required after the rows have been selected."""
        roles = self.row_filter.auxiliary
        auxiliary_names = (
            name for role in roles for name in self.auxiliary_columns[role]
        )
        names = *self.variables, *auxiliary_names, *self.passthrough_columns
        return tuple(dict.fromkeys(names))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of all the columns to read from a partition."""
        parent_names = () if self.parent is None else self.parent.names
        return *self.model_columns, *self.subset_columns, *parent_names

    def drop_subset(self) -> Self:
        """Return a reader for rows that have already been selected."""
        row_filter = RowFilter(self.row_filter.auxiliary)
        return replace(self, row_filter=row_filter, subset_columns=(), parent=None)

    def restrict_to_expressions(self, expressions: Collection[Expression]) -> Self:
        """Return a reader of only `expressions`. It requires `selects_all`."""
        arguments = self.row_filter.auxiliary.items()
        row_filter = RowFilter({r: v for r, v in arguments if r == "freq_weights"})
        variables = collect_variables((*expressions,))
        return replace(self.drop_subset(), row_filter=row_filter, variables=variables)

    def unify_categories(self, partition: pd.DataFrame) -> pd.DataFrame:
        """Cast categorical columns to the union of all partitions' categories."""
        for name in partition.columns:
            if (dtype := self.categories.get(str(name))) is not None:
                labels = partition[name].astype("category").cat
                partition = partition.copy(deep=False)
                partition[name] = labels.set_categories(dtype.categories, dtype.ordered)
        return partition

    def read_row_indices(self, partition: pd.DataFrame) -> Ints:
        """Return the indices of the selected rows of `partition`."""
        return get_row_indices(partition, self.read_rows(partition).row_indices)

    def read_rows(self, partition: pd.DataFrame) -> SelectedRows:
        """Decode the columns of `partition`, and select its rows."""
        table = FrameAdapter(self.unify_categories(partition), snapshot=False)
        columns = read_formula_columns(table, self.formulas.values(), self.variables)
        namespace, reductions = self.namespace, self.reductions
        rows = SelectedRows(table, None, {}, namespace, {}, reductions, columns)
        row_filter = self.row_filter
        if self.selects_all:
            auxiliary = copy_auxiliary(row_filter.read_auxiliary(table), None)
            rows = replace(rows, auxiliary=auxiliary)
        else:
            if self.parent is not None:
                fixed_rows = self.parent.read_row_indices(partition)
                row_filter = replace(row_filter, fixed_rows=fixed_rows)
            rows = row_filter.select_rows(rows, self.formulas)
        if not (self.has_cbind_response and len(rows)):
            return rows
        try:
            value = evaluate_expression(self.response, rows, check_rowwise=False)
        except ReductionRequired:
            raise FormulaError(
                f"With a Dask DataFrame, {self.response.name} can't use a statistic of "
                "a whole column. Compute it as a column of the data."
            ) from None
        if isinstance(value, np.ndarray) and value.ndim == 2:
            return rows.drop_zero_trial_rows(value)
        return rows


def get_row_indices(table: Sized, indices: Ints | None) -> Ints:
    """Return `indices`, or the indices of all rows of `table` if it is None."""
    return np.arange(len(table)) if indices is None else indices


def evaluate_expression(
    expression: Expression, rows: SelectedRows, check_rowwise: bool = True
) -> Column:
    """Return the value of `expression` on `rows`, or raise `ReductionRequired`."""
    inputs = {
        name: copy_sorted_column(rows.raw_columns[name], rows.row_indices)
        for name in expression.compiled.variables
    }
    return replace(rows, variables=inputs).fit_expression(expression, check_rowwise)[1]


def require_column_name(value: object, role: str) -> str:
    """Return `value`, which must be the name of a column."""
    if not is_column_name(value):
        raise DataError(
            f"With a Dask DataFrame, {role} must be the name of one of its columns, "
            f"not a {type(value).__name__}. Add the column with data.assign(...)."
        )
    return str(value)


def _list_subset_columns(subset: object, header: FrameAdapter) -> tuple[str, ...]:
    """Return the columns that `subset` reads. It must be a row-wise query."""
    advice = "Select the rows first, as in data[data.x > data.x.mean()]."
    if subset is None:
        return ()
    if not isinstance(subset, Query):
        raise DataError(
            f"With a Dask DataFrame, subset must be a query like 'age > 30'. {advice}"
        )
    if not subset.is_rowwise(header):
        raise DataError(
            f"subset={subset.text!r} may depend on whole columns or on row numbers, "
            f"but a Dask DataFrame is read one partition at a time. {advice}"
        )
    return tuple(name for name in subset.compiled.variables if name in header)


@dataclass(frozen=True, eq=False)
class LazyColumn:
    """A column that ``read(partition, row_indices)`` computes from the columns `names`.

    `example` holds one valid value, for the prototype block.
    """

    names: tuple[str, ...]
    read: Callable[[pd.DataFrame, Ints | None], Ints]
    example: Ints


class BlockLoader:
    """Builds a partition's blocks, with the designs that were fitted on `examples`."""

    def __init__(
        self,
        reader: PartitionReader,
        examples: InMemoryModelFrame,
        builder: BlockFactory,
    ) -> None:
        self.reader, self._examples, self._builder = reader, examples, builder
        self.prototype = builder(examples).prototype

    def iterate_blocks(self, rows: SelectedRows) -> Iterator[Block]:
        """Yield blocks lazily, so that each is used while it is in the CPU cache."""
        value = evaluate_expression(self.reader.response, rows, check_rowwise=False)
        has_two_columns = isinstance(value, np.ndarray) and value.ndim == 2
        response = tuple(np.transpose(value)) if has_two_columns else (value,)
        specs, columns = self._examples.design_specs, {}
        for spec in specs.values():
            for name, variable in spec.variables.items():
                if len(variable.levels or ()) > MAX_COEFFICIENTS:
                    # The examples have only some of this variable's levels.
                    variable = variable._replace(levels=None)
                raw_column = variable.read_column(rows.raw_columns[name])
                columns[name] = variable.conform_column(raw_column, rows.row_indices)
        indices = get_row_indices(rows, rows.row_indices)
        for row_slice in split_rows(len(rows), compute_block_size(self.prototype)):
            variables = {name: column[row_slice] for name, column in columns.items()}
            row_count = row_slice.stop - row_slice.start
            offsets = {
                k: s.compute_offset(variables, row_count) for k, s in specs.items()
            }
            frame = replace(
                self._examples,
                table=rows.frame,
                row_indices=indices[row_slice],
                response=tuple(column[row_slice] for column in response),
                designs={
                    k: s.build_matrix(variables, row_count) for k, s in specs.items()
                },
                offsets=offsets,
                auxiliary={role: v[row_slice] for role, v in rows.auxiliary.items()},
                variables=variables,
            )
            yield from self._builder(frame).blocks


class PartitionedBlockSource(BlockSource):
    """The rows of a Dask DataFrame. Maps and filters are applied lazily, in each pass.

    `intercept_only_source` has the same rows without terms, and reads fewer columns.
    """

    def __init__(
        self,
        table: PartitionedTable,
        sampler: PartitionSampler,
        row_count: int,
        weight_sum: float,
        loader: BlockLoader,
        intercept_only_source: BlockSource | None = None,
    ) -> None:
        self._table, self._sampler, self._loader = table, sampler, loader
        self._names, self._prototype = loader.reader.names, loader.prototype
        self._intercept_only_source = intercept_only_source
        self._unfiltered_row_count = row_count
        self._row_count: int | None = row_count
        self._weight_sum: float | None = weight_sum
        self._contains_prototype = True  # Its rows occur unmodified in this source.
        self._attached: Mapping[ColumnKey, LazyColumn] = {}
        self._transforms: tuple[_Transform, ...] = ()
        self._sample: PersistedValue[list[Block]] | None = None

    @property
    def prototype(self) -> Block:
        """A block of the example rows, before any filter."""
        return self._prototype

    def __len__(self) -> int:
        if self._row_count is None:
            self._row_count = self.map_reduce(len) or 0
        return self._row_count

    @override
    def sum_weights(self) -> float:
        if self._weight_sum is None:
            self._weight_sum = super().sum_weights()
        return self._weight_sum

    @override
    def map_reduce[Sum](self, function: Callable[[Block], Sum]) -> Sum:
        return self._run_pass(lambda blocks: sum_partial_results(map(function, blocks)))

    @override
    def sum_by_group(
        self,
        values: DesignValuesFunction,
        groups: Callable[[Block], Ints],
        group_count: int,
    ) -> Floats:
        def sum_partition(blocks: Iterable[Block]) -> SparseGroupSums | None:
            if not (blocks := tuple(blocks)):
                return None
            codes, group_ids = pd.factorize(np.concatenate([*map(groups, blocks)]))
            key = AuxiliaryColumn.PARTITION_GROUP
            rows = InMemoryBlockSource(blocks).attach_columns({key: codes})
            sums = rows.sum_by_group(values, lambda b: b.columns[key], len(group_ids))
            return SparseGroupSums(group_ids, sums)

        return self._run_pass(sum_partition).to_dense(group_count)

    @override
    def map_reduce_pairs[Sum](
        self, other: BlockSource, function: Callable[[Block, Block], Sum]
    ) -> Sum:
        table = self._table
        if not (isinstance(other, type(self)) and table.has_same_source(other._table)):
            raise DataError(
                "To be compared, two models must be built from the same Dask "
                "DataFrame with from_formula. Or restrict the full model, as "
                'in lr_test("x = 0").'
            )

        def sum_partition(partition: pd.DataFrame) -> Sum | None:
            left_blocks, right_blocks = (
                [*rows._load_blocks(partition)] for rows in (self, other)
            )
            if sum(map(len, left_blocks)) != sum(map(len, right_blocks)):
                raise DataError(
                    "The two models are not on the same rows. Missing values are the "
                    "usual cause; update() on the full model keeps its rows."
                )
            pairs = align_blocks(left_blocks, right_blocks) if left_blocks else ()
            return sum_partial_results(starmap(function, pairs))

        return table.map_reduce(sum_partition, self._names + other._names)

    @override
    def has_matching_row(self, predicate: Callable[[Block], object]) -> bool:
        if self._contains_prototype and predicate(self._prototype):
            return True
        return bool(self.map_reduce(predicate))

    @override
    def map_blocks(self, function: Callable[[Block], Block]) -> Self:
        source = copy.copy(self)
        source._transforms += (lambda rows: rows.map_blocks(function),)
        source._prototype = function(self._prototype)
        if source._prototype.weights is not self._prototype.weights:
            source._weight_sum = None
        return source

    @override
    def filter_rows(self, predicate: Callable[[Block], Bools]) -> Self:
        source = self._copy_for_filter()
        source._transforms += (lambda rows: rows.filter_rows(predicate),)
        return source

    @override
    def attach_columns[Key: ColumnKey](self, columns: Mapping[Key, object]) -> Self:
        source, first_row = copy.copy(self), np.zeros(len(self._prototype), np.intp)
        lazy_columns, examples = dict(self._attached), dict(self._prototype.columns)
        for key, column in columns.items():
            if not isinstance(column, LazyColumn):
                raise_requires_local_data("An array argument")
            lazy_columns[key], examples[key] = column, column.example[first_row]
            source._names += column.names
        source._attached, source._contains_prototype = lazy_columns, False
        source._prototype = replace(self._prototype, columns=examples)
        return source

    @override
    def drop_terms(self) -> BlockSource:
        is_modified = self._transforms or not self._contains_prototype
        if is_modified or self._intercept_only_source is None:
            return self
        return self._intercept_only_source

    @override
    def sample_rows(self, stride: int) -> Self:
        column_count = max(design.column_count for design in self._prototype.designs)
        values_per_row = max(count_values_per_row(self._prototype), len({*self._names}))
        min_row_count = _MIN_SAMPLE_ROWS_PER_COLUMN * column_count
        max_row_count = max(MAX_SAMPLE_VALUES // values_per_row, min_row_count)
        table = self._sampler.get_sample(
            max(stride, self._unfiltered_row_count // max_row_count),
            lambda partition: self._loader.reader.read_rows(partition).row_indices,
            self._names,
        )
        source = self._copy_for_filter()
        source._attached, source._transforms = {}, ()
        source._sample = table.map_value(
            lambda rows: [replace(b, columns={}) for b in self._load_blocks(rows)]
        )
        return source

    def map_rows(
        self, function: RowFunction, label_rows: RowLabeler
    ) -> dd.Series | dd.DataFrame:
        """Return the row values ``function(block)``, as a lazy Series or DataFrame."""
        values = InMemoryBlockSource((self._prototype,)).collect_values(function)
        meta = label_rows(values[..., :0], self._table.header.index)
        key = AuxiliaryColumn.PARTITION_POSITION
        column = LazyColumn((), get_row_indices, np.zeros(1, np.intp))
        source = self.attach_columns({key: column})

        def label_partition(partition: pd.DataFrame) -> pd.Series | pd.DataFrame:
            if not (blocks := tuple(source._load_blocks(partition))):
                return meta
            index = partition.index[np.concatenate([b.columns[key] for b in blocks])]
            values = InMemoryBlockSource(blocks).collect_values(function)
            return label_rows(values, index)

        return self._table.map_partitions(label_partition, self._names, meta)

    def _copy_for_filter(self) -> Self:
        source = copy.copy(self)
        source._row_count = source._weight_sum = None
        source._contains_prototype = False
        return source

    def _run_pass(self, reduce_blocks: Callable[[Iterable[Block]], object]) -> Any:
        """Sum ``reduce_blocks(blocks)`` over the partitions, or the sample."""
        if self._sample is not None:
            return self._sample.apply_function(
                lambda blocks: reduce_blocks(self._apply_transforms(blocks, {}))
            )
        return self._table.map_reduce(
            lambda partition: reduce_blocks(self._load_blocks(partition)), self._names
        )

    def _load_blocks(self, partition: pd.DataFrame) -> Iterator[Block]:
        if len(rows := self._loader.reader.read_rows(partition)):
            lazy_columns = self._attached.items()
            columns = {
                key: c.read(partition, rows.row_indices) for key, c in lazy_columns
            }
            blocks = self._loader.iterate_blocks(rows)
            yield from self._apply_transforms(blocks, columns)

    def _apply_transforms(
        self, blocks: Iterable[Block], columns: Mapping[ColumnKey, Ints]
    ) -> Iterator[Block]:
        """Attach each block's rows of `columns`, and apply the maps and filters."""
        start = 0
        for block in blocks:
            row_slice = slice(start, start := start + len(block))
            block_columns = {key: column[row_slice] for key, column in columns.items()}
            rows = InMemoryBlockSource((block,)).attach_columns(block_columns)
            for transform in self._transforms:
                rows = transform(rows)
            yield from rows.blocks
