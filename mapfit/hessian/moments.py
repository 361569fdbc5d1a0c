"""Normal vectors with linear means and one covariance count in a sum only through their cross products."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter

import numpy as np
from scipy import linalg, sparse

from mapfit.graph.expression.node import Node, input_slot, walk
from mapfit.graph.expression.polynomials import degrees_in
from mapfit.graph.tracing.program import Address, Linear, OpStage, Program, RowStage, input_shape, reads
from mapfit.hessian.gaussian_form import ConditionalBlocks, covariance_order
from mapfit.hessian.rows import Rows
from mapfit.hessian.tape import Tape
from mapfit.numerics.threads import blas_for

# Data that are more than this many residual deviations from zero would lose digits in being rebuilt.
FARTHEST_MEAN = 1e5
# The design of the means is not formed if it would have more elements than this.
LARGEST_DESIGN = 10_000_000
# A stage for the means of all rows may have each equation's design in all of its elements, so it has no more of them.
MOST_MEANS = 200_000

_varies, _by_row = attrgetter("varies"), attrgetter("rows")


def is_worth_joining(program: Program) -> bool:
    """Whether its rows are quadratic, as those of a `GaussianForm` that is written out are, and have few means."""
    last = program[-1]
    if not isinstance(last, RowStage) or any(map(covariance_order, program)) or _degree(last.expression, _by_row) != 2:
        return False
    return all(x.is_shared for x in last.inputs) or last.size * len(last.data) <= MOST_MEANS


def with_fewest_rows(program: Program) -> Program | None:
    """A program of few rows whose mean is that of this one's, if its rows are linear in n forms of order k.

    Its residuals have the same mean cross products at every point. None if the program is of another kind, or has few
    rows already.
    """
    last = program[-1]
    form = program[-2] if len(program) > 1 else last
    order = covariance_order(form)
    if not order or isinstance(form, ConditionalBlocks) or not form.size - 1 == last.size > 2 * (order + 1):
        return None
    assert isinstance(form, OpStage)
    assert isinstance(last, RowStage)
    entries, values, means = form.inputs
    if isinstance(values, Address) or last.data or not _is_linear_in_its_own_form(last, len(program) - 1):
        return None
    stages, values = list(program[:-2]), np.broadcast_to(values, (order, last.size))
    with blas_for(order):
        if not isinstance(means, Address) and input_shape(means)[1] > 1:
            values, means = values - means, np.zeros((order, 1))
        if input_shape(means)[1] == 1:
            few = _with_the_same_moments(values)
        elif means.source and any(x.source == means.source for x in last.inputs):
            return None
        else:
            few, means = _regressed(stages, values, means)
    if few is None:
        return None
    count = few.shape[1]

    def shortened(x: Linear) -> Linear:
        if x.is_shared:
            return replace(x, columns=np.array([count]), source=len(stages) + 1) if x.source == len(program) - 1 else x
        return Linear(len(stages) + 1, np.arange(count), np.eye(count))

    return (
        *stages,
        replace(form, size=count + 1, inputs=(entries, few, means), shapes=((count,), ())),
        replace(last, size=count, inputs=tuple(map(shortened, last.inputs))),
    )


def _with_the_same_moments(values: np.ndarray) -> np.ndarray | None:
    """k + 1 vectors, (k, k + 1), with the mean and the covariance of n. None if they would lose digits."""
    mean = values.mean(axis=1, keepdims=True, dtype=float)
    # R'R is the covariance. The rows of Helmert's matrix are orthonormal, and each adds up to zero.
    root = np.linalg.qr((values - mean).T, "r") / math.sqrt(values.shape[1])
    few = mean + math.sqrt(len(root) + 1) * root.T @ linalg.helmert(len(root) + 1)
    return few if _keeps_its_digits(few / math.sqrt(len(root) + 1), root) else None


def _regressed(
    stages: list[RowStage | OpStage], values: np.ndarray, means: Address
) -> tuple[np.ndarray | None, Address]:
    """Fewer vectors for means that are linear in the parameters, and their own means, which it puts among `stages`.

    Each row of the residuals is a combination of the columns of Z, which holds the designs and the values. With Z = QR
    the same combinations of the columns of R have the same cross products.
    """
    stage = stages[-1] if means.source else None
    if stage is not None and (means.source < len(stages) or not _is_linear_in_the_parameters(stage)):
        return None, means
    columns = np.unique(means.columns if stage is None else np.concatenate([x.columns for x in reads(stage)]))
    order, count = values.shape
    if order * count * len(columns) > LARGEST_DESIGN:
        return None, means
    rows = (Rows(stage),) if isinstance(stage, RowStage) else ()
    tape = Tape(rows, [np.zeros(columns[-1] + 1)], np.eye(columns[-1] + 1)[:, columns], False)
    tape.values += [x.values(tape) for x in rows]
    at = Address(len(rows), np.broadcast_to(means.columns, (order, count)))
    designs = tape.jacobian(at.source).T[:, at.columns].reshape(-1, count)
    # Equations often share a predictor, or lack it. Only equal columns have equal random sums.
    sums = np.vecdot(designs, np.random.default_rng(0).random(count))
    used = np.flatnonzero(sums)
    _, distinct, places = np.unique(sums[used], return_index=True, return_inverse=True)
    size = len(distinct) + order
    if 2 * size >= count or not np.isfinite(sums).all():
        return None, means
    root = np.linalg.qr(np.vstack([designs[used[distinct]], values - tape.value(at)]).T, "r") * math.sqrt(size / count)
    few = root[:, -order:].T
    if not _keeps_its_digits(few, root[-order:, -order:]):
        return None, means
    shortened = np.zeros((len(designs), size))
    shortened[used] = root.T[places]
    design = Linear(0, columns, shortened.reshape(len(columns), -1).T)
    stages[len(stages) - len(rows) :] = [RowStage(few.size, input_slot(0, rows=True), (), (), (design,))]
    return few, Address(len(stages), np.arange(few.size).reshape(few.shape))


def _keeps_its_digits(vectors: np.ndarray, root: np.ndarray) -> bool:
    """Whether each row of `vectors` has a fair share left, the diagonal of `root`, once all before it are taken out."""
    return bool((np.linalg.norm(vectors, axis=1) < FARTHEST_MEAN * np.abs(root.diagonal())).all())


def _is_linear_in_the_parameters(stage: RowStage | OpStage) -> bool:
    if not isinstance(stage, RowStage) or stage.checks or any(x.source for x in stage.inputs):
        return False
    return _degree(stage.expression, _varies) == 1


def _is_linear_in_its_own_form(last: RowStage, source: int) -> bool:
    """Whether rows differ only in that each reads its own form from `source`, and all are one linear function of it."""
    size = last.size
    for x in last.inputs:
        if x.is_shared:
            if x.source == source and x.columns.tolist() != [size]:  # which is the log determinant
                return False
            continue
        if x.source != source or not np.array_equal(x.columns, np.arange(size)):
            return False
        if (sparse.csr_array(x.matrix) != sparse.eye_array(size)).nnz:
            return False
    return _degree(last.expression, _by_row) <= 1 and not any(check.rows for check, _ in last.checks)


@lru_cache(maxsize=512)
def _degree(expression: Node, counts: Callable[[Node], bool]) -> float:
    """A bound on its degree as a polynomial in the leaves that count, or infinity if it is no such polynomial."""
    return degrees_in({x for x in walk([expression]) if counts(x) and not x.args}, expression)[expression]
