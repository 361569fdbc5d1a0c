"""A response's mean as a function of the parameters, and its variance."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from mapfit.hessian.protocols import VectorFunction
from mapfit.inference.ranges import range_of
from mapfit.inference.wald import delta_method
from mapfit.marginal.discrete_means import MeanGivenData
from mapfit.numerics.bisection import boundary
from mapfit.numerics.latent_error import LatentError
from mapfit.predict.predictive import FIXED_SEED, Predictive
from mapfit.predict.quadrature import NoMoment, QuadratureRule, quadrature_rule

# Enough draws that a simulated standard deviation is good to about 1%, if they fit in 160 MB.
MOST_DRAWS = 4000
FEWEST_DRAWS = 200
MOST_DRAWN_VALUES = 2 * 10**7
# A density whose range begins within this share of its mean above zero is taken to begin at zero.
NEAR_ZERO = 1e-3
# An end of the support is at 0 or at 1 if the density stops this near it.
HAIR = 1e-15
# A count that can be this large has no number of trials.
MOST_TRIALS = 1e9


def draws_for(predictive: Predictive) -> int:
    """How many times to simulate the response, for a moment or a quantile that has no formula."""
    return int(np.clip(MOST_DRAWN_VALUES // predictive.size, FEWEST_DRAWS, MOST_DRAWS))


def levels_of(predictive: Predictive) -> pd.Index | None:
    """The levels of a categorical or an ordered response, whose codes have no mean. None for any other."""
    distribution, specification = predictive.distribution, predictive.problem.specification
    if distribution.n_levels is None:
        return None
    if specification is not None:
        return pd.Index(specification.levels, name="level")
    return pd.Index(range(distribution.evaluate(distribution.n_levels, predictive.some_inputs)), name="level")


@dataclass(frozen=True, eq=False)
class Mean:
    """The flattened mean (m,), with a factor (m, k) of its covariance.

    It came from one of three things: the probability of each of `levels`, the closed form `function`, or `rule`.
    `source` is what was differentiated in any of those cases.
    """

    values: np.ndarray
    cov_factor: np.ndarray
    source: VectorFunction
    levels: pd.Index | None = None
    function: VectorFunction | None = None
    rule: QuadratureRule | None = None

    def span(self, predictive: Predictive) -> tuple[np.ndarray, np.ndarray]:
        """The range of each element: that of a probability, of a count of trials, or up to a censoring limit."""
        size = len(self.values)
        if self.rule is not None:
            first, last = self.rule.breaks[[0, -1]].reshape(2, -1)
            stops_below, stops_above = self.rule.support_stops.reshape(2, -1)
            positive = (first >= 0) & (first < NEAR_ZERO * self.values)
            return np.where(stops_below, first, np.where(positive, 0.0, -np.inf)), np.where(stops_above, last, np.inf)
        if self.function is None:
            return np.zeros(size), np.ones(size)
        lower, upper = range_of(predictive.fitted.target, self.function)
        if isinstance(self.function, MeanGivenData):  # the response has no one distribution to ask for its support
            return lower, upper
        if np.isneginf(lower).any():  # as with an identity link, whose expression knows nothing of the support
            least, greatest = _support(predictive, self.values)
            return np.maximum(lower, least), np.minimum(upper, greatest)
        return lower, upper


def _support(predictive: Predictive, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends of each element's support, where it begins at 0 and may end at 1 or at a number of trials."""
    distribution = predictive.distribution
    unbounded = np.full(len(means), np.inf)
    if distribution.ndim_supp or distribution.logp is None or np.nanmin(predictive.response.values) < 0:
        return -unbounded, unbounded

    def is_possible(*values: float) -> np.ndarray:
        stack = np.stack([np.full(predictive.shape, value) for value in values])
        return predictive.logp(stack).reshape(len(values), -1) > -np.inf

    if predictive.discrete:
        negative, huge = is_possible(-1, MOST_TRIALS)
        is_count = ~negative & (means > 0)
        last = unbounded
        if (is_count & ~huge).any():
            inside = np.where(is_count, np.floor(means), 0.0).reshape(1, *predictive.shape)
            last = boundary(lambda y: predictive.logp(y) > -np.inf, inside, np.ones(inside.shape), True)[0].ravel()
        return np.where(is_count, 0.0, -np.inf), np.where(is_count & ~huge & (last > means), last, np.inf)
    below_zero, above_zero = is_possible(-HAIR, HAIR)
    from_zero = above_zero & ~below_zero
    if not from_zero.any():
        return -unbounded, unbounded
    below_one, above_one = is_possible(1 - HAIR, 1 + HAIR)
    return np.where(from_zero, 0.0, -np.inf), np.where(from_zero & below_one & ~above_one, 1.0, np.inf)


class _IntegratedMean(VectorFunction):
    """The mean near the estimate, with a rule's nodes y_j and weights w_j held still, and c the mean at the estimate.

        m(theta) = c + sum_j w_j (y_j - c) f(y_j; theta)
        dm / dtheta = sum_j w_j (y_j - c) f(y_j; theta) dlog f(y_j; theta) / dtheta

    A rule for the CDF has -w_j F(y_j; theta) for the terms, which gives the mean but for a constant.
    """

    def __init__(self, rule: QuadratureRule, centre: np.ndarray) -> None:
        self.rule = rule
        self.centre = centre
        self.size = centre.size

    def _chunks(self) -> Iterator[tuple[VectorFunction, np.ndarray]]:
        """log f or log F at some of the nodes, and the factor of each term, of shape (nodes, size)."""
        predictive = self.rule.predictive
        distribution = predictive.distribution
        for nodes, weights in self.rule.chunks():
            if self.rule.by_cdf:
                graph, factors = distribution.logcdf, -weights
            else:
                graph = distribution.logp
                factors = weights * (nodes - self.centre)
            yield predictive.function(graph, distribution.stack(nodes)), factors.reshape(len(nodes), -1)

    def values(self, theta: np.ndarray) -> np.ndarray:
        total = self.centre.ravel()
        for logarithm, factors in self._chunks():
            total = total + (np.exp(logarithm.values(theta)).reshape(factors.shape) * factors).sum(axis=0)
        return total

    def jacobian(self, theta: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
        total = np.zeros((self.size, len(theta) if basis is None else basis.shape[1]))
        for logarithm, factors in self._chunks():
            if basis is not None:
                logarithm.distrust_wrong_rules(theta, basis)
            terms = np.exp(logarithm.values(theta)) * factors.ravel()
            for block, scores in logarithm.jacobian_blocks(theta, basis):
                elements = np.arange(block.start, block.stop) % self.size
                for column, score in enumerate(np.where(terms[block, None] == 0, 0.0, scores).T):
                    total[:, column] += np.bincount(elements, score * terms[block], self.size)
        return total

    @cached_property
    def depends_on_latents(self) -> bool:
        return bool(self.rule.predictive.fitted.target.random) and next(self._chunks())[0].depends_on_latents

    def latent_error(self, theta: np.ndarray) -> LatentError | None:
        if not self.depends_on_latents:
            return None
        total = None
        for logarithm, factors in self._chunks():
            error = logarithm.latent_error(theta)
            if error is None:
                return None
            terms = np.exp(logarithm.values(theta)) * factors.ravel()
            used = np.flatnonzero(terms)
            error = error.combined(sparse.csr_array((terms[used], (used % self.size, used)), (self.size, len(terms))))
            total = error if total is None else total.plus(error)
        return total


def mean_of(predictive: Predictive, *, jointly: bool = True) -> Mean:
    """The mean with its delta-method covariance. Raises `NoMoment` if there is none. See `delta_method`."""
    distribution, fitted = predictive.distribution, predictive.fitted
    levels = levels_of(predictive)
    if levels is not None:
        codes = np.broadcast_to(np.arange(len(levels)), (*predictive.shape, len(levels)))
        function = predictive.function(distribution.probabilities, {distribution.value: np.moveaxis(codes, -1, 0)})
        return Mean(*delta_method(fitted, function, jointly=jointly), function, levels=levels)
    if distribution.mean is not None:
        _require_mean(predictive)
        function = predictive.function(distribution.mean)
        return Mean(*delta_method(fitted, function, jointly=jointly), function, function=function)
    rule, centre = _integrated_mean(predictive)
    integrated = _IntegratedMean(rule, centre)
    return Mean(centre.ravel(), delta_method(fitted, integrated, jointly=jointly)[1], integrated, rule=rule)


def _require_mean(predictive: Predictive) -> None:
    """PyMC gives the location of a t for its mean, whatever its degrees of freedom."""
    distribution = predictive.distribution
    if distribution.tail_index is None:
        return
    if (distribution.evaluate(distribution.tail_index, predictive.some_inputs) <= 1).any():
        raise NoMoment(f"{distribution.name!r} has tails too heavy for a mean.")


def _integrated_mean(predictive: Predictive) -> tuple[QuadratureRule, np.ndarray]:
    """The rule that gave it, and the mean as m + E[Y - m]. The middle value m keeps the digits of a large mean."""
    rule = quadrature_rule(predictive)
    rule, shift = rule.moment(rule.middle, 1)
    return rule, rule.middle + shift


def expected_value(predictive: Predictive) -> np.ndarray:
    """The mean alone, in the response's shape. For a response with levels it is the mean code."""
    graph = predictive.distribution.mean
    if graph is None:
        return _integrated_mean(predictive)[1]
    _require_mean(predictive)
    return predictive.function(graph).values(predictive.fitted.theta).reshape(predictive.shape)


def variance(predictive: Predictive, centre: np.ndarray) -> np.ndarray:
    """E[(Y - centre)^2], in the response's shape. For a vector, or a mixture over latent values, it is simulated."""
    if predictive.distribution.ndim_supp or predictive.is_mixture:
        draws = predictive.draws(draws_for(predictive), np.random.default_rng(FIXED_SEED))
        return ((draws - centre) ** 2).mean(axis=0)
    return quadrature_rule(predictive).moment(centre, 2)[1]
