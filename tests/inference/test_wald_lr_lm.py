"""The Wald, LR and LM tests and profiles: closed forms, invariances degenerate fits."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import mlreg
from mlreg import (
    Bernoulli,
    CollinearityWarning,
    DataError,
    LinearML,
    Logit,
    MLRegError,
    MLRegWarning,
    Probit,
    SeparationWarning,
)
from tests.support import load_dataset

TEST_METHODS = ("wald_test", "lr_test", "lm_test")
CUTOFF = stats.chi2.ppf(0.95, 1)


@pytest.fixture
def data():
    rng, n = np.random.default_rng(7), 150
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "e"])
    return frame.assign(
        g=rng.choice(list("abc"), n),
        h=rng.choice(list("uv"), n),
        w=rng.integers(1, 4, n),
        year=rng.integers(1990, 2021, n),
        school=rng.integers(0, 25, n),
        y=rng.random(n) < special.expit(0.7 * frame.x),
        v=frame.x + frame.e * np.exp(frame.z / 3),
    )


def compute_statistics(result, hypothesis, tests=TEST_METHODS):
    return [getattr(result, name)(hypothesis).statistic for name in tests]


def test_linear_statistics_match_closed_forms(data):
    full = LinearML.from_formula("v ~ x + z + g", data).fit()
    x = np.column_stack([np.ones(150), data.x + 2 * data.z])
    ratio = np.linalg.lstsq(x, data.v, rcond=None)[1][0] / full.ssr
    actual = compute_statistics(full, "z = 2*x, g")
    assert_allclose(actual, 150 * np.array([ratio - 1, np.log(ratio), 1 - 1 / ratio]))
    assert actual == sorted(actual, reverse=True)
    assert_allclose(compute_statistics(full, full.update(". ~ I(x + 2*z)")), actual)
    variance_ratio = full.sigma2 / 2
    expected = 150 * np.array(
        [
            np.log(variance_ratio) ** 2 / 2,
            variance_ratio - 1 - np.log(variance_ratio),
            (variance_ratio - 1) ** 2 / 2,
        ]
    )
    assert_allclose(compute_statistics(full, "sigma2 = 2"), expected)


@pytest.mark.parametrize("groups", [None, "school"])
def test_robust_score_test_matches_explicit_formula(data, groups):
    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    full = Logit.from_formula("y ~ x + z", data).fit(
        **(options if groups else {"cov_type": "HC0"})
    )
    p = Logit.from_formula("y ~ x", data).fit().fittedvalues.to_numpy()
    x, w = np.column_stack([np.ones(150), data.x]), p * (1 - p)
    scores = (data.z - x @ np.linalg.solve(x.T * w @ x, x.T * w @ data.z)) * (
        data.y - p
    )
    sums = scores.groupby(data.school).sum() if groups else scores
    factor = len(sums) / (len(sums) - 1) if groups else 1
    expected = sums.sum() ** 2 / (factor * sums @ sums)
    assert_allclose(full.lm_test("z").statistic, expected)
    assert_allclose(full.drop1("lm").statistic["z"], expected)
    for call in (lambda: full.lr_test("z"), lambda: full.conf_int(method="profile")):
        with pytest.raises(MLRegError, match=r"robust covariance.*Wald"):
            call()
    assert_allclose(full.anova().statistic, full.tvalues[1:] ** 2)
    assert full.update(". ~ . + g").cov_type == full.cov_type


@pytest.mark.filterwarnings("ignore:With only . clusters")
def test_singular_robust_covariance_has_no_wald_test(data):
    result = LinearML.from_formula("v ~ x + z + e:h", data).fit()
    clustered = result.with_cov("cluster", groups="g")
    with pytest.raises(MLRegError, match="singular"):
        clustered.wald_test("x, z, e:h")
    assert "no overall Wald test" in clustered.summary().as_text()
    assert np.isnan(clustered.fvalue)
    robust = result.with_cov("HC1")
    assert_allclose(robust.fvalue, robust.wald_test("x, z, e:h").statistic / 4)


def test_overall_wald_test_detects_implicit_intercept(data):
    explicit, implicit = (
        Logit.from_formula(f"y ~ {terms}", data)
        .fit(cov_type="HC0")
        ._state.overall_wald_test
        for terms in ("g + x", "0 + g + x")
    )
    assert (explicit.statistic, explicit.df) == pytest.approx((implicit.statistic, 3))


def collect_all_statistics(result):
    tables = [result.anova(test=test) for test in ("lr", "wald", "lm")]
    tables += [result.add1("h"), result.conf_int(method="profile")]
    robust = compute_statistics(
        result.with_cov("HC1"), "x = z", ("wald_test", "lm_test")
    )
    nested = compute_statistics(result, result.update(". ~ . - x:g - z"))
    outputs = [*tables, compute_statistics(result, "x = z, g"), robust, nested]
    return np.concatenate([np.ravel(output) for output in outputs])


@pytest.mark.parametrize(("model", "y"), [(Probit, "y"), (LinearML, "v")])
def test_frequency_weights_equal_repeated_rows_in_small_blocks(data, model, y, request):
    formula = f"{y} ~ x * g + z + offset(e / 4)"
    repeated = data.loc[data.index.repeat(data.w)].sample(frac=1, random_state=0)
    expected = collect_all_statistics(model.from_formula(formula, repeated).fit())
    request.getfixturevalue("small_blocks")
    actual = collect_all_statistics(
        model.from_formula(formula, data, freq_weights="w").fit()
    )
    assert_allclose(actual, expected, rtol=1e-6)


def test_binomial_trials_match_expanded_rows(data):
    cells = data.groupby(["g", "h"], as_index=False).y.agg(["sum", "size"])
    grouped = Logit.from_formula("sum ~ g + h", cells, trials="size").fit()
    expanded = Logit.from_formula("y ~ g + h", data).fit()
    assert_allclose(compute_statistics(grouped, "g"), compute_statistics(expanded, "g"))
    assert_allclose(*(r.conf_int(method="profile") for r in (grouped, expanded)), 1e-7)


def test_statistics_apply_variance_and_sampling_weights(data):
    weighted = LinearML.from_formula("v ~ x + z", data, var_weights="w").fit()
    sqrt_weights = np.sqrt(data.w)
    scaled = LinearML(
        data.v * sqrt_weights, data[["x", "z"]].assign(c=1).mul(sqrt_weights, axis=0)
    )
    assert_allclose(
        compute_statistics(weighted, "z"), compute_statistics(scaled.fit(), "z")
    )
    assert_allclose(weighted.drop1().loc["z"], scaled.fit().drop1().loc["z"])
    survey = Logit.from_formula("y ~ x + z", data, sampling_weights="w").fit()
    assert_allclose(survey.drop1().statistic, survey.tvalues[1:] ** 2)
    with pytest.raises(MLRegError, match="sampling_weights"):
        survey.step()


def test_raw_cubic_matches_orthogonal_polynomial(data):
    raw = Logit.from_formula("y ~ x + year + I(year^2) + I(year^3)", data).fit()
    orthogonal = Logit.from_formula("y ~ x + poly(year, 3)", data).fit()
    joint_hypothesis = "year = I(year^2) = I(year^3) = 0"
    assert_allclose(
        compute_statistics(raw, joint_hypothesis),
        compute_statistics(orthogonal, "poly(year, 3)"),
        1e-7,
    )
    linear = Logit.from_formula("y ~ x + year", data).fit()
    assert_allclose(
        compute_statistics(raw, "I(year^2), I(year^3)"),
        compute_statistics(orthogonal, linear),
        1e-7,
    )
    assert_allclose(
        compute_statistics(raw, linear), compute_statistics(orthogonal, linear), 1e-7
    )
    intervals = [
        r.conf_int(method="profile").iloc[-1] / r.bse.iloc[-1]
        for r in (raw, orthogonal)
    ]
    assert_allclose(*intervals, rtol=1e-7)


def test_non_nested_results_raise(data):
    full = Logit.from_formula("y ~ x + z", data).fit()
    models_by_reason = {
        "same rows": Logit.from_formula("y ~ x", data[1:]),
        "responses differ": Logit.from_formula("y ~ x", data[::-1]),
        "weights differ": Logit.from_formula("y ~ x", data, freq_weights="w"),
        "does not span": Logit.from_formula("y ~ e", data),
        "offsets": Logit.from_formula("y ~ x + offset(e)", data),
        "likelihoods differ": Probit.from_formula("y ~ x", data),
        "are the same": Logit.from_formula("y ~ z + I(x + z)", data),
    }
    for reason, model in models_by_reason.items():
        with pytest.raises(DataError, match=reason):
            full.lr_test(model.fit())
    fixed = full.update(". ~ x + offset(z / 2)")
    assert_allclose(
        compute_statistics(full, fixed), compute_statistics(full, "z = 0.5")
    )
    assert full.wald_test(full.update(". ~ . - z")).hypothesis == ("z = 0",)
    with pytest.raises(MLRegError, match="only the smaller"):
        fixed.with_cov("HC0").wald_test(full)


def test_update_retains_row_selection(data):
    data.loc[:9, "z"] = np.nan
    data.loc[20, "e"] = np.nan
    full = Logit.from_formula("y ~ x + z", data).fit()
    assert full.update(". ~ . - z").nobs == full.step().nobs == 140
    assert full.step(keep="z").formula == "y ~ x + z"
    with pytest.raises(DataError, match="'e'"):
        full.add1("e")


def test_statistics_account_for_aliased_columns(data):
    data = data[(data.g != "a") | (data.h != "v")]
    with pytest.warns(CollinearityWarning):
        result = Logit.from_formula("y ~ x + g * h", data).fit()
    additive = Logit.from_formula("y ~ x + g + h", data).fit()
    cells = Logit.from_formula("y ~ x + interaction(g, h)", data).fit()
    expected = compute_statistics(cells, additive)
    assert_allclose(compute_statistics(result, "g:h"), expected)
    assert_allclose(compute_statistics(result, additive), expected)
    tables = [result.drop1(test).loc["g:h"] for test in ("wald", "lr", "lm")]
    assert_allclose(
        [row[["statistic", "df"]] for row in tables], [[s, 1] for s in expected]
    )
    with pytest.raises(MLRegError, match="dropped as collinear"):
        result.lr_test("h[T.v] = 0")
    intervals = result.conf_int(method="profile")
    assert intervals.iloc[-1].isna().all()
    assert_allclose(intervals.loc["x"], cells.conf_int(method="profile").loc["x"], 1e-7)


@pytest.mark.filterwarnings("ignore::mlreg.SeparationWarning")
def test_statistics_are_valid_under_quasi_complete_separation(data):
    data.loc[data.g == "c", "y"] = True
    with pytest.warns(SeparationWarning):
        result = Logit.from_formula("y ~ x + g", data).fit()
    reduced = Logit.from_formula("y ~ x + g", data[data.g != "c"]).fit()
    small = result.update(". ~ x")
    assert_allclose(compute_statistics(result, "x"), compute_statistics(reduced, "x"))
    assert_allclose(
        compute_statistics(result, result.update(". ~ g")),
        compute_statistics(reduced, "x"),
    )

    p, x = small.fittedvalues, pd.get_dummies(data[["x", "g"]], dtype=float)
    score = x.T @ (data.y - p)
    rao = score @ np.linalg.solve(x.T * (p * (1 - p)) @ x, score)
    for hypothesis in ("g", small):
        actual = compute_statistics(result, hypothesis, TEST_METHODS[1:])
        assert_allclose(actual, [2 * (result.llf - small.llf), rao])
    merged_levels = result.update(". ~ x + I(g != 'a')")
    actual = result.lr_test("g[T.b] = g[T.c]").statistic
    assert_allclose(actual, 2 * (result.llf - merged_levels.llf))
    with pytest.raises(MLRegError, match="no finite estimate"):
        result.wald_test("g")
    with pytest.warns(MLRegWarning, match="no test of 'g'"):
        assert result.drop1("wald").statistic.isna().tolist() == [False, True]
    clustered = result.with_cov("cluster", groups="school")
    expected = small.with_cov("cluster", groups="school").add1("g", "lm").statistic["g"]
    assert_allclose(clustered.lm_test("g").statistic, expected)

    intervals = result.conf_int(method="profile")
    assert_allclose(
        intervals.loc["x"], reduced.conf_int(method="profile").loc["x"], 1e-7
    )
    low, high = intervals.loc["g[T.c]"]
    fixed = Logit.from_formula(
        "y ~ x + I(g == 'b')", data, offset=low * (data.g == "c")
    )
    assert_allclose([2 * (result.llf - fixed.fit().llf), high], [CUTOFF, np.inf], 1e-7)


def test_perfect_fit_raises(data):
    result = LinearML.from_formula("I(1 + 2*x) ~ x + z", data).fit()
    calls = [lambda name=name: getattr(result, name)("z") for name in TEST_METHODS]
    calls += [result.anova, result.step, lambda: result.conf_int(method="profile")]
    for call in calls:
        with pytest.raises(MLRegError, match="perfect"):
            call()


def test_bernoulli_statistics_match_closed_forms():
    result = Bernoulli([1] * 3 + [0] * 17).fit()
    lr = 2 * (3 * np.log(0.15 / 0.4) + 17 * np.log(0.85 / 0.6))
    expected = [20 * 0.25**2 / (0.15 * 0.85), lr, 20 * 0.25**2 / 0.24]
    assert_allclose(compute_statistics(result, "p = 0.4"), expected)

    def compute_cutoff_error(p):
        return 2 * (3 * np.log(0.15 / p) + 17 * np.log(0.85 / (1 - p))) - CUTOFF

    interval = [
        optimize.brentq(compute_cutoff_error, 0.15, bound, xtol=1e-14)
        for bound in (1e-9, 0.99)
    ]
    assert_allclose(result.conf_int(method="profile").loc["p"], interval, 1e-7)
    for value in (0, 1.5):
        with pytest.raises(MLRegError, match="strictly between 0 and 1"):
            result.lr_test(f"p = {value}")
    robust = result.with_cov("HC0")
    half_widths = stats.norm.ppf([0.025, 0.975]) / np.sqrt(20 * 0.15 * 0.85)
    assert_allclose(
        robust.conf_int().loc["p"], special.expit(np.log(3 / 17) + half_widths)
    )
    with pytest.raises(MLRegError, match="robust"):
        robust.conf_int(method="exact")


@pytest.mark.parametrize("p", [0, 1])
def test_bernoulli_on_bound_has_no_wald_test(p):
    result = Bernoulli([p] * 10).fit()
    assert_allclose(
        compute_statistics(result, "p = 0.5", TEST_METHODS[1:]), [20 * np.log(2), 10]
    )
    with pytest.raises(MLRegError, match="on a bound"):
        result.wald_test("p = 0.5")
    interval = np.sort(np.abs(result.conf_int(method="profile").loc["p"] - p))
    assert_allclose(interval, [0, -np.expm1(-CUTOFF / 20)], 1e-7)
    assert result.conf_int(method="wald").isna().all(axis=None)


def test_bernoulli_groups_match_contingency_tests(data):
    data.loc[data.g == "c", "y"] = False
    result = Bernoulli.from_formula("y ~ g", data).fit()
    table = pd.crosstab(data.g, data.y)
    expected = [stats.chi2_contingency(table, lambda_=power)[0] for power in (0, 1)]
    assert_allclose(
        compute_statistics(result, "p[a] = p[b] = p[c]", TEST_METHODS[1:]), expected
    )
    assert_allclose(
        [result.anova(test=t).statistic["g"] for t in ("lr", "lm")], expected
    )


def test_restriction_can_deactivate_bound():
    x = np.repeat([0, 1], 20)
    frame = pd.DataFrame({"x": x, "y": 2 + 20 * x + np.arange(40) % 2})
    full = mlreg.NegativeBinomial.from_formula("y ~ x", frame).fit()
    small = full.update(". ~ 1")
    assert full.ancillary.estimate["alpha"] == 0 < small.ancillary.estimate["alpha"]
    assert_allclose(full.lr_test("x").statistic, 2 * (full.llf - small.llf))
    poisson = mlreg.Poisson.from_formula("y ~ x", frame).fit()
    intervals = full.conf_int(method="profile", full=True)
    assert_allclose(intervals[:2], poisson.conf_int(method="profile"), 1e-7)
    low, high = intervals.loc["alpha"]
    assert low == 0
    assert_allclose(full.lr_test(f"alpha = {high}").statistic, CUTOFF, 1e-6)


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        ("MNLogit", "g", {}),
        ("OrderedProbit", "w", {}),
        ("Tobit", "pmax(v, 0)", {}),
        ("LinearML", "v", {"ancillary": {"sigma2": "~ z"}}),
        ("Probit", "y", {"ancillary": {"scale": "~ z"}}),
    ],
)
def test_text_and_nested_hypotheses_agree_in_other_models(data, model, y, options):
    data = data.assign(e=data.y + np.random.default_rng(0).normal(size=150))
    full = getattr(mlreg, model).from_formula(f"{y} ~ x + e + h", data, **options).fit()
    small = full.update(". ~ . - h")
    actual = compute_statistics(full, "h")
    assert_allclose(actual, compute_statistics(full, small), 1e-6)
    assert_allclose(
        [actual[1], full.drop1().statistic["h"]], 2 * (full.llf - small.llf)
    )
    last_unit_row = np.eye(len(full.params))[-1]
    for endpoint in full.conf_int(method="profile").iloc[-1]:
        assert_allclose(full.lr_test((last_unit_row, endpoint)).statistic, CUTOFF, 1e-7)
    if options:
        homoskedastic = (
            getattr(mlreg, model).from_formula(f"{y} ~ x + e + h", data).fit()
        )
        term = f"{next(iter(options['ancillary']))}:z"
        assert_allclose(
            compute_statistics(full, homoskedastic),
            compute_statistics(full, term),
            1e-6,
        )


def test_profile_of_combination_matches_reparameterised_fit():
    mroz = load_dataset("mroz")
    result = Logit.from_formula("inlf ~ educ + age", mroz).fit()
    reparameterised = Logit.from_formula("inlf ~ educ + I(age + educ)", mroz).fit()
    expected = reparameterised.conf_int(0.1, "profile").loc["educ"]
    odds_ratios = result.odds_ratios("educ - age", alpha=0.1, method="profile")
    interval = odds_ratios.summary_frame()[["conf_low", "conf_high"]].iloc[0]
    assert_allclose(np.log(interval), expected, 1e-7)


def test_plot_profile_matches_closed_form(data):
    from matplotlib.figure import Figure

    result = LinearML.from_formula("v ~ x", data).fit()
    x, y = result.plot_profile("x", ax=Figure().subplots()).lines[0].get_data()
    z = (x - result.params["x"]) / result.bse["x"]
    assert_allclose(y, 150 * np.log1p(z**2 / 150), atol=1e-8)
    x, y = result.plot_profile("sigma2", ax=Figure().subplots()).lines[0].get_data()
    variance_ratio = result.sigma2 / x
    assert_allclose(y, 150 * (variance_ratio - 1 - np.log(variance_ratio)), atol=1e-8)
