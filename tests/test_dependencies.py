"""One use of each dependency, through the feature that needs it. `make test-minimum` runs these on the oldest releases.

Every fit uses NumPy, SciPy, pandas, PyMC, PyTensor, threadpoolctl and lazy-loader.
"""

import pickle

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import mapfit
from mapfit.report import progress

DATA = pd.DataFrame({"group": ["a", "a", "a", "b", "b", "b"], "y": [3, 5, 4, 9, 6, 9]})
# The log of the first group's mean, and of the ratio of the two means.
ESTIMATES = np.log([4, 2])


def poisson(data=DATA):
    return mapfit.regression("y ~ group", data, "poisson")


@pytest.fixture(scope="module")
def fit():
    return mapfit.fit(poisson(), progressbar=False)


def test_formulaic_reads_pyarrow_columns():
    fit = mapfit.fit(poisson(DATA.convert_dtypes(dtype_backend="pyarrow")))
    assert_allclose(fit.params, ESTIMATES, rtol=1e-6)
    assert_allclose(fit.predict(pd.DataFrame({"group": ["b"]})).estimate, [8], rtol=1e-6)


def test_matplotlib_draws_on_the_users_axis_in_a_subfigure(fit):
    figure = Figure()
    axis = figure.subfigures(1, 2)[0].subplots()
    assert fit.plot_profile("beta[Intercept]", ax=axis) is figure
    assert axis.lines


def test_jinja2_writes_latex(fit):
    latex = mapfit.table({"Poisson": fit}).to_latex()
    assert r"\begin{tabular}" in latex
    assert "1.386" in latex


def test_cloudpickle_keeps_a_fit(fit):
    assert_allclose(pickle.loads(pickle.dumps(fit)).params, ESTIMATES, rtol=1e-6)


def test_tqdm_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    mapfit.fit(poisson())
    assert "Maximising" in "".join(capsys.readouterr())


def test_nutpie_draws_what_arviz_reads_and_xarray_stores(tmp_path):
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("rate"), observed=DATA.y)
        idata = mapfit.fit(mcmc=True, random_seed=1, progressbar=False).idata
    summary = az.summary(idata, round_to="none").loc["rate"]
    assert summary["mean"] == pytest.approx(37 / 6, abs=5 * summary["mcse_mean"])  # the posterior is Gamma(37, 6)
    idata.to_netcdf(tmp_path / "fit.nc")
    xr.testing.assert_equal(xr.load_datatree(tmp_path / "fit.nc"), idata)


def test_llvmlite_runs_a_long_scan():
    y = np.sin(np.arange(100.0))
    with pm.Model():
        totals = pytensor.scan(
            lambda last, step: last + step, [], [np.zeros(())], [pm.Flat("step")], n_steps=100, return_updates=False
        )
        pm.Normal("y", totals, 1, observed=y)
        times = np.arange(1, 101)
        assert_allclose(mapfit.fit().params, [times @ y / (times @ times)], rtol=1e-6)


def test_numba_compiles_the_model_for_pymc():
    model = poisson()
    logp = model.compile_logp(mode="NUMBA")
    assert logp({"beta": ESTIMATES}) == pytest.approx(mapfit.fit(model).llf)
