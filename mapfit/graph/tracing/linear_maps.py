"""Products with a matrix of data, which become the linear inputs of a row."""

import math
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from scipy import sparse

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ONE, Node
from mapfit.graph.tracing.program import Address
from mapfit.graph.tracing.slots import SHORT_AXIS, SHORT_SCALAR_AXIS, Index, Positions, Rule, take

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer

# A longer cumulative sum is cheaper as an operation of its own than as a matrix.
LARGEST_TRIANGLE = 1_000_000


def matmul(tracer: "RowTracer", step: Apply, index: Index) -> Rule:
    (left, right), (*batch, row, column) = step.inputs, index
    length = tracer.folder.shapes[left][-1]
    fixed = next((x for x in step.inputs if not tracer.folder.varies(x)), None)
    moving = right if fixed is left else left
    if fixed is not None and length and (_scaled_parameters(tracer, moving) or length > SHORT_SCALAR_AXIS):

        def line(x: Variable, array: np.ndarray) -> np.ndarray:
            return take(array, (*batch, row)) if x is left else take(array.mT, (*batch, column))

        address, factor = yield from _factored(tracer, moving)
        weights = line(fixed, tracer.folder.values[fixed])
        return a.multiply(factor, tracer.slots.weighted_sum(address.source, line(moving, address.columns), weights))
    if length > SHORT_AXIS:
        return None
    terms = []
    for k in range(length):
        factors = (yield left, (*batch, row, k)), (yield right, (*batch, k, column))
        terms.append(a.multiply(*map(a.number, factors)))
    return a.add(*terms)


def sparse_product(tracer: "RowTracer", step: Apply, index: Index) -> Rule:
    row, *column = index
    if not isinstance(row, Positions) or any(isinstance(i, Positions) for i in column):
        return None
    address, factor = yield from _factored(tracer, step.inputs[1])
    matrix = sparse.csr_array(tracer.folder.values[step.inputs[0]])[row.array]
    return a.multiply(factor, tracer.slots.sparse_sum(address.source, take(address.columns.T, tuple(column)), matrix))


def running_total(tracer: "RowTracer", step: Apply, index: Index) -> Node | None:
    """A cumulative sum of a vector is a triangular matrix times it."""
    shape = tracer.folder.shapes[step.inputs[0]]
    if step.op.mode != "add" or len(shape) != 1 or tracer.slots.size * shape[0] > LARGEST_TRIANGLE:
        return None
    address, positions = tracer.stages.address(step.inputs[0]), np.arange(shape[0])
    return tracer.slots.weighted_sum(
        address.source, address.columns, 1.0 * (positions <= take(positions, index)[..., None])
    )


def _scaled_parameters(tracer: "RowTracer", x: Variable) -> tuple[np.ndarray, list[Variable]] | None:
    """If `x` is some parameters times scalars: their columns, and the scalars."""
    folder, step = tracer.folder, x.owner
    if x in folder.columns:
        return folder.columns[x], []
    if step is None or not folder.varies(x):
        return None
    if folder.moved_inputs(step) == 1 and (inner := _scaled_parameters(tracer, step.inputs[0])):
        return folder.run(step, [inner[0]])[x.index], inner[1]
    scalars = [part for part in step.inputs if math.prod(folder.shapes[part]) == 1]
    if type(getattr(step.op, "scalar_op", None)).__name__ == "Mul" and len(scalars) == len(step.inputs) - 1:
        inner = _scaled_parameters(tracer, next(part for part in step.inputs if part not in scalars))
        return inner and (inner[0], inner[1] + scalars)
    return None


def _factored(tracer: "RowTracer", x: Variable) -> Generator[Any, Node, tuple[Address, Node]]:
    """`x` as stored elements times a scalar, so that ``Z @ (scale * z)`` stays linear in z."""
    if (found := _scaled_parameters(tracer, x)) is None:
        return tracer.stages.address(x), ONE
    factors = []
    for scalar in found[1]:
        factors.append(a.number((yield scalar, (0,) * scalar.ndim)))
    return Address(0, found[0]), a.multiply(*factors)
