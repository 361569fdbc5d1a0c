"""The density of a problem that has random effects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mapfit.errors import ModelError, listing
from mapfit.graph.rewrite import copy_graph
from mapfit.graph.tracing.program import Program
from mapfit.graph.tracing.support import Requirement
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.density import Bounds, JointDensity, density_of
from mapfit.hessian.function import Function
from mapfit.hessian.protocols import LogDensity, VectorFunction
from mapfit.marginal.at_modes import AtModes
from mapfit.marginal.copies import with_copies
from mapfit.marginal.integrands import Mode, moved
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.structures import integrand_of
from mapfit.marginal.variables import Substitutions, for_integration
from mapfit.marginal.weighted import without_weights
from mapfit.model.problem import Problem
from mapfit.model.rows import RowMap
from mapfit.optimize.objective import Evaluation

# The check of derivative rules takes the full Hessian of at most this many effects, and else one direction.
MOST_CHECKED_EFFECTS = 200
# That direction moves each parameter by this share of its size, or of its distance from a bound.
CHECKED_MOVE = 1e-2


@dataclass(frozen=True, eq=False)
class MarginalDensity:
    """The `LogDensity` of a problem with random effects: the log of the integral, plus the `priors` outside it.

    `backward` writes a graph of the effects as declared in the variables that are integrated over.
    """

    marginal: Marginal
    priors: JointDensity  # the priors and penalties of the other parameters
    backward: Substitutions

    differenced_hessian: ClassVar[bool] = True
    is_opaque: ClassVar[bool] = False
    constraints: ClassVar[tuple[tuple[Program, Requirement], ...]] = ()
    barrier: ClassVar[None] = None
    as_terms: ClassVar[None] = None

    @property
    def problem(self) -> Problem:
        """The model and its data."""
        return self.priors.problem

    @property
    def rows(self) -> RowMap:
        """The row of the data that each element of a likelihood term belongs to."""
        return self.priors.rows

    @property
    def bounds(self) -> Bounds:
        """The range of each parameter that is not an effect."""
        return self.priors.bounds

    @property
    def _name(self) -> str:
        """What messages call the integral: the last term under it."""
        return self.marginal.joint.terms[-1].name

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The value, with the gradient (p,) from order 1, and B'HB (k, k) at order 2."""
        if not self.priors.terms:
            return self.marginal.evaluate(theta, order, basis)
        priors = self.priors.evaluate(theta, order, basis)
        return self.marginal.evaluate(theta, order, basis, priors.gradient).plus(priors)

    def by_element(self, theta: np.ndarray) -> np.ndarray:
        """The log of the integral, and then the elements of the terms outside it."""
        outside = [term.function.values(theta) for term in self.priors.terms]
        return np.concatenate([[self.marginal.evaluate(theta, 0).value], *outside])

    def function(self, graph: Variable, data: Mapping[Variable, Any] | None = None) -> VectorFunction:
        """A graph of the model as a function of the parameters, with any effects at their conditional modes."""
        effects = {p.value for p in self.problem.structure.parameters_named(self.problem.random)}
        if effects.isdisjoint(ancestors([graph])):
            return self.priors.function(graph, data)
        return self._at_modes(graph, data)

    def _at_modes(self, graph: Variable, data: Mapping[Variable, Any] | None = None) -> AtModes:
        return AtModes(self.marginal.joint.function(*self.as_integrated(graph, data)), self.marginal)

    def as_integrated(self, graph: Variable, data: Mapping[Variable, Any] | None) -> tuple[Variable, dict]:
        """A graph of the model on new `data`, as one of the variables that are integrated over, and its new inputs."""
        # The effects are held as declared, so their changes of variables keep the data that were fitted.
        fitted = self.problem.data
        new = {x: value for x, value in (data or {}).items() if not _is_same(value, fitted.get(x))}
        stand_ins = {x: x.type(name=x.name) for x in new}
        graph = self.backward(copy_graph([graph], stand_ins)[0] if new else graph)
        return graph, {stand_ins[x]: new[x] for x in new}

    def distrust_wrong_rules(self, theta: np.ndarray) -> bool:
        """`Function.distrust_wrong_rules` for every term, with the effects at their modes."""
        mode = self.marginal.mode(theta)
        wrong_inside = mode is not None and self._distrust_inside(mode)
        if wrong_inside:
            marginal = self.marginal
            marginal.restart(integrand_of(marginal.joint, marginal.integrand.effects, self.problem))
        return self.priors.distrust_wrong_rules(theta) or wrong_inside

    def _distrust_inside(self, mode: Mode) -> bool:
        joint, integrand = self.marginal.joint, self.marginal.integrand
        if not any(function.has_unchecked_rules for function in integrand.functions):
            return False
        if len(integrand.effects) <= MOST_CHECKED_EFFECTS:
            return joint.distrust_wrong_rules(mode.point)
        move = CHECKED_MOVE * joint.bounds.yardsticks(mode.point)
        move[integrand.effects] = mode.factor.pivots**-0.5
        move *= np.random.default_rng(0).uniform(0.5, 1, len(move))
        wrong = [term.function.distrust_wrong_rules(mode.point, move[:, None]) for term in joint.terms]
        return any(wrong)

    def only(self, *roles: str) -> LogDensity:
        """The terms with these roles, less the constant priors. The whole integral is the likelihood."""
        outside = self.priors.only(*roles)
        return replace(self, priors=outside) if "likelihood" in roles else outside

    @cached_property
    def likelihood(self) -> LogDensity:
        """The integral alone."""
        return self.only("likelihood")

    def subsample(self, size: int) -> "MarginalDensity":
        """This density itself, since the integral has no elements to draw from."""
        return self

    def by_rows(self, purpose: str) -> JointDensity:
        """Refuse `purpose`, since rows that share an effect are not independent."""
        raise ModelError(
            f"{purpose} needs a likelihood with one term a row, but integrating out {self.problem.random[0]!r} joins "
            "the rows that share an effect. Use the profile likelihood, the parametric bootstrap, or errors "
            "with cluster= for clusters that contain the groups."
        )

    def with_nodes(self, nodes: int) -> "MarginalDensity":
        """The same terms, integrated on so many nodes. Nothing is traced or compiled again."""
        priors = replace(self.priors, problem=replace(self.problem, quadrature=nodes))
        return replace(self, marginal=self.marginal.on(nodes), priors=priors)

    def without_history(self) -> "MarginalDensity":
        """An equal density that has forgotten its modes, from which inner solves start, and its compiled passes."""
        marginal = self.marginal.on(self.marginal.nodes)
        marginal.restart(marginal.integrand.without_history())
        return replace(self, marginal=marginal)

    @property
    def longest_term(self) -> int:
        """The greatest number of elements in one term. The integral is a single element."""
        return max(self.priors.longest_term, 1)

    @property
    def is_nonsmooth(self) -> bool:
        """Whether the gradient of a prior or a penalty can jump."""
        return self.priors.is_nonsmooth

    def prior_names(self, free: np.ndarray) -> tuple[str, ...]:
        """The priors and penalties that involve a parameter in the mask `free`."""
        return self.priors.prior_names(free)

    def differenced_terms(self, theta: np.ndarray) -> list[str]:
        """The names of the terms in which some derivative is taken by differences."""
        names = self.priors.differenced_terms(theta)
        if self.marginal.joint.differenced_terms(self.marginal.joined(theta)):
            return [self._name, *names]
        return names

    def why_not_finite(self, theta: np.ndarray) -> tuple[str, int | None, tuple[str, ...]] | None:
        """The first term that is not finite: its name, its row if it has one, and the conditions that it checks."""
        if np.isfinite(self.marginal.evaluate(theta, 0).value):
            return self.priors.why_not_finite(theta)
        return self.marginal.joint.why_not_finite(self.marginal.joined(theta)) or (self._name, None, ())

    @cached_property
    def latents(self) -> dict[str, AtModes]:
        """Each effect's conditional mode, flattened, on the scale declared."""
        return {p.name: self._at_modes(p.value) for p in self.problem.joint.parameters if p.name in self.problem.random}

    def latent_values(self, theta: np.ndarray, random: np.random.Generator | None = None) -> dict[str, np.ndarray]:
        """Each effect's conditional mode, in its variable's shape; or a draw from the normal around the modes."""
        shapes = self.problem.joint.layout.shapes
        mode = None if random is None else self.marginal.mode(theta)
        if random is not None and mode is not None:
            point = moved(mode.point, self.marginal.integrand.effects, self._deviates(mode, random))
            return {name: x.function.values(point).reshape(shapes[name]) for name, x in self.latents.items()}
        return {name: function.values(theta).reshape(shapes[name]) for name, function in self.latents.items()}

    def _deviates(self, mode: Mode, random: np.random.Generator) -> np.ndarray:
        return mode.factor.deviates(random.normal(size=len(self.marginal.integrand.effects)))

    def given_latents(self, fixed_values: np.ndarray) -> tuple[JointDensity, np.ndarray]:
        """The terms under the integral, and their vector of fixed values, with the effects fixed at their starts."""
        joint = self.marginal.joint
        joint_values = joint.problem.start.copy()
        joint_values[self.marginal.others] = fixed_values
        return joint, joint_values

    @property
    def latents_look_multimodal(self) -> bool:
        """Whether an inner solve has met a point at which the joint density is not concave in the effects."""
        return self.marginal.found_nonconcave

    @property
    def notes(self) -> tuple[str, ...]:
        """The summary's line that names the effects and the method of integration."""
        columns = self.problem.joint.layout.columns
        counts = listing(f"{name} ({columns[name].size:,})" for name in self.problem.random)
        nodes = self.marginal.nodes
        method = f"adaptive quadrature with {nodes} nodes" if nodes > 1 else "Laplace's approximation"
        if nodes == 1 and self.marginal.integrand.is_gaussian:
            method += ", which is exact here"
        return (f"Random effects, integrated out by {method}: {counts}",)


def _is_same(value: Any, other: Any) -> bool:
    return value is other or (isinstance(value, np.ndarray) and np.array_equal(value, other))


def marginal_density_of(problem: Problem) -> MarginalDensity:
    """Trace a problem, and put the likelihood and the densities of its random effects under an integral.

    Any `integrated_coefficients` are under it too, after the effects. They keep their places among the parameters,
    where their values only start the search for the mode.
    """
    coefficients = np.array(problem.integrated_coefficients, int)
    centres = [name for name, columns in problem.layout.columns.items() if np.isin(columns, coefficients).any()]
    working, backward = for_integration(problem.joint, problem.random, centres)
    joint = density_of(working)
    effects = np.concatenate([coefficients[:0], *(working.layout.columns[name].ravel() for name in problem.random)])
    is_effect = np.isin(np.arange(working.layout.size), effects)
    others = np.flatnonzero(~is_effect)
    inside = [x for x in joint.terms if x.role == "likelihood" or x.name in problem.random]
    outside = [x for x in joint.terms if x not in inside]
    for term in outside:
        if not term.constant and term.function.involves(is_effect):
            raise ModelError(
                f"The {term.role} {term.name!r} depends on the random effects, so it cannot be kept apart from "
                "their integral. Name it in random= if it is an effect too, or leave it out of penalties=."
            )
    joint = replace(joint, terms=tuple(inside), constraints=())
    if problem.has_sampling_weights:
        joint = without_weights(joint)
    if problem.copies is not None:
        joint, effects = with_copies(joint, effects, *problem.copies)
    effects = np.concatenate([effects, others[coefficients]])
    marginal = Marginal(joint, integrand_of(joint, effects, problem), others, problem.quadrature)
    bounds = marginal.bounds
    graphs = {term.name: term.graph for term in problem.structure.terms}
    folder = problem.folder()
    positive = problem.known_positive(bounds.lower)
    priors = [replace(x, function=Function(trace(folder, graphs[x.name], positive))) for x in outside]
    return MarginalDensity(marginal, JointDensity(problem, tuple(priors), joint.rows, bounds, ()), backward)
