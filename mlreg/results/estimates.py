"""Tables of estimates, with their tests and contrasts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from mlreg._typing import Ints
from mlreg.errors import FormulaError, MLRegError, check_option, format_values
from mlreg.estimation.solution import Aliasing
from mlreg.inference.delta_method import EstimateSource, LinearizedEstimates
from mlreg.inference.hypothesis_parser import Hypothesis, parse_hypothesis
from mlreg.inference.wald import Test, UntestableError, run_wald_test
from mlreg.report.estimate_plots import plot_coefficients
from mlreg.report.estimates import (
    Summary,
    add_alias_column,
    build_estimates_table,
    describe_aliases,
    get_aliases,
)
from mlreg.report.table import KeyValueTable

PROFILE_NOTE = "The intervals and p-values come from the profile likelihood."
_NAN_ESTIMATE_NOTE = (
    "An estimate is NaN where an input is missing, where it is undefined, or where it "
    "depends on a coefficient that the data don't determine."
)
_NAN_STD_ERROR_NOTE = (
    "A standard error is NaN where the estimate lies on a bound, as under separation, "
    "or depends on a parameter that has none."
)
_MAX_DISPLAYED_ROWS = 60
_MAX_COVARIANCE_ROWS = 10_000


@dataclass(frozen=True)
class TableMetadata:
    """The labels, notes and model properties of an `Estimates` table."""

    title: str
    estimate_label: str
    header_items: tuple[tuple[str, str], ...]  #: (key, value) pairs above the table.
    notes: tuple[str, ...]
    is_ratio: bool
    uses_t: bool  #: Whether the test statistics are t instead of z.
    nobs: int
    cov_type: str
    caveats: tuple[str, ...] = ()  #: The notes that `compare` repeats.
    null_note: str = ""  #: The note on null values that the row labels omit.
    ratio_error: str = ""  #: The message that ``contrast("ratio")`` raises, if any.


class Estimates:
    """A table of linear combinations, ratios, predictions or marginal effects.

    A hypothesis names a row as the table does, such as ``age``. Where the index has
    named levels, write ``smoke[1]``, and join several with a colon:
    ``race[white]:smoke[1]``. A prediction is ``row[0]``.
    """

    def __init__(
        self,
        source: EstimateSource,
        index: pd.Index,
        metadata: TableMetadata,
        alpha: float = 0.05,
        aliasing: Aliasing | None = None,
    ) -> None:
        self._source, self._index, self._metadata = source, index, metadata
        self._alpha, self._columns = alpha, source.compute_columns(alpha)
        self._aliasing = aliasing

    def __len__(self) -> int:
        return len(self._index)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def summary_frame(self, alpha: float | None = None) -> pd.DataFrame:
        """Return the table, with the applicable standard columns.

        Parameters
        ----------
        alpha : float, optional
            The intervals cover ``1 - alpha``. The default is the `alpha` with which the
            table was created, usually 0.05.
        """
        columns = self._columns
        if alpha is not None and alpha != self._alpha:
            columns = self._source.compute_columns(alpha)
        return pd.DataFrame(columns, self._index.copy(), copy=True)

    def summary(self, alpha: float | None = None) -> Summary:
        """Return the table with its notes, which has the five ``as_*`` formats."""
        metadata = self._metadata
        frame = add_alias_column(self.summary_frame(alpha), self._aliasing)
        table = build_estimates_table(
            frame,
            alpha=self._alpha if alpha is None else alpha,
            estimate_header=metadata.estimate_label,
            statistic_header="t" if metadata.uses_t else "z",
            max_rows=_MAX_DISPLAYED_ROWS,
        )
        notes = describe_aliases(get_aliases(frame))
        notes += [*filter(None, [metadata.null_note]), *metadata.notes]
        if (is_nan := frame["estimate"].isna()).any():
            notes.append(_NAN_ESTIMATE_NOTE)
        if (frame["std_error"].isna() & ~is_nan).any():
            notes.append(_NAN_STD_ERROR_NOTE)
        header = KeyValueTable(metadata.header_items)
        return Summary(metadata.title, [header, table], notes)

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the estimates, by the delta method."""
        if len(self) > _MAX_COVARIANCE_ROWS:
            raise MLRegError(
                f"cov_params supports at most {_MAX_COVARIANCE_ROWS:,} estimates, and "
                f"this table has {len(self):,}. Create a table with fewer rows."
            )
        estimates = self._source.linearize_estimates().exponentiate_logs()
        matrix = estimates.working_covariance.compute_covariance(estimates.gradients)
        return pd.DataFrame(matrix, self._index.copy(), self._index.copy())

    def t_test(self, h: object) -> Estimates:
        """Return linear combinations of the rows, each tested separately.

        Parameters
        ----------
        h : str, matrix or pair
            As for ``Result.wald_test``. Ratios are compared on the log scale, so they
            take ``"a = 1"`` or ``"a = 2*b"``, and the second gives the ratio a / b.
        """
        estimates, hypothesis, aliasing = self._parse_hypothesis(h)
        combined = estimates.combine_rows(hypothesis.matrix, hypothesis.values)
        if estimates.is_log:
            index = pd.Index(_format_ratio_labels(hypothesis, self._get_row_names()))
        else:
            index = pd.Index(get_combination_labels(hypothesis))
        return self._derive_table(combined, index, "Combinations", "Estimate", aliasing)

    def wald_test(self, h: object) -> Test:
        """Test restrictions on the rows jointly. `h` is as for `t_test`."""
        estimates, hypothesis, aliasing = self._parse_hypothesis(h)
        if aliasing and (dropped := max(aliasing.list_dropped_columns(), key=len)):
            raise MLRegError(
                "The hypothesis is not estimable: it depends on dropping "
                f"{format_values(dropped)} as collinear. Remove one of the collinear "
                "terms."
            )
        is_used = hypothesis.matrix.any(axis=0)
        covariance = estimates.working_covariance
        hypothesis = replace(hypothesis.drop_redundant_rows(), labels=hypothesis.labels)
        null = estimates.linearize_null(hypothesis.matrix, hypothesis.values)
        if np.isnan(null).any() and np.isfinite(estimates.values[is_used]).all():
            reason = "an estimate or its null value is not inside the estimate's range."
            raise UntestableError(reason, hypothesis.labels)
        return run_wald_test(
            estimates.values[is_used],
            covariance.compute_covariance(estimates.gradients[is_used]),
            replace(hypothesis, matrix=hypothesis.matrix[:, is_used], values=null),
            covariance.covariance.df,
            covariance.covariance.max_rank,
        )

    def contrast(
        self, kind: str = "difference", within: str | Sequence[str] | None = None
    ) -> Estimates:
        """Compare each row with the first.

        Parameters
        ----------
        kind : {"difference", "ratio"}
            A ratio's interval and test are on the log scale. Predictions of a response
            that is a logarithm have only differences.
        within : str or list of str, optional
            Levels of the index. Each row is then compared with the first that has the
            same labels in those levels.
        """
        check_option("kind", kind, ("difference", "ratio"))
        if (is_ratio := kind == "ratio") and self._metadata.ratio_error:
            raise MLRegError(self._metadata.ratio_error)
        levels = self._find_levels(within)
        groups = [self._index.get_level_values(level) for level in levels]
        rows, reference_rows = _pair_with_first_rows(groups, len(self))
        estimates = self._source.linearize_estimates()
        if is_ratio:
            estimates = estimates.compute_ratios(rows, reference_rows)
        else:
            estimates = estimates.exponentiate_logs()
            estimates = estimates.compute_differences(rows, reference_rows)
        names, operator = self._get_row_names(levels), "/" if is_ratio else "-"
        pairs = zip(rows, reference_rows, strict=True)
        index = pd.Index([f"{names[i]} {operator} {names[j]}" for i, j in pairs])
        if groups:
            group_labels = [group[rows] for group in groups]
            index = pd.MultiIndex.from_arrays([*group_labels, index])
        aliasing, label = self._aliasing, kind.title()
        aliasing = aliasing and aliasing.contrast_rows(rows, reference_rows, is_ratio)
        return self._derive_table(estimates, index, f"{label}s", label, aliasing)

    def plot_coefficients(
        self, alpha: float | None = None, *, ax: Axes | None = None
    ) -> Axes:
        """Plot each estimate with its interval. Ratios use a log scale."""
        return plot_coefficients(
            self._build_display_frame(alpha),
            label=self._metadata.estimate_label,
            ratio=self._metadata.is_ratio,
            alpha=self._alpha if alpha is None else alpha,
            ax=ax,
        )

    def _build_display_frame(self, alpha: float | None) -> pd.DataFrame:
        """Return the table with aliasing marks, and with level names in the labels."""
        labels = self._format_level_labels()
        index = pd.MultiIndex.from_arrays(labels) if labels[1:] else pd.Index(labels[0])
        frame = add_alias_column(self.summary_frame(alpha), self._aliasing)
        return frame.set_axis(index)

    def _derive_table(
        self,
        estimates: LinearizedEstimates,
        index: pd.Index,
        title_prefix: str,
        estimate_label: str,
        aliasing: Aliasing | None,
    ) -> Estimates:
        title = self._metadata.title
        metadata = replace(
            self._metadata,
            title=f"{title_prefix} of {title[0].lower()}{title[1:]}",
            estimate_label=estimate_label,
            is_ratio=estimates.is_log,
            notes=tuple(note for note in self._metadata.notes if note != PROFILE_NOTE),
            null_note="",
            ratio_error="",
        )
        return Estimates(estimates, index, metadata, self._alpha, aliasing)

    def _get_row_names(self, excluded_levels: Sequence[int] = ()) -> list[str]:
        """Return the names by which a hypothesis refers to the rows."""
        levels = enumerate(self._format_level_labels())
        labels = [labels for level, labels in levels if level not in excluded_levels]
        return list(map(":".join, zip(*labels, strict=True)))

    def _format_level_labels(self) -> list[list[str]]:
        """Return each index level's labels, as ``name[label]`` if it has a name."""
        level_labels = []
        for level, name in enumerate(self._index.names):
            labels = self._index.get_level_values(level)
            if name is None and labels.inferred_type != "string":
                name = "row"
            level_labels.append([x if name is None else f"{name}[{x}]" for x in labels])
        return level_labels

    def _parse_hypothesis(
        self, h: object
    ) -> tuple[LinearizedEstimates, Hypothesis, Aliasing | None]:
        """Return the estimates, `h` on their scale, and the aliasing of its rows."""
        hypothesis = parse_hypothesis(h, self._get_row_names())
        estimates = self._source.linearize_estimates()
        if estimates.is_log:
            hypothesis = _convert_to_log_hypothesis(hypothesis)
        aliasing = self._aliasing and self._aliasing.combine_rows(hypothesis.matrix)
        return estimates, hypothesis, aliasing

    def _find_levels(self, within: str | Sequence[str] | None) -> list[int]:
        names = list(self._index.names)
        requested_names = [within] if isinstance(within, str) else within or []
        for name in requested_names:
            if name is None or name not in names:
                raise MLRegError(
                    f"within contains {name!r}, but the levels of the index are: "
                    f"{format_values(filter(None, names)) or 'none'}."
                )
        return [names.index(name) for name in requested_names]


def get_combination_labels(hypothesis: Hypothesis) -> list[str]:
    """Return the label of each restriction, without its null value if that is zero."""
    values, labels = hypothesis.values, hypothesis.labels
    rows = zip(values, labels, hypothesis.combinations, strict=True)
    return [equation if value else combination for value, equation, combination in rows]


def _convert_to_log_hypothesis(hypothesis: Hypothesis) -> Hypothesis:
    """Restate a hypothesis about ratios as one about their logs."""
    matrix, values = np.zeros_like(hypothesis.matrix), []
    for i, row in enumerate(hypothesis.matrix):
        indices, value = np.flatnonzero(row), hypothesis.values[i]
        if len(indices) == 1 and value / row[indices[0]] > 0:
            matrix[i, indices] = 1
            values.append(np.log(value / row[indices[0]]))
        elif len(indices) == 2 and value == 0 and row[indices].prod() < 0:
            matrix[i, indices] = np.sign(row[indices])
            values.append(np.log(-row.min() / row.max()))
        else:
            raise FormulaError(
                f"{hypothesis.labels[i]!r} can't be tested, since ratios are tested on "
                "the log scale. Compare one with a positive number ('a = 1' is no "
                "effect), or with a multiple of another ('a = 2*b')."
            )
    return replace(hypothesis, matrix=matrix, values=np.array(values))


def _format_ratio_labels(hypothesis: Hypothesis, names: Sequence[str]) -> list[str]:
    """Format restrictions on log ratios as restrictions on the ratios."""
    labels = []
    for row, value in zip(hypothesis.matrix, hypothesis.values, strict=True):
        operands = [*np.flatnonzero(row > 0), *np.flatnonzero(row < 0)]
        quotient = " / ".join(names[j] for j in operands)
        labels.append(f"{quotient} = {np.exp(value):.10g}" if value else quotient)
    return labels


def _pair_with_first_rows(groups: list[pd.Index], row_count: int) -> tuple[Ints, Ints]:
    """Return the indices of the non-first rows, and of their groups' first rows."""
    first_rows = np.zeros(row_count, np.intp)
    if groups:
        codes = pd.MultiIndex.from_arrays(groups).factorize()[0]
        first_rows = np.unique(codes, return_index=True)[1][codes]
    if not len(rows := np.flatnonzero(first_rows != np.arange(row_count))):
        raise MLRegError(
            "contrast requires at least two rows to compare. Pass a list of values in "
            "at=, or use by=."
        )
    return rows, first_rows[rows]
