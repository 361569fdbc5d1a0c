"""Survival curves and quantiles of a fitted time to an event."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import scipy
from pytensor.tensor import TensorVariable

from mapfit.distributions.censoring import reported
from mapfit.distributions.empirical import StepFunction, kaplan_meier, turnbull
from mapfit.distributions.hazard import HazardRV
from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.inference.wald import estimates_table
from mapfit.model.responses import Response
from mapfit.predict.distribution import distribution_of
from mapfit.predict.predictive import Predictive, uncensored_on_data
from mapfit.predict.row_tables import (
    Tabulate,
    chosen_rows,
    crossed,
    numbers_between,
    only_response,
    rows_are_alike,
    rows_by_group,
)

# A plotted curve looks smooth with this many points.
SURVIVAL_CURVE_POINTS = 60
# A mean curve over this many evenly spaced rows is within the width of a line of the mean over all.
AVERAGED_ROWS = 2000
# From a quantile's estimate one Newton step has the right gradient. This many follow it to the ends of its interval.
NEWTON_STEPS = 4
# A limit of an infinite quantile is sought within this factor of the last time seen, and to this share of itself.
TIME_RANGE = 1e4
TIME_RTOL = 1e-8

_PURPOSE = "A survival curve"


@dataclass(frozen=True)
class SurvivalCurves:
    """One group's fitted curve with its limits, and its nonparametric estimate up to its last time."""

    label: str
    times: np.ndarray
    table: pd.DataFrame
    estimator: str
    steps: StepFunction
    last_time: float


def survival_table(
    fitted: Estimate, tabulate: Tabulate, times: Any, data: Any, rows: Any, method: str, var_name: str | None
) -> pd.DataFrame:
    """The table of S(t) = P(T > t), for each chosen row and time. See `mapfit.survival_curve`."""
    predictive = uncensored_on_data(fitted, only_response(fitted, var_name, _PURPOSE), data)
    positions, labels = chosen_rows(predictive, rows, is_new=data is not None)
    positions, times, index = crossed(positions, labels, numbers_between(times, "times", -np.inf), "time")

    def log_survival(kept: np.ndarray) -> TensorVariable:
        return _log_survival(predictive, positions[kept], times[kept])

    return _probabilities(predictive, tabulate, log_survival, len(times), method).set_axis(index)


def quantile_table(
    fitted: Estimate, tabulate: Tabulate, q: Any, data: Any, rows: Any, method: str, var_name: str | None
) -> pd.DataFrame:
    """The table of the time t with S(t) = 1 - q, for each chosen row and q. See `mapfit.survival_quantile`."""
    predictive = uncensored_on_data(fitted, only_response(fitted, var_name, _PURPOSE), data)
    positions, labels = chosen_rows(predictive, rows, is_new=data is not None)
    positions, q, index = crossed(positions, labels, numbers_between(q, "q", 0, 1), "q")
    distribution = predictive.distribution
    op = distribution.declared.owner.op
    if isinstance(op, HazardRV):
        cumulative = -np.log1p(-q)
        by_bisection = op.hazard.inverse(None, pt.as_tensor(cumulative), predictive.parameters_in(positions))
        [times] = predictive.at_estimate(by_bisection)
        kept = np.isfinite(times)
        steps = 1 if method in ("wald", "transformed") else NEWTON_STEPS
        quantile = op.hazard.inverse_near(
            times[kept], cumulative[kept], predictive.parameters_in(positions[kept]), steps
        )
    else:
        try:
            quantile = pm.icdf(distribution.with_parameters(predictive.parameters_in(positions)), pt.as_tensor(q))
        except NotImplementedError:
            raise ModelError(f"PyMC has no quantile function for the distribution of {distribution.name!r}.") from None
        [times] = predictive.at_estimate(quantile)
        kept = np.ones(len(q), bool)
    table = _constant_table(times, np.nan)
    if kept.any():
        if method == "transformed" and (times > 0).all():
            found = _mapped(tabulate(predictive.fitted, pt.log(quantile), "wald"), np.exp, np.exp)
        else:
            found = tabulate(predictive.fitted, quantile, "wald" if method == "transformed" else method)
        table.loc[kept] = found.to_numpy()
    for k in np.flatnonzero(np.isposinf(times) & ~kept):
        table.loc[k, ["lower", "upper"]] = _earliest_time(predictive, tabulate, positions[k], q[k], method), np.inf
    return table.set_axis(index)


def _earliest_time(predictive: Predictive, tabulate: Tabulate, row: int, q: float, method: str) -> float:
    """The lower limit of a quantile that the fitted curve never reaches: where the curve's own falls to 1 - q."""

    @cache
    def excess(log_time: float) -> float:
        def log_survival(_: np.ndarray) -> TensorVariable:
            return _log_survival(predictive, np.array([row]), np.exp([log_time]))

        return _probabilities(predictive, tabulate, log_survival, 1, method)["lower"].iloc[0] - (1 - q)

    last_seen = np.log(np.nanmax(predictive.response.values))
    early, late = last_seen - np.log(TIME_RANGE), last_seen + np.log(TIME_RANGE)
    if excess(late) > 0:
        return np.inf
    if not excess(early) > 0 >= excess(late):
        return np.nan  # the curve has no limits, for a reason that the fit has given
    bracket = (early, last_seen) if excess(last_seen) < 0 else (last_seen, late)
    return float(np.exp(scipy.optimize.brentq(excess, *bracket, xtol=TIME_RTOL)))


def survival_by_group(
    fitted: Estimate, tabulate: Tabulate, by: Any, method: str, var_name: str | None
) -> tuple[list[SurvivalCurves], str]:
    """Each group's mean fitted curve beside its nonparametric one, and the response's name."""
    response = only_response(fitted, var_name, _PURPOSE)
    predictive = uncensored_on_data(fitted, response)
    alike = rows_are_alike(predictive)
    lower, upper, entry = observed_intervals(predictive, response)
    weights = fitted.target.response_weights(response) * (upper > entry)
    ends = np.concatenate([lower, upper])
    ends = ends[np.isfinite(ends)]
    curves = []
    for label, members in rows_by_group(response.problem, by, weights > 0).items():
        # Nobody is at risk before the first entry, so both curves are of those who have lasted until then.
        first_entry = entry[members].min()
        times = np.linspace(first_entry if first_entry > 0 else min(ends.min(), 0), ends.max(), SURVIVAL_CURVE_POINTS)
        sample = members[:1] if alike else members[:: 1 + len(members) // AVERAGED_ROWS]
        log_survival = partial(_log_mean_survival, predictive, sample, weights[sample], times)
        table = _probabilities(predictive, tabulate, log_survival, len(times), method)
        low, high, start, weight = (x[members] for x in (lower, upper, entry, weights))
        if ((low == high) | np.isinf(high)).all():
            estimator = "Kaplan-Meier"
            steps = kaplan_meier(low, low == high, start, weight)
        else:
            estimator, steps = "Turnbull", turnbull(low, high, start, weight)
        curves.append(SurvivalCurves(label, times, table, estimator, steps, np.where(np.isinf(high), low, high).max()))
    return curves, response.name


def _log_survival(predictive: Predictive, rows: np.ndarray, times: np.ndarray) -> TensorVariable:
    """The log probability that each row outlasts its time, counted from time 0 and not from entry."""
    op = predictive.distribution.declared.owner.op
    parameters = predictive.parameters_in(rows)
    if isinstance(op, HazardRV):
        return -op.hazard.since(None, times, parameters)
    return pm.logccdf(predictive.distribution.with_parameters(parameters), pt.as_tensor(times))


def _log_mean_survival(
    predictive: Predictive, rows: np.ndarray, weights: np.ndarray, times: np.ndarray, kept: np.ndarray
) -> TensorVariable:
    """log(sum_i w_i S_i(t) / sum_i w_i) at the times that the mask `kept` picks, accurate where S is near 1.

    If the first of all the `times` is above 0, each S_i is conditional on outlasting it.
    """
    tiled = np.tile(rows, kept.sum())
    each = _log_survival(predictive, tiled, np.repeat(times[kept], len(rows)))
    if times[0] > 0:
        each = each - _log_survival(predictive, tiled, np.full(len(tiled), times[0]))
    return pt.log1p(pt.expm1(each).reshape((kept.sum(), len(rows))) @ (weights / weights.sum()))


def _probabilities(
    predictive: Predictive,
    tabulate: Tabulate,
    log_survival: Callable[[np.ndarray], TensorVariable],
    count: int,
    method: str,
) -> pd.DataFrame:
    """The table for `count` probabilities. `log_survival` gives the graph of those that a mask keeps.

    ``"transformed"`` limits are Wald's for x = -log(-log S), carried back through S = exp(-exp(-x)).
    """
    try:
        [values] = predictive.at_estimate(log_survival(np.ones(count, bool)))
    except NotImplementedError:
        raise ModelError("PyMC has no distribution function for this response.") from None
    table = _constant_table(np.exp(values), 0.0)
    kept = np.isfinite(values) & (values < 0)
    if not kept.any():
        return table
    if method == "transformed":
        on_scale = tabulate(predictive.fitted, -pt.log(-log_survival(kept)), "wald")
        found = _mapped(on_scale, lambda x: np.exp(-np.exp(-x)), lambda x: np.exp(-x - np.exp(-x)))
    else:
        found = tabulate(predictive.fitted, pt.exp(log_survival(kept)), method)
    table.loc[kept] = found.to_numpy()
    return table


def _constant_table(values: np.ndarray, std_error: float) -> pd.DataFrame:
    """A table of values that do not vary with the parameters, with a standard error of 0 or NaN."""
    limits = np.column_stack([values + std_error] * 2)
    return estimates_table(None, values, np.full(len(values), std_error), 0.05, False, limits)


@np.errstate(all="ignore")
def _mapped(table: pd.DataFrame, function: Callable, derivative: Callable) -> pd.DataFrame:
    """A table of estimates carried through an increasing function, with delta-method errors."""
    mapped = {name: function(table[name]) for name in ("estimate", "lower", "upper")}
    return table.assign(std_error=table.std_error * derivative(table.estimate), **mapped)


def observed_intervals(predictive: Predictive, response: Response) -> list[np.ndarray]:
    """For each row, the ends of the interval that holds its time, and its entry."""
    wrapper = distribution_of(response).wrapper
    time = pt.as_tensor(response.values)
    lower = upper = time
    if wrapper is not None and wrapper.kind == "interval":
        censored = pt.eq(time, reported(wrapper.lower, wrapper.upper))
        lower = pt.switch(censored, wrapper.lower, time)
        upper = pt.switch(censored, wrapper.upper, time)
    elif wrapper is not None and wrapper.kind == "censored":
        lower = pt.switch(time <= wrapper.lower, -np.inf, time)
        upper = pt.switch(time >= wrapper.upper, np.inf, time)
    node = predictive.distribution.declared.owner
    entry = node.op.split(node.inputs)[0] if isinstance(node.op, HazardRV) else None
    late = distribution_of(response).uncensored.wrapper
    if entry is None:
        entry = late.lower if late is not None and late.kind == "entry" else pt.constant(-np.inf)
    return list(np.broadcast_arrays(*predictive.at_estimate(lower, upper, entry)))
