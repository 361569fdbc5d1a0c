"""The parametric, row and cluster bootstrap."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from mapfit.distributions.censoring import unwrap
from mapfit.errors import ModelError, check_alpha, check_method, checked_count, listing, warn
from mapfit.estimate.diagnosis import moving_along
from mapfit.estimate.estimate import Estimate
from mapfit.estimate.reestimate import warm_start
from mapfit.inference.profile import Profiler
from mapfit.inference.quantities import EstimatedQuantities, Parameters
from mapfit.inference.sandwich import by_rows, codes_of
from mapfit.inference.wald import estimates_table
from mapfit.numerics.seeded_runs import run_seeded
from mapfit.predict.distribution import distribution_of
from mapfit.predict.simulate import Simulator
from mapfit.resample.resampling import Replicate, Resampling


def _records_follow_up(simulator: Simulator) -> bool:
    """Whether a censoring limit is infinite just where the event was seen, and so is an outcome and not the design."""
    for response in simulator.responses:
        wrapper = unwrap(distribution_of(response).declared)
        if wrapper is not None and wrapper.kind == "censored":
            for limit in response.problem.evaluate_at([wrapper.lower, wrapper.upper]):
                if len(np.unique(np.isinf(limit))) > 1:
                    return True
    return False


def default_kind(fitted: Estimate) -> str:
    """The bootstrap that assumes what the fit's own standard errors do, where the model can be simulated."""
    target = fitted.target
    if fitted.cov_type != "observed":
        return "rows" if fitted.cluster is None else "cluster"
    if target.full.as_terms is None:
        return "parametric"
    try:
        (simulator := Simulator(target)).check(fitted.theta)
    except ModelError:
        return "rows"
    return "rows" if target.problem.weights is not None or _records_follow_up(simulator) else "parametric"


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
    target, kind = fitted.target, kind or (default_kind(fitted) if cluster is None else "cluster")
    check_method(kind, ("parametric", "rows", "cluster"), "kind")
    if kind == "parametric":
        if not fitted.at_maximum:
            raise ModelError(f"There is no estimate to simulate from. {fitted.findings[0].message}")
        Simulator(target).check(fitted.theta)
    else:
        by_rows(target, f"The {kind} bootstrap".replace("rows", "row"))
    if cluster is not None and kind != "cluster":
        raise ModelError(f"cluster= is for kind='cluster', and the kind is {kind!r}.")
    if cluster is not None and (specification := target.problem.specification) is not None:
        cluster = specification.data.by_row("cluster", cluster)
    codes = None if kind != "cluster" else fitted.cluster if cluster is None else codes_of(target, cluster)
    if kind == "cluster" and codes is None:
        raise ModelError("kind='cluster' needs the groups. Pass cluster= here, or to mapfit.fit.")
    profiler, n = Profiler(fitted), checked_count(n)
    cov_factor = (
        None if profiler.peak is None else profiler.objective.transform.jvp(profiler.x, profiler.peak.cov_factor)
    )
    work = Resampling(target, kind, fitted.theta, warm_start(fitted), cov_factor, codes, n)
    if kind == "rows" and all(len(rows) < 2 for rows in work.samples):
        raise ModelError("With one row a term, every resample is the data again. Use kind='parametric'.")
    report = None if advance is None else lambda steps: advance(steps=steps * work.size)
    batches = run_seeded(work, math.ceil(n / work.size), random_seed, executor, report)
    return [one for batch in batches for one in batch][:n]


def _values(replicates: list[Replicate], block: EstimatedQuantities) -> np.ndarray:
    """Each quantity in each replicate: NaN where it is not determined, and at its edge where it ran off."""
    function, scale = block.function, np.nan_to_num(block.std_errors)
    values = np.array([function.values(one.theta) for one in replicates])
    for row, one in zip(values, replicates, strict=True):
        if one.runaway is not None and isinstance(function, Parameters):
            row[:] = np.where(np.isnan(edge := function.values(one.runaway)), row, edge)
        row[moving_along(one.rays, function.values, scale)] = np.nan
    return values


def _failures(replicates: list[Replicate], undetermined: int) -> tuple[dict[str, int], str]:
    counts = Counter(one.failure for one in replicates if one.failure)
    counts += Counter(not_identified=undetermined)
    causes = listing(
        f"{count} {cause if ' ' not in cause else f'refused ({cause})'}" for cause, count in counts.items()
    )
    return dict(counts), f"{counts.total()} of the {len(replicates)} bootstrap replicates failed: {causes}."


@np.errstate(all="ignore")
def replicate_table(replicates: list[Replicate], block: EstimatedQuantities) -> pd.DataFrame:
    """One row a replicate. ``attrs["failures"]`` counts, by cause, those that have NaN in them."""
    values, failed = _values(replicates, block), np.array([one.failure is not None for one in replicates])
    values[failed] = np.nan
    table = pd.DataFrame(values, pd.RangeIndex(len(values), name="replicate"), list(block.labels))
    table.attrs["failures"], sentence = _failures(replicates, int(np.isnan(values[~failed]).any(axis=1).sum()))
    if table.attrs["failures"]:
        warn(
            f"{sentence} They are NaN in the table. They are often the extreme ones, so the rest understate the "
            "spread. conf_int(method='profile') does not have this fault."
        )
    return table


@np.errstate(all="ignore")
def percentile_table(replicates: list[Replicate], blocks: list[EstimatedQuantities], alpha: float) -> pd.DataFrame:
    """The table of estimates with the replicates' standard deviation and percentile limits."""
    check_alpha(alpha)
    values = np.hstack([_values(replicates, block) for block in blocks])
    failed = np.array([one.failure is not None for one in replicates])
    counts, sentence = _failures(replicates, int(np.isnan(values[~failed]).any(axis=1).sum()))
    if counts:
        warn(
            f"{sentence} One with no finite optimum counts as lying beyond all the others, and the rest are left out, "
            "so the limits may be too narrow. method='profile' does not have this fault."
        )
    estimates, lower, upper = map(np.concatenate, zip(*((b.values, *b.span) for b in blocks), strict=True))
    summaries = np.array([_summary(column[~np.isnan(column)], alpha) for column in values.T]).reshape(-1, 3)
    summaries[np.concatenate([_is_fixed(block) for block in blocks])] = np.nan
    testable = (lower < 0) & (upper > 0) & (not blocks[0].estimate.target.prior_names)
    labels = [label for block in blocks for label in block.labels]
    return estimates_table(labels, estimates, summaries[:, 0], alpha, testable, summaries[:, 1:])


def _is_fixed(block: EstimatedQuantities) -> np.ndarray:
    if isinstance(block.function, Parameters):
        return ~np.isnan(block.function.values(block.estimate.target.fixed_values))
    return np.zeros(len(block.labels), bool)


def _summary(values: np.ndarray, alpha: float) -> list[float]:
    if len(values) < 2:
        return [np.nan] * 3
    levels = [alpha / 2, 1 - alpha / 2]
    # Interpolating towards an infinite replicate gives NaN, where the limit is that replicate.
    limits, nearest = np.quantile(values, levels), np.quantile(values, levels, method="nearest")
    return [values.std(ddof=1), *np.where(np.isfinite(limits), limits, nearest)]
