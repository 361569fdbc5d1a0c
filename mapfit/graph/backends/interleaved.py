"""One native loop for the steps of recurrences and the rows that read their states, which returns only their sum.

It goes in rounds, in which each recurrence takes a few steps and then the rows run whose states are known. So the
states need only short rings of cells. Derivatives go forwards beside each value, as a hyper-dual number
(f, f_u, f_v, f_uv) for two directions u and v (Fike and Alonso 2011, AIAA paper 2011-886). A formula's values and
partial derivatives are computed once, for the rows several at a time. An inner loop then applies the chain rule to
vectors whose lanes each have a pair of directions, so the code does not grow with their number. Without derivatives,
each lane can have a point.

If one vector g holds the whole gradient of p parameters, u and v need not be carried: they are g and its rotations. The
rotation by r gives the second derivatives (i, i + r mod p), and those up to p / 2 give all. That is half the work.
"""

import ctypes
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.graph.backends.native import DIRECTIONS, INSTRUCTIONS_PER_CALL, address_of
from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.registers import Depth, Listing, Register, type_of
from mapfit.graph.expression.node import Node, node, walk
from mapfit.graph.expression.pieces import Piece, grafted, pieces_of

# So many points share a pass: the widest vectors that processors have. LLVM splits them for one that has narrower.
POINTS = 8
# The memory has a slot for the sum, for its rounding error, for each parameter, each long sum and each cell.
SUM, ERROR, FIRST_PARAMETER = range(3)
# The derivatives in a slot, with directions: along u, along v, and along both.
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
%{name}.next_i = add i64 %{name}.i, {together}
{values}
{chain}
{name}.end:
%{name}.again = icmp slt i64 %{name}.next_i, %{name}.last
br i1 %{name}.again, label %{name}, label %{name}.done
{name}.done:"""
_NO_CHAIN = "br label %{name}.end"
_CHAIN = """br label %{name}.turn
{name}.turn:
%{name}.lane = phi i64 [0, %{name}], [%{name}.next_lane, %{name}.chained]
{factors}
br label %{name}.chain
{name}.chain:
%{name}.at = phi i64 [{first}, %{name}.turn], [%{name}.next, %{name}.chain]
{derivatives}
{stores}
%{name}.next = add i64 %{name}.at, {stride}
%{name}.more = icmp ne i64 %{name}.next, %size
br i1 %{name}.more, label %{name}.chain, label %{name}.chained
{name}.chained:
%{name}.next_lane = add i64 %{name}.lane, 1
%{name}.more_lanes = icmp slt i64 %{name}.next_lane, {together}
br i1 %{name}.more_lanes, label %{name}.turn, label %{name}.end"""
# With no inner loop, the rows that are taken together are added up in registers.
_SHORT_CHAIN = """%{name}.at = add i64 {first}, 0
br label %{name}.turn
{name}.turn:
%{name}.lane = phi i64 [0, %{name}], [%{name}.next_lane, %{name}.turn]
{carried}
{factors}
{derivatives}
%{name}.next_lane = add i64 %{name}.lane, 1
%{name}.more_lanes = icmp slt i64 %{name}.next_lane, {together}
br i1 %{name}.more_lanes, label %{name}.turn, label %{name}.chained
{name}.chained:
{stores}
br label %{name}.end"""

# What the lanes hold: nothing, as there is one value; a point each; a pair of directions each; or a parameter each.
type Mode = Literal["value", "points", "directions", "parameters"]
# The vectors of first derivatives if a value moves, and then those of second derivatives if it is not linear.
type Derivatives = tuple[Any, ...]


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
    """In each turn, the outputs of the `terms` are written to the `cells`. With no cells, they are added to the sum.

    So many turns may be taken `together`, if they read nothing of one another and each round has a multiple of that.
    """

    terms: tuple[Term, ...]
    cells: tuple[Leaf, ...]
    together: int = 1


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


class Data(NamedTuple):
    """The addresses of a plan's `arrays`, of its `schedule`, and of the `weights` that the sum has in each turn.

    The schedule (rounds + 1, sections), of int64, has the number of turns that each section has taken before each of
    the `rounds`. None takes more than so many `turns`. The `owners` keep alive what is at those addresses.
    """

    arrays: ctypes.Array
    schedule: int
    weights: int
    rounds: int
    turns: int
    owners: object


class InterleavedLoop:
    """The machine code of a plan. Raises NotImplementedError if a formula has no native form.

    Its memory begins with the value in each slot, or with `POINTS` values. With directions, any number of arrays of
    shape (slots, PARTS, DIRECTIONS) follow, from the position `first_derivative`. With parameters there is one,
    of shape (slots, 1 + `rotations`, DIRECTIONS).
    """

    def __init__(self, plan: Plan, mode: Mode) -> None:
        with np.errstate(all="ignore"):
            source = _Writer(plan, mode).source()
        self._engine = machine_code(source)
        self._function = _SIGNATURE(self._engine.get_function_address("loop"))
        self._length = source.count("\n")
        self._turn = plan.slots * PARTS * DIRECTIONS
        self._rooms = _Rooms()

    def run(self, data: Data, memory: np.ndarray) -> np.ndarray:
        """A `memory` (size,) that is zero but for its inputs, after the loop. It lasts until this thread's next run."""
        size = len(memory)
        room, address = self._rooms.of_size(size)
        room[:] = memory
        stretch = data.rounds * INSTRUCTIONS_PER_CALL // (self._length * (size // self._turn + 1) * data.turns) + 1
        for begin in range(0, data.rounds, stretch):
            self._function(
                data.arrays, data.schedule, data.weights, address, size, begin, min(begin + stretch, data.rounds)
            )
        return room


class _Rooms(threading.local):
    """Each thread's own memories, with their addresses."""

    def __init__(self) -> None:
        self._rooms: dict[int, tuple[np.ndarray, int]] = {}

    def of_size(self, size: int) -> tuple[np.ndarray, int]:
        if size not in self._rooms:
            room = np.empty(size + POINTS)
            skipped = -address_of(room) // room.itemsize % POINTS  # a vector across two lines of the cache is slow
            self._rooms[size] = room[skipped : skipped + size], address_of(room[skipped:])
        return self._rooms[size]


def first_derivative(slots: int) -> int:
    """The position in a memory of so many slots at which their derivatives begin."""
    return slots + -slots % DIRECTIONS


def rotations(parameters: int) -> int:
    """How many rotations of a gradient, the first being none, meet every pair of its elements."""
    return parameters // 2 + 1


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
        self._points = POINTS if mode == "points" else 1
        self._has_derivatives = mode in ("directions", "parameters")
        self._is_short = mode == "parameters"
        # A slot has so many vectors of first derivatives, and so many in all.
        self._firsts, self._parts = (1, 1 + rotations(plan.parameters)) if self._is_short else (2, PARTS)
        self._name = ""  # of the section in hand
        self._together = 1

    def source(self) -> str:
        sections = [self._section(number, section) for number, section in enumerate(self._plan.sections)]
        return _FUNCTION.format(
            fixed=self._taken(Depth.FIXED),
            sections="\n".join(sections),
            last=len(sections) - 1,
            declarations="\n".join(self._listing.declarations.values()),
        )

    def _taken(self, depth: Depth) -> str:
        lines, self._listing.lines[depth] = self._listing.lines[depth], []
        return "\n".join(lines)

    def _section(self, number: int, section: Section) -> str:
        name = self._name = f"s{number}"
        together = self._together = section.together if self._points == 1 else 1
        roots = [x for term in section.terms for x in _expressions(term)]
        leaves = {x: x.payload for x in walk(roots) if isinstance(x.payload, Leaf)}
        values = {x: self._value(leaf) for x, leaf in leaves.items()}
        pieces: list[Piece] = []
        partials = []
        if self._has_derivatives:
            pieces, roots = pieces_of(roots)
            for piece in pieces:
                kernel = generate(piece.leaves, (piece.value, *piece.partials.values()))
                values[piece.result], *numbers = kernel(*(values[x] for x in piece.leaves))
                partials.append(dict(zip(piece.partials, map(self._set_aside, numbers), strict=True)))
        results = generate(tuple(values), tuple(roots))(*values.values())
        slots = [self._slot_of(cell, f"%{name}.next_i") for cell in section.cells]
        for slot, value in zip(slots, results, strict=False):
            self._listing.store(Depth.STEP, self._place(slot), value, self._points)
        if not slots:
            self._add(*results)
        text = self._taken(Depth.STEP)
        chain = (
            self._chain(leaves, pieces, partials, roots, slots)
            if self._has_derivatives
            else _NO_CHAIN.format(name=name)
        )
        count = len(self._plan.sections)
        return _SECTION.format(name=name, number=number, count=count, together=together, values=text, chain=chain)

    def _value(self, leaf: Leaf) -> Register:
        listing, turn = self._listing, f"%{self._name}.i"
        if leaf.kind == "number":
            return listing.load(Depth.FIXED, listing.array(leaf.place))
        if leaf.kind == "column":
            return self._column(listing.array(leaf.place))
        if self._together == 1 or not _has_rows(leaf):
            slot = self._slot_of(leaf, turn)
            return listing.load(Depth.STEP if _has_rows(leaf) else Depth.FIXED, self._place(slot), self._points)
        vector = "poison"
        for lane in range(self._together):
            slot = self._slot_of(leaf, listing.assign(Depth.STEP, f"add i64 {turn}, {lane}"))
            operands = f"{vector}, double {listing.load(Depth.STEP, self._place(slot)).name}, i32 {lane}"
            vector = listing.assign(Depth.STEP, f"insertelement {type_of(self._together)} {operands}")
        return Register(listing, vector, Depth.STEP, self._together)

    def _column(self, array: str) -> Register:
        listing = self._listing
        return listing.load(Depth.STEP, listing.element(Depth.STEP, array, f"%{self._name}.i"), self._together)

    def _add(self, value: Any) -> None:
        """Add to the sum. A row with no weight adds nothing, whatever its value."""
        listing, weight = self._listing, self._column("%weights")
        term: Any = np.where(weight == 0, 0.0, weight * value)
        if self._together > 1:
            kind = type_of(self._together)
            reduce = f"llvm.vector.reduce.fadd.v{self._together}f64"
            listing.declarations[reduce] = f"declare double @{reduce}(double, {kind})"
            call = f"call reassoc double @{reduce}(double -0.0, {kind} {term.name})"
            term = Register(listing, listing.assign(Depth.STEP, call), Depth.STEP)
        old, error = (listing.load(Depth.STEP, self._place(slot), self._points) for slot in (SUM, ERROR))
        new = old + term
        # Knuth's two-sum gives the rounding error of each addition, which would grow with the length of the series.
        added = new - old
        error = error + ((old - (new - added)) + (term - added))
        for slot, x in ((SUM, new), (ERROR, error)):
            listing.store(Depth.STEP, self._place(slot), x, self._points)

    def _set_aside(self, x: Any) -> Any:
        """A partial derivative, or if it has one for each of several turns, the name of an array of those."""
        if not isinstance(x, Register) or x.lanes == 1:
            return x
        array = f"{x.name}.lanes"
        allocation = f"{array} = alloca {type_of(x.lanes)}"
        if allocation not in self._listing.lines[Depth.FIXED]:
            self._listing.lines[Depth.FIXED].append(allocation)
            self._listing.store(Depth.STEP, array, x, x.lanes)
        return array

    def _chain(
        self,
        leaves: Mapping[Node, Leaf],
        pieces: list[Piece],
        partials: list[dict[tuple[int, ...], Any]],
        roots: list[Node],
        slots: list[int | str],
    ) -> str:
        """The loop that writes the derivatives of the `roots` to these `slots`, or adds them to the sum's."""
        listing, name, plan = self._listing, self._name, self._plan
        turn = f"%{name}.i"
        if self._together > 1:
            turn = listing.assign(Depth.STEP, f"add i64 {turn}, %{name}.lane")

        def in_this_turn(x: Any) -> Any:
            return (
                listing.load(Depth.STEP, listing.element(Depth.STEP, x, f"%{name}.lane")) if isinstance(x, str) else x
            )

        known: dict[Node, Derivatives] = dict.fromkeys(leaves, ())
        for x, leaf in leaves.items():
            if x.varies:
                parts = self._firsts if leaf.kind == "parameter" else self._parts
                known[x] = self._derivatives(self._slot_of(leaf, turn))[:parts]
        for piece, numbers in zip(pieces, partials, strict=True):
            factors = {key: in_this_turn(x) for key, x in numbers.items()}
            known[piece.result] = self._chain_rule(factors, [known[x] for x in piece.leaves])
        results = [known[x] for x in roots]
        summands: list[tuple[Any, Register]] = []
        carried = []
        if not slots:
            weight = listing.load(Depth.STEP, listing.element(Depth.STEP, "%weights", turn))
            summands = [(weight, x) for x in results[0]]
        if self._is_short:
            for part, summand in enumerate(summands):
                old = Register(listing, f"%{name}.sum{part}", Depth.INNER, DIRECTIONS)
                new = listing.apply("multiply_add", (*summand, old))
                sources = f"[zeroinitializer, %{name}], [{new.name}, %{name}.turn]"
                carried.append(f"{old.name} = phi {type_of(DIRECTIONS)} {sources}")
                summands[part] = 1, new
        text = self._taken(Depth.INNER)
        if not slots:
            sums = zip(summands, self._derivatives(SUM), strict=False)
            slots, results = [SUM], [tuple(self._dot([summand], old) for summand, old in sums)]
        for slot, derivatives in zip(slots, results, strict=True):
            for place, y in zip(self._places_of_derivatives(slot), (*derivatives, *[0.0] * self._parts), strict=False):
                listing.store(Depth.INNER, place, y, DIRECTIONS)
        return (_SHORT_CHAIN if self._is_short else _CHAIN).format(
            name=name,
            together=self._together,
            factors=self._taken(Depth.STEP),
            carried="\n".join(carried),
            derivatives=text,
            stores=self._taken(Depth.INNER),
            first=first_derivative(plan.slots),
            stride=plan.slots * self._parts * DIRECTIONS,
        )

    def _chain_rule(self, partials: Mapping[tuple[int, ...], Any], arguments: Sequence[Derivatives]) -> Derivatives:
        """f_u = sum f_i u_i, and f_uv = sum f_i uv_i + sum u_i (sum f_ij v_j)."""
        moving = {i: x for i, x in enumerate(arguments) if (i,) in partials and x}
        mixed = []
        for i, x in moving.items():
            pairs = (((min(i, j), max(i, j)), other[self._firsts - 1]) for j, other in moving.items())
            along_v = self._dot((partials[pair], v) for pair, v in pairs if pair in partials)
            if along_v is not None:
                mixed.append((along_v, x[0]))
        parts = []
        for part in range(self._parts):
            rotation = part - self._firsts
            curved = self._dot((self._rotated(v, rotation), u) for v, u in mixed) if rotation >= 0 else None
            parts.append(self._dot(((partials[i,], x[part]) for i, x in moving.items() if part < len(x)), curved))
        return tuple(x for x in parts if x is not None)

    def _rotated(self, x: Register, by: int) -> Register:
        """The vector whose lane i has the parameter i + `by`, modulo their number."""
        if not by:
            return x
        kind = type_of(DIRECTIONS)
        lanes = ", ".join(f"i32 {(i + by) % self._plan.parameters}" for i in range(DIRECTIONS))
        shuffle = f"shufflevector {kind} {x.name}, {kind} poison, {type_of(DIRECTIONS, 'i32')} <{lanes}>"
        return Register(self._listing, self._listing.assign(Depth.INNER, shuffle), Depth.INNER, DIRECTIONS)

    def _dot(self, pairs: Iterable[tuple[Any, Register]], total: Register | None = None) -> Register | None:
        """`total` plus the sum of some products, or None if there is nothing to add."""
        for factor, x in pairs:
            if not isinstance(factor, Register) and factor == 1:
                total = x if total is None else total + x
            else:
                total = factor * x if total is None else self._listing.apply("multiply_add", (factor, x, total))
        return total

    def _slot_of(self, leaf: Leaf, turn: str) -> int | str:
        """The slot of a leaf that moves with the parameters."""
        if not _has_rows(leaf):
            return FIRST_PARAMETER + leaf.place + (self._plan.parameters if leaf.kind == "sum" else 0)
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

    def _times(self, slot: int | str, size: int) -> int | str:
        return slot * size if isinstance(slot, int) else self._listing.assign(Depth.STEP, f"mul i64 {slot}, {size}")

    def _place(self, slot: int | str) -> str:
        """The pointer to a slot's value."""
        depth = Depth.FIXED if isinstance(slot, int) else Depth.STEP
        return self._listing.element(depth, "%memory", self._times(slot, self._points))

    def _places_of_derivatives(self, slot: int | str) -> list[Any]:
        element = partial(self._listing.element, Depth.INNER)
        first = element(element("%memory", f"%{self._name}.at"), self._times(slot, self._parts * DIRECTIONS))
        return [element(first, part * DIRECTIONS) for part in range(self._parts)]

    def _derivatives(self, slot: int | str) -> Derivatives:
        return tuple(self._listing.load(Depth.INNER, x, DIRECTIONS) for x in self._places_of_derivatives(slot))
