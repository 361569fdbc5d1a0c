"""Gives up a search that an approximate integral over the latent variables leads nowhere."""

import numpy as np

from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.multistart import GaveUp
from mapfit.optimize.objective import Evaluation

# A regular marginal fit takes about ten Hessians, and one with a variance of zero under a hundred.
MOST_HESSIANS = 150


class LimitedDensity(TransformedDensity):
    """A density that gives up a long search, if its latent variables have shown that they can have several modes.

    Where one mode splits in two its curvature vanishes, and Laplace's formula has a spike that leads nowhere.
    """

    hessians = 0

    def _evaluate(self, x: np.ndarray, order: int, basis: np.ndarray | None) -> Evaluation:
        self.hessians += order > 1
        if self.hessians > MOST_HESSIANS and self.density.latents_look_multimodal:
            raise GaveUp(x)
        return super()._evaluate(x, order, basis)
