"""The log-likelihood and its score, row by row."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from mapfit.estimate.estimate import Estimate
from mapfit.hessian.density import JointDensity
from mapfit.hessian.information import information


def score_blocks(
    likelihood: JointDensity, theta: np.ndarray, basis: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of the elements' scores along `basis`, each with the rows that they belong to."""
    for term in likelihood.terms:
        rows = likelihood.rows_of(term)
        for part, block in term.function.jacobian_blocks(theta, basis):
            yield rows[part], block


def summed_scores(
    likelihood: JointDensity, theta: np.ndarray, basis: np.ndarray, groups: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The scores along `basis` (p, k), times their rows' `weights` and added up by their `groups`: (groups, k)."""
    total = np.zeros((groups.max() + 1, basis.shape[1]))
    for rows, block in score_blocks(likelihood, theta, basis):
        if len(rows):
            present, local = np.unique(groups[rows], return_inverse=True)
            adder = sparse.csc_array((weights[rows], local, np.arange(len(rows) + 1)), (len(present), len(rows)))
            total[present] += adder @ block
    return total


@np.errstate(all="ignore")
def row_values(fitted: Estimate) -> np.ndarray:
    """Each row's part of the log-likelihood, with its weight, of shape (rows,)."""
    likelihood = fitted.target.density.by_rows("llf_obs")
    weights = fitted.target.row_weights
    parts = (
        np.bincount(likelihood.rows_of(x), x.function.values(fitted.theta), len(weights)) for x in likelihood.terms
    )
    return sum(parts) * weights


@np.errstate(all="ignore")
def row_scores(fitted: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """The positions (k,) of the parameters of the information, and each row's weighted score in them (rows, k)."""
    target = fitted.target
    likelihood = target.density.by_rows("score_obs")
    weights = target.row_weights
    transform, x = target.transform_at(fitted.unconstrained)
    free = np.flatnonzero(target.free)
    basis = np.eye(len(fitted.theta))[:, free]
    if transform.size < len(free):
        # A simplex leaves out its last element, which moves against the others.
        free, _ = information(target.density, transform, fitted.theta, x)
        jacobian = transform.jvp(x, np.eye(transform.size))
        basis = jacobian @ np.linalg.pinv(jacobian[free], rtol=0.0)
    return free, summed_scores(likelihood, fitted.theta, basis, np.arange(len(weights)), weights)
