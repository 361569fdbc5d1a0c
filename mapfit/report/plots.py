"""Each function draws one panel."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from mapfit.errors import collecting_warnings
from mapfit.estimate.estimate import Estimate
from mapfit.inference.profile import profile_curve, profile_limits
from mapfit.inference.quantities import Parameters, Quantities, parameters
from mapfit.inference.wald import critical_value
from mapfit.marginal.at_modes import AtModes
from mapfit.report import plot_data as curves
from mapfit.report.panels import GUIDE, POSTERIOR, PRIOR, PROFILE, WALD, label

# More points than this only darken a panel and swell the file.
MOST_POINTS = 4000


def profile_panel(axis: Any, quantity: Quantities, alpha: float) -> None:
    curve, depth = profile_curve([quantity], curves.CURVE_POINTS), critical_value(alpha) ** 2 / 2
    (value,), (error,) = quantity.values, quantity.std_errors
    values, drops = curves.smoothed(curve, value)
    subject = "log posterior" if quantity.estimate.target.estimator == "MAP" else "log-likelihood"
    axis.plot(values, -drops, color=PROFILE, lw=2.2, label=f"profile {subject}")
    if error > 0:
        grid = np.linspace(value - 2.8 * error, value + 2.8 * error, 200)
        axis.plot(grid, -(((grid - value) / error) ** 2) / 2, color=WALD, ls="--", lw=1.8, label="Wald's quadratic")
    axis.axhline(-depth, color=GUIDE, lw=1, ls=":", label=f"{100 * (1 - alpha):g}% cut")
    floor = -max(2 * depth, 3.0)
    if curve["statistic"].notna().any():
        with collecting_warnings():  # the curve has raised them
            (limits,) = profile_limits([quantity], alpha)
        axis.vlines(limits[np.isfinite(limits)], floor, -depth, color=PROFILE, lw=1, label="profile limits")
    axis.set_ylim(floor, 0.25)
    label(axis, quantity.labels[0], "log ratio" if _starts_a_row(axis) else None)


def _starts_a_row(axis: Any) -> bool:
    return (place := axis.get_subplotspec()) is None or place.is_first_col()


def compare_panel(axis: Any, quantity: Quantities, draws: np.ndarray | None) -> None:
    """`quantity` belongs to the MLE."""
    mle, (value,), (error,) = quantity.estimate, quantity.values, quantity.std_errors
    (low, high), ((lower,), (upper,)), tops = curves.window(quantity, draws), quantity.span, []
    grid = np.linspace(low, high, 400)
    if draws is not None and np.ptp(draws) > 0:
        counts, edges = np.histogram(draws, 36, (max(low, min(lower, draws.min())), min(high, max(upper, draws.max()))))
        tops.append((heights := counts / np.diff(edges) / draws.size).max())
        axis.stairs(heights, edges, fill=True, color=POSTERIOR, alpha=0.55, label="posterior")
    if mle.at_maximum and not isinstance(quantity.function, AtModes):
        values, heights = curves.profile_density(quantity, low, high)
        tops.append(np.nan_to_num(heights).max())
        axis.plot(values, heights, color=PROFILE, lw=2.2, label="profile likelihood")
    if error > 0:
        tops.append((heights := stats.norm.pdf(grid, value, error)).max())
        axis.plot(grid, heights, color=WALD, ls="--", lw=1.8, label="normal approximation")
    top = max(tops, default=1.0)
    if isinstance(quantity.function, Parameters):
        prior = curves.prior_density(mle.target, mle.theta, int(quantity.function.positions[0]), grid)
        if prior is not None:
            name, style = ("flat prior (any height)", ":") if np.isinf(prior).sum() > 2 else ("prior", "-.")
            prior = np.where(np.isinf(prior), top / 12, np.where(prior > 0, prior, np.nan))
            axis.plot(grid, prior, color=PRIOR, ls=style, lw=1.6, label=name)
    for edge in (lower, upper):
        if low < edge < high:
            axis.axvspan(edge, low if edge == lower else high, color="0.92", zorder=0, label="outside the support")
    axis.set(xlim=(low, high), ylim=(0, 1.08 * top), yticks=[])
    axis.spines["left"].set_visible(False)
    label(axis, quantity.labels[0])


def contour_panel(axis: Any, mle: Estimate, across: str, up: str, draws: np.ndarray | None, alpha: float) -> None:
    """`draws` has a column for each of the two."""
    pair, level = parameters(mle, [across, up]), 1 - alpha
    columns = (None, None) if draws is None else draws.T
    shown = [curves.window(*one) for one in zip(curves.elements([pair]), columns, strict=True)]
    if draws is not None:
        points = draws[:: 1 + len(draws) // MOST_POINTS].T
        axis.scatter(*points, s=4, color=POSTERIOR, alpha=0.4, lw=0, rasterized=True)
        axis.scatter([], [], s=20, color=POSTERIOR, label="posterior draws")
    for share, width in ((level, 2.2), (0.5, 1.2)) if mle.at_maximum else ():
        x, low, high = curves.region(mle, across, up, share, shown[0]).T
        outline = np.array([[*x, *x[::-1], *x[:1]], [*low, *high[::-1], *low[:1]]])
        if share == level:
            for side, values in enumerate(outline):
                reached = [*shown[side], *values[np.isfinite(values)]]
                shown[side] = (min(reached), max(reached))
        # An open side runs off the panel.
        beyond = np.add(shown[1], np.ptp(shown[1]) * np.array([-1, 1]))
        name = f"likelihood ratio, {100 * share:g}%"
        axis.plot(outline[0], np.clip(outline[1], *beyond), color=PROFILE, lw=width, label=name)
    if np.isfinite(ellipse := curves.ellipse(pair, level)).all():
        axis.plot(*ellipse.T, color=WALD, ls="--", lw=1.8, label=f"Wald, {100 * level:g}%")
    if mle.converged:
        axis.plot(*pair.values, "+", color="black", ms=10, mew=1.6, label="MLE")
    x_limits, y_limits = (np.add(ends, 0.04 * np.ptp(ends) * np.array([-1, 1])) for ends in shown)
    axis.set(xlim=x_limits, ylim=y_limits)
    label(axis, across, up)


def _dots(axis: Any, across: np.ndarray, residuals: np.ndarray) -> None:
    """A residual at the very end of the support is infinite, and is drawn on the panel's edge."""
    count = len(residuals)
    size, opacity = (22, 0.8) if count < 200 else (9, 0.5) if count < 3000 else (3, 0.3)
    axis.scatter(across, residuals, s=size, alpha=opacity, color=PROFILE, lw=0, rasterized=count > MOST_POINTS)
    if (off := np.isinf(residuals)).any():
        place = {"transform": axis.get_xaxis_transform(), "clip_on": False}
        axis.plot(across[off], 1.0 * (residuals[off] > 0), "x", color=WALD, label="infinite residual", **place)


def quantile_panel(axis: Any, residuals: np.ndarray, kind: str) -> None:
    """Against normal quantiles, with the band in which each ordered value of a normal sample falls 95% of the time."""
    ordered, count = np.sort(residuals), len(residuals)
    # Every point in the tails, and in the middle as many as can be told apart.
    ranks = np.unique(np.ceil(count * stats.norm.cdf(np.linspace(-6, 6, MOST_POINTS))).astype(int))
    ranks = np.arange(1, count + 1) if count <= MOST_POINTS else ranks
    expected = stats.norm.ppf((ranks - 0.375) / (count + 0.25))
    finite = ordered[np.isfinite(ordered)]
    centre, spread = (0.0, 1.0) if kind == "quantile" else (finite.mean(), finite.std())
    band = centre + spread * stats.norm.ppf(stats.beta.ppf([[0.025], [0.975]], ranks, count + 1 - ranks))
    axis.fill_between(expected, *band, color=POSTERIOR, alpha=0.3, lw=0, label="95% pointwise band")
    axis.plot(expected, centre + spread * expected, color=GUIDE, lw=1, ls=":")
    _dots(axis, expected, ordered[ranks - 1])
    label(axis, "normal quantile", f"{kind} residual")


def trend_panel(axis: Any, across: np.ndarray, residuals: np.ndarray, kind: str, name: str) -> None:
    """Against another quantity, with the mean residual in each of a few equally filled bins."""
    axis.axhline(0, color=GUIDE, lw=1, ls=":")
    _dots(axis, across, residuals)
    across, residuals = across[np.isfinite(residuals)], residuals[np.isfinite(residuals)]
    if (bins := min(len(across) // 10, 12)) > 2:
        frame = pd.DataFrame({"x": across, "y": residuals})
        means = frame.groupby(np.searchsorted(np.quantile(across, np.arange(1, bins) / bins), across)).mean()
        axis.plot(means["x"], means["y"], color=WALD, lw=1.8, marker="o", ms=4, label="binned mean")
    label(axis, name, f"{kind} residual")
