"""Each row of the table of weights in docs/from-r.md reproduces R."""

import pytest
from numpy.testing import assert_allclose

from mlreg import LinearML, Logit, Poisson
from tests.support import load_dataset, load_reference

REFERENCE = load_reference("weights")
BIRTHS = load_dataset("birthwt").eval(
    "w = 50 + lwt % 100\nevents = ftv + ptl\ntrials = events + 1 + age % 4"
)
SANDWICHES = ["HC0", "HC3", "cluster"]
ALL_COV_TYPES = ["nonrobust", *SANDWICHES]

pytestmark = pytest.mark.filterwarnings("ignore:.*dispers")


def fit_weighted(model, response, weights, cov_type):
    options = {"small_sample": True} if model is LinearML else {}
    return model.from_formula(f"{response} ~ lwt + smoke", BIRTHS, **weights).fit(
        cov_type=cov_type,
        cov_kwds={"groups": "age"} if cov_type == "cluster" else None,
        **options,
    )


@pytest.mark.parametrize(
    ("case", "model", "response", "weights", "cov_types"),
    [
        ("trials", Logit, "events", {"trials": "trials"}, ALL_COV_TYPES),
        ("exposure", Poisson, "events", {"exposure": "w"}, ALL_COV_TYPES),
        ("precision", LinearML, "bwt", {"var_weights": "w"}, ALL_COV_TYPES),
        ("gaussian", LinearML, "bwt", {"var_weights": "w"}, ALL_COV_TYPES[:3]),
        ("logit", Logit, "low", {"freq_weights": "w"}, ["nonrobust", "cluster"]),
        ("poisson", Poisson, "events", {"freq_weights": "w"}, ["nonrobust", "cluster"]),
        ("logit", Logit, "low", {"sampling_weights": "w"}, SANDWICHES),
        ("poisson", Poisson, "events", {"sampling_weights": "w"}, SANDWICHES),
        ("repeated", Logit, "low", {"freq_weights": "w"}, ALL_COV_TYPES),
    ],
)
def test_weights_match_glm_and_sandwich(case, model, response, weights, cov_types):
    for cov_type in cov_types:
        result = fit_weighted(model, response, weights, cov_type)
        assert_allclose(result.params, REFERENCE[case]["params"], rtol=1e-6)
        assert_allclose(
            result.bse, REFERENCE[case][cov_type], rtol=1e-6, err_msg=cov_type
        )


def test_sampling_weights_match_svyglm():
    weights, n = {"sampling_weights": "w"}, len(BIRTHS)
    errors = fit_weighted(Logit, "low", weights, "HC0").bse
    assert_allclose(
        errors * (n / (n - 1)) ** 0.5, REFERENCE["survey"]["rows"], rtol=1e-6
    )
    errors = fit_weighted(Logit, "low", weights, "cluster").bse
    assert_allclose(errors, REFERENCE["survey"]["clusters"], rtol=1e-6)
