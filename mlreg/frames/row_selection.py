"""Selection of the complete rows of a model's columns."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import numpy as np

from mlreg._typing import Bools, Ints
from mlreg.compute.parallel import TILE_VALUES, map_parallel, process_tiles
from mlreg.errors import DataError, format_values
from mlreg.frames.adapter import FrameAdapter
from mlreg.frames.columns import RawColumn, find_missing, to_floats
from mlreg.frames.factor import Factor
from mlreg.frames.validation import format_row_labels


def read_columns_parallel(
    read_column: Callable[[str], RawColumn], names: Sequence[str], row_count: int
) -> dict[str, RawColumn]:
    """Read the columns `names`, on the thread pool if `row_count` is large."""
    map_function = map_parallel if row_count > TILE_VALUES // 10 else map
    return dict(zip(names, map_function(read_column, names), strict=True))


def require_numeric(raw: RawColumn, description: str) -> np.ndarray:
    """Return `raw` as numbers or booleans, or raise an error with `description`."""
    if not isinstance(raw, Factor):
        return raw
    if invalid := [level for level in raw.levels if not isinstance(level, int | float)]:
        raise DataError(
            f"{description} must hold numbers, but has {format_values(invalid, 4)}. "
            "Convert it with pd.to_numeric."
        )
    return to_floats(raw, description)


def select_complete_rows(
    frame: FrameAdapter,
    columns: Mapping[str, RawColumn],
    is_selected: Bools | None,
    missing_hint: str = "",
) -> tuple[Ints | None, int]:
    """Find the selected rows with no missing value, and reject infinite values in them.

    `columns` are keyed by their description for error messages, and `is_selected` is
    None for all rows. If `missing_hint` is given, a missing value raises an error that
    ends with it. Returns the positions of the complete rows (None for all), and the
    number of selected rows that have a missing value.
    """
    nonfinite_columns = _screen_nonfinite_columns(columns, len(frame))
    if not nonfinite_columns and is_selected is None:
        return None, 0
    mask = np.ones(len(frame), bool) if is_selected is None else is_selected.copy()
    selected_count = np.count_nonzero(mask)
    for description, raw in nonfinite_columns.items():
        is_missing = find_missing(raw)
        if missing_hint and (is_invalid := is_missing & mask).any():
            rows = format_row_labels(frame.index, None, is_invalid)
            raise DataError(f"{description} is missing in {rows}. {missing_hint}")
        mask &= ~is_missing
    for description, raw in nonfinite_columns.items():
        if isinstance(raw, np.ndarray) and (is_invalid := np.isinf(raw) & mask).any():
            rows = format_row_labels(frame.index, None, is_invalid)
            raise DataError(
                f"{description} is infinite in {rows}. Correct the values, or replace "
                "them with NaN to mark them as missing."
            )
    positions = np.flatnonzero(mask)
    return None if mask.all() else positions, int(selected_count - len(positions))


def count_missing(columns: Mapping[str, RawColumn]) -> Counter[str]:
    """Return the number of missing values in each column."""
    return Counter({key: int(find_missing(raw).sum()) for key, raw in columns.items()})


def raise_no_rows_error(
    missing_counts: Mapping[str, int], dropped_count: int
) -> NoReturn:
    """Raise an error that explains why no row is selected."""
    if not dropped_count:
        raise DataError(
            "There are no rows to fit: the data is empty, or the subset and zero "
            "weights exclude every row."
        )
    name = max(missing_counts, key=missing_counts.__getitem__)
    raise DataError(
        f"There are no rows to fit: each has a missing value. {name} has the most, "
        f"{missing_counts[name]:,}. Impute them, or remove it from the model."
    )


def _screen_nonfinite_columns(
    columns: Mapping[str, RawColumn], row_count: int
) -> dict[str, RawColumn]:
    """Return the columns that may have a missing or infinite value, in one pass."""
    flagged_keys = set()

    def screen_tile(key: str, row_slice: slice) -> None:
        raw = columns[key]
        if isinstance(raw, Factor):
            if raw.codes[row_slice].min(initial=0) < 0:
                flagged_keys.add(key)
        elif raw.dtype.kind == "f":
            values = raw[row_slice]
            if not math.isfinite(np.vdot(values, values)):
                flagged_keys.add(key)

    process_tiles(screen_tile, list(columns), row_count, columns.values())
    return {key: raw for key, raw in columns.items() if key in flagged_keys}
