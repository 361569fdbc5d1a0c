"""Newton's method in a trust region. It stops on the Newton decrement, which has no units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from mapfit.solve.objective import Evaluation, Objective, Restricted, least_noise, rounding_noise
from mapfit.solve.quadratic import Quadratic

# Newton's step is then 1e-7 standard errors long, so the Hessian here is the maximum's to 7 digits.
TOLERANCE = 1e-14
# Enough to follow the longest curved valleys among NIST's problems.
MOST_ITERATIONS = 500
# At a slope above this, a coordinate that has run out of floating point was still gaining.
UNBOUNDED_SLOPE = 1e-2

type Status = Literal["stationary", "stalled", "unbounded", "out_of_iterations", "invalid"]


@dataclass
class Log:
    """What a solve has cost so far. `report` is told the value after each step."""

    report: Callable[[float], None] | None = None
    iterations: int = 0
    evaluations: int = 0


@dataclass(frozen=True)
class Climb:
    """Where a run of Newton's method ended. `at` and `model` belong to `x`."""

    x: np.ndarray
    at: Evaluation
    model: Quadratic
    status: Status
    noise: float
    path: list[np.ndarray] = field(repr=False)

    @property
    def value(self) -> float:
        return self.at.value if self.status != "invalid" else -math.inf


def _model(objective: Objective, x: np.ndarray, at: Evaluation) -> Quadratic:
    return Quadratic(at, lambda basis: objective.evaluate(x, 2, basis).hessian)


def climb(
    objective: Objective,
    x: np.ndarray,
    iterations: int = MOST_ITERATIONS,
    tolerance: float = TOLERANCE,
    log: Log | None = None,
    at: Evaluation | None = None,
) -> Climb:
    """Go uphill from `x` until the decrement is below `tolerance`, or as small as rounding allows."""
    log, path, at = log or Log(), [x], at or objective.evaluate(x, 2)
    log.evaluations += 1
    if not at.finite:
        blank = Evaluation(at.value, np.zeros(len(x)), -np.eye(len(x)))
        return Climb(x, at, _model(objective, x, blank), "invalid", 0.0, path)
    radius, trusted, noise, polished = math.inf, True, 0.0, math.inf
    status: Status = "out_of_iterations"
    while True:
        model = _model(objective, x, at)
        floor = max(noise, least_noise(at.value))
        if model.decrement < tolerance and not model.saddle:
            status = "stationary"
            break
        if len(path) % 4 == 0 and (np.abs(at.gradient[objective.exhausted(x)]) > UNBOUNDED_SLOPE).any():
            status = "unbounded"
            break
        if len(path) > iterations:
            break
        if model.decrement < 100 * floor and not model.saddle:
            # The value can no longer tell a good step from a bad one, but the gradient still can.
            target = x + model.newton / model.scale
            trial = objective.evaluate(target, 2) if model.decrement < polished / 2 else None
            log.evaluations += 1
            if trial is None or not trial.finite or trial.value < at.value - 100 * floor:
                status = "stationary"
                break
            polished = model.decrement
        else:
            found = _search(objective, x, at, model, radius, trusted, floor, log)
            if found is None:
                if not noise and (noise := rounding_noise(objective, x, at.value)) * 100 > model.decrement:
                    continue
                status = "stationary" if model.decrement < max(1e-9, 100 * noise) else "stalled"
                break
            target, trial, radius, trusted = found
            noise = noise if model.decrement < 1 else 0.0
        x, at = target, trial
        path.append(x)
        log.iterations += 1
        if log.report:
            log.report(at.value)
    return Climb(x, at, model, status, max(noise, least_noise(at.value)), path)


def _search(
    objective: Objective,
    x: np.ndarray,
    at: Evaluation,
    model: Quadratic,
    radius: float,
    trusted: bool,
    noise: float,
    log: Log,
) -> tuple[np.ndarray, Evaluation, float, bool] | None:
    """A better point, its evaluation, the next radius, and whether the model predicted it well."""
    for attempt in range(60):
        step, length, promise = model.step(radius)
        if not promise > noise or (x + step == x).all():
            return None
        # A step that is likely to be taken is evaluated in full at once, which saves a pass.
        trial = objective.evaluate(x + step, 2 if trusted and not attempt and model.concave else 0)
        log.evaluations += 1
        ratio = (trial.value - at.value) / promise if trial.finite else -math.inf
        if ratio > 1e-4:
            if ratio > 1.15 and not attempt:
                step, stretch = _extend(objective, x, step, trial.value, noise, log)
                length, trial = length * stretch, trial if stretch == 1 else Evaluation(trial.value)
            if trial.hessian is None:
                trial = objective.evaluate(x + step, 2)
                log.evaluations += 1
            if trial.finite:
                grown = max(3 * length, radius) if ratio > 0.75 else length if ratio > 0.25 else length / 2
                return x + step, trial, math.inf if 0.9 < ratio < 1.1 and not attempt else grown, ratio > 0.5
        radius = length / (3 if attempt < 3 else 10 if attempt < 10 else 1000)
    return None


def _extend(
    objective: Objective, x: np.ndarray, step: np.ndarray, value: float, noise: float, log: Log
) -> tuple[np.ndarray, float]:
    """Keep doubling a step that did better than promised, as on the slope of an exponential."""
    stretch = 1.0
    while stretch < 2**30:
        further = objective.value(x + 2 * stretch * step)
        log.evaluations += 1
        if not further > value + max(1e-9, 100 * noise):
            break
        stretch, value = 2 * stretch, further
    return stretch * step, stretch


def approach(objective: Objective, x: np.ndarray, iterations: int, tolerance: float, log: Log | None = None) -> Climb:
    """`climb` from a poor start.

    Far from the data, a scale and a location mislead one another's Newton steps, while each is
    easy given the other. So they take turns first.
    """
    at, scales, path = objective.evaluate(x, 2), objective.scales(x), [x]
    if at.finite and scales.any() and not scales.all() and not _model(objective, x, at).concave:
        for block in (scales, ~scales, scales):
            part = Restricted(objective, x, np.flatnonzero(block))
            known = Evaluation(at.value, at.gradient[block], at.hessian[block][:, block]) if len(path) == 1 else None
            turn = climb(part, x[block], min(iterations - len(path) + 1, 50), 0.5, log, known)
            path += map(part.whole, turn.path[1:])
            x = path[-1]
    end = climb(objective, x, iterations - len(path) + 1, tolerance, log, at if len(path) == 1 else None)
    end.path[:1] = path
    return end
