"""The simplest function of the parameter vector: some of its elements."""

import numpy as np

from mapfit.hessian.protocols import TwiceDifferentiable
from mapfit.optimize.objective import Evaluation


class Parameters(TwiceDifferentiable):
    """The function whose elements are the parameters at `positions`."""

    def __init__(self, positions: np.ndarray) -> None:
        self.positions = positions
        self.size = len(positions)

    def values(self, theta: np.ndarray) -> np.ndarray:
        """Those parameters, of shape (size,)."""
        return theta[self.positions]

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        """Those rows of `basis`, or of the identity."""
        if basis is None:
            return (self.positions[:, None] == np.arange(len(theta))).astype(float)
        return basis[self.positions]

    def total(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> Evaluation:
        """Their weighted sum, its gradient, and a Hessian of zeros, whatever the order."""
        weights = np.ones(self.size) if weights is None else weights
        width = len(theta) if basis is None else basis.shape[1]
        return Evaluation(weights @ self.values(theta), weights @ self.jacobian(theta), np.zeros((width, width)))

    def select(self, rows: np.ndarray) -> "Parameters":
        """The function that has only the elements at the positions `rows`."""
        return Parameters(self.positions[rows])
