"""Satterthwaite's degrees of freedom, for the t and F tests of a REML fit with a Normal response."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from mapfit.estimate.estimate import Estimate
from mapfit.numerics.threads import blas_for

# Gives the variances (m,) of some values, as they would be for another estimate.
type Variances = Callable[[Estimate], np.ndarray]


def has_t_tests(fitted: Estimate) -> bool:
    """Whether the estimate's tables have degrees of freedom. Those describe the model's own errors, and no sandwich."""
    return fitted.restricted is not None and fitted.restricted.is_normal and fitted.cov_type == "observed"


def with_normal_df(fitted: Estimate, table: pd.DataFrame) -> pd.DataFrame:
    """A table whose limits do not use t, with infinite degrees of freedom if the estimate's other tables have any."""
    return table.assign(df=np.inf) if has_t_tests(fitted) else table


@np.errstate(all="ignore")
def degrees_of_freedom(
    fitted: Estimate, cov_factor: np.ndarray, variances: Variances | None = None
) -> np.ndarray | None:
    """The degrees of freedom (m,) of values whose covariance has this factor (m, k). None without `has_t_tests`.

    A value's estimated variance s is taken to be a scaled chi-squared with the same first two moments, so

        df = 2 s^2 / (g' A g)

    where g is the gradient of s in the variance parameters, and A is their covariance (Satterthwaite 1946, Biometrics
    Bulletin 2; Kuznetsova, Brockhoff and Christensen 2017, Journal of Statistical Software 82(13)). A value that
    involves no coefficient has g = 0, and so infinite degrees of freedom.

    s changes with the coefficients' covariance. If it also changes with that covariance held still, as it does for a
    function of the effects or for a new response, pass the function `variances` that computes it.
    """
    restricted = fitted.restricted
    if restricted is None or not has_t_tests(fitted):
        return None
    if not fitted.at_maximum:
        return np.full(len(cov_factor), np.nan)
    count = len(restricted.positions)
    own = cov_factor[:, :count]
    with blas_for(count):
        slopes = np.array([((own @ slope) * own).sum(axis=1) for slope in restricted.covariance_slopes])
    slopes = slopes.reshape(-1, len(own))
    total = (cov_factor**2).sum(axis=1)
    if variances is not None:
        known = replace(fitted, cov_factor=fitted.cov_factor[:, :count])
        slopes += np.reshape(restricted.slopes_of(lambda theta: variances(replace(known, theta=theta))), slopes.shape)
        total = variances(fitted)
    return np.select([total > 0, total == 0], [2 / ((slopes / total) ** 2).sum(axis=0), np.inf], np.nan)


@np.errstate(all="ignore")
def denominator_df(fitted: Estimate, cov_factor: np.ndarray, rank: int, variances: Variances | None = None) -> float:
    """The denominator's degrees of freedom in the F test of m values, whose covariance has this factor and `rank`.

    Along its principal axes the statistic is a mean of independent squared t's with df_i degrees of freedom. The F with
    the same mean has 2 E / (E - rank), where E = sum_i df_i / (df_i - 2) (Fai and Cornelius 1996, Journal of
    Statistical Computation and Simulation 54). If one has no mean, the least df_i serves. `variances` is for one value.
    """
    if len(cov_factor) == 1:
        each = degrees_of_freedom(fitted, cov_factor, variances)
    else:
        each = degrees_of_freedom(fitted, np.linalg.svd(cov_factor, full_matrices=False).Vh[:rank])
    assert each is not None
    if each.min() <= 2:
        return float(each.min())
    return float(2 + rank / (1 / (each - 2)).sum())
