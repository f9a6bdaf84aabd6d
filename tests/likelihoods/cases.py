"""Every likelihood, with a model that uses it and its log density in mpmath."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pandas as pd
from scipy import special, stats

import mlreg


def simulate_data(row_count=150):
    rng = np.random.default_rng(5)
    x, z = rng.normal(size=(2, row_count))
    latent = 0.3 + 0.8 * x + rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "g": rng.choice(list("abc"), row_count),
            "w": rng.integers(1, 4, row_count),
            "real": latent,
            "event": (latent > 0).astype(int),
            "wins": rng.binomial(4, special.expit(x)),
            "trials": 4,
            "count": rng.poisson(np.exp(latent)),
            "grade": np.digitize(latent, [-0.7, 0.3, 1.2]),
            "censored": latent.clip(0, 2),
        }
    )


DATA = simulate_data()


class LikelihoodCase(NamedTuple):
    #: ``build_model(data, **options)`` returns the model.
    build_model: Callable
    #: ``compute_loglike(y, *predictors)`` returns one row's exact log-likelihood.
    compute_loglike: Callable
    #: The values of the first linear predictor at which the tails are tested.
    tail_values: tuple = (-800, -40, -10, 10, 40, 800)
    rtol: float = 1e-9
    #: Whether some derivatives are differences of larger terms.
    has_cancellation: bool = False


def compute_log_cdf(cdf, z):
    """Return log F(z) for a symmetric F, without rounding F to 1."""
    return mp.log(cdf(z)) if z < 0 else mp.log1p(-cdf(-z))


def compute_logistic_cdf(z):
    return 1 / (1 + mp.exp(-z))


def compute_cauchy_cdf(z):
    return mp.atan2(1, -z) / mp.pi


def compute_student_cdf(z):
    return 0.5 + z * (6 + z * z) / (2 * (4 + z * z) ** 1.5)


def create_symmetric_loglike(cdf):
    return lambda y, eta: compute_log_cdf(cdf, (2 * y - 1) * eta)


def compute_cloglog_loglike(y, eta):
    t = mp.exp(eta)
    if not y:
        return -t
    return mp.log(-mp.expm1(-t)) if t < 1 else mp.log1p(-mp.exp(-min(t, 5000)))


def compute_normal_loglike(y, mean, log_variance):
    square = (y - mean) ** 2 / mp.exp(log_variance)
    return -(mp.log(2 * mp.pi) + log_variance + square) / 2


def compute_binomial_loglike(y, eta, log_scale=0):
    z = eta / mp.exp(log_scale)
    kernel = y[0] * compute_log_cdf(mp.ncdf, z) + y[1] * compute_log_cdf(mp.ncdf, -z)
    return kernel + mp.log(mp.binomial(y[0] + y[1], y[0]))


def compute_negative_binomial_loglike(y, eta, log_alpha):
    theta = mp.exp(-log_alpha)
    log_coefficient = mp.loggamma(y + theta) - mp.loggamma(theta) - mp.loggamma(y + 1)
    return (
        log_coefficient
        + y * (eta + log_alpha)
        - (y + theta) * mp.log1p(mp.exp(eta + log_alpha))
    )


def create_ordered_loglike(cdf):
    def compute_loglike(y, eta, *cuts):
        if y in (0, len(cuts)):
            return compute_log_cdf(cdf, eta - cuts[-1] if y else cuts[0] - eta)
        low, high = cuts[int(y) - 1] - eta, cuts[int(y)] - eta
        return mp.log(cdf(high) - cdf(low) if high < 0 else cdf(-low) - cdf(-high))

    return compute_loglike


def compute_multinomial_loglike(y, *etas):
    log_odds = [0, *etas]
    observed = log_odds.pop(int(y))
    return -mp.log1p(sum(mp.exp(value - observed) for value in log_odds))


def compute_tobit_loglike(y, eta, log_sigma):
    if 0 < y < 2:
        return compute_normal_loglike(y, eta, 2 * log_sigma)
    return compute_log_cdf(mp.ncdf, (eta - 2 if y else -eta) / mp.exp(log_sigma))


def create_builder(model_class, formula, **options):
    return partial(model_class.from_formula, formula, **options)


def create_binary_builder(link):
    return create_builder(mlreg.BinaryChoice, "event ~ x + g", link=link)


def build_normal_function_model(data, **options):
    def compute_loglike(data, mean, variance):
        return -0.5 * (
            np.log(2 * np.pi * variance) + (data["real"].values - mean) ** 2 / variance
        )

    start, bounds = {"mean": 0, "variance": 1}, {"variance": (0, None)}
    return mlreg.MLModel.from_function(compute_loglike, data, start, bounds, **options)


def build_logit_function_model(data, **options):
    def compute_probability(data, a, b):
        return special.expit(a + b * data["x"].values)

    start = {"a": 0, "b": 0}
    return mlreg.BinaryChoice.from_function(
        compute_probability, data, "event", start, **options
    )


# Above eta = 709, exp overflows and so does the true log-likelihood.
FINITE_EXP_TAILS = (-800, -40, -10, 10, 40, 700)

CASES = {
    "logit": LikelihoodCase(
        create_binary_builder("logit"), create_symmetric_loglike(compute_logistic_cdf)
    ),
    "probit": LikelihoodCase(
        create_binary_builder("probit"), create_symmetric_loglike(mp.ncdf)
    ),
    "cloglog": LikelihoodCase(
        create_binary_builder("cloglog"),
        compute_cloglog_loglike,
        (*FINITE_EXP_TAILS, -4.7, -4.5),
    ),
    "loglog": LikelihoodCase(
        create_binary_builder("loglog"),
        lambda y, eta: compute_cloglog_loglike(1 - y, -eta),
        tuple(-eta for eta in FINITE_EXP_TAILS),
    ),
    "cauchit": LikelihoodCase(
        create_binary_builder("cauchit"), create_symmetric_loglike(compute_cauchy_cdf)
    ),
    "student": LikelihoodCase(
        create_binary_builder(stats.t(4)),
        create_symmetric_loglike(compute_student_cdf),
        rtol=1e-6,
    ),
    "scaled probit": LikelihoodCase(
        create_builder(mlreg.Probit, "event ~ x + g", ancillary={"scale": "~ z"}),
        lambda y, eta, log_scale: compute_binomial_loglike((y, 1 - y), eta, log_scale),
    ),
    "binomial": LikelihoodCase(
        create_builder(mlreg.Probit, "wins ~ x + g", trials="trials"),
        compute_binomial_loglike,
    ),
    "scaled binomial": LikelihoodCase(
        create_builder(
            mlreg.Probit, "wins ~ x + g", trials="trials", ancillary={"scale": "~ z"}
        ),
        compute_binomial_loglike,
    ),
    "proportion": LikelihoodCase(
        create_builder(mlreg.Bernoulli, "event ~ g"),
        lambda y, p: mp.log(p if y else 1 - p),
        (1e-15, 1 - 1e-15),
    ),
    "normal": LikelihoodCase(
        create_builder(mlreg.LinearML, "real ~ x + g"), compute_normal_loglike
    ),
    "heteroskedastic normal": LikelihoodCase(
        create_builder(mlreg.LinearML, "real ~ x + g", ancillary={"sigma2": "~ z"}),
        compute_normal_loglike,
    ),
    "poisson": LikelihoodCase(
        create_builder(mlreg.Poisson, "count ~ x + g"),
        lambda y, eta: y * eta - mp.exp(eta) - mp.loggamma(y + 1),
        FINITE_EXP_TAILS,
    ),
    "negative binomial": LikelihoodCase(
        create_builder(mlreg.NegativeBinomial, "count ~ x + g"),
        compute_negative_binomial_loglike,
        has_cancellation=True,
    ),
    "varying alpha": LikelihoodCase(
        create_builder(
            mlreg.NegativeBinomial, "count ~ x + g", ancillary={"alpha": "~ z"}
        ),
        compute_negative_binomial_loglike,
        has_cancellation=True,
    ),
    "ordered logit": LikelihoodCase(
        create_builder(mlreg.OrderedLogit, "grade ~ x + g"),
        create_ordered_loglike(compute_logistic_cdf),
        has_cancellation=True,
    ),
    "ordered probit": LikelihoodCase(
        create_builder(mlreg.OrderedProbit, "grade ~ x + g"),
        create_ordered_loglike(mp.ncdf),
    ),
    "varying cut": LikelihoodCase(
        create_builder(mlreg.OrderedLogit, "grade ~ x + g", ancillary={"1|2": "~ z"}),
        create_ordered_loglike(compute_logistic_cdf),
        has_cancellation=True,
    ),
    "multinomial": LikelihoodCase(
        create_builder(mlreg.MNLogit, "grade ~ x + g"), compute_multinomial_loglike
    ),
    "tobit": LikelihoodCase(
        create_builder(mlreg.Tobit, "censored ~ x + g", right=2), compute_tobit_loglike
    ),
    "heteroskedastic tobit": LikelihoodCase(
        create_builder(
            mlreg.Tobit, "censored ~ x + g", right=2, ancillary={"sigma": "~ z"}
        ),
        compute_tobit_loglike,
    ),
    # The accuracy of a user's function in the tails is not mlreg's to test.
    "function": LikelihoodCase(
        build_normal_function_model,
        lambda y, mean, variance: compute_normal_loglike(
            DATA.real[int(y[1])], mean, mp.log(variance)
        ),
        (),
        1e-6,
    ),
    "binary function": LikelihoodCase(
        build_logit_function_model,
        lambda y, a, b: create_symmetric_loglike(compute_logistic_cdf)(
            y[0], a + b * DATA.x[int(y[1])]
        ),
        (),
        1e-6,
    ),
}
