"""Time mlreg and its peers, and check that their outputs agree.

Install its dependencies with: python -m pip install ".[benchmark]"
glum, pyfixest and rustystats run under --peers-python, and R's glm and fixest run when
Rscript is on the PATH. Each skipped implementation is listed, with the reason.

Each implementation runs in a separate process, on the same frame. After a warm-up on a
few rows, the first run gives the peak memory, and the fastest run gives the time. An
implementation whose first run takes over ten seconds runs only once.
"""

import argparse
import sys

from tests.benchmarks import interpreters, report
from tests.benchmarks.cases import CASES, GROUPS
from tests.benchmarks.runner import run_case


def parse_arguments():
    groups = "\n".join(f"{name}: {' '.join(cases)}" for name, cases in GROUPS.items())
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog=f"groups of cases:\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    implementations = sorted(
        {name for case in CASES.values() for name in case.implementations}
    )
    name_options = {"nargs": "+", "choices": implementations, "metavar": "NAME"}
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        default=["main"],
        help="cases, groups or all (default: main)",
    )
    add(
        "--only",
        **name_options,
        default=implementations,
        help=", ".join(implementations),
    )
    add("--skip", **name_options, default=[], help="implementations to exclude")
    add("--scale", type=float, default=1.0, help="multiplies the numbers of rows")
    add("--runs", type=int, default=4, help="runs after the first (default: 4)")
    add("--timeout", type=float, default=600, help="seconds for each implementation")
    add("--growth", action="store_true", help="mlreg alone, on n / 10 rows and on n")
    interpreters.add_peers_option(parser)
    arguments = parser.parse_args()
    cases_by_name = {"all": CASES, **GROUPS, **{name: [name] for name in CASES}}
    if unknown := [name for name in arguments.cases if name not in cases_by_name]:
        parser.error(f"unknown cases {unknown}; choose from {', '.join(cases_by_name)}")
    arguments.cases = dict.fromkeys(
        c for name in arguments.cases for c in cases_by_name[name]
    )
    return arguments


def run_comparison(arguments):
    """Print each case and a summary. Return the failures."""
    selected = {c for name in arguments.cases for c in CASES[name].implementations}
    selected = selected.intersection(arguments.only).difference(arguments.skip)
    skipped = ""
    for implementation in sorted(selected):
        if reason := interpreters.get_skip_reason(
            implementation, arguments.peers_python
        ):
            skipped += f"Skipped {implementation}: {reason}.\n"
            selected.remove(implementation)
    print(skipped, flush=True)
    results = {}
    for name in arguments.cases:
        size, results[name] = run_case(
            name,
            selected,
            arguments.scale,
            arguments.runs,
            arguments.timeout,
            arguments.peers_python,
        )
        workload = CASES[name].workload.scale_rows(arguments.scale)
        print(f"### {name}: {workload}\n" if workload.row_count else f"### {name}\n")
        print(report.format_case_table(results[name], size), flush=True)
    print(f"### Summary\n\n{report.format_summary_table(results)}\n{skipped}")
    return [
        f"{implementation} on {name}: {outcome.failure or 'its output differs'}"
        for name, outcomes in results.items()
        for implementation, outcome in outcomes.items()
        if outcome.failure or outcome.is_consistent is False
    ]


def run_growth(arguments):
    """Print mlreg's time and memory ratios for ten times the rows; return failures."""
    scales = [arguments.scale / 10, arguments.scale]
    results = {}
    for name in arguments.cases:
        small_count, large_count = (
            CASES[name].workload.scale_rows(scale).row_count for scale in scales
        )
        if large_count >= 9.5 * small_count > 0:  # Small cases can't be scaled down.
            runs = [
                run_case(name, {"mlreg"}, scale, arguments.runs, arguments.timeout)
                for scale in scales
            ]
            results[name] = [outcomes["mlreg"] for _, outcomes in runs]
    print(report.format_growth_table(results))
    return [name for name, pair in results.items() if any(o.failure for o in pair)]


if __name__ == "__main__":
    arguments = parse_arguments()
    print(report.format_environment(arguments.peers_python), flush=True)
    if failures := (run_growth if arguments.growth else run_comparison)(arguments):
        sys.exit("Failed:\n" + "\n".join(failures))
