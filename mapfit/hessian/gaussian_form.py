"""The stage for the quadratic forms and the log determinant of one large covariance."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import blas, lapack

from mapfit.graph.tracing.gaussian_form import forms_of, whiten
from mapfit.graph.tracing.program import Address, OpStage
from mapfit.hessian.design import as_slice
from mapfit.hessian.tape import Tape
from mapfit.numerics.dense_cholesky import mirrored, packed, triangle


@dataclass(frozen=True, eq=False)
class _Tangents:
    """`residuals` is D, (k, 1 or n, width). `covariances` has E, (k, k), for each of the directions that are `used`."""

    residuals: np.ndarray
    covariances: np.ndarray
    used: np.ndarray


@dataclass(eq=False)
class _Saved:
    lower: np.ndarray  # L, (k, k)
    whitened: np.ndarray  # z, (k, n)
    tangents: _Tangents | None = None


class GaussianFormStage:
    """The `Stage` of a `GaussianForm`. With LL' = K, z = inv(L) r, D = inv(L) dr and E = inv(L) dK inv(L)',

        d(z'z) = 2 z'D - z'E z          d²(z'z) = 2 |D - E z|²
        d(log det K) = tr(E)            d²(log det K) = -tr(E E)

    The gradient in K needs no direction: it is inv(K) for the determinant, and -aa' for a form, where a = inv(K) r.
    """

    def __init__(self, stage: OpStage) -> None:
        self.size = stage.size
        entries, *self._sides = stage.inputs
        self._source, self._entries = entries.source, as_slice(entries.columns)
        self._moving = [(x, sign) for x, sign in zip(self._sides, (1, -1), strict=True) if isinstance(x, Address)]

    def values(self, tape: Tape) -> np.ndarray:
        """The n quadratic forms, and then the log determinant."""
        sides = (tape.values[x.source][x.columns] if isinstance(x, Address) else x for x in self._sides)
        lower, whitened = whiten(tape.values[self._source][self._entries], *sides)
        tape.saved[self] = _Saved(lower, whitened)
        return np.append(*forms_of(lower, whitened))

    def _tangents(self, tape: Tape) -> _Tangents:
        saved: _Saved = tape.saved[self]
        if saved.tangents is None:
            size = len(saved.lower)
            moves = np.zeros((size, 1, tape.width))
            for x, sign in self._moving:
                moves = moves + sign * tape.jacobian(x.source)[x.columns]
            residuals = blas.dtrsm(1.0, saved.lower, moves.reshape(size, -1), lower=True).reshape(moves.shape)
            changes = tape.jacobian(self._source)[self._entries].T
            used = np.flatnonzero([change.any() for change in changes])
            covariances = np.empty((len(used), size, size))
            for i, direction in enumerate(used):
                change = triangle(changes[direction], size)
                covariances[i] = mirrored(lapack.dsygst(change, saved.lower, lower=True, overwrite_a=True)[0])
            saved.tangents = _Tangents(residuals, covariances, used)
        return saved.tangents

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        whitened, tangents = tape.saved[self].whitened, self._tangents(tape)
        result = np.zeros((self.size, tape.width))
        moves = np.broadcast_to(tangents.residuals, (*whitened.shape, tape.width))
        result[:-1] = 2 * np.einsum("kn,knw->nw", whitened, moves)
        for direction, change in zip(tangents.used, tangents.covariances, strict=True):
            result[:-1, direction] -= np.einsum("kn,kn->n", whitened, change @ whitened)
            result[-1, direction] = change.trace()
        return result

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        saved: _Saved = tape.saved[self]
        of_forms, of_determinant = weights[:-1], weights[-1]
        # A column with no weight may have no value.
        whitened = saved.whitened if of_forms.all() else np.where(of_forms != 0, saved.whitened, 0.0)
        scaled = blas.dtrsm(1.0, saved.lower, whitened.T, side=1, lower=True).T
        weighted = scaled * of_forms
        for x, sign in self._moving:
            shared = tuple(axis for axis, length in enumerate(x.columns.shape) if length == 1)
            np.add.at(tape.adjoint(x.source), x.columns, 2 * sign * weighted.sum(axis=shared, keepdims=True))
        # An element below the diagonal of K stands for two.
        inverse = lapack.dpotri(saved.lower, lower=True)[0]
        adjoint = blas.dgemm(-2.0, weighted.T, scaled.T, 2 * of_determinant, inverse, trans_a=True, overwrite_c=True)
        adjoint[np.diag_indices(len(adjoint))] /= 2
        if isinstance(self._entries, slice):
            tape.adjoint(self._source)[self._entries] += packed(adjoint)
        else:
            np.add.at(tape.adjoint(self._source), self._entries, packed(adjoint))
        if order > 1:
            tangents = self._tangents(tape)
            flat = tangents.covariances.reshape(len(tangents.used), adjoint.size)
            tape.hessian[np.ix_(tangents.used, tangents.used)] -= of_determinant * (flat @ flat.T)
            tape.hessian += _hessian_of_forms(whitened, of_forms, tangents)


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
    moves[..., tangents.used] -= np.moveaxis(tangents.covariances @ whitened, 0, -1)
    return 2 * np.tensordot(moves * weights[:, None], moves, ((0, 1), (0, 1)))
