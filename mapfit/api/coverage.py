"""`coverage`: how often each kind of interval contains the truth."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mapfit.api.fit import prepare
from mapfit.errors import check_alpha, checked_count
from mapfit.numerics.seeded_runs import Streams, run_numbered
from mapfit.report.progress import progress
from mapfit.resample.experiment import checked_methods, coverage_table, experiment_of, sampler_settings


def coverage(
    model: Any,
    truth: Mapping[Any, Any] | str | None,
    n: int = 1000,
    methods: str | Sequence[str] = ("wald", "profile"),
    *,
    alpha: float = 0.05,
    params: Any = None,
    derived: Any = None,
    priors: bool = True,
    penalties: Collection[str] | None = None,
    random: str | Collection[str] = "auto",
    quadrature: int | str = "auto",
    fixed: Mapping[Any, Any] | None = None,
    weights: Any = None,
    mcmc: Mapping[str, Any] | None = None,
    return_replicates: bool = False,
    executor: Any = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Any:
    """Simulate data sets from a model, fit each, and count how often the intervals contain the truth.

    Every replicate counts. An interval that is NaN, as where a fit is doubtful, is a miss.

    Parameters
    ----------
    model : pymc.Model or bambi.Model
        Its predictors are kept, and its responses are replaced. Random effects are drawn anew each time.
    truth : dict or "prior"
        The true values, by variable or by label. ``"prior"`` draws new ones for each replicate.
    n : int
        The number of replicates.
    methods : sequence of str
        Any of ``"wald"``, ``"transformed"``, ``"robust"`` (Wald with HC0 errors), ``"profile"``, ``"rstar"``,
        ``"bootstrap"`` and ``"posterior"``.
    alpha : float
        The intervals have the level ``1 - alpha``.
    params : str or list of str, optional
        The variables or labels to study. By default all that are not fixed.
    derived : str, PyTensor expression, or a list or dict of them, optional
        Further quantities, as for `Fit.derived`.
    priors, penalties, random, quadrature, fixed, weights
        As for `fit`.
    mcmc : dict, optional
        The sampler's settings. By default two chains of 500 draws.
    return_replicates : bool
        Also return every interval.
    executor : concurrent.futures.Executor or Dask client, optional
        The results do not depend on it.
    random_seed : int or numpy.random.Generator, optional
    progressbar : bool

    Returns
    -------
    table : pandas.DataFrame
        By label and method: ``coverage``, its ``mc_error``, the ``mean_width`` of the intervals that exist, and
        counts of those that were ``too_low``, ``too_high`` or ``undefined``, and of ``doubtful`` fits.
    replicates : pandas.DataFrame
        If asked for. By label, method and replicate: ``truth, estimate, lower, upper, covered, doubtful``.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model() as model:
    ...     y = pm.Binomial("y", n=20, p=pm.Uniform("p", 0, 1), observed=2)
    >>> table = mapfit.coverage(model, {"p": 0.05}, n=100, random_seed=1, progressbar=False)
    >>> bool(table.loc[("p", "wald"), "coverage"] < 0.8 < table.loc[("p", "profile"), "coverage"])
    True
    """
    n = checked_count(n)
    names = checked_methods(methods)
    check_alpha(alpha)
    settings = sampler_settings(mcmc)
    target = prepare(model, priors, penalties, fixed, random=random, quadrature=quadrature, weights=weights)
    experiment = experiment_of(target, truth, names, params, derived, alpha, settings, n, Streams.seeded(random_seed))
    with progress("Simulating", progressbar, n) as advance:
        records = run_numbered(experiment, n, experiment.size, executor, advance)
    replicates = experiment.replicates_frame(records)
    table = coverage_table(replicates)
    return (table, replicates) if return_replicates else table
