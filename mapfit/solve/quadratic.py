"""The quadratic model of an objective at a point, in coordinates that have no units."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from mapfit.solve.objective import Evaluation

# Entries of a Hessian carry errors near 1e-16, so a scaled eigenvalue below this has fewer than eight
# digits. It is computed again, along its own direction.
ILL_CONDITIONED = 1e-7
# Even then, this much is what rounding leaves of an exactly flat direction.
NO_CURVATURE = 1e-24
# A negative eigenvalue smaller than this is rounding, not a saddle.
SADDLE = 1e-9


class Quadratic:
    """``value + gradient'step - step'A step / 2``, where A is minus the Hessian.

    `along` gives the Hessian in a basis. Coordinates are scaled to give A a unit diagonal.
    """

    def __init__(self, at: Evaluation, along: Callable[[np.ndarray], np.ndarray]) -> None:
        self._along = along
        scale = np.sqrt(np.abs(at.hessian.diagonal()))
        if not scale.all():
            scale = np.where(scale > 0, scale, np.where(at.gradient != 0, np.abs(at.gradient), 1.0))
        self.scale, self.gradient = scale, at.gradient / scale
        self.matrix = at.hessian / -scale / scale[:, None]
        factor, failed = lapack.dpotrf(self.matrix, lower=True)
        well_posed = not failed and lapack.dpocon(factor, 1.0, "L")[0] > ILL_CONDITIONED
        self._factor = factor if well_posed else None
        if well_posed:
            self.newton = lapack.dpotrs(factor, self.gradient, lower=True)[0]
            self.concave, self.saddle = True, False
        else:
            values, vectors, slopes = self.spectrum
            self.concave, self.saddle = values.min() > NO_CURVATURE, values.min() < -SADDLE
            self.newton = vectors @ (slopes / np.maximum(np.abs(values), NO_CURVATURE))
        # The squared length of Newton's step in standard errors, and twice the gain it promises.
        self.decrement = float(self.newton @ self.gradient)

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Eigenvalues, eigenvectors, and the gradient along each, without its rounding error."""
        values, vectors = np.linalg.eigh(np.clip(np.nan_to_num(self.matrix), -1e150, 1e150))
        threshold = ILL_CONDITIONED
        for _ in range(2):
            weak = np.abs(values) < threshold
            if not weak.any() or values.min() < -1e-3:
                break
            again = -self._along(vectors[:, weak] / self.scale[:, None])
            if not np.isfinite(again).all():
                break
            values[weak], rotation = np.linalg.eigh(again)
            vectors[:, weak] = vectors[:, weak] @ rotation
            threshold = ILL_CONDITIONED * np.abs(values[weak]).max()
        slopes = self.gradient @ vectors
        idle = (np.abs(values) <= NO_CURVATURE) & (np.abs(slopes) < 1e-9 * (1 + np.abs(slopes).max()))
        return values, vectors, np.where(idle, 0.0, slopes)

    @cached_property
    def root(self) -> np.ndarray:
        """R with R R' the inverse of A, in the original coordinates. Only a concave model has one."""
        if self._factor is not None:
            return lapack.dtrtri(self._factor, lower=True)[0].T / self.scale[:, None]
        values, vectors, _ = self.spectrum
        return vectors / np.sqrt(values) / self.scale[:, None]

    def step(self, radius: float) -> tuple[np.ndarray, float, float]:
        """The best step within a scaled radius, its scaled length, and the gain it promises."""
        length = math.sqrt(self.newton @ self.newton)
        if not self.saddle and length <= radius:
            return self.newton / self.scale, length, self.decrement / 2
        values, vectors, slopes = self.spectrum
        if math.isinf(radius):
            radius = max(min(length, 10 * np.abs(slopes).max()), 1.0)
        if self.saddle:
            shifted = values - values.min()
        else:
            shifted = values = np.maximum(np.abs(values), NO_CURVATURE)
        # Newton's method on 1 / length, which is nearly linear in the damping, rises to its root.
        damping = max((np.abs(slopes) / radius - shifted).max(), NO_CURVATURE)
        for _ in range(30):
            moves = slopes / (shifted + damping)
            length = float(np.linalg.norm(moves))
            if not length > 1.05 * radius:
                break
            damping += (length / radius - 1) / ((moves / length) ** 2 / (shifted + damping)).sum()
        if self.saddle and length < 0.95 * radius:
            # The gradient says nothing about the way down from the saddle, so take it by the curvature.
            steepest = values.argmin()
            moves[steepest] += math.copysign(radius * math.sqrt(1 - (length / radius) ** 2), moves[steepest])
        gain = float(moves @ slopes - values @ moves**2 / 2)
        return vectors @ moves / self.scale, float(np.linalg.norm(moves)), gain
