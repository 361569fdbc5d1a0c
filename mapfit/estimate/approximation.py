"""Gives up a search that an approximate integral over the latent variables leads nowhere."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.multistart import GaveUp, Restarts
from mapfit.optimize.objective import Evaluation
from mapfit.optimize.second_order import Solution

# A regular marginal fit takes about ten Hessians, and one with a variance of zero under a hundred.
MOST_HESSIANS = 150
# Once there is a maximum, the Hessians of the search for another may have about this many columns, each a gradient.
MOST_FURTHER_COLUMNS = 600


class LimitedDensity(TransformedDensity):
    """A density that gives up a long search, if its latent variables have shown that they can have several modes.

    Where one mode splits in two its curvature vanishes, and Laplace's formula has a spike that leads nowhere.
    """

    hessians = 0
    most_hessians = MOST_HESSIANS

    def _evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None) -> Evaluation:
        self.hessians += order > 1
        if self.hessians > self.most_hessians and self.density.latents_look_multimodal:
            raise GaveUp(x)
        return super()._evaluate(x, order, basis)


@dataclass
class LimitedRestarts(Restarts):
    """Restarts that tighten the limit of their objective as soon as there is a maximum to fall back on."""

    restarts: Restarts
    objective: LimitedDensity

    def starts(self, best: Solution) -> Iterable[np.ndarray]:
        objective = self.objective
        if best.status == "maximum":
            further = MOST_FURTHER_COLUMNS // len(best.x)
            objective.most_hessians = min(objective.most_hessians, objective.hessians + further)
        return self.restarts.starts(best)

    def last_starts(self, best: Solution) -> Iterable[np.ndarray]:
        return self.restarts.last_starts(best)

    def row_difference(self, x: np.ndarray, other: np.ndarray) -> float:
        return self.restarts.row_difference(x, other)
