"""Coordinates on the surface c(theta) = targets. This fixes one element of a simplex, and profiles a derived quantity.

The coordinates x of a transform are split into kept ones z and solved ones s. With C = dc / dx, the implicit function
theorem gives the surface's tangents T = dx / dz, which are the identity in z and

    ds / dz = -inv(C_s) C_z
"""

from typing import NamedTuple, Protocol

import numpy as np
from scipy import linalg

from mapfit.hessian.recorded import Pullback
from mapfit.hessian.transforms import Transform, undefined_evaluation
from mapfit.optimize.objective import Evaluation

# Gauss-Newton has converged once its step is this small beside the coordinates that it corrects.
CONVERGED = 1e-13
# It has converged to the surface, and not to a nearest miss, if the scaled residual is then below this.
ON_SURFACE = 1e-6
# Where no step reduces the residual any further, one this small beside the target is rounding.
STALLED_ON_SURFACE = 1e-9
# No coordinate reaches a target on a bound. The approach ends when this share of the first residual is left.
RESIDUAL_LEFT = 1e-16
# That approach gains a factor of e a step. The halvings take a step below rounding.
MOST_PROJECTION_STEPS = 200
MOST_STEP_HALVINGS = 60
# A long move can leave a constraint saturated, as a share at 0 or 1 is. It is then made again in this many stages.
WALK_STAGES = 16
# A constraint whose scaled gradient leaves less than this outside the others' span follows from them.
REDUNDANT_CONSTRAINT = 1e-10
# The scale of a row of zeros, so that it can be divided by.
TINY = 1e-300


class Constraint(Protocol):
    """m functions of the parameter vector theta (P,): the part of `TwiceDifferentiable` that a surface needs."""

    def values(self, theta: np.ndarray) -> np.ndarray:
        """Their values, (m,)."""

    def jacobian(self, theta: np.ndarray) -> np.ndarray:
        """Their gradients, (m, P)."""

    def total(self, theta: np.ndarray, order: int, *, weights: np.ndarray) -> Evaluation:
        """``weights @ values(theta)``, with its derivatives up to `order`."""


class _Linearisation(NamedTuple):
    """The surface at the point `x` of the whole transform: T, C_s and inv(C_s)."""

    x: np.ndarray
    tangents: np.ndarray
    solved_block: np.ndarray
    inverse: np.ndarray


class ConstrainedTransform(Transform):
    """The `Transform` onto the points of `transform` where `constraint` equals `targets` (m,).

    `anchor` is the point of the surface nearest to `x`, in the coordinates of `transform`, and `start` is that point
    in this one's. Nearness is in units of `spread`, such as standard errors. If none was found, `feasible` is False.
    """

    def __init__(
        self, transform: Transform, constraint: Constraint, targets: np.ndarray, x: np.ndarray, spread: np.ndarray
    ) -> None:
        self._whole = transform
        self._constraint = constraint
        self._targets = targets
        self.anchor = self._project(x, np.diag(spread))
        self.feasible = bool(np.isfinite(self.anchor).all())

        # Pivoting solves for the coordinates that move the constraints most, which keeps C_s well conditioned.
        jacobian = np.nan_to_num(self._constraint_jacobian(self.anchor if self.feasible else x) * spread)
        row_sizes = np.abs(jacobian).max(axis=1, keepdims=True, initial=TINY)
        _, triangle, order = linalg.qr(jacobian / row_sizes, pivoting=True)
        rank = int((np.abs(triangle.diagonal()) > REDUNDANT_CONSTRAINT).sum())
        self._solved = order[:rank]
        self._kept = np.sort(order[rank:])
        self._moves = np.diag(spread)[:, self._solved]

        self.size = len(self._kept)
        self.kinds = transform.kinds[self._kept]
        self.owners = transform.owners[self._kept]
        self.scales = transform.scales[self._kept]
        self.coupled = transform.coupled
        self.tied = np.array([], int)
        self.start = self.anchor[self._kept]
        self._last_lift = (self.start.tobytes(), self.anchor)
        self._last_found = self.anchor
        self._last_linearisation: _Linearisation | None = None

    def _constraint_jacobian(self, x: np.ndarray) -> np.ndarray:
        """C, (m, len(x))."""
        return self._whole.vjp(x, self._constraint.jacobian(self._whole.backward(x)).T).T

    def _residual(self, x: np.ndarray) -> np.ndarray:
        return self._targets - self._constraint.values(self._whole.backward(x))

    def _project(self, x: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """The point of the surface that damped Gauss-Newton reaches from x along the columns of `moves`, or NaN."""
        not_found = np.full(len(x), np.nan)
        residual = first_residual = self._residual(x)
        for _ in range(MOST_PROJECTION_STEPS):
            jacobian = self._constraint_jacobian(x) @ moves
            if not (np.isfinite(jacobian).all() and np.isfinite(residual).all()):
                return not_found
            if (np.abs(residual) <= RESIDUAL_LEFT * np.abs(first_residual)).all():
                return x
            row_sizes = np.abs(jacobian).max(axis=1, initial=TINY)
            scaled = residual / row_sizes
            step = moves @ np.linalg.lstsq(jacobian / row_sizes[:, None], scaled)[0]
            if (np.abs(step) <= CONVERGED * (np.abs(x) + np.abs(moves).sum(axis=1))).all():
                reached = np.abs(scaled) < ON_SURFACE * (1 + np.abs(self._targets / row_sizes))
                return x + step if reached.all() else not_found
            for _ in range(MOST_STEP_HALVINGS):
                trial = self._residual(x + step)
                if np.linalg.norm(trial / row_sizes) < np.linalg.norm(scaled):
                    break
                step = step / 2
            else:
                reached = np.abs(residual) <= STALLED_ON_SURFACE * np.maximum(np.abs(self._targets), row_sizes)
                return x if reached.all() else not_found
            x = x + step
            residual = trial
        return not_found

    def _linearised(self, z: np.ndarray) -> _Linearisation:
        x = self.lift(z)
        last = self._last_linearisation
        if last is not None and last.x is x:
            return last
        jacobian = self._constraint_jacobian(x)
        solved_block = jacobian[:, self._solved]
        if np.isfinite(jacobian).all():
            inverse = np.linalg.pinv(solved_block, rtol=0.0)
        else:
            inverse = np.full(solved_block.T.shape, np.nan)
        tangents = np.eye(len(x))[:, self._kept]
        tangents[self._solved] = -inverse @ jacobian[:, self._kept]
        linearisation = _Linearisation(x, tangents, solved_block, inverse)
        self._last_linearisation = linearisation
        return linearisation

    def linearised(self, z: np.ndarray) -> tuple[np.ndarray, float, Pullback]:
        """See `Transform.linearised`."""
        log_jac, log_jac_gradient, _ = self.log_jac_det(z, 1)
        return self.backward(z), log_jac, lambda gradient: self.vjp(z, gradient) + log_jac_gradient

    def lift(self, z: np.ndarray) -> np.ndarray:
        """The point of the whole transform whose kept coordinates are z. It is solved for from the last one found."""
        key, x = self._last_lift
        if key != z.tobytes():
            x = self._walk(self._last_found, z, 1)
            if not np.isfinite(x).all():
                x = self._walk(self.anchor, z, WALK_STAGES)
            if np.isfinite(x).all():
                self._last_found = x
            self._last_lift = (z.tobytes(), x)
        return x

    def _walk(self, x: np.ndarray, z: np.ndarray, stages: int) -> np.ndarray:
        """Follow the surface from its point x to the kept coordinates z in equal stages. NaN if it is lost."""
        drift = np.zeros(len(x))
        for kept in np.linspace(x[self._kept], z, stages + 1)[1:]:
            guess = x + drift
            guess[self._kept] = kept
            found = self._project(guess, self._moves)
            if not np.isfinite(found).all():
                return found
            drift = found - x
            x = found
        return x

    def forward(self, theta: np.ndarray) -> np.ndarray:
        """See `Transform.forward`."""
        return self._whole.forward(theta)[self._kept]

    def backward(self, z: np.ndarray) -> np.ndarray:
        """See `Transform.backward`."""
        return self._whole.backward(self.lift(z))

    def jvp(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """J T @ directions, where J is the whole transform's Jacobian."""
        at = self._linearised(z)
        return self._whole.jvp(at.x, at.tangents @ directions)

    def vjp(self, z: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """T' J' @ gradients."""
        at = self._linearised(z)
        return at.tangents.T @ self._whole.vjp(at.x, gradients)

    def hessian_term(self, z: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """T' L T, where L is the Hessian in x of the Lagrangian ``gradient @ theta - multipliers @ c(theta)``.

        The multipliers make the Lagrangian stationary in the solved coordinates.
        """
        x, tangents, _, inverse = self._linearised(z)
        whole = self._whole
        multipliers = whole.vjp(x, gradient)[self._solved] @ inverse
        weighted = self._constraint.total(whole.backward(x), 2, weights=multipliers)
        constraint_part = whole.vjp(x, whole.vjp(x, weighted.hessian).T)
        return tangents.T @ (whole.hessian_term(x, gradient - weighted.gradient) - constraint_part) @ tangents

    def log_jac_det(self, z: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """For the density given c(theta) = targets. By the coarea formula it is the whole one less log |det C_s|.

        The gradient is exact, from d log |det C_s| = tr(inv(C_s) dC_s). The Hessian is only the whole transform's
        along the tangents, which is enough to guide a search.
        """
        x, tangents, solved_block, inverse = self._linearised(z)
        if not np.isfinite(inverse).all():
            return undefined_evaluation(self.size, order, basis)
        whole = self._whole
        value, gradient, hessian = whole.log_jac_det(x, order, tangents if basis is None else tangents @ basis)
        value -= np.log(np.linalg.svd(solved_block, compute_uv=False)).sum()
        if not order:
            return Evaluation(value)
        theta = whole.backward(x)
        for row, weights in zip(self._solved, inverse, strict=True):
            weighted = self._constraint.total(theta, 2, weights=weights)
            gradient -= whole.hessian_term(x, weighted.gradient)[row]
            if weighted.hessian.any():
                gradient -= whole.vjp(x, whole.vjp(x, weighted.hessian)[row])
        return Evaluation(value, gradient @ tangents, hessian)

    def resolution(self, z: np.ndarray) -> np.ndarray:
        """See `Transform.resolution`."""
        return self._whole.resolution(self.lift(z))[self._kept]

    def exhausted(self, z: np.ndarray) -> np.ndarray:
        """See `Transform.exhausted`."""
        return self._whole.exhausted(self.lift(z))[self._kept]
