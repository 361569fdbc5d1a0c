"""Hierarchical posteriors against numerical integration, and the gradient of their change of variables."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import mapfit
from mapfit.posterior.non_centred import whiten_with_effects
from mapfit.posterior.whitening import preconditioner_for
from tests.posterior.support import SCHOOLS, assert_follows, grid_cdf, sampled, schools

pytestmark = pytest.mark.filterwarnings("ignore:The .* is highest on the edge")


def exact_schools(y, errors):
    """The distribution functions of tau and of the first effect, with the rest integrated out by formula."""
    tau = np.geomspace(1e-4, 1e4, 2001)[:, None]
    weights = 1 / (errors**2 + tau**2)
    total = weights.sum(axis=1)
    mu = weights @ y / total
    logs = (np.log(weights) - weights * (y - mu[:, None]) ** 2).sum(axis=1) / 2 - np.log(total) / 2
    density = np.exp(logs - logs.max()) * stats.cauchy(0, 5).pdf(tau[:, 0])
    mass, shrunk = density * tau[:, 0] / (density @ tau[:, 0]), errors[0] ** 2 * weights[:, 0]
    first = stats.norm(y[0] + shrunk * (mu - y[0]), np.sqrt(errors[0] ** 2 * (1 - shrunk) + shrunk**2 / total))
    return grid_cdf(tau[:, 0], density), lambda x: first.cdf(x[..., None]) @ mass


@pytest.mark.parametrize(("centred", "precision"), [(True, 1), (False, 1), (False, 30)])
def test_eight_schools_however_declared(centred, precision):
    y, errors = SCHOOLS[0], SCHOOLS[1] / precision
    fit = sampled(schools(centred, y, errors), 700)
    tau, first = exact_schools(y, errors)
    assert_follows(fit.idata.posterior["tau"], tau)
    assert_follows(fit.idata.posterior["theta"][..., 0], first)
    assert not fit.idata.sample_stats["diverging"].any()


def test_the_joint_mode_of_a_funnel_does_not_spoil_the_posterior():
    with pytest.warns(mapfit.FitWarning):
        fit = sampled(schools(), 500, random=())
    assert_follows(fit.idata.posterior["tau"], exact_schools(*SCHOOLS)[0])


def test_only_the_effects_are_free():
    y, errors = SCHOOLS
    theta = sampled(schools(), 400, fixed={"mu": 0, "tau": 15}).idata.posterior["theta"]
    assert_follows(theta[..., 0], stats.norm(y[0] / 2, errors[0] / 2**0.5).cdf)


def test_a_scale_fixed_at_zero_is_refused():
    with pytest.raises(mapfit.ModelError, match="no spread"):
        sampled(schools(), fixed={"tau": 0})


def test_positive_effects():
    y, shape = np.array([0, 1, 1, 3, 4, 9, 15]), np.linspace(0.01, 30, 3000)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", pm.Gamma("shape", 2, 1), 0.3, shape=7), observed=y)
    fit = mapfit.fit(model, random=["rate"], quadrature=15).sample(600, chains=2, random_seed=1, progressbar=False)
    density = stats.nbinom.pmf(y, shape[:, None], 0.3 / 1.3).prod(axis=1) * stats.gamma(2).pdf(shape)
    assert_follows(fit.idata.posterior["shape"], grid_cdf(shape, density))
    assert_follows(
        fit.idata.posterior["rate"][..., 6],
        lambda x: special.gammainc(shape + 15, 1.3 * x[..., None]) @ density / density.sum(),
    )


def test_nested_and_crossed_effects_have_the_right_gradient_and_volume():
    random = np.random.default_rng(0)
    school, room, rater = np.arange(8) // 2, random.integers(8, size=80), random.integers(5, size=80)
    y = random.normal(size=4)[school][room] + random.normal(size=8)[room] + random.normal(size=5)[rater]
    with pm.Model() as model:
        a = pm.Normal("a", pm.Normal("mu", 0, 5), pm.HalfNormal("s_a"), shape=4)
        b = pm.Normal("b", a[school], pm.HalfNormal("s_b"))
        c = pm.HalfNormal("s_c") * pm.Normal("c", shape=5)
        pm.Normal("y", b[room] + c[rater], pm.HalfNormal("sigma"), observed=y + random.normal(size=80))
    estimate = mapfit.fit(model)._estimate
    posterior = whiten_with_effects(estimate.target, preconditioner_for(estimate.target, estimate))
    steps, gaps = 1e-5 * np.eye(posterior.size), []
    for z in random.normal(size=(3, posterior.size)):
        value, gradient = posterior.log_density(z)
        differences = [(posterior.log_density(z + h)[0] - posterior.log_density(z - h)[0]) / 2e-5 for h in steps]
        np.testing.assert_allclose(gradient, differences, atol=1e-5)
        volume = np.linalg.slogdet([posterior.backward(z + h) - posterior.backward(z - h) for h in steps])[1]
        gaps.append(value - volume - estimate.target.joint.density.evaluate(posterior.backward(z), 0).value)
    assert np.ptp(gaps) < 1e-6
