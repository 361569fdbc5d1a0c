"""The meetings of a likelihood with their data bound: the places and the lengths at which each parameter matters."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.graph.expression.algebra import factors_of, terms_of
from mapfit.graph.expression.meetings import Meeting
from mapfit.graph.expression.node import ONE, Node
from mapfit.hessian.stage_rows import StageRows

# A length may be this many times the extent of the data, as for a decay that has hardly begun.
LONGEST_LENGTH = 3.0
# Data with a single value resolve nothing, so lengths are within this factor of it.
UNRESOLVED_FACTOR = 10.0
# The base of a power is within this factor of 1, however small some exponents are, as in the tails of a curve.
LARGEST_BASE = 1e3
# Values that differ by less than this share are one but for rounding, like equal distances on a grid.
SAME_VALUE = 1e-11


@dataclass(frozen=True, eq=False)
class Site:
    """A meeting in those `rows` of a `stage` that concern one parameter, with the other parameters at `theta` (p,)."""

    meeting: Meeting
    stage: StageRows
    rows: np.ndarray
    theta: np.ndarray

    @cached_property
    def _partner(self) -> np.ndarray:
        return self.stage.values(self.meeting.partner, self.theta[None], self.rows)

    @cached_property
    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in which the partner is finite, in the order of its values, and those values."""
        order = np.argsort(self._partner, kind="stable")
        order = order[np.isfinite(self._partner[order])]
        return self.rows[order], self._partner[order]

    @cached_property
    def distinct(self) -> np.ndarray:
        """The partner's distinct values, in order."""
        return np.unique(self._partner[np.isfinite(self._partner)])

    @cached_property
    def own_places(self) -> np.ndarray:
        """The parameter's value at the place of each row, given the others at `theta`."""
        rows, values = self.in_order
        return self.solved(self.theta[None], values, rows)

    @cached_property
    def _yardstick(self) -> np.ndarray:
        return self.stage.values(self.meeting.yardstick or ONE, self.theta[None], self.rows)

    @cached_property
    def balance(self) -> float:
        """The length at which a product varies as much as its yardstick, or by as much if that is a single number."""
        sizes = self._yardstick
        if _is_a_reciprocal(self.meeting.yardstick or ONE):  # the spread of 1 / x is that of the rows nearest to x = 0
            return float(np.std(self._partner / sizes))
        return float(np.std(self._partner) / (np.std(sizes) if np.ptp(sizes) else abs(sizes[0])))

    @cached_property
    def lengths(self) -> tuple[float, float]:
        """The shortest distance that the partner resolves, and the longest short of infinity, in yardsticks."""
        yardstick = self.meeting.yardstick or ONE
        is_slope = yardstick.rows and not yardstick.varies
        if (is_slope or self.meeting.is_amplitude) and 0 < self.balance < np.inf:
            return self.balance / UNRESOLVED_FACTOR, self.balance * UNRESOLVED_FACTOR
        ratios = self._partner / self._yardstick
        shortest, longest = _resolved(np.unique(ratios[np.isfinite(ratios)]))
        # Where both have an origin far away, their ratio hardly varies and says nothing of a slope.
        if 0 < self.balance < np.inf:
            shortest = min(shortest, self.balance / LONGEST_LENGTH)
            longest = max(longest, self.balance * LONGEST_LENGTH)
        least = 1 / np.log(LARGEST_BASE) if self.meeting.is_logarithm and self.meeting.yardstick is not None else 0.0
        return max(shortest, least), max(longest, least)

    def solved(self, thetas: np.ndarray, target: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """The parameter at which G is at each `target` (m,), given the others at `thetas` (m or 1, p)."""
        rows = np.full(len(target), self.rows[0]) if rows is None else rows
        return self.stage.solved(self.meeting, thetas, rows, target)

    def places(self, thetas: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """As `solved`, for a G that equals the partner in each of these rows."""
        return self.solved(thetas, self.stage.values(self.meeting.partner, thetas, rows), rows)

    def at_lengths(self, thetas: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """As `solved`, for a G of either sign that suits each of these lengths: (2, m), with the greater first."""
        sizes = lengths if self.meeting.yardstick is None else 1 / lengths
        one, other = self.solved(thetas, sizes), self.solved(thetas, -sizes)
        return np.array([np.fmax(one, other), np.fmin(one, other)])


def _is_a_reciprocal(yardstick: Node) -> bool:
    """Whether it is a number over some data, as that of b z in exp((a + b z) x) is."""
    offset, terms = terms_of(yardstick)
    if offset or len(terms) != 1 or yardstick.varies:
        return False
    return all(power < 0 for _, power in factors_of(terms[0][0]))


def _resolved(distinct: np.ndarray) -> tuple[float, float]:
    """The least distance that these sorted values resolve, and the greatest that they tell from infinity."""
    gaps = np.diff(distinct)
    gaps = np.sort(gaps[gaps > SAME_VALUE * np.abs(distinct[1:])])
    sizes = np.sort(np.abs(distinct[distinct != 0]))
    if len(sizes) < 2 or not len(gaps):
        size = float(sizes.max(initial=0.0)) or 1.0
        return size / UNRESOLVED_FACTOR, size * UNRESOLVED_FACTOR
    # The least size may be a distance from a place that happens to lie beside a row.
    shortest = min(gaps[len(gaps) // 2], sizes[1])
    return float(shortest), LONGEST_LENGTH * float(max(distinct[-1] - distinct[0], sizes[len(sizes) // 2]))
