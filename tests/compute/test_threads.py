"""Threads change neither the results nor the BLAS settings of the process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mlreg
from mlreg.compute.parallel import map_parallel
from tests.support import get_blas_counts, load_dataset

pytestmark = pytest.mark.usefixtures("small_blocks")


def fit_probit(_=None):
    result = mlreg.Probit.from_formula(
        "inlf ~ educ * city + age", load_dataset("mroz")
    ).fit()
    return np.r_[result.params, result.bse, result.llf]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_result_is_independent_of_thread_count(thread_count):
    expected = fit_probit()
    mlreg.set_threads(thread_count)
    assert mlreg.get_threads() == thread_count
    np.testing.assert_array_equal(fit_probit(), expected)


@pytest.mark.usefixtures("two_blas_threads")
def test_concurrent_fits_agree_and_restore_blas():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fit_probit, range(8)))
        assert get_blas_counts() == {2}
    np.testing.assert_array_equal(results, [fit_probit()] * 8)


@pytest.mark.usefixtures("two_blas_threads")
def test_interrupted_fit_restores_blas():
    class InterruptingLikelihood(mlreg.Likelihood):
        call_count = 0

        def loglike(self, y, eta):
            self.call_count += 1
            if self.call_count > 400:
                raise KeyboardInterrupt
            return y * eta - np.logaddexp(0, eta)

    model = mlreg.MLModel.from_formula(
        "inlf ~ educ", load_dataset("mroz"), likelihood=InterruptingLikelihood()
    )
    with pytest.raises(KeyboardInterrupt):
        model.fit()
    assert get_blas_counts() == {2}


def test_nested_map_preserves_order():
    def map_row(i):
        return list(map_parallel(lambda j: 10 * i + j, range(3)))

    assert sum(map_parallel(map_row, range(9)), []) == [  # noqa: RUF017
        10 * i + j for i in range(9) for j in range(3)
    ]


def test_default_thread_count_follows_omp_num_threads(monkeypatch):
    mlreg.set_threads(None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert mlreg.get_threads() == 1


@pytest.mark.parametrize("thread_count", [0, -1, 1.5, "2"])
def test_invalid_thread_count_is_rejected(thread_count):
    with pytest.raises(mlreg.MLRegError, match="threads"):
        mlreg.set_threads(thread_count)
