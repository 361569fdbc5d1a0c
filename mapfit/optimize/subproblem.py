"""The quadratic model of an objective at a point: Newton's step, the decrement, and the trust-region step."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mapfit.optimize.objective import Evaluation, Objective

# Entries of a Hessian carry errors near 1e-16, so a scaled eigenvalue below this has fewer than eight
# digits. It is computed again, along its own direction.
ILL_CONDITIONED = 1e-7
# Even then, this much is what rounding leaves of an exactly flat direction.
NO_CURVATURE = 1e-24
# Differences find such a direction to nine digits or more, and the curvature that is left is the square of its error.
NO_DIFFERENCED_CURVATURE = 1e-18
# And this share of the gradient's largest component is what rounding leaves of its component along one.
NO_GRADIENT = 1e-9
# Away from the maximum, differences may give that direction with an error e as large as this. It then seems to have e
# of the gradient and e^2 of the curvature, which would make a step of 1 / e. So it waits until the gradient is its own.
DIRECTION_ERROR = 1e-4
# A negative eigenvalue smaller than this is rounding, not a saddle.
SADDLE = 1e-9
# Beside one as large as this, the digits of the small eigenvalues do not matter to the step.
STEEP_SADDLE = 1e-3
# A damped step among many coordinates is sought in a Krylov space of this size. That costs matrix-vector
# products, where a full eigendecomposition costs as much as thirty factorisations.
KRYLOV_SIZE = 30
# Scaled entries are cut to this, so that their squares are finite.
LARGEST_ENTRY = 1e150
# The radius is only a rough guide, so a step within this share of it counts as reaching it.
RADIUS_SLACK = 0.05
# The damping is found in a few iterations. This many guard against entries that are not finite.
DAMPING_ITERATIONS = 30


class Step(NamedTuple):
    """A `move` (n,), its `length` in scaled coordinates, and the increase that the quadratic model has `predicted`."""

    move: np.ndarray
    length: float
    predicted: float


class _Spectrum(NamedTuple):
    """Eigenvalues (k,), their eigenvectors (n, k), and the gradient's component along each (k,)."""

    values: np.ndarray
    vectors: np.ndarray
    components: np.ndarray


def is_concave(hessian: np.ndarray) -> bool:
    """Whether a Hessian is negative definite."""
    return not lapack.dpotrf(-hessian, lower=True)[1]


class Quadratic:
    """The model m(s) = f + g's + s'Hs / 2, from an evaluation of order 2. `along` gives B'HB for a basis B.

    It works in coordinates D s, with D = diag(`scale`) = sqrt|diag H|, which have no units. There minus the Hessian is
    `matrix`, A = -D^-1 H D^-1, with a unit diagonal. Newton's step is `newton` in those coordinates, and `full_step` in
    the original ones:

        full_step = (-H)^-1 g,    decrement = g'(-H)^-1 g

    The decrement is the squared length of the step in standard errors, and twice its predicted increase. It is the
    square of lambda in Boyd and Vandenberghe 2004, Convex Optimization, section 9.5.1. Where A is not positive
    definite, both use the absolute values of its eigenvalues. The model is `concave` if all of those are positive,
    and a `saddle` if one is clearly negative. It is `well_posed` if Cholesky's factorisation of A has enough digits.
    """

    def __init__(self, at: Evaluation, along: Callable[[np.ndarray], np.ndarray], differenced: bool = False) -> None:
        self._along = along
        self._differenced = differenced
        self._no_curvature = NO_DIFFERENCED_CURVATURE if differenced else NO_CURVATURE
        scale = np.sqrt(np.abs(at.hessian.diagonal()))
        unused = []
        if np.count_nonzero(scale) < len(scale):
            unused = np.flatnonzero((at.gradient == 0) & ~at.hessian.any(axis=0)).tolist()
            scale = np.where(scale > 0, scale, np.where(at.gradient != 0, np.abs(at.gradient), 1.0))
        self.scale = scale
        self.gradient = at.gradient / scale
        self.matrix = at.hessian / -scale / scale[:, None]
        if unused:  # any curvature keeps these still, and lets the rest be factored
            self.matrix[unused, unused] = 1.0
        factor, failed = lapack.dpotrf(self.matrix, True)
        self.well_posed = not failed and _is_well_conditioned(factor)
        self._factor = factor if self.well_posed else None
        if self.well_posed:
            self.newton = lapack.dpotrs(factor, self.gradient, True)[0]
            self.concave = not unused
            self.saddle = False
        else:
            values, vectors, components = self._spectrum
            self.newton = vectors @ (components / np.maximum(np.abs(values), NO_CURVATURE))
            self.concave = not unused and values.min() > self._no_curvature
            self.saddle = values.min() < -SADDLE
        self.full_step = self.newton / scale
        self.decrement = float(self.newton.dot(self.gradient))

    @cached_property
    def cov_factor(self) -> np.ndarray:
        """R, of shape (n, n), with R R' = (-H)^-1. Only a concave model has one.

        With the Cholesky factorisation A = C C', R = D^-1 C'^-1. If A is ill-conditioned, R = D^-1 Q diag(w)^-1/2, from
        its eigenvectors Q and eigenvalues w.
        """
        if self._factor is not None:
            return lapack.dtrtri(self._factor, True)[0].T / self.scale[:, None]
        values, vectors, _ = self._spectrum
        return vectors / np.sqrt(values) / self.scale[:, None]

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        """Newton's step for another gradient, in a `well_posed` model."""
        return lapack.dpotrs(self._factor, gradient / self.scale, True)[0] / self.scale

    def gain(self, move: np.ndarray) -> float:
        """The increase that the model predicts for a move s: g's + s'Hs / 2."""
        scaled = move * self.scale
        return float(scaled @ self.gradient - scaled @ self.matrix @ scaled / 2)

    def step(self, radius: float) -> Step:
        """The trust-region step: the s that maximises m(s) subject to |D s| <= radius.

        It is Newton's step if that is short enough, and otherwise

            D s = (A + mu I)^-1 D^-1 g,    for the least mu >= max(0, -least eigenvalue of A) with |D s| <= radius.

        At a saddle, what is left of the radius is taken along the least eigenvector, which is the "hard case"
        (Moré and Sorensen 1983, Computing a trust region step; Nocedal and Wright 2006, section 4.3).
        """
        length = math.sqrt(self.newton.dot(self.newton))
        if not self.saddle and length <= radius and math.isfinite(length):  # no region shrinks from an infinite length
            return Step(self.full_step, length, self.decrement / 2)
        values, vectors, components = self._spectrum
        if math.isinf(radius):  # the model has no step of its own, so the gradient suggests one
            radius = max(min(length, 10 * np.abs(components).max()), 1.0)
        if not self.saddle:
            values = np.maximum(np.abs(values), NO_CURVATURE)
        moves, length = _damped(components, values - min(values.min(), 0.0), radius)
        if self.saddle and length < (1 - RADIUS_SLACK) * radius:
            least = values.argmin()
            moves[least] += math.copysign(radius * math.sqrt(1 - (length / radius) ** 2), moves[least])
        gain = float(moves @ components - values @ moves**2 / 2)
        return Step(vectors @ moves / self.scale, math.sqrt(moves @ moves), gain)

    @cached_property
    def _spectrum(self) -> _Spectrum:
        matrix = self.matrix
        if not np.abs(matrix).max() < LARGEST_ENTRY:
            matrix = np.clip(np.nan_to_num(matrix), -LARGEST_ENTRY, LARGEST_ENTRY)
        if len(matrix) > 4 * KRYLOV_SIZE and self.gradient.any():
            basis = _krylov(matrix, self.gradient, [] if self._factor is None else [self.newton])
            values, vectors = np.linalg.eigh(basis @ matrix @ basis.T)
            if self._factor is not None or values[0] < -STEEP_SADDLE:
                return _Spectrum(values, basis.T @ vectors, basis @ self.gradient @ vectors)
        values, vectors = np.linalg.eigh(matrix)
        if -STEEP_SADDLE < values[0] < ILL_CONDITIONED:
            return self._refined(values, vectors)
        return _Spectrum(values, vectors, self.gradient @ vectors)

    def _refined(self, values: np.ndarray, vectors: np.ndarray) -> _Spectrum:
        """Compute the small eigenvalues again, and then those that are small among them."""
        threshold = ILL_CONDITIONED
        for _ in range(2):
            weak = np.abs(values) < threshold
            if not weak.any():
                break
            again = -self._along(vectors[:, weak] / self.scale[:, None])
            if not np.isfinite(again).all():
                break
            values[weak], rotation = np.linalg.eigh(again)
            vectors[:, weak] = vectors[:, weak] @ rotation
            threshold = ILL_CONDITIONED * np.abs(values[weak]).max()
        components = self.gradient @ vectors
        flat = np.abs(values) <= self._no_curvature
        flat &= np.abs(components) < NO_GRADIENT * (1 + np.abs(components).max())
        if self._differenced:
            borrowed = np.abs(components) < DIRECTION_ERROR * np.abs(components).max()
            flat |= borrowed & (np.abs(values) < DIRECTION_ERROR**2)
        return _Spectrum(values, vectors, np.where(flat, 0.0, components))


def _is_well_conditioned(factor: np.ndarray) -> bool:
    """Whether 1 / |A^-1|_1 is above `ILL_CONDITIONED`, given the Cholesky factor of an A with a unit diagonal.

    The eigenvalues add up to n, so all but the least have a product below e. The determinant then often settles it.
    """
    least_eigenvalue = math.prod(factor.diagonal().tolist()) ** 2 / math.e
    if least_eigenvalue > math.sqrt(len(factor)) * ILL_CONDITIONED:
        return True
    return lapack.dpocon(factor, 1.0, "L")[0] > ILL_CONDITIONED


def quadratic_at(objective: Objective, x: np.ndarray, at: Evaluation) -> Quadratic:
    """The quadratic model of an objective at `x`, where its evaluation of order 2 is `at`."""
    return Quadratic(at, lambda basis: objective.evaluate(x, 2, basis).hessian, objective.has_differenced_hessian())


def _damped(components: np.ndarray, curvatures: np.ndarray, radius: float) -> tuple[np.ndarray, float]:
    """``components / (curvatures + damping)`` for the least damping that keeps it within `radius`, and its length."""
    # Newton's method on 1 / length, which is nearly linear in the damping, rises to its root.
    damping = max((np.abs(components) / radius - curvatures).max(), NO_CURVATURE)
    for _ in range(DAMPING_ITERATIONS):
        moves = components / (curvatures + damping)
        length = math.sqrt(moves @ moves)
        if not length > (1 + RADIUS_SLACK) * radius:
            break
        damping += (length / radius - 1) / ((moves / length) ** 2 / (curvatures + damping)).sum()
    return moves, length


def _krylov(matrix: np.ndarray, vector: np.ndarray, extra: list[np.ndarray]) -> np.ndarray:
    """Orthonormal rows that span `extra` and the first powers of the matrix times a vector."""
    basis = np.empty((0, len(vector)))
    for _ in range(KRYLOV_SIZE):
        vector = vector - basis @ vector @ basis
        length = np.linalg.norm(vector)
        if not length > 0:
            break
        basis = np.vstack([basis, vector / length])
        vector = matrix @ basis[-1]
    return np.linalg.qr(np.vstack([basis, *extra]).T)[0].T
