"""Reaching a maximum that lies on a wall or a kink, where Newton's method stalls."""

import math
from dataclasses import replace

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.newton import PATIENCE, Log, NewtonRun, trust_region
from mapfit.optimize.objective import Blend, Objective, Restricted, least_noise

# A barrier costs the objective about its own weight, so the last is lost in rounding.
BARRIER_WEIGHTS = 10.0 ** -np.arange(13)
# The way to the maximum has been followed if a stage this light converged.
LIGHT_BARRIER = 1e-6
# Far from its maximum a barrier is climbed in short steps, each of which gains about its weight.
BARRIER_ITERATIONS = 100
# A stage ends at a decrement of this share of its weight.
CENTRED = 1e-4
# The shares of the way back to the start at which to look for room between the walls.
RETREATS = (0.1, 1e-2, 1e-4, 1e-8, 0.0)
# A step must gain this share of what its slope promises, and leave no more than this share of the slope.
ARMIJO, WOLFE = 1e-6, 0.5
# Enough halvings to exhaust a float.
LINE_SEARCH_STEPS = 60


def without_smoothness(objective: Objective, end: NewtonRun, log: Log) -> NewtonRun:
    """Continue a climb that stalled, if the objective has walls or kinks that would explain it."""
    x, converged = end.x, True
    if (barrier := objective.barrier()) is not None:
        inside, converged = _along_walls(objective, barrier, x, end.path[0], log)
        x = max(x, inside, key=objective.value)
    if objective.is_nonsmooth():
        converged, curvatures = True, -end.at.hessian.diagonal()
        std_errors = np.where(curvatures > 0, curvatures, math.inf) ** -0.5
        for _ in range(2):  # the second run forgets a curvature that belonged to other corners
            x = _across_kinks(
                objective, x, 1e-2 * np.maximum(np.where(x == 0, 1.0, np.abs(x)), np.minimum(std_errors, 1.0)), log
            )
    if x is not end.x:
        again = trust_region(objective, x, PATIENCE, NEWTON_TOLERANCE, log).after([*end.path, x], end.bent)
        end = again if again.value >= end.value else end
    elif barrier is None:
        return end
    if end.status in ("stalled", "out_of_iterations"):
        return replace(end, status="stalled" if converged else "out_of_iterations")
    return end


def _along_walls(
    objective: Objective, barrier: Objective, x: np.ndarray, start: np.ndarray, log: Log
) -> tuple[np.ndarray, bool]:
    """The interior-point method: maximise with a barrier at the walls, and weaken it by stages.

    Also says whether that converged, since any point that is pressed against a wall looks like a maximum.
    """
    inside = (x + share * (start - x) for share in RETREATS)
    x = next((point for point in inside if Blend(objective, barrier, 1.0).value(point) > -math.inf), x)
    scales, converged = objective.scales(x), False
    for weight in BARRIER_WEIGHTS:
        blend = Blend(objective, barrier, weight)
        # Off the central path the joint Hessian is a saddle's, whose steps run into the walls.
        for block in (~scales, scales, ~scales) if scales.any() and not scales.all() else ():
            part = Restricted(blend, x, np.flatnonzero(block))
            x = part.lift(trust_region(part, x[block], BARRIER_ITERATIONS, weight * CENTRED, log).x)
        end = trust_region(blend, x, BARRIER_ITERATIONS, weight * CENTRED, log)
        x, converged = end.x, converged or (end.status == "stationary" and weight <= LIGHT_BARRIER)
        if end.status == "unbounded":
            break
    return x, converged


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
