from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from mlreg.compute import blocks, parallel
from tests.support import get_blas_counts


def pytest_configure(config):
    # Most reference counts are overdispersed. The tests of the warning enable it.
    config.addinivalue_line("filterwarnings", "ignore::mlreg.OverdispersionWarning")


@pytest.fixture
def small_blocks(monkeypatch):
    """Split small data into several blocks, and process them on two threads."""
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 16)
    parallel.set_threads(2)
    yield
    parallel.set_threads(None)


@pytest.fixture
def two_blas_threads():
    """Give BLAS two threads, without making any live thread the owner of that limit.

    threadpoolctl ignores other threads inside ``with threadpool_limits()``, which
    would hide a limit that one of them fails to restore.
    """

    def run_on_temporary_thread(function, *arguments):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function, *arguments).result()

    libraries = [info for info in threadpool_info() if info["user_api"] == "blas"]
    if {info.get("threading_layer") for info in libraries} != {"pthreads"}:
        pytest.skip("needs a BLAS with a process-wide thread limit")
    limiter = run_on_temporary_thread(threadpool_limits, 2, "blas")
    assert get_blas_counts() == {2}
    yield
    run_on_temporary_thread(limiter.restore_original_limits)
