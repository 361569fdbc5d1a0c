"""The members of `Fit` for other data: refits, predictions, simulations and residuals."""

from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from mapfit.errors import ModelError, warn
from mapfit.result.base import Estimates

if TYPE_CHECKING:
    import xarray as xr


class Prediction(Estimates):
    def refit(self, data: Any, *, weights: Any = None, cluster: Any = None) -> Self:
        """The same model, with the same settings, fitted to other data. Nothing is built again.

        Parameters
        ----------
        data : dict or pandas.DataFrame
            New values by name for `pm.Data` and observed variables, or a frame for a `regression` model.
        weights, cluster : array, optional
            For the new rows. The fit's own carry over to values by name that keep the number of rows.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Poisson("y", pm.HalfFlat("rate"), observed=[1, 2, 3])
        ...     fit = mapfit.fit()
        >>> print(fit.refit({"y": [4, 6]}).params["rate"].round(6))
        5.0
        """
        from mapfit.inference import refit

        result = refit.refit(self._estimate, data, weights, cluster)
        for finding in result.findings:
            warn(finding.message)
        return type(self)(result, _progressbar=self._progressbar)

    def predict(self, data: Any = None, kind: str = "mean", alpha: float = 0.05, var_name: Any = None) -> pd.DataFrame:
        """The table of predictions, one row for each element of the response.

        Parameters
        ----------
        data : dict or pandas.DataFrame, optional
            New values by name for `pm.Data`, of any length, or a frame for a `regression` model. By
            default the fitted rows.
        kind : {"mean", "observation"}
            The mean response, with confidence limits that stay inside its range; for a categorical or
            ordered response, the probability of each level. Or a new response, with its standard
            deviation and prediction limits, both of which allow for the error of the estimates.
        alpha : float
        var_name : str, optional
            One of several observed variables. By default all, each under its name.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     x = pm.Data("x", [0.0, 0.0, 1.0, 1.0])
        ...     y = pm.Poisson("y", pm.math.exp(pm.Flat("a") + pm.Flat("b") * x), observed=[1, 3, 7, 9])
        ...     fit = mapfit.fit()
        >>> fit.predict({"x": [0.5]})[["estimate", "lower", "upper"]].round(2)
           estimate  lower  upper
        0       4.0   2.31   6.92
        """
        from mapfit.predict import prediction

        return prediction.predict(self._estimate, data, kind, alpha, var_name)

    def simulate(self, n: int = 1, data: Any = None, random_seed: Any = None) -> "xr.Dataset":
        """`n` new values of each observed variable, at the estimate and with new random effects.

        The result has one variable for each, whose first dimension is ``draw``. `data` is as for `predict`.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Poisson("y", pm.HalfFlat("rate"), observed=[1, 2, 3])
        ...     fit = mapfit.fit()
        >>> fit.simulate(100, random_seed=1)["y"].shape
        (100, 3)
        """
        from mapfit.predict import prediction

        return prediction.simulate(self._estimate, n, data, random_seed)

    def residuals(self, kind: str = "quantile", var_name: Any = None, random_seed: Any = None) -> pd.Series:
        """One residual for each observed value.

        Parameters
        ----------
        kind : {"quantile", "pearson", "response"}
            Quantile residuals are standard normal if the model is right, whatever its distribution; for
            counts and censored values they are randomised. The others are the response less its mean,
            over its standard deviation for ``"pearson"``.
        var_name : str, optional
            One of several observed variables. By default all, each under its name.
        random_seed : int or numpy.random.Generator, optional
            Without one, the randomisation is the same each time.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Normal("y", pm.Flat("mu"), 2, observed=[1.0, 5.0])
        ...     fit = mapfit.fit()
        >>> fit.residuals().round(6).tolist()
        [-1.0, 1.0]
        """
        from mapfit.predict import residuals

        return residuals.residuals(self._estimate, kind, var_name, random_seed)


def marginal_effects(
    fit: Estimates, variables: Any = None, at: Any = None, alpha: float = 0.05, var_name: Any = None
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
    from mapfit.predict import marginal_effects as margins

    if not isinstance(fit, Estimates):
        raise ModelError(f"marginal_effects takes the result of mapfit.fit, not a {type(fit).__name__}.")
    return margins.marginal_effects(fit._estimate, variables, at, alpha, var_name)
