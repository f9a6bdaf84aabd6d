"""The evaluation of one expression of a formula."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from types import CodeType
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from mlreg._typing import Bools, Floats, Ints, RowIndexer
from mlreg.errors import DataError, FormulaError, MLRegError, format_values
from mlreg.formula.compiler import (
    CompiledExpression,
    MissingRule,
    OperationNode,
    build_operation_tree,
    compile_source,
)
from mlreg.formula.function_table import resolve_name
from mlreg.formula.functions import (
    Columns,
    Levels,
    Scope,
    Value,
    apply_arithmetic,
    combine_conditions,
    compare_values,
    is_na,
    promote_booleans,
    require_floats,
    select_values,
)
from mlreg.formula.transforms import ColumnStatistics, Transform
from mlreg.frames.columns import (
    as_array,
    convert_boolean_factor,
    decode_column,
    is_boolean_column,
    restore_decimals,
    round_to_float32_decimal,
)
from mlreg.frames.factor import Column, Factor, find_level_indices
from mlreg.frames.validation import check_text_dtype
from mlreg.likelihoods.row_independence import (
    RowIndependenceCheck,
    compute_level_frequencies,
)

#: The name of each operand of a comparison, or None if it is not a bare column.
type ColumnNames = tuple[str | None, ...]

_MISSING_CONSTANT = re.compile(r"\b(NA|nan|None)\b")


@dataclass(frozen=True)
class Evaluator:
    """The environment in which an expression runs."""

    expression: Expression
    namespace: Scope
    #: If given, each transform is fitted before it is applied.
    statistics: ColumnStatistics | None

    def run_code(self, code: CodeType, operands: Mapping[str, Value]) -> Value:
        """Return the value of `code`, which reads `operands` as ``Q('name')``."""
        compiled = self.expression.compiled
        scope = {
            name: resolve_name(name, name in compiled.called_names, self.namespace)
            for name, _ in compiled.free_names
        }
        scope |= {
            "__builtins__": {"__import__": __import__},  # NumPy imports lazily.
            "_arithmetic": apply_arithmetic,
            "_call": self._call_function,
            "_compare": self._compare_values,
            "_logic": self._combine_conditions,
            "Q": operands.__getitem__,
        }
        with np.errstate(all="ignore"):
            return eval(code, scope)

    def evaluate_node(self, node: OperationNode, columns: Columns) -> Value:
        """Evaluate an operation tree on columns that may have missing values."""
        if node.code is None:
            return columns[str(node.column)]
        operands = node.operands.items()
        values = {key: self.evaluate_node(child, columns) for key, child in operands}
        rowwise = {k: cast(Column, values[k]) for k, x in operands if x.is_rowwise}
        if node.rule not in (MissingRule.STRICT, MissingRule.STATISTIC) or not rowwise:
            value = self.run_code(node.code, values | self.convert_operands(rowwise))
            if not node.is_rowwise:
                return value
            return _convert_to_column(value, len(next(iter(rowwise.values()))))
        is_complete = ~np.vstack([is_na(x).T for x in rowwise.values()]).any(axis=0)
        # On Dask, a transform must be fitted in every partition, even an empty one.
        is_fitting = node.has_transform and self.statistics is not None
        if node.is_rowwise and not is_fitting and not is_complete.any():
            return np.full(len(is_complete), np.nan)
        statistics = self.statistics and self.statistics.select_rows(is_complete)
        evaluator = replace(self, statistics=statistics) if statistics else self
        rows = np.flatnonzero(is_complete)
        complete_values = {key: column[rows] for key, column in rowwise.items()}
        value = evaluator.run_code(
            node.code, values | self.convert_operands(complete_values)
        )
        if not node.is_rowwise:
            return value
        if not isinstance(value, Factor) and np.ndim(cast(Floats, value)) == 0:
            value = np.full(len(rows), value)
        return _insert_missing_rows(_convert_to_column(value, len(rows)), is_complete)

    def convert_operands(self, columns: Columns) -> dict[str, Value]:
        """Convert `columns` to Series if the expression requires pandas."""
        if not _uses_pandas(self.expression.compiled, self.namespace):
            return dict(columns)
        return {key: convert_to_series(column) for key, column in columns.items()}

    def _call_function(
        self, key: str, function: Any, /, *args: Value, **kwargs: Value
    ) -> Value:
        is_patsy_transform = hasattr(function, "__patsy_stateful_transform__")
        if is_patsy_transform or isinstance(function, Transform):
            value = self._apply_transform(key, function, args, kwargs)
        elif function is np.where and len(args) == 3:
            value = select_values(*args)
        elif _is_unicode_isin(function, args):  # Labels match in any normal form.
            value = self._compare_values("in", function.__self__, args[0])
        elif function is np.logical_and or function is np.logical_or:
            conditions = (self._compare_values("ne", operand, 0) for operand in args)
            value = self._combine_conditions(function.__name__, *conditions)
        else:
            if isinstance(function, np.ufunc) and any("d" in t for t in function.types):
                args = tuple(map(promote_booleans, args))  # Avoids a float16 result.
            value = function(*args, **kwargs)
        # A one-column matrix would broadcast against a vector to a square matrix.
        if isinstance(value, np.ndarray) and value.shape[1:] == (1,):
            return value[:, 0]
        return value

    def _apply_transform(
        self, key: str, transform: Any, args: tuple, kwargs: Mapping[str, Value]
    ) -> Value:
        """Apply a `Transform` or a patsy stateful transform, fitting it if required."""
        statistics, states = self.statistics, self.expression.states
        if statistics is None and key not in states:
            raise FormulaError(
                "its missing rows depend on a statistic that is computed from the "
                "complete rows; compute the condition as a column of the data, or "
                "exclude the incomplete rows with subset="
            )
        if isinstance(transform, Transform):
            if statistics is not None:
                states[key] = transform.fit(statistics, *args, **kwargs)
            return transform.apply(states[key], *args)
        if statistics is not None:
            states[key] = transform.__patsy_stateful_transform__()
            states[key].memorize_chunk(*statistics.repeat_rows(args), **kwargs)
            states[key].memorize_finish()
        return states[key].transform(*args, **kwargs)

    def _compare_values(
        self, name: str, left: Value, right: Value, columns: ColumnNames = (None, None)
    ) -> Value:
        is_membership = name in ("in", "not in")
        if columns[0] in self.expression.float32_columns:
            right = _round_constants(right, is_list=is_membership)
        if columns[1] in self.expression.float32_columns:
            left = _round_constants(left, is_list=False)
        operands = (left,) if is_membership else (left, right)
        return _match_operand_type(compare_values(name, left, right), operands)

    def _combine_conditions(self, name: str, *operands: Value) -> Value:
        return _match_operand_type(combine_conditions(name, *operands), operands)


def _is_unicode_isin(function: object, args: tuple) -> bool:
    """Whether a call is ``Series.isin`` with a label that is not ASCII."""
    is_isin = getattr(function, "__func__", None) is pd.Series.isin
    if not (is_isin and args and isinstance(args[0], Collection)):
        return False
    return any(isinstance(label, str) and not label.isascii() for label in args[0])


def _round_constants(value: Value, is_list: bool) -> Value:
    """Round constants to float32 precision, for comparison with a float32 column."""
    if isinstance(value, Real):
        return float(round_to_float32_decimal(float(value)))
    if is_list and np.iterable(value) and not isinstance(value, str | Factor):
        return [_round_constants(member, is_list=False) for member in value]
    return value


def _match_operand_type(condition: Column, operands: tuple) -> Value:
    """Return `condition` as a Series if an operand is one, so that it has methods."""
    for operand in operands:
        if isinstance(operand, pd.Series):
            return convert_to_series(condition).set_axis(operand.index)
    return condition


def _insert_missing_rows(column: Column, is_complete: Bools) -> Column:
    """Expand a column of the complete rows to all rows."""
    if is_complete.all():
        return column
    if not isinstance(column, Factor) and column.dtype == bool:
        column = Factor(column.astype(np.intp), (False, True))
    if isinstance(column, Factor):
        codes = np.full(len(is_complete), -1)
        codes[is_complete] = column.codes
        return replace(column, codes=codes)
    values = np.full((len(is_complete), *column.shape[1:]), np.nan)
    values[is_complete] = column
    return values


def convert_to_series(column: Column) -> pd.Series:
    """Return a copy of `column` as a Series, or as a DataFrame if it is 2-D."""
    if not isinstance(column, Factor):
        return (pd.Series if column.ndim < 2 else pd.DataFrame)(column, copy=True)
    if is_boolean_column(column):
        return pd.Series(require_floats(column), dtype="boolean")
    if not column.is_declared:
        levels = pd.Index(column.levels, tupleize_cols=False).array
        return pd.Series(levels.take(column.codes, allow_fill=True))
    levels = column.categories or column.levels
    codes = column.recode_levels(levels, "it")
    return pd.Series(pd.Categorical.from_codes(codes, list(levels), column.is_ordered))


def _convert_to_column(value: Value, row_count: int) -> Column:
    """Check that `value` has one element per row, and return it as a Column."""
    array = as_array(value)
    shape: tuple[int, ...] = (len(array),) if isinstance(array, Factor) else array.shape
    if shape[:1] != (row_count,) or len(shape) > 2 or 0 in shape[1:]:
        raise FormulaError("it must return one value or one row of numbers per row")
    if len(shape) == 2 and shape[1] > 1:
        return array.astype(float, copy=False)
    column = decode_column(array[:, 0] if len(shape) == 2 else array, "it")
    if not isinstance(column, Factor):
        return column if column.dtype == bool else column.astype(float, copy=False)
    return column if column is value else convert_boolean_factor(column.sort_levels())


@dataclass(frozen=True, slots=True, eq=False)
class Expression:
    """Code whose value is numbers (one or more columns), booleans or a Factor."""

    #: Its label in tables.
    name: str
    #: Python source, in which each column is ``Q('name')``.
    source: str
    #: The fitted state of each transform, by call key.
    states: dict[str, Any] = field(default_factory=dict)
    #: The float32 columns that it reads as their shortest equivalent decimals.
    float32_columns: tuple[str, ...] = ()
    #: False if it was loaded from format version 1, which did not round float32.
    rounds_float32: bool = True

    @property
    def compiled(self) -> CompiledExpression:
        """The compiled source."""
        return compile_source(self.source)

    @property
    def required_columns(self) -> Collection[str]:
        """The columns whose missing values always make its value missing."""
        if self.compiled.code is None:
            return self.compiled.variables
        return build_operation_tree(self.source).required_columns

    @property
    def has_missing_constant(self) -> bool:
        """Whether it may be missing in a complete row, as ``ifelse(t, NA, x)`` is."""
        return bool(self.compiled.code and _MISSING_CONSTANT.search(self.source))

    @property
    def is_strict(self) -> bool:
        """Whether it is missing exactly where one of its columns is."""
        has_optional_column = len(self.required_columns) < len(self.compiled.variables)
        return not (has_optional_column or self.has_missing_constant)

    def bind_float32(
        self, float32_columns: Collection[str], namespace: Scope | None
    ) -> Self:
        """Record the float32 columns whose rounding error may cross a discontinuity.

        Other columns keep their exact values, so that they match the untransformed
        columns of a design. If `namespace` is None, all are recorded.
        """
        compiled = self.compiled
        if not self.rounds_float32 or compiled.code is None:
            return self
        is_opaque = namespace is None or _uses_pandas(compiled, namespace)
        names = compiled.variables if is_opaque else sorted(compiled.step_variables)
        names = tuple(name for name in names if name in float32_columns)
        return replace(self, float32_columns=names) if names else self

    def evaluate(
        self,
        variables: Columns,
        namespace: Scope,
        statistics: ColumnStatistics | None = None,
        has_missing: bool = False,
    ) -> Column:
        """Return the value in each row of `variables`.

        If `statistics` is given, the transforms are fitted first. Unless `has_missing`
        is true, the `required_columns` must be complete.
        """
        compiled = self.compiled
        if compiled.code is None:
            return variables[compiled.variables[0]]
        inputs, tree = self._read_inputs(variables), build_operation_tree(self.source)
        evaluator = Evaluator(self, namespace, statistics)
        with self._wrap_errors(inputs if statistics else {}):
            optional_columns = (
                inputs[name] for name in inputs.keys() - tree.required_columns
            )
            if has_missing or any(is_na(column).any() for column in optional_columns):
                return cast(Column, evaluator.evaluate_node(tree, inputs))
            operands = evaluator.convert_operands(inputs)
            value = evaluator.run_code(compiled.code, operands)
            return _convert_to_column(value, len(next(iter(inputs.values()))))

    def find_missing_rows(self, variables: Columns, namespace: Scope) -> Bools:
        """Return the rows in which its value is missing. It need not be fitted."""
        inputs = self._read_inputs(variables)
        evaluator = Evaluator(self, namespace, None)
        with self._wrap_errors(inputs):
            return build_operation_tree(self.source).find_missing(
                inputs, lambda node: evaluator.evaluate_node(node, inputs)
            )

    def _read_inputs(self, variables: Columns) -> dict[str, Column]:
        inputs = {name: variables[name] for name in self.compiled.variables}
        for name in self.float32_columns:
            if not isinstance(column := inputs[name], Factor):
                inputs[name] = restore_decimals(column)
        return inputs

    @contextmanager
    def _wrap_errors(self, inputs: Columns) -> Iterator[None]:
        """Prefix an error with `name`, or report numeric `inputs` stored as text."""
        try:
            yield
        except Exception as error:
            factor_variables = self.compiled.factor_variables
            for name, column in inputs.items():
                if isinstance(column, Factor) and name not in factor_variables:
                    check_text_dtype(column, name)
            error_type = DataError if isinstance(error, DataError) else FormulaError
            message = f"{self.name} can't be evaluated: {describe_error(error)}."
            raise error_type(message) from error


def _uses_pandas(compiled: CompiledExpression, namespace: Scope) -> bool:
    """Whether `compiled` uses methods or user functions, which require Series."""
    return compiled.has_methods or not compiled.called_names.isdisjoint(namespace)


def describe_error(error: Exception) -> str:
    """Return the message of `error`, without a leading internal function name."""
    message = re.sub(r"^\w*[_<]\S*\(\)", "the function", str(error)).rstrip(".")
    return message or repr(error)


def check_finite(
    expression: Expression,
    value: Column,
    variables: Columns,
    format_rows: Callable[[Bools], str],
) -> None:
    """Reject a missing or infinite `value`, showing the inputs of its first row."""
    mask = value.codes < 0 if isinstance(value, Factor) else ~np.isfinite(value)
    if not mask.any():
        return
    is_nonfinite = np.asarray(mask.reshape(len(mask), -1).any(axis=1))
    first_row = np.flatnonzero(is_nonfinite)[:1]
    inputs = ", ".join(
        f"{name} = {format_values(np.asarray(variables[name][first_row]))}"
        for name in expression.compiled.variables
    )
    raise DataError(
        f"{expression.name} is infinite or undefined in {format_rows(is_nonfinite)}, "
        f"first where {inputs}. Change the term, or exclude those rows."
    )


def check_row_independence(
    expression: Expression, value: Column, variables: Columns, namespace: Scope
) -> None:
    """Check that each row of `value`, the result on `variables`, ignores other rows."""
    if is_provably_rowwise(expression, namespace):
        return
    inputs = {name: variables[name] for name in expression.compiled.variables}
    levels = value.levels if isinstance(value, Factor) else ()

    def evaluate_rows(rows: RowIndexer, overrides: dict[int, Ints]) -> Floats | None:
        row_subset = {
            name: column[overrides.get(column_index, rows)]
            for column_index, (name, column) in enumerate(inputs.items())
        }
        try:
            return _encode_as_floats(expression.evaluate(row_subset, namespace), levels)
        except MLRegError:
            return None

    sort_keys = [
        compute_level_frequencies(c.codes) if isinstance(c, Factor) else c
        for c in inputs.values()
    ]
    expected = _encode_as_floats(value, levels)
    check = RowIndependenceCheck(evaluate_rows, expected, sort_keys)
    # No built-in function depends on row order, so single rows suffice for those.
    is_external = _calls_external_code(expression.compiled, namespace)
    if not (check.passes_all_checks() if is_external else check.passes_single_rows()):
        raise FormulaError(
            f"{expression.name} depends on the whole column or on other rows, so it "
            "would change on new data. Use center(x), scale(x), cut(x, ...) or "
            "mean(x), which store their statistics, or compute it as a column of the "
            "data."
        )


def is_provably_rowwise(expression: Expression, namespace: Scope) -> bool:
    """Whether static analysis shows that `expression` is row-wise."""
    compiled = expression.compiled
    uses_namespace = any(name in namespace for name, _ in compiled.free_names)
    return compiled.is_elementwise and not uses_namespace


def _calls_external_code(compiled: CompiledExpression, namespace: Scope) -> bool:
    """Whether it uses a method, a module, or a function from `namespace`."""
    return compiled.has_methods or any(
        name != dotted_name
        or (name in namespace and not compiled.called_names.isdisjoint({name, ""}))
        for name, dotted_name in compiled.free_names
    )


def _encode_as_floats(value: Column, levels: Levels) -> Floats:
    """Return numbers unchanged, and labels as indices in `levels`, or NaN."""
    if not isinstance(value, Factor):
        return value.astype(float, copy=False)
    return np.append(find_level_indices(value.levels, levels), np.nan)[value.codes]
