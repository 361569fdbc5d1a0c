"""The statistics of a formula against statsmodels."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

import mapfit
from tests.formula.support import simulated
from tests.reference import load

DATA = simulated()


def fitted(formula, family="normal", data=DATA, fit=None, **arguments):
    return mapfit.fit(mapfit.regression(formula, data, family, **arguments), **(fit or {}))


def assert_like(fit, peer, *names, rtol=1e-6):
    np.testing.assert_allclose(fit.statistics[list(names)], [getattr(peer, name) for name in names], rtol=rtol)


def test_admissions():
    data = load("ucla_logit")[1]
    fit = fitted("admit ~ gre + gpa", "bernoulli", data)
    assert fit.params.round(4).to_dict() == {"beta[Intercept]": -4.9494, "beta[gre]": 0.0027, "beta[gpa]": 0.7547}
    assert fit.statistics[["llf", "llnull"]].round(2).tolist() == [-240.17, -249.99]
    logit = smf.logit("admit ~ gre + gpa", data).fit(disp=0)
    assert_like(fit, logit, "llr_pvalue", "prsquared", "df_model", "df_resid", "aic", "bic")
    assert_like(
        fit, smf.glm("admit ~ gre + gpa", data, family=sm.families.Binomial()).fit(), "deviance", "pearson_chi2"
    )


@pytest.mark.parametrize("formula", ["real ~ x + group", "real ~ 0 + x + group", "real ~ 0 + x"])
def test_least_squares(formula):
    fit, peer = fitted(formula), smf.ols(formula, DATA).fit()
    assert_like(fit, peer, "llf", "rsquared", "df_model")
    assert fit.statistics["deviance"] == pytest.approx(peer.ssr)
    assert "prsquared" not in fit.statistics


def test_the_null_model_keeps_the_exposure_and_the_weights():
    fit = fitted("count ~ x + group", "poisson", exposure="n", fit={"weights": "rating"})
    repeated = DATA.loc[DATA.index.repeat(DATA.rating)].reset_index()
    peer = smf.glm("count ~ x + group", repeated, family=sm.families.Poisson(), exposure=repeated.n).fit()
    assert_like(fit, peer, "llf", "llnull", "deviance", "pearson_chi2", "df_resid")


def test_deviance_of_the_other_families():
    matrix = sm.add_constant(DATA.x)
    peer = sm.GLM(np.column_stack([DATA.successes, DATA.n - DATA.successes]), matrix, sm.families.Binomial()).fit()
    assert_like(fitted("successes ~ x", "binomial", trials="n"), peer, "llf", "llnull", "deviance", "pearson_chi2")
    peer = sm.GLM(DATA.positive, matrix, sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-12)
    assert_like(fitted("positive ~ x", "gamma"), peer, "deviance", "pearson_chi2")
    fit = fitted("count ~ x", "negativebinomial")
    peer = sm.GLM(DATA["count"], matrix, sm.families.NegativeBinomial(alpha=1 / fit.params["alpha"])).fit(tol=1e-12)
    assert_like(fit, peer, "llf", "deviance", "pearson_chi2")


def test_levels():
    fit, peer = fitted("rating ~ x + z", "categorical"), smf.mnlogit("rating ~ x + z", DATA).fit(disp=0)
    assert_like(fit, peer, "llf", "llnull", "df_model", "prsquared")
    np.testing.assert_allclose(fit.bse, peer.bse.to_numpy().ravel(), rtol=1e-6)
    assert fit.params.index[1] == "beta[Intercept, 2]"
    peer = OrderedModel(DATA.rating, DATA[["x", "z"]], distr="probit").fit(method="bfgs", disp=0)
    assert_like(fitted("rating ~ x + z", "ordered", link="probit"), peer, "llf", "llnull")


def test_a_hurdle_is_a_logit_and_a_truncated_count():
    fit = fitted("some_count ~ x", "hurdlenegativebinomial", psi="~ z")
    logit = sm.Logit(DATA.some_count > 0, sm.add_constant(DATA.z)).fit(disp=0)
    positive = DATA[DATA.some_count > 0]
    count = sm.TruncatedLFNegativeBinomialP(positive.some_count, sm.add_constant(positive.x))
    assert fit.llf == pytest.approx(logit.llf + count.fit(disp=0, maxiter=200).llf, rel=1e-8)
    np.testing.assert_allclose(fit.bse.filter(like="psi"), logit.bse, rtol=1e-6)
    assert fit.statistics["df_model"] == 2


def test_the_summary_names_the_event_and_counts_the_incomplete_rows():
    data = DATA.assign(binary=np.where(DATA.binary, "yes", "no"), x=DATA.x.mask(DATA.index < 3))
    fit = pickle.loads(pickle.dumps(fitted("binary ~ x", "bernoulli", data)))
    assert fit.nobs == 297
    assert "The event is binary = 'yes'" in repr(fit)
    assert "3 of 300 rows were left out" in repr(fit)


def test_weights_and_clusters_follow_the_complete_rows():
    data = DATA.assign(x=DATA.x.mask(DATA.index % 7 == 0))
    named = fitted("count ~ x", "poisson", data, {"weights": "n", "cluster": "group"})
    by_value = fitted("count ~ x", "poisson", data, {"weights": data.n.to_numpy(), "cluster": data.group})
    complete = data.dropna()
    repeated = complete.loc[complete.index.repeat(complete.n)]
    clean = fitted("count ~ x", "poisson", repeated, {"cluster": repeated.group.to_numpy()})
    np.testing.assert_allclose([named.bse, by_value.bse], [clean.bse, clean.bse], rtol=1e-6)


def test_a_null_model_that_cannot_produce_the_data_has_no_likelihood():
    fit = fitted("count ~ 0 + n", "poisson", link="identity")
    assert fit.params.item() == pytest.approx(DATA["count"].sum() / DATA.n.sum())
    assert fit.statistics[["llnull", "llr_pvalue"]].isna().all()
