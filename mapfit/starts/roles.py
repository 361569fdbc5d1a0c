"""The part that each parameter plays in a survey, and how much the survey can afford.

Those in which the density is concave given the others, such as amplitudes, are solved for. The others enter
nonlinearly, and are scanned in blocks: each few that shape one term.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mapfit.hessian.concavity import ConcavityTest
from mapfit.hessian.objective import TransformedDensity
from mapfit.numerics.tolerances import SAME_ROUGH_SUPREMUM
from mapfit.starts.first import StartFinder
from mapfit.starts.population import Points, Population, is_batched
from mapfit.starts.ranges import Ranges
from mapfit.starts.shape import free_parameters

# A term that is shaped by more parameters than this is scanned in its parts.
LARGEST_BLOCK = 3
# The multiples of all the amplitudes, or of the scales, that are tried, the nearest first.
COMMON_FACTORS = 10.0 ** np.array(sorted(np.arange(-15, 16), key=abs))


@dataclass(frozen=True)
class Effort:
    """How many points are `drawn`, and put on a `grid`; and how many of them are `climbed`, by how many `steps`."""

    drawn: int
    grid: int
    climbed: int
    steps: int


BATCHED = Effort(drawn=512, grid=256, climbed=32, steps=9)
ONE_BY_ONE = Effort(drawn=48, grid=48, climbed=4, steps=4)
# With no more elements than this in a stage, a point costs little, and a few rows seldom leave only one maximum.
SHORT_STAGE = 200
SHORT_ONE_BY_ONE = Effort(drawn=192, grid=64, climbed=8, steps=5)
# Where the Hessian is differenced or large, climbing is left to the optimiser's own trials.
VALUES_ONLY = Effort(drawn=32, grid=32, climbed=2, steps=0)
# A batch is cut to this many points times rows times parameters, which take some tens of milliseconds, but no further
# than to this share.
BUDGET = 3e6
LEAST_SHARE = 0.25


@dataclass
class Roles:
    """The roles of the parameters of `objective`, which is the `finder`'s or a stand-in for it in the same coordinates.

    `scales` masks the parameters of the noise, which are not scanned. Those in `frequencies` take only its values.
    """

    objective: TransformedDensity
    finder: StartFinder
    ranges: Ranges
    scales: np.ndarray
    frequencies: Mapping[int, np.ndarray]

    def __post_init__(self) -> None:
        self.objective.expect_a_search()
        self.density = self.objective.density
        self.transform = self.objective.transform
        self.random = self.finder.random
        self.free = free_parameters(self.objective)

    @cached_property
    def origin(self) -> np.ndarray:
        """The first start, but with the curves amid the data, unless the user or a periodogram has placed them."""
        placed = self.free & ~self.scales
        placed[[*self.transform.owners[self.finder.given], *self.frequencies]] = False
        theta = np.where(placed, self.ranges.theta, self.transform.backward(self.finder.usable))
        if not (self.finder.guesses.has_curves and is_batched(self.density)):
            return theta
        # Amplitudes that meet no data, as under the logarithm of a rate, have sizes only relative to one another.
        theta = self._rescaled(theta, self.solved & placed)
        # And under noise that is far too wide, all points would seem alike.
        return self._rescaled(theta, self.scales & self.free)

    def _rescaled(self, theta: np.ndarray, scaled: np.ndarray) -> np.ndarray:
        """`theta` with the parameters of a mask multiplied by the power of ten that suits them best.

        If they do as well at an extreme, the data only say that a term is misplaced, and give it no size.
        """
        if not scaled.any():
            return theta
        thetas = self.inside(self.multiplied(theta, scaled, COMMON_FACTORS[:, None]), theta)
        values = self.population(theta, np.zeros((len(theta), 0))).valued(thetas).values
        return thetas[values.argmax()] if values.max() > values[-2:].max() + SAME_ROUGH_SUPREMUM else theta

    def multiplied(self, thetas: np.ndarray, scaled: np.ndarray, factors: np.ndarray | float) -> np.ndarray:
        """The points with the parameters of a mask multiplied, or their exponentials if the model takes those."""
        factors = np.where(scaled, factors, 1.0)
        return np.where(self.logged, thetas + np.log(factors), thetas * factors)

    def inside(self, thetas: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        """The points with each value that is outside its bounds replaced."""
        bounds = self.density.bounds
        return np.where((bounds.lower < thetas) & (thetas < bounds.upper), thetas, otherwise)

    @cached_property
    def effort(self) -> Effort:
        """How many points the cost of the density allows."""
        if not is_batched(self.density):
            cheap = not self.density.differenced_hessian and self.transform.size <= ONE_BY_ONE.drawn // 4
            terms = self.density.as_terms
            if not cheap or terms is None:
                return ONE_BY_ONE if cheap else VALUES_ONLY
            longest = max(term.function.longest_stage for term in terms.terms)
            return ONE_BY_ONE if longest > SHORT_STAGE or self.density.is_opaque else SHORT_ONE_BY_ONE
        affordable = BUDGET / (BATCHED.drawn * self.density.longest_term * self.transform.size)
        share = min(max(affordable, LEAST_SHARE), 1.0)
        return Effort(
            int(share * BATCHED.drawn), int(share * BATCHED.grid), int(share * BATCHED.climbed), BATCHED.steps
        )

    @cached_property
    def logged(self) -> np.ndarray:
        """A mask of the parameters whose exponentials the model takes."""
        logged = self.free & ~self.transform.coupled
        logged[logged] = [self.ranges[j].logged for j in np.flatnonzero(logged).tolist()]
        return logged

    @cached_property
    def ordered(self) -> list[np.ndarray]:
        """The positions of each variable whose last axis must increase."""
        problem = self.density.problem
        ordered = [p.name for p in problem.parameters if not p.elementwise and "ordered" in p.transform_name]
        return [problem.layout.columns[name] for name in ordered if self.free[problem.layout.columns[name]].all()]

    @cached_property
    def tangled(self) -> np.ndarray:
        """A mask of the parameters that only their transform can keep in their support, as in a simplex."""
        tangled = self.transform.coupled.copy()
        for columns in self.ordered:
            tangled[columns] = False
        return tangled

    @cached_property
    def solved(self) -> np.ndarray:
        """A mask of the amplitudes, and of as many others as leave the likelihood concave in them all."""
        solved = np.zeros(len(self.free), bool)
        terms = self.density.as_terms
        if terms is None or self.effort is VALUES_ONLY:
            return solved
        eligible = self.free & ~self.transform.coupled & ~self.scales
        amplitudes = np.zeros(len(solved), bool)
        amplitudes[eligible] = [self.ranges[j].is_amplitude for j in np.flatnonzero(eligible).tolist()]
        test = ConcavityTest(terms.likelihood.terms, self.ranges.theta, self.density.bounds.lower >= 0)
        variables = [columns.ravel() for columns in self.density.problem.layout.columns.values()]
        # A variable whose elements have different parts is split, if that is cheap.
        units = [unit for columns in variables for unit in (columns[:, None] if len(columns) <= 10 else [columns])]
        for unit in sorted(units, key=lambda unit: not amplitudes[unit].any()):
            trial = solved.copy()
            trial[unit] = eligible[unit]
            if eligible[unit].any() and test.is_concave_as_declared(trial):
                solved = trial
        # An amplitude under heavy tails is not concave, but a step in it is worth its cost in a batch.
        return solved | (eligible & amplitudes) if is_batched(self.density) else solved

    @cached_property
    def solved_in_scans(self) -> np.ndarray:
        """The positions of the solved parameters, if one is the height or the level of a curve, and else none.

        A shape cannot be judged at the height of another. A precision or the like, which meets the data in several
        sites, changes the order of the points little, and its derivatives would be most of their cost.
        """
        solved = np.flatnonzero(self.solved)
        ranges = [self.ranges[j] for j in solved.tolist()]
        has_curves = self.finder.guesses.has_curves
        return solved if any(x.is_amplitude or (has_curves and len(x.sites) < 2) for x in ranges) else solved[:0]

    @cached_property
    def nonlinear(self) -> np.ndarray:
        """A mask of the parameters that are neither solved for nor scales."""
        return self.free & ~self.solved & ~self.scales

    @cached_property
    def blocks(self) -> list[list[int]]:
        """The sets of parameters that are scanned together, each led by a place if it has one."""
        scanned = frozenset(np.flatnonzero(self.nonlinear & ~self.tangled).tolist())
        found = {scanned}
        if self.density.as_terms is not None:
            for term in self.density.as_terms.likelihood.terms:
                found.update(scanned & columns for columns in term.function.columns_of_parts())
        small = [block for block in found if 0 < len(block) <= LARGEST_BLOCK]
        largest = sorted(sorted(block) for block in small if not any(block < other for other in small))
        largest += [[j] for j in sorted(scanned.difference(*small))]
        return [sorted(block, key=lambda j: not self.ranges[j].places) for block in largest]

    @cached_property
    def are_unlike(self) -> bool:
        """Whether the blocks are of different variables, so that it matters which term takes which of the data."""
        variables = self.density.problem.layout.columns.items()
        return len({tuple(name for name, mine in variables if np.isin(block, mine).any()) for block in self.blocks}) > 1

    def population(self, theta: np.ndarray, basis: np.ndarray) -> Population:
        """What moves points near `theta` along the columns of `basis`."""
        return Population(self.objective, theta, basis)

    def solve(self, solver: Population, thetas: np.ndarray) -> Points:
        """The points (m, p), put in order where they must be, after one step in the solved parameters."""
        return solver.climbed(self.in_order(thetas), 1)

    def in_order(self, thetas: np.ndarray) -> np.ndarray:
        """The points (m, p), with each ordered variable sorted in place."""
        for columns in self.ordered:
            thetas[:, columns] = np.sort(thetas[:, columns], axis=-1)
        return thetas


def unit_columns(size: int, positions: np.ndarray) -> np.ndarray:
    """The columns of the identity matrix at these positions."""
    return (np.arange(size)[:, None] == positions).astype(float)
