"""The versioned JSON file of a result. docs/saving.md gives the format."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlreg.errors import DataError, format_values, warn
from mlreg.formula.schema import check_condition
from mlreg.formula.serialization import FORMAT_VERSION, decode_json, encode_json
from mlreg.results.serialization import state as saved_state
from mlreg.results.serialization.likelihood import format_load_call, write_likelihood
from mlreg.results.serialization.state import JsonObject
from mlreg.results.serialization.statistics import write_statistics
from mlreg.results.state import FitState

FORMAT_NAME = "mlreg result"


def save_state(state: FitState, path: str | os.PathLike[str]) -> None:
    """Write `state` to `path`, and warn if loading it requires the user's code."""
    model = saved_state.write_model_spec(state.model_spec)
    likelihood = write_likelihood(state.likelihood)
    content = {
        "result": state.kind.saved_name,
        "model": model,
        "likelihood": likelihood,
        "coefficients": saved_state.write_coefficients(state.coefficients),
        "covariance": saved_state.write_covariance(state.covariance),
        "statistics": write_statistics(state),
    }
    _write_document(path, content)
    names = [name for _, formula in model["formulas"] for name in formula["needs"]]
    names.append(likelihood.get("needs"))
    if names := [name for name in dict.fromkeys(names) if name]:
        warn(
            f"The file contains no code, so pass {format_values(names, 20)} when you "
            f"open it: {format_load_call(names)}."
        )


def _write_document(path: str | os.PathLike[str], content: JsonObject) -> None:
    """Write `content` atomically: to a temporary file that then replaces `path`."""
    document = {"format": FORMAT_NAME, "version": FORMAT_VERSION} | encode_json(content)
    document["checksum"] = compute_checksum(document)
    target_path = Path(path).expanduser().resolve()
    temporary_path = target_path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("x", encoding="utf-8") as file:
            if target_path.exists():
                temporary_path.chmod(target_path.stat().st_mode)
            file.write(json.dumps(document, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        if error.filename is None:
            raise
        # Report `path` instead of the temporary file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def read_document(path: str | os.PathLike[str]) -> JsonObject:
    """Return the decoded document, after verifying its format, version and checksum."""
    filename, data = repr(os.fspath(path)), Path(path).expanduser().read_bytes()
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{filename} is truncated, or is not JSON: {error}.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise DataError(f"{filename} is not a result that mlreg saved.")
    version = document.get("version")
    if type(version) is int and version > FORMAT_VERSION:
        raise DataError(
            f"{filename} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade mlreg to open it."
        )
    with report_corruption(path):
        is_valid = type(version) is int and version > 0
        check_condition(is_valid, f"its version is {version!r}")
        # The checksum covers the version, so it is verified whenever it is present.
        if version != 1 or "checksum" in document:
            check_condition(
                document.pop("checksum", None) == compute_checksum(document),
                "its checksum does not match its content, which was modified after "
                "it was saved",
            )
        return decode_json(document)


def compute_checksum(document: JsonObject) -> str:
    """Return the SHA-256 of the canonical JSON of `document`.

    It is independent of whitespace, key order, escapes and number formatting.
    """
    normalized = json.loads(json.dumps(document), parse_float=_parse_number)
    text = json.dumps(normalized, sort_keys=True, separators=(",", ":"))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def _parse_number(text: str) -> float:
    """Parse ``1.0`` as ``1``, which is how JavaScript's JSON tools rewrite it."""
    value = float(text)
    return int(value) if value.is_integer() else value


@contextmanager
def report_corruption(path: str | os.PathLike[str]) -> Iterator[None]:
    """Convert any error in interpreting the file at `path` to a `DataError`."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        reason = str(cause) if isinstance(cause, ValueError) else repr(cause)
        message = f"{os.fspath(path)!r} is damaged: {reason.rstrip('.')}."
        raise DataError(message) from error
