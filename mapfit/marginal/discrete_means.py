"""The mean of a function of summed-out discrete variables, given the data."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from scipy import sparse

from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.ranges import Space
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.function import Function
from mapfit.hessian.protocols import LogDensity, VectorFunction
from mapfit.marginal.density import MarginalDensity
from mapfit.marginal.effect_draws import effect_draws
from mapfit.model.dependence import incidence
from mapfit.model.new_units import BeforeData
from mapfit.model.problem import Problem
from mapfit.model.summation import TooLarge, with_tables_for
from mapfit.numerics.differences import GRADIENT_STEP
from mapfit.numerics.latent_error import PIECE, LatentError
from mapfit.numerics.sum_product import Pass


class MeanGivenData(VectorFunction):
    """E[g(theta, z) | data] for each element of a graph g, over the discrete variables z of a problem.

    The values of g at each setting of z join the sum as tables of zeros. The derivative of the log sum in such a table
    is the probability of its setting, which weights g. `data` has values for the inputs of the graph, where they differ
    from the problem's. `BeforeData` gives the mean over the population, which is a function of the parameters alone.
    """

    def __init__(self, problem: Problem, graph: Variable, data: Mapping[Variable, Any] | None = None) -> None:
        self.graph = graph
        self._is_conditional = not isinstance(problem, BeforeData)
        own = problem.folder()
        folder = Folder({**own.values, **(data or {})}, own.columns, problem.start)
        folder.learn([graph])
        self.elements = np.arange(math.prod(folder.shapes[graph]))
        self.size = len(self.elements)
        self._plan, tables = with_tables_for(problem, folder, graph)
        positive = problem.known_positive(problem.support[0])
        self._densities = [Function(trace(own, table, positive)) for table in problem.summation.tables]
        self._tables = [Function(trace(folder, table, positive)) for table in tables]
        # The element of g that each entry of its tables is a part of.
        entries = np.arange(sum(table.size for table in self._tables))
        self._owners = incidence(entries % self.size, entries, (self.size, len(entries))).astype(float)

    def _weighted(self, theta: np.ndarray) -> tuple[Pass, np.ndarray, np.ndarray]:
        """The pass at `theta`, and for each entry of g's tables its probability and its value, or 0 if impossible."""
        densities = [function.values(theta) for function in self._densities]
        found = self._plan.run(np.concatenate([*densities, np.zeros(self._owners.shape[1])]))
        probabilities = found.backward(np.ones(len(found.sums)))[0][-self._owners.shape[1] :]
        values = np.concatenate([function.values(theta) for function in self._tables])
        return found, probabilities, np.where(probabilities == 0, 0.0, values)

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The conditional means, of shape (size,)."""
        _, probabilities, values = self._weighted(theta)
        return self._by_element(probabilities * values)

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        """E[g'] + Cov[g, l'], for the joint log density l: of shape (size, k)."""
        found, probabilities, values = self._weighted(theta)
        own = np.concatenate([function.jacobian(theta, basis) for function in self._tables])
        slopes = [function.jacobian(theta, basis) for function in self._densities]
        reweighting = found.second_derivatives(np.concatenate([*slopes, np.zeros_like(own)]))[-len(own) :]
        own[probabilities == 0] = 0.0
        return self._by_element(reweighting * values[:, None] + probabilities[:, None] * own)

    def _by_element(self, entries: np.ndarray) -> np.ndarray:
        return (self._owners @ entries)[self.elements]

    def select(self, rows: np.ndarray) -> "MeanGivenData":
        """The function that has only the elements at the positions `rows`."""
        chosen = copy.copy(self)
        chosen.elements, chosen.size = self.elements[rows], len(rows)
        return chosen

    @property
    def depends_on_latents(self) -> bool:
        """Whether it stands for g at the values that the discrete variables have, and not for their population."""
        return self._is_conditional

    def range_over(self, space: Space) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on the elements, each (size,): those of g over all the settings. A sum of many parts has none."""
        count = self._owners.shape[0]
        if count == 1:
            return np.full(self.size, -np.inf), np.full(self.size, np.inf)
        lower, upper = (x.reshape(-1, count)[:, self.elements] for x in self._tables[0].range_over(space))
        return lower.min(axis=0), upper.max(axis=0)

    def conditional_std_errors(self, theta: np.ndarray) -> np.ndarray:
        """The standard deviation of each element of g given the data, of shape (size,)."""
        if not self._is_conditional:
            return np.zeros(self.size)
        found, probabilities, values = self._weighted(theta)
        if self._owners.shape[0] > 1:
            means = self._owners.T @ (self._owners @ (probabilities * values))
            return np.sqrt(self._by_element(probabilities * (values - means) ** 2))
        # A scalar may be the sum of many tables. Its variance is the second derivative of the log sum along it.
        direction = np.concatenate([np.zeros(self._plan.size - len(values)), values])[:, None]
        rounds = zip(found.backward(np.ones(len(found.sums)))[1], found.forward(direction)[1], strict=True)
        return np.sqrt(sum(cells @ deviations**2 for cells, deviations in rounds))[self.elements]


class _BesideEffects(MeanGivenData):
    """`MeanGivenData` for a problem whose random effects are those of `density`."""

    def __init__(
        self, density: MarginalDensity, problem: Problem, graph: Variable, data: Mapping[Variable, Any] | None
    ) -> None:
        super().__init__(problem.joint, graph, data)
        self._density = density

    def range_over(self, space: Space) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on the elements, each (size,), over the whole range of the effects."""
        joint = self._density.problem.joint
        is_other = np.ones(joint.layout.size, bool)
        is_other[self._effects] = False
        lower, upper = (bound.copy() for bound in joint.support)
        lower[is_other], upper[is_other] = space.lower, space.upper
        return super().range_over(Space(lower, upper))

    @property
    def _effects(self) -> np.ndarray:
        """Where the values of the density's `latents` are in the joint vector."""
        columns = self._density.problem.joint.layout.columns
        return np.concatenate([columns[name].ravel() for name in self._density.latents])


class MeanAtModes(_BesideEffects):
    """The mean over new values of the discrete variables, with the effects at their modes, as in `AtModes`."""

    def _point(self, theta: np.ndarray) -> np.ndarray:
        return self._density.problem.joint_vector(theta, self._density.latent_values(theta))

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The means, of shape (size,)."""
        return super().values(self._point(theta))

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        """The total derivative, (size, k), in which the modes move with theta."""
        basis = np.eye(len(theta)) if basis is None else basis
        point = self._point(theta)
        tangents = np.zeros((len(point), basis.shape[1]))
        tangents[np.setdiff1d(np.arange(len(point)), self._effects)] = basis
        tangents[self._effects] = np.vstack([x.jacobian(theta, basis) for x in self._density.latents.values()])
        return super().jacobian(point, tangents)

    @property
    def depends_on_latents(self) -> bool:
        """Whether the effects are uncertain."""
        return any(x.depends_on_latents for x in self._density.latents.values())

    def latent_error(self, theta: np.ndarray) -> LatentError | None:
        """The effects' own errors, through the derivatives of the means in them."""
        point, columns = self._point(theta), self._density.problem.joint.layout.columns
        errors = []
        for name, latent in self._density.latents.items():
            error = latent.latent_error(theta)
            if error is None:
                return None
            slopes = []
            for piece in np.array_split(columns[name].ravel(), 1 + latent.size * self._plan.size // PIECE):
                basis = np.equal.outer(np.arange(len(point)), piece).astype(float)
                slopes.append(sparse.csr_array(super().jacobian(point, basis)))
            errors.append(error.combined(sparse.hstack(slopes, format="csr")))
        return reduce(LatentError.plus, errors)

    def conditional_std_errors(self, theta: np.ndarray) -> np.ndarray:
        """Each element's own part of `latent_error`, of shape (size,)."""
        return VectorFunction.conditional_std_errors(self, theta)


class MeanOverEffects(_BesideEffects):
    """`MeanGivenData`, averaged over the random effects too, given the data."""

    def _given_effects(self, method: Callable[..., np.ndarray], *stacks: np.ndarray) -> np.ndarray:
        return np.array([method(self, *each) for each in zip(*stacks, strict=True)])

    def values(self, theta: np.ndarray) -> np.ndarray:
        """The conditional means, of shape (size,)."""
        return self._given_effects(MeanGivenData.values, effect_draws(self._density, theta)).mean(axis=0)

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        """The total derivative, (size, k), in which the draws move with theta."""
        basis = np.eye(len(theta)) if basis is None else basis
        draws = effect_draws(self._density, theta)
        tangents = np.zeros((*draws.shape, basis.shape[1]))
        room = self._density.bounds.room(theta)
        for k, direction in enumerate(basis.T):
            step = GRADIENT_STEP / np.max(np.abs(direction) / room, where=direction != 0, initial=1.0)
            tangents[..., k] = (effect_draws(self._density, theta + step * direction) - draws) / step
        return self._given_effects(MeanGivenData.jacobian, draws, tangents).mean(axis=0)

    def conditional_std_errors(self, theta: np.ndarray) -> np.ndarray:
        """The standard deviation of each element of g given the data, within and between the draws."""
        draws = effect_draws(self._density, theta)
        within = self._given_effects(MeanGivenData.conditional_std_errors, draws)
        return np.sqrt((within**2).mean(axis=0) + self._given_effects(MeanGivenData.values, draws).var(axis=0))


def function_of(
    density: LogDensity, graph: Variable, data: Mapping[Variable, Any] | None = None, problem: Problem | None = None
) -> VectorFunction:
    """`density.function`, or the mean of a graph over summed-out variables: in `problem`, or else given the data."""
    problem = problem or density.problem
    involved = problem.discrete_in(graph)
    if involved and set(involved) <= set(problem.summed):
        with suppress(TooLarge):  # the density then refuses it
            if not problem.random:
                return MeanGivenData(problem, graph, data)
            if isinstance(density, MarginalDensity) and problem is density.problem and _has_data(density):
                return MeanOverEffects(density, problem, graph, data)
            if isinstance(density, MarginalDensity) and isinstance(problem, BeforeData):
                return MeanAtModes(density, problem, graph, data)
    return density.function(graph, data)


def _has_data(density: MarginalDensity) -> bool:
    """Whether its effects are those of the fitted groups, and not a typical or an unknown group's."""
    return any(term.role == "likelihood" for term in density.marginal.joint.terms)
