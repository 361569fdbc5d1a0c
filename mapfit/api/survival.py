"""Survival curves and quantiles of a fitted time to an event."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV

from mapfit import columns
from mapfit.distributions.censoring import WindowedRV, reported
from mapfit.distributions.empirical import kaplan_meier, turnbull
from mapfit.distributions.hazard import HazardRV
from mapfit.errors import ModelError
from mapfit.model.responses import Response
from mapfit.predict.distribution import distribution_of
from mapfit.predict.latent import (
    Latent,
    chosen_rows,
    evaluate,
    latent_of,
    numbers,
    response_of,
    uncensored,
    weights_of,
)
from mapfit.result import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVE_POINTS = 60
# A mean curve over this many evenly spaced rows is within the width of a line of the mean over all.
AVERAGED_ROWS = 2000
MOST_GROUPS = 10
# From a quantile's estimate, one Newton step has the right slope. This many follow it to the ends of its interval.
NEWTON_STEPS = 4


def survival_curve(
    fit: Fit,
    times: Any,
    *,
    data: Any = None,
    rows: Any = None,
    alpha: float = 0.05,
    method: str = "transformed",
    var_name: str | None = None,
) -> pd.DataFrame:
    """The probability of outlasting each time, counted from time 0.

    Parameters
    ----------
    fit : Fit
        Of a `Survival` model, of a `regression`, or of any response with a distribution function, which
        may be wrapped in `pm.Censored`.
    times : float or array_like
    data, rows : optional
        Where the parameters depend on covariates: new data as for `Fit.predict`, or the positions of
        fitted rows. The table then has a probability for each row and time.
    alpha : float
        The limits have coverage ``1 - alpha``.
    method : str
        ``"transformed"`` forms Wald limits for the log of the cumulative hazard, so that they stay between
        0 and 1. The methods of `Fit.derived`, such as ``"profile"``, work too.
    var_name : str, optional
        The observed variable, if the model has several.

    Returns
    -------
    pandas.DataFrame
        With the columns of every table of estimates.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model():
    ...     rate = pm.HalfFlat("rate")
    ...     time = mapfit.Survival("time", lambda t: rate * t, event=[1, 1, 1, 0], observed=[2, 3, 5, 10])
    ...     fit = mapfit.fit()
    >>> mapfit.survival_curve(fit, 5)[["estimate", "lower", "upper"]].round(3).to_numpy()
    array([[0.472, 0.098, 0.785]])
    """
    latent = _latent(fit, var_name, data)
    chosen, times, index = latent.crossed(chosen_rows(latent, data, rows), numbers(times, "times", -np.inf), "time")
    return _survival(
        fit, lambda kept: latent.log_survival(chosen[kept], times[kept]), len(times), alpha, method
    ).set_axis(index)


def survival_quantile(
    fit: Fit,
    q: Any = 0.5,
    *,
    data: Any = None,
    rows: Any = None,
    alpha: float = 0.05,
    method: str = "transformed",
    var_name: str | None = None,
) -> pd.DataFrame:
    """The time by which a share `q` has had the event: by default, the median.

    It is infinite, with no limits, if the fitted curve never falls that far. ``"transformed"`` forms Wald
    limits for the log of the time. The other arguments are those of `survival_curve`.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model():
    ...     rate = pm.HalfFlat("rate")
    ...     time = mapfit.Survival("time", lambda t: rate * t, event=[1, 1, 1, 0], observed=[2, 3, 5, 10])
    ...     fit = mapfit.fit()
    >>> mapfit.survival_quantile(fit)[["estimate", "lower", "upper"]].round(2).to_numpy()
    array([[ 4.62,  1.49, 14.33]])
    """
    latent = _latent(fit, var_name, data)
    chosen, q, index = latent.crossed(chosen_rows(latent, data, rows), numbers(q, "q", 0, 1), "q")
    if isinstance(latent.op, HazardRV):
        hazard, target = latent.op.hazard, -np.log1p(-q)
        [times] = evaluate(fit._estimate, hazard.inverse(None, pt.as_tensor(target), latent.at(chosen)))
        kept = np.isfinite(times)
        steps = 1 if method in ("wald", "transformed") else NEWTON_STEPS
        quantile = hazard.inverse_near(times[kept], target[kept], latent.at(chosen[kept]), steps)
    else:
        try:
            quantile = pm.icdf(latent.variable(chosen), pt.as_tensor(q))
        except NotImplementedError:
            raise ModelError(f"PyMC has no quantile function for the distribution of {latent.name!r}.") from None
        [times], kept = evaluate(fit._estimate, quantile), np.ones(len(q), bool)
    table = _certain(times, np.nan)
    if kept.any() and method == "transformed" and (times > 0).all():
        table.loc[kept] = _through(fit, pt.log(quantile), np.exp, np.exp, alpha).to_numpy()
    elif kept.any():
        table.loc[kept] = _derived(fit, quantile, alpha, "wald" if method == "transformed" else method).to_numpy()
    return table.set_axis(index)


def plot_survival(
    fit: Fit,
    by: Any = None,
    *,
    alpha: float = 0.05,
    method: str = "transformed",
    var_name: str | None = None,
    ax: Any = None,
) -> "Figure":
    """Plot the fitted survival curve and its band against the Kaplan-Meier estimate.

    With covariates the curve is the mean of the rows' curves. With left or interval censoring, Turnbull's
    estimate takes the place of Kaplan-Meier. The arguments not listed here are those of `survival_curve`.

    Parameters
    ----------
    by : str or array_like, optional
        A group for each row, or for a `regression` the name of a column. Each group gets its own curves.
    ax : matplotlib.axes.Axes, optional

    Examples
    --------
    >>> import mapfit
    >>> from matplotlib.figure import Figure
    >>> data = {"time": [2, 3, 5, 8, 10], "died": [1, 1, 0, 1, 0]}
    >>> fit = mapfit.fit(mapfit.regression("time ~ 1", data, "weibull", event="died"))
    >>> mapfit.plot_survival(fit, ax=Figure().subplots()).axes[0].get_ylabel()
    'Survival'
    """
    from mapfit.report.curves import SurvivalCurves, draw_survival

    response = response_of(fit._estimate, var_name, "A survival curve")
    latent, problem = latent_of(fit._estimate, response), response.problem
    lower, upper, entry = _intervals(fit, response)
    weights = weights_of(fit._estimate, response) * (upper > entry)
    ends = np.concatenate([lower, upper])
    times = np.linspace(min(ends[np.isfinite(ends)].min(), 0), ends[np.isfinite(ends)].max(), CURVE_POINTS)
    curves = []
    for label, members in _groups(problem.specification, by, weights > 0).items():
        sample = members[:1] if latent.labels is None else members[:: 1 + len(members) // AVERAGED_ROWS]
        table = _survival(fit, _mean_curve(latent, sample, weights[sample], times), len(times), alpha, method)
        low, high, start, weight = (x[members] for x in (lower, upper, entry, weights))
        if ((low == high) | np.isinf(high)).all():
            name, steps = "Kaplan-Meier", kaplan_meier(low, low == high, start, weight)
        else:
            name, steps = "Turnbull", turnbull(low, high, start, weight)
        curves.append(SurvivalCurves(label, times, table, name, steps, np.where(np.isinf(high), low, high).max()))
    return draw_survival(curves, latent.name, alpha, ax)


def _latent(fit: Fit, var_name: str | None, data: Any) -> Latent:
    return latent_of(fit._estimate, response_of(fit._estimate, var_name, "A survival curve"), data)


def _derived(fit: Fit, graph: Any, alpha: float, method: str) -> pd.DataFrame:
    return fit.derived({"survival": graph}, alpha=alpha, method=method).assign(z=np.nan, p_value=np.nan)


def _certain(values: np.ndarray, error: float) -> pd.DataFrame:
    """A table of values that do not vary with the parameters."""
    table = {"estimate": values, "std_error": error, "z": np.nan, "p_value": np.nan}
    return pd.DataFrame(table | dict.fromkeys(("lower", "upper"), values + error))


@np.errstate(all="ignore")
def _through(fit: Fit, graph: Any, back: Callable, slope: Callable, alpha: float) -> pd.DataFrame:
    """Wald limits for a graph, carried through an increasing function."""
    table = _derived(fit, graph, alpha, "wald")
    mapped = {name: back(table[name]) for name in ("estimate", "lower", "upper")}
    return table.assign(std_error=table.std_error * slope(table.estimate), **mapped)


def _survival(fit: Fit, log_survival: Callable, count: int, alpha: float, method: str) -> pd.DataFrame:
    """The table for `count` probabilities. `log_survival` gives the graph of those that a mask keeps."""
    try:
        [values] = evaluate(fit._estimate, log_survival(np.ones(count, bool)))
    except NotImplementedError:
        raise ModelError("PyMC has no distribution function for this response.") from None
    table, kept = _certain(np.exp(values), 0.0), np.isfinite(values) & (values < 0)
    if kept.any() and method == "transformed":
        back, slope = (lambda x: np.exp(-np.exp(-x))), (lambda x: np.exp(-x - np.exp(-x)))
        table.loc[kept] = _through(fit, -pt.log(-log_survival(kept)), back, slope, alpha).to_numpy()
    elif kept.any():
        table.loc[kept] = _derived(fit, pt.exp(log_survival(kept)), alpha, method).to_numpy()
    return table


def _mean_curve(latent: Latent, rows: np.ndarray, weights: np.ndarray, times: np.ndarray) -> Callable:
    def log_survival(kept: np.ndarray) -> Any:
        each = latent.log_survival(np.tile(rows, kept.sum()), np.repeat(times[kept], len(rows)))
        return pt.log1p(pt.expm1(each).reshape((kept.sum(), len(rows))) @ (weights / weights.sum()))

    return log_survival


def _intervals(fit: Fit, response: Response) -> list[np.ndarray]:
    """For each row, the ends of the interval that holds its time, and its entry."""
    node, time = distribution_of(response).declared.owner, pt.as_tensor(response.values)
    lower = upper = time
    if isinstance(node.op, WindowedRV):
        start, end = (*node.inputs[1:], np.inf)[:2]
        censored = pt.eq(time, reported(start, end))
        lower, upper = pt.switch(censored, start, time), pt.switch(censored, end, time)
    elif isinstance(node.op, CensoredRV):
        lower, upper = pt.switch(time <= node.inputs[1], -np.inf, time), pt.switch(time >= node.inputs[2], np.inf, time)
    latent = uncensored(distribution_of(response).declared).owner
    entry = latent.op.split(latent.inputs)[0] if isinstance(latent.op, HazardRV) else None
    return list(np.broadcast_arrays(*evaluate(fit._estimate, lower, upper, -np.inf if entry is None else entry)))


def _groups(specification: Any, by: Any, used: np.ndarray) -> dict[str, np.ndarray]:
    """The positions of the used rows in each group."""
    if by is None:
        return {"": np.flatnonzero(used)}
    if specification is not None:
        values = specification.data.series("by", by)
    elif np.shape(by) == used.shape:
        values = columns.plain(pd.Series(by))
    else:
        raise ModelError(f"`by` needs a group for each of the {len(used)} rows, not shape {np.shape(by)}.")
    codes, levels = pd.factorize(values, sort=True)
    if len(levels) > MOST_GROUPS:
        raise ModelError(
            f"`by` has {len(levels)} groups, and a plot has room for {MOST_GROUPS}. Merge some with pd.qcut."
        )
    prefix = f"{by} = " if isinstance(by, str) else ""
    groups = {f"{prefix}{level}": np.flatnonzero(used & (codes == code)) for code, level in enumerate(levels)}
    return {label: members for label, members in groups.items() if len(members)}
