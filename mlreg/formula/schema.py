"""Structural validation of the decoded JSON of a saved file.

A schema is a literal that mirrors the values that it accepts:

- a type accepts exactly that type, except that `float` also accepts `int`
- ``None`` accepts null, and a set accepts its members
- ``[item]`` accepts an array of any length, and a tuple an array of its own length
- a dict accepts an object with exactly its keys, and `MapOf` one with any keys
- `AnyOf` accepts what one of its alternatives accepts
- a function accepts the values for which it returns true

Every check raises `ValueError`. The caller adds the name of the file.
"""

import math
import reprlib
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mlreg.errors import format_values


class AnyOf:
    """A schema that accepts a value if one of its `alternatives` does."""

    def __init__(self, *alternatives: object) -> None:
        self.alternatives = alternatives


@dataclass(frozen=True)
class MapOf:
    """A schema for an object with any keys, whose values match `value_schema`."""

    value_schema: object


def is_count(value: object) -> bool:
    """Whether `value` is a non-negative integer."""
    return type(value) is int and value >= 0


def is_finite(value: object) -> bool:
    """Whether `value` is a finite number."""
    return type(value) is int or (type(value) is float and math.isfinite(value))


def is_label(value: object) -> bool:
    """Whether `value` can be a level or a name: a scalar, or a tuple of them."""
    if isinstance(value, tuple):
        return all(item is None or is_label(item) for item in value)
    return isinstance(value, str | int | float)


def check_condition(condition: object, message: str) -> None:
    """Raise `ValueError` with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


def validate_schema(value: object, schema: object, path: str) -> None:
    """Raise `ValueError` unless `value` matches `schema`. `path` names the value."""
    match schema, value:
        case dict(), dict():
            if keys := sorted(schema.keys() - value.keys()):
                raise ValueError(f"{path} lacks the key {format_values(keys)}")
            if keys := sorted(value.keys() - schema.keys()):
                raise ValueError(f"{path} has the unknown key {format_values(keys)}")
            for key, item_schema in schema.items():
                validate_schema(value[key], item_schema, f"{path}.{key}")
        case MapOf(), dict():
            for key, item in value.items():
                validate_schema(item, schema.value_schema, f"{path}.{key}")
        case list([item_schema]), tuple():
            # A covariance matrix can have millions of elements.
            if item_schema is not float or not set(map(type, value)) <= {int, float}:
                for index, item in enumerate(value):
                    validate_schema(item, item_schema, f"{path}[{index}]")
        case tuple(), tuple() if len(schema) == len(value):
            for index, item in enumerate(value):
                validate_schema(item, schema[index], f"{path}[{index}]")
        case _ if not _matches_leaf(value, schema):
            raise ValueError(f"{path} has the invalid value {reprlib.repr(value)}")


def _matches_leaf(value: object, schema: object) -> bool:
    match schema:
        case AnyOf():
            for alternative in schema.alternatives:
                with suppress(ValueError):
                    validate_schema(value, alternative, "")
                    return True
            return False
        case set():
            return any(type(value) is type(item) and value == item for item in schema)
        case type():
            return type(value) is schema or (schema is float and type(value) is int)
    return schema(value) if callable(schema) else schema is None and value is None


def read_array(
    values: tuple, dtype: type, shape: tuple[int, ...], path: str
) -> np.ndarray:
    """Convert nested `values` to an array, which must have the given `shape`."""
    has_shape = len(values) == shape[0] and (
        len(shape) == 1 or all(len(row) == shape[1] for row in values)
    )
    check_condition(has_shape, f"{path} does not have the shape {shape}")
    return np.array(values, dtype).reshape(shape)
