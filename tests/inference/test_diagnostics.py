"""Diagnostics against R, on degenerate fits, and as plots."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import mlreg
from mlreg import LinearML, Logit, MLRegError, Probit
from mlreg.inference.classification import QuantileBins
from tests.support import load_dataset, load_reference

REFERENCE = load_reference("diagnostics")
TERMS = "nwifeinc + educ + exper + kids"
PARTICIPATION_FORMULA, HOURS_FORMULA = f"inlf ~ {TERMS}", f"hours ~ {TERMS}"
MROZ = load_dataset("mroz").assign(
    w=lambda d: 1 + d.age % 4 / 2,
    n=lambda d: 1 + d.age % 3,
    kids=lambda d: pd.Categorical(d.kidsge6.clip(upper=2), ordered=True),
)
ESOPH = load_dataset("esoph").assign(age=lambda d: d.agegp.cat.codes + 1)
REFERENCE_ROWS = [0, 1, 16, 49, 87]
MODELS = {
    "logit": lambda: Logit.from_formula(PARTICIPATION_FORMULA, MROZ),
    "probit": lambda: Probit.from_formula(PARTICIPATION_FORMULA, MROZ),
    "linear": lambda: LinearML.from_formula(HOURS_FORMULA, MROZ),
    "weighted": lambda: LinearML.from_formula(HOURS_FORMULA, MROZ, var_weights="w"),
    "trials": lambda: Logit.from_formula(
        "cbind(ncases, ncontrols) ~ age + alcgp", ESOPH
    ),
    "poisson": lambda: mlreg.Poisson.from_formula(
        "Days ~ Eth + Age", load_dataset("quine")
    ),
    "negbin": lambda: mlreg.NegativeBinomial.from_formula(
        "Days ~ Eth + Age", load_dataset("quine")
    ),
    "ordered": lambda: mlreg.OrderedProbit.from_formula(
        "kids ~ age + educ + factor(pmin(kidslt6, 2))", MROZ
    ),
    "tobit": lambda: mlreg.Tobit.from_formula(HOURS_FORMULA, MROZ),
}


def cluster_by_age(result):
    return result.with_cov("cluster", groups="age")


MEASURES = {
    "hat": lambda r: r.get_influence().hat.iloc[REFERENCE_ROWS],
    "cooks_d": lambda r: r.get_influence().cooks_d.iloc[REFERENCE_ROWS],
    "std_resid": lambda r: r.get_influence().std_resid.iloc[REFERENCE_ROWS],
    "dfbetas": lambda r: r.dfbetas().iloc[REFERENCE_ROWS],
    "gvif": lambda r: r.vif().gvif,
    "table": lambda r: r.pred_table(0.5 if len(r.ancillary) > 1 else 0.4),
    "auc": lambda r: r.roc_auc(),
    "brier": lambda r: r.brier_score(),
    "hosmer_lemeshow": lambda r: [
        r.hosmer_lemeshow().statistic,
        r.hosmer_lemeshow().df,
    ],
    "link": lambda r: r.link_test().statistic,
    "link_clustered": lambda r: cluster_by_age(r).link_test().statistic,
    "het": lambda r: r.het_test().statistic,
    "het_terms": lambda r: r.het_test("age + city").statistic,
    "het_clustered": lambda r: cluster_by_age(r).het_test().statistic,
    "normality": lambda r: r.normality_test().statistic,
}


@pytest.mark.parametrize("use_small_blocks", [False, True])
@pytest.mark.parametrize("case", MODELS)
def test_diagnostics_match_r(case, use_small_blocks, request):
    if use_small_blocks:
        request.getfixturevalue("small_blocks")
    options = {"small_sample": True} if case == "linear" else {}
    result = MODELS[case]().fit(information="expected", **options)
    for name, expected in REFERENCE[case].items():
        if (case, name) != ("logit", "normality"):
            # polr's Hessian is numerical.
            rtol = 1e-4 if (case, name) == ("ordered", "gvif") else 1e-6
            assert_allclose(MEASURES[name](result), expected, rtol=rtol, err_msg=name)


def test_diagnostics_have_expected_labels_and_df():
    data = MROZ.set_axis(MROZ.index[::-1] * 2)
    result = Probit.from_formula(PARTICIPATION_FORMULA, data).fit()
    assert result.vif().df.to_dict() == {
        "nwifeinc": 1,
        "educ": 1,
        "exper": 1,
        "kids": 2,
    }
    assert result.dfbetas().columns.equals(result.params.index)
    assert result.dfbetas().index.equals(data.index)
    assert result.get_influence().index.equals(data.index)
    assert result.pred_table().sum(axis=1).tolist() == [325, 428]
    tests = result.het_test(), result.normality_test(), result.link_test()
    assert [test.df for test in tests] == [5, 2, 1]
    assert result.het_test(["age", "I(2 * age)", "city"]).df == 2


@pytest.mark.parametrize(
    ("case", "formula"), [("probit", PARTICIPATION_FORMULA), ("linear", HOURS_FORMULA)]
)
def test_frequency_weights_equal_repeated_rows(case, formula):
    model = type(MODELS[case]())
    weighted = model.from_formula(formula, MROZ, freq_weights="n").fit()
    repeated = model.from_formula(formula, MROZ.loc[MROZ.index.repeat(MROZ.n)]).fit()
    for name in REFERENCE[case].keys() - {"hat", "cooks_d", "std_resid", "dfbetas"}:
        actual, expected = MEASURES[name](weighted), MEASURES[name](repeated)
        assert_allclose(actual, expected, rtol=1e-8, err_msg=name)
    for name in ("get_influence", "dfbetas"):
        expected = getattr(repeated, name)().groupby(level=0).first()
        assert_allclose(getattr(weighted, name)(), expected, rtol=1e-7, atol=1e-12)


def test_diagnostics_apply_sampling_weights():
    result = LinearML.from_formula(HOURS_FORMULA, MROZ, sampling_weights="w").fit()
    for name in ("hat", "cooks_d", "std_resid", "dfbetas", "gvif"):
        assert_allclose(MEASURES[name](result), REFERENCE["weighted"][name], rtol=1e-7)
    sampling_weighted = Logit.from_formula(
        PARTICIPATION_FORMULA, MROZ, sampling_weights="n"
    ).fit()
    frequency_weighted = Logit.from_formula(
        PARTICIPATION_FORMULA, MROZ, freq_weights="n"
    ).fit()
    assert sampling_weighted.roc_auc() == pytest.approx(frequency_weighted.roc_auc())
    assert sampling_weighted.pred_table().to_numpy().sum() == pytest.approx(753)
    assert sampling_weighted.het_test().name.startswith("Robust")
    for test in (sampling_weighted.hosmer_lemeshow, result.normality_test):
        with pytest.raises(MLRegError, match="sampling_weights"):
            test()


def test_raw_cubic_matches_orthogonal_polynomial():
    data, cubic = MROZ.assign(year=MROZ.age + 1960), "year + I(year**2) + I(year**3)"
    raw, orthogonal = (
        Probit.from_formula(f"inlf ~ educ + {terms}", data).fit()
        for terms in (cubic, "poly(year, 3)")
    )
    for name in ("hat", "cooks_d", "link", "het", "normality"):
        assert_allclose(MEASURES[name](raw), MEASURES[name](orthogonal), rtol=1e-6)
    assert_allclose(raw.vif().gvif["educ"], orthogonal.vif().gvif["educ"], rtol=1e-6)
    assert_allclose(raw.dfbetas().educ, orthogonal.dfbetas().educ, atol=1e-8)
    actual, expected = raw.het_test(cubic), raw.het_test("poly(year, 3)")
    assert (actual.statistic, actual.df) == pytest.approx((expected.statistic, 3))


def test_array_model_matches_formula_model():
    exog = MROZ[["educ", "exper"]].assign(const=1.0)
    array_result = Probit(MROZ.inlf, exog).fit()
    formula_result = Probit.from_formula("inlf ~ educ + exper", MROZ).fit()
    for name in ("gvif", "cooks_d", "auc", "link", "het", "normality"):
        assert_allclose(
            MEASURES[name](array_result), MEASURES[name](formula_result), rtol=1e-8
        )
    with pytest.raises(MLRegError, match="from_formula"):
        array_result.het_test("educ")


def test_offset_matches_fixed_coefficient():
    free = Probit.from_formula("inlf ~ educ + exper + age", MROZ).fit()
    offset = MROZ.age * free.params["age"]
    fixed = Probit.from_formula("inlf ~ educ + exper", MROZ, offset=offset).fit()
    for name in ("auc", "hosmer_lemeshow", "link"):
        assert_allclose(MEASURES[name](fixed), MEASURES[name](free), rtol=1e-7)
    shifted = fixed.het_test("I(city + 5)")
    assert (shifted.statistic, shifted.df) == pytest.approx(
        (fixed.het_test("city").statistic, 1)
    )


def test_separation_gives_diagnostics_of_unseparated_rows():
    data = MROZ.assign(three=MROZ.kidslt6 == 3)
    with pytest.warns(mlreg.SeparationWarning):
        result = Probit.from_formula(f"{PARTICIPATION_FORMULA} + three", data).fit()
    reduced = Probit.from_formula(PARTICIPATION_FORMULA, data[~data.three]).fit()
    for name in REFERENCE["probit"].keys() - {
        "gvif",
        "dfbetas",
        "table",
        "auc",
        "brier",
    }:
        if name != "hosmer_lemeshow":
            actual, expected = MEASURES[name](result), MEASURES[name](reduced)
            assert_allclose(actual, expected, rtol=1e-7, err_msg=name)
    assert result.brier_score() * 753 == pytest.approx(reduced.brier_score() * 750)
    expected = reduced.dfbetas().reindex(index=data.index, columns=result.params.index)
    assert_allclose(result.dfbetas(), expected, atol=1e-9)
    assert result.get_influence()[data.three].isna().all(axis=None)
    with pytest.raises(MLRegError, match=r"three.*separated"):
        result.vif()


def test_aliased_column_does_not_change_diagnostics():
    with pytest.warns(mlreg.CollinearityWarning):
        result = LinearML.from_formula(f"{HOURS_FORMULA} + I(2 * educ)", MROZ).fit()
    for name in ("hat", "cooks_d", "het", "normality"):
        assert_allclose(MEASURES[name](result), REFERENCE["linear"][name], rtol=1e-7)
    expected = np.c_[REFERENCE["linear"]["dfbetas"], np.full(5, np.nan)]
    assert_allclose(MEASURES["dfbetas"](result), expected, rtol=1e-7)
    with pytest.raises(MLRegError, match=r"2 \* educ.*collinear"):
        result.vif()


def test_perfect_fit_has_only_hat_values():
    result = LinearML.from_formula("I(1 + 2 * educ) ~ educ + age", MROZ).fit()
    influence = result.get_influence()
    assert influence.hat.sum() == pytest.approx(3)
    assert influence.drop(columns="hat").isna().all(axis=None)
    assert result.dfbetas().isna().all(axis=None)
    assert_allclose(result.vif().gvif, 1 / (1 - MROZ.educ.corr(MROZ.age) ** 2))
    for test in (result.link_test, result.het_test, result.normality_test):
        with pytest.raises(MLRegError, match="perfect"):
            test()


def test_firth_supports_link_test_but_not_score_test():
    result = Logit.from_formula(PARTICIPATION_FORMULA, MROZ).fit(penalty="firth")
    eta = result.linear_predictor
    refit_model = Logit.from_formula("inlf ~ eta + I(eta**2)", MROZ.assign(eta=eta))
    refit = refit_model.fit(penalty="firth")
    z = (refit.params / refit.bse).iloc[-1]
    assert result.link_test().statistic == pytest.approx(z**2)
    assert result.get_influence().hat.sum() == pytest.approx(6)
    with pytest.raises(MLRegError, match="Firth"):
        result.het_test()


@pytest.mark.parametrize("case", ["poisson", "negbin", "ordered", "tobit"])
def test_link_test_matches_explicit_refit(case):
    result = MODELS[case]().fit()
    data = load_dataset("quine") if case in ("poisson", "negbin") else MROZ
    formula = f"{result.model.endog_names} ~ eta + I(eta**2)"
    refit_model = result.model.from_formula(
        formula, data.assign(eta=result.linear_predictor)
    )
    assert result.link_test().statistic == pytest.approx(
        refit_model.fit().tvalues.iloc[-1] ** 2
    )


@pytest.mark.parametrize(
    ("model", "formula", "call", "message"),
    [
        (LinearML, HOURS_FORMULA, lambda r: r.roc_auc(), "roc_auc requires a binary"),
        (
            LinearML,
            HOURS_FORMULA,
            lambda r: r.pred_table(),
            "pred_table requires a binary",
        ),
        (
            LinearML,
            HOURS_FORMULA,
            lambda r: r.brier_score(),
            "brier_score requires a binary",
        ),
        (LinearML, HOURS_FORMULA, lambda r: r.plot_calibration(), "requires a binary"),
        (
            LinearML,
            PARTICIPATION_FORMULA,
            lambda r: r.hosmer_lemeshow(),
            r"outside \[0, 1\]",
        ),
        (LinearML, "hours ~ 1", lambda r: r.het_test(), "nothing to test"),
        (LinearML, "hours ~ 1", lambda r: r.link_test(), "nothing to test"),
        (
            Logit,
            PARTICIPATION_FORMULA,
            lambda r: r.normality_test(),
            "Probit or LinearML",
        ),
        (Logit, PARTICIPATION_FORMULA, lambda r: r.pred_table(50), "threshold"),
        (Logit, PARTICIPATION_FORMULA, lambda r: r.hosmer_lemeshow(2), "groups"),
        (
            Logit,
            PARTICIPATION_FORMULA,
            lambda r: cluster_by_age(r).hosmer_lemeshow(),
            "clusters",
        ),
        (Logit, PARTICIPATION_FORMULA, lambda r: r.het_test("agee"), "age"),
        (Logit, PARTICIPATION_FORMULA, lambda r: r.het_test("wage"), "wage"),
        (Logit, PARTICIPATION_FORMULA, lambda r: r.het_test(3), "terms must be"),
        (Logit, "inlf ~ city", lambda r: r.hosmer_lemeshow(), "only 2"),
        (Logit, "inlf ~ city", lambda r: r.link_test(), "nothing to test"),
        (Probit, "inlf ~ kids", lambda r: r.het_test(), "nothing to test"),
        (Probit, "inlf ~ kids", lambda r: r.normality_test(), "nothing to test"),
        (mlreg.Bernoulli, "inlf ~ kids", lambda r: r.link_test(), "defined only for"),
        (mlreg.Bernoulli, "inlf ~ kids", lambda r: r.vif(), "at least 2 terms"),
        (mlreg.Poisson, HOURS_FORMULA, lambda r: r.het_test(), "defined only for"),
        (mlreg.Tobit, HOURS_FORMULA, lambda r: r.get_influence(), "hat values"),
        (mlreg.MNLogit, "kids ~ age", lambda r: r.dfbetas(), "hat values"),
        (mlreg.MNLogit, "kids ~ age", lambda r: r.vif(), "one linear predictor"),
        (mlreg.MNLogit, "kids ~ age", lambda r: r.pred_table(0.3), "most probable"),
        (mlreg.MNLogit, "kids ~ age", lambda r: r.plot_diagnostics(), "each outcome"),
    ],
)
def test_unsupported_diagnostic_raises(model, formula, call, message):
    result = model.from_formula(formula, MROZ).fit()
    with pytest.raises(MLRegError, match=message):
        call(result)


def test_vif_without_an_intercept_warns():
    result = LinearML.from_formula("hours ~ 0 + educ + age", MROZ).fit()
    cosine = MROZ.educ @ MROZ.age / np.linalg.norm(MROZ.educ) / np.linalg.norm(MROZ.age)
    with pytest.warns(mlreg.MLRegWarning, match="no intercept"):
        assert_allclose(result.vif().gvif, 1 / (1 - cosine**2))


@pytest.mark.parametrize("row_count", [11, 21, 37, 100])
def test_bins_match_r_quantiles_and_ignore_rounding_error(row_count):
    x = np.sort(np.random.default_rng(row_count).uniform(size=row_count))
    edges = x[(row_count - 1) * np.arange(1, 11) // 10]
    bins = QuantileBins.from_values(x, np.ones(row_count), 10)
    assert (bins.codes == np.searchsorted(edges, x)).all()
    bins = QuantileBins.from_values(np.array([0.3, 0.1 + 0.2]), np.ones(2), 2)
    assert len(bins.bin_weights) == 1


def test_plots_show_auc_and_calibration_values():
    result = MODELS["trials"]().fit()
    ax = result.plot_roc(ax=Figure().subplots())
    assert (
        ax.get_legend()
        .get_texts()[0]
        .get_text()
        .endswith(f"{REFERENCE['trials']['auc']:.3f}")
    )
    ax = MODELS["logit"]().fit().plot_calibration(groups=1, ax=Figure().subplots())
    assert_allclose(ax.lines[1].get_xydata(), [[428 / 753, 428 / 753]])
    assert ax.get_xlabel() == "Predicted probability of inlf = 1"


@pytest.mark.parametrize(
    ("case", "first_title", "panel_count"),
    [("trials", "Binned", 4), ("linear", "Residuals", 4), ("tobit", "Residuals", 2)],
)
def test_diagnostic_panels_depend_on_model(case, first_title, panel_count):
    panels = Figure().subplots(panel_count)
    MODELS[case]().fit().plot_diagnostics(ax=panels)
    assert (panels[0].get_title("left") or panels[0].get_title()).startswith(
        first_title
    )
