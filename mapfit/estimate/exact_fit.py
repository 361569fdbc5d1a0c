"""Recognises a response that its random effects fit exactly, before the integral over them is lost in rounding.

The likelihood then goes as s^-k in the scale s of the noise, where k counts the rows that the effects do not use up.
The integral can follow that only part of the way to zero. The rows alone, given the effects, can follow the rest.
"""

import math
from dataclasses import replace

import numpy as np

from mapfit.hessian.density import JointDensity
from mapfit.hessian.objective import TransformedDensity
from mapfit.marginal.density import MarginalDensity
from mapfit.optimize.newton import trust_region
from mapfit.optimize.objective import Restricted
from mapfit.optimize.second_order import failure

# These are ratios of the fitted values' size to the scale. From the first, an exact fit is worth testing for.
# At the second the integral still has digits, and it shrinks the effects by a share of only its inverse square.
# Residuals that are not felt at the third are rounding.
SUSPECT_RATIO = 1e3
SOLVED_RATIO = 1e7
EXACT_RATIO = 1e13
# A scale's logarithm moves by this at a time, and at most so often, which is enough for a variance.
LOG_STEP = math.log(10) / 2
MOST_STEPS = 30
# With one spare row, the gradient in the logarithm of a variance is a half.
LEAST_GRADIENT = 0.4
# The coefficients are solved for in at most this many steps, to a decrement that leaves residuals of rounding.
SOLVING_STEPS = 6
SOLVED = (SOLVED_RATIO / EXACT_RATIO) ** 2


class FittedExactly(Exception):
    """Ends a search with the `solution` that the likelihood grows without limit from `x`, as a `scale` collapses."""

    def __init__(self, objective: TransformedDensity, x: np.ndarray, scale: int) -> None:
        stopped = failure(objective, trust_region(objective, x, 0))
        self.solution = replace(stopped, status="unbounded", culprits=(scale,))


def exact_fit(objective: TransformedDensity, x: np.ndarray, scale: int, sign: float) -> np.ndarray | None:
    """A point near `x` with every row of a response fitted exactly, as coordinate `scale` moves by `sign`, or None."""
    density, transform = objective.density, objective.transform
    assert isinstance(density, MarginalDensity)
    marginal, rows = density.marginal, density.marginal.joint.only("likelihood")
    step = sign * LOG_STEP * (np.arange(len(x)) == scale)

    def joined(x: np.ndarray, point: np.ndarray) -> np.ndarray:
        """The joint vector `point`, with the scale that `x` has."""
        point = point.copy()
        point[marginal.others[transform.owners[scale]]] = transform.backward(x)[transform.owners[scale]]
        return point

    def collapsed(x: np.ndarray, point: np.ndarray, ratio: float) -> np.ndarray | None:
        ladder = (x + count * step for count in range(MOST_STEPS))
        return next((rung for rung in ladder if _ratio(rows, joined(rung, point)) > ratio / 2), None)

    mode = marginal.mode(transform.backward(x))
    if mode is None or not _ratio(rows, mode.point) > SUSPECT_RATIO:
        return None
    near = collapsed(x, mode.point, SOLVED_RATIO)
    if near is None:
        return None
    if not transform.scales.all():
        part = Restricted(objective, near, np.flatnonzero(~transform.scales))
        near = part.lift(trust_region(part, near[part.free], SOLVING_STEPS, SOLVED).x)
    mode = marginal.mode(transform.backward(near))
    if mode is None or not sign * objective.evaluate(near, 1).gradient[scale] > LEAST_GRADIENT:
        return None
    far = collapsed(near, mode.point, EXACT_RATIO)
    if far is None:
        return None
    before, after = joined(far - step, mode.point), joined(far, mode.point)
    is_exact = any((term.function.values(after) > term.function.values(before)).all() for term in rows.terms)
    return near if is_exact else None


def _ratio(rows: JointDensity, point: np.ndarray) -> float:
    """The size of the fitted values over the scale of the noise, from the curvature as the whole `point` grows."""
    curvature = rows.evaluate(point, 2, point[:, None]).hessian.item()
    return math.sqrt(abs(curvature) / rows.longest_term)
