"""The summary of a result, and the notes and warnings about its fit."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mlreg.errors import (
    CollinearityWarning,
    MLRegWarning,
    OverdispersionWarning,
    SeparationWarning,
    format_values,
    warn,
)
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.inference.goodness_of_fit import warn_about_incidental_parameters
from mlreg.report import estimates
from mlreg.report.estimates import Summary, build_estimates_table, get_aliases
from mlreg.report.table import KeyValueTable, StatisticValue, Table
from mlreg.results.state import FitState

#: A label and a value in the header of a summary.
type HeaderRow = tuple[str, StatisticValue]

PENALTY_CAVEAT = "The fit is by Firth's penalised likelihood."

_MAX_LISTED_COLUMNS = 5
#: A column is part of a linear dependency if its scaled coefficient exceeds this.
_DEPENDENCY_TOLERANCE = 1e-11
_ROLE_LABELS = {
    "trials": "Trials",
    "offset": "Offset",
    "exposure": "Exposure",
    "freq_weights": "Frequency weights",
    "sampling_weights": "Sampling weights",
    "var_weights": "Variance weights",
}


def build_summary(
    state: FitState,
    alpha: float,
    header: KeyValueTable,
    coefficients: pd.DataFrame,
    ancillary: pd.DataFrame,
    notes: Sequence[str],
) -> Summary:
    """Assemble the header, the tables of parameters and the notes of a summary."""
    model_spec = state.model_spec
    tables: list[Table] = [header]
    if model_spec.formula:
        tables.insert(0, KeyValueTable([("Formula", model_spec.formula)]))
    if len(coefficients):
        statistic_header = "z" if state.covariance.df is None else "t"
        tables.append(
            build_estimates_table(
                coefficients, alpha=alpha, statistic_header=statistic_header
            )
        )
    if len(ancillary):
        heading = "Other parameters"
        tables.append(build_estimates_table(ancillary, alpha=alpha, heading=heading))
    aliases = [*get_aliases(coefficients), *get_aliases(ancillary)]
    title = f"{model_spec.title}: {model_spec.response_name}"
    return Summary(title, tables, [*estimates.describe_aliases(aliases), *notes])


def list_model_rows(state: FitState) -> list[HeaderRow]:
    """Return the left column of the header."""
    model_spec, statistics = state.model_spec, state.statistics
    step_count = statistics.iteration_count
    steps_text = "in 1 step" if step_count == 1 else f"in {step_count} steps"
    roles = model_spec.auxiliary_names.items()
    rows: list[HeaderRow] = [
        *([("Event", model_spec.event)] if model_spec.event else []),
        ("Rows used", statistics.nobs),
        ("Rows dropped", model_spec.dropped_count),
        *((_ROLE_LABELS[role], name or "given") for role, name in roles),
        ("Covariance", state.covariance.label),
        ("Converged", "closed form" if statistics.is_closed_form else steps_text),
    ]
    if state.is_true_likelihood:
        rows.append(("AIC", state.compute_criterion(2)))
        rows.append(("BIC", state.compute_criterion(math.log(statistics.nobs))))
    return rows


def list_notes(state: FitState) -> list[str]:
    """Return the notes below the tables of a summary."""
    notes = list(collect_fit_warnings(state.coefficients))
    notes += _describe_boundary_estimates(state.coefficients)
    notes += describe_overdispersion(state)
    if state.statistics.has_penalty:
        note = "The estimates are Firth's, and the log-likelihoods include his penalty."
        if state.uses_penalized_profile:
            note += (
                " Intervals and p-values are from the penalised profile likelihood, "
                "and z is the signed root of its ratio."
            )
        notes.append(note)
    if state.covariance.is_robust and state.likelihood.n_predictors and state.df_model:
        notes += [test] if isinstance(test := state.overall_wald_test, str) else []
    return [*notes, *state.covariance.notes]


def list_caveats(state: FitState) -> tuple[str, ...]:
    """Return the notes that a comparison of results shows for this fit."""
    caveats = [PENALTY_CAVEAT] if state.statistics.has_penalty else []
    if state.coefficients.limit is not None:
        caveats.append(
            "Some rows are separated, so not every coefficient has a finite estimate."
        )
    caveats += _describe_boundary_estimates(state.coefficients)
    return (*caveats, *describe_overdispersion(state), *state.covariance.notes)


def warn_about_fit(solution: Solution) -> None:
    """Issue the warnings for a solution that is returned to the user."""
    for message, category in collect_fit_warnings(solution.coefficients).items():
        warn(message, category)
    warn_about_incidental_parameters(solution)


def collect_fit_warnings(coefficients: Coefficients) -> dict[str, type[MLRegWarning]]:
    """Return the messages about collinearity and separation, with their categories."""
    warnings: dict[str, type[MLRegWarning]] = {}
    if len(coefficients.null_vectors):
        warnings[_describe_collinearity(coefficients)] = CollinearityWarning
    if (limit := coefficients.limit) is not None:
        message = _describe_separation(coefficients, limit.row_count)
        warnings[message] = SeparationWarning
    return warnings


def warn_if_overdispersed(state: FitState) -> None:
    """Issue a warning if overdispersion invalidates the standard errors."""
    for message in describe_overdispersion(state):
        warn(message, OverdispersionWarning)


def describe_overdispersion(state: FitState, allow_pass: bool = False) -> list[str]:
    """Return one note if overdispersion invalidates the standard errors, else none."""
    if state.covariance.is_robust:
        return []
    dispersion = state.get_dispersion(allow_pass)
    if dispersion is None or not dispersion.is_excessive:
        return []
    is_count = state.likelihood.response_type == "count"
    sample_note = "" if state.statistics.dispersion else " in a sample of the rows"
    return [
        f"Overdispersion: the Pearson dispersion{sample_note} is "
        f"{dispersion.ratio:,.2f} instead of 1, so standard errors are too small by a "
        f"factor of about {math.sqrt(dispersion.ratio):,.1f}. Use a robust covariance, "
        f'such as fit(cov_type="HC0") or "cluster"{", or NegativeBinomial" * is_count}.'
    ]


def _describe_boundary_estimates(coefficients: Coefficients) -> list[str]:
    labels, params = coefficients.layout.labels, coefficients.reported_params
    return [
        f"{labels[j]!r} is on its bound, {params[j]:g}, so it has no standard error. "
        "The other standard errors take it as fixed there."
        for j in np.flatnonzero(coefficients.is_boundary_estimate)
    ]


def _describe_collinearity(coefficients: Coefficients) -> str:
    layout, scales = coefficients.layout, coefficients.basis.column_scales
    dropped_indices = np.flatnonzero(coefficients.is_aliased)
    has_cut_points = layout.likelihood.shift_invariant and all(layout.is_scalar[1:])
    first_cut_index = layout.coefficient_count if has_cut_points else layout.size
    reasons, null_vectors = [], coefficients.null_vectors[:_MAX_LISTED_COLUMNS]
    for column, vector in zip(dropped_indices, null_vectors, strict=False):
        support = np.flatnonzero(np.abs(vector) * scales > _DEPENDENCY_TOLERANCE)
        others = format_values(
            layout.labels[j] for j in support if j != column and j < first_cut_index
        )
        if support[-1] >= first_cut_index:
            others = f"{others} and a constant" if others else "a constant"
        reason = f"is a linear combination of {others}" if others else "is always zero"
        reasons.append(f"{layout.labels[column]!r} {reason}")
    if len(dropped_indices) > _MAX_LISTED_COLUMNS:
        reasons.append(f"and {len(dropped_indices) - _MAX_LISTED_COLUMNS:,} more")
    return f"Dropped as collinear, with a coefficient of NaN: {'; '.join(reasons)}."


def _describe_separation(coefficients: Coefficients, row_count: int) -> str:
    layout, params = coefficients.layout, coefficients.predictor_scale_params
    divergent = np.flatnonzero(~np.isfinite(params) & ~coefficients.is_aliased)
    if layout.likelihood.response_type == "categorical":
        rows = "1 row" if row_count == 1 else f"{row_count:,} rows"
        cause, remainder = f"some outcomes have probability 0 in {rows}", "outcomes"
    else:
        rows = "1 row is" if row_count == 1 else f"{row_count:,} rows are"
        cause, remainder = f"{rows} predicted perfectly", "rows"
    return (
        f"Quasi-complete separation: {cause}, so there is no finite estimate of "
        f"{format_values(layout.labels[j] for j in divergent)}. The other coefficients "
        f"are those of the fit to the remaining {remainder}. "
        f"{layout.likelihood.separation_advice}"
    )
