"""Checks for factors that are probably misread numbers, dates or misspelled labels."""

import datetime
import re
import unicodedata
from collections import defaultdict
from itertools import filterfalse

import numpy as np
import pandas as pd

from mlreg._typing import Bools, Ints
from mlreg.errors import DataError, format_values, warn
from mlreg.frames.columns import is_number
from mlreg.frames.factor import Factor, RowWeights
from mlreg.limits import MAX_COEFFICIENTS

_NUMBER_PATTERN = re.compile(
    r"[\s(+\-−$€£¥]*[.,]?\d[\d.,'’\s]*(e[+-]?\d+)?[\s%$€£¥)]*", re.IGNORECASE
)
_MONTH_REGEX = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_REGEX = (
    r"(\d{1,4}(?P<sep>[-/.])\d\d?(?P=sep)"
    rf"|\d\d?[-/. ]*{_MONTH_REGEX}[-/, ]*|{_MONTH_REGEX} \d\d?,? )\d{{2,4}}"
)
_TIME_REGEX = r"\d+:\d\d[\d:.+\-Z ]*([AP]M|UTC)?"
_DATE_PATTERN = re.compile(
    rf"\s*({_DATE_REGEX}([ T:]{_TIME_REGEX})?|\d+:\d\d:\d\d[.\d]*)\s*", re.IGNORECASE
)
#: "10 mg" and "8:30" are valid levels, up to `_MAX_AMBIGUOUS_LEVELS` of them.
_QUANTITY_PATTERN = re.compile(r"(?i)\s*[+\-−]?\d[\d.,]*\s*[a-zµ°][a-z/²]{0,7}\s*")
_TIME_PATTERN = re.compile(rf"\s*{_TIME_REGEX}\s*", re.IGNORECASE)
_MAX_AMBIGUOUS_LEVELS = 30
_TEMPORAL_TYPES = datetime.date, datetime.time, datetime.timedelta, pd.Period
#: The number of levels from which `infer_text_dtype` infers a type.
_SAMPLE_LEVEL_COUNT = 500
#: Cyrillic and Greek capitals, dashes and quotes, with the ASCII that each resembles.
_HOMOGLYPHS = str.maketrans(
    "АВЕІЈКМНОРЅСТУХΑΒΕΖΗΙΚΜΝΟΡΤΥΧ‐‒–—−‘’ʼ`“”",
    "ABEIJKMHOPSCTYXABEZHIKMNOPTYX-----''''\"\"",
)
#: The grapheme joiner, variation selectors and fillers: invisible, but not Cc or Cf.
_INVISIBLE_PATTERN = re.compile("[\u034f\u115f\u1160\u2800\ufe00-\ufe0f]")


def infer_text_dtype(factor: Factor, row_weights: RowWeights = None) -> str | None:
    """Return "dates" or "numbers" if most levels or rows have that format."""
    if factor.has_level_order or not factor.levels:
        return None
    sample_levels = factor.levels[:_SAMPLE_LEVEL_COUNT]
    if isinstance(sample_levels[0], _TEMPORAL_TYPES):
        return "dates"
    patterns = [("dates", _DATE_PATTERN), ("numbers", _NUMBER_PATTERN)]
    if len(sample_levels) > _MAX_AMBIGUOUS_LEVELS:
        patterns += ("dates", _TIME_PATTERN), ("numbers", _QUANTITY_PATTERN)
    for kind, pattern in patterns:
        matches = [bool(pattern.fullmatch(str(level)[:60])) for level in sample_levels]
        if any(matches):
            level_counts = factor.count_rows(row_weights)[: len(sample_levels)]
            is_row_majority = 2 * (level_counts @ matches) > level_counts.sum()
            if is_row_majority or 2 * sum(matches) > len(sample_levels):
                return kind
    return None


def check_value_labels(column: object, name: str) -> None:
    """Reject a column with Stata or SPSS value labels, unless it is in ``C()``."""
    if not isinstance(column, Factor) or column.is_declared or not column.categories:
        return
    if numeric_levels := [level for level in column.levels if is_number(level)]:
        labels = [level for level in column.categories if isinstance(level, str)]
        suffix = f" and labels ({format_values(labels, 3)})" if labels else ""
        raise DataError(
            f"{name!r} is a Categorical of numbers ({format_values(numeric_levels, 3)})"
            f"{suffix}, as pandas reads a number that has Stata or SPSS value labels. "
            "For the numbers, read the file with convert_categoricals=False and recode "
            f"any missing-value codes. For a factor, write C({name})."
        )


def check_text_dtype(factor: Factor, name: str, row_weights: RowWeights = None) -> None:
    """Raise an error if the levels of `factor` are dates or numbers stored as text."""
    check_value_labels(factor, name)
    text_dtype = infer_text_dtype(factor, row_weights)
    if text_dtype == "dates":
        raise DataError(
            f"{name!r} holds dates or durations, such as {str(factor.levels[0])!r}. "
            "Convert them to numbers, as in (pd.to_datetime(column) - start).dt.days "
            f"or column.dt.total_seconds(), or write C({name}) for a factor."
        )
    if text_dtype == "numbers":
        unparsed = list(filterfalse(_is_float_literal, factor.levels[:20_000]))
        raise DataError(
            f"{name!r} is text, but mostly numbers: it has values such as "
            f"{format_values(unparsed[:4] or factor.levels[:4])}. Convert it with "
            "pd.to_numeric, or read the file with decimal=, thousands= or na_values=. "
            f"If it is categorical, write C({name})."
        )


def check_level_count(factor: Factor, name: str) -> None:
    """Raise an error if `factor` has more than `MAX_COEFFICIENTS` levels."""
    if len(factor.levels) > MAX_COEFFICIENTS:
        raise DataError(
            f"{name!r} has {len(factor.levels):,} levels, and the limit is "
            f"{MAX_COEFFICIENTS:,} coefficients. If it is an id, remove the term."
        )


def warn_confusable_levels(factor: Factor, name: str) -> None:
    """Warn of levels that are blank, or visually confusable."""
    levels_by_skeleton = defaultdict(list)
    for level in factor.levels:
        if isinstance(level, str):
            levels_by_skeleton[_compute_skeleton(level)].append(level)
    if blank_levels := levels_by_skeleton.pop("", None):
        warn(
            f"{name!r} has the blank level {format_values(blank_levels)}, which is "
            "not treated as missing. If it means a missing value, replace it with None."
        )
    groups = [levels for levels in levels_by_skeleton.values() if len(levels) > 1]
    confusable = [level for levels in groups for level in levels]
    if len({level.strip().casefold() for level in confusable}) > len(groups):
        escaped = format_values(confusable).encode("ascii", "backslashreplace").decode()
        warn(
            f"{name!r} has levels that differ only in whitespace, invisible or "
            f"look-alike characters: {escaped}. They remain distinct. To merge them, "
            "use .replace() on the column."
        )
    elif confusable:
        warn(
            f"{name!r} has levels that differ only in case or outer spaces: "
            f"{format_values(confusable)}. They remain distinct. To merge them, use "
            ".str.strip().str.lower() on the column."
        )


def _compute_skeleton(text: str) -> str:
    """Return a key that is equal for visually confusable texts, ignoring case."""
    if not (text.isascii() and text.isprintable()):
        text = _INVISIBLE_PATTERN.sub("", unicodedata.normalize("NFKC", text))
        controls = {c for c in text if unicodedata.category(c) in ("Cc", "Cf")}
        text = "".join(c for c in text if c.isspace() or c not in controls)
    return " ".join(text.casefold().upper().translate(_HOMOGLYPHS).split())


def format_row_labels(index: pd.Index, positions: Ints | None, mask: Bools) -> str:
    """Format the labels of the first five rows of `positions` that are in `mask`."""
    row_indices = np.flatnonzero(mask) if positions is None else positions[mask]
    suffix = f" and {len(row_indices) - 5:,} more" if len(row_indices) > 5 else ""
    noun = "rows" if len(row_indices) > 1 else "row"
    return f"{noun} {format_values(index[row_indices[:5]].tolist())}{suffix}"


def _is_float_literal(level: object) -> bool:
    try:
        float(str(level))
    except ValueError:
        return False
    return True
