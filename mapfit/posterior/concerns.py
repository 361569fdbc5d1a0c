"""Reasons to doubt a sampler's draws, each with its remedy."""

from typing import Literal

from mapfit.errors import Finding, listing, warn
from mapfit.posterior.nuts import HIGH_RHAT, LOW_ESS
from mapfit.posterior.sample import CAREFUL, PosteriorDraws, meets_jumps

# Beyond this R-hat, or this share of divergent draws, the draws are probably wrong and not merely few.
GRAVE_RHAT = 1.1
GRAVE_DIVERGENCES = 0.01
# A low ESS is to be expected of a run that was asked to be short, unless it is also below this share of the draws.
GRAVE_EFFICIENCY = 0.2
# More draws are advised with this much to spare, since a low ESS is itself uncertain.
SPARE_DRAWS = 2.0

type ConcernKind = Literal["divergences", "r_hat", "ess", "multimodal"]


def concerns(sample: PosteriorDraws) -> dict[ConcernKind, str]:
    """A message for each kind of trouble that the chains show, for a summary."""
    found = _failures(sample, HIGH_RHAT, 0.0, LOW_ESS)
    total = sample.chains.constrained.size
    if total < LOW_ESS:
        found.setdefault(
            "ess", f"{total} draws are too few for an effective sample size (ESS) of {LOW_ESS}. Take more."
        )
    return found


def grave_concerns(sample: PosteriorDraws) -> dict[ConcernKind, str]:
    """Those of the `concerns` that deserve a warning as well."""
    least_ess = min(LOW_ESS, GRAVE_EFFICIENCY * sample.chains.constrained.size)
    return _failures(sample, GRAVE_RHAT, GRAVE_DIVERGENCES, least_ess)


def warn_of_trouble(drawn: PosteriorDraws | Finding) -> None:
    """Warn of a posterior that could not be sampled, or of each of the `grave_concerns` about its draws."""
    messages = [drawn.message] if isinstance(drawn, Finding) else list(grave_concerns(drawn).values())
    for message in messages:
        warn(message)


def _failures(
    sample: PosteriorDraws, most_rhat: float, most_divergent_share: float, least_ess: float
) -> dict[ConcernKind, str]:
    chains = sample.chains
    total = chains.constrained.size
    found: dict[ConcernKind, str] = {}
    if sample.finding:
        found["multimodal"] = sample.finding.message
    if chains.divergences > most_divergent_share * total:
        can_raise = chains.tuning.target_accept < CAREFUL.target_accept and not meets_jumps(chains)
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
    low = chains.ess < least_ess
    if low.any():
        names = listing(sample.target.problem.layout.names(low))
        least = chains.ess[low].min()
        found["ess"] = (
            f"The effective sample size (ESS) of {names} is as low as {least:.0f}, and limits need {LOW_ESS}. "
            f"Take more draws: about {SPARE_DRAWS * LOW_ESS / least:.0f} times as many."
        )
    return found
