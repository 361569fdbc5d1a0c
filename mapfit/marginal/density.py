"""The density of a problem that has random effects."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.errors import ModelError, listing
from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.program import RowStage
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.density import Bounds, JointDensity, Term, density_of
from mapfit.hessian.function import Function
from mapfit.hessian.sparse_rows import NotRowwise
from mapfit.marginal.at_modes import AtModes
from mapfit.marginal.integrands import CoupledIntegrand, RowIntegrand
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.terms import EffectTerm
from mapfit.marginal.variables import for_integration
from mapfit.model.problem import Problem

# With a full Hessian, a fit of this many effects takes minutes.
MOST_COUPLED_EFFECTS = 200


@dataclass(frozen=True, eq=False)
class MarginalDensity(JointDensity):
    """Its likelihood is one term: the data's and the effects' terms, integrated over the effects."""

    marginal: Marginal
    natural: dict[Variable, Variable]  # each transformed effect, in terms of the variable that is integrated
    differenced_hessian: ClassVar[bool] = True

    def function(self, graph: Variable, elements: np.ndarray | None = None) -> Any:
        effects = {p.value for p in self.problem.structure.parameters if p.name in self.problem.random}
        if not effects & set(ancestors([graph])):
            return super().function(graph, elements)
        return AtModes(self.marginal.joint.function(copy_graph([graph], self.natural)[0], elements), self.marginal)

    @cached_property
    def effects(self) -> dict[str, AtModes]:
        """Each effect on the scale declared, flattened."""
        return {p.name: self.function(p.value) for p in self.problem.joint.parameters if p.name in self.problem.random}

    def modes(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        shapes = self.problem.joint.layout.shapes
        return {name: function.values(theta).reshape(shapes[name]) for name, function in self.effects.items()}


def marginal_density_of(problem: Problem) -> MarginalDensity:
    working, natural = for_integration(problem.joint, problem.random)
    joint, columns = density_of(working), working.layout.columns
    effects = np.concatenate([columns[name].ravel() for name in problem.random])
    others = np.setdiff1d(np.arange(working.layout.size), effects)
    is_effect = np.isin(np.arange(working.layout.size), effects)
    inside = [x for x in joint.terms if x.role == "likelihood" or x.name in problem.random]
    outside = [x for x in joint.terms if x not in inside]
    for term in outside:
        if not term.constant and term.function.involves(is_effect):
            raise ModelError(
                f"The {term.role} {term.name!r} depends on the random effects, so it cannot be kept apart from "
                "their integral. Name it in random= if it is an effect too, or leave it out of penalties=."
            )
    joint = replace(joint, terms=tuple(inside), constraints=())
    marginal = Marginal(joint, integrand_of(joint, effects, problem), others, problem.quadrature)
    bounds = Bounds(joint.bounds.lower[others], joint.bounds.upper[others], joint.bounds.set_by_data[:, others])
    graphs, folder = {d.name: d.graph for d in problem.structure.terms}, problem.folder()
    priors = [replace(x, function=Function(trace(folder, graphs[x.name], bounds.lower >= 0))) for x in outside]
    whole: Any = marginal
    return MarginalDensity(
        problem, (Term(inside[-1].name, "likelihood", whole), *priors), joint.rows, bounds, (), marginal, natural
    )


def integrand_of(joint: JointDensity, effects: np.ndarray, problem: Problem) -> RowIntegrand | CoupledIntegrand:
    numbers = np.full(joint.problem.layout.size, -1)
    numbers[effects] = np.arange(len(effects))
    integrand: RowIntegrand | CoupledIntegrand
    try:
        pieces = [piece for term in joint.terms for piece in _unsummed(term.function, term.weights)]
        integrand = RowIntegrand([EffectTerm(function, weights, numbers) for function, weights in pieces], effects)
    except NotRowwise:
        if len(effects) > MOST_COUPLED_EFFECTS:
            raise ModelError(
                f"The {len(effects):,} random effects are all tied together by a matrix operation or a sum, and the "
                f"limit for that is {MOST_COUPLED_EFFECTS}. Let each row pick its effects by indexing, as in u[group]."
            ) from None
        integrand = CoupledIntegrand(joint, effects)
    if isinstance(integrand, RowIntegrand) and any(term.kinked for term in integrand.terms):
        raise ModelError(
            f"The density has a corner in the random effects {listing(problem.random)}, as a Laplace distribution "
            "gives it, so its curvature cannot be used to integrate them out. Use a smooth distribution, or pm.sample."
        )
    if problem.quadrature > 1 and integrand.groups is None:
        raise ModelError(
            "quadrature= needs independent scalar effects, with at most one in each row. For nested, crossed or "
            "correlated effects leave it at 1, which is Laplace's approximation, or sample with mcmc=True."
        )
    return integrand


def _unsummed(function: Function, weights: np.ndarray | None) -> Iterator[tuple[Function, np.ndarray | None]]:
    """A term that only adds up an earlier stage, as a random walk's does, is that stage's rows."""
    stage, (*earlier, _) = function.last.stage, function.program
    if stage.expression.op == "input" and not stage.checks and weights is None:
        linear = stage.inputs[stage.expression.payload]
        if linear.source and isinstance(inner := earlier[linear.source - 1], RowStage) and linear.matrix is not None:
            repeats = stage.size / linear.matrix.shape[0]
            counts = np.bincount(linear.columns, linear.matrix.sum(axis=0) * repeats, inner.size)
            yield from _unsummed(Function(tuple(earlier[: linear.source])), None if (counts == 1).all() else counts)
            return
    yield function, weights
