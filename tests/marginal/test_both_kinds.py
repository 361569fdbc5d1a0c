"""Discrete variables beside random effects, against sums over a grid."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import mapfit
from tests.predict.test_population import agrees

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


@pytest.fixture(scope="module")
def presences():
    """A region's effect raises both the chance that a species is at a site and its count there."""
    rng, region = np.random.default_rng(0), np.arange(120) // 10
    x, u = rng.normal(size=120), rng.normal(0, 0.7, 12)[region]
    y = (rng.random(120) < special.expit(1 + u)) * rng.poisson(np.exp(1.5 + 0.3 * x + u))
    with pm.Model():
        a, b, c = pm.Flat("a"), pm.Flat("b"), pm.Flat("c")
        u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=12)[pm.Data("region", region)]
        present = pm.Bernoulli("present", logit_p=c + u)
        pm.Poisson("y", present * pm.math.exp(a + b * pm.Data("x", x) + u), observed=y)
        return mapfit.fit(quadrature=1)


def expected_count(t, u):
    return special.expit(t[2] + u) * np.exp(t[0] + t[1] / 2 + u)


def test_the_limits_of_a_row_that_is_probably_absent_stay_near_the_data(presences):
    table = presences.predict()
    assert table.upper.max() < 3 * table.estimate.max()


def test_new_units_in_known_and_in_new_groups(presences):
    fit, new = presences, {"x": [0.5, 0.5], "region": [3, 12]}
    table, theta = fit.predict(new), fit.params.to_numpy()
    np.testing.assert_allclose(
        table.estimate, expected_count(theta, np.array([fit.random_effects.estimate["u[3]"], 0]))
    )
    typical = fit.predict(new, effects="zero")
    agrees(typical, fit, lambda t: expected_count(t, np.zeros(2)))
    slope = (expected_count(theta, 1e-6) - expected_count(theta, -1e-6)) / 2e-6
    assert table.std_error[1] == pytest.approx(np.hypot(typical.std_error[1], slope * theta[3]), rel=1e-6)
    agrees(fit.predict(new, effects="average"), fit, lambda t: np.full(2, expected_count(t, t[3] * GRID) @ WEIGHTS))
