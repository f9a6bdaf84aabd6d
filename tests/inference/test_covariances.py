"""Every sandwich against R's, and the properties common to all."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mlreg
from mlreg import LinearML, Logit, Poisson, Probit
from tests.support import load_dataset, load_reference

REFERENCE = load_reference("covariances")
TERMS = "nwifeinc + educ + exper + factor(kidslt6 > 0)"
PARTICIPATION_FORMULA, HOURS_FORMULA = f"inlf ~ {TERMS}", f"hours ~ {TERMS}"
MROZ = load_dataset("mroz").assign(
    w=lambda d: 1 + d.age % 4 / 2, n=lambda d: 1 + d.educ % 3
)


def list_covariance_cases(first_variable="age", second_variable="huseduc"):
    return {
        **{
            cov_type: (cov_type, {}) for cov_type in ("opg", "HC0", "HC1", "HC2", "HC3")
        },
        "cluster": ("cluster", {"groups": first_variable}),
        "two_way": ("cluster", {"groups": [first_variable, second_variable]}),
        "HAC": ("HAC", {"maxlags": 4}),
    }


def load_with_cluster_ids(name, modulus):
    frame = load_dataset(name)
    row = np.arange(1, len(frame) + 1)
    return frame.assign(cell=row % modulus, other=row // 5)


def build_trials_model():
    esoph = load_with_cluster_ids("esoph", 13)
    esoph["age"], esoph["alcohol"] = (
        esoph.agegp.cat.codes + 1,
        esoph.alcgp.cat.codes + 1,
    )
    return Logit.from_formula("cbind(ncases, ncontrols) ~ age + alcohol", esoph)


CASES = [
    ("logit", lambda: Logit.from_formula(PARTICIPATION_FORMULA, MROZ)),
    ("probit", lambda: Probit.from_formula(PARTICIPATION_FORMULA, MROZ)),
    ("linear", lambda: LinearML.from_formula(HOURS_FORMULA, MROZ)),
    (
        "weighted_linear",
        lambda: LinearML.from_formula(HOURS_FORMULA, MROZ, var_weights="w"),
    ),
    (
        "weighted_linear",
        lambda: LinearML.from_formula(HOURS_FORMULA, MROZ, sampling_weights="w"),
    ),
    (
        "weighted_logit",
        lambda: Logit.from_formula(PARTICIPATION_FORMULA, MROZ, sampling_weights="w"),
    ),
    ("trials", build_trials_model),
    (
        "offset",
        lambda: Poisson.from_formula(
            "Days ~ Eth + Age + offset(cell / 20)", load_with_cluster_ids("quine", 23)
        ),
    ),
]


class Weibull(mlreg.Likelihood):
    ancillary = {"shape": "positive"}  # noqa: RUF012

    def loglike(self, y, eta, shape):
        z = shape * (np.log(y) - eta)
        return np.log(shape / y) + z - np.exp(z)


@pytest.mark.parametrize("use_small_blocks", [False, True])
@pytest.mark.parametrize(("case", "build_model"), CASES)
def test_standard_errors_match_r(case, build_model, use_small_blocks, request):
    if use_small_blocks:
        request.getfixturevalue("small_blocks")
    result = build_model().fit(information="expected")
    ids = ("cell", "other") if case in ("trials", "offset") else ()
    for name, (cov_type, options) in list_covariance_cases(*ids).items():
        # R's OPG omits the score of σ², and takes any weights.
        if name != "opg" or not ("linear" in case or "weighted" in case):
            actual = result.with_cov(cov_type, **options)
            assert_allclose(actual.bse, REFERENCE[case][name], rtol=1e-7, err_msg=name)


def test_three_way_clustering_matches_r():
    groups = ["age", "huseduc", "husage"]
    model = LinearML.from_formula(HOURS_FORMULA, MROZ)
    result = model.fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(result.bse, REFERENCE["three_way"], rtol=1e-8)


def test_small_sample_matches_stata_regress():
    from scipy import stats

    result = LinearML.from_formula(HOURS_FORMULA, MROZ).fit(small_sample=True)
    clustered = result.with_cov("cluster", groups="age")
    errors = np.array(REFERENCE["linear"]["stata_regress"])
    assert_allclose(clustered.bse, errors, rtol=1e-9)
    tails = stats.t.sf(abs(result.params / errors), MROZ.age.nunique() - 1)
    assert_allclose(clustered.pvalues, 2 * tails, rtol=1e-7)
    robust, errors = clustered.with_cov("HC1"), np.array(REFERENCE["linear"]["HC1"])
    tails = stats.t.sf(abs(result.params / errors), 753 - 5)
    assert_allclose(robust.pvalues, 2 * tails, rtol=1e-7)


def test_custom_likelihood_supports_cov_types_without_hat_values():
    formula, veteran = "time ~ karno + age", load_dataset("veteran")
    result = mlreg.MLModel.from_formula(formula, veteran, likelihood=Weibull()).fit()
    for name, expected in REFERENCE["weibull"].items():
        cov_type, options = list_covariance_cases("diagtime")[name]
        assert_allclose(result.with_cov(cov_type, **options).bse, expected, rtol=1e-6)
    resampled = result.with_cov("bootstrap", reps=60)
    assert_allclose(resampled.bse, REFERENCE["weibull"]["HC0"], rtol=0.35)
    with pytest.raises(mlreg.MLRegError, match=r"HC3.*hat values.*Weibull"):
        result.with_cov("HC3")


@pytest.mark.parametrize(
    ("model", "formula"),
    [
        (LinearML, HOURS_FORMULA),
        (Probit, PARTICIPATION_FORMULA),
        (mlreg.Tobit, HOURS_FORMULA),
        (mlreg.MNLogit, "pmin(kidsge6, 2) ~ educ + C(city)"),
        (mlreg.OrderedLogit, "pmin(kidsge6, 2) ~ educ + C(city, Sum)"),
    ],
)
def test_full_covariance_matches_explicit_formulas(model, formula):
    result = model.from_formula(formula, MROZ).fit()
    params = np.append(result.params, result.ancillary["estimate"])
    scores = np.asarray(result.model.score_obs(params))
    bread = np.linalg.inv(result.model.hessian(params))
    age, rows = MROZ.age.to_numpy(), np.arange(len(MROZ))
    kernels = {
        "HC0": np.eye(len(rows)),
        "cluster": (age[:, None] == age) * 31 / 30,
        "HAC": np.maximum(1 - abs(rows[:, None] - rows) / 5, 0),
    }
    expected = {k: bread @ scores.T @ w @ scores @ bread for k, w in kernels.items()}
    expected["opg"] = np.linalg.inv(scores.T @ scores)
    for name, matrix in expected.items():
        actual = result.with_cov(name, **list_covariance_cases()[name][1]).cov_params(
            full=True
        )
        scales = np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))
        assert_allclose(actual / scales, matrix / scales, atol=1e-7, err_msg=name)


@pytest.mark.parametrize(
    ("model", "formula"), [(LinearML, HOURS_FORMULA), (Probit, PARTICIPATION_FORMULA)]
)
def test_frequency_weights_equal_repeated_rows(model, formula, small_blocks):
    data = MROZ.iloc[::6].assign(row=lambda d: np.arange(len(d)))
    weighted = model.from_formula(formula, data, freq_weights="n").fit()
    repeated = model.from_formula(formula, data.loc[data.index.repeat(data.n)]).fit()
    additional_cases = [
        ("HAC", {"maxlags": 0}),
        ("HAC", {"maxlags": 1}),
        ("HAC", {"maxlags": 70}),
        ("cluster", {"groups": "row"}),
        ("bootstrap", {"reps": 4}),
        ("bootstrap", {"reps": 4, "groups": "age"}),
    ]
    for cov_type, options in [*list_covariance_cases().values(), *additional_cases]:
        actual, expected = (
            r.with_cov(cov_type, **options) for r in (weighted, repeated)
        )
        tolerance = 1e-4 if cov_type == "bootstrap" else 1e-8
        assert_allclose(
            actual.bse, expected.bse, rtol=tolerance, err_msg=f"{cov_type} {options}"
        )


@pytest.mark.parametrize("terms", ["C(age)", "C(age, Sum)", "educ:C(age)"])
def test_categorical_columns_match_dense_columns(terms, small_blocks):
    import patsy

    categorical = LinearML.from_formula(f"hours ~ {terms}", MROZ).fit()
    dense = LinearML(
        MROZ.hours, patsy.dmatrix(terms, MROZ, return_type="dataframe")
    ).fit()
    actual, expected = (
        r.with_cov("cluster", groups=MROZ.huseduc).bse for r in (categorical, dense)
    )
    assert_allclose(actual, expected[actual.index], rtol=1e-8)


def test_row_order_changes_only_hac():
    shuffled = MROZ.sample(frac=1, random_state=1)
    original, permuted = (
        Logit.from_formula(PARTICIPATION_FORMULA, data).fit()
        for data in (MROZ, shuffled)
    )
    for cov_type, options in list_covariance_cases().values():
        is_equal = np.allclose(
            *(r.with_cov(cov_type, **options).bse for r in (original, permuted)),
            1e-9,
            0,
        )
        assert is_equal == (cov_type != "HAC")


def test_raw_cubic_matches_orthogonal_polynomial():
    data = MROZ.assign(year=MROZ.age + 1960)
    raw, orthogonal = (
        Logit.from_formula(f"inlf ~ {terms} + educ", data).fit()
        for terms in ("year + I(year**2) + I(year**3)", "poly(year, 3)")
    )
    for cov_type, options in [
        *list_covariance_cases("husage").values(),
        ("bootstrap", {"reps": 5}),
    ]:
        actual, expected = (
            r.with_cov(cov_type, **options).tvalues[-2:] for r in (raw, orthogonal)
        )
        assert_allclose(actual, expected, rtol=1e-6, err_msg=cov_type)


def test_compute_meat_accepts_arbitrary_parameters():
    result = Logit.from_formula("inlf ~ educ", MROZ).fit()
    scores = np.array([MROZ.inlf - 0.5, (MROZ.inlf - 0.5) * MROZ.educ])
    sums = scores @ (MROZ.age.to_numpy()[:, None] == MROZ.age.unique())
    for cov_type, options, expected in [
        ("HC1", {}, scores @ scores.T * 753 / 751),
        ("HC3", {}, scores @ scores.T),
        ("cluster", {"groups": "age"}, sums @ sums.T * 31 / 30),
        ("bootstrap", {"groups": "age", "reps": 2}, sums @ sums.T * 31 / 30),
    ]:
        covariance = result.with_cov(cov_type, **options)._state.covariance
        estimator = covariance.create_estimator(result._state.solution)
        assert_allclose(estimator.compute_meat(np.zeros(2)), expected)
