"""Improper posteriors are found before sampling, and proper ones are left alone."""

import warnings

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit
from mapfit.posterior.propriety import propriety
from tests import reference_models
from tests.posterior.support import assert_follows, grid_cdf, sampled

COUNTS = [0, 1, 1, 2, 3, 5, 8, 12]


def improper(model, **keywords):
    with pytest.warns(mapfit.FitWarning) as caught:
        fit = mapfit.fit(model, mcmc=True, **keywords)
    finding = fit.diagnostics[-1]
    assert finding.kind == "improper_posterior"
    assert [str(warning.message) for warning in caught] == [finding.message for finding in fit.diagnostics]
    assert "posterior" not in fit.idata.children
    assert "improper" in repr(fit)
    return fit, finding


def separated(prior=pm.Flat):
    with pm.Model() as model:
        eta = prior("a") + prior("slope") * np.array([-3, -2, -1, 1, 2, 3])
        pm.Bernoulli("y", logit_p=eta, observed=[0, 0, 0, 1, 1, 1])
    return model


def test_separation():
    assert "slope" in improper(separated())[1].parameters


def test_separation_with_proper_priors_is_sampled_though_there_is_no_mle():
    with pytest.warns(mapfit.FitWarning, match="keeps rising"):
        fit = sampled(separated(pm.Normal), 300, priors=False)
    assert 0.5 < fit.idata.posterior["slope"].mean() < 2


def test_a_negative_binomials_alpha():
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("alpha"), observed=COUNTS)
    fit, finding = improper(model)
    assert finding.parameters == ("alpha",)
    assert "pm.Exponential('alpha'" in finding.message
    assert fit.converged
    assert fit.bse.equals(mapfit.fit(model).bse)


def test_the_suggested_prior_is_a_remedy():
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=np.exp(pm.Flat("b")), alpha=pm.Exponential("alpha", scale=5), observed=COUNTS)
    assert not sampled(model, 300).diagnostics


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_student_ts_nu(unit):
    y = np.random.default_rng(0).standard_t(4, 100) * unit
    with pm.Model() as model:
        pm.StudentT("y", mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), nu=pm.HalfFlat("nu"), observed=y)
    assert improper(model)[1].parameters == ("nu",)


def test_a_zero_inflation_that_can_vanish():
    y = [0] * 8 + [1, 2, 2, 3, 3, 4, 2, 1]
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("y", psi=pm.math.sigmoid(pm.Flat("g")), mu=pm.Gamma("mu", 2, 1), observed=y)
    assert improper(model)[1].parameters == ("g",)


def test_collinear_predictors_and_an_unused_parameter():
    x = np.arange(8.0)
    with pm.Model() as model:
        pm.HalfFlat("unused")
        mu = pm.Flat("a") + pm.Flat("b1") * x + pm.Flat("b2") * 2 * x
        pm.Normal("y", mu, 1, observed=np.sin(x) + x)
    assert improper(model)[1].parameters == ("unused", "b1", "b2")


def test_a_tail_that_falls_too_slowly():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[1.0, 2.0])
    finding = improper(model)[1]
    assert "sigma" in finding.parameters
    assert "falls too slowly" in finding.message


def test_too_few_groups_for_a_flat_scale():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", pm.Flat("mu"), pm.HalfFlat("tau"), shape=2), 1, observed=[-3.0, 3.0])
    assert improper(model)[1].parameters == ("tau",)


def test_a_level_that_no_chain_reaches_is_sampled_and_noted():
    y = np.random.default_rng(0).negative_binomial(1, 0.1, 100)
    with pm.Model() as model:
        pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("alpha"), observed=y)
    fit = sampled(model, 400)
    assert not fit.diagnostics
    assert any("improper far out along alpha" in note for note in fit.summary().notes)


@pytest.mark.parametrize(
    "name", ["longley_linear", "ucla_logit", "portpirie_gev", "lung_weibull_aft", "groundbeef_gamma"]
)
def test_no_false_alarm(name):
    *_, model, keywords = reference_models.build(name)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
        tails = propriety(mapfit.fit(model, **keywords)._estimate)
    assert (tails.finding, tails.remote) == (None, ())


ORDERED = pm.distributions.transforms.ordered


@pytest.mark.parametrize(("used", "free"), [(slice(1, 3), "m[0]"), (slice(0, 2), "m[2]")])
def test_an_end_of_an_ordered_vector_that_nothing_holds(used, free):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("m", shape=3, initval=[-1, 0, 1], transform=ORDERED)[used], 1, observed=[0, 2.0])
    assert {"m[0]", "m[2]"} & set(improper(model)[1].parameters) == {free}


def test_the_ordered_means_of_a_small_mixture():
    y = np.random.default_rng(0).normal(np.repeat([-1, 1.2], 10))
    with pm.Model() as model:
        means = pm.Flat("m", shape=2, initval=[-1, 1], transform=ORDERED)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), means, 1, observed=y)
    assert improper(model)[1].parameters == ("m[0]", "m[1]")


@pytest.mark.slow
def test_chains_that_drift_to_the_end_of_floating_point():
    with pm.Model() as model:  # the integral of (b - a)^-2 diverges, but only along both at once
        pm.Uniform("y", pm.Flat("a", initval=0), pm.Flat("b", initval=5), observed=[1, 2.0])
    assert improper(model, random_seed=1)[1].parameters == ("a", "b")


def one_over(x):
    pm.Potential("prior", -pm.math.log(x))
    return x


def effects_under_one_over_tau(y):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("u", pm.Flat("mu"), one_over(pm.HalfFlat("tau")), shape=len(y)), 1, observed=y)
    return model


def test_a_prior_of_one_over_a_variance_component():
    finding = improper(effects_under_one_over_tau(2.5 * np.linspace(-1.5, 1.5, 6)), penalties=["prior"])[1]
    assert finding.parameters == ("tau",)
    assert "at the edge" in finding.message


def test_the_same_prior_is_only_noted_where_the_data_rule_out_zero():
    fit = sampled(effects_under_one_over_tau(8 * np.linspace(-1.5, 1.5, 6)), 1500, penalties=["prior"])
    assert any("improper far out along tau" in note for note in fit.summary().notes)


@pytest.mark.parametrize("successes", [0, 10])
def test_haldanes_prior_with_one_outcome_unseen(successes):
    with pm.Model() as model:
        p = pm.Uniform("p", 0, 1)
        one_over(p * (1 - p))
        pm.Binomial("y", 10, p, observed=successes)
    assert improper(model, penalties=["prior"])[1].parameters == ("p",)


def test_data_that_are_fitted_exactly():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2.0, 2, 2, 2])
    assert improper(model)[1].parameters == ("sigma",)


def test_one_over_sigma_gives_students_t():
    y = np.array([2.0, 4, 4, 5, 7, 8])
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), one_over(pm.HalfFlat("sigma")), observed=y)
    assert_follows(sampled(model, penalties=["prior"]).idata.posterior["mu"], stats.t(5, 5, stats.sem(y)).cdf)


def test_a_spike_with_a_finite_integral_is_sampled_and_blamed_on_the_prior():
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        pm.Poisson("y", rate, observed=[0, 0, 0])
        one_over(rate**0.5)
    with pytest.warns(mapfit.FitWarning, match="The prior's density grows without limit"):
        fit = sampled(model, penalties=["prior"])
    assert_follows(fit.idata.posterior["rate"], stats.gamma(0.5, scale=1 / 3).cdf)


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_an_estimate_on_its_edge_in_any_units(unit):
    with pm.Model() as model:
        pm.Poisson("y", pm.HalfFlat("rate") / unit, observed=[0, 0, 0])
    with pytest.warns(mapfit.FitWarning, match="edge"):
        fit = sampled(model)
    assert_follows(fit.idata.posterior["rate"] / unit, stats.expon(scale=1 / 3).cdf)


@pytest.mark.slow
def test_separation_within_bounds_that_a_potential_sets():
    with pm.Model() as model:
        b = pm.Flat("b")
        pm.Potential("box", pm.math.switch(abs(b) < 50, 0, -np.inf))
        pm.Bernoulli("y", logit_p=b * np.array([-2, -1, 1, 2]), observed=[0, 0, 1, 1])
    with pytest.warns(mapfit.FitWarning):
        fit = sampled(model, 2000, penalties=["box"])
    assert fit.idata.posterior["b"].max() < 50
    assert fit.idata.posterior["b"].median() == pytest.approx(25.8, abs=4)


@pytest.mark.parametrize("successes", [0, 10])
def test_a_bounded_density_with_its_mode_on_an_edge(successes):
    with pm.Model() as model:
        p = pm.Uniform("p", 0, 1)
        pm.Binomial("y", 10, p, observed=successes)
        pm.Potential("pull", -(p**2))
    with pytest.warns(mapfit.FitWarning, match="edge"):
        fit = sampled(model, penalties=["pull"])
    grid = np.linspace(0, 1, 2001)
    assert_follows(fit.idata.posterior["p"], grid_cdf(grid, stats.binom.pmf(successes, 10, grid) * np.exp(-(grid**2))))


def test_a_vague_gamma_written_as_a_potential_is_proper():
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        pm.Poisson("y", rate, observed=[0, 0, 0])
        pm.Potential("prior", pm.logp(pm.Gamma.dist(0.001, 0.001), rate))
    with pytest.warns(mapfit.FitWarning, match="prior's density"):
        estimate = mapfit.fit(model, penalties=["prior"])._estimate
    with np.errstate(all="ignore"):
        assert propriety(estimate).finding is None
