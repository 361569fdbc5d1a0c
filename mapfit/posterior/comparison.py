"""The MLE, the MAP and the posterior side by side, and why their limits differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from mapfit.estimate.estimate import Estimate
from mapfit.inference.intervals import interval_table
from mapfit.inference.profile import profile_limits
from mapfit.inference.quantities import Subject, estimated
from mapfit.inference.sandwich import with_covariance
from mapfit.inference.wald import critical_value
from mapfit.marginal.at_modes import AtModes
from mapfit.posterior.draws import posterior_table, quantity_draws
from mapfit.posterior.nuts import diagnostic
from mapfit.posterior.sample import Sample, with_priors

COLUMNS = ["estimate", "std_error", "lower", "upper"]
# In Monte Carlo standard errors. With twenty parameters, one of forty limits passes this by chance once in fifty.
BEYOND_CHANCE = 3.5

type Reason = Literal["no_mle", "prior", "boundary", "robust", "skew", "shift", "wider", "narrower"]


@dataclass(frozen=True, eq=False)
class Compared:
    """`reasons` has each label whose posterior limits differ from Wald's by more than Monte Carlo error."""

    table: pd.DataFrame
    reasons: dict[str, Reason]
    mle: Estimate


def maximum(fitted: Estimate, priors: bool) -> Estimate:
    """The MAP or the MLE, with the same kind of standard errors as the fit."""
    other = with_priors(fitted, priors)
    return fitted if other is fitted else with_covariance(other, fitted.cov_type, fitted.cluster)


@np.errstate(all="ignore")
def compare(
    fitted: Estimate, sample: Sample | None, subject: Subject, alpha: float, advance: Callable[[], None] | None = None
) -> Compared:
    """`subject` gives the quantities to compare, for any estimate of the model."""
    mle, mode = maximum(fitted, False), maximum(fitted, True)
    blocks = estimated(subject(mle.target), mle)
    wald = interval_table(blocks, alpha)[COLUMNS]
    tables = {"wald": wald, "profile": wald.assign(lower=np.nan, upper=np.nan)}
    # What depends on random effects has no profile.
    profiled = [block for block in blocks if not isinstance(block.function, AtModes)]
    if profiled:
        rows = np.repeat([block in profiled for block in blocks], [len(block.labels) for block in blocks])
        tables["profile"].loc[rows, ["lower", "upper"]] = profile_limits(profiled, alpha, advance)
    if mode.target.estimator == "MAP":
        tables["map"] = interval_table(estimated(subject(mode.target), mode), alpha)[COLUMNS]
    reasons: dict[str, Reason] = {}
    if sample is not None:
        draws = quantity_draws(sample, subject)[1]
        tables["posterior"] = posterior_table(wald.index, draws, alpha)[COLUMNS]
        lower, upper = map(np.concatenate, zip(*(block.span for block in blocks), strict=True))
        reasons = _reasons(mle, tables, limit_errors(draws, alpha), lower, upper)
    index = pd.MultiIndex.from_tuples([(x, method) for x in wald.index for method in tables], names=["label", "method"])
    values = np.stack([table.to_numpy() for table in tables.values()], axis=1).reshape(-1, len(COLUMNS))
    return Compared(pd.DataFrame(values, index, COLUMNS), reasons, mle)


def limit_errors(draws: np.ndarray, alpha: float) -> np.ndarray:
    """The Monte Carlo errors of each quantity's two limits."""
    tails = [diagnostic("mcse", draws, method="quantile", prob=share) for share in (alpha / 2, 1 - alpha / 2)]
    # That estimate is noisy itself, so it is not let fall below what independent draws of a normal would give.
    density = np.exp(-(critical_value(alpha) ** 2) / 2) / np.sqrt(2 * np.pi)
    floor = np.sqrt(alpha / 2 * (1 - alpha / 2) / draws[..., 0].size) / density
    quartiles = np.quantile(draws, [0.25, 0.75], axis=(0, 1))
    return np.fmax(
        np.column_stack(tails) * np.ptp(draws, (0, 1))[:, None], (floor * np.diff(quartiles, axis=0) / 1.35).T
    )


def _reasons(
    mle: Estimate, tables: dict[str, pd.DataFrame], std_errors: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> dict[str, Reason]:
    limits = {method: table[["lower", "upper"]].to_numpy() for method, table in tables.items()}
    wald, posterior = limits["wald"], limits["posterior"]
    gap, labels = posterior - wald, tables["wald"].index
    size, undefined = np.abs(gap).max(axis=1), np.isnan(wald).any(axis=1)
    differs = (undefined | (np.abs(gap) > BEYOND_CHANCE * std_errors).any(axis=1)) & (posterior[:, 0] < posterior[:, 1])
    moved = np.abs(limits.get("map", wald) - wald).max(axis=1)
    diagnosis = mle.diagnosis
    on_edge = labels.isin(mle.target.problem.layout.names(diagnosis.on_boundary | diagnosis.non_regular))
    # A derived quantity has no position, but if nothing else is wrong then a bound is why it has no limits.
    on_edge |= diagnosis.converged and not diagnosis.unidentified.any()
    # Skew can cancel a shift at one limit, so the centre is asked too.
    centre = (tables["posterior"]["estimate"] - tables["wald"]["estimate"]).to_numpy()
    displaced = (np.abs(gap.sum(axis=1)) > np.abs(gap[:, 1] - gap[:, 0])) | (np.abs(centre) > size / 2)
    # Skew shows in the profile too, or else in the posterior's own limits around its mean.
    lean = [
        (limits["profile"] - wald).sum(axis=1),
        posterior.sum(axis=1) - 2 * tables["posterior"]["estimate"].to_numpy(),
    ]
    explained = np.fmax(*(np.sign(gap.sum(axis=1)) * np.array(lean))) > np.abs(gap.sum(axis=1)) / 3
    # The first that applies is the reason.
    causes: dict[Reason, np.ndarray] = {
        "no_mle": undefined & ~on_edge,
        "prior": moved > size / 2,
        "boundary": undefined | (wald[:, 0] < lower) | (wald[:, 1] > upper),
        "robust": np.full(len(size), mle.cov_type != "observed"),
        "skew": displaced & (explained | (len(mle.unconstrained) + len(mle.target.random) == 1)),
        "shift": displaced,
        "wider": gap[:, 1] > gap[:, 0],
        "narrower": differs,
    }
    return {
        labels[row]: next(name for name, applies in causes.items() if applies[row]) for row in np.flatnonzero(differs)
    }
