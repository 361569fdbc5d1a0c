"""Robust and clustered errors, and the likelihood by row."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import stats

import mapfit
from mapfit import FitWarning, ModelError


def poisson(X, y, **keywords):
    with pm.Model():
        pm.Poisson("y", pt.exp(X @ pm.Flat("b", shape=X.shape[1])), observed=y)
        return mapfit.fit(**keywords)


def counts(n):
    random = np.random.default_rng(1)
    X = np.column_stack([np.ones(n), random.normal(size=n)])
    return X, random.negative_binomial(2, 2 / (2 + np.exp(X @ [1, 0.4]))), random.integers(12, size=n)


def test_a_missing_response_is_left_out_of_its_cluster():
    with pm.Model():
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=np.array([1, 2, np.nan, 4, 6, 7]))
        fit = mapfit.fit(cluster=list("aabbcc"))
    assert (fit.nobs, fit.params["mu"], fit.bse["mu"]) == pytest.approx((5, 4, 1.7321), abs=5e-5)
    assert list(fit.llf_obs.index) == list(fit.score_obs.index) == [0, 1, 3, 4, 5]


def test_weights_are_not_squared():
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("mu"), observed=[0, 1, 2, 5])
        fit = mapfit.fit(weights=[4, 3, 2, 1], cov_type="robust")
    assert (fit.params["mu"], fit.bse["mu"]) == pytest.approx((1.2, 0.46476), abs=5e-6)


def test_two_potentials_share_their_rows():
    with pm.Model():
        rate = pm.HalfFlat("rate")
        pm.Potential("events", np.array([1, 1, 1, 0]) * pt.log(rate))
        pm.Potential("exposure", -rate * np.array([2, 3, 5, 10]))
        fit = mapfit.fit(cov_type="robust")
    assert (fit.nobs, fit.params["rate"], fit.bse["rate"]) == pytest.approx((4, 0.15, 0.088105), abs=5e-7)


@pytest.mark.parametrize("n", [60, 40_000])
def test_errors_and_scores_match_statsmodels(n):
    X, y, groups = counts(n)
    peer = sm.Poisson(y, X)
    fit, robust = poisson(X, y, cov_type="robust"), peer.fit(cov_type="HC0", disp=False, tol=1e-12)
    np.testing.assert_allclose(fit.cov_params(), robust.cov_params(), rtol=1e-6)
    np.testing.assert_allclose(fit.llf_obs, peer.loglikeobs(robust.params), rtol=1e-6)
    np.testing.assert_allclose(fit.score_obs, peer.score_obs(robust.params), atol=1e-5)
    clustered = peer.fit(cov_type="cluster", cov_kwds={"groups": groups, "use_correction": False}, disp=False)
    np.testing.assert_allclose(poisson(X, y, cluster=groups).cov_params(), clustered.cov_params() * 12 / 11, rtol=1e-6)


def test_a_sandwich_has_eight_digits_wherever_the_last_step_fell():
    for seed in range(20):
        random = np.random.default_rng(seed)
        X = sm.add_constant(random.normal(size=60))
        y = random.poisson(np.exp(X @ [0.5, 0.4]))
        expected = sm.Poisson(y, X).fit(cov_type="HC0", disp=False, tol=1e-13).bse
        np.testing.assert_allclose(poisson(X, y, cov_type="robust").bse, expected, rtol=1e-8)


@pytest.mark.parametrize("clustered", [False, True])
def test_a_weight_of_two_is_that_row_twice(clustered):
    X, y, groups = counts(50)
    weights = np.where(groups == 3, 0, np.arange(50) % 3)
    rows = np.repeat(np.arange(50), weights)
    one = poisson(X, y, weights=weights, **({"cluster": groups} if clustered else {"cov_type": "robust"}))
    other = poisson(X[rows], y[rows], **({"cluster": groups[rows]} if clustered else {"cov_type": "robust"}))
    np.testing.assert_allclose(one.cov_params(), other.cov_params(), rtol=1e-6)
    np.testing.assert_allclose(one.llf_obs, np.bincount(rows, other.llf_obs, 50), rtol=1e-6)


def test_the_columns_of_a_matrix_response_are_one_row():
    y = np.random.default_rng(2).normal(size=(30, 3))
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), 1, observed=y)
        fit = mapfit.fit(cov_type="robust")
    assert fit.bse["mu"] == pytest.approx(y.mean(axis=1).std() / np.sqrt(30))


def test_the_scores_of_a_simplex_are_in_its_free_parameters():
    with pm.Model():
        pm.Categorical("y", pm.Dirichlet("p", np.ones(3)), observed=[0, 1, 1, 2, 2])
        fit = mapfit.fit()
    expected = pd.DataFrame([[5, 0], [0, 2.5], [0, 2.5], [-2.5, -2.5], [-2.5, -2.5]], columns=["p[0]", "p[1]"])
    pd.testing.assert_frame_equal(fit.score_obs, expected, check_names=False, check_index_type=False, atol=1e-6)


def test_loglike_is_the_likelihood_anywhere():
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 1), pm.HalfFlat("sigma"), observed=[1.0, 2.0, 4.0])
        fit = mapfit.fit()
    assert (
        fit.loglike({"mu": 1, "sigma": 2})
        == fit.loglike([1, 2])
        == pytest.approx(stats.norm.logpdf([1, 2, 4], 1, 2).sum())
    )
    assert fit.loglike(fit.params) == fit.loglike(fit.point) == pytest.approx(fit.llf)
    assert fit.loglike({"sigma": -1}) == -np.inf


def test_profiles_and_ratio_tests_say_that_they_trust_the_model():
    fit = poisson(*counts(60)[:2], cov_type="robust")
    for call in (lambda: fit.conf_int(method="profile"), lambda: fit.lr_test({"b[1]": 0})):
        with pytest.warns(FitWarning, match="trusts the model"):
            call()


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"cluster": [1, 2]}, "4 rows, but it has 2"),
        ({"cluster": ["a"] * 4}, "'a' in every row"),
        ({"cluster": ["a", "b", None, "a"]}, "missing in row 2"),
        ({"cluster": [1, 2, np.nan, 1]}, "missing in row 2"),
        ({"cluster": "firm"}, "names a column"),
        ({"cov_type": "cluster"}, "needs cluster="),
        ({"cov_type": "robust", "cluster": [1, 1, 2, 2]}, "cannot go with"),
        ({"cov_type": "HC3"}, "choices are"),
    ],
)
def test_bad_arguments(keywords, words):
    with pytest.raises(ModelError, match=words):
        poisson(*counts(4)[:2], **keywords)


def test_a_summed_potential_has_no_rows():
    with pm.Model():
        pm.Potential("y", -((pm.Flat("mu") - np.arange(3)) ** 2).sum())
        for call in (lambda: mapfit.fit(cov_type="robust"), lambda: mapfit.fit().llf_obs, mapfit.fit().bootstrap):
            with pytest.raises(ModelError, match="one term a row"):
                call()


def test_a_mean_that_rests_on_one_cluster_has_no_clustered_error():
    group = np.arange(40) % 4
    with pm.Model():
        means = pm.Flat("mean", shape=4)[pm.Data("group", group)]
        pm.Normal("y", means, pm.HalfFlat("sigma"), observed=np.random.default_rng(0).normal(size=40))
        with pytest.warns(mapfit.FitWarning, match="single cluster"):
            fit = mapfit.fit(cluster=group)
    assert list(fit.bse.isna()) == [True, True, True, True, False]
    with pytest.raises(mapfit.ModelError, match="too few"):
        fit.score_test({"mean": 0})
    with pytest.raises(mapfit.ModelError, match=r"'group'.* -1 in row 1"):
        fit.predict({"group": [0, -1]})
