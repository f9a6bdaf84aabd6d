"""The four basic models against R's glm and lm (tests/reference/models.R)."""

import functools
import re

import numpy as np
import pandas as pd
import pytest

import mlreg
from tests.support import convert_to_patsy_names, load_dataset, load_reference

REFERENCE = load_reference("models")
RTOL = 1e-7

load_cached_dataset = functools.cache(load_dataset)


def parametrize_cases(*models):
    pairs = [(model, name) for model in models for name in REFERENCE[model]]
    return pytest.mark.parametrize(("model", "name"), pairs)


binary_cases = parametrize_cases("Logit", "Probit")
regression_cases = parametrize_cases("Logit", "Probit", "LinearML")
all_cases = parametrize_cases(*REFERENCE)


def build_model(model, name):
    reference = REFERENCE[model][name]
    from_formula = getattr(mlreg, model).from_formula
    return from_formula(
        reference["formula"],
        load_cached_dataset(reference["data"]),
        **dict(reference["options"]),
    )


@functools.cache
def fit_case(model, name):
    return build_model(model, name).fit(), REFERENCE[model][name]


def assert_close(actual, expected, label=""):
    np.testing.assert_allclose(actual, expected, rtol=RTOL, err_msg=label)


def assert_attributes(result, expected):
    for name, value in expected.items():
        assert_close(getattr(result, name), value, name)


def assert_inference(result, expected):
    assert_close(result.bse, expected["bse"])
    assert_close(result.pvalues, expected["pvalues"])
    assert_close(result.conf_int().T, [expected["conf_low"], expected["conf_high"]])
    # A covariance can be exactly zero, so compare on the scale of correlations.
    scale = np.multiply(expected["bse"], expected["bse"][-1])
    error = result.cov_params().to_numpy()[-1] - expected["last_covariances"]
    assert np.abs(error / scale).max() < RTOL


def get_patsy_names(name, reference):
    full = reference["factors"][:1] if name == "cell_means" else ()
    return convert_to_patsy_names(reference["names"], reference["factors"], full)


@regression_cases
def test_coefficient_order_matches_r(model, name):
    result, reference = fit_case(model, name)
    assert list(result.params.index) == get_patsy_names(name, reference)


@regression_cases
def test_estimates_and_inference_match_r(model, name):
    result, reference = fit_case(model, name)
    assert result.converged
    assert_close(result.params, reference["params"])
    assert_close(
        result.tvalues, np.divide(reference["params"], reference["observed"]["bse"])
    )
    assert_inference(result, reference["observed"])


@binary_cases
def test_expected_information_matches_glm(model, name):
    reference = REFERENCE[model][name]
    result = build_model(model, name).fit(information="expected")
    assert_close(result.params, reference["params"])
    # The two kinds of information are equal for a logit.
    assert_inference(result, reference["expected"] or reference["observed"])


@parametrize_cases("LinearML")
def test_small_sample_matches_lm(model, name):
    reference = REFERENCE[model][name]
    result = build_model(model, name).fit(small_sample=True)
    assert_close(result.params, reference["params"])
    assert_inference(result, reference["small_sample"])
    assert_attributes(result, reference["f_test"])
    assert_attributes(result, reference["statistics"])


@parametrize_cases("LinearML")
def test_error_variance_matches_r(model, name):
    result, reference = fit_case(model, name)
    assert_close(
        result.ancillary.loc["sigma2", ["estimate", "std_error"]],
        [reference["statistics"]["sigma2"], reference["sigma2_std_error"]],
    )


@all_cases
def test_fit_statistics_match_r(model, name):
    result, reference = fit_case(model, name)
    assert_attributes(result, reference["statistics"])


@binary_cases
def test_pseudo_r2_matches_r(model, name):
    result, reference = fit_case(model, name)
    for kind, value in reference["pseudo_r2"].items():
        assert_close(result.pseudo_r2(kind), value, kind)
    assert_close(result.pseudo_r2(), reference["pseudo_r2"]["aldrich_nelson"])
    assert_close(result.prsquared, reference["pseudo_r2"]["mcfadden"])


@all_cases
def test_fitted_values_and_residuals_match_r(model, name):
    result, reference = fit_case(model, name)
    for kind, expected in reference["rows"]["values"].items():
        values = getattr(result, kind)
        assert len(values) == reference["rows"]["count"]
        assert_close(values.loc[reference["rows"]["index"]], expected, kind)
        assert_close((values**2).sum(), reference["rows"]["squares"][kind], kind)


@regression_cases
def test_predictions_match_r(model, name):
    result, reference = fit_case(model, name)
    new_data = load_cached_dataset(reference["data"]).loc[
        reference["predictions"]["index"]
    ]
    for which in ["mean", "linear"]:
        predicted = result.predict(new_data, which=which)
        assert predicted.index.equals(new_data.index)
        assert_close(predicted, reference["predictions"][which], which)


@parametrize_cases("Bernoulli")
def test_bernoulli_matches_r(model, name):
    result, reference = fit_case(model, name)
    names = [f"p[{level}]" for level in reference["levels"]] or ["p"]
    assert list(result.params.index) == names
    assert_close(result.params, reference["params"])
    assert_close(result.bse, reference["observed"]["bse"])
    low, high = result.conf_int(method="wald").to_numpy().T
    assert_close(low, reference["observed"]["conf_low"])
    assert_close(high, reference["observed"]["conf_high"])


@pytest.mark.parametrize("model", ["Logit", "Probit", "LinearML"])
@pytest.mark.parametrize("name", ["birthwt", "missing", "together"])
@pytest.mark.usefixtures("small_blocks")
def test_fit_on_many_blocks_matches_r(model, name):
    result, reference = build_model(model, name).fit(), REFERENCE[model][name]
    assert_close(result.params, reference["params"])
    assert_inference(result, reference["observed"])
    assert_attributes(result, reference["statistics"])


@pytest.mark.parametrize(
    ("model", "name", "dropped_count"),
    [("Logit", "mroz", 0), ("Probit", "missing", 263), ("LinearML", "missing", 325)],
)
def test_rows_with_missing_values_are_counted(model, name, dropped_count):
    assert fit_case(model, name)[0].n_dropped == dropped_count


def build_column(name, frame):
    """Build a column of the design from its name alone, with no formula layer."""
    column = pd.Series(1.0, frame.index)
    for factor in [] if name == "Intercept" else name.split(":"):
        if dummy := re.fullmatch(r"(\w+)\[(?:T\.)?(.+)\]", factor):
            column *= frame[dummy[1]] == dummy[2]
        else:
            column *= frame[factor]
    return column


@pytest.mark.parametrize("convert", [np.asarray, lambda x: x], ids=["numpy", "pandas"])
@pytest.mark.parametrize(
    ("model", "name"),
    [
        (model, name)
        for model, names in {
            "Logit": ["cowles", "missing", "trials", "offset", "no_intercept"],
            "Probit": ["event", "freq_weights", "cell_means", "no_intercept_offset"],
            "LinearML": ["warpbreaks", "freq_weights", "offset", "no_intercept"],
        }.items()
        for name in names
    ],
)
def test_fit_from_arrays_matches_r(model, name, convert):
    reference = REFERENCE[model][name]
    frame = load_cached_dataset(reference["data"])
    endog = frame[reference["formula"].split()[0]]
    if name == "freq_weights" and model == "Probit":
        endog = endog.cat.codes  # An array has no order of levels.
    exog = pd.DataFrame(
        {n: build_column(n, frame) for n in get_patsy_names(name, reference)}
    )
    options = {
        option: value if option == "event" else convert(frame[value])
        for option, value in dict(reference["options"]).items()
    }
    result = getattr(mlreg, model)(convert(endog), convert(exog), **options).fit()
    assert_close(result.params, reference["params"])
    assert_inference(result, reference["observed"])
    assert_attributes(result, reference["statistics"])


def test_bernoulli_from_array():
    reference = REFERENCE["Bernoulli"]["mroz"]
    result = mlreg.Bernoulli(load_cached_dataset("mroz")["inlf"].to_numpy()).fit()
    assert_close(result.params["p"], 428 / 753)
    assert_close(result.bse, reference["observed"]["bse"])
    assert_attributes(result, reference["statistics"])


@pytest.mark.parametrize(
    ("model", "educ", "kidslt6", "llf", "pseudo_r2"),
    [
        (
            "Logit",
            (0.221170, 0.043440),
            (-1.443354, 0.203585),
            -401.76515,
            (0.231018, 0.219681),
        ),
        (
            "Probit",
            (0.130905, 0.025254),
            (-0.868329, 0.118522),
            -401.30219,
            (0.231744, 0.220581),
        ),
    ],
)
def test_mroz_fit_matches_published_table(model, educ, kidslt6, llf, pseudo_r2):
    result, _ = fit_case(model, "mroz")
    assert result.nobs == 753
    for name, expected in {"educ": educ, "kidslt6": kidslt6}.items():
        assert (round(result.params[name], 6), round(result.bse[name], 6)) == expected
    assert round(result.llf, 5) == llf
    assert round(result.llnull, 5) == -514.87320
    assert (round(result.pseudo_r2(), 6), round(result.prsquared, 6)) == pseudo_r2
