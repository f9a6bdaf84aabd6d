"""Refits reuse the options of the fit, and detect a fit at a local maximum."""

import ast
import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

import mlreg
from mlreg import Logit, MLModel
from tests.support import load_dataset

BIRTHS = load_dataset("birthwt")


def test_update_keeps_tol():
    options = {"tol": 0.5}
    updated = Logit.from_formula("low ~ age", BIRTHS).fit(**options).with_cov("HC0")
    updated = updated.update(". ~ . + smoke").update(". ~ . + lwt + ht")
    model = Logit.from_formula("low ~ age + smoke + lwt + ht", BIRTHS)
    assert updated.n_iter == model.fit(**options).n_iter < model.fit().n_iter
    assert updated.params.equals(model.fit(**options).params)


@pytest.mark.parametrize(
    "refit",
    [
        lambda result: result.update(". ~ x"),
        lambda result: result.add1("x"),
        lambda result: result.step("forward", scope="x"),
    ],
)
def test_refits_keep_maxiter(refit):
    x = np.linspace(-1, 1, 100)
    data = {"x": x, "y": (x > 0) ^ (np.abs(x) < 0.02)}
    result = Logit.from_formula("y ~ 1", data).fit(maxiter=2)
    with pytest.raises(mlreg.ConvergenceError, match="maxiter=2 "):
        refit(result)


class BimodalLikelihood(mlreg.Likelihood):
    """Has a local maximum at eta = y + 4 and the global one at eta = y."""

    def loglike(self, y, eta):
        return np.logaddexp(-((y - eta) ** 2) * 2, -1 - (y + 4 - eta) ** 2 * 2)


def build_bimodal_model(formula, intercept=0.0):
    x = np.tile([0.0, 1.0], 10)
    y = intercept + np.random.default_rng(0).normal(scale=0.1, size=20)
    return MLModel.from_formula(
        formula, {"x": x, "y": y}, likelihood=BimodalLikelihood()
    )


@pytest.fixture
def local_maximum_result():
    """A fit in which only the rows with x = 1 are at the lower mode."""
    result = build_bimodal_model("y ~ x").fit(start_params=[0, 4])
    assert result.params["x"] > 3
    return result


@pytest.mark.parametrize(
    "run_inference",
    [
        lambda result: result.lr_test("x"),
        lambda result: result.lr_test(result.update(". ~ 1")),
        lambda result: result.drop1(),
        lambda result: result.anova(type=1),
        lambda result: mlreg.anova(result.update(". ~ 1"), result),
        lambda result: result.step(),
        lambda result: result.conf_int(method="profile", alpha=1e-70),
    ],
)
def test_local_maximum_raises_and_suggests_valid_start_params(
    local_maximum_result, run_inference
):
    with pytest.raises(mlreg.ConvergenceError, match="not the maximum") as error:
        run_inference(local_maximum_result)
    start = ast.literal_eval(re.search(r"start_params=(\[.*\])", str(error.value))[1])
    expected = optimize.minimize(
        lambda p: -local_maximum_result.model.loglike(p), [0, 0]
    )
    assert_allclose(
        local_maximum_result.model.fit(start_params=start).llf, -expected.fun, 1e-6
    )


def test_refits_keep_maximum_found_from_start_params():
    # The default start, at zero, leads to the lower mode.
    result = build_bimodal_model("y ~ 1", intercept=-4).fit(start_params=[-4])
    larger = build_bimodal_model("y ~ x", intercept=-4).fit(start_params=[-4, 0])
    assert_allclose(result.update(". ~ x").params, larger.params, atol=1e-6)
    assert_allclose(result.add1("x").statistic, 2 * (larger.llf - result.llf), 1e-6)


def test_llr_detects_local_maximum(local_maximum_result):
    with pytest.raises(mlreg.ConvergenceError, match="not the maximum"):
        _ = local_maximum_result.llr


def test_internal_refits_inherit_options(monkeypatch):
    result = Logit.from_formula("low ~ age + lwt", BIRTHS).fit(tol=1e-4, maxiter=500)
    module, calls = sys.modules["mlreg.estimation.solver"], []
    run_optimizer = module.run_optimizer

    def record_options(problem, options, *arguments):
        calls.append((options.tol, options.maxiter))
        return run_optimizer(problem, options, *arguments)

    monkeypatch.setattr(module, "run_optimizer", record_options)
    result.summary()
    result.link_test()
    result.anova(type=1, test="lm")
    result.with_cov("bootstrap", reps=2)
    assert calls == [(1e-4, 500)] * 5
