"""What has been shown about a density's shape, which decides how much of a search it needs."""

from dataclasses import dataclass

import numpy as np

from mapfit.hessian.concavity import ConcavityTest, is_proved_concave
from mapfit.hessian.density import traced_terms
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.protocols import LogDensity
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.density import MarginalDensity
from mapfit.starts.first import NUDGE
from mapfit.starts.from_data import Guesses


@dataclass(frozen=True)
class Shape:
    """Whether the density is `concave` given its `scales`, a mask (p,). It is jointly so if that is empty.

    The scales are those of its noise, and the parameters of the covariance of its random effects: `of_effects`.
    """

    concave: bool
    scales: np.ndarray
    of_effects: np.ndarray


def free_parameters(objective: TransformedDensity) -> np.ndarray:
    """A mask (p,) of the parameters that the objective's coordinates move."""
    free = objective.transform.coupled.copy()
    free[objective.transform.owners] = True
    return free


def has_a_loop(density: LogDensity) -> bool:
    """Whether a term runs a Scan or solves an equation, which hides from the graph how its parameters meet the data."""
    return any(term.function.has_a_loop for term in traced_terms(density))


def has_one_maximum(objective: TransformedDensity) -> bool:
    """Whether the density's form proves that it is concave, so that it needs no test and no search."""
    terms = objective.density.as_terms
    return terms is not None and is_proved_concave(terms.terms, free_parameters(objective))


def has_curves_in_rows(guesses: Guesses) -> bool:
    """`Guesses.has_curves`, leaving out what only a dense covariance of effects reads, which the tests hold still."""
    density = guesses.objective.density
    dense = _dense_covariances(density)
    if dense is None:
        return guesses.has_curves
    assert isinstance(density, MarginalDensity)
    in_rows = np.zeros(len(dense.in_covariances), bool)
    for term in dense.inner.terms:
        in_rows[term.function.columns()] = True
    in_rows = in_rows[density.marginal.others][guesses.transform.owners]
    return any(group.is_curved and in_rows[group.coordinates].any() for group in guesses.groups)


def _dense_covariances(density: LogDensity) -> CovarianceIntegrand | None:
    integrand = density.marginal.integrand if isinstance(density, MarginalDensity) else None
    return integrand if isinstance(integrand, CovarianceIntegrand) else None


def shape_of(objective: TransformedDensity, theta: np.ndarray) -> Shape:
    """Test the objective's density, around a point `theta` at which it is finite."""
    density = objective.density
    free = free_parameters(objective)
    terms = density.as_terms
    if terms is None:
        return _under_the_integral(density, theta, free, objective.transform.coupled)
    test = ConcavityTest(terms.terms, theta, density.bounds.lower >= 0)
    none = np.zeros_like(free)
    if test.is_concave(free):
        return Shape(True, none, none)
    scales = test.scales(free)
    rest = free & ~scales
    return Shape(bool(scales.any() and rest.any()) and test.is_concave(rest), scales, none)


def _under_the_integral(density: LogDensity, theta: np.ndarray, free: np.ndarray, coupled: np.ndarray) -> Shape:
    """A function that is log-concave in parameters and effects together has a log-concave integral (Prékopa 1973)."""
    joint, point = density.given_latents(np.full(len(theta), np.nan))
    places = np.flatnonzero(np.isnan(point))
    moving = np.ones(len(point), bool)
    moving[places] = free
    # Given a dense covariance its effects L v are linear in v, so the test can take them for the effects.
    dense, in_covariances = _dense_covariances(density), np.zeros_like(free)
    if dense is not None:
        joint, in_covariances = dense.inner, free & dense.in_covariances[places]
    # The parameters of the effects' covariance are those that the data cannot feel while the effects are zero. An
    # unbounded one that only the effects' own density reads may be their mean, so the test decides about it.
    point[places] = theta + NUDGE * np.where(theta, np.abs(theta), 1.0) * free
    unfelt = joint.likelihood.evaluate(point, 1).gradient[places] == 0
    point[places] = theta
    in_likelihood = np.isin(places, np.concatenate([term.function.columns() for term in joint.likelihood.terms]))
    bounded = np.isfinite(density.bounds.lower) | np.isfinite(density.bounds.upper)
    held = np.zeros(len(point), bool)
    of_effects = free & unfelt & (in_likelihood | in_covariances | bounded | coupled)
    held[places] = of_effects

    test = ConcavityTest(joint.terms, point, joint.bounds.lower >= 0)
    held |= test.scales(moving & ~held) & np.isin(np.arange(len(point)), places)
    scales = held[places]
    if isinstance(density, MarginalDensity) and density.marginal.integrand.is_gaussian and not (free & ~scales).any():
        return Shape(True, scales, of_effects)  # only the effects are left, and a quadratic with an integral is concave
    priors = ConcavityTest(density.priors.terms, theta, density.bounds.lower >= 0)
    concave = scales[in_covariances].all() and test.is_concave(moving & ~held) and priors.is_concave(free & ~scales)
    return Shape(bool(concave), scales, of_effects)
