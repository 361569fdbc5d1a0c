"""A grid of Matplotlib axes with one legend, and the colours that all the plots share."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import get_backend, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mapfit.errors import ModelError

# Okabe and Ito's colours, which stay apart for colour-blind viewers. Each also has a line style of its own.
POSTERIOR, WALD, PROFILE, PRIOR, GUIDE = "#56B4E9", "#D55E00", "#005A8E", "#009E73", "0.45"
# Beyond this many panels nothing can be read.
MOST_PANELS = 36
# The width of a panel in inches, for up to so many panels.
PANEL_WIDTHS = ((1, 6.4), (4, 4.4), (9, 3.4), (MOST_PANELS, 2.7))
INCHES_AN_ENTRY = 2.0  # of a legend
LETTERS_AN_INCH = 10  # of an axis label
MOST_TICKS = 12  # that name levels


class ShownOnce(Figure):
    """Jupyter shows a cell's value and then each open figure, so a figure that is both would appear twice."""

    def _repr_html_(self) -> str | None:
        if "inline" in get_backend():
            pyplot.close(self)
        return super()._repr_html_()  # type: ignore[misc]


def panels(count: int, ax: Any, square: bool = False) -> tuple[Figure, list[Axes]]:
    """A figure and `count` of its axes: the user's, or those of a new grid."""
    if not 0 < count <= MOST_PANELS:
        raise ModelError(f"A figure has 1 to {MOST_PANELS} panels, and this would have {count}. Choose with params=.")
    if ax is not None:
        axes = list(np.ravel(ax))
        if len(axes) < count:
            raise ModelError(f"This plot has {count} panels, and ax= has {len(axes)}. Choose fewer with params=.")
        return axes[0].get_figure(root=True), axes[:count]
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    width = next(inches for most, inches in PANEL_WIDTHS if count <= most)
    size = (columns * width, rows * width * (0.8 if square else 0.68) + 0.5)
    figure = pyplot.figure(figsize=size, FigureClass=ShownOnce)
    figure.set_layout_engine("constrained", wspace=0.05, hspace=0.05)
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.locator_params(nbins=5 if count <= 4 else 4)
    return figure, axes


def wrapped(text: str, width: int) -> str:
    """Lines of at most `width` letters, broken after a space, an underscore or a bracket where that is possible."""
    return "\n".join(
        re.findall(rf".{{1,{width}}}$|.{{{width // 2},{width - 1}}}[ _\[:,]|.{{1,{width}}}", text, re.DOTALL)
    )


def label(axis: Axes, x: str | None = None, y: str | None = None) -> None:
    """Axis labels that stay text, whatever dollar signs they have, and that stay within their panel."""
    for text, put, pixels in ((x, axis.set_xlabel, axis.bbox.width), (y, axis.set_ylabel, axis.bbox.height)):
        if text is not None:
            text = wrapped(text, max(int(pixels / axis.figure.dpi * LETTERS_AN_INCH), 12))
            put(text, parse_math=False, usetex=False, fontsize="large")


def level_ticks(axis: Axes, levels: Sequence[Any]) -> None:
    """Label the positions 0, 1, ... of the x axis with as many of the levels as there is room for."""
    letters = axis.bbox.width / axis.figure.dpi * LETTERS_AN_INCH
    places = range(0, len(levels), 1 + (len(levels) - 1) // MOST_TICKS)
    width = max(int(letters / len(places)), 4)
    axis.set_xticks(places, [wrapped(str(levels[k]), width) for k in places], parse_math=False, usetex=False)


def legend(figure: Figure, axes: Iterable[Axes], own_figure: bool) -> None:
    """One legend for all the panels: above a figure of ours, or inside the first of the user's axes."""
    axes = list(axes)
    entries = {name: handle for axis in axes for handle, name in zip(*axis.get_legend_handles_labels(), strict=True)}
    if entries and own_figure:
        columns = math.ceil(len(entries) / math.ceil(len(entries) * INCHES_AN_ENTRY / figure.get_figwidth()))
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=columns, frameon=False)
    elif entries:
        axes[0].legend(entries.values(), entries, frameon=False, fontsize="small")
