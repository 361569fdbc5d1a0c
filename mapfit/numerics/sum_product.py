"""The logarithm of a sum of products over many discrete variables, by variable elimination.

    log sum_z exp(sum_f t_f(z_f))

Each factor f is a table t_f over a few of the variables, its scope. A variable is eliminated by adding the tables that
hold it and taking log-sum-exp over its levels, which leaves one table over its neighbours (Koller and Friedman 2009,
Probabilistic Graphical Models, chapter 9). Variables that share no table go in one round, so independent ones take a
single round, and a chain a number that grows with the logarithm of its length, unless its levels are many.

All the tables lie in one vector, the pool, and each round appends its own.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

# A round costs as much as this many cells, and one more for so many entries of the pool, which it passes over.
ROUND_IN_CELLS = 2_000
ENTRIES_IN_A_CELL = 20


class TooManyCells(Exception):
    """The sum would need more cells than were allowed."""


class Factors(NamedTuple):
    """F tables. The entry of table f for the levels z is at ``offsets[f] + strides[f] @ z[scopes[f]]`` in the pool.

    `scopes` and `strides` have shape (F, w). A scope of fewer than w variables is padded with -1, at a stride of 0.
    `units` gives the independent sum that each table belongs to.
    """

    scopes: np.ndarray
    strides: np.ndarray
    offsets: np.ndarray
    units: np.ndarray

    def select(self, chosen: np.ndarray) -> "Factors":
        """Some of the tables, with no more padding than they need."""
        width = (self.scopes[chosen] >= 0).sum(axis=1).max(initial=0)
        return Factors(self.scopes[chosen, :width], self.strides[chosen, :width], *(x[chosen] for x in self[2:]))


def joined(groups: list[Factors]) -> Factors:
    """Several sets of tables as one."""
    width = max(group.scopes.shape[1] for group in groups)

    def padded(arrays: tuple[np.ndarray, ...], fill: int) -> np.ndarray:
        return np.concatenate([np.pad(x, [(0, 0), (0, width - x.shape[1])], constant_values=fill) for x in arrays])

    scopes, strides, offsets, units = zip(*groups, strict=True)
    return Factors(padded(scopes, -1), padded(strides, 0), np.concatenate(offsets), np.concatenate(units))


def padded_rows(pattern: sparse.csr_array) -> np.ndarray:
    """The columns of the entries in each row of a sparse matrix, in order, and padded with -1."""
    pattern = pattern.sorted_indices()
    rows, places = _expanded(np.diff(pattern.indptr))
    columns = np.full((pattern.shape[0], places.max(initial=-1) + 1), -1)
    columns[rows, places] = pattern.indices
    return columns


def hashes_of_rows(matrix: np.ndarray | sparse.csr_array | None) -> np.ndarray:
    """A random sum of each row's bits, modulo 2^64. In a sum of its values a large column would hide a small one."""
    rows = sparse.csr_array(matrix)
    hashes = sparse.csr_array((pd.util.hash_array(rows.data), rows.indices, rows.indptr), rows.shape)
    return hashes @ np.random.default_rng(0).integers(2**64, size=rows.shape[1], dtype=np.uint64)


def _expanded(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pair (i, j) with j below ``counts[i]``, in order."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _ones_at(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


@dataclass(frozen=True, eq=False)
class Round:
    """The elimination of some `variables`, each of which leaves one of `tables`.

    A cell is one entry of those tables together with one level of the variable. `cells` adds up the pool's entries
    for each cell. The cells of an entry are consecutive, from its place in `starts`, and `entry` is each cell's.
    """

    variables: np.ndarray
    tables: Factors
    cells: sparse.csr_array
    starts: np.ndarray
    entry: np.ndarray

    @cached_property
    def place(self) -> slice:
        """Where the new entries are in the pool."""
        return slice(self.cells.shape[1], self.cells.shape[1] + len(self.starts))

    @cached_property
    def entries(self) -> sparse.csr_array:
        """Adds up the cells of each entry, several times as fast as `np.add.reduceat` where they are few."""
        count = len(self.entry)
        return sparse.csr_array(
            (np.ones(count), np.arange(count), np.append(self.starts, count)), (len(self.starts), count)
        )

    @cached_property
    def transposed(self) -> sparse.csc_array:
        """The transpose of `cells`, which takes longer to make than to use."""
        return self.cells.T


@dataclass(frozen=True, eq=False)
class SumProduct:
    """A plan for the sum over variables that have `levels` levels each. `totals` adds up the pool for each unit."""

    levels: np.ndarray
    size: int  # of the tables that are given
    rounds: tuple[Round, ...]
    totals: sparse.csr_array

    def reading(self, positions: np.ndarray, size: int) -> "SumProduct":
        """The plan for a vector of `size` numbers, which has the tables' entries at these `positions`, some repeated.

        Entries that then have the same cells are computed once, as they are for animals with one history of captures.
        The plan gives sums and their derivatives, and not the variables' probabilities or draws.
        """

        def merged(matrix: sparse.csr_array) -> sparse.csr_array:
            return matrix @ _ones_at(np.arange(len(positions)), positions, (len(positions), end))

        rounds = []
        end = size
        for step in self.rounds:
            cells = merged(step.cells)
            hashes = np.add.reduceat(pd.util.hash_array(hashes_of_rows(cells)), step.starts)
            kinds = pd.factorize(hashes)[0]
            firsts = np.unique(kinds, return_index=True)[1]
            counts = np.bincount(step.entry)[firsts]
            entry, level = _expanded(counts)
            kept = cells[step.starts[firsts][entry] + level]
            rounds.append(replace(step, cells=kept, starts=np.cumsum(counts) - counts, entry=entry))
            positions = np.concatenate([positions, end + kinds])
            end += len(firsts)
        return SumProduct(self.levels, size, tuple(rounds), merged(self.totals))

    def dependence(self, tables: sparse.csr_array) -> sparse.csr_array:
        """Which of m things each unit's sum depends on, (units, m), from the same of the tables' entries, (size, m)."""
        pool = tables
        for step in self.rounds:
            pool = sparse.vstack([pool, step.entries @ step.cells @ pool != 0], "csr")
        return self.totals @ pool != 0

    def run(self, tables: np.ndarray) -> "Pass":
        """The forward pass from the values of the given tables, (size,)."""
        pool = np.concatenate([tables, np.empty(self.totals.shape[1] - self.size)])
        shares = []
        for step in self.rounds:
            cells = step.cells @ pool[: step.place.start]
            if np.isnan(cells).any():  # what is impossible in one table need not be defined in another
                cells[step.cells @ (pool[: step.place.start] == -np.inf) > 0] = -np.inf
            largest = np.maximum.reduceat(cells, step.starts)
            shift = np.where(np.isfinite(largest), largest, 0.0)
            terms = np.exp(cells - shift[step.entry])
            sums = step.entries @ terms
            pool[step.place] = shift + np.log(sums)
            shares.append(terms / np.where(sums > 0, sums, 1.0)[step.entry])
        return Pass(self, self.totals @ pool, shares)


@dataclass(frozen=True, eq=False)
class Pass:
    """The log `sums` of the units, and by round each cell's share of its entry, which is a conditional probability."""

    plan: SumProduct
    sums: np.ndarray
    shares: list[np.ndarray]

    def backward(self, weights: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """The derivatives of ``weights @ sums`` in the given tables, (size,), and in the cells of each round."""
        pool = self.plan.totals.T @ weights
        by_round = []
        for step, shares in zip(self.plan.rounds[::-1], self.shares[::-1], strict=True):
            by_round.append(shares * pool[step.place][step.entry])
            pool[: step.place.start] += step.transposed @ by_round[-1]
        return pool[: self.plan.size], by_round[::-1]

    def forward(self, tangents: np.ndarray, pairs: np.ndarray | None = None) -> tuple[np.ndarray, list[np.ndarray]]:
        """From the tables' derivatives along k directions, (size, k), those of the sums, (units, k).

        Also, by round, those of the cells less their entries', (cells, k). The Hessian of log-sum-exp is the covariance
        of these under the shares (Louis 1982, JRSS B 44, 226-233). With `pairs` (2, m) of the directions, the last m
        columns are the second derivatives along those.
        """
        pool = np.zeros((self.plan.totals.shape[1], tangents.shape[1]))
        pool[: self.plan.size] = tangents
        deviations = []
        for step, shares in zip(self.plan.rounds, self.shares, strict=True):
            cells = step.cells @ pool[: step.place.start]
            cells[shares == 0] = 0.0  # an impossible cell may have no derivative
            pool[step.place] = step.entries @ (shares[:, None] * cells)
            deviations.append(cells - pool[step.place][step.entry])
            if pairs is not None:
                products = shares[:, None] * deviations[-1][:, pairs[0]] * deviations[-1][:, pairs[1]]
                pool[step.place, -pairs.shape[1] :] += step.entries @ products
        return self.plan.totals @ pool, deviations

    def second_derivatives(self, tangents: np.ndarray) -> np.ndarray:
        """The derivatives of the gradient of ``sums.sum()`` in the tables, along `tangents`: both (size, k)."""
        pool = np.zeros((self.plan.totals.shape[1], tangents.shape[1]))
        by_round = self.backward(np.ones(len(self.sums)))[1]
        rounds = list(zip(self.plan.rounds, self.shares, by_round, self.forward(tangents)[1], strict=True))
        for step, shares, cells, deviations in reversed(rounds):
            changes = cells[:, None] * deviations + shares[:, None] * pool[step.place][step.entry]
            pool[: step.place.start] += step.transposed @ changes
        return pool[: self.plan.size]

    def probabilities(self) -> np.ndarray:
        """Each variable's marginal distribution, as one vector with each one's levels in turn."""
        levels = self.plan.levels
        firsts = np.cumsum(levels) - levels
        result = np.zeros(levels.sum())
        for step, cells in zip(self.plan.rounds, self.backward(np.ones(len(self.sums)))[1], strict=True):
            table = np.searchsorted(step.tables.offsets, step.place.start + step.entry, "right") - 1
            level = np.arange(len(cells)) - step.starts[step.entry]
            result += np.bincount(firsts[step.variables[table]] + level, cells, len(result))
        return result

    def draw(self, random: np.random.Generator) -> np.ndarray:
        """One draw of every variable's level from their joint distribution, the last to be eliminated first."""
        levels = self.plan.levels
        drawn = np.zeros(len(levels), np.intp)
        for step, shares in zip(self.plan.rounds[::-1], self.shares[::-1], strict=True):
            entries = step.tables.offsets + (step.tables.strides * drawn[step.tables.scopes]).sum(axis=1)
            first = step.starts[entries - step.place.start]
            running = np.cumsum(shares)
            wanted = running[first] - shares[first] + random.random(len(first))
            chosen = np.searchsorted(running, wanted, "right") - first
            drawn[step.variables] = np.clip(chosen, 0, levels[step.variables] - 1)
        return drawn


def plan_sum(levels: np.ndarray, factors: Factors, size: int, n_units: int, most_cells: int) -> SumProduct:
    """The plan for `factors`, whose tables take `size` places. Raises TooManyCells before it forms that many."""
    rounds = []
    finished = []
    end = size
    units = np.zeros(len(levels) + 1, np.intp)  # the last is written for padding
    units[factors.scopes] = factors.units[:, None]
    priority = _priorities(units[:-1])
    while True:
        is_open = (factors.scopes >= 0).any(axis=1)
        finished.append(factors.select(~is_open))
        factors = factors.select(is_open)
        if not is_open.any():
            break
        chosen, neighbours = _cheapest(levels, factors.scopes, priority, units, end, most_cells)
        step, factors = _eliminated(levels, factors, chosen, neighbours, end)
        rounds.append(step)
        most_cells -= len(step.entry)
        end = step.place.stop
    constants = joined(finished)
    return SumProduct(levels, size, tuple(rounds), _ones_at(constants.units, constants.offsets, (n_units, end)))


def _priorities(units: np.ndarray) -> np.ndarray:
    """The order in which ties are broken among the variables of these `units`, which is the same within every unit.

    It is random, since in a chain any fixed order would take one variable a round.
    """
    places = np.empty(len(units), np.intp)
    places[np.argsort(units, kind="stable")] = _expanded(np.bincount(units))[1]
    return np.random.default_rng(0).permutation(len(units))[places]


def _cheapest(
    levels: np.ndarray, scopes: np.ndarray, priority: np.ndarray, units: np.ndarray, pool: int, most_cells: int
) -> tuple[np.ndarray, np.ndarray]:
    """The variables that need fewer cells than any neighbour does, and their neighbours, padded with -1.

    Those that cost more than a round beyond their unit's cheapest wait. So a short chain with K levels is eliminated
    from its ends, at K^2 cells a step and not K^3.
    """
    tables, places = np.nonzero(scopes >= 0)
    holds = _ones_at(tables, scopes[tables, places], (len(scopes), len(levels)))
    present = np.unique(holds.indices)
    cliques = sparse.csr_array(holds.T @ holds)[present]
    log_cells = np.add.reduceat(np.log(levels)[cliques.indices], cliques.indptr[:-1])
    rank = np.zeros(len(levels), np.intp)
    rank[present[np.lexsort([priority[present], log_cells.round(6)])]] = np.arange(len(present))
    is_least = np.minimum.reduceat(rank[cliques.indices], cliques.indptr[:-1]) == rank[present]
    cells = np.exp(np.minimum(log_cells, np.log(most_cells + 2.0)))
    fewest = np.full(units.max() + 1, np.inf)
    np.minimum.at(fewest, units[present], cells)
    share_of_round = (ROUND_IN_CELLS + pool / ENTRIES_IN_A_CELL) / np.isfinite(fewest).sum()
    is_least &= cells <= fewest[units[present]] + share_of_round
    chosen = present[is_least]
    if cells[is_least].sum() > most_cells:
        raise TooManyCells
    members = padded_rows(cliques[is_least])
    return chosen, members[members != chosen[:, None]].reshape(len(chosen), -1)


def _eliminated(
    levels: np.ndarray, factors: Factors, chosen: np.ndarray, neighbours: np.ndarray, end: int
) -> tuple[Round, Factors]:
    """The round that eliminates `chosen` from a pool of length `end`, and the factors that are then left."""
    cliques = np.column_stack([neighbours, chosen])
    lengths = np.where(cliques >= 0, levels[cliques], 1)
    strides = np.cumprod(lengths[:, ::-1], axis=1)[:, ::-1] // lengths  # among one variable's cells
    counts = lengths.prod(axis=1)
    number = np.full(len(levels) + 1, -1)  # the last is read for padding
    number[chosen] = np.arange(len(chosen))
    bucket = number[factors.scopes].max(axis=1)
    used = factors.select(bucket >= 0)
    owner = bucket[bucket >= 0]

    factor, cell = _expanded(counts[owner])
    positions = used.offsets[factor]
    for variables, steps in zip(used.scopes.T, used.strides.T, strict=True):
        place = (cliques[owner] == variables[:, None]).argmax(axis=1)
        positions = positions + steps[factor] * (cell // strides[owner, place][factor] % lengths[owner, place][factor])
    cells = _ones_at((np.cumsum(counts) - counts)[owner[factor]] + cell, positions, (int(counts.sum()), end))

    entries = counts // levels[chosen]
    units = np.zeros(len(chosen), np.intp)
    units[owner] = used.units
    table_strides = np.where(neighbours >= 0, strides[:, :-1] // levels[chosen, None], 0)
    tables = Factors(neighbours, table_strides, end + np.cumsum(entries) - entries, units)
    per_entry = np.repeat(levels[chosen], entries)
    step = Round(chosen, tables, cells, np.cumsum(per_entry) - per_entry, _expanded(per_entry)[0])
    return step, joined([factors.select(bucket < 0), tables])
