"""The curves and regions that the plots draw."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import scipy

from mapfit.compat.pymc import family_name
from mapfit.errors import ModelError, collecting_warnings
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.estimate.reestimate import warm_start
from mapfit.inference.profile import profile_curve, profile_limits
from mapfit.inference.quantities import Quantities, parameters
from mapfit.model.responses import Response
from mapfit.predict.prior import check_drawable, draw_parameters
from mapfit.predict.residuals import residuals
from mapfit.target import Target

# Enough points that a curve looks smooth once interpolated, and enough draws for a prior's rough shape.
CURVE_POINTS, REGION_COLUMNS, PRIOR_DRAWS = 25, 21, 2000
# With less than this of a region's drop left to spend, its width is a hundredth of the greatest.
SPENT = 5e-4


def elements(blocks: Sequence[Quantities]) -> list[Quantities]:
    """Each element as a quantity of its own."""
    return [
        Quantities(block.estimate, [label], block.function.select(np.array([row])))
        for block in blocks
        for row, label in enumerate(block.labels)
    ]


def window(quantity: Quantities, draws: np.ndarray | None) -> tuple[float, float]:
    """A range that shows the normal approximation, even past the edge of the support, and the bulk of the draws."""
    ends = list(quantity.values + quantity.std_errors * np.array([-3.3, 3.3]))
    ends += list(quantity.values) if quantity.estimate.converged else []
    if draws is not None and len(draws := draws[np.isfinite(draws)]):
        low, first, third, high = np.quantile(draws, [0.001, 0.25, 0.75, 0.999])
        reach = 5 * (third - first)  # a heavy tail would squeeze everything else
        ends += [max(low, first - reach), min(high, third + reach)]
    else:
        ends += list(profile_curve([quantity], 3)["value"])
    return np.nanmin(ends), np.nanmax(ends)


@np.errstate(all="ignore")
def profile_density(quantity: Quantities, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The profile likelihood, scaled to an area of one between `low` and `high`."""
    (lower,), (upper,) = quantity.span
    grid = np.linspace(max(low, lower), min(high, upper), CURVE_POINTS)
    if grid[0] < quantity.values[0] < grid[-1]:
        grid[np.abs(grid[1:-1] - quantity.values).argmin() + 1] = quantity.values[0]
    with collecting_warnings():  # a point that fails is a gap in the curve
        values, drops = smoothed(profile_curve([quantity], grid), quantity.values[0])
    return values, np.exp(-drops) / np.trapezoid(np.nan_to_num(np.exp(-drops)), values)


def smoothed(profile: pd.DataFrame, top: float) -> tuple[np.ndarray, np.ndarray]:
    """Values and drops of a profile, filled in through its signed root, which is nearly straight. Gaps stay gaps."""
    values, statistic = profile.drop_duplicates("value")[["value", "statistic"]].to_numpy().T
    if (finite := np.isfinite(statistic)).sum() < 3:
        return values, statistic / 2
    # From a maximum on an edge, it is the statistic itself that is nearly straight.
    power = 2 if values[0] < top < values[-1] else 1
    cov_factor = scipy.interpolate.PchipInterpolator(
        values[finite], (np.sign(values - top) * statistic ** (1 / power))[finite]
    )
    fine = np.interp(np.linspace(0, len(values) - 1, 8 * len(values) - 7), range(len(values)), values)
    # Beside a point that is not finite, interpolating the statistic itself gives NaN or infinity too.
    plain = np.interp(fine, values, statistic)
    return fine, np.where(np.isfinite(plain), np.abs(cov_factor(fine)) ** power, plain) / 2


@np.errstate(all="ignore")
def prior_density(target: Target, theta: np.ndarray, position: int, grid: np.ndarray) -> np.ndarray | None:
    """One parameter's marginal prior. It is infinite where that is flat and improper, and None if it is unknown."""
    problem, mine = target.problem, np.arange(len(theta)) == position
    if any(x.role == "penalty" and x.function.involves(mine) for x in target.full.terms):
        return None
    p = next(p for p in problem.parameters if position in problem.layout.columns[p.name])
    columns, (lower, upper) = problem.layout.columns[p.name].ravel(), problem.support
    inside = (grid >= lower[position]) & (grid <= upper[position])
    if family_name(problem.structure.named[p.name]) in ("flat", "half_flat"):
        return np.where(inside, np.inf, 0.0)
    function = next(x.function for x in target.full.terms if x.name == p.name)
    if p.elementwise and not p.parents and function.size == len(columns):
        logs = [function.values(np.where(mine, value, theta))[position - columns[0]] for value in grid]
        return np.where(inside, np.exp(logs), 0.0)
    try:
        check_drawable(target)
        random = np.random.default_rng(0)
        draws = np.array([draw_parameters(target, random)[position] for _ in range(PRIOR_DRAWS)])
    except ModelError:
        return None
    # Reflection keeps the height at an edge, and the quartiles keep a heavy tail from widening the kernel.
    smooth = scipy.stats.gaussian_kde(draws, min(1.0, scipy.stats.iqr(draws) / 1.35 / draws.std()) * PRIOR_DRAWS**-0.2)
    mirrored = [smooth(2 * edge - grid) for edge in (lower[position], upper[position]) if math.isfinite(edge)]
    return np.where(inside, smooth(grid) + sum(mirrored), 0.0)


def against(fitted: Estimate, response: Response) -> tuple[np.ndarray, str]:
    """What to plot a response's residuals against, and its name: the fitted mean if there is one and it varies."""
    values = response.values.astype(float).ravel()
    present = np.flatnonzero(~np.isnan(values))
    with suppress(ModelError):
        means = values[present] - residuals(fitted, "response", response.name, None).to_numpy()
        if np.ptp(means) > 1e-9 * np.abs(values[present]).max():
            return means, "fitted mean"
    return present // math.prod(response.values.shape[1:]), "row"


def _two_sided(radius: float) -> float:
    return 2 * scipy.stats.norm.sf(radius)


@np.errstate(all="ignore")
def region(mle: Estimate, across: str, up: str, level: float, shown: tuple[float, float]) -> np.ndarray:
    """The likelihood-ratio region for two parameters, with the rest profiled out: rows of x, lowest y and highest y.

    Each row is a profile interval of `up`, with `across` held and the rest of the allowed drop to spend.
    An end of the region that is infinite is cut at `shown`.
    """
    cut, rows = scipy.stats.chi2.ppf(level, 2), []
    with collecting_warnings():
        (ends,) = profile_limits([parameters(mle, across)], _two_sided(math.sqrt(cut)))
        ends = np.where(np.isfinite(ends), ends, np.where(np.isnan(ends), np.nan, shown))
        if np.isnan(ends).any():
            return np.empty((0, 3))
        # Closer together at the ends, where the outline turns, and just inside them, which may be edges.
        for x in ends.mean() - np.ptp(ends) / 2 * (1 - 1e-6) * np.cos(np.linspace(0, np.pi, REGION_COLUMNS)):
            try:
                fixed_values = estimate(
                    mle.target.holding({across: x}), _start(mle, across, x), SearchSettings(restarts=False)
                )
            except ModelError:
                continue
            left = cut - 2 * max(mle.value - fixed_values.value, 0.0)
            quantity = parameters(fixed_values, up)
            tied = left < SPENT or quantity.std_errors[0] == 0 or fixed_values.n_params == 0
            limits = quantity.values.repeat(2) if tied else profile_limits([quantity], _two_sided(math.sqrt(left)))[0]
            rows.append([x, *limits])
    rows = [row for row in rows if not np.isnan(row).any()]
    return np.reshape(rows, (-1, 3))


def _start(mle: Estimate, label: str, value: float) -> np.ndarray | None:
    """The estimate moved along its covariance to where `label` has this value, unless that leaves the support."""
    if (theta := warm_start(mle)) is None or mle.target.transform.coupled.any():
        return None
    position, bounds = mle.target.problem.layout.find(label, "params="), mle.target.full.bounds
    moved = theta + mle.covariance[position] / mle.covariance[position, position] * (value - theta[position])
    return np.where((moved > bounds.lower) & (moved < bounds.upper), moved, theta)


def ellipse(quantities: Quantities, level: float) -> np.ndarray:
    """The outline of the Wald region for two quantities, as rows of x and y. NaN if either has no error."""
    values, cov_factor = quantities.delta
    if not np.isfinite(cov_factor).all():
        return np.full((1, 2), np.nan)
    factor, angles = np.linalg.qr(np.pad(cov_factor, ((0, 0), (0, 2))).T, mode="r"), np.linspace(0, 2 * np.pi, 200)
    return (
        values + math.sqrt(scipy.stats.chi2.ppf(level, 2)) * np.column_stack([np.cos(angles), np.sin(angles)]) @ factor
    )
