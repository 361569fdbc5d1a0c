"""A sum of squares that has been shortened, against the normal marginal in dense algebra."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import mapfit
from mapfit.marginal import squares

N, GROUPS = 240, 8
rng = np.random.default_rng(0)
GROUP = np.r_[0, 1, 1, rng.integers(2, GROUPS, N - 3)]
KIND = rng.integers(3, size=N)
X = rng.normal(size=(N, 3))
KNOWN = rng.uniform(0.5, 2, N)
Y = 1 + X[:, 0] + rng.normal(size=GROUPS)[GROUP] * (1 + X[:, 1]) + rng.normal(size=N)
MEMBERS = np.eye(GROUPS)[GROUP]
# The second effect's design, and what the residual's scale is multiplied by.
DESIGNS = {
    "slope": (X[:, 1], 1.0),
    "slope far from its origin": (X[:, 1] + 100, 1.0),
    "slope that is constant in a group": (GROUP - 2.0, 1.0),
    "indicator": (1.0 * (KIND == 0), 1.0),
    "known scales": (X[:, 1], KNOWN),
}


def model_of(slope, known, y=Y):
    with pm.Model() as model:
        mean = X @ pm.Flat("beta", shape=3) + pm.Flat("kind", shape=3)[KIND]
        mean += pm.Normal("u", 0, pm.HalfFlat("sd_u"), shape=GROUPS)[GROUP]
        mean += (pm.HalfFlat("sd_v") * pm.Normal("v", shape=GROUPS))[GROUP] * slope
        pm.Normal("y", mean, pm.HalfFlat("sigma") * known, observed=y)
    return model


def longest_term(fit):
    return max(term.size for term in fit._estimate.target.full.marginal.integrand.terms)


@pytest.fixture(autouse=True)
def _short_sums_too(monkeypatch):
    monkeypatch.setattr(squares, "FEWEST_ROWS", 0)


@pytest.mark.parametrize("name", DESIGNS)
def test_the_likelihood_is_the_normal_marginal(name):
    slope, known = DESIGNS[name]
    fit = mapfit.fit(model_of(slope, known), random=["u", "v"], fixed={"sd_v": 0.3})
    assert longest_term(fit) <= 2 * GROUPS + 7
    point = fit.point
    shared = MEMBERS @ MEMBERS.T * (point["sd_u"] ** 2 + 0.3**2 * np.outer(slope, slope))
    covariance = shared + np.eye(N) * (point["sigma"] * known) ** 2
    mean = X @ point["beta"] + point["kind"][KIND]
    assert fit.llf == pytest.approx(stats.multivariate_normal(mean, covariance).logpdf(Y), abs=1e-7)


@pytest.mark.parametrize("options", [{"reml": True}, {"weights": 1 + KIND}])
def test_a_fit_is_that_of_all_the_rows(options, monkeypatch):
    model = model_of(X[:, 1], 1.0, Y + 1e6)
    short = mapfit.fit(model, random=["u", "v"], **options)
    monkeypatch.setattr(squares, "FEWEST_ROWS", N + 1)
    whole = mapfit.fit(model, random=["u", "v"], **options)
    assert longest_term(short) < longest_term(whole)
    assert short.llf == pytest.approx(whole.llf, abs=1e-6)
    np.testing.assert_allclose((short.params - whole.params) / whole.bse, 0, atol=1e-4)
    np.testing.assert_allclose(short.bse, whole.bse, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"sampling_weights": 1.0 + GROUP % 3}])
def test_quadrature_leaves_the_clustered_errors_of_an_exact_integral(options):
    with pm.Model() as model:
        mean = X @ pm.Flat("beta", shape=3) + pm.Normal("u", 0, pm.HalfFlat("sd"), shape=GROUPS)[GROUP]
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=Y)
    exact, on_nodes = (mapfit.fit(model, cluster=GROUP, quadrature=nodes, **options) for nodes in (1, 5))
    assert longest_term(on_nodes) < N
    np.testing.assert_allclose(on_nodes.bse, exact.bse, rtol=1e-5)
