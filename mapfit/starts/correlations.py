"""Starts along the parameters that set how far latent effects are correlated, as a length or an AR coefficient does.

A long reach takes fast variation for noise, and a short one follows it, so each may have a maximum of its own. The
profile of each such parameter is followed roughly, both ways from the best maximum, with one step of scoring at a stop.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.marginal.density import MarginalDensity
from mapfit.model.multipliers import lengths
from mapfit.optimize.second_order import Solution
from mapfit.starts.first import StartFinder
from mapfit.starts.lengths import LEVEL, pauses
from mapfit.starts.probes import MOST_PROBED

# A logarithm or a logit moves by this at a time, for at most so many stops. The others may move twice as far.
STRIDE = math.log(2)
MOST_STOPS = 10
# A length takes each stride in so many parts, since its peak at a fast wave can be narrower than a factor of 2.
LENGTH_PARTS = 2
# A first stop that is nearly level, with under this share of the fall that the curvature predicts, is a pause.
FLAT_SHARE = 0.25
# A step that promises less than this share of the change since the last stop is taken on trust.
TRUSTED_SHARE = 0.05
# A step that is tried shows its best multiple, which is believed within these limits.
MULTIPLES = 0.1, 2.0
# A coordinate with a smaller standard error than this is known well.
WEAK_STD_ERROR = 0.25
# A walk ends this far below the maximum. A length's goes deeper by so much for each effect, since a shorter one pays
# for all the freedom that it adds before it is short enough to explain more.
DEEPEST = 10.0
DEPTH_EACH = 0.1
# Few effects can still leave a valley of 20 or more, if the noise is small.
LEAST_DEEPER = 40.0
# That ends at this many times the spread of its data, beyond which a length only trades with the height.
LONGEST = 4.0


def walked_starts(finder: StartFinder, best: Solution, of_effects: np.ndarray) -> Iterator[np.ndarray]:
    """Starts where the profile of a length, or of a weak correlation, stops falling. `of_effects` is as in `Shape`."""
    objective = finder.objective
    density, transform = objective.density, objective.transform
    if not isinstance(density, MarginalDensity) or best.status != "maximum" or not of_effects.any():
        return
    problem, integrand = density.problem, density.marginal.integrand
    is_length = np.zeros(len(of_effects), bool)
    for name in lengths(problem.structure, problem.random).intersection(problem.layout.columns):
        is_length[problem.layout.columns[name]] = True
    is_length = is_length[transform.owners]
    covariance = best.cov_factor @ best.cov_factor.T
    variances = covariance.diagonal()
    # One that has run off to a bound has no variance, and may have passed a maximum on its way.
    is_weak = (variances == 0) | (variances > WEAK_STD_ERROR**2)
    is_logit = np.isfinite(objective.longest_steps(best.x)) & ~transform.scales
    chosen = (of_effects & ~transform.coupled)[transform.owners] & (is_length | (is_logit & is_weak))
    # Independent groups have a covariance that is linear in a correlation.
    if not chosen.any() or (not is_length.any() and integrand.stars is not None):
        return
    rough = TransformedDensity(replace(density, marginal=density.marginal.rough()), transform)
    for j in np.flatnonzero(chosen)[:MOST_PROBED]:
        given = covariance - np.outer(covariance[j], covariance[j]) / (variances[j] or 1.0)
        deeper = is_length[j] * max(LEAST_DEEPER, DEPTH_EACH * len(integrand.effects))
        parts = LENGTH_PARTS if is_length[j] else 1
        first = best.x.copy()
        if not variances[j]:
            first[j] = np.clip(first[j], -MOST_STOPS * STRIDE / 2, MOST_STOPS * STRIDE / 2)
        for side in (-1.0, 1.0) if variances[j] else (-np.sign(first[j]),):
            stride = side * STRIDE / parts * (np.arange(len(first)) == j)
            places = first[j] + stride[j] * np.arange(1, parts * MOST_STOPS + 1)
            floors = best.value - DEEPEST - deeper * ((side < 0) | (places < _longest(finder, j)))
            points, values = _walk(rough, first, stride, given, floors)
            predicted = stride[j] ** 2 / variances[j] / 2 if variances[j] else 0.0
            yield from (points[k] for k in pauses(values, min(FLAT_SHARE * predicted, LEVEL)))
            if values[-1] > max(values[-2], best.value - DEEPEST - deeper):
                yield points[-1]


def _longest(finder: StartFinder, j: int) -> float:
    """Where coordinate j is `LONGEST` times as wide as the data, if it is the log of a length that divides them."""
    for group in finder.guesses.groups:
        if group.scale and group.usage.kind == "divisor" and j in group.coordinates:
            return math.log(LONGEST * finder.guesses.partner(group).spread)
    return math.inf


def _walk(
    objective: TransformedDensity, x: np.ndarray, stride: np.ndarray, covariance: np.ndarray, floors: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    """The points from `x` on, and their values, until those have levelled off or fallen below their `floors`."""
    points, values = [x], [objective.value(x)]
    for floor in floors:
        point, value, covariance = _scored(objective, points[-1] + stride, covariance, values[-1])
        points.append(point)
        values.append(value)
        changes = np.abs(np.diff(values))
        if not value > floor or changes[-2:].max() < LEVEL * changes.max():
            break
    return points, np.array(values)


def _scored(
    objective: TransformedDensity, x: np.ndarray, covariance: np.ndarray, before: float
) -> tuple[np.ndarray, float, np.ndarray]:
    """The point and its value after the step V g, or as much of it as a parabola through both ends favours.

    The third result is V for the next stop, with that parabola's curvature. `before` is the value at the last stop.
    """
    at = objective.evaluate(x, 1)
    if not at.finite:
        return x, -math.inf, covariance
    step = covariance @ at.gradient
    is_limited = np.isfinite(objective.longest_steps(x))
    share = 2 * STRIDE / np.abs(step[is_limited]).max(initial=2 * STRIDE)
    step *= share
    slope = float(at.gradient @ step)
    if slope < max(LEVEL, 2 * TRUSTED_SHARE * abs(at.value - before) * (share == 1)):
        return x + step, at.value + slope / 2, covariance
    gain = objective.value(x + step) - at.value
    best = slope / (slope - gain) / 2 if gain < slope else math.inf
    if math.isfinite(gain):
        covariance = covariance + (np.clip(share * best, *MULTIPLES) - 1) * np.outer(step, step) / (share * slope)
    if gain > slope / 4:
        return x + step, at.value + gain, covariance
    shorter = x + step * best
    point, value = max((x, at.value), (shorter, objective.value(shorter)), key=lambda pair: pair[1])
    return point, value, covariance
