"""What an interval or a test is about: parameters, Deterministics and expressions, each with its range."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from mapfit.errors import ModelError, names_of, unknown_name
from mapfit.estimate.estimate import Estimate
from mapfit.graph.rewrite import operations_under, plain_tensor
from mapfit.hessian.function import Function
from mapfit.hessian.parameters import Parameters
from mapfit.hessian.protocols import VectorFunction
from mapfit.inference.ranges import range_of
from mapfit.inference.satterthwaite import Variances, degrees_of_freedom
from mapfit.inference.singularity import with_limits
from mapfit.inference.text import graph_of_text
from mapfit.inference.wald import delta_method, zero_is_testable
from mapfit.marginal.discrete_means import function_of
from mapfit.model.layout import labels_of
from mapfit.model.problem import Problem, explained
from mapfit.target import Target


@dataclass(frozen=True, eq=False)
class Quantities:
    """The labelled elements of one tensor, as a function of a target's parameter vector."""

    labels: Sequence[str]
    function: VectorFunction
    reads_responses: bool = False

    def at(self, estimate: Estimate) -> "EstimatedQuantities":
        """These quantities with their values and errors, for an estimate of the target that they were read from."""
        return EstimatedQuantities(estimate, self.labels, with_limits(estimate, self.function))

    def elements(self) -> list["Quantities"]:
        """Each element as a quantity of its own."""
        return [self.element(row, label) for row, label in enumerate(self.labels)]

    def element(self, row: int, label: str) -> "Quantities":
        """One element, with this label."""
        return replace(self, labels=[label], function=self.function.select(np.array([row])))


# Reads the same quantities from any target of one model: with or without its priors, on other data, or as sampled.
type Subject = Callable[[Target], list[Quantities]]


@dataclass(frozen=True, eq=False)
class EstimatedQuantities:
    """The m `Quantities` of one tensor at an estimate. Each result is computed when it is first asked for."""

    estimate: Estimate
    labels: Sequence[str]
    function: VectorFunction

    @cached_property
    def _delta(self) -> tuple[np.ndarray, np.ndarray]:
        estimate, function = self.estimate, self.function
        if not isinstance(function, Parameters):
            return delta_method(estimate, function)
        has_se = estimate.has_se[function.positions, None]
        return estimate.theta[function.positions], np.where(has_se, estimate.cov_factor[function.positions], np.nan)

    @property
    def values(self) -> np.ndarray:
        """The estimates, of shape (m,)."""
        return self._delta[0]

    @property
    def cov_factor(self) -> np.ndarray:
        """F, of shape (m, k), such that F F' is their covariance. See `delta_method`."""
        return self._delta[1]

    @cached_property
    def std_errors(self) -> np.ndarray:
        """The standard errors, of shape (m,). NaN where there is none."""
        if isinstance(self.function, Parameters):
            return self.estimate.std_errors[self.function.positions]
        return np.linalg.norm(self.cov_factor, axis=1) if self.estimate.at_maximum else self.values * np.nan

    @property
    def variances(self) -> Variances | None:
        """For `degrees_of_freedom`: their variances for another estimate, if they depend on random effects."""
        if not self.function.depends_on_latents:
            return None
        return lambda other: (delta_method(other, self.function)[1] ** 2).sum(axis=1)

    @cached_property
    def df(self) -> np.ndarray | None:
        """Satterthwaite's degrees of freedom, of shape (m,). None unless the fit is REML with a Normal response."""
        if self.estimate.restricted is None:
            return None
        return degrees_of_freedom(self.estimate, self.cov_factor, self.variances)

    @cached_property
    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds that each never passes."""
        return range_of(self.estimate.target, self.function)

    @property
    def testable(self) -> np.ndarray:
        """Which have a Wald test of zero, of shape (m,)."""
        # An expression of one sign, as an odds ratio is, needs no bounds to tell.
        if isinstance(self.function, Function) and self.function.expression.sign:
            return np.zeros(len(self.labels), bool)
        return zero_is_testable(self.estimate.target, *self.span)


def estimated(blocks: Sequence[Quantities], estimate: Estimate) -> list[EstimatedQuantities]:
    """Each block at the estimate."""
    return [block.at(estimate) for block in blocks]


def refuse_effects(blocks: Sequence[Quantities], method: str) -> None:
    """Refuse a `method` that needs functions of the parameters alone, if some block depends on random effects."""
    for block in blocks:
        if block.function.depends_on_latents:
            raise ModelError(
                f"{block.labels[0]!r} depends on latent variables, which are integrated out, so it has no {method}. "
                "Use method='wald' or method='posterior'."
            )


def parameters(target: Target, names: Any = None) -> Quantities:
    """The parameters with these names or labels, or all of them."""
    layout = target.problem.layout
    positions = np.arange(layout.size)
    if names is not None:
        found = [layout.find(name, "params=").ravel() for name in names_of(names)]
        positions = np.concatenate([positions[:0], *found])
    return Quantities(layout.names(positions), Parameters(positions))


def quantities(target: Target, what: Any) -> list[Quantities]:
    """A block for a name, a label or an expression, or for each in a list, or in a dict that gives each a title."""
    if isinstance(what, Mapping):
        found = [_one(target, expression, str(title)) for title, expression in what.items()]
    else:
        listed = what if isinstance(what, list | tuple) else [what]
        found = [_one(target, expression, None) for expression in listed]
    if not found:
        raise ModelError("No quantity was given. Pass a name from the model, or an expression of its variables.")
    return found


def parameters_and_derived(labels: Sequence[str], derived: Any, target: Target) -> list[Quantities]:
    """Some parameters, then any `derived` quantities. With its first two arguments given, this is a `Subject`."""
    blocks = [parameters(target, labels)]
    return blocks if derived is None else blocks + quantities(target, derived)


@np.errstate(all="ignore")
def _one(target: Target, what: object, title: str | None) -> Quantities:
    if isinstance(what, str):
        name, is_variable = what, True
    elif isinstance(what, Variable):
        name, is_variable = what.name or "derived", _is_random(what)
    else:
        raise ModelError(
            "A quantity is the name of a Deterministic, text such as 'a / b', or a PyTensor expression of the model's "
            f"variables, but this is a {type(what).__name__}."
        )
    problem = target.problem
    function: VectorFunction
    reads_responses = False
    if is_variable and name in problem.layout.columns:
        shape = problem.layout.shapes[name]
        function = Parameters(problem.layout.columns[name].ravel())
    elif isinstance(what, str) and name not in problem.structure.named:
        return _from_text(target, name, title)
    else:
        graph = _graph(problem, what)
        # A Deterministic's graph is the same at each call and in each refit, so its trace is kept, as with new data.
        data: dict | None = {} if name in problem.structure.deterministics else None
        with explained(title or name):
            function = function_of(target.density, graph, data)
            shape = _shape(problem, graph, function.size)
        observed = problem.data.keys() & ancestors(problem.structure.responses.values())
        reads_responses = not observed.isdisjoint(ancestors([graph]))
    dims = problem.dims.get(name) or getattr(what, "dims", None) or _inherited_dims(problem, what, shape)
    return Quantities(labels_of(title or name, shape, dims, problem.coords), function, reads_responses)


def _shape(problem: Problem, graph: Variable, size: int) -> tuple[int, ...]:
    """The shape of a graph that has `size` elements."""
    if graph.ndim < 2:
        return (size,) * graph.ndim
    folder = problem.folder()
    folder.learn([graph])
    return folder.shapes[graph]


def _is_random(x: Variable) -> bool:
    return x.owner is not None and isinstance(x.owner.op, RandomVariable)


def _from_text(target: Target, text: str, title: str | None) -> Quantities:
    """One element of a variable or of a Deterministic by its label, or else an expression that is written out."""
    elements = _labels_in(target, text)
    if text in elements:
        name, position = elements[text]
        return _one(target, name, None).element(position, title or text)
    return _one(target, graph_of_text(text, partial(_graph_named, target, elements), elements), title or text.strip())


def _owners(target: Target) -> list[str]:
    """The names in the model whose elements have labels."""
    return [*target.problem.joint.layout.shapes, *target.problem.summed, *target.problem.structure.deterministics]


def _labels_in(target: Target, text: str) -> dict[str, tuple[str, int]]:
    """The labels of whatever the text could index, each with its owner's name and its flat position."""
    found: dict[str, tuple[str, int]] = {}
    for name in _owners(target):
        if re.search(rf"(?<!\w){re.escape(name)}`?\[", text):
            found |= {own: (name, position) for position, own in enumerate(_one(target, name, None).labels)}
    return found


def _graph_named(target: Target, elements: Mapping[str, tuple[str, int]], label: str) -> Variable:
    """The graph of the model's variables for a name or a label."""
    named = target.problem.structure.named
    if label in named:
        return plain_tensor(named[label])
    if label not in elements:
        raise unknown_name(
            label, dict.fromkeys([*_owners(target), *target.problem.layout.labels, *elements]), "the model"
        )
    name, position = elements[label]
    return plain_tensor(named[name]).ravel()[position]


def _graph(problem: Problem, what: str | Variable) -> Variable:
    graph = problem.graph(what)
    own = {*problem.data, *(parameter.value for parameter in problem.structure.parameters)}
    for x in ancestors([graph]):
        is_foreign_input = x.owner is None and x not in own and not isinstance(x, Constant | SharedVariable)
        if _is_random(x) or is_foreign_input:
            raise ModelError(
                f"The expression involves {x.name or 'a random draw'!r}, which is not a variable of the model that "
                "was fitted. Write it in terms of that model's own variables."
            )
    if any(isinstance(op, RandomVariable) for op in operations_under([graph])):
        raise ModelError(
            "The expression has a Scan whose step reads a random variable from outside. Pass that variable in "
            "non_sequences=, or declare the expression as a Deterministic of the model."
        )
    return graph


def _inherited_dims(problem: Problem, what: Any, shape: tuple[int, ...]) -> tuple:
    """The dims of the model's variables, for an expression that keeps each of their elements in its place."""
    found = set()
    pending = [] if isinstance(what, str) else [what]
    while pending:
        x = pending.pop()
        if x.name in problem.dims:
            found.add(problem.dims[x.name])
        elif x.owner is not None and isinstance(x.owner.op, Elemwise):
            pending += x.owner.inputs
    found = {dims for dims in found if len(dims) == len(shape)}
    return found.pop() if len(found) == 1 else ()
