"""Conversion of a design spec to JSON data, and back with validation."""

import ast
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from mlreg.errors import FormulaError, MLRegError, format_values
from mlreg.formula.compiler import (
    assign_call_keys,
    get_column_name,
    get_numpy_member,
    has_output_argument,
    is_ufunc,
    parse_source,
)
from mlreg.formula.design_columns import Coding, Component, TermArguments
from mlreg.formula.design_spec import DesignSpec, Variable
from mlreg.formula.expression import Expression
from mlreg.formula.function_table import CONSTANTS, FUNCTIONS
from mlreg.formula.functions import Levels, Scope
from mlreg.formula.parser import Namespace, copy_constant
from mlreg.formula.schema import (
    AnyOf,
    MapOf,
    check_condition,
    is_count,
    is_finite,
    is_label,
    validate_schema,
)
from mlreg.formula.transforms import TRANSFORMS, State
from mlreg.frames.factor import find_level_indices, format_level
from mlreg.limits import MAX_CHARACTERS

#: The version of the saved format that this release writes.
FORMAT_VERSION = 2

type _JsonObject = dict[str, Any]

#: Translation to Python lengthens a formula, mainly by writing ``Q('x')`` for ``x``.
_MAX_SOURCE_LENGTH = 4 * MAX_CHARACTERS
_SAFE_NODES = ast.Constant, ast.List, ast.Tuple, ast.BoolOp, ast.UnaryOp, ast.Compare
_SAFE_OPERATORS = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow
_SAFE_NUMPY_CONSTANTS = {"pi", "e", "inf"}
#: The row-wise NumPy functions other than ufuncs, with their maximum argument counts.
_SAFE_NUMPY_FUNCTIONS = {"round": 2, "isin": 2, "where": 3, "clip": 3}

#: The NumPy equivalent of each function in version 1, and its parameters in order.
_VERSION_1_FUNCTIONS = {
    "round": ("round", ["x", "digits"]),
    "ifelse": ("where", ["test", "yes", "no"]),
}
_VERSION_1_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}


def _is_constant(value: object) -> bool:
    """Whether `value` is a scalar or a nested sequence of scalars."""
    if isinstance(value, list | tuple | range | np.ndarray):
        return np.ndim(value) > 0 and all(map(_is_constant, value))
    return isinstance(value, str | int | float | np.number | np.bool_ | None)


def _is_numeric(values: tuple) -> bool:
    validate_schema(values, AnyOf(float, [float], [[float]]), "a transform's state")
    return np.size(values) > 0


def _is_sorted(values: tuple) -> bool:
    validate_schema(values, [float], "a list of knots or breaks")
    return len(values) > 1 and bool(np.all(np.less_equal(values[:-1], values[1:])))


_LEVELS = AnyOf(None, [is_label])
#: The keys are in the order of the fields of `Variable`.
_VARIABLE = {
    "name": str,
    "kind": {"number", "bool", "factor", "text"},
    "levels": _LEVELS,
    "is_stepwise": bool,
    "declared": bool,
    "ordered": bool,
    "categories": [is_label],
}
_EXPRESSION = {
    "name": str,
    "source": str,
    "states": MapOf(dict),
    "float32_columns": AnyOf(None, [str]),
}
_CODING = {"full": bool, "table": AnyOf([is_count], [[is_finite]]), "suffixes": [str]}
_COMPONENT = _EXPRESSION | {"width": is_count, "levels": _LEVELS, "codings": [_CODING]}
_TERM = {"text": str, "components": [is_count], "subterms": [[(is_count, bool)]]}
_DESIGN_SCHEMA = {
    "variables": [_VARIABLE],
    "components": [_COMPONENT],
    "terms": [_TERM],
    "offsets": [_EXPRESSION],
    "constants": MapOf(_is_constant),
    "needs": [str],
    "positional": bool,
}

_FACTOR = {"levels": [AnyOf(is_label, None)], "labels": [is_label], "ordered": bool}
_SCALING = {"center": _is_numeric, "scale": _is_numeric}
_STATISTICS = "mean", "var", "sd", "median", "quantile", "min", "max"
_CUBIC_SPLINE = {
    "knots": AnyOf(None, float, [float]),
    "lower_bound": is_finite,
    "upper_bound": is_finite,
    "constraints": AnyOf(None, _is_numeric),
}
_RECURRENCE = AnyOf(None, [(is_finite, is_finite)])
#: The schema of the state of each of `TRANSFORMS`.
_STATE_SCHEMAS: dict[str, Mapping[str, object]] = {
    **dict.fromkeys(("factor", "as_factor", "ordered", "relevel"), _FACTOR),
    **dict.fromkeys(("center", "scale", "standardize"), _SCALING),
    **{name: {"value": _is_numeric} for name in _STATISTICS},
    **dict.fromkeys(("cr", "cc"), _CUBIC_SPLINE),
    "te": {"constraints": AnyOf(None, _is_numeric)},
    "bs": {"knots": _is_sorted, "degree": is_count, "intercept": bool},
    "ns": {"knots": _is_sorted, "intercept": bool},
    "poly": {"degree": is_count, "recurrences": [_RECURRENCE]},
    "cut": {
        "breaks": _is_sorted,
        "labels": AnyOf({False}, [is_label]),
        "ordered": AnyOf(bool, float, None),  # The argument is saved unconverted.
        "right": bool,
        "include_lowest": bool,
    },
}
#: The column count of a transform, as a function of its state.
_STATE_WIDTHS: dict[str, Callable[[State], int]] = {
    "bs": lambda s: len(s["knots"]) + s["degree"] + s["intercept"] - 2,
    "ns": lambda s: len(s["knots"]) + s["intercept"] - 1,
    "poly": lambda s: math.comb(s["degree"] + len(s["recurrences"]), s["degree"]) - 1,
    "cr": lambda s: np.shape(TRANSFORMS["cr"].apply(s, [s["lower_bound"]]))[1],
    "cc": lambda s: np.shape(TRANSFORMS["cc"].apply(s, [s["lower_bound"]]))[1],
}


def encode_json(value: object) -> Any:
    """Convert `value` to strict JSON data. Other labels, such as dates, become text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: encode_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [encode_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return value if isinstance(value, str | int | float | None) else format_level(value)


def decode_json(value: object) -> Any:
    """Invert `encode_json`. Sequences become tuples."""
    if isinstance(value, Mapping):
        if "$float" in value:
            validate_schema(value, {"$float": {"inf", "-inf", "nan"}}, "a number")
            return float(value["$float"])
        return {key: decode_json(item) for key, item in value.items()}
    return tuple(map(decode_json, value)) if isinstance(value, list) else value


def write_design_spec(spec: DesignSpec) -> _JsonObject:
    """Return JSON data with the user's constants. "needs" names the other objects."""
    for expression in spec.expressions:
        check_source(expression)
        if not all(isinstance(state, dict) for state in expression.states.values()):
            raise FormulaError(
                f"The term {expression.name} can't be saved, since the state of a "
                "user's stateful_transform is not JSON data. Compute it as a column."
            )
    namespace, variables = spec.namespace, spec.variables.values()
    free_names = {name for e in spec.expressions for name, _ in e.compiled.free_names}
    user_names = sorted(free_names.intersection(namespace))
    constants = {n: namespace[n] for n in user_names if _is_constant(namespace[n])}
    saved_spec = {
        "variables": [dict(zip(_VARIABLE, v, strict=True)) for v in variables],
        "components": list(map(_write_component, spec.components)),
        "terms": [
            {"text": t.text, "components": t.component_indices, "subterms": t.subterms}
            for t in spec.terms
        ],
        "offsets": list(map(_write_expression, spec.offsets)),
        "constants": constants,
        "needs": [name for name in user_names if name not in constants],
        "positional": spec.is_positional,
    }
    return encode_json(saved_spec)


def read_design_spec(
    saved_spec: Mapping[str, object],
    namespace: Scope | None = None,
    version: int = FORMAT_VERSION,
) -> DesignSpec:
    """Rebuild a design spec that was saved in format `version`, without evaluation."""
    try:
        return _read_spec(decode_json(saved_spec), namespace or {}, version)
    except MLRegError:
        raise
    except Exception as error:
        raise FormulaError(f"The saved formula is damaged: {error!r}.") from error


def _read_spec(saved: _JsonObject, namespace: Scope, version: int) -> DesignSpec:
    if version == 1:
        for entry in (*saved["components"], *saved["offsets"]):
            entry["float32_columns"] = None
    validate_schema(saved, _DESIGN_SCHEMA, "formula")
    saved_variables = saved["variables"]
    variables = {v["name"]: Variable(*map(v.get, _VARIABLE)) for v in saved_variables}
    components = list(map(_read_component, saved["components"]))
    offsets = tuple(map(_read_expression, saved["offsets"]))
    terms = [(t["text"], t["components"], t["subterms"]) for t in saved["terms"]]
    if missing_names := [name for name in saved["needs"] if name not in namespace]:
        raise FormulaError(
            f"The saved formula requires {format_values(missing_names, 20)}. Pass "
            "each by name, as in "
            f"namespace={{{missing_names[0]!r}: {missing_names[0]}}}."
        )
    supplied_objects = {name: copy_constant(namespace[name]) for name in saved["needs"]}
    user_objects = Namespace(saved["constants"] | supplied_objects)
    unused_names = set(user_objects)
    for expression in (*(component.expression for component in components), *offsets):
        check_source(expression)
        names = {name for name, _ in expression.compiled.free_names}
        unknown_names = names.difference(user_objects, FUNCTIONS, CONSTANTS)
        if (
            unknown_names := unknown_names
            or set(expression.compiled.variables) - variables.keys()
        ):
            raise FormulaError(
                f"The saved term {expression.name} uses "
                f"{format_values(sorted(unknown_names))}, which is not a listed "
                "function or variable."
            )
        _check_states(expression, supplied_objects)
        unused_names -= names
    message = f"a constant or a required name is unused: {sorted(unused_names)}"
    check_condition(not unused_names, message)
    check_condition(len(variables) == len(saved_variables), "a variable is duplicated")
    for variable in variables.values():
        _check_variable(variable)
    for component in components:
        _check_component(component, variables)
    for term in terms:
        _check_term(term, len(components))
    if version == 1:
        migrate = partial(
            _migrate_expression, variables=variables, user_names=supplied_objects
        )
        components = [replace(c, expression=migrate(c.expression)) for c in components]
        offsets = tuple(map(migrate, offsets))
    spec = DesignSpec.from_terms(components, terms)
    spec = replace(spec, variables=variables, offsets=offsets, namespace=user_objects)
    return replace(spec, is_positional=saved["positional"])


def _write_expression(expression: Expression) -> _JsonObject:
    float32_columns = expression.float32_columns if expression.rounds_float32 else None
    values = expression.name, expression.source, expression.states, float32_columns
    return dict(zip(_EXPRESSION, values, strict=True))


def _read_expression(saved: _JsonObject) -> Expression:
    name, source, columns = saved["name"], saved["source"], saved["float32_columns"]
    return Expression(name, source, saved["states"], columns or (), columns is not None)


def _write_component(component: Component) -> _JsonObject:
    codings = [
        {"full": is_full_rank, "table": coding.table, "suffixes": coding.suffixes}
        for is_full_rank, coding in component.codings.items()
    ]
    fields = {"width": component.width, "levels": component.levels, "codings": codings}
    return _write_expression(component.expression) | fields


def _read_component(saved: _JsonObject) -> Component:
    codings = {}
    for entry in saved["codings"]:
        table = np.array(entry["table"], float)
        table = table.astype(np.intp) if table.ndim == 1 else table
        codings[entry["full"]] = Coding(table, entry["suffixes"])
    return Component(_read_expression(saved), saved["width"], saved["levels"], codings)


def check_source(expression: Expression) -> None:
    """Allow only names, constants, lists, operators and row-wise NumPy calls.

    The caller must check that each free name is defined.
    """
    if len(expression.source) > _MAX_SOURCE_LENGTH:
        raise FormulaError(f"A saved term exceeds {_MAX_SOURCE_LENGTH:,} characters.")
    stack = [parse_source(expression.source)]
    while stack:
        node = stack.pop()
        if (children := _get_unchecked_children(node)) is None:
            raise FormulaError(
                f"The term {expression.name} can't be saved or loaded: it contains "
                f"{ast.unparse(node)[:80]}. A saved formula may call only mlreg's "
                "functions, row-wise NumPy functions and those in namespace=. Move "
                "the code into a function, or compute it as a column of the data."
            )
        stack += children


def _get_unchecked_children(node: ast.expr) -> list[ast.expr] | None:
    """Return the subexpressions of `node`, or None if `node` itself is unsafe."""
    if get_column_name(node) is not None:
        return []
    match node:
        case ast.Attribute() if get_numpy_member(node) in _SAFE_NUMPY_CONSTANTS:
            return []
        case ast.Name(name):
            return None if name.startswith("_") or name in ("Q", "np", "numpy") else []
        case ast.Call(ast.Name(), args, keywords) if all(k.arg for k in keywords):
            return [node.func, *args, *(keyword.value for keyword in keywords)]
        case ast.Call(function, args, []) if is_ufunc(function):
            return None if has_output_argument(node) else args
        case ast.Call(function, args, []):
            max_arg_count = _SAFE_NUMPY_FUNCTIONS.get(get_numpy_member(function), 0)
            return args if 0 < len(args) <= max_arg_count else None
        case ast.BinOp(left, op, right) if isinstance(op, _SAFE_OPERATORS):
            return [left, right]
    if isinstance(node, _SAFE_NODES):
        return [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
    return None


def _check_variable(variable: Variable) -> None:
    name, levels = variable.name, variable.levels
    if variable.kind == "factor":
        check_condition(levels, f"the factor {name!r} has no levels")
    for labels in levels or (), variable.categories:
        is_unique = len(set(labels)) == len(labels)
        check_condition(is_unique, f"{name!r} has duplicate levels")


def _check_states(expression: Expression, user_names: Collection[str]) -> None:
    """Check that each transform call has a valid state, and no other call has one."""
    transform_names = {
        key: name
        for call, key in assign_call_keys(parse_source(expression.source)).items()
        if (name := ast.unparse(call.func)) in TRANSFORMS and name not in user_names
    }
    schema = {key: _STATE_SCHEMAS[name] for key, name in transform_names.items()}
    path = f"the state of {expression.name}"
    validate_schema(expression.states, schema, path)
    for key, name in transform_names.items():
        state = expression.states[key]
        if labels := state.get("labels"):
            label_count = len(
                state["breaks"][1:] if name == "cut" else set(state["levels"])
            )
            check_condition(
                len(labels) == label_count, f"{path} must have {label_count} labels"
            )
        for recurrence in filter(None, state.get("recurrences", ())):
            degree = len(recurrence) - 1
            message = f"{path} has the wrong degree: {degree}, not {state['degree']}"
            check_condition(degree == state["degree"], message)


def _check_component(component: Component, variables: Mapping[str, Variable]) -> None:
    """Check that the width, levels and codings of `component` are consistent."""
    expression, levels = component.expression, component.levels
    name, compiled = expression.name, expression.compiled
    width = component.width if levels is None else len(set(levels))
    if compiled.code is None:
        variable = variables[compiled.variables[0]]
        allowed_levels = None if variable.kind == "number" else variable.levels
        width = 1 if levels is None else width
    else:
        call_keys = assign_call_keys(root := parse_source(expression.source))
        states: dict[ast.AST, State]
        states = {c: expression.states.get(key, {}) for c, key in call_keys.items()}
        allowed_levels = states.get(root, {}).get("labels") or levels
        width = _infer_width(root, states) or width
    is_valid_width = component.width == width > 0
    check_condition(is_valid_width, f"the width of {name} must be {width}")
    if levels is None:
        is_numeric = not (allowed_levels or component.codings)
        check_condition(is_numeric, f"{name} has no levels")
        return
    is_consistent = len(levels) == width and set(levels) <= set(allowed_levels or ())
    check_condition(is_consistent, f"the levels of {name} are inconsistent")
    for coding in component.codings.values():
        message = f"the coding of {name} does not match its levels"
        check_condition(_is_valid_coding(coding, levels), message)


def _infer_width(node: ast.AST, states: Mapping[ast.AST, State]) -> int | None:
    """Return the column count of `node`, if the transform states determine it."""
    widths = [_infer_width(child, states) for child in ast.iter_child_nodes(node)]
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else None
    state = states.get(node, {})
    if state and name in _STATE_WIDTHS:
        return _STATE_WIDTHS[name](state)
    if state and name == "te":
        basis_widths = widths[1 : 1 + len(cast(ast.Call, node).args)]
        if None in basis_widths:
            return None
        width = math.prod(filter(None, basis_widths))
        if state["constraints"] is None:
            return width
        row_count, column_count = np.atleast_2d(state["constraints"]).shape
        message = f"the constraints of te must have {width} columns"
        check_condition(column_count == width, message)
        return width - row_count
    if isinstance(node, ast.BinOp | ast.UnaryOp) or "center" in state or name == "I":
        # A single column broadcasts against an operand of unknown width.
        return max((width for width in widths if width and width > 1), default=None)
    return None


def _is_valid_coding(coding: Coding, levels: Levels) -> bool:
    table, suffixes = coding.table, coding.suffixes
    if table.ndim == 2:
        return table.shape == (len(levels), len(suffixes))
    is_increasing = (np.diff(table, append=len(levels)) > 0).all()
    if not (is_increasing and len(table) == len(suffixes) >= len(levels) - 1):
        return False
    # Floats are skipped: their labels depend on the precision of the original column.
    return all(
        suffix in (f"[{level}]", f"[T.{level}]")
        for index, suffix in zip(table, suffixes, strict=True)
        if isinstance(level := levels[index], str | int)
    )


def _check_term(term: TermArguments, component_count: int) -> None:
    """Check that a term and its subterms refer to existing components."""
    text, component_indices, subterms = term
    indices = set(component_indices)
    subterm_indices = {index for subterm in subterms for index, _ in subterm}
    check_condition(
        len(indices) == len(component_indices)
        and indices <= set(range(component_count))
        and (subterm_indices == indices or not subterms),
        f"the term {text} has invalid component indices",
    )


def _migrate_expression(
    expression: Expression,
    variables: Mapping[str, Variable],
    user_names: Collection[str],
) -> Expression:
    """Rewrite an expression of format version 1 so that its value is unchanged.

    Version 1 rounded as NumPy does, ordered text by code point, compared text with
    numbers, and let ``ifelse`` return the labels of a factor. Each such operation
    becomes the equivalent NumPy call.
    """
    text_columns = {
        name
        for name, variable in variables.items()
        if not variable.is_declared and isinstance((variable.levels or [0])[0], str)
    }

    def is_text(node: ast.expr) -> bool:
        match node:
            case ast.Call(ast.Attribute(_, "where"), [_, *branches]):
                literals = (getattr(branch, "value", None) for branch in branches)
                has_string = any(isinstance(literal, str) for literal in literals)
                return has_string or any(map(is_text, branches))
            case ast.Call(ast.Name("as_character")):
                return True
        return get_column_name(node) in text_columns

    def is_unmatched_number(column: ast.expr, number: ast.expr) -> bool:
        name, value = get_column_name(column), getattr(number, "value", None)
        if name not in text_columns or not isinstance(value, int | float):
            return False
        return bool(find_level_indices([value], variables[name].levels or ())[0] < 0)

    def migrate_comparison(left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
        ufunc_name = _VERSION_1_COMPARISONS.get(type(op))
        if isinstance(op, ast.Eq | ast.NotEq):
            pairs = (left, right), (right, left)
            has_changed = any(is_unmatched_number(*pair) for pair in pairs)
        else:
            has_changed = is_text(left) or is_text(right)
        if ufunc_name and has_changed:
            return ast.Call(parse_source(f"np.{ufunc_name}"), [left, right], [])
        return ast.Compare(left, [op], [right])

    class Migration(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            match self.generic_visit(node):
                case ast.Call(ast.Name(name), args, keywords) as call if (
                    name in _VERSION_1_FUNCTIONS and name not in user_names
                ):
                    numpy_name, parameters = _VERSION_1_FUNCTIONS[name]
                    keywords.sort(key=lambda k: parameters.index(str(k.arg)))
                    call.func = parse_source(f"np.{numpy_name}")
                    call.args, call.keywords = args + [k.value for k in keywords], []
                case ast.Compare(left, [op], [right]):
                    return migrate_comparison(left, op, right)
                case ast.Compare(left, [op, next_op], [middle, right]) if (
                    get_column_name(middle) in text_columns
                ):
                    left_comparison = migrate_comparison(left, op, middle)
                    right_comparison = migrate_comparison(middle, next_op, right)
                    return ast.BoolOp(ast.And(), [left_comparison, right_comparison])
            return node

    tree: ast.AST = parse_source(expression.source)
    old_keys, old_source = assign_call_keys(tree), ast.unparse(tree)
    if ast.unparse(tree := Migration().visit(tree)) == old_source:
        return expression
    new_keys = {old_keys.get(call): key for call, key in assign_call_keys(tree).items()}
    states = {new_keys[key]: state for key, state in expression.states.items()}
    return replace(expression, source=ast.unparse(tree), states=states)
