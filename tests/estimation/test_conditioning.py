"""Badly scaled, nearly dependent and exactly dependent columns."""

import os
import re
from pathlib import Path

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import mlreg
from mlreg import CollinearityWarning, LinearML, Logit, Probit

parametrize_models = pytest.mark.parametrize("model", [Logit, Probit, LinearML])


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(2)
    row_count = 600
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "z": rng.normal(size=row_count),
            "year": rng.integers(2018, 2024, row_count),
            "second": rng.integers(0, 3600, row_count),
            "g": rng.choice(list("abcdefghij"), row_count),
            "h": rng.choice(list("uv"), row_count),
        }
    )
    return frame.assign(y=(rng.random(row_count) < expit(frame.x)).astype(int))


@parametrize_models
@pytest.mark.parametrize("factor", [1e-8, 1e8, 1e-60, 1e60])
def test_fit_is_invariant_to_units(frame, model, factor):
    unscaled = model.from_formula("y ~ x + z", frame).fit()
    scaled = model.from_formula("y ~ x + z", frame.assign(x=frame.x * factor)).fit()
    assert_allclose(scaled.params * [1, factor, 1], unscaled.params, rtol=1e-11)
    assert_allclose(scaled.tvalues, unscaled.tvalues, rtol=1e-9)


@pytest.mark.parametrize("factor", [1e-170, 1e170])
def test_column_whose_square_overflows_or_underflows_raises(frame, factor):
    with pytest.raises(mlreg.DataError, match=r"'x'.*units"):
        Logit.from_formula("y ~ x + z", frame.assign(x=frame.x * factor)).fit()


@parametrize_models
@pytest.mark.parametrize(
    ("uncentred", "centred"),
    [
        ("I(second + 1.7e9)", "second"),
        ("g * I(second + 1.7e9)", "g * second"),
        ("year + I(year^2) + I(year^3)", "I(t) + I(t^2) + I(t^3)"),
        ("g + year + I(year^2) + I(year^3)", "g + I(t) + I(t^2) + I(t^3)"),
    ],
)
def test_fit_is_invariant_to_shift(frame, model, uncentred, centred):
    frame = frame.assign(t=frame.year - 2020)
    actual, expected = (
        model.from_formula(f"y ~ {terms}", frame).fit()
        for terms in (uncentred, centred)
    )
    assert_allclose(actual.llf, expected.llf, rtol=1e-10)
    assert_allclose(actual.params.iloc[-1], expected.params.iloc[-1], rtol=1e-7)
    assert_allclose(actual.bse.iloc[-1], expected.bse.iloc[-1], rtol=1e-7)
    assert_allclose(actual.predict(frame), expected.fittedvalues, rtol=1e-7)


@pytest.mark.parametrize("degree", [5, 8, 10])
def test_raw_polynomial_matches_exact_arithmetic(degree):
    rng = np.random.default_rng(degree)
    x = rng.uniform(-9, -3, 80)
    design, y = x[:, None] ** np.arange(degree + 1), np.sin(x) + rng.normal(size=80)
    with mpmath.workdps(80):
        exact = mpmath.matrix(design.tolist())
        inverse = (exact.T * exact) ** -1
        coefficients = inverse * exact.T * mpmath.matrix(y.tolist())
        variance = (
            mpmath.norm(exact * coefficients - mpmath.matrix(y.tolist())) ** 2 / 80
        )
        errors = [mpmath.sqrt(variance * inverse[j, j]) for j in range(degree + 1)]
    result = LinearML(y, design).fit()
    assert_allclose(result.params, [float(c) for c in coefficients], rtol=1e-10)
    assert_allclose(result.bse, [float(e) for e in errors], rtol=1e-10)


NIST_PATHS = sorted(Path(os.environ.get("NIST_STRD", "nonexistent")).glob("*.dat"))


@pytest.mark.parametrize("path", NIST_PATHS, ids=lambda path: path.stem)
def test_nist_sets_reach_seven_digits(path, record_property):
    """Set NIST_STRD to a directory with the linear sets of NIST's StRD."""
    text = path.read_text()
    certified = np.array(re.findall(r"^\s*B\d+\s+(\S+)", text, re.MULTILINE), float)
    y, *x = np.loadtxt(text.rsplit("Data:")[-1].splitlines()[1:], unpack=True)
    if len(x) > 1:
        design = np.column_stack([np.ones_like(y), *x])
    else:
        design = x[0][:, None] ** (np.arange(len(certified)) + (len(certified) == 1))
    error = np.abs(LinearML(y, design).fit().params / certified - 1).max()
    print(f"{path.stem}: {-np.log10(max(error, 1e-15)):.1f} digits")
    assert error < 1e-7


@parametrize_models
@pytest.mark.parametrize(
    ("extra_term", "dependency"),
    [
        ("I(x / 3 - 7 * z)", "'x', 'z'"),
        ("I(x + 1e9)", "'Intercept', 'x'"),
        ("I(0 * x + 2.5)", "'Intercept'"),
        ("I(0 * x)", "always zero"),
        ("I(g > 'e')", r"'g\[T.f\]'"),
    ],
)
def test_last_collinear_column_is_dropped(frame, model, extra_term, dependency):
    expected = model.from_formula("y ~ g + x + z + second", frame).fit()
    with pytest.warns(CollinearityWarning, match=dependency):
        actual = model.from_formula(
            f"y ~ g + x + z + {extra_term} + second", frame
        ).fit()
    assert np.isnan([actual.params.iloc[-2], actual.bse.iloc[-2]]).all()
    assert_allclose(actual.params.dropna(), expected.params, rtol=1e-8)
    assert_allclose(actual.bse.dropna(), expected.bse, rtol=1e-8)
    assert_allclose(actual.predict(frame), expected.fittedvalues, rtol=1e-8)
    for name in ["df_model", "df_resid", "aic", "bic", "llr_pvalue"]:
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9)


def test_prediction_for_empty_cell_is_nan(frame):
    is_empty_cell = (frame.g == "c") & (frame.h == "v")
    with pytest.warns(CollinearityWarning, match=r"g\[T.c\]:h\[T.v\]"):
        result = Logit.from_formula("y ~ g * h", frame[~is_empty_cell]).fit()
    proportions = frame.groupby(["g", "h"]).y.transform("mean")
    assert_allclose(result.predict(frame), proportions.mask(is_empty_cell), rtol=1e-10)


def test_prediction_outside_row_space_is_nan(frame):
    with pytest.warns(CollinearityWarning):
        result = Logit.from_formula("y ~ x + w", frame.assign(w=2 * frame.x)).fit()
    assert result.predict({"x": [1, 1], "w": [2, 2.001]}).isna().tolist() == [
        False,
        True,
    ]


def test_perfect_linear_fit_reports_zero_variance(frame):
    result = LinearML.from_formula("I(0.1 + 3 * x - z / 7) ~ x + z", frame).fit()
    assert_allclose(result.params, [0.1, 3, -1 / 7], rtol=1e-15)
    assert (result.sigma2, result.rsquared) == (0, 1)
    assert result.pvalues.isna().all()
    assert "σ² is zero" in result.summary().as_text()


def test_small_residuals_are_not_rounded_to_zero(frame):
    result = LinearML.from_formula("I(1e6 + x + 1e-6 * z) ~ x", frame).fit()
    expected = LinearML.from_formula("z ~ x", frame).fit()
    assert_allclose(result.sigma2, 1e-12 * expected.sigma2, rtol=1e-4)
