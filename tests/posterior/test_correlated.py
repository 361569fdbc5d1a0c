"""The sampler's coordinates for correlated effects."""

import arviz as az
import numpy as np
import pymc as pm
import pytest

import mapfit
from mapfit.posterior.non_centred import whiten_with_effects
from mapfit.posterior.whitening import preconditioner_for
from tests.formula.test_random_terms import SLEEP, grouped

DATA = grouped(1, slopes=0.5)
pytestmark = pytest.mark.filterwarnings("ignore:The likelihood is highest on the edge")


def by_hand():
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1))
        u = pm.math.dot(chol, pm.Normal("v", shape=(2, 15)))[:, DATA.g.to_numpy()]
        pm.Normal("y", pm.Flat("a") + u[0] + u[1] * DATA.x.to_numpy(), pm.HalfFlat("sigma"), observed=DATA.y)
    return model


@pytest.mark.parametrize("build", [by_hand, lambda: mapfit.regression("y ~ x + (x + z | g)", DATA)])
def test_effects_of_a_normal_response_are_standard_normal_given_the_rest(build):
    fitted = mapfit.fit(build())._estimate
    target, size = fitted.target, fitted.n_params
    with np.errstate(all="ignore"):
        posterior = whiten_with_effects(target, preconditioner_for(target, fitted))
    point, direction = np.random.default_rng(0).normal(size=(2, posterior.size))
    gradient = posterior.log_density(point)[1]
    np.testing.assert_allclose(gradient[size:], -point[size:], atol=1e-6)
    ahead, behind = (posterior.formula(point + step * direction)[0] for step in (1e-5, -1e-5))
    assert gradient @ direction == pytest.approx((ahead - behind) / 2e-5, rel=1e-5)

    # With the effects at their mean, the density is the marginal one but for a constant.
    preconditioner, gaps = preconditioner_for(target, fitted), []
    for z in point[:size], direction[:size]:
        theta, log_jacobian, _ = preconditioner.linearised(z)
        marginal = target.density.evaluate(theta, 0).value + log_jacobian
        gaps.append(posterior.log_density(np.r_[z, np.zeros(posterior.size - size)])[0] - marginal)
    assert gaps[0] == pytest.approx(gaps[1], abs=1e-6)


def test_correlated_slopes_mix_well():
    fit = mapfit.fit(mapfit.regression("Reaction ~ Days + (Days | Subject)", SLEEP), mcmc=True, random_seed=0)
    assert not fit.idata.sample_stats.diverging.any()
    assert az.ess(fit.idata)["corr_Subject"] > 2000
