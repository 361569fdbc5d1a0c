"""Looking for a higher maximum than the first, and for competitors of the best, from further starts."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE, NOISE_MARGIN, SAME_MAXIMUM, SAME_ROUGH_SUPREMUM
from mapfit.optimize import varpro
from mapfit.optimize.distinct import SAME_POINT, SAME_ROW, Peak, is_apart
from mapfit.optimize.globalize import globalized_newton
from mapfit.optimize.newton import Log, NewtonRun, trust_region
from mapfit.optimize.objective import Evaluation, Objective, has_lost_its_digits, rounding_noise
from mapfit.optimize.second_order import Solution, check_second_order
from mapfit.optimize.subproblem import Quadratic

# Half of the 95% point of chi-squared on one degree of freedom: such a maximum is inside the interval.
COMPETITOR_GAP = 1.92
# Maxima within this of one another are about as likely to be reached, so that one round may miss the highest.
NEIGHBOUR_GAP = 25.0
# Each round of starts is made around the best maximum so far, and the search ends with a round that finds no better.
# A sum of curves can need a round for each of its terms.
MOST_ROUNDS = 8
# A first run that needs more steps than this waits until other starts have been tried.
FIRST_ITERATIONS = 100
# A trial that needs more steps than this is seldom on its way to the best maximum.
TRIAL_ITERATIONS = 60
# A trial is given up when its last few steps gained less than this share of what it lacks to be a competitor.
RECENT_STEPS = 5
HOPELESS = 0.02
# A trial is in a known maximum's basin when Newton's step leaves this share of its squared distance from it.
CAPTURED = 0.05


class GaveUp(Exception):
    """An objective has refused to be evaluated any more, at `x`. A search keeps any maximum that it has."""

    def __init__(self, x: np.ndarray) -> None:
        self.x = x


class Restarts(Protocol):
    """What the optimiser asks about further starts for one objective. The answers are statistical: see `starts`."""

    def starts(self, best: Solution) -> Iterable[np.ndarray]:
        """A round of starts that may lead to another maximum than the best so far. There are none if it is sure."""

    def last_starts(self, best: Solution) -> Iterable[np.ndarray]:
        """Starts of another sort, for when a round has found nothing higher."""
        return ()

    def is_astray(self, x: np.ndarray) -> bool:
        """Whether a point is where the data hardly feel some parameter, so that other starts should do better."""
        return False

    def row_difference(self, x: np.ndarray, other: np.ndarray) -> float:
        """The most that a row's log-likelihood differs between two points. Under a relabelling none does."""


def _distance(step: np.ndarray, known: Solution) -> float:
    """A squared length in the standard errors of a known maximum."""
    return abs(float(step @ known.hessian @ step))


def _peak(solution: Solution) -> Peak:
    return Peak(solution.x, solution.value, solution.cov_factor)


def _step_left(solution: Solution) -> float:
    """How far rounding has left a solution from its maximum, in standard errors."""
    return float(np.linalg.norm(solution.gradient @ solution.cov_factor))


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
            now, after = _distance(x - best.x, best), _distance(x + model.full_step - best.x, best)
            # Secant steps close in more slowly than Newton's, and may first show where they lead by arriving.
            self.captured = after < CAPTURED * now or after < now < SAME_POINT
        self.values.append(at.value)
        if self.captured or best.status != "maximum" or len(self.values) <= RECENT_STEPS:
            return self.captured
        # A maximum on a kink has no competitors, and Newton's method crawls along that kink from every start.
        on_a_kink = any(direction.kind == "nonsmooth" for direction in best.directions)
        wanted = best.value + SAME_ROUGH_SUPREMUM if on_a_kink else best.value - self.gap
        return at.value - self.values[-1 - RECENT_STEPS] < HOPELESS * (wanted - at.value)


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
    _started: set[bytes] = field(default_factory=set)
    _measured: tuple[Solution | None, float] = (None, 0.0)

    def run(self) -> Solution:
        """The best solution that was met, with its competitors."""
        first = self.best
        try:
            self._run_rounds()
        except GaveUp:
            if self.best.status != "maximum":
                raise
        if not self.known and self.best is first:
            return first
        if self.best.regular:
            with suppress(GaveUp):
                self._undo_relabelling()
        return replace(self.best, competitors=self._competitors(), other_maxima=self._other_maxima())

    @cached_property
    def _parts(self) -> varpro.SeparableParts:
        """The objective's separable parts. A degenerate point hides them, so the first start stands in for one."""
        return varpro.separable_parts(self.objective, self.best.x if self.best.regular else self.origin)

    def _run_rounds(self) -> None:
        """Try rounds of starts until one finds nothing higher, or two if the best is irregular or has a neighbour."""
        in_vain = 0
        for _ in range(MOST_ROUNDS):
            before = self.best
            unsettled = self._run_trials(self.restarts.starts(before))
            if not self.best.regular or self.best is before or self._ties(before.value):
                unsettled += self._run_trials(self.restarts.last_starts(self.best))
            # To judge any other end is dear, and needless once a higher one is known.
            for end in sorted(unsettled, key=lambda end: -end.value):
                self._consider(end)
            in_vain = in_vain + 1 if self.best is before or self._ties(before.value) else 0
            if in_vain >= (1 if self.best.regular and not self._has_a_neighbour() else 2):
                return

    def _run_trials(self, starts: Iterable[np.ndarray]) -> list[NewtonRun]:
        """Run from each start, and consider those ends that are local maxima. Returns the others."""
        unsettled = []
        for x in starts:
            if x.tobytes() in self._started:  # a grid around the same maximum has the same points in every round
                continue
            self._started.add(x.tobytes())
            if not self.known:
                self._noted(self.best)
            stop = _EarlyStop(self.best, self.gap)
            end = globalized_newton(self.objective, x, TRIAL_ITERATIONS, SAME_MAXIMUM, self.log, stop, self._parts)
            if end.status == "stationary" and end.model.concave:
                self.peaks.append(end)
                self._consider(end)
            else:
                unsettled.append(end)
        return unsettled

    def _has_a_neighbour(self) -> bool:
        """Whether a lower maximum of much the same height was met. Where there is one there are often many."""
        values = [found.value for found in self.known] + [end.value for end in self.peaks]
        return any(self.best.value - NEIGHBOUR_GAP < value < self.best.value - SAME_ROUGH_SUPREMUM for value in values)

    def _noted(self, found: Solution) -> Solution:
        """Remember a regular maximum."""
        if found.regular:
            self.known.append(found)
        return found

    def _noise(self) -> float:
        """The rounding error of the best value, if that is regular. Most searches have nothing to compare it with."""
        best = self.best
        if self._measured[0] is not best:
            self._measured = best, rounding_noise(self.objective, best.x, best.value) if best.regular else 0.0
        return self._measured[1]

    def _undo_relabelling(self) -> None:
        """Undo the changes of sign and of order since the first start, where they make no difference."""
        parts = self._parts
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
        rounding = min(NOISE_MARGIN * self._noise(), COMPETITOR_GAP)
        return rounding + (10 * SAME_MAXIMUM if self.best.regular else SAME_ROUGH_SUPREMUM)

    def _ties(self, value: float) -> bool:
        difference = abs(value - self.best.value)
        return difference <= COMPETITOR_GAP + SAME_ROUGH_SUPREMUM and difference <= self._margin()

    def _consider(self, end: NewtonRun) -> None:
        """Finish a trial if it is worth that, and keep it if it is the best."""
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
            return not has_lost_its_digits(self.objective, end.x, end.at)
        if best.status == "not_converged":
            return peak and self._ties(end.value)
        if not (peak and best.regular and end.value > best.value - self.gap):
            return False
        return all(is_apart(self.objective, end.x, end.value, _peak(known)) for known in self.known)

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
        met = [*map(_peak, self.known), *(Peak(end.x, end.value, end.model.cov_factor) for end in self.peaks)]
        distinct = [(self.best.x, self.best.value)]
        for peak in sorted(met, key=lambda peak: -peak.value):
            if all(is_apart(self.objective, x, value, peak) for x, value in distinct):
                distinct.append((peak.x, peak.value))
        return tuple(distinct[1:])

    def _competitors(self) -> tuple[tuple[np.ndarray, float], ...]:
        best = self.best
        near = [x for x in self.known if x is not best and x.value > best.value - self.gap]
        # With much rounding, a relabelling would look like a competitor.
        if not best.regular or not near or self._noise() > SAME_ROUGH_SUPREMUM:
            return ()
        near.sort(key=lambda x: -x.value)
        return tuple((other.x, other.value) for other in near if self._is_another_fit(other))

    def _is_another_fit(self, other: Solution) -> bool:
        """Whether a maximum is neither the best nor a relabelling of it.

        A step of one standard error changes the rows' log densities by a vector of about unit length.
        """
        if not is_apart(self.objective, other.x, other.value, _peak(self.best)):
            return False
        unreached = _step_left(other) + _step_left(self.best)
        return self.restarts.row_difference(other.x, self.best.x) > SAME_ROW + 2 * unreached
