"""Blocks of rows, and the map-reduce passes over them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import reduce
from typing import Any, ClassVar, Self, override

import numpy as np
import pandas as pd
lazy from scipy import sparse

from mlreg._typing import Bools, Floats, Ints, RowIndexer, RowValues
from mlreg.compute.design_matrix import (
    CategoricalColumns,
    DenseColumns,
    DesignMatrix,
    broadcast_rows,
    concatenate_rows,
    take_rows,
)
from mlreg.compute.parallel import limit_blas_threads, map_parallel
from mlreg.errors import raise_requires_local_data

#: The number of design values in a block, chosen so that a pass stays in the cache.
TARGET_BLOCK_VALUES = 800_000
#: This limit keeps the likelihood's temporary arrays in the cache.
MAX_BLOCK_ROWS = 48_000
#: The minimum ratio of the total row count to a subsample's row count.
MIN_SAMPLE_STRIDE = 12
#: A subsample takes runs of this many consecutive rows, which share cache lines.
_SAMPLE_RUN_LENGTH = 16


class AuxiliaryColumn(Enum):
    """The keys of the columns that a computation attaches to `Block.columns`."""

    #: The number of times that a bootstrap replicate draws the row.
    RESAMPLE_COUNT = auto()
    #: The row's cluster, for a cluster-robust covariance.
    CLUSTER = auto()
    #: The row's first time period, for a HAC covariance.
    START_PERIOD = auto()
    #: The row's group in ``by=``, for margins.
    MARGIN_GROUP = auto()
    #: The row's cell in the cross-classification of a Dask frame's grouping columns.
    CELL = auto()
    #: The row's position in its Dask partition.
    PARTITION_POSITION = auto()
    #: The row's group, numbered within its Dask partition.
    PARTITION_GROUP = auto()


#: A formula variable's name, ``("extra", role)`` for an input such as an exposure, or
#: an auxiliary column.
type ColumnKey = str | tuple[str, str] | AuxiliaryColumn
#: Returns the row values for each design of a block.
type DesignValuesFunction = Callable[[Block], Sequence[RowValues]]
type GroupFunction = Callable[[Block], Ints]


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """A subset of a model's rows, with a design and an offset per linear predictor."""

    #: The response, with rows along its last axis.
    y: Any
    designs: tuple[DesignMatrix, ...]
    offsets: tuple[Floats | None, ...]
    #: The multiplier of each row's log-likelihood.
    weights: Floats | None = None
    #: Additional arrays or factors with one value per row.
    columns: Mapping[ColumnKey, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.designs[0].row_count

    def apply_weights(self, values: RowValues) -> RowValues:
        """Multiply `values` by the weights."""
        return values if self.weights is None else values * self.weights

    def sum_weighted(self, values: RowValues) -> float:
        """Return the weighted sum of `values`."""
        values = self.apply_weights(values)
        return float(values.sum() if getattr(values, "ndim", 0) else values * len(self))

    def take_rows(self, rows: RowIndexer) -> Self:
        """Return the block of `rows`, as a view if `rows` is a slice."""
        # Linear predictors that share a design object also share its subset.
        design_subsets = {
            design: design.take_rows(rows) for design in set(self.designs)
        }
        return type(self)(
            take_rows(self.y, rows),
            tuple(design_subsets[design] for design in self.designs),
            tuple(None if offset is None else offset[rows] for offset in self.offsets),
            None if self.weights is None else self.weights[rows],
            {key: column[rows] for key, column in self.columns.items()},
        )


class BlockSource(ABC):
    """All rows of a model, in memory or in Dask partitions."""

    #: Whether all rows are in the memory of this process.
    is_local: ClassVar[bool] = False

    @property
    @abstractmethod
    def prototype(self) -> Block:
        """A block whose designs and offsets have the same structure as all others."""

    @property
    def uses_thread_pool(self) -> bool:
        """Whether `map_reduce` runs on mlreg's thread pool."""
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    def sum_weights(self) -> float:
        """Return the sum of the weights."""
        return self.map_reduce(lambda block: block.sum_weighted(1.0))

    @abstractmethod
    def map_reduce[Sum](self, function: Callable[[Block], Sum]) -> Sum:
        """Sum ``function(block)``, which supports ``+`` or is a tuple of such values.

        The order of addition is fixed, so the sum is independent of the thread count.
        """

    @abstractmethod
    def map_reduce_pairs[Sum](
        self, other: BlockSource, function: Callable[[Block, Block], Sum]
    ) -> Sum:
        """Sum ``function(block, other_block)`` over the same rows of two models."""

    @abstractmethod
    def sum_by_group(
        self, values: DesignValuesFunction, groups: GroupFunction, group_count: int
    ) -> Floats:
        """Return Σ v·x by group (rows) and by column of each design (columns)."""

    @abstractmethod
    def has_matching_row(self, predicate: Callable[[Block], object]) -> bool:
        """Return whether ``predicate(block)`` is true for any block."""

    @abstractmethod
    def map_blocks(self, function: Callable[[Block], Block]) -> Self:
        """Return a source with each block replaced by ``function(block)``."""

    @abstractmethod
    def filter_rows(self, predicate: Callable[[Block], Bools]) -> Self:
        """Return a source of the rows in which ``predicate(block)`` is true."""

    @abstractmethod
    def attach_columns[Key: ColumnKey](self, columns: Mapping[Key, Any]) -> Self:
        """Return a source in which each block has its rows of `columns`."""

    @abstractmethod
    def sample_rows(self, stride: int) -> Self:
        """Return about 1/`stride` of the rows, without `Block.columns`."""

    def drop_terms(self) -> BlockSource:
        """Return the same rows, for a caller that will replace every design."""
        return self


class InMemoryBlockSource(BlockSource):
    """Blocks in row order. Only this source can return a value for each row."""

    is_local = True

    def __init__(self, blocks: tuple[Block, ...]) -> None:
        self.blocks = blocks

    @classmethod
    def from_block(cls, block: Block) -> Self:
        """Split `block` into blocks of at most `compute_block_size` rows."""
        slices = split_rows(len(block), compute_block_size(block))
        return cls(tuple(map(block.take_rows, slices)) if slices[1:] else (block,))

    @classmethod
    def from_columns(cls, columns: Mapping[Any, Any], row_count: int) -> Self:
        """Split `columns` into blocks with no response and a constant design."""
        y, design = np.empty((0, row_count)), DesignMatrix.from_constant(row_count)
        return cls.from_block(Block(y, (design,), (None,), None, columns))

    @property
    def prototype(self) -> Block:
        """The first block."""
        return self.blocks[0]

    @property
    def uses_thread_pool(self) -> bool:
        """Whether there are several blocks."""
        return len(self.blocks) > 1

    def __len__(self) -> int:
        return sum(map(len, self.blocks))

    def collect_values(self, function: Callable[[Block], RowValues]) -> np.ndarray:
        """Concatenate the row values ``function(block)`` along their last axis."""
        arrays = map_parallel(
            lambda block: broadcast_rows(function(block), len(block)), self.blocks
        )
        return np.concatenate(list(arrays), axis=-1)

    @override
    def map_reduce[Sum](self, function: Callable[[Block], Sum]) -> Sum:
        if len(self.blocks) == 1:
            return function(self.blocks[0])
        with limit_blas_threads():  # Set the limit once instead of in each task.
            return reduce(add_partial_results, map_parallel(function, self.blocks))

    @override
    def map_reduce_pairs[Sum](
        self, other: BlockSource, function: Callable[[Block, Block], Sum]
    ) -> Sum:
        if not isinstance(other, InMemoryBlockSource):
            return other.map_reduce_pairs(self, lambda b, a: function(a, b))
        pairs = list(align_blocks(self.blocks, other.blocks))
        partial_results = map_parallel(lambda pair: function(*pair), pairs)
        return reduce(add_partial_results, partial_results)

    @override
    def sum_by_group(
        self, values: DesignValuesFunction, groups: GroupFunction, group_count: int
    ) -> Floats:
        def sum_block(block: Block) -> GroupSums:
            return GroupSums(block.designs, values(block), groups(block), group_count)

        return self.map_reduce(sum_block).to_dense()

    @override
    def has_matching_row(self, predicate: Callable[[Block], object]) -> bool:
        if predicate(self.prototype):
            return True
        return self.uses_thread_pool and bool(self.map_reduce(predicate))

    @override
    def map_blocks(self, function: Callable[[Block], Block]) -> Self:
        return type(self)(tuple(map_parallel(function, self.blocks)))

    @override
    def filter_rows(self, predicate: Callable[[Block], Bools]) -> Self:
        masks = map_parallel(predicate, self.blocks)
        blocks = (
            block if mask.all() else block.take_rows(np.flatnonzero(mask))
            for block, mask in zip(self.blocks, masks, strict=True)
            if mask.any()
        )
        return type(self)(tuple(blocks))

    @override
    def attach_columns[Key: ColumnKey](self, columns: Mapping[Key, Any]) -> Self:
        blocks = []
        for block, rows in self._iterate_slices():
            merged_columns = dict(block.columns)
            merged_columns |= {key: column[rows] for key, column in columns.items()}
            blocks.append(replace(block, columns=merged_columns))
        return type(self)(tuple(blocks))

    @override
    def sample_rows(self, stride: int) -> Self:
        # Systematic sampling covers the full range of sorted data.
        period = _SAMPLE_RUN_LENGTH * stride

        def sample_block(item: tuple[Block, slice]) -> Block:
            block, source_rows = item
            starts = np.arange(-source_rows.start % period, len(block), period)
            rows = (starts[:, None] + np.arange(_SAMPLE_RUN_LENGTH)).ravel()
            return replace(block, columns={}).take_rows(rows[rows < len(block)])

        items = list(self._iterate_slices())
        samples = [block for block in map_parallel(sample_block, items) if len(block)]
        block_count = min(len(samples), 2 * math.ceil(len(samples) / (2 * stride)))
        batches = [samples[i::block_count] for i in range(block_count)]
        return type(self)(tuple(map_parallel(concatenate_blocks, batches)))

    def _iterate_slices(self) -> Iterator[tuple[Block, slice]]:
        """Yield each block with the slice of the source's rows that it contains."""
        start = 0
        for block in self.blocks:
            yield block, slice(start, start + len(block))
            start += len(block)


def require_in_memory(source: BlockSource, operation: str) -> InMemoryBlockSource:
    """Return `source`, or raise an error that names `operation` if it is on Dask."""
    if not isinstance(source, InMemoryBlockSource):
        raise_requires_local_data(operation)
    return source


def align_blocks(
    left_blocks: Iterable[Block], right_blocks: Iterable[Block]
) -> Iterator[tuple[Block, Block]]:
    """Yield pairs of blocks with the same rows, splitting where boundaries differ."""
    right_blocks = iter(right_blocks)
    right = next(right_blocks)
    for left in left_blocks:
        while len(left):
            right = right if len(right) else next(right_blocks)
            row_count = min(len(left), len(right))
            head, tail = slice(0, row_count), slice(row_count, None)
            yield left.take_rows(head), right.take_rows(head)
            left, right = left.take_rows(tail), right.take_rows(tail)


def count_values_per_row(block: Block) -> int:
    """Return the number of values that the designs store per row, at least 1."""
    value_counts = (
        len(part.columns) if isinstance(part, DenseColumns) else 1
        for design in set(block.designs)
        for part in design.parts
    )
    return max(1, sum(value_counts))


def split_rows(row_count: int, max_row_count: int) -> list[slice]:
    """Split `row_count` rows into equal slices of at most `max_row_count` rows."""
    if (slice_count := math.ceil(row_count / max_row_count)) <= 1:
        return [slice(0, row_count)]
    slice_count += slice_count % 2  # An even count balances the load on threads.
    slice_length = math.ceil(row_count / slice_count)
    starts = range(0, row_count, slice_length)
    return [slice(start, min(start + slice_length, row_count)) for start in starts]


def compute_block_size(block: Block) -> int:
    """Return the maximum row count for blocks with the same designs as `block`."""
    values_per_row = count_values_per_row(block)
    column_count = max(design.column_count for design in block.designs)
    # Each block returns a k × k matrix, which must not be larger than its design.
    min_row_count = column_count**2 // values_per_row
    # The second derivatives have a value per row for each pair of linear predictors.
    hessian_row_limit = 40 * TARGET_BLOCK_VALUES // len(block.designs) ** 2
    design_row_limit = TARGET_BLOCK_VALUES // values_per_row
    row_limit = min(design_row_limit, hessian_row_limit, MAX_BLOCK_ROWS)
    return max(row_limit, min_row_count, 1)


def add_partial_results(total: Any, partial_result: Any) -> Any:
    """Add two partial results, elementwise if tuples. Propagate a None `total`."""
    if isinstance(total, tuple):
        return tuple(map(add_partial_results, total, partial_result, strict=True))
    return None if total is None else total + partial_result


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Concatenate the rows of `blocks`, without `Block.columns`."""
    designs = blocks[0].designs
    concatenated_designs = {
        design: DesignMatrix.from_blocks([block.designs[i] for block in blocks])
        for design, i in {design: i for i, design in enumerate(designs)}.items()
    }
    offsets = zip(*(block.offsets for block in blocks), strict=True)
    return Block(
        concatenate_rows([block.y for block in blocks]),
        tuple(concatenated_designs[design] for design in designs),
        tuple(map(concatenate_rows, offsets)),
        concatenate_rows([block.weights for block in blocks]),
    )


class GroupSums:
    """One block's Σ v·x by group, for each design and its row values v.

    Only the left operand of ``+`` allocates accumulators with a row for every group,
    so a map-reduce pass holds one set of them.
    """

    def __init__(
        self,
        designs: Sequence[DesignMatrix],
        values: Sequence[RowValues],
        groups: Ints,
        group_count: int,
    ) -> None:
        self._designs, self._groups, self._group_count = designs, groups, group_count
        self._parts = [part for design in designs for part in design.parts]
        local_codes, self._present_groups = pd.factorize(groups)
        column_pointers = np.arange(len(groups) + 1)
        # One array per part: row values if it is categorical, else sums by local code.
        self._addends: list[Floats] = []
        for design, row_values in zip(designs, values, strict=True):
            indicator = sparse.csc_array((row_values, local_codes, column_pointers))
            self._addends += [
                part.scale_rows(row_values)
                if isinstance(part, CategoricalColumns)
                else indicator @ part.to_dense().T
                for part in design.parts
            ]
        self._accumulators: list[Floats] | None = None

    def __add__(self, other: Self) -> Self:
        accumulators = self._ensure_accumulators()
        if other._accumulators is None:
            other._scatter_addends(accumulators)
        else:
            for total, sums in zip(accumulators, other._accumulators, strict=True):
                total += sums
        return self

    def to_dense(self) -> Floats:
        """Return a row per group, with a sum for each column of each design."""
        accumulators, start = iter(self._ensure_accumulators()), 0
        column_count = sum(design.column_count for design in self._designs)
        result = np.zeros((self._group_count, column_count))
        for design in self._designs:
            for part in design.parts:
                sums = next(accumulators)
                if isinstance(part, CategoricalColumns):
                    sums = part.to_columns(sums)
                result[:, start + part.columns] = sums
            start += design.column_count
        return result

    def _ensure_accumulators(self) -> list[Floats]:
        """Return the sums by group for each part, allocating them on first use."""
        if self._accumulators is None:
            part_widths = (
                part.cell_count
                if isinstance(part, CategoricalColumns)
                else len(part.columns)
                for part in self._parts
            )
            self._accumulators = [
                np.zeros((self._group_count, width)) for width in part_widths
            ]
            self._scatter_addends(self._accumulators)
        return self._accumulators

    def _scatter_addends(self, accumulators: list[Floats]) -> None:
        items = zip(self._parts, self._addends, accumulators, strict=True)
        for part, addend, accumulator in items:
            if isinstance(part, CategoricalColumns):
                flat_indices = self._groups * part.cell_count + part.codes
                np.add.at(accumulator.ravel(), flat_indices, addend)
            else:
                sums = accumulator.take(self._present_groups, axis=0)
                sums += addend
                accumulator[self._present_groups] = sums


@dataclass(frozen=True, eq=False)
class SparseGroupSums:
    """A row of `sums` for each of `groups`, which occur in a subset of partitions."""

    groups: Ints
    sums: Floats

    def __add__(self, other: Self) -> Self:
        codes, groups = pd.factorize(np.concatenate([self.groups, other.groups]))
        left_count = len(self.groups)
        sums = np.zeros((len(groups), self.sums.shape[1]))
        sums[codes[left_count:]] = other.sums
        sums[:left_count] += self.sums
        return type(self)(groups, sums)

    def to_dense(self, group_count: int) -> Floats:
        """Return a row for each of `group_count` groups."""
        result = np.zeros((group_count, self.sums.shape[1]))
        result[self.groups] = self.sums
        return result
