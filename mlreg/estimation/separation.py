"""The detection of separation.

An escape (see `Escape`) is a combination of a row's linear predictors along which its
log-likelihood never decreases. Its margin is its derivative along a parameter vector.
The data are separated if some vector has no negative margin and some positive ones.

Near the supremum, a separated escape is saturated: its remaining gain is almost zero.
So a separating vector is in the null space of the unsaturated escapes. That space is
normally {0}; otherwise a linear programme tests it for a separating vector.
"""

import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.blocks import Block, BlockSource
from mlreg.errors import SeparationError
from mlreg.estimation import cones, linalg
from mlreg.estimation.collinearity import ZERO_TOLERANCE, compute_orthogonalization
from mlreg.estimation.problem import (
    Designs,
    ParameterLayout,
    Problem,
    assemble_information,
)
from mlreg.likelihoods.outcomes import CategoricalLikelihood

#: At most this many entries of the constraint matrix are collected from Dask.
_MAX_CONSTRAINT_ENTRIES = 10_000_000
#: The number of rows from which the columns of a complete separation are identified.
_BOUNDARY_ROW_COUNT = 1000
#: Below this condition number, a Gram matrix has full rank without further analysis.
_FULL_RANK_CONDITION_NUMBER = 1e8


@dataclass(frozen=True, eq=False)
class Separation:
    """A separation that was detected in `problem` at `params`."""

    problem: Problem
    params: Floats
    #: A basis of the null space of the unsaturated escapes, as rows.
    null_vectors: Floats
    #: The separating directions in that basis. Each dominates the next.
    directions: Floats

    def mark_escapes(self, block: Block) -> Bools:
        """Return the mask of the positive margins, with shape (escapes, rows)."""
        is_nonzero, margins, _ = _compute_nonzero_margins(
            self.problem, self.params, block, self.null_vectors
        )
        is_positive = is_nonzero.copy()
        is_positive[is_nonzero] = cones.mark_positive_margins(margins, self.directions)
        return is_positive.T

    def restrict_support(self, designs: Designs, support: Bools | None) -> Bools:
        """Remove from `support` the outcomes whose probability tends to zero."""
        layout = self.problem.layout
        limits = partial(cones.compute_lexicographic_limits, self.directions)
        return restrict_support(layout, designs, self.null_vectors, limits, support)[0]


@dataclass(frozen=True)
class _ConstraintBatches:
    """A partial result: the constraint matrices of some blocks, with a size limit."""

    matrices: list[Floats]
    entry_count: int
    max_entry_count: float

    def __add__(self, other: _ConstraintBatches) -> _ConstraintBatches:
        entry_count, limit = self.entry_count + other.entry_count, self.max_entry_count
        if entry_count > limit:
            raise SeparationError(
                "Separation: the rows that are predicted perfectly or almost perfectly "
                f"give a linear programme with more than {limit:,} entries, the limit "
                "for Dask data. To identify the separating terms, fit the model to "
                "data.sample(frac=...).compute()."
            )
        return _ConstraintBatches(self.matrices + other.matrices, entry_count, limit)


@dataclass(frozen=True)
class _BoundaryRows:
    """A partial result: the rows with the largest remaining gains."""

    gains: Floats
    margins: Floats

    def __add__(self, other: _BoundaryRows) -> _BoundaryRows:
        gains = np.concatenate([self.gains, other.gains])
        margins = np.concatenate([self.margins, other.margins])
        indices = np.argsort(-gains)[:_BOUNDARY_ROW_COUNT]
        return _BoundaryRows(gains[indices], margins[indices])


def find_separation(
    problem: Problem, params: Floats, min_gain: float, subsample: BlockSource | None
) -> Separation | None:
    """Test for separation, given that escapes with a gain below `min_gain` saturate."""

    def has_saturated_escape(block: Block) -> bool:
        escapes = problem.compute_escapes(params, block)
        return any((gain < min_gain).any() for _, gain in escapes)

    if subsample is not None:
        subproblem = problem.replace_rows(subsample)
        if not len(_find_null_vectors(subproblem, params, min_gain)):
            return None
    if not problem.rows.has_matching_row(has_saturated_escape):
        return None
    if not len(null_vectors := _find_null_vectors(problem, params, min_gain)):
        return None
    mean_squares = _compute_escape_gram(problem, params).diagonal() / len(problem.rows)
    null_vectors = linalg.normalize_combinations(null_vectors, np.sqrt(mean_squares))
    constraints = collect_constraints(problem, params, null_vectors)
    if not len(directions := cones.find_separating_directions(constraints)):
        return None
    return Separation(problem, params, null_vectors, directions)


def collect_constraints(problem: Problem, params: Floats, vectors: Floats) -> Floats:
    """Return A: no row's likelihood decreases along ``u @ vectors`` if Au ≥ 0."""
    max_entry_count = np.inf if problem.rows.is_local else _MAX_CONSTRAINT_ENTRIES

    def collect_block(block: Block) -> _ConstraintBatches:
        _, margins, is_equality = _compute_nonzero_margins(
            problem, params, block, vectors
        )
        matrix = cones.deduplicate_rows(np.vstack([margins, -margins[is_equality]]))[0]
        return _ConstraintBatches([matrix], matrix.size, max_entry_count)

    matrices = problem.rows.map_reduce(collect_block).matrices
    return cones.deduplicate_rows(np.vstack(matrices))[0]


def find_separating_columns(
    problem: Problem, params: Floats, scales: Floats
) -> list[Hashable]:
    """Return the labels of columns sufficient for complete separation near `params`.

    It bisects on the number of columns, ordered by their contribution to the margins.
    """

    def select_boundary_rows(block: Block) -> _BoundaryRows:
        escapes = problem.compute_escapes(params, block)
        gains = np.max([gain for _, gain in escapes], axis=0)
        indices = np.argsort(-gains)[:_BOUNDARY_ROW_COUNT]
        block = block.take_rows(indices)
        margins = _compute_margins(problem, params, block, np.diag(1 / scales))
        return _BoundaryRows(gains[indices], margins)

    margins = problem.rows.map_reduce(select_boundary_rows).margins
    margins = margins.reshape(-1, len(scales))
    margins = margins[margins.any(axis=1)]  # The first and last outcomes have one cut.
    is_constant = np.ptp(np.abs(margins), axis=0) == 0
    is_constant &= np.ptp(margins / margins[:, [is_constant.argmax()]], axis=0) == 0
    contributions = np.abs(params) * scales * np.abs(margins).std(axis=0)
    order: Ints = np.argsort(-np.where(is_constant, np.inf, contributions))

    def has_separation(column_count: int) -> bool:
        constraints = margins[:, order[:column_count]]
        if not constraints.any(axis=1).all():
            return False
        constraints = cones.deduplicate_rows(constraints)[0]
        directions = cones.find_separating_directions(constraints)
        return bool(cones.mark_positive_margins(constraints, directions).all())

    columns = order[: bisect.bisect_left(range(len(order)), True, key=has_separation)]
    if not is_constant[columns].all():
        columns = columns[~is_constant[columns]]
    return [problem.layout.labels[j] for j in sorted(columns)]


def _compute_margins(
    problem: Problem, params: Floats, block: Block, vectors: Floats
) -> Floats:
    """Return the margins along `vectors`, with shape (rows, escapes, vectors)."""
    escapes, slices = problem.compute_escapes(params, block), problem.layout.slices
    margins = np.zeros((len(escapes), len(vectors), len(block)))
    for margin, escape in zip(margins, escapes, strict=True):
        for i, multiplier in escape.direction.items():
            margin += multiplier * block.designs[i].dot(vectors[:, slices[i]])
    return margins.transpose(2, 0, 1)


def _compute_nonzero_margins(
    problem: Problem, params: Floats, block: Block, vectors: Floats
) -> tuple[Bools, Floats, Bools]:
    """Compute the margins of the escapes with a nonzero margin along any vector.

    Return their mask, with shape (rows, escapes); a row of margins for each; and
    whether each is an equality: the likelihood decreases for a margin of either sign.
    """
    probe = linalg.draw_probe_weights(len(vectors))[None] @ vectors
    probe_margins = _compute_margins(problem, params, block, probe)[..., 0]
    is_nonzero = np.abs(probe_margins) > ZERO_TOLERANCE
    indices = np.flatnonzero(is_nonzero.any(axis=1))
    block, mask = block.take_rows(indices), is_nonzero[indices]
    margins = _compute_margins(problem, params, block, vectors)[mask]
    margins[np.abs(margins) < ZERO_TOLERANCE / (2 * len(vectors))] = 0
    gains = np.array([gain for _, gain in problem.compute_escapes(params, block)])
    return is_nonzero, margins, np.isinf(gains).T[mask]


def _compute_escape_gram(
    problem: Problem, params: Floats, min_gain: float = -np.inf
) -> Floats:
    """Return A′A, where the rows of A are the escapes with a gain ≥ `min_gain`."""

    def sum_block(block: Block) -> Floats:
        products: dict[tuple[int, int], Floats] = {}
        for direction, gain in problem.compute_escapes(params, block):
            is_included = gain >= min_gain
            for i, j in combinations_with_replacement(sorted(direction), 2):
                product = is_included * direction[i] * direction[j]
                products[i, j] = products.get((i, j), 0.0) + product
        unweighted_block = Block(block.y, block.designs, block.offsets)
        return assemble_information(problem.layout, unweighted_block, products)

    return problem.rows.map_reduce(sum_block)


def _find_null_vectors(problem: Problem, params: Floats, min_gain: float) -> Floats:
    """Return a basis of the null space of the unsaturated escapes, as rows."""
    mask = mark_escape_parameters(problem, params)
    if not mask.any():
        return np.zeros((0, len(mask)))
    gram = _compute_escape_gram(problem, params, min_gain)[np.ix_(mask, mask)]
    is_used = gram.diagonal() != 0
    condition_numbers = linalg.compute_condition_numbers(gram[np.ix_(is_used, is_used)])
    if condition_numbers.max(initial=0) < _FULL_RANK_CONDITION_NUMBER:
        indices = np.flatnonzero(~is_used)
        vectors: Floats = 1.0 * (indices[:, None] == np.arange(len(gram)))
    else:
        combinations, condition_numbers = compute_orthogonalization(gram)
        vectors = combinations[np.isinf(condition_numbers)]
    null_vectors = np.zeros((len(vectors), len(mask)))
    null_vectors[:, mask] = vectors
    return null_vectors


def find_redundant_parameters(problem: Problem) -> tuple[Bools, Floats]:
    """Find the parameters that no escape identifies, given the other parameters.

    Return their mask and null vectors, whose columns in the mask form the identity.
    Coefficients are marked before cut-points, which must remain free to stay ordered.
    """
    layout = problem.layout
    gram = _compute_escape_gram(problem, np.zeros(layout.size))
    sums_of_squares = problem.rows.map_reduce(
        lambda b: np.concatenate([x.compute_gram().diagonal() for x in b.designs])
    )
    # An orthogonalised column can be zero only up to rounding in the relevant rows.
    is_nonzero = gram.diagonal() > ZERO_TOLERANCE**2 * sums_of_squares
    order = np.roll(np.arange(layout.size), -layout.coefficient_count)
    order = order[is_nonzero[order]]
    is_redundant, vectors = ~is_nonzero, np.eye(layout.size)
    if len(order):
        indices = np.ix_(order, order)
        vectors[indices], condition_numbers = compute_orthogonalization(gram[indices])
        is_redundant[order] = np.isinf(condition_numbers)
    return is_redundant, vectors[is_redundant]


def mark_escape_parameters(problem: Problem, params: Floats) -> Bools:
    """Return the mask of the parameters whose linear predictor is in some escape."""
    first_row = problem.rows.prototype.take_rows(slice(1))
    mask = np.zeros(problem.layout.size, bool)
    for escape in problem.compute_escapes(params, first_row):
        for i in escape.direction:
            mask[problem.layout.slices[i]] = True
    return mask


def restrict_support(
    layout: ParameterLayout,
    designs: Designs,
    null_vectors: Floats,
    compute_limits: Callable[[Floats], Floats],
    support: Bools | None = None,
) -> tuple[Bools, Bools]:
    """Remove the outcomes whose probability tends to zero from a categorical support.

    `support` has shape (outcomes, rows), and is all true by default. The parameters
    diverge in the span of `null_vectors`. `compute_limits` maps rows of derivatives
    along those vectors to 0 (finite), ±∞ or NaN (dependent on the path).

    Return the new support, and the mask of the rows in which the probabilities within
    it depend on the path.
    """
    likelihood, row_count = layout.likelihood, designs[0].row_count
    assert isinstance(likelihood, CategoricalLikelihood)
    if support is None:
        support = np.ones((likelihood.n_outcomes, row_count), bool)

    def compute_derivatives(index: int | None, vectors: Floats, mask: Bools) -> Floats:
        shape = len(vectors), np.count_nonzero(mask)
        if index is None:
            return np.zeros(shape)
        design = designs[index]
        design = design if mask.all() else design.take_rows(np.flatnonzero(mask))
        values = design.dot(vectors[:, layout.slices[index]])
        return np.broadcast_to(np.reshape(values, (len(vectors), -1)), shape)

    # A random combination of the vectors selects the rows with a nonzero derivative.
    probe = linalg.draw_probe_weights(len(null_vectors))[None] @ null_vectors
    probe_values = {
        index: compute_derivatives(index, probe, np.ones(row_count, bool))[0]
        for index in (None, *range(len(designs)))
    }
    new_support, undetermined_pairs = support.copy(), []
    for first, second, index_a, index_b in likelihood.list_contrasts():
        mask = support[first] & support[second]
        mask &= np.abs(probe_values[index_a] - probe_values[index_b]) > ZERO_TOLERANCE
        if not mask.any():
            continue
        limits = np.zeros(row_count)
        terms = [compute_derivatives(i, null_vectors, mask) for i in (index_a, index_b)]
        limits[mask] = compute_limits((terms[0] - terms[1]).T)
        new_support[first] &= ~np.isneginf(limits)
        new_support[second] &= ~np.isposinf(limits)
        undetermined_pairs.append((first, second, np.flatnonzero(np.isnan(limits))))
    is_undetermined = np.zeros(row_count, bool)
    for first, second, rows in undetermined_pairs:
        is_undetermined[rows] |= new_support[first, rows] & new_support[second, rows]
    return new_support, is_undetermined
