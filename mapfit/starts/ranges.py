"""The values over which a parameter is scanned: across the range of the data that it meets, at their resolution.

They are on the declared scale, and depend on the support only in that none lies outside it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.model.usage import Usage
from mapfit.starts.from_data import SortedColumn

# A length may be this many times the extent of the data, as for a decay that has hardly begun.
LONGEST_LENGTH = 3.0
# A distribution's own scale, as of a mixture's component, is between these shares of the data's spread.
SHARES_OF_SPREAD = (0.03, 1.5)
# A parameter that nothing gives a size is tried within this factor of 1, and of the value that it has.
UNKNOWN_FACTOR = 10.0
# The share of negative values, where a sign is free. Most such parameters were meant to be positive.
NEGATIVE_SHARE = 0.25
# The share of values that are spread evenly between two bounds, which are a statement of where to look.
EVEN_SHARE = 0.15
# A scan of rates has this many values in each cycle over the extent of the data.
PER_CYCLE = 6
# A curve that repeats itself also does so at any multiple of its period.
HARMONICS = np.array([1 / 5, 1 / 3, 1 / 2, 2, 3, 5])


@dataclass(frozen=True)
class Range:
    """One parameter, with its `usage`, the `data` that it meets, the `response`, and its bounds.

    It is `logged` if the model takes its exponential. It is `centred` if the model has a threshold, from which lengths
    may be measured. Otherwise they are measured from zero.
    """

    usage: Usage
    data: SortedColumn
    response: SortedColumn
    lower: float
    upper: float
    logged: bool
    centred: bool

    @property
    def is_place(self) -> bool:
        """Whether the parameter is a position among the data."""
        return self.usage.kind == "threshold"

    @property
    def is_length(self) -> bool:
        """Whether the parameter is a distance among the data, or the reciprocal of one."""
        return self.usage.kind in ("divisor", "factor")

    def drawn(self, current: float, count: int, random: np.random.Generator) -> np.ndarray:
        """Random values (count,), for a parameter that is now at `current`."""
        kind = self.usage.kind
        if self.is_place:
            values = self._places(count, random)
        elif self.is_length:
            values = self._from_lengths(_log_uniform(*self._lengths, count, random)) * self._signs(count, random)
        elif kind == "argument":
            widths = self.response.spread * _log_uniform(*SHARES_OF_SPREAD, count, random)
            # It is taken for whichever it is nearer to being: a location among the responses, or their scale.
            value = np.exp(current) if self.logged else current
            is_location = self.response.values[0] <= value <= self.response.values[-1]
            choices = [self._places(count, random), widths, self._unknown(value, count, random)]
            values = _mixed(choices, [0.7, 0.2, 0.1] if is_location else [0.15, 0.65, 0.2], random)
        else:
            amplitudes = self.response.spread * self._unknown(1.0, count, random)
            choices = [self._unknown(current, count, random), amplitudes, random.choice(self.response.values, count)]
            values = _mixed(choices, [0.2, 0.7, 0.1] if kind == "amplitude" else [0.5, 0.1, 0.4], random)
        values = self._declared(values)
        inside = (self.lower < values) & (values < self.upper)
        spare = np.full(count, current)
        if inside.any():
            spare = random.choice(values[inside], count)
        if np.isfinite(self.upper - self.lower):
            evenly = (random.random(count) < EVEN_SHARE) | ~inside
            return np.where(evenly, random.uniform(self.lower, self.upper, count), values)
        return np.where(inside, values, spare)

    def grid(self, current: float, count: int) -> np.ndarray:
        """At most `count` values in order: one in each gap of the data for a place, and lengths in equal ratios."""
        if self.is_length:
            return self._inside(self._from_lengths(np.geomspace(*self._lengths, count)))
        gaps = (self._distinct[1:] + self._distinct[:-1]) / 2
        if len(gaps) > count:
            # Half of the values span the data, and half close in on the present one.
            spanning = np.linspace(0, len(gaps) - 1, count // 2).astype(int)
            distances = np.geomspace(1, len(gaps), count // 4).astype(int)
            near = np.searchsorted(gaps, current) + np.concatenate([-distances, distances - 1])
            gaps = gaps[np.union1d(spanning, near.clip(0, len(gaps) - 1))]
        return self._inside(gaps)

    def harmonics(self, current: float, count: int) -> np.ndarray:
        """About `count` lengths with evenly spaced reciprocals, like a period's maxima, and `current`'s harmonics."""
        value = np.exp(current) if self.logged else current
        extent = np.ptp(self._distinct) or 1.0
        cycles = np.arange(1, min(count, PER_CYCLE * len(self._distinct) // 2) + 1) / PER_CYCLE
        return self._inside(np.concatenate([self._from_lengths(extent / cycles), value * HARMONICS]))

    @cached_property
    def _distinct(self) -> np.ndarray:
        return np.unique(self.data.values)

    @cached_property
    def _lengths(self) -> tuple[float, float]:
        """The shortest distance that the data resolve, and the longest that they can tell from infinity."""
        values = self._distinct
        if len(values) < 2:
            return self.data.size / UNKNOWN_FACTOR, self.data.size * UNKNOWN_FACTOR
        extent = float(np.ptp(values))
        shortest = float(np.median(np.diff(values)))
        if self.centred:
            return shortest, extent
        sizes = np.abs(values[values != 0])
        return min(shortest, float(sizes.min())), LONGEST_LENGTH * max(extent, float(np.median(sizes)))

    def _from_lengths(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.usage.kind == "divisor" else 1 / lengths

    def _places(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Values among the data, spread as evenly over their quantiles as chance allows, in a random order."""
        values = self.data.values
        ranks = (random.permutation(count) + random.random(count)) / count * (len(values) - 1)
        return np.interp(ranks, np.arange(len(values)), values)

    def _signs(self, count: int, random: np.random.Generator) -> np.ndarray:
        if self.lower >= 0 or self.logged:
            return np.ones(count)
        return np.where(random.random(count) < (NEGATIVE_SHARE if self.upper > 0 else 1.0), -1.0, 1.0)

    def _unknown(self, current: float, count: int, random: np.random.Generator) -> np.ndarray:
        sizes = random.choice([1.0, abs(current) or 1.0], count)
        return sizes * _log_uniform(1 / UNKNOWN_FACTOR, UNKNOWN_FACTOR, count, random) * self._signs(count, random)

    def _declared(self, values: np.ndarray) -> np.ndarray:
        return np.log(values) if self.logged else values

    def _inside(self, values: np.ndarray) -> np.ndarray:
        values = self._declared(values)
        return values[(self.lower < values) & (values < self.upper)]


def _log_uniform(low: float, high: float, count: int, random: np.random.Generator) -> np.ndarray:
    return low * (high / low) ** random.random(count)


def _mixed(choices: list[np.ndarray], shares: list[float], random: np.random.Generator) -> np.ndarray:
    """Each element from one of several arrays of the same length."""
    picks = np.searchsorted(np.cumsum(shares[:-1]), random.random(len(choices[0])))
    return np.choose(picks, choices)
