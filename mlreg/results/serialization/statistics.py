"""Conversion of `FitStatistics` to and from validated JSON data."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from mlreg.errors import MLRegError
from mlreg.estimation.problem import ParameterLayout
from mlreg.formula.schema import AnyOf, is_count, is_finite, read_array, validate_schema
from mlreg.inference.goodness_of_fit import DispersionEstimate, TrialSums
from mlreg.inference.wald import Test
from mlreg.results import parameters
from mlreg.results.serialization.state import JsonObject
from mlreg.results.state import FitState, FitStatistics, ResultKind

#: The profile intervals of a penalised fit are saved at this level.
_SAVED_ALPHA = 0.05
_REQUIRED_KEYS = ("nobs", "n_iter", "closed_form", "penalised", "llf")
#: Not every model has a null model, a deviance or a fixed dispersion.
_OPTIONAL_KEYS = ("llnull", "df_model", "deviance", "null_deviance", "dispersion")
#: The keys are the public attributes of `Test`.
_TEST_SCHEMA = {
    "name": str,
    "hypothesis": [str],
    "statistic": float,
    "df": is_count,
    "pvalue": float,
    "df_denom": AnyOf(is_count, None),
}


def _write_dispersion(state: FitState) -> list[float] | None:
    dispersion = state.get_dispersion(allow_pass=True)
    return None if dispersion is None else [dispersion.ratio, dispersion.p_value]


def _write_overall_test(state: FitState) -> JsonObject | str:
    if isinstance(test := state.overall_wald_test, str):
        return test
    return {key: getattr(test, key) for key in _TEST_SCHEMA}


def _write_profile_intervals(state: FitState) -> object:
    parameter_count = state.layout.coefficient_count
    return parameters.compute_intervals(state, _SAVED_ALPHA, "profile", parameter_count)


#: The schema of each saved key, and the function that computes its value.
_STATISTICS: dict[str, tuple[object, Callable[[FitState], object]]] = {
    "nobs": (is_count, lambda s: s.statistics.nobs),
    "n_iter": (is_count, lambda s: s.statistics.iteration_count),
    "closed_form": (bool, lambda s: s.statistics.is_closed_form),
    "penalised": (bool, lambda s: s.statistics.has_penalty),
    "llf": (float, lambda s: s.statistics.loglike),
    "llnull": (float, lambda s: s.null_loglike),
    "df_model": (int, lambda s: s.df_model),
    "deviance": (float, lambda s: s.deviance),
    "null_deviance": (float, lambda s: s.null_deviance),
    "dispersion": ((float, float), _write_dispersion),
    "trials": ((is_finite,) * 6, lambda s: list(s.trial_sums)),
    "index_variance": (float, lambda s: s.predictor_variance),
    "group_counts": (([is_finite],) * 2, lambda s: s.group_counts),
    "n_censored": ((is_count, is_count), lambda s: s.censored_counts),
    "overall_wald": (AnyOf(str, _TEST_SCHEMA), _write_overall_test),
    "signed_roots": ([float], parameters.compute_test_statistics),
    "profile_intervals": ([(float, float)], _write_profile_intervals),
}


def write_statistics(state: FitState) -> JsonObject:
    """Compute every statistic that a loaded result can't compute without the rows."""
    writers = {key: writer for key, (_, writer) in _STATISTICS.items()}
    saved = {key: writers[key](state) for key in _REQUIRED_KEYS}
    for key in _OPTIONAL_KEYS:
        with suppress(MLRegError):
            if (value := writers[key](state)) is not None:
                saved[key] = value
    keys = _list_conditional_keys(saved, state.kind, state.covariance.is_robust)
    return saved | {key: writers[key](state) for key in keys}


def read_statistics(
    saved: JsonObject, kind: ResultKind, layout: ParameterLayout, is_robust: bool
) -> FitStatistics:
    """Validate `saved` for a result of `kind`, and convert it."""
    keys = [*_REQUIRED_KEYS, *(key for key in _OPTIONAL_KEYS if key in saved)]
    keys += _list_conditional_keys(saved, kind, is_robust)
    validate_schema(saved, {key: _STATISTICS[key][0] for key in keys}, "statistics")
    statistics = FitStatistics(
        nobs=saved["nobs"],
        iteration_count=saved["n_iter"],
        is_closed_form=saved["closed_form"],
        has_penalty=saved["penalised"],
        loglike=saved["llf"],
        null_loglike=saved.get("llnull"),
        df_model=saved.get("df_model"),
        deviance=saved.get("deviance"),
        null_deviance=saved.get("null_deviance"),
        predictor_variance=saved.get("index_variance"),
        censored_counts=saved.get("n_censored"),
    )
    if "dispersion" in saved:
        statistics.dispersion = DispersionEstimate(*saved["dispersion"])
    if "trials" in saved:
        statistics.trial_sums = TrialSums(*np.array(saved["trials"], float))
    if (group_counts := saved.get("group_counts")) is not None:
        shape = 2, layout.size
        statistics.group_counts = read_array(group_counts, float, shape, "group_counts")
    if (test := saved.get("overall_wald")) is not None:
        statistics.overall_wald_test = test if isinstance(test, str) else Test(**test)
    if (signed_roots := saved.get("signed_roots")) is not None:
        signed_roots = read_array(signed_roots, float, (layout.size,), "signed_roots")
        statistics.signed_lr_roots = signed_roots
        intervals, shape = saved["profile_intervals"], (layout.coefficient_count, 2)
        intervals = read_array(intervals, float, shape, "profile_intervals")
        for index, interval in enumerate(intervals):
            statistics.profile_intervals[index, _SAVED_ALPHA] = interval
    return statistics


def _list_conditional_keys(
    saved: JsonObject, kind: ResultKind, is_robust: bool
) -> list[str]:
    """Return the keys that the kind of result, its covariance or a penalty requires."""
    keys = ["trials", "index_variance"] if kind.is_binary else []
    keys += kind.saved_statistics
    if is_robust and saved.get("df_model"):
        keys.append("overall_wald")
    if saved.get("penalised") and not is_robust:
        keys += ["signed_roots", "profile_intervals"]
    return keys
