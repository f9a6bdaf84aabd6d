"""Fit statistics: the LR statistic, dispersion, deviances and pseudo-R²."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy

from mlreg._typing import Floats
from mlreg.compute.blocks import Block, BlockSource
from mlreg.errors import ConvergenceError, MLRegError, format_values, warn
from mlreg.estimation.constrained import (
    build_null_constraints,
    fix_ancillary_parameters,
)
from mlreg.estimation.problem import ParameterLayout, Problem
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.estimation.solver import build_null_problem, solve_problem
from mlreg.inference.constraints import Constraint, compute_constraint_wald_statistic
from mlreg.inference.covariance import Covariance
from mlreg.inference.fitted_values import (
    call_likelihood_method,
    compute_deviance,
    compute_fitted_mean,
)
from mlreg.inference.hypothesis_parser import Hypothesis
from mlreg.inference.wald import Test, UntestableError
from mlreg.likelihoods.base import Likelihood

#: At this dispersion, a nominal 5% test rejects a true hypothesis 8% of the time.
_MIN_OVERDISPERSION = 1.25
_MAX_P_VALUE = 0.001
#: The error of a maximised log-likelihood, from rounding and from the stopping rule.
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-5, 1e-11
_MAX_PRINTED_PARAMS = 30
#: Incidental-parameter bias is O(1 / group size); Firth's penalty removes that term.
_MAX_GROUP_SIZE, _MAX_PENALISED_GROUP_SIZE = 10, 3
#: With fewer dummy variables, the bias is small relative to the standard error.
_MIN_DUMMY_COUNT = 10


class LocalMaximumError(ConvergenceError):
    """A restricted fit has a higher log-likelihood than the fit that contains it."""


def is_loglike_lower(loglike: float, other: float, tolerance: float = 0.0) -> bool:
    """Return whether `loglike` is below `other` by more than numerical error."""
    numerical_error = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * abs(loglike)
    return other - loglike > tolerance + numerical_error


def compute_lr_statistic(
    full_loglike: float,
    restricted_loglike: float,
    get_start_params: Callable[[], Floats] | None = None,
    tolerance: float = 0.0,
) -> float:
    """Return 2 (`full_loglike` − `restricted_loglike`).

    Raise LocalMaximumError if it is negative by more than numerical error.
    `get_start_params` returns the restricted estimate, for the error message.
    `tolerance` is the additional error of a fit that stopped early.
    """
    if not is_loglike_lower(full_loglike, restricted_loglike, tolerance):
        return max(2 * (full_loglike - restricted_loglike), 0.0)
    start_hint = "start_params at the estimate of the restricted model"
    if get_start_params and len(params := get_start_params()) <= _MAX_PRINTED_PARAMS:
        start_hint = f"start_params=[{', '.join(f'{value:.8g}' for value in params)}]"
    raise LocalMaximumError(
        f"The full fit is not the maximum: its log-likelihood is {full_loglike:.10g}, "
        f"but a restricted fit reaches {restricted_loglike:.10g}. Fit the full model "
        f"again with {start_hint}, and with a tol no larger than the default."
    )


class DispersionEstimate(NamedTuple):
    """Pearson's χ² divided by its df, and the p-value of a test that it exceeds 1."""

    ratio: float
    p_value: float

    @property
    def is_excessive(self) -> bool:
        """Whether the overdispersion is both large and statistically significant."""
        return self.ratio > _MIN_OVERDISPERSION and self.p_value < _MAX_P_VALUE


def estimate_dispersion(
    solution: Solution, rows: BlockSource, df_ratio: float
) -> DispersionEstimate:
    """Estimate the dispersion on `rows`, given `df_ratio` residual df per row.

    The test adds Farrington's first-order term to χ², whose variance would otherwise
    be far above 2 df when expected counts are small.
    """
    likelihood = solution.original_problem.likelihood
    is_binomial = likelihood.response_type == "binomial"

    def sum_block(block: Block) -> Floats:
        eta, ancillary = solution.compute_arguments(block)
        mean = call_likelihood_method(likelihood, "mean", eta, **ancillary)
        variance = call_likelihood_method(likelihood, "variance", eta, **ancillary)
        observed, trials = likelihood.get_outcome(block.y)
        residual = observed - mean
        score = residual / np.where(residual == 0, 1, variance)
        pearson_terms = trials * residual * score
        adjusted_terms = pearson_terms - (1 - 2 * mean if is_binomial else 1) * score
        is_tested = trials > 1 if is_binomial else 1.0  # One trial has no dispersion.
        terms = pearson_terms, 1.0, adjusted_terms * is_tested, 1.0 * is_tested
        return np.array([block.sum_weighted(term) for term in terms])

    with np.errstate(all="ignore"):
        chi2, row_count, adjusted_chi2, tested_count = rows.map_reduce(sum_block)
    if not df_ratio > 0:
        return DispersionEstimate(np.nan, np.nan)
    p_value = scipy.special.chdtrc(tested_count * df_ratio, max(adjusted_chi2, 0))
    ratio = float(chi2 / (row_count * df_ratio))
    return DispersionEstimate(ratio, float(p_value) if tested_count else 1.0)


def warn_about_incidental_parameters(solution: Solution) -> None:
    """Warn if many columns are each nonzero in few rows, as with fixed effects.

    The slopes of linear and Poisson models are consistent with such columns.
    """
    problem, likelihood = solution.working_problem, solution.working_problem.likelihood
    if likelihood.closed_form or not likelihood.has_incidental_parameter_bias:
        return
    max_size = _MAX_PENALISED_GROUP_SIZE if problem.penalty else _MAX_GROUP_SIZE
    names = problem.layout.names[0]
    if len(names) < _MIN_DUMMY_COUNT or problem.nobs > max_size * (len(names) + 1):
        return
    row_counts, trial_count = problem.rows.map_reduce(
        lambda block: (
            block.designs[0].count_nonzero(),
            block.sum_weighted(likelihood.get_outcome(block.y)[1]),
        )
    )
    dummy_indices = np.flatnonzero(row_counts <= 2 * max_size)
    has_reference_level = row_counts[dummy_indices].sum() < len(problem.rows)
    group_count = len(dummy_indices) + has_reference_level
    has_common_params = problem.layout.size > likelihood.n_predictors * group_count
    group_size = round(trial_count) / group_count
    has_small_groups = len(dummy_indices) >= _MIN_DUMMY_COUNT and group_size <= max_size
    if has_small_groups and has_common_params:
        example_names = format_values((names[j] for j in dummy_indices), 2)
        warn(
            f"The model has a dummy variable for every {group_size:.2g} observations "
            f"({example_names}), so the other estimates and "
            "their standard errors have incidental-parameter bias, which more groups "
            "do not reduce: in matched pairs, a logit's odds ratio is squared. For a "
            "binary response the valid model is the conditional logit (R's "
            "survival::clogit), which mlreg lacks. The slopes of Poisson and LinearML "
            "have no such bias."
        )


class LoglikeRatio(NamedTuple):
    """The log-likelihoods of a model and its null model, for computing a pseudo-R²."""

    loglike: np.float64
    null_loglike: np.float64
    nobs: float
    parameter_count: int

    @property
    def mean_lr(self) -> float:
        """The likelihood-ratio statistic per observation, 2 (ℓ − ℓ₀) / n."""
        return 2 * np.maximum(self.loglike - self.null_loglike, 0) / self.nobs

    @property
    def max_mean_lr(self) -> float:
        """`mean_lr` of a perfect fit to a discrete response, −2 ℓ₀ / n."""
        return -2 * self.null_loglike / self.nobs


PSEUDO_R2_FORMULAS: dict[str, Callable[[LoglikeRatio], float]] = {
    "aldrich_nelson": lambda r: 1 - 1 / (1 + r.mean_lr),
    "mcfadden": lambda r: 1 - r.loglike / r.null_loglike,
    "mcfadden_adj": lambda r: 1 - (r.loglike - r.parameter_count) / r.null_loglike,
    "cox_snell": lambda r: -np.expm1(-r.mean_lr),
    "nagelkerke": lambda r: np.expm1(-r.mean_lr) / np.expm1(-r.max_mean_lr),
    "veall_zimmermann": lambda r: (1 - 1 / (1 + r.mean_lr)) * (1 + 1 / r.max_mean_lr),
}


class TrialSums(NamedTuple):
    """Sums over the trials of a binary response y with fitted probability p.

    The order of the fields is that of ``"trials"`` in a saved file.
    """

    trial_count: float
    event_count: float
    log_binomial_coefficients: float
    event_p_sum: float
    nonevent_p_sum: float
    squared_error: float

    @property
    def efron_r2(self) -> float:
        """1 − Σ (y − p)² / Σ (y − ȳ)²."""
        nonevent_fraction = 1 - self.event_count / self.trial_count
        return 1 - self.squared_error / (self.event_count * nonevent_fraction)

    @property
    def tjur_r2(self) -> float:
        """The mean of p where y = 1, minus its mean where y = 0."""
        nonevent_mean = self.nonevent_p_sum / (self.trial_count - self.event_count)
        return self.event_p_sum / self.event_count - nonevent_mean


def sum_trials(solution: Solution) -> TrialSums:
    """Sum over the trials of a binary response, counting each as a 0/1 row."""
    problem = solution.original_problem

    def sum_block(block: Block) -> Floats:
        proportion, trials = problem.likelihood.get_outcome(block.y)
        events, nonevents = trials * proportion, trials * (1 - proportion)
        p = compute_fitted_mean(solution, block)
        log_binomial = problem.likelihood.compute_log_multiplicity(block.y)
        squared_error = events * (1 - p) ** 2 + nonevents * p**2
        terms = trials, events, log_binomial, events * p, nonevents * p, squared_error
        return np.array([block.sum_weighted(term) for term in terms])

    return TrialSums(*problem.rows.map_reduce(sum_block))


def compute_predictor_variance(solution: Solution, trial_count: float) -> float:
    """Return the variance of x′β over the trials, or ∞ if it is not defined."""
    problem = solution.original_problem
    if problem.likelihood.n_predictors != 1 or solution.coefficients.limit is not None:
        return np.inf

    def compute_moment(center: float, order: int) -> float:
        def sum_block(block: Block) -> float:
            powers = (solution.compute_arguments(block)[0] - center) ** order
            trials = problem.likelihood.get_outcome(block.y)[1]
            return block.sum_weighted(trials * powers)

        return problem.rows.map_reduce(sum_block) / trial_count

    return compute_moment(compute_moment(0, 1), 2)


def count_group_trials(problem: Problem) -> Floats:
    """Return the successes (row 0) and trials (row 1) of each indicator column."""

    def sum_block(block: Block) -> Floats:
        proportion, trials = problem.likelihood.get_outcome(block.y)
        counts = np.array([proportion * trials, trials + np.zeros(len(block))])
        return block.designs[0].transpose_dot(block.apply_weights(counts))

    return problem.rows.map_reduce(sum_block).round()


def count_censored_rows(problem: Problem) -> tuple[int, ...]:
    """Count the rows at the left and at the right limit, with frequency weights."""
    limits = problem.likelihood.censoring_limits or ()
    is_weighted = problem.weighting == "freq"

    def count_block(block: Block) -> tuple[float, ...]:
        masks = (block.y == limit for limit in limits)
        return tuple(block.sum_weighted(m) if is_weighted else m.sum() for m in masks)

    return tuple(map(round, problem.rows.map_reduce(count_block)))


def get_latent_variance(likelihood: Likelihood) -> float:
    """Return the variance of the latent error of a binary model: π² / 3 for a logit."""
    link = likelihood.latent_link
    if link is None or likelihood.ancillary or not np.isfinite(link.variance):
        raise MLRegError(
            "McKelvey and Zavoina's R² requires a constant, finite latent variance, "
            f"which {type(likelihood).__name__} does not have."
        )
    return link.variance


def sum_deviance(solution: Solution) -> float:
    """Return the weighted sum of the rows' deviances."""
    return solution.original_problem.rows.map_reduce(
        lambda block: block.sum_weighted(compute_deviance(solution, block))
    )


def solve_fixed_ancillary_null(
    solution: Solution, has_intercept: bool, start_params: Floats | None
) -> Solution:
    """Fit the null model with the ancillary parameters fixed at their estimates."""
    has_intercepts = [has_intercept] + [False] * (len(solution.coefficients.bases) - 1)
    problem = build_null_problem(fix_ancillary_parameters(solution), has_intercepts)
    start_params = None if start_params is None else start_params[: problem.layout.size]
    return solve_problem(problem, start=start_params)


def build_constant_probability_problem(problem: Problem) -> Problem:
    """Return the null model of a `BinaryFunctionLikelihood`: one p for all rows."""
    rows = problem.rows.map_blocks(
        lambda block: Block(block.y.outcomes, block.designs[:1], (None,), block.weights)
    )
    likelihood = problem.likelihood.null_likelihood
    assert likelihood is not None
    layout = ParameterLayout(likelihood, (("p",),), (False,))
    return replace(problem, layout=layout, rows=rows)


def run_constraint_wald_test(
    coefficients: Coefficients, covariance: Covariance, constraint: Constraint
) -> Test:
    """Return the Wald test of `constraint`: χ², or F if `covariance.df` is set."""
    statistic = compute_constraint_wald_statistic(coefficients, covariance, constraint)
    statistic /= 1 if covariance.df is None else constraint.df
    labels, df = constraint.original.labels, constraint.df
    return Test.from_statistic("Wald test", labels, statistic, df, covariance.df)


def run_overall_wald_test(solution: Solution, covariance: Covariance) -> Test | str:
    """Return the Wald test against the null model, or the reason it is undefined."""
    coefficients = solution.coefficients
    if coefficients.limit is not None:
        return "There is no overall Wald test, since a coefficient is not finite."
    if coefficients.is_at_bound.all():
        return "There is no overall Wald test, since nothing has a variance."
    matrix = build_null_constraints(solution)
    null = Hypothesis(matrix, np.zeros(len(matrix)), ("The terms have no effect",))
    constraint = Constraint(null, null)
    try:
        return run_constraint_wald_test(coefficients, covariance, constraint)
    except UntestableError as error:
        return f"There is no overall Wald test: {error.reason}"
