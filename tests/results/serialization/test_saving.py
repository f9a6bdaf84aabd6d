"""Results saved as JSON and loaded again."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlreg
from mlreg import DataError, FormulaError, Logit, MLModel, MLRegError, MLRegWarning
from tests.results.serialization.cases import (
    CASES,
    NAMESPACE,
    Weibull,
    compute_outputs,
    fit_and_save,
    kilos,
)
from tests.support import ROOT_DIRECTORY, load_dataset

RELEASED_FILES = sorted(Path(__file__).parent.glob("version*/*.json"))
BIRTHS = load_dataset("birthwt")
parametrize_cases = pytest.mark.parametrize("name", CASES)

LOAD_SCRIPT = """
import json, sys, mlreg
from tests.results.serialization.cases import CASES, NAMESPACE, compute_outputs
loaded = {n: mlreg.load(f"{sys.argv[1]}/{n}.json", NAMESPACE) for n in CASES}
outputs = {n: [r.summary().as_text(), compute_outputs(n, r)] for n, r in loaded.items()}
print(json.dumps(outputs))
"""


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def fitted_results(output_directory):
    return {name: fit_and_save(name, output_directory) for name in CASES}


@pytest.fixture(scope="module")
def subprocess_outputs(output_directory, fitted_results):
    command = [sys.executable, "-W", "error", "-c", LOAD_SCRIPT, output_directory]
    return json.loads(subprocess.check_output(command, cwd=ROOT_DIRECTORY))


@pytest.fixture
def path(tmp_path):
    Logit.from_formula("low ~ log(age)", BIRTHS).fit().save(tmp_path / "fit.json")
    return tmp_path / "fit.json"


def assert_outputs_close(actual, expected, rtol):
    assert actual.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(actual[key], expected[key], rtol=rtol, err_msg=key)


@parametrize_cases
def test_new_process_reproduces_outputs(name, fitted_results, subprocess_outputs):
    summary, actual = subprocess_outputs[name]
    assert summary == fitted_results[name].summary().as_text()
    assert_outputs_close(actual, compute_outputs(name, fitted_results[name]), 1e-12)


@pytest.mark.parametrize(
    "file", RELEASED_FILES, ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_files_of_released_versions_reproduce_outputs(file):
    expected = json.loads((file.parent / "answers.txt").read_text())[file.stem]
    result = mlreg.load(file, NAMESPACE)
    assert_outputs_close(compute_outputs(file.stem, result), expected, 1e-8)
    assert "Log-likelihood" in result.summary().as_text()


@parametrize_cases
@pytest.mark.filterwarnings("ignore:The file contains no code")
def test_a_loaded_result_saves_the_same_file(
    name, output_directory, fitted_results, tmp_path
):
    namespace = {"kilos": kilos}
    mlreg.load(output_directory / f"{name}.json", namespace).save(
        tmp_path / "resaved.json"
    )
    assert (tmp_path / "resaved.json").read_text() == (
        output_directory / f"{name}.json"
    ).read_text()


@parametrize_cases
def test_pickle_preserves_outputs(name, fitted_results):
    unpickled = pickle.loads(pickle.dumps(fitted_results[name]))
    assert_outputs_close(
        compute_outputs(name, unpickled),
        compute_outputs(name, fitted_results[name]),
        1e-12,
    )


def test_file_size_is_independent_of_row_count(tmp_path):
    def count_saved_values(frame):
        model = Logit.from_formula("low ~ age * C(race)", frame, freq_weights="lwt")
        model.fit(cov_type="cluster", cov_kwds={"groups": "age"}).save(tmp_path / "a")
        return (tmp_path / "a").read_text().count(",")

    assert count_saved_values(BIRTHS) == count_saved_values(
        BIRTHS.sample(5000, replace=True, random_state=0)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.fittedvalues,
        lambda r: r.predict(),
        lambda r: r.model,
        lambda r: r.lr_test("Intercept = 0"),
        lambda r: r.conf_int(method="profile"),
        lambda r: r.with_cov("HC0"),
        lambda r: r.get_margeff(),
        lambda r: r.drop1(),
        lambda r: r.update(". ~ 1"),
        lambda r: r.roc_auc(),
    ],
)
def test_loaded_result_raises_where_training_data_is_required(path, call):
    with pytest.raises(MLRegError, match="requires the rows"):
        call(mlreg.load(path))


@pytest.mark.parametrize("method", ["drop1", "get_margeff", "link_test", "step", "vif"])
def test_missing_training_data_error_names_the_method(path, method):
    with pytest.raises(MLRegError, match=f"^{method} requires the rows"):
        getattr(mlreg.load(path), method)()


def test_loaded_result_supports_odds_ratios_and_compare(
    output_directory, fitted_results
):
    loaded = mlreg.load(output_directory / "logit.json", NAMESPACE)
    for tabulate in (lambda r: r.odds_ratios().summary(), lambda r: mlreg.compare([r])):
        assert tabulate(loaded).as_text() == tabulate(fitted_results["logit"]).as_text()


def test_save_warns_of_required_namespace(tmp_path):
    with pytest.warns(MLRegWarning, match="namespace={'kilos': kilos}"):
        Logit.from_formula("low ~ kilos(lwt)", BIRTHS).fit().save(tmp_path / "a")
    with pytest.raises(FormulaError, match="kilos"):
        mlreg.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "required_name"), [("weibull", "Weibull"), ("binary_function", "chance")]
)
def test_only_predictions_require_custom_likelihood(
    output_directory, fitted_results, name, required_name
):
    loaded = mlreg.load(output_directory / f"{name}.json")
    assert loaded.summary().as_text() == fitted_results[name].summary().as_text()
    with pytest.raises(MLRegError, match=f"require your {required_name}"):
        loaded.predict(BIRTHS)


def test_load_rejects_likelihood_with_different_attributes(tmp_path):
    likelihood = Weibull()
    likelihood.unit = 1000
    with pytest.warns(MLRegWarning):
        MLModel.from_formula("bwt ~ 1", BIRTHS, likelihood=likelihood).fit().save(
            tmp_path / "a"
        )
    with pytest.raises(MLRegError, match="unit"):
        mlreg.load(tmp_path / "a", {"Weibull": Weibull})


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda text: text[:-40], DataError, "truncated"),
        (lambda text: "", DataError, "truncated"),
        (lambda text: "[1, 2]", DataError, "not a result"),
        (lambda t: t.replace('"version": 2', '"version": 3'), DataError, "Upgrade"),
        (lambda t: t.replace('"working": [', '"working": [1, '), DataError, "damaged"),
        (lambda t: t.replace('"covariance"', '"other"'), DataError, "damaged"),
        (lambda t: t.replace('"llf":', '"llf": null, "was":'), DataError, "damaged"),
        (lambda t: t.replace("log (", "np.save("), DataError, "checksum"),
    ],
)
def test_load_rejects_corrupt_file(path, edit, error, message):
    path.write_text(edit(path.read_text()))
    with pytest.raises(error, match=message):
        mlreg.load(path)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    original_text = path.read_text()
    with pytest.raises(FormulaError, match="clip"):
        Logit.from_formula("low ~ age.clip(18, 40)", BIRTHS).fit().save(path)

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="space"):
        Logit.from_formula("low ~ lwt", BIRTHS).fit().save(path)
    assert path.read_text() == original_text
    assert [*path.parent.iterdir()] == [path]
