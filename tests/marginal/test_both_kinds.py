"""Discrete variables beside random effects, against sums over a grid."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import mapfit

GRID = np.linspace(-8, 8, 401)
WEIGHTS = special.softmax(-(GRID**2) / 2)


@pytest.fixture(scope="module", params=["centred", "non-centred"])
def captures(request):
    """Animals differ in how easily they are caught, and the list is padded with some that may not exist."""
    rng = np.random.default_rng(0)
    y = rng.binomial(8, special.expit(rng.normal(-0.6, 0.9, 80)))
    y = np.concatenate([y[y > 0], np.zeros(30, int)])
    with pm.Model():
        real = pm.Bernoulli("real", pm.Uniform("share", 0, 1, initval=0.75), shape=len(y))
        mean, sd = pm.Flat("mean"), pm.HalfFlat("sd")
        if request.param == "centred":
            logit = pm.Normal("u", mean, sd, shape=len(y))
        else:
            logit = mean + sd * pm.Normal("u", shape=len(y))
        pm.Binomial("y", 8, real * pm.math.sigmoid(logit), observed=y)
        pm.Deterministic("total", real.sum())
        return y, mapfit.fit(quadrature=75)


def given_data(y, share, mean, sd):
    """Each animal's probability of being real, and its expected count."""
    chance = special.expit(mean + sd * GRID)
    joint = share * stats.binom.pmf(y[:, None], 8, chance) * WEIGHTS
    evidence = joint.sum(axis=1) + (1 - share) * (y == 0)
    return joint.sum(axis=1) / evidence, 8 * joint @ chance / evidence


def test_probabilities_are_averaged_over_the_effects(captures):
    y, fit = captures
    np.testing.assert_allclose(fit.class_probabilities("real")[1], given_data(y, *fit.params)[0], atol=1e-3)


def test_the_size_of_the_population(captures):
    y, fit = captures
    real = given_data(y, *fit.params)[0]
    slopes = [(given_data(y, *fit.params + move)[0] - real).sum() / 1e-6 for move in 1e-6 * np.eye(3)]
    total = fit.derived("total").iloc[0]
    assert total.estimate == pytest.approx(real.sum(), abs=0.02)
    assert total.std_error**2 == pytest.approx(real @ (1 - real) + slopes @ fit.cov_params() @ slopes, rel=0.04)


def test_the_mean_response(captures):
    y, fit = captures
    np.testing.assert_allclose(fit.predict()["estimate"], given_data(y, *fit.params)[1], rtol=0.005)
