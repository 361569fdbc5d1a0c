"""What the optimiser needs to know about a function, and how much of its value is rounding."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

# A logarithm has no units, so a step in one can be too long: this one multiplies a scale by 150.
LONGEST_LOG_STEP = 5.0
# Beyond this, the square or the cube of a coordinate is about to overflow.
LARGEST_COORDINATE = 1e100
# A relative move that changes several bits of a single-precision number.
SINGLE_PRECISION = 5e-7
# The relative rounding error of a long sum: a few units in the last place.
SUM_ROUNDING = 1e-15
# A change of a log density that is well above rounding, and the share of it that counts as no change at all.
CLEAR_CHANGE = 1e-2
LEVEL_SHARE = 1e-4
# Moves of a few units in the last place, in patterns that do not cancel along any simple direction.
_JITTER = np.random.default_rng(0).choice([-4.0, -2.0, 2.0, 4.0], (3, 61))

# An array, or None if it was not asked for. Callers know which they asked for, so mypy is not to make them check.
type OptionalArray = np.ndarray | Any


class Evaluation(NamedTuple):
    """A value, with its gradient (n,) from order 1 and its Hessian from order 2."""

    value: float
    gradient: OptionalArray = None
    hessian: OptionalArray = None

    @property
    def finite(self) -> bool:
        """Whether the value and the derivatives that it has are all finite."""
        return (
            math.isfinite(self.value)
            and (self.gradient is None or math.isfinite(np.add.reduce(self.gradient)))
            and (self.hessian is None or math.isfinite(np.add.reduce(self.hessian, axis=None)))
        )

    def plus(self, other: "Evaluation", weight: float = 1.0) -> "Evaluation":
        """This evaluation plus a multiple of another of the same order."""
        if self.gradient is None:
            return Evaluation(self.value + weight * other.value)
        if self.hessian is None:
            return Evaluation(self.value + weight * other.value, self.gradient + weight * other.gradient)
        return Evaluation(
            self.value + weight * other.value,
            self.gradient + weight * other.gradient,
            self.hessian + weight * other.hessian,
        )


class Objective(ABC):
    """A function of n unconstrained coordinates. Only `evaluate` is required; the rest are hints for taking steps."""

    @abstractmethod
    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The value, the gradient (n,) from order 1, and at order 2 the Hessian H, or B'HB for a basis B (n, k)."""

    def value(self, x: np.ndarray) -> float:
        """The value, with anything that is not a finite number as minus infinity."""
        value = self.evaluate(x, 0).value
        return value if math.isfinite(value) else -math.inf

    def scales(self, x: np.ndarray) -> np.ndarray:
        """Which coordinates are logarithms of a distance from a bound, as a scale's is."""
        return np.zeros(len(x), bool)

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        """How far each coordinate may move at once, whatever the curvature says."""
        return np.where(self.scales(x), LONGEST_LOG_STEP, np.inf)

    def resolution(self, x: np.ndarray) -> np.ndarray:
        """The smallest change of each coordinate that survives rounding."""
        return np.spacing(np.abs(x))

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        """Which coordinates have gone about as far as floating point lets them."""
        return np.abs(x) > LARGEST_COORDINATE

    def on_a_pole(self, x: np.ndarray) -> np.ndarray:
        """Which coordinates are known to lead from here to an infinite value."""
        return np.zeros(len(x), bool)

    def has_differenced_hessian(self) -> bool:
        """Whether the Hessian comes from differences of the gradient: each column costs one, and has fewer digits."""
        return False

    def is_nonsmooth(self) -> bool:
        """Whether the value or the gradient can jump."""
        return False

    def is_opaque(self) -> bool:
        """Whether part of it is a black box, which may work in single precision."""
        return False

    def may_have_curves(self) -> bool:
        """Whether it could be the fit of a sum of curves, so that it is worth testing for their amplitudes."""
        return True

    def factor_columns(self) -> list[np.ndarray]:
        """The coordinates of each column of a Cholesky factor: the logarithm of its pivot, then the entries below."""
        return []

    def row_scores(self, x: np.ndarray) -> np.ndarray | None:
        """The gradients (rows, n) that add up to its own, if it is a smooth sum over rows and may have bent ridges."""
        return None

    def balanced(self, x: np.ndarray, basis: np.ndarray) -> "Objective":
        """Given `row_scores`, nearly the same function, with a gradient of exactly zero along `basis` (n, k) at `x`."""
        return self

    def barrier(self) -> "Objective | None":
        """A function that falls to minus infinity at the constraints beyond which this one is undefined."""
        return None


class Restricted(Objective):
    """An objective in the coordinates at the positions `free`, with the others fixed at `anchor`."""

    def __init__(self, objective: Objective, anchor: np.ndarray, free: np.ndarray) -> None:
        self.objective = objective
        self.anchor = anchor
        self.free = free

    def lift(self, x: np.ndarray) -> np.ndarray:
        """The point of the whole objective that has these free coordinates."""
        result = self.anchor.copy()
        result[self.free] = x
        return result

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        if basis is None and order > 1 and self.has_differenced_hessian():
            basis = np.eye(len(x))
        if basis is not None:
            embedded = np.zeros((len(self.anchor), basis.shape[1]))
            embedded[self.free] = basis
            basis = embedded
        value, gradient, hessian = self.objective.evaluate(self.lift(x), order, basis)
        if gradient is not None:
            gradient = gradient[self.free]
        if hessian is not None and basis is None:
            hessian = hessian.take(self.free, 0).take(self.free, 1)
        return Evaluation(value, gradient, hessian)

    def part(self, at: Evaluation) -> Evaluation:
        """This objective's share of an evaluation of the whole one, of order 2."""
        return Evaluation(at.value, at.gradient[self.free], at.hessian[self.free][:, self.free])

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self.objective.scales(self.anchor)[self.free]

    def resolution(self, x: np.ndarray) -> np.ndarray:
        return self.objective.resolution(self.lift(x))[self.free]

    def longest_steps(self, x: np.ndarray) -> np.ndarray:
        return self.objective.longest_steps(self.lift(x))[self.free]

    def is_opaque(self) -> bool:
        return self.objective.is_opaque()

    def has_differenced_hessian(self) -> bool:
        return self.objective.has_differenced_hessian()

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self.objective.exhausted(self.lift(x))[self.free]


class Blend(Objective):
    """One objective plus a multiple of another."""

    def __init__(self, main: Objective, extra: Objective, weight: float) -> None:
        self.main = main
        self.extra = extra
        self.weight = weight

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        return self.main.evaluate(x, order, basis).plus(self.extra.evaluate(x, order, basis), self.weight)

    def scales(self, x: np.ndarray) -> np.ndarray:
        return self.main.scales(x)

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self.main.exhausted(x)


def rounding_noise(objective: Objective, x: np.ndarray, value: float) -> float:
    """How much the value jitters when the point moves by no more than rounding."""
    signs = _JITTER.take(range(len(x)), axis=1, mode="wrap")
    steps = signs * objective.resolution(x)
    # A jump or a constraint shows on one side only, and rounding on both.
    changes = [min(abs(objective.value(x + step) - value), abs(objective.value(x - step) - value)) for step in steps]
    if objective.is_opaque():
        # Coarser rounding makes a staircase. It shows in fourth differences, taken to one side in case the point
        # itself is not smooth.
        for step in signs * x * SINGLE_PRECISION:
            values = [objective.value(x + k * step) for k in range(1, 6)]
            changes.append(abs(np.diff(values, 4).item()) / 8)
    return max([least_noise(value), *(2 * change for change in changes if math.isfinite(change))])


def has_lost_its_digits(objective: Objective, x: np.ndarray, at: Evaluation, change: float = CLEAR_CHANGE) -> bool:
    """Whether the value stays level on both sides of `x`, where its derivatives say that it makes such a `change`.

    That happens where huge terms cancel exactly, having swallowed the small ones. Such a value does not even jitter.
    """
    slope = float(np.linalg.norm(at.gradient))
    curvatures = np.zeros(len(x)) if at.hessian is None else np.abs(at.hessian.diagonal())
    if CLEAR_CHANGE < slope < math.inf:
        step = at.gradient / slope * (change / slope)
    elif CLEAR_CHANGE < curvatures.max() < math.inf:
        step = (np.arange(len(x)) == curvatures.argmax()) * math.sqrt(2 * change / curvatures.max())
        if (np.abs(step) < objective.resolution(x)).all():  # which is a spike
            return False
    else:
        return False
    return all(abs(objective.value(x + side * step) - at.value) < LEVEL_SHARE * change for side in (1, -1))


def least_noise(value: float) -> float:
    """The rounding error of a sum whose terms are exact."""
    return SUM_ROUNDING * (10 + abs(value))
