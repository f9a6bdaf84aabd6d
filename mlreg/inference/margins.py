"""Predictive margins and average marginal effects."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import methodcaller
from typing import Self

import numpy as np

from mlreg._typing import Floats, Ints, RowValues
from mlreg.compute import quantiles
from mlreg.compute.blocks import (
    AuxiliaryColumn,
    Block,
    BlockSource,
    ColumnKey,
    InMemoryBlockSource,
)
from mlreg.errors import DataError
from mlreg.estimation.problem import Problem
from mlreg.estimation.solution import Coefficients
from mlreg.formula.design_spec import DesignSpec
from mlreg.formula.expression import Expression
from mlreg.formula.function_table import FUNCTIONS
from mlreg.formula.functions import is_na
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.frames.factor import Column, Factor
from mlreg.inference.counterfactual import (
    Assignment,
    Assignments,
    CounterfactualBlock,
    DesignDerivative,
    ModelVariables,
    ValuePair,
    VariableChange,
)
from mlreg.inference.derivatives import has_jump
from mlreg.inference.fitted_values import MeanDerivatives

#: A quantity to average, as a call of one of the methods of a `MarginAccumulator`.
type MarginFunction = Callable[[MarginAccumulator], Floats]
type _HistogramBuilders = Mapping[tuple[ColumnKey, int], quantiles.HistogramBuilder]

EFFECT_METHODS = ("dydx", "eyex", "dyex", "eydx")
#: A quantile is the mean of the quantiles at probabilities p(1 ± tolerance), so that a
#: probability exactly between two values gives their midpoint.
_QUANTILE_TIE_TOLERANCE = 1e-13


@dataclass(frozen=True)
class ColumnRange:
    """The minimum and maximum of a numeric column, and whether it is binary (0/1)."""

    low: float
    high: float
    is_binary: bool

    @classmethod
    def from_values(cls, values: Floats) -> Self:
        """Return the range of the non-missing `values`."""
        if np.isnan(low := float(values.min(initial=np.inf))):
            return cls.from_values(values[~np.isnan(values)])
        if not len(values):
            return cls(np.inf, -np.inf, is_binary=True)
        high = float(values.max())
        is_binary = {low, high} <= {0, 1} and ((values == 0) | (values == 1)).all()
        return cls(low, high, bool(is_binary))

    def __add__(self, other: Self) -> ColumnRange:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return ColumnRange(low, high, self.is_binary and other.is_binary)

    @property
    def width(self) -> float:
        """``high - low``, or ``abs(high)`` for a constant column (1 if it is 0)."""
        return self.high - self.low or abs(self.high) or 1.0


@dataclass(frozen=True, eq=False)
class AveragingSample:
    """The rows of a fit in groups, weighted by weight times trial count."""

    rows: BlockSource
    variables: ModelVariables
    group_count: int = 1

    @classmethod
    def from_problem(
        cls,
        problem: Problem,
        variables: ModelVariables,
        group_codes: RowValues | None,
        group_count: int = 1,
    ) -> Self:
        """Return the rows of `problem`. `group_codes` is None for a single group."""

        def apply_trial_weights(block: Block) -> Block:
            trials = problem.likelihood.get_outcome(block.y)[1] * np.ones(len(block))
            return replace(block, weights=block.apply_weights(trials))

        rows = problem.rows.map_blocks(apply_trial_weights)
        if group_codes is not None:
            rows = rows.attach_columns({AuxiliaryColumn.MARGIN_GROUP: group_codes})
        return cls(rows, variables, group_count)

    @cached_property
    def group_weights(self) -> Floats:
        """The total weight of each group."""
        return self.rows.map_reduce(lambda block: self._sum_values_by_group(block, 1.0))

    def get_range(self, name: str) -> ColumnRange:
        """Return the range of the numeric variable `name`."""
        return self._ranges[self.variables.get_column_key(name)]

    def is_intercept(self, name: str) -> bool:
        """Return whether `name` is the constant column of a model from arrays."""
        if not self.variables.model_spec.design_specs[MAIN_KEY].is_positional:
            return False
        limits = self.get_range(name)
        return limits.low == limits.high and len(self.variables.formula_variables) > 1

    def find_discontinuous_variables(
        self, names: Collection[str], grid: Sequence[Assignments] = ()
    ) -> set[str]:
        """Return the `names` in which a term or an offset has a jump discontinuity.

        User functions are tested in one pass, on the rows as observed and under `grid`.
        """
        model_spec = self.variables.model_spec
        stepwise_names = {name for name in names if self.variables[name].is_stepwise}
        candidates = [
            (spec, expression, name, self.get_range(name))
            for spec, expression, name in self._user_function_inputs
            if name in names and name not in stepwise_names
        ]

        def count_jumps(block: Block, index: int) -> int:
            spec, expression, name, column_range = candidates[index]
            bounds = column_range.low, column_range.high
            input_names = expression.compiled.variables
            grid_points = [point for point in grid if point.keys() & input_names]
            for assignments in {}, *grid_points:
                counterfactual = CounterfactualBlock(model_spec, block, assignments)
                columns = {key: counterfactual.get_column(key) for key in input_names}
                if len(block) and has_jump(spec, expression, name, columns, bounds):
                    return 1
            return 0

        jump_counts = self._sum_blocks_by_key(range(len(candidates)), count_jumps)
        return stepwise_names | {
            candidates[i][2] for i in jump_counts if jump_counts[i]
        }

    def split_block_by_group(self, block: Block) -> Iterator[tuple[int, Block]]:
        """Yield the code and the rows of each group that occurs in `block`."""
        if self.group_count == 1:
            yield 0, block
            return
        codes = _get_group_codes(block)
        order = np.argsort(codes, kind="stable")
        groups, starts = np.unique(codes[order], return_index=True)
        for group, rows in zip(groups, np.split(order, starts[1:]), strict=True):
            yield int(group), block.take_rows(rows)

    def compute_representative_values(self, statistic: str) -> list[Assignments]:
        """Assign `statistic` to numeric variables and level proportions to factors."""
        columns = {key: self._get_levels(key, statistic) for key in self._column_keys}
        levels = {key: column for key, column in columns.items() if column is not None}
        numeric_keys = [key for key in self._column_keys if key not in levels]

        def count_levels(block: Block, key: ColumnKey) -> np.ndarray:
            column, level_count = _get_complete_column(block, key), len(levels[key])
            if isinstance(column, Factor):
                codes = column.codes
            else:
                codes = np.searchsorted(levels[key], column)
            bins = _get_group_codes(block) * level_count + codes
            counts = np.bincount(bins, block.weights, self.group_count * level_count)
            return counts.reshape(self.group_count, level_count)

        def sum_column(block: Block, key: ColumnKey) -> np.ndarray:
            return self._sum_values_by_group(block, _get_complete_column(block, key))

        level_counts = self._sum_blocks_by_key(levels, count_levels)
        if statistic == "mean":
            sums = self._sum_blocks_by_key(numeric_keys, sum_column)
            centers = {key: (sums[key] / self.group_weights)[:, None] for key in sums}
        else:
            centers = self.compute_quantiles(numeric_keys, [0.5])

        def create_assignment(key: ColumnKey, group: int) -> Assignment:
            if key in centers:
                return Assignment(centers[key][group])
            counts = level_counts[key][group]
            indices = np.flatnonzero(counts)
            return Assignment(levels[key][indices], counts[indices] / counts.sum())

        return [
            {key: create_assignment(key, group) for key in self._column_keys}
            for group in range(self.group_count)
        ]

    def compute_quantiles(
        self, keys: Sequence[ColumnKey], probabilities: Sequence[float]
    ) -> dict[ColumnKey, Floats]:
        """Return frequency-weighted quantiles, with shape (groups, probabilities)."""
        factors = 1 - _QUANTILE_TIE_TOLERANCE, 1 + _QUANTILE_TIE_TOLERANCE
        fractions, groups = np.outer(probabilities, factors), range(self.group_count)
        if isinstance(rows := self.rows, InMemoryBlockSource):
            return {key: self._select_quantiles(rows, key, fractions) for key in keys}

        def build_histograms(builders: _HistogramBuilders, block: Block) -> tuple:
            weights, codes = _get_weights(block), _get_group_codes(block)
            rows = {g: np.flatnonzero(codes == g) for g in {g for _, g in builders}}
            return tuple(
                build(_get_complete_column(block, key)[rows[g]], weights[rows[g]])
                for (key, g), build in builders.items()
            )

        ranks = np.outer(self.group_weights, fractions)
        values = quantiles.select_order_statistics_by_key(
            {(key, group): ranks[group] for group in groups for key in keys},
            lambda builders: rows.map_reduce(partial(build_histograms, builders)),
        )
        return {
            key: np.mean([values[key, g].reshape(-1, 2) for g in groups], axis=-1)
            for key in keys
        }

    def _select_quantiles(
        self, rows: InMemoryBlockSource, key: ColumnKey, fractions: Floats
    ) -> Floats:
        def stack_columns(block: Block) -> Floats:
            column = _get_complete_column(block, key)
            return np.array([column, _get_group_codes(block), _get_weights(block)])

        table = rows.collect_values(stack_columns)
        order = np.argsort(table[0])
        if self.group_count > 1:
            order = order[np.argsort(table[1, order].astype(np.intp), kind="stable")]
        table = table.take(order, axis=1)
        boundaries = np.searchsorted(table[1], np.arange(1, self.group_count))
        order_statistics = []
        for values, _, weights in np.split(table, boundaries, axis=1):
            ranks = np.cumsum(weights)[-1] * fractions
            order_statistics.append(values[quantiles.find_rank_indices(weights, ranks)])
        return np.mean(order_statistics, axis=-1)

    @cached_property
    def _column_keys(self) -> list[ColumnKey]:
        model_spec = self.variables.model_spec
        offset_keys = map(model_spec.get_column_key, model_spec.offset_columns)
        return [*self.variables.formula_variables, *offset_keys]

    @cached_property
    def _user_function_inputs(self) -> list[tuple[DesignSpec, Expression, str]]:
        """Each variable of each expression that calls a user-defined function."""
        return [
            (spec, expression, name)
            for spec in self.variables.model_spec.design_specs.values()
            for expression in spec.expressions
            if any(
                function in spec.namespace or function not in FUNCTIONS
                for function in expression.compiled.called_names
            )
            for name in expression.compiled.variables
        ]

    @cached_property
    def _ranges(self) -> dict[ColumnKey, ColumnRange]:
        columns = self.rows.prototype.columns
        keys = [k for k in self._column_keys if not isinstance(columns[k], Factor)]
        return self._sum_blocks_by_key(
            [key for key in keys if columns[key].dtype != bool],
            lambda block, key: ColumnRange.from_values(block.columns[key]),
        )

    @cached_property
    def _discontinuous_indicators(self) -> set[str]:
        """The 0/1 variables in which a term has a jump discontinuity."""
        user_inputs = {name for *_, name in self._user_function_inputs}
        names = [
            name
            for name, variable in self.variables.formula_variables.items()
            if variable.kind == "number"
            and not variable.is_factor
            and (variable.is_stepwise or name in user_inputs)
            and self.get_range(name).is_binary
        ]
        return self.find_discontinuous_variables(names)

    def _sum_blocks_by_key[Key, Sum](
        self, keys: Collection[Key], function: Callable[[Block, Key], Sum]
    ) -> dict[Key, Sum]:
        """Sum ``function(block, key)`` over the blocks, for all `keys` in one pass."""
        if not keys:
            return {}
        sums = self.rows.map_reduce(lambda b: tuple(function(b, key) for key in keys))
        return dict(zip(keys, sums, strict=True))

    def _get_levels(self, key: ColumnKey, statistic: str) -> Column | None:
        """Return a column of the variable's levels, or None if it is continuous."""
        if not isinstance(key, str):
            return None
        column = self.rows.prototype.columns[key]
        if isinstance(column, Factor):
            return replace(column, codes=np.arange(len(column.levels)))
        if (levels := self.variables[key].levels) is not None:
            return np.array(levels, column.dtype)
        # The mean of a 0/1 variable is a proportion, which a comparison maps to 0 or 1.
        is_indicator = statistic == "mean" and key in self._discontinuous_indicators
        return np.arange(2.0) if is_indicator else None

    def _sum_values_by_group(self, block: Block, values: RowValues) -> np.ndarray:
        codes = _get_group_codes(block)
        return np.bincount(codes, block.apply_weights(values), self.group_count)


def _get_complete_column(block: Block, key: ColumnKey) -> RowValues:
    """Return the column `key`. Raise DataError if it has missing values."""
    if is_na(column := block.columns[key]).any():
        raise DataError(
            f"{key!r} is missing in some rows of the fit, so it has no mean or "
            "median. Average over the rows as observed, or pass its values in at=."
        )
    return column


def _get_group_codes(block: Block) -> Ints:
    codes = block.columns.get(AuxiliaryColumn.MARGIN_GROUP)
    return np.zeros(len(block), np.intp) if codes is None else codes


def _get_weights(block: Block) -> Floats:
    return np.ones(len(block)) if block.weights is None else block.weights


@dataclass(frozen=True, eq=False)
class MarginAccumulator:
    """Weighted sums over one block of the mean μ, or of log μ if `is_log`.

    Each method returns a row for each outcome: the sum, the number of rows that are not
    separated, and the gradient of the sum in the working parameters.
    """

    coefficients: Coefficients
    counterfactual: CounterfactualBlock
    is_log: bool

    def sum_mean(self, assignments: Assignments = frozendict()) -> Floats:
        """Return Σ w μ under additional `assignments`."""
        block = self.counterfactual.assign_variables(assignments).block
        mean, weights = self._differentiate_mean(block, False), _get_weights(block)
        gradient = mean.apply_chain_rule([weights * entry for entry in mean.gradient])
        return _stack_sums(mean, mean.value @ weights, gradient)

    def sum_derivative(
        self, summands: Sequence[DesignDerivative], multiplier: Floats | None = None
    ) -> Floats:
        """Return Σ w `multiplier` dμ/dx, where dμ/dx = Σᵢ μᵢ dηᵢ/dx and μᵢ = ∂μ/∂ηᵢ.

        The gradient of dμ/dx in βⱼ is μⱼ dXⱼ/dx + Xⱼ Σᵢ μᵢⱼ dηᵢ/dx.
        """
        mean, coefficients = self._second_order_mean, self.coefficients
        weights, eta = _get_weights(self.counterfactual.block), mean.predictors
        weights = weights if multiplier is None else weights * multiplier
        d_eta: dict[int, Floats] = {}  # w dηᵢ/dx, where it is not zero.
        gradient = np.zeros((len(mean.value), len(coefficients.working_params)))
        for designs, offsets, sign in summands:
            eta_changes = coefficients.compute_predictor_changes(designs, offsets, eta)
            working_designs = coefficients.transform_designs(designs, centred=False)
            for i, parameter_slice in enumerate(coefficients.working_layout.slices):
                if designs[i].parts or offsets[i] is not None:
                    d_eta[i] = d_eta.get(i, 0) + sign * eta_changes[i] * weights
                    term = working_designs[i].transpose_dot(mean.gradient[i] * weights)
                    gradient[:, parameter_slice] += sign * term
        if len(coefficients.basis.null_vectors):
            # In a separated row dμ/dx is zero, even if dη/dx is infinite.
            is_constant = np.atleast_2d(mean.is_separated).all(axis=0) | (weights == 0)
            d_eta = {i: np.where(is_constant, 0, d_eta[i]) for i in d_eta}
        zeros, hessian = np.zeros_like(mean.value), mean.hessian
        derivative_sum = sum((mean.gradient[i] @ d_eta[i] for i in d_eta), zeros[:, 0])
        second_order_terms = [
            sum((hessian[i, j] * d_eta[i] for i in d_eta if (i, j) in hessian), zeros)
            for j in range(len(mean.gradient))
        ]
        gradient += mean.apply_chain_rule(second_order_terms)
        return _stack_sums(mean, derivative_sum, gradient)

    def sum_predictor(self, index: int) -> Floats:
        """Return Σ w η for the predictor `index`, with one outcome and no gradient."""
        sums = np.zeros((1, 2 + len(self.coefficients.working_params)))
        weights = _get_weights(self.counterfactual.block)
        sums[0, 0] = np.sum(self._predictors[index] * weights)
        return sums

    @cached_property
    def _predictors(self) -> list[RowValues]:
        block = self.counterfactual.block
        return self.coefficients.compute_predictors(block.designs, block.offsets)

    @cached_property
    def _second_order_mean(self) -> MeanDerivatives:
        return self._differentiate_mean(self.counterfactual.block, True)

    def _differentiate_mean(self, block: Block, second_order: bool) -> MeanDerivatives:
        mean = MeanDerivatives.from_block(self.coefficients, block, second_order)
        return mean.apply_log(second_order) if self.is_log else mean


def _stack_sums(mean: MeanDerivatives, total: Floats, gradient: Floats) -> Floats:
    unseparated_count = np.count_nonzero(~mean.is_separated, axis=-1)
    return np.column_stack([total, np.full(len(total), unseparated_count), gradient])


def compute_margins(
    coefficients: Coefficients,
    sample: AveragingSample,
    at: str | Sequence[Assignments],
    functions: Sequence[MarginFunction],
    is_log: bool = False,
) -> tuple[Floats, Floats]:
    """Average `functions` in one pass, or evaluate them at the "mean" or "median".

    Return the values, with axes (outcome, group, assignments, function), and their
    gradients, which have a further axis for the working parameters.
    """
    model_spec = sample.variables.model_spec

    def evaluate_functions(counterfactual: CounterfactualBlock) -> Floats:
        accumulator = MarginAccumulator(coefficients, counterfactual, is_log)
        with np.errstate(all="ignore"):
            return np.array([function(accumulator) for function in functions])

    def sum_block(grid: Sequence[Assignments], block: Block) -> Floats:
        sums = {}
        for group, group_block in sample.split_block_by_group(block):
            assign = CounterfactualBlock(model_spec, group_block).assign_variables
            sums[group] = np.array([evaluate_functions(assign(p)) for p in grid])
        zeros = np.zeros_like(next(iter(sums.values())))
        return np.array([sums.get(group, zeros) for group in range(sample.group_count)])

    if isinstance(at, str):
        points = sample.compute_representative_values(at)
        rows = map(partial(CounterfactualBlock.from_assignments, model_spec), points)
        means = np.array([[evaluate_functions(row)] for row in rows])
    else:
        with np.errstate(invalid="ignore"):
            means = sample.rows.map_reduce(partial(sum_block, at))
        means /= sample.group_weights.reshape(-1, 1, 1, 1, 1)
    means = np.moveaxis(means, 3, 0)
    # An average of only separated rows is at a bound, and has no standard error.
    is_interior = np.isfinite(means[..., :1]) & (means[..., 1:2] > 0)
    return means[..., 0], np.where(is_interior, means[..., 2:], np.nan)


class MarginalEffects:
    """The effects of variables: average derivatives, or differences of two margins."""

    def __init__(
        self,
        sample: AveragingSample,
        selection: Mapping[str, ValuePair],
        method: str,
        dummy: bool,
        at: str | Sequence[Assignments],
    ) -> None:
        self._sample, self._method, self._at = sample, method, at
        self._functions: list[MarginFunction] = []
        self._margin_indices: dict[tuple[str, object], int] = {}
        # For each effect, the function indices of its minuend and optional subtrahend.
        self._operands: list[tuple[int, int | None]] = []
        self.labels: list[str] = []
        #: The variables whose effects are discrete changes.
        self.discrete_variables: list[str] = []
        #: The variables that change between levels or values, and have no elasticity.
        self.absolute_variables: list[str] = []
        #: The variables that have no derivative, and whose effects are NaN.
        self.discontinuous_variables: list[str] = []
        variables = sample.variables
        unpaired_names = [name for name, pair in selection.items() if pair is None]
        numeric_names = [n for n in unpaired_names if not variables[n].is_factor]
        grid = () if isinstance(at, str) else at
        discontinuous_names = sample.find_discontinuous_variables(numeric_names, grid)
        for name, pair in selection.items():
            may_be_indicator = dummy and variables[name].kind == "number"
            if name not in numeric_names:
                self.absolute_variables.append(name)
                for change in variables.list_changes(name, pair):
                    if dummy or pair is not None:
                        self._add_change(change)
                    else:
                        function = partial(self._differentiate_indicator, change)
                        self._add_derivative(change.label, function)
            elif may_be_indicator and sample.get_range(name).is_binary:
                self.absolute_variables.append(name)
                self._add_change(VariableChange(name, name, 0, 1))
            elif name in discontinuous_names:
                self.discontinuous_variables.append(name)
                self._add_derivative(name, lambda acc: acc.sum_derivative([]) * np.nan)
            else:
                range_width = sample.get_range(name).width
                function = partial(self._differentiate_variable, name, range_width)
                self._add_derivative(name, function)

    def compute_effects(self, coefficients: Coefficients) -> tuple[Floats, Floats]:
        """Return the values and gradients of the effects, as `compute_margins` does."""

        @np.errstate(invalid="ignore")
        def subtract_margins(margin_array: Floats) -> Floats:
            margins = np.moveaxis(margin_array, 3, 0)
            effects = [
                margins[i] - (0 if j is None else margins[j]) for i, j in self._operands
            ]
            return np.stack(effects, axis=3)

        is_log = self._method.startswith("ey")
        values, gradients = compute_margins(
            coefficients, self._sample, self._at, self._functions, is_log
        )
        return subtract_margins(values), subtract_margins(gradients)

    def _add_derivative(self, label: str, function: MarginFunction) -> None:
        self.labels.append(label)
        self._operands.append((len(self._functions), None))
        self._functions.append(function)

    def _add_change(self, change: VariableChange) -> None:
        label, name, start, end = change
        self.labels.append(label)
        margin_indices = self._add_margin(name, end), self._add_margin(name, start)
        self._operands.append(margin_indices)
        if name not in self.discrete_variables:
            self.discrete_variables.append(name)

    def _add_margin(self, name: str, value: object) -> int:
        """Add the margin at `value` unless it is present, and return its index."""
        assignments = self._sample.variables.create_assignments(name, value)
        if (name, value) not in self._margin_indices:
            self._margin_indices[name, value] = len(self._functions)
            self._functions.append(methodcaller("sum_mean", assignments))
        return self._margin_indices[name, value]

    def _differentiate_variable(
        self, name: str, range_width: float, accumulator: MarginAccumulator
    ) -> Floats:
        x = None
        if self._method.endswith("ex"):
            key = self._sample.variables.get_column_key(name)
            # The derivative is zero in a row where the variable is missing.
            x = np.nan_to_num(accumulator.counterfactual.get_column(key))
        summands = accumulator.counterfactual.differentiate_designs(name, range_width)
        return accumulator.sum_derivative(summands, x)

    def _differentiate_indicator(
        self, change: VariableChange, accumulator: MarginAccumulator
    ) -> Floats:
        """Differentiate with respect to a level's indicator, treated as continuous."""
        summands = []
        for sign, value in (1, change.end), (-1, change.start):
            assignments = self._sample.variables.create_assignments(change.name, value)
            counterfactual = accumulator.counterfactual.assign_variables(assignments)
            summands += counterfactual.extract_terms(change.name, sign)
        return accumulator.sum_derivative(summands)
