"""The estimates, errors and statistics of a fit."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mapfit.errors import Finding
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.information import information
from mapfit.inference.random_effects import effects_table
from mapfit.inference.wald import estimates_table

if TYPE_CHECKING:
    from mapfit.posterior.sample import Sample


@dataclass(frozen=True, eq=False)
class Optimizer:
    """How the maximum was reached.

    Attributes
    ----------
    method : str
    iterations, evaluations : int
        Steps taken and evaluations of the objective, over all starts.
    gradient : pandas.Series
        The final gradient, in the unconstrained coordinate of each free parameter.
    path : pandas.DataFrame
        The points visited on the way to the estimate, on the declared scale.
    seconds : float
    """

    method: str
    iterations: int
    evaluations: int
    gradient: pd.Series = field(repr=False)
    path: pd.DataFrame = field(repr=False)
    seconds: float


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    """The state of a `Fit`, and the members that read it directly. Each returns a copy."""

    _estimate: Estimate
    _posterior: Sample | None = None
    _progressbar: bool = True

    @property
    def _labels(self) -> pd.Index:
        return self._estimate.target.problem.layout.index.view()  # a view, so that naming it names no other

    def _series(self, values: np.ndarray, name: str) -> pd.Series:
        return pd.Series(values, self._labels, name=name, copy=True)

    @property
    def params(self) -> pd.Series:
        """The estimates by label, on the scale declared and in declaration order."""
        return self._series(self._estimate.theta, "estimate")

    @property
    def bse(self) -> pd.Series:
        """Standard errors. NaN for a fixed parameter, and for one that a finding has put in doubt."""
        return self._series(self._estimate.std_errors, "std_error")

    @property
    def tvalues(self) -> pd.Series:
        """Wald's z. NaN for a MAP, and where zero is not inside the support."""
        return self.to_frame()["z"]

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values for `tvalues`."""
        return self.to_frame()["p_value"]

    @property
    def point(self) -> dict[str, np.ndarray]:
        """The estimates by variable, each in its own shape."""
        return self._estimate.target.problem.layout.point(self._estimate.theta)

    @property
    def random_effects(self) -> pd.DataFrame:
        """The effects' conditional modes, with their standard errors given the estimated parameters."""
        return effects_table(self._estimate)

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the estimates, labelled on both axes."""
        return pd.DataFrame(self._estimate.covariance, self._labels, self._labels, copy=True)

    @property
    def information(self) -> pd.DataFrame:
        """Minus the Hessian of the objective, over the free parameters. A simplex leaves out its last."""
        estimate = self._estimate
        with np.errstate(all="ignore"):
            transform, x = estimate.target.transform_at(estimate.unconstrained)
            free, matrix = information(estimate.target.density, transform, estimate.theta, x)
        return pd.DataFrame(matrix, self._labels[free], self._labels[free])

    @property
    def llf(self) -> float:
        """The log-likelihood of the data, with all its constants and no priors."""
        return self._estimate.llf

    @property
    def n_params(self) -> int:
        """The number of free dimensions: a simplex of three has two."""
        return self._estimate.n_params

    @property
    def nobs(self) -> float:
        """The number of rows used, each counted by its weight. NaN if the likelihood is a single sum."""
        rows, weights = self._estimate.target.full.rows, self._estimate.target.problem.weights
        if rows.summed:
            return math.nan
        total = float(rows.used.sum() if weights is None else weights[rows.used].sum())
        return int(total) if total.is_integer() else total

    @property
    def aic(self) -> float:
        """``-2 llf + 2 n_params``."""
        return 2 * (self.n_params - self.llf)

    @property
    def bic(self) -> float:
        """``-2 llf + log(nobs) n_params``."""
        return math.log(self.nobs) * self.n_params - 2 * self.llf

    @property
    def _statistics(self) -> dict[str, Any]:
        names = ("llf", "aic", "bic", "nobs", "n_params")
        return {name: getattr(self, name) for name in names} | {"df_resid": self.nobs - self.n_params}

    @property
    def converged(self) -> bool:
        """Whether a finite maximum was reached. It may still be a doubtful one: see `diagnostics`."""
        return self._estimate.converged

    @property
    def diagnostics(self) -> tuple[Finding, ...]:
        """The reasons to doubt this fit, each with `kind`, `parameters` and `message`. Empty if it is sound."""
        return self._estimate.findings

    @property
    def optimizer(self) -> Optimizer:
        """The method, its cost, the final gradient and the path."""
        estimate = self._estimate
        with np.errstate(all="ignore"):
            owners = estimate.target.transform_at(estimate.unconstrained)[0].owners
        gradient = pd.Series(estimate.gradient, self._labels[owners], name="gradient", copy=True)
        path = pd.DataFrame(estimate.path, columns=self._labels, copy=True)
        return Optimizer(estimate.method, estimate.iterations, estimate.evaluations, gradient, path, estimate.seconds)

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The table of estimates: ``estimate, std_error, z, p_value, lower, upper``, with Wald limits."""
        estimate, target = self._estimate, self._estimate.target
        bounds = target.full.bounds
        testable = (bounds.lower < 0) & (bounds.upper > 0) & (not target.prior_names)
        return estimates_table(self._labels, estimate.theta, estimate.std_errors, alpha, testable)
