"""Return levels of a fitted extreme value distribution."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mapfit.distributions.extremes import GEVRV, ExtremeRV, from_reduced, to_reduced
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

# The plot runs to this many times the length of the record, and has this many points on its curve.
EXTRAPOLATION, CURVE_POINTS = 10, 20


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
        Of a model whose response is a `GEV` or a `GenPareto`.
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
    latent, [rate] = latent_of(fit._estimate, _extreme(fit, var_name), data), numbers(rate, "rate", 0)[:1]
    return _levels(fit, latent, chosen_rows(latent, data, rows), periods, rate, alpha, method)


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
    'Return period'
    """
    from mapfit.report.curves import draw_return_levels

    response = _extreme(fit, var_name)
    latent = latent_of(fit._estimate, response, data)
    fitted = latent if data is None else latent_of(fit._estimate, response)
    if len(row := chosen_rows(latent, data, rows)) != 1:
        raise ModelError(f"The plot is for one row of covariates, and {len(row)} were given.")
    reduced, _ = to_reduced(response.values, *fitted.parameters)
    [observed] = evaluate(fit._estimate, from_reduced(reduced, *latent.at(row)))
    weights = weights_of(fit._estimate, response)
    order = np.argsort(-observed)
    order = order[weights[order] > 0]
    # Weibull's plotting positions: the k-th largest of n is exceeded once in (n + 1) / k observations.
    count, [rate] = weights[order].sum(), numbers(rate, "rate", 0)[:1]
    empirical = (count + 1) / (weights[order].cumsum() - (weights[order] - 1) / 2) / rate
    periods = (1 + np.geomspace(1 / count, EXTRAPOLATION * count, CURVE_POINTS)) / rate
    table = _levels(fit, latent, row, periods, rate, alpha, method)
    return draw_return_levels(periods, table, (empirical, observed[order]), latent.name, alpha, ax)


def _levels(
    fit: Fit, latent: Latent, rows: np.ndarray, periods: Any, rate: float, alpha: float, method: str
) -> pd.DataFrame:
    chosen, periods, index = latent.crossed(rows, numbers(periods, "periods", 1 / rate), "period")
    level = from_reduced(_reduced(latent, periods * rate), *latent.at(chosen))
    table = fit.derived({"return_level": level}, alpha=alpha, method=method)
    return table.set_axis(index).assign(z=np.nan, p_value=np.nan)


def _extreme(fit: Fit, var_name: str | None) -> Response:
    response = response_of(fit._estimate, var_name, "A return level")
    if not isinstance(uncensored(distribution_of(response).declared).owner.op, ExtremeRV):
        raise ModelError(f"A return level needs a mapfit.GEV or mapfit.GenPareto, and {response.name!r} is neither.")
    return response


def _reduced(latent: Latent, observations: np.ndarray) -> np.ndarray:
    """The reduced variate that is exceeded once in so many observations."""
    return -np.log(-np.log1p(-1 / observations)) if isinstance(latent.op, GEVRV) else np.log(observations)
