"""The benchmark's workers run without mlreg, and skipped peers have a reason."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tests.benchmarks import interpreters

IMPORT_WITHOUT_MLREG = """
import sys
sys.modules["mlreg"] = None
import tests.benchmarks.worker, tests.benchmarks.scaling_worker
for name, module in sys.modules.items():
    if name.startswith("tests.benchmarks."):
        print(module.__file__)
"""


def test_workers_need_neither_mlreg_nor_syntax_past_python_3_13():
    command = [sys.executable, "-c", IMPORT_WITHOUT_MLREG]
    paths = subprocess.check_output(command, cwd=interpreters.ROOT, text=True)
    assert "fits.py" in paths
    for path in paths.splitlines():
        ast.parse(Path(path).read_bytes(), path, feature_version=(3, 13))


@pytest.mark.parametrize(
    ("implementation", "peers_python", "expected"),
    [
        ("glum", None, "--peers-python was not given"),
        ("rustystats", "python3.13", "rustystats is not installed for python3.13"),
        ("statsmodels-arrays", None, "statsmodels is not installed"),
        ("R-glm", None, "Rscript is not on the PATH"),
    ],
)
def test_skipped_implementation_has_reason(
    implementation, peers_python, expected, monkeypatch
):
    monkeypatch.setattr(interpreters, "get_versions", lambda python: {"glum": "3.4"})
    monkeypatch.setenv("PATH", "")
    assert expected in interpreters.get_skip_reason(implementation, peers_python)
    assert interpreters.get_skip_reason("glum", "python3.13") is None
