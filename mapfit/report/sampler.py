"""What a summary says about the posterior's draws."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mapfit.errors import listing

if TYPE_CHECKING:
    from mapfit.posterior.sample import Sample

# Beyond these the draws are probably wrong and not merely few, which deserves a warning as well.
GRAVE_RHAT, GRAVE_DIVERGENCES = 1.1, 0.01


def concerns(sample: Sample | None, grave: bool = False) -> list[str]:
    """Each kind of trouble with its remedy, or only the `grave` ones."""
    from mapfit.posterior.nuts import HIGH_RHAT, LOW_ESS

    if sample is None:
        return []
    chains, names, lines = sample.chains, sample.target.problem.layout.names, []
    total = chains.constrained.size
    if chains.divergences > grave * GRAVE_DIVERGENCES * total:
        remedy = "Raise target_accept, or reparameterise" if chains.tuning.target_accept < 0.99 else "Reparameterise"
        lines.append(
            f"divergences: {chains.divergences:,} of {total:,} draws diverged, so the sampler may have missed part of "
            f"the posterior. {remedy} the model, or give it firmer priors."
        )
    if (high := chains.rhat > (GRAVE_RHAT if grave else HIGH_RHAT)).any():
        lines.append(
            f"r_hat: The chains disagree about {listing(names(high))} (R-hat up to {chains.rhat[high].max():.3f}). "
            "Take more draws. If that does not help, look for several modes with arviz.plot_trace."
        )
    if grave:
        return lines
    if (low := chains.ess < LOW_ESS).any():
        lines.append(
            f"ess: The effective sample size (ESS) of {listing(names(low))} is as low as {chains.ess[low].min():.0f}, "
            f"and limits need {LOW_ESS}. Take more draws."
        )
    elif total < LOW_ESS:
        lines.append(f"ess: {total} draws are too few for an effective sample size (ESS) of {LOW_ESS}. Take more.")
    return lines


def verdict(line: str, sample: Sample | None) -> str:
    """The fit's verdict, followed by the sampler's."""
    if sample is None:
        return line
    words = {"divergences": "divergences", "r_hat": "a high R-hat", "ess": "a low ESS"}
    trouble = listing(words[concern.partition(":")[0]] for concern in concerns(sample))
    return f"{line} Posterior: sampled{f', with {trouble}' if trouble else ''}."


def notes(sample: Sample | None) -> list[str]:
    if sample is None:
        return []
    chains, (count, draws) = sample.chains, sample.chains.constrained.shape
    line = f"Posterior: {count} chain{'s' * (count != 1)} of {draws:,} draws"
    if np.isfinite(chains.ess + chains.rhat).any():
        line += f", ESS at least {np.nanmin(chains.ess):,.0f}, R-hat at most {np.nanmax(chains.rhat):.3f}"
    lines = [f"{line}. compare() sets it beside this table."]
    if constrained := int(chains.constrained.sum()):
        lines.append(
            f"The sampler turned back at the edge of the support {constrained:,} time{'s' * (constrained != 1)}. "
            "ArviZ counts those as divergences."
        )
    if sample.remote:
        lines.append(
            f"Strictly, the posterior is improper far out along {listing(sample.remote)}, where the prior is flat. "
            "The likelihood is too low on the way for a chain to get there, so the draws describe the main mode."
        )
    return lines
