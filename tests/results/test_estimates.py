"""Tables of estimates: tests, contrasts, argument validation, comparisons and plots."""

import pickle
import tracemalloc

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import mlreg
from mlreg import LinearML, Logit, MLRegError, MNLogit, Probit, compare
from tests.inference.effects_support import assert_tables_close
from tests.support import load_dataset

matplotlib.use("Agg")

DATA = load_dataset("birthwt")
LOGIT_RESULT = Logit.from_formula("low ~ smoke * age + log(lwt) + C(race)", DATA).fit()
LINEAR_RESULT = LinearML.from_formula("bwt ~ age + C(race)", DATA).fit(
    small_sample=True
)


def test_t_test_estimates_linear_combinations():
    frame = LOGIT_RESULT.t_test("age + smoke:age = 1, 10*age").summary_frame()
    matrix = np.zeros((2, 7))
    matrix[0, [2, 6]], matrix[1, 2] = 1, 10
    errors = np.sqrt(np.diag(matrix @ LOGIT_RESULT.cov_params().to_numpy() @ matrix.T))
    assert_allclose(frame.estimate, matrix @ LOGIT_RESULT.params)
    assert_allclose(frame.statistic, (matrix @ LOGIT_RESULT.params - [1, 0]) / errors)
    assert_allclose(
        LINEAR_RESULT.t_test(np.eye(4)).summary_frame(), LINEAR_RESULT.summary_frame()
    )


def test_ancillary_parameters_are_on_their_reported_scale():
    sigma2, std_error = LINEAR_RESULT.ancillary.loc["sigma2", ["estimate", "std_error"]]
    sigma = (
        LINEAR_RESULT.delta_method({"sigma": "sqrt(sigma2)"})
        .summary_frame()
        .loc["sigma"]
    )
    assert_allclose(sigma[:2], [sigma2**0.5, std_error / 2 / sigma2**0.5], rtol=1e-8)
    assert_allclose(LINEAR_RESULT.t_test("sigma2").summary_frame().std_error, std_error)


def test_single_ancillary_parameter_is_tested_on_log_scale():
    result = LinearML.from_formula("bwt ~ age", DATA).fit()
    sigma2, std_error = result.ssr / len(DATA), np.sqrt(2 / len(DATA))
    frame = result.t_test("sigma2 = 4e5, sigma2, -2 * sigma2 = -8e5").summary_frame()
    z = np.log(sigma2 / 4e5) / std_error
    assert_allclose(frame.statistic, [z, np.nan, -z])
    assert_allclose(frame.p_value.iloc[0], result.wald_test("sigma2 = 4e5").pvalue)
    interval = sigma2 * np.exp(np.array([-1, 1]) * 1.959963985 * std_error)
    assert_allclose(
        frame[["conf_low", "conf_high"]], [interval, interval, -2 * interval[::-1]]
    )


def test_compare_orders_ancillary_parameters_last():
    results = [LinearML.from_formula(f"bwt ~ {x}", DATA).fit() for x in ("age", "lwt")]
    text = compare(results).as_text()
    assert text.index("age") < text.index("lwt") < text.index("sigma2")


def test_compare_attributes_caveats_to_columns():
    model = Logit.from_formula("low ~ smoke", DATA)
    results = [model.fit(), model.fit(penalty="firth")]
    results.append(results[0].with_cov("cluster", groups="age"))
    for columns in results, [fit.odds_ratios() for fit in results]:
        text = " ".join(compare(columns).as_text().split())
        assert "(2): The fit is by Firth's" in text
        assert "(3): Standard errors are clustered by 'age'" in text
    assert "Firth" in str(results[1].get_margeff())


def test_delta_method_accepts_vector_function():
    assert_tables_close(LOGIT_RESULT.delta_method(np.exp), LOGIT_RESULT.odds_ratios())
    assert_allclose(
        LOGIT_RESULT.delta_method(np.exp).cov_params(),
        LOGIT_RESULT.odds_ratios().cov_params(),
        1e-7,
    )


def test_ratios_are_tested_on_the_log_scale():
    ratios = LOGIT_RESULT.odds_ratios(alpha=0.1)
    frame = ratios.summary_frame()
    assert_allclose(
        frame[["conf_low", "conf_high"]], np.exp(LOGIT_RESULT.conf_int(0.1))
    )
    assert_allclose(frame.p_value, LOGIT_RESULT.pvalues)
    assert_allclose(ratios.wald_test("smoke = 1").pvalue, LOGIT_RESULT.pvalues["smoke"])
    actual = ratios.t_test("C(race)[T.3] = 2*C(race)[T.2]").summary_frame()
    expected = LOGIT_RESULT.odds_ratios(
        "C(race)[T.3] - C(race)[T.2] = log(2)", alpha=0.1
    )
    assert_allclose(actual, expected.summary_frame())
    assert list(actual.index) == ["C(race)[T.3] / C(race)[T.2] = 2"]


def test_odds_ratios_account_for_interaction():
    table = LOGIT_RESULT.odds_ratios(variables={"age": (25, 35)}, at={"smoke": [0, 1]})
    assert_tables_close(
        table, LOGIT_RESULT.odds_ratios("10*age, 10*age + 10*smoke:age")
    )


def test_contrasts_and_wald_test_of_margins_match_coefficients():
    margins = LINEAR_RESULT.predictive_margins({"race": [1, 2, 3]})
    assert "p_value" not in margins.summary_frame()
    assert_allclose(
        margins.contrast().summary_frame(), LINEAR_RESULT.summary_frame().iloc[2:]
    )
    assert_allclose(
        margins.contrast().cov_params(), LINEAR_RESULT.cov_params().iloc[2:, 2:]
    )
    test = margins.wald_test("race[1] = race[2], race[1] = race[3]")
    b, v = LINEAR_RESULT.params.iloc[2:], LINEAR_RESULT.cov_params().iloc[2:, 2:]
    assert_allclose(test.statistic, b @ np.linalg.solve(v, b) / 2)
    assert (test.df, test.df_denom) == (2, 185)


def test_contrasts_within_groups_match_marginal_effects():
    margins = LOGIT_RESULT.predictive_margins({"smoke": [0, 1]}, by="race")
    effects = LOGIT_RESULT.get_margeff(variables="smoke", by="race")
    assert_tables_close(margins.contrast(within="race"), effects)
    difference = margins.t_test("race[2]:smoke[1] - race[2]:smoke[0]").summary_frame()
    assert_allclose(difference, effects.summary_frame().loc[2])


def test_predictions_preserve_index_and_are_immutable():
    new_data = DATA.head(3).astype(float).set_axis(list("abc"))
    new_data.loc["b", "age"] = np.nan
    table = LOGIT_RESULT.get_prediction(new_data)
    expected = table.summary_frame(0.1)
    assert expected.estimate.equals(LOGIT_RESULT.predict(new_data))
    new_data.iloc[0, 1] = 99
    edited = table.summary_frame()
    edited.iloc[:] = 0
    assert pickle.loads(pickle.dumps(table)).summary_frame(0.1).equals(expected)
    assert_allclose(
        np.sqrt(np.diag(table.cov_params())), table.summary_frame().std_error
    )
    difference = table.t_test("c - a").summary_frame().estimate.item()
    assert_allclose(difference, expected.estimate["c"] - expected.estimate["a"])


def test_predictions_do_not_store_jacobian():
    data = pd.DataFrame({"g": np.arange(20_000) % 200, "y": np.sin(np.arange(20_000))})
    result = LinearML.from_formula("y ~ C(g)", data).fit()
    tracemalloc.start()
    table = result.get_prediction(data)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20_000 * 200 * 8 / 4
    assert len(repr(table).splitlines()) < 30
    with pytest.raises(MLRegError, match="at most 10,000"):
        table.cov_params()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.get_margeff(variables="agee"), "Did you mean 'age'"),
        (lambda result: result.get_margeff(variables={"age": 3}), "pair of values"),
        (lambda result: result.get_margeff(variables=[]), "at least 1 model variable"),
        (lambda result: result.get_margeff(at="means"), "'mean'"),
        (lambda result: result.get_margeff(at=3), "mapping"),
        (lambda result: result.get_margeff(method="dxdy"), "'dydx'"),
        (lambda result: result.get_margeff(by="nothing"), "'nothing'"),
        (lambda result: result.predictive_margins({"race": 4}), "not among its levels"),
        (lambda result: result.predictive_margins({"lwt": 0}), "lwt = 0"),
        (lambda result: result.predictive_margins({"age": np.nan}), "can't be set"),
        (lambda result: result.predictive_margins({"age": np.inf}), "a finite value"),
        (lambda result: result.predictive_margins({"age": "old"}), "must hold numbers"),
        (lambda result: result.predictive_margins({"age": []}), "distinct values"),
        (
            lambda result: result.predictive_margins({"age": 1}, by="age"),
            "both at and by",
        ),
        (lambda result: result.predictive_margins().contrast(), "at least two rows"),
        (lambda result: result.get_margeff().contrast("ratio"), "differ in sign"),
        (lambda fit: fit.get_margeff().contrast(within="race"), "within contains"),
        (lambda result: result.odds_ratios(variables="smoke"), "depends on 'age'"),
        (lambda result: result.odds_ratios(variables="lwt"), "its starting value"),
        (lambda result: result.odds_ratios(at={"age": 1}), "variables="),
        (lambda result: result.odds_ratios().t_test("age"), "log scale"),
        (lambda result: result.odds_ratios(alpha=5), "alpha"),
        (lambda result: result.with_cov("HC0").odds_ratios(method="profile"), "robust"),
        (lambda result: result.delta_method("__import__('os')"), "no coefficient"),
        (lambda result: result.delta_method("age age"), "can't be parsed"),
        (
            lambda result: result.delta_method("(" * 999 + "age" + ")" * 999),
            "can't be parsed",
        ),
        (lambda result: result.delta_method(lambda b: None), "must return a number"),
        (lambda result: result.plot_effect("age", by="age"), "must differ"),
        (lambda result: compare([result.model]), r"fit\(\)"),
        (lambda result: compare([result], stats=["aicc"]), "Did you mean 'aic'"),
    ],
)
def test_invalid_argument_raises(call, message):
    with pytest.raises(MLRegError, match=message):
        call(LOGIT_RESULT)


def test_only_homoskedastic_logit_has_odds_ratios():
    assert not hasattr(Probit.from_formula("low ~ age", DATA).fit(), "odds_ratios")
    scaled = Logit.from_formula("low ~ lwt", DATA, ancillary={"scale": "~ smoke"}).fit()
    with pytest.raises(MLRegError, match="scale formula"):
        scaled.odds_ratios()


def test_compare_results():
    text = compare(
        {"logit": LOGIT_RESULT, "linear": LINEAR_RESULT}, drop="Intercept"
    ).as_text()
    for substring in (
        f"({LOGIT_RESULT.bse['smoke']:.3f})",
        f"{LOGIT_RESULT.aic:.3f}",
        "sigma2",
        "R²",
    ):
        assert substring in text
    assert "Intercept" not in text
    assert "AIC" not in compare([LOGIT_RESULT], stats={"nobs": "N"}).as_text()


def test_compare_crude_and_adjusted_ratios():
    def compute_ratios(rhs):
        return Logit.from_formula(f"low ~ {rhs}", DATA).fit().odds_ratios()

    table = compare(
        [[compute_ratios("smoke"), compute_ratios("ht")], compute_ratios("smoke + ht")]
    )
    lines = table.as_text().splitlines()
    assert lines[0] == "Odds ratios for low = 1"
    smoke_index = next(i for i, line in enumerate(lines) if line.startswith("smoke"))
    assert f"{30 * 86 / (44 * 29):.3f}" in lines[smoke_index]
    assert "[1.081, 3.783]" in lines[smoke_index + 1]


def test_compare_models_with_several_outcomes():
    result = MNLogit.from_formula("race ~ age", DATA).fit()
    text = compare([result, LOGIT_RESULT.odds_ratios()]).as_text()
    assert text.index("log(lwt)") < text.index("\n2 ")
    assert "(2): Odds ratios for low = 1." in text
    assert (
        "race[3]"
        in compare([result.get_margeff(), LOGIT_RESULT.get_margeff()]).as_text()
    )


def create_axes():
    return Figure().add_subplot()


def test_plot_coefficients():
    ax = LOGIT_RESULT.plot_coefficients(ax=create_axes())
    assert [t.get_text() for t in ax.get_yticklabels()] == list(
        LOGIT_RESULT.params.index[1:]
    )
    assert (
        LOGIT_RESULT.odds_ratios().plot_coefficients(ax=create_axes()).get_xscale()
        == "log"
    )


def test_plot_effect_draws_the_margins():
    ax = LOGIT_RESULT.plot_effect("age", by="smoke", ax=create_axes())
    x, y = ax.lines[1].get_data()
    assert (x[0], x[-1]) == (14, 45)
    assert_allclose(y[0], LOGIT_RESULT.predict(DATA.assign(age=14, smoke=1)).mean())
    assert "P(low = 1)" in ax.get_ylabel()
    for by, count in ("lwt", 3), ("ui", 2):
        assert (
            len(LOGIT_RESULT.plot_effect("race", by=by, ax=create_axes()).lines)
            == count
        )
    multinomial = MNLogit.from_formula("race ~ age + smoke", DATA).fit()
    assert len(multinomial.plot_effect("age", by="smoke", ax=create_axes()).lines) == 6


def test_function_model_supports_only_delta_method():
    def compute_loglike(data, mu):
        return -0.5 * (data.age - mu) ** 2

    result = mlreg.MLModel.from_function(
        compute_loglike, DATA, start={"mu": 20.0}
    ).fit()
    doubled = result.delta_method("2 * mu").summary_frame().iloc[0]
    assert_allclose(doubled[:2], [2 * DATA.age.mean(), 2 / np.sqrt(189)], rtol=1e-6)
    for method in result.get_margeff, result.get_prediction, result.predictive_margins:
        with pytest.raises(MLRegError, match="delta_method"):
            method()
