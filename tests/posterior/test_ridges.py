"""Posteriors that no one covariance fits: curved ridges, and series whose smoothness is uncertain."""

from itertools import pairwise

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit
from mapfit.posterior import sample as sampling
from mapfit.posterior.ridges import straightened
from mapfit.posterior.whitening import Whitened
from tests.posterior.support import assert_follows, grid_cdf


def weak_garch(seed):
    random, y, variance = np.random.default_rng(seed), np.zeros(500), 1.0
    for t in range(500):
        y[t] = np.sqrt(variance) * random.normal()
        variance = 0.1 + 0.1 * y[t] ** 2 + 0.8 * variance
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfFlat("omega"), pm.Uniform("alpha", 0, 1), pm.Uniform("beta", 0, 1), 1.0, observed=y)
    return model, y


@pytest.mark.parametrize("size", [1, 3, 12])
def test_the_gradient_and_the_volume_are_exact(size):
    random = np.random.default_rng(0)
    z = random.normal(size=(1000, size))
    z[:, -1] = z[:, -1] * np.exp(z[:, 0] / 3) + z[:, 0] ** 2
    before = Whitened(size, lambda z: (-(z @ z) / 2, -z), lambda z: z)
    after, steps = straightened(before, z, z), 1e-5 * np.eye(size)
    assert after.log_density.native
    gaps = []
    for u in random.normal(scale=2, size=(5, size)):
        value, gradient = after.log_density(u)
        differences = [(after.log_density(u + h)[0] - after.log_density(u - h)[0]) / 2e-5 for h in steps]
        np.testing.assert_allclose(gradient, differences, 1e-6, 1e-5)
        volume = np.linalg.slogdet([(after.backward(u + h) - after.backward(u - h)) / 2e-5 for h in steps])[1]
        gaps.append(value - before.log_density(after.backward(u))[0] - volume)
    np.testing.assert_allclose(gaps, 0, atol=1e-6)


def test_a_product_of_two_probabilities():
    with pm.Model() as model:
        pm.Binomial("y", 2000, pm.Uniform("p", 0, 1) * pm.Uniform("q", 0, 1), observed=300)
    with pytest.warns(mapfit.FitWarning, match="cannot determine"):
        p = mapfit.fit(model, mcmc=True, random_seed=0).idata.posterior["p"].values
    grid = np.linspace(0.01, 1, 2000)
    assert_follows(p, grid_cdf(grid, stats.beta(301, 1701).cdf(grid) / grid))
    assert az.ess(p) > 1000


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2])
def test_a_weakly_identified_garch_against_quadrature(seed):
    model, y = weak_garch(seed)
    posterior = mapfit.fit(model, mcmc={"draws": 2000}, random_seed=seed).idata.posterior
    beta = np.linspace(0, 1, 101)
    omega, alpha = np.geomspace(1e-3, 2, 160)[:, None, None], np.linspace(0, 0.45, 46)[:, None]
    variance, log_density = 1.0, np.log(omega)
    for last, value in pairwise(y):
        variance = omega + alpha * last**2 + beta * variance
        log_density = log_density - (np.log(variance) + value**2 / variance) / 2
    density = np.trapezoid(np.exp(log_density - log_density.max()), axis=1).sum(axis=0)
    assert_follows(posterior["beta"], grid_cdf(beta, density))
    # Of these 8,000 draws a fifth to a half are effective, by the seed, and a few hundred on the unstraightened ridge.
    assert az.ess(posterior["beta"].values) > 1000


def test_a_poor_effective_sample_size_is_warned_of(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_RIDGES", 0)
    with pytest.warns(mapfit.FitWarning, match="effective sample size .* beta"):
        fit = mapfit.fit(weak_garch(0)[0], mcmc=True, random_seed=0)
    assert "low ESS" in fit.summary().verdict


def test_the_step_of_a_walk_against_its_exact_posterior():
    random = np.random.default_rng(0)
    y = np.cumsum(random.normal(0, 0.1, 300)) + random.normal(size=300)
    with pm.Model() as model:
        level = pm.GaussianRandomWalk("level", sigma=pm.Exponential("step", 5), init_dist=pm.Normal.dist(), shape=300)
        pm.Normal("y", level, 1, observed=y)
    step = mapfit.fit(model, mcmc={"draws": 500}, random_seed=0).idata.posterior["step"].values
    grid = np.linspace(0, 0.5, 501)
    mean, variance, log_density = 0.0, 1.0, -5 * grid
    for value in y:  # Kalman's filter
        log_density = log_density + stats.norm.logpdf(value, mean, np.sqrt(variance + 1))
        mean, variance = mean + variance / (variance + 1) * (value - mean), variance / (variance + 1) + grid**2
    assert_follows(step, grid_cdf(grid, np.exp(log_density - log_density.max())))
    assert az.ess(step) > 600
