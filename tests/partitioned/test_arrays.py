"""Models from Dask's Series and frames, with no formula."""

import pytest

import mlreg
from mlreg import DataError, LinearML, Logit
from tests.partitioned.support import (
    TABLE,
    assert_close,
    assert_same_fit,
    build_dask_frame,
    dd,
    split_table,
)

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

EXTENDED = TABLE.assign(
    one=1.0, flag=TABLE.k > 1, failures=TABLE.trials - TABLE.successes
)
X = ["one", "x", "flag"]


@pytest.mark.parametrize(
    "build",
    [
        lambda d: Logit(d.answer, d[X]),
        lambda d: Logit(d[["successes", "failures"]], d[X], offset=d.z / 9),
        lambda d: mlreg.Bernoulli(d.y, freq_weights=d.repeats),
        lambda d: LinearML(d.level.rename("x"), d[X], subset=d.z > 2, var_weights=d.w),
        lambda d: LinearML(d.level.rename(None), d.z.rename(None)),
        lambda d: mlreg.Poisson(d["count"], d[X], subset="x > -1", exposure=d.w),
        lambda d: mlreg.OrderedLogit(d.grade, d[["x", "z"]]),
    ],
)
def test_array_models_match_in_memory_fits(build):
    actual, expected = (build(data).fit() for data in (split_table(EXTENDED), EXTENDED))
    assert_same_fit(actual, expected)
    assert actual.model.endog_names == expected.model.endog_names
    assert_close(actual.llnull, expected.llnull)


def test_array_model_predicts_lazily_with_duplicate_index(tmp_path):
    for i in range(3):
        EXTENDED.iloc[i * 200 : (i + 1) * 200].to_parquet(
            tmp_path / f"{i}.pq", index=False
        )
    data = dd.read_parquet(tmp_path)
    actual, expected = (Logit(d.y, d[X]).fit() for d in (data, EXTENDED))
    assert_same_fit(actual, expected)
    assert_close(actual.predict(data[X]).compute(), expected.predict(EXTENDED[X]))
    assert_close(*(fit.get_margeff().summary_frame() for fit in (actual, expected)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: Logit(d.y, d[["x", "g"]]), "only a formula can code a factor"),
        (lambda d: Logit(d.y, EXTENDED[X]), "exog must be a Dask Series"),
        (lambda d: Logit(EXTENDED.y, d[X]), "endog must be a Dask Series"),
        (lambda d: Logit(d.y, d[X].to_dask_array()), "exog must be a Dask Series"),
        (lambda d: Logit(d.y, d[X], offset=EXTENDED.z), "offset must be a Dask Series"),
        (lambda d: Logit(d.y, d[d.k > 0][X]), "don't have the same rows"),
        (
            lambda d: Logit(d.y, split_table(EXTENDED, [0.5])[X]),
            "5 partitions and exog has 2",
        ),
        (lambda d: Logit(d[["y", "k", "successes"]], d[X]), "endog has 3 columns"),
        (lambda d: Logit(d.y, d[["x", "x"]]), "Several columns are named 'x'"),
    ],
)
def test_incompatible_arguments_raise(build, message):
    with pytest.raises(DataError, match=message):
        build(split_table(EXTENDED))


def test_reordered_rows_raise():
    reversed_rows = build_dask_frame([EXTENDED.iloc[::-1]])
    with pytest.raises(DataError, match="don't have the same rows"):
        Logit(build_dask_frame([EXTENDED]).y, reversed_rows[X])


def test_predict_reads_exposure_from_column():
    data = split_table(EXTENDED)
    actual, expected = (
        mlreg.Poisson(d["count"], d[X], exposure=d.w).fit() for d in (data, EXTENDED)
    )
    lazy = actual.predict(data[[*X, "w"]], exposure="w")
    assert_close(lazy.compute(), expected.predict(EXTENDED[X], exposure=EXTENDED.w))


def test_non_boolean_subset_raises():
    data = split_table(EXTENDED)
    with pytest.raises(DataError, match="subset must have a boolean dtype"):
        Logit(data.y, data[X], subset=data.k)
