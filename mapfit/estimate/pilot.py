"""Fits to subsamples, which leave only the last few steps for the whole of a long data set."""

import numpy as np

from mapfit.hessian.objective import ChartedDensity
from mapfit.solve.maximize import Restarts, maximize
from mapfit.solve.newton import PATIENCE, Log, approach

# A fit to this many rows starts Newton's method within three steps of the end.
PILOT_ROWS = 16_384
# And this many show whether the likelihood has several maxima.
SCOUT_ROWS = 2_048
# Either needs at least so many for each parameter.
ROWS_EACH = 40


def pilot_of(objective: ChartedDensity, rows: int = PILOT_ROWS) -> ChartedDensity:
    """The objective on a subsample, or the objective itself if it is short."""
    thinned = objective.density.thinned(max(rows, ROWS_EACH * objective.chart.size))
    return objective if thinned is objective.density else ChartedDensity(thinned, objective.chart)


def rehearse(
    objective: ChartedDensity, pilot: ChartedDensity, x: np.ndarray, others: Restarts | None, log: Log
) -> tuple[list[np.ndarray], Restarts | None]:
    """A path from `x` towards the maximum, and `others` unless a subsample showed that there is only one."""
    path = [x]
    if others and (scout := pilot_of(pilot, SCOUT_ROWS)) is not pilot and (others.needed or scout.may_have_rivals(x)):
        found = maximize(scout, x, more_starts=others, log=log)
        if found.ordinary:
            path, others = list(found.path), others if found.rivals else None
    if pilot is objective:
        return path, others
    # The pilot's rows are weighted up, so a decrement of one is far finer than its own sampling error.
    rough = approach(pilot, path[-1], 2 * PATIENCE, 1.0, log).after(path)
    if others and (rough.status != "stationary" or rough.bent or pilot.may_have_rivals(rough.x)):
        found = maximize(pilot, rough.x, more_starts=others, log=log)
        if found.ordinary:
            return rough.path + found.path[1:], others if found.rivals else None
    # What runs off in a subsample, such as a rare dummy's coefficient, would be slow to come back.
    return (rough.path if rough.status == "stationary" else path), others
