"""A NumPy function of one vector as a C function, which several threads can run at once without the interpreter.

The function is recorded, and becomes a table of calls: to loops that `fusion` writes, to NumPy's own loops for
exponentials and products, and to other routines. What cannot be recorded is called back in Python.
"""

import ctypes
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from mapfit.compat.callbacks import calling_back
from mapfit.compat.llvm import machine_code
from mapfit.compat.strided_loops import SIGNATURE, StridedLoop
from mapfit.graph.backends.fusion import LANES, Step, base_of, steps_for
from mapfit.graph.backends.recording import DOUBLE, Call, Constant, Value, Vector, View, called, copying, value_of, view

type Shapes = Sequence[tuple[int, ...]]

# Each array of the workspace starts on a line of the processor's cache, of this many bytes.
CACHE_LINE = 64
# An operand's address is an offset from one of the routine's own arrays, numbered from 0, or from one of these.
WORKSPACE, NOWHERE = -1, -2

# The context is a `_table`. The workspace starts with the operands' addresses, and is new for each call.
_RUN = f"""
declare ptr @malloc(i64)
declare void @free(ptr)
define i32 @run(ptr %context, ptr %data, ptr %dimensions, ptr %strides, ptr %auxiliary) {{
entry:
%table = load {{i64, i64, ptr, i64, ptr, ptr}}, ptr %context
%bytes = extractvalue {{i64, i64, ptr, i64, ptr, ptr}} %table, 0
%n_operands = extractvalue {{i64, i64, ptr, i64, ptr, ptr}} %table, 1
%operands = extractvalue {{i64, i64, ptr, i64, ptr, ptr}} %table, 2
%n_calls = extractvalue {{i64, i64, ptr, i64, ptr, ptr}} %table, 3
%calls = extractvalue {{i64, i64, ptr, i64, ptr, ptr}} %table, 4
%otherwise = extractvalue {{i64, i64, ptr, i64, ptr, ptr}} %table, 5
%memory = call ptr @malloc(i64 %bytes)
%start = ptrtoint ptr %memory to i64
%ahead = add i64 %start, {CACHE_LINE - 1}
%workspace = and i64 %ahead, -{CACHE_LINE}
%addresses = inttoptr i64 %workspace to ptr
%no_memory = icmp eq i64 %start, 0
br i1 %no_memory, label %failed, label %operand
operand:
%j = phi i64 [0, %entry], [%next_j, %operand]
%operand_place = getelementptr [2 x i64], ptr %operands, i64 %j
%pair = load [2 x i64], ptr %operand_place
%origin = extractvalue [2 x i64] %pair, 0
%offset = extractvalue [2 x i64] %pair, 1
%is_own = icmp sge i64 %origin, 0
%is_work = icmp eq i64 %origin, {WORKSPACE}
%own_number = select i1 %is_own, i64 %origin, i64 0
%own_place = getelementptr i64, ptr %data, i64 %own_number
%own = load i64, ptr %own_place
%other = select i1 %is_work, i64 %workspace, i64 0
%base = select i1 %is_own, i64 %own, i64 %other
%address = add i64 %base, %offset
%address_place = getelementptr i64, ptr %addresses, i64 %j
store i64 %address, ptr %address_place
%next_j = add i64 %j, 1
%more_operands = icmp slt i64 %next_j, %n_operands
br i1 %more_operands, label %operand, label %call
call:
%k = phi i64 [0, %operand], [%next_k, %returned]
%call_place = getelementptr {{ptr, ptr, i64, ptr, ptr, ptr}}, ptr %calls, i64 %k
%fields = load {{ptr, ptr, i64, ptr, ptr, ptr}}, ptr %call_place
%loop = extractvalue {{ptr, ptr, i64, ptr, ptr, ptr}} %fields, 0
%its_context = extractvalue {{ptr, ptr, i64, ptr, ptr, ptr}} %fields, 1
%its_first = extractvalue {{ptr, ptr, i64, ptr, ptr, ptr}} %fields, 2
%its_dimensions = extractvalue {{ptr, ptr, i64, ptr, ptr, ptr}} %fields, 3
%its_strides = extractvalue {{ptr, ptr, i64, ptr, ptr, ptr}} %fields, 4
%its_auxiliary = extractvalue {{ptr, ptr, i64, ptr, ptr, ptr}} %fields, 5
%its_data = getelementptr i64, ptr %addresses, i64 %its_first
%status = call i32 %loop(ptr %its_context, ptr %its_data, ptr %its_dimensions, ptr %its_strides, ptr %its_auxiliary)
%fails = icmp slt i32 %status, 0
br i1 %fails, label %failed, label %returned
returned:
%next_k = add i64 %k, 1
%more_calls = icmp slt i64 %next_k, %n_calls
br i1 %more_calls, label %call, label %finished
finished:
call void @free(ptr %memory)
%has_otherwise = icmp ne ptr %otherwise, null
br i1 %has_otherwise, label %check, label %done
check:
%result_place = getelementptr ptr, ptr %data, i64 1
%result = load ptr, ptr %result_place
%number = load double, ptr %result
%is_nan = fcmp uno double %number, %number
br i1 %is_nan, label %again, label %done
again:
%second = load [2 x ptr], ptr %otherwise
%second_loop = extractvalue [2 x ptr] %second, 0
%second_context = extractvalue [2 x ptr] %second, 1
%second_status = call i32 %second_loop(ptr %second_context, ptr %data, ptr null, ptr null, ptr null)
ret i32 %second_status
done:
ret i32 0
failed:
call void @free(ptr %memory)
ret i32 -1
}}
"""


@dataclass(frozen=True)
class _Owner:
    """What a routine's loop keeps alive. `errors` has a list for each call back that it can reach."""

    kept: object
    errors: tuple[list[BaseException], ...]
    native: bool


@dataclass(frozen=True, eq=False)
class Routine:
    """From a vector of `size` to a tuple of arrays with these `shapes`, by a `loop` whose data are all of those.

    `function` is the same thing in NumPy. Called on a `Vector`, a routine becomes a part of another.
    """

    function: Callable[[Any], Sequence[Any]]
    size: int
    shapes: Shapes
    loop: StridedLoop

    @property
    def native(self) -> bool:
        """Whether it runs without Python, but for the points that need `otherwise`."""
        return self._owner.native

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Vector):
            return tuple(result[0] for result in self.at_rows(x[None]))
        sizes = list(map(math.prod, self.shapes))
        *starts, total = itertools.accumulate(sizes, initial=0)
        joined = called(total, Call(self.loop, [x.value, *starts]))
        return tuple(map(Vector, map(view, itertools.repeat(joined), starts, sizes), self.shapes))

    def at(self, point: np.ndarray) -> np.ndarray:
        """The one result of a `native` routine at a contiguous vector of doubles, with little overhead."""
        (shape,) = self.shapes
        result = np.empty(shape)
        data = (ctypes.c_size_t * 2)(point.ctypes.data, result.ctypes.data)
        if self._entry(self.loop.context, ctypes.addressof(data), None, None, None) < 0:
            raise MemoryError("There is no room for the arrays of a log density.")
        return result

    def at_rows(self, points: np.ndarray) -> list[np.ndarray]:
        """The results at each row of `points` (m, size), each with a first axis of m."""
        count = len(points)
        results = [np.empty((count, *shape)) for shape in self.shapes]
        arrays = [np.ascontiguousarray(points, float).reshape(count, self.size), *results]
        lengths = [DOUBLE * self.size, *(DOUBLE * math.prod(shape) for shape in self.shapes)]
        data = np.arange(count)[:, None] * lengths + [array.ctypes.data for array in arrays]
        first = data.ctypes.data
        for row in range(first, first + data.nbytes, DOUBLE * len(arrays)):
            if self._entry(self.loop.context, row, None, None, None) < 0:
                self.raise_errors()
                raise MemoryError("There is no room for the arrays of a log density.")
        return results

    def raise_errors(self) -> None:
        """Raise what was raised in a call back, if anything. It could not pass through the machine code."""
        for errors in self._owner.errors:
            if errors:
                error = errors[0]
                errors.clear()
                raise error

    @property
    def _owner(self) -> _Owner:
        assert isinstance(self.loop.owner, _Owner)
        return self.loop.owner

    @cached_property
    def _entry(self) -> Callable[..., int]:
        return SIGNATURE(self.loop.address)


def in_python(function: Callable[[Any], Sequence[Any]], size: int, shapes: Shapes) -> Routine:
    """The routine that calls `function` back, with NumPy's floating-point warnings off."""
    kinds = [ctypes.c_double * length for length in (size, *map(math.prod, shapes))]
    pointers = ctypes.c_size_t * len(kinds)
    errors: list[BaseException] = []

    def call_back(data: int) -> None:
        addresses = pointers.from_address(data)
        x, *outputs = (np.frombuffer(kind.from_address(at)) for kind, at in zip(kinds, addresses, strict=True))
        with np.errstate(all="ignore"):
            for output, result in zip(outputs, function(x.copy()), strict=True):
                output[:] = result

    loop = calling_back(call_back, errors)
    return Routine(function, size, shapes, loop._replace(owner=_Owner(loop, (errors,), native=False)))


def compiled(
    function: Callable[[Any], Sequence[Any]],
    size: int,
    shapes: Shapes,
    otherwise: Callable[[Any], Sequence[Any]] | None = None,
) -> Routine:
    """`function` in machine code if it can be recorded, and else `in_python`.

    `otherwise` takes its place where its first result is NaN, and everywhere if it cannot be recorded.
    """
    in_numpy = in_python(otherwise or function, size, shapes)
    own = [Value(length, ()) for length in (size, *map(math.prod, shapes))]
    try:
        with np.errstate(all="ignore"):
            results = list(map(value_of, function(Vector(called(size, copying(own[0], 0, size)), (size,)))))
    except NotImplementedError:
        return in_numpy
    copies = [copying(result, output, output.size) for result, output in zip(results, own[1:], strict=True)]
    steps = [*steps_for(results), Step([], copies)]
    table, kept = _table(steps, own, in_numpy.loop if otherwise else None)
    loops = [call.loop for step in steps for call in step.calls]
    inner = [loop.owner for loop in loops if isinstance(loop.owner, _Owner)]
    errors = {id(errors): errors for owner in (in_numpy._owner, *inner) for errors in owner.errors}
    owner = _Owner((table, kept, loops, in_numpy), tuple(errors.values()), all(owner.native for owner in inner))
    return Routine(in_numpy.function, size, shapes, StridedLoop(_run().address, table.ctypes.data, owner=owner))


@cache
def _run() -> StridedLoop:
    engine = machine_code(_RUN)
    return StridedLoop(engine.get_function_address("run"), owner=engine)


def _table(steps: list[Step], own: list[Value], otherwise: StridedLoop | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """What `_RUN` reads, and the arrays that it points to. `own` are the routine's argument and results."""
    steps, offsets, length = _laid_out(steps)
    first_offset = _whole_lines(DOUBLE * sum(len(call.operands) for step in steps for call in step.calls))
    kept: list[np.ndarray] = []
    padded: dict[int, int] = {}

    def address(array: Any) -> int:
        kept.append(array if isinstance(array, np.ndarray) else np.array(array, np.int64))
        return kept[-1].ctypes.data

    def operand(x: Value | int, step: Step) -> tuple[int, int]:
        if isinstance(x, int):
            return WORKSPACE, first_offset + offsets[step.written[0]] + DOUBLE * x
        base = base_of(x)
        start = DOUBLE * x.start if isinstance(x, View) else 0
        if base in offsets:
            return WORKSPACE, first_offset + offsets[base] + start
        if not isinstance(base, Constant):
            return own.index(base), start
        array = base.array
        if not (step.overruns and x.size != 1) and array.flags.forc:
            return NOWHERE, address(array) + start
        if id(array) not in padded:
            padded[id(array)] = address(np.concatenate([array, np.ones(LANES)]))
        return NOWHERE, padded[id(array)] + start

    operands: list[tuple[int, int]] = []
    calls = []
    for step in steps:
        for loop, arrays, dimensions, strides in step.calls:
            places = [address(dimensions), address(strides)]
            calls.append([loop.address, loop.context, len(operands), *places, loop.auxiliary])
            operands += [operand(x, step) for x in arrays]
    size = CACHE_LINE + first_offset + length
    second = address([otherwise.address, otherwise.context]) if otherwise else 0
    return np.array([size, len(operands), address(operands), len(calls), address(calls), second]), kept


def _laid_out(steps: list[Step]) -> tuple[list[Step], dict[Value, int], int]:
    """The steps without needless copies, each value's offset in the workspace, and the length of that.

    A place is used again once its value is needed no more, which keeps the workspace in the processor's cache.
    """
    last_read = {base_of(x): step for step in steps for x in _read_by(step.calls)}
    free: dict[int, list[int]] = defaultdict(list)
    offsets: dict[Value, int] = {}
    length = 0
    result = []
    for step in steps:
        finished = [x for x in dict.fromkeys(map(base_of, _read_by(step.calls))) if last_read[x] is step]
        finished = [x for x in finished if x in offsets]
        original = step.calls[0].operands[0]
        if original in finished and _only_copies(step, original):
            finished.remove(original)
            offsets[step.written[0]] = offsets[original]
            result.append(step._replace(calls=step.calls[1:]))
        else:
            for value in step.written:
                room = _room(value)
                if not free[room]:
                    free[room].append(length)
                    length += room
                offsets[value] = free[room].pop()
            result.append(step)
        for value in finished:
            free[_room(value)].append(offsets[value])
    return result, offsets, length


def _read_by(calls: Sequence[Call]) -> list[Value]:
    return [x for call in calls for x in call.operands if isinstance(x, Value)]


def _only_copies(step: Step, original: Value) -> bool:
    """Whether a step starts its value as a copy of `original`, and reads that for nothing else."""
    first, *others = step.calls
    if first != copying(original, 0, original.size) or step.written[0].size != original.size:
        return False
    return original not in map(base_of, _read_by(others))


def _room(value: Value) -> int:
    return _whole_lines(DOUBLE * (value.size + LANES))


def _whole_lines(size: int) -> int:
    return math.ceil(size / CACHE_LINE) * CACHE_LINE
