"""Follows the profile of one quantity outwards by continuation, maximising over everything else at each value.

It assumes nothing of the likelihood's shape, so it serves doubtful fits too. A position `u` is a value of the quantity
on the log or logit scale of its range, which puts every bound at infinity.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy  # which imports its slow submodules only when they are used

from mapfit.hessian.constrained import ConstrainedTransform
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.protocols import TwiceDifferentiable
from mapfit.hessian.transforms import ElementwiseTransform
from mapfit.numerics.tolerances import NOISE_MARGIN, PROFILE_TOLERANCE, RELATIVE_ROUNDING, SAME_MAXIMUM, SAME_SUPREMUM
from mapfit.optimize.bfgs import bfgs
from mapfit.optimize.maximize import maximize
from mapfit.optimize.newton import Log, trust_region
from mapfit.optimize.objective import Evaluation, least_noise, rounding_noise

# One point of the profile.

# From a neighbouring point a regular maximum takes far fewer Newton steps than this. Others go to the full search.
MOST_NEWTON_STEPS = 60
# Two points predict a third only if they are apart by this share of the way to it: the line magnifies their errors.
LEAST_BASELINE = 1e-3
# A value with this much rounding error says nothing, and one with less than `EXACT` gives a limit all its digits.
CANCELLED = 1e-4
EXACT = 1e-8
# An unrelated start that has led to the same maximum would do so again this near, as a share of the way there.
SAME_STRETCH = 0.01

# The way out.

# Each move doubles the distance, so this many pass any value that a limit could have.
MOST_MOVES = 200
# On a log or logit scale no move is longer than this, or it would soon land where the quantity rounds to its bound.
LONGEST_LOG_MOVE = 10.0
# A profile that falls by less than this share of what is left, when the distance doubles, has levelled off.
LEVELLED = 1e-6
# That is judged only once it has plainly fallen, and this many first steps out, since it is level at the top too.
PLAINLY_FALLEN = 100 * SAME_SUPREMUM
STEPS_TO_LEVEL = 8
# A profile that was this level when its digits were lost has no limit either.
NEARLY_LEVELLED = 1e-2
# Otherwise the move may have passed the limit, as to a t with so few degrees of freedom that it is all spike. It is
# halved up to this many times.
MOST_RETREATS = 6
# A profile that has not fallen to the cut this many first steps out, or this far on the log scale, never will.
FAR = 1e7
FAR_LOG = 60.0

# The crossing.

# The signed root has reached its target when it misses by less than this, which is about its rounding error.
ROOT_REACHED = 1e-9
# A miss of more than this, at the end of the search, is a jump in the profile.
JUMP = 1e-4
# The search for a jump ends at this share of the first bracket, or at the rounding of `u`.
NARROWEST_BRACKET = 1e-11
POSITION_ROUNDING = 1e-15
MOST_BRACKET_STEPS = 200
# The signed root is cut off at this multiple of its target, so that interpolation survives an infinite one.
LARGEST_ROOT = 10
# A jump this many first steps out is overflow, and one within this share of the way from a bound is that bound.
JUMP_AT_INFINITY = 1e5
JUMP_AT_BOUND = 1e-6

# A start need only be roughly at its height. Each coordinate costs this many evaluations, so only so many are moved.
RETREAT_HALVINGS = 12
MOST_RETREATING = 50


class HigherMaximum(Exception):
    """The profile rose above the maximum that it is measured from, at the parameter vector `theta`."""

    def __init__(self, theta: np.ndarray) -> None:
        self.theta = theta


class NotReached(Exception):
    """The message says why a limit could not be found."""


@dataclass(frozen=True, eq=False)
class LinkedQuantity:
    """The `Constraint` u = h(g(theta)) for a scalar `function` g, where h is ``link.forward``."""

    function: TwiceDifferentiable
    link: ElementwiseTransform

    @property
    def is_bounded(self) -> bool:
        """Whether g has a finite bound, so that h is not the identity."""
        return bool(np.isfinite(self.link.lower[0]) or np.isfinite(self.link.upper[0]))

    def values(self, theta: np.ndarray) -> np.ndarray:
        """u, of shape (1,)."""
        return self.link.forward(self.function.values(theta))

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """grad u = grad g / b'(u), of shape (1, p), where b is the inverse of h."""
        return self.function.jacobian(theta) / self.link.derivative(self.values(theta))

    def total(self, theta: np.ndarray, order: int, *, weights: np.ndarray) -> Evaluation:
        """u and its derivatives, times the one weight: hess u = hess g / b' - (b'' / b') grad u grad u'."""
        u = self.values(theta)
        derivative = self.link.derivative(u)
        _, gradient, hessian = self.function.total(theta, 2, weights=np.ones(1))
        gradient = gradient / derivative
        hessian = hessian / derivative - self.link.log_jac_gradient(u) * np.outer(gradient, gradient)
        return Evaluation(weights @ u, weights * gradient, weights * hessian)


@dataclass(frozen=True, eq=False)
class ProfilePoint:
    """The best `x` found at the position `u`. If not `converged`, `value` is a lower bound, or NaN if it cancelled."""

    u: float
    x: np.ndarray
    value: float
    converged: bool = True


class _Surface(NamedTuple):
    """The objective where the quantity has one value, in the remaining coordinates, and its `value` at the start."""

    objective: TransformedDensity
    transform: ConstrainedTransform
    value: float


@dataclass(eq=False)
class ProfilePath:
    """The profile P(u) = max {l(x) : quantity(x) = u} of the objective l, whose maximum is `top`.

    Attributes
    ----------
    origin
        The point (n,) at or near the maximum where the path begins.
    spread, step
        A typical size for each coordinate (n,), and one for `u`.
    fresh
        An unrelated start (n,), for when the other parameters may be stuck far out or on a bound.
    doubtful
        Whether the fit has findings, in which case every stretch is tried from `fresh` too.
    visited
        The points so far, the first of which is at `origin`.
    """

    objective: TransformedDensity
    quantity: LinkedQuantity
    top: float
    origin: np.ndarray
    spread: np.ndarray
    step: float
    fresh: np.ndarray
    doubtful: bool
    visited: list[ProfilePoint] = field(default_factory=list)
    _confirmed: list[float] = field(default_factory=list)  # the positions where `fresh` led to the same maximum

    def __post_init__(self) -> None:
        u = float(self.quantity.values(self.objective.transform.backward(self.origin))[0])
        self.visited.append(ProfilePoint(u, self.origin, self.objective.value(self.origin)))

    @property
    def start(self) -> float:
        """The position of `origin`."""
        return self.visited[0].u

    def forward(self, value: float) -> float:
        """The position of a value of the quantity: infinite on a bound, and NaN outside the range."""
        return float(self.quantity.link.forward(np.array([value]))[0])

    def backward(self, u: float) -> float:
        """The value of the quantity at a position."""
        link = self.quantity.link
        if math.isinf(u):
            return float(link.upper[0] if (u > 0) == link.increasing[0] else link.lower[0])
        return float(link.backward(np.array([u]))[0])

    def at(self, u: float, floor: float = -math.inf) -> ProfilePoint:
        """P(u), continued from the points visited on the way there that are above `floor`.

        Raises `HigherMaximum` if it is above `top`.
        """
        surfaces = [self._surface(u, x) for x in self._predictions(u, floor)]
        for surface in sorted(surfaces, key=lambda surface: -surface.value):
            point, regular = self._maximum_on(surface, u)
            if not math.isnan(point.value):  # a start too far along a ridge may be higher by rounding alone
                break
        may_be_stuck = len(self.origin) > 1 and (self.doubtful or not regular)
        is_confirmed = point.converged and any(abs(u - x) < SAME_STRETCH * abs(u - self.start) for x in self._confirmed)
        if may_be_stuck and not is_confirmed and point.value < self.top - SAME_SUPREMUM:
            other, _ = self._maximum_on(self._surface(u, self.fresh), u)
            if abs(other.value - point.value) < SAME_MAXIMUM:
                self._confirmed.append(u)
            if other.value > point.value:
                point = other
        if math.isnan(point.value):
            return point
        if point.value > self.top + SAME_SUPREMUM + RELATIVE_ROUNDING * abs(self.top):
            raise HigherMaximum(self.objective.transform.backward(point.x))
        self.visited.append(point)
        return point

    def _predictions(self, u: float, floor: float) -> list[np.ndarray]:
        """Starts for the position `u`: the nearest point on the way there, and the line through it and the next."""
        low, high = sorted([self.start, u])
        behind = [point for point in self.visited[1:] if point.value > floor and low <= point.u <= high]
        near, *others = sorted([self.visited[0], *behind], key=lambda point: abs(point.u - u))
        for before in others:
            if abs(before.u - near.u) > LEAST_BASELINE * abs(u - near.u):
                return [near.x, near.x + (near.x - before.x) * (u - near.u) / (near.u - before.u)]
        return [near.x]

    def _surface(self, u: float, x: np.ndarray) -> _Surface:
        transform = ConstrainedTransform(self.objective.transform, self.quantity, np.array([u]), x, self.spread)
        objective = TransformedDensity(self.objective.density, transform)
        return _Surface(objective, transform, objective.value(transform.start) if transform.feasible else -math.inf)

    def _maximum_on(self, surface: _Surface, u: float) -> tuple[ProfilePoint, bool]:
        """The maximum on one surface, and whether it is a regular one."""
        objective, transform, value = surface
        if value == -math.inf or not len(transform.start):
            return ProfilePoint(u, transform.anchor, value), value > -math.inf
        path = [transform.start]
        if objective.has_differenced_hessian():
            path = bfgs(objective, transform.start, Log(), PROFILE_TOLERANCE, checked=True).path
        end = trust_region(objective, path[-1], MOST_NEWTON_STEPS, PROFILE_TOLERANCE).after(path)
        digits_lost = ProfilePoint(u, transform.anchor, math.nan, converged=False), True
        if rounding_noise(objective, end.x, end.value) > max(EXACT, NOISE_MARGIN * least_noise(end.value)):
            surest, noise = _surest_point(objective, end.path)
            if noise > CANCELLED:
                return digits_lost
            if surest is not end.x:
                return ProfilePoint(u, transform.lift(surest), objective.value(surest)), True
        if end.status == "stationary":
            return ProfilePoint(u, transform.lift(end.x), end.value), end.model.concave
        found = maximize(objective, end.x)
        if rounding_noise(objective, found.x, found.value) > max(CANCELLED, NOISE_MARGIN * least_noise(found.value)):
            # It has gone on along a ridge, on which the first climb may have stalled with only rounding left to gain.
            return (ProfilePoint(u, transform.lift(end.x), end.value), True) if end.status == "stalled" else digits_lost
        return ProfilePoint(u, transform.lift(found.x), max(found.value, value), found.status == "maximum"), False

    def limit(self, z: float) -> float:
        """The value of the quantity at which the signed root of the likelihood ratio first reaches `z`:

            r(u) = sign(value at u - estimate) sqrt(2 (top - P(u))) = z

        (Bates and Watts 1988, Nonlinear Regression Analysis and Its Applications, chapter 6). The distance from the
        start doubles until P is below the cut top - z^2 / 2, and Brent's method then solves r = z, since r is nearly
        straight. If P levels off above the cut, the limit is the end of the quantity's range. Raises `NotReached`.
        """
        inside, floor = self.visited[0], self.top - z**2 / 2
        if not math.isfinite(inside.u):
            raise NotReached("it is not finite at the estimate, or it is on an edge there")
        if inside.value < floor:
            raise NotReached("the cut is within rounding of the maximum")
        way = math.copysign(1.0, z if self.quantity.link.increasing[0] else -z)
        root, bound = abs(z), self.backward(way * math.inf)
        if self.quantity.is_bounded:
            longest_move = LONGEST_LOG_MOVE
            farthest = FAR_LOG + abs(self.start)
        else:
            longest_move = math.inf
            farthest = FAR * max(self.step, abs(self.start))
        distance, last_fall = self.step * min(root, 1.0), math.inf
        lost, retreats = math.inf, 0  # the least distance at which the digits were lost
        for _ in range(MOST_MOVES):
            point = self.at(self.start + way * distance, floor)
            if math.isnan(point.value):
                if last_fall < NEARLY_LEVELLED * (inside.value - floor):
                    return bound
                if retreats == MOST_RETREATS:
                    raise NotReached("the likelihood's formula lost its digits before the profile fell far enough")
                lost, retreats = distance, retreats + 1
                distance = (abs(inside.u - self.start) + lost) / 2
                continue
            if point.value < floor:
                inside, point = self._crossing(inside, point, root, floor)
                if point.value < floor or self._reaches(point, root):
                    return self._limit_at_crossing(inside, point, root, bound)
            last_fall = abs(inside.value - point.value)
            distance = abs(point.u - self.start)
            past_the_top = self.top - point.value > PLAINLY_FALLEN and distance > STEPS_TO_LEVEL * self.step
            if distance > farthest or (past_the_top and last_fall < LEVELLED * (point.value - floor)):
                return bound
            inside = point
            distance += min(distance, longest_move, (lost - distance) / 2)
        raise NotReached("the profile neither fell far enough nor levelled off")

    def _root(self, point: ProfilePoint) -> float:
        """|r| at a point."""
        return math.sqrt(2 * max(self.top - point.value, 0.0))

    def _reaches(self, point: ProfilePoint, root: float) -> bool:
        return abs(self._root(point) - root) < JUMP

    def _crossing(
        self, inside: ProfilePoint, outside: ProfilePoint, root: float, floor: float
    ) -> tuple[ProfilePoint, ProfilePoint]:
        """Close in on the cut. The second point is inside it if the fall was only a poor solve from afar."""

        def miss(u: float) -> float:
            nonlocal inside, outside
            point = next((end for end in (inside, outside) if end.u == u), None) or self.at(u, floor)
            if math.isnan(point.value):
                raise NotReached("the likelihood's formula loses its digits near the limit")
            if point.value >= floor:
                inside = point
            else:
                outside = point
            gap = min(self._root(point), LARGEST_ROOT * root) - root
            return gap if abs(gap) > ROOT_REACHED else 0.0

        width = NARROWEST_BRACKET * abs(outside.u - inside.u)
        u = scipy.optimize.brentq(
            miss, inside.u, outside.u, xtol=width, rtol=POSITION_ROUNDING, maxiter=MOST_BRACKET_STEPS, disp=False
        )
        nearest = min(inside, outside, key=lambda end: abs(end.u - u))
        return inside, nearest if self._reaches(nearest, root) else self.at(outside.u, floor)

    def _limit_at_crossing(self, inside: ProfilePoint, point: ProfilePoint, root: float, bound: float) -> float:
        if not point.converged:
            raise NotReached(f"the other parameters could not be maximised near {self.backward(point.u):.6g}")
        if self._reaches(point, root):
            return self.backward(point.u)
        # The profile jumps: the quantity can go no further. Within rounding of its bound, that bound is the reason.
        first, last = self.backward(self.start), self.backward(inside.u)
        travelled = abs(last - first)
        if math.isinf(bound):
            return bound if travelled > JUMP_AT_INFINITY * max(self.step, abs(first)) else last
        return bound if abs(bound - last) < JUMP_AT_BOUND * max(travelled, abs(bound)) else last


def _surest_point(objective: TransformedDensity, path: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """The point of a path whose value is highest once its rounding error is taken off, and that error.

    Far along a ridge a formula may be the difference of two vast terms. What is left to gain falls with the distance
    while the rounding error grows, so this point lies where both are small, far from where the digits are lost.
    """
    values = np.array([objective.value(x) for x in path])
    noise = np.array([rounding_noise(objective, x, value) for x, value in zip(path, values, strict=True)])
    # Rounding can cancel at one point by chance, but not at its neighbours too.
    noise = scipy.ndimage.maximum_filter1d(noise, 3, mode="nearest")
    best = int(np.argmax(values - NOISE_MARGIN * noise))
    return path[best], noise[best]


def retreat(objective: TransformedDensity, x: np.ndarray, fresh: np.ndarray, drop: float) -> np.ndarray:
    """A point a little below a maximum `x` on a bound or at infinity, at which the gradient is not lost in rounding.

    It moves towards `fresh` in all the coordinates together and then in each, losing at most `drop` each time.
    """
    size = len(x)
    groups = [np.ones(size, bool)]
    if size > 1:
        groups += list(np.eye(min(size, MOST_RETREATING), size, dtype=bool))
    for group in groups:
        move = np.where(group, fresh - x, 0.0)
        floor = objective.value(x) - drop
        near, far = 0.0, 1.0
        for _ in range(RETREAT_HALVINGS):
            share = (near + far) / 2
            if objective.value(x + share * move) > floor:
                near = share
            else:
                far = share
        x = x + near * move
    return x
