"""Effects with a dense covariance, as a Gaussian process has: x = L v, with v ~ N(0, I) and L L' = K(theta).

The rows are sparse in x, with the gradient g and minus the Hessian A. With x = T u for all the effects u, where T is
the identity but for the blocks L,

    dl/du = T' g - v,    H = T' A T + I_v.

K is never inverted, so it may be as near to singular as a smooth kernel makes it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Self

import numpy as np
from scipy.linalg import blas, cho_solve, lapack, solve_triangular

from mapfit.hessian.density import JointDensity
from mapfit.hessian.design import as_slice
from mapfit.hessian.function import Function
from mapfit.marginal.integrands import LOG_ROOT_TWO_PI, Mode, RowIntegrand
from mapfit.numerics.dense_cholesky import cholesky, packed, triangle
from mapfit.numerics.sparse_cholesky import Factor, dense_pattern
from mapfit.optimize.objective import Evaluation

# A - A C A cancels where the data pin x down. It gives way to a form in K^-1 once A is this many times as large.
PRECISE_DATA = 1e3


@dataclass(frozen=True, eq=False)
class Covariance:
    """`function` gives the packed lower triangle of K, (n, n), from the joint vector.

    Each row of `places`, (r, n), has the increasing positions among the effects of one vector v. Unless that
    `is_standard` normal, the integrand is that of `factored`.
    """

    function: Function
    places: np.ndarray
    is_standard: bool

    @cached_property
    def blocks(self) -> list[tuple]:
        """The index of each vector's block in a (q, q) matrix."""
        indices = [as_slice(places) for places in self.places]
        return [(x, x) if isinstance(x, slice) else np.ix_(x, x) for x in indices]


class CovarianceIntegrand:
    """`inner` and its `rows` have every term but the densities of the vectors v, and read x in their places.

    H is dear to form, so its `curvatures` are the entries of A, followed by the parameters that T reads.
    """

    stars = None
    weights = None

    def __init__(self, inner: JointDensity, rows: RowIntegrand, covariances: Sequence[Covariance]) -> None:
        self.inner = inner
        self.rows = rows
        self.covariances = covariances
        self.effects = rows.effects
        self.is_gaussian = rows.is_gaussian
        self.has_cheap_score = True
        self.pattern = dense_pattern(len(self.effects))
        self._whitened = np.concatenate([covariance.places.ravel() for covariance in covariances])
        self.in_covariances = np.zeros(inner.problem.layout.size, bool)
        for covariance in covariances:
            self.in_covariances[covariance.function.columns()] = True
        self.coefficients = rows.coefficients & ~self.in_covariances
        self.is_one_vector = rows.pattern.independent and covariances[0].places.shape == (1, len(self.effects))
        self.blocks = np.zeros(len(self.effects), int)
        self._latest: tuple[np.ndarray, np.ndarray] | None = None  # the covariances' parameters, and T

    @property
    def functions(self) -> list[Function]:
        """All that it evaluates."""
        return [*self.rows.functions, *(covariance.function for covariance in self.covariances)]

    def transform(self, point: np.ndarray) -> np.ndarray:
        """T, (q, q), which is lower triangular. It is NaN if some K is not positive definite."""
        latest = self._latest
        if latest is None or not np.array_equal(latest[0], point[self.in_covariances]):
            latest = self._latest = point[self.in_covariances], self._transform(point)
        return latest[1]

    def _transform(self, point: np.ndarray) -> np.ndarray:
        lowers = [cholesky(triangle(x.function.values(point), x.places.shape[1])) for x in self.covariances]
        if self.is_one_vector and lowers[0] is not None:
            return lowers[0]
        transform = np.eye(len(self.effects), order="F")
        for covariance, lower in zip(self.covariances, lowers, strict=True):
            for block in covariance.blocks:
                transform[block] = math.nan if lower is None else lower
        return transform

    def transformed(self, point: np.ndarray) -> np.ndarray:
        """The joint vector as `rows` read it, with T u in place of u."""
        result = point.copy()
        result[self.effects] = self.transform(point) @ point[self.effects]
        return result

    def _with_prior(self, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        gradient = gradient @ self.transform(point)
        gradient[self._whitened] -= point[self.effects[self._whitened]]
        return gradient

    def without_history(self) -> Self:
        """A copy whose rows have compiled nothing."""
        return type(self)(self.inner, self.rows.without_history(), self.covariances)

    def by_block(self, point: np.ndarray) -> np.ndarray:
        """l, as that of the one block."""
        inner, v = self.transformed(point), point[self.effects[self._whitened]]
        return np.array([sum(term.values(inner).sum() for term in self.rows.terms) - v @ v / 2])

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """l at a joint vector, its gradient in the effects (q,), and the curvatures."""
        value, gradient, entries = self.rows.expand(self.transformed(point))
        v = point[self.effects[self._whitened]]
        value -= v @ v / 2 + len(v) * LOG_ROOT_TWO_PI
        return value, self._with_prior(point, gradient), np.append(entries, point[self.in_covariances])

    def entries(self, point: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        """The entries of H."""
        hessian = self.data_precision(point, curvatures[: self.rows.pattern.n_entries])
        hessian[self._whitened, self._whitened] += 1
        return packed(hessian)

    def data_precision(self, point: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """The lower triangle of T' A T, from the entries of A."""
        pattern, transform = self.rows.pattern, self.transform(point)
        if pattern.independent and entries.min(initial=0) >= 0:
            return lapack.dlauum(transform * np.sqrt(entries[pattern.diagonal, None]), lower=True, overwrite_c=True)[0]
        return blas.dtrmm(1.0, transform, pattern.matrix(entries) @ transform, lower=True, trans_a=True)

    def score(self, point: np.ndarray) -> np.ndarray:
        """The gradient of l in the effects, (q,)."""
        return self._with_prior(point, self.rows.score(self.transformed(point)))

    def factor(self, point: np.ndarray, curvatures: np.ndarray) -> Factor | None:
        """The factor of H."""
        return self.pattern.factor(self.entries(point, curvatures))

    def trace_weights(self, mode: Mode) -> np.ndarray:
        """The derivatives of log det H in the curvatures, with T held."""
        weights = self._on_pattern(self._cov_factor(mode)) * self.rows.pattern.multiplicity
        return np.append(weights, np.zeros(self.in_covariances.sum()))

    def rounding(self, point: np.ndarray) -> float:
        """About how far rounding moves the gradient of the integral, in standard errors.

        For precise data that gradient does not use the residuals. But K's own rounding is magnified by (K + A^-1)^-1,
        whose diagonal is at least 1 / (L_ii^2 + 1 / A_ii) if A is diagonal.
        """
        transform = self.transform(point)
        curvatures = np.abs(self.rows.expand(self.transformed(point))[2][self.rows.pattern.diagonal])
        precisions = curvatures / (1 + curvatures * transform.diagonal() ** 2)
        inflation = (np.einsum("ij,ij->i", transform, transform) * precisions)[self._whitened]
        return np.finfo(float).eps * float(np.linalg.norm(inflation))

    def curvature(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The Hessian of l along k directions of theta, (k, k), with x held, and so without the part through K."""
        return self.rows.curvature(self.transformed(point), basis)

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The derivatives of dl/du along k directions of theta, of shape (q, k).

        L moves by dL = L P(L^-1 dK L^-T), where P takes the lower triangle and halves the diagonal. See Murray (2016),
        Differentiation of the Cholesky decomposition, arXiv 1602.07527.
        """
        transform, inner = self.transform(point), self.transformed(point)
        gradient = self.rows.score(inner)
        tangents = basis.copy()
        direct = np.zeros((len(self.effects), basis.shape[1]))
        moving = np.flatnonzero(basis[self.in_covariances].any(axis=0))
        for covariance in self.covariances:
            lower, places = transform[covariance.blocks[0]], covariance.places
            changes = covariance.function.jacobian(point, basis[:, moving]).T
            for k, change in zip(moving, changes, strict=True):
                moved = lapack.dsygst(triangle(change, len(lower)), lower, lower=True, overwrite_a=True)[0]
                moved[np.diag_indices(len(lower))] /= 2
                tangents[self.effects[places], k] = point[self.effects[places]] @ moved.T @ lower.T
                direct[places, k] = gradient[places] @ lower @ moved
        return direct + transform.T @ self.rows.mixed_derivatives(inner, tangents)

    def _cov_factor(self, mode: Mode) -> np.ndarray:
        """M, (q, q), for x's covariance C = T H^-1 T' = M M' given the data."""
        return blas.dtrsm(1.0, mode.factor.corner.lower, self.transform(mode.point), side=1, lower=True, trans_a=True)

    def _on_pattern(self, cov_factor: np.ndarray) -> np.ndarray:
        """The entries of C on the pattern of A."""
        first, second = self.rows.pattern.positions
        if self.rows.pattern.independent:
            return np.where(first == second, np.einsum("ij,ij->i", cov_factor, cov_factor)[first], 0.0)
        return blas.dsyrk(1.0, cov_factor, lower=True)[np.maximum(first, second), np.minimum(first, second)]

    def integral(self, mode: Mode, nodes: int, order: int) -> Evaluation:
        """Laplace's approximation, which is the same in x as in u. Its gradient is that of `RowIntegrand` in x, plus

            dF/dK = (g g' - A + A C A) / 2 + (b g' + g b') / 2,    b = s - A C s,

        on the block of each vector, where s is the gradient in x of -(1 / 2) log det H. The last term is the part
        through the mode. See Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 5.5.1.
        """
        if not order:
            return Evaluation(mode.laplace)
        rows, inner = self.rows, self.transformed(mode.point)
        _, score, entries = rows.expand(inner)
        curvature = rows.pattern.matrix(entries)
        cov_factor = self._cov_factor(mode)
        gradient = rows.partial_gradients(inner, self._on_pattern(cov_factor), True).sum(axis=0)
        pull = gradient[self.effects]
        pull[self._whitened] -= score[self._whitened]  # at the mode the densities of the vectors cancel g
        adjoint = cov_factor @ (pull @ cov_factor)
        gradient += rows.gradient_through_mode(inner, adjoint)

        partner = pull - curvature @ adjoint + score / 2
        if rows.pattern.independent:
            by_effect = blas.dsyrk(1.0, cov_factor * curvature.diagonal()[:, None], lower=True)
        else:
            by_effect = blas.dsyrk(1.0, (curvature @ cov_factor).T, trans=True, lower=True)
        first, second = rows.pattern.positions
        by_effect[np.maximum(first, second), np.minimum(first, second)] -= entries
        by_effect = blas.dsyr2(1.0, partner, score, a=by_effect, lower=True, overwrite_a=True)
        for block in self.covariances:
            # An element below the diagonal of K stands for two, which takes up the halves in dF/dK.
            lower = self.transform(mode.point)[block.blocks[0]]
            if np.abs(entries).max(initial=0) * lower.diagonal().min() ** 2 > PRECISE_DATA:
                vectors = mode.point[self.effects]
                parts = (_through_precision(lower, vectors[at], cov_factor[at], adjoint[at]) for at in block.places)
            else:
                parts = (by_effect[index] for index in block.blocks)
            weights = reduce(np.add, parts)
            weights[np.diag_indices(len(weights))] /= 2
            gradient += block.function.total(mode.point, 1, None, packed(weights)).gradient
        return Evaluation(mode.laplace, gradient)


def _through_precision(lower: np.ndarray, v: np.ndarray, cov_factor: np.ndarray, adjoint: np.ndarray) -> np.ndarray:
    """2 dF/dK, (n, n), for one vector, from L and its rows of M and of C s. At the mode,

    g = K^-1 x,    b = K^-1 C s,    A - A C A = K^-1 - K^-1 C K^-1.
    """
    precision = cho_solve((lower, True), np.eye(len(lower)), check_finite=False)
    score = solve_triangular(lower, v, lower=True, trans="T", check_finite=False)
    spread = precision @ cov_factor
    cross = np.outer(precision @ adjoint + score / 2, score)
    return cross + cross.T - precision + spread @ spread.T
