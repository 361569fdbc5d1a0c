"""Joint confidence regions for two parameters: by the likelihood ratio, and Wald's ellipse."""

import math

import numpy as np
from scipy import special

from mapfit.errors import ModelError, collecting_warnings
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.estimate.reestimate import warm_start
from mapfit.inference.profile import profile_limits
from mapfit.inference.quantities import EstimatedQuantities, parameters
from mapfit.inference.unrestricted import maximum_for

# Enough points that an outline looks smooth. Each column of a region costs a fit and two profile limits.
REGION_COLUMNS = 21
ELLIPSE_POINTS = 200
# With less than this of a region's drop left to spend, its width is a hundredth of the greatest.
SPENT = 5e-4
# The first and last columns are this share inside the region's ends, which may be bounds.
INSIDE_ENDS = 1e-6


@np.errstate(all="ignore")
def likelihood_region(mle: Estimate, across: str, up: str, level: float, shown: tuple[float, float]) -> np.ndarray:
    """The region 2 (llf - profile(x, y)) <= the `level` quantile of chi-squared(2), as rows of x, least y, greatest y.

    Each row is a profile interval of `up`, with `across` fixed at x and the rest of the allowed drop to spend.
    An end of the region that is infinite is cut at `shown`.
    """
    mle = maximum_for(mle, parameters(mle.target, [across, up]).function)
    cut = special.chdtri(2, 1 - level)
    rows = []
    with collecting_warnings():
        ends = _limits(parameters(mle.target, across).at(mle), cut)
        if np.isnan(ends).any():
            return np.empty((0, 3))
        ends = np.where(np.isfinite(ends), ends, shown)
        # The columns are closer together at the ends, where the outline turns.
        for x in ends.mean() - np.ptp(ends) / 2 * (1 - INSIDE_ENDS) * np.cos(np.linspace(0, np.pi, REGION_COLUMNS)):
            try:
                given = estimate(
                    mle.target.with_fixed({across: x}), _start(mle, across, x), SearchSettings(restarts=False)
                )
            except ModelError:
                continue
            left = cut - 2 * max(mle.value - given.value, 0.0)
            quantity = parameters(given.target, up).at(given)
            if left < SPENT or quantity.std_errors[0] == 0 or given.n_params == 0:
                rows.append([x, *quantity.values.repeat(2)])
            else:
                rows.append([x, *_limits(quantity, left)])
    return np.reshape([row for row in rows if not np.isnan(row).any()], (-1, 3))


def _limits(quantity: EstimatedQuantities, statistic: float) -> np.ndarray:
    """The two values of one quantity at which twice the drop of its profile is `statistic`."""
    return profile_limits([quantity], 2 * special.ndtr(-math.sqrt(statistic)))[0]


def _start(mle: Estimate, label: str, value: float) -> np.ndarray | None:
    """The estimate moved along its covariance to where `label` has this value, unless that leaves the support."""
    theta = warm_start(mle)
    if theta is None or mle.target.transform.coupled.any():
        return None
    position = mle.target.problem.layout.find(label, "params=")
    bounds = mle.target.full.bounds
    moved = theta + mle.covariance[position] / mle.covariance[position, position] * (value - theta[position])
    return np.where((moved > bounds.lower) & (moved < bounds.upper), moved, theta)


def wald_ellipse(pair: EstimatedQuantities, level: float) -> np.ndarray | None:
    """Rows of x and y on d' V^-1 d = the `level` quantile of chi-squared(2), where d is the distance from the estimate.

    None if either quantity has no standard error.
    """
    if not (np.isfinite(pair.cov_factor).all() and np.isfinite(pair.values).all()):
        return None
    # R'R = V. The padding makes R square, however few columns the factor has.
    triangle = np.linalg.qr(np.pad(pair.cov_factor, ((0, 0), (0, 2))).T, mode="r")
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    return pair.values + math.sqrt(special.chdtri(2, 1 - level)) * circle @ triangle
