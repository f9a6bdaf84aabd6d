"""Predictions, residuals and standard errors of user-defined likelihoods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from mlreg import BinaryChoice, Likelihood, MLModel, MLRegError
from tests.support import load_dataset

MROZ = load_dataset("mroz")


@pytest.mark.parametrize("reshape", [np.sum, lambda eta: eta[:, None]])
@pytest.mark.parametrize("method", ["predict", "get_prediction", "get_margeff"])
def test_mean_with_wrong_shape_raises(reshape, method):
    class SquaredError(Likelihood):
        def loglike(self, y, eta):
            return -((y - eta) ** 2)

        def mean(self, eta):
            return reshape(eta)

    result = MLModel.from_formula("educ ~ age", MROZ, likelihood=SquaredError()).fit()
    with pytest.raises(
        MLRegError, match=r"SquaredError\.mean must return a value for each"
    ):
        str(getattr(result, method)())


def test_deviance_residuals_of_function_model():
    result = BinaryChoice.from_function(
        lambda data, a: expit(a * data.educ), MROZ, endog="inlf", start={"a": 0.0}
    ).fit()
    sign = 2 * MROZ.inlf - 1
    probability = expit(sign * result.params["a"] * MROZ.educ)
    assert_allclose(result.resid_dev, sign * np.sqrt(-2 * np.log(probability)))


def test_correlated_function_parameters_have_analytic_standard_errors():
    def compute_probability(data, a, b, c):
        return expit(a + b * data.age + c * data.educ)

    start = dict.fromkeys("abc", 0.0)
    result = BinaryChoice.from_function(
        compute_probability, MROZ, endog="inlf", start=start
    ).fit()
    x = np.column_stack([MROZ.age**0, MROZ.age, MROZ.educ])
    p = expit(x @ result.params.to_numpy())
    information = x.T @ (x * (p * (1 - p))[:, None])
    assert_allclose(result.bse, np.sqrt(np.diag(np.linalg.inv(information))), rtol=1e-9)
