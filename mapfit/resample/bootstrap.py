"""The parametric, row and cluster bootstrap."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mapfit.distributions.censoring import unwrap
from mapfit.errors import ModelError, check_alpha, check_method, checked_count, listing, warn
from mapfit.estimate.covariance_kind import CovarianceKind
from mapfit.estimate.diagnosis import moving_along
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.reestimate import warm_start
from mapfit.inference.intervals import quantities_table
from mapfit.inference.profile import Profiler
from mapfit.inference.quantities import EstimatedQuantities, Parameters
from mapfit.inference.row_options import covariance_kind, warn_if_rows_may_be_paired
from mapfit.numerics.seeded_runs import Streams, run_numbered
from mapfit.predict.distribution import distribution_of
from mapfit.predict.simulate import Simulator
from mapfit.resample.resampling import Replicate, Resampling


def _varying_limits(simulator: Simulator) -> list[bool]:
    """For each limit of censoring that differs by row, and so may be an outcome: whether it certainly is.

    The interval in which a value fell is one, and so is a limit that is infinite wherever the event was seen.
    A simulation holds them fixed, as if they were the design, and so censors too few of its values.
    Right censoring by `Survival`, whose intervals have no ends, is not among these: it simulates its follow-up.
    """
    are_outcomes = []
    for response in simulator.responses:
        wrapper = unwrap(distribution_of(response).declared)
        if wrapper is None or not wrapper.censors:
            continue
        lower, upper = response.problem.evaluate_at([wrapper.lower, wrapper.upper])
        if wrapper.kind == "censored":
            for limit in (lower, upper):
                if len(np.unique(limit)) > 1:
                    are_outcomes.append(len(np.unique(np.isinf(limit))) > 1)
        elif upper.ndim and (np.isfinite(lower) | np.isfinite(upper)).any():
            are_outcomes.append(True)
    return are_outcomes


def warn_if_limits_are_outcomes(simulator: Simulator, remedy: str) -> None:
    """Warn, ending with `remedy`, if simulated data would be censored less than the real ones."""
    if any(_varying_limits(simulator)):
        warn(
            "The censoring limits record what happened in each row, and not when it was looked at. Simulated data "
            f"are censored less than the real ones, so the replicates vary too little. {remedy}"
        )


def default_kind(fitted: Estimate) -> str:
    """The bootstrap that assumes what the fit's own standard errors do, where the model can be simulated."""
    target = fitted.target
    if fitted.cov_type == "hac":
        raise ModelError(
            "No kind of bootstrap keeps the dependence over time that Newey-West errors allow for. Use Wald limits, "
            "or pass cluster= with a label for each long block of rows."
        )
    if fitted.cov_type != "observed":
        return "rows" if fitted.cov_kind.options.get("cluster") is None else "cluster"
    if target.full.as_terms is None:
        return "parametric"
    try:
        simulator = Simulator(target)
        simulator.check(fitted.theta)
    except ModelError:
        return "rows"
    return "rows" if target.problem.weights is not None or _varying_limits(simulator) else "parametric"


@np.errstate(all="ignore")
def bootstrap_replicates(
    fitted: Estimate,
    n: int = 1000,
    kind: str | None = None,
    cluster: Any = None,
    executor: Any = None,
    random_seed: Any = None,
    advance: Callable[..., None] | None = None,
) -> list[Replicate]:
    """`n` refits to simulated or resampled data. The arguments are those of `Fit.bootstrap`.

    `advance` is told ``steps=``, the number of replicates that have just finished.
    """
    target = fitted.target
    if not kind:
        kind = default_kind(fitted) if cluster is None else "cluster"
    check_method(kind, ("parametric", "rows", "cluster"), "kind")
    if fitted.cov_type == "survey" and (cluster is not None or kind != default_kind(fitted)):
        raise ModelError("A survey is resampled as its design says. Leave out kind= and cluster=.")
    if kind == "parametric":
        if not fitted.at_maximum:
            raise ModelError(f"There is no estimate to simulate from. {fitted.findings[0].message}")
        simulator = Simulator(target)
        simulator.check(fitted.theta)
        remedy = "method='profile'" if target.full.as_terms is None else "kind='rows'"
        warn_if_limits_are_outcomes(simulator, f"Use {remedy}.")
    elif kind == "rows" or not target.random:
        target.density.by_rows("The row bootstrap" if kind == "rows" else "The cluster bootstrap")
    if kind == "rows" and fitted.cov_type in ("observed", "cluster"):  # any other fit has said so already
        warn_if_rows_may_be_paired(target)
    if cluster is not None and kind != "cluster":
        raise ModelError(f"cluster= is for kind='cluster', and the kind is {kind!r}.")
    units = _units(fitted, cluster) if kind == "cluster" or fitted.cov_type == "survey" else None
    n = checked_count(n)
    streams = Streams.seeded(random_seed)
    work = Resampling(target, kind, fitted.theta, warm_start(fitted), _observed_cov_factor(fitted), units, n, streams)
    if units is not None and target.random and fitted.cov_type != "survey":
        work.of_clusters(np.ones(units.clusters[0].max() + 1, int))  # which refuses now, and not in each replicate
    if kind == "rows" and all(len(rows) < 2 for rows in work.samples):
        raise ModelError("With one row a term, every resample is the data again. Use kind='parametric'.")
    return run_numbered(work, n, work.size, executor, advance)


def _units(fitted: Estimate, cluster: Any) -> CovarianceKind:
    """The groups that were given, or else the fit's own."""
    target = replace(fitted.target, reml=())  # REML has no scores by cluster, and a resample needs none
    units = fitted.cov_kind if cluster is None else covariance_kind(target, cluster=cluster)
    if not units.clusters:
        raise ModelError("kind='cluster' needs the groups. Pass cluster= here, or to mapfit.fit.")
    if len(units.clusters) > 1:
        raise ModelError("The bootstrap resamples one way of clustering. Choose it with cluster=, or use Wald limits.")
    return units


def _observed_cov_factor(fitted: Estimate) -> np.ndarray | None:
    """A factor of the inverse information, whatever the fit's `cov_type`, or None if the maximum is not regular."""
    if fitted.restricted is not None:  # the quick ways that this serves would maximise the full likelihood
        return None
    maximum = Profiler(fitted).regular
    return None if maximum is None else maximum.objective.transform.jvp(maximum.x, maximum.cov_factor)


def _values(replicates: list[Replicate], block: EstimatedQuantities) -> np.ndarray:
    """Each quantity in each replicate: NaN where it is not determined, and at its bound where it diverged."""
    function, scale = block.function, np.nan_to_num(block.std_errors)
    values = np.array([function.values(one.theta) for one in replicates])
    for row, one in zip(values, replicates, strict=True):
        if one.diverged_to is not None and isinstance(function, Parameters):
            bounds = function.values(one.diverged_to)
            row[:] = np.where(np.isnan(bounds), row, bounds)
        row[moving_along(one.rays, function.values, scale)] = np.nan
    return values


def _failures(replicates: list[Replicate], values: np.ndarray) -> tuple[dict[str, int], str]:
    """The number of replicates that failed or left some of their `values` undetermined, by cause and in a sentence."""
    counts = Counter(one.failure for one in replicates if one.failure)
    undetermined = ~_failed(replicates) & np.isnan(values).any(axis=1)
    counts += Counter(not_identified=int(undetermined.sum()))
    # A cause is the kind of a finding, which is one word, or the message of a refusal.
    causes = [f"{count} refused ({cause})" if " " in cause else f"{count} {cause}" for cause, count in counts.items()]
    return dict(counts), f"{counts.total()} of the {len(replicates)} bootstrap replicates failed: {listing(causes)}."


def _failed(replicates: list[Replicate]) -> np.ndarray:
    return np.array([one.failure is not None for one in replicates])


@np.errstate(all="ignore")
def replicate_table(replicates: list[Replicate], block: EstimatedQuantities) -> pd.DataFrame:
    """One row a replicate. ``attrs["failures"]`` counts, by cause, those that have NaN in them."""
    values = _values(replicates, block)
    values[_failed(replicates)] = np.nan
    table = pd.DataFrame(values, pd.RangeIndex(len(values), name="replicate"), list(block.labels))
    table.attrs["failures"], sentence = _failures(replicates, values)
    if table.attrs["failures"]:
        warn(
            f"{sentence} They are NaN in the table. They are often the extreme ones, so the rest understate the "
            "spread. conf_int(method='profile') does not have this fault."
        )
    return table


@np.errstate(all="ignore")
def percentile_table(replicates: list[Replicate], blocks: list[EstimatedQuantities], alpha: float) -> pd.DataFrame:
    """The table of estimates with the replicates' standard deviation, and their quantiles alpha / 2 and 1 - alpha / 2.

    These are percentile limits (Efron and Tibshirani 1993, An Introduction to the Bootstrap, chapter 13).
    """
    check_alpha(alpha)
    if blocks[0].estimate.diagnosis.constrained:
        warn(
            "The estimate is where the support of the data ends, so every replicate falls on one side of it, and the "
            "truth on the other. Percentile limits of what sets that end miss it. Use method='profile' or 'posterior'."
        )
    values = np.hstack([_values(replicates, block) for block in blocks])
    counts, sentence = _failures(replicates, values)
    if counts:
        warn(
            f"{sentence} One with no finite optimum counts as lying beyond all the others, and the rest are left out, "
            "so the limits may be too narrow. method='profile' does not have this fault."
        )
    summaries = np.array([_summary(column[~np.isnan(column)], alpha) for column in values.T]).reshape(-1, 3)
    summaries[np.concatenate([_is_fixed(block) for block in blocks])] = np.nan
    return quantities_table(blocks, summaries[:, 0], alpha, summaries[:, 1:])


def _is_fixed(block: EstimatedQuantities) -> np.ndarray:
    if isinstance(block.function, Parameters):
        return ~block.estimate.target.free[block.function.positions]
    return np.zeros(len(block.labels), bool)


def _summary(values: np.ndarray, alpha: float) -> list[float]:
    """The standard deviation and the two limits."""
    if len(values) < 2:
        return [np.nan] * 3
    levels = [alpha / 2, 1 - alpha / 2]
    # Interpolating towards an infinite replicate gives NaN, where the limit is that replicate.
    limits, nearest = np.quantile(values, levels), np.quantile(values, levels, method="nearest")
    return [values.std(ddof=1), *np.where(np.isfinite(limits), limits, nearest)]
