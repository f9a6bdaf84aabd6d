"""Fits in which an ancillary parameter is fixed, redundant or at a limit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mlreg
from mlreg import ConvergenceError, NegativeBinomial, OrderedLogit

CUTS = ["0|1", "1|2", "2|3"]


def simulate_ordered(seed, row_count=40):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    y = np.digitize(x + rng.logistic(size=row_count), [-1.5, 0, 1.5])
    return pd.DataFrame({"x": x, "g": 1 * (np.arange(row_count) % 3 == 0), "y": y})


def compute_ordered_loglike(y, eta, cuts):
    cumulative = special.expit(cuts - eta)
    probabilities = np.diff(cumulative, axis=0, prepend=0, append=1)
    return np.log(np.maximum(probabilities[y, np.arange(len(y))], 1e-100)).sum()


@pytest.mark.parametrize("formula", ["~ 1", "~ g"])
def test_alpha_formula_never_returns_less_than_poisson(formula):
    data = {
        "x": [10.8, 0.4, 2.7, 1.4, 0.4, 5, 0.4, 0.2, 5, 1.4],
        "y": [10589, 0, 4, 5, 1, 105, 2, 2, 95, 3],
        "g": [0, 1] * 5,
    }
    model = NegativeBinomial.from_formula("y ~ x", data, ancillary={"alpha": formula})
    with pytest.raises(ConvergenceError, match=r"no finite estimate of .*'alpha"):
        model.fit()


def test_flat_alpha_profile_reaches_the_higher_boundary():
    rng = np.random.default_rng([343, 77])
    shape = rng.integers(10, 60), rng.integers(1, 4)
    rng.standard_t(2, shape)  # Unused draws select this rare sample.
    design = np.c_[np.ones(shape[0]), rng.pareto(2, shape)]
    rng.laplace(size=shape)
    eta = 0.6 * design @ rng.normal(size=4) + rng.normal(0, 0.4, shape[0])
    y = rng.poisson(np.exp(np.clip(eta, -5, 9)))
    poisson = optimize.minimize(
        lambda params: -stats.poisson.logpmf(y, np.exp(design @ params)).sum(),
        np.zeros(4),
    )
    data = pd.DataFrame(design[:, 1:], columns=list("abc")).assign(y=y)
    result = NegativeBinomial.from_formula("y ~ a + b + c", data).fit()
    assert_allclose(result.llf, -poisson.fun, atol=1e-6)


@pytest.mark.filterwarnings("ignore::mlreg.SeparationWarning")
@pytest.mark.parametrize("is_separated", [False, True])
@pytest.mark.parametrize(("index", "value"), [(0, 4), (1, -4), (2, -3), (2, 0)])
def test_lr_test_fixes_a_cut_beyond_its_neighbours(is_separated, index, value):
    data = simulate_ordered(0)
    if is_separated:
        data["y"] = np.where(data.g == 1, np.maximum(data.y, 2), np.minimum(data.y, 2))
    result = OrderedLogit.from_formula("y ~ x + g", data).fit()

    def compute_loss(params):
        cuts = np.r_[0, np.exp(params[2:]).cumsum()]
        eta = data[["x", "g"]].to_numpy() @ params[:2]
        cuts = (cuts - cuts[index] + value)[:, None]
        return -compute_ordered_loglike(data.y, eta, cuts)

    restricted = optimize.minimize(compute_loss, np.zeros(4), tol=1e-9)
    statistic = result.lr_test(f"`{CUTS[index]}` = {value}").statistic
    assert_allclose(statistic, 2 * (result.llf + restricted.fun), atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_crossing_cuts_are_named_if_the_order_constraint_is_active(seed):
    data = simulate_ordered(seed)
    x, g = data.x.to_numpy(), data.g.to_numpy()

    def compute_cuts(params):
        return params[1:4, None] + params[4:, None] * x

    def compute_cut_widths(params):
        return np.diff(compute_cuts(params), axis=0).ravel()

    expected = optimize.minimize(
        lambda p: -compute_ordered_loglike(data.y, p[0] * g, compute_cuts(p)),
        [0, -1, 0, 1, 0, 0, 0],
        method="SLSQP",
        constraints={"type": "ineq", "fun": compute_cut_widths},
        tol=1e-11,
    )
    ancillary = dict.fromkeys(CUTS, "~ x")
    model = OrderedLogit.from_formula("y ~ g", data, ancillary=ancillary)
    if compute_cut_widths(expected.x).min() < 1e-5:
        with pytest.raises(ConvergenceError, match=r"cut-points '.*' and '.*' cross"):
            model.fit()
    else:
        assert_allclose(model.fit().llf, -expected.fun, atol=1e-5)


@pytest.mark.parametrize(("term", "other_term"), [("g", "x"), ("x", "g")])
def test_term_in_every_cut_formula_is_dropped(term, other_term, tmp_path):
    data, ancillary = simulate_ordered(1, 400), dict.fromkeys(CUTS, f"~ {term}")
    expected = OrderedLogit.from_formula(
        f"y ~ {other_term}", data, ancillary=ancillary
    ).fit()
    model = OrderedLogit.from_formula("y ~ x + g", data, ancillary=ancillary)
    with pytest.warns(
        mlreg.CollinearityWarning, match=rf"'{term}' is .* '0\|1:{term}'"
    ):
        result = model.fit()
    assert np.isnan(result.params[term])
    assert_allclose(result.ancillary, expected.ancillary, rtol=1e-7)
    result.save(tmp_path / "fit.json")
    assert_allclose(
        mlreg.load(tmp_path / "fit.json").predict(data), expected.predict(data)
    )
    effects = [
        fit.get_margeff(variables=[other_term]).summary_frame()
        for fit in (result, expected)
    ]
    assert_allclose(*effects, rtol=1e-6)
