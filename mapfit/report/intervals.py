"""Sends a request for limits to the method that it names, and shows that method's progress."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from mapfit import posterior, predict, resample
from mapfit.errors import ModelError, check_alpha, check_method, checked_count, listing
from mapfit.estimate.estimate import Estimate
from mapfit.inference.intervals import interval_table
from mapfit.inference.quantities import Quantities, estimated, parameters, quantities, refuse_effects
from mapfit.report.progress import progress

if TYPE_CHECKING:
    from mapfit.report.sampling import DrawSource
    from mapfit.resample.resampling import Replicate

METHODS = ("wald", "transformed", "profile", "rstar", "bootstrap", "posterior")
BOOTSTRAP_OPTIONS = ("n", "kind", "executor", "random_seed", "cluster", "progressbar")


def parameter_limits(
    fitted: Estimate,
    params: Any,
    alpha: float,
    method: str,
    options: Mapping[str, Any],
    draws: DrawSource,
    progressbar: bool,
) -> pd.DataFrame:
    """The ``lower`` and ``upper`` limits of the parameters in `params`. The arguments are those of `Fit.conf_int`."""
    block = parameters(fitted.target, params)
    _check(method, options, alpha)
    if method == "posterior":
        table = posterior.draws.subject_table(draws(), lambda target: [parameters(target, block.labels)], alpha)
    else:
        table = _likelihood_table(fitted, [block], alpha, method, options, progressbar)
    return table.iloc[:, 4:6]  # pandas takes far longer to find them by name


def derived_table(
    fitted: Estimate,
    expr: Any,
    alpha: float,
    method: str,
    options: Mapping[str, Any],
    draws: DrawSource,
    progressbar: bool,
) -> pd.DataFrame:
    """The table of estimates for the quantities in `expr`. The arguments are those of `Fit.derived`."""
    _check(method, options, alpha)
    blocks = quantities(fitted.target, expr)
    if method == "posterior":
        return posterior.draws.subject_table(draws(), partial(quantities, what=expr), alpha)
    return _likelihood_table(fitted, blocks, alpha, method, options, progressbar)


def bootstrap_table(
    fitted: Estimate, n: int, kind: str | None, executor: Any, random_seed: Any, cluster: Any, progressbar: bool
) -> pd.DataFrame:
    """The parameters in each replicate. The arguments are those of `Fit.bootstrap`."""
    replicates = _replicates(fitted, progressbar, n, kind, executor, random_seed, cluster)
    return resample.bootstrap.replicate_table(replicates, parameters(fitted.target).at(fitted))


def _check(method: str, options: Mapping[str, Any], alpha: float) -> None:
    check_method(method, METHODS)
    allowed = BOOTSTRAP_OPTIONS if method == "bootstrap" else ()
    unknown = [f"{name}=" for name in options if name not in allowed]
    if unknown:
        raise ModelError(f"method={method!r} takes no {listing(unknown)}.")
    check_alpha(alpha)


def _likelihood_table(
    fitted: Estimate, blocks: list[Quantities], alpha: float, method: str, options: Mapping[str, Any], show: bool
) -> pd.DataFrame:
    if method in ("wald", "transformed"):
        return interval_table(estimated(blocks, fitted), alpha, method)
    if method == "rstar":
        with progress("Profiling", show, sum(len(block.labels) for block in blocks)) as advance:
            return predict.tangent_model.rstar_table(estimated(blocks, fitted), alpha, advance)
    refuse_effects(blocks, method)
    if method == "profile":
        with progress("Profiling", show, sum(len(block.labels) for block in blocks)) as advance:
            return interval_table(estimated(blocks, fitted), alpha, method, advance)
    options = dict(options)
    progressbar = options.pop("progressbar", None)
    replicates = _replicates(fitted, show if progressbar is None else progressbar, **options)
    return resample.bootstrap.percentile_table(replicates, estimated(blocks, fitted), alpha)


def _replicates(
    fitted: Estimate,
    show: bool,
    n: int = 1000,
    kind: str | None = None,
    executor: Any = None,
    random_seed: Any = None,
    cluster: Any = None,
) -> list[Replicate]:
    with progress("Bootstrap", show, checked_count(n)) as advance:
        return resample.bootstrap.bootstrap_replicates(fitted, n, kind, cluster, executor, random_seed, advance)
