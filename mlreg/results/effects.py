"""Tables of estimates derived from a fit: combinations, ratios, effects and margins."""

import ast
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mlreg._typing import Floats, UserInput
from mlreg.errors import MLRegError, check_option, format_values
from mlreg.estimation.solution import Aliasing
from mlreg.formula.model_frame import factorize_combinations
from mlreg.frames.adapter import is_column_name
from mlreg.inference import counterfactual, delta_method, margins
from mlreg.inference.counterfactual import Assignments, ModelVariables
from mlreg.inference.delta_method import LinearizedEstimates, combine_parameters
from mlreg.inference.hypothesis_parser import format_label, parse_expression
from mlreg.inference.likelihood_tests import check_nonrobust
from mlreg.inference.margins import AveragingSample, MarginAccumulator, MarginalEffects
from mlreg.results import summary
from mlreg.results.estimates import (
    PROFILE_NOTE,
    Estimates,
    TableMetadata,
    get_combination_labels,
)
from mlreg.results.hypothesis_tests import parse_model_hypothesis
from mlreg.results.parameters import create_parameter_index, label_coefficients
from mlreg.results.state import FitState

#: A factor of a product index: the names of its levels, and its tuples of labels.
type IndexAxis = tuple[Sequence[Hashable], Sequence[tuple]]
#: The evaluation points of margins: "mean", "median", or a list of assignments.
type EvaluationPoints = str | list[Assignments]

_EMPTY_AXIS: IndexAxis = ((), [()])
_EFFECT_LABELS = {"dydx": "dy/dx", "eyex": "ey/ex", "dyex": "dy/ex", "eydx": "ey/dx"}
_LOG_FUNCTIONS = frozenset({"log", "log2", "log10", "log1p", "ln"})
_AFFINE_FUNCTIONS = frozenset({"I", "scale", "center"})


def build_metadata(
    state: FitState, title: str, label: str = "Estimate", notes: Sequence[str] = ()
) -> TableMetadata:
    """Return the metadata of a table of estimates, and warn of overdispersion."""
    covariance, model_title = state.covariance, state.model_spec.title
    summary.warn_if_overdispersed(state)
    return TableMetadata(
        title=title,
        estimate_label=label,
        header_items=(("Model", model_title), ("Covariance", covariance.label)),
        notes=(
            *notes,
            *[summary.PENALTY_CAVEAT] * state.statistics.has_penalty,
            *summary.collect_fit_warnings(state.coefficients),
            *summary.describe_overdispersion(state),
            *covariance.notes,
        ),
        is_ratio=False,
        uses_t=covariance.df is not None,
        nobs=state.statistics.nobs,
        cov_type=covariance.cov_type,
        caveats=summary.list_caveats(state),
    )


def describe_mean(state: FitState) -> str:
    """Return the label of the mean of the response, such as ``P(low = 1)``."""
    model_spec = state.model_spec
    if model_spec.outcomes is not None:
        return f"P({model_spec.response_name})"
    if model_spec.event:
        return f"P({model_spec.event})"
    if state.likelihood.predicts_probability:
        return f"P(success in {model_spec.response_name})"
    return model_spec.response_name


def get_ratio_error(state: FitState, which: str = "mean") -> str:
    """Return the error message for ratios of predictions, or "" if they are valid."""
    likelihood, model_spec = state.likelihood, state.model_spec
    is_identity = likelihood.mean_link == "identity" or likelihood.bounds == (0, 1)
    if which == "linear" and not is_identity:
        return (
            'contrast("ratio") would divide linear predictors, which are on the link '
            'scale. Use contrast("difference"), or predict with which="mean".'
        )
    is_probability = likelihood.predicts_probability or model_spec.event
    if not is_probability and _is_logarithm(model_spec.response_name):
        return (
            f'contrast("ratio") would divide means of {model_spec.response_name}, '
            'which depends on the unit of the response. Use contrast("difference"): a '
            "difference of mean logs is the log of the ratio of geometric means."
        )
    return ""


def check_has_predictors(state: FitState) -> None:
    """Raise an error for a model from a function, which has no linear predictor."""
    if not state.likelihood.n_predictors:
        raise MLRegError(
            "A model from a function has no variables to set, and no linear predictor. "
            "delta_method gives an interval for any function of its parameters."
        )


def tabulate_combinations(state: FitState, h: object) -> Estimates:
    """Implement `Result.t_test`."""
    hypothesis, covariance = parse_model_hypothesis(state, h), state.working_covariance
    estimates = combine_parameters(state.coefficients, covariance, hypothesis.matrix)
    title = f"Linear combinations: {state.model_spec.response_name}"
    scales = delta_method.create_parameter_scale(state.layout)
    scale = delta_method.combine_scales(scales, hypothesis.matrix)
    return Estimates(
        replace(estimates, null=hypothesis.values, scale=scale),
        pd.Index(get_combination_labels(hypothesis)),
        build_metadata(state, title),
    )


def tabulate_functions(state: FitState, expr: object, null: object) -> Estimates:
    """Implement `Result.delta_method`."""
    if isinstance(expr, Mapping):
        named_expressions = list(expr.items())
    else:
        expressions = expr if isinstance(expr, list | tuple) else [expr]
        named_expressions = [(None, expression) for expression in expressions]
    if not named_expressions:
        raise MLRegError(f"expr must contain at least one expression, not {expr!r}.")
    functions, labels = zip(
        *(_parse_function(state, *i) for i in named_expressions), strict=True
    )
    estimates = delta_method.apply_delta_method(
        state.coefficients,
        state.working_covariance,
        lambda params: np.hstack([f(params) for f in functions]).astype(float),
    )
    index = pd.Index(list(chain(*labels)))
    title = f"Functions of the parameters: {state.model_spec.response_name}"
    metadata = build_metadata(state, title)
    null_values = _parse_null_values(null, index, np.asarray(estimates.null))
    metadata = replace(metadata, null_note=_describe_null_values(index, null_values))
    return Estimates(replace(estimates, null=null_values), index, metadata)


def tabulate_ratios(
    state: FitState,
    label: str,
    h: object,
    variables: object,
    at: object,
    alpha: float,
    method: str,
) -> Estimates:
    """Return odds or rate ratios, each exp(matrix @ params + offsets)."""
    if method == "profile":
        check_nonrobust(state.covariance, "A profile interval")
    if variables is None and at is not None:
        raise MLRegError("at= requires variables=, as in variables='age'.")
    if variables is not None and h is not None:
        raise MLRegError("Pass either h or variables, not both.")
    coefficient_count = state.layout.coefficient_count
    covariance = state.working_covariance
    aliasing = None  # A combination that is not estimable is NaN, without a footnote.
    if variables is not None:
        matrix, offsets, index = _build_change_matrix(state, variables, at)
        logs = combine_parameters(state.coefficients, covariance, matrix)
        logs = replace(logs, values=logs.values + offsets)
    elif h is not None:
        hypothesis = parse_model_hypothesis(state, h)
        matrix, index = hypothesis.matrix, pd.Index(get_combination_labels(hypothesis))
        if matrix[:, coefficient_count:].any():
            raise MLRegError("A ratio can combine only regression coefficients.")
        logs = combine_parameters(state.coefficients, covariance, matrix)
        logs, offsets = replace(logs, null=hypothesis.values), np.zeros(len(matrix))
    else:
        matrix = np.eye(coefficient_count, state.layout.size)
        offsets = np.zeros(coefficient_count)
        index = create_parameter_index(state)
        logs = delta_method.linearize_coefficients(state.coefficients, covariance)
        aliasing = Aliasing.from_coefficients(
            state.coefficients, slice(coefficient_count)
        )
    logs = replace(logs, is_log=True)
    estimate_source: delta_method.EstimateSource = logs
    notes = []
    if method == "profile":
        solution = state.require_training_data("A profile interval").solution
        labels, notes = tuple(map(format_label, index)), [PROFILE_NOTE]
        estimate_source = delta_method.ProfiledRatios(
            logs, solution, matrix, offsets, labels
        )
    title = f"{label}s for {state.event_label}"
    metadata = replace(build_metadata(state, title, label, notes), is_ratio=True)
    return Estimates(estimate_source, index, metadata, alpha, aliasing)


def tabulate_effects(
    state: FitState, at: object, method: str, variables: object, by: object, dummy: bool
) -> Estimates:
    """Implement `Result.get_margeff`."""
    check_option("method", method, margins.EFFECT_METHODS)
    check_option("dummy", dummy, (True, False))
    points, at_axis = _parse_at(state, at)
    selection = ModelVariables(state.model_spec).parse_selection(variables)
    sample, by_axis = create_averaging_sample(state, by)
    if variables is None:
        selection = {name: None for name in selection if not sample.is_intercept(name)}
    effects = MarginalEffects(sample, selection, method, dummy, points)
    effect_axis = [None], [(label,) for label in effects.labels]
    index = _create_margin_index(state, by_axis, at_axis, effect_axis)
    estimates = _flatten_estimates(state, *effects.compute_effects(state.coefficients))
    title = _format_title(f"marginal effects on {describe_mean(state)}", points)
    notes = _describe_effects(effects, method)
    metadata = build_metadata(state, title, _EFFECT_LABELS[method], notes)
    return Estimates(estimates, index, metadata)


def tabulate_margins(state: FitState, at: object, by: object) -> Estimates:
    """Implement `Result.predictive_margins`."""
    points, at_axis = _parse_at(state, at)
    sample, by_axis = create_averaging_sample(state, by)
    index = _create_margin_index(state, by_axis, at_axis)
    outcome_count = len(state.model_spec.outcomes or [None])
    functions: list[margins.MarginFunction] = [MarginAccumulator.sum_mean]
    if outcome_count == 1:
        for i in range(len(state.coefficients.bases)):
            functions.append(partial(MarginAccumulator.sum_predictor, index=i))
    values, gradients = margins.compute_margins(
        state.coefficients, sample, points, functions
    )
    predictors = values.reshape(len(index), -1).T[1:]
    scale = delta_method.create_mean_scale(state.likelihood, predictors, outcome_count)
    estimates = _flatten_estimates(state, values[..., 0], gradients[..., 0, :])
    title = _format_title(f"predictions of {describe_mean(state)}", points)
    metadata = build_metadata(state, title, "Margin")
    metadata = replace(metadata, ratio_error=get_ratio_error(state))
    return Estimates(replace(estimates, null=None, scale=scale), index, metadata)


def create_averaging_sample(
    state: FitState, by: UserInput = None
) -> tuple[AveragingSample, IndexAxis]:
    """Return the training rows grouped by `by`, and the labels of the groups."""
    check_has_predictors(state)
    problem, model_frame = state.problem, state.model_frame
    variables = ModelVariables(state.model_spec)
    if by is None:
        return AveragingSample.from_problem(problem, variables, None), _EMPTY_AXIS
    is_name_list = isinstance(by, list | tuple) and by and all(map(is_column_name, by))
    if is_name_list and len(by) == len(model_frame.table) > 2:  # Group ids or names.
        is_name_list = all(name in model_frame.table for name in by)
    keys = list(by) if is_name_list else [by]
    groups = model_frame.build_group_index(keys, "by")
    codes, first_rows = factorize_combinations(groups.factors)
    names = [k if is_column_name(k) else getattr(k, "name", None) or "by" for k in keys]
    labels = [tuple(f.levels[f.codes[i]] for f in groups.factors) for i in first_rows]
    codes = groups.expand_to_rows(codes)
    sample = AveragingSample.from_problem(problem, variables, codes, len(labels))
    return sample, (names, labels)


def _is_logarithm(response: str) -> bool:
    """Return whether the text `response` is an affine combination of logarithms."""
    # Replace R's quoted names and operators, which Python can't parse.
    python_source = re.sub(r"`[^`]*`", "x", response)
    python_source = re.sub(r"%\w+%|!(?!=)", "+", python_source)
    try:
        return _classify_expression(ast.parse(python_source, mode="eval").body) == "log"
    except SyntaxError:  # The name of a column, such as "log(wage) in 1975".
        return response.partition("(")[0] in _LOG_FUNCTIONS


def _classify_expression(node: ast.expr) -> Literal["constant", "log", "other"]:
    match node:
        case ast.Constant():
            return "constant"
        case ast.UnaryOp(_, operand):
            return _classify_expression(operand)
        case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
            return "log" if _is_logarithm(name) else "other"
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [argument, *_]):
            argument_kind = _classify_expression(argument)
            if name in _LOG_FUNCTIONS:
                return "constant" if argument_kind == "constant" else "log"
            if name in _AFFINE_FUNCTIONS:
                return argument_kind
        case ast.BinOp(left, operator, right):
            match operator, _classify_expression(left), _classify_expression(right):
                case _, "constant", "constant":
                    return "constant"
                case (
                    (ast.Add() | ast.Sub(), "log" | "constant", "log" | "constant")
                    | (ast.Mult() | ast.Div(), "log", "constant")
                    | (ast.Mult(), "constant", "log")
                ):
                    return "log"
    return "other"


def _parse_at(state: FitState, at: UserInput) -> tuple[EvaluationPoints, IndexAxis]:
    check_has_predictors(state)
    if isinstance(at, pd.Series):
        at = at.to_dict()
    if at is None or isinstance(at, str):
        check_option("at", at or "overall", ("overall", "mean", "median"))
        return [{}] if at in (None, "overall") else at, _EMPTY_AXIS
    if not hasattr(at, "items") or isinstance(at, pd.DataFrame):
        raise MLRegError(
            'at must be "overall", "mean", "median" or a mapping such as '
            f'{{"age": [30, 40]}}, not a {type(at).__name__}.'
        )
    grid = ModelVariables(state.model_spec).create_grid(at)
    return list(grid.values()), (list(at), list(grid))


def _parse_function(
    state: FitState, name: object, expr: object
) -> tuple[Callable[[Floats], ArrayLike], Sequence[str]]:
    """Return a function of all the parameters, and the labels of its values."""
    if isinstance(expr, str):
        function = parse_expression(expr, state.layout.labels)
        return function, [expr.strip() if name is None else str(name)]
    if not callable(expr):
        raise MLRegError(
            f"expr must be a string or a function of params, not {expr!r}."
        )
    with np.errstate(all="ignore"):
        value = expr(label_coefficients(state, state.coefficients.reported_params))
    if np.asarray(value).dtype.kind not in "fiu" or np.ndim(value) > 1:
        raise MLRegError(
            f"The function must return a number or a list of numbers, not {value!r}."
        )
    if name is None:
        name = getattr(expr, "__name__", "f").replace("<lambda>", "f")
    keys = value.index if isinstance(value, pd.Series) else range(np.size(value))
    labels = [f"{name}[{key}]" for key in keys] if np.ndim(value) else [str(name)]
    return lambda params: expr(label_coefficients(state, params)), labels


def _parse_null_values(null: object, index: pd.Index, defaults: Floats) -> Floats:
    if null is None:
        return defaults
    if isinstance(null, Mapping | pd.Series):
        values_by_label = dict(null)
        if unknown_labels := [label for label in values_by_label if label not in index]:
            raise MLRegError(
                f"null contains {format_values(unknown_labels)}, but the rows are "
                f"{format_values(index)}."
            )
        values = _parse_null_values(
            [*values_by_label.values()], pd.Index(values_by_label), defaults
        )
        values_by_label = dict(zip(values_by_label, values, strict=True))
        return np.array(list(map(values_by_label.get, index, defaults, strict=True)))
    values = np.asarray(null)
    is_numeric = values.dtype.kind in "fiu" and np.isfinite(values).all()
    if not is_numeric or values.shape not in ((), (len(index),)):
        raise MLRegError(
            f"null must be a finite number, or one for each of the {len(index)} rows, "
            f"not {null!r}."
        )
    return values + np.zeros(len(index))


def _build_change_matrix(
    state: FitState, selection: object, at: object
) -> tuple[Floats, Floats, pd.Index]:
    """Return the changes of the design row and of the offset, and their labels."""
    variables = ModelVariables(state.model_spec)
    changes = [
        change
        for name, pair in variables.parse_selection(selection).items()
        for change in variables.list_ratio_changes(name, pair)
    ]
    points, at_axis = _parse_at(state, at)
    if isinstance(points, str):
        points = create_averaging_sample(state)[0].compute_representative_values(points)
    compute_change = variables.compute_design_change
    change_rows = np.array(
        [compute_change(c, point) for point in points for c in changes]
    )
    matrix = np.zeros((len(change_rows), state.layout.size))
    matrix[:, : state.layout.coefficient_count] = change_rows[:, :-1]
    change_axis = [None], [(change.label,) for change in changes]
    return matrix, change_rows[:, -1], _create_product_index(at_axis, change_axis)


def _flatten_estimates(
    state: FitState, values: Floats, gradients: Floats
) -> LinearizedEstimates:
    jacobian = gradients.reshape(values.size, -1)
    return LinearizedEstimates(values.ravel(), jacobian, state.working_covariance)


def _create_margin_index(
    state: FitState, by_axis: IndexAxis, at_axis: IndexAxis, *other_axes: IndexAxis
) -> pd.Index:
    if shared_names := [name for name in by_axis[0] if name in at_axis[0]]:
        raise MLRegError(
            f"{format_values(shared_names)} is in both at and by. at sets a variable "
            "in every row, and by groups the rows as they were observed: choose one."
        )
    axes = [by_axis, at_axis, *other_axes]
    if (outcomes := state.model_spec.outcomes) is not None:
        axes.insert(0, ([state.model_spec.response_name], list(zip(outcomes))))
    counterfactual.check_estimate_count(math.prod(len(labels) for _, labels in axes))
    return _create_product_index(*axes)


def _create_product_index(*axes: IndexAxis) -> pd.Index:
    """Return the Cartesian product of `axes`, in which the last varies fastest."""
    names = [name for axis in axes for name in axis[0]]
    labels = [tuple(chain(*parts)) for parts in product(*(axis[1] for axis in axes))]
    if not names:
        return pd.Index(["overall"])
    if len(names) == 1:
        return pd.Index([label for (label,) in labels], name=names[0])
    return pd.MultiIndex.from_tuples(labels, names=names)


def _format_title(subject: str, points: EvaluationPoints) -> str:
    if isinstance(points, str):
        return f"{subject[0].upper()}{subject[1:]}, at the {points}s"
    return f"Average {subject}"


def _describe_null_values(index: pd.Index, null_values: Floats) -> str:
    sentences = []
    for value in np.unique(null_values):
        is_match = np.isnan(null_values) if np.isnan(value) else null_values == value
        row_labels = format_values(index[is_match], len(index))
        if np.isnan(value):
            sentences.append(
                f"There is no default null value for {row_labels}: pass null=."
            )
        else:
            sentences.append(f"The null value is {value:.10g} for {row_labels}.")
    return " ".join(sentences)


def _describe_effects(effects: MarginalEffects, method: str) -> list[str]:
    notes = []
    if names := effects.discrete_variables:
        mean = "the log of the mean" if method.startswith("ey") else "the mean"
        notes.append(
            f"For {format_values(names)}, the effect is the discrete change in {mean}."
        )
    if (names := effects.absolute_variables) and method.endswith("ex"):
        notes.append(
            f"There is no relative change in {format_values(names)}, so the table "
            f"shows {method[:2]}/dx there."
        )
    if names := effects.discontinuous_variables:
        notes.append(
            f"There is no derivative in {format_values(names)}, which the formula "
            "cuts, compares or passes to a function with jumps. Give a pair of values, "
            f"as in variables={{{names[0]!r}: (start, end)}}."
        )
    return notes
