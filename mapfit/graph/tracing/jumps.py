"""The jumps in the slopes of a differential equation, and steps that have the derivatives of when those come.

A plain step has none of those, and so would miss the whole effect of a lag or of a threshold.
"""

from dataclasses import replace

from pytensor import scalar as ps

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ONE, ZERO, Node, input_slot, node, walk
from mapfit.graph.expression.pieces import grafted
from mapfit.graph.expression.scalar_ops import is_one_of, is_step_function
from mapfit.graph.tracing.runge_kutta import INSIDE_A_STEP, System, Vector


def with_jumps_shown(slopes: list[Node], states: tuple[Node, ...]) -> list[Node]:
    """The same slopes, with remainders and rounding written by the floor, and the size of a state by its sign."""
    new: dict[Node, Node] = {}
    for x in walk(slopes):
        if is_one_of(x, (ps.Mod, ps.IntDiv)):
            top, bottom = a.substitute(x.args, new)
            quotient = floor(a.divide(top, bottom))
            new[x] = a.subtract(top, a.multiply(bottom, quotient)) if is_one_of(x, (ps.Mod,)) else quotient
        elif is_one_of(x, (ps.RoundHalfToEven,)):
            (unrounded,) = a.substitute(x.args, new)
            upper = floor(a.scale(unrounded, 1.0, 0.5))
            odd = a.subtract(upper, a.scale(floor(a.scale(upper, 0.5)), 2.0))
            new[x] = a.subtract(upper, a.switch(a.equal(a.scale(upper, 1.0, -0.5), unrounded), odd, ZERO))
        elif x.op == "abs" and not set(states).isdisjoint(walk([x])):
            (signed,) = a.substitute(x.args, new)
            new[x] = a.switch(a.less(signed, ZERO), a.negate(signed), signed)
    return a.substitute(slopes, new)


def floor(x: Node) -> Node:
    """The greatest whole number that is not above `x`."""
    return node("scalar_op", (x,), ps.floor)


def with_moving_steps(system: System) -> System:
    """The system whose steps begin and end at a jump in the time wherever the parameters move that."""
    time = input_slot(("time",), rows=False, finite=False)
    rate = Derivative(time)
    jumps = []
    for jump in walk(system.slopes):
        if _has_a_gap(jump) and set(system.states).isdisjoint(walk([jump])):
            (in_time,) = grafted([jump], {system.time: time})
            if any(rate(arg) is not ZERO for arg in in_time.args):
                jumps.append((jump, _way_to(in_time, time) if jump.varies else ZERO))
    if all(way is ZERO for _, way in jumps):
        return system

    def shift(end: Node) -> Node:
        rounding = a.scale(a.add(a.call("abs", system.time), a.call("abs", system.length)), INSIDE_A_STEP)
        result = ZERO
        for jump, way in reversed(jumps):  # one that only follows a jump in its own argument has no say
            before, after = (grafted([jump], {system.time: a.add(end, a.scale(rounding, side))})[0] for side in (-1, 1))
            result = a.switch(a.call("equal", before, after), result, grafted([way], {time: end})[0])
        return result

    shifts = shift(system.time), shift(a.add(system.time, system.length))
    return replace(system, jumps=tuple(jump for jump, _ in jumps), shifts=shifts)


def _way_to(jump: Node, time: Node) -> Node:
    """The way from the time to a jump that is at it. Two of Newton's steps give its second derivatives exactly."""
    gap = _gap(jump)
    rate = Derivative(time)
    way = a.negate(a.divide(gap, rate(gap)))
    return way if rate(rate(gap)) is ZERO else a.add(way, *grafted([way], {time: a.add(time, way)}))


def across_jumps(system: System, ends: Vector, errors: Vector) -> tuple[Vector, Vector]:
    """The `ends` of a step and their `errors`, or where its states pass a jump, those of a step that stops there.

    That one follows a parabola to the jump and another from it, so it has the first and second derivatives of the time
    at which the jump comes. Its error is its distance from the plain step, which keeps it short.
    """
    states, length = system.states, system.length
    time = input_slot(("time",), rows=False, finite=False)
    slopes = grafted(system.slopes, {system.time: time})
    rate = Derivative({time: ONE, **dict(zip(states, slopes, strict=True))})
    jumps = [x for x in walk(slopes) if _has_a_gap(x) and not set(states).isdisjoint(walk([x]))]
    jumps = [x for x in jumps if rate(_gap(x)) is not ZERO]
    if not jumps:
        return ends, errors
    at_the_end = {time: a.add(time, length), **dict(zip(states, ends, strict=True))}
    later = dict(zip(jumps, grafted(jumps, at_the_end), strict=True))
    way, crosses = ZERO, a.FALSE
    for jump in reversed(jumps):
        gap = _gap(jump)
        is_level = a.call("equal", rate(gap), ZERO)
        speed = a.switch(is_level, ONE, rate(gap))
        straight = a.negate(a.divide(gap, speed))
        bent = a.subtract(straight, a.divide(a.multiply(rate(rate(gap)), straight, straight), a.scale(speed, 2.0)))
        is_near = a.call("less", a.call("abs", bent), a.scale(a.call("abs", length), 2.0))
        is_met = a.connect("and", a.invert(a.call("equal", jump, later[jump])), a.invert(is_level), is_near)
        way, crosses = a.switch(is_met, bent, way), a.connect("or", is_met, crosses)

    def parabolas(span: Node) -> Vector:
        return [a.add(y, a.multiply(span, a.add(f, a.multiply(a.scale(span, 0.5), rate(f))))) for y, f in pairs]

    pairs = list(zip(states, slopes, strict=True))
    rest = input_slot(("rest",), rows=False, finite=False)
    beyond = {time: a.add(time, way), rest: a.subtract(length, way), **dict(zip(states, parabolas(way), strict=True))}
    stopped = grafted(parabolas(rest), beyond | later)
    results = [a.switch(crosses, new, old) for new, old in zip(stopped, ends, strict=True)]
    distances = map(a.subtract, stopped, ends)
    errors = [a.switch(crosses, new, old) for new, old in zip(distances, errors, strict=True)]
    return grafted(results, {time: system.time}), grafted(errors, {time: system.time})


def _has_a_gap(x: Node) -> bool:
    return is_step_function(x) and x.op not in ("and", "or", "not")


def _gap(jump: Node) -> Node:
    """What passes through zero at a jump."""
    gap = a.subtract(*jump.args) if jump.boolean else jump.args[0]
    return a.subtract(gap, floor(a.scale(gap, 1.0, 0.5))) if jump.op == "scalar_op" else gap
