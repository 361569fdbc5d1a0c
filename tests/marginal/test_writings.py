"""Seeded writings of one model get one answer, and a vector is an effect only if the data cannot tell its size."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import mapfit
from mapfit.model.effects import with_effects
from mapfit.model.problem import problem_of

GROUPS = 6
GROUP = np.arange(30) % GROUPS
DUMMIES = np.eye(GROUPS)[GROUP]
X, W = np.random.default_rng(0).uniform(0.5, 1.5, (2, 30))
Y = 1 + X + np.linspace(-1.5, 1.5, GROUPS)[GROUP] + np.random.default_rng(1).normal(0, 0.6, 30)


def picked(rng, choices):
    return choices[rng.integers(len(choices))]


def scales():
    """Ways to declare the deviations of the effects and of the noise."""
    return [
        lambda: (pm.HalfFlat("sd"), pm.HalfFlat("noise")),
        lambda: (pt.exp(pm.Flat("log_sd")), pm.HalfFlat("noise")),
        lambda: (1 / pt.sqrt(pm.HalfFlat("tau")), pm.HalfFlat("noise")),
        lambda: (pt.softplus(pm.Flat("raw")), pm.HalfFlat("noise")),
        lambda: tuple(pm.HalfFlat("sds", shape=2)),
        lambda: tuple(pt.exp(pm.Flat("log_sds", shape=2))),
        lambda: (lambda noise: (noise * pm.HalfFlat("ratio"), noise))(pm.HalfFlat("noise")),
        lambda: (lambda v, k: (pt.sqrt(v * k), pt.sqrt(v * (1 - k))))(pm.HalfFlat("v"), pm.Uniform("k", 0, 1)),
    ]


def normals(rng, sd):
    """Independent normal variables with the deviation `sd`."""

    def under(density):
        vector = lambda: pm.Flat("u", shape=GROUPS)  # noqa: E731
        u = picked(rng, [vector, lambda: pt.stack([pm.Flat(f"u{i}") for i in range(GROUPS)])])()
        density(u)
        return u

    return picked(
        rng,
        [
            lambda: pm.Normal("u", 0, sd, shape=GROUPS),
            lambda: pm.Normal("u", 0, 3 * sd, shape=GROUPS) / 3,
            lambda: pm.MvNormal("u", np.zeros(GROUPS), sd**2 * np.eye(GROUPS)),
            lambda: pm.Normal("u", 0, sd, shape=(2, 3)).ravel(),
            lambda: pt.log(pm.LogNormal("u", 0, sd, shape=GROUPS)),
            lambda: pt.stack([pm.Normal(f"u{i}", 0, sd) for i in range(GROUPS)]),
            lambda: pt.concatenate([pm.Normal("u", 0, sd, shape=4), pm.Normal("rest", 0, sd, shape=2)]),
            lambda: under(lambda u: pm.Potential("density", pm.logp(pm.Normal.dist(0, sd), u))),
            lambda: under(lambda u: pm.Potential("density", pm.logp(pm.Normal.dist(0, sd), u).sum())),
            lambda: under(lambda u: pm.Normal("density", u, sd, observed=np.zeros(GROUPS))),
        ],
    )()


def random_intercepts(seed):
    """One writing of y ~ x + (1 | group)."""
    rng = np.random.default_rng(seed)
    by_row = picked(
        rng, [lambda u: u[GROUP], lambda u: DUMMIES @ u, lambda u: (DUMMIES * u).sum(1), lambda u: pt.tile(u, 5)]
    )
    with pm.Model() as model:
        sd, noise = picked(rng, scales())()
        effects = picked(
            rng,
            [
                lambda: by_row(normals(rng, sd)),
                lambda: by_row(sd * normals(rng, 1.0)),
                lambda: by_row(normals(rng, 1.0)) * sd,
                lambda: by_row(pt.diag(pt.repeat(sd, GROUPS)) @ normals(rng, 1.0)),
            ],
        )()
        pm.Normal("y", pm.Flat("a") + effects + pm.Flat("b") * X, noise, observed=Y)
    return model


@pytest.fixture(scope="module")
def highest():
    def loss(t):
        covariance = np.exp(t[0]) * DUMMIES @ DUMMIES.T + np.exp(t[1]) * np.eye(30)
        return -stats.multivariate_normal.logpdf(Y, t[2] + t[3] * X, covariance)

    return -optimize.minimize(loss, np.zeros(4)).fun


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 60))])
def test_writings_of_one_model_have_one_likelihood(seed, highest):
    assert mapfit.fit(random_intercepts(seed)).llf == pytest.approx(highest)


def expression(rng, depth):
    """A positive function of the data and of a and b, for NumPy or PyTensor."""
    if not depth:
        return picked(
            rng, [lambda m, a, b: a, lambda m, a, b: b, lambda m, a, b: X, lambda m, a, b: W, lambda m, a, b: 1.5]
        )
    f, g = expression(rng, depth - 1), expression(rng, rng.integers(depth))
    join = picked(
        rng,
        [
            lambda m, p, q: p * q,
            lambda m, p, q: p * q,
            lambda m, p, q: p / q,
            lambda m, p, q: p + q,
            lambda m, p, q: m.exp(-p / 4) * q,
            lambda m, p, q: m.sqrt(p) * q,
            lambda m, p, q: m.tanh(p) / q,
            lambda m, p, q: p ** (q / 4),
            lambda m, p, q: m.where(X > 1, p, q),
        ],
    )
    return lambda m, a, b: join(m, f(m, a, b), g(m, a, b))


def hides_the_size(curve):
    """Whether some change of a and b multiplies the curve by one number, by the rank of its logarithm's Jacobian."""
    logged = lambda a, b: np.log(np.broadcast_to(curve(np, a, b), X.shape))  # noqa: E731
    jacobian = np.column_stack([logged(0.7 + 1e-30j, 1.2 + 0j).imag, logged(0.7 + 0j, 1.2 + 1e-30j).imag]) * 1e30
    change = np.linalg.lstsq(jacobian, np.ones(30), rcond=1e-10)[0]
    return np.allclose(jacobian @ change, 1, rtol=1e-9, atol=0)


def amplitudes(seed):
    """Whether the amplitudes of a random curve are taken for effects, and whether its parameters hide their size."""
    rng = np.random.default_rng(seed)
    curve = expression(rng, rng.integers(1, 4))
    with pm.Model() as model:
        mean = pm.Normal("z", shape=GROUPS)[GROUP] * curve(pt, pm.LogNormal("a"), pm.LogNormal("b"))
        pm.Normal("y", mean, pm.HalfFlat("noise"), observed=Y)
    return "z" in with_effects(problem_of(model), "auto").random, hides_the_size(curve)


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(20, 200, 20))])
def test_amplitudes_are_effects_only_if_the_curve_hides_their_size(first):
    """A few symmetries are beyond dimensional analysis, such as those of a power with a free exponent."""
    is_effect, is_hidden = np.transpose([amplitudes(seed) for seed in range(first, first + 20)])
    assert not np.any(is_effect & ~is_hidden)
    assert np.sum(is_hidden & ~is_effect) <= 1
