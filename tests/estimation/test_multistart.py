"""A likelihood with several local maxima is fitted at the highest."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mlreg
from mlreg.estimation import problem

pytestmark = pytest.mark.filterwarnings("ignore::mlreg.MLRegWarning")

BOUNDARY_IS_LOWER = {
    "x": [1, 1.1, 2.5, 0.7, 0.5, 1, 1.1, 0.8, 0.7, 1.1, 0.3, 9, 0.7, 0.9, 3.2],
    "y": [1, 3, 1, 0, 2, 0, 5, 0, 1, 1, 1, 29, 0, 1, 0],
}
BOUNDARY_IS_HIGHER = {
    "x": [10.8, 0.4, 2.7, 1.4, 0.4, 5, 0.4, 0.2, 5, 1.4],
    "y": [10589, 0, 4, 5, 1, 105, 2, 2, 95, 3],
}


class StudentT(mlreg.Likelihood):
    def loglike(self, y, eta):
        return -2 * np.log1p((y - eta) ** 2 / 3)


def maximize_with_scipy(loglike, starts):
    with np.errstate(all="ignore"):
        results = [
            optimize.minimize(
                lambda params: -loglike(params), start, method="Nelder-Mead", tol=1e-7
            )
            for start in starts
        ]
    return -min(result.fun for result in results)


def simulate_counts(seed):
    rng = np.random.default_rng(seed)
    x, z = rng.lognormal(size=12).clip(max=12), rng.normal(size=12)
    return {"x": x, "z": z, "y": rng.poisson(np.exp(0.8 * x) * rng.gamma(10, 0.1, 12))}


def simulate_separable(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([12, 20, 40]))
    x, z = rng.lognormal(size=row_count), rng.normal(size=row_count)
    y = rng.random(row_count) < special.expit(3 * (x - np.median(x) + z))
    return {"x": x.round(2), "z": z.round(2), "y": y}


def simulate_miscoded(seed):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, 200))
    y = rng.random(200) < special.expit(x)
    x[:2], y[:2] = 99, False
    return {"x": x, "z": z, "y": y}


def fit_cauchit(formula, data):
    return mlreg.BinaryChoice.from_formula(formula, data, link="cauchit").fit()


@pytest.mark.parametrize("data", [BOUNDARY_IS_LOWER, BOUNDARY_IS_HIGHER])
def test_negative_binomial_matches_scipy(data):
    x, y = np.array(data["x"]), np.array(data["y"])

    def compute_loglike(params):
        mean = np.exp(params[0] + params[1] * x)
        if len(params) == 2:
            return stats.poisson.logpmf(y, mean).sum()
        size = np.exp(-params[2])
        return stats.nbinom.logpmf(y, size, size / (size + mean)).sum()

    expected = maximize_with_scipy(compute_loglike, [[0.1, 0.5], [0.1, 0.5, -0.5]])
    assert_allclose(
        mlreg.NegativeBinomial.from_formula("y ~ x", data).fit().llf, expected
    )


def test_alpha_formula_finds_maximum_above_diverging_start():
    model = mlreg.NegativeBinomial.from_formula
    result = model("y ~ x", BOUNDARY_IS_LOWER, ancillary={"alpha": "~ 1"}).fit()
    assert_allclose(result.llf, model("y ~ x", BOUNDARY_IS_LOWER).fit().llf)


def test_negative_binomial_compares_maxima_across_local_minimum():
    # Large counts favour a small alpha, and small counts a large one.
    rng = np.random.default_rng(0)
    is_large = np.arange(400) < 150
    size = np.where(is_large, 1e4, 0.5)
    y = rng.poisson(np.where(is_large, 1e6, 3) * rng.gamma(size, 1 / size))
    mean = np.where(is_large, y[is_large].mean(), y[~is_large].mean())
    sizes = np.exp(np.linspace(-3, 12, 300))[:, None]
    profile = stats.nbinom.logpmf(y, sizes, sizes / (sizes + mean)).sum(axis=1)
    model = mlreg.NegativeBinomial.from_formula("y ~ g", {"g": is_large, "y": y})
    for alpha in (1e-4, 1.0):
        result = model.fit(start_params=[1.0, 12.7, alpha])
        assert 0 <= result.llf - profile.max() < 0.1


def test_firth_matches_scipy():
    data = simulate_separable(194)
    design = np.c_[np.ones(len(data["y"])), data["x"], data["z"]]

    def compute_loglike(params):
        eta = design @ params
        information = design.T * (special.expit(eta) * special.expit(-eta)) @ design
        penalty = np.linalg.slogdet(information)[1] / 2
        return special.log_expit(np.where(data["y"], eta, -eta)).sum() + penalty

    result = mlreg.Logit.from_formula("y ~ x + z", data).fit(penalty="firth")
    expected = maximize_with_scipy(compute_loglike, [[-0.1, 0.1, 0.1], [-3, 3, 3]])
    assert_allclose(compute_loglike(result.params), expected)


def test_cauchit_and_its_restricted_fit_match_scipy():
    data = simulate_miscoded(0)
    sign = 2 * data["y"] - 1

    def maximize_at(z_slope):
        def compute_loglike(params):
            eta = params[0] + params[1] * data["x"] + z_slope * data["z"]
            return np.log(0.5 + np.arctan(sign * eta) / np.pi).sum()

        return maximize_with_scipy(compute_loglike, [[0.1, -0.01], [0.1, 1]])

    assert_allclose(fit_cauchit("y ~ x", data).llf, maximize_at(0))
    result = fit_cauchit("y ~ x + z", data)
    for z_slope in (0, 3, 10):
        expected = 2 * (result.llf - maximize_at(z_slope))
        assert_allclose(result.lr_test(f"z = {z_slope}").statistic, expected, atol=1e-7)


def test_user_likelihood_is_searched():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    y = 2 * x + rng.normal(size=60)
    x[:2], y[:2] = 50, 0
    result = mlreg.MLModel.from_formula(
        "y ~ x", {"x": x, "y": y}, likelihood=StudentT()
    ).fit()
    expected = maximize_with_scipy(
        lambda params: StudentT().loglike(y, params[0] + params[1] * x).sum(),
        [[0.1, 0.01], [0.1, 2]],
    )
    assert_allclose(result.llf, expected)


@pytest.mark.parametrize("seed", range(30))
def test_negative_binomial_is_not_below_nested_models(seed):
    data = simulate_counts(seed)
    full = mlreg.NegativeBinomial.from_formula("y ~ x + z", data).fit()
    nested = mlreg.NegativeBinomial.from_formula("y ~ x", data).fit()
    assert full.llf > mlreg.Poisson.from_formula("y ~ x + z", data).fit().llf - 1e-8
    assert full.llf > nested.llf - 1e-8
    assert_allclose(
        full.lr_test("z = 0").statistic, 2 * (full.llf - nested.llf), atol=1e-7
    )


@pytest.mark.parametrize("seed", range(10))
def test_cauchit_is_not_below_nested_models(seed):
    data = simulate_miscoded(seed)
    full = fit_cauchit("y ~ x + z", data)
    assert all(full.llf > fit_cauchit(f"y ~ {term}", data).llf for term in "xz")


@pytest.mark.parametrize("seed", range(188, 198))
def test_firth_is_not_below_restricted_fits(seed):
    model = mlreg.Logit.from_formula("y ~ x + z", simulate_separable(seed))
    result = model.fit(penalty="firth")
    for factor in (0.2, 3):
        assert result.lr_test(f"x = {factor * result.params['x']}").statistic > 0


def test_search_on_well_determined_fit_takes_few_passes(monkeypatch):
    calls, original = [], problem.compute_row_derivatives
    monkeypatch.setattr(
        problem,
        "compute_row_derivatives",
        lambda *args: calls.append(1) or original(*args),
    )
    quine = mlreg.datasets.load("quine")
    mlreg.NegativeBinomial.from_formula("Days ~ Eth + Sex + Age + Lrn", quine).fit()
    assert 0 < len(calls) <= 11
