"""Sums and integrals over a response's own density, for what PyMC has no formula for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from mapfit.errors import ModelError
from mapfit.numerics.bisection import boundary
from mapfit.predict.distribution import CannotDraw
from mapfit.predict.predictive import FIXED_SEED, Predictive

# The range ends where the log density has fallen this far, which leaves 1e-8 of a t(3)'s variance outside.
TAIL = 80.0
# Counts are summed one by one, and seldom have such tails, so theirs ends sooner.
COUNT_TAIL = 30.0
# The probabilities must add up to 1 this closely before refining stops, and to be used at all.
EXACT, USABLE = 1e-9, 1e-4
# The tanh-sinh rule goes out to this abscissa, where its nodes are 1e-37 of a panel from the end.
REACH = 4.0
# Elements evaluated at once: 8 MB an array.
CHUNK = 2**20


class NoMoment(ModelError):
    """The moment does not exist, or cannot be computed."""


def landmarks(predictive: Predictive) -> tuple[np.ndarray, np.ndarray]:
    """A low, a middling and a high value of each element, and a scale."""
    try:
        seeds = predictive.draws(15, np.random.default_rng(FIXED_SEED)).astype(float)
    except CannotDraw:
        observed = np.nanquantile(predictive.response.values, np.linspace(0, 1, 33), method="nearest")
        seeds = np.broadcast_to(observed.reshape(-1, *[1] * len(predictive.shape)), (33, *predictive.shape)).astype(
            float
        )
        heights = np.nan_to_num(predictive.evaluate("logp", seeds), nan=-np.inf, neginf=-np.inf)
        best = np.take_along_axis(seeds, heights.argmax(axis=0)[None], 0)
        seeds = np.where(heights > heights.max(axis=0) - 3, seeds, best)
    seeds = np.sort(seeds, axis=0)
    marks = seeds[[0, len(seeds) // 2, -1]]
    spread = (marks[2] - marks[0]) / 3
    return marks, np.where(spread > 0, spread, np.where(marks[1] == 0, 1.0, np.abs(marks[1]) / 10))


@dataclass(frozen=True, eq=False)
class Rule:
    """Nodes and weights for each element. `edges` bound the panels; `hard` marks ends where the support stops."""

    predictive: Predictive
    edges: np.ndarray
    scale: np.ndarray
    hard: np.ndarray
    atoms: np.ndarray
    level: int = 0
    by_cdf: bool = False  # the weights are then for the CDF, and not for the density

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Stacks of nodes, with the weights by which their densities become probabilities."""
        size, nodes, weights = max(CHUNK // max(self.scale.size, 1), 1), [], []
        for node, weight in self._counts() if self.predictive.discrete else self._reals():
            nodes.append(np.where(weight > 0, node, self.edges[len(self.edges) // 2]))
            weights.append(weight)
            if len(nodes) == size:
                yield np.stack(nodes), np.stack(weights)
                nodes, weights = [], []
        if nodes:
            yield np.stack(nodes), np.stack(weights)

    def _counts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every value, or in a very long range every value at first and then ever fewer."""
        low, high = self.edges[0], self.edges[-1]
        count = int(min(np.nanmax(high - low, initial=0) + 1, 1000 * 4**self.level))
        extra = np.maximum(high - low + 1 - count, 0)

        def at(k: int) -> np.ndarray:
            return low + k + np.floor(extra * (max(k, 0) / max(count - 1, 1)) ** 4)

        before, here = at(-1), at(0)
        for k in range(count):
            after = at(k + 1)
            yield here, np.where(here <= high, (after - before) / 2, 0.0)
            before, here = here, after

    def _reals(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield from ((edge, atom) for edge, atom in zip(self.edges, self.atoms, strict=True) if atom.any())
        spacing, middle = 0.5 ** (3 + self.level), len(self.edges) // 2
        for panel in range(len(self.edges) - 1):
            near, far = self.edges[[panel + 1, panel] if panel < middle else [panel, panel + 1]]
            # Even steps in the logarithm of the distance from the middle suit a tail of any weight.
            width, way = np.abs(far - near), np.sign(far - near)
            length = np.log1p(width / self.scale)
            for t in np.arange(-REACH, REACH + spacing / 2, spacing) if width.any() else ():
                done, left = special.expit(np.pi * np.sinh([t, -t]))
                onward = self.scale * np.expm1(length * done)
                node = near + way * onward if t < 0 else far + way * (width + self.scale) * np.expm1(-length * left)
                weight = (onward + self.scale) * length * done * left * np.pi * np.cosh(t) * spacing
                yield node, np.where((node == near) | (node == far), 0.0, weight)

    def total(self, *integrands: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The total probability, then the expectation of each integrand."""
        totals = np.zeros((1 + len(integrands), *self.scale.shape))
        for nodes, weights in self.chunks():
            mass = np.where(weights > 0, weights * np.exp(self.predictive.evaluate("logp", nodes)), 0.0)
            totals += [mass.sum(axis=0), *((mass * integrand(nodes)).sum(axis=0) for integrand in integrands)]
        return totals

    def refined(
        self, *integrands: Callable[[np.ndarray], np.ndarray], within: float = USABLE
    ) -> tuple["Rule", np.ndarray]:
        """The first rule whose probabilities add up to 1, and the expectations by it."""
        rule, last = self, np.inf
        while True:
            mass, *totals = rule.total(*integrands)
            error = np.where(np.isnan(self.scale), 0.0, np.nan_to_num(np.abs(mass - 1), nan=np.inf))
            if error.max() < EXACT or error.max() > last / 2 or rule.level == 4:
                break
            rule, last = replace(rule, level=rule.level + 1), error.max()
        if error.max() > within:
            worst = int(error.argmax())
            raise NoMoment(
                f"PyMC has no formula for the moments of {self.predictive.distribution.name!r}, "
                "and its density adds up to "
                f"{mass.ravel()[worst]:.6g} and not 1 in element {worst}, so they cannot be integrated. It may lack a "
                "constant, or never end for some rows."
            )
        return rule, np.array(totals) / mass

    def moment(self, centre: np.ndarray, power: int) -> tuple["Rule", np.ndarray]:
        """The expectation of ``(y - centre) ** power``, and the rule that gave it."""
        self._require_finite(power)
        predictive, middle = self.predictive, self.edges[len(self.edges) // 2]
        has_cdf = not predictive.discrete and predictive.distribution.graph("logcdf") is not None
        try:
            rule, (value,) = self.refined(lambda y: (y - centre) ** power, within=100 * EXACT if has_cdf else USABLE)
            return rule, value
        except NoMoment:
            if not has_cdf or (predictive.evaluate("logcdf", self.edges[-1:]) < -100 * EXACT).any():
                raise
        # The density jumps, as under a piecewise hazard. Integrating by parts meets only the CDF, which does not.
        rule, value = replace(self, level=4, atoms=0 * self.atoms, by_cdf=True), (middle - centre) ** power
        for nodes, weights in rule.chunks():
            heights = predictive.evaluate("logcdf", nodes)
            tails = np.where(nodes > middle, -np.expm1(heights), -np.exp(heights))
            value = value + (weights * power * (nodes - centre) ** (power - 1) * tails).sum(axis=0)
        return rule, value

    def _require_finite(self, power: int) -> None:
        """Refuse a moment to which the far tail still adds."""
        ends, centre = self.edges[[0, -1]], self.edges[len(self.edges) // 2]
        beyond = np.abs(ends - centre) ** (power + 1) * np.exp(self.predictive.evaluate("logp", ends))
        if (~self.hard & (beyond > USABLE * self.scale**power)).any():
            raise NoMoment(
                f"{self.predictive.distribution.name!r} has tails too heavy "
                f"for a {'mean' if power == 1 else 'variance'}."
            )


def rule_for(predictive: Predictive, through: np.ndarray | None = None) -> Rule:
    """A rule for a univariate response. No panel has a value of `through` inside it."""
    distribution = predictive.distribution
    if distribution.ndim_supp:
        raise NoMoment(f"PyMC has no formula for the moments of the multivariate {distribution.name!r}.")
    marks, scale = landmarks(predictive)
    if np.isinf(marks).any():
        raise NoMoment(
            f"{distribution.name!r} is infinite with some probability, as when a share is cured, so it has no mean."
        )
    floor = predictive.evaluate("logp", marks).min(axis=0) - (COUNT_TAIL if predictive.discrete else TAIL)
    steps = np.stack([-scale, scale])
    ends, past = boundary(lambda y: predictive.evaluate("logp", y) > floor, marks[[0, 2]], steps, predictive.discrete)
    if np.isinf(ends).any():
        raise NoMoment(f"{distribution.name!r} has tails too heavy for a mean.")
    # A density that ends above the floor was cut off. One that falls to zero at zero has an edge there too.
    hard = (predictive.evaluate("logp", ends) > floor + 1) & ~np.isfinite(predictive.evaluate("logp", past))
    edges = np.concatenate([ends[:1], marks, ends[1:]])
    if through is not None:
        edges = np.sort(np.concatenate([edges, np.clip(through, *ends)[None]]), axis=0)
    atoms = np.zeros(edges.shape)
    if not predictive.discrete and distribution.graph("logcdf") is not None:
        upto, before = (np.exp(predictive.evaluate("logcdf", y)) for y in (edges, np.nextafter(edges, -np.inf)))
        density, first = np.exp(predictive.evaluate("logp", edges)), np.diff(edges, axis=0, prepend=-np.inf) > 0
        atoms = (first & (np.abs(upto - before - density) < 1e-6 * density + 1e-15) & (upto - before > 1e-13)) * 1.0
    return Rule(predictive, edges, scale, hard, atoms)
