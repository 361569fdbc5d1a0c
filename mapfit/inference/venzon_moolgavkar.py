"""A profile limit in a few passes over the data: the quantity's extreme on a contour of the likelihood.

Newton's method on the Lagrange conditions (Venzon and Moolgavkar) moves every parameter at once. It
gives an answer only where the likelihood behaves as a regular one should, and `walk` does the rest.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from mapfit.hessian.objective import TransformedDensity
from mapfit.inference.quantities import Parameters
from mapfit.optimize.objective import least_noise

# In standard errors. The limit is stationary along the contour, so its own error is the square of this.
CLOSE = 3e-5
# While each step is this much shorter than the last, a new Hessian would cost more than it saves.
CONTRACTION = 0.1
# A step longer than this many standard errors has left the region that the Hessian describes.
LONGEST = 1.0
MOST_STEPS = 20
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True, eq=False)
class Peak:
    """An ordinary maximum. Along the columns of `cov_factor` the objective has unit curvature."""

    objective: TransformedDensity
    x: np.ndarray
    value: float
    cov_factor: np.ndarray

    def slope(self, function: Any, x: np.ndarray) -> np.ndarray:
        transform = self.objective.transform
        return transform.vjp(x, function.jacobian(transform.backward(x))[0]) @ self.cov_factor

    def bend(self, function: Any, x: np.ndarray) -> np.ndarray:
        transform = self.objective.transform
        _, gradient, hessian = function.total(transform.backward(x), 2, weights=np.ones(1))
        basis = transform.jvp(x, self.cov_factor)
        return basis.T @ hessian @ basis + self.cov_factor.T @ transform.hessian_term(x, gradient) @ self.cov_factor


def venzon_moolgavkar(peak: Peak, function: Any, z: float) -> float | None:
    """The limit of a scalar function at the signed root `z` of the likelihood ratio, or None if in doubt."""
    objective, cov_factor, level = peak.objective, peak.cov_factor, peak.value - z**2 / 2
    normal = peak.slope(function, peak.x)
    if not 0 < (error := np.linalg.norm(normal)) < np.inf:
        return None
    size, weight = len(normal), np.sign(z) / error
    x, multiplier = peak.x + cov_factor @ normal * (z / error), abs(z)
    system, refresh, refreshed, last = -np.eye(size + 1), False, False, abs(z)
    system[size, size] = 0.0
    for _ in range(MOST_STEPS):
        at = objective.evaluate(x, 2 if refresh else 1)
        if not at.finite or at.value > peak.value:
            return None
        gradient, normal = at.gradient @ cov_factor, weight * peak.slope(function, x)
        if refresh:
            system[:size, :size] = cov_factor.T @ at.hessian @ cov_factor + multiplier * weight * peak.bend(function, x)
        system[:size, size], system[size, :size] = normal, gradient
        *_, solution, failed = linalg.lapack.dgesv(system, np.append(-gradient, level - at.value))
        step, multiplier = solution[:size], solution[size]
        if failed or not (multiplier > 0 and np.isfinite(length := np.linalg.norm(step))):
            return None
        x = x + cov_factor @ step * min(1.0, LONGEST / length)
        if length < max(CLOSE * min(1.0, abs(z)), 10 * least_noise(level)):
            if refreshed and not _is_first_crossing(peak, x, level, system[:size, :size], normal):
                return None
            shares = SHARES[:: 4 if isinstance(function, Parameters) else 1]
            # A ratio may have passed through infinity on the way, and then this is no limit of it.
            way = [function.values(objective.transform.backward(peak.x + share * (x - peak.x)))[0] for share in shares]
            return float(way[-1]) if (np.diff(way) * z >= 0).all() else None
        refresh, last = length > CONTRACTION * last, length
        refreshed |= refresh
    return None


def _is_first_crossing(peak: Peak, x: np.ndarray, level: float, hessian: np.ndarray, normal: np.ndarray) -> bool:
    """Whether the point is a maximum given the quantity, and the way to it falls steadily."""
    tangents = linalg.null_space(normal[None])
    values = [peak.objective.value(peak.x + share * (x - peak.x)) for share in SHARES[1:-1]]
    falling = (np.diff([peak.value, *values, level]) < 0).all()
    return bool(falling and (np.linalg.eigvalsh(tangents.T @ hessian @ tangents) < 0).all())
