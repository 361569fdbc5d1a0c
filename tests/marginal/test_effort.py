"""How many passes over the rows a fit with effects takes. Unlike its time, that is the same on any machine."""

from collections import Counter

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import mapfit
from mapfit.marginal.integrands import RowIntegrand
from tests.benchmarks.effects import simulated
from tests.benchmarks.latent import local_level, poisson_states


@pytest.fixture
def passes(monkeypatch):
    counts = Counter()

    def count(name):
        method = getattr(RowIntegrand, name)

        def counted(*arguments):
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(RowIntegrand, name, counted)

    for name in ("expand", "partial_gradients", "gradient_through_mode"):
        count(name)
    return counts


def test_a_local_level_takes_about_two_passes_for_each_gradient(passes):
    model, peer = local_level(2000)
    fit = mapfit.fit(model, random=["u"])
    np.testing.assert_allclose([fit.params, fit.bse], peer(), rtol=2e-3)
    assert passes["partial_gradients"] <= 20
    assert passes["expand"] <= 32
    assert passes["gradient_through_mode"] <= passes["partial_gradients"] / 2


@pytest.mark.parametrize("rows", [10_000, 100_000])
def test_the_passes_of_a_poisson_fit_do_not_grow_with_the_groups(passes, rows):
    fit = mapfit.fit(simulated(rows, rows // 50)[2])
    np.testing.assert_allclose((fit.params - [0.3, 0.5, 0.7]) / fit.bse, 0, atol=4)
    assert passes["expand"] <= 130


def varying_slopes(seed, groups=15, size=3):
    """Effects of which some hardly vary, and minus the exact log-likelihood of the noise and a factor of any signs."""
    random, group = np.random.default_rng(seed), np.arange(6 * groups) // 6
    X = np.column_stack([np.ones(len(group)), random.normal(0.5, 1, (len(group), size - 1))])
    effects = random.normal(size=(groups, size)) * random.choice([0, 0.1, 0.3, 1], size)
    y = (X * effects[group]).sum(axis=1) + random.normal(size=len(group))
    with pm.Model() as model:
        factor, _, _ = pm.LKJCholeskyCov("factor", n=size, eta=2, sd_dist=pm.Exponential.dist(1))
        u = pm.MvNormal("u", np.zeros(size), chol=factor, shape=(groups, size))
        pm.Normal("y", (X * u[group]).sum(axis=1), pm.HalfFlat("noise"), observed=y)

    def loss(theta):
        lower = np.zeros((size, size))
        lower[np.tril_indices(size)] = theta[:-1]
        loadings, rows = (X @ lower).reshape(groups, 6, size), y.reshape(groups, 6, 1)
        covariances = loadings @ loadings.mT + theta[-1] ** 2 * np.eye(6)
        squares = np.sum(rows * np.linalg.solve(covariances, rows))
        return (np.linalg.slogdet(covariances)[1].sum() + squares + len(y) * np.log(2 * np.pi)) / 2

    return model, loss


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
@pytest.mark.parametrize("seed", range(3))
def test_a_singular_covariance_is_reached_in_few_gradients(passes, seed):
    model, loss = varying_slopes(seed)
    fit = mapfit.fit(model, priors=False)
    assert fit.llf == pytest.approx(-optimize.minimize(loss, [1, 0, 1, 0, 0, 1, 1]).fun, abs=1e-6)
    assert {finding.kind for finding in fit.diagnostics} == {"boundary"}
    assert passes["partial_gradients"] <= 250


def test_a_clear_check_of_a_long_series_takes_few_passes(passes):
    mapfit.fit(poisson_states("centred", 2000)[0])
    assert passes["expand"] <= 250


@pytest.mark.parametrize("size", [12, 20])
def test_the_rows_of_dirichlet_effects_grow_only_with_their_number(size):
    counts = np.random.default_rng(0).multinomial(50, np.full(size, 1 / size), 10)
    with pm.Model() as model:
        shares = pm.Dirichlet("shares", pm.HalfFlat("a", shape=size), shape=counts.shape)
        pm.Multinomial("counts", 50, shares, observed=counts)
    fit = mapfit.fit(model, quadrature=11, fixed={"a": np.full(size, 30.0)})
    assert fit.llf == pytest.approx(stats.dirichlet_multinomial.logpmf(counts, np.full(size, 30.0), 50).sum())
    assert sum(term.size for term in fit._estimate.target.full.marginal.integrand.terms) <= 5 * counts.size


def test_a_profile_beside_a_zero_scale_takes_few_gradients(passes):
    """The groups' means are equal, so the profile is that of a plain normal sample."""
    y = np.random.default_rng(0).normal(size=(8, 6))
    y -= y.mean(axis=1, keepdims=True)
    with pm.Model() as model:
        u = pm.HalfFlat("sd") * pm.Normal("u", shape=(8, 1))
        pm.Normal("y", pm.Flat("a") + u, pm.HalfFlat("sigma"), observed=y)
    with pytest.warns(mapfit.FitWarning, match="edge"):
        fit = mapfit.fit(model)
    passes.clear()
    limits = fit.conf_int(params=["sigma"], method="profile").to_numpy()[0]
    ratios = y.var() / limits**2
    np.testing.assert_allclose(y.size * (ratios - 1 - np.log(ratios)), stats.chi2.ppf(0.95, 1), rtol=1e-6)
    assert passes["partial_gradients"] < 280
