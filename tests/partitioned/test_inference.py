"""Covariances, tests and margins on Dask match those in memory."""

import pytest

import mlreg
from mlreg import Logit
from tests.partitioned.support import (
    TABLE,
    assert_close,
    assert_same_fit,
    fit_on_both_backends,
    split_table,
)


@pytest.fixture(scope="module")
def fits():
    return fit_on_both_backends(Logit, "y ~ x + g", data=split_table(TABLE, [0.3, 0.3]))


@pytest.mark.parametrize(
    ("cov_type", "options"),
    [
        ("opg", {}),
        ("HC1", {}),
        ("HC3", {"information": "expected"}),
        ("cluster", {"groups": "firm"}),
        ("cluster", {"groups": ["firm", "year"]}),
    ],
)
def test_covariance_matches_in_memory(fits, cov_type, options):
    assert_same_fit(*(fit.with_cov(cov_type, **options) for fit in fits))


@pytest.mark.parametrize("name", ["wald_test", "lr_test", "lm_test"])
def test_hypothesis_test_matches_in_memory(fits, name):
    assert_close(*(getattr(fit, name)("x = 0.5").statistic for fit in fits))


def test_drop1_matches_in_memory(fits):
    assert_close(*(fit.drop1().select_dtypes("number") for fit in fits))


def test_update_uses_same_rows(fits):
    smaller = [fit.update("~ . - x") for fit in fits]
    assert_same_fit(*smaller)
    assert_close(*(a.lr_test(b).statistic for a, b in zip(fits, smaller, strict=True)))


def test_lr_test_on_different_rows_raises(fits):
    for data, message in (
        (split_table(TABLE), "not on the same rows"),
        (TABLE.dropna(), "same"),
    ):
        with pytest.raises(mlreg.MLRegError, match=message):
            fits[0].lr_test(Logit.from_formula("y ~ g", data).fit())


def test_profile_intervals_match_in_memory():
    fits = fit_on_both_backends(Logit, "y ~ 0 + x", data=split_table(TABLE, [0.5]))
    assert_close(*(fit.conf_int(method="profile") for fit in fits))


@pytest.mark.parametrize(
    "options", [{"at": "mean"}, {"at": "median", "by": "y"}, {"by": ["k", "answer"]}]
)
def test_margins_match_in_memory(fits, options):
    actual, expected = (fit.get_margeff(**options).summary_frame() for fit in fits)
    assert actual.index.equals(expected.index)
    assert_close(actual, expected)
