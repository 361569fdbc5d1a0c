"""Clusters of rows that share no effect. The integral is a product of one for each, so each has a score of its own."""

import numpy as np

from mapfit.errors import ModelError, listing
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.independence import Parts, independent_parts
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.quadrature import Quadrature
from mapfit.marginal.weighted import SurveyIntegrand

# In standard errors, or as a share of the distance to a bound. A central difference over it has about eight digits.
SCORE_STEP = 1e-4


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


def cluster_scores(density: MarginalDensity, codes: np.ndarray, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The derivatives (clusters, k) of each cluster's log integral along columns (p, k) of one standard error."""
    marginal, parts = density.marginal, cluster_parts(density, codes)
    scores = np.full((parts.count, basis.shape[1]), np.nan)
    mode = marginal.mode(theta)
    if mode is None:
        return scores
    room = density.bounds.room(theta)
    half_trace = mode.factor.inverse * mode.factor.pattern.multiplicity / 2
    for k, column in enumerate(basis.T):
        direction = np.where(room > 0, column, 0.0)
        moving = direction != 0
        step = SCORE_STEP * np.min(room[moving] / np.abs(direction[moving]), initial=1.0)
        ahead, behind = (_values(marginal, parts, theta + move * direction, half_trace) for move in (step, -step))
        scores[:, k] = (ahead - behind)[: parts.count] / (2 * step)
    return scores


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
