"""Response, Pearson and quantile residuals."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mapfit.errors import ModelError, check_method, generator
from mapfit.estimate.estimate import Estimate
from mapfit.predict.conditional import independent_parts, parts_of, warn_of_unknown_start
from mapfit.predict.moments import draws_for, expected_value, variance
from mapfit.predict.predictive import FIXED_SEED, Predictive, as_observed
from mapfit.predict.quadrature import NoMoment, quadrature_rule
from mapfit.predict.row_tables import by_response


@np.errstate(all="ignore")
def residuals(fitted: Estimate, kind: str, var_name: Any, random_seed: Any) -> pd.Series:
    """One residual for each observed value. See `Fit.residuals`."""
    check_method(kind, ("quantile", "pearson", "response"), "kind")
    random = generator(FIXED_SEED if random_seed is None else random_seed)
    tables = {}
    for predictive in as_observed(fitted, "A residual", var_name):
        y = predictive.response.values.astype(float)
        values = np.full(y.size, np.nan)
        parts = parts_of(predictive, predictive) if kind == "response" else independent_parts(predictive)
        for part in list(parts):
            observed = part.take(np.where(np.isnan(y), np.nanmin(y), y))
            try:
                values[part.positions] = _of_kind(part.predictive, observed, kind, random)
            except NoMoment as reason:
                if not part.is_start:
                    raise ModelError(f"{reason} Use kind='quantile', which needs no moments.") from None
                parts.remove(part)
        warn_of_unknown_start(predictive, parts, "residual")
        table = predictive.labelled(pd.DataFrame({"residual": values}))
        tables[predictive.response.name] = table["residual"][~np.isnan(y).ravel()]
    return by_response(tables)


def _of_kind(predictive: Predictive, y: np.ndarray, kind: str, random: np.random.Generator) -> np.ndarray:
    if kind == "quantile":
        # The data and one draw of the discrete variables given them are together a draw from the model.
        return _normal_scores(predictive.given_discrete(random), y, random)
    mean = expected_value(predictive)
    return pearson_residuals(y, mean, variance(predictive, mean) if kind == "pearson" else 1.0)


def pearson_residuals(y: np.ndarray, mean: np.ndarray, variances: np.ndarray | float) -> np.ndarray:
    """(y - mean) / sqrt(variance), which is 0 where y is its mean, even with no variance."""
    return np.where(y == mean, 0.0, (y - mean) / np.sqrt(variances))


def _normal_scores(predictive: Predictive, y: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """ndtri((1 - u) P(Y < y) + u P(Y <= y)) for a uniform u (Dunn and Smyth 1996, Randomized quantile residuals)."""
    distribution, uniform = predictive.distribution, random.random(y.shape)
    if distribution.ndim_supp or distribution.logcdf is None:
        return special.ndtri(_position_without_cdf(predictive, y, uniform, random))
    # Both sides of the step, from both tails, so that an outlier of any size keeps its digits.
    sides = np.stack([predictive.just_below(y), y])
    below = predictive.logcdf(sides)
    if distribution.logccdf is None:
        above = np.log(-np.expm1(below))
    else:
        above = distribution.evaluate(distribution.logccdf, predictive.inputs, sides)
    if predictive.discrete:
        mass = predictive.logp(y[None])[0]
        below = np.stack([below[0], np.logaddexp(below[0], mass)])
        above = np.stack([np.logaddexp(above[1], mass), above[1]])
    low, high = (np.logaddexp(np.log1p(-uniform) + tail[0], np.log(uniform) + tail[1]) for tail in (below, above))
    return np.where(high < low, -special.ndtri_exp(high), special.ndtri_exp(low))


def _position_without_cdf(
    predictive: Predictive, y: np.ndarray, uniform: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """The CDF from the density where that can be integrated, and otherwise the rank among simulated values."""
    ties = uniform if predictive.discrete else 0.0
    try:
        _, position = quadrature_rule(predictive, y).expectation(lambda nodes: (nodes < y) + ties * (nodes == y))
    except NoMoment:
        draws = predictive.draws(draws_for(predictive), random)
        return ((draws < y).sum(axis=0) + uniform * ((draws == y).sum(axis=0) + 1)) / (len(draws) + 1)
    return np.clip(position, np.finfo(float).tiny, 1 - np.finfo(float).epsneg)
