"""Quantities that depend on the random effects, with those at their conditional modes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapfit.hessian.function import Function
from mapfit.hessian.protocols import VectorFunction
from mapfit.marginal.conditional import conditional_error
from mapfit.marginal.laplace import Marginal
from mapfit.numerics.latent_error import LatentError


class AtModes(VectorFunction):
    """g(theta, u(theta)), where `function` is g of the joint vector, and u(theta) is the effects' conditional mode."""

    def __init__(self, function: Function, marginal: Marginal) -> None:
        self.function = function
        self.marginal = marginal
        self.size = function.size

    @property
    def depends_on_latents(self) -> bool:
        """True."""
        return True

    def _without_mode(self, theta: np.ndarray) -> np.ndarray:
        return self.marginal.joined(theta, np.array(np.nan))

    def _placed(self, point: np.ndarray) -> np.ndarray:
        """The joint vector at which g is taken, given the one at the mode."""
        return point

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The elements, of shape (size,). The effects are NaN if they have no mode."""
        mode = self.marginal.mode(theta)
        return self.function.values(self._without_mode(theta) if mode is None else self._placed(mode.point))

    def jacobian_blocks(self, theta: np.ndarray, basis: np.ndarray | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """The total derivative along `basis`, in blocks of rows."""
        return self.function.jacobian_blocks(*self._joint_tangents(theta, basis))

    def distrust_wrong_rules(self, theta: np.ndarray, basis: np.ndarray) -> bool:
        """`Function.distrust_wrong_rules`, with the effects moving as their modes do."""
        if not self.function.has_unchecked_rules:
            return False
        return self.function.distrust_wrong_rules(*self._joint_tangents(theta, basis))

    def _joint_tangents(self, theta: np.ndarray, basis: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The joint vector with the effects at their mode, and its derivatives along `basis`.

        At the mode the joint log density l has dl/du = 0 for every theta. So by the implicit function theorem
        du/dtheta = H^-1 d2l/du dtheta, where H = -d2l/du2 is the matrix that the inner solve has factorised.
        """
        basis = np.eye(len(theta)) if basis is None else basis
        integrand = self.marginal.integrand
        mode = self.marginal.mode(theta)
        point = self._without_mode(theta) if mode is None else mode.point
        tangents = np.zeros((len(point), basis.shape[1]))
        tangents[self.marginal.others] = basis
        if mode is None:
            tangents[integrand.effects] = np.nan
        elif basis.size:
            tangents[integrand.effects] = mode.factor.solve(integrand.mixed_derivatives(point, tangents))
        return self._placed(point), tangents

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        """The total derivative along `basis`, of shape (size, k)."""
        return np.concatenate([block for _, block in self.jacobian_blocks(theta, basis)])

    def select(self, rows: np.ndarray) -> "AtModes":
        """The function that has only the elements at the positions `rows`."""
        return AtModes(self.function.select(rows), self.marginal)

    def latent_error(self, theta: np.ndarray) -> LatentError | None:
        """The error G (u - mode), with the covariance G H^-1 G', where G = dg/du. None if there is no mode.

        That is the uncertainty left if theta is known. Adding the delta method's covariance gives the approximation
        of Kass and Steffey (1989), JASA 84, 717-726.
        """
        mode = self.marginal.mode(theta)
        if mode is None:
            return None
        placed = replace(mode, point=self._placed(mode.point))
        return conditional_error(self.function, placed, self.marginal.integrand.effects)
