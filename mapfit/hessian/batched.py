"""One term for a batch of small data sets, each with its own parameters, in one call of its kernel."""

from functools import cached_property

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Kernel, Request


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
        self._copies = copies
        self._width = basis.shape[1]
        self._tape = tape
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
        # Only the predictors that the basis moves are differentiated.
        moved = [i for i, design in enumerate(self._designs) if design.any()]
        self._keys = ((), *((i,) for i in moved), *((i, j) for i in moved for j in moved if i <= j))
        self._kernels: dict[int, tuple[Kernel, list[np.ndarray]]] = {}

    def evaluate(self, steps: np.ndarray, weights: np.ndarray | None) -> list[np.ndarray]:
        """The values (m,), gradients (m, k) and Hessians (m, k, k) at `steps`, (m, k). `weights` broadcast to (m, n).

        A value is NaN if its step leads to another branch of the expression than that of `theta`.
        """
        predictors = [
            origin + (steps[:, None] @ design)[:, 0]
            for origin, design in zip(self._origins, self._designs, strict=True)
        ]
        return self._sums(predictors, len(steps), weights, 2)

    def at(self, thetas: np.ndarray, weights: np.ndarray | None, order: int) -> list[np.ndarray]:
        """As `evaluate`, at any points (m, p) of a single data set. At order 0 it gives the values alone."""
        return self._sums([thetas @ design for design in self._whole_designs], len(thetas), weights, order)

    @cached_property
    def _whole_designs(self) -> list[np.ndarray]:
        """The transpose of each X_i: (p, n or 1)."""
        identity = np.eye(len(self._tape.values[0]))
        return [np.atleast_2d(sum(part.times(identity) for part in parts)).T.copy() for parts in self._rows.parts]

    def _kernel(self, order: int) -> tuple[Kernel, list[np.ndarray]]:
        """The kernel of order 0 or 2, and its data columns."""
        if order not in self._kernels:
            kernel = self._rows.kernel(self._tape, Request(self._rows.form, self._keys if order else 0))
            columns = [np.reshape(self._rows.column(x), (self._copies, self._length)) for x in kernel.columns]
            self._kernels[order] = kernel, columns
        return self._kernels[order]

    def _sums(
        self, predictors: list[np.ndarray], count: int, weights: np.ndarray | None, order: int
    ) -> list[np.ndarray]:
        kernel, columns = self._kernel(order)
        shape = (count, self._length)
        outputs = [output if weights is None else output * weights for output in kernel.function(*predictors, *columns)]
        outputs = [output if np.shape(output) == shape else np.broadcast_to(output, shape) for output in outputs]
        value = outputs[0].sum(axis=1)
        for expected, found in zip(self._branches, self._rows.branches_of(*predictors), strict=True):
            value = np.where(np.ravel(found) == expected, value, np.nan)
        if not order:
            return [value]
        width = self._width
        gradient = np.zeros((count, width, 1))
        for position, i in kernel.first:
            gradient += self._vjp(i, outputs[position])
        hessian = np.zeros((count, width, width))
        for position, i, j in kernel.second:
            left, right = (j, i) if self._shared[i] else (i, j)
            if self._shared[right]:
                weighted = self._vjp(left, outputs[position])
            else:
                weighted = self._designs[left] * outputs[position][:, None]
            product = weighted @ self._designs[right].mT
            hessian += product if i == j else product + product.mT
        return [value, gradient[..., 0], hessian]

    def _vjp(self, predictor: int, derivatives: np.ndarray) -> np.ndarray:
        """(X B)'g for each member of the batch, of shape (m, k, 1)."""
        if self._shared[predictor]:
            derivatives = derivatives.sum(axis=1, keepdims=True)
        return self._designs[predictor] @ derivatives[..., None]
