"""Improper posteriors are found before sampling, and proper ones are left alone."""

import warnings

import numpy as np
import pymc as pm
import pytest

import mapfit
from mapfit.bayes.propriety import propriety
from tests import reference_models
from tests.bayes.support import sampled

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
