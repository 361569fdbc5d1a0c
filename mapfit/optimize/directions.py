"""What the objective does along the coordinates whose curvature cannot be trusted."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mapfit.optimize.curvature import Split
from mapfit.optimize.line import FAR, Line
from mapfit.optimize.newton import Log, NewtonRun
from mapfit.optimize.objective import Objective
from mapfit.optimize.subproblem import ILL_CONDITIONED, is_concave

# Moves for a ridge that may be short, as multiples of a coordinate's own size.
NEAR = (FAR[0], 3e-2, 3e-3, 3e-4, 1e-5)
# A ridge must be level over a move that, with the others held, would lose this many times what counts as nothing.
FELT = 1e4
# A model has few change points. More doubtful coordinates than this are something else, such as medians.
MOST_SCANNED = 4
# A coordinate smaller than this is zero, and has no size of its own.
ZERO = 1e-100
# The farthest multiple of this move in a logarithm is 75 powers of ten.
LONG_LOG_MOVE = 60.0
# A squared slope, in standard errors, that no stationary point has.
STILL_SLOPING = 1e-6

type Kind = Literal["recession", "null", "nonsmooth", "active_constraint", "vanished"]


@dataclass(frozen=True)
class Direction:
    """A way in which the maximum is not ordinary.

    ``"recession"``: the objective gains for ever, towards a limit. ``"null"``: it does not change.
    ``"nonsmooth"``: it has a corner, a step, or no curvature. ``"active_constraint"``: it ends. ``"vanished"``: it has
    stopped mattering, because another direction rose. `ray_point` is a point along the way.
    """

    kind: Kind
    positions: tuple[int, ...]
    ray_point: np.ndarray


def classify(objective: Objective, end: NewtonRun, split: Split, log: Log) -> list[Direction]:
    """A direction for each doubtful coordinate, or for several that only rise together."""
    survey = _Survey(objective, end, split, log)
    endless = {j: survey.endless(j) for j in split.degenerate}
    found = [direction for direction in endless.values() if direction]
    bounded = [j for j, direction in endless.items() if not direction]
    rising = [direction.positions[0] for direction in found if direction.kind == "recession"]
    # Under separation, coefficients that each fall on both sides may rise for ever together.
    joint = survey.rising_together(bounded + rising) if bounded and len(bounded + rising) > 1 else None
    if joint is None:
        found += map(survey.bounded, bounded)
    else:
        found += [Direction("vanished", (j,), joint.ray_point) for j in bounded] if rising else [joint]
    if not rising and joint is None:
        return found
    faded = survey.faded()
    return [replace(d, kind="vanished") if _may_fade(d, end) and faded[d.positions[0]] else d for d in found]


def _may_fade(direction: Direction, end: NewtonRun) -> bool:
    """A true corner has a slope on either side."""
    return direction.kind == "null" or (direction.kind == "nonsmooth" and end.status == "stationary")


@dataclass
class _Survey:
    objective: Objective
    end: NewtonRun
    split: Split
    log: Log

    def __post_init__(self) -> None:
        end, split = self.end, self.split
        self.moves = dict(zip(split.degenerate, split.following(end, split.degenerate).T, strict=True))
        self.curvatures = -end.at.hessian.diagonal()
        std_errors = np.where(split.curved_alone, self.curvatures, 1.0) ** -0.5
        sizes = np.maximum(np.abs(end.x), np.abs(end.x - end.path[0]))
        self.sizes = np.where(split.curved_alone | (sizes < ZERO), np.maximum(sizes, std_errors), sizes)
        # At a corner there is still a slope, which gives a size to a coordinate that rests at zero.
        sloping = end.at.gradient**2 > STILL_SLOPING * np.abs(self.curvatures)
        felt = 1 / np.maximum(np.abs(end.at.gradient), np.sqrt(np.abs(self.curvatures)))
        self.sizes = np.where(sloping & (self.sizes < NEAR[-1] * felt), felt, self.sizes)
        self._profiles: dict[int, Line] = {}

    def _straight(self, direction: np.ndarray) -> Line:
        return Line(self.objective, self.end, direction, np.array([], int), self.log)

    def _profile(self, j: int) -> Line:
        if j not in self._profiles:
            determined = np.array(self.split.determined, int)
            self._profiles[j] = Line(self.objective, self.end, self.moves[j] * self.sizes[j], determined, self.log)
        return self._profiles[j]

    def endless(self, j: int) -> Direction | None:
        """The direction of a coordinate that can go on for ever, along a straight line or else a bending one."""
        found = _endless(line := self._straight(self.moves[j] * self.sizes[j]), (j,))
        if found and found.kind == "null" and self.objective.scales(self.end.x)[j]:
            return self._too_small_to_matter(j) or found
        if found and not (found.kind == "recession" and self._is_recoverable(line)):
            return found
        return _endless(self._profile(j), (j,))

    def _too_small_to_matter(self, j: int) -> Direction | None:
        """A positive parameter seems unused if its start is many powers of ten below its units. It is at its edge."""
        line = self._straight(LONG_LOG_MOVE * (np.arange(len(self.end.x)) == j))
        level, fallen = line.reach(1.0)
        if fallen is not None and line.loss(-FAR[0]) <= line.level and line.levels_off(level, fallen):
            return Direction("recession", (j,), line.points[-FAR[0]])
        return None

    def _is_recoverable(self, line: Line) -> bool:
        """Whether the sound coordinates could make up most of the loss from which a line seemed to rise."""
        slopes = self.objective.evaluate(line.points[line.shoulder], 1).gradient @ self.split.cov_factor
        return bool(slopes @ slopes > line.loss(line.shoulder))

    def rising_together(self, positions: list[int]) -> Direction | None:
        """Tries the ways that the climb came: from its start, from zero, and from halfway."""
        x, path = self.end.x, self.end.path
        for origin in (path[0], np.zeros(len(x)), path[len(path) // 2]):
            line = self._straight((x - origin)[positions] @ np.array([self.moves[j] for j in positions]))
            if (joint := _endless(line, tuple(positions))) and joint.kind == "recession":
                return joint
        return None

    def bounded(self, j: int) -> Direction:
        """The direction of a coordinate along which the objective falls away on both sides."""
        line, x, curvature = self._profile(j), self.end.x, self.curvatures[j]
        alone = self._straight(self.sizes[j] * (np.arange(len(x)) == j))
        for size in NEAR if self.split.curved_alone[j] else ():
            for t in (size, -size):
                if alone.loss(t) > FELT * line.level and line.loss(t) <= line.level:
                    # A ridge may bend too sharply to follow far, and still be seen to rise from behind.
                    behind = line.reach(-math.copysign(1, t))
                    rises = behind[1] is not None and line.levels_off(behind[0], behind[1])
                    return Direction("recession" if rises else "null", (j,), line.points[t])
        if self.objective.is_nonsmooth() and len(self.split.degenerate) <= MOST_SCANNED:
            line.scan()
        if math.inf in (line.loss(NEAR[-1]), line.loss(-NEAR[-1])):
            return Direction("active_constraint", (j,), x)
        # Curved between its corners, like a broken stick's knot: what is correlated with it is in doubt too.
        return Direction("nonsmooth", (j,), x + self.moves[j] / math.sqrt(curvature) if curvature > 0 else x)

    def faded(self) -> np.ndarray:
        """Which coordinates had a curvature of their own before others ran off."""
        start = self.end.path[0]
        early, halfway = (self.objective.evaluate(x, 2).hessian for x in (start, (start + self.end.x) / 2))
        if is_concave(early - ILL_CONDITIONED * np.diag(early.diagonal())):  # then no combination was flat either
            return np.ones(len(start), bool)
        return ((early.diagonal() != 0) | (halfway.diagonal() != 0)) & ~self.split.curved_alone


def _endless(line: Line, positions: tuple[int, ...]) -> Direction | None:
    reaches = {side: line.reach(side) for side in (1.0, -1.0)}
    for side, (level, fallen) in reaches.items():
        other_level, other_fallen = reaches[-side]
        # Far out on a level stretch, a value that is suddenly not finite is an overflow and not a loss.
        overflowed = fallen is not None and level != 0 and line.loss(fallen) == math.inf
        if fallen is None or overflowed:
            if other_fallen is not None and line.levels_off(other_level, other_fallen):
                return Direction("recession", positions, line.points[side * FAR[0]])
            if fallen is None:
                # Far out, a transform hardly moves its parameter, so the witness is taken on the way back if it can be.
                inward = -math.copysign(1, (line.direction * line.end.x)[positions[0]])
                back = min(abs(reaches[inward][0]), FAR[1]) * inward
                return Direction("null", positions, line.points[back or side * FAR[0]])
    return None
