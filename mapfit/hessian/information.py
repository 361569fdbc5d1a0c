"""The observed information on the declared scale, at any point."""

import numpy as np

from mapfit.hessian.constrained import TINY
from mapfit.hessian.protocols import LogDensity
from mapfit.hessian.transforms import Transform

# A parameter whose direction leaves less than this outside those before it is determined by them.
INDEPENDENT = 1e-9


def information(
    density: LogDensity, transform: Transform, theta: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions (k,) of the free parameters, and minus the log density's Hessian in them, (k, k).

    `x` is `theta` in the coordinates of `transform`. Where parameters are coupled, as in a simplex, the first ones
    are free and the rest follow from them. With F = d theta / d theta_free, the Hessian is then

        F' H F + sum_j g_j d2 theta_j / d theta_free d theta_free'
    """
    jacobian = transform.jvp(np.nan_to_num(x, posinf=0.0, neginf=0.0), np.eye(transform.size))
    moves = jacobian != 0
    if (moves.sum(axis=0) <= 1).all() and (moves.sum(axis=1) <= 1).all():
        free = np.sort(transform.owners)
        if density.differenced_hessian:
            return free, -density.evaluate(theta, 2, np.eye(len(theta))[:, free]).hessian
        return free, -density.evaluate(theta, 2).hessian[np.ix_(free, free)]
    free = _independent_rows(jacobian)
    moving = moves.any(axis=1)
    inverse = np.linalg.pinv(jacobian[free], rtol=0.0)
    tangents = jacobian @ inverse
    _, gradient, hessian = density.evaluate(theta, 2, tangents)
    # Only the curvature of the other parameters in the free ones counts, so that of the transform is taken off.
    weights = np.where(moving, gradient, 0.0)
    weights[free] -= gradient[moving] @ tangents[moving]
    return free, -(hessian + inverse.T @ transform.hessian_term(x, weights) @ inverse)


def _independent_rows(jacobian: np.ndarray) -> np.ndarray:
    """The positions of the first rows that span all the others, by Gram-Schmidt."""
    chosen = []
    span = np.zeros((0, jacobian.shape[1]))
    for position, row in enumerate(jacobian / np.abs(jacobian).max(axis=0, initial=TINY)):
        rest = row - (span @ row) @ span
        length = np.linalg.norm(rest)
        if length > INDEPENDENT * np.linalg.norm(row) and len(span) < len(row):
            chosen.append(position)
            span = np.vstack([span, rest / length])
    return np.array(chosen, int)
