"""Cluster and margin groups on Dask, for ids of any dtype."""

import numpy as np
import pandas as pd
import pytest

from mlreg import DataError, Logit
from tests.partitioned.support import (
    TABLE,
    assert_close,
    assert_same_fit,
    build_dask_frame,
    dd,
    fit_on_both_backends,
    split_table,
)

DESCENDING = pd.CategoricalDtype(range(50, -1, -1))
ID_CONVERTERS = {
    "text": lambda k: "F" + k.astype(str),
    "float64": lambda k: k / 2,
    "float16": lambda k: k.astype(np.float16),
    "large_integers": lambda k: k + 2**60,
    "nullable": lambda k: k.astype("Int64"),
    "booleans": lambda k: k > 2,
    "datetimes": lambda k: pd.to_datetime(k, unit="D", utc=True),
    "declared": lambda k: k.astype(DESCENDING),
    "intervals": lambda k: pd.cut(k, [-1, 0, 2, 99]),
}


def assert_same_groups(fits):
    for groups in "id", ["id", "firm"]:
        assert_same_fit(*(fit.with_cov("cluster", groups=groups) for fit in fits))
    actual, expected = (fit.get_margeff(by="id").summary_frame() for fit in fits)
    assert actual.index.equals(expected.index)
    assert_close(actual, expected)


@pytest.mark.parametrize("dtype", ID_CONVERTERS)
@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_group_ids_of_any_dtype_match_in_memory(dtype):
    table = TABLE.assign(id=ID_CONVERTERS[dtype](TABLE.firm))
    assert_same_groups(
        fit_on_both_backends(Logit, "y ~ x", table, data=split_table(table, [0.4, 0.4]))
    )


def test_id_dtypes_may_differ_between_partitions():
    table = TABLE.assign(id=TABLE.firm).sort_values("id")
    first, second = table.iloc[:250], table.iloc[250:]
    floats = build_dask_frame([first, second.astype({"id": float})])
    assert_same_groups(fit_on_both_backends(Logit, "y ~ x", table, data=floats))
    categorical = build_dask_frame(
        [p.astype({"id": "category"}) for p in (second, first)]
    )
    assert_same_groups(fit_on_both_backends(Logit, "y ~ x", table, data=categorical))


def test_missing_id_is_allowed_only_in_excluded_rows():
    table = TABLE.assign(id=TABLE.firm.where(TABLE.x.notna()))
    assert_same_groups(fit_on_both_backends(Logit, "y ~ x", table))
    with pytest.raises(DataError, match=r"groups \('id'\) is missing in"):
        Logit.from_formula("y ~ z", split_table(table)).fit().with_cov(
            "cluster", groups="id"
        )


def test_mixed_text_and_numeric_ids_raise():
    first, second = TABLE.iloc[:250], TABLE.iloc[250:].astype({"firm": str})
    result = Logit.from_formula("y ~ x", build_dask_frame([first, second])).fit()
    with pytest.raises(DataError, match="differ in the dtype of 'firm'"):
        result.with_cov("cluster", groups="firm")


def test_clusters_confined_to_few_partitions_match_in_memory():
    table = TABLE.assign(id=np.arange(len(TABLE)) // 7)
    fit = {"cov_type": "cluster", "cov_kwds": {"groups": "id"}}
    data = split_table(table, np.linspace(0.05, 0.95, 12))
    assert_same_fit(*fit_on_both_backends(Logit, "y ~ x + g", table, fit, data))


@pytest.mark.parametrize(
    "build",
    [
        lambda data: Logit(data.y, data[["x", "z"]]),
        lambda data: Logit.from_formula("y ~ x", data, subset="k > 0"),
    ],
)
def test_groups_accept_series_of_same_frame(build, tmp_path):
    dd.from_pandas(TABLE, 5).to_parquet(tmp_path)
    pairs = [(build(data).fit(), data) for data in (dd.read_parquet(tmp_path), TABLE)]
    for ids in lambda d: d.firm, lambda d: d.firm // 2, lambda d: [d.firm, d.year]:
        assert_same_fit(
            *(fit.with_cov("cluster", groups=ids(data)) for fit, data in pairs)
        )
    actual, expected = (fit.get_margeff(by=d.g).summary_frame() for fit, d in pairs)
    assert actual.index.equals(expected.index)
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (split_table(TABLE, [0.5]).firm, "must have the partitions and the index"),
        (split_table(TABLE.iloc[::-1]).firm, "must have the partitions and the index"),
        (
            split_table(TABLE.rename(index=str)).firm,
            "must have the partitions and the index",
        ),
        (TABLE.firm, "a column's name or a Dask Series"),
    ],
)
def test_misaligned_group_series_raises(ids, message):
    result = Logit.from_formula("y ~ x", split_table(TABLE)).fit()
    with pytest.raises(DataError, match=message):
        result.with_cov("cluster", groups=ids)
