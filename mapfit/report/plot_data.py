"""The numbers that the plots of a fit show: a record for each kind of panel, and the function that computes it."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import interpolate, stats

from mapfit.compat.pymc import is_flat
from mapfit.errors import ModelError, collecting_warnings
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.parameters import Parameters
from mapfit.inference.profile import GRID_ROOT, profile_curve, profile_limits
from mapfit.inference.quantities import EstimatedQuantities, parameters
from mapfit.inference.regions import likelihood_region, wald_ellipse
from mapfit.inference.wald import critical_value
from mapfit.model.responses import Response
from mapfit.numerics.special import NORMAL_IQR
from mapfit.predict.prior import check_drawable, draw_parameters
from mapfit.predict.residuals import residuals
from mapfit.target import Target

# Enough points of a profile that it looks smooth once each gap is cut into this many by interpolation.
CURVE_POINTS = 25
INTERPOLATED = 8
# Enough points for a curve that costs nothing to compute, and bins for a few thousand draws.
FINE_POINTS = 400
HISTOGRAM_BINS = 36
# Enough draws for a prior's rough shape.
PRIOR_DRAWS = 2000
# More points than this only darken a panel and swell the file.
MOST_POINTS = 4000
# A panel shows the middle 99.9% of the normal approximation, which is this many standard errors to each side.
SHOWN_ERRORS = 3.3
# It shows draws up to this many interquartile ranges beyond the quartiles: a heavy tail would squeeze all else.
SHOWN_IQRS = 5
# Fitted means that vary by less than this share of the largest response are one mean, with rounding.
CONSTANT_MEAN = 1e-9
# A trend has up to this many bins, each with at least this many residuals.
MOST_BINS = 12
FEWEST_IN_BIN = 10


class Curve(NamedTuple):
    """Points of a line or of a scatter."""

    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True, eq=False)
class ProfilePanel:
    """The profile of the `objective`, as its log ratio to the maximum. The finite `limits` are where it meets `cut`."""

    label: str
    objective: str
    level: float
    cut: float
    profile: Curve
    quadratic: Curve | None
    limits: np.ndarray | None


@dataclass(frozen=True, eq=False)
class DensityPanel:
    """Densities of one quantity over the range `shown`. The histogram's x are the borders of its bins."""

    label: str
    shown: tuple[float, float]
    support: tuple[float, float]
    histogram: Curve | None
    profile: Curve | None
    normal: Curve | None
    prior: Curve | None


@dataclass(frozen=True, eq=False)
class RegionPanel:
    """Two parameters. `shown` has a range for each, `draws` a column for each, and `regions` a level and an outline."""

    labels: tuple[str, str]
    level: float
    shown: list[tuple[float, float]]
    draws: np.ndarray | None
    regions: list[tuple[float, Curve]]
    ellipse: Curve | None
    mle: np.ndarray | None


@dataclass(frozen=True, eq=False)
class QuantilePanel:
    """Ordered residuals against normal quantiles. Normal ones would follow `line`, within the two rows of `band`."""

    kind: str
    points: Curve
    line: np.ndarray
    band: np.ndarray


@dataclass(frozen=True, eq=False)
class TrendPanel:
    """Residuals against the quantity named by `against`, and their means in equally filled bins."""

    kind: str
    against: str
    points: Curve
    means: Curve | None


def profile_panel(quantity: EstimatedQuantities, alpha: float) -> ProfilePanel:
    """The profile of one quantity, Wald's quadratic ``-((x - estimate) / std_error)**2 / 2``, and the limits."""
    table = profile_curve(quantity, CURVE_POINTS)
    value, error = quantity.values[0], quantity.std_errors[0]
    values, drops = _smoothed(table, value)
    quadratic, limits = None, None
    if error > 0:
        z = np.linspace(-GRID_ROOT, GRID_ROOT, FINE_POINTS)
        quadratic = Curve(value + z * error, -(z**2) / 2)
    if table["statistic"].notna().any():
        with collecting_warnings():  # the curve has raised them
            both = profile_limits([quantity], alpha)[0]
        limits = both[np.isfinite(both)]
    objective = "log posterior" if quantity.estimate.target.estimator == "MAP" else "log-likelihood"
    cut = -(critical_value(alpha) ** 2) / 2
    return ProfilePanel(quantity.labels[0], objective, 1 - alpha, cut, Curve(values, -drops), quadratic, limits)


def _smoothed(profile: pd.DataFrame, top: float) -> tuple[np.ndarray, np.ndarray]:
    """Values and drops of a profile, filled in through its signed root, which is nearly straight. Gaps stay gaps."""
    values, statistic = profile.drop_duplicates("value")[["value", "statistic"]].to_numpy().T
    finite = np.isfinite(statistic)
    if finite.sum() < 3:
        return values, statistic / 2
    # From a maximum on a bound, it is the statistic itself that is nearly straight.
    power = 2 if values[0] < top < values[-1] else 1
    signed_root = np.sign(values - top) * statistic ** (1 / power)
    spline = interpolate.PchipInterpolator(values[finite], signed_root[finite])
    gaps = len(values) - 1
    fine = np.interp(np.linspace(0, gaps, INTERPOLATED * gaps + 1), range(len(values)), values)
    # Beside a point that is not finite, interpolating the statistic itself gives NaN or infinity too.
    linear = np.interp(fine, values, statistic)
    return fine, np.where(np.isfinite(linear), np.abs(spline(fine)) ** power, linear) / 2


def density_panel(quantity: EstimatedQuantities, draws: np.ndarray | None) -> DensityPanel:
    """The densities of one quantity of the MLE, whose posterior `draws` are a vector."""
    mle = quantity.estimate
    low, high = _shown_range(quantity, draws)
    lower, upper = (bound[0] for bound in quantity.span)
    grid = np.linspace(low, high, FINE_POINTS)
    histogram = profile = normal = prior = None
    if draws is not None and np.ptp(draws) > 0:
        ends = max(low, min(lower, draws.min())), min(high, max(upper, draws.max()))
        counts, borders = np.histogram(draws, HISTOGRAM_BINS, ends)
        histogram = Curve(borders, counts / np.diff(borders) / draws.size)
    if mle.at_maximum and not quantity.function.depends_on_latents:
        profile = _profile_density(quantity, max(low, lower), min(high, upper))
    if quantity.std_errors[0] > 0:
        normal = Curve(grid, stats.norm.pdf(grid, quantity.values[0], quantity.std_errors[0]))
    if isinstance(quantity.function, Parameters):
        heights = prior_density(mle.target, mle.theta, int(quantity.function.positions[0]), grid)
        prior = None if heights is None else Curve(grid, heights)
    return DensityPanel(quantity.labels[0], (low, high), (lower, upper), histogram, profile, normal, prior)


def _shown_range(quantity: EstimatedQuantities, draws: np.ndarray | None) -> tuple[float, float]:
    """A range that shows the normal approximation, even past the bound of the support, and the bulk of the draws."""
    ends = list(quantity.values + quantity.std_errors * np.array([-SHOWN_ERRORS, SHOWN_ERRORS]))
    if quantity.estimate.converged:
        ends += list(quantity.values)
    if draws is not None and np.isfinite(draws).any():
        low, first, third, high = np.quantile(draws[np.isfinite(draws)], [0.001, 0.25, 0.75, 0.999])
        reach = SHOWN_IQRS * (third - first)
        ends += [max(low, first - reach), min(high, third + reach)]
    else:
        ends += list(profile_curve(quantity, 3)["value"])
    return np.nanmin(ends), np.nanmax(ends)


@np.errstate(all="ignore")
def _profile_density(quantity: EstimatedQuantities, low: float, high: float) -> Curve:
    """The profile likelihood, scaled to an area of one between `low` and `high`."""
    grid, top = np.linspace(low, high, CURVE_POINTS), quantity.values[0]
    if low < top < high:
        grid[np.abs(grid[1:-1] - top).argmin() + 1] = top
    with collecting_warnings():  # a point that fails is a gap in the curve
        values, drops = _smoothed(profile_curve(quantity, grid), top)
    return Curve(values, np.exp(-drops) / np.trapezoid(np.nan_to_num(np.exp(-drops)), values))


@np.errstate(all="ignore")
def prior_density(target: Target, theta: np.ndarray, position: int, grid: np.ndarray) -> np.ndarray | None:
    """One parameter's marginal prior on a grid: infinite where it is flat and improper, and None if it is unknown."""
    problem, mine = target.problem, np.arange(len(theta)) == position
    if any(term.role == "penalty" and term.function.involves(mine) for term in target.full.priors.terms):
        return None
    parameter = next(p for p in problem.parameters if position in problem.layout.columns[p.name])
    columns = problem.layout.columns[parameter.name].ravel()
    lower, upper = (bound[position] for bound in problem.support)
    inside = (grid >= lower) & (grid <= upper)
    if is_flat(problem.structure.named[parameter.name]):
        return np.where(inside, np.inf, 0.0)
    function = next(term.function for term in target.full.priors.terms if term.name == parameter.name)
    if parameter.elementwise and not parameter.parents and function.size == len(columns):
        logs = [function.values(np.where(mine, value, theta))[position - columns[0]] for value in grid]
        return np.where(inside, np.exp(logs), 0.0)
    try:
        check_drawable(target)
        random = np.random.default_rng(0)
        draws = np.array([draw_parameters(target, random)[position] for _ in range(PRIOR_DRAWS)])
    except ModelError:
        return None
    # Scott's n^(-1/5), with the quartiles keeping a heavy tail from widening the kernel.
    bandwidth = min(1.0, stats.iqr(draws) / NORMAL_IQR / draws.std()) * PRIOR_DRAWS**-0.2
    smooth = stats.gaussian_kde(draws, bandwidth)
    # Reflection keeps the height at a bound.
    mirrored = [smooth(2 * bound - grid) for bound in (lower, upper) if math.isfinite(bound)]
    return np.where(inside, smooth(grid) + sum(mirrored), 0.0)


def region_panel(mle: Estimate, across: str, up: str, draws: np.ndarray | None, alpha: float) -> RegionPanel:
    """The regions of level ``1 - alpha`` and 50% for two parameters, for each of which `draws` has a column."""
    pair, level = parameters(mle.target, [across, up]), 1 - alpha
    shown = [
        _shown_range(one.at(mle), None if draws is None else draws[:, column])
        for column, one in enumerate(pair.elements())
    ]
    regions = []
    if mle.at_maximum:
        outer = _outline(likelihood_region(mle, across, up, level, shown[0]))
        shown = [_including(ends, values) for ends, values in zip(shown, outer, strict=True)]
        regions = [(level, outer), (0.5, _outline(likelihood_region(mle, across, up, 0.5, shown[0])))]
    estimates = pair.at(mle)
    points = wald_ellipse(estimates, level)
    ellipse = None if points is None else Curve(*points.T)
    return RegionPanel((across, up), level, shown, draws, regions, ellipse, estimates.values if mle.converged else None)


def _outline(region: np.ndarray) -> Curve:
    """A closed line along the bottom of a region and back along its top."""
    x, low, high = region.T
    return Curve(np.concatenate([x, x[::-1], x[:1]]), np.concatenate([low, high[::-1], low[:1]]))


def _including(ends: tuple[float, float], values: np.ndarray) -> tuple[float, float]:
    reached = [*ends, *values[np.isfinite(values)]]
    return min(reached), max(reached)


def quantile_panel(values: np.ndarray, kind: str) -> QuantilePanel:
    """Residuals of one `kind` against normal quantiles at Blom's positions (k - 3/8) / (n + 1/4).

    The kth of n ordered uniforms is Beta(k, n + 1 - k), which gives the band that each falls in 95% of the time.
    """
    ordered = np.sort(values[~np.isnan(values)])
    count = len(ordered)
    if count <= MOST_POINTS:
        ranks = np.arange(1, count + 1)
    else:  # every point in the tails, and in the middle as many as can be told apart
        ranks = np.unique(np.ceil(count * stats.norm.cdf(np.linspace(-6, 6, MOST_POINTS))).astype(int))
    expected = stats.norm.ppf((ranks - 3 / 8) / (count + 1 / 4))
    centre, spread = 0.0, 1.0
    if kind != "quantile":
        finite = ordered[np.isfinite(ordered)]
        centre, spread = finite.mean(), finite.std()
    band = centre + spread * stats.norm.ppf(stats.beta.ppf([[0.025], [0.975]], ranks, count + 1 - ranks))
    return QuantilePanel(kind, Curve(expected, ordered[ranks - 1]), centre + spread * expected, band)


def trend_panel(fitted: Estimate, response: Response, values: np.ndarray, kind: str) -> TrendPanel:
    """A response's residuals against its fitted mean if it has one that varies, and else against the row."""
    across, name = _against(fitted, response)
    shown, finite = ~np.isnan(values), np.isfinite(values)
    bins = min(finite.sum() // FEWEST_IN_BIN, MOST_BINS)
    means = None
    if bins > 2:
        table = pd.DataFrame({"x": across[finite], "y": values[finite]})
        borders = np.quantile(across[finite], np.arange(1, bins) / bins)
        means = Curve(*table.groupby(np.searchsorted(borders, across[finite])).mean().to_numpy().T)
    return TrendPanel(kind, name, Curve(across[shown], values[shown]), means)


def _against(fitted: Estimate, response: Response) -> tuple[np.ndarray, str]:
    values = response.values.astype(float).ravel()
    present = np.flatnonzero(~np.isnan(values))
    with suppress(ModelError):
        means = values[present] - residuals(fitted, "response", response.name, None).to_numpy()
        if np.ptp(means) > CONSTANT_MEAN * np.abs(values[present]).max():
            return means, "fitted mean"
    return present // math.prod(response.values.shape[1:]), "row"
