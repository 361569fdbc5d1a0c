"""A density whose rows are weighted so that a given point is exactly on its ridge.

The Hessian is the same in all coordinates only where the gradient is zero. Beside a sharply bent ridge, the gradient
that rounding leaves is enough to spoil it. With the rows' scores S (n, k) in the directions across the ridge,

    w = 1 - S (S'S)^-1 S'1

makes that gradient, S'w, zero to the last digit. The weights are as near 1 as it was near zero in standard errors.
"""

from dataclasses import replace

import numpy as np

from mapfit.hessian.density import JointDensity


def row_scores(density: JointDensity, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The gradient of each of n elements along `basis` (p, k), times the root of its weight: (n, k)."""
    scores = np.concatenate([term.function.jacobian(theta, basis) for term in density.terms])
    return scores * np.sqrt(_weights(density))[:, None]


def balanced(density: JointDensity, theta: np.ndarray, basis: np.ndarray) -> JointDensity:
    """The density with weights under which it has no gradient along `basis` (p, k) at `theta`."""
    axes = np.linalg.qr(row_scores(density, theta, basis))[0]
    roots = np.sqrt(_weights(density))
    weights = density.by_term(roots * (roots - axes @ (roots @ axes)))
    return replace(density, terms=tuple(replace(x, weights=w) for x, w in zip(density.terms, weights, strict=True)))


def _weights(density: JointDensity) -> np.ndarray:
    return np.concatenate([term.counts for term in density.terms])
