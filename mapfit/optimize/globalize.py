"""Newton's method from a poor start, where a cheaper method first brings it to a region in which it works well."""

import numpy as np

from mapfit.optimize.bfgs import bfgs, gains_from_bfgs, learnt_model
from mapfit.optimize.newton import PATIENCE, ROUGH_TOLERANCE, Log, NewtonRun, Until, trust_region
from mapfit.optimize.objective import Evaluation, Objective, Restricted, least_noise
from mapfit.optimize.subproblem import is_concave
from mapfit.optimize.varpro import SeparableParts, projected_path, separable_parts

# A block that takes more steps than this is not the easy problem that it was meant to be.
BLOCK_ITERATIONS = 6
# A scale whose logarithm has less curvature than this is not known to within a factor of five.
COLLAPSED_CURVATURE = 0.4


def globalized_newton(
    objective: Objective,
    x: np.ndarray,
    iterations: int,
    tolerance: float,
    log: Log | None = None,
    until: Until | None = None,
    parts: SeparableParts | None = None,
) -> NewtonRun:
    """`trust_region`, after variable projection or block coordinate ascent if the objective is not concave at `x`.

    `parts` is the objective's `separable_parts`, if it is known. Otherwise a slow run stops to look for them.
    If it is known to have none, and its Hessian is dear, secant steps do the climbing.
    """
    log = log or Log()
    at = objective.evaluate(x, 2)
    log.evaluations += 1
    if not at.finite or not iterations:
        return trust_region(objective, x, iterations, tolerance, log, at)
    parts_known = parts is not None
    scales = objective.scales(x)
    by_secants = gains_from_bfgs(objective, len(x))
    if by_secants and parts is not None and not parts.useful:
        path, at, ending = bfgs(objective, x, log, tolerance, at=at, until=until, checked=True)
        if ending:
            return NewtonRun(path[-1], at, learnt_model(at), ending, least_noise(at.value), path)
        return trust_region(objective, path[-1], iterations, tolerance, log, None, until).after(path)
    concave = is_concave(at.hessian)
    if concave and until and parts and parts.useful:  # a start that is as good as known needs no projection
        end = trust_region(objective, x, 0, tolerance, log, at, until)
        if end.status != "out_of_iterations":
            return end
    if parts is None and not (concave or scales.all() or is_concave(at.hessian[~scales][:, ~scales])):
        parts = separable_parts(objective, x)
    separable = parts is not None and parts.useful
    path = [x]
    if parts and separable:
        path += projected_path(objective, x, parts, iterations, log)
    elif not (concave or by_secants):
        path += _block_ascent_path(objective, x, at, iterations, log)

    def finish(path: list[np.ndarray], most: int, at: Evaluation | None) -> NewtonRun:
        steps = min(most, iterations - len(path) + 1)
        return trust_region(objective, path[-1], steps, tolerance, log, at, until).after(path)

    end = finish(path, iterations if parts_known or separable else PATIENCE, at if len(path) == 1 else None)
    if end.status != "out_of_iterations" or len(end.path) > iterations:
        return end
    parts = separable_parts(objective, end.x)
    if not parts.useful:
        return finish(end.path, iterations, end.at)
    rest = projected_path(objective, end.x, parts, iterations - len(end.path) + 1, log)
    return finish(end.path + rest, iterations, None)


def _block_ascent_path(
    objective: Objective, x: np.ndarray, at: Evaluation, iterations: int, log: Log
) -> list[np.ndarray]:
    """The points after `x` from maximising over the scales, then over the others, and then over the scales again.

    Far from the data a scale and a location mislead one another's steps, while each is easy given the other.
    """
    scales = objective.scales(x)
    path: list[np.ndarray] = []
    if scales.all() or not scales.any():
        return path
    for block in (scales, ~scales, scales):
        part = Restricted(objective, x, np.flatnonzero(block))
        steps = min(iterations - len(path), BLOCK_ITERATIONS)
        run = trust_region(part, x[block], steps, ROUGH_TOLERANCE, log, None if path else part.part(at))
        path += map(part.lift, run.path[1:])
        x = part.lift(run.x)
        # A variance that a far location has pushed onto its plateau at zero would be slow to come back.
        collapsed = np.abs(run.at.hessian.diagonal()) < COLLAPSED_CURVATURE
        if block is scales and collapsed.any() and len(run.path) > 1:
            restored = part.lift(np.where(collapsed, run.path[0], run.x))
            if objective.evaluate(restored, 1).finite:
                x = restored
            path[-1] = x
    return path
