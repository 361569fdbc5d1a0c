"""From a target and a first start to the optimiser's solution: the strategies for starting, then Newton's method."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from mapfit.errors import ModelError, checked_count
from mapfit.estimate.approximation import LimitedDensity, LimitedRestarts
from mapfit.estimate.scipy_methods import run_method
from mapfit.hessian.blocks import largest_covariance
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import Transform
from mapfit.numerics.threads import blas_for
from mapfit.optimize.maximize import maximize
from mapfit.optimize.multistart import GaveUp, Restarts
from mapfit.optimize.newton import MOST_ITERATIONS, Log, trust_region
from mapfit.optimize.second_order import Solution, failure
from mapfit.starts.cholesky import from_cholesky_factors
from mapfit.starts.first import usable_start, will_do
from mapfit.starts.frequencies import from_a_periodogram
from mapfit.starts.marginal import from_secant_steps, from_solved_coefficients, from_the_pooled_model
from mapfit.starts.policy import subsample_of
from mapfit.starts.scoring import from_scoring
from mapfit.starts.shape import has_one_maximum
from mapfit.starts.stand_in import from_a_stand_in
from mapfit.starts.strategy import Start, StartContext, StartStrategy, from_a_survey, from_the_data
from mapfit.starts.subsample import from_a_subsample
from mapfit.target import Target

# The maximisation is repeated for a start that proves impossible, and for a derivative rule that proves wrong.
MOST_ATTEMPTS = 3


@dataclass(frozen=True)
class SearchSettings:
    """How to look for the maximum: by which `method`, with its `options`, and with what `seed` for random starts.

    Without `restarts` it stays with the first maximum that it finds. `report` is told the value after each step.
    """

    method: str = "newton"
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: Any = 0
    restarts: bool = True
    report: Callable[[float], None] | None = None


def solve(
    target: Target, transform: Transform, x: np.ndarray, given: np.ndarray, search: SearchSettings, log: Log
) -> Solution:
    """The maximum of a target's density in the coordinates of `transform`, from `x`.

    `given` masks the coordinates of `x` that came from the user.
    """
    with blas_for(max(transform.size, largest_covariance(target.density))):
        try:
            return _solve(target, transform, x, given, search, log)
        except GaveUp as stopped:
            objective = TransformedDensity(target.density, transform)
            return failure(objective, trust_region(objective, stopped.x, 0))


def _solve(
    target: Target, transform: Transform, x: np.ndarray, given: np.ndarray, search: SearchSettings, log: Log
) -> Solution:
    iterations = _iterations(search)
    objective: TransformedDensity = LimitedDensity(target.density, transform)
    subsample = subsample_of(objective)
    # From a good start, as a refit has, no strategy would add anything to the climb of a short and concave density.
    is_plain = search.method == "newton" and subsample is objective and has_one_maximum(objective)
    if is_plain and (given.all() or (iterations >= MOST_ITERATIONS and will_do(objective, x, given))):
        solution = maximize(objective, x, iterations=iterations, log=log)
        if solution.unhindered and not objective.density.distrust_wrong_rules(transform.backward(solution.x)):
            return solution
        objective = subsample = LimitedDensity(target.density, transform)
    random = np.random.default_rng(search.seed)
    context = StartContext(target, objective, subsample, given, search.restarts, random, log)
    start = Start([x])
    for strategy in _strategies(search, iterations):
        start = strategy(context, start)
    x = start.x
    for _ in range(MOST_ATTEMPTS):
        restarts: Restarts | None = start.policy(objective)
        if restarts is not None and isinstance(objective, LimitedDensity):
            restarts = LimitedRestarts(restarts, objective)
        solution = maximize(objective, x, restarts=restarts, iterations=iterations, log=log)
        hill = objective.higher_hill(solution) if isinstance(objective, LimitedDensity) else None
        if hill is not None:
            raise GaveUp(hill)
        if solution.value == -math.inf:  # a row that the subsample lacks, or a start with no derivatives
            x = usable_start(objective, x, random)
        elif not objective.density.distrust_wrong_rules(transform.backward(solution.x)):
            break
        objective = TransformedDensity(target.density, transform)  # one that remembers nothing from before
    return replace(solution, path=start.path[:-1] + solution.path)


def _strategies(search: SearchSettings, iterations: int) -> list[StartStrategy]:
    """The strategies to apply, in order. A user who limits the iterations gets none that take steps of their own."""
    if search.method != "newton":
        return [from_the_data, partial(_from_another_method, search)]
    if iterations < MOST_ITERATIONS:
        return [from_the_data]
    return [
        from_a_stand_in,
        from_solved_coefficients,
        from_the_pooled_model,
        from_a_periodogram,
        from_scoring,
        from_a_survey,
        from_a_subsample,
        from_cholesky_factors,
        from_secant_steps,
    ]


def _from_another_method(search: SearchSettings, context: StartContext, start: Start) -> Start:
    """The strategy of running one of SciPy's methods, which leaves Newton's to finish and check the result."""
    if not len(start.x):
        return start
    seed = int(context.random.integers(2**30))
    return replace(start, path=run_method(context.objective, start.x, search.method, search.options, seed, context.log))


def _iterations(search: SearchSettings) -> int:
    """The limit on the steps of Newton's method."""
    if search.method != "newton":
        return MOST_ITERATIONS
    unknown = set(search.options) - {"maxiter"}
    if unknown:
        raise ModelError(f"method='newton' has one option, 'maxiter', and not {sorted(unknown)}.")
    return checked_count(search.options.get("maxiter", MOST_ITERATIONS), "options['maxiter']", least=0)
