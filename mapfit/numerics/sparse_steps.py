"""The steps of a sparse factorisation L D L'. Each eliminates consecutive columns, and leaves out the dense border.

The inverse S on the factor's pattern follows from the last column j to the first, with sums over k > j:

    S_ij = -sum_k S_ik L_kj  (i > j),    S_jj = 1 / D_j - sum_k S_kj L_kj.

See Erisman and Tinney (1975), Communications of the ACM 18, 177-179.
"""

import copy
from typing import TYPE_CHECKING, Protocol

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

if TYPE_CHECKING:
    from mapfit.numerics.sparse_cholesky import Pattern


def row_pairs(left: sparse.csr_array, right: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every pair of stored entries that share a row: the row, and the pair's places in the two matrices."""
    left_rows = np.repeat(np.arange(left.shape[0]), np.diff(left.indptr))
    counts = np.diff(right.indptr)[left_rows]
    first = np.repeat(np.arange(len(left_rows)), counts)
    second = np.arange(len(first)) - (np.cumsum(counts) - counts - right.indptr[left_rows])[first]
    return left_rows[first], first, second


def _with_data(template: sparse.sparray, data: np.ndarray) -> sparse.sparray:
    """A matrix of the template's pattern, without the constructor's checks, which cost more than a small product."""
    matrix = copy.copy(template)
    matrix.data = data
    return matrix


class Step(Protocol):
    """`below` lists the entries of its columns under the diagonal. Their values in L are the `multipliers`."""

    below: np.ndarray

    def eliminate(self, work: np.ndarray) -> np.ndarray | None:
        """The multipliers, or None unless the pivots are positive. `work` is left with D and the Schur complement."""

    def forward(self, multipliers: np.ndarray, x: np.ndarray) -> None:
        """Its share of replacing x, a vector or a matrix, with L^-1 x."""

    def backward(self, multipliers: np.ndarray, x: np.ndarray) -> None:
        """Its share of replacing x with L^-T x."""

    def invert(self, multipliers: np.ndarray, inverse: np.ndarray) -> None:
        """Complete its entries of S, which so far have 1 / D and the border's terms of the sums."""


class _Columns:
    """The entries of the columns from `first` to `end`: their `diagonal`, and those `below` it, `counts` of each."""

    def __init__(self, pattern: "Pattern", first: int, end: int) -> None:
        self.columns = slice(first, end)
        starts = pattern.starts[first : end + 1]
        self.diagonal = starts[:-1]
        self.counts = np.diff(starts) - 1 - pattern.n_border
        self.owners = np.repeat(np.arange(end - first), self.counts)
        self.below = np.arange(len(self.owners)) + (self.diagonal + 1 + self.counts - self.counts.cumsum())[self.owners]


class Round(_Columns):
    """The `Step` for columns that are not linked to one another.

    Two entries (i, j) and (k, j) of one column meet at the entry (i, k). `pairs` has a row for each (i, j) and a column
    for each of the `targets` (i, k), and `partners` says which (k, j).
    """

    def __init__(self, pattern: "Pattern", first: int, end: int) -> None:
        super().__init__(pattern, first, end)
        rows = pattern.head_keys[self.below] % pattern.width
        ends = np.concatenate([[0], np.cumsum(self.counts)])
        self.upper = sparse.csr_array((np.ones(len(rows)), rows - end, ends), (end - first, pattern.width - end))
        self.lower = self.upper.T
        _, own, partners = row_pairs(self.upper, self.upper)
        met = pattern.locate(rows[own], rows[partners])
        is_target = np.zeros(pattern.n_entries, bool)
        is_target[met] = True
        self.targets = np.flatnonzero(is_target)
        self.shares = 1 / pattern.multiplicity[self.targets]
        self.partners = partners.astype(np.int32)
        numbers = np.empty(pattern.n_entries, np.int32)
        numbers[self.targets] = np.arange(len(self.targets))
        layout = numbers[met], np.concatenate([[0], np.cumsum(self.counts[self.owners])]).astype(np.int32)
        self.pairs = sparse.csr_array((np.ones(len(met), bool), *layout), (len(rows), len(self.targets)))
        self.pairs_transposed = self.pairs.T

    def eliminate(self, work: np.ndarray) -> np.ndarray | None:
        pivots = work[self.diagonal]
        if not pivots.min() > 0:
            return None
        below = work[self.below]
        multipliers = below / pivots[self.owners]
        if len(below):
            pairs = _with_data(self.pairs_transposed, multipliers.take(self.partners))
            work[self.targets] -= self.shares * (pairs @ below)
        return multipliers

    def forward(self, multipliers: np.ndarray, x: np.ndarray) -> None:
        x[self.columns.stop :] -= _with_data(self.lower, multipliers) @ x[self.columns]

    def backward(self, multipliers: np.ndarray, x: np.ndarray) -> None:
        x[self.columns] -= _with_data(self.upper, multipliers) @ x[self.columns.stop :]

    def invert(self, multipliers: np.ndarray, inverse: np.ndarray) -> None:
        below = inverse[self.below] - _with_data(self.pairs, multipliers.take(self.partners)) @ inverse[self.targets]
        inverse[self.below] = below
        inverse[self.diagonal] -= np.bincount(self.owners, below * multipliers, len(self.diagonal))


class Chain(_Columns):
    """The `Step` for a tridiagonal block, such as the states of a series give. LAPACK runs its recurrences."""

    def _band(self, values: np.ndarray) -> np.ndarray:
        """The lower bidiagonal matrix with these values at `below`, in LAPACK's band storage."""
        band = np.zeros((2, len(self.diagonal)), order="F")
        band[1, self.owners] = values
        return band

    def _solved(self, values: np.ndarray, right: np.ndarray, transposed: bool) -> np.ndarray:
        if not right.size:
            return right
        return lapack.dtbtrs(self._band(values), right, uplo="L", trans="T" if transposed else "N", diag="U")[0]

    def eliminate(self, work: np.ndarray) -> np.ndarray | None:
        pivots, multipliers, failed = lapack.dpttrf(work[self.diagonal], self._band(work[self.below])[1, :-1])
        work[self.diagonal] = pivots
        return None if failed else multipliers[self.owners]

    def forward(self, multipliers: np.ndarray, x: np.ndarray) -> None:
        x[self.columns] = self._solved(multipliers, x[self.columns], False)

    def backward(self, multipliers: np.ndarray, x: np.ndarray) -> None:
        x[self.columns] = self._solved(multipliers, x[self.columns], True)

    def invert(self, multipliers: np.ndarray, inverse: np.ndarray) -> None:
        """With c what the entry below has so far, S_jj - L^2 S_j+1,j+1 is what the diagonal has so far, less L c."""
        known, below = inverse[self.diagonal], inverse[self.below]
        known[self.owners] -= multipliers * below
        inverse[self.diagonal] = diagonal = self._solved(-(multipliers**2), known, True)
        inverse[self.below] = below - multipliers * diagonal[self.owners + 1]
