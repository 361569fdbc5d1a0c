"""The statistics that every fit has: its number of rows, and the information criteria."""

import math

from mapfit.estimate.estimate import Estimate
from mapfit.target import Target


def nobs(target: Target) -> float:
    """The number of observations, each counted by its frequency: an int if whole, and NaN for a single sum."""
    rows, weights = target.full.rows, target.problem.weights
    if rows.summed:
        return math.nan
    if weights is not None and target.problem.has_sampling_weights:
        weights = weights > 0
    total = float(rows.observations.sum() if weights is None else weights @ rows.observations)
    return int(total) if total.is_integer() else total


def aic(fitted: Estimate) -> float:
    """Akaike's criterion, ``-2 llf + 2 n_params``. NaN with sampling weights, which leave no likelihood."""
    if fitted.target.problem.has_sampling_weights:
        return math.nan
    return 2 * (fitted.n_params - fitted.llf)


def bic(fitted: Estimate) -> float:
    """Schwarz's criterion, ``-2 llf + log(nobs) n_params``. NaN with sampling weights."""
    if fitted.target.problem.has_sampling_weights:
        return math.nan
    return math.log(nobs(fitted.target)) * fitted.n_params - 2 * fitted.llf


def likelihood_statistics(fitted: Estimate) -> dict[str, float]:
    """``llf, aic, bic, nobs, n_params`` and ``df_resid``, by name."""
    rows = nobs(fitted.target)
    return {
        "llf": fitted.llf,
        "aic": aic(fitted),
        "bic": bic(fitted),
        "nobs": rows,
        "n_params": fitted.n_params,
        "df_resid": rows - fitted.n_params,
    }
