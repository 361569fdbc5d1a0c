"""Whether the posterior's probability dies away along one coordinate, judged at a few stops far from the maximum.

At each stop the other coordinates are maximised, and integrated out by Laplace's method. The log probability for
each e-fold of distance is then

    profile + log det(cov_factor of the others) + log Jacobian + log(distance)

where the last term is left out for a coordinate that is a logarithm already. The integral is finite if this falls.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple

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
# A change below this between the last two stops means that the density has levelled off.
LEVELLED_OFF = 0.05
# Far below the maximum, so does a change below this share of the drop.
LEVELLED_SHARE = 1e-5
# At a bound the test is finer, so that a vague Gamma(0.001, 0.001) written as a Potential passes as proper.
LEVELLED_AT_BOUND = 0.002
# A location's stops, in standard errors.
LOCATION_STOPS = np.array([3.0, 8.0, 30.0, 300.0, 1e4, 1e6])
# A scale's, in logarithms, up to 1e10 times its estimate. Much further, differences of log-gammas have no digits left.
SCALE_STOPS = np.array([0.5, 1.0, 2.0, 4.0, 7.0, 11.0, 17.0, 23.0])
# A scale estimated at zero needs more stops. They are this far apart, and its units are sought up to this logarithm.
LOG_STRIDE = 6
LARGEST_LOG = 200
# A differenced Hessian keeps its digits for this many stops, this far apart, from where a scale's density first falls.
STOPS_PAST_A_FALL = 3
CLOSE_STRIDE = 2
# Tells one whole power of a scale from the next.
HALF_A_POWER = 0.5
# A search that runs into a spike ends where floating point does. These stops, short of that, still have their digits.
SPIKE_STOPS = np.array([-12.0, -8.0])
# Each stop maximises over the other parameters, at a cubic cost. Beyond this many they follow a straight line.
MOST_PROFILED = 100
# The Newton steps allowed at a stop, and those where each Hessian costs many inner solves.
STEPS_AT_A_STOP = 40
STEPS_WITH_EFFECTS = 10
# A joint transform is probed at these equally spaced values of a coordinate. The ratio of its two moves is about 0
# if it is bounded, 1 if it is linear and exp(10) if it is exponential, and the two thresholds lie between those.
GROWTH_PROBES = (10, 20, 30)
LINEAR_GROWTH = 0.9
EXPONENTIAL_GROWTH = 2

# "falls": the integral is finite. "level": the density levels off near its maximum. "heavy": it falls too slowly.
# "remote": the integral is infinite, but only beyond a valley that no chain crosses.
type Tail = Literal["falls", "level", "heavy", "remote"]


@dataclass(frozen=True, eq=False)
class HalfAxis:
    """The half line from the maximum `mode` along one `coordinate` of the model's transform, on the `side` 1 or -1.

    It is `logarithmic` if a unit along it is an e-fold of the parameter, as for a log or a logit.
    """

    mode: Estimate
    coordinate: int
    side: int
    logarithmic: bool

    @property
    def position(self) -> int:
        """The position in theta of the parameter that moves."""
        return int(self.mode.target.transform.owners[self.coordinate])

    def point(self, distance: float) -> np.ndarray:
        """The coordinates at `distance` along it, with the others left at the maximum."""
        x = self.mode.unconstrained.copy()
        x[self.coordinate] += self.side * distance
        return x

    @cached_property
    def objective(self) -> TransformedDensity:
        """The log density in the model's coordinates, without the Jacobian."""
        return TransformedDensity(self.mode.target.density, self.mode.target.transform)


class _Stop(NamedTuple):
    """The best point at one distance, its log density, the log probability an e-fold, and the e-folds gone."""

    x: np.ndarray
    value: float
    log_mass: float
    e_folds: float


def unbounded_half_axes(mode: Estimate, coordinate: int) -> list[HalfAxis]:
    """The sides of a coordinate on which its parameter, which has at most one bound, goes to infinity."""
    transform = mode.target.transform
    if transform.kinds[coordinate] == Kind.LOG:
        return [HalfAxis(mode, coordinate, 1, logarithmic=True)]
    if transform.kinds[coordinate] != Kind.JOINT:
        return [HalfAxis(mode, coordinate, side, logarithmic=False) for side in (1, -1)]
    half_axes = []
    unit = np.arange(transform.size) == coordinate
    for side in (1, -1):
        near, middle, far = (transform.backward(side * distance * unit) for distance in GROWTH_PROBES)
        growth = np.abs(far - middle).max() / np.abs(middle - near).max()
        if growth > LINEAR_GROWTH:
            half_axes.append(HalfAxis(mode, coordinate, side, logarithmic=bool(growth > EXPONENTIAL_GROWTH)))
    return half_axes


def tail_at_infinity(axis: HalfAxis) -> Tail:
    """What the posterior does as a parameter goes to infinity along `axis`."""
    distances = _distances(axis)
    drops = []
    masses = []
    for stop in _stops(axis, distances):
        drops.append(axis.mode.value - stop.value)
        masses.append(stop.log_mass)
        # Far out there is room for much probability where the density is low, but only so much in each dimension.
        room = len(stop.x) * max(stop.e_folds, 0.0) if _deepest_valley(masses) < WITHIN_REACH else 0.0
        if not drops[-1] < OUT_OF_REACH + room:
            if math.isfinite(stop.value) and _levels_off(axis, stop.x, distances):
                return "remote"
            return _tail_while_precise(axis, distances, drops)
    if max(drops) < OUT_OF_REACH and drops[-1] < drops[-2] + LEVELLED_OFF:
        return "level"
    if not masses[-1] > masses[-2] - LEVELLED_OFF:
        return _tail_while_precise(axis, distances, drops)
    return "heavy" if _deepest_valley(masses) < WITHIN_REACH else "remote"


def _tail_while_precise(axis: HalfAxis, distances: np.ndarray, drops: list[float]) -> Tail:
    """The verdict on a tail that seems to fall, given the density's `drops` at the first of the `distances`.

    As the scale of effects grows, the curvature in their mean dies away, and a differenced Hessian soon has no digits
    of it. So such a scale is followed again in short strides, from where the density has first fallen by 1.
    """
    if not (axis.logarithmic and axis.mode.target.density.differenced_hessian):
        return "falls"
    fallen = distances[np.argmax(np.array(drops) > 1)]
    # Each other parameter's range grows no faster than the scale, so a steeper fall than that needs no second look.
    if not drops[-1] <= (len(axis.mode.unconstrained) + 1) * distances[len(drops) - 1]:
        return "falls"
    close = fallen + np.arange(-LOG_STRIDE, STOPS_PAST_A_FALL * CLOSE_STRIDE, CLOSE_STRIDE)
    past = (stop.log_mass for stop in _stops(axis, close[close > 0]) if stop.value < axis.mode.value - 1)
    masses = list(islice(past, STOPS_PAST_A_FALL))
    if len(masses) < STOPS_PAST_A_FALL or not masses[-1] > masses[-2] - LEVELLED_OFF:
        return "falls"
    return "heavy" if _deepest_valley(masses) < WITHIN_REACH else "remote"


def tail_with_the_rest_held(axis: HalfAxis, flat: np.ndarray) -> Tail:
    """The tail of a scale of random effects, with only the unbounded parameters in the mask `flat` integrated out.

    An integral that is infinite wherever the others are held is infinite. This needs no maximum in a correlation or in
    another scale, which with few groups is on a bound, and has no volume. Far out the density falls as a whole power
    of the scale, so the tail is judged as soon as its slope has settled.
    """
    mode, transform = axis.mode, axis.mode.target.transform
    movable = flat[transform.owners] & (transform.kinds == Kind.IDENTITY)
    is_between = np.isfinite(axis.objective.longest_steps(mode.unconstrained)) & ~transform.scales
    origin = np.where(is_between & ~mode.has_se[transform.owners] & (not len(transform.tied)), 0.0, mode.unconstrained)
    held = replace(axis, mode=replace(mode, unconstrained=origin))
    level = held.objective.value(origin)
    fallen = next((x for x in _distances(axis) if not held.objective.value(held.point(x)) > level - 1), None)
    if fallen is None:
        return "falls"
    stops: list[_Stop] = []
    for stop in _stops(held, max(fallen - LOG_STRIDE, 0) + np.arange(2.0 * LOG_STRIDE), movable):
        stops.append(stop)
        falls = -np.diff([x.value for x in stops[-3:]])
        if len(falls) and not falls[-1] < movable.sum() + 2:  # each of those gains at most one power of the scale
            break
        if len(falls) == 2 and falls[0] > HALF_A_POWER and abs(falls[1] - falls[0]) < LEVELLED_OFF:
            masses = [x.log_mass for x in stops]
            if masses[-1] > masses[-2] - HALF_A_POWER:
                return "heavy" if _deepest_valley(masses) < WITHIN_REACH else "remote"
            break
    return "falls"


def tail_at_bound(axis: HalfAxis) -> Tail:
    """What the posterior does towards a finite bound: from a maximum, or from the top of a spike on that bound."""
    mode = axis.mode
    if not mode.at_maximum:
        distances = SPIKE_STOPS
    elif mode.target.transform.kinds[axis.coordinate] == Kind.LOGIT:
        # From a maximum beside the opposite bound, the stops are counted from the middle of the range.
        distances = max(-axis.side * mode.unconstrained[axis.coordinate], 0.0) + SCALE_STOPS
    else:
        distances = SCALE_STOPS
    stops = list(_stops(axis, distances))
    masses = [stop.log_mass for stop in stops]
    if mode.at_maximum and mode.target.density.differenced_hessian:
        # Within a millionth of a zero scale a marginal density has its digits and its Hessian has not. The other
        # parameters' volume has settled by then, so the last two stops take it from the one before.
        heights = [stop.value + mode.target.transform.log_jac_det(stop.x, 0).value for stop in stops[-3:]]
        masses[-2:] = [masses[-3] + height - heights[0] for height in heights[1:]]
    if not masses[-1] > masses[-2] - LEVELLED_AT_BOUND:
        return "falls"
    return "heavy" if _deepest_valley(masses) < OUT_OF_REACH else "remote"


def _deepest_valley(masses: list[float]) -> float:
    return float((np.maximum.accumulate(masses) - masses).max())


def _distances(axis: HalfAxis) -> np.ndarray:
    """The distances of the stops from the maximum, in the coordinate."""
    mode = axis.mode
    here = mode.unconstrained[axis.coordinate]
    std_error = mode.std_errors[axis.position]
    if not axis.logarithmic:
        return LOCATION_STOPS * (std_error if std_error > 0 else max(abs(here), 1.0))
    if std_error > 0:
        return SCALE_STOPS
    # An estimate on its bound is at minus infinity here, so its units are those in which the density first falls.
    first_fall = 0.0
    for distance in np.arange(0, LARGEST_LOG - here, LOG_STRIDE):
        if axis.objective.value(axis.point(distance)) < mode.value - 1:
            first_fall = distance
            break
    last = SCALE_STOPS[-1] + max(first_fall, -here)
    return np.concatenate([SCALE_STOPS, np.arange(SCALE_STOPS[-1] + LOG_STRIDE, last + LOG_STRIDE, LOG_STRIDE)])


def _stops(axis: HalfAxis, distances: np.ndarray, movable: np.ndarray | bool = True) -> Iterator[_Stop]:
    """The stop at each distance in turn, each begun from the one before. Only `movable` coordinates follow."""
    mode = axis.mode
    target = mode.target
    transform = target.transform
    follows = movable | (np.arange(transform.size) == axis.coordinate)
    movable = movable & (np.arange(transform.size) != axis.coordinate)
    if len(transform.tied):
        movable &= transform.kinds != Kind.JOINT
    others = np.flatnonzero(movable)
    # A marginal likelihood's Hessian is dear, so there it is spent on scales and doubtful directions only.
    affordable = not target.density.differenced_hessian or axis.logarithmic or not mode.has_se[axis.position]
    profiled = affordable and 0 < len(others) <= MOST_PROFILED
    most_steps = STEPS_WITH_EFFECTS if target.density.differenced_hessian else STEPS_AT_A_STOP

    known_directions = [np.where(follows, direction, 0.0) for direction in _likely_directions(axis)]
    directions = known_directions
    x = mode.unconstrained
    for distance in distances:
        best = _best_guess(axis, x, distance, directions)
        value = axis.objective.value(best)
        log_volume = math.nan if len(others) else 0.0
        if profiled:
            rest = Restricted(axis.objective, best, others)
            end = trust_region(rest, best[others], most_steps, LEVELLED_OFF / 100)
            if end.value >= value:
                best = rest.lift(end.x)
                value = end.value
            if end.status == "stationary" and end.model.concave:
                log_volume = np.linalg.slogdet(end.model.cov_factor)[1]
        directions = [best - x, *known_directions]
        x = best
        log_mass = value + log_volume + transform.log_jac_det(x, 0).value
        if axis.logarithmic:
            yield _Stop(x, value, log_mass, distance)
        else:
            e_folds = math.log(distance / distances[0])
            yield _Stop(x, value, log_mass + e_folds, e_folds)


def _likely_directions(axis: HalfAxis) -> list[np.ndarray]:
    """How the other coordinates may follow this one: along a flat direction of the fit, or by their covariance."""
    mode = axis.mode
    transform = mode.target.transform
    directions = [ray.change(transform.forward) for ray in mode.diagnosis.rays]
    covariance = mode.cov_factor[transform.owners] @ mode.cov_factor[axis.position]
    derivative = transform.jvp(mode.unconstrained, np.ones(transform.size))[transform.owners]
    directions.append(np.where(transform.kinds == Kind.JOINT, 0.0, covariance / derivative))
    return directions


def _best_guess(axis: HalfAxis, x: np.ndarray, distance: float, directions: list[np.ndarray]) -> np.ndarray:
    """The highest of the points at `distance` that are reached from x along the axis, or along one of `directions`."""
    transform = axis.mode.target.transform
    coordinate = axis.coordinate
    unit = np.eye(1, transform.size, coordinate)[0]
    stride = axis.mode.unconstrained[coordinate] + axis.side * distance - x[coordinate]
    guesses = [x + stride * move / move[coordinate] for move in (unit, *directions) if move[coordinate]]
    if transform.kinds[coordinate] == Kind.JOINT:
        # A coordinate of an ordered vector carries the later elements with it, so its element is also moved alone.
        theta = transform.backward(x)
        theta[axis.position] = transform.backward(guesses[0])[axis.position]
        guesses.append(np.where(unit, guesses[0], transform.forward(theta)))
    return max(guesses, key=axis.objective.value)


def _levels_off(axis: HalfAxis, x: np.ndarray, distances: np.ndarray) -> bool:
    """Whether the density is the same at the last two distances, with the other coordinates as in x."""
    moved = np.arange(len(x)) == axis.coordinate
    near, far = (axis.objective.value(np.where(moved, axis.point(distance), x)) for distance in distances[-2:])
    allowed = LEVELLED_OFF + LEVELLED_SHARE * abs(axis.mode.value - near)
    return abs(far - near) < allowed < math.inf
