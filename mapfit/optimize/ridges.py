"""Confirming a maximum on a ridge that bends too sharply for any straight probe.

A period and a phase make one if time is counted from long ago. A straight move that is long enough to show through the
rounding has already left such a ridge, and the least gradient across it spoils the Hessian along it. So the ridge is
followed, and its curvature is read from the values on it.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from mapfit.numerics.tolerances import NOISE_MARGIN, PROFILE_TOLERANCE, SAME_ON_LINE
from mapfit.optimize.curvature import AGREEMENT, Partition
from mapfit.optimize.line import Improved
from mapfit.optimize.newton import Log, NewtonRun, trust_region
from mapfit.optimize.objective import Objective, Restricted
from mapfit.optimize.subproblem import ILL_CONDITIONED, NO_CURVATURE

# Moves along a ridge, in rough standard errors. Each shows the bend for the next.
RIDGE_MOVES = 1e-3 * 3.0 ** np.arange(10)
# The curvature is read from the first move that loses this much, or more if rounding requires, and from half of it.
RIDGE_LOSS = 1e-3
# Each point on the ridge is sought from a start that is close to it.
RIDGE_ITERATIONS = 10


def with_bent_ridges(objective: Objective, end: NewtonRun, parts: Partition, log: Log) -> Partition:
    """The partition in which a coordinate is also determined if its profile is a parabola with its top at `end`.

    It stops at the first that is not, which bounds the cost. Raises `Improved` if a top is elsewhere.
    """
    for j in parts.degenerate:
        direction = _unit_tangent(objective, end, parts, j, log)
        if direction is None:
            break
        others = [k for k in parts.degenerate if k != j]
        parts = Partition([*parts.determined, j], np.hstack([parts.cov_factor, direction]), others, parts.curved_alone)
    return parts


def _unit_tangent(objective: Objective, end: NewtonRun, parts: Partition, j: int, log: Log) -> np.ndarray | None:
    """The tangent (n, 1) of coordinate j's ridge, one standard error long, or None if the ridge has no regular top."""
    if not parts.curved_alone[j] or not parts.determined or objective.is_nonsmooth():
        return None
    tangent = parts.following(end, [j]) / math.sqrt(-end.at.hessian[j, j])
    rough = abs(objective.evaluate(end.x, 2, tangent).hessian.item())
    if not NO_CURVATURE < rough < ILL_CONDITIONED:
        return None
    tangent = tangent / math.sqrt(rough)
    no_loss = max(SAME_ON_LINE, NOISE_MARGIN * end.noise)
    ridge = _Ridge(objective, end, tangent[:, 0], np.array(parts.determined), no_loss, log)
    enough = max(RIDGE_LOSS, 4 * no_loss)
    t = next((t for t in RIDGE_MOVES if not ridge.loss(t) + ridge.loss(-t) < 2 * enough), None)
    if t is None:
        return None
    # The loss at t is c t^2 / 2 - g t, with the same curvature c at both lengths of move.
    curvature = (ridge.loss(t) + ridge.loss(-t)) / t**2
    nearer = (ridge.loss(t / 2) + ridge.loss(-t / 2)) / (t / 2) ** 2
    if not abs(nearer - curvature) < AGREEMENT * curvature < math.inf:
        return None
    top = (ridge.loss(-t / 2) - ridge.loss(t / 2)) / (t * curvature)
    if curvature * top**2 / 2 <= no_loss:
        return tangent / math.sqrt(curvature)
    if ridge.loss(top) < 0:
        raise Improved(ridge.points[top])
    return None


@dataclass
class _Ridge:
    """The objective at ``end.x + t * tangent``, with the `free` coordinates maximised to within `no_loss`.

    They start on the parabola through the nearest of the `points` so far. Unlike a `Line`, it never starts from that
    point itself, from where a periodic objective would lead to the next ridge.
    """

    objective: Objective
    end: NewtonRun
    tangent: np.ndarray
    free: np.ndarray
    no_loss: float
    log: Log
    points: dict[float, np.ndarray] = field(default_factory=dict)
    _losses: dict[float, float] = field(default_factory=dict)

    def loss(self, t: float) -> float:
        """How far the ridge at `t` is below the end of the run, or infinity if it is lost."""
        if t not in self._losses:
            start = self.end.x + t * self.tangent
            if self.points:
                known = min(self.points, key=lambda known: abs(known - t))
                start += (t / known) ** 2 * (self.points[known] - self.end.x - known * self.tangent)
            part = Restricted(self.objective, start, self.free)
            run = trust_region(part, start[self.free], RIDGE_ITERATIONS, PROFILE_TOLERANCE, self.log)
            on_ridge = run.model.concave and run.model.decrement < self.no_loss
            self.points[t] = part.lift(run.x)
            self._losses[t] = self.end.value - run.value if on_ridge else math.inf
        return self._losses[t]
