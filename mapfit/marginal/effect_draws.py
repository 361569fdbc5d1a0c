"""Evenly spread values of the random effects given the data, for averaging over them. They move smoothly with theta."""

import numpy as np
from scipy import special

from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.quadrature import Quadrature, normal_rule

# Each effect takes so many quantiles, which give the mean of a bounded function of it to about three digits.
QUANTILES = 200
# The distribution of an independent effect is read from so many nodes.
GRID_NODES = 200


def effect_draws(density: MarginalDensity, theta: np.ndarray) -> np.ndarray:
    """Vectors of the joint problem, (`QUANTILES`, its size), as a Latin hypercube. They are NaN if there is no mode.

    Independent effects have their exact distribution, and any others the normal one of Laplace's approximation.
    """
    problem, marginal = density.problem, density.marginal
    integrand, mode = marginal.integrand, marginal.mode(theta)
    if mode is None:
        return np.full((QUANTILES, problem.joint.layout.size), np.nan)
    levels = np.tile((np.arange(QUANTILES)[:, None] + 0.5) / QUANTILES, len(integrand.effects))
    levels = np.random.default_rng(0).permuted(levels, axis=0)
    stars = integrand.stars
    if stars is not None and stars.levels == 1:
        rule = Quadrature(stars, mode.point, mode.factor, integrand.expand(mode.point)[2], GRID_NODES)
        shares = special.softmax(rule.by_outer[:, :-1], axis=0)
        nodes = normal_rule(GRID_NODES)[0]
        below = shares.cumsum(axis=0) - shares / 2
        moves = rule.scales * np.transpose([np.interp(x, cdf, nodes) for x, cdf in zip(levels.T, below.T, strict=True)])
    else:
        moves = mode.factor.deviates(special.ndtri(levels).T).T
    points = np.tile(mode.point, (QUANTILES, 1))
    points[:, integrand.effects] += moves
    draws = np.tile(problem.joint_vector(theta), (QUANTILES, 1))
    for name, latent in density.latents.items():
        draws[:, problem.joint.layout.columns[name].ravel()] = [latent.function.values(point) for point in points]
    return draws
