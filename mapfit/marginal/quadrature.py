"""Adaptive quadrature over effects that are independent, come in pairs, or are nested in two levels.

All three are stars. Each outer effect has any number of inner ones, and a row reads at most one outer effect and one
of its inner ones. Given its outer effect, each inner one has an integral of its own. So with K nodes the whole integral
takes K^2 passes over the rows, or K if there is no inner effect, however large the groups are.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from mapfit.marginal.nodes import AtNodes
from mapfit.marginal.patterns import pattern_counts
from mapfit.marginal.staged import NodeByNode, StagedTerm
from mapfit.marginal.terms import EffectTerm
from mapfit.numerics.sparse_cholesky import Factor, Pattern

# The numbers of nodes that are tried in turn, by the number of levels. The last of each only checks the one before.
LADDERS = {1: (11, 21, 41, 75, 125, 200, 300), 2: (5, 9, 15, 25, 41, 61)}
# A rule checks another only if it has this many times its nodes, which leaves an error well below the one it measures.
LEAST_REFINEMENT = 1.4
# A number is kept for each effect at each combination of nodes, and this many take 400 MB.
MOST_CELLS = 50_000_000
# What this many Gauss-Hermite nodes have not settled has a tail or an edge that more of them would hardly reach.
MOST_HERMITE_NODES = 64
# Further nodes reach this many standard deviations: far enough for the logarithm of a Gamma(0.001, 0.001).
FARTHEST_NODE = 400.0
# A node with less than this share of its integral adds nothing to the gradient, and its derivatives may overflow.
NEGLIGIBLE_SHARE = 1e-30
# Nodes share a pass until it has this many rows, which cost several times its overhead.
ROWS_A_PASS = 16_384


@cache
def normal_rule(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes z and the logarithms of weights w, each (count,), with sum w f(z) ~ E f(Z) for a standard normal Z.

    Up to `MOST_HERMITE_NODES` it is Gauss-Hermite's rule. Beyond, it is the trapezoid rule in t, where z = sinh t.
    """
    if count <= MOST_HERMITE_NODES:
        nodes, weights = special.roots_hermitenorm(count)
        return nodes, np.log(weights / weights.sum())
    steps = np.linspace(-1, 1, count) * math.asinh(FARTHEST_NODE)
    nodes = np.sinh(steps)
    return nodes, special.log_softmax(np.log(np.cosh(steps)) - nodes**2 / 2)


class _Pass(NamedTuple):
    """Terms of one level at b pairs of an `outer` and an `inner` node. One that only fills the pass is not `new`."""

    level: int
    terms: list[AtNodes | NodeByNode]
    outer: np.ndarray
    inner: np.ndarray
    new: np.ndarray


@dataclass(frozen=True, eq=False)
class Stars:
    """How the q `effects`, at those positions of the joint vector, are nested.

    `inner` lists the inner effects, and `parents` their outer ones. `owners` gives each row of a term its inner effect,
    or else its outer one, or else q. Each effect's star stands for as many equal ones as `counts` (q,) says. The rest
    are then left out, so `numbers` (q,) has each effect's place in H, and a term keeps only these `rows`.
    """

    effects: np.ndarray
    inner: np.ndarray
    parents: np.ndarray
    owners: dict[EffectTerm, np.ndarray]
    counts: np.ndarray
    numbers: np.ndarray
    rows: dict[EffectTerm, np.ndarray] = field(default_factory=dict)
    _at_nodes: dict[tuple[EffectTerm, int], AtNodes | NodeByNode] = field(default_factory=dict)

    @property
    def levels(self) -> int:
        """1 for independent effects, and otherwise 2."""
        return 2 if len(self.inner) else 1

    @property
    def most_nodes(self) -> int:
        """The most nodes that a fit chooses, which can still be checked."""
        return LADDERS[self.levels][-2]

    @property
    def are_normal(self) -> bool:
        """Whether the effects' own log densities are quadratic, so that only the data make Laplace's formula err."""
        return all(term.is_quadratic for term in self.owners if term.is_prior)

    @cached_property
    def distinct(self) -> "Stars":
        """Stars with the same integral in all, of which no two are known to be equal."""
        if any(isinstance(term, StagedTerm) for term in self.owners):  # its earlier stages would keep all their rows
            return self
        outer = np.arange(len(self.effects))
        outer[self.inner] = self.parents
        counts = pattern_counts(self.effects, outer, self.owners)
        if counts.all():
            return self
        is_kept = np.append(counts > 0, True)
        kept, renumbered = np.flatnonzero(counts), is_kept.cumsum() - 1
        rows = {term: np.flatnonzero(is_kept[own]) for term, own in self.owners.items()}
        owners = {term: renumbered[own[rows[term]]] for term, own in self.owners.items()}
        inner, parents = (renumbered[x[is_kept[self.inner]]] for x in (self.inner, self.parents))
        return Stars(self.effects[kept], inner, parents, owners, counts[kept], kept, rows)

    @cached_property
    def _levels_of_terms(self) -> dict[EffectTerm, int]:
        """2 for a term that reads an inner effect, 1 for one that reads only outer ones, and 0 for any other."""
        return {x: 2 if np.isin(rows, self.inner).any() else int(bool(x.designs)) for x, rows in self.owners.items()}

    def terms(self, level: int) -> list[EffectTerm]:
        """The terms whose rows move with the nodes of so many levels."""
        return [term for term, own in self._levels_of_terms.items() if own == level]

    def passes(self, count: int) -> Iterator["_Pass"]:
        """The passes that take each term over its nodes. Those of one level are equally long."""
        for level in range(1, self.levels + 1):
            terms, total = self.terms(level), count**level
            rows = max([len(self.effects), *(len(self.owners[term]) for term in terms)])
            length = math.ceil(total / math.ceil(total / max(ROWS_A_PASS // rows, 1)))
            for term in terms:
                if (term, length) in self._at_nodes:
                    continue
                if isinstance(term, StagedTerm):
                    self._at_nodes[term, length] = NodeByNode(term, self.effects, length)
                else:
                    self._at_nodes[term, length] = AtNodes(term, self.effects, length, self.rows.get(term))
            for first in range(0, total, length):
                numbers = first + np.arange(length)
                inner, outer = np.divmod(numbers % total, count)
                yield _Pass(level, [self._at_nodes[term, length] for term in terms], outer, inner, numbers < total)

    def finer(self, nodes: int) -> int | None:
        """The number of nodes that checks and improves on `nodes`. None if there is none that fits in memory."""
        for count in LADDERS[self.levels]:
            if count >= LEAST_REFINEMENT * nodes:
                return count if count**self.levels * len(self.effects) <= MOST_CELLS else None
        return None


def stars_of(terms: Sequence[EffectTerm], effects: np.ndarray, pattern: Pattern) -> Stars | None:
    """The nesting of the effects in these terms. None if they are crossed, or tied in any deeper way."""
    count = len(effects)
    if pattern.n_sums:
        return None
    ends = {}  # the first and the last effect of each row
    for term in terms:
        reach = sum(map(abs, term.designs.values()), sparse.csr_array((term.size, count)))
        widths = np.diff(reach.indptr)
        if widths.max(initial=0) > 2:
            return None
        used = np.flatnonzero(widths)
        ends[term] = np.full((2, term.size), count)
        ends[term][:, used] = np.sort(reach.indices[[reach.indptr[used], reach.indptr[used + 1] - 1]], axis=0)
    first, last = np.hstack(list(ends.values()))
    first, last = np.divmod(np.unique((first * count + last)[first != last]), count)
    is_leaf = np.bincount(np.concatenate([first, last]), minlength=count) == 1
    if not (is_leaf[first] | is_leaf[last]).all():
        return None
    inner = np.where(is_leaf[last], last, first)
    owners = {term: np.where(np.isin(rows[1], inner), rows[1], rows[0]) for term, rows in ends.items()}
    return Stars(effects, inner, first + last - inner, owners, np.ones(count), np.arange(count))


class Quadrature:
    """The integral around the mode m, which is at `point`, where H has these `entries` and this `factor`.

    The nodes follow the normal distribution that Laplace's approximation fits, so one node gives that approximation:

        u_o = m_o + s_o z_k,    s_o^2 = (H^-1)_oo,
        u_i = m_i + r_i s_o z_k + s_i z_j,    s_i^2 = 1 / H_ii,    r_i = -H_io / H_ii,

    for an outer effect o and an inner one i. With l_o and l_i their rows' sums, and c = sqrt(2 pi) w exp(z^2 / 2),

        integral of exp(l) du  ~  prod_o s_o sum_k c_k exp(l_o(u_o)) prod_i s_i sum_j c_j exp(l_i(u_o, u_i)).

    See Liu and Pierce (1994), Biometrika 81, 624-629, and for nested levels Rabe-Hesketh, Skrondal and Pickles (2005),
    Journal of Econometrics 128, 301-323.
    """

    def __init__(self, stars: Stars, point: np.ndarray, factor: Factor, entries: np.ndarray, count: int) -> None:
        self.stars = stars
        self.point = point
        self.pattern = pattern = factor.pattern
        self.nodes, log_weights = normal_rule(count)
        inner = stars.inner
        self.diagonal = pattern.diagonal[stars.numbers]
        precisions = entries[self.diagonal[inner]]
        self.scales = np.sqrt(factor.inverse[self.diagonal])
        self.scales[inner] = precisions**-0.5
        self.links = pattern.find(stars.numbers[inner], stars.numbers[stars.parents])
        self.slopes = np.where(self.links < 0, 0.0, -entries[self.links] / precisions)

        # By outer node, inner node and effect. A last column is for the rows that have no effect.
        size = len(stars.effects)
        self.is_outer = np.ones(size + 1, bool)
        self.is_outer[[*inner, size]] = False
        logs = np.zeros((count, count if len(inner) else 1, size + 1))
        for level, terms, k, j, new in stars.passes(count):
            effects, z = self._at(k, j)
            sums = np.zeros((len(k), size + 1))
            if level == stars.levels:
                sums[:, :size] = z**2 / 2
            for x in terms:
                cells = np.arange(len(k))[:, None] * (size + 1) + stars.owners[x.term]
                sums += np.bincount(cells.ravel(), x.values(point, effects).ravel(), sums.size).reshape(sums.shape)
            logs[k[new], j[new]] += sums[new]
        logs[0, 0, size] += sum(term.values(point).sum() for term in stars.terms(0))
        logs[np.isnan(logs)] = -np.inf
        self.by_outer = logs[:, 0] + log_weights[:, None]
        self.by_inner = logs[..., inner] + log_weights[: logs.shape[1], None]
        self.inner_sums = special.logsumexp(self.by_inner, axis=1)
        for row, sums in zip(self.by_outer, self.inner_sums, strict=True):
            row += np.bincount(stars.parents, sums, size + 1)
        self.outer_sums = special.logsumexp(self.by_outer, axis=0)
        # The log integral over the rows that read an effect, in parts (q,) that each stay within one star.
        self.by_effect = np.where(self.is_outer, self.outer_sums, 0.0)[:-1] + np.log(
            self.scales * math.sqrt(2 * math.pi)
        )
        self.value = float((self.by_effect * stars.counts).sum() + logs[0, 0, size])

    def beyond_mode(self) -> np.ndarray:
        """`by_effect` less the same rows' values at the mode, (q,). It is the same however the rows are written."""
        size = len(self.by_effect)
        sums = [np.bincount(owners, term.values(self.point), size + 1) for term, owners in self.stars.owners.items()]
        return self.by_effect - np.sum(sums, axis=0)[:size]

    def _at(self, k: np.ndarray, j: np.ndarray, moving: np.ndarray | bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The effects and their z, each (b, q), at b outer and inner nodes. Those not `moving` have z = 0.

        z is worked back from the effects, whose moves are partly lost in rounding where a scale is nearly zero.
        """
        inner, mode = self.stars.inner, self.point[self.stars.effects]
        z = np.where(self.is_outer[:-1], self.nodes[k, None], self.nodes[j, None])
        values = mode + self.scales * z * moving
        following = self.slopes * (values - mode)[:, self.stars.parents]
        values[:, inner] += following
        moves = values - mode
        moves[:, inner] -= following
        return values, moves / self.scales

    def derivatives(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The gradient of `value` in the joint vector with H held, and the entries of C = -2 d(value)/dH.

        Write <x> for the sum of x over the nodes, with each row weighted by the node's share of its integral, and g
        for dl/du. The gradient is <dl/dz>. With a_i = <z_k g_i>, the chain rule through s and r gives

            C_oo = s_o^2 (1 + s_o (<z_k g_o> + sum_i r_i a_i)),    C_io = r_i C_oo + s_i^2 s_o a_i,
            C_ii = s_i^2 (1 + s_i <z_j g_i>) + r_i (C_io + s_i^2 s_o a_i).

        `weights` (q + 1,) multiply each effect's star, and last the rows that have no effect.
        """
        stars, scales, slopes = self.stars, self.scales, self.slopes
        inner, parents, size = stars.inner, stars.parents, len(stars.effects)
        weights = np.append(stars.counts, 1.0) if weights is None else weights
        outer_shares = np.where(self.is_outer, np.exp(self.by_outer - self.outer_sums), 0.0)
        total = np.zeros(len(self.point))
        own, through_parent = np.zeros(size), np.zeros(len(inner))
        for term in stars.terms(0):
            total += term.gradient(self.point, {(): weights[size]})
        for _, terms, k, j, new in stars.passes(len(self.nodes)):
            shares = outer_shares[k]
            shares[:, inner] = shares[:, parents] * np.exp(self.by_inner[k, j] - self.inner_sums[k])
            shares[:, size] = k == 0
            counts = (shares > NEGLIGIBLE_SHARE) & new[:, None]
            effects, z = self._at(k, j, counts[:, :size])
            # A row with no inner effect counts at the first inner node only.
            counts[:, np.append(self.is_outer[:size], True)] &= j[:, None] == 0
            if not counts.any():
                continue
            shares = np.where(counts, shares * weights, 0.0)
            for x in terms:
                gradient, scores = x.gradients(self.point, effects, shares[:, stars.owners[x.term]])
                total += gradient
                own += (z * scores).sum(axis=0)
                through_parent += (z[:, parents] * scores[:, inner]).sum(axis=0)
        variances = scales**2 * (weights[:size] + scales * (own + np.bincount(parents, slopes * through_parent, size)))
        tilts = scales[inner] ** 2 * scales[parents] * through_parent
        covariances = slopes * variances[parents] + tilts
        variances[inner] += slopes * (covariances + tilts)
        entries = np.zeros(self.pattern.n_entries)
        entries[self.diagonal] = variances
        entries[self.links[self.links >= 0]] = covariances[self.links >= 0]
        return total, entries
