"""Lays out the one loop that sums the rows which read some recurrences.

Each stage of rows is written out where it is read: within a row of the sum, a step or an initial state.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import sparse

from mapfit.graph.backends.interleaved import POINTS, Formula, Leaf, Plan, Ring, Section, Term
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import NAN, ZERO, Node, data_slot, input_slot, node, walk
from mapfit.graph.tracing.program import Address, Linear, Program, RowStage, inputs_in, pruned
from mapfit.hessian.ode import EquationStage
from mapfit.hessian.recurrence import Recurrence, Steps
from mapfit.hessian.rows import Rows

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
# A round has as many steps as write this many cells. A short loop of steps, and then one of rows, each let the
# processor work on several turns at once.
CELLS_A_ROUND = 8
# The position of an element that a row does not read.
ABSENT = -1
# A sum of more elements than this that all steps or rows share, such as a mean, is computed before the loop.
# Any other is left to the tape, since each of its terms would need arrays as long as the rows.
LONGEST_WRITTEN_SUM = 16

type MakeFunction = Callable[[Program], "Function"]


class Equation(NamedTuple):
    """A `stage` at this `position`, whose `section` is planned with one step to each of its times.

    At each point a mesh's steps take their place, with its clock, its times and its lengths as these `arrays`.
    """

    stage: EquationStage
    position: int
    section: int
    arrays: tuple[int, ...]


class _States:
    """The outputs of some `steps`, which have these `lags` and `shapes`, in the ring of this `number`.

    `cells` has the cell of each, in order of time from the earliest initial state. The stage's own outputs begin at
    `first_output`. `rounds` has the round of the initial states and then that of each step.
    """

    def __init__(
        self, number: int, steps: Steps, lags: Sequence[int], shapes: Sequence[tuple[int, ...]], first_output: int = 0
    ) -> None:
        self.number = number
        self.steps = steps
        self.first_output = first_output
        self.width = len(steps.step.outputs)
        self.lag = max(lags)
        self.cells = _cells(self.width, lags, shapes)
        self.rounds = np.zeros(0, int)
        self.reach = (self.lag + 1) * self.width  # how many of the latest cells must be kept
        self.clock: int | None = None
        lagged = tuple(x for x, start in zip(steps.step.inputs, steps.starts, strict=False) if start < steps.size)
        self.outputs = _squares(steps.step.outputs, lagged) or steps.step.outputs
        self.are_squared = self.outputs is not steps.step.outputs

    def known_in(self, cells: np.ndarray) -> np.ndarray:
        """The rounds in which these cells are written."""
        return self.rounds.take(cells // self.width - (self.lag - 1), mode="clip")

    def keep(self, cells: np.ndarray, rounds: np.ndarray) -> None:
        """Make the ring long enough that these cells can be read in these rounds, which are in order."""
        written = (np.bincount(self.rounds, minlength=rounds[-1] + 1).cumsum() + self.lag - 1) * self.width
        self.reach = (written[rounds] - cells).max(initial=self.reach, where=cells != ABSENT)


class Planner:
    """Makes the `plan` of a loop, with its `arrays` and its `schedule`. Raises NotImplementedError past a limit.

    It numbers the `parameters` that it reads, by their positions. The rows run in the `order` in which their states are
    known, and the last is repeated to fill its vector.
    """

    def __init__(self, stages: Sequence[Any], make_function: MakeFunction) -> None:
        self.stages = stages
        self.has_zero_factors = False
        self.parameters: dict[int, int] = {}
        self.sums: dict[Linear, Function] = {}
        self.arrays: list[np.ndarray] = []
        self.equations: list[Equation] = []
        self._make_function = make_function
        self._nodes = 0
        self._states: dict[int, _States] = {}  # by source
        self._sections: list[Section] = []
        self._rounds: list[np.ndarray] = []  # of each turn of each section
        self._reads: list[tuple[_States, int]] = []  # the arrays of cells that the section in hand reads
        for source, stage in enumerate(stages, 1):
            if isinstance(stage, Recurrence):
                self._add_steps(source, _States(len(self._states), stage, stage.lags, stage.shapes))
            elif isinstance(stage, EquationStage):
                self._add_equation(source, stage)
        self.order = self._add_rows()
        count = max(rounds[-1] for rounds in self._rounds) + 1
        rounds = np.arange(count + 1)
        self.schedule = np.array([x.searchsorted(rounds) for x in self._rounds], np.int64).T.copy()
        self.plan = Plan(tuple(self._sections), self._rings(), len(self.parameters), len(self.sums))

    def _rings(self) -> tuple[Ring, ...]:
        rings, first = [], 0
        for states in self._states.values():
            rings.append(Ring(first, 2 ** math.ceil(math.log2(states.reach)), states.width, states.clock))
            first += rings[-1].size
        if first > MOST_CELLS:
            raise NotImplementedError
        return tuple(rings)

    def _add_equation(self, source: int, stage: EquationStage) -> None:
        count, n = stage.stage.shapes[0]
        if count < 2:
            raise NotImplementedError
        steps = stage.steps(stage.step, *[np.arange(count)] * 2)
        states = _States(len(self._states), steps, [1], [(count + 1, n)], first_output=n)
        self._add_steps(source, states)
        states.clock = len(self.arrays)
        self.arrays.append(np.zeros(1))
        arrays = states.clock, states.clock - 2, states.clock - 1  # a step's last inputs are its time and its length
        self.equations.append(Equation(stage, source - 1, len(self._sections) - 1, arrays))

    def _add_steps(self, source: int, states: _States) -> None:
        """Add a section for the initial states, and one for the steps."""
        steps, step, ring = states.steps, states.steps.step, states.number
        copies = [copy for copy in steps.copies if copy[1] < steps.size]
        terms = [self._given(given, np.array([i])) for given, _, count in copies for i in range(count)]
        cells = [Leaf("cell", int(states.cells[start + i]), ring) for _, start, count in copies for i in range(count)]
        if states.are_squared:
            terms = [_power(term, 2.0) for term in terms]
        begun = self._earliest(1)
        if terms:
            self._add_section(Section(tuple(terms), tuple(cells)), begun)
        reads = zip(steps.starts[: len(step.inputs)].tolist(), step.strides, strict=False)
        arguments = [self._of_a_step(states, *x) for x in reads]
        formula = self._formula(step.inputs, states.outputs, tuple(arguments))
        cells = [Leaf("lag", (states.lag - 1) * states.width + j, ring) for j in range(states.width)]
        pace = np.arange(steps.n_steps) // max(CELLS_A_ROUND // states.width, 1) + begun
        rounds = pace + np.maximum.accumulate((self._earliest(steps.n_steps) - pace).clip(0)) if self._reads else pace
        self._add_section(Section((formula,), tuple(cells)), rounds)
        states.rounds = np.concatenate([begun, rounds])
        self._states[source] = states

    def _add_rows(self) -> np.ndarray:
        """Add the last section, and return the order of its rows."""
        size = self.stages[-1].size
        if not 0 < size <= MOST_ROWS_A_STATE * sum(states.steps.size for states in self._states.values()):
            raise NotImplementedError
        first = len(self.arrays)
        row = self._element(len(self.stages), np.arange(size))
        if not self._reads or not self.parameters:
            raise NotImplementedError
        rounds = self._earliest(size)
        order = np.argsort(rounds, kind="stable")
        rounds = rounds[order]
        # Rows that are far apart in time, or among many states, would need long rings to be taken together.
        is_narrow = all(states.width <= CELLS_A_ROUND for states in self._states.values())
        together = POINTS if is_narrow and size >= POINTS and (rounds[1:] - rounds[:-1]).max() <= 1 else 1
        repeats = -size % together
        order, rounds = (np.concatenate([x, x[-1:].repeat(repeats)]) if repeats else x for x in (order, rounds))
        self.arrays[first:] = [x.take(order) if len(x) == size else x for x in self.arrays[first:]]
        self._add_section(Section((row,), (), together), rounds[together - 1 :: together].repeat(together))
        return order

    def _earliest(self, turns: int) -> np.ndarray:
        """The first round in which each turn of the section in hand could run."""
        rounds = np.zeros(turns, int)
        for states, array in self._reads:
            if len(self.arrays[array]) < turns:  # every step reads the same cell
                self.arrays[array] = self.arrays[array].repeat(turns)
            rounds = np.maximum(rounds, states.known_in(self.arrays[array]))
        return rounds

    def _add_section(self, section: Section, rounds: np.ndarray) -> None:
        self._sections.append(section)
        self._rounds.append(rounds)
        for states, array in self._reads:
            states.keep(self.arrays[array], rounds)
        self._reads = []

    def _of_a_step(self, states: _States, start: int, stride: int) -> Term:
        """What the steps read from their memory, at ``start + t * stride``."""
        steps = states.steps
        if start < steps.size:
            return Leaf("lag", int(states.cells[start]), states.number)
        given, first, _ = next(copy for copy in steps.copies if 0 <= start - copy[1] < copy[2])
        return self._given(given, start - first + stride * np.arange(steps.n_steps if stride else 1))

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
            if len(positions) == 1:
                return self._parameter(positions.item())
            return self._sum([(positions == j, self._parameter(j)) for j in np.unique(positions).tolist()], False)
        if source in self._states:
            states = self._states[source]
            self._reads.append((states, len(self.arrays)))
            self.arrays.append(np.where(positions == ABSENT, ABSENT, states.cells[positions + states.first_output]))
            leaf = Leaf("state", len(self.arrays) - 1, states.number)
            if states.are_squared and ((self.arrays[-1] < states.lag * states.width) & (positions != ABSENT)).any():
                raise NotImplementedError  # the square of an initial state has lost its sign
            return _power(leaf, 0.5) if states.are_squared else leaf
        stage = self.stages[source - 1]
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
        ends, indices, numbers = _compressed(matrix)
        starts = ends[lines]
        counts = np.where(rows == ABSENT, 0, ends[1:][lines] - starts)
        if (counts == 1).all():
            return self._sum([(numbers[starts], self._element(source, columns[indices[starts]]))], False)
        if counts.max() > LONGEST_WRITTEN_SUM:
            raise NotImplementedError
        terms = []
        for k in range(counts.max()):
            present = k < counts
            entries = np.where(present, starts + k, 0)
            element = self._element(source, np.where(present, columns[indices[entries]], ABSENT))
            terms.append((np.where(present, numbers[entries], 0.0), element))
        return self._sum(terms, bool(terms) and counts.min() < len(terms))

    def _reads_states(self, source: int) -> bool:
        if source in self._states:
            return True
        return any(self._reads_states(x.source) for x in self.stages[source - 1].stage.inputs if x.source)

    def _long_sum(self, linear: Linear) -> Leaf:
        """An input that is one number, and reads no state."""
        if linear not in self.sums:
            earlier: list[Any] = [x.stage if isinstance(x, Rows) else x for x in self.stages[: linear.source]]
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


def _compressed(matrix: np.ndarray | sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The three arrays of a matrix in compressed rows. SciPy takes long to make them, for a small one."""
    if not isinstance(matrix, np.ndarray):
        return matrix.indptr, matrix.indices, matrix.data
    rows, columns = matrix.nonzero()
    return rows.searchsorted(np.arange(len(matrix) + 1)), columns, matrix[rows, columns]


def _cells(width: int, lags: Sequence[int], shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """The cell of each element of some outputs, each of which begins with as many initial states as its lag."""
    longest = max(lags)
    cells, first = [], 0
    for (length, *shape), lag in zip(shapes, lags, strict=True):
        count = math.prod(shape)
        times = np.arange(longest - lag, longest - lag + length)
        cells.append((times[:, None] * width + np.arange(first, first + count)).ravel())
        first += count
    return np.concatenate(cells, dtype=np.int64)


@lru_cache(maxsize=64)
def _squares(outputs: tuple[Node, ...], lagged: tuple[Node, ...]) -> tuple[Node, ...] | None:
    """If a step's outputs are all roots, and it reads only the squares of its `lagged` states, the step of those.

    The next step then need not wait for a root, which takes longer than all the rest.
    """
    if not lagged or any(x.op != "mul" or x.exponents != (0.5,) for x in outputs):
        return None
    for x in walk(outputs):
        powers = x.exponents if x.op == "mul" else [1.0] * len(x.args)
        if any(base in lagged and power != 2 for base, power in zip(x.args, powers, strict=True)):
            return None
    roots = {x: node("mul", (x,), (0.5,)) for x in lagged}
    radicands = a.substitute([x.args[0] for x in outputs], roots)
    # As a root does, a negative square spoils all later steps. The sum is kept whole, so that it is computed once.
    return tuple(node("add", (x, a.switch(a.call("less", x, ZERO), NAN, ZERO)), (0.0, (1.0, 1.0))) for x in radicands)


def _power(term: Term, exponent: float) -> Formula:
    return Formula(*_raised(exponent), (term,))


@lru_cache(maxsize=2)
def _raised(exponent: float) -> tuple[tuple[Node], tuple[Node]]:
    base = input_slot(0, rows=True, finite=False)
    return (base,), (a.product([(base, exponent)]),)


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
