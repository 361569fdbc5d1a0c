"""Clusters of rows that share no effect. The integral is a product of one for each, so each has a score of its own."""

from collections.abc import Callable

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.independence import Parts, independent_parts
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.quadrature import Quadrature
from mapfit.marginal.weighted import SurveyIntegrand


def cluster_parts(density: MarginalDensity, codes: np.ndarray) -> Parts:
    """The parts of an integral for the clusters that have these `codes`, one a row. Refused unless they are apart."""
    parts = independent_parts(density.marginal.joint, density.problem.random, codes)
    if parts is None:
        raise ModelError(
            f"Rows in different clusters share the random effects {listing(density.problem.random)}, so the clusters "
            "have no scores of their own. Pass the outermost groups as cluster=, or something that contains them. For "
            "crossed groups, use the model's own errors."
        )
    return parts


def cluster_integrals(
    density: MarginalDensity, codes: np.ndarray, theta: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """A function of the parameters, (clusters,), whose derivatives at `theta` are each cluster's log integral's."""
    marginal, parts = density.marginal, cluster_parts(density, codes)
    mode = marginal.mode(theta)
    if mode is None:
        return lambda _: np.full(parts.count, np.nan)
    half_trace = mode.factor.inverse * mode.factor.pattern.multiplicity / 2
    return lambda point: _values(marginal, parts, point, half_trace)[: parts.count]


def _values(marginal: Marginal, parts: Parts, theta: np.ndarray, half_trace: np.ndarray) -> np.ndarray:
    """The log integrals, up to constants. log det H has the derivative of tr(C H), where C is H^-1 held still."""
    integrand, mode, size = marginal.integrand, marginal.mode(theta), parts.count + 1
    if mode is None:
        return np.full(size, np.nan)
    joint, weights = marginal.joint, np.ones(len(parts.effects))
    if isinstance(integrand, SurveyIntegrand):
        joint, weights = integrand.weighted, integrand.weights
    entries = integrand.expand(mode.point)[2]
    values = np.concatenate(
        [x.function.values(mode.point) * (1 if x.weights is None else x.weights) for x in joint.terms]
    )
    if marginal.nodes == 1 or integrand.stars is None:
        by_effect = -np.bincount(integrand.pattern.positions[0], half_trace * entries, len(parts.effects))
    else:
        by_effect = Quadrature(integrand.stars, mode.point, mode.factor, entries, marginal.nodes).beyond_mode()
    return np.bincount(parts.elements, values, size) + np.bincount(parts.effects, weights * by_effect, size)
