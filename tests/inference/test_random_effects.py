"""Inference on a marginal likelihood, against the balanced one-way layout's closed forms."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import mapfit
from mapfit import ModelError

RANDOM = np.random.default_rng(8)
GROUPS = np.arange(60) // 5
Y = 2 + RANDOM.normal(size=12)[GROUPS] + RANDOM.normal(size=60)
MEANS = Y.reshape(12, 5).mean(axis=1)


@cache
def fitted():
    with pm.Model() as model:
        mu, tau = pm.Flat("mu"), pm.HalfFlat("tau")
        pm.Normal("y", mu + pm.Normal("u", 0, tau, shape=12)[pm.Data("group", GROUPS)], 1, observed=Y)
    return model, mapfit.fit(model, progressbar=False)


def statistic(tau):
    return 2 * (stats.norm.logpdf(MEANS, Y.mean(), [[MEANS.std()], [np.sqrt(tau**2 + 0.2)]]).sum(axis=1) @ [1, -1])


def test_profiles_and_ratio_tests():
    model, fit = fitted()
    best, cut = np.sqrt(MEANS.var() - 0.2), stats.chi2.ppf(0.95, 1)
    expected = np.array([optimize.brentq(lambda tau: statistic(tau) - cut, best, far) for far in (0, 9)])
    np.testing.assert_allclose(fit.conf_int(method="profile").loc["tau"], expected, rtol=1e-5)
    share = fit.derived(model["tau"] ** 2 / (1 + model["tau"] ** 2), method="profile")[["lower", "upper"]]
    np.testing.assert_allclose(share, [expected**2 / (1 + expected**2)], rtol=1e-5)
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), 1, observed=Y)
        pooled = mapfit.fit()
    for null in ({"tau": 0}, pooled):
        np.testing.assert_allclose(fit.lr_test(null), [statistic(0), 1, stats.chi2.sf(statistic(0), 1) / 2], rtol=1e-5)
    assert fit.wald_test({"mu": 0}).statistic == pytest.approx(12 * Y.mean() ** 2 / MEANS.var(), rel=1e-5)


def test_predictions_use_the_modes_and_simulations_draw_new_effects():
    _, fit = fitted()
    shrunk = Y.mean() + (MEANS - Y.mean()) * (1 - 0.2 / MEANS.var())
    np.testing.assert_allclose(fit.predict({"group": [3, 0]})["estimate"], shrunk[[3, 0]], rtol=1e-6)
    np.testing.assert_allclose(fit.residuals(), Y - shrunk[GROUPS], atol=1e-6)
    assert fit.derived("u[3]")["estimate"].item() == pytest.approx(shrunk[3] - Y.mean(), rel=1e-6)
    new = fit.predict({"group": [3]}, "observation").iloc[0]
    assert new["upper"] - new["estimate"] == pytest.approx(1.959964 * new["std_error"], rel=1e-5)
    draws = fit.simulate(1000, random_seed=1)["y"].to_numpy()
    assert np.cov(draws[:, 0], draws[:, 1])[0, 1] == pytest.approx(fit.params["tau"] ** 2, rel=0.25)
    assert fit.bootstrap(60, random_seed=1)["mu"].std() == pytest.approx(fit.bse["mu"], rel=0.3)


def test_what_needs_independent_rows_is_refused():
    model, fit = fitted()
    for call in (lambda: fit.llf_obs, lambda: fit.bootstrap(5, "rows"), lambda: mapfit.fit(model, cov_type="robust")):
        with pytest.raises(ModelError, match="one term a row"):
            call()
