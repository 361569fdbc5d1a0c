"""Likelihoods that sum over draws or nodes by hand: their answers, and how much is written and computed for them."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special

import mapfit
from mapfit.graph.expression.node import walk
from mapfit.starts.survey import Survey
from tests.hessian.test_distributions import central
from tests.hessian.test_recurrence import function_of

RANDOM = np.random.default_rng(0)
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(21)
ANSWERS = RANDOM.integers(0, 2, (100, 1, 15))
LEVELS = np.linspace(-1, 1, 15)
THETA = np.array([0.8, -0.3, 0.5, 1.1])


def logits(t):
    return (t[0] + t[1] * LEVELS) * (NODES[:, None] - t[2] - t[3] * LEVELS)


def summed(t):
    return (ANSWERS * logits(t) - pt.softplus(logits(t))).sum(2)


def multiplied(t):
    p = pt.sigmoid(logits(t))
    return (p**ANSWERS * (1 - p) ** (1 - ANSWERS)).prod(2)


ITEM_RESPONSE = {
    "logsumexp": lambda t: pt.logsumexp(np.log(WEIGHTS) + summed(t), axis=1),
    "exponentials": lambda t: pt.log((pt.exp(summed(t)) * WEIGHTS).sum(1)),
    "matrix product": lambda t: pt.log(pt.exp(summed(t)) @ WEIGHTS),
    "products": lambda t: pt.log((multiplied(t) * WEIGHTS).sum(1)),
}


def assert_agrees(function, reference):
    assert_allclose(function.values(THETA), reference(THETA), rtol=1e-11)
    _, gradient, hessian = function.total(THETA, 2)
    assert_allclose(gradient, central(lambda t: reference(t).sum(), THETA), 1e-6, 1e-6)
    assert_allclose(hessian, central(lambda t: function.total(t, 1).gradient, THETA), 1e-6, 1e-6)


def count_nodes(function):
    return len(list(walk(function.expressions)))


@pytest.mark.parametrize("form", ITEM_RESPONSE)
def test_an_answer_at_a_node_is_computed_once_for_all_who_gave_it(form):
    def reference(t):
        return special.logsumexp(special.log_expit((2 * ANSWERS - 1) * logits(t)).sum(2), axis=1, b=WEIGHTS)

    function = function_of(ITEM_RESPONSE[form])
    assert_agrees(function, reference)
    assert function.longest_stage == len(ANSWERS) * len(NODES)
    assert count_nodes(function) < 100


def test_a_sum_that_all_units_share_is_not_written_out_for_each():
    distances, counts = RANDOM.uniform(0, 3, (80, 30)), RANDOM.poisson(0.2, (12, 30))

    def reference(t):
        rates = np.exp(t[0] - t[2] * distances)
        return special.logsumexp(counts @ np.log(rates).T - rates.sum(1), axis=1)

    def graph(t):
        rates = pt.exp(t[0] - t[2] * distances)
        return pt.logsumexp(counts @ pt.log(rates).T - rates.sum(1), axis=1)

    function = function_of(graph)
    assert_agrees(function, reference)
    assert count_nodes(function) < 50


def test_a_mean_over_draws_does_not_underflow_in_stages():
    y, draws = RANDOM.normal(30, 1, (6, 1, 20)), RANDOM.normal(size=(6, 40, 1))

    def exponents(t):
        return -(((y - t[0] - t[3] * draws) / t[2]) ** 2).sum(2)

    function = function_of(lambda t: pt.log(pt.exp(exponents(t)).mean(1)))
    assert not function.is_single_stage
    assert_agrees(function, lambda t: special.logsumexp(exponents(t), axis=1, b=1 / 40))


def test_a_batched_einsum_stays_within_rows():
    x, draws = RANDOM.normal(size=(5, 4, 3, 2)), RANDOM.normal(size=(5, 6, 2))
    function = function_of(lambda t: pt.einsum("ptjk,prk->prtj", x, t[:2] + t[2:4] * draws) ** 2)
    assert function.is_single_stage
    assert_agrees(function, lambda t: np.einsum("ptjk,prk->prtj", x, t[:2] + t[2:] * draws).ravel() ** 2)


def test_a_simulated_random_slope_is_within_its_range(monkeypatch):
    random = np.random.default_rng(1)
    x, draws = random.normal(size=(40, 1, 10)), random.normal(size=(40, 70, 1))
    signs = np.sign(random.normal(1, 0.8, (40, 1, 1)) * x + random.logistic(size=x.shape))
    monkeypatch.setattr(Survey, "from_afar", lambda *_, **__: pytest.fail("the maximum was taken to be astray"))
    with pm.Model() as model:
        slopes = pm.Flat("mean") + pm.HalfFlat("sd") * draws
        pm.Potential("l", pt.logsumexp(-pt.softplus(-slopes * (signs * x)).sum(2), axis=1))
    assert mapfit.fit(model).params["mean"] == pytest.approx(1, abs=0.5)
