"""The times at which the steps of a differential equation must end, or one could pass over a short pulse unawares.

A step sees the slopes at six times. So they are cut into stretches in which no part that reads the time and no state
jumps, turns or comes to life. Each such event changes a watched quantity that is constant in between, and bisection
finds it. A part has no more events than its arguments show, so none hides between two times that look alike.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from pytensor import scalar as ps

from mapfit.graph.backends.native import WhileLoop
from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ZERO, Node, constant, data_slot, input_slot, node, walk
from mapfit.graph.expression.pieces import grafted
from mapfit.graph.expression.scalar_ops import STEP_FUNCTIONS
from mapfit.graph.tracing.runge_kutta import INSIDE_A_STEP, System

# Beyond this argument an exponential, a sigmoid or the like has all but vanished or levelled off.
SATURATED = 30.0
# A part that would change by less than this share in the whole time is level. Its slope's sign may be rounding.
LEVEL = 1e-9
# Each break takes a step, and no mesh has more.
MOST_BREAKS = 100_000

_PERIODIC = (ps.Sin, ps.Cos, ps.Tan)


def is_jump(x: Node) -> bool:
    """Whether a node's value changes only by jumps."""
    return x.boolean or x.op == "sign" or _is_one_of(x, STEP_FUNCTIONS)


def with_floors(slopes: list[Node]) -> list[Node]:
    """The same slopes, with remainders and rounding written by the floor, which shows their jumps."""
    new: dict[Node, Node] = {}
    for x in walk(slopes):
        if _is_one_of(x, (ps.Mod, ps.IntDiv)):
            top, bottom = a.substitute(x.args, new)
            quotient = _floor(a.divide(top, bottom))
            new[x] = a.subtract(top, a.multiply(bottom, quotient)) if _is_one_of(x, (ps.Mod,)) else quotient
        elif _is_one_of(x, (ps.RoundHalfToEven,)):
            (unrounded,) = a.substitute(x.args, new)
            upper = _floor(a.scale(unrounded, 1.0, 0.5))
            odd = a.subtract(upper, a.scale(_floor(a.scale(upper, 0.5)), 2.0))
            new[x] = a.subtract(upper, a.switch(a.equal(a.scale(upper, 1.0, -0.5), unrounded), odd, ZERO))
    return a.substitute(slopes, new)


def _is_one_of(x: Node, kinds: tuple[type, ...]) -> bool:
    return x.op == "scalar_op" and isinstance(x.scalar_op, kinds)


def _floor(x: Node) -> Node:
    return node("scalar_op", (x,), ps.floor)


class Forcing:
    """The parts of a system that read the time and no state. Raises NotImplementedError if one has no native form.

    `theta` has the positions of the parameters that move its breaks.
    """

    def __init__(self, system: System) -> None:
        time, span = input_slot(("time",), rows=False, finite=False), data_slot(0)
        slopes = grafted(system.slopes, {system.time: time})
        watched = tuple(dict.fromkeys(_watched(slopes, time, span, system.states)))
        read = set(walk(watched))
        self.theta = [j for j, x in enumerate(system.theta) if x in read]
        self._watch = generate((time, span, *(system.theta[j] for j in self.theta)), watched)
        self._loop = WhileLoop(self._bisect, 2) if watched else None

    def breaks(self, times: np.ndarray, theta: np.ndarray) -> np.ndarray | None:
        """The breaks among some `times`, in order and apart from those and from one another. None for too many."""
        if self._loop is None:
            return np.zeros(0)
        first, last = times.min(), times.max()
        memory = np.array([first + INSIDE_A_STEP * (last - first), last, 0.0, last, last - first, *theta[self.theta]])
        found = np.empty(MOST_BREAKS + 1)
        self._loop.run(memory, found)
        if memory[2] == MOST_BREAKS:
            return None
        found = found[: int(memory[2])]
        rounding = INSIDE_A_STEP / 2 * np.abs(found)
        given = np.sort(times)
        is_apart = given.searchsorted(found - rounding) == given.searchsorted(found + rounding, "right")
        return found[is_apart & (np.diff(found, prepend=first) > rounding)]

    def _bisect(self, memory: Any, found: Any) -> Any:
        """One turn of the loop, which says whether it goes on. The next break is after `low`, and not after `high`."""
        low, high, count, last, *fixed = (memory[i] for i in range(5 + len(self.theta)))
        middle = low + (high - low) / 2
        pairs = zip(self._watch(low, *fixed), self._watch(middle, *fixed), strict=True)
        differs = reduce(np.logical_or, ((x < y) | (y < x) for x, y in pairs))
        is_found = np.logical_not((low < middle) & (middle < high))
        found[count] = high
        memory[0] = low = np.where(is_found, high, np.where(differs, low, middle))
        memory[1] = np.where(is_found, last, np.where(differs, middle, high))
        memory[2] = count = count + is_found
        return (low < last) & (count < MOST_BREAKS)


@lru_cache(maxsize=16)
def forcing_of(system: System) -> Forcing:
    """The forcing, which keeps its machine code."""
    return Forcing(system)


def with_moving_steps(system: System) -> System:
    """The system whose steps begin and end at a jump in the time wherever the parameters move that.

    Without it, the derivatives would miss the effect of a lag or of the length of an infusion.
    """
    time = input_slot(("time",), rows=False, finite=False)
    rate = Derivative(time)
    jumps = []
    for jump in walk(system.slopes):
        if is_jump(jump) and jump.op not in ("and", "or", "not") and set(system.states).isdisjoint(walk([jump])):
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
    gap = a.subtract(*jump.args) if jump.boolean else jump.args[0]
    if jump.op == "scalar_op":
        gap = a.subtract(gap, _floor(a.scale(gap, 1.0, 0.5)))
    rate = Derivative(time)
    way = a.negate(a.divide(gap, rate(gap)))
    return way if rate(rate(gap)) is ZERO else a.add(way, *grafted([way], {time: a.add(time, way)}))


def _watched(slopes: list[Node], time: Node, span: Node, states: tuple[Node, ...]) -> Iterator[Node]:
    """What changes at each event. `span` is the leaf for the length of the whole time."""
    rate = Derivative(time)

    def turns(x: Node) -> Iterator[Node]:
        if time in walk([rate(x)]):
            yield a.call("less", a.scale(a.call("abs", x), LEVEL), a.multiply(span, rate(x)))

    of_states = set(states)
    for x in walk(slopes):
        if x in of_states or not of_states.isdisjoint(x.args):
            of_states.add(x)
            continue
        yield from turns(x)
        flowing = [arg for arg in x.args if rate(arg) is not ZERO]
        if not flowing or x.op in ("add", "mul", "switch"):
            continue
        if x.op in ("less", "less_equal", "equal"):
            gap = a.subtract(*x.args)
            yield a.call("less", *x.args) if x.op == "equal" else x
            yield from turns(gap)
        elif is_jump(x):
            yield x
        elif _is_one_of(x, _PERIODIC):
            yield _floor(a.scale(x.args[0], 2 / math.pi))
        else:
            yield from (a.call("less", arg, constant(edge)) for arg in flowing for edge in (-SATURATED, 0, SATURATED))
