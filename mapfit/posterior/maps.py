"""Optional changes of variables z = f(u), each from a `Whitened` posterior to one that NUTS crosses in fewer steps.

Each adds its exact log Jacobian, so a poor choice costs time and never accuracy. Each returns the posterior that it
was given where it has nothing to offer.
"""

from collections.abc import Callable

import numpy as np
from scipy import integrate, linalg, special

from mapfit.hessian.transforms import EXTREME
from mapfit.posterior.hinges import N_HINGES, designs, hinges, increasing_curve
from mapfit.posterior.whitening import MUCH_WORSE, Unbent, Whitened

type Reparameterisation = Callable[[Whitened], Whitened]

# Only the nearest faces are mapped away. The others stay constraints.
MOST_FACES = 1000
# Below this g, tanh(g) / g is 1 to rounding.
SMALLEST_GAUGE = 1e-8
# Below this g, the derivative of log(tanh(g) / g) cancels, and the first term of its series is exact to 8 digits.
SERIES_GAUGE = 1e-4

# The density along an axis is taken at these distances to either side, and is interpolated at so many points a gap.
DISTANCES = np.sinh(np.linspace(0, 4, 25))
REFINEMENT = 8
# Its quantiles are matched to a normal's at these scores.
SCORES = np.linspace(-3, 3, 25)
# The steep side is compressed at most 10-fold.
LEAST_SLOPE = 0.1
# If no curve is this many times as steep in one place as in another, the longer steps do not pay for the arithmetic.
LEAST_SKEW = 1.5
# The axes are found from this many pairs of opposite points, which tell only about a dozen axes apart.
PAIRS = 96
MOST_SKEWED_AXES = 12
# The points have this standard deviation, at which few are outside the support.
PAIR_SCALE = 0.7

# A scale whose logarithm has a smaller standard deviation than this, as a sigma from 50 rows has, makes no funnel.
LEAST_SPREAD = 0.1
# Precisions are measured this many standard deviations to either side, and count if one is this many times the other.
FUNNEL_REACH, LEAST_FUNNEL = 1.5, 1.6
# Each scale costs six gradients for each other coordinate, and each step of the sampler one more product.
MOST_FUNNELS = 4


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


def remove_funnels(posterior: Whitened, log_scales: np.ndarray) -> Whitened:
    """Let the other coordinates widen and narrow with each scale, as a mean does with the sigma of a small sample.

    Row j of `log_scales` (k, size) gives the change in the logarithm of scale j, which is t in standard deviations.
    Along an axis that leaves every scale alone, the precision is taken as a prior's share p and the data's:

        h(t) = p + (1 - p) exp(-rate t),    and the coordinate is divided by its square root.
    """
    spreads = np.linalg.norm(log_scales, axis=1)
    vague = np.flatnonzero(spreads > LEAST_SPREAD)
    if not 0 < len(vague) <= MOST_FUNNELS or len(log_scales) == posterior.size:
        return posterior
    measures = log_scales / spreads[:, None]
    others, moves = linalg.null_space(measures).T, np.linalg.pinv(measures).T
    for j in vague:
        curvatures = np.array([curvature(posterior, t * moves[j], others) for t in (-FUNNEL_REACH, 0, FUNNEL_REACH)])
        if not np.isfinite(curvatures).all():
            continue
        turn = np.linalg.eigh(curvatures[0] - curvatures[2]).eigenvectors
        below, middle, above = ((curvatures @ turn) * turn).sum(axis=1)
        least, most = np.minimum(below, above), np.maximum(below, above)
        kept = (least > 0) & (least < middle) & (middle < most) & (most > LEAST_FUNNEL * least)
        if not kept.any():
            continue
        # h is 1 at the middle, and passes through the other two if a p above zero allows that.
        below, above = below[kept] / middle[kept], above[kept] / middle[kept]
        excess = np.maximum(below * above - 1, 0)
        shares = excess / (excess + (below - 1) * (1 - above))
        rates = np.log((below - shares) / (above - shares)) / (2 * FUNNEL_REACH)
        mapped = _with_funnel(posterior, measures[j], turn.T[kept] @ others, shares, rates)
        if mapped.non_normality <= MUCH_WORSE * posterior.non_normality:
            posterior = mapped
    return posterior


def curvature(posterior: Whitened, z: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Minus the Hessian (k, k) along `axes` (k, size), from the gradients a unit step to either side."""
    _, gradients = posterior.log_density.at_rows(np.vstack([z - axes, z + axes]))
    differences = np.subtract(*np.split(gradients, 2)) @ axes.T
    return (differences + differences.T) / 4


def _with_funnel(
    posterior: Whitened, measure: np.ndarray, axes: np.ndarray, shares: np.ndarray, rates: np.ndarray
) -> Whitened:
    """One map of `remove_funnels`, with t = measure @ u. The orthonormal `axes` (k, size) leave t as it is."""
    inner = posterior.log_density

    def mapped(u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        along = axes @ u
        factors = 1 / np.sqrt(shares + (1 - shares) * np.exp(-rates * (u @ measure)))
        return u + (along * (factors - 1)) @ axes, along, factors

    def log_density(u: np.ndarray) -> tuple[float, np.ndarray]:
        z, along, factors = mapped(u)
        value, gradient = inner(z)
        by_axis = axes @ gradient
        by_t = ((by_axis * along * factors + 1) * (1 - shares * factors * factors)) @ rates / 2
        return value + np.log(factors).sum(), gradient + (by_axis * (factors - 1)) @ axes + by_t * measure

    return _bent(posterior, log_density, lambda u: mapped(u)[0])


def _bent(posterior: Whitened, log_density: Callable, to_z: Callable[[np.ndarray], np.ndarray]) -> Whitened:
    """The posterior with this `log_density` in u, which remembers the way back to its coordinates before any bend."""
    first, onwards = posterior.unbent or Unbent(posterior, lambda z: z)
    unbent = Unbent(first, lambda u: onwards(to_z(u)))
    return Whitened(
        posterior.size, log_density, lambda u: posterior.backward(to_z(u)), posterior.constrained, unbent=unbent
    )


def remove_skew(posterior: Whitened) -> Whitened:
    """Make the posterior nearly normal along each of a few orthogonal axes, by a curve z = g(u) of `hinges` on each.

    A skewed posterior has a steep side, which limits the step size, and a long one, which short steps cross slowly.
    g takes a normal's quantiles to those of the density along the axis. Its slope is positive, so it is one to one.
    """
    axes = _skewed_axes(posterior)
    curves = np.array([increasing_curve(SCORES, _quantiles(posterior, axis), LEAST_SLOPE) for axis in axes])
    slopes = curves.reshape(-1, N_HINGES) @ designs(SCORES)[1].T
    skewed = slopes.max(axis=1) > LEAST_SKEW * slopes.min(axis=1)
    if not skewed.any():
        return posterior
    mapped = _with_curves(posterior, axes[skewed], curves[skewed])
    # The density along a line may say little about that beside it.
    return posterior if mapped.non_normality > MUCH_WORSE * posterior.non_normality else mapped


def _skewed_axes(posterior: Whitened) -> np.ndarray:
    """Orthonormal rows: the principal axes of the even part of the gradient, which a normal does not have.

    Random effects are held at their modes. They are too many to search, and it is their scales that are skewed.
    """
    size = posterior.size - posterior.n_effects
    beside_effects = ((0, 0), (0, posterior.n_effects))
    points = np.pad(np.random.default_rng(0).normal(scale=PAIR_SCALE, size=(PAIRS, size)), beside_effects)
    values, gradients = posterior.log_density.at_rows(np.vstack([points, -points]))
    even = gradients[:PAIRS, :size] + gradients[PAIRS:, :size]
    even = even[np.isfinite(values[:PAIRS] + values[PAIRS:] + even.sum(axis=1))]
    if len(even) <= MOST_SKEWED_AXES or not size:
        return np.zeros((0, posterior.size))
    return np.pad(np.linalg.svd(even - even.mean(axis=0), full_matrices=False).Vh[:MOST_SKEWED_AXES], beside_effects)


def _quantiles(posterior: Whitened, axis: np.ndarray) -> np.ndarray:
    """Those of the density along an axis, at `SCORES`. It is not let rise again, as it would towards another mode."""
    sides = []
    for sign in (-1, 1):
        values, _ = posterior.log_density.at_rows(sign * DISTANCES[:, None] * axis)
        values = np.maximum(np.nan_to_num(values - values[0], nan=-np.inf), -EXTREME)
        top = values[: 1 + np.argmin(np.append(np.diff(values), -1) > 0)]
        sides.append(np.append(top[:-1], np.minimum.accumulate(values[len(top) - 1 :])))
    places = np.append(-DISTANCES[:0:-1], DISTANCES)
    fine = np.interp(np.arange(0, len(places) - 1, 1 / REFINEMENT), np.arange(len(places)), places)
    density = special.softmax(np.interp(fine, places, np.append(sides[0][:0:-1], sides[1])))
    below = integrate.cumulative_trapezoid(density, fine, initial=0)
    return np.interp(special.ndtr(SCORES) * below[-1], below, fine)


def _with_curves(posterior: Whitened, axes: np.ndarray, curves: np.ndarray) -> Whitened:
    """The map of `remove_skew`, for orthonormal `axes` (k, size) and the coefficients of their `curves`."""
    inner = posterior.log_density
    by_axis = np.hstack([np.diag(coefficients) for coefficients in curves.T])

    def mapped(u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        along = axes @ u
        value, slope, bend = (by_axis @ x for x in hinges(along))
        return u + (value - along) @ axes, slope, bend

    def log_density(u: np.ndarray) -> tuple[float, np.ndarray]:
        z, slope, bend = mapped(u)
        value, gradient = inner(z)
        return value + np.log(slope).sum(), gradient + ((slope - 1) * (axes @ gradient) + bend / slope) @ axes

    return _bent(posterior, log_density, lambda u: mapped(u)[0])
