"""Draws the data with the fitted curve or density."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from mapfit.predict.fitted_curves import CurvePanel, FittedCurve, HistogramPanel
from mapfit.predict.row_tables import MOST_GROUPS
from mapfit.report.panels import (
    NEUTRAL,
    POSTERIOR,
    PROFILE,
    band_entry,
    curve_with_band,
    dot_style,
    entry,
    label,
    legend,
    level_ticks,
    limits_label,
    note,
    panels,
)
from mapfit.report.plot_data import MOST_POINTS

# The groups at one level of a predictor share this much of the space between levels.
LEVEL_WIDTH = 0.6


def fit_figure(panel: CurvePanel | HistogramPanel, alpha: float, ax: Any) -> Figure:
    """The figure of `Fit.plot_fit`."""
    figure, [axis] = panels(1, ax)
    if isinstance(panel, HistogramPanel):
        _draw_histogram(axis, panel)
    else:
        _draw_curves(axis, panel, alpha)
    if panel.levels is not None:
        level_ticks(axis, panel.levels, ax is None)
    if panel.note:
        note(axis, panel.note)
    legend(figure, [axis], ax is None)
    return figure


def _draw_histogram(axis: Axes, panel: HistogramPanel) -> None:
    axis.stairs(panel.heights, panel.edges, fill=True, color=POSTERIOR, alpha=0.55, label="data")
    axis.plot(panel.x, panel.density, "o" if panel.discrete else "-", color=PROFILE, lw=2.2, ms=5, label="fitted")
    # A density may be infinite at an end of its support. It runs off the top and does not squash the data.
    axis.set_ylim(0, 1.05 * np.clip(np.nanmax(panel.density), panel.heights.max(), 2 * panel.heights.max()))
    label(axis, panel.label, "probability" if panel.discrete else "density")


def _draw_curves(axis: Axes, panel: CurvePanel, alpha: float) -> None:
    count = len(panel.curves)
    total = sum(len(curve.data_x) for curve in panel.curves)
    width = 0.0 if panel.levels is None else LEVEL_WIDTH / count
    for number, curve in enumerate(panel.curves):
        shift = (number - (count - 1) / 2) * width
        estimate, lower, upper = curve.table.to_numpy().T
        name = curve.label or "fitted mean"
        if count > MOST_GROUPS:  # so many bands would hide the lines
            [line] = axis.plot(curve.x, estimate, lw=1)
            colour = line.get_color()
        elif curve.joined:
            colour = curve_with_band(axis, curve.x, estimate, lower, upper, name)
        else:
            shown = slice(None, None, 1 + total // MOST_POINTS) if panel.levels is None else slice(None)
            x, size = curve.x[shown] + shift, 7 if width else 4
            [marks] = axis.plot(x, estimate[shown], "D", mec="white", ms=size, zorder=4, label=entry(name))
            colour = marks.get_color()
            axis.vlines(x, lower[shown], upper[shown], color=colour, lw=2 if width else 0.6, zorder=3)
        _draw_data(axis, curve, colour, shift, width, total)
    key = NEUTRAL if count > 1 else colour
    if count > MOST_GROUPS:
        axis.plot([], [], color=key, lw=1, label="each group's fitted mean")
    elif panel.curves[0].joined:
        band_entry(axis, key, alpha)
    else:
        axis.plot([], [], color=key, lw=2, label=limits_label(alpha))
    if any(curve.censored.any() for curve in panel.curves):
        axis.scatter([], [], marker="^", facecolors="none", edgecolors=key, label="censored")
    label(axis, panel.x_label, panel.y_label)


def _draw_data(axis: Axes, curve: FittedCurve, colour: ColorType, shift: float, width: float, total: int) -> None:
    """Dots, thinned if there are many in `total`, and spread over `width` so that those at a level do not overlap."""
    shown = slice(None, None, 1 + total // MOST_POINTS)
    x, y, censored = curve.data_x[shown], curve.data_y[shown], curve.censored[shown]
    x = x + shift + 0.8 * width * np.random.default_rng(0).uniform(-0.5, 0.5, len(x))
    size, opacity = dot_style(total)
    axis.scatter(x[~censored], y[~censored], s=size, alpha=0.7 * opacity, color=colour, lw=0)
    axis.scatter(x[censored], y[censored], s=size, marker="^", facecolors="none", edgecolors=colour, lw=0.7)
