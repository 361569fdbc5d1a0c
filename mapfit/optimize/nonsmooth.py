"""Reaching a maximum that lies on a constraint or a non-smooth point, where Newton's method stalls."""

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
# Far from its maximum a barrier is ascended in short steps, each of which gains about its weight.
BARRIER_ITERATIONS = 100
# A stage ends at a decrement of this share of its weight.
CENTRED = 1e-4
# The shares of the way back to the start at which to look for a point strictly inside the constraints.
RETREATS = (0.1, 1e-2, 1e-4, 1e-8, 0.0)
# A step must gain this share of what the derivative along it predicts, and leave at most this share of that derivative.
ARMIJO = 1e-6
WOLFE = 0.5
# BFGS begins with steps of about this share of each coordinate's size.
BFGS_FIRST_STEP = 1e-2
# It converges only linearly on a non-smooth point, so it has this many iterations for each coordinate, and two more.
BFGS_ITERATIONS = 100
# Enough halvings to exhaust a float.
LINE_SEARCH_STEPS = 60
# A coordinate is at a jump if a move that should gain about the first of these loses more than the second.
CLIFF_GAIN = 1e-6
CLIFF_LOSS = 1e-3


def without_smoothness(objective: Objective, end: NewtonRun, log: Log) -> NewtonRun:
    """Continue a run that stalled, if the objective has constraints or non-smooth points that would explain it."""
    x = end.x
    converged = True
    barrier = objective.barrier()
    if barrier is not None:
        inside, converged = _interior_point(objective, barrier, x, end.path[0], log)
        x = max(x, inside, key=objective.value)
    if objective.is_nonsmooth():
        converged = True
        curvatures = -end.at.hessian.diagonal()
        std_errors = np.where(curvatures > 0, curvatures, math.inf) ** -0.5
        for _ in range(2):  # the second run forgets a curvature that belonged to other non-smooth points
            sizes = np.maximum(np.where(x == 0, 1.0, np.abs(x)), np.minimum(std_errors, 1.0))
            x = _bfgs(objective, x, BFGS_FIRST_STEP * sizes, log)
            x = _along_cliffs(objective, x, log)
    if x is not end.x:
        again = trust_region(objective, x, PATIENCE, NEWTON_TOLERANCE, log).after([*end.path, x])
        if again.value >= end.value:
            end = again
    elif barrier is None:
        return end
    if end.status in ("stalled", "out_of_iterations"):
        return replace(end, status="stalled" if converged else "out_of_iterations")
    return end


def _along_cliffs(objective: Objective, x: np.ndarray, log: Log) -> np.ndarray:
    """The maximum over the other coordinates, if some are pressed against a jump, over which every full step falls."""
    at = objective.evaluate(x, 2)
    if not at.finite:
        return x
    lengths = 1 / np.maximum(np.abs(at.gradient) / CLIFF_GAIN, np.sqrt(np.abs(at.hessian.diagonal()) / CLIFF_GAIN))
    moves = np.where(at.gradient != 0, np.copysign(np.maximum(lengths, objective.resolution(x)), at.gradient), 0.0)
    pressed = np.array([objective.value(x + move) < at.value - CLIFF_LOSS for move in np.diag(moves)])
    if pressed.all() or not pressed.any():
        return x
    rest = Restricted(objective, x, np.flatnonzero(~pressed))
    return rest.lift(trust_region(rest, x[rest.free], PATIENCE, NEWTON_TOLERANCE, log).x)


def _interior_point(
    objective: Objective, barrier: Objective, x: np.ndarray, start: np.ndarray, log: Log
) -> tuple[np.ndarray, bool]:
    """The interior-point method: maximise with a logarithmic barrier, and weaken it by stages.

    Also says whether that converged, since any point that is pressed against a constraint looks like a maximum.
    """
    inside = (x + share * (start - x) for share in RETREATS)
    x = next((point for point in inside if Blend(objective, barrier, 1.0).value(point) > -math.inf), x)
    scales = objective.scales(x)
    blocks = (~scales, scales, ~scales) if scales.any() and not scales.all() else ()
    converged = False
    for weight in BARRIER_WEIGHTS:
        blend = Blend(objective, barrier, weight)
        # Off the central path the joint Hessian is a saddle's, whose steps run into the constraints.
        for block in blocks:
            part = Restricted(blend, x, np.flatnonzero(block))
            x = part.lift(trust_region(part, x[block], BARRIER_ITERATIONS, weight * CENTRED, log).x)
        end = trust_region(blend, x, BARRIER_ITERATIONS, weight * CENTRED, log)
        x = end.x
        if end.status == "stationary" and weight <= LIGHT_BARRIER:
            converged = True
        if end.status == "unbounded":
            break
    return x, converged


def _bfgs(objective: Objective, x: np.ndarray, scale: np.ndarray, log: Log) -> np.ndarray:
    """BFGS with a weak Wolfe line search, which converges on non-smooth points too (Lewis and Overton, 2013)."""
    at = objective.evaluate(x, 1)
    inverse = np.diag(scale**2)
    for _ in range(BFGS_ITERATIONS * (len(x) + 2)):
        direction = inverse @ at.gradient
        derivative = direction @ at.gradient
        if not derivative > least_noise(at.value) / 100:
            break
        low, high = 0.0, math.inf
        length = 1.0
        for _ in range(LINE_SEARCH_STEPS):
            trial = objective.evaluate(x + length * direction, 1)
            log.evaluations += 1
            if not trial.finite or trial.value < at.value + ARMIJO * length * derivative:
                high = length
            elif trial.gradient @ direction > WOLFE * derivative:
                low = length
            else:
                break
            length = 2 * low if math.isinf(high) else (low + high) / 2
        else:
            return x + low * direction
        step = length * direction
        change = at.gradient - trial.gradient
        keep = np.eye(len(x)) - np.outer(step, change) / (step @ change)
        inverse = keep @ inverse @ keep.T + np.outer(step, step) / (step @ change)
        x = x + step
        at = trial
        log.step(at.value)
    return x
