"""Conversion of the state of a fit to and from validated JSON data.

Each key of the file is a literal in a schema, a writer and a reader, so that renaming
an attribute leaves the format unchanged.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mlreg.estimation.collinearity import Basis
from mlreg.estimation.problem import ParameterLayout
from mlreg.estimation.solution import Coefficients, SeparationLimit
from mlreg.formula.model_spec import ModelSpec
from mlreg.formula.schema import (
    AnyOf,
    MapOf,
    check_condition,
    is_count,
    is_finite,
    is_label,
    read_array,
)
from mlreg.formula.serialization import read_design_spec, write_design_spec
from mlreg.inference.covariance import COVARIANCE_ESTIMATORS, Covariance
from mlreg.likelihoods.base import Likelihood

type JsonObject = Mapping[str, Any]

MODEL_SCHEMA = {
    "title": str,
    "formula": AnyOf(str, None),
    "response": str,
    "event": AnyOf(str, None),
    "roles": MapOf(AnyOf(str, None)),
    "n_dropped": is_count,
    "outcomes": AnyOf([is_label], None),
    "indices": [str],
    "formulas": [(str, dict)],
    "shifts": MapOf(AnyOf(str, None)),
}
COEFFICIENTS_SCHEMA = {
    "names": [[is_label]],
    "scalar": [bool],
    "estimates": [float],
    "working": [float],
    "pinned": [bool],
    "aliased": [bool],
    "null": [[float]],
    "bases": [
        {
            "kept": [bool],
            "replaced": [is_count],
            "shifts": [[float]],
            "null": [[float]],
            "sizes": [is_finite],
            "constants": [is_finite],
        }
    ],
    "limit": AnyOf(
        None, {"directions": [[float]], "rays": [[float]], "n_rows": is_count}
    ),
}
COVARIANCE_SCHEMA = {
    "kind": set(COVARIANCE_ESTIMATORS),
    "information": {"observed", "expected"},
    "small_sample": bool,
    "df": AnyOf(is_count, None),
    "label": str,
    "notes": [str],
    "max_rank": AnyOf(is_count, None),
    "matrix": [[float]],
    "blind": AnyOf([float], None),
}


def write_model_spec(model_spec: ModelSpec) -> JsonObject:
    """Return the model's metadata and the `DesignSpec` of each formula."""
    design_specs = model_spec.design_specs.items()
    return {
        "title": model_spec.title,
        "formula": model_spec.formula,
        "response": model_spec.response_name,
        "event": model_spec.event,
        "roles": model_spec.auxiliary_names,
        "n_dropped": model_spec.dropped_count,
        "outcomes": model_spec.outcomes,
        "indices": model_spec.predictor_keys,
        "formulas": [(key, write_design_spec(spec)) for key, spec in design_specs],
        "shifts": model_spec.offset_columns,
    }


def read_model_spec(
    saved: JsonObject,
    likelihood: Likelihood,
    namespace: Mapping[str, object],
    version: int,
) -> ModelSpec:
    """Rebuild the model spec. The formulas' code is checked, and none of it is run."""
    design_specs = {
        key: read_design_spec(formula, namespace, version)
        for key, formula in saved["formulas"]
    }
    is_unique = len(design_specs) == len(saved["formulas"])
    check_condition(is_unique, "a formula is duplicated")
    model_spec = ModelSpec(
        title=saved["title"],
        formula=saved["formula"],
        response_name=saved["response"],
        event=saved["event"],
        predictor_keys=saved["indices"],
        dispersion_key=likelihood.dispersion,
        design_specs=design_specs,
        auxiliary_names=saved["roles"],
        dropped_count=saved["n_dropped"],
        outcomes=saved["outcomes"],
    )
    is_consistent = model_spec.offset_columns == saved["shifts"]
    check_condition(is_consistent, "model.shifts does not match model.roles")
    return model_spec


def write_coefficients(coefficients: Coefficients) -> JsonObject:
    """Return the working parameters, and their transformation to the original ones."""
    return {
        "names": coefficients.layout.names,
        "scalar": coefficients.layout.is_scalar,
        "estimates": coefficients.reported_params,  # For other readers of the file.
        "working": coefficients.working_params,
        "pinned": coefficients.is_at_bound,
        "aliased": coefficients.is_aliased,
        "null": coefficients.null_vectors,
        "bases": [_write_basis(basis) for basis in coefficients.bases],
        "limit": coefficients.limit and _write_limit(coefficients.limit),
    }


def read_coefficients(saved: JsonObject, likelihood: Likelihood) -> Coefficients:
    """Rebuild the coefficients. An array of the wrong shape is an error."""
    layout = ParameterLayout(likelihood, saved["names"], saved["scalar"])
    check_condition(
        len(saved["bases"]) == len(layout.names), "bases and names differ in length"
    )
    bases = tuple(map(_read_basis, saved["bases"], map(len, layout.names), strict=True))
    rank = sum(int(basis.is_retained.sum()) for basis in bases)
    parameter_count = layout.size
    is_aliased = read_array(saved["aliased"], bool, (parameter_count,), "aliased")
    null_shape = int(is_aliased.sum()), parameter_count
    return Coefficients(
        layout=layout,
        bases=bases,
        working_params=read_array(saved["working"], float, (rank,), "working"),
        is_at_bound=read_array(saved["pinned"], bool, (rank,), "pinned"),
        is_aliased=is_aliased,
        null_vectors=read_array(saved["null"], float, null_shape, "null"),
        limit=saved["limit"] and _read_limit(saved["limit"], parameter_count),
    )


def write_covariance(covariance: Covariance) -> JsonObject:
    """Return the covariance of the working parameters, and its estimator's settings."""
    # The options are omitted, since they may contain the cluster of each row.
    return {
        "kind": covariance.cov_type,
        "information": covariance.information,
        "small_sample": covariance.small_sample,
        "df": covariance.df,
        "label": covariance.label,
        "notes": covariance.notes,
        "max_rank": covariance.max_rank,
        "matrix": covariance.matrix,
        "blind": covariance.undefined_variance_direction,
    }


def read_covariance(saved: JsonObject, rank: int) -> Covariance:
    """Rebuild the covariance of `rank` working parameters."""
    if (direction := saved["blind"]) is not None:
        direction = read_array(direction, float, (rank,), "blind")
    return Covariance(
        matrix=read_array(saved["matrix"], float, (rank, rank), "covariance.matrix"),
        cov_type=saved["kind"],
        information=saved["information"],
        small_sample=saved["small_sample"],
        df=saved["df"],
        label=saved["label"],
        notes=saved["notes"],
        max_rank=saved["max_rank"],
        undefined_variance_direction=direction,
    )


def _write_basis(basis: Basis) -> JsonObject:
    return {
        "kept": basis.is_retained,
        "replaced": basis.replaced_columns,
        "shifts": basis.shifts,
        "null": basis.null_vectors,
        "sizes": basis.column_scales,
        "constants": basis.constants,
    }


def _read_basis(saved: JsonObject, width: int) -> Basis:
    is_retained = read_array(saved["kept"], bool, (width,), "kept")
    replaced = np.array(saved["replaced"], np.intp)
    dropped_count = int((~is_retained).sum())
    return Basis(
        is_retained=is_retained,
        replaced_columns=replaced,
        shifts=read_array(saved["shifts"], float, (len(replaced), width), "shifts"),
        null_vectors=read_array(saved["null"], float, (dropped_count, width), "null"),
        column_scales=read_array(saved["sizes"], float, (width,), "sizes"),
        constants=read_array(saved["constants"], float, (width,), "constants"),
    )


def _write_limit(limit: SeparationLimit) -> JsonObject:
    directions, rays = limit.directions, limit.rays
    return {"directions": directions, "rays": rays, "n_rows": limit.row_count}


def _read_limit(saved: JsonObject, parameter_count: int) -> SeparationLimit:
    directions, rays = saved["directions"], saved["rays"]
    shape = len(directions), parameter_count
    return SeparationLimit(
        directions=read_array(directions, float, shape, "directions"),
        rays=read_array(rays, float, (len(rays), len(directions)), "rays"),
        row_count=saved["n_rows"],
    )
