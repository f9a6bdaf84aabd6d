"""Count, categorical, censored and custom models against reference/likelihoods.R."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mlreg
from mlreg import (
    BinaryChoice,
    LinearML,
    MLModel,
    MNLogit,
    NegativeBinomial,
    OrderedLogit,
    OrderedProbit,
    Poisson,
    Probit,
    Tobit,
)
from tests.support import load_dataset, load_reference

REFERENCE = load_reference("likelihoods")


class Weibull(mlreg.Likelihood):
    ancillary = {"shape": "positive"}  # noqa: RUF012

    def loglike(self, y, eta, shape):
        z = shape * (np.log(y) - eta)
        return np.log(shape / y) + z - np.exp(z)


HOUSING_MODEL = "Sat ~ Infl + Type + Cont", "housing", {"freq_weights": "Freq"}
MROZ_MODEL = "inlf ~ educ + age + kidslt6", "mroz"
MODELS = {
    "poisson": (
        Poisson,
        "Claims ~ District + Group + Age",
        "insurance",
        {"exposure": "Holders"},
    ),
    "negative_binomial": (
        NegativeBinomial,
        "Days ~ Eth + Sex * Age + Lrn",
        "quine",
        {},
    ),
    "ordered_logistic": (OrderedLogit, *HOUSING_MODEL),
    "ordered_probit": (OrderedProbit, *HOUSING_MODEL),
    "multinomial": (MNLogit, *HOUSING_MODEL),
    "tobit": (Tobit, "affairs ~ age + yearsmarried + rating", "affairs", {}),
    "tobit_both": (
        Tobit,
        "pmin(affairs, 7) ~ age + yearsmarried + rating",
        "affairs",
        {"right": 7},
    ),
    "tobit_by_gender": (
        Tobit,
        "affairs ~ age + rating",
        "affairs",
        {"ancillary": {"sigma": "~ 0 + gender"}},
    ),
    "weibull": (
        MLModel,
        "time ~ karno + celltype",
        "veteran",
        {"likelihood": Weibull()},
    ),
    "cloglog": (BinaryChoice, *MROZ_MODEL, {"link": "cloglog"}),
    "loglog": (BinaryChoice, *MROZ_MODEL, {"link": "loglog"}),
    "cauchit": (BinaryChoice, *MROZ_MODEL, {"link": "cauchit"}),
    "heteroskedastic_probit": (
        Probit,
        *MROZ_MODEL,
        {"ancillary": {"scale": "~ kidsge6 + city"}},
    ),
    "heteroskedastic_linear": (
        LinearML,
        "lwage ~ educ + exper",
        "mroz",
        {"ancillary": {"sigma2": "~ exper"}},
    ),
}
STATISTICS = {
    "fitted": lambda result: result.fittedvalues[:6],
    "resid_dev": lambda result: result.resid_dev[:6],
    "resid_pearson": lambda result: result.resid_pearson[:6],
    "expected_errors": lambda result: result.with_cov(information="expected").bse,
}


def assert_matches_r(result, expected):
    """Compare with R, which has the log of each positive ancillary parameter."""
    params = np.r_[result.params, result.ancillary.estimate]
    errors = np.r_[result.bse, result.ancillary.std_error]
    if set(result.ancillary.index) & {"alpha", "sigma", "shape"}:
        params[-1], errors[-1] = np.log(params[-1]), errors[-1] / params[-1]
    assert_allclose(params, expected["params"], rtol=1e-7)
    assert_allclose(errors, expected["errors"], rtol=1e-6)
    for name in expected.keys() - {"params", "errors"}:
        actual = (
            STATISTICS[name](result) if name in STATISTICS else getattr(result, name)
        )
        assert_allclose(actual, expected[name], rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", REFERENCE)
def test_fit_matches_r(name):
    model, formula, data, options = MODELS[name]
    assert_matches_r(
        model.from_formula(formula, load_dataset(data), **options).fit(),
        REFERENCE[name],
    )


@pytest.mark.parametrize(
    ("link", "name"),
    [
        (stats.gumbel_l, "cloglog"),
        (stats.gumbel_r(), "loglog"),
        (stats.t(1), "cauchit"),
    ],
)
def test_scipy_distribution_link_matches_r(link, name):
    assert_matches_r(
        BinaryChoice.from_formula(MROZ_MODEL[0], load_dataset("mroz"), link=link).fit(),
        REFERENCE[name],
    )


def test_binary_function_matches_r():
    def compute_probability(data, a, b, c, d):
        return -np.expm1(-np.exp(a + b * data.educ + c * data.age + d * data.kidslt6))

    start = dict.fromkeys("abcd", 0.0)
    model = BinaryChoice.from_function(
        compute_probability, load_dataset("mroz"), endog="inlf", start=start
    )
    assert_matches_r(model.fit(), REFERENCE["cloglog"])


def test_function_matches_r():
    def compute_loglike(data, a, b, c, d, log_sigma):
        y, age, years, rating = data.to_numpy().T
        z = (y - a - b * age - c * years - d * rating) / np.exp(log_sigma)
        density = -(z * z + np.log(2 * np.pi)) / 2 - log_sigma
        return np.where(y > 0, density, special.log_ndtr(z))

    start = dict.fromkeys([*"abcd", "log_sigma"], 0.0)
    data = load_dataset("affairs")[["affairs", "age", "yearsmarried", "rating"]]
    result = MLModel.from_function(compute_loglike, data, start).fit()
    assert_matches_r(
        result,
        {name: REFERENCE["tobit"][name] for name in ("params", "errors", "llf", "aic")},
    )


def test_null_deviance_fixes_alpha_at_its_estimate():
    # R: MASS::glm.nb(Days ~ Eth + Sex + Age + Lrn, MASS::quine)$null.deviance
    model = NegativeBinomial.from_formula(
        "Days ~ Eth + Sex + Age + Lrn", load_dataset("quine")
    )
    assert_allclose(model.fit().null_deviance, 195.286636453, rtol=1e-9)
