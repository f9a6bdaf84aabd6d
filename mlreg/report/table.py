"""The format-independent model of a summary: cells, columns, grids and pages."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Literal, Self

import pandas as pd

from mlreg.errors import MLRegError

MAX_LINE_WIDTH = 88
COLUMN_SPACING = 2
#: A table is split into panels if its numbers leave fewer characters for the labels.
_MIN_LABEL_WIDTH = 20
#: Longer text in a key-value table is left-aligned.
_MAX_RIGHT_ALIGNED_LENGTH = 24
#: Smaller p-values are close to underflow, and are shown as a bound.
_MIN_P_VALUE = 1e-300
_MAX_SIGNIFICANT_DIGITS = 10
#: These characters are non-printable, but some scripts require them for spelling.
_ZERO_WIDTH_JOINERS = "\u200c\u200d"
_DEFAULT_STAR_THRESHOLDS = (0.05, 0.01, 0.001)

type Alignment = Literal["left", "right"]
type Cell = str | NumberCell
type Record = Sequence[object]
type StatisticValue = str | int | float | PValue
type KeyValueGroup = tuple[tuple[str, StatisticValue], ...]


@dataclass(frozen=True, slots=True)
class NumberCell:
    """A formatted number, split at the position by which its column is aligned."""

    prefix: str
    suffix: str

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Split `text` before its decimal point, or else after its last digit.

        "NaN" is split after one letter, so that it does not widen its column.
        """
        match = re.search(r"[.e*†)]|aN|$", text)
        assert match is not None
        return cls(text[: match.start()], text[match.start() :])

    def __str__(self) -> str:
        return self.prefix + self.suffix


@dataclass(frozen=True, slots=True)
class NumberFormat:
    """A default number of `decimals`, with bounds on the significant digits."""

    decimals: int
    min_digits: int
    max_digits: int

    def format_number(self, value: float, error: float = math.nan) -> str:
        """Format `value`, with enough digits to resolve two digits of `error`."""
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else f"{value}"
        if value == 0:
            return f"{0:.{self.decimals}f}"
        min_digits = self.min_digits
        exponent = _compute_exponent(value, min_digits)
        if 0 < error < math.inf:
            required_digits = exponent - _compute_exponent(error, 2) + 2
            min_digits = max(min_digits, min(required_digits, _MAX_SIGNIFICANT_DIGITS))
        if not -4 <= exponent < self.max_digits + 2:
            return f"{value:.{min_digits - 1}e}"
        default_digits = min(exponent + 1 + self.decimals, self.max_digits)
        digit_count = max(min_digits, default_digits)
        return f"{value:.{max(digit_count - exponent - 1, 0)}f}"


_P_VALUE_FORMAT = NumberFormat(decimals=4, min_digits=2, max_digits=5)
#: Log-likelihoods are compared by their differences, so large ones keep their decimals.
_STATISTIC_FORMAT = NumberFormat(decimals=3, min_digits=4, max_digits=15)


@dataclass(frozen=True, slots=True)
class PValue:
    """A number that is formatted as a p-value."""

    value: float

    def __str__(self) -> str:
        if self.value < _MIN_P_VALUE:
            return f"<{_MIN_P_VALUE}"
        return _P_VALUE_FORMAT.format_number(self.value)


@dataclass(frozen=True, slots=True)
class SignificanceStars:
    """One star for each of the descending `thresholds` that a p-value is below."""

    thresholds: tuple[float, ...]

    @classmethod
    def from_option(cls, stars: object) -> Self:
        """Parse `stars`: True, False, None, or one or more thresholds."""
        if stars is None or isinstance(stars, bool):
            return cls(_DEFAULT_STAR_THRESHOLDS if stars else ())
        values = list(stars) if isinstance(stars, Iterable) else [stars]
        thresholds = {
            float(p) for p in values if isinstance(p, Real) and 0 < float(p) < 1
        }
        if len(thresholds) < len(values):
            raise MLRegError(
                "stars must be True, False, or distinct p-values between 0 and 1 such "
                f"as (0.1, 0.05, 0.01), not {stars!r}."
            )
        return cls(tuple(sorted(thresholds, reverse=True)))

    def format_stars(self, p_value: float) -> str:
        """Return the stars for `p_value`."""
        return "*" * sum(p_value < threshold for threshold in self.thresholds)

    @property
    def legend(self) -> str:
        """The threshold for each number of stars."""
        items = enumerate(self.thresholds, start=1)
        return ", ".join(f"{'*' * star_count} p < {p:g}" for star_count, p in items)


@dataclass(frozen=True, slots=True)
class TableColumn:
    """A header and its cells. Numbers are aligned at their decimal points."""

    header: str
    cells: Sequence[Cell]
    alignment: Alignment = "right"
    #: Whether the header and the text cells are centred.
    is_centered: bool = False

    @property
    def suffix_patterns(self) -> set[str]:
        """The distinct suffixes of the numbers, with every digit replaced by 0."""
        suffixes = (cell.suffix for cell in self.cells if isinstance(cell, NumberCell))
        return {re.sub(r"\d", "0", suffix) for suffix in suffixes}

    def pad_cells(self, fill_char: str = " ") -> list[str]:
        """Return the cells as text, with the suffixes padded to the same width."""
        suffix_width = max(map(len, self.suffix_patterns), default=0)
        return [
            cell.prefix + cell.suffix.ljust(suffix_width, fill_char)
            if isinstance(cell, NumberCell)
            else cell
            for cell in self.cells
        ]

    @property
    def width(self) -> int:
        """The width in characters."""
        return max(map(len, [self.header, *self.pad_cells()]))


@dataclass(frozen=True, slots=True)
class Grid:
    """The formatted columns of one table. Its text is not escaped."""

    columns: Sequence[TableColumn]
    heading: str = ""
    #: Whether the grid has a header row and rules. False for a key-value table.
    has_header: bool = True
    #: The number of final rows that follow a horizontal rule.
    footer_row_count: int = 0

    @property
    def body_row_count(self) -> int:
        """The number of rows between the header and the footer."""
        return len(self.columns[0].cells) - self.footer_row_count

    @property
    def width(self) -> int:
        """The width in characters of a row of plain text."""
        spacing = COLUMN_SPACING * (len(self.columns) - 1)
        return sum(column.width for column in self.columns) + spacing

    @property
    def alignments(self) -> list[Alignment]:
        """The alignment of each column."""
        return [column.alignment for column in self.columns]

    def split_panels(self) -> list[Grid]:
        """Split the numeric columns into panels of at most `MAX_LINE_WIDTH` characters.

        Each panel repeats the label columns. A grid is not split if its excess width
        is due only to the label columns.
        """
        label_columns = [col for col in self.columns if col.alignment == "left"]
        value_columns = self.columns[len(label_columns) :]
        min_width = Grid(value_columns).width + COLUMN_SPACING + _MIN_LABEL_WIDTH
        if (
            not self.has_header
            or min_width <= MAX_LINE_WIDTH
            or Grid(label_columns).width > MAX_LINE_WIDTH // 2
        ):
            return [self]
        for panel_count in range(1, len(value_columns) + 1):
            step = math.ceil(len(value_columns) / panel_count)
            panels = [
                replace(self, columns=[*label_columns, *value_columns[i : i + step]])
                for i in range(0, len(value_columns), step)
            ]
            if all(panel.width <= MAX_LINE_WIDTH for panel in panels):
                return panels
        return [self]

    def insert_footer_rule(self, lines: list[str], rule: str) -> list[str]:
        """Return `lines`, one for each row, with `rule` between body and footer."""
        if not (self.body_row_count and self.footer_row_count):
            return lines
        return [*lines[: self.body_row_count], rule, *lines[self.body_row_count :]]


@dataclass(frozen=True, slots=True)
class Page:
    """A formatted summary, which is the input of each renderer."""

    title: str
    grids: Sequence[Grid]
    notes: Sequence[str]


class Table(ABC):
    """A table of a summary. Its values are formatted only when it is rendered."""

    __slots__ = ()

    @abstractmethod
    def build_grids(self, truncate: bool) -> list[Grid]:
        """Format the table for display. If `truncate`, rows may be omitted."""

    @abstractmethod
    def iterate_records(self) -> Iterator[Record]:
        """Yield every row at full precision, for CSV."""


@dataclass(frozen=True, slots=True, init=False)
class KeyValueTable(Table):
    """Groups of (label, value) pairs, placed in adjacent columns if they fit."""

    groups: tuple[KeyValueGroup, ...]

    def __init__(self, *groups: Iterable[tuple[str, StatisticValue]]) -> None:
        copies = (tuple((label, value) for label, value in group) for group in groups)
        object.__setattr__(self, "groups", tuple(filter(None, copies)))

    def build_grids(self, truncate: bool) -> list[Grid]:
        """Return one grid for all groups if it fits, or else one for each."""
        if not self.groups:
            return []
        combined_grid = _build_key_value_grid(*self.groups)
        if combined_grid.width <= MAX_LINE_WIDTH:
            return [combined_grid]
        return [_build_key_value_grid(group) for group in self.groups]

    def iterate_records(self) -> Iterator[Record]:
        """Yield each label with its value."""
        for group in self.groups:
            for label, value in group:
                yield label, get_raw_value(value)


def _build_key_value_grid(*groups: KeyValueGroup) -> Grid:
    columns: list[TableColumn] = []
    for group in groups:
        blanks = [""] * (max(map(len, groups)) - len(group))
        labels = [format_single_line(label) for label, _ in group]
        cells = [*(format_cell(value) for _, value in group), *blanks]
        value_column = TableColumn("", cells)
        text_lengths = (len(cell) for cell in cells if isinstance(cell, str))
        has_long_text = max(text_lengths, default=0) > _MAX_RIGHT_ALIGNED_LENGTH
        if has_long_text or not any(value_column.suffix_patterns):
            value_column = TableColumn("", [str(cell) for cell in cells], "left")
        columns += TableColumn("", labels + blanks, "left"), value_column
    return Grid(columns, has_header=False)


def build_label_columns(index: pd.Index) -> list[TableColumn]:
    """Return a column for each level of `index`, with repeated outer labels blank."""
    columns = []
    is_repeated = [True] * len(index)
    for level, name in enumerate(index.names):
        labels = [format_single_line(label) for label in index.get_level_values(level)]
        if level < index.nlevels - 1:
            rows = zip(is_repeated, [None, *labels], labels, strict=False)
            is_repeated = [outer and above == label for outer, above, label in rows]
            labels = ["" if is_repeated[i] else label for i, label in enumerate(labels)]
        header = "" if name is None else format_single_line(name)
        columns.append(TableColumn(header, labels, "left"))
    return columns


def format_cell(
    value: StatisticValue, number_format: NumberFormat = _STATISTIC_FORMAT
) -> Cell:
    """Format `value` according to its type."""
    if isinstance(value, PValue):
        return NumberCell.from_text(str(value))
    if isinstance(value, bool) or not isinstance(value, Real):
        return format_single_line(value)
    if isinstance(value, Integral):
        return NumberCell.from_text(f"{value:,}")
    return NumberCell.from_text(number_format.format_number(float(value)))


def get_raw_value(value: StatisticValue) -> str | float:
    """Return `value`, with a `PValue` unwrapped."""
    return value.value if isinstance(value, PValue) else value


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage: 0.975 as "97.5%"."""
    return f"{100 * fraction:.12g}%"


def format_single_line(value: object) -> str:
    """Format `value` on one line, with non-printable characters escaped."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or char in _ZERO_WIDTH_JOINERS else ascii(char)[1:-1]
        for char in re.sub(r"\s+", " ", text)
    )


def _compute_exponent(value: float, digit_count: int) -> int:
    """Return the decimal exponent of `value` at `digit_count` significant digits."""
    return int(f"{value:.{digit_count - 1}e}".partition("e")[2])
