"""A profile limit in a few passes over the data, by Newton's method on all the parameters at once.

It gives an answer only where the likelihood behaves as a regular one should, and `profile_path` does the rest.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import linalg

from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.parameters import Parameters
from mapfit.hessian.protocols import TwiceDifferentiable
from mapfit.optimize.objective import least_noise
from mapfit.optimize.subproblem import is_concave

# The last step, in standard errors. The limit is stationary along the contour, so its own error is the square of this.
LAST_STEP = 3e-5
# A step of less than this many times the objective's rounding error cannot be improved on.
ROUNDING_STEPS = 10
# While each step is this much shorter than the last, a new Hessian would cost more than it saves.
CONTRACTION = 0.1
# A step longer than this many standard errors has left the region that the Hessian describes.
LONGEST_STEP = 1.0
# Newton's method takes a handful of steps on a regular likelihood. One that needs more than this is not regular.
MOST_LIMIT_STEPS = 20
# The shares of the way from the maximum to the limit at which the answer is checked.
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True, eq=False)
class RegularMaximum:
    """A strict interior maximum `x` (n,) of an objective whose Hessian is H.

    `cov_factor` is an L (n, n) with L'(-H)L = I. In the whitened coordinates w of the point x + L w, a unit is one
    standard error in every direction.
    """

    objective: TransformedDensity
    x: np.ndarray
    value: float
    cov_factor: np.ndarray

    def gradient(self, function: TwiceDifferentiable, x: np.ndarray) -> np.ndarray:
        """The gradient (n,) in whitened coordinates of a scalar function of the parameters, at the point `x`."""
        transform = self.objective.transform
        if isinstance(function, Parameters):
            return transform.jvp(x, self.cov_factor)[function.positions[0]]
        return transform.vjp(x, function.jacobian(transform.backward(x))[0]) @ self.cov_factor

    def hessian(self, function: TwiceDifferentiable, x: np.ndarray) -> np.ndarray:
        """Its Hessian (n, n) in whitened coordinates."""
        transform = self.objective.transform
        _, gradient, hessian = function.total(transform.backward(x), 2, weights=np.ones(1))
        basis = transform.jvp(x, self.cov_factor)
        return basis.T @ hessian @ basis + self.cov_factor.T @ transform.hessian_term(x, gradient) @ self.cov_factor

    def towards(self, x: np.ndarray, share: float) -> np.ndarray:
        """The point that is this share of the way from the maximum to `x`."""
        return self.x + share * (x - self.x)


def venzon_moolgavkar(
    maximum: RegularMaximum, function: TwiceDifferentiable, z: float, last_step: float = LAST_STEP
) -> np.ndarray | None:
    """The point (n,) of the profile limit of a scalar function g at the signed root `z`, or None if in doubt.

    The limit is the extreme of g on the contour l = l_max - z^2 / 2 of the log-likelihood. With c = sign(z) g / se(g)
    and a multiplier m > 0 it solves grad l + m grad c = 0 on that contour. Each Newton step d, with the next m, solves

        [ hess l + m hess c    grad c ] [ d ]   [ -grad l             ]
        [ grad l'              0      ] [ m ] = [ l_max - z^2 / 2 - l ]

    from Wald's limit. The upper left block starts as -I, and is recomputed only when steps stop shrinking.
    This is Venzon and Moolgavkar (1988), "A method for computing profile-likelihood-based confidence intervals",
    Applied Statistics 37, with a multiplier so that g need not be a parameter.
    """
    objective, cov_factor = maximum.objective, maximum.cov_factor
    level = maximum.value - z**2 / 2
    normal = maximum.gradient(function, maximum.x)
    std_error = np.linalg.norm(normal)
    if not 0 < std_error < np.inf:
        return None
    size, weight = len(normal), np.sign(z) / std_error
    x = maximum.x + cov_factor @ normal * (z / std_error)
    multiplier = last_length = abs(z)
    system = -np.eye(size + 1)
    system[size, size] = 0.0
    right = np.empty(size + 1)
    needs_hessian = had_hessian = False
    for _ in range(MOST_LIMIT_STEPS):
        at = objective.evaluate(x, 2 if needs_hessian else 1)
        if not at.finite or at.value > maximum.value:
            return None
        gradient = at.gradient @ cov_factor
        normal = weight * maximum.gradient(function, x)
        if needs_hessian:
            whitened = cov_factor.T @ at.hessian @ cov_factor
            system[:size, :size] = whitened + multiplier * weight * maximum.hessian(function, x)
            had_hessian = True
        system[:size, size] = normal
        system[size, :size] = gradient
        right[:size] = -gradient
        right[size] = level - at.value
        *_, solution, singular = linalg.lapack.dgesv(system, right)
        step, multiplier = solution[:size], solution[size]
        length = math.sqrt(step @ step)
        if singular or not (multiplier > 0 and math.isfinite(length)):
            return None
        x = x + cov_factor @ step * (LONGEST_STEP / max(length, LONGEST_STEP))
        if length < max(last_step * min(1.0, abs(z)), ROUNDING_STEPS * least_noise(level)):
            if had_hessian and not _is_first_crossing(maximum, x, level, system[:size, :size], normal):
                return None
            return x if _is_monotone(maximum, function, x, z) else None
        needs_hessian = length > CONTRACTION * last_length
        last_length = length
    return None


def _is_first_crossing(
    maximum: RegularMaximum, x: np.ndarray, level: float, hessian: np.ndarray, normal: np.ndarray
) -> bool:
    """Whether the point is a maximum given the quantity, and the way to it falls steadily."""
    unit = normal / math.sqrt(normal @ normal)
    across = np.outer(unit, unit)
    along = np.eye(len(unit)) - across  # the projection on the tangent plane
    values = [maximum.objective.value(maximum.towards(x, share)) for share in SHARES[1:-1]]
    falling = all(after < before for before, after in pairwise([maximum.value, *values, level]))
    return falling and is_concave(along @ hessian @ along - across)


def _is_monotone(maximum: RegularMaximum, function: TwiceDifferentiable, x: np.ndarray, z: float) -> bool:
    """Whether the function moves steadily on the way to `x`, and not through infinity, as a ratio may."""
    shares = (0.0, 1.0) if isinstance(function, Parameters) else SHARES
    backward = maximum.objective.transform.backward
    values = [function.values(backward(maximum.towards(x, share)))[0] for share in shares]
    return all((after - before) * z >= 0 for before, after in pairwise(values))
