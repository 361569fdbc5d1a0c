"""Predictions that take no notice of what the data say of each group: for a typical one, or averaged over all."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort
from scipy import sparse, special

from mapfit.errors import ModelError, listing
from mapfit.estimate.estimate import Estimate
from mapfit.graph.rewrite import copy_graph, simplest_form
from mapfit.graph.tracing.folding import Folder
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.independence import MOST_EFFECTS_A_ROW
from mapfit.marginal.quadrature import normal_rule
from mapfit.marginal.unseen import (
    KnownEffects,
    OwnDistributions,
    added_effects,
    unseen_effects,
    with_known_effects,
    without_data,
)
from mapfit.model.dependence import TooDense, dependence
from mapfit.model.usage import OpClass, class_of, sources
from mapfit.predict.distribution import ResponseDistribution
from mapfit.predict.moments import Mean, expected_value, mean_of, variance
from mapfit.predict.predictive import Predictive

# The nodes for each normal predictor, by their number, and for each effect of any family. Each combination costs a
# prediction.
NORMAL_NODES = {1: 48, 2: 18, 3: 9, 4: 6}
OWN_NODES = {1: 121, 2: 31, 3: 13}
# These are tried first for the variance within a group, until two agree to this share.
FEWER_NODES = (3, 4, 8, 16, 32)
SETTLED_VARIANCE = 1e-5
# In standard errors. The effects' distribution is differenced over this.
SCORE_STEP = 1e-4
# A direction with less than this share of the predictors' variance has none, as at a correlation of 1.
NO_VARIANCE = 1e-12
# A rule that misses more of the probability than this is too coarse, and a moment that owes more to a rule's ends has
# a tail that goes on beyond them.
ROUGHEST = 2e-3

_KEEP_LINEAR = {OpClass.INDEX, OpClass.REARRANGE, OpClass.LINEAR, OpClass.ADD, OpClass.SUBTRACT, OpClass.NEGATE}


def in_new_groups(fitted: Estimate) -> Estimate:
    """The estimate with each effect as it is before any data: at the centre of its distribution, with its spread."""
    density = without_data(_density_of(fitted), fitted.theta)
    if density is None:
        raise ModelError(
            f"The random effects {listing(fitted.target.random)} have no proper distribution of their own, so there "
            "is no typical or average group. Declare them with one, or use effects='conditional'."
        )
    return _with_density(fitted, density)


def in_typical_group(unknown: Estimate) -> Estimate:
    """The result of `in_new_groups`, with the effects known to be at their centres."""
    density = _density_of(unknown)
    return _with_density(unknown, with_known_effects(density, np.ones(len(density.marginal.integrand.effects), bool)))


def _density_of(fitted: Estimate) -> MarginalDensity:
    density = fitted.target.full
    assert isinstance(density, MarginalDensity)
    return density


def _with_density(fitted: Estimate, density: MarginalDensity) -> Estimate:
    return replace(fitted, target=replace(fitted.target, full=density))


class Node(NamedTuple):
    """One `group` of a rule over the effects, with its `weights` for each of the response's elements, (size,).

    `scores` (size, k) are the derivatives of their logarithms along the covariance factor. `is_end` marks the elements
    for which the rule goes no further.
    """

    group: Predictive
    weights: np.ndarray
    scores: np.ndarray
    is_end: np.ndarray


class NormalPredictors:
    """A response whose effects reach each row through m linear predictors, with the covariance S = R R'.

    `cov_factor` is R, (rows, m, m). `unknown` has the effects at their modes, with that uncertainty, and `typical`
    takes them to be exactly there.
    """

    def __init__(self, unknown: Predictive) -> None:
        self.unknown = unknown
        self.typical = replace(unknown, fitted=in_typical_group(unknown.fitted))
        old, shapes = unknown.distribution, _linear_predictors(unknown)
        self.shifts = {pt.tensor(shape=x.type.shape): shape for x, shape in shapes.items()}
        others = {rv: value for rv, value in old.others.items() if rv is not old.declared}
        moved = {x: x + shift for x, shift in zip(shapes, self.shifts, strict=True)}
        [declared] = copy_graph([old.declared], {rv: rv for rv in others} | moved)
        self.shifted = ResponseDistribution(old.name, declared, others)
        graphs = simplest_form([x.ravel() for x in shapes], others)
        self._sums = {
            (i, j): unknown.function((graphs[i] + graphs[j]) / 2)
            for i, j in itertools.combinations_with_replacement(range(len(graphs)), 2)
        }
        variances, axes = np.linalg.eigh(self._covariance(unknown.fitted.theta))
        scales = np.sqrt(np.where(variances > NO_VARIANCE * variances[:, -1:], variances, 0.0))[:, None]
        self.most_nodes = NORMAL_NODES[len(shapes)]
        self.cov_factor = axes * scales
        self.whitening = axes / np.where(scales > 0, scales, np.inf)

    def _covariance(self, theta: np.ndarray) -> np.ndarray:
        """S, (rows, m, m), from the variances of the predictors' pairwise means."""
        of_means = np.empty((self._sums[0, 0].size, len(self.shifts), len(self.shifts)))
        for (i, j), function in self._sums.items():
            of_means[:, i, j] = of_means[:, j, i] = function.conditional_std_errors(theta) ** 2
        own = np.diagonal(of_means, axis1=1, axis2=2)
        return 2 * of_means - (own[:, :, None] + own[:, None]) / 2

    def at(self, z: np.ndarray) -> Predictive:
        """`typical`, with its predictors moved by R z. z has the shape (m,), or (rows, m)."""
        moves = zip(self.shifts.items(), (self.cov_factor @ z[..., None])[..., 0].T, strict=True)
        return self.typical.with_distribution(self.shifted, {x: move.reshape(shape) for (x, shape), move in moves})

    @cached_property
    def _changes(self) -> np.ndarray:
        """R^-1 dS R^-T along each column of the estimate's covariance factor, (k, rows, m, m)."""
        changes = self.unknown.fitted.slopes_of(self._covariance, SCORE_STEP)
        return self.whitening.mT @ np.reshape(changes, (len(changes), *self.whitening.shape)) @ self.whitening

    def nodes(self, count: int) -> Iterator[Node]:
        """Gauss-Hermite's rule in z. The scores are tr(R^-1 dS R^-T (z z' - I)) / 2.

        See Price (1958), IRE Transactions on Information Theory 4.
        """
        nodes, log_weights = normal_rule(count)
        size, identity = self.unknown.size, np.eye(len(self.shifts))
        for chosen in map(list, itertools.product(range(count), repeat=len(self.shifts))):
            z = nodes[chosen]
            scores = np.einsum("krij,ij->rk", self._changes, np.outer(z, z) - identity) / 2
            yield Node(self.at(z), np.full(size, np.exp(log_weights[chosen].sum())), scores, np.zeros(size, bool))


class OwnEffects:
    """A response with the `unseen_effects` of the mask `known` integrated over, each under its own distribution.

    They are put in sets of which no row reads two, as a grouping factor's are, and those of a set take their nodes
    together. `reads` is the result of `_effects_read`. `typical` has them at their modes, and `drawn` draws them.
    """

    def __init__(self, unknown: Predictive, known: np.ndarray, reads: sparse.csr_array) -> None:
        self.unknown = unknown
        chosen = np.intersect1d(np.flatnonzero(known), reads.indices)
        entries = reads[:, chosen].sorted_indices()
        rows = np.repeat(np.arange(unknown.size), np.diff(entries.indptr))
        self._sets = np.zeros(len(chosen), int)
        np.maximum.at(self._sets, entries.indices, np.arange(entries.nnz) - entries.indptr[rows])
        # By set and element of the response: the effect that it reads, or -1.
        self._picks = np.full((self._sets.max(initial=0) + 1, unknown.size), -1)
        self._picks[self._sets[entries.indices], rows] = entries.indices
        if (self._picks >= 0).sum() < entries.nnz or len(self._picks) not in OWN_NODES:
            raise _no_rule(unknown)
        self.reached = (self._picks >= 0).any(axis=0)
        self.most_nodes = OWN_NODES[len(self._picks)]
        density = _density_of(unknown.fitted)
        self._own = OwnDistributions(density.marginal, unknown.fitted.theta, chosen)
        # The errors of effects that nothing reads are not worth computing.
        is_idle = np.bincount(np.append(reads.indices, self._own.ties.indices), minlength=len(known)) == 0
        self._density = with_known_effects(density, known | is_idle, self._own.ties)
        self.has_others = not self._density.known.all()
        self.typical = self._with(self._density)
        self.drawn = self._with(replace(self._density, draw=self._own.draw))
        nodes = self._own.nodes(self.most_nodes)
        if not self._own.lost_probability(nodes, self._own.log_densities(unknown.fitted.theta, nodes)) < ROUGHEST:
            raise _no_rule(unknown)

    def _with(self, density: KnownEffects) -> Predictive:
        return replace(self.unknown, fitted=_with_density(self.unknown.fitted, density))

    def nodes(self, count: int) -> Iterator[Node]:
        """The product of the sets' rules. An element that reads none of a set has all its weight at the middle node."""
        fitted, nodes = self.unknown.fitted, self._own.nodes(count)
        numbers = np.arange(count)

        def log_weights(theta: np.ndarray) -> np.ndarray:
            logs = special.log_softmax(self._own.log_densities(theta, nodes), axis=0)
            return np.column_stack([logs, np.where(numbers == count // 2, 0.0, -np.inf)])

        logs = log_weights(fitted.theta)
        slopes = np.reshape(fitted.slopes_of(log_weights, SCORE_STEP), (fitted.cov_factor.shape[1], *logs.shape))
        slopes = np.where(logs > -np.inf, slopes, 0.0)
        for chosen in map(np.array, itertools.product(numbers, repeat=len(self._picks))):
            cells = chosen[:, None], self._picks
            step = self._own.deviations(nodes[chosen[self._sets], np.arange(len(self._sets))])
            group = self._with(replace(self._density, step=step))
            is_end = np.full(self.unknown.size, np.isin(chosen, [0, count - 1]).any())
            yield Node(group, np.exp(logs[cells].sum(axis=0)), slopes[:, *cells].sum(axis=1).T, is_end)


def all_effects(unknown: Predictive) -> NormalPredictors | OwnEffects:
    """The rule over all the effects of a response that predicts from the estimate of `in_new_groups`."""
    if has_gaussian_integral(unknown) and not unknown.is_mixture:
        with suppress(ModelError):  # they may still be independent
            return NormalPredictors(unknown)
    is_unseen = unseen_effects(_density_of(unknown.fitted).marginal.integrand)[0]
    reads = _effects_read(unknown)
    if not is_unseen[reads.indices].all():
        raise _no_rule(unknown)
    return OwnEffects(unknown, is_unseen, reads)


def new_effects(predictive: Predictive) -> tuple[OwnEffects | None, np.ndarray]:
    """The rule over those of a response's effects that are of new groups and are not normal, if there are any.

    With it comes a mask (size,) of the elements that read such effects with no rule, as several later states do.
    """
    nothing = None, np.zeros(predictive.size, bool)
    if has_gaussian_integral(predictive) or not has_effects(predictive):
        return nothing
    density = _density_of(predictive.fitted)
    if isinstance(density, KnownEffects) or (predictive.is_mixture and not predictive.has_new_units):
        return nothing
    theta = predictive.fitted.theta
    is_alone, is_unseen = unseen_effects(density.marginal.integrand)
    is_next, is_added = added_effects(density, theta, predictive.as_fitted or density.problem)
    if not (is_unseen | is_added).any() or density.marginal.mode(theta) is None:
        return nothing
    try:
        reads = _effects_read(predictive)
    except ModelError:
        return None, np.ones(predictive.size, bool)
    if (is_unseen & ~is_alone)[reads.indices].any():
        raise _no_rule(predictive)
    known = is_unseen | (is_added & is_next)
    rule = OwnEffects(predictive, known, reads) if known[reads.indices].any() else None
    return rule, reads @ (is_added & ~known).astype(float) > 0


def _effects_read(predictive: Predictive) -> sparse.csr_array:
    """Which of the q effects under the integral each element of the response depends on, (size, q)."""
    distribution, density = predictive.distribution, _density_of(predictive.fitted)
    if distribution.logp is None:
        raise _no_rule(predictive)
    values = distribution.stack(np.ones((1, *predictive.shape)))
    data = predictive.problem.data | distribution.size_for(predictive.shape) | values
    summed = predictive.problem.summed if predictive.is_mixture else ()
    declared = [distribution.logp, *(term.graph for term in predictive.problem.structure.terms if term.name in summed)]
    graphs, inputs = zip(*(density.as_integrated(graph, data) for graph in declared), strict=True)
    problem = density.marginal.joint.problem
    folder = problem.folder()
    starts = predictive.problem.discrete_starts
    discrete = {p.value: starts[p.name] for p in problem.structure.parameters_named(summed)}
    folder = Folder(dict(ChainMap(discrete, *inputs, folder.values)), folder.columns, problem.start)
    free = {p.name: p.value for p in problem.structure.parameters}
    latent = [free[name] for name in (*density.problem.random, *summed)]
    try:
        patterns = dependence(folder, graphs, latent, list(free.values()), MOST_EFFECTS_A_ROW * predictive.size)
    except TooDense:
        raise _no_rule(predictive) from None
    pattern, count = patterns[0], sum(math.prod(problem.shape_of(name)) for name in density.problem.random)
    if summed:  # a row also reads whatever the densities of its discrete variables read
        priors = sparse.vstack(patterns[1:], format="csr")
        links, before = priors[:, count:].T @ priors, -1
        while pattern.nnz > before:
            pattern, before = pattern + pattern[:, count:] @ links, pattern.nnz
    pattern = pattern[:, :count]
    pattern = pattern[np.repeat(np.arange(pattern.shape[0]), predictive.size // pattern.shape[0])]
    pattern.resize(predictive.size, len(density.marginal.integrand.effects))  # REML's coefficients come last
    return pattern


def _exists(moment: np.ndarray, from_ends: np.ndarray) -> np.ndarray:
    """Whether each absolute moment is finite, and owes little to its rule's ends."""
    return (from_ends <= ROUGHEST * moment) & (moment < np.inf)


class Average:
    """A response averaged over a rule's nodes. With w their weights, and df taken with the nodes held,

        E f = sum w f,    d E f = sum w (df + f dlog w).

    A moment that does not exist is NaN.
    """

    def __init__(self, effects: NormalPredictors | OwnEffects) -> None:
        self.effects = effects
        self.centre = mean_of(effects.typical)

    def _terms(self) -> Iterator[tuple[Node, np.ndarray, np.ndarray]]:
        """Each node, with f less its value at the centre and with df. All have an element for each of the mean's."""
        width = len(self.centre.values) // self.effects.typical.size
        for group, *by_element in self.effects.nodes(self.effects.most_nodes):
            node = Node(group, *(np.repeat(x, width, axis=0) for x in by_element))
            counts = node.weights > 0
            if counts.any():
                here = mean_of(group)
                gaps = np.where(counts, here.values - self.centre.values, 0.0)
                yield node, gaps, np.where(counts[:, None], here.cov_factor, 0.0)

    @cached_property
    def _moments(self) -> tuple[Mean, np.ndarray]:
        """The result of `mean`, and the variance over the effects of each row's expected value."""
        centre = self.centre
        shift, cov_factor = np.zeros_like(centre.values), np.zeros_like(centre.cov_factor)
        # The first two absolute moments about the centre, and the parts of them that the rule's ends give.
        whole, ends = np.zeros((2, 2, self.effects.typical.size))
        for node, gaps, slopes in self._terms():
            shift += node.weights * gaps
            slopes[:, : node.scores.shape[1]] += gaps[:, None] * node.scores
            cov_factor += node.weights[:, None] * slopes
            parts = np.abs(_by_row(centre, node.weights * gaps)) * np.abs(_by_row(centre, gaps)) ** [[0], [1]]
            whole += parts
            ends += parts * node.is_end[:: len(gaps) // parts.shape[1]]
        has_mean, has_variance = np.logical_and.accumulate(_exists(whole, ends))
        lacking = np.repeat(np.where(has_mean, 0.0, np.nan), len(shift) // len(has_mean))
        mean = replace(centre, values=centre.values + shift + lacking, cov_factor=cov_factor + lacking[:, None])
        return mean, np.where(has_variance, whole[1] - _by_row(centre, shift) ** 2, np.nan)

    def mean(self) -> Mean:
        """The mean over the effects, with its delta-method covariance."""
        return self._moments[0]

    def spread(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The quantiles (scores, m) of the groups' means at normal scores, and their mean square about the centre."""
        terms = [(node.weights, gaps, node.is_end) for node, gaps, _ in self._terms()]
        weights, gaps, is_end = map(np.transpose, zip(*terms, strict=True))
        quantiles = np.empty((len(scores), len(gaps)))
        for k, (own, values) in enumerate(zip(weights, gaps, strict=True)):
            order = np.flatnonzero(own)[np.argsort(values[own > 0])]
            levels = special.ndtri(np.minimum(own[order].cumsum() - own[order] / 2, 1.0))
            quantiles[:, k] = np.interp(scores, levels, values[order])
        whole, ends = (weights * gaps**2).sum(axis=1), (weights * gaps**2).sum(axis=1, where=is_end)
        return self.centre.values + quantiles, np.where(_exists(whole, ends), whole, np.nan)

    def observation(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of a response in a new group, which allows for the error of that mean.

        The variance within a group takes an integral at each node, so it has only as many nodes as it needs.
        """
        mean, between = self._moments
        rest = between + (_by_row(mean, mean.cov_factor) ** 2).sum(axis=1)
        most = self.effects.most_nodes
        total = np.inf
        for count in (*(count for count in FEWER_NODES if count < most), most):
            before, total = total, rest + self._variance_within(count)
            if not (np.abs(total - before) > SETTLED_VARIANCE * total).any():
                break
        return _by_row(mean, mean.values), np.sqrt(total)

    def _variance_within(self, count: int) -> np.ndarray:
        """E Var(Y | effects) on `count` nodes, with the group's standardised mean d and d^2 as control variates.

        Their expectations are 0 and 1, so this is exact where the variance is quadratic in the mean, as it mostly is.
        """
        mean, between = self._moments
        means, variances, sqrt_weights = [], [], []
        for node in self.effects.nodes(count):
            means.append(expected_value(node.group))
            sqrt_weights.append(np.sqrt(node.weights))
            variances.append(np.where(node.weights > 0, sqrt_weights[-1] * variance(node.group, means[-1]).ravel(), 0))
        gaps = np.reshape(means, (len(sqrt_weights), -1)) - _by_row(mean, mean.values)
        d = np.nan_to_num(gaps / np.sqrt(between), posinf=0.0, neginf=0.0).T
        controls = np.stack([np.ones_like(d), d, np.where(between[:, None] > 0, d**2 - 1, 0.0)], axis=-1)
        return (np.linalg.pinv(controls * np.transpose(sqrt_weights)[..., None])[:, 0] * np.transpose(variances)).sum(
            axis=1
        )


def _by_row(mean: Mean, values: np.ndarray) -> np.ndarray:
    """`values` itself, or if its first axis is that of the levels' probabilities, its sum over their codes."""
    if mean.levels is None:
        return values
    return np.moveaxis(values.reshape(-1, len(mean.levels), *values.shape[1:]), 1, -1) @ np.arange(len(mean.levels))


def has_gaussian_integral(predictive: Predictive) -> bool:
    """Whether the effects are exactly normal, given whatever data the estimate conditions them on."""
    density = predictive.fitted.target.full
    return isinstance(density, MarginalDensity) and density.marginal.integrand.is_gaussian


def has_effects(predictive: Predictive) -> bool:
    """Whether a response's distribution depends on random effects."""
    return not set(_effects(predictive)).isdisjoint(sources([predictive.distribution.declared]))


def _effects(predictive: Predictive) -> list[Variable]:
    """Each effect's variable, and the value that stands for it."""
    structure, names = predictive.problem.structure, predictive.problem.random
    return [x for p in structure.parameters_named(names) for x in (structure.named[p.name], p.value)]


def _linear_predictors(unknown: Predictive) -> dict[Variable, tuple[int, ...]]:
    """The last tensors that are linear in the effects, with their shapes. Each must have one value a row."""
    distribution, effects = unknown.distribution, _effects(unknown)
    linear, reached = set(effects), set(effects)
    found: dict[Variable, None] = {}
    for step in toposort(
        [distribution.declared], [rv for rv in distribution.others if rv is not distribution.declared]
    ):
        operation = class_of(step)
        moving = [x for x in step.inputs if x in reached]
        if not moving or operation is OpClass.SHAPE:
            continue
        reached.update(step.outputs)
        is_scaled = operation in (OpClass.MULTIPLY, OpClass.MATMUL) and len(moving) == 1
        is_scaled |= operation is OpClass.DIVIDE and step.inputs[1] not in reached
        if linear.issuperset(moving) and (is_scaled or operation in _KEEP_LINEAR):
            linear.update(step.outputs)
        else:
            found |= dict.fromkeys(x for x in moving if x in linear)
    parameters = unknown.problem.structure.parameters_named(unknown.problem.random)
    is_normal = all(p.transform_name in ("", "zerosum") for p in parameters)
    shapes = {x: np.shape(distribution.evaluate(x, unknown.inputs)) for x in found}
    sizes = {math.prod(shape) for shape in shapes.values()}
    if not is_normal or sizes != {unknown.size} or len(found) not in NORMAL_NODES:
        raise _no_rule(unknown)
    return shapes


def _no_rule(unknown: Predictive) -> ModelError:
    return ModelError(
        f"{unknown.distribution.name!r} cannot be integrated over new groups. Their effects must be normal and reach "
        f"each row through at most {max(NORMAL_NODES)} linear predictors, or be independent, with at most "
        f"{max(OWN_NODES)} in a row. Use the draws of simulate, which have new effects."
    )
