"""Starts from a zero amplitude, where the parameters that act only through it are dormant.

The likelihood does not depend on a length scale, a correlation or an AR coefficient once their amplitude is zero. That
bound is a maximum only if the slope in the amplitude is negative at all their values, and each stretch of them with a
positive slope may lead to a maximum of its own (Davies 1977, Biometrika 64, 247-254). So they are scanned just inside.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mapfit.hessian.blocks import largest_covariance
from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.second_order import Solution
from mapfit.starts.correlations import WEAK_STD_ERROR
from mapfit.starts.first import StartFinder
from mapfit.starts.lengths import LEVEL
from mapfit.starts.probes import LOG_FACTOR, MOST_PROBED, NEARLY_AS_HIGH

# An amplitude's logarithm is lowered by this to make it zero.
TO_ZERO = 20.0
# One that has no bound is zero if it is within this share of its standard error.
AT_ZERO = 1e-3
# A parameter is dormant if that leaves this share of its gradient, at this distance from the maximum.
DORMANT_SHARE = 1e-5
NUDGE = 0.3
# Just inside, an amplitude changes the log-likelihood by less than this: in proportion to its slope, above rounding.
JUST_INSIDE = 1e-3
LOG_DESCENT = math.log(10)
# A climb begins where the slope would have gained this, and triples the variance at each rung.
FIRST_GAIN = 0.1
LOG_RUNG = math.log(3)
# A dormant coordinate moves by this at a time. No walk, descent or climb has more steps than this.
STRIDE = 0.6
MOST_STEPS = 20
# More dormant coordinates than this, as a length for each predictor, move together.
MOST_ALONE = 3
# The other parameters may win back this much once an amplitude is zero.
RECOVERED = 0.5
# So many of a scan's peaks are run from.
MOST_PEAKS = 2


class _Probe(NamedTuple):
    """A point, with the `gain` of its log-likelihood over that at a zero amplitude, and the objective's `value`."""

    x: np.ndarray
    gain: float
    value: float


def awakened_starts(finder: StartFinder, best: Solution, of_effects: np.ndarray) -> Iterator[np.ndarray]:
    """Starts for each amplitude of a covariance that is zero, or nearly as good there.

    `of_effects` (p,) masks the parameters of the effects' covariance. Any bounded one may belong to a response's.
    """
    objective = finder.objective
    scales = of_effects[objective.transform.owners]
    if largest_covariance(objective.density):
        scales = np.isfinite(objective.longest_steps(best.x))
    std_errors = np.linalg.norm(best.cov_factor, axis=1)
    lost = scales & (std_errors == 0)
    logarithms = scales & objective.transform.scales
    # An amplitude whose sign is free has an ordinary maximum at zero. Its logarithm is scanned.
    signed = scales & np.isinf(objective.longest_steps(best.x)) & (np.abs(best.x) < AT_ZERO * std_errors)
    amplitudes = np.flatnonzero(lost | signed | (logarithms & (std_errors > WEAK_STD_ERROR)))
    if not len(amplitudes) or scales.sum() < 2 or best.status != "maximum":
        return
    likelihood = TransformedDensity(objective.density.likelihood, objective.transform)
    restored = np.where(lost, finder.guesses.shaped(finder.usable), best.x)
    height = objective.value(best.x)
    awake = None
    for j in amplitudes[:MOST_PROBED]:
        is_own = np.arange(len(scales)) == j
        zero = best.x - TO_ZERO * (is_own & ~lost & ~signed)
        if not objective.value(zero) > height - NEARLY_AS_HIGH:
            continue
        scan = _Scan(objective, likelihood, likelihood.value(zero), height, is_own & signed)
        awake = awake or likelihood.evaluate(restored + NUDGE * scales, 1)
        asleep = likelihood.evaluate(np.where(is_own, zero, restored + NUDGE * scales), 1)
        if not (awake.finite and asleep.finite):
            continue
        # Inside the bound a correlation has one maximum, since a covariance is linear in it. A length may have several.
        is_zero = lost[j] or signed[j]
        candidates = (scales if is_zero else logarithms) & ~is_own
        dormant = candidates & (np.abs(asleep.gradient) <= DORMANT_SHARE * np.abs(awake.gradient))
        if not dormant.any():
            continue
        start = np.where(dormant | is_own, restored, best.x)
        inwards = np.where(start < zero, -1.0, 1.0) * is_own
        if signed[j]:
            start[j], inwards[j] = math.log(std_errors[j]), 1.0
        peaks, likeliest = scan.run(start, inwards, dormant)
        if not is_zero:
            peaks = [x for x in peaks if np.abs(x - best.x)[dormant].max() > STRIDE]
            zero = np.where(dormant, likeliest, zero)
            near = np.where(is_own, best.x - LOG_FACTOR, zero)
            if objective.value(zero) > max(height - RECOVERED, objective.value(near)):
                yield zero
        yield from peaks[:MOST_PEAKS]


@dataclass
class _Scan:
    """The likelihood is `level` at a zero amplitude, and the objective is `height` at the best maximum.

    The probes hold the logarithm of a coordinate that is `signed`, a mask.
    """

    objective: TransformedDensity
    likelihood: TransformedDensity
    level: float
    height: float
    signed: np.ndarray

    @property
    def lowest(self) -> float:
        """The value below which a point is of no use."""
        return self.height - NEARLY_AS_HIGH

    def run(self, x: np.ndarray, inwards: np.ndarray, dormant: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The peaks along the `dormant` coordinates, a mask, highest first, and the point that the priors like best.

        `inwards` (n,) is the unit move that grows the amplitude.
        """
        inside, growth = self._just_inside(x, inwards)
        likeliest = inside
        peaks: list[_Probe] = []
        axes = np.eye(len(x))[dormant]
        for stride in STRIDE * (axes if len(axes) <= MOST_ALONE else axes.sum(axis=0, keepdims=True)):
            line = [*self._walk(inside, -stride)[:0:-1], *self._walk(inside, stride)]
            likeliest = max([likeliest, *line], key=lambda probe: probe.value - probe.gain)
            tops = [self._climbed(probe, growth) if probe.gain > 0 else probe for probe in line]
            values = np.array([-np.inf, *(top.value if top.gain > 0 else -np.inf for top in tops), -np.inf])
            is_peak = (values[1:-1] > np.maximum(values[:-2], self.lowest)) & (values[1:-1] >= values[2:])
            peaks += [tops[m] for m in np.flatnonzero(is_peak)]
            if is_peak.any():
                inside = line[values.argmax() - 1]
        return [self._coordinates(peak.x) for peak in sorted(peaks, key=lambda peak: -peak.value)], likeliest.x

    def _coordinates(self, x: np.ndarray) -> np.ndarray:
        return np.exp(x, out=x.copy(), where=self.signed)

    def _probe(self, x: np.ndarray) -> _Probe:
        at = self._coordinates(x)
        value = self.likelihood.value(at)
        return _Probe(x, value - self.level, self.objective.value(at) if self.objective.density.priors.terms else value)

    def _just_inside(self, x: np.ndarray, inwards: np.ndarray) -> tuple[_Probe, np.ndarray]:
        """A probe with a small amplitude, and the move (n,) that multiplies its gain by e.

        The gain is in proportion to a variance, and so to the square of a standard deviation.
        """
        probe = before = self._probe(x)
        for _ in range(MOST_STEPS):
            before, probe = probe, self._probe(probe.x - LOG_DESCENT * inwards)
            if abs(probe.gain) < JUST_INSIDE:
                break
        is_squared = abs(before.gain) > math.exp(1.5 * LOG_DESCENT) * abs(probe.gain)
        return probe, inwards / 2 if is_squared else inwards

    def _walk(self, first: _Probe, stride: np.ndarray) -> list[_Probe]:
        """Probes from `first` on, until the slope in the amplitude has levelled off, or the objective is too low."""
        probes = [first]
        for _ in range(MOST_STEPS):
            probes.append(self._probe(probes[-1].x + stride))
            changes = np.abs(np.diff([probe.gain for probe in probes]))
            is_falling = not probes[-1].value >= min(self.lowest, probes[-2].value)
            if is_falling or changes[-2:].max() < LEVEL * changes.max():
                break
        return probes

    def _climbed(self, inside: _Probe, growth: np.ndarray) -> _Probe:
        """The probe at about the best amplitude. A prior on a standard deviation falls before the likelihood rises."""
        top = self._probe(inside.x + growth * math.log(FIRST_GAIN / max(inside.gain, JUST_INSIDE**2)))
        if not top.gain > 0:
            return inside
        has_risen = top.value > inside.value
        for _ in range(MOST_STEPS):
            probe = self._probe(top.x + LOG_RUNG * growth)
            is_rising = probe.value > top.value
            if not is_rising and (has_risen or probe.gain < top.gain or probe.value < self.lowest):
                break
            top, has_risen = probe, is_rising
        return top
