"""The whole solve: climb from one start or several, then say what kind of point was reached."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np

from mapfit.solve.curvature import predicts, split
from mapfit.solve.directions import Direction, Improved, classify
from mapfit.solve.newton import MOST_ITERATIONS, TOLERANCE, UNBOUNDED_SLOPE, Climb, Log, approach, climb
from mapfit.solve.nonsmooth import across_kinks, along_walls
from mapfit.solve.objective import Objective, rounding_noise

# Half of the 95% point of chi-squared on one degree of freedom: such a maximum is inside the interval.
RIVAL_GAP = 1.92
# Further starts to try when the objective is not concave, and when no ordinary maximum has been found.
FEW_STARTS, MANY_STARTS = 6, 30
# A trial start that needs more steps than this is seldom on its way to the best maximum.
TRIAL_ITERATIONS = 100
# If rounding alone moves a log-likelihood this much, it has become a spike narrower than a float.
SPIKE = 0.5

type Starts = Callable[[np.ndarray], Iterator[np.ndarray]]


@dataclass(frozen=True)
class Solution:
    """The point reached. ``root @ root.T`` is its covariance, given the positions that `directions` name.

    `culprits` are the coordinates that were still moving, if the status is not ``"maximum"``.
    """

    x: np.ndarray
    value: float
    status: Literal["maximum", "not_converged", "unbounded"]
    root: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    path: list[np.ndarray]
    directions: tuple[Direction, ...] = ()
    culprits: tuple[int, ...] = ()
    rivals: tuple[tuple[np.ndarray, float], ...] = ()

    @property
    def ordinary(self) -> bool:
        return self.status == "maximum" and not self.directions


def maximize(
    objective: Objective,
    start: np.ndarray,
    *,
    more_starts: Starts | None = None,
    iterations: int = MOST_ITERATIONS,
    log: Log | None = None,
) -> Solution:
    """The best maximum that can be found. `more_starts` is given the best point so far."""
    log = log or Log()
    if not len(start):
        return Solution(start, objective.value(start), "maximum", np.eye(0), start, np.eye(0), [start])
    best = settle(objective, approach(objective, start, iterations, TOLERANCE, log), iterations, log)
    if more_starts is None or (best.status == "maximum" and not objective.may_have_rivals(best.x)):
        return best
    met = [best]
    for tried, x in enumerate(islice(more_starts(best.x), MANY_STARTS)):
        if tried >= (FEW_STARTS if best.ordinary else 2 * FEW_STARTS if best.status == "maximum" else MANY_STARTS):
            break
        end = approach(objective, x, min(iterations, TRIAL_ITERATIONS), 1e-6, log)
        if not _worth_settling(objective, end, best, met):
            continue
        rest = climb(objective, end.x, iterations, TOLERANCE, log, end.at)
        met.append(found := settle(objective, replace(rest, path=end.path + rest.path[1:]), iterations, log))
        if _beats(found, best):
            best = found
    rivals = [s for s in met if s.ordinary and s.value > best.value - RIVAL_GAP and _distinct(objective, s.x, best)]
    rivals.sort(key=lambda rival: -rival.value)
    return replace(best, rivals=tuple((rival.x, rival.value) for rival in rivals if best.ordinary))


def _margin(value: float) -> float:
    """Values closer than this are one maximum, or a relabelling of it."""
    return 1e-6 + 1e-12 * abs(value)


def _distinct(objective: Objective, x: np.ndarray, known: Solution) -> bool:
    step = x - known.x
    return bool(abs(step @ known.hessian @ step) > 1e-2) and not objective.is_relabelling(x, known.x)


def _worth_settling(objective: Objective, end: Climb, best: Solution, met: list[Solution]) -> bool:
    if end.status in ("invalid", "unbounded"):
        return False
    if end.value > best.value + _margin(best.value) and best.status != "unbounded":
        return best.ordinary or end.status == "stationary" or end.value > best.value + 1e-2 * (1 + abs(best.value))
    if end.status != "stationary" or not end.model.concave:
        return False
    if best.status != "maximum":
        return best.status == "unbounded" or end.value > best.value - _margin(best.value)
    near = best.ordinary and end.value > best.value - RIVAL_GAP
    return near and all(_distinct(objective, end.x, known) for known in met if known.ordinary)


def _beats(found: Solution, best: Solution) -> bool:
    # A mixture's likelihood is always unbounded somewhere; its answer is the best ordinary maximum.
    if found.status == "unbounded":
        return False
    if best.status == "unbounded":
        return found.ordinary
    if abs(found.value - best.value) <= _margin(best.value) + 1e-3 * (not found.ordinary):
        return found.status == "maximum" and best.status != "maximum"
    return found.value > best.value and not (found.ordinary and best.ordinary and not _apart(found, best))


def _apart(found: Solution, best: Solution) -> bool:
    return bool(abs((step := found.x - best.x) @ best.hessian @ step) > 1e-2)


def settle(objective: Objective, end: Climb, iterations: int, log: Log) -> Solution:
    """Finish a climb: confirm an ordinary maximum in one evaluation, or find out what it is instead."""
    start, path = end.path[0], list(end.path)
    for _ in range(12):
        if end.status in ("stalled", "out_of_iterations") and iterations >= MOST_ITERATIONS:
            end = _without_smoothness(objective, end, start, log)
            path += end.path[1:]
        regular = end.status == "stationary" and end.model.concave and end.noise < SPIKE
        if regular and predicts(objective, end, end.model.root):
            x = end.x + end.model.newton / end.model.scale if end.noise < 1e-9 else end.x
            return Solution(x, end.value, "maximum", end.model.root, end.at.gradient, end.at.hessian, path)
        if end.status in ("invalid", "unbounded"):
            break
        end = replace(end, noise=rounding_noise(objective, end.x, end.value), path=path)
        if end.noise > SPIKE or (np.abs(end.at.gradient[objective.exhausted(end.x)]) > UNBOUNDED_SLOPE).any():
            end = replace(end, status="unbounded")
            break
        if end.status == "out_of_iterations" and (iterations < MOST_ITERATIONS or end.model.decrement > 1e-2):
            break
        parts = split(objective, end, log)
        try:
            directions = tuple(classify(objective, end, parts, start, log))
        except Improved as better:
            end = climb(objective, better.x, iterations, TOLERANCE, log)
            path += end.path
            continue
        cornered = any(direction.kind == "kinked" for direction in directions)
        if cornered and end.status != "stationary" and not objective.has_kinks():
            break
        return Solution(end.x, end.value, "maximum", parts.root, end.at.gradient, end.at.hessian, path, directions)
    return _failure(objective, end, start, path)


def _without_smoothness(objective: Objective, end: Climb, start: np.ndarray, log: Log) -> Climb:
    x = end.x
    if (barrier := objective.barrier()) is not None:
        x = max(x, along_walls(objective, barrier, x, start, log), key=objective.value)
    if objective.has_kinks():
        for _ in range(2):
            x = across_kinks(objective, x, 1e-2 * np.where(x == 0, 1.0, np.abs(x)), log)
    if x is end.x:
        return end
    again = climb(objective, x, 20, TOLERANCE, log)
    status = "stalled" if again.status == "out_of_iterations" else again.status
    return replace(again, status=status, path=[end.x, *again.path]) if again.value >= end.value else end


def _failure(objective: Objective, end: Climb, start: np.ndarray, path: list[np.ndarray]) -> Solution:
    culprits = np.ones(len(end.x), bool)
    if end.status == "unbounded":
        culprits = objective.exhausted(end.x) & (np.abs(end.at.gradient) > UNBOUNDED_SLOPE)
        if not culprits.any():
            travel = np.abs(end.x - start) * (objective.scales(end.x) if objective.scales(end.x).any() else 1)
            culprits = travel >= travel.max() / 2
    status: Literal["unbounded", "not_converged"] = "unbounded" if end.status == "unbounded" else "not_converged"
    value = end.value if math.isfinite(end.value) else -math.inf
    positions = tuple(np.flatnonzero(culprits).tolist())
    return Solution(
        end.x, value, status, np.zeros((len(end.x), 0)), end.at.gradient, end.at.hessian, path, (), positions
    )
