"""Hypotheses and nested models, as linear constraints on the parameters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice, product
from typing import Self

import numpy as np
import scipy

from mlreg._typing import Bools, Floats, RowValues
from mlreg.compute.blocks import Block
from mlreg.compute.design_matrix import DesignMatrix
from mlreg.errors import DataError, MLRegError, format_values
from mlreg.estimation.collinearity import ZERO_TOLERANCE, Basis, apply_bases, find_bases
from mlreg.estimation.linalg import (
    VariableElimination,
    compute_column_scales,
    draw_probe_weights,
)
from mlreg.estimation.newton import mark_active_bounds
from mlreg.estimation.problem import (
    InformationType,
    ParameterLayout,
    Problem,
    evaluate_objective,
)
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.inference.covariance import Covariance
from mlreg.inference.hypothesis_parser import Hypothesis, format_label
from mlreg.inference.wald import UntestableError, compute_wald_statistic
from mlreg.likelihoods.base import SCALES

#: The relative error of solving a hypothesis for one parameter.
_SOLVE_TOLERANCE = 1e-13
#: A column is in a span if its relative residual is at most this.
_SPAN_TOLERANCE = 1e-7
#: A loading below this fraction of its column's norm is rounding error.
_LOADING_TOLERANCE = 1e-10
#: The maximum number of value combinations for the full model's additional parameters.
_MAX_CANDIDATE_COUNT = 81


@dataclass(frozen=True, eq=False)
class Constraint:
    """Linearly independent restrictions that are identified by the design."""

    #: The restrictions on the original parameters, on the predictor scale.
    original: Hypothesis
    #: The restrictions on the working parameters. None if a coefficient diverges.
    working: Hypothesis | None = None
    #: The bound at which each parameter is fixed, by original parameter index.
    boundary: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def from_hypothesis(
        cls, coefficients: Coefficients, hypothesis: Hypothesis
    ) -> Self:
        """Add the working form of independent restrictions on the predictor scale."""
        if not coefficients.is_estimable(hypothesis.matrix).all():
            return cls(hypothesis)
        matrix = coefficients.basis.transform_combinations(hypothesis.matrix)
        return cls(hypothesis, replace(hypothesis, matrix=matrix))

    @classmethod
    def from_zero_mask(cls, coefficients: Coefficients, is_zero: Bools) -> Self:
        """Set the `is_zero` parameters to zero. Under collinearity, `df` may be 0."""
        names = map(format_label, compress(coefficients.layout.labels, is_zero))
        labels = tuple(f"{name} = 0" for name in names)
        matrix, term_rows = np.eye(len(is_zero))[is_zero], tuple(range(len(labels)))
        hypothesis = Hypothesis(matrix, np.zeros(len(labels)), labels, term_rows)
        hypothesis = _reduce_to_identified_rows(coefficients, hypothesis)
        return cls.from_hypothesis(coefficients, hypothesis)

    @property
    def df(self) -> int:
        """The number of restrictions."""
        return len(self.original.matrix)

    def create_error(self, reason: str) -> UntestableError:
        """Return an error that gives the hypothesis and `reason`."""
        return UntestableError(reason, self.original.labels)

    def check_interior(self, test_name: str) -> None:
        """Raise an error if the hypothesis fixes a parameter at a bound."""
        if self.boundary:
            raise self.create_error(
                f"it puts a parameter on a bound, where the {test_name} statistic is "
                "not χ². lr_test allows for the bound, but has no robust form."
            )


def build_constraint(
    coefficients: Coefficients, hypothesis: Hypothesis, linearize: bool = False
) -> Constraint:
    """Convert `hypothesis` from the reported scale to the predictor scale.

    With `linearize`, a row that is nonlinear on the predictor scale is linearised at
    the estimate, which suffices for a Wald test. Otherwise such a row is an error.
    """
    layout, labels = coefficients.layout, hypothesis.labels
    reduced = _isolate_fixed_parameters(layout, hypothesis.drop_redundant_rows())
    boundary: dict[int, float] = {}
    for restriction in zip(reduced.matrix, reduced.values, reduced.labels, strict=True):
        boundary |= _find_boundary(layout, *restriction)
    reduced = _reduce_to_identified_rows(coefficients, reduced)
    if not len(reduced.matrix):
        raise UntestableError("other columns span those of this term.", labels)
    matrix, values = reduced.matrix.copy(), reduced.values.copy()
    for i in np.flatnonzero(matrix[:, list(layout.scales)].any(axis=1)):
        if bounds := [bound for j, bound in boundary.items() if matrix[i, j]]:
            values[i] = bounds[0]
        elif converted_row := _convert_to_predictor_scale(layout, matrix[i], values[i]):
            matrix[i], values[i] = converted_row
        elif linearize:
            matrix[i], values[i] = _linearize_row(coefficients, matrix[i], values[i])
        else:
            raise UntestableError(
                "a bounded parameter can be set to a constant, or to a "
                "multiple of another positive one. Otherwise, use wald_test.",
                reduced.labels,
            )
    hypothesis = Hypothesis(matrix, values, labels)
    constraint = Constraint.from_hypothesis(coefficients, hypothesis)
    return replace(constraint, boundary=boundary)


def compute_constraint_wald_statistic(
    coefficients: Coefficients, covariance: Covariance, constraint: Constraint
) -> float:
    """Return the Wald χ² of `constraint`, or raise an error if it is undefined."""
    check_dispersion(coefficients)
    constraint.check_interior("Wald")
    if (hypothesis := constraint.working) is None:
        raise constraint.create_error(
            "under separation it involves a coefficient with no finite estimate, and "
            "so has no Wald test. Use the LR test, or Firth's penalty in a Logit."
        )
    if hypothesis.matrix[:, coefficients.is_at_bound].any():
        raise constraint.create_error(
            "an estimate in it lies on a bound, and so has no standard error for a "
            "Wald test. The LR and LM tests do not require one."
        )
    if covariance.is_undefined_for(hypothesis.matrix).any():
        raise constraint.create_error(
            "it depends on a row with a hat value of 1, for which "
            f"{covariance.cov_type} has no variance. Merge that row's level with "
            "another, or omit the row."
        )
    return compute_wald_statistic(
        coefficients.working_params, covariance.matrix, hypothesis, covariance.max_rank
    )


def check_dispersion(coefficients: Coefficients) -> None:
    """Raise an error if the fit is perfect, so that its dispersion is zero."""
    if coefficients.layout.likelihood.dispersion and coefficients.is_at_bound.all():
        raise MLRegError(
            "The fit is perfect: σ² is zero, so tests and intervals are undefined."
        )


def get_parameter_bounds(layout: ParameterLayout, index: int) -> tuple[float, float]:
    """Return the lower and upper bounds of a parameter, on the predictor scale."""
    if index in layout.ranges:
        return layout.ranges[index][:2]
    is_coefficient = index < layout.coefficient_count
    return layout.likelihood.bounds if is_coefficient else (-np.inf, np.inf)


def _get_reported_bounds(layout: ParameterLayout, index: int) -> Floats:
    bounds = np.array(get_parameter_bounds(layout, index))
    scale = layout.scales.get(index)
    return bounds if scale is None else scale.to_parameter(bounds)


def _reduce_to_identified_rows(
    coefficients: Coefficients, hypothesis: Hypothesis
) -> Hypothesis:
    """Replace the unidentified `term_rows` by their identified combinations.

    A row is identified if it is orthogonal to the design's null space. Any other
    unidentified row is an error.
    """
    matrix, null_vectors = hypothesis.matrix, coefficients.null_vectors
    if not len(null_vectors) or not len(matrix):
        return hypothesis
    row_scales = np.abs(matrix / coefficients.basis.column_scales).max(axis=1)
    projections = (matrix / row_scales[:, None]) @ null_vectors.T
    is_nonzero = np.abs(projections) > ZERO_TOLERANCE
    if (is_identified := ~is_nonzero.any(axis=1)).all():
        return hypothesis
    for i in np.setdiff1d(np.flatnonzero(~is_identified), hypothesis.term_rows):
        aliased_labels = compress(coefficients.layout.labels, coefficients.is_aliased)
        raise UntestableError(
            f"it depends on {format_values(compress(aliased_labels, is_nonzero[i]))}, "
            "which was dropped as collinear, so it is not identified. Remove the "
            "redundant term from the model.",
            hypothesis.labels[i : i + 1],
        )
    left_vectors, singular_values, _ = scipy.linalg.svd(projections[~is_identified])
    rank = (singular_values > ZERO_TOLERANCE).sum()
    weights = left_vectors[:, rank:].T / row_scales[~is_identified]
    matrix = np.vstack([matrix[is_identified], weights @ matrix[~is_identified]])
    values = np.append(hypothesis.values[is_identified], np.zeros(len(weights)))
    return Hypothesis(matrix, values, hypothesis.labels)


def _isolate_fixed_parameters(
    layout: ParameterLayout, hypothesis: Hypothesis
) -> Hypothesis:
    """Give each bounded parameter that `hypothesis` fixes a separate unit row.

    Thus ``a = b, b = 0`` becomes ``a = 0, b = 0``, where both bounds are explicit.
    """
    matrix, values = hypothesis.matrix.copy(), hypothesis.values.copy()
    is_isolated = np.zeros(len(matrix), bool)
    for j in (j for j in layout.ranges if matrix[:, j].any()):
        unit_row = (np.arange(layout.size) == j).astype(float)
        weights = np.linalg.lstsq(matrix.T, unit_row)[0]
        if np.abs(weights @ matrix - unit_row).max() > _SOLVE_TOLERANCE:
            continue
        weights[np.abs(weights) < _SOLVE_TOLERANCE * np.abs(weights).max()] = 0
        value, row_index = weights @ values, np.argmax(np.abs(weights) * ~is_isolated)
        for bound in _get_reported_bounds(layout, j):
            if abs(value - bound) <= _SOLVE_TOLERANCE * np.abs(weights * values).sum():
                value = bound
        values -= matrix[:, j] * value
        matrix[:, j] = 0
        matrix[row_index], values[row_index] = unit_row, value
        is_isolated[row_index] = True
    return replace(hypothesis, matrix=matrix, values=values)


def _find_boundary(
    layout: ParameterLayout, row: Floats, value: float, label: str
) -> dict[int, float]:
    """Return the predictor-scale bound at which `row` fixes a parameter, if any.

    A value outside the range is an error, and so is a bound of a closed form, where
    the likelihood is degenerate.
    """
    if np.count_nonzero(row) > 1:
        return {}
    (j,) = np.flatnonzero(row).tolist()
    (low, high), value = _get_reported_bounds(layout, j), value / row[j]
    if low < value < high:
        return {}
    has_boundary = j in layout.ranges and not layout.likelihood.closed_form
    if has_boundary and value in (low, high):
        return {j: get_parameter_bounds(layout, j)[int(value == high)]}
    raise UntestableError(
        f"the tests require a value of {format_label(layout.labels[j])} "
        f"{'' if has_boundary else 'strictly '}between {low:g} and {high:g}.",
        (label,),
    )


def _convert_to_predictor_scale(
    layout: ParameterLayout, row: Floats, value: float
) -> tuple[Floats, float] | None:
    """Rewrite ``a = 2`` as ``log a = log 2``, and ``a = 2*b`` likewise, if possible."""
    indices, signs = np.flatnonzero(row).tolist(), np.sign(row)
    if len(indices) == 1:
        (j,) = indices
        return np.abs(signs), layout.scales[j].to_predictor(value / row[j])
    is_log_scale = all(layout.scales.get(j) == SCALES["positive"] for j in indices)
    if is_log_scale and len(indices) == 2 and not value and not signs.sum():
        return signs, -float(signs[indices] @ np.log(np.abs(row[indices])))
    return None


def _linearize_row(
    coefficients: Coefficients, row: Floats, value: float
) -> tuple[Floats, float]:
    params, is_used = coefficients.predictor_scale_params, row != 0
    if not np.isfinite(params[is_used]).all():
        return row, value  # The Wald test raises an error for a non-finite estimate.
    params = np.where(is_used, params, 0)
    gradient = row * coefficients.layout.compute_scale_derivatives(params)
    residual = row[is_used] @ coefficients.reported_params[is_used] - value
    return gradient, gradient[is_used] @ params[is_used] - residual


def build_nesting_constraint(
    small_fit: Solution, large_fit: Solution, description: str
) -> Constraint:
    """Return the restrictions that reduce `large_fit` to `small_fit`.

    Raise a `DataError` if the models are not nested.
    Nesting depends on the spans of the designs, not on the column names. `description`
    labels the hypothesis if it can't be expressed as fixed parameters.
    """
    inner, outer = small_fit.original_problem, large_fit.original_problem
    if (inner.penalty is None) != (outer.penalty is None):
        raise _create_nesting_error("only one has Firth's penalty")
    if len(inner.rows) != len(outer.rows):
        reason = f"one has {len(inner.rows):,} rows and the other {len(outer.rows):,}"
        raise _create_row_mismatch_error(reason)
    (inner, _), (outer, basis) = map(
        _build_full_working_problem, (small_fit, large_fit)
    )
    inner.rows.map_reduce_pairs(outer.rows, _check_same_rows)
    loadings, shift = _fit_embedding(inner, outer)
    fixed_params = _find_fixed_params(small_fit, inner, outer, loadings, shift)
    if inner.layout.size == outer.layout.size:
        raise DataError("The two models are the same, so there is nothing to test.")
    matrix = _compute_left_null_space(loadings, basis.column_scales[basis.is_retained])
    labels = _label_fixed_params(small_fit, large_fit, basis.to_original(fixed_params))
    if shift.any() or len(labels) != len(matrix):
        labels = ()
    shift = shift + fixed_params
    working_hypothesis = Hypothesis(matrix, matrix @ shift, labels or (description,))
    boundary = {
        int(np.flatnonzero(basis.is_retained)[j]): shift[j]
        for j in np.flatnonzero(mark_active_bounds(outer.layout.ranges, shift))
        if not loadings[j].any()
    }
    if not basis.is_identity:
        unit_vectors = np.eye(len(basis.is_retained))
        matrix = matrix @ np.array([*map(basis.to_working, unit_vectors)]).T
    original_hypothesis = replace(working_hypothesis, matrix=matrix)
    if large_fit.separation_filter is None:
        return Constraint(original_hypothesis, working_hypothesis, boundary)
    constraint = Constraint.from_hypothesis(large_fit.coefficients, original_hypothesis)
    return replace(constraint, boundary=boundary)


def _build_full_working_problem(solution: Solution) -> tuple[Problem, Basis]:
    """Return the unpenalised problem in working columns, with any separated rows."""
    if solution.separation_filter is None:
        problem = replace(solution.working_problem, penalty=None)
        return problem, solution.coefficients.basis
    bases = find_bases(solution.original_problem)
    return apply_bases(solution.original_problem, bases), Basis.from_bases(bases)


def _check_same_rows(a: Block, b: Block) -> None:
    if not np.array_equal(a.y, b.y, equal_nan=True):
        raise _create_row_mismatch_error("their responses differ")
    if not np.allclose(a.apply_weights(1.0), b.apply_weights(1.0), rtol=1e-12, atol=0):
        raise _create_row_mismatch_error("their weights differ")


def _fit_embedding(inner: Problem, outer: Problem) -> tuple[Floats, Floats]:
    """Return A and c such that `outer` at Aγ + c has the predictors of `inner` at γ.

    They are the joint least-squares fit of the inner designs and offsets on the outer
    designs. A predictor that `inner` lacks is zero. In the functions below, `a` and `b`
    are blocks of `inner` and `outer` with the same rows.
    """
    inner_keys, outer_keys = _list_predictor_keys(inner), _list_predictor_keys(outer)
    if not set(inner_keys) <= set(outer_keys):
        raise _create_nesting_error("their likelihoods differ")
    outer_indices = [outer_keys.index(key) for key in inner_keys]
    inner_slices, outer_slices = inner.layout.slices, outer.layout.slices
    # A shift-invariant likelihood depends only on the differences of its predictors.
    projection = np.eye(len(outer_keys))
    projection -= outer.likelihood.shift_invariant / len(outer_keys)

    def project_predictors(predictors: Iterable[RowValues], row_count: int) -> Floats:
        return projection @ [np.broadcast_to(eta, row_count) for eta in predictors]

    def align_predictors(inner_predictors: Sequence[RowValues]) -> list[RowValues]:
        by_outer_index = dict(zip(outer_indices, inner_predictors, strict=True))
        return [by_outer_index.get(j, 0.0) for j in range(len(outer_keys))]

    def subtract_offsets(a: Block, b: Block) -> Floats:
        left, right = ([0.0 if o is None else o for o in x.offsets] for x in (a, b))
        differences = map(np.subtract, align_predictors(left), right, strict=True)
        return project_predictors(differences, len(a))

    def sum_products(a: Block, b: Block) -> tuple[Floats, Floats, Floats]:
        gram = np.zeros((outer.layout.size, outer.layout.size))
        cross_gram = np.zeros((outer.layout.size, inner.layout.size + 1))
        for j, k in np.argwhere(projection).tolist():
            multiply = b.designs[j].compute_cross_product
            row_slice, weight = outer_slices[j], projection[j, k]
            gram[row_slice, outer_slices[k]] = weight * multiply(b.designs[k], 1.0)
            if k in outer_indices:
                i = outer_indices.index(k)
                cross_gram[row_slice, inner_slices[i]] = weight * multiply(
                    a.designs[i], 1.0
                )
        offsets = subtract_offsets(a, b)
        products = map(DesignMatrix.transpose_dot, b.designs, offsets, strict=True)
        cross_gram[:, -1] = np.concatenate(list(products))
        squares = [design.compute_gram().diagonal() for design in a.designs]
        return gram, cross_gram, np.concatenate([*squares, [(offsets**2).sum()]])

    gram, cross_gram, squared_norms = inner.rows.map_reduce_pairs(
        outer.rows, sum_products
    )
    embedding, norms = np.linalg.solve(gram, cross_gram), np.sqrt(squared_norms)
    magnitudes = np.abs(embedding) * compute_column_scales(gram)[:, None]
    embedding[magnitudes < _LOADING_TOLERANCE * norms] = 0
    loadings, shift = embedding[:, :-1], embedding[:, -1]
    # A random combination of the columns is outside the span if any column is.
    probe = draw_probe_weights(len(norms) - 1) / norms[:-1]

    def sum_squared_residuals(a: Block, b: Block) -> Floats:
        def predict_outer(params: Floats) -> Floats:
            no_offsets = [None] * len(b.designs)
            eta = outer.layout.compute_predictors(params, b.designs, no_offsets)
            return project_predictors(eta, len(b))

        eta = inner.layout.compute_predictors(probe, a.designs, [None] * len(a.designs))
        inner_eta = project_predictors(align_predictors(eta), len(a))
        design_residuals = inner_eta - predict_outer(loadings @ probe)
        offset_residuals = subtract_offsets(a, b) - predict_outer(shift)
        return np.array([(design_residuals**2).sum(), (offset_residuals**2).sum()])

    residual_sums = inner.rows.map_reduce_pairs(outer.rows, sum_squared_residuals)
    if residual_sums[0] > _SPAN_TOLERANCE**2:
        reason = "the smaller model has a term that the larger does not span"
        raise _create_nesting_error(reason)
    if residual_sums[1] > _SPAN_TOLERANCE**2 * max(squared_norms[-1], 1e-12):
        raise _create_nesting_error("their offsets or variance weights differ")
    return loadings, shift


def _list_predictor_keys(problem: Problem) -> list[int | str]:
    return [*range(problem.likelihood.n_predictors), *problem.likelihood.ancillary]


def _find_fixed_params(
    small_fit: Solution, inner: Problem, outer: Problem, loadings: Floats, shift: Floats
) -> Floats:
    """Return the increment to `shift` that equates the likelihoods, or raise an error.

    Each ancillary parameter that only `outer` has is tried at a predictor of zero and
    at its bounds.
    """
    params: Floats = np.zeros(inner.layout.size)
    if small_fit.separation_filter is None:
        params = np.nan_to_num(small_fit.point.params, posinf=0, neginf=0)
    expected = evaluate_objective(inner, params, InformationType.OBSERVED)
    scales = compute_column_scales(expected.information)
    tolerances = 1e-5 * np.sqrt(1 + abs(expected.value)) * scales
    candidates = {
        j: [0.0] * (low < 0 < high) + [*filter(np.isfinite, (low, high))]
        for j, (low, high, _) in outer.layout.ranges.items()
        if not loadings[j].any()
    }
    for values in islice(product(*candidates.values()), _MAX_CANDIDATE_COUNT):
        fixed_params = np.zeros(outer.layout.size)
        fixed_params[list(candidates)] = values
        outer_params = loadings @ params + shift + fixed_params
        actual = evaluate_objective(outer, outer_params, InformationType.NONE)
        # Two links can agree in value at a predictor of zero, but not in derivative.
        gradient_errors = np.abs(expected.gradient - actual.gradient @ loadings)
        is_mismatch = (gradient_errors > tolerances).any()
        if np.isclose(expected.value, actual.value, 1e-8) and not is_mismatch:
            return fixed_params
    keys = _list_predictor_keys(outer)
    for i in outer.likelihood.get_ranges():
        if not outer.layout.is_scalar[i] and keys[i] not in _list_predictor_keys(inner):
            raise DataError(
                "The smaller model is not nested at finite coefficients for "
                f"{keys[i]!r}. Test it against a fit in which {keys[i]!r} is constant."
            )
    raise _create_nesting_error("their likelihoods differ")


def _compute_left_null_space(loadings: Floats, scales: Floats) -> Floats:
    """Return independent rows R with R @ `loadings` = 0, by Gaussian elimination."""
    if not loadings.shape[1]:
        return np.eye(len(loadings))
    zeros = np.zeros(loadings.shape[1])
    elimination = VariableElimination.from_constraints(loadings.T, zeros, scales)
    matrix = np.eye(len(loadings))[elimination.free]
    matrix[:, elimination.dependent] = elimination.multipliers.T
    return matrix


def _label_fixed_params(
    small_fit: Solution, large_fit: Solution, params: Floats
) -> tuple[str, ...]:
    """Label the parameters only in `large_fit`, if it has all of `small_fit`'s."""
    shared_labels = set(small_fit.original_problem.layout.labels)
    layout = large_fit.original_problem.layout
    values = layout.to_reported_scale(params)
    labels = tuple(
        f"{format_label(label)} = {value:g}"
        for label, value in zip(layout.labels, values, strict=True)
        if label not in shared_labels
    )
    return labels if len(labels) == layout.size - len(shared_labels) else ()


def _create_row_mismatch_error(reason: str) -> DataError:
    return DataError(
        f"The two results are not on the same rows and response: {reason}. Missing "
        "values are the usual cause; update() on the larger keeps its rows."
    )


def _create_nesting_error(reason: str) -> DataError:
    return DataError(
        f"The two models are not nested: {reason}. aic and bic compare such models, if "
        "both are discrete or both continuous, and neither is penalised."
    )
