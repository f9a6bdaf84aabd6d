"""The semantics of valid formulas, and the errors for invalid ones."""

import math
import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlreg.errors import DataError, FormulaError
from mlreg.formula.terms import replace_terms, update_formula
from mlreg.models.problem_builder import build_model_frame
from tests.formula.support import (
    build_design,
    build_new_design,
    create_data,
    get_design,
)

DATA = create_data()


def halve_column(column):
    return column.div(2)


class SubtractMinimum:
    def memorize_chunk(self, x):
        self.minimum = x.min()

    def memorize_finish(self):
        pass

    def transform(self, x):
        return x - self.minimum


subtract_minimum = patsy.stateful_transform(SubtractMinimum)


@pytest.mark.parametrize(
    "right",
    [
        "1",
        "g * h * x",
        "g:h",
        "0 + g:x + b",
        "x:z + x:g",
        "(x + z + g)**2 - x:z",
        "g / x / z",
        "x + (z - 1)",
        "C(k, Sum) * h + C(g, Diff):x",
        "0 + C(h, Poly) + C(g, Helmert)",
        "C(g, Treatment('b')) + C(h, Treatment(reference=-1)) + C(k, Treatment(3))",
        "C(g, levels=['c', 'a', 'b']) + C(b)",
        "C(g, [[1, 0], [0, 2], [3, 1]]):h",
        'Q("x") + I(x**2) + np.log(z) + I(-x/z+1)',
        "center(x) + standardize(z, ddof=1) + standardize(k, center=False)",
        "cr(x, df=4):h + cc(z, df=3, constraints='center')",
        "te(cr(x, df=3), cc(z, df=3), constraints='center')",
        "cr(z, knots=[2, 3], lower_bound=0, upper_bound=6)",
        "g.isin(['a']) + z.clip(2, 3) + h.str.upper()",
        "np.where(g == 'a', x, 0) + I(b & (x > 0)) + C(g + '_' + h == 'a_p')",
        "halve_column(x) + subtract_minimum(z) + I(z * math.e)",
    ],
)
def test_column_names_and_values_match_patsy(right):
    expected = patsy.dmatrix(right, DATA, return_type="dataframe")
    model_frame = build_model_frame(f"y ~ {right}", DATA)
    actual = get_design(model_frame)
    assert sorted(actual) == sorted(expected)
    assert_allclose(actual, expected[actual.columns], atol=1e-12)
    restored = (
        pickle.loads(pickle.dumps(model_frame))
        if "subtract" not in right
        else model_frame
    )
    single_row = build_new_design(restored.design_specs[""], DATA.iloc[[7]])
    assert_allclose(single_row, actual.iloc[[7]], atol=1e-12)


def test_term_order_matches_r():
    terms = build_model_frame("y ~ x:z + z + g * b + x", DATA).design_specs[""].terms
    assert [t.name for t in terms] == ["Intercept", "z", "g", "b", "x", "x:z", "g:b"]
    assert terms[-1].expression_names == terms[-1].variables == {"g", "b"}
    assert terms[2].columns == slice(2, 4)


@pytest.mark.parametrize(
    ("left", "expected"),
    [
        ("k - y", DATA.k - DATA.y),
        ("x + y", DATA.x + DATA.y),
        ("log(z)", np.log(DATA.z)),
        ("y > 0.3", DATA.y > 0.3),
        ("k^2 / 2", DATA.k**2 / 2),
        ("I(g == 'a')", DATA.g == "a"),
    ],
)
def test_left_hand_side_is_arithmetic(left, expected):
    assert_array_equal(build_model_frame(f"{left} ~ b", DATA).response[0], expected)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(k^2)", DATA.k**2),
        ("I(-k^2)", -(DATA.k**2)),
        ("I(k^-1)", 1 / DATA.k),
        ("as.numeric(~b | (k == 1))", ~DATA.b | (DATA.k == 1)),
        ("np.exp(b)", np.where(DATA.b, math.e, 1)),
        ("I(x * poly(k, 1, raw=T))", DATA.x * DATA.k),
        ("as.numeric(x > 0 and not b)", (DATA.x > 0) & ~DATA.b),
        ("I(b + b)", 2 * DATA.b),
        ("I(3 * k %% 2)", 3 * (DATA.k % 2)),
        ("I(z * k %in% c(1L, 3L))", DATA.z * DATA.k.isin([1, 3])),
        ("I(k - 3 %in% -1:3)", DATA.k - 1),
        ("as.numeric(!b & !k %in% 1:2)", ~DATA.b & (DATA.k > 2)),
        ("as.numeric(2 < z < 3)", DATA.z.between(2, 3)),
        ("as.numeric(k == '2')", DATA.k == 2),
        ("as.numeric(factor(k) == 2)", DATA.k == 2),
        ("as.numeric('b' <= g)", DATA.g != "a"),
        ("as.numeric(g != 'x^2 %in% . ~ `TRUE`')", np.ones(60)),
        ("I(x - mean(x))", DATA.x - DATA.x.mean()),
        ("I((z - min(z)) / sd(z))", (DATA.z - DATA.z.min()) / DATA.z.std()),
        ("ifelse(x > 0, log(x), 0)", np.log(DATA.x.where(DATA.x > 0, 1))),
    ],
)
def test_expressions_have_r_semantics(term, expected):
    assert_allclose(build_design(f"y ~ 0 + {term}", DATA).iloc[:, 0], expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x + x^2", r"I\(x\*\*2\)"),
        ("y ~ (log(z))^2", r"Write I\("),
        ("y ~ x * x", r"I\(x\*\*2\)"),
        ("y ~ x / 100", r"I\(x / 100\)"),
        ("y ~ x + -1", "one sign"),
        ("y ~ I(x > 1 & z < 2)", r"\(x > 1\) & \(z < 2\)"),
        ("y ~ ifelse(b | z == 2, 1, 0)", r"\(b\) \| \(z == 2\)"),
        ("y ~ x + (1 | g)", "random effects"),
        ("y ~ x %in% (g + h)", "one term"),
        ("y ~ x:offset(z)", "offset"),
        ("y ~ x + y", "also on the right"),
        ("y ~ np.log(z, x)", "too many arguments"),
        ("y ~ lgo(z)", "Did you mean 'log'"),
        ("y ~ poly(x, degre=2)", "degre"),
        ("y ~ x.apply(lambda v: v)", "Define a function"),
        ("y ~ max(x, 0)", "pmax"),
        ("y ~ C(k, contr.treatment(9))", "for 9 levels"),
        ("y ~ x.new", "no column 'x.new'"),
        ("y ~ 'x'", "backticks"),
        ("y ~ relevel(g, 'q')", "'q' is not among"),
        ("y ~ C(g, Treatment('q'))", "'q' is not among"),
        ("y ~ log(z", "unclosed"),
        ("y ~ x z", "not a valid expression"),
        ("y ~ x +", "missing"),
        ("y ~ x # z", "unexpected '#'"),
        ("y = x", "one '~'"),
        ("~ x", "requires a response"),
        (None, "text"),
    ],
)
def test_invalid_or_ambiguous_formula_is_rejected(formula, message):
    with pytest.raises(FormulaError, match=message):
        build_model_frame(formula, DATA)


@pytest.mark.parametrize("right", ["incme", ". - incme", "log(incme)", "I(x * incme)"])
def test_misspelt_column_does_not_resolve_to_caller_array(right):
    incme = np.ones(len(DATA))  # noqa: F841
    with pytest.raises(FormulaError, match="Did you mean 'income'"):
        build_model_frame(f"y ~ {right}", DATA.assign(income=DATA.z))


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I(1e-12 * (x - np.mean(x)))",
        "I(x > x.median())",
        "z.clip(upper=z.quantile(0.95))",
        "x.rank()",
        "x.shift()",
        "np.cumsum(z)",
        "pd.qcut(x, 3)",
        "g.map(g.value_counts())",
        "x.groupby(g).transform('mean')",
        "demean(x)",
        "as.numeric(C(k))",
        "scale(x, center=z)",
        "I((k + 1) %in% k)",
    ],
)
def test_term_that_depends_on_other_rows_is_rejected(term):
    with pytest.raises(FormulaError, match=r"whole column.*center\(x\)"):
        build_model_frame(
            f"y ~ {term}", DATA, namespace={"demean": lambda x: x - x.mean()}
        )


def test_constants_are_copied_and_columns_take_precedence():
    knots, power, x = [2.0, 3.0], 2, 99  # noqa: F841
    model_frame = build_model_frame("y ~ ns(z, knots=knots) + I(x^power)", DATA)
    knots.append(4.0)
    assert model_frame.namespace == {"knots": [2.0, 3.0], "power": 2}
    assert_allclose(get_design(model_frame)["I(x ** power)"], DATA.x**2)


def test_user_function_shadows_builtin_but_library_function_does_not():
    log, poly, c = math.log, np.poly, 3  # noqa: F841

    def scale(x):
        return x / 10

    actual = get_design(
        build_model_frame("y ~ 0 + log(z) + scale(z) + poly(k, raw=T) + c(x)", DATA)
    )
    assert_allclose(actual.iloc[:, :3].T, [np.log(DATA.z), DATA.z / 10, DATA.k])


SPECIAL_NAMES = [
    "a b",
    "a.b",
    "âge",
    "it's",
    'q"',
    "a`b\\",
    "class",
    "lambda",
    "in",
    "C",
    "I",
]
SPECIAL_NAMES += [
    "Q",
    "log",
    "np",
    "TRUE",
    "T",
    "Intercept",
    0,
    2020,
    "1/0",
    ".",
    "",
    "x\n",
]


@pytest.mark.parametrize("name", SPECIAL_NAMES)
def test_special_column_name_works_in_backticks_and_dot(name):
    data = pd.DataFrame({"y": DATA.y, name: DATA.z})
    quoted = "`" + str(name).replace("\\", "\\\\").replace("`", "\\`") + "`"
    model_frame = build_model_frame("y ~ .", data)
    label = "Q('Intercept')" if name == "Intercept" else str(name)
    assert list(get_design(model_frame)) == ["Intercept", label]
    for formula in f"y ~ {quoted}", f"y ~ I(Q({name!r}))", model_frame.expanded_formula:
        assert_array_equal(build_design(formula, data).iloc[:, 1], DATA.z)
    assert_allclose(
        build_design(f"y ~ np.log({quoted})", data).iloc[:, 1], np.log(DATA.z)
    )
    assert (
        list(build_design(replace_terms(model_frame.expanded_formula, [label]), data))[
            1
        ]
        == label
    )


def test_column_named_like_function_or_keyword_needs_no_backticks():
    data = DATA.rename(columns={"x": "class", "z": "log", "k": "C"})
    actual = build_design("y ~ class + log(log) + C(C) + I(class^2)", data)
    assert_allclose(actual["log(log)"], np.log(DATA.z))
    assert_allclose(actual["I(class ** 2)"], DATA.x**2)


def test_dot_excludes_response_and_auxiliary_columns():
    data = DATA[["y", "x", "z", "k", "b"]]
    model_frame = build_model_frame(
        "log(z) ~ .", data, auxiliary={"freq_weights": "k"}, ancillary={"s": "~ . - x"}
    )
    assert (model_frame.formula, model_frame.expanded_formula) == (
        "log(z) ~ .",
        "log(z) ~ y + x + b",
    )
    assert list(get_design(model_frame, "s")) == ["Intercept", "y", "b[T.True]"]


def test_factors_are_reduced_rank_when_intercept_is_omitted():
    model_frame = build_model_frame(
        "y ~ 0 + g", DATA, ancillary={"s": "~ b"}, no_intercept=["", "s"]
    )
    assert list(get_design(model_frame)) == ["g[T.b]", "g[T.c]"]
    assert list(get_design(model_frame, "s")) == ["b[T.True]"]
    assert (
        build_model_frame("y ~ 1", DATA, no_intercept=[""]).designs[""].column_count
        == 0
    )


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("y ~ x * g", ". ~ . - x:g", "y ~ x + g"),
        ("y ~ x + I(x**2)", "~ . - I(x ^ 2) + z", "y ~ x + z"),
        ("y ~ x + z", "log(.) ~ .^2", "log(y) ~ x + z + x:z"),
        ("y - k ~ x", ". / 2 ~ g * .", "(y - k) / 2 ~ g + x + g:x"),
        ("y ~ 0 + x + offset(z)", ". ~ g + .", "y ~ 0 + g + x + offset(z)"),
        ("y ~ 0 + x + offset(z)", ". ~ . + 1 - offset(z)", "y ~ x"),
        ("y ~ x + offset(z)", ". ~ g", "y ~ g"),
        ("y ~ x", ". ~ . - `x`", "y ~ 1"),
        ("y ~ 1", ". ~ . + x - 1", "y ~ 0 + x"),
        ("y ~ 0", ". ~ . + x", "y ~ 0 + x"),
    ],
)
def test_update_formula_substitutes_dot(old, new, expected):
    assert update_formula(old, new) == expected


def test_update_formula_rejects_removal_of_absent_term():
    with pytest.raises(FormulaError, match="Did you mean 'income'"):
        update_formula("y ~ income", ". ~ . - incme")


def test_replace_terms_preserves_intercept_and_offsets():
    old = "y ~ 0 + `a b` * g + offset(z)"
    assert replace_terms(old, ["g", "a b:g"]) == "y ~ 0 + g + `a b`:g + offset(z)"
    assert replace_terms("y ~ x", []) == "y ~ 1"


def test_formula_supports_two_thousand_terms():
    names = [f"x{i}" for i in range(2000)]
    data = pd.DataFrame(np.arange(3 * 2001.0).reshape(3, -1), columns=["y", *names])
    for right in " + ".join(names), ".":
        assert_array_equal(build_design(f"y ~ {right} - 1", data), data[names])
    assert list(build_design("y ~ . - " + " - ".join(names[1:]), data)) == [
        "Intercept",
        "x0",
    ]


WIDE = pd.DataFrame(np.ones((2, 200))).add_prefix("x").assign(y=1.0)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        (".^2", "10,000"),
        (".:.:.:.", "10,000"),
        ("*".join(WIDE.columns[:40]), "10,000"),
        (":".join(WIDE.columns[:9]), "8 factors"),
        (".^30", "8 factors"),
        ("x1 + " * 200_001, "1,000,000 characters"),
        ("(" * 51 + "x1" + ")" * 51, "50 brackets"),
        ("I(" + "x1 + " * 5000 + "x1)", "too many operators|not a valid"),
        ("poly(x1, 10**9)", "10,000"),
        ("I(x1 %in% 1:1e12)", "10,000"),
    ],
    ids=lambda text: text[:20],
)
def test_formula_exceeding_limit_is_rejected(right, message):
    with pytest.raises(FormulaError, match=message):
        build_model_frame(f"y ~ {right}", WIDE)


@pytest.mark.parametrize("term", ["id", "C(n)", "C(a):C(b)"])
def test_coefficient_limit_error_names_term(term):
    n = np.arange(12_000)
    data = {"y": n, "n": n, "id": [f"p{i}" for i in n], "a": n % 150, "b": n // 150}
    with pytest.raises(DataError, match="10,000") as error_info:
        build_model_frame(f"y ~ {term}", data)
    assert term in str(error_info.value)
