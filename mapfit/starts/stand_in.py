"""The search on a cheap stand-in for a density with a large covariance, where the stand-in proves to be faithful."""

from dataclasses import replace

import numpy as np

from mapfit.hessian.blocks import FEWEST_BLOCKS, in_blocks, largest_covariance
from mapfit.hessian.objective import TransformedDensity
from mapfit.numerics.tolerances import SAME_MAXIMUM
from mapfit.optimize.bfgs import bfgs
from mapfit.optimize.maximize import maximize
from mapfit.optimize.newton import Log, NewtonRun, trust_region
from mapfit.optimize.second_order import Solution
from mapfit.starts.from_data import Guesses
from mapfit.starts.lengths import shoulders
from mapfit.starts.policy import FAR_BELOW, Search
from mapfit.starts.strategy import Start, StartContext, from_the_data

# The points in a block of the first stand-in. Smaller blocks save nothing, since calls then cost more than arithmetic.
SMALLEST_BLOCK = 24
# With this many blocks a stand-in is cheap enough, and with more it is seldom faithful.
MOST_BLOCKS = 33
# A covariance with more parameters than one for so many points, as in a factor model, has no near points to speak of.
POINTS_EACH_PARAMETER = 4
# A stand-in may rate one maximum this much lower than another, for each block, by ignoring what its neighbours tell.
LOSS_EACH_BLOCK = 5.0
# A faithful stand-in has its maximum within this many of its own standard errors of the true one, in root mean square.
FARTHEST = 3.0
# And its standard errors are within this factor of the true ones. A wider peak may be the blur of several.
WIDEST = 3.0


def from_a_stand_in(context: StartContext, start: Start) -> Start:
    """The strategy of searching a stand-in, and climbing from its maximum to the true one. It replaces `from_the_data`.

    The search ends with a faithful stand-in. Until then each has blocks twice as large as the last, of the points that
    are near at the best maximum so far. If none is faithful, the density itself is left to be searched from there.
    """
    objective = context.objective
    terms = objective.density.as_terms
    order = largest_covariance(objective.density)
    largest_block = order // FEWEST_BLOCKS
    size = max(SMALLEST_BLOCK, order // MOST_BLOCKS)
    if terms is None or not 0 < len(start.x) * POINTS_EACH_PARAMETER <= order or size > largest_block:
        return from_the_data(context, start)
    x = np.where(context.given, start.x, Guesses(objective).shaped(start.x))
    best = None
    while size <= largest_block:
        stand_in = TransformedDensity(in_blocks(terms, objective.transform.backward(x), size), objective.transform)
        first = from_the_data(replace(context, objective=stand_in, subsample=stand_in), start)
        gap = FAR_BELOW + LOSS_EACH_BLOCK * order / size
        found = maximize(stand_in, first.x, restarts=first.policy(stand_in), log=context.log, gap=gap)
        if not found.regular:
            break
        end = _climbed(objective, found, context.log)
        if end.value > (-np.inf if best is None else best.value - SAME_MAXIMUM):
            best = end
            x = end.x
            if _is_faithful(objective, found, end):
                return Start(end.path, _rivals(objective, first, found, end))
        size *= 2
    first = from_the_data(context, start)
    return first if best is None else replace(first, path=best.path)


def _climbed(objective: TransformedDensity, found: Solution, log: Log) -> NewtonRun:
    """The run by secant steps from the stand-in's maximum, whose curvature steers the first."""
    log.evaluations += 1
    path, at, _ = bfgs(objective, found.x, log, at=objective.evaluate(found.x, 1)._replace(hessian=found.hessian))
    return trust_region(objective, path[-1], 0, SAME_MAXIMUM, log, at).after(path).after(found.path)


def _is_faithful(objective: TransformedDensity, found: Solution, end: NewtonRun) -> bool:
    """Whether the stand-in's maximum has about the place and the width of the true one, at the `end` of the climb."""
    if end.status != "stationary":
        return False
    move = end.x - found.x
    if -move @ found.hessian @ move > FARTHEST**2 * len(move):
        return False
    at = objective.evaluate(end.x, 2)  # which the objective remembers for the verdict
    if not at.finite:
        return False
    ratios = np.linalg.eigvalsh(-found.cov_factor.T @ at.hessian @ found.cov_factor)
    return bool(ratios[0] > WIDEST**-2 and ratios[-1] < WIDEST**2)


def _rivals(objective: TransformedDensity, first: Start, found: Solution, end: NewtonRun) -> Search | None:
    """What is left to try on the true density: the stand-in's other maxima that are high in it, and its `shoulders`.

    Blocks cut the correlations between neighbours, so the stand-in may lack a maximum that has a short length.
    """
    if first.further is None:
        return None
    rivals = [x for x, _ in found.other_maxima if objective.value(x) > end.value - FAR_BELOW]
    rivals += shoulders(objective, end.x, first.further.finder.guesses)
    return replace(first.further, peaks=rivals, only_peaks=True) if rivals else None
