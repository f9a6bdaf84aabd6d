"""The residuals and deviances of Tobit, against their definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

from mlreg import Tobit
from tests.support import load_dataset


@pytest.mark.parametrize("right", [None, 3])
def test_residuals_and_deviances_match_definitions(right):
    data = load_dataset("affairs")
    data["y"] = y = data.affairs.clip(upper=right)
    result = Tobit.from_formula("y ~ yearsmarried + rating", data, right=right).fit()
    eta, sigma = result.linear_predictor, result.ancillary.estimate["sigma"]
    upper_limit = right or np.inf

    def compute_deviances(eta):
        z = (y - eta) / sigma
        censored = -2 * stats.norm.logcdf(np.where(y == 0, z, -z))
        return np.where((y == 0) | (y == upper_limit), censored, z**2)

    def compute_moment(power, row):
        survival = stats.norm(eta[row], sigma).sf
        return integrate.quad(
            lambda t: power * t ** (power - 1) * survival(t), 0, upper_limit
        )[0]

    signs = np.select([y == 0, y == upper_limit], [-1, 1], np.sign(y - eta))
    assert_allclose(result.resid_dev, signs * np.sqrt(compute_deviances(eta)))
    assert_allclose(result.deviance, compute_deviances(eta).sum())
    null_fit = optimize.minimize_scalar(
        lambda constant: compute_deviances(constant).sum()
    )
    assert_allclose(result.null_deviance, null_fit.fun)
    for row in eta.idxmin(), eta.idxmax():
        mean, square = compute_moment(1, row), compute_moment(2, row)
        expected = (y[row] - mean) / np.sqrt(square - mean**2)
        assert_allclose(result.resid_pearson[row], expected, 1e-6)
