"""Starts for a model with random effects, each of whose Hessians costs many gradients."""

from dataclasses import replace

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.marginal.density import MarginalDensity
from mapfit.optimize.bfgs import bfgs, gains_from_bfgs
from mapfit.optimize.newton import ROUGH_TOLERANCE, trust_region
from mapfit.optimize.objective import Evaluation
from mapfit.starts.policy import subsample_of
from mapfit.starts.pooled import pooled_objective
from mapfit.starts.shape import free_parameters
from mapfit.starts.strategy import Start, StartContext

# A direction with less than this share of the greatest curvature is left to the search, which can tell if it is flat.
COLLINEAR = 1e-10
# With fewer rows and entries of the effects' factor than this, over all nodes, a fit in few parameters is quick anyway.
LEAST_WORK = 3_000
# With fewer rows than this, tracing the pooled model costs more than it saves. Its fit is dropped after so many steps.
FEWEST_POOLED = 10_000
MOST_POOLED_STEPS = 8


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


def from_the_pooled_model(context: StartContext, start: Start) -> Start:
    """The strategy of fitting the coefficients without the effects, where they cannot be solved for beside those.

    Each trial of a search from further off takes a long inner solve, and the more groups there are, the longer.
    """
    objective = context.objective
    density, transform = objective.density, objective.transform
    if not isinstance(density, MarginalDensity) or density.marginal.integrand.is_gaussian or context.given.any():
        return start
    if density.marginal.joint.longest_term < FEWEST_POOLED or start.further is None or not start.further.shape.concave:
        return start
    theta = transform.backward(start.x)
    moving = free_parameters(objective) & ~start.further.shape.scales
    pooled = subsample_of(pooled_objective(density, theta, moving)) if moving.any() else None
    if pooled is None or not pooled.transform.size:
        return start
    run = trust_region(pooled, pooled.transform.forward(theta), MOST_POOLED_STEPS, ROUGH_TOLERANCE)
    x = transform.forward(pooled.transform.backward(run.x))
    if run.status == "stationary" and np.isfinite(x).all() and objective.value(start.x) < objective.value(x):
        return replace(start, path=[*start.path, x])
    return start


def from_secant_steps(context: StartContext, start: Start) -> Start:
    """The strategy of climbing with one gradient a step, which leaves Newton's method only the maximum to confirm."""
    density = context.objective.density
    if not isinstance(density, MarginalDensity) or not len(start.x):
        return start
    marginal = density.marginal
    work = marginal.joint.longest_term + marginal.integrand.pattern.n_entries
    if work * marginal.nodes < LEAST_WORK and not gains_from_bfgs(context.objective, len(start.x)):
        return start
    climb = bfgs(context.objective, start.x, context.log, at=_with_laplace_hessian(context, start.x), checked=True)
    return replace(start, path=start.path[:-1] + climb.path)


def _with_laplace_hessian(context: StartContext, x: np.ndarray) -> Evaluation | None:
    """The evaluation that a climb starts from, where Laplace's Hessian saves many gradients by quadrature."""
    objective = context.objective
    density = objective.density
    assert isinstance(density, MarginalDensity)
    if density.marginal.nodes == 1 or not gains_from_bfgs(objective, len(x)):
        return None
    laplace = TransformedDensity(replace(density, marginal=density.marginal.on(1)), objective.transform)
    at = objective.evaluate(x, 1)._replace(hessian=laplace.evaluate(x, 2).hessian)
    return at if at.hessian is not None and at.finite else None
