"""The native back end: a kernel becomes the body of a loop in machine code, for steps that depend on one another.

LLVM is given finished instructions and runs no optimisation pass, so a loop is ready in milliseconds.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.compat.strided_loops import SIGNATURE, StridedLoop
from mapfit.graph.backends.base import Compiled
from mapfit.graph.backends.recording import Vector
from mapfit.graph.backends.registers import Depth, Listing, Register, type_of

# Native code cannot be interrupted, so it returns to Python after this many instructions: some hundredths of a second.
INSTRUCTIONS_PER_CALL = 20_000_000
# A loop takes this many directions at a time, in the lanes of a vector.
DIRECTIONS = 4

# A `StridedLoop`. Its dimensions are the first step, the end and the width, and the starts stand in for its strides.
_FUNCTION = """
define i32 @loop(ptr %context, ptr %data, ptr %dimensions, ptr %starts, ptr %auxiliary) {{
entry:
%span = load [3 x i64], ptr %dimensions
%first = extractvalue [3 x i64] %span, 0
%end = extractvalue [3 x i64] %span, 1
%width = extractvalue [3 x i64] %span, 2
{fixed}
br label %step
step:
%t = phi i64 [%first, %entry], [%next_t, %stepped]
{step}
br label %direction
direction:
%d = phi i64 [0, %step], [%next_d, %direction]
{inner}
%next_d = add i64 %d, {lanes}
%more_directions = icmp slt i64 %next_d, %width
br i1 %more_directions, label %direction, label %stepped
stepped:
%next_t = add i64 %t, {increment}
%more_steps = icmp ne i64 %next_t, %end
br i1 %more_steps, label %step, label %done
done:
ret i32 0
}}
{declarations}
"""
_WHILE = """
define void @loop(ptr %data) {{
entry:
{fixed}
br label %turn
turn:
{step}
br i1 {goes_on}, label %turn, label %done
done:
ret void
}}
{declarations}
"""


class Access(NamedTuple):
    """At step t, the element ``arrays[array][starts[place] + t * stride]``.

    The array of a `directed` access has a second axis, with an element for each direction, padded to a multiple of
    `DIRECTIONS`.
    """

    array: int
    place: int
    stride: int
    directed: bool


class Loop:
    """At each step, and for each direction, ``writes = kernel(*reads)``. A `backward` loop adds to its `writes`.

    Raises NotImplementedError if the kernel calls a function that has no native form.
    """

    def __init__(self, kernel: Compiled, reads: Sequence[Access], writes: Sequence[Access], backward: bool) -> None:
        listing = Listing()
        with np.errstate(all="ignore"):
            results = kernel(*(_load(listing, access) for access in reads))
        for access, result in zip(writes, results, strict=True):
            _store(listing, access, result, backward)
        self._backward = backward
        self._written = {access.array for access in writes}
        self._length = sum(map(len, listing.lines.values()))
        self._source = _FUNCTION.format(
            lanes=DIRECTIONS,
            increment=-1 if backward else 1,
            declarations="\n".join(listing.declarations.values()),
            **{depth.name.lower(): "\n".join(lines) for depth, lines in listing.lines.items()},
        )

    @cached_property
    def _code(self) -> StridedLoop:
        engine = machine_code(self._source)
        return StridedLoop(engine.get_function_address("loop"), owner=engine)

    def run(self, n_steps: int, starts: np.ndarray, arrays: Sequence[np.ndarray], width: int = 1) -> None:
        """Take `n_steps` steps in `width` directions, in place.

        `starts` is of int64 and `arrays` are of float64, all in C order. The caller keeps every access in range.
        If the arrays are each a `Vector`, the run is recorded.
        """
        if not width:
            return
        if isinstance(arrays[0], Vector):
            (written,) = self._written
            arrays[written].update(self._code, arrays, self._dimensions(0, n_steps, n_steps, width), starts)
            return
        function = SIGNATURE(self._code.address)
        pointers = _integers([address_of(array) for array in arrays])
        stretch = max(INSTRUCTIONS_PER_CALL // (self._length * width), 1)
        for first in range(0, n_steps, stretch):
            dimensions = self._dimensions(first, min(first + stretch, n_steps), n_steps, width)
            function(None, pointers, _integers(dimensions), starts.ctypes.data, None)

    def _dimensions(self, first: int, end: int, n_steps: int, width: int) -> list[int]:
        return [n_steps - 1 - first, n_steps - 1 - end, width] if self._backward else [first, end, width]


class WhileLoop:
    """``while turn(*arrays): pass``, for so many arrays of doubles. The loop must end within a short wait.

    `turn` is NumPy code that does not branch on values, and reads all the elements that it needs before it writes any.
    Raises NotImplementedError if it calls a function that has no native form.
    """

    def __init__(self, turn: Callable[..., Any], n_arrays: int) -> None:
        listing = Listing()
        with np.errstate(all="ignore"):
            goes_on = listing.truth(turn(*(_Array(listing, i) for i in range(n_arrays))))
        self._engine = machine_code(
            _WHILE.format(
                goes_on=goes_on,
                declarations="\n".join(listing.declarations.values()),
                **{depth.name.lower(): "\n".join(lines) for depth, lines in listing.lines.items()},
            )
        )
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address("loop"))

    def run(self, *arrays: np.ndarray) -> None:
        """Change the arrays in place. They are of float64 in C order, and the caller keeps every index in range."""
        self._function(_integers([address_of(array) for array in arrays]))


class _Array:
    """Stands in for a vector. An index is an integer, or a register that holds a whole number."""

    def __init__(self, listing: Listing, number: int) -> None:
        self._listing = listing
        self._start = listing.array(number)

    def _pointer(self, index: int | Register) -> str:
        listing = self._listing
        if isinstance(index, int):
            return listing.element(Depth.FIXED, self._start, index)
        position = listing.assign(Depth.STEP, f"fptosi double {listing.number(index)} to i64")
        return listing.element(Depth.STEP, self._start, position)

    def __getitem__(self, index: int | Register) -> Register:
        return self._listing.load(Depth.STEP, self._pointer(index))

    def __setitem__(self, index: int | Register, value: object) -> None:
        self._listing.store(Depth.STEP, self._pointer(index), value)


def address_of(array: np.ndarray) -> int:
    """The address of an array in C order. NumPy's own way to ask takes several times as long."""
    if array.flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    return array.ctypes.data


def _integers(numbers: Sequence[int]) -> ctypes.Array:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _pointer(listing: Listing, access: Access) -> tuple[str, Depth]:
    start = listing.assign(Depth.FIXED, f"getelementptr i64, ptr %starts, i64 {access.place}")
    position = listing.assign(Depth.FIXED, f"load i64, ptr {start}")
    depth = Depth.FIXED
    if access.stride:
        depth = Depth.STEP
        offset = listing.assign(depth, f"mul i64 %t, {access.stride}")
        position = listing.assign(depth, f"add i64 {position}, {offset}")
    if access.directed:
        row = listing.assign(depth, f"mul i64 {position}, %width")
        depth = Depth.INNER
        position = listing.assign(depth, f"add i64 {row}, %d")
    return listing.element(depth, listing.array(access.array), position), depth


def _load(listing: Listing, access: Access) -> Register:
    pointer, depth = _pointer(listing, access)
    return listing.load(depth, pointer, DIRECTIONS if access.directed else 1)


def _store(listing: Listing, access: Access, result: object, adding: bool) -> None:
    pointer, _ = _pointer(listing, access)
    depth, lanes = (Depth.INNER, DIRECTIONS) if access.directed else (Depth.STEP, 1)
    if adding:
        name = f"%place{access.place}"
        listing.lines[depth].append(f"{name} = load {type_of(lanes)}, ptr {pointer}, align 8")
        result = Register(listing, name, depth, lanes) + result
    listing.store(depth, pointer, result, lanes)
