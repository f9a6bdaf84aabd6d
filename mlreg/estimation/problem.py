"""The estimation problem and its objective function."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate, compress, pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from mlreg._typing import Bools, Floats, RowValues
from mlreg.compute.blocks import Block, BlockSource
from mlreg.compute.design_matrix import DesignMatrix
from mlreg.errors import MLRegError
from mlreg.likelihoods.base import (
    SCALES,
    Derivatives,
    Escape,
    Information,
    Likelihood,
    PredictorRange,
    Scale,
)

#: The default bound on the decrement g′H⁻¹g: a step of under 1e-9 standard errors.
DEFAULT_TOLERANCE = 1e-18

type Designs = Sequence[DesignMatrix]
type Offsets = Sequence[Floats | None]
type Objective = Callable[[Floats, InformationType], Point]


class InformationType(Enum):
    """The information matrix that an evaluation of the objective computes."""

    #: The `information` of the point has shape (0, 0).
    NONE = auto()
    #: Accurate enough for a search direction, but not for a convergence test.
    OBSERVED_FLOAT32 = auto()
    OBSERVED = auto()
    EXPECTED = auto()


class Point(NamedTuple):
    """The objective's value, gradient g and negative Hessian H at `params`."""

    params: Floats
    value: float
    gradient: Floats
    information: Floats


@dataclass(frozen=True)
class OptimizerOptions:
    """The options of `fit`. `tol` bounds g′H⁻¹g, and `disp` prints each iteration."""

    maxiter: int = 100
    tol: float = DEFAULT_TOLERANCE
    disp: bool = False


@dataclass(frozen=True, eq=False)
class ParameterLayout:
    """The partition of the parameter vector by linear predictor."""

    likelihood: Likelihood
    #: For each linear predictor, the column names of its design.
    names: tuple[tuple[Hashable, ...], ...]
    #: For each predictor, whether it is a single ancillary parameter, such as log σ².
    is_scalar: tuple[bool, ...]
    #: The columns that have the rounding error of data stored as float32.
    float32_names: frozenset[Hashable] = frozenset()

    @cached_property
    def slices(self) -> list[slice]:
        """The slice of the parameter vector for each linear predictor."""
        boundaries = accumulate(map(len, self.names), initial=0)
        return [slice(start, stop) for start, stop in pairwise(boundaries)]

    @cached_property
    def labels(self) -> list[Hashable]:
        """The names of all the parameters."""
        return [name for names in self.names for name in names]

    @property
    def size(self) -> int:
        """The number of parameters."""
        return self.slices[-1].stop

    @property
    def coefficient_count(self) -> int:
        """The number of non-ancillary parameters, or `size` if there is no η."""
        return sum(map(len, self.names[: self.likelihood.n_predictors or None]))

    @cached_property
    def ranges(self) -> dict[int, PredictorRange]:
        """The range of each parameter that can reach a bound, by parameter index."""
        return {
            self.slices[i].start: bounds
            for i, bounds in self.likelihood.get_ranges().items()
            if self.is_scalar[i] and self.names[i]
        }

    @cached_property
    def scales(self) -> dict[int, Scale]:
        """The scale of each parameter that is reported transformed, by its index."""
        first_ancillary = self.likelihood.n_predictors
        return {
            self.slices[i].start: scale
            for i, scale in enumerate(self.likelihood.get_scales(), first_ancillary)
            if self.is_scalar[i] and self.names[i] and scale != SCALES["real"]
        }

    def get_predictor_bounds(self) -> Floats:
        """Return the lower and upper bounds, on the linear predictor's scale."""
        bounds = np.repeat([[-np.inf], [np.inf]], self.size, axis=1)
        bounds[:, : self.coefficient_count] = np.reshape(self.likelihood.bounds, (2, 1))
        for index, (low, high, _) in self.ranges.items():
            if index not in self.scales:
                bounds[:, index] = low, high
        return bounds

    def to_reported_scale(self, params: Floats) -> Floats:
        """Transform parameters from the linear predictor's scale: log σ² to σ²."""
        reported_params = np.array(params, dtype=float)
        for index, scale in self.scales.items():
            reported_params[index] = scale.to_parameter(reported_params[index])
        return reported_params

    def to_predictor_scale(self, reported_params: Floats) -> Floats:
        """Transform parameters to the linear predictor's scale: σ² to log σ²."""
        params = np.array(reported_params, dtype=float)
        for index, scale in self.scales.items():
            params[index] = scale.to_predictor(params[index])
        return params

    def compute_scale_derivatives(self, params: Floats) -> Floats:
        """Return the diagonal of the Jacobian of `to_reported_scale`."""
        derivatives = np.ones(len(params))
        for index, scale in self.scales.items():
            derivatives[index] = scale.first_derivative(params[index])
        return derivatives

    def select_parameters(self, mask: Bools) -> Self:
        """Return the layout of the parameters in `mask`."""
        pairs = zip(self.names, self.slices, strict=True)
        selected_names = tuple(tuple(compress(names, mask[s])) for names, s in pairs)
        return replace(self, names=selected_names)

    def compute_predictors(
        self, params: Floats, designs: Designs, offsets: Offsets
    ) -> list[RowValues]:
        """Return each linear predictor, Xβ + offset."""
        predictors = []
        for i, (design, offset) in enumerate(zip(designs, offsets, strict=True)):
            predictor = design.dot(params[self.slices[i]])
            if offset is not None:
                predictor = predictor + offset
            elif i < self.likelihood.n_predictors and not predictor.ndim:
                predictor = np.full(design.row_count, predictor)
            predictors.append(predictor)
        return predictors


@dataclass(frozen=True, eq=False)
class Problem:
    """A likelihood with its data. It is immutable: a refit derives a new problem."""

    layout: ParameterLayout
    rows: BlockSource
    weighting: Literal["none", "freq", "sampling"] = "none"
    #: Adds a penalty to a point of the log-likelihood.
    penalty: Callable[[Problem, Point, InformationType], Point] | None = None
    #: The optimiser's options for every problem that is derived from this one.
    refit_options: OptimizerOptions | None = None

    @property
    def likelihood(self) -> Likelihood:
        """The log-likelihood of a row."""
        return self.layout.likelihood

    @cached_property
    def nobs(self) -> int:
        """The number of rows, or the sum of the frequency weights."""
        if self.weighting != "freq":
            return len(self.rows)
        return round(self.rows.sum_weights())

    @property
    def has_closed_form(self) -> bool:
        """Whether the starting values are the maximum-likelihood estimate."""
        is_scalar = self.layout.is_scalar[self.likelihood.n_predictors :]
        return self.likelihood.closed_form and all(is_scalar) and not self.penalty

    @property
    def implies_intercept(self) -> bool:
        """Whether the ancillary parameters can absorb any constant in x′β."""
        return self.likelihood.shift_invariant and all(
            design.is_constant for design in self.rows.prototype.designs[1:]
        )

    @property
    def is_concave_in_coefficients(self) -> bool:
        """Whether only scalar ancillary parameters can cause several local maxima."""
        designs = self.rows.prototype.designs[self.likelihood.n_predictors :]
        return (
            (self.likelihood.concave or self.likelihood.concave_in_eta)
            and not self.penalty
            and all(design.is_constant or not design.column_count for design in designs)
        )

    @property
    def needs_multistart(self) -> bool:
        """Whether the optimiser must search for higher local maxima."""
        if not self.likelihood.n_predictors:  # The user's `start` selects the maximum.
            return False
        return not (self.likelihood.concave and self.is_concave_in_coefficients)

    def compute_predictors(self, params: Floats, block: Block) -> list[RowValues]:
        """Return each linear predictor for the rows of `block`."""
        return self.layout.compute_predictors(params, block.designs, block.offsets)

    def call_likelihood[T](
        self, method: Callable[..., T], params: Floats, block: Block
    ) -> T:
        """Call ``method(y, eta, **ancillary)`` of the likelihood on `block`."""
        predictors = self.compute_predictors(params, block)
        eta, ancillary = self.likelihood.build_arguments(predictors)
        return method(block.y, eta, **ancillary)

    def compute_escapes(self, params: Floats, block: Block) -> Sequence[Escape]:
        """Return the likelihood's `escapes` for the rows of `block`."""
        return self.call_likelihood(self.likelihood.escapes, params, block)

    def replace_rows(self, rows: BlockSource) -> Self:
        """Return the same problem on other rows, or with other weights."""
        return replace(self, rows=rows)

    def replace_designs(
        self,
        layout: ParameterLayout,
        transform: Callable[[int, DesignMatrix], DesignMatrix],
        keys: Sequence[Hashable],
    ) -> Self:
        """Replace the design of each linear predictor i by ``transform(i, design)``.

        Predictors with the same design and equal `keys` share the transformed design.
        """

        def transform_block(block: Block) -> Block:
            cache: dict[tuple[DesignMatrix, Hashable], DesignMatrix] = {}
            pairs = list(zip(block.designs, keys, strict=True))
            for i, (design, key) in enumerate(pairs):
                if (design, key) not in cache:
                    cache[design, key] = transform(i, design)
            return replace(block, designs=tuple(cache[pair] for pair in pairs))

        return replace(self, layout=layout, rows=self.rows.map_blocks(transform_block))

    def select_parameters(self, mask: Bools) -> Self:
        """Drop the columns of the parameters that are not in `mask`."""
        column_masks = [mask[s] for s in self.layout.slices]
        return self.replace_designs(
            self.layout.select_parameters(mask),
            lambda i, design: design.select_columns(column_masks[i]),
            [column_mask.tobytes() for column_mask in column_masks],
        )


def evaluate_objective(
    problem: Problem,
    params: Floats,
    information_type: InformationType = InformationType.OBSERVED,
) -> Point:
    """Return the penalised log-likelihood, which is not finite at invalid `params`."""
    layout = problem.layout
    use_float32 = information_type is InformationType.OBSERVED_FLOAT32

    def sum_block(block: Block) -> tuple[float, Floats, Floats]:
        value, score, information = compute_row_derivatives(
            problem, params, block, information_type
        )
        matrix: Floats = np.zeros((0, 0))
        if information is not None and information_type is not InformationType.NONE:
            matrix = assemble_information(layout, block, information, use_float32)
        # By the chain rule, the gradient for linear predictor i is Xᵢ′(w·scoreᵢ).
        pairs = zip(block.designs, map(block.apply_weights, score), strict=True)
        gradient = np.concatenate([x.transpose_dot(values) for x, values in pairs])
        return block.sum_weighted(value), gradient, matrix

    with np.errstate(all="ignore"):
        point = Point(params, *problem.rows.map_reduce(sum_block))
        if problem.penalty:
            return problem.penalty(problem, point, information_type)
        return point


def compute_row_derivatives(
    problem: Problem, params: Floats, block: Block, information_type: InformationType
) -> Derivatives:
    """Return each row's unweighted derivatives in the linear predictors."""
    likelihood = problem.likelihood
    predictors = problem.compute_predictors(params, block)
    is_expected = information_type is InformationType.EXPECTED
    is_observed = not is_expected and information_type is not InformationType.NONE
    derivatives = likelihood.differentiate_loglike(block.y, predictors, is_observed)
    if not is_expected:
        return derivatives
    eta, ancillary = likelihood.build_arguments(predictors)
    information = likelihood.expected_information(block.y, eta, **ancillary)
    if information is None:
        raise MLRegError(
            f"{type(likelihood).__name__} has no expected information. Pass "
            'information="observed", or define its expected_information method.'
        )
    return derivatives._replace(information=information)


def assemble_information(
    layout: ParameterLayout,
    block: Block,
    information: Information,
    use_float32: bool = False,
) -> Floats:
    """Apply the chain rule: submatrix (i, j) is Xᵢ′ diag(w·informationᵢⱼ) Xⱼ."""
    submatrices = {
        (i, j): block.designs[i].compute_cross_product(
            block.designs[j], block.apply_weights(values), use_float32
        )
        for (i, j), values in information.items()
    }
    if len(block.designs) == 1:
        return submatrices[0, 0]
    matrix = np.zeros((layout.size, layout.size))
    for (i, j), submatrix in submatrices.items():
        matrix[layout.slices[j], layout.slices[i]] = submatrix.T
        matrix[layout.slices[i], layout.slices[j]] = submatrix
    return matrix
