"""Flat directions and poles of a prior beside random effects are named, in a bounded number of evaluations."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import mapfit
from mapfit.marginal.integrands import CoupledIntegrand
from mapfit.marginal.laplace import Marginal
from mapfit.optimize.multistart import _EarlyStop
from mapfit.optimize.objective import Evaluation
from tests.formula.test_random_terms import grouped


@pytest.fixture
def counted(monkeypatch):
    """Fits a model, and fails once that has taken more than so many Hessians of the marginal likelihood."""
    evaluate = Marginal.evaluate

    def fit(model, most, **keywords):
        orders = []

        def counting(self, theta, order, *rest):
            orders.append(order)
            assert orders.count(2) <= most
            return evaluate(self, theta, order, *rest)

        monkeypatch.setattr(Marginal, "evaluate", counting)
        with warnings.catch_warnings(action="ignore"):
            return mapfit.fit(model, progressbar=False, **keywords)

    return fit


def treatments(seed, intercept):
    rng, who, arm = np.random.default_rng(seed), np.arange(504) // 72, np.arange(504) % 4
    y = rng.binomial(1, special.expit(rng.normal(0.5, 1.6, 7)[who] + np.array([0, 0.5, -0.4, 0.4])[arm]))
    with pm.Model() as model:
        b, sd = pm.Flat("b", shape=4), pm.HalfFlat("sd")
        if intercept == "mean":
            u = pm.Normal("u", pm.Flat("a"), sd, shape=7)
        else:
            u = sd * pm.Normal("u", shape=7) + (pm.Flat("a") if intercept else 0.0)
        pm.Bernoulli("y", logit_p=b[arm] + u[who], observed=y)
    return model


@pytest.mark.parametrize("intercept", ["added", "mean"])
@pytest.mark.parametrize("seed", range(3))
def test_an_intercept_beside_every_dummy(counted, seed, intercept):
    model = treatments(seed, intercept)
    fit, identified = counted(model, 100), counted(treatments(seed, None), 100)
    assert [(x.kind, set(x.parameters)) for x in fit.diagnostics] == [
        ("not_identified", set(fit.params.index) - {"sd"})
    ]
    assert fit.llf == pytest.approx(identified.llf)
    assert fit.bse["sd"] == pytest.approx(identified.bse["sd"], rel=1e-4)
    assert fit.derived(model["a"] + model["b"][0]).std_error.item() == pytest.approx(identified.bse["b[0]"], rel=1e-4)


@pytest.mark.parametrize("unit", [1.0, 1e-4])
def test_the_pole_of_an_lkj_prior_at_a_zero_scale(counted, unit):
    rng, group = np.random.default_rng(2), np.arange(240) // 6
    x = rng.binomial(1, 0.25, 240)
    y = 1.5 + rng.normal(0, 0.35, 40)[group] + (rng.normal(0, 0.3, 40)[group] - 0.6) * x + rng.normal(0, 0.7, 240)
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(0.5 / unit, shape=2))
        u = (chol @ pm.Normal("z", shape=(2, 40))).T + pm.Flat("mean", shape=2)
        pm.Normal("y", u[group, 0] + u[group, 1] * x, pm.HalfFlat("sigma"), observed=y * unit)
    (finding,) = counted(model, 400).diagnostics
    assert finding.kind == "no_finite_optimum"
    assert "chol[2]" in finding.parameters
    assert "The prior's density grows without limit" in finding.message
    assert counted(model, 400, priors=False).converged


def test_growth_rates_under_a_cumulative_product():
    """The same series by a Scan is the oracle. The rates start at 5, where the population is 1e22."""
    rng = np.random.default_rng(3)
    y = rng.normal(200 * np.exp(np.cumsum(rng.normal(0.02, 0.1, 30))), 25)

    def fitted(product, **start):
        with pm.Model():
            rates = pm.Normal("rates", pm.Uniform("mean", 0, 10, **start), pm.Uniform("sd", 0, 10), shape=30)
            pm.Normal("y", 200 * product(rates), 25, observed=y)
            return mapfit.fit()

    def by_scan(rates):
        return pytensor.scan(lambda rate, state: rate * state, rates, pt.ones(()), return_updates=False)

    np.testing.assert_allclose(fitted(pt.cumprod).to_frame(), fitted(by_scan, initval=1).to_frame(), rtol=1e-4)


def test_hopeless_starts_cost_a_horseshoe_few_steps(monkeypatch):
    calls, expand = [], CoupledIntegrand.expand
    monkeypatch.setattr(CoupledIntegrand, "expand", lambda *given: calls.append(1) or expand(*given))
    rng = np.random.default_rng(1)
    X = rng.normal(size=(100, 10))
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", 25)
        scale = pm.HalfStudentT("overall", 2, sigma / 10) * pm.HalfStudentT("local", 5, shape=10)
        beta = pm.Normal("z", shape=10) * scale / pt.sqrt(1 + scale**2 / pm.InverseGamma("slab", 1, 0.1))
        pm.Normal("y", pm.Normal("a", 100, 25) + X @ beta, sigma, observed=rng.normal(85 + X[:, :3] @ [8, -5, 4], 15))
    with pytest.warns(mapfit.FitWarning, match="Laplace's approximation is poor"):
        fit = mapfit.fit(model)
    # The first maximum has sigma = 19.2, and is 3.5 lower by a Monte Carlo integral. Each of the two is surveyed.
    assert fit.params["sigma"] == pytest.approx(15.7, abs=0.1)
    assert len(calls) < 3500


def test_errors_at_a_posterior_mode_have_all_their_digits():
    """The log posterior of the scale is -n (log v + s / v) / 2 - 4 sd, with v = 1 + sd^2."""
    y = np.random.default_rng(0).normal(0, 2, 30)
    with pm.Model():
        pm.Normal("y", pm.Normal("u", 0, pm.Exponential("sd", 4), shape=30), 1, observed=y)
        fit = mapfit.fit()
    sd, s = fit.params["sd"], np.mean(y**2)
    v = 1 + sd**2
    information = 30 * (1 / v - s / v**2 + 2 * sd**2 * (2 * s / v**3 - 1 / v**2))
    assert fit.bse["sd"] == pytest.approx(information**-0.5, rel=1e-6)


def test_a_ratio_whose_parts_both_vanish_keeps_its_likelihood():
    y = np.random.default_rng(0).normal(5, 2, 30)
    with pm.Model() as model:
        ratio = pm.Exponential("a", 1) / pm.Exponential("b", 1)
        pm.Normal("y", ratio + pm.Normal("u", 0, pm.HalfFlat("sd"), shape=30), 1, observed=y)
    with pytest.warns(mapfit.FitWarning, match="edge of the parameter space"):
        fit = mapfit.fit(model)
    assert fit.llf == pytest.approx(-15 * (1 + np.log(2 * np.pi * y.var())), abs=1e-5)


def test_censored_values_imputed_above_a_limit():
    full = np.random.default_rng(0).normal(0, 1, 60)
    seen, hidden = full[full < 1], int((full >= 1).sum())
    with pm.Model():
        mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
        above = pm.distributions.transforms.Interval(1.0, None)
        pm.Normal("high", mu, sigma, shape=hidden, transform=above, initval=np.full(hidden, 1.5))
        pm.Normal("y", mu, sigma, observed=seen)
        fit = mapfit.fit(random=["high"])
    exact = stats.norm.fit(stats.CensoredData(seen, right=np.ones(hidden)))
    np.testing.assert_allclose(fit.params, exact, atol=0.01)


@pytest.mark.slow
def test_a_covariance_of_rank_two_among_four_effects(counted):
    """Two columns of the factor vanish, and with them the modes of their effects. The formula is the oracle."""
    data = grouped(8, 1, 0.3, 30).assign(w=np.random.default_rng(100).normal(size=240))
    Z = np.column_stack([np.ones(240), data.x, data.z, data.w])
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=4, eta=1, sd_dist=pm.HalfNormal.dist(2, shape=4))
        u = pm.Normal("u", shape=(30, 4)) @ chol.T
        mean = Z[:, :2] @ pm.Flat("b", shape=2) + (Z * u[data.g.to_numpy()]).sum(axis=1)
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=data.y)
    oracle = counted(mapfit.regression("y ~ x + (x + z + w | g)", data), 400)
    fit = counted(model, 400, priors=False)
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]
    assert fit.llf == pytest.approx(oracle.llf, abs=1e-7)
    np.testing.assert_allclose(fit.bse[["b[0]", "b[1]"]], oracle.bse.iloc[:2], rtol=0.01)


@pytest.mark.parametrize("seed", range(2))
def test_nonlinear_states_with_no_noise(counted, seed):
    """The oracle is the same recurrence with no innovations."""

    def grow(shock, state, rate, capacity):
        return state + rate * (1 - pt.exp(state) / capacity) + shock

    states = [2.5]
    for _ in range(39):
        states.append(states[-1] + 0.4 * (1 - np.exp(states[-1]) / 100))
    y = np.random.default_rng(seed).poisson(np.exp(states[1:]))

    def declared(has_noise):
        with pm.Model() as model:
            given = [pm.HalfFlat("rate"), pm.HalfFlat("capacity", initval=80)]
            shocks = pm.HalfFlat("sd") * pm.Normal("z", shape=39) if has_noise else pt.zeros(39)
            logs = pytensor.scan(grow, shocks, pt.constant(np.float64(2.5)), given, return_updates=False)
            pm.Poisson("y", pt.exp(logs), observed=y)
        return model

    fit, exact = counted(declared(True), 150), mapfit.fit(declared(False))
    assert [(x.kind, x.parameters) for x in fit.diagnostics] == [("boundary", ("sd",))]
    np.testing.assert_allclose(fit.to_frame().iloc[:2, :2], exact.to_frame().iloc[:, :2], rtol=1e-4)
    np.testing.assert_allclose(fit.predict()["estimate"], exact.predict()["estimate"], rtol=1e-4)


def test_a_covariance_of_rank_one_under_a_binary_response(counted):
    """The oracle is the model with one effect in each group, which has a loading on each column."""
    rng, group = np.random.default_rng(0), np.arange(400) // 16
    X = np.column_stack([np.ones(400), rng.normal(size=(400, 2))])
    y = rng.binomial(1, special.expit(0.3 + rng.normal(0, 0.7, 25)[group] * (1 + 0.5 * X[:, 1])))
    with pm.Model() as model:
        chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
        u = pm.Flat("b", shape=3) + pm.Normal("u", shape=(25, 3)) @ chol.T
        pm.Bernoulli("y", logit_p=(u[group] * X).sum(axis=1), observed=y)
    with pm.Model() as single:
        loadings = pm.Flat("loadings", shape=3, initval=np.full(3, 0.2))
        pm.Bernoulli(
            "y", logit_p=X @ pm.Flat("b", shape=3) + X @ loadings * pm.Normal("u", shape=25)[group], observed=y
        )
    fit, oracle = counted(model, 100, priors=False), counted(single, 400, random=["u"], quadrature=1)
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]
    assert fit.llf == pytest.approx(oracle.llf, abs=1e-7)
    np.testing.assert_allclose(fit.bse.iloc[-3:], oracle.bse.iloc[-3:], rtol=0.01)


@pytest.mark.parametrize("fixed", [None, {"sd": 0.0}])
@pytest.mark.parametrize("unit", [1, 1e-25, 1e12])
def test_a_seasonal_pattern_with_no_noise_is_its_regression(fixed, unit):
    y = unit * (np.random.default_rng(0).normal(size=48) + np.tile([2, -1, -2, 1], 12))
    with pm.Model(), warnings.catch_warnings(action="ignore"):
        first = pm.Normal.dist(0, 2 * unit, shape=3)
        season = pm.AR("season", -np.ones(3), sigma=pm.HalfFlat("sd"), init_dist=first, shape=48)
        pm.Normal("y", season, pm.HalfNormal("noise", 2 * unit), observed=y)
        fit = mapfit.fit(fixed=fixed)
    assert [finding.kind for finding in fit.diagnostics] == ([] if fixed else ["boundary"])
    pattern = np.tile(np.vstack([np.eye(3), -np.ones(3)]), (12, 1))
    signal = 4 * unit**2 * pattern @ pattern.T
    covariance = signal + fit.params["noise"] ** 2 * np.eye(48)
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y, cov=covariance), abs=1e-5)
    np.testing.assert_allclose(fit.predict()["estimate"], signal @ np.linalg.solve(covariance, y), atol=1e-5 * unit)


def test_a_large_offset_leaves_a_zero_scale_a_boundary():
    y = 1e8 + np.random.default_rng(0).normal(size=48) + np.tile([2, -1, -2, 1], 12)
    with pm.Model(), warnings.catch_warnings(action="ignore"):
        sd, first = pm.HalfFlat("sd"), pm.Normal.dist(0, 2, shape=3)
        mean = pm.Flat("level") + pm.AR("season", -np.ones(3), sigma=sd, init_dist=first, shape=48)
        pm.Normal("y", mean, pm.HalfFlat("noise"), observed=y)
        assert [finding.kind for finding in mapfit.fit().diagnostics] == ["boundary"]


def test_a_tiny_precision_is_no_vanishing_scale():
    random = np.random.default_rng(0)
    y = 1e7 * (2 * random.normal(size=(12, 1)) + random.normal(size=(12, 5)))
    with pm.Model():
        u = pm.Normal("u", 0, tau=pm.HalfFlat("tau"), shape=(12, 1))
        pm.Normal("y", u, 1e7, observed=y)
        fit = mapfit.fit()
    assert 1 / fit.params["tau"] == pytest.approx(np.mean(y.mean(axis=1) ** 2) - 1e14 / 5)


@pytest.mark.slow
def test_a_search_on_the_spikes_of_laplaces_formula_soon_gives_way_to_quadrature(counted, monkeypatch):
    rng = np.random.default_rng(18)
    slopes, abilities, places = rng.lognormal(0.4, 0.2, 8), rng.normal(size=(400, 1)), rng.normal(size=8)
    y = rng.binomial(1, 0.2 + 0.8 * special.expit(slopes * (abilities - places)))
    with pm.Model() as model:
        a, b, c = pm.LogNormal("a", 0, 0.5, shape=8), pm.Normal("b", 0, 2, shape=8), pm.Beta("c", 5, 17, shape=8)
        pm.Bernoulli("y", c + (1 - c) * pt.sigmoid(a * (pm.Normal("ability", shape=(400, 1)) - b)), observed=y)
    monkeypatch.setattr(sys.modules["mapfit.api.fit"], "with_checked_integral", lambda fitted, *rest: fitted)
    assert not counted(model, 60).converged


def test_a_trial_that_nears_the_best_maximum_by_short_steps_is_stopped_there():
    best = SimpleNamespace(x=np.zeros(2), value=0.0, hessian=-np.eye(2), regular=True, status="maximum")

    def is_stopped(distance, share):
        x = np.array([distance, 0.0])
        model = SimpleNamespace(concave=True, full_step=-share * x)
        return _EarlyStop(best, 1.92)(x, Evaluation(-(distance**2) / 2), model)

    assert is_stopped(0.05, 0.4)
    assert not is_stopped(0.5, 0.4)
    assert not is_stopped(0.05, -0.4)
