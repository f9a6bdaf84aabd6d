"""BLAS thread limits are applied to every task, and restored in any interleaving."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from threadpoolctl import threadpool_limits

import mlreg
from mlreg.compute import parallel
from mlreg.compute.parallel import limit_blas_threads, map_parallel
from tests.support import get_blas_counts, load_dataset

pytestmark = pytest.mark.usefixtures("small_blocks", "two_blas_threads")

#: Each thread's first event enters `limit_blas_threads`; its second exits it.
INTERLEAVINGS = sorted(
    {order for order in itertools.permutations([0, 0, 1, 1, 2, 2]) if order[0] == 0}
)


class ThreadLocalLibrary:
    """A mock of MKL's controller: a thread-local 0 defers to the global count."""

    internal_api = "mkl"

    def __init__(self):
        self.global_count, self.local = 4, threading.local()

    @property
    def num_threads(self):
        return getattr(self.local, "count", 0) or self.global_count

    def set_num_threads(self, count):
        previous, self.local.count = getattr(self.local, "count", 0), count
        return previous


@pytest.fixture
def executors():
    """Three threads that outlive the contexts that they enter."""
    with ExitStack() as stack:
        yield [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]


def run_interleaving(order, executors, get_counts):
    """Run the events in order, and check each thread's limit while it is active."""
    contexts = {}
    for index in order:
        if index in contexts:
            context = contexts.pop(index)
            executors[index].submit(context.__exit__, None, None, None).result()
        else:
            contexts[index] = limit_blas_threads()
            executors[index].submit(contexts[index].__enter__).result()
        for active in contexts:
            assert executors[active].submit(get_counts).result() == {1}


def test_process_wide_limit_is_restored_after_every_interleaving(executors):
    for order in INTERLEAVINGS:
        run_interleaving(order, executors, get_blas_counts)
        assert get_blas_counts() == {2}


def test_thread_local_limit_is_restored_after_every_interleaving(
    executors, monkeypatch
):
    library = ThreadLocalLibrary()
    monkeypatch.setattr(parallel, "_find_blas_libraries", lambda: [library])
    for order in INTERLEAVINGS:
        run_interleaving(order, executors, lambda: {library.num_threads})
        library.global_count += 1
        for executor in executors:
            actual = executor.submit(lambda: library.num_threads).result()
            assert actual == library.global_count


def test_thread_local_limit_applies_to_pool_threads(monkeypatch):
    library = ThreadLocalLibrary()
    monkeypatch.setattr(parallel, "_find_blas_libraries", lambda: [library])
    assert set(map_parallel(lambda _: library.num_threads, range(9))) == {1}
    assert library.num_threads == 4


def test_other_threads_can_set_limits_after_a_fit(executors):
    mlreg.Logit.from_formula("low ~ age", load_dataset("birthwt")).fit()

    def get_limited_counts():
        with threadpool_limits(1, "blas"):
            return get_blas_counts()

    assert executors[0].submit(get_limited_counts).result() == {1}


def test_user_limit_that_exits_during_fit_is_not_reinstated(executors):
    context = limit_blas_threads()
    with threadpool_limits(3, "blas"):
        executors[0].submit(context.__enter__).result()
    executors[0].submit(context.__exit__, None, None, None).result()
    assert get_blas_counts() == {2}


def test_limit_is_restored_when_a_task_raises():
    with pytest.raises(ZeroDivisionError):
        list(map_parallel(lambda index: 1 / (index - 3), range(20)))
    assert get_blas_counts() == {2}


def test_suspended_map_holds_no_limit():
    results = map_parallel(abs, range(2))
    assert [next(results), next(results)] == [0, 1]
    assert get_blas_counts() == {2}


def test_limit_is_restored_after_overlapping_dask_fits(executors):
    dd = pytest.importorskip("dask.dataframe")
    data = dd.from_pandas(load_dataset("birthwt")[["low", "age"]], npartitions=4)
    model = mlreg.Logit.from_formula("low ~ age", data)
    for future in [executor.submit(model.fit) for executor in executors]:
        future.result()
    assert get_blas_counts() == {2}
