"""A factor that keeps its digits where the entries of H have lost them.

If effects are k times the size of the residuals, the data's part of H is k^2 times the rest. Where two levels, or a
level and REML's coefficients, can make up for one another, that part is singular, and what is left of a pivot is lost
in its rounding. So the m columns J with such pivots are held, which leaves a well-conditioned rest R, and

    H^-1 = H_RR^-1 + W W',    log det H = log det H_RR + log det S,    S = T'HT,    W = T S^(-1/2),

where the columns of T move one of J each, with R following. T'HT is taken from the residuals, and not from the entries,
so it is wrong only by the square of the error in T.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from mapfit.numerics.dense_cholesky import cholesky
from mapfit.numerics.sparse_cholesky import Factor, Pattern

# A pivot that is less than its diagonal entry over this has under nine digits.
LOST_PIVOT = 1e7
# This share of the diagonal outweighs the rounding of an elimination, and leaves a lost pivot lost.
ROUNDING_OF_ENTRIES = 1e-14
# A column is held by multiplying its diagonal entry by this.
HOLDING = 1e60
# Each held column adds two passes over the rows to a gradient, and is a dense vector.
MOST_HELD = 64


@dataclass(frozen=True, eq=False)
class SplitFactor(Factor):
    """`rest` is the factor with the columns at `held` (m,) held, `axes` is W, (q, m), and `log_held` has the logarithms
    of the pivots of S. The inherited fields, and so `pivots` and `root`, are only as good as the entries.
    """

    rest: Factor
    held: np.ndarray
    axes: np.ndarray
    log_held: np.ndarray

    @property
    def log_pivots(self) -> np.ndarray:
        """Each column's share of the log determinant, (q,)."""
        shares = self.rest.log_pivots
        shares[self.held] = self.log_held
        return shares

    @property
    def log_determinant(self) -> float:
        """log det H."""
        return self.rest.log_determinant + float((self.log_held - self.rest.log_pivots[self.held]).sum())

    @property
    def inflation(self) -> np.ndarray:
        """That of the rest, since S has all its digits."""
        return self.rest.inflation

    def solve(self, right: np.ndarray) -> np.ndarray:
        """H^-1 times a vector or a matrix."""
        axes = self._axes_with_sums[: len(right)]
        return self.rest.solve(right) + axes @ (axes.T @ right)

    def deviates(self, noise: np.ndarray) -> np.ndarray:
        """A vector or a matrix with the covariance H^-1, from one with the identity's."""
        return self.rest.deviates(noise) + self.axes @ noise[self.held]

    @cached_property
    def inverse(self) -> np.ndarray:
        """The entries of H^-1 on the pattern. A sum of them may cancel, which one over `rest` and `axes` does not."""
        rows, columns = self.pattern.positions
        return self.rest.inverse + sum(axis[rows] * axis[columns] for axis in self._axes_with_sums.T)

    @cached_property
    def _axes_with_sums(self) -> np.ndarray:
        sums = self.pattern.sums @ self.axes
        return np.concatenate([self.axes, sums, np.zeros_like(sums)])


def accurate_factor(
    pattern: Pattern, entries: np.ndarray, product: Callable[[np.ndarray], np.ndarray]
) -> Factor | None:
    """`Pattern.factor`, split if it has lost a few pivots. `product` gives H v from the residuals."""
    plain = pattern.factor(entries)
    rough = plain or pattern.factor(_scaled(entries, pattern.diagonal, 1 + ROUNDING_OF_ENTRIES))
    if rough is None:
        return None
    held = np.flatnonzero(rough.inflation > LOST_PIVOT)
    if not 0 < len(held) <= MOST_HELD:
        return plain
    rest = pattern.factor(_scaled(entries, pattern.diagonal[held], HOLDING))
    if rest is None:
        return plain
    pulls = np.zeros((pattern.size, len(held)))
    pulls[held, range(len(held))] = rest.entries[pattern.diagonal[held]]
    axes = rest.solve(pulls)
    log_held = np.zeros(len(held))
    for _ in range(2):  # S may itself be ill-conditioned, and is then nearly the identity along the first axes
        lower = cholesky(axes.T @ np.column_stack([product(axis) for axis in axes.T]))
        if lower is None:
            return None
        axes = linalg.solve_triangular(lower, axes.T, lower=True, check_finite=False).T
        log_held += 2 * np.log(lower.diagonal())
    parts = rough.head_pivots, rough.steps, rough.border, rough.corner
    return SplitFactor(pattern, entries, *parts, rest, held, axes, log_held)


def _scaled(entries: np.ndarray, chosen: np.ndarray, multiple: float) -> np.ndarray:
    scaled = entries.copy()
    scaled[chosen] *= multiple
    return scaled
