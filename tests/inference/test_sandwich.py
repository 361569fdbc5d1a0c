"""A sandwich that cannot measure some direction, and rows that may be paired."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import mapfit


def clustered(n_clusters, n_slopes=1):
    random = np.random.default_rng(0)
    g = np.repeat(np.arange(n_clusters), 20)
    data = pd.DataFrame(random.normal(size=(len(g), n_slopes))).add_prefix("x")
    noise = random.normal(size=n_clusters)[g] + random.normal(size=len(g))
    return data.assign(g=g, treated=1.0 * (g == 0), y=data.x0 + noise), " + ".join(data.columns)


def least_squares_errors(columns, data):
    design = np.column_stack(columns)
    inverse = np.linalg.pinv(design)
    influence = pd.DataFrame(inverse.T * (data.y - design @ inverse @ data.y).to_numpy()[:, None]).groupby(data.g).sum()
    return np.sqrt((influence**2).sum() * len(influence) / (len(influence) - 1)).to_numpy(copy=True)


@pytest.mark.parametrize(("n_clusters", "n_slopes"), [(30, 1), (5, 8)])
def test_only_what_rests_on_one_treated_cluster_loses_its_error(n_clusters, n_slopes):
    data, slopes = clustered(n_clusters, n_slopes)
    model = mapfit.regression(f"y ~ treated + {slopes}", data)
    with pytest.warns(mapfit.FitWarning, match="single cluster"):
        fit = mapfit.fit(model, cluster="g")
    assert fit.diagnostics[0].parameters == ("beta[treated]",)
    expected = least_squares_errors([np.ones(len(data)), data.treated, data.filter(like="x")], data)
    expected[1] = np.nan
    np.testing.assert_allclose(fit.bse.iloc[:-1], expected, rtol=1e-6)
    assert (fit.predict()["std_error"].isna() == (data.g == 0)).all()
    effects = mapfit.marginal_effects(fit, ["treated", "x0"])
    np.testing.assert_allclose(effects["std_error"], expected[1:3], rtol=1e-6)
    beta = model["beta"]
    assert fit.derived([beta[0] + beta[1], beta[0] + beta[2]])["std_error"].isna().tolist() == [True, False]
    for test in (fit.wald_test, fit.score_test):
        with pytest.raises(mapfit.ModelError, match="treated"):
            test({"beta[treated]": 0})
        assert np.isfinite(test({"beta[x0]": 1})["p_value"])


def test_fewer_clusters_than_parameters_is_no_alarm():
    data, slopes = clustered(5, 8)
    fit = mapfit.fit(mapfit.regression(f"y ~ {slopes}", data), cluster="g")
    expected = least_squares_errors([np.ones(len(data)), data.filter(like="x")], data)
    np.testing.assert_allclose(fit.bse.iloc[:-1], expected, rtol=1e-6)


def test_a_dummy_for_each_cluster_leaves_the_slope_its_error():
    data, _ = clustered(8)
    with pytest.warns(mapfit.FitWarning, match="single cluster"):
        fit = mapfit.fit(mapfit.regression("y ~ x0 + C(g)", data), cluster="g")
    assert list(fit.bse.dropna().index) == ["beta[x0]", "sigma"]
    expected = least_squares_errors([data.x0, np.eye(8)[data.g]], data)[0]
    assert fit.bse["beta[x0]"] == pytest.approx(expected)


@pytest.mark.parametrize("by_cluster", [True, False])
def test_a_prior_does_not_hide_a_single_unit(by_cluster):
    data, _ = clustered(30)
    alone = (data.treated if by_cluster else data.index == 0) * np.ones(len(data))
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * np.array(alone), 1, observed=data.y)
        with pytest.warns(mapfit.FitWarning, match="no variance for b:"):
            fit = mapfit.fit(**{"cluster": data.g} if by_cluster else {"cov_type": "robust"})
    assert fit.bse.isna().tolist() == [False, True]


def test_responses_of_one_length_need_dims_to_say_if_they_are_paired():
    before = np.random.default_rng(0).normal(size=40)
    after = before + 0.1 * np.random.default_rng(1).normal(size=40)

    def error(first, second):
        with pm.Model(coords={"unit": range(40), "other": range(40)}):
            level = pm.Flat("level")
            pm.Normal("before", level, 1, observed=before, dims=first)
            pm.Normal("after", level + pm.Flat("change"), 1, observed=after, dims=second)
            return mapfit.fit(cov_type="robust").bse["change"]

    with pytest.warns(mapfit.FitWarning, match="same first dim"):
        error(None, None)
    assert error("unit", "unit") == pytest.approx((after - before).std() / np.sqrt(40))
    assert error("unit", "other") == pytest.approx(np.sqrt((after.var() + before.var()) / 40))
