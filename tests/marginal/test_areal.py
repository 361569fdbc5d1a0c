"""The normalising constants that PyMC leaves out of its areal densities."""

import numpy as np
import pymc as pm
import pytest
from scipy import linalg, stats

import mapfit


def neighbours(random, areas):
    """A connected graph: a path, with further edges at random."""
    edges = np.tril(np.eye(areas, k=-1) + (random.random((areas, areas)) < 0.3), -1) > 0
    return (edges | edges.T).astype(int)


@pytest.mark.parametrize("parts", [1, 2, 3])
def test_an_icar_is_a_normal_on_its_contrasts(parts):
    random = np.random.default_rng(parts)
    W = linalg.block_diag(*(neighbours(random, areas) for areas in random.integers(3, 9, parts)))
    y = random.normal(size=len(W))
    y -= y.mean()
    with pm.Model():
        pm.ICAR("y", W=W, sigma=pm.HalfFlat("sigma"), observed=y)
        fit = mapfit.fit()
    values, vectors = np.linalg.eigh(np.diag(W.sum(axis=0)) - W)
    contrasts, spreads = y @ vectors[:, parts:], values[parts:] ** -0.5
    sigma = np.sqrt(np.mean((contrasts / spreads) ** 2))
    of_the_sum = stats.norm.logpdf(0, 0, 0.001 * np.sqrt(len(W)))
    assert fit.params["sigma"] == pytest.approx(sigma)
    assert fit.llf == pytest.approx(stats.norm.logpdf(contrasts, 0, sigma * spreads).sum() + of_the_sum)


def test_a_car_is_a_multivariate_normal():
    random = np.random.default_rng(0)
    W, y = neighbours(random, 7), random.normal(size=7)
    with pm.Model():
        pm.CAR("y", np.zeros(7), W=W, alpha=0.6, tau=pm.HalfFlat("tau"), observed=y)
        fit = mapfit.fit()
    precision = fit.params["tau"] * (np.diag(W.sum(axis=0)) - 0.6 * W)
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y, cov=np.linalg.inv(precision)))
