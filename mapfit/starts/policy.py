"""When to look for other maxima, where, and which of those are really different. The optimiser asks only this.

There is one rule. A density that is shown to be concave is not searched. One that is concave given its scales has
those probed. Any other is surveyed. In both, the parameters that a zero amplitude hides are scanned.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mapfit.hessian.blocks import largest_covariance
from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.distinct import SAME_POINT
from mapfit.optimize.maximize import maximize
from mapfit.optimize.multistart import Restarts
from mapfit.optimize.second_order import Solution
from mapfit.starts.centres import clustered_starts
from mapfit.starts.correlations import walked_starts
from mapfit.starts.dormant import awakened_starts
from mapfit.starts.first import StartFinder
from mapfit.starts.lengths import short_starts
from mapfit.starts.pooled import pooled_objective
from mapfit.starts.population import Points, is_batched
from mapfit.starts.probes import probed_starts
from mapfit.starts.ranges import Ranges
from mapfit.starts.roles import SHORT_ONE_BY_ONE, Roles
from mapfit.starts.scatter import NEAR
from mapfit.starts.shape import Shape, free_parameters, has_a_loop, has_curves_in_rows, has_one_maximum, shape_of
from mapfit.starts.survey import Survey

# A fit to this many rows starts Newton's method within two steps of the end. No survey takes more.
SUBSAMPLE_ROWS = 16_384
# And this many show whether the likelihood has several maxima.
SEARCH_ROWS = 2_048
# A subsample needs at least so many for each parameter.
ROWS_EACH = 40
# A curve that passes for concave is tested around this many more points, and then at its maximum.
FURTHER_TESTS = 3
# The optimiser runs from this many of a survey's points, and from twice as many if it has no regular maximum yet.
TRIALS = 3
# A point that is still this far below the best maximum after its climb is not run from, unless it is the highest.
FAR_BELOW = 25.0
# Points whose values differ by less than this after their climbs are taken for one maximum, or its relabellings.
SAME_VALUE = 1e-3
# A point within this squared distance of the best maximum, in its standard errors, belongs to it if it is smooth.
SAME_BASIN = 1.0
# Scattered points say little if they do not even reach the known maximum, or get no further than a plateau outside the
# data. They are then drawn again, up to so many times in all.
MOST_SCATTERS = 3
# Among more parameters than this, scattered points seldom reach even the maximum of a mixture that is known.
MOST_SCATTERED_IN_A_MIXTURE = 20


def subsample_of(objective: TransformedDensity, rows: int = SUBSAMPLE_ROWS) -> TransformedDensity:
    """The objective on a subsample of about `rows`, or the objective itself if it is short."""
    subsample = objective.density.subsample(max(rows, ROWS_EACH * objective.transform.size))
    return objective if subsample is objective.density else TransformedDensity(subsample, objective.transform)


@dataclass
class Search:
    """What is known before a search of the finder's objective, or of more or fewer of its rows.

    `peaks` are other maxima that are known already. `frequencies` has, by position, the values that are worth trying
    for each parameter whose range a periodogram has covered.
    """

    finder: StartFinder
    peaks: Sequence[np.ndarray] = ()
    frequencies: Mapping[int, np.ndarray] = field(default_factory=dict)
    only_peaks: bool = False  # a stand-in has been searched, and nothing else is left to try

    @cached_property
    def shape(self) -> Shape:
        """What is shown about the density."""
        objective = self.finder.objective
        if self._is_proved:
            none = np.zeros(len(objective.transform.coupled), bool)
            return Shape(True, none, none)
        if not self._may_bend:
            return shape_of(objective, objective.transform.backward(self.finder.usable))
        # Far from the data a curve is flat, and would pass for concave. Even among them its bends may be few.
        shape = shape_of(objective, self.ranges.theta)
        if not shape.concave or objective.density.as_terms is None:
            return shape
        random = np.random.default_rng(0)
        points = (self.ranges.elsewhere(random, shape.scales) for _ in range(FURTHER_TESTS))
        possible = (theta for theta in points if objective.density.evaluate(theta, 0).finite)
        return replace(shape, concave=all(shape_of(objective, theta).concave for theta in possible))

    def is_concave_at(self, x: np.ndarray) -> bool:
        """Whether the `shape` is concave, and a curve still passes the test at a maximum, where the data feel it."""
        objective = self.finder.objective
        if not self.shape.concave or objective.density.as_terms is None or not self._may_bend:
            return self.shape.concave
        return shape_of(objective, objective.transform.backward(x)).concave

    @cached_property
    def _is_proved(self) -> bool:
        return has_one_maximum(self.finder.objective)

    @cached_property
    def _may_bend(self) -> bool:
        """Whether the density has a curve or a loop, and no proof that it is concave."""
        finder = self.finder
        return not self._is_proved and (has_curves_in_rows(finder.guesses) or has_a_loop(finder.objective.density))

    @cached_property
    def ranges(self) -> Ranges:
        """Where each parameter matters."""
        return Ranges(self.finder)

    def survey(self, objective: TransformedDensity) -> Survey:
        """A survey of the finder's objective, or of a stand-in for it in the same coordinates."""
        return Survey(Roles(objective, self.finder, self.ranges, self.shape.scales, self.frequencies))


@dataclass
class SearchPolicy(Restarts):
    """The `Restarts` for one objective, which may be a subsample's or the whole density."""

    objective: TransformedDensity
    search: Search
    rounds: int = 0
    _is_surveyed: bool = False  # in the last round
    _from_afar: bool = False  # a survey has begun again at the origin
    _probed: float | None = None  # the value of the last maximum whose scales were probed
    _scattered: float | None = None  # and of the last regular one that scattered points have tried to beat

    def starts(self, best: Solution) -> Iterator[np.ndarray]:
        self.rounds += 1
        if self.search.only_peaks:
            if self.rounds == 1:
                yield from self.search.peaks
            return
        shape = self.search.shape
        finder = self.search.finder
        # The region that constraints allow need not be convex, so a maximum on its edge may have others elsewhere.
        self._is_surveyed = not (best.unhindered and self.search.is_concave_at(best.x))
        if best.value != self._probed:
            self._probed = best.value
            scales = shape.scales[self.objective.transform.owners]
            if scales.any() and not self._is_surveyed:
                yield from probed_starts(finder.objective, best, finder.usable, scales)
            if scales.any() or self._is_surveyed:
                yield from walked_starts(finder, best, shape.of_effects)
                yield from awakened_starts(finder, best, shape.of_effects)
        if not self._is_surveyed:
            return
        if self.rounds == 1:
            yield from self.search.peaks
            if finder.given.any():
                guess = finder.guessed(np.zeros(len(best.x)), np.ones(len(best.x), bool))
                if guess is not None:
                    yield guess
            density = self.objective.density
            if density.problem.random and density.as_terms is None:
                yield from self._without_effects()
        if self.rounds <= 2 and largest_covariance(self.objective.density):
            yield from short_starts(self.objective, best.x, finder.guesses)
            yield from clustered_starts(self.objective, finder.usable, finder.random)
        # A run that has failed may be far out on a plateau, where nothing near is any use.
        is_lost = not (best.regular or (best.status == "maximum" and self.rounds % 2))
        if not is_lost or (best.status == "not_converged" and self.rounds % 2 == 0):
            yield from self._trials(best, self._survey.around(best.x), self._survey.roles.objective.value(best.x))
        # The same goes for a maximum outside the range of the data, however regular it is.
        if is_lost or (not self._from_afar and self._survey.is_astray(best.x)):
            self._from_afar = True
            yield from self._trials(best, self._survey.from_afar(), -np.inf)

    def last_starts(self, best: Solution) -> Iterator[np.ndarray]:
        if not self._is_surveyed or best.value == self._scattered:
            return
        survey, roles = self._survey, self._survey.roles
        if best.regular:
            self._scattered = best.value
        if is_batched(roles.density):
            is_small = len(best.x) <= MOST_SCATTERED_IN_A_MIXTURE
            is_worth_it = roles.finder.guesses.has_curves or (is_small and roles.are_unlike) or not best.regular
        else:
            is_worth_it = roles.effort is SHORT_ONE_BY_ONE and not best.regular
        if not is_worth_it:
            return
        level = roles.objective.value(best.x)
        on_a_plateau = not best.regular and survey.is_astray(best.x)
        for _ in range(MOST_SCATTERS if best.regular or on_a_plateau else 1):
            points = survey.at_large(best.x, best.regular)
            yield from self._trials(best, points, level)
            if (points.values > level + (FAR_BELOW if on_a_plateau else -NEAR)).any():
                return

    def is_astray(self, x: np.ndarray) -> bool:
        return not (self.search.only_peaks or self.search.shape.concave) and self._survey.is_astray(x)

    def row_difference(self, x: np.ndarray, other: np.ndarray) -> float:
        likelihood = self.objective.density.likelihood
        here = likelihood.by_element(self.objective.transform.backward(x))
        there = likelihood.by_element(self.objective.transform.backward(other))
        return float(np.abs(here - there).max())

    @cached_property
    def _survey(self) -> Survey:
        return self.search.survey(subsample_of(self.objective))

    def _trials(self, best: Solution, points: Points, level: float) -> Iterator[np.ndarray]:
        """The highest of a survey's points that are not far below `level`, nor already known to lead to `best`."""
        basin = SAME_POINT if self.objective.is_nonsmooth() else SAME_BASIN
        tried: list[float] = []
        for theta, value in zip(points.thetas, points.values, strict=True):
            if len(tried) == (TRIALS if best.regular else 2 * TRIALS) or (tried and value < level - FAR_BELOW):
                return
            if any(abs(value - other) < SAME_VALUE for other in tried):
                continue
            x = self.objective.transform.forward(theta)
            move = x - best.x
            if np.isfinite(x).all() and not (best.regular and abs(move @ best.hessian @ move) < basin):
                tried.append(value)
                yield x

    def _without_effects(self) -> Iterator[np.ndarray]:
        """The maxima of the pooled model. Relabellings are kept, since the effects need not treat the labels alike."""
        finder = self.search.finder
        transform = self.objective.transform
        theta = transform.backward(finder.usable)
        moving = free_parameters(self.objective) & ~self.search.shape.of_effects
        pooled = subsample_of(pooled_objective(self.objective.density, theta, moving), SEARCH_ROWS)
        x = pooled.transform.forward(theta)
        if not len(x) or not pooled.evaluate(x, 2).finite:
            return
        given = np.isin(pooled.transform.owners, transform.owners[finder.given])
        search = Search(StartFinder(pooled, x, given, finder.random), (), self.search.frequencies)
        found = maximize(pooled, search.finder.usable, restarts=SearchPolicy(pooled, search))
        others = [other for other, value in found.other_maxima if value > found.value - FAR_BELOW]
        for maximum in [found.x, *others][:TRIALS]:
            start = transform.forward(pooled.transform.backward(maximum))
            if np.isfinite(start).all():
                yield start
