"""Distributions of latent variables that a model writes as Potentials or as responses, and not as priors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property

import numpy as np
from pytensor.graph.basic import Constant, Variable
from pytensor.scalar.basic import Log
from pytensor.tensor.math import Sum

from mapfit.graph.expression.scalar_ops import scalar_op_of
from mapfit.model.dependence import TooDense, dependence
from mapfit.model.multipliers import arguments_of
from mapfit.model.problem import Problem, explained
from mapfit.model.structure import DeclaredTerm, Parameter
from mapfit.model.usage import MOVING, OpClass, class_of, index_inputs, sources

# A density ties each element to a few others. One that ties it to more than this is taken to read them all.
MOST_NEIGHBOURS = 20
# Two scalars under one Potential may be any two coefficients. This many look like a population.
FEWEST_SCALARS = 3
# Two distances at which any probability has reached its limit: from a start, and from a bound as shares of the range.
FAR, NEAR = (1e4, 2e4), (1e-12, 1e-14)
# A term that changes by less than this share between them is level.
LEVEL = 1e-9
# Steps from zero that stay inside any norm that a model would ask for.
SMALL = 1e-3, -1e-3
# The values of a condition, whose logarithm is a constraint.
INDICATOR = 1.0, 0.0


def is_constraint(graph: Variable, levels: tuple[float, float] = (0.0, -np.inf)) -> bool:
    """Whether a Potential can only be zero or minus infinity. Under a logarithm those `levels` are one and zero."""
    is_under_log = levels == INDICATOR
    if isinstance(graph, Constant):
        return bool(np.isin(graph.data, levels).all())
    if is_under_log and graph.dtype == "bool":
        return True
    if graph.owner is None:
        return False
    operation, inputs = class_of(graph.owner), graph.owner.inputs
    if operation in MOVING or operation is OpClass.CAST or (isinstance(graph.owner.op, Sum) and not is_under_log):
        return is_constraint(inputs[0], levels)
    if operation in (OpClass.MULTIPLY if is_under_log else OpClass.ADD, OpClass.SELECT):
        return all(is_constraint(x, levels) for x in (inputs[1:] if operation is OpClass.SELECT else inputs))
    return not is_under_log and isinstance(scalar_op_of(graph.owner.op), Log) and is_constraint(inputs[0], INDICATOR)


def terms_without_observations(problem: Problem) -> set[str]:
    """The constraints, and the Potentials and responses that read only random effects and hyperparameters."""
    written = WrittenDensities(problem, {})
    names = {term.name for term in written.terms if term.kind == "potential" and is_constraint(term.graph)}
    if problem.random:
        effects = {p.value for p in problem.structure.parameters_named(problem.random)}
        for term in written.terms:
            if term.name in written.without_data:
                read = sources([term.graph])
                if read & effects and not any(p.value in read & written.met_by_data for p in problem.parameters):
                    names.add(term.name)
    return names if len(names) < len(written.terms) else set()


def _levels_off(inner: np.ndarray, far: np.ndarray, further: np.ndarray) -> bool:
    """Whether a term's elements reach limits that are no lower than where they began, or one of them a higher one."""
    slack = LEVEL * (1 + np.abs(np.nan_to_num(inner, neginf=0)))
    is_level = np.abs(further - far) < slack
    return bool(np.all(is_level & (far > inner - slack)) or np.any(is_level & (far > inner + slack)))


class WrittenDensities:
    """What the terms of a problem that are not priors say of the variables in `sizes`."""

    def __init__(self, problem: Problem, sizes: dict[Parameter, int]) -> None:
        self.problem, self.sizes = problem, sizes
        self.terms = [term for term in problem.structure.terms if term.kind != "prior"]

    @cached_property
    def without_data(self) -> frozenset[str]:
        """The terms that read no data, in a model whose other terms do. ``observed=np.zeros(n)`` is no data."""
        if len(self.terms) < 2:
            return frozenset()
        names = frozenset(term.name for term in self.terms if not self._has_data(term))
        return names if len(names) < len(self.terms) else frozenset()

    @cached_property
    def met_by_data(self) -> set[Variable]:
        """All that the terms with data read."""
        ignored = self.without_data.union(self.problem.penalties)
        return {x for term in self.terms if term.name not in ignored for x in self._reads[term.name]}

    def has_density(self, p: Parameter) -> bool:
        """Whether terms with no data read all of a variable that the data depend on."""
        return p.value in self.met_by_data and self._is_density(self._densities_on(p), p)

    def effects(self, is_free: Callable[[str, Iterable[Variable]], bool]) -> set[Parameter]:
        """The variables whose written density has a hyperparameter of its own.

        `is_free` says whether a term can change while some variables and the likelihood do not.
        """
        if len(self.terms) < 2:
            return set()

        def hyperparameters(term: DeclaredTerm, draws: list[Parameter]) -> list[Parameter]:
            count = sum(self.sizes[p] for p in draws)
            read = [q for q in self._variables_of(term) if q not in draws and self.sizes[q] < max(count, 2)]
            own = [q for q in read if q.value not in self.met_by_data]
            return read if read and not own and is_free(term.name, [p.value for p in draws]) else own

        vectors = sorted((p for p, size in self.sizes.items() if size > 1), key=lambda p: -self.sizes[p])
        effects = {p for p in vectors if any(self._fits_exactly(term, p) for term in self._on(p))}
        unused = [term for term in self.terms if term.name in self.without_data.difference(self.problem.penalties)]
        needed = set(self.met_by_data)
        for p in vectors:
            # The density of one level reads the next, which is shorter and needs a density of its own.
            terms = self._densities_on(p) if p.value in self.met_by_data else [x for x in self._on(p) if x in unused]
            if p.value in needed and any(hyperparameters(term, [p]) for term in terms) and self._is_density(terms, p):
                effects.add(p)
                needed.update(x for term in terms for x in self._reads[term.name])
                unused = [term for term in unused if term not in terms]
        populations = defaultdict(set)
        for term in unused:
            scalars = [p for p in self._variables_of(term) if self.sizes[p] == 1 and p.transform is None]
            draws = [p for p in scalars if p.value in self.met_by_data]
            for q in hyperparameters(term, draws):
                if draws and self._confines(term, draws):
                    populations[q].update(draws)
        return effects.union(*(draws for draws in populations.values() if len(draws) >= FEWEST_SCALARS))

    def may_have_density(self, p: Parameter) -> bool:
        """Whether a Potential could be a vector's density, with a hyperparameter that no response reads.

        That is in doubt if it has data, or if the vector is ordered or a set of shares, whose shape is not tested.
        """
        terms = self._on(p)
        potentials = [term for term in terms if term.kind == "potential"]
        if len(potentials) in (0, len(terms)):
            return False
        observed = {x for term in self.terms if term.kind == "observed" for x in self._reads[term.name]}
        # The rows of further data, such as censored ones, outnumber the elements.
        lengths = range(2 * p.elementwise, self.sizes[p] + 1)
        return any(
            self._longest_array(term) in lengths
            and any(q.value in self._reads[term.name] - observed for q in self.sizes)
            for term in potentials
            if not is_constraint(term.graph)
        )

    def _fits_exactly(self, term: DeclaredTerm, p: Parameter) -> bool:
        """Whether a response has a scale of its own and one row for each element of a vector that other data read.

        The vector could then reproduce it, and the joint density would grow without limit as that scale shrinks.
        """
        others = {x for other in self.terms if other is not term for x in self._reads[other.name]}
        if term.response is None or p.value not in others or not term.response.dtype.startswith("float"):
            return False
        if max(map(np.size, self._arrays(term)), default=math.inf) != self.sizes[p]:
            return False
        # With more rows on each element than there are elements, the other data keep it far from that.
        if all(self._longest_array(other) >= self.sizes[p] ** 2 for other in self._on(p) if other is not term):
            return False
        structure = self.problem.structure
        arguments = [sources([x], structure.values) for x in arguments_of(structure.named[term.name], structure)]
        apart = {x for read in arguments if structure.named[p.name] not in read for x in read}
        has_own_scale = any(structure.named[q.name] in apart and q.value not in others for q in self.sizes)
        return has_own_scale and self._cover([term], p)

    @cached_property
    def _reads(self) -> dict[str, set[Variable]]:
        return {term.name: sources([term.graph]) for term in self.terms}

    def _on(self, p: Parameter) -> list[DeclaredTerm]:
        """The terms that read a variable. One that is named as a penalty is kept out of any integral."""
        penalties = self.problem.penalties
        return [term for term in self.terms if p.value in self._reads[term.name] and term.name not in penalties]

    def _densities_on(self, p: Parameter) -> list[DeclaredTerm]:
        return [term for term in self._on(p) if term.name in self.without_data]

    def _variables_of(self, term: DeclaredTerm) -> list[Parameter]:
        return [p for p in self.sizes if p.value in self._reads[term.name]]

    def _arrays(self, term: DeclaredTerm) -> list[np.ndarray]:
        """The arrays that a term reads, other than as indices."""
        inputs = self._reads[term.name] - index_inputs(self.problem.structure)
        return [value for x, value in self.problem.data.items() if x in inputs and np.ndim(value)]

    def _longest_array(self, term: DeclaredTerm) -> int:
        return max((max(np.shape(value)) for value in self._arrays(term)), default=0)

    def _has_data(self, term: DeclaredTerm) -> bool:
        arrays = self._arrays(term)
        if not all(
            isinstance(x, np.ndarray) and x.size and x.flat[0] == x.flat[-1] and not np.ptp(x * 1) for x in arrays
        ):
            return True
        if term.response is None:
            return False
        (response,) = self.problem.evaluate_at([term.response], lowered=True)
        return response.size < 2 or response.dtype.kind != "f" or bool(response.any())

    def _is_density(self, terms: list[DeclaredTerm], p: Parameter) -> bool:
        return self._cover([term for term in terms if self._confines(term, [p])], p)

    def _confines(self, term: DeclaredTerm, draws: list[Parameter]) -> bool:
        """Whether a term could be the density of some variables, by its shape in them.

        A density falls toward an open end. The probability of an event, such as a zero count or no capture, has no data
        either, but levels off at its greatest at one end. A soft constraint on their sums is level along any contrast,
        and one on their norm has a trough at zero.
        """
        problem, rng = self.problem, np.random.default_rng(0)
        if is_constraint(term.graph) or not all(p.elementwise for p in draws):
            return False
        graph = term.graph
        while graph.owner and isinstance(graph.owner.op, Sum):
            graph = graph.owner.inputs[0]
        # At PyMC's start a density may be level, as a Beta(1, 1) is.
        theta = problem.start.copy()
        for p in filter(lambda p: p.elementwise, self._variables_of(term)):
            columns = problem.layout.columns[p.name]
            room = np.minimum(problem.support[1][columns] - theta[columns], 1 + np.abs(theta[columns]))
            theta[columns] += rng.uniform(0.1, 0.3, columns.shape) * room
        columns = np.concatenate([problem.layout.columns[p.name].ravel() for p in draws])
        start, lower, upper = theta[columns], *(bounds[columns] for bounds in problem.support)

        def at(values: np.ndarray) -> np.ndarray:
            theta[columns] = values
            with explained(term.name):
                return problem.evaluate_at([graph], theta, problem.discrete_starts, lowered=True)[0].astype(float)

        steps = rng.uniform(1, 2, len(columns))
        pairs, open_sides = [], [side for side, bound in ((1, upper), (-1, lower)) if np.isinf(bound).all()]
        if np.isfinite(upper - lower).all():  # on a half line a density may be greatest at the bound
            pairs = [[bound + near * (start - bound) for near in NEAR] for bound in (upper, lower)]
        elif len(open_sides) == 2 and len(draws) == 1:
            contrast = steps.reshape(problem.layout.columns[draws[0].name].shape).squeeze()
            for axis in range(contrast.ndim):
                contrast = contrast - contrast.mean(axis, keepdims=True)
            pairs = [[start, start + FAR[0] * contrast.ravel()]]
        with np.errstate(all="ignore"):
            if not graph.ndim and len(open_sides) == 2 and min(at(x * steps) for x in SMALL) > at(0 * steps):
                return False
            inner = at(start)
            ends = [[at(start + side * far * steps) for far in FAR] for side in open_sides]
            if np.isfinite(inner).all() and any(further.sum() > inner.sum() for _, further in ends):
                return False
            return not any(_levels_off(inner, *values) for values in [*ends, *(map(at, pair) for pair in pairs)])

    def _cover(self, terms: list[DeclaredTerm], p: Parameter) -> bool:
        """Whether between them they read every element of a vector."""
        if not terms:
            return False
        free, size = [q.value for q in self.problem.structure.parameters], self.sizes[p]
        graphs = [term.graph for term in terms]
        with suppress(TooDense):
            patterns = dependence(self.problem.folder(), graphs, [p.value], free, MOST_NEIGHBOURS * size)
            return len({i for pattern in patterns for i in pattern.indices}) == size
        return True
