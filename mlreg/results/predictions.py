"""Values for each row: fitted values, residuals and predictions on new data."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mlreg._typing import Floats, RowValues, UserInput
from mlreg.compute.blocks import Block, InMemoryBlockSource, require_in_memory
from mlreg.errors import DataError, MLRegError, check_option, format_values
from mlreg.estimation.solution import Coefficients, Solution
from mlreg.formula.design_spec import SelectedRows
from mlreg.formula.inputs import read_new_data
from mlreg.formula.model_spec import ModelSpec
from mlreg.formula.query import can_compute_auxiliary
from mlreg.frames.adapter import FrameAdapter, is_table
from mlreg.frames.columns import is_dask
from mlreg.inference import fitted_values
from mlreg.inference.delta_method import LinearizedEstimates
from mlreg.inference.fitted_values import call_likelihood_method
from mlreg.inference.prediction import RowPredictions, scatter_rows
from mlreg.likelihoods.base import SCALES
from mlreg.likelihoods.function import FunctionLikelihood
from mlreg.partitioned.model_frame import predict_partitions
from mlreg.partitioned.scheduler import PartitionedTable
from mlreg.results import effects
from mlreg.results.estimates import Estimates
from mlreg.results.parameters import create_index
from mlreg.results.state import FitState

#: The offset, exposure or var_weights of new rows, by role; None if not given.
type AuxiliaryArguments = Mapping[str, object]
type RowFunction = Callable[[Solution, Block], RowValues]


def evaluate_training_rows(state: FitState, function: RowFunction) -> pd.Series:
    """Evaluate `function` on the training rows, and label the values."""
    evaluate_block = partial(function, state.solution)
    label_rows = partial(_label_rows, state.model_spec.outcomes)
    return state.model_frame.map_rows(state.problem.rows, evaluate_block, label_rows)


def predict_rows(
    state: FitState, data: UserInput, which: str, auxiliary: AuxiliaryArguments
) -> pd.Series:
    """Implement `Result.predict`."""
    check_option("which", which, ("mean", "linear"))
    if data is None:
        _check_no_auxiliary(auxiliary, "without new data")
        state.require_training_data("predict() without data")
        if which == "mean":
            return evaluate_training_rows(state, fitted_values.compute_fitted_mean)
        return evaluate_training_rows(state, fitted_values.compute_linear_predictor)
    # Dask sends this function to its workers, so it must not refer to training rows.
    spec = state.model_spec
    predict = partial(_predict_new_rows, spec, state.coefficients, which, auxiliary)
    if not is_dask(data):
        return predict(data)
    return predict_partitions(
        predict, spec.design_specs, data, auxiliary, spec.mean_offset_columns
    )


def tabulate_predictions(
    state: FitState, data: UserInput, which: str, auxiliary: AuxiliaryArguments
) -> Estimates:
    """Implement `Result.get_prediction`."""
    check_option("which", which, ("mean", "linear"))
    effects.check_has_predictors(state)
    variance_factor = _get_variance_factor(state) if which == "mean" else None
    notes = []
    if data is None:
        _check_no_auxiliary(auxiliary, "without new data")
        state.require_training_data("get_prediction() without data")
        rows, index = state.problem.rows, state.row_labels
        spec = row_indices = None
    else:
        spec = state.model_spec
        selected_rows, rows = _read_new_rows(spec, data, auxiliary, copy=True)
        index, row_indices = selected_rows.frame.index, selected_rows.row_indices
        if "var_weights" in spec.offset_columns.keys() - selected_rows.auxiliary.keys():
            variance_factor = None
            notes.append(
                "An interval for a new observation needs its weight: pass var_weights=."
            )
    row_predictions = RowPredictions(
        state.coefficients,
        state.working_covariance,
        rows,
        spec,
        row_indices,
        len(index),
        which == "linear",
        variance_factor,
    )
    target_label = (
        effects.describe_mean(state) if which == "mean" else "the linear predictor"
    )
    title = f"Predictions of {target_label}"
    metadata = effects.build_metadata(state, title, "Prediction", notes)
    metadata = replace(metadata, ratio_error=effects.get_ratio_error(state, which))
    return Estimates(
        row_predictions, _create_prediction_index(state, index, which), metadata
    )


def predict_with_function(state: FitState, data: UserInput) -> pd.Series:
    """Evaluate the function of a ``BinaryChoice.from_function`` model on new rows."""
    likelihood = state.likelihood
    estimates = state.coefficients.reported_params.tolist()
    assert isinstance(likelihood, FunctionLikelihood)
    if not is_dask(data):
        frame = FrameAdapter(data).to_pandas()
        values = _evaluate_function(state, frame, estimates)
        return _label_rows(None, values, frame.index)
    table = PartitionedTable(data)
    empty_series = _label_rows(None, np.zeros(0), table.header.index)
    names = FrameAdapter(table.header).names
    unknown_names = [name for name in names if table.has_unknown_categories([name])]
    fitted_categories = (
        _get_training_categories(state, unknown_names) if unknown_names else {}
    )
    params = dict(zip(likelihood.ancillary, estimates, strict=True))

    def predict_partition(partition: pd.DataFrame) -> pd.Series:
        if not len(partition):
            return empty_series
        partition = partition.copy(deep=False)
        # The user's function may depend on the category codes.
        for name, categories in fitted_categories.items():
            column = partition[name].cat
            all_categories = categories.union(column.categories, sort=False)
            partition[name] = column.set_categories(all_categories)
        with np.errstate(all="ignore"):
            values = likelihood.evaluate_partition(partition, params)
        return _label_rows(None, values, partition.index)

    return table.map_partitions(predict_partition, names, empty_series)


def tabulate_function_predictions(state: FitState, data: UserInput) -> Estimates:
    """Return `predict_with_function` with intervals on the logit scale."""
    if data is None:
        rows = state.problem.rows
        data = require_in_memory(rows, "get_prediction").blocks[0].y.frame
    frame = FrameAdapter(data).to_pandas()
    params = state.coefficients.reported_params.tolist()
    values = _evaluate_function(state, frame, params)
    is_finite = np.isfinite(values)
    gradients = np.full((len(params), len(frame)), np.nan)
    with np.errstate(all="ignore"):
        gradients[:, is_finite] = state.likelihood.differentiate_numerically(
            lambda point: _evaluate_function(state, frame, point)[is_finite],
            params,
            second_order=False,
        ).score
    covariance, scale = state.working_covariance, SCALES["unit"]
    estimates = LinearizedEstimates(values, gradients.T, covariance, None, scale=scale)
    title = f"Predictions of {effects.describe_mean(state)}"
    metadata = effects.build_metadata(state, title, "Prediction")
    return Estimates(estimates, frame.index, metadata)


def _evaluate_function(
    state: FitState, frame: pd.DataFrame, params: Collection[float]
) -> Floats:
    assert isinstance(state.likelihood, FunctionLikelihood)
    params_by_name = dict(zip(state.likelihood.ancillary, params, strict=True))
    with np.errstate(all="ignore"):
        return state.likelihood.evaluate_frame(frame, params_by_name)


def _get_training_categories(
    state: FitState, names: Collection[str]
) -> dict[Hashable, pd.Index]:
    if state.training_data is None:
        raise DataError(
            f"Dask does not know the categories of {format_values(names)}, and a saved "
            "result does not contain those of its fit. Set them with "
            "astype(pd.CategoricalDtype([...])), or drop those columns."
        )
    dtypes = state.problem.rows.prototype.y.frame.dtypes
    return {
        name: dtype.categories
        for name, dtype in dtypes.items()
        if str(name) in names and isinstance(dtype, pd.CategoricalDtype)
    }


def _predict_new_rows(
    spec: ModelSpec,
    coefficients: Coefficients,
    which: str,
    auxiliary: AuxiliaryArguments,
    data: UserInput,
) -> pd.Series:
    likelihood = coefficients.layout.likelihood

    def predict_block(block: Block) -> RowValues:
        designs = spec.build_designs(block.columns, len(block))
        offsets = spec.compute_offsets(block.columns, len(block))
        predictors = coefficients.compute_predictors(designs, offsets)
        eta, ancillary = likelihood.build_arguments(predictors)
        if which == "linear":
            return np.asarray(eta) - coefficients.centering_shift
        return call_likelihood_method(likelihood, "mean", eta, **ancillary)

    selected_rows, rows = _read_new_rows(spec, data, auxiliary)
    values = rows.collect_values(predict_block)
    values = scatter_rows(
        values, selected_rows.row_indices, len(selected_rows.frame.index)
    )
    return _label_rows(spec.outcomes, values, selected_rows.frame.index)


def _read_new_rows(
    spec: ModelSpec, data: UserInput, arguments: AuxiliaryArguments, copy: bool = False
) -> tuple[SelectedRows, InMemoryBlockSource]:
    """Read `data` into blocks of columns. With `copy`, the columns are copied."""
    auxiliary: dict[str, object] = dict(spec.mean_offset_columns)
    weights_column = spec.offset_columns.get("var_weights")
    if (
        "var_weights" in arguments
        and weights_column is not None
        and can_compute_auxiliary(weights_column, _get_column_names(data))
    ):
        auxiliary["var_weights"] = weights_column
    unused = {r: v for r, v in arguments.items() if r not in spec.offset_columns}
    _check_no_auxiliary(unused, "for a fit that was not given that option")
    auxiliary |= {role: value for role, value in arguments.items() if value is not None}
    for role, value in auxiliary.items():
        if value is None:
            raise DataError(
                f"The fit's {role} was not a column name, so it can't be read from the "
                f"new data: pass {role}=."
            )
    selected_rows = read_new_data(spec.design_specs, data, auxiliary)
    columns: dict[object, object] = {
        spec.get_column_key(role): values
        for role, values in selected_rows.auxiliary.items()
    }
    columns.update(selected_rows.variables.items())
    columns = deepcopy(columns) if copy else columns
    return selected_rows, InMemoryBlockSource.from_columns(columns, len(selected_rows))


def _get_column_names(data: UserInput) -> Collection[str]:
    if is_table(data):
        return FrameAdapter(data, snapshot=False).names
    return data.index if isinstance(data, pd.Series) else ()


def _check_no_auxiliary(auxiliary: AuxiliaryArguments, context: str) -> None:
    for role, value in auxiliary.items():
        if value is not None:
            raise MLRegError(f"{role}= is not valid {context}.")


def _get_variance_factor(state: FitState) -> float | None:
    """Return the ratio of a new normal observation's variance to the estimated σ²."""
    if not state.likelihood.has_normal_errors:
        return None
    if not state.covariance.small_sample:
        return 1.0
    return state.statistics.nobs / state.df_resid if state.df_resid else np.nan


def _create_prediction_index(state: FitState, index: pd.Index, which: str) -> pd.Index:
    """Repeat `index` for each outcome, or for each linear predictor."""
    outcomes = state.model_spec.outcomes or ()
    if which == "linear":
        predictor_count = state.likelihood.n_predictors
        outcomes = outcomes[-predictor_count:] if predictor_count > 1 else ()
    if not outcomes:
        return index.copy(deep=True)
    placeholders = [pd.Series(np.empty(len(index), bool), index)] * len(outcomes)
    names = [state.model_spec.response_name]
    return pd.concat(placeholders, keys=list(outcomes), names=names).index


def _label_rows(
    outcomes: Sequence[Hashable] | None, values: np.ndarray, index: pd.Index
) -> pd.Series | pd.DataFrame:
    if values.ndim == 1:
        return pd.Series(values, index.view(), copy=False)
    # The first outcome is the reference, and has no linear predictor.
    columns = None if outcomes is None else create_index(outcomes[-len(values) :])
    return pd.DataFrame(values.T, index.view(), columns, copy=False)
