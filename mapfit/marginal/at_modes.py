"""Quantities that depend on the effects, with those at their conditional modes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mapfit.errors import ModelError
from mapfit.hessian.function import Function
from mapfit.hessian.protocols import VectorFunction
from mapfit.hessian.sparse_rows import NotRowwise, sparse_designs, sparse_jacobian
from mapfit.marginal.laplace import Marginal
from mapfit.numerics.sparse_cholesky import row_pairs
from mapfit.optimize.objective import Evaluation


class AtModes(VectorFunction):
    """A `Function` of the joint vector, as a function of the other parameters. The modes move with them."""

    def __init__(self, function: Function, marginal: Marginal) -> None:
        self.function, self.marginal, self.size = function, marginal, function.size

    def _point(self, theta: np.ndarray) -> np.ndarray:
        mode = self.marginal.mode(theta)
        return self.marginal.joined(theta, np.array(np.nan)) if mode is None else mode.point

    def values(self, theta: np.ndarray) -> np.ndarray:
        return self.function.values(self._point(theta))

    def jacobian_blocks(self, theta: np.ndarray, basis: np.ndarray | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        basis, point = np.eye(len(theta)) if basis is None else basis, self._point(theta)
        following = np.full((len(point), basis.shape[1]), np.nan)
        if basis.size and (mode := self.marginal.mode(theta)) is not None:
            mixing, unmixing = self.marginal.steps(mode, basis)
            changes = [self._point(theta + move) - self._point(theta - move) for move in (basis @ mixing).T]
            following = np.transpose(changes) @ unmixing / 2
        following[self.marginal.others] = basis
        return self.function.jacobian_blocks(point, following)

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        return np.concatenate([block for _, block in self.jacobian_blocks(theta, basis)])

    @property
    def depends_on_latents(self) -> bool:
        return True

    def select(self, rows: np.ndarray) -> "AtModes":
        return AtModes(self.function.select(rows), self.marginal)

    def total(self, *args: Any, **keywords: Any) -> Evaluation:
        raise ModelError(
            "A quantity that depends on the random effects has no profile likelihood, because they are integrated "
            "out. Use method='wald', or the posterior."
        )

    def conditional_std_errors(self, theta: np.ndarray) -> np.ndarray:
        """The uncertainty that the effects leave in each element, were the other parameters known."""
        mode, effects = self.marginal.mode(theta), self.marginal.integrand.effects
        if mode is None:
            return np.full(self.size, np.nan)
        numbers = np.full(len(mode.point), -1)
        numbers[effects] = np.arange(len(effects))
        try:
            designs = sparse_designs(self.function.program, self.function.last, numbers)
        except NotRowwise:
            slopes = self.function.jacobian(mode.point)[:, effects]
            return np.sqrt((slopes * mode.factor.solve(slopes.T).T).sum(axis=1))
        slopes = sparse_jacobian(self.function.last, designs, len(effects), self.function.tape(mode.point))
        rows, first, second = row_pairs(slopes, slopes)
        covariances = mode.factor.inverse_at(slopes.indices[first], slopes.indices[second])
        return np.sqrt(np.bincount(rows, covariances * slopes.data[first] * slopes.data[second], self.size))
