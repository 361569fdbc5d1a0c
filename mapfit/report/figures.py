"""The figures of a fit. Each function chooses the panels, has `plot_data` compute them and `plots` draw them.

The arguments are those of the `Fit.plot_*` methods.
"""

import math
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mapfit.errors import ModelError, check_alpha
from mapfit.estimate.estimate import Estimate
from mapfit.inference.quantities import Quantities, parameters, quantities
from mapfit.model.responses import responses_of
from mapfit.posterior.comparison import maximum
from mapfit.posterior.draws import quantity_draws
from mapfit.posterior.sample import PosteriorDraws
from mapfit.predict.residuals import residuals
from mapfit.report import plot_data, plots
from mapfit.report.panels import legend, panels
from mapfit.report.sampling import DrawSource
from mapfit.target import Target

# The pairs of this many parameters fill two rows of a slide.
MOST_PAIRED = 4


@np.errstate(all="ignore")
def profile_figure(fitted: Estimate, params: Any, alpha: float, ax: Any) -> Figure:
    """A panel for the profile of each quantity."""
    check_alpha(alpha)
    chosen = _chosen(fitted.target, params, fitted)
    figure, axes = panels(len(chosen), ax)
    for axis, quantity in zip(axes, chosen, strict=True):
        plots.draw_profile(axis, plot_data.profile_panel(quantity.at(fitted), alpha))
    legend(figure, axes, ax is None)
    return figure


@np.errstate(all="ignore")
def compare_figure(fitted: Estimate, params: Any, draws: DrawSource, ax: Any) -> Figure:
    """A panel for each quantity, with its posterior beside its likelihood."""
    mle = maximum(fitted, False)
    chosen = _chosen(mle.target, params, fitted)
    figure, axes = panels(len(chosen), ax)
    drawn = draws()
    values = _flat_draws(drawn, params, fitted) if isinstance(drawn, PosteriorDraws) else None
    for column, (axis, quantity) in enumerate(zip(axes, chosen, strict=True)):
        own = None if values is None else values[:, column]
        plots.draw_densities(axis, plot_data.density_panel(quantity.at(mle), own))
    legend(figure, axes, ax is None)
    return figure


@np.errstate(all="ignore")
def contour_figure(fitted: Estimate, params: Any, sample: PosteriorDraws | None, alpha: float, ax: Any) -> Figure:
    """A panel for the confidence regions of each pair of parameters."""
    check_alpha(alpha)
    target = fitted.target
    free = target.problem.layout.names(target.free)
    labels = [label for label in dict.fromkeys(parameters(target, params).labels) if label in free]
    if params is None:
        # The most parameters k whose k (k - 1) / 2 pairs fit in the user's axes.
        most = MOST_PAIRED if ax is None else (1 + math.isqrt(1 + 8 * np.size(ax))) // 2
        labels = labels[:most]
    if len(labels) < 2:
        raise ModelError("A contour plot needs two free parameters. For one, use plot_profile().")
    mle = maximum(fitted, False)
    pairs = list(combinations(range(len(labels)), 2))
    figure, axes = panels(len(pairs), ax, square=True)
    values = None if sample is None else _flat_draws(sample, labels, fitted)
    for axis, (i, j) in zip(axes, pairs, strict=True):
        own = None if values is None else values[:, [i, j]]
        plots.draw_regions(axis, plot_data.region_panel(mle, labels[i], labels[j], own, alpha))
    legend(figure, axes, ax is None)
    if params is None and ax is None and len(labels) < len(free):
        figure.supxlabel(f"The first {len(labels)} of {len(free)} parameters", color="0.4", fontsize="medium")
    return figure


def residual_figure(fitted: Estimate, kind: str, var_name: Any, random_seed: Any, ax: Any) -> Figure:
    """For each response a normal quantile panel and, if there is room, a trend panel."""
    responses = responses_of(fitted.target.problem, "A residual", var_name)
    found = [residuals(fitted, kind, response.name, random_seed).to_numpy() for response in responses]
    each = 1 if ax is not None and np.size(ax) < 2 * len(responses) else 2
    figure, axes = panels(each * len(responses), ax, square=True)
    for response, values, own_axes in zip(responses, found, np.reshape(np.array(axes), (-1, each)), strict=True):
        plots.draw_quantiles(own_axes[0], plot_data.quantile_panel(values, kind))
        if each == 2:
            plots.draw_trend(own_axes[1], plot_data.trend_panel(fitted, response, values, kind))
        if len(responses) > 1:
            for axis in own_axes:
                axis.set_title(response.name, parse_math=False)
    legend(figure, axes, ax is None)
    return figure


def _chosen(target: Target, params: Any, fitted: Estimate) -> list[Quantities]:
    """The quantities of `target` in `params` one by one, or all the parameters of `fitted`, less those it fixes."""
    names, free = fitted.target.problem.layout.names, fitted.target.free
    blocks = [parameters(target, names(free))] if params is None else quantities(target, params)
    fixed = names(~free)
    return [one for block in blocks for one in block.elements() if one.labels[0] not in fixed]


def _flat_draws(sample: PosteriorDraws, params: Any, fitted: Estimate) -> np.ndarray:
    """The draws of all the chains, with a column for each quantity that `_chosen` gives."""
    _, draws = quantity_draws(sample, lambda target: _chosen(target, params, fitted))
    return draws.reshape(-1, draws.shape[-1])
