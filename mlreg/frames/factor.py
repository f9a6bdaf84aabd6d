"""Categorical columns as integer codes, and the order of their levels.

The collation tables follow ICU for the Latin, Greek and Cyrillic alphabets and for
common punctuation and symbols. Other characters sort by code point within their class.
"""

import datetime
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from mlreg._typing import Floats, Ints, RowIndexer
from mlreg.errors import DataError, format_values

#: Whitespace, punctuation, symbols and currency signs, in order. All precede digits.
_SYMBOLS = (
    "\t\n\v\f\r\x85\u2028\u2029 ",
    "_‗-‐‒–—―,、;:!¡?¿.。·'‘’‚‛‹›\"“”„‟«»()[]{}‖§¶@*/\\&#%‰‱†‡•‣‧′",
    "`´˜^¯˘˙¨˚˝¸˛°©®←→↑↓↔+±÷×<=>¬|¦~−⁄√∞≈≤≥",
    "¤¢$£¥",
)
_CLASS_BY_CATEGORY = {"Z": 0, "P": 1, "S": 2, "Sc": 3, "N": 4}
_LETTER_CLASS = 5
_LETTERS = (
    "abɓcdɗeəɛfƒghʻiıjkƙlmnŋoɔpqĸrstŧuvwxyƴzʒþʼ"
    "αβγδεζηθικλμνξοπρστυφχψω"
    "аәбвгғдђеєжзѕиійјкқлљмнңњоөпрстћуүұфхһцчџшщъыьэюя"
)
_ACCENTS = (
    "\u0313\u0314\u0301\u0300\u0306\u0302\u030c\u030a\u0342\u0308\u030b\u0303\u0307"
    "\u0338\u0327\u0328\u0304\u0335\u0309\u030f\u0311\u031b\u0323\u0324\u0325\u0326"
)
#: Letters that ICU decomposes and Unicode does not. U+036F sorts after other accents.
_EXPANSIONS = (
    {"æ": "a\u036fe", "œ": "o\u036fe", "ß": "s\u036fs"}  # Ligatures.
    | {"đ": "d\u0335", "ħ": "h\u0335", "ł": "l\u0335", "ø": "o\u0338"}  # Strokes.
    | {"ð": "d\u036f", "ŀ": "l\u036f", "ґ": "г\u036f", "ς": "σ"}  # Variants.
)
_KATAKANA_TO_HIRAGANA = {code: code - 0x60 for code in range(0x30A1, 0x30F7)}

#: The number of data rows that each row of a factor represents; None for 1.
type RowWeights = Floats | list[float] | None


@dataclass(frozen=True, slots=True, eq=False)
class Factor:
    """A categorical column."""

    #: The index of each row's level. The code -1 marks a missing value.
    codes: Ints
    #: The labels, as built-in Python values.
    levels: tuple[Any, ...]
    #: Whether the user declared it as a factor, which fixes the order of its levels.
    is_declared: bool = False
    is_ordered: bool = False
    #: The levels as declared, if some have since been dropped. A number with value
    #: labels always has them, although it is not `is_declared`.
    categories: tuple[Any, ...] = ()
    #: The coding specified in ``C()``.
    contrast: Any = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: RowIndexer) -> Self:
        metadata = self.is_declared, self.is_ordered, self.categories, self.contrast
        return type(self)(self.codes[rows], self.levels, *metadata)

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        labels = np.fromiter((*self.levels, None), object)[self.codes]
        return labels if dtype is None else labels.astype(dtype)

    @property
    def has_level_order(self) -> bool:
        """Whether the order of the levels is given, so that they are never sorted."""
        return self.is_declared or bool(self.categories)

    def count_rows(self, weights: RowWeights = None) -> np.ndarray:
        """Return the number of rows, or their total weight, at each level."""
        return np.bincount(self.codes + 1, weights, len(self.levels) + 1)[1:]

    def drop_unused_levels(self) -> Self:
        """Drop the levels that occur in no row."""
        is_used = self.count_rows() > 0
        if is_used.all():
            return self
        factor = self._select_levels(np.flatnonzero(is_used).tolist())
        categories = self.categories or self.levels
        return replace(factor, categories=categories) if self.is_declared else factor

    def sort_levels(self) -> Self:
        """Sort the levels in R's order, unless `has_level_order` is true."""
        if self.has_level_order:
            return self
        if set(map(type, self.levels)) == {int}:  # Fast path for cluster ids.
            return self._select_levels(np.argsort(pd.Index(self.levels)).tolist())
        keys = [_compute_level_key(level) for level in self.levels]
        return self._select_levels(sorted(range(len(keys)), key=keys.__getitem__))

    def recode_levels(self, levels: tuple[object, ...], description: str) -> Ints:
        """Return each row's index in `levels`, or raise for an unseen level."""
        if levels is self.levels or levels == self.levels:
            return self.codes
        codes = np.append(find_level_indices(self.levels, levels), -1)[self.codes]
        if (is_unseen := (codes < 0) & (self.codes >= 0)).any():
            unseen = [self.levels[code] for code in np.unique(self.codes[is_unseen])]
            raise DataError(
                f"{description} has the value {format_values(unseen)}, which is not "
                f"among its levels: {format_values(levels)}. Correct the value or "
                "exclude its rows."
            )
        return codes

    def _select_levels(self, indices: list[int]) -> Self:
        new_codes = np.full(len(self.levels) + 1, -1, np.intp)  # Code -1 maps to -1.
        new_codes[indices] = np.arange(len(indices))
        levels = tuple(self.levels[i] for i in indices)
        return replace(self, codes=new_codes.take(self.codes), levels=levels)


#: A float64 array, a boolean array or a factor.
type Column = np.ndarray | Factor


def format_level(level: object) -> str:
    """Format `level` as it appears in the name of a coefficient."""
    if isinstance(level, datetime.datetime):
        return str(level).removesuffix(" 00:00:00")
    return str(normalize_level(level))


def normalize_level(level: object) -> Any:
    """Return `level` as a built-in value: an integral float as int, text in NFC."""
    if isinstance(level, np.generic):
        level = level.item()
    if isinstance(level, str):
        return unicodedata.normalize("NFC", level)
    return int(level) if isinstance(level, float) and level.is_integer() else level


def find_level_indices(values: Iterable[object], levels: Sequence[object]) -> Ints:
    """Return each value's index in `levels`, or -1. As in R, 4 matches "4"."""
    by_value = {level: i for i, level in enumerate(levels)}
    values = list(values)
    indices = [by_value.get(value, -1) for value in values]
    if -1 in indices:
        by_label = {format_level(level): i for i, level in enumerate(levels)}
        indices = [by_value.get(v, by_label.get(format_level(v), -1)) for v in values]
    return np.array(indices, np.intp)


def _compute_level_key(level: object) -> tuple[int, object]:
    """Return a key that sorts numbers and durations by value, before text."""
    if isinstance(level, str):
        return 1, compute_sort_key(level)
    if isinstance(level, Real | Decimal):
        return 0, level
    if isinstance(level, datetime.timedelta):
        return 0, level.total_seconds()
    if isinstance(level, datetime.datetime) and level.tzinfo:
        return 0, level.timestamp()  # Local time repeats when daylight saving ends.
    return 1, compute_sort_key(str(level))


def compute_sort_key(text: str) -> str:
    """Return a key that compares as `text` does in R's English locale.

    Whitespace precedes punctuation, symbols, digits and letters. Ties are broken by
    accents, then by case, then by code point. Two keys are equal only if their texts
    are canonically equivalent.
    """
    text = unicodedata.normalize("NFC", text)
    return "\0".join([*map(text.translate, _WEIGHT_TABLES), text])


class _WeightTable(dict[int, str]):
    """A ``str.translate`` table of the weights at one strength, filled on demand."""

    def __init__(self, strength: int) -> None:
        self.strength = strength

    def __missing__(self, code_point: int) -> str:
        weights = _compute_weights(chr(code_point))
        self[code_point] = "".join(element[self.strength] for element in weights)
        return self[code_point]


_WEIGHT_TABLES = tuple(map(_WeightTable, range(3)))


def _compute_weights(character: str) -> list[tuple[str, str, str]]:
    """Return the primary, secondary and tertiary weight of each collation element."""
    if character in "".join(_SYMBOLS) or character in "йЙŀĿ":
        elements, is_variant = character, False
    elif unicodedata.category(character) in ("Cc", "Cf"):
        return []
    else:
        elements = unicodedata.normalize("NFKD", character)
        is_variant = elements != unicodedata.normalize("NFD", character)
    is_superscript = unicodedata.decomposition(character).startswith("<super>")
    weights = []
    for element in elements:
        lowercase = element.lower()
        tertiary = chr(1 + is_variant + 2 * (lowercase != element) + 4 * is_superscript)
        for base in _EXPANSIONS.get(lowercase, lowercase):
            if unicodedata.combining(base):
                weights.append(("", _get_rank(base, _ACCENTS), "\1"))
            else:
                weights.append((_compute_primary_weight(base), "\1", tertiary))
    return weights


def _compute_primary_weight(character: str) -> str:
    """Return the class of a base character, followed by its rank in that class."""
    category = unicodedata.category(character)
    if category == "Nd":
        character = str(unicodedata.digit(character))
    major_class = _CLASS_BY_CATEGORY.get(category[0], _LETTER_CLASS)
    index = _CLASS_BY_CATEGORY.get(category, major_class)
    index = next((i for i, order in enumerate(_SYMBOLS) if character in order), index)
    order = _SYMBOLS[index] if index < len(_SYMBOLS) else _LETTERS
    return chr(1 + index) + _get_rank(character.translate(_KATAKANA_TO_HIRAGANA), order)


def _get_rank(character: str, alphabet: str) -> str:
    """Rank the characters of `alphabet` first, and the others by code point."""
    if character in alphabet:
        return chr(2 + alphabet.index(character))
    return chr(min(2 + len(alphabet) + ord(character), 0x10FFFF))
