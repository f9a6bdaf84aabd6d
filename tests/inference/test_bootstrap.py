"""The bootstrap, and its progress bar."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlreg
from mlreg import LinearML, Logit
from mlreg.compute.parallel import set_threads
from mlreg.inference import bootstrap
from tests.support import load_dataset

MROZ = load_dataset("mroz")
PARTICIPATION_FORMULA = "inlf ~ educ + exper"
PROGRESS_MODULE = bootstrap.track_progress.__module__


def draw_row_indices(n, reps, seed):
    return [np.random.default_rng([seed, r]).integers(n, size=n) for r in range(reps)]


def test_bootstrap_equals_fits_to_resampled_rows():
    model = LinearML.from_formula("hours ~ educ", MROZ, sampling_weights="age")
    actual = model.fit(cov_type="bootstrap", cov_kwds={"reps": 6, "seed": 3})
    fits = []
    for rows in draw_row_indices(753, 6, 3):
        data = MROZ.iloc[rows]
        coefficients = np.polyfit(data.educ, data.hours, 1, w=np.sqrt(data.age))
        squares = (data.hours - np.polyval(coefficients, data.educ)) ** 2
        fits.append([*coefficients[::-1], np.average(squares, weights=data.age)])
    assert_allclose(actual.cov_params(full=True), np.cov(np.transpose(fits)), rtol=1e-8)


def test_cluster_bootstrap_equals_fits_to_resampled_clusters():
    result = Logit.from_formula(PARTICIPATION_FORMULA, MROZ).fit()
    clusters = list(MROZ.groupby("age").indices.values())
    samples = (
        np.concatenate([clusters[g] for g in draw])
        for draw in draw_row_indices(31, 6, 0)
    )
    fits = [
        Logit.from_formula(PARTICIPATION_FORMULA, MROZ.iloc[rows]).fit().params
        for rows in samples
    ]
    actual = result.with_cov("bootstrap", reps=6, groups="age")
    assert_allclose(actual.cov_params(), np.cov(np.transpose(fits)), rtol=1e-5)


@pytest.mark.parametrize("weight", [1, 10**9])
def test_bootstrap_approximates_standard_error_of_proportion(weight):
    data = {"y": [0, 1], "n": [70 * weight, 30 * weight]}
    result = mlreg.Bernoulli.from_formula("y ~ 1", data, freq_weights="n").fit()
    # With 500 replications, the Monte Carlo error is about 3%.
    expected = np.sqrt(0.21 / (100 * weight))
    assert_allclose(result.with_cov("bootstrap").bse, expected, rtol=0.1)


@pytest.mark.parametrize("use_small_blocks", [False, True])
def test_result_depends_on_seed_but_not_thread_count(
    use_small_blocks, request, monkeypatch
):
    if use_small_blocks:
        request.getfixturevalue("small_blocks")
    monkeypatch.setattr(bootstrap, "_MIN_PARALLEL_ROW_COUNT", 0)
    result, results = (
        Logit.from_formula(PARTICIPATION_FORMULA, MROZ.iloc[::5]).fit(),
        [],
    )
    try:
        for thread_count in (1, 2, 3):
            set_threads(thread_count)
            results.append(result.with_cov("bootstrap", reps=8, seed=5))
    finally:
        set_threads(None)
    assert all(other.bse.equals(results[0].bse) for other in results)
    assert results[0].with_cov().bse.equals(results[0].bse)
    assert not results[0].with_cov(seed=6).bse.equals(results[0].bse)


def test_failed_replications_are_counted_by_cause():
    # The level has two rows: one with the event, and one without.
    data = MROZ.assign(rare=MROZ.index.isin([0, 752]))
    result = Logit.from_formula("inlf ~ educ + rare", data).fit()
    rare_row_counts = [
        np.isin([0, 752], rows).sum() for rows in draw_row_indices(753, 20, 0)
    ]
    with pytest.warns(mlreg.MLRegWarning, match="understate"):
        note = result.with_cov("bootstrap", reps=20)._state.covariance.notes[-1]
    assert f"{20 - rare_row_counts.count(2)} failed" in note
    assert f"{rare_row_counts.count(1)} separated" in note
    assert f"{rare_row_counts.count(0)} collinear" in note
    fixed_effects = Logit.from_formula("inlf ~ educ + C(age)", MROZ).fit()
    with pytest.raises(mlreg.MLRegError, match="3 failed"):
        fixed_effects.with_cov("bootstrap", reps=3, groups="age")


def test_progress_bar_appears_only_after_delay(monkeypatch, capsys):
    assert list(bootstrap.track_progress(range(5), "Quick")) == [0, 1, 2, 3, 4]
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(f"{PROGRESS_MODULE}.PROGRESS_DELAY_SECONDS", -1)
    assert list(bootstrap.track_progress(range(5), "Slow")) == [0, 1, 2, 3, 4]
    assert "Slow" in capsys.readouterr().err


def test_progress_bar_does_not_warn_without_ipywidgets():
    script = f"""
import sys, types
from {PROGRESS_MODULE} import _import_progress_bar
sys.modules["ipykernel.zmqshell"] = types.ModuleType("zmqshell")
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=object)
sys.modules["ipywidgets"] = None
_import_progress_bar()
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (0, "")
