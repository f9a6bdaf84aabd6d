"""The generic maximum-likelihood model, and its variant for a user's function."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd

from mlreg._typing import Floats, UserInput
from mlreg.compute.blocks import Block, require_in_memory
from mlreg.errors import ConvergenceError, MLRegError, format_values, suggest_names
from mlreg.estimation.problem import (
    DEFAULT_TOLERANCE,
    InformationType,
    OptimizerOptions,
    Problem,
    compute_row_derivatives,
    evaluate_objective,
)
from mlreg.estimation.solution import Solution
from mlreg.estimation.solver import solve_problem
from mlreg.estimation.start_params import initialize_ancillary
from mlreg.formula.model_frame import InMemoryModelFrame, ModelFrame, RowFilter
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.inference.covariance import parse_covariance_options
from mlreg.likelihoods.base import Likelihood
from mlreg.likelihoods.function import FunctionLikelihood
from mlreg.models.function import check_partitions, validate_parameters
from mlreg.models.problem_builder import (
    build_array_frame,
    build_function_frame,
    build_model_frame,
    build_model_spec,
    build_problem,
    check_derivatives,
    check_finite_loglike,
    rebuild_model_frame,
    resolve_start_params,
)
from mlreg.models.response import ResponseEncoder, check_numeric_response
from mlreg.results.result import Result
from mlreg.results.state import FitOptions, FitState, TrainingData
from mlreg.results.subclasses import FunctionResult, select_result_class
from mlreg.results.summary import warn_about_fit


class MLModel[R: Result = Result]:
    """A model of any likelihood, and the base class of all models.

    `loglike`, `score` and `hessian` take the coefficients followed by the ancillary
    parameters, on the reported scale: an array, or a Series or mapping by name.

    Parameters
    ----------
    endog : array or Series
        The response.
    exog : array or DataFrame, optional
        The design matrix. No intercept is added. If it is omitted, the model has only
        an intercept.
    subset, missing, **options
        As for `from_formula`. This class requires ``likelihood=``, a `Likelihood`.
    """

    #: The options that give a value for each row.
    _auxiliary_roles: tuple[str, ...] = ("offset", "freq_weights", "sampling_weights")
    #: The options that `_fit_response_encoder` takes.
    _response_option_names: ClassVar[tuple[str, ...]] = ("likelihood",)
    #: The options of `fit` that `_build_problem` takes.
    _fit_option_names: ClassVar[tuple[str, ...]] = ()
    #: The result class, or None to select it from the likelihood's attributes.
    _result_class: ClassVar[type[Result] | None] = None
    #: The keys of the formulas that have no intercept column.
    _no_intercept_keys: ClassVar[tuple[str, ...]] = ()
    #: The formula of each ancillary parameter that has one.
    _ancillary_formulas: Mapping[str, str] | None = None

    def __init__(
        self,
        endog: UserInput,
        exog: UserInput = None,
        *,
        subset: UserInput = None,
        missing: str = "drop",
        **options: UserInput,
    ) -> None:
        auxiliary, options = self._split_options(options)
        frame = build_array_frame(endog, exog, RowFilter(auxiliary, subset, missing))
        self._initialize_problem(frame, options)

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: UserInput,
        *,
        subset: UserInput = None,
        missing: str = "drop",
        namespace: Mapping[str, object] | None = None,
        ancillary: Mapping[str, str] | None = None,
        **options: UserInput,
    ) -> Self:
        """Build the model from a formula, in R's syntax or patsy's.

        Parameters
        ----------
        formula : str
            A formula, such as ``"y ~ x1 + g * log(x2)"``.
        data : DataFrame, Arrow table or mapping
            The columns in use are copied, so later edits don't affect the model. A Dask
            DataFrame is read again in each pass.
        subset : str or array of bool, optional
            A condition as in R or for ``DataFrame.query``, or a mask.
        missing : {"drop", "raise"}
            The handling of a row that has a missing value in a referenced column.
        namespace : mapping, optional
            Functions and constants for the formula, added to the caller's scope.
        ancillary : mapping, optional
            A formula for any ancillary parameter, as in ``{"sigma2": "~ z"}``. It is
            for the log of a positive parameter, and the logit of a unit one.
        **options
            The options of the class, and these three. Each is a column name, a
            Series (aligned by index) or an array (by position).

            - ``offset`` is added to x′β.
            - ``freq_weights`` are integers, and are equivalent to repeating the rows.
            - ``sampling_weights`` are rescaled to mean 1, and require robust errors.
        """
        auxiliary, options = cls._split_options(options)
        model = cls.__new__(cls)
        model._ancillary_formulas = _validate_ancillary(ancillary)
        filters = {"subset": subset, "missing": missing, "auxiliary": auxiliary}
        frame = model._build_model_frame(formula, data, namespace=namespace, **filters)
        model._initialize_problem(frame, options)
        return model

    @classmethod
    def from_function(
        cls,
        loglike: Callable[..., UserInput],
        data: UserInput,
        start: Mapping[str, float],
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        **options: UserInput,
    ) -> MLModel[FunctionResult]:
        """Build a model of any distribution from its log-likelihood.

        Parameters
        ----------
        loglike : callable
            ``loglike(data, **params)`` returns one value for each row.
        data : DataFrame, Arrow table or mapping
            It is copied, and the function receives all rows as a pandas frame. With a
            Dask DataFrame, it receives one partition at a time and must be row-wise.
        start : mapping
            The name of each parameter, with its starting value.
        bounds : mapping, optional
            ``(low, high)`` for any parameter, with None for no bound. An estimate on a
            bound has no standard error.
        **options
            ``subset``, ``freq_weights`` and ``sampling_weights``: see `from_formula`.
        """
        if cls is not MLModel:
            raise TypeError(
                f"{cls.__name__} has a fixed likelihood. Call MLModel.from_function."
            )
        return FunctionModel(loglike, data, start, bounds, options)

    @property
    def endog_names(self) -> str:
        """The name of the response."""
        return self._model_frame.response_name

    @property
    def exog_names(self) -> list[str]:
        """The names of the design's columns."""
        return list(self._model_frame.design_specs[MAIN_KEY].column_names)

    def fit(
        self,
        *,
        start_params: UserInput = None,
        maxiter: int = 100,
        tol: float = DEFAULT_TOLERANCE,
        disp: bool = False,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, UserInput] | None = None,
        information: str = "observed",
        **options: UserInput,
    ) -> R:
        """Maximise the likelihood.

        Parameters
        ----------
        start_params : array, Series or mapping, optional
            The coefficients, optionally followed by the ancillary parameters.
        maxiter : int
            The maximum number of Newton steps.
        tol : float
            Stop when g′H⁻¹g, the squared length of the next step in standard errors, is
            below this.
        disp : bool
            Print the log-likelihood at each step.
        cov_type : str, optional
            The type of covariance, as for ``Result.with_cov``. The default is
            ``"nonrobust"``, or ``"HC0"`` with `sampling_weights`.
        cov_kwds : mapping, optional
            The options of `cov_type`, such as ``{"groups": "school"}``.
        information : {"observed", "expected"}
            Minus the Hessian (Stata, statsmodels) or Fisher information (R's ``glm``).
        **options
            ``small_sample=True`` for `LinearML`, and ``penalty="firth"`` for `Logit`.

        Returns
        -------
        Result

        Raises
        ------
        SeparationError
            If the terms predict the response perfectly.
        ConvergenceError
            If no maximum is found.
        """
        caller = f"{type(self).__name__}.fit"
        _check_option_names(caller, options, self._fit_option_names)
        optimizer = _create_optimizer_options(maxiter, tol, disp)
        problem = self._build_problem(**options)
        start = self._parse_start_params(start_params)
        cov_type = self._get_default_cov_type() if cov_type is None else cov_type
        cov_kwds = parse_covariance_options(
            cov_type, cov_kwds, problem, self._model_frame
        )
        fit_options = FitOptions(
            optimizer=replace(optimizer, disp=False),
            model_options=options,
            has_start_params=start is not None,
            cov_type=cov_type,
            information=information,
            cov_kwds=cov_kwds,
        )
        solution = self._maximize_likelihood(problem, optimizer, start)
        warn_about_fit(solution)
        training_data = TrainingData(self, solution, fit_options)
        result_class = self._get_result_class()
        state = FitState.from_training_data(result_class._kind, training_data)
        return cast(R, result_class(state))

    def loglike(self, params: UserInput) -> float:
        """Return the log-likelihood at `params`."""
        params = self._parse_params(params)
        return evaluate_objective(self._problem, params, InformationType.NONE).value

    @np.errstate(all="ignore")
    def loglikeobs(self, params: UserInput) -> Floats:
        """Return each row's log-likelihood at `params`, times its weight."""
        problem, params = self._problem, self._parse_params(params)

        def compute_loglike(block: Block) -> Floats:
            values = problem.call_likelihood(problem.likelihood.loglike, params, block)
            return block.apply_weights(values)

        rows = require_in_memory(problem.rows, "loglikeobs")
        return rows.collect_values(compute_loglike)

    def score(self, params: UserInput) -> Floats:
        """Return the gradient of the log-likelihood at `params`."""
        problem, params = self._problem, self._parse_params(params)
        gradient = evaluate_objective(problem, params, InformationType.NONE).gradient
        return gradient / problem.layout.compute_scale_derivatives(params)

    @np.errstate(all="ignore")
    def score_obs(self, params: UserInput) -> Floats:
        """Return each row's contribution to `score`, with a column per parameter."""
        problem, params = self._problem, self._parse_params(params)

        def compute_scores(block: Block) -> Floats:
            row = compute_row_derivatives(problem, params, block, InformationType.NONE)
            pairs = zip(block.designs, row.score, strict=True)
            return np.vstack([x.to_dense() * block.apply_weights(s) for x, s in pairs])

        rows = require_in_memory(problem.rows, "score_obs")
        scores = rows.collect_values(compute_scores).T
        return scores / problem.layout.compute_scale_derivatives(params)

    def hessian(self, params: UserInput) -> Floats:
        """Return the second derivatives of the log-likelihood at `params`."""
        layout, params = self._problem.layout, self._parse_params(params)
        point = evaluate_objective(self._problem, params)
        # With reported parameters θ(η), H_θ = (H_η − diag(g θ″ / θ′)) / (θ′ θ′ᵀ).
        slopes, hessian = layout.compute_scale_derivatives(params), -point.information
        for j, scale in layout.scales.items():
            curvature = scale.second_derivative(params[j])
            hessian[j, j] -= point.gradient[j] * curvature / slopes[j]
        return hessian / np.outer(slopes, slopes)

    def __repr__(self) -> str:
        description = self._model_frame.formula or self.endog_names
        return f"<{self._model_spec.title}: {description}, {self._problem.nobs:,} rows>"

    # Methods that subclasses override.

    def _build_model_frame(
        self, formula: str, data: UserInput, **arguments: UserInput
    ) -> ModelFrame:
        """Build the model frame of `formula` and the ancillary formulas."""
        arguments["ancillary"] = self._ancillary_formulas
        arguments["no_intercept"] = self._no_intercept_keys
        return build_model_frame(formula, data, **arguments)

    def _fit_response_encoder(
        self, frame: InMemoryModelFrame, likelihood: object = None
    ) -> ResponseEncoder:
        """Validate the response in the example rows, and select its likelihood."""
        if not isinstance(likelihood, Likelihood):
            raise TypeError(
                "MLModel requires likelihood=, an instance of a Likelihood subclass "
                f"such as Weibull(), not {likelihood!r}."
            )
        check_numeric_response(frame)
        return ResponseEncoder(likelihood)

    def _name_coefficients(
        self, encoder: ResponseEncoder
    ) -> Sequence[Sequence[Hashable]]:
        """Return the names of the coefficients of each linear predictor."""
        if (predictor_count := encoder.likelihood.n_predictors) == 1:
            return [self.exog_names]
        return [[(i, name) for name in self.exog_names] for i in range(predictor_count)]

    def _get_title(self, encoder: ResponseEncoder) -> str:
        return type(encoder.likelihood if type(self) is MLModel else self).__name__

    def _build_problem(self) -> Problem:
        """Return the problem that `fit` solves."""
        return self._problem

    def _diagnose_failure(self, error: ConvergenceError, start: Floats | None) -> None:
        """Raise a more specific error than the optimiser's, if the cause is known."""
        start = resolve_start_params(self._problem, start)
        check_finite_loglike(self._problem, start, self._model_frame)

    def _validate_likelihood(self, problem: Problem, params: Floats) -> None:
        """Check user code at the estimate, as starting values can mask an error."""
        if "likelihood" in self._response_options:
            check_derivatives(problem, params)

    def _get_result_class(self) -> type[Result]:
        if "likelihood" in self._response_options:  # Its saved kind is "generic".
            return Result
        return self._result_class or select_result_class(self._problem.likelihood)

    def _get_default_cov_type(self) -> str:
        return "HC0" if self._problem.weighting == "sampling" else "nonrobust"

    # Methods that are common to all models.

    def _maximize_likelihood(
        self, problem: Problem, options: OptimizerOptions, start: Floats | None
    ) -> Solution:
        """Solve `problem` with the model's checks, for `fit` and for refits."""
        is_custom = "likelihood" in self._response_options
        if is_custom and problem.likelihood.has_method("derivatives"):
            check_derivatives(problem, resolve_start_params(problem, start))
        # A low maxiter may rely on start_params, which other refits do not have.
        maxiter = max(options.maxiter, OptimizerOptions.maxiter)
        if (inherited := OptimizerOptions(maxiter, options.tol)) != OptimizerOptions():
            problem = replace(problem, refit_options=inherited)
        try:
            solution = solve_problem(problem, options, start)
        except ConvergenceError as error:
            self._diagnose_failure(error, start)
            raise
        self._validate_likelihood(solution.working_problem, solution.point.params)
        return solution

    @classmethod
    def _split_options(
        cls, options: Mapping[str, object]
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Return the auxiliary columns by role, and the options of the response."""
        if "weights" in options:
            raise TypeError(
                "Specify the type of weights: freq_weights (each row represents "
                "that many independent observations), sampling_weights (inverse "
                "probabilities of selection, as in R's glm with sandwich), var_weights "
                "(LinearML: inverse variances, as in R's lm), trials (binary models: "
                "the response counts successes) or exposure (count models: the "
                "response is a count, not a rate)."
            )
        roles, names = cls._auxiliary_roles, cls._response_option_names
        _check_option_names(cls.__name__, options, (*roles, *names))
        auxiliary = {r: options[r] for r in roles if options.get(r) is not None}
        return auxiliary, {name: options[name] for name in names if name in options}

    def _rebuild_with_formula(self, formula: str) -> Self:
        """Return the model of another formula, on the same rows."""
        model = type(self).__new__(type(self))
        model._ancillary_formulas = self._ancillary_formulas
        frame = rebuild_model_frame(self._model_frame, formula, self._build_model_frame)
        model._initialize_problem(frame, self._response_options)
        return model

    def _initialize_problem(self, frame: ModelFrame, options: dict[str, Any]) -> None:
        self._model_frame, self._response_options = frame, options
        encoder = self._fit_response_encoder(frame.get_examples(), **options)
        self._model_spec = build_model_spec(frame, encoder, self._get_title(encoder))
        names = self._name_coefficients(encoder)
        self._problem: Problem = build_problem(frame, self._model_spec, encoder, names)

    @np.errstate(all="ignore")
    def _parse_params(self, params: UserInput) -> Floats:
        """Convert reported parameters to the scale of the linear predictors."""
        layout = self._problem.layout
        return layout.to_predictor_scale(_align_params(params, layout.labels, "params"))

    def _parse_start_params(self, params: UserInput) -> Floats | None:
        """Convert starting values, of all parameters or of the coefficients only."""
        if params is None:
            return None
        layout = self._problem.layout
        length = len(params) if isinstance(params, Mapping) else np.size(params)
        labels = layout.labels[: length if length == layout.coefficient_count else None]
        values = np.full(layout.size, np.nan)
        values[: len(labels)] = _align_params(params, labels, "start_params")
        with np.errstate(all="ignore"):
            start = layout.to_predictor_scale(values)
            # Accept the `params` of a result, which may include NaN and infinity.
            start = np.where(np.isfinite(start), start, 0)
            if len(labels) == layout.size:
                return start
            return initialize_ancillary(self._problem, start)


class FunctionModel[R: Result = FunctionResult](MLModel[R]):
    """The model that ``MLModel.from_function`` builds."""

    _auxiliary_roles = ("freq_weights", "sampling_weights")
    _response_option_names: ClassVar[tuple[str, ...]] = ()
    _likelihood_class = FunctionLikelihood

    def __init__(
        self,
        function: Callable[..., UserInput],
        data: UserInput,
        start: object,
        bounds: object,
        options: dict[str, UserInput],
        endog: UserInput = None,
        missing: str = "drop",
    ) -> None:
        if not callable(function):
            raise TypeError(f"from_function requires a callable, not {function!r}.")
        subset = options.pop("subset", None)
        auxiliary, options = self._split_options(options)
        start, bounds = validate_parameters(start, bounds)
        self._likelihood = self._likelihood_class(function, start, bounds)
        name = getattr(function, "__name__", "function").strip("<>")
        row_filter = RowFilter(auxiliary, subset, missing)
        frame = build_function_frame(data, endog, name, row_filter)
        self._initialize_problem(frame, options)
        self._validate_likelihood(self._problem, np.array([*start.values()]))

    @property
    def exog_names(self) -> list[str]:
        """The names of the parameters."""
        return list(self._likelihood.ancillary)

    def _fit_response_encoder(self, frame: InMemoryModelFrame) -> ResponseEncoder:
        return ResponseEncoder(self._likelihood)

    def _get_title(self, encoder: ResponseEncoder) -> str:
        return "MLModel"

    def _validate_likelihood(self, problem: Problem, params: Floats) -> None:
        if not problem.rows.is_local:
            check_partitions(self._likelihood, problem.rows, params)


def _align_params(params: UserInput, labels: Sequence[Hashable], name: str) -> Floats:
    """Return the argument `name` as an array in the order of `labels`."""
    is_positional = isinstance(getattr(params, "index", None), pd.RangeIndex)
    if isinstance(params, pd.Series | Mapping) and not is_positional:
        if set(params.keys()) != set(labels):
            raise MLRegError(
                f"{name} must have the keys {format_values(labels, 20)}, but has "
                f"{format_values(params.keys(), 20)}."
            )
        params = [params[label] for label in labels]
    values = np.atleast_1d(np.asarray(params, dtype=float))
    if values.shape != (len(labels),):
        raise MLRegError(
            f"{name} requires {len(labels)} values, for {format_values(labels, 20)}, "
            f"but its shape is {values.shape}."
        )
    return values


def _check_option_names(
    caller: str, names: Iterable[str], valid: Sequence[str]
) -> None:
    for name in names:
        if name not in valid:
            fallback = f" Its specific options are: {format_values(valid) or 'none'}."
            hint = suggest_names(name, valid) or fallback
            raise TypeError(f"{caller} has no option {name!r}.{hint}")


def _validate_ancillary(ancillary: object) -> dict[str, str] | None:
    if ancillary is None:
        return None
    if not isinstance(ancillary, Mapping) or not all(
        name and isinstance(formula, str) for name, formula in ancillary.items()
    ):
        raise MLRegError(
            "ancillary must map each parameter name to a formula, as in "
            f'{{"sigma2": "~ z"}}, not {ancillary!r}.'
        )
    return dict(ancillary)


def _create_optimizer_options(
    maxiter: object, tol: object, disp: object
) -> OptimizerOptions:
    if not (isinstance(maxiter, Integral) and int(maxiter) >= 0):
        raise MLRegError(f"maxiter must be a non-negative integer, not {maxiter!r}.")
    if not (isinstance(tol, Real) and 0 < float(tol) < 1):
        raise MLRegError(f"tol must lie between 0 and 1, not {tol!r}.")
    return OptimizerOptions(int(maxiter), float(tol), bool(disp))
