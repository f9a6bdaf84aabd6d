"""Model arguments that are expressions of columns: subsets, weights and offsets.

They have the syntax and the functions of a formula. A subset may also use those of
``DataFrame.query``, and is evaluated on entire columns, including missing values.
An auxiliary column is a weight, offset or exposure. Its role is the argument's name.
"""

import ast
import datetime
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from mlreg._typing import Bools, UserInput
from mlreg.errors import DataError, FormulaError
from mlreg.formula.compiler import (
    CompiledExpression,
    compile_source,
    find_columns,
    get_column_name,
    is_ufunc,
    parse_source,
)
from mlreg.formula.expression import (
    ColumnNames,
    Evaluator,
    Expression,
    convert_to_series,
    describe_error,
)
from mlreg.formula.function_table import ROWWISE_METHODS
from mlreg.formula.functions import Scope, Value, is_na
from mlreg.formula.parser import capture_namespace, copy_constant, get_caller_scope
from mlreg.formula.serialization import check_source
from mlreg.formula.tokenizer import VARIABLE_PREFIX, tokenize, translate_query
from mlreg.formula.transforms import TRANSFORMS, ColumnStatistics
from mlreg.frames.adapter import (
    FrameAdapter,
    describe_argument,
    explain_unknown_column,
    is_column_name,
    match_name,
)
from mlreg.frames.columns import (
    build_boolean_column,
    decode_column,
    find_missing,
    is_boolean_column,
    is_float32,
    round_to_float32_decimal,
)
from mlreg.frames.factor import Factor
from mlreg.frames.row_selection import require_numeric
from mlreg.frames.validation import check_value_labels

_NUMPY_NAMES = "arccos arccosh arcsin arcsinh arctan arctan2 arctanh ceil cosh sinh inf"
#: The names that ``DataFrame.query`` defines and formulas do not.
_PANDAS_NAMES = {name: getattr(np, name) for name in _NUMPY_NAMES.split()} | {
    "Timestamp": pd.Timestamp,
    "datetime": datetime.datetime,
}
_SUBSET_HINT = (
    'Write a condition as in R or for DataFrame.query, such as "age > 30 & !is.na(x)".'
)


@dataclass(frozen=True)
class Query:
    """A parsed ``subset=`` string."""

    text: str
    #: Python source, in which each column is ``Q('name')``.
    source: str
    namespace: Scope

    @property
    def compiled(self) -> CompiledExpression:
        """The compiled source."""
        return compile_source(self.source)

    def is_rowwise(self, frame: FrameAdapter) -> bool:
        """Whether its value in a row is provably independent of the partitioning."""
        compiled = self.compiled
        if (
            compiled.called_names & (self.namespace.keys() - _PANDAS_NAMES.keys())
            or ("index" in compiled.variables and "index" not in frame)
            or compiled.reads_all_rows
            or _has_transform(compiled)
        ):
            return False
        nodes = list(ast.walk(parse_source(self.source)))
        set_nodes = {n for node in nodes for n in self._find_set_nodes(node)}
        return all(get_column_name(node) is None for node in set_nodes) and all(
            self._is_rowwise_node(node) for node in nodes if node not in set_nodes
        )

    def _is_rowwise_node(self, node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                return not np.ndim(cast(float, self.namespace.get(name, 0)))
            case ast.Attribute(ast.Attribute(_, "str" | "dt"), attribute):
                return attribute != "cat"
            case ast.Attribute(value, attribute) if any(find_columns(value)):
                return attribute in ROWWISE_METHODS
            case ast.Subscript(value) if any(find_columns(value)):
                return getattr(value, "attr", None) == "str"
            case ast.Call(ast.Attribute(value, name)) if any(find_columns(node)):
                is_method = any(find_columns(value))
                return is_method or is_ufunc(node.func) or name in ROWWISE_METHODS
        return True

    def _find_set_nodes(self, node: ast.AST) -> Iterator[ast.AST]:
        """If `node` is a membership test, yield the nodes of the set it searches."""
        match node:
            case ast.Compare(_, [ast.In() | ast.NotIn()], [members]):
                yield from ast.walk(members)
            case ast.Compare(_, [ast.Eq() | ast.NotEq()], [ast.Name(name) as members]):
                if isinstance(self.namespace.get(name), list):
                    yield members
            case ast.Call(ast.Attribute(receiver, "isin"), args, keywords):
                set_arguments = args if any(find_columns(receiver)) else args[1:]
                for argument in (*set_arguments, *keywords):
                    yield from ast.walk(argument)

    def evaluate(self, frame: FrameAdapter) -> Value:
        """Return its value in each row of `frame`, which may be missing."""
        compiled = self.compiled
        with _wrap_errors(f"subset={self.text!r}", _SUBSET_HINT):
            columns = {name: _read_series(frame, name) for name in compiled.variables}
            if compiled.code is None:
                return columns[compiled.variables[0]]
            float32_names = {name for name in columns if is_float32(columns[name])}
            for name in float32_names:
                values = columns[name].to_numpy(np.float32, na_value=np.nan)
                columns[name] = pd.Series(round_to_float32_decimal(values), frame.index)
            expression = Expression(self.text, self.source, {}, tuple(float32_names))
            statistics = ColumnStatistics()
            evaluator = _QueryEvaluator(expression, self.namespace, statistics, frame)
            return evaluator.run_code(compiled.code, columns)


@dataclass(frozen=True)
class _QueryEvaluator(Evaluator):
    """Follows ``DataFrame.query``: Series align by index, and ``== list`` is ``in``."""

    frame: FrameAdapter

    def _compare_values(
        self, name: str, left: Value, right: Value, columns: ColumnNames = (None, None)
    ) -> Value:
        # "a" in g searches the column g, but not a caller's Series.
        is_symmetric = name in ("eq", "ne") or ("in" in name and columns[1])
        is_constant = isinstance(left, list | tuple) or np.ndim(cast(float, left)) == 0
        if is_symmetric and is_constant and isinstance(right, pd.Series):
            left, right, columns = right, left, columns[::-1]
        left = self._align_series(left)
        if name in ("in", "not in"):
            return super()._compare_values(name, left, right, columns)
        if is_symmetric and right is None:
            return pd.isna(left) == (name == "eq")
        if is_symmetric and isinstance(right, list | tuple):
            is_member = np.asarray(super()._compare_values("in", left, right, columns))
            condition = build_boolean_column(is_member == (name == "eq"), is_na(left))
            return convert_to_series(condition).set_axis(self.frame.index)
        if pd.api.types.is_datetime64_any_dtype(left) and type(right) is int:
            right = str(right) if 10**7 <= right < 10**8 else right  # YYYYMMDD
        return super()._compare_values(name, left, self._align_series(right), columns)

    def _combine_conditions(self, name: str, *operands: Value) -> Value:
        return super()._combine_conditions(name, *map(self._align_series, operands))

    def _align_series(self, value: pd.Series) -> Value:
        if not isinstance(value, pd.Series) or value.index is self.frame.index:
            return value
        return pd.Series(self.frame.resolve_values(value, "a Series"), self.frame.index)


def parse_subset(
    subset: UserInput, frame: FrameAdapter, namespace: Scope | None
) -> Query | UserInput:
    """Parse `subset` if it is a string. A mask is returned unchanged."""
    if not isinstance(subset, str):
        return subset
    with _wrap_errors(f"subset={subset!r}", _SUBSET_HINT):
        index_names = [name for name in frame.index.names if isinstance(name, str)]
        columns = {*frame.names, *index_names, "index"}
        compiled = compile_source(source := translate_query(tokenize(subset), columns))
        query_objects, scope = {}, get_caller_scope(namespace)
        for name, _ in compiled.free_names:
            if (variable := name.removeprefix(VARIABLE_PREFIX)) != name:
                if variable not in scope:
                    raise FormulaError(f"the variable @{variable} is not defined")
                query_objects[name] = copy_constant(scope[variable])
            elif name in _PANDAS_NAMES:
                query_objects[name] = _PANDAS_NAMES[name]
        resolved_names = {*query_objects, *columns}
        user_objects = capture_namespace([compiled], frame, namespace, resolved_names)
        return Query(subset, source, user_objects | query_objects)


def evaluate_subset(frame: FrameAdapter, subset: Query | UserInput) -> Bools:
    """Evaluate a Query or a mask. As in R, a missing value excludes the row."""
    is_query = isinstance(subset, Query)
    values = subset.evaluate(frame) if is_query else subset
    mask = None
    if not (is_column_name(values) or (is_query and np.isscalar(values))):
        mask = decode_column(frame.resolve_values(values, "subset"), "subset")
    if mask is not None and find_missing(mask).all():  # Its dtype is arbitrary.
        return np.zeros(len(mask), bool)
    if isinstance(mask, Factor) and all(isinstance(v, bool) for v in mask.levels):
        return np.array((*mask.levels, False))[mask.codes]
    if not isinstance(mask, np.ndarray) or mask.dtype != bool:
        name = f"subset={subset.text!r}" if is_query else "subset"
        raise DataError(f"{name} must be True or False for each row. {_SUBSET_HINT}")
    return mask


def is_expression(value: object, frame: FrameAdapter) -> bool:
    """Whether an auxiliary argument is an expression, not a column name or an array."""
    if not isinstance(value, str) or value in frame:
        return False
    return re.search(r"[-+*/^%(]", value) is not None


def _parse_auxiliary(text: str, role: str, frame: FrameAdapter) -> Expression:
    hint = "It may use columns, numbers and row-wise functions."
    hint += explain_unknown_column(text, frame.names)
    with _wrap_errors(describe_argument(text, role), hint):
        expression = Expression(text, translate_query(tokenize(text), frame.names))
        # A saved result evaluates `text` on new data, with no fitted state.
        check_source(expression)
        compiled = expression.compiled
        if capture_namespace([compiled], frame, None) or _has_transform(compiled):
            raise FormulaError("it uses a statistic, or a name that is not a column")
        if not compiled.variables or compiled.reads_all_rows:
            raise FormulaError("it must compute each row's value from that row")
    return expression


def list_auxiliary_variables(
    arguments: Mapping[str, UserInput], frame: FrameAdapter
) -> tuple[str, ...]:
    """Return the names of the columns that the auxiliary `arguments` read."""
    names: list[str] = []
    for role, value in arguments.items():
        if is_expression(value, frame):
            names += _parse_auxiliary(value, role, frame).compiled.variables
        elif is_column_name(value):
            names.append(match_name(str(value), frame.names))
    return tuple(names)


def can_compute_auxiliary(text: str, column_names: Collection[str]) -> bool:
    """Whether the name or expression `text` reads only `column_names`."""
    frame = FrameAdapter(dict.fromkeys(column_names, 0.0))
    with suppress(DataError):
        names = list_auxiliary_variables({"": text}, frame)
        return all(name in frame for name in names)
    return False


def evaluate_auxiliary(frame: FrameAdapter, value: UserInput, role: str) -> UserInput:
    """Return the values of a column name, expression or array in all rows."""
    if not is_expression(value, frame):
        return frame.resolve_values(value, role)
    expression = _parse_auxiliary(value, role, frame)
    names = expression.compiled.variables
    columns = {n: decode_column(frame.get_column(n), repr(n)) for n in names}
    float32_names = {name for name in names if is_float32(columns[name])}
    for name, column in columns.items():
        if isinstance(column, np.ndarray) and column.dtype != bool:
            columns[name] = column.astype(float)
    expression = expression.bind_float32(float32_names, {})
    return expression.evaluate(columns, {}, has_missing=True)


def read_auxiliary_columns(
    frame: FrameAdapter, arguments: Mapping[str, UserInput]
) -> dict[str, np.ndarray]:
    """Return the numeric values of each argument that is not None, by role."""
    columns = {}
    for role, value in arguments.items():
        if value is not None:
            column = decode_column(evaluate_auxiliary(frame, value, role), role)
            check_value_labels(column, str(value) if is_column_name(value) else role)
            columns[role] = require_numeric(column, describe_argument(value, role))
    return columns


def _read_series(frame: FrameAdapter, name: str) -> pd.Series:
    """Return a column, or else a level of the index, with the index of `frame`."""
    index = frame.index
    if name not in frame:
        values = index.get_level_values(name) if name in index.names else index
        return values.to_series(index)
    array = frame.get_column(name)
    if isinstance(array.dtype, pd.StringDtype):
        # Dask converts text to a nullable dtype, whose methods return NA for False.
        array = array.astype("str", copy=False)
    elif array.dtype == object:
        if not isinstance(raw_column := decode_column(array, repr(name)), Factor):
            array = raw_column
        elif is_boolean_column(raw_column):
            array = convert_to_series(raw_column).array
    elif isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        # Arithmetic in a narrow integer type would overflow.
        array = array.astype(np.int64) if array.itemsize < 8 else array
    return pd.Series(array, index, copy=False)


def _has_transform(compiled: CompiledExpression) -> bool:
    return any(name in TRANSFORMS for name, _ in compiled.free_names)


@contextmanager
def _wrap_errors(argument: str, hint: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = describe_error(error)
        raise DataError(f"{argument} can't be evaluated: {reason}. {hint}") from error
