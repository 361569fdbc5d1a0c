"""Limits from the modified likelihood root r*, given the canonical parameter of the tangent exponential model.

Points of a profile are named by their signed root r, which here is positive above the estimate.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from mapfit.hessian.protocols import TwiceDifferentiable
from mapfit.inference.profile_path import NotReached, ProfilePath
from mapfit.inference.venzon_moolgavkar import CONTRACTION, RegularMaximum, venzon_moolgavkar

# log(q / r) / r is 0 / 0 at the estimate, but smooth through it. Within this root it is interpolated from outside.
NEAR_ESTIMATE = 0.1
# A limit within it is reached from its nearer end. The slack keeps one in the very middle from going to and fro.
ACROSS_GAP = 1.2 * NEAR_ESTIMATE
# The last term of the polynomial that gives a limit's root. The error that it leaves is a small share of this.
LAST_TERM = 1e-3
# In r. A parabola is followed this far from a point, or less if it bends sharply. Its error is about the cube of this.
PARABOLA_REACH = 0.04
# r* is nearly r plus a constant, so it takes one to three points. The rest are for halving a bracket.
MOST_ROOT_STEPS = 40
LONGEST_ROOT_STEP = 2.0
# The search for a limit short of a root at which r* has no value ends this near that root.
NEAR_FAILURE = 0.02
# In standard errors. Other parameters this near their maximum move log q by less, and the root by its square.
ON_PROFILE = 2e-4
# A predicted point that misses the profile by more standard errors than this may lead to another branch of it.
LONGEST_CORRECTION = 0.3
# From such a miss Newton's method takes three steps.
MOST_CORRECTIONS = 4
# Any point of the profile serves, so one may miss its root by this share of the step that was asked for.
ROOT_SLACK = 0.05
# In standard errors. At a maximum Newton's step is nil, but on the way to a bound it stays about 1 on the log scale.
STILL_MOVING = 1e-2

# For theta (p,) and a basis B (p, k): phi(theta) - phi(estimate), of shape (k,), and its Jacobian along B, (k, k).
type CanonicalParameter = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class _RangeEnds(Exception):
    """The profile does not fall to a root before the quantity's range ends, at `bound`."""

    def __init__(self, bound: float) -> None:
        self.bound = bound


@dataclass(frozen=True, eq=False)
class _Point:
    """A point `x` (k,) on or near the profile, with what the Hessian there says. The other vectors are whitened."""

    x: np.ndarray
    root: float
    normal: np.ndarray  # the unit vector along which the quantity grows
    correction: np.ndarray  # Newton's step to the maximum over the other parameters
    log_det: float  # of the information about those
    tangent: np.ndarray  # the derivative of the profile's point in r
    slope: float  # the derivative of the quantity in r
    bend: float  # its second derivative over its first


@dataclass(eq=False)
class ModifiedRoot:
    """r* along the profile of a scalar `function`, whose range is `span`.

    `canonical` has the Jacobian I along the covariance factor at the `maximum`. `new_path` gives the profile's path,
    for where `venzon_moolgavkar` is in doubt. `visited` has the points so far with their r*, by the root that was
    asked for.
    """

    maximum: RegularMaximum
    canonical: CanonicalParameter
    function: TwiceDifferentiable
    span: tuple[float, float]
    new_path: Callable[[], ProfilePath]
    visited: dict[float, tuple[_Point, float]] = field(default_factory=dict)

    def limit(self, z: float) -> float:
        """The value of the quantity at which r* = z, by inverse interpolation from the profile limits r = z and -z.

        It is an end of the range if the profile gets there first. Raises `NotReached` or `HigherMaximum`.
        """
        with suppress(_RangeEnds, NotReached):
            self._visit(-z)  # the other limit needs this point anyway, and it gives this one the slope of r*
        root, below, above = z, -math.inf, math.inf
        failure: Exception | None = None
        failed_root = math.nan
        for _ in range(MOST_ROOT_STEPS):
            try:
                point, modified = self._visit(root)
            except (_RangeEnds, NotReached) as reason:
                failure, failed_root = reason, root
                overshot, proposal = root > 0, root / 2
            else:
                step, last_term = self._step(point, modified, z)
                is_near = abs(step) * max(1, abs(point.bend)) < PARABOLA_REACH and abs(last_term) < LAST_TERM
                in_gap = abs(root) <= NEAR_ESTIMATE and abs(point.root + step) <= NEAR_ESTIMATE
                if is_near or (in_gap and abs(step) < ACROSS_GAP):
                    return self._value(point, step)
                root, overshot = point.root, step < 0
                proposal = root + max(-LONGEST_ROOT_STEP, min(step, LONGEST_ROOT_STEP))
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

    def modified_root(self, point: _Point) -> float:
        """r* = r + log(q / r) / r at a point of the profile.

        With phi the canonical parameter, j the observed information, and the nuisance parameters l taken along the
        surface on which the quantity is constant,

            q = det [phi(at) - phi(max), d phi(at) / d l] / det [d phi(max) / d theta] * sqrt(det j(max) / det j_ll(at))

        (Fraser, Reid and Wu 1999, Biometrika 86). In whitened coordinates both determinants at the maximum are 1. The
        first is that of phi's Jacobian, with its column along the surface's normal replaced.
        """
        transform, root = self.maximum.objective.transform, point.root
        change, jacobian = self.canonical(transform.backward(point.x), transform.jvp(point.x, self.maximum.cov_factor))
        sign, log_volume = np.linalg.slogdet(jacobian + np.outer(change - jacobian @ point.normal, point.normal))
        if not (sign * root > 0 and math.isfinite(log_volume)):
            raise NotReached("on the way there q and r differ in sign, so the approximation has broken down")
        return root + (float(log_volume) - point.log_det / 2 - math.log(abs(root))) / root

    def _step(self, point: _Point, modified: float, z: float) -> tuple[float, float]:
        """The step in r from a point whose r* is `modified` to where it is z, and the last term that went into it.

        r - r* is taken as a polynomial in r*, in Newton's form, through this point and the two whose r* is nearest z.
        """
        others = [(value, other.root) for other, value in self.visited.values() if value != modified]
        others.sort(key=lambda other: abs(other[0] - z))
        slopes = [(root - point.root) / (value - modified) for value, root in others[:2]]
        miss = z - modified
        if not slopes or slopes[0] <= 0:
            return miss, miss
        step = slopes[0] * miss
        if len(slopes) == 1 or others[0][0] == others[1][0]:
            return step, step - miss
        term = (slopes[1] - slopes[0]) / (others[1][0] - others[0][0]) * miss * (z - others[0][0])
        return (step + term if abs(term) < abs(step) else step), term

    def _value(self, point: _Point, step: float) -> float:
        """The quantity on the profile, a short `step` in r past a point."""
        value = self.function.values(self.maximum.objective.transform.backward(point.x))[0]
        value += point.slope * step * (1 + point.bend * step / 2)
        return float(min(max(value, self.span[0]), self.span[1]))

    def _visit(self, root: float) -> tuple[_Point, float]:
        """A point of the profile at about this root, but not in the gap around the estimate, and its r*."""
        root = math.copysign(max(abs(root), NEAR_ESTIMATE), root)
        if root not in self.visited:
            point = self._continued(root) or self._solved(root)
            self.visited[root] = point, self.modified_root(point)
        return self.visited[root]

    def _continued(self, root: float) -> _Point | None:
        """The point by prediction and correction from the nearest on its side, or None if that is in doubt."""
        same_side = [point for point, _ in self.visited.values() if point.root * root > 0]
        if not same_side:
            return None
        maximum, near = self.maximum, min(same_side, key=lambda point: abs(point.root - root))
        step, tangent = root - near.root, maximum.cov_factor @ near.tangent
        if abs(step * near.bend) > 1:
            return None  # the quantity may turn, or pass through infinity as a ratio does, within the step
        # The parabola that has this point's tangent, and passes through the maximum.
        x = near.x + step * tangent + (maximum.x - near.x + near.root * tangent) * (step / near.root) ** 2
        for _ in range(MOST_CORRECTIONS):
            point = self._examined(x, root)
            if point is None:
                return None
            off, short = math.hypot(*point.correction), root - point.root
            if max(off, abs(short)) > LONGEST_CORRECTION:
                return None
            if off < ON_PROFILE * min(1, abs(root)) and abs(short) < ROOT_SLACK * min(abs(step), abs(root)):
                return point
            x = x + maximum.cov_factor @ (point.correction + short * point.tangent)
        return None

    def _solved(self, root: float) -> _Point:
        """The point as a profile limit is found."""
        x = venzon_moolgavkar(self.maximum, self.function, root, last_step=ON_PROFILE / CONTRACTION)
        if x is None:
            value = self._path.limit(root)
            if value in self.span:
                raise _RangeEnds(value)
            on_path = self._path.at(self._path.forward(value))
            if not math.isclose(2 * (self.maximum.value - on_path.value), root**2, rel_tol=STILL_MOVING):
                raise NotReached("the profile jumps on the way there")
            x = on_path.x
        point = self._examined(x, root)
        if point is None or math.hypot(*point.correction) > STILL_MOVING:
            raise NotReached("on the way there the other parameters meet a boundary, or have no regular maximum")
        return point

    def _examined(self, x: np.ndarray, side: float) -> _Point | None:
        """The `_Point` at `x`, on the `side` with this sign. None unless the likelihood is as on a regular profile.

        The surface on which the quantity is constant may be curved, so the information J is that of the Lagrangian.
        With the normal u and P = I - uu', the matrix PJP + uu' has J's determinant and inverse on that surface.
        """
        maximum, cov_factor = self.maximum, self.maximum.cov_factor
        at = maximum.objective.evaluate(x, 2)
        if not at.finite:
            return None
        gradient, normal = at.gradient @ cov_factor, maximum.gradient(self.function, x)
        length = np.sqrt(normal @ normal)
        normal = normal / length
        multiplier = gradient @ normal / length
        information = multiplier * maximum.hessian(self.function, x) - cov_factor.T @ at.hessian @ cov_factor
        along = np.outer(normal, normal)
        across = np.eye(len(x)) - along
        projected = across @ information
        sides = np.array([across @ gradient, projected @ normal]).T
        factor, solution, indefinite = lapack.dposv(projected @ across + along, sides)
        correction, direction = solution[:, 0], normal - solution[:, 1]
        fall, rate = maximum.value - at.value - gradient @ correction / 2, gradient @ direction
        if indefinite or not (fall > 0 and rate * side < 0):
            return None
        # Along the profile dl = -r dr. Differentiating that once more gives the bend.
        root = math.copysign(math.sqrt(2 * fall), side)
        tangent = direction * (-root / rate)
        bend = (1 - tangent @ information @ tangent) / root
        log_det = 2 * np.log(factor.diagonal()).sum()
        return _Point(x, root, normal, correction, log_det, tangent, -root / rate * length, bend)

    @cached_property
    def _path(self) -> ProfilePath:
        return self.new_path()
