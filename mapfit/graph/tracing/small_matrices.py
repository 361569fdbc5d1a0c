"""Tracing rules for cumulative sums and linear algebra on a few elements, written out so that they stay in rows.

Each formula needs the same position in every row along its own axes, and gives None otherwise.
"""

from typing import TYPE_CHECKING

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.domain import keeping_domain
from mapfit.graph.expression.node import ZERO, Node
from mapfit.graph.rewrite import once_per_node
from mapfit.graph.tracing.folding import core_op_of
from mapfit.graph.tracing.slots import Asking, Index, Positions

if TYPE_CHECKING:
    from mapfit.graph.tracing.trace import RowTracer

# A written-out factorisation has about k^2 inputs, and so k^4 second derivatives.
LARGEST_MATRIX = 4
# A product with an inverse has k inputs a row.
LARGEST_INVERSE = 12
# A written-out cumulative sum has k^2 / 2 terms in all.
LONGEST_SUM = 16


def cumulative(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of a cumulative sum or product along a short axis."""
    op, terms = x.owner.op, x.owner.inputs[0]
    axis, last = op.axis, index[op.axis]
    if tracer.folder.shapes[terms][axis] > LONGEST_SUM or isinstance(last, Positions):
        return None
    parts = []
    for k in range(last + 1):
        parts.append(a.number((yield terms, (*index[:axis], k, *index[axis + 1 :]))))
    return keeping_domain(a.add if op.mode == "add" else a.multiply, *parts)


def cholesky(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of A's lower factor L. With r = A_ij - sum_{k<j} L_ik L_jk, L_ii = sqrt(r) and L_ij = r / L_jj."""
    matrix = x.owner.inputs[0]
    *batch, i, j = index
    if not core_op_of(x.owner.op).lower or tracer.folder.shapes[matrix][-1] > LARGEST_MATRIX:
        return None
    if isinstance(i, Positions) or isinstance(j, Positions):
        return None
    if j > i:
        return ZERO
    rest = yield matrix, index
    for k in range(j):
        rest = keeping_domain(_less_a_product, rest, (yield x, (*batch, i, k)), (yield x, (*batch, j, k)))
    if i == j:
        return keeping_domain(lambda square: a.product([(square, 0.5)]), rest)
    return keeping_domain(a.divide, rest, (yield x, (*batch, j, j)))


def _less_a_product(total: Node, left: Node, right: Node) -> Node:
    return a.subtract(total, a.multiply(left, right))


def substitution(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of the solution of T x = b for a triangular T: x_i = (b_i - sum_{k != i} T_ik x_k) / T_ii."""
    op = core_op_of(x.owner.op)
    matrix, right = x.owner.inputs
    size = tracer.folder.shapes[matrix][-1]
    axis = len(index) - op.b_ndim
    batch, i, tail = index[:axis], index[axis], index[axis + 1 :]
    if op.unit_diagonal or size > LARGEST_MATRIX or isinstance(i, Positions):
        return None
    solved_before = range(i) if op.lower else range(i + 1, size)
    rest = yield right, index
    for k in solved_before:
        rest = keeping_domain(_less_a_product, rest, (yield matrix, (*batch, i, k)), (yield x, (*batch, k, *tail)))
    return keeping_domain(a.divide, rest, (yield matrix, (*batch, i, i)))


def solution(tracer: "RowTracer", x: Variable, index: Index) -> Asking[Node | None]:
    """An element of any solve. A small matrix with many columns to solve is inverted, so that each can be a row."""
    step = x.owner
    if isinstance(step.op, SolveTriangular):
        written_out = yield from substitution(tracer, x, index)
        if written_out is not None:
            return written_out
    if step.op.b_ndim != 2:
        return None
    size, columns = tracer.folder.shapes[step.inputs[1]]
    if size > LARGEST_INVERSE or columns <= size:
        return None
    product = _times_inverse(step)
    tracer.folder.learn([product])
    return (yield product, index)


@once_per_node
def _times_inverse(step: Apply) -> Variable:
    matrix, right = step.inputs
    inverse = step.op(matrix, pt.eye(matrix.shape[0]))
    if isinstance(step.op, SolveTriangular):  # half of its elements need not be inputs of the rows
        below = pt.tri(matrix.shape[0])
        inverse = pt.where(below if step.op.lower else below.T, inverse, 0.0)
    return pt.dot(inverse, right)
