"""Quadratic forms and determinants of a large covariance, against SciPy and against the Cholesky factor's own rules."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from mapfit.graph.tracing import gaussian_form
from mapfit.hessian.gaussian_form import GaussianFormStage
from tests.hessian.test_recurrence import THETA, function_of

K, N = 14, 40
random = np.random.default_rng(0)
Y, X, PLACES = random.normal(size=(N, K)), random.normal(size=(N, 1)), random.normal(size=K)


def covariance(t):
    return t[0] * np.e ** (-t[1] * np.subtract.outer(PLACES, PLACES) ** 2) + t[2] ** 2 * np.eye(K)


def normal(t, mean, y=Y):
    return pm.logp(pm.MvNormal.dist(mean, covariance(t)), y)


def solved(t):
    return pt.linalg.solve_triangular(pt.linalg.cholesky(covariance(t)), (Y * t[3]).T, lower=True)


FORMS = {
    "a shared mean": lambda t: normal(t, t[3] ** 2 * PLACES + t[0]),
    "a fixed mean": lambda t: normal(t, np.zeros(K)),
    "a mean for each row": lambda t: normal(t, pt.exp(t[3] * X) + t[1] * PLACES),
    "one vector": lambda t: normal(t, t[3] * pt.ones(K), Y[0]),
    "values that move": lambda t: normal(t, t[3] * PLACES, Y * t[1]),
    "Student's": lambda t: pm.logp(pm.MvStudentT.dist(3 + t[1], mu=t[3] * PLACES, scale=covariance(t)), Y),
    "by hand": lambda t: pt.sqrt(pt.sqr(solved(t)).sum(axis=0)),
}


def is_joined(function):
    return any(isinstance(stage, GaussianFormStage) for stage in function.earlier)


@pytest.mark.parametrize("name", FORMS)
def test_the_whole_has_the_derivatives_of_its_parts(name, monkeypatch):
    ours = function_of(FORMS[name])
    monkeypatch.setattr(gaussian_form, "LARGEST_INVERSE", np.inf)
    parts = function_of(FORMS[name])
    assert is_joined(ours)
    assert not ours.has_unchecked_rules
    assert not is_joined(parts)
    random = np.random.default_rng(0)
    weights, basis = random.normal(size=ours.size), random.normal(size=(4, 3))
    assert_allclose(ours.values(THETA), parts.values(THETA), rtol=1e-11)
    assert_allclose(ours.jacobian(THETA), parts.jacobian(THETA), rtol=1e-8, atol=1e-11)
    for directions in (basis, None, np.eye(4)[:, 3:]):
        results = [function.total(THETA, 2, directions, weights) for function in (ours, parts)]
        for actual, expected in zip(*results, strict=True):
            assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


def test_the_density_is_scipys_and_has_no_value_unless_the_covariance_is_definite():
    function = function_of(FORMS["a fixed mean"])
    assert_allclose(function.values(THETA), stats.multivariate_normal.logpdf(Y, cov=covariance(THETA)))
    with np.errstate(all="ignore"):
        assert not np.isfinite(function.total(THETA * [-9, 1, 1, 1], 2).value)


def test_a_sum_along_the_other_axis_is_no_quadratic_form():
    function = function_of(lambda t: (solved(t) ** 2).sum(axis=1))
    expected = np.linalg.solve(np.linalg.cholesky(covariance(THETA)), Y.T * THETA[3]) ** 2
    assert_allclose(function.values(THETA), expected.sum(axis=1))
