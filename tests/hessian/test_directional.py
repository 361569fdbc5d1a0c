"""The Hessian of rows with many predictors along few directions, against SciPy and the products of pairs."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special

from mapfit.graph.expression.node import walk
from mapfit.hessian import directional, kernels, rows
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
