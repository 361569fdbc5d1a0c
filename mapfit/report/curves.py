"""The return-level plot and the survival plot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from mapfit.predict.survival import SurvivalCurves
from mapfit.report.panels import panels

BAND_OPACITY = 0.2
# Beyond this many observations, points in the bulk only overprint one another.
MOST_MARKERS = 2000


def literal(text: str) -> str:
    """Text that Matplotlib does not read as a formula."""
    return text.replace("$", r"\$")


def band_label(alpha: float) -> str:
    """The entry of a legend for limits of level ``1 - alpha``."""
    return f"{100 * (1 - alpha):g}% limits"


def draw_return_levels(
    periods: np.ndarray, table: pd.DataFrame, observed: tuple[np.ndarray, np.ndarray], name: str, alpha: float, ax: Any
) -> Figure:
    """The `table` of levels at `periods`, and the data's `observed` periods and levels, from the largest down."""
    figure, [ax] = panels(1, ax)
    [line] = ax.plot(periods, table.estimate, label="Fitted")
    count = len(observed[0])
    shown = np.arange(count)
    if count > MOST_MARKERS:
        shown = np.unique(np.geomspace(1, count, MOST_MARKERS).round().astype(int)) - 1
    ax.scatter(observed[0][shown], observed[1][shown], s=14, color="0.25", zorder=3, label="Observed")
    low, high = ax.get_ylim()
    # A heavy tail's upper limit may be huge or infinite. It runs off the top and does not squash the data.
    reach = (2 * low - high, 2 * high - low)
    lower, upper = table.lower.clip(*reach), table.upper.clip(*reach)
    ax.fill_between(periods, lower, upper, color=line.get_color(), alpha=BAND_OPACITY, lw=0, label=band_label(alpha))
    ax.set_ylim(*np.clip(ax.get_ylim(), *reach))
    ax.set(xscale="log", xlabel="Return period", ylabel=f"Return level of {literal(name)}")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend(frameon=False, loc="upper left")
    return figure


def draw_survival(groups: Sequence[SurvivalCurves], name: str, alpha: float, ax: Any) -> Figure:
    """Each group's fitted curve with its band, over its nonparametric estimate. `name` labels the time axis."""
    figure, [ax] = panels(1, ax)
    handles: list[Line2D | Patch] = []
    for group in groups:
        [line] = ax.plot(group.times, group.table.estimate, lw=2, label=literal(group.label))
        colour = line.get_color()
        ax.fill_between(group.times, group.table.lower, group.table.upper, color=colour, alpha=BAND_OPACITY, lw=0)
        times = np.concatenate([group.times[:1], group.steps.times, [group.last_time]])
        ax.step(times, group.steps.at(times), where="post", color=colour, lw=0.9)
        if group.label:
            handles.append(line)
    key = "0.35" if handles else colour
    handles += [
        Line2D([], [], color=key, lw=2, label="Fitted"),
        Patch(color=key, alpha=BAND_OPACITY, lw=0, label=band_label(alpha)),
        Line2D([], [], color=key, lw=0.9, label=" or ".join(dict.fromkeys(group.estimator for group in groups))),
    ]
    ax.set(xlabel=literal(name), ylabel="Survival", ylim=(0, 1.02))
    ax.legend(handles=handles, frameon=False)
    return figure
