"""A second change of variables, which takes out the skew that whitening leaves.

A skewed posterior has a steep side, which limits the step size, and a long one, which short steps cross slowly.
Along each of a few orthogonal axes, the whitened coordinate is written as a hyperbola in the sampler's coordinate u:

    u + lean * (hypot(u, BEND) - BEND)

Its slope is between ``1 - lean`` and ``1 + lean``. So the map is one to one, and a tail keeps its kind.
It is an exact change of variables, so a poor guess costs only time.
"""

import math

import numpy as np

from mapfit.posterior.whitening import Whitened

# The hyperbola is close to straight beyond this many standard deviations. From 1.5 to 2.5 did equally well.
BEND = 1.5
# Its two sides are matched to the posterior's this many standard deviations out.
REACH = 2.5
# The steep side is compressed at most 20-fold.
MOST_LEAN = 0.95
# With less lean than this along every axis, the longer steps do not pay for the map's arithmetic.
LEAST_LEAN = 0.2
# The axes are found from pairs of points at this scale, which few walls are within. So few tell only a dozen apart.
PAIRS, PAIR_SCALE, MOST_AXES = 96, 0.7, 12


def straightened(posterior: Whitened) -> Whitened:
    """The same posterior, in coordinates in which it is more nearly symmetric."""
    axes = _skewed_axes(posterior)
    ahead, behind = (np.array([_reach(posterior, side * axis) for axis in axes]) for side in (1, -1))
    lean = (ahead - behind) / (ahead + behind) * REACH / (math.hypot(REACH, BEND) - BEND)
    if np.abs(lean).max(initial=0.0) < LEAST_LEAN:
        return posterior
    return _bent(posterior, axes, np.clip(lean, -MOST_LEAN, MOST_LEAN))


def _skewed_axes(posterior: Whitened) -> np.ndarray:
    """Orthonormal rows: the principal axes of the even part of the gradient, which a normal does not have."""
    points = np.random.default_rng(0).normal(scale=PAIR_SCALE, size=(PAIRS, posterior.size))
    values, gradients = map(np.array, zip(*map(posterior.log_density, np.vstack([points, -points])), strict=True))
    even = gradients[:PAIRS] + gradients[PAIRS:]
    even = even[np.isfinite(values[:PAIRS] + values[PAIRS:] + even.sum(axis=1))]
    if len(even) <= MOST_AXES:
        return np.zeros((0, posterior.size))
    return np.linalg.svd(even - even.mean(axis=0), full_matrices=False).Vh[:MOST_AXES]


def _reach(posterior: Whitened, direction: np.ndarray) -> float:
    """How far out the density has fallen as much as a normal's has at `REACH`, by bisection to about 1%."""
    level, reach = posterior.log_density(0 * direction)[0] - REACH**2 / 2, REACH
    for halving in range(8):
        reach *= 4 ** ((1 if posterior.log_density(reach * direction)[0] > level else -1) / 2**halving)
    return reach


def _bent(posterior: Whitened, axes: np.ndarray, lean: np.ndarray) -> Whitened:
    # NumPy is quicker with an array than with a number.
    inner, bend, ones = posterior.log_density, np.full(len(axes), BEND), np.ones(len(axes))
    leaning, sharpness = axes * lean[:, None], lean * BEND**2

    def whitened(u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        along = axes.dot(u)
        radius = np.hypot(along, bend)
        return u + (radius - bend).dot(leaning), along, radius

    def log_density(u: np.ndarray) -> tuple[float, np.ndarray]:
        z, along, radius = whitened(u)
        (value, gradient), stretched = inner(z), radius + lean * along
        by_axis = (along * leaning.dot(gradient) + sharpness / (radius * stretched)) / radius
        return value + np.log(stretched / radius).dot(ones), gradient + by_axis.dot(axes)

    return Whitened(posterior.size, log_density, lambda u: posterior.backward(whitened(u)[0]), posterior.constrained)
