"""The distribution of summed-out discrete variables given the data, and how far an unbounded one must be summed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from mapfit.errors import listing
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.function import Function
from mapfit.model.problem import Problem
from mapfit.model.summation import TooLarge
from mapfit.numerics.sum_product import Pass

# Values that are less probable than this, given the data, may be left out of a sum: no printed digit would change.
NEGLIGIBLE = 1e-12
# A sum reaches this many times as far as any value that matters at the estimate, so that it also serves nearby.
MARGIN = 2
# It goes further for parameters at the edge of their uncertainty, up to this many times as far.
WIDEST_MARGIN = 8


class DiscreteGivenData:
    """The summed-out variables of a problem given its data, at a vector of the parameters and any random effects."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem.joint
        self.summation = self.problem.summation
        folder, positive = self.problem.folder(), self.problem.known_positive(self.problem.support[0])
        self._tables = [Function(trace(folder, table, positive)) for table in self.summation.tables]
        levels = self.summation.plan.levels
        self._element = np.repeat(np.arange(len(levels)), levels)
        self._level = np.arange(levels.sum()) - (np.cumsum(levels) - levels)[self._element]

    def _pass(self, theta: np.ndarray) -> Pass:
        return self.summation.plan.run(np.concatenate([table.values(theta) for table in self._tables]))

    @np.errstate(all="ignore")
    def probabilities(self, thetas: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By name: the m values that a variable can take, and each element's probability of each, (elements, m).

        For several vectors, one in each row of `thetas`, those are the means.
        """
        thetas, span = np.atleast_2d(thetas), self.summation.range
        found = np.mean([self._pass(theta).probabilities() for theta in thetas], axis=0)
        values = span.least[self._element] + self._level
        is_cut = (span.is_cut_below | span.is_cut_above)[self._element]
        result = {}
        for name, numbers in self.summation.by_variable(np.arange(len(span.least))).items():
            mine = (self._element >= numbers.min()) & (self._element <= numbers.max())
            shown = values[mine & ~(is_cut & (found < NEGLIGIBLE))]
            least = np.where(span.is_cut_below, shown.min(), span.least)[numbers].min()
            mine &= (values >= least) & (values <= shown.max())
            table = np.zeros((numbers.size, shown.max() - least + 1))
            table[self._element[mine] - numbers.min(), values[mine] - least] = found[mine]
            result[name] = np.arange(least, shown.max() + 1), table
        return result

    def modes(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """Each element's most probable value, by name and in its variable's shape."""
        shapes = self.summation.shapes
        tables = self.probabilities(theta).items()
        return {name: values[table.argmax(axis=1)].reshape(shapes[name]) for name, (values, table) in tables}

    @np.errstate(all="ignore")
    def draws(self, thetas: np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
        """A joint draw for each vector along the last axis of `thetas`, by name, with its other axes in front."""
        levels = np.array([self._pass(theta).draw(random) for theta in thetas.reshape(-1, thetas.shape[-1])])
        return self.summation.by_variable((self.summation.range.least + levels).reshape(*thetas.shape[:-1], -1))

    def is_at_a_cut(self, drawn: Mapping[str, np.ndarray]) -> bool:
        """Whether any of these draws is the last value of a sum that was cut short."""
        span = self.summation.range
        for ends, is_cut in ((span.least, span.is_cut_below), (span.greatest, span.is_cut_above)):
            cuts = self.summation.by_variable(np.where(is_cut, ends, np.nan))
            if any((drawn[name] == cut).any() for name, cut in cuts.items()):
                return True
        return False

    @np.errstate(all="ignore")
    def is_possible(self, theta: np.ndarray) -> bool:
        """Whether no unit's sum is zero."""
        return not (self._pass(theta).sums == -np.inf).any()

    @np.errstate(all="ignore")
    def extent(self, theta: np.ndarray) -> int:
        """How far from their starts the values that matter go, towards a cut: the reach, if they may go further."""
        found, span, reach = self._pass(theta), self.summation.range, self.problem.reach
        if (found.sums == -np.inf).any():
            return reach
        matters = found.probabilities() > NEGLIGIBLE
        element, level = self._element[matters], self._level[matters]
        above = (self.summation.plan.levels[element] - 1 - level)[span.is_cut_above[element]]
        return reach - int(min(above.min(initial=reach), level[span.is_cut_below[element]].min(initial=reach)))


def is_cut_short(problem: Problem) -> bool:
    """Whether the problem sums over only a part of some variable's support."""
    if not problem.summed:
        return False
    span = problem.joint.summation.range
    return bool(span.is_cut_below.any() or span.is_cut_above.any())


def reach_to_start(problem: Problem, theta: np.ndarray) -> int:
    """The least doubling of the reach with which the data are possible at `theta`, or the reach itself if none is."""
    trial = problem.joint
    whole_numbers = [x for x in trial.data.values() if isinstance(x, np.ndarray) and not (x % 1 > 0).any()]
    # What data can demand of a count is that it be as large as a count of theirs, or as their total.
    most = max((np.sum(np.abs(x[np.isfinite(x)]), dtype=float) for x in whole_numbers), default=0.0)
    try:
        while not DiscreteGivenData(trial).is_possible(theta):
            if trial.reach > most:
                return problem.reach
            trial = replace(trial, reach=2 * trial.reach)
    except TooLarge:
        return problem.reach
    return trial.reach


def reach_for(problem: Problem, theta: np.ndarray, around: Iterable[np.ndarray], most: float) -> int:
    """The least doubling of the reach that serves at `theta` with a margin.

    It also serves at the points `around` it, as far as `WIDEST_MARGIN` and `most` allow.
    """
    given = DiscreteGivenData(problem)
    while MARGIN * given.extent(theta) > given.problem.reach:
        given = DiscreteGivenData(replace(given.problem, reach=2 * given.problem.reach))
    furthest = min(WIDEST_MARGIN * given.extent(theta), most)
    for point in around:
        while given.problem.reach < furthest and given.extent(point) == given.problem.reach:
            try:
                given = DiscreteGivenData(replace(given.problem, reach=2 * given.problem.reach))
            except TooLarge:
                return given.problem.reach
    return given.problem.reach


def summation_notes(problem: Problem) -> list[str]:
    """The summary's line that names the discrete variables that were summed out, if there are any."""
    if not problem.summed:
        return []
    counts = listing(f"{name} ({math.prod(problem.shape_of(name)):,})" for name in problem.summed)
    return [f"Discrete variables, summed out: {counts}"]
