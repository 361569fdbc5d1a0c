"""Walks from the maximum along one coordinate, to see whether the posterior's probability dies away."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import Kind
from mapfit.optimize.newton import trust_region
from mapfit.optimize.objective import Restricted

# A chain of any practical length never crosses a valley in the log density that is deeper than this.
OUT_OF_REACH = 20.0
# It is sure to cross one that is shallower than this.
WITHIN_REACH = 5.0
# A change below this, over the last stride of a walk, means that the density has levelled off.
LEVEL = 0.05
# At an edge the test is finer, so that a vague Gamma(0.001, 0.001) written as a Potential passes as proper.
LEVEL_AT_EDGE = 0.002
# The stops of a walk. A location goes this many standard errors. A scale goes to 1e10 times its estimate, in
# logarithms: much further, and differences of log-gamma functions have no digits left.
_LOCATION_STOPS = np.array([3.0, 8.0, 30.0, 300.0, 1e4, 1e6])
_SCALE_STOPS = np.array([0.5, 1.0, 2.0, 4.0, 7.0, 11.0, 17.0, 23.0])
# A climb into a spike ends where floating point does. These stops, short of that, still have their digits.
_SPIKE_STOPS = np.array([-12.0, -8.0])
# Each stop maximises over the other parameters, at a cubic cost. Beyond this many they follow a straight line.
MOST_PROFILED = 100

type Tail = Literal["falls", "level", "heavy", "remote"]


@dataclass(frozen=True, eq=False)
class Way:
    """One `side` of a coordinate of the declared transform, which may be `logarithmic`, as a scale's or a logit is."""

    mode: Estimate
    coordinate: int
    side: int
    logarithmic: bool

    def point(self, distance: float) -> np.ndarray:
        return (
            self.mode.unconstrained + self.side * distance * np.eye(1, len(self.mode.unconstrained), self.coordinate)[0]
        )

    @cached_property
    def objective(self) -> TransformedDensity:
        return TransformedDensity(self.mode.target.density, self.mode.target.transform)


def ways_out(mode: Estimate, coordinate: int) -> list[Way]:
    """The sides of a coordinate on which its parameter goes to infinity."""
    transform = mode.target.transform
    if transform.kinds[coordinate] != Kind.JOINT:
        scale = bool(transform.scales[coordinate])
        return [Way(mode, coordinate, side, scale) for side in ((1,) if scale else (1, -1))]
    # A joint transform is asked how its moves grow: like the coordinate, like its exponential, or not at all.
    ways, axis = [], np.arange(transform.size) == coordinate
    for side in (1, -1):
        near, middle, far = (transform.backward(side * distance * axis) for distance in (10, 20, 30))
        if (growth := np.abs(far - middle).max() / np.abs(middle - near).max()) > 0.9:
            ways.append(Way(mode, coordinate, side, bool(growth > 2)))
    return ways


def tail(way: Way) -> Tail:
    """What the posterior does on the way to infinity."""
    mode, stops, drops, masses = way.mode, _stops(way), [], []
    for x, value, mass, e_folds in _walk(way, stops):
        drops.append(mode.value - value)
        masses.append(mass)
        # Far out there is room for much probability where the density is low, but only so much in each dimension.
        room = len(x) * max(e_folds, 0.0) if _valley(masses) < WITHIN_REACH else 0.0
        if not drops[-1] < OUT_OF_REACH + room:
            return "remote" if math.isfinite(value) and _levels_off(way, x, stops) else "falls"
    if max(drops) < OUT_OF_REACH and drops[-1] < drops[-2] + LEVEL:
        return "level"
    if not masses[-1] > masses[-2] - LEVEL:
        return "falls"
    return "heavy" if _valley(masses) < WITHIN_REACH else "remote"


def edge(way: Way) -> Tail:
    """What it does on the way to a finite edge: from an ordinary maximum, or from the top of a spike on that edge."""
    # From a maximum beside the opposite edge, the stops are counted from the middle of the range.
    behind = max(-way.side * way.mode.unconstrained[way.coordinate], 0.0) * (
        not way.mode.target.transform.scales[way.coordinate]
    )
    masses = [mass for _, _, mass, _ in _walk(way, behind + _SCALE_STOPS if way.mode.at_maximum else _SPIKE_STOPS)]
    if not masses[-1] > masses[-2] - LEVEL_AT_EDGE:
        return "falls"
    return "heavy" if _valley(masses) < OUT_OF_REACH else "remote"


def _valley(masses: list[float]) -> float:
    return float((np.maximum.accumulate(masses) - masses).max())


def _stops(way: Way) -> np.ndarray:
    """The distances of a walk's stops from the maximum, in the coordinate."""
    mode, here = way.mode, way.mode.unconstrained[way.coordinate]
    error = mode.std_errors[mode.target.transform.owners[way.coordinate]]
    if not way.logarithmic:
        return _LOCATION_STOPS * (error if error > 0 else max(abs(here), 1.0))
    if error > 0:
        return _SCALE_STOPS
    # An estimate on its edge is at minus infinity here, so its units are those in which the density first falls.
    falling = (
        distance
        for distance in np.arange(0, 200 - here, 6)
        if way.objective.value(way.point(distance)) < mode.value - 1
    )
    last = _SCALE_STOPS[-1] + max(next(falling, 0.0), -here)
    return np.concatenate([_SCALE_STOPS, np.arange(_SCALE_STOPS[-1] + 6, last + 6, 6)])


def _walk(way: Way, stops: np.ndarray) -> Iterator[tuple[np.ndarray, float, float, float]]:
    """At each stop: the point, the profile, Laplace's log probability for each e-fold, and the e-folds gone."""
    mode, coordinate, target, transform = way.mode, way.coordinate, way.mode.target, way.mode.target.transform
    objective, position = way.objective, transform.owners[coordinate]
    joint = transform.kinds == Kind.JOINT
    tied = joint & (len(transform.tied) > 0)
    others = np.flatnonzero((np.arange(transform.size) != coordinate) & ~tied)
    # A marginal likelihood's Hessian is dear, so there it is spent on scales and doubtful directions only.
    cheap = not target.random or way.logarithmic or not mode.has_se[position]
    profiled = cheap and 0 < len(others) <= MOST_PROFILED
    x, axis = mode.unconstrained, np.eye(1, transform.size, coordinate)[0]
    # The others are first guessed to stay, to follow their covariance with this one, or to follow a flat direction.
    moves = [ray.change(transform.forward) for ray in mode.diagnosis.rays]
    slopes = transform.jvp(x, np.ones(len(x)))[transform.owners]
    moves.append(np.where(joint, 0.0, mode.cov_factor[transform.owners] @ mode.cov_factor[position] / slopes))
    for distance in stops:
        stride = mode.unconstrained[coordinate] + way.side * distance - x[coordinate]
        guesses = [x + stride * move / move[coordinate] for move in (axis, *moves) if move[coordinate]]
        if joint[coordinate]:  # a coordinate of an ordered vector carries the later elements with it
            alone = np.where(
                np.arange(len(mode.theta)) == position, transform.backward(guesses[0]), transform.backward(x)
            )
            guesses.append(np.where(axis, guesses[0], transform.forward(alone)))
        reached = max(guesses, key=objective.value)
        value, volume = objective.value(reached), math.nan if len(others) else 0.0
        if profiled:
            part = Restricted(objective, reached, others)
            end = trust_region(part, reached[others], 10 if target.random else 40, LEVEL / 100)
            if end.value >= value:
                reached, value = part.lift(end.x), end.value
            if end.status == "stationary" and end.model.concave:
                volume = np.linalg.slogdet(end.model.cov_factor)[1]
        x, moves = reached, [reached - x, *moves[-len(mode.diagnosis.rays) - 1 :]]
        e_folds = distance if way.logarithmic else math.log(distance / stops[0])
        yield (
            x,
            value,
            value + volume + transform.log_jac_det(x, 0).value + (0.0 if way.logarithmic else e_folds),
            e_folds,
        )


def _levels_off(way: Way, x: np.ndarray, stops: np.ndarray) -> bool:
    axis = np.arange(len(x)) == way.coordinate
    near_value, far_value = (way.objective.value(np.where(axis, way.point(distance), x)) for distance in stops[-2:])
    return abs(far_value - near_value) < LEVEL + 1e-5 * abs(way.mode.value - near_value) < math.inf
