"""Optional changes of variables z = f(u), each from a `Whitened` posterior to one that NUTS crosses in fewer steps.

Each adds its exact log Jacobian, so a poor choice costs time and never accuracy. Each returns the posterior that it
was given where it has nothing to offer.
"""

import math
from collections.abc import Callable

import numpy as np

from mapfit.hessian.transforms import EXTREME
from mapfit.posterior.whitening import Whitened

type Reparameterisation = Callable[[Whitened], Whitened]

# Only the nearest faces are mapped away. The others stay constraints.
MOST_FACES = 1000
# Below this g, tanh(g) / g is 1 to rounding.
SMALLEST_GAUGE = 1e-8
# Below this g, the derivative of log(tanh(g) / g) cancels, and the first term of its series is exact to 8 digits.
SERIES_GAUGE = 1e-4

# The hyperbola is close to straight beyond this many standard deviations. From 1.5 to 2.5 did equally well.
HYPERBOLA_WIDTH = 1.5
# Its two sides are matched to the posterior's this many standard deviations out.
MATCHED_AT = 2.5
# The distance that matches is found to about 1% by this many bisections of its logarithm.
DISTANCE_BISECTIONS = 8
# The steep side is compressed at most 20-fold.
MOST_SKEW = 0.95
# With less skew than this along every axis, the longer steps do not pay for the map's arithmetic.
LEAST_SKEW = 0.2
# The axes are found from this many pairs of opposite points, which tell only about a dozen axes apart.
PAIRS = 96
MOST_SKEWED_AXES = 12
# The points have this standard deviation, at which few are outside the support.
PAIR_SCALE = 0.7


def remove_faces(posterior: Whitened) -> Whitened:
    """Map all of space onto the polytope that `posterior.faces` enclose, along rays from the origin:

        z = u * tanh(g) / g,    g = max_k k @ u,    det dz/du = (tanh(g) / g) ** (size - 1) * sech(g) ** 2

    g is the polytope's Minkowski functional: the length of u over the distance to the boundary in its direction.
    """
    if posterior.faces is None:
        return posterior
    inner = posterior.log_density
    size = posterior.size
    faces = np.ascontiguousarray(posterior.faces[:MOST_FACES])

    def gauge(lengths: np.ndarray) -> float:
        # With no face ahead the map is the identity, as it is at the smallest g. The largest keeps it finite.
        return np.minimum(np.maximum(lengths.max(), SMALLEST_GAUGE), EXTREME)

    def backward(u: np.ndarray) -> np.ndarray:
        g = gauge(faces @ u)
        return posterior.backward(u * (np.tanh(g) / g))

    def log_density(u: np.ndarray) -> tuple[float, np.ndarray]:
        lengths = faces @ u
        is_ahead = np.where(lengths == lengths.max(), 1.0, 0.0)
        face = is_ahead @ faces / is_ahead.sum()
        g = gauge(lengths)
        tanh = np.tanh(g)
        factor = tanh / g
        value, gradient = inner(u * factor)
        log_volume = (size - 1) * np.log(factor) - 2 * (g + np.log1p(np.exp(-2 * g)))  # less log 4
        log_factor_by_g = np.where(g > SERIES_GAUGE, (1 - tanh * tanh) / tanh - 1 / g, -2 * g / 3)
        by_g = log_factor_by_g * (factor * (gradient @ u) + size - 1) - 2 * tanh
        return value + log_volume, factor * gradient + by_g * face

    return Whitened(size, log_density, backward, constrained=True)


def remove_skew(posterior: Whitened) -> Whitened:
    """Make the posterior more nearly symmetric, by a hyperbola along each of a few orthogonal axes:

        z = u + skew * (hypot(u, HYPERBOLA_WIDTH) - HYPERBOLA_WIDTH)

    A skewed posterior has a steep side, which limits the step size, and a long one, which short steps cross slowly.
    The derivative is between ``1 - skew`` and ``1 + skew``, so the map is one to one, and a tail keeps its kind.
    """
    axes = _skewed_axes(posterior)
    ahead, behind = _matching_distances(posterior, axes), _matching_distances(posterior, -axes)
    rise = math.hypot(MATCHED_AT, HYPERBOLA_WIDTH) - HYPERBOLA_WIDTH
    skew = (ahead - behind) / (ahead + behind) * MATCHED_AT / rise
    if np.abs(skew).max(initial=0.0) < LEAST_SKEW:
        return posterior
    return _with_hyperbolas(posterior, axes, np.clip(skew, -MOST_SKEW, MOST_SKEW))


def _skewed_axes(posterior: Whitened) -> np.ndarray:
    """Orthonormal rows: the principal axes of the even part of the gradient, which a normal does not have."""
    points = np.random.default_rng(0).normal(scale=PAIR_SCALE, size=(PAIRS, posterior.size))
    values, gradients = posterior.log_density.at_rows(np.vstack([points, -points]))
    even = gradients[:PAIRS] + gradients[PAIRS:]
    even = even[np.isfinite(values[:PAIRS] + values[PAIRS:] + even.sum(axis=1))]
    if len(even) <= MOST_SKEWED_AXES:
        return np.zeros((0, posterior.size))
    return np.linalg.svd(even - even.mean(axis=0), full_matrices=False).Vh[:MOST_SKEWED_AXES]


def _matching_distances(posterior: Whitened, directions: np.ndarray) -> np.ndarray:
    """How far out along each row the density has fallen as much as a normal's has at `MATCHED_AT`."""
    level = posterior.log_density(np.zeros(posterior.size))[0] - MATCHED_AT**2 / 2
    distances = np.full(len(directions), MATCHED_AT)
    for halving in range(DISTANCE_BISECTIONS):
        values, _ = posterior.log_density.at_rows(distances[:, None] * directions)
        distances *= 4 ** (np.where(values > level, 1, -1) / 2**halving)
    return distances


def _with_hyperbolas(posterior: Whitened, axes: np.ndarray, skew: np.ndarray) -> Whitened:
    """The map of `remove_skew`, for orthonormal `axes` (k, size) and their `skew` (k,)."""
    inner = posterior.log_density
    skewed_axes = axes * skew[:, None]
    sharpness = skew * HYPERBOLA_WIDTH**2

    def mapped(u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        along = axes @ u
        radius = np.sqrt(along * along + HYPERBOLA_WIDTH**2)
        return u + (radius - HYPERBOLA_WIDTH) @ skewed_axes, along, radius

    def backward(u: np.ndarray) -> np.ndarray:
        return posterior.backward(mapped(u)[0])

    def log_density(u: np.ndarray) -> tuple[float, np.ndarray]:
        z, along, radius = mapped(u)
        value, gradient = inner(z)
        stretched = radius + skew * along  # the derivative along each axis is stretched / radius
        by_axis = (along * (skewed_axes @ gradient) + sharpness / (radius * stretched)) / radius
        return value + np.log(stretched / radius).sum(), gradient + by_axis @ axes

    return Whitened(posterior.size, log_density, backward, posterior.constrained)
