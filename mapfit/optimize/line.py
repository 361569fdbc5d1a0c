"""The profile of an objective along one direction from the end of a run."""

from dataclasses import dataclass

import numpy as np

from mapfit.numerics.tolerances import NOISE_MARGIN, PROFILE_TOLERANCE, SAME_ON_LINE
from mapfit.optimize.bfgs import bfgs, gains_from_bfgs
from mapfit.optimize.newton import Log, NewtonRun, trust_region
from mapfit.optimize.objective import CLEAR_CHANGE, Objective, Restricted, has_lost_its_digits, rounding_noise

# Multiples of what counts as no loss. Between them a loss has digits enough to show its shape, and is still near the
# level part.
CLEAR_LOSS = 1e2
STEEP_LOSS = 1e7
# The foot of a loss is below this share of its height.
FOOT = 0.1
# Moves, as multiples of the direction. None lands on zero, where products degenerate.
LONG_MOVES = (0.3, 0.7, 1.3, 2.9)
# A scan's moves grow by a tenth each, and the others are maximised again at the highest of them.
SCAN_MOVES = np.geomspace(1e-5, 1, 120)
SCAN_BEST = 6
# loss * loss'' / loss'^2 is 1 for a curve that levels off exponentially, and at most 1/2 where a plateau ends.
ASYMPTOTE = 0.7
# Enough to find a feature that is a trillionth of the move across it.
LINE_HALVINGS = 40
# Points on the profile are found from starts that are close to them.
LINE_ITERATIONS = 40


class Improved(Exception):
    """A probe met a better point, so the maximisation is not over."""

    def __init__(self, x: np.ndarray) -> None:
        self.x = x


@dataclass
class Line:
    """The objective at ``end.x + t * direction``. Where a move loses, the `free` coordinates are maximised again.

    `points` has the point that was reached for each t so far. A loss of at most `no_loss` counts as none.
    """

    objective: Objective
    end: NewtonRun
    direction: np.ndarray
    free: np.ndarray
    log: Log

    def __post_init__(self) -> None:
        self.no_loss = max(SAME_ON_LINE, NOISE_MARGIN * self.end.noise)
        self.shoulder = 0.0  # the move at which `levels_off` saw the shape of the loss
        self.points = {0.0: self.end.x}
        self._losses = {0.0: 0.0}

    def loss(self, t: float) -> float:
        """How far the profile at `t` is below the end of the run. Raises `Improved` if it is above."""
        if t not in self._losses:
            x = self.end.x + t * self.direction
            value = self.objective.value(x)
            if self.end.value - value > self.no_loss and len(self.free):
                x, value = self._best_given(t, x)
            if value > self.end.value + self.no_loss:
                if self._is_a_true_gain(x, value):
                    raise Improved(x)
                value = self.end.value
            self.points[t], self._losses[t] = x, self.end.value - value
        return self._losses[t]

    def _is_a_true_gain(self, x: np.ndarray, value: float) -> bool:
        """Far along a level line a formula may be the difference of vast terms, whose rounding passes for a gain."""
        gain = value - self.end.value
        if gain < rounding_noise(self.objective, x, value):
            return False
        at = self.objective.evaluate(x, 1 if self.objective.has_differenced_hessian() else 2)
        return not has_lost_its_digits(self.objective, x, at, min(gain / CLEAR_LOSS, CLEAR_CHANGE))

    def is_rounding(self, x: np.ndarray, value: float) -> bool:
        """Whether the `value` at `x` differs from the end's by no more than its own noise.

        An integral over effects loses its digits as their scale vanishes, so that may be far more than at the end.
        """
        if not self.objective.has_differenced_hessian():
            return False
        return abs(value - self.end.value) < NOISE_MARGIN * rounding_noise(self.objective, x, value)

    def _best_given(self, t: float, straight: np.ndarray) -> tuple[np.ndarray, float]:
        """A curved ridge is followed from the nearest point already on it."""
        nearest = min(self.points, key=lambda known: abs(known - t))
        part = Restricted(self.objective, straight, self.free)
        starts = (straight, self.points[nearest] + (t - nearest) * self.direction, self.points[nearest])
        start = max((x[self.free] for x in starts), key=part.value)
        if gains_from_bfgs(part, len(start)):
            at = part.evaluate(start, 1)._replace(hessian=part.part(self.end.at).hessian)
            self.log.evaluations += 1
            climb = bfgs(part, start, self.log, PROFILE_TOLERANCE, at=at)
            return part.lift(climb.path[-1]), climb.at.value if climb.at.finite else -np.inf
        end = trust_region(part, start, LINE_ITERATIONS, PROFILE_TOLERANCE, self.log)
        return part.lift(end.x), end.value

    def reach(self, side: float) -> tuple[float, float | None]:
        """The farthest move on one side that costs nothing, and the next one, which does."""
        level = 0.0
        for t in LONG_MOVES:
            if self.loss(side * t) > CLEAR_LOSS * self.no_loss:
                return level, side * t
            level = side * t
        return level, None

    def scan(self) -> None:
        """Look for higher ground at every distance, as one must on a staircase, where no gradient points to it."""
        moves = np.concatenate([SCAN_MOVES, -SCAN_MOVES])
        heights = {self.objective.value(self.end.x + t * self.direction): t for t in moves}
        for height in sorted(heights)[-SCAN_BEST:]:
            self.loss(heights[height])

    def levels_off(self, level: float, fallen: float) -> bool:
        """Whether the loss fades away between two moves, rather than coming to an end."""
        step = (fallen - level) / 4
        # Between two bounds the loss levels off at both ends, and only its foot is exponential.
        foot = max(FOOT * self.loss(fallen), CLEAR_LOSS * self.no_loss / FOOT)
        steep = min(STEEP_LOSS * self.no_loss, foot)
        for _ in range(LINE_HALVINGS):
            t = (level + fallen) / 2
            loss = self.loss(t)
            if loss < CLEAR_LOSS * self.no_loss:
                level = t
            elif loss > steep:
                fallen = t
            else:
                self.shoulder = t
                return self._is_exponential(t, step)
        return False

    def _is_exponential(self, t: float, step: float) -> bool:
        """Judged over the longest step that does not double the loss, since a short one would show only noise."""
        loss = self.loss(t)
        for _ in range(LINE_HALVINGS):
            after = self.loss(t + step)
            if after < 2 * loss:
                before = self.loss(t - step)
                return 4 * loss * (before + after - 2 * loss) > ASYMPTOTE * (after - before) ** 2
            step /= 2
        return False
