"""A latent process has its highest maximum over all lengths and correlations. The oracles are grids of likelihoods."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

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


@pytest.mark.parametrize("has_basis", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_strong_process_does_not_take_fast_variation_for_noise(has_basis):
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(0, 10, 50))
    y = 2 * np.sin(x / 2) + 0.5 * np.sin(5 * x) + random.normal(0, 0.15, 50)
    with pm.Model():
        kernel = pm.HalfFlat("height") ** 2 * pm.gp.cov.ExpQuad(1, pm.HalfFlat("length"))
        process = pm.gp.HSGP(m=[40], c=1.5, cov_func=kernel) if has_basis else pm.gp.Latent(cov_func=kernel)
        pm.Normal("y", process.prior("f", X=x[:, None]), pm.HalfFlat("noise"), observed=y)
        fit = mapfit.fit()
    short = 1.5 * np.exp(-(((x[:, None] - x) / 0.5) ** 2) / 2) + 0.15**2 * np.eye(50)
    assert fit.llf > stats.multivariate_normal.logpdf(y, cov=short)


@pytest.mark.parametrize(("seed", "is_signed"), [(13, False), (7, True)])
def test_a_weak_series_has_its_highest_maximum(seed, is_signed):
    """With one seed an ordinary maximum is below another near 1. With the other, zero hides a maximum near -1."""
    random = np.random.default_rng([seed, 1])
    lags = np.arange(50)[:, None] - np.arange(50)
    series = np.tril(random.uniform(-0.6, 0.9) ** np.abs(lags)) @ np.append(0, random.normal(size=49))
    errors = random.uniform(0.7, 1.3, 50)
    y = 1 + 0.4 * series + random.normal(0, errors) + random.normal(0, 0.4) * np.linspace(-1, 1, 50)
    with pm.Model():
        states = pm.AR("u", pm.Uniform("rho", -1, 1), sigma=1, init_dist=pm.Normal.dist(), shape=50)
        scale = pm.Flat("scale") if is_signed else pm.HalfFlat("scale")
        pm.Normal("y", pm.Flat("mean") + scale * states, errors, observed=y)
        fit = mapfit.fit(random="u")

    def height(scale, rho):
        factor = scale * np.tril(rho ** np.abs(lags))
        covariance = factor @ factor.T + np.diag(errors**2)
        weights = np.linalg.solve(covariance, np.ones(50))
        return stats.multivariate_normal.logpdf(y - weights @ y / weights.sum(), cov=covariance)

    grid = [(scale, rho) for scale in np.geomspace(0.01, 0.4, 12) for rho in (-1, -0.9, -0.3, 0.5, 0.9, 0.97, 1)]
    assert fit.llf > max(height(*point) for point in grid) - 1e-3
