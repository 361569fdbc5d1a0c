"""One native loop for the steps of recurrences and the rows that read their states, which returns only their sum.

It goes in rounds, in which each recurrence takes a few steps and then the rows run whose states are known. So the
states need only short rings of cells. Derivatives go forwards beside each value, as a hyper-dual number
(f, f_u, f_v, f_uv) for two directions u and v (Fike and Alonso 2011, AIAA paper 2011-886). A formula's values and
partial derivatives are computed once. An inner loop then applies the chain rule to vectors whose lanes each have a pair
of directions, so the code does not grow with their number. Without derivatives, each lane can have a point.
"""

import ctypes
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.graph.backends.native import DIRECTIONS, INSTRUCTIONS_PER_CALL, address_of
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

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
_FUNCTION = """
define void @loop(ptr %data, ptr %schedule, ptr %weights, ptr %memory, i64 %size, i64 %begin, i64 %stop) {{
entry:
{fixed}
br label %round
round:
%t = phi i64 [%begin, %entry], [%next_t, %s{last}.done]
%next_t = add i64 %t, 1
{sections}
%more_rounds = icmp slt i64 %next_t, %stop
br i1 %more_rounds, label %round, label %done
done:
ret void
}}
{declarations}
"""
_SECTION = """br label %{name}.head
{name}.head:
%{name}.from = getelementptr [{count} x i64], ptr %schedule, i64 %t, i64 {number}
%{name}.to = getelementptr i64, ptr %{name}.from, i64 {count}
%{name}.first = load i64, ptr %{name}.from
%{name}.last = load i64, ptr %{name}.to
%{name}.any = icmp slt i64 %{name}.first, %{name}.last
br i1 %{name}.any, label %{name}, label %{name}.done
{name}:
%{name}.i = phi i64 [%{name}.first, %{name}.head], [%{name}.next_i, %{name}.end]
%{name}.next_i = add i64 %{name}.i, 1
{values}
{chain}
{name}.end:
%{name}.again = icmp slt i64 %{name}.next_i, %{name}.last
br i1 %{name}.again, label %{name}, label %{name}.done
{name}.done:"""
_NO_CHAIN = "br label %{name}.end"
_CHAIN = """br label %{name}.chain
{name}.chain:
%{name}.at = phi i64 [{first}, %{name}], [%{name}.next, %{name}.chain]
{derivatives}
%{name}.next = add i64 %{name}.at, {stride}
%{name}.more = icmp slt i64 %{name}.next, %size
br i1 %{name}.more, label %{name}.chain, label %{name}.end"""

# What the lanes hold: nothing, as there is one value; a point each; or a pair of directions each.
type Mode = Literal["value", "points", "directions"]
# A value, then its derivatives along u and v if it moves, and then along both if it is not linear.
type Dual = tuple[Any, ...]


class Ring(NamedTuple):
    """The cells of a recurrence, from the cell `first`. They are numbered modulo `size`, a power of two.

    Each step writes `width` of them. The `clock` is the number of an array of int64, which stands still where a step
    replaces the states that it reads. With none, it counts the steps.
    """

    first: int
    size: int
    width: int
    clock: int | None


class Leaf(NamedTuple):
    """What a formula reads in turn i of its section, by its `kind`:

    - "parameter": the element `place` of the point
    - "sum": the long sum `place`, which is computed before the loop with its derivatives
    - "number": the only element of the array `place`
    - "column": the element i of that array
    - "state": the cell of a `ring` whose number is such an element
    - "cell": its cell `place`
    - "lag": its cell ``place + clock[i] * width``, or with clock[i + 1] where that is written
    """

    kind: Literal["parameter", "sum", "number", "column", "state", "cell", "lag"]
    place: int
    ring: int = 0


class Formula(NamedTuple):
    """`outputs` as expressions of `inputs`, which have the values of `arguments`. An argument has one output."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    arguments: "tuple[Formula | Leaf, ...]"


type Term = Formula | Leaf


class Section(NamedTuple):
    """In each turn, the outputs of the `terms` are written to the `cells`. With no cells, they are added to the sum."""

    terms: tuple[Term, ...]
    cells: tuple[Leaf, ...]


class Plan(NamedTuple):
    """In each round, each of the `sections` in order takes the turns that a schedule gives it."""

    sections: tuple[Section, ...]
    rings: tuple[Ring, ...]
    parameters: int
    sums: int

    @property
    def first_cell(self) -> int:
        """The slot of the first cell."""
        return FIRST_PARAMETER + self.parameters + self.sums

    @property
    def slots(self) -> int:
        """The number of slots in the memory."""
        return self.first_cell + sum(ring.size for ring in self.rings)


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

    def run(self, arrays: ctypes.Array, schedule: np.ndarray, weights: np.ndarray, memory: np.ndarray) -> np.ndarray:
        """A `memory` (size,) that is zero but for its inputs, after the loop.

        The `schedule` (rounds + 1, sections), of int64, has the number of turns that each section has taken before each
        round. The sum has one of the `weights` in each turn.
        """
        size, rounds = len(memory), len(schedule) - 1
        room = np.empty(size + POINTS)
        address = address_of(room)
        skipped = -address // room.itemsize % POINTS  # a vector that straddles two lines of the cache is slow
        aligned = room[skipped : skipped + size]
        aligned[:] = memory
        instructions = self._length * (size // self._turn + 1) * max(schedule[-1].tolist())
        stretch = rounds * INSTRUCTIONS_PER_CALL // instructions + 1
        pointers = arrays, address_of(schedule), address_of(weights), address + skipped * room.itemsize
        for begin in range(0, rounds, stretch):
            self._function(*pointers, size, begin, min(begin + stretch, rounds))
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
    """Writes the source of one loop. In each section, values have `Depth.STEP` and derivatives `INNER`."""

    def __init__(self, plan: Plan, mode: Mode) -> None:
        self._plan = plan
        self._listing = Listing()
        self._lanes = POINTS if mode == "points" else 1
        self._parts = PARTS if mode == "directions" else 0
        self._section = ""

    def source(self) -> str:
        plan = self._plan
        sections = []
        for number, section in enumerate(plan.sections):
            name = self._section = f"s{number}"
            duals = self._duals([x for term in section.terms for x in _expressions(term)])
            for cell, dual in zip(section.cells, duals, strict=False):
                self._store(self._slot_of(cell, f"%{name}.next_i"), dual)
            if not section.cells:
                self._add(*duals)
            chain = (_CHAIN if self._parts else _NO_CHAIN).format(
                name=name,
                derivatives=self._taken(Depth.INNER),
                first=first_derivative(plan.slots),
                stride=plan.slots * PARTS * DIRECTIONS,
            )
            values = self._taken(Depth.STEP)
            count = len(plan.sections)
            sections.append(_SECTION.format(name=name, number=number, count=count, values=values, chain=chain))
        return _FUNCTION.format(
            fixed=self._taken(Depth.FIXED),
            sections="\n".join(sections),
            last=len(sections) - 1,
            declarations="\n".join(self._listing.declarations.values()),
        )

    def _taken(self, depth: Depth) -> str:
        lines, self._listing.lines[depth] = self._listing.lines[depth], []
        return "\n".join(lines)

    def _add(self, row: Dual) -> None:
        listing = self._listing
        weight = listing.load(Depth.STEP, listing.element(Depth.STEP, "%weights", f"%{self._section}.i"))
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
        turn = f"%{self._section}.i"
        if leaf.kind == "column":
            return (listing.load(Depth.STEP, listing.element(Depth.STEP, listing.array(leaf.place), turn)),)
        return self._load(self._slot_of(leaf, turn))

    def _slot_of(self, leaf: Leaf, turn: str) -> int | str:
        """The slot of a cell."""
        ring = self._plan.rings[leaf.ring]
        first = self._plan.first_cell + ring.first
        if leaf.kind == "cell":
            return first + leaf.place % ring.size
        assign = partial(self._listing.assign, Depth.STEP)
        if leaf.kind == "state":
            cell = self._integer(leaf.place, turn)
        else:
            time = turn if ring.clock is None else self._integer(ring.clock, turn)
            cell = assign(f"add i64 {assign(f'mul i64 {time}, {ring.width}')}, {leaf.place}")
        return assign(f"add i64 {assign(f'and i64 {cell}, {ring.size - 1}')}, {first}")

    def _integer(self, array: int, position: str) -> str:
        listing = self._listing
        return listing.assign(
            Depth.STEP, f"load i64, ptr {listing.element(Depth.STEP, listing.array(array), position)}"
        )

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
