"""A Scan whose step can be written in scalars, run with its derivatives in native loops.

One vector, the memory, holds the Scan's outputs and then its inputs. Step t reads some elements u of it, and writes
s = f(u). Three arrays laid out like it hold the derivatives of w'S:

    tangents, forwards:             ds = f'(u) du
    adjoints, backwards:            v_u += f'(u)' v_s, from v = w
    their tangents, backwards:      dv_u += d(f'(u)' v_s), from dv = 0

At the inputs a, the last is the Hessian of w'S times da (Pearlmutter 1994, Neural Computation 6, 147-160).
"""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph.basic import Apply, Variable

from mapfit.compat.pytensor import scan_layout
from mapfit.graph.backends.native import DIRECTIONS, Access, Loop
from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression.derivatives import Derivative, pullback
from mapfit.graph.expression.domain import is_guard
from mapfit.graph.expression.node import Node, data_slot, input_slot, node, walk
from mapfit.graph.expression.scalar_ops import has_real_elements, has_unchecked_rule
from mapfit.graph.rewrite import once_per_node, opened_step
from mapfit.graph.tracing.program import Address, OpStage, input_shape
from mapfit.graph.tracing.scalars import in_scalars
from mapfit.hessian.design import as_slice
from mapfit.hessian.scan import lags_of
from mapfit.hessian.tape import Tape

# A whole fit of a shorter loop takes less time in Python than LLVM takes to load.
FEWEST_STEPS = 50
# Writing out so many elements of a step, with their derivatives, takes about as long as a fit spends on it in Python.
ELEMENTS_PER_STEP = 20
# For both of those rules, a step that `is_often_run` counts as this many.
OFTEN = 5
# Past this many elements, writing them out would be a wait of seconds.
MOST_ELEMENTS = 10_000

VALUES, ADJOINTS, TANGENTS, ADJOINT_TANGENTS = range(4)
# These have native forms, and so have all their derivatives.
ELEMENTARY = frozenset(
    {"input", "data", "constant", "add", "mul", "switch", "less", "less_equal", "equal", "not", "and", "or"}
    | {"abs", "exp", "expm1", "log", "log1p", "sigmoid", "softplus", "logsumexp"}
)


class Step(NamedTuple):
    """`outputs` as expressions of `inputs`. Each of the inputs, then of the outputs, has its stride in the memory."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    strides: tuple[int, ...]


def check_native(step: Step) -> None:
    """Raise NotImplementedError unless all four loops can be written. Most fits need only the first."""
    if not _is_elementary(step):
        for array in (VALUES, ADJOINTS, TANGENTS, ADJOINT_TANGENTS):
            _loop(step, array, _has_branches(step))


@lru_cache(maxsize=64)
def _is_elementary(step: Step) -> bool:
    return all(x.op in ELEMENTARY for x in walk(step.outputs))


@lru_cache(maxsize=64)
def _has_branches(step: Step) -> bool:
    """A branch that is not taken may have no derivative, and its adjoint of zero must absorb that."""
    return any(x.op == "switch" and x.varies and not is_guard(x) for x in walk(step.outputs))


@lru_cache(maxsize=256)
def _loop(step: Step, array: int, keep_zeros: bool) -> Loop:
    """The loop that fills one of the four arrays. With `keep_zeros`, zero times anything is zero in derivatives."""
    accesses: dict[Node, Access] = {}

    def access(array: int, place: int) -> Access:
        return Access(array, place, step.strides[place], directed=array >= TANGENTS)

    def leaves(array: int, places: list[int]) -> list[Node]:
        found = [input_slot(("derivative", array, place), rows=array >= TANGENTS, finite=False) for place in places]
        accesses.update((leaf, access(array, place)) for leaf, place in zip(found, places, strict=True))
        return found

    def loop(places: list[int], results: list[Node]) -> Loop:
        reads = tuple(x for x in walk(results) if x in accesses)
        value = node("outputs", step.outputs) if keep_zeros and array != VALUES else None
        writes = [access(array, place) for place in places]
        backward = array in (ADJOINTS, ADJOINT_TANGENTS)
        return Loop(generate(reads, tuple(results), value), [accesses[x] for x in reads], writes, backward)

    accesses.update((x, access(VALUES, place)) for place, x in enumerate(step.inputs))
    read = [place for place, x in enumerate(step.inputs) if x.varies]
    written = list(range(len(step.inputs), len(step.strides)))
    if array == VALUES:
        return loop(written, list(step.outputs))
    moving = [step.inputs[place] for place in read]
    weights = leaves(ADJOINTS, written)
    tangents = [*leaves(TANGENTS, read), *leaves(ADJOINT_TANGENTS, written)]
    derivative = Derivative(dict(zip([*moving, *weights], tangents, strict=True)))
    if array == TANGENTS:
        return loop(written, list(map(derivative, step.outputs)))
    adjoints = pullback(step.outputs, weights, moving)
    return loop(read, adjoints if array == ADJOINTS else list(map(derivative, adjoints)))


@once_per_node
def _traced(step: Apply) -> dict[Hashable, Step]:
    """The step in scalars of a Scan with no constant inputs, by the layout of its inputs and outputs."""
    return {}


class _Region(NamedTuple):
    """At step t, a tensor of this `shape` lies in the memory from ``start + t * stride``."""

    start: int
    stride: int
    shape: tuple[int, ...]
    moves: bool  # with the parameters

    @property
    def starts(self) -> range:
        return range(self.start, self.start + math.prod(self.shape))


class Steps:
    """The `Stage` that takes a `step` so many times, in a memory of this `length`, whose first `size` are its outputs.

    `starts` has the place in the memory of each of the step's inputs and outputs, at the first step.
    """

    def __init__(self, step: Step, n_steps: int, starts: np.ndarray, size: int, length: int) -> None:
        self.size = size
        self.step = step
        self.n_steps = n_steps
        self.starts = starts
        self._length = length
        # What is copied into the memory before a pass, each with its place there.
        self.copies: list[tuple[Address | np.ndarray, int, int]] = []
        self._moving: list[tuple[slice, int, slice | np.ndarray]] = []  # a source, and columns of it
        self._data: list[tuple[slice, np.ndarray]] = []

    def copy_in(self, given: Address | np.ndarray, start: int, count: int) -> None:
        """Have the first `count` elements of an input at `start` in the memory, before each pass."""
        self.copies.append((given, start, count))
        place = slice(start, start + count)
        if isinstance(given, Address):
            self._moving.append((place, given.source, as_slice(given.columns.ravel()[:count])))
        else:
            self._data.append((place, np.ravel(given)[:count]))

    def _run(self, tape: Tape, array: int, arrays: list[np.ndarray], width: int = 1) -> None:
        loop = _loop(self.step, array, _has_branches(self.step) or (tape.keep_zeros and array != VALUES))
        loop.run(self.n_steps, self.starts, arrays, width)

    def memory(self, tape: Tape) -> np.ndarray:
        """The memory before the first step."""
        memory = np.empty(self._length, like=tape.values[0])
        for place, data in self._data:
            memory[place] = data
        for place, source, columns in self._moving:
            memory[place] = tape.values[source][columns]
        return memory

    def values(self, tape: Tape) -> np.ndarray:
        """The outputs, of shape (size,)."""
        memory = self.memory(tape)
        self._run(tape, VALUES, [memory])
        tape.saved[self] = [memory, np.zeros(0)]
        return memory[: self.size]

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The outputs' tangents, of shape (size, tape.width)."""
        return self._tangents(tape)[: self.size, : tape.width]

    def _tangents(self, tape: Tape) -> np.ndarray:
        arrays = tape.saved[self]
        if len(arrays) == TANGENTS:
            tangents = np.zeros((self._length, math.ceil(tape.width / DIRECTIONS) * DIRECTIONS))
            for place, source, columns in self._moving:
                tangents[place, : tape.width] = tape.jacobian(source)[columns]
            arrays.append(tangents)
            self._run(tape, TANGENTS, arrays, tangents.shape[1])
        return arrays[TANGENTS]

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """The reverse pass for the outputs times `weights`. See `Stage.accumulate`."""
        memory = tape.saved[self][VALUES]
        adjoints = np.zeros(self._length, like=memory)
        adjoints[: self.size] = weights
        self._run(tape, ADJOINTS, [memory, adjoints])
        for place, source, columns in self._moving:
            if isinstance(columns, slice):
                tape.adjoint(source)[columns] += adjoints[place]
            else:
                np.add.at(tape.adjoint(source), columns, adjoints[place])
        if order < 2:
            return
        tangents = self._tangents(tape)
        products = np.zeros(tangents.shape)
        self._run(tape, ADJOINT_TANGENTS, [memory, adjoints, tangents, products], tangents.shape[1])
        for place, _, _ in self._moving:
            left, right = tangents[place, : tape.width], products[place, : tape.width]
            if tape.keep_zeros:
                used = left.any(axis=1) & right.any(axis=1)
                left, right = left[used], right[used]
            half = left.T @ right / 2
            tape.hessian += half + half.T


class Recurrence(Steps):
    """The `Stage` of a Scan. Raises NotImplementedError if its step has no native form, or the work would not pay."""

    def __init__(self, stage: OpStage) -> None:
        lags = lags_of(stage)
        multiple = OFTEN if stage.is_often_run else 1
        if lags is None or stage.inputs[0] * multiple < FEWEST_STEPS:
            raise NotImplementedError
        self.n_steps = int(stage.inputs[0])
        self._length = stage.size
        self._wanted: list[tuple[Address | np.ndarray, int, int]] = []
        reads, writes, constants = self._lay_out(stage, lags)
        self.lags, self.shapes = lags, stage.shapes
        regions = [*reads.values(), *writes]
        limit = min(ELEMENTS_PER_STEP * self.n_steps * multiple, MOST_ELEMENTS)
        known = {} if constants else _traced(stage.step)
        layout = tuple((region.stride, region.shape, region.moves) for region in regions), limit
        if layout not in known:
            known[layout] = _in_scalars(stage.step, reads, writes, constants, limit)
        starts = np.array([start for region in regions for start in region.starts], np.int64)
        super().__init__(known[layout], self.n_steps, starts, stage.size, self._length)
        for copy in self._wanted:
            self.copy_in(*copy)

    def _lay_out(
        self, stage: OpStage, lags: list[int]
    ) -> tuple[dict[Variable, _Region], list[_Region], dict[Variable, Any]]:
        """Where the step's inputs and its outputs are in the memory, and the values of the inputs that never change."""
        layout = scan_layout(stage.step.op)
        arguments = iter(opened_step(stage.step)[0])
        reads = {}
        for sequence in stage.inputs[1 : 1 + layout.n_sequences]:
            length, *element = input_shape(sequence)
            if length < self.n_steps:
                raise NotImplementedError
            start = self._appended(sequence)
            reads[next(arguments)] = _Region(start, math.prod(element), tuple(element), isinstance(sequence, Address))
        writes = []
        start = 0
        for i, (shape, lag) in enumerate(zip(stage.shapes, lags, strict=True)):
            width = math.prod(shape[1:])
            writes.append(_Region(start + lag * width, width, shape[1:], True))
            if lag:
                self._wanted.append((stage.inputs[1 + layout.n_sequences + i], start, lag * width))
                for tap in layout.reads[i]:
                    reads[next(arguments)] = _Region(start + (lag + tap) * width, width, shape[1:], True)
            start += math.prod(shape)
        constants = {}
        for x, given in zip(arguments, stage.inputs[len(stage.inputs) - layout.n_constants :], strict=True):
            if isinstance(given, Address):
                reads[x] = _Region(self._appended(given), 0, given.columns.shape, True)
            else:
                constants[x] = given
        return reads, writes, constants

    def _appended(self, given: Address | np.ndarray) -> int:
        """Give an input of the Scan a place at the end of the memory, and return its start."""
        start = self._length
        self._length += math.prod(input_shape(given))
        self._wanted.append((given, start, self._length - start))
        return start


def _in_scalars(
    scan: Apply, reads: dict[Variable, _Region], writes: list[_Region], constants: dict[Variable, Any], limit: int
) -> Step:
    """The step of a Scan in scalars, if that takes no more elements than the `limit`."""
    regions = [*reads.values(), *writes]
    if sum(len(region.starts) for region in regions) > limit or not all(map(has_real_elements, reads)):
        raise NotImplementedError
    inputs: list[Node] = []
    leaves = {}
    for x, region in reads.items():
        numbers = range(len(inputs), len(inputs) + len(region.starts))
        mine = [input_slot(i, rows=False, finite=False) if region.moves else data_slot(i) for i in numbers]
        leaves[x] = np.reshape(np.array(mine, object), region.shape)
        inputs += mine
    results = in_scalars(opened_step(scan)[1], leaves, constants, limit)
    if [result.shape for result in results] != [region.shape for region in writes]:
        raise NotImplementedError
    outputs = tuple(x for result in results for x in result.flat)
    if not outputs or any(map(has_unchecked_rule, walk(outputs))):
        raise NotImplementedError
    step = Step(tuple(inputs), outputs, tuple(region.stride for region in regions for _ in region.starts))
    check_native(step)
    return step
