import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from mlreg.errors import MLRegError
from mlreg.report.estimates import Summary, build_estimates_table
from mlreg.report.table import KeyValueTable

FORMATS = ["as_text", "as_html", "as_latex", "as_markdown", "as_csv"]


def render_lines(*parts, notes=()):
    return Summary("", parts, notes).as_text().splitlines()


def test_decimal_points_are_aligned():
    frame = pd.DataFrame({"estimate": [1234.5, -0.5, 1e-9, 0.002]})
    assert (
        len(
            {
                line.index(".")
                for line in render_lines(build_estimates_table(frame))[2:-1]
            }
        )
        == 1
    )


def test_formulas_and_notes_wrap_without_truncation(coefficients):
    formula = "y ~ " + " + ".join(f"long-name{i}" for i in range(40))
    lines = render_lines(
        KeyValueTable([("Formula", formula)]),
        build_estimates_table(coefficients),
        notes=[formula],
    )
    assert max(map(len, lines)) <= 88
    assert " ".join(" ".join(lines).split()).count(formula) == 2


def test_groups_stack_when_they_do_not_fit():
    assert len(render_lines(KeyValueTable([("a", "x" * 30)], [("b", "y" * 30)]))) == 1
    assert render_lines(KeyValueTable([("a", "x" * 50)], [("b", "y" * 50)])) == [
        "a  " + "x" * 50,
        "",
        "b  " + "y" * 50,
    ]


def test_long_names_are_not_truncated(coefficients):
    name = "a long name " * 10 + "end"
    table = build_estimates_table(coefficients.rename({"educ": name}))
    for method in FORMATS:
        assert name in getattr(Summary("", [table]), method)()


def test_wide_table_splits_into_panels(extreme_estimates):
    frame = extreme_estimates.assign(
        pred_low=extreme_estimates.estimate, pred_high=extreme_estimates.estimate
    )
    lines = render_lines(build_estimates_table(frame, alpha=0.1))
    assert max(map(len, lines)) <= 88
    assert [line.split() for line in lines if line.startswith("g ")] == [
        ["g", "Estimate", "Std.", "error", "p-value", "5%"],
        ["g", "95%", "Pred.", "5%", "Pred.", "95%"],
    ]


def test_repeated_outer_labels_are_blank():
    index = pd.MultiIndex.from_arrays([list("aabb"), list("uuuv"), list("xyxx")])
    lines = render_lines(build_estimates_table(pd.DataFrame({"estimate": 1.0}, index)))
    labels = [line[:7] for line in lines[2:-1]]
    assert labels == ["a  u  x", "      y", "b  u  x", "   v  x"]


def test_long_table_is_truncated_in_display_only():
    frame = pd.DataFrame({"estimate": np.arange(100.0)})
    summary = Summary("", [build_estimates_table(frame, max_rows=4)])
    lines = str(summary).splitlines()
    assert lines[0] == "First and last 2 of 100 rows"
    assert [line.split()[0] for line in lines[3:-1]] == ["0", "1", "...", "98", "99"]
    assert "50.0" not in summary._repr_html_()
    for method in FORMATS:
        assert "50.0" in getattr(summary, method)()


def test_summary_is_immutable(coefficients):
    pairs, notes = [["Rows", 3]], ["A note."]
    parts = [KeyValueTable(pairs), build_estimates_table(coefficients)]
    summary = Summary("Title", parts, notes)
    before = summary.as_text()
    coefficients.iloc[0, 0] = pairs[0][1] = 99
    coefficients.index.name = "edited"
    parts.clear()
    notes.clear()
    with pytest.raises(AttributeError):
        summary.title = "Other"
    assert summary.as_text() == before
    assert pickle.loads(pickle.dumps(summary)).as_text() == before


@pytest.mark.parametrize("method", FORMATS)
def test_empty_tables_render(coefficients, method):
    summary = Summary(
        "Title", [KeyValueTable([], []), build_estimates_table(coefficients.iloc[:0])]
    )
    assert "Std. error" in getattr(summary, method)()


def test_unknown_column_is_rejected(coefficients):
    with pytest.raises(MLRegError, match="'stderr'"):
        build_estimates_table(coefficients.rename(columns={"std_error": "stderr"}))


def test_import_defers_slow_libraries():
    code = (
        "import sys, mlreg.report.figures;"
        "assert not {'tabulate', 'matplotlib', 'scipy.special'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
