"""Finds a jump or a corner of the joint density near the effects' mode, which no derivative there can show.

Pieces that a condition joins may meet smoothly, or far from where the effects are, so the graph cannot tell. Along a
line, the trapezoid rule for the slope misses the change of the value over a length h by O(h^3) where it is smooth, by
O(h) across a corner, and by the whole of a jump. So the interval that misses most is halved until that shows.
"""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from mapfit.hessian.protocols import LogDensity
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.integrands import Integrand, moved
from mapfit.marginal.structures import not_smooth
from mapfit.numerics.tolerances import RELATIVE_ROUNDING

# The line reaches so many of the effects' standard deviations each way, in this many intervals.
REACH = 3.0
INTERVALS = 11
# After so many halvings an interval is a millionth of a standard deviation long.
HALVINGS = 19
# A smaller jump in the log density, or in its slope for each standard deviation, changes no integral noticeably.
LEAST_BREAK = 1e-2

type Break = Literal["jump", "corner"]


class _Probe(NamedTuple):
    place: float
    value: float
    slope: float


def refuse_breaks(density: LogDensity, theta: np.ndarray, has_failed: bool = False) -> None:
    """Raise a ModelError if the density jumps in its effects, near their mode at `theta`.

    Quadrature can cope with a corner, so that is refused only if a search `has_failed`, or there is no mode.
    """
    if not isinstance(density, MarginalDensity):
        return
    marginal, integrand = density.marginal, density.marginal.integrand
    if integrand.is_gaussian or not any(function.has_nonsmooth_rows for function in integrand.functions):
        return
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(integrand.effects))
    mode = marginal.mode(theta)
    if mode is None:
        point = marginal.joined(theta)
        curvatures = integrand.entries(point, integrand.expand(point)[2])[integrand.pattern.diagonal]
        direction = signs / np.sqrt(np.abs(curvatures))
    else:
        point, direction = mode.point, mode.factor.deviates(signs)
    # Where a scale is nearly zero, rounding makes a staircase of any density.
    if not (np.spacing(np.abs(point[integrand.effects])) < LEAST_BREAK**2 * 2.0**-HALVINGS * np.abs(direction)).all():
        return
    found = _break_along(integrand, point, direction)
    if found == "jump" or (found == "corner" and (has_failed or mode is None)):
        raise not_smooth(density.problem)


def _break_along(integrand: Integrand, point: np.ndarray, direction: np.ndarray) -> Break | None:
    """The kind of break that a line from a joint vector crosses, if any. `direction` (q,) moves the effects."""

    def probe(place: float) -> _Probe:
        value, score, _ = integrand.expand(moved(point, integrand.effects, place * direction))
        return _Probe(place, value, float(score @ direction))

    ends = max(pairwise(map(probe, np.linspace(-REACH, REACH, INTERVALS + 1))), key=_miss)
    for _ in range(HALVINGS):
        middle = probe((ends[0].place + ends[1].place) / 2)
        ends = max((ends[0], middle), (middle, ends[1]), key=_miss)
        if _miss(ends) < LEAST_BREAK**2 * (ends[1].place - ends[0].place):
            return None
    if not abs(ends[0].value) * RELATIVE_ROUNDING < LEAST_BREAK**2:  # far from the data, it is noise
        return None
    if _miss(ends) > LEAST_BREAK:
        return "jump"
    # Each effect gives the line a curvature of about 1.
    smooth_change = len(direction) * (ends[1].place - ends[0].place)
    return "corner" if abs(ends[1].slope - ends[0].slope) > LEAST_BREAK + 2 * smooth_change else None


def _miss(ends: tuple[_Probe, _Probe]) -> float:
    """The trapezoid rule's error, or zero where the density has ended."""
    left, right = ends
    miss = abs(right.value - left.value - (right.place - left.place) * (left.slope + right.slope) / 2)
    return miss if np.isfinite(miss) else 0.0
