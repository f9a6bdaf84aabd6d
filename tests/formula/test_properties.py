"""Any formula and any frame give a model frame or raise MLRegError."""

import contextlib
import datetime
import os
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mlreg.errors import MLRegError, MLRegWarning
from mlreg.formula.terms import update_formula
from mlreg.models.problem_builder import build_model_frame
from tests.formula.support import (
    build_design,
    build_new_design,
    create_data,
    get_design,
)

DATA = create_data(24)
#: Set MLREG_EXAMPLES for a longer search.
SEARCH_SETTINGS = settings(
    max_examples=int(os.environ.get("MLREG_EXAMPLES", 60)),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)

NAMES = ["x", "z", "k", "g", "h", "b"]
CONSTANTS = [
    "0",
    "1",
    "2",
    "-1",
    "0.5",
    "'a'",
    "TRUE",
    "NULL",
    "Inf",
    "Sum",
    "1:3",
    "c()",
]
CALLS = "I C log factor relevel cut poly ns bs cr te scale center ifelse interaction c"
CALLS += " pmin cbind offset as.numeric as.character mean quantile np.exp round seq"
OPERATORS = ["+", "-", "*", "/", ":", "^", "%in%", "%%", ">", "==", "&", "|"]
FRAGMENTS = [
    *"()[],.~!`'\\=",
    "df=",
    "Q",
    "lambda",
    "in",
    "np.",
    "é",
    "²",
    "1e",
    "\n",
    "\0",
]

expressions = st.recursive(
    st.sampled_from(3 * NAMES + CONSTANTS),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(OPERATORS), inner),
        st.builds(
            "{}({})".format,
            st.sampled_from(CALLS.split()),
            st.lists(inner, min_size=1, max_size=3).map(", ".join),
        ),
    ),
    max_leaves=5,
)
random_texts = st.lists(
    st.sampled_from(NAMES + CONSTANTS + OPERATORS + FRAGMENTS + ["C(", "I("]),
    max_size=7,
).map("".join)
CELL_VALUES = [
    st.floats(),
    st.integers(-3, 3) | st.integers(),
    st.booleans(),
    st.sampled_from(["a", "A", "", "1", "2,5", "nan"]),
    st.sampled_from([Decimal("1.5"), datetime.date(2020, 1, 1), b"a", (1, 2), 10**400]),
]
columns = st.builds(
    pd.Series,
    st.one_of(
        [
            st.lists(c | st.none(), min_size=4, max_size=4)
            for c in [*CELL_VALUES, st.one_of(CELL_VALUES)]
        ]
    ),
    dtype=st.just(object),
)


def assert_reproducible_or_rejected(formula, data):
    """An accepted design must be finite, and reproducible from a training row."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MLRegWarning)
        try:
            model_frame = build_model_frame(formula, data)
        except MLRegError:
            return
    actual = get_design(model_frame).to_numpy()
    assert np.isfinite(actual).all()
    last = data.loc[model_frame.index[-1:]]
    assert_allclose(
        build_new_design(model_frame.design_specs[""], last), actual[-1:], atol=1e-9
    )


@SEARCH_SETTINGS
@given(st.just("y") | expressions, expressions)
def test_random_expression_is_reproducible_or_rejected(left, right):
    assert_reproducible_or_rejected(f"{left} ~ {right}", DATA)


@SEARCH_SETTINGS
@given(random_texts)
def test_random_text_is_reproducible_or_rejected(text):
    assert_reproducible_or_rejected(f"y ~ {text}", DATA)
    with contextlib.suppress(MLRegError):
        update_formula("y ~ x + g", f". ~ {text}")


@SEARCH_SETTINGS
@given(
    columns,
    columns,
    st.sampled_from(
        ["y ~ x", "y ~ C(x)", "x ~ y:log(x)", "y ~ I(x == 1)", "y ~ scale(x)"]
    ),
    st.booleans(),
)
def test_random_frame_is_reproducible_or_rejected(y, x, formula, infer):
    data = pd.DataFrame({"y": y, "x": x})
    with contextlib.suppress(OverflowError):
        data = data.infer_objects() if infer else data
    assert_reproducible_or_rejected(formula, data)


@settings(SEARCH_SETTINGS, max_examples=15)
@given(st.permutations(range(24)))
def test_design_is_invariant_to_row_order(order):
    formula = "y ~ g * poly(x, 2) + h + ns(z, 3) + factor(k) + cut(z, 2)"
    shuffled = build_design(formula, DATA.iloc[order]).sort_index()
    assert_allclose(shuffled, build_design(formula, DATA), atol=1e-12)
