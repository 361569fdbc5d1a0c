"""A lone multivariate normal is predicted given its own values."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import mapfit

RANDOM = np.random.default_rng(0)
T = np.sort(RANDOM.uniform(0, 10, 40))
Y = np.sin(1.5 * T) + RANDOM.normal(0, 0.2, 40)


def by_marginal(t, length, height, noise):
    process = pm.gp.Marginal(cov_func=height**2 * pm.gp.cov.ExpQuad(1, ls=length))
    process.marginal_likelihood("y", X=t[:, None], y=Y, sigma=noise)


def kernel(t, length):
    return pt.exp(-0.5 * ((t[:, None] - t) / length) ** 2)


def by_hand(t, length, height, noise):
    pm.MvNormal("y", np.zeros(40), height**2 * kernel(t, length) + noise**2 * np.eye(40), observed=Y)


def by_factor(t, length, height, noise):
    covariance = height**2 * (kernel(t, length) + (noise / height) ** 2 * pt.eye(40))
    pm.MvNormal("y", 0, chol=pt.linalg.cholesky(covariance), observed=Y)


def process(declare, **options):
    with pm.Model() as model:
        declare(pm.Data("t", T), *map(pm.HalfFlat, ("length", "height", "noise")))
    return mapfit.fit(model, **options)


def peer(theta, t):
    length, height, noise = theta
    regressor = GaussianProcessRegressor(height**2 * RBF(length), alpha=noise**2, optimizer=None)
    return regressor.fit(T[:, None], Y).predict(t[:, None], return_std=True)


@pytest.mark.parametrize("declare", [by_marginal, by_hand, pytest.param(by_factor, marks=pytest.mark.slow)])
def test_a_gaussian_process_agrees_with_scikit_learn(declare):
    fit, grid = process(declare), np.linspace(-2, 12, 300)
    theta = fit.params.to_numpy()
    mean, sd = peer(theta, grid)
    slopes = np.array([peer(theta + 1e-6 * e, grid)[0] - mean for e in np.eye(3)]).T / 1e-6
    variance = sd**2 + np.diag(slopes @ fit.cov_params().to_numpy() @ slopes.T)
    table = fit.predict({"t": grid})
    assert_allclose(table.estimate, mean, atol=1e-4)
    assert_allclose(table.std_error, variance**0.5, 1e-3)
    assert_allclose(table.upper, mean + 1.96 * variance**0.5, atol=1e-3)
    new = fit.predict({"t": grid[::50]}, kind="observation")
    assert_allclose(new.std_error**2, variance[::50] + theta[2] ** 2, 1e-3)
    assert_allclose(fit.predict().estimate, peer(theta, T)[0], atol=1e-4)
    assert_allclose(fit.residuals("response"), Y - peer(theta, T)[0], atol=1e-4)
    assert fit.nobs == 40


def test_a_t_process_scales_its_variance_by_the_data():
    def declare(t, length, height, noise):
        pm.MvStudentT("y", 4, mu=np.zeros(40), scale=height**2 * kernel(t, length) + noise**2 * np.eye(40), observed=Y)

    fit = process(declare, fixed={"length": 1.0, "height": 2.0})
    (mean, sd), noise = peer(fit.params, np.array([100.0, 3.0])), fit.params["noise"]
    distance = Y @ np.linalg.solve(4 * RBF(1.0)(T[:, None]) + noise**2 * np.eye(40), Y)
    table = fit.predict({"t": [100.0, 3.0]})
    assert_allclose(table.estimate, mean, atol=1e-8)
    assert table.std_error[0] == pytest.approx(sd[0] * np.sqrt((4 + distance) / 42))


def test_distances_among_new_rows_do_not_place_them():
    distances = np.abs(T[:, None] - T)
    with pm.Model() as model:
        covariance = pt.exp(-pm.Data("d", distances) / pm.HalfFlat("length")) + 0.01 * np.eye(40)
        pm.MvNormal("y", np.zeros(40), covariance, observed=Y)
    with pytest.raises(mapfit.ModelError, match="coordinates and not distances"):
        mapfit.fit(model).predict({"d": 2 * distances})


def test_a_missing_input_costs_only_its_own_row():
    fit = process(by_marginal)
    assert_allclose(fit.predict({"t": [1.0, np.nan]}).estimate, [1.063069, np.nan], 1e-5)
    with pytest.raises(mapfit.ModelError, match="depends on the other rows"):
        mapfit.marginal_effects(fit)


def test_generalised_least_squares_predicts_its_own_mean():
    lag = np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
    with pm.Model() as model:
        mean = pm.Flat("a") + pm.Flat("b") * pm.Data("t", T)
        pm.MvNormal("y", mean, pm.HalfFlat("s") ** 2 * 0.7**lag, observed=Y)
    fit, design = mapfit.fit(model), np.c_[np.ones(40), T]
    weighted = np.linalg.solve(0.7**lag, design).T
    a, b = np.linalg.solve(weighted @ design, weighted @ Y)
    assert_allclose(fit.predict().estimate, a + b * T)
    new = fit.predict({"t": [0.0, 2.0]}, kind="observation")
    assert_allclose(new.estimate, [a, a + 2 * b])
    assert new.std_error[0] == pytest.approx(np.hypot(fit.params["s"], fit.bse["a"]))
    assert_allclose(mapfit.marginal_effects(fit).estimate, b, 1e-6)
