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
from mapfit.numerics.special import NORMAL_IQR
from mapfit.posterior.draws import posterior_table, quantity_draws
from mapfit.posterior.mixing import quantile_errors
from mapfit.posterior.sample import PosteriorDraws, with_priors
from mapfit.predict.tangent_model import rstar_table

COMPARED_COLUMNS = ["estimate", "std_error", "lower", "upper"]
# In Monte Carlo standard errors. With twenty parameters, one of forty limits passes this by chance once in fifty.
BEYOND_CHANCE = 3.5
# A cause is named if it accounts for this share of the gap between the limits.
MAIN_SHARE = 1 / 2
# Less is asked of skew, since the asymmetry that is measured shows only a part of its effect.
SKEW_SHARE = 1 / 3

type Reason = Literal["no_mle", "prior", "boundary", "robust", "skew", "shift", "wider", "narrower"]


@dataclass(frozen=True, eq=False)
class Compared:
    """A `table` by label and method, and the maximum `mle` without priors.

    `reasons` has each label whose posterior limits differ from Wald's by more than Monte Carlo error.
    """

    table: pd.DataFrame
    reasons: dict[str, Reason]
    mle: Estimate


def maximum(fitted: Estimate, priors: bool) -> Estimate:
    """The MAP or the MLE, with the same kind of standard errors as the fit."""
    other = with_priors(fitted, priors)
    return fitted if other is fitted else with_covariance(other, fitted.cov_kind)


@np.errstate(all="ignore")
def compare(
    fitted: Estimate,
    sample: PosteriorDraws | None,
    subject: Subject,
    alpha: float,
    advance: Callable[[], None] | None = None,
    rstar: bool = False,
) -> Compared:
    """Wald, profile, MAP and posterior limits at level 1 - alpha, as far as the model and `sample` have them.

    `subject` gives the quantities to compare, for any estimate of the model. `advance` is told of profiles done.
    With `rstar` the MLE has r* limits too.
    """
    mle = maximum(fitted, priors=False)
    mode = maximum(fitted, priors=True)
    blocks = estimated(subject(mle.target), mle)
    wald = interval_table(blocks, alpha)[COMPARED_COLUMNS]
    tables = {"wald": wald, "profile": wald.assign(lower=np.nan, upper=np.nan)}
    # What depends on random effects has no profile.
    profiled = [block for block in blocks if not block.function.depends_on_latents]
    if profiled:
        rows = np.repeat([block in profiled for block in blocks], [len(block.labels) for block in blocks])
        tables["profile"].loc[rows, ["lower", "upper"]] = profile_limits(profiled, alpha, advance)
    if rstar:
        tables["rstar"] = rstar_table(blocks, alpha, advance)[COMPARED_COLUMNS]
    if mode.target.estimator == "MAP":
        tables["map"] = interval_table(estimated(subject(mode.target), mode), alpha)[COMPARED_COLUMNS]
    reasons: dict[str, Reason] = {}
    if sample is not None:
        draws = quantity_draws(sample, subject)[1]
        tables["posterior"] = posterior_table(wald.index, draws, alpha)[COMPARED_COLUMNS]
        lower, upper = np.hstack([block.span for block in blocks])
        reasons = _reasons(mle, tables, limit_errors(draws, alpha), lower, upper)
    index = pd.MultiIndex.from_tuples([(x, method) for x in wald.index for method in tables], names=["label", "method"])
    values = np.stack([table.to_numpy() for table in tables.values()], axis=1).reshape(-1, len(COMPARED_COLUMNS))
    return Compared(pd.DataFrame(values, index, COMPARED_COLUMNS), reasons, mle)


def limit_errors(draws: np.ndarray, alpha: float) -> np.ndarray:
    """The Monte Carlo standard errors (m, 2) of the equal-tailed limits from `draws` (chains, draws, m).

    ArviZ's estimate is noisy itself, so it is not let fall below that for N independent draws of a normal with the
    same quartiles: sqrt(q (1 - q) / N) over the density at the quantile q.
    """
    shares = (alpha / 2, 1 - alpha / 2)
    estimated = np.column_stack([quantile_errors(draws, share) for share in shares])
    first, third = np.quantile(draws, [0.25, 0.75], axis=(0, 1))
    density = np.exp(-(critical_value(alpha) ** 2) / 2) / np.sqrt(2 * np.pi)
    floor = np.sqrt(shares[0] * shares[1] / draws[..., 0].size) / density * (third - first) / NORMAL_IQR
    return np.fmax(estimated, floor[:, None])


def _reasons(
    mle: Estimate, tables: dict[str, pd.DataFrame], mc_errors: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> dict[str, Reason]:
    """Why the posterior's limits differ from Wald's, for each label where they do. `lower` and `upper` are bounds."""
    labels = tables["wald"].index
    limits = {method: table[["lower", "upper"]].to_numpy() for method, table in tables.items()}
    wald = limits["wald"]
    posterior = limits["posterior"]
    gap = posterior - wald
    largest_gap = np.abs(gap).max(axis=1)
    undefined = np.isnan(wald).any(axis=1)
    beyond_chance = (np.abs(gap) > BEYOND_CHANCE * mc_errors).any(axis=1)
    differs = (undefined | beyond_chance) & (posterior[:, 0] < posterior[:, 1])
    moved_by_prior = np.abs(limits.get("map", wald) - wald).max(axis=1)

    diagnosis = mle.diagnosis
    on_bound = labels.isin(mle.target.problem.layout.names(diagnosis.on_boundary | diagnosis.non_regular))
    # A derived quantity has no position, but if nothing else is wrong then a bound is why it has no limits.
    on_bound |= diagnosis.converged and not diagnosis.unidentified.any()

    shift = gap[:, 0] + gap[:, 1]
    widening = gap[:, 1] - gap[:, 0]
    mean = tables["posterior"]["estimate"].to_numpy()
    # Skew can cancel a shift at one limit, so the centre is asked too.
    centre_moved = np.abs(mean - tables["wald"]["estimate"].to_numpy()) > MAIN_SHARE * largest_gap
    displaced = (np.abs(shift) > np.abs(widening)) | centre_moved
    # Skew shows in the profile too, or else in the posterior's own limits around its mean.
    profile_skew = np.sign(shift) * (limits["profile"] - wald).sum(axis=1)
    posterior_skew = np.sign(shift) * (posterior.sum(axis=1) - 2 * mean)
    skewed = np.fmax(profile_skew, posterior_skew) > SKEW_SHARE * np.abs(shift)
    nothing_to_average_over = len(mle.unconstrained) + len(mle.target.random) == 1

    # The first that applies is the reason.
    causes: dict[Reason, np.ndarray] = {
        "no_mle": undefined & ~on_bound,
        "prior": moved_by_prior > MAIN_SHARE * largest_gap,
        "boundary": undefined | (wald[:, 0] < lower) | (wald[:, 1] > upper),
        "robust": np.full(len(labels), mle.cov_type != "observed"),
        "skew": displaced & (skewed | nothing_to_average_over),
        "shift": displaced,
        "wider": widening > 0,
        "narrower": differs,
    }
    reasons: dict[str, Reason] = {}
    for row in np.flatnonzero(differs):
        reasons[labels[row]] = next(name for name, applies in causes.items() if applies[row])
    return reasons
