"""Starts for a covariance that decays with distance, whose maxima differ in how much of the data they take for noise.

A long length takes fast variation for noise, and a short one follows it (Rasmussen and Williams 2006, Gaussian
Processes for Machine Learning, section 5.4.1). The first start is long, so each is also approached from the short end.
"""

import math
from collections.abc import Iterator

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.starts.from_data import Guesses

# A length is divided by 2.5 at a time, for at most so many rungs, which end at a millionth of it.
LOG_RUNG = math.log(2.5)
MOST_RUNGS = 15
# Once two rungs change the log density by less than this share of the greatest change, the points are uncorrelated.
LEVEL = 0.1
# The start is the shortest length that has made this share of the climb from there. From lower down, a step may leap
# past the first maximum.
CLIMBED = 0.6
# The direction in which each kind of parameter shortens a length.
SHORTER = {"divisor": -1.0, "factor": 1.0}


def short_starts(objective: TransformedDensity, x: np.ndarray, guesses: Guesses) -> Iterator[np.ndarray]:
    """For each length, `x` with the shortest value at which neighbouring points are well correlated."""
    for points, values in _ladders(objective, x, guesses):
        reached = np.flatnonzero(values > values[-1] + CLIMBED * (values.max() - values[-1]))
        if len(reached) and reached[-1]:
            yield points[reached[-1]]


def shoulders(objective: TransformedDensity, x: np.ndarray, guesses: Guesses) -> Iterator[np.ndarray]:
    """The points at which the fall from a maximum `x`, as a length shortens, pauses or turns. Another may be near."""
    for points, values in _ladders(objective, x, guesses):
        yield from points[pauses(values)]


def pauses(values: np.ndarray, least_first: float = 0.0) -> list[int]:
    """The positions in a series that falls from a maximum at which it falls less than before and after, or rises.

    The first fall has none before it, and is compared with `least_first`.
    """
    falls = -np.diff(values)
    return [k + 1 for k in range(len(falls) - 1) if falls[k] < min(falls[k + 1], falls[k - 1] if k else least_first)]


def _ladders(objective: TransformedDensity, x: np.ndarray, guesses: Guesses) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each variable that is a length, points (m, n) with ever shorter ones, and the values (m,) there."""
    for group in guesses.groups:
        if not group.scale or group.usage.kind not in SHORTER:
            continue
        rung = np.zeros(len(x))
        rung[group.coordinates] = SHORTER[group.usage.kind] * LOG_RUNG
        # A length that has run off to infinity begins as wide as the data.
        wide = guesses.shaped(x)
        points = np.where(rung * wide > rung * x, wide, x) + np.arange(MOST_RUNGS)[:, None] * rung
        values = [objective.value(points[0])]
        for point in points[1:]:
            values.append(objective.value(point))
            changes = np.abs(np.diff(values))
            # The fall may also level off at another maximum, on the way down.
            if len(changes) > 1 and not changes[-2:].max() > LEVEL * changes.max():
                break
        yield points[: len(values)], np.array(values)
