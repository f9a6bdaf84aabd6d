"""Detection of corruption in saved files: checksums, schemas and consistency checks."""

import contextlib
import copy
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

import mlreg
from mlreg import DataError, MLRegError, likelihoods
from mlreg.formula import serialization as formula_serialization
from mlreg.results.serialization.document import compute_checksum
from tests.results.serialization.cases import (
    CASES,
    NAMESPACE,
    compute_outputs,
    fit_and_save,
)
from tests.support import load_dataset

VERSION_1 = Path(__file__).parent / "version1"
VERSION_1_NAMES = sorted(path.stem for path in VERSION_1.glob("*.json"))
REPLACEMENTS = [
    None,
    True,
    -1,
    0,
    10**6,
    0.5,
    "",
    "x",
    [],
    [[1]],
    {},
    {"$float": "nan"},
]


@pytest.fixture
def load_document(tmp_path):
    def write_and_load(document):
        (tmp_path / "edited.json").write_text(json.dumps(document))
        return mlreg.load(tmp_path / "edited.json", NAMESPACE)

    return write_and_load


def read_version_1(name):
    return json.loads((VERSION_1 / f"{name}.json").read_text())


def create_document(name, output_directory):
    fit_and_save(name, output_directory)
    return json.loads((output_directory / f"{name}.json").read_text())


def list_locations(container):
    """Yield ``(container, key)`` for every nested value."""
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from list_locations(container[key])


def mutate_document(document, generator):
    """Return a copy with one value deleted, duplicated, perturbed or replaced."""
    edited = copy.deepcopy(document)
    container, key = generator.choice(list(list_locations(edited)))
    value, operation = container[key], generator.randrange(4)
    if operation == 0:
        del container[key]
    elif operation == 1 and isinstance(container, list):
        container.insert(key, value)
    elif operation == 2 and isinstance(value, bool):
        container[key] = not value
    elif operation == 2 and isinstance(value, int | float):
        container[key] = (
            value + 1 if isinstance(value, int) else math.nextafter(value, 9)
        )
    else:
        container[key] = generator.choice(REPLACEMENTS)
    return edited


@pytest.mark.parametrize("name", ["logit", "separated", "clustered", "multinomial"])
def test_every_random_edit_of_a_current_file_is_rejected(name, tmp_path, load_document):
    document, generator = create_document(name, tmp_path), random.Random(name)
    for _ in range(60):
        if (edited := mutate_document(document, generator)) != document:
            with pytest.raises(DataError, match=r"edited\.json"):
                load_document(edited)


@pytest.mark.parametrize("name", VERSION_1_NAMES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_edits_of_version_1_raise_only_data_error(name, load_document):
    document, generator = read_version_1(name), random.Random(name)
    new_data, rejected_count = load_dataset(CASES[name][0]).iloc[::30], 0
    for _ in range(20):
        try:
            result = load_document(mutate_document(document, generator))
        except DataError:
            rejected_count += 1
            continue
        result.summary().as_text()
        if name != "function":
            with contextlib.suppress(MLRegError):  # A renamed level is not in new_data.
                result.get_prediction(new_data).summary_frame()
    assert rejected_count >= 10


@pytest.mark.parametrize("version", [0, 1, 3, True, 2.5, "2", None])
def test_editing_the_version_does_not_bypass_the_checksum(
    version, tmp_path, load_document
):
    document = create_document("cloglog", tmp_path)
    with pytest.raises(DataError, match=r"checksum|version"):
        load_document(document | {"version": version})


def test_version_2_requires_a_checksum(load_document):
    with pytest.raises(DataError, match="checksum"):
        load_document(read_version_1("cloglog") | {"version": 2})


def test_a_valid_checksum_does_not_bypass_validation(tmp_path, load_document):
    document = create_document("cloglog", tmp_path)
    del document["checksum"], document["covariance"]["matrix"][0]
    with pytest.raises(DataError, match="shape"):
        load_document(document | {"checksum": compute_checksum(document)})


@pytest.mark.parametrize("name", ["trials", "tobit", "sampled"])
def test_reformatting_preserves_the_checksum(name, tmp_path):
    expected, path = fit_and_save(name, tmp_path), tmp_path / f"{name}.json"
    document = json.loads(
        path.read_text(),
        parse_float=lambda text: int(text[:-2]) if text.endswith(".0") else float(text),
    )
    text = json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    actual = mlreg.load(path)
    assert actual.summary().as_text() == expected.summary().as_text()
    np.testing.assert_allclose(
        compute_outputs(name, actual)["predict"],
        compute_outputs(name, expected)["predict"],
        1e-12,
    )


FORMULA_PATH = ("model", "formulas", 0, 1)


@pytest.mark.parametrize(
    ("name", "location", "value", "message"),
    [
        ("logit", ("coefficients", "working", 1), 1.45, "estimates does not match"),
        ("logit", ("coefficients", "names", 0, 3), "age", "names"),
        ("logit", ("covariance", "matrix", 0, 1), 0.0, "not symmetric"),
        ("logit", ("covariance", "matrix", 0, 0), 0.01, "indefinite"),
        ("logit", ("covariance", "df"), 5, "df must be None"),
        ("logit", ("likelihood", "link"), "probit", "can't have this likelihood"),
        ("logit", ("statistics", "llf"), {"$float": "nan"}, "llf is NaN"),
        ("logit", (*FORMULA_PATH, "needs", 0), "pounds", "kilos"),
        ("logit", (*FORMULA_PATH, "terms", 2, "components", 0), 9, "component indices"),
        (
            "logit",
            (*FORMULA_PATH, "components", 0, "codings", 0, "table", 0),
            0,
            "coding",
        ),
        ("logit", (*FORMULA_PATH, "components", 1, "source"), "open(Q('age'))", "open"),
        ("logit", (*FORMULA_PATH, "components", 1, "source"), "np.save(1)", "np.save"),
        ("logit", (*FORMULA_PATH, "components", 2, "states"), {}, "state of ns"),
        (
            "linear",
            (*FORMULA_PATH, "components", 0, "states", "1", "degree"),
            2,
            "width",
        ),
        ("logit", ("coefficients", "pinned", 2), True, "pinned"),
        ("multinomial", ("model", "outcomes", 0), [1], "model.outcomes"),
        ("poisson", ("model", "shifts"), {}, "model.shifts"),
        ("multinomial", ("model", "outcomes"), [1, 2], "model.outcomes"),
        ("separated", ("coefficients", "limit", "rays", 0, 0), 1.0, "estimates"),
        ("separated", ("coefficients", "limit"), None, "dropped columns"),
        ("tobit", ("likelihood", "left"), 20.0, "left must be less"),
    ],
)
def test_an_inconsistent_version_1_file_is_rejected(
    name, location, value, message, load_document
):
    container = document = read_version_1(name)
    for key in location[:-1]:
        container = container[key]
    container[location[-1]] = value
    with pytest.raises(DataError, match=f"is damaged: .*{message}"):
        load_document(document)


@pytest.mark.parametrize(
    ("term", "key"),
    [
        ("cr(age, df=4) - 1", "knots"),
        ("I(2 * ns(age, 3))", "knots"),
        ("scale(bs(age, 5))", "knots"),
        ("te(cr(age, df=3), cc(lwt, df=3), constraints='center')", "constraints"),
    ],
)
def test_a_truncated_spline_state_is_rejected(term, key, tmp_path, load_document):
    result = mlreg.LinearML.from_formula(f"bwt ~ {term}", load_dataset("birthwt")).fit()
    result.save(path := tmp_path / "spline.json")
    document = json.loads(path.read_text())
    assert load_document(document).params.equals(result.params)
    states = document["model"]["formulas"][0][1]["components"][0]["states"].values()
    del document["checksum"], next(filter(None, (s.get(key) for s in states)))[1]
    with pytest.raises(DataError, match=r"width|columns"):
        load_document(document | {"checksum": compute_checksum(document)})


@pytest.mark.parametrize("name", VERSION_1_NAMES)
@pytest.mark.filterwarnings("ignore:The file contains no code")
def test_a_version_1_file_migrates_to_the_current_version(name, tmp_path):
    expected = mlreg.load(VERSION_1 / f"{name}.json", NAMESPACE)
    expected.save(path := tmp_path / "migrated.json")
    assert json.loads(path.read_text())["version"] == 2
    actual = mlreg.load(path, NAMESPACE)
    assert actual.summary().as_text() == expected.summary().as_text()
    np.testing.assert_equal(
        compute_outputs(name, actual), compute_outputs(name, expected)
    )


@pytest.mark.parametrize(
    "model_class", [mlreg.Logit, mlreg.Poisson, mlreg.OrderedProbit]
)
def test_a_fit_with_a_loose_tolerance_loads(model_class, tmp_path):
    expected = model_class.from_formula("low ~ age + lwt", load_dataset("birthwt")).fit(
        tol=0.5
    )
    expected.save(path := tmp_path / "loose.json")
    assert mlreg.load(path).summary().as_text() == expected.summary().as_text()


def test_migration_adds_the_undefined_variance_direction(load_document):
    document = read_version_1("clustered")
    expected = load_document(document).bse
    del document["covariance"]["blind"]
    assert load_document(document).bse.equals(expected)


def test_the_formula_loader_receives_the_version(tmp_path, monkeypatch, load_document):
    versions, read_formula = [], formula_serialization._read_spec

    def record_version(saved, namespace, version):
        versions.append(version)
        return read_formula(saved, namespace, version)

    monkeypatch.setattr(formula_serialization, "_read_spec", record_version)
    load_document(read_version_1("cloglog"))
    load_document(create_document("cloglog", tmp_path))
    assert versions == [1, 2]


def test_no_built_in_likelihood_is_saved_by_its_class_name():
    exported = [getattr(likelihoods, name) for name in likelihoods.__all__]
    abstract = {likelihoods.Likelihood}
    concrete = {
        value
        for value in exported
        if isinstance(value, type) and issubclass(value, likelihoods.Likelihood)
    } - abstract
    registered = likelihoods.base.SAVED_LIKELIHOODS.values()
    assert concrete == {
        cls for cls in registered if cls.__module__.startswith("mlreg.")
    }
