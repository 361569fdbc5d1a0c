"""The marginal log-likelihood: an inner Newton solve for the effects, then the integral around their mode."""

import math

import numpy as np

from mapfit.hessian.density import JointDensity
from mapfit.marginal.integrands import Integrand, Mode
from mapfit.numerics.differences import uncorrelated_steps
from mapfit.numerics.sparse_cholesky import Factor
from mapfit.numerics.tolerances import RELATIVE_ROUNDING
from mapfit.optimize.objective import Evaluation

# The log determinant is only first-order accurate in the mode, so the inner decrement is wanted to rounding.
AT_MODE = 1e-20
# Newton's method converges quadratically, so the step after a decrement of this has reached `AT_MODE`.
LAST_DECREMENT = 1e-9
# A decrement below this that has not even halved is rounding noise.
STALLED = 1e-5
# Below this decrement a full step is safe, and its gain may be lost in the rounding of the value.
FULL_STEP = 1e-4
MOST_MODE_STEPS = 100
# A step that loses is quartered, at most this many times, which takes it below rounding.
MOST_BACKTRACKS = 40
# The factors on the diagonal that are tried in turn where the inner Hessian is not definite.
DAMPINGS = 10.0 ** np.arange(0, 12, 2)
# Stands in for a scale of exactly zero, at which a centred effect has no density.
NEARLY_ZERO = 1e-30
# Above this outer decrement, in any one direction, one-sided differences of the gradient steer well enough.
FAR_FROM_MAXIMUM = 1e-3


class Marginal:
    """log of the integral of exp(l(theta, u)) du, as a function of theta. The formulas are in `integrands`.

    `joint` has the terms of l, `others` are the places of theta in its vector, and `nodes` is 1 for Laplace's
    approximation. It remembers the last mode, to start the next inner solve from.
    """

    def __init__(self, joint: JointDensity, integrand: Integrand, others: np.ndarray, nodes: int) -> None:
        self.joint = joint
        self.integrand = integrand
        self.others = others
        self.nodes = nodes
        self.found_nonconcave = False  # whether an inner solve has met a point where l is not concave in u
        bounds = np.array([joint.bounds.lower[others], joint.bounds.upper[others]])
        margins = np.where(np.isfinite(bounds), NEARLY_ZERO + RELATIVE_ROUNDING * np.abs(bounds), 0.0)
        self._lower = bounds[0] + margins[0]
        self._upper = bounds[1] - margins[1]
        self._latest: Mode | None = None

    def joined(self, theta: np.ndarray, effects: np.ndarray | None = None) -> np.ndarray:
        """The joint vector, with `theta` moved just inside any bound. The effects default to their start values."""
        point = self.joint.problem.start.copy()
        point[self.others] = np.clip(theta, self._lower, self._upper)
        if effects is not None:
            point[self.integrand.effects] = effects
        return point

    def mode(self, theta: np.ndarray, near: Mode | None = None) -> Mode | None:
        """The effects' conditional mode, sought from `near` or the last one found, then afresh. None if none is."""
        near = near or self._latest
        found = None
        if near is not None:
            point = self.joined(theta, near.point[self.integrand.effects])
            found = near if np.array_equal(point, near.point) else self._newton(point)
        if found is None:
            found = self._newton(self.joined(theta))
        if found is not None:
            self._latest = found
        return found

    def _newton(self, point: np.ndarray) -> Mode | None:
        """Maximise l over the effects by damped Newton steps with backtracking, from a joint vector."""
        integrand = self.integrand
        value, gradient, entries = integrand.expand(point)
        previous = math.inf
        for _ in range(MOST_MODE_STEPS):
            if not math.isfinite(value):
                return None
            exact = integrand.pattern.factor(entries)
            if exact is None and np.isfinite(entries).all():
                self.found_nonconcave = True
            factor = exact or self._damped_factor(entries, gradient)
            if factor is None:
                return None
            step = factor.solve(gradient)
            decrement = float(step @ gradient)
            if decrement < AT_MODE or previous < LAST_DECREMENT or previous / 2 < decrement < STALLED:
                return None if exact is None else Mode(point, value + decrement / 2, exact)
            lowest = value - RELATIVE_ROUNDING * abs(value)
            for _ in range(MOST_BACKTRACKS):
                trial = point.copy()
                trial[integrand.effects] += step
                value, gradient, entries = integrand.expand(trial)
                if value >= lowest or (decrement < FULL_STEP and math.isfinite(value)):
                    break
                step = step / 4
            else:
                return None
            point = trial
            previous = decrement
        return None

    def _damped_factor(self, entries: np.ndarray, gradient: np.ndarray) -> Factor | None:
        """The factor of H with its diagonal raised until it is positive definite. It only steers the search."""
        pattern = self.integrand.pattern
        for damping in DAMPINGS:
            damped = entries.copy()
            damped[pattern.diagonal] = np.abs(entries[pattern.diagonal]) * damping + gradient**2
            factor = pattern.factor(damped)
            if factor is not None:
                return factor
        return None

    def first_order(self, theta: np.ndarray, order: int, nodes: int, near: Mode | None = None) -> Evaluation:
        """The value with this many nodes, and at order 1 the gradient (p,). They are NaN where there is no mode."""
        mode = self.mode(theta, near)
        if mode is None:
            return Evaluation(math.nan, np.full(len(theta), np.nan) if order else None)
        integral = self.integrand.integral(mode, nodes, order)
        if not order:
            return integral
        unclipped = mode.point[self.others] == theta
        return Evaluation(integral.value, np.where(unclipped, integral.gradient[self.others], 0.0))

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The value, with the gradient (p,) from order 1, and at order 2 B'HB (k, k) by differences of the gradient."""
        here = self.first_order(theta, min(order, 1), self.nodes)
        if order < 2:
            return here
        basis = np.eye(len(theta)) if basis is None else basis
        mode = self.mode(theta) if math.isfinite(here.value) else None
        if mode is None or not basis.size:
            return here._replace(hessian=np.full((basis.shape[1],) * 2, np.nan))
        moving = basis.any(axis=1)  # a fixed parameter may be on a bound, where its own derivative is not finite
        mixing, unmixing = self._steps(mode, basis)
        moves = basis @ mixing

        def one_sided(sign: float) -> np.ndarray:
            gradients = [self.first_order(theta + sign * move, 1, self.nodes, mode).gradient for move in moves.T]
            return sign * (np.array(gradients) - here.gradient)[:, moving] @ moves[moving]

        hessian = one_sided(1.0)
        decrements = (here.gradient[moving] @ moves[moving]) ** 2 / np.abs(hessian.diagonal())
        if not decrements.max() > FAR_FROM_MAXIMUM:
            hessian = (hessian + one_sided(-1.0)) / 2
        self._latest = mode
        return here._replace(hessian=unmixing.T @ (hessian + hessian.T) @ unmixing / 2)

    def _steps(self, mode: Mode, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`uncorrelated_steps` for the curvature of l in theta, with the effects held at their mode."""
        embedded = np.zeros((len(mode.point), basis.shape[1]))
        embedded[self.others] = basis
        curvature = self.joint.evaluate(mode.point, 2, embedded).hessian
        bounds = self.joint.bounds
        room = np.minimum(mode.point - bounds.lower, bounds.upper - mode.point)
        return uncorrelated_steps(mode.point[self.others], basis, curvature, room[self.others])
