"""A positive definite matrix of a fixed sparse pattern: its factor, and its inverse on that pattern.

Rounds of unlinked columns are eliminated by array operations, and LAPACK takes the dense corner that is left (see
`elimination`). Takahashi's recurrence then gives just those entries of the inverse that the factor has, which are all
that the gradient of a log determinant needs.

A few sums s = W u of many columns would make the matrix dense. They are kept as further columns instead: for
H = T' A T with T = [I; W] and a sparse A, the matrix that is factorised is

    [[A, C'], [C, 0]],    C = [W, -I],

which has the determinant of H, up to its sign, and T H^-1 T' as the first block of its inverse.
"""

import copy
import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mapfit.numerics.dense_cholesky import DenseFactor, dense_factor
from mapfit.numerics.elimination import elimination_of

# A round with more pairs of entries than this is taken in pieces, which bounds the memory that its arrays need.
MOST_PAIRS = 2_000_000
# A sum adds two rows and two columns to the matrix, each of which changes it by one rank.
RANK_OF_A_SUM = 4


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


class _Round:
    """The indices for eliminating consecutive `columns` of a pattern, which are not linked to one another.

    `diagonal` and `below` are their entries. Two entries (i, j) and (k, j) of one column meet at the entry (i, k).
    `pairs` has a row for each (i, j) and a column for each of the `targets` (i, k), and `partners` says which (k, j).
    """

    def __init__(self, pattern: "Pattern", first: int, end: int) -> None:
        self.columns = slice(first, end)
        starts = pattern.starts[first : end + 1]
        self.diagonal = starts[:-1]
        self.below = np.delete(np.arange(starts[0], starts[-1]), self.diagonal - starts[0])
        counts = np.diff(starts) - 1
        self.owners = np.repeat(np.arange(end - first), counts)
        rows = pattern.head_keys[self.below] % pattern.width
        ends = np.concatenate([[0], np.cumsum(counts)])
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
        layout = numbers[met], np.concatenate([[0], np.cumsum(counts[self.owners])]).astype(np.int32)
        self.pairs = sparse.csr_array((np.ones(len(met), bool), *layout), (len(rows), len(self.targets)))
        self.pairs_transposed = self.pairs.T


class Pattern:
    """The symbolic analysis, done once, of a symmetric (size, size) matrix with entries at `rows` and `columns`.

    The columns listed in `dense` have entries with one another too. `sums` is the matrix W of the module's docstring,
    (m, size): the positions from `size` on are then its sums. Raises TooDense before it spends memory on a large fill.

    A matrix is a vector of `n_entries`: those on and below the diagonal of its factor, column by column. That is in
    the factor's order: `order` lists the original positions, and `place` inverts it.
    """

    def __init__(
        self,
        size: int,
        rows: np.ndarray,
        columns: np.ndarray,
        dense: np.ndarray | None = None,
        sums: np.ndarray | None = None,
    ) -> None:
        self.size = size
        self.n_sums = 0 if sums is None else len(sums)
        self.width = size + 2 * self.n_sums
        dense = np.zeros(0, int) if dense is None else dense
        ties = sparse.coo_array((0, size) if sums is None else np.hstack([sums, -np.eye(self.n_sums)]))
        tie_rows = ties.row + size + self.n_sums
        rows, columns = np.concatenate([rows, tie_rows]), np.concatenate([columns, ties.col])
        self.independent = len(dense) < 2 and bool((rows == columns).all())  # whether the matrix is diagonal
        plan = elimination_of(self.width, rows, columns, np.concatenate([dense, np.arange(size, self.width)]))
        self.order = plan.order
        self.place = np.empty(self.width, np.intp)
        self.place[self.order] = np.arange(self.width)
        self.corner = plan.ends[-1] if plan.ends else 0  # its first column

        below = self.place[plan.columns] * self.width + self.place[plan.rows]
        self.head_keys = np.sort(np.concatenate([below, np.arange(self.corner) * (self.width + 1)]))
        head_counts = np.bincount(self.head_keys // self.width)
        # The first entry of each column, which is on the diagonal.
        self.starts = np.cumsum(np.concatenate([[0], head_counts, np.arange(self.width - self.corner, 0, -1)]))
        self.n_entries = int(self.starts[-1])
        self.diagonal = self.starts[self.place[:size]]
        # How often each entry appears in the whole symmetric matrix.
        self.multiplicity = np.full(self.n_entries, 2.0)
        self.multiplicity[self.starts[:-1]] = 1.0
        self._tie_entries = self.find(tie_rows, ties.col)
        self._tie_values = ties.data
        pieces = np.flatnonzero(np.diff(np.cumsum(head_counts**2) // MOST_PAIRS)) + 1
        edges = np.unique([0, *plan.ends, *pieces]).tolist()
        self.rounds = [_Round(self, first, end) for first, end in itertools.pairwise(edges)]

    def find(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The entries for pairs of original positions, with -1 for a pair that is outside the pattern."""
        return self.locate(self.place[rows], self.place[columns])

    def locate(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """As `find`, in the factor's own order."""
        left = np.minimum(rows, columns)
        offsets = np.abs(rows - columns)
        found = self.starts[left] + offsets
        sought = (left < self.corner) & (offsets > 0)
        keys = left[sought] * (self.width + 1) + offsets[sought]
        nearest = np.minimum(np.searchsorted(self.head_keys, keys), len(self.head_keys) - 1)
        found[sought] = np.where(self.head_keys[nearest] == keys, nearest, -1)
        return found

    @cached_property
    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The original row and column of each entry."""
        columns, rows = np.divmod(self.head_keys, self.width)
        corner_columns, corner_rows = np.add(np.triu_indices(self.width - self.corner), self.corner)
        return self.order[np.concatenate([rows, corner_rows])], self.order[np.concatenate([columns, corner_columns])]

    def matrix(self, entries: np.ndarray) -> sparse.csr_array:
        """The symmetric matrix with these entries, in the original order."""
        half = sparse.csr_array((entries * self.multiplicity / 2, self.positions), (self.width, self.width))
        return half + half.T

    def factor(self, entries: np.ndarray) -> "Factor | None":
        """None if the matrix with these entries is not positive definite."""
        if not np.isfinite(entries).all():
            return None
        work = entries.copy()
        work[self._tie_entries] = self._tie_values
        multipliers = []
        for step in self.rounds:
            pivots = work[step.diagonal]
            if not pivots.min() > 0:
                return None
            below = work[step.below]
            multipliers.append(below / pivots[step.owners])
            if len(below):
                pairs = _with_data(step.pairs_transposed, multipliers[-1].take(step.partners))
                work[step.targets] -= step.shares * (pairs @ below)
        corner = dense_factor(work[self.starts[self.corner] :], self.width - self.corner, self.n_sums)
        return None if corner is None else Factor(self, work[self.starts[: self.corner]], multipliers, corner)


def dense_pattern(size: int) -> Pattern:
    """The pattern of a full matrix, whose entries are `dense_cholesky.packed`."""
    return Pattern(size, np.zeros(0, int), np.zeros(0, int), np.arange(size))


@dataclass(frozen=True, eq=False)
class Factor:
    """A = L diag(D, M) L', in the pattern's order, where L is unit lower triangular, D is diagonal and M is dense.

    `head_pivots` is D, `multipliers` has the entries of L for each round, and `corner` is the factor of M.
    """

    pattern: Pattern
    head_pivots: np.ndarray
    multipliers: list[np.ndarray]
    corner: DenseFactor

    @property
    def log_determinant(self) -> float:
        """log det A."""
        return float(np.log(self.head_pivots).sum()) + self.corner.log_determinant

    @property
    def pivots(self) -> np.ndarray:
        """The precision of each column given those after it, by original position, (size,)."""
        pivots = np.concatenate([self.head_pivots, self.corner.lower.diagonal() ** 2])
        return pivots[self.pattern.place[: self.pattern.size]]

    @cached_property
    def _triangles(self) -> list[tuple[slice, sparse.sparray, sparse.sparray]]:
        """For each round that has any: its columns, their entries of L, and the transpose of those."""
        return [
            (step.columns, _with_data(step.lower, data), _with_data(step.upper, data))
            for step, data in zip(self.pattern.rounds, self.multipliers, strict=True)
            if len(data)
        ]

    def solve(self, right: np.ndarray) -> np.ndarray:
        """A^-1 times a vector or a matrix, in the original order. It may have rows for the pattern's sums too."""
        pattern = self.pattern
        places = pattern.place[: len(right)]
        x = np.zeros((pattern.width, *right.shape[1:]))
        x[places] = right
        for columns, lower, _ in self._triangles:
            x[columns.stop :] -= lower @ x[columns]
        x[: pattern.corner].T[...] /= self.head_pivots
        x[pattern.corner :] = self.corner.solve(x[pattern.corner :])
        for columns, _, upper in reversed(self._triangles):
            x[columns] -= upper @ x[columns.stop :]
        return x[places]

    @cached_property
    def inverse(self) -> np.ndarray:
        """The entries of S = A^-1 on the pattern. From the last column j to the first, with sums over k > j,

            S_ij = -sum_k S_ik L_kj  (i > j),    S_jj = 1 / D_j - sum_k S_kj L_kj.

        See Erisman and Tinney (1975), Communications of the ACM 18, 177-179.
        """
        pattern = self.pattern
        result = np.empty(pattern.n_entries)
        result[pattern.starts[pattern.corner] :] = self.corner.inverse()
        for step, data in zip(pattern.rounds[::-1], self.multipliers[::-1], strict=True):
            below = -(_with_data(step.pairs, data.take(step.partners)) @ result[step.targets])
            result[step.below] = below
            corrections = np.bincount(step.owners, below * data, len(step.diagonal))
            result[step.diagonal] = 1 / self.head_pivots[step.columns] - corrections
        return result

    def inverse_at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Any entries of the inverse. Those outside the pattern cost a solve for each column."""
        found = self.pattern.find(rows, columns)
        result = self.inverse[found]
        outside = np.flatnonzero(found < 0)
        for column in np.unique(columns[outside]):
            mine = outside[columns[outside] == column]
            result[mine] = self.solve((np.arange(self.pattern.width) == column).astype(float))[rows[mine]]
        return result

    @cached_property
    def root(self) -> sparse.csr_array:
        """G, of shape (size, size) and in the original order, with G G' = A but for the rank `RANK_OF_A_SUM` a sum."""
        pattern = self.pattern
        columns, rows = np.divmod(pattern.head_keys, pattern.width)
        values = np.ones(len(rows))
        for step, data in zip(pattern.rounds, self.multipliers, strict=True):
            values[step.below] = data
        head = sparse.csr_array((values * np.sqrt(self.head_pivots)[columns], (rows, columns)), (pattern.width,) * 2)
        corner = sparse.block_diag([sparse.csr_array((pattern.corner,) * 2), self.corner.lower], format="csr")
        return sparse.csr_array(head[: pattern.size, : pattern.size] + corner)[pattern.place[: pattern.size]]
