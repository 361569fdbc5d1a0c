"""Return levels of a fitted extreme value distribution."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from mapfit import report
from mapfit.api.tabulate import tabulator
from mapfit.predict.return_levels import return_level_curve, return_level_table
from mapfit.result import Fit, estimate_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def return_level(
    fit: Fit,
    periods: Any,
    *,
    rate: float = 1.0,
    data: Any = None,
    rows: Any = None,
    alpha: float = 0.05,
    method: str = "profile",
    var_name: str | None = None,
) -> pd.DataFrame:
    """The level that is exceeded once in each period, on average.

    Parameters
    ----------
    fit : Fit
        Of a model whose response is a `GEV`, a `GenPareto`, or any other continuous distribution that has a
        quantile function, such as `pm.Gumbel`.
    periods : float or array_like
        Return periods.
    rate : float
        How many observations there are in one unit of `periods`: 12 for monthly maxima and periods in
        years, or for a `GenPareto` the mean number of exceedances a year. It is taken as known. By default
        periods are counted in observations.
    data, rows : optional
        Where the parameters depend on covariates: new data as for `Fit.predict`, or the positions of
        fitted rows. The table then has a level for each row and period.
    alpha, method
        As for `Fit.derived`. The likelihood of a high level is far from symmetric, hence the default.
    var_name : str, optional
        The observed variable, if the model has several.

    Returns
    -------
    pandas.DataFrame
        With the columns of every table of estimates.

    Examples
    --------
    >>> import mapfit, scipy.stats
    >>> maxima = scipy.stats.gumbel_r(10, 2).ppf([(i + 0.5) / 50 for i in range(50)])
    >>> fit = mapfit.fit(mapfit.regression("y ~ 1", {"y": maxima}, "gev"))
    >>> mapfit.return_level(fit, 100)[["estimate", "lower", "upper"]].round().to_numpy()
    array([[19., 16., 27.]])
    """
    tabulate = tabulator(fit, "return_level", alpha)
    fitted = estimate_of(fit, "return_level")
    return return_level_table(fitted, tabulate, periods, rate, data, rows, method, var_name)


def plot_return_level(
    fit: Fit,
    *,
    rate: float = 1.0,
    data: Any = None,
    rows: Any = None,
    alpha: float = 0.05,
    method: str = "profile",
    var_name: str | None = None,
    ax: Any = None,
) -> "Figure":
    """Plot the return level against the period, with its band and the data.

    The arguments are those of `return_level`, for a single row. With covariates, each observation is
    moved to the value that is equally rare in that row.

    Examples
    --------
    >>> import mapfit, scipy.stats
    >>> from matplotlib.figure import Figure
    >>> maxima = scipy.stats.gumbel_r(10, 2).ppf([(i + 0.5) / 50 for i in range(50)])
    >>> fit = mapfit.fit(mapfit.regression("y ~ 1", {"y": maxima}, "gev"))
    >>> mapfit.plot_return_level(fit, method="wald", ax=Figure().subplots()).axes[0].get_xlabel()
    'return period'
    """
    fitted = estimate_of(fit, "plot_return_level")
    curve = return_level_curve(fitted, tabulator(fit, "return_level", alpha), rate, data, rows, method, var_name)
    return report.curves.draw_return_levels(curve.periods, curve.table, curve.observed, curve.name, alpha, ax)
