"""Polyhedral cones: {u : Au ≥ 0}, and the nonnegative combinations of rays."""

import numpy as np
lazy from scipy import optimize

from mlreg._typing import Bools, Floats, Ints
from mlreg.errors import ConvergenceError

#: The threshold for a positive margin. The feasibility tolerance of HiGHS is 1e-7.
_MARGIN_TOLERANCE = 1e-6
#: Constraint generation adds at most this many constraints in each iteration.
_CONSTRAINT_BATCH_SIZE = 500
#: The square root of the L1 penalty on the weights in `nnls`.
_NNLS_PENALTY_ROOT = 1e-6


def normalize_rows(vectors: Floats) -> Floats:
    """Scale each nonzero row to a maximum norm of 1."""
    return vectors / np.abs(vectors).max(axis=1, keepdims=True)


def deduplicate_rows(vectors: Floats) -> tuple[Floats, Ints]:
    """Return the nonzero rows of distinct direction, and the inverse indices."""
    hash_weights = np.random.default_rng(0).random(vectors.shape[1:])
    hashes = normalize_rows(vectors).round(11) @ hash_weights
    _, indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return vectors[indices], inverse


def find_separating_directions(constraints: Floats) -> Floats:
    """Return vectors u that maximise the number of rows a of A with a′u > 0.

    Each u satisfies a′u ≥ 0 in the rows that have no margin from the preceding ones,
    so a sum with rapidly decreasing weights satisfies Au ≥ 0.
    """
    remaining_rows = normalize_rows(constraints)
    directions = np.zeros((0, constraints.shape[1]))
    while len(remaining_rows):
        direction = _maximize_over_cone(remaining_rows.mean(axis=0), remaining_rows)
        is_positive = mark_positive_margins(remaining_rows, direction[None])
        if not is_positive.any():
            break
        remaining_rows = remaining_rows[~is_positive]
        directions = np.vstack([directions, direction])
    return directions


def mark_positive_margins(constraints: Floats, directions: Floats) -> Bools:
    """Return the mask of the rows a with a′u > 0 for some u in `directions`."""
    min_margins = _MARGIN_TOLERANCE * np.abs(constraints).max(axis=1, keepdims=True)
    return np.asarray((constraints @ directions.T > min_margins).any(axis=1))


def compute_lexicographic_limits(directions: Floats, vectors: Floats) -> Floats:
    """Return ±∞ by the sign of each row's first nonzero margin, or 0 if all are 0."""
    margins = vectors @ directions.T
    min_margins = _MARGIN_TOLERANCE * np.abs(vectors).max(axis=1, keepdims=True)
    is_nonzero = np.abs(margins) > min_margins
    leading_margins = margins[np.arange(len(vectors)), is_nonzero.argmax(axis=1)]
    return np.where(is_nonzero.any(axis=1), np.copysign(np.inf, leading_margins), 0)


def _maximize_over_cone(objective: Floats, constraints: Floats) -> Floats:
    """Maximise ``objective @ u`` over Au ≥ 0 and |u| ≤ 1, by constraint generation."""
    is_included = np.zeros(len(constraints), bool)
    is_included[:: -(-len(constraints) // _CONSTRAINT_BATCH_SIZE)] = True
    while True:
        matrix, rhs = -constraints[is_included], np.zeros(is_included.sum())
        result = optimize.linprog(-objective, matrix, rhs, bounds=(-1, 1))
        # u = 0 is feasible and the box is bounded, so only status 0 (optimal) is valid.
        if result.status:
            raise ConvergenceError(
                f"The check for separation failed: linprog returned status "
                f"{result.status} ({result.message}). Rescale columns that have "
                "extreme values, or merge rare levels."
            )
        margins = np.where(is_included, 0, constraints @ result.x)
        if not len(violated_rows := np.flatnonzero(margins < -1e-9)):
            return result.x
        violated_rows = violated_rows[np.argsort(margins[violated_rows])]
        is_included[violated_rows[:_CONSTRAINT_BATCH_SIZE]] = True


def mark_cone_members(rays: Floats, points: Floats) -> Bools:
    """Return the mask of the `points` that are nonnegative combinations of `rays`.

    The projection of one point is a certificate that classifies many others: a face of
    the cone that contains it, or a separating hyperplane.
    """
    is_member, pending_indices = np.zeros(len(points), bool), np.arange(len(points))
    while len(pending_indices):
        point, candidates = points[pending_indices[0]], points[pending_indices]
        if (weights := _project_onto_cone(rays, point)) is None:
            is_inside = -point @ _maximize_over_cone(-point, rays) <= _MARGIN_TOLERANCE
            is_decided = np.zeros(len(pending_indices), bool)
        else:
            normal = point - weights @ rays
            distance = np.linalg.norm(normal)
            if is_inside := distance <= _MARGIN_TOLERANCE:
                face = rays[weights > 0]
                projections = (candidates @ np.linalg.pinv(face)).clip(min=0) @ face
                errors = np.abs(projections - candidates).max(axis=1)
                is_decided = errors <= _MARGIN_TOLERANCE
            else:
                is_decided = candidates @ normal > _MARGIN_TOLERANCE * distance
        is_decided[0] = True
        is_member[pending_indices[is_decided]] = is_inside
        pending_indices = pending_indices[~is_decided]
    return is_member


def _project_onto_cone(rays: Floats, point: Floats) -> Floats | None:
    """Return the weights of the nearest point in the cone, or None if `nnls` fails.

    `nnls` can return a suboptimal point without an error, when rounding admits a ray
    whose gradient is zero. A small penalty makes those gradients negative, and the
    Karush–Kuhn–Tucker conditions are then checked.
    """
    matrix = np.vstack([rays.T, np.full(len(rays), _NNLS_PENALTY_ROOT)])
    rhs = np.append(point, -_NNLS_PENALTY_ROOT)
    try:
        weights: Floats = optimize.nnls(matrix, rhs, maxiter=100 * len(rays))[0]
    except RuntimeError:  # `nnls` reached `maxiter`.
        return None
    residual = point - weights @ rays
    distance, gradient = np.linalg.norm(residual), rays @ residual
    violation = np.where(weights > 0, np.abs(gradient), gradient).max()
    is_optimal = distance <= _MARGIN_TOLERANCE or violation <= 1e-9 * distance
    return weights if is_optimal else None


def compute_whitening(rays: Floats) -> Floats:
    """Return the W that makes the columns of ``rays @ W`` orthonormal, by the SVD.

    The tolerances of this module are angles, which require such coordinates.
    """
    is_wide = len(rays) < rays.shape[1]
    _, singular_values, axes = np.linalg.svd(rays, full_matrices=is_wide)
    scales = np.pad(singular_values, (0, len(axes) - len(singular_values)))
    return np.asarray(axes.T / np.maximum(scales, 1e-10 * scales[0]))


def find_cone_generators(rays: Floats) -> Floats:
    """Return a small subset of `rays` that generates the same cone."""
    rays = np.random.default_rng(0).permutation(rays)
    whitened_rays = normalize_rows(rays @ compute_whitening(rays))
    start = 2 * rays.shape[1]
    is_retained = np.arange(len(rays)) < start
    while start < len(rays):
        batch = slice(start, start := 2 * start)
        is_retained[batch] = ~mark_cone_members(
            whitened_rays[is_retained], whitened_rays[batch]
        )
    return rays[is_retained]
