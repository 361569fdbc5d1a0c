"""Which variables are random effects. In doubt it asks, because the answer changes the estimates."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.compat.pymc import family_name
from mapfit.errors import ModelError, listing, unknown_name
from mapfit.model.identity import NORMAL_FAMILIES
from mapfit.model.problem import Problem
from mapfit.model.structure import Parameter
from mapfit.model.usage import effect_uses

# Each node of the quadrature costs a pass over the rows, and the weights of far more than this underflow.
MOST_NODES = 200


def with_effects(problem: Problem, random: str | Collection[str | Variable] | None, quadrature: int = 1) -> Problem:
    """The problem with the variables in `random` integrated out, on `quadrature` nodes (one is Laplace's method).

    `random` holds names or variables, or is ``"auto"`` to find them from the model's form.
    """
    known = [p.name for p in problem.parameters if problem.role(p) == "estimated"]
    names = _detected(problem) if isinstance(random, str) and random == "auto" else _given_names(random)
    for name in names:
        if name not in known:
            raise unknown_name(name, known, "random=, which names continuous free variables")
    if not isinstance(quadrature, int | np.integer) or not 1 <= quadrature <= MOST_NODES:
        raise ModelError(f"quadrature= must be a whole number of nodes from 1 to {MOST_NODES}, not {quadrature!r}.")
    if not names:
        if quadrature > 1:
            raise ModelError("quadrature= integrates out random effects, and this fit has none. Name them in random=.")
        return problem
    if set(names) == set(known):
        raise ModelError("Every free variable is a random effect, so there is nothing left to estimate.")
    return replace(problem, random=tuple(name for name in known if name in names), quadrature=int(quadrature))


def _given_names(random: str | Variable | Collection[str | Variable] | None) -> list[str]:
    if random is None:
        return []
    given = [random] if isinstance(random, str | Variable) else random
    if not isinstance(given, Collection):
        raise ModelError(f"random= must be 'auto' or the names of variables, such as ['u'], not {random!r}.")
    return [getattr(x, "name", x) for x in given]


def _detected(problem: Problem) -> list[str]:
    verdicts = {p.name: _verdict(problem, p) for p in problem.parameters if problem.role(p) == "estimated"}
    effects = [name for name, verdict in verdicts.items() if verdict == "effect"]
    doubtful = [name for name, verdict in verdicts.items() if verdict == "doubtful"]
    if doubtful:
        raise ModelError(
            f"It is not clear whether {listing(map(repr, doubtful))} is a random effect, because its distribution or "
            f"its scale involves another free variable. Pass random={[*effects, *doubtful]!r} to integrate it out, or "
            f"random={effects or ()!r} to treat it as a parameter with a prior."
        )
    return effects


def _verdict(problem: Problem, p: Parameter) -> Literal["effect", "parameter", "doubtful"]:
    """An effect is a normal vector with a free scale of its own: in its distribution, or as a factor after it."""
    structure = problem.structure
    several = problem.layout.columns[p.name].size > 1
    has_prior = any(term.name == p.name and term.kind == "prior" for term in structure.terms)
    if not p.parents and not (several and has_prior):
        return "parameter"
    rv = structure.declared_distribution(p)
    normal = family_name(rv) in NORMAL_FAMILIES and p.transform is None
    moments = structure.lower(rv.owner.op.dist_params(rv.owner)) if normal else []
    if p.parents:
        return "effect" if several and normal and _has_own_scale(problem, moments[1]) else "doubtful"
    if family_name(rv) in ("half_flat", "uniform") or not (p.elementwise or p.transform_name == "zerosum"):
        return "parameter"
    standard = normal and _is_standard(problem, moments)
    sizes = {q: problem.layout.columns[q.name].size for q in problem.parameters}
    uses = effect_uses(structure, p, sizes, standard=standard)
    if standard and uses == {"scaled"}:
        return "effect"
    return "doubtful" if "scaled" in uses or (standard and uses == {"multiplied"}) else "parameter"


def _has_own_scale(problem: Problem, scale: Variable) -> bool:
    """Whether the scale is free, and not merely the data's own, as in a conjugate prior on coefficients."""
    free = {q.value for q in problem.parameters} & set(ancestors([scale]))
    observed = [term.graph for term in problem.structure.terms if term.kind == "observed"]
    return bool(free - set(ancestors(observed)))


def _is_standard(problem: Problem, moments: list[Variable]) -> bool:
    """Whether a normal's mean is zero, and its scale or covariance is the identity."""
    mean, scale = problem.evaluate_at(moments, lowered=True)
    unit = np.all(scale == 1) or (np.ndim(scale) > 1 and np.all(scale == np.eye(scale.shape[-1])))
    return bool(not np.any(mean) and unit)
