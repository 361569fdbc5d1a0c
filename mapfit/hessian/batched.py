"""One term for a batch of small data sets, each with its own parameters, in one call of its kernel."""

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Request


class BatchedTerm:
    """A single-stage function of n rows, at ``theta + basis @ step`` for each of a batch of steps.

    `function` has the rows of `copies` data sets one after another, or with one copy, of a data set that all share.
    The sums are those of `Rows.accumulate`, with a leading axis for the batch, and with dense designs X_i B.
    """

    def __init__(self, function: Function, copies: int, theta: np.ndarray, basis: np.ndarray) -> None:
        assert function.is_single_stage
        rows = function.last
        tape = function.tape(theta)
        self._rows = rows
        self._length = function.size // copies
        self._branches = rows.branches(tape)
        self._kernel = rows.kernel(tape, Request(rows.form, 2))
        self._columns = [np.reshape(rows.column(x), (copies, self._length)) for x in self._kernel.columns]
        self._shared = [parts[0].shared for parts in rows.parts]
        self._origins = []  # each predictor at theta: (copies, n), or (1, 1) if the rows share it
        self._designs = []  # the transpose of each X_i B: (copies or 1, k, n or 1)
        for parts, shared in zip(rows.parts, self._shared, strict=True):
            shape = (1, 1) if shared else (copies, self._length)
            self._origins.append(np.reshape(sum(part.times(theta) for part in parts), shape))
            design = np.reshape(sum(part.times(basis) for part in parts), (*shape, -1))
            if (design == design[:1]).all():
                design = design[:1]
            self._designs.append(np.ascontiguousarray(design.mT))

    def evaluate(self, steps: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values (m,), gradients (m, k) and Hessians (m, k, k) at `steps`, (m, k). `weights` broadcast to (m, n).

        A value is NaN if its step leads to another branch of the expression than that of `theta`.
        """
        count, width = steps.shape
        predictors = [
            origin + (steps[:, None] @ design)[:, 0]
            for origin, design in zip(self._origins, self._designs, strict=True)
        ]
        outputs = [
            np.broadcast_to(output if weights is None else output * weights, (count, self._length))
            for output in self._kernel.function(*predictors, *self._columns)
        ]
        value = outputs[0].sum(axis=1)
        for expected, found in zip(self._branches, self._rows.branches_of(*predictors), strict=True):
            value[np.broadcast_to(found, (count, 1))[:, 0] != expected] = np.nan
        gradient = np.zeros((count, width, 1))
        for position, i in self._kernel.first:
            gradient += self._vjp(i, outputs[position])
        hessian = np.zeros((count, width, width))
        for position, i, j in self._kernel.second:
            left, right = (j, i) if self._shared[i] else (i, j)
            if self._shared[right]:
                weighted = self._vjp(left, outputs[position])
            else:
                weighted = self._designs[left] * outputs[position][:, None]
            product = weighted @ self._designs[right].mT
            hessian += product if i == j else product + product.mT
        return value, gradient[..., 0], hessian

    def _vjp(self, predictor: int, derivatives: np.ndarray) -> np.ndarray:
        """(X B)'g for each member of the batch, of shape (m, k, 1)."""
        if self._shared[predictor]:
            derivatives = derivatives.sum(axis=1, keepdims=True)
        return self._designs[predictor] @ derivatives[..., None]
