"""The numbers of `compare` against closed forms, and its reasons against cases built to have one."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats

import mapfit
from tests.posterior.support import binomial, regression, sampled, schools


def said(table):
    return " ".join(repr(table).split())


@pytest.mark.parametrize("priors", [True, False])
def test_every_row_for_a_beta_binomial(priors):
    table = sampled(binomial(14, 20, (2, 10)), priors=priors).compare(derived="odds", alpha=0.1)
    assert list(table.columns) == ["estimate", "std_error", "lower", "upper"]
    assert list(table.loc["odds"].index) == ["wald", "profile", "map", "posterior"]
    z, error, posterior = stats.norm.ppf(0.95), np.sqrt(0.21 / 20), stats.beta(16, 16)

    def excess(p):
        return 2 * (stats.binom.logpmf(14, 20, 0.7) - stats.binom.logpmf(14, 20, p)) - z**2

    limits = np.array([optimize.brentq(excess, 0.1, 0.7), optimize.brentq(excess, 0.7, 0.99)])
    np.testing.assert_allclose(table.loc["p", "wald"], [0.7, error, 0.7 - z * error, 0.7 + z * error], 1e-6)
    np.testing.assert_allclose(table.loc["p", "profile"], [0.7, error, *limits], 1e-6)
    np.testing.assert_allclose(table.loc["odds", "profile"][2:], limits / (1 - limits), 1e-6)
    np.testing.assert_allclose(table.loc["p", "map"][:2], [0.5, np.sqrt(0.25 / 30)], 1e-6)
    np.testing.assert_allclose(table.loc["p", "posterior"], [0.5, posterior.std(), *posterior.interval(0.9)], atol=0.02)
    assert "90% limits" in said(table)
    assert "For p and odds the posterior and Wald limits differ" in said(table)
    assert "the prior moves" in said(table)


def test_reasons():
    assert "a boundary is near" in said(sampled(binomial(19, 20)).compare())
    with pm.Model() as model:
        pm.Poisson("y", pm.HalfFlat("rate"), observed=[3, 5])
    assert "skewed" in said(sampled(model).compare())
    assert "wider" in said(sampled(regression(rows=8)[0]).compare(params="beta"))
    table = sampled(binomial(5000, 10_000)).compare()
    assert "differ" not in said(table)
    assert "agree to within Monte Carlo error" in said(table)


def test_it_is_a_data_frame_that_escapes_labels():
    table = mapfit.fit(regression(terms=("<b>", "$x$"))[0], progressbar=False).compare()
    assert "beta[&lt;b&gt;]" in table._repr_html_()
    assert type(table.xs("posterior", level="method")) is pd.DataFrame
    assert repr(pickle.loads(pickle.dumps(table))) == repr(table)


def test_an_improper_posterior_leaves_the_likelihoods_rows():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[1.0, 2.0])
    with pytest.warns(mapfit.FitWarning, match="improper"):
        fit = mapfit.fit(model, mcmc=True)
    assert list(fit.compare().loc["mu"].index) == ["wald", "profile"]
    assert "improper" in said(fit.compare())
    with pytest.raises(mapfit.ModelError, match="improper"):
        fit.derived("mu", method="posterior")


def test_derived_summarises_the_draws():
    model, *_ = regression()
    fit = sampled(model, 300)
    table = fit.derived({"ratio": model["beta"][1] / model["sigma"]}, alpha=0.2, method="posterior")
    draws = (fit.idata.posterior["beta"][..., 1] / fit.idata.posterior["sigma"]).values
    expected = [draws.mean(), draws.std(ddof=1), np.nan, np.nan, *np.quantile(draws, [0.1, 0.9])]
    np.testing.assert_allclose(table.loc["ratio"], expected)


def test_random_effects_are_compared_through_the_marginal_likelihood():
    y = np.array([-12.0, 3, 8, 21, 30, -5])
    fit = sampled(schools(y=y, errors=np.full(6, 5.0)), 400)
    table = fit.compare(derived="theta")
    assert table.loc[("tau", "wald"), "estimate"] == pytest.approx(np.sqrt(y.var() - 25))
    assert table.loc[("theta[0]", "posterior"), "estimate"] == pytest.approx(
        fit.idata.posterior["theta"][..., 0].mean()
    )
    assert np.isnan(table.loc[("theta[0]", "profile"), "lower"])


def test_a_function_of_a_parameter_on_its_edge_has_no_wald_limits():
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        pm.Poisson("y", rate, observed=[0, 0, 0])
    with pytest.warns(mapfit.FitWarning, match="edge"):
        table = sampled(model).compare({"none": pm.math.exp(-rate), "square": 1 + rate**2})
    assert table.xs("wald", level="method")["std_error"].isna().all()
    assert "For rate, none and square there are no Wald limits" in table.remarks[0]
    assert "on a boundary" in table.remarks[0]
    assert "differ" not in said(table)


def test_a_shift_that_skew_cancels_at_one_limit():
    random = np.random.default_rng(0)
    X, y = np.column_stack([np.ones(80), random.normal(size=(80, 18))]), random.negative_binomial(2, 0.3, 80)
    with pm.Model() as model:
        mu = pm.math.exp(X @ pm.Flat("b", shape=19))
        pm.NegativeBinomial("y", mu=mu, alpha=pm.Exponential("alpha", scale=1000), observed=y)
    assert "averages over the other parameters, where" in sampled(model, 500).compare(params="alpha").remarks[0]
