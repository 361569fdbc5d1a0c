"""A model from `regression` is an ordinary PyMC model."""

import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr

import mapfit
from tests.formula.support import PYTHON, simulated

DATA = simulated(40)
QUIET = {"progressbar": False, "compile_kwargs": {"mode": PYTHON}}


@pytest.fixture(autouse=True)
def no_compiler():
    with pytensor.config.change_flags(cxx="", mode=PYTHON):
        yield


@pytest.mark.parametrize(
    ("response", "family", "arguments"),
    [("rating", "ordered", {}), ("some_count", "hurdlepoisson", {}), ("positive", "weibull", {"event": "binary"})],
)
def test_pymcs_tools_take_the_model(response, family, arguments):
    model = mapfit.regression(f"{response} ~ x", DATA, family, **arguments)
    fit = mapfit.fit(model)
    assert np.isfinite(model.compile_logp(mode=PYTHON)(model.initial_point()))
    assert "row (40)" in pm.model_to_graphviz(model).source
    assert mapfit.fit(model.copy()).llf == pytest.approx(fit.llf)
    for hold in (pm.do, pm.observe):
        assert "beta" not in [rv.name for rv in hold(model, {"beta": fit.point["beta"]}).free_RVs]

    dims = {rv.name: ("chain", "draw", *model.named_vars_to_dims.get(rv.name, ())) for rv in model.free_RVs}
    posterior = {name: (dims[name], np.asarray(fit.point[name])[None, None]) for name in dims}
    idata = xr.DataTree.from_dict({"posterior": xr.Dataset(posterior, {"chain": [0], "draw": [0]})})
    pm.compute_log_likelihood(idata, model=model, **QUIET)
    assert float(idata["log_likelihood"][response].sum()) == pytest.approx(fit.llf)
    pm.set_data(model.specification.encode(DATA.head(5), response=False).arrays, model=model)
    drawn = pm.sample_posterior_predictive(idata, model=model, predictions=True, **QUIET)
    assert drawn["predictions"][response].shape == (1, 1, 5)


def test_cutpoints_with_a_prior_start_apart():
    model = mapfit.regression("rating ~ x", DATA, "ordered", priors={"cutpoints": pm.Normal.dist(0, 5)})
    assert np.isfinite(model.compile_logp(mode=PYTHON)(model.initial_point()))
