"""Forest plots, effect plots and profile plots."""

import textwrap

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike
lazy from matplotlib import ticker
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes

from mlreg._typing import Floats
from mlreg.errors import MLRegError
from mlreg.report.estimates import ALIAS_MARK, describe_aliases, get_aliases
from mlreg.report.figures import (
    ACCENT_COLOR,
    COLORS,
    LITERAL_TEXT,
    PRIMARY_COLOR,
    REFERENCE_LINE_STYLE,
    add_legend,
    broadcast_floats,
    format_label,
    label_axes,
    resolve_axes,
)
from mlreg.report.table import NumberFormat, format_percent, format_single_line

_INTERVAL_COLUMNS = ["estimate", "conf_low", "conf_high"]
_MAX_ESTIMATES = 500
#: Groups differ in marker or line style as well as colour, for greyscale output.
_MARKERS, _LINE_STYLES = "osD^vP", ("-", "--", "-.", ":")
_BOUND_FORMAT = NumberFormat(decimals=3, min_digits=3, max_digits=6)
_NAN_EXPLANATION = (
    "An estimate is NaN where it depends on a column that was dropped as collinear, "
    "or is undefined; the notes of summary() give the cause."
)


def plot_coefficients(
    frame: pd.DataFrame,
    *,
    label: str = "Estimate",
    ratio: bool = False,
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw a forest plot of the estimates and ``1 - alpha`` intervals in `frame`.

    An infinite bound is drawn as an arrow at the axis limit. A row with no finite
    estimate is annotated, and one that depends on a dropped column is marked. `label`
    is the axis label. `ratio` selects a log scale with a reference line at 1.
    """
    _check_estimate_count(len(frame))
    if frame["estimate"].isna().all():
        raise MLRegError(f"Cannot plot: every estimate is NaN. {_NAN_EXPLANATION}")
    aliases = get_aliases(frame)
    ax = resolve_axes(ax, height=1.0 + 0.3 * max(len(frame), 3))
    values = frame[_INTERVAL_COLUMNS].to_numpy(dtype=float).T
    if ratio:
        ax.set_xscale("log")
        values = np.where(values <= 0, -np.inf, values)
    y_positions = np.arange(len(frame), dtype=float)
    ax.axvline(1 if ratio else 0, **REFERENCE_LINE_STYLE)
    ax.plot(values[0], y_positions, "o", color=PRIMARY_COLOR, markersize=5)
    if (is_aliased := np.array([bool(row_aliases) for row_aliases in aliases])).any():
        x, y = values[0, is_aliased], y_positions[is_aliased]
        ax.plot(x, y, "o", color="white", markersize=3, zorder=3)
    _draw_horizontal_intervals(ax, y_positions, values)
    if ratio:
        _set_ratio_ticks(ax)
    for row in np.flatnonzero(~np.isfinite(values[0])):
        text = "not estimable" if np.isnan(values[0, row]) else "no finite estimate"
        transform = ax.get_yaxis_transform()
        ax.text(0.02, row - 0.05, text, transform=transform, color="0.5", size="small")
    tick_labels = [
        format_label(name) + f" {ALIAS_MARK}" * bool(row_aliases)
        for name, row_aliases in zip(frame.index, aliases, strict=True)
    ]
    ax.set_yticks(y_positions, tick_labels, **LITERAL_TEXT)
    ax.set_ylim(len(frame) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0, pad=6)
    label_axes(ax, _append_confidence_level(label, alpha), "")
    for note in describe_aliases(aliases):
        _add_footnote(ax, note)
    return ax


def plot_effect(
    frame: pd.DataFrame,
    variable: str,
    *,
    by: str | None = None,
    factor: bool | None = None,
    label: str = "Prediction",
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw the predictions and ``1 - alpha`` intervals in `frame` against `variable`.

    `variable` and `by` name index levels or columns, and `frame` has a row for each
    pair of their values, in drawing order. If `factor`, which by default is true unless
    `variable` is numeric, draw points with error bars instead of curves with bands.
    `label` is the label of the vertical axis.
    """
    x = _get_variable(frame, variable)
    values = frame[_INTERVAL_COLUMNS].to_numpy(dtype=float).T
    by_values = (
        pd.Index(np.zeros(len(frame))) if by is None else _get_variable(frame, by)
    )
    group_codes, groups = by_values.factorize(use_na_sentinel=False)
    level_codes, levels = x.factorize(use_na_sentinel=False)
    factor = x.dtype.kind not in "iuf" if factor is None else factor
    _check_estimate_count(len(groups) * (len(levels) if factor else 1))
    is_finite = np.isfinite(values[0])
    # An effect requires two finite estimates in a group, if `variable` has two values.
    if np.bincount(group_codes, is_finite).max() < min(2, len(levels)):
        raise MLRegError(
            f"The effect of {variable!r} is not estimable: {(~is_finite).sum():,} of "
            f"{len(frame):,} predictions are not finite. {_NAN_EXPLANATION}"
        )
    ax = resolve_axes(ax)
    handles = []
    for group_index in range(len(groups)):
        mask = group_codes == group_index
        if factor:
            group_spacing = min(0.15, 0.6 / len(groups))
            x_offset = (group_index - (len(groups) - 1) / 2) * group_spacing
            positions = level_codes[mask] + x_offset
            handle = _draw_points(ax, positions, values[:, mask], group_index)
        else:
            positions = x[mask].to_numpy(float)
            handle = _draw_curve(ax, positions, values[:, mask], group_index)
        handles.append(handle)
    if factor:
        _set_level_ticks(ax, [format_label(level) for level in levels])
    if by is not None:
        add_legend(ax, handles, groups, title=by)
    label_axes(ax, variable, _append_confidence_level(label, alpha))
    if missing_count := np.count_nonzero(~is_finite):
        note = f"Not estimable: {missing_count:,} of {len(frame):,} predictions."
        _add_footnote(ax, note)
    return ax


def _add_footnote(ax: Axes, note: str) -> None:
    """Write `note` below the label of the horizontal axis."""
    text = textwrap.fill(format_single_line(note), 70)
    footnote = ax.annotate(text, (0.5, 0), (0, -4), ax.xaxis.label, "offset points")
    footnote.set(ha="center", va="top", size="small", **LITERAL_TEXT)


def _check_estimate_count(estimate_count: int) -> None:
    if not 0 < estimate_count <= _MAX_ESTIMATES:
        raise MLRegError(
            f"A plot requires from 1 to {_MAX_ESTIMATES} estimates, not "
            f"{estimate_count:,}. Select a subset."
        )


def _append_confidence_level(label: str, alpha: float) -> str:
    return f"{label}, with {format_percent(1 - alpha)} interval"


def _get_variable(frame: pd.DataFrame, name: str) -> pd.Index:
    if name in frame.index.names:
        return frame.index.get_level_values(name)
    return pd.Index(frame[name])


def _set_ratio_ticks(ax: Axes) -> None:
    """Label a log axis with decimals (0.5, 1, 2) instead of powers of ten."""
    decade_count = np.ptp(np.log10(ax.get_xlim()))
    if decade_count < 1:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif decade_count < 3:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def _draw_horizontal_intervals(ax: Axes, y_positions: Floats, values: Floats) -> None:
    """Draw intervals, with infinite bounds clipped to the axis limits."""
    finite_values = values[np.isfinite(values)]
    ax.update_datalim(np.column_stack([finite_values, np.zeros_like(finite_values)]))
    ax.autoscale_view()
    low, high = values[1:]
    if np.isinf(values[1:]).any():
        limits = ax.set_xlim(ax.get_xlim())
        for bound, limit, marker in zip((low, high), limits, "<>", strict=True):
            y = y_positions[np.isinf(bound) & (low < high)]
            x = np.full(len(y), limit)
            ax.plot(x, y, marker, markersize=5, color=PRIMARY_COLOR, clip_on=False)
        low, high = np.clip([low, high], *limits)
    ax.hlines(y_positions, low, high, color=PRIMARY_COLOR)


def _draw_curve(ax: Axes, x: Floats, values: Floats, group_index: int) -> Artist:
    order = np.argsort(x)
    estimate, low, high = values[:, order]
    color = COLORS[group_index % len(COLORS)]
    line_style = _LINE_STYLES[group_index % len(_LINE_STYLES)]
    ax.fill_between(x[order], low, high, color=color, alpha=0.18, linewidth=0)
    return ax.plot(x[order], estimate, color=color, linestyle=line_style)[0]


def _draw_points(ax: Axes, x: Floats, values: Floats, group_index: int) -> Artist:
    estimate, low, high = values
    color = COLORS[group_index % len(COLORS)]
    marker = _MARKERS[group_index % len(_MARKERS)]
    ax.vlines(x, low, high, color=color)
    return ax.plot(x, estimate, marker, color=color)[0]


def _set_level_ticks(ax: Axes, names: list[str]) -> None:
    ax.set_xticks(range(len(names)), names, **LITERAL_TEXT)
    if len(names) * (max(map(len, names)) + 1) > 60:  # The labels would overlap.
        for label in ax.get_xticklabels():
            label.set(rotation=40, ha="right", rotation_mode="anchor")
    ax.set_xlim(-0.5, len(names) - 0.5)


def plot_profile(
    values: ArrayLike,
    statistic: ArrayLike,
    *,
    name: str,
    estimate: float,
    std_error: float | None = None,
    interval: tuple[float, float] | None = None,
    alpha: float = 0.05,
    cutoff: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the likelihood-ratio `statistic` at `values` of the parameter `name`.

    `std_error` adds the parabola that the Wald interval assumes. `interval` is the
    ``1 - alpha`` profile interval, whose bounds may be infinite. `cutoff` is the
    statistic at those bounds: by default, the quantile of χ²(1).
    """
    x, y = broadcast_floats(values, statistic)
    x, y = np.sort(x), y[np.argsort(x)]
    cutoff = float(scipy.special.chdtri(1, alpha)) if cutoff is None else cutoff
    ax = resolve_axes(ax)
    legend_handles = {"Profile likelihood": ax.plot(x, y, color=PRIMARY_COLOR)[0]}
    if np.isfinite(estimate):
        ax.plot(estimate, 0, "o", color=PRIMARY_COLOR, markersize=5, clip_on=False)
    if std_error is not None and 0 < std_error < np.inf:
        grid = np.linspace(np.nanmin(x), np.nanmax(x), 200)
        wald_statistic = ((grid - estimate) / std_error) ** 2
        (parabola,) = ax.plot(grid, wald_statistic, ":", color=ACCENT_COLOR)
        legend_handles["Wald approximation"] = parabola
    interval_label = f"{format_percent(1 - alpha)} interval"
    if interval is not None:
        scale = (interval[1] - interval[0]) / 4
        low, high = (_BOUND_FORMAT.format_number(bound, scale) for bound in interval)
        interval_label += f": {low} to {high}".replace("inf", "∞")
        finite_bounds = [bound for bound in interval if np.isfinite(bound)]
        ax.vlines(finite_bounds, 0, cutoff, **REFERENCE_LINE_STYLE)
    interval_label = interval_label.replace("-", "−")
    legend_handles[interval_label] = ax.axhline(cutoff, **REFERENCE_LINE_STYLE)
    ax.set_ylim(0, 2.2 * cutoff)
    add_legend(ax, list(legend_handles.values()), legend_handles, loc="upper center")
    label_axes(ax, name, "Likelihood-ratio statistic")
    return ax
