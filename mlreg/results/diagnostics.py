"""Labelled diagnostics of a fit, and the data of its plots."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from mlreg._typing import Floats, UserInput
from mlreg.compute.blocks import Block, require_in_memory
from mlreg.errors import MLRegError, format_values
from mlreg.estimation.solution import Aliasing
from mlreg.formula.model_frame import require_in_memory_frame
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.terms import update_formula
from mlreg.inference import classification, fitted_values
from mlreg.inference.classification import BinaryPredictions
from mlreg.inference.hypothesis_parser import ParameterNames, format_label
from mlreg.inference.influence import Influence, compute_inflation_factors
from mlreg.inference.margins import AveragingSample
from mlreg.inference.sandwich import has_hat_values
from mlreg.inference.specification_tests import run_heteroskedasticity_test
from mlreg.inference.wald import Test
from mlreg.likelihoods.base import SCALES
from mlreg.report import diagnostic_plots, estimate_plots
from mlreg.results import effects, parameters
from mlreg.results.parameters import create_index
from mlreg.results.predictions import RowFunction
from mlreg.results.state import FitState

_CURVE_POINT_COUNT = 60
#: A profile is plotted up to this multiple of the statistic at the interval's limits.
_PROFILE_RANGE_FACTOR = 2.2


def build_confusion_frame(state: FitState, threshold: float) -> pd.DataFrame:
    """Implement `Result.pred_table`."""
    counts = classification.compute_confusion_matrix(state.solution, threshold)
    if state.problem.weighting != "sampling":
        counts = counts.round().astype(np.int64)
    labels = create_index(state.model_spec.outcomes or (0, 1))
    return pd.DataFrame(counts, labels.rename("observed"), labels.rename("predicted"))


def build_vif_frame(state: FitState) -> pd.DataFrame:
    """Implement `Result.vif`."""
    if state.likelihood.n_predictors != 1:
        raise MLRegError(
            "vif requires a model with one linear predictor, not "
            f"{state.likelihood.n_predictors}. Call vif on LinearML with the same "
            "terms."
        )
    terms = state.model_spec.design_specs[MAIN_KEY].terms
    gvifs = compute_inflation_factors(state.solution, [t.columns for t in terms])
    term_dfs = [terms[i].columns.stop - terms[i].columns.start for i in gvifs]
    index = create_index([terms[i].name for i in gvifs])
    return pd.DataFrame({"gvif": list(gvifs.values()), "df": term_dfs}, index)


def build_influence_frame(state: FitState) -> pd.DataFrame:
    """Implement `Result.get_influence`."""
    influence = Influence.from_solution(state.solution, "get_influence")
    columns = create_index(["hat", "cooks_d", "std_resid"])
    return _tabulate_influence(state, influence.compute_measures, columns)


def build_dfbetas_frame(state: FitState) -> pd.DataFrame:
    """Implement `Result.dfbetas`."""
    influence = Influence.from_solution(state.solution, "dfbetas")
    columns = parameters.create_parameter_index(state)
    return _tabulate_influence(state, influence.compute_dfbetas, columns)


def _tabulate_influence(
    state: FitState, compute_measures: Callable[[Block], Floats], columns: pd.Index
) -> pd.DataFrame:
    rows = require_in_memory(state.problem.rows, "An influence measure")
    values = rows.collect_values(compute_measures)
    return pd.DataFrame(values.T, state.row_labels.view(), columns, copy=False)


def run_het_test(state: FitState, terms: str | Sequence[str] | None) -> Test:
    """Implement `Result.het_test`."""
    run_test = partial(run_heteroskedasticity_test, state.solution, state.covariance)
    if terms is None:
        return run_test(None, "the regressors")
    texts = [terms] if isinstance(terms, str) else terms
    if not (isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts)):
        raise MLRegError(
            'terms must be text such as "age + educ", or a list of terms, not a '
            f"{type(terms).__name__}."
        )
    terms_text = " + ".join(texts).strip().removeprefix("~").strip()
    if (formula := state.model_frame.expanded_formula) is None:
        raise MLRegError("het_test(terms) requires a model built with from_formula.")
    formula = update_formula(formula, f". ~ {terms_text}")
    model = state.require_training_data().model._rebuild_with_formula(formula)
    frame = require_in_memory_frame(model._model_frame, "het_test with terms")
    return run_test((frame.design_specs[MAIN_KEY], frame.variables), terms_text)


def plot_diagnostics(state: FitState, ax: UserInput) -> Figure:
    """Implement `Result.plot_diagnostics`."""
    solution = state.solution
    if state.model_spec.outcomes is not None:
        raise MLRegError(
            "plot_diagnostics requires one residual for each row, and this model has "
            "one for each outcome. See resid_pearson and pred_table()."
        )
    frame = _build_residual_frame(state)
    is_binary = (
        classification.has_binary_response(solution)
        and frame.fitted.between(0, 1).all()
    )
    if is_binary:
        predictions = BinaryPredictions.from_solution(solution, "plot_diagnostics")
        frame = frame.assign(weight=predictions.weights, count=predictions.counts)
    return diagnostic_plots.plot_diagnostics(
        frame, binary=is_binary, response=state.event_label, ax=ax
    )


def plot_profile(
    state: FitState, name: Hashable, alpha: float, ax: Axes | None
) -> Axes:
    """Implement `Result.plot_profile`."""
    layout, coefficients = state.layout, state.coefficients
    index = ParameterNames(layout.labels).resolve_name(name).indices[0]
    label = format_label(layout.labels[index])
    if coefficients.is_aliased[index]:
        raise MLRegError(f"{label!r} was dropped as collinear, and has no profile.")
    aliasing = Aliasing.from_coefficients(coefficients, slice(index, index + 1))
    if aliasing is not None and (dropped := aliasing.list_dropped_columns()[0]):
        raise MLRegError(
            f"{label!r} is not estimable, and has no profile: its value depends on "
            f"dropping {format_values(dropped)} as collinear. Remove one of those "
            "terms."
        )
    profile = parameters.create_profile(state, index)
    cutoff = parameters.compute_profile_cutoff(state, index, alpha)
    grid = profile.create_grid(_PROFILE_RANGE_FACTOR * cutoff)
    statistics = [profile.compute_statistic(value)[0] for value in grid]
    lower, upper = parameters.compute_profile_interval(state, index, alpha)
    return estimate_plots.plot_profile(
        layout.scales.get(index, SCALES["real"]).to_parameter(grid),
        statistics,
        name=label,
        estimate=coefficients.reported_params[index],
        std_error=state.standard_errors[index] if state.covariance.df is None else None,
        interval=(lower, upper),
        alpha=alpha,
        cutoff=cutoff,
        ax=ax,
    )


def plot_effect(
    state: FitState,
    variable: str,
    by: str | None,
    at: Mapping[str, UserInput] | None,
    alpha: float,
    ax: Axes | None,
) -> Axes:
    """Implement `Result.plot_effect`."""
    sample, at = effects.create_averaging_sample(state)[0], dict(at or {})
    levels = _list_levels(sample, variable)
    if by == variable:
        raise MLRegError(f"by must differ from the variable plotted, {variable!r}.")
    for name in at.keys() - {variable, by}:
        if np.size(at[name]) > 1:
            raise MLRegError(
                f"at must give {name!r} one value unless by={name!r}, not {at[name]!r}."
            )
    is_model_variable = by is not None and by in sample.variables.formula_variables
    if by is not None and is_model_variable and by not in at:
        at[by] = _list_levels(sample, by) or _compute_quartiles(sample, by)
    if variable not in at:
        at[variable] = levels or _create_grid(sample, variable)
    margins = effects.tabulate_margins(state, at, None if is_model_variable else by)
    frame = margins.summary_frame(alpha)
    if state.model_spec.outcomes is not None:  # Each outcome has separate curves.
        level_names = [state.model_spec.response_name, *([] if by is None else [by])]
        by = ", ".join(map(str, level_names))
        if len(level_names) > 1:
            pairs = zip(*map(frame.index.get_level_values, level_names), strict=True)
            frame[by] = [f"{outcome}, {group}" for outcome, group in pairs]
    return estimate_plots.plot_effect(
        frame,
        variable,
        by=None if by is None else str(by),
        factor=levels is not None,
        label=effects.describe_mean(state),
        alpha=alpha,
        ax=ax,
    )


def _build_residual_frame(state: FitState) -> pd.DataFrame:
    solution, likelihood = state.solution, state.likelihood
    rows = require_in_memory(state.problem.rows, "plot_diagnostics")

    def collect_values(function: RowFunction) -> Floats:
        return rows.collect_values(partial(function, solution))

    residuals = collect_values(fitted_values.compute_response_residuals)
    weights = rows.collect_values(lambda block: block.apply_weights(1.0))
    means = collect_values(fitted_values.compute_fitted_mean)
    columns = {"fitted": means, "resid": residuals, "weight": weights}
    if state.problem.weighting == "freq":
        columns["repeats"] = weights
    if likelihood.has_method("deviance") and has_hat_values(
        solution.working_problem, solution.point.params
    ):
        return build_influence_frame(state).assign(**columns)
    if has_variance := likelihood.has_method("variance"):
        residuals = collect_values(fitted_values.compute_pearson_residuals)
    if not has_variance or likelihood.dispersion:
        residuals = residuals / np.sqrt(np.average(residuals**2, weights=weights))
    return pd.DataFrame(columns | {"std_resid": residuals}, state.row_labels)


def _list_levels(sample: AveragingSample, name: str) -> list[Hashable] | None:
    """Return the values of a factor or a 0/1 variable, or None for a continuous one."""
    variable = sample.variables[name]
    if variable.kind == "text":
        return list(sample.rows.prototype.columns[name].levels)
    if variable.levels is not None:
        return list(variable.levels)
    return [0, 1] if sample.get_range(name).is_binary else None


def _create_grid(sample: AveragingSample, name: str) -> list[float]:
    limits = sample.get_range(name)
    return np.unique(np.linspace(limits.low, limits.high, _CURVE_POINT_COUNT)).tolist()


def _compute_quartiles(sample: AveragingSample, name: str) -> list[float]:
    """Return the quartiles, rounded to three significant digits of their range."""
    quartiles = sample.compute_quantiles([name], [0.25, 0.5, 0.75])[name][0]
    value_range = np.ptp(quartiles) or sample.get_range(name).width
    return np.unique(quartiles.round(2 - int(np.floor(np.log10(value_range))))).tolist()
