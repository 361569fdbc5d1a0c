"""Smooth curves in a standard normal u, as sums of hyperbolas that bend at a few knots and are straight far out.

So a curve keeps the kind of a tail, and never overflows.
"""

import numpy as np
from scipy import optimize

# The hyperbolas bend at these values of u, over about this distance.
KNOTS = np.array([-1.8, -0.9, 0.0, 0.9, 1.8])
BEND = 0.6
N_HINGES = len(KNOTS) + 2


def hinges(u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The functions 1, u and a smooth max(u - knot, 0) for each knot, with their first and second derivatives.

    For u (m,), each is (N_HINGES * m,), one function after another. It can be recorded.
    """
    count = len(u)
    beyond = u[np.tile(np.arange(count), len(KNOTS))] - np.repeat(KNOTS, count)
    radius = np.sqrt(beyond * beyond + BEND**2)
    ones, zeros = np.ones(count), np.zeros(count)
    return (
        np.concatenate([ones, u, (beyond + radius) / 2]),
        np.concatenate([zeros, ones, (1 + beyond / radius) / 2]),
        np.concatenate([zeros, zeros, BEND**2 / (2 * radius * radius * radius)]),
    )


def designs(u: np.ndarray) -> list[np.ndarray]:
    """`hinges` as three matrices (m, N_HINGES)."""
    return [x.reshape(N_HINGES, -1).T for x in hinges(u)]


def increasing_curve(u: np.ndarray, values: np.ndarray, least_slope: float) -> np.ndarray:
    """The coefficients (N_HINGES,) of the curve nearest to `values` at `u`, of those that rise at least so steeply."""
    # A coefficient is the change of slope at its knot. It is the slopes that are bounded.
    differences = np.eye(N_HINGES) - np.diag(np.arange(N_HINGES - 1) > 0, -1)
    least = np.where(np.arange(N_HINGES) > 0, least_slope, -np.inf)
    return differences @ optimize.lsq_linear(designs(u)[0] @ differences, values, (least, np.inf), "bvls").x
