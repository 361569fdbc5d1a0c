"""The parametric, row and cluster bootstrap."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, listing, warn
from mapfit.estimate.estimate import Estimate, Search
from mapfit.estimate.findings import moved
from mapfit.estimate.target import Target
from mapfit.hessian.objective import ChartedDensity
from mapfit.inference.intervals import check_method
from mapfit.inference.quantities import Parameters, Quantities
from mapfit.inference.refit import estimate_near, warm_start
from mapfit.inference.replicates import replicate
from mapfit.inference.responses import value_of
from mapfit.inference.robust import by_rows, codes_of, row_weights
from mapfit.inference.simulation import Simulator
from mapfit.inference.wald import critical_value, wald_table
from mapfit.solve.curvature import predicts
from mapfit.solve.newton import climb

# Newton's last step is then 1e-4 standard errors, and taking it leaves an error of its square.
TOLERANCE = 1e-8
# From the estimate, an ordinary replicate needs three or four steps.
MOST_STEPS = 25


@dataclass(frozen=True, eq=False)
class Replicate:
    """One refit. `failure` is the kind of finding that left it without a finite maximum, or the refusal."""

    theta: np.ndarray
    failure: str | None = None
    witnesses: tuple[tuple[np.ndarray, np.ndarray], ...] = ()  # along the directions that it does not determine
    runaway: np.ndarray | None = None  # the edge that each parameter runs off to, or NaN


@dataclass(frozen=True, eq=False)
class Resampling:
    """The work of one replicate. `start` is the estimate, if it is a good start."""

    target: Target
    kind: str
    theta: np.ndarray
    start: np.ndarray | None
    cluster: np.ndarray | None

    def __reduce__(self) -> tuple:
        return Resampling, (self.target, self.kind, self.theta, self.start, self.cluster)

    @cached_property
    def _simulator(self) -> Simulator:
        return Simulator(self.target)

    @cached_property
    def _weights(self) -> np.ndarray:
        return row_weights(self.target)

    @cached_property
    def samples(self) -> list[np.ndarray]:
        """The rows of each sample. Terms that have rows of their own are resampled apart, so each keeps its size."""
        spans = dict.fromkeys((term.first, term.length) for term in self.target.full.rows.terms.values())
        return [first + np.flatnonzero(self._weights[first : first + length]) for first, length in spans]

    def _resampled(self, random: np.random.Generator) -> np.ndarray:
        if self.cluster is not None:
            groups = self.cluster.max() + 1
            return self._weights * np.bincount(random.integers(groups, size=groups), minlength=groups)[self.cluster]
        weights = np.zeros(len(self._weights))
        for rows in self.samples:
            if self.target.problem.weights is None:
                weights[rows] = np.bincount(random.integers(len(rows), size=len(rows)), minlength=len(rows))
            elif len(rows):
                total = self._weights[rows].sum()
                count = max(round(total), 1)
                weights[rows] = random.multinomial(count, self._weights[rows] / total) * (total / count)
        return weights

    def __call__(self, random: np.random.Generator) -> Replicate:
        target = self.target
        try:
            if self.kind == "parametric":
                target = self._simulator.simulated(self.theta, random)
                found = self._nearby(target, target.density)
            else:
                weights, density = self._resampled(random), target.density
                # Where the data set the support, a row that is left out must take its wall with it.
                walled = density.walls or density.bounds.set_by_data.any()
                if not walled and (found := self._nearby(target, _reweighted(density, weights))):
                    return found
                target, found = target.on(replace(target.problem, weights=weights)), None
            return found or _judged(estimate_near(target, self.start, Search(restarts=False)))
        except ModelError as refusal:
            return Replicate(self.theta * np.nan, str(refusal))

    def _nearby(self, target: Target, density: Any) -> Replicate | None:
        """The maximum, if it is an ordinary one that Newton's method reaches at once."""
        chart = target.declared
        if self.start is None or len(chart.tied) or not chart.size:
            return None
        objective = ChartedDensity(density, chart)
        end = climb(objective, chart.coordinates(self.start), MOST_STEPS, TOLERANCE)
        if end.status == "stationary" and end.model.concave and predicts(objective, end, end.model.root):
            return Replicate(chart.natural(end.x + end.model.newton / end.model.scale))
        return None


def _reweighted(density: Any, weights: np.ndarray) -> Any:
    """Unlike `Density.weighted`, this keeps the rows of weight zero, which is quicker than copying the rest."""
    addends = (
        replace(x, weights=weights[density.rows_of(x)]) if x.role == "likelihood" else x for x in density.addends
    )
    return replace(density, addends=tuple(addends))


def _judged(found: Estimate) -> Replicate:
    kinds = {finding.kind for finding in found.findings}
    if not found.at_maximum:
        return Replicate(found.theta * np.nan, found.findings[0].kind)
    layout, bounds, runaway = found.target.problem.layout, found.target.density.bounds, found.theta * np.nan
    named = {kind: {p for f in found.findings if f.kind == kind for p in f.parameters} for kind in kinds}
    running = np.isin(layout.labels, list(named.get("no_finite_optimum", ())))
    settled = np.isin(layout.labels, [*named.get("boundary", ()), *named.get("non_regular", ())]) | running
    flat = []
    for here, there in found.witnesses:
        moving = moved(here, there, np.linalg.norm(found.root, axis=1))
        runaway = np.where(moving & running, np.where(there > here, bounds.upper, bounds.lower), runaway)
        flat += [] if (moving & settled).any() else [(here, there)]
    return Replicate(found.theta, None if found.converged else "no_finite_optimum", tuple(flat), runaway)


def _records_follow_up(simulator: Simulator) -> bool:
    """Whether a censoring limit is infinite just where the event was seen, and so is an outcome and not the design."""
    for response in simulator.responses:
        if response.law.uncensored is not None and type(response.law.declared.owner.op).__name__ == "CensoredRV":
            for limit in response.law.declared.owner.inputs[1:]:
                if len(np.unique(np.isinf(value_of(response.problem, limit)))) > 1:
                    return True
    return False


def default_kind(fitted: Estimate) -> str:
    """The bootstrap that assumes what the fit's own standard errors do, where the model can be simulated."""
    target = fitted.target
    if fitted.cov_type != "observed":
        return "rows" if fitted.cluster is None else "cluster"
    if target.random:
        return "parametric"
    try:
        (simulator := Simulator(target)).check(fitted.theta)
    except ModelError:
        return "rows"
    return "rows" if target.problem.weights is not None or _records_follow_up(simulator) else "parametric"


@np.errstate(all="ignore")
def resample(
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
    work = Resampling(target, kind, fitted.theta, warm_start(fitted), codes)
    if kind == "rows" and all(len(rows) < 2 for rows in work.samples):
        raise ModelError("With one row a term, every resample is the data again. Use kind='parametric'.")
    return replicate(work, n, random_seed, executor, advance)


def _values(replicates: list[Replicate], block: Quantities) -> np.ndarray:
    """Each quantity in each replicate: NaN where it is not determined, and at its edge where it ran off."""
    function, scale = block.function, np.nan_to_num(block.errors)
    values = np.array([function.values(one.theta) for one in replicates])
    for row, one in zip(values, replicates, strict=True):
        if one.runaway is not None and isinstance(function, Parameters):
            row[:] = np.where(np.isnan(edge := function.values(one.runaway)), row, edge)
        for here, there in one.witnesses:
            row[moved(function.values(here), function.values(there), scale)] = np.nan
    return values


def _failures(replicates: list[Replicate], undetermined: int) -> tuple[dict[str, int], str]:
    counts = Counter(one.failure for one in replicates if one.failure)
    counts += Counter(not_identified=undetermined)
    causes = listing(
        f"{count} {cause if ' ' not in cause else f'refused ({cause})'}" for cause, count in counts.items()
    )
    return dict(counts), f"{counts.total()} of the {len(replicates)} bootstrap replicates failed: {causes}."


@np.errstate(all="ignore")
def replicate_table(replicates: list[Replicate], block: Quantities) -> pd.DataFrame:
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
def percentile_table(replicates: list[Replicate], blocks: list[Quantities], alpha: float) -> pd.DataFrame:
    """The table of estimates with the replicates' standard deviation and percentile limits."""
    critical_value(alpha)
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
    table = wald_table([label for b in blocks for label in b.labels], estimates, summaries[:, 0], alpha, testable)
    table[["lower", "upper"]] = summaries[:, 1:]
    return table


def _is_fixed(block: Quantities) -> np.ndarray:
    if isinstance(block.function, Parameters):
        return ~np.isnan(block.function.values(block.estimate.target.held))
    return np.zeros(len(block.labels), bool)


def _summary(values: np.ndarray, alpha: float) -> list[float]:
    if len(values) < 2:
        return [np.nan] * 3
    levels = [alpha / 2, 1 - alpha / 2]
    # Interpolating towards an infinite replicate gives NaN, where the limit is that replicate.
    limits, nearest = np.quantile(values, levels), np.quantile(values, levels, method="nearest")
    return [values.std(ddof=1), *np.where(np.isfinite(limits), limits, nearest)]
