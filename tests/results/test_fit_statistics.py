"""The pseudo-R² and the dispersion in summaries, and the overdispersion warning."""

import csv

import numpy as np
import pandas as pd
import pytest

import mlreg
from mlreg import (
    Logit,
    NegativeBinomial,
    OrderedLogit,
    OverdispersionWarning,
    Poisson,
    Tobit,
)
from tests.support import TESTS_DIRECTORY, load_dataset, load_reference

pytestmark = pytest.mark.filterwarnings("error::mlreg.OverdispersionWarning")

REFERENCE = load_reference("reporting")
QUINE, AFFAIRS = load_dataset("quine"), load_dataset("affairs")
MODELS = {
    "poisson": Poisson.from_formula("Days ~ Eth + Age", QUINE),
    "binomial": Logit.from_formula(
        "cbind(ncases, ncontrols) ~ agegp", load_dataset("esoph")
    ),
    "negative_binomial": NegativeBinomial.from_formula("Days ~ Eth + Age", QUINE),
    "tobit": Tobit.from_formula("affairs ~ age + rating", AFFAIRS),
    "ordered": OrderedLogit.from_formula("rating ~ age", AFFAIRS),
}
LABELS = {
    "poisson": "Pseudo-R² (Poisson deviance)",
    "negative_binomial": "Pseudo-R² (NegativeBinomial deviance)",
    "tobit": "Pseudo-R² (Cox–Snell)",
    "ordered": "Pseudo-R² (Aldrich–Nelson)",
}


def read_statistics(summary, prefix):
    """Return the numbers in each CSV record whose label starts with `prefix`."""
    return {
        row[0]: [float(value) for value in row[1:] if value]
        for row in csv.reader(summary.as_csv().splitlines())
        if row and row[0].startswith(prefix)
    }


def simulate_counts(row_count, shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    mean = np.exp(1 + x / 2) * rng.gamma(shape, 1 / shape, row_count)
    return pd.DataFrame({"x": x, "y": rng.poisson(mean)})


def test_pseudo_r2_depends_on_the_model():
    results = {name: MODELS[name].fit(cov_type="HC0") for name in LABELS}
    compared = read_statistics(mlreg.compare(results), "Pseudo")
    assert list(compared) == list(LABELS.values())
    for name, value in REFERENCE["pseudo_r2"].items():
        expected = [pytest.approx(value, rel=1e-6)]
        assert compared[LABELS[name]] == expected
        assert read_statistics(results[name].summary(), "Pseudo") == {
            LABELS[name]: expected
        }


def test_custom_label_names_the_measure_if_there_are_several():
    results = [MODELS[name].fit() for name in ("tobit", "ordered")]
    stats = {"pseudo_r2": "Fit"}
    assert list(read_statistics(mlreg.compare(results[:1], stats=stats), "Fit")) == [
        "Fit"
    ]
    labels = list(read_statistics(mlreg.compare(results, stats=stats), "Fit"))
    assert labels == ["Fit (Cox–Snell)", "Fit (Aldrich–Nelson)"]


@pytest.mark.parametrize("name", ["poisson", "binomial"])
def test_summary_shows_the_dispersion_and_warns(name, tmp_path):
    fitted = MODELS[name].fit()
    fitted.save(tmp_path / "fit.json")
    expected = {"Pearson dispersion": [pytest.approx(REFERENCE["dispersion"][name])]}
    for result in fitted, mlreg.load(tmp_path / "fit.json"):
        with pytest.warns(OverdispersionWarning, match="HC0") as records:
            summary = result.summary()
        assert [str(record.message) for record in records] == list(summary.notes)
        assert ("NegativeBinomial" in summary.notes[0]) == (name == "poisson")
        assert read_statistics(summary, "Pearson") == expected
    assert read_statistics(fitted.with_cov("HC0").summary(), "Pearson") == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda result: result.bse,
        lambda result: result.pvalues,
        lambda result: result.conf_int(),
        lambda result: result.rate_ratios(),
        lambda result: mlreg.compare([result]),
    ],
)
def test_inference_warns_unless_the_covariance_is_robust(call):
    with pytest.warns(OverdispersionWarning):
        call(MODELS["poisson"].fit())
    call(MODELS["poisson"].fit(cov_type="HC0"))


def test_frequency_weights_give_the_dispersion_of_the_repeated_rows():
    counts = QUINE.value_counts(["Days", "Eth", "Age"]).reset_index()
    model = Poisson.from_formula("Days ~ Eth + Age", counts, freq_weights="count")
    actual = read_statistics(model.fit(cov_type="HC0").summary(), "Pearson")
    assert actual == {
        "Pearson dispersion": [pytest.approx(REFERENCE["dispersion"]["poisson"])]
    }


def test_rare_poisson_events_do_not_warn():
    """Pearson's χ² alone exceeds its 0.1% critical value in many of these samples."""
    rng, ratios = np.random.default_rng(0), []
    for _ in range(30):
        exposure = rng.lognormal(-4, 2, 500)
        data = {"y": rng.poisson(exposure), "exposure": exposure}
        summary = (
            Poisson.from_formula("y ~ 1", data, exposure="exposure").fit().summary()
        )
        ratios += read_statistics(summary, "Pearson")["Pearson dispersion"]
    assert max(ratios) > 1.5


def test_other_models_and_version_1_files_show_no_dispersion():
    results = [
        MODELS["negative_binomial"].fit(),
        Logit.from_formula("I(Days > 9) ~ Eth", QUINE).fit(),
        mlreg.load(
            TESTS_DIRECTORY / "results" / "serialization" / "version1" / "poisson.json"
        ),
    ]
    for result in results:
        assert not read_statistics(result.summary(), "Pearson")


def test_large_fit_is_screened_on_a_sample():
    result = Poisson.from_formula("y ~ x", simulate_counts(60_000, 2)).fit()
    with pytest.warns(OverdispersionWarning, match="in a sample"):
        result.conf_int()
    Poisson.from_formula("y ~ x", simulate_counts(60_000, 1e9)).fit().conf_int()


def test_dask_reads_the_rows_only_for_the_summary():
    from tests.partitioned.support import RecordingSource

    source = RecordingSource(simulate_counts(500, 2))
    result = Poisson.from_formula("y ~ x", source.frame).fit()
    source.pop_pass_counts()
    result.summary_frame(), result.rate_ratios()
    assert source.pop_pass_counts() == {}
    with pytest.warns(OverdispersionWarning):
        result.summary()
