"""Predictions that take no notice of what the data say of each group: for a typical one, or averaged over all."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from mapfit.errors import ModelError, listing
from mapfit.estimate.estimate import Estimate
from mapfit.graph.rewrite import copy_graph, simplest_form
from mapfit.hessian.protocols import VectorFunction
from mapfit.marginal.at_modes import AtModes
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.quadrature import normal_rule
from mapfit.marginal.structures import integrand_of
from mapfit.model.usage import OpClass, class_of, sources
from mapfit.predict.distribution import ResponseDistribution
from mapfit.predict.moments import Mean, expected_value, mean_of, variance
from mapfit.predict.predictive import Predictive

# The Gauss-Hermite nodes for each predictor, by the number of predictors. Each combination costs a prediction.
NODES = {1: 48, 2: 18, 3: 9, 4: 6}
# These are tried first for the variance within a group, until two agree to this share.
FEWER_NODES = (3, 4, 8, 16)
SETTLED_VARIANCE = 1e-5
# In standard errors. The predictors' covariance is differenced over this.
COVARIANCE_STEP = 1e-4
# A direction with less than this share of the predictors' variance has none, as at a correlation of 1.
NO_VARIANCE = 1e-12

_KEEP_LINEAR = {OpClass.INDEX, OpClass.REARRANGE, OpClass.LINEAR, OpClass.ADD, OpClass.SUBTRACT, OpClass.NEGATE}


class _AtKnownEffects(AtModes):
    """A quantity whose effects are given, and so add nothing to its uncertainty."""

    @property
    def depends_on_latents(self) -> bool:
        return False

    def latent_error(self, theta: np.ndarray) -> None:
        return None


class _Typical(MarginalDensity):
    """A density whose functions take the effects to be exactly at their modes."""

    def function(self, graph: Variable, data: Any = None) -> VectorFunction:
        found = super().function(graph, data)
        return _AtKnownEffects(found.function, found.marginal) if isinstance(found, AtModes) else found


def in_new_groups(fitted: Estimate) -> Estimate:
    """The estimate with each effect as it is before any data: at the centre of its distribution, with its spread."""
    density = fitted.target.full
    assert isinstance(density, MarginalDensity)
    problem, old = density.problem, density.marginal
    joint = replace(old.joint, terms=tuple(term for term in old.joint.terms if term.name in problem.random))
    marginal = None
    if len(joint.terms) == len(problem.random):
        marginal = Marginal(joint, integrand_of(joint, old.integrand.effects, problem.joint), old.others, 1)
    if marginal is None or marginal.mode(fitted.theta) is None:
        raise ModelError(
            f"The random effects {listing(problem.random)} have no proper distribution of their own, so there is no "
            "typical or average group. Declare them with one, or use effects='conditional'."
        )
    return _with_density(fitted, replace(density, marginal=marginal))


def in_typical_group(unknown: Estimate) -> Estimate:
    """The result of `in_new_groups`, with the effects known to be at their centres."""
    density = unknown.target.full
    return _with_density(unknown, _Typical(*(getattr(density, field.name) for field in fields(MarginalDensity))))


def _with_density(fitted: Estimate, density: MarginalDensity) -> Estimate:
    return replace(fitted, target=replace(fitted.target, full=density))


class UnknownEffects:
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


class Average(UnknownEffects):
    """A response averaged over normal effects. `unknown` predicts from the estimate of `in_new_groups`.

    With z standard normal,

        E f = E f(centre + R z),    d E f = E df + tr(R^-1 dS R^-T E[f (z z' - I)]) / 2,

    where df holds R still (Price 1958, IRE Transactions on Information Theory 4). E is by Gauss-Hermite quadrature.
    """

    def __init__(self, unknown: Predictive) -> None:
        if not has_gaussian_integral(unknown):
            raise _not_linear(unknown)
        super().__init__(unknown)

    def _nodes(self, count: int) -> Iterator[tuple[np.ndarray, float]]:
        nodes, log_weights = normal_rule(count)
        for chosen in itertools.product(range(count), repeat=len(self.shifts)):
            yield nodes[list(chosen)], np.exp(log_weights[list(chosen)].sum())

    @cached_property
    def _moments(self) -> tuple[Mean, np.ndarray]:
        """The result of `mean`, and the variance over the effects of each row's expected value."""
        fitted, identity = self.unknown.fitted, np.eye(len(self.shifts))
        centre = mean_of(self.typical)
        values, cov_factor = np.zeros_like(centre.values), np.zeros_like(centre.cov_factor)
        by_spread: np.ndarray = np.zeros((len(values), *identity.shape))
        squares = np.zeros(len(self.cov_factor))
        for z, weight in self._nodes(NODES[len(self.shifts)]):
            here = mean_of(self.at(z))
            values += weight * here.values
            cov_factor += weight * here.cov_factor
            by_spread += weight * (here.values - centre.values)[:, None, None] * (np.outer(z, z) - identity)
            squares += weight * _by_row(centre, here.values - centre.values) ** 2
        by_spread = by_spread.reshape(len(self.cov_factor), -1, *identity.shape)
        for k, change in enumerate(fitted.slopes_of(self._covariance, COVARIANCE_STEP)):
            whitened = self.whitening.mT @ change @ self.whitening
            cov_factor[:, k] += np.einsum("rij,rlij->rl", whitened, by_spread).ravel() / 2
        between = squares - _by_row(centre, values - centre.values) ** 2
        return replace(centre, values=values, cov_factor=cov_factor), between

    def mean(self) -> Mean:
        """The mean over the effects, with its delta-method covariance."""
        return self._moments[0]

    def observation(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation of a response in a new group, which allows for the error of that mean.

        The variance within a group takes an integral at each node, so it has only as many nodes as it needs.
        """
        mean, between = self._moments
        rest = between + (_by_row(mean, mean.cov_factor) ** 2).sum(axis=1)
        most = NODES[len(self.shifts)]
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
        for z, weight in self._nodes(count):
            group = self.at(z)
            means.append(expected_value(group))
            variances.append(math.sqrt(weight) * variance(group, means[-1]).ravel())
            sqrt_weights.append(math.sqrt(weight))
        gaps = np.reshape(means, (len(sqrt_weights), -1)) - _by_row(mean, mean.values)
        d = np.nan_to_num(gaps / np.sqrt(between), posinf=0.0, neginf=0.0).T
        controls = np.stack([np.ones_like(d), d, np.where(between[:, None] > 0, d**2 - 1, 0.0)], axis=-1)
        return (np.linalg.pinv(controls * np.array(sqrt_weights)[:, None])[:, 0] * np.transpose(variances)).sum(axis=1)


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
    if not is_normal or sizes != {unknown.size} or len(found) not in NODES:
        raise _not_linear(unknown)
    return shapes


def _not_linear(unknown: Predictive) -> ModelError:
    return ModelError(
        f"effects='average' needs normal effects that reach each row of {unknown.distribution.name!r} through at most "
        f"{max(NODES)} linear predictors. For this model, average the draws of simulate, which have new effects."
    )
