"""The return-level plot and the survival plot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mapfit.predict.survival import SurvivalCurves
from mapfit.report.panels import NEUTRAL, band_entry, curve_with_band, dot_style, label, legend, panels

# Beyond this many observations, points in the bulk only overprint one another, and steps are narrower than a line.
MOST_MARKERS = 2000


def draw_return_levels(
    periods: np.ndarray, table: pd.DataFrame, observed: tuple[np.ndarray, np.ndarray], name: str, alpha: float, ax: Any
) -> Figure:
    """The `table` of levels at `periods`, and the data's `observed` periods and levels, from the largest down."""
    figure, [axis] = panels(1, ax)
    count = len(observed[0])
    shown = np.arange(count)
    if count > MOST_MARKERS:
        shown = np.unique(np.geomspace(1, count, MOST_MARKERS).round().astype(int)) - 1
    levels = np.concatenate([table.estimate, observed[1][shown]])
    low = levels[np.isfinite(levels)].min()
    high = levels[np.isfinite(levels)].max()
    # A heavy tail's upper limit may be huge or infinite. It runs off the top and does not squash the data.
    reach = (2 * low - high, 2 * high - low)
    lower, upper = table.lower.clip(*reach), table.upper.clip(*reach)
    band_entry(axis, curve_with_band(axis, periods, table.estimate, lower, upper, "fitted"), alpha)
    size, _ = dot_style(len(shown))  # none fades, since the few in the tail matter most
    axis.scatter(observed[0][shown], observed[1][shown], s=size, color="0.2", lw=0, zorder=3, label="data")
    axis.set_ylim(*np.clip(axis.get_ylim(), *reach))
    axis.set_xscale("log")
    axis.xaxis.set_major_formatter("{x:,.10g}")
    label(axis, "return period", f"return level of {name}")
    legend(figure, [axis], ax is None)
    return figure


def draw_survival(groups: Sequence[SurvivalCurves], name: str, alpha: float, ax: Any) -> Figure:
    """Each group's fitted curve with its band, over its nonparametric estimate. `name` labels the time axis."""
    figure, [axis] = panels(1, ax)
    for group in groups:
        estimate, lower, upper = group.table[["estimate", "lower", "upper"]].to_numpy().T
        colour = curve_with_band(axis, group.times, estimate, lower, upper, group.label or "fitted")
        drops = group.steps.times
        if len(drops) > MOST_MARKERS:
            drops = np.linspace(drops[0], drops[-1], MOST_MARKERS)
        times = np.concatenate([group.times[:1], drops, [group.last_time]])
        axis.step(times, group.steps.at(times), where="post", color=colour, lw=0.9)
    key = NEUTRAL if len(groups) > 1 else colour
    if groups[0].label:
        axis.plot([], [], color=key, lw=2.2, label="fitted")
    band_entry(axis, key, alpha)
    axis.plot([], [], color=key, lw=0.9, label=" or ".join(dict.fromkeys(group.estimator for group in groups)))
    axis.set_ylim(0, 1.02)
    label(axis, name, "survival")
    legend(figure, [axis], ax is None)
    return figure
