"""A Gaussian process solved as x = K a, against the same integral over its whitened effects."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from mapfit.api.fit import prepare
from mapfit.marginal.factored import FactoredIntegrand
from mapfit.marginal.integrands import CoupledIntegrand
from mapfit.marginal.laplace import Marginal
from mapfit.marginal.low_rank import Skeleton

POINTS = np.random.default_rng(0).uniform(0, 10, (200, 1))
SIGNAL = 1.5 * np.sin(POINTS[:, 0])
cov = pm.gp.cov
KERNELS = {
    "smooth": lambda a, b: cov.ExpQuad(1, 3 * a) * b**2,
    "rough": lambda a, b: cov.Matern32(1, a) * b**2,
    "with white noise": lambda a, b: cov.ExpQuad(1, 3 * a) + cov.WhiteNoise(b / 3),
    "with a short part that is nearly absent": lambda a, b: cov.ExpQuad(1, 3 * a) + 1e-14 * b * cov.Matern32(1, 0.1),
    "periodic": lambda a, b: cov.Periodic(1, 6.0, a) * b,
}


def model_of(kernel, family):
    rng = np.random.default_rng(1)
    with pm.Model() as model:
        covariance = KERNELS[kernel](pm.HalfFlat("a"), pm.HalfFlat("b"))
        f = pm.Flat("level") + pm.gp.Latent(cov_func=covariance).prior("f", X=POINTS)
        if family == "binary":
            pm.Bernoulli("y", logit_p=f, observed=rng.binomial(1, special.expit(SIGNAL)))
        elif family == "normal":
            pm.Normal("y", f, pm.HalfFlat("sigma"), observed=rng.normal(SIGNAL))
        elif family == "heavy tails":
            pm.StudentT("y", nu=4, mu=f, observed=SIGNAL + rng.standard_t(4, len(SIGNAL)))
        else:  # some points have several rows, and some have none
            at = rng.integers(len(POINTS), size=300)
            pm.Poisson("y", pm.math.exp(f[at]), observed=rng.poisson(np.exp(SIGNAL[at])))
    return model


def marginal_of(model):
    return prepare(model, False, None, None, random="auto").full.marginal


@pytest.mark.parametrize(
    ("kernel", "family"),
    [*((kernel, "counts") for kernel in KERNELS), *(("smooth", x) for x in ("binary", "normal", "heavy tails"))],
)
def test_the_integral_is_that_over_whitened_effects(kernel, family):
    marginal = marginal_of(model_of(kernel, family))
    whitened = marginal.on(1)
    whitened._process = None
    rng = np.random.default_rng(2)
    for reach in (1.0, 1.1, 0.3, 0.02):
        theta = rng.uniform(0.7, 1.3, len(marginal.others))
        theta[0] = reach
        ours, theirs = marginal.evaluate(theta, 2), whitened.evaluate(theta, 2)
        assert ours.value == pytest.approx(theirs.value, abs=1e-8)
        np.testing.assert_allclose(ours.gradient, theirs.gradient, 1e-6, 1e-7 if "absent" not in kernel else 0)
        np.testing.assert_allclose(ours.hessian, theirs.hessian, 0, 1e-3 * np.abs(theirs.hessian).max())
        assert (marginal._process.mode(marginal.joined(theta)) is None) == (family == "heavy tails")


@pytest.mark.parametrize("family", ["binary", "counts", "normal"])
def test_a_rough_integral_is_right_to_hundredths(family):
    marginal = marginal_of(model_of("rough", family))
    rough, theta = marginal.rough(), np.ones(len(marginal.others))
    for theta[0] in 0.7 ** np.arange(0, 12, 2):
        ours, exact = rough.evaluate(theta, 1), marginal.evaluate(theta, 1)
        assert ours.value == pytest.approx(exact.value, abs=0.03)
        np.testing.assert_allclose(ours.gradient * theta, exact.gradient * theta, 0.01, 0.1)


def test_a_few_columns_give_the_normal_density(monkeypatch):
    model = model_of("smooth", "normal")
    marginal = marginal_of(model)
    marginal.evaluate(np.ones(4), 0)
    monkeypatch.setattr("mapfit.marginal.process.triangle", None)  # which a full matrix needs
    theta = np.array([1.1, 1.3, 0.2, 0.8])
    matrix = 1.3**2 * np.exp(-(((POINTS - POINTS.T) / 3.3) ** 2) / 2) + (1e-6 + 0.8**2) * np.eye(len(POINTS))
    exact = stats.multivariate_normal.logpdf(model.rvs_to_values[model["y"]].data - 0.2, cov=matrix)
    assert marginal.evaluate(theta, 1).value == pytest.approx(exact, abs=1e-8)
    assert isinstance(marginal._process.mode(marginal.joined(theta)).skeleton, Skeleton)


def test_a_matrix_that_is_no_covariance_has_no_density():
    neighbours = np.eye(30, k=1) + np.eye(30, k=-1)
    with pm.Model() as model:
        u = pm.MvNormal("u", 0, np.eye(30) + pm.Flat("rho") * neighbours)
        pm.Bernoulli("y", logit_p=u, observed=np.arange(30) % 2)
    marginal = marginal_of(model)
    assert np.isfinite(marginal.evaluate(np.array([0.45]), 0).value)
    assert not np.isfinite(marginal.evaluate(np.array([0.55]), 0).value)


@pytest.mark.parametrize("beside", ["nothing", "groups"])
def test_a_t_process_has_the_integral_of_its_whole_graph(beside):
    counts = np.random.default_rng(0).poisson(np.exp(1 + SIGNAL[:20]))
    with pm.Model() as model:
        process = pm.gp.TP(scale_func=pm.HalfFlat("a") * cov.Matern32(1, pm.HalfFlat("b")), nu=4 + pm.HalfFlat("nu"))
        f = pm.Flat("level") + process.prior("f", X=POINTS[:20])
        if beside == "groups":
            f += pm.Normal("u", 0, pm.HalfFlat("sd"), shape=4)[np.arange(20) % 4]
        pm.Poisson("y", pm.math.exp(f), observed=counts)
    marginal = marginal_of(model)
    assert isinstance(marginal.integrand, FactoredIntegrand)
    whole = Marginal(marginal.joint, CoupledIntegrand(marginal.joint, marginal.integrand.effects), marginal.others, 1)
    theta = np.linspace(0.8, 1.4, len(marginal.others))
    ours, theirs = marginal.evaluate(theta, 1), whole.evaluate(theta, 1)
    assert ours.value == pytest.approx(theirs.value, abs=1e-9)
    np.testing.assert_allclose(ours.gradient, theirs.gradient, 1e-5, 1e-6)
    point = marginal.mode(theta).point
    basis = np.eye(len(point))[:, marginal.others]
    np.testing.assert_allclose(*(x.integrand.mixed_derivatives(point, basis) for x in (marginal, whole)), 1e-7, 1e-9)
