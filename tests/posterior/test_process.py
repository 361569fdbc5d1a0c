"""The sampler's coordinates for a Gaussian process are an exact change of variables."""

import numpy as np
import pymc as pm
import pytest
from scipy import linalg, stats

import mapfit
from mapfit.posterior.non_centred import whiten_with_effects
from mapfit.posterior.whitening import preconditioner_for

X = np.sort(np.random.default_rng(0).uniform(0, 8, 20))[:, None]


def model_of(family):
    random = np.random.default_rng(1)
    at = random.integers(len(X), size=40)  # some points have several rows, and some have none
    signal = 1.5 * np.sin(X[at, 0])
    with pm.Model() as model:
        kernel = pm.LogNormal("height", 0, 0.5) ** 2 * pm.gp.cov.ExpQuad(1, pm.LogNormal("length", 0, 0.4))
        if family == "centred counts":
            f = pm.MvNormal("f", pm.Normal("level"), kernel(X) + 1e-3 * np.eye(len(X)))
        else:
            f = pm.gp.Latent(cov_func=kernel).prior("f", X=X, jitter=1e-4)
        if family == "normal":
            pm.Normal("y", f[at], pm.LogNormal("sigma"), observed=random.normal(signal, 0.3))
        elif family == "heavy tails":
            pm.StudentT("y", nu=4, mu=f[at], sigma=0.5, observed=signal + random.standard_t(4, 40) / 2)
        else:
            pm.Poisson("y", pm.math.exp(f[at]), observed=random.poisson(np.exp(1 + signal)))
    return model, at


@pytest.mark.slow
@pytest.mark.parametrize("family", ["normal", "centred counts", "heavy tails"])
def test_the_gradient_and_the_volume_are_right(family):
    estimate = mapfit.fit(model_of(family)[0], priors=True)._estimate
    posterior = whiten_with_effects(estimate.target, preconditioner_for(estimate.target, estimate))
    assert posterior.log_density.native
    assert posterior.non_normality < 3
    steps, gaps = 1e-5 * np.eye(posterior.size), []
    for z in np.random.default_rng(0).normal(size=(3, posterior.size)):
        value, gradient = posterior.log_density(z)
        assert posterior.formula(z)[0] == pytest.approx(value)
        differences = [(posterior.log_density(z + h)[0] - posterior.log_density(z - h)[0]) / 2e-5 for h in steps]
        np.testing.assert_allclose(gradient, differences, atol=1e-5)
        volume = np.linalg.slogdet(posterior.parameters_at(z + steps) - posterior.parameters_at(z - steps))[1]
        gaps.append(value - volume - estimate.target.joint.density.evaluate(posterior.backward(z), 0).value)
    assert np.ptp(gaps) < 1e-5


@pytest.mark.slow
def test_the_draws_have_the_moments_of_a_grid():
    model, at = model_of("normal")
    y = model.rvs_to_values[model["y"]].data
    axes = np.meshgrid(np.linspace(-1.6, 1.8, 18), np.linspace(-1.2, 1.5, 22), np.linspace(-1.9, -0.5, 16))
    grid = np.reshape(axes, (3, -1)).T
    log_weights, means = stats.norm.logpdf(grid, 0, [0.5, 0.4, 1]).sum(axis=1), np.empty((len(grid), len(X)))
    for k, (height, length, sigma) in enumerate(np.exp(grid)):
        kernel = height**2 * np.exp(-(((X - X.T) / length) ** 2) / 2) + 1e-4 * np.eye(len(X))
        factor = linalg.cho_factor(kernel[np.ix_(at, at)] + sigma**2 * np.eye(len(y)))
        solved = linalg.cho_solve(factor, y)
        log_weights[k] -= y @ solved / 2 + np.log(factor[0].diagonal()).sum()
        means[k] = kernel[:, at] @ solved
    weights = np.exp(log_weights - log_weights.max())
    draws = mapfit.fit(model, mcmc=True, random_seed=1).idata.posterior
    logs = np.log([draws[name].values.ravel() for name in ("height", "length", "sigma")])
    np.testing.assert_allclose(logs.mean(axis=1), np.average(grid, 0, weights), atol=0.025)
    np.testing.assert_allclose(draws["f"].mean(("chain", "draw")), np.average(means, 0, weights), atol=0.03)
