"""The comparison table, with a column of estimates for each model."""

import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from unicodedata import normalize

import pandas as pd

from mlreg.errors import MLRegError, check_option, format_values, suggest_names
from mlreg.report.estimates import (
    ALIAS_COLUMN,
    ALIAS_MARK,
    Aliases,
    Summary,
    compute_rounding_scale,
    describe_aliases,
    get_aliases,
    join_aliases,
)
from mlreg.report.table import (
    Cell,
    Grid,
    NumberCell,
    NumberFormat,
    Record,
    SignificanceStars,
    StatisticValue,
    Table,
    TableColumn,
    build_label_columns,
    format_cell,
    format_percent,
    format_single_line,
    get_raw_value,
)

#: A row's label, as text, with one part for each level of the index.
type RowKey = tuple[str, ...]
#: A name or an iterable of names. A tuple element is a full MultiIndex row label.
type Names = str | Iterable[Hashable] | None
#: A frame of estimates, and the statistics of the fit by name.
type FitTable = tuple[pd.DataFrame, Mapping[str, StatisticValue]]
type _Row = Mapping[str, Any]

_LEVEL_PATTERN = re.compile(r"\[[^:]*\](?=:|$)")
#: The columns shown below an estimate, for each value of ``cell=``.
_UNCERTAINTY_COLUMNS = {"se": ["std_error"], "ci": ["conf_low", "conf_high"]}
_ESTIMATE_FORMAT = NumberFormat(decimals=3, min_digits=2, max_digits=6)
_STATISTIC_FORMAT = NumberFormat(decimals=3, min_digits=2, max_digits=15)


def _make_row_key(label: object) -> RowKey:
    """Return the key of a label in an index."""
    return tuple(map(str, label)) if isinstance(label, tuple) else (str(label),)


def _select_row_keys(keys: Iterable[RowKey], keep: Names, drop: Names) -> list[RowKey]:
    """Return unique row keys, in the order of `keep` or else of first appearance."""
    all_keys = list(dict.fromkeys(keys))
    dropped_keys = set(_find_rows("drop", [] if drop is None else drop, all_keys))
    # Ungrouped rows come first, or they would appear to belong to the last group.
    groups: dict[RowKey, list[RowKey]] = {(): []}
    kept_keys = all_keys if keep is None else _find_rows("keep", keep, all_keys)
    for key in dict.fromkeys(kept_keys):
        groups.setdefault(key[:-1], []).append(key)
    ordered_keys = (key for group in groups.values() for key in group)
    row_keys = [key for key in ordered_keys if key not in dropped_keys]
    if not row_keys:
        raise MLRegError(f"keep={keep!r} and drop={drop!r} select no rows.")
    return row_keys


def _resolve_labels(labels: object, names: Collection[str]) -> dict[str, str]:
    """Return `labels` with each key resolved to one of `names`."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise MLRegError(f"labels must map names to labels, not {labels!r}.")
    return {_resolve_name("labels", str(k), names): str(v) for k, v in labels.items()}


def _resolve_name(option: str, name: str, valid_names: Collection[str]) -> str:
    """Return the element of `valid_names` that equals `name` in Unicode NFC."""
    if name not in valid_names:
        name_by_nfc = {normalize("NFC", other): other for other in valid_names}
        name = name_by_nfc.get(normalize("NFC", name), name)
    _check_name_exists(option, name, valid_names)
    return name


def _check_name_exists(option: str, name: str, valid_names: Collection[str]) -> None:
    """Raise an error with suggestions unless `name` is in `valid_names`."""
    if name not in valid_names:
        names = format_values(valid_names, 12) or "none"
        hint = suggest_names(name, valid_names) or f" Available: {names}."
        raise MLRegError(f"{option} contains {name!r}, which is in no result.{hint}")


def _find_rows(
    option: str, names: Iterable[Hashable], row_keys: Sequence[RowKey]
) -> list[RowKey]:
    """Return the keys whose full label, label part or term is in `names`."""
    keys_by_name: dict[str, list[RowKey]] = {}
    for key in row_keys:
        full_label = [str(key)] if len(key) > 1 else []
        for name in dict.fromkeys([*key, _LEVEL_PATTERN.sub("", key[-1]), *full_label]):
            keys_by_name.setdefault(name, []).append(key)
    keys = []
    for label in [names] if isinstance(names, str) else names:
        name = str(_make_row_key(label) if isinstance(label, tuple) else label)
        keys += keys_by_name[_resolve_name(option, name, keys_by_name)]
    return keys


def build_comparison(
    columns: Sequence[FitTable | list[FitTable]],
    *,
    names: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    keep: Names = None,
    drop: Names = None,
    stats: Sequence[str] | Mapping[str, str] | None = None,
    stars: bool | Sequence[float] | None = True,
    cell: str = "se",
    alpha: float = 0.05,
    title: str = "",
    notes: Sequence[str] = (),
    trailing_rows: Collection[str] = (),
) -> Summary:
    """Return a regression table, with the options of `mlreg.compare`.

    A list in `columns` is stacked into one column, which has the rows that occur in
    only one of its fits and the statistics that are equal in all. The intervals in the
    frames have level ``1 - alpha``. `trailing_rows` are last if `keep` is None.
    """
    check_option("cell", cell, _UNCERTAINTY_COLUMNS)
    star_format = SignificanceStars.from_option(stars)
    headers = _build_headers(names, len(columns))
    pairs = zip(columns, headers, strict=True)
    models = [_ModelColumn.from_fits(column, header, cell) for column, header in pairs]
    keys = [key for model in models for key in model.rows]
    keys.sort(key=lambda key: key[-1] in trailing_rows)
    stat_names = dict.fromkeys(name for model in models for name in model.stats)
    row_names = dict.fromkeys(part for key in keys for part in key)
    label_by_name = _resolve_labels(labels, row_names | stat_names)
    row_labels = {
        key: tuple(label_by_name.get(part, part) for part in key)
        for key in _select_row_keys(keys, keep, drop)
    }
    stat_labels = _select_statistics(stats, stat_names, label_by_name)
    table = _ComparisonTable(models, row_labels, stat_labels, star_format, cell)
    legend = ["Standard errors in parentheses.", star_format.legend]
    if cell == "ci":
        legend[0] = f"{format_percent(1 - alpha)} confidence intervals in brackets."
    row_aliases = (model.get_aliases(key) for model in models for key in row_labels)
    legend += describe_aliases(row_aliases)
    stacking_notes = [
        note for model in models for note in model.describe_omitted_rows(row_labels)
    ]
    return Summary(title, [table], [*filter(None, legend), *stacking_notes, *notes])


def _build_headers(names: Sequence[str] | None, column_count: int) -> list[str]:
    if not column_count:
        raise MLRegError("compare requires at least one result.")
    if names is None:
        return [f"({i})" for i in range(1, column_count + 1)]
    headers = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(headers) != column_count:
        raise MLRegError(
            f"names must have one entry per column ({column_count}), not {names!r}."
        )
    return headers


def _select_statistics(
    stats: Sequence[str] | Mapping[str, str] | None,
    stat_names: Mapping[str, None],
    labels: Mapping[str, str],
) -> dict[str, str]:
    """Return the statistics to show, with their labels."""
    stats = [stats] if isinstance(stats, str) else stats
    selected_names = stat_names if stats is None else stats
    for name in selected_names:
        _check_name_exists("stats", name, stat_names)
    stat_labels = stats if isinstance(stats, Mapping) else {}
    return {
        name: labels.get(name, stat_labels.get(name, name)) for name in selected_names
    }


@dataclass(frozen=True, slots=True)
class _ModelColumn:
    """The estimates and statistics of one column."""

    header: str
    rows: Mapping[RowKey, _Row]
    stats: Mapping[str, StatisticValue]
    duplicate_keys: Sequence[RowKey]

    @classmethod
    def from_fits(cls, fits: FitTable | list[FitTable], header: str, cell: str) -> Self:
        fit_list = fits if isinstance(fits, list) else [fits]
        if not fit_list:
            raise MLRegError(f"Column {header!r} is an empty list of results.")
        rows = [row for frame, _ in fit_list for row in _read_rows(frame, header, cell)]
        key_counts = Counter(key for key, _ in rows)
        common_stats = {
            name: value if all(s.get(name) == value for _, s in fit_list[1:]) else ""
            for name, value in fit_list[0][1].items()
        }
        unique_rows = {key: row for key, row in rows if key_counts[key] == 1}
        duplicate_keys = [key for key in key_counts if key not in unique_rows]
        return cls(header, unique_rows, common_stats, duplicate_keys)

    def get_aliases(self, key: RowKey) -> Aliases:
        """Return the dropped columns on which the row `key` depends."""
        return self.rows[key][ALIAS_COLUMN] if key in self.rows else ()

    def describe_omitted_rows(self, row_labels: Mapping[RowKey, RowKey]) -> list[str]:
        """Return a note on the rows in `row_labels` that stacking omitted."""
        keys = [key for key in self.duplicate_keys if key in row_labels]
        omitted_labels = [" ".join(row_labels[key]) for key in keys]
        note = f"{self.header} leaves out what several of its fits estimate"
        return [f"{note}: {', '.join(omitted_labels)}."] if omitted_labels else []


def _read_rows(
    frame: pd.DataFrame, header: str, cell: str
) -> list[tuple[RowKey, _Row]]:
    required_columns = ["estimate", *_UNCERTAINTY_COLUMNS[cell]]
    if missing_columns := [name for name in required_columns if name not in frame]:
        raise MLRegError(
            f"Column {header!r} has no {format_values(missing_columns)}, which "
            f"cell={cell!r} requires."
        )
    if frame.index.has_duplicates:
        duplicates = format_values(frame.index[frame.index.duplicated()].unique())
        raise MLRegError(f"Column {header!r} has duplicate row labels: {duplicates}.")
    numeric_frame = frame.reindex(columns=[*required_columns, "p_value"]).astype(float)
    scales, aliases = compute_rounding_scale(frame), get_aliases(frame)
    extra_columns = {"scale": scales, ALIAS_COLUMN: aliases}
    records = numeric_frame.assign(**extra_columns).to_dict("records")
    return list(zip(map(_make_row_key, frame.index), records, strict=True))


@dataclass(frozen=True, slots=True, eq=False)
class _ComparisonTable(Table):
    _models: Sequence[_ModelColumn]
    _row_labels: Mapping[RowKey, RowKey]
    _stat_labels: Mapping[str, str]
    _star_format: SignificanceStars
    _cell: str

    def build_grids(self, truncate: bool) -> list[Grid]:
        footer_labels = list(map(format_single_line, self._stat_labels.values()))
        columns = []
        row_index = pd.MultiIndex.from_tuples(self._pad_labels())
        for label_column in build_label_columns(row_index):
            cells = [text for label in label_column.cells for text in (label, "")]
            columns.append(TableColumn("", [*cells, *footer_labels], "left"))
            footer_labels = [""] * len(footer_labels)
        columns += [self._build_column(model) for model in self._models]
        return [Grid(columns, footer_row_count=len(footer_labels))]

    def iterate_records(self) -> Iterator[Record]:
        labels = self._pad_labels()
        blanks = [""] * len(labels[0])
        yield [*blanks, "", *(model.header for model in self._models)]
        for key, label in zip(self._row_labels, labels, strict=True):
            for name in ["estimate", *_UNCERTAINTY_COLUMNS[self._cell], "p_value"]:
                values = (model.rows.get(key, {}).get(name) for model in self._models)
                yield [*label, name, *values]
            if any(aliases := [model.get_aliases(key) for model in self._models]):
                name = f"{ALIAS_MARK} {ALIAS_COLUMN}"
                yield [*label, name, *map(join_aliases, aliases)]
        for name, stat_label in self._stat_labels.items():
            stats = (get_raw_value(model.stats.get(name, "")) for model in self._models)
            yield [stat_label, *blanks, *stats]

    def _pad_labels(self) -> list[RowKey]:
        """Return the row labels, left-padded to the same number of levels."""
        level_count = max(map(len, self._row_labels))
        return [
            ("",) * (level_count - len(label)) + label
            for label in self._row_labels.values()
        ]

    def _build_column(self, model: _ModelColumn) -> TableColumn:
        cells: list[Cell] = []
        for key in self._row_labels:
            cells += self._format_estimate(model.rows.get(key))
        for value in (model.stats.get(name, "") for name in self._stat_labels):
            cell = "" if pd.isna(value) else format_cell(value, _STATISTIC_FORMAT)
            cells.append(cell)
        return TableColumn(format_single_line(model.header), cells, is_centered=True)

    def _format_estimate(self, row: _Row | None) -> tuple[Cell, Cell]:
        """Format an estimate, and its standard error or interval."""
        if row is None:
            return "", ""
        uncertainty = [row[name] for name in _UNCERTAINTY_COLUMNS[self._cell]]
        format_number = partial(_ESTIMATE_FORMAT.format_number, error=row["scale"])
        stars = self._star_format.format_stars(row["p_value"])
        mark = ALIAS_MARK if row[ALIAS_COLUMN] else stars
        estimate = NumberCell.from_text(format_number(row["estimate"]) + mark)
        if all(map(math.isnan, uncertainty)):
            return estimate, ""
        if self._cell == "se":
            return estimate, NumberCell.from_text(f"({format_number(uncertainty[0])})")
        low, high = map(format_number, uncertainty)
        return estimate, NumberCell(f"[{low}", f", {high}]")
