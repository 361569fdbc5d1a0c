"""Starts for a model with random effects, each of whose Hessians costs many gradients."""

from dataclasses import replace

import numpy as np

from mapfit.marginal.density import MarginalDensity
from mapfit.optimize.newton import ROUGH_TOLERANCE, trust_region
from mapfit.optimize.secant import SecantObjective
from mapfit.starts.strategy import Start, StartContext

# A direction with less than this share of the greatest curvature is left to the search, which can tell if it is flat.
COLLINEAR = 1e-10
# With fewer rows and entries of the effects' factor than this, a fit is too quick to gain from a cheaper search.
LEAST_WORK = 3_000
# From what seems to be within a standard error, secant steps reach a regular maximum in about ten, and within this
# many standard errors. Towards a bound or to infinity they go on.
MOST_CLOSING_STEPS = 20
FARTHEST_MAXIMUM = 4.0
MOST_SECANT_STEPS = 60


def from_solved_coefficients(context: StartContext, start: Start) -> Start:
    """The strategy of one Newton step in the coefficients alone, which for a linear model is generalised least squares.

    Until the mean is near the data, the variances grow to explain the gap, and the search follows them and comes back.
    """
    objective = context.objective
    density = objective.density
    if not isinstance(density, MarginalDensity):
        return start
    marginal = density.marginal
    chosen = marginal.integrand.coefficients[marginal.others][objective.transform.owners] & ~context.given
    if not chosen.any():
        return start
    basis = np.eye(len(start.x))[:, chosen]
    at = objective.evaluate(start.x, 2, basis)
    if not at.finite or not (at.hessian.diagonal() < 0).all():
        return start
    scale = np.sqrt(-at.hessian.diagonal())
    step = np.linalg.lstsq(-at.hessian / scale / scale[:, None], at.gradient[chosen] / scale, COLLINEAR)[0] / scale
    limits = objective.longest_steps(start.x)[chosen]
    solved = start.x + basis @ np.clip(step, -limits, limits)
    return replace(start, path=[*start.path, solved]) if objective.value(solved) > at.value else start


def from_secant_steps(context: StartContext, start: Start) -> Start:
    """The strategy of climbing with one gradient a step, which leaves Newton's method only the maximum to confirm.

    If there proves to be no regular maximum nearby, Newton's method takes over early, to see where the path leads.
    """
    density = context.objective.density
    if not isinstance(density, MarginalDensity) or not len(start.x):
        return start
    if density.marginal.joint.longest_term + density.marginal.integrand.pattern.n_entries < LEAST_WORK:
        return start
    objective = SecantObjective(context.objective)
    rough = trust_region(objective, start.x, MOST_SECANT_STEPS, ROUGH_TOLERANCE, context.log)
    path = [*start.path[:-1], *rough.path]
    if rough.status != "stationary":
        return start

    def has_strayed(x: np.ndarray, *_: object) -> bool:
        return bool((x - rough.x) @ -rough.at.hessian @ (x - rough.x) > FARTHEST_MAXIMUM**2)

    end = trust_region(objective, rough.x, MOST_CLOSING_STEPS, log=context.log, at=rough.at, until=has_strayed)
    return replace(start, path=path + end.path[1:] if end.status == "stationary" else path)
