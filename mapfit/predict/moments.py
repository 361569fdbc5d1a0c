"""A response's mean as a function of the parameters, and its variance."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pymc.distributions.moments.means import mean
from pymc.exceptions import UndefinedMomentException
from pytensor.graph.basic import Variable

from mapfit.compat.pymc import mixture_parts
from mapfit.inference.quantities import extremes, span_of
from mapfit.inference.wald import delta_method
from mapfit.predict.distribution import ResponseDistribution, runner
from mapfit.predict.predictive import FIXED_SEED, Predictive
from mapfit.predict.quadrature import Rule, rule_for

# Enough that a simulated standard deviation is good to about 1%, within 160 MB.
MOST_DRAWS, FEWEST_DRAWS, MOST_DRAWN = 4000, 200, 2 * 10**7
# Probing the range of this many rows costs little more than probing one.
SAMPLE = 500


def draws_for(predictive: Predictive) -> int:
    return int(np.clip(MOST_DRAWN // np.prod(predictive.shape), FEWEST_DRAWS, MOST_DRAWS))


def _closed_form(rv: Variable) -> Variable:
    """PyMC's mean, which it does not extend to hurdles."""
    weights, components = mixture_parts(rv) or (None, [])
    if weights is None or len(components) == 1 or rv.owner.op.ndim_supp:
        return mean(rv)
    return sum(weights[..., k] * _closed_form(component) for k, component in enumerate(components))


def _mean_graph(distribution: ResponseDistribution) -> Variable | None:
    def build() -> Variable | None:
        try:
            return distribution.lower(
                pt.broadcast_to(_closed_form(distribution.rv), tuple(distribution.size))
                if not distribution.ndim_supp
                else mean(distribution.rv)
            )
        except (NotImplementedError, UndefinedMomentException):
            return None

    return distribution.once("mean", build)


def levels_of(predictive: Predictive) -> pd.Index | None:
    """The levels of a categorical or an ordered response, whose codes have no mean."""
    distribution = predictive.distribution
    name, last = getattr(distribution.declared.owner.op, "name", None), distribution.declared.owner.inputs[-1]
    if name not in ("categorical", "ordered"):
        return None
    count = distribution.once("levels", lambda: runner(distribution.lower(last.shape[-1])))(predictive.known) + (
        name == "ordered"
    )
    specification = predictive.problem.specification
    return pd.Index(range(count) if specification is None else specification.levels, name="level")


@dataclass(frozen=True, eq=False)
class Mean:
    """The flattened mean, with a factor of its covariance. With `levels`, it is the probability of each."""

    values: np.ndarray
    cov_factor: np.ndarray
    levels: pd.Index | None = None
    function: Any = None
    rule: Rule | None = None

    def span(self, predictive: Predictive) -> tuple[np.ndarray, np.ndarray]:
        """The range of each element: that of a probability, of a count of trials, or up to a censoring limit."""
        if self.levels is not None:
            return np.zeros(len(self.values)), np.ones(len(self.values))
        if self.rule is not None:
            ends, hard = self.rule.edges[[0, -1]].reshape(2, -1), self.rule.hard.reshape(2, -1)
            positive = (ends[0] >= 0) & (ends[0] < 1e-3 * self.values)
            return np.where(hard[0], ends[0], np.where(positive, 0.0, -np.inf)), np.where(hard[1], ends[1], np.inf)
        fitted, size = predictive.fitted, len(self.values)
        if size > 4 * SAMPLE:
            # Nearly always every row has one range. A sample finds it, and one pair of probes tests it on the rest.
            sample = np.random.default_rng(0).choice(size, SAMPLE, replace=False)
            lower, upper = map(np.unique, _range(predictive, self.function.select(sample), self.values[sample]))
            least, greatest = extremes(fitted, self.function, 1)
            if len(lower) == len(upper) == 1 and not ((least < lower) | (greatest > upper)).any():
                return np.broadcast_to(lower, size), np.broadcast_to(upper, size)
        return _range(predictive, self.function, self.values)


def _range(predictive: Predictive, function: Any, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of a count that levels off at a whole number has reached its number of trials."""
    least, greatest = extremes(predictive.fitted, function)
    lower, upper = span_of(least, greatest)
    levels_off = (lower == 0) & (greatest == np.floor(greatest)) & (greatest < 1e9) & (greatest > values)
    return lower, np.where(levels_off & predictive.discrete, greatest, upper)


@dataclass(frozen=True, eq=False)
class _Integral:
    """The mean near the estimate, but for a constant: the sum of (node - centre) times each node's probability."""

    rule: Rule
    centre: np.ndarray

    def _parts(self) -> Iterator[tuple[Any, np.ndarray]]:
        predictive = self.rule.predictive
        distribution = predictive.distribution
        for nodes, weights in self.rule.chunks():
            method, factors = ("logcdf", -weights) if self.rule.by_cdf else ("logp", weights * (nodes - self.centre))
            yield (
                predictive.function(distribution.graph(method), distribution.stack(nodes)),
                factors.reshape(len(nodes), -1),
            )

    def values(self, theta: np.ndarray) -> np.ndarray:
        parts = (
            (np.exp(logp.values(theta)).reshape(factors.shape) * factors).sum(0) for logp, factors in self._parts()
        )
        return sum(parts, self.centre.ravel())

    def jacobian(self, theta: np.ndarray, basis: np.ndarray) -> np.ndarray:
        total = np.zeros((self.centre.size, basis.shape[1]))
        for logp, factors in self._parts():
            shares = np.exp(logp.values(theta)) * factors.ravel()
            for part, scores in logp.jacobian_blocks(theta, basis):
                rows = np.arange(part.start, part.stop) % len(total)
                for column, slopes in enumerate(np.where(shares[part, None] == 0, 0.0, scores).T):
                    total[:, column] += np.bincount(rows, slopes * shares[part], len(total))
        return total


def mean_of(predictive: Predictive) -> Mean:
    distribution, fitted = predictive.distribution, predictive.fitted
    if (levels := levels_of(predictive)) is not None:
        graph = distribution.once("probabilities", lambda: pt.moveaxis(pt.exp(distribution.graph("logp")), 0, -1))
        codes = np.broadcast_to(np.arange(len(levels)), (*predictive.shape, len(levels)))
        return Mean(
            *delta_method(fitted, predictive.function(graph, {distribution.value: np.moveaxis(codes, -1, 0)})), levels
        )
    if (graph := _mean_graph(distribution)) is not None:
        function = predictive.function(graph)
        return Mean(*delta_method(fitted, function), function=function)
    rule, centre = _integrated_mean(predictive)
    integral: Any = _Integral(rule, centre)
    return Mean(centre.ravel(), delta_method(fitted, integral)[1], rule=rule)


def _integrated_mean(predictive: Predictive) -> tuple[Rule, np.ndarray]:
    rule = rule_for(predictive)
    middle = rule.edges[2]
    rule, shift = rule.moment(middle, 1)
    return rule, middle + shift


def expected(predictive: Predictive) -> np.ndarray:
    """The mean alone, in the response's shape."""
    distribution = predictive.distribution
    if (graph := _mean_graph(distribution)) is None:
        return _integrated_mean(predictive)[1]
    return predictive.function(graph).values(predictive.fitted.theta).reshape(predictive.shape)


def variance(predictive: Predictive, centre: np.ndarray) -> np.ndarray:
    """The mean square about `centre`. For a multivariate response it is simulated."""
    if predictive.distribution.ndim_supp:
        draws = predictive.draws(draws_for(predictive), np.random.default_rng(FIXED_SEED))
        return ((draws - centre) ** 2).mean(axis=0)
    return rule_for(predictive).moment(centre, 2)[1]
