"""The tables as a browser and pdflatex render them."""

import html
import json
import os
import re
import shutil
import subprocess

import pandas as pd
import pytest

from mlreg.report.comparison import build_comparison
from mlreg.report.estimates import Summary, build_estimates_table
from mlreg.report.table import KeyValueTable

INSPECTION_SCRIPT = """<script>
function getDecimalPointX(cell) {
  const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
  while (!walker.nextNode().data.includes("."));
  const range = new Range(), offset = walker.currentNode.data.indexOf(".");
  range.setStart(walker.currentNode, offset);
  range.setEnd(walker.currentNode, offset + 1);
  return range.getBoundingClientRect().left;
}
const all = selector => [...document.querySelectorAll(selector)];
document.body.textContent = JSON.stringify({
  title: document.title,
  names: all("#names .mlreg-table td:first-child").map(cell => cell.innerText),
  elements: all(".mlreg script, .mlreg img").length,
  points: all("#numbers td:last-child").map(getDecimalPointX),
});
</script>"""


def run_command(*command, cwd):
    process = subprocess.run(command, cwd=cwd, capture_output=True, timeout=120)
    output = process.stdout.decode(errors="replace")
    assert process.returncode == 0, output[-2000:] + process.stderr.decode()[-2000:]
    return output


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_browser_shows_markup_as_text_and_aligns_decimal_points(
    tmp_path, markup_names, build_summaries
):
    frame = pd.DataFrame({"estimate": [-1234.5, 0.25, 1e-9, 0.002]})
    page = tmp_path / "page.html"
    page.write_text(
        "<meta charset=utf-8><title>idle</title>"
        f"<div id=names>{build_summaries(markup_names)[0].as_html()}</div>"
        f"<div id=numbers>{Summary('', [build_estimates_table(frame)]).as_html()}</div>"
        + INSPECTION_SCRIPT,
        encoding="utf-8",
    )
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    dom = run_command(
        "chromium",
        *["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"],
        *["--disable-background-networking", "--disable-component-update"],
        *["--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"],
        *(["--no-sandbox"] if is_root else []),
        *["--dump-dom", page.as_uri()],
        cwd=tmp_path,
    )
    actual = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1]))
    assert (actual["title"], actual["elements"]) == ("idle", 0)
    assert actual["names"] == markup_names
    assert actual["points"] == pytest.approx([actual["points"][0]] * 4, abs=0.5)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_fits_the_page(
    tmp_path,
    markup_names,
    build_summaries,
    small_summary,
    coefficients,
    extreme_estimates,
):
    symbols = ["χ²(7) σ – ± ∞ ≥", "αλΩΑ x₁⁻¹ x′β ≤ √", "é ß ø ñ € ° ½ “a” …", "a\n\nb"]
    long = pd.DataFrame({"estimate": range(150)})
    formula = KeyValueTable([("Formula", "y ~ " + " + ".join(["exper"] * 60))])
    summaries = [
        small_summary,
        *(
            summary
            for name in markup_names
            for summary in build_summaries([name, "*", "["])
        ),
        *build_summaries(symbols),
        Summary(
            "",
            [formula, build_estimates_table(coefficients), build_estimates_table(long)],
        ),
        Summary("", [build_estimates_table(extreme_estimates)]),
        build_comparison([(extreme_estimates, {"Rows": 10**6})], cell="ci"),
        build_comparison([(coefficients, {})] * 12),
    ]
    body = "\n".join(summary.as_latex() for summary in summaries)
    (tmp_path / "tables.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\setlength{\textwidth}{6in}"
        rf"\begin{{document}}{body}\end{{document}}",
        encoding="utf-8",
    )
    log = run_command(
        "pdflatex", "-interaction=nonstopmode", "-draftmode", "tables", cwd=tmp_path
    )
    assert "Overfull" not in log
