"""The order in which a sparse symmetric matrix is eliminated: rounds of unlinked columns, and then a dense corner.

Columns that are not linked to one another can be eliminated together, by a few array operations. Each round takes such
a set among the columns with the fewest links. Nested and block-diagonal matrices need a round for each level or
column of a block, a band needs a number that grows with the logarithm of its length, as in cyclic reduction, and
crossed factors need one round for the largest factor. What is left is cheaper to give to LAPACK.

Columns that are linked with much of the rest are set aside first, as a dense border. If the others then form long
chains, as the states of a series do, they are a tridiagonal block, and need no rounds.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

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
# A column is in the border if it is linked with this share of all. BLAS then gains more than the zeros cost.
BORDER_SHARE = 0.25
# At this size a copy of the corner takes 500 MB, and its factor and inverse take ten seconds.
LARGEST_CORNER = 8_000


class TooDense(Exception):
    """The factor would tie `count` columns all together."""

    def __init__(self, count: int) -> None:
        self.count = count


class Elimination(NamedTuple):
    """`order` lists the columns. Round r ends before ``ends[r]``, and the corner follows the last.

    The corner's last `n_border` columns are taken to be linked with all. `rows` and `columns` are the other entries
    below the diagonal of the rounds' part of the factor, by original position. If `is_chain`, there is one round, and
    its columns are linked, but only with the next.
    """

    order: np.ndarray
    ends: list[int]
    rows: np.ndarray
    columns: np.ndarray
    n_border: int
    is_chain: bool = False


def elimination_of(size: int, rows: np.ndarray, columns: np.ndarray, dense: np.ndarray, n_last: int) -> Elimination:
    """The order for a matrix with entries at `rows` and `columns`.

    The columns listed in `dense` are in the corner, and the last `n_last` end the border, in their own order.
    """
    off_diagonal = rows != columns
    links = sparse.csr_array(
        (np.ones(off_diagonal.sum(), bool), (rows[off_diagonal], columns[off_diagonal])), (size, size)
    )
    links = links + links.T
    counts = np.diff(links.indptr)
    in_border = counts > BORDER_SHARE * size
    if in_border.any():
        in_border &= counts > MOST_LINKS * np.median(counts) + 1
    in_border[size - n_last :] = True
    border, alive = np.flatnonzero(in_border), np.flatnonzero(~in_border)
    if len(border):
        links = links[alive][:, alive]
    may_go = np.ones(size, bool)
    may_go[dense] = False
    # The last columns may be all that keeps a chain from being singular, so then some of it must be in the corner.
    chain = _as_chain(links) if may_go[alive].all() and not n_last and len(border) <= LARGEST_CORNER else None
    if chain is not None:
        order, linked = alive[chain[0]], chain[1]
        return Elimination(np.append(order, border), [len(order)], order[linked + 1], order[linked], len(border), True)
    ties = np.random.default_rng(0).random(size)
    rounds, factor_rows, factor_columns = [], [alive[:0]], [alive[:0]]
    while True:
        chosen = _next_round(links, may_go[alive], ties[alive], len(border))
        if not chosen.any():
            break
        below = links[chosen][:, ~chosen]
        rounds.append(alive[chosen])
        alive = alive[~chosen]
        counts = np.diff(below.indptr)
        factor_rows.append(alive[below.indices])
        factor_columns.append(np.repeat(rounds[-1], counts))
        if len(alive) > LARGEST_CORNER and np.square(counts, dtype=float).sum() > LARGEST_CORNER**2:
            raise TooDense(len(alive) + len(border))
        links = _without_diagonal(links[~chosen][:, ~chosen] + below.T.tocsr() @ below)
    if len(alive) + len(border) > LARGEST_CORNER:
        raise TooDense(len(alive) + len(border))
    order = np.concatenate([*rounds, alive[may_go[alive]], alive[~may_go[alive]], border])
    ends = np.cumsum([len(chosen) for chosen in rounds], dtype=int).tolist()
    return Elimination(order, ends, np.concatenate(factor_rows), np.concatenate(factor_columns), len(border))


def _as_chain(links: sparse.csr_array) -> tuple[np.ndarray, np.ndarray] | None:
    """An order in which only neighbours are linked, and the places of those that are linked with the next.

    None if there is no such order, or if no chain is longer than a pair, which one round takes as quickly.
    """
    if np.diff(links.indptr).max(initial=0) != 2:
        return None
    order = reverse_cuthill_mckee(links, symmetric_mode=True)
    place = np.empty(len(order), int)
    place[order] = np.arange(len(order))
    rows = place[links.indices]
    columns = np.repeat(place, np.diff(links.indptr))
    return (order, columns[rows > columns]) if (np.abs(rows - columns) == 1).all() else None


def _next_round(links: sparse.csr_array, may_go: np.ndarray, ties: np.ndarray, n_border: int) -> np.ndarray:
    """A mask of unlinked columns with few links. It is empty if the corner would be cheaper than another round."""
    size = len(may_go)
    counts = np.diff(links.indptr).astype(float)
    corner = size + n_border
    savings = CORNER_COST * corner**2 + CORNER_COLUMN_COST * corner - PAIR_COST * counts**2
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
