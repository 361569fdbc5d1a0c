"""Clusters of rows that share no effect. The integral is a product of one for each, so each has a score of its own."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mapfit.errors import ModelError, listing
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.quadrature import Quadrature
from mapfit.model.dependence import TooDense, dependence

# In standard errors, or as a share of the distance to a bound. A central difference over it has about eight digits.
SCORE_STEP = 1e-4
# Rows that read more effects than this on average are not in small groups.
MOST_EFFECTS_A_ROW = 200


@dataclass(frozen=True, eq=False)
class ClusterParts:
    """The cluster, from 0 to `count` - 1, of each of the q `effects` and of each of the terms' `elements` in turn.

    What no row reaches is numbered `count`. `has_effects` masks the elements that read an effect.
    """

    marginal: Marginal
    count: int
    effects: np.ndarray
    elements: np.ndarray
    has_effects: np.ndarray

    def scores(self, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The derivatives (clusters, k) of each cluster's log integral along columns (p, k) of one standard error."""
        marginal, bounds = self.marginal, self.marginal.joint.bounds
        room = np.minimum(theta - bounds.lower[marginal.others], bounds.upper[marginal.others] - theta)
        scores = np.full((self.count, basis.shape[1]), np.nan)
        mode = marginal.mode(theta)
        if mode is None:
            return scores
        half_trace = mode.factor.inverse * mode.factor.pattern.multiplicity / 2
        for k, column in enumerate(basis.T):
            direction = np.where(room > 0, column, 0.0)
            moving = direction != 0
            step = SCORE_STEP * np.min(room[moving] / np.abs(direction[moving]), initial=1.0)
            ahead, behind = (self._values(theta + move * direction, half_trace) for move in (step, -step))
            scores[:, k] = (ahead - behind)[: self.count] / (2 * step)
        return scores

    def _values(self, theta: np.ndarray, half_trace: np.ndarray) -> np.ndarray:
        """The log integrals, up to constants. log det H has the derivative of tr(C H), where C is H^-1 held still."""
        marginal, size = self.marginal, self.count + 1
        integrand, mode = marginal.integrand, marginal.mode(theta)
        if mode is None:
            return np.full(size, np.nan)
        entries = integrand.expand(mode.point)[2]
        terms = marginal.joint.terms
        values = np.concatenate(
            [x.function.values(mode.point) * (1 if x.weights is None else x.weights) for x in terms]
        )
        if marginal.nodes == 1 or integrand.stars is None:
            determinants = np.bincount(self.effects[integrand.pattern.positions[0]], half_trace * entries, size)
            return np.bincount(self.elements, values, size) - determinants
        rule = Quadrature(integrand.stars, mode.point, mode.factor, entries, marginal.nodes)
        by_effect = np.where(rule.is_outer, rule.outer_sums, 0.0)[:-1] + np.log(rule.scales)
        outside = np.bincount(self.elements, np.where(self.has_effects, 0.0, values), size)
        return outside + np.bincount(self.effects, by_effect, size)


def cluster_parts(density: MarginalDensity, codes: np.ndarray) -> ClusterParts:
    """The parts of an integral for the clusters that have these `codes`, one a row. Refused unless they are apart."""
    marginal, count = density.marginal, int(codes.max()) + 1
    joint, size = marginal.joint, len(marginal.integrand.effects)
    try:
        reads = _effects_read(density)
    except TooDense:
        raise _not_nested(density) from None
    given = np.concatenate(
        [codes[joint.rows_of(x)] if x.role == "likelihood" else np.full(x.function.size, -1) for x in joint.terms]
    )
    # One graph of the effects, the clusters and the elements, in which each element joins its cluster to its effects.
    in_row = np.flatnonzero(given >= 0)
    first = np.concatenate([reads.row, in_row]) + size + count
    second = np.concatenate([reads.col, given[in_row] + size])
    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (size + count + len(given),) * 2)
    n_components, component = connected_components(links, directed=False)
    of_clusters = component[size : size + count]
    if len(np.unique(of_clusters)) < count:
        raise _not_nested(density)
    cluster = np.full(n_components, count)
    cluster[of_clusters] = np.arange(count)
    has_effects = np.bincount(reads.row, minlength=len(given)) > 0
    return ClusterParts(marginal, count, cluster[component[:size]], cluster[component[size + count :]], has_effects)


def _effects_read(density: MarginalDensity) -> sparse.coo_array:
    """Which effects each element of the terms under the integral reads, (elements, q)."""
    joint = density.marginal.joint
    problem = joint.problem
    folder = problem.folder()
    bound = {term.name: term for term in problem.terms(folder)[0]}
    free = {p.name: p.value for p in problem.structure.parameters}
    graphs, effects = [bound[x.name].graph for x in joint.terms], [free[name] for name in density.problem.random]
    most = MOST_EFFECTS_A_ROW * sum(term.function.size for term in joint.terms)
    patterns = []
    for term, pattern in zip(joint.terms, dependence(folder, graphs, effects, list(free.values()), most), strict=True):
        for chosen in (bound[term.name].elements, term.kept):
            if chosen is not None:
                pattern = pattern[chosen]
        patterns.append(pattern)
    return sparse.vstack(patterns, format="coo")


def _not_nested(density: MarginalDensity) -> ModelError:
    return ModelError(
        f"Rows in different clusters share the random effects {listing(density.problem.random)}, so the clusters have "
        "no scores of their own. Cluster by the outermost groups, or by something that contains them. For crossed "
        "groups, leave cluster= out."
    )
