"""The stage for the quadratic forms and log determinants of rows that have gaps, or covariances of their own."""

import numpy as np

from mapfit.graph.tracing.partial_form import Solved, patterns_of, solve_seen
from mapfit.graph.tracing.program import Address, OpStage, input_shape
from mapfit.hessian.directional import ELEMENTS_AT_ONCE
from mapfit.hessian.tape import Tape


class PartialFormStage:
    """The `Stage` of a `PartialForm`. With P = inv(S), a = P r and u = dr - dS a, along any direction,

        d(r'P r) = 2 a'dr - a'dS a          d²(r'P r) = 2 u'P u
        d(log det S) = tr(P dS)             d²(log det S) = -tr(P dS P dS)

    P is zero in the rows and columns of a gap, which takes those elements of dr and dS out of every formula.
    """

    def __init__(self, stage: OpStage) -> None:
        self.size = stage.size
        *self.inputs, seen = stage.inputs
        self.shapes = [input_shape(x) for x in self.inputs]
        self.patterns, self.pattern = patterns_of(seen, self.shapes[2][0])

    def values(self, tape: Tape) -> np.ndarray:
        """The n quadratic forms, and then the n log determinants."""
        values, means, covariance = (tape.value(x) for x in self.inputs)
        solved = tape.saved[self] = solve_seen(values - means, covariance, self.patterns, self.pattern)
        return np.concatenate([solved.distances, solved.log_determinants])

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        solved: Solved = tape.saved[self]
        d_residuals, d_covariance = self._tangents(tape)
        distances = np.einsum("ni,niw->nw", solved.scaled, 2 * d_residuals - _times(d_covariance, solved.scaled))
        by_pattern = np.broadcast_to(d_covariance, (*solved.precisions.shape, tape.width))
        return np.concatenate([distances, np.einsum("gij,gijw->gw", solved.precisions, by_pattern)[self.pattern]])

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        solved: Solved = tape.saved[self]
        of_distances, of_determinants = np.split(weights, 2)
        by_pattern = np.bincount(self.pattern, of_determinants, len(self.patterns))
        weighted = of_distances[:, None] * solved.scaled
        covariance = by_pattern[:, None, None] * solved.precisions
        if self.shapes[2][0] == 1:
            covariance = (covariance.sum(axis=0) - weighted.T @ solved.scaled)[None]
        else:
            covariance -= weighted[:, :, None] * solved.scaled[:, None, :]
        for x, adjoint in zip(self.inputs, (2 * weighted, -2 * weighted, covariance), strict=True):
            if isinstance(x, Address):
                np.add.at(tape.adjoint(x.source), np.broadcast_to(x.columns, adjoint.shape).ravel(), adjoint.ravel())
        if order > 1:
            d_residuals, d_covariance = self._tangents(tape)
            count, size = solved.scaled.shape
            for rows in _pieces(count, size * tape.width):
                moves = _of(rows, d_residuals) - _times(_of(rows, d_covariance), solved.scaled[rows])
                scaled_moves = (of_distances[rows, None, None] * solved.precisions[self.pattern[rows]]) @ moves
                tape.hessian += 2 * np.tensordot(moves, scaled_moves, ((0, 1), (0, 1)))
            for some in _pieces(len(self.patterns), size**2 * tape.width):
                changes = _of(some, d_covariance)
                products = solved.precisions[some] @ changes.reshape(len(changes), size, -1)
                products = products.reshape(len(products), size, size, tape.width)  # P dS
                transposed = np.multiply(products.swapaxes(1, 2), by_pattern[some, None, None, None], order="C")
                tape.hessian -= np.tensordot(products, transposed, ((0, 1, 2), (0, 1, 2)))

    def _tangents(self, tape: Tape) -> list[np.ndarray]:
        """The derivatives of the residuals, (1 or n, k, width), and of the covariance, (1 or n, k, k, width)."""
        values, means, covariance = (
            tape.jacobian(x.source)[x.columns] if isinstance(x, Address) else np.zeros((1, *shape[1:], tape.width))
            for x, shape in zip(self.inputs, self.shapes, strict=True)
        )
        return [values - means, covariance]


def _pieces(count: int, each: int) -> list[slice]:
    """Runs of rows that have so many elements each, which stay in the cache together."""
    step = ELEMENTS_AT_ONCE // (each or 1) + 1
    return [slice(start, start + step) for start in range(0, count, step)]


def _of(rows: slice, array: np.ndarray) -> np.ndarray:
    return array if len(array) == 1 else array[rows]


def _times(d_covariance: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """dS a for each row and direction, (n, k, width)."""
    if len(d_covariance) == 1:
        return np.tensordot(vectors, d_covariance[0], (1, 1))
    return np.einsum("nijw,nj->niw", d_covariance, vectors)
