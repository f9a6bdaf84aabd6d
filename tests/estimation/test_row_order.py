"""Row order selects the outliers in the subsample, and must not change a fit."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mlreg

ROW_COUNT = 18_000
MODELS = {
    "poisson": partial(mlreg.Poisson.from_formula, "count ~ x + z"),
    "negative binomial": partial(mlreg.NegativeBinomial.from_formula, "count ~ x + z"),
    "tobit": partial(mlreg.Tobit.from_formula, "hours ~ x + z"),
    **{
        link: partial(mlreg.BinaryChoice.from_formula, "event ~ x + z", link=link)
        for link in ("cloglog", "cauchit")
    },
}


def simulate_data(outlier_type, slope=0.4):
    """Return data whose most extreme `x` is in the first row, which is sampled."""
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, ROW_COUNT))
    eta = slope * x + 0.3 * z
    data = pd.DataFrame(
        {
            "x": x,
            "z": z,
            "count": rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, ROW_COUNT)),
            "event": 1 * (eta + rng.logistic(size=ROW_COUNT) > 0),
            "hours": np.maximum(0, eta + rng.normal(size=ROW_COUNT)),
        }
    )
    if outlier_type == "pareto":
        return data.assign(x=rng.pareto(0.5, ROW_COUNT)).sort_values(
            "x", ascending=False
        )
    data.loc[0, ["x", "count", "event", "hours"]] = 9999, 0, 0, 0
    return data


def rotate_rows(data):
    return data.iloc[np.roll(np.arange(ROW_COUNT), 12_345)].reset_index(drop=True)


def assert_same_fit(actual, expected):
    assert_allclose(actual.llf, expected.llf, rtol=1e-11)
    assert_allclose((actual.params - expected.params) / expected.bse, 0, atol=1e-6)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("outlier_type", "slope"), [("miscoded", 0.4), ("miscoded", 0.02), ("pareto", 0.4)]
)
def test_row_order_does_not_change_fit(model, outlier_type, slope):
    data = simulate_data(outlier_type, slope)
    assert_same_fit(MODELS[model](rotate_rows(data)).fit(), MODELS[model](data).fit())


@pytest.mark.parametrize("model", ["poisson", "cauchit"])
def test_row_order_does_not_change_fit_on_dask(model):
    dd = pytest.importorskip("dask.dataframe", exc_type=ImportError)
    data = simulate_data("miscoded")
    partitioned = dd.from_pandas(rotate_rows(data), npartitions=2)
    assert_same_fit(MODELS[model](partitioned).fit(), MODELS[model](data).fit())
