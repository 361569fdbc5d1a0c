"""A positive definite matrix of a fixed sparse pattern: its factor, and its inverse on that pattern.

The sparse columns, or the head, are eliminated in steps, and LAPACK takes the dense corner that is left (see
`elimination`). The corner ends in a border: columns, such as REML's coefficients, that are linked with much of the
head, and are left to BLAS. Takahashi's recurrence gives just those entries of the inverse that the factor has, which
are all that the gradient of a log determinant needs.

A few sums s = W u of many columns would make the matrix dense. They are kept as further columns instead: for
H = T' A T with T = [I; W] and a sparse A, the matrix that is factorised is

    [[A, C'], [C, 0]],    C = [W, -I],

which has the determinant of H, up to its sign, and T H^-1 T' as the first block of its inverse.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from mapfit.numerics.dense_cholesky import DenseFactor, dense_factor, packed
from mapfit.numerics.elimination import elimination_of
from mapfit.numerics.sparse_steps import Chain, Round, Step

# A round with more pairs of entries than this is taken in pieces, which bounds the memory that its arrays need.
MOST_PAIRS = 2_000_000
# A sum adds two rows and two columns to the matrix, each of which changes it by one rank.
RANK_OF_A_SUM = 4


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
        self.sums = np.zeros((0, size)) if sums is None else sums
        self.n_sums = len(self.sums)
        self.width = size + 2 * self.n_sums
        dense = np.zeros(0, int) if dense is None else dense
        ties = sparse.coo_array(np.hstack([self.sums, -np.eye(self.n_sums)]))
        tie_rows = ties.row + size + self.n_sums
        rows, columns = np.concatenate([rows, tie_rows]), np.concatenate([columns, ties.col])
        self.independent = len(dense) < 2 and bool((rows == columns).all())  # whether the matrix is diagonal
        plan = elimination_of(self.width, rows, columns, dense, 2 * self.n_sums)
        self.order = plan.order
        self.place = np.empty(self.width, np.intp)
        self.place[self.order] = np.arange(self.width)
        self.corner = plan.ends[-1] if plan.ends else 0  # its first column

        self.n_border = plan.n_border

        below = self.place[plan.columns] * self.width + self.place[plan.rows]
        keys = np.arange(self.corner)[:, None] * self.width + np.arange(self.width - self.n_border - 1, self.width)
        keys[:, 0] = np.arange(self.corner) * (self.width + 1)
        self.head_keys = np.sort(np.concatenate([below, keys.ravel()]), kind="stable")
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
        # The border's entries in each column before it, (width - n_border, n_border).
        self.border = self.starts[1 : self.width - self.n_border + 1, None] + np.arange(-self.n_border, 0)
        pieces = np.flatnonzero(np.diff(np.cumsum((head_counts - self.n_border) ** 2) // MOST_PAIRS)) + 1
        edges = np.unique([0, *plan.ends, *pieces]).tolist()
        self.steps: list[Step] = [Chain(self, 0, self.corner)] if plan.is_chain else []
        if not plan.is_chain:
            self.steps += [Round(self, first, end) for first, end in itertools.pairwise(edges)]

    @cached_property
    def sparse_entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The head's entries below the diagonal and outside the border, with their rows and columns."""
        entries = np.concatenate([self.starts[:0], *(step.below for step in self.steps)])
        columns, rows = np.divmod(self.head_keys[entries], self.width)
        return entries, rows, columns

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
        steps = []
        for step in self.steps:
            multipliers = step.eliminate(work)
            if multipliers is None:
                return None
            if len(multipliers):
                steps.append((step, multipliers))
        head = self.corner
        pivots = work[self.starts[:head]]
        border = np.zeros((head, self.n_border))
        if border.size:
            x = np.concatenate([work[self.border], np.zeros((self.n_border,) * 2)])
            for step, multipliers in steps:
                step.forward(multipliers, x)
            border = x[:head] / pivots[:, None]
            work[self.border[head:]] = x[head : len(self.border)]
            work[self.starts[len(self.border)] :] -= packed(border.T @ x[:head])
        corner = dense_factor(work[self.starts[head] :], self.width - head, self.n_sums)
        return None if corner is None else Factor(self, entries, pivots, steps, border, corner)


def dense_pattern(size: int) -> Pattern:
    """The pattern of a full matrix, whose entries are `dense_cholesky.packed`."""
    return Pattern(size, np.zeros(0, int), np.zeros(0, int), np.arange(size))


@dataclass(frozen=True, eq=False)
class Factor:
    """A = L diag(D, M) L', in the pattern's order, where L is unit lower triangular, D is diagonal and M is dense.

    `head_pivots` is D, and `corner` is the factor of M. L is in `steps`, which pairs the steps that have any entries
    with their values, and in `border`, (head, n_border).
    """

    pattern: Pattern
    entries: np.ndarray  # of A
    head_pivots: np.ndarray
    steps: list[tuple[Step, np.ndarray]]
    border: np.ndarray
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

    @property
    def log_pivots(self) -> np.ndarray:
        """Each column's share of the log determinant, (size,), if the pattern has no sums."""
        return np.log(self.pivots)

    @property
    def inflation(self) -> np.ndarray:
        """The ratio of each diagonal entry to its pivot, (size,), by which the pivot's rounding error has grown."""
        return self.entries[self.pattern.diagonal] / self.pivots

    def deviates(self, noise: np.ndarray) -> np.ndarray:
        """A vector or a matrix with the covariance A^-1, from one with the identity's."""
        pattern = self.pattern
        if pattern.corner or pattern.n_sums:
            return self.solve(self.root @ noise)
        return self.solve((self.corner.lower @ noise)[pattern.place])  # a dense root is dear to make sparse

    def solve(self, right: np.ndarray) -> np.ndarray:
        """A^-1 times a vector or a matrix, in the original order. It may have rows for the pattern's sums too."""
        pattern = self.pattern
        places = pattern.place[: len(right)]
        x = np.zeros((pattern.width, *right.shape[1:]))
        x[places] = right
        for step, multipliers in self.steps:
            step.forward(multipliers, x)
        head = x[: pattern.corner]
        x[len(pattern.border) :] -= self.border.T @ head
        head.T[...] /= self.head_pivots
        return self._backward(x)[places]

    def _backward(self, x: np.ndarray) -> np.ndarray:
        """L^-T diag(I, M^-1) x, in place and in the factor's order."""
        pattern = self.pattern
        x[pattern.corner :] = self.corner.solve(x[pattern.corner :])
        if pattern.n_border:
            x[: pattern.corner] -= np.dot(self.border, x[len(pattern.border) :])
        for step, multipliers in reversed(self.steps):
            step.backward(multipliers, x)
        return x

    @cached_property
    def inverse(self) -> np.ndarray:
        """The entries of S = A^-1 on the pattern, by the recurrence in `sparse_steps`."""
        pattern, head = self.pattern, self.pattern.corner
        result = np.zeros(pattern.n_entries)
        result[pattern.starts[head] :] = self.corner.inverse()
        diagonal = 1 / self.head_pivots
        if self.border.size:
            at_border = self._backward(np.eye(pattern.width, pattern.n_border, -len(pattern.border)))
            result[pattern.border[:head]] = at_border[:head]
            entries, rows, columns = pattern.sparse_entries
            result[entries] = -np.einsum("ij,ij->i", at_border.take(rows, axis=0), self.border.take(columns, axis=0))
            diagonal -= np.einsum("ij,ij->i", at_border[:head], self.border)
        result[pattern.starts[:head]] = diagonal
        for step, multipliers in reversed(self.steps):
            step.invert(multipliers, result)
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
        values[pattern.border[: pattern.corner]] = self.border
        for step, multipliers in self.steps:
            values[step.below] = multipliers
        head = sparse.csr_array((values * np.sqrt(self.head_pivots)[columns], (rows, columns)), (pattern.width,) * 2)
        corner = sparse.block_diag([sparse.csr_array((pattern.corner,) * 2), self.corner.lower], format="csr")
        return sparse.csr_array(head[: pattern.size, : pattern.size] + corner)[pattern.place[: pattern.size]]
