"""The error that m linear functions G u of q variables have, where u is normal with a sparse precision H."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse

from mapfit.numerics.sparse_cholesky import Factor
from mapfit.numerics.sparse_steps import row_pairs
from mapfit.numerics.split_cholesky import SplitFactor

# Dense work is done in pieces of this many numbers.
PIECE = 2_000_000
# A row of G with more entries than this takes a solve, as it has too many pairs to look up in the inverse.
WIDEST_ROW = 16


@dataclass(frozen=True, eq=False)
class LatentError:
    """G = Z + S W, for a sparse Z, `local` (m, q), and a few `sums` W (s, q), of which the rows take `shares` S (m, s).

    `factor` is that of H. Errors that are added or stacked must have the same one.
    """

    local: sparse.csr_array
    shares: np.ndarray
    sums: np.ndarray
    factor: Factor

    def combined(self, weights: sparse.sparray) -> "LatentError":
        """The error of r combinations of the functions, with these weights (r, m)."""
        return replace(self, local=sparse.csr_array(weights @ self.local), shares=weights @ self.shares)

    def plus(self, other: "LatentError") -> "LatentError":
        """The error of the sums of two sets of m functions."""
        shares = np.hstack([self.shares, other.shares])
        sums = np.vstack([self.sums, other.sums])
        return LatentError(self.local + other.local, shares, sums, self.factor)

    def std_errors(self) -> np.ndarray:
        """The square root of the diagonal of G H^-1 G', (m,)."""
        with_sums = self.factor.solve(self.sums.T)
        through_sums = self.shares * (2 * (self.local @ with_sums) + self.shares @ (self.sums @ with_sums))
        return np.sqrt(np.maximum(_by_pairs(self.local, self.factor) + through_sums.sum(axis=1), 0.0))


def joint_factor(errors: Sequence[LatentError]) -> np.ndarray:
    """F, with F F' = G H^-1 G' for all the functions in turn. It has a column for each of their dimensions."""
    jacobian = np.vstack([error.local.toarray() + error.shares @ error.sums for error in errors])
    lengths = np.linalg.norm(jacobian, axis=1, keepdims=True)
    # Rows of G that repeat others are found here, and not in G H^-1 G', whose rounding would count as a dimension.
    basis = linalg.orth((jacobian / np.where(lengths > 0, lengths, 1.0)).T)
    variances, axes = np.linalg.eigh(basis.T @ errors[0].factor.solve(basis))
    return jacobian @ basis @ (axes * np.sqrt(np.maximum(variances, 0.0)))


def _by_pairs(jacobian: sparse.csr_array, factor: Factor) -> np.ndarray:
    """The diagonal (m,) of Z H^-1 Z' for a sparse Z (m, q), as sum_jk Z_ij Z_ik (H^-1)_jk over each row's entries."""
    if isinstance(factor, SplitFactor):
        return _by_pairs(jacobian, factor.rest) + np.square(jacobian @ factor.axes).sum(axis=1)
    variances = np.empty(jacobian.shape[0])
    is_wide = np.diff(jacobian.indptr) > WIDEST_ROW
    variances[is_wide] = _by_solves(jacobian[is_wide], factor)
    narrow = jacobian[~is_wide]
    rows, first, second = row_pairs(narrow, narrow)
    covariances = factor.inverse_at(narrow.indices[first], narrow.indices[second])
    variances[~is_wide] = np.bincount(rows, covariances * narrow.data[first] * narrow.data[second], narrow.shape[0])
    return variances


def _by_solves(jacobian: sparse.csr_array, factor: Factor) -> np.ndarray:
    """As `_by_pairs`, with one solve for each row."""
    count, width = jacobian.shape
    variances = np.empty(count)
    length = 1 + PIECE // width
    for start in range(0, count, length):
        piece = jacobian[start : start + length].toarray().T
        variances[start : start + length] = (piece * factor.solve(piece)).sum(axis=0)
    return variances
