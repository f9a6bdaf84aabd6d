"""The starting sample, which reduces the pass count and changes no estimate."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest

import mlreg
from mlreg import Logit
from mlreg.partitioned import blocks, scheduler
from tests.partitioned.support import (
    RecordingSource,
    assert_same_fit,
    build_dask_frame,
    create_table,
    fit_on_both_backends,
    split_table,
)

LARGE = create_table(30_000)


def draw_sample(model):
    return model._problem.rows.sample_rows(12)


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (mlreg.Probit, "y ~ x + g + year + I(year^2)", {"sampling_weights": "w"}),
        (Logit, "cbind(successes, trials - successes) ~ x + C(firm)", {}),
        (Logit, "y ~ x + g", {"fit": {"penalty": "firth"}}),
        (mlreg.NegativeBinomial, "count ~ x + g", {"exposure": "w"}),
        (mlreg.Tobit, "hours ~ x + g", {"subset": "k > 0"}),
        (mlreg.MNLogit, "g ~ x + z", {}),
        (mlreg.OrderedLogit, "grade ~ x + g", {}),
    ],
)
def test_large_fit_matches_in_memory(model, formula, options):
    assert_same_fit(
        *fit_on_both_backends(
            model, formula, LARGE, data=split_table(LARGE, [0.4]), **options
        )
    )


def test_fit_handles_levels_absent_or_separated_in_sample():
    table = LARGE.dropna().copy()
    for i, rows in enumerate(np.arange(40).reshape(10, 4) * 700):
        table.loc[table.index[rows], ["g", "y"]] = [
            [f"rare{i}", k % 2] for k in range(4)
        ]
    assert_same_fit(
        *fit_on_both_backends(Logit, "y ~ x + g", table, data=split_table(table, [0.5]))
    )


def test_sample_handles_different_categories_and_numeric_dtypes():
    partitions = [LARGE.iloc[:9000], LARGE.iloc[9000:].astype({"k": float})]
    data = build_dask_frame(
        [partition.astype({"g": "category"}) for partition in partitions]
    )
    table = LARGE.astype({"g": "category"})
    assert_same_fit(*fit_on_both_backends(Logit, "y ~ g + C(k)", table, data=data))


@pytest.mark.parametrize("fractions", [[0.5], [0.1, 0.9], [0] * 9 + [0.01]])
def test_sample_is_bounded_and_uniform_for_any_partitioning(fractions, monkeypatch):
    for module in blocks, scheduler:
        monkeypatch.setattr(module, "MAX_SAMPLE_VALUES", 3000)
    table = LARGE.sort_values("y")
    sample = draw_sample(Logit.from_formula("y ~ z + w", split_table(table, fractions)))
    assert 250 <= len(sample) <= 1000 + len(fractions) + 1
    event_rate = sample.map_reduce(lambda block: block.y.sum()) / len(sample)
    assert event_rate == pytest.approx(table.y.mean(), abs=0.06)


def test_similar_partitions_use_different_seeds():
    person = np.arange(1200.0)
    periods = [
        pd.DataFrame({"x": person, "y": (person + t) % 3 == 0}) for t in range(3)
    ]
    sample = draw_sample(Logit.from_formula("y ~ x", build_dask_frame(periods)))
    person_ids = sample.map_reduce(
        lambda block: block.designs[0].to_dense()[1].tolist()
    )
    assert len(set(person_ids)) > 0.8 * len(person_ids)


def test_table_caches_only_latest_sample_and_earlier_is_redrawn():
    source = RecordingSource(LARGE)
    model = Logit.from_formula("y ~ x + g", source.frame)
    source.pop_pass_counts()
    result, pass_count = model.fit(), source.pop_pass_counts()["g x y"]
    result.update("~ . + z")
    assert len(model._model_frame.table.cached_sample) == 1
    assert model.fit().params.equals(result.params)
    assert source.pop_pass_counts()["g x y"] == pass_count + 1


def test_sample_lives_as_long_as_its_model():
    model = Logit.from_formula("y ~ x", split_table(LARGE))
    (sample,) = map(weakref.ref, model._model_frame.table.cached_sample.values())
    Logit.from_formula("y ~ z", split_table(LARGE))
    assert sample() is not None
    del model
    gc.collect()
    assert sample() is None
