"""What the objective does along the coordinates whose curvature cannot be trusted."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mapfit.optimize.curvature import Partition
from mapfit.optimize.line import CLEAR_LOSS, LONG_MOVES, Line
from mapfit.optimize.newton import Log, NewtonRun
from mapfit.optimize.objective import Objective
from mapfit.optimize.subproblem import ILL_CONDITIONED, is_concave

# Moves for a ridge that may be short, as multiples of a coordinate's own size.
SHORT_MOVES = (LONG_MOVES[0], 3e-2, 3e-3, 3e-4, 1e-5)
# A ridge must be level over a move that, with the others fixed, would lose this many times what counts as nothing.
RIDGE_CONTRAST = 1e4
# A model has few change points. More degenerate coordinates than this are something else, such as medians.
MOST_SCANNED = 4
# A coordinate smaller than this is zero, and has no size of its own.
NO_SIZE = 1e-100
# The farthest multiple of this move in a logarithm is 75 powers of ten.
LONG_LOG_MOVE = 60.0
# A logarithm's standard error beyond this is no guide. A move that long carries the other coordinates away, by the
# errors of the Hessian, and leaps over all the points at which the objective can be seen to be level.
WIDEST_LOG_ERROR = 10.0
# A squared gradient, in standard errors, that no stationary point has.
NOT_STATIONARY = 1e-6

type DirectionKind = Literal["recession", "null", "nonsmooth", "active_constraint", "vanished"]


@dataclass(frozen=True)
class Direction:
    """A way in which a maximum is not regular, in the coordinates at `positions`. `ray_point` (n,) lies along it.

    ``"recession"``: the objective gains for ever, towards a limit. ``"null"``: it does not change.
    ``"nonsmooth"``: it or its gradient jumps, or it has no curvature. ``"active_constraint"``: its domain ends.
    ``"vanished"``: the coordinate has stopped mattering, far along a recession direction.
    A recession is `cut_short` if floating point ended before the objective had levelled off.
    """

    kind: DirectionKind
    positions: tuple[int, ...]
    ray_point: np.ndarray
    cut_short: bool = False


def classify(objective: Objective, end: NewtonRun, parts: Partition, log: Log) -> list[Direction]:
    """A direction for each degenerate coordinate, or for several that only recede together.

    Raises `Improved` if a probe meets a point that is better than the end of the run.
    """
    prober = _Prober(objective, end, parts, log)
    endless = {j: prober.endless(j) for j in parts.degenerate}
    found = [direction for direction in endless.values() if direction]
    bounded = [j for j, direction in endless.items() if not direction]
    receding = [direction.positions[0] for direction in found if direction.kind == "recession"]
    # Under separation, coefficients that each fall on both sides may rise for ever together.
    joint = None
    if bounded and len(bounded + receding) > 1:
        joint = prober.joint_recession(bounded + receding)
    if joint is None:
        found += map(prober.bounded, bounded)
    elif receding:
        found += [Direction("vanished", (j,), joint.ray_point) for j in bounded]
    else:
        found.append(joint)
    if (not receding and joint is None) or not any(_may_vanish(d, end) for d in found):
        return found
    curved_before = prober.curved_before()
    return [replace(d, kind="vanished") if _may_vanish(d, end) and curved_before[d.positions[0]] else d for d in found]


def _may_vanish(direction: Direction, end: NewtonRun) -> bool:
    """A true non-smooth point has a gradient on either side, so it is not stationary."""
    return direction.kind == "null" or (direction.kind == "nonsmooth" and end.status == "stationary")


class _Prober:
    """Moves each degenerate coordinate, with the determined ones following, to see what the objective does."""

    def __init__(self, objective: Objective, end: NewtonRun, parts: Partition, log: Log) -> None:
        self.objective = objective
        self.end = end
        self.parts = parts
        self.log = log
        self.moves = dict(zip(parts.degenerate, parts.following(end, parts.degenerate).T, strict=True))
        self.curvatures = -end.at.hessian.diagonal()
        self.sizes = self._sizes()
        self._profiles: dict[int, Line] = {}

    def _sizes(self) -> np.ndarray:
        """A natural length of move for each coordinate."""
        end = self.end
        curved = self.parts.curved_alone
        std_errors = np.where(curved, self.curvatures, 1.0) ** -0.5
        std_errors = np.where(self.objective.scales(end.x), np.minimum(std_errors, WIDEST_LOG_ERROR), std_errors)
        sizes = np.maximum(np.abs(end.x), np.abs(end.x - end.path[0]))
        sizes = np.where(curved | (sizes < NO_SIZE), np.maximum(sizes, std_errors), sizes)
        # At a non-smooth point there is still a gradient, which gives a size to a coordinate that rests at zero.
        has_gradient = end.at.gradient**2 > NOT_STATIONARY * np.abs(self.curvatures)
        unit_loss = 1 / np.maximum(np.abs(end.at.gradient), np.sqrt(np.abs(self.curvatures)))
        sizes = np.where(has_gradient & (sizes < SHORT_MOVES[-1] * unit_loss), unit_loss, sizes)
        # Between two bounds a coordinate has crossed its whole range in such a move, however little it is curved.
        between = np.isfinite(self.objective.longest_steps(end.x)) & ~self.objective.scales(end.x)
        return np.where(between, np.minimum(sizes, np.maximum(np.abs(end.x), LONG_LOG_MOVE)), sizes)

    def _straight(self, direction: np.ndarray) -> Line:
        return Line(self.objective, self.end, direction, np.array([], int), self.log)

    def _axis(self, j: int, length: float) -> Line:
        return self._straight(np.where(np.arange(len(self.end.x)) == j, length, 0.0))

    def _profile(self, j: int) -> Line:
        if j not in self._profiles:
            determined = np.array(self.parts.determined, int)
            self._profiles[j] = Line(self.objective, self.end, self.moves[j] * self.sizes[j], determined, self.log)
        return self._profiles[j]

    def endless(self, j: int) -> Direction | None:
        """The direction of a coordinate that can go on for ever, along a straight line or else a curved one."""
        line = self._straight(self.moves[j] * self.sizes[j])
        found = _endless(line, (j,))
        if found and found.kind == "null" and self.objective.scales(self.end.x)[j]:
            return self._too_small_to_matter(j) or found
        if found and not (found.kind == "recession" and self._is_recoverable(line, j)):
            return found
        return _endless(self._profile(j), (j,))

    def _too_small_to_matter(self, j: int) -> Direction | None:
        """A positive parameter seems unused if its start is many powers of ten below its units. It is at its bound."""
        line = self._axis(j, LONG_LOG_MOVE)
        level, fallen = line.reach(1.0)
        if fallen is not None and line.loss(-LONG_MOVES[0]) <= line.no_loss and line.levels_off(level, fallen):
            return Direction("recession", (j,), line.points[-LONG_MOVES[0]])
        return None

    def _is_recoverable(self, line: Line, j: int) -> bool:
        """Whether the determined coordinates can make up the loss from which the straight line of `j` seemed to rise.

        Their gradient says if they might, and one point of the profile if they do.
        """
        gradient = self.objective.evaluate(line.points[line.shoulder], 1).gradient @ self.parts.cov_factor
        if not gradient @ gradient > line.loss(line.shoulder):
            return False
        return not CLEAR_LOSS * line.no_loss < self._profile(j).loss(line.shoulder) < math.inf

    def joint_recession(self, positions: list[int]) -> Direction | None:
        """A recession direction among the ways that the run came: from its start, from zero, and from halfway."""
        x = self.end.x
        path = self.end.path
        for origin in (path[0], np.zeros(len(x)), path[len(path) // 2]):
            line = self._straight((x - origin)[positions] @ np.array([self.moves[j] for j in positions]))
            joint = _endless(line, tuple(positions))
            if joint and joint.kind == "recession":
                return joint
        return None

    def bounded(self, j: int) -> Direction:
        """The direction of a coordinate along which the objective falls away on both sides."""
        ridge = self._short_ridge(j) if self.parts.curved_alone[j] else None
        if ridge:
            return ridge
        line = self._profile(j)
        x = self.end.x
        if self.objective.is_nonsmooth() and len(self.parts.degenerate) <= MOST_SCANNED:
            line.scan()
        if math.inf in (line.loss(SHORT_MOVES[-1]), line.loss(-SHORT_MOVES[-1])):
            return Direction("active_constraint", (j,), x)
        if self.curvatures[j] > 0:
            # Curved between its non-smooth points, like a knot: what is correlated with it is in doubt too.
            return Direction("nonsmooth", (j,), x + self.moves[j] / math.sqrt(self.curvatures[j]))
        return Direction("nonsmooth", (j,), x)

    def _short_ridge(self, j: int) -> Direction | None:
        """The direction of a coordinate whose profile is level over a move that would be costly by itself."""
        line = self._profile(j)
        alone = self._axis(j, self.sizes[j])
        for size in SHORT_MOVES:
            for t in (size, -size):
                if alone.loss(t) > RIDGE_CONTRAST * line.no_loss and line.loss(t) <= line.no_loss:
                    # A ridge may curve too sharply to follow far, and still be seen to rise from behind.
                    level, fallen = line.reach(-math.copysign(1, t))
                    rises = fallen is not None and line.levels_off(level, fallen)
                    return Direction("recession" if rises else "null", (j,), line.points[t])
        return None

    def curved_before(self) -> np.ndarray:
        """A mask of the coordinates that had a curvature of their own before others diverged."""
        start = self.end.path[0]
        early = self.objective.evaluate(start, 2).hessian
        halfway = self.objective.evaluate((start + self.end.x) / 2, 2).hessian
        if is_concave(early - ILL_CONDITIONED * np.diag(early.diagonal())):  # then no combination was flat either
            return np.ones(len(start), bool)
        return ((early.diagonal() != 0) | (halfway.diagonal() != 0)) & ~self.parts.curved_alone


def _is_overflow(line: Line, positions: tuple[int, ...], level: float, fallen: float) -> bool:
    """Whether the value is lost to floating point: far out on a level part, or by rounding onto a strict bound."""
    if line.loss(fallen) < math.inf:
        return level != 0 and line.is_rounding(line.points[fallen], line.end.value - line.loss(fallen))
    return level != 0 or bool(line.objective.exhausted(line.points[fallen])[list(positions)].all())


def _endless(line: Line, positions: tuple[int, ...]) -> Direction | None:
    """A recession or null direction, if the objective never falls on one side of the line."""
    reaches = {side: line.reach(side) for side in (1.0, -1.0)}
    for side, (level, fallen) in reaches.items():
        other_level, other_fallen = reaches[-side]
        if fallen is not None and not _is_overflow(line, positions, level, fallen):
            continue
        if other_fallen is not None and line.levels_off(other_level, other_fallen):
            return Direction("recession", positions, line.points[side * LONG_MOVES[0]])
        if fallen is None:
            # Far out a transform hardly moves its parameter, so the ray's point is taken on the way back if it can be.
            inward = -math.copysign(1, (line.direction * line.end.x)[positions[0]])
            back = min(abs(reaches[inward][0]), LONG_MOVES[1]) * inward
            return Direction("null", positions, line.points[back or side * LONG_MOVES[0]])
    return None
