"""Checks the integral over the random effects against quadrature with more nodes."""

import numpy as np

from mapfit.errors import Finding, listing
from mapfit.hessian.objective import TransformedDensity
from mapfit.optimize.multistart import GaveUp
from mapfit.optimize.objective import Evaluation
from mapfit.target import Target

# A shift of this many standard errors takes a 95% interval's coverage down to 94%.
NOTICEABLE = 0.3
# The message advises this many more nodes: twice what the check adds.
ADVISED_NODES = 20
# A regular marginal fit takes about ten Hessians, and one with a variance of zero under a hundred.
MOST_HESSIANS = 150


def approximation_findings(
    target: Target, theta: np.ndarray, cov_factor: np.ndarray, has_se: np.ndarray
) -> list[Finding]:
    """A finding, if a more accurate integral over the latent variables would move an estimate noticeably.

    The move is one Newton step, V d, where V = L L' is the covariance and d is what that integral adds to the gradient.
    """
    change = target.full.approximation_error(theta)
    if change is None:
        return []
    nodes = target.problem.quadrature
    moving = cov_factor.any(axis=1)
    shifts = np.abs(cov_factor @ (change[moving] @ cov_factor[moving])) / np.linalg.norm(cov_factor, axis=1)
    named = has_se & (shifts > NOTICEABLE)
    if not named.any():
        return []
    labels = target.problem.layout.names(named)
    way = "Laplace's approximation" if nodes == 1 else f"Quadrature with {nodes} nodes"
    message = (
        f"{way} is poor here, as it is when each group says little about its effect: a better integral would move "
        f"{listing(labels)} by up to {shifts[named].max():.1f} standard errors. "
        f"Fit again with quadrature={nodes + ADVISED_NODES}."
    )
    return [Finding("approximation", labels, message)]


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


def multimodal_latent_findings(target: Target) -> list[Finding]:
    """The likely cause of a marginal fit that did not converge."""
    if not target.full.latents_look_multimodal:
        return []
    message = (
        f"Given the data, {listing(target.random)} can have several peaks, as with a heavy-tailed response in small "
        "groups, and an integral around one of them is then unreliable. Sample the model with pm.sample instead."
    )
    return [Finding("approximation", target.problem.layout.names(target.free), message)]
