"""Random effects of which the data say nothing, as a new group's. Each has its own distribution, of whatever family.

Such an effect is written as its mode plus a deviation d = s sinh t, where s is the standard deviation that its
curvature implies. The trapezoid rule in t then converges quickly, whether the tails are short, long or lopsided.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse, special
from scipy.sparse import csgraph

from mapfit.hessian.function import Function
from mapfit.marginal.at_modes import AtModes
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.integrands import Integrand, Mode, RowIntegrand, moved
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.nodes import AtNodes
from mapfit.marginal.quadrature import FARTHEST_NODE
from mapfit.marginal.structures import integrand_of
from mapfit.marginal.terms import EffectTerm, blocks_of
from mapfit.model.problem import Problem
from mapfit.numerics.latent_error import LatentError

# The values of t at which a distribution is tabulated.
GRID = np.linspace(-1, 1, 301) * math.asinh(FARTHEST_NODE)
# A rule of K nodes ends where the log density has dropped by K, so that its ends and its steps err about alike.
# It goes no further than this, which leaves room for the second moment of a wide lognormal.
DEEPEST_DROP = 60.0
# An effect whose spread is under this share of its size is lost in rounding, as at a scale of zero, and is known.
LEAST_SPREAD = 1e-9
# A curvature that changes by less than this share over a standard deviation or two is that of a normal.
SAME_CURVATURE = 1e-6

type Draw = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def without_data(density: MarginalDensity, theta: np.ndarray) -> MarginalDensity | None:
    """The density with only the effects' own terms under its integral. None unless they are proper at `theta`."""
    problem, old = density.problem, density.marginal
    joint = replace(old.joint, terms=tuple(term for term in old.joint.terms if term.name in problem.random))
    if len(joint.terms) < len(problem.random):
        return None
    marginal = Marginal(joint, integrand_of(joint, old.integrand.effects, problem.joint), old.others, 1)
    return None if marginal.mode(theta) is None else replace(density, marginal=marginal)


def sampler_of(density: MarginalDensity, theta: np.ndarray) -> MarginalDensity | None:
    """A density whose `latent_values` are draws of new effects at `theta`, if those are normal or independent."""
    unknown = without_data(density, theta)
    if unknown is None or unknown.marginal.integrand.is_gaussian:
        return unknown
    is_unseen, is_not_normal = unseen_effects(unknown.marginal.integrand)
    if not is_unseen.all():
        return None
    own = OwnDistributions(unknown.marginal, theta, np.flatnonzero(is_not_normal))
    return replace(with_known_effects(unknown, is_not_normal), draw=own.draw)


def unseen_effects(integrand: Integrand) -> tuple[np.ndarray, np.ndarray]:
    """Masks (q,) of the effects that share no row with data or with another effect, and of some others.

    Those are the effects that are not normal and that no data reach, even through other effects.
    """
    count = len(integrand.effects)
    if not isinstance(integrand, RowIntegrand):
        return np.zeros(count, bool), np.zeros(count, bool)
    blocks, owners = blocks_of(integrand.terms, count)
    is_unseen, is_normal = np.ones((2, count + 1), bool)
    for term, of_rows in owners.items():
        is_unseen[of_rows] &= term.is_prior
        is_normal[of_rows] &= term.is_quadratic
    return (is_unseen & (np.bincount(blocks, minlength=count + 1) == 1))[blocks], (is_unseen & ~is_normal)[blocks]


def beyond(old: Problem, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A mask of the elements of an effect, now of this `shape`, that `old` does not have."""
    is_new = np.ones(shape, bool)
    if name in old.random:
        is_new[tuple(map(slice, old.shape_of(name)[: len(shape)]))] = False
    return is_new


def added_effects(density: MarginalDensity, theta: np.ndarray, old: Problem) -> tuple[np.ndarray, np.ndarray]:
    """As `unseen_effects`, for the effects that `old` does not have, given those that it has.

    The next state of a series then stands alone, and so does a new class of a known school. A variable is normal if
    some new element's curvature is constant, as the last one's is in a series whose mean is any function of its past.
    """
    integrand, layout = density.marginal.integrand, density.marginal.joint.problem.layout
    added = [layout.columns[name][beyond(old, name, layout.shapes[name])] for name in density.problem.random]
    is_new = np.isin(integrand.effects, np.concatenate(added))
    mode = density.marginal.mode(theta) if is_new.any() else None
    if mode is None:
        return np.zeros_like(is_new), np.zeros_like(is_new)
    pattern, count = integrand.pattern, len(is_new)
    here = integrand.entries(mode.point, integrand.expand(mode.point)[2])[pattern.diagonal[:count]]
    move = np.where(is_new, np.abs(here) ** -0.5 * np.random.default_rng(0).uniform(1, 2, count), 0.0)
    point = moved(mode.point, integrand.effects, move)
    entries = integrand.entries(point, integrand.expand(point)[2])
    is_constant = np.isclose(entries[pattern.diagonal[:count]], here, SAME_CURVATURE, 0.0)
    is_not_normal = np.zeros(count, bool)
    for columns in added:
        own = np.isin(integrand.effects, columns)
        is_not_normal[own] = not is_constant[own].any()
    kept = sparse.diags_array(1.0 * is_new)
    blocks = csgraph.connected_components(kept @ pattern.matrix(entries)[:count, :count] @ kept != 0)[1]
    has_nodes = isinstance(integrand, RowIntegrand) and not pattern.n_sums
    return is_new & (np.bincount(blocks)[blocks] == 1) & has_nodes, np.isin(blocks, blocks[is_not_normal])


class OwnDistributions:
    """The distributions at `theta` of the m effects with the numbers `chosen`, given the others at their modes.

    No row may read two of them, and no data any. Each moves with the others' deviations by its row of `ties`, (q, q).
    """

    def __init__(self, marginal: Marginal, theta: np.ndarray, chosen: np.ndarray) -> None:
        integrand, mode = marginal.integrand, marginal.mode(theta)
        assert isinstance(integrand, RowIntegrand)
        assert mode is not None
        self.marginal = marginal
        self.chosen = chosen
        is_chosen = np.isin(np.arange(len(integrand.effects)), chosen)
        priors = [term for term in integrand.terms if term.is_prior and term.designs]
        reads = {term: sparse.csr_array(sum(abs(x[:, chosen]) for x in term.designs.values())) > 0 for term in priors}
        self._reads = {term: rows for term, rows in reads.items() if rows.nnz}
        self._at_nodes: dict[tuple[EffectTerm, int], AtNodes] = {}
        scales = mode.factor.entries[integrand.pattern.diagonal[chosen]] ** -0.5
        self.scales = np.where(scales > LEAST_SPREAD * np.abs(mode.point[integrand.effects[chosen]]), scales, 0.0)
        self._logs = self.log_densities(theta, GRID[:, None])
        self._latest = theta, self._logs
        hessian = sparse.coo_array(integrand.pattern.matrix(mode.factor.entries))
        is_tie = is_chosen[hessian.row] & (hessian.row != hessian.col)
        rows, columns, entries = hessian.row[is_tie], hessian.col[is_tie], hessian.data[is_tie]
        self.ties = sparse.csr_array((-entries / hessian.diagonal()[rows], (rows, columns)), (len(is_chosen),) * 2)

    def deviations(self, t: np.ndarray) -> np.ndarray:
        """The moves (..., q) of all the effects, for values of t (..., m) for those that were chosen."""
        step = np.zeros((*t.shape[:-1], len(self.marginal.integrand.effects)))
        step[..., self.chosen] = self.scales * np.sinh(t)
        return step

    def log_densities(self, theta: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """The log densities of t, but for constants, at `nodes` (K, m). Only the modes follow `theta`, and not s."""
        mode, effects = self.marginal.mode(theta), self.marginal.integrand.effects
        if mode is None:
            return np.full((len(nodes), len(self.chosen)), np.nan)
        values = mode.point[effects] + self.deviations(nodes)
        logs = np.zeros((len(nodes), len(self.chosen)))
        for term, reads in self._reads.items():
            if (term, len(nodes)) not in self._at_nodes:
                self._at_nodes[term, len(nodes)] = AtNodes(term, effects, len(nodes))
            logs += self._at_nodes[term, len(nodes)].values(mode.point, values) @ reads
        logs = np.where(self.scales > 0, logs, -(np.sinh(nodes) ** 2) / 2)
        return np.where(logs < np.inf, logs, -np.inf) + np.log(np.cosh(nodes))

    def nodes(self, count: int) -> np.ndarray:
        """Evenly spaced values of t, (count, m), across each distribution."""
        is_inside = self._logs > self._logs.max(axis=0) - min(count, DEEPEST_DROP)
        return np.linspace(GRID[is_inside.argmax(axis=0)], GRID[::-1][is_inside[::-1].argmax(axis=0)], count)

    def lost_probability(self, nodes: np.ndarray, logs: np.ndarray) -> float:
        """The most by which the rule with these `nodes` and `log_densities` misses a total probability of 1."""
        whole = special.logsumexp(self._logs, axis=0) + math.log(GRID[1] - GRID[0])
        return float(np.abs(np.exp(logs - whole).sum(axis=0) * (nodes[1] - nodes[0]) - 1).max(initial=0.0))

    def draw(self, theta: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """`deviations`, at random, under the distributions at `theta`."""
        if not np.array_equal(theta, self._latest[0]):
            self._latest = theta.copy(), self.log_densities(theta, GRID[:, None])
        cells = (self._latest[1] + random.gumbel(size=self._logs.shape)).argmax(axis=0)
        return self.deviations(GRID[cells] + (GRID[1] - GRID[0]) * random.uniform(-0.5, 0.5, len(cells)))


@dataclass(frozen=True, eq=False)
class KnownEffects(MarginalDensity):
    """A density whose functions take the effects of the mask `known` (q,) to be exactly `step` (q,) from their modes.

    In a draw of the latent values they stay there too, or else are as far away as `draw` puts them.
    `moves` (q, q) takes the deviations that Laplace's approximation gives the effects to those that they keep.
    """

    known: np.ndarray
    step: np.ndarray
    draw: Draw | None
    moves: sparse.csr_array
    traced: dict[Hashable, Function]  # shared by the copies that differ only in their steps

    def _at_modes(self, graph: Variable, data: Mapping[Variable, Any] | None = None) -> AtModes:
        fitted = self.problem.data
        new = {x: np.asarray(value) for x, value in (data or {}).items() if value is not fitted.get(x)}
        key = graph, *((x, value.shape, value.tobytes()) for x, value in new.items())
        if key not in self.traced:
            self.traced[key] = super()._at_modes(graph, data).function
        return _AtKnownEffects(self.traced[key], self)

    def _deviates(self, mode: Mode, random: np.random.Generator) -> np.ndarray:
        step = self.step if self.draw is None else self.draw(mode.point[self.marginal.others], random)
        return step + self.moves @ super()._deviates(mode, random)


def with_known_effects(
    density: MarginalDensity, known: np.ndarray, ties: sparse.csr_array | None = None
) -> KnownEffects:
    """`density` as `KnownEffects`, with no step. Any `ties` are those of `OwnDistributions`."""
    moves = sparse.csr_array(sparse.diags_array(1.0 - known))
    moves = moves if ties is None else moves + ties
    parts = {field.name: getattr(density, field.name) for field in fields(MarginalDensity)}
    return KnownEffects(**parts, known=known, step=np.zeros(len(known)), draw=None, moves=moves, traced={})


class _AtKnownEffects(AtModes):
    """A function of such a density. The known effects add no uncertainty of their own."""

    def __init__(self, function: Function, density: KnownEffects) -> None:
        super().__init__(function, density.marginal)
        self.density = density

    @property
    def depends_on_latents(self) -> bool:
        return not self.density.known.all()

    def _placed(self, point: np.ndarray) -> np.ndarray:
        return moved(point, self.marginal.integrand.effects, self.density.step)

    def select(self, rows: np.ndarray) -> AtModes:
        return _AtKnownEffects(self.function.select(rows), self.density)

    def latent_error(self, theta: np.ndarray) -> LatentError | None:
        error = super().latent_error(theta) if self.depends_on_latents else None
        if error is None:
            return None
        kept = self.density.moves
        return LatentError(sparse.csr_array(error.local @ kept), error.shares, error.sums @ kept, error.factor)
