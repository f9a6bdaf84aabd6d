"""Options, cluster ids and degenerate fits, for every cov_type."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlreg
from mlreg import DataError, LinearML, Logit, MLRegError, MLRegWarning, Probit
from tests.support import load_dataset

MROZ = load_dataset("mroz").assign(one=1, first=lambda d: d.index == 0)
PARTICIPATION_FORMULA = "inlf ~ educ + exper"
RESULT = Probit.from_formula(PARTICIPATION_FORMULA, MROZ).fit()
CLUSTERED_BY_AGE = RESULT.with_cov("cluster", groups="age")
COVARIANCE_CASES = [
    *((cov_type, {}) for cov_type in ("opg", "HC0", "HC1", "HC2", "HC3")),
    ("cluster", {"groups": "age"}),
    ("cluster", {"groups": ["age", "husage"]}),
    ("HAC", {"maxlags": 3}),
    ("bootstrap", {"reps": 4}),
    ("bootstrap", {"reps": 4, "groups": "age"}),
]


@pytest.mark.parametrize(
    "groups",
    [
        ["age"],
        MROZ.age.sample(frac=1, random_state=0),
        MROZ.age.to_numpy(),
        MROZ.age.tolist(),
        MROZ[["age"]],
        MROZ[["age"]].to_numpy(),
        [MROZ.age, "age"],
        "n" + MROZ.age.astype(str),
        MROZ.age.astype("Int64") + 2**60,
        pd.Categorical(MROZ.age, range(100)),
        pd.to_datetime(MROZ.age, unit="D"),
    ],
)
def test_groups_accepts_names_series_arrays_and_frames(groups):
    assert_allclose(
        RESULT.with_cov("cluster", groups=groups).bse, CLUSTERED_BY_AGE.bse, rtol=1e-10
    )


def test_groups_are_aligned_with_retained_rows():
    data = MROZ.assign(id=MROZ.age.where(MROZ.wage.notna()))
    formula, complete_rows = "hours ~ wage", data.dropna(subset="wage")
    expected = (
        LinearML.from_formula(formula, complete_rows)
        .fit()
        .with_cov("cluster", groups="id")
    )
    result = LinearML.from_formula(formula, data).fit()
    for groups in (
        "id",
        data.id.to_numpy(),
        complete_rows.id,
        complete_rows.id.to_numpy(),
    ):
        assert_allclose(result.with_cov("cluster", groups=groups).bse, expected.bse)


def test_with_cov_defaults_to_stored_options_and_copies_ids():
    ids = MROZ.age.to_numpy().copy()
    first = RESULT.with_cov("cluster", groups=ids)
    ids[:400] = 0
    expected = RESULT.with_cov("cluster", groups="age", information="expected")
    second = pickle.loads(pickle.dumps(first)).with_cov(information="expected")
    assert_allclose(second.bse, expected.bse)
    assert_allclose(
        second.with_cov("HC0").with_cov("cluster", groups="age").bse, expected.bse
    )
    assert_allclose(first.bse, CLUSTERED_BY_AGE.bse)
    assert (RESULT.cov_type, second.cov_type) == ("nonrobust", "cluster")
    smaller = Probit.from_formula("inlf ~ educ", MROZ)
    refit = smaller.fit(cov_type="cluster", cov_kwds=first._state.covariance.options)
    assert_allclose(refit.bse, smaller.fit().with_cov("cluster", groups="age").bse)


def test_summary_reports_clusters_and_lags():
    assert "'age' (31 clusters)" in CLUSTERED_BY_AGE.summary().as_text()
    assert "HAC(3)" in RESULT.with_cov("HAC", maxlags=3).summary().as_text()
    assert CLUSTERED_BY_AGE._state.covariance.max_rank == 30
    assert RESULT.with_cov("bootstrap", reps=3)._state.covariance.max_rank == 2


@pytest.mark.parametrize(
    ("cov_type", "options", "message"),
    [
        ("hc1", {}, "'HC1'.*not 'hc1'"),
        ("HC1", {"groups": "age"}, "an option of cov_type='cluster' or 'bootstrap'"),
        (None, {"groups": "age"}, "'nonrobust' has no option 'groups'"),
        ("cluster", {}, "requires groups"),
        ("cluster", {"group": "age"}, "Did you mean 'groups'"),
        ("cluster", {"groups": "agee"}, "Did you mean 'age'"),
        ("cluster", {"groups": "wage"}, "'wage'.*missing"),
        ("cluster", {"groups": ["age", "one"]}, "one cluster of 'one'"),
        ("cluster", {"groups": np.arange(9)}, "753 rows"),
        ("cluster", {"groups": list(range(9))}, "753 rows"),
        ("cluster", {"groups": []}, "0 entries"),
        ("HAC", {}, "requires maxlags"),
        ("HAC", {"maxlags": -1}, "maxlags must be an integer"),
        ("HAC", {"maxlags": 2.5}, "maxlags must be an integer"),
        ("HAC", {"maxlags": 753}, "less than the 753 rows"),
        ("bootstrap", {"reps": 1}, "reps must be"),
        ("bootstrap", {"seed": "a"}, "seed must be"),
        ("bootstrap", {"groups": ["age", "city"]}, "one column"),
    ],
)
def test_invalid_options_raise(cov_type, options, message):
    with pytest.raises(MLRegError, match=message):
        RESULT.with_cov(cov_type, **options)
    with pytest.raises(MLRegError, match=message):
        RESULT.model.fit(cov_type=cov_type, cov_kwds=options)


def test_clusters_of_other_rows_raise():
    other = Probit.from_formula(PARTICIPATION_FORMULA, MROZ.iloc[100:]).fit()
    with pytest.raises(DataError, match="other rows"):
        other.with_cov("cluster", **CLUSTERED_BY_AGE._state.covariance.options)


def test_sampling_weights_require_robust_cov_type():
    result = Logit.from_formula(
        PARTICIPATION_FORMULA, MROZ, sampling_weights="age"
    ).fit()
    assert result.cov_type == "HC0"
    for cov_type in ("nonrobust", "opg"):
        with pytest.raises(MLRegError, match="sampling_weights"):
            result.with_cov(cov_type)


def test_separation_gives_covariance_of_unseparated_rows():
    data = MROZ.assign(old=MROZ.age == 60).sort_values("old", kind="stable")
    data["inlf"] *= ~data.old
    with pytest.warns(mlreg.SeparationWarning):
        result = Logit.from_formula(f"{PARTICIPATION_FORMULA} + old", data).fit()
    reduced = Logit.from_formula(PARTICIPATION_FORMULA, data[~data.old]).fit()
    for cov_type, options in COVARIANCE_CASES:
        actual, expected = (
            r.with_cov(cov_type, **options).bse for r in (result, reduced)
        )
        assert_allclose(actual, [*expected, np.nan], rtol=1e-6, err_msg=cov_type)


def test_hac_counts_separated_rows_in_lags(small_blocks):
    data = MROZ.sample(120, random_state=0).assign(out=np.arange(120) % 40 < 18)
    data["inlf"] *= ~data.out
    with pytest.warns(mlreg.SeparationWarning):
        result = Logit.from_formula("inlf ~ educ + out", data).fit()
    scores = np.c_[data.one, data.educ] * result.resid_response.to_numpy()[:, None]
    kernel = np.maximum(1 - abs(np.arange(120)[:, None] - np.arange(120)) / 26, 0)
    bread = result.cov_params().to_numpy()[:2, :2]
    actual = result.with_cov("HAC", maxlags=25).cov_params().iloc[:2, :2]
    assert_allclose(actual, bread @ scores.T @ kernel @ scores @ bread, rtol=1e-8)


def test_aliased_column_does_not_change_standard_errors():
    with pytest.warns(mlreg.CollinearityWarning):
        result = Probit.from_formula(
            f"{PARTICIPATION_FORMULA} + I(educ + exper)", MROZ
        ).fit()
    for cov_type, options in COVARIANCE_CASES:
        actual, expected = (
            r.with_cov(cov_type, **options).bse for r in (result, RESULT)
        )
        assert_allclose(actual, [*expected, np.nan], rtol=1e-6, err_msg=cov_type)


def test_perfect_fit_has_zero_variance():
    result = LinearML.from_formula("I(1 + 2 * educ) ~ educ", MROZ).fit()
    for cov_type, options in COVARIANCE_CASES:
        assert (result.with_cov(cov_type, **options).bse == 0).all()


def test_zero_probability_does_not_affect_other_groups():
    result = mlreg.Bernoulli.from_formula("inlf ~ kidslt6", MROZ).fit()
    n = MROZ.kidslt6.value_counts().sort_index().to_numpy()
    variances = (result.params * (1 - result.params)).to_numpy()
    for cov_type, expected in [
        ("opg", variances / n),
        ("HC0", variances / n),
        ("HC2", variances / (n - 1)),
    ]:
        assert_allclose(result.with_cov(cov_type).bse, np.sqrt(expected))


def test_negative_binomial_at_zero_alpha_matches_poisson():
    result = mlreg.NegativeBinomial.from_formula(PARTICIPATION_FORMULA, MROZ).fit()
    poisson = mlreg.Poisson.from_formula(PARTICIPATION_FORMULA, MROZ).fit()
    for cov_type, options in COVARIANCE_CASES:
        actual, expected = (r.with_cov(cov_type, **options) for r in (result, poisson))
        assert_allclose(actual.bse, expected.bse, rtol=1e-4, err_msg=cov_type)
        assert actual.ancillary.std_error.isna().all()


def test_firth_rejects_sandwich_and_supports_bootstrap():
    result = Logit.from_formula(PARTICIPATION_FORMULA, MROZ).fit(penalty="firth")
    with pytest.raises(MLRegError, match=r"Firth.*bootstrap"):
        result.with_cov("HC0")
    unpenalised = (
        Logit.from_formula(PARTICIPATION_FORMULA, MROZ)
        .fit()
        .with_cov("bootstrap", reps=5)
    )
    resampled = result.with_cov("bootstrap", reps=5)
    assert_allclose(resampled.bse, unpenalised.bse, rtol=0.05)
    assert_allclose(resampled.tvalues, resampled.params / resampled.bse)


@pytest.mark.parametrize("cov_type", ["HC2", "HC3"])
def test_unit_leverage_gives_nan_only_for_its_coefficient(cov_type):
    result = LinearML.from_formula("hours ~ educ + first", MROZ).fit()
    with pytest.warns(MLRegWarning, match=r"for 'first\[T.True\]': .*hat value of 1"):
        actual = result.with_cov(cov_type)
    reduced = LinearML.from_formula("hours ~ educ", MROZ.iloc[1:]).fit(
        cov_type=cov_type
    )
    assert_allclose(actual.bse, [*reduced.bse, np.nan])
    assert "hat value" in actual.summary().as_text()
    with pytest.raises(MLRegError, match="singular"):
        result.with_cov("opg")


@pytest.mark.parametrize("model", [LinearML, mlreg.Poisson])
@pytest.mark.parametrize("trend", ["age", "I(age + 1e6)"])
def test_singleton_reference_level_retains_errors_of_other_levels(
    model, trend, tmp_path
):
    data = MROZ.assign(g=["a", *np.where(MROZ.city, "b", "c")[1:]])
    with pytest.warns(MLRegWarning, match="hat value of 1"):
        fitted = model.from_formula(f"hours ~ g + {trend}", data).fit(cov_type="HC3")
    reduced = model.from_formula("hours ~ g + age", data.iloc[1:]).fit(cov_type="HC3")
    fitted.save(tmp_path / "fit.json")
    expected = reduced.get_prediction(data[1:6]).summary_frame().std_error
    for result in fitted, mlreg.load(tmp_path / "fit.json"):
        assert_allclose(result.bse, [np.nan] * 3 + [reduced.bse["age"]], 1e-6)
        errors = result.get_prediction(data[:6]).summary_frame().std_error
        assert_allclose(errors, [np.nan, *expected], 1e-6)
        statistic = result.wald_test("g[T.c] = g[T.b]").statistic
        assert_allclose(statistic, reduced.tvalues["g[T.c]"] ** 2, 1e-6)
        with pytest.raises(MLRegError, match="hat value of 1"):
            result.wald_test("g")
    margins = fitted.predictive_margins(at={"g": ["a", "b", "c"]}).summary_frame()
    assert list(margins.std_error.isna()) == [True, False, False]


@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_negative_multiway_variance_is_nan():
    # The errors cancel within each a and each b, and not within each pair.
    data = {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [1, -1, -1, 1]}
    result = LinearML.from_formula(
        "y ~ 1", pd.DataFrame(data).iloc[[0, 1, 2, 3] * 2]
    ).fit()
    with pytest.warns(MLRegWarning, match="'Intercept'.*negative"):
        assert result.with_cov("cluster", groups=["a", "b"]).bse.isna().all()


@pytest.mark.parametrize("firm_count", [20, 160])
def test_firm_effects_and_trend_can_be_clustered_by_firm(firm_count):
    rng = np.random.default_rng(3)
    firm = np.arange(8 * firm_count) % firm_count
    year, y = rng.uniform(2000, 2020, len(firm)), rng.normal(size=len(firm))
    data = pd.DataFrame({"firm": firm, "year": year, "y": y})
    result = LinearML.from_formula("y ~ factor(firm) + year", data).fit()
    dummies = np.eye(firm_count)[firm]
    design = np.c_[np.ones(len(y)), dummies[:, 1:], year]
    pseudoinverse = np.linalg.pinv(design)
    firm_totals = (pseudoinverse * (y - design @ (pseudoinverse @ y))) @ dummies
    expected = np.sqrt((firm_totals**2).sum(axis=1) * firm_count / (firm_count - 1))
    assert_allclose(result.with_cov("cluster", groups="firm").bse, expected, rtol=1e-7)


@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_clustering_by_saturated_factor_gives_nan():
    result = Logit.from_formula("inlf ~ city", MROZ).fit()
    with pytest.warns(MLRegWarning, match="variance is zero"):
        assert result.with_cov("cluster", groups="city").pvalues.isna().all()
