"""Clusters of rows that share no effect. The integral is a product of one for each, so each has a score of its own."""

from collections.abc import Callable

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.independence import Parts, independent_parts
from mapfit.marginal.integrands import Weights
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.quadrature import Quadrature


def cluster_parts(density: MarginalDensity, codes: np.ndarray) -> Parts:
    """The parts of an integral for the clusters that have these `codes`, one a row. Refused unless they are apart."""
    parts = independent_parts(density.marginal.joint, density.problem.random, codes)
    if parts is None or density.marginal.integrand.pattern.n_sums:
        raise ModelError(
            f"Rows in different clusters share the random effects {listing(density.problem.random)}, so the clusters "
            "have no scores of their own. Pass the outermost groups as cluster=, or something that contains them. For "
            "crossed groups, use the model's own errors."
        )
    return parts


def cluster_integrals(density: MarginalDensity, codes: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Each cluster's log integral, (clusters,), up to a constant, as a function of the parameters."""
    parts = cluster_parts(density, codes)
    return lambda theta: _values(density.marginal, parts, theta)[: parts.count]


def _values(marginal: Marginal, parts: Parts, theta: np.ndarray) -> np.ndarray:
    """H has a block for each part, whose log determinant is the sum of the logarithms of its own effects' pivots."""
    integrand, mode, size = marginal.integrand, marginal.mode(theta), parts.count + 1
    if mode is None:
        return np.full(size, np.nan)
    joint, weights = integrand.weights or Weights(marginal.joint, np.ones(len(parts.effects)))
    values = np.concatenate(
        [x.function.values(mode.point) * (1 if x.weights is None else x.weights) for x in joint.terms]
    )
    if marginal.nodes == 1 or integrand.stars is None:
        by_effect = -mode.factor.log_pivots / 2
    else:
        entries = integrand.expand(mode.point)[2]
        by_effect = Quadrature(integrand.stars, mode.point, mode.factor, entries, marginal.nodes).beyond_mode()
    return np.bincount(parts.elements, values, size) + np.bincount(parts.effects, weights * by_effect, size)
