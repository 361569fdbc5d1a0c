"""Posteriors against closed forms and numerical integration."""

import threading

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit
from mapfit.posterior.sample import FEW_DIVERGENCES
from tests.posterior.support import assert_follows, binomial, grid_cdf, regression, sampled


@pytest.mark.parametrize("priors", [True, False])
def test_beta_binomial_whatever_the_optimum_used(priors):
    fit = sampled(binomial(3, 10, (5, 2)), priors=priors)
    assert fit.params["p"] == pytest.approx(7 / 15 if priors else 0.3)
    assert_follows(fit.idata.posterior["p"], stats.beta(8, 9).cdf)


def test_normal_regression_with_flat_priors():
    model, X, y = regression(rows=10)
    posterior = sampled(model).idata.posterior
    beta, (rss,), *_ = np.linalg.lstsq(X, y)
    df = len(y) - 3  # the prior is flat in sigma, not in its logarithm
    scales = np.sqrt(np.linalg.inv(X.T @ X).diagonal() * rss / df)
    for j in range(2):
        assert_follows(posterior["beta"][..., j], stats.t(df, beta[j], scales[j]).cdf)
    assert_follows(rss / posterior["sigma"] ** 2, stats.chi2(df).cdf)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_flat_scale_has_the_charts_jacobian_in_any_units(unit):
    y = np.array([2.0, 4, 4, 5, 7, 8]) * unit
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.Flat("sigma"), observed=y)
    assert_follows(6 * y.var() / sampled(model).idata.posterior["sigma"] ** 2, stats.chi2(4).cdf)


def test_gamma_poisson_with_weights():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[0, 1, 2, 5, 9])
    assert_follows(sampled(model, weights=[4, 3, 2, 1, 0]).idata.posterior["rate"], stats.gamma(14, scale=1 / 11).cdf)


def test_a_penalty_is_sampled_even_if_the_fit_dropped_it():
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Potential("ridge", -(mu**2) / 2)
        pm.Normal("y", mu, 1, observed=[1.5, 2.5])
    fit = sampled(model, penalties=["ridge"], priors=False)
    assert_follows(fit.idata.posterior["mu"], stats.norm(4 / 3, 3**-0.5).cdf)


def test_an_estimate_on_a_boundary():
    with pm.Model() as model:
        pm.Normal("y", pm.HalfFlat("mu"), 1, observed=[-0.9, -0.1, 0.2, -0.4])
    with pytest.warns(mapfit.FitWarning, match="edge"):
        fit = sampled(model)
    assert_follows(fit.idata.posterior["mu"], stats.truncnorm(0.6, np.inf, -0.3, 0.5).cdf)
    with pytest.warns(mapfit.FitWarning, match="edge"):
        fit = sampled(binomial(0, 10))
    assert_follows(fit.idata.posterior["p"], stats.beta(1, 11).cdf)


def test_a_support_that_the_data_set():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfFlat("theta"), observed=[0.8, 2.5, 3.1])
    with pytest.warns(mapfit.FitWarning, match="support"):
        fit = sampled(model)
    assert_follows(fit.idata.posterior["theta"], stats.pareto(2, scale=3.1).cdf)


def test_a_likelihood_with_kinks():
    y, grid = np.array([1.0, 2, 4, 7, 8]) * 1e3, np.linspace(-2e4, 3e4, 5001)
    with pm.Model() as model:
        pm.Laplace("y", pm.Flat("mu"), 2e3, observed=y)
    with pytest.warns(mapfit.FitWarning, match="kink"):
        fit = sampled(model)
    assert_follows(fit.idata.posterior["mu"], grid_cdf(grid, np.exp(-np.abs(grid[:, None] - y).sum(axis=1) / 2e3)))


def test_two_modes():
    y, grid = np.array([-2.6, -2.4, 1.5, 2.5, 3.5]), np.linspace(-30, 30, 6001)
    with pm.Model() as model:
        pm.Cauchy("y", pm.Flat("mu"), 1, observed=y)
    with pytest.warns(mapfit.FitWarning, match="another maximum"):
        fit = sampled(model, 2000)
    assert_follows(fit.idata.posterior["mu"], grid_cdf(grid, stats.cauchy.pdf(grid[:, None] - y).prod(axis=1)))


def test_an_unidentified_sum_with_bounded_priors():
    with pm.Model() as model:
        pm.Normal("y", pm.Uniform("a", 0, 1) + pm.Flat("b"), 1, observed=[1.0, 2, 3, 2])
    with pytest.warns(mapfit.FitWarning, match="cannot determine"):
        posterior = sampled(model).idata.posterior
    assert_follows(posterior["a"], stats.uniform.cdf)
    assert_follows(posterior["a"] + posterior["b"], stats.norm(2, 0.5).cdf)


@pytest.fixture
def multinomial():
    with pm.Model() as model:
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones(3)), observed=[1, 2, 7])
    return model


def test_a_simplex(multinomial):
    assert_follows(sampled(multinomial).idata.posterior["p"][..., 0], stats.beta(2, 11).cdf)


def test_a_simplex_with_one_element_fixed(multinomial):
    p = sampled(multinomial, 400, fixed={"p[2]": 0.6}).idata.posterior["p"]
    assert (p[..., 2] == 0.6).all()
    assert_follows(p[..., 0] / 0.4, stats.beta(2, 3).cdf)


def test_an_ordered_vector():
    with pm.Model() as model:
        mu = pm.Flat("mu", shape=2, transform=pm.distributions.transforms.ordered)
        pm.Normal("y", mu, 1, observed=[0.0, 0.5])
    mu = sampled(model).idata.posterior["mu"]
    assert_follows(mu[..., 1] - mu[..., 0], stats.truncnorm(-0.5 / 2**0.5, np.inf, 0.5, 2**0.5).cdf)


def test_a_bound_that_is_another_parameter():
    with pm.Model() as model:
        top = pm.Gamma("top", 3, 1)
        pm.Normal("y", pm.Uniform("mu", 0, top), 1, observed=[1.0])
    with pytest.warns(mapfit.FitWarning):
        fit = sampled(model, random=(), priors=False)
    grid = np.linspace(1e-6, 30, 3001)
    density = stats.gamma(3).pdf(grid) / grid * (stats.norm.cdf(grid - 1) - stats.norm.cdf(-1))
    assert_follows(fit.idata.posterior["top"], grid_cdf(grid, density))


def test_fixed_parameters_are_held():
    model, X, y = regression(rows=10)
    posterior = sampled(model, 500, fixed={"sigma": 2.0, "beta[x]": 1.0}).idata.posterior
    assert (posterior["sigma"] == 2).all()
    assert_follows(posterior["beta"].sel(term="Intercept"), stats.norm(np.mean(y - X[:, 1]), 2 / 10**0.5).cdf)


def test_a_seed_repeats_the_draws_and_chains_differ():
    fit = mapfit.fit(binomial(), progressbar=False)
    first, again, other = (fit.sample(200, random_seed=seed).idata.posterior["p"].values for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert first.shape == (4, 200)
    assert len({*first[:, 0], *other[:, 0]}) == 8
    assert "posterior" not in fit.idata.children


def test_sampling_from_several_threads():
    fit, results = mapfit.fit(binomial(), progressbar=False), []
    threads = [threading.Thread(target=lambda: results.append(fit.sample(200, random_seed=1))) for _ in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    np.testing.assert_array_equal(*(result.idata.posterior["p"] for result in results))


@pytest.mark.parametrize(
    ("mcmc", "words"),
    [
        ({"draw": 10}, "Did you mean 'draws'"),
        ({"draws": 0}, "draws"),
        ({"chains": 1.5}, "chains"),
        ({"target_accept": 90}, "target_accept"),
        (500, "True, False or a dict"),
    ],
)
def test_bad_settings(mcmc, words):
    with pytest.raises(mapfit.ModelError, match=words):
        mapfit.fit(binomial(), mcmc=mcmc)


def test_nothing_to_sample():
    with pytest.raises(mapfit.ModelError, match="Every parameter is fixed"):
        mapfit.fit(binomial(), mcmc=True, fixed={"p": 0.5})


def test_a_wall_that_moves_with_the_parameters_is_noted_and_does_not_force_a_second_run():
    y = stats.genpareto(-0.15).ppf((np.arange(40) + 0.5) / 40)
    with pm.Model() as model:
        mapfit.GenPareto("y", mu=0, sigma=pm.Uniform("sigma", 0, 4), xi=pm.Uniform("xi", -0.8, 1), observed=y)
    fit = sampled(model, 1500)
    xi, sigma = np.linspace(-0.8, 1, 200), np.linspace(0.01, 4, 200)
    density = stats.genpareto.pdf(y, xi[:, None, None], 0, sigma[:, None]).prod(axis=-1).sum(axis=1)
    assert_follows(fit.idata.posterior["xi"], grid_cdf(xi, density))
    assert any("edge of the support" in note for note in fit.summary().notes)
    assert fit.idata.sample_stats["diverging"].mean() > 2 * FEW_DIVERGENCES
    assert fit.idata.sample_stats["acceptance_rate"].mean() < 0.95


@pytest.mark.parametrize("settings", [{"draws": 10**14}, {"tune": 10**14}, {"draws": 10**30}])
def test_more_draws_than_memory_holds_are_refused(settings):
    with pytest.raises(mapfit.ModelError, match="no memory for 4 chains"):
        mapfit.fit(binomial(), mcmc=settings, progressbar=False)
