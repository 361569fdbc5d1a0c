"""Whether the posterior has a finite integral, found by following each parameter that has a flat prior."""

from dataclasses import dataclass

import numpy as np

from mapfit.errors import Finding, listing
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.transforms import EXTREME, Kind
from mapfit.posterior.tails import OUT_OF_REACH, Way, edge, tail, ways_out
from mapfit.target import Target


@dataclass(frozen=True)
class Propriety:
    """The `finding`, if the posterior cannot be sampled. It is improper in the `remote` parameters, out of reach."""

    finding: Finding | None = None
    remote: tuple[str, ...] = ()


def flat_priors(target: Target) -> np.ndarray:
    """Which free parameters have a prior that is constant."""
    flat, columns = target.free.copy(), target.problem.layout.columns
    for term in target.full.terms:
        if term.role == "prior" and not term.constant and term.name in columns:
            flat[columns[term.name]] = False
    return flat


def _open_ended(target: Target) -> np.ndarray:
    return flat_priors(target) & (np.isinf(target.full.bounds.lower) | np.isinf(target.full.bounds.upper))


def propriety(mode: Estimate) -> Propriety:
    """`mode` is the maximum with every prior and penalty in place."""
    target, layout, transform = mode.target, mode.target.problem.layout, mode.target.transform
    open_ended = _open_ended(target) & mode.at_maximum
    if (named := open_ended & mode.diagnosis.diverging).any() and not _penalised_far_out(mode):
        return Propriety(_far_out(target, named, "the likelihood keeps rising"))
    tails = {name: np.zeros(layout.size, bool) for name in ("falls", "level", "heavy", "remote")}
    for coordinate, position in enumerate(transform.owners):
        if len(transform.tied) and transform.kinds[coordinate] == Kind.JOINT:
            continue
        for way in ways_out(mode, coordinate) if open_ended[position] else ():
            tails[tail(way)][position] = True
    if (named := tails["level"]).any():
        return Propriety(_far_out(target, named, f"the likelihood levels off within {OUT_OF_REACH:g} of its maximum"))
    if (named := tails["heavy"]).any():
        return Propriety(_far_out(target, named, "the likelihood falls too slowly to have a finite integral"))
    for way in _ways_to_edges(mode):
        tails[edge(way)][transform.owners[way.coordinate]] = True
    if (named := tails["heavy"]).any():
        return Propriety(_at_an_edge(target, named))
    return Propriety(remote=layout.names(tails["remote"]))


def ran_off(target: Target, theta: np.ndarray) -> Finding | None:
    """For draws that reached the end of floating point, along a way that no single parameter's walk took."""
    named = _open_ended(target) & ~(np.abs(theta) < EXTREME).all(axis=(0, 1))
    return _far_out(target, named, "the chains drift without end") if named.any() else None


def _penalised_far_out(mode: Estimate) -> bool:
    """Whether a Potential bounds the parameters, further out than the likelihood has any slope left."""
    penalties = mode.target.full.only("penalty")
    far = (ray.at(1e6) for ray in mode.diagnosis.rays)
    return bool(penalties.terms) and all(penalties.evaluate(theta, 0).value == -np.inf for theta in far)


def _ways_to_edges(mode: Estimate) -> list[Way]:
    """An edge can hold infinite probability only under a Potential's prior, or in a spike of the likelihood."""
    target, transform = mode.target, mode.target.transform
    suspect = np.zeros(len(mode.theta), bool) if mode.at_maximum else mode.diagnosis.diverging
    for term in target.full.only("penalty").terms if mode.at_maximum else ():
        suspect[term.function.columns()] = True
    suspect = (suspect & flat_priors(target))[transform.owners]
    logs, logits = (np.flatnonzero(transform.kinds == kind) for kind in (Kind.LOG, Kind.LOGIT))
    ways = [Way(mode, int(j), -1, True) for j in (*logs, *logits) if suspect[j]]
    ways += [Way(mode, int(j), 1, True) for j in logits if suspect[j]]
    return [way for way in ways if mode.at_maximum or way.side * mode.unconstrained[way.coordinate] > 0]


def _at_an_edge(target: Target, named: np.ndarray) -> Finding:
    labels = target.problem.layout.names(named)
    message = (
        f"The posterior is improper, so there are no draws: at the edge of the range of {listing(labels)} its density "
        "rises too fast to have a finite integral. A prior such as 1 / x does that wherever the data allow x = 0, and "
        "so do data that are fitted exactly. Declare a proper prior that vanishes there, such as pm.LogNormal."
    )
    return Finding("improper_posterior", labels, message)


def _far_out(target: Target, named: np.ndarray, reason: str) -> Finding:
    layout, first = target.problem.layout, np.flatnonzero(named)[0]
    labels, bounds = layout.names(named), target.full.bounds
    variable = next(name for name, columns in layout.columns.items() if first in columns)
    example = f"pm.Normal({variable!r}, 0, s), with s the size of the largest plausible value"
    if bounds.lower[first] == 0:
        example = f"pm.Exponential({variable!r}, scale=s), with s a plausible value"
    elif np.isfinite([bounds.lower[first], bounds.upper[first]]).any():
        example = f"pm.TruncatedNormal({variable!r}, ...)"
    message = (
        f"The posterior is improper, so there are no draws: far out along {listing(labels)}, where the prior is flat, "
        f"{reason}. Declare a proper prior, such as {example}. priors=False will still give the MLE."
    )
    return Finding("improper_posterior", labels, message)
