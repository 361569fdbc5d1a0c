"""Whether the posterior has a finite integral, found by walking out along each parameter that has a flat prior."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mapfit.bayes.jacobian import DeclaredJacobian
from mapfit.errors import Finding, listing
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.target import Target
from mapfit.hessian.objective import ChartedDensity
from mapfit.solve.newton import climb
from mapfit.solve.objective import Restricted

# A chain of any practical length never crosses a valley in the log density that is deeper than this.
OUT_OF_REACH = 20.0
# It is sure to cross one that is shallower than this.
WITHIN_REACH = 5.0
# A change below this, over the last stride of a walk, means that the density has levelled off.
LEVEL = 0.05
# The stops of a walk. A location goes this many standard errors. A scale goes to 1e10 times its estimate, in
# logarithms: much further, and differences of log-gamma functions have no digits left.
_LOCATION_STOPS = (3.0, 8.0, 30.0, 300.0, 1e4, 1e6)
_SCALE_STOPS = (0.5, 1.0, 2.0, 4.0, 7.0, 11.0, 17.0, 23.0)
# Each stop maximises over the other parameters, at a cubic cost. Beyond this many they follow a straight line.
MOST_PROFILED = 100

type Tail = Literal["falls", "level", "heavy", "remote"]


@dataclass(frozen=True)
class Propriety:
    """The `finding`, if the posterior cannot be sampled. It is improper in the `remote` parameters, out of reach."""

    finding: Finding | None = None
    remote: tuple[str, ...] = ()


def flat_priors(target: Target) -> np.ndarray:
    """Which free parameters have a prior that is constant."""
    flat, columns = np.isnan(target.held), target.problem.layout.columns
    for addend in target.full.addends:
        if addend.role == "prior" and not addend.constant and addend.name in columns:
            flat[columns[addend.name]] = False
    return flat


def propriety(mode: Estimate) -> Propriety:
    """`mode` is the maximum with every prior and penalty in place."""
    target, layout = mode.target, mode.target.problem.layout
    bounds, chart = target.full.bounds, target.declared
    open_ended = flat_priors(target) & (np.isinf(bounds.lower) | np.isinf(bounds.upper))
    if not (open_ended.any() and mode.at_maximum):
        return Propriety()
    running = [
        label for finding in mode.findings if finding.kind == "no_finite_optimum" for label in finding.parameters
    ]
    if (named := open_ended & np.isin(layout.labels, running)).any():
        return Propriety(_finding(target, named, "the likelihood keeps rising"))

    tails = np.full(layout.size, "falls", object)
    for coordinate, position in enumerate(chart.columns):
        if open_ended[position]:
            found = {_tail(mode, coordinate, side) for side in ((1,) if chart.scales[coordinate] else (1, -1))}
            tails[position] = next(tail for tail in ("level", "heavy", "remote", "falls") if tail in found)
    if (named := tails == "level").any():
        return Propriety(_finding(target, named, f"the likelihood levels off within {OUT_OF_REACH:g} of its maximum"))
    if (named := tails == "heavy").any():
        return Propriety(_finding(target, named, "the likelihood falls too slowly to have a finite integral"))
    return Propriety(remote=layout.names(tails == "remote"))


def _tail(mode: Estimate, coordinate: int, side: int) -> Tail:
    drops, masses = [], []
    for x, value, mass, e_folds in _walk(mode, coordinate, side):
        drops.append(mode.value - value)
        masses.append(mass)
        # Far out there is room for much probability where the density is low, but only so much in each dimension.
        valley = (np.maximum.accumulate(masses) - masses).max()
        room = len(x) * max(e_folds, 0.0) if valley < WITHIN_REACH else 0.0
        if not drops[-1] < OUT_OF_REACH + room:
            return "remote" if math.isfinite(value) and _levels_off(mode, x, coordinate, side) else "falls"
    if max(drops) < OUT_OF_REACH and drops[-1] < drops[-2] + LEVEL:
        return "level"
    if not masses[-1] > masses[-2] - LEVEL:
        return "falls"
    return "heavy" if valley < WITHIN_REACH else "remote"


def _stops(mode: Estimate, coordinate: int) -> np.ndarray:
    """The distances of a walk's stops from the maximum, in the coordinate."""
    chart, here = mode.target.declared, mode.x[coordinate]
    error = mode.errors[chart.columns[coordinate]]
    if chart.scales[coordinate]:
        # An estimate on its edge is at minus infinity here, and says nothing of the parameter's units.
        stops = np.array(_SCALE_STOPS)
        return stops if error > 0 else np.concatenate([stops, np.arange(stops[-1] + 6, stops[-1] - here + 6, 6)])
    return np.array(_LOCATION_STOPS) * (error if error > 0 else max(abs(here), 1.0))


def _walk(mode: Estimate, coordinate: int, side: int) -> Iterator[tuple[np.ndarray, float, float, float]]:
    """At each stop: the point, the profile, Laplace's log probability for each e-fold, and the e-folds gone."""
    target, chart = mode.target, mode.target.declared
    objective, jacobian = ChartedDensity(target.density, chart), DeclaredJacobian(chart)
    tied = np.isin(chart.owners, chart.joint.columns if chart.joint and len(chart.tied) else [])
    others = np.flatnonzero((np.arange(chart.size) != coordinate) & ~tied)
    # A marginal likelihood's Hessian is dear, so there it is spent on scales and doubtful directions only.
    cheap = not target.random or chart.scales[coordinate] or not mode.valid[chart.columns[coordinate]]
    profiled = cheap and 0 < len(others) <= MOST_PROFILED
    x, axis = mode.x, np.eye(1, chart.size, coordinate)[0]
    # The others are first guessed to stay, to follow their covariance with this one, or to follow a flat direction.
    moves = [chart.coordinates(there) - chart.coordinates(here) for here, there in mode.witnesses]
    position, slopes = chart.columns[coordinate], chart.box.slope(x[: chart.cut])
    moves.append(np.pad(mode.root[chart.columns] @ mode.root[position] / slopes, (0, chart.size - chart.cut)))
    for distance in (stops := _stops(mode, coordinate)):
        stride = mode.x[coordinate] + side * distance - x[coordinate]
        guesses = [x + stride * move / move[coordinate] for move in (axis, *moves) if move[coordinate]]
        reached = max(guesses, key=objective.value)
        value, volume = objective.value(reached), math.nan if len(others) else 0.0
        if profiled:
            part = Restricted(objective, reached, others)
            end = climb(part, reached[others], 10 if target.random else 40, LEVEL / 100)
            if end.value >= value:
                reached, value = part.whole(end.x), end.value
            if end.status == "stationary" and end.model.concave:
                volume = np.linalg.slogdet(end.model.root)[1]
        x, moves = reached, [reached - x, *moves[-len(mode.witnesses) - 1 :]]
        e_folds = distance if chart.scales[coordinate] else math.log(distance / stops[0])
        yield x, value, value + volume + jacobian.value(x) + (0.0 if chart.scales[coordinate] else e_folds), e_folds


def _levels_off(mode: Estimate, x: np.ndarray, coordinate: int, side: int) -> bool:
    objective, far = ChartedDensity(mode.target.density, mode.target.declared), np.tile(x, (2, 1))
    far[:, coordinate] = mode.x[coordinate] + side * _stops(mode, coordinate)[-2:]
    near_value, far_value = map(objective.value, far)
    return abs(far_value - near_value) < LEVEL + 1e-5 * abs(mode.value - near_value) < math.inf


def _finding(target: Target, named: np.ndarray, reason: str) -> Finding:
    layout, first = target.problem.layout, np.flatnonzero(named)[0]
    labels, bounds = layout.names(named), target.full.bounds
    variable = next(name for name, columns in layout.columns.items() if first in columns)
    example = f"pm.Normal({variable!r}, 0, s), with s the size of the largest plausible value"
    if bounds.lower[first] == 0:
        example = f"pm.Exponential({variable!r}, scale=s), with s a plausible value"
    elif np.isfinite([bounds.lower[first], bounds.upper[first]]).any():
        example = f"pm.TruncatedNormal({variable!r}, ...)"
    message = (
        f"The posterior is improper, so nothing was sampled: far out along {listing(labels)}, where the prior is flat, "
        f"{reason}. Declare a proper prior, such as {example}. priors=False will still give the MLE."
    )
    return Finding("improper_posterior", labels, message)
