"""`marginal_effects`: how the mean response changes with each predictor."""

from typing import Any

import pandas as pd

from mapfit.predict import marginal_effects as effects
from mapfit.result import Fit, estimate_of


def marginal_effects(
    fit: Fit, variables: Any = None, at: Any = None, alpha: float = 0.05, var_name: Any = None
) -> pd.DataFrame:
    """How the mean response changes with each predictor, averaged over the rows, with delta-method errors.

    The effect of a number is a slope, through every term that it enters. That of a dummy or a category
    is the difference from its first level.

    Parameters
    ----------
    fit : Fit
    variables : str or list of str, optional
        Columns of a `regression` model's frame, or else `pm.Data` by name or by label, as in ``"X[age]"``.
        By default all that vary.
    at : dict or "mean", optional
        Values at which to hold some predictors, in every row. Lists give each combination. ``"mean"``
        holds every number at its mean, and still averages over dummies and categories.
    alpha : float
    var_name : str, optional
        One of several observed variables.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model():
    ...     treated = pm.Data("treated", [0, 1])
    ...     y = pm.Binomial("y", n=20, logit_p=pm.Flat("a") + pm.Flat("b") * treated, observed=[8, 14])
    ...     fit = mapfit.fit()
    >>> marginal_effects(fit)[["estimate", "std_error"]].round(3).to_numpy().tolist()
    [[6.0, 3.0]]
    """
    return effects.average_effects(estimate_of(fit, "marginal_effects"), variables, at, alpha, var_name)
