"""A posterior with several modes, laid on top of one another so that NUTS meets only one.

Mode k has the affine map T_k(z) = centre_k + cov_factor_k @ z. With any weights r_k(x) that sum to 1 at each x, let

    q(k, z) = p(T_k(z)) r_k(T_k(z)) |det cov_factor_k|

If (k, z) is drawn from q, then T_k(z) has exactly the density p. So NUTS draws z from the sum of q over k, and k is
then drawn given z. This is the Warp-U transformation of Wang, Jones and Meng (2022, Warp bridge sampling). Here r_k is
mode k's share in a mixture of t densities, which makes each term of the sum close to a standard normal.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from mapfit.graph.backends.recording import times
from mapfit.graph.backends.routines import compiled, in_python
from mapfit.posterior.modes import Mode
from mapfit.posterior.whitening import Whitened, whiten
from mapfit.target import Target

# With normal weights, a wide mode would claim the long tail of a narrow one, where its own chains never go.
DEGREES_OF_FREEDOM = 8.0
# A weight below the exponential of minus this counts for nothing, and the inverse of one could overflow.
LARGEST_LOG_ODDS = 600.0


def superposed(target: Target, modes: Sequence[Mode], random: np.random.Generator) -> Whitened:
    """The posterior of a target without random effects. Its `backward` draws the mode with `random`."""
    transform = modes[0].shape.transform
    size = transform.size
    count = len(modes)
    in_x = whiten(target, replace(modes[0].shape, centre=np.zeros(size), cov_factor=np.eye(size), dense=False))
    centres = np.array([mode.shape.centre for mode in modes])
    factors = np.array([mode.shape.cov_factor for mode in modes])
    inverses = np.linalg.inv(factors)
    heights = np.array([mode.height for mode in modes])
    log_volumes = np.array([mode.log_volume for mode in modes])
    power = (DEGREES_OF_FREEDOM + size) / 2

    # Each pair (k, j) has the point T_k(z) in the coordinates of mode j, which is affine in z. All are flattened.
    gaps = np.einsum("jab,kjb->kja", inverses, centres[:, None] - centres).ravel()
    turns = np.asfortranarray((inverses @ factors[:, None]).reshape(-1, size))
    stacked = factors.reshape(-1, size)
    by_pair, by_mode, by_point = (_sums_of_runs(*shape) for shape in ((count**2, size), (count, count), (count, size)))
    point_of = np.repeat(np.arange(count), count)
    is_own = np.eye(count).ravel()
    own_pairs = np.flatnonzero(is_own)

    def terms(z: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """q(k, z) over its sum for each mode, and the logarithm of that sum with its gradient."""
        points = centres.ravel() + stacked @ z
        evaluations = [in_x.log_density(points[k * size : (k + 1) * size]) for k in range(count)]
        values, gradients = map(np.hstack, zip(*evaluations, strict=True))
        standard = gaps + turns @ z
        spreads = DEGREES_OF_FREEDOM + times(by_pair, standard * standard)
        log_kernels = np.tile(heights, count) - power * np.log(spreads)
        odds = np.exp(np.minimum(log_kernels - log_kernels[own_pairs][point_of], LARGEST_LOG_ODDS))
        totals = times(by_mode, odds)  # 1 / r_k
        values = values + log_volumes - np.log(totals)
        values = np.where(np.isfinite(values + times(by_point, gradients)), values, -math.inf)
        top = values.max()
        shares = np.exp(values - top)
        total = shares.sum()
        shares = shares / total
        by_spread = shares[point_of] * (odds / totals[point_of] - is_own) * 2 * power / spreads
        weights = times(by_point.T, shares)
        gradient = np.where(weights > 0, weights * gradients, 0.0) @ stacked
        return shares, top + np.log(total), gradient + (times(by_pair.T, by_spread) * standard) @ turns

    native = compiled(terms, size, [(count,), (), (size,)])

    def dealt(z: np.ndarray) -> tuple[np.ndarray]:
        k = np.argmax(np.log(native(z)[0]) + random.gumbel(size=count))
        return (centres[k] + factors[k] @ z,)

    deal = in_python(dealt, size, [(size,)])
    return Whitened(size, lambda z: native(z)[1:], lambda z: in_x.backward(deal(z)[0]), in_x.constrained)


def _sums_of_runs(count: int, length: int) -> sparse.csr_array:
    """The matrix that adds up each of `count` runs of `length` consecutive elements."""
    return sparse.csr_array(sparse.kron(sparse.eye_array(count), np.ones((1, length))))
