"""A change of variables that makes a posterior standard normal if it is a product of densities along some axes.

It is for importance sampling, which needs no gradient. So unlike `maps.remove_skew` it is a table, and follows a factor
of any shape: one with a cliff, a very long tail or several peaks.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import integrate, linalg, special

from mapfit.hessian.transforms import EXTREME
from mapfit.posterior.importance import AtPoints
from mapfit.posterior.maps import PAIR_SCALE, curvature
from mapfit.posterior.whitening import Whitened

# Independent axes come from so many Hessians, differenced over this step, by so many rotations.
HESSIANS, NEARBY, TURNS = 16, 0.01, 100
# Their points are drawn in, up to so many times, until the density there is as high as at a normal's typical draw.
MOST_HALVINGS = 6
# The density along an axis is taken at these distances, which reach 1,000, and is interpolated at the finer ones.
PLACES, FINE_PLACES = (np.sinh(np.linspace(-9, 9, count)) / 4 for count in (181, 1801))
# Its quantiles are matched to a normal's at these scores. Beyond them the map is straight.
SCORES = np.linspace(-3, 3, 61)
# The density beside an axis may reach where that on it does not. So each factor is this share of a standard normal.
DEFENSIVE_SHARE = 0.02
# The product explains a mode if it gives the mode's log density, relative to the first one's, to within this.
MODE_AGREEMENT = 1.0


@dataclass(frozen=True, eq=False)
class ProductMap:
    """z = sum_j g_j(u_j) `axes`[j], where the broken line g_j takes `SCORES` to `quantiles`[j]."""

    axes: np.ndarray
    quantiles: np.ndarray

    def applied(self, log_density: AtPoints, points: np.ndarray) -> np.ndarray:
        """The log density (m,) of u at `points` (m, n), given that of z."""
        spacing, axis = SCORES[1] - SCORES[0], np.arange(len(self.axes))
        piece = np.clip((points - SCORES[0]) / spacing, 0, len(SCORES) - 2).astype(int)
        slopes = np.diff(self.quantiles) / spacing
        along = self.quantiles[axis, piece] + slopes[axis, piece] * (points - SCORES[piece])
        log_volume = np.linalg.slogdet(self.axes).logabsdet
        return log_density(along @ self.axes) + np.log(slopes)[axis, piece].sum(axis=1) + log_volume


def product_map(posterior: Whitened, log_density: AtPoints, modes: np.ndarray) -> ProductMap | None:
    """The map for the densities along the most nearly independent axes, or None if it misses one of the `modes` (k, n).

    The first mode is at the origin. `log_density` has the posterior's values, which may be quicker without gradients.
    """
    axes = _independent_axes(posterior)
    along = np.linalg.solve(axes.T, modes.T).T
    heights = log_density(modes)
    on_axes = log_density((along[..., None] * axes).reshape(-1, len(axes))).reshape(along.shape)
    if not (np.abs((on_axes - heights[0]).sum(axis=1) - (heights - heights[0])) < MODE_AGREEMENT).all():
        return None
    return ProductMap(axes, np.array([_quantiles(log_density, axis) for axis in axes]))


def _independent_axes(posterior: Whitened) -> np.ndarray:
    """Rows (size, size) along which the posterior is most nearly a product, however alike its factors are.

    Where one Hessian of a product is the identity, the others share their eigenvectors. Their sum at a few points has
    distinct eigenvalues, as each factor is met at other places, and is turned until all are as near to diagonal as
    they come.
    """
    size = posterior.size
    whitening = np.eye(size)
    with suppress(ValueError):  # the centre may be on an edge, with no curvature of its own
        at_centre = curvature(posterior, np.zeros(size), NEARBY * whitening) / NEARBY**2
        whitening = linalg.inv(linalg.cholesky(at_centre, lower=True))
    points = np.random.default_rng(0).normal(scale=PAIR_SCALE, size=(HESSIANS, size)) @ whitening
    least = posterior.log_density(np.zeros(size))[0] - size / 2
    for _ in range(MOST_HALVINGS):  # beyond a cliff the posterior has no mass, and need not be a product
        points[~(posterior.log_density.at_rows(points)[0] > least)] /= 2
    hessians = np.array([curvature(posterior, z, NEARBY * whitening) for z in points])
    hessians = hessians[np.isfinite(hessians).all(axis=(1, 2)) & hessians.any(axis=(1, 2))]
    hessians /= np.linalg.norm(hessians, axis=(1, 2), keepdims=True)
    axes = np.linalg.eigh(hessians.sum(axis=0)).eigenvectors
    for _ in range(TURNS):
        moved = hessians @ axes
        diagonals = (axes * moved).sum(axis=1, keepdims=True)
        axes = linalg.polar((moved * diagonals).sum(axis=0))[0]
    return axes.T @ whitening


def _quantiles(log_density: AtPoints, axis: np.ndarray) -> np.ndarray:
    """Those of the density along an axis, at `SCORES`."""
    values = log_density(PLACES[:, None] * axis)
    values = np.where(np.isfinite(values), values, -EXTREME)
    density = special.softmax(np.interp(FINE_PLACES, PLACES, values))
    below = integrate.cumulative_trapezoid(density, FINE_PLACES, initial=0)
    below = (1 - DEFENSIVE_SHARE) * below / below[-1] + DEFENSIVE_SHARE * special.ndtr(FINE_PLACES)
    return np.interp(special.ndtr(SCORES), below, FINE_PLACES)
