"""The quadratic model of an objective at a point, in coordinates that have no units."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mapfit.optimize.objective import Evaluation

# Entries of a Hessian carry errors near 1e-16, so a scaled eigenvalue below this has fewer than eight
# digits. It is computed again, along its own direction.
ILL_CONDITIONED = 1e-7
# Even then, this much is what rounding leaves of an exactly flat direction.
NO_CURVATURE = 1e-24
# And this share of the largest slope is what rounding leaves of the slope along one.
NO_SLOPE = 1e-9
# A negative eigenvalue smaller than this is rounding, not a saddle.
SADDLE = 1e-9
# Beside one as large as this, the digits of the small eigenvalues do not matter to the step.
STEEP_SADDLE = 1e-3
# A damped step among many coordinates is sought in a Krylov space of this size. That costs matrix-vector
# products, where a full eigendecomposition costs as much as thirty factorisations.
KRYLOV_SIZE = 30
# Scaled entries are cut to this, so that their squares are finite.
LARGEST_ENTRY = 1e150


class Spectrum(NamedTuple):
    """Eigenvalues, their eigenvectors, and the gradient along each."""

    values: np.ndarray
    vectors: np.ndarray
    slopes: np.ndarray


def is_concave(hessian: np.ndarray) -> bool:
    return not lapack.dpotrf(-hessian, lower=True)[1]


class Quadratic:
    """``value + gradient'step - step'A step / 2``, where A is minus the Hessian.

    `along` gives the Hessian in a basis. Coordinates are multiplied by `scale`, to give A a unit diagonal.
    Newton's step is `newton` in those and `full_step` in the original ones. `decrement` is its squared
    length in standard errors, and twice the gain it promises.
    """

    def __init__(self, at: Evaluation, along: Callable[[np.ndarray], np.ndarray]) -> None:
        self._along = along
        scale, unused = np.sqrt(np.abs(at.hessian.diagonal())), []
        if not scale.all():
            unused = np.flatnonzero((at.gradient == 0) & ~at.hessian.any(axis=0)).tolist()
            scale = np.where(scale > 0, scale, np.where(at.gradient != 0, np.abs(at.gradient), 1.0))
        self.scale, self.gradient = scale, at.gradient / scale
        self.matrix = at.hessian / -scale / scale[:, None]
        if unused:  # any curvature keeps these still, and lets the rest be factored
            self.matrix[unused, unused] = 1.0
        factor, failed = lapack.dpotrf(self.matrix, lower=True)
        well_posed = not failed and lapack.dpocon(factor, 1.0, "L")[0] > ILL_CONDITIONED
        self._factor = factor if well_posed else None
        if well_posed:
            self.newton = lapack.dpotrs(factor, self.gradient, lower=True)[0]
            self.concave, self.saddle = not unused, False
        else:
            values, vectors, slopes = self._spectrum
            self.newton = vectors @ (slopes / np.maximum(np.abs(values), NO_CURVATURE))
            self.concave, self.saddle = not unused and values.min() > NO_CURVATURE, values.min() < -SADDLE
        self.full_step = self.newton / scale
        self.decrement = float(self.newton @ self.gradient)

    @cached_property
    def cov_factor(self) -> np.ndarray:
        """R with R R' the inverse of A, in the original coordinates. Only a concave model has one."""
        if self._factor is not None:
            return lapack.dtrtri(self._factor, lower=True)[0].T / self.scale[:, None]
        values, vectors, _ = self._spectrum
        return vectors / np.sqrt(values) / self.scale[:, None]

    def gain(self, step: np.ndarray) -> float:
        scaled = step * self.scale
        return float(scaled @ self.gradient - scaled @ self.matrix @ scaled / 2)

    def step(self, radius: float) -> tuple[np.ndarray, float, float]:
        """The best step within a scaled radius, its scaled length, and the gain it promises."""
        length = math.sqrt(self.newton @ self.newton)
        if not self.saddle and length <= radius:
            return self.full_step, length, self.decrement / 2
        values, vectors, slopes = self._spectrum
        if math.isinf(radius):  # a saddle has no step of its own, so the gradient suggests one
            radius = max(min(length, 10 * np.abs(slopes).max()), 1.0)
        if not self.saddle:
            values = np.maximum(np.abs(values), NO_CURVATURE)
        moves, length = _damped(slopes, values - min(values.min(), 0.0), radius)
        if self.saddle and length < 0.95 * radius:
            # The gradient says nothing about the way off the saddle, so take it by the curvature.
            steepest = values.argmin()
            moves[steepest] += math.copysign(radius * math.sqrt(1 - (length / radius) ** 2), moves[steepest])
        gain = float(moves @ slopes - values @ moves**2 / 2)
        return vectors @ moves / self.scale, math.sqrt(moves @ moves), gain

    @cached_property
    def _spectrum(self) -> Spectrum:
        matrix = self.matrix
        if not np.abs(matrix).max() < LARGEST_ENTRY:
            matrix = np.clip(np.nan_to_num(matrix), -LARGEST_ENTRY, LARGEST_ENTRY)
        if len(matrix) > 4 * KRYLOV_SIZE and self.gradient.any():
            basis = _krylov(matrix, self.gradient, [] if self._factor is None else [self.newton])
            values, vectors = np.linalg.eigh(basis @ matrix @ basis.T)
            if self._factor is not None or values[0] < -STEEP_SADDLE:
                return Spectrum(values, basis.T @ vectors, basis @ self.gradient @ vectors)
        values, vectors = np.linalg.eigh(matrix)
        if -STEEP_SADDLE < values[0] < ILL_CONDITIONED:
            return self._refined(values, vectors)
        return Spectrum(values, vectors, self.gradient @ vectors)

    def _refined(self, values: np.ndarray, vectors: np.ndarray) -> Spectrum:
        """Compute the small eigenvalues again, and then those that are small among them."""
        threshold = ILL_CONDITIONED
        for _ in range(2):
            if not (weak := np.abs(values) < threshold).any():
                break
            again = -self._along(vectors[:, weak] / self.scale[:, None])
            if not np.isfinite(again).all():
                break
            values[weak], rotation = np.linalg.eigh(again)
            vectors[:, weak] = vectors[:, weak] @ rotation
            threshold = ILL_CONDITIONED * np.abs(values[weak]).max()
        slopes = self.gradient @ vectors
        idle = (np.abs(values) <= NO_CURVATURE) & (np.abs(slopes) < NO_SLOPE * (1 + np.abs(slopes).max()))
        return Spectrum(values, vectors, np.where(idle, 0.0, slopes))


def _damped(slopes: np.ndarray, curvatures: np.ndarray, radius: float) -> tuple[np.ndarray, float]:
    """``slopes / (curvatures + damping)`` for the least damping that keeps it about within `radius`."""
    # Newton's method on 1 / length, which is nearly linear in the damping, rises to its root.
    damping = max((np.abs(slopes) / radius - curvatures).max(), NO_CURVATURE)
    for _ in range(30):
        moves = slopes / (curvatures + damping)
        length = math.sqrt(moves @ moves)
        if not length > 1.05 * radius:
            break
        damping += (length / radius - 1) / ((moves / length) ** 2 / (curvatures + damping)).sum()
    return moves, length


def _krylov(matrix: np.ndarray, vector: np.ndarray, extra: list[np.ndarray]) -> np.ndarray:
    """Orthonormal rows that span `extra` and the first powers of the matrix times a vector."""
    basis = np.empty((0, len(vector)))
    for _ in range(KRYLOV_SIZE):
        vector = vector - basis @ vector @ basis
        if not (length := np.linalg.norm(vector)) > 0:
            break
        basis = np.vstack([basis, vector / length])
        vector = matrix @ basis[-1]
    return np.linalg.qr(np.vstack([basis, *extra]).T)[0].T
