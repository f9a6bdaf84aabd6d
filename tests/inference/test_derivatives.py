"""A function with jumps has no derivative. A continuous function has one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from mlreg import LinearML

rng = np.random.default_rng(0)
ROW_COUNT = 300
DATA = pd.DataFrame(
    {
        "integer": rng.integers(20, 80, ROW_COUNT).astype(float),
        "uniform": rng.uniform(20, 80, ROW_COUNT),
        "skewed": rng.lognormal(4, 3, ROW_COUNT),
        "group": rng.choice(list("abc"), ROW_COUNT),
        "indicator": rng.integers(2, size=ROW_COUNT),
        "y": rng.normal(size=ROW_COUNT),
    }
)
DISCONTINUOUS = {
    "threshold": lambda x: (x >= 65) * 1.0,
    "floor": np.floor,
    "cast": lambda x: x.astype(int),
    "sawtooth": lambda x: x % 7,
    "small_jump": lambda x: np.where(x > 50.5, x + 0.01, x),
    "jump_opposite_to_derivative": lambda x: x**2 - (x > 50.3),
    "second_column": lambda x: np.column_stack([x, x > 40.2]),
}
# Each function with its derivative.
CONTINUOUS = {
    "square": (lambda x: x**2, lambda x: 2 * x),
    "hinge": (lambda x: np.where(x > 50.3, x - 50.3, 0), lambda x: x > 50.3),
    "cusp": (lambda x: np.cbrt(x - 50.5), lambda x: np.cbrt(x - 50.5) ** -2 / 3),
    "pole": (lambda x: 1 / (x - 50.123), lambda x: -((x - 50.123) ** -2)),
    "steep": (
        lambda x: np.tanh(5 * x - 252),
        lambda x: 5 - 5 * np.tanh(5 * x - 252) ** 2,
    ),
}
parametrize_column = pytest.mark.parametrize("column", ["integer", "uniform", "skewed"])


def fit_terms(terms, function=None, data=DATA):
    return LinearML.from_formula(f"y ~ {terms}", data, namespace={"f": function}).fit()


def get_estimates(table):
    return table.summary_frame()["estimate"]


@parametrize_column
@pytest.mark.parametrize("name", DISCONTINUOUS)
def test_jump_gives_nan_and_requests_a_pair(name, column):
    effects = fit_terms(f"f({column})", DISCONTINUOUS[name]).get_margeff()
    assert get_estimates(effects).isna().all()
    assert "Give a pair of values" in effects.summary().notes[0]


@parametrize_column
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_function_has_a_derivative(name, column):
    function, derivative = CONTINUOUS[name]
    result = fit_terms(f"f({column})", function)
    expected = result.params.iloc[1] * derivative(DATA[column]).mean()
    assert_allclose(get_estimates(result.get_margeff()), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "terms", ["np.fmod(uniform, 7)", "uniform + offset(np.copysign(1, uniform - 50))"]
)
def test_numpy_functions_and_offsets_are_scanned(terms):
    assert get_estimates(fit_terms(terms).get_margeff()).isna().all()


def test_discontinuity_at_a_single_value():
    result = fit_terms("f(integer)", lambda x: (x == 65) * 1.0)
    assert get_estimates(result.get_margeff()).isna().all()


@pytest.mark.parametrize("backend", ["pandas", "dask"])
def test_only_the_variable_with_the_jump_is_nan(backend):
    def add_bonus(x, z, group):
        return z + ((x > 50) & (group == "c"))

    data = DATA
    if backend == "dask":
        data = pytest.importorskip("dask.dataframe").from_pandas(DATA, npartitions=2)
    result = fit_terms("f(uniform, integer, group)", add_bonus, data)
    effects = result.get_margeff(variables=["uniform", "integer"])
    assert_allclose(get_estimates(effects), [np.nan, result.params.iloc[1]])


def test_jump_outside_data_range_is_detected_only_if_at_includes_it():
    result = fit_terms("f(uniform)", lambda x: x + (x >= 100))
    assert_allclose(get_estimates(result.get_margeff()), result.params.iloc[1])
    assert get_estimates(result.get_margeff(at={"uniform": 100})).isna().all()


def test_mean_of_an_indicator_is_not_rounded_by_a_threshold():
    result = fit_terms("f(indicator)", lambda x: (x > 0.9) * 1.0)
    assert_allclose(get_estimates(result.predictive_margins("mean")), DATA.y.mean())
