"""The log density of a problem, on the scale the user declared and without Jacobians."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from types import MappingProxyType
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError
from mapfit.graph.expression import algebra
from mapfit.graph.expression.node import MINUS_INFINITY, ZERO, Node, walk
from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.gaussian_form import has_forms
from mapfit.graph.tracing.program import Program, with_expression
from mapfit.graph.tracing.retrace import Retracer, Template, Trace
from mapfit.graph.tracing.support import Requirement, is_nonsmooth, requirements
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.function import Function
from mapfit.hessian.moments import is_worth_joining
from mapfit.hessian.protocols import LogDensity, VectorFunction
from mapfit.model.problem import BoundTerm, Problem, explained
from mapfit.model.rows import RowMap
from mapfit.model.structure import Structure
from mapfit.optimize.objective import Evaluation

# A value is rare if a subsample has fewer rows than this with it, which give its frequency to a fifth or worse.
RARE_IN_SAMPLE = 25
# With more new values than this, copying them takes as long as tracing a function again.
LARGEST_RETRACED = 200_000
# The traces of so many graphs are kept: r* takes a density, a CDF and its complement in turn.
RETRACED_GRAPHS = 4

_templates: WeakKeyDictionary[Structure, Template] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Bounds:
    """The range of each of p parameters. `set_by_data`, (2, p), marks the lower and upper bounds that data impose."""

    lower: np.ndarray
    upper: np.ndarray
    set_by_data: np.ndarray

    @property
    def unbounded(self) -> np.ndarray:
        """A new mask (p,) of the parameters that may be any real number."""
        return np.isinf(self.lower) & np.isinf(self.upper)

    @property
    def reach_infinity(self) -> np.ndarray:
        """A new mask (p,) of those that have no bound on one side at least."""
        return np.isinf(self.lower) | np.isinf(self.upper)

    def of(self, positions: np.ndarray) -> "Bounds":
        """The ranges of the parameters at these positions."""
        return Bounds(self.lower[positions], self.upper[positions], self.set_by_data[:, positions])

    def room(self, theta: np.ndarray) -> np.ndarray:
        """Each parameter's distance from its nearer bound, (p,)."""
        return np.minimum(theta - self.lower, self.upper - theta)

    def yardsticks(self, theta: np.ndarray) -> np.ndarray:
        """What a small move of each parameter is a share of, (p,): its size or 1, but no more than its `room`."""
        return np.minimum(self.room(theta), np.maximum(np.abs(theta), 1.0))


@dataclass(frozen=True, eq=False)
class Term:
    """One traced term of the log density: the sum of the elements of `function`, times `weights` if there are any."""

    name: str
    role: str  # "likelihood", "prior" or "penalty"
    function: Function
    constant: bool = False  # on its support, as a uniform prior is
    weights: np.ndarray | None = None
    kept: np.ndarray | None = None  # the elements that are left once rows of weight zero are gone

    @property
    def counts(self) -> np.ndarray:
        """How many times each element counts: its weight, or once."""
        return np.ones(self.function.size) if self.weights is None else self.weights


def _recent_retracers() -> Callable[[Variable], Retracer]:
    return lru_cache(RETRACED_GRAPHS)(lambda _: Retracer())


@dataclass(frozen=True, eq=False)
class JointDensity:
    """The `LogDensity` that is the sum of its `terms`, and has no latent variables."""

    problem: Problem
    terms: tuple[Term, ...]
    rows: RowMap
    bounds: Bounds
    constraints: tuple[tuple[Program, Requirement], ...]
    # Both are shared with its densities on other data, and go when the last of those does.
    for_terms: Retracer = field(default_factory=Retracer)
    for_graph: Callable[[Variable], Retracer] = field(default_factory=_recent_retracers)

    differenced_hessian: ClassVar[bool] = False
    latents: ClassVar[Mapping[str, VectorFunction]] = MappingProxyType({})
    latents_look_multimodal: ClassVar[bool] = False
    notes: ClassVar[tuple[str, ...]] = ()

    def evaluate(self, theta: np.ndarray, order: int, basis: np.ndarray | None = None) -> Evaluation:
        """The value, with the gradient (p,) from order 1, and B'HB (k, k) at order 2."""
        first, *others = self.terms
        total = first.function.total(theta, order, basis, first.weights)
        for term in others:
            total = total.plus(term.function.total(theta, order, basis, term.weights))
        return total

    def by_element(self, theta: np.ndarray) -> np.ndarray:
        """The elements of all the terms, without their weights."""
        return np.concatenate([term.function.values(theta) for term in self.terms])

    def function(
        self, graph: Variable, data: Mapping[Variable, Any] | None = None, elements: np.ndarray | None = None
    ) -> Function:
        """A graph of the model, or its flat `elements`, as a function of the parameters, with any new `data`."""
        problem = self.problem
        problem.refuse_summed(graph, "This quantity")
        folder = problem.folder()
        positive = problem.known_positive(self.bounds.lower)
        if data is None:
            return Function(trace(folder, graph, positive, elements))
        new = {x: value for x, value in data.items() if value is not folder.values.get(x)}
        if sum(map(np.size, new.values())) > LARGEST_RETRACED:
            folder = Folder(folder.values | new, folder.columns, problem.start)
            return Function(trace(folder, graph, positive, elements))
        copies = {x: copy(value) for x, value in new.items()}  # as the record outlives the caller's arrays
        folder = Folder(folder.values | copies, folder.columns, problem.start)
        return Function(self.for_graph(graph).run(graph, folder, lambda _, traced: traced(graph, positive, elements)))

    def on(self, problem: Problem) -> "JointDensity":
        """`density_of` the same model with other data or weights, which is traced again only if that could differ."""
        if problem.summed:  # its graphs are written for its own data
            return density_of(problem)
        density = partial(_density, problem, for_terms=self.for_terms, for_graph=self.for_graph)
        return self.for_terms.run(problem.structure, problem.folder(), density)

    def distrust_wrong_rules(self, theta: np.ndarray) -> bool:
        """`Function.distrust_wrong_rules` for every term."""
        wrong = [term.function.distrust_wrong_rules(theta) for term in self.terms]
        return any(wrong)

    def only(self, *roles: str) -> "JointDensity":
        """The terms with these roles, less the constant priors."""
        return replace(self, terms=tuple(x for x in self.terms if x.role in roles and not x.constant))

    @cached_property
    def likelihood(self) -> "JointDensity":
        """The likelihood's terms."""
        return self.only("likelihood")

    @cached_property
    def priors(self) -> "JointDensity":
        """The priors and penalties."""
        return replace(self, terms=tuple(term for term in self.terms if term.role != "likelihood"))

    @cached_property
    def barrier(self) -> "JointDensity | None":
        """The mean logarithm of the slack in each constraint, or None if there is no constraint."""
        terms = []
        for program, constraint in self.constraints:
            slack = constraint.slack
            if slack is not None:
                share = algebra.scale(algebra.log(slack), 1 / constraint.stage.size)
                expression = algebra.switch(constraint.mask, share, ZERO)
                function = Function(with_expression(program, constraint.stage, expression))
                terms.append(Term("barrier", "penalty", function))
        return replace(self, terms=tuple(terms), constraints=()) if terms else None

    def subsample(self, size: int) -> "JointDensity":
        """An estimate from the rare rows and `size` others, weighted up, of each likelihood term over twice as long."""
        terms = tuple(_subsampled(term, size) for term in self.terms)
        return self if terms == self.terms else replace(self, terms=terms)

    @property
    def as_terms(self) -> "JointDensity":
        """This density itself."""
        return self

    def by_rows(self, purpose: str) -> "JointDensity":
        """The likelihood, if each of its elements belongs to a row of the data."""
        self.rows.require(purpose)
        return self.likelihood

    def without_history(self) -> "JointDensity":
        """This density itself, since it keeps nothing between evaluations."""
        return self

    def rows_of(self, term: Term) -> np.ndarray:
        """The model's row for each element of a likelihood term."""
        rows = self.rows.terms[term.name].rows
        return rows if term.kept is None else rows[term.kept]

    def own_rows(self, term: Term) -> np.ndarray:
        """As `rows_of`, but counted from the term's own first row."""
        return self.rows_of(term) - (self.rows.terms[term.name].first or 0)

    @property
    def longest_term(self) -> int:
        """The greatest number of elements in one term."""
        return max((term.function.size for term in self.terms), default=0)

    def by_term(self, values: np.ndarray) -> list[np.ndarray]:
        """A vector with a value for each element of each term in turn, split into one for each term."""
        return np.split(values, np.cumsum([term.function.size for term in self.terms])[:-1])

    @cached_property
    def is_nonsmooth(self) -> bool:
        """Whether the gradient of some term can jump."""
        return any(is_nonsmooth(term.function.program) for term in self.terms)

    @property
    def is_opaque(self) -> bool:
        """Whether some term has a tensor operation with no derivative rule."""
        return any(term.function.is_opaque for term in self.terms)

    def prior_names(self, free: np.ndarray) -> tuple[str, ...]:
        """The priors and penalties that involve a parameter in the mask `free`."""
        return tuple(x.name for x in self.terms if x.role != "likelihood" and x.function.involves(free))

    def differenced_terms(self, theta: np.ndarray) -> list[str]:
        """The names of the terms in which some derivative is taken by differences."""
        return [term.name for term in self.terms if term.function.is_differenced(theta)]

    def why_not_finite(self, theta: np.ndarray) -> tuple[str, int | None, tuple[str, ...]] | None:
        """The first term that is not finite: its name, its row if it has one, and the conditions that it checks."""
        for term in self.terms:
            failing = np.flatnonzero(~np.isfinite(term.function.values(theta)))
            if len(failing):
                row = int(self.own_rows(term)[failing[0]]) if term.role == "likelihood" else None
                return term.name, row, term.function.checks
        return None

    def latent_values(self, theta: np.ndarray, random: np.random.Generator | None = None) -> dict[str, np.ndarray]:
        """Nothing."""
        return {}

    def given_latents(self, fixed_values: np.ndarray) -> "tuple[JointDensity, np.ndarray]":
        """This density and `fixed_values`, as they are."""
        return self, fixed_values


def traced_terms(density: LogDensity) -> tuple[Term, ...]:
    """The terms of a density, or none if latent variables join their elements."""
    return () if density.as_terms is None else density.as_terms.terms


def _subsampled(term: Term, size: int) -> Term:
    count = term.function.size
    if term.role != "likelihood" or not term.function.gains_from_a_sample(size):
        return term
    chosen = np.sort(np.random.default_rng(0).choice(count, size, replace=False))
    rare = _rare_rows(term.function, chosen)
    common = np.setdiff1d(chosen, rare, assume_unique=True) if len(rare) else chosen
    chosen = np.sort(np.concatenate([common, rare]))
    weights = np.where(np.isin(chosen, rare), 1.0, (count - len(rare)) / len(common))
    if term.weights is not None:
        weights *= term.weights[chosen]
    kept = chosen if term.kept is None else term.kept[chosen]
    return replace(term, function=term.function.select(chosen), weights=weights, kept=kept)


def _rare_rows(function: Function, chosen: np.ndarray) -> np.ndarray:
    """The rows that differ from nearly all others in a column of data, as rare events do. `chosen` is a sample of rows.

    They hold most of the information, and a sample without any may have no maximum. So they are all kept.
    """
    rare = np.zeros(0, int)
    for column in function.last.stage.data:
        sample = column[chosen]
        usual = np.sort(sample[:9])[4]
        if np.count_nonzero(sample != usual) < RARE_IN_SAMPLE:
            with_these = np.union1d(rare, np.flatnonzero(column != usual))
            if len(with_these) < len(chosen):
                rare = with_these
    return rare


def density_of(problem: Problem) -> JointDensity:
    """Trace every term of a problem. The supports that the graph reveals, such as a Flat sigma's, become bounds."""
    # The graphs of a sum over discrete variables are written for its own data.
    template = Template() if problem.summed else _templates.setdefault(problem.structure, Template())
    return template.run(problem.folder(), partial(_density, problem))


def _density(problem: Problem, folder: Folder, trace_term: Trace, **retracers: Any) -> JointDensity:
    terms, rows = problem.terms(folder)
    if problem.weights is not None:
        terms = tuple(_without_zero_weights(term, rows, problem.weights) for term in terms)
    lower, upper = problem.support
    bounds = Bounds(lower.copy(), upper.copy(), np.zeros((2, len(lower)), bool))

    # A parameter that is known to be positive simplifies the expressions, which may then reveal further bounds.
    while True:
        positive = problem.known_positive(bounds.lower)
        traced = []
        for term in terms:
            with explained(term.name):
                program = trace_term(term.graph, positive, term.elements)
            traced.append((term, program, list(_tighten(bounds, term, program, rows, problem))))
        if (positive == problem.known_positive(bounds.lower)).all():
            break
    crossed = bounds.lower >= bounds.upper
    if crossed.any():
        label = problem.layout.names(crossed)[0]
        raise ModelError(f"No value of {label!r} is in the support of every term. Check the data against its prior.")

    summands = []
    constraints: list[tuple[Program, Requirement]] = []
    for term, program, remaining in traced:
        joined = None
        if term.role == "likelihood" and not problem.random and has_forms(folder) and is_worth_joining(program):
            joined = trace_term(term.graph, positive, term.elements, joined=True)
        function = Function(program, joined)
        transformed = any(p.name == term.name and p.transform is not None for p in problem.parameters)
        unconstrained = transformed or not remaining
        constant = term.role == "prior" and unconstrained and not _within_support(function.expression).varies
        if not constant:
            constraints += [(program, requirement) for requirement in remaining]
        summand = Term(term.name, term.role, function, constant)
        if term.role == "likelihood" and problem.weights is not None:
            weights = problem.weights[rows.terms[term.name].rows]
            summand = replace(summand, weights=weights[weights > 0], kept=np.flatnonzero(weights))
        summands.append(summand)
    return JointDensity(problem, tuple(summands), rows, bounds, tuple(constraints), **retracers)


def _without_zero_weights(term: BoundTerm, rows: RowMap, weights: np.ndarray) -> BoundTerm:
    if term.role != "likelihood":
        return term
    counted = weights[rows.terms[term.name].rows] > 0
    if counted.all():
        return term
    return replace(term, elements=np.flatnonzero(counted) if term.elements is None else term.elements[counted])


@lru_cache(maxsize=256)
def _within_support(expression: Node) -> Node:
    """The expression without its branches of minus infinity."""
    outside = {
        x: next(arg for arg in x.args[1:] if arg is not MINUS_INFINITY)
        for x in walk([expression])
        if x.op == "switch" and MINUS_INFINITY in x.args[1:]
    }
    for _ in outside:
        (expression,) = algebra.substitute([expression], outside)
    return expression


def _tighten(
    bounds: Bounds, term: BoundTerm, program: Program, rows: RowMap, problem: Problem
) -> Iterator[Requirement]:
    """Apply a term's requirements: refuse bad data, narrow the bounds, and yield the constraints that remain."""
    for requirement in requirements(program):
        if not requirement.condition.varies:
            failing = requirement.failing_rows()
            if len(failing):
                raise ModelError(_bad_row(term, requirement, failing[0], program, rows, problem))
            continue
        limits = requirement.bounds()
        if limits is not None:
            columns, values, are_lower = limits
            from_data = term.role == "likelihood" and (
                requirement.origin == "support"
                or (requirement.origin == "argument" and requirement.condition.rows and values.any())
            )
            sides = ((bounds.lower, np.maximum, are_lower), (bounds.upper, np.minimum, ~are_lower))
            for side, (bound, tighter, mine) in enumerate(sides):
                if np.count_nonzero(mine):
                    before = bound.copy()
                    tighter.at(bound, columns[mine], values[mine])
                    bounds.set_by_data[side][bound != before] = from_data
        elif requirement.origin != "argument":
            yield requirement


def _bad_row(
    term: BoundTerm, requirement: Requirement, element: int, program: Program, rows: RowMap, problem: Problem
) -> str:
    place = ""
    if term.role == "likelihood" and requirement.stage is program[-1]:
        local = rows.terms[term.name].local
        if problem.weights is not None:
            local = local[problem.weights[rows.terms[term.name].rows] > 0]
        place = f" in row {local[element]}"
    elif requirement.stage.size > 1:
        place = f" in row {element}"
    if requirement.origin == "number":
        return (
            f"A predictor or another input of {term.name!r} is NaN or infinite{place}. "
            "Remove such rows, or fill in their values."
        )
    if requirement.origin == "check":
        return (
            f"{term.name!r} needs {requirement.words}, and that fails{place} whatever the parameters are. "
            "Check its inputs."
        )
    return (
        f"The value of {term.name!r}{place} has no finite density under its distribution, whatever the parameters are. "
        "Correct that value, or choose a distribution whose support includes it."
    )
