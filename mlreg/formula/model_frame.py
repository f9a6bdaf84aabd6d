"""The model frame: the selected rows of the columns that a model uses.

Auxiliary columns are those outside the formulas, such as weights and offsets. Each is
identified by its role, which is the name of the option that supplies it.
"""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, override

import numpy as np
import pandas as pd

from mlreg._typing import Bools, Floats, Ints, RowValues, UserInput
from mlreg.compute.blocks import Block, BlockSource, InMemoryBlockSource
from mlreg.compute.design_matrix import CategoricalColumns, DenseColumns, DesignMatrix
from mlreg.compute.parallel import DeferredColumn
from mlreg.errors import DataError, check_option, raise_requires_local_data
from mlreg.formula.design_spec import (
    DesignSpec,
    SelectedRows,
    StatisticsFactory,
    create_local_statistics,
    fit_design,
)
from mlreg.formula.expression import Expression
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.parser import Formula, collect_variables
from mlreg.formula.query import evaluate_subset, parse_subset, read_auxiliary_columns
from mlreg.frames.adapter import FrameAdapter, describe_argument, is_column_name
from mlreg.frames.columns import (
    RawColumn,
    as_factor,
    copy_column,
    decode_column,
    factorize_column,
    find_missing,
    freeze_column,
    has_inexact_integers,
    is_float32,
    round_to_float32_decimal,
)
from mlreg.frames.factor import Column, Factor
from mlreg.frames.row_selection import (
    count_missing,
    raise_no_rows_error,
    read_columns_parallel,
    select_complete_rows,
)
from mlreg.frames.validation import (
    check_level_count,
    check_text_dtype,
    warn_confusable_levels,
)

#: The error message suffix for each value of `missing`. Empty if no error is raised.
_MISSING_ADVICE = {"drop": "", "raise": "Impute the values, or pass missing='drop'."}
_FIXED_ROWS_ADVICE = "Impute the values, or fit the first model without those rows too."

#: Builds the blocks of rows in memory.
type BlockFactory = Callable[[InMemoryModelFrame], InMemoryBlockSource]
type RowFunction = Callable[[Block], RowValues]
#: Builds a Series or DataFrame from row values and their index.
type RowLabeler = Callable[[np.ndarray, pd.Index], pd.Series | pd.DataFrame]


@dataclass(frozen=True, eq=False)
class GroupIndex:
    """Assigns rows to cells, within which the grouping columns are constant.

    `factors` has the labels of each cell. In memory, each row is a separate cell.
    """

    factors: tuple[Factor, ...]

    @property
    def row_count(self) -> int:
        """The number of rows in all the cells."""
        return len(self.factors[0])

    def count_rows(self, groups: Ints) -> Ints:
        """Count the rows in each group, given the group of each cell."""
        return np.bincount(groups)

    def expand_to_rows(self, values: Ints) -> Any:
        """Convert a value for each cell to a column for `attach_columns`."""
        return values

    def filter_rows(
        self, rows: BlockSource, predicate: Callable[[Block], Bools]
    ) -> Self:
        """Return the index of the rows that satisfy `predicate`."""
        assert isinstance(rows, InMemoryBlockSource)
        indices = np.flatnonzero(rows.collect_values(predicate))
        return type(self)(tuple(f[indices].drop_unused_levels() for f in self.factors))


def factorize_combinations(factors: Sequence[Factor]) -> tuple[Ints, Ints]:
    """Return each row's combination of levels, and each combination's first row."""
    codes = np.zeros(len(factors[0]), np.intp)
    for factor in factors:
        pairs = codes * len(factor.levels) + factor.codes
        _, first_rows, codes = np.unique(pairs, return_index=True, return_inverse=True)
    return codes, first_rows


class SourceTable(Sized, Container[object], Protocol):
    """The user's table. Its length counts all rows, and it contains column names."""


@dataclass(frozen=True, eq=False)
class ModelFrame(ABC):
    """The data of a model, in memory or in the partitions of a Dask DataFrame.

    `formula` is as given, and `expanded_formula` lists every term explicitly. Both are
    None for arrays. The key of a design spec is `MAIN_KEY` or an ancillary parameter.
    """

    table: SourceTable
    formula: str | None
    expanded_formula: str | None
    response_name: str
    design_specs: dict[str, DesignSpec]
    auxiliary_names: dict[str, str | None]  # As in `RowFilter`.
    namespace: Mapping[str, object]  # The user's functions and constants in formulas.
    dropped_count: int  # The number of rows dropped for a missing value.

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of selected rows."""

    @abstractmethod
    def get_examples(self) -> InMemoryModelFrame:
        """Return rows that include every level and the response's min and max."""

    @abstractmethod
    def sum_auxiliary(self, role: str) -> float:
        """Return the sum of an auxiliary column."""

    @abstractmethod
    def build_group_index(self, columns: Sequence[UserInput], role: str) -> GroupIndex:
        """Group the rows by `columns`, each given by name or as values."""

    @abstractmethod
    def build_blocks(self, builder: BlockFactory) -> BlockSource:
        """Return the rows as blocks, which `builder` builds from rows in memory."""

    @abstractmethod
    def map_rows(
        self, rows: BlockSource, function: RowFunction, label_rows: RowLabeler
    ) -> Any:
        """Return the values of `function` on `rows`, as a Series or DataFrame."""


@dataclass(frozen=True, eq=False)
class InMemoryModelFrame(ModelFrame):
    """A `ModelFrame` in memory. No array shares memory with the user's data."""

    table: FrameAdapter
    row_indices: Ints | None  # The selected rows of `table`; None for all.
    response: tuple[Column, ...]  # One column, or two for ``cbind``.
    designs: dict[str, DesignMatrix]
    offsets: dict[str, Floats | None]  # The sum of each formula's ``offset()`` terms.
    auxiliary: Mapping[str, Floats]
    variables: Mapping[str, Column]  # The columns of the right-hand sides.
    float32_columns: frozenset[str]  # The formulas' columns that were float32.
    has_float32_response: bool

    def __len__(self) -> int:
        return len(self.response[0])

    @functools.cached_property
    def index(self) -> pd.Index:
        """The labels of the selected rows."""
        index = self.table.index
        return index if self.row_indices is None else index[self.row_indices]

    def drop_designs(self) -> Self:
        """Return the frame without its right-hand sides."""
        return replace(self, design_specs={}, designs={}, offsets={}, variables={})

    @override
    def get_examples(self) -> Self:
        return self

    @override
    def sum_auxiliary(self, role: str) -> float:
        return float(self.auxiliary[role].sum())

    @override
    def build_group_index(self, columns: Sequence[UserInput], role: str) -> GroupIndex:
        def read_labels(value: UserInput) -> Column:
            column = self.variables.get(value) if isinstance(value, str) else None
            if column is not None and not find_missing(column).any():
                return column
            return self.table.read_column(value, role, self.row_indices, as_factor=True)

        return GroupIndex(tuple(as_factor(read_labels(value)) for value in columns))

    @override
    def build_blocks(self, builder: BlockFactory) -> BlockSource:
        return builder(self)

    @override
    def map_rows(
        self, rows: BlockSource, function: RowFunction, label_rows: RowLabeler
    ) -> pd.Series | pd.DataFrame:
        assert isinstance(rows, InMemoryBlockSource)
        return label_rows(rows.collect_values(function), self.index)


def require_in_memory_frame(frame: ModelFrame, operation: str) -> InMemoryModelFrame:
    """Return `frame`, or raise an error that names `operation` if it is on Dask."""
    if not isinstance(frame, InMemoryModelFrame):
        raise_requires_local_data(operation)
    return frame


@dataclass(frozen=True)
class RowFilter:
    """The arguments that determine which rows of a table a model uses.

    `auxiliary` has the user's argument for each role. Zero weights or trials exclude a
    row. `fixed_rows` are an earlier model's rows, in which a missing value is an error.
    """

    auxiliary: Mapping[str, UserInput] = frozendict()
    subset: UserInput = None
    missing: str = "drop"
    fixed_rows: Ints | None = None

    @property
    def auxiliary_names(self) -> dict[str, str | None]:
        """The column name of each role, or None if it was given as values."""
        items = self.auxiliary.items()
        return {role: str(v) if is_column_name(v) else None for role, v in items}

    def parse_query(
        self, table: FrameAdapter, namespace: Mapping[str, object] | None = None
    ) -> Self:
        """Return the filter with a string `subset` parsed to a `Query`."""
        if not isinstance(self.subset, str):
            return self
        return replace(self, subset=parse_subset(self.subset, table, namespace))

    def read_auxiliary(self, table: FrameAdapter) -> dict[str, np.ndarray]:
        """Return the auxiliary columns on all rows of `table`."""
        return read_auxiliary_columns(table, self.auxiliary) if self.auxiliary else {}

    def label_columns(
        self, columns: Mapping[str, RawColumn], auxiliary: Mapping[str, np.ndarray]
    ) -> dict[str, RawColumn]:
        """Return all the columns, keyed by their description in error messages."""
        return {repr(name): column for name, column in columns.items()} | {
            describe_argument(self.auxiliary[role], role): column
            for role, column in auxiliary.items()
        }

    def count_missing(self, rows: SelectedRows) -> Counter[str]:
        """Count the missing values of each column, in all rows of the table."""
        auxiliary = self.read_auxiliary(rows.frame)
        return count_missing(self.label_columns(rows.raw_columns, auxiliary))

    def select_rows(
        self, rows: SelectedRows, formulas: Mapping[str, Formula]
    ) -> SelectedRows:
        """Filter `rows`, which are all rows of a table, and add auxiliary columns."""
        table, columns = rows.frame, rows.raw_columns
        auxiliary = self.read_auxiliary(table)
        check_option("missing", self.missing, _MISSING_ADVICE)
        advice = _MISSING_ADVICE[self.missing]
        masks = [v != 0 for role, v in auxiliary.items() if role.endswith("weights")]
        if "trials" in auxiliary:
            masks.append(auxiliary["trials"] != 0)
            # Retain rows with successes but zero trials, so that the encoder raises.
            response = formulas[MAIN_KEY].response[0].compiled
            successes = None if response.code else columns.get(response.variables[0])
            if isinstance(successes, np.ndarray):
                masks[-1] |= successes > 0
        if self.fixed_rows is not None:
            masks.append(np.bincount(self.fixed_rows, minlength=len(table)) > 0)
            advice = _FIXED_ROWS_ADVICE
        elif self.subset is not None:
            masks.append(evaluate_subset(table, self.subset))
        is_selected = functools.reduce(np.logical_and, masks) if masks else None
        if all(formula.is_strict for formula in formulas.values()):
            labeled = self.label_columns(columns, auxiliary)
            indices, count = select_complete_rows(table, labeled, is_selected, advice)
        else:
            indices, count = find_complete_rows(
                rows,
                self.label_columns({}, auxiliary),
                [e for formula in formulas.values() for e in formula.all_expressions],
                lambda name, indices: copy_sorted_column(columns[name], indices),
                is_selected,
                advice,
            )
        copies = copy_auxiliary(auxiliary, indices)
        return replace(rows, row_indices=indices, auxiliary=copies, dropped_count=count)


def find_complete_rows(
    rows: SelectedRows,
    auxiliary: Mapping[str, RawColumn],
    expressions: Sequence[Expression],
    read_rows: Callable[[str, Ints | None], Column],
    is_selected: Bools | None = None,
    advice: str = "",
) -> tuple[Ints | None, int]:
    """Extend `select_complete_rows` to expressions that can handle missing values.

    An expression such as ``ifelse(is.na(x), 0, x)`` is evaluated on the columns from
    ``read_rows(name, row_indices)``, to find the rows in which its value is missing.
    """
    table, columns, namespace = rows.frame, rows.raw_columns, rows.namespace
    required = {name for e in expressions for name in e.required_columns}
    checked = {repr(name): raw for name, raw in columns.items() if name in required}
    indices, dropped_count = select_complete_rows(
        table, {**checked, **auxiliary}, is_selected, advice
    )
    incomplete_names = {
        n for n, raw in columns.items() if n not in required and find_missing(raw).any()
    }
    nullable = [
        e
        for e in expressions
        if e.has_missing_constant or incomplete_names.intersection(e.compiled.variables)
    ]
    if not nullable or (indices is not None and not len(indices)):
        return indices, dropped_count
    # Evaluate only the selected rows, since the others may hold invalid values.
    indexer = slice(None) if indices is None else indices
    is_selected = np.zeros(len(table), bool)
    is_selected[indexer] = True
    indicators = {expression.name: np.zeros(len(table)) for expression in nullable}
    for expression in nullable:
        inputs = {n: read_rows(n, indices) for n in expression.compiled.variables}
        is_missing = expression.find_missing_rows(inputs, namespace)
        indicators[expression.name][indexer] = np.where(is_missing, np.nan, 0)
    indices, na_count = select_complete_rows(table, indicators, is_selected, advice)
    return indices, dropped_count + na_count


def copy_auxiliary(
    auxiliary: Mapping[str, np.ndarray], row_indices: Ints | None
) -> dict[str, Floats]:
    """Copy the selected rows of each auxiliary column, as float64."""
    indexer = slice(None) if row_indices is None else row_indices
    return {role: np.array(v[indexer], float) for role, v in auxiliary.items()}


def copy_sorted_column(raw: RawColumn, row_indices: Ints | None) -> Column:
    """Copy the selected rows of a column, and sort its levels if it is a factor."""
    column = copy_column(raw, row_indices)
    return column.sort_levels() if isinstance(column, Factor) else column


def bind_float32(
    formulas: Mapping[str, Formula],
    columns: Mapping[str, RawColumn],
    namespace: Mapping[str, object],
) -> Mapping[str, Formula]:
    """Record in the formulas' expressions which of `columns` are float32."""
    if not (names := {name for name, raw in columns.items() if is_float32(raw)}):
        return formulas
    return {key: f.bind_float32(names, namespace) for key, f in formulas.items()}


def list_formula_columns(formulas: Collection[Formula]) -> list[str]:
    """Return the names of the columns that `formulas` read, the response's first."""
    names = [name for f in formulas for name in collect_variables(f.response)]
    names += [name for formula in formulas for name in formula.variables]
    return list(dict.fromkeys(names))


def read_formula_columns(
    table: FrameAdapter,
    formulas: Collection[Formula],
    names: Sequence[str] | None = None,
) -> dict[str, RawColumn]:
    """Decode the columns of `formulas`, or only those in `names`."""

    def read_column(name: str) -> RawColumn:
        array = table.get_column(name)
        if array.dtype.kind in "mM" and any(name in f.bare_variables for f in formulas):
            # Reject dates from their first rows, before the whole column is decoded.
            check_text_dtype(factorize_column(array[:1000], name), name)
        raw_column = decode_column(array, repr(name))
        if any(name in formula.factor_variables for formula in formulas):
            if has_inexact_integers(raw_column):
                return factorize_column(array, repr(name))
            if is_float32(raw_column):
                return round_to_float32_decimal(raw_column)
        return raw_column

    names = list_formula_columns(formulas) if names is None else names
    return read_columns_parallel(read_column, names, len(table))


def build_in_memory_frame(
    formula_text: str | None,
    formulas: Mapping[str, Formula],
    table: FrameAdapter,
    row_filter: RowFilter,
    namespace: Mapping[str, object],
    no_intercept: Collection[str] = (),
    create_statistics: StatisticsFactory = create_local_statistics,
    columns: Mapping[str, RawColumn] | None = None,
) -> InMemoryModelFrame:
    """Select the rows, and fit each design. `columns` defaults to those of `table`."""
    columns = columns or read_formula_columns(table, formulas.values())
    formulas = bind_float32(formulas, columns, namespace)
    rows = SelectedRows(table, None, {}, namespace, {}, create_statistics, columns)
    rows = row_filter.select_rows(rows, formulas)
    if not len(rows):
        raise_no_rows_error(row_filter.count_missing(rows), rows.dropped_count)
    (response,) = formulas[MAIN_KEY].response
    response_columns, rows = _evaluate_response(response, rows)
    variables = _copy_variables(formulas, rows)
    rows = replace(rows, variables=variables)
    specs, designs, offsets = {}, {}, {}
    for key, formula in formulas.items():
        fitted_design = fit_design(formula, rows, intercept=key not in no_intercept)
        specs[key], designs[key], offsets[key] = fitted_design
        variables |= _freeze_design(specs[key], designs[key])
        freeze_column(offsets[key])
    float32_columns = frozenset(n for n, raw in columns.items() if is_float32(raw))
    return InMemoryModelFrame(
        table=table,
        formula=formula_text,
        expanded_formula=formulas[MAIN_KEY].expanded_text,
        response_name=response.name,
        design_specs=specs,
        auxiliary_names=row_filter.auxiliary_names,
        namespace=namespace,
        dropped_count=rows.dropped_count,
        row_indices=freeze_column(rows.row_indices),
        response=tuple(map(freeze_column, response_columns)),
        designs=designs,
        offsets=offsets,
        auxiliary={role: freeze_column(v) for role, v in rows.auxiliary.items()},
        variables=variables,
        float32_columns=float32_columns,
        has_float32_response=response.compiled.code is None
        and response.compiled.variables[0] in float32_columns,
    )


def _evaluate_response(
    response: Expression, rows: SelectedRows
) -> tuple[tuple[Column, ...], SelectedRows]:
    """Return the response's columns, and `rows` without those that have zero trials."""
    inputs = {}
    for name in response.compiled.variables:
        column = copy_column(rows.raw_columns[name], rows.row_indices)
        if isinstance(column, Factor):
            # Any two labels are a valid binary response, even numbers stored as text.
            if response.compiled.code is None and len(column.levels) > 2:
                check_text_dtype(column, name)
            column = column.sort_levels()
        inputs[name] = column
    _, value = replace(rows, variables=inputs).fit_expression(
        response, check_rowwise=False
    )
    if isinstance(value, Factor):
        return (value.drop_unused_levels(),), rows
    if value.ndim == 1:
        return (value,), rows
    if value.shape[1] > 2:
        raise DataError(
            f"The response {response.name} has {value.shape[1]} columns. Pass one, or "
            "two as cbind(successes, failures)."
        )
    if not len(nonzero := np.flatnonzero(value.any(axis=1))):
        raise DataError(f"There are no rows to fit: {response.name} is always zero.")
    return (value[nonzero, 0], value[nonzero, 1]), rows.drop_zero_trial_rows(value)


def _copy_variables(
    formulas: Mapping[str, Formula], rows: SelectedRows
) -> dict[str, Any]:
    """Copy and validate the columns of the right-hand sides.

    A numeric main effect is deferred, so that it is copied once, into the design.
    """
    all_formulas = formulas.values()
    computed = tuple(e for f in all_formulas for e in f.computed_expressions)
    main_effects = formulas[MAIN_KEY].main_effect_variables
    deferred = main_effects.difference(collect_variables(computed))
    variables: dict[str, Column | DeferredColumn] = {}
    for name in dict.fromkeys(name for f in all_formulas for name in f.variables):
        raw = rows.raw_columns[name]
        if name in deferred and isinstance(raw, np.ndarray) and raw.dtype.kind != "b":
            variables[name] = DeferredColumn(raw, rows.row_indices)
            continue
        column = copy_column(raw, rows.row_indices)
        if isinstance(column, Factor):
            if is_bare := any(name in f.bare_variables for f in all_formulas):
                check_text_dtype(column, name)
            if is_bare or any(name in f.factor_variables for f in all_formulas):
                check_level_count(column, name)
            column = column.sort_levels()
            warn_confusable_levels(column, name)
        variables[name] = freeze_column(column)
    return variables


def _freeze_design(spec: DesignSpec, design: DesignMatrix) -> dict[str, Floats]:
    """Make `design` read-only, and return views of its columns that are variables."""
    columns: dict[int, Floats] = {}
    for part in design.parts:
        if isinstance(part, DenseColumns):
            columns.update(zip(part.columns.tolist(), part.values, strict=True))
        elif isinstance(part, CategoricalColumns):
            for array in part.codes, part.values, part.coding:
                freeze_column(array)
    return {name: columns[j] for name, j in spec.untransformed_columns.items()}
