"""Intervals and profiles, on regular fits and on doubtful ones."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import mapfit
from mapfit import FitWarning, ModelError
from mapfit.estimate.estimate import SearchSettings, estimate
from mapfit.model.problem import problem_of
from mapfit.target import target_of
from tests import reference

Z = stats.norm.ppf(0.975)


def doubtful(**keywords):
    with pytest.warns(FitWarning):
        return mapfit.fit(**keywords)


def limits(fit, label):
    return fit.conf_int(method="profile", params=label).to_numpy()[0]


def crossing(loglike, best, far):
    return optimize.brentq(lambda t: loglike(best) - loglike(t) - Z**2 / 2, best, far, xtol=1e-14)


def test_wald_limits_are_the_textbook_ones():
    with pm.Model():
        mu = pm.Flat("a") + pm.Flat("b") * np.arange(-2, 3)
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=[36.5, 37.5, 40.5, 41.5, 44])
        table = mapfit.fit().conf_int()
    assert list(table) == ["lower", "upper"]
    np.testing.assert_allclose(table.loc["b"], [1.6370, 2.1630], atol=5e-5)


def test_transformed_limits_use_the_log_and_the_logit():
    with pm.Model():
        p, rate, b = pm.Uniform("p", 0, 1), pm.HalfFlat("rate"), pm.Flat("b")
        pm.Binomial("k", 20, p, observed=14)
        pm.Poisson("y", rate, observed=[1, 0, 2])
        pm.Normal("z", b, 1, observed=0.5)
        fit = mapfit.fit()
    sides = np.array([-Z, Z])
    expected = [special.expit(special.logit(0.7) + sides / np.sqrt(4.2)), np.exp(sides / np.sqrt(3)), 0.5 + sides]
    np.testing.assert_allclose(fit.conf_int(method="transformed"), expected, rtol=1e-6)
    table = fit.derived([pt.exp(b), pt.sigmoid(b), pt.exp(-rate), -rate, 3 + b], method="transformed")
    none = special.expit(special.logit(np.exp(-1)) + sides / np.sqrt(3) / (1 - np.exp(-1)))
    wanted = [np.exp(0.5 + sides), special.expit(0.5 + sides), none, -expected[1][::-1], 3.5 + sides]
    np.testing.assert_allclose(table[["lower", "upper"]], wanted, rtol=1e-6)
    assert table["p_value"].isna().tolist() == [True, True, True, True, False]


def test_separation_has_one_finite_limit_and_a_flat_intercept():
    with pm.Model():
        a, b = pm.Flat("a"), pm.Flat("b")
        pm.Bernoulli("y", logit_p=a + b * np.array([-3, -2, -1, 1, 2, 3]), observed=[0, 0, 0, 1, 1, 1])
        fit = doubtful()
    np.testing.assert_allclose(fit.conf_int(method="profile"), [[-np.inf, np.inf], [0.5197, np.inf]], atol=5e-5)
    table = fit.derived([pt.exp(b), pt.sigmoid(b), -b], method="profile")[["lower", "upper"]]
    np.testing.assert_allclose(table, [[1.6815, np.inf], [0.62708, 1], [-np.inf, -0.5197]], atol=1e-4)
    assert fit.profile("b")["statistic"].is_monotonic_decreasing


def test_quasi_separation_leaves_the_other_limits_alone():
    with pm.Model():
        pm.Binomial("y", [8, 6], logit_p=pm.Flat("a") + pm.Flat("b") * np.array([0, 1]), observed=[3, 6])
        fit = doubtful()
    np.testing.assert_allclose(limits(fit, "b"), [1.1120, np.inf], atol=5e-5)
    expected = [crossing(lambda a: stats.binom.logpmf(3, 8, special.expit(a)), np.log(0.6), far) for far in (-9, 9)]
    np.testing.assert_allclose(limits(fit, "a"), expected, atol=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_limit_on_an_edge_is_that_edge(unit):
    with pm.Model():
        mu = pm.HalfFlat("mu")
        pm.Normal("y", mu, unit, observed=unit * np.array([-0.9, -0.1, 0.2, -0.4]))
        fit = doubtful()
    np.testing.assert_allclose(limits(fit, "mu"), [0, 0.7249 * unit], rtol=1e-4)
    narrow = np.sqrt(0.09 + stats.chi2.ppf(0.01, 1) / 4) - 0.3
    assert fit.conf_int(0.99, "profile").loc["mu", "upper"] == pytest.approx(narrow * unit, rel=1e-4)
    shifted = fit.derived(mu / unit - 3, method="profile")[["lower", "upper"]]
    np.testing.assert_allclose(shifted, [[-3, 0.7249 - 3]], atol=1e-4)
    np.testing.assert_allclose(fit.profile("mu", [-unit, 0, unit])["statistic"], [np.inf, 0, 6.4], atol=1e-6)


def test_a_sound_estimate_may_have_a_limit_on_an_edge():
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("mu"), 1, observed=[0.5])
        np.testing.assert_allclose(limits(mapfit.fit(), "mu"), [0, 0.5 + Z], rtol=1e-7)


def test_another_parameter_leaves_its_edge_along_the_profile():
    with pm.Model():
        a, b = pm.Flat("a"), pm.HalfFlat("b")
        pm.Normal("y", pt.stack([a, a + b]), 1, observed=[0.2, 0.0])
        fit = doubtful()
    # Above the estimate b stays at 0. Far enough below it, b takes up the second value.
    np.testing.assert_allclose(limits(fit, "a"), [0.2 - np.sqrt(Z**2 + 0.02), 0.1 + Z / np.sqrt(2)], atol=1e-6)


@pytest.mark.parametrize("y", [[2, 3, 3, 4, 3, 2, 4, 3], [0, 1, 1, 2, 3, 5, 2, 6]])
def test_a_dispersion_has_no_upper_limit_when_a_poisson_fits(y):
    with pm.Model():
        pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("alpha"), observed=y)
        fit = doubtful() if np.var(y) < np.mean(y) else mapfit.fit()
    table, mean = fit.conf_int(method="profile"), np.mean(y)
    alpha = table.loc["alpha", "lower"]
    assert fit.llf - stats.nbinom.logpmf(y, alpha, alpha / (alpha + mean)).sum() == pytest.approx(Z**2 / 2, abs=1e-5)
    assert table.loc["alpha", "upper"] == np.inf
    for mu in table.loc["mu"]:
        sizes = np.geomspace(0.1, 1e7, 4000)[:, None]
        best = stats.nbinom.logpmf(y, sizes, sizes / (sizes + mu)).sum(axis=1).max()
        assert fit.llf - best == pytest.approx(Z**2 / 2, abs=1e-4)


def test_only_what_is_identified_has_finite_limits():
    with pm.Model():
        a, b1, b2, x = pm.Flat("a"), pm.Flat("b1"), pm.Flat("b2"), np.array([0, 1])
        pm.Binomial("y", 8, logit_p=a + b1 * x + b2 * 2 * x, observed=[3, 6])
        fit = doubtful()
    with pm.Model():
        pm.Binomial("y", 8, logit_p=pm.Flat("a") + pm.Flat("b") * x, observed=[3, 6])
        regular = mapfit.fit()
    table = fit.derived({"sum": b1 + 2 * b2, "b1": b1, "a": a}, method="profile")
    np.testing.assert_allclose(table.loc["sum", ["estimate", "std_error"]], [1.6094, 1.0954], atol=5e-5)
    assert np.isnan(table.loc["b1", "std_error"])
    expected = [limits(regular, "b"), [-np.inf, np.inf], limits(regular, "a")]
    np.testing.assert_allclose(table[["lower", "upper"]], expected, atol=1e-5)


def test_the_end_of_a_uniform():
    with pm.Model():
        pm.Uniform("y", 0, pm.HalfFlat("theta"), observed=[0.8, 2.5, 3.1])
        np.testing.assert_allclose(limits(doubtful(), "theta"), [3.1, 3.1 * np.exp(Z**2 / 6)], rtol=1e-6)


def test_a_kinked_likelihood():
    y = np.array([0.3, 1.0, 1.4, 2.2, 5.0])
    with pm.Model():
        pm.Laplace("y", pm.Flat("mu"), pm.HalfFlat("b"), observed=y)
        table = doubtful().conf_int(method="profile")
    spread = np.abs(y - 1.4).mean()
    location = [crossing(lambda m: -5 * np.log(np.abs(y - m).mean()), 1.4, far) for far in (-9, 9)]
    scale = [crossing(lambda b: -5 * np.log(b) - 5 * spread / b, spread, far) for far in (0.01, 99)]
    np.testing.assert_allclose(table, [location, scale], rtol=1e-5)


def test_a_profile_that_meets_a_better_maximum_is_measured_from_it():
    with pm.Model() as model:
        pm.Cauchy("y", pm.Flat("m"), 1, observed=[-2.6, -2.4, 1.5, 2.5, 3.5])
    local = mapfit.Fit(estimate(target_of(problem_of(model)), np.array([-2.5]), SearchSettings(restarts=False)))
    assert local.params["m"] == pytest.approx(-2.1317, abs=5e-5)
    with pytest.warns(FitWarning, match=r"better maximum.*m = 2\.049"):
        np.testing.assert_allclose(limits(local, "m"), [0.0608, 3.5529], atol=5e-5)
    best = doubtful(model=model, initvals={"m": -2.5})
    np.testing.assert_allclose(limits(best, "m"), [0.0608, 3.5529], atol=5e-5)
    np.testing.assert_allclose(best.profile("m", [-2.4376, -1.7276])["statistic"], Z**2, atol=1e-3)


def test_an_unbounded_likelihood_has_no_limits():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2.0, 2.0])
        fit = doubtful()
    with pytest.warns(FitWarning, match="no maximum to measure"):
        assert fit.conf_int(method="profile").isna().all(axis=None)


@pytest.mark.parametrize("below", [4.0, 2.2, 1.0])
def test_a_ratio_has_fiellers_limits(below):
    with pm.Model():
        a, b = pm.Flat("a"), pm.Flat("b")
        pm.Normal("y", pt.stack([a, b]), 1, observed=[3.0, below])
        found = mapfit.fit().derived(a / b, method="profile")[["lower", "upper"]].to_numpy()[0]
    roots = np.sort(np.roots([below**2 - Z**2, -6 * below, 9 - Z**2]))
    np.testing.assert_allclose(found, roots if below > Z else [roots[1], np.inf], rtol=1e-6)


def test_a_simplex_is_profiled_like_a_binomial_and_fixed_parameters_have_no_limits():
    with pm.Model():
        p = pm.Dirichlet("p", np.ones(3))
        pm.Multinomial("y", 100, p, observed=[10, 20, 70])
        fit, restricted = mapfit.fit(), mapfit.fit(fixed={"p[0]": 0.1})

    def binomial(k, n):
        return [crossing(lambda q: stats.binom.logpmf(k, n, q), k / n, far) for far in (1e-6, 1 - 1e-6)]

    np.testing.assert_allclose(fit.conf_int(method="profile"), [binomial(k, 100) for k in (10, 20, 70)], rtol=1e-6)
    expected = 0.9 * np.array([[np.nan, np.nan], binomial(20, 90), binomial(70, 90)])
    np.testing.assert_allclose(restricted.conf_int(method="profile"), expected, rtol=1e-6)


def test_the_profile_of_a_normal_mean_is_the_closed_form():
    y = np.array([2, 4, 4, 5, 7, 8.0])
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit()
    curve = fit.profile("mu")
    np.testing.assert_allclose(curve["statistic"], 6 * np.log1p((curve["value"] - 5) ** 2 / y.var()), atol=1e-8)
    assert curve["loglike"].max() == pytest.approx(fit.llf)
    assert curve["statistic"].iloc[[0, -1]].min() > stats.chi2.ppf(0.99, 1)


def test_derived_vectors_keep_their_coords():
    with pm.Model(coords={"arm": ["a", "b"]}):
        eta = pm.Flat("eta", dims="arm")
        pm.Binomial("y", 20, pm.Deterministic("p", pt.sigmoid(eta), dims="arm"), observed=[14, 8])
        fit = mapfit.fit()
    table = fit.derived("p")
    assert list(table.index) == ["p[a]", "p[b]"]
    np.testing.assert_allclose(table["std_error"], np.sqrt([0.21 / 20, 0.24 / 20]), rtol=1e-6)
    assert list(fit.derived({"odds": pt.exp(eta), "one": "p[b]"}).index) == ["odds[a]", "odds[b]", "one"]
    np.testing.assert_allclose(fit.profile("p[b]", [0.5])["loglike"], fit.profile("eta[b]", [0.0])["loglike"])


def test_bad_requests_are_refused():
    with pm.Model():
        stranger = pm.Normal("stranger")
    with pm.Model():
        b = pm.Flat("b", shape=2)
        pm.Normal("y", b, pm.HalfFlat("sigma"), observed=[1.0, 2.0])
        fit = mapfit.fit(fixed={"sigma": 1})
    for call, words in [
        (lambda: fit.conf_int(method="profil"), "choices are"),
        (lambda: fit.conf_int(alpha=95), "between 0 and 1"),
        (lambda: fit.conf_int(params="c"), "Unknown name 'c'"),
        (lambda: fit.conf_int(n=10), "takes no n="),
        (lambda: fit.derived("b[2]"), "Unknown name"),
        (lambda: fit.derived(lambda b: b), "is a function"),
        (lambda: fit.derived(b[0] + stranger), "stranger"),
        (lambda: fit.profile("b"), "one quantity"),
        (lambda: fit.profile("sigma"), "fixed"),
        (lambda: fit.profile("b[0]", [0, np.nan]), "finite"),
    ]:
        with pytest.raises(ModelError, match=words):
            call()


@pytest.mark.parametrize("days", [1, 7, 30.44, 100, 365.25])
def test_a_ridge_along_which_the_formula_loses_its_digits(days):
    """As `tau` grows the hazard becomes a straight line, which these data allow. Each unit rounds in its own way."""
    _, lung = reference.load("lung_weibull")
    with pm.Model():
        first, last, tau = pm.HalfFlat("first"), pm.HalfFlat("last"), pm.HalfFlat("tau")

        def cumulative(t):
            return last * t - (first - last) * tau * pt.expm1(-t / tau)

        mapfit.Survival("months", cumulative, event=lung.event, observed=lung.time / days)
        curved = mapfit.fit()
    limits = curved.conf_int(method="profile")
    with pm.Model():
        first, rise = pm.HalfFlat("first"), pm.HalfFlat("rise")
        mapfit.Survival("months", lambda t: first * t + rise * t**2, event=lung.event, observed=lung.time / days)
        straight = mapfit.fit()
    # The limit lies on the ridge, so the straight line's profile is as far below the curve's maximum as the cut is.
    at_limit = straight.profile("first", [limits.loc["first", "upper"]])["loglike"].item()
    assert 2 * (curved.llf - at_limit) == pytest.approx(3.841458821, abs=1e-4)
    assert list(np.isinf(limits["upper"])) == [False, True, True]
    assert np.isfinite(limits["lower"]).all()


def test_a_profiles_warning_points_at_the_users_line():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), 1, observed=[0.3, 1.2, -0.4, 2.0])
        fit = mapfit.fit(cov_type="robust")
    with pytest.warns(mapfit.FitWarning, match="robust") as caught:
        fit.profile("mu")
    assert caught[0].filename == __file__


@pytest.mark.parametrize("seed", range(3))
def test_a_t_that_runs_to_the_normal_has_a_lower_limit_for_its_degrees_of_freedom(seed):
    y = np.random.default_rng(seed).uniform(size=40)
    with pm.Model():
        pm.StudentT("y", nu=pm.HalfFlat("nu"), mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), observed=y)
        fit = doubtful()
    lower, upper = limits(fit, "nu")
    at_the_limit = stats.t.logpdf(y, *stats.t.fit(y, fix_df=lower)).sum()
    assert 2 * (stats.norm.logpdf(y, y.mean(), y.std()).sum() - at_the_limit) == pytest.approx(Z**2, abs=1e-3)
    assert upper == np.inf
