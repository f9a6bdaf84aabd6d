"""The specification of a design matrix, and how it is fitted to the training rows."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NamedTuple, Self, cast

import numpy as np
import pandas as pd

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.design_matrix import DesignMatrix
from mlreg.errors import DataError, FormulaError, format_values
from mlreg.formula.design_columns import (
    Component,
    Subterm,
    Term,
    TermArguments,
    build_design_matrix,
    create_coding,
    select_subterms,
)
from mlreg.formula.expression import Expression, check_finite, check_row_independence
from mlreg.formula.functions import Columns, Levels, Scope
from mlreg.formula.parser import Formula
from mlreg.formula.transforms import ColumnStatistics
from mlreg.frames.adapter import FrameAdapter
from mlreg.frames.columns import (
    RawColumn,
    as_array,
    as_factor,
    build_boolean_column,
    copy_column,
    decode_column,
    factorize_column,
    find_missing,
    is_boolean_column,
)
from mlreg.frames.factor import Column, Factor, find_level_indices
from mlreg.frames.row_selection import require_numeric
from mlreg.frames.validation import (
    check_level_count,
    check_text_dtype,
    format_row_labels,
    infer_text_dtype,
)
from mlreg.limits import MAX_COEFFICIENTS

#: Creates the statistics of an expression, given the local rows' frequency weights.
type StatisticsFactory = Callable[[Expression, Floats | None], ColumnStatistics]


class Variable(NamedTuple):
    """A data column that a right-hand side reads."""

    name: str
    #: Its storage type. "text" is a Factor whose labels the formula converts, as in
    #: ``date.dt.year``, so new data may have other labels.
    kind: Literal["number", "bool", "factor", "text"] = "number"
    #: Its levels if it is a factor: labels, booleans, or numbers inside ``C()``.
    levels: Levels | None = None
    #: Whether it is an argument of a comparison, ``cut`` or another step function, and
    #: so has no derivative.
    is_stepwise: bool = False
    #: The next three fields are copied from the training `Factor`.
    is_declared: bool = False
    is_ordered: bool = False
    categories: Levels = ()

    @property
    def is_factor(self) -> bool:
        """Whether its effects are differences between its `levels`."""
        return self.levels is not None

    def create_constant_column(self, value: Hashable, row_count: int) -> Column:
        """Return a column that has `value` in every row."""
        array = as_array([value])
        if array.ndim != 1 or find_missing(raw_column := self.read_column(array))[0]:
            raise DataError(f"{self.name!r} can't be set to {value!r}.")
        single_row = self.conform_column(raw_column, np.zeros(1, np.intp))
        return single_row[np.zeros(row_count, np.intp)]

    def read_column(self, array: np.ndarray | pd.Series) -> RawColumn:
        """Convert new data to the storage type of the training data."""
        description = repr(self.name)
        if self.kind in ("factor", "text"):
            return factorize_column(array, description)
        return require_numeric(decode_column(array, description), description)

    def extend_levels(self, column: RawColumn) -> Variable:
        """Return a variable that also accepts the new labels in `column`."""
        if self.levels is None or not isinstance(column, Factor):
            return self
        is_new = find_level_indices(column.levels, self.levels) < 0
        return self._replace(levels=(*self.levels, *compress(column.levels, is_new)))

    def conform_column(self, column: RawColumn, row_indices: Ints | None) -> Column:
        """Select rows of new data, and recode them to the training levels."""
        column = column if row_indices is None else column[row_indices]
        if isinstance(column, Factor):
            if self.levels is None:
                return copy_column(column, None)
            codes = column.recode_levels(self.levels, repr(self.name))
            order_fields = self.is_declared, self.is_ordered, self.categories
            return Factor(codes, self.levels, *order_fields)
        if self.kind == "number":
            return column.astype(float, copy=False)
        is_missing = np.isnan(column)
        if len(invalid_values := column[(column != 0) & (column != 1) & ~is_missing]):
            raise DataError(
                f"{self.name!r} must be True or False, not "
                f"{format_values(invalid_values, 1)}."
            )
        return build_boolean_column(column == 1, is_missing)


@dataclass(frozen=True, slots=True, eq=False)
class DesignSpec:
    """A fitted right-hand side, which builds its design matrix on any rows."""

    components: tuple[Component, ...]
    #: The terms, in the order of their design columns.
    terms: tuple[Term, ...]
    column_names: tuple[str, ...]
    #: The index of each design column that equals a numeric variable, by its name.
    untransformed_columns: Mapping[str, int]
    #: The data columns that it reads, in order.
    variables: Mapping[str, Variable] = frozendict()
    offsets: tuple[Expression, ...] = ()
    namespace: Scope = frozendict()
    #: Whether it was built from arrays, so that new columns may match by position.
    is_positional: bool = False

    @classmethod
    def from_terms(
        cls, components: Sequence[Component], term_arguments: Iterable[TermArguments]
    ) -> Self:
        """Assign consecutive design columns to the terms, and check their names."""
        column_names: list[str] = []
        column_index_by_name: dict[str, int] = {}
        terms = []
        for arguments in term_arguments:
            term = Term.from_subterms(arguments, components, start := len(column_names))
            indices = term.component_indices
            if len(indices) == 1 and components[indices[0]].is_untransformed:
                column_index_by_name |= dict.fromkeys(term.variables, start)
            terms.append(term)
            column_names += term.column_names
        for names in column_names, [term.name for term in terms]:
            if len(set(names)) < len(names):
                duplicates = [name for name, n in Counter(names).items() if n > 1]
                raise DataError(
                    "Two terms or coefficients would be named "
                    f"{format_values(duplicates)}. Rename a column or a level."
                )
        return cls(
            tuple(components), tuple(terms), tuple(column_names), column_index_by_name
        )

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """The expressions of its components, then its offsets."""
        return *(component.expression for component in self.components), *self.offsets

    def find_rounded_columns(self, rounded_variables: Collection[str]) -> list[int]:
        """Return the design columns that inherit the rounding of `rounded_variables`.

        Several columns computed from one variable, such as its powers, have the same
        input error, so that error cannot mask a linear dependence among them.
        """
        width_by_variable: Counter[str] = Counter()
        for component in self.components:
            if component.levels is None:
                variables = component.expression.compiled.variables
                width_by_variable.update(dict.fromkeys(variables, component.width))
        names = {name for name in rounded_variables if width_by_variable[name] == 1}
        slices = (term.columns for term in self.terms if term.variables & names)
        return [j for columns in slices for j in range(columns.start, columns.stop)]

    def build_matrix(
        self,
        variables: Columns,
        row_count: int,
        terms: Collection[Term | str] | None = None,
        overrides: Mapping[int, Floats] | None = None,
    ) -> DesignMatrix:
        """Build the design matrix from `variables`. A non-finite value is an error.

        If `terms` is given, the columns of all other terms are zero. `overrides`
        replaces the values of numeric components, by component index.
        """
        selected_terms: Sequence[Term] = self.terms
        indices: Collection[int] = range(len(self.components))
        if terms is not None:
            names = {term if isinstance(term, str) else term.name for term in terms}
            selected_terms = [term for term in self.terms if term.name in names]
            if len(selected_terms) < len(names):
                unknown_names = names - {term.name for term in selected_terms}
                raise FormulaError(
                    f"The model has no term {format_values(unknown_names)}."
                )
            indices = {i for term in selected_terms for i in term.component_indices}
        values = dict(overrides or {})
        for i in indices:
            if i not in values:
                values[i] = self._evaluate_component(i, variables)
        return build_design_matrix(
            selected_terms, values, row_count, len(self.column_names)
        )

    def compute_offset(self, variables: Columns, row_count: int) -> Floats | None:
        """Return the sum of the ``offset()`` terms, or None if there are none."""
        values = [self._evaluate_expression(e, variables) for e in self.offsets]
        return sum(map(np.asarray, values), np.zeros(row_count)) if values else None

    def _evaluate_component(self, index: int, variables: Columns) -> np.ndarray:
        """Return the floats of a numeric component, or the codes of a factor."""
        component = self.components[index]
        expression, levels = component.expression, component.levels
        value = self._evaluate_expression(expression, variables)
        if levels is not None:
            return as_factor(value).recode_levels(levels, repr(expression.name))
        if isinstance(value, Factor):
            raise DataError(f"{expression.name!r} must be numeric, as in the fit.")
        if (width := value.shape[1] if value.ndim == 2 else 1) != component.width:
            raise DataError(
                f"{expression.name!r} has {width} columns, but had {component.width} "
                "in the fit."
            )
        return value

    def _evaluate_expression(
        self, expression: Expression, variables: Columns
    ) -> Column:
        compiled = expression.compiled
        if compiled.code is None:
            return variables[compiled.variables[0]]
        value = expression.evaluate(variables, self.namespace)
        check_finite(expression, value, variables, lambda _: "some rows")
        return value


class _ComponentType(NamedTuple):
    """The properties of a component's value that determine its coding."""

    width: int
    levels: Levels | None = None
    contrast: object = None


def create_local_statistics(
    expression: Expression, freq_weights: Floats | None
) -> ColumnStatistics:
    """Return the statistics of training data that is entirely in memory."""
    return ColumnStatistics(freq_weights)


@dataclass(frozen=True)
class SelectedRows:
    """The selected rows of training data or of new data."""

    frame: FrameAdapter
    #: The selected rows of `frame`; None for all.
    row_indices: Ints | None
    #: The columns, on the selected rows.
    variables: Columns
    namespace: Scope
    #: The weights, offset and other columns by role, on the selected rows.
    auxiliary: Mapping[str, Floats]
    create_statistics: StatisticsFactory = create_local_statistics
    #: The decoded columns of the formulas, on all rows of `frame`.
    raw_columns: Mapping[str, RawColumn] = frozendict()
    #: The number of rows dropped for a missing value.
    dropped_count: int = 0

    def __len__(self) -> int:
        return len(self.frame if self.row_indices is None else self.row_indices)

    def drop_zero_trial_rows(self, counts: Column) -> Self:
        """Exclude the rows whose `counts` of successes and failures are both zero."""
        if (has_trials := np.asarray(counts).any(axis=1)).all():
            return self
        rows = np.flatnonzero(has_trials)
        auxiliary = {role: values[rows] for role, values in self.auxiliary.items()}
        rows = rows if self.row_indices is None else self.row_indices[rows]
        return replace(self, row_indices=rows, auxiliary=auxiliary)

    def fit_expression(
        self, expression: Expression, check_rowwise: bool = True
    ) -> tuple[Expression, Column]:
        """Return the fitted expression and its value, which must be finite.

        If `check_rowwise` is true, it must also be row-wise, as new data requires.
        """
        compiled = expression.compiled
        if compiled.code is None:
            return expression, self.variables[compiled.variables[0]]
        if not compiled.variables:
            raise FormulaError(f"{expression.name} uses no column of the data.")
        weights = self.auxiliary.get("freq_weights")
        if weights is not None and weights.min() < 0:
            weights = None  # The model raises the error for negative weights.
        statistics = self.create_statistics(expression, weights)
        variables, namespace = self.variables, self.namespace
        fitted_expression = replace(expression, states={})
        value = fitted_expression.evaluate(variables, namespace, statistics)
        if check_rowwise:
            check_row_independence(fitted_expression, value, variables, namespace)
        check_finite(fitted_expression, value, variables, self._format_rows)
        return fitted_expression, value

    def _format_rows(self, mask: Bools) -> str:
        return format_row_labels(self.frame.index, self.row_indices, mask)


def fit_design(
    formula: Formula, rows: SelectedRows, intercept: bool
) -> tuple[DesignSpec, DesignMatrix, Floats | None]:
    """Return the design spec of `formula`, and its design matrix and offset on `rows`.

    If `intercept` is false, factors are coded for an intercept that is then omitted.
    """
    expressions, component_types, values = [], [], {}
    for i, expression in enumerate(formula.expressions):
        fitted_expression, value = rows.fit_expression(expression)
        expressions.append(fitted_expression)
        if isinstance(value, Factor) or value.dtype.kind == "b":
            factor = _convert_to_factor(value, fitted_expression)
            values[i], levels = factor.codes, factor.levels
            component_types.append(_ComponentType(len(levels), levels, factor.contrast))
        else:
            values[i] = value
            component_types.append(
                _ComponentType(value.shape[1] if value.ndim == 2 else 1)
            )
    # With only untransformed numeric columns, the terms don't depend on the data.
    has_factors = any(
        component_type.levels is not None for component_type in component_types
    )
    is_cacheable = not (formula.computed_expressions or has_factors)
    create_spec = _create_cached_spec if is_cacheable else _create_spec
    spec = create_spec(formula, tuple(expressions), tuple(component_types), intercept)
    offsets = [rows.fit_expression(offset) for offset in formula.offsets]
    offset_values = [cast(Floats, value) for _, value in offsets]
    if any(value.ndim != 1 for value in offset_values):
        raise FormulaError("An offset must be one column.")
    spec = replace(
        spec,
        variables=_create_variables(formula, rows.variables, spec.components),
        offsets=tuple(offset for offset, _ in offsets),
        namespace=rows.namespace,
        is_positional=formula.expanded_text is None,
    )
    matrix = build_design_matrix(spec.terms, values, len(rows), len(spec.column_names))
    return spec, matrix, np.sum(offset_values, axis=0) if offsets else None


def _convert_to_factor(value: Column, expression: Expression) -> Factor:
    if not isinstance(value, Factor) or expression.compiled.code is None:
        return as_factor(value)  # Data columns were checked when they were read.
    value = value.drop_unused_levels()
    if "as_character" not in expression.compiled.called_names:
        check_text_dtype(value, expression.name)
    check_level_count(value, expression.name)
    return value


def _create_spec(
    formula: Formula,
    expressions: tuple[Expression, ...],
    types: tuple[_ComponentType, ...],
    intercept: bool,
) -> DesignSpec:
    """Choose the coding of each factor, and create the components and terms."""
    indices, term_texts = formula.terms, formula.term_texts
    if not intercept and () not in indices:
        indices, term_texts = ((), *indices), ("1", *term_texts)
    subterms = select_subterms(indices, tuple(t.levels is not None for t in types))
    terms = list(zip(term_texts, indices, subterms, strict=True))[
        0 if intercept else 1 :
    ]
    _check_column_count(terms, types)
    used_codings = {pair for *_, term in terms for subterm in term for pair in subterm}
    components = []
    for i, expression in enumerate(expressions):
        width, levels, contrast = types[i]
        codings = {
            is_full_rank: create_coding(expression.name, levels, contrast, is_full_rank)
            for is_full_rank in (False, True)
            if levels is not None and (i, is_full_rank) in used_codings
        }
        components.append(Component(expression, width, levels, codings))
    return DesignSpec.from_terms(components, terms)


_create_cached_spec = functools.lru_cache(maxsize=128)(_create_spec)


def _check_column_count(
    terms: Sequence[TermArguments], types: Sequence[_ComponentType]
) -> None:
    def count_columns(subterm: Subterm) -> int:
        return math.prod(
            types[i].width - (types[i].levels is not None and not is_full_rank)
            for i, is_full_rank in subterm
        )

    widths = [sum(map(count_columns, subterms)) for *_, subterms in terms]
    if sum(widths) > MAX_COEFFICIENTS:
        text, *_ = terms[widths.index(max(widths))]
        raise DataError(
            f"The model has {sum(widths):,} coefficients, and the limit is "
            f"{MAX_COEFFICIENTS:,}. The largest term is {text}, with {max(widths):,}."
        )


def _create_variables(
    formula: Formula, columns: Columns, components: Sequence[Component]
) -> dict[str, Variable]:
    stepwise_names: set[str] = set()
    for expression in formula.computed_expressions:
        stepwise_names |= expression.compiled.step_variables
    for component in components:
        if component.levels is not None:
            stepwise_names.update(component.expression.compiled.variables)
    variables, untransformed_names = {}, formula.bare_variables
    for name in formula.variables:
        column, is_factor = columns[name], name in formula.factor_variables
        if is_boolean_column(column):
            variables[name] = Variable(name, "bool", (False, True), is_stepwise=True)
        elif not isinstance(column, Factor):
            levels = as_factor(column).levels if is_factor else None
            variables[name] = Variable(name, "number", levels, name in stepwise_names)
        elif is_factor or name in untransformed_names or not infer_text_dtype(column):
            order_fields = column.is_declared, column.is_ordered, column.categories
            variables[name] = Variable(
                name, "factor", column.levels, True, *order_fields
            )
        else:
            variables[name] = Variable(name, "text", is_stepwise=True)
    return variables
