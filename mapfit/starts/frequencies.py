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

from mapfit.graph.expression import algebra
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import Node, constant, walk
from mapfit.hessian.function import Function
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import ModelTransform, Transform
from mapfit.numerics.tolerances import SAME_MAXIMUM
from mapfit.optimize.newton import PATIENCE, Log, NewtonRun, trust_region
from mapfit.optimize.objective import Restricted
from mapfit.starts.periodogram import PEAKS, peaks
from mapfit.starts.search import NUDGE
from mapfit.starts.subsample import subsample_of
from mapfit.target import Target

# Fewer distinct times than this are groups, each with a phase of its own. They are counted in a sample of rows.
FEWEST_TIMES, SAMPLED_ROWS = 6, 2048
# Each frequency costs up to twenty climbs.
MOST_FREQUENCIES = 50
# Among many aliases and far frequencies, chance puts one a few units of log-likelihood above the true peak.
CLEARLY_BETTER = 6.0
# A wave is held here. At zero its square would have no slope.
HELD_AT = constant(0.5)
# Between which of these a parameter gives a frequency, whether it is that, its reciprocal or a logarithm.
# Positive values come first, since a negative frequency only mirrors one.
_SIZES = np.unique(np.concatenate([np.logspace(-20, 20, 41), np.arange(1.0, 50, 2)]))
_LADDER = np.concatenate([_SIZES[::-1], -_SIZES])


@dataclass(frozen=True, eq=False)
class _Wave:
    """A sine or a cosine, whose `angle` changes with the parameter at `position` by a different amount in each row."""

    position: int
    angle: Function
    slope: Function


def peak_starts(target: Target, transform: Transform, x: np.ndarray, given: np.ndarray, log: Log) -> list[np.ndarray]:
    """The maxima at the periodograms' peaks, best first. There are none unless a frequency is to be estimated."""
    density = target.density
    rowwise, fixed_values = density.given_latents(target.fixed_values)
    expressions = [term.function.expression for term in rowwise.terms if term.role == "likelihood"]
    if not any(map(_is_wave, walk(expressions))):
        return []
    if rowwise is density:
        return _scan(TransformedDensity(density, transform), x, given, log)
    # With random effects held at their centres, the other parameters keep their coordinates.
    without = ModelTransform(rowwise.problem, rowwise.bounds, fixed_values)
    return _scan(TransformedDensity(rowwise.likelihood, without), x, given, log)[:1] if without.size == len(x) else []


def _scan(objective: TransformedDensity, x: np.ndarray, given: np.ndarray, log: Log) -> list[np.ndarray]:
    origin = np.where(x == 0, NUDGE, x)  # an amplitude of zero would hide its wave
    if not 0 < len(waves := _waves(objective, origin)) <= MOST_FREQUENCIES:
        return []
    frequencies, pilot = np.isin(objective.transform.owners, [wave.position for wave in waves]), subsample_of(objective)

    def climbed(start: np.ndarray) -> NewtonRun:
        if (rest := Restricted(pilot, start, np.flatnonzero(~frequencies))).free.size:
            start = rest.lift(trust_region(rest, start[rest.free], PATIENCE, 1e-2, log).x)
        return trust_region(pilot, start, PATIENCE, SAME_MAXIMUM / 10, log)

    # Of exact aliases the first is kept: the user's, or else the one that the times resolve.
    ends = [climbed(np.where(frequencies, x, origin))] if given[frequencies].any() else []
    best = ends[0] if ends else None
    for turn, wave in enumerate(waves * min(len(waves), 2)):  # one wave's peak may show only once another is fitted
        for base in [origin] * (not turn or best is None) + ([best.x] if best else []):
            for start, far in _at_peaks(objective, wave, base):
                gain = (end := climbed(start)).value - (best.value if best else -np.inf)
                if not far or gain > CLEARLY_BETTER:
                    ends.append(end)
                    best = end if gain > 10 * SAME_MAXIMUM else best
    ends.sort(key=lambda end: (end is not best, -end.value))
    return [end.x for end in ends[:PEAKS] if end.value > -np.inf]


def _waves(objective: TransformedDensity, x: np.ndarray) -> list[_Wave]:
    """For each free parameter that is a frequency, the longest of its waves: the first of a set of harmonics."""
    waves: dict[int, _Wave] = {}
    theta, free = objective.transform.backward(x), objective.transform.owners
    for term in objective.density.given_latents(theta)[0].likelihood.terms:
        function = term.function
        found: dict[int, list[tuple[float, Node, Function]]] = defaultdict(list)
        for wave in filter(_is_wave, walk([function.expression])):
            rows = np.random.default_rng(0).choice(function.size, min(function.size, SAMPLED_ROWS), replace=False)
            angle = function.with_expression(wave.args[0])
            by_parameter = angle.select(np.sort(rows)).jacobian(theta)[:, free].T
            for position, times in zip(free.tolist(), by_parameter, strict=True):
                if len(np.unique(times)) >= FEWEST_TIMES:
                    found[position].append((np.ptp(times), wave, angle))
        for position, mine in found.items():
            _, first, angle = min(mine, key=lambda one: one[0])
            (slope,) = algebra.substitute(
                [Derivative(first)(function.expression)], {wave: HELD_AT for _, wave, _ in mine}
            )
            waves.setdefault(position, _Wave(position, angle, function.with_expression(slope)))
    return list(waves.values())


def _is_wave(x: Node) -> bool:
    return x.op == "scalar_op" and type(x.payload).__name__ in ("Sin", "Cos") and x.varies and x.rows


def _at_peaks(objective: TransformedDensity, wave: _Wave, x: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """`x` with the wave moved to each peak of its periodogram, and whether that is a far one."""
    theta, bounds = objective.transform.backward(x), objective.density.bounds
    axis = np.arange(len(theta)) == wave.position
    times = wave.angle.jacobian(theta, axis[:, None] * 1.0)[:, 0]
    rows = np.flatnonzero(times)  # the others are another series'
    times, slopes = times[rows], wave.slope.values(theta)[rows]
    if not (len(rows) and np.isfinite(times + slopes).all() and np.ptp(times) > 0 and np.ptp(slopes) > 0):
        return
    ends = wave.angle.select(rows[[times.argmin(), times.argmax()]])

    def excess(value: float, cycles: float) -> float:
        return float(np.ptp(ends.values(np.where(axis, value, theta)))) / (2 * np.pi) - cycles

    ladder = list(dict.fromkeys(np.clip(_LADDER, bounds.lower[wave.position], bounds.upper[wave.position])))
    spans = np.array([excess(value, 0.0) for value in ladder])
    if not len(reachable := spans[np.isfinite(spans)]):
        return
    for far, found in enumerate(peaks(times, slopes, reachable.min(), reachable.max())):
        for cycles in found:
            for (low, high), (below, above) in zip(pairwise(ladder), pairwise(spans - cycles), strict=True):
                if -np.inf < below * above < 0:
                    value = optimize.brentq(excess, low, high, (cycles,), 1e-300, 1e-9, disp=False)
                    yield _placed(objective, np.where(axis, value, theta), wave.position, x), bool(far)
                    break


def _placed(objective: TransformedDensity, theta: np.ndarray, position: int, before: np.ndarray) -> np.ndarray:
    """The coordinates of `theta`, once a frequency that has broken an ordering has taken its place in it."""
    if np.isnan(objective.transform.forward(theta)).any():
        columns = next(mine for mine in objective.density.problem.layout.columns.values() if position in mine)
        theta[columns] = np.sort(theta[columns])
    return np.where(np.isfinite(x := objective.transform.forward(theta)), x, before)
