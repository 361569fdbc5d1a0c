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
from mapfit.graph.tracing.program import Program, RowStage, with_expression
from mapfit.graph.tracing.support import Requirement, is_nonsmooth, requirements
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.function import Function
from mapfit.model.problem import BoundTerm, Problem, explained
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
class Term:
    """A traced term."""

    name: str
    role: str
    function: Function
    constant: bool = False  # on its support, as a uniform prior is
    weights: np.ndarray | None = None
    kept: np.ndarray | None = None  # the elements that are left once rows of weight zero are gone


@dataclass(frozen=True, eq=False)
class JointDensity:
    """The sum of the `terms`, each of which is a `Function` of the parameter vector.

    `constraints` are the conditions on several parameters at once, which `bounds` cannot express.
    """

    problem: Problem
    terms: tuple[Term, ...]
    rows: RowMap
    bounds: Bounds
    constraints: tuple[tuple[Program, Requirement], ...]
    # Whether each column of the Hessian costs a pass, so that it should be taken along free directions only.
    differenced_hessian: ClassVar[bool] = False

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The gradient is along the parameters, and the Hessian along the columns of `basis`."""
        first, *others = self.terms
        total = first.function.total(theta, order, basis, first.weights)
        for term in others:
            total = total.plus(term.function.total(theta, order, basis, term.weights))
        return total

    def only(self, *roles: str) -> "JointDensity":
        """The terms with these roles, less the constant priors."""
        return replace(self, terms=tuple(x for x in self.terms if x.role in roles and not x.constant))

    @cached_property
    def likelihood(self) -> "JointDensity":
        return self.only("likelihood")

    def function(self, graph: Variable, elements: np.ndarray | None = None) -> Function:
        """Any graph of the problem, as a function of the parameter vector."""
        return Function(trace(self.problem.folder(), graph, self.bounds.lower >= 0, elements))

    def rows_of(self, term: Term) -> np.ndarray:
        """The model's row for each element of a likelihood term."""
        rows = self.rows.terms[term.name].rows
        return rows if term.kept is None else rows[term.kept]

    def own_rows(self, term: Term) -> np.ndarray:
        """As `rows_of`, but counted from the term's own first row."""
        return self.rows_of(term) - (self.rows.terms[term.name].first or 0)

    def distrust_wrong_rules(self, theta: np.ndarray) -> bool:
        return sum(term.function.distrust_wrong_rules(theta) for term in self.terms) > 0

    def weighted(self, weights: np.ndarray | None) -> "JointDensity":
        """The density in which each row counts `weights` times."""
        if weights is None:
            return self
        terms = list(self.terms)
        for position, term in enumerate(terms):
            if term.role == "likelihood":
                mine = weights[self.rows_of(term)]
                if not mine.all():
                    kept = np.flatnonzero(mine)
                    function, mine = term.function.select(kept), mine[kept]
                    term = replace(term, function=function, kept=kept if term.kept is None else term.kept[kept])
                terms[position] = replace(term, weights=mine)
        return replace(self, terms=tuple(terms))

    def subsample(self, size: int) -> "JointDensity":
        """An estimate of this density from about `size` elements of each long term."""
        terms = list(self.terms)
        for position, term in enumerate(terms):
            if term.role == "likelihood" and (count := term.function.size) > 2 * size:
                chosen = np.sort(np.random.default_rng(0).choice(count, size, replace=False))
                weights = np.full(size, count / size) * (1.0 if term.weights is None else term.weights[chosen])
                kept = chosen if term.kept is None else term.kept[chosen]
                terms[position] = replace(term, function=term.function.select(chosen), weights=weights, kept=kept)
        return self if tuple(terms) == self.terms else replace(self, terms=tuple(terms))

    def by_element(self, theta: np.ndarray) -> np.ndarray:
        return np.concatenate([term.function.values(theta) for term in self.terms])

    def looks_concave(self, theta: np.ndarray) -> bool:
        """Whether each row is concave here in each predictor. Scales are let off: a Normal is not, in sigma."""
        bounded = np.isfinite(self.bounds.lower) ^ np.isfinite(self.bounds.upper)
        bounded &= bounded.sum() not in SCALES_OF_A_MIXTURE
        return all(x.function.rows_are_concave(theta, bounded) for x in self.terms if x.role != "prior")

    @cached_property
    def is_nonsmooth(self) -> bool:
        return any(is_nonsmooth(term.function.program) for term in self.terms)

    @cached_property
    def barrier(self) -> "JointDensity | None":
        """The mean logarithm of the distance from each wall."""
        terms = []
        for program, wall in self.constraints:
            if (slack := wall.slack) is not None:
                expression = algebra.switch(wall.mask, algebra.scale(algebra.log(slack), 1 / wall.stage.size), ZERO)
                terms.append(Term("barrier", "penalty", Function(with_expression(program, wall.stage, expression))))
        return replace(self, terms=tuple(terms), constraints=()) if terms else None


def density_of(problem: Problem) -> JointDensity:
    """Trace every term. The supports that the graph reveals, such as a Flat sigma's, become bounds."""
    folder = problem.folder()
    terms, rows = problem.terms(folder)
    if problem.weights is not None:
        terms = tuple(_without_zero_weights(term, rows, problem.weights) for term in terms)
    lower, upper = problem.support
    bounds = Bounds(lower.copy(), upper.copy(), np.zeros((2, len(lower)), bool))
    positive = None
    while positive is None or (positive != (bounds.lower >= 0)).any():
        positive, programs, constraints = bounds.lower >= 0, [], []
        for term in terms:
            with explained(term.name):
                programs.append(program := trace(folder, term.graph, positive, term.elements))
            constraints += [(program, wall) for wall in _tighten(bounds, term, program, rows, problem)]
    if (crossed := bounds.lower >= bounds.upper).any():
        label = problem.layout.names(crossed)[0]
        raise ModelError(f"No value of {label!r} is in the support of every term. Check the data against its prior.")
    traced = []
    for term, program in zip(terms, programs, strict=True):
        function = Function(program)
        transformed = any(p.name == term.name and p.transform is not None for p in problem.parameters)
        unwalled = transformed or all(owner is not program for owner, _ in constraints)
        constant = term.role == "prior" and unwalled and not _inside(function.last.stage).varies
        constraints = [(owner, wall) for owner, wall in constraints if not (constant and owner is program)]
        new = Term(term.name, term.role, function, constant)
        if term.role == "likelihood" and problem.weights is not None:
            weights = problem.weights[rows.terms[term.name].rows]
            new = replace(new, weights=weights[weights > 0], kept=np.flatnonzero(weights))
        traced.append(new)
    return JointDensity(problem, tuple(traced), rows, bounds, tuple(constraints))


def _without_zero_weights(term: BoundTerm, rows: RowMap, weights: np.ndarray) -> BoundTerm:
    if term.role != "likelihood" or (mine := weights[rows.terms[term.name].rows]).all():
        return term
    return replace(term, elements=np.flatnonzero(mine) if term.elements is None else term.elements[mine > 0])


def _inside(stage: RowStage) -> Node:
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


def _tighten(
    bounds: Bounds, term: BoundTerm, program: Program, rows: RowMap, problem: Problem
) -> Iterator[Requirement]:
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


def _bad_row(term: BoundTerm, need: Requirement, element: int, program: Program, rows: RowMap, problem: Problem) -> str:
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
