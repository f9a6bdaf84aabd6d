"""Detection of edits to a table's columns after a model is built.

``update`` and ``groups=`` read columns that the model did not copy. pandas, polars and
Arrow don't mutate their buffers in place, but each can wrap a NumPy array that the user
still holds. A checksum of every such column shows whether it has been edited.
"""

import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pandas as pd
lazy from pyarrow import types as arrow_types  # type: ignore[import-untyped]

from mlreg._typing import Ints, UserInput
from mlreg.compute.parallel import map_parallel
from mlreg.errors import DataError
from mlreg.frames.columns import (
    copy_column,
    decode_column,
    get_column_array,
    is_arrow_array,
    is_polars_series,
    restore_decimals,
)

#: Up to ``max(MAX_COLUMNS, MAX_VALUES // row_count)`` columns get an eager checksum.
MAX_COLUMNS = 32
MAX_VALUES = 16_000_000
#: The minimum buffer size at which a checksum uses weighted sums and the thread pool.
_LARGE_BUFFER_BYTES = 2**17
_CHECKSUM_WEIGHTS = (
    np.random.default_rng(0).integers(2**64, size=2048, dtype=np.uint64) | 1
)
#: The attributes in which pandas arrays store their backing arrays.
_STORAGE_ATTRIBUTES = "_ndarray", "_data", "_mask"
_POLARS_NUMPY_TYPES = {"Date", "Datetime", "Duration"} | {
    f"{kind}{bits}" for kind in ("Int", "UInt", "Float") for bits in (8, 16, 32, 64)
}


class Snapshot:
    """The state of the columns that the user may be able to edit in place.

    `columns` are the candidates by position, each as its library stores it. `copies`
    receives those that are cheaper to copy than to checksum. If `is_bounded`, columns
    beyond the size limit are recorded only when the model reads them. `references` are
    the model's copies of `rows` (None for all) of some numeric columns. They are
    compared with the table when it is read again, and so require no checksum.
    """

    def __init__(
        self,
        columns: Mapping[int, UserInput],
        copies: dict[int, object],
        row_count: int,
        is_bounded: bool,
        references: Mapping[int, np.ndarray],
        rows: Ints | None,
    ) -> None:
        self._references, self._rows = references, slice(None) if rows is None else rows
        self._copies = copies
        self._checksums: dict[int, int] = {}
        self._columns = {
            position: column
            for position, column in columns.items()
            if position not in references and _is_editable(column)
        }
        positions = list(self._columns)
        max_columns = max(MAX_COLUMNS, MAX_VALUES // max(row_count, 1))
        if is_bounded and len(positions) > max_columns:
            # Cluster ids are the most likely to be read later, and are rarely floats.
            positions.sort(key=lambda position: _is_float(columns[position]))
            del positions[max_columns:]
        is_large = 8 * row_count >= _LARGE_BUFFER_BYTES and len(positions) > 1
        list((map_parallel if is_large else map)(self.record_column, positions))

    def record_column(self, position: int) -> None:
        """Record the current state of a column, unless it has been recorded."""
        if position in self._columns and position not in self._checksums:
            if (buffers := _get_buffers(self._columns[position])) is None:
                # Copying references to objects is cheaper than hashing the objects.
                self._copies[position] = self._columns.pop(position).copy()
            else:
                self._checksums[position] = _compute_checksum(buffers)

    def check_column(
        self, position: int, name: str, get_array: Callable[[int], UserInput]
    ) -> None:
        """Raise an error unless ``get_array(position)`` is as recorded."""
        if (reference := self._references.get(position)) is not None:
            raw_column = decode_column(get_array(position)[self._rows], name)
            current = np.asarray(copy_column(raw_column, None), float)
            # A float32 column that is a factor is stored as its shortest decimals.
            is_unchanged = np.array_equal(current, reference, equal_nan=True) or (
                np.array_equal(restore_decimals(current), reference, equal_nan=True)
            )
        elif position not in self._columns:
            return
        elif position in self._checksums:
            buffers = _get_buffers(self._columns[position]) or ()
            is_unchanged = _compute_checksum(buffers) == self._checksums[position]
        else:
            raise DataError(
                f"The column {name!r} may have been edited since the model was built: "
                "the data is too large to track every column. Build the model from at "
                f"most {MAX_COLUMNS} columns that include {name!r}, or from a pandas "
                "DataFrame."
            )
        if not is_unchanged:
            raise DataError(
                f"The column {name!r} has been edited since the model was built. Build "
                "the model again from the current data."
            )


def find_shared_columns(table: pd.DataFrame) -> dict[int, UserInput]:
    """Return the columns that copy-on-write may not protect, by position."""
    positions: list[int] = []
    arrow_columns, is_shared = {}, {}
    for block in table._mgr.blocks:
        if isinstance(block.values, pd.arrays.ArrowExtensionArray):
            if isinstance(block.dtype, pd.ArrowDtype):
                arrow_columns[block.mgr_locs[0]] = block.values.__arrow_array__()
            continue
        # Series.values is writable for a Categorical or a nullable dtype.
        is_writable = type(block.values) is not np.ndarray
        if not is_writable or len(positions) >= MAX_COLUMNS:
            if (refs_id := id(block.refs)) not in is_shared:
                is_shared[refs_id] = _is_shared(block)
            if not is_shared[refs_id]:
                continue
        positions += block.mgr_locs.as_array.tolist()
    return arrow_columns | {i: get_column_array(table, i) for i in positions}


def _is_shared(block: pd.core.internals.Block) -> bool:
    """Whether anything but a pandas block may refer to the memory of `block`.

    pandas does not record ``copy=False``, so the references from its blocks are
    compared with the reference counts. A false positive only costs a checksum.
    """
    references = block.refs.referenced_blocks
    if len(references) > 8 + block.values.size // 2000:  # A checksum is faster.
        return True
    pending_arrays = [
        owner._data if isinstance(owner, pd.Index) else owner.values
        for reference in references
        if (owner := reference()) is not None
    ]
    arrays, internal_counts = {}, Counter[int]()
    while pending_arrays:
        key = id(pending_arrays[-1])
        internal_counts[key] += 1
        if key in arrays:
            pending_arrays.pop()
        else:
            arrays[key] = pending_arrays.pop()
            pending_arrays += _get_storage(arrays[key])
    # An object that only `arrays` refers to gives the interpreter's own overhead.
    arrays[0] = object()
    refcounts = {key: sys.getrefcount(arrays[key]) for key in arrays}
    return any(
        refcounts[key] - refcounts[0] != internal_counts[key]
        or _has_external_owner(array)
        for key, array in arrays.items()
    )


def _get_storage(array: object) -> list[UserInput]:
    """Return the objects that directly hold the memory of `array`."""
    if isinstance(array, np.ndarray):
        return [] if array.base is None else [array.base]
    return [getattr(array, n) for n in _STORAGE_ATTRIBUTES if hasattr(array, n)]


def _has_external_owner(array: object) -> bool:
    """Whether `array` is a view of memory that another library or a file owns."""
    if isinstance(array, np.ndarray):
        return not array.flags.writeable or isinstance(array, np.memmap)
    return isinstance(array, memoryview)


def _is_editable(column: UserInput) -> bool:
    """Whether `column` is mutable, or of a type that can wrap a NumPy array."""
    if is_polars_series(column):
        return type(column.dtype).__name__ in _POLARS_NUMPY_TYPES
    if is_arrow_array(column):
        dtype = getattr(column.type, "index_type", column.type)
        is_numeric = arrow_types.is_floating(dtype) or arrow_types.is_integer(dtype)
        return is_numeric or arrow_types.is_temporal(dtype)
    return getattr(column, "ndim", 2) < 2


def _is_float(column: UserInput) -> bool:
    dtype = column.type if is_arrow_array(column) else column.dtype
    return str(dtype).lower().startswith(("float", "double"))


def _get_buffers(column: UserInput) -> list[np.ndarray] | None:
    """Return the fixed-width arrays that hold a column, or None if it has objects."""
    if isinstance(column, np.ndarray):
        return None if column.dtype.hasobject else [column]
    if is_polars_series(column):
        return [column.to_numpy()]
    if is_arrow_array(column):
        chunks = getattr(column, "chunks", [column])
        return [_view_bytes(getattr(c, "indices", c)) for c in chunks if len(c)]
    buffers = _get_storage(column)
    is_fixed_width = all(type(b) is np.ndarray and b.dtype != object for b in buffers)
    return buffers if buffers and is_fixed_width else None


def _view_bytes(chunk: UserInput) -> np.ndarray:
    """Return the bytes of the values of a primitive Arrow array."""
    byte_width = chunk.type.byte_width
    byte_count, offset = len(chunk) * byte_width, chunk.offset * byte_width
    return np.frombuffer(chunk.buffers()[1], np.uint8, byte_count, offset)


def _compute_checksum(buffers: Iterable[np.ndarray]) -> int:
    """Return a checksum that depends on the values of `buffers` and on their order."""
    checksum = 0
    for buffer in buffers:
        buffer_bytes = np.ascontiguousarray(buffer).view(np.uint8)
        if len(buffer_bytes) >= _LARGE_BUFFER_BYTES:
            byte_count = len(buffer_bytes) - 4
            byte_count -= byte_count % _CHECKSUM_WEIGHTS.nbytes
            # Changes to the highest bits of two words can cancel modulo 2**64, as two
            # changes of sign do. Words that start 4 bytes later have those bits lower.
            for start in 0, 4:
                words = buffer_bytes[start : start + byte_count].view(np.uint64)
                word_matrix = words.reshape(-1, len(_CHECKSUM_WEIGHTS))
                weighted_sums = np.einsum("ij,j", word_matrix, _CHECKSUM_WEIGHTS)
                checksum = zlib.crc32(weighted_sums, checksum)
            buffer_bytes = buffer_bytes[byte_count:]
        checksum = zlib.crc32(buffer_bytes.data, checksum)
    return checksum
