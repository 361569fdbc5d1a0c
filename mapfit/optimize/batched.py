"""Newton's method on many small problems at once. One that needs more than a shorter step is left unanswered."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mapfit.numerics.tolerances import SAME_MAXIMUM
from mapfit.optimize.curvature import AGREEMENT, PROBES

# A regular problem needs three to seven steps. One that diverges gains a factor of e a step, so it never passes.
MOST_STEPS = 12
# A problem whose curvature in some direction is below this, where 1 is expected, may be flat along it.
LEAST_CURVATURE = 1e-3

# From m points (m, k), the numbers (m,) of the problems that they belong to, and an order, to the values (m,), and at
# order 2 the gradients (m, k) and the Hessians (m, k, k).
type BatchedObjective = Callable[[np.ndarray, np.ndarray, int], list[np.ndarray]]


class Maxima(NamedTuple):
    """`points` (m, k), `values` (m,) and the inverses (m, k, k) of minus the Hessians, or NaN where unanswered."""

    points: np.ndarray
    values: np.ndarray
    covariances: np.ndarray


def batched_newton(evaluate: BatchedObjective, count: int, width: int, tolerance: float) -> Maxima:
    """The maxima of `count` functions of `width` coordinates, in which each has a Hessian near -I. All start at zero.

    Each takes steps (-H)^-1 g until the decrement g'(-H)^-1 g is below `tolerance`. Half of a step is taken back if the
    function falls, or is not clearly concave where it ends.
    """
    found = Maxima(np.full((count, width), np.nan), np.full(count, np.nan), np.full((count, width, width), np.nan))
    members = np.arange(count)
    points = np.zeros((count, width))
    steps = np.zeros((count, width))
    highest = np.full(count, -np.inf)
    for _ in range(MOST_STEPS):
        values, gradients, hessians = evaluate(points, members, 2)
        covariances = inverses(-hessians)
        newton = np.einsum("mij,mj->mi", covariances, gradients)
        decrements = np.einsum("mi,mi->m", newton, gradients)
        # The trace of the inverse is at least the inverse of the least curvature.
        is_concave = np.einsum("mii->m", covariances) < width / LEAST_CURVATURE
        accepted = is_concave & np.isfinite(values + decrements) & (values > highest - SAME_MAXIMUM)
        highest = np.where(accepted, values, highest)
        steps = np.where(accepted[:, None], newton, steps / 2)
        points = np.where(accepted[:, None], points + steps, points - steps)
        converged = accepted & (decrements < tolerance)
        for whole, part in zip(found, (points, values, covariances), strict=True):
            whole[members[converged]] = part[converged]
        going = ~converged & (highest > -np.inf)
        if not going.any():
            break
        members, points, steps, highest = members[going], points[going], steps[going], highest[going]
    return found


def probes_around(maxima: Maxima) -> np.ndarray:
    """A short move (m, k) from each maximum. Its parts are unequal, so that it runs along no simple constraint."""
    width = maxima.points.shape[1]
    return PROBES[0] * np.sqrt(np.arange(2, width + 2) / (width + 1) * np.einsum("mii->mi", maxima.covariances))


def are_truly_curved(evaluate: BatchedObjective, maxima: Maxima) -> np.ndarray:
    """Which functions fall as their curvature predicts, on both sides of their maxima. See `curvature_change`."""
    moves = probes_around(maxima)
    losses = np.einsum("mi,mij,mj->m", moves, inverses(maxima.covariances), moves) / 2
    members = np.arange(len(moves))
    ends = np.array([evaluate(maxima.points + side * moves, members, 0)[0] for side in (-1, 1)])
    return (np.abs(maxima.values - ends - losses) < AGREEMENT * losses).all(axis=0)


def inverses(matrices: np.ndarray) -> np.ndarray:
    """The inverse of each of m symmetric matrices, (m, k, k), or NaN unless it is positive definite.

    NumPy's routines raise an error for all if one fails. This is the sweep operator (Goodnight 1979, The American
    Statistician 33, 149-158), whose pivots are the squares of those of Cholesky's factorisation.
    """
    swept = np.moveaxis(matrices, 0, -1).copy()  # the long axis comes last
    for j in range(len(swept)):
        pivot = np.where(swept[j, j] > 0, swept[j, j], np.nan)
        column = swept[j] / pivot
        swept -= swept[j][:, None] * column
        swept[j] = swept[:, j] = column
        swept[j, j] = -1 / pivot
    return -np.moveaxis(swept, -1, 0)
