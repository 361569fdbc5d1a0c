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
# maximum is next to a bound, or on a sharply curved ridge. Along a direction that is flat or diverges, the
# standard error is so vast that neither is.
PROBES = (1e-3, 1e-5)
# The share by which the gradient may then miss its prediction.
AGREEMENT = 0.05
# A first sorting of single coordinates only has to tell a curvature from none.
ROUGH_AGREEMENT = 0.5
# Rounding may move a gradient, in standard errors, by this many times the noise of the value.
GRADIENT_NOISE = 5
# Hidden rounding is measured at this many points along a probe, so that one jump cannot move the median.
NOISE_POINTS = 11


def _probes(end: NewtonRun) -> list[float]:
    """The lengths to probe, longest first. None is shorter than it takes to show through the rounding noise."""
    least = min(NOISE_MARGIN * end.noise, 3 * end.noise**0.5)
    return sorted({max(probe, least) for probe in PROBES}, reverse=True)


def curvature_change(objective: Objective, end: NewtonRun, directions: np.ndarray) -> float:
    """By what share the curvature changes over a standard error, along `directions` B (n, k) with B'HB = -I.

    All are probed in one move m, after which B'g should have changed by -m. The result is infinite unless it has:
    that is, unless the directions are stationary and truly curved.
    """
    gradient = end.at.gradient @ directions
    for probe in _probes(end):
        if np.abs(gradient).max() > probe:
            break
        # Uphill, since that is the side on which a likelihood that diverges has no curvature left.
        move = np.where(gradient < 0, -probe, probe)
        there = objective.evaluate(end.x + directions @ move, 1)
        if not there.finite:
            continue
        gradient_miss = np.abs((there.gradient @ directions - gradient) / move + 1).max()
        loss = move @ move / 2
        value_miss = abs(there.value - end.value - gradient @ move + loss)
        rounding = min(GRADIENT_NOISE * end.noise / probe, ROUGH_AGREEMENT)
        if gradient_miss < AGREEMENT + rounding and value_miss < loss / 4 + NOISE_MARGIN * end.noise:
            return 2 * gradient_miss / probe
    return math.inf


def hidden_noise(objective: Objective, end: NewtonRun) -> float:
    """The rounding error of the value over the length of a probe, or 0 if no coordinate is truly curved.

    Where large terms cancel, the value moves in stairs that are too wide for `rounding_noise` to see. If the gradient
    shows that the objective is quadratic along a move, the third differences of the value there are all rounding.
    """
    curvatures = -end.at.hessian.diagonal()
    curved = curvatures > 0
    curved[_uncurved(objective, end, np.flatnonzero(curved))] = False
    if not curved.any():
        return 0.0
    move = np.zeros(len(end.x))
    move[curved] = np.where(end.at.gradient[curved] < 0, -PROBES[0], PROBES[0]) / np.sqrt(curvatures[curved])
    there = objective.evaluate(end.x + move, 1)
    miss = (there.gradient - end.at.gradient - end.at.hessian @ move)[curved] / (curvatures * move)[curved]
    if not (np.abs(miss) < AGREEMENT).all():
        return 0.0
    values = [objective.value(end.x + share * move) for share in np.linspace(0, 1, NOISE_POINTS)]
    noise = float(np.median(np.abs(np.diff(values, 3)))) / 2
    return noise if math.isfinite(noise) else 0.0


def predicts(objective: Objective, end: NewtonRun, directions: np.ndarray) -> bool:
    """Whether `directions` (n, k) of unit curvature are stationary and truly curved."""
    return curvature_change(objective, end, directions) < math.inf


@dataclass
class Partition:
    """The k well `determined` coordinates, and the `degenerate` others.

    `cov_factor` (n, k) is a factor of the covariance given the degenerate ones. `curved_alone` masks the coordinates
    that have a true curvature when all others are fixed.
    """

    determined: list[int]
    cov_factor: np.ndarray
    degenerate: list[int]
    curved_alone: np.ndarray

    def following(self, end: NewtonRun, positions: list[int]) -> np.ndarray:
        """Unit moves of some coordinates, as columns, with the determined ones following to stay at their best."""
        directions = self.cov_factor @ (self.cov_factor.T @ end.at.hessian[:, positions])
        directions[positions, range(len(positions))] += 1.0
        return directions


def partition(objective: Objective, end: NewtonRun) -> Partition:
    """Take coordinates as determined for as long as the curvature stays true, many at a time where it does."""
    alone = end.at.hessian.diagonal() < 0
    alone[_uncurved(objective, end, np.flatnonzero(alone))] = False
    result = Partition([], np.zeros((len(end.x), 0)), np.flatnonzero(~alone).tolist(), alone)
    pending = [np.flatnonzero(alone).tolist()]
    while pending:
        batch = pending.pop()
        if not batch:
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
    gradient = end.at.gradient[group]
    hessian = end.at.hessian[np.ix_(group, group)]
    scale = np.sqrt(-hessian.diagonal())
    move = np.where(gradient < 0, -1.0, 1.0) * _probes(end)[-1] / scale
    x = end.x.copy()
    x[group] += move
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
    curvature = -directions.T @ end.at.hessian @ directions
    least = ILL_CONDITIONED
    if len(batch) == 1 and curvature.item() < least:
        curvature = -objective.evaluate(end.x, 2, directions).hessian
        least = NO_CURVATURE
    factor, failed = lapack.dpotrf(curvature, lower=True)
    if failed or not factor.diagonal().min() ** 2 > least:
        return None
    return directions @ lapack.dtrtri(factor, lower=True)[0].T
