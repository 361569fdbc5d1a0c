"""A zero amplitude is the maximum only if it is so at every length. The oracle is a grid of Laplace's values."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import mapfit

pytestmark = pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
SIZE = 20


def laplace(y, mean, covariance):
    """The log-likelihood of counts whose logarithms of rates are normal."""
    effects = np.zeros(len(y))
    for _ in range(8):
        rates = np.exp(mean + effects)
        curvature = np.eye(len(y)) + covariance * rates
        effects = np.linalg.solve(curvature, covariance @ (y - rates + rates * effects))
    return (y * (mean + effects) - rates).sum() - effects @ (y - rates) / 2 - np.linalg.slogdet(curvature)[1] / 2


def shortfall(seed, has_priors, unit=1.0):
    """How far a fit of a weak Gaussian process is below the best point of a grid."""
    random = np.random.default_rng([seed, 4])
    times = np.sort(random.uniform(0, 5, SIZE))
    y = random.poisson(np.exp(2 + 0.175 * np.sin(times * random.uniform(1, 6) + random.uniform(0, 6))))
    squares = (unit * (times[:, None] - times)) ** 2
    jitter = 1e-6 * np.eye(SIZE)
    with pm.Model() as model:
        variance = pm.Exponential("variance", 2) if has_priors else pm.HalfFlat("variance")
        rate = pm.Exponential("rate", 0.5) if has_priors else pm.HalfFlat("rate")
        f = pm.MvNormal("f", np.zeros(SIZE), cov=variance * pt.exp(-rate * squares) + jitter)
        pm.Poisson("y", pt.exp(pm.Flat("mean") + f), observed=y)

    def height(mean, variance, rate):
        priors = -2 * variance - rate / 2 if has_priors else 0.0
        return laplace(y, mean, variance * np.exp(-rate * squares) + jitter) + priors

    variances, rates = [0, *np.geomspace(1e-3, 0.1, 7)], [0, *np.geomspace(0.03, 300, 12) / unit**2]
    best = max(height(np.log(y.mean()) - v / 2, v, r) for v in variances for r in rates)
    return best - height(**mapfit.fit(model, quadrature=1).params)


@pytest.mark.parametrize(("seed", "has_priors", "unit"), [(6, False, 100.0), (6, True, 1.0)])
def test_a_weak_process_has_its_highest_maximum(seed, has_priors, unit):
    assert shortfall(seed, has_priors, unit) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("has_priors", [False, True])
def test_a_sweep_of_weak_processes(has_priors):
    assert max(shortfall(seed, has_priors) for seed in range(20)) < 1e-3


def test_the_tools_of_ten_islands():
    """At the mode of the rate's prior the slope in the variance is negative, and a maximum lies elsewhere."""
    places = np.random.default_rng(4).uniform(0, 4, (10, 2))
    squares = ((places[:, None] - places) ** 2).sum(axis=2)
    people = np.array([1100, 1500, 3600, 4791, 7400, 8000, 9200, 13000, 17500, 275000.0])
    with pm.Model() as model:
        a, b, g = (pm.Exponential(name, 1) for name in "abg")
        covariance = pm.Exponential("etasq", 2) * pt.exp(-pm.Exponential("rhosq", 0.5) * squares) + 0.01 * np.eye(10)
        k = pm.MvNormal("k", np.zeros(10), cov=covariance)
        pm.Poisson("y", a * people**b / g * pt.exp(k), observed=[13, 22, 24, 43, 33, 19, 40, 28, 55, 71])
    assert mapfit.fit(model).params["etasq"] > 0.01
