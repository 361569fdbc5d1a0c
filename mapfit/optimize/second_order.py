"""Finishing a run: confirm a regular maximum in one evaluation, or find out what the point is instead."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN
from mapfit.optimize.curvature import curvature_change, hidden_noise, partition
from mapfit.optimize.directions import Direction, classify
from mapfit.optimize.line import LONG_MOVES, Improved
from mapfit.optimize.newton import PATIENCE, SPIKE_NOISE, Log, NewtonRun, escaping, is_spike, trust_region
from mapfit.optimize.nonsmooth import without_smoothness
from mapfit.optimize.objective import Objective, Restricted, rounding_noise
from mapfit.optimize.ridges import along_ridges

# A run that ran out of steps with a decrement above this was not creeping towards a limit.
UNFINISHED = 1e-2
# With less noise than this the gradient is exact, and the last Newton step is worth taking unchecked.
QUIET = 1e-6
# The variances must be right to this share, so that standard errors have a digit more than the manual states.
VARIANCE_ERROR = 2e-7
# Each probe that meets a better point starts the run again. So many in a row mean that it has no end.
MOST_RESUMPTIONS = 12


@dataclass(frozen=True)
class Solution:
    """The point `x` (n,) that was reached, with the value, gradient and Hessian there, and the path to it.

    `directions` are the ways in which a maximum is not regular. `cov_factor` is R, of shape (n, k), with R R' the
    covariance of x given the n - k coordinates that they name. `culprits` are the coordinates that were still moving,
    if the status is not ``"maximum"``. `competitors` are other maxima of nearly the same height, each with its value,
    highest first. `other_maxima` are the points of all the other local maxima that were met, however low or roughly
    located, relabellings included. The posterior needs them, since a low maximum can be wide.
    The Hessian was taken one short step before `x`, which may have changed the variances by the share `variance_error`.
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
    other_maxima: tuple[tuple[np.ndarray, float], ...] = ()
    variance_error: float = 0.0

    @property
    def regular(self) -> bool:
        """Whether it is a strict maximum, with a true curvature in every direction."""
        return self.status == "maximum" and not self.directions

    @property
    def unhindered(self) -> bool:
        """Whether it is a maximum that rests on no constraint. Only then does concavity make it the highest."""
        return self.status == "maximum" and all(x.kind != "active_constraint" for x in self.directions)


def check_second_order(objective: Objective, end: NewtonRun, log: Log) -> Solution:
    """What the end of a run is: a regular maximum, one with irregular directions, or none.

    The run is continued where it stalled on a constraint or a non-smooth point, or where a probe meets a better point.
    """
    for _ in range(MOST_RESUMPTIONS):
        if end.status in ("stalled", "out_of_iterations"):
            end = without_smoothness(objective, end, log)
        if end.status in ("invalid", "unbounded"):
            break
        if end.status in ("stationary", "stopped") and end.model.concave and end.noise < SPIKE_NOISE:
            rate = curvature_change(objective, end, end.model.cov_factor)
            if rate < math.inf:
                return _regular(objective, end, rate, log)
        if end.status == "stopped":
            end = trust_region(objective, end.x, PATIENCE, NEWTON_TOLERANCE, log, end.at).after(end.path)
            continue
        end = along_ridges(objective, end, log)
        if end.ridge_factor is not None:
            return _solution(end, end.ridge_factor)
        end = replace(end, noise=_measured_noise(objective, end))
        if is_spike(objective, end.path, end.value, end.noise) or escaping(objective, end.x, end.at).any():
            return failure(objective, replace(end, status="unbounded"))
        if end.noise > SPIKE_NOISE or (end.status == "out_of_iterations" and end.model.decrement > UNFINISHED):
            break
        end = _with_hidden_noise(objective, end, log)
        try:
            parts = partition(objective, end)
            directions = tuple(classify(objective, end, parts, log))
        except Improved as better:
            resumed = trust_region(objective, better.x, PATIENCE, NEWTON_TOLERANCE, log).after([*end.path, better.x])
            if resumed.status == "invalid":
                return _at_the_end_of_the_floats(objective, end, log)
            end = resumed
            continue
        # On a smooth objective, a run that seems to end at a non-smooth point has only failed.
        seems_nonsmooth = any(direction.kind == "nonsmooth" for direction in directions)
        if seems_nonsmooth and end.status != "stationary" and not objective.is_nonsmooth():
            break
        return _solution(end, parts.cov_factor, directions)
    return failure(objective, end)


def _at_the_end_of_the_floats(objective: Objective, end: NewtonRun, log: Log) -> Solution:
    """The solution where higher points have no derivatives. A limit may be approached too slowly to be reached."""
    receding = objective.exhausted(end.x) & (end.at.gradient * end.x > 0)
    if not receding.any() or receding.all():
        return failure(objective, end)
    rest = Restricted(objective, end.x, np.flatnonzero(~receding))
    run = trust_region(rest, end.x[rest.free], 0, log=log)
    if not (run.model.concave and run.model.decrement < UNFINISHED):
        return failure(objective, end)
    cov_factor = np.eye(len(end.x))[:, rest.free] @ run.model.cov_factor
    move = LONG_MOVES[0] * end.x * receding
    ray_point = end.x + move + cov_factor @ (cov_factor.T @ end.at.hessian @ move)
    positions = tuple(np.flatnonzero(receding).tolist())
    return _solution(end, cov_factor, (Direction("recession", positions, ray_point, cut_short=True),))


def _solution(end: NewtonRun, cov_factor: np.ndarray, directions: tuple[Direction, ...] = ()) -> Solution:
    return Solution(end.x, end.value, "maximum", cov_factor, end.at.gradient, end.at.hessian, end.path, directions)


def _measured_noise(objective: Objective, end: NewtonRun) -> float:
    # A coordinate with no gradient and no curvature can only show a jump, which is not noise.
    smooth = Restricted(objective, end.x, np.flatnonzero((end.at.gradient != 0) | (end.at.hessian.diagonal() != 0)))
    return rounding_noise(smooth, end.x[smooth.free], end.value)


def _with_hidden_noise(objective: Objective, end: NewtonRun, log: Log) -> NewtonRun:
    """The run with any `hidden_noise`, and with the Newton step that the noise kept it from taking."""
    noise = hidden_noise(objective, end)
    if noise <= end.noise:
        return end
    if end.status == "stalled" and end.model.concave and end.model.decrement < NOISE_MARGIN * noise:
        x = end.x + end.model.full_step
        closer = trust_region(objective, x, PATIENCE, NEWTON_TOLERANCE, log).after([*end.path, x])
        if closer.value > end.value - NOISE_MARGIN * noise and closer.model.decrement < end.model.decrement:
            end = closer
    return replace(end, noise=noise)


def _regular(objective: Objective, end: NewtonRun, rate: float, log: Log) -> Solution:
    """The solution at a regular maximum, whose curvature changes by the share `rate` over a standard error."""
    # Where the curvature changes quickly, even the last short step matters to the covariance.
    if rate * math.sqrt(end.model.decrement) > VARIANCE_ERROR:
        closer = trust_region(objective, end.x, 2, (VARIANCE_ERROR / rate) ** 2, log, end.at).after(end.path)
        if closer.model.concave:
            end = replace(closer, noise=max(closer.noise, end.noise))
    step = end.model.full_step if end.noise < QUIET else np.zeros(len(end.x))
    value = end.value + float(end.at.gradient @ step) / 2
    gradient = end.at.gradient + end.at.hessian @ step
    error = rate * math.sqrt(end.model.decrement) if end.noise < QUIET else 0.0
    factor = end.model.cov_factor
    return Solution(end.x + step, value, "maximum", factor, gradient, end.at.hessian, end.path, variance_error=error)


def failure(objective: Objective, end: NewtonRun) -> Solution:
    """The solution for a run that reached no maximum."""
    status: Literal["unbounded", "not_converged"] = "unbounded" if end.status == "unbounded" else "not_converged"
    moving = _unbounded_in(objective, end) if status == "unbounded" else np.ones(len(end.x), bool)
    culprits = tuple(np.flatnonzero(moving).tolist())
    no_factor = np.zeros((len(end.x), 0))
    return Solution(end.x, end.value, status, no_factor, end.at.gradient, end.at.hessian, end.path, culprits=culprits)


def _unbounded_in(objective: Objective, end: NewtonRun) -> np.ndarray:
    """The coordinates that ran out of floating point, or else those that went farthest, scales before others."""
    culprits = escaping(objective, end.x, end.at)
    if culprits.any():
        return culprits
    scales = objective.scales(end.x)
    travel = np.abs(end.x - end.path[0])
    if scales.any():
        travel = np.where(scales, np.maximum(travel, np.abs(end.x)), 0.0)
    return travel >= travel.max() / 2
