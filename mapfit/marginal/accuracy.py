"""What a better integral over the effects would add to the marginal log-likelihood."""

import numpy as np

from mapfit.marginal.correction import second_order_correction
from mapfit.marginal.laplace import Marginal

# The correction is differenced over this share of a standard error, or of the way to a bound.
STEP = 0.05


def finer_nodes(marginal: Marginal) -> int | None:
    """The number of nodes of the quadrature that checks this integral, or None if none can."""
    stars = marginal.integrand.stars
    return None if stars is None else stars.finer(marginal.nodes)


def integral_error(marginal: Marginal, theta: np.ndarray, basis: np.ndarray, draws: int) -> np.ndarray:
    """The better value less this one at `theta`, then its derivatives along the columns of `basis` (p, k): (1 + k, m).

    The better integral is quadrature with `finer_nodes`, and m is 1. Or else it has the `second_order_correction`, with
    an estimate from each of the `draws`. The basis should be about a standard error long. What cannot be had is NaN.
    """
    nodes = finer_nodes(marginal)
    if nodes is not None:
        better, own = (marginal.first_order(theta, min(basis.shape[1], 1), count) for count in (nodes, marginal.nodes))
        moving = basis.any(axis=1)
        slopes = (better.gradient - own.gradient)[moving] @ basis[moving] if basis.shape[1] else np.zeros(0)
        return np.append(better.value - own.value, slopes)[:, None]

    def correction(at: np.ndarray) -> np.ndarray:
        mode = marginal.mode(at) if marginal.nodes == 1 else None
        return np.full(draws, np.nan) if mode is None else second_order_correction(marginal.integrand, mode, draws)

    room = marginal.bounds.room(theta)
    value = correction(theta)
    slopes = np.empty((basis.shape[1], draws))
    for k, direction in enumerate(basis.T):
        moving = (direction != 0) & (room > 0)
        step = STEP * np.min(room[moving] / np.abs(direction[moving]), initial=1.0)
        slopes[k] = (correction(theta + step * direction * moving) - value) / step
    return np.vstack([value, slopes])
