"""A posterior with several modes, laid on top of one another so that NUTS meets only one.

Mode k has the affine map T_k(z) = centre_k + cov_factor_k @ z. With any weights r_k(x) that sum to 1 at each x, let

    q(k, z) = p(T_k(z)) r_k(T_k(z)) |det cov_factor_k|

If (k, z) is drawn from q, then T_k(z) has exactly the density p. So NUTS draws z from the sum of q over k, and k is
then drawn given z. This is the Warp-U transformation of Wang, Jones and Meng (2022, Warp bridge sampling). Here r_k is
mode k's share in a mixture of t densities, which makes each term of the sum close to a standard normal.
"""

import math
from collections.abc import Sequence

import numpy as np

from mapfit.posterior.modes import Mode
from mapfit.posterior.whitening import Preconditioner, Whitened, whiten
from mapfit.target import Target

# With normal weights, a wide mode would claim the long tail of a narrow one, where its own chains never go.
DEGREES_OF_FREEDOM = 8.0


def superposed(target: Target, modes: Sequence[Mode], random: np.random.Generator) -> Whitened:
    """The posterior of a target without random effects. Its `backward` draws the mode with `random`."""
    transform = modes[0].shape.transform
    size = transform.size
    in_x = whiten(target, Preconditioner(transform, np.zeros(size), np.eye(size), dense=False))
    centres = np.array([mode.shape.centre for mode in modes])
    factors = np.array([mode.shape.cov_factor for mode in modes])
    inverses = np.linalg.inv(factors)
    heights = np.array([mode.height for mode in modes])
    log_volumes = np.array([mode.log_volume for mode in modes])
    power = (DEGREES_OF_FREEDOM + size) / 2

    def terms(z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each mode: log q(k, z), its gradient in z, and T_k(z)."""
        points = centres + factors @ z
        values, gradients = map(np.array, zip(*map(in_x.log_density, points), strict=True))
        # The first axis is the point's mode, and the second is the mode that it is measured from.
        standard = np.einsum("jab,kjb->kja", inverses, points[:, None] - centres)
        spreads = DEGREES_OF_FREEDOM + (standard * standard).sum(axis=2)
        log_kernels = heights - power * np.log(spreads)
        log_weights = log_kernels - np.logaddexp.reduce(log_kernels, axis=1, keepdims=True)
        by_spread = (np.exp(log_weights) - np.eye(len(modes))) * 2 * power / spreads
        gradients += np.einsum("kja,jab->kb", by_spread[..., None] * standard, inverses)
        values += log_weights.diagonal() + log_volumes
        gradients = np.einsum("ka,kab->kb", gradients, factors)
        possible = np.isfinite(values + gradients.sum(axis=1))
        return np.where(possible, values, -math.inf), np.where(possible[:, None], gradients, 0.0), points

    def log_density(z: np.ndarray) -> tuple[float, np.ndarray]:
        values, gradients, _ = terms(z)
        total = float(np.logaddexp.reduce(values))
        return total, np.exp(values - total) @ gradients

    def backward(z: np.ndarray) -> np.ndarray:
        values, _, points = terms(z)
        return transform.backward(points[np.argmax(values + random.gumbel(size=len(values)))])

    return Whitened(size, log_density, backward, in_x.constrained)
