"""The rows of a stage at its meetings, each with parameters of its own, for measuring where those matter."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra
from mapfit.graph.expression.meetings import TARGET, Meeting, meetings_in
from mapfit.graph.expression.node import ONE, Node, data_slot, input_slot, walk
from mapfit.graph.tracing.program import Linear, RowStage, as_matrix
from mapfit.hessian.function import Function

# The values of a partner are taken in at most this many rows.
MOST_ROWS = 16_384
# A matrix of up to so many columns is written out, and so many elements of a variable have rows of their own.
MOST_COLUMNS = 12
# Data that span less than this share of their size fall between the lengths of a scan. A ratio to them is a place.
FAR_ORIGIN = 0.5


def stages_with_parameters(function: Function) -> list[RowStage]:
    """The stages of rows that read parameters directly, in order."""
    stages = (stage for stage in function.program if isinstance(stage, RowStage))
    return [stage for stage in stages if not all(x.source for x in stage.inputs)]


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
        self._fixed: dict[Node, Linear] = {}
        self._picks: dict[Node, tuple[np.ndarray, np.ndarray]] = {}  # the column and its multiple, in each row
        # A column that the model reads twice may have two slots. Places among it must be seen to share it.
        firsts: dict[bytes, Node] = {}
        written = {x: firsts.setdefault(column.tobytes(), x) for x, column in self._data.items()}
        for slot in _leaves((stage.expression,)):
            if slot.op == "input":
                written[slot] = self._add(slot, stage.inputs[slot.slot], len(stage.data))
        changed = {slot: x for slot, x in written.items() if x is not slot}
        (expression,) = algebra.substitute([stage.expression], changed) if changed else [stage.expression]
        meetings = meetings_in(expression, frozenset(self._picks))
        self.meetings = tuple(x for x in meetings if not x.is_ratio or self._has_a_far_origin(x.partner))

    def _has_a_far_origin(self, data: Node) -> bool:
        values = self.values(data, self._point[None], np.arange(len(self.chosen)))
        return bool(len(values) and np.ptp(values) < FAR_ORIGIN * np.abs(values).min())

    def _add(self, slot: Node, linear: Linear, first_spare: int) -> Node:
        """Note what an input is, and return the expression to put in its place."""
        count = len(self.chosen)
        if linear.matrix is None and not linear.source:
            self._picks[slot] = np.full(count, linear.columns[0]), np.ones(count)
            return slot
        matrix = as_matrix(linear.matrix)
        matrix = matrix[self.chosen % matrix.shape[0]]
        if not linear.source and (matrix != 0).sum(axis=1).max() <= 1 and _is_a_choice(matrix):
            picked = (matrix != 0) @ np.arange(matrix.shape[1])  # SciPy's argmax would loop over the rows in Python
            self._picks[slot] = linear.columns[picked], matrix.sum(axis=1)
            return slot
        if linear.source or len(linear.columns) > MOST_COLUMNS:
            self._fixed[slot] = replace(linear, matrix=matrix)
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
        if leaf in self._fixed:
            return self._fixed_values[leaf][rows]
        if leaf in self._data:
            return self._data[leaf][rows]
        columns, multiples = self._picks[leaf]
        positions = self._positions[columns[rows]]
        moved = thetas[np.arange(len(thetas)), positions]
        return multiples[rows] * np.where(positions < 0, self._point[columns[rows]], moved)

    @cached_property
    def _fixed_values(self) -> dict[Node, np.ndarray]:
        sources = self.function.tape(self._point).values
        return {slot: x.matrix @ sources[x.source][x.columns] for slot, x in self._fixed.items()}


@lru_cache(maxsize=1024)
def _leaves(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    return tuple(x for x in walk(roots) if x.op in ("data", "input"))


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _is_a_choice(matrix: Any) -> bool:
    """Whether a matrix with one entry a row only picks elements, and holds no data of its own."""
    entries = matrix.sum(axis=1)
    return len(np.unique(entries[entries != 0])) <= 1
