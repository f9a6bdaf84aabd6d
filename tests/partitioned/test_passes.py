"""The columns and passes that Dask models read, and their input errors."""

import subprocess
import sys

import numpy as np
import pandas as pd
import patsy
import pytest

from mlreg import DataError, FormulaError, LinearML, Logit, MLRegError
from mlreg.compute import parallel, quantiles
from tests.partitioned.support import (
    TABLE,
    RecordingSource,
    assert_close,
    assert_same_fit,
    build_dask_frame,
    create_table,
    dd,
    fit_on_both_backends,
    split_table,
)


def test_pass_counts_of_build_fit_and_covariance():
    source = RecordingSource(create_table(60_000))
    model = Logit.from_formula("y ~ x + g", source.frame, freq_weights="repeats")
    assert source.pop_pass_counts() == {"g repeats x y": 1}
    result = model.fit()
    assert source.pop_pass_counts() == {"g repeats x y": 3}
    result.with_cov("cluster", groups="firm")
    assert source.pop_pass_counts() == {"firm g repeats x y": 2}
    result.predict(source.frame), result.resid_dev
    assert source.pop_pass_counts() == {}


@pytest.mark.parametrize(
    ("at", "max_passes"), [("overall", 4), ("mean", 5), ("median", 8)]
)
def test_margins_pass_count_is_independent_of_variables_and_groups(at, max_passes):
    source = RecordingSource(create_table(9000))
    formula = "y ~ x + z + w + k + year + successes + g + C(trials)"
    fits = fit_on_both_backends(Logit, formula, source.table, data=source.frame)
    source.pop_pass_counts()
    assert_close(
        *(fit.get_margeff(at=at, by="repeats").summary_frame() for fit in fits)
    )
    assert sum(source.pop_pass_counts().values()) <= max_passes


def test_null_model_reads_no_regressors_when_all_rows_are_selected():
    source, options = RecordingSource(TABLE), {"offset": "z", "sampling_weights": "w"}
    actual, expected = fit_on_both_backends(
        Logit, "y ~ g + k", data=source.frame, **options
    )
    source.pop_pass_counts()
    assert_close(actual.llnull, expected.llnull)
    assert_close(actual.null_deviance, expected.null_deviance)
    assert source.pop_pass_counts().keys() == {"w y z"}


def test_transforms_use_common_passes_over_only_their_columns():
    source = RecordingSource(TABLE)
    LinearML.from_formula("level ~ g + ns(z, 3) + scale(w)", source.frame)
    assert source.pop_pass_counts() == {"g level w z": 1, "w z": 2}


@pytest.mark.parametrize("seed", range(4))
def test_histogram_order_statistics_are_exact(seed, monkeypatch):
    monkeypatch.setattr(quantiles, "BINS_PER_RANK", 4)
    random = np.random.default_rng(seed)
    x = random.standard_cauchy(500).round(seed * 4) * 10.0 ** (seed * 30)
    counts, ranks = random.integers(1, 4, 500), random.integers(500, size=3)

    def run_pass(build_histogram):
        return build_histogram(x[:1], counts[:1]) + build_histogram(x[1:], counts[1:])

    actual = quantiles.select_order_statistics(ranks, run_pass)
    assert actual.tolist() == np.sort(x.repeat(counts))[ranks].tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(z=t.z + 1e-9), "values of 'z' differ"),
        (lambda t: t.assign(z=t.z.to_numpy()[::-1]), "'g', 'x', 'y', 'z' differ"),
        (lambda t: t.assign(z=-t.z, x=-t.x), "values of 'x', 'z' differ"),
        (lambda t: t.assign(g=t.g.replace("a", "new")), "values of 'g' differ"),
        (lambda t: t.assign(y=t.y.where(t.k > 0)), "values of 'y' differ"),
        (lambda t: t.iloc[1:], "had 600 rows, and now has 599"),
    ],
)
def test_modified_source_raises(change, message):
    source = RecordingSource(TABLE.fillna(0))
    model = Logit.from_formula("y ~ z + x + g", source.frame)
    source.table = change(source.table)
    with pytest.raises(DataError, match=message):
        model.fit()


def test_partitions_may_mix_only_numeric_dtypes():
    first, second = TABLE.iloc[:300], TABLE.iloc[300:]
    data = build_dask_frame([first, second.astype({"k": float})])
    assert_same_fit(*fit_on_both_backends(LinearML, "level ~ C(k)", data=data))
    data = build_dask_frame([first, second.assign(k="k" + second.k.astype(str))])
    with pytest.raises(DataError, match="differ in the dtype of 'k'"):
        LinearML.from_formula("level ~ k", data)


INVALID = TABLE.assign(
    empty=np.nan,
    text=np.where(TABLE.index % 100, "1", np.where(TABLE.index % 200, "n/a", "?")),
    w=TABLE.w.where(TABLE.index != 1400, -1.0),
    z=TABLE.z.where(TABLE.index != 1800, np.inf),
)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ empty", {}),
        ("y ~ text", {}),
        ("y ~ z", {}),
        ("y ~ unknown", {}),
        ("grade ~ x", {}),
        ("y ~ x", {"sampling_weights": "w"}),
        ("y ~ I(k - k.mean())", {}),
    ],
)
def test_invalid_input_error_matches_in_memory(formula, options):
    messages = set()
    for data in split_table(INVALID), INVALID:
        with pytest.raises(MLRegError) as raised:
            Logit.from_formula(formula, data, **options)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    "options",
    [
        {"subset": "x > x.mean()"},
        {"subset": "k in year"},
        {"subset": TABLE.x > 0},
        {"offset": TABLE.z.to_numpy()},
    ],
)
def test_non_rowwise_arguments_raise(options):
    with pytest.raises(DataError, match="Dask DataFrame"):
        Logit.from_formula("y ~ x", split_table(TABLE), **options)


def test_scalar_trials_raises():
    with pytest.raises(DataError, match=r"data\.assign\(trials=6\)"):
        Logit.from_formula("successes ~ x", split_table(TABLE), trials=6)


def test_subset_resolves_caller_variables():
    levels = ["a", "c"]
    actual = LinearML.from_formula(
        "level ~ z", split_table(TABLE), subset="g in @levels"
    )
    assert actual.fit().nobs == TABLE.g.isin(levels).sum()


def test_row_dependent_term_raises_with_unknown_categories():
    data = split_table(TABLE).astype({"g": "category"})
    with pytest.raises(FormulaError, match="depends on the whole column"):
        Logit.from_formula("y ~ I(g.map(g.value_counts()).astype(float))", data)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ I(z.groupby(person).transform('mean'))",
        "y ~ I(z + event.groupby(person).shift(fill_value=0))",
        "y ~ I(z / person.groupby(person).transform('size'))",
        "I(y.groupby(person).transform('max')) ~ z",
    ],
)
def test_term_dependent_across_partitions_raises(formula):
    rare = np.random.default_rng(0).random(len(TABLE)) < 0.02
    panel = TABLE.assign(person=np.arange(len(TABLE)) % 300, event=1.0 * rare)
    with pytest.raises(FormulaError, match="depends on the whole column"):
        Logit.from_formula(formula, split_table(panel, [0.5]))


def test_term_receives_only_rows_of_data():
    def count_failures(trials, successes):
        assert (successes <= trials).all()
        return trials - successes

    assert_same_fit(
        *fit_on_both_backends(
            Logit,
            "y ~ count_failures(trials, successes)",
            namespace={"count_failures": count_failures},
        )
    )


@pytest.mark.parametrize(
    "response", ["I(z > z.mean())", "cbind(successes, max(trials) - successes)"]
)
def test_row_dependent_response_raises(response):
    with pytest.raises(FormulaError, match="whole column"):
        Logit.from_formula(f"{response} ~ x", split_table(TABLE))


def test_stateful_transform_error_names_term():
    namespace = {"user_center": patsy.center}
    with pytest.raises(FormulaError, match=r"user_center\(z\).*stateful_transform"):
        Logit.from_formula(
            "y ~ user_center(z)", split_table(TABLE), namespace=namespace
        )


def test_in_memory_operations_raise_without_reading():
    source = RecordingSource(TABLE)
    result = Logit.from_formula("y ~ z", data := source.frame).fit()
    source.pop_pass_counts()
    for call in [
        lambda: result.with_cov("bootstrap"),
        lambda: result.with_cov("HAC", maxlags=2),
        lambda: result.model.score_obs(result.params),
        lambda: result.get_prediction(),
        lambda: result.get_prediction(data),
    ]:
        with pytest.raises(MLRegError, match=r"Dask.*compute\(\)"):
            call()
    assert source.pop_pass_counts() == {}


def test_slow_pass_shows_progress(monkeypatch, capsys):
    Logit.from_formula("y ~ x", split_table(TABLE))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(parallel, "PROGRESS_DELAY_SECONDS", -1)
    Logit.from_formula("y ~ x", split_table(TABLE))
    assert "Reading partitions" in capsys.readouterr().err


def test_pass_runs_user_callbacks():
    """Guard the use of ``Callback.active``, and the layout of its tuples."""
    from dask.callbacks import Callback

    completed = []

    def record_task(key, *_):
        completed.append(key)

    with Callback(posttask=record_task):
        assert Callback.active == {(None, None, None, record_task, None)}
        Logit.from_formula("y ~ x", split_table(TABLE))
    assert any(str(key).startswith("_add_pass_results") for key in completed)


def test_in_memory_fit_does_not_import_dask():
    code = (
        "import sys, mlreg; data = mlreg.datasets.load('mroz');"
        "mlreg.Logit.from_formula('inlf ~ scale(age)', data).fit().predict(data);"
        "sys.exit('dask' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_checksum_ignores_dtype_change_from_missing_values(tmp_path):
    table = TABLE.assign(k=TABLE.k.where(TABLE.index != 1000), flag=TABLE.y > 0)
    for i, partition in enumerate([table.iloc[:300], table.iloc[300:]]):
        partition.astype({"k": "Int64"}).to_parquet(tmp_path / f"{i}.parquet")
    assert_same_fit(
        *fit_on_both_backends(
            Logit, "flag ~ scale(k)", table, data=dd.read_parquet(tmp_path)
        )
    )


def test_parquet_text_dates_and_categories_match_in_memory(tmp_path):
    table = TABLE.assign(
        band=pd.Categorical(TABLE.g, ["d", "c", "B", "a"]),
        day=pd.to_datetime(TABLE.year.astype(str)),
        flag=pd.array(TABLE.k > 1, "boolean"),
    )
    dd.from_pandas(table, 3).to_parquet(tmp_path)
    data = dd.read_parquet(tmp_path)
    assert_same_fit(
        *fit_on_both_backends(
            Logit, "answer ~ C(band) + flag + I(day.dt.year)", table, data=data
        )
    )
