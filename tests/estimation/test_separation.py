"""Separation in binary models: its detection, the limit, and near-separation."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog
from scipy.special import expit

from mlreg import (
    CollinearityWarning,
    Logit,
    Probit,
    SeparationError,
    SeparationWarning,
)

parametrize_models = pytest.mark.parametrize("model", [Logit, Probit])


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(3)
    row_count = 400
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=row_count),
            "z": rng.normal(size=row_count),
            "a": rng.integers(0, 4, row_count),
            "b": rng.integers(0, 4, row_count),
            "g": rng.choice(list("abcdefghij"), row_count),
        }
    )
    return frame.assign(y=(rng.random(row_count) < expit(frame.x)).astype(int))


def mark_separated_rows(design, y):
    """Maximise the number of rows with a positive margin, in one linear programme."""
    row_count, column_count = design.shape
    margins = design * (2 * y - 1)[:, None]
    solution = linprog(
        np.r_[np.zeros(column_count), -np.ones(row_count)],
        np.c_[-margins, np.eye(row_count)],
        np.zeros(row_count),
        bounds=[(None, None)] * column_count + [(0, 1)] * row_count,
    )
    return solution.x[column_count:] > 0.5


def compute_limit(design, y, column):
    """Return a coefficient's limit, from its range over separating directions."""
    margins, is_separated = (
        design * (2 * y - 1)[:, None],
        mark_separated_rows(design, y),
    )
    unit_vector = np.eye(design.shape[1])[column]
    low, high = (
        sign
        * linprog(
            sign * unit_vector, -margins, -1.0 * is_separated, bounds=(-1e4, 1e4)
        ).fun
        for sign in (1, -1)
    )
    if max(-low, high) < 1e-6:
        return 0
    return np.inf if low > 1e-6 else -np.inf if high < -1e-6 else np.nan


@parametrize_models
@pytest.mark.parametrize("seed", range(4))
def test_separation_matches_direct_linear_programme(model, seed):
    rng, outcomes = np.random.default_rng(seed), set()
    for _ in range(30):
        row_count, column_count = rng.integers(8, 25), rng.integers(2, 6)
        design = np.c_[
            np.ones(row_count), rng.integers(-1, 2, (row_count, column_count - 1))
        ]
        if rng.random() < 0.3:
            design[:, -1] = rng.normal(size=row_count)
        y = (
            rng.random(row_count) < expit(design @ rng.normal(0, 1.5, column_count))
        ).astype(int)
        if np.linalg.matrix_rank(design) < column_count:
            continue
        expected = mark_separated_rows(design, y)
        outcomes.add((expected.any(), expected.all()))
        if expected.all():
            with pytest.raises(SeparationError):
                model(y, design).fit()
        elif expected.any():
            with pytest.warns(SeparationWarning, match=f" {expected.sum()} row"):
                result = model(y, design).fit()
            assert_array_equal(np.isinf(result.linear_predictor), expected)
            limits = result.params.where(~np.isfinite(result.params), 0)
            assert_array_equal(
                limits, [compute_limit(design, y, j) for j in range(column_count)]
            )
        else:
            assert np.isfinite(model(y, design).fit().bse).all()
    assert len(outcomes) == 3


@parametrize_models
@pytest.mark.parametrize(
    ("response", "names"),
    [("x > 0.2", "by 'x', so"), ("x + z > 0", "by 'x', 'z', so")],
)
def test_complete_separation_names_the_terms(frame, model, response, names):
    with pytest.raises(SeparationError, match=f"{names}.*firth"):
        model.from_formula(f"{response} ~ g + x + a + z", frame).fit()


@parametrize_models
@pytest.mark.parametrize("value", [0, 1])
def test_constant_response_raises(frame, model, value):
    with pytest.raises(SeparationError, match="y is constant"):
        model.from_formula("y ~ x", frame.assign(y=value)).fit()


@parametrize_models
@pytest.mark.parametrize("use_small_blocks", [False, True])
def test_level_with_one_outcome_gives_limit(frame, model, use_small_blocks, request):
    if use_small_blocks:
        request.getfixturevalue("small_blocks")
    frame = frame.assign(y=frame.y.mask(frame.g == "c", 0).mask(frame.g == "f", 1))
    is_retained = ~frame.g.isin(["c", "f"])
    with pytest.warns(
        SeparationWarning, match=rf"{(~is_retained).sum()} rows.*g\[T.c\].*firth"
    ):
        result = model.from_formula("y ~ x + g", frame).fit()
    expected = model.from_formula("y ~ x + g", frame[is_retained]).fit()
    assert result.params[["g[T.c]", "g[T.f]"]].tolist() == [-np.inf, np.inf]
    assert result.bse[["g[T.c]", "g[T.f]"]].isna().all()
    assert_allclose(result.params[expected.params.index], expected.params, rtol=1e-9)
    assert_allclose(result.bse.dropna(), expected.bse, rtol=1e-8)
    assert_allclose([result.llf, result.deviance], [expected.llf, expected.deviance])
    assert_array_equal(result.predict(frame)[~is_retained], frame.y[~is_retained])
    assert (result.resid_pearson[~is_retained] == 0).all()
    assert (result.nobs, result.df_model) == (400, 10)
    assert "Quasi-complete" in result.summary().as_text()


@parametrize_models
def test_separating_combination_of_columns_gives_limit(frame, model):
    is_tied = frame.a == frame.b
    frame = frame.assign(y=frame.y.where(is_tied, (frame.a > frame.b).astype(int)))
    with pytest.warns(SeparationWarning, match="'a', 'b'"):
        result = model.from_formula("y ~ x + a + b", frame).fit()
    expected = model.from_formula("y ~ x + a", frame[is_tied]).fit()
    assert result.params[["a", "b"]].tolist() == [np.inf, -np.inf]
    assert_allclose(result.params[:2], expected.params[:2], rtol=1e-9)
    assert_allclose(result.fittedvalues[is_tied], expected.fittedvalues, rtol=1e-9)
    assert result.predict({"x": 0, "a": [9, 1], "b": [8, 1.5]}).tolist() == [1, 0]


def test_undetermined_sign_is_nan(frame):
    frame = frame.assign(y=frame.y.mask(frame.g == "c", 1), c=frame.g == "c")
    with pytest.warns(SeparationWarning):
        result = Logit.from_formula("y ~ x * c", frame).fit()
    assert result.params["c[T.True]"] == np.inf
    assert np.isnan(result.params["x:c[T.True]"])
    # Outside the separated rows, some paths to the limit predict 0 and others 1.
    assert_array_equal(result.predict({"x": [0, 99], "c": True}), [1, np.nan])


def test_separation_is_detected_in_ill_conditioned_design(frame):
    frame = frame.assign(y=frame.y.mask(frame.g == "c", 0), year=frame.a + 2020)
    with pytest.warns(SeparationWarning), pytest.warns(CollinearityWarning):
        result = Logit.from_formula("y ~ g + year + I(year^2) + a + x", frame).fit()
    expected = Logit.from_formula("y ~ g + a + I(a^2) + x", frame[frame.g != "c"]).fit()
    assert_array_equal(result.params[["g[T.c]", "a"]], [-np.inf, np.nan])
    assert_allclose(result.params.iloc[[-3, -1]], expected.params.iloc[-2:], rtol=1e-7)


def test_binomial_row_with_both_outcomes_is_not_separated():
    frame = pd.DataFrame({"dose": [1, 2, 3, 4], "dead": [0, 0, 2, 5], "n": 5})
    with pytest.warns(SeparationWarning, match="3 rows"):
        result = Logit.from_formula("dead ~ dose", frame, trials="n").fit()
    assert_allclose(result.fittedvalues, [0, 0, 0.4, 1])


@parametrize_models
@pytest.mark.parametrize(
    "options", [{"tol": 1e-2}, {"start_params": [0, 1, -60]}, {"maxiter": 9}]
)
def test_separation_is_detected_with_any_optimizer_option(frame, model, options):
    frame = frame.assign(y=frame.y.mask(frame.g == "c", 0), c=frame.g == "c")
    with pytest.warns(SeparationWarning):
        result = model.from_formula("y ~ x + c", frame).fit(**options)
    assert result.params.iloc[-1] == -np.inf


@parametrize_models
@pytest.mark.parametrize("overlap", [0.5, 1e-3, 1e-6])
def test_small_overlap_gives_finite_estimate(model, overlap):
    x = np.r_[np.linspace(-50, -1, 50), overlap, -overlap, np.linspace(1, 50, 50)]
    y = np.repeat([0, 1], 51)
    with warnings.catch_warnings(action="error"):
        unfitted = model(y, np.c_[np.ones(102), x])
        result = unfitted.fit()
    assert np.isfinite(result.bse).all()
    assert np.abs(unfitted.score(result.params) * result.bse).max() < 1e-8
