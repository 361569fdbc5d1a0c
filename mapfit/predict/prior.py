"""Draws of the parameters from their priors."""

import numpy as np

from mapfit.compat.pymc import is_flat
from mapfit.errors import ModelError, listing
from mapfit.hessian.transforms import Kind
from mapfit.numerics.tolerances import ON_BOUND
from mapfit.predict.distribution import distribution_for
from mapfit.target import Target

# An ordering is imposed by rejection. Seven exchangeable values fall in order once in 5,040 tries.
MOST_TRIES = 50_000
# A point meets a joint constraint if its transform and the inverse bring it back this closely.
ROUND_TRIP_ERROR = 1e-6


@np.errstate(all="ignore")
def in_support(target: Target, theta: np.ndarray) -> bool:
    """Whether a vector meets the constraints that tie elements together, as a simplex's and an ordering do."""
    transform = target.transform
    coupled = transform.coupled
    if not coupled.any():
        return True
    # A point on a bound has no coordinates, but one a hair inside it has. One beyond a bound still has none.
    inside = transform.backward(np.zeros(transform.size))
    theta = np.where(coupled, theta + ON_BOUND * (inside - theta), theta)
    x = np.where(transform.kinds == Kind.JOINT, transform.forward(theta), 0.0)
    if not np.isfinite(x).all():
        return not np.isnan(x).any()
    return bool(
        np.allclose(transform.backward(x)[coupled], theta[coupled], rtol=ROUND_TRIP_ERROR, atol=ROUND_TRIP_ERROR)
    )


def check_drawable(target: Target) -> None:
    """Refuse a prior that is improper, or that is not just its variables' own distributions."""
    problem, free = target.problem, target.free
    named, columns = problem.structure.named, problem.layout.columns
    moving = [p for p in problem.parameters if free[columns[p.name]].any()]
    flat = [p.name for p in moving if is_flat(named[p.name])]
    if flat:
        raise ModelError(f"The prior of {listing(flat)} is improper, so it cannot be drawn from. Give true values.")
    tied = [
        p.name
        for p in moving
        if not free[columns[p.name]].all() and (not p.elementwise or distribution_for(problem, p.name).ndim_supp)
    ]
    below = [p.name for p in problem.parameters if p.parents and not free[columns[p.name]].all()]
    shaping = [*problem.penalties, *tied, *below]
    if shaping:
        raise ModelError(
            f"The prior cannot be drawn from, because the penalty or the fixed values of {listing(shaping)} change it. "
            "Give true values."
        )


def draw_parameters(target: Target, random: np.random.Generator) -> np.ndarray:
    """One parameter vector from the prior, with the fixed parameters at their values."""
    problem, theta = target.problem, target.problem.start.copy()
    inputs = problem.inputs_at(theta)
    for _ in range(MOST_TRIES):
        for p in problem.parameters:
            columns = problem.layout.columns[p.name]
            value = target.fixed_values[columns]
            if np.isnan(value).any():
                distribution = distribution_for(problem, p.name)
                drawn = distribution.draw(inputs | distribution.size_for(columns.shape), random)
                value = np.where(np.isnan(value), drawn, value)
            theta[columns] = value
            inputs[p.value] = value
        if in_support(target, theta):
            return theta
    raise ModelError(f"None of {MOST_TRIES:,} draws from the prior met its ordering or its other constraints.")
