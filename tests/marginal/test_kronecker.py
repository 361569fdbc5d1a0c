"""A latent process on a grid, whose factor is applied one axis at a time, against its normal marginal."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_a_process_on_a_grid(is_by_hand):
    rows, columns = np.linspace(0, 5, 9)[:, None], np.linspace(0, 3, 7)[:, None]
    y = (np.sin(rows) * np.cos(columns.T)).ravel() + np.random.default_rng(0).normal(0, 0.25, 63)
    with pm.Model():
        length = pm.HalfFlat("length")
        kernels = [pm.gp.cov.ExpQuad(1, length), pm.HalfFlat("variance") * pm.gp.cov.ExpQuad(1, 2 * length)]
        if is_by_hand:
            left, right = (
                pt.linalg.cholesky(kernel(x) + 1e-6 * np.eye(len(x)))
                for kernel, x in zip(kernels, (rows, columns), strict=True)
            )
            f = (left @ pm.Normal("z", shape=(9, 7)) @ right.T).ravel()
        else:
            f = pm.gp.LatentKron(cov_funcs=kernels).prior("f", Xs=[rows, columns])
        pm.Normal("y", f, pm.HalfFlat("noise"), observed=y)
        fit = mapfit.fit()
    length, variance, noise = fit.params
    signal = np.kron(
        np.exp(-(((rows - rows.T) / length) ** 2) / 2) + 1e-6 * np.eye(9),
        variance * np.exp(-(((columns - columns.T) / length) ** 2) / 8) + 1e-6 * np.eye(7),
    )
    covariance = signal + noise**2 * np.eye(63)
    assert not fit.diagnostics
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y, cov=covariance), abs=1e-8)
    np.testing.assert_allclose(fit.predict()["estimate"], signal @ np.linalg.solve(covariance, y), atol=1e-6)


@pytest.mark.parametrize("is_left_first", [False, True])
def test_factors_that_start_equal_keep_their_axes(is_left_first):
    distances = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))
    y = np.random.default_rng(0).normal(size=(6, 6)).cumsum(axis=0)
    with pm.Model():
        left, right = (pt.linalg.cholesky(pt.exp(-distances / pm.HalfFlat(name))) for name in "ab")
        z = pm.Normal("z", shape=(6, 6))
        pm.Normal("y", (left @ z) @ right.T if is_left_first else left @ (z @ right.T), 0.5, observed=y)
        fit = mapfit.fit(fixed={"a": 5.0, "b": 0.5}, random="z")
    covariance = np.kron(np.exp(-distances / 5), np.exp(-distances / 0.5)) + np.eye(36) / 4
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y.ravel(), cov=covariance), abs=1e-8)
