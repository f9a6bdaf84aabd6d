"""Effects of each kind of model and term, compared with closed-form expressions."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr

import mlreg
from mlreg import LinearML, Logit, MNLogit, OrderedLogit, Probit, Tobit
from mlreg.likelihoods.binary import BinaryLikelihood
from tests.inference.effects_support import (
    assert_matches_function,
    assert_tables_close,
    compute_expit,
    compute_logistic_density,
    compute_normal_density,
)
from tests.support import load_dataset

MROZ = load_dataset("mroz").assign(kids=lambda d: d.kidsge6.clip(0, 2))
EDUC, AGE = MROZ.educ.to_numpy(), MROZ.age.to_numpy()


def test_ordered_logit_matches_closed_form():
    result = OrderedLogit.from_formula("kids ~ educ + age", MROZ).fit()

    def compute_increments(function, upper_limit, params):
        eta = params[0] * EDUC + params[1] * AGE
        values = function(params[2:, None] - eta)
        return np.diff(values, axis=0, prepend=0, append=upper_limit)

    def compute_effects(params):
        increments = compute_increments(compute_logistic_density, 0, params)
        return np.outer(increments.mean(axis=1), -params[:2])

    table = result.get_margeff()
    assert table.summary_frame().index[:2].tolist() == [(0, "educ"), (0, "age")]
    assert_matches_function(table, compute_effects, result)
    predicted = result.get_prediction()
    compute_probabilities = partial(compute_increments, compute_expit, 1)
    assert_matches_function(predicted, compute_probabilities, result)
    frame = predicted.summary_frame()
    assert frame.conf_low.min() > 0
    assert_allclose(frame.estimate.loc[2], result.predict()[2])


def test_multinomial_logit_matches_closed_form():
    result = MNLogit.from_formula("kids ~ educ + age", MROZ).fit()

    def get_beta(params):
        return np.vstack([np.zeros(3), params.reshape(2, 3)])

    def compute_probabilities(params):
        odds = np.exp(get_beta(params) @ [np.ones(753), EDUC, AGE])
        return odds / odds.sum(axis=0)

    def compute_margins(params):
        return compute_probabilities(params).mean(axis=1)

    def compute_effects(params):
        beta, p = get_beta(params), compute_probabilities(params)
        effects = [p * (beta[:, [j]] - beta[:, j] @ p) for j in (1, 2)]
        return np.mean(effects, axis=2).T

    assert_matches_function(result.get_margeff(), compute_effects, result)
    assert_matches_function(result.predictive_margins(), compute_margins, result)
    assert_matches_function(result.get_prediction(), compute_probabilities, result)
    linear = result.get_prediction(MROZ.head(2), "linear").summary_frame()
    assert_allclose(linear.estimate.loc[2], result.predict(MROZ.head(2), "linear")[2])


def test_negative_binomial_with_exposure_matches_closed_form():
    model = mlreg.NegativeBinomial.from_formula("hours ~ educ", MROZ, exposure="age")
    result = model.fit()

    def compute_effects(params):
        rate = np.exp(params[0] + params[1] * EDUC)
        return np.array([params[1] * (AGE * rate).mean(), rate.mean()])

    assert_matches_function(
        result.get_margeff(variables=["educ", "age"]), compute_effects, result
    )
    table = result.predictive_margins({"age": 1, "educ": 12})
    assert_matches_function(
        table, lambda params: np.exp(params[0] + 12 * params[1]), result
    )


def test_tobit_matches_closed_form():
    result = Tobit.from_formula("hours ~ educ + age", MROZ).fit()

    def compute_z(params):
        return (params[0] + params[1] * EDUC + params[2] * AGE) / params[3]

    def compute_effects(params):
        return ndtr(compute_z(params)).mean() * params[1:3]

    def compute_mean(params):
        z = compute_z(params)
        return params[3] * (z * ndtr(z) + compute_normal_density(z))

    assert_matches_function(result.get_margeff(), compute_effects, result)
    assert_matches_function(result.get_prediction(), compute_mean, result)
    row = result.get_prediction({"educ": -20, "age": 90}).summary_frame().iloc[0]
    assert row.conf_low > 0 > row.estimate - 2 * row.std_error


def test_heteroskedastic_probit_matches_closed_form():
    model = Probit.from_formula(
        "inlf ~ educ", MROZ, ancillary={"scale": "~ educ + age"}
    )
    result = model.fit()

    def compute_effects(params):
        scale = np.exp(params[2] * EDUC + params[3] * AGE)
        z = (params[0] + params[1] * EDUC) / scale
        return (
            compute_normal_density(z)
            * [params[1] / scale - z * params[2], -z * params[3]]
        ).mean(axis=1)

    assert_matches_function(result.get_margeff(), compute_effects, result)


def test_custom_likelihood_has_effects_only_with_mean_method():
    class Exponential(mlreg.Likelihood):
        def loglike(self, y, eta):
            return -eta - y * np.exp(-eta)

    class WithMean(Exponential):
        def mean(self, eta):
            return np.exp(eta)

    def fit_model(likelihood):
        return mlreg.MLModel.from_formula(
            "age ~ educ", MROZ, likelihood=likelihood
        ).fit()

    result = fit_model(WithMean())
    assert_matches_function(
        result.get_margeff(),
        lambda params: params[1] * np.exp(params[0] + params[1] * EDUC).mean(),
        result,
    )
    with pytest.raises(mlreg.MLRegError, match="mean method"):
        fit_model(Exponential()).get_margeff()


@pytest.mark.parametrize("at", ["mean", "median"])
def test_at_mean_or_median_sets_factors_to_proportions(at):
    data = load_dataset("birthwt")
    result = Logit.from_formula(
        "low ~ age + I(age^2) + C(race) + age:C(race)", data
    ).fit()
    age = data.age.agg(at)
    proportions = data.race.value_counts(normalize=True)[[2, 3]].to_numpy()

    def compute_effects(params):
        def compute_eta(race):
            return params @ [1, age, age**2, *race, *(age * np.array(race))]

        derivative = compute_logistic_density(compute_eta(proportions)) * (
            params[1] + 2 * params[2] * age + params[5:] @ proportions
        )
        changes = (
            compute_expit(compute_eta(race)) - compute_expit(compute_eta([0, 0]))
            for race in np.eye(2)
        )
        return np.array([derivative, *changes])

    assert_matches_function(result.get_margeff(at), compute_effects, result)


def test_dummy_false_differentiates_in_the_indicators():
    data = load_dataset("birthwt")
    result = Logit.from_formula("low ~ smoke + C(race)", data).fit()
    x = np.array([np.ones(189), data.smoke, data.race == 2, data.race == 3])
    assert_matches_function(
        result.get_margeff(dummy=False),
        lambda params: compute_logistic_density(params @ x).mean() * params[1:],
        result,
    )


U = np.random.default_rng(3).uniform(size=400)
#: A term, the values of x, and the derivative of the term in x.
TERMS = {
    "log near zero": ("log(x)", 10 ** (-25 * U), lambda x: 1 / x),
    "log near a shift": ("log(x - 5)", 5 + 10 ** (2 - 6 * U), lambda x: 1 / (x - 5)),
    "small scale": ("sqrt(x)", 1e-8 * (U + 0.01), lambda x: 0.5 / np.sqrt(x)),
    "large scale": ("I(1 / x)", 1e8 * (U + 0.01), lambda x: -1 / x**2),
    "at zero": ("exp(x)", np.where(U < 0.5, 1e-14, U), np.exp),
    "skewed": ("log1p(x)", np.where(U < 0.3, 0, 1e7 * U**9), lambda x: 1 / (1 + x)),
    "seasonal": (
        "np.sin(2 * np.pi * x)",
        np.append(4096 * U[2:], [0, 4096]),
        lambda x: 2 * np.pi * np.cos(2 * np.pi * x),
    ),
    "narrow": ("exp(-x^2)", np.append(U[1:], 1e6), lambda x: -2 * x * np.exp(-x * x)),
    "kink": ("pmax(x, 0.5)", U, lambda x: 1.0 * (x > 0.5)),
    "product": ("x:log(x)", U + 1, lambda x: 1 + np.log(x)),
}


@pytest.mark.parametrize("case", TERMS)
def test_finite_difference_step_adapts_to_variable(case):
    term, x, derivative = TERMS[case]
    data = pd.DataFrame({"x": x, "y": np.cos(np.arange(400.0))})
    result = LinearML.from_formula(f"y ~ {term}", data).fit()
    assert_matches_function(
        result.get_margeff(), lambda params: params[1] * derivative(x).mean(), result
    )


def test_spline_derivative_at_knot_matches_truncated_power_basis():
    data = load_dataset("birthwt")
    cubic = "age + I(age^2) + I(age^3) + I(pmax(age - 23, 0)^3)"
    spline = Logit.from_formula("low ~ bs(age, knots = c(23))", data).fit()
    result, age = Logit.from_formula(f"low ~ {cubic}", data).fit(), data.age.to_numpy()
    excess = np.maximum(age - 23, 0)

    def compute_effect(params):
        eta = params @ [age**0, age, age**2, age**3, excess**3]
        derivative = params[1:] @ [age**0, 2 * age, 3 * age**2, 3 * excess**2]
        return (compute_logistic_density(eta) * derivative).mean()

    assert_matches_function(spline.get_margeff(), compute_effect, result)


@pytest.mark.parametrize("year_count", [8, 40])
def test_raw_cubic_in_calendar_year_matches_orthogonal_polynomial(year_count):
    rng = np.random.default_rng(0)
    year = 1985.0 + rng.integers(year_count, size=600)
    data = pd.DataFrame(
        {"year": year, "y": rng.random(600) < compute_expit((year - 1990) / 9)}
    )
    raw = Logit.from_formula("y ~ year + I(year^2) + I(year^3)", data).fit()
    orthogonal = Logit.from_formula("y ~ poly(year, 3)", data).fit()
    for create_table in (
        lambda result: result.get_margeff(),
        lambda result: result.get_margeff("median"),
        lambda result: result.predictive_margins({"year": [1986, 1991]}).contrast(),
        lambda result: result.odds_ratios(variables={"year": (1986, 1991)}),
        lambda result: result.get_prediction(data.head()),
    ):
        assert_tables_close(create_table(raw), create_table(orthogonal))


def test_date_effect_matches_effect_of_extracted_year():
    data = load_dataset("birthwt").assign(
        day=lambda d: pd.to_datetime(d.lwt * 20, unit="D")
    )
    result = Logit.from_formula("low ~ day.dt.year + age", data).fit()
    numeric = Logit.from_formula("low ~ year + age", data.assign(year=data.day.dt.year))
    days = pd.Timestamp("1975-03-01"), pd.Timestamp("1980-09-01")
    for at in "overall", "mean":
        assert_tables_close(
            result.get_margeff(at, variables={"day": days, "age": None}),
            numeric.fit().get_margeff(
                at, variables={"year": (1975, 1980), "age": None}
            ),
        )


@pytest.mark.parametrize("link", ["cloglog", "loglog", "cauchit"])
def test_analytic_link_derivatives_match_finite_differences(link, monkeypatch):
    result = mlreg.BinaryChoice.from_formula("inlf ~ educ + age", MROZ, link=link).fit()
    analytic = result.get_margeff()
    monkeypatch.setattr(BinaryLikelihood, "mean_derivatives", lambda self, eta: None)
    assert_tables_close(analytic, result.get_margeff())
