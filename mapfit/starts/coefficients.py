"""A start for a model with random effects, whose coefficients can be solved for beside the effects."""

from dataclasses import replace

import numpy as np

from mapfit.marginal.density import MarginalDensity
from mapfit.starts.strategy import Start, StartContext

# A direction with less than this share of the greatest curvature is left to the search, which can tell if it is flat.
COLLINEAR = 1e-10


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
