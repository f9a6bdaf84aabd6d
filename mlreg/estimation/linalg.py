"""Factorisations of symmetric matrices, and the elimination of linear constraints."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import scipy

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.blocks import Block
from mlreg.estimation.problem import InformationType, Objective, ParameterLayout, Point

#: Above this condition number, an inverse has fewer than six correct digits.
MAX_CONDITION_NUMBER = 1e10
#: A diagonal block with at least this many columns is eliminated first.
_MIN_DIAGONAL_BLOCK_SIZE = 150
#: `make_positive_definite` clamps eigenvalues to at least this fraction of the largest.
_MIN_RELATIVE_EIGENVALUE = 1e-12


class Cholesky(NamedTuple):
    """The factorisation A = R′R. `upper` is R, and `diagonal` is that of A."""

    upper: Floats
    diagonal: Floats

    def solve_system(self, rhs: Floats) -> Floats:
        """Return A⁻¹b for the right-hand side b."""
        return scipy.linalg.lapack.dpotrs(self.upper, rhs)[0] if len(rhs) else rhs

    def invert_factor(self) -> Floats:
        """Return R⁻¹. If A = X′X, the columns of XR⁻¹ are orthonormal."""
        upper = self.upper
        return scipy.linalg.lapack.dtrtri(upper)[0] if len(upper) else upper

    def compute_inverse(self) -> Floats:
        """Return A⁻¹."""
        inverse_factor = self.invert_factor()
        return inverse_factor @ inverse_factor.T

    def compute_condition_numbers(self) -> Floats:
        """Return κⱼ = Σᵢ Aᵢᵢ(R⁻¹)ᵢⱼ², by which column j amplifies rounding error.

        It is scale-invariant, and at least the variance inflation factor of column j
        on the preceding columns.
        """
        return self.diagonal @ self.invert_factor() ** 2

    def invert_factor_columns(self, columns: Ints) -> Floats:
        """Return the `columns` of R⁻¹, as rows."""
        return self.invert_factor().T[columns]


class SchurFactorization(NamedTuple):
    """Block elimination of A = [[D, B], [B′, C]], where D is large and diagonal.

    The levels of a factor give such a D. Only the Schur complement is factorised.
    """

    #: The columns of D.
    block: slice
    #: The columns of C.
    border: Ints
    #: D⁻¹B.
    multipliers: Floats
    #: The factorisation of C − B′D⁻¹B.
    complement: Cholesky
    #: The diagonal of A.
    diagonal: Floats

    def solve_system(self, rhs: Floats) -> Floats:
        """Return A⁻¹b for the right-hand side b."""
        solution = rhs / self.diagonal
        reduced_rhs = rhs[self.border] - rhs[self.block] @ self.multipliers
        solution[self.border] = self.complement.solve_system(reduced_rhs)
        solution[self.block] -= self.multipliers @ solution[self.border]
        return solution

    def compute_inverse(self) -> Floats:
        """Return A⁻¹."""
        inverse_factor = self._invert_border_factor()
        # The copy selects BLAS gemm: syrk is slower, as it must copy a triangle.
        inverse = inverse_factor @ inverse_factor.T.copy()
        indices = np.arange(len(self.diagonal))[self.block]
        inverse[indices, indices] += 1 / self.diagonal[indices]
        return inverse

    def compute_condition_numbers(self) -> Floats:
        """Return κ as `Cholesky` does, with the columns of D ordered first."""
        kappa = np.ones(len(self.diagonal))
        kappa[self.border] = self.diagonal @ self._invert_border_factor() ** 2
        return kappa

    def invert_factor_columns(self, columns: Ints) -> Floats:
        """Return the `columns` of R⁻¹ as rows. They must be in `border`."""
        return self._invert_border_factor().T[np.searchsorted(self.border, columns)]

    def _invert_border_factor(self) -> Floats:
        columns = np.empty((len(self.diagonal), len(self.border)))
        columns[self.border] = inverse_factor = self.complement.invert_factor()
        columns[self.block] = -self.multipliers @ inverse_factor
        return columns


def factorize_cholesky(matrix: Floats) -> Cholesky | None:
    """Factorise without pivoting; None unless `matrix` is positive definite."""
    # The transpose is the same matrix in Fortran order, so LAPACK avoids a copy.
    upper, status = scipy.linalg.lapack.dpotrf(matrix.T) if len(matrix) else (matrix, 0)
    is_definite = not status and np.isfinite(upper[-1:, -1:]).all()
    return Cholesky(upper, matrix.diagonal()) if is_definite else None


def factorize_symmetric(matrix: Floats) -> Cholesky | SchurFactorization | None:
    """Factorise by the faster method; None unless `matrix` is positive definite."""
    if (block := _find_diagonal_block(matrix)) is None:
        return factorize_cholesky(matrix)
    diagonal = matrix.diagonal().copy()
    border = np.delete(np.arange(len(matrix)), block)
    border_rows = matrix[border]
    multipliers = (border_rows[:, block] / diagonal[block]).T
    factor = factorize_cholesky(
        border_rows[:, border] - border_rows[:, block] @ multipliers
    )
    return factor and SchurFactorization(block, border, multipliers, factor, diagonal)


def _find_diagonal_block(matrix: Floats) -> slice | None:
    """Return the longest range of columns whose submatrix is positive and diagonal."""
    if len(matrix) < _MIN_DIAGONAL_BLOCK_SIZE:
        return None
    boundaries = np.r_[0, np.flatnonzero(matrix.diagonal(1)) + 1, len(matrix)]
    longest_index = np.diff(boundaries).argmax()
    block = slice(boundaries[longest_index], boundaries[longest_index + 1])
    pivots = matrix.diagonal()[block]
    is_positive = ((pivots > 0) & (pivots < np.inf)).all()
    if len(pivots) < _MIN_DIAGONAL_BLOCK_SIZE or not is_positive:
        return None
    return block if np.count_nonzero(matrix[block, block] != 0) == len(pivots) else None


def select_submatrix(matrix: Floats, indexer: Bools | Ints) -> Floats:
    """Return the principal submatrix with the rows and columns `indexer`."""
    return matrix[np.ix_(indexer, indexer)]


def invert_positive_definite_matrix(matrix: Floats) -> Floats | None:
    """Return the inverse; None unless `matrix` is positive definite."""
    factor = factorize_symmetric(matrix)
    return factor and factor.compute_inverse()


def invert_submatrix(matrix: Floats, mask: Bools) -> Floats | None:
    """Invert submatrix `mask` and pad with zeros; None unless positive definite."""
    inverse = invert_positive_definite_matrix(select_submatrix(matrix, mask))
    if inverse is None:
        return None
    padded_inverse = np.zeros_like(matrix)
    padded_inverse[np.ix_(mask, mask)] = inverse
    return padded_inverse


def compute_condition_numbers(matrix: Floats) -> Floats:
    """Return each column's κ (see `Cholesky`); ∞ unless positive definite."""
    if (factor := factorize_symmetric(matrix)) is None:
        return np.full(len(matrix), np.inf)
    return factor.compute_condition_numbers()


def make_positive_definite(matrix: Floats) -> Floats:
    """Apply eigenvalue modification: replace each λ by |λ|, after diagonal scaling."""
    scales = compute_column_scales(matrix)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix / np.outer(scales, scales))
    min_eigenvalue = _MIN_RELATIVE_EIGENVALUE * max(np.abs(eigenvalues).max(), 1)
    eigenvalues = np.maximum(np.abs(eigenvalues), min_eigenvalue)
    eigenvectors = eigenvectors * scales[:, None]
    return (eigenvectors * eigenvalues) @ eigenvectors.T


def compute_column_scales(matrix: Floats) -> Floats:
    """Return the diagonal scaling √|Aⱼⱼ|, with 0 replaced by 1."""
    scales = np.sqrt(np.abs(matrix.diagonal()))
    return np.where(scales > 0, scales, 1.0)


def normalize_combinations(vectors: Floats, column_scales: Floats) -> Floats:
    """Scale each row v so that ``abs(v) @ column_scales == 1``."""
    return vectors / (np.abs(vectors) @ column_scales)[:, None]


def draw_probe_weights(weight_count: int) -> Floats:
    """Return `weight_count` pseudo-random weights w in [1, 2), from a fixed seed.

    With probability 1, Aw is zero only in the zero rows of A (Freivalds' technique).
    """
    return np.random.default_rng(0).uniform(1, 2, weight_count)


@dataclass(frozen=True, eq=False)
class VariableElimination:
    """Linear constraints as ``θ[dependent] = constant + multipliers @ θ[free]``."""

    free: Ints
    dependent: Ints
    constant: Floats
    multipliers: Floats

    @classmethod
    def from_constraints(cls, matrix: Floats, values: Floats, scales: Floats) -> Self:
        """Solve Rθ = q, where R has full row rank and θ has the given `scales`.

        QR with column pivoting selects the dependent parameters.
        """
        scaled_matrix = matrix * scales
        scaled_matrix /= np.abs(scaled_matrix).max(axis=1, keepdims=True)
        pivots = scipy.linalg.qr(scaled_matrix, mode="r", pivoting=True)[1].astype(
            np.intp
        )
        dependent, free = pivots[: len(matrix)], np.sort(pivots[len(matrix) :])
        rhs = np.column_stack([values, -matrix[:, free]])
        solution = np.linalg.solve(matrix[:, dependent], rhs)
        return cls(free, dependent, solution[:, 0], solution[:, 1:])

    @property
    def is_free(self) -> Bools:
        """The mask of the free parameters."""
        return np.isin(np.arange(len(self.free) + len(self.dependent)), self.free)

    def expand_params(self, free_params: Floats) -> Floats:
        """Return all the parameters, given the free ones."""
        params = np.empty(len(self.free) + len(self.dependent))
        params[self.free] = free_params
        params[self.dependent] = self.constant + self.multipliers @ free_params
        return params

    def fix_parameters(self, mask: Bools, params: Floats) -> Self:
        """Add the constraints ``θ[mask] = params[mask]`` on unconstrained θ."""
        is_free = ~mask[self.free]
        zero_rows = np.zeros((mask.sum(), is_free.sum()))
        return type(self)(
            self.free[is_free],
            np.append(self.dependent, np.flatnonzero(mask)),
            np.append(self.constant, params[mask]),
            np.vstack([self.multipliers[:, is_free], zero_rows]),
        )

    def reduce_point(self, point: Point) -> Point:
        """Return `point` with the reduced gradient Z′g and Hessian Z′HZ."""
        information = point.information
        if information.size:
            information = self._apply_chain_rule(self._apply_chain_rule(information).T)
        gradient = self._apply_chain_rule(point.gradient)
        return Point(point.params[self.free], point.value, gradient, information)

    def _apply_chain_rule(self, derivatives: Floats) -> Floats:
        """Return Z′ @ `derivatives`, where Z is the Jacobian of `expand_params`."""
        is_varying = self.multipliers.any(axis=1)
        dependent_rows = derivatives[self.dependent[is_varying]]
        return derivatives[self.free] + self.multipliers[is_varying].T @ dependent_rows

    def build_block_transform(
        self, layout: ParameterLayout
    ) -> Callable[[Block], Block] | None:
        """Return a function that substitutes the constraints into designs and offsets.

        Return None if a constraint involves more than one linear predictor.
        """
        predictor = np.repeat(range(len(layout.names)), list(map(len, layout.names)))
        is_coupling = predictor[self.dependent, None] != predictor[self.free]
        if self.multipliers[is_coupling].any():
            return None
        is_constrained, is_free = self.multipliers.any(axis=0), self.is_free
        shift = self.expand_params(np.zeros(len(self.free)))
        columns = self.free[is_constrained]
        combinations = np.eye(layout.size)[columns]
        combinations[:, self.dependent] = self.multipliers[:, is_constrained].T

        def transform_block(block: Block) -> Block:
            designs, offsets = list(block.designs), list(block.offsets)
            zeros = np.zeros(len(block))
            for i, parameter_slice in enumerate(layout.slices):
                design, offset = designs[i], offsets[i]
                if shift[parameter_slice].any():
                    offset = zeros if offset is None else offset
                    offsets[i] = offset + design.dot(shift[parameter_slice])
                if (mask := predictor[columns] == i).any():
                    values = design.dot(combinations[mask, parameter_slice]) + zeros
                    indices = columns[mask] - parameter_slice.start
                    design = design.replace_columns(indices, values)
                designs[i] = design.select_columns(is_free[parameter_slice])
            return replace(block, designs=tuple(designs), offsets=tuple(offsets))

        return transform_block


class ReducedObjective:
    """An objective in the free parameters. `last_point` is in all the parameters."""

    last_point: Point

    def __init__(self, objective: Objective, elimination: VariableElimination) -> None:
        self._objective, self._elimination = objective, elimination

    def __call__(self, free_params: Floats, information_type: InformationType) -> Point:
        """Evaluate the objective, and record its unreduced point."""
        params = self._elimination.expand_params(free_params)
        self.last_point = self._objective(params, information_type)
        return self._elimination.reduce_point(self.last_point)
