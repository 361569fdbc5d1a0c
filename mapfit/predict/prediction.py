"""Predicted means with confidence limits, prediction intervals, and simulated responses."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from mapfit.errors import ModelError, check_alpha, check_method, checked_count, generator
from mapfit.estimate.estimate import Estimate
from mapfit.inference.wald import critical_value, delta_method, estimates_table, transformed_limits
from mapfit.numerics.bisection import least_reaching
from mapfit.predict.moments import draws_for, expected, mean_of, variance
from mapfit.predict.predictive import FIXED_SEED, Predictive, as_observed, on_data
from mapfit.predict.quadrature import NoMoment, landmarks
from mapfit.predict.simulate import draw_responses

if TYPE_CHECKING:
    import xarray as xr

# Beyond this many standard deviations a CDF is within rounding of 1, so its quantiles cannot be found.
DEEPEST = 7.0
# A vector or a time series is slow to draw and quick to draw in bulk, so this many share their parameters.
SERIES_DRAWS = 10


def side_by_side(tables: dict[str, Any]) -> Any:
    """One response's table as it is, or several under their names."""
    if len(tables) == 1:
        return next(iter(tables.values()))
    flat = {name: table.set_axis(table.index.to_flat_index()) for name, table in tables.items()}
    return pd.concat(flat, names=["variable", "row"])


@np.errstate(all="ignore")
def predict(fitted: Estimate, data: Any, kind: str, alpha: float, var_name: Any) -> pd.DataFrame:
    check_method(kind, ("mean", "observation"), "kind")
    check_alpha(alpha)
    table = _means if kind == "mean" else _observations
    return side_by_side({x.response.name: table(x, alpha) for x in on_data(fitted, data, "predict", var_name)})


def _means(predictive: Predictive, alpha: float) -> pd.DataFrame:
    try:
        mean = mean_of(predictive)
    except NoMoment as reason:
        raise ModelError(f"{reason} kind='observation' gives limits that need no mean.") from None
    std_errors, (lower, upper) = np.sqrt(np.einsum("ij,ij->i", mean.cov_factor, mean.cov_factor)), mean.span(predictive)
    testable = (lower < 0) & (upper > 0) & (not predictive.fitted.target.prior_names)
    limits = transformed_limits(mean.values, std_errors, lower, upper, alpha)
    return predictive.labelled(estimates_table(None, mean.values, std_errors, alpha, testable, limits), mean.levels)


def _observations(predictive: Predictive, alpha: float) -> pd.DataFrame:
    """The mean, the standard deviation and the quantiles of a new response, allowing for the estimate's error."""
    distribution = predictive.distribution
    limits = (
        _quantiles(predictive, alpha)
        if not distribution.ndim_supp and distribution.graph("logcdf") is not None
        else None
    )
    centre = spread = np.full(int(np.prod(predictive.shape)), np.nan)
    if limits is None:
        draws = _draws_with_error(predictive).reshape(-1, len(centre))
        limits = np.quantile(draws, [alpha / 2, 1 - alpha / 2], axis=0, method="inverted_cdf")
        if distribution.ndim_supp:
            centre, spread = draws.mean(axis=0), draws.std(axis=0)
    try:
        mean = mean_of(predictive)
        if mean.levels is None:
            centre, doubt = mean.values, (mean.cov_factor**2).sum(axis=1)
        else:
            roots = mean.cov_factor.reshape(len(centre), len(mean.levels), -1)
            centre, doubt = expected(predictive).ravel(), ((np.arange(len(mean.levels)) @ roots) ** 2).sum(axis=1)
        if not distribution.ndim_supp:
            spread = np.sqrt(variance(predictive, centre.reshape(predictive.shape)).ravel() + doubt)
    except NoMoment:
        pass  # a moment that does not exist stays NaN, and the limits need none
    return predictive.labelled(estimates_table(None, centre, spread, alpha, False, limits.reshape(2, -1).T))


def _quantiles(predictive: Predictive, alpha: float) -> np.ndarray | None:
    """The limits, or None if the estimate's error is so large that they lie deeper than a CDF can resolve.

    The normal score of a value, ndtri(F(y)), has a delta-method variance v. A new response's score under
    the estimate then has variance 1 + v, which for a normal regression is the textbook interval.
    """
    distribution, z = (
        predictive.distribution,
        critical_value(alpha) * np.array([-1.0, 1.0]).reshape(2, *[1] * len(predictive.shape)),
    )
    values = _quantile(predictive, np.broadcast_to(z, (2, *predictive.shape)))
    for _ in range(2):
        # The score of a count, or of a censoring limit, is taken at the side of its step that faces the middle.
        inner = np.stack([values[0], values[1] - 1 if predictive.discrete else np.nextafter(values[1], -np.inf)])
        inner = np.where(np.isfinite(inner), inner, 0.0)
        heights, cov_factor = delta_method(
            predictive.fitted, predictive.function(distribution.graph("logcdf"), distribution.stack(inner))
        )
        scores = special.ndtri_exp(heights)
        std_errors = np.linalg.norm(cov_factor, axis=1) * np.exp(heights + scores**2 / 2) * np.sqrt(2 * np.pi)
        std_errors = np.where(np.isfinite(scores), std_errors, 0.0).reshape(values.shape)
        if (np.abs(widened := z * np.hypot(1.0, np.nan_to_num(std_errors))) > np.maximum(DEEPEST, np.abs(z))).any():
            return None
        values = _quantile(predictive, widened)
    return np.where(np.isnan(std_errors), np.nan, values)


def _quantile(predictive: Predictive, scores: np.ndarray) -> np.ndarray:
    """The least value whose CDF reaches the normal's at each score."""
    distribution = predictive.distribution
    if not predictive.discrete and distribution.uncensored is None and distribution.graph("icdf") is not None:
        return np.broadcast_to(predictive.evaluate("icdf", special.ndtr(scores)), scores.shape)
    marks, scale = landmarks(predictive)
    start = np.broadcast_to(
        np.where(np.isfinite(marks[1]), marks[1], np.nan_to_num(marks[0], posinf=1.0)), scores.shape
    )
    scale, wanted = np.where(np.isfinite(scale), scale, np.abs(start)), special.log_ndtr(scores)
    found = least_reaching(partial(predictive.evaluate, "logcdf"), wanted, start, scale, predictive.discrete)
    return np.where(np.isnan(marks[1]), np.nan, found)


def _draws_with_error(predictive: Predictive) -> np.ndarray:
    """New responses, each at parameters drawn from the estimate's normal approximation on the unconstrained scale."""
    fitted, random = predictive.fitted, np.random.default_rng(FIXED_SEED)
    if not fitted.converged:
        raise ModelError(f"These limits need a covariance of the estimates. {fitted.findings[0].message}")
    transform, x = fitted.target.transform_at(fitted.unconstrained)
    jacobian = transform.jvp(x, np.eye(transform.size))
    units = np.abs(jacobian).max(axis=0, initial=1e-300)
    cov_factor = np.linalg.lstsq(jacobian / units, fitted.cov_factor)[0] / units[:, None]
    each = SERIES_DRAWS if predictive.distribution.ndim_supp else 1
    noise = random.normal(size=(draws_for(predictive) // (2 * each), cov_factor.shape[1])) @ cov_factor.T
    points = (transform.backward(x + move) for move in (*noise, *-noise))
    return np.concatenate([predictive.distribution.draws(predictive.known_at(theta), each, random) for theta in points])


@np.errstate(all="ignore")
def simulate(fitted: Estimate, n: int, data: Any, random_seed: Any) -> "xr.Dataset":
    import xarray as xr

    count, random = checked_count(n), generator(random_seed)
    found = as_observed(fitted, "simulate") if data is None else on_data(fitted, data, "simulate")
    problem, laws = found[0].problem, {x.response: (x.distribution, x.shape) for x in found}
    draws = [draw_responses(problem, laws, fitted.theta, random) for _ in range(count)]
    first, arrays = "draw_" if "draw" in {*problem.structure.named, *problem.coords} else "draw", {}
    for x in found:
        name, dims = x.response.name, [*problem.dims.get(x.response.name, ()), *[None] * len(x.shape)]
        coords = {first: np.arange(count)}
        coords |= {dims[k] or f"{name}_dim_{k}": np.asarray(axis.to_flat_index()) for k, axis in enumerate(x.axes)}
        arrays[name] = xr.DataArray(np.stack([draw[name] for draw in draws]), coords, list(coords))
    return xr.Dataset(arrays)
