"""The limit of ordered and multinomial fits under quasi-complete separation."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import mlreg
from mlreg import MNLogit, OrderedLogit, OrderedProbit, SeparationError
from tests.support import load_reference

pytestmark = pytest.mark.filterwarnings(
    "ignore::mlreg.SeparationWarning", "ignore::mlreg.CollinearityWarning"
)

CASES = load_reference("categorical_separation")
#: Level a has the outcomes 0 and 1, and level b the outcomes 1 and 2.
TABLE = pd.DataFrame({"g": list("aaaabbbbb"), "y": [0, 0, 1, 1, 1, 1, 2, 2, 2]})


def fit_case(name, convert=lambda data: data):
    case = CASES[name]
    data = convert(pd.DataFrame(case["data"]))
    return getattr(mlreg, case["model"]).from_formula("y ~ g + x", data).fit()


def simulate_sparse_data(seed):
    rng = np.random.default_rng(seed)
    row_count, outcome_count = rng.integers(15, 40), rng.integers(3, 5)
    codes = np.arange(row_count) % rng.integers(2, 5)
    x = rng.normal(size=row_count).round(seed % 3)
    latent = 4 * rng.normal(size=4)[codes] + x + rng.logistic(size=row_count)
    y = latent.argsort().argsort() * outcome_count // row_count
    return pd.DataFrame({"y": y, "g": np.array(list("abcd"))[codes], "x": x})


def maximize_with_scipy(model, data):
    """Return probabilities that approach the limit, from an independent likelihood."""
    dummies = pd.get_dummies(data.g, drop_first=model is not MNLogit)
    design = np.column_stack([dummies, data.x]).astype(float)
    column_count, cut_count = design.shape[1], data.y.max()

    def compute_probabilities(params):
        if model is MNLogit:
            logits = design @ params.reshape(column_count, cut_count)
            return special.softmax(np.pad(logits, [(0, 0), (1, 0)]), axis=1)
        cuts = np.cumsum([params[column_count], *np.abs(params[column_count + 1 :])])
        cdf = special.expit if model is OrderedLogit else special.ndtr
        cumulative = cdf(cuts - (design @ params[:column_count])[:, None])
        return np.diff(cumulative, prepend=0, append=1)

    def compute_loss(params):
        observed = compute_probabilities(params)[np.arange(len(data)), data.y]
        return -np.log(observed.clip(1e-300)).sum()

    start = np.r_[np.zeros(column_count), np.ones(cut_count)]
    start = np.zeros(column_count * cut_count) if model is MNLogit else start
    solution = scipy.optimize.minimize(compute_loss, start, jac="3-point", tol=1e-8)
    return compute_probabilities(solution.x), -solution.fun


@pytest.mark.parametrize("name", CASES)
def test_limit_matches_r(name):
    case, result = CASES[name], fit_case(name)
    table = result.summary_frame()
    if len(result.ancillary):
        table = pd.concat([table, result.ancillary])
    is_finite = np.isfinite(table.estimate.to_numpy())
    expected_params, expected_errors = np.array([case["params"], case["bse"]])
    assert 0 < is_finite.sum() < len(table)
    assert_allclose(table.estimate[is_finite], expected_params[is_finite], atol=1e-5)
    assert_allclose(table.std_error[is_finite], expected_errors[is_finite], atol=1e-5)
    assert table.std_error[~is_finite].isna().all()
    is_infinite = np.isinf(table.estimate.to_numpy())
    assert (table.estimate[is_infinite] * expected_params[is_infinite] > 0).all()
    assert result.llf == pytest.approx(case["llf"], abs=1e-5)
    assert result.deviance == pytest.approx(-2 * case["llf"], abs=1e-5)
    assert_allclose(result.fittedvalues, case["probabilities"], atol=1e-5)
    for term in "gx":
        expected = 2 * (case["llf"] - case[f"llf_without_{term}"])
        assert result.lr_test(term).statistic == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model", [MNLogit, OrderedLogit, OrderedProbit])
def test_random_sparse_data_reach_the_supremum(model):
    limit_count = 0
    for seed in range(12):
        data = simulate_sparse_data(seed)
        expected_probabilities, expected_llf = maximize_with_scipy(model, data)
        if expected_llf > -1e-3:
            with pytest.raises(SeparationError, match="Complete"):
                model.from_formula("y ~ g + x", data).fit()
            continue
        result = model.from_formula("y ~ g + x", data).fit()
        limit_count += not np.isfinite(result.params).all()
        assert -1e-9 < result.llf - expected_llf < 1e-4
        assert_allclose(result.predict(data), expected_probabilities, atol=1e-3)
    assert limit_count >= 5


@pytest.mark.parametrize("model", [MNLogit, OrderedLogit])
@pytest.mark.parametrize(("scale", "shift"), [(1e7, 0), (1e-12, 0), (1, 2000)])
def test_limit_is_invariant_to_units(model, scale, shift):
    for seed in (0, 3, 6, 9):
        data = simulate_sparse_data(seed)
        expected = model.from_formula("y ~ g * x", data).fit()
        rescaled = data.assign(x=scale * data.x + shift)
        actual = model.from_formula("y ~ g * x", rescaled).fit()
        assert_allclose(actual.fittedvalues, expected.fittedvalues, atol=1e-7)


@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (MNLogit, "y ~ g", {}),
        (OrderedLogit, "y ~ g", {}),
        (OrderedProbit, "y ~ g + I(g == 'a')", {}),
        (OrderedLogit, "y ~ 1", {"ancillary": {"0|1": "~ g", "1|2": "~ g"}}),
    ],
)
def test_saturated_model_returns_observed_proportions(model, formula, options):
    with pytest.warns(mlreg.SeparationWarning, match="probability 0 in 9 rows"):
        result = model.from_formula(formula, TABLE, **options).fit()
    expected = pd.crosstab(TABLE.g, TABLE.y, normalize="index").loc[TABLE.g]
    assert_allclose(result.predict(TABLE), expected, rtol=1e-9)
    assert result.llf == pytest.approx(np.log([0.5] * 4 + [0.4] * 2 + [0.6] * 3).sum())
    assert "probability 0 in 9 rows" in " ".join(str(result.summary()).split())


@pytest.mark.parametrize("model", [MNLogit, OrderedLogit])
def test_difference_of_diverging_parameters_is_estimable(model):
    result = model.from_formula("y ~ g", TABLE).fit()
    # Both select the log odds of outcome 2 against outcome 1 in level b.
    contrast = [[-1, -1, 1, 1]] if model is MNLogit else [[1, 0, -1]]
    expected = np.log(3 / 2) ** 2 / (1 / 3 + 1 / 2)
    for options in ({}, {"information": "expected"}, {"cov_type": "HC0"}):
        statistic = result.with_cov(**options).wald_test(contrast).statistic
        assert statistic == pytest.approx(expected)


def test_prediction_is_nan_where_it_depends_on_the_path():
    data = {"x": [0, 0, 1, 1, 3, 3], "y": [0, 1, 0, 1, 2, 2]}
    result = MNLogit.from_formula("y ~ x", data).fit()
    predicted = result.predict({"x": [-1, 2, 4]})
    assert_allclose(predicted, [[0.5, 0.5, 0], [np.nan] * 3, [0, 0, 1]])


@pytest.mark.parametrize("name", ["empty_base_outcome", "diverging_cuts"])
def test_limit_is_preserved_by_saving(name, tmp_path):
    result, data = fit_case(name), pd.DataFrame(CASES[name]["data"])
    result.save(tmp_path / "result.json")
    loaded = mlreg.load(tmp_path / "result.json")
    assert_array_equal(loaded.summary_frame(), result.summary_frame())
    assert_array_equal(loaded.predict(data), result.predict(data))


@pytest.mark.parametrize("name", ["empty_base_outcome", "diverging_cuts"])
def test_limit_on_dask_matches_in_memory(name):
    dd = pytest.importorskip("dask.dataframe")
    actual = fit_case(name, lambda data: dd.from_pandas(data, npartitions=2))
    expected = fit_case(name)
    assert_allclose(actual.summary_frame(), expected.summary_frame(), atol=1e-8)
    assert_allclose(actual.fittedvalues.compute(), expected.fittedvalues, atol=1e-8)


def test_linprog_failure_names_the_status(monkeypatch):
    failure = scipy.optimize.OptimizeResult(x=None, status=4, message="Solve error")
    monkeypatch.setattr(scipy.optimize, "linprog", lambda *args, **kwargs: failure)
    with pytest.raises(mlreg.ConvergenceError, match=r"status 4 \(Solve error\)"):
        MNLogit.from_formula("y ~ g", TABLE).fit()


@pytest.mark.parametrize("raises", [False, True])
def test_nnls_failure_does_not_change_signs(monkeypatch, raises):
    def return_suboptimal_weights(matrix, vector, maxiter):
        if raises:
            raise RuntimeError("Maximum number of iterations reached.")
        return np.zeros(matrix.shape[1]), 0.0

    monkeypatch.setattr(scipy.optimize, "nnls", return_suboptimal_weights)
    result = MNLogit.from_formula("y ~ g", TABLE).fit()
    assert_allclose(result.params, [0, np.inf, -np.inf, np.inf], atol=1e-9)
