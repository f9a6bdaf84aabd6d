"""Time a logit on Parquet files that need not fit in memory, and compare dask-glm.

Install its dependencies with: python -m pip install ".[benchmark]"
dask-glm runs under --peers-python; see docs/performance.md.

The implementations alternate, each in a new process, on Dask's threaded scheduler. The
time is the median over the rounds, and the peak memory is the process's maximum. The
files take 170 bytes per row, and are removed at the end.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd

from tests.benchmarks import interpreters, report
from tests.benchmarks.scaling_worker import NAMES

SLOPES = np.linspace(-0.5, 0.5, len(NAMES))


def write_file(path, seed, row_count):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((len(NAMES), row_count))
    y = (SLOPES @ x + rng.logistic(size=row_count) > 0.3).astype(np.int8)
    table = pd.DataFrame(dict(zip(NAMES, x, strict=True))).assign(y=y)
    table.to_parquet(path, use_dictionary=False)


def run_worker(implementation, paths, peers_python):
    """Return the seconds, rows read, peak bytes and output from a new process."""
    python = interpreters.select_interpreter(implementation, peers_python)
    command = [python, "-m", "tests.benchmarks.scaling_worker", implementation]
    output = subprocess.check_output(
        command, input=json.dumps(paths), text=True, cwd=interpreters.ROOT
    )
    return json.loads(output.splitlines()[-1])


def write_files(paths, row_count):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_file, paths, range(len(paths)), [row_count] * len(paths)))
    os.sync()  # Writing to the disk must not slow the first implementation.


def run_rounds(paths, file_rows, round_count, peers_python):
    """Print the table and the ratios. Return whether the outputs agree."""
    file_count = len(paths)
    mlreg_job, peer_job = ("mlreg", file_count), ("dask-glm", file_count)
    read_job, loose_job = ("one read", file_count), ("mlreg, tol=1e-4", file_count)
    smaller = [("mlreg", -(-file_count // divisor)) for divisor in (4, 2)]
    rounds = {job: [] for job in (*smaller, mlreg_job, peer_job, loose_job, read_job)}
    if reason := interpreters.get_skip_reason("dask-glm", peers_python):
        print(f"Skipped dask-glm: {reason}.\n", flush=True)
        del rounds[peer_job]
    for _ in range(round_count):
        for (implementation, size), measurements in rounds.items():
            measurements.append(run_worker(implementation, paths[:size], peers_python))
    rows, times, passes, outputs = [], {}, {}, {}
    for job, measurements in rounds.items():
        times[job], rows_read, peaks, outputs[job] = zip(*measurements, strict=True)
        name, row_count, seconds = job[0], job[1] * file_rows, np.median(times[job])
        passes[job] = round(rows_read[0] / row_count)  # The subsample is counted too.
        durations = f"{seconds:.3g} s", f"{seconds / row_count * 1e6:.3g} s"
        pass_count = passes[job] if name.startswith("mlreg") else ""
        rows.append(
            [
                name,
                f"{row_count:,}",
                *durations,
                pass_count,
                f"{max(peaks) / 1e9:.2f} GB",
            ]
        )
    headers = ["", "Rows", "Time", "Per million rows", "Passes", "Peak memory"]
    print(report.format_table(rows, headers))
    medians = {job: np.median(seconds) for job, seconds in times.items()}
    read_seconds = passes[mlreg_job] * medians[read_job]
    print(f"The fit takes {medians[mlreg_job] / read_seconds:.2f}× its bare reads.")
    if peer_job not in rounds:
        return True
    by_round = ", ".join(
        f"{r:.1f}" for r in np.divide(times[peer_job], times[mlreg_job])
    )
    ratio = medians[peer_job] / medians[mlreg_job]
    print(f"dask-glm takes {ratio:.1f}× as long ({by_round}).")
    max_difference = np.abs(
        np.array(outputs[mlreg_job] + outputs[loose_job]) - outputs[peer_job][0]
    ).max()
    print(f"Its coefficients differ by {max_difference:.0e} at most.")
    return max_difference < 1e-6


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.scaling",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--rows", type=int, default=30_000_000, help="default: 30,000,000")
    add("--rounds", type=int, default=3, help="default: 3")
    add("--file-rows", type=int, default=125_000, help="in each file: 125,000")
    add("--output-directory", help="for the Parquet files; default: tempfile's")
    interpreters.add_peers_option(parser)
    arguments = parser.parse_args()
    file_count = max(arguments.rows // arguments.file_rows, 1)
    print(report.format_environment(arguments.peers_python), flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.output_directory) as directory:
        paths = [
            os.path.abspath(f"{directory}/{i:05}.parquet") for i in range(file_count)
        ]
        # A worker's peak memory starts at that of this process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(write_files, paths, arguments.file_rows).result()
        if not run_rounds(
            paths, arguments.file_rows, arguments.rounds, arguments.peers_python
        ):
            sys.exit("The outputs differ.")


if __name__ == "__main__":
    main()
