"""The Hessian of rows with many predictors along few directions, against SciPy and the products of pairs."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special

from mapfit.graph.backends.numpy import NUMPY
from mapfit.graph.expression.node import walk
from mapfit.hessian import directional, kernels, rows
from mapfit.hessian.function import Function
from mapfit.hessian.kernels import Request
from tests.hessian.test_recurrence import THETA, function_of

N, K = 300, 14
random = np.random.default_rng(0)
X, CHOSEN = random.normal(size=(N, K, 4)), random.integers(K, size=N)
COUNTS, OFFERED = (
    random.multinomial(5, np.ones(K) / K, N),
    (random.random((N, K)) < 0.7) | np.eye(K, dtype=bool)[CHOSEN],
)


def choice(utilities):
    return pm.logp(pm.Categorical.dist(logit_p=utilities), CHOSEN)


CHOICES = {
    "plain": lambda t: choice(X @ t),
    "with a scale that all rows share": lambda t: choice((X[..., :3] @ t[:3]) / pt.exp(t[3])),
    "curved": lambda t: choice(pt.tanh(X[..., :3] @ t[:3]) * t[3] ** 2),
    "with options that are not offered": lambda t: choice(pt.where(OFFERED, X @ t, -np.inf)),
    "counts": lambda t: pm.logp(pm.Multinomial.dist(5, pm.math.softmax(X @ t, axis=-1)), COUNTS),
}


@pytest.mark.parametrize("name", CHOICES)
@np.errstate(all="ignore")
def test_directions_give_what_pairs_give(name, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_ROWS", 128)
    monkeypatch.setattr(directional, "ELEMENTS_AT_ONCE", 200)
    function = function_of(CHOICES[name])
    random = np.random.default_rng(0)
    for basis, weights in ((None, None), (random.normal(size=(4, 2)), random.random(N))):
        with monkeypatch.context() as patch:
            patch.delattr(rows, "products")
            found = function.total(THETA, 2, basis, weights)
        with monkeypatch.context() as patch:
            patch.setattr(directional, "FEWEST_PREDICTORS", np.inf)
            expected = function.total(THETA, 2, basis, weights)
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, rtol=1e-10)


def test_counts_have_the_multinomial_density_and_information():
    value, _, hessian = function_of(CHOICES["counts"]).total(THETA, 2)
    logs = special.log_softmax(X @ THETA, axis=1)
    assert_allclose(value, np.sum(COUNTS * logs - special.gammaln(COUNTS + 1)) + N * special.gammaln(6))
    centred = X - np.einsum("nk,nkj->nj", np.exp(logs), X)[:, None]
    assert_allclose(hessian, -5 * np.einsum("nk,nki,nkj->ij", np.exp(logs), centred, centred))


@pytest.mark.parametrize("family", ["Categorical", "Multinomial"])
def test_the_code_grows_in_proportion_to_the_options(family):
    class Counting:
        def compile(self, inputs, outputs, keep_zeros):
            return sum(len(x.args) for x in walk(outputs))

    def operations(count):
        random = np.random.default_rng(0)
        X, chosen = random.normal(size=(N, count, 4)), random.integers(count, size=N)

        def density(t):
            p = pm.math.softmax(X @ t, axis=-1)
            if family == "Categorical":
                return pm.logp(pm.Categorical.dist(p), chosen)
            return pm.logp(pm.Multinomial.dist(1, p), np.eye(count, dtype=int)[chosen])

        last = function_of(density).last
        branches = (True,) * len(last.form.branches)
        return kernels.compile_kernel(Request(last.form, 1, "directional"), branches, False, Counting()).function

    assert operations(30) < 2.2 * operations(15)


def recaptures(t, years):
    """Counts in cells whose probabilities are products over runs of years, and zero before an animal's release."""
    random = np.random.default_rng(0)
    survivals = [pt.sigmoid(t @ weights) for weights in random.normal(size=(years, 4))]
    cells = [
        [pt.mul(0.5 ** (j - i + 1), *survivals[i : j + 1]) if j >= i else 0.0 for j in range(years)]
        for i in range(years)
    ]
    counts = np.triu(random.integers(3, size=(years, years + 1)))
    p = pt.stack([pt.stack([*row, 1 - sum(row)]) for row in cells])
    return pm.logp(pm.Multinomial.dist(counts.sum(axis=1), p), counts)


TANGLED = {
    **CHOICES,
    "long products": lambda t: recaptures(t, 5),
    "a power of doses with a zero": lambda t: (np.arange(N) * pt.exp(t[0])) ** pt.sigmoid(t[1]) * pt.sin(t[2:]).prod(),
    "a branch with no value": lambda t: pt.where(X[:, 0, 0] > 0, pt.sqrt(X[:, 0, 0] * t[0] ** 2), 1) * pt.sin(t).prod(),
}


@pytest.mark.parametrize("name", TANGLED)
@np.errstate(all="ignore")
def test_few_rows_with_too_many_pairs_have_the_same_derivatives(name, monkeypatch):
    monkeypatch.setattr(directional, "FEWEST_PREDICTORS", np.inf)
    monkeypatch.setattr(rows, "FEWEST_ROWS", np.inf)
    function = function_of(TANGLED[name])
    random = np.random.default_rng(0)
    arguments = [(2, None, None), (2, random.normal(size=(4, 2)), random.random(function.size))]
    expected = [function.total(THETA, *given) for given in arguments]
    monkeypatch.setattr(rows, "compile_kernel", kernels.compile_kernel.__wrapped__)
    monkeypatch.delattr(rows, "products")
    for module in (rows, kernels):
        monkeypatch.setattr(module, "has_too_many_pairs", lambda form: True)
    function = Function(function.program)
    for given, theirs in zip(arguments, expected, strict=True):
        assert theirs.finite
        for found, wanted in zip(function.total(THETA, *given), theirs, strict=True):
            assert_allclose(found, wanted, rtol=1e-10, atol=1e-10)
    assert_allclose(function.total(THETA, 1).gradient, expected[0].gradient, rtol=1e-10)


def test_the_code_of_a_hessian_of_long_products_is_a_small_multiple_of_that_of_the_value():
    operations = []

    class Counting:
        def compile(self, inputs, outputs, keep_zeros):
            operations.append(sum(len(x.args) for x in walk(outputs)))
            return NUMPY.compile(inputs, outputs, keep_zeros)

    function = function_of(lambda t: recaptures(t, 12))
    function.last.backend = Counting()
    with np.errstate(all="ignore"):
        assert function.total(THETA, 2).finite
    assert max(operations) < 10 * sum(len(x.args) for x in walk([function.expression]))
