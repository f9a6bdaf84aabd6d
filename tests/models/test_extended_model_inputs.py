"""The options and responses of count, categorical, censored and custom models."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from mlreg import (
    BinaryChoice,
    ConvergenceError,
    DataError,
    Derivatives,
    FormulaError,
    Likelihood,
    LinearML,
    Logit,
    MLModel,
    MLRegError,
    MLRegWarning,
    MNLogit,
    NegativeBinomial,
    OrderedLogit,
    Poisson,
    Probit,
    Tobit,
)
from tests.likelihoods.cases import (
    DATA,
    build_logit_function_model,
    build_normal_function_model,
)

GRADES = DATA.assign(
    grade=pd.Categorical.from_codes(DATA.grade, ["poor", "fair", "good", "fine"], True)
)


@pytest.mark.parametrize(
    ("model", "formula", "options", "error", "message"),
    [
        (Poisson, "real ~ x", {}, DataError, "real must be a non-negative count"),
        (Poisson, "g ~ x", {}, DataError, "must be numeric"),
        (Poisson, "count ~ x", {"exposure": "event"}, DataError, "must be positive"),
        (NegativeBinomial, "censored ~ x", {}, DataError, "must be integers"),
        (OrderedLogit, "g ~ x", {}, DataError, "ordered=True"),
        (OrderedLogit, "real ~ x", {}, DataError, "from 2 to 100 outcomes"),
        (MNLogit, "trials ~ x", {}, DataError, "but has 1"),
        (MNLogit, "g ~ x + offset(z)", {}, FormulaError, "no offset"),
        (Tobit, "real ~ x", {}, DataError, "between left=0.0 and right=None"),
        (Tobit, "censored ~ x", {"right": 1}, DataError, "right=1"),
        (Tobit, "censored ~ x", {"left": 3, "right": 2}, MLRegError, "must be less"),
        (Tobit, "censored ~ x", {"left": "z"}, MLRegError, "real number"),
        (BinaryChoice, "event ~ x", {"link": "probbit"}, MLRegError, "'probit'"),
        (BinaryChoice, "event ~ x", {"link": stats.t}, MLRegError, r"t\(4\)"),
        (
            BinaryChoice,
            "event ~ x",
            {"link": stats.poisson(1)},
            MLRegError,
            "continuous",
        ),
        (LinearML, "real ~ x", {"ancillary": {"sigma": "~ z"}}, MLRegError, "'sigma2'"),
        (LinearML, "real ~ x", {"ancillary": "~ z"}, MLRegError, "name to a formula"),
        (Probit, "event ~ x", {"ancillary": {"sigma": "~ z"}}, MLRegError, "'scale'"),
        (Poisson, "count ~ x", {"ancillary": {"alpha": "~ z"}}, MLRegError, "none"),
    ],
)
def test_invalid_response_or_option_raises(model, formula, options, error, message):
    with pytest.raises(error, match=message):
        model.from_formula(formula, DATA, **options).fit()


@pytest.mark.parametrize(
    ("formula", "options", "cov_type"),
    [
        ("count ~ x", {}, "nonrobust"),
        ("event ~ x", {}, "HC0"),
        ("real > 0 ~ x", {}, "HC0"),
        ("censored ~ x", {}, "HC0"),
        ("event ~ x", {"exposure": "w"}, "nonrobust"),
        ("event ~ x + offset(z)", {}, "nonrobust"),
    ],
)
def test_default_covariance_of_poisson(formula, options, cov_type):
    assert Poisson.from_formula(formula, DATA, **options).fit().cov_type == cov_type


@pytest.mark.parametrize("unit", [1e-9, 1e9, 1e10, 1e11, 1e12])
def test_scaling_poisson_response_changes_only_the_intercept(unit):
    unscaled = Poisson.from_formula("count ~ x + g", DATA).fit().params
    scaled = Poisson.from_formula(f"count * {unit} ~ x + g", DATA).fit().params
    assert_allclose(scaled - unscaled, [np.log(unit), 0, 0, 0], atol=1e-7)


def test_exposure_multiplies_predictions():
    result = Poisson.from_formula("count ~ 1", DATA, exposure="w").fit()
    rate = DATA["count"].sum() / DATA.w.sum()
    assert_allclose(result.predict({"w": [1, 10]}), [rate, 10 * rate])


@pytest.mark.parametrize("model", [OrderedLogit, MNLogit])
def test_prediction_columns_are_outcome_labels(model):
    result = model.from_formula("grade ~ x", GRADES).fit()
    predicted = result.predict(pd.DataFrame({"x": [0.5, np.nan]}))
    assert (
        list(predicted)
        == list(result.resid_pearson)
        == ["poor", "fair", "good", "fine"]
    )
    assert_allclose(predicted.sum(axis=1, skipna=False), [1, np.nan])
    proportions = model.from_formula("grade ~ 1", GRADES).fit().fittedvalues.iloc[0]
    assert_allclose(proportions, np.bincount(DATA.grade) / len(DATA))


def test_names_of_cuts_and_levels():
    ordered = OrderedLogit.from_formula("grade ~ x", GRADES).fit()
    assert list(ordered.ancillary.index) == ["poor|fair", "fair|good", "good|fine"]
    result = MNLogit.from_formula("relevel(g, 'b') ~ x", DATA).fit()
    assert list(result.params.index[::2]) == [("a", "Intercept"), ("c", "Intercept")]
    assert list(result.linear_predictor) == ["a", "c"]


@pytest.mark.parametrize("model", [OrderedLogit, MNLogit])
def test_unobserved_outcome_is_dropped(model):
    with pytest.warns(MLRegWarning, match="grade = 'fair'"):
        result = model.from_formula("grade ~ x", GRADES, subset="grade != 'fair'").fit()
    coded = model.from_formula("grade ~ x", DATA, subset="grade != 1").fit()
    assert_allclose(result.params, coded.params)


def test_two_outcome_models_equal_logit():
    logit = Logit.from_formula("event ~ x", DATA).fit().params
    assert_allclose(MNLogit.from_formula("event ~ x", DATA).fit().params, logit)
    ordered = OrderedLogit(DATA.event, DATA[["x"]]).fit()
    assert_allclose([-ordered.ancillary.estimate.item(), ordered.params.item()], logit)


def test_tobit_without_limits_is_linear():
    tobit = Tobit.from_formula("real ~ x", DATA, left=None).fit()
    linear = LinearML.from_formula("real ~ x", DATA).fit()
    assert_allclose(tobit.summary_frame(), linear.summary_frame(), rtol=1e-7)
    assert_allclose(tobit.fittedvalues, linear.fittedvalues)


def test_link_with_bounded_support():
    result = BinaryChoice.from_formula("event ~ 0 + g", DATA, link=stats.expon).fit()
    assert_allclose(result.params, -np.log1p(-DATA.groupby("g").event.mean()))


def test_sigma2_formula_estimates_group_variances():
    model = LinearML.from_formula("real ~ g", DATA, ancillary={"sigma2": "~ 0 + g"})
    result = model.fit()
    assert_allclose(
        np.exp(result.ancillary.estimate), DATA.groupby("g").real.var(ddof=0)
    )
    assert "Adjusted R²" not in result.summary().as_text()
    for name in "sigma2", "rsquared", "fvalue":
        with pytest.raises(MLRegError, match="sigma2 has a formula"):
            getattr(result, name)
    with pytest.raises(MLRegError, match="small_sample"):
        model.fit(small_sample=True)


def test_update_keeps_ancillary_formulas():
    def fit_formula(formula):
        return Probit.from_formula(formula, DATA, ancillary={"scale": "~ z"}).fit()

    updated = fit_formula("event ~ x").update(". ~ . + g")
    assert_allclose(updated.ancillary, fit_formula("event ~ x + g").ancillary)


def build_custom_model(loglike, **methods):
    cls = type("Custom", (Likelihood,), {"loglike": loglike, **methods})
    return MLModel.from_formula("real ~ x", DATA, likelihood=cls())


@pytest.mark.parametrize(
    ("loglike", "message"),
    [
        (lambda _, y, eta: -((y - eta) ** 2).sum(), "Custom.loglike .* a scalar"),
        (lambda _, y, eta: -((y[:, None] - eta) ** 2), r"shape \(150, 150\)"),
        (lambda _, y, eta: None, "return statement"),
        (
            lambda _, y, eta: -((np.log(y) - eta) ** 2),
            "nan in rows {}, {}".format(*DATA.index[DATA.real < 0]),
        ),
    ],
)
def test_invalid_loglike_output_raises(loglike, message):
    with pytest.raises(MLRegError, match=message):
        build_custom_model(loglike).fit()


def test_custom_derivatives_are_validated():
    def build_with_information(information):
        def derivatives(self, y, eta):
            return Derivatives(self.loglike(y, eta), [2 * (y - eta)], information)

        return build_custom_model(
            lambda _, y, eta: -((y - eta) ** 2), derivatives=derivatives
        )

    correct = build_with_information({(0, 0): 2.0}).fit()
    assert_allclose(correct.bse, build_with_information(None).fit().bse, rtol=1e-7)
    with pytest.raises(MLRegError, match=r"information\[0, 0\]"):
        build_with_information({(0, 0): 1.0}).fit()


def compute_loglike(data, a):
    return -((data.real - a) ** 2)


@pytest.mark.parametrize(
    ("start", "bounds", "message"),
    [
        ([0], None, "start must"),
        ({"a": np.nan}, None, "start must"),
        ({"a": 0}, {"b": (0, 1)}, "bounds contains 'b'"),
        ({"a": 0}, {"a": (1, 0)}, "low < high"),
        ({"a": 0}, {"a": 1}, "low < high"),
        ({"a": 0}, {"a": (1, 2)}, "not within"),
    ],
)
def test_invalid_start_or_bounds_raises(start, bounds, message):
    with pytest.raises(MLRegError, match=message):
        MLModel.from_function(compute_loglike, DATA, start, bounds)


def test_function_with_missing_values_raises():
    data = DATA.assign(real=DATA.real.mask(DATA.index == 7))
    with pytest.raises(ConvergenceError, match="nan in row 7"):
        MLModel.from_function(compute_loglike, data, {"a": 0}).fit()
    result = MLModel.from_function(
        compute_loglike, data, {"a": 0}, subset=data.real.notna()
    )
    assert result.fit().params.item() == pytest.approx(data.real.mean())


def test_function_receives_a_copy_of_all_rows(small_blocks):
    def compute_lagged_loglike(data, a):
        return -((data.real - a * data.real.shift(fill_value=0)) ** 2)

    data, lag = DATA.copy(), DATA.real.shift(fill_value=0)
    model = MLModel.from_function(compute_lagged_loglike, data, {"a": 0})
    data.loc[:, "real"] = 1.0
    assert model.fit().params.item() == pytest.approx(DATA.real @ lag / (lag @ lag))
    assert pickle.loads(
        pickle.dumps(MLModel.from_function(compute_loglike, DATA, {"a": 0}).fit())
    )


def test_function_has_no_null_model():
    result = build_normal_function_model(DATA).fit()
    assert "Null" not in result.summary().as_text()
    with pytest.raises(MLRegError, match="no null model"):
        result.pseudo_r2()


def test_binary_function_matches_logit():
    data = DATA.assign(event=DATA.event.map({0: "no", 1: "yes"}).mask(DATA.index < 5))
    result = build_logit_function_model(data, freq_weights="w").fit()
    logit = Logit.from_formula("event ~ x", data, freq_weights="w").fit()
    assert (result.nobs, result.n_dropped) == (logit.nobs, 5)
    for name in "aldrich_nelson", "mcfadden", "tjur":
        assert result.pseudo_r2(name) == pytest.approx(logit.pseudo_r2(name))
    new_data = pd.DataFrame({"x": [1, np.nan]}, ["p", "q"])
    pd.testing.assert_series_equal(result.predict(new_data), logit.predict(new_data))
    pd.testing.assert_series_equal(result.resid_dev, logit.resid_dev)
    for test in "wald_test", "lr_test", "lm_test":
        actual, expected = getattr(result, test)("b = 1"), getattr(logit, test)("x = 1")
        assert actual.statistic == pytest.approx(expected.statistic, rel=1e-6)
    actual, expected = result.get_prediction(new_data), logit.get_prediction(new_data)
    assert_allclose(actual.summary_frame(), expected.summary_frame(), rtol=1e-6)


def test_binary_function_outside_unit_interval_raises():
    def compute_probability(data, a):
        return special.expit(a) + data.x

    with pytest.raises(ConvergenceError, match="between 0 and 1"):
        BinaryChoice.from_function(compute_probability, DATA, "event", {"a": 0}).fit()
