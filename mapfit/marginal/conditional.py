"""The variance of functions of the effects, given the data and the parameters: the diagonal of G H^-1 G', G = dg/du."""

import numpy as np
from scipy import sparse

from mapfit.graph.tracing.inlining import inlined
from mapfit.hessian.design import NotRowwise
from mapfit.hessian.function import Function
from mapfit.marginal.integrands import Mode
from mapfit.marginal.sums import with_sums_apart
from mapfit.numerics.sparse_cholesky import Factor, row_pairs

# Dense work is done in pieces of this many numbers.
PIECE = 2_000_000
# A row of G with more entries than this takes a solve, as it has too many pairs to look up in the inverse.
WIDEST_ROW = 16


def conditional_variances(function: Function, mode: Mode, effects: np.ndarray) -> np.ndarray:
    """For a function of the joint vector, in which the effects are at the positions `effects`: (function.size,)."""
    is_effect = np.isin(np.arange(len(mode.point)), effects)
    (program,), sums = with_sums_apart([inlined(function.program, is_effect)], is_effect)
    direct = function if program is function.program else Function(program)
    point = sums.appended(mode.point)
    columns = np.concatenate([effects, np.arange(len(mode.point), len(point))])
    try:
        direct.sparse_designs(columns, len(point))
    except NotRowwise:
        return _by_solves(_dense_jacobian(function, mode.point, effects), mode.factor)
    # G = Z + S W, for the sums W u.
    jacobian = direct.sparse_jacobian(point, columns)
    local, shares = jacobian[:, : len(effects)], jacobian[:, len(effects) :].toarray()
    with_sums = mode.factor.solve(sums.matrix[:, effects].T)
    through_sums = (shares * (2 * (local @ with_sums) + shares @ (sums.matrix[:, effects] @ with_sums))).sum(axis=1)
    return np.maximum(_by_pairs(local, mode.factor) + through_sums, 0.0)


def _by_pairs(jacobian: sparse.csr_array, factor: Factor) -> np.ndarray:
    variances = np.empty(jacobian.shape[0])
    is_wide = np.diff(jacobian.indptr) > WIDEST_ROW
    variances[is_wide] = _by_solves(jacobian[is_wide], factor)
    narrow = jacobian[~is_wide]
    rows, first, second = row_pairs(narrow, narrow)
    covariances = factor.inverse_at(narrow.indices[first], narrow.indices[second])
    variances[~is_wide] = np.bincount(rows, covariances * narrow.data[first] * narrow.data[second], narrow.shape[0])
    return variances


def _by_solves(jacobian: np.ndarray | sparse.csr_array, factor: Factor) -> np.ndarray:
    count, width = jacobian.shape
    variances = np.empty(count)
    length = 1 + PIECE // width
    for start in range(0, count, length):
        piece = sparse.csr_array(jacobian[start : start + length]).toarray().T
        variances[start : start + length] = (piece * factor.solve(piece)).sum(axis=0)
    return variances


def _dense_jacobian(function: Function, point: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """G, a few columns at a time, since each takes a number for every element of every stage."""
    length = 1 + PIECE // (len(point) + sum(stage.size for stage in function.earlier))
    pieces = []
    for start in range(0, len(effects), length):
        basis = np.equal.outer(np.arange(len(point)), effects[start : start + length])
        pieces.append(function.jacobian(point, basis.astype(float)))
    return np.hstack(pieces)
