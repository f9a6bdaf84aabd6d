"""The code examples in the README and the manual run without errors."""

import os
import re
import subprocess
import sys
import textwrap
import types

import pytest

from mlreg.compute.parallel import set_threads
from tests.support import ROOT_DIRECTORY

PAGES = [ROOT_DIRECTORY / "README.md", *sorted((ROOT_DIRECTORY / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(
    r"^([ \t]*)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL
)


def extract_code_blocks(text):
    """Yield each Python block, padded so that a traceback gives the line number."""
    for match in CODE_BLOCK.finditer(text):
        yield "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """A new module's globals, in an empty directory, with a headless plot backend."""
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("Agg")
    monkeypatch.setattr(pyplot, "show", lambda: None)  # It warns under Agg.
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)  # Pickle looks classes up there.
    yield vars(module)
    pyplot.close("all")
    set_threads(None)


# A page may demonstrate an MLRegWarning. Any other warning is an error.
@pytest.mark.filterwarnings("default::mlreg.errors.MLRegWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_in_order(page, namespace):
    text = page.read_text(encoding="utf-8")
    if "import dask" in text:
        pytest.importorskip("dask.dataframe")
    sources = list(extract_code_blocks(text))
    assert len(sources) == len(re.findall(r"^[ \t]*```py", text, re.MULTILINE))
    for source in sources:
        exec(compile(source, str(page), "exec"), namespace)


def test_extracted_blocks_include_indented_ones_and_keep_line_numbers():
    text = "```python\na = 1\n```\n```r\nb\n```\n- b\n  ```python\n  c = 3\n  ```\n"
    assert list(extract_code_blocks(text)) == ["\na = 1\n", "\n" * 8 + "c = 3\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_main_module_prints_both_models(encoding):
    output = subprocess.run(
        [sys.executable, "-W", "error", "-m", "mlreg"],
        env={**os.environ, "PYTHONIOENCODING": encoding},
        cwd=ROOT_DIRECTORY,
        check=True,
        stdout=subprocess.PIPE,
        encoding=encoding,
    ).stdout
    assert re.search(r"Logit.*educ +0\.221.*Probit.*educ +0\.13", output, re.DOTALL)


def test_readme_matches_example_output(capsys):
    text = (ROOT_DIRECTORY / "README.md").read_text(encoding="utf-8")
    exec(next(extract_code_blocks(text)), {})
    assert f"```text\n{capsys.readouterr().out.rstrip()}\n```" in text
