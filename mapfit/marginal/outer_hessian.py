"""The Hessian of the marginal log-likelihood in theta: exact where it can be, and otherwise by differences."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.hessian.density import Bounds
from mapfit.marginal.covariance import CovarianceIntegrand
from mapfit.marginal.integrands import Integrand, Mode
from mapfit.marginal.process import Process, ProcessMode
from mapfit.numerics.differences import GRADIENT_STEP, uncorrelated_steps

# Above this outer decrement, in any one direction, one-sided differences of the gradient steer well enough.
FAR_FROM_MAXIMUM = 1e-3
# The exact block is a difference of two matrices. If less than this share of them is left, too few digits are.
LEAST_REMAINDER = 1e-7
# Steps are sized by the curvature given the effects, which vanishes for a loading on effects that are at zero. So the
# effects are first moved by about this many of their standard deviations.
SPREAD = 0.3
# A step that proves this many times too long, and twice as long as was planned, is shortened. That is for a smooth
# integral only: in another the excess may be a ripple of the approximation, which a search must not follow.
TOO_LONG = 30.0
# That curvature is far too high where the effects take up a move. A step that proves so short that rounding is this
# share of its difference is lengthened, for as long as it moves the effects and bounded parameters by only that much.
TOO_ROUGH = 1e-7
LEAST_LENGTHENING = 4.0
MOST_RESIZINGS = 4
# In standard errors. Rounding lengthens the step up to this, at which a difference keeps about three digits.
LONGEST_STEP = 0.03
# With more rounding than this, which is known only to a factor of a hundred, three points may not give five digits.
ROUNDING_FOR_FIVE_POINTS = 1e-9


@dataclass(frozen=True, eq=False)
class OuterHessian:
    """At the `mode` of one theta, where the marginal has the `gradient` (p,). `others` are the places of theta.

    ``displaced(move, effects)`` gives the gradient and the effects' mode at theta + move, sought from these effects.
    """

    integrand: Integrand | Process
    mode: Mode | ProcessMode
    gradient: np.ndarray
    slope: np.ndarray  # the gradient with any priors', which is zero at the maximum
    others: np.ndarray
    bounds: Bounds  # of theta
    is_smooth: bool  # whether the integral is free of the ripples that effects with several modes give it
    displaced: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

    def along(self, basis: np.ndarray) -> np.ndarray:
        """B'HB, (k, k), for a basis (p, k).

        B = C + D, where C moves only the integrand's `coefficients`. C'HC is exact, so just D is differenced.
        """
        coefficients = basis * self.integrand.coefficients[self.others, None]
        exact = np.flatnonzero(coefficients.any(axis=0))
        rest = basis - coefficients
        moved = np.flatnonzero(rest.any(axis=1))
        differenced = np.flatnonzero(rest.any(axis=0))
        # D is spanned by its columns, and by the parameters that it moves. The fewer serve.
        if len(moved) < len(differenced):
            directions, weights = np.eye(len(basis))[:, moved], rest[moved]
        else:
            directions, weights = rest[:, differenced], np.eye(basis.shape[1])[differenced]
        block = self._exact(coefficients[:, exact]) if len(weights) < basis.shape[1] else None
        if block is None:
            return self._differenced(basis, basis[:, :0])[0]
        hessian = np.zeros((basis.shape[1],) * 2)
        hessian[np.ix_(exact, exact)] = block
        if len(weights):
            own, across = self._differenced(directions, coefficients)
            hessian += weights.T @ own @ weights + weights.T @ across + across.T @ weights
        return hessian

    def _embedded(self, basis: np.ndarray) -> np.ndarray:
        embedded = np.zeros((len(self.mode.point), basis.shape[1]))
        embedded[self.others] = basis
        return embedded

    def _exact(self, basis: np.ndarray) -> np.ndarray | None:
        """B'HB for directions that leave the effects' Hessian H_u as it is. None if it is lost in rounding.

        The log determinant is then constant, and the rest is l at the mode, whose Hessian is the Schur complement

            d2l/dtheta2 + (d2l/dtheta du) H_u^-1 (d2l/du dtheta).
        """
        embedded = self._embedded(basis)
        given_effects = self.integrand.curvature(self.mode.point, embedded)
        mixed = self.integrand.mixed_derivatives(self.mode.point, embedded)
        hessian = given_effects + mixed.T @ self.mode.factor.solve(mixed)
        kept = np.abs(hessian.diagonal()) >= LEAST_REMAINDER * np.abs(given_effects.diagonal())
        return (hessian + hessian.T) / 2 if kept.all() else None

    @cached_property
    def _rounding(self) -> float:
        if isinstance(self.integrand, CovarianceIntegrand) and isinstance(self.mode, Mode):
            return self.integrand.rounding(self.mode.point)
        return self.mode.rounding(self.integrand.effects)

    @property
    def _takes_five_points(self) -> bool:
        return self.is_smooth and self._rounding > ROUNDING_FOR_FIVE_POINTS

    @cached_property
    def _step(self) -> float:
        """In standard errors. A central difference of a scale errs by 2 h^2 + rounding / 2h, which is least here.

        With five points that is about 30 h^4 + rounding / h.
        """
        best = (self._rounding / 120) ** 0.2 if self._takes_five_points else np.cbrt(self._rounding / 8)
        return float(np.clip(best, GRADIENT_STEP, LONGEST_STEP))

    def _off_the_mode(self) -> np.ndarray:
        """A joint vector whose effects are spread about their mode, where the curvature in theta sizes the steps."""
        point, effects = self.mode.point.copy(), self.integrand.effects
        # Effects with a dense covariance have no loadings.
        if isinstance(self.mode, Mode) and not isinstance(self.integrand, CovarianceIntegrand):
            point[effects] += self.mode.factor.deviates(SPREAD * np.random.default_rng(0).normal(size=len(effects)))
        return point

    def _resizing(self, length: float, planned: float, move: np.ndarray, found: np.ndarray, room: np.ndarray) -> float:
        """The multiple to use of a `move` that took the effects to `found`, and was `planned` to have that `length`."""
        if self.is_smooth and max(TOO_LONG * self._step, 2 * planned) < length < math.inf:
            return self._step / length
        if not TOO_ROUGH * length < self._rounding:
            return 1.0
        effects = self.mode.point[self.integrand.effects]
        of_effects = np.abs(found - effects).max() / np.abs(effects).max()
        if not of_effects > 0:
            return 1.0
        multiple = self._step / max(length, of_effects, np.max(np.abs(move) / room, where=move != 0, initial=0.0))
        return multiple if multiple > LEAST_LENGTHENING else 1.0

    def _differenced(self, basis: np.ndarray, partners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """B'HB and B'HP, by differences of the gradient along B, where P is `partners`."""
        point = self.mode.point
        room = self.bounds.room(point[self.others])
        curvature = self.integrand.curvature(self._off_the_mode(), self._embedded(basis))
        mixing, unmixing = uncorrelated_steps(point[self.others], basis, curvature, room)
        mixing *= self._step / GRADIENT_STEP
        unmixing *= GRADIENT_STEP / self._step
        moves = basis @ mixing
        planned = np.sqrt(np.abs((mixing.T @ curvature @ mixing).diagonal()))
        # A fixed parameter may be on a bound, where its own derivative is not finite.
        moving = basis.any(axis=1) | partners.any(axis=1)

        effects = point[self.integrand.effects]
        ahead = [self.displaced(move, effects) for move in moves.T]
        for j in range(len(ahead)):
            for _ in range(MOST_RESIZINGS):
                gradient, found = ahead[j]
                length = math.sqrt(abs((gradient - self.gradient)[moving] @ moves[moving, j]))
                multiple = self._resizing(length, planned[j], moves[:, j], found, room)
                if multiple == 1:
                    break
                moves[:, j] *= multiple
                unmixing[j] /= multiple
                ahead[j] = self.displaced(moves[:, j], effects)
        changes = np.array([gradient - self.gradient for gradient, _ in ahead])[:, moving]
        gains = np.abs(self.slope[moving] @ moves[moving])
        # A parameter that hardly matters has no curvature either, so its decrement is limited to what its range gains.
        decrements = np.fmin(gains**2 / np.abs((changes @ moves[moving]).diagonal()), gains / self._step)

        def changes_at(multiple: int) -> np.ndarray:
            """The mode moves in proportion too, to second order."""
            starts = (effects + multiple * (found - effects) for _, found in ahead)
            gradients = [self.displaced(multiple * move, x)[0] for move, x in zip(moves.T, starts, strict=True)]
            return (np.array(gradients) - self.gradient)[:, moving]

        if not decrements.max() > FAR_FROM_MAXIMUM:
            changes = (changes - changes_at(-1)) / 2
            if self._takes_five_points:
                changes += (changes - (changes_at(2) - changes_at(-2)) / 4) / 3
        own = changes @ moves[moving]
        return unmixing.T @ (own + own.T) @ unmixing / 2, unmixing.T @ changes @ partners[moving]
