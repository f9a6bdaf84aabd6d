"""The types of response that an ordered model accepts."""

import pandas as pd
import pytest

from mlreg import DataError, MLRegWarning, OrderedLogit

LABELS = ["low", "medium", "high"]
DATA = pd.DataFrame(
    {
        "x": [0.2, 1.1, -0.4, 0.9, 1.7, -1.2, 0.3, 2.0, -0.6, 0.8, 1.4, 0.0],
        "k": [1, 2, 1, 3, 2, 1, 2, 3, 2, 1, 3, 3],
    }
).assign(text=lambda data: [LABELS[k - 1] for k in data.k])
#: From MASS::polr(factor(k) ~ x).
EXPECTED_SLOPE = pytest.approx(1.22141, rel=1e-5)


def fit_slope(response, data):
    return OrderedLogit.from_formula(f"{response} ~ x", data).fit().params["x"]


@pytest.mark.parametrize(
    "response",
    ["factor(k)", "C(k)", "factor(text, levels=c('low', 'medium', 'high'))", "y"],
)
def test_factor_uses_its_level_order(response):
    data = DATA.assign(y=pd.Categorical(DATA.text, LABELS))
    assert fit_slope(response, data) == EXPECTED_SLOPE


def test_polars_enum_uses_its_level_order():
    pl = pytest.importorskip("polars")
    data = pl.DataFrame(
        DATA.to_dict("list"), schema_overrides={"text": pl.Enum(LABELS)}
    )
    assert fit_slope("text", data) == EXPECTED_SLOPE


def test_factor_on_dask_uses_its_level_order():
    dd = pytest.importorskip("dask.dataframe")
    assert fit_slope("factor(k)", dd.from_pandas(DATA, npartitions=3)) == EXPECTED_SLOPE


def test_string_response_without_order_raises():
    with pytest.raises(DataError, match="no stated order"):
        fit_slope("text", DATA)


@pytest.mark.parametrize("response", ["factor(text)", "y"])
def test_alphabetical_level_order_warns(response):
    with pytest.warns(MLRegWarning, match="alphabetical order: 'high', 'low'"):
        fit_slope(response, DATA.assign(y=DATA.text.astype("category")))
