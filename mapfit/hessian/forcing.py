"""The times at which the steps of a differential equation must end, or one could pass over a short pulse unawares.

A step sees the slopes at six times. So they are cut into stretches in which no part that reads the time and no state
jumps, turns or comes to life. Each such event changes a watched quantity that is constant in between, and bisection
finds it. A part has no more events than its arguments show, so none hides between two times that look alike.
"""

import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from pytensor import scalar as ps

from mapfit.graph.backends.native import WhileLoop
from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import ZERO, Node, constant, data_slot, input_slot, walk
from mapfit.graph.expression.pieces import grafted
from mapfit.graph.expression.scalar_ops import is_one_of, is_step_function
from mapfit.graph.tracing.jumps import floor
from mapfit.graph.tracing.runge_kutta import INSIDE_A_STEP, System

# Beyond this argument an exponential, a sigmoid or the like has all but vanished or levelled off.
SATURATED = 30.0
# A part that would change by less than this share in the whole time is level. Its slope's sign may be rounding.
LEVEL = 1e-9
# A polynomial in the time is followed through all its turns up to this degree.
HIGHEST_DEGREE = 8
# Each break takes a step, and no mesh has more.
MOST_BREAKS = 100_000

_PERIODIC = (ps.Sin, ps.Cos, ps.Tan)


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


@lru_cache(maxsize=16)
def places_of(system: System) -> dict[int, tuple[float, float]]:
    """By position, each element of theta that is set against the time, and (m, c) such that m t + c puts it at t."""
    places: dict[int, tuple[float, float]] = {}
    for x in walk(system.slopes):
        offset, terms = a.terms_of(a.subtract(*x.args) if x.op in ("less", "less_equal") else x)
        weights = dict(terms)
        if system.time in weights and set(system.states).isdisjoint(walk([x])):
            for j, element in enumerate(system.theta):
                if element in weights:
                    places.setdefault(j, (-weights[system.time] / weights[element], -offset / weights[element]))
    return places


def _is_polynomial_step(x: Node, rate: Derivative) -> bool:
    """Whether `x` is a polynomial in the time if its arguments are."""
    if x.op == "mul":
        return all(rate(y) is ZERO or (k > 0 and k % 1 == 0) for y, k in zip(x.args, x.exponents, strict=True))
    return x.op in ("add", "input") or rate(x) is ZERO


def _watched(slopes: list[Node], time: Node, span: Node, states: tuple[Node, ...]) -> Iterator[Node]:
    """What changes at each event. `span` is the leaf for the length of the whole time."""
    rate = Derivative(time)

    def turns(x: Node) -> Iterator[Node]:
        if time in walk([rate(x)]):
            yield a.call("less", a.scale(a.call("abs", x), LEVEL), a.multiply(span, rate(x)))
        # The times at which all the derivatives of a polynomial have given signs are one stretch (Thom's lemma).
        if x.op == "add" and all(_is_polynomial_step(y, rate) for y in walk([x])):
            for _ in range(HIGHEST_DEGREE - 2):
                x = rate(x)
                if time in walk([rate(x)]):
                    yield a.call("less", rate(x), ZERO)

    of_states = set(states)
    for x in walk(slopes):
        if x in of_states or not of_states.isdisjoint(x.args):
            of_states.add(x)
            continue
        yield from turns(x)
        flowing = [arg for arg in x.args if rate(arg) is not ZERO]
        if x.op == "mul" and len(flowing) > 1:  # it may turn between each two zeros of its factors
            yield from (a.call("less", arg, ZERO) for arg in flowing)
        if not flowing or x.op in ("add", "mul", "switch"):
            continue
        if x.op in ("less", "less_equal", "equal"):
            gap = a.subtract(*x.args)
            yield a.call("less", *x.args) if x.op == "equal" else x
            yield from turns(gap)
        elif is_step_function(x):
            yield x
        elif is_one_of(x, _PERIODIC):
            yield floor(a.scale(x.args[0], 2 / math.pi))
        else:
            yield from (a.call("less", arg, constant(edge)) for arg in flowing for edge in (-SATURATED, 0, SATURATED))
