"""The stage for the quadratic forms and the log determinant of one large covariance."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

from mapfit.graph.tracing.gaussian_form import GaussianForm, forms_of, whiten
from mapfit.graph.tracing.program import Address, OpStage, RowStage
from mapfit.hessian.design import as_slice
from mapfit.hessian.tape import Tape


@dataclass(frozen=True, eq=False)
class _Tangents:
    """`residuals` is D, (b k, 1 or n, width). `covariances` has E, (b, k, k), for each direction that is `used`.

    Each E is stored as its upper triangle, with half of its diagonal, so that the whole is that plus its transpose.
    """

    residuals: np.ndarray
    covariances: np.ndarray
    used: np.ndarray

    def times(self, whitened: np.ndarray) -> np.ndarray:
        """E z for each used direction, of shape (used, b k, n)."""
        _, blocks, size, _ = self.covariances.shape
        columns = whitened.reshape(blocks, size, -1)
        return (self.covariances @ columns + self.covariances.mT @ columns).reshape(-1, *whitened.shape)

    def diagonals(self) -> np.ndarray:
        """The diagonal of E for each used direction, of shape (used, b k)."""
        return 2 * self.covariances.diagonal(axis1=2, axis2=3).reshape(len(self.used), len(self.residuals))


@dataclass(eq=False)
class _Saved:
    lowers: list[np.ndarray]  # L, (k, k), for each of b blocks
    whitened: np.ndarray  # z, (b k, n)
    tangents: _Tangents | None = None


class GaussianFormStage:
    """The `Stage` of a `GaussianForm`. With LL' = K, z = inv(L) r, D = inv(L) dr and E = inv(L) dK inv(L)',

        d(z'z) = 2 z'D - z'E z          d²(z'z) = 2 |D - E z|²
        d(log det K) = tr(E)            d²(log det K) = -tr(E E)

    The gradient in K needs no direction: it is inv(K) for the determinant, and -aa' for a form, where a = inv(K) r.
    If the entries' address is a matrix, K is block diagonal, and each row of it has the entries of one block.
    """

    def __init__(self, stage: OpStage) -> None:
        self.size = stage.size
        entries, *self._sides = stage.inputs
        self._source = entries.source
        self._entries = as_slice(entries.columns.ravel())
        self._blocks = len(np.atleast_2d(entries.columns))
        self._moving = [(x, sign) for x, sign in zip(self._sides, (1, -1), strict=True) if isinstance(x, Address)]

    def values(self, tape: Tape) -> np.ndarray:
        """The n quadratic forms, and then the log determinant."""
        sides = (tape.values[x.source][x.columns] if isinstance(x, Address) else x for x in self._sides)
        lowers, whitened = whiten(tape.values[self._source][self._entries].reshape(self._blocks, -1), *sides)
        tape.saved[self] = _Saved(lowers, whitened)
        return np.append(*forms_of(lowers, whitened))

    def _tangents(self, tape: Tape) -> _Tangents:
        saved: _Saved = tape.saved[self]
        if saved.tangents is None:
            size = len(saved.lowers[0])
            moves = np.zeros((len(saved.whitened), 1, tape.width))
            for x, sign in self._moving:
                moves = moves + sign * tape.jacobian(x.source)[x.columns]
            if self._moving:
                moves = _solved(saved.lowers, moves.reshape(len(moves), -1), transposed=False).reshape(moves.shape)
            changes = np.ascontiguousarray(tape.jacobian(self._source)[self._entries].T)
            used = np.flatnonzero(changes.any(axis=1))
            changes = changes.reshape(tape.width, self._blocks, size * (size + 1) // 2)
            covariances = np.empty((len(used), self._blocks, size, size))
            for results, direction in zip(covariances, used, strict=True):
                for block, entries in enumerate(changes[direction]):
                    change = lapack.dtpttr(size, entries, "L")[0]
                    results[block] = lapack.dsygst(change, saved.lowers[block], lower=True, overwrite_a=True)[0].T
            covariances[..., np.arange(size), np.arange(size)] /= 2
            saved.tangents = _Tangents(moves, covariances, used)
        return saved.tangents

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        whitened, tangents = tape.saved[self].whitened, self._tangents(tape)
        result = np.zeros((self.size, tape.width))
        moves = np.broadcast_to(tangents.residuals, (*whitened.shape, tape.width))
        result[:-1] = 2 * np.einsum("kn,knw->nw", whitened, moves)
        columns = whitened.reshape(self._blocks, -1, whitened.shape[1])
        for direction, half in zip(tangents.used, tangents.covariances, strict=True):
            result[:-1, direction] -= 2 * np.einsum("bkn,bkn->n", columns, half @ columns)
        result[-1, tangents.used] = tangents.diagonals().sum(axis=1)
        return result

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        saved: _Saved = tape.saved[self]
        of_forms, of_determinant = weights[:-1], weights[-1]
        # A column with no weight may have no value.
        whitened = saved.whitened if of_forms.all() else np.where(of_forms != 0, saved.whitened, 0.0)
        scaled = _solved(saved.lowers, whitened, transposed=True)
        weighted = scaled * of_forms
        for x, sign in self._moving:
            shared = tuple(axis for axis, length in enumerate(x.columns.shape) if length == 1)
            np.add.at(tape.adjoint(x.source), x.columns, 2 * sign * weighted.sum(axis=shared, keepdims=True))
        adjoint = _adjoint_of_entries(saved.lowers, scaled, weighted, of_determinant)
        if isinstance(self._entries, slice):
            tape.adjoint(self._source)[self._entries] += adjoint
        else:
            np.add.at(tape.adjoint(self._source), self._entries, adjoint)
        if order > 1:
            tangents = self._tangents(tape)
            flat = tangents.covariances.reshape(len(tangents.used), len(whitened) * len(saved.lowers[0]))
            diagonals = tangents.diagonals()
            traces = 2 * (flat @ flat.T) + diagonals @ diagonals.T / 2
            tape.hessian[np.ix_(tangents.used, tangents.used)] -= of_determinant * traces
            tape.hessian += _hessian_of_forms(whitened, of_forms, tangents)


@dataclass(frozen=True, eq=False)
class ConditionalBlocks(OpStage):
    """A block diagonal `GaussianForm`, whose blocks all begin with the same points, which are to count only once.

    `common` is the form of those points alone.
    """

    common: OpStage


class ConditionalBlocksStage:
    """The `Stage` of `ConditionalBlocks`, from p(c) prod_b p(b | c) = p(c) ** (1 - blocks) prod_b p(b, c)."""

    def __init__(self, stage: ConditionalBlocks) -> None:
        self.size = stage.size
        self._blocks = GaussianFormStage(stage)
        self._common = GaussianFormStage(stage.common)
        self._power = 1 - len(stage.inputs[0].columns)

    def values(self, tape: Tape) -> np.ndarray:
        """The n quadratic forms, and then the log determinant."""
        return self._blocks.values(tape) + self._power * self._common.values(tape)

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        return self._blocks.jacobian(tape) + self._power * self._common.jacobian(tape)

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        self._blocks.accumulate(tape, weights, order)
        self._common.accumulate(tape, self._power * weights, order)


def covariance_order(stage: RowStage | OpStage) -> int:
    """The order of the covariance, or of each of its blocks, if the stage is a `GaussianForm`. Otherwise 0."""
    if not isinstance(stage, OpStage) or not isinstance(stage.step.op, GaussianForm):
        return 0
    return math.isqrt(2 * stage.inputs[0].columns.shape[-1])


def _solved(lowers: list[np.ndarray], right: np.ndarray, transposed: bool) -> np.ndarray:
    """inv(L) or its transpose, times a matrix of shape (b k, n)."""
    pairs = zip(lowers, right.reshape(len(lowers), -1, right.shape[1]), strict=True)
    return np.concatenate([blas.dtrsm(1.0, x, y.T, side=1, lower=True, trans_a=not transposed).T for x, y in pairs])


def _adjoint_of_entries(
    lowers: list[np.ndarray], scaled: np.ndarray, weighted: np.ndarray, of_determinant: float
) -> np.ndarray:
    """The packed blocks of w inv(K) - `weighted` `scaled`', in which an element below the diagonal stands for two."""
    size = len(lowers[0])
    shape = (len(lowers), size, -1)
    blocks = []
    for lower, left, right in zip(lowers, weighted.reshape(shape), scaled.reshape(shape), strict=True):
        inverse = lapack.dpotri(lower, lower=True)[0]
        block = blas.dgemm(-2.0, left.T, right.T, 2 * of_determinant, inverse, trans_a=True, overwrite_c=True)
        blocks.append(lapack.dtrttp(block, "L")[0])
    adjoint = np.array(blocks)
    columns = np.arange(size)
    adjoint[:, columns * size - columns * (columns - 1) // 2] /= 2
    return adjoint.ravel()


def _hessian_of_forms(whitened: np.ndarray, weights: np.ndarray, tangents: _Tangents) -> np.ndarray:
    """The sum over the columns of 2 w U'U, where U = D - E z is (k, width).

    If they share D, U is linear in (z, 1). The k + 1 eigenvectors of its scatter matrix then stand for all n columns.
    """
    size, count = whitened.shape
    factors = np.ones(count)  # of D
    if tangents.residuals.shape[1] == 1 and count > size + 1:
        unit = np.abs(whitened).max() or 1.0
        extended = np.vstack([whitened / unit, factors])
        scatter = (extended * weights) @ extended.T
        if np.isfinite(scatter).all():
            weights, vectors = np.linalg.eigh(scatter)
            whitened, factors = unit * vectors[:-1], vectors[-1]
    moves = tangents.residuals * factors[:, None]
    moves[..., tangents.used] -= np.moveaxis(tangents.times(whitened), 0, -1)
    return 2 * np.tensordot(moves * weights[:, None], moves, ((0, 1), (0, 1)))
