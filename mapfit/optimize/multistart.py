"""Looking for a higher maximum than the first, and for competitors of the best, from further starts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN, SAME_MAXIMUM, SAME_ROUGH_SUPREMUM
from mapfit.optimize import varpro
from mapfit.optimize.globalize import globalized_newton
from mapfit.optimize.newton import Log, NewtonRun, trust_region
from mapfit.optimize.objective import Evaluation, Objective, rounding_noise
from mapfit.optimize.second_order import Solution, check_second_order
from mapfit.optimize.subproblem import Quadratic

# Half of the 95% point of chi-squared on one degree of freedom: such a maximum is inside the interval.
COMPETITOR_GAP = 1.92
# The search ends when this many trials in a row have come back to the best maximum. Each that ends elsewhere
# asks for one more return, up to the second number. An irregular maximum needs twice as many.
RETURNS = 3
MOST_RETURNS = 6
MOST_TRIALS = 30
# Where amplitudes can be solved for, a start costs two evaluations to judge, so each trial takes the best of these.
SCREENED = 8
# Each trial that ends elsewhere but within this of the best adds as many again, since the best is then one of many.
CLOSE_MISS = 25.0
# A first run that needs more steps than this waits until other starts have been tried.
FIRST_ITERATIONS = 100
# A trial that needs more steps than this is seldom on its way to the best maximum.
TRIAL_ITERATIONS = 60
# A trial is given up when its last few steps gained less than this share of what it lacks to be a competitor.
RECENT_STEPS = 5
HOPELESS = 0.02
# Points closer than a tenth of a standard error are one maximum.
SAME_POINT = 1e-2
# A trial is in a known maximum's basin when Newton's step leaves this share of its squared distance from it.
CAPTURED = 0.05

type Draw = Callable[[], np.ndarray]


class Restarts(Protocol):
    """What the optimiser asks about further starts for one objective. The answers are statistical: see `starts`."""

    def are_needed(self, start: np.ndarray, run: NewtonRun, first: Solution) -> bool:
        """Whether to search, now that `run` has led from `start` to the `first` solution."""

    def draws(self, best: np.ndarray) -> Iterator[Draw]:
        """One way after another of drawing a start, given the best point so far."""

    def is_relabelling(self, x: np.ndarray, other: np.ndarray) -> bool:
        """Whether two maxima are the same solution under other names, and so not competitors."""


def _distance(step: np.ndarray, known: Solution) -> float:
    """A squared length in the standard errors of a known maximum."""
    return abs(float(step @ known.hessian @ step))


def _apart(x: np.ndarray, known: Solution) -> bool:
    return _distance(x - known.x, known) > SAME_POINT


@dataclass
class _EarlyStop:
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
    """Runs trials from further starts, to improve on `best`, which was reached from `origin`.

    `known` holds the regular maxima that were met. Those within `gap` of the best are its competitors.
    """

    objective: Objective
    origin: np.ndarray
    best: Solution
    restarts: Restarts
    log: Log
    gap: float
    known: list[Solution] = field(default_factory=list)
    peaks: list[NewtonRun] = field(default_factory=list)  # the trials that ended at a local maximum, however low

    def run(self) -> Solution:
        """The best solution that was met, with its competitors."""
        self.best = self._noted(self.best)
        parts = self._run_trials()
        if self.best.regular:
            self._try_exchanges(parts)
        if self.best.regular:
            self._undo_relabelling(parts)
        return replace(self.best, competitors=self._competitors(), other_maxima=self._other_maxima())

    def _run_trials(self) -> varpro.SeparableParts:
        """Try starts until enough have returned to the best maximum. Returns the objective's separable parts."""
        draws = self.restarts.draws(self._centre())
        parts = varpro.separable_parts(self.objective, self._centre())
        returns = misses = close_misses = 0
        for _ in range(MOST_TRIALS):
            draw = next(draws, None)
            if draw is None:
                break
            if not self.best.regular and misses + returns < RETURNS:  # a degenerate point hides the structure
                elsewhere = varpro.separable_parts(self.objective, draw())
                parts = max(parts, elsewhere, key=lambda found: np.sum(~found.shape))
            before = self.best
            effort = min(1 + close_misses, MOST_RETURNS) if self.best.regular else MOST_RETURNS
            end, captured = self._trial(varpro.screened_start(self.objective, parts, draw, effort * SCREENED), parts)
            if captured or self._is_like_best(end):
                returns += 1
            else:
                misses += 1
                if end.value > self.best.value - CLOSE_MISS:
                    close_misses += 1
            self._consider(end)
            if self.best is not before and not self._ties(before.value):
                draws = self.restarts.draws(self._centre())
                returns = 0
            if returns >= min(RETURNS + misses, MOST_RETURNS) * (1 if self.best.regular else 2):
                break
        return parts

    def _centre(self) -> np.ndarray:
        """Where to search around. An irregular point may be far out on a plateau, where nothing near is any use."""
        return self.best.x if self.best.regular else self.origin

    def _trial(self, x: np.ndarray, parts: varpro.SeparableParts) -> tuple[NewtonRun, bool]:
        """A rough run from `x`, and whether it was seen to be heading for the best maximum."""
        stop = _EarlyStop(self.best, self.gap)
        end = globalized_newton(self.objective, x, TRIAL_ITERATIONS, SAME_MAXIMUM, self.log, stop, parts)
        return end, stop.captured

    def _noted(self, found: Solution) -> Solution:
        """Remember a regular maximum, with the rounding error that comparing its value must allow for."""
        if found.regular:
            found = replace(found, noise=rounding_noise(self.objective, found.x, found.value))
            self.known.append(found)
        return found

    def _try_exchanges(self, parts: varpro.SeparableParts) -> None:
        for pair in varpro.exchangeable_pairs(self.objective, parts, self.origin):
            end, _ = self._trial(varpro.exchanged(self.best.x, self.origin, pair), parts)
            self._consider(end)

    def _undo_relabelling(self, parts: varpro.SeparableParts) -> None:
        """Undo the changes of sign and of order since the first start, where they make no difference."""
        for pair in varpro.relabelling_pairs(parts):
            x = varpro.relabelled(self.objective, parts, self.best.x, self.origin, pair)
            if x is None or not self._ties(self.objective.value(x)):
                continue
            end = trust_region(self.objective, x, log=self.log).after(self.best.path)
            found = check_second_order(self.objective, end, self.log)
            if found.regular:
                self.best = self._noted(found)

    def _margin(self) -> float:
        """The difference from the best value that counts as none."""
        rounding = min(NOISE_MARGIN * self.best.noise, COMPETITOR_GAP)
        return rounding + (10 * SAME_MAXIMUM if self.best.regular else SAME_ROUGH_SUPREMUM)

    def _ties(self, value: float) -> bool:
        return abs(value - self.best.value) <= self._margin()

    def _is_like_best(self, end: NewtonRun) -> bool:
        if self.best.status == "unbounded":
            return end.status in ("unbounded", "out_of_iterations")
        # A peak that is off the data leaves the same plateau wherever it is, so ties with that say nothing.
        plateau = any(direction.kind in ("null", "vanished") for direction in self.best.directions)
        return self._ties(end.value) and not plateau

    def _consider(self, end: NewtonRun) -> None:
        """Finish a trial if it is worth that, and keep it if it is the best."""
        if end.status == "stationary" and end.model.concave:
            self.peaks.append(end)
        if not self._is_worth_finishing(end):
            return
        rest = trust_region(self.objective, end.x, FIRST_ITERATIONS, NEWTON_TOLERANCE, self.log, end.at)
        found = self._noted(check_second_order(self.objective, rest.after(end.path), self.log))
        if self._beats(found):
            self.best = found

    def _is_worth_finishing(self, end: NewtonRun) -> bool:
        """Whether a trial may be a better maximum or a competitor."""
        best = self.best
        peak = end.status == "stationary" and end.model.concave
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
        # A mixture's likelihood is always unbounded somewhere; its answer is the best regular maximum.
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

    def _other_maxima(self) -> tuple[tuple[np.ndarray, float], ...]:
        """Each distinct local maximum that was met but the best, with its value, highest first."""
        met = [(found.x, found.value, found.hessian) for found in self.known]
        met += [(end.x, end.value, end.at.hessian) for end in self.peaks]
        distinct = [(self.best.x, self.best.value)]
        for x, value, hessian in sorted(met, key=lambda maximum: -maximum[1]):
            if all(abs((x - other) @ hessian @ (x - other)) > SAME_POINT for other, _ in distinct):
                distinct.append((x, value))
        return tuple(distinct[1:])

    def _competitors(self) -> tuple[tuple[np.ndarray, float], ...]:
        best = self.best
        # With much rounding, a relabelling would look like a competitor.
        if not best.regular or best.noise > SAME_ROUGH_SUPREMUM:
            return ()
        near = [other for other in self.known if other.value > best.value - self.gap and _apart(other.x, best)]
        near.sort(key=lambda other: -other.value)
        return tuple((other.x, other.value) for other in near if not self.restarts.is_relabelling(other.x, best.x))
