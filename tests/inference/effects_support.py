"""Reference margins by complex-step differentiation, which has no cancellation."""

import numpy as np
from numpy.testing import assert_allclose

RHS = "~ smoke * age + I(age^2) + log(lwt) + factor(race)"
_COMPLEX_STEP = 1e-30


def assert_tables_close(actual_table, expected_table, rtol=1e-7):
    actual, expected = actual_table.summary_frame(), expected_table.summary_frame()
    assert list(actual.columns) == list(expected.columns)
    assert np.isfinite(expected[["estimate", "std_error"]]).all(axis=None)
    for name in "estimate", "std_error":
        assert_allclose(actual[name], expected[name], rtol=rtol, atol=1e-13)


def assert_matches_function(table, function, result, rtol=1e-7):
    """Compare `table` with the delta method for a `function` of all the parameters."""
    covariance = result.cov_params(full=True).to_numpy()
    params = np.append(result.params, result.ancillary["estimate"])
    points = params + 1j * _COMPLEX_STEP * np.eye(len(params))
    jacobian = np.array([np.ravel(function(p)).imag for p in points]).T / _COMPLEX_STEP
    expected_errors = np.sqrt(np.diag(jacobian @ covariance @ jacobian.T))
    actual = table.summary_frame()
    assert_allclose(actual["estimate"], np.ravel(function(params)), rtol=rtol)
    assert_allclose(actual["std_error"], expected_errors, rtol=rtol)


def compute_expit(x):
    return 1 / (1 + np.exp(-x))


def compute_logistic_density(x):
    return compute_expit(x) * compute_expit(-x)


def compute_normal_density(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
