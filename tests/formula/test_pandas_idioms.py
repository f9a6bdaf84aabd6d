"""Subsets, offsets and terms that use pandas' idioms, in memory and on Dask."""

import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import mlreg

ROW_COUNT = 60
COMPOSED = "Zürich"
DECOMPOSED = unicodedata.normalize("NFD", COMPOSED)


@pytest.fixture
def data():
    generator = np.random.default_rng(3)
    return pd.DataFrame(
        {
            "y": generator.normal(size=ROW_COUNT),
            "x": np.r_[np.full(20, np.nan), generator.normal(size=40)],
            "g": [None] * 20 + ["a", "b", "c", "a"] * 10,
            "city": [COMPOSED, DECOMPOSED, "Bern"] * 20,
            "t": pd.date_range("2020-01-01", periods=ROW_COUNT),
            DECOMPOSED: generator.normal(size=ROW_COUNT),
        }
    )


@pytest.fixture(params=["memory", "dask"])
def table(request, data):
    """On Dask, `x` and `g` are missing throughout the first partition."""
    return data if request.param == "memory" else dd.from_pandas(data, npartitions=3)


@pytest.mark.parametrize(
    ("subset", "select_rows"),
    [
        ("g != 'a'", lambda d: d.g.isin(["b", "c"])),
        ("g == 'a' | g == 'b'", lambda d: d.g.isin(["a", "b"])),
        ("x > 0", lambda d: d.x > 0),
        ("g.str.contains('a')", lambda d: d.g == "a"),
        ("~g.str.contains('a')", lambda d: d.g != "a"),  # As R's !grepl("a", g).
        ("g != ['a', 'b']", lambda d: d.g == "c"),
        ("g != None", lambda d: d.g.notna()),
        ("t > 20200201", lambda d: d.t > "2020-02-01"),
        ("y.gt(0)", lambda d: d.y > 0),
        ("as.numeric(y > 0) == 1", lambda d: d.y > 0),
        (f"city.isin(['{COMPOSED}'])", lambda d: d.city != "Bern"),
        (f"city.isin(['{DECOMPOSED}'])", lambda d: d.city != "Bern"),
    ],
)
def test_subset_selects_the_expected_rows(data, table, subset, select_rows):
    expected = data.y[select_rows(data)]
    result = mlreg.LinearML.from_formula("y ~ 1", table, subset=subset).fit()
    assert result.nobs == len(expected)
    assert result.params["Intercept"] == pytest.approx(expected.mean())


@pytest.mark.parametrize("statistic", ["mean", "median"])
def test_fillna_stores_its_statistic(data, table, statistic):
    filled = data.x.fillna(data.x.agg(statistic))
    expected = np.polyval(np.polyfit(filled, data.y, 1), filled)
    formula = f"y ~ x.fillna(x.{statistic}())"
    result = mlreg.LinearML.from_formula(formula, table).fit()
    assert result.nobs == ROW_COUNT
    np.testing.assert_allclose(result.predict(data[:25]), expected[:25])


@pytest.mark.parametrize("statistic", ["x.quantile(0.3)", "np.nanmean(x)"])
def test_fillna_rejects_stateless_statistic(data, statistic):
    with pytest.raises(mlreg.FormulaError, match="whole column"):
        mlreg.LinearML.from_formula(f"y ~ x.fillna({statistic})", data).fit()


def test_as_character_formats_booleans_like_r(table):
    result = mlreg.LinearML.from_formula("t.dt.day ~ as.character(y > 0)", table).fit()
    assert result.params.index[1] == "as.character(y > 0)[T.TRUE]"


@pytest.mark.parametrize(
    ("offset", "compute_offset"),
    [(COMPOSED, lambda d: d[DECOMPOSED]), ("as.numeric(y > 0)", lambda d: d.y > 0)],
)
def test_offset_is_subtracted(data, table, offset, compute_offset):
    result = mlreg.LinearML.from_formula("y ~ 1", table, offset=offset).fit()
    expected = (data.y - compute_offset(data)).mean()
    assert result.params["Intercept"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("subset", "count"), [("'a' in g", 20), ("['a'] not in g", 40)]
)
def test_membership_accepts_column_as_right_operand(data, subset, count):
    assert mlreg.LinearML.from_formula("y ~ 1", data, subset=subset).fit().nobs == count
