import numpy as np
import pandas as pd
import pytest

from mlreg.report.comparison import build_comparison
from mlreg.report.estimates import Summary, build_estimates_table
from mlreg.report.table import KeyValueTable, PValue

MARKUP_NAMES = [
    "<script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "a&b &amp; c",
    "a|b",
    "_a_ x^2 ~y~",
    "5% #1 {x}",
    "$1 to $2",
    r"\(x\) \[y\] \input{z}\\",
    "**a** `b`",
    "[a](b)",
    "=1+1",
    "007",
    "1e5",
    "1. one",
    "- a--b",
    "(x)",
]


@pytest.fixture
def markup_names():
    """Names that some format would parse as markup or a number."""
    return list(MARKUP_NAMES)


@pytest.fixture
def build_summaries():
    """Return a function that puts `names` in every text field of two summaries."""

    def build_from_names(names):
        frame = pd.DataFrame({"estimate": 1.0, "std_error": 0.5}, index=names)
        statistics = KeyValueTable([(name, name) for name in names])
        table = build_estimates_table(frame, heading=names[0], estimate_header=names[0])
        return [
            Summary(names[0], [statistics, table], names),
            build_comparison(
                [(frame, {name: name for name in names})], names=names[:1]
            ),
        ]

    return build_from_names


@pytest.fixture
def coefficients():
    return pd.DataFrame(
        {
            "estimate": [-12.5, 0.221170312345],
            "std_error": [2.5, 0.04344],
            "statistic": [-5.0, 5.0914],
            "p_value": [5.733e-7, 0.0213],
            "conf_low": [-17.4, 0.136],
            "conf_high": [-7.6, 0.3063],
        },
        index=["Intercept", "educ"],
    )


@pytest.fixture
def small_summary(coefficients):
    statistics = KeyValueTable(
        [("Rows", 1753)], [("AIC", 819.5303), ("p", PValue(0.5))]
    )
    table = build_estimates_table(coefficients[["estimate", "p_value"]])
    return Summary("Logit: y", [statistics, table], ["A note."])


@pytest.fixture
def extreme_estimates():
    values = [1.2e-9, -1234567.891, np.inf, -np.inf, np.nan, 0.0, 2e12, 1.5]
    index = pd.MultiIndex.from_product([["a", "b"], list("wxyz")], names=["g", None])
    frame = pd.DataFrame({"estimate": values, "p_value": 0.0}, index=index)
    return frame.assign(std_error=0.5, conf_low=values, conf_high=np.inf)
