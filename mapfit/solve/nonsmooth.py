"""Reaching a maximum that lies on a wall or a kink, where Newton's method stalls."""

import math

import numpy as np

from mapfit.solve.newton import Log, climb
from mapfit.solve.objective import Blend, Objective, least_noise


def along_walls(objective: Objective, barrier: Objective, x: np.ndarray, start: np.ndarray, log: Log) -> np.ndarray:
    """The interior-point method: maximise with a barrier at the walls, and weaken it by stages."""
    # Newton's method left `x` pressed against a wall, and the barrier needs room to work.
    inside = (x + share * (start - x) for share in (0.1, 1e-2, 1e-4, 1e-8, 0.0))
    x = next((point for point in inside if Blend(objective, barrier, 1.0).value(point) > -math.inf), x)
    for weight in 10.0 ** -np.arange(1, 13):
        x = climb(Blend(objective, barrier, weight), x, 50, weight * 1e-3, log).x
    return x


def across_kinks(objective: Objective, x: np.ndarray, scale: np.ndarray, log: Log) -> np.ndarray:
    """BFGS with a weak Wolfe line search, which converges on corners too (Lewis and Overton, 2013)."""
    at, inverse = objective.evaluate(x, 1), np.diag(scale**2)
    for _ in range(200 + 100 * len(x)):
        direction = inverse @ at.gradient
        slope = direction @ at.gradient
        if not slope > least_noise(at.value) / 100:
            break
        low, high, length = 0.0, math.inf, 1.0
        for _ in range(80):
            trial = objective.evaluate(x + length * direction, 1)
            log.evaluations += 1
            if not trial.finite or trial.value < at.value + 1e-6 * length * slope:
                high = length
            elif trial.gradient @ direction > 0.5 * slope:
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
        log.iterations += 1
        if log.report:
            log.report(at.value)
    return x
