"""Puts recorded values in order, and writes one loop for each run of elementwise arithmetic among them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from mapfit.compat.llvm import machine_code
from mapfit.compat.strided_loops import StridedLoop
from mapfit.graph.backends.recording import Call, Called, Constant, Elementwise, Value, View
from mapfit.graph.backends.registers import Depth, Listing, Register

# A loop takes this many elements at a time, so it may run on past the end of an array by one fewer.
LANES = 4

_LOOP = """
define i32 @NAME(ptr %context, ptr %data, ptr %dimensions, ptr %strides, ptr %auxiliary) {{
entry:
%count = load i64, ptr %dimensions
{fixed}
br label %body
body:
%i = phi i64 [0, %entry], [%next, %body]
{body}
%next = add i64 %i, {lanes}
%more = icmp slt i64 %next, %count
br i1 %more, label %body, label %done
done:
ret i32 0
}}
"""


class Step(NamedTuple):
    """The `calls` that compute the values `written`. They may read as far as `LANES` past an end if `overruns`."""

    written: Sequence[Value]
    calls: Sequence[Call]
    overruns: bool = False


def steps_for(results: Sequence[Value]) -> list[Step]:
    """The steps that compute `results`, in order."""
    values = _ancestors(results)
    # A value's level is the number of steps that must come one after another before it.
    levels: dict[Value, int] = {}
    stored = set(results)
    for value in values:
        levels[value] = max((levels[arg] + (not _same_step(value, arg)) for arg in value.args), default=0)
    groups: dict[tuple[int, int, int], list[Value]] = defaultdict(list)
    for value in values:
        stored.update(arg for arg in value.args if levels[arg] < levels[value] or isinstance(value, View))
        if isinstance(value, Elementwise):
            groups[levels[value], value.size, 0].append(value)
        elif isinstance(value, Called):
            groups[levels[value], -1, value.number].append(value)
    ordered = [groups[key] for key in sorted(groups)]

    declarations: dict[str, str] = {}
    names: dict[str, str] = {}
    loops: dict[Value, tuple[str, list[Value], list[Value]]] = {}
    for group in ordered:
        if isinstance(group[0], Elementwise):
            source, read, written = _loop(group, stored, declarations)
            loops[group[0]] = (names.setdefault(source, f"loop{len(names)}"), read, written)
    functions = [source.replace("NAME", name) for source, name in names.items()]
    engine = machine_code("\n".join([*functions, *declarations.values()]))

    steps = []
    for first, *_ in ordered:
        if isinstance(first, Called):
            steps.append(Step([first], first.calls))
        else:
            name, read, written = loops[first]
            loop = StridedLoop(engine.get_function_address(name), owner=engine)
            steps.append(Step(written, [Call(loop, [*read, *written], [first.size])], overruns=True))
    return steps


def base_of(value: Value) -> Value:
    """The value in whose array this one lies."""
    return value.args[0] if isinstance(value, View) else value


def _ancestors(results: Sequence[Value]) -> list[Value]:
    found = set(results)
    stack = list(results)
    while stack:
        new = set(stack.pop().args) - found
        found |= new
        stack += new
    return sorted(found, key=lambda value: value.number)


def _same_step(value: Value, arg: Value) -> bool:
    if isinstance(value, View):
        return True
    return isinstance(value, Elementwise) and isinstance(arg, Elementwise) and value.size == arg.size


def _loop(group: list[Value], stored: set[Value], declarations: dict[str, str]) -> tuple[str, list[Value], list[Value]]:
    """The source of the loop for values of one size, and the arrays that it takes: those it reads, then the others.

    Neither sizes nor constants are in the source, so other data and other models can share its machine code.
    """
    listing = Listing()
    registers: dict[object, Register] = {}
    read: list[Value] = []

    def element(array: int) -> str:
        return listing.element(Depth.STEP, listing.array(array), "%i")

    def register(value: Value) -> Register:
        key = value.array.tobytes() if isinstance(value, Constant) and value.size == 1 else value
        if key in registers:
            return registers[key]
        if value.size == 1:
            registers[key] = listing.load(Depth.FIXED, listing.array(len(read)))
        else:
            registers[key] = listing.load(Depth.STEP, element(len(read)), LANES)
        read.append(value)
        return registers[key]

    for value in group:
        assert isinstance(value, Elementwise)
        registers[value] = listing.apply(value.function, tuple(map(register, value.args)))
    written = [value for value in group if value in stored]
    for array, value in enumerate(written, start=len(read)):
        listing.store(Depth.STEP, element(array), registers[value], LANES)
    declarations.update(listing.declarations)
    fixed, body = ("\n".join(listing.lines[depth]) for depth in (Depth.FIXED, Depth.STEP))
    return _LOOP.format(fixed=fixed, body=body, lanes=LANES), read, written
