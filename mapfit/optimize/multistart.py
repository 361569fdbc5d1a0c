"""Looking for a higher maximum than the first, and for rivals to the best, from further starts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations, islice, product
from typing import Protocol

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN, SAME_MAXIMUM, SAME_ROUGH_SUPREMUM
from mapfit.optimize.newton import Log, NewtonRun, globalized_newton, trust_region
from mapfit.optimize.objective import Evaluation, Objective, rounding_noise
from mapfit.optimize.second_order import Solution, check_second_order
from mapfit.optimize.subproblem import Quadratic
from mapfit.optimize.varpro import MOST_TESTED, Projected, SeparableParts, separable_parts

# Half of the 95% point of chi-squared on one degree of freedom: such a maximum is inside the interval.
RIVAL_GAP = 1.92
# The search ends when this many trials in a row have come back to the best maximum. Each that ends elsewhere
# shows a more rugged objective, and asks for one more return. A doubtful maximum needs twice as many.
RETURNS, MOST_RETURNS, MOST_TRIALS = 3, 6, 30
# Where amplitudes can be solved for, a start costs two evaluations to judge, so each trial takes the best of these.
SCREENED = 8
# Each trial that ends elsewhere but within this of the best adds as many again: the best is then one of a crowd.
RUGGED = 25.0
# Each pair of terms costs a trial to exchange.
MOST_EXCHANGED = 4
# A first climb that needs more steps than this waits until other starts have been tried.
FIRST_ITERATIONS = 100
# A trial that needs more steps than this is seldom on its way to the best maximum.
TRIAL_ITERATIONS = 60
# A trial is given up when its last few steps gained less than this share of what it lacks to be a rival.
RECENT_STEPS, HOPELESS = 5, 0.02
# Points closer than a tenth of a standard error are one maximum.
SAME_POINT = 1e-2
# A trial is in a known maximum's basin when Newton's step leaves this share of its squared distance from it.
CAPTURED = 0.05

type Draw = Callable[[], np.ndarray]


class Restarts(Protocol):
    """Where further starts come from."""

    @property
    def needed(self) -> bool:
        """Whether the objective is known to be of a kind that can have several maxima."""

    def others(self, best: np.ndarray) -> Iterator[Draw]:
        """One way after another of drawing a start, given the best point so far."""


def may_be_bettered(objective: Objective, first: Solution, start: np.ndarray, more_starts: Restarts) -> bool:
    if first.status != "maximum" or more_starts.needed or objective.may_be_multimodal(first.x):
        return True
    if first.regular:
        return False
    # A plateau looks concave whatever surrounds it, and so does each piece between kinks.
    for draw in islice(more_starts.others(start), RETURNS):
        x = np.where(objective.scales(first.x), first.x, drawn := draw())
        if objective.may_be_multimodal(drawn) or _sags(objective, first, x):
            return True
    return False


def _sags(objective: Objective, first: Solution, x: np.ndarray) -> bool:
    """Whether the objective falls below its chord between a maximum and another point, which no concave one does."""
    far = objective.value(x)
    chords = ((first.x + share * (x - first.x), first.value + share * (far - first.value)) for share in (0.2, 0.7))
    if far > first.value + SAME_ROUGH_SUPREMUM:
        return True
    return any(objective.value(y) < chord - SAME_ROUGH_SUPREMUM for y, chord in chords)


def _distance(step: np.ndarray, known: Solution) -> float:
    """A squared length in the standard errors of a known maximum."""
    return abs(float(step @ known.hessian @ step))


def _apart(x: np.ndarray, known: Solution) -> bool:
    return _distance(x - known.x, known) > SAME_POINT


@dataclass
class _Watch:
    """Ends a trial that has been `captured` by the best maximum, or that is creeping far below it."""

    best: Solution
    gap: float
    captured: bool = False
    values: list[float] = field(default_factory=list)

    def __call__(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> bool:
        best = self.best
        if best.regular and model.concave and at.value <= best.value:
            self.captured = _distance(x + model.full_step - best.x, best) < CAPTURED * _distance(x - best.x, best)
        self.values.append(at.value)
        if self.captured or best.status != "maximum" or len(self.values) <= RECENT_STEPS:
            return self.captured
        return at.value - self.values[-1 - RECENT_STEPS] < HOPELESS * (best.value - self.gap - at.value)


@dataclass
class Multistart:
    """Climbs from further starts. `known` holds the ordinary maxima that were met."""

    objective: Objective
    origin: np.ndarray
    best: Solution
    more_starts: Restarts
    log: Log
    gap: float
    known: list[Solution] = field(default_factory=list)

    def run(self) -> Solution:
        self.best = self._noted(self.best)
        starts, returns, misses, close_misses = self._starts(), 0, 0, 0
        parts = separable_parts(self.objective, self.best.x if self.best.regular else self.origin)
        for _ in range(MOST_TRIALS):
            if (draw := next(starts, None)) is None:
                break
            if not self.best.regular and misses + returns < RETURNS:  # a degenerate point hides the structure
                parts = max(parts, separable_parts(self.objective, draw()), key=lambda parts: np.sum(~parts.shape))
            before, watch = self.best, _Watch(self.best, self.gap)
            crowd = min(1 + close_misses, MOST_RETURNS) if self.best.regular else MOST_RETURNS
            x = self._screened(draw, parts, crowd * SCREENED)
            end = globalized_newton(self.objective, x, TRIAL_ITERATIONS, SAME_MAXIMUM, self.log, watch, parts)
            returned = watch.captured or self._is_like_best(end)
            returns, misses = returns + returned, misses + (not returned)
            close_misses += not returned and end.value > self.best.value - RUGGED
            self._consider(end)
            if self.best is not before and not self._ties(before.value):
                starts, returns = self._starts(), 0
            if returns >= min(RETURNS + misses, MOST_RETURNS) * (1 if self.best.regular else 2):
                break
        self._exchange(parts)
        self._relabel(parts)
        return replace(self.best, competitors=self._rivals())

    def _noted(self, found: Solution) -> Solution:
        """Remember an ordinary maximum, with the rounding error that comparing its value must allow for."""
        if found.regular:
            found = replace(found, noise=rounding_noise(self.objective, found.x, found.value))
            self.known.append(found)
        return found

    def _starts(self) -> Iterator[Draw]:
        """A doubtful point may be far out on a plateau, where nothing around it is any use."""
        return self.more_starts.others(self.best.x if self.best.regular else self.origin)

    def _screened(self, draw: Draw, parts: SeparableParts, count: int) -> np.ndarray:
        if not parts.useful:
            return draw()
        starts = [draw() for _ in range(count)]
        projected = Projected(self.objective, parts, starts[0])
        return max(starts, key=lambda start: projected.value(start[parts.shape]))

    def _exchange(self, parts: SeparableParts) -> None:
        """Two terms may have traded places in different units, so let each take the other's move from the start."""
        shape = np.flatnonzero(parts.shape & (self.origin != 0) & ~self.objective.scales(self.origin))
        if not self.best.regular or not len(shape) <= min(parts.linear.sum(), MOST_EXCHANGED):
            return
        for j, k in combinations(shape, 2):
            x, watch = self.best.x.copy(), _Watch(self.best, self.gap)
            x[[j, k]] = self.origin[[j, k]] * (x / self.origin)[[k, j]]
            self._consider(globalized_newton(self.objective, x, TRIAL_ITERATIONS, SAME_MAXIMUM, self.log, watch, parts))

    def _relabel(self, parts: SeparableParts) -> None:
        """Undo the changes of sign and of order since the first start, where they make no difference."""
        if not self.best.regular or len(self.origin) > MOST_TESTED:
            return
        for j, k in product(np.flatnonzero(parts.shape), repeat=2):
            x, origin = self.best.x.copy(), self.origin
            if j == k and (x[j] < 0) != (origin[j] < 0) and not self.objective.scales(x)[j]:
                x[j] = -x[j]
            elif parts.useful and origin[j] < origin[k] and x[j] > x[k]:
                x[[j, k]] = x[[k, j]]
            else:
                continue
            x = Projected(self.objective, parts, x).lift(x[parts.shape]) if parts.useful else x
            if self._ties(self.objective.value(x)):
                found = check_second_order(
                    self.objective, trust_region(self.objective, x, log=self.log).after(self.best.path), self.log
                )
                self.best = self._noted(found) if found.regular else self.best

    def _margin(self) -> float:
        rounding = min(NOISE_MARGIN * self.best.noise, RIVAL_GAP)
        return rounding + (10 * SAME_MAXIMUM if self.best.regular else SAME_ROUGH_SUPREMUM)

    def _ties(self, value: float) -> bool:
        return abs(value - self.best.value) <= self._margin()

    def _is_like_best(self, end: NewtonRun) -> bool:
        if self.best.status == "unbounded":
            return end.status in ("unbounded", "out_of_iterations")
        # A peak that is off the data leaves the same plateau wherever it is, so ties with that say nothing.
        plateau = any(way.kind in ("null", "vanished") for way in self.best.directions)
        return self._ties(end.value) and not plateau

    def _consider(self, end: NewtonRun) -> None:
        if not self._is_promising(end):
            return
        rest = trust_region(self.objective, end.x, FIRST_ITERATIONS, NEWTON_TOLERANCE, self.log, end.at)
        found = self._noted(check_second_order(self.objective, rest.after(end.path), self.log))
        if self._beats(found):
            self.best = found

    def _is_promising(self, end: NewtonRun) -> bool:
        """Whether a trial may be a better maximum or a rival, which makes it worth finishing."""
        best, peak = self.best, end.status == "stationary" and end.model.concave
        if end.status in ("invalid", "unbounded", "stopped"):
            return False
        if best.status == "unbounded":
            return peak
        if end.value > best.value + self._margin():
            return True
        if best.status == "not_converged":
            return peak and self._ties(end.value)
        new = all(_apart(end.x, known) for known in self.known)
        return peak and new and best.regular and end.value > best.value - self.gap

    def _beats(self, found: Solution) -> bool:
        # A mixture's likelihood is always unbounded somewhere; its answer is the best ordinary maximum.
        if "unbounded" in (found.status, self.best.status):
            return found.regular
        if not self._ties(found.value):
            return found.value > self.best.value
        if found.regular and self.best.regular:
            return self._remoteness(found) < self._remoteness(self.best)
        return found.status == "maximum" and self.best.status != "maximum"

    def _remoteness(self, solution: Solution) -> float:
        """How far a point is from the first start, with each coordinate counted in proportion to its size."""
        sizes = np.abs(solution.x) + np.abs(self.origin)
        return float(np.linalg.norm((solution.x - self.origin) / np.where(sizes > 0, sizes, 1.0)))

    def _rivals(self) -> tuple[tuple[np.ndarray, float], ...]:
        best = self.best
        if not best.regular or best.noise > SAME_ROUGH_SUPREMUM:  # rounding would make a relabelling look like a rival
            return ()
        near = [other for other in self.known if other.value > best.value - self.gap and _apart(other.x, best)]
        near.sort(key=lambda other: -other.value)
        return tuple((other.x, other.value) for other in near if not self.objective.is_relabelling(other.x, best.x))
