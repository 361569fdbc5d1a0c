"""What an interval or a test is about: parameters, Deterministics and expressions, each with its range."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable

from mapfit.errors import ModelError, unknown_name
from mapfit.estimate.estimate import Estimate
from mapfit.hessian.constrained import Selection
from mapfit.hessian.transforms import Kind
from mapfit.inference.wald import delta_method
from mapfit.marginal.at_modes import AtModes
from mapfit.model.layout import labels_of
from mapfit.model.problem import Problem, explained

# How far each probe of a range goes, in standard errors or in the size of the estimate, whichever is larger.
REACHES = (1e12, 3e3, 1e6, 30.0, 1e9, 3.0, 1e12, 300.0, 1e4, 10.0, 1e8, 1.0)
# A logarithm or a logit that moves this far has all but reached its edge, and has not yet overflowed.
NEAR_EDGE = 25.0


class Parameters(Selection):
    """Some of the parameters, with the rest of `Function`'s interface."""

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        return super().jacobian(theta) if basis is None else basis[self.positions]

    def select(self, rows: np.ndarray) -> "Parameters":
        return Parameters(self.positions[rows])


@dataclass(frozen=True, eq=False)
class Quantities:
    """The elements of one tensor, as a function of the parameter vector."""

    estimate: Estimate
    labels: Sequence[Any]
    function: Any

    @cached_property
    def delta(self) -> tuple[np.ndarray, np.ndarray]:
        """The values at the estimate, and a factor of their covariance."""
        estimate, function = self.estimate, self.function
        if not isinstance(function, Parameters):
            return delta_method(estimate, function)
        cov_factor = np.where(
            estimate.has_se[function.positions, None], estimate.cov_factor[function.positions], np.nan
        )
        return estimate.theta[function.positions], cov_factor

    @property
    def values(self) -> np.ndarray:
        return self.delta[0]

    @cached_property
    def std_errors(self) -> np.ndarray:
        if isinstance(self.function, Parameters):
            return self.estimate.std_errors[self.function.positions]
        return np.linalg.norm(self.delta[1], axis=1) if self.estimate.at_maximum else self.values * np.nan

    @cached_property
    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value that each can take."""
        if isinstance(self.function, Parameters):
            bounds = self.estimate.target.density.bounds
            return bounds.lower[self.function.positions], bounds.upper[self.function.positions]
        return span_of(*extremes(self.estimate, self.function))


def _probes(estimate: Estimate, count: int) -> Iterator[np.ndarray]:
    """Parameter vectors from all over the parameter space, in opposite pairs."""
    transform, bounds, random = estimate.target.transform, estimate.target.density.bounds, np.random.default_rng(0)
    size = np.fmax(np.abs(estimate.unconstrained), estimate.std_errors[transform.owners]) + (
        estimate.unconstrained == 0
    )
    curved = (np.isfinite(bounds.lower) | np.isfinite(bounds.upper))[transform.owners]
    joint = transform.kinds == Kind.JOINT
    for turn, reach in enumerate(REACHES[:count]):
        noise = random.normal(size=transform.size)
        gentle = (curved | joint) & (turn % 3 != 2)
        move = np.where(gentle, NEAR_EDGE * np.tanh(noise), reach * np.where(curved, 1.0, size) * noise)
        yield from (
            transform.backward(estimate.unconstrained + move),
            transform.backward(estimate.unconstrained - move),
        )


@np.errstate(all="ignore")
def extremes(estimate: Estimate, function: Any, count: int = len(REACHES)) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each element that far-flung parameters give."""
    least = function.values(estimate.theta)
    greatest = least.copy()
    for theta in _probes(estimate, count):
        values = function.values(theta)
        np.fmin(least, values, out=least)
        np.fmax(greatest, values, out=greatest)
    return least, greatest


def span_of(least: np.ndarray, greatest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The range of a probability, a correlation, a value of one sign, or any number.

    It is found by trial because no rule on the graph sees that, say, a difference of two CDFs is a probability.
    """
    rounding = 1e-14
    unit = (least >= -1 - rounding) & (greatest <= 1 + rounding)
    positive = least >= -rounding * np.where(unit, np.abs(greatest), 0.0)
    lower = np.where(positive, 0.0, np.where(unit, -1.0, -np.inf))
    return lower, np.where((greatest <= 0) & ~positive, 0.0, np.where(unit, 1.0, np.inf))


def refuse_effects(blocks: Sequence[Quantities], method: str) -> None:
    for block in blocks:
        if isinstance(block.function, AtModes):
            raise ModelError(
                f"{block.labels[0]!r} depends on the random effects, which are integrated out, so it has no {method}. "
                "Use method='wald' or method='posterior'."
            )


def parameters(estimate: Estimate, names: Any = None, where: str = "params=") -> Quantities:
    """The parameters with these names or labels, or all of them."""
    layout = estimate.target.problem.layout
    positions = np.arange(layout.size)
    if names is not None:
        names = [names] if isinstance(names, str | Variable) else list(names)
        found = [layout.find(getattr(name, "name", name), where).ravel() for name in names]
        positions = np.concatenate([positions[:0], *found])
    return Quantities(estimate, layout.names(positions), Parameters(positions))


def quantities(estimate: Estimate, what: Any) -> list[Quantities]:
    """Read a name, a label, an expression, a list of those, or a dict that gives each a name."""
    if isinstance(what, Mapping):
        found = [_one(estimate, expression, str(name)) for name, expression in what.items()]
    else:
        found = [_one(estimate, x, None) for x in (what if isinstance(what, list | tuple) else [what])]
    if not found:
        raise ModelError("No quantity was given. Pass a name from the model, or an expression of its variables.")
    return found


@np.errstate(all="ignore")
def _one(estimate: Estimate, what: Any, title: str | None) -> Quantities:
    problem = estimate.target.problem
    if not isinstance(what, str | Variable):
        raise ModelError(
            "A quantity is the name of a Deterministic, or a PyTensor expression of the model's variables such as "
            f"model['a'] / model['b'], but this is a {type(what).__name__}."
        )
    layout, named = problem.layout, problem.structure.named
    name = what if isinstance(what, str) else what.name or "derived"
    is_random = isinstance(what, str) or isinstance(what.owner and what.owner.op, RandomVariable)
    function: Any
    if name in layout.columns and is_random:
        shape, function = layout.shapes[name], Parameters(layout.columns[name].ravel())
    elif isinstance(what, str) and name not in named:
        return _element(estimate, name, title)
    else:
        graph, folder = _graph(problem, what), problem.folder()
        with explained(title or name):
            function = estimate.target.density.function(graph)
            shape = _shape(folder, graph)
    dims = problem.dims.get(name) or getattr(what, "dims", None) or _inherited_dims(problem, what, shape)
    return Quantities(estimate, labels_of(title or name, shape, dims, problem.coords), function)


def _shape(folder: Any, graph: Variable) -> tuple[int, ...]:
    folder.learn([graph])
    return folder.shapes[graph]


def _element(estimate: Estimate, label: str, title: str | None) -> Quantities:
    """One element of a variable or of a Deterministic, by its label."""
    problem = estimate.target.problem
    known = [*problem.joint.layout.shapes, *problem.structure.deterministics]
    for name in list(known):
        if label.startswith(f"{name}["):
            whole = _one(estimate, name, None)
            known += whole.labels
            if label in whole.labels:
                return Quantities(
                    estimate, [title or label], whole.function.select(np.array([whole.labels.index(label)]))
                )
    raise unknown_name(label, known, "the model")


def _graph(problem: Problem, what: str | Variable) -> Variable:
    graph = problem.graph(what)
    own = {*problem.data, *(parameter.value for parameter in problem.structure.parameters)}
    for x in ancestors([graph]):
        drawn = x.owner is not None and isinstance(x.owner.op, RandomVariable)
        if drawn or (x.owner is None and x not in own and not isinstance(x, Constant) and not hasattr(x, "get_value")):
            raise ModelError(
                f"The expression involves {x.name or 'a random draw'!r}, which is not a variable of the model that "
                "was fitted. Write it in terms of that model's own variables."
            )
    return graph


def _inherited_dims(problem: Problem, what: Any, shape: tuple[int, ...]) -> tuple:
    """The dims of the model's variables, for an expression that keeps each of their elements in its place."""
    found, pending = set(), [] if isinstance(what, str) else [what]
    while pending:
        x = pending.pop()
        if x.name in problem.dims:
            found.add(problem.dims[x.name])
        elif x.owner is not None and isinstance(x.owner.op, Elemwise):
            pending += x.owner.inputs
    found = {dims for dims in found if len(dims) == len(shape)}
    return found.pop() if len(found) == 1 else ()
