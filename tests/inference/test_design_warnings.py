"""Warnings about few clusters, survey designs and incidental parameters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import mlreg
from mlreg import LinearML, Logit, MLRegWarning, Poisson


def simulate_groups(group_count, group_size):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(group_count), group_size)
    x = rng.normal(size=len(group))
    y = (rng.random(len(group)) < expit(x)).astype(int)
    y[::group_size], y[1::group_size] = 0, 1  # No group is separated.
    count = rng.negative_binomial(2, 0.1, len(group)) + 1
    return pd.DataFrame({"group": group, "x": x, "y": y, "count": count})


@pytest.mark.parametrize("cov_type", ["cluster", "bootstrap"])
def test_few_clusters_warn(cov_type):
    data = simulate_groups(10, 20)
    options = {"groups": "group"} | ({"reps": 10} if cov_type == "bootstrap" else {})
    result = Logit.from_formula("y ~ x", data).fit(cov_type=cov_type, cov_kwds=options)
    assert "unreliable" not in str(result.summary())
    model = Logit.from_formula("y ~ x", data, subset="group < 9")
    with pytest.warns(MLRegWarning, match="only 9 clusters of 'group'"):
        result = model.fit(cov_type=cov_type, cov_kwds=options)
    assert "unreliable" in str(result.summary())


@pytest.mark.parametrize(("psu", "cause"), [("group", "nested"), ("parity", "only 2")])
def test_stratum_and_psu_warning_explains_survey_clustering(psu, cause):
    data = simulate_groups(30, 10).eval("stratum = group // 2\nparity = group % 2")
    result = Logit.from_formula("y ~ x", data).fit()
    with pytest.warns(MLRegWarning) as record:
        result.with_cov("cluster", groups=["stratum", psu])
    messages = " ".join(str(warning.message) for warning in record)
    assert cause in messages
    assert "identifies each PSU" in messages
    assert "fewest" not in messages


def test_matched_pairs_warn_of_squared_odds_ratio():
    # The conditional estimate is the ratio of the discordant pairs, 30 / 10.
    exposed = [1, 0] * 30 + [0, 1] * 10
    data = {"pair": np.repeat(range(40), 2), "x": exposed, "y": [1, 0] * 40}
    with pytest.warns(MLRegWarning, match="every 2 observations.*survival::clogit"):
        result = Logit.from_formula("y ~ x + C(pair)", data).fit()
    assert_allclose(np.exp(result.params["x"]), (30 / 10) ** 2)


@pytest.mark.parametrize(
    ("model", "response"),
    [
        (mlreg.Probit, "y"),
        (mlreg.OrderedLogit, "y"),
        (mlreg.MNLogit, "y"),
        (mlreg.Tobit, "y"),
        (mlreg.NegativeBinomial, "count"),
    ],
)
def test_nonlinear_models_warn_in_update(model, response):
    result = model.from_formula(f"{response} ~ x", simulate_groups(30, 4)).fit()
    with pytest.warns(MLRegWarning, match="incidental-parameter"):
        result.update(". ~ . + C(group)")


def test_dummies_in_arrays_and_on_dask_warn():
    data = simulate_groups(30, 4)
    dummies = pd.get_dummies(data.group, prefix="g", dtype=float).assign(x=data.x)
    with pytest.warns(MLRegWarning, match="incidental-parameter"):
        Logit(data.y, dummies).fit()
    partitioned = pytest.importorskip("dask.dataframe").from_pandas(data, 2)
    with pytest.warns(MLRegWarning, match="incidental-parameter"):
        Logit.from_formula("y ~ x + C(group)", partitioned).fit()


def test_unbiased_fits_do_not_warn(recwarn):
    data = simulate_groups(30, 4).assign(total=200)
    for model in (Poisson, LinearML):
        model.from_formula("count ~ x + C(group)", data).fit(cov_type="HC0")
    Logit.from_formula("y ~ C(group)", data).fit()
    Logit.from_formula("y ~ x + C(group)", data, freq_weights="total").fit()
    Logit.from_formula("count ~ x + C(group)", data, trials="total").fit(cov_type="HC0")
    Logit.from_formula("y ~ x + C(group)", simulate_groups(30, 25)).fit()
    assert not [w for w in recwarn if "incidental" in str(w.message)]
