"""One native loop for the steps of a recurrence and the rows that read its states, which returns only their sum.

Each row runs as soon as its states are known, so these need only a short ring of cells, and the processor works on the
row while it waits for the next step. Derivatives go forwards beside each value, as a hyper-dual number
(f, f_u, f_v, f_uv) for two directions u and v (Fike and Alonso 2011, AIAA paper 2011-886). Each lane of a vector has
its own pair of directions, so the code does not grow with their number. Without derivatives, each can have a point.
"""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from mapfit.compat.llvm import machine_code
from mapfit.graph.backends.base import Compiled
from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.registers import Depth, Listing, Register, type_of
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ZERO, Node, input_slot

# The widest vectors that processors have. LLVM splits them for one that has narrower.
LANES = 8
# A cell has a vector for each part of a hyper-dual number. The results are such a cell, and the sum's rounding error.
PARTS = 4
RESULTS = PARTS + 1

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
_FUNCTION = """
define void @loop(ptr %data, ptr %weights, ptr %point, ptr %results) {{
entry:
%ring = alloca [{ring} x double], align 64
{fixed}
%n_steps = load i64, ptr {schedule}
br label %time
time:
%t = phi i64 [0, %entry], [%next_t, %step]
%first = phi i64 [0, %entry], [%end, %step]
{before}
%next_t = add i64 %t, 1
%place = getelementptr i64, ptr {schedule}, i64 %next_t
%end = load i64, ptr %place
%any_rows = icmp slt i64 %first, %end
br i1 %any_rows, label %row, label %summed
row:
%i = phi i64 [%first, %time], [%next_i, %row]
{within}
{inner}
%next_i = add i64 %i, 1
%more_rows = icmp slt i64 %next_i, %end
br i1 %more_rows, label %row, label %summed
summed:
{after}
%more_steps = icmp slt i64 %t, %n_steps
br i1 %more_steps, label %step, label %done
step:
{step}
br label %time
done:
{done}
ret void
}}
{declarations}
"""

# What the lanes hold: nothing, as there is one value; a point each; or a pair of directions each.
type Mode = Literal["value", "points", "directions"]
# A value, then its derivatives along u and v if it moves, and then along both if it is not linear.
type Dual = tuple[Any, ...]


class Leaf(NamedTuple):
    """What a formula reads, by its `kind`:

    - "parameter": the element `place` of the point
    - "number": the only element of the array `place`
    - "column": the element of that array for the present step or row
    - "state": in a row, the cell whose number is such an element
    - "lag": at step t, the cell ``place + t * width``, where each step writes `width` cells
    """

    kind: Literal["parameter", "number", "column", "state", "lag"]
    place: int


class Formula(NamedTuple):
    """`outputs` as expressions of `inputs`, which have the values of `arguments`. An argument has one output."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    arguments: "tuple[Formula | Leaf, ...]"


type Term = Formula | Leaf


class Plan(NamedTuple):
    """Some cells have `initial` values. Step t writes from the cell ``written + t * width``, and each `row` is summed.

    Cells are numbered modulo `cells`, a power of two. Array 0 is the schedule, of int64: the number of steps, and then
    for t from zero to that number, how many of the rows can run after t steps.
    """

    initial: tuple[tuple[int, Term], ...]
    step: Formula
    written: int
    row: Term
    cells: int


@lru_cache(maxsize=64)
def compiled(plan: Plan, mode: Mode) -> Callable[[Any, int, int, int], None] | None:
    """The loop, or None if a formula has no native form. It takes pointers to the arrays, and three addresses.

    The first is of the rows' weights. The point has the shape (parameters, 3, LANES): values, u and v. The results have
    the shape (RESULTS, LANES). A value that is the same in all lanes is only in the first.
    """
    try:
        with np.errstate(all="ignore"):
            engine = machine_code(_Writer(plan, mode).source())
    except NotImplementedError:
        return None
    function: Any = _SIGNATURE(engine.get_function_address("loop"))
    function.owner = engine
    return function


@lru_cache(maxsize=256)
def _on_duals(
    inputs: tuple[Node, ...], outputs: tuple[Node, ...], lengths: tuple[int, ...]
) -> tuple[Compiled, list[int]]:
    """The kernel from the parts of each input, of which it has so many, to those of each output; and their numbers."""
    leaves: list[Node] = []
    along_u, along_v = {}, {}
    for i, (x, length) in enumerate(zip(inputs, lengths, strict=True)):
        parts = [input_slot(("dual", i, part), rows=True, finite=False) for part in range(1, length)]
        leaves += [x, *parts]
        if parts:
            along_u[x], along_v[x] = parts[:2]
        if length == PARTS:
            along_v[parts[0]] = parts[2]
    in_u, in_v = Derivative(along_u), Derivative(along_v)
    results = []
    for y in outputs:
        dual = (y, in_u(y), in_v(y), in_v(in_u(y))) if along_u else (y, ZERO)
        results.append(dual[:1] if dual[1] is ZERO else dual[:3] if dual[3] is ZERO else dual)
    return generate(tuple(leaves), tuple(part for dual in results for part in dual)), list(map(len, results))


class _Writer:
    """Writes the source of one loop."""

    def __init__(self, plan: Plan, mode: Mode) -> None:
        self._plan = plan
        self._listing = Listing()
        self._lanes = {"value": [1], "points": [LANES], "directions": [1, LANES, LANES, LANES]}[mode]

    def source(self) -> str:
        plan, listing = self._plan, self._listing
        for cell, term in plan.initial:
            self._store(Depth.FIXED, cell, self._dual(term, Depth.FIXED))
        for j, dual in enumerate(self._outputs(plan.step, Depth.STEP)):
            self._store(Depth.STEP, self._at_this_step(plan.written + j), dual)
        sums = self._sums(self._dual(plan.row, Depth.INNER))
        schedule = listing.array(0)
        return _FUNCTION.format(
            ring=plan.cells * PARTS * LANES,
            schedule=schedule,
            declarations="\n".join(listing.declarations.values()),
            **{depth.name.lower(): "\n".join(lines) for depth, lines in listing.lines.items()},
            **{block: "\n".join(lines) for block, lines in sums.items()},
        )

    def _sums(self, row: Dual) -> dict[str, list[str]]:
        """Add the weighted row to the sums, and return the lines that carry those from block to block."""
        listing = self._listing
        weight = listing.load(Depth.INNER, listing.element(Depth.INNER, "%weights", "%i"))
        lanes = dict(enumerate(self._lanes)) | {PARTS: self._lanes[0]}
        old = {part: Register(listing, f"%within{part}", Depth.INNER, width) for part, width in lanes.items()}
        new = old | {part: old[part] + weight * x for part, x in enumerate(row)}
        # Knuth's two-sum gives the rounding error of each addition, which would grow with the length of the series.
        added = new[0] - old[0]
        new[PARTS] = old[PARTS] + ((old[0] - (new[0] - added)) + (weight * row[0] - added))
        blocks: dict[str, list[str]] = {"before": [], "within": [], "after": [], "done": []}
        for part, width in lanes.items():
            kind, name = type_of(width), new[part].name
            result = listing.element(Depth.FIXED, "%results", part * LANES)
            blocks["before"].append(f"%before{part} = phi {kind} [zeroinitializer, %entry], [%after{part}, %step]")
            for block in ("within", "after"):
                blocks[block].append(f"%{block}{part} = phi {kind} [%before{part}, %time], [{name}, %row]")
            blocks["done"].append(f"store {kind} %after{part}, ptr {result}, align 8")
        return blocks

    def _outputs(self, formula: Formula, depth: Depth) -> list[Dual]:
        arguments = [self._dual(term, depth) for term in formula.arguments]
        kernel, lengths = _on_duals(formula.inputs, formula.outputs, tuple(map(len, arguments)))
        parts = iter(kernel(*(part for dual in arguments for part in dual)))
        return [tuple(next(parts) for _ in range(length)) for length in lengths]

    def _dual(self, term: Term, depth: Depth) -> Dual:
        listing = self._listing
        if isinstance(term, Formula):
            return self._outputs(term, depth)[0]
        if term.kind == "parameter":
            first = listing.element(Depth.FIXED, "%point", term.place * 3 * LANES)
            return self._load(Depth.FIXED, first)[:3]
        if term.kind == "number":
            return (listing.load(Depth.FIXED, listing.array(term.place)),)
        if term.kind == "lag":
            return self._load(depth, self._cell(depth, self._at_this_step(term.place)))
        pointer = listing.element(depth, listing.array(term.place), "%t" if depth is Depth.STEP else "%i")
        if term.kind == "column":
            return (listing.load(depth, pointer),)
        return self._load(depth, self._cell(depth, listing.assign(depth, f"load i64, ptr {pointer}")))

    def _at_this_step(self, first: int) -> str:
        offset = self._listing.assign(Depth.STEP, f"mul i64 %t, {len(self._plan.step.outputs)}")
        return self._listing.assign(Depth.STEP, f"add i64 {offset}, {first}")

    def _cell(self, depth: Depth, number: int | str) -> str:
        listing = self._listing
        within = listing.assign(depth, f"and i64 {number}, {self._plan.cells - 1}")
        return listing.element(depth, "%ring", listing.assign(depth, f"mul i64 {within}, {PARTS * LANES}"))

    def _load(self, depth: Depth, first: str) -> Dual:
        listing = self._listing
        places = (listing.element(depth, first, part * LANES) for part in range(PARTS))
        return tuple(listing.load(depth, place, lanes) for place, lanes in zip(places, self._lanes, strict=False))

    def _store(self, depth: Depth, cell: int | str, dual: Dual) -> None:
        listing, first = self._listing, self._cell(depth, cell)
        for part, lanes in enumerate(self._lanes):
            value = dual[part] if part < len(dual) else 0.0
            listing.store(depth, listing.element(depth, first, part * LANES), value, lanes)
