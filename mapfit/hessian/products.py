"""From the rows' derivatives to their sums: X'g for each predictor, and X'WZ for each pair of predictors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.hessian.design import Part, scatter, total_of
from mapfit.hessian.kernels import Kernel
from mapfit.hessian.tape import Tape
from mapfit.numerics.special import multiply_keeping_zeros

# From this many columns, half the multiplications are worth a square root for each row.
WIDE_ENOUGH_FOR_SYMMETRY = 16
# BLAS does a product of up to this many multiplications where its operands lie, in two thirds of the time.
UNPACKED_PRODUCT = 1_000_000
# Pieces of that size also stay in cache, and need no new memory. They pay only if each has more rows than this.
SHORTEST_PIECE = 1000
# From this many columns, it pays to find the few that the shared predictors reach.
WIDE_HESSIAN = 40


class RowSums:
    """Weighted sums over `count` rows of the `outputs` of a "factored" kernel, by the position of each one's key.

    A row that several keys have is summed once: the value and both derivatives in a scale need one sum of squares.
    """

    def __init__(self, outputs: Sequence[Any], weights: np.ndarray | None, count: int, keep_zeros: bool) -> None:
        n_keys = len(outputs) // 3
        self._rows, self._factors, self._offsets = outputs[:n_keys], outputs[n_keys:-n_keys], outputs[-n_keys:]
        if weights is not None:
            times = multiply_keeping_zeros if keep_zeros else np.multiply
            distinct = {id(row): row for row in self._rows}
            weighted = {key: times(row, weights) for key, row in distinct.items()}
            self._rows = [weighted[id(row)] for row in self._rows]
        self._weights = weights
        self._count = count
        self._cross: Callable[[Part, Any, Part], Any] = _cross_keeping_zeros if keep_zeros else _cross
        self._sums: dict[tuple[int, Part | None], Any] = {}

    def total(self, position: int) -> Any:
        """The sum."""
        row, offset = self._rows[position], self._offsets[position]
        key = id(row), None
        if key not in self._sums:
            self._sums[key] = total_of(row, self._count)
        total = self._factors[position] * self._sums[key]
        if offset:
            total += offset * (self._count if self._weights is None else np.add.reduce(self._weights))
        return total

    def vjp(self, position: int, part: Part) -> Any:
        """X'g, for a derivative g in a predictor that has this part."""
        if part.shared:
            return self.total(position) if part.matrix is None else self.total(position) * part.matrix[0]
        row = self._rows[position]
        key = id(row), part
        if key not in self._sums:
            self._sums[key] = part.vjp(row, self._count)
        return self._scaled(position, self._sums[key])

    def cross(self, position: int, left: Part, right: Part) -> Any:
        """X'WZ, for a second derivative W."""
        return self._scaled(position, self._cross(left, self._rows[position], right))

    def _scaled(self, position: int, product: Any) -> Any:
        factor = self._factors[position]
        return product if factor == 1.0 else product * factor


@dataclass(frozen=True)
class Products:
    """One block's share of the Hessian. A predictor that all rows share is given by its number.

    `among` has the sum of the second derivatives in two shared predictors, and `across` has X'w for a shared one and
    a part of another. Each of `blocks` is two parts, their X'WZ, and whether its transpose is added too.
    """

    among: list[tuple[int, int, float]]
    across: list[tuple[int, Part, np.ndarray]]
    blocks: list[tuple[Part, Part, Any, bool]]


def products(kernel: Kernel, sums: RowSums, designs: Mapping[int, tuple[Part, ...]]) -> Products:
    """X_i' diag(w) X_j for each second derivative w. `designs` has the parts of the predictors that differ by row."""
    result = Products([], [], [])
    for position, i, j in kernel.second:
        if i not in designs and j not in designs:
            result.among.append((i, j, sums.total(position)))
        elif i not in designs or j not in designs:
            shared, other = (j, i) if i in designs else (i, j)
            for part in designs[other]:
                product = sums.vjp(position, part)
                result.across.append((shared, part, product if part.through is None else product @ part.through))
        else:
            for first, left in enumerate(designs[i]):
                for right in designs[j][first if i == j else 0 :]:
                    product = sums.cross(position, left, right)
                    if left.through is not None:
                        product = left.through.T @ product
                    if right.through is not None:
                        product = product @ right.through
                    result.blocks.append((left, right, product, i != j or left is not right))
    return result


def add_products(tape: Tape, shares: Sequence[Products], shared: Mapping[int, Part]) -> None:
    """Add the blocks' shares to the tape's Hessian. `shared` has the one part of each shared predictor in them."""
    hessian = tape.hessian
    for share in shares:
        for left, right, product, mirrored in share.blocks:
            _scatter_block(hessian, left, right, product)
            if mirrored:
                _scatter_block(hessian.T, left, right, product)
    if tape.basis is None and not tape.keep_zeros and all(part.is_a_parameter for part in shared.values()):
        _add_in_place(hessian, shares, shared)
    elif shared:
        _add_through_jacobian(tape, shares, shared)


def _add_in_place(hessian: np.ndarray, shares: Sequence[Products], shared: Mapping[int, Part]) -> None:
    """For shared predictors that are parameters, each of which has a row and a column of the Hessian."""
    for share in shares:
        for i, j, total in share.among:
            hessian[shared[i].first, shared[j].first] += total
            if i != j:
                hessian[shared[j].first, shared[i].first] += total
        for i, part, product in share.across:
            scatter(hessian[shared[i].first], part, product)
            scatter(hessian[:, shared[i].first], part, product)


def _add_through_jacobian(tape: Tape, shares: Sequence[Products], shared: Mapping[int, Part]) -> None:
    """With D the Jacobian of the shared predictors, they contribute D' among D + D' across + across' D."""
    rank = {i: place for place, i in enumerate(shared)}
    design = shared_design(list(shared.values()), tape)
    half_among, across = np.zeros((len(shared),) * 2), np.zeros(design.shape)
    for share in shares:
        for i, j, total in share.among:
            half_among[rank[i], rank[j]] += total / 2 if i == j else total
        for i, part, product in share.across:
            scatter(across[rank[i]], part, product)
    times: Any = _times_keeping_zeros if tape.keep_zeros else np.dot
    used = np.flatnonzero(design.any(axis=0)) if tape.width > WIDE_HESSIAN else slice(None)
    half = times(design[:, used].T, times(design.T, half_among).T + across)
    tape.hessian[used] += half
    tape.hessian[:, used] += half.T


def shared_design(parts: Sequence[Part], tape: Tape) -> np.ndarray:
    """The Jacobian, (len(parts), tape.width), of some predictors that all rows share."""
    design = np.zeros((len(parts), tape.width))
    for rank, part in enumerate(parts):
        if tape.basis is None and part.is_a_parameter:
            design[rank, part.first] = 1.0
        else:
            design[rank] = part.times(tape.jacobian(part.source))
    return design


def _cross(left: Part, weights: Any, right: Part) -> Any:
    if left.is_sparse:
        by_column = left.transposed  # its columns are the rows
        scaled = by_column.data * (np.repeat(weights, np.diff(by_column.indptr)) if weights.ndim else weights)
        return sparse.csc_array((scaled, by_column.indices, by_column.indptr), by_column.shape) @ right.matrix
    if right.is_sparse:
        return _cross(right, weights, left).T
    if not weights.ndim:
        product = left.gram if left is right else left.transposed @ right.matrix
        return product if weights == 1 else weights * product
    width = left.matrix.shape[1]
    step = UNPACKED_PRODUCT // (width * right.matrix.shape[1] or 1)
    pieces = [slice(None)]
    if SHORTEST_PIECE < step < len(weights):
        pieces = [slice(start, start + step) for start in range(0, len(weights), step)]
    if left is right and width >= WIDE_ENOUGH_FOR_SYMMETRY and (weights.max() <= 0 or weights.min() >= 0):
        roots = np.sqrt(np.abs(weights))
        return np.sign(weights.sum()) * sum(_gram(left.transposed[:, rows] * roots[rows]) for rows in pieces)
    if len(pieces) > 1:
        return sum((left.transposed[:, rows] * weights[rows]) @ right.matrix[rows] for rows in pieces)
    return (left.transposed * weights) @ right.matrix


def _gram(rows: np.ndarray) -> np.ndarray:
    return rows @ rows.T


def _cross_keeping_zeros(left: Part, weights: Any, right: Part) -> Any:
    """An infinite weight, as at the bound of a support, spoils only the entries that its row reaches."""
    finite = np.isfinite(weights)
    if finite.all():
        return _cross(left, weights, right)
    product = _cross(left, np.where(finite, weights, 0.0), right)
    spoiled = _cross(Part(0, left.columns, abs(left.matrix)), 1.0 - finite, Part(0, right.columns, abs(right.matrix)))
    product, spoiled = (m.toarray() if sparse.issparse(m) else m for m in (product, spoiled))
    return np.where(spoiled > 0, np.nan, product)


def _times_keeping_zeros(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    finite = np.isfinite(weights)
    return np.where((design != 0) @ ~finite, np.nan, design @ np.where(finite, weights, 0.0))


def _scatter_block(target: np.ndarray, left: Part, right: Part, block: Any) -> None:
    if not isinstance(block, np.ndarray):
        entries = block.tocoo()
        np.add.at(target, (left.columns[entries.row], right.columns[entries.col]), entries.data)
    elif isinstance(left.where, slice) and isinstance(right.where, slice):
        target[left.where, right.where] += block
    else:
        np.add.at(target, (left.columns[:, None], right.columns), block)
