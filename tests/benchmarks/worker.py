"""Times one implementation on one case. It runs in a separate process.

It also runs under the peers' interpreter. So it and the modules that it imports keep to
Python 3.13, and import mlreg only inside functions.
"""

import contextlib
import ctypes
import gc
import json
import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from tests.benchmarks.cases import CASES

PROC_DIRECTORY = Path("/proc/self")


def read_memory_bytes(field):
    return 1024 * int(
        re.search(rf"{field}:\s*(\d+)", (PROC_DIRECTORY / "status").read_text())[1]
    )


def time_call(call):
    start = time.perf_counter()
    output = call()
    return time.perf_counter() - start, output


def measure_first_run(call):
    """Return the time, the output and, on Linux, the peak memory that the call adds."""
    if sys.platform != "linux":
        return *time_call(call), None
    gc.collect()
    # Reuse of freed heap memory would not be measured. Only glibc can release it.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    (PROC_DIRECTORY / "clear_refs").write_text("5")  # Resets the high-water mark.
    before = read_memory_bytes("VmRSS")
    return *time_call(call), read_memory_bytes("VmHWM") - before


def measure_case(directory, implementation):
    job = json.loads((directory / "job.json").read_bytes())
    case = CASES[job["case"]]
    prepare = case.implementations[implementation]
    warm_up = case.workload.scale_rows(0)
    # Imports and compilation are not timed.
    prepare(warm_up.build_frame(warm_up.generate_columns()), warm_up)()
    workload = case.workload.scale_rows(job["scale"])
    with np.load(directory / "columns.npz") as columns:
        call = prepare(workload.build_frame(columns), workload)
    seconds, output, memory = measure_first_run(call)
    times = [seconds]
    while sum(times) < job["min_seconds"] or (
        len(times) <= job["runs"] and sum(times) < job["max_seconds"]
    ):
        times.append(time_call(call)[0])
    values, errors = (
        None if part is None else np.ravel(part).tolist()
        for part in output or (None, None)
    )
    return {
        "seconds": min(times),
        "runs": len(times),
        "memory": memory,
        "values": values,
        "errors": errors,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    directory = Path(sys.argv[1])
    (directory / "outcome.json").write_text(
        json.dumps(measure_case(directory, sys.argv[2]))
    )
