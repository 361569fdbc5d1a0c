"""A posterior that has mass nearer to a bound than floating point can tell from it.

Ten heads in ten tosses leave 70% of a Beta(0.01, 0.01) prior's posterior within 1e-16 of 1. So near a bound a density
is a power of the distance, and its logarithm is straight in the unconstrained coordinate. It is continued that way.
"""

import math
from collections.abc import Callable

import numpy as np

from mapfit.hessian.density import Bounds
from mapfit.hessian.transforms import EXTREME, ElementwiseTransform, Kind, Transform
from mapfit.optimize.objective import Objective

# So many units in the last place from a bound, the slope keeps four digits even if the model rescales the parameter.
LAST_PLACES = 4096
# A limit matters if the log density there is within this of the centre's. Such a tail holds 1e-4 of the mass.
REACHED = 9.0
# The tail is straight to three digits if the limit is this far from the centre.
STRAIGHT = 7.0
# Nearly the smallest number that has all its digits.
TINY = 1e-300

type Formula = Callable[[np.ndarray], tuple[float, np.ndarray]]


def limits_reached(
    log_density: Callable[[np.ndarray], float], transform: Transform, bounds: Bounds, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The least and greatest x (n,) that still have digits, infinite where no tail gets there. None if none does."""
    bounds = bounds.of(transform.owners)
    links = ElementwiseTransform(bounds.lower, bounds.upper)
    is_linked = np.isin(transform.kinds, (Kind.LOG, Kind.LOGIT))
    least, most = np.full(len(centre), -np.inf), np.full(len(centre), np.inf)
    with np.errstate(all="ignore"):
        top = log_density(centre)
        for bound, inwards in ((bounds.lower, 1), (bounds.upper, -1)):
            limit = links.forward(bound + inwards * np.maximum(1 / EXTREME, LAST_PLACES * np.spacing(np.abs(bound))))
            is_least = links.increasing == (inwards > 0)
            for j in np.flatnonzero(is_linked & (np.where(is_least, centre - limit, limit - centre) > STRAIGHT)):
                if log_density(_with(centre, j, limit[j])) > top - REACHED:
                    side = least if is_least[j] else most
                    side[j] = limit[j]
    return (least, most) if np.isfinite([least, most]).any() else None


def continued(log_density: Formula, least: np.ndarray, most: np.ndarray) -> Formula:
    """A log density of x with its gradient, in which the tangent takes its place beyond the limits."""

    def formula(x: np.ndarray) -> tuple[float, np.ndarray]:
        within = np.minimum(np.maximum(x, least), most)
        value, gradient = log_density(within)
        return value + gradient @ (x - within), gradient

    return formula


def lost_shares(posterior: Objective, transform: Transform, bounds: Bounds, centre: np.ndarray) -> np.ndarray:
    """For the parameters (P,) without a coordinate of their own, roughly the share of the mass where each underflows.

    A density that is a power a - 1 of the parameter has about the share `TINY` ** a below `TINY`.
    """
    theta, top = transform.backward(centre), posterior.value(centre)
    shares = np.zeros(len(theta))
    for j in np.flatnonzero(transform.coupled & (bounds.lower == 0)):
        end, halfway = (transform.forward(_with(theta, j, small)) for small in (TINY, math.sqrt(TINY)))
        height = posterior.value(end) if np.isfinite([end, halfway]).all() else -math.inf
        if height > top - REACHED:
            shares[j] = np.exp(2 * np.fmin(height - posterior.value(halfway), 0))
    return shares


def _with(x: np.ndarray, position: int | np.integer, value: float) -> np.ndarray:
    return np.where(np.arange(len(x)) == position, value, x)
