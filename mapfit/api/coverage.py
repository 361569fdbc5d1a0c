"""`coverage`: how often each kind of interval contains the truth."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import Finding, ModelError, check_alpha, check_method, checked_count, listing, warn
from mapfit.estimate.estimate import Estimate
from mapfit.formula.adapters import as_pymc, by_row
from mapfit.inference.intervals import interval_table
from mapfit.inference.quantities import Quantities, parameters, quantities
from mapfit.inference.sandwich import cluster_codes, with_covariance
from mapfit.inference.wald import COLUMNS
from mapfit.marginal.at_modes import AtModes
from mapfit.model.effects import with_effects
from mapfit.model.problem import problem_of
from mapfit.numerics.seeded_runs import run_seeded
from mapfit.posterior.draws import posterior_table, quantity_draws
from mapfit.posterior.nuts import Settings, settings_of
from mapfit.posterior.sample import sample
from mapfit.predict.prior import draw_parameters
from mapfit.report import sampler
from mapfit.report.progress import progress
from mapfit.resample.bootstrap import percentile_table, resample
from mapfit.resample.experiment import Experiment, coverage_table, replicates_frame, true_values
from mapfit.target import Target, target_of

METHODS = ("wald", "transformed", "robust", "profile", "bootstrap", "posterior")
# Noise in the limits of single replicates largely averages out, so these can be smaller than for one fit.
BOOTSTRAP_SIZE = 400
_RECORDED = COLUMNS.get_indexer(["estimate", "lower", "upper"])
SAMPLER: dict[str, Any] = {"draws": 500, "chains": 2}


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
    quadrature: int = 1,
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
        Any of ``"wald"``, ``"transformed"``, ``"robust"`` (Wald with HC0 errors), ``"profile"``, ``"bootstrap"``
        and ``"posterior"``.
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
    n, names = checked_count(n), list(dict.fromkeys([methods] if isinstance(methods, str) else methods))
    for name in names or [repr(methods)]:
        check_method(name, METHODS, "methods")
    check_alpha(alpha)
    settings = Settings(**SAMPLER)
    if mcmc is not None and not isinstance(mcmc, bool):
        settings = settings_of({**SAMPLER, **mcmc} if isinstance(mcmc, Mapping) else mcmc) or settings
    problem = problem_of(*as_pymc(model, penalties), fixed)
    problem = problem.with_weights(by_row(model, problem.specification, "weights", weights))
    problem = with_effects(problem, random, quadrature)
    target = target_of(problem, priors, fixed)
    theta = true_values(target, truth)
    labels = problem.layout.names(target.free) if params is None else parameters(_bare(target), params).labels
    subject = partial(_subject, labels, derived)
    blocks = subject(_bare(target))
    if unknowable := [label for block in blocks if isinstance(block.function, AtModes) for label in block.labels]:
        raise ModelError(f"{listing(unknowable)} depends on the random effects, so it has no true value to cover.")
    if "robust" in names:
        cluster_codes(target, "robust", None)
    limits = {name: partial(_limits, name, subject, alpha, settings) for name in names}
    work = Experiment(target, theta, partial(_values, subject), limits)
    work.simulator.check(draw_parameters(target, np.random.default_rng(0)) if theta is None else theta)
    with progress("Simulating", progressbar, n) as advance:
        records = run_seeded(work, n, random_seed, executor, advance)
    replicates = replicates_frame(records, [label for block in blocks for label in block.labels], names)
    return (coverage_table(replicates), replicates) if return_replicates else coverage_table(replicates)


def _bare(target: Target) -> Estimate:
    """An estimate with nothing in it but its target, which is all that naming quantities takes."""
    blank: dict[str, Any] = dict.fromkeys(field.name for field in fields(Estimate))
    return replace(Estimate(**blank), target=target)


def _subject(labels: Sequence[str], derived: Any, fitted: Estimate) -> list[Quantities]:
    return [parameters(fitted, labels), *([] if derived is None else quantities(fitted, derived))]


@np.errstate(all="ignore")
def _values(subject: Callable, target: Target, theta: np.ndarray) -> np.ndarray:
    return np.concatenate([block.function.values(theta) for block in subject(_bare(target))])


def _limits(
    method: str, subject: Callable, alpha: float, settings: Settings, fitted: Estimate, random: np.random.Generator
) -> np.ndarray:
    table: pd.DataFrame
    if method == "posterior":
        if isinstance(drawn := sample(fitted, settings, random), Finding):
            raise ModelError(drawn.message)
        for concern in sampler.concerns(drawn, grave=True):
            warn(concern)
        table = posterior_table(*quantity_draws(drawn, fitted, subject), alpha)
    elif method == "bootstrap":
        table = percentile_table(resample(fitted, BOOTSTRAP_SIZE, random_seed=random), subject(fitted), alpha)
    elif method == "robust":
        table = interval_table(subject(with_covariance(fitted, "robust", None)), alpha)
    else:
        table = interval_table(subject(fitted), alpha, method)
    return table.to_numpy()[:, _RECORDED]
