"""`Fit` itself: its members by topic, and how it shows and stores itself."""

import pickle
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mapfit.inference.glm_statistics import formula_notes, formula_statistics
from mapfit.inference.wald import delta_method, estimates_table
from mapfit.model.layout import labels_of
from mapfit.report import sampler, verdict
from mapfit.report.summary import Summary
from mapfit.result.inference import Inference
from mapfit.result.plots import Plots
from mapfit.result.posterior import Posterior

if TYPE_CHECKING:
    import xarray as xr


class Fit(Inference, Posterior, Plots):
    """The result of `mapfit.fit`. It is immutable, and later changes to the model or its data do not reach it.

    Store a result as its `idata`. A pickled Fit is for passing between processes that run the same
    versions of mapfit and PyMC, and not for keeping.
    """

    @cached_property
    def _formula_statistics(self) -> dict[str, float]:
        return formula_statistics(self._estimate)

    @property
    def statistics(self) -> pd.Series:
        """``llf, aic, bic, nobs, n_params`` and ``df_resid``.

        A `regression` also has, where they are defined, ``df_model, llnull, llr_pvalue, prsquared,
        rsquared, deviance`` and ``pearson_chi2``.
        """
        return pd.Series(self._statistics | self._formula_statistics, dtype=float)

    @property
    def idata(self) -> "xr.DataTree":
        """An ArviZ DataTree with the groups ``fit``, ``point`` and the data, and the posterior once sampled.

        Each access gives a new one, so keep it in a variable to add groups to it.
        """
        from mapfit.report.datatree import datatree

        return datatree(self._estimate, self._estimate.covariance, self._statistics, self._posterior)

    def summary(self, var_names: str | Sequence[str] | None = None, alpha: float = 0.05) -> Summary:
        """The verdict, then the table. `var_names` may name variables, labels and Deterministics."""
        table, estimate = self.to_frame(alpha), self._estimate
        if var_names is not None:
            names = [var_names] if isinstance(var_names, str) else var_names
            table = pd.concat([self._rows(name, table, alpha) for name in names])
        notes = (
            verdict.notes(estimate, self._statistics)
            + formula_notes(estimate, self._formula_statistics)
            + sampler.notes(self._posterior)
        )
        concerns = verdict.concerns(estimate) + sampler.concerns(self._posterior)
        return Summary(
            sampler.verdict(verdict.verdict(estimate), self._posterior), tuple(concerns), table, tuple(notes)
        )

    def _rows(self, name: str, table: pd.DataFrame, alpha: float) -> pd.DataFrame:
        target, problem = self._estimate.target, self._estimate.target.problem
        if name not in problem.structure.deterministics:
            return table.iloc[problem.layout.find(name, "var_names").ravel()]
        graph, folder = problem.graph(name), problem.folder()
        folder.learn([graph])
        labels = labels_of(name, folder.shapes[graph], problem.dims.get(name, ()), problem.coords)
        values, cov_factor = delta_method(self._estimate, target.full.function(graph))
        return estimates_table(labels, values, np.linalg.norm(cov_factor, axis=1), alpha, not target.prior_names)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A Fit is immutable.")

    def __reduce__(self) -> tuple:
        import cloudpickle  # a model may hold lambdas, and classes that PyMC made on the spot

        return _unpickled, (cloudpickle.dumps([getattr(self, field.name) for field in fields(self)]),)


def _unpickled(state: bytes) -> Fit:
    return Fit(*pickle.loads(state))
