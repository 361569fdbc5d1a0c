"""Posteriors that are highest against a constraint on several parameters at once."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit
from mapfit.posterior.maps import remove_faces
from mapfit.posterior.nuts import Settings, Tuning, run_chains
from mapfit.posterior.whitening import Whitened
from tests.posterior.support import assert_follows, grid_cdf, sampled


def pressed(model, **keywords):
    with pytest.warns(mapfit.FitWarning, match="edge|support") as caught:
        idata = sampled(model, **keywords).idata
    assert len(caught) == 1
    assert idata.sample_stats["diverging"].mean() < 0.005
    return idata.posterior


def test_shares_written_by_hand():
    with pm.Model() as model:
        a, b = pm.Uniform("a", 0, 1, initval=0.3), pm.Uniform("b", 0, 1, initval=0.3)
        pm.Multinomial("y", 20, pm.math.stack([a, b, 1 - a - b]), observed=[12, 8, 0])
    posterior = pressed(model)
    assert_follows(posterior["a"], stats.beta(13, 10).cdf)
    assert_follows(1 - posterior["a"] - posterior["b"], stats.beta(1, 22).cdf)
    assert az.ess(posterior["a"].values) > 800


@pytest.mark.parametrize("unit", [1, 1e6])
def test_both_ends_of_a_uniform(unit):
    with pm.Model() as model:
        centre, half = pm.Flat("centre", initval=1.5 * unit), pm.HalfFlat("half", initval=2 * unit)
        pm.Uniform("y", centre - half, centre + half, observed=unit * np.linspace(1, 2, 10))
    assert_follows(0.5 * unit / pressed(model, draws=2000)["half"], stats.beta(8, 2).cdf)


@pytest.mark.parametrize("fixed", [None, {"c": 0.0}])
def test_an_identity_link(fixed):
    x, y = np.repeat([0.0, 1.0, 0.5], 4), np.array([0, 0, 0, 0, 3, 5, 2, 4, 1, 2, 3, 1])
    with pm.Model() as model:
        a, b, c = pm.Flat("a", initval=1), pm.Flat("b"), pm.Flat("c")
        pm.Poisson("y", a + b * x + c * (x == 0.5), observed=y)
    intercept, top = np.linspace(0, 3, 601), np.linspace(0.01, 10, 500)[:, None]
    middle = stats.poisson.pmf(7, 2 * (intercept + top)) if fixed else 1.0
    density = (np.exp(-4 * intercept) * stats.poisson.pmf(14, 4 * top) * middle).sum(axis=0)
    assert_follows(pressed(model, fixed=fixed)["a"], grid_cdf(intercept, density))


def test_a_relative_risk():
    with pm.Model() as model:
        risk = pm.math.exp(pm.Flat("a", initval=-1) + pm.Flat("b") * np.array([0, 1]))
        pm.Binomial("y", 12, risk, observed=[5, 12])
    posterior = pressed(model)
    assert_follows(np.exp(posterior["a"]), stats.beta(5, 8).cdf)
    assert_follows(np.exp(posterior["a"] + posterior["b"]), stats.beta(12, 1).cdf)


def test_the_gradient_and_the_volume_are_exact():
    random = np.random.default_rng(0)
    before = Whitened(3, lambda z: (-z @ z / 2 + z[0], np.eye(3)[0] - z), lambda z: z, True, random.normal(size=(3, 3)))
    after, steps = remove_faces(before), 1e-6 * np.eye(3)
    for u in random.normal(size=(20, 3)):
        value, gradient = after.log_density(u)
        differences = [(after.log_density(u + h)[0] - after.log_density(u - h)[0]) / 2e-6 for h in steps]
        np.testing.assert_allclose(gradient, differences, atol=1e-6)
        volume = np.linalg.slogdet([(after.backward(u + h) - after.backward(u - h)) / 2e-6 for h in steps])[1]
        assert value == pytest.approx(before.log_density(after.backward(u))[0] + volume - np.log(4), abs=1e-6)


def test_a_gradient_that_is_exactly_zero():
    def log_density(z):
        return (-(z[0] ** 2) / 2 if abs(z[1]) < 10 else -np.inf), np.array([-z[0], 0.0])

    posterior = Whitened(2, log_density, lambda z: z, True)
    theta = run_chains(posterior, Settings(3000, chains=2), Tuning(200, 0.7), 2.0, np.random.default_rng(0), None).theta
    assert_follows(theta[..., 0], stats.norm.cdf)
    assert_follows(theta[..., 1], stats.uniform(-10, 20).cdf)


def test_a_zero_count_does_not_hide_the_logarithm_of_a_negative_mean():
    x, y = np.linspace(0, 1, 10), np.array([0, 0, 0, 1, 0, 2, 1, 3, 2, 4])
    with pm.Model() as model:
        mean = pm.Flat("a", initval=1) + pm.Flat("b", initval=1) * x
        pm.Potential("y", y * pm.math.log(mean) - mean)
    with pytest.warns(mapfit.FitWarning, match="support"):
        np.testing.assert_allclose(mapfit.fit(model).params, [0, y.sum() / x.sum()], atol=1e-5)
    assert (pressed(model)["a"] > 0).all()


def test_nor_does_a_zero_count_of_failures_hide_a_risk_above_one():
    x, y = np.linspace(0, 1, 10), np.array([1, 2, 2, 3, 3, 4, 4, 5, 5, 5])
    with pm.Model() as model:
        risk = pm.math.exp(pm.Flat("a", initval=-1) + pm.Flat("b") * x)
        pm.Potential("y", y * pm.math.log(risk) + (5 - y) * pm.math.log(1 - risk))
    with pytest.warns(mapfit.FitWarning, match="support"):
        assert mapfit.fit(model).params.sum() == pytest.approx(0, abs=1e-6)
