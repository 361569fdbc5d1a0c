"""A covariance for each row, and Kronecker products, against SciPy's density of the whole matrix."""

from functools import reduce

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tools.numdiff import approx_fprime

import mapfit
from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of


def kernel(size, length):
    return np.e ** (-np.abs(np.arange(size)[:, None] - np.arange(size)) / length)


def check(model, rows, theta):
    """The values, the Jacobian, and the weighted sum's derivatives along a basis, with no rule of PyTensor's."""
    function = density_of(problem_of(model)).likelihood.terms[0].function
    assert not function.has_unchecked_rules
    random = np.random.default_rng(0)
    weights, basis = random.uniform(size=function.size), random.normal(size=(len(theta), 3))
    jacobian = approx_fprime(theta, lambda t: np.atleast_1d(rows(t)), centered=True).reshape(function.size, -1)
    assert_allclose(function.values(theta), rows(theta), rtol=1e-11)
    assert_allclose(function.jacobian(theta), jacobian, rtol=1e-6, atol=1e-6)
    _, gradient, hessian = function.total(theta, 2, basis, weights)
    assert_allclose(gradient, weights @ jacobian, rtol=1e-6, atol=1e-6)
    slopes = approx_fprime(theta, lambda t: function.total(t, 1, None, weights).gradient, centered=True)
    assert_allclose(hessian, basis.T @ slopes @ basis, rtol=1e-6, atol=1e-6)
    return function


@pytest.mark.parametrize("length", [1.5, 0.02], ids=["distinct eigenvalues", "repeated ones"])
@pytest.mark.parametrize(("sizes", "count"), [((4, 3), None), ((2, 3, 4), 3)])
def test_a_kronecker_product(sizes, count, length):
    y = np.random.default_rng(0).normal(size=np.prod(sizes) if count is None else (count, np.prod(sizes)))

    def parts(t):
        factors = [t[1] * kernel(sizes[0], t[2]), *(kernel(size, t[3] * t[2]) for size in sizes[1:])]
        return t[0] * np.linspace(0, 1, y.shape[-1]), factors, t[4]

    def rows(t):
        mean, factors, sigma = parts(t)
        return stats.multivariate_normal.logpdf(y, mean, reduce(np.kron, factors) + sigma**2 * np.eye(len(mean)))

    with pm.Model() as model:
        mean, factors, sigma = parts(pm.HalfFlat("t", shape=5))
        pm.KroneckerNormal("y", mean, factors, sigma=sigma, observed=y)
    assert not check(model, rows, np.array([0.3, 1.2, length, 0.8, 0.5])).total(-np.ones(5), 0).finite


def test_a_process_on_a_grid_has_the_fit_of_the_whole_covariance():
    a, b = np.linspace(0, 8, 8)[:, None], np.linspace(0, 8, 7)[:, None]
    y = (np.sin(a / 1.5) * np.cos(b.T / 2)).ravel() + 0.2 * np.random.default_rng(0).normal(size=56)
    fits = []
    for on_the_grid in (True, False):
        with pm.Model():
            variance, lengths, sigma = pm.HalfFlat("variance"), pm.HalfFlat("lengths", shape=2), pm.HalfFlat("sigma")
            if on_the_grid:
                factors = [variance * pm.gp.cov.ExpQuad(1, lengths[0]), pm.gp.cov.ExpQuad(1, lengths[1])]
                pm.gp.MarginalKron(cov_funcs=factors).marginal_likelihood("y", [a, b], y, sigma)
            else:
                process = pm.gp.Marginal(cov_func=variance * pm.gp.cov.ExpQuad(2, lengths))
                process.marginal_likelihood("y", pm.math.cartesian(a, b), y, sigma, jitter=0.0)
            fits.append(mapfit.fit(progressbar=False))
    assert_allclose(fits[0].params, fits[1].params, rtol=1e-6)
    assert_allclose(fits[0].bse, fits[1].bse, rtol=1e-5)


@pytest.mark.parametrize("nu", [None, 4.0])
def test_a_known_covariance_for_each_study(nu):
    random = np.random.default_rng(0)
    roots, y = random.normal(size=(150, 5, 7)), random.normal(size=(150, 5))

    def parts(t):
        return t[0] * roots[..., 0], t[1] * kernel(5, t[2]) + t[3] * (roots @ roots.mT)

    def rows(t):
        family = stats.multivariate_normal if nu is None else lambda *given: stats.multivariate_t(*given, nu)
        return np.array([family(*given).logpdf(row) for row, *given in zip(y, *parts(t), strict=True)])

    with pm.Model() as model:
        mean, covariances = parts(pm.Flat("t", shape=4))
        if nu is None:
            pm.MvNormal("y", mean, covariances, observed=y)
        else:
            pm.MvStudentT("y", nu, mu=mean, scale=covariances, observed=y)
    assert not check(model, rows, np.array([0.3, 1.2, 1.5, 0.8])).total(np.array([0, 1, 1, -1.0]), 0).finite


def test_an_impossible_covariance_spoils_only_its_own_row():
    y, variances = np.random.default_rng(0).normal(size=(30, 9)), np.linspace(0.5, 1, 30)
    variances[3] = -1
    possible, theta = variances > 0, np.array([1.2])
    with pm.Model() as model:
        pm.MvNormal("y", np.zeros(9), pm.HalfFlat("t") * variances[:, None, None] * np.eye(9), observed=y)
    with np.errstate(all="ignore"):
        assert density_of(problem_of(model)).why_not_finite(theta)[:2] == ("y", 3)
    fit = mapfit.fit(model, weights=1.0 * possible, progressbar=False)
    assert_allclose(fit.params, (y**2 / variances[:, None])[possible].mean(), rtol=1e-7)
