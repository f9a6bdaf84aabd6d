"""The table of estimates, and the summary that contains it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from mlreg._typing import Floats
from mlreg.errors import MLRegError, check_option, format_values
from mlreg.estimation.solution import Aliasing
from mlreg.report.formats import render_csv, render_html, render_markdown, render_text
from mlreg.report.latex import render_latex
from mlreg.report.table import (
    Grid,
    NumberCell,
    NumberFormat,
    Page,
    PValue,
    Record,
    Table,
    TableColumn,
    build_label_columns,
    format_percent,
    format_single_line,
)

#: An optional column of a frame of estimates: for each row, a tuple of dropped columns.
ALIAS_COLUMN = "depends_on_dropped"
ALIAS_MARK = "†"

_TEST_STATISTIC_FORMAT = NumberFormat(decimals=3, min_digits=2, max_digits=5)
#: A truncated table shows this number of rows from both its start and its end.
_TRUNCATED_ROW_COUNT = 5

type Aliases = tuple[Hashable, ...]


def add_alias_column(frame: pd.DataFrame, aliasing: Aliasing | None) -> pd.DataFrame:
    """Add `ALIAS_COLUMN` to `frame`, unless `aliasing` is None."""
    if aliasing is None:
        return frame
    return frame.assign(**{ALIAS_COLUMN: aliasing.list_dropped_columns()})


def get_aliases(frame: pd.DataFrame) -> list[Aliases]:
    """Return the dropped columns on which each row of `frame` depends."""
    return list(frame[ALIAS_COLUMN]) if ALIAS_COLUMN in frame else [()] * len(frame)


def join_aliases(aliases: Aliases) -> str:
    """Format the dropped columns of one row as a CSV field."""
    return "; ".join(map(str, aliases))


def describe_aliases(row_aliases: Iterable[Aliases]) -> list[str]:
    """Return the note that explains `ALIAS_MARK`, if any of `row_aliases` has it."""
    dropped_columns = dict.fromkeys(name for aliases in row_aliases for name in aliases)
    note = (
        f"{ALIAS_MARK} Not identified: the value depends on dropping "
        f"{format_values(dropped_columns)} as collinear, and changes with the choice "
        "of the dropped column."
    )
    return [note] if dropped_columns else []


def build_estimates_table(
    frame: pd.DataFrame,
    *,
    alpha: float = 0.05,
    heading: str = "",
    estimate_header: str = "Estimate",
    statistic_header: str = "z",
    max_rows: int | None = None,
) -> Table:
    """Return a table of estimates for a `Summary`.

    `frame` has some of the columns in `headers` below, with ``1 - alpha`` intervals.
    A row that has a value in `ALIAS_COLUMN` is marked. A table longer than `max_rows`
    shows only its first and last rows when printed or in a notebook; the ``as_*``
    methods include every row.
    """
    low_header, high_header = format_percent(alpha / 2), format_percent(1 - alpha / 2)
    headers = {
        "estimate": estimate_header,
        "std_error": "Std. error",
        "statistic": statistic_header,
        "p_value": "p-value",
        "conf_low": low_header,
        "conf_high": high_header,
        "pred_low": f"Pred. {low_header}",
        "pred_high": f"Pred. {high_header}",
    }
    aliases = get_aliases(frame)
    frame = frame.drop(columns=ALIAS_COLUMN, errors="ignore")
    for name in frame.columns:
        check_option("A column of estimates", name, headers)
    if max_rows is not None and max_rows < 2:
        raise MLRegError(f"max_rows must be at least 2, not {max_rows}.")
    headers = {name: header for name, header in headers.items() if name in frame}
    frame = frame.astype(float).copy()
    return _EstimatesTable(frame, headers, heading, max_rows, aliases)


def compute_rounding_scale(frame: pd.DataFrame) -> Floats:
    """Return each row's standard error, or else a quarter of its interval's width."""
    bounds = frame.reindex(columns=["std_error", "conf_low", "conf_high"])
    return bounds.std_error.fillna((bounds.conf_high - bounds.conf_low) / 4).to_numpy()


@dataclass(frozen=True, slots=True, eq=False)
class _EstimatesTable(Table):
    _frame: pd.DataFrame
    _headers: Mapping[str, str]
    heading: str
    max_rows: int | None
    _aliases: Sequence[Aliases]

    def build_grids(self, truncate: bool) -> list[Grid]:
        frame, row_count = self._frame, len(self._frame)
        if not truncate or self.max_rows is None or row_count <= self.max_rows:
            columns = self._build_columns(slice(None), _choose_number_format(frame))
            return [Grid(columns, format_single_line(self.heading))]
        head_row_count = min(_TRUNCATED_ROW_COUNT, self.max_rows // 2)
        displayed_rows = pd.concat(
            [frame.head(head_row_count), frame.tail(head_row_count)]
        )
        number_format = _choose_number_format(displayed_rows)
        columns = self._build_columns(slice(head_row_count), number_format)
        tail_columns = self._build_columns(slice(-head_row_count, None), number_format)
        for i, column in enumerate(tail_columns):
            ellipsis = "..." if column.alignment == "left" else ""
            cells = [*columns[i].cells, ellipsis, *column.cells]
            columns[i] = replace(column, cells=cells)
        range_note = f"first and last {head_row_count} of {row_count:,} rows"
        heading = (
            f"{self.heading} ({range_note})"
            if self.heading
            else range_note.capitalize()
        )
        return [Grid(columns, format_single_line(heading))]

    def iterate_records(self) -> Iterator[Record]:
        index = self._frame.index
        if self.heading:
            yield [self.heading]
        fields = [(header, self._frame[name]) for name, header in self._headers.items()]
        if any(self._aliases):
            header = f"{ALIAS_MARK} Depends on dropped"
            fields.append((header, [*map(join_aliases, self._aliases)]))
        yield [*index.names, *(header for header, _ in fields)]
        labels = [index.get_level_values(level) for level in range(index.nlevels)]
        yield from zip(*labels, *(values for _, values in fields), strict=True)

    def _build_columns(
        self, row_slice: slice, number_format: NumberFormat
    ) -> list[TableColumn]:
        frame = self._frame.iloc[row_slice]
        scales = compute_rounding_scale(frame).tolist()
        columns = build_label_columns(frame.index)
        labels = zip(columns[-1].cells, self._aliases[row_slice], strict=True)
        marked_labels = [f"{x} {ALIAS_MARK}" if aliases else x for x, aliases in labels]
        columns[-1] = replace(columns[-1], cells=marked_labels)
        for name, header in self._headers.items():
            rows = zip(frame[name].tolist(), scales, strict=True)
            cells = [
                NumberCell.from_text(_format_value(name, x, scale, number_format))
                for x, scale in rows
            ]
            columns.append(TableColumn(format_single_line(header), cells))
        return columns


def _choose_number_format(frame: pd.DataFrame) -> NumberFormat:
    """Use 4 to 6 decimals, depending on the smallest estimate or standard error."""
    magnitudes = frame.filter(["estimate", "std_error"]).abs().to_numpy()
    minimum = magnitudes.min(where=magnitudes >= 1e-4, initial=1)
    decimals = 4 if minimum >= 0.01 else 5 if minimum >= 0.001 else 6
    return NumberFormat(decimals, min_digits=3, max_digits=7)


def _format_value(
    column_name: str, value: float, scale: float, number_format: NumberFormat
) -> str:
    if column_name == "p_value":
        return str(PValue(value))
    if column_name == "statistic":
        return _TEST_STATISTIC_FORMAT.format_number(value)
    return number_format.format_number(value, scale)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Summary:
    """Tables with a title and notes, which display in a terminal and in a notebook.

    Parameters
    ----------
    title : str
    parts : sequence of Table
    notes : sequence of str
        Paragraphs that follow the tables.
    """

    title: str
    parts: Sequence[Table]
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", tuple(self.parts))
        object.__setattr__(self, "notes", tuple(self.notes))

    def as_text(self) -> str:
        """Return plain text, at most 88 characters wide unless a label is too long."""
        return render_text(self._build_page())

    def as_html(self) -> str:
        """Return HTML, which takes its font and colours from the enclosing page."""
        return render_html(self._build_page())

    def as_latex(self) -> str:
        """Return LaTeX for a document body or a float, using the booktabs package."""
        return render_latex(self._build_page())

    def as_markdown(self) -> str:
        """Return Markdown with pipe tables."""
        return render_markdown(self._build_page())

    def as_csv(self) -> str:
        """Return comma-separated values at full precision.

        Text is quoted. Text that a spreadsheet would evaluate as a formula is prefixed
        with an apostrophe.
        """
        return render_csv(self.title, self.parts, self.notes)

    def __repr__(self) -> str:
        return render_text(self._build_page(truncate=True))

    def _repr_html_(self) -> str:
        return render_html(self._build_page(truncate=True))

    def _build_page(self, truncate: bool = False) -> Page:
        grids = [grid for part in self.parts for grid in part.build_grids(truncate)]
        notes = [format_single_line(note) for note in self.notes]
        return Page(format_single_line(self.title), grids, notes)
