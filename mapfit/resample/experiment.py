"""How often intervals contain the truth, by simulating data sets and fitting each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mapfit.errors import ModelError, collecting_warnings, listing
from mapfit.estimate.estimate import Estimate, SearchSettings, estimate
from mapfit.predict.prior import check_drawable, draw_parameters, in_support
from mapfit.predict.simulate import Simulator
from mapfit.target import Target

# A method takes a fit and a generator, and gives the estimate and the two limits of each quantity, as columns.
type Method = Callable[[Estimate, np.random.Generator], np.ndarray]

_RECORD = ["truth", "estimate", "lower", "upper", "doubtful"]


def true_values(target: Target, truth: Any) -> np.ndarray | None:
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


@dataclass(frozen=True, eq=False)
class Experiment:
    """The work of one replicate. `values` gives the quantities for a target at a parameter vector."""

    target: Target
    theta: np.ndarray | None
    values: Callable[[Target, np.ndarray], np.ndarray]
    methods: Mapping[str, Method]

    def __reduce__(self) -> tuple:
        return Experiment, tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.target)

    def __call__(self, random: np.random.Generator) -> np.ndarray:
        """The record by quantity and method. Whatever goes wrong leaves NaN limits, and so counts as a miss."""
        theta = draw_parameters(self.target, random) if self.theta is None else self.theta
        truth = self.values(self.target, theta)
        record = np.full((len(truth), len(self.methods), len(_RECORD)), np.nan)
        record[..., 0], record[..., -1] = truth[:, None], True
        try:
            fitted = estimate(self.simulator.simulated(theta, random), theta, SearchSettings())
        except ModelError:
            return record
        # Each method has a stream of its own, so that asking for another does not change it.
        seed = int(random.integers(2**63))
        for column, method in enumerate(self.methods.values()):
            with collecting_warnings() as trouble:
                try:
                    record[:, column, 1:-1] = method(fitted, np.random.default_rng(seed))
                except ModelError:
                    continue
            record[:, column, -1] = bool(fitted.findings or trouble)
        return record


def replicates_frame(records: list[np.ndarray], labels: list[str], methods: list[str]) -> pd.DataFrame:
    index = pd.MultiIndex.from_tuples(
        [(label, method, number) for label in labels for method in methods for number in range(len(records))],
        names=["label", "method", "replicate"],
    )
    frame = pd.DataFrame(np.stack(records, axis=2).reshape(-1, len(_RECORD)), index, _RECORD)
    frame.insert(4, "covered", (frame["lower"] <= frame["truth"]) & (frame["truth"] <= frame["upper"]))
    return frame.astype({"doubtful": bool})


def coverage_table(replicates: pd.DataFrame) -> pd.DataFrame:
    too_low, too_high = replicates["upper"] < replicates["truth"], replicates["lower"] > replicates["truth"]
    counts = {"too_low": too_low, "too_high": too_high, "undefined": ~(replicates["covered"] | too_low | too_high)}
    widths = replicates["upper"] - replicates["lower"]
    groups = replicates.assign(width=widths, **counts).groupby(level=["label", "method"], sort=False)
    share = groups["covered"].mean()
    table = {"coverage": share, "mc_error": np.sqrt(share * (1 - share) / groups.size())}
    table["mean_width"] = groups["width"].agg(
        lambda widths: np.mean(widths.dropna().to_numpy()) if widths.count() else np.nan
    )
    return pd.DataFrame(table).join(groups[[*counts, "doubtful"]].sum())
