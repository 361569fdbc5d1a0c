"""Tables of the discrete variables that a fit summed out, given the data and the estimate."""

import numpy as np
import pandas as pd
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError, name_of, unknown_name
from mapfit.estimate.estimate import Estimate
from mapfit.inference.wald import estimates_table
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.discrete import DiscreteGivenData
from mapfit.marginal.effect_draws import effect_draws
from mapfit.model.layout import labels_of


def _distributions(fitted: Estimate) -> dict[str, pd.DataFrame]:
    """By name, a row for each element and a column for each value. Random effects are averaged over."""
    problem, density = fitted.target.problem, fitted.target.full
    given = DiscreteGivenData(problem)
    thetas = effect_draws(density, fitted.theta) if isinstance(density, MarginalDensity) else fitted.theta
    frames = {}
    for name, (values, table) in given.probabilities(thetas).items():
        labels = labels_of(name, given.summation.shapes[name], problem.dims.get(name, ()), problem.coords)
        frames[name] = pd.DataFrame(table, labels, values)
    return frames


def class_probabilities(fitted: Estimate, name: str | Variable) -> pd.DataFrame:
    """The conditional probability of each value of a summed-out variable, with a row for each of its elements."""
    summed = fitted.target.problem.summed
    wanted = name_of(name)
    if not summed:
        raise ModelError("This fit summed out no discrete variable, so it has no class probabilities.")
    if wanted not in summed:
        raise unknown_name(wanted, summed, "class_probabilities, which takes a discrete variable that was summed out")
    fitted.require_maximum("class_probabilities")
    return _distributions(fitted)[wanted]


def discrete_tables(fitted: Estimate, alpha: float) -> dict[str, pd.DataFrame]:
    """By name, each element's conditional mode and standard deviation, with equal-tailed limits."""
    if not fitted.target.problem.summed:
        return {}
    tables = {}
    for name, frame in _distributions(fitted).items():
        values, shares = frame.columns.to_numpy(float), frame.to_numpy()
        spreads = np.sqrt((shares * (values - (shares @ values)[:, None]) ** 2).sum(axis=1))
        modes = values[shares.argmax(axis=1)]
        cumulative = shares.cumsum(axis=1)
        limits = np.column_stack([values[(cumulative >= level).argmax(axis=1)] for level in (alpha / 2, 1 - alpha / 2)])
        tables[name] = estimates_table(list(frame.index), modes, spreads, alpha, testable=False, limits=limits)
    return tables
