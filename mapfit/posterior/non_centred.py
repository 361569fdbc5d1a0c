"""Whitened coordinates for random effects, with no dense Hessian and no funnel.

Given the other parameters, an effect is close to normal. Its precision is its prior's, p, plus the data's, w, and
its mean is the prior's centre plus the share w / (p + w) of the data's offset from that. So the sampler moves e in

    effect = centre + w / (p + w) * offset + (p + w) ** -0.5 * (R @ e)

where log p, log w and the offset are taken to be linear in the other coordinates z, and R comes from the sparse
factor of the effects' Hessian. That is the non-centred form where data are weak and the centred one where they are
strong, however the model was declared. It is an exact change of variables, so a poor guess costs only time.
Effects that a small Cholesky factor mixes have the same map with matrices, which is in `correlated`, and a
Gaussian process has that of `process`.

Effects that depend on one another keep a mean that is linear in z, and it is R that follows z (`conditional_noise`).

Below there are n other coordinates and q effects. The lines are fitted at the 2n + 1 stencil points 0, +I and -I of z.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from scipy import sparse

from mapfit.errors import ModelError, listing
from mapfit.graph.backends.routines import Routine
from mapfit.hessian.function import Function
from mapfit.hessian.recorded import linearised
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.integrands import Integrand
from mapfit.marginal.structures import integrand_of
from mapfit.posterior.conditional_noise import Affine, Noise, constant_noise, following_noise, without_inherited
from mapfit.posterior.correlated import CorrelatedEffects, correlated_effects
from mapfit.posterior.process import declared_vector, whiten_with_a_process
from mapfit.posterior.whitening import MUCH_WORSE, Preconditioner, Whitened, native_density
from mapfit.target import Target

# A precision below this share of the other one is rounding, and so is how it changes.
NEGLIGIBLE = 1e-8
# Below this non-normality there is nothing to gain from another map.
GOOD_ENOUGH = 1.0


@dataclass(frozen=True)
class _Shrinkage:
    """log p and log w, each over their sum at z = 0.

    A standardised effect is multiplied by a scale, which divides its offset. `log_scale_jacobian` (q, n) is the
    derivative of that scale's logarithm in z, and is zero for other effects.
    """

    log_prior: Affine
    log_data: Affine
    log_scale_jacobian: np.ndarray

    def at(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prior's share p / (p + w), and the factors by which the spread and the mean differ from those at 0."""
        data_change = self.log_data.jacobian @ z
        prior = np.exp(self.log_prior.at(z))
        variance = 1 / (prior + np.exp(self.log_data.intercept + data_change))
        return prior * variance, np.sqrt(variance), variance * np.exp(data_change - self.log_scale_jacobian @ z)

    def vjp(self, prior_share: np.ndarray, by_log_spread: np.ndarray, by_log_mean: np.ndarray) -> np.ndarray:
        """The gradient in z, from those in the logarithms of the two factors of `at`."""
        by_log_variance = by_log_spread / 2 + by_log_mean
        by_prior = by_log_variance * prior_share
        by_data = by_log_mean - by_log_variance + by_prior
        return (
            by_data @ self.log_data.jacobian
            - by_prior @ self.log_prior.jacobian
            - by_log_mean @ self.log_scale_jacobian
        )


@dataclass(frozen=True, eq=False)
class _PriorCentre:
    """The centre of one variable's prior. Its elements are at `effects` among the q, and at `columns` of a point."""

    name: str
    function: Function
    effects: slice
    columns: np.ndarray


def whiten_with_effects(target: Target, preconditioner: Preconditioner) -> Whitened:
    """The joint posterior in n + q coordinates: the z of the marginal posterior's `preconditioner`, and then e."""
    density = target.density
    assert isinstance(density, MarginalDensity)
    size = len(preconditioner.centre)
    effects = density.marginal.integrand.effects
    stencil = np.concatenate([np.zeros((1, size)), np.eye(size), -np.eye(size)])
    modes = [density.marginal.mode(preconditioner.backward(z)) for z in stencil]
    middle = modes[0]
    if middle is None:
        raise ModelError("The random effects have no mode to start sampling from. Fit with random=() and sample that.")
    spread = middle.factor.pivots**-0.5
    if (spread < np.spacing(np.abs(middle.point[effects]))).any():
        raise ModelError(
            f"The random effects {listing(target.random)} have no spread around their mean, so there is nothing to "
            "sample in them. Remove them from the model, or fix their scale at a small value and not at zero."
        )
    points = np.array([np.full(len(middle.point), np.nan) if mode is None else mode.point for mode in modes])
    integrand = density.marginal.integrand
    if isinstance(integrand, CovarianceIntegrand) and integrand.is_one_vector:
        return whiten_with_a_process(density, preconditioner, points)
    joint_density = native_density(density.marginal.joint, middle.point)

    centres = _prior_centres(density)
    centre_values = np.array([_centre_values(centres, point, len(effects)) for point in points])
    nesting = _nesting(centres, middle.point, effects)
    prior, data = _precisions(density, centres, nesting, points, centre_values)
    is_standard = ((np.abs(prior - 1) < NEGLIGIBLE) & (centre_values == 0)).all(axis=0)
    correlated = correlated_effects(density.marginal, stencil, points, is_standard)
    # Those have a map of their own, which follows this one. Here they keep their spread, and a mean of zero.
    is_alone = ~np.isin(effects, [column for each in correlated for column in each.columns.flat])
    shrinkage = _shrinkage(preconditioner, np.where(is_alone, prior, 1.0), np.where(is_alone, data, 1.0))
    mean_factors = np.array([shrinkage.at(z)[2] for z in stencil])
    offset = Affine.through(is_alone * (points[:, effects] - centre_values) / mean_factors)
    noise = constant_noise(middle.factor)
    if nesting.nnz:
        noise = without_inherited(noise, nesting)
    shrinking = _joint_posterior(density, preconditioner, joint_density, centres, shrinkage, offset, noise, correlated)
    if shrinking.non_normality < GOOD_ENOUGH:
        return shrinking
    # Effects that depend on one another, as a random walk's do, do not shrink one by one.
    noise = following_noise([mode.factor if mode else None for mode in modes])
    mean = Affine.through(points[:, effects])
    linear = _joint_posterior(density, preconditioner, joint_density, (), None, mean, noise)
    return linear if shrinking.non_normality > MUCH_WORSE * linear.non_normality else shrinking


def _prior_centres(density: MarginalDensity) -> tuple[_PriorCentre, ...]:
    joint = density.marginal.joint
    layout = joint.problem.layout
    centres = []
    first = 0
    for p in joint.problem.parameters:
        if p.name in density.problem.random:
            columns = layout.columns[p.name].ravel()
            # An effect whose mean depends on a summed-out class has no one centre to follow.
            centre = pt.zeros(()) if joint.problem.discrete_in(p.start) else p.start
            function = joint.function(pt.broadcast_to(centre, layout.shapes[p.name]))
            centres.append(_PriorCentre(p.name, function, slice(first, first + len(columns)), columns))
            first += len(columns)
    return tuple(centres)


def _centre_values(centres: tuple[_PriorCentre, ...], point: np.ndarray, count: int) -> np.ndarray:
    values = np.zeros(count)
    for centre in centres:
        values[centre.effects] = centre.function.values(point)
    return values


def _nesting(centres: tuple[_PriorCentre, ...], point: np.ndarray, effects: np.ndarray) -> sparse.csr_array:
    """The Jacobian (q, q) of the centres in the effects."""
    is_effect = np.zeros(len(point), bool)
    is_effect[effects] = True
    blocks = []
    for centre in centres:
        if centre.function.involves(is_effect):
            blocks.append(centre.function.sparse_jacobian(point, effects))
        else:
            blocks.append(sparse.csr_array((len(centre.columns), len(effects))))
    return sparse.csr_array(sparse.vstack(blocks))


def _precisions(
    density: MarginalDensity,
    centres: tuple[_PriorCentre, ...],
    nesting: sparse.csr_array,
    points: np.ndarray,
    centre_values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """p and w at the stencil, each (2n + 1, q). They are NaN at a point that has no mode."""
    joint = density.marginal.joint
    integrand = density.marginal.integrand
    prior = np.full(centre_values.shape, np.nan)
    data = np.full(centre_values.shape, np.nan)
    released = np.zeros(centre_values.shape)
    usable = np.flatnonzero(np.isfinite(points).all(axis=1))
    for centre in reversed(centres):
        mine = centre.effects
        terms = tuple(term for term in joint.terms if term.name == centre.name)
        own_prior = integrand_of(replace(joint, terms=terms), integrand.effects, density.problem)
        for row in usable:
            point = points[row].copy()
            total = _precision_diagonal(integrand, point)[mine] - released[row, mine]
            data[row, mine] = total - _precision_diagonal(own_prior, point)[mine]
            # A heavy-tailed prior is only sure to be concave at its centre.
            point[centre.columns] = centre_values[row, mine]
            prior[row, mine] = _precision_diagonal(own_prior, point)[mine]
            # These effects follow those that they are centred on, and so hold them less tightly: Schur's complement.
            released[row] += prior[row, mine] ** 2 / total @ nesting[mine].power(2)
    return prior, data


def _precision_diagonal(integrand: Integrand, point: np.ndarray) -> np.ndarray:
    return integrand.entries(point, integrand.expand(point)[2])[integrand.pattern.diagonal]


def _shrinkage(preconditioner: Preconditioner, prior: np.ndarray, data: np.ndarray) -> _Shrinkage:
    total = np.maximum(prior[0], 0) + np.maximum(data[0], 0)
    log_prior = _log_share(prior / total)
    log_data = _log_share(data / total)
    # An effect is standardised if its prior's precision is constant. Its w then grows as the square of its scale.
    standardised = ~(np.abs(log_prior.jacobian) > NEGLIGIBLE).any(axis=1, keepdims=True)
    log_data_by_x = np.linalg.solve(preconditioner.cov_factor.T, log_data.jacobian.T).T
    log_scale_by_x = np.maximum(log_data_by_x, 0) * preconditioner.transform.scales * standardised / 2
    return _Shrinkage(log_prior, log_data, log_scale_by_x @ preconditioner.cov_factor)


def _log_share(shares: np.ndarray) -> Affine:
    line = Affine.through(np.log(np.where(shares > NEGLIGIBLE, shares, np.nan)))
    return replace(line, intercept=np.nan_to_num(line.intercept, nan=np.log(NEGLIGIBLE)))


def _joint_posterior(
    density: MarginalDensity,
    preconditioner: Preconditioner,
    joint_density: Routine,
    centres: tuple[_PriorCentre, ...],
    shrinkage: _Shrinkage | None,
    offset: Affine,
    noise: Noise,
    correlated: Sequence[CorrelatedEffects] = (),
) -> Whitened:
    """The map of the module's docstring. With no `centres` and no `shrinkage` it is ``offset(z) + noise(z, e)``.

    Its Jacobian is triangular, so it adds the sum of the log spreads to the log density.
    """
    marginal = density.marginal
    size = len(preconditioner.centre)
    effects = marginal.integrand.effects
    others = marginal.others
    length = len(effects) + len(others)
    moving = [centre for centre in centres if centre.function.involves(np.ones(length, bool))]
    constant = tuple(centre for centre in centres if centre not in moving)
    constant_values = _centre_values(constant, np.zeros(length), len(effects))
    # Only a parameter that is fixed can lie on a bound, where `joined` moves it inside.
    middle = preconditioner.backward(np.zeros(size))
    nudge = marginal.joined(middle)[others] - middle
    prior_density = native_density(density.priors, middle)

    def joint_point(z: np.ndarray, theta: np.ndarray, deviations: np.ndarray) -> tuple[np.ndarray, float, Callable]:
        """The point, the log Jacobian of the `correlated` maps, and the pullback to the deviations, theta and z."""
        point = np.empty(length, like=deviations)
        point[others] = theta + nudge
        point[effects] = constant_values + deviations
        log_volume = 0.0
        of_correlated, of_centres = [], []
        for each in correlated:
            point, log_jacobian, through_map = each.linearised(z, point)
            log_volume += log_jacobian
            of_correlated.append(through_map)
        for centre in moving:
            values, through_centre = linearised(centre.function, point.copy())
            np.add.at(point, centre.columns, values)
            of_centres.append(through_centre)

        def pullback(gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            by_z = np.zeros(size)
            for centre, through_centre in zip(moving[::-1], of_centres[::-1], strict=True):
                gradient += through_centre(gradient[centre.columns])
            for through_map in of_correlated[::-1]:
                gradient, more = through_map(gradient)
                by_z = by_z + more
            return gradient[effects], gradient[others], by_z

        return point, log_volume, pullback

    def no_shrinkage(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return ones, ones, ones

    ones = np.ones(len(effects))
    factors_at = shrinkage.at if shrinkage else no_shrinkage

    def log_density(both: np.ndarray) -> tuple[float, np.ndarray]:
        z = both[:size]
        theta, log_volume, through_transform = preconditioner.linearised(z)
        prior_share, spread, mean_factor = factors_at(z)
        mean = mean_factor * offset.at(z)
        standard, noise_log_jac, through_noise = noise(z, both[size:])
        scatter = spread * standard
        point, log_jacobian, pullback = joint_point(z, theta, mean + scatter)
        value, gradient = joint_density(point)
        prior_value, prior_gradient = prior_density(theta)

        by_effect, by_theta, by_z_in_blocks = pullback(gradient)
        by_z, by_e = through_noise(by_effect * spread)
        by_z = by_z + by_z_in_blocks + through_transform(prior_gradient + by_theta)
        by_z += (by_effect * mean_factor) @ offset.jacobian
        if shrinkage:
            value += np.log(spread).sum()
            by_z += shrinkage.vjp(prior_share, by_effect * scatter + 1, by_effect * mean)
        return value + prior_value + log_volume + noise_log_jac + log_jacobian, np.concatenate([by_z, by_e])

    def backward(both: np.ndarray) -> np.ndarray:
        z = both[:size]
        theta = preconditioner.backward(z)
        _, spread, mean_factor = factors_at(z)
        point, _, _ = joint_point(z, theta, mean_factor * offset.at(z) + spread * noise(z, both[size:]).values)
        return declared_vector(density, theta, point)

    return Whitened(size + len(effects), log_density, backward, n_effects=len(effects))
