"""The Hessian of rows that have many predictors and few directions, as a choice among many options has.

With m predictors there are m² / 2 second derivatives f_ij, each with its own cross product. Along k directions it is
enough to have the tangents T_i = X_i B, and the change G_i = sum_j f_ij T_j of each first derivative, which forward
mode gives at the cost of about one gradient for each direction. Then B'HB = sum_i T_i' G_i.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mapfit.hessian.design import Part, total_of
from mapfit.hessian.kernels import Kernel
from mapfit.hessian.tape import Tape

# The arrays that forward mode computes for each predictor and direction, roughly. A pair of predictors takes one for
# each of their columns, and this many more.
ARRAYS_EACH_DIRECTION = 6
ARRAYS_EACH_PAIR = 4
# With fewer predictors, their pairs are few, and each has simpler code.
FEWEST_PREDICTORS = 6
# Rows are taken so many at a time, times directions, so that the tangents of all predictors stay in cache.
ELEMENTS_AT_ONCE = 16_384


def is_cheaper_by_direction(parts: Sequence[Sequence[Part]], tape: Tape) -> bool:
    """Whether that holds for the predictors with these `parts`, whose matrices must be dense."""
    by_row = [mine for mine in parts if not mine[0].shared]
    if len(by_row) < FEWEST_PREDICTORS or tape.keep_zeros:
        return False
    if not all(isinstance(part.matrix, np.ndarray) and not part.source for mine in by_row for part in mine):
        return False
    columns = sum(len(part.columns) if tape.basis is None else tape.width for mine in by_row for part in mine)
    by_pair = len(by_row) / 2 * (columns + ARRAYS_EACH_PAIR * len(by_row))
    return ARRAYS_EACH_DIRECTION * len(parts) * tape.width < by_pair


def sums_by_direction(
    kernel: Kernel, parts: Sequence[Sequence[Part]], columns: list[np.ndarray], weights: np.ndarray | None, tape: Tape
) -> tuple[float, list[tuple[Part, Any]], np.ndarray]:
    """The weighted sum of some rows, X'g for each part of each predictor, and B'HB, from a "directional" kernel."""
    # For each part, its parameters and then their tangents: (1 + k, columns).
    reads = [
        [np.vstack([tape.values[part.source][part.where], tape.jacobian(part.source)[part.where].T]) for part in mine]
        for mine in parts
    ]
    count = next(len(mine[0].matrix) for mine in parts if not mine[0].shared)
    length = ELEMENTS_AT_ONCE // (tape.width or 1) + 1
    value = 0.0
    hessian = np.zeros((tape.width, tape.width))
    first = np.empty((len(kernel.first), count))
    for start in range(0, count, length):
        rows = slice(start, min(start + length, count))
        shape = (tape.width, rows.stop - start)
        moved = [_predictor(mine, read, rows, tape) for mine, read in zip(parts, reads, strict=True)]
        predictors, tangents = zip(*moved, strict=True)
        outputs = kernel.function(*predictors, *tangents, *(column[rows] for column in columns))
        if weights is not None:
            outputs = tuple(output * weights[rows] for output in outputs)
        value += total_of(outputs[0], shape[1])
        for derivative, (position, _) in zip(first, kernel.first, strict=True):
            derivative[rows] = outputs[position]
        for position, i, _ in kernel.second:
            change = (
                outputs[position] if outputs[position].shape == shape else np.broadcast_to(outputs[position], shape)
            )
            hessian += tangents[i] @ (change.sum(axis=1)[None] if parts[i][0].shared else change.T)
    gradients = [(part, part.vjp(x, count)) for x, (_, i) in zip(first, kernel.first, strict=True) for part in parts[i]]
    return value, gradients, (hessian + hessian.T) / 2


def _predictor(parts: Sequence[Part], reads: Sequence[np.ndarray], rows: slice, tape: Tape) -> tuple[Any, np.ndarray]:
    """A predictor in these rows, and its tangents (k, rows). If all rows share it, a number and (k, 1)."""
    first = parts[0]
    if first.shared:
        total = reads[0] if first.matrix is None else reads[0] @ first.transposed
        return total[0, 0], total[1:]
    design = first.transposed[:, rows]
    reads_all = len(parts) == 1 and isinstance(first.where, slice) and len(first.columns) == tape.width
    if reads_all and tape.basis is None and design.strides[1] == design.itemsize:
        return reads[0][0] @ design, design
    total = reads[0] @ design
    for part, read in zip(parts[1:], reads[1:], strict=True):
        total += read @ part.transposed[:, rows]
    return total[0], total[1:]
