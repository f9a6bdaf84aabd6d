"""The immutable state behind a result, and the statistics derived from it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import pandas as pd

from mlreg._typing import Floats
from mlreg.compute.blocks import BlockSource
from mlreg.errors import MLRegError, check_option
from mlreg.estimation.constrained import maximize_null_objective
from mlreg.estimation.problem import OptimizerOptions, ParameterLayout, Problem
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.estimation.solver import build_null_problem, solve_problem
from mlreg.formula.model_frame import ModelFrame, require_in_memory_frame
from mlreg.formula.model_spec import ModelSpec
from mlreg.inference import goodness_of_fit
from mlreg.inference.covariance import Covariance, CovarianceOptions, compute_covariance
from mlreg.inference.delta_method import WorkingCovariance
from mlreg.inference.goodness_of_fit import DispersionEstimate, LoglikeRatio, TrialSums
from mlreg.inference.wald import Test
from mlreg.likelihoods.base import Likelihood

#: The sample size for the dispersion of a fit with at least twice this row count.
_DISPERSION_SAMPLE_SIZE = 20_000
_BINARY_PSEUDO_R2 = ("mckelvey_zavoina", "efron", "tjur")


@dataclass(frozen=True, eq=False)
class FitOptions:
    """The arguments of ``fit``, validated. Refits reuse them."""

    optimizer: OptimizerOptions
    #: The options that only some models have, such as ``penalty``.
    model_options: Mapping[str, object]
    has_start_params: bool
    cov_type: str
    information: str
    cov_kwds: CovarianceOptions


class FittableModel(Protocol):
    """The steps of ``MLModel.fit``, which a result repeats for other formulas."""

    _model_frame: ModelFrame
    _model_spec: ModelSpec

    def _rebuild_with_formula(self, formula: str) -> Self:
        """Return the model of another formula, on the same rows."""

    def _build_problem(self) -> Problem:
        """Return the problem. Overrides take `FitOptions.model_options` as keywords."""

    def _maximize_likelihood(
        self, problem: Problem, options: OptimizerOptions, start: Floats | None, /
    ) -> Solution:
        """Solve `problem`, with the model's checks and error messages."""


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The part of a fit that refers to its rows, and is not saved."""

    model: FittableModel
    solution: Solution
    options: FitOptions


@dataclass(frozen=True)
class ResultKind:
    """The flags and saved keys that distinguish a subclass of `Result`."""

    #: The value of ``"result"`` in a saved file.
    saved_name: str
    #: The saved keys of the statistics that only this kind has.
    saved_statistics: tuple[str, ...] = ()
    #: Whether the response is binary, so that a pseudo-R² counts trials, not rows.
    is_binary: bool = False
    #: Whether the model is a user's function, which has no intercept-only submodel.
    is_function: bool = False
    #: Whether the null deviance is at the fitted ancillary parameters.
    fixes_null_ancillary: bool = False
    #: Whether terms have an exact F test.
    has_f_test: bool = False
    #: Whether a hypothesis can name a term, to set all its coefficients to zero.
    has_term_hypotheses: bool = True


@dataclass(eq=False)
class FitStatistics:
    """The statistics that are computed from the rows, and that a saved file contains.

    The fields with a default are caches, which are filled on first use.
    """

    nobs: int
    iteration_count: int
    is_closed_form: bool
    has_penalty: bool
    loglike: float
    null_loglike: float | None = None
    df_model: int | None = None
    deviance: float | None = None
    null_deviance: float | None = None
    dispersion: DispersionEstimate | None = None
    overall_wald_test: Test | str | None = None
    trial_sums: TrialSums | None = None
    predictor_variance: float | None = None
    group_counts: Floats | None = None
    censored_counts: tuple[int, ...] | None = None
    signed_lr_roots: Floats | None = None
    #: The profile intervals, by parameter index and alpha.
    profile_intervals: dict[tuple[int, float], Floats] = field(default_factory=dict)


@dataclass(frozen=True)
class _CachedStatistic[T]:
    """A property that is cached in the field of `FitStatistics` with the same name."""

    compute_value: Callable[[FitState], T]

    def __get__(self, state: FitState, owner: type) -> T:
        name = self.compute_value.__name__
        if getattr(state.statistics, name) is None:
            setattr(state.statistics, name, self.compute_value(state))
        return getattr(state.statistics, name)


@dataclass(frozen=True, eq=False)
class FitState:
    """All the data of a result. `training_data` is None for a loaded result."""

    kind: ResultKind
    model_spec: ModelSpec
    coefficients: Coefficients
    covariance: Covariance
    statistics: FitStatistics
    training_data: TrainingData | None

    @classmethod
    def from_training_data(cls, kind: ResultKind, data: TrainingData) -> Self:
        """Return the state of a new fit, with the covariance of `data.options`."""
        solution, options = data.solution, data.options
        small_sample = bool(options.model_options.get("small_sample"))
        cov_type, information = options.cov_type, options.information
        covariance = compute_covariance(
            solution, cov_type, information, small_sample, **options.cov_kwds
        )
        statistics = FitStatistics(
            nobs=solution.original_problem.nobs,
            iteration_count=solution.iteration_count,
            is_closed_form=solution.working_problem.has_closed_form,
            has_penalty=bool(solution.original_problem.penalty),
            loglike=float(solution.point.value),
        )
        model_spec, coefficients = data.model._model_spec, solution.coefficients
        return cls(kind, model_spec, coefficients, covariance, statistics, data)

    def require_training_data(self, caller: str = "The statistic") -> TrainingData:
        """Return `training_data`, or raise an error that names `caller`."""
        if self.training_data is None:
            raise MLRegError(
                f"{caller} requires the rows of the fit, which a loaded result does "
                "not contain. It supports summary, Wald tests and predictions on new "
                "data. For other methods, fit the model again."
            )
        return self.training_data

    @property
    def solution(self) -> Solution:
        """The solution, with the rows of its problem."""
        return self.require_training_data().solution

    @property
    def problem(self) -> Problem:
        """The problem in the original parameters, with the training rows."""
        return self.solution.original_problem

    @property
    def model_frame(self) -> ModelFrame:
        """The columns and row labels of the training data."""
        return self.require_training_data().model._model_frame

    @property
    def row_labels(self) -> pd.Index:
        """The index of the training rows, which must be in memory."""
        return require_in_memory_frame(self.model_frame, "A table of rows").index

    @property
    def layout(self) -> ParameterLayout:
        """The layout of all the parameters, including aliased ones."""
        return self.coefficients.layout

    @property
    def likelihood(self) -> Likelihood:
        """The likelihood of the model."""
        return self.layout.likelihood

    @property
    def event_label(self) -> str:
        """The event of a binary response, or else the name of the response."""
        return self.model_spec.event or self.model_spec.response_name

    @property
    def parameter_count(self) -> int:
        """The number of parameters that are not aliased, including ancillary ones."""
        return int((~self.coefficients.is_aliased).sum())

    @property
    def df_resid(self) -> int:
        """The number of observations minus the rank of the regression coefficients."""
        return self.statistics.nobs - self.coefficients.rank

    @property
    def is_true_likelihood(self) -> bool:
        """Whether the log-likelihood has neither sampling weights nor a penalty."""
        has_sampling_weights = "sampling_weights" in self.model_spec.auxiliary_names
        return not (has_sampling_weights or self.statistics.has_penalty)

    @property
    def uses_penalized_profile(self) -> bool:
        """Whether default tests and intervals use the penalised profile likelihood."""
        return self.statistics.has_penalty and not self.covariance.is_robust

    @property
    def working_covariance(self) -> WorkingCovariance:
        """The covariance in the form that the delta method takes."""
        return WorkingCovariance(self.covariance, self.coefficients.is_at_bound)

    @cached_property
    def reported_covariance(self) -> Floats:
        """The covariance of all the parameters, on the reported scale."""
        return self.covariance.compute_reported_matrix(self.coefficients)

    @cached_property
    def standard_errors(self) -> Floats:
        """The standard errors of all the parameters, on the reported scale."""
        variances = self.reported_covariance.diagonal()
        return np.sqrt(np.where(variances >= 0, variances, np.nan))

    @_CachedStatistic
    def df_model(self) -> int:
        """The number of parameters in excess of the null model's."""
        return self.parameter_count - self._null_problem.layout.size

    @_CachedStatistic
    def null_loglike(self) -> float:
        """The maximum log-likelihood of the null model."""
        if self.statistics.has_penalty:
            return float(maximize_null_objective(self.solution))
        return float(self._null_solution.point.value)

    @_CachedStatistic
    def deviance(self) -> float:
        """The residual deviance."""
        return goodness_of_fit.sum_deviance(self.solution)

    @_CachedStatistic
    def null_deviance(self) -> float:
        """The deviance of the null model."""
        null = self._null_solution
        if self.kind.fixes_null_ancillary and self.likelihood.ancillary:
            # Starting from the null model's intercept avoids most data passes.
            start = null.coefficients.predictor_scale_params if self.df_model else None
            null = goodness_of_fit.solve_fixed_ancillary_null(
                self.solution, self.model_spec.intercept_flags[0], start
            )
        return goodness_of_fit.sum_deviance(null)

    @_CachedStatistic
    def overall_wald_test(self) -> Test | str:
        """The Wald test against the null model, or the reason that it is undefined."""
        return goodness_of_fit.run_overall_wald_test(self.solution, self.covariance)

    @_CachedStatistic
    def trial_sums(self) -> TrialSums:
        """The sums over the trials of a binary response."""
        return goodness_of_fit.sum_trials(self.solution)

    @_CachedStatistic
    def predictor_variance(self) -> float:
        """The variance of x′β over the trials of a binary response."""
        trial_count = self.trial_sums.trial_count
        return goodness_of_fit.compute_predictor_variance(self.solution, trial_count)

    @_CachedStatistic
    def group_counts(self) -> Floats:
        """The successes and the trials of each group of a `Bernoulli` model."""
        return goodness_of_fit.count_group_trials(self.problem)

    @_CachedStatistic
    def censored_counts(self) -> tuple[int, ...]:
        """The numbers of left-censored and right-censored rows."""
        return goodness_of_fit.count_censored_rows(self.problem)

    def get_dispersion(self, allow_pass: bool) -> DispersionEstimate | None:
        """Return the Pearson dispersion, if the likelihood fixes it at 1.

        Unless `allow_pass` is true or the value is cached, a large fit samples its rows
        and a Dask fit returns None. A result from a version 1 file also returns None.
        """
        can_estimate = self.training_data and self.likelihood.has_fixed_dispersion
        if self.statistics.dispersion is None and can_estimate:
            rows = self.problem.rows
            if not (allow_pass or rows.is_local):
                return None
            if not allow_pass and len(rows) >= 2 * _DISPERSION_SAMPLE_SIZE:
                return self._sample_dispersion
            self.statistics.dispersion = self._estimate_dispersion(rows)
        return self.statistics.dispersion

    def compute_criterion(self, penalty: float) -> float:
        """Return `penalty` k − 2ℓ, or NaN if ℓ is not a true log-likelihood."""
        if not self.is_true_likelihood:
            return math.nan
        return penalty * self.parameter_count - 2 * self.statistics.loglike

    def compute_pseudo_r2(self, kind: str) -> float:
        """Return the pseudo-R² named `kind`."""
        binary_kinds = _BINARY_PSEUDO_R2 if self.kind.is_binary else ()
        formulas = goodness_of_fit.PSEUDO_R2_FORMULAS
        check_option("kind", kind, (*formulas, "deviance", *binary_kinds))
        match kind:
            case "deviance":
                return 1 - np.float64(self.deviance) / self.null_deviance
            case "efron":
                return self.trial_sums.efron_r2
            case "tjur":
                return self.trial_sums.tjur_r2
            case "mckelvey_zavoina":
                variance = goodness_of_fit.get_latent_variance(self.likelihood)
                return 1 - variance / (self.predictor_variance + variance)
        loglikes = np.array([self.statistics.loglike, self.null_loglike])
        nobs: float = self.statistics.nobs
        if self.kind.is_binary and self.likelihood.response_type == "binomial":
            loglikes -= self.trial_sums.log_binomial_coefficients
            nobs = self.trial_sums.trial_count
        ratio = LoglikeRatio(loglikes[0], loglikes[1], nobs, self.parameter_count)
        return formulas[kind](ratio)

    @cached_property
    def _sample_dispersion(self) -> DispersionEstimate:
        stride = len(self.problem.rows) // _DISPERSION_SAMPLE_SIZE
        return self._estimate_dispersion(self.problem.rows.sample_rows(stride))

    def _estimate_dispersion(self, rows: BlockSource) -> DispersionEstimate:
        df_ratio = self.df_resid / self.statistics.nobs
        return goodness_of_fit.estimate_dispersion(self.solution, rows, df_ratio)

    @cached_property
    def _null_problem(self) -> Problem:
        if self.kind.is_function and self.kind.is_binary:
            return goodness_of_fit.build_constant_probability_problem(self.problem)
        if self.kind.is_function:
            raise MLRegError(
                "A model from a function has no null model, and so no overall test or "
                'pseudo-R². Test a restriction instead, as in lr_test("a = 0").'
            )
        return build_null_problem(self.problem, self.model_spec.intercept_flags)

    @cached_property
    def _null_solution(self) -> Solution:
        # With df_model = 0, only a model with a formula is identical to its null model.
        if self.df_model or self.kind.is_function:
            return solve_problem(self._null_problem)
        return self.solution
