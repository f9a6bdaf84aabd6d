"""The parsing of hypotheses, and the Wald test of plain arrays."""

import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mlreg import FormulaError, MLRegError
from mlreg.inference.hypothesis_parser import parse_hypothesis
from mlreg.inference.wald import run_wald_test

NAMES = ["Intercept", "x", "x1", "g[T.b]", "g[T.1,5]", "x:g[T.b]", "I(age ** 2)"]
NAMES += ["`my var`", "log(z)", "2019", ("b", "x"), "h[T.a`b]", "h[T.<b>]"]
TERMS = {"g": [3, 4]}


def parse_with_names(hypothesis):
    return parse_hypothesis(hypothesis, NAMES, TERMS)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("x", ["x = 0"]),
        ("x = 0, x1 == 2*x + 1", ["x = 0", "-2*x + x1 = 1"]),
        (["(Intercept) = 1", "x/4 = -1e-3"], ["Intercept = 1", "0.25*x = -0.001"]),
        ("x = x1 = 2;", ["x = 2", "x1 = 2"]),
        ("x = x1 = log(z)", ["x - x1 = 0", "x1 - log(z) = 0"]),
        ("2 * (x - (x1 - 1)) = 2^3", ["2*x - 2*x1 = 6"]),
        ("x = log(1) - 2**2", ["x = -4"]),
        ("g", ["g[T.b] = 0", "g[T.1,5] = 0"]),
        ("g = x = 0", ["g[T.b] = 0", "g[T.1,5] = 0", "x = 0"]),
        ("x : g[ T.b ]+g[T.1,5]", ["g[T.1,5] + x:g[T.b] = 0"]),
        ("I(age^2) + `I( age**2 )`", ["2*I(age ** 2) = 0"]),
        ("my var = `my var` * 3", ["-2*`my var` = 0"]),
        ("`2019` = 2019", ["`2019` = 2019"]),
        ("b:x − ('b', 'x') / 2", ["0.5*b:x = 0"]),
        ("h[T.a`b]", ["h[T.a`b] = 0"]),
    ],
)
def test_text_is_parsed_to_expected_equations(text, labels):
    assert list(parse_with_names(text).labels) == labels


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("x2 = 0", "no coefficient or term 'x2'.*'x'"),
        ("g[T.c] = 0", r"'g\[T.c\]'. Did you mean 'g\[T.b\]'"),
        ("x:x1", "'x:x1'"),
        ("2x = 1", r"write \*"),
        ("x * x1 = 0", "not linear"),
        ("1 / x = 2", "not linear"),
        ("exp(x) = 2", "not linear"),
        ("x^2", "not linear"),
        ("x > 0", "two-sided"),
        ("x =", "nothing where"),
        ("x x1", "where an operator"),
        ("(x", r"where '\)'"),
        ("`x", "not closed"),
        ("g = 1", "has 2 coefficients"),
        ("g - x", "has 2 coefficients"),
        ("x = x", "no coefficient"),
        ("x / 0", "infinite"),
        ("x = 0,5*x1", "comma between digits"),
        ("1e-308*x = 1e308", "1e150"),
        ("x = 1e999", "too large"),
        ("(" * 10_000 + "x", "nesting depth above 50"),
        ("__import__('os')", "no coefficient or term"),
        (" ", "empty"),
        (None, "columns"),
        ([1, 0], "has 2 columns, but it requires 13"),
        ((np.eye(13), [1, 2]), "13 rows, but q has 2"),
        ([["x"]], "is none of them"),
        ({"y": 1}, "no coefficient or term 'y'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_hypothesis_raises(hypothesis, message):
    with pytest.raises(FormulaError, match=message):
        parse_with_names(hypothesis)


def test_ambiguous_names_require_backticks():
    names = ["a", "b", "a-b", "g[T.u]", "g[T.u ]"]
    with pytest.raises(FormulaError, match="ambiguous"):
        parse_hypothesis("a-b", names)
    actual = parse_hypothesis("`a-b`, `a` - `b`, g[T.u ]", names).matrix
    assert_allclose(actual, [[0, 0, 1, 0, 0], [1, -1, 0, 0, 0], [0, 0, 0, 0, 1]])


def test_matrices_are_aligned_by_label():
    frame = pd.DataFrame({"x1": [1, 0], "x": [0, 2]}, ["u", "v"])
    actual = parse_with_names((frame, pd.Series({"v": 4, "u": 3})))
    assert actual.labels == ("x1 = 3", "2*x = 4")
    assert (
        parse_with_names(np.eye(13)[1]).labels
        == parse_with_names({"x": 1}).labels
        == ("x = 0",)
    )
    assert parse_hypothesis([0, 1], NAMES, coefficient_count=2).labels == ("x = 0",)


def test_redundant_rows_are_dropped_and_contradictions_raise():
    def run_test(text, variances=(1.0, 1.0)):
        hypothesis = parse_hypothesis(text, ["a", "b", "c"])
        return run_wald_test(
            np.array([1, 2, np.nan]), np.diag([*variances, 1]), hypothesis
        )

    actual = run_test("a = 0, b = 0, a + b = 0")
    assert (actual.statistic, actual.df) == pytest.approx((5, 2))
    assert actual.pvalue == pytest.approx(stats.chi2.sf(5, 2))
    assert run_test("a, a + 1e-14*b").df == 2
    assert run_test("a, b", (1e-30, 1e30)).df == 2
    with pytest.raises(FormulaError, match="contradicts itself"):
        run_test("a = 1, b = 1, a + b = 3")
    with pytest.raises(MLRegError, match="singular"):
        run_test("a, b", (1, 0))
    with pytest.raises(MLRegError, match="not finite"):
        run_test("c")


def test_repr_and_html_show_hypothesis():
    test = run_wald_test(
        np.ones(13), np.eye(13), parse_with_names("h[T.<b>], x"), df=20
    )
    assert repr(test) == (
        "Wald test\nH0: h[T.<b>] = 0\n    x = 0\nF(2, 20) = 1, p = 0.3855"
    )
    assert "h[T.&lt;b&gt;] = 0" in test._repr_html_()


def test_random_text_raises_or_round_trips_through_labels():
    lexemes = [name for name in NAMES if isinstance(name, str)]
    lexemes += [*"g`+-*/^=,;()[]: .<\0'²", "`2019`", "2.5", "1e308", "exp(", *"=+ " * 4]
    rng, parsed_count = random.Random(0), 0
    for _ in range(1500):
        try:
            parsed = parse_with_names(
                "".join(rng.choices(lexemes, k=rng.randint(1, 5)))
            )
        except FormulaError:
            continue
        reparsed, parsed_count = parse_with_names(parsed.labels), parsed_count + 1
        assert_allclose(reparsed.matrix, parsed.matrix)
        assert_allclose(reparsed.values, parsed.values)
    assert parsed_count > 50
