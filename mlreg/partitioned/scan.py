"""The passes that fit a formula's transforms and levels on all the partitions.

They collect example rows, with every level, minimum and maximum of each column.
The designs are then fitted on those rows, with the statistics of all the rows.
"""

from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd
lazy import dask.dataframe as dd
lazy from dask.dataframe.utils import make_meta

from mlreg._typing import Ints, UserInput
from mlreg.errors import DataError, FormulaError
from mlreg.formula.design_spec import SelectedRows
from mlreg.formula.expression import Expression, is_provably_rowwise
from mlreg.formula.inputs import (
    create_array_formula,
    read_regressor,
    split_columns,
    split_response,
)
from mlreg.formula.model_frame import (
    ModelFrame,
    RowFilter,
    build_in_memory_frame,
    copy_sorted_column,
)
from mlreg.formula.model_spec import MAIN_KEY
from mlreg.formula.parser import collect_variables
from mlreg.frames.adapter import FrameAdapter, is_column_name
from mlreg.frames.columns import decode_column, find_missing
from mlreg.frames.factor import Factor
from mlreg.frames.row_selection import raise_no_rows_error
from mlreg.frames.validation import check_text_dtype
from mlreg.limits import MAX_COEFFICIENTS, MAX_OUTCOMES
from mlreg.partitioned.blocks import (
    PartitionReader,
    evaluate_expression,
    require_column_name,
)
from mlreg.partitioned.model_frame import PartitionedModelFrame
from mlreg.partitioned.scheduler import (
    PartitionedTable,
    PartitionSampler,
    join_collections,
)
from mlreg.partitioned.summaries import (
    CategoryUnion,
    ColumnKind,
    ExampleRows,
    FirstRowByValue,
    FirstRows,
    LevelCounts,
    PartitionSummary,
    ReductionRequired,
    SumDict,
)

#: The column of zeros that is added to the data of a model that has no response.
PLACEHOLDER_RESPONSE = "(no response)"


def scan_partitions(
    formula_text: str | None,
    table: PartitionedTable,
    reader: PartitionReader,
    no_intercept: Collection[str] = (),
) -> PartitionedModelFrame:
    """Fit the formulas of `reader` on all the partitions of `table`."""
    formulas = reader.formulas
    computed = (e for f in formulas.values() for e in f.computed_expressions)
    expressions = {e.source: e for e in (reader.response, *computed)}.values()
    # An expression that reads unknown categories is deferred to the second pass.
    is_deferred = table.has_unknown_categories
    deferred = {e.source for e in expressions if is_deferred(e.compiled.variables)}
    first_pass_expressions = [e for e in expressions if e.source not in deferred]
    sampler = PartitionSampler(table)
    summarize = partial(_summarize_partition, reader, first_pass_expressions)
    if reader.passthrough_columns:  # A user's function requires no sample.
        summary = table.map_reduce(lambda p: summarize(p)[0], reader.names)
    else:
        summary = sampler.summarize_and_sample(summarize, reader.names)
    if summary.examples is None:
        raise_no_rows_error(summary.missing_counts, summary.dropped_count)
    _check_factors(reader, summary.levels, summary.examples)
    categories = summary.categories.items()
    reader = replace(
        reader,
        reductions=reader.reductions.append_results(summary.reductions),
        categories={name: c.dtype for name, c in categories if not c.is_consistent},
        selects_all=summary.selected_count == summary.read_count,
    )
    pending = [e for e in expressions if e.source in deferred | {*summary.reductions}]
    reader, example_rows = _run_later_passes(table, reader, pending, summary.examples)

    example_reader = reader.drop_subset()
    example_table = FrameAdapter(reader.unify_categories(example_rows))
    examples = build_in_memory_frame(
        formula_text,
        formulas,
        example_table,
        example_reader.row_filter,
        reader.namespace,
        no_intercept,
        reader.reductions,
    )
    # Unlike in memory, the response is evaluated by partition and must be row-wise.
    evaluate_expression(reader.response, example_reader.read_rows(example_rows))
    if len(examples.response) > 1 and not reader.has_cbind_response:
        raise FormulaError("With a Dask DataFrame, write two responses as cbind(a, b).")
    frame_fields = {
        field.name: getattr(examples, field.name) for field in fields(ModelFrame)
    }
    frame_fields.update(table=table, dropped_count=summary.dropped_count)
    return PartitionedModelFrame(
        **frame_fields,
        reader=reader,
        sampler=sampler,
        examples=examples,
        row_count=summary.selected_count,
        auxiliary_sums=summary.auxiliary_sums,
    )


def _run_later_passes(
    table: PartitionedTable,
    reader: PartitionReader,
    pending: list[Expression],
    examples: ExampleRows,
) -> tuple[PartitionReader, pd.DataFrame]:
    """Run passes until each expression has its statistics and its example rows."""
    while pending:
        rows = reader.drop_subset().read_rows(examples.table)
        requirements = {e.source: _find_requirement(reader, rows, e) for e in pending}
        if not (pending := [e for e in pending if requirements[e.source]]):
            break
        pass_reader = reader  # Examples and row filters require all columns.
        if reader.selects_all and "examples" not in requirements.values():
            pass_reader = reader.restrict_to_expressions(pending)
        summarize = partial(_summarize_expressions, pass_reader, pending)
        summary: PartitionSummary = table.map_reduce(summarize, pass_reader.names)
        reductions = reader.reductions.append_results(summary.reductions)
        reader = replace(reader, reductions=reductions)
        if summary.examples is not None:
            examples += summary.examples
        pending = [e for e in pending if e.source in summary.reductions]
    return reader, examples.table


def _find_requirement(
    reader: PartitionReader, examples: SelectedRows, expression: Expression
) -> Literal["statistics", "examples"] | None:
    """Return what `expression` requires from another pass."""
    try:
        value = evaluate_expression(expression, examples, check_rowwise=False)
    except ReductionRequired:
        return "statistics"
    if expression.source == reader.response.source or isinstance(value, Factor):
        return "examples"
    # The examples are too few to check row independence, so a pass checks it.
    return None if is_provably_rowwise(expression, reader.namespace) else "examples"


def _summarize_partition(
    reader: PartitionReader, expressions: list[Expression], partition: pd.DataFrame
) -> tuple[PartitionSummary, Ints | None]:
    """Return a partition's summary for the first pass, and its selected rows."""
    rows = reader.read_rows(partition)
    summary = PartitionSummary(len(partition), len(rows), rows.dropped_count)
    for label, dtype in partition.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype) and len(dtype.categories):
            summary.categories[str(label)] = CategoryUnion(str(label), dtype)
    if not len(rows):
        summary.missing_counts = reader.row_filter.count_missing(rows)
        return summary, rows.row_indices
    first_rows, summary.reductions = _evaluate_expressions(reader, rows, expressions)
    formulas = reader.formulas.values()
    factor_names = {name for formula in formulas for name in formula.factor_variables}
    computed_expressions = (
        e for formula in formulas for e in formula.computed_expressions
    )
    input_names = collect_variables((reader.response, *computed_expressions))
    for name, raw_column in rows.raw_columns.items():
        if isinstance(raw_column, Factor) or name in factor_names:
            column = copy_sorted_column(raw_column, rows.row_indices)
            first_rows[name] = FirstRowByValue.from_column(column)
            if isinstance(column, Factor):
                summary.levels[name] = LevelCounts.from_factor(column)
        elif name in input_names:
            column = copy_sorted_column(raw_column, rows.row_indices)
            first_rows[name] = FirstRowByValue.from_column(column, max_count=2)
    for role, values in rows.auxiliary.items():
        first_rows["auxiliary", role] = FirstRowByValue.from_column(values, max_count=2)
        summary.auxiliary_sums[role] = float(values.sum())
    columns = list(rows.raw_columns.items())
    for name in reader.passthrough_columns:
        with suppress(DataError):  # The user's function may accept any dtype.
            columns.append((name, decode_column(rows.frame.get_column(name), name)))
    for name, raw_column in columns:
        # A column has no kind in a partition where all its values are missing.
        if not (find_missing(raw_column[:1]).all() and find_missing(raw_column).all()):
            summary.kinds[name] = ColumnKind.from_column(name, raw_column)
    summary.examples = _select_examples(reader, rows, partition, first_rows)
    return summary, rows.row_indices


def _summarize_expressions(
    reader: PartitionReader, expressions: list[Expression], partition: pd.DataFrame
) -> PartitionSummary | None:
    """Return a partition's summary for a later pass."""
    if not len(rows := reader.read_rows(partition)):
        return None
    first_rows, reductions = _evaluate_expressions(reader, rows, expressions)
    summary = PartitionSummary(reductions=reductions)
    if first_rows:
        summary.examples = _select_examples(reader, rows, partition, first_rows)
    return summary


def _evaluate_expressions(
    reader: PartitionReader, rows: SelectedRows, expressions: list[Expression]
) -> tuple[dict[Hashable, FirstRowByValue], SumDict[str, object]]:
    """Return the first rows of each expression's levels, or else its next reduction."""
    first_rows: dict[Hashable, FirstRowByValue] = {}
    reductions = SumDict[str, object]()
    for expression in expressions:
        source_code = expression.source
        try:
            value = evaluate_expression(expression, rows)
        except ReductionRequired as request:
            reductions[source_code] = request.partial_result
            continue
        if isinstance(value, Factor):
            first_rows[source_code, 0] = FirstRowByValue.from_column(value)
        elif source_code == reader.response.source:  # Values may be outcome labels.
            for i, y in enumerate(np.atleast_2d(value.T)):
                first_rows[source_code, i] = FirstRowByValue.from_column(
                    y, MAX_OUTCOMES + 1
                )
    return first_rows, reductions


def _select_examples(
    reader: PartitionReader,
    rows: SelectedRows,
    partition: pd.DataFrame,
    first_rows: FirstRows,
) -> ExampleRows:
    if (indices := rows.row_indices) is not None:
        first_rows = {k: v.renumber_rows(indices.item) for k, v in first_rows.items()}
    examples = ExampleRows.from_table(partition, first_rows)
    is_used = [str(name) in reader.model_columns for name in partition.columns.tolist()]
    if all(is_used):
        return examples
    return replace(examples, table=examples.table.loc[:, is_used])


def _check_factors(
    reader: PartitionReader, levels: Mapping[str, LevelCounts], examples: ExampleRows
) -> None:
    """Validate the dtype and level count of factors, with the counts of all rows."""
    formulas = reader.formulas.values()
    for name in collect_variables(tuple(e for f in formulas for e in f.expressions)):
        is_bare = any(name in formula.bare_variables for formula in formulas)
        if is_bare and name in levels and levels[name].order is None:
            factor = levels[name].to_factor()
            counts = [levels[name].counts[factor.levels[c]] for c in factor.codes]
            check_text_dtype(factor, name, np.array(counts, float))
        if is_bare or any(name in formula.factor_variables for formula in formulas):
            first_rows = examples.first_rows.get(name)
            if first_rows and len(first_rows.rows) > MAX_COEFFICIENTS:
                raise DataError(
                    f"{name!r} has more than {MAX_COEFFICIENTS:,} levels, which is the "
                    "limit on coefficients. If it is an id, remove it from the formula."
                )


def scan_function_data(
    data: UserInput, endog: UserInput, response_name: str, row_filter: RowFilter
) -> PartitionedModelFrame:
    """Build a frame with no design, which passes all columns to a user's function."""
    table = PartitionedTable(data)
    names = FrameAdapter(table.header).names
    if endog is None:
        endog = PLACEHOLDER_RESPONSE
        table = PartitionedTable(data.assign(**{endog: 0.0}))
    responses = (require_column_name(endog, "endog"),)
    formulas = {MAIN_KEY: create_array_formula(response_name, responses, None)}
    header = FrameAdapter(table.header)
    row_filter = row_filter.parse_query(header)
    reader = PartitionReader.from_formulas(formulas, header, row_filter, {})
    frame = scan_partitions(None, table, replace(reader, passthrough_columns=names))
    return replace(frame, design_specs={}, examples=frame.examples.drop_designs())


def scan_arrays(
    endog: UserInput, exog: UserInput, row_filter: RowFilter
) -> PartitionedModelFrame:
    """Build the model frame of Dask collections that have the same partitions."""
    options = {"subset": row_filter.subset, **row_filter.auxiliary}
    series = {r: v for r, v in options.items() if not (v is None or is_column_name(v))}
    collections = {"endog": endog} | ({} if exog is None else {"exog": exog}) | series
    for role, collection in collections.items():
        _check_collection(collection, role)
    regressors = () if exog is None else split_columns(make_meta(exog), "exog")
    response_names = [name for name, _ in split_response(make_meta(endog))]
    # Join the collections into one table, with a unique name for each column.
    names = {"exog": tuple(dict(regressors))}
    for role in "endog", *series:
        used_names = {*chain(*names.values())}
        base_names = response_names if role == "endog" else [role]
        names[role] = tuple(_make_unique_name(name, used_names) for name in base_names)
    combine = partial(_join_partitions, {role: names[role] for role in collections})
    table = PartitionedTable(join_collections(combine, [*collections.items()]))
    options |= {role: names[role][0] for role in series}
    subset = options.pop("subset")
    query = f"`{subset}`" if "subset" in series else subset
    header = FrameAdapter(table.header)
    row_filter = RowFilter(options, query, row_filter.missing).parse_query(header)
    formula = create_array_formula(
        ", ".join(response_names),
        names["endog"],
        None if exog is None else names["exog"],
    )
    reader = PartitionReader.from_formulas({MAIN_KEY: formula}, header, row_filter, {})
    return scan_partitions(None, table, reader)


def _check_collection(value: UserInput, role: str) -> None:
    allows_frame = role in ("endog", "exog")
    if not isinstance(value, (dd.DataFrame, dd.Series) if allows_frame else dd.Series):
        raise DataError(
            f"With Dask, {role} must be a Dask Series{' or DataFrame' * allows_frame}, "
            f"but its type is {type(value).__name__}. Take all arguments from one Dask "
            "DataFrame, or use from_formula."
        )
    if role == "subset" and value.dtype.kind != "b":
        raise DataError(f"subset must have a boolean dtype, not {value.dtype}.")


def _make_unique_name(name: str, used_names: Collection[str]) -> str:
    while name in used_names:
        name += "_"
    return name


def _join_partitions(
    names: Mapping[str, tuple[str, ...]], *partitions: UserInput
) -> pd.DataFrame:
    """Join one partition of each argument. `names` has the column names by role."""
    columns: dict[str, object] = {}
    for (role, column_names), data in zip(names.items(), partitions, strict=True):
        if role == "exog":
            table = FrameAdapter(
                data if data.ndim == 2 else data.to_frame(column_names[0])
            )
            columns |= {name: read_regressor(table, name) for name in column_names}
        else:
            arrays = (values.array for _, values in split_columns(data, role))
            columns |= dict(zip(column_names, arrays, strict=True))
    return pd.DataFrame(columns, partitions[0].index, copy=False)
