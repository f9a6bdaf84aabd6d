"""Rendering of summaries as plain text, Markdown, CSV and HTML."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Real

lazy from tabulate import tabulate

from mlreg.report.table import (
    COLUMN_SPACING,
    MAX_LINE_WIDTH,
    Cell,
    Grid,
    NumberCell,
    Page,
    Record,
    Table,
    TableColumn,
)

#: A placeholder for padding, since tabulate strips the spaces around a cell.
#: `format_single_line` escapes it in labels.
_PADDING = "\ue000"
_MIN_NOTE_WIDTH = 60
_MIN_VALUE_WIDTH = 20
_wrap_text = partial(textwrap.wrap, break_long_words=False, break_on_hyphens=False)

# MathJax processes the text after Markdown has removed its backslashes, but it does not
# match delimiters that are in different elements.
_MARKDOWN_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "`*_[]|~^#@{}"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
    | {"$": "<span>&#36;</span>", "\\": "<span>&#92;</span>"}
)

# The stylesheet sets no colour, so it inherits the theme's. The repeated class raises
# the specificity above that of the notebook's table styles.
_STYLESHEET = """<style>
& {display: inline-block; max-width: 100%; overflow-x: auto; line-height: 1.35}
& p {margin: .4em 0; padding: 0; text-align: left}
& table {margin: .3em 0 .8em; border: 0; border-collapse: collapse; table-layout: auto;
  font-size: inherit; color: inherit; font-variant-numeric: tabular-nums}
& tr {background: none}
& th, & td {padding: .15em .6em; border: 0; text-align: left; vertical-align: top;
  white-space: nowrap}
& .mlreg-table table {border-top: 2px solid; border-bottom: 2px solid}
& .mlreg-table tbody {border-top: 1px solid}
& .mlreg-facts td:nth-child(odd) {opacity: .75}
& .mlreg-facts td:nth-child(2n + 3) {padding-left: 2.5em}
& .mlreg-facts td:nth-child(2):last-child {white-space: normal; max-width: 40em}
& .mlreg-note {font-size: .9em; width: 0; min-width: max(100%, 30em)}
</style>""".replace("&", ".mlreg.mlreg.mlreg")


def tabulate_columns(
    columns: Sequence[Sequence[str]], grid: Grid, table_format: str
) -> list[str]:
    """Return the lines of the escaped `columns` of `grid` in `table_format`."""
    if not columns[0]:
        return []
    rows = zip(*columns, strict=True)
    text = tabulate(
        rows, tablefmt=table_format, colalign=grid.alignments, disable_numparse=True
    )
    return [line.replace(_PADDING, " ").rstrip() for line in text.split("\n")]


def render_text(page: Page) -> str:
    """Render `page` as plain text."""
    blocks = [
        _render_text_table(panel) if panel.has_header else _render_key_values(panel)
        for grid in page.grids
        for panel in grid.split_panels()
    ]
    title_lines = _wrap_text(page.title, MAX_LINE_WIDTH)
    line_lengths = (len(line) for lines in [title_lines, *blocks] for line in lines)
    width = min(max(line_lengths, default=0), MAX_LINE_WIDTH)
    wrap_note = partial(_wrap_text, width=max(width, _MIN_NOTE_WIDTH))
    note_lines = [
        line for n in page.notes for line in wrap_note(n, subsequent_indent="  ")
    ]
    body = "\n\n".join("\n".join(lines) for lines in [*blocks, note_lines] if lines)
    return "\n".join([*title_lines, "=" * width, body] if title_lines else [body])


def _render_text_table(grid: Grid) -> list[str]:
    columns = [_format_text_cells(column) for column in grid.columns]
    header, *rows = tabulate_columns(columns, grid, "plain")
    rule = "-" * grid.width
    heading_lines = _wrap_text(grid.heading, MAX_LINE_WIDTH)
    return [*heading_lines, header, rule, *grid.insert_footer_rule(rows, rule), rule]


def _format_text_cells(column: TableColumn) -> list[str]:
    texts = [column.header, *column.pad_cells(_PADDING)]
    width = column.width if column.is_centered else 0
    return [
        text.center(width, _PADDING) if isinstance(cell, str) else text
        for cell, text in zip([column.header, *column.cells], texts, strict=True)
    ]


def _render_key_values(grid: Grid) -> list[str]:
    columns = [column.pad_cells(_PADDING) for column in grid.columns]
    if grid.width > MAX_LINE_WIDTH:  # The grid has one group. Wrap its values.
        width = MAX_LINE_WIDTH - COLUMN_SPACING - grid.columns[0].width
        rows, columns = zip(*columns, strict=True), [[], []]
        for label, value in rows:
            lines = _wrap_text(value, max(width, _MIN_VALUE_WIDTH)) or [""]
            columns[0] += [label] + [""] * (len(lines) - 1)
            columns[1] += lines
    elif grid.width + COLUMN_SPACING * len(columns) <= MAX_LINE_WIDTH:
        for i in range(2, len(columns), 2):  # Widen the spacing between groups.
            columns[i] = [_PADDING * 2 * COLUMN_SPACING + label for label in columns[i]]
    return tabulate_columns(columns, grid, "plain")


def render_markdown(page: Page) -> str:
    """Render `page` as Markdown."""
    blocks = [_render_paragraph(page.title, "**")]
    for grid in page.grids:
        blocks += [_render_paragraph(grid.heading, "*"), _render_markdown_table(grid)]
    blocks += [_render_paragraph(note) for note in page.notes]
    return "\n\n".join(filter(None, blocks))


def _escape_markdown(text: str) -> str:
    return text.translate(_MARKDOWN_ESCAPES)


def _render_paragraph(text: str, emphasis: str = "") -> str:
    # At the start of a line, these characters would begin a list or a horizontal rule.
    pattern = r"^(\d*)([-+:]|[.)](?!\S))"
    text = re.sub(pattern, r"\1\\\2", _escape_markdown(text.strip()))
    return text and emphasis + text + emphasis


def _render_markdown_table(grid: Grid) -> str:
    columns, delimiters = [], []
    for column in grid.columns:
        cells = [_escape_markdown(column.header), *_format_markdown_cells(column)]
        dashes = "-" * (max(3, *map(len, cells)) - 1)
        delimiters.append(f":{dashes}" if column.alignment == "left" else f"{dashes}:")
        columns.append([*cells, delimiters[-1]])  # Sets the minimum column width.
    _, header, *rows, _ = tabulate_columns(columns, grid, "pipe")
    return "\n".join([header, f"| {' | '.join(delimiters)} |", *rows])


def _format_markdown_cells(column: TableColumn) -> list[str]:
    # Stars that follow a digit and end a cell cannot start emphasis.
    return [
        _escape_markdown(text) if isinstance(cell, str) else text.replace("<", "&lt;")
        for cell, text in zip(column.cells, column.pad_cells(_PADDING), strict=True)
    ]


def render_csv(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Render `title`, each of `tables` and `notes`, separated by empty rows."""
    blocks: list[list[Record]] = [
        [[title]] if title else [],
        *(list(table.iterate_records()) for table in tables),
        [[note] for note in notes],
    ]
    rows = [row for block in blocks if block for row in [(), *block]][1:]
    # Rows are padded, since CSV parsers take the field count from the first row.
    field_count = max(map(len, rows), default=0)
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        writer.writerow([*map(_format_field, row), *[""] * (field_count - len(row))])
    return buffer.getvalue()


def _format_field(value: object) -> str | float:
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    text = "" if value is None else str(value)
    is_spreadsheet_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + text if is_spreadsheet_formula else text


def render_html(page: Page) -> str:
    """Render `page` as an HTML fragment."""
    lines = ['<div><div class="mlreg tex2jax_ignore mathjax_ignore">', _STYLESHEET]
    if page.title:
        lines.append(f"<p><strong>{_escape_html(page.title)}</strong></p>")
    for grid in page.grids:
        lines += _render_html_table(grid)
    lines += [f'<p class="mlreg-note">{_escape_html(note)}</p>' for note in page.notes]
    return "\n".join([*lines, "</div></div>"])


def _escape_html(text: str) -> str:
    # MathJax does not match delimiters that are in different elements.
    return re.sub(r"[$\\]", r"<span>\g<0></span>", html.escape(text))


def _render_html_table(grid: Grid) -> list[str]:
    columns = [_format_html_cells(column) for column in grid.columns]
    lines = tabulate_columns(columns, grid, "unsafehtml")
    rows = [line for line in lines if line.startswith("<tr>")]
    headers = "".join(map(_render_html_header, grid.columns))
    return [
        *([f"<p><em>{_escape_html(grid.heading)}</em></p>"] if grid.heading else []),
        f'<div class="mlreg-{"table" if grid.has_header else "facts"}"><table>',
        *([f"<thead><tr>{headers}</tr></thead>"] if grid.has_header else []),
        "<tbody>",
        *grid.insert_footer_rule(rows, "</tbody><tbody>"),
        "</tbody></table></div>",
    ]


def _render_html_header(column: TableColumn) -> str:
    alignment = "center" if column.is_centered else column.alignment
    return f'<th style="text-align: {alignment};">{_escape_html(column.header)}</th>'


def _format_html_cells(column: TableColumn) -> list[str]:
    """Align decimal points by giving the suffixes a common width, if they differ."""
    patterns = column.suffix_patterns
    width = max(map(len, patterns), default=0) - 0.5  # A decimal point is 0.5ch wide.
    style = f"display: inline-block; width: {width}ch; text-align: left;"

    def render_cell(cell: Cell) -> str:
        if isinstance(cell, NumberCell) and len(patterns) > 1:
            prefix, suffix = _escape_html(cell.prefix), _escape_html(cell.suffix)
            return f'{prefix}<span style="{style}">{suffix}</span>'
        if isinstance(cell, str) and cell and column.is_centered:
            return f'<div style="text-align: center;">{_escape_html(cell)}</div>'
        return _escape_html(str(cell))

    return [render_cell(cell) for cell in column.cells]
