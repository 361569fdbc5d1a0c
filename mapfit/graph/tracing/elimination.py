"""Solves, inverses and determinants of a small matrix of expressions, by Gaussian elimination."""

from collections.abc import Callable

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.summary import Det, SLogDet

from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import NAN, ONE, ZERO, Node, constant
from mapfit.graph.tracing.small_matrices import LARGEST_MATRIX

type Matrix = list[list[Node]]


def eliminated(step: Apply, elements: Callable[[Variable], np.ndarray]) -> list[np.ndarray]:
    """The expressions of a node's outputs, given `elements` for its inputs. Other Ops raise NotImplementedError."""
    op = step.op
    general = isinstance(op, Solve) and op.assume_a == "gen"
    definite = isinstance(op, Solve) and op.assume_a == "pos"
    if not (general or definite or isinstance(op, CholeskySolve | MatrixInverse | Det | SLogDet)):
        raise NotImplementedError(f"{op} has no scalar form")
    matrix = elements(step.inputs[0])
    size = len(matrix)
    if size > LARGEST_MATRIX:
        raise NotImplementedError("the matrix is too large to write out")
    if isinstance(op, Det | SLogDet):
        determinant = _determinant(matrix.tolist())
        if isinstance(op, Det):
            return [np.array(determinant)]
        return [np.array(a.call("sign", determinant)), np.array(a.log(a.call("abs", determinant)))]
    identity = np.where(np.eye(size, dtype=bool), np.array(ONE), np.array(ZERO))
    right = identity if isinstance(op, MatrixInverse) else elements(step.inputs[1])
    columns = right.reshape(size, -1)
    if definite or isinstance(op, CholeskySolve):
        lower = matrix if op.lower else matrix.T  # only this triangle is read
        if definite:
            solution = _solved(np.where(np.tri(size, dtype=bool), lower, lower.T), columns, definite=True)
        else:
            # L is upper triangular once its rows and its columns are reversed.
            halfway = _substituted(lower[::-1, ::-1].tolist(), columns[::-1].tolist())[::-1]
            solution = _substituted(lower.T.tolist(), halfway)
    else:
        solution = _solved(matrix, columns, definite=False)
    return [np.array(solution).reshape(right.shape)]


def solved_without_exchanges(matrix: Matrix, right: list[Node]) -> list[Node]:
    """x in Ax = b, for a matrix whose diagonal makes good pivots."""
    rows, _ = _triangular([[*row, x] for row, x in zip(matrix, right, strict=True)], pivoting=False)
    return [x for (x,) in _substituted(rows, [row[-1:] for row in rows])]


def _determinant(matrix: Matrix) -> Node:
    rows, sign = _triangular(matrix, pivoting=True)
    return a.multiply(sign, *(row[i] for i, row in enumerate(rows)))


def _solved(matrix: np.ndarray, right: np.ndarray, definite: bool) -> Matrix:
    """X in AX = B. A matrix that is said to be positive `definite` needs no exchanges, and gives NaN if it is not."""
    rows, _ = _triangular(np.hstack([matrix, right]).tolist(), pivoting=not definite)
    solution = _substituted(rows, [row[len(rows) :] for row in rows])
    if not definite:
        return solution
    valid = a.connect("and", *(a.less(ZERO, row[i]) for i, row in enumerate(rows)))
    return [[a.switch(valid, x, NAN) for x in row] for row in solution]


def _triangular(rows: Matrix, pivoting: bool) -> tuple[Matrix, Node]:
    """The rows after elimination below the diagonal, and the sign of the exchanges that brought the largest pivots."""
    sign = ONE
    for k in range(len(rows)):
        below = range(k + 1, len(rows))
        if pivoting:
            for i in below:
                exchange = a.less(a.call("abs", rows[k][k]), a.call("abs", rows[i][k]))
                pairs = list(zip(rows[k], rows[i], strict=True))
                rows[k] = [a.switch(exchange, other, own) for own, other in pairs]
                rows[i] = [a.switch(exchange, own, other) for own, other in pairs]
                sign = a.multiply(sign, a.switch(exchange, constant(-1), ONE))
        for i in below:
            ratio = a.divide(rows[i][k], rows[k][k])
            rows[i] = [a.subtract(x, a.multiply(ratio, above)) for x, above in zip(rows[i], rows[k], strict=True)]
    return rows, sign


def _substituted(upper: Matrix, right: Matrix) -> Matrix:
    """X in UX = B for the upper triangle U: x_i = (b_i - sum_{k > i} U_ik x_k) / U_ii."""
    solution = [list(row) for row in right]
    for i in reversed(range(len(right))):
        for j, value in enumerate(right[i]):
            known = a.add(*(a.multiply(upper[i][k], solution[k][j]) for k in range(i + 1, len(right))))
            solution[i][j] = a.divide(a.subtract(value, known), upper[i][i])
    return solution
