"""The stage for the quadratic forms and the log determinant of one large covariance."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from mapfit.graph.tracing.gaussian_form import GaussianForm, forms_of, whiten
from mapfit.graph.tracing.program import Address, OpStage, RowStage
from mapfit.hessian.design import as_slice
from mapfit.hessian.tape import Tape
from mapfit.numerics.dense_cholesky import packed, packed_position, triangle, triangular_inverse

# The Hessian is first formed for the crosses, so its memory is up to the square of this times the final one's.
CROSSES_PER_DIRECTION = 4
# Up to this order, whole products for all blocks at once are quicker than a quarter of the arithmetic in LAPACK.
LARGEST_BATCHED = 72
# And up to this one, two triangular products are, with half of it.
LARGEST_MULTIPLIED = 160
# Changes of a covariance that differ by less than this share of a variance differ by the rounding of its entries.
SAME_CHANGE = 2e-15
# In dK = a K + b I the two terms cancel but for the correlations, so weaker ones than this would cost too many digits.
LEAST_CORRELATION = 1e-2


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


@dataclass(frozen=True, eq=False)
class _Crosses:
    """Each direction's dK as a sum of crosses e u' + u e', where e is a unit vector: one row with its column.

    For m crosses, `units` and `arms` are inv(L) e and inv(L) u, (k, m). `owners`, (width, m), sums them by direction.
    """

    units: np.ndarray
    arms: np.ndarray
    owners: np.ndarray

    def hessian(
        self, whitened: np.ndarray, weights: np.ndarray, of_determinant: float, moves: np.ndarray
    ) -> np.ndarray:
        """The Hessian of the weighted forms and determinant, if all columns share the `moves` D, (k, width).

        Two crosses give tr(E_a E_b M), where M = 2 sum(w z z') - `of_determinant` I. That takes only inner products.
        """
        e, u = self.units, self.arms
        middle = 2 * (whitened * weights) @ whitened.T - of_determinant * np.eye(len(whitened))
        of_units, of_arms = e.T @ middle, u.T @ middle
        mixed = (u.T @ e) * (of_units @ u)
        pairs = mixed + mixed.T + (u.T @ u) * (of_units @ e) + (e.T @ e) * (of_arms @ u)
        total = whitened @ weights
        half = (weights.sum() * moves.T - 2 * self.owners @ (e * (total @ u) + u * (total @ e)).T) @ moves
        return self.owners @ pairs @ self.owners.T + half + half.T


class _CrossLayout(NamedTuple):
    """For m crosses, `units` has the position of the 1 in each e. `owners` is as for `_Crosses`."""

    size: int
    units: np.ndarray
    places: np.ndarray
    shares: np.ndarray
    owners: np.ndarray

    def arms(self, changes: np.ndarray) -> np.ndarray:
        """Each u, (..., k, m), from the elements of dK that move."""
        arms = np.zeros((*changes.shape[:-1], self.size * len(self.units)))
        arms[..., self.places] = changes * self.shares
        return arms.reshape(*changes.shape[:-1], self.size, -1)


@lru_cache(maxsize=16)
def layout_of_crosses(moved: bytes, size: int, width: int) -> _CrossLayout:
    """The crosses for these flat positions in the packed dK, (width, entries)."""
    directions, entries = np.divmod(np.frombuffer(moved, np.intp), size * (size + 1) // 2)
    # An entry is in two lines of its direction's dK, and goes to the cross of the fuller one.
    first, second = (directions * size + index[entries] for index in np.triu_indices(size))
    fullness = np.bincount(np.append(first, second))
    lines = np.where(fullness[first] >= fullness[second], first, second)
    distinct, crosses = np.unique(lines, return_inverse=True)
    count = len(distinct)
    owners = np.zeros((width, count))
    owners[distinct // size, np.arange(count)] = 1.0
    places = (first + second - lines) % size * count + crosses
    return _CrossLayout(size, distinct % size, places, np.where(first == second, 0.5, 1.0), owners)


@dataclass(eq=False)
class _Saved:
    entries: np.ndarray  # the packed K, (b, entries)
    lowers: list[np.ndarray]  # L, (k, k), for each of b blocks
    whitened: np.ndarray  # z, (b k, n)
    tangents: _Tangents | None = None

    @cached_property
    def inverses(self) -> list[np.ndarray]:
        """inv(L) for each block."""
        return list(map(triangular_inverse, self.lowers))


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
        self._order = covariance_order(stage)
        self._moving = [(x, sign) for x, sign in zip(self._sides, (1, -1), strict=True) if isinstance(x, Address)]

    def values(self, tape: Tape) -> np.ndarray:
        """The n quadratic forms, and then the log determinant."""
        sides = (tape.value(x) for x in self._sides)
        entries = tape.values[self._source][self._entries].reshape(self._blocks, -1)
        lowers, whitened = whiten(entries, *sides)
        tape.saved[self] = _Saved(entries, lowers, whitened)
        values = np.empty(self.size)
        values[:-1], values[-1] = forms_of(lowers, whitened)
        return values

    def _moves(self, tape: Tape) -> np.ndarray:
        """D, of shape (b k, 1 or n, width)."""
        saved: _Saved = tape.saved[self]
        moves = np.zeros((len(saved.whitened), 1, tape.width))
        if not self._moving:
            return moves
        for x, sign in self._moving:
            moves = moves + sign * tape.jacobian(x.source)[x.columns]
        return _solved(saved.lowers, moves.reshape(len(moves), -1), transposed=False).reshape(moves.shape)

    def _crosses(self, tape: Tape) -> _Crosses | None:
        """The changes of K, if the directions are many and each moves few of its rows, as a factor's loading does."""
        size = self._order
        if self._blocks > 1 or tape.width < size or any(x.columns.shape[1] > 1 for x, _ in self._moving):
            return None
        changes = tape.jacobian(self._source)[self._entries].T.ravel()
        moved = np.flatnonzero(changes != 0)
        if not 0 < len(moved) <= CROSSES_PER_DIRECTION * tape.width * size:
            return None
        layout = layout_of_crosses(moved.tobytes(), size, tape.width)
        if len(layout.units) > CROSSES_PER_DIRECTION * tape.width:
            return None
        inverse = tape.saved[self].inverses[0]
        return _Crosses(inverse.take(layout.units, axis=1), inverse @ layout.arms(changes[moved]), layout.owners)

    def _tangents(self, tape: Tape) -> _Tangents:
        saved: _Saved = tape.saved[self]
        if saved.tangents is None:
            changes, entries = tape.jacobian(self._source).T, self._entries
            changes = changes[:, entries] if isinstance(entries, slice) else changes.take(entries, axis=1)
            used = np.flatnonzero(changes.any(axis=1))
            changes = changes.reshape(tape.width, self._blocks, self._order * (self._order + 1) // 2)
            covariances = _whitened_changes(saved, changes[as_slice(used)])
            saved.tangents = _Tangents(self._moves(tape), covariances, used)
        return saved.tangents

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        whitened, crosses = tape.saved[self].whitened, self._crosses(tape)
        result = np.zeros((self.size, tape.width), order="F")
        if crosses is not None:  # z'E z = 2 z'e z'u, and tr(E) = 2 e'u
            products = (crosses.units.T @ whitened) * (crosses.arms.T @ whitened)
            result[:-1] = ((2 * self._moves(tape)[:, 0].T) @ whitened - (2 * crosses.owners) @ products).T
            result[-1] = 2 * crosses.owners @ np.vecdot(crosses.units.T, crosses.arms.T)
            return result
        tangents = self._tangents(tape)
        if tangents.residuals.shape[1] == 1:
            result[:-1] = whitened.T @ (2 * tangents.residuals[:, 0])
        else:
            result[:-1] = 2 * np.einsum("kn,knw->nw", whitened, tangents.residuals)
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
        adjoint = _adjoint_of_entries(saved, scaled, weighted, of_determinant)
        if isinstance(self._entries, slice):
            tape.adjoint(self._source)[self._entries] += adjoint
        else:
            np.add.at(tape.adjoint(self._source), self._entries, adjoint)
        if order < 2:
            return
        crosses = self._crosses(tape)
        if crosses is not None:
            tape.hessian += crosses.hessian(whitened, of_forms, of_determinant, self._moves(tape)[:, 0])
        else:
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


@lru_cache(maxsize=16)
def packed_places(size: int, whole: bool) -> np.ndarray:
    """The positions among the packed entries of the `whole` matrix, or else of its diagonal."""
    points = np.arange(size)
    return packed_position(points[:, None] if whole else points, points, size)


@lru_cache(maxsize=16)
def _upper_half(size: int) -> np.ndarray:
    return np.tri(size).T - np.eye(size) / 2


def _whitened_changes(saved: _Saved, changes: np.ndarray) -> np.ndarray:
    """E as `_Tangents` stores it, (directions, b, k, k), from the packed dK, (directions, b, entries)."""
    size = len(saved.lowers[0])
    if size <= LARGEST_BATCHED:
        inverses = np.array(saved.inverses)
        covariances = changes.take(packed_places(size, whole=True), axis=-1)
        np.matmul(inverses @ covariances, np.ascontiguousarray(inverses.mT), out=covariances)
        covariances *= _upper_half(size)
        return covariances
    covariances = np.empty((*changes.shape[:2], size, size))
    for block, lower in enumerate(saved.lowers):
        of_identity = None
        for covariance, change in zip(covariances[:, block], changes[:, block], strict=True):
            multiples = _multiples(change, saved.entries[block], size)
            if multiples is None and size <= LARGEST_MULTIPLIED:
                inverse, whole = saved.inverses[block], change.take(packed_places(size, whole=True)).T
                half = blas.dtrmm(1.0, inverse, whole, lower=True, overwrite_b=True)
                both = blas.dtrmm(1.0, inverse, half, side=1, lower=True, trans_a=True, overwrite_b=True)
                np.multiply(both.T, _upper_half(size), out=covariance)
                continue
            if multiples is None:
                covariance[:] = lapack.dsygst(triangle(change, size), lower, lower=True, overwrite_a=True)[0].T
            else:
                if of_identity is None:  # inv(L) inv(L)', in a third of the arithmetic
                    of_identity = lapack.dlauum(saved.inverses[block][::-1, ::-1])[0][::-1, ::-1].T
                np.multiply(of_identity, multiples[1], out=covariance)
                covariance.flat[:: size + 1] += multiples[0]
            covariance.flat[:: size + 1] /= 2
    return covariances


def _multiples(change: np.ndarray, entries: np.ndarray, size: int) -> tuple[float, float] | None:
    """a and b, if the packed dK is a K + b I but for rounding, as it is for an amplitude and for the noise."""
    strongest = 1 + np.abs(entries[1:size]).argmax()  # of the first point's covariances
    is_correlated = abs(entries[strongest]) > LEAST_CORRELATION * entries[0]
    of_covariance = change[strongest] / entries[strongest] if is_correlated else 0.0
    of_identity = change[0] - of_covariance * entries[0]
    rest = change - of_covariance * entries
    diagonal = packed_places(size, whole=False)
    rest[diagonal] -= of_identity
    rounding = SAME_CHANGE * (abs(of_covariance) * entries[diagonal].min() + abs(of_identity))
    return (of_covariance, of_identity) if np.abs(rest, out=rest).max() <= rounding else None


def _adjoint_of_entries(saved: _Saved, scaled: np.ndarray, weighted: np.ndarray, of_determinant: float) -> np.ndarray:
    """The packed blocks of w inv(K) - `weighted` `scaled`', in which an element below the diagonal stands for two."""
    size = len(saved.lowers[0])
    shape = (len(saved.lowers), size, -1)
    adjoint = np.empty((len(saved.lowers), size * (size + 1) // 2))
    for row, inverse, left, right in zip(
        adjoint, saved.inverses, weighted.reshape(shape), scaled.reshape(shape), strict=True
    ):
        precision = lapack.dlauum(inverse, lower=True)[0]
        row[:] = packed(
            blas.dgemm(-2.0, left.T, right.T, 2 * of_determinant, precision, trans_a=True, overwrite_c=True)
        )
    adjoint[:, packed_places(size, whole=False)] /= 2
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
