"""What the objective does along the coordinates whose curvature cannot be trusted."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mapfit.solve.curvature import Split, best_given
from mapfit.solve.newton import Climb, Log
from mapfit.solve.objective import Objective

# A change in log-likelihood below this is none. Converged solves agree far better.
LEVEL = 1e-8
# A loss this many times larger is a clear one, with digits enough to show its shape.
CLEAR = 100
# Moves, as multiples of a coordinate's own size. None lands on zero, where products degenerate.
FAR, NEAR = (0.3, 0.7, 1.3, 2.9), (3e-2, 1e-3, 1e-5)
# loss * loss'' / loss'^2 is 1 for a curve that levels off exponentially, and at most 1/2 where a
# plateau ends.
ASYMPTOTE = 0.7

type Kind = Literal["rising", "flat", "kinked", "walled", "loose"]


@dataclass(frozen=True)
class Direction:
    """A way in which the maximum is not ordinary.

    ``"rising"``: the objective gains for ever, towards a limit. ``"flat"``: it does not change.
    ``"kinked"``: it has a corner, or no curvature. ``"walled"``: it ends. ``"loose"``: it has stopped
    mattering, because another direction rose. `witness` is a point along the way.
    """

    kind: Kind
    positions: tuple[int, ...]
    witness: np.ndarray


class Improved(Exception):
    """A probe met a better point, so the solve is not over."""

    def __init__(self, x: np.ndarray) -> None:
        self.x = x


@dataclass
class _Line:
    """The loss of value along a direction, with the coordinates in `free` maximised again if it is large."""

    objective: Objective
    end: Climb
    direction: np.ndarray
    free: np.ndarray
    log: Log

    def __post_init__(self) -> None:
        self.level = max(LEVEL, 100 * self.end.noise)
        self.points = {0.0: self.end.x}

    def loss(self, t: float) -> float:
        x = self.end.x + t * self.direction
        value = self.objective.value(x)
        if self.end.value - value > self.level and len(self.free):
            # A bending ridge is followed from the nearest point already on it.
            nearest = min(self.points, key=lambda known: abs(known - t))
            tangent = self.points[nearest] + (t - nearest) * self.direction
            held = x.copy()
            held[self.free] = self.points[nearest][self.free]
            start = max((x, tangent, held), key=self.objective.value)
            x, value = best_given(self.objective, start, self.free, self.log)
        if value > self.end.value + self.level:
            raise Improved(x)
        self.points[t] = x
        return self.end.value - value

    def reach(self, side: float) -> tuple[float, float | None]:
        """The farthest move on one side that costs nothing, and the next one, which does."""
        level = 0.0
        for t in FAR:
            if self.loss(side * t) > CLEAR * self.level:
                return level, side * t
            level = side * t
        return level, None

    def levels_off(self, level: float, fallen: float) -> bool:
        """Whether the loss fades away between two moves, rather than coming to an end."""
        for _ in range(40):
            t = (level + fallen) / 2
            loss = self.loss(t)
            if loss < CLEAR * self.level:
                level = t
            elif loss > CLEAR**3 * self.level * 10:
                fallen = t
            else:
                step = (fallen - level) * 1e-2
                before, after = self.loss(t - step), self.loss(t + step)
                return 4 * loss * (before + after - 2 * loss) > ASYMPTOTE * (after - before) ** 2
        return False


def classify(objective: Objective, end: Climb, split: Split, start: np.ndarray, log: Log) -> list[Direction]:
    """A direction for each doubtful coordinate, or for several that only rise together."""
    sound, none = np.array(split.sound, int), np.array([], int)
    sizes = np.maximum(np.abs(end.x), np.abs(end.x - start))
    with np.errstate(divide="ignore"):
        own_error = np.where(split.curved_alone, np.abs(end.at.hessian.diagonal()) ** -0.5, 1.0)
    sizes = np.where(split.curved_alone | (sizes < 1e-100), np.maximum(sizes, own_error), sizes)
    moves = split.following(end, split.doubtful)

    def examine(direction: np.ndarray, positions: tuple[int, ...], bends: bool) -> Direction | None:
        line = _Line(objective, end, direction, sound if bends else none, log)
        (up, up_fallen), (down, down_fallen) = line.reach(1.0), line.reach(-1.0)
        if up_fallen is None and down_fallen is None:
            return Direction("flat", positions, line.points[FAR[0]])
        if up_fallen is not None and down_fallen is not None:
            return None
        side, level, fallen = (1, down, down_fallen) if up_fallen is None else (-1, up, up_fallen)
        kind: Kind = "rising" if line.levels_off(level, fallen or 0.0) else "flat"
        return Direction(kind, positions, line.points[side * FAR[0]])

    found, bounded = [], []
    for j, move in zip(split.doubtful, moves.T, strict=True):
        direction = examine(move * sizes[j], (j,), False) or examine(move * sizes[j], (j,), True)
        if direction is None:
            bounded.append(j)
        else:
            found.append(direction)

    # Under separation, coefficients that each fall on both sides may rise for ever together.
    together = bounded + [j for d in found if d.kind == "rising" for j in d.positions]
    columns = moves[:, [split.doubtful.index(j) for j in together]]
    if bounded and len(together) > 1:
        for origin in (start, np.zeros(len(start)), end.path[len(end.path) // 2]):
            joint = examine(columns @ (end.x - origin)[together], tuple(together), False)
            if joint is not None and joint.kind == "rising":
                if len(bounded) == len(together):
                    found.append(joint)
                else:
                    found += [Direction("loose", (j,), joint.witness) for j in bounded]
                bounded = []
                break

    for j in bounded:
        line = _Line(objective, end, moves[:, split.doubtful.index(j)] * sizes[j], sound, log)
        found.append(_nearby(line, j, bool(split.curved_alone[j])))
    if any(direction.kind == "rising" for direction in found):
        found = [
            Direction("loose", d.positions, d.witness)
            if d.kind in ("flat", "kinked") and _faded(objective, end, split, d.positions[0], start)
            else d
            for d in found
        ]
    return found


def _nearby(line: _Line, position: int, curved_alone: bool) -> Direction:
    """The kind of a maximum that falls away on both sides."""
    for size in (FAR[0], *NEAR):
        losses = {t: line.loss(t) for t in (size, -size)}
        level = [t for t, loss in losses.items() if loss <= line.level]
        # A ridge must be level over a move that its own coordinate's curvature would notice.
        felt = -line.end.at.hessian[position, position] * (size * line.direction[position]) ** 2
        if level and curved_alone and felt > 1e4 * line.level:
            return Direction("flat", (position,), line.points[level[0]])
    kind: Kind = "walled" if math.inf in losses.values() else "kinked"
    curvature = -line.end.at.hessian[position, position]
    if kind == "kinked" and curvature > 0:
        # Curved between its corners, like a broken stick's knot: what is correlated with it is in doubt too.
        return Direction(kind, (position,), line.end.x + line.direction / line.direction[position] / curvature**0.5)
    return Direction(kind, (position,), line.end.x)


def _faded(objective: Objective, end: Climb, split: Split, position: int, start: np.ndarray) -> bool:
    """Whether a coordinate that has no curvature here had some before the others ran off."""
    if split.curved_alone[position]:
        return False
    unit = np.eye(len(start), 1, -position)
    return any(objective.evaluate(x, 2, unit).hessian.item() != 0 for x in (start, (start + end.x) / 2))
