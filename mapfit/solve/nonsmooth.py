"""Reaching a maximum that lies on a wall or a kink, where Newton's method stalls."""

import math
from dataclasses import replace

import numpy as np

from mapfit.solve.newton import PATIENCE, TOLERANCE, Climb, Log, approach, climb
from mapfit.solve.objective import Blend, Objective, least_noise

# A barrier costs the objective about its own weight, so the last is lost in rounding. The first is heavy
# enough to push a point well clear of many walls, from where Newton's steps are long.
BARRIER_WEIGHTS = 10.0 ** np.arange(3, -13, -1)
# Far from its maximum a barrier is climbed in short steps, each of which gains about its weight.
BARRIER_ITERATIONS = 60
# The shares of the way back to the start at which to look for room between the walls.
RETREATS = (0.1, 1e-2, 1e-4, 1e-8, 0.0)
# A step must gain this share of what its slope promises, and leave no more than this share of the slope.
ARMIJO, WOLFE = 1e-6, 0.5
# Enough halvings to exhaust a float.
LINE_SEARCH_STEPS = 60


def without_smoothness(objective: Objective, end: Climb, log: Log) -> Climb:
    """Continue a climb that stalled, if the objective has walls or kinks that would explain it."""
    x = end.x
    if (barrier := objective.barrier()) is not None:
        x = max(x, _along_walls(objective, barrier, x, end.path[0], log), key=objective.value)
    if objective.has_kinks():
        for _ in range(2):  # the second run forgets a curvature that belonged to other corners
            x = _across_kinks(objective, x, 1e-2 * np.where(x == 0, 1.0, np.abs(x)), log)
    if x is end.x:
        return end
    again = climb(objective, x, PATIENCE, TOLERANCE, log).after([*end.path, x], end.bent)
    if again.value < end.value:
        return end
    return replace(again, status="stalled") if again.status == "out_of_iterations" else again


def _along_walls(objective: Objective, barrier: Objective, x: np.ndarray, start: np.ndarray, log: Log) -> np.ndarray:
    """The interior-point method: maximise with a barrier at the walls, and weaken it by stages."""
    # Newton's method left `x` pressed against a wall, and the barrier needs room to work.
    inside = (x + share * (start - x) for share in RETREATS)
    x = next((point for point in inside if Blend(objective, barrier, 1.0).value(point) > -math.inf), x)
    for weight in BARRIER_WEIGHTS:
        blend = Blend(objective, barrier, weight)
        end = approach(blend, x, BARRIER_ITERATIONS, min(weight, 1) * 1e-4, log)
        # A barrier that outweighs the objective has no maximum, and drives the point away for ever.
        x = end.x if end.status == "stationary" or weight < 1 else x
    return x


def _across_kinks(objective: Objective, x: np.ndarray, scale: np.ndarray, log: Log) -> np.ndarray:
    """BFGS with a weak Wolfe line search, which converges on corners too (Lewis and Overton, 2013)."""
    at, inverse = objective.evaluate(x, 1), np.diag(scale**2)
    for _ in range(200 + 100 * len(x)):
        direction = inverse @ at.gradient
        slope = direction @ at.gradient
        if not slope > least_noise(at.value) / 100:
            break
        low, high, length = 0.0, math.inf, 1.0
        for _ in range(LINE_SEARCH_STEPS):
            trial = objective.evaluate(x + length * direction, 1)
            log.evaluations += 1
            if not trial.finite or trial.value < at.value + ARMIJO * length * slope:
                high = length
            elif trial.gradient @ direction > WOLFE * slope:
                low = length
            else:
                break
            length = 2 * low if math.isinf(high) else (low + high) / 2
        else:
            return x + low * direction
        step, change = length * direction, at.gradient - trial.gradient
        keep = np.eye(len(x)) - np.outer(step, change) / (step @ change)
        inverse = keep @ inverse @ keep.T + np.outer(step, step) / (step @ change)
        x, at = x + step, trial
        log.step(at.value)
    return x
