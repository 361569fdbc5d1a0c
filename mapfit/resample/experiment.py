"""How often intervals contain the truth, by simulating data sets and fitting each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, check_method, collecting_warnings, listing, names_of
from mapfit.estimate.covariance_kind import ROBUST
from mapfit.estimate.estimate import Estimate, estimate
from mapfit.estimate.integration import with_checked_integral
from mapfit.inference.intervals import interval_table
from mapfit.inference.quantities import Quantities, Subject, estimated, parameters, parameters_and_derived
from mapfit.inference.sandwich import with_covariance
from mapfit.inference.wald import COLUMNS
from mapfit.numerics.seeded_runs import Streams
from mapfit.posterior.concerns import warn_of_trouble
from mapfit.posterior.draws import subject_table
from mapfit.posterior.nuts import Settings, settings_of
from mapfit.posterior.sample import sample
from mapfit.predict.prior import check_drawable, draw_parameters, in_support
from mapfit.predict.simulate import Simulator
from mapfit.predict.tangent_model import check_model, rstar_table
from mapfit.resample.batched import Simulations, simulated_batch_size
from mapfit.resample.bootstrap import bootstrap_replicates, percentile_table, warn_if_limits_are_outcomes
from mapfit.resample.wald_batches import BATCHED_METHODS, WaldBatches, wald_batches
from mapfit.target import Target

METHODS = ("wald", "transformed", "robust", "profile", "rstar", "bootstrap", "posterior")
# Noise in the limits of single replicates largely averages out, so these can be smaller than for one fit.
BOOTSTRAP_SIZE = 400
SAMPLER: dict[str, Any] = {"draws": 500, "chains": 2}
# Each batch has its own test of concavity, which a larger one than this hardly notices.
LARGEST_STACK = 256

_RECORD = ["truth", "estimate", "lower", "upper", "doubtful"]
_FROM_TABLE = COLUMNS.get_indexer(_RECORD[1:-1])


def checked_methods(methods: str | Sequence[str]) -> list[str]:
    """The distinct methods that ``methods=`` names, of which there must be one at least."""
    names = list(dict.fromkeys(names_of(methods)))
    if not names:
        raise ModelError(f"methods= is empty. The choices are {listing(map(repr, METHODS))}.")
    for name in names:
        check_method(name, METHODS, "methods")
    return names


def sampler_settings(mcmc: Any) -> Settings:
    """The sampler's settings for each replicate: `SAMPLER`, with whatever ``mcmc=`` changes."""
    if isinstance(mcmc, Mapping):
        return settings_of({**SAMPLER, **mcmc}) or Settings(**SAMPLER)
    settings_of(mcmc)  # which refuses all but None, True and False
    return Settings(**SAMPLER)


@dataclass(frozen=True, eq=False)
class Experiment:
    """The work of `n` replicates. The truth is `theta`, or if that is None a new draw from the prior for each."""

    target: Target
    theta: np.ndarray | None
    subject: Subject
    methods: Sequence[str]
    alpha: float
    settings: Settings
    n: int
    streams: Streams

    def __reduce__(self) -> tuple:
        return Experiment, tuple(getattr(self, field.name) for field in fields(self))  # without what is cached

    @cached_property
    def simulator(self) -> Simulator:
        """Draws new responses."""
        return Simulator(self.target)

    @cached_property
    def blocks(self) -> list[Quantities]:
        """The quantities that are studied."""
        return self.subject(self.target)

    @cached_property
    def _simulations(self) -> Simulations | None:
        """Data sets come in batches if they could be solved together, so that they do not depend on the methods."""
        if self.theta is None:
            return None
        size = simulated_batch_size(self.simulator, LARGEST_STACK)
        return None if size == 1 else Simulations(self.simulator, self.theta, size)

    @cached_property
    def _batches(self) -> WaldBatches | None:
        if self._simulations is None or not BATCHED_METHODS.issuperset(self.methods) or self.target.integrated.any():
            return None
        with np.errstate(all="ignore"):
            return wald_batches(self._simulations, self.subject)

    @property
    def size(self) -> int:
        """The number of replicates that one call gives."""
        return 1 if self._batches is None else self._batches.simulations.size

    def __call__(self, number: int) -> list[np.ndarray]:
        """The records of the call with this number, each by quantity, method and `_RECORD`."""
        if self._batches is None:
            return [self._alone(number)]
        first = number * self.size
        intervals = self._batches.intervals(self._drawn(number), self.methods, self.alpha)[: self.n - first]
        records = np.repeat(self._missed(self._batches.simulations.theta)[None], len(intervals), axis=0)
        records[..., 1:-1] = intervals
        records[..., -1] = False
        for k in np.flatnonzero(~np.isfinite(intervals).all(axis=(1, 2, 3))).tolist():
            records[k] = self._alone(first + k)
        return list(records)

    @cached_property
    def _drawn(self) -> Callable[[int], np.ndarray]:
        """From the number of a batch to its responses. Its stream has a second number, which no replicate's has."""
        simulations, streams = self._simulations, self.streams
        assert simulations is not None
        return lru_cache(maxsize=1)(lambda number: simulations.draw(streams(number, 1)))

    def _simulated(self, number: int, theta: np.ndarray, random: np.random.Generator) -> Target:
        if self._simulations is None:
            return self.simulator.simulated(theta, random)
        batch, member = divmod(number, self._simulations.size)
        return self._simulations.alone(self._drawn(batch)[member])

    def _missed(self, theta: np.ndarray) -> np.ndarray:
        """The record of a replicate at `theta` that has no intervals."""
        truth = np.concatenate([block.function.values(theta) for block in self.blocks])
        record = np.full((len(truth), len(self.methods), len(_RECORD)), np.nan)
        record[..., 0] = truth[:, None]
        record[..., -1] = True
        return record

    def _alone(self, number: int) -> np.ndarray:
        """One replicate's record, by the full solver. Whatever goes wrong leaves NaN limits, and so is a miss."""
        random = self.streams(number)
        theta = draw_parameters(self.target, random) if self.theta is None else self.theta
        record = self._missed(theta)
        try:
            fitted = with_checked_integral(estimate(self._simulated(number, theta, random), theta), theta)
        except ModelError:
            return record
        # Each method has a stream of its own, so that asking for another does not change it.
        seed = int(random.integers(2**63))
        for column, method in enumerate(self.methods):
            with collecting_warnings() as trouble:
                try:
                    table = self._table(method, fitted, np.random.default_rng(seed))
                except ModelError:
                    continue
            record[:, column, 1:-1] = table.to_numpy()[:, _FROM_TABLE]
            record[:, column, -1] = bool(fitted.findings or trouble)
        return record

    def _table(self, method: str, fitted: Estimate, random: np.random.Generator) -> pd.DataFrame:
        if method == "posterior":
            drawn = sample(fitted, self.settings, random)
            warn_of_trouble(drawn)
            return subject_table(drawn, self.subject, self.alpha)
        blocks = self.subject(fitted.target)
        if method == "bootstrap":
            replicates = bootstrap_replicates(fitted, BOOTSTRAP_SIZE, random_seed=random)
            return percentile_table(replicates, estimated(blocks, fitted), self.alpha)
        if method == "rstar":
            return rstar_table(estimated(blocks, fitted), self.alpha)
        if method == "robust":
            return interval_table(estimated(blocks, with_covariance(fitted, ROBUST)), self.alpha)
        return interval_table(estimated(blocks, fitted), self.alpha, method)

    def replicates_frame(self, records: list[np.ndarray]) -> pd.DataFrame:
        """The records by label, method and replicate, with the column ``covered`` added."""
        labels = [label for block in self.blocks for label in block.labels]
        index = pd.MultiIndex.from_product(
            [labels, self.methods, np.arange(len(records))], names=["label", "method", "replicate"]
        )
        table = pd.DataFrame(np.stack(records, axis=2).reshape(-1, len(_RECORD)), index, _RECORD)
        covered = (table["lower"] <= table["truth"]) & (table["truth"] <= table["upper"])
        table.insert(_RECORD.index("doubtful"), "covered", covered)
        return table.astype({"doubtful": bool})


def experiment_of(
    target: Target,
    truth: Any,
    methods: Sequence[str],
    params: Any,
    derived: Any,
    alpha: float,
    settings: Settings,
    n: int,
    streams: Streams,
) -> Experiment:
    """The experiment that the arguments of `mapfit.coverage` describe. What no replicate could do is refused now."""
    theta = _true_values(target, truth)
    labels = target.problem.layout.names(target.free) if params is None else parameters(target, params).labels
    subject = partial(parameters_and_derived, labels, derived)
    experiment = Experiment(target, theta, subject, methods, alpha, settings, n, streams)
    unknowable = [label for block in experiment.blocks if block.function.depends_on_latents for label in block.labels]
    if unknowable:
        raise ModelError(f"{listing(unknowable)} depends on the random effects, so it has no true value to cover.")
    if "rstar" in methods:
        check_model(target)
    if "robust" in methods:
        target.density.by_rows("cov_type='robust'")
    experiment.simulator.check(draw_parameters(target, np.random.default_rng(0)) if theta is None else theta)
    warn_if_limits_are_outcomes(experiment.simulator, "Give the model the limits that the design sets in every row.")
    return experiment


def _true_values(target: Target, truth: Any) -> np.ndarray | None:
    """The parameter vector that `truth` gives, or None for a new draw from the prior each time."""
    if truth is None or (isinstance(truth, str) and truth == "prior"):
        check_drawable(target)
        return None
    if not isinstance(truth, Mapping | pd.Series):
        raise ModelError(f"truth must be a dict of values by variable or by label, or 'prior', not {truth!r}.")
    given = target.checked(dict(truth), "truth")
    theta = np.where(np.isnan(given), target.fixed_values, given)
    if np.isnan(theta).any():
        raise ModelError(f"truth has no value for {listing(target.problem.layout.names(np.isnan(theta)))}.")
    if not in_support(target, theta):
        raise ModelError("truth is outside the model's support. Check that shares sum to one, and any ordering.")
    return theta


def coverage_table(replicates: pd.DataFrame) -> pd.DataFrame:
    """By label and method: the share c of n replicates covered, its error sqrt(c (1 - c) / n), and the misses."""
    too_low = replicates["upper"] < replicates["truth"]
    too_high = replicates["lower"] > replicates["truth"]
    counts = {"too_low": too_low, "too_high": too_high, "undefined": ~(replicates["covered"] | too_low | too_high)}
    widths = replicates["upper"] - replicates["lower"]
    groups = replicates.assign(width=widths, **counts).groupby(level=["label", "method"], sort=False)
    share = groups["covered"].mean()
    table = {
        "coverage": share,
        "mc_error": np.sqrt(share * (1 - share) / groups.size()),
        "mean_width": groups["width"].agg(_mean_width),
    }
    return pd.DataFrame(table).join(groups[[*counts, "doubtful"]].sum())


def _mean_width(widths: pd.Series) -> float:
    """The mean of those that exist, which is infinite if one is."""
    return np.mean(widths.dropna().to_numpy()) if widths.count() else np.nan
