"""How far to sum over a discrete variable that has no bound, which depends on the estimate."""

from dataclasses import replace

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.marginal.discrete import DiscreteGivenData, is_cut_short, reach_for, reach_to_start
from mapfit.target import Target

# An estimate that needs this many times the reach that the data need is taken to be on its way to infinity.
MOST_GROWTH = 32
# The sum should also serve for limits this many standard errors out.
STANDARD_ERRORS = 4.0


def reaching_start(target: Target, initvals: np.ndarray) -> Target:
    """The target with sums that go far enough for the data to be possible where the search starts."""
    if not is_cut_short(target.problem):
        return target
    given = np.where(target.free, initvals, target.fixed_values)
    theta = np.where(np.isnan(given), target.problem.start, given)
    return _with_reach(target, reach_to_start(target.problem, target.problem.joint_vector(theta)))


def reaching_estimate(
    target: Target, theta: np.ndarray, cov_factor: np.ndarray | None = None, most: float = np.inf
) -> Target:
    """The target with sums that go far enough at `theta`, and around it as far as L L' = `cov_factor` says.

    Raises a ModelError if `theta` itself needs a reach of more than `most`.
    """
    if not is_cut_short(target.problem):
        return target
    problem, latent = target.problem, target.full.latent_values(theta)
    around = []
    if cov_factor is not None:
        x = target.transform.forward(theta)
        steps = np.linalg.lstsq(target.transform.jvp(x, np.eye(len(x))), np.nan_to_num(cov_factor))[0].T
        ends = [x + side * STANDARD_ERRORS * step for step in steps for side in (-1, 1)]
        around = [problem.joint_vector(target.transform.backward(end), latent) for end in ends]
    reach = reach_for(problem, problem.joint_vector(theta, latent), around, most)
    if reach > most:
        raise _endless_sum(target)
    return _with_reach(target, reach)


def is_cut_off(target: Target, theta: np.ndarray) -> bool:
    """Whether a sum stops at values that still matter at `theta`, so that the density is too low there."""
    problem = target.problem
    if not is_cut_short(problem):
        return False
    point = problem.joint_vector(theta, target.full.latent_values(theta))
    return DiscreteGivenData(problem).extent(point) == problem.reach


def furthest_reach(target: Target) -> float:
    """The reach past which an estimate is taken to run away: many times the first, and the largest response."""
    problem = target.problem
    if not is_cut_short(problem):
        return problem.reach
    responses = problem.evaluate_at(list(problem.structure.responses.values()))
    return MOST_GROWTH * max([problem.reach, *(np.nanmax(np.abs(y.astype(float))) for y in responses)])


def _with_reach(target: Target, reach: int) -> Target:
    return target if reach == target.problem.reach else target.on(replace(target.problem, reach=reach))


def _endless_sum(target: Target) -> ModelError:
    """The error for an estimate that goes on growing as the sum is taken further."""
    return ModelError(
        f"The estimate keeps moving as {listing(map(repr, target.problem.summed))} is summed over more values, now "
        f"{target.problem.reach:,}, so the likelihood has no finite maximum, or a very distant one. That happens when "
        "the data cannot tell many individuals that are rarely seen from few that often are. Give the mean or the "
        "chance of detection an informative prior, or fix one of them."
    )
