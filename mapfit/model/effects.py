"""Which variables are random effects, judged by their roles in the graph.

An effect is a draw from a population that the model describes: its distribution has hyperparameters of its own, or
it grows with the data. Where a variable could as well be a parameter with a prior, the user is asked.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import toposort

from mapfit.compat.pymc import family_name
from mapfit.errors import ModelError, checked_count, listing, names_of, unknown_name
from mapfit.model.dependence import TooDense, dependence
from mapfit.model.identity import NORMAL_FAMILIES
from mapfit.model.multipliers import ROUNDING, Product, Symmetries, has_products, symmetries
from mapfit.model.problem import Problem, explained
from mapfit.model.responses import imputed_response
from mapfit.model.structure import Parameter
from mapfit.model.usage import indexings, sources
from mapfit.model.written_densities import WrittenDensities, is_constraint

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


def refuse_unexplained_potentials(problem: Problem) -> None:
    """Raise a ModelError if a scalar Potential beside other terms could be data or a prior.

    One that reads a random effect or a discrete variable is under the integral or the sum, so it can be no penalty.
    One that only rules values out gives the same fit either way.
    """
    structure = problem.structure
    terms = [term for term in structure.terms if term.kind != "prior"]
    latent = {p.value for p in structure.parameters if p.discrete or p.name in problem.random}
    scalars = [term for term in terms if term.kind == "potential" and all(term.graph.type.broadcastable)]
    if not scalars or len(terms) == 1:
        return
    written = WrittenDensities(problem, {})
    scalars = [term for term in scalars if not is_constraint(term.graph)]
    doubtful = [term.name for term in scalars if latent.isdisjoint(sources([term.graph]))]
    # The data must be somewhere.
    with_data = [term.name for term in terms if term.name not in written.without_data]
    if len(with_data) == 1:
        doubtful = [name for name in doubtful if name not in with_data]
    if not doubtful:
        return
    # Censored rows may be only a count times a tail's probability, but that reads the location and the scale.
    read = {p.value for p in structure.parameters} & written.met_by_data
    like_data = [term.name for term in scalars if len(read) > 1 and read <= sources([term.graph])]
    priors = [name for name in doubtful if name in written.without_data and name not in like_data]
    readings = [
        f"penalties={priors or doubtful!r} if it is a prior or a penalty",
        "penalties=() if it is part of the likelihood",
    ]
    if not priors:
        readings.reverse()
    raise ModelError(
        f"The scalar Potential {listing(map(repr, priors or doubtful))} could be data or a prior. Pass {readings[0]}, "
        f"which is the likelier, or {readings[1]}."
    )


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


class _Multipliers(NamedTuple):
    """The free variables that multiply a variable and are no longer, so that they could be its hyperparameters."""

    scales: set[Parameter]  # positive ones whose size the data cannot tell from the variable's
    signed: set[Parameter]  # the same, of either sign, as a loading may be
    measured: set[Parameter]  # positive ones whose size the data can tell


class _Roles:
    """What a problem's graph says of each of its continuous free variables."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.structure = problem.structure
        self.candidates = [p for p in problem.parameters if problem.role(p) == "estimated"]
        self.sizes = {p.name: problem.layout.columns[p.name].size for p in self.candidates}
        self.with_prior = {term.name for term in self.structure.terms if term.kind == "prior"}
        self.written = WrittenDensities(problem, {p: self.sizes[p.name] for p in self.candidates})

    def verdicts(self) -> dict[str, Verdict]:
        """The verdict on each candidate, by name. They are judged in the order declared, so parents come first."""
        verdicts: dict[str, Verdict] = {}
        with_data = [name for name in self.problem.summed if name in self._in_likelihood]
        written = self.written.effects(self._is_free)
        for p in self.candidates:
            has_latent_parent = any(verdicts.get(name) == "effect" or name in with_data for name in p.parents)
            if has_latent_parent or imputed_response(p.name, self.structure) or p in written:
                verdicts[p.name] = "effect"
            elif self.sizes[p.name] == 1:
                verdicts[p.name] = self._of_scalar(p) if p.parents else self._scaled_scalars.get(p, "parameter")
            else:
                verdicts[p.name] = self._of_centred(p) if p.parents else self._of_vector(p)
        return verdicts

    def _of_scalar(self, p: Parameter) -> Verdict:
        """An effect if it is one of several draws from one population or series, or a draw that no data bear on."""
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

    def _of_centred(self, p: Parameter) -> Verdict:
        """A vector with free parents. If the data can tell them all, it may only have a conjugate prior."""
        if self._hyperparameters(p) or self._observations_each(p) < math.inf or self._multipliers_of(p).scales:
            return "effect"
        is_needed = p.name in self._in_likelihood or any(p.name in q.parents for q in self.structure.parameters)
        return self._with_shared_scale(p, p.parents) if is_needed else "effect"

    def _of_vector(self, p: Parameter) -> Verdict:
        """A vector whose own distribution is fixed."""
        if self._is_hyperparameter(p):
            return "parameter"
        if p in self._non_centred and self._has_unit(p):
            return "effect"
        if not self._has_informative_prior(p):
            return "likely effect" if self.written.may_have_density(p) or self._may_be_drawn(p) else "parameter"
        found, each = self._multipliers_of(p), self._observations_each(p)
        if (
            each <= 1
            or self._is_measured_with_error(p)
            or (each < math.inf and (self._is_standard(p) or found.scales or found.signed))
        ):
            return "effect"
        if each <= FEW_OBSERVATIONS or (self._has_scalar(found.signed) and self._is_standard(p)):
            return "likely effect"
        if p in self._non_centred:
            return "likely parameter"
        if not found.measured or p.transform is not None or not self._is_deviation(p):
            return "parameter"
        noises = self._symmetries.noises(self.structure.responses, p.value)
        shared = [q.name for q in found.measured if q.value in noises]
        return self._with_shared_scale(p, shared) if shared else "parameter"

    def _may_be_drawn(self, p: Parameter) -> bool:
        """Whether a Uniform vector or a set of shares grows with the data, so that its prior may be a population's.

        With many observations on each element it is likelier to be bounded parameters, unless those too are latent.
        """
        if p.transform_name == "simplex":
            if math.prod(self.problem.layout.columns[p.name].shape[:-1]) < FEWEST_GROWING:
                return False
        elif self._family(p) != "uniform":
            return False
        each = self._observations_each(p)
        return each <= FEW_OBSERVATIONS or (each < math.inf and bool(self.problem.summed))

    def _is_measured_with_error(self, p: Parameter) -> bool:
        """Whether each element has a prior centre of its own and one row, as true values do however few they are."""
        centre = self.problem.start[self.problem.layout.columns[p.name]]
        if p.name in self.problem.initvals or not np.ptp(centre):
            return False
        using = [term for term in self.structure.terms if term.name != p.name and p.value in sources([term.graph])]
        if len(using) != 1 or using[0].kind != "observed":
            return False
        graph, size = using[0].graph, self.sizes[p.name]
        if not any(q is not p and q.value in sources([graph]) for q in self.candidates):
            return False
        with explained(using[0].name), suppress(TooDense):
            free = [q.value for q in self.structure.parameters]
            (pattern,) = dependence(self.problem.folder(), [graph], [p.value], free, FEWEST_GROWING * size)
            return pattern.shape[0] == pattern.nnz == size
        return False

    def _has_unit(self, p: Parameter) -> bool:
        """Whether a vector leaves its size to its scales. One with a vague prior is a factor of a bilinear model.

        A positive one may as well be a set of rates, unless it is a folded deviation or itself a scale.
        """
        if p.transform_name == "log" and self._family(p) != "lognormal":
            return self._family(p).startswith("half") or p.name in self._scales_of_vectors
        if self._has_scalar(self._non_centred[p]):
            return True
        return self._family(p) not in ("normal", "uniform") or self._is_standard(p)

    def _with_shared_scale(self, p: Parameter, shared: Collection[str]) -> Verdict:
        """Coefficients with a conjugate prior, though if data pick its elements by group it could be an effect.

        Such a prior has one scale for a vector, or one for each element. A few more can split a variance in two.
        """
        columns = self.problem.layout.columns[p.name]
        if 1 < sum(self.sizes.get(name, 0) for name in shared) < columns.size == max(columns.shape):
            return "likely effect"
        free = {q.value for q in self.structure.parameters}
        for indexing in indexings(toposort([term.graph for term in self.structure.terms if term.kind != "prior"])):
            if p.value in sources([indexing.indexed]) and free.isdisjoint(sources([indexing.positions])):
                return "likely parameter"
        return "parameter"

    @cached_property
    def _in_likelihood(self) -> set[str]:
        """The variables that the likelihood uses directly."""
        return {p.name for p in self.structure.parameters if p.value in self.written.met_by_data}

    def _hyperparameters(self, p: Parameter) -> set[str]:
        """The parents that reach the data only through random effects, less indicators that choose a fixed prior.

        If there are none, the parents may still have a part or a function that does, as a variance split in two has.
        """
        parents = set(p.parents) - {q.name for q in self.structure.parameters if q.discrete and not q.parents}
        own = {name for name in parents if name not in self._in_likelihood or name in self._scales}
        if own or sum(self.sizes.get(name, 0) for name in parents) < 2:
            return own
        return parents if self._is_free(p.name, [p.value]) else set()

    def _is_free(self, name: str, held: Iterable[Variable]) -> bool:
        """Whether a density can change while `held` stay as they are and no data can tell."""
        return self._symmetries_without(self.with_prior).has_free_argument(name, held)

    def _family(self, p: Parameter) -> str:
        return family_name(self.structure.declared_distribution(p))

    def _has_scalar(self, variables: Iterable[Parameter]) -> bool:
        """Whether one of these is a scalar, or is used as scalars, as in ``sd[0] * z``."""
        return any(self.sizes[q.name] == 1 or self._symmetries.is_used_in_parts(q.value) for q in variables)

    def _has_distribution(self, p: Parameter) -> bool:
        """Whether a variable has a proper prior, or a Potential for one."""
        if p.name not in self.with_prior:
            return self.written.has_density(p)
        return self._family(p) not in ("flat", "half_flat") and (p.elementwise or p.transform_name == "zerosum")

    def _has_informative_prior(self, p: Parameter) -> bool:
        """Whether a vector's prior says more than its support, as a Uniform does if each element has its own bounds."""
        if p.name not in self.with_prior or not self._has_distribution(p):
            return False
        return self._family(p) != "uniform" or any(np.ptp(bound) for bound in self._arguments(p))

    def _arguments(self, p: Parameter) -> list[np.ndarray]:
        """The arguments of a distribution that is fixed."""
        node = self.structure.declared_distribution(p).owner
        return self.problem.evaluate_at(node.op.dist_params(node))

    @cached_property
    def _symmetries(self) -> Symmetries:
        return self._symmetries_without(())

    def _symmetries_without(self, names: Iterable[str]) -> Symmetries:
        """Those of the terms with data and of the densities of centred variables, less any that are named."""
        arrays = {x: value for x, value in self.problem.data.items() if isinstance(value, np.ndarray) and value.size}
        zeros = frozenset(x for x, value in arrays.items() if not value.flat[0] and not value.any())
        designs = frozenset(x for x, value in arrays.items() if value.ndim == 2 and _has_constant_column(value))
        ignored = self.written.without_data.union(self.problem.penalties, names)
        return symmetries(self.structure, ignored, zeros, designs)

    def _products(self, p: Parameter) -> list[Product]:
        return self._symmetries.products.get(p.value, []) if has_products(self.structure) else []

    def _multipliers_of(self, p: Parameter) -> _Multipliers:
        found = _Multipliers(set(), set(), set())
        products = self._products(p)
        if not products:
            return found
        largest = self.sizes[p.name] if p.transform_name != "log" else 1
        if self.sizes[p.name] == 1:  # the scalars that are drawn make up a vector between them
            largest = max(1, len(self.sizes) // 2)
        factors = {x for product in products for x in product.factors} - {p.value}
        positive = {x for product in products for x, is_positive in product.factors.items() if is_positive}
        multiplying = [q for q in self.candidates if q.value in factors]
        small = [q for q in multiplying if self.sizes[q.name] <= largest or self._has_scalar([q])]
        moving = self._symmetries.moving_with(p.value, factors.difference(q.value for q in small))
        for q in small:
            if q.value in positive:
                (found.scales if q.value in moving else found.measured).add(q)
            elif q.value in moving:
                found.signed.add(q)
        return found

    @cached_property
    def _non_centred(self) -> dict[Parameter, set[Parameter]]:
        """The deviations with a fixed distribution and a scale of their own, each with its scales."""
        found: dict[Parameter, set[Parameter]] = {}
        for p in sorted(self.candidates, key=lambda p: -self.sizes[p.name]):
            if self._products(p) and not p.parents and self._has_distribution(p):
                scales = {q for q in self._multipliers_of(p).scales if not self._is_borrowed(q, p, found)}
                if scales and self._is_deviation(p):
                    found[p] = scales
        return found

    def _is_deviation(self, p: Parameter) -> bool:
        """Whether what is multiplied has its centre at zero, or is positive and has a unit scale.

        Any other is a relative size, as in ``level * exp(z)``, and the factor gives it a location and no spread.
        """
        is_lognormal = self._family(p) == "lognormal"
        if p.transform_name == "log" and not is_lognormal:
            return any(np.all(scale == 1) for scale in self._arguments(p)[-1:])
        centre = np.exp(self._arguments(p)[0]) if is_lognormal else p.constant_start
        if centre is None:
            (centre,) = self.problem.evaluate_at([p.start], self.problem.start, lowered=True)
        scaled = self._products(p)[0].scaled
        if scaled is not p.value:
            theta = self.problem.start.copy()
            theta[self.problem.layout.columns[p.name]] = centre
            (centre,) = self.problem.evaluate_at([scaled], theta, lowered=True)
        return bool(np.all(np.abs(centre) < ROUNDING))

    def _is_borrowed(self, scale: Parameter, p: Parameter, found: Mapping[Parameter, set[Parameter]]) -> bool:
        """Whether a scale belongs to a longer vector, and `p` only shifts that, as in ``a * (ability - difficulty)``.

        It is p's too if it multiplies `p` alone, or if both could be standard effects, as in ``sd * (u[i] + v[j])``.
        """
        owners = [q for q, scales in found.items() if scale in scales and self.sizes[q.name] > self.sizes[p.name]]
        values = {q.value for q in owners}
        products = [product for product in self._products(p) if scale.value in product.factors]
        if any(values.isdisjoint([*product.factors, *product.summands]) for product in products):
            return False
        if (self.sizes[scale.name] == self.sizes[p.name] and not self._has_scalar([scale])) or (
            self._family(p) == "normal" and not self._is_standard(p)
        ):
            return True
        return self._is_standard(p) and any(self._observations_each(q) < math.inf for q in owners)

    @cached_property
    def _scaled_scalars(self) -> dict[Parameter, Verdict]:
        """The scalars that have a scale in common with another deviation, and are not that scale themselves."""
        uses = Counter(q for scales in self._non_centred.values() for q in scales)
        verdicts: dict[Parameter, Verdict] = {}
        for p, scales in self._non_centred.items():
            sharing = max(uses[q] for q in scales)
            if self.sizes[p.name] > 1 or sharing <= max(1, uses[p]) or p.name in self._scales_of_vectors:
                continue
            if p.transform_name != "log":
                verdicts[p] = "effect"
            elif sharing >= FEWEST_ALIKE:
                verdicts[p] = "likely effect"
        return verdicts

    @cached_property
    def _scales_of_vectors(self) -> set[str]:
        return {q.name for p, scales in self._non_centred.items() if self.sizes[p.name] > 1 for q in scales}

    @cached_property
    def _scales(self) -> set[str]:
        """The scales of the non-centred effects."""
        return self._scales_of_vectors | {q.name for p in self._scaled_scalars for q in self._non_centred[p]}

    def _is_hyperparameter(self, p: Parameter) -> bool:
        """Whether it is a parent or a scale of a longer vector, as the deviations of correlated effects are."""
        longer = [q for q in self.candidates if self.sizes[q.name] > self.sizes[p.name]]
        if p.transform is not None and any(p in self._non_centred.get(q, ()) for q in longer):
            return True
        return any(p.name in q.parents for q in longer) and p not in self._non_centred

    def _is_standard(self, p: Parameter) -> bool:
        """Whether it is normal, with a mean of zero and the identity for its scale or covariance."""
        if self._family(p) not in NORMAL_FAMILIES or p.transform is not None:
            return False
        mean, scale = self._arguments(p)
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


def _has_constant_column(matrix: np.ndarray) -> bool:
    candidates = np.flatnonzero((matrix[0] == matrix[-1]) & (matrix[0] != 0))
    return any(np.all(matrix[:, j] == matrix[0, j]) for j in candidates)
