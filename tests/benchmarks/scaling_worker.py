"""Times one implementation on Parquet files, and prints the outcome as JSON.

It also runs under the peers' interpreter, so mlreg is imported inside functions.
"""

import json
import resource
import sys
import time
from functools import partial

import numpy as np
import pandas as pd

NAMES = [f"x{i}" for i in range(1, 21)]


def fit_mlreg(data, **options):
    from mlreg import Logit
    from mlreg.compute import parallel

    parallel.PROGRESS_DELAY_SECONDS = np.inf
    return Logit.from_formula("y ~ .", data).fit(**options).params.to_numpy()


def fit_dask_glm(data):
    from dask_glm.algorithms import newton

    table = data.assign(one=1.0)[["one", *NAMES, "y"]].astype(float)
    array = table.to_dask_array(lengths=True)
    return np.asarray(newton(array[:, :-1], array[:, -1]))


def read_partitions(data):
    # Dask would compute len() from the files' metadata, without reading the rows.
    data.map_partitions(
        lambda partition: partition.iloc[:1].copy(), meta=data
    ).compute()


def measure_implementation(implementation, paths):
    """Return the seconds, rows read, peak bytes and output, after a warm-up."""
    import dask.dataframe as dd
    from dask.callbacks import Callback

    implementation(dd.from_pandas(pd.read_parquet(paths[0]).iloc[:5000], 1))
    rows_read = []

    def record_row_count(key, result, *_):
        if isinstance(result, pd.DataFrame):
            rows_read.append(len(result))

    start = time.perf_counter()
    with Callback(posttask=record_row_count):
        output = implementation(dd.read_parquet(paths))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        seconds,
        sum(rows_read),
        peak * (1 if sys.platform == "darwin" else 1024),
        np.asarray(output).tolist(),
    )


IMPLEMENTATIONS = {
    "mlreg": fit_mlreg,
    "mlreg, tol=1e-4": partial(fit_mlreg, tol=1e-4),
    "dask-glm": fit_dask_glm,
    "one read": read_partitions,
}

if __name__ == "__main__":
    print(
        json.dumps(
            measure_implementation(IMPLEMENTATIONS[sys.argv[1]], json.load(sys.stdin))
        )
    )
