"""A float32 column gives the results of the decimals that it represents."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlreg
from mlreg import LinearML, Logit, MNLogit, OrderedLogit, Tobit
from mlreg.frames.columns import round_to_float32_decimal


def create_data(seed):
    rng = np.random.default_rng(seed)
    dose = rng.choice([0.1, 0.2, 0.3, 0.7, 1.1], 200)
    x = rng.normal(size=200).round(2)
    return pd.DataFrame(
        {"dose": dose, "x": x, "y": (dose + x + rng.normal(size=200)).round(2)}
    )


def partition_frame(data):
    return pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=3)


CONVERTERS = {
    "pandas": lambda data: data.astype("float32"),
    "nullable": lambda data: data.astype("Float32"),
    "polars": lambda data: pl.from_pandas(data.astype("float32")),
    "arrow": lambda data: pa.Table.from_pandas(data.astype("float32")),
    "dask": lambda data: partition_frame(data.astype("float32")),
}


def exceed_limit(values):
    return values > 0.2


def test_decimal_matches_numpys_shortest_representation():
    rng = np.random.default_rng(0)
    values = (rng.normal(size=20_000) * 10 ** rng.uniform(-12, 6, 20_000)).astype("f4")
    values = np.append(values, np.float32([0, np.nan, -np.inf, 0.1, 1000, 0.001]))
    assert_array_equal(
        round_to_float32_decimal(values), values.astype(str).astype(float)
    )
    assert round_to_float32_decimal(2**30) == 2**30


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize(
    ("formula", "subset"),
    [
        ("y ~ x + I(dose > 0.1) + I(0.7 <= dose) + I(dose == 0.3)", None),
        ("y ~ I(dose %in% c(0.1, 0.7)) + I(10 * dose > 2)", None),
        ("y ~ C(dose)", "x > -0.7"),
        ("y ~ cut(dose, c(0, 0.1, 0.3, 2)) + floor(dose * 10)", None),
        ("y ~ exceed_limit(dose)", "dose > 0.1"),
        ("y ~ x", "dose in [0.1, 0.7] or dose * 10 == 2"),
    ],
)
def test_fit_matches_float64(library, formula, subset):
    data = create_data(len(formula))
    data.loc[3, "dose"] = np.nan
    expected = LinearML.from_formula(formula, data, subset=subset).fit()
    actual = LinearML.from_formula(
        formula, CONVERTERS[library](data), subset=subset
    ).fit()
    assert actual.nobs == expected.nobs
    pd.testing.assert_series_equal(actual.params, expected.params, rtol=1e-5, atol=1e-6)
    for result in actual, expected:
        for new_data in data, data.astype("float32"):
            assert_allclose(result.predict(new_data), expected.predict(data), atol=1e-5)


def test_constant_is_rounded_like_the_column(tmp_path):
    data = create_data(0).assign(third=np.resize([1 / 3, 2 / 3], 200))
    expected = LinearML.from_formula("y ~ I(third > 1/3)", data).fit()
    float32_data = data.astype("float32")
    LinearML.from_formula("y ~ I(third > 1/3)", float32_data).fit().save(
        tmp_path / "f.json"
    )
    actual = mlreg.load(tmp_path / "f.json").predict(float32_data)
    assert_allclose(actual, expected.fittedvalues, atol=1e-6)


@pytest.mark.parametrize("library", CONVERTERS)
@pytest.mark.parametrize(("left", "right"), [(0.1, 1.3), (-0.7, 2 / 3)])
def test_tobit_limits_match_float64(library, left, right):
    data = create_data(1)
    data["y"] = data.y.clip(left, right)
    options = {"left": left, "right": right}
    actual = Tobit.from_formula("y ~ x", CONVERTERS[library](data), **options).fit()
    expected = Tobit.from_formula("y ~ x", data, **options).fit()
    assert_allclose(actual.params, expected.params, 1e-5)


@pytest.mark.parametrize("library", ["pandas", "dask"])
@pytest.mark.parametrize("seed", range(4))
def test_sum_of_columns_is_collinear(library, seed):
    rng = np.random.default_rng(seed)
    parts = rng.lognormal(seed, 1, (300, 3))
    data = pd.DataFrame(parts / parts.sum(axis=1, keepdims=True), columns=[*"abc"])
    data = data.assign(total=data.a + data.b, y=data.a + rng.normal(size=300))
    with pytest.warns(mlreg.MLRegWarning, match="'c'.*'total'"):
        actual = LinearML.from_formula(
            "y ~ a + b + c + total", CONVERTERS[library](data)
        ).fit()
    expected = np.linalg.lstsq(np.column_stack([np.ones(300), data.a, data.b]), data.y)[
        0
    ]
    assert_allclose(actual.params.iloc[:3], expected, atol=1e-5)


@pytest.mark.parametrize(
    "formula",
    ["y ~ year + square", "y ~ t + I(t^2) + I(t^3)", "y ~ poly(t, 3, raw=TRUE)"],
)
def test_exact_near_dependence_is_not_dropped(formula):
    rng = np.random.default_rng(0)
    year = rng.integers(2000, 2004, 200).astype(float)
    data = pd.DataFrame({"year": year, "square": year**2, "y": rng.normal(size=200)})
    float32_data = data.assign(t=year + rng.random(200)).astype("float32")
    expected = LinearML.from_formula(formula, float32_data.astype(float)).fit()
    assert_allclose(
        LinearML.from_formula(formula, float32_data).fit().params, expected.params
    )


def test_proportion_times_trials_is_a_count():
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 5000, 100)
    data = pd.DataFrame(
        {"n": trials, "won": rng.binomial(trials, 0.3), "x": rng.normal(size=100)}
    )
    data["share"] = (data.won / data.n).astype("float32")
    actual = Logit.from_formula("I(share * n) ~ x", data, trials="n").fit()
    assert_allclose(
        actual.params, Logit.from_formula("won ~ x", data, trials="n").fit().params
    )


@pytest.mark.parametrize("model", [MNLogit, OrderedLogit])
def test_outcome_labels_match_float64(model):
    data = create_data(2)
    actual = model.from_formula("dose ~ x", data.astype("float32")).fit()
    assert actual.params.index.equals(
        model.from_formula("dose ~ x", data).fit().params.index
    )
