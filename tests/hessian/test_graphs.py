"""Ways of writing a predictor, each against PyTensor's own value and against differences."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from scipy import sparse

import mapfit
from mapfit.hessian import rows as rowwise
from tests.hessian.test_distributions import check

N = 90
random = np.random.default_rng(0)
X, WIDE, GROUP = random.normal(size=(N, 4)), random.normal(size=(N, 12)), random.integers(4, size=N)
DOSE = np.abs(X[:, 0]) * (GROUP > 0)
RANKS = np.argsort(WIDE[:, :4]).astype(float)


def recursion(t):
    return pytensor.scan(
        lambda x, last, a, b: pt.tanh(a * last + b * x),
        [pt.as_tensor(X[:, 0])],
        [t[2]],
        [t[0], t[1]],
        return_updates=False,
    )


def roots(t):
    """A long axis, which has no value in the rows of group 0."""
    return pt.sqrt(t[0] + t[1] * np.where(GROUP > 0, 1, -50)[:, None] * (1 + np.tile(WIDE, 2) ** 2))


def two_lags(t):
    start = {"initial": t[2:], "taps": [-2, -1]}
    return pytensor.scan(
        lambda x, u, v, a: a[0] * u - a[1] * v + x, [pt.as_tensor(X[:, 0])], [start], [t], return_updates=False
    )


def forward_filter(t):
    """A two-state hidden Markov model: a vector state, and an output that is not fed back."""

    def step(x, belief, moves, means):
        joint = (belief @ moves) * pt.exp(-((x - means) ** 2) / 2)
        return joint / joint.sum(), pt.log(joint.sum())

    moves = pt.special.softmax(t.reshape((2, 2)), axis=1)
    return pytensor.scan(step, [pt.as_tensor(X[:, 0])], [moves[0], None], [moves, t[2:]], return_updates=False)[1]


def matrix_state(t):
    def step(last, shift):
        return pt.linalg.inv(last + shift)

    start, shift = pt.eye(2) * t[0], pt.diag(t[1:3]) + 0.1
    return pytensor.scan(step, [], [start], [shift], n_steps=4, return_updates=False)[GROUP, 0, 0]


def unrolled(t):
    states = [t[2]]
    for x in X[1:, 0]:
        states.append(t[0] * states[-1] + t[1] * x)
    return pt.stack(states)


MEANS = {
    "matrix": lambda t: X @ t,
    "reversed product": lambda t: pt.dot(t, X.T),
    "summed product": lambda t: (X * t).sum(axis=1),
    "einsum": lambda t: pt.einsum("ij,j->i", X, t),
    "sparse": lambda t: pytensor.sparse.dot(sparse.csr_matrix(X * (X > 0)), t[:, None])[:, 0],
    "structured": lambda t: pytensor.sparse.structured_dot(sparse.csc_matrix(X * (X > 0)), t[:, None]).ravel(),
    "scaled": lambda t: X @ (t * t[1]),
    "nonlinear coefficients": lambda t: WIDE @ pt.tile(pt.exp(t), 3),
    "repeated coefficients": lambda t: WIDE @ t[np.arange(12) % 4],
    "two matrices": lambda t: X[:, :2] @ t[:2] - 2 * (X[:, 2:] @ t[2:]) + t[0],
    "indexed": lambda t: t[GROUP] + pt.exp(t)[3 - GROUP] * X[:, 1],
    "reference level": lambda t: pt.concatenate([[0.0], t[1:]])[GROUP] + t[0],
    "stacked": lambda t: pt.stack([t[2], 0.5, t[0], t[1] ** 2])[GROUP],
    "set": lambda t: pt.zeros(N)[GROUP == 1].set(t[0])[::2].inc(t[1] ** 2),
    "segment sums": lambda t: pt.zeros(4)[GROUP].inc(pt.exp(X @ t))[GROUP] / 20,
    "chosen column": lambda t: (X[:, :2] @ t.reshape((2, 2)))[np.arange(N), GROUP % 2],
    "centred": lambda t: pt.exp(X @ t) - pt.exp(X @ t).mean(),
    "long softmax": lambda t: pt.special.softmax(X @ t),
    "cumulative": lambda t: pt.log(pt.cumsum(pt.exp(X @ t))) + pt.cumsum(t)[GROUP],
    "running totals of an array": lambda t: pt.cumsum(pt.exp(X * t / 9), axis=1)[np.arange(N), GROUP],
    "running totals down columns": lambda t: pt.cumsum(pt.sin(X[:5] * t), axis=0)[GROUP, GROUP[::-1]],
    "running product": lambda t: pt.cumprod(1 + X * t / 9, axis=0)[:, 1] + pt.cumprod(X @ t * (X[:, 0] < 1)),
    "product": lambda t: pt.prod(t) + pt.prod(1 + X * t / 9, axis=1),
    "maximum": lambda t: pt.max(X * t + 9 * np.eye(4)[GROUP], axis=1) + pt.max(X @ t) + pt.clip(X @ t, -5, 5),
    "unused sorted roots": lambda t: pt.switch(np.arange(N) < 9, pt.sort(pt.sqrt(t[0] * X[:, 0])), 0.0),
    "unused running totals": lambda t: pt.switch(GROUP > 0, pt.cumsum(roots(t), axis=1)[:, -1] / 9, 0.0),
    "variances with no value": lambda t: pt.switch(pt.isnan(roots(t).var(axis=1)), t[2], roots(t).var(axis=1)),
    "sorted within rows": lambda t: pt.sort(X * t / 9 + RANKS)[:, 1] + pt.median(X * t / 9 + RANKS, axis=1) ** 2,
    "sorted with gaps last": lambda t: pt.sort(np.where(np.eye(4)[GROUP], np.nan, RANKS) + X * t / 9)[:, 2],
    "sorted": lambda t: pt.sort(t)[GROUP],
    "zero dose": lambda t: t[0] / (1 + (DOSE / t[1]) ** t[2]) + DOSE ** t[1],
    "unused root": lambda t: pt.switch(X[:, 0] > 0, pt.sqrt(t[0] * X[:, 0]), 0),
    "powers of zero": lambda t: ((t[0] - 0.31) ** np.arange(4))[GROUP],
    "trigonometry": lambda t: pt.arctan2(t[0], X[:, 0]) + pt.sin(t[1] * X[:, 1]) * pt.tanh(t[2]) + pt.arcsinh(t[3]),
    "special": lambda t: pt.i0(t[0] * X[:, 0]) + pt.erfinv(t[1]) + pt.gamma(t[2]) + pt.owens_t(t[3], t[0]),
    "bessel order": lambda t: pt.kv(t[0] + 1, t[1] + 1) * X[:, 0],
    "solve": lambda t: X @ pt.linalg.solve(pt.diag(t + 2) + 1, t) / 9 + pt.linalg.det(pt.outer(t, t) + np.eye(4)),
    "scan": recursion,
    "scan with two lags": two_lags,
    "scan with a vector": forward_filter,
    "scan with an inverse": matrix_state,
    "unrolled loop": unrolled,
    "black box": lambda t: wrap_py([pt.dvector], [pt.dvector])(lambda v: np.sin(X @ v))(pt.specify_shape(t, [None])),
    "ifelse": lambda t: pytensor.ifelse(t[0] > 0, X @ t, -X @ t),
    "interpolation": lambda t: pt.interp(X[:, 0], np.linspace(-4, 4, 4), t),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean(name, monkeypatch):
    monkeypatch.setattr(rowwise, "BLOCK_ROWS", 32)
    with pm.Model() as model:
        t = pm.Flat("t", shape=4)
        pm.StudentT("y", nu=5, mu=MEANS[name](t), sigma=pt.exp(t[1]), observed=X[:, 3])
    check(model, rtol=1e-5 if name == "black box" else 1e-6)


@pytest.mark.parametrize("origin", [0, 1990])
def test_a_rough_kernel_whose_distances_pymc_writes_with_cancellation(origin):
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(0, 10, 40))
    distances = np.abs(x[:, None] - x)
    y = random.multivariate_normal(np.zeros(40), 2 * np.exp(-distances / 2) + 0.3 * np.eye(40))
    fits = []
    for kernel in (lambda ls: pm.gp.cov.Matern12(1, ls=ls)(x[:, None] + origin), lambda ls: pt.exp(-distances / ls)):
        with pm.Model():
            covariance = pm.HalfFlat("signal") * kernel(pm.HalfFlat("ls")) + pm.HalfFlat("noise") * np.eye(40)
            pm.MvNormal("y", np.zeros(40), covariance, observed=y)
            fits.append(mapfit.fit())
    # PyMC adds 1e-12 under the root, which moves the variances by a millionth of the signal.
    np.testing.assert_allclose(fits[0].bse, fits[1].bse, rtol=1e-4)
    assert not any("differenced" in note for note in fits[0].summary().notes)


def test_a_black_box_that_works_in_single_precision():
    t = np.linspace(0, 5, 40)
    y, fits = 3 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.1, 40), []
    box = wrap_py([pt.dvector], [pt.dvector])(lambda v: (v[0] * np.exp(-v[1] * t)).astype("float32").astype(float))
    for curve in (lambda v: pt.specify_shape(box(pt.specify_shape(v, [None])), 40), lambda v: v[0] * pt.exp(-v[1] * t)):
        with pm.Model():
            pm.Normal("y", curve(pm.HalfFlat("v", shape=2)), pm.HalfFlat("sigma"), observed=y)
            fits.append(mapfit.fit())
    np.testing.assert_allclose(*([fit.params, fit.bse] for fit in fits), rtol=1e-4)
