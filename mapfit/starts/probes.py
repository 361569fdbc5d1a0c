"""Starts for a density that is concave given its scales, whose other maxima differ in which scales are small.

Two samples with a common mean have a maximum at either sample's mean, with the other's scale large. A mixed model can
have one near the pooled regression and one near the regression within groups. So each scale is made small and large,
and the other parameters follow it. A run from there is needed only if they go far.
"""

import math
from collections.abc import Iterator

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.bfgs import bfgs, gains_from_bfgs
from mapfit.optimize.newton import ROUGH_TOLERANCE, Log, trust_region
from mapfit.optimize.objective import Restricted
from mapfit.optimize.second_order import Solution

# A scale is multiplied and divided by 30, which changes the weight of its rows about a thousandfold.
LOG_FACTOR = math.log(30)
# One that has been lost is tried at these logarithms of multiples of its first start, which is as a rule too large.
LADDER = tuple(np.log([1 / 256, 1 / 64, 1 / 16, 1 / 4, 1, 4]))
# Of many scales, as one for each group, the least well known are probed.
MOST_PROBED = 12
# A scale whose correlation with every other parameter is below this does not move them at all.
UNCORRELATED = 1e-7
# A probe from which the density rises away from the maximum is followed if it is no lower than this below it.
NEARLY_AS_HIGH = 5.0
# Given the scales the density is concave, and often quadratic, so these steps are enough to find where it leads.
FOLLOWING_STEPS = 6
# With latent variables that is dear, and is done only if the other parameters can win back this share of what the
# probe lost. Otherwise they cannot pay even for a small change of the scale.
LEAST_RECOVERY = 0.01


def probed_starts(
    objective: TransformedDensity, best: Solution, origin: np.ndarray, scales: np.ndarray
) -> Iterator[np.ndarray]:
    """Starts that may lead to another maximum than `best`. `scales` masks coordinates, and `origin` is the first start.

    The objective may be a subsample of the one that `best` maximises.
    """
    covariance = best.cov_factor @ best.cov_factor.T
    std_errors = np.sqrt(covariance.diagonal())
    correlations = covariance[~scales][:, scales] / std_errors[~scales, None] / std_errors[scales]
    if best.regular and (np.abs(correlations) < UNCORRELATED).all():
        return
    information = np.abs(best.hessian.diagonal())
    coupled = objective.transform.coupled[objective.transform.owners]
    probed = np.flatnonzero(scales & (objective.transform.scales | ~coupled))
    probed = probed[np.argsort(information[probed])][:MOST_PROBED]
    if not len(probed):
        return
    # A scale that is estimated from n residuals has an information of 2n in its logarithm. Moving the locations by a
    # squared distance of n / 2 makes its square grow by half, and chance alone moves them by about 1 each.
    far = max(information[probed].min() / 4, 2 * np.sum(~scales) + 2)
    # A scale that has run off to zero or to infinity has no size of its own, and leaves others without a meaning.
    lost = scales & (std_errors == 0)
    restored = np.where(lost, origin, best.x)
    for j in probed:
        moves = LADDER if lost[j] else (-LOG_FACTOR, LOG_FACTOR)
        points = [(restored if lost[j] else best.x) + move * (np.arange(len(origin)) == j) for move in moves]
        probes = [(point, objective.evaluate(point, 1)) for point in points]
        probes = [(point, at) for point, at in probes if at.finite]
        rising = [(point, at) for point, at in probes if at.gradient[j] * (point[j] - best.x[j]) > 0]
        if rising:
            point, at = max(rising, key=lambda probe: probe[1].value)
            if at.value > objective.value(best.x) - NEARLY_AS_HIGH:
                yield point
        for point, at in probes[-2:]:
            move, gain = _newton_step(objective, best, point, np.where(scales, 0.0, at.gradient), covariance, scales)
            hopeless = objective.has_differenced_hessian() and gain < LEAST_RECOVERY * (best.value - at.value)
            if move > far and not hopeless:
                farther = point.copy()
                farther[j] += point[j] - restored[j]
                followed = _maximised(objective, farther, ~scales)
                yield _maximised(objective, np.where(scales, restored, followed), scales)


def _maximised(objective: TransformedDensity, x: np.ndarray, moving: np.ndarray) -> np.ndarray:
    part = Restricted(objective, x, np.flatnonzero(moving))
    if gains_from_bfgs(objective, len(part.free)):
        return part.lift(bfgs(part, x[moving], Log(), ROUGH_TOLERANCE).path[-1])
    return part.lift(trust_region(part, x[moving], FOLLOWING_STEPS, ROUGH_TOLERANCE).x)


def _newton_step(
    objective: TransformedDensity,
    best: Solution,
    probe: np.ndarray,
    gradient: np.ndarray,
    covariance: np.ndarray,
    scales: np.ndarray,
) -> tuple[float, float]:
    """Newton's step from the probe along V g: its squared length, in standard errors at `best`, and its gain."""
    direction = np.where(scales, 0.0, covariance @ gradient)
    slope = gradient @ direction
    if not slope > 0:
        return 0.0, 0.0
    direction /= math.sqrt(slope)
    curvature = objective.evaluate(probe, 2, direction[:, None]).hessian.item()
    if not curvature:
        return math.inf, math.inf
    return float(slope / curvature**2 * abs(direction @ best.hessian @ direction)), float(slope / abs(curvature) / 2)
