"""The Op for the quadratic form and the log determinant of the observed part of each row of a matrix."""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.op import Op

from mapfit.compat.strided_loops import CHOLESKY, INVERSE


class PartialForm(Op):
    """r' inv(S) r and log det S, each of shape (n,), where each row keeps only the elements that are `seen`.

    The inputs are the values and the means, (1 or n, k), of which r is the difference, the covariance (1 or n, k, k),
    and the mask `seen` (n, k).
    """

    __props__ = ()
    gufunc_signature = "(v,i),(u,j),(m,k,k),(n,k)->(n),(n)"

    def make_node(self, values: Variable, means: Variable, covariance: Variable, seen: Variable) -> Apply:
        """The node, with one vector for each of the two results."""
        return Apply(self, [values, means, covariance, seen], [pt.dvector(), pt.dvector()])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:  # type: ignore[override]
        """Factorise once for each pattern of gaps."""
        values, means, covariance, seen = inputs
        solved = solve_seen(values - means, covariance, *patterns_of(seen, len(covariance)))
        outputs[0][0], outputs[1][0] = solved.distances, solved.log_determinants


class Solved(NamedTuple):
    """For G patterns and n rows. Vectors and matrices are zero wherever an element is not seen."""

    precisions: np.ndarray  # inv(S), (G, k, k)
    scaled: np.ndarray  # inv(S) r, (n, k)
    distances: np.ndarray  # (n,)
    log_determinants: np.ndarray  # (n,)


def patterns_of(seen: np.ndarray, n_covariances: int) -> tuple[np.ndarray, np.ndarray]:
    """The masks (G, k) that need a factorisation of their own, and the number of each row's."""
    if n_covariances > 1:
        return seen, np.arange(len(seen))
    return np.unique(seen, axis=0, return_inverse=True)


def solve_seen(residuals: np.ndarray, covariance: np.ndarray, patterns: np.ndarray, pattern: np.ndarray) -> Solved:
    """A row's results are NaN unless its observed part of the covariance is positive definite."""
    pairs = patterns[:, :, None] & patterns[:, None, :]
    with np.errstate(invalid="ignore"):
        factors = CHOLESKY(np.where(pairs, covariance, np.eye(patterns.shape[1])))
        inverses = INVERSE(factors) * pairs
    by_row = inverses.take(pattern, axis=0)
    whitened = (by_row @ np.where(patterns.take(pattern, axis=0), residuals, 0.0)[..., None])[..., 0]
    scaled = (whitened[:, None] @ by_row)[:, 0]
    log_determinants = 2 * np.log(np.diagonal(factors, axis1=1, axis2=2)).sum(axis=1)
    return Solved(inverses.mT @ inverses, scaled, (whitened**2).sum(axis=1), log_determinants[pattern])
