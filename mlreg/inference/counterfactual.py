"""Design matrices in which some variables are assigned given values."""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import NamedTuple, Self, TypeGuard

import numpy as np

from mlreg._typing import Floats
from mlreg.compute.blocks import Block, ColumnKey
from mlreg.compute.design_matrix import DenseColumns, DesignMatrix, DesignPart
from mlreg.errors import (
    DataError,
    FormulaError,
    MLRegError,
    format_values,
    suggest_names,
)
from mlreg.formula.design_columns import Term
from mlreg.formula.design_spec import DesignSpec, Variable
from mlreg.formula.expression import Expression
from mlreg.formula.functions import is_na
from mlreg.formula.model_spec import MAIN_KEY, ModelSpec
from mlreg.frames.factor import (
    Column,
    find_level_indices,
    format_level,
    normalize_level,
)
from mlreg.inference.derivatives import bind_expression, differentiate_pointwise

#: Assignments by their key in ``Block.columns``.
type Assignments = Mapping[ColumnKey, Assignment]
#: A variable's start and end values in ``variables=``. None selects its default effect.
type ValuePair = Iterable[object] | None
type _Columns = Mapping[str, Column]
type _RowFunction = Callable[[_Columns], Floats]
#: Functions that replace the values of components, by component index.
type _Overrides = Mapping[int, _RowFunction]

#: The maximum number of rows in a table of margins or effects.
MAX_ESTIMATE_COUNT = 100_000


class Assignment(NamedTuple):
    """One value of a variable, or its levels with the proportion of each."""

    values: Column
    proportions: Floats = np.ones(1)


class VariableChange(NamedTuple):
    """A discrete change of the variable `name` from `start` to `end`."""

    label: str
    name: str
    start: object
    end: object


class DesignDerivative(NamedTuple):
    """One summand of the partial derivative of the designs and offsets."""

    designs: tuple[DesignMatrix, ...]
    offsets: tuple[Floats | None, ...]
    sign: int = 1


@dataclass(frozen=True, eq=False)
class ModelVariables:
    """The variables of a model's formulas, and its offset and exposure columns."""

    model_spec: ModelSpec

    @cached_property
    def formula_variables(self) -> dict[str, Variable]:
        """The variables of all the formulas, in order of appearance."""
        variables: dict[str, Variable] = {}
        for spec in self.model_spec.design_specs.values():
            for name, variable in spec.variables.items():
                existing_variable = variables.get(name, variable)
                is_stepwise = existing_variable.is_stepwise or variable.is_stepwise
                preferred_variable = (
                    existing_variable if existing_variable.is_factor else variable
                )
                variables[name] = preferred_variable._replace(is_stepwise=is_stepwise)
        return variables

    def __getitem__(self, name: object) -> Variable:
        if isinstance(name, str) and name in self.formula_variables:
            return self.formula_variables[name]
        if isinstance(name, str) and self.get_roles(name):
            return Variable(name)
        name_list = format_values(self.formula_variables, 12) or "none"
        hint = (
            suggest_names(name, self.formula_variables) or f" Variables: {name_list}."
        )
        raise FormulaError(f"The model has no variable {name!r}.{hint}")

    def get_roles(self, name: str) -> list[str]:
        """Return the roles, ``"offset"`` or ``"exposure"``, of the column `name`."""
        columns = self.model_spec.mean_offset_columns
        return [role for role, column in columns.items() if (column or role) == name]

    def get_column_key(self, name: str) -> ColumnKey:
        """Return the key of the variable `name` in ``Block.columns``."""
        if name in self.formula_variables:
            return name
        return self.model_spec.get_column_key(self.get_roles(name)[0])

    def create_assignments(self, name: str, value: object) -> Assignments:
        """Assign `value` to the variable `name` in the formulas and in its roles."""
        column = self[name].create_constant_column(value, 1)
        if isinstance(column, np.ndarray) and not np.isfinite(column).all():
            raise DataError(f"{name!r} must be set to a finite value, not {value!r}.")
        role_keys = map(self.model_spec.get_column_key, self.get_roles(name))
        keys = [self.get_column_key(name), *role_keys]
        return dict.fromkeys(keys, Assignment(column))

    def create_grid(self, at: Mapping[str, object]) -> dict[tuple, Assignments]:
        """Return the assignments for the Cartesian product of the values in `at`."""
        axes = [self._create_axis(name, values) for name, values in at.items()]
        check_estimate_count(math.prod(map(len, axes)))
        points = itertools.product(*(axis.values() for axis in axes))
        grid: list[Assignments] = [reduce(operator.or_, p, {}) for p in points]
        return dict(zip(itertools.product(*axes), grid, strict=True))

    def parse_selection(self, variables: object) -> dict[str, ValuePair]:
        """Validate the argument ``variables=``, and return it as a mapping."""
        if variables is None:
            variables = list(self.formula_variables)
        if not isinstance(variables, Mapping):
            names = variables if is_list_like(variables) else [variables]
            variables = {self[name].name: None for name in names}
        if not variables:
            raise MLRegError("variables= must select at least 1 model variable, not 0.")
        for name, pair in variables.items():
            self[name]  # Raises if `name` is unknown.
            if pair is not None and not (is_list_like(pair) and len(list(pair)) == 2):
                raise MLRegError(
                    f"variables[{name!r}] must be a pair of values (start, end) or "
                    f"None, not {pair!r}."
                )
        return dict(variables)

    def list_changes(self, name: str, pair: ValuePair = None) -> list[VariableChange]:
        """Return the change `pair`, or each change from a factor's reference level."""
        if pair is not None:
            start, end = pair
            label = f"{name}[{format_level(start)} to {format_level(end)}]"
            return [VariableChange(label, name, start, end)]
        levels = self[name].levels or ()
        reference = levels[self._find_reference_index(name, levels)] if levels else None
        return [
            VariableChange(f"{name}[T.{format_level(level)}]", name, reference, level)
            for level in levels
            if level != reference
        ]

    def list_ratio_changes(self, name: str, pair: ValuePair) -> list[VariableChange]:
        """Return the changes of `list_changes`, or 0 to 1 for a numeric variable."""
        if pair is not None or self[name].is_factor:
            return self.list_changes(name, pair)
        expressions = self.model_spec.design_specs[MAIN_KEY].expressions
        transforms = [e.compiled for e in expressions if e.compiled.code is not None]
        is_transformed = any(name in transform.variables for transform in transforms)
        if is_transformed or "exposure" in self.get_roles(name):
            raise MLRegError(
                f"The ratio for a unit increase of {name!r} depends on its starting "
                "value. Pass a pair of values, as in "
                f"variables={{{name!r}: (start, end)}}."
            )
        return [VariableChange(name, name, 0, 1)]

    def compute_design_change(self, change: VariableChange, at: Assignments) -> Floats:
        """Return the effect of `change` on each design column, then on the offset."""
        name, spec = change.name, self.model_spec.design_specs[MAIN_KEY]
        name_sets: list[Collection[str]] = [term.variables for term in spec.terms]
        name_sets += [offset.compiled.variables for offset in spec.offsets]
        term_names = {other for names in name_sets if name in names for other in names}
        if free_names := sorted(term_names - {name, *at}):
            raise MLRegError(
                f"The ratio for {name!r} depends on {format_values(free_names)}. "
                f"Specify their values, as in at={{{free_names[0]!r}: [...]}}."
            )

        def build_row(value: object) -> Floats:
            assignments = {**at, **self.create_assignments(name, value)}
            row = CounterfactualBlock.from_assignments(self.model_spec, assignments)
            design, offset = row.block.designs[0], row.block.offsets[0]
            return np.append(design.to_dense(), 0.0 if offset is None else offset)

        return build_row(change.end) - build_row(change.start)

    def _find_reference_index(self, name: str, levels: Sequence[object]) -> int:
        """Return the index of the level that treatment coding omits, or 0 if none."""
        for spec in self.model_spec.design_specs.values():
            for component in spec.components:
                coded_levels, coding = component.levels, component.codings.get(False)
                if not (coded_levels and coding and coding.table.ndim == 1):
                    continue
                is_univariate = component.expression.compiled.variables == (name,)
                if is_univariate and set(coded_levels) == set(levels):
                    (code,) = set(range(len(coded_levels))) - set(coding.table.tolist())
                    return int(find_level_indices([coded_levels[code]], levels)[0])
        return 0

    def _create_axis(self, name: str, values: object) -> dict[Hashable, Assignments]:
        values = list(values) if is_list_like(values) else [values]
        check_estimate_count(len(values))
        assignments = [self.create_assignments(name, value) for value in values]
        axis = dict(zip(map(normalize_level, values), assignments, strict=True))
        if not values or len(axis) < len(values):
            raise MLRegError(
                f"at[{name!r}] must be a value or a list of distinct values, not "
                f"{values!r}."
            )
        return axis


@dataclass(frozen=True, eq=False)
class CounterfactualBlock:
    """A block of the original rows, in which some variables are assigned.

    A term whose variables are all assigned is evaluated once, and averaged over the
    proportions of their levels. Proportions require every variable to be assigned.
    """

    model_spec: ModelSpec
    block: Block
    assignments: Assignments = frozendict()

    @classmethod
    def from_assignments(cls, model_spec: ModelSpec, assignments: Assignments) -> Self:
        """Return one row, in which a term with an unassigned variable is zero."""
        block = Block(np.empty((0, 1)), _create_zero_designs(model_spec, 1), ())
        row, designs = cls(model_spec, block, assignments), {}
        for key, spec in model_spec.design_specs.items():
            terms = [term for term in spec.terms if row._is_assigned(term.variables)]
            designs[key] = row._build_terms(spec, terms)
        return row._replace_designs(model_spec.arrange_designs(designs, 1))

    def assign_variables(self, assignments: Assignments) -> Self:
        """Add `assignments`, and rebuild the terms and offsets that depend on them."""
        if not assignments:
            return self
        counterfactual = replace(self, assignments={**self.assignments, **assignments})
        try:
            return counterfactual._rebuild_terms(assignments)
        except DataError:
            counterfactual._check_missing_inputs(assignments)
            raise

    def get_column(self, key: ColumnKey) -> Column:
        """Return the assigned or observed value of a variable in each row."""
        if key not in self.assignments:
            return self.block.columns[key]
        return self.assignments[key].values[np.zeros(len(self.block), np.intp)]

    def differentiate_designs(self, name: str, width: float) -> list[DesignDerivative]:
        """Differentiate with respect to `name`, given the `width` of its range."""
        summands = []
        for key, spec in self.model_spec.design_specs.items():
            differentiator = partial(_differentiate_expression, spec, name, width)
            for index, component in enumerate(spec.components):
                if name in component.expression.compiled.variables:
                    terms = [t for t in spec.terms if index in t.component_indices]
                    derivative = partial(differentiator, component.expression)
                    design = self._build_terms(spec, terms, {index: derivative})
                    summands.append(self._create_summand(key, design))
            for offset in spec.offsets:
                if name in offset.compiled.variables:
                    values = self._evaluate_rows(
                        offset, partial(differentiator, offset)
                    )
                    summands.append(self._create_summand(key, offset=values))
        for role in ModelVariables(self.model_spec).get_roles(name):
            x = np.asarray(self.get_column(self.model_spec.get_column_key(role)))
            values = 1 / x if role == "exposure" else np.ones_like(x)  # d log x, or dx.
            summands.append(self._create_summand(MAIN_KEY, offset=values))
        return summands

    def extract_terms(self, name: str, sign: int) -> list[DesignDerivative]:
        """Return the terms and offsets that depend on `name`, multiplied by `sign`."""
        summands = []
        for key, spec in self.model_spec.design_specs.items():
            design = self._build_terms(spec, _find_dependent_terms(spec, [name]))
            summands.append(self._create_summand(key, design))
            for offset in spec.offsets:
                if name in offset.compiled.variables:
                    values = self._evaluate_offset(spec, offset)
                    summands.append(self._create_summand(key, offset=values))
        return [summand._replace(sign=sign) for summand in summands]

    def _is_assigned(self, names: Iterable[str]) -> bool:
        return all(name in self.assignments for name in names)

    def _rebuild_terms(self, changed_keys: Collection[ColumnKey]) -> Self:
        keys = self.model_spec.predictor_keys
        designs = dict(zip(keys, self.block.designs, strict=True))
        for key, spec in self.model_spec.design_specs.items():
            if key in designs and (terms := _find_dependent_terms(spec, changed_keys)):
                rebuilt_design = self._build_terms(spec, terms)
                parts = _drop_terms(designs[key], terms) + rebuilt_design.parts
                designs[key] = replace(rebuilt_design, parts=parts)
        return self._replace_designs(tuple(designs[key] for key in keys))

    def _check_missing_inputs(self, changed_keys: Collection[ColumnKey]) -> None:
        """Raise DataError if `_rebuild_terms` fails only in rows with missing values.

        For example, ``ifelse(b, z, 0)`` does not read z where b is observed as false.
        """
        na_masks, assigned_names = {}, set()
        for spec in self.model_spec.design_specs.values():
            for expression in spec.expressions:
                input_names = expression.compiled.variables
                changed_inputs = {name for name in input_names if name in changed_keys}
                for name in input_names:
                    if changed_inputs and (mask := is_na(self.get_column(name))).any():
                        na_masks[name] = mask
                        assigned_names |= changed_inputs
        if not na_masks:
            return
        complete_rows = np.flatnonzero(~np.any(list(na_masks.values()), axis=0))
        if len(complete_rows):  # An error with another cause is raised here.
            complete_block = self.block.take_rows(complete_rows)
            replace(self, block=complete_block)._rebuild_terms(changed_keys)
        assigned = format_values(sorted(assigned_names))
        incomplete_names = list(na_masks)
        raise DataError(
            f"Setting {assigned} requires {format_values(incomplete_names)} in rows "
            f"where it is missing. Exclude {assigned} from variables= and at=, or pass "
            f"at={{{incomplete_names[0]!r}: value}}."
        ) from None

    def _replace_designs(self, designs: tuple[DesignMatrix, ...]) -> Self:
        """Set `designs`, and recompute the offsets whose variables are available."""
        model_spec = self.model_spec
        available_keys = {*self.block.columns, *self.assignments}
        formula_offsets = {}
        for key, spec in model_spec.design_specs.items():
            if values := [
                self._evaluate_offset(spec, offset)
                for offset in spec.offsets
                if available_keys.issuperset(offset.compiled.variables)
            ]:
                formula_offsets[key] = np.sum(values, axis=0)
        keys = map(model_spec.get_column_key, model_spec.offset_columns)
        columns = {key: self.get_column(key) for key in keys if key in available_keys}
        offsets = model_spec.add_auxiliary_offsets(formula_offsets, columns)
        block = replace(self.block, designs=designs, offsets=offsets)
        return replace(self, block=block)

    def _build_terms(
        self, spec: DesignSpec, terms: list[Term], overrides: _Overrides = frozendict()
    ) -> DesignMatrix:
        """Build the columns of `terms`. The other columns of `spec` are zero."""

        def build_part(
            columns: _Columns, row_count: int, terms: list[Term]
        ) -> DesignMatrix:
            values = {index: function(columns) for index, function in overrides.items()}
            return spec.build_matrix(columns, row_count, terms, overrides=values)

        varying_terms, row_count = [], len(self.block)
        constant_terms: dict[frozenset[str], list[Term]] = {}
        for term in terms:
            if self._is_assigned(term.variables):
                constant_terms.setdefault(term.variables, []).append(term)
            else:
                varying_terms.append(term)
        parts: tuple[DesignPart, ...] = ()
        if varying_terms:
            names = {name for term in varying_terms for name in term.variables}
            varying_columns = {name: self.get_column(name) for name in names}
            parts = build_part(varying_columns, row_count, varying_terms).parts
        row = np.zeros(len(spec.column_names))
        for variables, term_group in constant_terms.items():
            columns, proportions = self._cross_levels(sorted(variables))
            design = build_part(columns, len(proportions), term_group)
            row += design.transpose_dot(proportions)
        if len(nonzero_indices := np.flatnonzero(row)):
            values = row[nonzero_indices, None].repeat(row_count, axis=1)
            parts += (DenseColumns(values, nonzero_indices),)
        return DesignMatrix(parts, row_count, len(row))

    def _cross_levels(self, names: Sequence[str]) -> tuple[_Columns, Floats]:
        """Return each combination of the assigned levels, and its proportion."""
        shape = [len(self.assignments[name].proportions) for name in names]
        indices = np.indices(shape).reshape(len(names), math.prod(shape))
        columns, proportions = {}, np.ones(math.prod(shape))
        for name, level_indices in zip(names, indices, strict=True):
            columns[name] = self.assignments[name].values[level_indices]
            proportions *= self.assignments[name].proportions[level_indices]
        return columns, proportions

    def _evaluate_rows(self, offset: Expression, function: _RowFunction) -> Floats:
        """Evaluate a `function` of the variables of `offset` in each row."""
        input_names = offset.compiled.variables
        if not self._is_assigned(input_names):
            return function({name: self.get_column(name) for name in input_names})
        columns, proportions = self._cross_levels(input_names)
        return np.full(len(self.block), function(columns) @ proportions)

    def _evaluate_offset(self, spec: DesignSpec, offset: Expression) -> Floats:
        def compute_offset(columns: _Columns) -> Floats:
            row_count = len(columns[offset.compiled.variables[0]])
            values = replace(spec, offsets=(offset,)).compute_offset(columns, row_count)
            assert values is not None
            return values

        return self._evaluate_rows(offset, compute_offset)

    def _create_summand(
        self, key: str, design: DesignMatrix | None = None, offset: Floats | None = None
    ) -> DesignDerivative:
        """Return a summand that is zero outside the predictors of the formula `key`."""
        key_mask = [other_key == key for other_key in self.model_spec.predictor_keys]
        zero_designs = _create_zero_designs(self.model_spec, len(self.block))
        pairs = zip(key_mask, zero_designs, strict=True)
        return DesignDerivative(
            tuple(design if is_match and design else zero for is_match, zero in pairs),
            tuple(offset if is_match else None for is_match in key_mask),
        )


def is_list_like(value: object) -> TypeGuard[Iterable[object]]:
    """Return whether an argument is a collection of values, and not a scalar."""
    is_text = isinstance(value, str | bytes)
    return isinstance(value, Iterable) and not is_text and getattr(value, "ndim", 1) > 0


def check_estimate_count(estimate_count: int) -> None:
    """Raise MLRegError if `estimate_count` exceeds `MAX_ESTIMATE_COUNT`."""
    if estimate_count > MAX_ESTIMATE_COUNT:
        raise MLRegError(
            f"The table would have {estimate_count:,} rows, and the limit is "
            f"{MAX_ESTIMATE_COUNT:,}. Pass fewer values in at= or fewer groups in by=."
        )


def _create_zero_designs(spec: ModelSpec, row_count: int) -> tuple[DesignMatrix, ...]:
    return tuple(
        DesignMatrix((), row_count, len(design_spec.column_names) if design_spec else 1)
        for design_spec in map(spec.design_specs.get, spec.predictor_keys)
    )


def _find_dependent_terms(spec: DesignSpec, names: Collection[ColumnKey]) -> list[Term]:
    return [term for term in spec.terms if not term.variables.isdisjoint(names)]


def _drop_terms(design: DesignMatrix, terms: Sequence[Term]) -> tuple[DesignPart, ...]:
    is_retained = np.ones(design.column_count, bool)
    for term in terms:
        is_retained[term.columns] = False
    return tuple(
        part.select_columns(mask, part.columns[mask])
        for part in design.parts
        if (mask := is_retained[part.columns]).any()
    )


def _differentiate_expression(
    spec: DesignSpec, name: str, width: float, expression: Expression, columns: _Columns
) -> Floats:
    if expression.compiled.code is None:  # The expression is the variable itself.
        return np.ones(len(columns[name]))
    function = bind_expression(spec, expression, name, columns)
    derivatives = differentiate_pointwise(function, np.asarray(columns[name]), width)
    return derivatives[:, 0] if derivatives.shape[1] == 1 else derivatives
