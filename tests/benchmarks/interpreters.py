"""The interpreter of each implementation, and the reasons to skip one."""

import argparse
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

#: The packages of peers.txt, which can't be installed with mlreg.
PEER_PACKAGES = ("dask-glm", "glum", "pyfixest", "rustystats")
#: The workers' working directory, from which they can import `tests.benchmarks`.
ROOT = Path(__file__).parents[2]

_PRINT_VERSIONS = """
import importlib.metadata, json, platform
packages = importlib.metadata.distributions()
versions = {p.name.lower().replace("_", "-"): p.version for p in packages}
print(json.dumps({"Python": platform.python_version(), **versions}))
"""


def add_peers_option(parser):
    parser.add_argument(
        "--peers-python",
        type=_resolve_interpreter,
        metavar="PATH",
        help="a Python 3.13 with the packages of tests/benchmarks/peers.txt",
    )


def _resolve_interpreter(name):
    if (path := shutil.which(name)) is None:
        raise argparse.ArgumentTypeError(f"{name!r} is not an executable")
    # Following the symbolic link would leave the virtual environment.
    return str(Path(path).absolute())


@functools.cache
def get_versions(python):
    """Return the version of the interpreter `python` and of each of its packages."""
    return json.loads(subprocess.check_output([python, "-c", _PRINT_VERSIONS]))


@functools.cache
def has_r_package(name):
    command = ["Rscript", "-e", f"library({name})"]
    return subprocess.run(command, capture_output=True).returncode == 0


def select_interpreter(implementation, peers_python):
    return peers_python if implementation in PEER_PACKAGES else sys.executable


def get_skip_reason(implementation, peers_python):
    """Return why `implementation` can't run, or None if it can."""
    if implementation.startswith(("mlreg", "floor")):
        return None
    if implementation.startswith("R-"):
        if not shutil.which("Rscript"):
            return "Rscript is not on the PATH"
        packages = (
            ["jsonlite", "fixest"] if implementation == "R-fixest" else ["jsonlite"]
        )
        absent = [name for name in packages if not has_r_package(name)]
        return f"R lacks {' and '.join(absent)}" if absent else None
    if (python := select_interpreter(implementation, peers_python)) is None:
        return "it can't be installed with mlreg, and --peers-python was not given"
    package = implementation.removesuffix("-arrays")
    if package not in get_versions(python):
        return f"{package} is not installed for {python}"
    return None
