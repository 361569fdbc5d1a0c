"""Checks the integral over the random effects against quadrature with more nodes."""

import numpy as np

from mapfit.errors import Finding, listing
from mapfit.estimate.target import Target
from mapfit.laplace.density import MarginalDensity

# A shift of this many standard errors takes a 95% interval's coverage down to 94%.
NOTICEABLE = 0.3
EXTRA_NODES = 10


def approximation_findings(target: Target, theta: np.ndarray, root: np.ndarray, valid: np.ndarray) -> list[Finding]:
    """One Newton step on the better integral says how far the estimates would move."""
    assert isinstance(target.full, MarginalDensity)
    marginal = target.full.marginal
    if marginal.integrand.gaussian or marginal.integrand.groups is None:
        return []
    nodes, moving = marginal.nodes + EXTRA_NODES, root.any(axis=1)
    change = marginal.first_order(theta, 1, nodes).gradient - marginal.first_order(theta, 1, marginal.nodes).gradient
    shifts = np.abs(root @ (change[moving] @ root[moving])) / np.linalg.norm(root, axis=1)
    if not (named := valid & (shifts > NOTICEABLE)).any():
        return []
    labels = target.problem.layout.names(named)
    way = "Laplace's approximation" if marginal.nodes == 1 else f"Quadrature with {marginal.nodes} nodes"
    message = (
        f"{way} is poor here, as it is when each group says little about its effect: a better integral would move "
        f"{listing(labels)} by up to {shifts[named].max():.1f} standard errors. Fit again with quadrature={nodes + 10}."
    )
    return [Finding("approximation", labels, message)]
