"""`load`, and the result that it gives: a fit's numbers without its model."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import xarray as xr

from mapfit.errors import Finding, ModelError, names_of
from mapfit.report.fit_summary import summarize
from mapfit.report.record import Record
from mapfit.report.storage import read_record, read_tree
from mapfit.report.summary import Summary
from mapfit.result import Fit


class _NoModelError(ModelError, AttributeError):
    """A member of `Fit` that a stored result lacks. It is an AttributeError too, so that ``hasattr`` works."""


def _no_model(what: str) -> _NoModelError:
    return _NoModelError(f"A stored result has no model, so it has no {what}. Fit the model again for that.")


class StoredFit:
    """The result of `mapfit.load`. Its members are those of `Fit` that need no model, and mean the same."""

    def __init__(self, tree: xr.DataTree) -> None:
        self._tree = tree
        self._record = read_record(tree["fit"].to_dataset())

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The table of estimates, with Wald limits."""
        return self._record.parameters.table(alpha)

    @property
    def params(self) -> pd.Series:
        """The estimates by label."""
        return self.to_frame()["estimate"]

    @property
    def bse(self) -> pd.Series:
        """Standard errors."""
        return self.to_frame()["std_error"]

    @property
    def tvalues(self) -> pd.Series:
        """Wald's z."""
        return self.to_frame()["z"]

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for `tvalues`."""
        return self.to_frame()["p_value"]

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the estimates, labelled on both axes."""
        labels = self._record.parameters.label
        return pd.DataFrame(self._tree["fit"]["covariance"].to_numpy(), labels.view(), labels.view(), copy=True)

    def conf_int(self, alpha: float = 0.05, method: str = "wald", params: Any = None) -> pd.DataFrame:
        """Wald limits for the variables or labels in `params`, or for all. Other methods need the model."""
        if method != "wald":
            raise _no_model(f"limits by method={method!r}")
        limits = self.to_frame(alpha)[["lower", "upper"]]
        if params is None:
            return limits
        return limits.iloc[[i for name in names_of(params) for i in self._record.parameters.find(name, "params=")]]

    @property
    def random_effects(self) -> pd.DataFrame:
        """The effects' conditional modes, with their standard errors given the estimated parameters."""
        if "random_effects" not in self._tree.children:
            raise ModelError("This stored result records no random effects.")
        columns = list(self.to_frame().columns)
        table = self._tree["random_effects"].to_dataset().to_dataframe().rename_axis(None)
        return table[[name for name in columns if name in table]]

    @property
    def statistics(self) -> pd.Series:
        """``llf, aic, bic, nobs, n_params`` and ``df_resid``, and any that a formula added."""
        return pd.Series(self._record.statistics, dtype=float)

    @property
    def llf(self) -> float:
        """The log-likelihood."""
        return self._record.statistics["llf"]

    @property
    def aic(self) -> float:
        """Akaike's criterion."""
        return self._record.statistics["aic"]

    @property
    def bic(self) -> float:
        """Schwarz's criterion."""
        return self._record.statistics["bic"]

    @property
    def nobs(self) -> float:
        """The number of rows used, each counted by its weight."""
        return self._record.statistics["nobs"]

    @property
    def n_params(self) -> int:
        """The number of free dimensions."""
        return int(self._record.statistics["n_params"])

    @property
    def converged(self) -> bool:
        """Whether a finite maximum was reached."""
        return self._record.converged

    @property
    def diagnostics(self) -> tuple[Finding, ...]:
        """The reasons to doubt the fit. Empty if it was sound."""
        return self._record.findings

    @property
    def idata(self) -> xr.DataTree:
        """A copy of all that was stored, with any draws."""
        return self._tree.copy(deep=True)

    def summary(self, var_names: str | Sequence[str] | None = None, alpha: float = 0.05) -> Summary:
        """The fit's summary. `var_names` may name variables and labels."""
        return summarize(self._record, var_names, alpha)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(Fit, name):
            raise _no_model(name)
        raise AttributeError(f"A stored result has no attribute {name!r}.")


def contents_of(stored: StoredFit) -> tuple[Record, np.ndarray | None]:
    """The record behind a stored result, and the moments of its responses if it has them. No other code reads it."""
    moments = stored._tree["fit"].get("response_moments")
    return stored._record, None if moments is None else moments.to_numpy()


def load(source: str | os.PathLike | xr.DataTree) -> StoredFit:
    """Open a result that this or any earlier release stored. Nothing is unpickled, and no file is kept open.

    Parameters
    ----------
    source : path or xarray.DataTree
        What ``fit.idata.to_netcdf`` or ``fit.idata.to_zarr`` wrote, or the DataTree itself.

    Returns
    -------
    StoredFit
        The estimates, their covariance, the statistics, the findings and the summary. `table` takes it. It has no
        model, so it cannot profile or predict.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model():
    ...     y = pm.Poisson("y", pm.HalfFlat("rate"), observed=[1, 2, 3])
    ...     idata = mapfit.fit().idata
    >>> load(idata).params.round(6).to_dict()
    {'rate': 2.0}
    """
    return StoredFit(read_tree(source))
