"""P-values and limits that hold jointly, from the largest of several correlated normal or t statistics."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special
from scipy.stats import qmc

# This many quasi-random directions give a p-value to about 0.001, and a small one to a few percent.
N_DIRECTIONS = 2**14
# Cosines are counted in this many bins, whose width adds less error than the directions leave.
N_BINS = 256
# Cosines are computed this many at a time, which bounds the memory.
BLOCK = 2**20
# The correlations have no direction whose standard deviation is below this.
NO_SPREAD = 1e-7
# The directions are the same each time, so that a table can be repeated.
SEED = 1
# Degrees of freedom that agree to this many digits share a critical value.
DF_DIGITS = 4

_COSINES = (np.arange(N_BINS) + 0.5) / N_BINS


@dataclass(frozen=True, eq=False)
class LargestStatistic:
    """The distribution of max_i |T_i| for `size` statistics, whose correlations have this `rank`.

    T_i = R a_i'u for unit vectors a_i, a uniform direction u, and a radius with R^2 / rank distributed as F(rank, df).
    With S(x) = P(R > x) and h = max_i |a_i'u|, the tail is E S(t / h) (Genz and Bretz 2009, Computation of
    Multivariate Normal and t Probabilities). The same directions estimate the sum of the single tails, which is known:

        P(max |T_i| > t) = size P(|T_1| > t) E S(t / h) / E sum_i S(t / |a_i'u|)

    The errors of the two means largely cancel, so small p-values keep their digits. `largest` and `every` count the
    values of h and of all |a_i'u| by bin.
    """

    size: int
    rank: int
    largest: np.ndarray
    every: np.ndarray

    @np.errstate(all="ignore")
    def p_values(self, statistics: np.ndarray, df: np.ndarray) -> np.ndarray:
        """P(max |T_i| > |t|) for statistics (m,), each with its degrees of freedom, which may be infinite."""
        single = 2 * special.stdtr(df, -np.abs(statistics))
        squares = (statistics[:, None] / _COSINES) ** 2
        is_normal = np.isinf(df)
        tails = np.empty(squares.shape)
        tails[is_normal] = special.chdtrc(self.rank, squares[is_normal])
        tails[~is_normal] = special.fdtrc(self.rank, df[~is_normal, None], squares[~is_normal] / self.rank)
        share = np.nan_to_num((tails @ self.largest) / (tails @ self.every), nan=1.0)
        return np.minimum(self.size * single * share, 1.0)

    def critical_values(self, alpha: float, df: np.ndarray) -> np.ndarray:
        """The c (m,) at which P(max |T_i| > c) = alpha, for each of the degrees of freedom (m,)."""
        distinct, which = np.unique([float(f"{x:.{DF_DIGITS}g}") for x in df], return_inverse=True)
        return np.array([self._critical_value(alpha, x) for x in distinct])[which]

    def _critical_value(self, alpha: float, df: float) -> float:
        def excess(value: float) -> float:
            return self.p_values(np.array([value]), np.array([df]))[0] - alpha

        # It lies between a single statistic's and Bonferroni's.
        least, most = -special.stdtrit(df, alpha / 2 / np.array([1, self.size]))
        if not excess(least) > 0:
            return least
        return optimize.brentq(excess, least, most, rtol=1e-8) if excess(most) < 0 else most


def largest_statistic(cov_factor: np.ndarray) -> LargestStatistic:
    """The distribution for m values whose covariance has this factor (m, k), in which no row is zero."""
    units = cov_factor / np.linalg.norm(cov_factor, axis=1, keepdims=True)
    _, spreads, axes = np.linalg.svd(units, full_matrices=False)
    units = units @ axes[spreads > NO_SPREAD].T
    size, rank = units.shape
    uniform = qmc.Sobol(rank, bits=30, rng=SEED).random(N_DIRECTIONS)
    directions = special.ndtri(uniform + 2.0**-31)  # half a step, so that none is 0
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    largest, every = np.zeros(N_BINS), np.zeros(N_BINS)
    for block in np.array_split(directions, 1 + size * N_DIRECTIONS // BLOCK):
        bins = np.minimum((np.abs(units @ block.T) * N_BINS).astype(np.intp), N_BINS - 1)
        largest += np.bincount(bins.max(axis=0), minlength=N_BINS)
        every += np.bincount(bins.ravel(), minlength=N_BINS)
    return LargestStatistic(size, rank, largest, every)


def jointly(table: pd.DataFrame, cov_factor: np.ndarray, alpha: float) -> pd.DataFrame:
    """A table of m estimates, whose covariance has this factor (m, k), with p-values and limits that hold jointly.

    Rows with no standard error are no part of the family. Each row uses its own ``df``, if the table has them.
    """
    estimates = table["estimate"].to_numpy()
    std_errors = table["std_error"].to_numpy()
    family = std_errors > 0
    if family.sum() < 2:
        return table
    df = table["df"].to_numpy()[family] if "df" in table else np.full(family.sum(), np.inf)
    distribution = largest_statistic(cov_factor[family])
    p_values, margins = table["p_value"].to_numpy(copy=True), std_errors.copy()
    p_values[family] = distribution.p_values(table["z"].to_numpy()[family], df)
    margins[family] *= distribution.critical_values(alpha, df)
    return table.assign(p_value=p_values, lower=estimates - margins, upper=estimates + margins)
