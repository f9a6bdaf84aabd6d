"""Labelled tables of the parameters, with Wald or profile-likelihood inference."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from mlreg._typing import Floats
from mlreg.compute.parallel import track_progress
from mlreg.estimation.problem import DEFAULT_TOLERANCE
from mlreg.inference import wald
from mlreg.inference.hypothesis_parser import format_label
from mlreg.inference.likelihood_tests import ProfileLikelihood, check_nonrobust
from mlreg.likelihoods.base import SCALES
from mlreg.results.state import FitState

INTERVAL_COLUMNS = ["conf_low", "conf_high"]
TEST_COLUMNS = ["statistic", "p_value"]


def create_index(labels: Sequence[Hashable]) -> pd.Index:
    """Return a new Index of `labels`, or a MultiIndex if they are tuples."""
    if all(type(label) is str for label in labels):
        return _create_cached_index(tuple(labels)).copy()
    return pd.Index(list(labels))


@lru_cache(maxsize=64)
def _create_cached_index(names: tuple[Hashable, ...]) -> pd.Index:
    # Constructing an Index of strings takes a tenth of the time of a small fit.
    return pd.Index(list(names))


def create_parameter_index(state: FitState, full: bool = False) -> pd.Index:
    """Return the labels of the coefficients; with `full`, of all the parameters."""
    layout = state.layout
    return create_index(layout.labels[: None if full else layout.coefficient_count])


def label_coefficients(state: FitState, values: Floats) -> pd.Series:
    """Copy the regression coefficients' elements of `values` into a Series."""
    index = create_parameter_index(state)
    return pd.Series(values[: len(index)], index, copy=True)


def build_coefficient_frame(
    state: FitState, statistics: Floats, intervals: Floats
) -> pd.DataFrame:
    """Return the table of the regression coefficients, in the standard columns."""
    coefficient_count, df = state.layout.coefficient_count, state.covariance.df
    columns = {
        "estimate": state.coefficients.reported_params[:coefficient_count],
        "std_error": state.standard_errors[:coefficient_count],
        "statistic": statistics[:coefficient_count],
        "p_value": wald.compute_two_sided_p_values(statistics[:coefficient_count], df),
        "conf_low": intervals[:, 0],
        "conf_high": intervals[:, 1],
    }
    return pd.DataFrame(columns, create_parameter_index(state), copy=True)


def build_ancillary_frame(state: FitState, alpha: float) -> pd.DataFrame:
    """Return the table of the ancillary parameters.

    Intervals are computed on the linear predictor's scale and transformed, so that they
    are within range. Transformed parameters, such as σ², have no test against zero.
    """
    layout, std_errors = state.layout, state.standard_errors
    params = state.coefficients.predictor_scale_params
    derivatives = np.where(std_errors > 0, layout.compute_scale_derivatives(params), 1)
    columns = wald.compute_wald_columns(params, std_errors / derivatives, alpha, None)
    columns.update(estimate=state.coefficients.reported_params, std_error=std_errors)
    for name in INTERVAL_COLUMNS:
        clipped_limits = np.clip(columns[name], *layout.get_predictor_bounds())
        columns[name] = layout.to_reported_scale(clipped_limits)
    for name in TEST_COLUMNS:
        columns[name][list(layout.scales)] = np.nan
    ancillary_slice = slice(layout.coefficient_count, None)
    columns = {name: values[ancillary_slice] for name, values in columns.items()}
    frame = pd.DataFrame(
        columns, create_index(layout.labels[ancillary_slice]), copy=True
    )
    has_no_tests = 0 < len(frame) == len(layout.scales)
    return frame.drop(columns=TEST_COLUMNS) if has_no_tests else frame


def compute_test_statistics(state: FitState) -> Floats:
    """Return z or t for each parameter; under a penalty, sign(β) √LR against zero."""
    params = state.coefficients.reported_params
    if not state.uses_penalized_profile:
        return wald.compute_z_statistics(params, state.standard_errors)
    if state.statistics.signed_lr_roots is None:
        signed_roots = np.sign(params)
        indices = np.flatnonzero(~state.coefficients.is_aliased).tolist()
        for index in track_progress(indices, "Tests"):
            profile = create_profile(state, index)
            statistic = profile.compute_statistic(0.0, DEFAULT_TOLERANCE)[0]
            signed_roots[index] *= math.sqrt(statistic)
        state.statistics.signed_lr_roots = signed_roots
    return state.statistics.signed_lr_roots


def compute_intervals(
    state: FitState, alpha: float, method: str, parameter_count: int
) -> Floats:
    """Return the intervals of the first `parameter_count` parameters, by `method`."""
    if method == "profile":
        wald.check_alpha(alpha)
        indices = track_progress(range(parameter_count), "Profiles")
        intervals = [compute_profile_interval(state, i, alpha) for i in indices]
        return np.reshape(intervals, (parameter_count, 2))
    layout, params = state.layout, state.coefficients.reported_params
    critical_value = wald.compute_critical_value(alpha, state.covariance.df)
    half_widths = critical_value * state.standard_errors
    limits = np.array([params - half_widths, params + half_widths])
    limits = np.clip(limits, *layout.get_predictor_bounds())
    limits = limits.T[: layout.coefficient_count]
    if parameter_count == len(limits):
        return limits
    return np.vstack([limits, build_ancillary_frame(state, alpha)[INTERVAL_COLUMNS]])


def compute_profile_interval(state: FitState, index: int, alpha: float) -> Floats:
    """Return the profile interval of the parameter at `index`, and cache it."""
    if state.coefficients.is_aliased[index]:
        return np.full(2, np.nan)
    cache = state.statistics.profile_intervals
    if (index, alpha) not in cache:
        profile = create_profile(state, index)
        limits = profile.compute_interval(compute_profile_cutoff(state, index, alpha))
        scale = state.layout.scales.get(index, SCALES["real"])
        cache[index, alpha] = scale.to_parameter(np.array(limits))
    return cache[index, alpha]


def create_profile(state: FitState, index: int) -> ProfileLikelihood:
    """Return the profile likelihood of the parameter at `index`."""
    check_nonrobust(state.covariance, "A profile interval")
    solution = state.require_training_data("A profile interval").solution
    unit_vector = (np.arange(state.layout.size) == index).astype(float)
    label = format_label(state.layout.labels[index])
    return ProfileLikelihood(solution, unit_vector, repr(label))


def compute_profile_cutoff(state: FitState, index: int, alpha: float) -> float:
    """Return the LR statistic at the limits of an interval: z², or n log(1 + t²/df)."""
    df = state.covariance.df if index < state.layout.coefficient_count else None
    squared_quantile = wald.compute_critical_value(alpha, df) ** 2
    if df is None:
        return squared_quantile
    return state.statistics.nobs * math.log1p(squared_quantile / max(df, 1))
