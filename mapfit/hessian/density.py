"""The log density of a problem, on the scale the user declared and without Jacobians."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError
from mapfit.graph.expression import algebra
from mapfit.graph.expression.node import MINUS_INFINITY, ZERO, Node, walk
from mapfit.graph.tracing.program import Program, Rows, with_expression
from mapfit.graph.tracing.support import Requirement, has_kinks, requirements
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.function import Function
from mapfit.model.problem import Problem, Term, explained
from mapfit.model.rows import RowMap
from mapfit.optimize.objective import Evaluation

# So many positive parameters are more than a distribution's own and fewer than a factor's levels: they may be a
# mixture's rates or a curve's amplitudes, which can have several maxima.
SCALES_OF_A_MIXTURE = range(3, 13)


@dataclass(frozen=True, eq=False)
class Bounds:
    """Each parameter's range. `set_by_data` marks the lower and the upper edges that observations impose."""

    lower: np.ndarray
    upper: np.ndarray
    set_by_data: np.ndarray


@dataclass(frozen=True, eq=False)
class Addend:
    """A traced term."""

    name: str
    role: str
    function: Function
    constant: bool = False  # on its support, as a uniform prior is
    weights: np.ndarray | None = None
    kept: np.ndarray | None = None  # the elements that are left once rows of weight zero are gone


@dataclass(frozen=True, eq=False)
class Density:
    """The sum of the `addends`, each of which is a `Function` of the parameter vector.

    `walls` are the conditions on several parameters at once, which `bounds` cannot express.
    """

    problem: Problem
    addends: tuple[Addend, ...]
    rows: RowMap
    bounds: Bounds
    walls: tuple[tuple[Program, Requirement], ...]
    # Whether each column of the Hessian costs a pass, so that it should be taken along free directions only.
    differenced_hessian: ClassVar[bool] = False

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The gradient is along the parameters, and the Hessian along the columns of `basis`."""
        first, *others = self.addends
        total = first.function.total(theta, order, basis, first.weights)
        for addend in others:
            total = total.plus(addend.function.total(theta, order, basis, addend.weights))
        return total

    def only(self, *roles: str) -> "Density":
        """The terms with these roles, less the constant priors."""
        return replace(self, addends=tuple(x for x in self.addends if x.role in roles and not x.constant))

    @cached_property
    def likelihood(self) -> "Density":
        return self.only("likelihood")

    def function(self, graph: Variable, elements: np.ndarray | None = None) -> Function:
        """Any graph of the problem, as a function of the parameter vector."""
        return Function(trace(self.problem.facts(), graph, self.bounds.lower >= 0, elements))

    def rows_of(self, addend: Addend) -> np.ndarray:
        """The model's row for each element of a likelihood term."""
        rows = self.rows.terms[addend.name].rows
        return rows if addend.kept is None else rows[addend.kept]

    def own_rows(self, addend: Addend) -> np.ndarray:
        """As `rows_of`, but counted from the term's own first row."""
        return self.rows_of(addend) - (self.rows.terms[addend.name].first or 0)

    def distrust_wrong_rules(self, theta: np.ndarray) -> bool:
        return sum(addend.function.distrust_wrong_rules(theta) for addend in self.addends) > 0

    def weighted(self, weights: np.ndarray | None) -> "Density":
        """The density in which each row counts `weights` times."""
        if weights is None:
            return self
        addends = list(self.addends)
        for position, addend in enumerate(addends):
            if addend.role == "likelihood":
                mine = weights[self.rows_of(addend)]
                if not mine.all():
                    kept = np.flatnonzero(mine)
                    function, mine = addend.function.select(kept), mine[kept]
                    addend = replace(addend, function=function, kept=kept if addend.kept is None else addend.kept[kept])
                addends[position] = replace(addend, weights=mine)
        return replace(self, addends=tuple(addends))

    def thinned(self, size: int) -> "Density":
        """An estimate of this density from about `size` elements of each long term."""
        addends = list(self.addends)
        for position, addend in enumerate(addends):
            if addend.role == "likelihood" and (count := addend.function.size) > 2 * size:
                chosen = np.sort(np.random.default_rng(0).choice(count, size, replace=False))
                weights = np.full(size, count / size) * (1.0 if addend.weights is None else addend.weights[chosen])
                kept = chosen if addend.kept is None else addend.kept[chosen]
                addends[position] = replace(addend, function=addend.function.select(chosen), weights=weights, kept=kept)
        return self if tuple(addends) == self.addends else replace(self, addends=tuple(addends))

    def by_element(self, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([addend.function.values(theta) for addend in self.addends])

    def looks_concave(self, theta: np.ndarray) -> bool:
        """Whether each row is concave here in each predictor. Scales are let off: a Normal is not, in sigma."""
        bounded = np.isfinite(self.bounds.lower) ^ np.isfinite(self.bounds.upper)
        bounded &= bounded.sum() not in SCALES_OF_A_MIXTURE
        return all(x.function.rows_are_concave(theta, bounded) for x in self.addends if x.role != "prior")

    @cached_property
    def has_kinks(self) -> bool:
        return any(has_kinks(addend.function.program) for addend in self.addends)

    @cached_property
    def barrier(self) -> "Density | None":
        """The mean logarithm of the distance from each wall."""
        addends = []
        for program, wall in self.walls:
            if (slack := wall.slack) is not None:
                expression = algebra.switch(wall.mask, algebra.scale(algebra.log(slack), 1 / wall.stage.size), ZERO)
                addends.append(Addend("barrier", "penalty", Function(with_expression(program, wall.stage, expression))))
        return replace(self, addends=tuple(addends), walls=()) if addends else None


def density_of(problem: Problem) -> Density:
    """Trace every term. The supports that the graph reveals, such as a Flat sigma's, become bounds."""
    facts = problem.facts()
    terms, rows = problem.terms(facts)
    if problem.weights is not None:
        terms = tuple(_without_zero_weights(term, rows, problem.weights) for term in terms)
    lower, upper = problem.support
    bounds = Bounds(lower.copy(), upper.copy(), np.zeros((2, len(lower)), bool))
    positive = None
    while positive is None or (positive != (bounds.lower >= 0)).any():
        positive, programs, walls = bounds.lower >= 0, [], []
        for term in terms:
            with explained(term.name):
                programs.append(program := trace(facts, term.graph, positive, term.elements))
            walls += [(program, wall) for wall in _tighten(bounds, term, program, rows, problem)]
    if (crossed := bounds.lower >= bounds.upper).any():
        label = problem.layout.names(crossed)[0]
        raise ModelError(f"No value of {label!r} is in the support of every term. Check the data against its prior.")
    addends = []
    for term, program in zip(terms, programs, strict=True):
        function = Function(program)
        transformed = any(p.name == term.name and p.transform is not None for p in problem.parameters)
        unwalled = transformed or all(owner is not program for owner, _ in walls)
        constant = term.role == "prior" and unwalled and not _inside(function.last.stage).varies
        walls = [(owner, wall) for owner, wall in walls if not (constant and owner is program)]
        addend = Addend(term.name, term.role, function, constant)
        if term.role == "likelihood" and problem.weights is not None:
            weights = problem.weights[rows.terms[term.name].rows]
            addend = replace(addend, weights=weights[weights > 0], kept=np.flatnonzero(weights))
        addends.append(addend)
    return Density(problem, tuple(addends), rows, bounds, tuple(walls))


def _without_zero_weights(term: Term, rows: RowMap, weights: np.ndarray) -> Term:
    if term.role != "likelihood" or (mine := weights[rows.terms[term.name].rows]).all():
        return term
    return replace(term, elements=np.flatnonzero(mine) if term.elements is None else term.elements[mine > 0])


def _inside(stage: Rows) -> Node:
    """The expression within its support."""
    outside = {
        x: next(arg for arg in x.args[1:] if arg is not MINUS_INFINITY)
        for x in walk([stage.expression])
        if x.op == "switch" and MINUS_INFINITY in x.args[1:]
    }
    expression = stage.expression
    for _ in outside:
        (expression,) = algebra.substitute([expression], outside)
    return expression


def _tighten(bounds: Bounds, term: Term, program: Program, rows: RowMap, problem: Problem) -> Iterator[Requirement]:
    """Apply a term's requirements: refuse bad data, narrow the bounds, and yield the walls that remain."""
    for need in requirements(program):
        if not need.condition.varies:
            if len(failing := need.failing_rows()):
                raise ModelError(_bad_row(term, need, failing[0], program, rows, problem))
        elif (limits := need.bounds()) is not None:
            columns, values, are_lower = limits
            from_data = term.role == "likelihood" and (
                need.origin == "support" or (need.origin == "argument" and need.condition.rows and values.any())
            )
            sides = ((bounds.lower, np.maximum, are_lower), (bounds.upper, np.minimum, ~are_lower))
            for side, (edge, tighter, mine) in enumerate(sides):
                before = edge.copy()
                tighter.at(edge, columns[mine], values[mine])
                bounds.set_by_data[side, edge != before] = from_data
        elif need.origin != "argument":
            yield need


def _bad_row(term: Term, need: Requirement, element: int, program: Program, rows: RowMap, problem: Problem) -> str:
    place = ""
    if term.role == "likelihood" and need.stage is program[-1]:
        local = rows.terms[term.name].local
        if problem.weights is not None:
            local = local[problem.weights[rows.terms[term.name].rows] > 0]
        place = f" in row {local[element]}"
    elif need.stage.size > 1:
        place = f" in row {element}"
    if need.origin == "number":
        return (
            f"A predictor or another input of {term.name!r} is NaN or infinite{place}. "
            "Remove such rows, or fill in their values."
        )
    if need.origin == "check":
        return f"{term.name!r} needs {need.words}, and that fails{place} whatever the parameters are. Check its inputs."
    return (
        f"The value of {term.name!r}{place} has no finite density under its distribution, whatever the parameters are. "
        "Correct that value, or choose a distribution whose support includes it."
    )
