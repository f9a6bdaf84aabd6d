"""Intervals stay within the range of their estimate, and tests state their null."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import mlreg
from mlreg import (
    Bernoulli,
    BinaryChoice,
    LinearML,
    Logit,
    MLModel,
    MLRegError,
    MNLogit,
    NegativeBinomial,
    OrderedProbit,
    Poisson,
    Probit,
    Tobit,
)
from tests.support import load_dataset, load_reference

BIRTHS = load_dataset("birthwt")
LOGIT_RESULT = Logit.from_formula("low ~ smoke + age", BIRTHS).fit()
INTERVAL_COLUMNS = ["conf_low", "conf_high"]
CRITICAL_Z = stats.norm.isf(0.025)


@pytest.mark.parametrize("name", ["logit", "probit", "cloglog", "poisson"])
def test_margin_intervals_match_marginaleffects(name):
    if name == "poisson":
        model = Poisson.from_formula("ftv ~ ht + age + lwt", BIRTHS)
    else:
        model = BinaryChoice.from_formula("low ~ ht + age + lwt", BIRTHS, link=name)
    margins = model.fit(information="expected").predictive_margins({"ht": [0, 1]})
    for column, expected in load_reference("reporting")["margins"][name].items():
        assert_allclose(margins.summary_frame()[column], expected, rtol=1e-6)


def test_rare_risk_has_the_closed_form_logit_interval():
    data = {"x": np.repeat([0, 1], 200), "y": [1] + [0] * 199 + [1] * 3 + [0] * 197}
    margins = Logit.from_formula("y ~ x", data).fit().predictive_margins({"x": [0, 1]})
    expected = special.expit(
        -np.log(199) + np.array([-CRITICAL_Z, CRITICAL_Z]) * np.sqrt(1 + 1 / 199)
    )
    assert_allclose(
        margins.summary_frame()[INTERVAL_COLUMNS].iloc[0], expected, rtol=1e-6
    )
    doubled = margins.t_test("2 * x[0]").summary_frame()
    assert_allclose(doubled[INTERVAL_COLUMNS].iloc[0], 2 * expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "response", "options"),
    [
        (Probit, "low", {"ancillary": {"scale": "~ smoke"}}),
        (NegativeBinomial, "ptl", {}),
        (Tobit, "I(1000 * ptl)", {}),
        (Tobit, "I(1000 * ptl)", {"ancillary": {"sigma": "~ smoke"}}),
        (OrderedProbit, "ptl", {}),
        (MNLogit, "race", {}),
        (LinearML, "bwt", {}),
    ],
)
def test_margin_at_one_point_has_the_interval_of_its_prediction(
    model, response, options
):
    result = model.from_formula(f"{response} ~ smoke + lwt", BIRTHS, **options).fit()
    point = {"smoke": 1, "lwt": [100, 250]}
    prediction = result.get_prediction(point)
    expected = prediction.summary_frame()[INTERVAL_COLUMNS]
    assert_allclose(
        result.predictive_margins(point).summary_frame()[INTERVAL_COLUMNS],
        expected,
        1e-6,
    )
    combinations = prediction.t_test(np.eye(len(expected))).summary_frame()
    assert_allclose(combinations[INTERVAL_COLUMNS], expected, 1e-6)


def test_bounded_parameter_has_no_interval_beyond_its_bound():
    def compute_loglike(data, mu):
        return stats.norm.logpdf(data.y, mu)

    data, bounds = {"y": [0.0, 0.2, 0.1, 0.1]}, {"mu": (0, None)}
    result = MLModel.from_function(compute_loglike, data, {"mu": 1.0}, bounds).fit()
    assert_allclose(result.conf_int(), [[0, 0.1 + CRITICAL_Z / 2]], 1e-6)
    assert_allclose(
        result.t_test("mu").summary_frame()[INTERVAL_COLUMNS],
        [[0, 0.1 + CRITICAL_Z / 2]],
        1e-6,
    )


@pytest.mark.parametrize(
    "call",
    [
        LOGIT_RESULT.conf_int,
        LOGIT_RESULT.summary,
        LOGIT_RESULT.summary_frame,
        LOGIT_RESULT.plot_coefficients,
        LOGIT_RESULT.plot_calibration,
        LOGIT_RESULT.odds_ratios,
        LOGIT_RESULT.get_margeff().summary,
        lambda alpha: LOGIT_RESULT.conf_int(alpha, "profile"),
        lambda alpha: LOGIT_RESULT.plot_profile("age", alpha),
        lambda alpha: LOGIT_RESULT.plot_effect("age", alpha=alpha),
        lambda alpha: mlreg.compare([LOGIT_RESULT], alpha=alpha),
        lambda alpha: (
            Bernoulli.from_formula("low ~ 1", BIRTHS).fit().conf_int(alpha, "exact")
        ),
    ],
)
def test_confidence_level_as_alpha_raises(call):
    with pytest.raises(MLRegError, match=r"For a 95% interval, pass alpha=0\.05\."):
        call(alpha=0.95)


@pytest.mark.parametrize(
    ("expression", "function", "null"),
    [
        ("exp(smoke)", np.exp, 1),
        (lambda params: math.exp(params["smoke"]), np.exp, 1),
        ("plogis(smoke)", special.expit, 0.5),
        ("100 * (exp(smoke) - 1)", lambda b: 100 * np.expm1(b), 0),
        ("2 * smoke", lambda b: 2 * b, 0),
    ],
)
def test_monotone_function_inherits_the_test_and_interval(expression, function, null):
    table, expected = (
        LOGIT_RESULT.delta_method(expression),
        LOGIT_RESULT.summary_frame().loc["smoke"],
    )
    actual = table.summary_frame().iloc[0]
    assert_allclose(
        actual[INTERVAL_COLUMNS], function(expected[INTERVAL_COLUMNS]), 1e-7
    )
    assert_allclose(actual.p_value, expected.p_value, 1e-6)
    for summary in table.summary(), mlreg.compare([table]):
        assert f"The null value is {null} for" in summary.as_text()


@pytest.mark.parametrize(
    "expression", ["smoke / age", "plogis(Intercept + smoke) - plogis(Intercept)"]
)
def test_signed_function_has_a_symmetric_interval(expression):
    row = LOGIT_RESULT.delta_method(expression).summary_frame().iloc[0]
    assert_allclose(
        row[INTERVAL_COLUMNS],
        row.estimate + np.array([-CRITICAL_Z, CRITICAL_Z]) * row.std_error,
    )
    assert_allclose(row.statistic, row.estimate / row.std_error)


@pytest.mark.parametrize("null", [[2, 0], {"exp(smoke)": 2}])
def test_null_value_can_be_set(null):
    table = LOGIT_RESULT.delta_method(["exp(smoke)", "age"], null=null)
    expected = (LOGIT_RESULT.params - [0, np.log(2), 0]) / LOGIT_RESULT.bse
    assert_allclose(table.summary_frame().statistic, expected.iloc[1:], 1e-6)
    assert "The null value is 2 for 'exp(smoke)'" in table.summary().notes[0]


@pytest.mark.parametrize("null", ["1", [1, 2], np.nan, {"exp(age)": 1}])
def test_invalid_null_value_raises(null):
    with pytest.raises(MLRegError, match="null"):
        LOGIT_RESULT.delta_method("exp(smoke)", null=null)


def test_standard_deviation_has_a_log_interval_and_no_default_test():
    table = (
        LinearML.from_formula("y ~ 1", {"y": [-1, 1]})
        .fit()
        .delta_method("sqrt(sigma2)")
    )
    row = table.summary_frame().iloc[0]
    assert_allclose(
        row[INTERVAL_COLUMNS], np.exp([-CRITICAL_Z / 2, CRITICAL_Z / 2]), 1e-7
    )  # var(log σ) = 1 / 2n.
    assert np.isnan(row.p_value)
    assert "pass null=" in table.summary().notes[0]


@pytest.mark.parametrize(
    "response",
    [
        "log(bwt)",
        "np.log1p(bwt)",
        "log(pmax(1, bwt))",
        "I(100 * log10(bwt))",
        "I(log(bwt) - log(lwt))",
        "I(log(bwt) / log(2) - 1)",
        "scale(log(bwt + (race %in% 1)))",
    ],
)
def test_ratio_of_mean_logs_raises(response):
    result = LinearML.from_formula(f"{response} ~ smoke", BIRTHS).fit()
    at = {"smoke": [0, 1]}
    for table in result.predictive_margins(at), result.get_prediction(at):
        with pytest.raises(MLRegError, match=r'contrast\("difference"\)'):
            table.contrast("ratio")
        assert_allclose(
            table.contrast().summary_frame().estimate, result.params["smoke"]
        )


@pytest.mark.parametrize(
    "response",
    ["I(bwt / log(age))", "I(bwt * log(2))", "I(1 / log(bwt))", "exp(log(bwt))"],
)
def test_response_that_only_contains_a_log_has_ratios(response):
    result = LinearML.from_formula(f"{response} ~ smoke", BIRTHS).fit()
    at = {"smoke": [0, 1]}
    expected = result.params.sum() / result.params["Intercept"]
    for table in result.predictive_margins(at), result.get_prediction(at):
        assert_allclose(table.contrast("ratio").summary_frame().estimate, expected)


def test_ratio_of_log_odds_raises():
    with pytest.raises(MLRegError, match="link scale"):
        LOGIT_RESULT.get_prediction({"smoke": [0, 1], "age": 30}, "linear").contrast(
            "ratio"
        )
