"""Follows the profile of one quantity outwards, maximising over everything else at each value.

It assumes nothing of the likelihood's shape, so it serves doubtful fits too. Positions are on the
log or logit scale of a bounded quantity, which puts every edge at infinity.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy  # which imports its slow optimize module only when it is used

from mapfit.hessian.constrained import ConstrainedTransform
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import ElementwiseTransform, Transform
from mapfit.numerics.tolerances import NOISE_MARGIN, PROFILE_TOLERANCE, RELATIVE_ROUNDING, SAME_SUPREMUM
from mapfit.optimize.maximize import maximize
from mapfit.optimize.newton import trust_region
from mapfit.optimize.objective import Evaluation, least_noise, rounding_noise

# A profile that falls by less than this share of what is left, when the distance doubles, has levelled off.
LEVEL = 1e-6
# A profile that has not begun to fall this many first steps out, or this far on the log scale, never will.
FAR, FAR_LOG = 1e7, 60.0
# A value with this much rounding error says nothing, and a profile this level when that happens has no limit.
CANCELLED, NEARLY_LEVEL = 1e-4, 1e-2
# And one with less than this gives a limit all its digits.
EXACT = 1e-8
# At a limit the signed root misses its target by rounding only. More than this is a jump in the profile.
JUMP = 1e-4


class Better(Exception):
    """The profile rose above the maximum that it is measured from."""

    def __init__(self, theta: np.ndarray) -> None:
        self.theta = theta


class NotReached(Exception):
    """The message says why a limit could not be found."""


@dataclass(frozen=True, eq=False)
class Linked:
    """A scalar function on the unbounded scale of its range."""

    function: Any
    box: ElementwiseTransform

    def values(self, theta: np.ndarray) -> np.ndarray:
        return self.box.forward(self.function.values(theta))

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        return self.function.jacobian(theta) / self.box.derivative(self.values(theta))

    def total(self, theta: np.ndarray, order: int, *, weights: np.ndarray) -> Evaluation:
        u = self.values(theta)
        _, gradient, hessian = self.function.total(theta, 2, weights=np.ones(1))
        gradient, hessian = gradient / self.box.derivative(u), hessian / self.box.derivative(u)
        hessian = hessian - self.box.log_jac_gradient(u) * np.outer(gradient, gradient)
        return Evaluation(weights @ u, weights * gradient, weights * hessian)


@dataclass(frozen=True, eq=False)
class Point:
    """The best `x` found at the position `u`. If it is not `settled`, `value` is only a lower bound."""

    u: float
    x: np.ndarray
    value: float
    settled: bool = True


@dataclass(eq=False)
class ProfilePath:
    """`origin` is at or near the maximum `top`. `spread` has a size for each coordinate, and `step` one for `u`.

    `fresh` is an unrelated start, for when the other parameters may be stuck far out or on an edge.
    """

    objective: TransformedDensity
    quantity: Linked
    top: float
    origin: np.ndarray
    spread: np.ndarray
    step: float
    fresh: np.ndarray
    doubtful: bool
    met: list[Point] = field(default_factory=list)

    def __post_init__(self) -> None:
        u = float(self.quantity.values(self.objective.transform.backward(self.origin))[0])
        self.met.append(Point(u, self.origin, self.objective.value(self.origin)))

    def backward(self, u: float) -> float:
        box = self.quantity.box
        if math.isinf(u):
            return float(box.upper[0] if (u > 0) == box.increasing[0] else box.lower[0])
        return float(box.backward(np.array([u]))[0])

    def _on_surface(self, u: float, x: np.ndarray) -> tuple[TransformedDensity, np.ndarray, float]:
        transform = ConstrainedTransform(self.objective.transform, self.quantity, np.array([u]), x, self.spread)
        objective, z = TransformedDensity(self.objective.density, transform), transform.start
        return objective, z, objective.value(z) if transform.feasible else -math.inf

    def _best(self, u: float, objective: TransformedDensity, z: np.ndarray, value: float) -> tuple[Point, bool]:
        """The maximum on one surface, and whether it is an ordinary one."""
        transform = objective.transform
        assert isinstance(transform, ConstrainedTransform)
        if value == -math.inf or not len(z):
            return Point(u, transform.anchor, value), value > -math.inf
        end = trust_region(objective, z, 60, PROFILE_TOLERANCE)
        if rounding_noise(objective, end.x, end.value) > max(EXACT, NOISE_MARGIN * least_noise(end.value)):
            last, noise = _surest_point(objective, end.path)
            if noise > CANCELLED:
                return Point(u, transform.anchor, math.nan, settled=False), True
            if last is not end.x:
                return Point(u, transform.lift(last), objective.value(last)), True
        if end.status == "stationary":
            return Point(u, transform.lift(end.x), end.value), end.model.concave
        found = maximize(objective, end.x)
        return Point(u, transform.lift(found.x), max(found.value, value), found.status == "maximum"), False

    def at(self, u: float, floor: float = -math.inf) -> Point:
        """The profile at `u`, continued from the points met on the way there that are above `floor`."""
        start = self.met[0].u
        behind = [p for p in self.met[1:] if p.value > floor and min(start, u) <= p.u <= max(start, u)]
        near, *others = sorted([self.met[0], *behind], key=lambda p: abs(p.u - u))
        starts = [near.x]
        if before := next((p for p in others if abs(p.u - near.u) > 1e-3 * abs(u - near.u)), None):
            starts.append(near.x + (near.x - before.x) * (u - near.u) / (near.u - before.u))
        point, regular = self._best(u, *max((self._on_surface(u, x) for x in starts), key=lambda found: found[2]))
        if point.value < self.top - SAME_SUPREMUM and len(self.origin) > 1 and (self.doubtful or not regular):
            point = max(point, self._best(u, *self._on_surface(u, self.fresh))[0], key=lambda p: p.value)
        if math.isnan(point.value):
            return point
        if point.value > self.top + SAME_SUPREMUM + RELATIVE_ROUNDING * abs(self.top):
            raise Better(self.objective.transform.backward(point.x))
        self.met.append(point)
        return point

    def _root(self, point: Point) -> float:
        return math.sqrt(2 * max(self.top - point.value, 0.0))

    def limit(self, z: float) -> float:
        """Where the signed root of the likelihood ratio first reaches `z`."""
        inside = self.met[0]
        if not math.isfinite(inside.u):
            raise NotReached("it is not finite at the estimate, or it is on an edge there")
        way, z = math.copysign(1.0, z) * (1.0 if self.quantity.box.increasing[0] else -1.0), abs(z)
        if inside.value < self.top - z**2 / 2:
            raise NotReached("the cut is within rounding of the maximum")
        floor, start, distance = self.top - z**2 / 2, inside.u, self.step * min(z, 1.0)
        bounded = not (np.isinf(self.quantity.box.lower) & np.isinf(self.quantity.box.upper)).all()
        fall = math.inf
        for _ in range(200):
            point = self.at(start + way * distance, floor)
            if math.isnan(point.value):
                if fall < NEARLY_LEVEL * (inside.value - floor):
                    return self.backward(way * math.inf)
                raise NotReached("the likelihood's formula lost its digits before the profile fell far enough")
            if point.value < floor:
                inside, point = self._crossing(inside, point, z, floor)
                if point.value < floor or abs(self._root(point) - z) < JUMP:
                    return self._verdict(inside, point, z, way)
            fallen, fall = self.top - point.value, abs(inside.value - point.value)
            distance = abs(point.u - start)
            levelled = (
                fallen > 100 * SAME_SUPREMUM and distance > 8 * self.step and fall < LEVEL * (point.value - floor)
            )
            if levelled or distance > (FAR_LOG + abs(start) if bounded else FAR * max(self.step, abs(start))):
                return self.backward(way * math.inf)
            inside, distance = point, distance + min(distance, 10.0 if bounded else math.inf)
        raise NotReached("the profile neither fell far enough nor levelled off")

    def _crossing(self, inside: Point, outside: Point, z: float, floor: float) -> tuple[Point, Point]:
        """Close in on the cut. The second point is inside it if the fall was only a poor solve from afar."""
        ends = {True: inside, False: outside}

        def miss(u: float) -> float:
            point = next((p for p in ends.values() if p.u == u), None) or self.at(u, floor)
            if math.isnan(point.value):
                raise NotReached("the likelihood's formula loses its digits near the limit")
            ends[point.value >= floor] = point
            gap = min(self._root(point), 10 * z) - z
            return gap if abs(gap) > 1e-9 else 0.0

        width = 1e-11 * abs(outside.u - inside.u)
        u = scipy.optimize.brentq(miss, inside.u, outside.u, xtol=width, rtol=1e-15, maxiter=200, disp=False)
        found = min(ends.values(), key=lambda p: abs(p.u - u))
        return ends[True], found if abs(self._root(found) - z) < JUMP else self.at(ends[False].u, floor)

    def _verdict(self, inside: Point, point: Point, z: float, way: float) -> float:
        if not point.settled:
            raise NotReached(f"the other parameters could not be maximised near {self.backward(point.u):.6g}")
        if abs(self._root(point) - z) < JUMP:
            return self.backward(point.u)
        # The quantity can go no further. Within rounding of the end of its range, that end is the reason.
        here, edge = self.backward(inside.u), self.backward(way * math.inf)
        travelled = abs(here - self.backward(self.met[0].u))
        if math.isinf(edge):
            return edge if travelled > 1e5 * max(self.step, abs(self.backward(self.met[0].u))) else here
        return edge if abs(edge - here) < 1e-6 * max(travelled, abs(edge)) else here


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


def retreat(objective: TransformedDensity, x: np.ndarray, fresh: np.ndarray, top: float, drop: float) -> np.ndarray:
    """A point about `drop` below a maximum that lies on an edge or at infinity, where slopes can be felt again."""
    transform: Transform = objective.transform
    x = x.copy()
    for group in (np.ones(transform.size, bool), *np.eye(transform.size, dtype=bool)[: 50 * (transform.size > 1)]):
        near, far, move = 0.0, 1.0, np.where(group, fresh - x, 0.0)
        drop_so_far = top - objective.value(x)
        for _ in range(12):
            share = (near + far) / 2
            fits = objective.value(x + share * move) > top - drop_so_far - drop
            near, far = (share, far) if fits else (near, share)
        x += near * move
    return x
