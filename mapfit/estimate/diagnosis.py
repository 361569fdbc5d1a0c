"""From the solver's directions, which are in its own coordinates, to findings about the declared parameters."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from mapfit.errors import Finding
from mapfit.estimate.messages import Messages
from mapfit.hessian.transforms import Chart
from mapfit.optimize.directions import Direction
from mapfit.optimize.maximize import Solution
from mapfit.target import Target

# A quantity that moves less than this share of its standard error along a direction is constant along it.
CONSTANT = 1e-4
# Nor has it moved if the change is this share of its value, which is rounding.
ROUNDING = 1e-12
# A parameter that approaches an edge has all but arrived after one move to a witness, and has after three.
# One that runs off goes on: after fifty it is more than ten times as far.
ARRIVED, FARTHEST, GOING_ON = 3, 50, 10
# A part of a simplex or of an ordered vector that is this near an edge, or its neighbour, is on it.
ON_EDGE = 1e-9
# A rival maximum is described by the parameters that differ there by this share of a standard error.
DIFFERENT = 0.1


def moved(here: np.ndarray, there: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Which quantities differ between the estimate and a witness, by more than the solver's precision."""
    return ~(np.abs(there - here) <= CONSTANT * errors + ROUNDING * np.abs(here))


@dataclass
class Verdict:
    """`theta` has any boundary estimate on its edge. `witnesses` are pairs of points along doubtful directions."""

    theta: np.ndarray
    valid: np.ndarray  # which parameters have a standard error
    findings: list[Finding] = field(default_factory=list)
    witnesses: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)


def judge(target: Target, chart: Chart, solution: Solution, errors: np.ndarray) -> Verdict:
    """`errors` are the standard errors given the doubtful coordinates."""
    free = np.isnan(target.held)
    theta = np.where(free, chart.natural(solution.x), target.held)
    messages = Messages(target, theta)
    if solution.status == "not_converged":
        return Verdict(theta, np.zeros_like(free), [messages.not_converged(free, len(solution.path) - 1)])
    if solution.status == "unbounded":
        named = np.isin(np.arange(len(theta)), chart.owners[list(solution.culprits)])
        return Verdict(theta, np.zeros_like(free), [messages.unbounded(named)])
    if solution.directions:
        return _Reading(target, chart, solution, errors, Verdict(theta, free)).verdict_on_directions()
    verdict = Verdict(theta, free)
    for x, value in solution.rivals[:1]:
        rival = chart.natural(x)
        distances = np.where(free, np.abs(rival - theta) / errors, 0.0)
        named = distances >= min(DIFFERENT, distances.max())
        verdict.findings.append(messages.multimodal(named, rival, solution.value - value))
    return verdict


@dataclass
class _Reading:
    """Sorts the parameters by what is wrong with them, one direction at a time."""

    target: Target
    chart: Chart
    solution: Solution
    errors: np.ndarray
    verdict: Verdict

    def __post_init__(self) -> None:
        self.here, self.free = self.chart.natural(self.solution.x), np.isnan(self.target.held)
        self.boxed = np.isin(np.arange(len(self.here)), self.target.declared.columns)
        self.heading = np.zeros(len(self.here))
        self.named: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self.here), bool))

    def verdict_on_directions(self) -> Verdict:
        for direction in self.solution.directions:
            self._read(direction)
        named, verdict = self.named, self.verdict
        verdict.valid = self.free & ~np.any(list(named.values()), axis=0)
        loose = named["loose"] & ~(named["runaway"] | named["edge"])
        if not named["runaway"].any():
            named["flat"] |= loose
        messages, irregular = Messages(self.target, verdict.theta), named["walled"] | named["kinked"]
        if named["runaway"].any():
            verdict.findings.append(messages.runaway(named["runaway"], self.heading, loose))
        if named["edge"].any():
            verdict.findings.append(messages.boundary(named["edge"]))
        if named["flat"].any():
            verdict.findings.append(messages.flat(named["flat"]))
        if irregular.any():
            verdict.findings.append(messages.non_regular(irregular, bool(named["walled"].any())))
        return verdict

    def _read(self, direction: Direction) -> None:
        there = self.chart.natural(direction.witness)
        self.verdict.witnesses.append((self.here, there))
        movers = self.free & moved(self.here, there, self.errors)
        owners = np.zeros_like(movers)
        owners[self.chart.owners[list(direction.positions)]] = True
        # A coordinate of a joint transform is only roughly one parameter's, so what moved is the better guide.
        named = movers | (owners & (self.boxed | ~movers.any()))
        if direction.kind != "rising":
            self.named[direction.kind] |= named
            return
        farthest = self._along(direction, FARTHEST)
        if (movers & ~(np.abs(farthest - self.here) <= GOING_ON * np.abs(there - self.here))).any():
            self.named["runaway"] |= named
            self.heading[named] = (there - self.here)[named]
        else:
            self._take_edge(named, self._along(direction, ARRIVED))

    def _along(self, direction: Direction, multiple: float) -> np.ndarray:
        return self.chart.natural(self.solution.x + multiple * (direction.witness - self.solution.x))

    def _take_edge(self, named: np.ndarray, limit: np.ndarray) -> None:
        """Put the parameters that approach an edge onto it."""
        bounds, positions = self.target.full.bounds, np.arange(len(limit))
        edges = np.array([bounds.lower, bounds.upper])
        side = np.abs(edges - limit).argmin(axis=0)
        edge = edges[side, positions]
        on_edge = np.where(self.boxed, named & np.isfinite(edge), self.free & (np.abs(edge - limit) < ON_EDGE))
        tied = self._ties(named & ~self.boxed & ~on_edge, limit)
        if not (on_edge | tied).any():
            tied = named
        self.verdict.theta = np.where(on_edge, edge, np.where(tied, limit, self.verdict.theta))
        self.named["walled" if bounds.set_by_data[side, positions][on_edge].any() else "edge"] |= on_edge | tied

    def _ties(self, named: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """The named elements that have met a neighbour, as those of an ordered vector can, and those neighbours."""
        meets = ~self.boxed[1:] & ~self.boxed[:-1] & (np.abs(np.diff(limit)) <= ON_EDGE * self.errors[1:])
        meets &= named[1:] | named[:-1]
        return self.free & (np.append(meets, False) | np.append(False, meets))
