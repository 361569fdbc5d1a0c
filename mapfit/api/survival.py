"""Survival curves and quantiles of a fitted time to an event."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from mapfit import report
from mapfit.api.tabulate import tabulator
from mapfit.predict.survival import quantile_table, survival_by_group, survival_table
from mapfit.result import Fit, estimate_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
    fitted = estimate_of(fit, "survival_curve")
    return survival_table(fitted, tabulator(fit, "survival", alpha), times, data, rows, method, var_name)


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

    It is infinite if the fitted curve never falls that far, and its lower limit is then where the curve's lower limit
    does. ``"transformed"`` forms Wald limits for the log of the time. The other arguments are those of
    `survival_curve`.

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
    fitted = estimate_of(fit, "survival_quantile")
    return quantile_table(fitted, tabulator(fit, "survival", alpha), q, data, rows, method, var_name)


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
    estimate takes the place of Kaplan-Meier. With late entry both start at the group's first entry.
    The arguments not listed here are those of `survival_curve`.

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
    'survival'
    """
    fitted = estimate_of(fit, "plot_survival")
    curves, name = survival_by_group(fitted, tabulator(fit, "survival", alpha), by, method, var_name)
    return report.curves.draw_survival(curves, name, alpha, ax)
