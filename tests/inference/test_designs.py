"""Sampling weights, strata, two-way clusters and Newey-West errors."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
from statsmodels.stats.sandwich_covariance import cov_cluster

import mapfit
from mapfit import FitWarning, ModelError, regression
from tests import reference


def frame(seed=0, n=240):
    random = np.random.default_rng(seed)
    data = pd.DataFrame({"x": random.normal(size=n), "w": random.uniform(1, 40, n), "s": np.arange(n) % 3})
    data["psu"], data["year"] = random.integers(8, size=n), random.integers(12, size=n)
    return data.assign(y=random.poisson(np.exp(0.5 + 0.3 * data.x + random.normal(0, 0.4, 8)[data.psu])))


def poisson(data, formula="y ~ x", **keywords):
    return mapfit.fit(regression(formula, data, "poisson"), progressbar=False, **keywords)


def by_hand(data):
    with pm.Model() as model:
        x = pm.Data("x", data.x.to_numpy())
        pm.Poisson("y", pm.math.exp(pm.Flat("a") + pm.Flat("b") * x), observed=data.y.to_numpy())
    return model


@pytest.mark.parametrize("name", ["api_weights", "api_strata", "huron_newey_west", "petersen_two_way"])
def test_against_r_and_after_refit_and_load(name):
    case, data = reference.load(name, "analyses.json")
    fit = mapfit.fit(regression(case["formula"], data, case["family"]), **case["fit"])
    for one in (fit, fit.refit(data), fit.refit({}), mapfit.load(fit.idata), pickle.loads(pickle.dumps(fit))):
        np.testing.assert_allclose(one.params[list(case["params"])], list(case["params"].values()), rtol=3e-4)
        np.testing.assert_allclose(one.bse[list(case["se"])], list(case["se"].values()), rtol=3e-4)
        assert repr(one) == repr(fit)
    assert "likelihood ratio" not in repr(fit)


def test_fractions_are_ambiguous_and_each_choice_works():
    data = frame()
    for keywords in ({}, {"cov_type": "robust"}, {"cluster": "psu"}):
        with pytest.raises(ModelError, match=r"sampling_weights=.*variance.*cov_type='observed'"):
            poisson(data, weights="w", **keywords)
    fit = poisson(data, weights="w", cov_type="observed")
    peer = sm.GLM(data.y, sm.add_constant(data.x), sm.families.Poisson(), freq_weights=data.w).fit(tol=1e-12)
    np.testing.assert_allclose(fit.refit(data).bse, peer.bse, rtol=1e-6)
    assert "Weights: frequencies in 'w'" in repr(fit)
    with pytest.raises(ModelError, match="ambiguous"):
        poisson(data).refit(data, weights="w")


def test_a_subpopulation_of_clusters_in_strata_against_the_formula():
    data = frame()
    data.loc[(data.psu == 7) | (data.x > 1), "w"] = 0
    data.loc[(data.psu == 2) & (data.s == 1), "x"] = np.nan
    fit = poisson(data, sampling_weights="w", strata="s", cluster="psu")
    X, w = sm.add_constant(data.x.fillna(0)).to_numpy(), (data.w * data.x.notna()).to_numpy()
    mean = np.exp(X @ fit.params.to_numpy())
    totals = pd.DataFrame(X * (w * (data.y.to_numpy() - mean))[:, None]).groupby([data.s, data.psu]).sum()
    meat = sum(len(part) * np.cov(part.T) for _, part in totals.groupby(level=0))
    bread = np.linalg.inv(X.T @ (X * (w * mean)[:, None]))
    np.testing.assert_allclose(fit.cov_params(), bread @ meat @ bread, rtol=1e-6)
    assert fit.nobs == np.count_nonzero(w)
    assert "from 24 clusters in 3 strata" in repr(fit)
    plain = mapfit.fit(by_hand(data.fillna(0)), sampling_weights=w * 1e9, strata=data.s, cluster=data.psu)
    np.testing.assert_allclose([plain.bse, plain.refit({}).bse], [fit.bse, fit.bse], rtol=1e-6)
    np.testing.assert_allclose(fit.bootstrap(600, random_seed=1).std(), fit.bse, rtol=0.15)


def test_sampling_weights_leave_no_likelihood():
    fit = poisson(frame(), sampling_weights="w")
    assert fit.statistics[["aic", "bic", "llr_pvalue"]].isna().all()
    assert "sampling weights in 'w'" in repr(fit)
    assert "AIC" not in repr(fit)
    for call in (lambda: fit.lr_test({"beta[x]": 0}), lambda: fit.conf_int(method="profile"), fit.sample):
        with pytest.raises(ModelError, match="needs a likelihood"):
            call()
    near = {"beta[x]": fit.params["beta[x]"] + 0.1 * fit.bse["beta[x]"]}
    assert fit.score_test(near)["statistic"] == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"strata": ["a"] + ["b"] * 239}, "stratum 'a' has one row"),
        ({"strata": "psu", "cluster": "psu"}, "has one cluster"),
        ({"sampling_weights": "w", "weights": "s"}, "cannot go together"),
        ({"sampling_weights": "w", "cov_type": "observed"}, "cannot go with sampling_weights"),
        ({"sampling_weights": "x"}, "from 0 up"),
        ({"sampling_weights": "w", "cluster": ["psu", "year"]}, "one cluster="),
        ({"cluster": ["psu", "year", "s"]}, "it has 3"),
        ({"cluster": "psu", "lags": 2}, "lags= cannot go with cluster="),
        ({"lags": 240}, "from 0 to 239"),
        ({"lags": 2, "weights": "s"}, "frequencies"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(ModelError, match=message):
        poisson(frame(), **keywords)


def test_newey_west_against_statsmodels_and_across_gaps():
    data = frame()
    for lags in (0, 1, 30):
        peer = sm.Poisson(data.y, sm.add_constant(data.x)).fit(disp=False, cov_type="HAC", cov_kwds={"maxlags": lags})
        np.testing.assert_allclose(poisson(data, lags=lags).bse, peer.bse, rtol=1e-6)
    assert "Newey-West, to lag 4" in repr(poisson(data, cov_type="hac"))
    data["y"] = data.y.where(data.index % 2 == 0)
    np.testing.assert_allclose(poisson(data, lags=1).bse, poisson(data, cov_type="robust").bse)


def two_way(data, X):
    peer = sm.Poisson(data.y, X).fit(disp=False, tol=1e-12)
    ways = [pd.factorize(x)[0] for x in (data.psu, data.year, data.psu * 100 + data.year)]
    a, b, both = (cov_cluster(peer, x, use_correction=False) * (x.max() + 1) / x.max() for x in ways)
    return a + b - both


def test_two_way_clusters_are_right_or_said_not_to_be_positive():
    outcomes = set()
    for seed in range(12):
        data = frame(seed)
        data["psu"], data["year"] = data.index % 5, data.year % 4
        expected = two_way(data, sm.add_constant(data.x))
        is_positive = np.linalg.eigvalsh(expected)[0] > 0
        outcomes.add(is_positive)
        if is_positive:
            for cluster in (data[["psu", "year"]], data[["psu", "year"]].to_numpy(), [data.psu, list(data.year)]):
                np.testing.assert_allclose(mapfit.fit(by_hand(data), cluster=cluster).cov_params(), expected, 1e-6)
        else:
            with pytest.warns(FitWarning, match="not positive"):
                fit = poisson(data, cluster=["psu", "year"])
            assert list(fit.bse.isna()) == list(expected.diagonal() < 0)
    assert outcomes == {True, False}


def test_dummies_for_one_way_leave_the_slope_its_error():
    data = frame(1)
    expected = two_way(data, pd.concat([data.x, pd.get_dummies(data.year, dtype=float)], axis=1))[0, 0]
    with pytest.warns(FitWarning, match="no variance"):
        fit = poisson(data, "y ~ x + C(year)", cluster=["psu", "year"])
    assert fit.bse.dropna().to_dict() == pytest.approx({"beta[x]": np.sqrt(expected)})
