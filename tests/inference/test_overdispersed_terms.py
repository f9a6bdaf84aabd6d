"""Tests of terms warn of overdispersion, unless the covariance is robust."""

import warnings
from operator import methodcaller

import pytest

from mlreg import Poisson
from mlreg.errors import OverdispersionWarning
from tests.support import load_dataset

QUINE = load_dataset("quine")
MODEL = Poisson.from_formula("Days ~ Eth", QUINE)
CALLS = [
    methodcaller("anova"),
    methodcaller("drop1"),
    methodcaller("add1", "Sex"),
    methodcaller("wald_test", "Eth"),
    methodcaller("lm_test", "Eth"),
]


@pytest.mark.parametrize("call", [*CALLS, methodcaller("lr_test", "Eth")], ids=repr)
def test_warning_gives_the_pearson_dispersion(call):
    means = QUINE.groupby("Eth").Days.transform("mean")
    expected = ((QUINE.Days - means) ** 2 / means).sum() / (len(QUINE) - 2)
    result = MODEL.fit()
    with pytest.warns(OverdispersionWarning, match=f"is {expected:.2f} instead of 1"):
        call(result)


@pytest.mark.parametrize("call", CALLS, ids=repr)
def test_robust_covariance_does_not_warn(call):
    with warnings.catch_warnings(record=True, action="always") as caught:
        call(MODEL.fit(cov_type="HC0"))
    assert caught == []
