"""The changes of variables that take out skew and funnels: exact, useful, and absent where they are not needed."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit
from mapfit.posterior.maps import remove_funnels, remove_skew
from mapfit.posterior.whitening import Whitened
from tests.posterior.support import assert_follows, grid_cdf, sampled

TURN = stats.ortho_group.rvs(3, random_state=0)


def rotated_log_gammas(shapes):
    """Each of three rotated coordinates is the logarithm of a gamma variable, with a curvature of 1 at its mode."""
    root = np.sqrt(shapes)

    def log_density(z):
        y = TURN @ z / root
        return shapes @ (y - np.exp(y)), root * (1 - np.exp(y)) @ TURN

    return Whitened(3, log_density, lambda z: z)


def rotated_funnel():
    """Two rotated coordinates are normal given the third, with a precision that falls to nothing, or to a prior's."""
    prior = np.array([0.0, 0.3])

    def log_density(z):
        t, *others = TURN @ z
        data, squares = (1 - prior) * np.exp(-t), np.square(others)
        value = (np.log(prior + data).sum() - (prior + data) @ squares - t * t) / 2
        return value, np.append((squares - 1 / (prior + data)) @ data / 2 - t, -(prior + data) * others) @ TURN

    return Whitened(3, log_density, lambda z: z)


@pytest.mark.parametrize(
    ("before", "mapped"),
    [
        (rotated_log_gammas(np.array([1.5, 4, 30])), remove_skew),
        (rotated_funnel(), lambda posterior: remove_funnels(posterior, TURN[:1])),
    ],
)
def test_the_gradient_and_the_volume_are_exact(before, mapped):
    after, steps = mapped(before), 1e-5 * np.eye(3)
    assert after.non_normality < before.non_normality / 2
    for u in np.random.default_rng(0).normal(scale=3, size=(5, 3)):
        value, gradient = after.log_density(u)
        differences = [(after.log_density(u + h)[0] - after.log_density(u - h)[0]) / 2e-5 for h in steps]
        np.testing.assert_allclose(gradient, differences, atol=1e-6)
        volume = np.linalg.slogdet([(after.backward(u + h) - after.backward(u - h)) / 2e-5 for h in steps])[1]
        assert value == pytest.approx(before.log_density(after.backward(u))[0] + volume, abs=1e-7)


def test_a_nearly_normal_posterior_is_left_alone():
    posterior = rotated_log_gammas(np.full(3, 1e3))
    assert remove_skew(posterior) is posterior
    assert remove_funnels(posterior, TURN[:1]) is posterior


def test_two_small_samples_have_students_posteriors():
    y = np.array([[9.1, 10.4, 11.3, 9.6, 10.9], [2.0, 7, -3, 4, 1]]).T
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu", shape=2), pm.HalfFlat("sigma", shape=2), observed=y)
    idata = sampled(model, 2000).idata
    for k, column in enumerate(y.T):
        draws = idata.posterior["mu"].values[..., k]
        assert_follows(draws, stats.t(3, column.mean(), column.std() / np.sqrt(3)).cdf)
        assert az.ess(draws, method="tail", prob=0.05) > 2000
    assert not idata.sample_stats["diverging"].any()


def test_a_support_too_narrow_to_probe_is_left_alone():
    posterior = Whitened(2, lambda z: (0.0 if z @ z < 1e-4 else -np.inf, np.zeros(2)), lambda z: z)
    assert remove_skew(posterior) is posterior


@pytest.mark.parametrize("shape", [-0.2, 0.3])
def test_a_gev_against_numerical_integration(shape):
    y = stats.genextreme(-shape).ppf((np.arange(50) + 0.5) / 50)
    with pm.Model() as model:
        mapfit.GEV("y", mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), xi=pm.Flat("xi"), observed=y)
    idata = sampled(model, 2000).idata
    grids = {
        "mu": np.linspace(-0.8, 0.8, 41),
        "sigma": np.linspace(0.5, 2, 51),
        "xi": shape + np.linspace(-0.6, 0.8, 70),
    }
    mu, sigma, xi = np.meshgrid(*grids.values(), indexing="ij", sparse=True)
    density = np.exp(sum(stats.genextreme.logpdf(value, -xi, mu, sigma) for value in y))
    for axis, (name, grid) in enumerate(grids.items()):
        assert_follows(idata.posterior[name], grid_cdf(grid, np.moveaxis(density, axis, 0).sum(axis=(1, 2))))
        assert az.ess(idata.posterior[name].values) > 2000
    assert idata.sample_stats["diverging"].mean() < 0.02
