"""Which variables are random effects. In doubt it asks, because the answer changes the estimates."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.extra_ops import CumOp

from mapfit.errors import ModelError, listing, unknown_name
from mapfit.graph.backends.tensor_ops import PASS_THROUGH
from mapfit.graph.tracing.folding import MOVES, Folder, is_matmul
from mapfit.model.problem import Problem
from mapfit.model.structure import Parameter

_LINEAR = ("Mul", "Dot", "StructuredDot", "Add", "Sub", "Neg", "Sum", "Join", "IncSubtensor", "AdvancedIncSubtensor")
_POSITIVE = ("Exp", "Softplus", "Abs", "Sqrt")
_SCALES = ("log", "interval", "cholesky")  # the transforms that scales have


def with_effects(problem: Problem, random: str | Collection[Any] | None, quadrature: int = 1) -> Problem:
    """The problem with the variables in `random` integrated out."""
    known = [p.name for p in problem.parameters if not p.discrete]
    if isinstance(random, str) and random == "auto":
        names = _detected(problem)
    else:
        given = [random] if isinstance(random, str | Variable) else () if random is None else random
        if not isinstance(given, Collection):
            raise ModelError(f"random= must be 'auto' or the names of variables, such as ['u'], not {random!r}.")
        names = [getattr(x, "name", x) for x in given]
    for name in names:
        if name not in known:
            raise unknown_name(name, known, "random=, which names continuous free variables")
    if not isinstance(quadrature, int | np.integer) or not 1 <= quadrature <= 200:
        raise ModelError(f"quadrature= must be a whole number of nodes from 1 to 200, not {quadrature!r}.")
    if not names:
        if quadrature > 1:
            raise ModelError("quadrature= integrates out random effects, and this fit has none. Name them in random=.")
        return problem
    if set(names) == set(known):
        raise ModelError("Every free variable is a random effect, so there is nothing left to estimate.")
    return replace(problem, random=tuple(name for name in known if name in names), quadrature=int(quadrature))


def _detected(problem: Problem) -> list[str]:
    with_priors = {density.name for density in problem.structure.terms if density.kind == "prior"}
    effects, doubtful = list[str](), list[str]()
    for p in problem.parameters:
        several = problem.layout.columns[p.name].size > 1
        if p.discrete or not (p.parents or (several and p.name in with_priors)):
            continue
        step = distribution_of(problem, p).owner
        family = getattr(step.op, "name", None)
        normal = family in ("normal", "multivariate_normal") and p.transform is None
        moments = problem.structure.lower(step.op.dist_params(step)) if normal else []
        if p.parents:
            certain = several and normal and _has_own_scale(problem, moments[1])
        elif family in ("half_flat", "uniform") or not (p.elementwise or p.transform.name == "zerosum"):
            continue
        else:
            standard = normal and _is_standard(problem, moments)
            uses = _uses(problem, p, standard)
            if "scaled" not in uses and not (standard and uses == {"multiplied"}):
                continue
            certain = standard and uses == {"scaled"}
        (effects if certain else doubtful).append(p.name)
    if doubtful:
        raise ModelError(
            f"It is not clear whether {listing(map(repr, doubtful))} is a random effect, because its distribution or "
            f"its scale involves another free variable. Pass random={[*effects, *doubtful]!r} to integrate it out, or "
            f"random={effects or ()!r} to treat it as a parameter with a prior."
        )
    return effects


def distribution_of(problem: Problem, p: Parameter) -> Variable:
    rv = problem.structure.named[p.name]
    while isinstance(rv.owner.op, (DimShuffle, *PASS_THROUGH)):
        rv = rv.owner.inputs[0]
    return rv


def _has_own_scale(problem: Problem, scale: Variable) -> bool:
    """Whether the scale is free, and not merely the data's own, as in a conjugate prior on coefficients."""
    free = {q.value for q in problem.parameters} & set(ancestors([scale]))
    observed = [d.graph for d in problem.structure.terms if d.kind == "observed"]
    return bool(free - set(ancestors(observed)))


def _is_standard(problem: Problem, moments: list[Variable]) -> bool:
    mean, scale = map(Folder(problem.data).value, moments)
    unit = np.all(scale == 1) or (np.ndim(scale) > 1 and np.all(scale == np.eye(scale.shape[-1])))
    return bool(not np.any(mean) and unit)


def _operation(step: Apply) -> str:
    return (
        "Mul" if is_matmul(step.op) else type(step.op.scalar_op if isinstance(step.op, Elemwise) else step.op).__name__
    )


def _uses(problem: Problem, p: Parameter, standard: bool) -> set[str]:
    """How the model uses a variable, once it has been indexed, summed or multiplied by data.

    It is ``"scaled"`` by a free scale, ``"multiplied"`` by some other free quantity, or put to an ``"other"`` use.
    A `standard` normal is followed further, through sums with other variables and a division by a scale.
    """
    structure, owners = problem.structure, {q.value: q for q in problem.parameters}
    children = {q.name for q in problem.parameters if q.parents}
    users = [rv for rv in structure.values if rv.name in structure.responses or rv.name in children]
    ends = [x for rv in users for x in rv.owner.inputs if hasattr(x.type, "dtype")]
    ends = structure.lower(ends + [structure.named[d.name] for d in structure.terms if d.kind == "potential"])
    sizes = {x: problem.layout.columns[q.name].size for x, q in owners.items()}
    carriers, free, uses, products, scales = {p.value}, set(owners), set(), set(), set()
    for step in toposort(ends):
        if _operation(step) in ("Shape", "Shape_i") or free.isdisjoint(step.inputs):
            continue
        free.update(step.outputs)
        if carriers.isdisjoint(step.inputs):
            continue
        partners = [x for x in step.inputs if x in free and x not in carriers]
        name = "Mul" if _operation(step) == "TrueDiv" and step.inputs[1] not in carriers else _operation(step)
        linear = isinstance(step.op, (*MOVES, CumOp)) or name in _LINEAR
        if linear and not partners and (step.outputs[0].ndim or not isinstance(step.op, MOVES)):
            carriers.update(step.outputs)
        elif (
            name == "Mul"
            and (standard or _operation(step) == "Mul")
            and all(sizes.get(x, 0) <= sizes[p.value] for x in ancestors(partners))
        ):
            made_positive = [x for x in ancestors(partners) if x.owner and _operation(x.owner) in _POSITIVE]
            bare = (owners[x] for x in ancestors(partners, made_positive) if x in owners)
            positive = all(getattr(q.transform, "name", "").startswith(_SCALES) for q in bare)
            uses.add("scaled" if positive else "multiplied")
            products.update(step.outputs)
            scales.update(owners.keys() & ancestors(partners))
        else:
            uses.add("other")
            carriers.update(step.outputs if standard and name in ("Add", "Sub", "Join") else ())
    # A scale that the data use directly as well, as in a conjugate prior, is not the effects' own.
    shared = scales and scales <= set(ancestors(ends, products))
    return uses if carriers.isdisjoint(ends) and not shared else uses | {"other"}
