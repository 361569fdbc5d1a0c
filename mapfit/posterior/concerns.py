"""Reasons to doubt a sampler's draws, each with its remedy."""

from typing import Literal

from mapfit.errors import listing
from mapfit.posterior.nuts import HIGH_RHAT, LOW_ESS
from mapfit.posterior.sample import CAREFUL, PosteriorDraws

# Beyond this R-hat, or this share of divergent draws, the draws are probably wrong and not merely few.
GRAVE_RHAT = 1.1
GRAVE_DIVERGENCES = 0.01

type ConcernKind = Literal["divergences", "r_hat", "ess", "multimodal"]


def concerns(sample: PosteriorDraws) -> dict[ConcernKind, str]:
    """A message for each kind of trouble that the chains show, for a summary."""
    found = _failures(sample, HIGH_RHAT, 0.0)
    chains = sample.chains
    low, total = chains.ess < LOW_ESS, chains.constrained.size
    if low.any():
        names = listing(sample.target.problem.layout.names(low))
        found["ess"] = (
            f"The effective sample size (ESS) of {names} is as low as {chains.ess[low].min():.0f}, "
            f"and limits need {LOW_ESS}. Take more draws."
        )
    elif total < LOW_ESS:
        found["ess"] = f"{total} draws are too few for an effective sample size (ESS) of {LOW_ESS}. Take more."
    return found


def grave_concerns(sample: PosteriorDraws) -> dict[ConcernKind, str]:
    """Those of the `concerns` that deserve a warning as well."""
    return _failures(sample, GRAVE_RHAT, GRAVE_DIVERGENCES)


def _failures(sample: PosteriorDraws, most_rhat: float, most_divergent_share: float) -> dict[ConcernKind, str]:
    chains = sample.chains
    total = chains.constrained.size
    found: dict[ConcernKind, str] = {}
    if sample.finding:
        found["multimodal"] = sample.finding.message
    if chains.divergences > most_divergent_share * total:
        can_raise = chains.tuning.target_accept < CAREFUL.target_accept
        remedy = "Raise target_accept, or reparameterise" if can_raise else "Reparameterise"
        found["divergences"] = (
            f"{chains.divergences:,} of {total:,} draws diverged, so the sampler may have missed part of "
            f"the posterior. {remedy} the model, or give it firmer priors."
        )
    high = chains.rhat > most_rhat
    if high.any():
        names = listing(sample.target.problem.layout.names(high))
        found["r_hat"] = (
            f"The chains disagree about {names} (R-hat up to {chains.rhat[high].max():.3f}). "
            "Take more draws. If that does not help, look for several modes with arviz.plot_trace."
        )
    return found
