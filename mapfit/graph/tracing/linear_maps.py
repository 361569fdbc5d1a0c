"""Tracing rules for products with a matrix of data, which become the linear inputs of a row."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.scalar import Mul
from pytensor.tensor.elemwise import Elemwise
from scipy import sparse

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import ONE, Node
from mapfit.graph.rewrite import once_per_node
from mapfit.graph.tracing.program import Address
from mapfit.graph.tracing.slots import FEW_TERMS, SHORT_AXIS, SHORT_SCALAR_AXIS, Asking, Index, Positions, take
from mapfit.graph.tracing.underflow import may_underflow

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer

# A longer cumulative sum is cheaper as an operation of its own than as a matrix.
LARGEST_TRIANGLE = 1_000_000


def matmul(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of a matrix product: one linear input if a side is data, or else a short sum written out."""
    left, right = x.owner.inputs
    *batch, row, column = index
    length = tracer.folder.shapes[left][-1]
    fixed = next((side for side in (left, right) if not tracer.folder.varies(side)), None)
    moving = right if fixed is left else left
    if fixed is not None and length > FEW_TERMS and _is_a_weighted_likelihood(tracer, fixed, moving, length):
        tracer.folder.learn([_as_sum(x.owner)])
        return (yield _as_sum(x.owner), index)
    if fixed is not None and length and (_scaled_parameters(tracer, moving) or length > SHORT_SCALAR_AXIS):

        def line(side: Variable, array: np.ndarray) -> np.ndarray:
            return take(array, (*batch, row)) if side is left else take(array.mT, (*batch, column))

        shared = None if _scaled_parameters(tracer, moving) else tracer.computed_once(x, index, moving, length)
        if shared is not None:
            return shared
        address, factor = yield from _factored(tracer, moving)
        total = tracer.design(fixed, partial(line, fixed), address.source, line(moving, address.columns))
        return keeping_domain(a.multiply, factor, total)
    if length > FEW_TERMS:
        # As an operation of its own, a product would cost a pass for each element of a vector of parameters.
        has_coefficients = 1 in tracer.folder.shapes[x][-2:] and any(
            map(partial(_scaled_parameters, tracer), (left, right))
        )
        if length > SHORT_AXIS and not has_coefficients:
            return None
        tracer.folder.learn([_as_sum(x.owner)])
        return (yield _as_sum(x.owner), index)
    terms = []
    for k in range(length):
        factors = (yield left, (*batch, row, k)), (yield right, (*batch, k, column))
        terms.append(keeping_domain(a.multiply, *map(a.number, factors)))
    return keeping_domain(a.add, *terms)


def _is_a_weighted_likelihood(tracer: "RowTracer", fixed: Variable, moving: Variable, length: int) -> bool:
    """Whether `fixed` is one vector of positive weights, for terms that `may_underflow`."""
    if math.prod(tracer.folder.shapes[fixed]) != length or _scaled_parameters(tracer, moving):
        return False
    return bool((tracer.folder.values[fixed] > 0).all()) and may_underflow(tracer, moving)


@once_per_node
def _as_sum(step: Apply) -> Variable:
    left, right = step.inputs
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def sparse_product(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of the product of a sparse matrix of data and a dense vector or matrix, as one linear input."""
    left, right = x.owner.inputs
    values = tracer.folder.values
    transposed = not sparse.issparse(values.get(left))  # then the element is that of right' left'
    fixed, moving = (right, left) if transposed else (left, right)
    if not sparse.issparse(values.get(fixed)):
        return None
    row, *column = index[::-1] if transposed else index
    if not isinstance(row, Positions) or any(isinstance(i, Positions) for i in column):
        return None
    address, factor = yield from _factored(tracer, moving)
    matrix = sparse.csr_array(values[fixed].T if transposed else values[fixed])[row.array]
    columns = take(address.columns if transposed else address.columns.T, tuple(column))
    return keeping_domain(a.multiply, factor, tracer.slots.sparse_sum(address.source, columns, matrix))


def running_total(tracer: "RowTracer", x: Variable, index: Index) -> Node | None:
    """An element of a cumulative sum, which is a triangular matrix of ones times the terms along its axis."""
    terms, axis = x.owner.inputs[0], x.owner.op.axis
    length = tracer.folder.shapes[terms][axis]
    if tracer.slots.size * length > LARGEST_TRIANGLE or (terms.ndim > 1 and length > SHORT_AXIS):
        return None
    address = tracer.stages.address(terms)
    columns = take(np.moveaxis(address.columns, axis, -1), (*index[:axis], *index[axis + 1 :]))
    positions = np.arange(length)
    triangle = positions <= take(positions, (index[axis],))[..., None]
    return tracer.slots.weighted_sum(address.source, columns, triangle.astype(float))


def _scaled_parameters(tracer: "RowTracer", x: Variable) -> tuple[np.ndarray, list[Variable]] | None:
    """If `x` is some parameters times scalars: their columns, and the scalars."""
    folder, step = tracer.folder, x.owner
    if x in folder.columns:
        return folder.columns[x], []
    if step is None or not folder.varies(x):
        return None
    if folder.moved_inputs(step) == 1:
        inner = _scaled_parameters(tracer, step.inputs[0])
        if inner is None:
            return None
        return folder.run(step, [inner[0]])[x.index], inner[1]
    scalars = [part for part in step.inputs if math.prod(folder.shapes[part]) == 1]
    multiplies = isinstance(step.op, Elemwise) and isinstance(step.op.scalar_op, Mul)
    if multiplies and len(scalars) == len(step.inputs) - 1:
        inner = _scaled_parameters(tracer, next(part for part in step.inputs if part not in scalars))
        return None if inner is None else (inner[0], inner[1] + scalars)
    return None


def _factored(tracer: "RowTracer", x: Variable) -> Asking[tuple[Address, Node]]:
    """`x` as stored elements times a scalar, so that ``Z @ (scale * z)`` stays linear in z."""
    found = _scaled_parameters(tracer, x)
    if found is None:
        return tracer.stages.address(x), ONE
    factors = []
    for scalar in found[1]:
        factors.append(a.number((yield scalar, (0,) * scalar.ndim)))
    return Address(0, found[0]), keeping_domain(a.multiply, *factors)
