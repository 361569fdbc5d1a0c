"""Finds r' inv(K) r and log det K where a graph writes them through a Cholesky factor, and joins them in one Op.

Their derivatives as a whole are far cheaper than those of the factorisation and of the solve.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import ExtractDiag
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import All, Sum
from scipy.linalg import blas, lapack

from mapfit.graph.tracing.folding import Folder, core_op_of, is_matmul, reduced_axes
from mapfit.graph.tracing.partial_form import PartialForm
from mapfit.graph.tracing.small_matrices import LARGEST_INVERSE, LARGEST_MATRIX

# Small covariances are joined too if, with a mean and a weight each, they have more elements than this, as a mixture's
# may. Written out, each pair of those would have a second derivative, and they would be too many for a survey's batch.
MOST_WRITTEN_OUT = 40


class GaussianForm(Op):
    """r' inv(K) r for each column r of ``values - means``, of shape (n,), and log det K.

    The inputs are the packed lower triangle of K, and then `values` and `means`, which broadcast to (k, n).
    """

    __props__ = ()

    def make_node(self, entries: Variable, values: Variable, means: Variable) -> Apply:
        """The node, with a vector and a scalar as its results."""
        return Apply(self, [entries, values, means], [pt.dvector(), pt.dscalar()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:  # type: ignore[override]
        """Factorise K and solve."""
        outputs[0][0], outputs[1][0] = forms_of(*whiten(inputs[0][None], *inputs[1:]))


def whiten(entries: np.ndarray, values: np.ndarray, means: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """L, with LL' = K, and inv(L) (values - means), of shape (b k, n). Both are NaN unless K is positive definite.

    K is block diagonal. `entries` has a row for each of its b blocks, and L is the list of their factors.
    """
    whitened = np.subtract(values, means, dtype=float, order="C")
    size = len(whitened) // len(entries)
    lowers = []
    for block, residuals in zip(entries, whitened.reshape(len(entries), size, -1), strict=True):
        lower, failed = lapack.dpotrf(lapack.dtpttr(size, block, "L")[0], lower=True, clean=False, overwrite_a=True)
        if failed:
            lower.fill(np.nan)
        # In place and transposed, since BLAS is much quicker along the long side when k is small.
        blas.dtrsm(1.0, lower, residuals.T, side=1, lower=True, trans_a=True, overwrite_b=True)
        lowers.append(lower)
    return lowers, whitened


def forms_of(lowers: list[np.ndarray], whitened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The results of `GaussianForm`, from those of `whiten`."""
    log_determinant = 2 * np.add.reduce(np.log([lower.diagonal() for lower in lowers]), None)
    return np.einsum("kn,kn->n", whitened, whitened), np.array(
        log_determinant if math.isfinite(log_determinant) else np.nan
    )


def gaussian_forms(folder: Folder, output: Variable, joined: bool) -> dict[Variable, Variable]:
    """What a `GaussianForm` can stand for under `output`: sums of squared solves, and reductions of L's diagonal.

    Those of small matrices are left to be written out in the rows, unless they are to be `joined` too.
    """
    if not folder.factors:
        return {}
    steps = list(toposort([output]))
    orders = {x: folder.shapes[x][-1] for step in steps for x in step.outputs if x in folder.factors}
    are_many = sum((k + 1) * (k + 2) // 2 for k in orders.values()) > MOST_WRITTEN_OUT
    factors = {x for x, k in orders.items() if k > LARGEST_MATRIX or are_many or joined}
    if not factors:
        return {}
    reductions = [step for step in steps if isinstance(step.op, Sum | All) and folder.varies(step.out)]
    found = {}
    log_determinants = {}
    for step in reductions:
        solve = _squared_solve(folder, step)
        factor = None if solve is None else _unshuffled(solve.inputs[0], keeping_order=True)
        if solve is not None and factor in factors and (joined or not _stays_in_rows(folder, solve.inputs[1])):
            found[step.out], log_determinants[factor] = _joined(folder, factor, solve.inputs[1])
    for step in reductions:
        # The reduction must be along the diagonal, which leaves one element.
        if np.prod(folder.shapes[step.out]) != 1:
            continue
        diagonal, of_the_determinant = _along_a_diagonal(folder, step)
        factor = _factor_of_diagonal(diagonal)
        if factor in log_determinants:
            found[step.out] = of_the_determinant(log_determinants[factor])
    found = {x: new.reshape(folder.shapes[x]) for x, new in found.items()}
    folder.learn(list(found.values()))
    return found


def has_forms(folder: Folder) -> bool:
    """Whether any graph that has been learnt may hold a `GaussianForm`."""
    return bool(folder.factors) and any(_squared_solve(folder, step) for step in folder.reductions)


def batched_forms(folder: Folder) -> dict[Variable, Variable]:
    """As `gaussian_forms`, where each row has a covariance of its own. That is a `PartialForm` with no gaps."""
    reductions = [x for x in folder.reductions if x.inputs[0].ndim == 2 and reduced_axes(x) == (1,)]
    found = {}
    log_determinants = {}
    for step in reductions:
        solved = _squared(folder, step)
        solve = None if solved is None else solved.owner
        if solve is None or not isinstance(solve.op, Blockwise) or not _solves_a_lower_triangle(solve.op.core_op):
            continue
        factor, right = solve.inputs
        count, size = folder.shapes[solved]
        cholesky = factor.owner and core_op_of(factor.owner.op)
        if not (isinstance(cholesky, Cholesky) and cholesky.lower and folder.varies(factor) and size > LARGEST_MATRIX):
            continue
        if folder.shapes[factor] == (count, size, size) and folder.shapes[right] == (count, size):
            rows, columns = np.indices((size, size))
            lower = pt.constant(np.maximum(rows, columns)), pt.constant(np.minimum(rows, columns))
            seen = pt.constant(np.ones((count, size), bool))
            sides = _as_difference(right)
            found[step.out], log_determinants[factor] = PartialForm()(*sides, factor.owner.inputs[0][:, *lower], seen)
    if not found:
        return {}
    for step in reductions:
        diagonal, of_the_determinant = _along_a_diagonal(folder, step)
        taken = None if diagonal is None else diagonal.owner
        if taken is None or not isinstance(taken.op, ExtractDiag) or taken.inputs[0] not in log_determinants:
            continue
        if (taken.op.offset, taken.op.axis1, taken.op.axis2) == (0, 1, 2):
            found[step.out] = of_the_determinant(log_determinants[taken.inputs[0]])
    folder.learn(list(found.values()))
    return found


def _along_a_diagonal(folder: Folder, step: Apply) -> tuple[Variable | None, Callable[[Variable], Variable]]:
    """x, if a reduction is sum(log x) or all(x > 0). And its result from log det LL', if x is the diagonal of L."""
    if isinstance(step.op, All):
        return _operand(folder, step.inputs[0], ps.GT, [0]), lambda x: x > -np.inf
    return _operand(folder, step.inputs[0], ps.Log) if isinstance(step.op, Sum) else None, lambda x: x / 2


def _squared(folder: Folder, step: Apply) -> Variable | None:
    """x, if a reduction is a sum of its squares."""
    if not isinstance(step.op, Sum):
        return None
    x = _operand(folder, step.inputs[0], ps.Pow, [2])
    return _operand(folder, step.inputs[0], ps.Sqr) if x is None else x


def _solves_a_lower_triangle(op: Op) -> bool:
    return isinstance(op, SolveTriangular) and op.lower and not op.unit_diagonal


def _stays_in_rows(folder: Folder, right: Variable) -> bool:
    """Whether a solve is with a small matrix, and parameters move its columns apart, as random effects may."""
    if folder.shapes[right][0] > LARGEST_INVERSE:
        return False
    values, means = _as_difference(right)
    folder.learn([values, means])
    return folder.varies(values) or (folder.varies(means) and math.prod(folder.shapes[means][1:]) > 1)


def _joined(folder: Folder, factor: Variable, right: Variable) -> list[Variable]:
    """The outputs of the `GaussianForm` for a solve of L with `right`, of shape (k,) or (k, n)."""
    size, count = (*folder.shapes[right], 1)[:2]
    # As constants, since PyTensor looks through an array that is an index one element at a time.
    columns, rows = map(pt.constant, np.triu_indices(size))
    parts = [x[:, None] if x.ndim == 1 else x for x in _as_difference(right)]
    inputs = [_factorised(factor)[rows, columns], *parts]
    folder.learn(inputs)
    outputs = GaussianForm()(*inputs)
    folder.shapes.update(zip(outputs, [(count,), ()], strict=True))
    return outputs


def _factorised(factor: Variable) -> Variable:
    """The matrix of which this is the factor. If that is written as L L' for the factor L of another, the other."""
    matrix = factor.owner.inputs[0]
    product = _unshuffled(matrix).owner
    if product is not None and is_matmul(product.op):
        left, right = product.inputs
        is_transposed = right.owner and isinstance(right.owner.op, DimShuffle) and right.owner.op.is_matrix_transpose
        if is_transposed and right.owner.inputs[0] is left and left.owner and left.owner.op == factor.owner.op:
            return _factorised(left)
    return matrix


def _as_difference(x: Variable) -> list[Variable]:
    """Two tensors of which `x` is the difference. A mean that all columns share then keeps its small Jacobian."""
    step = x.owner
    if step is not None and isinstance(step.op, DimShuffle):
        return list(map(step.op, _as_difference(step.inputs[0])))
    if step is not None and isinstance(step.op, Elemwise) and isinstance(step.op.scalar_op, ps.Sub):
        return step.inputs
    return [x, pt.constant(np.zeros((1,) * x.ndim))]


def _operand(folder: Folder, x: Variable, kind: type, numbers: Sequence[float] = ()) -> Variable | None:
    """y, if `x` is the elementwise ``kind(y, *numbers)``."""
    step = x.owner
    if step is None or not isinstance(step.op, Elemwise) or not isinstance(step.op.scalar_op, kind):
        return None
    operand, *others = step.inputs
    for other, number in zip(others, numbers, strict=True):
        if folder.varies(other) or np.ravel(folder.values[other]).tolist() != [number]:
            return None
    return operand


def _unshuffled(x: Variable, keeping_order: bool = False) -> Variable:
    """`x` before any axes of length one were added or dropped, and unless `keeping_order` before any transposition."""
    while x.owner is not None and isinstance(x.owner.op, DimShuffle):
        if keeping_order and list(x.owner.op.shuffle) != sorted(x.owner.op.shuffle):
            break
        x = x.owner.inputs[0]
    return x


def _squared_solve(folder: Folder, step: Apply) -> Apply | None:
    """The solve with a lower triangle, if `step` sums the squares of each of its columns."""
    x = _squared(folder, step)
    if x is None:
        return None
    solve = _unshuffled(x).owner
    if solve is None or not _solves_a_lower_triangle(solve.op):
        return None
    axes = set(reduced_axes(step))
    while x.owner is not solve:
        axes = {x.owner.op.new_order[axis] for axis in axes} - {"x"}
        x = x.owner.inputs[0]
    return solve if axes == {0} else None


def _factor_of_diagonal(x: Variable | None) -> Variable | None:
    """The matrix of which `x` is the diagonal, if it is one."""
    step = None if x is None else _unshuffled(x).owner
    if step is None or not isinstance(step.op, ExtractDiag) or step.op.offset:
        return None
    matrix = step.inputs[0]
    factor = _unshuffled(matrix)
    # A diagonal across an added axis would have one element.
    added = [matrix.type.shape[axis] == 1 for axis in (step.op.axis1, step.op.axis2)]
    return None if any(added) else factor
