"""The derivatives of small factors and inverses, against differences of NumPy's values."""

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from mapfit.hessian.factors import CholeskyStage, InverseStage, SolveStage
from tests.hessian.test_recurrence import THETA, function_of

K = 6
random = np.random.default_rng(0)
A, B, RIGHT = random.normal(0, 0.3, (K, K)), random.normal(0, 0.3, (K, K)), random.normal(size=(K, 3))


def matrix(t):
    """Not symmetric, so that it matters which elements are read."""
    return (3 + t[0]) * np.eye(K) + t[1] * t[2] * A + t[3] ** 2 * B


OPERATIONS = {
    "a factor": (pt.linalg.cholesky, np.linalg.cholesky),
    "an inverse": (pt.linalg.inv, np.linalg.inv),
    "a solve": (
        lambda x: pt.linalg.solve_triangular(x, RIGHT, lower=True),
        lambda x: np.linalg.solve(np.tril(x), RIGHT),
    ),
    "one column": (
        lambda x: pt.linalg.solve_triangular(x, RIGHT[:, 0], lower=True),
        lambda x: np.linalg.solve(np.tril(x), RIGHT[:, 0]),
    ),
    "a moving vector": (lambda x: pt.linalg.solve(x, x[0] ** 2), lambda x: np.linalg.solve(x, x[0] ** 2)),
    "moving columns": (lambda x: pt.linalg.solve(x, x[:2].T ** 2), lambda x: np.linalg.solve(x, x[:2].T ** 2)),
    "a matrix of data": (lambda x: pt.linalg.solve(A, x[0] / 9), lambda x: np.linalg.solve(A, x[0] / 9)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_derivatives_are_the_differences(name):
    operation, oracle = OPERATIONS[name]
    function = function_of(lambda t: pt.sin(operation(matrix(t))))
    assert any(isinstance(stage, CholeskyStage | InverseStage | SolveStage) for stage in function.earlier)

    def values(t):
        return np.sin(oracle(matrix(t))).ravel()

    random = np.random.default_rng(1)
    weights, basis = random.normal(size=function.size), random.normal(size=(4, 3))
    jacobian = approx_fprime(THETA, values, centered=True)
    hessian = approx_hess(THETA, lambda t: weights @ values(t))
    assert_allclose(function.values(THETA), values(THETA), atol=1e-14)
    assert_allclose(function.jacobian(THETA), jacobian, atol=1e-8)
    total = function.total(THETA, 2, basis, weights)
    assert_allclose(total.gradient, weights @ jacobian, atol=1e-8)
    assert_allclose(total.hessian, basis.T @ hessian @ basis, atol=1e-5)


def test_a_matrix_that_is_not_definite_has_no_factor():
    function = function_of(lambda t: pt.linalg.cholesky(-matrix(t)))
    with np.errstate(all="ignore"):
        assert not function.total(THETA, 2).finite


def test_a_singular_matrix_has_no_solution():
    function = function_of(lambda t: pt.linalg.solve(matrix(t) * (np.arange(K) > 0), matrix(t)[0]))
    with np.errstate(all="ignore"):
        assert np.isnan(function.values(THETA)).all()
