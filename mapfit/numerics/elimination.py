"""The order in which a sparse symmetric matrix is eliminated: rounds of unlinked columns, and then a dense corner.

Columns that are not linked to one another can be eliminated together, by a few array operations. Each round takes such
a set among the columns with the fewest links. Nested and block-diagonal matrices need a round for each level or
column of a block, a band needs a number that grows with the logarithm of its length, as in cyclic reduction, and
crossed factors need one round for the largest factor. What is left is cheaper to give to LAPACK.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

# Costs in nanoseconds, of which only the ratios matter: of a round, and of a pair of links of a column in it;
ROUND_COST = 60_000.0
PAIR_COST = 6.0
# and of a column in a dense corner, for each element of the corner and of that column.
CORNER_COST = 0.1
CORNER_COLUMN_COST = 20.0
# A column waits for a later round if it has over this many times the median number of links.
MOST_LINKS = 1.5
# Each pass adds to a round the columns that come before all their undecided neighbours. Later ones add few.
PASSES = 3
# At this size a copy of the corner takes 500 MB, and its factor and inverse take ten seconds.
LARGEST_CORNER = 8_000


class TooDense(Exception):
    """The factor would tie `count` columns all together."""

    def __init__(self, count: int) -> None:
        self.count = count


class Elimination(NamedTuple):
    """`order` lists the columns. Round r ends before ``ends[r]``, and the corner follows the last.

    `rows` and `columns` are the entries below the diagonal of the rounds' part of the factor, by original position.
    """

    order: np.ndarray
    ends: list[int]
    rows: np.ndarray
    columns: np.ndarray


def elimination_of(size: int, rows: np.ndarray, columns: np.ndarray, last: np.ndarray) -> Elimination:
    """The order for a matrix with entries at `rows` and `columns`. Those in `last` end the corner, in that order."""
    off_diagonal = rows != columns
    links = sparse.csr_array(
        (np.ones(off_diagonal.sum(), bool), (rows[off_diagonal], columns[off_diagonal])), (size, size)
    )
    links = links + links.T
    alive = np.arange(size)
    may_go = np.ones(size, bool)
    may_go[last] = False
    ties = np.random.default_rng(0).random(size)
    rounds, factor_rows, factor_columns = [], [alive[:0]], [alive[:0]]
    while True:
        chosen = _next_round(links, may_go[alive], ties[alive])
        if not chosen.any():
            break
        below = links[chosen][:, ~chosen]
        rounds.append(alive[chosen])
        alive = alive[~chosen]
        counts = np.diff(below.indptr)
        factor_rows.append(alive[below.indices])
        factor_columns.append(np.repeat(rounds[-1], counts))
        if len(alive) > LARGEST_CORNER and np.square(counts, dtype=float).sum() > LARGEST_CORNER**2:
            raise TooDense(len(alive))
        links = _without_diagonal(links[~chosen][:, ~chosen] + below.T.tocsr() @ below)
    if len(alive) > LARGEST_CORNER:
        raise TooDense(len(alive))
    order = np.concatenate([*rounds, alive[may_go[alive]], last])
    ends = np.cumsum([len(chosen) for chosen in rounds], dtype=int).tolist()
    return Elimination(order, ends, np.concatenate(factor_rows), np.concatenate(factor_columns))


def _next_round(links: sparse.csr_array, may_go: np.ndarray, ties: np.ndarray) -> np.ndarray:
    """A mask of unlinked columns with few links. It is empty if the corner would be cheaper than another round."""
    size = len(may_go)
    counts = np.diff(links.indptr).astype(float)
    savings = CORNER_COST * size**2 + CORNER_COLUMN_COST * size - PAIR_COST * counts**2
    undecided = may_go & (savings > 0)
    chosen = np.zeros(size, bool)
    if not undecided.any():
        return chosen
    undecided &= counts <= MOST_LINKS * np.median(counts[undecided]) + 1
    linked = np.flatnonzero(counts)
    for _ in range(PASSES):
        rank = np.where(undecided, counts + ties, np.inf)
        first_neighbour = np.full(size, np.inf)
        first_neighbour[linked] = np.minimum.reduceat(rank[links.indices], links.indptr[linked])
        chosen |= rank < first_neighbour
        undecided &= ~chosen & ~(links @ chosen)
        if not undecided.any():
            break
    return chosen if savings[chosen].sum() > ROUND_COST else np.zeros(size, bool)


def _without_diagonal(links: sparse.csr_array) -> sparse.csr_array:
    links.data &= links.indices != np.repeat(
        np.arange(links.shape[0], dtype=links.indices.dtype), np.diff(links.indptr)
    )
    links.eliminate_zeros()
    return links
