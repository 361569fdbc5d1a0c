"""The stages for a solve, and for the Cholesky factor and the inverse of a small matrix, in all directions at once.

As a `TensorOp`, each would cost some tens of calls for every direction.
"""

from typing import Any

import numpy as np
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from scipy.linalg import lapack

from mapfit.compat.strided_loops import CHOLESKY, INVERSE
from mapfit.graph.backends.recording import Vector, of_square, square_product
from mapfit.graph.tracing.program import Address, OpStage
from mapfit.hessian.tape import Stage, Tape
from mapfit.hessian.tensor_op import Operation
from mapfit.numerics.dense_cholesky import triangular_inverse

# Beyond this order the arithmetic outweighs the calls, and a solve has less of it than a product with an inverse.
LARGEST_ORDER = 64


def factor_stage(stage: OpStage) -> "CholeskyStage | InverseStage | SolveStage | None":
    """The stage of this module that runs an operation, if there is one."""
    op = stage.step.op
    if isinstance(op, Solve) and op.assume_a == "gen" and stage.size and isinstance(stage.inputs[1], Address):
        return SolveStage(stage)
    if not isinstance(op, Cholesky | MatrixInverse | SolveTriangular) or not getattr(op, "lower", True):
        return None
    matrix, *others = stage.inputs
    if not isinstance(matrix, Address) or not 0 < len(matrix.columns) <= LARGEST_ORDER:
        return None
    if getattr(op, "unit_diagonal", False) or any(isinstance(x, Address) for x in others):
        return None
    return CholeskyStage(stage) if isinstance(op, Cholesky) else InverseStage(stage)


class _MatrixStage(Stage):
    """A function of the elements of one square matrix that are in the mask `_read`."""

    def __init__(self, stage: OpStage) -> None:
        self.size = stage.size
        self._operation = Operation(stage)
        self._matrix: Address = stage.inputs[0]
        self._order = len(self._matrix.columns)
        self._is_whole = isinstance(stage.step.op, MatrixInverse)
        self._read = np.tri(self._order, dtype=bool) | self._is_whole

    def values(self, tape: Tape) -> np.ndarray:
        """The elements of the result, which are NaN if it does not exist."""
        inputs = self._operation.inputs(tape)
        values = self._operation.evaluate(inputs)
        tape.saved[self] = inputs[0], values.reshape(self._order, -1)
        return values

    def _changes(self, tape: Tape) -> np.ndarray:
        """The change of the elements that are read, along each direction: (width, k, k)."""
        changes = tape.jacobian(self._matrix.source)[self._matrix.columns]
        return np.where(self._read, np.moveaxis(changes, -1, 0), 0.0)

    def _add_adjoint(self, tape: Tape, adjoint: np.ndarray) -> None:
        np.add.at(tape.adjoint(self._matrix.source), self._matrix.columns[self._read], adjoint[self._read])


class CholeskyStage(_MatrixStage):
    """The `Stage` of L, where LL' = K. Let Phi take the lower triangle with half the diagonal, and W be inv(L).

    To second order the factor of K + dK is L (I + A - Phi(AA')), where A = Phi(W dK W').
    """

    def recorded_values(self, tape: Tape) -> Vector:
        """`values`, on a tape that is being recorded."""
        source: Any = tape.values[self._matrix.source]
        tape.saved[self] = of_square(CHOLESKY, source[self._matrix.columns.ravel()])
        return tape.saved[self]

    def record_adjoint(self, tape: Tape, weights: Any) -> None:
        """`accumulate` at order 1, on such a tape. Phi(M + M') adds each element of M to its place in the triangle."""
        lower, columns = tape.saved[self], self._matrix.columns
        inverse = of_square(INVERSE, lower)
        relative = square_product(lower, weights, transposed=True) * self._phi(np.ones(columns.shape)).ravel()
        adjoint: Any = square_product(inverse, square_product(relative, inverse), transposed=True)
        np.add.at(tape.adjoint(self._matrix.source), np.where(self._read, columns, columns.T).ravel(), adjoint)

    def _phi(self, matrices: np.ndarray) -> np.ndarray:
        return matrices * (self._read - np.eye(self._order) / 2)

    def _relative_changes(self, tape: Tape, inverse: np.ndarray) -> np.ndarray:
        """A for each direction."""
        half = inverse @ self._phi(self._changes(tape)) @ inverse.T
        return self._phi(half + half.mT)

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        _, lower = tape.saved[self]
        return (lower @ self._relative_changes(tape, triangular_inverse(np.tril(lower)))).reshape(-1, self.size).T

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        _, lower = tape.saved[self]
        inverse = triangular_inverse(np.tril(lower))
        relative = self._phi(lower.T @ weights.reshape(lower.shape))
        self._add_adjoint(tape, self._phi(inverse.T @ (relative + relative.T) @ inverse))
        if order > 1:
            changes = self._relative_changes(tape, inverse)
            tape.hessian -= _symmetric_products(relative.T @ changes, changes)


class InverseStage(_MatrixStage):
    """The `Stage` of X = inv(T) R, for a constant R. To second order it changes by (BB - B) X, where B = inv(T) dT."""

    def _inverse(self, tape: Tape) -> np.ndarray:
        matrix, result = tape.saved[self]
        return result if self._is_whole else triangular_inverse(np.tril(matrix))

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        _, result = tape.saved[self]
        return -(self._inverse(tape) @ self._changes(tape) @ result).reshape(-1, self.size).T

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        _, result = tape.saved[self]
        inverse = self._inverse(tape)
        relative = weights.reshape(result.shape) @ result.T
        self._add_adjoint(tape, -inverse.T @ relative)
        if order > 1:
            changes = inverse @ self._changes(tape)
            tape.hessian += _symmetric_products(changes.mT @ relative, changes)


class SolveStage(Stage):
    """The `Stage` of X = inv(A) B. It changes by dX = inv(A) (dB - dA X), and to second order by -inv(A) dA dX."""

    def __init__(self, stage: OpStage) -> None:
        self.size = stage.size
        self._matrix: Address | np.ndarray = stage.inputs[0]
        self._right: Address = stage.inputs[1]
        self._shape = len(self._right.columns), -1

    def values(self, tape: Tape) -> np.ndarray:
        """The elements of X, which are NaN if A is singular."""
        factor, pivots, is_singular = lapack.dgetrf(tape.value(self._matrix))
        if is_singular:
            factor[:] = np.nan

        def solve(right: np.ndarray, transposed: bool = False) -> np.ndarray:
            return lapack.dgetrs(factor, pivots, right.reshape(self._shape), int(transposed))[0]

        result = solve(tape.value(self._right))
        # A column with no value may be one that nothing reads.
        tape.saved[self] = solve, np.where(tape.keep_zeros & np.isnan(result), 0.0, result)
        return result.ravel()

    def _changes(self, tape: Tape) -> np.ndarray | None:
        """dA, (k, k, width), or None if it is known to be zero."""
        if not isinstance(self._matrix, Address) or self._matrix.source in tape.still:
            return None
        return tape.jacobian(self._matrix.source)[self._matrix.columns]

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        solve, result = tape.saved[self]
        right = tape.jacobian(self._right.source)[self._right.columns.reshape(self._shape)]
        changes = self._changes(tape)
        return solve(right if changes is None else right - result.T @ changes).reshape(self.size, tape.width)

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        solve, result = tape.saved[self]
        adjoint = solve(weights, transposed=True)
        np.add.at(tape.adjoint(self._right.source), self._right.columns.reshape(self._shape), adjoint)
        if isinstance(self._matrix, Address):
            np.add.at(tape.adjoint(self._matrix.source), self._matrix.columns, -adjoint @ result.T)
        changes = self._changes(tape) if order > 1 else None
        if changes is not None:
            pulls = np.tensordot(adjoint, changes, (0, 0)).swapaxes(0, 1).reshape(self.size, tape.width)
            half = pulls.T @ tape.jacobian(tape.stages.index(self) + 1)
            tape.hessian -= half + half.T


def _symmetric_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """P + P', where P has the inner product of each of the matrices `left` with each of `right`."""
    products = np.tensordot(left, right, ((1, 2), (1, 2)))
    return products + products.T
