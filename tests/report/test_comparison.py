import io

import numpy as np
import pandas as pd
import pytest

from mlreg.errors import MLRegError
from mlreg.report.comparison import build_comparison


@pytest.fixture
def columns(coefficients):
    return [
        (coefficients.iloc[1:], {"nobs": 753, "aic": np.nan}),
        (coefficients, {"nobs": 1753, "aic": 819.53, "cov": "HC1"}),
    ]


def create_fit(index, **stats):
    return pd.DataFrame({"estimate": 1.0, "std_error": 0.5}, index=index), stats


def list_row_labels(summary):
    table = pd.read_csv(io.StringIO(summary.as_csv()), header=None).fillna("")
    rows = [list(row) for row in table.to_numpy() if "estimate" in list(row)]
    return [" ".join(row[: row.index("estimate")]).strip() for row in rows]


def test_text_layout(columns):
    summary = build_comparison(columns, labels={"educ": "Schooling", "nobs": "Rows"})
    assert summary.as_text().splitlines() == [
        "             (1)         (2)",
        "---------------------------------",
        "Schooling    0.221*      0.221*",
        "            (0.043)     (0.043)",
        "Intercept              -12.500***",
        "                        (2.500)",
        "---------------------------------",
        "Rows       753       1,753",
        "aic                    819.530",
        "cov                      HC1",
        "---------------------------------",
        "",
        "Standard errors in parentheses.",
        "* p < 0.05, ** p < 0.01, *** p < 0.001",
    ]


def test_interval_cells(columns):
    text = str(build_comparison(columns, cell="ci", alpha=0.1, stars=False))
    assert "[-17.400, -7.600]" in text
    assert text.endswith("90% confidence intervals in brackets.")
    assert "*" not in text


def test_star_threshold_is_strict(columns):
    text = str(build_comparison(columns[:1], stars=[0.0213, 0.1, 0.05]))
    assert "0.221**\n" in text
    assert text.endswith("* p < 0.1, ** p < 0.05, *** p < 0.0213")


def test_stats_selects_orders_and_renames(columns):
    lines = str(
        build_comparison(columns, stats={"cov": "Errors", "nobs": "N"})
    ).splitlines()
    assert [line.split()[0] for line in lines[7:9]] == ["Errors", "N"]
    assert "nobs" not in str(build_comparison(columns, stats=[]))


def test_csv_has_a_row_for_each_number(columns):
    text = build_comparison(columns, names=["A", "B"]).as_csv()
    table = pd.read_csv(io.StringIO(text), index_col=[0, 1], nrows=6)
    assert table.B["educ"].tolist() == [0.221170312345, 0.04344, 0.0213]
    assert table.A["Intercept"].isna().all()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep": "x"}, ["x"]),
        ({"keep": ["x", "g"]}, ["x", "g[T.b]", "g[T.(1, 2]]"]),
        ({"keep": ("g", "g[T.b]"), "drop": "g[T.(1, 2]]"}, ["g[T.b]"]),
        ({"drop": ["g", "Intercept"]}, ["x", "g[T.b]:x"]),
        ({"keep": "g:x"}, ["g[T.b]:x"]),
    ],
)
def test_keep_and_drop(options, expected):
    column = create_fit(["Intercept", "g[T.b]", "g[T.(1, 2]]", "x", "g[T.b]:x"])
    assert list_row_labels(build_comparison([column], **options)) == expected


def test_multiindex_rows_stay_grouped():
    short, long = (
        create_fit(pd.MultiIndex.from_product([["a", "b"], v]))
        for v in (["x"], ["x", "z"])
    )
    assert list_row_labels(build_comparison([short, long])) == [
        "a x",
        "a z",
        "b x",
        "b z",
    ]
    assert list_row_labels(build_comparison([long], keep=["z", ("a", "x")])) == [
        "a z",
        "a x",
        "b z",
    ]
    assert list_row_labels(build_comparison([long, create_fit(["w"])], drop="a")) == [
        "w",
        "b x",
        "b z",
    ]


def test_list_of_fits_stacks_into_one_column():
    crude = [
        create_fit(["Intercept", "x"], n=9, aic=1.5),
        create_fit(["Intercept", "z"], n=9, aic=2.5),
    ]
    summary = build_comparison(
        [crude, create_fit(["Intercept", "x", "z"], n=9, aic=3.5)]
    )
    rows = [line.split() for line in str(summary).splitlines()]
    assert ["x", "1.000", "1.000"] in rows
    assert ["Intercept", "1.000"] in rows
    assert ["n", "9", "9"] in rows
    assert ["aic", "3.500"] in rows
    assert summary.notes[-1].endswith("several of its fits estimate: Intercept.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["edu"]}, "keep contains 'edu'.*Did you mean 'educ'"),
        ({"drop": "age"}, "drop contains 'age'.*'educ', 'Intercept'"),
        ({"labels": {"age": "Age"}}, "labels contains 'age'"),
        ({"labels": ["Age"]}, "labels must map"),
        ({"stats": ["bic"]}, "stats contains 'bic'"),
        ({"keep": "educ", "drop": "educ"}, "select no rows"),
        ({"names": "AB"}, r"one entry per column \(2\)"),
        ({"cell": "t"}, "cell must be one of"),
        ({"stars": [5, 1]}, "stars must be"),
        ({"stars": "yes"}, "stars must be"),
    ],
)
def test_invalid_options_are_rejected(columns, options, message):
    with pytest.raises(MLRegError, match=message):
        build_comparison(columns, **options)


@pytest.mark.parametrize(
    ("invalid_columns", "message"),
    [
        ([], "at least one result"),
        ([[]], "empty list"),
        ([create_fit(["x", "x"])], "duplicate row labels: 'x'"),
        ([(pd.DataFrame({"estimate": [1.0]}), {})], "no 'std_error'"),
    ],
)
def test_invalid_columns_are_rejected(invalid_columns, message):
    with pytest.raises(MLRegError, match=message):
        build_comparison(invalid_columns)
