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
from mapfit.estimate.conditions import check_conditions
from mapfit.estimate.diagnosis import Diagnosis, diagnose
from mapfit.estimate.findings import findings_of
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
    """A maximum of `target`, which has p parameters, fixed ones included.

    Attributes
    ----------
    theta
        The parameters as declared, (p,).
    unconstrained
        The same point in the coordinates of ``target.transform``.
    value
        The log density there.
    cov_factor
        L, of shape (p, k), with L L' the covariance. It is conditional on the irregular directions, so k is the number
        of the others. See `covariance_factor`.
    diagnosis, findings
        What is irregular: by position, for code, and in words, for users.
    n_params
        The number of free dimensions.
    gradient
        The gradient in the optimiser's coordinates, (n_params,).
    path
        The parameters after each step, (steps + 1, p).
    """

    target: Target
    theta: np.ndarray
    unconstrained: np.ndarray
    value: float
    cov_factor: np.ndarray
    diagnosis: Diagnosis
    findings: tuple[Finding, ...]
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
        """Whether a maximum was reached at finite values."""
        return self.diagnosis.converged

    @property
    def at_maximum(self) -> bool:
        """Whether `value` is the supremum, even if it is only reached in a limit."""
        return self.diagnosis.at_maximum

    @property
    def has_se(self) -> np.ndarray:
        """Which parameters have a standard error, (p,)."""
        return self.diagnosis.has_se

    @cached_property
    def std_errors(self) -> np.ndarray:
        """The standard errors (p,), with NaN where there is none.

        For the observed information, se[i] = sqrt(V[i, i]) = |L[i]|, where V = L L' = J (-H)^-1 J'. H is the Hessian of
        the log density in unconstrained coordinates, and J the Jacobian of the parameters in them: see
        `covariance_factor`. For a sandwich, `inference.sandwich` has replaced L.
        """
        return np.where(self.has_se, np.linalg.norm(self.cov_factor, axis=1), np.nan)

    @cached_property
    def covariance(self) -> np.ndarray:
        """V = L L', (p, p), with NaN in the row and column of a parameter that has no standard error."""
        return np.where(np.outer(self.has_se, self.has_se), self.cov_factor @ self.cov_factor.T, np.nan)

    @cached_property
    @np.errstate(all="ignore")
    def llf(self) -> float:
        """The log-likelihood, which is `value` without any priors and penalties."""
        density = self.target.density
        if not density.priors.terms:
            return self.value
        return density.likelihood.evaluate(self.theta, 0).value


def covariance_factor(transform: Transform, solution: Solution) -> np.ndarray:
    """L, of shape (p, k), such that L L' is the covariance of the declared parameters theta = backward(x).

    With H the Hessian of the log density in x at the maximum, and J = d theta / d x,

        V = J (-H)^-1 J' = L L',    L = J R,    R R' = (-H)^-1

    where R comes from `Quadratic.cov_factor`. The gradient is zero at a maximum, so V is the inverse of the observed
    information in theta, whatever the transform (Pawitan 2001, In All Likelihood, chapters 2 and 3).
    """
    return transform.jvp(solution.x, solution.cov_factor)


@np.errstate(all="ignore")
def estimate(target: Target, initvals: np.ndarray | None = None, search: SearchSettings | None = None) -> Estimate:
    """Maximise a target. `initvals` has NaN for each parameter that has no start value."""
    began, search = time.perf_counter(), search or SearchSettings()
    initvals = np.full(len(target.fixed_values), np.nan) if initvals is None else initvals
    transform, x = target.transform_at(first_start(target, initvals))
    log = Log(search.report)
    solution = solve(target, transform, x, user_supplied(target, initvals)[transform.owners], search, log)
    cov_factor = covariance_factor(transform, solution)
    std_errors = np.linalg.norm(cov_factor, axis=1)
    theta, diagnosis = diagnose(target, transform, solution, std_errors)
    diagnosis = check_conditions(target, theta, diagnosis, std_errors)
    findings = findings_of(target, theta, diagnosis, len(solution.path) - 1)
    if diagnosis.has_se.any():
        findings += approximation_findings(target, theta, cov_factor, diagnosis.has_se)
    elif solution.status != "maximum":
        findings += jagged_findings(target)
    return Estimate(
        target,
        theta,
        unconstrained=transform.lift(solution.x),
        value=solution.value,
        cov_factor=cov_factor,
        diagnosis=diagnosis,
        findings=tuple(findings),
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
    objective: TransformedDensity = Watched(target.density, transform)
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
