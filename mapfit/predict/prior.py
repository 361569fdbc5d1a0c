"""Draws of the parameters from their priors."""

import numpy as np

from mapfit.compat.pymc import family_name
from mapfit.errors import ModelError, listing
from mapfit.hessian.transforms import Kind
from mapfit.numerics.tolerances import ON_BOUND
from mapfit.predict.distribution import distribution_for
from mapfit.target import Target

# An ordering is imposed by rejection. Seven exchangeable values fall in order once in 5,040 tries.
MOST_TRIES = 50_000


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
    return bool(np.allclose(transform.backward(x)[coupled], theta[coupled], rtol=1e-6, atol=1e-6))


def check_drawable(target: Target) -> None:
    """Refuse a prior that is improper, or that is not just its variables' own distributions."""
    problem, free = target.problem, target.free
    named, columns = problem.structure.named, problem.layout.columns
    moving = [p for p in problem.parameters if free[columns[p.name]].any()]
    if flat := [p.name for p in moving if family_name(named[p.name]) in ("flat", "half_flat")]:
        raise ModelError(f"The prior of {listing(flat)} is improper, so it cannot be drawn from. Give true values.")
    tied = [
        p.name
        for p in moving
        if not free[columns[p.name]].all() and (not p.elementwise or distribution_for(problem, p.name).ndim_supp)
    ]
    below = [p.name for p in problem.parameters if p.parents and not free[columns[p.name]].all()]
    if shaped := [*problem.penalties, *tied, *below]:
        raise ModelError(
            f"The prior cannot be drawn from, because the penalty or the fixed values of {listing(shaped)} change it. "
            "Give true values."
        )


def draw_parameters(target: Target, random: np.random.Generator) -> np.ndarray:
    """One parameter vector, with the fixed parameters at their values."""
    problem, theta = target.problem, target.problem.start.copy()
    known = problem.inputs_at(theta)
    for _ in range(MOST_TRIES):
        for p in problem.parameters:
            columns = problem.layout.columns[p.name]
            value = target.fixed_values[columns]
            if np.isnan(value).any():
                distribution = distribution_for(problem, p.name)
                value = np.where(
                    np.isnan(value), distribution.draw(known | distribution.size_for(columns.shape), random), value
                )
            theta[columns] = known[p.value] = value
        if in_support(target, theta):
            return theta
    raise ModelError(f"None of {MOST_TRIES:,} draws from the prior met its ordering or its other constraints.")
