import csv
import html
import io
import re

import pandas as pd
import pytest

from mlreg.report.estimates import Summary, build_estimates_table


def test_text_output(small_summary):
    assert small_summary.as_text() == str(small_summary) == repr(small_summary)
    assert small_summary.as_text().splitlines() == [
        "Logit: y",
        "=" * 30,
        "Rows  1,753      AIC  819.530",
        "                 p      0.5000",
        "",
        "           Estimate  p-value",
        "----------------------------",
        "Intercept  -12.5000  5.7e-07",
        "educ         0.2212  0.0213",
        "----------------------------",
        "",
        "A note.",
    ]


def test_markdown_output(small_summary):
    assert small_summary.as_markdown().splitlines() == [
        "**Logit: y**",
        "",
        "|      |       |     |          |",
        "| :--- | :---- | :-- | -------: |",
        "| Rows | 1,753 | AIC | 819.530  |",
        "|      |       | p   |   0.5000 |",
        "",
        "|           | Estimate | p-value |",
        "| :-------- | -------: | ------: |",
        "| Intercept | -12.5000 | 5.7e-07 |",
        "| educ      |   0.2212 | 0.0213  |",
        "",
        "A note.",
    ]


def test_csv_output(small_summary):
    assert small_summary.as_csv().splitlines() == [
        '"Logit: y","",""',
        '"","",""',
        '"Rows",1753,""',
        '"AIC",819.5303,""',
        '"p",0.5,""',
        '"","",""',
        '"","Estimate","p-value"',
        '"Intercept",-12.5,5.733e-07',
        '"educ",0.221170312345,0.0213',
        '"","",""',
        '"A note.","",""',
    ]


def test_latex_output(small_summary):
    summary = Summary(small_summary.title, small_summary.parts[1:], small_summary.notes)
    assert [" ".join(line.split()) for line in summary.as_latex().splitlines()] == [
        r"\begin{center}\small\setlength{\tabcolsep}{3pt}",
        r"\textbf{Logit: y}",
        r"\par\nopagebreak\smallskip",
        r"\begin{tabular*}{18em}{@{}l@{\hspace{6pt}\extracolsep{\fill}}rr@{}}",
        r"\toprule",
        r"& Estimate & p-value \\",
        r"\midrule",
        r"Intercept & $-12.5000$ & $5$\makebox[4.1em][l]{$.7{\times}10^{-7}$} \\",
        r"educ & $0.2212$ & $0$\makebox[4.1em][l]{$.0213$} \\",
        r"\bottomrule",
        r"\end{tabular*}",
        r"\par\nopagebreak\smallskip",
        r"\parbox{18em}{\raggedright\footnotesize",
        r"A note.}",
        r"\end{center}",
    ]


def test_html_output(coefficients):
    table = build_estimates_table(coefficients[["estimate"]], heading="Slopes")
    summary = Summary("Logit: y", [table], ["A note."])
    assert summary.as_html() == summary._repr_html_()
    body = summary.as_html().partition("</style>\n")[2]
    assert re.sub(r" style=.*?;\"| +(?=<)|(?<=>) +", "", body).splitlines() == [
        "<p><strong>Logit: y</strong></p>",
        "<p><em>Slopes</em></p>",
        '<div class="mlreg-table"><table>',
        "<thead><tr><th></th><th>Estimate</th></tr></thead>",
        "<tbody>",
        "<tr><td>Intercept</td><td>-12.5000</td></tr>",
        "<tr><td>educ</td><td>0.2212</td></tr>",
        "</tbody></table></div>",
        '<p class="mlreg-note">A note.</p>',
        "</div></div>",
    ]


def test_names_are_literal_in_text_and_html(markup_names, build_summaries):
    for name in markup_names:
        for summary, count in zip(build_summaries([name]), (7, 4), strict=True):
            assert summary.as_text().count(name) == count
            body = summary.as_html().partition("</style>")[2]
            assert html.unescape(re.sub("<.*?>", "", body)).count(name) == count
            assert not re.search(r"(?<!<span>)[$\\]", body)


@pytest.mark.parametrize(
    ("name", "markdown", "latex"),
    [
        ("<b>&", "&lt;b&gt;&amp;", r"$<$b$>$\&"),
        ("a|b", r"a\|b", r"a\textbar{}b"),
        ("_x^2", r"\_x\^2", r"\_x\textasciicircum{}2"),
        ("5% #{}", r"5% \#\{\}", r"5\% \#\{\}"),
        ("$\\", "<span>&#36;</span><span>&#92;</span>", r"\$\textbackslash{}"),
        ("*a*", r"\*a\*", "{}*a*"),
        ("[a](b)", r"\[a\](b)", "{}[a](b)"),
        ("a\n\nb--c", "a b--c", "a b-{}-c"),
        ("χ² ≥ σ", "χ² ≥ σ", r"$\chi$$^{2}$ $\geq$ $\sigma$"),
        ("007", "007", "007"),
    ],
)
def test_markdown_and_latex_escapes(build_summaries, name, markdown, latex):
    for summary, count in zip(build_summaries([name]), (7, 4), strict=True):
        assert summary.as_markdown().count(markdown) == count
        assert summary.as_latex().count(latex) == count


@pytest.mark.parametrize(
    ("note", "markdown"), [("1. a", r"1\. a"), ("- a", r"\- a"), ("    0.5", "0.5")]
)
def test_markdown_note_starts_no_list_or_code_block(note, markdown):
    assert Summary("", [], [note]).as_markdown() == markdown


def test_control_characters_are_escaped():
    assert Summary("", [], ["a\x1b[2J\u202eb"]).as_text() == r"a\x1b[2J\u202eb"


def test_csv_quotes_text_and_escapes_spreadsheet_formulas():
    names = ["=1+1", " +a", "-a", "@a", "\t=a", "007", 'a,"b"\nc']
    frame = pd.DataFrame({"estimate": -1 / 3}, index=names)
    text = Summary("", [build_estimates_table(frame)]).as_csv()
    rows = list(csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC))[1:]
    expected = ["'" + name for name in names[:5]] + names[5:]
    assert rows == [[name, -1 / 3] for name in expected]
