"""Loading of a saved result, with checks that its parts are consistent.

A file of version 1 has no checksum, so only these checks detect its corruption.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mlreg._typing import Floats
from mlreg.errors import suppress_warnings
from mlreg.estimation.solution import Coefficients
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.schema import check_condition, read_array, validate_schema
from mlreg.likelihoods.outcomes import CategoricalLikelihood
from mlreg.results.result import Result
from mlreg.results.serialization import state as saved_state
from mlreg.results.serialization.document import read_document, report_corruption
from mlreg.results.serialization.likelihood import read_likelihood
from mlreg.results.serialization.state import JsonObject
from mlreg.results.serialization.statistics import read_statistics
from mlreg.results.state import FitState
from mlreg.results.subclasses import LIKELIHOOD_REQUIREMENTS, BernoulliResult

#: This tolerance exceeds rounding error, so that files are portable across platforms.
_RELATIVE_TOLERANCE = 1e-6
_ESTIMATE_TOLERANCE = 1e-10
#: The rounding error of a sandwich covariance, relative to its largest variance.
_SANDWICH_TOLERANCE = 1e-12
_RESULT_CLASSES = {cls._kind.saved_name: cls for cls in LIKELIHOOD_REQUIREMENTS}
_DOCUMENT_SCHEMA = {
    "format": str,
    "version": int,
    "result": set(_RESULT_CLASSES),
    "model": saved_state.MODEL_SCHEMA,
    "likelihood": dict,
    "coefficients": saved_state.COEFFICIENTS_SCHEMA,
    "covariance": saved_state.COVARIANCE_SCHEMA,
    "statistics": dict,
}


def load(
    path: str | os.PathLike[str], namespace: Mapping[str, object] | None = None
) -> Result:
    """Load a result that ``Result.save`` wrote.

    It supports its summary, Wald tests and predictions with intervals. A method that
    requires the training rows raises an error.

    Parameters
    ----------
    path : str or path
    namespace : mapping, optional
        User-defined functions and likelihood, by the names that `save` listed.

    Raises
    ------
    DataError
        If the file is corrupt, was modified after it was saved, or has a newer format.
    FormulaError
        If its formula requires a function that is not in `namespace`.
    """
    document = read_document(path)
    # Validation runs none of the user's code, so any error indicates a corrupt file.
    with report_corruption(path), suppress_warnings(), np.errstate(all="ignore"):
        if document["version"] == 1:
            document["covariance"].setdefault("blind", None)
        validate_schema(document, _DOCUMENT_SCHEMA, "file")
        formulas = dict(document["model"]["formulas"]).values()
        required_names = [name for formula in formulas for name in formula["needs"]]
        result_class = _RESULT_CLASSES[document["result"]]
        state = _read_state(document, dict.fromkeys(required_names), {})
        check_condition(
            LIKELIHOOD_REQUIREMENTS[result_class](state.likelihood),
            f"a result of kind {document['result']!r} can't have this likelihood",
        )
        _check_model(state)
        _check_bases(state.coefficients)
        _check_estimates(state.coefficients, document["coefficients"]["estimates"])
        _check_covariance(state)
        _check_statistics(state)
        result_class(state).summary()
    if required_names or document["likelihood"].get("needs"):
        state = _read_state(document, namespace or {}, namespace or {})
    return result_class(state)


def _read_state(
    document: JsonObject,
    formula_namespace: Mapping[str, object],
    likelihood_namespace: Mapping[str, object],
) -> FitState:
    kind = _RESULT_CLASSES[document["result"]]._kind
    likelihood = read_likelihood(document["likelihood"], likelihood_namespace)
    model_spec = saved_state.read_model_spec(
        document["model"], likelihood, formula_namespace, document["version"]
    )
    coefficients = saved_state.read_coefficients(document["coefficients"], likelihood)
    rank = len(coefficients.working_params)
    covariance = saved_state.read_covariance(document["covariance"], rank)
    statistics = read_statistics(
        document["statistics"], kind, coefficients.layout, covariance.is_robust
    )
    return FitState(kind, model_spec, coefficients, covariance, statistics, None)


def _check_model(state: FitState) -> None:
    """Check the formulas, roles and outcomes against the likelihood and the names."""
    spec, layout, likelihood = state.model_spec, state.layout, state.likelihood
    keys, main_keys = spec.predictor_keys, (MAIN_KEY,) * likelihood.n_predictors
    check_condition(
        keys == (*main_keys, *likelihood.ancillary)
        and len(layout.names) == len(keys)
        and set(main_keys) <= spec.design_specs.keys() <= set(keys)
        and likelihood.ancillary_bounds.keys() <= likelihood.ancillary.keys(),
        "model.indices does not match the likelihood, the formulas or the names",
    )
    is_scalar = tuple(key not in spec.design_specs for key in keys)
    check_condition(layout.is_scalar == is_scalar, "scalar does not match the formulas")
    is_bernoulli = state.kind is BernoulliResult._kind  # Its labels are the groups.
    for key, names in zip(keys, layout.names, strict=True):
        design_spec = spec.design_specs.get(key)
        columns = design_spec.column_names if design_spec else (key,)
        # A name can have its outcome or its ancillary parameter as a prefix.
        labels = [str(name[-1] if isinstance(name, tuple) else name) for name in names]
        has_suffixes = all(map(str.endswith, labels, columns, strict=False))
        check_condition(
            len(labels) == len(columns) and (has_suffixes or is_bernoulli),
            "the names of the coefficients do not match the formula's columns",
        )
    if isinstance(likelihood, CategoricalLikelihood):
        outcomes = state.model_spec.outcomes or ()
        check_condition(
            len(set(outcomes)) == len(outcomes) == likelihood.n_outcomes
            and len({isinstance(outcome, tuple) for outcome in outcomes}) == 1,
            "model.outcomes does not match the likelihood",
        )


def _check_bases(coefficients: Coefficients) -> None:
    for basis in coefficients.bases:
        replaced_columns = set(basis.replaced_columns)
        check_condition(
            len(replaced_columns) == len(basis.replaced_columns)
            and replaced_columns <= set(np.flatnonzero(basis.is_retained))
            and (basis.column_scales > 0).all()
            and np.isfinite(basis.shifts).all()
            and np.isfinite(basis.null_vectors).all()
            and basis.null_vectors[:, ~basis.is_retained].diagonal().all(),
            "coefficients.bases is invalid",
        )
    is_dropped, limit = ~coefficients.basis.is_retained, coefficients.limit
    direction_count = 0 if limit is None else len(limit.directions)
    check_condition(
        is_dropped[coefficients.is_aliased].all()
        and is_dropped.sum() == coefficients.is_aliased.sum() + direction_count
        and np.isfinite(coefficients.null_vectors).all(),
        "aliased, null and limit do not match the dropped columns",
    )


def _check_estimates(coefficients: Coefficients, saved: tuple[float, ...]) -> None:
    """Check the saved estimates against those that the working parameters give."""
    expected = read_array(saved, float, (coefficients.layout.size,), "estimates")
    actual, basis = coefficients.reported_params, coefficients.basis
    # An estimate can be a sum whose terms cancel, so the tolerance scales with them.
    absolute_basis = replace(basis, shifts=np.abs(basis.shifts))
    magnitudes = absolute_basis.to_original(np.abs(coefficients.working_params))
    tolerance = _ESTIMATE_TOLERANCE * (magnitudes + np.abs(actual))
    is_close = (np.abs(actual - expected) <= tolerance) & np.isfinite(actual)
    # Whether a diverging estimate is ±∞ or NaN depends on a linear program's solver.
    is_divergent = ~np.isfinite(actual) & ~np.isfinite(expected) & (actual != -expected)
    message = "coefficients.estimates does not match coefficients.working"
    check_condition((is_close | is_divergent).all(), message)


def _check_covariance(state: FitState) -> None:
    covariance = state.covariance
    is_finite = np.isfinite(covariance.matrix)
    matrix = np.where(is_finite, covariance.matrix, 0)
    scales = np.sqrt(np.abs(matrix.diagonal()))
    tolerance = _RELATIVE_TOLERANCE * np.outer(scales, scales)
    if covariance.is_robust:
        tolerance += _SANDWICH_TOLERANCE * scales.max(initial=0) ** 2
    is_symmetric = (is_finite == is_finite.T) & (np.abs(matrix - matrix.T) <= tolerance)
    check_condition(is_symmetric.all(), "covariance.matrix is not symmetric")
    # A multiway cluster covariance can be indefinite.
    is_valid = covariance.is_robust or _is_semidefinite(matrix, scales)
    check_condition(is_valid, "covariance.matrix is indefinite")
    variances = covariance.matrix.diagonal()[state.coefficients.is_at_bound]
    message = "a parameter in coefficients.pinned has a variance"
    check_condition(not (variances > 0).any(), message)


def _is_semidefinite(matrix: Floats, scales: Floats) -> bool:
    scales = np.where(scales > 0, scales, 1)
    correlations = matrix / scales / scales[:, None]
    try:
        np.linalg.cholesky(correlations + _RELATIVE_TOLERANCE * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return False
    return True


def _check_statistics(state: FitState) -> None:
    statistics, covariance = state.statistics, state.covariance
    check_condition(not math.isnan(statistics.loglike), "llf is NaN")
    check_condition(statistics.nobs > 0, "nobs must be positive")
    df_model = statistics.df_model or 0
    check_condition(abs(df_model) <= state.layout.size, "df_model is out of range")
    is_valid = covariance.df is not None or not covariance.small_sample
    check_condition(is_valid, "covariance.df is required with small_sample")
    if not covariance.is_robust:
        df = state.df_resid if covariance.small_sample else None
        check_condition(covariance.df == df, f"covariance.df must be {df}")
    censored_count = sum(statistics.censored_counts or ())
    check_condition(censored_count <= statistics.nobs, "n_censored exceeds nobs")
    if statistics.group_counts is not None:
        successes, trials = statistics.group_counts
        is_valid = ((successes >= 0) & (successes <= trials)).all()
        check_condition(is_valid, "group_counts is out of range")
    if sums := statistics.trial_sums:
        upper_bound = sums.trial_count * (1 + _RELATIVE_TOLERANCE)
        is_valid = 0 <= sums.event_count <= upper_bound > 0
        check_condition(is_valid, "statistics.trials is out of range")
