"""The stage for the quadratic forms and the log determinant of a Kronecker product with noise."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mapfit.graph.tracing.kronecker_form import Diagonalised, diagonalised, times_each
from mapfit.graph.tracing.program import Address, OpStage, input_shape
from mapfit.hessian.tape import Tape


class _Tangents(NamedTuple):
    """For each of w directions, on the first axis, and in the basis of the eigenvectors."""

    factors: list[np.ndarray]  # E_i, (w, k_i, k_i)
    diagonals: list[np.ndarray]  # of each E_i, along its own axis
    products: list[np.ndarray]  # E_i a, (w, n, k_1, ..., k_d)
    variances: np.ndarray  # the diagonal of dK, (w, k_1, ..., k_d)
    residuals: np.ndarray  # dr, as the products
    solved: np.ndarray  # dK a, as the products


class KroneckerFormStage:
    """The `Stage` of a `KroneckerForm`. With P = inv(K), a = P r and u = dr - dK a, along any direction,

        d(r'P r) = 2 a'dr - a'dK a          d²(r'P r) = 2 u'P u - a'd²K a
        d(log det K) = tr(P dK)             d²(log det K) = tr(P d²K) - tr(P dK P dK)

    In the basis of the eigenvectors P is diagonal. A factor's change is a matrix E_i along its own axis, and dK is ds
    plus the sum of each E_i times the eigenvalues of the other factors. d²K has the pairs of those.
    """

    def __init__(self, stage: OpStage) -> None:
        self.size = stage.size
        self._inputs = stage.inputs

    def values(self, tape: Tape) -> np.ndarray:
        """The n quadratic forms, and then the log determinant."""
        at = tape.saved[self] = diagonalised(*map(tape.value, self._inputs))
        return np.append(*at.forms())

    def _tangents(self, tape: Tape) -> _Tangents:
        at: Diagonalised = tape.saved[self]
        width, solved = tape.width, at.residuals / at.variances
        residuals, noise, *factors = (
            np.moveaxis(tape.jacobian(x.source)[x.columns], -1, 0)
            if isinstance(x, Address)
            else np.zeros((width, *input_shape(x)))
            for x in self._inputs
        )
        factors = [vectors.T @ x @ vectors for x, vectors in zip(factors, at.vectors, strict=True)]
        diagonals, products = [], []
        variances = noise.reshape(width, *[1] * len(factors))
        of_solved = variances[:, None] * solved
        for i, change in enumerate(factors):
            diagonals.append(change.diagonal(axis1=1, axis2=2).reshape(width, *at.values[i].shape))
            products.append(np.moveaxis(np.tensordot(change, solved, (2, i + 1)), 1, i + 2))
            variances = variances + _others(at, i) * diagonals[i]
            of_solved = of_solved + _others(at, i) * products[i]
        residuals = times_each([x.T for x in at.vectors], residuals.reshape(width, *solved.shape))
        return _Tangents(factors, diagonals, products, variances, residuals, of_solved)

    def jacobian(self, tape: Tape) -> np.ndarray:
        """The derivatives along the tape's directions, of shape (size, tape.width)."""
        at, moves = tape.saved[self], self._tangents(tape)
        changes = np.concatenate([at.residuals * (2 * moves.residuals - moves.solved), moves.variances[:, None]], 1)
        return (changes / at.variances).reshape(tape.width, self.size, at.variances.size).sum(axis=2).T

    def accumulate(self, tape: Tape, weights: np.ndarray, order: int) -> None:
        """Reverse mode, as `Stage.accumulate` describes."""
        at: Diagonalised = tape.saved[self]
        of_forms, of_determinant = weights[:-1].reshape(-1, *[1] * len(at.values)), weights[-1]
        solved, precisions = at.residuals / at.variances, 1 / at.variances
        weighted = of_forms * solved
        adjoints = [2 * times_each(at.vectors, weighted), of_determinant * precisions.sum() - np.vdot(weighted, solved)]
        for i, vectors in enumerate(at.vectors):
            middle = np.diag(of_determinant * _unfolded(_others(at, i) * precisions, i).sum(axis=1))
            middle -= _unfolded(_others(at, i) * weighted, i + 1) @ _unfolded(solved, i + 1).T
            adjoints.append(vectors @ middle @ vectors.T)
        for x, adjoint in zip(self._inputs, adjoints, strict=True):
            if isinstance(x, Address):
                np.add.at(tape.adjoint(x.source), np.ravel(x.columns), np.ravel(adjoint))
        if order > 1:
            tape.hessian += _hessian(at, self._tangents(tape), of_forms, of_determinant)


def _hessian(at: Diagonalised, moves: _Tangents, of_forms: np.ndarray, of_determinant: float) -> np.ndarray:
    precisions, left = 1 / at.variances, moves.residuals - moves.solved
    hessian = _inner(left, 2 * of_forms * precisions, left)
    hessian -= _inner(moves.variances, of_determinant * precisions**2, moves.variances)
    for i, change in enumerate(moves.factors):  # the rest of tr(P dK P dK), off the diagonal
        lines = _unfolded(_others(at, i) * precisions, i)
        hessian -= _inner(change, of_determinant * (lines @ lines.T) * (1 - np.eye(len(lines))), change)
    for i, j in combinations(range(len(at.values)), 2):
        others = _others(at, i, j)
        half = _inner(moves.diagonals[i], of_determinant * others * precisions, moves.diagonals[j])
        half -= _inner(moves.products[i], of_forms * others, moves.products[j])
        hessian += half + half.T
    return hessian


def _others(at: Diagonalised, *left_out: int) -> np.ndarray:
    """The product of the eigenvalues of the other factors."""
    return math.prod((x for i, x in enumerate(at.values) if i not in left_out), start=np.ones(()))


def _unfolded(array: np.ndarray, axis: int) -> np.ndarray:
    """The matrix with a row for each position along an axis."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _inner(left: np.ndarray, weights: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The weighted inner product of each of the arrays `left` with each of `right`. They broadcast."""
    left, right = np.broadcast_arrays(left * weights, right)
    return np.tensordot(left, right, (range(1, left.ndim),) * 2)
