"""One native loop for the steps of a recurrence and the rows that read its states, which returns only their sum.

Each row runs as soon as its states are known, so these need only a short ring of cells, and the processor works on the
row while it waits for the next step. Derivatives go forwards beside each value, as a hyper-dual number
(f, f_u, f_v, f_uv) for two directions u and v (Fike and Alonso 2011, AIAA paper 2011-886). A formula's values and
partial derivatives are computed once. An inner loop then applies the chain rule to vectors whose lanes each have a pair
of directions, so the code does not grow with their number. Without derivatives, each lane can have a point.
"""

import ctypes
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.graph.backends.native import DIRECTIONS, INSTRUCTIONS_PER_CALL
from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.registers import Depth, Listing, Register
from mapfit.graph.expression.node import Node, node, walk
from mapfit.graph.expression.pieces import Piece, grafted, pieces_of

# So many points share a pass: the widest vectors that processors have. LLVM splits them for one that has narrower.
POINTS = 8
# The memory has a slot for the sum, for its rounding error, for each parameter, each long sum and each cell.
SUM, ERROR, FIRST_PARAMETER = range(3)
# The derivatives in a slot: along u, along v, and along both.
PARTS = 3

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3)
_FUNCTION = """
define void @loop(ptr %data, ptr %weights, ptr %memory, i64 %size, i64 %begin, i64 %stop) {{
entry:
{fixed}
%n_steps = load i64, ptr {schedule}
%resumes = icmp ne i64 %begin, 0
%before = getelementptr i64, ptr {schedule}, i64 %begin
%summed_before = load i64, ptr %before
br i1 %resumes, label %time, label %initial
initial:
{initial}
br label %time
time:
%t = phi i64 [%begin, %entry], [0, %initial.end], [%next_t, %step.end]
%first = phi i64 [%summed_before, %entry], [0, %initial.end], [%end, %step.end]
%next_t = add i64 %t, 1
%place = getelementptr i64, ptr {schedule}, i64 %next_t
%end = load i64, ptr %place
%any_rows = icmp slt i64 %first, %end
br i1 %any_rows, label %row, label %summed
row:
%i = phi i64 [%first, %time], [%next_i, %row.end]
{row}
%next_i = add i64 %i, 1
%more_rows = icmp slt i64 %next_i, %end
br i1 %more_rows, label %row, label %summed
summed:
%any_step = icmp slt i64 %t, %n_steps
br i1 %any_step, label %step, label %done
step:
{step}
%more_steps = icmp slt i64 %next_t, %stop
br i1 %more_steps, label %time, label %done
done:
ret void
}}
{declarations}
"""
_SECTION = """{values}
br label %{name}.end
{name}.end:"""
_SECTION_WITH_DERIVATIVES = """{values}
br label %{name}.chain
{name}.chain:
%{name}.at = phi i64 [{first}, %{name}], [%{name}.next, %{name}.chain]
{derivatives}
%{name}.next = add i64 %{name}.at, {stride}
%{name}.more = icmp slt i64 %{name}.next, %size
br i1 %{name}.more, label %{name}.chain, label %{name}.end
{name}.end:"""

# What the lanes hold: nothing, as there is one value; a point each; or a pair of directions each.
type Mode = Literal["value", "points", "directions"]
# A value, then its derivatives along u and v if it moves, and then along both if it is not linear.
type Dual = tuple[Any, ...]


class Leaf(NamedTuple):
    """What a formula reads, by its `kind`:

    - "parameter": the element `place` of the point
    - "sum": the long sum `place`, which is computed before the loop with its derivatives
    - "number": the only element of the array `place`
    - "column": the element of that array for the present step or row
    - "state": in a row, the cell whose number is such an element
    - "lag": at step t, the cell ``place + clock[t] * width``, where each step writes `width` cells
    """

    kind: Literal["parameter", "sum", "number", "column", "state", "lag"]
    place: int


class Formula(NamedTuple):
    """`outputs` as expressions of `inputs`, which have the values of `arguments`. An argument has one output."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    arguments: "tuple[Formula | Leaf, ...]"


type Term = Formula | Leaf


class Plan(NamedTuple):
    """Some cells have `initial` values. Step t writes from ``written + clock[t + 1] * width``. Each `row` is summed.

    Cells are numbered modulo `cells`, a power of two. Array 0 is the schedule, of int64: the number of steps, and then
    for t from zero to that number, how many of the rows can run after t steps. Array 1 is the clock, of int64, which
    stands still where a step replaces the states that it reads.
    """

    initial: tuple[tuple[int, Term], ...]
    step: Formula
    written: int
    row: Term
    cells: int
    parameters: int
    sums: int

    @property
    def slots(self) -> int:
        """The number of slots in the memory."""
        return FIRST_PARAMETER + self.parameters + self.sums + self.cells


class InterleavedLoop:
    """The machine code of a plan. Raises NotImplementedError if a formula has no native form.

    Its memory begins with the value in each slot, or with `POINTS` values. With directions, any number of arrays of
    shape (slots, PARTS, DIRECTIONS) follow, from the position `first_derivative`.
    """

    def __init__(self, plan: Plan, mode: Mode) -> None:
        with np.errstate(all="ignore"):
            source = _Writer(plan, mode).source()
        self._engine = machine_code(source)
        self._function = _SIGNATURE(self._engine.get_function_address("loop"))
        self._length = source.count("\n")
        self._turn = plan.slots * PARTS * DIRECTIONS

    def run(self, n_steps: int, arrays: ctypes.Array, weights: int, memory: np.ndarray) -> np.ndarray:
        """A `memory` (size,) that is zero but for its inputs, after the loop. The `weights` are at an address."""
        size = len(memory)
        room = np.empty(size + POINTS)
        address = room.ctypes.data
        skipped = -address // room.itemsize % POINTS  # a vector that straddles two lines of the cache is slow
        aligned = room[skipped : skipped + size]
        aligned[:] = memory
        stretch = INSTRUCTIONS_PER_CALL // (self._length * (size // self._turn + 1)) + 1
        for begin in range(0, n_steps + 1, stretch):
            self._function(arrays, weights, address + skipped * room.itemsize, size, begin, begin + stretch)
        return aligned


def first_derivative(slots: int) -> int:
    """The position in a memory of so many slots at which their derivatives begin."""
    return slots + -slots % DIRECTIONS


@lru_cache(maxsize=64)
def compiled(plan: Plan, mode: Mode) -> InterleavedLoop | None:
    """The loop, or None if a formula has no native form."""
    try:
        return InterleavedLoop(plan, mode)
    except NotImplementedError:
        return None


def _expressions(term: Term) -> list[Node]:
    """The outputs of a term, as expressions of nodes that each carry a `Leaf`."""
    if isinstance(term, Leaf):
        return [node("data" if term.kind in ("number", "column") else "input", (), term, rows=_has_rows(term))]
    arguments = [_expressions(argument)[0] for argument in term.arguments]
    return grafted(term.outputs, dict(zip(term.inputs, arguments, strict=True)))


def _has_rows(leaf: Leaf) -> bool:
    return leaf.kind not in ("number", "parameter", "sum")


class _Writer:
    """Writes the source of one loop, in three sections. In each, values have `Depth.STEP` and derivatives `INNER`."""

    def __init__(self, plan: Plan, mode: Mode) -> None:
        self._plan = plan
        self._listing = Listing()
        self._lanes = POINTS if mode == "points" else 1
        self._parts = PARTS if mode == "directions" else 0
        self._section = ""

    def source(self) -> str:
        sections = {}
        for name, write in (("initial", self._initial), ("row", self._row), ("step", self._step)):
            self._section = name
            write()
            sections[name] = (_SECTION_WITH_DERIVATIVES if self._parts else _SECTION).format(
                name=name,
                values=self._taken(Depth.STEP),
                derivatives=self._taken(Depth.INNER),
                first=first_derivative(self._plan.slots),
                stride=self._plan.slots * PARTS * DIRECTIONS,
            )
        schedule = self._listing.array(0)
        declarations = "\n".join(self._listing.declarations.values())
        return _FUNCTION.format(
            schedule=schedule, declarations=declarations, fixed=self._taken(Depth.FIXED), **sections
        )

    def _taken(self, depth: Depth) -> str:
        lines, self._listing.lines[depth] = self._listing.lines[depth], []
        return "\n".join(lines)

    def _initial(self) -> None:
        plan = self._plan
        duals = self._duals([_expressions(term)[0] for _, term in plan.initial])
        for (cell, _), dual in zip(plan.initial, duals, strict=True):
            self._store(plan.slots - plan.cells + cell % plan.cells, dual)

    def _step(self) -> None:
        for j, dual in enumerate(self._duals(_expressions(self._plan.step))):
            self._store(self._lag(self._plan.written + j, "%next_t"), dual)

    def _row(self) -> None:
        listing = self._listing
        (row,) = self._duals(_expressions(self._plan.row))
        weight = listing.load(Depth.STEP, listing.element(Depth.STEP, "%weights", "%i"))
        old, *derivatives = self._load(SUM)
        term = weight * row[0]
        new = old + term
        for part, x in enumerate(row[1:]):
            derivatives[part] = self._dot([(weight, x)], derivatives[part])
        self._store(SUM, (new, *derivatives))
        # Knuth's two-sum gives the rounding error of each addition, which would grow with the length of the series.
        added = new - old
        (error,) = self._load(ERROR, parts=0)
        error = error + ((old - (new - added)) + (term - added))
        listing.store(Depth.STEP, self._places(ERROR)[0], error, self._lanes)

    def _duals(self, roots: list[Node]) -> list[Dual]:
        leaves = tuple(x for x in walk(roots) if isinstance(x.payload, Leaf))
        duals = {x: self._read(x.payload) for x in leaves if isinstance(x.payload, Leaf)}
        if not self._parts:
            return [(value,) for value in generate(leaves, tuple(roots))(*(duals[x][0] for x in leaves))]
        pieces, results = pieces_of(roots)
        for piece in pieces:
            duals[piece.result] = self._chain_rule(piece, [duals[x] for x in piece.leaves])
        return [duals[x] for x in results]

    def _chain_rule(self, piece: Piece, arguments: Sequence[Dual]) -> Dual:
        """f_u = sum f_i u_i, and f_uv = sum f_i uv_i + sum u_i (sum f_ij v_j)."""
        kernel = generate(piece.leaves, (piece.value, *piece.partials.values()))
        value, *numbers = kernel(*(dual[0] for dual in arguments))
        partials = dict(zip(piece.partials, numbers, strict=True))
        moving = {i: dual for i, dual in enumerate(arguments) if (i,) in partials and len(dual) > 1}
        u, v = (self._dot((partials[i,], dual[part]) for i, dual in moving.items()) for part in (1, 2))
        both = None
        for i, dual in moving.items():
            pairs = (((min(i, j), max(i, j)), other[2]) for j, other in moving.items())
            mixed = self._dot((partials[pair], x) for pair, x in pairs if pair in partials)
            both = both if mixed is None else self._dot([(mixed, dual[1])], both)
        both = self._dot(((partials[i,], dual[3]) for i, dual in moving.items() if len(dual) > PARTS), both)
        return tuple(x for x in (value, u, v, both) if x is not None)

    def _dot(self, pairs: Iterable[tuple[Any, Register]], total: Register | None = None) -> Register | None:
        """`total` plus the sum of some products, or None if there is nothing to add."""
        for factor, x in pairs:
            if not isinstance(factor, Register) and factor == 1:
                total = x if total is None else total + x
            else:
                total = factor * x if total is None else self._listing.apply("multiply_add", (factor, x, total))
        return total

    def _read(self, leaf: Leaf) -> Dual:
        listing = self._listing
        if leaf.kind == "parameter":
            return self._load(FIRST_PARAMETER + leaf.place, Depth.FIXED, parts=2)
        if leaf.kind == "sum":
            return self._load(FIRST_PARAMETER + self._plan.parameters + leaf.place, Depth.FIXED)
        if leaf.kind == "number":
            return (listing.load(Depth.FIXED, listing.array(leaf.place)),)
        if leaf.kind == "lag":
            return self._load(self._lag(leaf.place, "%t"))
        pointer = listing.element(Depth.STEP, listing.array(leaf.place), "%t" if self._section == "step" else "%i")
        if leaf.kind == "column":
            return (listing.load(Depth.STEP, pointer),)
        return self._load(self._slot_of(listing.assign(Depth.STEP, f"load i64, ptr {pointer}")))

    def _lag(self, first: int, step: str) -> str:
        listing = self._listing
        clock = listing.assign(Depth.STEP, f"load i64, ptr {listing.element(Depth.STEP, listing.array(1), step)}")
        offset = listing.assign(Depth.STEP, f"mul i64 {clock}, {len(self._plan.step.outputs)}")
        return self._slot_of(listing.assign(Depth.STEP, f"add i64 {offset}, {first}"))

    def _slot_of(self, cell: str) -> str:
        within = self._listing.assign(Depth.STEP, f"and i64 {cell}, {self._plan.cells - 1}")
        return self._listing.assign(Depth.STEP, f"add i64 {within}, {self._plan.slots - self._plan.cells}")

    def _places(self, slot: int | str, parts: int = 0) -> list[str]:
        """Pointers to a slot's value, and to so many of its derivatives."""
        listing = self._listing
        depth = Depth.FIXED if isinstance(slot, int) else Depth.STEP

        def times(size: int) -> int | str:
            return slot * size if isinstance(slot, int) else listing.assign(depth, f"mul i64 {slot}, {size}")

        places = [listing.element(depth, "%memory", times(self._lanes))]
        for part in range(min(parts, self._parts)):
            array = listing.element(Depth.INNER, "%memory", f"%{self._section}.at")
            first = listing.element(Depth.INNER, array, times(PARTS * DIRECTIONS))
            places.append(listing.element(Depth.INNER, first, part * DIRECTIONS))
        return places

    def _load(self, slot: int | str, depth: Depth = Depth.STEP, parts: int = PARTS) -> Dual:
        value, *derivatives = self._places(slot, parts)
        load = self._listing.load
        return load(depth, value, self._lanes), *(load(Depth.INNER, place, DIRECTIONS) for place in derivatives)

    def _store(self, slot: int | str, dual: Dual) -> None:
        value, *derivatives = self._places(slot, PARTS)
        self._listing.store(Depth.STEP, value, dual[0], self._lanes)
        for part, place in enumerate(derivatives, 1):
            self._listing.store(Depth.INNER, place, dual[part] if part < len(dual) else 0.0, DIRECTIONS)
