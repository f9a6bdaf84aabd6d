"""Predictions with delta-method standard errors and intervals, for each block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
import scipy

from mlreg._typing import Floats, Ints
from mlreg.compute.blocks import Block, BlockSource, require_in_memory
from mlreg.estimation.solution import Coefficients
from mlreg.formula.model_spec import ModelSpec
from mlreg.inference import delta_method
from mlreg.inference.covariance import has_undefined_variance
from mlreg.inference.delta_method import LinearizedEstimates, WorkingCovariance
from mlreg.inference.fitted_values import MeanDerivatives, evaluate_mean
from mlreg.inference.wald import compute_critical_value

_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high", "pred_low", "pred_high")


@dataclass(frozen=True, eq=False)
class RowPredictions:
    """The predictions for `rows`, ordered by outcome and then by row."""

    coefficients: Coefficients
    working_covariance: WorkingCovariance
    rows: BlockSource
    model_spec: ModelSpec | None  #: Builds the designs. None if `rows` has its designs.
    #: The indices of `rows` in the table, or None if `rows` is the whole table.
    row_indices: Ints | None
    row_count: int  #: The number of rows in the table, for each outcome.
    is_linear: bool  #: Whether to predict the linear predictors instead of the mean.
    #: Multiplies the response variance in the prediction interval. If None, that
    #: interval is omitted.
    variance_factor: float | None

    def compute_columns(self, alpha: float) -> dict[str, Floats]:
        """Return each prediction with its standard error and intervals."""
        df = self.working_covariance.covariance.df
        critical_value = compute_critical_value(alpha, df)
        table = self._collect_rows(partial(self._compute_block_columns, critical_value))
        return dict(zip(_COLUMNS, table.reshape(len(table), -1), strict=False))

    def linearize_estimates(self) -> LinearizedEstimates:
        """Return the predictions with their dense gradients."""
        table = self._collect_rows(self._linearize_block)
        boundaries = [1, 1 + len(self.coefficients.working_params)]
        (values,), gradients, eta = np.split(table.reshape(len(table), -1), boundaries)
        likelihood, scale = self.coefficients.layout.likelihood, None
        if not self.is_linear:
            scale = delta_method.create_mean_scale(likelihood, eta, table.shape[1])
        covariance = self.working_covariance
        return LinearizedEstimates(values, gradients.T, covariance, None, scale=scale)

    def _collect_rows(self, function: Callable[[Block], Floats]) -> Floats:
        values = require_in_memory(self.rows, "get_prediction").collect_values(function)
        return scatter_rows(values, self.row_indices, self.row_count)

    def _differentiate_block(self, block: Block) -> MeanDerivatives:
        if self.model_spec is not None:
            designs = self.model_spec.build_designs(block.columns, len(block))
            offsets = self.model_spec.compute_offsets(block.columns, len(block))
            block = replace(block, designs=designs, offsets=offsets)
        if self.is_linear:
            return MeanDerivatives.from_linear_predictors(self.coefficients, block)
        return MeanDerivatives.from_block(self.coefficients, block)

    def _linearize_block(self, block: Block) -> Floats:
        """Stack the mean, its gradient and, for one outcome, the linear predictors."""
        mean = self._differentiate_block(block)
        pairs = zip(mean.designs, mean.gradient, strict=True)
        gradients = np.concatenate([x.to_dense()[:, None] * g for x, g in pairs])
        gradients = np.where(mean.is_separated, np.nan, gradients)
        predictors = mean.predictors if len(mean.value) == 1 else []
        predictors = [np.broadcast_to(eta, mean.value.shape) for eta in predictors]
        return np.array([mean.value, *gradients, *predictors])

    def _compute_block_columns(self, critical_value: float, block: Block) -> Floats:
        mean = self._differentiate_block(block)
        with np.errstate(all="ignore"):
            variance = self._compute_variance(mean)
            std_errors = delta_method.convert_to_standard_errors(variance)
            interval = self._compute_interval(mean, critical_value * std_errors)
            columns = [mean.value, std_errors, *interval]
            if self.variance_factor is not None:
                likelihood = self.coefficients.layout.likelihood
                eta, ancillary = likelihood.build_arguments(mean.predictors)
                variance = self.variance_factor * likelihood.variance(eta, **ancillary)
                half_width = critical_value * np.sqrt(std_errors**2 + variance)
                columns += [mean.value - half_width, mean.value + half_width]
        return np.array(columns)

    def _compute_variance(self, mean: MeanDerivatives) -> Floats:
        """Return Σᵢⱼ gᵢ gⱼ xᵢ′Vᵢⱼxⱼ, where gᵢ = ∂μ/∂ηᵢ, without dense gradients."""
        covariance, designs = self.working_covariance, mean.designs
        slices = self.coefficients.working_layout.slices
        gradients = {i: g for i, g in enumerate(mean.gradient) if g.any()}
        variance = np.where(mean.is_separated | ~np.isfinite(mean.value), np.nan, 0)
        for i, j in combinations_with_replacement(gradients, 2):
            submatrix = covariance.matrix[slices[i], slices[j]]
            eta_covariance = designs[i].compute_bilinear_form(submatrix, designs[j])
            variance += (1 + (i != j)) * gradients[i] * gradients[j] * eta_covariance
        for i in gradients:
            if (is_undefined := covariance.is_undefined[slices[i]]).any():
                undefined_columns = designs[i].select_columns(is_undefined).to_dense()
                variance[:, undefined_columns.any(axis=0)] = np.nan
        direction = covariance.covariance.undefined_variance_direction
        if direction is not None:
            derivative = np.zeros_like(variance)
            for i, g in gradients.items():
                derivative += g * designs[i].dot(direction[slices[i]])
            variance[has_undefined_variance(derivative, variance)] = np.nan
        return variance

    def _compute_interval(self, mean: MeanDerivatives, half_width: Floats) -> Floats:
        """Transform a Wald interval from the link scale to the range of the mean."""
        likelihood, value = self.coefficients.layout.likelihood, mean.value
        symmetric_interval = np.array([value - half_width, value + half_width])
        if self.is_linear:
            return symmetric_interval
        if len(value) > 1 or likelihood.bounds == (0, 1):
            eta, step = scipy.special.logit(value), half_width / (value * (1 - value))
            low, high = scipy.special.expit([eta - step, eta + step])
        else:
            # The variance from all linear predictors is attributed to the first.
            eta, *ancillary = mean.predictors
            step = (half_width / mean.gradient[0])[0]
            low = evaluate_mean(likelihood, [eta - step, *ancillary])
            high = evaluate_mean(likelihood, [eta + step, *ancillary])
        is_valid = np.isfinite(step) & (low <= value) & (value <= high)
        return np.where(is_valid, [low, high], symmetric_interval)


def scatter_rows(values: Floats, row_indices: Ints | None, row_count: int) -> Floats:
    """Expand the last axis to `row_count`, with NaN outside `row_indices`."""
    if row_indices is None:
        return values
    expanded_values = np.full((*values.shape[:-1], row_count), np.nan)
    expanded_values[..., row_indices] = values
    return expanded_values
