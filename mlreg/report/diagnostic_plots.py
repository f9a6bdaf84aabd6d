"""Plots of residuals, discrimination and calibration."""

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from mlreg._typing import Floats, UserInput
from mlreg.errors import DataError
from mlreg.inference.classification import QuantileBins, RocCurve, bin_probabilities
from mlreg.inference.wald import compute_wilson_interval
from mlreg.report.figures import (
    ACCENT_COLOR,
    LITERAL_TEXT,
    PRIMARY_COLOR,
    REFERENCE_LINE_STYLE,
    add_legend,
    broadcast_floats,
    create_panels,
    format_label,
    label_axes,
    resolve_axes,
    thin_points,
)
from mlreg.report.table import format_percent

_LABELLED_POINT_COUNT = 3
#: The height of a point's label, as a fraction of the height of the axes.
_LABEL_HEIGHT = 0.05
_LEADER_LINE_STYLE = {"arrowstyle": "-", "color": "0.55", "lw": 0.5, "shrinkA": 0}
_MIN_TREND_ROWS = 30
_STANDARDISED_LABEL = "Standardised residual"


def plot_diagnostics(
    frame: pd.DataFrame,
    *,
    binary: bool = False,
    response: str = "",
    ax: UserInput = None,
) -> Figure:
    """Draw four panels that show lack of fit, outliers and influential rows.

    The panels are residuals against fitted values, a normal Q–Q plot, scale against
    location, and residuals against leverage. A binary response has binned residuals,
    standardised residuals against fitted values, and Cook's distances instead of the
    first three. Overlapping points are thinned.

    `response` names the response or the event. `ax` has one Axes for each panel.
    The index of `frame` labels the three most extreme rows, and its columns are:

    - ``fitted``, the fitted mean (for a binary response, the probability);
    - ``resid``, the response (or proportion of successes) minus ``fitted``;
    - ``std_resid``, the standardised residual;
    - ``hat`` and ``cooks_d``, without which only the first two panels are drawn;
    - optionally ``weight``, the row's weight times its trials;
    - optionally ``count``, the row's number of observations (default ``weight``),
      which with sampling weights is 1 or the number of trials;
    - optionally ``repeats``, the row's frequency weight.
    """
    if not np.isfinite(frame["fitted"] + frame["resid"]).any():
        raise DataError("Cannot plot the diagnostics: no row has a finite residual.")
    if binary:
        plotters = [_draw_binned_residuals, _draw_outliers, _draw_cooks_distance]
    else:
        plotters = [_draw_residuals, _draw_normal_qq, _draw_scale_location]
    plotters = [*plotters, _draw_leverage] if "hat" in frame else plotters[:2]
    x_label = "Fitted probability" if binary else "Fitted value"
    panels = create_panels(ax, len(plotters), height=1.75 * len(plotters))
    for draw_panel, panel in zip(plotters, panels, strict=True):
        draw_panel(panel, frame, f"{x_label} of {response}" if response else x_label)
    return panels[0].figure.figure  # The root figure, even for axes in a subfigure.


def _draw_residuals(ax: Axes, frame: pd.DataFrame, x_label: str) -> None:
    x, y = broadcast_floats(frame["fitted"], frame["resid"])
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    _draw_scatter(ax, x, y, frame.index, np.abs(y))
    _draw_trend(ax, x, y, frame)
    label_axes(ax, x_label, "Residual", "Residuals against fitted values")


def _draw_outliers(ax: Axes, frame: pd.DataFrame, x_label: str) -> None:
    x, y = broadcast_floats(frame["fitted"], frame["std_resid"])
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    _draw_scatter(ax, x, y, frame.index, np.abs(y))
    label_axes(ax, x_label, _STANDARDISED_LABEL, "Outliers")


def _draw_scale_location(ax: Axes, frame: pd.DataFrame, x_label: str) -> None:
    x, y = broadcast_floats(frame["fitted"], frame["std_resid"].abs() ** 0.5)
    _draw_scatter(ax, x, y, frame.index, y)
    _draw_trend(ax, x, y, frame)
    label_axes(ax, x_label, "√|standardised residual|", "Scale and location")


def _draw_normal_qq(ax: Axes, frame: pd.DataFrame, x_label: str) -> None:
    y, frequencies = broadcast_floats(frame["std_resid"], frame.get("repeats"))
    indices = np.flatnonzero(np.isfinite(y))
    indices = indices[np.argsort(y[indices])]
    x = np.full(len(y), np.nan)
    n = frequencies[indices].sum()
    ranks = np.cumsum(frequencies[indices]) - (frequencies[indices] - 1) / 2
    offset = 3 / 8 if n <= 10 else 1 / 2  # The same offset as in R's ppoints.
    x[indices] = scipy.special.ndtri((ranks - offset) / (n + 1 - 2 * offset))
    if len(indices):
        quartiles = np.array([0.25, 0.75])
        y_quartiles = np.interp(1 + (n - 1) * quartiles, ranks, y[indices])
        points = zip(scipy.special.ndtri(quartiles), y_quartiles, strict=True)
        ax.axline(*points, **REFERENCE_LINE_STYLE)
    _draw_scatter(ax, x, y, frame.index, np.abs(y))
    label_axes(ax, "Normal quantile", _STANDARDISED_LABEL, "Normal Q–Q")


def _draw_leverage(ax: Axes, frame: pd.DataFrame, x_label: str) -> None:
    x, y = broadcast_floats(frame["hat"], frame["std_resid"])
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    ax.update_datalim([(0, 0)])
    _draw_scatter(ax, x, y, frame.index, frame["cooks_d"].to_numpy(float))
    label_axes(ax, "Leverage", _STANDARDISED_LABEL, "Residuals against leverage")
    # The hat values sum to the number of coefficients.
    _draw_cooks_contours(ax, float(np.nansum(x * frame.get("repeats", 1))))


def _draw_cooks_contours(ax: Axes, coef_count: float) -> None:
    """Draw the Cook's distance contours 0.5 and 1 that are within the axis limits."""
    axis_limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
    hat = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    lines = {}
    for distance, line_style in [(0.5, "--"), (1, ":")]:
        y = np.sqrt(distance * coef_count * (1 - hat) / hat)
        if y[-1] < np.abs(axis_limits["ylim"]).max():
            line, _ = ax.plot(hat, np.c_[y, -y], line_style, color=ACCENT_COLOR, lw=1)
            lines[f"Cook’s distance {distance}"] = line
    ax.set(**axis_limits)
    if lines:
        add_legend(ax, list(lines.values()), lines, fontsize="small")


def _draw_cooks_distance(ax: Axes, frame: pd.DataFrame, x_label: str) -> None:
    x, y = broadcast_floats(np.arange(len(frame)), frame["cooks_d"])
    _draw_scatter(ax, x, y, frame.index, y)
    ax.locator_params(axis="x", integer=True)
    label_axes(ax, "Position of the row", "Cook’s distance", "Influence")


def _draw_binned_residuals(ax: Axes, frame: pd.DataFrame, x_label: str) -> None:
    """Draw the mean residual of each bin, and a band of ±2 standard errors."""
    weights = frame.get("weight")
    columns = frame["fitted"], frame["resid"], weights, frame.get("count", weights)
    p, resid, weight, counts = _select_finite_rows(*columns)
    bin_count = int(np.clip(np.sqrt(counts.sum()), 2, 60))
    bins = QuantileBins.from_values(p, weight, bin_count)
    x, y = bins.compute_means(p), bins.compute_means(resid)
    variances = bins.compute_means(p * (1 - p) * weight / counts) / bins.bin_weights
    half_width = 2 * np.sqrt(variances)
    ax.axhline(0, **REFERENCE_LINE_STYLE)
    band = ax.fill_between(x, -half_width, half_width, color="0.5", alpha=0.2, lw=0)
    is_outside = np.abs(y) > half_width
    ax.plot(x[~is_outside], y[~is_outside], "o", color=PRIMARY_COLOR, markersize=4)
    ax.plot(x[is_outside], y[is_outside], "D", color=ACCENT_COLOR, markersize=4)
    ax.margins(y=0.2)
    add_legend(ax, [band], ["±2 standard errors"], fontsize="small")
    label_axes(ax, x_label, "Mean residual", "Binned residuals")


def _select_finite_rows(*values: ArrayLike | None) -> list[Floats]:
    """Filter `values` (x, y, weight, ...) to rows with finite x + y and weight > 0."""
    arrays = broadcast_floats(*values)
    is_valid = np.isfinite(arrays[0] + arrays[1]) & (arrays[2] > 0)
    return [array[is_valid] for array in arrays]


def _draw_trend(ax: Axes, x: Floats, y: Floats, frame: pd.DataFrame) -> None:
    """Draw a line through the means of `y` in quantile bins of `x`."""
    x, y, weight = _select_finite_rows(x, y, frame.get("weight"))
    if len(x) >= _MIN_TREND_ROWS:
        bins = QuantileBins.from_values(x, weight, min(round(len(x) ** (1 / 3)), 40))
        ax.plot(bins.compute_means(x), bins.compute_means(y), color=ACCENT_COLOR)


def _draw_scatter(
    ax: Axes, x: Floats, y: Floats, labels: pd.Index, scores: Floats
) -> None:
    """Draw the points, and label those with the largest `scores`."""
    finite_scores = pd.Series(scores)[np.isfinite(x + y + scores)]
    extreme_indices = finite_scores.nlargest(_LABELLED_POINT_COUNT).index
    indices = np.union1d(thin_points(x, y), extreme_indices)
    is_dense = len(indices) > 1000
    (points,) = ax.plot(x[indices], y[indices], "o", color=PRIMARY_COLOR, alpha=0.55)
    points.set(
        markersize=2.5 if is_dense else 4, markeredgewidth=0, rasterized=is_dense
    )
    ax.margins(0.07)
    ax.locator_params(axis="x", nbins=6)
    _label_points(ax, x[extreme_indices], y[extreme_indices], labels[extreme_indices])


def _label_points(ax: Axes, x: Floats, y: Floats, labels: pd.Index) -> None:
    """Draw each label towards the centre, and below any label that it would overlap."""
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    x_fractions = (x - left) / (right - left)
    y_fractions = (y - bottom) / (top - bottom)
    labelled_indices: list[int] = []
    for i in np.argsort(-y_fractions):
        for j in labelled_indices:
            if abs(x_fractions[j] - x_fractions[i]) < 0.3:
                y_fractions[i] = min(y_fractions[i], y_fractions[j] - _LABEL_HEIGHT)
        labelled_indices.append(i)
        ax.annotate(
            format_label(labels[i]),
            (x[i], y[i]),
            (10 if x_fractions[i] < 0.5 else -10, y_fractions[i]),
            textcoords=("offset points", "axes fraction"),
            ha="left" if x_fractions[i] < 0.5 else "right",
            va="center",
            size="x-small",
            arrowprops=_LEADER_LINE_STYLE,
            **LITERAL_TEXT,
        )


def plot_roc(
    observed: ArrayLike,
    predicted: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    event: str = "",
    ax: Axes | None = None,
) -> Axes:
    """Draw the ROC curve, with the area under it in the legend.

    `observed` is 0 or 1, or the proportion of successes. `predicted` is the fitted
    probability or an increasing function of it. `weights` are each row's weight times
    its trials. `event`, such as "low = 1", is shown in the title.
    """
    roc = RocCurve.from_predictions(*_select_binary_rows(observed, predicted, weights))
    x, y, area = roc.false_positive_rates, roc.true_positive_rates, roc.area
    indices = np.union1d(thin_points(x, y, resolution=1000), [0, len(y) - 1])
    ax = resolve_axes(ax, 4.6, 4.6)
    ax.plot([0, 1], [0, 1], **REFERENCE_LINE_STYLE)
    curve = ax.plot(x[indices], y[indices], color=PRIMARY_COLOR)
    add_legend(ax, curve, [f"Area under the curve: {area:.3f}"], loc="lower right")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    x_label, title = "False positive rate (1 − specificity)", f"ROC curve for {event}"
    label_axes(ax, x_label, "True positive rate (sensitivity)", title if event else "")
    return ax


def plot_calibration(
    observed: ArrayLike,
    predicted: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    groups: int = 10,
    event: str = "",
    alpha: float = 0.05,
    ax: Axes | None = None,
) -> Axes:
    """Draw observed against predicted proportions, in `groups` bins of equal weight.

    The other arguments are those of `plot_roc`. The bars are ``1 - alpha`` Wilson
    intervals. With sampling weights, `counts` is each row's number of observations (1,
    or its trials), and the intervals use Kish's effective sample size.
    """
    counts = weights if counts is None else counts
    y, p, weight, row_counts = _select_binary_rows(observed, predicted, weights, counts)
    bins = bin_probabilities(p, weight, groups, min_bin_count=1)
    mean_predicted, proportion = bins.compute_means(p), bins.compute_means(y)
    sample_size = bins.bin_weights / bins.compute_means(weight / row_counts)
    low, high = compute_wilson_interval(proportion * sample_size, sample_size, alpha)
    ax = resolve_axes(ax, 4.6, 4.6)
    diagonal = ax.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    bars = ax.vlines(mean_predicted, low, high, color=PRIMARY_COLOR)
    ax.plot(mean_predicted, proportion, "o", color=PRIMARY_COLOR, markersize=5)
    # Rare events would otherwise occupy only a corner of the axes.
    max_proportion = max(mean_predicted.max(), high.max())
    axis_limits = -0.02 * max_proportion, 1.05 * max_proportion
    ax.set(xlim=axis_limits, ylim=axis_limits, aspect="equal")
    labels = [f"{format_percent(1 - alpha)} interval", "Perfect calibration"]
    add_legend(ax, [bars, diagonal], labels)
    suffix = event and f" of {event}"
    label_axes(ax, f"Predicted probability{suffix}", f"Observed share{suffix}")
    return ax


def _select_binary_rows(*values: ArrayLike | None) -> list[Floats]:
    """Return the response, predictions and weights of rows with a positive weight."""
    y, predicted, weights, *extra_columns = broadcast_floats(*values)
    is_valid = ~np.isnan(y) & ~np.isnan(predicted) & (weights > 0)
    if ((y < 0) | (y > 1)).any():
        raise DataError("observed must be a binary response, or proportions in [0, 1].")
    return [column[is_valid] for column in (y, predicted, weights, *extra_columns)]
