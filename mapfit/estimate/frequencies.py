"""Starts for a frequency or a period, whose likelihood has about as many maxima as there are rows.

No number of random starts is sure to find the narrow peak among them, but a periodogram shows them all at once.
It is taken of each row's slope in the wave, with the wave held still. For a normal response that is the residual,
and for any other it is what a score test of the wave would use.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import optimize

from mapfit.graph import algebra
from mapfit.graph.calculus import Derivative
from mapfit.graph.expression import Node, constant, walk
from mapfit.hessian.function import Function
from mapfit.hessian.objective import ChartedDensity
from mapfit.solve.newton import PATIENCE, Climb, Log, climb
from mapfit.solve.objective import Restricted
from mapfit.solve.restarts import SAME_VALUE

# Fewer distinct times than this are groups, each with a phase of its own. They are counted in a sample of rows.
FEWEST_TIMES, SAMPLED_ROWS = 6, 256
# With more coordinates than this in its angle, a wave is a circular regression's.
MOST_FREQUENCIES = 8
# The peaks that are climbed. Uneven times often put the true frequency second or third.
PEAKS = 4
# Uneven times have no aliases, so the scan goes to this many times the frequency that their median gap resolves.
BEYOND_NYQUIST = 4
# The periodogram has this many bins in the shortest cycle, and this many frequencies across a peak.
FINENESS, MOST_BINS = 8, 2**19
# A wave is held here. At zero its square would have no slope.
HELD_AT = constant(0.5)
# Between which of these a coordinate gives a frequency, whether it is that, its reciprocal or a logarithm.
_SIZES = np.unique(np.concatenate([np.logspace(-20, 20, 41), np.arange(1.0, 50, 2)]))


@dataclass(frozen=True, eq=False)
class _Wave:
    """A sine or a cosine, whose `angle` changes with the `coordinate` by a different amount in each row."""

    coordinate: int
    angle: Function
    slope: Function


def peak_starts(
    whole: ChartedDensity, pilot: ChartedDensity, x: np.ndarray, given: np.ndarray, log: Log
) -> list[np.ndarray]:
    """The maxima at the periodograms' peaks, best first. There are none unless a frequency is to be estimated."""
    # An amplitude of zero would hide its wave.
    origin = np.where(x == 0, 1e-3, x)
    waves = _waves(whole, origin)
    if not 0 < len(waves) <= MOST_FREQUENCIES:
        return []
    frequencies = [wave.coordinate for wave in waves]
    others = np.delete(np.arange(len(x)), frequencies)

    def climbed(start: np.ndarray) -> Climb:
        rest = Restricted(pilot, start, others)
        start = rest.whole(climb(rest, start[others], PATIENCE, 1e-2, log).x) if len(others) else start
        return climb(pilot, start, PATIENCE, SAME_VALUE / 10, log)

    # Of aliases, which tie, the first is kept: the user's, or else the one that the times resolve.
    ends = [climb(pilot, x, PATIENCE, SAME_VALUE / 10, log)] if given[frequencies].any() else []
    best = ends[0] if ends else None
    for wave in waves * min(len(waves), 2):  # one wave's peak may show only once another is fitted
        bases = [origin] if best is None else [origin, best.x] if len(ends) == 1 else [best.x]
        for start in [start for base in bases for start in _at_peaks(whole, wave, base)]:
            ends.append(end := climbed(start))
            best = end if best is None or end.value > best.value + 10 * SAME_VALUE else best
    ends.sort(key=lambda end: (end is not best, -end.value))
    return [end.x for end in ends[:PEAKS] if end.value > -np.inf]


def _waves(objective: ChartedDensity, x: np.ndarray) -> list[_Wave]:
    """For each coordinate that is a frequency, the longest of its waves: the first of a set of harmonics."""
    waves: dict[int, _Wave] = {}
    for addend in objective.density.likelihood.addends:
        stage, function = addend.function.last.stage, addend.function.with_expression
        found: dict[int, list[tuple[float, Node]]] = defaultdict(list)
        for wave in filter(_is_wave, walk([stage.expression])):
            rows = np.unique(np.random.default_rng(0).integers(stage.size, size=SAMPLED_ROWS))
            times = objective.chart.pull(x, function(wave.args[0]).select(rows).jacobian(objective.chart.natural(x)).T)
            for coordinate in np.flatnonzero(np.ptp(times, axis=1) > 0).tolist():
                if len(np.unique(times[coordinate])) >= FEWEST_TIMES:
                    found[coordinate].append((np.ptp(times[coordinate]), wave))
        for coordinate, pairs in found.items():
            first = min(pairs, key=lambda pair: pair[0])[1]
            (slope,) = algebra.substitute([Derivative(first)(stage.expression)], {wave: HELD_AT for _, wave in pairs})
            waves.setdefault(coordinate, _Wave(coordinate, function(first.args[0]), function(slope)))
    return list(waves.values())


def _is_wave(x: Node) -> bool:
    return x.op == "scalar_op" and type(x.payload).__name__ in ("Sin", "Cos") and x.varies and x.rows


def _at_peaks(objective: ChartedDensity, wave: _Wave, x: np.ndarray) -> Iterator[np.ndarray]:
    """`x` with the wave's coordinate moved to each peak of its periodogram."""
    chart, axis = objective.chart, np.arange(len(x)) == wave.coordinate
    times = wave.angle.jacobian(chart.natural(x), chart.push(x, axis[:, None] * 1.0))[:, 0]
    slopes = wave.slope.values(chart.natural(x))
    if not (np.isfinite(times + slopes).all() and np.ptp(times) > 0 and np.ptp(slopes) > 0):
        return
    ends = wave.angle.select(np.array([times.argmin(), times.argmax()]))

    def excess(value: float, cycles: float) -> float:
        return float(np.ptp(ends.values(chart.natural(np.where(axis, value, x))))) / (2 * np.pi) - cycles

    # Positive values come first, since a negative frequency only mirrors one.
    grid = np.concatenate([_SIZES[::-1], -_SIZES])
    spans = np.array([excess(value, 0.0) for value in grid])
    if not len(reachable := spans[np.isfinite(spans)]):
        return
    for cycles in _peaks((times - times.min()) / np.ptp(times), slopes, reachable.min(), reachable.max()):
        for (low, high), (below, above) in zip(pairwise(grid), pairwise(spans - cycles), strict=True):
            if -np.inf < below * above < 0:
                yield np.where(axis, optimize.brentq(excess, low, high, (cycles,), 1e-300, 1e-9, disp=False), x)
                break


def _peaks(times: np.ndarray, slopes: np.ndarray, fewest: float, most: float) -> list[float]:
    """The periodogram's highest peaks, in cycles from time 0 to time 1. The first may be a harmonic of its half."""
    gaps = np.diff(np.unique(times.round(12)))
    multiples = gaps / gaps.min()
    even = np.abs(multiples - multiples.round()).max() < 1e-3
    resolved = min(0.5 / gaps.min() if even else np.inf, BEYOND_NYQUIST * 0.5 / np.median(gaps))
    most = min(most, resolved + 2 * fewest)  # bounds may rule out all but an alias
    bins = min(2 ** int(np.ceil(np.log2(FINENESS * (most + 1)))), MOST_BINS)
    # A trend that has not been fitted yet would put all the peaks at the longest waves.
    slopes = slopes - np.polynomial.Polynomial.fit(times, slopes, 1)(times)
    power = np.abs(np.fft.rfft(np.bincount((times * bins).round().astype(int), slopes), FINENESS * bins))
    power = power[: int(FINENESS * most) + 2]
    tops = 1 + np.flatnonzero((power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:]))
    tops = tops[tops >= FINENESS * fewest]
    cycles = (tops[np.argsort(-power[tops])[:PEAKS]] / FINENESS).tolist()
    return cycles + [first / 2 for first in cycles[:1]]
