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
# The density along an axis is taken at these distances from each mode, which reach 1,000, and is interpolated at so
# many points a gap.
DISTANCES, REFINEMENT = np.sinh(np.linspace(-9, 9, 181)) / 4, 4
# Its quantiles are matched to a normal's up to this score. Beyond, the map is straight.
LAST_SCORE = 3.0
# A gap with less than this share of the mass is joined to its neighbours.
NO_MASS = 1e-9
# The density beside an axis may reach where that on it does not. So each factor is this share of a standard normal.
DEFENSIVE_SHARE = 0.02
# The product explains a mode if it gives the mode's log density, relative to the first one's, to within this.
MODE_AGREEMENT = 1.0


@dataclass(frozen=True, eq=False)
class ProductMap:
    """z = sum_j g_j(u_j) `axes`[j]. The broken line g_j takes the scores in `tables`[j] to the quantiles there."""

    axes: np.ndarray
    tables: list[tuple[np.ndarray, np.ndarray]]

    def applied(self, log_density: AtPoints, points: np.ndarray) -> np.ndarray:
        """The log density (m,) of u at `points` (m, n), given that of z."""
        along, log_volume = [], np.linalg.slogdet(self.axes).logabsdet
        for u, (scores, quantiles) in zip(points.T, self.tables, strict=True):
            piece = np.searchsorted(scores[1:-1], u)
            slope = (np.diff(quantiles) / np.diff(scores))[piece]
            along.append(quantiles[piece] + slope * (u - scores[piece]))
            log_volume = log_volume + np.log(slope)
        return log_density(np.column_stack(along) @ self.axes) + log_volume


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
    return ProductMap(axes, [_table(log_density, axis, peaks) for axis, peaks in zip(axes, along.T, strict=True)])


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


def _table(log_density: AtPoints, axis: np.ndarray, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Increasing normal scores, and the quantiles there of the density along an axis, which has these `peaks`."""
    places = np.unique(np.unique(peaks.round())[:, None] + DISTANCES)
    values = log_density(places[:, None] * axis)
    values = np.where(np.isfinite(values), values, -EXTREME)
    fine = np.interp(np.arange(0, len(places) - 1, 1 / REFINEMENT), np.arange(len(places)), places)
    below = integrate.cumulative_trapezoid(special.softmax(np.interp(fine, places, values)), fine, initial=0)
    below = (1 - DEFENSIVE_SHARE) * below / below[-1] + DEFENSIVE_SHARE * special.ndtr(fine)
    scores = special.ndtri(below)
    kept = (np.abs(scores) < LAST_SCORE) & (np.diff(below, prepend=0) + np.diff(below, append=1) > NO_MASS)
    # The piece that crosses a valley with no mass must still have a width.
    return scores[kept] + NO_MASS * np.arange(kept.sum()), fine[kept]
