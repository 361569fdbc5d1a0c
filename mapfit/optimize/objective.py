"""What the solver needs to know about a function."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

# A logarithm has no units, so a step in one can be too long: this one multiplies a scale by 150.
LONGEST_LOG_STEP = 5.0
# A relative move that changes several bits of a single-precision number.
SINGLE_PRECISION = 5e-7
# Moves of a few units in the last place, in patterns that do not cancel along any simple direction.
_JITTER = np.random.default_rng(0).choice([-4.0, -2.0, 2.0, 4.0], (3, 61))


class Evaluation(NamedTuple):
    """A value, with its gradient from order 1 and its Hessian from order 2."""

    value: float
    gradient: Any = None
    hessian: Any = None

    @property
    def finite(self) -> bool:
        return (
            math.isfinite(self.value)
            and (self.gradient is None or math.isfinite(np.add.reduce(self.gradient)))
            and (self.hessian is None or math.isfinite(np.add.reduce(self.hessian, axis=None)))
        )

    def plus(self, other: "Evaluation", weight: float = 1.0) -> "Evaluation":
        return Evaluation._make(None if a is None else a + weight * b for a, b in zip(self, other, strict=True))


class Objective(ABC):
    """A function of unconstrained coordinates. Only `evaluate` is required; the rest are hints."""

    @abstractmethod
    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The gradient is along the coordinates. With a basis B, the Hessian is B'HB."""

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
        return np.abs(x) > 1e100

    def is_nonsmooth(self) -> bool:
        return False

    def is_opaque(self) -> bool:
        """Whether part of it is a black box, which may work in single precision."""
        return False

    def barrier(self) -> "Objective | None":
        """A function that falls to minus infinity at the walls beyond which this one is undefined."""
        return None

    def may_be_multimodal(self, x: np.ndarray) -> bool:
        """False if the function looks concave, so that other starts would lead to this maximum."""
        return False

    def is_relabelling(self, x: np.ndarray, other: np.ndarray) -> bool:
        """Whether two maxima are the same solution under other names."""
        return False


class Restricted(Objective):
    """An objective in some of its coordinates, with the others held at `anchor`."""

    def __init__(self, objective: Objective, anchor: np.ndarray, free: np.ndarray) -> None:
        self.objective, self.anchor, self.free = objective, anchor, free

    def lift(self, x: np.ndarray) -> np.ndarray:
        result = self.anchor.copy()
        result[self.free] = x
        return result

    def evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        if basis is not None:
            embedded = np.zeros((len(self.anchor), basis.shape[1]))
            embedded[self.free] = basis
            basis = embedded
        value, gradient, hessian = self.objective.evaluate(self.lift(x), order, basis)
        if hessian is not None and basis is None:
            hessian = hessian[self.free][:, self.free]
        return Evaluation(value, None if gradient is None else gradient[self.free], hessian)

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

    def exhausted(self, x: np.ndarray) -> np.ndarray:
        return self.objective.exhausted(self.lift(x))[self.free]


class Blend(Objective):
    """One objective plus a multiple of another."""

    def __init__(self, main: Objective, extra: Objective, weight: float) -> None:
        self.main, self.extra, self.weight = main, extra, weight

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
    # A step or a wall shows on one side only, and rounding on both.
    changes = [min(abs(objective.value(x + step) - value), abs(objective.value(x - step) - value)) for step in steps]
    # Coarser rounding makes a staircase. It shows in fourth differences, taken to one side in case of a corner here.
    for step in signs * x * SINGLE_PRECISION if objective.is_opaque() else ():
        changes.append(abs(np.diff([objective.value(x + k * step) for k in range(1, 6)], 4).item()) / 8)
    return max([least_noise(value), *(2 * change for change in changes if math.isfinite(change))])


def least_noise(value: float) -> float:
    """The rounding error of a sum whose terms are exact."""
    return 1e-15 * (10 + abs(value))
