"""Response, Pearson and quantile residuals."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mapfit.errors import ModelError, check_method, generator
from mapfit.estimate.estimate import Estimate
from mapfit.predict.moments import draws_for, expected, variance
from mapfit.predict.prediction import side_by_side
from mapfit.predict.predictive import FIXED_SEED, Predictive, as_observed
from mapfit.predict.quadrature import NoMoment, rule_for


@np.errstate(all="ignore")
def residuals(fitted: Estimate, kind: str, var_name: Any, random_seed: Any) -> pd.Series:
    check_method(kind, ("quantile", "pearson", "response"), "kind")
    random, tables = generator(FIXED_SEED if random_seed is None else random_seed), {}
    for predictive in as_observed(fitted, "A residual", var_name):
        y = predictive.response.values.astype(float)
        if kind == "quantile":
            values = _normal_scores(predictive, np.where(np.isnan(y), np.nanmin(y), y), random)
        else:
            try:
                centre = expected(predictive)
                spread = np.sqrt(variance(predictive, centre)) if kind == "pearson" else 1.0
            except NoMoment as reason:
                raise ModelError(f"{reason} Use kind='quantile', which needs no moments.") from None
            values = np.where(y == centre, 0.0, (y - centre) / spread)
        table = predictive.labelled(pd.DataFrame({"residual": np.ravel(values)}))
        tables[predictive.response.name] = table["residual"][~np.isnan(y).ravel()]
    return side_by_side(tables)


def _normal_scores(predictive: Predictive, y: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Dunn and Smyth's residual: the normal quantile of a uniform draw from the CDF's step at each value."""
    distribution, share = predictive.distribution, random.random(y.shape)
    if distribution.ndim_supp or distribution.graph("logcdf") is None:
        return special.ndtri(_without_cdf(predictive, y, share, random))
    # Both sides of the step, from both tails, so that an outlier of any size keeps its digits.
    sides = np.stack([y - 1 if predictive.discrete else np.nextafter(y, -np.inf), y])
    below = predictive.evaluate("logcdf", sides)
    above = (
        predictive.evaluate("logccdf", sides) if distribution.graph("logccdf") is not None else np.log(-np.expm1(below))
    )
    if predictive.discrete:
        mass = predictive.evaluate("logp", y[None])[0]
        below = np.stack([below[0], np.logaddexp(below[0], mass)])
        above = np.stack([np.logaddexp(above[1], mass), above[1]])
    low, high = (np.logaddexp(np.log1p(-share) + tail[0], np.log(share) + tail[1]) for tail in (below, above))
    return np.where(high < low, -special.ndtri_exp(high), special.ndtri_exp(low))


def _without_cdf(predictive: Predictive, y: np.ndarray, share: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The CDF from the density where that can be integrated, and otherwise the rank among simulated values."""
    try:
        ties = share if predictive.discrete else 0.0
        (position,) = rule_for(predictive, y).refined(lambda nodes: (nodes < y) + ties * (nodes == y))[1]
        return np.clip(position, np.finfo(float).tiny, 1 - np.finfo(float).epsneg)
    except NoMoment:
        draws = predictive.draws(draws_for(predictive), random)
        return ((draws < y).sum(axis=0) + share * ((draws == y).sum(axis=0) + 1)) / (len(draws) + 1)
