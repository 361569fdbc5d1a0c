"""Predictions and residuals where discrete variables were summed out, against the same sums by hand."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import mapfit

NEW = np.array([-1.0, 0.0, 2.5])


def two_lines(as_mixture):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = rng.normal(np.where(rng.random(200) < 0.4, 3 + x, -x), 0.7)
    with pm.Model():
        share, x = pm.Uniform("share", 0, 1), pm.Data("x", x)
        low, high, sigma = pm.Flat("c") * x, pm.Flat("a", initval=3) + pm.Flat("b") * x, pm.HalfFlat("sigma")
        if as_mixture:
            pm.NormalMixture("y", [1 - share, share], pt.stack([low, high], axis=1), sigma, observed=y)
        else:
            pm.Normal("y", pt.switch(pm.Bernoulli("z", share, shape=200), high, low), sigma, observed=y)
        return mapfit.fit()


def test_latent_classes_predict_as_the_mixture_does():
    summed, mixture = two_lines(False), two_lines(True)
    np.testing.assert_allclose(summed.predict({"x": NEW}), mixture.predict({"x": NEW}), rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(summed.predict(effects="average"), mixture.predict(), rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(mapfit.marginal_effects(summed), mapfit.marginal_effects(mixture), rtol=1e-4)
    assert summed.simulate(2, data={"x": NEW})["y"].shape == (2, 3)
    assert stats.kstest(summed.residuals(), "norm").pvalue > 0.05
    with pytest.raises(mapfit.ModelError, match="no one value"):
        summed.predict(effects="zero")


@pytest.mark.slow
def test_limits_for_a_new_response_cover_both_classes():
    found, exact = (two_lines(x).predict({"x": NEW}, kind="observation") for x in (False, True))
    columns = ["estimate", "std_error", "lower", "upper"]
    np.testing.assert_allclose(found[columns], exact[columns], atol=0.2)


def test_a_change_point_keeps_what_the_data_say_of_it():
    time = np.arange(60)
    y = np.random.default_rng(0).poisson(np.where(time < 25, 4, 1.5))
    with pm.Model():
        t = pm.Data("t", time)
        rate = pt.switch(t < pm.DiscreteUniform("z", 0, 59), pm.HalfFlat("early"), pm.HalfFlat("late"))
        pm.Poisson("y", rate, observed=y)
        fit = mapfit.fit()
    weights = special.softmax(stats.poisson.logpmf(y, np.where(time < time[:, None], *fit.params)).sum(axis=1))
    for new in (np.array([3, 24, 90]), time[::-1]):
        expected = weights @ np.where(new < time[:, None], *fit.params)
        np.testing.assert_allclose(fit.predict({"t": new})["estimate"], expected)


def test_sites_are_known_by_their_numbers_or_new():
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(60), 4)
    y = (rng.random(60) < 0.6)[site] & (rng.random(240) < 0.4)
    with pm.Model():
        z = pm.Bernoulli("z", pm.Uniform("psi", 0, 1), shape=60)
        pm.Bernoulli("y", z[pm.Data("site", site)] * pm.Uniform("p", 0, 1), observed=y)
        fit = mapfit.fit()
    psi, p = fit.params
    unseen = psi * (1 - p) ** 4 / (psi * (1 - p) ** 4 + 1 - psi)
    seen = y.reshape(60, 4).any(axis=1)
    table = fit.predict({"site": [seen.argmax(), seen.argmin(), 60]})
    np.testing.assert_allclose(table["estimate"], p * np.array([1, unseen, psi]))
    assert table["lower"].min() > 0


def test_an_unseen_count_is_summed_as_far_as_the_new_rows_need():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    y = rng.binomial(rng.poisson(np.exp(1.5 + 0.6 * x))[:, None], 0.6, (40, 4))
    with pm.Model():
        count = pm.Poisson("count", pt.exp(pm.Flat("a") + pm.Flat("b") * pm.Data("x", x)))
        pm.Binomial("y", count[:, None], pm.Uniform("p", 0, 1), observed=y)
        fit = mapfit.fit()
    a, b, p = fit.params
    found = fit.predict({"x": 3 * NEW})["estimate"]
    np.testing.assert_allclose(found, np.repeat(p * np.exp(a + 3 * b * NEW), 4))
    np.testing.assert_allclose(mapfit.marginal_effects(fit)["estimate"], b * p * np.exp(a + b * x).mean(), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Data in")
def test_a_missing_binary_predictor_stays_with_its_row():
    rng = np.random.default_rng(0)
    cat, x = rng.binomial(1, 0.4, 100), rng.normal(size=100)
    with pm.Model():
        known = pm.Bernoulli("cat", pm.Uniform("k", 0, 1), observed=np.ma.masked_array(cat, np.arange(100) < 20))
        pm.Normal("y", pm.Flat("b") * known + pm.Data("x", x), 1, observed=rng.normal(2 * cat + x))
        fit = mapfit.fit()
    moved, fitted = (fit.predict(data, var_name="y")["estimate"] for data in ({"x": x + 1}, None))
    np.testing.assert_allclose(moved, fitted + 1)
