"""The whole maximisation: from one start, or from several if there may be several maxima."""

import math
from dataclasses import dataclass

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.globalize import globalized_newton
from mapfit.optimize.multistart import COMPETITOR_GAP, FIRST_ITERATIONS, Multistart, Restarts
from mapfit.optimize.newton import MOST_ITERATIONS, Log, NewtonRun, trust_region
from mapfit.optimize.objective import Evaluation, Objective
from mapfit.optimize.second_order import VARIANCE_ERROR, Solution, check_second_order, failure
from mapfit.optimize.subproblem import Quadratic

# Below this decrement, Newton's last step is no longer than the probe that checks the curvature.
EARLY_STOP_DECREMENT = 1e-6
# Convergence is quadratic by the time that a step is this share of the one before.
QUADRATIC_SHRINKAGE = 0.1


def maximize(
    objective: Objective,
    start: np.ndarray,
    *,
    restarts: Restarts | None = None,
    iterations: int = MOST_ITERATIONS,
    log: Log | None = None,
    gap: float = COMPETITOR_GAP,
) -> Solution:
    """The best maximum that is found from `start` (n,) and any `restarts`, with the competitors within `gap` of it."""
    log = log or Log()
    if not len(start):
        return Solution(start, objective.value(start), "maximum", np.eye(0), start, np.eye(0), [start])
    limited = iterations < MOST_ITERATIONS
    steps = iterations if restarts is None or limited else FIRST_ITERATIONS
    end = globalized_newton(objective, start, steps, NEWTON_TOLERANCE, log, _CovarianceConverged())
    if end.status == "out_of_iterations" and limited:
        return failure(objective, end)
    # To judge the end of a run that is still wandering is dear, and needless if another start does better.
    waits = restarts is not None and not limited and _is_wandering(objective, end, restarts)
    best = failure(objective, end) if waits else check_second_order(objective, end, log)
    if restarts is not None:
        best = Multistart(objective, start, best, restarts, log, gap).run()
    if best.status == "not_converged" and steps < iterations:
        end = trust_region(objective, best.x, iterations - steps, log=log).after(best.path)
        best = check_second_order(objective, end, log)
        if restarts is not None and best.regular:  # nothing has been sought around this one yet
            best = Multistart(objective, start, best, restarts, log, gap).run()
    return best


def _is_wandering(objective: Objective, end: NewtonRun, restarts: Restarts) -> bool:
    """Whether a run has ended at no peak, and not for a kink or an edge among the data."""
    if end.status == "out_of_iterations" and not objective.is_nonsmooth():
        return True
    if end.status in ("invalid", "unbounded") or (end.status in ("stationary", "stopped") and end.model.concave):
        return False
    return restarts.is_astray(end.x)


@dataclass
class _CovarianceConverged:
    """Ends a run a pass early, when the last step shows that the next would not change the covariance."""

    hessian: np.ndarray | None = None
    decrement: float = math.inf

    def __call__(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> bool:
        before = self.hessian
        shrinkage = math.sqrt(abs(model.decrement) / (self.decrement or math.inf))
        self.hessian = at.hessian
        self.decrement = abs(model.decrement)
        if before is None or not model.concave:
            return False
        if model.decrement > EARLY_STOP_DECREMENT or shrinkage > QUADRATIC_SHRINKAGE:
            return False
        change = model.cov_factor.T @ (at.hessian - before) @ model.cov_factor
        return bool(np.abs(change).max() * shrinkage < VARIANCE_ERROR)
