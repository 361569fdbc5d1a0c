"""The prior as a probability distribution of the free parameters, which is what the evidence averages over."""

import math
from dataclasses import replace

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from mapfit.errors import ModelError
from mapfit.hessian.density import JointDensity
from mapfit.marginal.density import MarginalDensity
from mapfit.model.structure import Parameter, Structure
from mapfit.posterior.angles import is_circular
from mapfit.target import Target

# The joint transforms whose distributions integrate to one with PyMC's Jacobian.
NORMALISED_TRANSFORMS = ("", "circular", "interval", "simplex", "sumto1", "zerosum")
# Log densities this close are the same but for rounding.
SAME_LOG_DENSITY = 1e-9


def without_fixed_priors(target: Target) -> Target:
    """The target in which a fixed parameter is a constant of the model, and so has no prior."""
    full = target.full
    if isinstance(full, MarginalDensity):
        return replace(target, full=replace(full, priors=_of_free(full.priors, target)))
    assert isinstance(full, JointDensity)
    return replace(target, full=_of_free(full, target))


def _of_free(density: JointDensity, target: Target) -> JointDensity:
    columns = target.problem.layout.columns
    terms = []
    for term in density.terms:
        if term.role != "prior" or term.name not in columns or term.kept is not None:
            terms.append(term)
            continue
        free = target.free[columns[term.name]].ravel()
        if free.all():
            terms.append(term)
        elif free.any() and term.function.size == len(free):
            kept = np.flatnonzero(free)
            terms.append(replace(term, function=term.function.select(kept), kept=kept))
        elif free.any():
            raise ModelError(
                f"The elements of {term.name!r} have one joint prior, so holding some of them leaves the rest without "
                "a known one. Declare the smaller model, and compare the two fits."
            )
    return replace(density, terms=tuple(terms))


def unnormalised(target: Target) -> dict[str, str]:
    """The free variables and penalties whose densities are not known to integrate to one, each with the reason."""
    joint = target.joint
    problem = joint.problem
    reasons = dict.fromkeys(problem.penalties, "is a Potential, whose integral is unknown")
    for p in problem.parameters:
        if not joint.free[problem.layout.columns[p.name]].any():
            continue
        if _is_improper(problem.structure, p):
            reasons[p.name] = "has an improper prior"
        elif _is_cut(joint, p):
            reasons[p.name] = "has a transform that cuts off part of its prior (pm.Truncated would allow for that)"
        elif _is_ordered(p):
            if not _is_exchangeable(joint, p):
                reasons[p.name] = "is ordered and its elements have different priors, whose integral is then unknown"
        elif not p.elementwise and p.transform_name not in NORMALISED_TRANSFORMS:
            reasons[p.name] = f"has the transform {p.transform_name!r}, under which its prior's integral is unknown"
    return reasons


def log_orderings(target: Target) -> float:
    """What ordered vectors add to the log prior: K independent and like elements are in order once in K! times."""
    joint = target.joint
    unknown = unnormalised(target)
    total = 0.0
    for p in joint.problem.parameters:
        columns = joint.problem.layout.columns[p.name]
        if _is_ordered(p) and p.name not in unknown and joint.free[columns].all():
            total += columns.size / columns.shape[-1] * math.lgamma(columns.shape[-1] + 1)
    return total


def _is_improper(structure: Structure, parameter: Parameter) -> bool:
    """Whether its distribution is flat in some direction, as is a walk from a flat start."""
    rv = structure.named[parameter.name]
    others = [x for x in structure.values if x is not rv]
    own = [x for x in ancestors([rv], others) if x.owner and x not in others]
    return any(isinstance(x.owner.op, pm.Flat | pm.HalfFlat | pm.ICAR) for x in own)


def _is_ordered(parameter: Parameter) -> bool:
    steps = getattr(parameter.transform, "transform_list", [parameter.transform])
    return any(getattr(step, "name", "") == "ordered" for step in steps)


def _log_prior_at(joint: Target, parameter: Parameter, values: np.ndarray) -> np.ndarray:
    """A variable's log prior as PyMC wrote it, which unlike the traced term is right outside the transform's range."""
    problem = joint.problem
    theta = np.where(joint.free, problem.start, joint.fixed_values)
    theta[problem.layout.columns[parameter.name]] = values
    graph = next(term.graph for term in problem.structure.terms if term.name == parameter.name)
    return problem.evaluate_at([graph], theta, lowered=True)[0]


def _is_cut(joint: Target, parameter: Parameter) -> bool:
    """Whether the prior has density just beyond an end of the transform's range."""
    columns = joint.problem.layout.columns[parameter.name]
    start = joint.problem.start[columns]
    ends = [-math.pi, math.pi] if is_circular(parameter) else [each[columns] for each in joint.problem.support]
    for end in ends:
        if np.isfinite(end).any():
            beyond = end + (end - start) / 1000
            if np.isfinite(_log_prior_at(joint, parameter, beyond)).any():
                return True
    return False


def _is_exchangeable(joint: Target, parameter: Parameter) -> bool:
    """Whether each element along the last axis has its own density, and the same one."""
    start = joint.problem.start[joint.problem.layout.columns[parameter.name]]
    for element in range(start.shape[-1]):
        values = _log_prior_at(joint, parameter, np.broadcast_to(start[..., [element]], start.shape))
        if values.shape != start.shape or not (np.ptp(values, axis=-1) < SAME_LOG_DENSITY).all():
            return False
    # Equal priors at the start may differ elsewhere if they are read from another vector of parameters.
    return all(not joint.problem.shape_of(parent) for parent in parameter.parents)
