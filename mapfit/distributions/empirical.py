"""Survival curves that assume no distribution."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

# Turnbull's iteration is slow to converge, but by then the curve is steady to within the width of a line.
MOST_TURNBULL_ITERATIONS = 2000
STEADY_MASS = 1e-7


@dataclass(frozen=True)
class StepFunction:
    """A survival curve: `survival[i]` is the share that outlasts `times[i]`."""

    times: np.ndarray
    survival: np.ndarray

    def at(self, times: np.ndarray) -> np.ndarray:
        """The share that outlasts each time."""
        return np.append(1.0, self.survival)[np.searchsorted(self.times, times, side="right")]


def kaplan_meier(
    time: np.ndarray, event: np.ndarray, entry: np.ndarray | None = None, weights: np.ndarray | None = None
) -> StepFunction:
    """The estimate for right-censored times, of which each is at risk from just after its entry.

    S(t) is the product over event times u <= t of 1 - events(u) / at_risk(u) (Kaplan and Meier 1958). All
    arguments have one value a row.
    """
    weights = np.ones(len(time)) if weights is None else weights
    if entry is not None:
        weights = weights * (time > entry)
    times = np.unique(time[event & (weights > 0)])

    def count(moments: np.ndarray, weight: np.ndarray, side: Literal["left", "right"] = "right") -> np.ndarray:
        return np.bincount(np.searchsorted(times, moments, side=side), weight, len(times) + 1)[:-1]

    entered = weights.sum() if entry is None else count(entry, weights).cumsum()
    at_risk = entered - count(time, weights).cumsum()
    return StepFunction(times, np.cumprod(1 - count(time[event], weights[event], "left") / at_risk))


def turnbull(lower: np.ndarray, upper: np.ndarray, entry: np.ndarray, weights: np.ndarray) -> StepFunction:
    """The nonparametric maximum likelihood estimate for times in (lower, upper], or equal to both.

    It is found by the self-consistency iteration of Turnbull (1976). All arguments have one value a row.
    """
    times = np.unique(upper)
    last = np.searchsorted(times, upper, side="right")
    first = np.where(lower == upper, last - 1, np.searchsorted(times, lower, side="right"))
    seen = np.searchsorted(times, entry, side="right")

    def spread(begin: np.ndarray, end: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        return (np.bincount(begin, amounts, len(times) + 1) - np.bincount(end, amounts, len(times) + 1)).cumsum()[:-1]

    mass = np.full(len(times), 1 / len(times))
    for _ in range(MOST_TURNBULL_ITERATIONS):
        total = np.append(0.0, mass.cumsum())
        # Each row is shared among the times in its interval, and stands for those lost before its entry.
        expected = spread(first, last, weights / (total[last] - total[first]))
        expected += spread(np.zeros_like(seen), seen, weights / (total[-1] - total[seen]))
        before = mass
        mass = mass * expected / (mass @ expected)
        if np.abs(mass - before).max() < STEADY_MASS:
            break
    return StepFunction(times[np.isfinite(times)], (1 - mass.cumsum())[np.isfinite(times)])
