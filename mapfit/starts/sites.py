"""The meetings of a likelihood with their data bound: the places and the lengths at which each parameter matters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra
from mapfit.graph.expression.node import ONE, Node, data_slot, input_slot, walk
from mapfit.graph.tracing.program import Linear, RowStage
from mapfit.hessian.function import Function
from mapfit.starts.meetings import TARGET, Meeting, meetings_in

# The values of a partner are taken in at most this many rows.
MOST_ROWS = 16_384
# A matrix of up to so many columns is written out, and so many elements of a variable have rows of their own.
MOST_COLUMNS = 12
# A length may be this many times the extent of the data, as for a decay that has hardly begun.
LONGEST_LENGTH = 3.0
# Data with a single value resolve nothing, so lengths are within this factor of it.
UNRESOLVED_FACTOR = 10.0
# Values that differ by less than this share are one but for rounding, like equal distances on a grid.
SAME_VALUE = 1e-11


class StageRows:
    """Some rows of a stage, in which an expression can be evaluated at other parameters in each.

    `point` holds all that the function reads, and `positions` gives each element's position among the parameters, or
    -1 for a latent variable. An input that is not a multiple of one parameter keeps its value at `point`.
    """

    def __init__(self, function: Function, stage: RowStage, point: np.ndarray, positions: np.ndarray) -> None:
        self.function = function
        self.is_last = stage is function.program[-1]
        self.chosen = np.arange(0, stage.size, 1 + stage.size // MOST_ROWS)
        self._point = point
        self._positions = positions
        self._data = {x: stage.data[x.slot][self.chosen] for x in _leaves((stage.expression,)) if x.op == "data"}
        self._held: dict[Node, Linear] = {}
        self._picks: dict[Node, tuple[np.ndarray, np.ndarray]] = {}  # the column and its multiple, in each row
        written = {}
        for slot in _leaves((stage.expression,)):
            if slot.op == "input":
                written[slot] = self._add(slot, stage.inputs[slot.slot], len(stage.data))
        changed = {slot: x for slot, x in written.items() if x is not slot}
        (expression,) = algebra.substitute([stage.expression], changed) if changed else [stage.expression]
        self.meetings = meetings_in(expression, frozenset(self._picks))

    def _add(self, slot: Node, linear: Linear, first_spare: int) -> Node:
        """Note what an input is, and return the expression to put in its place."""
        count = len(self.chosen)
        if linear.matrix is None and not linear.source:
            self._picks[slot] = np.full(count, linear.columns[0]), np.ones(count)
            return slot
        matrix = np.ones((1, 1)) if linear.matrix is None else linear.matrix
        matrix = matrix[self.chosen % matrix.shape[0]]
        if not linear.source and (matrix != 0).sum(axis=1).max() <= 1 and _is_a_choice(matrix):
            self._picks[slot] = linear.columns[np.ravel(abs(matrix).argmax(axis=1))], matrix.sum(axis=1)
            return slot
        if linear.source or len(linear.columns) > MOST_COLUMNS:
            self._held[slot] = replace(linear, matrix=matrix)
            return slot
        terms = []
        for position, column in zip(linear.columns, _dense(matrix).T, strict=True):
            coefficient = input_slot(-1 - len(self._picks), rows=False)
            self._picks[coefficient] = np.full(count, position), np.ones(count)
            factor = ONE
            if (column != 1).any():
                factor = data_slot(first_spare + len(self._data), finite=True)
                self._data[factor] = column
            terms.append(algebra.multiply(coefficient, factor))
        return algebra.add(*terms)

    def owners(self, slot: Node) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The positions of the parameters that a slot stands for, alone or many together, each with its rows."""
        columns, multiples = self._picks[slot]
        positions = np.where(multiples != 0, self._positions[columns], -1)
        distinct = np.unique(positions[positions >= 0])
        if len(distinct) > MOST_COLUMNS:
            yield distinct, np.flatnonzero(positions >= 0)
        else:
            yield from ((np.array([j]), np.flatnonzero(positions == j)) for j in distinct)

    def values(self, x: Node, thetas: np.ndarray, rows: np.ndarray, target: Any = None) -> np.ndarray:
        """The expression in each of `rows` (m,), at the points `thetas` (m, p) or at one point (1, p)."""
        leaves = _leaves((x,))
        arguments = [target if leaf is TARGET else self._leaf(leaf, thetas, rows) for leaf in leaves]
        return generate(leaves, (x,))(*arguments)[0] + np.zeros(len(rows))

    def solved(self, meeting: Meeting, thetas: np.ndarray, rows: np.ndarray, target: np.ndarray) -> np.ndarray:
        """The values of the meeting's parameter at which its G is at the target."""
        return self.values(meeting.solution, thetas, rows, target) / self._picks[meeting.slot][1][rows]

    def _leaf(self, leaf: Node, thetas: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if leaf in self._held:
            return self._held_values[leaf][rows]
        if leaf in self._data:
            return self._data[leaf][rows]
        columns, multiples = self._picks[leaf]
        positions = self._positions[columns[rows]]
        moved = thetas[np.arange(len(thetas)), positions]
        return multiples[rows] * np.where(positions < 0, self._point[columns[rows]], moved)

    @cached_property
    def _held_values(self) -> dict[Node, np.ndarray]:
        sources = self.function.tape(self._point).values
        return {slot: x.matrix @ sources[x.source][x.columns] for slot, x in self._held.items()}


@lru_cache(maxsize=1024)
def _leaves(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    return tuple(x for x in walk(roots) if x.op in ("data", "input"))


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _is_a_choice(matrix: Any) -> bool:
    """Whether a matrix with one entry a row only picks elements, and holds no data of its own."""
    entries = matrix.sum(axis=1)
    return len(np.unique(entries[entries != 0])) <= 1


@dataclass(frozen=True, eq=False)
class Site:
    """A meeting in those `rows` of a `stage` that concern one parameter, with the other parameters at `theta` (p,)."""

    meeting: Meeting
    stage: StageRows
    rows: np.ndarray
    theta: np.ndarray

    @cached_property
    def _partner(self) -> np.ndarray:
        return self.stage.values(self.meeting.partner, self.theta[None], self.rows)

    @cached_property
    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in which the partner is finite, in the order of its values, and those values."""
        order = np.argsort(self._partner, kind="stable")
        order = order[np.isfinite(self._partner[order])]
        return self.rows[order], self._partner[order]

    @cached_property
    def distinct(self) -> np.ndarray:
        """The partner's distinct values, in order."""
        return np.unique(self.in_order[1])

    @cached_property
    def own_places(self) -> np.ndarray:
        """The parameter's value at the place of each row, given the others at `theta`."""
        rows, values = self.in_order
        return self.solved(self.theta[None], values, rows)

    @cached_property
    def _yardstick(self) -> np.ndarray:
        return self.stage.values(self.meeting.yardstick or ONE, self.theta[None], self.rows)

    @cached_property
    def balance(self) -> float:
        """The length at which a product varies as much as its yardstick, or by as much if that is a single number."""
        sizes = self._yardstick
        return float(np.std(self._partner) / (np.std(sizes) if np.ptp(sizes) else abs(sizes[0])))

    @cached_property
    def lengths(self) -> tuple[float, float]:
        """The shortest distance that the partner resolves, and the longest short of infinity, in yardsticks."""
        yardstick = self.meeting.yardstick or ONE
        is_slope = yardstick.rows and not yardstick.varies
        if (is_slope or self.meeting.is_amplitude) and 0 < self.balance < np.inf:
            return self.balance / UNRESOLVED_FACTOR, self.balance * UNRESOLVED_FACTOR
        ratios = self._partner / self._yardstick
        shortest, longest = _resolved(np.unique(ratios[np.isfinite(ratios)]))
        # Where both have an origin far away, their ratio hardly varies and says nothing of a slope.
        if 0 < self.balance < np.inf:
            return min(shortest, self.balance / LONGEST_LENGTH), max(longest, self.balance * LONGEST_LENGTH)
        return shortest, longest

    def solved(self, thetas: np.ndarray, target: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """The parameter at which G is at each `target` (m,), given the others at `thetas` (m or 1, p)."""
        rows = np.full(len(target), self.rows[0]) if rows is None else rows
        return self.stage.solved(self.meeting, thetas, rows, target)

    def places(self, thetas: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """As `solved`, for a G that equals the partner in each of these rows."""
        return self.solved(thetas, self.stage.values(self.meeting.partner, thetas, rows), rows)

    def at_lengths(self, thetas: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """As `solved`, for a G of either sign that suits each of these lengths: (2, m), with the greater first."""
        sizes = lengths if self.meeting.yardstick is None else 1 / lengths
        one, other = self.solved(thetas, sizes), self.solved(thetas, -sizes)
        return np.array([np.fmax(one, other), np.fmin(one, other)])


def _resolved(distinct: np.ndarray) -> tuple[float, float]:
    """The least distance that these sorted values resolve, and the greatest that they tell from infinity."""
    gaps = np.diff(distinct)
    gaps = np.sort(gaps[gaps > SAME_VALUE * np.abs(distinct[1:])])
    sizes = np.sort(np.abs(distinct[distinct != 0]))
    if len(sizes) < 2 or not len(gaps):
        size = float(sizes.max(initial=0.0)) or 1.0
        return size / UNRESOLVED_FACTOR, size * UNRESOLVED_FACTOR
    # The least size may be a distance from a place that happens to lie beside a row.
    shortest = min(gaps[len(gaps) // 2], sizes[1])
    return float(shortest), LONGEST_LENGTH * float(max(distinct[-1] - distinct[0], sizes[len(sizes) // 2]))
