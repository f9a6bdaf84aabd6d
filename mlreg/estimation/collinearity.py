"""The working basis: linearly independent, well-conditioned columns.

X′X can't distinguish a cubic in calendar year from exact collinearity. So the method is
Cholesky QR with reorthogonalisation: an ill-conditioned column is replaced by its
residual on the preceding columns, and X′X is recomputed from the rows. A column whose
residual is rounding error is dropped. A well-conditioned design computes X′X once.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from types import UnionType
from typing import Self

import numpy as np
import scipy

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.blocks import Block, BlockSource
from mlreg.compute.design_matrix import (
    ConstantColumn,
    DenseColumns,
    DesignMatrix,
    compute_accurate_dot,
)
from mlreg.errors import DataError, format_values
from mlreg.estimation import linalg
from mlreg.estimation.problem import Problem

#: A linear combination below this fraction of its columns' scales is treated as zero.
ZERO_TOLERANCE = 1e-10
#: Above this condition number, a covariance would have fewer than ten correct digits.
_ILL_CONDITIONED_THRESHOLD = 1e5
#: In an ill-conditioned design, dense columns above this condition number are replaced.
_DENSE_CONDITION_TARGET = 30.0
#: A residual below this fraction of the terms that cancel in it is rounding error.
_FLOAT64_RELATIVE_ERROR = 1e-13
_FLOAT32_RELATIVE_ERROR = float(np.finfo(np.float32).eps)
_MAX_REORTHOGONALIZATIONS = 20

type Names = Sequence[Hashable]


@dataclass(frozen=True, eq=False)
class Basis:
    """The working design XT, where the original coefficients are β = Tθ.

    T is the identity without the dropped columns, plus the `shifts`.
    """

    #: The columns that are linearly independent of the preceding ones.
    is_retained: Bools
    #: The retained columns that are replaced by their residuals.
    replaced_columns: Ints
    #: For each replaced column, the multiples of the other columns that are added.
    shifts: Floats
    #: For each dropped column, a row n with Xn = 0 and ``abs(n) @ column_scales == 1``.
    #: It is zero in the other dropped columns.
    null_vectors: Floats
    #: The root mean square of each column, or 1 for a column of zeros.
    column_scales: Floats
    #: The multiple of an implicit intercept that is added to each residual or to Xn.
    constants: Floats

    @classmethod
    def create_identity(cls, scales: Floats) -> Self:
        """Return the basis with T = I."""
        column_count = len(scales)
        no_indices, no_rows = np.zeros(0, np.intp), np.zeros((0, column_count))
        is_retained, zeros = np.ones(column_count, bool), np.zeros(column_count)
        return cls(is_retained, no_indices, no_rows, no_rows, scales, zeros)

    @classmethod
    def from_combinations(
        cls, is_retained: Bools, combinations: Floats, scales: Floats
    ) -> Self:
        """Return the basis whose column j is ``X @ combinations[j]``."""
        is_combined = np.count_nonzero(combinations, axis=1) > 1
        replaced_columns = np.flatnonzero(is_retained & is_combined)
        shifts = combinations[replaced_columns]
        shifts[np.arange(len(replaced_columns)), replaced_columns] = 0
        null_vectors = linalg.normalize_combinations(combinations[~is_retained], scales)
        zeros = np.zeros(len(scales))
        return cls(
            is_retained.copy(), replaced_columns, shifts, null_vectors, scales, zeros
        )

    @classmethod
    def from_bases(cls, bases: Sequence[Basis]) -> Basis:
        """Return one basis for the concatenated parameters of several designs."""
        if len(bases) == 1:
            return bases[0]
        scales = np.concatenate([basis.column_scales for basis in bases])
        if all(basis.is_identity for basis in bases):
            return cls.create_identity(scales)
        offsets = np.cumsum([0, *(len(basis.is_retained) for basis in bases)])
        is_retained = np.concatenate([basis.is_retained for basis in bases])
        columns = [basis.replaced_columns + offsets[i] for i, basis in enumerate(bases)]
        replaced_columns = np.concatenate(columns)
        shifts = scipy.linalg.block_diag(*(basis.shifts for basis in bases))
        null_vectors = scipy.linalg.block_diag(*(basis.null_vectors for basis in bases))
        # The cut-points compensate for the constants that are added to x′β.
        constants = np.concatenate([basis.constants for basis in bases])
        shifts[:, offsets[1] :] -= constants[replaced_columns, None]
        null_vectors[:, offsets[1] :] -= constants[~is_retained, None]
        zeros = np.zeros(len(scales))
        return cls(is_retained, replaced_columns, shifts, null_vectors, scales, zeros)

    @property
    def is_identity(self) -> bool:
        """Whether the working design is the original one."""
        return not len(self.replaced_columns) and not len(self.null_vectors)

    def drop_constant(self) -> Basis:
        """Convert the basis of ``design.prepend_constant()`` to that of `design`."""
        constants = np.zeros(len(self.is_retained))
        constants[self.replaced_columns] = self.shifts[:, 0]
        constants[~self.is_retained] = self.null_vectors[:, 0]
        return Basis(
            self.is_retained[1:],
            self.replaced_columns - 1,
            self.shifts[:, 1:],
            self.null_vectors[:, 1:],
            self.column_scales[1:],
            constants[1:],
        )

    def drop_working_columns(self, is_dropped: Bools) -> Basis:
        """Fix the parameters `is_dropped` at 0; `null_vectors` become placeholders."""
        if not is_dropped.any():
            return self
        is_retained = self.is_retained.copy()
        is_retained[self.is_retained] = ~is_dropped
        is_replaced = is_retained[self.replaced_columns]
        return replace(
            self,
            is_retained=is_retained,
            replaced_columns=self.replaced_columns[is_replaced],
            shifts=self.shifts[is_replaced],
            null_vectors=np.eye(len(is_retained))[~is_retained],
        )

    def transform_design(
        self, design: DesignMatrix, centred: bool = True
    ) -> DesignMatrix:
        """Return XT for any rows X, with `constants` added if `centred`."""
        if len(replaced_columns := self.replaced_columns):
            input_design, combinations = design, self.shifts.copy()
            combinations[np.arange(len(replaced_columns)), replaced_columns] = 1
            if centred and (constants := self.constants[replaced_columns]).any():
                input_design = design.prepend_constant()
                combinations = np.c_[constants, combinations]
            residuals = compute_accurate_dot(input_design, combinations)
            design = design.replace_columns(replaced_columns, residuals)
        if len(self.null_vectors):
            return design.select_columns(self.is_retained)
        return design

    def transform_combinations(self, matrix: Floats) -> Floats:
        """Return RT, which expresses the linear combinations Rβ in terms of θ."""
        product = matrix.astype(float)
        product[..., self.replaced_columns] += matrix @ self.shifts.T
        return product[..., self.is_retained]

    def to_original(self, working_params: Floats) -> Floats:
        """Return Tθ for each row θ, with 0 for the dropped columns."""
        if self.is_identity:
            return working_params
        params = working_params
        if len(self.null_vectors):
            params = np.zeros((*working_params.shape[:-1], len(self.is_retained)))
            params[..., self.is_retained] = working_params
        return params + params[..., self.replaced_columns] @ self.shifts

    def to_working(self, original_params: Floats) -> Floats:
        """Return the θ with XTθ = Xβ."""
        replaced, is_dropped = self.replaced_columns, ~self.is_retained
        vectors = np.vstack([original_params, self.null_vectors])
        submatrix = np.eye(len(replaced)) + self.shifts[:, replaced].T
        vectors -= np.linalg.solve(submatrix, vectors[:, replaced].T).T @ self.shifts
        params, null_vectors = vectors[0], vectors[1:]
        weights = np.linalg.solve(null_vectors[:, is_dropped].T, params[is_dropped])
        return (params - weights @ null_vectors)[self.is_retained]


def find_bases(
    problem: Problem, subsample: BlockSource | None = None
) -> tuple[Basis, ...]:
    """Return each design's basis. Full rank on `subsample` implies it on all rows."""

    def find_basis(rows: BlockSource, index: int) -> Basis:
        names, float32_names = problem.layout.names[index], problem.layout.float32_names
        if not problem.implies_intercept:
            return _orthogonalize_design(rows, index, names, float32_names)
        rows = rows.map_blocks(
            lambda b: replace(b, designs=(b.designs[index].prepend_constant(),))
        )
        names = ("Intercept", *names)
        return _orthogonalize_design(rows, 0, names, float32_names).drop_constant()

    bases: dict[DesignMatrix, Basis] = {}
    designs = problem.rows.prototype.designs
    for i, design in enumerate(designs):
        if design.is_constant:
            bases[design] = Basis.create_identity(np.ones(1))
        elif design not in bases:
            basis = None if subsample is None else find_basis(subsample, i)
            if basis is None or len(basis.null_vectors):
                basis = find_basis(problem.rows, i)
            bases[design] = basis
    return tuple(bases[design] for design in designs)


def apply_bases(problem: Problem, bases: Sequence[Basis]) -> Problem:
    """Return the problem in working coordinates."""
    if all(basis.is_identity for basis in bases):
        return problem
    layout = problem.layout.select_parameters(Basis.from_bases(bases).is_retained)
    return problem.replace_designs(
        layout, lambda i, design: bases[i].transform_design(design), bases
    )


def compute_orthogonalization(gram: Floats) -> tuple[Floats, Floats]:
    """Regress each column of X on the preceding independent ones, given X′X.

    Return `combinations`, where ``X @ combinations[j]`` is the residual of column j,
    and the condition numbers (see `Cholesky`), which are ∞ for dependent columns.
    """
    scales, column_count = linalg.compute_column_scales(gram), len(gram)
    scaled_gram, combinations = gram / np.outer(scales, scales), np.eye(column_count)
    # A ridge penalty lets the factorisation continue past a dependent column.
    ridge, identity = 1e-2 / linalg.MAX_CONDITION_NUMBER, np.eye(column_count)
    while not (factor := linalg.factorize_cholesky(scaled_gram + ridge * identity)):
        ridge *= 10
    is_independent = (factor.invert_factor() ** 2).sum(axis=0) < 1e-2 / ridge
    factor = linalg.factorize_cholesky(
        linalg.select_submatrix(scaled_gram, is_independent)
    )
    assert factor is not None
    inverse_factor, indices = factor.invert_factor(), np.arange(column_count)
    is_preceding = indices[is_independent] < indices[:, None]
    projections = (scaled_gram[:, is_independent] @ inverse_factor) * is_preceding
    combinations[:, is_independent] -= projections @ inverse_factor.T
    condition_numbers = np.full(column_count, np.inf)
    condition_numbers[is_independent] = (inverse_factor**2).sum(axis=0)
    return combinations * scales[:, None] / scales, condition_numbers


def mark_columns_by_type(design: DesignMatrix, part_type: type | UnionType) -> Bools:
    """Return the mask of the columns that are stored as `part_type`."""
    mask = np.zeros(design.column_count, bool)
    for part in design.parts:
        mask[part.columns] = isinstance(part, part_type)
    return mask


def _orthogonalize_design(
    rows: BlockSource, index: int, names: Names, float32_names: Collection[Hashable]
) -> Basis:
    gram = _compute_mean_gram(rows, index)
    scales = linalg.compute_column_scales(gram)
    is_retained = (gram.diagonal() > 1e-200) & (gram.diagonal() < 1e200)
    if not is_retained.all():
        _check_magnitudes(rows, index, ~is_retained, gram.diagonal(), names)
        gram = linalg.select_submatrix(gram, is_retained)
    factor = linalg.factorize_symmetric(gram)
    kappa = factor.compute_condition_numbers() if factor else np.full(len(gram), np.inf)
    max_kappa = kappa.max(initial=0)
    if max_kappa < _ILL_CONDITIONED_THRESHOLD and is_retained.all():
        return Basis.create_identity(scales)

    combinations, design = np.eye(len(scales)), rows.prototype.designs[index]
    is_dense = mark_columns_by_type(design, DenseColumns)
    targets = np.where(is_dense, _DENSE_CONDITION_TARGET, _ILL_CONDITIONED_THRESHOLD)
    # An implicit intercept can't be replaced. The loop below eliminates it first.
    is_intercept = mark_columns_by_type(design, ConstantColumn)[is_retained]
    is_intercept_stable = (kappa[is_intercept] < _ILL_CONDITIONED_THRESHOLD).all()
    if factor and max_kappa < linalg.MAX_CONDITION_NUMBER and is_intercept_stable:
        # The retained columns have full rank, so any order of elimination is valid.
        is_ill_conditioned = max_kappa >= _ILL_CONDITIONED_THRESHOLD
        replaced = np.flatnonzero((kappa > targets[is_retained]) & is_ill_conditioned)
        residuals = factor.invert_factor_columns(replaced)
        pivots = residuals[np.arange(len(replaced)), replaced]
        columns = np.flatnonzero(is_retained)
        combinations[np.ix_(columns[replaced], columns)] = residuals / pivots[:, None]
        return Basis.from_combinations(is_retained, combinations, scales)

    is_float32 = np.array([name in float32_names for name in names])
    errors = scales * _compute_relative_errors(rows, index, is_float32)
    for _ in range(_MAX_REORTHOGONALIZATIONS):
        residuals, kappa = compute_orthogonalization(gram)
        is_replaced, columns = kappa > targets[is_retained], np.flatnonzero(is_retained)
        if not is_replaced.any():
            break
        replaced = columns[is_replaced]
        combinations[replaced] = residuals[is_replaced] @ combinations[columns]
        basis = Basis.from_combinations(is_retained, combinations, scales)
        gram = _compute_mean_gram(rows, index, basis)
        is_nonzero = np.sqrt(gram.diagonal()) > np.abs(combinations[columns]) @ errors
        is_retained[columns] = is_nonzero
        gram = linalg.select_submatrix(gram, is_nonzero)
    return Basis.from_combinations(is_retained, combinations, scales)


def _compute_mean_gram(
    rows: BlockSource, index: int, basis: Basis | None = None
) -> Floats:
    """Return X′WX / Σw for the design `index`, optionally transformed by `basis`."""

    def sum_block(block: Block) -> tuple[Floats, float]:
        design = block.designs[index]
        design = basis.transform_design(design) if basis else design
        return design.compute_gram(block.apply_weights(1.0)), block.sum_weighted(1.0)

    gram, total_weight = rows.map_reduce(sum_block)
    gram /= total_weight
    return gram


def _compute_relative_errors(
    rows: BlockSource, index: int, is_float32: Bools
) -> Floats:
    """Return each column's rounding error. Integers below 2²⁴ are exact in float32."""

    def count_inexact_values(block: Block) -> Ints:
        values = block.designs[index].select_columns(is_float32).to_dense()
        return ((values != np.rint(values)) | (np.abs(values) > 2**24)).sum(axis=1)

    errors = np.full(len(is_float32), _FLOAT64_RELATIVE_ERROR)
    if is_float32.any():
        is_inexact = rows.map_reduce(count_inexact_values) > 0
        errors[np.flatnonzero(is_float32)[is_inexact]] = _FLOAT32_RELATIVE_ERROR
    return errors


def _check_magnitudes(
    rows: BlockSource, index: int, is_extreme: Bools, mean_squares: Floats, names: Names
) -> None:
    """Raise `DataError` if the squares of a nonzero column overflow or underflow."""
    is_dense = mark_columns_by_type(rows.prototype.designs[index], DenseColumns)
    if (is_extreme & is_dense & (mean_squares == 0)).any():
        is_extreme &= rows.map_reduce(lambda b: b.designs[index].count_nonzero()) > 0
    is_extreme &= is_dense | (mean_squares != 0)
    if is_extreme.any():
        raise DataError(
            f"The root mean square of {format_values(compress(names, is_extreme))} is "
            "outside the supported range, 1e-100 to 1e100. Change its units."
        )
