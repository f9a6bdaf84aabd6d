"""Cut-points act as an implicit intercept when columns are centred or dropped."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlreg
from mlreg import CollinearityWarning, DataError, OrderedLogit, OrderedProbit
from tests.support import load_dataset, load_reference

MODELS = {"logit": OrderedLogit, "probit": OrderedProbit}
# Uncentred and centred versions of the terms, with the same last coefficient.
TERMS = {
    "year": (
        "year + I(year^2) + I(year^3)",
        "I(year - 2005) + I((year - 2005)^2) + I((year - 2005)^3)",
    ),
    "second": ("I(second + 1.7e9)", "second"),
}


def simulate_data(row_count):
    rng = np.random.default_rng(1)
    year, second = rng.integers(1995, 2016, row_count), rng.integers(0, 60, row_count)
    x, g = rng.normal(size=row_count), rng.choice([*"abc"], row_count)
    latent = x + (g == "b") + ((year - 2005) / 10) ** 3 + second / 60
    y = np.digitize(latent + rng.logistic(size=row_count), [-0.5, 1, 2])
    columns = {"year": year, "second": second, "x": x, "g": g}
    return pd.DataFrame({"y": y, **columns, "id": np.arange(row_count) % 30})


DATA = simulate_data(400)
NEW_DATA = DATA.head(4).assign(year=[1990, 2000, 2005, 2020], second=[-5, 0, 30, 90])
MROZ = load_dataset("mroz").assign(
    kids=lambda d: d.kidsge6.clip(upper=3),
    g=lambda d: np.array([*"abcd"])[np.digitize(d.educ, [12, 13, 16])],
    three=3,
)


@cache
def fit_ordered(link, terms):
    return MODELS[link].from_formula(f"y ~ {terms}", DATA).fit()


@pytest.fixture(params=[(k, v) for k in MODELS for v in TERMS], ids="-".join)
def case(request):
    return request.param


@pytest.fixture
def results(case):
    return [fit_ordered(case[0], f"g + x + {terms}") for terms in TERMS[case[1]]]


def assert_results_close(results, get_values, rtol=1e-7):
    raw, centred = (np.asarray(get_values(result), float) for result in results)
    assert np.isfinite(centred).all()
    assert_allclose(raw, centred, rtol=rtol, atol=1e-12)


def get_estimates(estimates):
    return estimates.summary_frame()[["estimate", "std_error", "conf_low", "conf_high"]]


def get_last_label(result):
    return result.params.index[-1]


def test_estimates_are_shift_invariant(results):
    assert_results_close(results, lambda r: [r.llf, r.llnull, r.df_model], 1e-12)
    assert_results_close(
        results, lambda r: r.summary_frame().loc[["g[T.b]", "x", get_last_label(r)]]
    )
    assert_results_close(
        results,
        lambda r: r.conf_int(method="profile").loc[["x", get_last_label(r)]],
        1e-6,
    )


@pytest.mark.parametrize(
    ("cov_type", "options"), [("HC0", {}), ("cluster", {"groups": "id"})]
)
def test_robust_covariances_are_shift_invariant(results, cov_type, options):
    robust = [result.with_cov(cov_type, **options) for result in results]
    assert_results_close(robust, lambda r: r.bse[["x", get_last_label(r)]])
    assert_results_close(
        robust, lambda r: r.lm_test(f"`{get_last_label(r)}` = 0").statistic
    )


def test_predictions_are_shift_invariant(results, tmp_path):
    assert_results_close(results, lambda r: r.fittedvalues)
    assert_results_close(results, lambda r: get_estimates(r.get_prediction(NEW_DATA)))
    results[0].save(tmp_path / "raw.json")
    loaded = mlreg.load(tmp_path / "raw.json")
    assert_results_close([loaded, results[1]], lambda r: r.predict(NEW_DATA))
    assert_results_close(
        [loaded, results[1]], lambda r: get_estimates(r.get_prediction(NEW_DATA))
    )
    assert_results_close(
        [loaded, results[0]],
        lambda r: get_estimates(r.get_prediction(NEW_DATA, "linear")),
    )


def test_margins_are_shift_invariant(results):
    for options in {}, {"at": "mean"}, {"dummy": False}, {"method": "eydx"}:
        assert_results_close(
            results,
            lambda r, options=options: get_estimates(r.get_margeff(**options)),
            1e-5,
        )
    assert_results_close(
        results, lambda r: get_estimates(r.predictive_margins({"g": ["a", "b"]}))
    )


@pytest.mark.parametrize("test", ["wald_test", "lr_test", "lm_test"])
def test_test_statistics_are_shift_invariant(case, results, test):
    assert_results_close(
        results,
        lambda r: getattr(r, test)(f"`{get_last_label(r)}` = 0, x = 1").statistic,
    )
    raw, centred = (terms.split(" + I")[0] for terms in TERMS[case[1]])
    expected = getattr(results[1], test)(fit_ordered(case[0], f"x + {centred}"))
    for full in results:
        for terms in raw, centred:
            actual = getattr(full, test)(fit_ordered(case[0], f"x + {terms}"))
            assert actual.statistic == pytest.approx(expected.statistic, rel=1e-7)


def test_drop1_and_diagnostics_are_shift_invariant(results):
    assert_results_close(
        results, lambda r: r.drop1().loc[["g", "x", get_last_label(r)]]
    )
    assert_results_close(
        results, lambda r: [r.link_test().statistic, r.het_test().statistic], 1e-6
    )


@pytest.mark.parametrize("link", MODELS)
def test_linear_predictor_excludes_centering_shift(link):
    result = fit_ordered(link, "x + year + I(year^2)")
    design = np.column_stack([DATA.x, DATA.year, DATA.year**2])
    linear = design @ result.params
    assert_allclose(result.linear_predictor, linear, rtol=1e-10)
    assert_allclose(result.predict(DATA, "linear"), linear, rtol=1e-10)
    actual = result.get_prediction(DATA, "linear").summary_frame()
    covariance = result.cov_params().to_numpy()[:3, :3]
    assert_allclose(actual.estimate, linear, rtol=1e-10)
    assert_allclose(actual.std_error**2, (design @ covariance * design).sum(axis=1))
    centred = fit_ordered(link, "x + I(year - 2005) + I((year - 2005)^2)")
    assert_allclose(
        result.ancillary.estimate - linear[0],
        centred.ancillary.estimate - centred.linear_predictor[0],
    )


def test_weighted_fit_in_small_blocks_is_shift_invariant(small_blocks):
    data = DATA.assign(w=1 + DATA.id % 3)
    weighted = OrderedLogit.from_formula(
        f"y ~ {TERMS['year'][0]}", data, freq_weights="w"
    ).fit()
    repeated = data.loc[data.index.repeat(data.w)]
    centred = OrderedLogit.from_formula(f"y ~ {TERMS['year'][1]}", repeated).fit()
    assert_results_close(
        [weighted, centred], lambda r: [r.llf, r.params.iloc[-1], r.bse.iloc[-1]]
    )


def test_fit_with_subsample_start_is_shift_invariant():
    data = simulate_data(20_000)
    results = [OrderedLogit.from_formula(f"y ~ {r}", data).fit() for r in TERMS["year"]]
    assert_results_close(results, lambda r: [r.llf, r.params.iloc[-1], r.bse.iloc[-1]])


def test_well_conditioned_design_has_identity_basis():
    assert fit_ordered("logit", "g + x + second")._state.coefficients.basis.is_identity


@pytest.mark.parametrize("link", MODELS)
@pytest.mark.parametrize("terms", load_reference("ordered")["logit"])
def test_collinear_columns_are_dropped_as_in_polr(link, terms):
    expected = load_reference("ordered")[link][terms]
    with pytest.warns(CollinearityWarning, match="combination of .*a constant"):
        result = MODELS[link].from_formula(f"kids ~ {terms}", MROZ).fit()
    assert_allclose(result.params, expected["params"], atol=1e-5)
    assert_allclose(result.ancillary.estimate, expected["cuts"], atol=1e-4)
    assert_allclose(result.linear_predictor[:5], expected["linear"], atol=1e-4)
    assert result.llf == pytest.approx(expected["llf"], rel=1e-10)
    assert result.df_model == expected["edf"] - 3
    assert np.isfinite(get_estimates(result.get_prediction(MROZ.head()))).all(axis=None)


def test_prediction_that_depends_on_dropped_column_is_nan():
    with pytest.warns(CollinearityWarning, match="'three'"):
        result = OrderedLogit.from_formula("kids ~ age + three", MROZ).fit()
    reduced = OrderedLogit.from_formula("kids ~ age", MROZ).fit()
    new = {"age": 40, "three": [3, 0, 4]}
    for which in "mean", "linear":
        actual = result.predict(new, which).to_numpy()
        assert_allclose(actual[0], reduced.predict(new, which).iloc[0])
        assert np.isnan(actual[1:]).all()
    assert_results_close(
        [result, reduced], lambda r: get_estimates(r.get_margeff(variables="age"))
    )


@pytest.mark.parametrize("columns", [["const", "age"], ["const"]])
def test_constant_array_column_is_dropped(columns):
    with pytest.warns(CollinearityWarning, match="'const'"):
        result = OrderedLogit(MROZ.kids, MROZ.assign(const=1.0)[columns]).fit()
    formula = " + ".join(["kids ~ 1", *columns[1:]])
    reduced = OrderedLogit.from_formula(formula, MROZ).fit()
    assert_results_close(
        [result, reduced], lambda r: [r.llf, r.llnull, r.df_model, r.aic]
    )


def test_models_are_nested_up_to_a_constant():
    full = fit_ordered("logit", "x + g")
    actual = full.lr_test(fit_ordered("logit", "x + I(g != 'b')"))
    assert actual.statistic == pytest.approx(full.lr_test("g[T.c] = 0").statistic)
    with pytest.raises(DataError, match="not nested"):
        full.lr_test(fit_ordered("logit", "I(second + 1.7e9)"))


def test_rare_reference_level_preserves_precision():
    data = simulate_data(3200).assign(g=np.arange(3200) % 160)
    data["repeats"] = np.where(data.g == 0, 1, 10**7)
    rare, common = (
        OrderedLogit.from_formula(f"y ~ {g} + x", data, freq_weights="repeats").fit()
        for g in ("factor(g)", "relevel(factor(g), 2)")
    )
    # The first coefficient of each is the same contrast, with the opposite sign.
    assert_allclose(rare.params.iloc[0], -common.params.iloc[0], rtol=1e-10)
    assert_allclose(rare.bse.iloc[0], common.bse.iloc[0], rtol=1e-10)
