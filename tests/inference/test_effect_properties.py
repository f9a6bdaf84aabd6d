"""Invariances of tables of estimates, and their values for degenerate fits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlreg
from mlreg import Bernoulli, LinearML, Logit, NegativeBinomial
from mlreg.formula.design_spec import DesignSpec
from tests.inference.effects_support import RHS, assert_tables_close
from tests.support import load_dataset

TABLE_FACTORIES = [
    lambda result: result.get_margeff(),
    lambda result: result.get_margeff("mean", "eydx", by="ui"),
    lambda result: result.get_margeff("median", by=["ui", "smoke"]),
    lambda result: result.predictive_margins({"age": [20, 30]}, by="race"),
    lambda result: result.get_prediction(load_dataset("birthwt").head()),
    lambda result: result.odds_ratios(variables="race"),
]


def fit_logit(formula, data, **options):
    return Logit.from_formula(formula, data, **options).fit()


def assert_all_tables_close(actual, expected):
    for create_table in TABLE_FACTORIES:
        assert_tables_close(create_table(actual), create_table(expected))


def test_frequency_weights_equal_repeated_rows():
    data = load_dataset("birthwt").assign(
        n=np.random.default_rng(0).integers(0, 4, 189)
    )
    repeated = data.loc[data.index.repeat(data.n)]
    assert_all_tables_close(
        fit_logit("low" + RHS, data, freq_weights="n"), fit_logit("low" + RHS, repeated)
    )


def test_each_trial_counts_as_a_row():
    data = load_dataset("birthwt")
    keys = ["smoke", "age", "lwt", "race", "ui"]
    groups = data.groupby(keys).low.agg(["sum", "size"]).reset_index()
    assert len(groups) < len(data)
    assert_all_tables_close(
        fit_logit("`sum`" + RHS, groups, trials="size"), fit_logit("low" + RHS, data)
    )


def test_tables_are_invariant_to_row_order_and_block_size(request):
    expected = fit_logit("low" + RHS, load_dataset("birthwt"))
    request.getfixturevalue("small_blocks")
    assert_all_tables_close(
        fit_logit("low" + RHS, load_dataset("birthwt").sort_values("race")), expected
    )


def test_margin_uses_sampling_weights():
    data = load_dataset("birthwt")
    result = fit_logit("low ~ smoke + age", data, sampling_weights="lwt")
    margin = result.predictive_margins().summary_frame().estimate.item()
    assert_allclose(margin, np.average(data.low, weights=data.lwt), rtol=1e-9)


def test_array_model_with_offset_matches_formula_model():
    data = load_dataset("birthwt").assign(one=1.0, o=lambda d: d.lwt / 100)
    formula = fit_logit("low ~ age + smoke + offset(o)", data)
    arrays = Logit(data.low, data[["one", "age", "smoke"]], offset=data.o).fit()
    for at in "overall", "mean":
        options = {"at": at, "variables": ["age", "smoke"]}
        assert_tables_close(
            arrays.get_margeff(**options), formula.get_margeff(**options)
        )
    assert list(arrays.get_margeff().summary_frame().index) == ["age", "smoke"]


@pytest.mark.parametrize("term", ["relevel(factor(race), 2)", "C(race, Treatment(2))"])
def test_odds_ratios_use_reference_level_of_formula(term):
    result = fit_logit(f"low ~ {term}", load_dataset("birthwt"))
    ratios = result.odds_ratios(variables="race").summary_frame()
    assert list(ratios.index) == ["race[T.1]", "race[T.3]"]
    assert_allclose(ratios.estimate, np.exp(result.params.iloc[1:]))


def test_factor_effect_builds_one_row_per_level(monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": np.arange(3000) % 200, "x": rng.random(3000)})
    result = LinearML.from_formula("I(x^3 + g) ~ C(g) + log(x)", data).fit()
    row_counts, build_matrix = [], DesignSpec.build_matrix

    def record_row_count(self, variables, row_count, *args, **options):
        row_counts.append(row_count)
        return build_matrix(self, variables, row_count, *args, **options)

    monkeypatch.setattr(DesignSpec, "build_matrix", record_row_count)
    frame = result.get_margeff(variables="g").summary_frame()
    assert sum(row_counts) == 200
    assert_allclose(frame.estimate, result.params.iloc[1:200])
    assert_allclose(frame.std_error, result.bse.iloc[1:200])


def test_step_function_has_no_derivative():
    result = fit_logit("low ~ I(age > 25) + lwt", load_dataset("birthwt"))
    table = result.get_margeff()
    assert table.summary_frame().estimate.isna().tolist() == [True, False]
    assert "pair of values" in " ".join(repr(table).split())
    pair = result.odds_ratios(variables={"age": (20, 30)}).summary_frame()
    assert_allclose(pair.estimate, np.exp(result.params.iloc[1]))


@pytest.mark.parametrize("term", ["ifelse(b, z, 0)", "offset(ifelse(b, z, 0))"])
def test_assignment_that_requires_missing_values_names_both_variables(term):
    data = load_dataset("birthwt").assign(
        b=lambda d: d.smoke == 1, z=lambda d: d.lwt.where(d.b) / 100
    )
    result = fit_logit(f"low ~ {term} + log(age)", data)
    message = r"Setting 'b' requires 'z' in rows where it is missing.*variables="
    with pytest.raises(mlreg.DataError, match=message):
        result.get_margeff()
    with pytest.raises(mlreg.DataError, match=message):
        result.predictive_margins({"b": True, "age": 20})
    with pytest.raises(mlreg.DataError, match=r"log\(age\) is"):
        result.predictive_margins({"b": True, "age": 0})
    actual = result.get_margeff({"z": 1}, variables="b").summary_frame().estimate
    low, high = (result.predict(data.assign(b=b, z=1.0)).mean() for b in (False, True))
    assert_allclose(actual, high - low)


def test_only_estimates_that_depend_on_aliased_column_are_nan():
    data = load_dataset("birthwt").assign(months=lambda d: 12 * d.age)
    with pytest.warns(mlreg.CollinearityWarning):
        result = fit_logit("low ~ age + months + lwt", data)
    full_rank = fit_logit("low ~ age + lwt", data)
    for table in (
        result.get_margeff(variables=["age", "months"]),
        result.predictive_margins({"age": 20}),
        result.t_test("age, months"),
        result.delta_method(["exp(age)", "exp(months)"]),
        result.get_prediction({"age": 20, "months": 1, "lwt": 100}),
    ):
        assert table.summary_frame().isna().all(axis=None)
    assert_tables_close(result.t_test("age + 12*months"), full_rank.t_test("age"))
    assert_tables_close(
        result.delta_method("exp(lwt)"), full_rank.delta_method("exp(lwt)")
    )
    assert_tables_close(
        result.get_margeff(variables="lwt"), full_rank.get_margeff(variables="lwt")
    )
    assert_tables_close(result.get_prediction(data), full_rank.get_prediction(data))


def test_effects_under_quasi_complete_separation():
    data = load_dataset("birthwt").assign(rare=lambda d: (d.lwt > 200) * 1)
    with pytest.warns(mlreg.SeparationWarning):
        result = fit_logit("low ~ rare + age", data)
    unseparated = fit_logit("low ~ age", data[data.rare == 0])
    columns = ["estimate", "std_error"]
    actual = result.get_margeff().summary_frame()[columns]
    expected = unseparated.get_margeff().summary_frame()[columns]
    assert_allclose(
        actual.loc["age"], expected.loc["age"] * (1 - data.rare.mean()), 1e-7
    )
    assert_allclose(actual.estimate["rare"], -unseparated.predict(data).mean(), 1e-7)
    assert np.isnan(actual.std_error["rare"])
    predicted = result.get_prediction().summary_frame()
    assert (predicted.estimate[data.rare == 1] == 0).all()
    assert predicted.conf_high.isna().equals(data.rare == 1)
    assert result.t_test("rare").summary_frame().estimate.item() == -np.inf
    ratio = result.odds_ratios(method="profile").summary_frame().loc["rare"]
    assert ratio.estimate == ratio.conf_low == 0 < ratio.conf_high < np.inf
    assert np.isnan(result.delta_method("exp(rare)").summary_frame().std_error.item())
    with pytest.raises(mlreg.MLRegError, match="not finite"):
        result.get_margeff().wald_test("rare")


def test_perfect_fit_has_effects_but_no_standard_errors():
    data = load_dataset("birthwt").assign(y=lambda d: 2.0 * d.age)
    frame = LinearML.from_formula("y ~ age", data).fit().get_margeff().summary_frame()
    assert_allclose(frame.estimate, 2)
    assert frame.drop(columns="estimate").isna().all(axis=None)


def test_parameter_at_bound_affects_only_dependent_estimates():
    data = load_dataset("mroz")
    result = NegativeBinomial.from_formula("educ ~ age", data).fit()
    assert result.ancillary.estimate.item() == 0
    poisson = mlreg.Poisson.from_formula("educ ~ age", data).fit()
    assert_tables_close(result.get_margeff(), poisson.get_margeff())
    assert_tables_close(result.rate_ratios(), poisson.rate_ratios())
    assert np.isnan(result.t_test("alpha").summary_frame().std_error.item())


def test_bernoulli_effects_match_saturated_logit():
    result = Bernoulli.from_formula("low ~ race", load_dataset("birthwt")).fit()
    saturated = fit_logit("low ~ C(race)", load_dataset("birthwt"))
    assert_tables_close(result.get_margeff(), saturated.get_margeff())
    new_data = {"race": [1, 2, 3]}
    actual = result.get_prediction(new_data).summary_frame()
    expected = saturated.get_prediction(new_data).summary_frame()
    assert_allclose(actual, expected, rtol=1e-7)


def test_firth_odds_ratios_use_penalised_profile_likelihood():
    formula = "case ~ age + oc + vic + vicl + vis + dia"
    result = Logit.from_formula(formula, load_dataset("sex2")).fit(penalty="firth")
    frame = result.odds_ratios().summary_frame()
    assert_allclose(frame[["conf_low", "conf_high"]], np.exp(result.conf_int()), 1e-7)
    assert_allclose(frame.p_value, result.pvalues, rtol=1e-6)
    margin = result.predictive_margins().summary_frame().estimate
    assert_allclose(margin, result.predict().mean())
