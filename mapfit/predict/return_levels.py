"""Return levels of a fitted extreme value distribution."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from mapfit.distributions.extremes import ExtremeRV, from_reduced, to_reduced
from mapfit.distributions.hazard import HazardRV
from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.model.responses import Response
from mapfit.predict.distribution import distribution_of
from mapfit.predict.predictive import Predictive, uncensored_on_data
from mapfit.predict.row_tables import Tabulate, chosen_rows, crossed, numbers_between, only_response

# The plot runs to this many times the length of the record.
EXTRAPOLATION = 10
# Each point of its curve may cost a profile, and on a logarithmic axis this many look smooth.
RETURN_CURVE_POINTS = 20


@dataclass(frozen=True)
class ReturnLevelCurve:
    """The `table` of a response's levels at `periods`, and the `observed` periods and levels from the largest down."""

    name: str
    periods: np.ndarray
    table: pd.DataFrame
    observed: tuple[np.ndarray, np.ndarray]


def return_level_table(
    fitted: Estimate,
    tabulate: Tabulate,
    periods: Any,
    rate: float,
    data: Any,
    rows: Any,
    method: str,
    var_name: str | None,
) -> pd.DataFrame:
    """The table of the level z with P(Y > z) = 1 / (period * rate), for each chosen row and period.

    For a GEV or a generalised Pareto it is z = mu + sigma (exp(xi r) - 1) / xi, where the reduced variate r has
    that chance of being exceeded (Coles 2001, An Introduction to Statistical Modeling of Extreme Values, chapters 3
    and 4). See `mapfit.return_level`.
    """
    predictive = uncensored_on_data(fitted, _extreme_response(fitted, var_name), data)
    rate = _checked_rate(rate)
    positions, labels = chosen_rows(predictive, rows, is_new=data is not None)
    return _levels(predictive, tabulate, positions, labels, periods, rate, method)


def return_level_curve(
    fitted: Estimate, tabulate: Tabulate, rate: float, data: Any, rows: Any, method: str, var_name: str | None
) -> ReturnLevelCurve:
    """The levels of one row over a range of periods, with each observation moved to its equally rare value there."""
    response = _extreme_response(fitted, var_name)
    predictive = uncensored_on_data(fitted, response, data)
    row, label = chosen_rows(predictive, rows, is_new=data is not None)
    if len(row) != 1:
        raise ModelError(f"The plot is for one row of covariates, and {len(row)} were given.")
    rate = _checked_rate(rate)
    [observed] = predictive.at_estimate(_equally_rare(predictive, row))
    weights = fitted.target.response_weights(response)
    order = np.argsort(-observed)
    order = order[weights[order] > 0]
    # Weibull's plotting positions: the k-th largest of n is exceeded once in (n + 1) / k observations.
    count = weights[order].sum()
    ranks = weights[order].cumsum() - (weights[order] - 1) / 2
    periods = (1 + np.geomspace(1 / count, EXTRAPOLATION * count, RETURN_CURVE_POINTS)) / rate
    table = _levels(predictive, tabulate, row, label, periods, rate, method)
    return ReturnLevelCurve(response.name, periods, table, ((count + 1) / ranks / rate, observed[order]))


def _checked_rate(rate: Any) -> float:
    if np.size(rate) != 1:
        raise ModelError(f"`rate` is one number, of observations in a unit of the periods, and not {rate!r}.")
    return numbers_between(rate, "rate", 0)[0]


def _extreme_response(fitted: Estimate, var_name: str | None) -> Response:
    response = only_response(fitted, var_name, "A return level")
    distribution = distribution_of(response).uncensored
    has_quantiles = not distribution.discrete and distribution.wrapper is None and distribution.icdf is not None
    if not has_quantiles or isinstance(distribution.declared.owner.op, HazardRV):
        raise ModelError(
            "A return level needs a continuous distribution with a quantile function, such as mapfit.GEV, "
            f"mapfit.GenPareto, pm.Gumbel or pm.LogNormal, and that of {response.name!r} is not one."
        )
    return response


def _equally_rare(predictive: Predictive, row: np.ndarray) -> Variable:
    """Each observation as the value that is as likely to be exceeded in the one `row`."""
    distribution, values = predictive.distribution, predictive.response.values
    if isinstance(distribution.declared.owner.op, ExtremeRV):
        reduced, _ = to_reduced(values, *distribution.parameters)
        return from_reduced(reduced, *predictive.parameters_in(row))
    log_cdf = pm.logcdf(distribution.with_parameters(distribution.parameters), values, warn_rvs=False)
    in_row = distribution.with_parameters(predictive.parameters_in(row.repeat(len(values))))
    return pm.icdf(in_row, pt.exp(log_cdf), warn_rvs=False)


def _levels(
    predictive: Predictive,
    tabulate: Tabulate,
    positions: np.ndarray,
    labels: pd.Index | None,
    periods: Any,
    rate: float,
    method: str,
) -> pd.DataFrame:
    positions, periods, index = crossed(positions, labels, numbers_between(periods, "periods", 1 / rate), "period")
    op = predictive.distribution.declared.owner.op
    parameters = predictive.parameters_in(positions)
    if isinstance(op, ExtremeRV):  # whose reduced variate keeps its digits for any period
        level = from_reduced(op.reduced_level(periods * rate), *parameters)
    else:
        level = pm.icdf(predictive.distribution.with_parameters(parameters), 1 - 1 / (periods * rate), warn_rvs=False)
    return tabulate(predictive.fitted, level, method).set_axis(index)
