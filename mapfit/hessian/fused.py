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
    Data,
    Mode,
    compiled,
    first_derivative,
    rotations,
)
from mapfit.graph.backends.native import DIRECTIONS, address_of
from mapfit.hessian.fused_plan import MOST_DIRECTIONS, MakeFunction, Planner
from mapfit.hessian.ode import EquationStage
from mapfit.hessian.recurrence import Recurrence
from mapfit.hessian.rows import Rows
from mapfit.hessian.tape import Tape
from mapfit.optimize.objective import Evaluation

# The results at up to so many points are kept.
REMEMBERED = 64


def fused_sum(stages: Sequence[Any], make_function: MakeFunction) -> "FusedSum | None":
    """The sum of the last of some stages, if they are rows, recurrences and equations, and it is worth fusing."""
    if all(isinstance(stage, Rows | Recurrence | EquationStage) for stage in stages):
        with suppress(NotImplementedError):
            return FusedSum(Planner(stages, make_function))
    return None


class _Lanes(NamedTuple):
    """The `memory` of the loop of this `mode`, with pairs of directions in it, and some positions there.

    Those are the `places` (PARTS, slots, lanes) of all derivatives, and those of the sum's `gradient` and `hessian`.
    """

    mode: Mode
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
    mode: Mode = "parameters" if directions is None and count <= DIRECTIONS else "directions"
    turns, lanes = np.divmod(np.arange(u.shape[1]), DIRECTIONS)
    shape = (turns[-1] + 1, slots, PARTS) if mode == "directions" else (slots, 1 + rotations(count))
    first = first_derivative(slots)
    memory = np.zeros(first + math.prod(shape) * DIRECTIONS)
    vectors = np.arange(first, len(memory)).reshape(*shape, DIRECTIONS)
    if mode == "directions":
        places = vectors[turns, :, :, lanes].T
    else:
        gaps = right - left
        seconds = vectors[:, 1 + np.minimum(gaps, count - gaps), np.where(2 * gaps <= count, left, right)]
        places = np.array([vectors[:, 0, left], vectors[:, 0, right], seconds])
    memory[places[:2, FIRST_PARAMETER : FIRST_PARAMETER + count]] = u, v
    sums = places[:, SUM]
    hessian = np.empty((basis.shape[1],) * 2, int)
    hessian[left, right] = hessian[right, left] = sums[2, : len(left)]
    gradient = sums[1, :count] if directions is None else sums[:2, len(left) :].T.ravel()[:count]
    return _Lanes(mode, memory, places, gradient, hessian)


class FusedSum:
    """Runs what a `Planner` has laid out. Its methods return None for what the tape must do."""

    def __init__(self, planner: Planner) -> None:
        self._loop = cache(partial(compiled, planner.plan))
        self._slots = planner.plan.slots
        self._order = planner.order
        self._columns = np.array(list(planner.parameters))
        self._places = slice(FIRST_PARAMETER, FIRST_PARAMETER + len(self._columns))
        self._sums = dict(enumerate(planner.sums.values(), self._places.stop))  # by slot
        self._equations = planner.equations
        self._earlier = tuple(planner.stages[: max((x.position for x in self._equations), default=0)])
        self._known: dict[bytes, Evaluation] = {}
        self._whole: _Lanes | None = None
        self._is_row = np.arange(len(planner.order)) < planner.stages[-1].size  # and not a repeat
        schedule = self._schedule = planner.schedule
        arrays, ones = planner.arrays, self._is_row.astype(float)
        pointers = (ctypes.c_void_p * len(arrays))(*map(address_of, arrays))
        turns = max(schedule[-1].tolist())
        self._data = Data(pointers, address_of(schedule), address_of(ones), len(schedule) - 1, turns, (arrays, ones))
        # Only a factor of the data can turn a value of NaN into a number, if zeros are kept.
        self.has_final_values = not planner.has_zero_factors

    def _data_at(self, theta: np.ndarray) -> Data | None:
        """What the loop reads at a point, or None if it cannot run there. Each equation takes its mesh's steps."""
        data = self._data
        if not self._equations:
            return data
        tape = Tape(self._earlier, [theta], None, False)
        for stage in self._earlier:
            tape.values.append(stage.values(tape))
        pointers, schedule = type(data.arrays).from_buffer_copy(data.arrays), self._schedule.copy()
        meshes = []
        for equation in self._equations:
            mesh = equation.stage.mesh(tape)
            if mesh is None or mesh.step != equation.stage.step:
                return None
            meshes.append(mesh)
            schedule[:, equation.section] = mesh.reached[schedule[:, equation.section]]
            for place, array in zip(equation.arrays, (mesh.clock, mesh.times, mesh.lengths), strict=True):
                pointers[place] = address_of(array)
        turns = max(schedule[-1].tolist())
        return Data(pointers, address_of(schedule), data.weights, data.rounds, turns, (schedule, meshes))

    def total(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None, weights: np.ndarray | None
    ) -> Evaluation | None:
        """As `Function.total`, but zero times infinity is never zero."""
        if weights is not None or (order > 1 and basis is not None and not self._is_nearly_all_axes(basis)):
            return self._computed(theta, order, basis, weights)
        # A search often comes back to a point that it has met.
        key = theta.tobytes()
        known = self._known.get(key)
        if known is None or known[order] is None:
            known = self._computed(theta, order, None, None)
            if known is None:
                return None
            if len(self._known) >= REMEMBERED:
                self._known = {}
            self._known[key] = known
        value, gradient, hessian = known
        if order < 2:
            return Evaluation(value, gradient.copy() if order else None)
        return Evaluation(value, gradient.copy(), hessian.copy() if basis is None else basis.T.dot(hessian).dot(basis))

    def _is_nearly_all_axes(self, basis: np.ndarray) -> bool:
        """Whether a Hessian along a basis would have no more digits than the whole one, and cost as much."""
        count, width = len(self._columns), basis.shape[1]
        return np.count_nonzero(basis) == width and (width >= count - 1 or count <= DIRECTIONS)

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
        if order < 2 and len(columns) > DIRECTIONS:
            lanes = self._lanes(len(theta), b"")
        elif order < 2 or basis is None:
            lanes = self._whole = self._whole or self._lanes(len(theta), None)
        elif basis.shape[1] <= MOST_DIRECTIONS:
            lanes = self._lanes(len(theta), basis[columns].astype(float).tobytes())
        else:
            return None
        memory = lanes.memory.copy()
        memory[self._places] = theta[columns]
        for slot, function in self._sums.items():
            memory[slot], slopes, curvature = function.total(theta, order)
            u, v = memory[lanes.places[:2, self._places]]
            memory[lanes.places[:2, slot]] = slopes[columns] @ u, slopes[columns] @ v
            if order > 1:
                memory[lanes.places[2, slot]] = (u * (curvature[columns[:, None], columns] @ v)).sum(axis=0)
        results = self._run(lanes.mode, self._data_at(theta), memory, weights)
        if results is None:
            return None
        return Evaluation(_corrected(results), results[lanes.gradient], results[lanes.hessian] if order > 1 else None)

    def _lanes(self, size: int, directions: bytes | None) -> _Lanes:
        """`_lanes` for a point of this size. A parameter that is not read has its derivatives where a zero stays."""
        columns = self._columns
        lanes = _lanes(self._slots, len(columns), directions)
        zero = lanes.places[0, ERROR, 0]
        gradient, hessian = np.full(size, zero), lanes.hessian
        gradient[columns] = lanes.gradient
        if directions is None:
            hessian = np.full((size, size), zero)
            hessian[columns[:, None], columns] = lanes.hessian
        return lanes._replace(gradient=gradient, hessian=hessian)

    def at_points(self, thetas: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        """The values (m,) at the points (m, p)."""
        if self._equations:  # each point has its own mesh
            return None
        passes = math.ceil(len(thetas) / POINTS)
        memories = np.zeros((passes, self._slots, POINTS))
        points = np.arange(passes * POINTS).reshape(passes, POINTS) % len(thetas)
        memories[:, self._places] = thetas[points[:, None], self._columns[:, None]]
        for slot, function in self._sums.items():
            memories[:, slot] = function.totals(thetas, None)[points]
        for memory in memories.reshape(passes, self._slots * POINTS):
            results = self._run("points", self._data, memory, weights)
            if results is None:
                return None
            memory[:] = results
        sums, errors = memories[:, SUM], memories[:, ERROR]
        return np.where(np.isfinite(sums), sums + errors, sums).ravel()[: len(thetas)]

    def _run(self, mode: Mode, data: Data | None, memory: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        """The memory after a pass."""
        loop = data and self._loop(mode)
        if not data or not loop:
            return None
        if weights is not None:
            weights = np.where(self._is_row, weights[self._order], 0.0)
            data = data._replace(weights=address_of(weights))
        return loop.run(data, memory)


def _corrected(results: np.ndarray) -> float:
    total = results.item(SUM)
    return total + results.item(ERROR) if math.isfinite(total) else total
