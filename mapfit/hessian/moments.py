"""Normal vectors with one mean and one covariance count in a sum only through their mean and their scatter matrix."""

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from mapfit.graph.expression.node import walk
from mapfit.graph.tracing.program import Address, Linear, OpStage, Program, input_shape, reads
from mapfit.hessian.gaussian_form import ConditionalBlocks, covariance_order
from mapfit.hessian.rows import Rows
from mapfit.numerics.threads import blas_for

# Data whose mean is more than this many standard deviations from zero would lose digits in being rebuilt around it.
FARTHEST_MEAN = 1e5


def with_fewest_rows(program: Program, last: Rows) -> Program | None:
    """A program of k + 1 rows whose mean is that of this one's, if its rows are linear in n forms of order k.

    Its data have the same mean and covariance. None if the program is of another kind, or has few rows already.
    """
    stage = last.stage
    form = program[-2] if len(program) > 1 else stage
    order = covariance_order(form)
    if not order or isinstance(form, ConditionalBlocks) or not form.size - 1 == stage.size > 2 * (order + 1):
        return None
    assert isinstance(form, OpStage)
    entries, values, means = form.inputs
    if isinstance(values, Address) or input_shape(means)[1] > 1:
        return None
    if stage.data or not _is_linear_in_its_own_form(last, len(program) - 1):
        return None
    mean = values.mean(axis=1, keepdims=True, dtype=float)
    count = order + 1
    with blas_for(order):
        # R'R is the scatter matrix. The rows of Helmert's matrix are orthonormal, and each adds up to zero.
        root = np.linalg.qr((values - mean).T, "r") / np.sqrt(stage.size)
        few = mean + np.sqrt(count) * root.T @ linalg.helmert(count)
    if not (np.abs(mean[:, 0]) <= FARTHEST_MEAN * np.linalg.norm(root, axis=0)).all():
        return None

    def shortened(x: Linear) -> Linear:
        if x.is_shared:
            return replace(x, columns=np.array([count])) if x.source == len(program) - 1 else x
        return Linear(x.source, np.arange(count), np.eye(count))

    return (
        *program[:-2],
        replace(form, size=count + 1, inputs=(entries, few, means), shapes=((count,), ())),
        replace(stage, size=count, inputs=tuple(map(shortened, stage.inputs))),
    )


def _is_linear_in_its_own_form(last: Rows, source: int) -> bool:
    """Whether rows differ only in that each reads its own form from `source`, and all are one linear function of it."""
    size = last.size
    for x in reads(last.stage):
        assert isinstance(x, Linear)
        if x.is_shared:
            if x.source == source and x.columns.tolist() != [size]:  # which is the log determinant
                return False
            continue
        if x.source != source or not np.array_equal(x.columns, np.arange(size)):
            return False
        if (sparse.csr_array(x.matrix) != sparse.eye_array(size)).nnz:
            return False
    by_row = [i for i, x in enumerate(last.form.nodes) if x.rows]
    is_curved = any(last.form.depends_on((i, j)) for i in by_row for j in by_row)
    has_steps = any(
        x.rows and x.op not in ("input", "add", "mul") for x in walk([last.form.expression, last.form.valid])
    )
    return not is_curved and not has_steps
