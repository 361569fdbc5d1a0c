"""Cumulative sums and linear algebra on a few elements, written out so that they stay within rows."""

from collections.abc import Generator, Mapping
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.core import SolveBase
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import ZERO, Node
from mapfit.graph.tracing.slots import Index, Positions

# A written-out factorisation has about k^2 inputs, and so k^4 second derivatives.
LARGEST_MATRIX = 4
LARGEST_INVERSE = 12
LONGEST_SUM = 16


def element(
    step: Apply, index: Index, shapes: Mapping[Variable, tuple[int, ...]]
) -> Generator[tuple[Variable, Index], Node, Node | None]:
    """One element of the node's output, or None if it is not such an operation."""
    op = step.op.core_op if isinstance(step.op, Blockwise) else step.op
    shape = shapes[step.inputs[0]]
    if isinstance(op, CumOp) and op.axis is not None and shape[op.axis] <= LONGEST_SUM:
        rule, axes = _cumulative, [op.axis % len(shape)]
    elif isinstance(op, Cholesky) and op.lower and shape[-1] <= LARGEST_MATRIX:
        rule, axes = _cholesky, [len(index) - 2, len(index) - 1]
    elif isinstance(op, SolveTriangular) and not op.unit_diagonal and shape[-1] <= LARGEST_MATRIX:
        rule, axes = _substitution, [len(index) - op.b_ndim]
    else:
        return None
    # The formulas need a fixed position along their own axes.
    return (
        None if any(isinstance(index[axis], Positions) for axis in axes) else (yield from rule(op, step, index, shape))
    )


def is_better_inverted(step: Apply, shapes: Mapping[Variable, tuple[int, ...]]) -> bool:
    """Whether a solve has a small matrix and many columns, each of which can then be a row."""
    if not isinstance(step.op, SolveBase) or step.op.b_ndim != 2:
        return False
    size, columns = shapes[step.inputs[1]]
    return size <= LARGEST_INVERSE and columns > size


def times_inverse(step: Apply) -> Variable:
    matrix, right = step.inputs
    return pt.dot(step.op(matrix, pt.eye(matrix.shape[0])), right)


def _cumulative(op: Any, step: Apply, index: Any, shape: tuple[int, ...]) -> Generator[Any, Node, Node]:
    axis, parts = op.axis % len(shape), []
    for k in range(index[axis] + 1):
        parts.append(a.number((yield step.inputs[0], (*index[:axis], k, *index[axis + 1 :]))))
    return a.add(*parts) if op.mode == "add" else a.multiply(*parts)


def _cholesky(op: Any, step: Apply, index: Any, shape: tuple[int, ...]) -> Generator[Any, Node, Node]:
    *batch, i, j = index
    if j > i:
        return ZERO
    rest = yield step.inputs[0], index
    for k in range(j):
        rest = a.subtract(rest, a.multiply((yield step.out, (*batch, i, k)), (yield step.out, (*batch, j, k))))
    return a.product([(rest, 0.5)]) if i == j else a.divide(rest, (yield step.out, (*batch, j, j)))


def _substitution(op: Any, step: Apply, index: Any, shape: tuple[int, ...]) -> Generator[Any, Node, Node]:
    (matrix, right), axis = step.inputs, len(index) - op.b_ndim
    batch, i, tail = index[:axis], index[axis], index[axis + 1 :]
    rest = yield right, index
    for k in range(i) if op.lower else range(i + 1, shape[-1]):
        rest = a.subtract(rest, a.multiply((yield matrix, (*batch, i, k)), (yield step.out, (*batch, k, *tail))))
    return a.divide(rest, (yield matrix, (*batch, i, i)))
