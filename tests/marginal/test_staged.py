"""Random effects behind a long sum over discrete values, against closed forms and sums over a grid."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import mapfit
from mapfit.marginal.density import marginal_density_of
from mapfit.marginal.staged import StagedTerm
from mapfit.model.effects import with_effects
from mapfit.model.problem import problem_of

SITES, YEARS = 18, 2
SITE = np.repeat(np.arange(SITES), YEARS)
X = np.tile([-1.0, 1.0], SITES)


def counts(form, seed, is_summed):
    """A Poisson count, of which each individual is seen with a chance of 0.7. What is seen is Poisson too."""
    rng = np.random.default_rng(seed)
    y = rng.poisson(0.7 * np.exp(rng.normal(0.8, 0.7, SITES)[SITE] + 0.3 * X))
    with pm.Model() as model:
        a, sd = pm.Flat("a"), pm.HalfFlat("sd")
        if form == "centred":
            eta = pm.Normal("u", a, sd, shape=SITES)[SITE]
        else:
            eta = a + sd * pm.Normal("u", shape=SITES)[SITE]
        if form == "slopes in other units":
            eta += 1e5 * X * pm.Normal("v", 0, 1e-5 * pm.HalfFlat("sd_v"), shape=SITES)[SITE]
        if form == "crossed":
            eta += pm.Normal("v", 0, pm.HalfFlat("sd_v"), shape=YEARS)[(X > 0).astype(int)]
        if is_summed:
            pm.Binomial("y", pm.Poisson("N", pt.exp(eta)), 0.7, observed=y)
        else:
            pm.Poisson("y", 0.7 * pt.exp(eta), observed=y)
    return model


@pytest.mark.parametrize(
    ("form", "nodes"),
    [("centred", 1), ("centred", 7), ("non-centred", 7), ("slopes in other units", 3), ("crossed", 1)],
)
@np.errstate(all="ignore")
def test_the_integral_and_its_derivatives_are_those_of_the_closed_sum(form, nodes):
    summed, closed = (
        marginal_density_of(with_effects(problem_of(counts(form, 0, x)), "auto", nodes)) for x in (True, False)
    )
    assert any(isinstance(term, StagedTerm) for term in summed.marginal.integrand.terms)
    for theta in np.random.default_rng(0).uniform(0.3, 0.9, (2, summed.problem.layout.size)):
        found, expected = summed.evaluate(theta, 2), closed.evaluate(theta, 2)
        assert found.value == pytest.approx(expected.value, abs=1e-7)
        np.testing.assert_allclose(found.gradient, expected.gradient, atol=1e-5)
        np.testing.assert_allclose(found.hessian, expected.hessian, atol=1e-4 * np.abs(expected.hessian).max())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["centred", "non-centred"])
@pytest.mark.parametrize(("seed", "options", "kinds"), [(0, {}, ["boundary"]), (1, {"cluster": SITE}, [])])
@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
def test_a_fit_is_that_of_the_closed_sum(form, seed, options, kinds):
    summed, closed = (mapfit.fit(counts(form, seed, x), **options) for x in (True, False))
    assert [x.kind for x in summed.diagnostics] == [x.kind for x in closed.diagnostics] == kinds
    np.testing.assert_allclose(summed.params, closed.params, rtol=1e-5)
    np.testing.assert_allclose(summed.bse, closed.bse, rtol=1e-4)


@pytest.mark.slow
def test_hidden_chains_with_an_effect_each_take_quadrature():
    rng = np.random.default_rng(0)
    alive = np.cumprod(rng.random((6, 80)) < 0.85, axis=0)
    y = alive * (rng.random(alive.shape) < special.expit(rng.normal(0, 2.0, 80)))
    with pm.Model():
        survival = pm.Uniform("survival", 0, 1)
        chance = pm.math.sigmoid(pm.Normal("u", pm.Flat("a"), pm.HalfFlat("sd"), shape=80))
        state = 1
        for t, seen in enumerate(y):
            state = pm.Bernoulli(f"alive{t}", survival * state, shape=80)
            pm.Bernoulli(f"y{t}", chance * state, observed=seen)
        fit = mapfit.fit(quadrature=21)
    survival, a, sd = fit.params
    grid = np.linspace(-8, 8, 401)
    living, dead = np.ones((401, 80)), 0.0
    for seen in y:
        dead = (dead + living * (1 - survival)) * (1 - seen)
        living *= survival * stats.bernoulli.pmf(seen, special.expit(a + sd * grid[:, None]))
    assert fit.llf == pytest.approx(np.log(special.softmax(-(grid**2) / 2) @ (living + dead)).sum(), abs=5e-3)
