"""A positive definite matrix of a fixed sparse pattern: its factor, and its inverse on that pattern.

SuperLU orders and factorises. Takahashi's recurrence then gives just those entries of the inverse
that the factor has, which are all that the gradient of a log determinant needs.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import splu

# The last columns are inverted as a dense matrix if they fill this share of their triangle.
DENSE_SHARE = 0.6


def _factorise(matrix: sparse.csc_array, ordering: str) -> Any:
    return splu(matrix, ordering, diag_pivot_thresh=0.0, options={"SymmetricMode": True, "Equil": False})


def row_pairs(left: sparse.csr_array, right: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Every pair of stored entries that share a row: the row, and the pair's places in the two matrices."""
    widths = np.diff(right.indptr).astype(np.intp)
    counts = np.diff(left.indptr) * widths
    rows = np.repeat(np.arange(left.shape[0]), counts)
    first, second = np.divmod(np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows], widths[rows])
    return rows, left.indptr[rows] + first, right.indptr[rows] + second


class Pattern:
    """The symbolic analysis, done once, of a symmetric (size, size) matrix with entries at `rows` and `columns`.

    A matrix is then a vector of entries: those on and below the diagonal of its factor, at `self.rows` and
    `self.columns`. Those two are in the factor's order: `order` lists the original positions, and `place` inverts it.
    """

    def __init__(self, size: int, rows: np.ndarray, columns: np.ndarray) -> None:
        links = sparse.coo_array((np.ones(len(rows)), (rows, columns)), (size, size)).tocsc()
        links = ((links + links.T) > 0).astype(float)
        # No entry of the factor of this matrix cancels, so that factor has the pattern of them all.
        generic = sparse.csc_array(sparse.diags_array(links.sum(axis=0) + 1e-3) - links)
        factor = _factorise(generic, "MMD_AT_PLUS_A")
        self.size = size
        self.place = factor.perm_c.astype(np.intp)
        self.order = np.argsort(factor.perm_c)
        lower = sparse.csc_array(factor.L)
        # Crossed effects leave a last corner that is nearly full. LAPACK inverts that at once.
        widths = size - np.arange(size)
        self.corner = int(np.argmax(lower.nnz - lower.indptr[:-1] >= DENSE_SHARE / 2 * widths * (widths + 1)))
        self.corner_entries = tuple(index + self.corner for index in np.triu_indices(size - self.corner))
        head = lower[:, : self.corner].tocoo()
        head_keys = np.sort(head.col.astype(np.intp) * size + head.row)
        self.keys = np.concatenate([head_keys, self.corner_entries[0] * size + self.corner_entries[1]])
        self.columns, self.rows = np.divmod(self.keys, size)
        # How often each entry appears in the whole symmetric matrix.
        self.multiplicity = np.where(self.rows == self.columns, 1.0, 2.0)
        self.diagonal = self.find(np.arange(size), np.arange(size))
        self.matrix = sparse.csc_array(generic[self.order][:, self.order])
        self.matrix.sort_indices()
        stored = self.matrix.tocoo()
        self.gather = self.find(self.order[stored.row], self.order[stored.col])

    def find(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The entries for pairs of effects, with -1 for a pair that is outside the pattern."""
        return self.locate(self.place[rows], self.place[columns])

    def locate(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """As `find`, in the factor's own order."""
        keys = np.minimum(rows, columns).astype(np.intp) * self.size + np.maximum(rows, columns)
        found = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[found] == keys, found, -1)

    @property
    def independent(self) -> bool:
        """Whether the matrix is diagonal."""
        return self.matrix.nnz == self.size

    @cached_property
    def levels(self) -> list[tuple[np.ndarray, ...]]:
        """The columns before the corner, in groups that need nothing from one another, from the last to the first."""
        below = np.flatnonzero((self.rows > self.columns) & (self.columns < self.corner))
        if not len(below):
            return []
        parent = np.full(self.size, self.size)
        np.minimum.at(parent, self.columns[below], self.rows[below])
        depth = [0] * (self.size + 1)
        for column, above in reversed(list(enumerate(parent[: self.corner].tolist()))):
            depth[column] = depth[above] + 1
        depths = np.array(depth)[self.columns[below]]
        below = below[np.argsort(depths, kind="stable")]
        groups = np.flatnonzero(np.diff(np.sort(depths))) + 1
        levels: list[tuple[np.ndarray, ...]] = []
        for entries in np.split(below, groups):
            columns, owner = np.unique(self.columns[entries], return_inverse=True)
            layout = sparse.csr_array(
                (entries, self.rows[entries], np.searchsorted(owner, np.arange(len(columns) + 1)))
            )
            _, target, partner = row_pairs(layout, layout)
            known = self.locate(layout.indices[target], layout.indices[partner])
            starts = np.flatnonzero(np.diff(target, prepend=-1))
            levels.append((entries, owner, self.locate(columns, columns), starts, known, entries[partner]))
        return levels

    def factor(self, entries: np.ndarray) -> "Factor | None":
        """None if the matrix with these entries is not positive definite."""
        if not np.isfinite(entries).all():
            return None
        matrix = sparse.csc_array((entries[self.gather], self.matrix.indices, self.matrix.indptr), self.matrix.shape)
        try:
            factor = _factorise(matrix, "NATURAL")
        except RuntimeError:  # exactly singular
            return None
        pivots = factor.U.diagonal()
        return Factor(self, factor, pivots) if (pivots > 0).all() and (factor.perm_r == factor.perm_c).all() else None


@dataclass(frozen=True, eq=False)
class Factor:
    """A = L D L', in the pattern's order, with a unit lower triangular L. `pivots` is the diagonal of D."""

    pattern: Pattern
    superlu: Any
    pivots: np.ndarray

    @property
    def log_determinant(self) -> float:
        """log det A."""
        return float(np.log(self.pivots).sum())

    def solve(self, right: np.ndarray) -> np.ndarray:
        """A^-1 times a vector or a matrix, in the original order."""
        return self.superlu.solve(right[self.pattern.order])[self.pattern.place]

    @cached_property
    def inverse(self) -> np.ndarray:
        """The entries of S = A^-1 on the pattern. From the last column j to the first, with sums over k > j,

            S_ij = -sum_k S_ik L_kj  (i > j),    S_jj = 1 / D_j - sum_k S_kj L_kj.

        See Erisman and Tinney (1975), Communications of the ACM 18, 177-179.
        """
        pattern, corner = self.pattern, self.pattern.corner
        lower = np.zeros(len(pattern.keys))
        result = np.zeros(len(pattern.keys))
        stored = self.superlu.L
        stored.sort_indices()
        columns = np.repeat(np.arange(pattern.size), np.diff(stored.indptr))
        lower[pattern.locate(stored.indices, columns)] = stored.data
        result[pattern.diagonal[pattern.order]] = 1 / self.pivots
        inside = tuple(index - corner for index in pattern.corner_entries)
        count = len(inside[0])
        triangle = np.zeros((pattern.size - corner,) * 2)
        triangle[inside] = lower[-count:]
        result[-count:] = lapack.dpotri(triangle * np.sqrt(self.pivots[corner:, None]))[0][inside]
        for entries, owner, diagonal, starts, known, partners in pattern.levels:
            result[entries] = -np.add.reduceat(result[known] * lower[partners], starts)
            result[diagonal] -= np.bincount(owner, result[entries] * lower[entries])
        return result

    def inverse_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Any entries of the inverse. Those outside the pattern cost a solve for each column."""
        found = self.pattern.find(rows, columns)
        result = self.inverse[found]
        outside = np.flatnonzero(found < 0)
        for column in np.unique(columns[outside]):
            mine = outside[columns[outside] == column]
            result[mine] = self.solve((np.arange(self.pattern.size) == column).astype(float))[rows[mine]]
        return result
