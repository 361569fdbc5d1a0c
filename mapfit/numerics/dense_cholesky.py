"""The dense corner of a factor, through LAPACK. A symmetric matrix is packed as its lower triangle, by columns."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

# OpenBLAS inverts a larger triangle at about half the speed of its products, so that is done by halves.
LARGEST_WHOLE_INVERSE = 96


def packed(matrix: np.ndarray) -> np.ndarray:
    """The lower triangle of a square matrix, by columns."""
    return lapack.dtrttp(matrix, "L")[0] if len(matrix) else np.zeros(0)


def triangle(entries: np.ndarray, size: int) -> np.ndarray:
    """The lower triangular matrix with these packed entries."""
    return lapack.dtpttr(size, entries, "L")[0] if size else np.zeros((0, 0))


def packed_position(rows: np.ndarray, columns: np.ndarray | int, size: int) -> np.ndarray:
    """The positions of these elements of a symmetric matrix among its packed entries."""
    low, high = np.minimum(rows, columns), np.maximum(rows, columns)
    return low * (2 * size - low - 1) // 2 + high


def equilibrated(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """D^-1 A D^-1, whose diagonal has size 1, and the diagonal (n,) of D. That is 1 where A's is zero."""
    scale = np.sqrt(np.abs(matrix.diagonal()))
    scale[scale == 0] = 1.0
    return matrix / scale / scale[:, None], scale


def triangular_inverse(lower: np.ndarray) -> np.ndarray:
    """The inverse of a lower triangular matrix. That of [[A, 0], [B, D]] has -inv(D) B inv(A) in the place of B."""
    trtri, trmm = (lapack.strtri, blas.strmm) if lower.dtype == np.float32 else (lapack.dtrtri, blas.dtrmm)
    if len(lower) <= LARGEST_WHOLE_INVERSE:
        return trtri(lower, lower=True)[0]
    half = len(lower) // 2
    first, second = triangular_inverse(lower[:half, :half]), triangular_inverse(lower[half:, half:])
    inverse = np.zeros(lower.shape, first.dtype, order="F")
    inverse[:half, :half], inverse[half:, half:] = first, second
    corner = trmm(-1.0, first, lower[half:, :half], side=1, lower=True)
    inverse[half:, :half] = trmm(1.0, second, corner, lower=True, overwrite_b=True)
    return inverse


def mirrored(lower: np.ndarray) -> np.ndarray:
    """The symmetric matrix with this lower triangle. `lower` must be zero above its diagonal."""
    matrix = lower + lower.T
    np.fill_diagonal(matrix, lower.diagonal())
    return matrix


def cholesky(matrix: np.ndarray) -> np.ndarray | None:
    """The lower Cholesky factor, from a lower triangle that may be overwritten. None unless it is positive definite."""
    lower, failed = lapack.dpotrf(matrix, lower=True, overwrite_a=True)
    return None if failed or not np.isfinite(lower.diagonal()).all() else lower


@dataclass(frozen=True, eq=False)
class DenseFactor:
    """M = [[A, B'], [B, E]], where E may be empty or indefinite, and S = A - B' E^-1 B is positive definite.

    `lower` is the Cholesky factor of S, `border_inverse` is E^-1, and `coupling` is E^-1 B.
    """

    lower: np.ndarray
    border_inverse: np.ndarray
    coupling: np.ndarray
    log_determinant: float  # of |det M|

    def solve(self, right: np.ndarray) -> np.ndarray:
        """M^-1 times a vector or a matrix."""
        count = len(self.lower)
        if not len(self.coupling):
            return self._solve_top(right)
        top = self._solve_top(right[:count] - self.coupling.T @ right[count:])
        return np.concatenate([top, self.border_inverse @ right[count:] - self.coupling @ top])

    def _solve_top(self, right: np.ndarray) -> np.ndarray:
        return lapack.dpotrs(self.lower, right, lower=True)[0] if right.size else right

    def inverse(self) -> np.ndarray:
        """M^-1, packed."""
        top = lapack.dpotri(self.lower, lower=True)[0] if len(self.lower) else self.lower
        if not len(self.coupling):
            return packed(top)
        side = -self.coupling @ mirrored(top)
        return packed(np.block([[top, side.T], [side, self.border_inverse - side @ self.coupling.T]]))


def dense_factor(entries: np.ndarray, size: int, negative: int) -> DenseFactor | None:
    """The factor of a packed (size, size) matrix whose last 2 * `negative` rows are the border E of `DenseFactor`.

    None unless S is positive definite and the sign of det E is that of so many negative eigenvalues.
    """
    matrix = triangle(entries, size)
    count = size - 2 * negative
    border_inverse = np.zeros((0, 0))
    coupling = np.zeros((0, count))
    log_border = 0.0
    if negative:
        border = mirrored(matrix[count:, count:])
        sign, log_border = np.linalg.slogdet(border)
        if sign != (-1) ** negative:
            return None
        border_inverse = np.linalg.inv(border)
        coupling = border_inverse @ matrix[count:, :count]
        matrix = matrix[:count, :count] - matrix[count:, :count].T @ coupling
    lower = cholesky(matrix)
    if lower is None:
        return None
    return DenseFactor(lower, border_inverse, coupling, float(2 * np.log(lower.diagonal()).sum() + log_border))
