"""The estimate: a maximum, its covariance, and whatever is doubtful about it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mapfit.errors import Finding, ModelError
from mapfit.estimate.approximation import Jagged, Watched, approximation_findings, jagged_findings
from mapfit.estimate.conditions import review
from mapfit.estimate.diagnosis import judge
from mapfit.estimate.scipy_methods import run_method
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import Transform
from mapfit.numerics.threads import blas_for
from mapfit.optimize.maximize import Solution, maximize
from mapfit.optimize.multistart import Restarts
from mapfit.optimize.newton import MOST_ITERATIONS, Log, trust_region
from mapfit.optimize.second_order import failure
from mapfit.starts.frequencies import peak_starts
from mapfit.starts.search import Starts, first_start, user_supplied
from mapfit.starts.subsample import subsample_of, warm_start_on_subsample
from mapfit.target import Target


@dataclass(frozen=True)
class SearchSettings:
    """How to look for the maximum. Without `restarts` it stays with the first ordinary maximum it finds."""

    method: str = "newton"
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: Any = 0
    restarts: bool = True
    report: Callable[[float], None] | None = None


@dataclass(frozen=True, eq=False)
class Estimate:
    """`theta` is the parameter vector, and ``root @ root.T`` its covariance given the doubtful directions.

    Only the `has_se` parameters have a standard error. `x` is the point in the target's declared transform.
    """

    target: Target
    theta: np.ndarray
    x: np.ndarray
    value: float
    cov_factor: np.ndarray
    has_se: np.ndarray
    findings: tuple[Finding, ...]
    rays: tuple[tuple[np.ndarray, np.ndarray], ...]
    n_params: int
    method: str
    iterations: int
    evaluations: int
    gradient: np.ndarray
    path: np.ndarray
    seconds: float
    cov_type: str = "observed"
    cluster: np.ndarray | None = None  # each row's group, counted from 0, and -1 in a row that is left out

    @property
    def converged(self) -> bool:
        return not any(finding.kind in ("not_converged", "no_finite_optimum") for finding in self.findings)

    @property
    def at_maximum(self) -> bool:
        """Whether `value` is the supremum, even if it is only reached in a limit."""
        return self.converged or bool(self.rays)

    @cached_property
    def std_errors(self) -> np.ndarray:
        return np.where(self.has_se, np.linalg.norm(self.cov_factor, axis=1), np.nan)

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.where(np.outer(self.has_se, self.has_se), self.cov_factor @ self.cov_factor.T, np.nan)

    @cached_property
    @np.errstate(all="ignore")
    def llf(self) -> float:
        density = self.target.density
        if all(term.role == "likelihood" for term in density.terms):
            return self.value
        return density.likelihood.evaluate(self.theta, 0).value


@np.errstate(all="ignore")
def estimate(target: Target, initvals: np.ndarray | None = None, search: SearchSettings | None = None) -> Estimate:
    """Maximise a target. `initvals` has NaN for each parameter that has no start value."""
    began, search = time.perf_counter(), search or SearchSettings()
    initvals = np.full(len(target.fixed_values), np.nan) if initvals is None else initvals
    transform, x = target.transform_at(first_start(target, initvals))
    log = Log(search.report)
    solution = solve(target, transform, x, user_supplied(target, initvals)[transform.owners], search, log)
    cov_factor = transform.jvp(solution.x, solution.cov_factor)
    verdict = judge(target, transform, solution, np.linalg.norm(cov_factor, axis=1))
    review(target, verdict, np.linalg.norm(cov_factor, axis=1))
    if target.random and verdict.has_se.any():
        verdict.findings += approximation_findings(target, verdict.theta, cov_factor, verdict.has_se)
    elif solution.status != "maximum":
        verdict.findings += jagged_findings(target)
    return Estimate(
        target,
        verdict.theta,
        x=transform.lift(solution.x),
        value=solution.value,
        cov_factor=cov_factor,
        has_se=verdict.has_se,
        findings=tuple(verdict.findings),
        rays=tuple(verdict.rays),
        n_params=transform.size,
        method=search.method,
        iterations=log.iterations,
        evaluations=log.evaluations,
        gradient=solution.gradient,
        path=np.array([transform.backward(x) for x in solution.path]),
        seconds=time.perf_counter() - began,
    )


def solve(
    target: Target, transform: Transform, x: np.ndarray, given: np.ndarray, search: SearchSettings, log: Log
) -> Solution:
    """The maximum of a target's density in any transform, from `x`, of which the `given` coordinates are meant."""
    with blas_for(transform.size):
        try:
            return _solve(target, transform, x, given, search, log)
        except Jagged as stopped:
            objective = TransformedDensity(target.density, transform)
            return failure(objective, trust_region(objective, stopped.x, 0))


def _solve(
    target: Target, transform: Transform, x: np.ndarray, given: np.ndarray, search: SearchSettings, log: Log
) -> Solution:
    iterations, random = _iterations(search), np.random.default_rng(search.seed)
    objective = (Watched if target.random else TransformedDensity)(target.density, transform)
    pilot, before = subsample_of(objective), list[np.ndarray]()
    starts = Starts(pilot, x, given, random)
    x = starts.usable()
    searching = search.restarts and search.method == "newton" and iterations >= MOST_ITERATIONS
    if searching and (peaks := peak_starts(target, transform, x, given, log)):
        x, starts = peaks[0], Starts(pilot, peaks[0], np.ones_like(given), random, peaks[1:])
    others: Restarts | None = starts if search.restarts else None
    if search.method != "newton" and len(x):
        *before, x = run_method(objective, x, search.method, search.options, int(random.integers(2**30)), log)
    elif len(x) and iterations >= MOST_ITERATIONS:
        (*before, x), others = warm_start_on_subsample(objective, pilot, x, others, log)
    for _ in range(3):
        solution = maximize(objective, x, more_starts=others, iterations=iterations, log=log)
        if solution.value == -math.inf:  # a row that the pilot did not see, or a start with no derivatives
            x = Starts(objective, x, np.zeros_like(given), random).usable()
        elif not objective.density.distrust_wrong_rules(transform.backward(solution.x)):
            break
        objective = TransformedDensity(target.density, transform)  # one that remembers nothing from before
    return replace(solution, path=before + solution.path)


def _iterations(search: SearchSettings) -> int:
    if search.method != "newton":
        return MOST_ITERATIONS
    if unknown := set(search.options) - {"maxiter"}:
        raise ModelError(f"method='newton' has one option, 'maxiter', and not {sorted(unknown)}.")
    limit = search.options.get("maxiter", MOST_ITERATIONS)
    if not isinstance(limit, int | np.integer) or limit < 0:
        raise ModelError(f"options['maxiter'] must be a whole number that is not negative, not {limit!r}.")
    return int(limit)
