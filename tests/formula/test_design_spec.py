"""A design spec applied to new data, and its JSON round trip."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlreg.errors import DataError, FormulaError
from mlreg.formula.inputs import read_new_data
from mlreg.formula.serialization import read_design_spec, write_design_spec
from mlreg.formula.transforms import TRANSFORMS
from mlreg.models.problem_builder import build_model_frame
from tests.formula.support import build_new_design, create_data, get_design
from tests.formula.test_syntax import subtract_minimum

DATA = create_data()
MODEL_FRAME = build_model_frame(
    "y ~ ns(x, 3) * g + h:z + C(k, Sum) + b + cut(z, c(-Inf, 2, Inf)) + "
    "scale(np.log(z)) + interaction(g, b) + "
    "relevel(factor(k), '3'):poly(x, 2) + bs(z, df=4) + "
    "ifelse(x > 0, 'up', 'down') + te(cr(x, df=3), cc(z, df=2)) + "
    "offset(log(z))",
    DATA,
)
SPEC, DESIGN = MODEL_FRAME.design_specs[""], get_design(MODEL_FRAME).to_numpy()

#: A call of each transform, and the keys of its state in a saved file.
SAVED_STATE_KEYS = {
    "factor(k)": "levels labels ordered",
    "as_factor(k)": "levels labels ordered",
    "ordered(k)": "levels labels ordered",
    "relevel(g, 'b')": "levels labels ordered",
    "cut(x, 2)": "breaks labels ordered right include_lowest",
    "center(x)": "center scale",
    "scale(x)": "center scale",
    "standardize(x)": "center scale",
    "poly(x, 2)": "degree recurrences",
    "bs(x, 4)": "knots degree intercept",
    "ns(x, 2)": "knots intercept",
    "cr(x, 3)": "knots lower_bound upper_bound constraints",
    "cc(x, 3)": "knots lower_bound upper_bound constraints",
    "te(x, z)": "constraints",
    "mean(x) * x": "value",
    "var(x) * x": "value",
    "sd(x) * x": "value",
    "median(x) * x": "value",
    "quantile(x, 0.3) * x": "value",
    "min(x) * x": "value",
    "max(x) * x": "value",
}


def round_trip_json(spec, namespace=None):
    text = json.dumps(write_design_spec(spec), allow_nan=False)
    return read_design_spec(json.loads(text), namespace)


@pytest.mark.parametrize("spec", [SPEC, round_trip_json(SPEC)])
def test_design_of_new_rows_equals_training_design(spec):
    row, is_selected = DATA.drop(columns="y").iloc[5], (DATA.g == "c").to_numpy()
    reordered = DATA.assign(g=pd.Categorical(DATA.g, list("czba"))).iloc[:, ::-1]
    for new, rows in [
        (row, [5]),
        (row.to_dict(), [5]),
        ([row.to_dict()] * 2, [5, 5]),
        (row.to_dict() | {"x": [row.x] * 3}, [5, 5, 5]),
        (DATA[is_selected], is_selected),
        (reordered, slice(None)),
        (DATA[:0], []),
    ]:
        assert_allclose(build_new_design(spec, new), DESIGN[rows], atol=1e-12)
    assert spec.terms == SPEC.terms
    assert spec.variables == SPEC.variables
    assert_allclose(spec.compute_offset(MODEL_FRAME.variables, 60), np.log(DATA.z))


def test_build_matrix_builds_only_requested_terms():
    block = {name: column[10:20] for name, column in MODEL_FRAME.variables.items()}
    terms = [term for term in SPEC.terms if "g" in term.variables]
    expected = np.zeros((10, DESIGN.shape[1]))
    for term in terms:
        expected[:, term.columns] = DESIGN[10:20, term.columns]
    assert_allclose(SPEC.build_matrix(block, 10, terms).to_dense().T, expected)


@pytest.mark.parametrize(
    ("name", "value"), [("g", "b"), ("k", 3), ("b", True), ("x", 0.5)]
)
def test_constant_column_equals_assigned_value(name, value):
    changed = MODEL_FRAME.variables | {
        name: SPEC.variables[name].create_constant_column(value, 60)
    }
    expected = build_new_design(SPEC, DATA.assign(**{name: value}))
    assert_allclose(SPEC.build_matrix(changed, 60).to_dense().T, expected)


def test_new_data_uses_training_factor_codes():
    spec = build_model_frame("y ~ 0 + as.integer(as.factor(k))", DATA).design_specs[""]
    assert_array_equal(build_new_design(spec, {"k": [4, 2]}), [[4], [2]])


def test_variables_record_levels_and_step_functions():
    formula = "y ~ log(z) * g + C(k) + b + ifelse(x > 0, u, 0) + cut(v, 2)"
    data = DATA.assign(u=DATA.z, v=DATA.z)
    variables = build_model_frame(formula, data).design_specs[""].variables
    assert {name: v.levels for name, v in variables.items() if v.is_factor} == {
        "g": ("a", "b", "c"),
        "k": (1, 2, 3, 4),
        "b": (False, True),
    }
    assert [name for name, v in variables.items() if not v.is_stepwise] == ["z", "u"]


def test_incomplete_new_rows_are_excluded():
    new = (
        DATA[:4]
        .assign(g=["a", None, "b", "c"], o=[1, 2, 3, None])
        .set_axis(list("pqrs"))
    )
    rows = read_new_data(MODEL_FRAME.design_specs, new, {"offset": "o"})
    assert (list(rows.frame.index), list(rows.row_indices)) == (list("pqrs"), [0, 2])
    assert_array_equal(rows.auxiliary["offset"], [1, 3])
    empty = DATA.iloc[0].to_dict() | {"x": None, "g": np.nan}
    assert build_new_design(SPEC, empty).shape == (0, DESIGN.shape[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": "zebra"}, "'g' has the value 'zebra'"),
        ({"k": 9}, r"'C\(k, Sum\)' has the value 9"),
        ({"x": "1,5"}, "'x' must hold numbers"),
        ({"b": 2}, "'b' must be True or False"),
        ({"x": np.inf}, "'x' is infinite"),
        ({"z": -1.0}, r"np.log\(z\)\) is infinite.* z = -1"),
    ],
)
def test_error_names_invalid_new_value(change, message):
    with pytest.raises(DataError, match=message):
        build_new_design(SPEC, DATA.iloc[0].to_dict() | change)


def test_constants_are_saved_and_functions_are_required_on_load():
    namespace = {"twice": lambda x: 2 * x, "knots": np.array([2.0, 3.0]), "top": 1}
    model_frame = build_model_frame(
        "y ~ twice(x) + ns(z, knots=knots) + pmin(x, top)", DATA, namespace=namespace
    )
    spec = model_frame.design_specs[""]
    assert write_design_spec(spec)["needs"] == ["twice"]
    with pytest.raises(FormulaError, match="requires 'twice'"):
        round_trip_json(spec)
    loaded = round_trip_json(spec, {"twice": namespace["twice"]})
    assert_allclose(build_new_design(loaded, DATA), get_design(model_frame))


def test_date_and_interval_levels_round_trip():
    data = DATA.assign(d=pd.to_datetime(DATA.k, unit="D"), band=pd.cut(DATA.z, 3))
    model_frame = build_model_frame("y ~ factor(d) + band", data)
    assert_array_equal(
        build_new_design(round_trip_json(model_frame.design_specs[""]), data),
        get_design(model_frame),
    )


@pytest.mark.parametrize("term", ["z.clip(2, 3)", "subtract_minimum(z)"])
def test_unloadable_term_is_rejected_on_save(term):
    model_frame = build_model_frame(
        f"y ~ {term}", DATA, namespace={"subtract_minimum": subtract_minimum}
    )
    with pytest.raises(FormulaError, match="can't be saved"):
        write_design_spec(model_frame.design_specs[""])


@pytest.mark.parametrize(
    "source",
    [
        "print(Q('x'))",
        "__import__('math')",
        "_call('1', log, Q('x'))",
        "Q('x').real",
        "Q('x')[0]",
        "Q('other')",
        "(lambda: 1)()",
        "[v for v in Q('x')]",
        "(v := Q('x'))",
        "f'{Q}'",
        "I(np)",
        "log(*[Q('x')])",
        "np.sort(Q('x'))",
        "np.linalg.norm(Q('x'))",
        "np.log(Q('x'), Q('x'))",
        "np.log(Q('x'), out=Q('x'))",
        "np.clip(Q('x'), 0, 1, Q('x'))",
        "log(",
    ],
)
def test_saved_source_outside_allowlist_is_rejected(source):
    saved = write_design_spec(build_model_frame("y ~ x", DATA).design_specs[""])
    saved["components"][0]["source"] = source
    with pytest.raises(FormulaError):
        read_design_spec(saved)


def test_saved_spec_contains_no_rows_and_requires_all_keys():
    model_frame = build_model_frame("y ~ scale(x) * g + ns(z, 2)", create_data(5000))
    saved = write_design_spec(model_frame.design_specs[""])
    assert len(json.dumps(saved)) < 2000
    del saved["terms"]
    with pytest.raises(FormulaError, match="damaged"):
        read_design_spec(saved)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_saved_state_keys_are_stable(name):
    (call,) = (call for call in SAVED_STATE_KEYS if call.startswith(f"{name}("))
    model_frame = build_model_frame(f"y ~ I({call})", DATA)
    spec = model_frame.design_specs[""]
    (state,) = write_design_spec(spec)["components"][0]["states"].values()
    assert list(state) == SAVED_STATE_KEYS[call].split()
    actual = build_new_design(round_trip_json(spec), DATA)
    assert_allclose(actual, get_design(model_frame), atol=1e-12)
