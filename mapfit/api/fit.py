"""`fit`, `find_MAP` and `find_hessian`, and `prepare`, which reads the model and options that they share."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mapfit import predict
from mapfit.errors import ModelError, generator, listing, warn_of
from mapfit.estimate.covariance_kind import OBSERVED, CovarianceKind
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.estimate.integration import with_checked_integral
from mapfit.estimate.reach import reaching_estimate
from mapfit.formula.bambi import as_pymc, in_kept_rows, is_bambi
from mapfit.hessian.information import information
from mapfit.inference.row_options import KeptRows, as_given, covariance_kind, weighted
from mapfit.inference.sandwich import with_covariance
from mapfit.marginal.discrete import DiscreteGivenData
from mapfit.model.effects import coefficients_apart, refuse_unexplained_potentials, with_effects
from mapfit.model.layout import by_name
from mapfit.model.problem import problem_of
from mapfit.posterior.nuts import settings_of
from mapfit.report.progress import progress
from mapfit.result import Fit
from mapfit.target import Target, target_of


def prepare(
    model: Any,
    priors: bool,
    penalties: Collection[str] | None,
    fixed: Mapping[Any, Any] | None,
    *,
    random: str | Collection[str] = (),
    quadrature: int | str = 1,
    weights: Any = None,
    sampling_weights: Any = None,
    cov_type: str | None = None,
    cluster: Any = None,
    strata: Any = None,
    for_a_point: bool = False,
    reml: bool = False,
) -> Target:
    """What is to be maximised, from a PyMC or Bambi model and the options of `fit`.

    A formula remembers weights, clusters and strata that name columns, for refits. A target `for_a_point` is not kept,
    so it needs no copy of the data. Only the sum of its terms is used, so while `priors` keeps them all no Potential
    need be named as a penalty.
    """
    converted, penalties = as_pymc(model, penalties)
    problem = problem_of(converted, penalties, fixed, copy=not for_a_point)
    if problem.specification is not None:
        specification = problem.specification.remembering(
            weights=weights, sampling_weights=sampling_weights, cluster=cluster, strata=strata
        )
        problem = replace(problem, specification=specification)
    problem = weighted(problem, weights, sampling_weights, cov_type, _kept_rows(model))
    if reml not in (True, False):
        raise ModelError(f"reml= must be True or False, not {reml!r}.")
    coefficients, random = coefficients_apart(problem, random)
    problem = with_effects(problem, random, quadrature)
    if penalties is None and not (priors and for_a_point):
        refuse_unexplained_potentials(problem)
    target = target_of(problem, priors, fixed)
    return predict.design.with_reml(target, reml, coefficients) if reml or coefficients else target


def _kept_rows(model: Any) -> KeptRows:
    return partial(in_kept_rows, model) if is_bambi(model) else as_given


def _maximum(
    target: Target,
    initvals: Mapping[Any, Any] | None,
    method: str,
    options: Mapping[str, Any] | None,
    random_seed: Any,
    progressbar: bool,
    covariance: CovarianceKind = OBSERVED,
) -> Estimate:
    given = {name: x for name, x in by_name(initvals, "initvals=").items() if name not in target.problem.summed}
    start = target.checked(given, "initvals=") if given else np.full(len(target.fixed_values), np.nan)
    with progress("Maximising", progressbar) as advance:
        # Without a seed the restarts are still the same each time, so that a fit can be repeated.
        seed = 0 if random_seed is None else generator(random_seed)
        search = SearchSettings(method, options or {}, seed, report=advance)
        result = with_checked_integral(estimate(target, start, search), start, search)
    result = with_covariance(result, covariance)
    warn_of(result.findings)
    return result


def fit(
    model: Any = None,
    *,
    mcmc: bool | Mapping[str, Any] = False,
    priors: bool = True,
    penalties: Collection[str] | None = None,
    random: str | Collection[str] = "auto",
    reml: bool = False,
    quadrature: int | str = "auto",
    initvals: Mapping[Any, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    weights: Any = None,
    sampling_weights: Any = None,
    strata: Any = None,
    cov_type: str | None = None,
    cluster: Any = None,
    lags: int | None = None,
    method: str = "newton",
    options: Mapping[str, Any] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> Fit:
    """Fit a PyMC model by maximum likelihood, with exact standard errors.

    Parameters
    ----------
    model : pymc.Model or bambi.Model, optional
        By default the enclosing ``with`` block. It is never changed.
    mcmc : bool or dict
        Also sample the posterior of the model as declared. A dict gives ``draws``, ``tune``, ``chains``,
        ``target_accept`` or ``log_likelihood``, as for `Fit.sample`.
    priors : bool
        Priors that are constant on their support, such as Flat and Uniform, give the MLE. Others give
        the posterior mode. False drops the priors' densities and the penalties, and keeps the supports.
    penalties : collection of str, optional
        The Potentials that are priors and not data. A scalar Potential beside other data must be
        named here, or declared to be likelihood with ``penalties=()``.
    random : "auto" or collection of str
        The variables to integrate out; ``()`` asks for the joint mode. ``"auto"`` takes a vector that
        has free hyperparameters, centred or not, one that grows with the data, and imputed values. It
        raises an error only where a variable could as well be a parameter with a prior. Discrete
        variables are always summed out, unless they are fixed.
    reml : bool
        Restricted maximum likelihood: integrate out the Flat coefficients of the mean as well, as listing them in
        `random` does. They stay in the table. A Normal response gets t and F tests, with Satterthwaite's degrees
        of freedom, and with no effects that is the exact table of least squares.
    quadrature : "auto" or int
        The nodes of adaptive quadrature for each effect; 1 is Laplace's approximation. More need effects that are
        independent, in pairs or nested in two levels. ``"auto"`` keeps Laplace's approximation if a check finds
        it good enough, and otherwise adds nodes until the estimates and the log-likelihood have settled.
    initvals, fixed : dict, optional
        Start values, and values to hold, on the declared scale, by variable (``"beta"``) or by label
        (``"beta[x]"``). A fixed value may be an edge of the support.
    weights : array or str, optional
        Frequency weights, one a row or a column of a formula's data: in every result, a weight of 2 is that row twice.
        Fractions are refused as ambiguous, unless ``cov_type="observed"`` is given.
    sampling_weights, strata : array or str, optional
        A survey's inverse probabilities of selection, and one stratum's label a row. They imply the design's sandwich,
        whose units are the rows or the clusters. With sampling weights there is no AIC or likelihood-ratio test.
    cov_type : {"observed", "robust", "cluster", "hac", "survey"}, optional
        The inverse of the observed information, which is the default; the sandwich (HC0); the sandwich with the
        scores summed by cluster, times G / (G - 1); Newey and West's, for rows in order of time; or a survey's.
    cluster : array or str, or a list of two, optional
        One group label a row, or two for two-way clusters. Outside a survey it implies ``cov_type="cluster"``.
    lags : int, optional
        The last lag with a Bartlett weight, which implies ``cov_type="hac"``. By default ``4 (n / 100) ** (2 / 9)``.
    method : str
        ``"newton"``, or any method of `pymc.find_MAP`, whose result is then polished and judged.
    options : dict, optional
        ``maxiter`` for Newton's method, or the keywords of the SciPy method.
    random_seed : int or numpy.random.Generator, optional
        Seeds the restarts and the sampler.
    progressbar : bool
        Show progress, on jobs that take over a second.

    Returns
    -------
    Fit

    Raises
    ------
    ModelError
        If the model, its data or an argument cannot be used.

    Warns
    -----
    FitWarning
        Once for each reason to doubt the fit.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model():
    ...     p = pm.Uniform("p", 0, 1)
    ...     y = pm.Binomial("y", n=20, p=p, observed=14)
    ...     fit = mapfit.fit()
    >>> print(f"{fit.params['p']:.3f} ({fit.bse['p']:.3f})")
    0.700 (0.102)
    """
    sampling = settings_of(mcmc)
    target = prepare(
        model,
        priors,
        penalties,
        fixed,
        random=random,
        quadrature=quadrature,
        weights=weights,
        sampling_weights=sampling_weights,
        cov_type=cov_type,
        cluster=cluster,
        strata=strata,
        reml=reml,
    )
    covariance = covariance_kind(target, cov_type, cluster, strata, lags, _kept_rows(model))
    if sampling is not None:
        target.problem.refuse_sampling_weights("The posterior")
    fitted = Fit(_maximum(target, initvals, method, options, random_seed, progressbar, covariance), None, progressbar)
    return fitted if sampling is None else fitted.sample(**asdict(sampling), random_seed=random_seed)


def find_MAP(
    model: Any = None,
    *,
    priors: bool = True,
    penalties: Collection[str] | None = None,
    initvals: Mapping[Any, Any] | None = None,
    fixed: Mapping[Any, Any] | None = None,
    method: str = "newton",
    options: Mapping[str, Any] | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
) -> dict[str, np.ndarray]:
    """The point that `pymc.find_MAP` aims at: the joint mode, with nothing integrated out.

    The arguments are those of `fit`. The result has the free variables, on the declared scale, and
    the Deterministics. Discrete variables are summed out, and then given their most probable values.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model():
    ...     mu = pm.Normal("mu", 0, 1)
    ...     y = pm.Normal("y", mu, 1, observed=[1.5, 2.5])
    ...     point = mapfit.find_MAP()
    >>> print(point["mu"].round(4))
    1.3333
    """
    target = prepare(model, priors, penalties, fixed, for_a_point=True)
    result = _maximum(target, initvals, method, options, random_seed, progressbar)
    problem = result.target.problem
    modes = DiscreteGivenData(problem).modes(result.theta) if problem.summed else {}
    declared = problem.structure.deterministic_graphs.items()
    graphs = {name: graph for name, graph in declared if modes.keys() >= set(problem.discrete_in(graph))}
    values = problem.evaluate_at(list(graphs.values()), result.theta, modes, lowered=True)
    deterministics = {name: value.copy() for name, value in zip(graphs, values, strict=True)}
    return problem.layout.point(result.theta) | problem.discrete | modes | deterministics


@np.errstate(all="ignore")
def find_hessian(
    point: Any,
    model: Any = None,
    *,
    priors: bool = True,
    penalties: Collection[str] | None = None,
    fixed: Mapping[Any, Any] | None = None,
) -> pd.DataFrame:
    """The observed information at a point: minus the Hessian, on the declared scale, with no Jacobian.

    `point` is a dict by variable or by label, or what `pymc.find_MAP` returns. It need not be a
    maximum. The other arguments are those of `fit`.

    Examples
    --------
    >>> import pymc as pm, mapfit
    >>> with pm.Model() as model:
    ...     rate = pm.HalfFlat("rate")
    ...     y = pm.Poisson("y", rate, observed=[1, 2, 3])
    >>> mapfit.find_hessian({"rate": 2.0}, model)
          rate
    rate   1.5
    """
    target = prepare(model, priors, penalties, fixed, for_a_point=True)
    problem = target.problem
    theta = np.where(target.free, target.checked(problem.free_values(point), "the point"), target.fixed_values)
    if np.isnan(theta).any():
        raise ModelError(f"The point has no value for {listing(problem.layout.names(np.isnan(theta)))}.")
    target = reaching_estimate(target, theta)
    if not np.isfinite(target.density.evaluate(theta, 1).value):
        raise ModelError("The log density is not finite at this point, so it has no Hessian there.")
    target.density.distrust_wrong_rules(theta)
    transform, x = target.transform_at(target.transform.forward(theta))
    free, matrix = information(target.density, transform, theta, x)
    labels = list(problem.layout.names(free))
    return pd.DataFrame(matrix, labels, labels)
