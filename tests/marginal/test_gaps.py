"""A multivariate response with gaps has the density of the elements that were observed."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, signal, stats

import mapfit
from tests.marginal.test_discrete import assert_maximises, assert_same_density

pytestmark = pytest.mark.filterwarnings("ignore:Data in")
LAGS = np.abs(np.subtract.outer(range(6), range(6)))


def with_gaps(rows=40):
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal(np.ones(6), 2 * 0.6**LAGS, rows)
    y[rng.random(y.shape) < 0.25] = np.nan
    y[3] = np.nan
    return y


def by_row(y, distribution):
    """The log density of each row that has a value. `distribution` takes a row's number and its mask."""
    rows = [(i, ~np.isnan(row)) for i, row in enumerate(y) if not np.isnan(row).all()]
    return np.array([distribution(i, seen).logpdf(y[i, seen]) for i, seen in rows])


def repeated_measures(y):
    with pm.Model() as model:
        covariance = pm.HalfFlat("variance") * pm.Uniform("rho", 0, 1) ** LAGS
        pm.MvNormal("y", pm.Flat("mean") * np.ones(6), covariance, observed=y)
    return model


def test_a_monotone_pattern_against_its_closed_form():
    y = np.random.default_rng(0).multivariate_normal([1, 2], [[1, 0.7], [0.7, 1]], 50)
    y[35:, 1] = np.nan
    with pm.Model():
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=pm.Exponential.dist(1))
        pm.MvNormal("y", pm.Flat("mean", shape=2), chol=chol, observed=y)
        fit = mapfit.fit(priors=False)
    exact = y[:, 0].mean(), np.polyval(np.polyfit(*y[:35].T, 1), y[:, 0].mean())
    np.testing.assert_allclose(fit.point["mean"], exact, rtol=1e-6)


def test_rows_stay_the_units():
    y = with_gaps()
    fit = mapfit.fit(repeated_measures(y))

    def rows(v):
        return by_row(y, lambda _, s: stats.multivariate_normal(np.full(s.sum(), v[2]), v[0] * v[1] ** LAGS[s][:, s]))

    assert_maximises(fit, lambda v: rows(v).sum())
    assert fit.nobs == 39
    np.testing.assert_allclose(fit.score_obs, optimize.approx_fprime(fit.params.to_numpy(), rows), atol=1e-4)
    weights = 1 + np.arange(40) % 2
    weighted = mapfit.fit(repeated_measures(y), weights=weights)
    np.testing.assert_allclose(weighted.bse, mapfit.fit(repeated_measures(y.repeat(weights, axis=0))).bse, rtol=1e-6)
    assert "fit" in weighted.idata
    draws = fit.bootstrap(40, kind="parametric", random_seed=0)
    assert draws["rho"].std() == pytest.approx(fit.bse["rho"], rel=0.4)


def test_a_t_with_a_covariance_for_each_row():
    y, x = with_gaps(12), np.linspace(0, 1, 12)
    with pm.Model() as model:
        nu, slope, growth = pm.HalfFlat("nu"), pm.Flat("slope"), pm.Flat("growth")
        scale = pt.exp(growth * x)[:, None, None] * 0.5**LAGS
        pm.MvStudentT("y", nu=nu, mu=slope * x[:, None] * np.ones(6), scale=scale, observed=y)

    def loglike(v):
        def row(i, s):
            return stats.multivariate_t(np.full(s.sum(), v[1] * x[i]), np.exp(v[2] * x[i]) * 0.5 ** LAGS[s][:, s], v[0])

        return by_row(y, row).sum()

    assert_same_density(model, loglike, [5, 0.8, 0.4])


def test_gaps_that_another_response_reads_are_integrated_out():
    rng = np.random.default_rng(0)
    covariance = np.array([[1, 0.5], [0.5, 1]])
    x = rng.multivariate_normal([0, 0], covariance, 30)
    y = x.sum(axis=1) + rng.normal(size=30)
    x[:8, 0] = x[6:12, 1] = np.nan
    with pm.Model():
        whole = pm.MvNormal("x", pm.Flat("mean") * np.ones(2), covariance, observed=x)
        pm.Normal("y", pm.Flat("slope") * whole.sum(axis=1), 1, observed=y)
        fit = mapfit.fit()

    def loglike(v):
        loadings = np.array([[1, 0], [0, 1], [v[1], v[1]]])
        mean, joint = loadings.sum(axis=1) * v[0], loadings @ covariance @ loadings.T + np.diag([0, 0, 1])
        return by_row(np.column_stack([x, y]), lambda _, s: stats.multivariate_normal(mean[s], joint[s][:, s])).sum()

    assert_maximises(fit, loglike)


# Series


@pytest.mark.parametrize(("seed", "shape"), [(0, (80,)), (1, (80,)), (2, (4, 25))])
def test_the_gaps_of_an_autoregression_are_integrated_out(seed, shape):
    rng = np.random.default_rng(seed)
    y = signal.lfilter([1], [1, -0.6], rng.normal(size=shape))
    y[..., 1:][rng.random(y[..., 1:].shape) < 0.2] = np.nan
    with pm.Model():
        pm.AR("y", pm.Flat("rho", shape=1), pm.HalfFlat("sigma"), init_dist=pm.Normal.dist(), observed=y)
        fit = mapfit.fit()

    def loglike(theta):
        rho, sigma = theta
        total = stats.norm.logpdf(y[..., 0]).sum()
        for series in np.atleast_2d(y):
            seen, lags = series[~np.isnan(series)], np.diff(np.flatnonzero(~np.isnan(series)))
            scales = sigma * np.sqrt((1 - rho ** (2 * lags)) / (1 - rho**2))
            total += stats.norm.logpdf(seen[1:], rho**lags * seen[:-1], scales).sum()
        return total

    assert_maximises(fit, loglike)
    assert fit.nobs == pytest.approx(np.isfinite(y).sum(), abs=len(np.atleast_2d(y)) / 2)


def test_a_random_walk_with_gaps_is_interpolated_and_simulated():
    y = np.random.default_rng(0).normal(0.3, 0.5, 60).cumsum()
    y[[10, 58, 59]] = np.nan
    with pm.Model():
        pm.GaussianRandomWalk("y", pm.Flat("drift"), pm.HalfFlat("sigma"), init_dist=pm.Normal.dist(), observed=y)
        fit = mapfit.fit()
    drift, sigma = fit.params
    expected = [(y[9] + y[11]) / 2, y[57] + drift, y[57] + 2 * drift]
    np.testing.assert_allclose(fit.derived("y").estimate.iloc[[10, 58, 59]], expected)
    steps = np.diff(fit.simulate(20, random_seed=0)["y"])
    assert (steps.mean(), steps.std()) == pytest.approx((drift, sigma), abs=0.05)


# Imputed predictors


def test_a_simulated_value_that_is_missing_follows_its_simulated_predictor():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    mediator = x + rng.normal(0, 0.1, 60)
    y = mediator + rng.normal(0, 0.1, 60)
    mediator[30:] = np.nan
    with pm.Model():
        sigma = pm.HalfFlat("sigma")
        mediator = pm.Normal("mediator", pm.Normal("x", observed=x), sigma, observed=mediator)
        pm.Normal("y", mediator, sigma, observed=y)
        fit = mapfit.fit()
    drawn = fit.simulate(10, random_seed=0)
    errors = drawn["y"].values - drawn["x"].values
    assert errors[:, 30:].std() == pytest.approx(2**0.5 * fit.params["sigma"], rel=0.15)


def test_vectors_of_predictors_with_gaps_are_simulated_whole():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 2))
    y = x.sum(axis=1) + rng.normal(0, 0.2, 40)
    x[:15, 0] = np.nan
    with pm.Model():
        x = pm.MvNormal("x", pm.Flat("mean", shape=2), np.eye(2), observed=x)
        pm.Normal("y", x.sum(axis=1), pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit()
    drawn = fit.simulate(10, random_seed=0)
    assert np.std(drawn["y"].values - drawn["x"].values.sum(axis=2)) == pytest.approx(fit.params["sigma"], rel=0.15)


# Other dependent values


@pytest.mark.parametrize("gaps", [[], [3, 4, 17]])
def test_an_observed_field_is_regular_with_or_without_gaps(gaps):
    ring = np.roll(np.eye(40, dtype=int), 1, axis=0)
    ring += ring.T
    y = np.random.default_rng(0).multivariate_normal(np.zeros(40), np.linalg.inv(2 * np.eye(40) - 0.7 * ring))
    y[gaps] = np.nan
    with pm.Model():
        pm.CAR("y", np.zeros(40), ring, pm.Uniform("alpha", 0, 1), pm.HalfFlat("tau"), observed=y)
        fit = mapfit.fit()
    seen = ~np.isnan(y)

    def loglike(theta):
        covariance = np.linalg.inv(theta[1] * (2 * np.eye(40) - theta[0] * ring))
        return stats.multivariate_normal.logpdf(y[seen], cov=covariance[seen][:, seen])

    assert_maximises(fit, loglike)


@pytest.mark.filterwarnings("ignore:Scan return signature")
def test_the_gaps_of_a_series_that_a_scan_draws_are_integrated_out():
    y = np.random.default_rng(0).normal(0.5, 1, 40).cumsum()
    y[[5, 6, 30]] = np.nan

    def step(value, drift):
        value = pm.Normal.dist(value + drift)
        return value, pm.pytensorf.collect_default_updates([value])

    def walk(drift, size):
        return pytensor.scan(step, outputs_info=[pt.zeros(())], non_sequences=[drift], n_steps=40)[0]

    with pm.Model():
        pm.CustomDist("y", pm.Flat("drift"), dist=walk, observed=y)
        fit = mapfit.fit()
    steps, lags = np.diff(y[~np.isnan(y)], prepend=0), np.diff(np.flatnonzero(~np.isnan(y)), prepend=-1)
    assert_maximises(fit, lambda theta: stats.norm.logpdf(steps, theta[0] * lags, np.sqrt(lags)).sum())


def test_the_gaps_of_independent_values_are_left_out_however_they_are_wrapped():
    y = np.array([0.0, 1.2, np.nan, 0.4, 2.0, 0.0])
    with pm.Model():
        pm.Censored("y", pm.Normal.dist(pm.Flat("mu")), 0, None, observed=y)
        fit = mapfit.fit()
    assert fit.nobs == 5
    assert "integrated" not in str(fit)


def test_each_of_several_series_counts_the_values_that_it_has():
    y = np.random.default_rng(0).normal(size=(3, 10)).cumsum(axis=1)
    y[0, [2, 3, 7]] = y[1, 4] = np.nan
    with pm.Model():
        pm.GaussianRandomWalk("y", sigma=pm.HalfFlat("sigma"), init_dist=pm.Normal.dist(), observed=y)
        fit = mapfit.fit()
    assert fit.nobs == 26
    assert "3 in y, of up to 10 observations" in str(fit)


@pytest.mark.filterwarnings("ignore:Scan return signature")
def test_the_gaps_of_a_positive_series_start_inside_its_support():
    logs = np.random.default_rng(0).normal(0.01, 0.05, 20).cumsum()
    logs[5] = np.nan

    def step(value, drift):
        value = pm.LogNormal.dist(pt.log(value) + drift, 0.05)
        return value, pm.pytensorf.collect_default_updates([value])

    def walk(drift, size):
        return pytensor.scan(step, outputs_info=[pt.ones(())], non_sequences=[drift], n_steps=20)[0]

    with pm.Model():
        pm.CustomDist("y", pm.Flat("drift"), dist=walk, observed=np.exp(logs))
        fit = mapfit.fit()
    assert fit.params["drift"] == pytest.approx(logs[-1] / 20, rel=1e-3)
