"""When to look for other maxima, and which of those are really different. The optimiser asks this, and nothing else."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.numerics.tolerances import SAME_ROUGH_SUPREMUM
from mapfit.optimize.multistart import Draw, Restarts
from mapfit.optimize.newton import NewtonRun
from mapfit.optimize.second_order import Solution
from mapfit.starts.further import FurtherStarts

# Around an irregular maximum, concavity is tested towards this many other points, at these shares of the way.
CONCAVITY_PROBES = 3
CHORD_SHARES = (0.2, 0.7)
# Two maxima at which no row's log-likelihood differs by this much are one fit under two labellings.
SAME_ROW = 1e-2


@dataclass(frozen=True)
class SearchPolicy(Restarts):
    """Searches unless the objective looks concave. The objective may be a subsample's, or the whole density."""

    objective: TransformedDensity
    starts: FurtherStarts

    def is_suspect(self, x: np.ndarray) -> bool:
        """Whether the model's form, or its curvature at `x`, suggests several maxima."""
        return self.starts.expects_several_maxima or not self.looks_concave(x)

    def looks_concave(self, x: np.ndarray) -> bool:
        """Whether nothing in the curvature at `x` suggests a second maximum."""
        return self.objective.density.looks_concave(self.objective.transform.backward(x))

    def are_needed(self, start: np.ndarray, run: NewtonRun, first: Solution) -> bool:
        if run.separable or first.status != "maximum" or self.is_suspect(first.x):
            return True
        if first.regular:
            return False
        # A plateau looks concave whatever surrounds it, and so does each piece between non-smooth points.
        for draw in islice(self.draws(start), CONCAVITY_PROBES):
            drawn = draw()
            x = np.where(self.objective.scales(first.x), first.x, drawn)
            if not self.looks_concave(drawn) or self._refutes_concavity(first, x):
                return True
        return False

    def draws(self, best: np.ndarray) -> Iterator[Draw]:
        return self.starts.draws(best)

    def is_relabelling(self, x: np.ndarray, other: np.ndarray) -> bool:
        likelihood = self.objective.density.likelihood
        here = likelihood.by_element(self.objective.transform.backward(x))
        there = likelihood.by_element(self.objective.transform.backward(other))
        return bool(np.abs(here - there).max() < SAME_ROW)

    def _refutes_concavity(self, first: Solution, x: np.ndarray) -> bool:
        """Whether `x` is above a local maximum, or the objective falls below the chord between the two."""
        value = self.objective.value(x)
        if value > first.value + SAME_ROUGH_SUPREMUM:
            return True
        for share in CHORD_SHARES:
            chord = first.value + share * (value - first.value)
            if self.objective.value(first.x + share * (x - first.x)) < chord - SAME_ROUGH_SUPREMUM:
                return True
        return False
