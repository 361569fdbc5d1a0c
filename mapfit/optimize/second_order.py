"""Finishing a climb: confirm an ordinary maximum in one evaluation, or find out what the point is instead."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.curvature import bending, split
from mapfit.optimize.directions import Direction, classify
from mapfit.optimize.line import Improved
from mapfit.optimize.newton import PATIENCE, SPIKE, Log, NewtonRun, escaping, trust_region
from mapfit.optimize.nonsmooth import without_smoothness
from mapfit.optimize.objective import Objective, Restricted, rounding_noise

# A climb that ran out of steps while it promised this much was not crawling towards a limit.
UNFINISHED = 1e-2
# With less noise than this the gradient is exact, and the last Newton step is worth taking unchecked.
QUIET = 1e-6
# The variances must be right to this share, so that standard errors have a digit more than is promised.
VARIANCE_ERROR = 2e-7
# Each probe that meets a better point starts the climb again. So many in a row mean it has no end.
MOST_RESUMPTIONS = 12


@dataclass(frozen=True)
class Solution:
    """The point reached. ``root @ root.T`` is its covariance, given the positions that `directions` name.

    `culprits` are the coordinates that were still moving, if the status is not ``"maximum"``.
    `competitors` are other maxima of nearly the same height, each with its value, highest first.
    """

    x: np.ndarray
    value: float
    status: Literal["maximum", "not_converged", "unbounded"]
    cov_factor: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    path: list[np.ndarray]
    directions: tuple[Direction, ...] = ()
    culprits: tuple[int, ...] = ()
    competitors: tuple[tuple[np.ndarray, float], ...] = ()
    noise: float = 0.0  # the rounding error of `value`, where it has been measured

    @property
    def regular(self) -> bool:
        return self.status == "maximum" and not self.directions


def check_second_order(objective: Objective, end: NewtonRun, log: Log) -> Solution:
    for _ in range(MOST_RESUMPTIONS):
        if end.status in ("stalled", "out_of_iterations"):
            end = without_smoothness(objective, end, log)
        if end.status in ("invalid", "unbounded"):
            break
        if (rate := _bending(objective, end)) < math.inf:
            return _ordinary(objective, end, rate, log)
        if end.status == "stopped":
            end = trust_region(objective, end.x, PATIENCE, NEWTON_TOLERANCE, log, end.at).after(end.path)
            continue
        # A coordinate with no slope and no curvature can only show a step, which is not noise.
        smooth = Restricted(objective, end.x, np.flatnonzero((end.at.gradient != 0) | (end.at.hessian.diagonal() != 0)))
        end = replace(end, noise=rounding_noise(smooth, end.x[smooth.free], end.value))
        if end.noise > SPIKE or escaping(objective, end.x, end.at).any():
            return failure(objective, replace(end, status="unbounded"))
        if end.status == "out_of_iterations" and end.model.decrement > UNFINISHED:
            break
        parts = split(objective, end)
        try:
            directions = tuple(classify(objective, end, parts, log))
        except Improved as better:
            end = trust_region(objective, better.x, PATIENCE, NEWTON_TOLERANCE, log).after([*end.path, better.x])
            continue
        # A smooth objective has no corners, so a climb that seems to end at one has only failed.
        if (
            any(d.kind == "nonsmooth" for d in directions)
            and end.status != "stationary"
            and not objective.is_nonsmooth()
        ):
            break
        return Solution(
            end.x, end.value, "maximum", parts.cov_factor, end.at.gradient, end.at.hessian, end.path, directions
        )
    return failure(objective, end)


def _bending(objective: Objective, end: NewtonRun) -> float:
    arrived = end.status in ("stationary", "stopped") and end.model.concave and end.noise < SPIKE
    return bending(objective, end, end.model.cov_factor) if arrived else math.inf


def _ordinary(objective: Objective, end: NewtonRun, bending: float, log: Log) -> Solution:
    """Where the curvature changes quickly, even the last short step matters to the covariance."""
    if bending * math.sqrt(end.model.decrement) > VARIANCE_ERROR:
        closer = trust_region(objective, end.x, 2, (VARIANCE_ERROR / bending) ** 2, log, end.at).after(end.path)
        end = replace(closer, noise=max(closer.noise, end.noise)) if closer.model.concave else end
    step = end.model.full_step * (end.noise < QUIET)
    value, gradient = end.value + float(end.at.gradient @ step) / 2, end.at.gradient + end.at.hessian @ step
    return Solution(end.x + step, value, "maximum", end.model.cov_factor, gradient, end.at.hessian, end.path)


def failure(objective: Objective, end: NewtonRun) -> Solution:
    """The solution for a climb that reached no maximum."""
    status: Literal["unbounded", "not_converged"] = "unbounded" if end.status == "unbounded" else "not_converged"
    culprits = _unbounded_in(objective, end) if status == "unbounded" else np.ones(len(end.x), bool)
    positions, no_root = tuple(np.flatnonzero(culprits).tolist()), np.zeros((len(end.x), 0))
    return Solution(end.x, end.value, status, no_root, end.at.gradient, end.at.hessian, end.path, (), positions)


def _unbounded_in(objective: Objective, end: NewtonRun) -> np.ndarray:
    """The coordinates that ran out of floating point, or else those that went farthest, scales before others."""
    if (culprits := escaping(objective, end.x, end.at)).any():
        return culprits
    scales, travel = objective.scales(end.x), np.abs(end.x - end.path[0])
    if scales.any():
        travel = np.where(scales, np.maximum(travel, np.abs(end.x)), 0.0)
    return travel >= travel.max() / 2
