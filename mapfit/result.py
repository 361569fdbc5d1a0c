"""`Fit`, the result that users hold. Its members only delegate.

The packages imported here load their modules on first use, so that importing mapfit loads only what a fit needs.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from mapfit import inference, posterior, predict, report
from mapfit.compat.pickling import pickled
from mapfit.errors import Finding, ModelError, warn_of
from mapfit.estimate.estimate import Estimate
from mapfit.inference import fit_statistics
from mapfit.report import frames
from mapfit.report.frames import Optimizer
from mapfit.report.summary import Summary

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

    from mapfit.posterior.sample import PosteriorDraws
    from mapfit.report.record import Record

__all__ = ["Fit", "Optimizer", "estimate_of"]


class Fit:
    """The result of `mapfit.fit`. It is immutable, and later changes to the model or its data do not reach it.

    Store a result as its `idata`, which `mapfit.load` opens. A pickled Fit is for passing between processes that run
    the same versions of mapfit and PyMC, and not for keeping.
    """

    _estimate: Estimate
    _posterior: PosteriorDraws | None
    _progressbar: bool

    def __init__(self, estimate: Estimate, sample: PosteriorDraws | None = None, progressbar: bool = True) -> None:
        vars(self).update(_estimate=estimate, _posterior=sample, _progressbar=progressbar)

    # Estimates. Each member returns a copy.

    @property
    def params(self) -> pd.Series:
        """The estimates by label, on the scale declared and in declaration order."""
        return frames.by_label(self._estimate, self._estimate.theta, "estimate")

    @property
    def bse(self) -> pd.Series:
        """Standard errors. NaN for a fixed parameter, and for one that a finding has put in doubt."""
        return frames.by_label(self._estimate, self._estimate.std_errors, "std_error")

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
        return inference.random_effects.effects_table(self._estimate)

    def class_probabilities(self, name: str) -> pd.DataFrame:
        """The probabilities of a summed-out discrete variable's values, given the data and the estimate.

        There is a row for each element of the variable, and a column for each value.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     occupied = pm.Bernoulli("occupied", pm.Uniform("psi", 0, 1), shape=4)
        ...     seen = pm.Binomial("seen", 3, 0.5 * occupied, observed=[0, 0, 1, 2])
        ...     fit = mapfit.fit()
        >>> fit.class_probabilities("occupied").round(3).loc["occupied[0]"].tolist()
        [0.857, 0.143]
        """
        return inference.discrete.class_probabilities(self._estimate, name)

    def cov_params(self) -> pd.DataFrame:
        """The covariance of the estimates, labelled on both axes."""
        return frames.covariance_frame(self._estimate)

    @property
    def information(self) -> pd.DataFrame:
        """Minus the Hessian of the objective, over the free parameters. A simplex leaves out its last."""
        return frames.information_frame(self._estimate)

    def to_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """The table of estimates: ``estimate, std_error, z, p_value, lower, upper``, with Wald limits."""
        return frames.parameter_table(self._estimate, alpha)

    # The likelihood, and how its maximum was found.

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
        """The number of rows used, each counted by any frequency weight. NaN if the likelihood is a single sum."""
        return fit_statistics.nobs(self._estimate.target)

    @property
    def aic(self) -> float:
        """``-2 llf + 2 n_params``."""
        return fit_statistics.aic(self._estimate)

    @property
    def bic(self) -> float:
        """``-2 llf + log(nobs) n_params``."""
        return fit_statistics.bic(self._estimate)

    @property
    def statistics(self) -> pd.Series:
        """``llf, aic, bic, nobs, n_params`` and ``df_resid``.

        A `regression` also has, where they are defined, ``df_model, llnull, llr_pvalue, prsquared,
        rsquared, deviance`` and ``pearson_chi2``.
        """
        return pd.Series(fit_statistics.likelihood_statistics(self._estimate) | self._formula_statistics, dtype=float)

    def loglike(self, point: Any) -> float:
        """The log-likelihood at any point, without priors. It is minus infinity outside the support.

        `point` is a dict by variable or by label, or a vector like `params`. Parameters that it leaves
        out are at their estimates.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Exponential("y", pm.HalfFlat("rate"), observed=[2.0, 3.0])
        ...     fit = mapfit.fit()
        >>> fit.loglike({"rate": 1})
        -5.0
        """
        return fit_statistics.loglike(self._estimate, point)

    @property
    def llf_obs(self) -> pd.Series:
        """Each row's part of `llf`, times its weight. A row whose response is missing is left out."""
        return frames.llf_by_row(self._estimate)

    @property
    def score_obs(self) -> pd.DataFrame:
        """The gradient of each row's part of `llf`, in the parameters of `information`."""
        return frames.scores_by_row(self._estimate)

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
        return frames.optimizer_of(self._estimate)

    # Intervals.

    def conf_int(self, alpha: float = 0.05, method: str = "wald", params: Any = None, **options: Any) -> pd.DataFrame:
        """Confidence limits for the parameters, in the columns ``lower`` and ``upper``.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% limits.
        method : {"wald", "transformed", "profile", "rstar", "bootstrap", "posterior"}
            The estimate plus or minus z standard errors; the same on the log or logit scale of a bounded
            parameter; where the profile likelihood has fallen by z**2 / 2; the same corrected for a small sample, by
            the modified likelihood root r*; percentiles of `bootstrap`; or those of the posterior.
            A profile limit on an edge is that edge, and an unbounded one is infinite.
        params : str or list of str, optional
            Variables or labels. By default all.
        **options
            For the bootstrap: the arguments of `bootstrap`.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=14)
        ...     fit = mapfit.fit()
        >>> fit.conf_int(method="profile").round(3)
           lower  upper
        p  0.483  0.868
        """
        return report.intervals.parameter_limits(
            self._estimate, params, alpha, method, options, lambda: self._draws, self._progressbar
        )

    def derived(self, expr: Any, alpha: float = 0.05, method: str = "wald", **options: Any) -> pd.DataFrame:
        """The table of estimates for functions of the parameters, with delta-method standard errors.

        Parameters
        ----------
        expr : str, tensor, list or dict
            A Deterministic's name, a label, text such as ``"exp(beta[x])"``, or a PyTensor expression of the model's
            variables. A dict names each of several. Text is parsed, and never run as code.
        alpha, method, **options
            As for `conf_int`. With ``"bootstrap"`` the standard error is the replicates' too. With
            ``"posterior"`` the table summarises the draws.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     p = pm.Uniform("p", 0, 1)
        ...     y = pm.Binomial("y", n=20, p=p, observed=14)
        ...     fit = mapfit.fit()
        >>> fit.derived({"odds": p / (1 - p)}, method="profile")[["estimate", "std_error", "lower", "upper"]].round(2)
              estimate  std_error  lower  upper
        odds      2.33       1.14   0.94   6.59
        """
        return report.intervals.derived_table(
            self._estimate, expr, alpha, method, options, lambda: self._draws, self._progressbar
        )

    def profile(self, what: Any, grid: Any = None) -> pd.DataFrame:
        """The log-likelihood maximised over everything else, at each value of one quantity.

        Parameters
        ----------
        what : str or tensor
            A label, a scalar Deterministic's name, or an expression of the model's variables.
        grid : array or int, optional
            The values, or how many to choose. By default 41 that reach past the 99% limits.

        Returns
        -------
        pandas.DataFrame
            ``value``; ``loglike``, which for a MAP includes the priors; and ``statistic``, twice the drop
            from the maximum.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Normal("y", pm.Flat("mu"), 1, observed=[1.5, 2.5])
        ...     fit = mapfit.fit()
        >>> fit.profile("mu", grid=[1, 2, 4]).round(3)
           value  loglike  statistic
        0    1.0   -3.088        2.0
        1    2.0   -2.088        0.0
        2    4.0   -6.088        8.0
        """
        return inference.profile.profile_of(self._estimate, what, grid)

    def bootstrap(
        self,
        n: int = 1000,
        kind: str | None = None,
        executor: Any = None,
        random_seed: Any = None,
        *,
        cluster: Any = None,
        progressbar: bool | None = None,
    ) -> pd.DataFrame:
        """The estimates from `n` simulated or resampled data sets, one row each.

        Parameters
        ----------
        n : int
        kind : {"parametric", "rows", "cluster"}, optional
            Simulate responses at the estimate, or resample rows or whole clusters. By default it is
            ``"cluster"`` or ``"rows"`` for a fit with those kinds of errors, and otherwise
            ``"parametric"``. It is ``"rows"`` too if the rows have weights or cannot be simulated.
            A survey's units are resampled within their strata.
        executor : concurrent.futures.Executor or distributed.Client, optional
            Where to run the refits. A seed gives the same replicates on any number of workers.
        random_seed : int or numpy.random.Generator, optional
        cluster : array, optional
            One group label a row. By default the fit's own.
        progressbar : bool, optional
            By default, as for the fit.

        Warns
        -----
        FitWarning
            If some replicates have no estimate. They are NaN, and ``attrs["failures"]`` counts them by cause.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Normal("y", pm.Flat("mu"), 1, observed=[1.5, 2.5, 0.5, 3.5])
        ...     fit = mapfit.fit(progressbar=False)
        >>> print(f"{fit.bootstrap(500, random_seed=1)['mu'].std():.1f}")
        0.5
        """
        show = self._progressbar if progressbar is None else progressbar
        return report.intervals.bootstrap_table(self._estimate, n, kind, executor, random_seed, cluster, show)

    # Tests.

    def lr_test(self, null: Any) -> pd.Series:
        """The likelihood-ratio test: ``statistic``, ``df`` and ``p_value``.

        `null` is a dict like ``fixed=``, or the Fit of a nested model to the same data. If it holds one
        parameter on an edge, such as a variance at zero, the p-value is from the mixture of chi-squareds.
        Under REML a test that changes the mean's design is done by maximum likelihood, with a warning.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=14)
        ...     fit = mapfit.fit()
        >>> fit.lr_test({"p": 0.5}).round(4).to_dict()
        {'statistic': 3.2913, 'df': 1.0, 'p_value': 0.0696}
        """
        if not isinstance(null, Fit):
            return inference.hypotheses.lr_test(self._estimate, null)
        designs = (predict.design.design_moments(fit._estimate.target) for fit in (self, null))
        return inference.hypotheses.lr_test(self._estimate, null._estimate, predict.design.same_design(*designs))

    def wald_test(self, null: Any) -> pd.Series:
        """Wald's test, with the fit's own covariance: ``statistic``, ``df`` and ``p_value``.

        `null` is a dict like ``fixed=``, whose keys may be text such as ``"a / b"``, or one or a list of expressions
        that are zero under the null.
        Under REML with a Normal response it is an F test, and also has ``df_denominator``.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     p = pm.Uniform("p", 0, 1, shape=2)
        ...     y = pm.Binomial("y", n=20, p=p, observed=[14, 8])
        ...     fit = mapfit.fit()
        >>> fit.wald_test(p[0] - p[1]).round(4).to_dict()
        {'statistic': 4.0, 'df': 1.0, 'p_value': 0.0455}
        """
        return inference.hypotheses.wald_test(self._estimate, null)

    def score_test(self, null: Any) -> pd.Series:
        """The score test: ``statistic``, ``df`` and ``p_value``. `null` is a dict like ``fixed=``.

        It uses the observed information under the null, in a sandwich if the fit has robust or
        clustered errors.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, logit_p=pm.Flat("b"), observed=14)
        ...     fit = mapfit.fit()
        >>> fit.score_test({"b": 0}).round(4).to_dict()
        {'statistic': 3.2, 'df': 1.0, 'p_value': 0.0736}
        """
        return inference.hypotheses.score_test(self._estimate, null)

    def term_tests(self, method: str = "wald") -> pd.DataFrame:
        """Each term of a formula, tested after all that do not contain it (type II): ``statistic, df, p_value``.

        `method` is ``"wald"``, which uses the fit's covariance and is F where `wald_test` is, or ``"lr"``, which
        refits. The terms of another parameter's formula have labels such as ``"psi ~ x"``.

        Examples
        --------
        >>> import pandas as pd, mapfit
        >>> data = pd.DataFrame({"g": list("aabbcc"), "y": [1, 3, 4, 6, 9, 11]})
        >>> mapfit.fit(mapfit.regression("y ~ g", data, "poisson")).term_tests().round(3).loc["g"].to_dict()
        {'statistic': 9.909, 'df': 2.0, 'p_value': 0.007}
        """
        return inference.term_tests.term_tests(self._estimate, method)

    # Other data.

    def refit(
        self, data: Any, *, weights: Any = None, sampling_weights: Any = None, strata: Any = None, cluster: Any = None
    ) -> Self:
        """The same model, with the same settings, fitted to other data. Nothing is built again.

        Parameters
        ----------
        data : dict or pandas.DataFrame
            New values by name for `pm.Data` and observed variables, or a frame for a `regression` model.
        weights, sampling_weights, strata, cluster : array, optional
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
        by_row = {"weights": weights, "sampling_weights": sampling_weights, "strata": strata, "cluster": cluster}
        estimate = inference.refit.refit(self._estimate, data, by_row)
        warn_of(estimate.findings)
        return type(self)(estimate, None, self._progressbar)

    def predict(
        self,
        data: Any = None,
        kind: str = "mean",
        alpha: float = 0.05,
        var_name: Any = None,
        *,
        parameter: str | None = None,
        effects: str = "conditional",
    ) -> pd.DataFrame:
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
        parameter : str, optional
            In place of the mean, one parameter of the response's distribution by PyMC's name, such as ``"psi"``,
            or ``"link"`` for a formula's linear predictor.
        effects : {"conditional", "zero", "average"}
            Random effects are at their conditional modes; or at the centre of their distribution, for a typical
            group; or averaged over that distribution. For the last two, a frame needs no column of groups.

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
        return predict.prediction.predict(self._estimate, data, kind, alpha, var_name, parameter, effects)

    def forecast(self, steps: int, data: Any = None, alpha: float = 0.05) -> pd.DataFrame:
        """The next `steps` values of a series given its past, as a table like that of ``predict(kind="observation")``.

        Parameters
        ----------
        steps : int
        data : dict, optional
            By name: another past for the series, or the next `steps` values of a `pm.Data` that each step reads.
        alpha : float

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     start = pm.Normal.dist(0, 10)
        ...     y = pm.GaussianRandomWalk("y", pm.Flat("drift"), 1, init_dist=start, observed=[0.0, 1, 4, 5, 8])
        ...     fit = mapfit.fit()
        >>> fit.forecast(2)[["estimate", "std_error"]].round(2)
           estimate  std_error
        5      10.0       1.12
        6      12.0       1.73
        """
        return predict.forecast.forecast(self._estimate, steps, data, alpha)

    def simulate(self, n: int = 1, data: Any = None, random_seed: Any = None) -> xr.Dataset:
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
        return predict.simulate.simulate(self._estimate, n, data, random_seed)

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
        return predict.residuals.residuals(self._estimate, kind, var_name, random_seed)

    # The posterior.

    def sample(
        self,
        draws: int = 1000,
        *,
        tune: int | None = None,
        chains: int = 4,
        target_accept: float | None = None,
        log_likelihood: bool = False,
        random_seed: Any = None,
        progressbar: bool | None = None,
    ) -> Self:
        """A new Fit that also has draws from the posterior, by NUTS.

        The model is sampled as declared, with all its priors and penalties, whatever ``priors=`` was.
        Fixed parameters are held, and rows count by their weights.

        Parameters
        ----------
        draws, chains : int
            The draws kept from each chain, and the number of chains.
        tune : int, optional
            Warm-up steps in each chain. By default 150 to 800, as the posterior is more or less normal.
        target_accept : float, optional
            By default 0.8 to 0.9, and then 0.99 in a second run if over 0.2% of the first one's draws diverge.
        log_likelihood : bool
            Add ``log_likelihood`` and ``log_prior`` to `idata`, for `arviz.loo` and `arviz.psense`.
        random_seed : int or numpy.random.Generator, optional
        progressbar : bool, optional
            By default, as for the fit.

        Warns
        -----
        FitWarning
            If the posterior is improper, and so nothing was sampled, or if the sampler failed badly.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=14)
        ...     fit = mapfit.fit().sample(random_seed=1, progressbar=False)
        >>> print(f"{fit.idata.posterior['p'].mean():.1f}")
        0.7
        """
        settings = posterior.nuts.Settings(draws, tune, chains, target_accept, log_likelihood)
        show = self._progressbar if progressbar is None else progressbar
        return type(self)(*report.sampling.sampled(self._estimate, settings, random_seed, show), self._progressbar)

    def compare(
        self, derived: Any = None, alpha: float = 0.05, params: Any = None, *, rstar: bool = False
    ) -> pd.DataFrame:
        """The MLE, the MAP and the posterior side by side, with a sentence on where they differ and why.

        A fit that has no draws is sampled first, with the default settings and a fixed seed.

        Parameters
        ----------
        derived : str, PyTensor expression, or a list or dict of them, optional
            Further quantities, as for `derived`.
        alpha : float
            All limits are at the level ``1 - alpha``.
        params : str or list of str, optional
            The variables or labels to show. By default all.
        rstar : bool
            Add the MLE's r* limits, as the method ``"rstar"``. See `conf_int`.

        Returns
        -------
        pandas.DataFrame
            ``estimate, std_error, lower, upper`` by label and method. The methods are ``"wald"`` and ``"profile"``
            for the MLE, ``"map"`` if there are priors, and ``"posterior"`` unless that is improper.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=18)
        ...     fit = mapfit.fit(mcmc=True, random_seed=1, progressbar=False)
        >>> fit.compare().loc["p", "upper"].round(2).to_dict()
        {'wald': 1.03, 'profile': 0.98, 'posterior': 0.97}
        """
        return report.comparison.comparison(
            self._estimate, params, derived, alpha, lambda: self._draws, self._progressbar, rstar
        )

    def evidence(self, *, mc_error: float = 0.02, random_seed: Any = 0) -> pd.Series:
        """The log of the likelihood averaged over the prior: ``log_evidence``, and its ``mc_error``.

        It uses every prior, whatever ``priors=`` was, and they must be proper. A fixed parameter is a constant.

        Parameters
        ----------
        mc_error : float
            Sampling goes on until the Monte Carlo standard error is below this.
        random_seed : int or numpy.random.Generator

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=14)
        ...     fit = mapfit.fit()
        >>> print(f"{fit.evidence().log_evidence:.0f}")  # log(1 / 21)
        -3
        """
        return posterior.evidence.evidence(self._estimate, mc_error, random_seed)

    def bayes_factor(self, null: Any, *, mc_error: float = 0.02, random_seed: Any = 0) -> pd.Series:
        """The log of this model's `evidence` over the null's: ``log_bayes_factor``, and its ``mc_error``.

        `null` is a dict like ``fixed=``, or the Fit of any other model to the same data. An improper prior is allowed
        only on a variable that a dict leaves free, where it cancels. The keywords are those of `evidence`.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=15)
        ...     fit = mapfit.fit()
        >>> print(f"{fit.bayes_factor({'p': 0.5}).log_bayes_factor:.1f}")
        1.2
        """
        other = null._estimate if isinstance(null, Fit) else null
        return posterior.evidence.bayes_factor(self._estimate, other, mc_error, random_seed)

    # Plots.

    def plot_fit(
        self, x: Any = None, by: Any = None, *, alpha: float = 0.05, var_name: Any = None, ax: Any = None
    ) -> Figure:
        """The data with the fitted mean and its band against one predictor, or with none, the fitted density.

        Parameters
        ----------
        x : str or array_like, optional
            The name of a predictor, or a value for each row. By default the first predictor that is a number. The
            others are held at their mean, or their commonest level.
        by : str or array_like, optional
            The name of a column, or a group for each row. Each group gets its own curve.
        alpha : float
            The band has the level ``1 - alpha`` at each point.
        var_name : str, optional
            The observed variable, if the model has several.
        ax : matplotlib.axes.Axes, optional

        Examples
        --------
        >>> import mapfit
        >>> data = {"dose": [1, 2, 3, 4], "count": [1, 4, 3, 9]}
        >>> mapfit.fit(mapfit.regression("count ~ dose", data, "poisson")).plot_fit().axes[0].get_xlabel()
        'dose'
        """
        panel = predict.fitted_curves.fit_panel(self._estimate, x, by, alpha, var_name)
        return report.fit_plot.fit_figure(panel, alpha, ax)

    def plot_estimates(
        self,
        params: Any = None,
        *,
        method: str | Sequence[str] = "wald",
        alpha: float = 0.05,
        ax: Any = None,
        **options: Any,
    ) -> Figure:
        """A forest plot: each estimate with its limits.

        Parameters
        ----------
        params : str, PyTensor expression, or a list or dict of them, optional
            As for `derived`. By default every free parameter. One variable of random effects is sorted.
        method : str or list of str
            Any of the methods of `derived`. Several stand side by side.
        alpha : float
        ax : matplotlib.axes.Axes, optional
        **options
            For the method ``"bootstrap"``, the arguments of `bootstrap`, such as ``random_seed``.

        Examples
        --------
        >>> import mapfit
        >>> data = {"dose": [1, 2, 3, 4], "count": [1, 4, 3, 9]}
        >>> fit = mapfit.fit(mapfit.regression("count ~ dose", data, "poisson"))
        >>> [text.get_text() for text in fit.plot_estimates(method=["wald", "profile"]).axes[0].get_yticklabels()]
        ['Intercept', 'dose']
        """
        return report.forest.forest_figure(self._estimate, self.derived, params, method, alpha, ax, options)

    def plot_profile(self, params: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Figure:
        """The profile log-likelihood of each parameter, with Wald's quadratic and the profile limits.

        Parameters
        ----------
        params : str, PyTensor expression, or a list or dict of them, optional
            Variables, labels or derived quantities. By default every free parameter.
        alpha : float
            The cut is for limits of level ``1 - alpha``.
        ax : matplotlib.axes.Axes or an array of them, optional
            One for each panel.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Poisson("y", pm.HalfFlat("rate"), observed=[0, 1, 2])
        ...     figure = mapfit.fit().plot_profile()
        >>> figure.axes[0].get_xlabel()
        'rate'
        """
        return report.figures.profile_figure(self._estimate, params, alpha, ax)

    def plot_compare(self, params: Any = None, *, ax: Any = None) -> Figure:
        """The posterior, the MLE's normal approximation, the profile likelihood and the prior, on one axis.

        A fit that has no draws is sampled first, as for `compare`. The arguments are those of `plot_profile`.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[4, 1, 7])
        ...     figure = mapfit.fit(progressbar=False).plot_compare()
        >>> [text.get_text() for text in figure.legends[0].texts]
        ['posterior', 'profile likelihood', 'normal approximation', 'prior']
        """
        return report.figures.compare_figure(self._estimate, params, lambda: self._draws, ax)

    def plot_contour(self, params: Any = None, *, alpha: float = 0.05, ax: Any = None) -> Figure:
        """For each pair of parameters: likelihood-ratio regions, the MLE's Wald ellipse, and any posterior draws.

        The other parameters are profiled out.

        Parameters
        ----------
        params : str or list of str, optional
            Two or more parameters, by variable or by label. By default the first four, or as many as `ax` can show.
        alpha : float
            The regions have the level ``1 - alpha``. A thinner line marks 50%.
        ax : matplotlib.axes.Axes or an array of them, optional
            One for each pair.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2, 4, 4, 5, 7, 8])
        ...     figure = mapfit.fit().plot_contour()
        >>> figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()
        ('mu', 'sigma')
        """
        return report.figures.contour_figure(self._estimate, params, self._posterior, alpha, ax)

    def plot_residuals(
        self, kind: str = "quantile", *, var_name: Any = None, random_seed: Any = None, ax: Any = None
    ) -> Figure:
        """Residuals against normal quantiles, and against the fitted mean, for each observed variable.

        Where the fitted mean is constant or does not exist, the second panel is against the row. The arguments are
        those of `residuals`. Given one axis for each variable, only the first panel is drawn.

        Examples
        --------
        >>> import pymc as pm, mapfit
        >>> with pm.Model():
        ...     y = pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2, 4, 4, 5, 7, 8])
        ...     figure = mapfit.fit().plot_residuals()
        >>> [axis.get_xlabel() for axis in figure.axes]
        ['normal quantile', 'row']
        """
        return report.figures.residual_figure(self._estimate, kind, var_name, random_seed, ax)

    # Showing and storing.

    def summary(self, var_names: str | Sequence[str] | None = None, alpha: float = 0.05) -> Summary:
        """The verdict, then the table. `var_names` may name variables, labels and Deterministics."""
        return report.fit_summary.summarize(self._record, var_names, alpha, self._estimate)

    @property
    def idata(self) -> xr.DataTree:
        """An ArviZ DataTree with the groups ``fit``, ``point`` and the data, and the posterior once sampled.

        Each access gives a new one, so keep it in a variable to add groups to it.
        """
        return report.datatree.datatree(self._estimate, self._posterior, self._record)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Fit is immutable.")

    def __delattr__(self, name: str) -> None:
        raise AttributeError("A Fit is immutable.")

    def __reduce__(self) -> tuple:
        return _unpickled, (pickled((self._estimate, self._posterior, self._progressbar)),)

    # What is costly, and so is computed once.

    @cached_property
    def _formula_statistics(self) -> dict[str, float]:
        return predict.glm_statistics.formula_statistics(self._estimate)

    @cached_property
    def _record(self) -> Record:
        return report.record.record_of(self._estimate, self._posterior, self._formula_statistics)

    @cached_property
    def _draws(self) -> PosteriorDraws | Finding:
        return self._posterior or report.sampling.default_draws(self._estimate, self._progressbar)


def estimate_of(fit: object, caller: str) -> Estimate:
    """The estimate behind the `fit` that a user gave to the public function `caller`. No other code reads it."""
    if not isinstance(fit, Fit):
        raise ModelError(f"{caller} takes the result of mapfit.fit, which has a model, not a {type(fit).__name__}.")
    return fit._estimate


def _unpickled(state: bytes) -> Fit:
    return Fit(*pickle.loads(state))
