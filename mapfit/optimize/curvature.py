"""Which coordinates have a curvature that describes the objective.

No eigenvalue decides this. The curvature predicts what a small move does, and the move is made. If the
prediction holds over a distance well beyond Newton's step, there is a strict maximum within it.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from mapfit.numerics.tolerances import NOISE_MARGIN
from mapfit.optimize.newton import NewtonRun
from mapfit.optimize.objective import Objective
from mapfit.optimize.subproblem import ILL_CONDITIONED, NO_CURVATURE

# Moves in standard errors. The first is local for nearly any regular likelihood, and the second for one whose
# maximum is next to an edge, or on a sharply bent ridge. Along a direction that is flat or runs off, the
# standard error is so vast that neither is.
PROBES = (1e-3, 1e-5)
# The share by which the gradient may then miss its prediction.
AGREEMENT = 0.05
# A first sorting of single coordinates only has to tell a curvature from none.
ROUGH_AGREEMENT = 0.5


def _probes(end: NewtonRun) -> list[float]:
    """No shorter than it takes to show through the rounding noise."""
    least = min(NOISE_MARGIN * end.noise, 3 * end.noise**0.5)
    return sorted({max(probe, least) for probe in PROBES}, reverse=True)


def bending(objective: Objective, end: NewtonRun, directions: np.ndarray) -> float:
    """By what share the curvature changes over a standard error, along directions of unit curvature.

    All are probed in one move. The result is infinite unless they are stationary and truly curved.
    """
    slopes = end.at.gradient @ directions
    for probe in _probes(end):
        if np.abs(slopes).max() > probe:
            break
        # Uphill, since that is the side on which a likelihood that runs off has no curvature left.
        move = np.where(slopes < 0, -probe, probe)
        if not (there := objective.evaluate(end.x + directions @ move, 1)).finite:
            continue
        miss = np.abs((there.gradient @ directions - slopes) / move + 1).max()
        loss, surprise = move @ move / 2, there.value - end.value - slopes @ move + move @ move / 2
        blurred = min(5 * end.noise / probe, ROUGH_AGREEMENT)
        if miss < AGREEMENT + blurred and abs(surprise) < loss / 4 + NOISE_MARGIN * end.noise:
            return 2 * miss / probe
    return math.inf


def predicts(objective: Objective, end: NewtonRun, directions: np.ndarray) -> bool:
    """Whether directions of unit curvature are stationary and truly curved."""
    return bending(objective, end, directions) < math.inf


@dataclass
class Split:
    """The `determined` coordinates, a factor `cov_factor` of their covariance given the others, and those others."""

    determined: list[int]
    cov_factor: np.ndarray
    degenerate: list[int]
    curved_alone: np.ndarray  # which coordinates have a true curvature when all others are held

    def following(self, end: NewtonRun, positions: list[int]) -> np.ndarray:
        """Unit moves of some coordinates, with the sound ones following to stay at their best."""
        directions = self.cov_factor @ (self.cov_factor.T @ end.at.hessian[:, positions])
        directions[positions, range(len(positions))] += 1.0
        return directions


def split(objective: Objective, end: NewtonRun) -> Split:
    """Take on coordinates for as long as the curvature stays true, many at a time where it does."""
    alone = end.at.hessian.diagonal() < 0
    alone[_uncurved(objective, end, np.flatnonzero(alone))] = False
    result = Split([], np.zeros((len(end.x), 0)), np.flatnonzero(~alone).tolist(), alone)
    pending = [np.flatnonzero(alone).tolist()]
    while pending:
        if not (batch := pending.pop()):
            continue
        directions = _whitened(objective, end, result.following(end, batch), batch)
        if directions is not None and predicts(objective, end, directions):
            result.determined += batch
            result.cov_factor = np.hstack([result.cov_factor, directions])
        elif len(batch) == 1:
            result.degenerate += batch
        else:
            pending += [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
    return result


def _uncurved(objective: Objective, end: NewtonRun, group: np.ndarray) -> list[int]:
    """Those of a group of coordinates whose own curvature is false, found by halving the group."""
    if not len(group):
        return []
    gradient, hessian = end.at.gradient[group], end.at.hessian[np.ix_(group, group)]
    scale, x = np.sqrt(-hessian.diagonal()), end.x.copy()
    x[group] += (move := np.where(gradient < 0, -1.0, 1.0) * _probes(end)[-1] / scale)
    there = objective.evaluate(x, 1)
    miss = np.abs((there.gradient[group] - gradient - hessian @ move) / move / scale**2)
    if there.finite and (miss < ROUGH_AGREEMENT).all():
        return []
    if len(group) == 1:
        return [group[0]]
    return [j for half in np.array_split(group, 2) for j in _uncurved(objective, end, half)]


def _whitened(objective: Objective, end: NewtonRun, directions: np.ndarray, batch: list[int]) -> np.ndarray | None:
    """The directions scaled to unit curvature, or None if they have none that can be relied on."""
    directions = directions / np.sqrt(-end.at.hessian.diagonal()[batch])
    curvature, least = -directions.T @ end.at.hessian @ directions, ILL_CONDITIONED
    if len(batch) == 1 and curvature.item() < least:
        curvature, least = -objective.evaluate(end.x, 2, directions).hessian, NO_CURVATURE
    factor, failed = lapack.dpotrf(curvature, lower=True)
    if failed or not factor.diagonal().min() ** 2 > least:
        return None
    return directions @ lapack.dtrtri(factor, lower=True)[0].T
