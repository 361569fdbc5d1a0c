"""The normal distribution of x ~ N(0, K) given data whose curvatures are a diagonal A, which is not negative.

Its covariance is C = (K^-1 + A)^-1 = K - K R K, with R = (K + A^-1)^-1. Neither form inverts K or A.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack

from mapfit.marginal.low_rank import LowRank
from mapfit.numerics.dense_cholesky import triangular_inverse

# A point that has no data counts as having this share of the greatest curvature, so that it can be divided by.
LEAST_CURVATURE = 1e-20
# In single precision this share of K's largest element is added to all, which keeps products clear of slow underflows.
FLOOR = 1e-10


class Posterior(ABC):
    """`curvatures` is the diagonal of A, `log_determinant` that of I + A K, and `cost` the operations that it took."""

    curvatures: np.ndarray
    log_determinant: float
    cost: float

    @abstractmethod
    def prior_times(self, vector: np.ndarray) -> np.ndarray:
        """K times a vector."""

    @abstractmethod
    def shrunk(self, vector: np.ndarray) -> np.ndarray:
        """(I + A K)^-1 times a vector."""

    @cached_property
    @abstractmethod
    def precision(self) -> np.ndarray:
        """The lower triangle of R."""

    @cached_property
    @abstractmethod
    def variances(self) -> np.ndarray:
        """The diagonal of C."""

    def solve(self, right: np.ndarray) -> np.ndarray:
        """C times a matrix."""
        return np.reshape([self.prior_times(self.shrunk(column)) for column in right.T], right.T.shape).T


def in_single_precision(matrix: np.ndarray) -> np.ndarray:
    """A lower triangle as one whose factor takes half as long."""
    result = matrix.astype(np.float32, order="F")
    return np.add(result, np.float32(FLOOR * matrix.diagonal().max()), out=result)


class FullPosterior(Posterior):
    """From the lower triangle of K and the factor of B = I + A^1/2 K A^1/2, with R = A^1/2 B^-1 A^1/2."""

    def __init__(self, matrix: np.ndarray, curvatures: np.ndarray) -> None:
        self.curvatures = curvatures
        self.cost = len(matrix) ** 3 / 3
        self._matrix = matrix
        self._roots = np.sqrt(curvatures + LEAST_CURVATURE * (curvatures.max() or 1 / matrix[0, 0])).astype(
            matrix.dtype
        )
        self._symv, self._trsv = blas.get_blas_funcs(("symv", "trsv"), [matrix])
        potrf, self._lauum = lapack.get_lapack_funcs(("potrf", "lauum"), [matrix])
        scaled = matrix * self._roots
        scaled *= self._roots[:, None]
        np.fill_diagonal(scaled, scaled.diagonal() + 1)
        self._lower = potrf(scaled, lower=True, overwrite_a=True)[0]
        self.log_determinant = float(2 * np.log(self._lower.diagonal(), dtype=float).sum())

    def prior_times(self, vector: np.ndarray) -> np.ndarray:
        """K times a vector."""
        return self._symv(1.0, self._matrix, vector, lower=True).astype(float)

    def shrunk(self, vector: np.ndarray) -> np.ndarray:
        """(I + A K)^-1 = I - R K, times a vector."""
        half = self._trsv(self._lower, self._roots * self.prior_times(vector), lower=True)
        return vector - self._roots * self._trsv(self._lower, half, lower=True, trans=True)

    @cached_property
    def precision(self) -> np.ndarray:
        """The lower triangle of R."""
        inverse = triangular_inverse(self._lower)
        inverse *= self._roots
        return self._lauum(inverse, lower=True, overwrite_c=True)[0]

    @cached_property
    def variances(self) -> np.ndarray:
        """The diagonal of C = A^-1 R K."""
        products = self.precision * self._matrix
        ones = np.ones(len(products))
        return self._symv(1.0, products, ones, lower=True) / self._roots.astype(float) ** 2


class LowRankPosterior(Posterior):
    """By Woodbury's identity, at a cost that is linear in the points. With E = (I + d A)^-1 and S = I + F'E A F,

    C = d E + M M',    M M' = E F S^-1 F'E,    R = A - A C A,    det(I + A K) = det S / det E.
    """

    def __init__(self, form: LowRank, curvatures: np.ndarray) -> None:
        self.curvatures = curvatures
        self.cost = form.columns.size * form.columns.shape[1]
        self._form = form
        self._shrinkage = 1 / (1 + form.jitter * curvatures)
        self._columns = form.columns * self._shrinkage[:, None]
        inner = blas.dsyrk(1.0, form.columns * np.sqrt(self._shrinkage * curvatures)[:, None], trans=True, lower=True)
        self._lower = lapack.dpotrf(inner + np.eye(len(inner)), lower=True)[0]
        self.log_determinant = float(2 * np.log(self._lower.diagonal()).sum() - np.log(self._shrinkage).sum())

    def prior_times(self, vector: np.ndarray) -> np.ndarray:
        """K times a vector."""
        return self._form.times(vector)

    def shrunk(self, vector: np.ndarray) -> np.ndarray:
        """(I + A K)^-1 = I - A C, times a vector."""
        inner = lapack.dpotrs(self._lower, vector @ self._columns, lower=True)[0]
        return self._shrinkage * vector - self.curvatures * (self._columns @ inner)

    @cached_property
    def _cov_factor(self) -> np.ndarray:
        return blas.dtrsm(1.0, self._lower, self._columns, side=1, lower=True, trans_a=True)

    def precision_times(self, matrix: np.ndarray) -> np.ndarray:
        """R times a matrix."""
        weighted = self.curvatures[:, None] * matrix
        shared = self._cov_factor @ (self._cov_factor.T @ weighted)
        return self._shrinkage[:, None] * weighted - self.curvatures[:, None] * shared

    @cached_property
    def precision(self) -> np.ndarray:
        """The lower triangle of R."""
        precision = blas.dsyrk(-1.0, self._cov_factor * self.curvatures[:, None], lower=True)
        np.fill_diagonal(precision, precision.diagonal() + self._shrinkage * self.curvatures)
        return precision

    @cached_property
    def variances(self) -> np.ndarray:
        """The diagonal of C."""
        return self._form.jitter * self._shrinkage + np.einsum("ij,ij->i", self._cov_factor, self._cov_factor)
