"""Starts for a frequency or a period, whose likelihood has about as many maxima as there are rows.

No number of random starts is sure to find the narrow peak among them, but a periodogram shows them all at once.
It is taken of the derivative of each row's log density in the wave, with the wave held still. For a normal response
that is the residual, and for any other it is what a score test of the wave would use.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise

import numpy as np
import scipy
from pytensor.scalar import ScalarOp

from mapfit.graph.expression import algebra
from mapfit.graph.expression.derivatives import Derivative
from mapfit.graph.expression.node import Node, constant, walk
from mapfit.graph.expression.scalar_ops import vectorised
from mapfit.hessian.function import Function
from mapfit.hessian.objective import TransformedDensity
from mapfit.hessian.transforms import ModelTransform
from mapfit.numerics.tolerances import SAME_MAXIMUM
from mapfit.optimize.newton import PATIENCE, Log, NewtonRun, trust_region
from mapfit.optimize.objective import Restricted
from mapfit.optimize.ridges import along_ridges
from mapfit.starts.first import NUDGE, StartFinder
from mapfit.starts.periodogram import PEAKS, peaks, plane_peaks
from mapfit.starts.policy import Search, subsample_of
from mapfit.starts.strategy import Start, StartContext

# Fewer distinct times than this are groups, each with a phase of its own. They are counted in a sample of rows.
FEWEST_TIMES = 6
ROWS_FOR_TIMES = 2048
# Each frequency costs up to twenty runs of Newton's method.
MOST_FREQUENCIES = 50
# Among many aliases and far frequencies, chance puts one a few units of log-likelihood above the true peak.
CLEARLY_BETTER = 6.0
# The other parameters are fitted to this decrement before a frequency is set free.
OTHERS_TOLERANCE = 1e-2
# Over the tried values of a frequency the span of its wave turns at zero, at any pole and where the sign changes.
MOST_TURNS = 6
# A change in the span of less than this many cycles may be rounding.
LEAST_SWING = 1e-3
# A wave is held here. At zero its square would have no derivative.
HELD_AT = constant(0.5)
# Between which of these a parameter gives a frequency, whether it is that, its reciprocal or a logarithm.
# Positive values come first, since a negative frequency only mirrors one.
_SIZES = np.unique(np.concatenate([np.logspace(-20, 20, 41), np.arange(1.0, 50, 2)]))
_TRIED_VALUES = np.concatenate([_SIZES[::-1], -_SIZES])


@dataclass(frozen=True, eq=False)
class _Wave:
    """A periodic function, whose `angle` changes with the parameter at `position` by a different amount in each row.

    `score` is the derivative of each row's log density in the wave. The parameter is a `pure` frequency if one
    periodogram shows all its values. It is not in ``sin(k x) / (k x) ** 3``, where the score depends on its present
    value, nor in ``sin(k arctan(b x))``, where the times depend on another's. The times are `remote` if their
    origin is farther than they are long, which bends the ridge between the frequency and the phase.
    """

    position: int
    angle: Function
    score: Function
    pure: bool
    remote: bool


def from_a_periodogram(context: StartContext, start: Start) -> Start:
    """The strategy of starting each frequency at its best peak. The next best peaks are the first further starts."""
    if start.further is None:
        return start
    found, frequencies = _peak_starts(context, start.further, start.x)
    if not found:
        return start
    finder = StartFinder(context.subsample, found[0], context.given, context.random)
    finder.usable = found[0]
    return Start([found[0]], Search(finder, found[1:], frequencies))


def _peak_starts(
    context: StartContext, search: Search, x: np.ndarray
) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """The maxima at the periodograms' peaks, best first, and by position the values of each pure frequency."""
    target, transform = context.target, context.objective.transform
    density = target.density
    rowwise, fixed_values = density.given_latents(target.fixed_values)
    expressions = [term.function.expression for term in rowwise.terms if term.role == "likelihood"]
    if not any(map(_is_wave, walk(expressions))):
        return [], {}
    objective = TransformedDensity(density, transform)
    if rowwise is not density:
        # With random effects held at their centres, the other parameters keep their coordinates.
        without = ModelTransform(rowwise.problem, rowwise.bounds, fixed_values)
        if without.size != len(x):
            return [], {}
        objective = TransformedDensity(rowwise.likelihood, without)
    origin = np.where(x == 0, NUDGE, x)  # an amplitude of zero would hide its wave
    # A place within an angle, as in sin(sqrt(1 + (x - c) ** 2)), moves the wave and does not stretch it.
    owners = dict(zip(objective.transform.owners.tolist(), transform.owners.tolist(), strict=True))
    waves = [wave for wave in _waves(objective, origin) if not search.ranges[owners[wave.position]].places]
    if not 0 < len(waves) <= MOST_FREQUENCIES:
        return [], {}
    found, tried = _scan(objective, waves, x, origin, context.given, context.log)
    frequencies = np.isin(objective.transform.owners, [wave.position for wave in waves if wave.pure])
    thetas = np.array([transform.backward(point) for point in [*found, *tried]]).reshape(-1, len(target.fixed_values))
    values = {position: np.unique(thetas[:, position]) for position in transform.owners[frequencies].tolist()}
    return found if rowwise is density else found[:1], values


def _scan(
    objective: TransformedDensity, waves: list[_Wave], x: np.ndarray, origin: np.ndarray, given: np.ndarray, log: Log
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The highest maxima, best first, and the starts at the usual peaks, from which a run may have gone astray."""
    tried = []
    frequencies = np.isin(objective.transform.owners, [wave.position for wave in waves])
    subsample = subsample_of(objective)
    subsample.expect_a_search()

    def fitted(start: np.ndarray) -> NewtonRun:
        rest = Restricted(subsample, start, np.flatnonzero(~frequencies))
        if rest.free.size:
            start = rest.lift(trust_region(rest, start[rest.free], PATIENCE, OTHERS_TOLERANCE, log).x)
        end = trust_region(subsample, start, 0)
        if any(wave.remote for wave in waves):
            end = along_ridges(subsample, end, log, SAME_MAXIMUM / 10)
        if end.ridge_factor is not None:
            return end
        return trust_region(subsample, end.x, PATIENCE, SAME_MAXIMUM / 10, log, end.at)

    # Of exact aliases the first is kept: the user's, or else the one that the times resolve.
    ends = [fitted(np.where(frequencies, x, origin))] if given[frequencies].any() else []
    best = ends[0] if ends else None
    for turn, wave in enumerate(waves * min(len(waves), 2)):  # one wave's peak may show only once another is fitted
        bases = [origin] if turn == 0 or best is None else []
        if best is not None:
            bases.append(best.x)
        for base in bases:
            starts = _at_peaks(objective, wave, base)
            pair = [other.position for other in waves if other.angle.expression is wave.angle.expression]
            if pair[1:] == [wave.position] and turn < len(waves):
                starts = chain(starts, _at_plane_peaks(objective, wave, pair, base))
            for start, far in starts:
                end = fitted(start)
                if not far:
                    tried.append(start)
                gain = end.value - (best.value if best else -np.inf)
                if not far or gain > CLEARLY_BETTER:
                    ends.append(end)
                    if gain > 10 * SAME_MAXIMUM:
                        best = end
    ends.sort(key=lambda end: (end is not best, -end.value))
    return [end.x for end in ends[:PEAKS] if end.value > -np.inf], tried


def _waves(objective: TransformedDensity, x: np.ndarray) -> list[_Wave]:
    """For each free parameter that is a frequency, the longest of its waves: the first of a set of harmonics."""
    waves: dict[int, _Wave] = {}
    theta = objective.transform.backward(x)
    free = objective.transform.owners
    for term in objective.density.given_latents(theta)[0].likelihood.terms:
        function = term.function
        found: dict[int, list[tuple[np.ndarray, Node, Function]]] = defaultdict(list)
        for wave in filter(_is_wave, walk([function.expression])):
            rows = np.random.default_rng(0).choice(function.size, min(function.size, ROWS_FOR_TIMES), replace=False)
            angle = function.with_expression(wave.args[0])
            by_parameter = angle.select(np.sort(rows)).jacobian(theta)[:, free].T
            for position, times in zip(free.tolist(), by_parameter, strict=True):
                if len(np.unique(times)) >= FEWEST_TIMES:
                    found[position].append((times[times != 0], wave, angle))
        for position, mine in found.items():
            times, first, angle = min(mine, key=lambda one: np.ptp(one[0]))
            held = {wave: HELD_AT for _, wave, _ in mine}
            score = function.with_expression(*algebra.substitute([Derivative(first)(function.expression)], held))
            pure = _has_fixed_times(first.args[0]) and not any(position in x for x in score.columns_of_parts())
            waves.setdefault(position, _Wave(position, angle, score, pure, np.abs(times).min() > np.ptp(times)))
    return list(waves.values())


def _has_fixed_times(angle: Node) -> bool:
    """Whether parameters and data meet in the angle only by sums and products."""
    mixed = {x for x in walk([angle]) if x.varies and x.rows and x.op != "input"}
    bent = (base for x in mixed for base, power in algebra.factors_of(x) if power != 1)
    return all(x.op in ("add", "mul") for x in mixed) and mixed.isdisjoint(bent)


def _is_wave(x: Node) -> bool:
    return x.op == "scalar_op" and len(x.args) == 1 and x.varies and x.rows and _is_periodic(x.scalar_op)


@cache
def _is_periodic(op: ScalarOp) -> bool:
    """Whether a function of one argument repeats itself after a turn."""
    angles = np.array([0.3, 1.1, 2.5, 4.0])
    values = vectorised(op)(np.array([angles, angles + 2 * np.pi]))
    return bool(np.ptp(values[0].astype(float)) > 0 and np.allclose(*values))


def _at_peaks(objective: TransformedDensity, wave: _Wave, x: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """`x` with the wave moved to each peak of its periodogram, and whether that is a far one."""
    theta = objective.transform.backward(x)
    bounds = objective.density.bounds
    axis = np.arange(len(theta)) == wave.position
    times = wave.angle.jacobian(theta, axis[:, None] * 1.0)[:, 0]
    rows = np.flatnonzero(times)  # the others are another series'
    times = times[rows]
    scores = wave.score.values(theta)[rows]
    if not (len(rows) and np.isfinite(times + scores).all() and np.ptp(times) > 0 and np.ptp(scores) > 0):
        return
    ends = wave.angle.select(rows[[times.argmin(), times.argmax()]])

    def excess(value: float, cycles: float) -> float:
        return float(np.ptp(ends.values(np.where(axis, value, theta)))) / (2 * np.pi) - cycles

    tried = list(dict.fromkeys(np.clip(_TRIED_VALUES, bounds.lower[wave.position], bounds.upper[wave.position])))
    spans = np.array([excess(value, 0.0) for value in tried])
    reachable = spans[np.isfinite(spans)]
    if not len(reachable) or _swings(reachable):
        return
    for far, found in enumerate(peaks(times, scores, reachable.min(), reachable.max())):
        for cycles in found:
            for (low, high), (below, above) in zip(pairwise(tried), pairwise(spans - cycles), strict=True):
                if -np.inf < below * above < 0:
                    value = scipy.optimize.brentq(excess, low, high, (cycles,), xtol=1e-300, rtol=1e-9, disp=False)
                    yield _placed(objective, np.where(axis, value, theta), wave.position, x), bool(far)
                    break


def _at_plane_peaks(
    objective: TransformedDensity, wave: _Wave, pair: list[int], x: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """As `_at_peaks`, for the `pair` of parameters that share the wave's angle. Neither shows a peak by itself."""
    theta = objective.transform.backward(x)
    bounds = objective.density.bounds
    basis = np.eye(len(theta))[:, pair]
    times = wave.angle.jacobian(theta, basis)
    scores = wave.score.values(theta)
    if not (np.isfinite(times.sum(axis=1) + scores).all() and np.ptp(times, axis=0).all()):
        return

    def moved(values: np.ndarray) -> np.ndarray:
        return theta + basis @ (values - theta[pair])

    def misses(values: np.ndarray, angles: np.ndarray) -> np.ndarray:
        differences = wave.angle.values(moved(values)) - angles
        return differences - differences.mean()

    def slopes(values: np.ndarray, _: np.ndarray) -> np.ndarray:
        jacobian = wave.angle.jacobian(moved(values), basis)
        return jacobian - jacobian.mean(axis=0)

    limits = bounds.lower[pair], bounds.upper[pair]
    for angles in plane_peaks(times, scores):
        for signed in (angles, -angles):
            found = scipy.optimize.least_squares(
                misses, theta[pair], slopes, limits, x_scale="jac", xtol=None, args=(signed,)
            )
            if np.ptp(found.fun) < np.pi / 2:
                yield _placed(objective, moved(found.x), wave.position, x), False
                break


def _swings(spans: np.ndarray) -> bool:
    """Whether a wave's span rises and falls with a parameter, which is then no frequency but, say, a direction."""
    changes = np.diff(spans)
    signs = np.sign(changes[np.abs(changes) > LEAST_SWING])
    return bool(np.count_nonzero(np.diff(signs)) > MOST_TURNS)


def _placed(objective: TransformedDensity, theta: np.ndarray, position: int, before: np.ndarray) -> np.ndarray:
    """The coordinates of `theta`, once a frequency that has broken an ordering has taken its place in it."""
    if np.isnan(objective.transform.forward(theta)).any():
        columns = next(mine for mine in objective.density.problem.layout.columns.values() if position in mine)
        theta[columns] = np.sort(theta[columns])
    x = objective.transform.forward(theta)
    return np.where(np.isfinite(x), x, before)
