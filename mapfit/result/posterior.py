"""The members of `Fit` for the posterior."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from mapfit.errors import Finding, ModelError, warn
from mapfit.estimate.estimate import Estimate
from mapfit.inference.wald import critical_value
from mapfit.report import sampler
from mapfit.report.progress import progress
from mapfit.result.base import Estimates

if TYPE_CHECKING:
    from mapfit.inference.quantities import Quantities
    from mapfit.posterior.nuts import Settings
    from mapfit.posterior.sample import Sample


class Sampled(Estimates):
    """How a fit comes by its draws."""

    def _sampling(self, settings: Settings, seed: Any, progressbar: bool | None = None) -> Self:
        from mapfit.posterior import draws
        from mapfit.posterior.sample import sample

        @contextmanager
        def bar(total: int) -> Iterator[Callable[[int], None]]:
            with progress("Sampling", self._progressbar if progressbar is None else progressbar, total) as advance:
                yield lambda steps: advance(steps=steps)

        if settings.log_likelihood:
            draws.check_pointwise(self._estimate.target)
        result = sample(self._estimate, settings, seed, bar)
        if isinstance(result, Finding):
            warn(result.message)
            findings = tuple(dict.fromkeys([*self._estimate.findings, result]))
            return replace(self, _estimate=replace(self._estimate, findings=findings))
        for concern in sampler.concerns(result, grave=True):
            warn(concern.partition(": ")[2])
        return replace(self, _posterior=result)

    @cached_property
    def _draws(self) -> Sample | Finding:
        """The fit's own draws, or else a seeded default run, or why there are none."""
        from mapfit.posterior.nuts import Settings

        known = self._posterior or any(finding.kind == "improper_posterior" for finding in self.diagnostics)
        fit = self if known else self._sampling(Settings(), 0)
        return fit._posterior or fit.diagnostics[-1]


class Posterior(Sampled):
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
            Add the group that `arviz.loo` needs to `idata`.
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
        from mapfit.posterior.nuts import Settings

        return self._sampling(Settings(draws, tune, chains, target_accept, log_likelihood), random_seed, progressbar)

    def compare(self, derived: Any = None, alpha: float = 0.05, params: Any = None) -> pd.DataFrame:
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
        from mapfit.inference.quantities import parameters, quantities
        from mapfit.posterior.comparison import compare
        from mapfit.posterior.sample import Sample
        from mapfit.report.comparison import comparison

        labels = parameters(self._estimate, params).labels

        def subject(estimate: Estimate) -> list[Quantities]:
            return [parameters(estimate, labels), *([] if derived is None else quantities(estimate, derived))]

        critical_value(alpha), subject(self._estimate)  # a bad argument is refused before any sampling
        drawn = self._draws
        with progress("Profiling", self._progressbar) as advance:
            compared = compare(self._estimate, drawn if isinstance(drawn, Sample) else None, subject, alpha, advance)
        concerns = sampler.concerns(drawn) if isinstance(drawn, Sample) else [f"{drawn.kind}: {drawn.message}"]
        return comparison(compared, alpha, concerns)

    def _posterior_table(self, expr: Any, alpha: float) -> pd.DataFrame:
        from mapfit.inference.quantities import quantities
        from mapfit.posterior import draws

        subject = partial(quantities, what=expr)
        critical_value(alpha), subject(self._estimate)
        if isinstance(drawn := self._draws, Finding):
            raise ModelError(drawn.message)
        return draws.posterior_table(*draws.quantity_draws(drawn, self._estimate, subject), alpha)
