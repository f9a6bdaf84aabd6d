"""Fits large enough to use the subsample, the thread pool and Hessian reuse."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from mlreg import CollinearityWarning, LinearML, Logit, SeparationWarning

ROW_COUNT = 60_000


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(4)
    frame = pd.DataFrame(rng.normal(size=(ROW_COUNT, 3)), columns=["a", "b", "c"])
    frame["g"] = rng.choice([f"g{i:02}" for i in range(12)], ROW_COUNT)
    frame["u"] = rng.random(ROW_COUNT)
    return frame.assign(y=(frame.u < expit(frame.a - frame.b / 2)).astype(int))


def assert_is_logit_maximum(result, design, y):
    """Check the score and the information by their textbook formulas."""
    design, y = np.asarray(design, float), np.asarray(y)
    p = expit(design @ result.params.to_numpy())
    covariance = np.linalg.inv(design.T * (p * (1 - p)) @ design)
    errors = np.sqrt(covariance.diagonal())
    assert np.abs(covariance @ (design.T @ (y - p)) / errors).max() < 1e-9
    assert_allclose(result.bse, errors, rtol=1e-8)
    assert_allclose(result.llf, np.log(np.where(y, p, 1 - p)).sum(), rtol=1e-12)


def add_rare_level(frame, name):
    is_rare = frame.index.isin([5_000, 5_001, 30_100, 41_000, 59_999])
    y = frame.y.mask(is_rare, frame.index % 2)
    return frame.assign(g=frame.g.mask(is_rare, name), y=y)


TRANSFORMS = {
    "shuffled": lambda f: f,
    "sorted by outcome": lambda f: f.sort_values("y"),
    "sorted by group": lambda f: f.sort_values(["g", "a"]),
    "rare event": lambda f: f.assign(y=(f.u < expit(f.a - 6.5)).astype(int)),
    "strong predictor": lambda f: f.assign(y=(f.u < expit(30 * f.a)).astype(int)),
    "rare level": lambda f: add_rare_level(f, "z"),
    "rare reference": lambda f: add_rare_level(f, "a"),
    "heavy tails": lambda f: f.assign(c=np.exp(3 * f.c)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_fit_reaches_maximum(frame, transform):
    frame = TRANSFORMS[transform](frame)
    result = Logit.from_formula("y ~ a + b + c + g", frame).fit()
    dummies = pd.get_dummies(frame.g, drop_first=True)
    assert_is_logit_maximum(
        result, np.c_[np.ones(ROW_COUNT), frame[["a", "b", "c"]], dummies], frame.y
    )


@pytest.mark.parametrize("formula", ["a + unit + b", "0 + unit + a + g"])
def test_schur_factorization_gives_maximum_and_covariance(frame, formula):
    frame = frame.head(12_000).assign(unit=lambda f: pd.Categorical(f.index % 200))
    result = Logit.from_formula(f"y ~ {formula}", frame).fit()
    names = result.params.index.str.replace("T.", "")
    columns = {f"unit[{i}]": frame.unit == i for i in range(200)}
    columns |= {f"g[{level}]": frame.g == level for level in frame.g.unique()}
    design = pd.DataFrame(columns | {"Intercept": 1, "a": frame.a, "b": frame.b})[names]
    assert_is_logit_maximum(result, design, frame.y)
    p, design = result.fittedvalues.to_numpy(), design.to_numpy(float)
    product = result.cov_params() @ (design.T * (p * (1 - p)) @ design)
    assert_allclose(product, np.eye(len(names)), atol=1e-9)


def test_schur_factorization_orthogonalizes_timestamp(frame):
    frame = frame.head(12_000).assign(
        unit=lambda f: f.index % 200, t=(frame.c * 9e4).round()
    )
    actual, expected = (
        Logit.from_formula(f"y ~ {t} + C(unit) + a", frame).fit()
        for t in ("I(t + 1.7e9)", "t")
    )
    assert_allclose(actual.params[1:], expected.params[1:], rtol=1e-8)
    assert_allclose(actual.bse[1:], expected.bse[1:], rtol=1e-8)
    assert_allclose(actual.predict(frame), expected.fittedvalues, rtol=1e-9)


def test_column_collinear_with_large_factor_is_dropped(frame):
    frame = frame.head(12_000).assign(unit=lambda f: f.index % 200)
    with pytest.warns(CollinearityWarning, match="'unit'"):
        result = LinearML.from_formula("b ~ C(unit) + unit + a", frame).fit()
    within = frame[["a", "b"]] - frame.groupby("unit")[["a", "b"]].transform("mean")
    assert_allclose(result.params["a"], within.a @ within.b / (within.a @ within.a))


@pytest.mark.parametrize("scale", [1, 1e25])
def test_float32_hessian_does_not_affect_estimate(scale):
    rng = np.random.default_rng(5)
    design = rng.normal(size=(30_000, 60)) + rng.normal(size=(30_000, 1))
    y = rng.random(30_000) < expit(design @ rng.normal(0, 0.2, 60))
    assert_is_logit_maximum(Logit(y, design * scale).fit(), design * scale, y)


def test_single_separated_row_is_detected(frame):
    frame = frame.assign(is_singleton=frame.index == 777)
    with pytest.warns(SeparationWarning, match="1 row is"):
        result = Logit.from_formula("y ~ a + is_singleton", frame).fit()
    expected = Logit.from_formula("y ~ a", frame.drop(777)).fit()
    assert_allclose(result.params[:2], expected.params, rtol=1e-9)


def test_ill_conditioning_outside_subsample_is_detected(frame):
    frame = frame.assign(a=frame.a.round(3), b=frame.b.round(3))
    frame.loc[100, ["a", "b"]] = 1e10
    actual = LinearML.from_formula("c ~ a + b", frame).fit()
    expected = LinearML.from_formula("c ~ a + I(b - a)", frame).fit()
    assert_allclose(actual.params["b"], expected.params.iloc[-1], rtol=1e-8)
    assert_allclose(actual.bse["b"], expected.bse.iloc[-1], rtol=1e-8)
