"""Limits from the modified likelihood root r*, given the canonical parameter of the tangent exponential model.

Points of a profile are named by their signed root r, which here is positive above the estimate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import linalg

from mapfit.hessian.protocols import TwiceDifferentiable
from mapfit.inference.profile_path import NotReached, ProfilePath
from mapfit.inference.venzon_moolgavkar import RegularMaximum, venzon_moolgavkar

# log(q / r) / r is 0 / 0 at the estimate, but smooth through it. Within this root it is taken on a straight line.
NEAR_ESTIMATE = 0.1
# Within this root the fall of the likelihood drowns in rounding, and Wald's limit is right to its square.
AT_ESTIMATE = 1e-3
# The secant method's last step in r, which is still taken. The error that it leaves is a small share of this.
LAST_ROOT_STEP = 1e-3
# r* is nearly r plus a constant, so it takes two or three steps. The rest are for halving a bracket.
MOST_ROOT_STEPS = 40
LONGEST_ROOT_STEP = 2.0
# The search for a limit short of a root at which r* has no value ends this near that root.
NEAR_FAILURE = 0.02
# In standard errors. At a maximum Newton's step is nil, but on the way to a bound it stays about 1 on the log scale.
STILL_MOVING = 1e-2

# For theta (p,) and a basis B (p, k): phi(theta) - phi(estimate), of shape (k,), and its Jacobian along B, (k, k).
type CanonicalParameter = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _RangeEnds(Exception):
    """The profile does not fall to a root before the quantity's range ends, at `bound`."""

    def __init__(self, bound: float) -> None:
        self.bound = bound


@dataclass(eq=False)
class ModifiedRoot:
    """r* along the profile of a scalar `function`, whose range is `span`.

    `canonical` has the Jacobian I along the covariance factor at the `maximum`. `new_path` gives the profile's path,
    for where `venzon_moolgavkar` is in doubt. `points` has the constrained maxima so far, by their root.
    """

    maximum: RegularMaximum
    canonical: CanonicalParameter
    function: TwiceDifferentiable
    span: tuple[float, float]
    new_path: Callable[[], ProfilePath]
    points: dict[float, np.ndarray] = field(default_factory=dict)

    def limit(self, z: float) -> float:
        """The value of the quantity at which r* = z, by the secant method in r from the profile limit r = z.

        It is an end of the range if the profile gets there first. Raises `NotReached` or `HigherMaximum`.
        """
        root, slope = z, 1.0
        below, above = -math.inf, math.inf
        previous: tuple[float, float] | None = None
        failure: Exception | None = None
        failed_root = math.nan
        for _ in range(MOST_ROOT_STEPS):
            try:
                miss = root + self.adjustment(root) - z
            except (_RangeEnds, NotReached) as reason:
                failure, failed_root = reason, root
                overshot, proposal = root > 0, root / 2
            else:
                if previous is not None:
                    secant = (miss - previous[1]) / (root - previous[0])
                    slope = secant if secant > 0 else 1.0
                previous = (root, miss)
                step = float(np.clip(-miss / slope, -LONGEST_ROOT_STEP, LONGEST_ROOT_STEP))
                if abs(step) < LAST_ROOT_STEP:
                    return self._value(root, step)
                overshot, proposal = miss > 0, root + step
            if overshot:
                above = root
            else:
                below = root
            if failed_root in (below, above) and above - below < NEAR_FAILURE:
                break
            root = proposal if below < proposal < above else (below + above) / 2
        if isinstance(failure, _RangeEnds):
            return failure.bound
        raise failure or NotReached("r* does not reach that level")

    def adjustment(self, root: float) -> float:
        """r* - r = log(q / r) / r at the point of the profile with this root r.

        With phi the canonical parameter, j the observed information, and the nuisance parameters l taken along the
        surface on which the quantity is constant,

            q = det [phi(at) - phi(max), d phi(at) / d l] / det [d phi(max) / d theta] * sqrt(det j(max) / det j_ll(at))

        (Fraser, Reid and Wu 1999, Biometrika 86). In whitened coordinates both determinants at the maximum are 1. As
        the surface may be curved, j_ll is that of the Lagrangian.
        """
        if abs(root) < NEAR_ESTIMATE:
            ends = [-NEAR_ESTIMATE, NEAR_ESTIMATE]
            return float(np.interp(root, ends, [self.adjustment(end) for end in ends]))
        maximum, x = self.maximum, self._point(root)
        cov_factor, transform = maximum.cov_factor, maximum.objective.transform
        at = maximum.objective.evaluate(x, 2)
        normal = maximum.gradient(self.function, x)
        gradient = at.gradient @ cov_factor
        multiplier = gradient @ normal / (normal @ normal)
        information = multiplier * maximum.hessian(self.function, x) - cov_factor.T @ at.hessian @ cov_factor
        if not np.isfinite(information).all():
            raise NotReached("the likelihood has no curvature on the way there")
        tangents = linalg.null_space(normal[None])
        curvatures, axes = np.linalg.eigh(tangents.T @ information @ tangents)
        if (curvatures <= 0).any() or np.linalg.norm(gradient @ tangents @ axes / curvatures) > STILL_MOVING:
            raise NotReached("on the way there the other parameters meet a boundary, or have no regular maximum")
        change, jacobian = self.canonical(transform.backward(x), transform.jvp(x, cov_factor))
        sign, log_volume = np.linalg.slogdet(np.column_stack([change, jacobian @ tangents]))
        orientation = np.linalg.slogdet(np.column_stack([normal, tangents])).sign
        if not (sign * orientation * root > 0 and np.isfinite(log_volume)):
            raise NotReached("on the way there q and r differ in sign, so the approximation has broken down")
        log_q = log_volume - np.log(curvatures).sum() / 2
        return float(log_q - math.log(abs(root))) / root

    def _value(self, root: float, step: float) -> float:
        """The quantity at the point of the profile whose root is a short `step` past `root`."""
        maximum = self.maximum
        if abs(root) < AT_ESTIMATE:
            x, step = maximum.x, root + step
            slope = np.linalg.norm(maximum.gradient(self.function, x))
        else:
            x = self._point(root)
            # Along the profile dl = -r dr, and the gradients of l and of the quantity are parallel.
            normal = maximum.gradient(self.function, x)
            gradient = maximum.objective.evaluate(x, 2).gradient @ maximum.cov_factor
            slope = -root * (normal @ normal) / (gradient @ normal)
        value = self.function.values(maximum.objective.transform.backward(x))[0]
        return float(np.clip(value + slope * step, *self.span))

    def _point(self, root: float) -> np.ndarray:
        """The constrained maximum with this root."""
        if root in self.points:
            return self.points[root]
        x = venzon_moolgavkar(self.maximum, self.function, root, self._predicted(root))
        if x is None:
            value = self._path.limit(root)
            if value in self.span:
                raise _RangeEnds(value)
            point = self._path.at(self._path.forward(value))
            if not math.isclose(2 * (self.maximum.value - point.value), root**2, rel_tol=STILL_MOVING):
                raise NotReached("the profile jumps on the way there")
            x = point.x
        self.points[root] = x
        return x

    def _predicted(self, root: float) -> np.ndarray | None:
        """A start on the line through the two nearest points on this side of the maximum, if one is known."""
        known = {other: x for other, x in self.points.items() if other * root > 0}
        if not known:
            return None
        known[0.0] = self.maximum.x
        near, next_near = sorted(known, key=lambda other: abs(other - root))[:2]
        return known[near] + (known[next_near] - known[near]) * (root - near) / (next_near - near)

    @cached_property
    def _path(self) -> ProfilePath:
        return self.new_path()
