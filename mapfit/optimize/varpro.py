"""Variable projection: coordinates in which the objective is exactly quadratic are solved for, not searched.

A curve's amplitudes are such coordinates. Removing them straightens the valleys along which Newton's
method would creep, and lets a start be judged by the curve's shape alone (Golub and Pereyra, 1973).
With them solved for, two terms of a sum can also be given back the labels that they started with.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.linalg import lapack

from mapfit.numerics.dense_cholesky import equilibrated
from mapfit.optimize.newton import PATIENCE, ROUGH_TOLERANCE, Log, trust_region
from mapfit.optimize.objective import Evaluation, Objective, Restricted

# Each coordinate costs an evaluation to test, and curves have few.
MOST_TESTED = 20
# A curvature that changes by less than this share over a long move is constant but for rounding.
UNCHANGED = 1e-9
# Amplitudes that are collinear to this degree are treated as one.
COLLINEAR = 1e-13
# A shape moves by at most this share of its size in a step, so that two terms seldom leap past one another.
SHAPE_STEP = 0.4
# Each round of fitting the noise and then the shape can shrink the noise a thousandfold.
ROUNDS = 6
ROUND_TOLERANCE = 1e-6


@dataclass(frozen=True)
class SeparableParts:
    """Masks of the `linear` coordinates, and of the `noise` ones, which only multiply the gradient in all others."""

    linear: np.ndarray
    noise: np.ndarray

    @property
    def shape(self) -> np.ndarray:
        """A mask of the remaining coordinates, which enter nonlinearly."""
        return ~(self.linear | self.noise)

    @property
    def useful(self) -> bool:
        """Whether there are both coordinates to solve for and a shape to search."""
        return bool(self.linear.any() and self.shape.any())


def separable_parts(objective: Objective, x: np.ndarray) -> SeparableParts:
    """The linear and the noise coordinates, found by moving each a long way from `x` and comparing Hessians."""
    linear = np.zeros(len(x), bool)
    noise = np.zeros(len(x), bool)
    # A coordinate whose steps are limited is a logarithm or a logit, in which nothing is quadratic.
    is_unlimited = np.isinf(objective.longest_steps(x))
    if len(x) > MOST_TESTED or not is_unlimited.any() or not objective.may_have_curves():
        return SeparableParts(linear, noise)
    at = objective.evaluate(x, 2)
    if not at.finite:
        return SeparableParts(linear, noise)
    size = np.sqrt(np.abs(at.hessian.diagonal()))
    far = 1.7 * x + np.copysign(3, x) / size  # three standard errors further out, and by no round factor
    for j in np.flatnonzero(is_unlimited & (at.hessian.diagonal() < 0)):
        linear[j] = True
        there = objective.evaluate(np.where(linear, far, x), 2)
        change = (there.hessian - at.hessian) / size / size[:, None]
        linear[j] = there.finite and np.abs(change[linear][:, linear]).max() < UNCHANGED
    if not linear.any():
        return SeparableParts(linear, noise)
    for j in np.flatnonzero(~linear):
        moved = np.arange(len(x)) == j
        there = objective.evaluate(x + moved / 2, 2)
        ratios = (there.hessian.diagonal() / at.hessian.diagonal())[~moved & (size > 0)]
        noise[j] = not noise.any() and len(ratios) > 1 and np.ptp(ratios) < UNCHANGED * abs(ratios[0] - 1)
    return SeparableParts(linear, noise)


class Projected(Objective):
    """The maximum over the linear coordinates as a function of the shape, with the noise fixed as in `anchor`.

    With s the shape and l the linear coordinates, its Hessian is the Schur complement H_ss - H_sl H_ll^-1 H_ls.
    """

    def __init__(self, objective: Objective, parts: SeparableParts, anchor: np.ndarray) -> None:
        self.objective = objective
        self.linear = np.flatnonzero(parts.linear)
        self.free = np.flatnonzero(parts.shape)
        self._shape_first = np.concatenate([self.free, self.linear])
        self._zeroed = Restricted(objective, np.where(parts.linear, 0.0, anchor), self.free)
        self._least = np.where(anchor == 0, np.inf, np.abs(anchor) / 10)[self.free]  # so that zero can be crossed
        self._solved: dict[bytes, np.ndarray] = {}

    def lift(self, x: np.ndarray) -> np.ndarray:
        """The point of the whole objective that has this shape and the best linear coordinates for it."""
        # From zero, because the last point's amplitudes may be wrong by any number of powers of ten.
        key = x.tobytes()
        if key not in self._solved:
            point = self._zeroed.lift(x)
            at = Restricted(self.objective, point, self.linear).evaluate(point[self.linear], 2)
            point[self.linear] = _solved(at.hessian, at.gradient)
            self._solved[key] = point
        return self._solved[key]

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        at = self.objective.evaluate(self.lift(x), 2 if order else 0)
        if not order:
            return at
        k, whole = len(self.free), at.hessian.take(self._shape_first, 0).take(self._shape_first, 1)
        following = _solved(whole[k:, k:], whole[k:, :k])
        hessian = whole[:k, :k] + whole[:k, k:].dot(following)
        gradient = at.gradient[self.free] + at.gradient[self.linear].dot(following)
        return Evaluation(at.value, gradient, hessian if basis is None else basis.T @ hessian @ basis)

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self._zeroed.scales(x)

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        return SHAPE_STEP * np.where(self.scales(x), 1.0, np.maximum(np.abs(x), self._least))

    def resolution(self, x: np.ndarray) -> np.ndarray:
        return self._zeroed.resolution(x)

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self._zeroed.exhausted(x)


def _solved(hessian: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A generalised inverse of minus the linear coordinates' `hessian`, times a vector or a matrix."""
    factor, solution, failed = lapack.dposv(-hessian, right)
    # With a unit diagonal, the least eigenvalue is above the determinant over e.
    if not failed and math.prod((factor.diagonal() ** 2 / -hessian.diagonal()).tolist()) > math.e * COLLINEAR:
        return solution
    block, size = equilibrated(-hessian)
    if not np.isfinite(block).all():
        return right * np.nan
    values, vectors = np.linalg.eigh(block)
    cov_factor = vectors / np.sqrt(np.where(values > COLLINEAR, values, np.inf)) / size[:, None]
    return cov_factor @ (cov_factor.T @ right)


def projected_path(
    objective: Objective, x: np.ndarray, parts: SeparableParts, iterations: int, log: Log
) -> list[np.ndarray]:
    """The points after `x` from fitting the noise and the shape in turn. Given the noise, it is least squares."""
    path: list[np.ndarray] = []
    before = objective.value(x)
    x = Projected(objective, parts, x).lift(x[parts.shape])
    # Coordinates may be linear only where they were tested, as a mean is while its component has all the weight.
    if not objective.value(x) > before - ROUGH_TOLERANCE:
        return path
    for _ in range(ROUNDS):
        if parts.noise.any():
            noise = Restricted(objective, x, np.flatnonzero(parts.noise))
            x = noise.lift(trust_region(noise, x[parts.noise], PATIENCE, ROUGH_TOLERANCE, Log()).x)
        path.append(x)
        projected = Projected(objective, parts, x)
        run = trust_region(projected, x[parts.shape], iterations - len(path), ROUND_TOLERANCE, log)
        path += map(projected.lift, run.path[1:])
        if len(run.path) == 1 or len(path) >= iterations or not parts.noise.any():
            break
        x = path[-1]
    return path


def relabelling_pairs(parts: SeparableParts) -> list[tuple[int, int]]:
    """The pairs of shape coordinates to pass to `relabelled`, if there are few."""
    if len(parts.shape) > MOST_TESTED:
        return []
    shape = np.flatnonzero(parts.shape)
    return list(product(shape, shape))


def relabelled(
    objective: Objective, parts: SeparableParts, x: np.ndarray, origin: np.ndarray, pair: tuple[int, int]
) -> np.ndarray | None:
    """`x` with a pair back in their order at `origin`, or a coordinate paired with itself back at its sign there.

    None if there is nothing to undo.
    """
    j, k = pair
    x = x.copy()
    if j == k and (x[j] < 0) != (origin[j] < 0) and not objective.scales(x)[j]:
        x[j] = -x[j]
    elif parts.useful and origin[j] < origin[k] and x[j] > x[k]:
        x[[j, k]] = x[[k, j]]
    else:
        return None
    return Projected(objective, parts, x).lift(x[parts.shape]) if parts.useful else x
