"""Styles and helpers for all plots. matplotlib is optional, and imported lazily."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes

from mlreg._typing import Floats, Ints, UserInput
from mlreg.errors import MLRegError
from mlreg.report.table import format_single_line

#: The Okabe-Ito colour-blind-safe palette.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777")
PRIMARY_COLOR, ACCENT_COLOR = COLORS[:2]
REFERENCE_LINE_STYLE: dict[str, Any] = {
    "color": "0.55",
    "linewidth": 0.9,
    "linestyle": "--",
    "zorder": 1,
}
#: Text properties that disable mathtext and TeX, for a user's labels.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
#: A scatter plot with more than this number of points is thinned.
_MAX_UNTHINNED_POINTS = 2_000


def resolve_axes(ax: Axes | None, width: float = 6.0, height: float = 4.0) -> Axes:
    """Return `ax`, or a new Axes if it is None."""
    return create_panels(ax, 1, width, height)[0]


def create_panels(
    ax: UserInput, axes_count: int, width: float = 9.0, height: float = 7.0
) -> list[Axes]:
    """Return the Axes in `ax`, or a new grid of `width` by `height` inches."""
    if ax is not None:
        panels = list(np.ravel(ax))
        if len(panels) == axes_count and all(
            hasattr(panel, "plot") for panel in panels
        ):
            return panels
        expected = f"{'one' if axes_count == 1 else axes_count} matplotlib Axes"
        raise MLRegError(f"ax must be {expected} (see plt.subplots), not {ax!r}.")
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots require matplotlib, which mlreg's extra 'plot' installs. Run "
            'pip install "PATH[plot]" with the path of your copy of mlreg, or '
            'pip install "mlreg[plot] @ git+URL" with its git URL.'
        ) from error
    figure = pyplot.figure(figsize=(width, height), layout="constrained")
    shape = (axes_count + 1) // 2, min(axes_count, 2)
    panels = [figure.add_subplot(*shape, i + 1) for i in range(axes_count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return panels


def format_label(label: object) -> str:
    """Format an index label, which may be a tuple."""
    levels = label if isinstance(label, tuple) else [label]
    return ", ".join(map(format_single_line, levels))


def label_axes(ax: Axes, x_label: object, y_label: object, title: str = "") -> None:
    """Set the axis labels, and `title` unless it is empty."""
    ax.set_xlabel(format_single_line(x_label), **LITERAL_TEXT)
    ax.set_ylabel(format_single_line(y_label), **LITERAL_TEXT)
    if title:
        ax.set_title(format_single_line(title), **LITERAL_TEXT)


def add_legend(
    ax: Axes, handles: Sequence[Artist], names: Iterable[object], **options: Any
) -> None:
    """Add a legend with literal `names`, including those that start with "_"."""
    title = options.pop("title", "")
    legend = ax.legend(handles, ["name"] * len(handles), fancybox=False, **options)
    legend.set_title(format_single_line(title))
    legend.get_title().set(**LITERAL_TEXT)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=format_label(name), **LITERAL_TEXT)


def broadcast_floats(*values: ArrayLike | None) -> list[Floats]:
    """Broadcast `values` to float arrays, with None as unit weights."""
    arrays = [np.asarray(1.0 if v is None else v, dtype=float) for v in values]
    return list(np.broadcast_arrays(*arrays))


def thin_points(x: Floats, y: Floats, resolution: int = 200) -> Ints:
    """Return the index of one point per occupied grid cell, which retains outliers."""
    indices = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(indices) <= _MAX_UNTHINNED_POINTS:
        return indices
    x_bins, y_bins = (
        ((values - values.min()) / (np.ptp(values) or 1) * resolution).astype(np.intp)
        for values in (x[indices], y[indices])
    )
    point_by_cell = np.full((resolution + 1, resolution + 1), -1)
    point_by_cell[x_bins, y_bins] = indices
    return np.sort(point_by_cell[point_by_cell >= 0])
