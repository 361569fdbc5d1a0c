"""The observed information on the declared scale, at any point."""

import numpy as np

from mapfit.hessian.density import JointDensity
from mapfit.hessian.transforms import Transform

# A parameter whose direction leaves less than this outside those before it is determined by them.
INDEPENDENT = 1e-9


def information(
    density: JointDensity, transform: Transform, theta: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the free parameters, and minus the Hessian in them. `x` is `theta` in the transform.

    Where parameters are tied, as in a simplex, the first ones are free and the last follow from them.
    """
    jacobian = transform.jvp(np.nan_to_num(x, posinf=0.0, neginf=0.0), np.eye(transform.size))
    if ((jacobian != 0).sum(axis=0) <= 1).all() and ((jacobian != 0).sum(axis=1) <= 1).all():
        free = np.sort(transform.owners)
        if density.differenced_hessian:
            return free, -density.evaluate(theta, 2, np.eye(len(theta))[:, free]).hessian
        return free, -density.evaluate(theta, 2).hessian[np.ix_(free, free)]
    free, moving = _independent_rows(jacobian), jacobian.any(axis=1)
    inverse = np.linalg.pinv(jacobian[free], rtol=0.0)
    _, gradient, hessian = density.evaluate(theta, 2, follow := jacobian @ inverse)
    # Only the bending of the tied parameters around the free ones counts, not that of the transform.
    tied_gradient = np.where(moving, gradient, 0.0)
    tied_gradient[free] -= gradient[moving] @ follow[moving]
    bend = inverse.T @ transform.hessian_term(x, tied_gradient) @ inverse
    return free, -(hessian + bend)


def _independent_rows(jacobian: np.ndarray) -> np.ndarray:
    chosen, span = [], np.zeros((0, jacobian.shape[1]))
    for position, row in enumerate(jacobian / np.abs(jacobian).max(axis=0, initial=1e-300)):
        rest = row - (span @ row) @ span
        if (length := np.linalg.norm(rest)) > INDEPENDENT * np.linalg.norm(row) and len(span) < len(row):
            chosen.append(position)
            span = np.vstack([span, rest / length])
    return np.array(chosen, int)
