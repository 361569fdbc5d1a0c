"""Fits to subsamples, which leave only the last few steps for the whole of a long data set."""

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.maximize import maximize
from mapfit.optimize.multistart import Restarts
from mapfit.optimize.newton import PATIENCE, Log, globalized_newton, trust_region
from mapfit.optimize.objective import Blend, Evaluation, Objective

# A fit to this many rows starts Newton's method within two steps of the end.
PILOT_ROWS = 16_384
# And this many show whether the likelihood has several maxima.
SCOUT_ROWS = 2_048
# Either needs at least so many for each parameter.
ROWS_EACH = 40
# The pilot's correction is right to about this decrement, and if it takes more steps it is not to be trusted.
CORRECTED, CORRECTION_STEPS = 1e-5, 4


def subsample_of(objective: TransformedDensity, rows: int = PILOT_ROWS) -> TransformedDensity:
    """The objective on a subsample, or the objective itself if it is short."""
    subsample = objective.density.subsample(max(rows, ROWS_EACH * objective.transform.size))
    return objective if subsample is objective.density else TransformedDensity(subsample, objective.transform)


def _blur(objective: TransformedDensity, rows: int) -> float:
    """How far a subsample may misjudge the gap between two maxima: two errors, if rows differ by about one."""
    return 2 * objective.density.longest_term / rows**0.5


def warm_start_on_subsample(
    objective: TransformedDensity, pilot: TransformedDensity, x: np.ndarray, others: Restarts | None, log: Log
) -> tuple[list[np.ndarray], Restarts | None]:
    """A path from `x` towards the maximum, and `others` unless a subsample showed that there is only one."""
    path = [x]
    long = pilot.density.longest_term > 2 * SCOUT_ROWS
    rugged = others and long and (others.needed or pilot.may_be_multimodal(x))
    if others and rugged and (scout := subsample_of(pilot, SCOUT_ROWS)) is not pilot:
        found = maximize(scout, x, more_starts=others, log=log, gap=_blur(objective, SCOUT_ROWS))
        if found.regular:
            path, others = list(found.path), others if found.competitors else None
    if pilot is objective:
        return path, others
    # The pilot's rows are weighted up, so a decrement of one is far finer than its own sampling error.
    rough = globalized_newton(pilot, path[-1], 2 * PATIENCE, 1.0, log).after(path)
    if others and (rough.status != "stationary" or rough.bent or pilot.may_be_multimodal(rough.x)):
        found = maximize(pilot, rough.x, more_starts=others, log=log, gap=_blur(objective, PILOT_ROWS))
        if found.regular:
            path = rough.path + found.path[1:]
            return [*path, _corrected(objective, pilot, found.x, log)], others if found.competitors else None
    if rough.status != "stationary":
        return path, others
    return [*rough.path, _corrected(objective, pilot, rough.x, log)], others


def _corrected(objective: Objective, pilot: Objective, x: np.ndarray, log: Log) -> np.ndarray:
    """A step from `x` that is better than Newton's for one pass: the pilot supplies the higher derivatives."""
    whole, part = objective.evaluate(x, 2), pilot.evaluate(x, 2)
    log.evaluations += 2
    end = trust_region(
        Blend(pilot, _Parabola(x, whole.plus(part, -1.0)), 1.0), x, CORRECTION_STEPS, CORRECTED, log, whole
    )
    return end.x if end.status == "stationary" else x


class _Parabola(Objective):
    """The quadratic function that has a given value and derivatives at `centre`."""

    def __init__(self, centre: np.ndarray, at: Evaluation) -> None:
        self.centre, self.at = centre, at

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        (value, gradient, hessian), step = self.at, x - self.centre
        value, gradient = value + step @ (gradient + hessian @ step / 2), gradient + hessian @ step
        return Evaluation(*(value, gradient, hessian if basis is None else basis.T @ hessian @ basis)[: order + 1])
