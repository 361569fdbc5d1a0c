"""One term for a batch of small data sets, each with its own parameters, in one call of its kernel."""

from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Kernel, Request
from mapfit.hessian.rows import Rows
from mapfit.hessian.summed import Sums, is_worth_summing, summed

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
        shared = [i for i in moved if self._shared[i]]
        self._shared_slots = {i: slot for slot, i in enumerate(shared)}
        self._shared_design = np.reshape([self._designs[i] for i in shared], (len(shared), self._width))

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
        return [design.T.copy() for design in self._rows.designs(len(self._tape.values[0]))]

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
        """Zero times infinity is zero from the first batch that needs it, as for a dose of 0 or ``max(x - c, 0)**b``.

        That kernel is slower, so it is not made for a few points at which something overflows.
        """
        sums = self._kernel_sums(predictors, members, weights, order)
        if order and not self._tape.keep_zeros:
            has_derivatives = np.isfinite(sums[2][np.isfinite(sums[0])]).all(axis=(1, 2))
            if 2 * has_derivatives.sum() < len(has_derivatives):
                self._tape = replace(self._tape, keep_zeros=True)
                del self._kernels[order]
                return self._kernel_sums(predictors, members, weights, order)
        return sums

    def _kernel_sums(
        self, predictors: list[np.ndarray], members: Members, weights: np.ndarray | None, order: int
    ) -> list[np.ndarray]:
        kernel, columns = self._kernel(order)
        shape = (len(members), self._length)
        inputs = [*predictors, *(_of(members, column) for column in columns)]
        form = self._rows.form
        keep_zeros = self._tape.keep_zeros
        native = summed(form, kernel) if not keep_zeros and is_worth_summing(form, self._length) else None
        sums = None
        if native is None:
            by_row = kernel.function(*inputs)
        else:
            sums = native(inputs, weights, shape)
            kernel, by_row = native.rest, tuple(sums.rest)
        outputs = [output if np.shape(output) == shape else np.broadcast_to(output, shape) for output in by_row]
        if keep_zeros:  # nothing moves a predictor in a row where its design is zero, whatever the slope is there
            moved = [_of(members, design).any(axis=1) for design in self._designs]
            for position, key in enumerate(kernel.keys):
                for i in key:
                    outputs[position] = np.where(moved[i], outputs[position], 0.0)
        value = _weighted(outputs[0], weights).sum(axis=1)
        for expected, found in zip(self._branches, self._rows.branches_of(*predictors), strict=True):
            value = np.where(np.ravel(found) == expected, value, np.nan)
        return [value, *self._derivatives(kernel, outputs, members, weights, sums)] if order else [value]

    def _derivatives(
        self, kernel: Kernel, outputs: list[np.ndarray], members: Members, weights: np.ndarray | None, sums: Sums | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients (m, k) and Hessians (m, k, k) from the kernel's `outputs`, each (m, n), and any `sums`.

        Those in the s predictors that all rows share are summed first, and meet their design S (s, k) only once.
        """
        count = len(members)
        designs = [_of(members, design) for design in self._designs]
        slots, shared_design = self._shared_slots, self._shared_design
        row_weights = np.ones(self._length) if weights is None else weights
        gradient = np.zeros((count, self._width))
        if sums is None:
            in_shared, among_shared = np.zeros((count, len(slots))), np.zeros((count, len(slots), len(slots)))
        else:
            shared = np.array(list(slots), int)
            in_shared, among_shared = sums.first[:, shared], sums.second[:, shared[:, None], shared]
        for position, i in kernel.first:
            if i in slots:
                in_shared[:, slots[i]] = np.vecdot(outputs[position], row_weights)
            else:
                gradient += _vjp(designs[i], _weighted(outputs[position], weights))
        gradient += in_shared @ shared_design
        # Each pair of predictors comes once, so the Hessian is A + A', with half of each diagonal block in A.
        half = np.zeros((count, self._width, self._width))
        across = np.zeros((count, self._width, len(slots)))
        for position, i, j in kernel.second:
            if i in slots and j in slots:
                among_shared[:, slots[i], slots[j]] = np.vecdot(outputs[position], row_weights)
                continue
            output = _weighted(outputs[position], weights)
            left, right = (j, i) if i in slots else (i, j)
            if right in slots:
                across[:, :, slots[right]] += _vjp(designs[left], output)
                continue
            if len(self._designs[i]) == len(self._designs[j]) == 1 and count > self._width:
                product = (output @ self._pairs(i, j)).reshape(half.shape)
            else:
                product = (designs[i] * output[:, None]) @ designs[j].mT
            half += product / 2 if i == j else product
        if slots:
            among_shared *= 1 - np.eye(len(slots)) / 2
            half += (across + shared_design.T @ among_shared) @ shared_design
        return gradient, half + half.mT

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


def _weighted(by_row: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    return by_row if weights is None else by_row * weights


def _vjp(design: np.ndarray, derivatives: np.ndarray) -> np.ndarray:
    """(X B)'g, of shape (m, k), from the transposed designs (m or 1, k, n) and g, (m, n)."""
    return derivatives @ design[0].T if len(design) == 1 else (design @ derivatives[..., None])[..., 0]
