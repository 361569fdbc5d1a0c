"""Coordinates on the surface where some functions of the parameters have given values.

Some coordinates are solved for, given the others, and the implicit function theorem supplies the
derivatives. This fixes one element of a simplex, and it profiles a derived quantity.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import linalg

from mapfit.hessian.transforms import Transform
from mapfit.optimize.objective import Evaluation

# A constraint holds once Newton's correction is this small beside the coordinates it corrects.
SOLVED = 1e-13


class Constraint(Protocol):
    """The part of `Function` that a constraint needs."""

    def values(self, theta: np.ndarray) -> np.ndarray: ...

    def jacobian(self, theta: np.ndarray) -> np.ndarray: ...

    def total(self, theta: np.ndarray, order: int, *, weights: np.ndarray) -> Evaluation: ...


@dataclass(frozen=True)
class Selection:
    """Some of the parameters themselves."""

    positions: np.ndarray

    def values(self, theta: np.ndarray) -> np.ndarray:
        return theta[self.positions]

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        return (self.positions[:, None] == np.arange(len(theta))).astype(float)

    def total(self, theta: np.ndarray, order: int, *, weights: np.ndarray) -> Evaluation:
        return Evaluation(weights @ self.values(theta), weights @ self.jacobian(theta), np.zeros((len(theta),) * 2))


class ConstrainedTransform:
    """The points of `transform` where `constraint` equals `targets`, around the point nearest to `x`.

    Nearness is measured in units of `spread`, such as standard errors. `anchor` is that point, and
    is NaN if none was found.
    """

    def __init__(
        self, transform: Transform, constraint: Constraint, targets: np.ndarray, x: np.ndarray, spread: np.ndarray
    ) -> None:
        self.transform, self.constraint, self.targets = transform, constraint, targets
        self.anchor = self._solve(x, np.diag(spread))
        slopes = np.nan_to_num(self._slopes(self.anchor if np.isfinite(self.anchor).all() else x) * spread)
        _, triangle, order = linalg.qr(
            slopes / np.abs(slopes).max(axis=1, keepdims=True, initial=1e-300), pivoting=True
        )
        rank = int((np.abs(triangle.diagonal()) > 1e-10).sum())
        self.solved, self.kept = order[:rank], np.sort(order[rank:])
        self.size, self.owners, self.scales = len(self.kept), transform.owners[self.kept], transform.scales[self.kept]
        self._moves = np.diag(spread)[:, self.solved]
        self._last = (self.anchor[self.kept].tobytes(), self.anchor)

    def _slopes(self, x: np.ndarray) -> np.ndarray:
        return self.transform.vjp(x, self.constraint.jacobian(self.transform.backward(x)).T).T

    def _solve(self, x: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """Damped Gauss-Newton along the columns of `moves`."""

        def miss(x: np.ndarray) -> np.ndarray:
            return self.targets - self.constraint.values(self.transform.backward(x))

        gap = first_gap = miss(x)
        for _ in range(200):
            slopes = self._slopes(x) @ moves
            if not (np.isfinite(slopes).all() and np.isfinite(gap).all()):
                break
            size = np.abs(slopes).max(axis=1, initial=1e-300)
            step = moves @ np.linalg.lstsq(slopes / size[:, None], gap / size)[0]
            # The second test ends the approach to a target on an edge, which no coordinate reaches.
            if (np.abs(gap) <= 1e-16 * np.abs(first_gap)).all():
                return x
            if (np.abs(step) <= SOLVED * (np.abs(x) + np.abs(moves).sum(axis=1))).all():
                return x + step if (np.abs(gap / size) < 1e-6 * (1 + np.abs(self.targets / size))).all() else x * np.nan
            for _ in range(60):
                if np.linalg.norm((trial := miss(x + step)) / size) < np.linalg.norm(gap / size):
                    break
                step = step / 2
            else:
                return x if (np.abs(gap) <= 1e-9 * np.maximum(np.abs(self.targets), size)).all() else x * np.nan
            x, gap = x + step, trial
        return x * np.nan

    def lift(self, z: np.ndarray) -> np.ndarray:
        """The point of the unconstrained transform."""
        key, x = self._last
        if key != z.tobytes():
            x = (x if np.isfinite(x).all() else self.anchor).copy()
            x[self.kept] = z
            x = self._solve(x, self._moves)
            self._last = (z.tobytes(), x)
        return x

    def _tangents(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The directions along the surface, and the inverse of the constraint's slopes in the solved coordinates."""
        slopes = self._slopes(x)
        usable = np.isfinite(slopes).all()
        inverse = np.linalg.pinv(slopes[:, self.solved], rtol=0.0) if usable else slopes[:, self.solved].T * np.nan
        tangents = np.eye(len(x))[:, self.kept]
        tangents[self.solved] = -inverse @ slopes[:, self.kept]
        return tangents, inverse

    def backward(self, z: np.ndarray) -> np.ndarray:
        return self.transform.backward(self.lift(z))

    def forward(self, theta: np.ndarray) -> np.ndarray:
        return self.transform.forward(theta)[self.kept]

    def jvp(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return self.transform.jvp(x := self.lift(z), self._tangents(x)[0] @ directions)

    def vjp(self, z: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return self._tangents(x := self.lift(z))[0].T @ self.transform.vjp(x, slopes)

    def hessian_term(self, z: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        tangents, inverse = self._tangents(x := self.lift(z))
        multipliers = self.transform.vjp(x, gradient)[self.solved] @ inverse
        _, slope, bend = self.constraint.total(self.transform.backward(x), 2, weights=multipliers)
        bend = self.transform.vjp(x, self.transform.vjp(x, bend).T)
        return tangents.T @ (self.transform.hessian_term(x, gradient - slope) - bend) @ tangents

    def resolution(self, z: np.ndarray) -> np.ndarray:
        return self.transform.resolution(self.lift(z))[self.kept]

    def exhausted(self, z: np.ndarray) -> np.ndarray:
        return self.transform.exhausted(self.lift(z))[self.kept]
