"""Each function draws one panel from the numbers that `plot_data` computed for it."""

import numpy as np
from matplotlib.axes import Axes

from mapfit.report.panels import GUIDE, POSTERIOR, PRIOR, PROFILE, WALD, dot_style, label
from mapfit.report.plot_data import (
    MOST_POINTS,
    Curve,
    DensityPanel,
    ProfilePanel,
    QuantilePanel,
    RegionPanel,
    TrendPanel,
)

# An improper flat prior has no height, and is drawn at this share of the tallest density.
FLAT_PRIOR_HEIGHT = 1 / 12


def draw_profile(axis: Axes, panel: ProfilePanel) -> None:
    """The profile, Wald's quadratic, the cut and the limits."""
    axis.plot(*panel.profile, color=PROFILE, lw=2.2, label=f"profile {panel.objective}")
    if panel.quadratic is not None:
        axis.plot(*panel.quadratic, color=WALD, ls="--", lw=1.8, label="Wald's quadratic")
    axis.axhline(panel.cut, color=GUIDE, lw=1, ls=":", label=f"{100 * panel.level:g}% cut")
    floor = min(2 * panel.cut, -3.0)
    if panel.limits is not None:
        axis.vlines(panel.limits, floor, panel.cut, color=PROFILE, lw=1, label="profile limits")
    axis.set_ylim(floor, 0.25)
    place = axis.get_subplotspec()
    label(axis, panel.label, "log ratio" if place is None or place.is_first_col() else None)


def draw_densities(axis: Axes, panel: DensityPanel) -> None:
    """The posterior, the profile likelihood, the normal approximation and the prior, as far as each exists."""
    if panel.histogram is not None:
        axis.stairs(panel.histogram.y, panel.histogram.x, fill=True, color=POSTERIOR, alpha=0.55, label="posterior")
    if panel.profile is not None:
        axis.plot(*panel.profile, color=PROFILE, lw=2.2, label="profile likelihood")
    if panel.normal is not None:
        axis.plot(*panel.normal, color=WALD, ls="--", lw=1.8, label="normal approximation")
    curves = [curve for curve in (panel.histogram, panel.profile, panel.normal) if curve is not None]
    top = max((np.nan_to_num(curve.y).max() for curve in curves), default=1.0)
    if panel.prior is not None:
        _draw_prior(axis, panel.prior, top)
    low, high = panel.shown
    for bound, end in zip(panel.support, panel.shown, strict=True):
        if low < bound < high:
            axis.axvspan(bound, end, color="0.92", zorder=0, label="outside the support")
    axis.set(xlim=panel.shown, ylim=(0, 1.08 * top), yticks=[])
    axis.spines["left"].set_visible(False)
    label(axis, panel.label)


def _draw_prior(axis: Axes, prior: Curve, top: float) -> None:
    infinite = np.isinf(prior.y)
    heights = np.where(prior.y > 0, prior.y, np.nan)
    heights[infinite] = FLAT_PRIOR_HEIGHT * top
    if infinite.sum() > 2:  # a proper density can be infinite at its two bounds
        axis.plot(prior.x, heights, color=PRIOR, ls=":", lw=1.6, label="flat prior (any height)")
    else:
        axis.plot(prior.x, heights, color=PRIOR, ls="-.", lw=1.6, label="prior")


def draw_regions(axis: Axes, panel: RegionPanel) -> None:
    """The draws, the likelihood-ratio regions, Wald's ellipse and the MLE, as far as each exists."""
    if panel.draws is not None:
        points = panel.draws[:: 1 + len(panel.draws) // MOST_POINTS]
        axis.scatter(points[:, 0], points[:, 1], s=4, color=POSTERIOR, alpha=0.4, lw=0, rasterized=True)
        axis.scatter([], [], s=20, color=POSTERIOR, label="posterior draws")
    x_shown, y_shown = panel.shown
    for level, outline in panel.regions:
        heights = np.clip(outline.y, *_widened(y_shown, 1.0))  # an open side runs off the panel
        width = 2.2 if level == panel.level else 1.2
        axis.plot(outline.x, heights, color=PROFILE, lw=width, label=f"likelihood ratio, {100 * level:g}%")
    if panel.ellipse is not None:
        axis.plot(*panel.ellipse, color=WALD, ls="--", lw=1.8, label=f"Wald, {100 * panel.level:g}%")
    if panel.mle is not None:
        axis.plot(*panel.mle, "+", color="black", ms=10, mew=1.6, label="MLE")
    axis.set(xlim=_widened(x_shown, 0.04), ylim=_widened(y_shown, 0.04))
    label(axis, *panel.labels)


def _widened(ends: tuple[float, float], share: float) -> tuple[float, float]:
    low, high = ends
    return low - share * (high - low), high + share * (high - low)


def draw_quantiles(axis: Axes, panel: QuantilePanel) -> None:
    """Ordered residuals against normal quantiles, with their band."""
    expected = panel.points.x
    axis.fill_between(expected, *panel.band, color=POSTERIOR, alpha=0.3, lw=0, label="95% pointwise band")
    axis.plot(expected, panel.line, color=GUIDE, lw=1, ls=":")
    _draw_dots(axis, panel.points)
    label(axis, "normal quantile", f"{panel.kind} residual")


def draw_trend(axis: Axes, panel: TrendPanel) -> None:
    """Residuals against another quantity, with their binned means."""
    axis.axhline(0, color=GUIDE, lw=1, ls=":")
    _draw_dots(axis, panel.points)
    if panel.means is not None:
        axis.plot(*panel.means, color=WALD, lw=1.8, marker="o", ms=4, label="binned mean")
    label(axis, panel.against, f"{panel.kind} residual")


def _draw_dots(axis: Axes, points: Curve) -> None:
    """A residual at the very end of the support is infinite, and is drawn on the panel's border."""
    count = len(points.x)
    size, opacity = dot_style(count)
    axis.scatter(points.x, points.y, s=size, alpha=opacity, color=PROFILE, lw=0, rasterized=count > MOST_POINTS)
    infinite = np.isinf(points.y)
    if infinite.any():
        border = np.where(points.y[infinite] > 0, 1.0, 0.0)
        placing = axis.get_xaxis_transform()
        axis.plot(
            points.x[infinite], border, "x", color=WALD, label="infinite residual", transform=placing, clip_on=False
        )
