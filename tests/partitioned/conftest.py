import pytest


@pytest.fixture
def synchronous_scheduler():
    """Run Dask on one thread, which is faster for small partitions."""
    import dask

    with dask.config.set(scheduler="synchronous"):
        yield
