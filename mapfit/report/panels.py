"""The one style of all the plots: their grid of axes, colours, labels, bands, dots and legend. Words are lower-case."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import get_backend, pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from mapfit.errors import ModelError

# Okabe and Ito's colours, which stay apart for colour-blind viewers. Each also has a line style of its own.
POSTERIOR, WALD, PROFILE, PRIOR, GUIDE = "#56B4E9", "#D55E00", "#005A8E", "#009E73", "0.45"
# For groups and methods, in order. The last four are Paul Tol's.
COLOURS = (PROFILE, WALD, PRIOR, "#CC79A7", "#E69F00", POSTERIOR, "#882255", "#999933", "#332288", "#44AA99")
# In a legend, for an entry that stands for the marks of every group.
NEUTRAL = "0.35"
BAND_OPACITY = 0.2
# Dots shrink and fade as they grow in number. Each row is for fewer than this many: their size and their opacity.
DOT_STYLES = ((200, 22, 0.8), (3000, 9, 0.5), (np.inf, 3, 0.3))
# Beyond this many panels nothing can be read.
MOST_PANELS = 36
# The width of a panel in inches, for up to so many panels.
PANEL_WIDTHS = ((1, 6.4), (4, 4.4), (9, 3.4), (MOST_PANELS, 2.7))
LETTERS_AN_INCH = 10  # of an axis label
SMALL_LETTERS_AN_INCH = 12  # of a tick's label or a legend's
NOTE_LETTERS_AN_INCH = 17
LINE_HEIGHT = 0.2  # in inches
KEY_WIDTH = 0.7  # in inches, of a legend's mark and the space beside it
# A figure's height allows for this many lines of legend, and grows for more.
LEGEND_LINES = 2
# The name of a level that stands on end is broken into lines of this many letters.
UPRIGHT_LETTERS = 32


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
        axis.set_prop_cycle(color=COLOURS)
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


def note(axis: Axes, text: str) -> None:
    """Small print above a panel."""
    letters = int(axis.bbox.width / axis.figure.dpi * NOTE_LETTERS_AN_INCH)
    axis.set_title(wrapped(text, letters), fontsize="small", color="0.4", parse_math=False, usetex=False)


def level_ticks(axis: Axes, levels: Sequence[Any], own_figure: bool) -> None:
    """Label the positions 0, 1, ... of the x axis with levels. Wide ones stand upright, and are thinned to fit."""
    inches = axis.bbox.width / axis.figure.dpi
    names = [str(level) for level in levels]
    width = int(inches * SMALL_LETTERS_AN_INCH / len(names))
    is_upright = any(len(word) >= width for name in names for word in name.split())
    texts = [wrapped(name, UPRIGHT_LETTERS if is_upright else max(width, 1)) for name in names]
    step = math.ceil(len(texts) * max(map(count_lines, texts)) * LINE_HEIGHT / inches) if is_upright else 1
    rotation = "vertical" if is_upright else "horizontal"
    axis.set_xticks(range(0, len(texts), step), texts[::step], rotation=rotation, parse_math=False, usetex=False)
    figure = axis.get_figure(root=True)
    if own_figure and figure is not None:
        height = text_width(texts) if is_upright else LINE_HEIGHT * (max(map(count_lines, texts)) - 1)
        figure.set_figheight(figure.get_figheight() + height)


def count_lines(text: str) -> int:
    """How many lines the text has."""
    return text.count("\n") + 1


def text_width(texts: Iterable[str]) -> float:
    """Roughly how many inches the longest line of any of the texts takes, on a tick or in a legend."""
    return max(len(line) for text in texts for line in text.split("\n")) / SMALL_LETTERS_AN_INCH


def dot_style(count: int) -> tuple[float, float]:
    """The size and the opacity of each of so many dots."""
    return next((size, opacity) for most, size, opacity in DOT_STYLES if count < most)


def curve_with_band(axis: Axes, x: Any, estimate: Any, lower: Any, upper: Any, name: str) -> ColorType:
    """Draw a fitted curve between its limits, in the axes' next colour, and return that colour."""
    [line] = axis.plot(x, estimate, lw=2.2, label=entry(name))
    axis.fill_between(x, lower, upper, color=line.get_color(), alpha=BAND_OPACITY, lw=0)
    return line.get_color()


def band_entry(axis: Axes, colour: ColorType, alpha: float) -> None:
    """Put the bands of `curve_with_band` in the legend."""
    axis.fill_between([], [], color=colour, alpha=BAND_OPACITY, lw=0, label=limits_label(alpha))


def limits_label(alpha: float) -> str:
    """The words for limits of level ``1 - alpha``."""
    return f"{100 * (1 - alpha):g}% limits"


def entry(text: str) -> str:
    """A user's text as an artist's label. Matplotlib would leave one that begins with an underscore out of a legend."""
    return f" {text}" if text.startswith("_") else text


def legend(figure: Figure, axes: Iterable[Axes], own_figure: bool) -> None:
    """One legend for all the panels: above a figure of ours, or inside the first of the user's axes."""
    axes = list(axes)
    entries = {name: handle for axis in axes for handle, name in zip(*axis.get_legend_handles_labels(), strict=True)}
    if not entries:
        return
    inches = figure.get_figwidth() if own_figure else axes[0].bbox.width / figure.dpi
    names = [wrapped(name, max(int((inches - KEY_WIDTH) * SMALL_LETTERS_AN_INCH), 12)) for name in entries]
    if own_figure:
        columns = _legend_columns(names, inches)
        drawn = figure.legend(entries.values(), names, loc="outside upper center", ncols=len(columns), frameon=False)
        lines = max(sum(map(count_lines, column)) for column in columns)
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * max(lines - LEGEND_LINES, 0))
    else:
        drawn = axes[0].legend(entries.values(), names, frameon=False, fontsize="small")
    for text in drawn.get_texts():
        text.set(parse_math=False, usetex=False)


def _legend_columns(names: list[str], inches: float) -> list[np.ndarray]:
    """The names in the columns of the fewest rows that fit in so many inches, split as Matplotlib splits them."""
    for rows in range(1, len(names) + 1):
        columns = np.array_split(np.array(names), math.ceil(len(names) / rows))
        if sum(KEY_WIDTH + text_width(column) for column in columns) <= inches:
            break
    return columns
