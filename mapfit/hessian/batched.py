"""One term for a batch of small data sets, each with its own parameters, in one call of its kernel."""

from functools import cached_property
from itertools import chain

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Kernel, Request
from mapfit.hessian.rows import Rows

# The numbers of some replicates of a batch.
type Members = np.ndarray


class BatchedTerm:
    """A single-stage function of n rows, at ``theta + basis @ step`` for each of a batch of steps.

    `function` has the rows of `copies` data sets one after another, or with one copy, of a data set that all share.
    The sums are those of `Rows.accumulate`, with a leading axis for the batch, and with dense designs X_i B.
    Those are taken from `like`, a term with the same `copies`, `theta` and `basis`, if it has the same matrices.
    """

    def __init__(
        self, function: Function, copies: int, theta: np.ndarray, basis: np.ndarray, like: "BatchedTerm | None" = None
    ) -> None:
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
        self._origins: list[np.ndarray] = []  # each predictor at theta: (copies, n), or (1, 1) if the rows share it
        self._designs: list[np.ndarray] = []  # the transpose of each X_i B: (copies or 1, k, n or 1)
        self._products: dict[tuple[int, int], np.ndarray] = {}
        if like is not None and _have_same_designs(rows, like._rows):
            self._origins, self._designs, self._products = like._origins, like._designs, like._products
        else:
            self._lay_out(theta, basis)
        # Only the predictors that the basis moves are differentiated.
        moved = [i for i, design in enumerate(self._designs) if design.any()]
        self._keys = ((), *((i,) for i in moved), *((i, j) for i in moved for j in moved if i <= j))
        self._kernels: dict[int, tuple[Kernel, list[np.ndarray]]] = {}

    def _lay_out(self, theta: np.ndarray, basis: np.ndarray) -> None:
        for parts, shared in zip(self._rows.parts, self._shared, strict=True):
            shape = (1, 1) if shared else (self._copies, self._length)
            self._origins.append(np.reshape(sum(part.times(theta) for part in parts), shape))
            design = np.reshape(sum(part.times(basis) for part in parts), (*shape, -1))
            if (design == design[:1]).all():
                design = design[:1]
            self._designs.append(np.ascontiguousarray(design.mT))

    def evaluate(self, steps: np.ndarray, members: Members, weights: np.ndarray | None, order: int) -> list[np.ndarray]:
        """The values (m,), and at order 2 the gradients (m, k) and Hessians (m, k, k), at `steps`, (m, k).

        The steps are those of the batch's `members`, in rising order. `weights` are (n,), or have a row for each in
        the batch. A value is NaN if its step leads to another branch of the expression than that of `theta`.
        """
        predictors = []
        for origin, design in zip(self._origins, self._designs, strict=True):
            moves = steps @ design[0] if len(design) == 1 else (steps[:, None] @ _of(members, design))[:, 0]
            moves += _of(members, origin)
            predictors.append(moves)
        if weights is not None:
            weights = _of(members, np.atleast_2d(weights))
        return self._sums(predictors, members, weights, order)

    def at(self, thetas: np.ndarray, weights: np.ndarray | None, order: int) -> list[np.ndarray]:
        """As `evaluate`, at any points (m, p) of a single data set. At order 0 it gives the values alone."""
        return self._sums([thetas @ design for design in self._whole_designs], np.arange(len(thetas)), weights, order)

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
        self, predictors: list[np.ndarray], members: Members, weights: np.ndarray | None, order: int
    ) -> list[np.ndarray]:
        kernel, columns = self._kernel(order)
        shape = (len(members), self._length)
        by_row = kernel.function(*predictors, *(_of(members, column) for column in columns))
        outputs = [output if weights is None else output * weights for output in by_row]
        outputs = [output if np.shape(output) == shape else np.broadcast_to(output, shape) for output in outputs]
        value = outputs[0].sum(axis=1)
        for expected, found in zip(self._branches, self._rows.branches_of(*predictors), strict=True):
            value = np.where(np.ravel(found) == expected, value, np.nan)
        if not order:
            return [value]
        designs = [_of(members, design) for design in self._designs]
        gradient = np.zeros((len(members), self._width))
        for position, i in kernel.first:
            gradient += _vjp(designs[i], outputs[position])
        hessian = np.zeros((len(members), self._width, self._width))
        for position, i, j in kernel.second:
            left, right = (j, i) if self._shared[i] else (i, j)
            if self._shared[right]:
                product = _vjp(designs[left], outputs[position])[..., None] * designs[right].mT
            elif len(self._designs[left]) == len(self._designs[right]) == 1 and len(members) > self._width:
                product = (outputs[position] @ self._pairs(left, right)).reshape(hessian.shape)
            else:
                product = (designs[left] * outputs[position][:, None]) @ designs[right].mT
            hessian += product if i == j else product + product.mT
        return [value, gradient, hessian]

    def _pairs(self, left: int, right: int) -> np.ndarray:
        """The product of each pair of columns of two designs that all share, (n, k * k): then X'WZ is linear in W."""
        if (left, right) not in self._products:
            products = self._designs[left][0][:, None] * self._designs[right][0]
            self._products[left, right] = products.reshape(-1, self._length).T
        return self._products[left, right]


def _have_same_designs(rows: Rows, other: Rows) -> bool:
    """Whether each predictor of two stages is made of the very same arrays."""
    if rows.form is not other.form or list(map(len, rows.parts)) != list(map(len, other.parts)):
        return False
    pairs = zip(chain(*rows.parts), chain(*other.parts), strict=True)
    return all(mine.matrix is theirs.matrix and mine.columns is theirs.columns for mine, theirs in pairs)


def _of(members: Members, array: np.ndarray) -> np.ndarray:
    """The members' part of an array whose first axis is the batch, or has length one if all share it."""
    return array if len(array) in (1, len(members)) else array[members]


def _vjp(design: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
    """(X B)'g, of shape (m, k), from the transposed designs (m or 1, k, n or 1) and g, (m, n)."""
    if design.shape[2] == 1:
        derivatives = derivatives.sum(axis=1, keepdims=True)
    return derivatives @ design[0].T if len(design) == 1 else (design @ derivatives[..., None])[..., 0]
