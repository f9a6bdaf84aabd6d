"""The errors and warnings of mlreg, and the functions that format their messages."""

import difflib
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NoReturn

_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_are_warnings_suppressed = ContextVar("are_warnings_suppressed", default=False)


class MLRegError(ValueError):
    """Base class of mlreg's errors about a model, its data or its options."""


class FormulaError(MLRegError):
    """A formula or a hypothesis is invalid or ambiguous."""


class DataError(MLRegError):
    """The data is invalid for the model."""


class SeparationError(MLRegError):
    """Some terms predict the response perfectly, so no finite estimate exists."""


class ConvergenceError(MLRegError):
    """The optimiser did not converge to a maximum."""


class MLRegWarning(UserWarning):
    """Base class of every warning that mlreg issues."""


class CollinearityWarning(MLRegWarning):
    """A column was dropped as a linear combination of earlier columns."""


class SeparationWarning(MLRegWarning):
    """Some rows are predicted perfectly, so some coefficients are infinite."""


class OverdispersionWarning(MLRegWarning):
    """The observed variance exceeds the model's, so standard errors are too small."""


def warn(message: str, category: type[MLRegWarning] = MLRegWarning) -> None:
    """Issue a warning attributed to the first stack frame outside mlreg."""
    if not _are_warnings_suppressed.get():
        warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Disable `warn` on this thread, for a refit that would repeat its warnings."""
    token = _are_warnings_suppressed.set(True)
    try:
        yield
    finally:
        _are_warnings_suppressed.reset(token)


def format_values(values: Iterable[object], max_count: int = 6) -> str:
    """Format the reprs of up to `max_count` values, and the count of the others."""
    values = list(values)
    # NumPy scalars are shown as Python scalars.
    shown_values = [v.item() if hasattr(v, "dtype") else v for v in values[:max_count]]  # type: ignore[attr-defined]
    omitted_count = len(values) - max_count
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, shown_values)) + suffix


def suggest_names(name: object, candidates: Iterable[object]) -> str:
    """Return " Did you mean ...?" with the `candidates` closest to `name`, or ""."""
    by_text = {str(candidate).casefold(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(str(name).casefold(), by_text)
    suggestions = format_values(by_text[text] for text in matches)
    return f" Did you mean {suggestions}?" if matches else ""


def check_option(name: str, value: object, allowed: Collection[object]) -> None:
    """Raise an error that lists the choices unless `value` is one of them."""
    if not any(type(value) is type(choice) and value == choice for choice in allowed):
        choices = format_values(allowed, max_count=len(allowed))
        raise MLRegError(f"{name} must be one of {choices}, not {value!r}.")


def raise_requires_local_data(operation: str) -> NoReturn:
    """Raise the error for an `operation` that a Dask DataFrame does not support."""
    raise MLRegError(
        f"{operation} requires all rows in memory, and the model was built from a Dask "
        "DataFrame. Fit it to data.compute(), or to data.sample(frac=...).compute() if "
        "that is too large."
    )
