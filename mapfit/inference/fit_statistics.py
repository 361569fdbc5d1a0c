"""What every fit has: its number of rows, the information criteria, and its log-likelihood at any point."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, listing
from mapfit.estimate.estimate import Estimate
from mapfit.model.written_densities import terms_without_observations
from mapfit.target import Target


def nobs(target: Target) -> float:
    """The number of observations, each counted by its frequency: an int if whole, and NaN for a single sum."""
    rows, weights = target.full.rows, target.problem.weights
    uncounted = terms_without_observations(target.problem)
    if uncounted:
        rows = replace(rows, terms={name: term for name, term in rows.terms.items() if name not in uncounted})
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


@np.errstate(all="ignore")
def loglike(fitted: Estimate, point: Any) -> float:
    """The log-likelihood at a dict or a vector of values. Parameters that it leaves out are at their estimates."""
    target, layout = fitted.target, fitted.target.problem.layout
    if isinstance(point, np.ndarray | list | tuple):
        if np.shape(point) != (layout.size,):
            raise ModelError(f"The point needs {layout.size} values, as in params, but it has shape {np.shape(point)}.")
        point = dict(zip(layout.labels, point, strict=True))
    if not isinstance(point, Mapping | pd.Series):
        raise ModelError(f"A point is a dict by variable or by label, or a vector like params, not {point!r}.")
    given = layout.assign(target.problem.free_values(point), "the point")
    theta = np.where(np.isnan(given), fitted.theta, given)
    if fitted.restricted is not None:
        moved = layout.names(target.integrated & (theta != fitted.theta))
        if moved:
            raise ModelError(
                f"REML has integrated out {listing(moved)}, so its likelihood has no value there. Give only the other "
                "parameters, or fit without reml=True."
            )
        target = fitted.restricted.variances.target
    bounds = target.density.bounds
    if not ((theta >= bounds.lower) & (theta <= bounds.upper)).all():
        return -math.inf
    value = target.reaching(theta).density.likelihood.evaluate(theta, 0).value
    return -math.inf if math.isnan(value) else value
