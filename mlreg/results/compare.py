"""Comparisons of several results: a joint table, and tests of nested models."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise

import pandas as pd

from mlreg.errors import MLRegError, format_values, suggest_names
from mlreg.inference.covariance import ModelBasedEstimator
from mlreg.inference.wald import BoundaryTest, Test
from mlreg.report.comparison import build_comparison
from mlreg.report.estimates import Summary
from mlreg.results import hypothesis_tests, summary
from mlreg.results.estimates import Estimates
from mlreg.results.result import Result
from mlreg.results.state import FitState

#: A result or a table. Each column of a comparison stacks one or more entries.
type _Entry = Result | Estimates
type _Columns = Sequence[Sequence[_Entry]]
#: A statistic's name, its label, and the pseudo-R² measure that it requires, if any.
type _StatisticRow = tuple[str, str, str]

#: The labels of the attributes of a result that a table can show.
_STATISTIC_LABELS = frozendict(
    nobs="Observations",
    llf="Log-likelihood",
    aic="AIC",
    bic="BIC",
    rsquared="R²",
    rsquared_adj="Adjusted R²",
    pseudo_r2="Pseudo-R²",  # Each model appends the name of its measure.
    prsquared="Pseudo-R² (McFadden)",
    llnull="Null log-likelihood",
    deviance="Deviance",
    df_resid="Residual df",
    cov_type="Covariance",
)
_DEFAULT_STATISTICS = ("nobs", "llf", "aic", "bic", "rsquared", "pseudo_r2")


def compare(
    results: _Entry | Iterable[_Entry | Iterable[_Entry]] | Mapping[str, object],
    names: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    keep: str | Sequence[str] | None = None,
    drop: str | Sequence[str] | None = None,
    stats: Sequence[str] | Mapping[str, str] | None = None,
    stars: bool | Sequence[float] | None = True,
    cell: str | None = None,
    *,
    alpha: float | None = None,
    title: str = "",
) -> Summary:
    """Tabulate several results, odds ratios or marginal effects in adjacent columns.

    Parameters
    ----------
    results : list or mapping
        A `Result` or a table of `Estimates` for each column. A nested list stacks into
        one column. The keys of a mapping are the `names`.
    names : list of str, optional
        The headers. The default is (1), (2) and so on.
    labels : mapping, optional
        Replacements for the row names.
    keep, drop : str or list of str, optional
        Rows by name (``"g[T.b]"``) or by term (``"g"``). `keep` also sets their order.
    stats : list or mapping, optional
        Any of ``nobs``, ``llf``, ``aic``, ``bic``, ``rsquared``, ``pseudo_r2`` (the
        default), ``rsquared_adj``, ``prsquared``, ``llnull``, ``deviance``,
        ``df_resid`` and ``cov_type``; or a mapping from those to their labels. A table
        of estimates has only ``nobs`` and ``cov_type``. ``pseudo_r2`` is each model's
        default measure, in a row for each measure.
    stars : bool or list of float
        The p-value thresholds of the significance stars. True is 0.05, 0.01, 0.001.
    cell : {"se", "ci"}, optional
        The value below each estimate. The default is ``"ci"`` if there are ratios.
    alpha : float, optional
        The intervals cover ``1 - alpha``. The default is that of the tables, or 0.05.
    title : str
    """
    if isinstance(results, Mapping):
        names = names or list(results)
    arguments = results.values() if isinstance(results, Mapping) else results
    columns = [_parse_column(argument) for argument in _convert_to_list(arguments)]
    entries = list(chain(*columns))
    tables = [entry for entry in entries if isinstance(entry, Estimates)]
    fits = [entry for entry in entries if isinstance(entry, Result)]
    if alpha is None:
        alpha, *other_alphas = sorted({table._alpha for table in tables}) or [0.05]
        if other_alphas:
            raise MLRegError(
                f"The tables have different levels: alpha is {alpha} and "
                f"{format_values(other_alphas)}. Choose one with alpha=."
            )
    if cell is None:
        cell = "ci" if any(table._metadata.is_ratio for table in tables) else "se"
    for fit in fits:  # As in a summary, overdispersion is tested on all the rows.
        summary.describe_overdispersion(fit._state, allow_pass=True)
    rows = _select_statistics(stats, entries)
    default_headers = [f"({i + 1})" for i in range(len(columns))]
    headers = list(map(str, _convert_to_list(names or default_headers)))
    common_title, title_notes = _collect_titles(columns, headers)
    return build_comparison(
        [[_tabulate_entry(e, alpha, rows) for e in column] for column in columns],
        names=names,
        labels=labels,
        keep=keep,
        drop=drop,
        stars=stars,
        cell=cell,
        alpha=alpha,
        title=title or common_title,
        notes=[*title_notes, *_collect_caveats(columns, headers)],
        trailing_rows={str(name) for fit in fits for name in fit.ancillary.index},
    )


def anova(*results: Result, test: str | None = None) -> pd.DataFrame:
    """Test each of a sequence of nested results against the previous one.

    Parameters
    ----------
    *results : Result
        Two or more results, fitted to the same rows. Each pair may be in either order.
    test : {"lr", "wald", "lm", "F"}, optional
        As for `Result.anova`. Each test uses the covariance of its larger model, but a
        nonrobust F test takes σ² from the largest of all, as in R.

    Returns
    -------
    DataFrame
        A row for each model, numbered from 1, with ``df_resid``, ``llf``,
        ``statistic``, ``df`` and ``p_value``, and ``df_denom`` for F.
    """
    if len(results) < 2 or not all(isinstance(result, Result) for result in results):
        raise MLRegError(
            "anova takes two or more fitted results, as in anova(small, large). For "
            "the terms of one, use result.anova()."
        )
    states = [result._require_rows("anova") for result in results]
    largest_fit = max(states, key=lambda state: state.parameter_count)
    test_type = hypothesis_tests.choose_test_type(largest_fit, test)
    pairs = enumerate(pairwise(states), 1)
    tests = {i: _test_nested_pair(*pair, test_type, largest_fit) for i, pair in pairs}
    table = hypothesis_tests.tabulate_tests(tests, test_type, "model")
    table = table.reindex(range(len(results)))
    table.insert(0, "df_resid", [result.df_resid for result in results])
    table.insert(1, "llf", [result.llf for result in results])
    return table.set_axis(pd.RangeIndex(1, len(results) + 1, name="model"))


def _test_nested_pair(
    first_fit: FitState, second_fit: FitState, test_type: str, largest_fit: FitState
) -> Test:
    full, _, constraint = hypothesis_tests.resolve_hypothesis(second_fit, first_fit)
    nested = first_fit if full is second_fit else second_fit
    name = nested.model_spec.formula or "the smaller model"
    hypothesis_tests.choose_test_type(full, test_type)  # Validates test_type.
    test = hypothesis_tests.run_nested_test(full, nested, name, test_type, constraint)
    if constraint.boundary:
        return BoundaryTest.from_test(test)
    is_model_based = all(fit.covariance.is_model_based for fit in (full, largest_fit))
    if test_type != "F" or not is_model_based:
        return test
    variance, largest_variance = (
        s.deviance / s.df_resid if s.df_resid else math.nan for s in (full, largest_fit)
    )
    statistic = test.statistic * variance / largest_variance
    return Test.from_statistic("F", name, statistic, test.df, largest_fit.df_resid)


def _convert_to_list(value: object) -> list:
    if isinstance(value, Iterable) and not isinstance(value, str | pd.DataFrame):
        return list(value)
    return [value]


def _parse_column(argument: object) -> list[_Entry]:
    for entry in (entries := _convert_to_list(argument)):
        if not isinstance(entry, Result | Estimates):
            hint = " Call its fit()." if hasattr(entry, "fit") else ""
            raise MLRegError(
                "compare takes results and tables of estimates, not a "
                f"{type(entry).__name__}.{hint}"
            )
    return entries


def _select_statistics(stats: object, entries: Sequence[_Entry]) -> list[_StatisticRow]:
    def has_other_value(name: str, value: str) -> bool:
        return any(_get_statistic(entry, name) != value for entry in entries)

    if stats is None:
        stats = [name for name in _DEFAULT_STATISTICS if has_other_value(name, "")]
        if has_other_value("cov_type", ModelBasedEstimator.cov_type):
            stats.append("cov_type")
    custom_labels = stats if isinstance(stats, Mapping) else {}
    rows = []
    for name in _convert_to_list(stats):
        if name not in _STATISTIC_LABELS:
            choices_hint = f" Use {format_values(_STATISTIC_LABELS, 20)}."
            hint = suggest_names(name, _STATISTIC_LABELS) or choices_hint
            raise MLRegError(f"stats contains the unknown statistic {name!r}.{hint}")
        default_label = _STATISTIC_LABELS[name]
        label = custom_labels.get(name, default_label)
        r2_labels = map(_get_r2_label, entries if name == "pseudo_r2" else ())
        measures = dict.fromkeys(filter(None, r2_labels))
        if not measures or (name in custom_labels and len(measures) == 1):
            rows.append((name, label, ""))
        else:
            for measure in measures:
                suffix = measure.removeprefix(default_label)
                rows.append((name, f"{label}{suffix}", measure))
    return rows


def _get_r2_label(entry: _Entry) -> str:
    """Return the label of the model's default pseudo-R², or "" if it has none."""
    if isinstance(entry, Estimates) or _get_statistic(entry, "pseudo_r2") == "":
        return ""
    return entry._get_r2_measures()[0][0]


def _get_statistic(entry: _Entry, name: str) -> str | float:
    """Return the statistic `name`, or "" if `entry` does not define it."""
    if isinstance(entry, Estimates):
        return getattr(entry._metadata, name) if name in ("nobs", "cov_type") else ""
    if name in ("pseudo_r2", "prsquared") and not entry._get_r2_measures():
        return ""
    try:
        is_r2 = name == "pseudo_r2"
        value = entry._get_r2_measures()[0][1]() if is_r2 else getattr(entry, name, "")
    except MLRegError:
        return ""
    return "" if pd.isna(value) else value


def _tabulate_entry(
    entry: _Entry, alpha: float, statistic_rows: Sequence[_StatisticRow]
) -> tuple[pd.DataFrame, dict[str, str | float]]:
    """Return the estimates of `entry`, and its statistics by label."""
    if isinstance(entry, Estimates):
        frame = entry._build_display_frame(alpha)
    else:
        frame, ancillary = entry._build_marked_frames(alpha)
        if len(ancillary):
            index = pd.Index([*frame.index, *ancillary.index], tupleize_cols=False)
            frame = pd.concat([frame, ancillary], ignore_index=True).set_axis(index)
    statistics = {}
    for name, label, measure in statistic_rows:
        is_applicable = not measure or measure == _get_r2_label(entry)
        statistics[label] = _get_statistic(entry, name) if is_applicable else ""
    return frame, statistics


def _collect_titles(columns: _Columns, headers: list[str]) -> tuple[str, list[str]]:
    """Return the title common to all entries, or else a note for each title."""
    titles = dict.fromkeys(
        (index, entry._metadata.title if isinstance(entry, Estimates) else "")
        for index, column in enumerate(columns[: len(headers)])
        for entry in column
    )
    if len(distinct_titles := {title for _, title in titles}) == 1:
        return distinct_titles.pop(), []
    return "", [f"{headers[index]}: {title}." for index, title in titles if title]


def _collect_caveats(columns: _Columns, headers: list[str]) -> list[str]:
    """Return each caveat once, prefixed by its columns unless it applies to all."""
    prefixes_by_caveat: dict[str, list[str]] = {}
    for header, column in zip(headers, columns, strict=False):
        caveats_by_entry = [
            [*filter(None, [entry._metadata.null_note]), *entry._metadata.caveats]
            if isinstance(entry, Estimates)
            else summary.list_caveats(entry._state)
            for entry in column
        ]
        for caveat in dict.fromkeys(chain(*caveats_by_entry)):
            is_common = all(caveat in caveats for caveats in caveats_by_entry)
            prefix = header if is_common else f"Part of {header}"
            prefixes_by_caveat.setdefault(caveat, []).append(prefix)
    return [
        caveat
        if column_prefixes == headers
        else f"{', '.join(column_prefixes)}: {caveat}"
        for caveat, column_prefixes in prefixes_by_caveat.items()
    ]
