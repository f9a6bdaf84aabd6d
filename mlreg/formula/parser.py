"""Parsing of a formula, and resolution of its names to columns and user objects."""

import builtins
import copy
import difflib
import functools
import importlib
import inspect
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from types import LazyImportType, ModuleType
from typing import Self

import numpy as np
import pandas as pd

from mlreg.errors import FormulaError
from mlreg.formula.compiler import CompiledExpression
from mlreg.formula.expression import Expression
from mlreg.formula.function_table import CONSTANTS, FUNCTIONS, UNSUPPORTED_FUNCTIONS
from mlreg.formula.functions import Scope
from mlreg.formula.terms import Atom, expand_terms, format_term, split_formula
from mlreg.formula.tokenizer import (
    Token,
    create_column_token,
    render_tokens,
    translate_expression,
)
from mlreg.frames.adapter import FrameAdapter, explain_unknown_column, is_table

#: A function from these packages, such as ``math.log``, does not shadow `FUNCTIONS`.
_LIBRARIES = {"builtins", "math", "numpy", "pandas", "patsy", "scipy", "sklearn"}
_TYPES = {"int", "float", "str", "bool"}
_BUILTINS = _TYPES | {"len", "range", "list", "tuple", "dict", "set", "sorted", "sum"}


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula, which depends on column names but not on their values."""

    #: The left-hand side; empty if there is none.
    response: tuple[Expression, ...]
    #: The operands of the terms.
    expressions: tuple[Expression, ...]
    #: Each term, as indices in `expressions`. The intercept is ``()``.
    terms: tuple[tuple[int, ...], ...]
    #: Each term in formula syntax.
    term_texts: tuple[str, ...]
    offsets: tuple[Expression, ...] = ()
    removed_expressions: tuple[Expression, ...] = ()
    #: The formula with every term listed; None for a model from arrays.
    expanded_text: str | None = None

    @functools.cached_property
    def variables(self) -> tuple[str, ...]:
        """The columns that the right-hand side reads."""
        return collect_variables((*self.expressions, *self.offsets))

    @functools.cached_property
    def bare_variables(self) -> frozenset[str]:
        """The columns that are main effects or operands of interactions."""
        return _collect_bare_variables(self.expressions)

    @functools.cached_property
    def main_effect_variables(self) -> frozenset[str]:
        """The columns that are main effects."""
        indices = (term[0] for term in self.terms if len(term) == 1)
        return _collect_bare_variables(self.expressions[i] for i in indices)

    @functools.cached_property
    def factor_variables(self) -> frozenset[str]:
        """The columns that a function such as ``C`` converts to factors."""
        names = (e.compiled.factor_variables for e in self.computed_expressions)
        return frozenset().union(*names)

    @property
    def all_expressions(self) -> tuple[Expression, ...]:
        """The response, the operands of the terms, and the offsets."""
        return *self.response, *self.expressions, *self.offsets

    @functools.cached_property
    def compiled_expressions(self) -> tuple[CompiledExpression, ...]:
        """The code of every expression, including those of removed terms."""
        expressions = (*self.all_expressions, *self.removed_expressions)
        return tuple(expression.compiled for expression in expressions)

    @functools.cached_property
    def computed_expressions(self) -> tuple[Expression, ...]:
        """The expressions of the right-hand side, except bare column names."""
        expressions = (*self.expressions, *self.offsets)
        return tuple(e for e in expressions if e.compiled.code is not None)

    @functools.cached_property
    def is_strict(self) -> bool:
        """Whether a row is incomplete if and only if one of its columns is missing."""
        return all(expression.is_strict for expression in self.all_expressions)

    def bind_float32(self, names: Collection[str], namespace: Scope) -> Self:
        """Apply `Expression.bind_float32` to each expression."""
        operands = tuple(e.bind_float32(names, namespace) for e in self.expressions)
        response = tuple(e.bind_float32(names, None) for e in self.response)
        offsets = tuple(e.bind_float32(names, namespace) for e in self.offsets)
        return replace(self, response=response, expressions=operands, offsets=offsets)


def collect_variables(expressions: Iterable[Expression]) -> tuple[str, ...]:
    """Return the columns that `expressions` read, in order of first use."""
    names = (name for e in expressions for name in e.compiled.variables)
    return tuple(dict.fromkeys(names))


def _collect_bare_variables(expressions: Iterable[Expression]) -> frozenset[str]:
    compiled = (expression.compiled for expression in expressions)
    return frozenset(c.variables[0] for c in compiled if c.code is None)


def parse_formula(
    text: str, column_names: tuple[str, ...], excluded_names: tuple[str, ...]
) -> Formula:
    """Parse `text`. ``.`` is every column except the response and `excluded_names`."""
    if not isinstance(text, str):
        raise FormulaError(
            f"formula must be text, like 'y ~ x', not {type(text).__name__}."
        )
    try:
        return _parse_text(text, column_names, excluded_names)
    except RecursionError:
        raise FormulaError("The formula chains too many operators.") from None


@functools.lru_cache(maxsize=128)
def _parse_text(
    text: str, column_names: tuple[str, ...], excluded_names: tuple[str, ...]
) -> Formula:
    columns = frozenset(column_names)
    left_tokens, right_tokens = split_formula(text)
    response = (
        (_create_expression(Atom((), left_tokens), columns),) if left_tokens else ()
    )
    excluded_from_dot = {*excluded_names, *collect_variables(response)}
    dot_tokens: list[Token] = []
    for name in column_names:
        if name not in excluded_from_dot:
            dot_tokens += Token("operator", "+"), create_column_token(name)
    right_side = expand_terms(right_tokens, tuple(dot_tokens[1:]))
    atoms = dict.fromkeys(atom for term in right_side.terms for atom in term)
    atom_indices = {atom: i for i, atom in enumerate(atoms)}
    expressions = tuple(_create_expression(atom, columns) for atom in atoms)
    if response and any(e.source == response[0].source for e in expressions):
        raise FormulaError(
            f"The response {response[0].name!r} is also on the right-hand side. Remove "
            "that term."
        )
    terms = ((),) * right_side.intercept + right_side.terms
    return Formula(
        response,
        expressions,
        tuple(tuple(atom_indices[atom] for atom in term) for term in terms),
        tuple(map(format_term, terms)),
        tuple(_create_expression(atom, columns) for atom in right_side.offsets),
        tuple(_create_expression(atom, columns) for atom in right_side.removed),
        f"{render_tokens(left_tokens)} ~ {right_side.text}".strip(),
    )


def _create_expression(atom: Atom, columns: frozenset[str]) -> Expression:
    try:
        expression = Expression(atom.name, translate_expression(atom.tokens, columns))
        compiled = expression.compiled
    except SyntaxError as error:
        raise FormulaError(f"{atom.name} is not valid: {error.msg}.") from None
    if not compiled.variables and not compiled.free_names:
        raise FormulaError(
            f"{atom.name} uses no column. Put a column name in backticks, not quotes."
        )
    return expression


class Namespace(dict[str, object]):
    """The user objects that a formula refers to. Modules are pickled by name."""

    def __reduce__(self) -> tuple:
        modules = {k: v.__name__ for k, v in self.items() if isinstance(v, ModuleType)}
        values = {k: v for k, v in self.items() if k not in modules}
        return _unpickle_namespace, (values, modules)


def _unpickle_namespace(values: dict, modules: dict[str, str]) -> Namespace:
    imported = {alias: importlib.import_module(name) for alias, name in modules.items()}
    return Namespace(values | imported)


def get_caller_scope(namespace: Scope | None) -> ChainMap[str, object]:
    """Chain `namespace` to the locals and globals of the first caller outside mlreg."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "mlreg":
        frame = frame.f_back
    caller_scopes = (frame.f_locals, frame.f_globals) if frame else ()
    return ChainMap(dict(namespace or {}), *caller_scopes)


def capture_namespace(
    expressions: Iterable[CompiledExpression],
    frame: FrameAdapter,
    namespace: Scope | None,
    ignored_names: Collection[str] = (),
) -> Namespace:
    """Check that every name in `expressions` is defined, and copy the user's objects.

    The caller supplies the columns and objects in `ignored_names`.
    """
    user_objects, scope = Namespace(), None
    for compiled in expressions:
        for name in compiled.variables:
            if name not in frame and name not in ignored_names:
                raise _create_column_error(name, frame)
        for name, dotted_name in compiled.free_names:
            is_called = name in compiled.called_names
            if name in ignored_names and not (is_called and name in frame):
                continue
            scope = get_caller_scope(namespace) if scope is None else scope
            if isinstance(value := scope.get(name), LazyImportType):
                value = value.resolve()
            is_explicit = name in (namespace or {})
            if name in scope and _is_user_object(name, value, is_called, is_explicit):
                if not compiled.variables or _is_row_data(value, len(frame)):
                    raise _create_column_error(name, frame, is_in_scope=True)
                user_objects[name] = copy_constant(value)
            elif name in (_BUILTINS if is_called else _TYPES):
                user_objects[name] = getattr(builtins, name)
            elif is_called and name not in FUNCTIONS and name not in CONSTANTS:
                raise _create_function_error(name)
            elif not is_called and (name not in CONSTANTS or not compiled.variables):
                raise _create_column_error(dotted_name, frame)
    return user_objects


def copy_constant(value: object) -> object:
    """Copy `value`, so that mutating it later does not change the model."""
    if isinstance(value, list | tuple | dict | set | np.ndarray | pd.Series):
        return copy.deepcopy(value)
    if callable(value) or isinstance(value, ModuleType) or is_table(value):
        return value
    # A shallow copy preserves the current value of attributes such as config.cutoff.
    with suppress(TypeError):
        return copy.copy(value)
    return value


def _is_user_object(
    name: str, value: object, is_called: bool, is_explicit: bool
) -> bool:
    """Whether the caller's `value` takes precedence over a built-in `name`."""
    if name == "np" or (name in CONSTANTS and value is CONSTANTS[name]):
        return False
    if is_called and not callable(value):
        return False
    if is_explicit or not is_called or name not in FUNCTIONS:
        return True
    module_name = getattr(value, "__module__", None) or type(value).__module__
    return module_name.partition(".")[0] not in _LIBRARIES


def _is_row_data(value: object, row_count: int) -> bool:
    """Whether `value` is a table, or a sequence with one element per row."""
    if isinstance(value, Mapping | str | set) or not isinstance(value, Sized):
        return False
    is_scalar = getattr(value, "shape", None) == ()
    return hasattr(value, "columns") or (not is_scalar and len(value) == row_count)


def _create_function_error(name: str) -> FormulaError:
    if name in UNSUPPORTED_FUNCTIONS:
        message = f"mlreg has no counterpart of R's function {name!r}."
        return FormulaError(f"{message} {UNSUPPORTED_FUNCTIONS[name]}")
    # The cutoff is high because distinct short names are often similar.
    matches = difflib.get_close_matches(name.lower(), FUNCTIONS, 1, cutoff=0.8)
    matches += [anagram for anagram in FUNCTIONS if sorted(anagram) == sorted(name)]
    return FormulaError(
        f"The formula calls {name!r}, which is not a known function."
        + (f" Did you mean {matches[0]!r}?" if matches else "")
        + " Define it, or pass it in namespace=."
    )


def _create_column_error(
    name: str, frame: FrameAdapter, is_in_scope: bool = False
) -> FormulaError:
    hint = explain_unknown_column(name, frame.names)
    if is_in_scope:
        hint += " A variable has that name, but row-wise data must be a column."
    return FormulaError(f"The data has no column {name!r}.{hint}")
