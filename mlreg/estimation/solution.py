"""The solution of a problem, and its limit under separation."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from mlreg._typing import Bools, Floats, Ints, RowValues, ValuesByName
from mlreg.compute.blocks import Block, BlockSource
from mlreg.compute.design_matrix import DesignMatrix
from mlreg.estimation import cones, linalg
from mlreg.estimation.collinearity import ZERO_TOLERANCE, Basis
from mlreg.estimation.problem import Designs, Offsets, ParameterLayout, Point, Problem
from mlreg.estimation.separation import Separation, restrict_support
from mlreg.likelihoods.outcomes import (
    CategoricalLikelihood,
    LimitPredictors,
    attach_support,
    split_support,
)


@dataclass(frozen=True, eq=False)
class SeparationFilter:
    """A predicate for the rows that contribute to the likelihood in the limit."""

    #: Whether separation removes outcomes. A row contributes if at least two remain.
    has_support: bool
    #: Each separation, with the coefficients in whose working basis it was detected.
    separations: tuple[tuple[Separation, Coefficients], ...] = ()

    def __call__(self, block: Block) -> Bools:
        """Return the mask of the contributing rows."""
        if self.has_support:
            return self._compute_support(block).sum(axis=0) > 1
        is_retained = np.ones(len(block), bool)
        for separation, coefficients in self.separations:
            with np.errstate(all="ignore"):
                designs = coefficients.transform_designs(block.designs)
                working_block = replace(block, designs=designs)
                is_retained &= ~separation.mark_escapes(working_block)[0]
        return is_retained

    def mark_separated_rows(self, block: Block) -> Bools:
        """Return the mask of the rows that are separated from at least one outcome."""
        if self.has_support:
            return ~self._compute_support(block).all(axis=0)
        return ~self(block)

    def reduce_rows(
        self, rows: BlockSource, transform: Callable[[Block], Block] = lambda b: b
    ) -> BlockSource:
        """Return the contributing rows, with any support attached to their `y`.

        `transform` maps a block of `rows` to the problem that was separated.
        """
        if not self.has_support:
            return rows.filter_rows(lambda block: self(transform(block)))

        def add_support(block: Block) -> Block:
            support = self._compute_support(transform(block))
            return replace(block, y=attach_support(split_support(block.y)[0], support))

        rows = rows.map_blocks(add_support)
        return rows.filter_rows(lambda block: block.y[1:].sum(axis=0) > 1)

    def _compute_support(self, block: Block) -> Bools:
        support = split_support(block.y)[1]
        for separation, coefficients in self.separations:
            designs = coefficients.transform_designs(block.designs)
            support = separation.restrict_support(designs, support)
        assert support is not None
        return support


@dataclass(frozen=True, eq=False)
class SeparationLimit:
    """The cone of divergence: ``u @ directions`` for all u with ``rays @ u > 0``."""

    #: Parameter vectors, as rows, along which the limit of the likelihood is constant.
    directions: Floats
    rays: Floats
    #: The number of rows that are separated from at least one outcome.
    row_count: int

    def compute_limits(self, derivatives: Floats) -> Floats:
        """Return the limits of linear forms, each a row of derivatives by direction.

        It is 0 for a constant form, ±∞ if that is the limit on every path, else NaN. By
        Farkas' lemma, it is +∞ if the row is a nonnegative combination of `rays`.
        """
        derivatives = np.where(np.abs(derivatives) > ZERO_TOLERANCE, derivatives, 0)
        limits, is_nonzero = np.zeros(len(derivatives)), derivatives.any(axis=1)
        if is_nonzero.any():
            points, inverse = cones.deduplicate_rows(derivatives[is_nonzero])
            points = cones.normalize_rows(points @ self._whitening)
            rays = cones.normalize_rows(self.rays @ self._whitening)
            is_positive = cones.mark_cone_members(rays, points)
            is_undetermined = is_positive == cones.mark_cone_members(rays, -points)
            infinities = np.where(is_positive, np.inf, -np.inf)
            limits[is_nonzero] = np.where(is_undetermined, np.nan, infinities)[inverse]
        return limits

    def compute_predictor_limits(
        self, design: DesignMatrix, parameter_slice: slice
    ) -> RowValues:
        """Return the limit of the linear predictor in each row: 0, ±∞ or NaN."""
        directions = self.directions[:, parameter_slice]
        if not directions.any():
            return 0.0
        if design.is_constant:
            return self.compute_limits(directions.T)[0]
        probe = linalg.draw_probe_weights(len(directions)) @ directions
        indices = np.flatnonzero(np.abs(design.dot(probe)) > ZERO_TOLERANCE)
        limits = np.zeros(design.row_count)
        derivatives = design.take_rows(indices).dot(directions).T
        limits[indices] = self.compute_limits(derivatives)
        return limits

    @cached_property
    def _whitening(self) -> Floats:
        return cones.compute_whitening(self.rays)


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The estimated parameters, without the data.

    Inference uses working coordinates (see `Basis`). For a well-conditioned fit they
    are the original ones, with ancillary parameters on the linear predictor's scale.
    """

    #: The layout of the original parameters, including dropped ones.
    layout: ParameterLayout
    #: The working basis of each linear predictor.
    bases: tuple[Basis, ...]
    working_params: Floats
    #: The working parameters that lie on a bound, and have no sampling variance.
    is_at_bound: Bools
    #: The original parameters whose columns are collinear with preceding ones.
    is_aliased: Bools
    #: For each aliased parameter, a row vector that changes no linear predictor.
    null_vectors: Floats
    #: None unless there is quasi-complete separation.
    limit: SeparationLimit | None = None

    @cached_property
    def basis(self) -> Basis:
        """The working basis of all the parameters."""
        basis = Basis.from_bases(self.bases)
        if not len(basis.null_vectors):
            return basis
        # These vectors can involve several linear predictors, unlike those of `bases`.
        null_vectors = basis.null_vectors.copy()
        is_aliased = self.is_aliased[~basis.is_retained]
        if self.layout.likelihood.shift_invariant:
            null_vectors[is_aliased] = self.null_vectors
        if self.limit is not None:
            null_vectors[~is_aliased] = self.limit.directions
        return replace(basis, null_vectors=null_vectors)

    @cached_property
    def working_layout(self) -> ParameterLayout:
        """The layout of the working parameters."""
        if self.basis.is_identity:
            return self.layout
        return self.layout.select_parameters(self.basis.is_retained)

    @cached_property
    def predictor_scale_params(self) -> Floats:
        """The original parameters: NaN if dropped or undetermined, ±∞ if diverging."""
        params = self.basis.to_original(self.working_params)
        if self.limit is not None:
            derivatives = (self.limit.directions * self.basis.column_scales).T
            params = params + self.limit.compute_limits(derivatives)
        return np.where(self.is_aliased, np.nan, params)

    @cached_property
    def reported_params(self) -> Floats:
        """The original parameters, with ancillary ones on their reported scale."""
        return self.layout.to_reported_scale(self.predictor_scale_params)

    @cached_property
    def rank(self) -> int:
        """The number of regression coefficients that are not aliased."""
        return int((~self.is_aliased[: self.layout.coefficient_count]).sum())

    @cached_property
    def is_boundary_estimate(self) -> Bools:
        """The original parameters at an active bound, whose variance is undefined.

        It excludes a closed-form estimate at a bound, such as p = 0, with variance 0.
        """
        mask = np.zeros(self.layout.size, bool)
        if not self.layout.likelihood.closed_form:
            mask[self.basis.is_retained] = self.is_at_bound
        return mask

    @cached_property
    def centering_shift(self) -> float:
        """The constant that centring adds to x′β and to the cut-points; usually 0."""
        constants = self.bases[0].constants[self.bases[0].is_retained]
        indices = np.flatnonzero(constants)
        return float(constants[indices] @ self.working_params[indices])

    def transform_covariance(self, working_covariance: Floats) -> Floats:
        """Return the covariance of `reported_params`, by the delta method."""
        matrix = self.basis.to_original(self.basis.to_original(working_covariance).T)
        is_defined = np.isfinite(self.reported_params) & ~self.is_boundary_estimate
        if is_defined.all() and not self.layout.scales:
            return matrix
        jacobian = self.layout.compute_scale_derivatives(self.predictor_scale_params)
        jacobian = np.where(is_defined, jacobian, np.nan)
        return matrix * np.outer(jacobian, jacobian)

    def is_estimable(self, combinations: Floats) -> Bools:
        """Return whether each row of `combinations` is orthogonal to the null space."""
        magnitudes = np.abs(combinations / self.basis.column_scales)
        tolerances = ZERO_TOLERANCE * magnitudes.max(axis=-1, keepdims=True)
        return (np.abs(combinations @ self.basis.null_vectors.T) <= tolerances).all(-1)

    def transform_designs(
        self, designs: Designs, centred: bool = True
    ) -> tuple[DesignMatrix, ...]:
        """Return the working designs of any rows; see `Basis.transform_design`."""
        pairs = list(zip(self.bases, designs, strict=True))
        cache = {(b, x): b.transform_design(x, centred) for b, x in set(pairs)}
        return tuple(cache[pair] for pair in pairs)

    def compute_predictors(
        self, designs: Designs, offsets: Offsets, centred: bool = True
    ) -> list[RowValues]:
        """Return each linear predictor for any rows of the original designs.

        It is ±∞ in a separated row, and NaN where it is undetermined. It includes
        `centering_shift` if `centred`, which must be False for differences of designs.
        """
        finite_parts = self._compute_finite_parts(designs, offsets, centred)
        if (limit := self.limit) is None:
            return finite_parts
        predictor_inputs = zip(finite_parts, designs, self.layout.slices, strict=True)
        predictors = [
            part + limit.compute_predictor_limits(design, parameter_slice)
            for part, design, parameter_slice in predictor_inputs
        ]
        if not isinstance(self.layout.likelihood, CategoricalLikelihood):
            return predictors
        support, is_undetermined = restrict_support(
            self.layout, designs, limit.directions, limit.compute_limits
        )
        for part in finite_parts:
            support |= np.isnan(part)
        finite_parts = [np.where(is_undetermined, np.nan, x) for x in finite_parts]
        return LimitPredictors(predictors, finite_parts, support)

    def compute_predictor_changes(
        self, designs: Designs, offsets: Offsets, predictors: Sequence[RowValues]
    ) -> list[RowValues]:
        """Return the change in `predictors` for differences of designs and offsets.

        For `LimitPredictors` it is the change in their finite part, or NaN in a row
        where the odds within the support have no finite change.
        """
        if not isinstance(predictors, LimitPredictors):
            return self.compute_predictors(designs, offsets, centred=False)
        limit, support = self.limit, predictors.support
        assert limit is not None
        new_support, is_undetermined = restrict_support(
            self.layout, designs, limit.directions, limit.compute_limits, support
        )
        is_undetermined |= (new_support != support).any(axis=0)
        changes = self._compute_finite_parts(designs, offsets, centred=False)
        return [np.where(is_undetermined, np.nan, change) for change in changes]

    def _compute_finite_parts(
        self, designs: Designs, offsets: Offsets, centred: bool
    ) -> list[RowValues]:
        """Return the working linear predictors, with NaN where not estimable."""
        predictors = self.working_layout.compute_predictors(
            self.working_params, self.transform_designs(designs, centred), offsets
        )
        if not self.is_aliased.any():
            return predictors
        slices = self.layout.slices
        weights = linalg.draw_probe_weights(len(self.null_vectors))
        probe, shift = weights @ self.null_vectors, np.zeros(())
        if self.layout.likelihood.shift_invariant and centred:
            # A common shift of x′β and the cut-points changes no probability.
            weights *= np.flatnonzero(self.is_aliased) < slices[0].stop
            shift = designs[-1].dot(weights @ self.null_vectors[:, slices[-1]])
        for i, design in enumerate(designs):
            is_shifted = np.ndim(shift) and not design.is_constant
            if is_shifted or self.is_aliased[slices[i]].any():
                null_projections = np.abs(design.dot(probe[slices[i]]) - shift)
                predictors[i] = np.where(
                    null_projections > ZERO_TOLERANCE, np.nan, predictors[i]
                )
        return predictors


@dataclass(frozen=True, eq=False)
class Aliasing:
    """The dependence of estimates on the columns that were dropped as collinear."""

    #: The derivative of each estimate along each dropped column's null vector.
    loadings: Floats
    dropped_labels: tuple[Hashable, ...]

    @classmethod
    def from_coefficients(cls, coefficients: Coefficients, rows: slice) -> Self | None:
        """Return the aliasing of `rows`, or None if no column was dropped."""
        null_vectors, is_aliased = coefficients.null_vectors, coefficients.is_aliased
        if not len(null_vectors):
            return None
        magnitudes = np.abs(null_vectors) * coefficients.basis.column_scales
        is_nonzero = (magnitudes > ZERO_TOLERANCE) & ~is_aliased
        dropped_labels = tuple(compress(coefficients.layout.labels, is_aliased))
        return cls(np.where(is_nonzero, null_vectors, 0).T[rows], dropped_labels)

    def list_dropped_columns(self) -> list[tuple[Hashable, ...]]:
        """Return the dropped columns on which each estimate depends."""
        return [tuple(compress(self.dropped_labels, row)) for row in self.loadings]

    def combine_rows(self, matrix: Floats) -> Self:
        """Return the aliasing of linear combinations, in which loadings may cancel."""
        loadings = matrix @ self.loadings
        tolerance = 1e-8 * np.abs(matrix) @ np.abs(self.loadings)
        return replace(self, loadings=loadings * (np.abs(loadings) > tolerance))

    def contrast_rows(self, rows: Ints, reference_rows: Ints, is_linear: bool) -> Self:
        """Return the aliasing of contrasts. Loadings can cancel only if `is_linear`."""
        identity = np.eye(len(self.loadings))
        if is_linear:
            return self.combine_rows(identity[rows] - identity[reference_rows])
        absolute_aliasing = replace(self, loadings=np.abs(self.loadings))
        return absolute_aliasing.combine_rows(identity[rows] + identity[reference_rows])


@dataclass(frozen=True, eq=False)
class Solution:
    """A problem and the maximiser of its objective function."""

    #: The problem with the original columns and all the rows.
    original_problem: Problem
    #: The problem with the working columns and the rows that `separation_filter` keeps.
    working_problem: Problem
    coefficients: Coefficients
    #: The maximum of `working_problem`, with its observed information.
    point: Point
    #: The number of Newton iterations, excluding those on a subsample.
    iteration_count: int
    #: None unless there is quasi-complete separation.
    separation_filter: SeparationFilter | None = None

    @cached_property
    def covariance(self) -> Floats:
        """The inverse of the observed information, in working coordinates."""
        inverse = self.invert_information(self.point.information)
        assert inverse is not None
        return inverse

    def invert_information(self, information: Floats) -> Floats | None:
        """Return the inverse, 0 at active bounds; None unless positive definite."""
        if (is_at_bound := self.coefficients.is_at_bound).any():
            return linalg.invert_submatrix(information, ~is_at_bound)
        return linalg.invert_positive_definite_matrix(information)

    def compute_arguments(self, block: Block) -> tuple[RowValues, ValuesByName]:
        """Return the fitted `eta` and ancillary parameters for an original block.

        If the likelihood has no `eta`, ``block.y`` is returned instead.
        """
        likelihood = self.original_problem.likelihood
        predictors = self.coefficients.compute_predictors(block.designs, block.offsets)
        eta, ancillary = likelihood.build_arguments(predictors)
        return eta if likelihood.n_predictors else block.y, ancillary

    def reset_dispersion(self) -> Solution:
        """Return the solution with a dispersion of 1, as deviances require."""
        layout = self.coefficients.working_layout
        if (name := layout.likelihood.dispersion) is None:
            return self
        i = layout.likelihood.n_predictors + [*layout.likelihood.ancillary].index(name)
        if not layout.is_scalar[i]:
            return self
        params = self.coefficients.working_params.copy()
        params[layout.slices[i]] = 0
        coefficients = replace(self.coefficients, working_params=params)
        return replace(self, coefficients=coefficients)
