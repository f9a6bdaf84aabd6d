import numpy as np
import pandas as pd
import pytest

from mlreg.report.estimates import Summary, build_estimates_table
from mlreg.report.table import KeyValueTable, PValue


def format_row(**row):
    table = build_estimates_table(pd.DataFrame(row, index=["x"]))
    return Summary("", [table]).as_text().splitlines()[2].split()[1:]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.22117, "0.2212"),
        (-0.003154, "-0.00315"),
        (0.00012345, "0.000123"),
        (1.2345e-5, "1.23e-05"),
        (9.9996e-5, "0.000100"),
        (12345.678, "12345.68"),
        (2e12, "2.00e+12"),
        (-0.0, "0.0000"),
        (np.nan, "NaN"),
        (-np.inf, "-inf"),
    ],
)
def test_estimate_format(value, text):
    assert format_row(estimate=value) == [text]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1.0, "1.0000"),
        (0.04321, "0.0432"),
        (0.00012, "0.00012"),
        (3.16e-45, "3.2e-45"),
        (5e-324, "<1e-300"),
        (0.0, "<1e-300"),
        (np.nan, "NaN"),
    ],
)
def test_p_value_format(value, text):
    assert format_row(p_value=value) == [text]


def test_narrow_interval_has_distinct_bounds():
    row = format_row(estimate=1.00002, conf_low=1.000012, conf_high=1.000028)
    assert row == ["1.0000200", "1.0000120", "1.0000280"]


def test_every_magnitude_has_three_significant_digits():
    rng = np.random.default_rng(0)
    values = rng.normal(size=500) * 10.0 ** rng.integers(-15, 15, 500)
    text = Summary(
        "", [build_estimates_table(pd.DataFrame({"estimate": values}))]
    ).as_text()
    parsed = [float(line.split()[1]) for line in text.splitlines()[2:-1]]
    np.testing.assert_allclose(parsed, values, rtol=5e-3)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-401.76515, "-401.765"),
        (-6931471.8056, "-6931471.806"),
        (np.float32(0.231018), "0.2310"),
        (np.int64(1234567), "1,234,567"),
        (PValue(0.0), "<1e-300"),
        (True, "True"),
        ("1.50", "1.50"),
    ],
)
def test_key_value_format(value, text):
    assert Summary("", [KeyValueTable([("a", value)])]).as_text() == f"a  {text}"
