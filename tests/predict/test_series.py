"""A series has a row for each time, is predicted one step ahead, and can be continued."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.arima.model import ARIMA

import mapfit

NOISE = np.random.default_rng(0).normal(size=120)
Y = 5 + signal.lfilter([1], [1, -0.9, 0.3], NOISE)
FLAT_START = pytest.mark.filterwarnings("ignore:.*is NaN at its first")


def autoregression(y=Y, start=None, dims=None, **options):
    with pm.Model(coords=dims) as model:
        start = pm.Flat.dist() if start is None else start
        rho, sigma = pm.Flat("rho", shape=3), pm.HalfFlat("sigma")
        pm.AR("y", rho, sigma, constant=True, init_dist=start, observed=y, dims=dims and list(dims))
    return mapfit.fit(model, **options)


@FLAT_START
def test_an_autoregression_agrees_with_statsmodels():
    fit, peer = autoregression(), AutoReg(Y, 2).fit()
    assert fit.nobs == 120
    assert fit.bic == pytest.approx(-2 * peer.llf + 4 * np.log(120))
    assert_allclose(autoregression(cov_type="robust").bse[:3], AutoReg(Y, 2).fit(cov_type="HC0").bse, 1e-6)
    assert_allclose(fit.predict().estimate, [np.nan, np.nan, *peer.fittedvalues], 1e-7)
    assert_allclose(fit.residuals("response")[2:], peer.resid, atol=1e-6)
    for kind in ("quantile", "pearson"):
        assert_allclose(fit.residuals(kind)[2:], peer.resid / peer.sigma2**0.5, atol=1e-6)


@FLAT_START
def test_a_forecast_has_the_errors_of_the_innovations_and_of_the_estimates():
    fit, peer = autoregression(start=pm.Normal.dist(5, 10)), AutoReg(Y, 2).fit()
    table, expected = fit.forecast(6), peer.get_prediction(120, 125)
    assert list(table.index) == list(range(120, 126))
    assert_allclose(table.estimate, expected.predicted_mean, 1e-7)
    moved = [peer.model.predict(peer.params + 1e-7 * e, 120, 125) for e in np.eye(3)]
    slopes = (np.array(moved) - expected.predicted_mean).T / 1e-7
    variance = expected.se_mean**2 + np.diag(slopes @ peer.cov_params() @ slopes.T)
    assert_allclose(table.std_error, variance**0.5, 1e-3)

    one_more = fit.predict({"y": [*Y, 0.0]}, kind="observation").iloc[-1]
    assert_allclose(table.iloc[0], one_more, 1e-3)
    assert_allclose(fit.predict({"y": [*Y, np.nan, np.nan]}, kind="observation")[120:], table[:2], 1e-6)
    assert_allclose(fit.forecast(1, {"y": Y[:50]}).estimate, peer.fittedvalues[48], 1e-7)
    assert_allclose(fit.predict().estimate[:2], 5)


@pytest.mark.parametrize("start", [pm.Flat.dist(), pm.Cauchy.dist(0, 1)])
def test_first_values_with_no_mean_are_nan_for_a_stated_reason(start):
    fit = autoregression(start=start)
    for call in (lambda: fit.predict().estimate, lambda: fit.residuals("response")):
        with pytest.warns(mapfit.FitWarning, match="NaN at its first 2 times.*init_dist"):
            assert list(np.flatnonzero(call().isna())) == [0, 1]


def test_a_stationary_start_is_taken_one_value_at_a_time():
    covariance = np.array([[2.0, 1.2], [1.2, 2.0]])
    fit = autoregression(start=pm.MvNormal.dist([5, 5], covariance))
    assert_allclose(fit.predict().estimate[:2], [5, 5 + 0.6 * (Y[0] - 5)])
    assert_allclose(fit.llf_obs[:2].sum(), stats.multivariate_normal([5, 5], covariance).logpdf(Y[:2]))


def test_a_forecast_continues_the_dates():
    fit = autoregression(dims={"month": pd.date_range("2001-01", periods=120, freq="MS")})
    assert list(fit.forecast(2).index) == list(pd.date_range("2011-01", periods=2, freq="MS"))


@FLAT_START
def test_a_panel_counts_every_time_and_continues_each_series():
    panel = Y.reshape(3, 40)
    fit = autoregression(panel)
    c, a, b, _ = fit.params
    assert fit.nobs == 120
    assert_allclose(fit.predict().estimate.unstack().iloc[:, 2:], c + a * panel[:, 1:-1] + b * panel[:, :-2])
    assert_allclose(fit.forecast(2).estimate.unstack()[40], c + a * panel[:, -1] + b * panel[:, -2])


def test_garch_follows_its_volatility():
    y, variance = np.zeros(400), 1.0
    for t, z in enumerate(np.random.default_rng(1).normal(size=400)):
        y[t] = z * variance**0.5
        variance = 0.2 + 0.3 * y[t] ** 2 + 0.5 * variance
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfFlat("w"), pm.Uniform("a", 0, 1), pm.Uniform("b", 0, 1), 1.0, observed=y)
    fit = mapfit.fit(model)
    w, a, b = fit.params
    variances = np.r_[1.0, signal.lfilter([1], [1, -b], w + a * y**2, zi=[b])[0]]
    assert_allclose(fit.llf_obs, stats.norm.logpdf(y, 0, variances[:-1] ** 0.5))
    assert_allclose(fit.residuals(), y / variances[:-1] ** 0.5, atol=1e-9)
    assert_allclose(fit.predict(kind="observation").std_error, variances[:-1] ** 0.5, 1e-6)
    level = w / (1 - a - b)
    table = fit.forecast(5)
    assert_allclose(table.std_error**2, level + (a + b) ** np.arange(5) * (variances[-1] - level), 0.01)
    assert_allclose(table.estimate, 0, atol=1e-9)


def test_a_diffusion_is_an_autoregression():
    with pm.Model() as model:
        parameters = pm.Flat("c"), pm.Flat("k"), pm.HalfFlat("s")
        start = pm.Normal.dist(5, 3)
        pm.EulerMaruyama("y", 0.5, lambda x, c, k, s: (c - k * x, s), parameters, init_dist=start, observed=Y)
    fit, peer = mapfit.fit(model), AutoReg(Y, 1).fit()
    assert fit.nobs == 120
    assert_allclose(fit.predict().estimate, [5, *peer.fittedvalues], 1e-6)
    assert_allclose(fit.forecast(3).estimate, peer.forecast(3), 1e-6)


@pytest.mark.parametrize("family", ["Laplace", "Cauchy"])
def test_a_random_walk_has_the_distribution_of_its_innovations(family):
    y = np.cumsum(NOISE)
    with pm.Model() as model:
        innovation = getattr(pm, family).dist(0.1, pm.HalfFlat("s"))
        pm.RandomWalk("y", innovation_dist=innovation, init_dist=pm.Normal.dist(), observed=y)
    fit = mapfit.fit(model)
    peer = getattr(stats, family.lower())(0.1, fit.params["s"])
    assert_allclose(fit.residuals(), [y[0], *stats.norm.ppf(peer.cdf(NOISE[1:]))], atol=1e-8)
    table = fit.forecast(3)
    assert_allclose(table.estimate, y[-1] + peer.mean() * np.arange(1, 4))
    assert 1 < (table.upper.iloc[0] - y[-1]) / peer.ppf(0.975) < 1.1


def test_a_walk_of_vectors_has_a_row_for_each_time():
    y = np.cumsum(NOISE.reshape(60, 2), axis=0)
    with pm.Model() as model:
        start, covariance = pm.MvNormal.dist(np.zeros(2), np.eye(2)), np.array([[1, 0.3], [0.3, 4]])
        pm.MvGaussianRandomWalk("y", pm.Flat("m", shape=2), cov=covariance, init_dist=start, observed=y)
    fit, drift = mapfit.fit(model), np.diff(y, axis=0).mean(axis=0)
    assert fit.nobs == 60
    assert_allclose(fit.residuals().unstack()[1:], (np.diff(y, axis=0) - drift) / [1, 2], atol=1e-7)
    table, steps = fit.forecast(3), np.arange(1, 4)[:, None]
    assert_allclose(table.estimate.unstack(), y[-1] + steps * drift, atol=0.06)
    assert_allclose(table.std_error.unstack(), np.sqrt(steps + steps**2 / 59) * [1, 2], 0.02)


@pytest.mark.parametrize("adds_noise", [False, True])
def test_a_scan_of_the_user_s_own_is_a_series(adds_noise):
    x = np.random.default_rng(2).normal(size=123)
    y = signal.lfilter([1], [1, -0.6], 2 * x[:120] + signal.lfilter([1, 0.4], [1], NOISE))

    def step(x, last, error, rng, b, sigma):
        mean = b[0] * last + b[1] * error + b[2] * x
        rng, draw = pm.Normal.dist(0 if adds_noise else mean, sigma, rng=rng, return_next_rng=True)
        value = mean + draw if adds_noise else draw
        return value, value - mean, rng

    def armax(x, b, sigma, size):
        initial = [pt.zeros((), "float64"), pt.zeros((), "float64"), pt.random.shared_rng(seed=0)]
        return pytensor.scan(step, [x], initial, [b, sigma], return_updates=False)[0]

    with pm.Model() as model:
        arguments = pm.Data("x", x[:120]), pm.Flat("b", shape=3), pm.HalfFlat("sigma")
        pm.CustomDist("y", *arguments, dist=armax, observed=y)
    fit = mapfit.fit(model)
    a, m, b, sigma = fit.params
    errors = signal.lfilter([1], [1, m], signal.lfilter([1, -a], [1], y) - b * x[:120])
    assert_allclose(fit.residuals("response"), errors, atol=1e-9)
    assert_allclose(fit.residuals(), errors / sigma, atol=1e-8)
    first = a * y[-1] + m * errors[-1] + b * x[120]
    assert_allclose(fit.forecast(2, {"x": x[120:122]}).estimate, [first, a * first + b * x[121]])
    with pytest.raises(mapfit.ModelError, match="next 2 values"):
        fit.forecast(2)


def test_the_bic_of_a_lone_vector_counts_its_elements():
    lag = np.abs(np.subtract.outer(np.arange(120), np.arange(120)))
    with pm.Model() as model:
        phi = pm.Uniform("phi", -1, 1)
        covariance = pm.HalfFlat("sigma") ** 2 * phi**lag / (1 - phi**2)
        pm.MvNormal("y", pm.Flat("mu") * np.ones(120), covariance, observed=Y)
    fit, peer = mapfit.fit(model), ARIMA(Y, order=(1, 0, 0)).fit()
    assert fit.bic == pytest.approx(peer.bic, abs=1e-4)
    assert_allclose(fit.residuals(), peer.standardized_forecasts_error[0], atol=1e-3)
    with pytest.raises(mapfit.ModelError, match="needs a response that is a series"):
        fit.forecast(1)


@pytest.mark.filterwarnings("ignore:Data in y contains missing")
def test_what_has_no_answer_is_refused():
    gap = np.where(np.arange(120) == 7, np.nan, Y)
    with pytest.raises(mapfit.ModelError, match="missing at time 7"):
        autoregression(gap, pm.Normal.dist()).forecast(1)
    fit = autoregression()
    with pytest.raises(mapfit.ModelError, match="missing at time 7"):
        fit.predict({"y": gap})
    with pytest.raises(mapfit.ModelError, match="steps must be a whole number"):
        fit.forecast(0)
    with pytest.raises(mapfit.ModelError, match="fewer steps"):
        fit.forecast(10**6)


def test_a_forecast_has_the_uncertainty_of_random_effects():
    steps = NOISE.reshape(12, 10) + np.linspace(-2, 2, 12)[:, None]
    with pm.Model() as model:
        drift = pm.Normal("drift", 0, pm.HalfFlat("tau"), shape=12)
        pm.GaussianRandomWalk("y", drift, pm.HalfFlat("s"), init_dist=pm.Normal.dist(), observed=steps.cumsum(axis=1))
    fit = mapfit.fit(model)
    drift_errors, ahead = fit.predict().std_error.unstack()[1].to_numpy(), np.arange(1, 6)
    variance = ahead * fit.params["s"] ** 2 + np.outer(drift_errors, ahead) ** 2
    assert_allclose(fit.forecast(5).std_error.unstack() ** 2, variance, 2e-3)


def test_a_drift_that_follows_a_predictor():
    x = np.linspace(1, 2, 119)
    with pm.Model() as model:
        drift = pm.Flat("b") * pm.Data("x", x)
        pm.GaussianRandomWalk("y", drift, pm.HalfFlat("s"), init_dist=pm.Normal.dist(), observed=Y)
    fit, b = mapfit.fit(model), x @ np.diff(Y) / (x @ x)
    assert_allclose(fit.predict().estimate[1:], Y[:-1] + b * x)
    assert_allclose(fit.forecast(2, {"x": [100.0, 300.0]}).estimate, Y[-1] + b * np.array([100, 400]))


def test_simulated_series_are_independent_and_follow_the_recursion():
    fit = autoregression(start=pm.Normal.dist(5, 2))
    y = fit.simulate(500, random_seed=0)["y"].to_numpy()
    constant, first, second, sigma = fit.params
    shocks = (y[:, 2:] - constant - first * y[:, 1:-1] - second * y[:, :-2]) / sigma
    assert stats.kstest(shocks.ravel(), "norm").pvalue > 0.001
    assert shocks.mean(axis=0).std() == pytest.approx(1 / np.sqrt(500), rel=0.25)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_innovation_may_have_a_scale_of_either_sign(sign):
    def series(rho, scale, size):
        def step(last, rng, rho, scale):
            rng, draw = pm.Gumbel.dist(0, 1, rng=rng).owner.outputs
            return rho * last + scale * draw, rng

        starts = [pt.zeros((), dtype="float64"), pt.random.shared_rng(seed=0)]
        return pytensor.scan(step, outputs_info=starts, non_sequences=[rho, scale], n_steps=60, return_updates=False)[0]

    y = NOISE[:60]
    with pm.Model():
        pm.CustomDist("y", pm.Flat("rho"), sign * pm.HalfFlat("sigma"), dist=series, observed=y)
        fit = mapfit.fit(fixed={"rho": 0.3, "sigma": 1.5})
    peer = (stats.gumbel_r if sign > 0 else stats.gumbel_l)(0.3 * np.append(0, y[:-1]), 1.5)
    assert_allclose(fit.residuals(), stats.norm.ppf(peer.cdf(y)), atol=1e-9)
    table = fit.predict(kind="observation")[["estimate", "std_error", "lower", "upper"]]
    assert_allclose(table.T, [peer.mean(), peer.std(), peer.ppf(0.025), peer.ppf(0.975)], atol=1e-6)
