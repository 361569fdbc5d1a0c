"""The members of `Fit` for intervals, profiles, derived quantities and the bootstrap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pandas as pd

from mapfit.errors import ModelError, check_alpha, check_method, checked_count, listing
from mapfit.inference.intervals import interval_table
from mapfit.report.progress import progress
from mapfit.result.posterior import Posterior

if TYPE_CHECKING:
    from mapfit.inference.quantities import Quantities
    from mapfit.resample.resampling import Replicate

METHODS = ("wald", "transformed", "profile", "bootstrap")


def _checked(method: str, options: dict[str, Any], known: tuple[str, ...] = (*METHODS, "posterior")) -> str:
    check_method(method, known)
    allowed = ("n", "kind", "executor", "random_seed", "cluster", "progressbar") if method == "bootstrap" else ()
    if unknown := [f"{name}=" for name in options if name not in allowed]:
        raise ModelError(f"method={method!r} takes no {listing(unknown)}.")
    return method


class Intervals(Posterior):
    def conf_int(self, alpha: float = 0.05, method: str = "wald", params: Any = None, **options: Any) -> pd.DataFrame:
        """Confidence limits for the parameters, in the columns ``lower`` and ``upper``.

        Parameters
        ----------
        alpha : float
            0.05 gives 95% limits.
        method : {"wald", "transformed", "profile", "bootstrap", "posterior"}
            The estimate plus or minus z standard errors; the same on the log or logit scale of a bounded
            parameter; where the profile likelihood has fallen by z**2 / 2; percentiles of `bootstrap`;
            or those of the posterior. A profile limit on an edge is that edge, and an unbounded one is infinite.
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
        from mapfit.inference.quantities import parameters

        block = parameters(self._estimate, params)
        if _checked(method, options) == "posterior":
            return self._posterior_table(list(block.labels), alpha)[["lower", "upper"]]
        return self._table([block], alpha, method, options)[["lower", "upper"]]

    def derived(self, expr: Any, alpha: float = 0.05, method: str = "wald", **options: Any) -> pd.DataFrame:
        """The table of estimates for functions of the parameters, with delta-method standard errors.

        Parameters
        ----------
        expr : str, tensor, list or dict
            A Deterministic's name, a label, or a PyTensor expression of the model's variables. A dict
            names each of several.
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
        from mapfit.inference.quantities import quantities

        if _checked(method, options) == "posterior":
            return self._posterior_table(expr, alpha)
        return self._table(quantities(self._estimate, expr), alpha, method, options)

    def _table(self, blocks: list[Quantities], alpha: float, method: str, options: dict[str, Any]) -> pd.DataFrame:
        from mapfit.inference.quantities import refuse_effects
        from mapfit.resample.bootstrap import percentile_table

        _checked(method, options, METHODS)
        check_alpha(alpha)
        if method in ("profile", "bootstrap"):
            refuse_effects(blocks, method)
        if method == "bootstrap":
            return percentile_table(self._replicates(**options), blocks, alpha)
        count = sum(len(block.labels) for block in blocks)
        if method != "profile":
            return interval_table(blocks, alpha, method)
        with progress("Profiling", self._progressbar, count) as advance:
            return interval_table(blocks, alpha, method, advance)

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
        from mapfit.inference.profile import profile_curve
        from mapfit.inference.quantities import quantities, refuse_effects

        refuse_effects(blocks := quantities(self._estimate, what), "profile")
        return profile_curve(blocks, grid)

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
        from mapfit.inference.quantities import parameters
        from mapfit.resample.bootstrap import replicate_table

        replicates = self._replicates(n, kind, executor, random_seed, cluster=cluster, progressbar=progressbar)
        return replicate_table(replicates, parameters(self._estimate))

    def _replicates(
        self,
        n: int = 1000,
        kind: str | None = None,
        executor: Any = None,
        random_seed: Any = None,
        *,
        cluster: Any = None,
        progressbar: bool | None = None,
    ) -> list[Replicate]:
        from mapfit.resample.bootstrap import resample

        show = self._progressbar if progressbar is None else progressbar
        with progress("Bootstrap", show, checked_count(n)) as advance:
            return resample(self._estimate, n, kind, cluster, executor, random_seed, advance)
