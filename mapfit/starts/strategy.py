"""What a strategy for starting is given, and what it returns."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.newton import Log
from mapfit.starts.first import StartFinder
from mapfit.starts.policy import Search, SearchPolicy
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
