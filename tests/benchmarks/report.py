"""The benchmark's Markdown tables."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate

from mlreg.compute.parallel import get_threads
from tests.benchmarks.interpreters import PEER_PACKAGES, get_versions

SHARED_PACKAGES = ("Python", "numpy", "scipy", "pandas", "dask")
R_VERSIONS = """cat("R", format(getRversion()))
cat(", fixest", format(packageVersion("fixest")))"""


def format_versions(python, packages):
    installed = get_versions(python)
    names = [name for name in (*SHARED_PACKAGES, *packages) if name in installed]
    return ", ".join(f"{name} {installed[name]}" for name in names)


def format_environment(peers_python):
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    versions = [
        format_versions(sys.executable, ["mlreg", "statsmodels", "scikit-learn"])
    ]
    if peers_python:
        versions.append(f"Peers: {format_versions(peers_python, PEER_PACKAGES)}")
    if shutil.which("Rscript"):
        command = ["Rscript", "-e", R_VERSIONS.replace("\n", ";")]
        versions.append(subprocess.run(command, capture_output=True, text=True).stdout)
    processor = model[1] if model else platform.processor() or platform.machine()
    hardware = f"{processor}, {get_threads()} threads, {platform.system()}"
    return "".join(f"{line}.\n" for line in (hardware, *versions))


def format_table(rows, headers):
    return tabulate(rows, headers, "github", disable_numparse=True) + "\n"


def format_duration(outcome):
    if outcome is None or outcome.failure:
        return outcome.failure if outcome else ""
    seconds = outcome.seconds
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def format_ratio(outcome, base, field="seconds"):
    numerator, denominator = getattr(outcome, field, None), getattr(base, field, None)
    return f"{numerator / denominator:.2f}×" if numerator and denominator else ""


def format_case_table(outcomes, frame_bytes):
    def format_memory(outcome):
        if outcome.memory is None or not frame_bytes:
            return ""
        fraction = outcome.memory / frame_bytes
        return f"{outcome.memory / 1e6:,.1f} MB, {fraction:.2f}× the frame"

    rows = [
        [
            name,
            format_duration(outcome),
            format_ratio(outcome, outcomes.get("mlreg")),
            outcome.runs,
            format_memory(outcome),
            {True: "yes", False: "**NO**", None: ""}[outcome.is_consistent],
        ]
        for name, outcome in outcomes.items()
    ]
    return format_table(
        rows, ["", "Time", "÷ mlreg", "Runs", "Peak memory added", "Agrees"]
    )


def format_summary_table(results):
    """Compare mlreg with the fastest Python and R peers, for each case."""

    def format_fastest(outcomes, names):
        consistent = [
            n
            for n in names
            if outcomes[n].seconds and outcomes[n].is_consistent is not False
        ]
        name = min(consistent, key=lambda name: outcomes[name].seconds, default=None)
        best = outcomes.get(name)
        return [
            name and f"{format_duration(best)}, {name}",
            format_ratio(best, outcomes.get("mlreg")),
        ]

    rows = []
    for case, outcomes in results.items():
        peers = [n for n in outcomes if not n.startswith(("mlreg", "floor", "R-"))]
        r_peers = [n for n in outcomes if n.startswith("R-")]
        mlreg_time = format_duration(outcomes.get("mlreg"))
        rows.append(
            [
                case,
                mlreg_time,
                *format_fastest(outcomes, peers),
                *format_fastest(outcomes, r_peers),
            ]
        )
    return format_table(
        rows, ["Case", "mlreg", "Fastest peer", "÷ mlreg", "R", "÷ mlreg"]
    )


def format_growth_table(results):
    rows = [
        [
            case,
            format_duration(small),
            format_duration(large),
            format_ratio(large, small),
            format_ratio(large, small, "memory"),
        ]
        for case, (small, large) in results.items()
    ]
    return format_table(
        rows, ["Case", "A tenth", "All rows", "Time grows", "Memory grows"]
    )
