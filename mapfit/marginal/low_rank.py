"""A covariance K = F F' + d I in which F has few columns, as it has to rounding under a smooth kernel with a jitter d.

A few of K's own columns then fix all the others (Williams and Seeger 2001, Using the Nyström method to speed up kernel
machines), so neither K nor its derivatives need be evaluated in full.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from mapfit.hessian.function import Function
from mapfit.numerics.dense_cholesky import packed_position

# With fewer points than this, or fewer than so many for each column of F, the full matrices are about as quick.
FEWEST_POINTS = 120
POINTS_A_COLUMN = 4
# What is left of K is taken for rounding below this share of its largest element. Squared distances leave about that.
ROUNDING_OF_KERNELS = 1e-12
# Between the points of a skeleton, so many times as much may be left.
BETWEEN_POINTS = 10.0
# What is left of a derivative of K is rounding below this share of its largest element.
ROUNDING_OF_CHANGES = 1e-9


class LowRank(NamedTuple):
    """F, (n, r), and d. The rows of F at the `pivots` are a lower triangle. `largest` is the largest element of K."""

    columns: np.ndarray
    jitter: float
    largest: float
    pivots: np.ndarray

    def times(self, vector: np.ndarray) -> np.ndarray:
        """K times a vector."""
        return self.columns @ (vector @ self.columns) + self.jitter * vector


def low_rank_form(matrix: np.ndarray) -> LowRank | None:
    """That of the matrix with this lower triangle, by Cholesky's method with pivots. None if it has none.

    A block of more than r points has d for a repeated least eigenvalue.
    """
    size, largest = len(matrix), float(matrix.diagonal().max())
    if size < FEWEST_POINTS or not np.isfinite(largest):
        return None
    rounding = ROUNDING_OF_KERNELS * largest
    values, _, failed = lapack.dsyev(matrix[::POINTS_A_COLUMN, ::POINTS_A_COLUMN], compute_v=False, lower=True)
    if failed or not values[1] - values[0] < rounding < values[0]:
        return None
    # Rounding spreads the copies of d to either side.
    jitter = float(np.median(values[values < values[0] + rounding]))
    rest = matrix.copy(order="F")
    np.fill_diagonal(rest, matrix.diagonal() - jitter)
    pivoted, order, rank, _ = lapack.dpstrf(rest, rounding, lower=True, overwrite_a=True)
    columns = np.zeros((size, max(rank, 1)), order="F")
    columns[order - 1, :rank] = np.tril(pivoted[:, :rank])
    form = LowRank(columns, jitter, largest, order[:rank] - 1)
    # A small diagonal bounds the rest only if that is semi-definite, which it is not if some points have less jitter.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
    error = blas.dsymv(1.0, matrix, signs, lower=True) - form.times(signs)
    return form if np.abs(error).max() < rounding * size**0.5 and rank <= size / 2 else None


@dataclass(frozen=True, eq=False)
class Skeleton:
    """The columns of K at a few `points`, and its diagonal, which shows whether they are enough.

    `whole` gives the packed lower triangle of K, of order `size`. `jitter` is d, as it was in a full K.
    """

    whole: Function
    size: int
    points: np.ndarray
    jitter: float

    @cached_property
    def _function(self) -> Function:
        every = np.arange(self.size)
        columns = packed_position(self.points[:, None], every, self.size)
        return self.whole.select(np.append(columns, packed_position(every, every, self.size)))

    def form(self, point: np.ndarray) -> LowRank | None:
        """That of K at a joint vector. None if K has another jitter there, or needs more points."""
        entries = self._function.values(point).reshape(-1, self.size)
        columns, diagonal = entries[:-1], entries[-1]
        largest = float(diagonal.max())
        rounding = ROUNDING_OF_KERNELS * largest
        columns[np.arange(len(columns)), self.points] -= self.jitter
        root, order, rank, _ = lapack.dpstrf(columns[:, self.points], rounding, lower=True)
        if not rank or not rounding < self.jitter:
            return None
        chosen = order[:rank] - 1
        factor = blas.dtrsm(1.0, root[:rank, :rank], columns[chosen].T, side=1, lower=True, trans_a=True)
        left = diagonal - self.jitter - np.einsum("ij,ij->i", factor, factor)
        if not np.abs(left).max() < BETWEEN_POINTS * rounding:
            return None
        return LowRank(factor, self.jitter, largest, self.points[chosen])

    def gradient(self, point: np.ndarray, form: LowRank, weights: Callable) -> np.ndarray | None:
        """The gradient of tr(G K) / 2 in the joint vector, where `weights` multiplies by a constant symmetric G.

        With C the columns at the pivots, B their block, and P = C B^-1, the change of K is dC P' + P dC' - P dB P'.
        None if that misses some of the change of the diagonal, as it does if the jitter is a parameter.
        """
        read = self._function.columns()
        basis = (np.arange(len(point))[:, None] == read).astype(float)
        changes = self._function.last.jacobian(self._function.tape(point, basis)).T.reshape(len(read), -1, self.size)
        of_columns = changes[:, (form.pivots[:, None] == self.points).argmax(axis=1)].reshape(len(read), -1)
        interpolation = blas.dtrsm(1.0, form.columns[form.pivots], form.columns, side=1, lower=True)

        def half_trace(product: np.ndarray) -> np.ndarray:
            product[form.pivots] -= interpolation.T @ product / 2
            return of_columns @ product.T.ravel()

        missed = changes[:, -1].sum(axis=1) - 2 * half_trace(interpolation.copy(order="F"))
        sizes = np.maximum(of_columns.max(axis=1), -of_columns.min(axis=1))
        if not (np.abs(missed) <= ROUNDING_OF_CHANGES * self.size * sizes).all():
            return None
        return basis @ half_trace(weights(interpolation))


def skeleton_of(whole: Function, form: LowRank) -> Skeleton | None:
    """One for covariances like this. Its points are the pivots of (F F')^2 by element, which has a shorter reach."""
    size, rank = len(form.columns), len(form.pivots)
    if not rank or rank * POINTS_A_COLUMN > size:
        return None
    square = blas.dsyrk(1 / form.largest, form.columns, lower=True)
    square *= square
    _, order, count, _ = lapack.dpstrf(square, ROUNDING_OF_KERNELS, lower=True, overwrite_a=True)
    return Skeleton(whole, size, order[:count] - 1, form.jitter) if 0 < count * POINTS_A_COLUMN <= size else None
