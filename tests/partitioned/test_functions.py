"""Models from a function, which receives one part of a Dask frame at a time."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from mlreg import BinaryChoice, DataError, MLModel, MLRegError, load
from tests.partitioned.support import (
    TABLE,
    assert_close,
    build_dask_frame,
    dd,
    split_table,
)

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

COLUMNS = ["x", "g", "k", "firm", "answer", "level", "repeats"]
COMPLETE = TABLE[COLUMNS].dropna()
START = {"a": 0.0, "b": 0.0, "sd": 1.0}


def compute_normal_loglike(data, a, b, sd):
    assert list(data.columns) == list(COMPLETE.columns)
    mean = np.where(data.g == "c", b, a)
    return -np.log(sd) - ((data.level - mean) / sd) ** 2 / 2


def compute_probability(data, a, b):
    return expit(a + b * data.x)


def build_binary_model(data, function=compute_probability, **options):
    start = {"a": 0.0, "b": 0.0}
    return BinaryChoice.from_function(function, data, "answer", start, **options)


def assert_same_function_fit(actual, expected):
    """Compare two fits, whose second derivatives are numerical."""
    assert actual.nobs == expected.nobs
    assert_close(actual.params, expected.params)
    assert_close(actual.llf, expected.llf)
    assert_allclose(actual.bse, expected.bse, rtol=1e-9)


@pytest.mark.parametrize(
    "options", [{}, {"subset": "k > 0", "freq_weights": "repeats"}]
)
def test_loglike_function_matches_in_memory(options):
    actual, expected = (
        MLModel.from_function(
            compute_normal_loglike, data, START, {"sd": (0, None)}, **options
        ).fit()
        for data in (split_table(COMPLETE), COMPLETE)
    )
    assert_same_function_fit(actual, expected)
    assert actual.model.endog_names == "compute_normal_loglike"
    assert_close(*(fit.lr_test("b = 0").statistic for fit in (actual, expected)))
    assert_same_function_fit(
        *(fit.with_cov("cluster", groups="firm") for fit in (actual, expected))
    )


def test_probability_function_matches_in_memory():
    table = COMPLETE.assign(answer=COMPLETE.answer.where(COMPLETE.k > 0))
    actual, expected = (
        build_binary_model(data).fit() for data in (split_table(table), table)
    )
    assert_same_function_fit(actual, expected)
    assert str(actual.summary()) == str(expected.summary())
    pd.testing.assert_series_equal(actual.resid_dev.compute(), expected.resid_dev)
    for result in actual, expected:
        lazy = result.predict(split_table(TABLE[COLUMNS]))
        pd.testing.assert_series_equal(lazy.compute(), expected.predict(TABLE))
    with pytest.raises(MLRegError, match="all rows in memory"):
        actual.get_prediction()


@pytest.mark.parametrize(
    "regressor",
    [
        lambda data: data.x.shift(fill_value=0),
        lambda data: data.x - data.x.mean(),
        lambda data: data.groupby("firm").x.transform("mean"),
    ],
)
@pytest.mark.parametrize("is_masked", [0, 1])
def test_row_dependent_function_raises(regressor, is_masked):
    def compute_row_dependent(data, a, b):
        # b starts at 0, which can mask the regressor.
        return expit(a + (b + 1 - is_masked) * regressor(data))

    with pytest.raises(DataError, match="depends on other rows"):
        build_binary_model(split_table(COMPLETE, [0.5]), compute_row_dependent).fit()
    lazy = (
        build_binary_model(COMPLETE, compute_row_dependent)
        .fit()
        .predict(split_table(COMPLETE))
    )
    with pytest.raises(DataError, match="depends on other rows"):
        lazy.compute()


@pytest.mark.parametrize(
    "aggregate",
    [
        lambda events: events.transform("mean"),
        lambda events: events.transform("max"),
        lambda events: events.shift(fill_value=0),
        lambda events: events.shift(-1, fill_value=0),
    ],
)
def test_function_dependent_across_partitions_raises(aggregate):
    def compute_row_dependent(data, a, b):
        return expit(a + b * (data.x + aggregate(data.groupby("person").event)))

    rare = np.random.default_rng(0).random(len(COMPLETE)) < 0.02
    panel = COMPLETE.assign(
        person=np.arange(len(COMPLETE)) % (len(COMPLETE) // 2), event=rare
    )
    with pytest.raises(DataError, match="depends on other rows"):
        build_binary_model(
            split_table(panel.astype({"event": float}), [0.5]), compute_row_dependent
        ).fit()


def test_function_receives_only_rows_of_data():
    def compute_validated(data, a, b):
        assert (data.answer.eq("yes") == data.level.gt(0)).all()
        return compute_probability(data, a, b)

    fits = (
        build_binary_model(data, compute_validated).fit()
        for data in (split_table(COMPLETE), COMPLETE)
    )
    assert_same_function_fit(*fits)


def test_predict_uses_fitted_categories():
    def compute_from_codes(data, a, b):
        return expit(a + b * data.g.cat.codes)

    lazy, table = (
        data.astype({"g": "category"}) for data in (split_table(COMPLETE), COMPLETE)
    )
    actual, expected = (
        build_binary_model(data, compute_from_codes).fit() for data in (lazy, table)
    )
    for result in actual, expected:
        assert_close(result.predict(lazy).compute(), expected.fittedvalues)


@pytest.mark.filterwarnings("ignore:The file contains no code")
def test_loaded_result_requires_known_categories(tmp_path):
    (result := build_binary_model(COMPLETE).fit()).save(tmp_path / "fit.json")
    loaded = load(
        tmp_path / "fit.json", namespace={"compute_probability": compute_probability}
    )
    with pytest.raises(DataError, match="does not know the categories of 'g'"):
        loaded.predict(split_table(COMPLETE).astype({"g": "category"}))
    declared = split_table(COMPLETE).astype({"g": pd.CategoricalDtype([*"aBcd"])})
    assert_close(loaded.predict(declared).compute(), result.fittedvalues)


def test_nonfinite_loglike_error_mentions_missing_values():
    with pytest.raises(
        MLRegError, match=r"in 12 of the rows\. Check .* for missing values"
    ):
        build_binary_model(split_table(TABLE[COLUMNS])).fit()


def test_passthrough_column_with_mixed_dtypes_raises():
    first, second = COMPLETE.iloc[:300], COMPLETE.iloc[300:]
    with pytest.raises(DataError, match="differ in the dtype of 'k'"):
        build_binary_model(build_dask_frame([first, second.astype({"k": str})]))


def test_list_and_date_columns_are_passed_to_function(tmp_path):
    table = COMPLETE.assign(
        visits=[[k] * k for k in COMPLETE.k], day=pd.Timestamp("2020")
    )
    table.iloc[:300].to_parquet(tmp_path / "0.parquet")
    table.iloc[300:].to_parquet(tmp_path / "1.parquet")

    def compute_from_visits(data, a, b):
        return expit(a + b * data.visits.map(len).astype(float))

    fits = (
        build_binary_model(d, compute_from_visits).fit()
        for d in (dd.read_parquet(tmp_path), table)
    )
    assert_same_function_fit(*fits)
