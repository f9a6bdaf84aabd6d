"""Map-reduce passes over the partitions of a Dask DataFrame."""

import functools
import io
import math
import operator
import pickle
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import cloudpickle
lazy import dask.dataframe as dd
lazy import distributed
lazy from dask.base import get_scheduler, tokenize
lazy from dask.callbacks import Callback
lazy from dask.dataframe.utils import has_known_categories, make_meta
lazy from dask.delayed import Delayed, delayed

from mlreg._typing import Ints, UserInput
from mlreg.compute.blocks import MIN_SAMPLE_STRIDE, add_partial_results
from mlreg.compute.parallel import run_single_threaded, track_progress
from mlreg.errors import DataError, format_values
from mlreg.frames.columns import get_column_array, is_dask

#: The approximate maximum number of values in a sample.
MAX_SAMPLE_VALUES = 8_000_000
#: A cached sample is reused unless it is smaller than requested by this factor.
_MAX_SAMPLE_SHORTFALL = 4
#: The number of partial results that each task of a reduction tree adds.
_FAN_IN = 8

#: Returns a partition's partial result, and the rows to sample from (None for all).
type Summarizer[Sum] = Callable[[pd.DataFrame], tuple[Sum, Ints | None]]
#: Rows of a partition in random order, and the partition's selected row count.
type _PartitionSample = tuple[pd.DataFrame, int]


class WorkerTask:
    """Runs a function on one thread, in the NumPy error state of its creator."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function, self._error_state = function, np.geterr()
        self._token = uuid.uuid4().hex

    def __call__(self, argument: object) -> object:
        """Call the function."""
        with run_single_threaded(), np.errstate(**self._error_state):
            return self._function(argument)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __getstate__(self) -> bytes:
        """Pickle without the Dask collections that the function's closure refers to."""

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, value: object) -> object:
                if is_dask(value):
                    return tuple, ()
                return super().reducer_override(value)

        Pickler(stream := io.BytesIO()).dump(vars(self))
        return stream.getvalue()

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


class PersistedValue[Value]:
    """A value that stays on the worker that computed it."""

    def __init__(self, persisted: Delayed) -> None:
        self._value, self._client_id = persisted, getattr(_get_client(), "id", None)

    @property
    def is_available(self) -> bool:
        """Whether the current scheduler still holds the value."""
        if (client := _get_client()) is None:
            return self._client_id is None
        futures = distributed.futures_of(self._value)
        return client.id == self._client_id and not any(f.cancelled() for f in futures)

    def map_value[New](self, function: Callable[[Value], New]) -> PersistedValue[New]:
        """Persist ``function(value)``."""
        return PersistedValue(_map_delayed(function, [self._value])[0].persist())

    def apply_function[New](self, function: Callable[[Value], New]) -> New:
        """Return ``function(value)``."""
        return _map_delayed(function, [self._value])[0].compute()


def _map_delayed(
    function: Callable[..., object], arguments: Iterable[Delayed]
) -> list[Delayed]:
    name = f"mlreg-{uuid.uuid4().hex}"
    task = delayed(WorkerTask(function), name=name, traverse=False)
    return [delayed(operator.call, pure=False)(task, value) for value in arguments]


def _persist_tree(combine: Callable[..., object], leaves: list[Delayed]) -> Delayed:
    """Reduce `leaves` in a tree of fixed shape, with a progress bar over the leaves."""
    nodes = leaves
    while len(nodes) > 1:
        batches = batched(nodes, _FAN_IN, strict=False)
        nodes = [delayed(combine, pure=False)(*batch) for batch in batches]
    progress = track_progress(range(len(leaves)), "Reading partitions")
    next(progress)
    if (client := _get_client()) is None:
        leaf_keys = {leaf.key for leaf in leaves}

        def update_progress(key: object, *_: object) -> None:
            if key in leaf_keys:
                next(progress, None)

        # Passing a tuple, unlike entering a Callback, does not affect other threads.
        posttask_callback = None, None, None, update_progress, None
        return nodes[0].persist(callbacks=[*Callback.active, posttask_callback])
    # A marker completes with its leaf, but does not retain the leaf's result.
    markers = [delayed(bool, pure=False)(leaf) for leaf in leaves]
    root, *markers = client.persist([nodes[0], *markers])
    for _ in distributed.as_completed(distributed.futures_of(markers), client.loop):
        next(progress, None)
    return root


def _get_client() -> distributed.Client | None:
    """Return the ``distributed`` client that Dask would compute with, if any."""
    if "distributed" not in sys.modules:
        return None
    client = getattr(get_scheduler(), "__self__", None)  # It returns ``client.get``.
    return client if isinstance(client, distributed.Client) else None


class Checksums(Counter[tuple[str, ...]]):
    """Sums over rows modulo 2⁶⁴, which depend on neither order nor partitioning.

    The key is ``()`` for the row count, one name for a column's checksum, and all the
    names for a checksum of complete rows, which detects a permuted column.
    """

    @classmethod
    def from_partition(cls, partition: pd.DataFrame) -> Self:
        """Compute the checksums of one partition."""
        checksums, rows = cls({(): len(partition)}), np.zeros(len(partition), np.uint64)
        names = tuple(map(str, partition.columns.tolist()))
        for index, name in enumerate(names):
            rows += (hashes := _hash_values(get_column_array(partition, index)))
            checksums[(name,)] = _sum_rotated_hashes(hashes)
        if len(names) > 1:
            rows ^= rows >> np.uint64(32)
            checksums[names] = int((rows * rows).sum())
        return checksums

    def __add__(self, other: Any) -> Any:
        keys = self.keys() | other.keys()
        return Checksums({key: (self[key] + other[key]) % 2**64 for key in keys})

    def check_unchanged(self, current: Checksums) -> None:
        """Raise if a checksum in `current` differs, and store those with new keys."""
        changed_keys = [
            k for k, sum_ in current.items() if self.setdefault(k, sum_) != sum_
        ]
        if not changed_keys:
            return
        if () in changed_keys:
            change = f"it had {self[()]:,} rows, and now has {current[()]:,}"
        else:
            names = [key[0] for key in changed_keys if len(key) == 1] or changed_keys[0]
            change = f"the values of {format_values(sorted(names))} differ"
        raise DataError(
            f"The data has changed since it was first read: {change}. A fit reads it "
            "several times. If its files were rewritten, build the model again; if it "
            "is random, set a seed or use data.persist()."
        ) from None


def _hash_values(values: UserInput) -> np.ndarray:
    # Numbers are hashed as float64: when Dask fuses partitions, dtypes may change.
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return np.ascontiguousarray(values, float).view(np.uint64)
    if pd.api.types.infer_dtype(values) in ("floating", "integer", "boolean"):
        return _hash_values(pd.Series(values).to_numpy(float, na_value=np.nan))
    try:
        return pd.util.hash_array(values)
    except TypeError, NotImplementedError:  # Unhashable values, such as lists.
        return pd.util.hash_array(np.array([*map(str, values)], object))


def _sum_rotated_hashes(hashes: np.ndarray) -> int:
    """Sum `hashes` rotated by 32 bits, so that two changes of sign do not cancel."""
    words = hashes.view(np.uint32)
    wraparound = np.concatenate([words[-1:], words[:1]])
    return sum(int(w.view(np.uint64).sum()) for w in (words[1:-1], wraparound)) % 2**64


def join_collections(
    combine: Callable[..., pd.DataFrame],
    collections: Sequence[tuple[str, dd.Series | dd.DataFrame]],
) -> dd.DataFrame:
    """Return ``combine(*partitions)`` of Dask collections that have the same rows.

    Each collection is paired with its name in error messages.
    """
    names, (first, *other_collections) = zip(*collections, strict=True)

    def create_error(name: str, reason: str) -> DataError:
        return DataError(
            f"{name} must have the partitions and the index of {names[0]}, but "
            f"{reason}. Take both from one Dask DataFrame."
        )

    def join_partitions(*partitions: pd.Series | pd.DataFrame) -> pd.DataFrame:
        for name, partition in zip(names, partitions, strict=True):
            if not partition.index.equals(partitions[0].index):
                raise create_error(name, "they don't have the same rows")
        return combine(*partitions)

    for name, other in collections:
        if other.npartitions != first.npartitions:
            reason = f"{names[0]} has {first.npartitions:,} partitions and {name} has"
            raise create_error(name, f"{reason} {other.npartitions:,}")
    meta = combine(*map(make_meta, (first, *other_collections)))
    options = {"meta": meta, "enforce_metadata": False, "align_dataframes": False}
    return first.map_partitions(join_partitions, *other_collections, **options)


class PartitionedTable:
    """A Dask DataFrame, of which each pass reads the columns in `names`.

    `header` has its columns and no rows. `cached_sample` has the latest sample, by its
    sampler's token; models from ``update`` share it.
    """

    def __init__(self, frame: UserInput) -> None:
        if not isinstance(frame, dd.DataFrame):
            raise DataError(
                f"The data must be a Dask DataFrame, not a Dask {type(frame).__name__}."
            )
        self._frame = frame.copy()
        self._checksums = Checksums()
        self._partitions: dict[frozenset[str], list[Delayed]] = {}
        self._attached: dict[str, tuple[str, dd.Series]] = {}
        self.header: pd.DataFrame = make_meta(frame)
        self.cached_sample: Mapping[str, PersistedValue[list[_PartitionSample]]] = {}

    def __len__(self) -> int:
        """Return the number of rows in the first pass."""
        return self._checksums[()]

    def __contains__(self, name: object) -> bool:
        return name in [str(column) for column in self.header.columns]

    def has_same_source(self, other: PartitionedTable) -> bool:
        """Return whether both tables wrap the same Dask DataFrame."""
        return self is other or tokenize(self._frame) == tokenize(other._frame)

    def has_unknown_categories(self, names: Collection[str]) -> bool:
        """Return whether Dask does not know the categories of one of `names`."""
        return any(
            isinstance(column.dtype, pd.CategoricalDtype)
            and not has_known_categories(column)
            for name, column in self.header.items()
            if str(name) in names
        )

    def attach_series(self, series: UserInput, role: str) -> str:
        """Make a Dask Series readable as a column, and return that column's name."""
        if not isinstance(series, dd.Series):
            raise DataError(
                f"With Dask, {role} must be a column's name or a Dask Series, but its "
                f"type is {type(series).__name__}."
            )
        name = f"{series.name} (Series {tokenize(series)[:8]})"
        self._attached[name] = role, series.copy()
        return name

    def get_partitions(self, names: Collection[str]) -> list[Delayed]:
        """Return the partitions. Dask may fuse them if it reads few columns."""
        if (key := frozenset(names)) not in self._partitions:
            self._partitions[key] = self._select_columns(names).to_delayed()
        return self._partitions[key]

    def map_reduce[Sum](
        self, function: Callable[[pd.DataFrame], Sum | None], names: Collection[str]
    ) -> Sum:
        """Sum ``function(partition)``, skipping None, and verify the checksums."""
        try:
            checksums, total = self._run_pass(lambda p, _: function(p), names).compute()
        except Exception:
            # If the data has changed, that is the likely cause, and is reported first.
            checksums, _ = self._run_pass(lambda *_: None, names).compute()
            self._checksums.check_unchanged(checksums)
            raise
        self._checksums.check_unchanged(checksums)
        return total

    def map_reduce_persist[Sum, Value](
        self,
        function: Callable[[pd.DataFrame, int], tuple[Sum, Value]],
        names: Collection[str],
    ) -> tuple[Sum, PersistedValue[Value]]:
        """Sum the pairs ``function(partition, seed)``, and persist the second sum.

        The seed depends only on the values of the partition.
        """
        result: PersistedValue[tuple[Checksums, tuple[Sum, Value]]]
        result = PersistedValue(self._run_pass(function, names))
        checksums, total = result.apply_function(lambda sums: (sums[0], sums[1][0]))
        self._checksums.check_unchanged(checksums)
        return total, result.map_value(lambda sums: sums[1][1])

    def map_partitions[Labeled](
        self,
        function: Callable[[pd.DataFrame], Labeled],
        names: Collection[str],
        meta: Labeled,
    ) -> dd.Series | dd.DataFrame:
        """Return the lazy ``function(partition)``, which has the dtypes of `meta`."""
        frame = self._select_columns(names)
        return frame.map_partitions(WorkerTask(function), meta=meta)

    def _run_pass(
        self, function: Callable[[pd.DataFrame, int], object], names: Collection[str]
    ) -> Delayed:
        """Persist the total checksums, and the sum of ``function(partition, seed)``."""

        def process_partition(partition: pd.DataFrame) -> tuple[Checksums, object]:
            checksums = Checksums.from_partition(partition)
            return checksums, function(partition, checksums.total())

        leaves = _map_delayed(process_partition, self.get_partitions(names))
        return _persist_tree(_add_pass_results, leaves)

    def _select_columns(self, names: Collection[str]) -> dd.DataFrame:
        frame = self._frame[[c for c in self.header.columns if str(c) in names]]
        if not (attached := sorted(self._attached.keys() & {*names})):
            return frame

        def assign_columns(partition: pd.DataFrame, *series: pd.Series) -> pd.DataFrame:
            pairs = zip(attached, series, strict=True)
            return partition.assign(**{name: column.array for name, column in pairs})

        collections = ("the data", frame), *map(self._attached.__getitem__, attached)
        return join_collections(assign_columns, collections)


def sum_partial_results(results: Iterable[Any]) -> Any:
    """Add `results` in order, skipping None. Return None if all are None."""
    non_null_results = (result for result in results if result is not None)
    return functools.reduce(
        add_partial_results, non_null_results, next(non_null_results, None)
    )


def _add_pass_results(*results: tuple[Checksums, object]) -> tuple[object, ...]:
    return tuple(map(sum_partial_results, zip(*results, strict=True)))


class PartitionSampler:
    """Samples the rows that a model uses. The first sample requires no extra pass."""

    def __init__(self, table: PartitionedTable) -> None:
        self._table, self._token = table, uuid.uuid4().hex
        self._cached_names: frozenset[str] = frozenset()
        self._cached_stride = math.inf

    def summarize_and_sample[Sum](
        self, summarize: Summarizer[Sum], names: Collection[str]
    ) -> Sum:
        """Sum the partial results of `summarize`, and cache a sample of the rows."""
        self._cached_names = frozenset(names)
        partition_count = len(self._table.get_partitions(names))
        max_row_count = (
            MAX_SAMPLE_VALUES / max(len(self._cached_names), 1) / partition_count
        )
        total, samples = self._draw_samples(
            summarize,
            names,
            lambda row_count: min(row_count / MIN_SAMPLE_STRIDE, max_row_count),
        )
        self._cached_stride = samples.apply_function(_compute_max_stride)
        self._table.cached_sample = {self._token: samples}
        return total

    def get_sample(
        self,
        stride: float,
        select_rows: Callable[[pd.DataFrame], Ints | None],
        names: Collection[str],
    ) -> PersistedValue[pd.DataFrame]:
        """Return about one in `stride` of the rows in ``select_rows(partition)``."""
        samples = None
        is_large_enough = self._cached_stride <= _MAX_SAMPLE_SHORTFALL * stride
        if is_large_enough and self._cached_names.issuperset(names):
            stride = max(stride, self._cached_stride)
            samples = self._table.cached_sample.get(self._token)
        if samples is None or not samples.is_available:
            _, samples = self._draw_samples(
                lambda rows: (0, select_rows(rows)),
                names,
                lambda row_count: row_count / stride,
            )
        return samples.map_value(partial(_concatenate_samples, stride))

    def _draw_samples[Sum](
        self,
        summarize: Summarizer[Sum],
        names: Collection[str],
        compute_sample_size: Callable[[int], float],
    ) -> tuple[Sum, PersistedValue[list[_PartitionSample]]]:
        def sample_partition(
            partition: pd.DataFrame, seed: int
        ) -> tuple[Sum, list[_PartitionSample]]:
            summary, indices = summarize(partition)
            if not (row_count := len(partition if indices is None else indices)):
                return summary, []
            # Sampling with replacement makes every prefix of the sample a sample too.
            sample_size = math.ceil(compute_sample_size(row_count))
            rows = np.random.default_rng(seed).integers(0, row_count, sample_size)
            rows = rows if indices is None else indices[rows]
            return summary, [(partition.take(rows), row_count)]

        return self._table.map_reduce_persist(sample_partition, names)


def _compute_max_stride(samples: list[_PartitionSample]) -> float:
    return max((row_count / len(rows) for rows, row_count in samples), default=math.inf)


def _concatenate_samples(
    stride: float, samples: list[_PartitionSample]
) -> pd.DataFrame:
    """Take the same fraction of every partition, since the rows may be sorted."""
    prefixes = [
        rows.iloc[: math.ceil(row_count / stride)] for rows, row_count in samples
    ]
    return pd.concat(prefixes)
