"""The marginal log-likelihood: an inner Newton solve for the effects, then the integral around their mode."""

import math

import numpy as np

from mapfit.hessian.density import JointDensity
from mapfit.marginal.integrands import CoupledIntegrand, Mode, RowIntegrand
from mapfit.optimize.objective import Evaluation

# The log determinant is only first-order accurate in the mode, so that is wanted to rounding. Newton's
# method converges quadratically: the step after a decrement of `LAST_STEP` has reached `AT_MODE`.
AT_MODE, LAST_STEP = 1e-20, 1e-9
MOST_STEPS = 100
# For the Hessian's differences, in conditional standard errors. The error is the square of this.
STEP = 2e-4
# Stands in for a scale of exactly zero, at which a centred effect has no density.
NEARLY_ZERO = 1e-30


class Marginal:
    """The likelihood with the effects integrated out, as a single term of the other parameters.

    `joint` has the terms under the integral, and `others` are the other parameters' places in its vector.
    The value and the gradient are exact; the Hessian is their central difference.
    """

    def __init__(self, joint: JointDensity, integrand: RowIntegrand | CoupledIntegrand, others: np.ndarray, nodes: int):
        self.joint, self.integrand, self.others, self.nodes = joint, integrand, others, nodes
        edges = joint.bounds.lower[others], joint.bounds.upper[others]
        margins = np.where(np.isfinite(edges), NEARLY_ZERO + 1e-12 * np.abs(edges), 0.0)
        self._lower, self._upper = edges[0] + margins[0], edges[1] - margins[1]
        self._latest: Mode | None = None
        self.met_a_hollow = False  # a place where the joint density is not concave in the effects

    def joined(self, theta: np.ndarray, effects: np.ndarray | None = None) -> np.ndarray:
        """The joint vector, with `theta` moved just off any edge."""
        point = self.joint.problem.start.copy()
        point[self.others] = np.clip(theta, self._lower, self._upper)
        if effects is not None:
            point[self.integrand.effects] = effects
        return point

    def mode(self, theta: np.ndarray, near: Mode | None = None) -> Mode | None:
        """The effects' conditional mode, sought from the last one found. None if there is none."""
        near, found = near or self._latest, None
        if near is not None:
            point = self.joined(theta, near.point[self.integrand.effects])
            found = near if np.array_equal(point, near.point) else self._climb(point)
        found = found or self._climb(self.joined(theta))
        self._latest = found or self._latest
        return found

    def _climb(self, point: np.ndarray) -> Mode | None:
        integrand, pattern, previous = self.integrand, self.integrand.pattern, math.inf
        value, gradient, entries = integrand.expand(point)
        for _ in range(MOST_STEPS):
            if not math.isfinite(value):
                return None
            exact = factor = pattern.factor(entries)
            self.met_a_hollow |= factor is None and bool(np.isfinite(entries).all())
            for damping in 10.0 ** np.arange(0, 12, 2) if factor is None else ():
                damped = entries.copy()
                damped[pattern.diagonal] = np.abs(entries[pattern.diagonal]) * damping + gradient**2
                if factor := pattern.factor(damped):
                    break
            if factor is None:
                return None
            step = factor.solve(gradient)
            decrement = float(step @ gradient)
            if decrement < AT_MODE or previous < LAST_STEP or previous / 2 < decrement < 1e-5:
                return Mode(point, value + decrement / 2, exact) if exact else None
            for _ in range(40):
                trial = point.copy()
                trial[integrand.effects] += step
                expansion = integrand.expand(trial)
                if expansion[0] >= value - 1e-12 * abs(value) or (decrement < 1e-4 and math.isfinite(expansion[0])):
                    break
                step = step / 4
            else:
                return None
            point, (value, gradient, entries), previous = trial, expansion, decrement
        return None

    def first_order(self, theta: np.ndarray, order: int, nodes: int, near: Mode | None = None) -> Evaluation:
        if (mode := self.mode(theta, near)) is None:
            return Evaluation(math.nan, np.full(len(theta), np.nan) if order else None)
        value, gradient = self.integrand.integral(mode, nodes, order)
        return Evaluation(
            value, np.where(mode.point[self.others] == theta, gradient[self.others], 0.0) if order else None
        )

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        here = self.first_order(theta, min(order, 1), self.nodes)
        if order < 2:
            return here
        basis = np.eye(len(theta)) if basis is None else basis
        if not math.isfinite(here.value) or (mode := self.mode(theta)) is None or not basis.size:
            return here._replace(hessian=np.full((basis.shape[1],) * 2, np.nan))
        # A fixed parameter may sit on an edge, where its own slope is not finite.
        moving, (mixing, unmixing) = basis.any(axis=1), self.steps(mode, basis)
        moves = basis @ mixing

        def changes(sign: float) -> np.ndarray:
            slopes = [self.first_order(theta + sign * move, 1, self.nodes, mode).gradient for move in moves.T]
            return sign * (np.array(slopes) - here.gradient)[:, moving] @ moves[moving]

        curvature, slopes = changes(1.0), here.gradient[moving] @ moves[moving]
        # One-sided differences steer well enough until the maximum is close.
        if not (slopes**2 / np.abs(curvature.diagonal())).max() > 1e-3:
            curvature = (curvature + changes(-1.0)) / 2
        self._latest = mode
        return here._replace(hessian=unmixing.T @ (curvature + curvature.T) @ unmixing / 2)

    def steps(self, mode: Mode, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A matrix that turns `basis` into small moves that are uncorrelated given the effects, and its inverse."""
        embedded, theta = np.zeros((len(mode.point), basis.shape[1])), mode.point[self.others]
        embedded[self.others] = basis
        metric = np.nan_to_num(self.joint.evaluate(mode.point, 2, embedded).hessian, posinf=0.0, neginf=0.0)
        room = np.minimum(mode.point - self.joint.bounds.lower, self.joint.bounds.upper - mode.point)[self.others]
        # Near an edge it is the distance that limits a move, and a centred scale's curvature says nothing.
        nearness = (np.abs(basis) / room[:, None]).max(axis=0)
        scale = np.where(nearness > 0, np.maximum(nearness, np.sqrt(np.abs(metric.diagonal())) * 1e-2), 0.0)
        free = (nearness == 0) & (metric.diagonal() != 0)
        scale = np.where(free, np.sqrt(np.abs(metric.diagonal())), np.where(scale > 0, scale, 1.0))
        # A centred effect with a tiny scale pins its mean, which the integral leaves free.
        size = (np.abs(basis) / np.maximum(np.abs(theta), 1e-300)[:, None]).max(axis=0)
        scale = np.where(free & (size < 1e200), np.minimum(scale, 1e4 * size), scale)
        values, vectors = np.linalg.eigh((metric / scale / scale[:, None])[free][:, free])
        lengths, mixing, unmixing = np.sqrt(np.clip(np.abs(values), 1e-10, 1.0)), np.eye(len(free)), np.eye(len(free))
        mixing[np.ix_(free, free)], unmixing[np.ix_(free, free)] = vectors / lengths, (vectors * lengths).T
        return STEP * mixing / scale[:, None], unmixing * scale / STEP
