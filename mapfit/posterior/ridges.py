"""A change of variables that straightens a curved ridge, learned from draws that have crossed it slowly.

Where the data fix one combination of the parameters and little else, as omega / (1 - alpha - beta) of a GARCH, the
posterior is a thin ridge. It bends in the sampler's coordinates, so no one covariance fits it: steps must be short, and
turn back early. With t the position along the ridge, and v the other coordinates, the sampler moves u and w in

    t = g(u),    v = mean(u) + R @ (spread(u) * w)

The Jacobian is triangular, so a poor fit costs time and never accuracy. Each function of u is a regression on `hinges`.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from mapfit.posterior.hinges import designs, hinges, increasing_curve
from mapfit.posterior.whitening import Whitened

# The ridge is sought along so many of the parameters that mixed most slowly.
CANDIDATES = 4
# g is inverted on this grid, which no draw passes.
GRID = np.linspace(-12, 12, 2401)
# R turns w to the principal axes of v if there are this many draws for each coordinate, and else the identity.
DRAWS_FOR_CORRELATIONS = 100
# g rises at least this steeply, in standard deviations of t, so that it is one to one.
LEAST_SLOPE = 0.02
# Scoring steps for the logarithm of the spread, and the most that one may change it. They converge in about three.
SCORING_STEPS = 5
LONGEST_SCORING_STEP = 1.0


class _Ridge(NamedTuple):
    """z is (t, v) reflected in the plane with the unit `normal`. `rotation` is R, or None for the identity.

    `rise` (B,) and `mean` (size - 1, B) multiply the B `hinges`, and `log_spread` (size - 1, B) their slopes, so that
    it levels off. `fit` is the mean log density of the draws, if u and w were standard normal.
    """

    normal: np.ndarray
    rise: np.ndarray
    mean: np.ndarray
    log_spread: np.ndarray
    rotation: np.ndarray | None
    fit: float


def straightened(posterior: Whitened, z: np.ndarray, slowest: np.ndarray) -> Whitened:
    """The posterior along its ridge, from draws `z` (m, size) and those of some parameters (m, k), `slowest` first."""
    ridge = max((_fitted(z, along) for along in slowest.T[:CANDIDATES]), key=lambda ridge: ridge.fit)
    inner = posterior.log_density

    def backward(both: np.ndarray) -> np.ndarray:
        return posterior.backward(mapped(both)[0])

    def mapped(both: np.ndarray) -> tuple[np.ndarray, ...]:
        curves, slopes, bends = hinges(both[:1])
        log_spread = ridge.log_spread @ slopes
        spread = np.exp(log_spread)
        scatter = spread * both[1:] if ridge.rotation is None else ridge.rotation @ (spread * both[1:])
        point = _reflected(ridge.normal, np.hstack([ridge.rise @ curves, ridge.mean @ curves + scatter]))
        return point, slopes, bends, log_spread, spread

    def log_density(both: np.ndarray) -> tuple[float, np.ndarray]:
        point, slopes, bends, log_spread, spread = mapped(both)
        value, gradient = inner(point)
        gradient = _reflected(ridge.normal, gradient)
        by_v = gradient[1:]
        by_w = spread * (by_v if ridge.rotation is None else by_v @ ridge.rotation)
        steepness = ridge.rise @ slopes
        by_bends = ridge.rise / steepness + (by_w * both[1:] + 1) @ ridge.log_spread
        by_u = gradient[0] * steepness + by_v @ ridge.mean @ slopes + by_bends @ bends
        return value + np.log(steepness) + log_spread.sum(), np.hstack([by_u, by_w])

    return Whitened(posterior.size, log_density, backward, posterior.constrained)


def _reflected(normal: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x - 2 * (x @ normal) * normal


def _fitted(z: np.ndarray, along: np.ndarray) -> _Ridge:
    """The ridge whose t is the linear function of z that best follows the ranks of `along` (m,)."""
    count, size = z.shape
    direction = np.linalg.lstsq(z - z.mean(axis=0), _normal_scores(along))[0]
    direction /= np.linalg.norm(direction)
    normal = direction + np.copysign(np.eye(1, size)[0], direction[0])
    normal /= np.linalg.norm(normal)
    turned = z - 2 * np.outer(z @ normal, normal)
    t, v = turned[:, 0], turned[:, 1:]

    rise = increasing_curve(_normal_scores(t), t, LEAST_SLOPE * t.std())
    u = np.interp(t, designs(GRID)[0] @ rise, GRID)
    curves, slopes, _ = designs(u)
    mean = np.linalg.pinv(curves) @ v
    scatter = v - curves @ mean
    rotation = None
    if count >= DRAWS_FOR_CORRELATIONS * size:
        rotation = np.linalg.eigh(scatter.T @ scatter).eigenvectors
        scatter = scatter @ rotation
    # Fisher scoring for the normal likelihood, in which the squares are a gamma regression.
    squares = scatter * scatter
    regression = np.linalg.pinv(slopes)
    log_spread = np.outer(regression.sum(axis=1), np.log(squares.mean(axis=0)) / 2)
    for _ in range(SCORING_STEPS):
        step = regression @ (squares * np.exp(-2 * slopes @ log_spread) - 1) / 2
        log_spread += step / np.maximum(np.abs(slopes @ step).max(axis=0) / LONGEST_SCORING_STEP, 1)
    at_draws = slopes @ log_spread
    misfit = (u * u / 2 + np.log(slopes @ rise)).sum() + (at_draws + squares * np.exp(-2 * at_draws) / 2).sum()
    return _Ridge(normal, rise, mean.T, log_spread.T, rotation, -misfit / count)


def _normal_scores(x: np.ndarray) -> np.ndarray:
    return special.ndtri((np.argsort(np.argsort(x)) + 0.5) / len(x))
