"""Arrays as the input of a model, and new data for its predictions."""

from collections.abc import Mapping
from functools import lru_cache, partial

import numpy as np
import pandas as pd

from mlreg._typing import Ints, UserInput
from mlreg.errors import DataError, format_values
from mlreg.formula.design_spec import DesignSpec, SelectedRows
from mlreg.formula.expression import Expression
from mlreg.formula.model_frame import (
    InMemoryModelFrame,
    RowFilter,
    build_in_memory_frame,
    copy_auxiliary,
    find_complete_rows,
)
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.parser import Formula
from mlreg.frames.adapter import FrameAdapter, is_table
from mlreg.frames.columns import (
    RawColumn,
    as_array,
    decode_column,
    is_float32,
    round_to_float32_decimal,
)
from mlreg.frames.factor import Column
from mlreg.frames.row_selection import read_columns_parallel, require_numeric
from mlreg.frames.validation import check_value_labels


def read_arrays(
    endog: UserInput, exog: UserInput, row_filter: RowFilter
) -> InMemoryModelFrame:
    """Build the model frame of arrays. If `exog` is None, it has only an intercept."""
    if isinstance(endog, str):
        raise DataError(
            f"endog must hold values, not the string {endog!r}. "
            "For a formula, call from_formula."
        )
    responses = split_response(endog)
    index = endog.index if isinstance(endog, pd.Series | pd.DataFrame) else None
    table = _wrap_regressors(exog, index, len(responses[0][1]))
    read_column = partial(read_regressor, table)
    columns = read_columns_parallel(read_column, table.names, len(table))
    keys = []
    for name, values in responses:
        while name in columns:
            name += " (endog)"
        columns[name] = decode_column(table.resolve_values(values, "endog"), "endog")
        keys.append(name)
    response_name = ", ".join(name for name, _ in responses)
    regressors = None if exog is None else table.names
    formulas = {MAIN_KEY: create_array_formula(response_name, tuple(keys), regressors)}
    row_filter = row_filter.parse_query(table)
    return build_in_memory_frame(None, formulas, table, row_filter, {}, columns=columns)


def read_regressor(table: FrameAdapter, name: str) -> RawColumn:
    """Read a column of `exog`, which must hold numbers or booleans, as numbers."""
    description = f"exog's column {name!r} (only a formula can code a factor)"
    raw_column = decode_column(table.get_column(name), description)
    check_value_labels(raw_column, name)
    values = require_numeric(raw_column, description)
    return values.view(np.uint8) if values.dtype == bool else values


def split_response(endog: UserInput) -> list[tuple[str, UserInput]]:
    """Return the one or two columns of `endog`, with their names."""
    if len(columns := split_columns(endog, "endog")) not in (1, 2):
        raise DataError(
            f"endog has {len(columns)} columns. Pass one, or two for successes and "
            "failures."
        )
    return columns


def split_columns(values: UserInput, role: str) -> list[tuple[str, UserInput]]:
    """Return the columns of a table or an array, by default named x1, x2, ..."""
    if isinstance(values, pd.DataFrame):
        return [(str(name), column) for name, column in values.items()]
    if is_table(values):
        table = FrameAdapter(values, snapshot=False)
        return [(name, table.get_column(name)) for name in table.names]
    array = as_array(values)
    if array.ndim not in (1, 2):
        raise DataError(f"{role} must have one or two dimensions, not {array.ndim}.")
    if (name := getattr(values, "name", None)) not in (None, ""):
        return [(str(name), values)]
    columns = [values] if array.ndim == 1 else list(array.T)
    if role == "endog" and len(columns) == 1:
        return [("y", columns[0])]
    prefix = "y" if role == "endog" else "x"
    return [(f"{prefix}{i}", column) for i, column in enumerate(columns, 1)]


def _wrap_regressors(
    exog: UserInput, index: pd.Index | None, row_count: int
) -> FrameAdapter:
    if exog is None:
        return FrameAdapter({}, pd.RangeIndex(row_count) if index is None else index)
    columns = exog if is_table(exog) else dict(split_columns(exog, "exog"))
    if isinstance(columns, pd.DataFrame):
        columns = columns.copy(deep=False)
    # The model frame copies every column, so the table requires no snapshot.
    table = FrameAdapter(columns, index, snapshot=False)
    if row_count != len(table):
        raise DataError(
            f"endog has {row_count:,} rows and exog has {len(table):,}. Their row "
            "counts must be equal."
        )
    return table


@lru_cache(maxsize=32)
def create_array_formula(
    response_name: str, responses: tuple[str, ...], regressors: tuple[str, ...] | None
) -> Formula:
    """Return the formula of `responses` on `regressors`, or on an intercept if None."""
    quoted_names = ", ".join(f"Q({name!r})" for name in responses)
    source_code = quoted_names if len(responses) == 1 else f"cbind({quoted_names})"
    response = (Expression(response_name, source_code),)
    if regressors is None:
        return Formula(response, (), ((),), ("1",))
    expressions = tuple(Expression(name, f"Q({name!r})") for name in regressors)
    terms = tuple((i,) for i in range(len(regressors)))
    return Formula(response, expressions, terms, regressors)


def read_new_data(
    design_specs: Mapping[str, DesignSpec],
    data: UserInput,
    auxiliary: Mapping[str, UserInput] | None = None,
) -> SelectedRows:
    """Read the complete rows of `data`. Variables may share the user's memory.

    A Series is one row. Only a model from arrays accepts an array. `auxiliary` has a
    name, Series or array for each role, such as "offset".
    """
    specs = design_specs.values()
    variables = {name: v for spec in specs for name, v in spec.variables.items()}
    names = list(variables)
    table = _wrap_new_data(data, names, all(spec.is_positional for spec in specs))
    raw = read_columns_parallel(
        lambda n: variables[n].read_column(table.get_column(n)), names, len(table)
    )
    row_filter = RowFilter(auxiliary or {})
    raw_auxiliary = row_filter.read_auxiliary(table)
    expressions = [expression for spec in specs for expression in spec.expressions]
    namespace = {name: v for spec in specs for name, v in spec.namespace.items()}
    if float32_names := {name for name, column in raw.items() if is_float32(column)}:
        # An expression that was fitted on float64 does not round these columns.
        for expression in expressions:
            rounded = expression.bind_float32(float32_names, namespace).float32_columns
            for name in set(rounded).difference(expression.float32_columns):
                raw[name] = round_to_float32_decimal(raw[name])

    def read_rows(name: str, indices: Ints | None) -> Column:
        variable = variables[name].extend_levels(raw[name])
        return variable.conform_column(raw[name], indices)

    labeled_columns = row_filter.label_columns({}, raw_auxiliary)
    rows = SelectedRows(table, None, {}, namespace, {}, raw_columns=raw)
    indices, _ = find_complete_rows(rows, labeled_columns, expressions, read_rows)
    columns = {name: variables[name].conform_column(raw[name], indices) for name in raw}
    auxiliary_columns = copy_auxiliary(raw_auxiliary, indices)
    return SelectedRows(table, indices, columns, namespace, auxiliary_columns)


def _wrap_new_data(
    data: UserInput, names: list[str], is_positional: bool
) -> FrameAdapter:
    if isinstance(data, FrameAdapter):
        return data
    if isinstance(data, pd.Series):
        is_column = len(names) == 1 and names[0] not in data.index
        if is_column and (is_positional or data.name == names[0]):
            return FrameAdapter({names[0]: data})
        label = 0 if data.name is None else data.name
        return FrameAdapter(data.to_dict(), pd.Index([label]))
    if isinstance(data, list) and data and all(isinstance(r, Mapping) for r in data):
        return FrameAdapter(pd.DataFrame(data))
    if is_table(data) or not is_positional:
        return FrameAdapter(data, snapshot=False)
    array = np.asarray(as_array(data))
    if array.ndim < 2:
        array = array.reshape((-1, 1) if len(names) < 2 else (1, -1))
    if array.ndim > 2 or (names and array.shape[1] != len(names)):
        raise DataError(
            f"The new data has the shape {array.shape}, but requires the {len(names)} "
            f"columns {format_values(names)}."
        )
    columns = dict(zip(names, array.T, strict=False))
    return FrameAdapter(columns, pd.RangeIndex(len(array)))
