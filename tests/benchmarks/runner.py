"""Runs each implementation of a case in a new process, and compares their outputs."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from mlreg.compute.parallel import get_threads
from tests.benchmarks.cases import CASES
from tests.benchmarks.interpreters import ROOT, select_interpreter

DIRECTORY = Path(__file__).parent
#: The delay between implementations, so that each starts on an idle machine.
PAUSE_SECONDS = 0.3
#: The minimum total time of a call's repetitions, and the time after which they stop.
MIN_SECONDS, MAX_SECONDS = 0.3, 10


@dataclass
class Outcome:
    """The measurements of one implementation on one case."""

    seconds: float | None = None
    runs: int = 0
    memory: int | None = None
    values: list | None = None
    errors: list | None = None
    failure: str | None = None
    is_consistent: bool | None = None


def run_case(name, selected, scale, runs, timeout, peers_python=None):
    """Return the bytes of the case's frame, and each implementation's outcome."""
    case = CASES[name]
    workload = case.workload.scale_rows(scale)
    implementations = {
        implementation: prepare
        for implementation, prepare in case.implementations.items()
        if implementation in selected
    }
    job = {"case": name, "scale": scale, "runs": runs, "threads": get_threads()}
    job |= {"min_seconds": MIN_SECONDS, "max_seconds": MAX_SECONDS}
    fields = ["row_count", "model", "formula", "numeric_names", "factor_names", "extra"]
    job |= {field: getattr(workload, field) for field in fields}
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        (directory / "job.json").write_text(json.dumps(job))
        size = save_data(
            workload,
            directory,
            needs_r_files=not all(map(callable, implementations.values())),
        )
        outcomes = {
            implementation: run_implementation(
                directory, implementation, prepare, timeout, peers_python
            )
            for implementation, prepare in implementations.items()
        }
    outputs = [outcome for outcome in outcomes.values() if outcome.values is not None]
    for actual in outputs[1:]:
        actual.is_consistent = are_consistent(outputs[0], actual, workload)
    return size, outcomes


def save_data(workload, directory, needs_r_files):
    columns = workload.generate_columns()
    np.savez(directory / "columns.npz", **columns)
    frame = workload.build_frame(columns)
    if not isinstance(frame, pd.DataFrame):
        return frame.estimated_size()
    if needs_r_files:
        (directory / "columns").write_text("\n".join(frame.columns) + "\n")
        for name, column in frame.items():
            path = directory / f"{name}.column"
            if name in workload.factor_names:
                column.to_csv(path, header=False, index=False)
            else:
                column.to_numpy(dtype=float).tofile(path)
    return frame.memory_usage(index=False, deep=True).sum()


def run_implementation(directory, implementation, prepare, timeout, peers_python):
    if callable(prepare):
        python = select_interpreter(implementation, peers_python)
        command = [python, "-m", "tests.benchmarks.worker", directory, implementation]
    else:
        command = ["Rscript", DIRECTORY / "peers.R", directory, prepare]
    time.sleep(PAUSE_SECONDS)
    try:
        process = subprocess.run(
            command,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return Outcome(failure=f"stopped after {timeout:g} s")
    if process.returncode:
        print(f"{implementation} failed:\n{process.stderr[-1500:]}", file=sys.stderr)
        return Outcome(failure=f"failed with status {process.returncode}")
    return Outcome(**json.loads((directory / "outcome.json").read_bytes()))


def are_consistent(expected, actual, workload):
    """Estimates agree to a hundredth of a standard error, and errors to 0.1%."""
    if len(expected.values) != len(actual.values):
        return False
    if expected.errors is None:
        return np.allclose(actual.values, expected.values, rtol=1e-4, atol=0)
    is_close = np.abs(np.subtract(actual.values, expected.values)) < np.divide(
        expected.errors, 100
    )
    # A probit's expected information, which some peers report, is not its observed one.
    rtol = 1e-3 + (3 / np.sqrt(workload.row_count) if workload.model == "Probit" else 0)
    return bool(is_close.all()) and (
        actual.errors is None
        or np.allclose(actual.errors, expected.errors, rtol, atol=0)
    )
