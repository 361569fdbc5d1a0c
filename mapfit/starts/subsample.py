"""Warm starts from subsamples, which leave only the last few steps for the whole of a long data set."""

from dataclasses import replace

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.globalize import globalized_newton
from mapfit.optimize.maximize import maximize
from mapfit.optimize.newton import PATIENCE, trust_region
from mapfit.optimize.objective import Blend, Evaluation, Objective
from mapfit.starts.policy import SEARCH_ROWS, SUBSAMPLE_ROWS, subsample_of
from mapfit.starts.strategy import Start, StartContext

# A subsample's rows are weighted up, so a decrement of one is far finer than its own sampling error.
SUBSAMPLE_TOLERANCE = 1.0
# The corrected step is right to about this decrement, and if it takes more iterations it is not to be trusted.
CORRECTION_TOLERANCE = 1e-5
CORRECTION_ITERATIONS = 4


def from_a_subsample(context: StartContext, start: Start) -> Start:
    """The strategy of maximising on a subsample. It ends the search if that finds one maximum far above the rest."""
    if not len(start.x):
        return start
    subsample = context.subsample
    if start.further and subsample.density.longest_term > 2 * SEARCH_ROWS and not start.further.shape.concave:
        small = subsample_of(subsample, SEARCH_ROWS)
        if small is not subsample:
            start = _searched(context, small, SEARCH_ROWS, start) or start
    if subsample is context.objective:
        return start
    run = globalized_newton(subsample, start.x, 2 * PATIENCE, SUBSAMPLE_TOLERANCE, context.log).after(start.path)
    rough = replace(start, path=run.path)
    if rough.further and not rough.further.shape.concave:
        found = _searched(context, subsample, SUBSAMPLE_ROWS, rough)
        if found:
            return _corrected(context, found)
    return _corrected(context, rough) if run.status == "stationary" else start


def _searched(context: StartContext, subsample: TransformedDensity, rows: int, start: Start) -> Start | None:
    """The start continued to the best maximum of a subsample of `rows`, or None if that is not regular."""
    # How far the subsample may misjudge the gap between two maxima: two standard errors, if rows differ by about one.
    gap = 2 * context.objective.density.longest_term / rows**0.5
    subsample.expect_a_search()
    found = maximize(subsample, start.x, restarts=start.policy(subsample), log=context.log, gap=gap)
    if not found.regular:
        return None
    # The solution's own point is a last Newton step beyond its path.
    return Start([*start.path[:-1], *found.path[:-1], found.x], start.further if found.competitors else None)


def _corrected(context: StartContext, start: Start) -> Start:
    """A step that is better than Newton's for one pass over the data: the subsample supplies higher derivatives."""
    x = start.x
    whole = context.objective.evaluate(x, 2)
    part = context.subsample.evaluate(x, 2)
    context.log.evaluations += 2
    corrected = Blend(context.subsample, _Parabola(x, whole.plus(part, -1.0)), 1.0)
    end = trust_region(corrected, x, CORRECTION_ITERATIONS, CORRECTION_TOLERANCE, context.log, whole)
    return replace(start, path=[*start.path, end.x if end.status == "stationary" else x])


class _Parabola(Objective):
    """The quadratic function that has a given value and derivatives at `centre`."""

    def __init__(self, centre: np.ndarray, at: Evaluation) -> None:
        self.centre = centre
        self.at = at

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        at = self.at
        step = x - self.centre
        value = at.value + step @ (at.gradient + at.hessian @ step / 2)
        if order == 0:
            return Evaluation(value)
        gradient = at.gradient + at.hessian @ step
        if order == 1:
            return Evaluation(value, gradient)
        return Evaluation(value, gradient, at.hessian if basis is None else basis.T @ at.hessian @ basis)
