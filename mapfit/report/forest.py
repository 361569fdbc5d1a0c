"""A forest plot: each estimate with its limits, by one method or by several side by side."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mapfit.errors import ModelError, check_alpha, listing, names_of
from mapfit.estimate.estimate import Estimate
from mapfit.report.frames import parameter_estimates
from mapfit.report.panels import (
    COLOURS,
    GUIDE,
    LINE_HEIGHT,
    count_lines,
    label,
    legend,
    limits_label,
    panels,
    text_width,
    wrapped,
)

# Beyond this many rows only some are labelled, and the figure grows no taller.
MOST_LABELLED = 60
# In inches: the height of the axis and the legend, and the least width that the labels leave for the intervals.
MARGINS = 1.2
INTERVALS_WIDTH = 4.5
# A label is broken into lines of this many letters.
LABEL_WIDTH = 56
_MARKERS = "osD^vP"

type TableBy = Callable[..., pd.DataFrame]


def forest_figure(
    fitted: Estimate,
    table_by: TableBy,
    params: Any,
    method: str | Sequence[str],
    alpha: float,
    ax: Any,
    options: Mapping[str, Any],
) -> Figure:
    """The figure of `Fit.plot_estimates`. `table_by` is `Fit.derived`, and `options` are its bootstrap's."""
    check_alpha(alpha)
    methods = names_of(method)
    if options and "bootstrap" not in methods:
        raise ModelError(f"Only method='bootstrap' takes further arguments, but {listing(options)} was given.")
    tables = _tables(fitted, table_by, params, methods, alpha, options)
    first = next(iter(tables.values()))
    names = parameter_estimates(fitted).printed_names
    labels = [wrapped(str(names.get(x, x)), LABEL_WIDTH) for x in first.index]
    rows = np.arange(len(labels))
    labelled = rows[:: 1 + (len(rows) - 1) // MOST_LABELLED]

    figure, [axis] = panels(1, ax)
    if ax is None:
        lines = max(len(tables), *(count_lines(labels[row]) for row in labelled))
        figure.set_figheight(MARGINS + LINE_HEIGHT * (lines + 0.3) * len(labelled))
        figure.set_figwidth(max(figure.get_figwidth(), INTERVALS_WIDTH + text_width(labels)))
    ends = np.concatenate([table[["estimate", "lower", "upper"]].to_numpy().ravel() for table in tables.values()])
    low = ends[np.isfinite(ends)].min(initial=np.inf)
    high = ends[np.isfinite(ends)].max(initial=-np.inf)
    margin = 0.05 * (high - low) or 0.5
    for number, (name, table) in enumerate(tables.items()):
        colour, marker = COLOURS[number % len(COLOURS)], _MARKERS[number % len(_MARKERS)]
        places = rows + 0.7 * (number - (len(tables) - 1) / 2) / len(tables)
        lower, upper = (table[side].clip(low - margin, high + margin) for side in ("lower", "upper"))
        crowded = len(rows) > MOST_LABELLED
        axis.hlines(places, lower, upper, color=colour, lw=0.7 if crowded else 1.8)
        axis.plot(table["estimate"], places, marker, color=colour, ms=2 if crowded else 5, label=name)
        for side, end, arrow in (("lower", lower, "<"), ("upper", upper, ">")):
            is_open = np.isinf(table[side]).to_numpy()
            axis.plot(end[is_open], places[is_open], arrow, color=colour, ms=5)
    if low < 0 < high:
        axis.axvline(0, color=GUIDE, lw=1, ls=":", zorder=0)
    axis.set_yticks(labelled, [labels[row] for row in labelled], parse_math=False, usetex=False)
    axis.set_ylim(len(rows) - 0.5, -0.5)
    label(axis, f"estimate and {limits_label(alpha)}")
    if len(tables) > 1:
        legend(figure, [axis], ax is None)
    return figure


def _tables(
    fitted: Estimate, table_by: TableBy, params: Any, methods: list[str], alpha: float, options: Mapping[str, Any]
) -> dict[str, pd.DataFrame]:
    """By method, without the fixed parameters. Random effects are in the order of their estimates."""
    problem = fitted.target.problem
    what = list(problem.layout.columns) if params is None else params
    fixed = problem.layout.names(~fitted.target.free)
    tables = {}
    for method in methods:
        table = table_by(what, alpha, method, **(options if method == "bootstrap" else {}))
        tables[method] = table.drop(index=list(fixed), errors="ignore")
    if not tables or any(table.empty for table in tables.values()):
        raise ModelError("There is nothing to plot. Give at least one method, and a quantity that is not fixed.")
    if not (isinstance(params, str) and params in problem.random):
        return tables
    estimates = tables[methods[0]]["estimate"].to_numpy()
    # Effects with several columns, such as an intercept and a slope, are ordered within each column.
    columns = np.arange(len(estimates)) % np.prod(problem.joint.layout.shapes[params][1:], dtype=int)
    order = np.lexsort((-estimates, columns))
    return {method: table.iloc[order] for method, table in tables.items()}
