"""Bootstrap replicates of a small data set, solved together.

With a few hundred rows a pass over the data is nearly all the interpreter's time, so one call of a term's kernel
serves a whole batch. Only a replicate that reaches a regular maximum in a few plain steps is answered here.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mapfit.hessian.batched import BatchedTerm
from mapfit.hessian.function import Function
from mapfit.optimize.batched import batched_newton
from mapfit.target import Target

# The rows of a batch: long enough to outweigh the interpreter, and short enough to stay in cache.
BATCH_ROWS = 32_768
# A smaller batch does not repay its setting up, and a larger one gains no more.
SMALLEST_STACK = 8
LARGEST_STACK = 64
# Each predictor's design is dense here, which stops paying at about this many parameters.
MOST_STACKED_PARAMETERS = 32


def batch_size(target: Target) -> int:
    """How many replicates to solve at once. It is 1 unless every term is a plain function of linear predictors."""
    density = target.density.as_terms
    if density is None or not all(term.function.is_single_stage for term in density.terms):
        return 1
    n_params = target.transform.size
    if n_params != target.free.sum() or not 0 < n_params <= MOST_STACKED_PARAMETERS:
        return 1
    size = BATCH_ROWS // max(sum(term.function.size for term in density.terms), 1)
    return min(size, LARGEST_STACK) if size >= SMALLEST_STACK else 1


@dataclass(frozen=True, eq=False)
class Batch:
    """`size` replicates that start from the estimate `theta`, where the Hessian along the columns of `basis` is -I."""

    target: Target
    theta: np.ndarray
    basis: np.ndarray
    size: int

    def stacked(self, function: Function, copies: int = 1) -> BatchedTerm:
        """A term for this batch, whose rows are those of `copies` replicates in turn, or of one that all share."""
        return BatchedTerm(function, copies, self.theta, self.basis)

    def maxima(self, terms: Sequence[tuple[BatchedTerm, np.ndarray | None]]) -> np.ndarray:
        """Each replicate's maximum, (size, p), given each term with its weights. A row is NaN if there is any doubt."""

        def evaluate(steps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            values, gradients, hessians = zip(*(term.evaluate(steps, weights) for term, weights in terms), strict=True)
            return np.sum(values, axis=0), np.sum(gradients, axis=0), np.sum(hessians, axis=0)

        steps = batched_newton(evaluate, self.size, self.basis.shape[1])
        found = self.theta + steps @ self.basis.T
        transform = self.target.transform
        bounds = self.target.density.bounds
        inside = (((found > bounds.lower) & (found < bounds.upper)) | ~self.target.free).all(axis=1)
        if transform.coupled.any():
            for row in np.flatnonzero(inside):
                inside[row] = np.isfinite(transform.forward(found[row])).all()
        return np.where(inside[:, None], found, np.nan)
