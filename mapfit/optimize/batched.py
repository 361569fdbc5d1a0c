"""Newton's method on many small problems at once, with no safeguards: one that needs any is left unanswered."""

from collections.abc import Callable

import numpy as np

from mapfit.numerics.tolerances import REPLICATE_TOLERANCE, SAME_MAXIMUM

# A regular problem needs three to five steps. One that diverges gains a factor of e a step, so it never passes.
MOST_STEPS = 9
# A problem whose curvature in some direction is below this, where 1 is expected, may be flat along it.
LEAST_CURVATURE = 1e-3

# From m points (m, k) to the values (m,), the gradients (m, k) and the Hessians (m, k, k) of m problems.
type BatchedObjective = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def batched_newton(evaluate: BatchedObjective, count: int, width: int) -> np.ndarray:
    """The maxima of `count` functions of `width` coordinates, in which each has a Hessian near -I. All start at zero.

    Each takes full steps (-H)^-1 g until the decrement g'(-H)^-1 g is below `REPLICATE_TOLERANCE`. The result has the
    shape (count, width). Its row is NaN for a function that fell, was not clearly concave, or took too many steps.
    """
    points = np.zeros((count, width))
    active = np.ones(count, bool)
    converged = np.zeros(count, bool)
    previous = np.full(count, -np.inf)
    for _ in range(MOST_STEPS):
        value, gradient, hessian = evaluate(points)
        finite = np.isfinite(value + gradient.sum(axis=1) + hessian.sum(axis=(1, 2)))
        active &= finite & (value > previous - SAME_MAXIMUM)
        curvatures, axes = np.linalg.eigh(np.where(active[:, None, None], -hessian, np.eye(width)))
        active &= curvatures[:, 0] > LEAST_CURVATURE
        rotated = (gradient[:, None] @ axes)[:, 0]
        points[active] += (axes @ (rotated / curvatures)[..., None])[active, :, 0]
        converged |= active & ((rotated**2 / curvatures).sum(axis=1) < REPLICATE_TOLERANCE)
        active &= ~converged
        if not active.any():
            break
        previous = value
    return np.where(converged[:, None], points, np.nan)
