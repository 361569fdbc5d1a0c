"""A covariance K = F F' + d I in which F has few columns, as it has to rounding under a smooth kernel with a jitter d.

With a diagonal A, E = (I + d A)^-1 and S = I + F'E A F, Woodbury's identity gives

    C = (K^-1 + A)^-1 = d E + E F S^-1 F'E,    det(I + L'A L) = det S / det E,    (I + L'A L)^-1 = I - L'(A - A C A) L,

at a cost that is linear in the number of points.
"""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from mapfit.numerics.sparse_cholesky import Factor, Pattern

# With fewer points than this, or fewer than so many for each column of F, the full matrices are about as quick.
FEWEST_POINTS = 120
POINTS_A_COLUMN = 4
# What is left of K is taken for rounding below this share of its largest element. Squared distances leave about that.
ROUNDING_OF_KERNELS = 1e-12
# The log determinant errs by up to that share of tr(A K), which is therefore limited.
MOST_INFORMATION = 1e4


class LowRank(NamedTuple):
    """F, (n, r), and d. `largest` is the largest element of K."""

    columns: np.ndarray
    jitter: float
    largest: float

    def suits(self, curvatures: np.ndarray) -> bool:
        """Whether it keeps the digits of the integral, if A has this diagonal."""
        return bool(curvatures.min() >= 0 and curvatures.sum() * self.largest < MOST_INFORMATION)


def low_rank_form(matrix: np.ndarray) -> LowRank | None:
    """That of the matrix with this lower triangle, by Cholesky's method with pivots. None if it has none.

    A block of more than r points has d for a repeated least eigenvalue.
    """
    size, largest = len(matrix), float(matrix.diagonal().max())
    if size < FEWEST_POINTS or not np.isfinite(largest):
        return None
    rounding = ROUNDING_OF_KERNELS * largest
    values, _, failed = lapack.dsyev(matrix[::POINTS_A_COLUMN, ::POINTS_A_COLUMN], compute_v=False, lower=True)
    if failed or not values[1] - values[0] < rounding:
        return None
    # Rounding spreads the copies of d to either side.
    jitter = float(np.median(values[values < values[0] + rounding]))
    rest = matrix.copy(order="F")
    np.fill_diagonal(rest, matrix.diagonal() - jitter)
    pivoted, order, rank, _ = lapack.dpstrf(rest, rounding, lower=True, overwrite_a=True)
    columns = np.empty((size, rank), order="F")
    columns[order - 1] = np.tril(pivoted[:, :rank])
    # A small diagonal bounds the rest only if that is semi-definite, which it is not if some points have less jitter.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
    error = blas.dsymv(1.0, matrix, signs, lower=True) - columns @ (signs @ columns) - jitter * signs
    is_exact = np.abs(error).max() < rounding * size**0.5
    return LowRank(columns, jitter, largest) if is_exact and 0 < rank <= size / 2 else None


class LowRankFactor(Factor):
    """The factor of H = I + L'A L, for the factor `lower` of K and the diagonal `curvatures` of A.

    C is diag(`variances`) + M M', where M is `cov_factor`. The fields of a full factor come from `full`, when read.
    """

    def __init__(
        self, pattern: Pattern, form: LowRank, lower: np.ndarray, curvatures: np.ndarray, full: Callable[[], Any]
    ) -> None:
        shrinkage = 1 / (1 + form.jitter * curvatures)
        inner = blas.dsyrk(1.0, form.columns * np.sqrt(shrinkage * curvatures)[:, None], trans=True, lower=True)
        root = lapack.dpotrf(inner + np.eye(len(inner)), lower=True)[0]
        object.__setattr__(self, "pattern", pattern)
        self.variances = form.jitter * shrinkage
        self.cov_factor = blas.dtrsm(1.0, root, form.columns * shrinkage[:, None], side=1, lower=True, trans_a=True)
        self._log_determinant = float(2 * np.log(root.diagonal()).sum() + np.log1p(form.jitter * curvatures).sum())
        self._lower = lower
        self._own = curvatures * shrinkage
        self._shared = self.cov_factor * curvatures[:, None]
        self._full = cache(full)

    def __getattr__(self, name: str) -> Any:
        if name not in {field.name for field in fields(Factor)}:
            raise AttributeError(name)
        return getattr(self._full(), name)

    @property
    def log_determinant(self) -> float:
        """log det H."""
        return self._log_determinant

    def solve(self, right: np.ndarray) -> np.ndarray:
        """H^-1 times a vector or a matrix."""
        x = self._lower @ right
        return right - self._lower.T @ ((self._own * x.T).T - self._shared @ (self._shared.T @ x))
