"""What a strategy for starting is given, and what it returns."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.newton import Log
from mapfit.optimize.subproblem import is_concave
from mapfit.starts.first import StartFinder
from mapfit.starts.policy import SEARCH_ROWS, Search, SearchPolicy, subsample_of
from mapfit.starts.population import is_batched
from mapfit.target import Target


@dataclass(frozen=True)
class StartContext:
    """The `objective` of a `target`, and a `subsample` of it, which is the objective itself if that is short.

    `given` masks the coordinates whose start came from the user. `search` says whether further starts may be tried.
    """

    target: Target
    objective: TransformedDensity
    subsample: TransformedDensity
    given: np.ndarray
    search: bool
    random: np.random.Generator
    log: Log


@dataclass(frozen=True)
class Start:
    """The `path` so far, whose last point is the start, and what is known for any `further` search."""

    path: list[np.ndarray]
    further: Search | None = None

    @property
    def x(self) -> np.ndarray:
        """The start, in the objective's coordinates."""
        return self.path[-1]

    def policy(self, objective: TransformedDensity) -> SearchPolicy | None:
        """The restarts for maximising `objective` from here, or None if there is to be no search."""
        return None if self.further is None else SearchPolicy(objective, self.further)


class StartStrategy(Protocol):
    """One way to improve a start. Strategies are applied in turn, each to the result of the one before."""

    def __call__(self, context: StartContext, start: Start) -> Start:
        """A better start, or the same one if the strategy has nothing to offer for this model."""


def from_the_data(context: StartContext, start: Start) -> Start:
    """The strategy that always comes first: a start at which the density is finite, of sizes that suit the data."""
    finder = StartFinder(context.subsample, start.x, context.given, context.random)
    return Start([finder.usable], Search(finder) if context.search else None)


def from_a_survey(context: StartContext, start: Start) -> Start:
    """The strategy of surveying first, if the start has a curve where the data do not feel it.

    Newton's method would wander for long from there, and end on a plateau.
    """
    search = start.further
    if search is None or search.frequencies or not is_batched(context.objective.density) or search.shape.concave:
        return start
    context.objective.expect_a_search()
    context.subsample.expect_a_search()
    survey = search.survey(subsample_of(context.subsample, SEARCH_ROWS))
    if is_concave(context.subsample.evaluate(start.x, 2).hessian) or not survey.is_astray(start.x):
        return start
    for theta in survey.from_afar().thetas:
        x = context.objective.transform.forward(theta)
        if np.isfinite(x).all() and context.subsample.evaluate(x, 2).finite:
            return Start([*start.path, _without_idle_signs(context.subsample, x)], search)
    return start


def _without_idle_signs(objective: TransformedDensity, x: np.ndarray) -> np.ndarray:
    """`x` with each coordinate positive whose sign makes no difference, as that of a width. The fit will keep it so."""
    value = objective.value(x)
    for j in np.flatnonzero(x < 0):
        mirrored = np.where(np.arange(len(x)) == j, -x, x)
        if objective.value(mirrored) == value and not objective.scales(x)[j]:
            x = mirrored
    return x
