"""The profile of an objective along one direction from the end of a climb."""

from dataclasses import dataclass

import numpy as np

from mapfit.numerics.tolerances import NOISE_MARGIN, PROFILE_TOLERANCE, SAME_ON_LINE
from mapfit.optimize.newton import Log, NewtonRun, trust_region
from mapfit.optimize.objective import Objective, Restricted

# Losses between these multiples of that have digits enough to show their shape, and are still near the level part.
CLEAR, STEEP = 1e2, 1e7
# Moves, as multiples of the direction. None lands on zero, where products degenerate.
FAR = (0.3, 0.7, 1.3, 2.9)
# A scan's moves grow by a tenth each, and the others are maximised again at the most promising of them.
RUNGS, HIGHEST_RUNGS = np.geomspace(1e-5, 1, 120), 6
# loss * loss'' / loss'^2 is 1 for a curve that levels off exponentially, and at most 1/2 where a plateau ends.
ASYMPTOTE = 0.7
# Enough to find a feature that is a trillionth of the move across it.
HALVINGS = 40
# Points on the profile are found to a millionth of a standard error, from starts that are close to them.
PROFILE_ITERATIONS = 40


class Improved(Exception):
    """A probe met a better point, so the solve is not over."""

    def __init__(self, x: np.ndarray) -> None:
        self.x = x


@dataclass
class Line:
    """Where a move costs something, the `free` coordinates are maximised again."""

    objective: Objective
    end: NewtonRun
    direction: np.ndarray
    free: np.ndarray
    log: Log

    def __post_init__(self) -> None:
        self.level = max(SAME_ON_LINE, NOISE_MARGIN * self.end.noise)
        self.shoulder = 0.0  # the move at which `levels_off` saw the shape of the loss
        self.points, self._losses = {0.0: self.end.x}, {0.0: 0.0}

    def loss(self, t: float) -> float:
        if t not in self._losses:
            x = self.end.x + t * self.direction
            value = self.objective.value(x)
            if self.end.value - value > self.level and len(self.free):
                x, value = self._best_given(t, x)
            if value > self.end.value + self.level:
                raise Improved(x)
            self.points[t], self._losses[t] = x, self.end.value - value
        return self._losses[t]

    def _best_given(self, t: float, straight: np.ndarray) -> tuple[np.ndarray, float]:
        """A bending ridge is followed from the nearest point already on it."""
        nearest = min(self.points, key=lambda known: abs(known - t))
        part = Restricted(self.objective, straight, self.free)
        starts = (straight, self.points[nearest] + (t - nearest) * self.direction, self.points[nearest])
        start = max((x[self.free] for x in starts), key=part.value)
        end = trust_region(part, start, PROFILE_ITERATIONS, PROFILE_TOLERANCE, self.log)
        return part.lift(end.x), end.value

    def reach(self, side: float) -> tuple[float, float | None]:
        """The farthest move on one side that costs nothing, and the next one, which does."""
        level = 0.0
        for t in FAR:
            if self.loss(side * t) > CLEAR * self.level:
                return level, side * t
            level = side * t
        return level, None

    def scan(self) -> None:
        """Look for higher ground at every distance, as one must on a staircase, where no slope points to it."""
        moves = np.concatenate([RUNGS, -RUNGS])
        heights = {self.objective.value(self.end.x + t * self.direction): t for t in moves}
        for height in sorted(heights)[-HIGHEST_RUNGS:]:
            self.loss(heights[height])

    def levels_off(self, level: float, fallen: float) -> bool:
        """Whether the loss fades away between two moves, rather than coming to an end."""
        step = (fallen - level) / 4
        for _ in range(HALVINGS):
            t = (level + fallen) / 2
            if (loss := self.loss(t)) < CLEAR * self.level:
                level = t
            elif loss > STEEP * self.level:
                fallen = t
            else:
                self.shoulder = t
                return self._is_exponential(t, step)
        return False

    def _is_exponential(self, t: float, step: float) -> bool:
        """Judged over the longest step that does not double the loss, since a short one would show only noise."""
        loss = self.loss(t)
        for _ in range(HALVINGS):
            if (after := self.loss(t + step)) < 2 * loss:
                before = self.loss(t - step)
                return 4 * loss * (before + after - 2 * loss) > ASYMPTOTE * (after - before) ** 2
            step /= 2
        return False
