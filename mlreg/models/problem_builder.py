"""Construction of the model frame and the validated `Problem` from the user's data.

The backend, in memory or Dask, is chosen here when the model frame is built. Later
code uses the `ModelFrame` and `BlockSource` protocols.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np

from mlreg._typing import Bools, Floats, Ints, RowValues, UserInput
from mlreg.compute.blocks import Block, ColumnKey, InMemoryBlockSource
from mlreg.errors import (
    ConvergenceError,
    DataError,
    FormulaError,
    MLRegError,
    check_option,
    format_values,
)
from mlreg.estimation.collinearity import find_bases
from mlreg.estimation.problem import ParameterLayout, Problem
from mlreg.estimation.start_params import compute_start_params
from mlreg.formula.inputs import create_array_formula, read_arrays
from mlreg.formula.model_frame import (
    InMemoryModelFrame,
    ModelFrame,
    RowFilter,
    build_in_memory_frame,
)
from mlreg.formula.model_spec import MAIN_KEY, ModelSpec
from mlreg.formula.parser import (
    Formula,
    capture_namespace,
    collect_variables,
    parse_formula,
)
from mlreg.formula.query import is_expression, list_auxiliary_variables
from mlreg.frames.adapter import FrameAdapter, is_column_name
from mlreg.frames.columns import decode_column, is_dask
from mlreg.frames.factor import Column, Factor
from mlreg.frames.validation import format_row_labels
from mlreg.likelihoods.base import SCALES
from mlreg.likelihoods.function import FrameRows
from mlreg.limits import MAX_COEFFICIENTS, MAX_WIDE_DESIGN_COLUMNS
from mlreg.models.response import ResponseEncoder
from mlreg.partitioned.blocks import PartitionReader
from mlreg.partitioned.model_frame import PartitionedModelFrame
from mlreg.partitioned.scan import (
    PLACEHOLDER_RESPONSE,
    scan_arrays,
    scan_function_data,
    scan_partitions,
)
from mlreg.partitioned.scheduler import PartitionedTable

_OFFSET_TEMPLATES = {"offset": " + offset({})", "exposure": " + offset(log({}))"}
#: `check_derivatives` evaluates at most this many rows.
_MAX_CHECKED_ROWS = 200


def build_model_frame(
    formula: str,
    data: UserInput,
    *,
    subset: UserInput = None,
    missing: str = "drop",
    auxiliary: Mapping[str, UserInput] = frozendict(),
    ancillary: Mapping[str, str] | None = None,
    namespace: Mapping[str, object] | None = None,
    no_intercept: Collection[str] = (),
    fixed_rows: Ints | None = None,
    parent_reader: PartitionReader | None = None,
) -> ModelFrame:
    """Build the model frame of a formula. See ``MLModel.from_formula`` and `RowFilter`.

    The formulas whose keys are in `no_intercept` are coded for an intercept, whose
    column is then omitted. On Dask, `parent_reader` determines the `fixed_rows`.
    """
    if is_dask(data):
        data = PartitionedTable(data)
    table = data.header if isinstance(data, PartitionedTable) else data
    if not isinstance(table, FrameAdapter):
        table = FrameAdapter(table, snapshot=False)
    excluded = list_auxiliary_variables(auxiliary, table) if auxiliary else ()
    auxiliary = {role: v for role, v in auxiliary.items() if v is not None}
    # An offset or exposure expression becomes a term, so that effects include it.
    for role, template in _OFFSET_TEMPLATES.items():
        is_given = role in auxiliary and isinstance(formula, str)
        if is_given and is_expression(auxiliary[role], table):
            formula += template.format(auxiliary.pop(role))
    row_filter = RowFilter(auxiliary, subset, missing, fixed_rows)
    row_filter = row_filter.parse_query(table, namespace)
    formulas = _parse_formulas(formula, ancillary or {}, table.names, excluded)
    expressions = (e for f in formulas.values() for e in f.compiled_expressions)
    namespace = capture_namespace(expressions, table, namespace)
    if isinstance(data, PartitionedTable):
        reader = PartitionReader.from_formulas(formulas, table, row_filter, namespace)
        reader = replace(reader, parent=parent_reader)
        return scan_partitions(formula, data, reader, no_intercept)
    frame = build_in_memory_frame(
        formula, formulas, table, row_filter, namespace, no_intercept
    )
    table.take_snapshot(frame.variables, frame.row_indices)
    return frame


def _parse_formulas(
    main: str,
    ancillary: Mapping[str, str],
    column_names: tuple[str, ...],
    excluded: tuple[str, ...],
) -> dict[str, Formula]:
    """Parse each formula. ``.`` expands to the columns that are not `excluded`."""
    formulas = {MAIN_KEY: parse_formula(main, column_names, excluded)}
    if not (response := formulas[MAIN_KEY].response):
        raise FormulaError(f"The formula {main!r} requires a response before '~'.")
    for name, text in ancillary.items():
        excluded_names = excluded + collect_variables(response)
        formulas[name] = parse_formula(text, column_names, excluded_names)
        if formulas[name].response:
            raise FormulaError(f"{name} formula {text!r} must have no response.")
    return formulas


def build_array_frame(
    endog: UserInput, exog: UserInput, row_filter: RowFilter
) -> ModelFrame:
    """Build the model frame of a response and regressors. No intercept is added."""
    build_frame = scan_arrays if is_dask(endog) or is_dask(exog) else read_arrays
    return build_frame(endog, exog, row_filter)


def build_function_frame(
    data: UserInput, endog: UserInput, name: str, row_filter: RowFilter
) -> ModelFrame:
    """Build a frame with no design. Without `endog`, the response is all zeros."""
    if is_column_name(endog):
        name = str(endog)
    elif endog is not None:
        name = str(getattr(endog, "name", "") or "y")
    if is_dask(data):
        return scan_function_data(data, endog, name, row_filter)
    table = FrameAdapter(data)
    row_filter = row_filter.parse_query(table)
    if not len(table):
        raise DataError("There are no rows to fit: the data is empty.")
    y = np.zeros(len(table)) if endog is None else table.resolve_values(endog, "endog")
    formulas = {MAIN_KEY: create_array_formula(name, (name,), None)}
    columns = {name: decode_column(y, "endog")}
    return build_in_memory_frame(
        None, formulas, table, row_filter, {}, columns=columns
    ).drop_designs()


def rebuild_model_frame(
    frame: ModelFrame, formula: str, build_frame: Callable[..., ModelFrame]
) -> ModelFrame:
    """Build the frame of another formula, with the same rows and auxiliary columns."""
    if frame.formula is None:
        raise MLRegError("Changing the terms requires a model built with from_formula.")
    build_frame = partial(build_frame, formula, namespace=frame.namespace)
    names = frame.auxiliary_names
    if isinstance(frame, PartitionedModelFrame):  # Its checksums detect edits.
        return build_frame(frame.table, parent_reader=frame.reader, auxiliary=names)
    old = frame.get_examples()
    rows = np.arange(len(old)) if old.row_indices is None else old.row_indices
    auxiliary = {role: np.ones(len(old.table)) for role in names}
    for role, values in old.auxiliary.items():
        auxiliary[role][rows] = values
    new = build_frame(old.table.guard_edits(), fixed_rows=rows, auxiliary=auxiliary)
    _check_columns_unchanged(old, new.get_examples())
    return replace(new, auxiliary_names=names)


def _check_columns_unchanged(old: InMemoryModelFrame, new: InMemoryModelFrame) -> None:
    """Detect writes through ``Series.array``, which bypass copy-on-write."""
    names = old.variables.keys() & new.variables.keys()
    pairs = [(name, old.variables[name], new.variables[name]) for name in names]
    if new.response_name == old.response_name:
        responses = zip(old.response, new.response, strict=True)
        pairs += [(old.response_name, *pair) for pair in responses]
    for name, before, after in pairs:
        is_numeric = not isinstance(before, Factor) and not isinstance(after, Factor)
        if not np.array_equal(np.asarray(before), np.asarray(after), is_numeric):
            raise DataError(
                f"The column {name!r} has been edited since the model was built. Build "
                "the model again from the current data."
            )


def _build_blocks(
    spec: ModelSpec,
    encoder: ResponseEncoder,
    mean_weight: float | None,
    frame: InMemoryModelFrame,
) -> InMemoryBlockSource:
    """Return the rows of `frame` as blocks. On Dask, this runs on the workers."""
    y = encoder.encode_response(frame)
    columns: dict[ColumnKey, Column] = dict(frame.variables.items())
    for role in spec.offset_columns:
        columns[spec.get_column_key(role)] = frame.auxiliary[role]
    weights = _compute_weights(frame, mean_weight)
    designs = spec.arrange_designs(frame.designs, len(frame))
    offsets = spec.add_auxiliary_offsets(frame.offsets, columns)
    if encoder.likelihood.n_predictors:
        block = Block(y, designs, offsets, weights, columns)
        return InMemoryBlockSource.from_block(block)
    # A function of the data receives all these rows and columns in one call.
    data = frame.table.to_pandas()
    if PLACEHOLDER_RESPONSE in frame.table:
        data = data.drop(columns=PLACEHOLDER_RESPONSE)
    indexer = slice(None) if frame.row_indices is None else frame.row_indices
    rows = FrameRows(data.iloc[indexer].copy(), np.arange(len(frame)), y)
    return InMemoryBlockSource((Block(rows, designs, offsets, weights, columns),))


def _compute_weights(
    frame: InMemoryModelFrame, mean_weight: float | None
) -> Floats | None:
    """Validate the weights. `mean_weight` is the mean sampling weight of all rows."""
    for role, values in frame.auxiliary.items():
        if role.endswith("weights"):
            _check_weights(frame, role, values < 0, "must be non-negative")
    counts = frame.auxiliary.get("freq_weights")
    if mean_weight is not None:
        if counts is not None:
            raise DataError("Pass either freq_weights or sampling_weights, not both.")
        return frame.auxiliary["sampling_weights"] / mean_weight
    if counts is not None:
        requirement = "must be integers (survey weights are sampling_weights)"
        _check_weights(frame, "freq_weights", counts != counts.round(), requirement)
    return counts


def _check_weights(
    frame: InMemoryModelFrame, role: str, is_invalid: Bools, requirement: str
) -> None:
    if is_invalid.any():
        name, value = frame.auxiliary_names[role], frame.auxiliary[role][is_invalid][0]
        raise DataError(
            f"{role}{f' {name!r}' if name else ''} {requirement}, but row "
            f"{format_values(frame.index[is_invalid][:1])} has {value:g}."
        )


def build_model_spec(
    frame: ModelFrame, encoder: ResponseEncoder, title: str
) -> ModelSpec:
    """Assign a formula, or a constant, to each linear predictor of the likelihood."""
    likelihood = encoder.likelihood
    for name, range_name in likelihood.ancillary.items():
        check_option(f"The range of {name}", range_name, SCALES)
    predictor_keys = (MAIN_KEY,) * likelihood.n_predictors + tuple(likelihood.ancillary)
    if unknown := frame.design_specs.keys() - {MAIN_KEY, *predictor_keys}:
        raise MLRegError(
            f"The model has no ancillary parameter {format_values(unknown)}. It has: "
            f"{format_values(likelihood.ancillary) or 'none'}."
        )
    return ModelSpec(
        title,
        frame.formula,
        frame.response_name,
        frame.design_specs,
        frame.auxiliary_names,
        frame.dropped_count,
        encoder.event,
        encoder.outcomes,
        predictor_keys,
        likelihood.dispersion,
    )


def build_problem(
    frame: ModelFrame,
    spec: ModelSpec,
    encoder: ResponseEncoder,
    coefficient_names: Sequence[Sequence[Hashable]],
) -> Problem:
    """Build the problem. `coefficient_names` has a list for each main predictor."""
    names = list(map(tuple, coefficient_names))
    for key in encoder.likelihood.ancillary:
        design = spec.design_specs.get(key)
        labels = [f"{key}:{name}" for name in design.column_names] if design else [key]
        names.append(tuple(labels))
    if duplicates := set(names[0]).intersection(chain(*names[1:])):
        raise FormulaError(
            "A term and an ancillary parameter would both be named "
            f"{format_values(duplicates)}. Rename the column."
        )
    is_scalar = tuple(key not in spec.design_specs for key in spec.predictor_keys)
    float32_columns = frame.get_examples().float32_columns
    float32_names = frozenset(
        predictor_names[j]
        for key, predictor_names in zip(spec.predictor_keys, names, strict=True)
        if float32_columns and key in spec.design_specs
        for j in spec.design_specs[key].find_rounded_columns(float32_columns)
    )
    layout = ParameterLayout(encoder.likelihood, tuple(names), is_scalar, float32_names)
    _check_coefficient_count(layout)

    weighting: Literal["none", "freq", "sampling"]
    weighting = "freq" if "freq_weights" in frame.auxiliary_names else "none"
    mean_weight = None
    if "sampling_weights" in frame.auxiliary_names:
        weighting = "sampling"
        mean_weight = frame.sum_auxiliary("sampling_weights") / len(frame)
    rows = frame.build_blocks(partial(_build_blocks, spec, encoder, mean_weight))
    problem = Problem(layout, rows, weighting)
    _check_wide_designs(problem, frame.dropped_count)
    return problem


def _check_coefficient_count(layout: ParameterLayout) -> None:
    """Raise if all the linear predictors together have too many coefficients."""
    predictor_count = layout.likelihood.n_predictors
    ancillary = list(zip(layout.names, layout.is_scalar, strict=True))[predictor_count:]
    ancillary_count = sum(len(names) for names, is_scalar in ancillary if not is_scalar)
    if (total_count := layout.coefficient_count + ancillary_count) <= MAX_COEFFICIENTS:
        return
    detail, advice = "", "Use fewer terms or columns"
    if predictor_count > 1:
        column_count = len(layout.names[0])
        detail = f" ({column_count:,} for each of {predictor_count} linear predictors)"
        advice += ", or fewer outcomes"
    elif ancillary_count:
        detail = f" ({ancillary_count:,} of them in ancillary formulas)"
    raise DataError(
        f"The model has {total_count:,} coefficients{detail}, and the limit is "
        f"{MAX_COEFFICIENTS:,}. {advice}."
    )


def _check_wide_designs(problem: Problem, dropped_count: int) -> None:
    """Raise if a design with more columns than rows is saturated or too large.

    At a lower rank, as with nested factors, the fit drops the aliased columns.
    """
    column_count, row_count = max(map(len, problem.layout.names)), problem.nobs
    if column_count <= row_count:
        return
    # Cut-points imply an intercept, which adds one to the rank.
    saturated_rank = row_count - problem.implies_intercept
    nonzero_counts = problem.rows.map_reduce(
        lambda block: tuple(design.count_nonzero() for design in block.designs)
    )
    if (nonzero_count := max(map(np.count_nonzero, nonzero_counts))) < saturated_rank:
        return
    reason = (
        f"Such a design may have at most {MAX_WIDE_DESIGN_COLUMNS:,} nonzero columns, "
        f"and this has {nonzero_count:,}"
    )
    if nonzero_count <= max(MAX_WIDE_DESIGN_COLUMNS, row_count):
        # With no other parameter to estimate, one row determines its mean.
        if problem.likelihood.has_fixed_dispersion and not problem.likelihood.ancillary:
            return
        with np.errstate(all="ignore"):
            rank = max(basis.is_retained.sum() for basis in find_bases(problem))
        if rank < saturated_rank:
            return
        reason = "The design is saturated, so it leaves no residual degrees of freedom"
    raise DataError(
        f"There are more coefficients ({column_count:,}) than rows ({row_count:,}, "
        f"after {dropped_count:,} with missing values were dropped). {reason}. Use "
        "fewer terms."
    )


def resolve_start_params(problem: Problem, start: Floats | None) -> Floats:
    """Return `start` or the default starting values, with 0 for non-finite values."""
    with np.errstate(all="ignore"):
        start = compute_start_params(problem) if start is None else start
    return np.where(np.isfinite(start), start, 0)


@np.errstate(all="ignore")
def check_finite_loglike(problem: Problem, start: Floats, frame: ModelFrame) -> None:
    """Raise an error that names the rows whose log-likelihood is not finite."""

    def compute_loglike(block: Block) -> Floats:
        predictors = problem.compute_predictors(start, block)
        return problem.likelihood.evaluate_loglike(block.y, predictors)

    if isinstance(problem.rows, InMemoryBlockSource):
        values = problem.rows.collect_values(compute_loglike)
        if not (is_invalid := ~np.isfinite(values)).any():
            return
        labels = format_row_labels(frame.get_examples().index, None, is_invalid)
        detail = f"{values[is_invalid][0]} in {labels}"
    elif invalid_count := problem.rows.map_reduce(
        lambda block: np.count_nonzero(~np.isfinite(compute_loglike(block)))
    ):
        detail = f"not finite in {invalid_count:,} of the rows"
    else:
        return
    advice = "Check the range of the response there, or pass start_params."
    if not problem.likelihood.n_predictors:
        advice = (
            "Check those rows for missing values and for values out of range (a "
            "probability must lie between 0 and 1), or choose another start."
        )
    raise ConvergenceError(
        f"At the starting values the log-likelihood is {detail}. {advice}"
    ) from None


def check_derivatives(problem: Problem, params: Floats) -> None:
    """Compare a likelihood's analytic derivatives with finite differences."""
    likelihood, block = problem.likelihood, problem.rows.prototype
    stride = len(block) // _MAX_CHECKED_ROWS + 1
    block = block.take_rows(np.arange(0, len(block), stride))
    predictors = problem.compute_predictors(params, block)
    with np.errstate(all="ignore"):
        actual = problem.call_likelihood(likelihood.derivatives, params, block)
        if actual is None:
            return
        loglike = partial(likelihood.evaluate_loglike, block.y)
        expected = likelihood.differentiate_numerically(loglike, predictors, True)
    method = f"{type(likelihood).__name__}.derivatives"
    predictor_count = len(predictors)
    if not isinstance(actual, type(expected)) or len(actual.score) != predictor_count:
        raise MLRegError(
            f"{method} must return Derivatives(value, score, information), where score "
            f"lists the derivatives in each of the {predictor_count} linear predictors."
        )
    cases = {"value": (actual.value, expected.value, 0.0)}
    for i, score in enumerate(actual.score):
        cases[f"score[{i}]"] = score, expected.score[i], 0.0
    if actual.information is not None and expected.information is not None:
        diagonal = [
            np.abs(expected.information[i, i]).mean() for i in range(predictor_count)
        ]
        for (i, j), values in expected.information.items():
            analytic = actual.information.get((i, j), 0.0)
            scale = np.sqrt(diagonal[i] * diagonal[j])
            cases[f"information[{i}, {j}]"] = analytic, values, scale
    if failed := [k for k, case in cases.items() if _is_mismatch(*case, len(block))]:
        raise MLRegError(
            f"{method} disagrees with loglike in {format_values(failed)}. Derivatives "
            "are in eta, the log of a positive parameter and the logit of a unit one, "
            "and the information is minus the second derivative."
        )


def _is_mismatch(
    actual: RowValues, expected: RowValues, scale: float, row_count: int
) -> bool:
    if np.shape(actual) not in ((), (row_count,)):
        return True
    # Allow 10% of rows to differ: finite differences fail at non-smooth points.
    excess = np.abs(actual - expected) - 1e-3 * (np.abs(expected) + scale) - 1e-9
    return bool(np.mean(excess > 0) > 0.1)
