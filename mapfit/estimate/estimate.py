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
from mapfit.estimate.diagnosis import judge, moved
from mapfit.estimate.scipy_methods import run_method
from mapfit.hessian.function import Function
from mapfit.hessian.objective import ChartedDensity
from mapfit.hessian.transforms import Chart
from mapfit.marginal.at_modes import AtModes
from mapfit.numerics.threads import blas_for
from mapfit.optimize.maximize import Solution, maximize
from mapfit.optimize.multistart import Restarts
from mapfit.optimize.newton import MOST_ITERATIONS, Log, climb
from mapfit.optimize.second_order import failure
from mapfit.starts.frequencies import peak_starts
from mapfit.starts.search import Starts, first_start, meant
from mapfit.starts.subsample import pilot_of, rehearse
from mapfit.target import Target


@dataclass(frozen=True)
class Search:
    """How to look for the maximum. Without `restarts` it stays with the first ordinary maximum it finds."""

    method: str = "newton"
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: Any = 0
    restarts: bool = True
    report: Callable[[float], None] | None = None


@dataclass(frozen=True, eq=False)
class Estimate:
    """`theta` is the parameter vector, and ``root @ root.T`` its covariance given the doubtful directions.

    Only the `valid` parameters have a standard error. `x` is the point in the target's declared chart.
    """

    target: Target
    theta: np.ndarray
    x: np.ndarray
    value: float
    root: np.ndarray
    valid: np.ndarray
    findings: tuple[Finding, ...]
    witnesses: tuple[tuple[np.ndarray, np.ndarray], ...]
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
        return self.converged or bool(self.witnesses)

    @cached_property
    def errors(self) -> np.ndarray:
        return np.where(self.valid, np.linalg.norm(self.root, axis=1), np.nan)

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.where(np.outer(self.valid, self.valid), self.root @ self.root.T, np.nan)

    @cached_property
    @np.errstate(all="ignore")
    def llf(self) -> float:
        density = self.target.density
        if all(addend.role == "likelihood" for addend in density.addends):
            return self.value
        return density.likelihood.evaluate(self.theta, 0).value

    def _on_the_way_back(self) -> list[np.ndarray]:
        """Points along each doubtful direction at which the parameters that it moves are nearer zero."""
        points = []
        for here, there in self.witnesses:
            step = np.where(self.valid, 0.0, there - here)
            if step.any():
                lead = np.abs(step).argmax()
                points += [here - share * here[lead] / step[lead] * step for share in (0.5, 0.99)]
        return points

    def _moving(self, function: Function, values: np.ndarray, root: np.ndarray) -> np.ndarray:
        """Which of a function's values change along a doubtful direction."""
        errors, doubtful = np.linalg.norm(root, axis=1), np.zeros(len(values), bool)
        for here, there in self.witnesses:
            doubtful |= moved(function.values(here), function.values(there), errors)
        if not self.converged:
            # Far out a probability has rounded to 0 or 1, and shows that it moves only on the way back.
            for point in self._on_the_way_back():
                doubtful |= np.abs(function.values(point) - values) > 0.01 * errors + 1e-12 * np.abs(values)
        if (errors == 0).any():
            # Beside an edge the move to a witness is lost in rounding, but the slope is not.
            unsure = np.eye(len(self.theta))[:, ~self.valid & np.isnan(self.target.held)]
            doubtful |= (errors == 0) & function.jacobian(self.witnesses[0][0], unsure).any(axis=1)
        return doubtful

    @np.errstate(all="ignore")
    def delta(self, function: Function) -> tuple[np.ndarray, np.ndarray]:
        """A function's values, and a factor of their covariance whose row is NaN where there is none."""
        values, root = function.values(self.theta), function.jacobian(self.theta, self.root)
        doubtful = self._moving(function, values, root) if self.witnesses else np.full(len(values), not self.converged)
        if isinstance(function, AtModes):
            root = np.column_stack([root, function.conditional_errors(self.theta)])
        # With no sound direction the factor has no column, and needs one to hold its NaN.
        root = root if root.shape[1] else np.zeros((len(values), 1))
        return values, np.where(doubtful[:, None], np.nan, root) if doubtful.any() else root


@np.errstate(all="ignore")
def estimate(target: Target, initvals: np.ndarray | None = None, search: Search | None = None) -> Estimate:
    """Maximise a target. `initvals` has NaN for each parameter that has no start value."""
    began, search = time.perf_counter(), search or Search()
    initvals = np.full(len(target.held), np.nan) if initvals is None else initvals
    chart, x = target.chart_at(first_start(target, initvals))
    log = Log(search.report)
    solution = solve(target, chart, x, meant(target, initvals)[chart.owners], search, log)
    root = chart.push(solution.x, solution.root)
    verdict = judge(target, chart, solution, np.linalg.norm(root, axis=1))
    review(target, verdict, np.linalg.norm(root, axis=1))
    if target.random and verdict.valid.any():
        verdict.findings += approximation_findings(target, verdict.theta, root, verdict.valid)
    elif solution.status != "maximum":
        verdict.findings += jagged_findings(target)
    return Estimate(
        target,
        verdict.theta,
        x=solution.x if chart is target.declared else chart.whole(solution.x),  # type: ignore[attr-defined]
        value=solution.value,
        root=root,
        valid=verdict.valid,
        findings=tuple(verdict.findings),
        witnesses=tuple(verdict.witnesses),
        n_params=chart.size,
        method=search.method,
        iterations=log.iterations,
        evaluations=log.evaluations,
        gradient=solution.gradient,
        path=np.array([chart.natural(x) for x in solution.path]),
        seconds=time.perf_counter() - began,
    )


def solve(target: Target, chart: Chart, x: np.ndarray, given: np.ndarray, search: Search, log: Log) -> Solution:
    """The maximum of a target's density in any chart, from `x`, of which the `given` coordinates are meant."""
    with blas_for(chart.size):
        try:
            return _solve(target, chart, x, given, search, log)
        except Jagged as stopped:
            objective = ChartedDensity(target.density, chart)
            return failure(objective, climb(objective, stopped.x, 0))


def _solve(target: Target, chart: Chart, x: np.ndarray, given: np.ndarray, search: Search, log: Log) -> Solution:
    iterations, random = _iterations(search), np.random.default_rng(search.seed)
    objective = (Watched if target.random else ChartedDensity)(target.density, chart)
    pilot, before = pilot_of(objective), list[np.ndarray]()
    starts = Starts(pilot, x, given, random)
    x = starts.usable()
    searching = search.restarts and search.method == "newton" and iterations >= MOST_ITERATIONS
    if searching and (peaks := peak_starts(target, chart, x, given, log)):
        x, starts = peaks[0], Starts(pilot, peaks[0], np.ones_like(given), random, peaks[1:])
    others: Restarts | None = starts if search.restarts else None
    if search.method != "newton" and len(x):
        *before, x = run_method(objective, x, search.method, search.options, int(random.integers(2**30)), log)
    elif len(x) and iterations >= MOST_ITERATIONS:
        (*before, x), others = rehearse(objective, pilot, x, others, log)
    for _ in range(3):
        solution = maximize(objective, x, more_starts=others, iterations=iterations, log=log)
        if solution.value == -math.inf:  # a row that the pilot did not see, or a start with no derivatives
            x = Starts(objective, x, np.zeros_like(given), random).usable()
        elif not objective.density.distrust_wrong_rules(chart.natural(solution.x)):
            break
        objective = ChartedDensity(target.density, chart)  # one that remembers nothing from before
    return replace(solution, path=before + solution.path)


def _iterations(search: Search) -> int:
    if search.method != "newton":
        return MOST_ITERATIONS
    if unknown := set(search.options) - {"maxiter"}:
        raise ModelError(f"method='newton' has one option, 'maxiter', and not {sorted(unknown)}.")
    limit = search.options.get("maxiter", MOST_ITERATIONS)
    if not isinstance(limit, int | np.integer) or limit < 0:
        raise ModelError(f"options['maxiter'] must be a whole number that is not negative, not {limit!r}.")
    return int(limit)
