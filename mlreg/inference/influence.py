"""Influence measures and variance inflation factors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import scipy

from mlreg._typing import Bools, Floats
from mlreg.compute.blocks import Block
from mlreg.errors import MLRegError, format_values, warn
from mlreg.estimation.solution import Solution
from mlreg.estimation.start_params import regress_constant
from mlreg.inference import fitted_values
from mlreg.inference.goodness_of_fit import sum_deviance
from mlreg.inference.sandwich import Leverage, apply_sampling_weights, has_hat_values


@dataclass(frozen=True, eq=False)
class Influence:
    """One-step deletion diagnostics for blocks of the original problem, as in R.

    Every measure is NaN in a separated row. Except for the hat value h, they are also
    NaN where h = 1, and in a perfect fit.
    """

    solution: Solution
    leverage: Leverage
    deviance: float

    @classmethod
    def from_solution(cls, solution: Solution, function_name: str) -> Self:
        """Compute the leverage and deviance. Error messages name `function_name`."""
        leverage = Leverage.from_solution(solution, function_name)
        is_perfect_fit = solution.point.value == np.inf
        deviance = np.nan if is_perfect_fit else sum_deviance(solution)
        return cls(solution, leverage, deviance)

    def compute_measures(self, block: Block) -> Floats:
        """Return the hat values, Cook's distances and standardised residuals.

        With dispersion φ, they are h, (pearson / (1 − h))² h / (φ rank), and
        deviance residual / √(φ (1 − h)).
        """
        _, hat_values, residuals = self._compute_row_terms(block)
        hat_complements = _mask_nonpositive(1 - hat_values)
        pearson = fitted_values.compute_pearson_residuals(self.solution, block)
        pearson = self._weight_residuals(block, pearson)
        dispersion, rank = 1.0, len(self.leverage.inverse_gram)
        if self.solution.reset_dispersion() is not self.solution:
            dispersion = float(self.deviance / _mask_nonpositive(self._residual_df))
        divisor = dispersion * rank or np.nan
        cooks_distances = (pearson / hat_complements) ** 2 * hat_values / divisor
        standardised_residuals = residuals / np.sqrt(dispersion * hat_complements)
        return np.array([hat_values, cooks_distances, standardised_residuals])

    def compute_dfbetas(self, block: Block) -> Floats:
        """Return (X′WX)⁻¹x √w residual / (1 − h), in leave-one-out standard errors."""
        working_block, hat_values, residuals = self._compute_row_terms(block)
        hat_complements = _mask_nonpositive(1 - hat_values)
        coefficients = self.solution.coefficients
        inverse = coefficients.bases[0].to_original(self.leverage.inverse_gram).T
        variances = coefficients.bases[0].to_original(inverse).diagonal()
        is_finite = np.isfinite(coefficients.reported_params[: len(inverse)])
        inverse = inverse / np.sqrt(np.where(is_finite, variances, np.nan))[:, None]
        deleted_deviances = self.deviance - residuals**2 / hat_complements
        dispersions = deleted_deviances / _mask_nonpositive(self._residual_df - 1)
        weights = self.leverage.compute_working_weights(working_block)
        scales = np.sqrt(weights / _mask_nonpositive(dispersions))
        row_multipliers = scales * residuals / hat_complements
        return working_block.designs[0].dot(inverse) * row_multipliers

    @property
    def _residual_df(self) -> int:
        return self.solution.working_problem.nobs - len(self.leverage.inverse_gram)

    def _compute_row_terms(self, block: Block) -> tuple[Block, Floats, Floats]:
        """Return `block` in working columns, its hat values and deviance residuals."""
        designs = self.solution.coefficients.transform_designs(block.designs)
        working_block = Block(block.y, designs, block.offsets, block.weights)
        hat_values = self.leverage.compute_hat_values(working_block)
        if (row_filter := self.solution.separation_filter) is not None:
            hat_values = np.where(row_filter(block), hat_values, np.nan)
        residuals = fitted_values.compute_deviance_residuals(self.solution, block)
        return working_block, hat_values, self._weight_residuals(block, residuals)

    def _weight_residuals(self, block: Block, residuals: Floats) -> Floats:
        weights = apply_sampling_weights(self.solution.original_problem, block, 1.0)
        return residuals * np.sqrt(weights)


def _mask_nonpositive(values: Floats | float) -> Floats:
    return np.where(np.greater(values, 0), values, np.nan)


def compute_inflation_factors(
    solution: Solution, term_columns: Sequence[slice]
) -> dict[int, float]:
    """Return the generalised VIF of each term except the intercept, by term index.

    With V the covariance of the slopes and t the term's columns, it is
    det V[t, t] × det V⁻¹[t, t].
    """
    coefficients, problem = solution.coefficients, solution.working_problem
    params = coefficients.reported_params[: coefficients.layout.coefficient_count]
    if (is_nonfinite := ~np.isfinite(params)).any():
        name_list = format_values(compress(coefficients.layout.labels, is_nonfinite))
        raise MLRegError(
            f"vif requires a finite estimate of every coefficient, but {name_list} is "
            "collinear or separated. Call vif on a fit without it."
        )
    if len(term_columns) < 2 and not problem.likelihood.shift_invariant:
        raise MLRegError(f"vif requires at least 2 terms, not {len(term_columns)}.")
    if not (is_slope := ~_find_intercept_mask(solution)).any():
        return {}
    if has_hat_values(problem, solution.point.params):
        covariance = Leverage.from_solution(solution, "vif").inverse_gram
    else:
        columns = problem.layout.slices[0]
        covariance = solution.covariance[columns, columns]
    # Use the factor L of V = LL′, since forming V would square the condition number.
    root = coefficients.bases[0].to_original(np.linalg.cholesky(covariance).T).T
    root = root[is_slope] / np.linalg.norm(root[is_slope], axis=1, keepdims=True)
    r_factor = np.linalg.qr(root.T, mode="r")
    precision_root = scipy.linalg.solve_triangular(r_factor, np.eye(len(r_factor)))
    slope_indices = np.cumsum(is_slope) - 1
    inflation_factors: dict[int, float] = {}
    for i, columns in enumerate(term_columns):
        if is_slope[columns].any():
            rows = slope_indices[columns]
            log_determinant = _compute_log_gram_determinant(root[rows])
            log_determinant += _compute_log_gram_determinant(precision_root[rows])
            inflation_factors[i] = np.exp(log_determinant)
    return inflation_factors


def _find_intercept_mask(solution: Solution) -> Bools:
    """Return the mask of the constant column. Warn if no column is constant."""
    basis = solution.coefficients.bases[0]
    weights, spans_constant = regress_constant(solution.working_problem, 0)
    magnitudes = np.abs(basis.to_original(weights)) * basis.column_scales
    if (is_intercept := spans_constant & (magnitudes > 1e-6)).sum() == 1:
        return is_intercept
    if not solution.original_problem.likelihood.shift_invariant:
        warn(
            "The model has no intercept, so its variance inflation factors measure the "
            "terms' means as well as their correlation."
        )
    return np.zeros_like(is_intercept)


def _compute_log_gram_determinant(rows: Floats) -> float:
    return 2 * np.log(scipy.linalg.svdvals(rows)).sum()
