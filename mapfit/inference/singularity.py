"""Removable singularities of a quantity or of the likelihood, as that of (x ** xi - 1) / xi at xi = 0."""

import math
from collections.abc import Callable

import numpy as np

from mapfit.estimate.estimate import Estimate
from mapfit.hessian.protocols import TwiceDifferentiable, VectorFunction
from mapfit.numerics.tolerances import SAME_SUPREMUM
from mapfit.optimize.objective import Evaluation

# The mean of the values this far to each side errs by the square of this, and by rounding divided by it.
SIDESTEP = 1e-5
# Values to either side that differ by more than this share of their size, or of their error, are on a pole or a jump.
SAME_LIMIT = 1e-2
# In standard errors. The mean of two values this far to either side misses the one between by 5e-9.
BESIDE = 1e-4


class _FromBothSides(TwiceDifferentiable):
    """The mean of g(theta - shift) and g(theta + shift) in the elements that are `singular`, and g in the others."""

    def __init__(self, function: TwiceDifferentiable, shift: np.ndarray, singular: np.ndarray) -> None:
        self.function = function
        self.shift = shift
        self.singular = singular
        self.size = function.size

    def _mean(self, at: Callable[[np.ndarray], np.ndarray], theta: np.ndarray) -> np.ndarray:
        result = np.array(at(theta))
        result[self.singular] = ((at(theta - self.shift) + at(theta + self.shift)) / 2)[self.singular]
        return result

    def values(self, theta: np.ndarray) -> np.ndarray:
        return self._mean(self.function.values, theta)

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        return self._mean(lambda point: self.function.jacobian(point, basis), theta)

    def total(
        self, theta: np.ndarray, order: int, basis: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> Evaluation:
        below, above = (self.function.total(theta + side * self.shift, order, basis, weights) for side in (-1, 1))
        value, *derivatives = (None if x is None else (x + y) / 2 for x, y in zip(below, above, strict=True))
        return Evaluation(value, *derivatives)  # type: ignore[arg-type]

    def select(self, rows: np.ndarray) -> TwiceDifferentiable:
        chosen, singular = self.function.select(rows), self.singular[rows]
        return _FromBothSides(chosen, self.shift, singular) if singular.any() else chosen


@np.errstate(all="ignore")
def with_limits(fitted: Estimate, function: VectorFunction) -> VectorFunction:
    """`function`, with its limit for each element that is NaN at the fixed values and continuous through them."""
    theta, free = fitted.theta, fitted.target.free
    if free.all() or not isinstance(function, TwiceDifferentiable):
        return function
    undefined = ~np.isfinite(function.values(theta))
    if not undefined.any():
        return function
    for position in np.flatnonzero(~free):
        shift = np.zeros(len(theta))
        shift[position] = SIDESTEP * max(abs(theta[position]), 1.0)
        nearby = np.array([function.values(theta + multiple * shift) for multiple in (-2, -1, 1, 2)])
        errors = np.linalg.norm(function.jacobian(theta + shift, fitted.cov_factor), axis=1)
        singular = undefined & (np.ptp(nearby, axis=0) <= SAME_LIMIT * np.fmax(np.abs(nearby).min(axis=0), errors))
        if singular.any():
            return _FromBothSides(function, shift, singular)
    return function


def around_singularity(fitted: Estimate, values: np.ndarray) -> np.ndarray | None:
    """A small move (p,) of the parameters whose `values` are not NaN, if those are a removable singularity; else None.

    There the likelihood is smooth and its formula is not, as in a GEV written with 1 / xi at xi = 0. The mean of the
    two sides is then the value between them.
    """
    given = ~np.isnan(values)
    theta = np.where(given, values, fitted.theta)
    shift = np.where(given, BESIDE * fitted.std_errors, 0.0)
    below, at, above = (fitted.target.density.evaluate(theta + side * shift, 0).value for side in (-1, 0, 1))
    agrees = abs(at - (below + above) / 2) < SAME_SUPREMUM + abs(above - below)
    return shift if math.isfinite(below + above) and not agrees else None
