"""Which variables are random effects, judged by their roles in the graph.

An effect is a draw from a population that the model describes: its distribution has hyperparameters of its own, or
it grows with the data. Where a variable could as well be a parameter with a prior, the user is asked.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from mapfit.compat.pymc import family_name
from mapfit.errors import ModelError, checked_count, listing, names_of, unknown_name
from mapfit.model.dependence import TooDense, dependence
from mapfit.model.identity import NORMAL_FAMILIES
from mapfit.model.multipliers import Multipliers, multipliers, potentials_without_data
from mapfit.model.problem import Problem, explained
from mapfit.model.responses import imputed_response
from mapfit.model.structure import Parameter
from mapfit.model.usage import indexings, sources, usages

# Each node of the quadrature costs a pass over the rows, and what this many have not settled needs another method.
MOST_NODES = 200
# A vector with a fixed prior and fewer elements than this is a set of coefficients, however few the data.
FEWEST_GROWING = 20
# Two scalars with one prior and a common factor may be any two rates. This many look like a population.
FEWEST_ALIKE = 3
# With at most this many observations an element, maximising over the elements biases a variance by a third or more.
FEW_OBSERVATIONS = 3
# REML keeps a dense covariance of its coefficients, which with the other parameters must stay within their limit.
MOST_COEFFICIENTS = 4_000

type Verdict = Literal["effect", "likely effect", "likely parameter", "parameter"]


def with_effects(
    problem: Problem, random: str | Collection[str | Variable] | None, quadrature: int | str = 1
) -> Problem:
    """The problem with the variables in `random` integrated out, on `quadrature` nodes (one is Laplace's method).

    `random` holds names or variables, or is ``"auto"`` to find them from the model's form. With
    ``quadrature="auto"`` there is one node, until a fit finds that it needs more.
    """
    known = [p.name for p in problem.parameters if problem.role(p) == "estimated"]
    names = _detected(problem) if isinstance(random, str) and random == "auto" else _given_names(random)
    names = [name for name in names if name not in problem.summed]  # those are summed out in any case
    for name in names:
        if name not in known:
            raise unknown_name(name, known, "random=, which names continuous free variables")
    chooses_nodes = isinstance(quadrature, str) and quadrature == "auto"
    nodes = 1 if chooses_nodes else checked_count(quadrature, "quadrature=, unless it is 'auto',", most=MOST_NODES)
    if not names:
        if nodes > 1:
            raise ModelError("quadrature= integrates out random effects, and this fit has none. Name them in random=.")
        return problem
    if set(names) == set(known):
        raise ModelError("Every free variable is a random effect, so there is nothing left to estimate.")
    effects = tuple(name for name in known if name in names)
    return replace(problem, random=effects, quadrature=nodes, chooses_nodes=chooses_nodes)


def coefficients_apart(problem: Problem, random: Any) -> tuple[list[str], Any]:
    """The Flat variables in `random`, which as coefficients make the fit REML; and `random` without them.

    One that a Potential gives a distribution is an effect. So is one that is too long to be kept as a parameter.
    """
    if isinstance(random, str) and random == "auto":
        return [], random
    names = _given_names(random)
    terms = [term for term in problem.structure.terms if term.name not in problem.penalties]
    flat = []
    for p in problem.parameters:
        if p.name not in names or family_name(problem.structure.declared_distribution(p)) != "flat":
            continue
        kinds = [term.kind for term in terms if p.value in sources([term.graph])]
        has_potential = "potential" in kinds and len(kinds) > 1
        if p.transform is None and not has_potential and problem.layout.columns[p.name].size <= MOST_COEFFICIENTS:
            flat.append(p.name)
    return flat, [name for name in names if name not in flat]


def _given_names(random: str | Variable | Collection[str | Variable] | None) -> list[str]:
    return [] if random is None else names_of(random)


def _detected(problem: Problem) -> list[str]:
    verdicts = _Roles(problem).verdicts()
    effects = [name for name, verdict in verdicts.items() if verdict == "effect"]
    doubtful = [name for name, verdict in verdicts.items() if verdict.startswith("likely")]
    if len(effects) + len(doubtful) == len(verdicts):
        return effects if doubtful else []  # something must be left to estimate
    if doubtful:
        readings = [
            f"random={[*effects, *doubtful]!r} to integrate it out",
            f"random={effects or ()!r} to treat it as a parameter with a prior",
        ]
        if "likely effect" not in verdicts.values():
            readings.reverse()
        raise ModelError(
            f"{listing(map(repr, doubtful))} could be a random effect or a parameter with a prior, and the estimates "
            f"depend on which. Pass {readings[0]}, which is the likelier, or {readings[1]}."
        )
    return effects


class _Roles:
    """What a problem's graph says of each of its continuous free variables."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.structure = problem.structure
        self.candidates = [p for p in problem.parameters if problem.role(p) == "estimated"]
        self.sizes = {p.name: problem.layout.columns[p.name].size for p in self.candidates}
        self.with_prior = {term.name for term in self.structure.terms if term.kind == "prior"}
        self.likelihood = [x for x in self.structure.terms if x.kind != "prior" and x.name not in problem.penalties]

    def verdicts(self) -> dict[str, Verdict]:
        """The verdict on each candidate, by name. They are judged in the order declared, so parents come first."""
        verdicts: dict[str, Verdict] = {}
        with_data = [name for name in self.problem.summed if name in self._in_likelihood]
        for p in self.candidates:
            has_latent_parent = any(verdicts.get(name) == "effect" or name in with_data for name in p.parents)
            if has_latent_parent or imputed_response(p.name, self.structure) or self._has_written_density(p):
                verdicts[p.name] = "effect"
            elif self.sizes[p.name] == 1:
                verdicts[p.name] = self._of_scalar(p)
            elif p.parents:
                verdicts[p.name] = self._of_centred(p)
            else:
                verdicts[p.name] = self._of_vector(p)
        return verdicts

    def _of_scalar(self, p: Parameter) -> Verdict:
        """An effect if it is one of several draws from one population or series, or a draw that no data bear on."""
        if not p.parents:
            return self._of_fixed_scalar(p)
        if p.transform_name == "interval" and not p.elementwise:
            return "parameter"
        own = self._hyperparameters(p)
        # A child with the same hyperparameter is the next state of a series that is declared step by step.
        children = [q for q in self.structure.parameters if p.name in q.parents]
        if p.name in self._scales or any(self.sizes.get(q.name) != 1 or own.isdisjoint(q.parents) for q in children):
            return "parameter"
        if p.name not in self._in_likelihood:
            return "effect"
        return "effect" if any(q is not p and own.intersection(q.parents) for q in self.candidates) else "parameter"

    def _of_fixed_scalar(self, p: Parameter) -> Verdict:
        """A scalar whose own distribution is fixed. It is a non-centred draw if its scale multiplies another too."""
        if p in self._multipliers and self._non_centred(p).scales:
            return "effect"
        return "likely effect" if p in self._possible_draws else "parameter"

    def _of_centred(self, p: Parameter) -> Verdict:
        """A vector with free parents. If the data use them all directly, it may only have a conjugate prior."""
        if self._hyperparameters(p) or self._observations_each(p) < math.inf or self._non_centred(p).scales:
            return "effect"
        is_needed = p.name in self._in_likelihood or any(p.name in q.parents for q in self.structure.parameters)
        return self._with_shared_scale(p, p.parents) if is_needed else "effect"

    def _of_vector(self, p: Parameter) -> Verdict:
        """A vector whose own distribution is fixed."""
        if not self._has_distribution(p) or self._is_hyperparameter(p):
            return "parameter"
        found = self._non_centred(p)
        if found.scales:
            return "effect"
        if p.name not in self.with_prior:
            return "likely effect" if self._potential_has_hyperparameter(p) else "parameter"
        each = self._observations_each(p)
        if each <= 1 or (each < math.inf and (self._is_standard(p) or any(found))):
            return "effect"
        if each <= FEW_OBSERVATIONS or (self._is_standard(p) and any(self.sizes[q.name] == 1 for q in found.signed)):
            return "likely effect"
        if found.shared and p.transform is None:
            return self._with_shared_scale(p, [q.name for q in found.shared])
        return "likely effect" if self._may_have_a_scale(p) else "parameter"

    def _may_have_a_scale(self, p: Parameter) -> bool:
        """Whether a standard vector has what could be a scale, as in ``sd * (z + a)`` or ``z * exp(X @ b)``."""
        scales = multipliers(self.structure, (p,), self._zeros, loosely=True)[p].scales
        if all(self.sizes.get(q.name, math.inf) >= self.sizes[p.name] for q in scales):
            return False
        return self._is_standard(p) and usages(self.structure)[p.name].kind != "coefficients"

    def _with_shared_scale(self, p: Parameter, shared: Collection[str]) -> Verdict:
        """Coefficients with a conjugate prior, though if data pick its elements by group it could be an effect.

        Such a prior has one scale for a vector, or one for each element. A few more can split a variance in two.
        """
        columns = self.problem.layout.columns[p.name]
        if 1 < sum(self.sizes.get(name, 0) for name in shared) < columns.size == max(columns.shape):
            return "likely effect"
        free = {q.value for q in self.structure.parameters}
        for indexing in indexings(toposort([term.graph for term in self.likelihood])):
            if p.value in sources([indexing.indexed]) and free.isdisjoint(sources([indexing.positions])):
                return "likely parameter"
        return "parameter"

    @cached_property
    def _in_likelihood(self) -> set[str]:
        """The variables that the likelihood uses directly."""
        used = sources([term.graph for term in self.likelihood])
        return {p.name for p in self.structure.parameters if p.value in used}

    def _hyperparameters(self, p: Parameter) -> set[str]:
        """The parents that reach the data only through random effects, less indicators that choose a fixed prior."""
        indicators = {q.name for q in self.structure.parameters if q.discrete and not q.parents}
        return {name for name in p.parents if name not in self._in_likelihood or name in self._scales} - indicators

    def _has_distribution(self, p: Parameter) -> bool:
        """Whether a variable has a prior that says more than its support, or could have a Potential for one."""
        if self._densities_of(p):
            return True
        if p.name not in self.with_prior:
            size, potentials = self.sizes[p.name], self._potentials_on(p)
            # The rows of further data, such as censored ones, outnumber a few coefficients.
            used = sources(potentials)
            lengths = [length for x, value in self.problem.data.items() if x in used for length in np.shape(value)]
            return size > 1 and bool(potentials) and (size >= FEWEST_GROWING or max(lengths, default=0) == size)
        is_constant = family_name(self.structure.declared_distribution(p)) in ("flat", "half_flat", "uniform")
        return not is_constant and (p.elementwise or p.transform_name == "zerosum")

    def _densities_of(self, p: Parameter) -> list[Variable]:
        """The Potentials with no data that read a vector, if between them they read all of it and it has no prior."""
        without = potentials_without_data(self.structure)
        if not without or p.name in self.with_prior or self.sizes[p.name] == 1 or p.value not in self._met_by_data:
            return []
        graphs = [x.graph for x in self.structure.terms if x.name in without and p.value in sources([x.graph])]
        free, size = [q.value for q in self.structure.parameters], self.sizes[p.name]
        with suppress(TooDense):
            patterns = dependence(self.problem.folder(), graphs, [p.value], free, FEWEST_GROWING * size)
            if len({i for pattern in patterns for i in pattern.indices}) < size:
                return []
        return graphs

    @cached_property
    def _met_by_data(self) -> set[Variable]:
        without = potentials_without_data(self.structure)
        return sources([term.graph for term in self.likelihood if term.name not in without])

    def _has_written_density(self, p: Parameter) -> bool:
        """Whether a Potential gives a vector a distribution with a shorter hyperparameter of its own."""
        used = sources(self._densities_of(p))
        others = [q for q in self.candidates if q.value in used and self.sizes[q.name] < self.sizes[p.name]]
        return any(q.value not in self._met_by_data for q in others)

    def _potentials_on(self, p: Parameter) -> list[Variable]:
        """The Potentials that could be the distribution of a vector that a response depends on."""
        if all(term.kind != "potential" for term in self.likelihood):
            return []
        using = [term for term in self.likelihood if p.value in sources([term.graph])]
        if all(term.kind == "potential" for term in using):
            return []
        return [term.graph for term in using if term.kind == "potential"]

    def _potential_has_hyperparameter(self, p: Parameter) -> bool:
        observed = sources([term.graph for term in self.likelihood if term.kind == "observed"])
        own = sources(self._potentials_on(p)) - observed
        return any(q.value in own for q in self.candidates)

    @cached_property
    def _multipliers(self) -> dict[Parameter, Multipliers]:
        """Those of the vectors, and of each scalar draw that has a scale in common with another variable."""
        vectors = tuple(p for p in self.candidates if self.sizes[p.name] > 1 and self._has_distribution(p))
        deviations = tuple(p for p, start in self._scaled_scalars.items() if p.transform is None and start == 0)
        return multipliers(self.structure, vectors + self._sharing_a_scale(deviations, vectors), self._zeros)

    @cached_property
    def _zeros(self) -> frozenset[Variable]:
        arrays = {x: value for x, value in self.problem.data.items() if isinstance(value, np.ndarray)}
        return frozenset(x for x, value in arrays.items() if not value.flat[:1].any() and not value.any())

    @cached_property
    def _scaled_scalars(self) -> dict[Parameter, float]:
        """The scalars with a fixed distribution that a scale may multiply, each with that distribution's centre."""
        scalars = [p for p in self.candidates if self.sizes[p.name] == 1 and not p.parents]
        fixed = tuple(p for p in scalars if p.name in self.with_prior and self._has_distribution(p))
        found = multipliers(self.structure, fixed, self._zeros, loosely=True)
        return {p: self.problem.evaluate_at([p.start])[0].item() for p in fixed if found[p].scales}

    def _sharing_a_scale(
        self, scalars: tuple[Parameter, ...], vectors: tuple[Parameter, ...] = (), loosely: bool = False
    ) -> tuple[Parameter, ...]:
        """Those of `scalars` that have a scale in common with another or with one of `vectors`, and are none."""
        found = multipliers(self.structure, vectors + scalars, self._zeros, loosely)
        uses = Counter(q for groups in found.values() for q in groups.scales)
        return tuple(p for p in scalars if uses[p] < 2 and any(uses[q] > 1 for q in found[p].scales))

    @cached_property
    def _possible_draws(self) -> set[Parameter]:
        """Scalars that have one family and centre, and may share a scale, as steps that are summed first do."""
        alike = defaultdict(list)
        for p, centre in self._scaled_scalars.items():
            alike[family_name(self.structure.declared_distribution(p)), centre].append(p)
        sets = [self._sharing_a_scale(tuple(scalars), loosely=True) for scalars in alike.values()]
        return {p for draws in sets for p in draws if len(draws) >= FEWEST_ALIKE or self._is_standard(p)}

    def _non_centred(self, p: Parameter) -> Multipliers:
        """The multipliers that could be hyperparameters: none larger than `p`, and only scalars if it is positive."""
        largest = self.sizes[p.name] if p.transform is None or p.transform_name == "zerosum" else 1
        if self.sizes[p.name] == 1:  # the scalars that are drawn make up a vector between them
            largest = sum(self.sizes[q.name] == 1 for q in self._multipliers)
        groups = self._multipliers.get(p, Multipliers(set(), set(), set()))
        scales, shared, signed = ({q for q in x if self.sizes.get(q.name, math.inf) <= largest} for x in groups)
        return Multipliers({q for q in scales if not self._is_borrowed(q, p)}, shared, signed)

    def _is_borrowed(self, scale: Parameter, p: Parameter) -> bool:
        """Whether a scale belongs to a longer vector, and `p` only shifts that, as in ``a * (ability - difficulty)``.

        It describes no population of `p` if it has an element for each of `p`'s, or if `p` has a scale of its own.
        """
        size = self.sizes[p.name]
        if not any(self.sizes[q.name] > size and scale in found.scales for q, found in self._multipliers.items()):
            return False
        if size == 1:
            return not self._is_standard(p)
        is_normal = family_name(self.structure.declared_distribution(p)) == "normal"
        return self.sizes[scale.name] == size or (is_normal and not p.parents and not self._is_standard(p))

    @cached_property
    def _scales(self) -> set[str]:
        """The scales of the non-centred effects."""
        return {q.name for p in self._multipliers for q in self._non_centred(p).scales}

    def _is_hyperparameter(self, p: Parameter) -> bool:
        """Whether it is a parent or a scale of a longer vector, as the deviations of correlated effects are."""
        longer = [q for q in self.candidates if self.sizes[q.name] > self.sizes[p.name]]
        if p.transform is not None and any(p in self._non_centred(q).scales for q in longer):
            return True
        return any(p.name in q.parents for q in longer) and not self._non_centred(p).scales

    def _is_standard(self, p: Parameter) -> bool:
        """Whether it is normal, with a mean of zero and the identity for its scale or covariance."""
        rv = self.structure.declared_distribution(p)
        if family_name(rv) not in NORMAL_FAMILIES or p.transform is not None:
            return False
        mean, scale = self.problem.evaluate_at(rv.owner.op.dist_params(rv.owner))
        is_square = scale.ndim > 1 and scale.shape[-1] == scale.shape[-2]
        unit = np.all(scale == 1) or (is_square and np.all(scale == np.eye(scale.shape[-1])))
        return bool(not np.any(mean) and unit)

    def _observations_each(self, p: Parameter) -> float:
        """How many observations bear on each element of a vector that grows with the data, or else infinity.

        It grows if it has more elements, n, than observations on each, T. Maximising over them then biases the other
        parameters by O(1 / T), which outweighs their standard errors of O(1 / sqrt(n T)) (Neyman and Scott 1948).
        The term with the fewest decides. The density of a child that grows counts as a term.
        """
        size = self.sizes[p.name]
        if size < FEWEST_GROWING:
            return math.inf
        folder = self.problem.folder()
        free = [q.value for q in self.structure.parameters]
        fewest = math.inf
        for term in self.structure.terms:
            if term.name in (p.name, *self.problem.penalties) or p.value not in sources([term.graph]):
                continue
            child = next((q for q in self.candidates if term.kind == "prior" and q.name == term.name), None)
            if child is not None and self._observations_each(child) == math.inf:
                continue
            with explained(term.name):
                folder.learn([term.graph])
            length = math.prod(folder.shapes[term.graph])
            if not FEWEST_GROWING <= length < size**2:
                continue
            if length - size in (0, 1):  # one for each row, or each step, even if a sum or a matrix mixes them
                return 1
            with suppress(TooDense):
                (pattern,) = dependence(folder, [term.graph], [p.value], free, FEWEST_GROWING * (length + size))
                reached = len(np.unique(pattern.indices))
                if reached >= FEWEST_GROWING and pattern.nnz < reached * min(reached, length / 2):
                    fewest = min(fewest, pattern.nnz / reached)
        return fewest
