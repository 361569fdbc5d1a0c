"""A Scan that looks up its inputs at each step, as in ``x[t]``, becomes one that reads them as sequences.

Within the step, a lookup chooses among the whole table, and has a derivative for each of its elements.
Divisions of data go the same way: an expression multiplies by the reciprocal, which would make floor(49 / 49) zero.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import compress
from typing import TYPE_CHECKING

import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from mapfit.compat.pytensor import scan_layout, scan_with_body
from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.expression.node import Node
from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.graph.indexing import READS, indexing_of
from mapfit.graph.rewrite import copy_graph, once_per_node, open_wrapped, opened_step
from mapfit.graph.tracing.slots import Asking, Index

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer

DIVISIONS = (ps.TrueDiv, ps.IntDiv, ps.Mod)


def looked_up_first(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of a Scan's output, from the Scan without the lookups that no state affects, if it has any."""
    step = x.owner
    outputs = _by_moving_inputs(step)(tuple(map(tracer.folder.varies, step.inputs)))
    if outputs is None:
        return None
    tracer.folder.learn(outputs)
    return (yield outputs[x.index], index)


@once_per_node
def _by_moving_inputs(step: Apply) -> Callable[[tuple[bool, ...]], list[Variable] | None]:
    return cache(partial(_without_lookups, step.clone()))


def _without_lookups(step: Apply, moves: tuple[bool, ...]) -> list[Variable] | None:
    """`moves` says which of the Scan's inputs depend on the parameters."""
    layout = scan_layout(step.op)
    if layout.stops_early:  # the steps that are not taken may look beyond a table
        return None
    arguments, body = opened_step(step)
    inner_cut, outer_cut = len(arguments) - layout.n_constants, len(step.inputs) - layout.n_constants
    sequences, states = arguments[: layout.n_sequences], arguments[layout.n_sequences : inner_cut]
    moving = [*compress(sequences, moves[1:]), *compress(arguments[inner_cut:], moves[outer_cut:])]
    lookups = {x: x.type() for x in _lookups(body, sequences, states, moving)}
    if not lookups:
        return None
    n_steps = step.inputs[0]
    constants = dict(zip(arguments[inner_cut:], step.inputs[outer_cut:], strict=True))
    whole = {
        x: pt.specify_shape(outer[:n_steps], (None, *x.type.shape))
        for x, outer in zip(sequences, step.inputs[1:], strict=False)
    }
    given = {x: x.type() for x in constants} | {x: outer.type() for x, outer in whole.items()}
    tables = open_wrapped(
        vectorize_graph(list(lookups), given), {given[x]: outer for x, outer in (constants | whole).items()}
    )
    body = copy_graph(body, lookups)
    used = set(ancestors(body))
    constants = {x: outer for x, outer in constants.items() if x in used}
    inputs = [*lookups.values(), *sequences, *states, *constants]
    op = scan_with_body(step.op, inputs, body, len(constants))
    outer = [n_steps, *tables, *step.inputs[1:outer_cut], *constants.values()]
    return Apply(op, outer, [x.type() for x in step.outputs]).outputs


def _lookups(
    body: list[Variable], sequences: list[Variable], states: list[Variable], moving: list[Variable]
) -> list[Variable]:
    """The lookups and the divisions of data in a step, which no state affects and can be done for all steps at once."""
    changing = {*sequences, *states}
    in_turn = set(states)  # with all that follows from them, or whose shape may change from step to step
    moves = set(moving)
    found = []
    for step in toposort(body):
        if not moves.isdisjoint(step.inputs):
            moves.update(step.outputs)
        if changing.isdisjoint(step.inputs):
            continue
        changing.update(step.outputs)
        indexing = indexing_of(step.op, step.inputs) if isinstance(step.op, READS) else None
        is_indexed = indexing is not None and changing.isdisjoint(indexing.bounds)
        keeps_shape = is_indexed or isinstance(step.op, (Elemwise, DimShuffle, *PASS_THROUGH))
        if not (keeps_shape and in_turn.isdisjoint(step.inputs)):
            in_turn.update(step.outputs)
            continue
        is_lookup = indexing is not None and not changing.isdisjoint(indexing.keys.values())
        if is_lookup or (isinstance(scalar_op_of(step.op), DIVISIONS) and moves.isdisjoint(step.inputs)):
            found.append(step.out)
    read = set(ancestors(body, blockers=found))
    return [x for x in found if x in read]
