"""random="auto" takes what is plainly an effect, leaves what is plainly a prior, and asks about the rest."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import mapfit
from mapfit.model.effects import with_effects
from mapfit.model.problem import problem_of
from tests.benchmarks import effects

GROUP, X = np.arange(24) % 6, np.linspace(-1, 1, 24)


def z(**keywords):
    return pm.Normal("z", shape=keywords.pop("shape", 6), **keywords)


def tau():
    return pm.HalfFlat("tau")


def detected(mean):
    with pm.Model() as model:
        noise = pm.HalfFlat("noise")
        pm.StudentT("y", nu=4, mu=mean(noise), sigma=noise, observed=X)
    return with_effects(problem_of(model), "auto").random


@pytest.mark.parametrize(
    "mean",
    [
        lambda s: z(sigma=tau())[GROUP],
        lambda s: z(mu=pm.Flat("m"), tau=tau())[GROUP],
        lambda s: z(sigma=s * tau())[GROUP],
        lambda s: (z() * tau())[GROUP],
        lambda s: (z() / pt.sqrt(tau()))[GROUP],
        lambda s: (lambda v: tau() * (v[GROUP] - v[5 - GROUP]))(z()),
        lambda s: (lambda v: tau() * (v - v.mean())[GROUP])(z()),
        lambda s: tau() * pt.concatenate([[0.0], z()[1:]])[GROUP],
        lambda s: tau() * (np.eye(6)[GROUP] * z()).sum(axis=1),
        lambda s: X * z()[GROUP] * pt.exp(pm.Flat("log_tau")),
        lambda s: np.eye(6)[GROUP] @ (tau() * z()),
        lambda s: (z(shape=(6, 2)) * pm.HalfNormal("sd", shape=2))[GROUP, 0],
        lambda s: (pm.LKJCholeskyCov("L", n=2, eta=1, sd_dist=pm.HalfNormal.dist())[0] @ z(shape=(2, 6)))[1, GROUP],
        lambda s: pm.MvNormal("z", np.zeros(2), tau() * np.eye(2), shape=(6, 2))[GROUP, 0],
    ],
)
def test_effects(mean):
    assert detected(mean) == ("z",)


@pytest.mark.parametrize(
    "mean",
    [
        lambda s: z()[GROUP] + pm.Normal("intercept"),
        lambda s: z()[0] * pt.exp(-pm.HalfNormal("rate") * X),
        lambda s: pm.Flat("z", shape=6)[GROUP] * tau(),
        lambda s: z(sigma=10)[GROUP] * pm.Normal("gain"),
    ],
)
def test_priors(mean):
    assert detected(mean) == ()


@pytest.mark.parametrize(
    "mean",
    [
        lambda s: z(shape=(), sigma=pt.sqrt(s)),
        lambda s: z(sigma=10 * s)[GROUP],
        lambda s: z(mu=pm.Flat("m"))[GROUP],
        lambda s: pm.StudentT("z", 3, sigma=tau(), shape=6)[GROUP],
        lambda s: pm.HalfNormal("z", shape=24) * tau(),
        lambda s: tau() * (z()[GROUP] - pm.Flat("difficulty")),
        lambda s: (s * z())[GROUP],
        lambda s: z(sigma=2)[GROUP] * tau(),
        lambda s: z()[GROUP] * pm.Flat("loading"),
        lambda s: (lambda v: v[GROUP] * tau() + v[0])(z()),
    ],
)
def test_doubtful(mean):
    with pytest.raises(mapfit.ModelError, match=r"random=\['z'\]"):
        detected(mean)


def test_quadrature_is_refused_for_crossed_effects():
    with pytest.raises(mapfit.ModelError, match="independent scalar"):
        mapfit.fit(effects.simulated(600, 20, 10)[2], quadrature=5)


def test_a_crossed_logit_against_glmmtmb():
    """glmmTMB 1.1.5 gave these, through `effects.in_r`."""
    found = effects.as_r_reports(effects.simulated(3000, 60, 25)[2])
    np.testing.assert_allclose(
        found, [-0.04227535, 0.51894648, 0.73004902, 0.50680082, 0.14441689, 0.04376722], rtol=1e-6
    )
