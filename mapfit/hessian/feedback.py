"""Whether a recurrence compounds some parameters, as ``s = b * s + x`` does b, and ``s = sin(s) + a`` does a.

Its later states are then high powers of them or worse, and it is not worth testing whether a row is concave in them.
"""

from enum import IntEnum
from functools import lru_cache

import numpy as np

from mapfit.graph.expression.node import Node, walk
from mapfit.graph.tracing.program import Address
from mapfit.hessian.ode import EquationStage
from mapfit.hessian.recurrence import Recurrence, Step
from mapfit.hessian.tape import Stage


class _Reads(IntEnum):
    """What an expression reads of the parameters in question, and of the states that they move."""

    NOTHING = 0
    PARAMETERS = 1
    STATES_LINEARLY = 2
    STATES_COMPOUNDED = 3


def compounds(stage: Stage, moving: np.ndarray) -> bool:
    """Whether a stage compounds the parameters in the mask `moving`. Only those that it reads directly count."""
    if not isinstance(stage, Recurrence | EquationStage):
        return False
    steps = stage if isinstance(stage, Recurrence) else stage.steps(stage.step, np.zeros(1), np.zeros(1))
    step, starts = steps.step, steps.starts.tolist()
    written = list(zip(step.outputs, starts[len(step.inputs) :], step.strides[len(step.inputs) :], strict=True))
    places: set[int] = set()
    for given, start, count in steps.copies:
        if isinstance(given, Address) and not given.source:
            places.update(start + i for i, moves in enumerate(moving[given.columns.ravel()[:count]].tolist()) if moves)
    moved, lagged = [], []
    for x, start in zip(step.inputs, starts, strict=False):
        if start in places:
            moved.append(x)
        if start < steps.size:
            lagged.append(
                (x, next(y for y, first, stride in written if first > start and not (first - start) % stride))
            )
    return _compounds(step, frozenset(moved), tuple(lagged))


@lru_cache(maxsize=256)
def _compounds(step: Step, moved: frozenset[Node], lagged: tuple[tuple[Node, Node], ...]) -> bool:
    """`moved` has the inputs that move at first, and `lagged` each earlier state with the output that it was."""
    states = dict(lagged)
    while True:
        reads = {x: _Reads.STATES_LINEARLY if x in states else _Reads.PARAMETERS for x in moved}
        for x in walk(step.outputs):
            if x not in reads:
                reads[x] = _combined(x, [reads[arg] for arg in x.args])
        reached = moved.union(x for x, output in lagged if reads[output])
        if reached == moved:
            return any(reads[output] == _Reads.STATES_COMPOUNDED for output in states.values())
        moved = reached


def _combined(x: Node, arguments: list[_Reads]) -> _Reads:
    most = max(arguments, default=_Reads.NOTHING)
    if most != _Reads.STATES_LINEARLY or x.op == "add" or (x.op == "switch" and not arguments[0]):
        return most
    is_a_multiple = x.op == "mul" and sum(arguments) == most and x.exponents[arguments.index(most)] == 1
    return most if is_a_multiple else _Reads.STATES_COMPOUNDED
