"""Rendering of summaries as LaTeX."""

import re
import unicodedata
from collections.abc import Sequence

from mlreg.report.formats import tabulate_columns
from mlreg.report.table import Cell, Grid, Page, TableColumn

_TEXT_ESCAPES = (
    {char: "\\" + char for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"`": r"\`{}", '"': r"\texttt{\char34}"}
    | {"–": "--", "—": "---", "†": r"\dag{}", "…": r"\dots{}"}
)
#: Relations, operators, other symbols, and letters with irregular command names.
_SYMBOL_COMMANDS = (
    {"<": "<", ">": ">", "≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx"}
    | {"~": r"\sim", "∈": r"\in", "→": r"\rightarrow", "←": r"\leftarrow"}
    | {"−": "-", "±": r"\pm", "×": r"\times", "·": r"\cdot", "√": r"\surd"}
    | {"∑": r"\Sigma", "∂": r"\partial", "∞": r"\infty", "′": "'", "″": "''"}
    | {"ℓ": r"\ell", "µ": r"\mu", "ο": "o", "ς": r"\varsigma"}
    | {"λ": r"\lambda", "Λ": r"\Lambda"}
)
#: These capitals have no commands, since their glyphs are those of Latin letters.
_LATIN_BY_GREEK = dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True))
_MATH_ESCAPES = {
    **{
        char: "\\" + (name.lower() if char.islower() else name.title())
        for char in "αβγδεζηθικμνξπρστυφχψωΓΔΘΞΠΣΥΦΨΩ"
        for name in unicodedata.name(char).split()[-1:]
    },
    **{greek: rf"\mathrm{{{latin}}}" for greek, latin in _LATIN_BY_GREEK.items()},
    **{
        char: f"{operator}{{{unicodedata.normalize('NFKC', char).replace('−', '-')}}}"
        for operator, chars in [("^", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ"), ("_", "₀₁₂₃₄₅₆₇₈₉₊₋ᵢⱼₖₙₜ")]
        for char in chars
    },
    **_SYMBOL_COMMANDS,
}

_ESCAPES = str.maketrans(
    _TEXT_ESCAPES | {char: f"${code}$" for char, code in _MATH_ESCAPES.items()}
)

#: A tabular cannot break across pages, so a longer table is split. The count is even,
#: to keep each estimate of a comparison with its standard error.
_MAX_ROWS_PER_PAGE = 40
#: The grid widths in characters above which \linewidth and a smaller font are used.
_FULL_WIDTH_THRESHOLD, _SMALL_FONT_THRESHOLD = 54, 76
_SEPARATOR = r"\par\medskip"
_NONBREAKING_SEPARATOR = r"\par\nopagebreak\smallskip"
#: Character widths in em. The default is 0.5, for a digit. "e" is typeset as "×10".
_CHARACTER_WIDTHS = {".": 0.28, ",": 0.28, "*": 0.43, "e": 1.8}


def _escape_latex(text: str) -> str:
    """Escape `text` for a cell or a paragraph.

    Letters of scripts other than Latin and Greek are unchanged.
    """
    segments = re.split(r"(?<=-)(?=-)|(?<=')(?=')", unicodedata.normalize("NFC", text))
    # Empty groups prevent ligatures, and stop the previous row's \\ from parsing the
    # start of the text as its argument.
    escaped = "{}".join(segment.translate(_ESCAPES) for segment in segments)
    return "{}" + escaped if escaped.lstrip().startswith(("[", "*", "(")) else escaped


def render_latex(page: Page) -> str:
    """Render `page` as a centred block in which all tables have the same width."""
    grids = [panel for grid in page.grids for panel in grid.split_panels()]
    max_width = max((grid.width for grid in grids), default=_FULL_WIDTH_THRESHOLD)
    width = f"{max(0.6 * max_width, 18):.0f}em"
    if max_width > _FULL_WIDTH_THRESHOLD:
        width = r"\linewidth"
    grid_widths = (grid.width for grid in grids if len(grid.columns) > 2)
    has_wide_grid = max(grid_widths, default=0) > _SMALL_FONT_THRESHOLD
    font_size = r"\footnotesize" if has_wide_grid else r"\small"
    lines = [rf"\begin{{center}}{font_size}\setlength{{\tabcolsep}}{{3pt}}"]
    if page.title:
        lines += [rf"\textbf{{{_escape_latex(page.title)}}}", _NONBREAKING_SEPARATOR]
    for grid in grids:
        if grid.heading:
            heading = _render_paragraphs([grid.heading], r"\itshape", width)
            lines += [heading, _NONBREAKING_SEPARATOR]
        if grid.has_header:
            for table in _render_tables(grid, width):
                lines += [table, _SEPARATOR]
        else:
            lines += [_render_key_values(grid, width), _SEPARATOR]
    if grids:
        lines.pop()
    if page.notes:
        notes = _render_paragraphs(page.notes, r"\footnotesize", width)
        lines += [_NONBREAKING_SEPARATOR, notes]
    return "\n".join([*lines, r"\end{center}"])


def _render_paragraphs(texts: Sequence[str], font: str, width: str) -> str:
    body = "\\par\n".join(map(_escape_latex, texts))
    return f"\\parbox{{{width}}}{{\\raggedright{font}\n{body}}}"


def _render_tables(grid: Grid, width: str) -> list[str]:
    columns = [[_format_text(c.header, c), *_format_cells(c)] for c in grid.columns]
    header, *rows = _tabulate_rows(columns, grid)
    rows = grid.insert_footer_rule(rows, r"\midrule")
    header_lines = [r"\toprule", header, r"\midrule"]
    first_spec, *other_specs = (alignment[0] for alignment in grid.alignments)
    separator = r"@{\hspace{6pt}\extracolsep{\fill}}"
    column_spec = first_spec + separator + "".join(other_specs)
    starts = range(0, max(grid.body_row_count, 1), _MAX_ROWS_PER_PAGE)
    stops = [*starts[1:], None]
    return [
        _render_tabular(
            column_spec, width, [*header_lines, *rows[start:stop], r"\bottomrule"]
        )
        for start, stop in zip(starts, stops, strict=True)
    ]


def _render_key_values(grid: Grid, width: str) -> str:
    rows = _tabulate_rows([_format_cells(column) for column in grid.columns], grid)
    if grid.alignments == ["left", "left"]:
        indent = f"{0.55 * grid.columns[0].width + 1:.1f}em"
        column_spec = rf"p{{{indent}}}@{{}}p{{\dimexpr{width}-{indent}\relax}}"
        # Equivalent to \raggedright, which would redefine the \\ that ends a row.
        separator = r" & \rightskip0pt plus1fil\relax "
        rows = [row.replace(" & ", separator, 1) for row in rows]
    else:
        value_specs = (alignment[0] for alignment in grid.alignments[1::2])
        pairs = [r"l@{\extracolsep{0pt}\quad}" + spec for spec in value_specs]
        column_spec = r"@{\extracolsep{\fill}\quad}".join(pairs)
        column_spec += r"@{\extracolsep{\fill}}l" if len(pairs) == 1 else ""
    return _render_tabular(column_spec, width, rows)


def _tabulate_rows(columns: list[list[str]], grid: Grid) -> list[str]:
    """Return only the rows of tabulate's tabular environment, without their indent."""
    return [line[1:] for line in tabulate_columns(columns, grid, "latex_raw")[2:-2]]


def _render_tabular(column_spec: str, width: str, lines: list[str]) -> str:
    begin_command = rf"\begin{{tabular*}}{{{width}}}{{@{{}}{column_spec}@{{}}}}"
    return "\n".join([begin_command, *lines, r"\end{tabular*}"])


def _format_text(text: str, column: TableColumn) -> str:
    if text and column.is_centered:
        return rf"\multicolumn{{1}}{{c}}{{{_escape_latex(text)}}}"
    return _escape_latex(text)


def _format_cells(column: TableColumn) -> list[str]:
    """Align decimal points by giving the suffixes a common width, if they differ."""
    patterns = column.suffix_patterns
    width = max(map(_estimate_em_width, patterns), default=0)

    def render_cell(cell: Cell) -> str:
        if isinstance(cell, str):
            return _format_text(cell, column)
        if len(patterns) == 1 and "e" not in cell.suffix:
            return _format_math(str(cell))
        prefix, suffix = _format_math(cell.prefix), _format_math(cell.suffix)
        return rf"{prefix}\makebox[{width:.1f}em][l]{{{suffix}}}"

    return [render_cell(cell) for cell in column.cells]


def _estimate_em_width(text: str) -> float:
    return sum(_CHARACTER_WIDTHS.get(char, 0.5) for char in text)


def _format_math(number: str) -> str:
    """Typeset a number, its prefix or its suffix in math mode."""
    number = re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", number)
    number = re.sub(r"\*+", r"{}^{\g<0>}", number)
    number = number.replace("†", r"{}^{\dagger}")
    number = re.sub(r",(?! )|<", r"{\g<0>}", number)
    number = number.replace("inf", r"\infty").replace("NaN", r"\mathrm{NaN}")
    return number and f"${number}$"
