"""From the rows' second derivatives to the Hessian: the products X'WZ, for each pair of predictors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from mapfit.hessian.design import Part, scatter, total_of
from mapfit.hessian.tape import Tape

# From this many columns, half the multiplications are worth a square root for each row.
WIDE_ENOUGH_FOR_SYMMETRY = 12
# From this many, it pays to find the few columns that the shared predictors reach.
WIDE_HESSIAN = 40


@dataclass(frozen=True)
class Products:
    """One block's share of the Hessian, for a stage with s predictors that all rows share.

    `among`, (s, s), has the sums of second derivatives in two shared predictors, and `across`, (s, width), has X'w
    for a shared one and another. Each of `blocks` is two parts, their X'WZ, and whether its transpose is added too.
    """

    among: np.ndarray
    across: np.ndarray
    blocks: list[tuple[Part, Part, Any, bool]]


def products(
    second: Iterable[tuple[int, int, Any]],
    designs: Mapping[int, tuple[Part, ...]],
    shared: Mapping[int, int],
    count: int,
    tape: Tape,
) -> Products:
    """X_i' diag(w) X_j over `count` rows, for each second derivative (i, j, w), with i <= j.

    `designs` has the parts of the predictors that differ by row, and `shared` numbers the others.
    """
    result = Products(np.zeros((len(shared),) * 2), np.zeros((len(shared), tape.width)), [])
    cross: Any = _cross_keeping_zeros if tape.keep_zeros else _cross
    for i, j, weights in second:
        if i in shared and j in shared:
            result.among[shared[i], shared[j]] = result.among[shared[j], shared[i]] = total_of(weights, count)
        elif i in shared or j in shared:
            one, other = (i, j) if i in shared else (j, i)
            for part in designs[other]:
                product = part.vjp(weights, count)
                scatter(result.across[shared[one]], part, product if part.through is None else product @ part.through)
        else:
            for position, left in enumerate(designs[i]):
                for right in designs[j][position if i == j else 0 :]:
                    product = cross(left, weights, right)
                    if left.through is not None:
                        product = left.through.T @ product
                    if right.through is not None:
                        product = product @ right.through
                    result.blocks.append((left, right, product, i != j or left is not right))
    return result


def add_products(tape: Tape, shares: Sequence[Products], design: np.ndarray) -> None:
    """Add the blocks' shares to the tape's Hessian. `design` D, (s, width), is the Jacobian of the shared predictors.

    Those contribute D' among D + D' across + across' D.
    """
    hessian = tape.hessian
    for left, right, product, mirrored in (block for share in shares for block in share.blocks):
        _scatter_block(hessian, left, right, product)
        if mirrored:
            _scatter_block(hessian.T, left, right, product)
    if len(design):
        among = sum(share.among for share in shares)
        across = sum(share.across for share in shares)
        times: Any = _times_keeping_zeros if tape.keep_zeros else np.dot
        used = np.flatnonzero(design.any(axis=0)) if tape.width > WIDE_HESSIAN else slice(None)
        half = times(design[:, used].T, times(design.T, among).T / 2 + across)
        hessian[used] += half
        hessian[:, used] += half.T


def _cross(left: Part, weights: Any, right: Part) -> Any:
    if sparse.issparse(left.matrix):
        by_column = left.transposed  # its columns are the rows
        scaled = by_column.data * (np.repeat(weights, np.diff(by_column.indptr)) if weights.ndim else weights)
        return sparse.csc_array((scaled, by_column.indices, by_column.indptr), by_column.shape) @ right.matrix
    if sparse.issparse(right.matrix):
        return _cross(right, weights, left).T
    if not weights.ndim:
        return weights * (left.gram if left is right else left.transposed @ right.matrix)
    if left is right and len(left.columns) >= WIDE_ENOUGH_FOR_SYMMETRY and weights.max() <= 0:
        scaled = left.transposed * np.sqrt(-weights)
        return -(scaled @ scaled.T)
    return (left.transposed * weights) @ right.matrix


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
    if sparse.issparse(block):
        entries = block.tocoo()
        np.add.at(target, (left.columns[entries.row], right.columns[entries.col]), entries.data)
    elif isinstance(left.where, slice) and isinstance(right.where, slice):
        target[left.where, right.where] += block
    else:
        np.add.at(target, (left.columns[:, None], right.columns), block)
