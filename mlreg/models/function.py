"""Validation of the arguments of ``from_function``."""

import math
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real

import numpy as np
import pandas as pd

from mlreg._typing import Floats, UserInput, ValuesByName
from mlreg.compute.blocks import Block, BlockSource
from mlreg.errors import MLRegError, format_values
from mlreg.likelihoods.base import Bounds
from mlreg.likelihoods.function import FunctionLikelihood


@np.errstate(all="ignore")
def check_partitions(
    likelihood: FunctionLikelihood, rows: BlockSource, params: Floats
) -> None:
    """Check that the user's function is row-wise, within and across partitions."""
    named_params = dict(zip(likelihood.ancillary, params, strict=True))

    def check_partition(block: Block) -> list[pd.DataFrame]:
        likelihood.evaluate_partition(block.y.frame, named_params)
        return [block.y.frame.take([0])]

    first_rows = pd.concat(rows.map_reduce(check_partition))
    if not first_rows.index.is_unique:  # pandas cannot align on duplicates.
        first_rows = first_rows.reset_index(drop=True)
    # A column may vary only between partitions, such as the year of each file.
    with suppress(LookupError, AttributeError):  # The function may use the index.
        likelihood.evaluate_partition(first_rows, named_params)


def validate_parameters(start: object, bounds: object) -> tuple[ValuesByName, Bounds]:
    """Validate `start` and `bounds`, and convert their values to floats."""
    start = dict(start) if isinstance(start, Mapping | pd.Series) else None
    if not start or not all(
        isinstance(name, str) and isinstance(value, Real) and math.isfinite(value)
        for name, value in start.items()
    ):
        raise MLRegError('start must map names to finite numbers, as in {"a": 0.0}.')
    if not isinstance(bounds, Mapping | None):
        raise MLRegError('bounds must be a mapping, such as {"a": (0, None)}.')
    intervals = {key: _parse_bounds(key, pair) for key, pair in (bounds or {}).items()}
    for name, (low, high) in intervals.items():
        if name not in start:
            valid_names = format_values(start)
            raise MLRegError(f"bounds contains {name!r}, but start has {valid_names}.")
        if not low <= (value := start[name]) <= high:
            raise MLRegError(f"start[{name!r}] is {value:g}, not within {low, high}.")
    return {name: float(value) for name, value in start.items()}, intervals


def _parse_bounds(name: str, pair: UserInput) -> tuple[float, float]:
    try:
        low, high = pair
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
    except TypeError, ValueError:
        low = high = math.nan
    if not low < high:
        raise MLRegError(
            f"The bounds of {name!r} must be (low, high), with low < high and None "
            f"for no bound, not {pair!r}."
        )
    return low, high
