"""Effects x = L v with L L' = K(theta), as in `covariance`, but whose v is not normal, as in a Student's t process.

With P minus the Hessian of the densities of the vectors v, H = T' A T + P. The integral then depends on L itself.
"""

from typing import Self

import numpy as np
from scipy.linalg import blas

from mapfit.hessian.density import JointDensity
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.integrands import CoupledIntegrand, Mode, RowIntegrand
from mapfit.numerics.dense_cholesky import mirrored, packed, triangle
from mapfit.optimize.objective import Evaluation


class FactoredIntegrand(CoupledIntegrand):
    """`dense` has T and the rows in x, and `priors` the densities of its vectors v. The rest uses `density`."""

    def __init__(self, density: JointDensity, dense: CovarianceIntegrand, priors: RowIntegrand) -> None:
        super().__init__(density, dense.effects)
        self.dense = dense
        self.priors = priors

    def without_history(self) -> Self:
        """A copy that has compiled nothing."""
        return type(self)(self.density, self.dense.without_history(), self.priors.without_history())

    def by_block(self, point: np.ndarray) -> np.ndarray:
        """l, as that of the one block."""
        return np.array([self.dense.rows.expand(self.dense.transformed(point))[0] + self.priors.expand(point)[0]])

    def expand(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """l at a joint vector, its gradient in the effects (q,), and the entries of H."""
        rows, transform = self.dense.rows, self.dense.transform(point)
        value, score, entries = rows.expand(self.dense.transformed(point))
        prior_value, prior_score, prior_entries = self.priors.expand(point)
        hessian = self.dense.data_precision(point, entries)
        first, second = self.priors.pattern.positions
        hessian[np.maximum(first, second), np.minimum(first, second)] += prior_entries
        return value + prior_value, score @ transform + prior_score, packed(hessian)

    def score(self, point: np.ndarray) -> np.ndarray:
        """The gradient of l in the effects, (q,)."""
        score = self.dense.rows.score(self.dense.transformed(point))
        return score @ self.dense.transform(point) + self.priors.score(point)

    def mixed_derivatives(self, point: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The derivatives of dl/du along k directions of theta, of shape (q, k)."""
        return self.dense.mixed_derivatives(point, basis) + self.priors.mixed_derivatives(point, basis)

    def integral(self, mode: Mode, nodes: int, order: int) -> Evaluation:
        """Laplace's approximation. Its gradient is that of `RowIntegrand` for the rows and for the priors, plus

            dF/dT = (s - A T w) u' + g w' - A T H^-1,    dF/dK = L^-T Phi(L' dF/dL) L^-1,

        where s is the rows' partial gradient in x, w is H^-1 times the whole one in u, and Phi takes the lower triangle
        and halves its diagonal.
        """
        if not order:
            return Evaluation(mode.laplace)
        rows, priors, effects, point = self.dense.rows, self.priors, self.effects, mode.point
        transform, inner = self.dense.transform(point), self.dense.transformed(point)
        _, score, entries = rows.expand(inner)
        inverse = mirrored(triangle(mode.factor.inverse, len(effects)))
        across = transform @ inverse
        of_rows = rows.partial_gradients(inner, (across @ transform.T)[rows.pattern.positions], True).sum(axis=0)
        of_priors = priors.partial_gradients(point, inverse[priors.pattern.positions], True).sum(axis=0)
        adjoint = inverse @ (of_rows[effects] @ transform + of_priors[effects])
        gradient = of_rows + rows.gradient_through_mode(inner, transform @ adjoint)
        gradient += of_priors + priors.gradient_through_mode(point, adjoint)

        by_transform = np.outer(of_rows[effects], point[effects]) + np.outer(score, adjoint)
        by_transform -= rows.pattern.matrix(entries) @ (across + np.outer(transform @ adjoint, point[effects]))
        for covariance in self.dense.covariances:
            lower = transform[covariance.blocks[0]]
            halved = np.tri(len(lower)) - np.eye(len(lower)) / 2
            relative = lower.T @ sum(by_transform[block] for block in covariance.blocks) * halved
            left = blas.dtrsm(1.0, lower, relative + relative.T, lower=True, trans_a=True)
            weights = blas.dtrsm(1.0, lower, left, side=1, lower=True) * halved
            gradient += covariance.function.total(point, 1, None, packed(weights)).gradient
        return Evaluation(mode.laplace, gradient)
