"""The delta method: Var(f(θ)) ≈ ∇f′ V ∇f, with Wald intervals on a link scale."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, Self

import numpy as np
import scipy
lazy from scipy.optimize.elementwise import bracket_root, find_root

from mlreg._typing import Bools, Floats, Ints
from mlreg.compute.parallel import track_progress
from mlreg.errors import MLRegError
from mlreg.estimation.linalg import draw_probe_weights
from mlreg.estimation.problem import DEFAULT_TOLERANCE, ParameterLayout
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.inference import wald
from mlreg.inference.covariance import Covariance
from mlreg.inference.derivatives import differentiate_pointwise
from mlreg.inference.fitted_values import differentiate_mean, evaluate_mean
from mlreg.inference.likelihood_tests import ProfileLikelihood
from mlreg.likelihoods.base import SCALES, Likelihood, PredictorRange, Scale

#: Maps an unbounded predictor to each estimate of a table.
type IntervalScale = Scale | InverseLinkScale | ElementwiseScale
#: Maps all the parameters to a vector of values.
type _VectorFunction = Callable[[Floats], Floats]

_IDENTITY_SCALE = SCALES["real"]
#: Functions are differentiated over a range of this many standard errors.
_DIFFERENTIATION_RANGE = 16.0
#: Replaces an undefined standard error as the unit of a finite-difference step.
_DEFAULT_STEP_UNIT = 1e-3
#: The distances from the estimate at which a function is evaluated to find its range.
_PROBE_DISTANCES = np.geomspace(1e-1, 1e15, 17)
#: A function that exceeds this magnitude at a probe is treated as unbounded.
_UNBOUNDED_MAGNITUDE = 1e12
#: A log or logit scale requires monotonicity over this many standard errors.
_MONOTONE_DISTANCE = 6.0
#: The relative change along a null vector above which a function is not estimable.
_FUNCTION_NULL_TOLERANCE = 1e-9
#: The loading on a null vector above which a linear combination is aliased.
_LINEAR_NULL_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class InverseLinkScale:
    """The mean as a function of the linear predictor η.

    `predictors` has a column for each estimate: a starting value for η, then the
    ancillary predictors, which are fixed.
    """

    likelihood: Likelihood
    predictors: Floats

    def to_parameter(self, eta: Floats) -> Floats:
        """Return the mean at `eta`."""
        return evaluate_mean(self.likelihood, [eta, *self.predictors[1:]])[0]

    def first_derivative(self, eta: Floats) -> Floats:
        """Return the derivative of the mean with respect to `eta`."""
        predictors = [eta, *self.predictors[1:]]
        return np.ravel(differentiate_mean(self.likelihood, predictors, False).score[0])

    def to_predictor(self, means: Floats) -> Floats:
        """Solve μ(η) = `means` by Chandrupatla's method; NaN if there is no root."""

        def compute_residual(eta: Floats, target: Floats, *ancillary: Floats) -> Floats:
            # The solver passes any subset of the estimates, in any shape.
            predictors = list(map(np.ravel, np.broadcast_arrays(eta, *ancillary)))
            mean = evaluate_mean(self.likelihood, predictors)
            return mean.reshape(eta.shape) - target

        start = np.where(np.isfinite(self.predictors[0]), self.predictors[0], 0)
        half_width, args = 0.1 * np.abs(start) + 1e-3, (means, *self.predictors[1:])
        low, high = start - half_width, start + half_width
        bracket_result = bracket_root(
            compute_residual, low, high, args=args, maxiter=80
        )
        root = find_root(compute_residual, bracket_result.bracket, args=args)
        return np.where(root.success, root.x, np.nan)


@dataclass(frozen=True, eq=False)
class ElementwiseScale:
    """A separate scale for each estimate, multiplied by a constant."""

    scales: Sequence[IntervalScale]
    multipliers: Floats

    def to_parameter(self, eta: Floats) -> Floats:
        """Return the estimates at `eta`."""
        return self.multipliers * self._apply_method("to_parameter", eta)

    def first_derivative(self, eta: Floats) -> Floats:
        """Return the derivative of `to_parameter`."""
        return self.multipliers * self._apply_method("first_derivative", eta)

    def to_predictor(self, values: Floats) -> Floats:
        """Return the inverse of `to_parameter`."""
        return self._apply_method("to_predictor", values / self.multipliers)

    def _apply_method(self, method_name: str, arguments: Floats) -> Floats:
        scale_arguments = zip(self.scales, arguments[:, None], strict=True)
        return np.concatenate(
            [getattr(scale, method_name)(x) for scale, x in scale_arguments]
        )


def create_mean_scale(
    likelihood: Likelihood, predictors: Floats, outcome_count: int
) -> IntervalScale:
    """Return the link scale of the mean: the logit, if the model has no single link."""
    if outcome_count > 1 or likelihood.bounds == (0, 1):
        return SCALES["unit"]
    if likelihood.n_predictors > 1:
        return _IDENTITY_SCALE
    return InverseLinkScale(likelihood, predictors)


def create_parameter_scale(layout: ParameterLayout) -> ElementwiseScale:
    """Return each parameter's predictor scale, truncated at its bounds."""
    scales = [layout.scales.get(i, _IDENTITY_SCALE) for i in range(layout.size)]
    for index, bounds in enumerate(layout.get_predictor_bounds().T):
        if np.isfinite(bounds).any():
            scales[index] = _create_truncated_scale(*bounds)
    return ElementwiseScale(scales, np.ones(layout.size))


def combine_scales(scale: IntervalScale | None, matrix: Floats) -> IntervalScale | None:
    """Return each `matrix` row's scale, which is the identity for a sum of values."""
    if scale is None:
        return None
    scales: list[IntervalScale] = [_IDENTITY_SCALE] * len(matrix)
    multipliers = np.ones(len(matrix))
    for index, weights in enumerate(matrix):
        if len(rows := np.flatnonzero(weights)) == 1:
            scales[index] = _select_row_scale(scale, int(rows[0]))
            multipliers[index] = weights[rows[0]]
    if all(row_scale is _IDENTITY_SCALE for row_scale in scales):
        return None
    return ElementwiseScale(scales, multipliers)


def _select_row_scale(scale: IntervalScale, row: int) -> IntervalScale:
    if isinstance(scale, InverseLinkScale):
        return InverseLinkScale(scale.likelihood, scale.predictors[:, [row]])
    if isinstance(scale, ElementwiseScale):
        row_scale, multiplier = scale.scales[row], scale.multipliers[[row]]
        return (
            row_scale if multiplier == 1 else ElementwiseScale([row_scale], multiplier)
        )
    return scale


def _create_truncated_scale(low: float, high: float) -> Scale:
    return replace(_IDENTITY_SCALE, to_parameter=partial(np.clip, min=low, max=high))


def _transform_null(scale: IntervalScale, null: Floats) -> Floats:
    """Return the predictor of each null value; NaN at a bound of the range."""
    eta = scale.to_predictor(null)
    # At a bound, a numerical inverse returns any η at which the value saturates.
    step = 1 + np.abs(eta)
    below, above = scale.to_parameter(eta - step), scale.to_parameter(eta + step)
    return np.where(np.isfinite(eta) & (below != null) & (above != null), eta, np.nan)


@dataclass(frozen=True, eq=False)
class WorkingCovariance:
    """The covariance V of the working parameters, and which of them are at a bound."""

    covariance: Covariance
    is_at_bound: Bools

    @cached_property
    def is_undefined(self) -> Bools:
        """The mask of the parameters whose variance is undefined."""
        return self.is_at_bound | np.isnan(self.covariance.matrix.diagonal())

    @cached_property
    def matrix(self) -> Floats:
        """V, with zeros in the rows and columns of `is_undefined`."""
        mask = self.is_undefined[:, None] | self.is_undefined
        return np.where(mask, 0, self.covariance.matrix)

    def compute_standard_errors(self, gradients: Floats) -> Floats:
        """Return √(g′Vg) for each row g of `gradients`."""
        gradients = self._mask_gradients(gradients)
        variances = np.einsum("ij,ij->i", gradients @ self.matrix, gradients)
        return convert_to_standard_errors(variances)

    def compute_covariance(self, gradients: Floats) -> Floats:
        """Return GVG′ for the matrix G of `gradients`."""
        gradients = self._mask_gradients(gradients)
        return gradients @ self.matrix @ gradients.T

    def _mask_gradients(self, gradients: Floats) -> Floats:
        """Set to NaN each gradient whose variance is undefined."""
        is_invalid = gradients[:, self.is_undefined].any(axis=1)
        is_invalid |= ~np.isfinite(gradients).all(axis=1)
        gradients = np.where(np.expand_dims(is_invalid, 1), np.nan, gradients)
        gradients[self.covariance.is_undefined_for(gradients)] = np.nan
        return gradients


def convert_to_standard_errors(variances: Floats) -> Floats:
    """Return square roots; NaN for a negative multiway cluster variance."""
    return np.sqrt(np.where(variances >= 0, variances, np.nan))


class EstimateSource(Protocol):
    """Computes the numeric columns of an `Estimates` table."""

    def compute_columns(self, alpha: float) -> dict[str, Floats]:
        """Return the applicable columns of ``summary_frame``."""

    def linearize_estimates(self) -> LinearizedEstimates:
        """Return the estimates with their gradients."""


@dataclass(frozen=True, eq=False)
class LinearizedEstimates:
    """Estimates with their gradients in the working parameters."""

    values: Floats
    gradients: Floats
    working_covariance: WorkingCovariance
    null: float | Floats | None = 0.0  #: The null values, or None for no test.
    is_log: bool = False  #: Whether `values` are logs, which are reported as ratios.
    #: The scale of the intervals and tests, if `values` have a bounded range.
    scale: IntervalScale | None = None

    def linearize_estimates(self) -> Self:
        """Return these estimates, which are already linearized."""
        return self

    @np.errstate(all="ignore")
    def compute_columns(self, alpha: float) -> dict[str, Floats]:
        """Return Wald intervals and tests, computed on `scale` if there is one."""
        df, scale = self.working_covariance.covariance.df, self.scale
        std_errors = self.working_covariance.compute_standard_errors(self.gradients)
        std_errors[~np.isfinite(self.values)] = np.nan
        columns = wald.compute_wald_columns(self.values, std_errors, alpha, df)
        null = np.full(
            len(std_errors), np.nan if self.null is None else self.null, float
        )
        statistics = wald.compute_z_statistics(self.values - null, std_errors)
        if scale is not None:
            eta = scale.to_predictor(self.values)
            derivative = scale.first_derivative(eta)
            eta_errors = std_errors / derivative  # Negative if `scale` is decreasing.
            half_width = wald.compute_critical_value(alpha, df) * eta_errors
            low, high = map(scale.to_parameter, (eta - half_width, eta + half_width))
            is_valid = np.isfinite(half_width) & (low <= high)
            columns["conf_low"] = np.where(is_valid, low, columns["conf_low"])
            columns["conf_high"] = np.where(is_valid, high, columns["conf_high"])
            if self.null is not None:
                distance = (eta - _transform_null(scale, null)) * np.sign(derivative)
                statistics = wald.compute_z_statistics(distance, np.abs(eta_errors))
                statistics = np.where(np.isfinite(distance), statistics, np.nan)
        columns["statistic"] = statistics
        columns["p_value"] = wald.compute_two_sided_p_values(statistics, df)
        if self.null is None:
            del columns["statistic"], columns["p_value"]
        if self.is_log:
            for name in ("estimate", "conf_low", "conf_high"):
                columns[name] = np.exp(columns[name])
            columns["std_error"] = std_errors * columns["estimate"]
        return columns

    @np.errstate(all="ignore")
    def linearize_null(self, matrix: Floats, null: Floats) -> Floats:
        """Return null values whose linear Wald test equals that on each row's scale."""
        combined_estimates = self.combine_rows(matrix, null)
        if (scale := combined_estimates.scale) is None:
            return null
        eta = scale.to_predictor(combined_estimates.values)
        distance = eta - _transform_null(scale, null)
        return combined_estimates.values - distance * scale.first_derivative(eta)

    @np.errstate(all="ignore")
    def exponentiate_logs(self) -> Self:
        """Return the estimates on the scale on which they are reported."""
        if not self.is_log:
            return self
        ratios = np.exp(self.values)
        gradients = self.gradients * ratios[:, None]
        return type(self)(ratios, gradients, self.working_covariance, None)

    @np.errstate(invalid="ignore")
    def compute_differences(self, rows: Ints, reference_rows: Ints) -> Self:
        """Return ``values[rows] - values[reference_rows]``."""
        values = self.values[rows] - self.values[reference_rows]
        gradients = self.gradients[rows] - self.gradients[reference_rows]
        return replace(self, values=values, gradients=gradients, null=0.0, scale=None)

    @np.errstate(all="ignore")
    def compute_ratios(self, rows: Ints, reference_rows: Ints) -> Self:
        """Return the logs of ``values[rows] / values[reference_rows]``."""
        if self.is_log:
            return self.compute_differences(rows, reference_rows)
        signs = np.sign(self.values)
        if (signs[rows] * signs[reference_rows] < 0).any():
            raise MLRegError(
                'contrast("ratio") is undefined on the log scale, because the '
                'estimates differ in sign. Use contrast("difference").'
            )
        values = np.log(np.abs(self.values))
        gradients = self.gradients / self.values[:, None]
        log_estimates = replace(self, values=values, gradients=gradients, is_log=True)
        return log_estimates.compute_differences(rows, reference_rows)

    def combine_rows(self, matrix: Floats, null: Floats) -> Self:
        """Return ``matrix @ values``. A value with a weight of zero may be NaN."""
        is_finite = np.isfinite(self.gradients).all(axis=1) & np.isfinite(self.values)
        gradients = matrix[:, is_finite] @ self.gradients[is_finite]
        gradients[matrix[:, ~is_finite].any(axis=1)] = np.nan
        values = _multiply_nonzero(matrix, self.values)
        scale = combine_scales(self.scale, matrix)
        return replace(self, values=values, gradients=gradients, null=null, scale=scale)


@dataclass(frozen=True, eq=False)
class ProfiledRatios:
    """Log ratios ``matrix @ params + offsets``, with profile-likelihood intervals."""

    log_ratios: LinearizedEstimates
    solution: Solution
    matrix: Floats
    offsets: Floats
    labels: tuple[str, ...]

    def linearize_estimates(self) -> LinearizedEstimates:
        """Return the estimates with their gradients, for Wald tests of contrasts."""
        return self.log_ratios

    def compute_columns(self, alpha: float) -> dict[str, Floats]:
        """Return the table columns, with the signed square root of the LR statistic."""
        logs, cutoff = self.log_ratios, wald.compute_critical_value(alpha, None) ** 2
        null_values = np.broadcast_to(np.asarray(logs.null), len(self.matrix))
        statistics, low, high = np.full((3, len(self.matrix)), np.nan)
        is_estimable = ~np.isnan(logs.values) & self.matrix.any(axis=1)
        for i in track_progress(np.flatnonzero(is_estimable), "Profiles"):
            profile = ProfileLikelihood(self.solution, self.matrix[i], self.labels[i])
            low[i], high[i] = np.add(profile.compute_interval(cutoff), self.offsets[i])
            null = null_values[i] - self.offsets[i]
            statistics[i] = profile.compute_statistic(null, DEFAULT_TOLERANCE)[0]
        with np.errstate(over="ignore"):
            return logs.compute_columns(alpha) | {
                "statistic": np.copysign(
                    np.sqrt(statistics), logs.values - null_values
                ),
                "p_value": scipy.special.chdtrc(1, statistics),
                "conf_low": np.exp(low),
                "conf_high": np.exp(high),
            }


def linearize_coefficients(
    coefficients: Coefficients, covariance: WorkingCovariance
) -> LinearizedEstimates:
    """Return the regression coefficients, as the summary reports them."""
    coefficient_count = coefficients.layout.coefficient_count
    values = coefficients.reported_params[:coefficient_count]
    unit_vectors = np.eye(coefficient_count, coefficients.layout.size)
    gradients = coefficients.basis.transform_combinations(unit_vectors)
    gradients[~np.isfinite(values)] = np.nan
    return LinearizedEstimates(values, gradients, covariance)


def combine_parameters(
    coefficients: Coefficients, covariance: WorkingCovariance, matrix: Floats
) -> LinearizedEstimates:
    """Return ``matrix @ reported_params``: ±∞ if it diverges, NaN if not estimable."""
    layout, basis = coefficients.layout, coefficients.basis
    linear_matrix, scaled_indices = matrix.copy(), list(layout.scales)
    linear_matrix[:, scaled_indices] = 0
    working_matrix = basis.transform_combinations(linear_matrix)
    values = _multiply_nonzero(working_matrix, coefficients.working_params)
    values += _multiply_nonzero(
        matrix[:, scaled_indices], coefficients.reported_params[scaled_indices]
    )
    derivatives = layout.compute_scale_derivatives(coefficients.predictor_scale_params)
    gradients = basis.transform_combinations(matrix * derivatives)
    gradients[matrix[:, coefficients.is_boundary_estimate].any(axis=1)] = np.nan
    if len(rows := np.flatnonzero(~coefficients.is_estimable(matrix))):
        values[rows] += _compute_limits(coefficients, matrix[rows])
        gradients[rows] = np.nan
    return LinearizedEstimates(values, gradients, covariance)


@np.errstate(invalid="ignore")
def _multiply_nonzero(matrix: Floats, values: Floats) -> Floats:
    """Return ``matrix @ values``, with 0 × ∞ and 0 × NaN taken as 0."""
    return (matrix * np.where(matrix != 0, values, 0)).sum(axis=1)


def _compute_limits(coefficients: Coefficients, matrix: Floats) -> Floats:
    """Return ±∞ for each combination that diverges under separation, otherwise NaN."""
    if (limit := coefficients.limit) is None:
        return np.full(len(matrix), np.nan)
    norms = np.abs(matrix / coefficients.basis.column_scales).max(axis=1, keepdims=True)
    limits = limit.compute_limits(matrix / norms @ limit.directions.T)
    loadings = np.abs(matrix / norms @ coefficients.null_vectors.T)
    is_aliased = (loadings > _LINEAR_NULL_TOLERANCE).any(axis=1)
    return np.where(is_aliased | (limits == 0), np.nan, limits)


@np.errstate(all="ignore")
def apply_delta_method(
    coefficients: Coefficients, covariance: WorkingCovariance, function: _VectorFunction
) -> LinearizedEstimates:
    """Linearize a `function` of the reported parameters by finite differences.

    A value with a bounded range uses a log or logit scale. Its null value is 0 if the
    range contains 0, and otherwise the value at zero coefficients.
    """
    layout, params = coefficients.layout, coefficients.predictor_scale_params
    is_interior = np.isfinite(params) & ~coefficients.is_boundary_estimate
    origin = np.where(is_interior, params, np.nan)
    std_errors = np.sqrt(np.abs(covariance.matrix.diagonal()))
    step_units = np.where(std_errors > 0, std_errors, _DEFAULT_STEP_UNIT)
    directions = coefficients.basis.to_original(np.diag(step_units))

    def evaluate_function(point: Floats) -> Floats:
        return function(layout.to_reported_scale(point))

    def evaluate_steps(indices: Ints, steps: Floats) -> Floats:
        points = origin + steps[:, None] * directions[indices]
        return np.array([evaluate_function(point) for point in points])

    values, steps = evaluate_function(params), np.zeros(len(step_units))
    gradients = differentiate_pointwise(evaluate_steps, steps, _DIFFERENTIATION_RANGE)
    gradients = gradients.T / step_units
    if len(null_vectors := coefficients.null_vectors):
        # An estimable function is constant along the null vectors of the design.
        probe = draw_probe_weights(len(null_vectors)) @ null_vectors
        shifted_values = evaluate_function(params + probe)
        is_estimable = np.isclose(
            shifted_values, values, _FUNCTION_NULL_TOLERANCE, atol=0
        )
        values = np.where(is_estimable, values, np.nan)
    gradients[~np.isfinite(values)] = np.nan
    bounds = layout.get_predictor_bounds()

    def evaluate_probe(point: Floats) -> Floats:
        try:
            return evaluate_function(np.clip(point, *bounds)).reshape(values.shape)
        except Exception:  # The user's function may reject extreme parameters.
            return np.full(len(values), np.nan)

    def select_scale(row: int) -> Scale:
        # The log of a function is singular at an attained bound, such as b² at 0.
        if np.isfinite([low[row], high[row]]).any():
            direction = covariance.matrix @ gradients[row]
            direction /= np.sqrt(direction @ gradients[row])
            step = _MONOTONE_DISTANCE * (direction / step_units) @ directions
            value_below, value_above = map(
                evaluate_probe, (center - step, center + step)
            )
            if not value_below[row] <= values[row] <= value_above[row]:
                return _create_truncated_scale(low[row], high[row])
        return PredictorRange.from_bounds(low[row], high[row]).scale

    with warnings.catch_warnings(action="ignore"):
        center = np.where(np.isfinite(params), params, 0)
        low, high = _estimate_range(evaluate_probe, center)
        scales = [select_scale(row) for row in range(len(values))]
        # The value at zero coefficients must not depend on the ancillary parameters.
        is_ancillary = np.arange(layout.size) >= layout.coefficient_count
        null = evaluate_probe(center * is_ancillary)
        is_constant = null == evaluate_probe((center + 1) * is_ancillary)
    null = np.where(is_constant & (low < null) & (null < high), null, np.nan)
    null[(low < 0) & (high > 0)] = 0
    scale = ElementwiseScale(scales, np.ones(len(scales)))
    return LinearizedEstimates(values, gradients, covariance, null, scale=scale)


def _estimate_range(function: _VectorFunction, center: Floats) -> tuple[Floats, Floats]:
    """Return the bounds of each value of `function`, or ±∞, by random probing.

    A bound is a minimum or maximum at which two independent batches of probes both
    saturate. Otherwise it is 0 if the sign never changes.
    """
    rng = np.random.default_rng(0)
    shape = 2, len(_PROBE_DISTANCES), len(center)
    steps = rng.normal(size=shape) * _PROBE_DISTANCES[:, None]
    steps = np.concatenate([steps, -steps], axis=1)
    # With some parameters at zero, a square cannot determine the sign of a sum.
    sparse_steps = [
        np.where(rng.random(steps.shape) < 0.5, -center, steps) for _ in range(2)
    ]
    batches = center + np.concatenate([steps, *sparse_steps], axis=1)
    probe_values = np.array([[function(point) for point in batch] for batch in batches])

    def find_lower_bound(values: Floats, estimate: Floats) -> Floats:
        first_min, second_min = np.fmin.reduce(values, axis=1)
        is_saturated = (first_min == second_min) & (first_min < estimate)
        is_positive = (first_min >= 0) & (second_min >= 0) & (estimate > 0)
        return np.select([is_saturated, is_positive], [first_min, 0], -np.inf)

    estimate = function(center)
    low = find_lower_bound(probe_values, estimate)
    high = -find_lower_bound(-probe_values, -estimate)
    # A difference of probabilities has a symmetric interval, as contrasts do.
    is_bounded = ~(np.abs(probe_values) > _UNBOUNDED_MAGNITUDE).any(axis=(0, 1))
    is_difference = is_bounded & (low < 0) & (high > 0)
    return np.where(is_difference, -np.inf, low), np.where(is_difference, np.inf, high)
