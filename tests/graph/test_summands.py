"""Splitting sums into rows, and reading through linear stages, leave the value and its derivatives as they were."""

import numpy as np
import pytensor.tensor as pt
import pytest

from mapfit.graph.tracing.folding import Folder
from mapfit.graph.tracing.inlining import inlined
from mapfit.graph.tracing.summands import summands
from mapfit.graph.tracing.trace import trace
from mapfit.hessian.design import NotRowwise
from mapfit.hessian.function import Function

N = 100
rng = np.random.default_rng(0)
W = np.eye(N, k=1) + np.eye(N, k=-3)
x = rng.normal(size=N)
LOCAL = {
    "a sum": lambda p, u: pt.sin(u[1:] - p[0] * u[:-1]).sum(),
    "scaled sums and a remainder": lambda p, u: p[1] * (pt.sin(u).sum() - pt.cos(u * x).mean() / p[0]) + u[0] ** 2,
    "a dot product": lambda p, u: x @ pt.exp(p[0] * u),
    "a sum of sums": lambda p, u: (pt.sin(u.reshape((1, N)) + p[:, None]).sum(axis=1) * [1, 2, 3]).sum(),
    "a quadratic form": lambda p, u: (p[0] * (u - p[1]) * (2 * (u - p[1]) - p[2] * ((u - p[1]) @ W))).sum(),
    "a sum within its support": lambda p, u: pt.switch(p[0] > 0, pt.sin(u).sum(), -np.inf),
    "a scale for each kind": lambda p, u: pt.sin(W @ (u * p[np.arange(N) % 3] + x)),
    "joined vectors": lambda p, u: pt.sin(W @ pt.concatenate([p[:1], p[1] * u[1:]])),
    "two products": lambda p, u: pt.sin(W @ (p[0] + W @ (x * u))),
}
NOT_LOCAL = {
    "a function of a sum": lambda p, u: pt.log(pt.exp(u).sum()),
    "a sum in a condition": lambda p, u: (lambda total: pt.switch(total > 0.5, total, 0))(pt.exp(u).sum()),
    "a sum that is rounded": lambda p, u: (lambda total: pt.floor(total) + total**2)(pt.exp(u).sum()),
    "a product of sums": lambda p, u: pt.exp(u).sum() * pt.sin(u).sum(),
}


@pytest.mark.parametrize("name", [*LOCAL, *NOT_LOCAL])
def test_the_pieces_add_up_to_the_term(name):
    p, u = pt.vector("p", shape=(3,)), pt.vector("u", shape=(N,))
    theta = np.random.default_rng(1).uniform(0.5, 1, N + 3)
    is_effect = np.arange(N + 3) >= 3
    folder = Folder({}, {p: np.arange(3), u: np.arange(3, N + 3)}, theta)
    program = trace(folder, (LOCAL | NOT_LOCAL)[name](p, u), np.zeros(N + 3, bool))
    whole = Function(program)
    weights = np.linspace(2, 3, whole.size)
    pieces = [(Function(inlined(piece, is_effect)), own) for piece, own in summands(program, weights)]
    totals = [function.total(theta, 2, None, own) for function, own in pieces]
    for order, expected in enumerate(whole.total(theta, 2, None, weights)):
        np.testing.assert_allclose(sum(total[order] for total in totals), expected, rtol=1e-10, atol=1e-10)

    def designs():
        return [x for function, _ in pieces for x in function.sparse_designs(np.arange(3, N + 3), N + 3).values()]

    if name in LOCAL:
        assert max(np.diff(design.indptr).max() for design in designs()) <= 4
    else:
        with pytest.raises(NotRowwise):
            designs()
