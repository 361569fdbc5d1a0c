"""Results that are stored and opened again, by mapfit and by PyMC."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from pandas.testing import assert_frame_equal, assert_series_equal

import mapfit
from tests import reference

GROUP = np.arange(60) % 6
RANDOM = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RANDOM.normal(size=60), "g": GROUP, "y": RANDOM.normal(size=60) + GROUP})
MCMC = {"mcmc": {"draws": 100, "chains": 2}, "random_seed": 1}


def clustered():
    return mapfit.fit(mapfit.regression("y ~ x", DATA), cluster="g", fixed={"sigma": 2})


def with_effects():
    with pm.Model(coords={"site": list("abcdef")}):
        u = pm.Normal("u", 0, pm.HalfFlat("tau"), dims="site")
        pm.Normal("y", pm.Flat("mu") + u[GROUP], 1, observed=DATA.y)
        return mapfit.fit(random=["u"])


def sampled_on_an_edge():
    with pm.Model():
        pm.Binomial("y", 5, pm.Uniform("p", 0, 1), observed=[5, 5])
        with pytest.warns(mapfit.FitWarning, match="edge"):
            return mapfit.fit(**MCMC)


def oddly_named():
    days = pd.date_range("2020", periods=6, tz="Asia/Tokyo")
    with pm.Model(coords={"day/night": days}):
        pm.Normal("y", pm.Normal("mu", dims="day/night")[pm.Data("g", GROUP)], 1, observed=DATA.y)
        return mapfit.fit()


@pytest.mark.filterwarnings("ignore:.*(Zarr|zarr)")
@pytest.mark.parametrize("build", [clustered, with_effects, sampled_on_an_edge, oddly_named])
def test_a_stored_result_equals_the_fit(build, tmp_path):
    fit = build()
    fit.idata.to_netcdf(tmp_path / "fit.nc")
    fit.idata.to_zarr(tmp_path / "fit.zarr")
    for source in (fit.idata, tmp_path / "fit.nc", str(tmp_path / "fit.zarr")):
        stored = mapfit.load(source)
        assert (repr(stored), stored._repr_html_()) == (repr(fit), fit._repr_html_())
        assert_frame_equal(stored.to_frame(0.1), fit.to_frame(0.1))
        assert_frame_equal(stored.cov_params(), fit.cov_params())
        assert_frame_equal(stored.conf_int(params=fit.params.index[-1]), fit.conf_int().iloc[-1:])
        assert_series_equal(stored.statistics, fit.statistics)
        assert stored.diagnostics == fit.diagnostics
        assert mapfit.table([stored, fit], stars=True).equals(mapfit.table([fit, fit], stars=True))
        if build is with_effects:
            assert_frame_equal(stored.random_effects, fit.random_effects)
        if build is oddly_named:
            assert stored.idata["point"]["day\N{DIVISION SLASH}night"][0] == np.datetime64("2019-12-31T15")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_release_s_file_opens_with_no_claim_that_it_did_not_record(release):
    stored = mapfit.load(reference.path(f"stored/{release}.nc"))
    assert stored.params["mu"] == pytest.approx(2.7 / 7)
    assert stored.bse["mu"] == pytest.approx(stored.params["sigma"] / np.sqrt(7))
    assert [(finding.kind, finding.parameters) for finding in stored.diagnostics] == [("boundary", ("p",))]
    summary = stored.summary("beta")
    assert summary.verdict == "Maximum likelihood (MLE): converged, with cautions."
    assert list(summary.table.index) == ["beta[one]", "beta[x]"]
    assert summary.table["p_value"].isna().all()
    assert "did not record" in summary.notes[-1]
    assert mapfit.table([stored]).loc["cov_type"].to_numpy().item() == "not recorded"
    assert stored.idata["posterior"].sizes["draw"] == 100


def test_what_a_stored_result_cannot_do_is_explained(tmp_path):
    fit = clustered()
    stored = mapfit.load(fit.idata)
    for call in (stored.conf_int, lambda method: stored.predict(), lambda method: mapfit.marginal_effects(stored)):
        with pytest.raises(mapfit.ModelError, match="model"):
            call(method="profile")
    with pytest.warns(mapfit.FitWarning, match="cannot be compared"):
        mapfit.table([stored, fit.refit(DATA.assign(y=DATA.y + 0.001))])
    newer, damaged = fit.idata, fit.idata
    newer["fit"].attrs["format_version"] = 2
    del damaged["fit"]["std_error"]
    (tmp_path / "fit.pkl").write_bytes(pickle.dumps([1]))
    refused = {"Upgrade": newer, "damaged": damaged, "no group": xr.DataTree(), "pickle": tmp_path / "fit.pkl"}
    for words, source in (refused | {"not a Fit": fit}).items():
        with pytest.raises(mapfit.ModelError, match=words):
            mapfit.load(source)


@pytest.mark.filterwarnings("ignore:.*implicitly frozen")  # to PyMC, dates in UTC are other coords
@pytest.mark.parametrize(
    "levels",
    [list("abcdef"), pd.date_range("2020", periods=6), pd.date_range("2020", periods=6, tz="UTC")],
    ids=["text", "dates", "zoned"],
)
def test_pymc_predicts_from_the_draws_with_an_integer_index(levels):
    with pm.Model(coords={"level": levels}) as model:
        pm.Normal("y", pm.Normal("mu", 0, 100, dims="level")[pm.Data("g", GROUP)], 1, observed=DATA.y)
    idata = mapfit.fit(model, **MCMC).idata
    quiet = {"progressbar": False, "random_seed": 1, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    drawn = pm.sample_posterior_predictive(idata, model=model, **quiet)["posterior_predictive"]["y"]
    np.testing.assert_allclose(drawn.mean(["chain", "draw"]), DATA.groupby("g").y.transform("mean"), atol=0.3)
