"""Tracing rules for indexing, joining and updating, which only change which element is asked for."""

import math
from typing import TYPE_CHECKING

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import ZERO, Node
from mapfit.graph.tracing.folding import blank
from mapfit.graph.tracing.slots import Asking, Index, take

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer


def transposed(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node]:
    """An element of a DimShuffle, which reorders axes, and adds and drops those of length one."""
    (original,) = x.owner.inputs
    picked = dict(zip(x.owner.op.new_order, index, strict=True))
    return (yield original, tuple(picked.get(axis, 0) for axis in range(original.ndim)))


def rearranged(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of any rearrangement. The Op is run on its inputs' coordinates, to see where that came from."""
    step = x.owner
    count = tracer.folder.moved_inputs(step)
    if not count:
        return None
    shapes = [tracer.folder.shapes[part] for part in step.inputs[:count]]

    def follow(labels: list) -> np.ndarray:
        grids = [blank(shape, label) for shape, label in zip(shapes, labels, strict=True)]
        return take(tracer.folder.run(step, grids)[x.index], index).astype(np.intp, copy=False)

    def coordinate(shape: tuple[int, ...], axis: int) -> np.ndarray | int:
        return np.arange(shape[axis]).reshape(-1, *[1] * (-axis - 1)) if len(shape) >= -axis else 0

    origin = follow(list(range(count))) if count > 1 else np.zeros((), np.intp)
    present = np.flatnonzero(np.bincount(origin.ravel()))
    direct = [part for part in present if step.inputs[part] in tracer.folder.columns]
    choices = []
    if len(direct) > 1:  # parameters that were declared one by one are read together
        here = np.isin(origin, direct)
        columns = follow([tracer.folder.columns.get(part, 0) for part in step.inputs[:count]])
        choices.append((here, tracer.parameters(np.where(here, columns, columns[here][0]))))
        present = np.setdiff1d(present, direct)
    axes = range(-max(map(len, shapes)), 0)
    coordinates = [follow([coordinate(shape, axis) for shape in shapes]) for axis in axes]
    for part in present:
        # Rows that come from another input ask for any valid element, and the switch ignores it.
        inner = [np.minimum(c, n - 1) for c, n in zip(coordinates[::-1], shapes[part][::-1], strict=False)]
        choices.append((origin == part, (yield step.inputs[part], tuple(map(tracer.slots.positions, inner[::-1])))))
    while len(choices) > 1:  # a balanced tree, so that the depth stays small
        (first, left), (second, right), *choices = choices
        choices.append((first | second, a.switch(tracer.slots.column(second), right, left)))
    return choices[0][1]


def updated(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of a tensor of which part is set or incremented, if that part is fixed and has no element twice."""
    step = x.owner
    base, increment, *indices = step.inputs
    if any(map(tracer.folder.varies, indices)):
        return None
    if step.op.set_instead_of_inc:
        return (yield from rearranged(tracer, x, index))
    shape, added = tracer.folder.shapes[base], tracer.folder.shapes[increment]
    hits = tracer.folder.run(step, [np.zeros(shape), blank(added, 1.0)])[0]
    if hits.max() > 1:
        return None
    numbered = np.arange(1.0, math.prod(added) + 1).reshape(added)
    origin = take(tracer.folder.run(step, [np.zeros(shape), numbered])[0], index).astype(np.intp)
    inner = np.unravel_index(np.maximum(origin - 1, 0), added) if added else ()
    extra = yield increment, tuple(map(tracer.slots.positions, inner))
    extra = a.switch(tracer.slots.column(origin > 0), a.number(extra), ZERO)
    return keeping_domain(a.add, a.number((yield base, index)), extra)
