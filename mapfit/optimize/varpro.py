"""Variable projection: coordinates in which the objective is exactly quadratic are solved for, not searched.

A curve's amplitudes are such coordinates. Removing them straightens the valleys along which Newton's
method would creep, and lets a start be judged by the curve's shape alone (Golub and Pereyra, 1973).
"""

from dataclasses import dataclass

import numpy as np

from mapfit.optimize.objective import Evaluation, Objective, Restricted

# Each coordinate costs an evaluation to test, and curves have few.
MOST_TESTED = 20
# A curvature that changes by less than this share over a long move is constant but for rounding.
UNCHANGED = 1e-9
# Amplitudes that are collinear to this degree are treated as one.
COLLINEAR = 1e-13
# A shape moves by at most this share of its size in a step, so that two terms seldom leap past one another.
SHAPE_STEP = 0.4


@dataclass(frozen=True)
class SeparableParts:
    """The `linear` coordinates, and the `noise` ones, which only multiply the slopes of all others."""

    linear: np.ndarray
    noise: np.ndarray

    @property
    def shape(self) -> np.ndarray:
        return ~(self.linear | self.noise)

    @property
    def useful(self) -> bool:
        """A curve has a place and a width for each amplitude. With more, as beside a covariance, it is not one."""
        return bool(self.linear.any() and 0 < self.shape.sum() <= 2 * self.linear.sum() + 1)


def separable_parts(objective: Objective, x: np.ndarray) -> SeparableParts:
    """Found by moving each coordinate a long way, and seeing what that does to the Hessian."""
    found = SeparableParts(np.zeros(len(x), bool), np.zeros(len(x), bool))
    if len(x) > MOST_TESTED or not (at := objective.evaluate(x, 2)).finite:
        return found
    linear, size = found.linear, np.sqrt(np.abs(at.hessian.diagonal()))
    for j in np.flatnonzero(~objective.scales(x) & (at.hessian.diagonal() < 0)):
        linear[j] = True
        there = objective.evaluate(np.where(linear, 1.7 * x + np.copysign(3, x) / size, x), 2)
        change = (there.hessian - at.hessian) / size / size[:, None]
        linear[j] = there.finite and np.abs(change[linear][:, linear]).max() < UNCHANGED
    for j in np.flatnonzero(~linear) if linear.any() and (~linear).sum() <= 2 * linear.sum() + 2 else ():
        moved, others = np.arange(len(x)) == j, (np.arange(len(x)) != j) & (size > 0)
        ratios = (objective.evaluate(x + moved / 2, 2).hessian.diagonal() / at.hessian.diagonal())[others]
        found.noise[j] = not found.noise.any() and len(ratios) > 1 and np.ptp(ratios) < UNCHANGED * abs(ratios[0] - 1)
    return found


class Projected(Objective):
    """The maximum over the linear coordinates as a function of the shape, with the noise held as in `anchor`."""

    def __init__(self, objective: Objective, parts: SeparableParts, anchor: np.ndarray) -> None:
        self.objective, self.linear, self.free = objective, np.flatnonzero(parts.linear), np.flatnonzero(parts.shape)
        self._zeroed = Restricted(objective, np.where(parts.linear, 0.0, anchor), self.free)
        self._least = np.where(anchor == 0, np.inf, np.abs(anchor) / 10)[self.free]  # so that zero can be crossed
        self._solved: dict[bytes, np.ndarray] = {}

    def lift(self, x: np.ndarray) -> np.ndarray:
        # From zero, because the last point's amplitudes may be wrong by any number of powers of ten.
        if (key := x.tobytes()) not in self._solved:
            point = self._zeroed.lift(x)
            at = self.objective.evaluate(point, 2)
            point[self.linear] = self._inverse(at.hessian) @ at.gradient[self.linear]
            self._solved[key] = point
        return self._solved[key]

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        at = self.objective.evaluate(self.lift(x), 2 if order else 0)
        if not order:
            return at
        cross = at.hessian[self.free][:, self.linear]
        following = cross @ self._inverse(at.hessian)
        hessian = at.hessian[self.free][:, self.free] + following @ cross.T
        gradient = at.gradient[self.free] + following @ at.gradient[self.linear]
        return Evaluation(at.value, gradient, hessian if basis is None else basis.T @ hessian @ basis)

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self._zeroed.scales(x)

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        return SHAPE_STEP * np.where(self.scales(x), 1.0, np.maximum(np.abs(x), self._least))

    def resolution(self, x: np.ndarray) -> np.ndarray:
        return self._zeroed.resolution(x)

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self._zeroed.exhausted(x)

    def _inverse(self, hessian: np.ndarray) -> np.ndarray:
        """A generalised inverse of minus the linear coordinates' block."""
        block = -hessian[self.linear][:, self.linear]
        size = np.sqrt(np.where(block.diagonal() > 0, block.diagonal(), 1.0))
        if not np.isfinite(block := block / size / size[:, None]).all():
            return block * np.nan
        values, vectors = np.linalg.eigh(block)
        cov_factor = vectors / np.sqrt(np.where(values > COLLINEAR, values, np.inf)) / size[:, None]
        return cov_factor @ cov_factor.T
