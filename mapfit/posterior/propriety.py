"""Whether the posterior has a finite integral, found by following each parameter that has a flat prior."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from mapfit.errors import Finding, listing
from mapfit.estimate.estimate import Estimate
from mapfit.formula.priors import suggested_priors
from mapfit.hessian.transforms import EXTREME, Kind
from mapfit.posterior.tails import (
    OUT_OF_REACH,
    HalfAxis,
    Tail,
    tail_at_bound,
    tail_at_infinity,
    tail_with_the_rest_held,
    unbounded_half_axes,
)
from mapfit.target import Target

# A Potential's bound is looked for at this multiple of the distance along which a diverging estimate was followed.
FAR_ALONG_A_RAY = 1e6


@dataclass(frozen=True)
class Propriety:
    """The `finding`, if the posterior cannot be sampled. It is improper in the `remote` parameters, out of reach."""

    finding: Finding | None = None
    remote: tuple[str, ...] = ()


def propriety(mode: Estimate) -> Propriety:
    """Judge the posterior's tails from `mode`, the maximum with every prior and penalty in place."""
    target = mode.target
    layout = target.problem.layout
    suspect = _flat_and_unbounded(target) & mode.at_maximum
    rising = suspect & mode.diagnosis.diverging
    if rising.any() and not _penalised_far_out(mode):
        return Propriety(_improper_far_out(target, rising, "the likelihood keeps rising"))

    # For each kind of tail, a mask of the parameters that have one.
    tails = {name: np.zeros(layout.size, bool) for name in get_args(Tail.__value__)}
    for axis in _towards_infinity(mode, suspect):
        tail = tail_at_infinity(axis)
        if tail == "falls" and target.random and axis.logarithmic:
            tail = tail_with_the_rest_held(axis, suspect)
        tails[tail][axis.position] = True
    if tails["level"].any():
        reason = f"the likelihood levels off within {OUT_OF_REACH:g} of its maximum"
        return Propriety(_improper_far_out(target, tails["level"], reason))
    if tails["heavy"].any():
        reason = "the likelihood falls too slowly to have a finite integral"
        return Propriety(_improper_far_out(target, tails["heavy"], reason))

    for axis in _towards_bounds(mode):
        tails[tail_at_bound(axis)][axis.position] = True
    if tails["heavy"].any():
        return Propriety(_improper_at_bound(target, tails["heavy"]))
    return Propriety(remote=layout.names(tails["remote"]))


def drifted_to_infinity(target: Target, theta: np.ndarray) -> Finding | None:
    """The finding for draws (chains, draws, P) that reached the end of floating point, in a direction not checked."""
    drifted = _flat_and_unbounded(target) & ~(np.abs(theta) < EXTREME).all(axis=(0, 1))
    return _improper_far_out(target, drifted, "the chains drift without end") if drifted.any() else None


def _flat_priors(target: Target) -> np.ndarray:
    """A mask of the free parameters whose prior is constant."""
    flat = target.free.copy()
    columns = target.problem.layout.columns
    for term in target.full.priors.terms:
        if term.role == "prior" and not term.constant and term.name in columns:
            flat[columns[term.name]] = False
    return flat


def _flat_and_unbounded(target: Target) -> np.ndarray:
    return _flat_priors(target) & target.full.bounds.reach_infinity


def _penalised_far_out(mode: Estimate) -> bool:
    """Whether a Potential bounds the parameters, further out than the likelihood has any gradient left."""
    penalties = mode.target.full.priors.only("penalty")
    if not penalties.terms:
        return False
    return all(penalties.evaluate(ray.at(FAR_ALONG_A_RAY), 0).value == -np.inf for ray in mode.diagnosis.rays)


def _towards_infinity(mode: Estimate, suspect: np.ndarray) -> list[HalfAxis]:
    """The half axes on which a parameter in the mask `suspect` goes to infinity."""
    transform = mode.target.transform
    followed = suspect[transform.owners]
    if len(transform.tied):  # a joint coordinate would move a fixed parameter
        followed &= transform.kinds != Kind.JOINT
    return [axis for coordinate in np.flatnonzero(followed).tolist() for axis in unbounded_half_axes(mode, coordinate)]


def _towards_bounds(mode: Estimate) -> list[HalfAxis]:
    """The half axes to a bound that could hold infinite probability: under a Potential's prior, or in a spike."""
    target = mode.target
    transform = target.transform
    if mode.at_maximum:
        suspect = np.zeros(len(mode.theta), bool)
        for term in target.full.priors.only("penalty").terms:
            suspect[term.function.columns()] = True
    else:
        suspect = mode.diagnosis.diverging
    followed = (suspect & _flat_priors(target))[transform.owners]
    sides: dict[int, tuple[int, ...]] = {Kind.LOG: (-1,), Kind.LOGIT: (-1, 1)}
    axes = []
    for coordinate in np.flatnonzero(followed).tolist():
        for side in sides.get(transform.kinds[coordinate], ()):
            if mode.at_maximum or side * mode.unconstrained[coordinate] > 0:
                axes.append(HalfAxis(mode, coordinate, side, logarithmic=True))
    return axes


def _improper_at_bound(target: Target, named: np.ndarray) -> Finding:
    labels = target.problem.layout.names(named)
    message = (
        f"The posterior is improper, so there are no draws: at the edge of the range of {listing(labels)} its density "
        "rises too fast to have a finite integral. A prior such as 1 / x does that wherever the data allow x = 0, and "
        "so do data that are fitted exactly. Declare a proper prior that vanishes there, such as pm.LogNormal."
    )
    return Finding("improper_posterior", labels, message)


def _improper_far_out(target: Target, named: np.ndarray, reason: str) -> Finding:
    layout = target.problem.layout
    bounds = target.full.bounds
    labels = layout.names(named)
    first = np.flatnonzero(named)[0]
    variable = layout.variables(named)[0]
    specification = target.problem.specification
    if specification is not None:
        names = layout.variables(_flat_and_unbounded(target))
        positive = [name for name in names if (bounds.lower[layout.columns[name]] == 0).all()]
        priors = suggested_priors(specification, layout.variables(named), names, positive)
        example = f"{priors} in regression, with sizes that suit"
    elif bounds.lower[first] == 0:
        example = f"pm.Exponential({variable!r}, scale=s), with s a plausible value"
    elif np.isfinite([bounds.lower[first], bounds.upper[first]]).any():
        example = f"pm.TruncatedNormal({variable!r}, ...)"
    else:
        example = f"pm.Normal({variable!r}, 0, s), with s the size of the largest plausible value"
    message = (
        f"The posterior is improper, so there are no draws: far out along {listing(labels)}, where the prior is flat, "
        f"{reason}. Declare a proper prior, such as {example}. priors=False will still give the MLE."
    )
    return Finding("improper_posterior", labels, message)
