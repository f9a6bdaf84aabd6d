import sys

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure
from matplotlib.text import Text

from mlreg.errors import DataError, MLRegError
from mlreg.report.diagnostic_plots import plot_calibration, plot_diagnostics, plot_roc
from mlreg.report.estimate_plots import plot_coefficients, plot_effect, plot_profile

# Not valid as mathtext, so drawing fails if it is ever read as such.
NAME = r"_$\nonsense^$"


@pytest.fixture(autouse=True)
def use_agg_backend():
    mpl.use("agg")
    yield
    plt.close("all")


@pytest.fixture
def ax():
    return Figure().subplots()


def create_intervals(estimates, index=None):
    frame = pd.DataFrame({"estimate": estimates}, index=index)
    return frame.assign(conf_low=frame.estimate - 0.5, conf_high=frame.estimate + 1)


def create_residuals(row_count, index=None):
    rng = np.random.default_rng(0)
    e, hat = rng.normal(size=row_count), rng.uniform(1, 3, row_count) / row_count
    columns = {"fitted": rng.uniform(0.1, 0.9, row_count), "resid": e, "std_resid": e}
    return pd.DataFrame({**columns, "hat": hat, "cooks_d": e**2 * hat / 2}, index)


def get_points(ax, marker="o"):
    return next(x for x in ax.lines if x.get_marker() == marker).get_xydata()


def get_error_bars(ax):
    return np.array(ax.collections[0].get_segments())


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


GROUPED = pd.MultiIndex.from_product([[NAME], [NAME, "b"]], names=[NAME, NAME + "x"])
PLOT_FUNCTIONS = {
    "coefficients": lambda: plot_coefficients(
        create_intervals([1], [NAME]), label=NAME
    ),
    "effect": lambda: plot_effect(
        create_intervals([1, 2], GROUPED), NAME + "x", by=NAME
    ),
    "diagnostics": lambda: plot_diagnostics(
        create_residuals(9, [NAME] * 9), response=NAME
    ),
    "roc": lambda: plot_roc([0, 1], [0.2, 0.7], event=NAME),
    "calibration": lambda: plot_calibration([0, 1], [0.2, 0.7], event=NAME),
    "profile": lambda: plot_profile([0, 1], [0, 4], name=NAME, estimate=0),
}


@pytest.mark.parametrize("kind", PLOT_FUNCTIONS)
def test_names_are_literal_and_rcparams_are_unchanged(kind):
    before = dict(mpl.rcParams)
    drawn = PLOT_FUNCTIONS[kind]()
    assert isinstance(drawn, Figure if kind == "diagnostics" else plt.Axes)
    drawn.figure.draw_without_rendering()
    assert any(NAME in text.get_text() for text in drawn.findobj(Text))
    assert dict(mpl.rcParams) == before


def test_missing_matplotlib_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for draw in PLOT_FUNCTIONS.values():
        with pytest.raises(ImportError, match=r"pip install .*\[plot\]"):
            draw()


def test_forest_plot_orders_rows_from_top(ax):
    assert plot_coefficients(create_intervals([1, 3], ["a", "b"]), ax=ax) is ax
    assert not plt.get_fignums()
    assert ax.yaxis_inverted()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["a", "b"]
    assert get_points(ax).tolist() == [[1, 0], [3, 1]]
    assert get_error_bars(ax)[:, :, 0].tolist() == [[0.5, 2], [2.5, 4]]


def test_infinite_ratio_bounds_extend_to_axis_limits(ax):
    frame = create_intervals([0, np.inf, np.nan]).assign(conf_low=[0, 3, np.nan])
    plot_coefficients(frame, ratio=True, ax=ax).figure.draw_without_rendering()
    left, right = ax.get_xlim()
    assert ax.get_xscale() == "log"
    assert 0 < left < 1 < 3 < right
    assert get_points(ax, "<").tolist() == [[left, 0]]
    assert get_points(ax, ">").tolist() == [[right, 1]]
    assert len(ax.texts) == 3


def test_curves_are_sorted_and_differ_in_line_style(ax):
    frame = create_intervals([1, 2, 3, 4]).assign(age=[30, 20, 20, 30], g=list("bbaa"))
    first, second = plot_effect(frame, "age", by="g", ax=ax).lines
    assert first.get_xydata().tolist() == [[20, 2], [30, 1]]
    assert first.get_linestyle() != second.get_linestyle()
    assert get_legend_labels(ax) == ["b", "a"]


def test_factor_points_follow_row_order(ax):
    frame = create_intervals([1, 2], pd.Index([8, 4], name="cyl"))
    plot_effect(frame, "cyl", factor=True, ax=ax)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["8", "4"]
    assert get_error_bars(ax).tolist() == [[[0, 0.5], [0, 2]], [[1, 1.5], [1, 3]]]


def test_roc_counts_ties_as_halves(ax):
    plot_roc([0, 0, 1, 1], [0.1, 0.5, 0.5, 0.9], ax=ax)
    assert ax.lines[1].get_xydata().tolist() == [[0, 0], [0, 0.5], [0.5, 1], [1, 1]]
    assert get_legend_labels(ax) == ["Area under the curve: 0.875"]


@pytest.mark.parametrize("draw", [plot_roc, plot_calibration])
def test_weights_equal_repeated_rows(draw):
    rng = np.random.default_rng(1)
    p, weights = rng.random(60), rng.integers(0, 4, 60)
    y = rng.random(60) < p
    weighted = draw(y, p, weights=weights)
    repeated = draw(y.repeat(weights), p.repeat(weights))
    np.testing.assert_allclose(*(a.lines[1].get_xydata() for a in (weighted, repeated)))


def test_calibration_uses_wilson_interval(ax):
    plot_calibration([0.3], [0.25], weights=[10], ax=ax)
    assert get_points(ax).tolist() == [[0.25, 0.3]]
    # R: prop.test(3, 10, correct = FALSE)$conf.int
    np.testing.assert_allclose(
        get_error_bars(ax)[0, :, 1], [0.1077913, 0.6032219], atol=1e-7
    )


def test_intervals_are_independent_of_sampling_weight_scale(ax):
    y = [1] * 3 + [0] * 7
    plot_calibration(y, [0.25] * 10, weights=[500] * 10, counts=[1] * 10, ax=ax)
    np.testing.assert_allclose(
        get_error_bars(ax)[0, :, 1], [0.1077913, 0.6032219], atol=1e-7
    )


def test_binned_residuals_mark_means_beyond_two_standard_errors():
    # With 100 rows at 0.5 the bound is 0.1, and with 100 at 0.1 it is 0.06.
    frame = pd.DataFrame({"fitted": [0.5, 0.1], "resid": [0.099, 0.061], "weight": 100})
    figure = plot_diagnostics(frame.assign(std_resid=2.0), binary=True)
    binned, _ = figure.axes
    np.testing.assert_allclose(get_points(binned, "o"), [[0.5, 0.099]])
    np.testing.assert_allclose(get_points(binned, "D"), [[0.1, 0.061]])


def test_qq_quantiles_match_r():
    frame = create_residuals(3).assign(std_resid=[2.0, -1.0, 0.0])
    points = get_points(plot_diagnostics(frame).axes[1])
    # R: qqnorm(c(2, -1, 0))$x
    np.testing.assert_allclose(points[:, 0], [0.8694238, -0.8694238, 0], atol=1e-7)


def test_thinning_retains_every_outlier():
    frame = create_residuals(200_000)
    frame.iloc[:20, 1] = outliers = np.arange(10.0, 30.0)
    figure = Figure()
    assert plot_diagnostics(frame, ax=figure.subplots(2, 2)) is figure
    drawn = get_points(figure.axes[0])[:, 1]
    assert len(drawn) < 20_000
    assert set(outliers) <= set(drawn)
    assert {text.get_text() for text in figure.axes[0].texts} == {"17", "18", "19"}


@pytest.mark.parametrize("binary", [False, True])
def test_diagnostics_accept_perfect_fit(binary):
    frame = create_residuals(40).assign(resid=0.0, std_resid=np.nan, cooks_d=np.nan)
    assert len(plot_diagnostics(frame, binary=binary).axes) == 4


def test_profile_marks_its_cutoff_and_bounds(ax):
    options = {"estimate": 0.0, "std_error": 1.0, "interval": (-1.96, np.inf)}
    plot_profile([3, -3, 0], [2, 9, 0], name="x", ax=ax, **options)
    assert ax.lines[0].get_xydata().tolist() == [[-3, 9], [0, 0], [3, 2]]
    np.testing.assert_allclose(
        get_error_bars(ax), [[[-1.96, 0], [-1.96, 3.841459]]], rtol=1e-6
    )
    assert get_legend_labels(ax)[-1] == "95% interval: −1.960 to ∞"


def test_invalid_input_is_rejected(ax):
    with pytest.raises(MLRegError, match="4 matplotlib Axes"):
        plot_diagnostics(create_residuals(9), ax=ax)
    with pytest.raises(MLRegError, match="not 2,000"):
        plot_coefficients(create_intervals(np.zeros(2000)))
    with pytest.raises(MLRegError, match="groups must be"):
        plot_calibration([0, 1], [0.2, 0.7], groups=0)
    with pytest.raises(DataError, match="non-event rows"):
        plot_roc([1, 1], [0.2, 0.7])
    with pytest.raises(DataError, match="binary response"):
        plot_roc([0, 2], [0.2, 0.7])
