"""Derivatives that are summed in a native loop, against NumPy's and against differences."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime

from mapfit.hessian import rows, summed
from mapfit.hessian.batched import BatchedTerm
from mapfit.hessian.density import density_of
from mapfit.hessian.function import Function
from mapfit.model.problem import problem_of

N = 301  # which leaves some lanes empty
random = np.random.default_rng(0)
X, Y, COUNTS = random.normal(size=(N, 2)), random.normal(size=(N, 3)), random.poisson(2.0, N)
THETA = random.uniform(0.3, 0.8, 10)


def factor(t):
    return pt.zeros((3, 3))[np.tril_indices(3)].set(t[:6])


def mixture(t, components, y):
    pm.Mixture("y", pm.math.softmax(t[:3]), components, observed=y)


MODELS = {
    "a mixture": lambda t: mixture(t, pm.Normal.dist(t[3:6], t[6:9]), Y[:, 0]),
    "special functions": lambda t: mixture(t, pm.NegativeBinomial.dist(t[3:6], t[6:9]), COUNTS),
    "a support": lambda t: mixture(
        t, [pm.Normal.dist(t[3], t[4]), pm.Gamma.dist(t[5], t[6]), pm.Normal.dist(t[7], t[8])], Y[:, 0]
    ),
    "Student's": lambda t: pm.MvStudentT("y", 3 + t[9], mu=t[6:9], chol=factor(t), observed=Y),
    "regressions": lambda t: pm.MvNormal(
        "y", pt.stack([X @ t[6:8], X @ t[8:], X[:, 0] * t[0]], axis=1), chol=factor(t), observed=Y
    ),
}


def function_of(name):
    with pm.Model() as model:
        MODELS[name](pm.HalfFlat("t", shape=len(THETA)))
    return Function(density_of(problem_of(model)).terms[0].function.program)  # which is summed as it is written out


@pytest.fixture
def loops(monkeypatch):
    """The loops that are run."""
    found, call = [], summed.Summed.__call__
    monkeypatch.setattr(summed.Summed, "__call__", lambda *args: found.append(args[0]) or call(*args))
    with np.errstate(all="ignore"):
        yield found


@pytest.mark.parametrize("name", MODELS)
def test_the_sums_are_numpys_and_the_hessian_is_the_gradients_slope(name, loops, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 100)
    random = np.random.default_rng(1)
    function, basis = function_of(name), random.normal(size=(len(THETA), 3))
    for weights in (None, random.uniform(size=N)):
        loops.clear()
        value, gradient, hessian = function.total(THETA, 2, None, weights)
        assert len(loops) == 4
        first = function.total(THETA, 1, None, weights)
        assert_allclose(value, first.value, rtol=1e-13)
        assert_allclose(gradient, first.gradient, rtol=1e-10, atol=1e-10)
        slope = approx_fprime(THETA, lambda x, w=weights: function.total(x, 1, None, w).gradient, 1e-6, centered=True)
        assert_allclose(hessian, slope, rtol=1e-6, atol=1e-7 * np.abs(slope).max())
        assert_allclose(function.total(THETA, 2, basis, weights).hessian, basis.T @ hessian @ basis, rtol=1e-9)


@pytest.mark.parametrize("name", ["a mixture", "regressions"])
def test_a_batch_has_the_sums_of_each_point(name, loops, monkeypatch):
    random = np.random.default_rng(1)
    function, weights = function_of(name), random.uniform(size=N)
    thetas, basis = THETA + random.uniform(0, 0.1, (3, len(THETA))), np.eye(len(THETA))[:, 2:]
    batch = BatchedTerm(function, 1, THETA, basis).at(thetas, weights, 2)
    monkeypatch.setattr(summed, "FEWEST_ROWS", np.inf)
    for theta, *found in zip(thetas, *batch, strict=True):
        value, gradient, hessian = function.total(theta, 2, basis, weights)
        for actual, expected in zip(found, (value, gradient @ basis, hessian), strict=True):
            assert_allclose(actual, expected, rtol=1e-10, atol=1e-9)
    assert len(loops) == 1
