"""The sum of the rows that read a recurrence, with its gradient and Hessian, in one native loop.

The tape would keep the derivatives of every state in memory, and pass them through NumPy. Here each stage of rows is
written out where it is read: within a row of the sum, a step or an initial state. What cannot be so stays on the tape.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from mapfit.graph.backends.interleaved import (
    ERROR,
    FIRST_PARAMETER,
    PARTS,
    POINTS,
    SUM,
    Formula,
    Leaf,
    Mode,
    Plan,
    Term,
    compiled,
    first_derivative,
)
from mapfit.graph.backends.native import DIRECTIONS
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import NAN, ZERO, Node, data_slot, input_slot, walk
from mapfit.graph.tracing.program import Address, Linear, Program, RowStage, inputs_in, pruned
from mapfit.hessian.ode import EquationStage
from mapfit.hessian.recurrence import Recurrence, Steps
from mapfit.hessian.rows import Rows
from mapfit.hessian.tape import Stage, Tape
from mapfit.optimize.objective import Evaluation

if TYPE_CHECKING:
    from mapfit.hessian.function import Function

# The work grows with the square of the number of directions, and the tape's only in proportion.
MOST_DIRECTIONS = 12
# Longer formulas would be a wait to compile, and leave little to gain: their own arithmetic is most of the work.
MOST_NODES = 600
# A longer ring of states would not stay in the processor's cache.
MOST_CELLS = 512
# Where the rows outnumber the states by more than this, NumPy's vector functions and its threads gain more.
MOST_ROWS_A_STATE = 4
# The Hessians at up to so many points are kept.
REMEMBERED = 64
# The position of an element that a row does not read.
ABSENT = -1
# A sum of more elements than this that all steps or rows share, such as a mean, is computed before the loop.
# Any other is left to the tape, since each of its terms would need arrays as long as the rows.
LONGEST_WRITTEN_SUM = 16

type MakeFunction = Callable[[Program], "Function"]


def fused_sum(stages: Sequence[Any], make_function: MakeFunction) -> "FusedSum | None":
    """The sum of the last of some stages, if they are rows and one recurrence or equation, and it is worth fusing."""
    others = [stage for stage in stages if not isinstance(stage, Rows)]
    with suppress(NotImplementedError):
        match others:
            case [Recurrence() as scan]:
                return FusedSum(_Planner(stages, make_function, scan, scan, scan.lags, scan.shapes))
            case [EquationStage() as equation]:
                return _FusedEquation(stages, make_function, equation)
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
    """The `arrays` of a `Plan`, and the `pointers` to them."""

    arrays: list[np.ndarray]
    pointers: ctypes.Array


def _address(array: np.ndarray) -> int:
    return array.ctypes.data


class FusedSum:
    """Runs what a `_Planner` has laid out. Its methods return None for what the tape must do."""

    def __init__(self, planner: "_Planner") -> None:
        self._loop = cache(partial(compiled, planner.plan))
        self._slots = planner.plan.slots
        self._order = planner.order
        self._columns = np.array(list(planner.parameters))
        self._places = slice(FIRST_PARAMETER, FIRST_PARAMETER + len(self._columns))
        self._sums = dict(enumerate(planner.sums.values(), self._places.stop))  # by slot
        self._data = _Data(planner.arrays, (ctypes.c_void_p * len(planner.arrays))(*map(_address, planner.arrays)))
        self._known: dict[bytes, Evaluation] = {}
        self._ones = np.ones(len(planner.order))
        # Only a factor of the data can turn a value of NaN into a number, if zeros are kept.
        self.has_final_values = not planner.has_zero_factors

    def _data_at(self, theta: np.ndarray) -> _Data | None:
        """The arrays that the loop reads at a point, or None if it cannot run there."""
        return self._data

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
        weights = self._ones if weights is None else weights[self._order].astype(float, copy=False)
        return loop.run(data.arrays[0].item(0), data.pointers, _address(weights), memory)


class _FusedEquation(FusedSum):
    """It is planned with one step to each of the equation's times. At each point a mesh's steps take their place."""

    def __init__(self, stages: Sequence[Any], make_function: MakeFunction, equation: EquationStage) -> None:
        count, n = equation.stage.shapes[0]
        if count < 2:
            raise NotImplementedError
        steps = equation.steps(equation.step, *[np.arange(count)] * 2)
        planner = _Planner(stages, make_function, equation, steps, [1], [(count + 1, n)], first_output=n)
        super().__init__(planner)
        self._equation = equation
        self._earlier = tuple(stages[: stages.index(equation)])
        columns = [x.place for x in planner.plan.step.arguments if isinstance(x, Leaf) and x.kind == "column"]
        self._of_the_mesh = [0, 1, *columns]

    def _data_at(self, theta: np.ndarray) -> _Data | None:
        tape = Tape(self._earlier, [theta], None, False)
        for stage in self._earlier:
            tape.values.append(stage.values(tape))
        mesh = self._equation.mesh(tape)
        if mesh is None or mesh.step != self._equation.step:
            return None
        # The number of times that have been reached after each number of steps, from -1.
        reached = mesh.reached.searchsorted(np.arange(-1, len(mesh.lengths) + 1), "right").astype(np.int64)
        schedule = self._data.arrays[0][1:][reached]
        schedule[0] = len(mesh.lengths)
        clock = reached + 1
        clock[0] = 0
        arrays = [schedule, clock, mesh.times, mesh.lengths]
        pointers = type(self._data.pointers).from_buffer_copy(self._data.pointers)
        for place, array in zip(self._of_the_mesh, arrays, strict=True):
            pointers[place] = _address(array)
        return _Data(arrays, pointers)

    def at_points(self, thetas: np.ndarray, weights: np.ndarray | None) -> None:
        """Points cannot share a pass, as each has its own mesh."""


def _is_permutation(basis: np.ndarray) -> bool:
    """Whether a basis only reorders and rescales the parameters, so that it adds no digits to the Hessian."""
    return len(basis) == basis.shape[1] == np.count_nonzero(basis)


def _corrected(results: np.ndarray) -> float:
    total = results.item(SUM)
    return total + results.item(ERROR) if math.isfinite(total) else total


class _Planner:
    """Makes the `plan` of a loop, with its `arrays`. It numbers the `parameters` that it reads, by their positions.

    The outputs of the `stage` are those of the `recurrence`, which have these `lags` and `shapes`, from `first_output`.
    The rows run in the `order` in which their states are known. Raises NotImplementedError if it passes a limit.
    """

    def __init__(
        self,
        stages: Sequence[Any],
        make_function: MakeFunction,
        stage: Stage,
        recurrence: Steps,
        lags: Sequence[int],
        shapes: Sequence[tuple[int, ...]],
        first_output: int = 0,
    ) -> None:
        size = stages[-1].size
        if not 0 < size <= MOST_ROWS_A_STATE * recurrence.size:
            raise NotImplementedError
        self._stages = stages
        self._make_function = make_function
        self._stage = stage
        self._first_output = first_output
        self._recurrence = recurrence
        self.has_zero_factors = False
        self._nodes = 0
        self._states: list[np.ndarray] = []  # the cells that the rows read
        self.parameters: dict[int, int] = {}
        self.sums: dict[Linear, Function] = {}
        self.arrays: list[np.ndarray] = [np.zeros(0), np.arange(recurrence.n_steps + 1, dtype=np.int64)]
        width, lag = len(recurrence.step.outputs), max(lags)
        self._cells = _cells(width, lags, shapes)
        step = recurrence.step
        arguments = map(self._of_a_step, recurrence.starts[: len(step.inputs)].tolist(), step.strides)
        formula = self._formula(step.inputs, step.outputs, tuple(arguments))
        initial = tuple(self._initial())
        first_of_rows = len(self.arrays)
        row = self._element(len(stages), np.arange(size))
        if not self._states or not self.parameters:
            raise NotImplementedError

        times = np.maximum(np.max(self._states, axis=0) // width - lag + 1, 0)
        written = (times + lag) * width
        reach = max((written - cells)[cells != ABSENT].max(initial=(lag + 1) * width) for cells in self._states)
        if reach > MOST_CELLS:
            raise NotImplementedError
        self.order = np.argsort(times, kind="stable")
        self.arrays[first_of_rows:] = [x[self.order] if len(x) == size else x for x in self.arrays[first_of_rows:]]
        ready = np.cumsum(np.bincount(times, minlength=recurrence.n_steps + 1))
        self.arrays[0] = np.concatenate([[recurrence.n_steps], ready], dtype=np.int64)
        self.plan = Plan(
            initial,
            formula,
            (lag - 1) * width,
            row,
            2 ** math.ceil(math.log2(reach)),
            len(self.parameters),
            len(self.sums),
        )

    def _initial(self) -> Iterator[tuple[int, Term]]:
        for given, start, count in self._recurrence.copies:
            if start < self._recurrence.size:
                for i in range(count):
                    yield int(self._cells[start + i]), self._given(given, np.array([i]))

    def _of_a_step(self, start: int, stride: int) -> Term:
        """What the steps read from the recurrence's memory, at ``start + t * stride``."""
        recurrence = self._recurrence
        if start < recurrence.size:
            return Leaf("lag", int(self._cells[start]))
        given, first, _ = next(copy for copy in recurrence.copies if 0 <= start - copy[1] < copy[2])
        return self._given(given, start - first + stride * np.arange(recurrence.n_steps if stride else 1))

    def _given(self, given: Address | np.ndarray, positions: np.ndarray) -> Term:
        if isinstance(given, Address):
            return self._element(given.source, given.columns.ravel()[positions])
        return self._data(np.ravel(given)[positions])

    def _data(self, values: np.ndarray) -> Leaf:
        self._count(1)
        is_number = len(values) == 1 or (values == values[0]).all()  # a single NaN is not equal to itself
        self.arrays.append(np.ascontiguousarray(values[:1] if is_number else values, float))
        return Leaf("number" if is_number else "column", len(self.arrays) - 1)

    def _element(self, source: int, positions: np.ndarray) -> Term:
        """The element of a source at one of these `positions`, in each row or step."""
        if not source:
            return self._sum([(positions == j, self._parameter(j)) for j in np.unique(positions).tolist()], False)
        stage = self._stages[source - 1]
        if stage is self._stage:
            self._states.append(np.where(positions == ABSENT, ABSENT, self._cells[positions + self._first_output]))
            self.arrays.append(self._states[-1])
            return Leaf("state", len(self.arrays) - 1)
        value, inputs, data, factors = _leaves(stage.stage.expression, tuple(check for check, _ in stage.stage.checks))
        arguments = [self._linear(stage.stage.inputs[x.slot], positions) for x in inputs]
        arguments += [self._data(stage.column(x)[positions]) for x in data]
        self.has_zero_factors |= not all(x.all() and np.isfinite(x).all() for x in map(stage.column, factors))
        return self._formula((*inputs, *data), (value,), tuple(arguments))

    def _parameter(self, position: int) -> Leaf:
        if len(self.parameters) == MOST_DIRECTIONS and position not in self.parameters:
            raise NotImplementedError
        return Leaf("parameter", self.parameters.setdefault(position, len(self.parameters)))

    def _linear(self, linear: Linear, rows: np.ndarray) -> Term:
        """An input of a stage, in these rows of it."""
        source, columns, matrix = linear.source, linear.columns, linear.matrix
        if matrix is None:
            return self._element(source, np.full(len(rows) if source else 1, columns[0]))
        lines = rows if matrix.shape[0] > 1 else np.zeros_like(rows)
        if not source:
            if len(columns) > MOST_DIRECTIONS:
                raise NotImplementedError
            dense = (matrix if isinstance(matrix, np.ndarray) else matrix.toarray())[lines]
            used = [(x, j) for x, j in zip(dense.T, columns.tolist(), strict=True) if x.any()]
            return self._sum([(x, self._parameter(j)) for x, j in used], False)
        if matrix.shape[0] == 1 and len(columns) > LONGEST_WRITTEN_SUM and not self._reads_states(source):
            return self._long_sum(linear)
        matrix = sparse.csr_array(matrix) if isinstance(matrix, np.ndarray) else matrix
        starts = matrix.indptr[lines]
        counts = np.where(rows == ABSENT, 0, matrix.indptr[lines + 1] - starts)
        if counts.max() > LONGEST_WRITTEN_SUM:
            raise NotImplementedError
        terms = []
        for k in range(counts.max()):
            present = k < counts
            entries = np.where(present, starts + k, 0)
            element = self._element(source, np.where(present, columns[matrix.indices[entries]], ABSENT))
            terms.append((np.where(present, matrix.data[entries], 0.0), element))
        return self._sum(terms, bool(terms) and counts.min() < len(terms))

    def _reads_states(self, source: int) -> bool:
        stage = self._stages[source - 1]
        return stage is self._stage or any(self._reads_states(x.source) for x in stage.stage.inputs if x.source)

    def _long_sum(self, linear: Linear) -> Leaf:
        """An input that is one number, and reads no state."""
        if linear not in self.sums:
            earlier: list[Any] = [x if x is self._stage else x.stage for x in self._stages[: linear.source]]
            total = RowStage(1, input_slot(0, rows=False, finite=False), (), (), (linear,))
            function = self.sums[linear] = self._make_function(pruned((*earlier, total)))
            for position in function.columns().tolist():
                self._parameter(position)
        return Leaf("sum", list(self.sums).index(linear))

    def _sum(self, terms: list[tuple[np.ndarray, Term]], has_gaps: bool) -> Term:
        """The sum of some terms times their coefficients. If it `has_gaps`, a coefficient of 0 absorbs anything."""
        if len(terms) == 1 and (terms[0][0] == 1).all():
            return terms[0][1]
        inputs, total = _combination(len(terms), has_gaps)
        return self._formula(inputs, (total,), tuple(x for column, term in terms for x in (self._data(column), term)))

    def _formula(self, inputs: tuple[Node, ...], outputs: tuple[Node, ...], arguments: tuple[Term, ...]) -> Formula:
        self._count(_length(outputs))
        return Formula(inputs, outputs, arguments)

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > MOST_NODES:
            raise NotImplementedError


def _cells(width: int, lags: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """The cell of each of the recurrence's outputs. They are in order of time, from the earliest initial state."""
    longest = max(lags)
    cells, first = [], 0
    for (length, *shape), lag in zip(shapes, lags, strict=True):
        count = math.prod(shape)
        times = np.arange(longest - lag, longest - lag + length)
        cells.append((times[:, None] * width + np.arange(first, first + count)).ravel())
        first += count
    return np.concatenate(cells, dtype=np.int64)


@lru_cache(maxsize=256)
def _leaves(expression: Node, checks: tuple[Node, ...]) -> tuple[Node, list[Node], tuple[Node, ...], set[Node]]:
    """A row's value, its inputs, the largest parts of the data alone, and those of them that are factors."""
    value = a.switch(a.connect("and", *checks), expression, NAN)
    parts = (x for x in walk([value], stop=lambda x: not x.varies) if x.rows and not x.varies)
    factors = {
        arg for x in walk([value]) if x.op == "mul" and x.varies for arg in x.args if arg.rows and not arg.varies
    }
    return value, inputs_in(value), tuple(parts), factors


@lru_cache(maxsize=64)
def _combination(count: int, has_gaps: bool) -> tuple[tuple[Node, ...], Node]:
    """The leaves c1, x1, c2, x2, ..., and the sum of the products c x."""
    pairs = [(data_slot(i), input_slot(i, rows=True, finite=False)) for i in range(count)]
    products = [a.switch(c, a.multiply(c, x), ZERO) if has_gaps else a.multiply(c, x) for c, x in pairs]
    return tuple(leaf for pair in pairs for leaf in pair), a.add(*products)


@lru_cache(maxsize=256)
def _length(outputs: tuple[Node, ...]) -> int:
    return sum(1 for _ in walk(outputs))
