"""Responses, weights and options in the forms that users pass."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mlreg import (
    Bernoulli,
    ConvergenceError,
    DataError,
    FormulaError,
    LinearML,
    Logit,
    MLRegError,
    Probit,
)
from tests.support import load_dataset

BIRTHS = load_dataset("birthwt")[["low", "age", "lwt", "race", "ftv"]]
LOW = BIRTHS.low.to_numpy()
# R: coef(glm(low ~ age, binomial, MASS::birthwt))
COEFFICIENTS = [0.38458192, -0.05115294]


def recode_response(no, yes):
    return np.where(LOW, yes, no)


def fit_response(y, model=Logit, **options):
    return model.from_formula("y ~ age", BIRTHS.assign(y=y), **options).fit()


@pytest.mark.parametrize(
    ("y", "options", "event"),
    [
        (LOW.astype(bool), {}, "True"),
        (pd.array(LOW.astype(bool), "boolean"), {}, "True"),
        (LOW.astype("float32"), {}, "1"),
        (recode_response("no", "yes"), {}, "yes"),
        (recode_response("FALSE", "TRUE"), {}, "TRUE"),
        (recode_response("0", "1"), {}, "1"),
        (recode_response(np.resize(["No", " no", "NO "], 189), " Yes "), {}, "Yes"),
        (pd.Categorical(recode_response("well", "ill"), ["well", "ill"]), {}, "ill"),
        (
            pd.Categorical(recode_response("no", "yes"), ["yes", "no"]),
            {"event": "yes"},
            "yes",
        ),
        (recode_response("control", "case"), {"event": "case"}, "case"),
        (recode_response("Yes", "No"), {"event": "no"}, "No"),
        (recode_response(1, 2), {"event": 2}, "2"),
        (recode_response(2, 1), {"event": 1}, "1"),
        (recode_response(-1, 1), {"event": 1}, "1"),
        (1 - LOW, {"event": 0}, "0"),
    ],
)
def test_binary_response_encodings_give_equal_fits(y, options, event):
    result = fit_response(y, **options)
    assert_allclose(result.params, COEFFICIENTS, rtol=1e-7)
    assert f"y = {event} " in result.summary().as_text()
    expected = np.polyfit(BIRTHS.age, LOW, 1)[::-1]
    assert_allclose(fit_response(y, LinearML, **options).params, expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (recode_response(1, 2), {}, "1, 2.*event="),
        (recode_response(-1, 1), {}, "-1, 1.*event="),
        (recode_response("control", "case"), {}, "'case', 'control'.*event="),
        (
            pd.Categorical(recode_response("no", "yes"), ["yes", "no"]),
            {},
            "event='yes'",
        ),
        (pd.Categorical(LOW, [1, 0]), {}, "event=1"),
        (np.r_[9, LOW[1:]], {}, r"0, 1, 9.*subset=.*I\(y == 1\)"),
        (np.r_[9, LOW[1:]], {"event": 1}, "0, 1, 9"),
        (
            np.r_[["?"], recode_response("no", "yes")[1:]],
            {},
            r"'\?'.*I\(y == \"yes\"\)",
        ),
        (np.linspace(0, 1, 189), {}, "trials="),
        (LOW / 2, {}, "trials="),
        (
            recode_response("control", "case"),
            {"event": "cases"},
            "'cases' is not a value",
        ),
        (LOW, {"event": 2}, "2 is not a value"),
        (LOW / 2, {"trials": "age"}, "integers"),
        (LOW * 99, {"trials": "age"}, "99 of"),
        (LOW, {"trials": "ftv"}, "1 of 0"),
        (LOW, {"trials": "age", "event": 1}, "event="),
    ],
)
def test_ambiguous_response_raises(y, options, message):
    with pytest.raises(DataError, match=message):
        fit_response(y, **options)


@pytest.mark.parametrize("response", ["cbind(age, lwt)", "C(race)"])
def test_linear_model_rejects_matrix_or_factor_response(response):
    with pytest.raises(DataError, match="response"):
        LinearML.from_formula(f"{response} ~ ftv", BIRTHS)


def test_bernoulli_estimate_of_constant_response_is_at_bound():
    assert Bernoulli(["no"] * 5).fit().params["p"] == 0
    assert Bernoulli(np.ones(7)).fit().params["p"] == 1


@pytest.mark.parametrize("terms", ["race + ftv", "race:ftv", "0", "offset(age)"])
def test_bernoulli_rejects_formulas_other_than_one_factor(terms):
    with pytest.raises(FormulaError, match="y ~ g"):
        Bernoulli.from_formula(f"low ~ {terms}", BIRTHS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"freq_weights": BIRTHS.ftv - 1}, DataError, "negative"),
        ({"sampling_weights": -BIRTHS.age}, DataError, "negative"),
        ({"freq_weights": BIRTHS.age / 2}, DataError, "integers"),
        ({"freq_weights": "age", "sampling_weights": "lwt"}, DataError, "not both"),
        ({"weights": "age"}, TypeError, "freq_weights.*sampling_weights.*var_weights"),
        ({"freq_weight": "age"}, TypeError, "Did you mean 'freq_weights'"),
        ({"var_weights": "age"}, TypeError, "var_weights"),
        ({"subset": "age > 99"}, DataError, "no rows"),
        ({"subset": "age > 40"}, DataError, "more coefficients"),
    ],
)
def test_invalid_model_option_raises(options, error, message):
    with pytest.raises(error, match=message):
        fit_response(LOW, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"maxiter": 1}, ConvergenceError, "maxiter=1"),
        ({"maxiter": 2.5}, MLRegError, "maxiter"),
        ({"tol": 0}, MLRegError, "tol"),
        ({"information": "fisher"}, MLRegError, "'expected'"),
        ({"start_params": [0, 0, 0]}, MLRegError, "2 values"),
        ({"start_params": {"age": 0, "sex": 0}}, MLRegError, "'Intercept'"),
        ({"penalty": "firth"}, TypeError, "penalty"),
        ({"small_sample": True}, TypeError, "small_sample"),
    ],
)
def test_invalid_fit_option_raises(options, error, message):
    with pytest.raises(error, match=message):
        Probit.from_formula("low ~ age", BIRTHS).fit(**options)


@pytest.mark.parametrize(
    "start", [[5, -3], [-40, 0], [800, 10], {"age": 1, "Intercept": 0}]
)
def test_distant_start_params_converge_to_same_maximum(start):
    result = Logit.from_formula("low ~ age", BIRTHS).fit(start_params=start)
    assert_allclose(result.params, COEFFICIENTS, rtol=1e-7)


def test_renaming_returned_index_does_not_mutate_results():
    model = Logit.from_formula("low ~ age", BIRTHS)
    result = model.fit()
    result.params.index.name = "edited"
    for fitted in (result, model.fit()):
        assert fitted.params.index.name is None


def test_result_is_immutable():
    frame = BIRTHS.astype(float)
    result = Logit.from_formula("low ~ age", frame, freq_weights="ftv").fit()
    snapshot = pickle.loads(pickle.dumps(result))
    frame.iloc[:, :] = 1.0
    for returned in (result.params, result.bse, result.cov_params(), result.conf_int()):
        returned.iloc[0] = 0.0
        returned.index.name = "edited"
    assert result.summary().as_text() == snapshot.summary().as_text()
    assert_array_equal(result.resid_dev, snapshot.resid_dev)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    model=st.sampled_from([Logit, Probit, LinearML]),
    seed=st.integers(0, 999),
    power=st.integers(-12, 12),
    shift=st.sampled_from([0, 2000, -1e6, 1.7e9]),
    dtype=st.sampled_from(["int16", "float32", "Int64", "Float64", "object"]),
    levels=st.permutations([1, 2, 3]),
)
def test_fit_is_invariant_to_order_scale_shift_dtype_and_reference(
    model, seed, power, shift, dtype, levels
):
    formula = "low ~ age + lwt + ftv + C(race) * age"
    expected = model.from_formula(formula, BIRTHS).fit()
    transformed = BIRTHS.sample(frac=1, random_state=seed).assign(
        age=lambda f: f.age + shift,
        lwt=lambda f: f.lwt * 10.0**power,
        ftv=lambda f: f.ftv.astype(dtype),
        race=lambda f: pd.Categorical(f.race, levels),
    )
    actual = model.from_formula(formula, transformed).fit()
    assert_allclose(actual.llf, expected.llf, rtol=1e-11)
    assert_allclose(actual.fittedvalues.sort_index(), expected.fittedvalues, rtol=1e-8)
    names = ["lwt", "ftv"]
    assert_allclose(actual.tvalues[names], expected.tvalues[names], rtol=1e-8)
