"""The check of Laplace's approximation, and the quadrature that replaces it, against integrals done by brute force."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_fprime

import mapfit
from mapfit.api.fit import prepare
from mapfit.marginal.correction import second_order_correction

GRID = np.linspace(-7, 7, 57)
MASSES = special.softmax(-(GRID**2) / 2)


def fitted(model, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return mapfit.fit(model, progressbar=False, **keywords)


def kinds(fit):
    return [finding.kind for finding in fit.diagnostics]


def marginal_of(model, **keywords):
    return prepare(model, False, None, None, random="auto", **keywords).full.marginal


def assert_at_maximum(fit, loglike, tolerance=0.02):
    """The fit is within so many standard errors of the maximum of `loglike`, and has its value."""
    theta = fit.params.to_numpy()
    step = fit.cov_params().to_numpy() @ approx_fprime(theta, loglike, 1e-5, centered=True).ravel()
    np.testing.assert_allclose(step / fit.bse, 0, atol=tolerance)
    assert fit.llf == pytest.approx(loglike(theta), abs=2 * tolerance)


def pairs(seed, groups=150, sd=2.0):
    rng, group = np.random.default_rng(seed), np.arange(2 * groups) // 2
    x = rng.normal(size=2 * groups)
    return x, rng.random(2 * groups) < special.expit(x + sd * rng.normal(size=groups)[group])


def pairs_model(x, y):
    with pm.Model() as model:
        line = pm.Flat("a") + pm.Flat("b") * pm.Data("x", x)
        u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=len(x) // 2)
        pm.Bernoulli("y", logit_p=line + u[np.arange(len(x)) // 2], observed=pm.Data("seen", y))
    return model


def pairs_loglike(x, y):
    z = np.linspace(-8, 8, 801)

    def loglike(t):
        p = special.expit(np.where(y, 1, -1)[:, None] * ((t[0] + t[1] * x)[:, None] + t[2] * z))
        return np.log((p[::2] * p[1::2]) @ special.softmax(-(z**2) / 2)).sum()

    return loglike


def nested(centred, schools=15):
    rng, n = np.random.default_rng(0), 20 * schools
    pair, school, x = np.arange(n) // 2, np.arange(n) // 20, rng.normal(size=n)
    y = rng.random(n) < special.expit(x + rng.normal(0, 2, n // 2)[pair] + rng.normal(0, 1.5, schools)[school])
    with pm.Model() as model:
        a, b, inner, outer = pm.Flat("a"), pm.Flat("b"), pm.HalfFlat("inner"), pm.HalfFlat("outer")
        if centred:
            u = pm.Normal("u", pm.Normal("v", a, outer, shape=schools)[school[::2]], inner)[pair]
        else:
            u = a + inner * pm.Normal("u", shape=n // 2)[pair] + pm.Normal("v", 0, outer, shape=schools)[school]
        pm.Bernoulli("y", logit_p=u + b * x, observed=y)

    def loglike(t):
        eta = (t[0] + t[1] * x)[:, None, None] + t[3] * GRID[:, None] + t[2] * GRID
        p = special.expit(np.where(y, 1, -1)[:, None, None] * eta)
        return np.log(((p[::2] * p[1::2]) @ MASSES).reshape(schools, 10, -1).prod(axis=1) @ MASSES).sum()

    return model, loglike


def slopes():
    rng, group, x = np.random.default_rng(1), np.arange(400) // 4, np.tile([-1.0, -0.3, 0.3, 1.0], 100)
    y = rng.random(400) < special.expit(rng.normal(0, 2, 100)[group] + rng.normal(1, 2, 100)[group] * x)
    with pm.Model() as model:
        a, b, first, second = pm.Flat("a"), pm.Flat("b"), pm.HalfFlat("first"), pm.HalfFlat("second")
        u = pm.Normal("u", a, first, shape=100)
        v = pm.Normal("v", b + 0.2 * (u - a), second)
        pm.Bernoulli("y", logit_p=u[group] + v[group] * x, observed=y)

    def loglike(t):
        u = t[2] * GRID[:, None]
        p = special.expit(
            np.where(y, 1, -1)[:, None, None] * (t[0] + u + (t[1] + 0.2 * u + t[3] * GRID) * x[:, None, None])
        )
        return np.log(p.reshape(100, 4, len(GRID), -1).prod(axis=1) @ MASSES @ MASSES).sum()

    return model, loglike


BUILDERS = {"centred": lambda: nested(True), "summed": lambda: nested(False), "slopes": slopes}


@pytest.mark.parametrize("name", BUILDERS)
def test_two_levels_of_quadrature_have_the_right_value_and_an_exact_gradient(name):
    model, loglike = BUILDERS[name]()
    marginal, theta = marginal_of(model), np.array([0.2, 0.8, 1.4, 0.9])
    assert marginal.first_order(theta, 0, 21).value == pytest.approx(loglike(theta), abs=1e-4)
    differences = approx_fprime(theta, lambda t: marginal.first_order(t, 0, 3).value, 1e-5, centered=True)
    np.testing.assert_allclose(marginal.first_order(theta, 1, 3).gradient, differences, atol=1e-5)


@pytest.mark.parametrize("name", ["summed", *(pytest.param(x, marks=pytest.mark.slow) for x in ("centred", "slopes"))])
def test_nested_and_paired_effects_get_quadrature_unasked(name):
    model, loglike = BUILDERS[name]()
    fit = mapfit.fit(model, progressbar=False)
    assert "adaptive quadrature" in str(fit)
    assert_at_maximum(fit, loglike)


def test_all_that_follows_a_refined_fit_uses_its_integral():
    x, y = pairs(2)
    loglike = pairs_loglike(x, y)
    fit = mapfit.fit(pairs_model(x, y))
    assert_at_maximum(fit, loglike)

    def highest(b):
        return -optimize.minimize(lambda t: -loglike([t[0], b, t[1]]), [0, 1.5]).fun

    statistic = 2 * (fit.llf - highest(0))
    assert fit.lr_test({"b": 0}).statistic == pytest.approx(statistic, abs=0.02)
    assert fit.lr_test(mapfit.fit(pairs_model(x, y), fixed={"b": 0})).statistic == pytest.approx(statistic, abs=0.02)
    upper = fit.conf_int(method="profile", params=["b"]).iloc[0, 1]
    assert 2 * (fit.llf - highest(upper)) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.02)
    x, y = pairs(3)
    assert_at_maximum(fit.refit({"x": x, "seen": y}), pairs_loglike(x, y), 0.05)


@pytest.mark.slow
def test_a_spurious_maximum_of_laplaces_approximation_is_left_and_flagged():
    rng, group = np.random.default_rng(30), np.arange(60) // 2
    rng.choice([30, 100]), rng.choice([2, 3])
    x, uniform = rng.normal(size=60), rng.random(60)
    y = uniform < special.expit(rng.choice([0, -2]) + 0.5 * x + rng.normal(size=30)[group] * rng.choice([0.5, 1.5]))
    assert "approximation" in kinds(fitted(pairs_model(x, y), quadrature=1))
    fit = fitted(pairs_model(x, y))  # the exact likelihood is nearly level as the sd grows
    assert fit.diagnostics
    assert fit.llf == pytest.approx(pairs_loglike(x, y)(fit.params.to_numpy()), abs=0.1)


def test_a_sound_fit_keeps_laplaces_numbers():
    rng, group = np.random.default_rng(0), np.arange(300) % 30
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("a"), pm.HalfFlat("sd"), shape=30)
        pm.Poisson("y", pt.exp(u[group]), observed=rng.poisson(np.exp(rng.normal(1, 0.5, 30)[group])))
    fit = mapfit.fit(model)
    assert "Laplace's approximation" in str(fit)
    assert fit.llf == mapfit.fit(model, quadrature=1).llf


def test_effects_with_a_long_tail_get_the_right_likelihood():
    x = np.repeat([0.0, 1.0], 20)
    deaths = np.random.default_rng(0).poisson(0.01 * np.exp(0.7 * x)[:, None] * np.ones(50))
    with pm.Model() as model:
        rates = pt.outer(pt.exp(pm.Flat("beta") * x), pm.Gamma("hazard", 0.01, 0.01, shape=50))
        pm.Poisson("deaths", rates, observed=deaths)

    def loglike(t):
        totals, risk = deaths.sum(axis=0), np.exp(t[0] * x)
        shares = stats.multinomial.logpmf(deaths.T[totals > 0], totals[totals > 0], risk / risk.sum())
        return stats.nbinom.logpmf(totals, 0.01, 0.01 / (0.01 + risk.sum())).sum() + shares.sum()

    assert_at_maximum(mapfit.fit(model, random=["hazard"]), loglike, 0.005)
    (finding,) = fitted(model, random=["hazard"], quadrature=1).diagnostics
    assert "change the log-likelihood" in finding.message


@pytest.mark.parametrize("quadrature", ["auto", 15])
def test_centred_effects_with_no_spread_are_a_boundary(quadrature):
    y = np.random.default_rng(1).random(240) < 0.7
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("a"), pm.HalfFlat("sd"), shape=30)
        pm.Bernoulli("y", logit_p=u[np.arange(240) // 8], observed=y)
    fit = fitted(model, quadrature=quadrature)
    assert kinds(fit) == ["boundary"]
    assert fit.llf == pytest.approx(stats.bernoulli.logpmf(y, y.mean()).sum())


def test_the_second_order_correction_estimates_the_error_of_laplaces_approximation():
    rng, n = np.random.default_rng(0), 600
    inner, outer = np.arange(n) // 3, np.arange(n) // 12
    y = rng.poisson(np.exp(1 + rng.normal(0, 0.5, 200)[inner] + rng.normal(0, 0.5, 50)[outer]))
    with pm.Model() as model:
        u, v = pm.Normal("u", 0, pm.HalfFlat("su"), shape=200), pm.Normal("v", 0, pm.HalfFlat("sv"), shape=50)
        pm.Poisson("y", pt.exp(pm.Flat("a") + u[inner] + v[outer]), observed=y)
    marginal, theta = marginal_of(model), np.array([0.5, 0.5, 1.0])
    error = marginal.first_order(theta, 0, 11).value - marginal.first_order(theta, 0, 1).value
    assert second_order_correction(marginal.integrand, marginal.mode(theta), 24).mean() == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize(("per_person", "expected"), [(2, ["approximation"]), (25, [])])
def test_crossed_effects_are_flagged_only_if_the_approximation_is_poor(per_person, expected):
    rng, people = np.random.default_rng(0), 1000 // per_person
    person, item = np.arange(1000) // per_person, rng.integers(20, size=1000)
    y = rng.random(1000) < special.expit(rng.normal(0, 1.5, people)[person] + rng.normal(size=20)[item])
    with pm.Model() as model:
        u, v = pm.Normal("u", 0, pm.HalfFlat("su"), shape=people), pm.Normal("v", 0, pm.HalfFlat("sv"), shape=20)
        pm.Bernoulli("y", logit_p=pm.Flat("a") + u[person] + v[item], observed=y)
    fit = fitted(model)
    assert kinds(fit) == expected
    assert all("su" in finding.parameters and "mcmc=True" in finding.message for finding in fit.diagnostics)


def test_a_scale_that_only_the_approximation_puts_at_zero_is_flagged():
    rng, items, people = np.random.default_rng(3), 15, 120
    a, b = np.exp(0.5 * stats.norm.ppf((np.arange(items) + 0.5) / items)), rng.normal(0, 1.5, items)
    y = rng.binomial(1, special.expit(a[:, None] * (rng.normal(size=people) - b[:, None])))
    with pm.Model() as model:
        slope = pm.LogNormal("a", 0, pm.HalfFlat("sd_a"), shape=items)
        ability = pm.Normal("ability", 0, pm.HalfFlat("sd_ability"), shape=people)
        hardness = pm.Normal("b", pm.Flat("mean_b"), pm.HalfFlat("sd_b"), shape=items)
        pm.Bernoulli("y", logit_p=slope[:, None] * (ability - hardness[:, None]), observed=y)
    fit = fitted(model)
    assert kinds(fit) == ["boundary", "approximation"]
    assert "sd_a" in fit.diagnostics[1].parameters


def test_few_coupled_effects_have_the_gradient_of_their_integral():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(60, 10))
    with pm.Model() as model:
        scales = pm.HalfFlat("local", shape=10) * pm.LogNormal("overall", 0, 0.3)
        shift = pm.Flat("shift")
        mean = shift + design @ (pm.Normal("z", shape=10) * scales / pt.sqrt(1 + scales**2))
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=design[:, 0] + rng.normal(size=60))
    marginal = prepare(model, False, None, None, random=["overall", "z"]).full.marginal
    theta = rng.uniform(0.5, 1.5, 12)
    differences = approx_fprime(theta, lambda t: marginal.evaluate(t, 0).value, 1e-4, centered=True)
    np.testing.assert_allclose(marginal.evaluate(theta, 1).gradient, differences, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("quadrature", ["auto", pytest.param(125, marks=pytest.mark.slow)])
def test_groups_that_all_agree_have_no_ordinary_maximum(quadrature):
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("a"), pm.HalfFlat("sd"), shape=30)
        pm.Bernoulli("y", logit_p=u[np.arange(60) // 2], observed=np.arange(60) < 22)
    fit = fitted(model, quadrature=quadrature)
    if quadrature == "auto":
        assert [finding.kind for finding in fit.diagnostics] == ["no_finite_optimum"]
        assert "all agree" in " ".join(str(fit.summary()).split())
        assert fit.bse.isna().all()
    else:
        assert "approximation" in kinds(fit)


def test_an_offset_sets_the_scale_of_effects_that_tell_every_response():
    rng = np.random.default_rng(0)
    offset = rng.normal(0, 12, 150)
    y = offset + rng.normal(0, 12, 150) + rng.logistic(size=150) > 0
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=offset + pm.Normal("u", 0, pm.HalfFlat("sd"), shape=150), observed=y)
    grid = np.linspace(-8, 8, 801)

    def loglike(t):
        rows = stats.logistic.cdf(np.where(y, 1, -1)[:, None] * (offset[:, None] + t[0] * grid))
        return np.log(rows @ stats.norm.pdf(grid) * (grid[1] - grid[0])).sum()

    assert_at_maximum(mapfit.fit(model, random="u", progressbar=False), loglike)


def test_a_prior_on_their_scale_gives_groups_that_all_agree_a_maximum():
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("a"), pm.HalfNormal("sd", 2), shape=30)
        pm.Bernoulli("y", logit_p=u[np.arange(120) // 4], observed=np.arange(120) < 44)
    assert not fitted(model).diagnostics


def test_effects_with_several_peaks_are_integrated_over_them_all():
    rng, group = np.random.default_rng(0), np.arange(100) // 2
    y = rng.normal(0, 2, 50)[group] + rng.standard_t(2, 100)
    with pm.Model() as model:
        u = pm.Normal("u", pm.Flat("mu"), pm.HalfFlat("tau"), shape=50)
        pm.StudentT("y", nu=2, mu=u[group], sigma=pm.HalfFlat("sigma"), observed=y)
    grid = np.linspace(-20, 20, 801)

    def loglike(t):
        rows = stats.t.pdf(y[:, None], 2, grid, t[2])
        return np.log((rows[::2] * rows[1::2]) @ stats.norm.pdf(grid, t[0], t[1]) * (grid[1] - grid[0])).sum()

    assert_at_maximum(mapfit.fit(model, progressbar=False), loglike)


def test_small_errors_that_add_up_are_named_in_the_summary():
    rng, group = np.random.default_rng(0), np.arange(6000) // 6
    y = rng.poisson(np.exp(rng.normal(1, 0.5, 1000)[group]))
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("u", pm.Flat("a"), pm.HalfFlat("sd"), shape=1000)[group]), observed=y)
    z = np.linspace(-6, 6, 121)

    def loglike(t):
        rows = stats.poisson.logpmf(y[:, None], np.exp(t[0] + t[1] * z)).reshape(1000, 6, -1)
        return special.logsumexp(rows.sum(axis=1) + special.log_softmax(-(z**2) / 2), axis=1).sum()

    fit, laplace = mapfit.fit(model), mapfit.fit(model, quadrature=1)
    np.testing.assert_array_equal(fit.params, laplace.params)
    assert fit.llf == laplace.llf
    assert f"would add about {loglike(fit.params.to_numpy()) - fit.llf:.2g} to llf" in str(fit)
