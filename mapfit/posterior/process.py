"""The sampler's coordinates for a Gaussian process x ~ N(0, K), whose Cholesky factor turns quickly with its length.

The rows are about as informative as observations t of u = s x with unit noise, where log s and t / s are taken to be
linear in the other coordinates z. Given those, with B = I + s K s and a = B^-1 t,

    u ~ N(t - a, M M'),    M M' = I - B^-1,

so the sampler moves e in u = t - a + M e. The density of x and the Jacobian then add to the rows' log density

    (|t - u|^2 - t'a - log det B - e'e) / 2.

For a Normal response e is exactly standard. For any other it is still an exact change of variables. See Murray and
Adams (2010), Slice sampling covariance hyperparameters of latent Gaussian models, section 3.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from mapfit.graph.backends import matrices
from mapfit.graph.backends.routines import in_python
from mapfit.hessian.recorded import Pullback, linearised
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.density import MarginalDensity
from mapfit.numerics.dense_cholesky import packed_position
from mapfit.posterior.conditional_noise import Affine
from mapfit.posterior.whitening import Preconditioner, Whitened, native_density

# A point counts as having at least this share of its prior's precision from the data, so that I - B^-1 has digits.
LEAST_PRECISION = 1e-2
# A precision is held constant if its logarithm has a greater second difference than this, as an outlier's may.
MOST_BEND = 0.2


class _Given(NamedTuple):
    """At one z: the joint vector but for x, s, t, and a; and as in `matrices` s s', s K s, B^-1 and M, all lower.

    `log_determinant` is that of B, and is not finite unless K is positive definite. `pullback` is that of K's entries.
    """

    point: Any
    scales: Any
    observed: Any
    weights: Any
    products: Any
    scaled: Any
    inverse: Any
    root: Any
    log_determinant: Any
    pullback: Pullback


def declared_vector(density: MarginalDensity, theta: Any, point: Any) -> Any:
    """The parameters and the effects as the model has them, from `theta` and the joint vector under the integral."""
    layout = density.problem.joint.layout
    result = np.empty(layout.size, like=point)
    for name, columns in density.problem.layout.columns.items():
        result[layout.columns[name].ravel()] = theta[columns.ravel()]
    for name, effect in density.latents.items():
        result[layout.columns[name].ravel()] = linearised(effect.function, point)[0]
    return result


def _observations(integrand: CovarianceIntegrand, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """log s and t / s at the stencil's `points`, each (2n + 1, q), such that the mean of x is its mode."""
    modes, scores, curvatures, least = np.full((4, len(points), len(integrand.effects)), np.nan)
    for row in np.flatnonzero(np.isfinite(points).all(axis=1)):
        inner = integrand.transformed(points[row])
        _, scores[row], entries = integrand.rows.expand(inner)
        modes[row], curvatures[row] = inner[integrand.effects], entries[integrand.rows.pattern.diagonal]
        least[row] = LEAST_PRECISION / (integrand.transform(points[row]) ** 2).sum(axis=1)
    precisions = np.maximum(curvatures, least)
    ahead, behind = np.split(np.log(precisions[1:] / precisions[0]), 2)
    is_erratic = (np.abs(ahead + behind) > MOST_BEND).any(axis=0) | (curvatures < least).any(axis=0)
    precisions = np.where(is_erratic, np.nanmean(precisions, axis=0), precisions)
    return np.log(precisions) / 2, modes + scores / precisions


def whiten_with_a_process(density: MarginalDensity, preconditioner: Preconditioner, points: np.ndarray) -> Whitened:
    """As `whiten_with_effects`, from the joint vectors at the modes of its stencil, which are NaN if there is none."""
    marginal, integrand = density.marginal, density.marginal.integrand
    assert isinstance(integrand, CovarianceIntegrand)
    size, count, others = len(preconditioner.centre), len(integrand.effects), marginal.others
    log_scales, targets = _observations(integrand, points)
    inner, lower = integrand.transformed(points[0]), integrand.transform(points[0])
    # In the order of its pivots, M turns least.
    order = lapack.dpstrf(lower @ lower.T, 0.0, lower=True)[1] - 1
    effects = integrand.effects[order]
    log_scale, target = Affine.through(log_scales[:, order]), Affine.through(targets[:, order])
    first, second = np.triu_indices(count)
    covariance = integrand.covariances[0].function.select(packed_position(order[first], order[second], count))
    triangle, diagonal = first * count + second, np.arange(count) * (count + 1)
    identity, ones = np.eye(count).ravel(), np.ones(count)
    halved = np.tri(count).T.ravel() - identity / 2
    rows_density = native_density(integrand.inner, inner)
    middle = preconditioner.backward(np.zeros(size))
    nudge = marginal.joined(middle)[others] - middle
    prior_density = native_density(density.priors, middle)

    def given(z: Any, theta: Any) -> _Given:
        point = np.zeros(len(inner), like=z)
        point[others] = theta + nudge
        entries, pullback = linearised(covariance, point.copy())
        scales = np.exp(log_scale.at(z))
        observed = scales * target.at(z)
        products = matrices.outer(scales, scales)
        scaled = np.zeros(count**2, like=z)
        np.add.at(scaled, triangle, entries)
        scaled = scaled * products
        lower = matrices.cholesky(scaled + identity)
        inverse = matrices.inverse_from(lower)
        root = matrices.cholesky(identity - inverse)
        log_determinant = (2 * np.log(lower[diagonal]) + 0 * np.log(root[diagonal])).sum()
        weights = matrices.symmetric_times(inverse, observed)
        return _Given(point, scales, observed, weights, products, scaled, inverse, root, log_determinant, pullback)

    def log_density(both: Any) -> tuple[Any, Any]:
        z, e = both[:size], both[size:]
        theta, log_volume, through_transform = preconditioner.linearised(z)
        point, scales, observed, weights, products, scaled, inverse, root, log_determinant, pullback = given(z, theta)
        residuals = weights - matrices.lower_times(root, e)
        x = (observed - residuals) / scales
        np.add.at(point, effects, x)
        value, gradient = rows_density(point)
        prior_value, prior_gradient = prior_density(theta)
        value += (residuals @ residuals - observed @ weights - log_determinant - e @ e) / 2

        by_u = gradient[effects] / scales - residuals
        by_e = matrices.lower_times(root, by_u, transposed=True)
        solved = matrices.symmetric_times(inverse, by_u)
        by_observed = residuals - weights + by_u - solved
        # Through M, 2 dF/dB = N (P + P') N', with N = B^-1 M^-T, and P the lower triangle of M' dF/dM, halved.
        whole = inverse * halved
        np.add.at(whole, second * count + first, whole[triangle])
        spread = matrices.over_upper(whole, root)
        turned = matrices.times_lower(spread, matrices.outer(by_e, e) * halved)
        by_matrix = matrices.plus_products(-inverse, spread, turned)
        by_matrix = matrices.plus_products(by_matrix, solved + weights / 2, weights)
        by_log_scale = by_observed * observed - gradient[effects] * x
        by_log_scale += matrices.symmetric_times(by_matrix * scaled, ones)
        by_theta = (gradient + pullback((by_matrix * products * halved)[triangle]))[others] + prior_gradient
        by_z = by_log_scale @ log_scale.jacobian + (by_observed * scales) @ target.jacobian
        by_z += through_transform(by_theta)
        return value + prior_value + log_volume, np.concatenate([by_z, by_e - e])

    def with_v(point: np.ndarray) -> tuple[np.ndarray]:
        point[integrand.effects] = blas.dtrsv(integrand.transform(point), point[integrand.effects], lower=True)
        return (point,)

    whitened = in_python(with_v, len(inner), [inner.shape])

    def backward(both: Any) -> Any:
        theta = preconditioner.backward(both[:size])
        at = given(both[:size], theta)
        u = at.observed - at.weights + matrices.lower_times(at.root, both[size:])
        np.add.at(at.point, effects, u / at.scales)
        return declared_vector(density, theta, *whitened(at.point))

    return Whitened(size + count, log_density, backward, n_effects=count)
