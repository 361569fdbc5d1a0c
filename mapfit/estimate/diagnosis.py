"""From the solver's directions, which are in its own coordinates, to findings about the declared parameters."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from mapfit.errors import Finding
from mapfit.estimate.messages import Messages
from mapfit.hessian.transforms import Transform
from mapfit.numerics.tolerances import ON_BOUND, RELATIVE_ROUNDING
from mapfit.optimize.directions import Direction
from mapfit.optimize.maximize import Solution
from mapfit.target import Target

# A quantity that moves less than this share of its standard error along a direction is constant along it.
CONSTANT = 1e-4
# A parameter that approaches an edge has all but arrived after one move to a witness, and has after three.
# One that runs off goes on: after fifty it is more than ten times as far.
ARRIVED, FARTHEST, GOING_ON = 3, 50, 10
# A rival maximum is described by the parameters that differ there by this share of a standard error.
DIFFERENT = 0.1


def moved(here: np.ndarray, there: np.ndarray, std_errors: np.ndarray) -> np.ndarray:
    """Which quantities differ between the estimate and a witness, by more than the solver's precision."""
    return ~(np.abs(there - here) <= CONSTANT * std_errors + RELATIVE_ROUNDING * np.abs(here))


@dataclass
class Verdict:
    """`theta` has any boundary estimate on its edge. `rays` are pairs of points along doubtful directions."""

    theta: np.ndarray
    has_se: np.ndarray  # which parameters have a standard error
    findings: list[Finding] = field(default_factory=list)
    rays: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)


def judge(target: Target, transform: Transform, solution: Solution, std_errors: np.ndarray) -> Verdict:
    """`std_errors` are the standard errors given the doubtful coordinates."""
    free = target.free
    theta = np.where(free, transform.backward(solution.x), target.fixed_values)
    messages = Messages(target, theta)
    if solution.status == "not_converged":
        return Verdict(theta, np.zeros_like(free), [messages.not_converged(free, len(solution.path) - 1)])
    if solution.status == "unbounded":
        named = np.isin(np.arange(len(theta)), transform.owners[list(solution.culprits)])
        return Verdict(theta, np.zeros_like(free), [messages.unbounded(named)])
    if solution.directions:
        return _Reading(target, transform, solution, std_errors, Verdict(theta, free)).verdict_on_directions()
    verdict = Verdict(theta, free)
    for x, value in solution.competitors[:1]:
        rival = transform.backward(x)
        distances = np.where(free, np.abs(rival - theta) / std_errors, 0.0)
        named = distances >= min(DIFFERENT, distances.max())
        verdict.findings.append(messages.multimodal(named, rival, solution.value - value))
    return verdict


@dataclass
class _Reading:
    """Sorts the parameters by what is wrong with them, one direction at a time."""

    target: Target
    transform: Transform
    solution: Solution
    std_errors: np.ndarray
    verdict: Verdict

    def __post_init__(self) -> None:
        self.here, self.free = self.transform.backward(self.solution.x), self.target.free
        self.elementwise = self.target.free & ~self.transform.coupled
        self.heading = np.zeros(len(self.here))
        self.named: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self.here), bool))

    def verdict_on_directions(self) -> Verdict:
        for direction in self.solution.directions:
            self._read(direction)
        named, verdict = self.named, self.verdict
        verdict.has_se = self.free & ~np.any(list(named.values()), axis=0)
        loose = named["vanished"] & ~(named["runaway"] | named["edge"])
        if not named["runaway"].any():
            named["null"] |= loose
        messages, irregular = Messages(self.target, verdict.theta), named["active_constraint"] | named["nonsmooth"]
        if named["runaway"].any():
            verdict.findings.append(messages.runaway(named["runaway"], self.heading, loose))
        if named["edge"].any():
            verdict.findings.append(messages.boundary(named["edge"]))
        if named["null"].any():
            verdict.findings.append(messages.flat(named["null"]))
        if irregular.any():
            verdict.findings.append(messages.non_regular(irregular, bool(named["active_constraint"].any())))
        return verdict

    def _read(self, direction: Direction) -> None:
        there = self.transform.backward(direction.ray_point)
        self.verdict.rays.append((self.here, there))
        movers = self.free & moved(self.here, there, self.std_errors)
        owners = np.zeros_like(movers)
        owners[self.transform.owners[list(direction.positions)]] = True
        # A coordinate of a joint transform is only roughly one parameter's, so what moved is the better guide.
        named = movers | (owners & (self.elementwise | ~movers.any()))
        if direction.kind != "recession":
            self.named[direction.kind] |= named
            return
        farthest = self._along(direction, FARTHEST)
        if (movers & ~(np.abs(farthest - self.here) <= GOING_ON * np.abs(there - self.here))).any():
            self.named["runaway"] |= named
            self.heading[named] = (there - self.here)[named]
        else:
            self._take_edge(named, self._along(direction, ARRIVED))

    def _along(self, direction: Direction, multiple: float) -> np.ndarray:
        return self.transform.backward(self.solution.x + multiple * (direction.ray_point - self.solution.x))

    def _take_edge(self, named: np.ndarray, limit: np.ndarray) -> None:
        """Put the parameters that approach an edge onto it."""
        bounds, positions = self.target.full.bounds, np.arange(len(limit))
        edges = np.array([bounds.lower, bounds.upper])
        side = np.abs(edges - limit).argmin(axis=0)
        edge = edges[side, positions]
        on_edge = np.where(self.elementwise, named & np.isfinite(edge), self.free & (np.abs(edge - limit) < ON_BOUND))
        tied = self._ties(named & ~self.elementwise & ~on_edge, limit)
        if not (on_edge | tied).any():
            tied = named
        self.verdict.theta = np.where(on_edge, edge, np.where(tied, limit, self.verdict.theta))
        self.named["active_constraint" if bounds.set_by_data[side, positions][on_edge].any() else "edge"] |= (
            on_edge | tied
        )

    def _ties(self, named: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """The named elements that have met a neighbour, as those of an ordered vector can, and those neighbours."""
        meets = (
            ~self.elementwise[1:] & ~self.elementwise[:-1] & (np.abs(np.diff(limit)) <= ON_BOUND * self.std_errors[1:])
        )
        meets &= named[1:] | named[:-1]
        return self.free & (np.append(meets, False) | np.append(False, meets))
