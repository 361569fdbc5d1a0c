"""The whole solve: climb from one start, or from several if there may be several maxima, and keep the best."""

import math
from dataclasses import dataclass

import numpy as np

from mapfit.numerics.tolerances import NEWTON_TOLERANCE
from mapfit.optimize.multistart import FIRST_ITERATIONS, RIVAL_GAP, Multistart, Restarts, may_be_bettered
from mapfit.optimize.newton import MOST_ITERATIONS, Log, globalized_newton, trust_region
from mapfit.optimize.objective import Evaluation, Objective
from mapfit.optimize.second_order import VARIANCE_ERROR, Solution, check_second_order, failure
from mapfit.optimize.subproblem import Quadratic

# Below this decrement, Newton's last step is no longer than the probe that checks the curvature.
LAST_STEP = 1e-6


def maximize(
    objective: Objective,
    start: np.ndarray,
    *,
    more_starts: Restarts | None = None,
    iterations: int = MOST_ITERATIONS,
    log: Log | None = None,
    gap: float = RIVAL_GAP,
) -> Solution:
    """The best maximum that can be found, with any rivals that were met within `gap` of it."""
    log = log or Log()
    if not len(start):
        return Solution(start, objective.value(start), "maximum", np.eye(0), start, np.eye(0), [start])
    steps = iterations if more_starts is None or iterations < MOST_ITERATIONS else FIRST_ITERATIONS
    end = globalized_newton(objective, start, steps, NEWTON_TOLERANCE, log, _Converged())
    if end.status == "out_of_iterations" and iterations < MOST_ITERATIONS:
        return failure(objective, end)
    best = check_second_order(objective, end, log)
    if more_starts is not None and (end.bent or may_be_bettered(objective, best, start, more_starts)):
        best = Multistart(objective, start, best, more_starts, log, gap).run()
    if best.status == "not_converged" and steps < iterations:
        best = check_second_order(
            objective, trust_region(objective, best.x, iterations - steps, log=log).after(best.path), log
        )
    return best


@dataclass
class _Converged:
    """Ends a climb a pass early, when the last step shows that the next would not change the covariance."""

    hessian: np.ndarray | None = None
    decrement: float = math.inf

    def __call__(self, x: np.ndarray, at: Evaluation, model: Quadratic) -> bool:
        before, shrinkage = self.hessian, math.sqrt(abs(model.decrement) / (self.decrement or math.inf))
        self.hessian, self.decrement = at.hessian, abs(model.decrement)
        if before is None or not model.concave or model.decrement > LAST_STEP or shrinkage > 0.1:
            return False
        change = model.cov_factor.T @ (at.hessian - before) @ model.cov_factor
        return bool(np.abs(change).max() * shrinkage < VARIANCE_ERROR)
