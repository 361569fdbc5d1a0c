"""Bootstraps of censored data whose limits are outcomes, and of functions that plain pickle refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import mapfit


def test_the_default_bootstrap_of_current_status_data_has_the_real_spread():
    random = np.random.default_rng(0)
    visit = random.uniform(1, 20, 300)
    dead = 10 * random.weibull(1.5, 300) <= visit
    data = pd.DataFrame({"low": np.where(dead, 0, visit), "high": np.where(dead, visit, np.inf)})
    fit = mapfit.fit(mapfit.regression("low ~ 1", data, "weibull", upper="high"))
    assert fit.bootstrap(200, random_seed=1)["alpha"].std() == pytest.approx(fit.bse["alpha"], rel=0.2)
    with pytest.warns(mapfit.FitWarning, match="vary too little"):
        fit.bootstrap(2, "parametric", random_seed=1)


def black_box(state):
    x = np.arange(1.0, 9)

    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])
    def box(a):
        return a * x * bool(state)

    with pm.Model():
        pm.Normal("y", box(pm.Flat("a")), 1, observed=x + np.random.default_rng(0).normal(size=8))
        return mapfit.fit()


def test_a_local_black_box_runs_on_an_executor():
    fit = black_box(True)
    with ThreadPoolExecutor(2) as executor:
        assert fit.bootstrap(4, executor=executor, random_seed=1).equals(fit.bootstrap(4, random_seed=1))
        with pytest.raises(mapfit.ModelError, match="Leave out executor="):
            black_box(threading.Lock()).bootstrap(4, executor=executor)


def test_percentiles_of_the_end_of_a_support_are_doubted():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfFlat("end"), observed=[0.2, 0.5, 0.9])
    with pytest.warns(mapfit.FitWarning):
        fit = mapfit.fit(model)
    with pytest.warns(mapfit.FitWarning, match="one side"):
        fit.conf_int(method="bootstrap", n=3, random_seed=1)
