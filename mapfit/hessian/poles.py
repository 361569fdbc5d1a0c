"""Recognises a pole of the priors from nearby, so that a search need not follow it to the end of floating point."""

import math

import numpy as np

from mapfit.hessian.protocols import LogDensity
from mapfit.optimize.newton import UNBOUNDED_GRADIENT

# A parameter has collapsed if its distance from a bound is under this share of what it was at the start,
COLLAPSED = 1e-7
# or under one of these shares of the largest in its variable, which has the same units. The probe then decides.
COLLAPSED_BESIDE_OTHERS = (1e-7, 1e-4, 1e-2)
# The probe shrinks those distances by this factor, twice.
SHRINKAGE = 1e-2
# The gains of a power law over those two moves agree to this share.
SAME_GAIN = 1e-2


def on_a_pole(density: LogDensity, theta: np.ndarray, free: np.ndarray) -> np.ndarray:
    """A mask (p,) of the `free` parameters that have collapsed onto a pole of the priors, which the data do not oppose.

    Near a pole the density goes as d^-k in the distance d, so each shrinkage of d gains the same. Several parameters
    may have to shrink together, as a row of a Cholesky factor does. The pole is at a bound, or else at zero.
    """
    none = np.zeros(len(theta), bool)
    if not density.priors.terms:
        return none
    offsets, start = theta - nearest_edges(density, theta), density.problem.start
    variables = density.problem.layout.columns.values()
    initial, at_start = start - nearest_edges(density, start), np.zeros(len(theta))
    for columns in variables:
        at_start[columns] = np.abs(initial[columns]).max(initial=0.0)
        largest = np.abs(offsets[columns]).max(initial=0.0)
        if columns.size > 1:  # all of them may be collapsing together
            largest = max(largest, np.abs(initial[columns]).max())
        for share in COLLAPSED_BESIDE_OTHERS:
            collapsed = none.copy()
            collapsed[columns] = free[columns] & (np.abs(offsets[columns]) < share * largest)
            if collapsed.any() and _is_pole(density, theta, offsets * collapsed):
                return collapsed
    collapsed = free & (np.abs(offsets) < COLLAPSED * at_start)
    return collapsed if collapsed.any() and _is_pole(density, theta, offsets * collapsed) else none


def nearest_edges(density: LogDensity, theta: np.ndarray) -> np.ndarray:
    """The nearer bound of each parameter, or zero for one that has none, (p,)."""
    lower, upper = density.bounds.lower, density.bounds.upper
    nearest = np.where(theta - lower < upper - theta, lower, upper)
    return np.where(np.isfinite(nearest), nearest, 0.0)


def _is_pole(density: LogDensity, theta: np.ndarray, offsets: np.ndarray) -> bool:
    points = [theta - offsets + offsets * SHRINKAGE**power for power in range(3)]
    first, second = np.diff([density.priors.evaluate(point, 0).value for point in points])
    if not (first > -UNBOUNDED_GRADIENT * math.log(SHRINKAGE) and abs(second - first) < SAME_GAIN * first):
        return False
    before, after = (density.likelihood.evaluate(point, 0).value for point in (points[0], points[-1]))
    return abs(after - before) < SAME_GAIN * first
