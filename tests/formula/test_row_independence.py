"""Terms and likelihoods whose value in a row depends on other rows are rejected."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from mlreg import DataError, FormulaError, LinearML, MLModel
from mlreg.models.problem_builder import build_model_frame
from tests.partitioned.support import split_table

WEIGHTS = np.random.default_rng(1).normal(size=37)


def create_panel(row_count, event_row, is_stacked=False):
    """Return a panel with four rows for each person, and one event."""
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    return pd.DataFrame(
        {
            "y": rng.normal(size=row_count),
            "x": rng.normal(size=row_count),
            "time": rows * 1.0,
            "run": rows * 4 // row_count * 1.0,
            "person": rows % (row_count // 4) if is_stacked else rows // 4,
            "event": (rows == event_row) * 1.0,
            "code": np.where(rows == event_row, 1, 2 * (rows % 2)),
        }
    )


def project_features(x, dtype=np.float64):
    features = np.cos(np.outer(x, np.arange(len(WEIGHTS))))
    return features.astype(dtype) @ WEIGHTS.astype(dtype)


NAMESPACE = {
    "add_lag": lambda values: values + values.shift(fill_value=0),
    "functions": [lambda values: np.maximum.accumulate(values)],
    "project_features": project_features,
    "project_float32": lambda x: project_features(x, np.float32),
    "solve_cubic": lambda x: optimize.newton(
        lambda t: t**3 + t - x.to_numpy(), x * 0.0
    ),
    "scores": {"a-1": 1, "b-2": 2.5, "c-3": 4},
    "regions": {"a-1": "north", "b-2": "south", "c-3": "north"},
}
EVENT_TERMS = [
    "event.rolling(3, min_periods=1).max()",
    "event.rolling(3, min_periods=1, center=True).max()",
    "event.groupby(person).cummax()",
    "I(x + event.groupby(person).cummax())",
    "I(x + event.groupby(person).transform('max'))",
    "I(event + event.shift(fill_value=0))",
    "I(x + event.shift(-1, fill_value=0))",
    "I(x + (code == 1).cumsum())",
    "I(1e4 * x + event.diff().abs().clip(0, 1).gt(0))",
    "event.where(event > 0).ffill(limit=2).gt(0)",
    "I(event - event.median())",
    "event.clip(upper=event.quantile(0.99))",
    "ifelse(event.cummax() > 0, 'after', 'before')",
    "add_lag(event)",
    "I(x + functions[0](event))",
]
SORTED_TERMS = [
    "time.cummax()",
    "np.sort(time)",
    "time.duplicated()",
    "time.rank()",
    "run.cummax()",
    "run.rolling(2, min_periods=1).max()",
    "run.clip(upper=run.quantile(0.9))",
    "run.clip(lower=run.quantile(0.1))",
    "run.mask((run - run.mean()).abs() > 3 * run.std(), 0)",
    "run.groupby(person).transform('mean')",
]


def assert_rejected(term, data):
    with pytest.raises(FormulaError, match="depends on the whole column"):
        LinearML.from_formula(f"y ~ {term}", data, namespace=NAMESPACE)


@pytest.mark.parametrize("term", EVENT_TERMS)
def test_dependence_on_one_event_is_rejected(term):
    for event_row in 0, 1, 123, 199, 200, 398, 399:
        for is_stacked in False, True:
            assert_rejected(term, create_panel(400, event_row, is_stacked))


@pytest.mark.parametrize("term", EVENT_TERMS + SORTED_TERMS)
def test_dependence_is_rejected_on_dask(term):
    assert_rejected(
        term, split_table(create_panel(400, 199, is_stacked=True), [0.25, 0.5])
    )


@pytest.mark.parametrize("term", SORTED_TERMS)
def test_dependence_is_rejected_on_sorted_data(term):
    assert_rejected(term, create_panel(400, 0))


def test_division_by_the_maximum_is_rejected():
    data = create_panel(400, 199)
    assert_rejected("I(event / event.max())", data)
    # A partition without the event gives 0 / 0, and may report that first.
    with pytest.raises((FormulaError, DataError), match=r"whole column|undefined"):
        LinearML.from_formula("y ~ I(event / event.max())", split_table(data))


@pytest.mark.parametrize("method", ["mean", "max", "cummin", "rank"])
def test_column_that_is_constant_in_each_partition_is_checked(method):
    def subtract_statistic(run):
        return run - getattr(run, method)()

    def loglike(data, slope):
        return -((data.y - slope * (data.x + subtract_statistic(data.run))) ** 2)

    data = split_table(create_panel(400, 0), [0.25, 0.5, 0.75])
    with pytest.raises(FormulaError, match="depends on the whole column"):
        LinearML.from_formula("y ~ subtract_statistic(run)", data)
    with pytest.raises(DataError, match="depends on other rows"):
        MLModel.from_function(loglike, data, {"slope": 1.0})


def test_one_event_in_a_million_rows_is_detected():
    data = create_panel(1_000_000, 123_457)
    assert_rejected("I(x + code.eq(1).shift(fill_value=False))", data)
    assert_rejected("I(x + event.groupby(person).cummax())", data)


@pytest.mark.parametrize(
    "term",
    [
        "project_features(x)",
        "I(1e9 + project_features(x))",
        "project_float32(x)",
        "I(100 + project_float32(x))",
        "solve_cubic(x)",
        "label.map(scores)",
        "label.map(regions)",
        "label.str.upper()",
        "label.str.split('-').str[1].astype(int)",
        "label.str.contains('a')",
        "np.where(event > 0, x, time)",
        "x.clip(-1, 1)",
        "pd.cut(x, [-9, 0, 1, 9])",
    ],
)
@pytest.mark.parametrize("row_count", [37, 1001])
def test_rowwise_term_is_accepted(term, row_count):
    data = create_panel(row_count, 5)
    data["label"] = np.resize(["a-1", "b-2", "c-3"], row_count)
    result = LinearML.from_formula(f"y ~ {term}", data, namespace=NAMESPACE).fit()
    assert_allclose(result.predict(data[3:20]), result.fittedvalues[3:20], atol=1e-5)


def test_missing_label_is_reported_as_undefined():
    data = create_panel(40, 5).assign(label=["a-1", "b-2", "c-3", "other"] * 10)
    with pytest.raises(DataError, match="undefined"):
        build_model_frame("y ~ label.map(regions)", data, namespace=NAMESPACE)


@pytest.mark.parametrize("row_count", [400, 100_000])
def test_check_costs_under_three_evaluations(row_count):
    row_counts = []

    def multiply_columns(left, right):
        row_counts.append(len(left))
        return left * right

    build_model_frame("y ~ multiply_columns(x, time)", create_panel(row_count, 5))
    assert sum(row_counts[1:]) < 3 * row_count
    assert len(row_counts) <= 15


@pytest.mark.parametrize("event_row", [0, 2503, 7999])
@pytest.mark.parametrize(
    "compute_regressor",
    [
        lambda data: data.event.rolling(3, min_periods=1).max(),
        lambda data: data.groupby("person").event.cummax(),
        lambda data: data.status.isin(["ill"]).groupby(data.person).transform("max"),
    ],
)
def test_likelihood_that_depends_on_one_event_is_rejected(compute_regressor, event_row):
    def loglike(data, slope):
        return -((data.y - slope * (data.x + compute_regressor(data))) ** 2)

    data = create_panel(8000, event_row, is_stacked=True)
    data["status"] = np.array(["absent", "ill", "well"])[data.code]
    with pytest.raises(DataError, match="depends on other rows"):
        MLModel.from_function(
            loglike, split_table(data, [0.25, 0.5, 0.75]), {"slope": 1.0}
        )
