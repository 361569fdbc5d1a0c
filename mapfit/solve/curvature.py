"""Which coordinates have a curvature that describes the objective.

No eigenvalue decides this. The curvature predicts what a small move does, and the move is made.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from mapfit.solve.newton import Climb, Log, climb
from mapfit.solve.objective import Objective, Restricted
from mapfit.solve.quadratic import ILL_CONDITIONED, NO_CURVATURE

# A move of this many standard errors is local for any regular likelihood. Along a direction that is
# flat or runs off, the standard error is so vast that the move is anything but local.
PROBE = 1e-3
# The share by which the gradient may then miss its prediction.
AGREEMENT = 0.05


def predicts(objective: Objective, end: Climb, directions: np.ndarray) -> bool:
    """Whether directions of unit curvature, all probed in one move, are stationary and truly curved."""
    slopes = end.at.gradient @ directions
    if np.abs(slopes).max() > max(PROBE * AGREEMENT, 10 * math.sqrt(end.noise)):
        return False
    # Uphill, since that is the side on which a likelihood that runs off has no curvature left.
    move = np.where(slopes < 0, -1.0, 1.0) * max(PROBE, 100 * math.sqrt(end.noise) if end.noise > 1e-8 else 0.0)
    there = objective.evaluate(end.x + directions @ move, 1)
    if not there.finite:
        return False
    promised = slopes @ move - move @ move / 2
    return bool(
        np.abs((there.gradient @ directions - slopes) / move + 1).max() < AGREEMENT
        and abs(there.value - end.value - promised) < abs(promised) / 4 + 100 * end.noise
    )


def best_given(objective: Objective, x: np.ndarray, free: np.ndarray, log: Log) -> tuple[np.ndarray, float]:
    """The maximum over the `free` coordinates, from `x`."""
    if not len(free):
        return x, objective.value(x)
    part = Restricted(objective, x, free)
    end = climb(part, x[free], 60, 1e-12, log)
    return part.whole(end.x), end.value


@dataclass
class Split:
    """The `sound` coordinates, a factor `root` of their covariance given the others, and those others."""

    sound: list[int]
    root: np.ndarray
    doubtful: list[int]
    curved_alone: np.ndarray  # which coordinates have a true curvature when all others are held

    def following(self, end: Climb, positions: list[int]) -> np.ndarray:
        """Unit moves of some coordinates, with the sound ones following to stay at their best."""
        directions = self.root @ (self.root.T @ end.at.hessian[:, positions])
        directions[positions, range(len(positions))] += 1.0
        return directions


def split(objective: Objective, end: Climb, log: Log) -> Split:
    """Take on coordinates for as long as the curvature stays true, many at a time where it does."""
    alone = _curved_alone(objective, end)
    result = Split([], np.zeros((len(end.x), 0)), [], alone)
    pending = [[int(j)] for j in np.flatnonzero(~alone)[::-1]] + [np.flatnonzero(alone).tolist()]
    while pending:
        if not (batch := pending.pop()):
            continue
        directions = _whitened(objective, end, result.following(end, batch), batch)
        if directions is not None and (
            predicts(objective, end, directions)
            or (len(batch) == 1 and _profile_agrees(objective, end, directions[:, 0], result.sound, log))
        ):
            result.sound += batch
            result.root = np.hstack([result.root, directions])
        elif len(batch) == 1:
            result.doubtful += batch
        else:
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return result


def _curved_alone(objective: Objective, end: Climb) -> np.ndarray:
    gradient, hessian = end.at.gradient, end.at.hessian
    alone = hessian.diagonal() < 0
    scale = np.sqrt(np.abs(hessian.diagonal()))

    def failures(group: np.ndarray) -> list[int]:
        move = np.zeros(len(scale))
        move[group] = np.where(gradient[group] < 0, -PROBE, PROBE) / scale[group] / math.sqrt(len(group))
        there = objective.evaluate(end.x + move, 1)
        miss = np.abs((there.gradient - gradient - hessian @ move)[group] / move[group] / scale[group] ** 2)
        if there.finite and (miss < 0.5).all():
            return []
        if len(group) == 1:
            return [group[0]]
        return failures(group[: len(group) // 2]) + failures(group[len(group) // 2 :])

    if alone.any():
        alone[failures(np.flatnonzero(alone))] = False
    return alone


def _whitened(objective: Objective, end: Climb, directions: np.ndarray, batch: list[int]) -> np.ndarray | None:
    """The directions scaled to unit curvature, or None if they have none that can be relied on."""
    own = -end.at.hessian.diagonal()[batch]
    if not (own > 0).all():
        return None
    directions = directions / np.sqrt(own)
    curvature, least = -directions.T @ end.at.hessian @ directions, ILL_CONDITIONED
    if len(batch) == 1 and curvature.item() < least:
        curvature, least = -objective.evaluate(end.x, 2, directions).hessian, NO_CURVATURE
    factor, failed = lapack.dpotrf(curvature, lower=True)
    if failed or not factor.diagonal().min() ** 2 > least:
        return None
    return directions @ lapack.dtrtri(factor, lower=True)[0].T


def _profile_agrees(objective: Objective, end: Climb, direction: np.ndarray, sound: list[int], log: Log) -> bool:
    """The slower test, for a ridge that bends: move, maximise again, and compare the loss."""
    slope = end.at.gradient @ direction
    distance = max(0.03, 10 * math.sqrt(end.noise))
    if abs(slope) > distance / 10:
        return False
    for move in (math.copysign(distance, slope), -math.copysign(distance, slope)):
        expected, there = move**2 / 2 - slope * move, end.x + move * direction
        loss = end.value - objective.value(there)
        if loss > 2 * expected:
            loss = end.value - best_given(objective, there, np.array(sound, int), log)[1]
        if not expected / 2 < loss < 2 * expected:
            return False
    return True
