"""Response encoders, which convert a response to the array that a likelihood takes.

An encoder is fitted once, on rows that include every level and the minimum and
maximum of the response. It then encodes each block of rows independently.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mlreg._typing import Bools, Floats
from mlreg.errors import DataError, format_values
from mlreg.formula.model_frame import InMemoryModelFrame
from mlreg.frames.factor import Column, Factor, format_level
from mlreg.frames.validation import check_value_labels, format_row_labels
from mlreg.likelihoods.base import Likelihood
from mlreg.likelihoods.binary import BinomialLikelihood

#: The recognised (negative, positive) labels of a binary response, normalised.
_BINARY_LABELS = (("no", "yes"), ("false", "true"), ("0", "1"))
#: The maximum absolute difference between a count and the nearest integer.
COUNT_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class ResponseEncoder:
    """Converts a numeric response to float64. Subclasses encode other responses.

    `event` is the value of a binary response that is encoded as 1, as in "low = yes".
    `outcomes` labels the codes 0, 1, ... of a categorical response. `levels` has the
    data values that correspond to `event` or `outcomes`.
    """

    likelihood: Likelihood
    event: str | None = None
    outcomes: tuple[Any, ...] | None = None
    levels: tuple[Any, ...] = ()

    def encode_response(self, frame: InMemoryModelFrame) -> Floats:
        """Return the encoded response of `frame`, with rows along the last axis."""
        return _convert_to_floats(frame.response[0], frame.response_name)


class BinaryEncoder(ResponseEncoder):
    """Encodes `levels` as 1, and other values as 0."""

    def encode_response(self, frame: InMemoryModelFrame) -> Floats:
        """Return the indicator of the event."""
        if isinstance(column := frame.response[0], Factor):
            is_event = [level in self.levels for level in column.levels]
            return np.array(is_event, float).take(column.codes)
        if not self.levels:
            return np.zeros(len(column))
        return (column == self.levels[0]).astype(float)


class BinomialEncoder(ResponseEncoder):
    """Encodes ``cbind(successes, failures)``, or successes with ``trials=``."""

    def encode_response(self, frame: InMemoryModelFrame) -> Floats:
        """Return the counts of successes and failures, with shape (2, row_count)."""
        name, trials = frame.response_name, frame.auxiliary.get("trials")
        columns = [_convert_to_floats(column, name) for column in frame.response]
        y = np.array(columns if trials is None else [columns[0], trials - columns[0]])
        counts, tolerance = y.round(), np.full(y.shape[1], COUNT_TOLERANCE)
        if frame.float32_columns:  # A float32 proportion times its trials is inexact.
            tolerance += np.minimum(np.finfo(np.float32).eps * y.sum(axis=0), 0.1)
        is_invalid = ((counts < 0) | (np.abs(y - counts) > tolerance)).any(axis=0)
        if is_invalid.any():
            successes, failures = y[:, is_invalid.argmax()]
            raise DataError(
                f"{name} must count successes, as integers from 0 to the trials, but "
                f"row {format_values(frame.index[is_invalid][:1])} has {successes:g} "
                f"of {successes + failures:g}. Multiply a proportion by its trials."
            )
        return counts


class CategoricalEncoder(ResponseEncoder):
    """Encodes each value as its index in `levels`, which are sorted if numeric."""

    def encode_response(self, frame: InMemoryModelFrame) -> Floats:
        """Return the code of each row's outcome."""
        if isinstance(column := frame.response[0], Factor):
            return column.recode_levels(self.levels, frame.response_name).astype(float)
        # With at most `MAX_OUTCOMES` levels, comparisons are faster than bisection.
        codes = np.zeros(len(column), np.uint16)
        for level in self.levels[:-1]:
            codes += column > level
        return codes.astype(float)


def get_single_response(frame: InMemoryModelFrame) -> Column:
    """Return the response of a model that does not accept ``cbind``."""
    if len(frame.response) > 1:
        raise DataError(
            f"The response {frame.response_name} has two columns, but this model "
            "takes one. Fit each column separately."
        )
    return frame.response[0]


def check_numeric_response(frame: InMemoryModelFrame) -> None:
    """Raise unless the response is one numeric column whose squares are in range."""
    y = _convert_to_floats(get_single_response(frame), frame.response_name)
    magnitude = max(y.max(initial=0), -y.min(initial=0))
    if magnitude and not 1e-100 < magnitude < 1e100:
        raise DataError(
            f"The values of the response {frame.response_name} are beyond 1e100 or "
            "within 1e-100 of zero. Change their units."
        )


def check_response_rows(
    frame: InMemoryModelFrame, y: Floats, is_invalid: Bools, requirement: str
) -> None:
    """Raise an error that states `requirement` if any value of `y` is invalid."""
    if is_invalid.any():
        raise DataError(
            f"The response {frame.response_name} {requirement}, but has "
            f"{format_values(y[is_invalid], 3)} in "
            f"{format_row_labels(frame.index, None, is_invalid)}."
        )


def fit_numeric_encoder(
    frame: InMemoryModelFrame,
    likelihood: Likelihood,
    event: object,
    encoder_class: type[ResponseEncoder] = ResponseEncoder,
) -> ResponseEncoder:
    """Return an `encoder_class`, or a `BinaryEncoder` if the response is binary."""
    if isinstance(column := get_single_response(frame), Factor):
        is_binary = len({_normalize_label(level) for level in column.levels}) <= 2
    else:
        is_binary = column.dtype == bool
    if is_binary or event is not None:
        return fit_binary_encoder(frame, likelihood, event)
    check_numeric_response(frame)
    return encoder_class(likelihood)


def fit_binomial_encoder(
    frame: InMemoryModelFrame, trial_likelihood: Likelihood, event: object
) -> ResponseEncoder:
    """Return the encoder of a binary response, or of successes and failures."""
    has_trials = "trials" in frame.auxiliary
    if not has_trials and len(frame.response) == 1:
        return fit_binary_encoder(frame, trial_likelihood, event)
    if event is not None:
        raise DataError(f"event={event!r} is invalid for counts of successes.")
    if has_trials and len(frame.response) > 1:
        raise DataError("Pass either cbind(successes, failures) or trials=, not both.")
    return BinomialEncoder(BinomialLikelihood(trial_likelihood))


def fit_binary_encoder(
    frame: InMemoryModelFrame, likelihood: Likelihood, event: Any
) -> BinaryEncoder:
    """Find the levels of the response that match `event`, or the default event."""
    factor, name = find_response_levels(frame), frame.response_name
    if event is not None and (np.ndim(event) or event is pd.NA):
        raise DataError(
            f"event must be one value of {name}, not {event!r}. To count several as "
            f"the event, write I({name} in [...]) as the response."
        )
    levels = factor.levels
    labels = set(map(_normalize_label, levels))
    pair = next((pair for pair in _BINARY_LABELS if labels <= set(pair)), None)
    if pair is None and len(levels) > 2:
        raise _create_not_binary_error(name, levels)
    if event is None:
        event = _get_default_event(factor, name, pair)
    elif isinstance(event, str):
        event = format_level(event)
    if pair is not None and (code := _parse_binary_label(event)) is not None:
        events = [level for level in levels if _normalize_label(level) == pair[code]]
    else:
        events = [v for v in levels if v == event or str(v) == str(event)]
        if not events and (len(levels) == 2 or event not in factor.categories):
            raise DataError(
                f"event={event!r} is not a value of {name}: {format_values(levels)}."
            )
    label = str(events[0] if events else event).strip()
    return BinaryEncoder(likelihood, f"{name} = {label}", levels=tuple(events))


def find_response_levels(frame: InMemoryModelFrame) -> Factor:
    """Return a factor whose levels are the distinct values of the response."""
    if isinstance(column := get_single_response(frame), Factor):
        return column
    low, high = column.min(), column.max()
    if ((column == low) | (column == high)).all():  # A binary response needs no sort.
        values = sorted({low.item(), high.item()})
    else:
        values = np.unique(column).tolist()
    levels = (int(v) if isinstance(v, float) and v % 1 == 0 else v for v in values)
    return Factor(np.arange(len(values)), tuple(levels))


def _get_default_event(
    factor: Factor, name: str, label_pair: tuple[str, str] | None
) -> object:
    """Return the positive label of `label_pair`, or else the second declared level."""
    levels = factor.levels
    declared_levels = levels if len(levels) > 1 else factor.categories
    has_declared_pair = factor.is_declared and len(declared_levels) == 2
    # R takes the second level, which is the negative label if the first is positive.
    is_reversed = has_declared_pair and _parse_binary_label(declared_levels[0]) == 1
    if label_pair is not None and not is_reversed:
        return {"true": True, "1": 1}.get(label_pair[1], label_pair[1])
    if has_declared_pair and not is_reversed:
        return declared_levels[1]
    if any(isinstance(level, float) and 0 < level < 1 for level in levels):
        raise _create_not_binary_error(name, levels)
    raise DataError(
        f"{name} has the values {format_values(levels)}. Specify which is the event, "
        f"as in event={levels[0 if is_reversed else -1]!r}."
    )


def _create_not_binary_error(name: str, levels: Sequence[object]) -> DataError:
    values = format_values(levels, 8)
    message = f"The response {name} is not binary: it has the values {values}."
    if all(isinstance(level, int | float) and 0 <= level <= 1 for level in levels):
        return DataError(f"{message} For proportions, give the successes with trials=.")
    event = next((v for v in levels if _parse_binary_label(v) == 1), levels[-1])
    literal = f'"{event}"' if isinstance(event, str) else event
    return DataError(
        f"{message} Select two of them with subset=, or compare one with the rest as "
        f"I({name} == {literal}). For counts of successes, give trials=."
    )


def _normalize_label(value: object) -> str:
    return str(value).strip().casefold().removesuffix(".0")


def _parse_binary_label(value: object) -> int | None:
    """Return 1 for a positive label, 0 for a negative label, and otherwise None."""
    label = _normalize_label(value)
    return next((pair.index(label) for pair in _BINARY_LABELS if label in pair), None)


def _convert_to_floats(column: Column, name: str) -> Floats:
    if isinstance(column, Factor):
        check_value_labels(column, name)
        raise DataError(
            f"The response {name} must be numeric, but has the labels "
            f"{format_values(column.levels)}. Convert it with pd.to_numeric."
        )
    return column.astype(float, copy=False)
