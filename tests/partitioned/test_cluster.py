"""Fits on a local cluster of two worker processes."""

import os

import pandas as pd
import pytest

from mlreg import DataError, Logit
from mlreg.partitioned import scheduler
from tests.partitioned.support import (
    TABLE,
    assert_close,
    assert_same_fit,
    create_table,
    dd,
    fit_on_both_backends,
    split_table,
)

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {
        "dashboard": False,
        "dashboard_address": "127.0.0.1:0",
    }
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_cluster_results_match_in_memory(client, tmp_path):
    table = create_table(24_000)
    dd.from_pandas(table, 3).to_parquet(tmp_path)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": "firm"}}
    actual, expected = fit_on_both_backends(
        Logit, "y ~ x + g + center(z)", table, options, dd.read_parquet(tmp_path)
    )
    assert_same_fit(actual, expected)
    assert_same_fit(actual.with_cov("HC3"), expected.with_cov("HC3"))
    assert_close(
        *(fit.get_margeff(by="k").summary_frame() for fit in (actual, expected))
    )
    pd.testing.assert_series_equal(actual.resid_dev.compute(), expected.resid_dev)
    lazy = expected.predict(split_table(TABLE))
    pd.testing.assert_series_equal(lazy.compute(), expected.predict(TABLE))


def test_fit_redraws_sample_after_client_closes(client):
    table = create_table(24_000)
    with distributed.Client(client.scheduler.address):
        model = Logit.from_formula("y ~ x + g", split_table(table))
    assert_same_fit(model.fit(), Logit.from_formula("y ~ x + g", table).fit())


def test_client_is_found_from_dask_scheduler(client):
    """Guard the assumption that ``get_scheduler`` returns a method of the client."""
    assert scheduler._get_client() is client
    with dask.config.set(scheduler="synchronous"):
        assert scheduler._get_client() is None


def test_worker_error_preserves_exception_type(client):
    with pytest.raises(DataError, match="'x' is missing in row"):
        Logit.from_formula("y ~ x", split_table(TABLE), missing="raise")


def test_fit_is_unchanged_after_worker_exits(client, tmp_path):
    trigger, client_pid = tmp_path / "trigger", os.getpid()

    def exit_worker_once(partition):
        """Exit the first worker that reads a partition after `trigger` is created."""
        try:
            if os.getpid() != client_pid:
                trigger.unlink()
                os._exit(1)
        except FileNotFoundError:
            pass
        return partition

    data = split_table(TABLE, [0.3, 0.6]).map_partitions(
        exit_worker_once, meta=TABLE.iloc[:0]
    )
    model = Logit.from_formula("y ~ x + g", data)
    expected, worker_pids = model.fit(), set(client.run(os.getpid).values())
    trigger.touch()
    actual = model.fit()
    client.wait_for_workers(2)
    assert set(client.run(os.getpid).values()) != worker_pids
    assert actual.params.equals(expected.params)
    assert_same_fit(actual, Logit.from_formula("y ~ x + g", TABLE).fit())
