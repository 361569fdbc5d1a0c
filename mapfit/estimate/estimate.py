"""The estimate: a maximum, its covariance, and whatever is irregular about it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mapfit.errors import Finding, ModelError
from mapfit.estimate.conditions import check_requirements, with_steep_ends
from mapfit.estimate.covariance_kind import OBSERVED, CovarianceKind
from mapfit.estimate.diagnosis import Diagnosis, diagnose
from mapfit.estimate.exact_fit import FittedExactly
from mapfit.estimate.findings import findings_of
from mapfit.estimate.reach import furthest_reach, reaching_estimate, reaching_start
from mapfit.estimate.restricted import Restricted, restricted_estimate
from mapfit.estimate.solve import SearchSettings, solve
from mapfit.hessian.transforms import Transform
from mapfit.marginal.breaks import refuse_breaks
from mapfit.optimize.newton import Log
from mapfit.optimize.second_order import Solution
from mapfit.starts.first import first_start, user_supplied
from mapfit.target import Target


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
    unmeasured
        D, of shape (p, r): directions whose variance a sandwich or REML cannot measure. None if there are none.
    diagnosis, findings
        What is irregular: by position, for code, and in words, for users.
    n_params
        The number of free dimensions.
    gradient
        The gradient in the optimiser's coordinates, (n_params,).
    path
        The parameters after each step, (steps + 1, p).
    other_maxima
        The parameters (p,) at each other local maximum that the search met, however low, highest first.
    restricted
        For REML, the maximum of the restricted likelihood. `value` is then its value, and not ``target.density``'s.
    variance_error
        The share by which the variances may be off, since the Hessian was taken one short step before the maximum.
    llf_gap
        What a better integral over the random effects adds to `llf`, if that is much though the estimates are sound.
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
    cov_kind: CovarianceKind = OBSERVED
    unmeasured: np.ndarray | None = None
    other_maxima: tuple[np.ndarray, ...] = ()
    restricted: Restricted | None = None
    variance_error: float = 0.0
    llf_gap: float = 0.0

    @property
    def cov_type(self) -> str:
        """The name of the kind of covariance."""
        return self.cov_kind.cov_type

    @property
    def converged(self) -> bool:
        """Whether a maximum was reached at finite values."""
        return self.diagnosis.converged

    @property
    def at_maximum(self) -> bool:
        """Whether `value` is the supremum, even if it is only reached in a limit."""
        return self.diagnosis.at_maximum

    def require_maximum(self, purpose: str) -> None:
        """Raise a ModelError, which begins with `purpose`, unless this is `at_maximum`."""
        if not self.at_maximum:
            raise ModelError(f"{purpose} needs an estimate. {self.findings[0].message}")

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

    def points_near(self, moves: np.ndarray) -> list[np.ndarray]:
        """A parameter vector for each of `moves` (count, k), in units of the k columns of the covariance factor.

        They are made on the unconstrained scale, and so stay in the parameter space, however its edge is curved.
        """
        transform, x = self.target.transform_at(self.unconstrained)
        jacobian = transform.jvp(x, np.eye(transform.size))
        units = np.abs(jacobian).max(axis=0, initial=np.finfo(float).tiny)
        cov_factor = np.linalg.lstsq(jacobian / units, self.cov_factor)[0] / units[:, None]
        return [transform.backward(x + move) for move in moves @ cov_factor.T]

    def slopes_of(self, function: Callable[[np.ndarray], np.ndarray], length: float) -> list[np.ndarray]:
        """A function of the parameter vector, differenced along each column of the covariance factor.

        A step is `length` standard errors, or that share of the way to a bound. It is straight, except that parameters
        which are bounded jointly follow `points_near`.
        """
        room = self.target.full.bounds.room(self.theta)
        is_joint = self.target.transform.coupled
        slopes = []
        for unit, column in zip(np.eye(self.cov_factor.shape[1]), self.cov_factor.T, strict=True):
            direction = np.where(room > 0, column, 0.0)
            moving = (direction != 0) & ~is_joint
            step = length * np.min(room[moving] / np.abs(direction[moving]), initial=1.0)
            ends = self.theta + np.outer([step, -step], direction)
            if is_joint.any():
                ends = np.where(is_joint, self.points_near(np.outer([step, -step], unit)), ends)
            slopes.append((function(ends[0]) - function(ends[1])) / (2 * step))
        return slopes

    @cached_property
    @np.errstate(all="ignore")
    def llf(self) -> float:
        """The log-likelihood, which is `value` without any priors and penalties."""
        if self.restricted is not None:
            return self.restricted.variances.llf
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
    """Maximise a target. `initvals` (p,) has NaN for each parameter that has no start value."""
    began = time.perf_counter()
    search = search or SearchSettings()
    initvals = np.full(len(target.fixed_values), np.nan) if initvals is None else initvals
    target = reaching_start(target, initvals)
    if target.reml and target.integrated.any():
        found = restricted_estimate(target, initvals, partial(estimate, search=search))
        return replace(found, seconds=time.perf_counter() - began)
    most = furthest_reach(target)
    while True:
        found = _maximum(target, initvals, search, began)
        target = reaching_estimate(target, found.theta, found.cov_factor, most)
        if target is found.target:
            return found
        initvals = np.where(found.has_se, found.theta, np.nan)
        search = replace(search, restarts=False)


def _maximum(target: Target, initvals: np.ndarray, search: SearchSettings, began: float) -> Estimate:
    transform, x = target.transform_at(first_start(target, initvals))
    if search.restarts:
        refuse_breaks(target.full, transform.backward(x))
    log = Log(search.report)
    try:
        solution = solve(target, transform, x, user_supplied(target, initvals)[transform.owners], search, log)
    except FittedExactly as exact:
        solution = exact.solution
    cov_factor = covariance_factor(transform, solution)
    std_errors = np.linalg.norm(cov_factor, axis=1)
    theta, diagnosis = diagnose(target, transform, solution, std_errors)
    check_requirements(target, theta)
    diagnosis = with_steep_ends(target, theta, diagnosis, std_errors)
    findings = findings_of(target, theta, diagnosis, len(solution.path) - 1)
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
        other_maxima=tuple(transform.backward(x) for x, _ in solution.other_maxima),
        variance_error=solution.variance_error,
    )
