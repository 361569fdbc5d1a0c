"""The sum of the rows that read some recurrences, with its gradient and Hessian, in one native loop.

The tape would keep the derivatives of every state in memory, and pass them through NumPy.
"""

import ctypes
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from mapfit.graph.backends.interleaved import (
    ERROR,
    FIRST_PARAMETER,
    PARTS,
    POINTS,
    SUM,
    Mode,
    compiled,
    first_derivative,
)
from mapfit.graph.backends.native import DIRECTIONS, address_of
from mapfit.hessian.fused_plan import MOST_DIRECTIONS, MakeFunction, Planner
from mapfit.hessian.mesh import Mesh
from mapfit.hessian.ode import EquationStage
from mapfit.hessian.recurrence import Recurrence
from mapfit.hessian.rows import Rows
from mapfit.hessian.tape import Tape
from mapfit.optimize.objective import Evaluation

# The Hessians at up to so many points are kept.
REMEMBERED = 64


def fused_sum(stages: Sequence[Any], make_function: MakeFunction) -> "FusedSum | None":
    """The sum of the last of some stages, if they are rows, recurrences and equations, and it is worth fusing."""
    if all(isinstance(stage, Rows | Recurrence | EquationStage) for stage in stages):
        with suppress(NotImplementedError):
            return FusedSum(Planner(stages, make_function))
    return None


class _Lanes(NamedTuple):
    """A loop's `memory` with pairs of directions in it, and some positions there.

    Those are the `places` (PARTS, slots, lanes) of all derivatives, and those of the sum's `gradient` and `hessian`.
    """

    memory: np.ndarray
    places: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray


@lru_cache(maxsize=64)
def _lanes(slots: int, count: int, directions: bytes | None) -> _Lanes:
    """A lane for each pair of the columns of a matrix with `count` rows, and enough more to give the gradient.

    None stands for the identity, whose own lanes give it.
    """
    basis = np.eye(count) if directions is None else np.frombuffer(directions).reshape(count, -1)
    left, right = np.triu_indices(basis.shape[1])
    axes = np.eye(count, 0 if directions is None else count + count % 2)
    u, v = np.hstack([basis[:, left], axes[:, ::2]]), np.hstack([basis[:, right], axes[:, 1::2]])
    turns, lanes = np.divmod(np.arange(u.shape[1]), DIRECTIONS)
    shape = (turns[-1] + 1, slots, PARTS, DIRECTIONS)
    first = first_derivative(slots)
    memory = np.zeros(first + math.prod(shape))
    places = np.arange(first, len(memory)).reshape(shape)[turns, :, :, lanes].T
    memory[places[:2, FIRST_PARAMETER : FIRST_PARAMETER + count]] = u, v
    sums = places[:, SUM]
    hessian = np.empty((basis.shape[1],) * 2, int)
    hessian[left, right] = hessian[right, left] = sums[2, : len(left)]
    gradient = sums[1, :count] if directions is None else sums[:2, len(left) :].T.ravel()[:count]
    return _Lanes(memory, places, gradient, hessian)


class _Data(NamedTuple):
    """The `pointers` to the arrays of a `Plan`, and its `schedule`. The `meshes` own some of those arrays."""

    pointers: ctypes.Array
    schedule: np.ndarray
    meshes: list[Mesh]


class FusedSum:
    """Runs what a `Planner` has laid out. Its methods return None for what the tape must do."""

    def __init__(self, planner: Planner) -> None:
        self._loop = cache(partial(compiled, planner.plan))
        self._slots = planner.plan.slots
        self._order = planner.order
        self._columns = np.array(list(planner.parameters))
        self._places = slice(FIRST_PARAMETER, FIRST_PARAMETER + len(self._columns))
        self._sums = dict(enumerate(planner.sums.values(), self._places.stop))  # by slot
        self._arrays = planner.arrays
        self._data = _Data((ctypes.c_void_p * len(self._arrays))(*map(address_of, self._arrays)), planner.schedule, [])
        self._equations = planner.equations
        self._earlier = tuple(planner.stages[: max((x.position for x in self._equations), default=0)])
        self._known: dict[bytes, Evaluation] = {}
        self._ones = (np.arange(len(planner.order)) < planner.stages[-1].size).astype(float)  # zero for the repeats
        # Only a factor of the data can turn a value of NaN into a number, if zeros are kept.
        self.has_final_values = not planner.has_zero_factors

    def _data_at(self, theta: np.ndarray) -> _Data | None:
        """What the loop reads at a point, or None if it cannot run there. Each equation takes its mesh's steps."""
        if not self._equations:
            return self._data
        tape = Tape(self._earlier, [theta], None, False)
        for stage in self._earlier:
            tape.values.append(stage.values(tape))
        data = _Data(type(self._data.pointers).from_buffer_copy(self._data.pointers), self._data.schedule.copy(), [])
        for equation in self._equations:
            mesh = equation.stage.mesh(tape)
            if mesh is None or mesh.step != equation.stage.step:
                return None
            data.meshes.append(mesh)
            turns = data.schedule[:, equation.section]
            turns[:] = mesh.reached[turns]
            for place, array in zip(equation.arrays, (mesh.clock, mesh.times, mesh.lengths), strict=True):
                data.pointers[place] = address_of(array)
        return data

    def total(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None, weights: np.ndarray | None
    ) -> Evaluation | None:
        """As `Function.total`, but zero times infinity is never zero."""
        if weights is not None or (order > 1 and basis is not None and not _is_permutation(basis)):
            return self._computed(theta, order, basis, weights)
        # The stages of a search often begin at a point that another has met.
        key = theta.tobytes()
        known = self._known.get(key)
        if known is None:
            known = self._computed(theta, order, None, None)
            if known is None or order < 2:
                return known
            if len(self._known) >= REMEMBERED:
                self._known = {}
            self._known[key] = known
        value, gradient, hessian = known
        if order < 2:
            return Evaluation(value, gradient.copy() if order else None)
        return Evaluation(value, gradient.copy(), hessian.copy() if basis is None else basis.T @ hessian @ basis)

    def _computed(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None, weights: np.ndarray | None
    ) -> Evaluation | None:
        columns = self._columns
        if not order:
            memory = np.zeros(self._slots)
            memory[self._places] = theta[columns]
            for slot, function in self._sums.items():
                memory[slot] = function.total(theta, 0).value
            results = self._run("value", self._data_at(theta), memory, weights)
            return None if results is None else Evaluation(_corrected(results))
        directions: bytes | None = b"" if order < 2 else None
        if order > 1 and basis is not None:
            if basis.shape[1] > MOST_DIRECTIONS:
                return None
            directions = basis[columns].astype(float).tobytes()
        lanes = _lanes(self._slots, len(columns), directions)
        memory = lanes.memory.copy()
        memory[self._places] = theta[columns]
        for slot, function in self._sums.items():
            memory[slot], slopes, curvature = function.total(theta, order)
            u, v = memory[lanes.places[:2, self._places]]
            memory[lanes.places[:2, slot]] = slopes[columns] @ u, slopes[columns] @ v
            if order > 1:
                memory[lanes.places[2, slot]] = (u * (curvature[columns[:, None], columns] @ v)).sum(axis=0)
        results = self._run("directions", self._data_at(theta), memory, weights)
        if results is None:
            return None
        gradient = np.zeros(len(theta))
        gradient[columns] = results[lanes.gradient]
        hessian = results[lanes.hessian] if order > 1 else None
        if directions is None:
            mine, hessian = hessian, np.zeros((len(theta), len(theta)))
            hessian[columns[:, None], columns] = mine
        return Evaluation(_corrected(results), gradient, hessian)

    def at_points(self, thetas: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        """The values (m,) at the points (m, p)."""
        if self._equations:  # each point has its own mesh
            return None
        passes = math.ceil(len(thetas) / POINTS)
        memories = np.zeros((passes, self._slots, POINTS))
        memories[:, self._places] = np.resize(thetas[:, self._columns], (passes, POINTS, len(self._columns))).mT
        for slot, function in self._sums.items():
            memories[:, slot] = np.resize(function.totals(thetas, None), (passes, POINTS))
        for memory in memories.reshape(passes, self._slots * POINTS):
            results = self._run("points", self._data, memory, weights)
            if results is None:
                return None
            memory[:] = results
        sums, errors = memories[:, SUM], memories[:, ERROR]
        return np.where(np.isfinite(sums), sums + errors, sums).ravel()[: len(thetas)]

    def _run(self, mode: Mode, data: _Data | None, memory: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        """The memory after a pass."""
        loop = data and self._loop(mode)
        if not data or not loop:
            return None
        weights = self._ones if weights is None else np.where(self._ones, weights[self._order], 0.0)
        return loop.run(data.pointers, data.schedule, weights, memory)


def _is_permutation(basis: np.ndarray) -> bool:
    """Whether a basis only reorders and rescales the parameters, so that it adds no digits to the Hessian."""
    return len(basis) == basis.shape[1] == np.count_nonzero(basis)


def _corrected(results: np.ndarray) -> float:
    total = results.item(SUM)
    return total + results.item(ERROR) if math.isfinite(total) else total
