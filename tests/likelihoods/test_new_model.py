"""A likelihood and a model class are all that a new built-in model consists of."""

import ast
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import mlreg
from mlreg.models.response import ResponseEncoder, check_numeric_response
from tests.support import ROOT_DIRECTORY


class GammaLikelihood(mlreg.Likelihood):
    """A gamma response with mean μ = exp(η) and variance φμ²."""

    ancillary = frozendict(phi="positive")
    mean_link = "log"
    dispersion = "phi"
    saved_name = "test_gamma"

    def loglike(self, y, eta, phi):
        z = y / (phi * np.exp(eta))
        return np.log(z) / phi - z - np.log(y) - special.gammaln(1 / phi)

    def mean(self, eta, phi):
        return np.exp(eta)


class Gamma(mlreg.MLModel):
    _auxiliary_roles = (*mlreg.MLModel._auxiliary_roles, "var_weights")
    _response_option_names = ()

    def _fit_response_encoder(self, frame):
        check_numeric_response(frame)
        return ResponseEncoder(GammaLikelihood())


def simulate_data(row_count=200):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=row_count), rng.uniform(0.5, 4, row_count)
    y = np.exp(1 + 0.5 * x) * rng.gamma(3 * w) / (3 * w)
    return pd.DataFrame({"x": x, "w": w, "y": y})


DATA = simulate_data()


@pytest.fixture(scope="module")
def result():
    return Gamma.from_formula("y ~ x", DATA, var_weights="w").fit()


def test_var_weights_divide_the_declared_dispersion(result):
    scores = DATA.w * (DATA.y / result.fittedvalues - 1)
    assert_allclose([scores.sum(), scores @ DATA.x], 0, atol=1e-7)


def test_summary_predictions_and_effects(result):
    intercept, slope = result.params
    mean = np.exp(intercept + slope * DATA.x)
    assert all(word in result.summary().as_text() for word in ("Gamma", "phi"))
    assert_allclose(result.predict(DATA), mean)
    assert_allclose(result.get_margeff().summary_frame().estimate, slope * mean.mean())
    ratios = result.rate_ratios().summary_frame().estimate
    assert_allclose(ratios, np.exp(result.params))


def test_saved_result_loads_without_a_namespace(result, tmp_path):
    result.save(path := tmp_path / "gamma.json")
    assert json.loads(path.read_text())["likelihood"] == {"kind": "test_gamma"}
    loaded = mlreg.load(path)
    assert loaded.summary().as_text() == result.summary().as_text()
    actual, expected = (fit.get_prediction(DATA) for fit in (loaded, result))
    assert_allclose(actual.summary_frame(), expected.summary_frame())


def test_duplicate_saved_name_raises():
    with pytest.raises(TypeError, match="saved_name='poisson'"):
        type("Duplicate", (mlreg.Likelihood,), {"saved_name": "poisson"})


@pytest.mark.parametrize("package", ["estimation", "inference", "report", "results"])
def test_generic_packages_import_no_concrete_likelihood(package):
    imported = {
        node.module
        for path in (ROOT_DIRECTORY / "mlreg" / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom)
    }
    modules = "", ".binary", ".categorical", ".continuous", ".count"
    assert not imported & {f"mlreg.likelihoods{module}" for module in modules}
