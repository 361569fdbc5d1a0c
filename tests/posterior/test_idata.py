"""`Fit.idata` works where PyMC's own result would."""

import pickle

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from matplotlib import pyplot
from scipy import stats

import mapfit
from tests.posterior.support import binomial, regression

pyplot.switch_backend("agg")
QUICK = {"mcmc": {"draws": 300, "log_likelihood": True}, "random_seed": 1, "progressbar": False}


@pytest.fixture(scope="module")
def case():
    model, X, y = regression()
    return mapfit.fit(model, **QUICK), model, X, y


def test_groups_coords_and_deterministics(case):
    fit, _, X, y = case
    idata = fit.idata
    assert idata.posterior["beta"].dims == ("chain", "draw", "term")
    np.testing.assert_allclose(idata.posterior["mu"], idata.posterior["beta"].values @ X.T)
    np.testing.assert_array_equal(idata.observed_data["y"], y)
    np.testing.assert_array_equal(idata.constant_data["X"], X)
    np.testing.assert_array_equal(idata["fit"]["covariance"], fit.cov_params())
    expected = stats.norm.logpdf(y, idata.posterior["mu"], idata.posterior["sigma"].values[..., None])
    np.testing.assert_allclose(idata.log_likelihood["y"], expected)


def test_arviz_reads_it(case):
    fit, idata = case[0], case[0].idata
    summary = az.summary(idata, var_names=["beta", "sigma"], round_to="none")
    assert list(summary.index) == list(fit.params.index)
    tails = az.ess(idata, var_names=["beta", "sigma"], method="tail", prob=0.05).to_dataset().to_dataarray()
    assert f"{min(summary['ess_bulk'].min(), float(tails.min())):,.0f}" in fit.summary().notes[-1]
    assert 2 < az.loo(idata).p < 4
    assert az.plot_trace(idata, var_names="sigma", backend="matplotlib").viz["figure"].item().axes[0].lines
    assert (az.bfmi(idata)["energy"] > 0.5).all()
    pyplot.close("all")


def test_posterior_predictive(case):
    fit, model, _, y = case
    drawn = pm.sample_posterior_predictive(fit.idata, model=model, random_seed=1, progressbar=False)
    assert abs(drawn.posterior_predictive["y"].mean() - y.mean()) < 0.05


def test_netcdf_and_pickle_round_trips(case, tmp_path):
    fit = case[0]
    fit.idata.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "fit.nc"), fit.idata)
    xr.testing.assert_equal(pickle.loads(pickle.dumps(fit)).idata, fit.idata)


def test_changing_the_result_does_not_change_the_fit(case):
    fit, idata = case[0], case[0].idata
    before = str(fit.summary())
    idata.posterior["sigma"].values[:] = 0
    idata.sample_stats["diverging"].values[:] = True
    assert (fit.idata.posterior["sigma"] > 0).all()
    assert not fit.idata.sample_stats["diverging"].any()
    assert str(fit.summary()) == before


def test_the_log_likelihood_repeats_weighted_rows_and_skips_missing_ones():
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", pm.Flat("mu"), 1, observed=np.array([1.0, np.nan, 3, 4]))
    idata = mapfit.fit(model, weights=[2, 1, 0, 1], **QUICK).idata
    assert list(idata.posterior.data_vars) == ["mu"]
    expected = stats.norm.logpdf([1, 1, 4], idata.posterior["mu"].values[..., None])
    np.testing.assert_allclose(idata.log_likelihood["y"], expected)
    with pytest.raises(mapfit.ModelError, match="whole numbers"):
        mapfit.fit(model, weights=[0.5, 1, 1, 1], cov_type="observed", **QUICK)


def test_potentials_are_added_row_by_row():
    times, event = np.array([2.0, 3, 5, 10]), np.array([1, 1, 1, 0])
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        pm.Deterministic("high", rate > 0.2)
        pm.Potential("events", event * pm.math.log(rate))
        pm.Potential("exposure", -rate * times)
    idata = mapfit.fit(model, **QUICK).idata
    rate = idata.posterior["rate"].values[..., None]
    np.testing.assert_allclose(idata.log_likelihood["events+exposure"], event * np.log(rate) - rate * times)
    np.testing.assert_array_equal(idata.posterior["high"], rate[..., 0] > 0.2, strict=True)


def test_a_short_run_is_in_the_verdict():
    summary = mapfit.fit(binomial(), mcmc={"draws": 100}, random_seed=1).summary()
    assert "low ESS" in summary.verdict
    assert "Take more draws" in summary.concerns[-1]


def test_divergences_and_disagreeing_chains_are_in_the_verdict_and_warned_of():
    with pm.Model() as model:
        pm.Poisson("y", pm.HalfFlat("rate"), observed=[1])
    with pytest.warns(mapfit.FitWarning) as caught:
        fit = mapfit.fit(model, mcmc={"draws": 100, "target_accept": 0.02}, random_seed=1)
    assert "divergences" in fit.summary().verdict
    assert "R-hat" in fit.summary().verdict
    assert f"{int(fit.idata.sample_stats['diverging'].sum())} of 400 draws diverged" in str(caught[0].message)


def test_each_response_keeps_its_own_log_likelihood_when_one_has_a_gap():
    x, y = np.array([0.3, np.nan, -1, 2, 0.5]), np.array([1.0, 0, -2, 3, 1])
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", pm.Normal("b") * pm.Normal("x", 0, 1, observed=x), 1, observed=y)
    idata = mapfit.fit(model, mcmc={"draws": 300, "log_likelihood": True}, random_seed=1, progressbar=False).idata
    group = idata.log_likelihood
    assert group["x_row"].values.tolist() == [0, 2, 3, 4]
    expected = stats.norm.logpdf(y, idata.posterior["b"].values[..., None] * idata.posterior["x"].values)
    np.testing.assert_allclose(group["y"], expected)
