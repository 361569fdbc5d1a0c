"""The observed values that a sum over a response's rows needs: all of a few rows, and a weighted sample of many."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from pytensor.graph.basic import Variable

from mapfit.errors import ModelError
from mapfit.estimate.estimate import Estimate
from mapfit.graph.tracing.retrace import Retracer
from mapfit.hessian.density import JointDensity
from mapfit.hessian.function import Function
from mapfit.hessian.leverage import leverages
from mapfit.model.problem import explained
from mapfit.model.responses import Response
from mapfit.predict.distribution import distribution_of
from mapfit.predict.predictive import FIXED_SEED, Predictive

# A row whose leverage h is less than this is sampled, with the chance (h / this)^2. The error that this leaves in r* is
# then a small share of this, whatever the numbers of rows and of parameters are.
SURE_LEVERAGE = 4e-3
# The chance is also at least h times this, which is then the least number of rows that inform each parameter.
ROWS_PER_PARAMETER = 100
# Log densities that are computed in two ways agree this closely.
SAME_LOGP = 1e-7
# Tracing costs more than the limits of small data do. So the last few traces serve later fits of the same form, if
# they hold no more numbers than this.
KEPT_TRACES, LARGEST_KEPT = 8, 200_000


@lru_cache(KEPT_TRACES)
def _retracer(graph: Variable, shape: tuple[int, ...]) -> Retracer:
    return Retracer()


@dataclass(frozen=True, eq=False)
class ObservedRows:
    """The `elements` (n,) of the flat response `filled` that count, each `copies` (n,) times. `filled` has no gaps.

    `term` is the log-likelihood, in which they have the positions `in_term` (n,).
    """

    predictive: Predictive
    density: JointDensity
    filled: np.ndarray
    elements: np.ndarray
    copies: np.ndarray
    term: Function
    in_term: np.ndarray

    @property
    def y(self) -> np.ndarray:
        """The values (n,) of the elements."""
        return self.filled[self.elements]

    @cached_property
    def own_term(self) -> Function:
        """Their log density (n,) as a function of the parameters."""
        return self.term if len(self.in_term) == self.term.size else self.term.select(self.in_term)

    @cached_property
    def logp(self) -> np.ndarray:
        """Their log density (n,) at the estimate."""
        return self.own_term.values(self.predictive.fitted.theta)

    def stack(self, values: np.ndarray) -> np.ndarray:
        """Values (count, n) of these elements, as (count, *shape) with the observed values in the others.

        Values (count,) are for every element, and are left to be broadcast.
        """
        shape = self.predictive.shape
        if values.ndim == 1:
            return values.reshape(-1, *[1] * len(shape))
        whole = np.tile(self.filled, (len(values), 1))
        whole[:, self.elements] = values
        return whole.reshape(len(values), *shape)

    def function(
        self, graph: Variable | None, values: np.ndarray | None = None, chosen: np.ndarray | None = None
    ) -> Function:
        """A graph of the distribution as a function of the parameters, at any `values` that `stack` takes.

        Its elements are those of a flattened (count, n), or else those in the mask `chosen` of that shape.
        """
        assert graph is not None, "callers check that the distribution has it"
        predictive, density = self.predictive, self.density
        distribution, count = predictive.distribution, 1 if values is None else len(values)
        data = predictive.problem.data | distribution.size_for(predictive.shape)
        if values is not None:
            data |= distribution.stack(self.stack(values))
        if count * sum(map(np.size, predictive.problem.data.values())) <= LARGEST_KEPT:
            density = replace(density, for_graph=lambda graph: _retracer(graph, (count, *predictive.shape)))
        elements = None
        if chosen is not None:
            layers, positions = np.nonzero(chosen)
            elements = layers * len(self.filled) + self.elements[positions]
        elif len(self.elements) < len(self.filled):
            elements = (np.arange(count)[:, None] * len(self.filled) + self.elements).ravel()
        with explained(distribution.name):
            return density.function(graph, data, elements)

    def logp_at(self, values: np.ndarray) -> np.ndarray:
        """The log density (count, n) at the estimate, of `values` that `stack` takes."""
        whole = np.broadcast_to(self.predictive.logp(self.stack(values)), (len(values), *self.predictive.shape))
        return whole.reshape(len(values), -1)[:, self.elements]

    def only(self, mask: np.ndarray) -> "ObservedRows":
        """The elements in a mask (n,), or at these positions."""
        return replace(self, elements=self.elements[mask], copies=self.copies[mask], in_term=self.in_term[mask])


def observed_rows(fitted: Estimate, response: Response, cov_factor: np.ndarray) -> ObservedRows:
    """The elements of a response, or those in a sample of its rows. `cov_factor` (p, k) is that of the estimate."""
    density = fitted.target.density.by_rows("r*")
    term = next(term for term in density.terms if term.name == response.name)
    y, shape = response.values.ravel(), response.values.shape
    missing = np.isnan(y)
    elements = np.flatnonzero(~missing) if term.kept is None else np.flatnonzero(~missing)[term.kept]
    copies = np.ones(len(elements)) if term.weights is None else term.weights
    filled = np.where(missing, y[elements[0]], y).astype(float, copy=False)
    predictive = Predictive(fitted, response, distribution_of(response), density.problem, shape)
    observed = ObservedRows(predictive, density, filled, elements, copies, term.function, np.arange(len(elements)))
    # Leverages add up to about the number of parameters, so with fewer rows than this a sample would take most.
    if not shape or shape[0] < cov_factor.shape[1] * max(2 * ROWS_PER_PARAMETER, math.sqrt(2) / SURE_LEVERAGE):
        return observed
    return _sampled(observed, copies * leverages(term.function, fitted.theta, cov_factor)) or observed


def _sampled(observed: ObservedRows, leverage: np.ndarray) -> ObservedRows | None:
    """A sample of rows, given the `leverage` (n,) of each element. None if it saves little, or rows read each other."""
    predictive = observed.predictive
    length, *rest = predictive.shape
    row_of = observed.elements // math.prod(rest)
    by_row = np.bincount(row_of, leverage, length)
    chances = np.fmin(by_row * np.maximum(by_row / SURE_LEVERAGE**2, ROWS_PER_PARAMETER), 1.0)
    # Sizes are rounded up to a few, so that like data sets share a trace.
    size = round(2 ** (math.ceil(2 * math.log2(chances.sum() + ROWS_PER_PARAMETER)) / 2))
    if 2 * size > length:
        return None
    rows, weights = _priority_sample(chances, size)

    data = predictive.problem.data
    in_rows = {x: value[rows] for x, value in data.items() if np.shape(value)[:1] == (length,)}
    place = np.full(length, -1)
    place[rows] = np.arange(size)
    chosen = np.flatnonzero(place[row_of] >= 0)
    sample, new_rows = observed.only(chosen), place[row_of[chosen]]
    try:
        sample = replace(
            sample,
            predictive=predictive.with_distribution(predictive.distribution, in_rows, (size, *rest)),
            filled=observed.filled.reshape(length, -1)[rows].ravel(),
            elements=sample.elements + (new_rows - row_of[chosen]) * math.prod(rest),
            copies=sample.copies * weights[new_rows],
        )
        is_same = np.allclose(sample.logp_at(sample.y[None])[0], sample.logp, SAME_LOGP, SAME_LOGP)
    except ModelError:  # the graph joins or reshapes its rows
        return None
    return sample if is_same else None


def _priority_sample(chances: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of `size` rows, taken in proportion to `chances`, and weights with which any sum is unbiased.

    Duffield, Lund and Thorup (2007), "Priority sampling for estimation of arbitrary subset sums", J. ACM 54.
    """
    priorities = chances / np.random.default_rng(FIXED_SEED).random(len(chances))
    order = np.argpartition(-priorities, size)
    rows = np.sort(order[:size])
    return rows, np.fmax(priorities[order[size]] / chances[rows], 1.0)
