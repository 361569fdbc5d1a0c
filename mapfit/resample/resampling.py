"""One bootstrap replicate, or a batch of small ones: new data, and their maximum."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from mapfit.errors import ModelError
from mapfit.estimate.covariance_kind import CovarianceKind
from mapfit.estimate.diagnosis import Ray
from mapfit.estimate.estimate import Estimate, SearchSettings
from mapfit.estimate.reach import is_cut_off
from mapfit.estimate.reestimate import reestimate
from mapfit.hessian.batched import BatchedTerm
from mapfit.hessian.density import JointDensity, Term
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.protocols import LogDensity
from mapfit.marginal.clusters import cluster_parts
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.independence import Parts
from mapfit.numerics.seeded_runs import Streams
from mapfit.numerics.threads import blas_for
from mapfit.numerics.tolerances import REPLICATE_TOLERANCE
from mapfit.optimize.curvature import predicts
from mapfit.optimize.newton import trust_region
from mapfit.predict.simulate import Simulator
from mapfit.resample.batched import Batch, Simulations, batch_size, simulated_batch_size
from mapfit.target import Target

# From the estimate, a replicate that needs more steps than this is not a regular one.
MOST_REPLICATE_STEPS = 25
# A larger batch gains little more, and most of it is wasted if few replicates are wanted.
LARGEST_STACK = 64


@dataclass(frozen=True, eq=False)
class Replicate:
    """One refit. `failure` is the kind of finding that left it without a finite maximum, or the refusal."""

    theta: np.ndarray
    failure: str | None = None
    rays: tuple[Ray, ...] = ()  # along the directions that it does not determine
    diverged_to: np.ndarray | None = None  # the bound that each parameter tends to, or NaN


@dataclass(frozen=True, eq=False)
class Resampling:
    """Gives `size` replicates a call, of which at most `wanted` are used.

    `start` is the estimate if that is a regular maximum, and `cov_factor` a factor of its observed covariance.
    `units` has the clusters, or a survey's units, if those are what is drawn. A parametric one simulates at `theta`.
    """

    target: Target
    kind: str
    theta: np.ndarray
    start: np.ndarray | None
    cov_factor: np.ndarray | None
    units: CovarianceKind | None
    wanted: int
    streams: Streams

    def __reduce__(self) -> tuple:
        return Resampling, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def size(self) -> int:
        """The number of replicates that are solved together, which is 1 unless the estimate is regular."""
        if self.cov_factor is None:
            return 1
        if self.kind == "parametric":
            return simulated_batch_size(self._simulator, LARGEST_STACK)
        return batch_size(self.target, LARGEST_STACK)

    @cached_property
    def _density(self) -> JointDensity:
        """The target's terms. Only a density that has them is reweighted, or solved in batches."""
        density = self.target.density.as_terms
        assert density is not None
        return density

    @cached_property
    def _terms(self) -> list[tuple[Term, BatchedTerm]]:
        """The terms for a batch that differs only in its weights."""
        assert self.cov_factor is not None
        return [(term, BatchedTerm(term.function, 1, self.theta, self.cov_factor)) for term in self._density.terms]

    @cached_property
    def _simulations(self) -> Simulations:
        return Simulations(self._simulator, self.theta, self.size)

    @cached_property
    def _simulator(self) -> Simulator:
        return Simulator(self.target)

    @cached_property
    def _weights(self) -> np.ndarray:
        return self.target.row_weights

    @cached_property
    def samples(self) -> list[np.ndarray]:
        """The rows of each sample. Terms that have rows of their own are resampled apart, so each keeps its size."""
        spans = dict.fromkeys((term.first or 0, term.length) for term in self.target.full.rows.terms.values())
        return [first + np.flatnonzero(self._weights[first : first + length]) for first, length in spans]

    @cached_property
    def _parts(self) -> Parts:
        assert self.units is not None
        assert isinstance(self.target.full, MarginalDensity)
        return cluster_parts(self.target.full, self.units.clusters[0])

    def of_clusters(self, counts: np.ndarray) -> Target:
        """The target with random effects on so many copies of each cluster, every one with effects of its own."""
        counts = np.append(counts, 0)  # for what no row reaches
        copies = counts[self._parts.elements], counts[self._parts.effects]
        return self.target.on(replace(self.target.problem, copies=copies))

    def _with_clusters_drawn(self, random: np.random.Generator) -> Target:
        """The target with random effects on one resample. A survey's has factors that are not whole numbers."""
        assert self.units is not None
        if self.units.stratum_sizes is None:
            return self.of_clusters(_times_drawn(self._parts.count, random))
        weights = self._resampled_weights(random)
        return self.target.on(replace(self.target.problem, weights=weights, has_sampling_weights=True))

    def _resampled_weights(self, random: np.random.Generator) -> np.ndarray:
        """How many times each row counts in one resample, drawn with replacement, of rows or of clusters."""
        if self.units is not None:
            [codes], sizes = self.units.clusters, self.units.stratum_sizes
            if sizes is not None:
                return self._weights * _drawn_within_strata(sizes, random)[codes]
            return self._weights * _times_drawn(codes.max() + 1, random)[codes]
        weights = np.zeros(len(self._weights))
        for rows in self.samples:
            if self.target.problem.weights is None:
                weights[rows] = _times_drawn(len(rows), random)
            elif len(rows):
                # A weight of 2 is that row twice, so as many are drawn as the weights add up to.
                total = self._weights[rows].sum()
                count = max(round(total), 1)
                weights[rows] = random.multinomial(count, self._weights[rows] / total) * (total / count)
        return weights

    def __call__(self, number: int) -> list[Replicate]:
        """The batch of replicates with this number."""
        with blas_for(len(self.theta)):
            return self._replicates(self.streams(number))

    def _replicates(self, random: np.random.Generator) -> list[Replicate]:
        if self.kind == "cluster" and self.target.random:
            return self._each(None, lambda _: self._refitted(self._with_clusters_drawn(random)))
        if self.kind != "parametric":
            weights = np.array([self._resampled_weights(random) for _ in range(self.size)])
            return self._each(self._weighted_batch(weights), lambda k: self._weighted(weights[k]))
        if self.size == 1:
            return self._each(None, lambda _: self._refitted(self._simulator.simulated(self.theta, random)))
        assert self.cov_factor is not None
        simulations = self._simulations
        drawn = simulations.draw(random)
        batch = simulations.batch(simulations.terms(drawn), self.cov_factor)
        return self._each(batch, lambda k: self._refitted(simulations.alone(drawn[k])))

    def _each(self, batch: Batch | None, alone: Callable[[int], Replicate]) -> list[Replicate]:
        """The batch's maxima, and ``alone(k)`` for each replicate k that it leaves in doubt."""
        maxima = None if batch is None else batch.thetas(batch.maxima(REPLICATE_TOLERANCE).points)
        replicates = []
        for k in range(min(self.size, self.wanted)):
            if maxima is not None and not np.isnan(maxima[k, 0]):
                replicates.append(Replicate(maxima[k]))
                continue
            try:
                replicates.append(alone(k))
            except ModelError as refusal:
                replicates.append(Replicate(self.theta * np.nan, str(refusal)))
        return replicates

    def _weighted_batch(self, weights: np.ndarray) -> Batch | None:
        if self.size == 1:
            return None
        assert self.cov_factor is not None
        rows = self._density.rows_of
        terms = [(term, weights[:, rows(x)] if x.role == "likelihood" else None) for x, term in self._terms]
        return Batch(self.target, self.theta, self.cov_factor, self.size, terms)

    def _weighted(self, weights: np.ndarray) -> Replicate:
        target, density = self.target, self._density
        # This keeps the rows of weight zero, which is quicker than copying the rest.
        terms = (
            replace(x, weights=weights[density.rows_of(x)]) if x.role == "likelihood" else x for x in density.terms
        )
        # If that fails, trace again: a row that is left out must take with it any bound that it set.
        found = self._nearby(target, replace(density, terms=tuple(terms)))
        return found or self._diagnosed(target.on(replace(target.problem, weights=weights)))

    def _refitted(self, target: Target) -> Replicate:
        return self._nearby(target, target.density) or self._diagnosed(target)

    def _diagnosed(self, target: Target) -> Replicate:
        """The maximum by the full search, with whatever is irregular about it."""
        return _replicate_of(reestimate(target, self.start, SearchSettings(restarts=False)))

    def _nearby(self, target: Target, density: LogDensity) -> Replicate | None:
        """The maximum, if it is a regular one that Newton's method reaches at once."""
        transform = target.transform
        if self.start is None or len(transform.tied) or not transform.size or target.integrated.any():
            return None
        objective = TransformedDensity(density, transform)
        end = trust_region(objective, transform.forward(self.start), MOST_REPLICATE_STEPS, REPLICATE_TOLERANCE)
        if end.status == "stationary" and end.model.concave and predicts(objective, end, end.model.cov_factor):
            theta = transform.backward(end.x + end.model.newton / end.model.scale)
            return None if is_cut_off(target, theta) else Replicate(theta)
        return None


def _times_drawn(count: int, random: np.random.Generator) -> np.ndarray:
    """How often each of `count` things is among as many that are drawn with replacement."""
    return np.bincount(random.integers(count, size=count), minlength=count)


def _drawn_within_strata(sizes: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A factor for each unit's weight: n / (n - 1) for each time it is among n - 1 drawn from its stratum of n.

    That gives a total the design's variance, however small the strata (Rao and Wu 1988, Journal of the American
    Statistical Association 83).
    """
    drawn = (sizes.cumsum() - sizes).repeat(sizes - 1) + random.integers(sizes.repeat(sizes - 1))
    return np.bincount(drawn, minlength=sizes.sum()) * (sizes / (sizes - 1)).repeat(sizes)


def _replicate_of(found: Estimate) -> Replicate:
    if not found.at_maximum:
        return Replicate(found.theta * np.nan, found.findings[0].kind)
    bounds = found.target.density.bounds
    return Replicate(
        found.theta,
        None if found.converged else "no_finite_optimum",
        found.diagnosis.undetermined_rays(np.linalg.norm(found.cov_factor, axis=1)),
        found.diagnosis.limits(bounds.lower, bounds.upper),
    )
