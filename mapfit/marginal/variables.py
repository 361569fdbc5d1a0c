"""The variables that are really integrated over. A change of variables leaves the integral as it is."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.tensor.elemwise import DimShuffle

from mapfit.compat.pymc import default_transform
from mapfit.errors import ModelError
from mapfit.graph.rewrite import copy_graph, open_wrapped
from mapfit.graph.tracing.folding import is_matmul
from mapfit.graph.tracing.small_matrices import LARGEST_INVERSE
from mapfit.model.problem import Problem
from mapfit.model.structure import DeclaredTerm, Parameter


class _Change(NamedTuple):
    """A change of variables for one effect, as graphs."""

    value: Variable  # the new variable
    backward: Variable  # the effect in terms of it
    start: Variable  # its start value
    log_density: Variable  # the effect's log density, with the Jacobian of the change


def for_integration(problem: Problem, names: Collection[str]) -> tuple[Problem, dict[Variable, Variable]]:
    """The problem with some of the named effects replaced, and the graph of each of those in its replacement."""
    structure = problem.structure
    graphs = {term.name: term.graph for term in structure.terms}
    backward: dict[Variable, Variable] = {}
    parameters = []
    for p in structure.parameters:
        change = None
        if p.name in names:
            change = _unconstrained(problem, p, graphs.get(p.name)) or _standardised(problem, p)
        if change is not None:
            graphs[p.name] = change.log_density
            backward[p.value], start = copy_graph([change.backward, change.start], backward)
            parameters.append(replace(p, value=change.value, start=start, transform=None, elementwise=True, maps=None))
        elif backward:
            parameters.append(replace(p, start=copy_graph([p.start], backward)[0]))
        else:
            parameters.append(p)
    if not backward:
        return problem, {}
    declared = {term.name: term for term in structure.terms}
    terms = [
        replace(declared.get(name, DeclaredTerm(name, "prior", graph)), graph=copy_graph([graph], backward)[0])
        for name, graph in graphs.items()
    ]
    changed = replace(structure, parameters=tuple(parameters), terms=tuple(terms))
    initvals = {name: value for name, value in problem.initvals.items() if name not in names}
    return replace(problem, structure=changed, initvals=initvals), backward


def _unconstrained(problem: Problem, p: Parameter, density: Variable | None) -> _Change | None:
    """An effect with a transform is integrated over all real numbers, with the Jacobian in its density."""
    if p.maps is None:
        rv = problem.structure.declared_distribution(p)
        if default_transform(rv) is not None:
            raise ModelError(
                f"The random effect {p.name!r} has a bounded support but no transform, so it cannot be integrated "
                "out. Declare it with its default transform."
            )
        return None
    value, effect, forward = p.maps
    jacobian = problem.structure.log_jacobian(p)
    if density is not None:
        jacobian = density + jacobian if density.ndim == jacobian.ndim else density.sum() + jacobian.sum()
    return _Change(value, effect, copy_graph([forward], {p.value: p.start})[0], jacobian)


def _standardised(problem: Problem, p: Parameter) -> _Change | None:
    """Correlated effects as a factor times standard normals, which stay well posed at a singular covariance."""
    step = problem.structure.declared_distribution(p).owner
    shape = problem.layout.shapes[p.name]
    if getattr(step.op, "name", None) != "multivariate_normal" or problem.structure.named[p.name].owner is not step:
        return None
    mean, covariance = problem.structure.lower(step.op.dist_params(step))
    while covariance.owner and isinstance(covariance.owner.op, DimShuffle) and covariance.owner.op.is_left_expand_dims:
        covariance = covariance.owner.inputs[0]
    if len(shape) < 2 or shape[-1] > LARGEST_INVERSE or covariance.ndim != 2:
        return None
    value = p.value.type(name=p.name)
    (effect,) = open_wrapped([mean + value @ _factor(covariance, shape[-1]).T], {})
    return _Change(value, effect, pt.zeros_like(p.start), -(value**2 + math.log(2 * math.pi)) / 2)


def _factor(covariance: Variable, size: int) -> Variable:
    """The factor that the user gave as chol=, since factorising its square again would lose half its digits."""
    if covariance.owner and is_matmul(covariance.owner.op):
        left, right = covariance.owner.inputs
        transposes = right.owner and isinstance(right.owner.op, DimShuffle) and right.owner.op.new_order == (1, 0)
        if transposes and right.owner.inputs[0] is left and left.type.shape[1] in (size, None):
            return left
    return pt.linalg.cholesky(covariance)
