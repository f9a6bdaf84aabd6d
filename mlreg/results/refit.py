"""New fits to the rows of a result: `with_cov`, `update`, `step` and `add1`."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from mlreg._typing import Floats
from mlreg.compute.parallel import track_progress
from mlreg.errors import ConvergenceError, FormulaError, MLRegError, check_option
from mlreg.estimation.problem import ParameterLayout
from mlreg.estimation.solution import Solution
from mlreg.formula.design_columns import Term
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.terms import replace_terms, update_formula
from mlreg.inference.constraints import check_dispersion
from mlreg.inference.covariance import parse_covariance_options
from mlreg.inference.goodness_of_fit import compute_lr_statistic, is_loglike_lower
from mlreg.inference.hypothesis_parser import ParameterNames
from mlreg.results import hypothesis_tests
from mlreg.results.state import FitState, FittableModel, TrainingData
from mlreg.results.summary import warn_about_fit

type TermNames = str | Iterable[str]

#: Criteria that differ by less than this are tied, and the smaller model is chosen.
_TIE_TOLERANCE = 1e-7
_LEFT_HAND_SIDE = re.compile(r"^[^`\"']*~")


def replace_covariance(
    state: FitState,
    cov_type: str | None,
    information: str | None,
    cov_kwds: Mapping[str, object],
) -> FitState:
    """Implement `Result.with_cov`."""
    training_data = state.require_training_data("with_cov")
    options, problem = training_data.options, state.problem
    if cov_type is None:
        cov_type, cov_kwds = options.cov_type, {**options.cov_kwds, **cov_kwds}
    cov_kwds = parse_covariance_options(cov_type, cov_kwds, problem, state.model_frame)
    options = replace(options, cov_type=cov_type, cov_kwds=cov_kwds)
    if information is not None:
        options = replace(options, information=information)
    return FitState.from_training_data(
        state.kind, replace(training_data, options=options)
    )


def update_fit(state: FitState, formula: str) -> FitState:
    """Implement `Result.update`."""
    if not isinstance(formula, str):
        raise FormulaError(
            f'formula must be a string such as ". ~ . - x", not {formula!r}.'
        )
    initial_fit = _require_formula_fit(state, "update")
    formula = update_formula(_get_formula(initial_fit.model), formula)
    updated_fit = _fit_formula(initial_fit, formula)
    warn_about_fit(updated_fit.solution)
    return FitState.from_training_data(state.kind, updated_fit)


def run_addition_tests(
    state: FitState, terms: TermNames, test: str | None
) -> pd.DataFrame:
    """Implement `Result.add1`."""
    test_type, tests = hypothesis_tests.choose_test_type(state, test), {}
    initial_fit = _require_formula_fit(state, "add1")
    formulas = _list_additions(initial_fit.model, _add_terms(initial_fit.model, terms))
    if not formulas:
        raise MLRegError(f"The model already has every term of {terms!r}.")
    for name, formula in track_progress(formulas.items(), "Terms"):
        training_data = _fit_formula(initial_fit, formula, initial_fit.solution)
        full = FitState.from_training_data(state.kind, training_data)
        tests[name] = hypothesis_tests.run_nested_test(full, state, name, test_type)
    return hypothesis_tests.tabulate_tests(tests, test_type)


def select_stepwise(
    state: FitState,
    direction: str,
    criterion: str,
    scope: TermNames | None,
    keep: TermNames,
) -> FitState:
    """Implement `Result.step`: a greedy search that changes one term at a time."""
    check_option("direction", direction, ("backward", "forward", "both"))
    check_option("criterion", criterion, ("aic", "bic"))
    if not state.is_true_likelihood:
        has_penalty = state.statistics.has_penalty
        cause = "Firth's penalty" if has_penalty else "sampling_weights"
        raise MLRegError(f"step requires AIC or BIC, which are undefined with {cause}.")
    if direction == "forward" and scope is None:
        raise MLRegError('direction="forward" requires scope=, as in scope="x + z".')
    if direction == "backward" and scope is not None:
        raise MLRegError('scope= requires direction="forward" or direction="both".')
    penalty = 2 if criterion == "aic" else math.log(state.statistics.nobs)
    best_fit = initial_fit = _require_formula_fit(state, "step")
    largest_model = (
        initial_fit.model if scope is None else _add_terms(initial_fit.model, scope)
    )
    kept_terms = _resolve_terms(largest_model, keep)
    current_fit = None
    while best_fit is not current_fit:
        current_fit, model = best_fit, best_fit.model
        removals = [] if direction == "forward" else _list_removals(model, kept_terms)
        additions = (
            {} if direction == "backward" else _list_additions(model, largest_model)
        )
        candidate_steps = [(f, False) for f in removals] + [
            (f, True) for f in additions.values()
        ]
        best_criterion = _compute_criterion(current_fit.solution, penalty)
        for formula, is_addition in track_progress(candidate_steps, "Terms"):
            nested = current_fit.solution if is_addition else None
            candidate_fit = _fit_formula(initial_fit, formula, nested, model)
            if not is_addition:
                _check_nested_loglike(current_fit.solution, candidate_fit.solution)
            candidate_criterion = _compute_criterion(candidate_fit.solution, penalty)
            candidate_criterion += (2 if is_addition else -1) * _TIE_TOLERANCE
            if candidate_criterion < best_criterion:
                best_criterion, best_fit = candidate_criterion, candidate_fit
    if best_fit is initial_fit:
        return state
    warn_about_fit(best_fit.solution)
    return FitState.from_training_data(state.kind, best_fit)


def _fit_formula(
    initial: TrainingData,
    formula: str,
    nested: Solution | None = None,
    base_model: FittableModel | None = None,
) -> TrainingData:
    """Fit `formula` with the options of `initial`. `nested` is a submodel's solution.

    `nested` (default: the initial solution) is a second starting point if ``fit``
    had ``start_params``, or if the first log-likelihood is below that of `nested`.
    """
    model = (base_model or initial.model)._rebuild_with_formula(formula)
    options, previous = initial.options, nested or initial.solution
    problem = model._build_problem(**options.model_options)
    if problem.penalty:  # Penalised maxima of different designs are incomparable.
        nested = None
    solutions = []
    try:
        solutions.append(model._maximize_likelihood(problem, options.optimizer, None))
    except ConvergenceError:
        if not options.has_start_params:
            raise
    if options.has_start_params or (
        nested and is_loglike_lower(solutions[0].point.value, nested.point.value)
    ):
        start = _align_params(previous, problem.layout)
        try:
            solutions += [model._maximize_likelihood(problem, options.optimizer, start)]
        except ConvergenceError:
            if not solutions:
                raise
    solution = max(solutions, key=lambda candidate: candidate.point.value)
    if nested:
        _check_nested_loglike(solution, nested)
    return TrainingData(model, solution, options)


def _require_formula_fit(state: FitState, caller: str) -> TrainingData:
    training_data = state.require_training_data(caller)
    if training_data.model._model_frame.expanded_formula is None:
        raise MLRegError(f"{caller} requires a model that was built with from_formula.")
    return training_data


def _get_formula(model: FittableModel) -> str:
    return str(model._model_frame.expanded_formula)


def _list_terms(model: FittableModel) -> list[Term]:
    terms = model._model_frame.design_specs[MAIN_KEY].terms
    return [term for term in terms if term.expression_names]


def _add_terms(model: FittableModel, terms: TermNames) -> FittableModel:
    """Return `model` with additional terms, each a term or a formula."""
    is_single = isinstance(terms, str) or not isinstance(terms, Iterable)
    term_strings = [terms] if is_single else list(terms)
    if not all(isinstance(text, str) for text in term_strings):
        raise FormulaError(f'terms must be a string such as "z + x:g", not {terms!r}.')
    additions = "".join(
        f" + ({_LEFT_HAND_SIDE.sub('', str(text))})" for text in term_strings
    )
    formula = update_formula(_get_formula(model), f"~ .{additions}")
    return model._rebuild_with_formula(formula)


def _resolve_terms(model: FittableModel, names: TermNames) -> set[frozenset[str]]:
    """Return the expression names of the terms of `model` that `names` refer to."""
    terms = _list_terms(model)
    resolve_name = ParameterNames([term.name for term in terms]).resolve_name
    names = [names] if isinstance(names, str) else names
    return {terms[resolve_name(name).indices[0]].expression_names for name in names}


def _list_additions(model: FittableModel, full_model: FittableModel) -> dict[str, str]:
    """Return a formula for each term of `full_model` that can be added to `model`."""
    terms = _list_terms(model)
    existing_terms = {term.expression_names for term in terms}
    candidates = _list_terms(full_model)
    new_terms = [t for t in candidates if t.expression_names not in existing_terms]
    return {
        term.name: replace_terms(_get_formula(model), [t.text for t in (*terms, term)])
        for term in new_terms
        if not any(t.expression_names < term.expression_names for t in new_terms)
    }


def _list_removals(model: FittableModel, kept_terms: set[frozenset[str]]) -> list[str]:
    """Return a formula without each term that is neither required nor marginal."""
    terms = _list_terms(model)
    return [
        replace_terms(_get_formula(model), [t.text for t in terms if t is not term])
        for term in terms
        if term.expression_names not in kept_terms
        and not any(term.expression_names < t.expression_names for t in terms)
    ]


def _align_params(solution: Solution, layout: ParameterLayout) -> Floats:
    """Match parameters to `layout` by label, on the predictor scale; 0 if absent."""
    coefficients = solution.coefficients
    params = np.nan_to_num(coefficients.predictor_scale_params, posinf=0, neginf=0)
    params_by_label = dict(zip(coefficients.layout.labels, params, strict=True))
    return np.array([params_by_label.get(label, 0.0) for label in layout.labels])


def _check_nested_loglike(full: Solution, nested: Solution) -> None:
    """Raise an error if `nested` has a higher log-likelihood than `full`."""
    layout = full.original_problem.layout
    compute_lr_statistic(
        full.point.value,
        nested.point.value,
        lambda: layout.to_reported_scale(_align_params(nested, layout)),
    )


def _compute_criterion(solution: Solution, penalty: float) -> float:
    coefficients = solution.coefficients
    check_dispersion(coefficients)
    return penalty * (~coefficients.is_aliased).sum() - 2 * solution.point.value
