"""Errors and information on the declared scale, for each of PyMC's transforms, against closed forms."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
from pymc.distributions import transforms

import mapfit
from mapfit.hessian.constrained import ConstrainedTransform
from mapfit.hessian.parameters import Parameters
from mapfit.hessian.transforms import Kind
from mapfit.optimize.objective import Evaluation

DATA = np.random.default_rng(0).normal(size=(40, 3)) @ np.triu(np.ones((3, 3))) + [1, 2, 4]
MEANS, N = DATA.mean(axis=0), len(DATA)


@pytest.mark.parametrize(
    "declare",
    [
        lambda: pm.HalfFlat("m", shape=3),
        lambda: pm.HalfFlat("m", shape=3, default_transform=None),
        lambda: pm.HalfFlat("m", shape=3, default_transform=transforms.log_exp_m1),
        lambda: pm.Uniform("m", -1e9, 1e9, shape=3),
        lambda: pm.Uniform("m", [0, 1, 2], [2, 3, 9]),
        lambda: pm.Uniform("m", 0, 9, shape=3, default_transform=None),
        lambda: pm.Flat("m", shape=3, transform=transforms.Interval(None, 20)),
        lambda: pm.Flat("m", shape=3, transform=transforms.ordered),
        lambda: pm.Flat("m", shape=3, transform=transforms.Ordered(positive=True)),
        lambda: pm.HalfFlat("m", shape=3, transform=transforms.ordered),
        lambda: pm.Uniform("m", 0, 9, shape=3, transform=transforms.ordered),
    ],
)
def test_the_transform_does_not_matter(declare):
    with pm.Model():
        pm.Normal("y", declare(), 1, observed=DATA)
        fit, held = mapfit.fit(), mapfit.fit(fixed={"m[1]": 2.5})
        away = mapfit.find_hessian({"m": [0.5, 1.5, 3]})
    np.testing.assert_allclose(fit.params, MEANS, rtol=1e-9)
    np.testing.assert_allclose(fit.cov_params(), np.eye(3) / N, atol=1e-8)
    np.testing.assert_allclose([fit.information, away], [np.eye(3) * N] * 2, atol=1e-6)
    np.testing.assert_allclose(held.params, [MEANS[0], 2.5, MEANS[2]], rtol=1e-8)
    np.testing.assert_allclose(held.bse, [N**-0.5, np.nan, N**-0.5], rtol=1e-6)
    assert ("MAP" in str(fit), fit.nobs, held.n_params) == (False, N, 2)


def test_simplex_away_from_the_maximum_and_partly_fixed():
    with pm.Model(coords={"kind": ["a", "b", "c"]}):
        pm.Multinomial("y", 100, pm.Dirichlet("p", np.ones(3), dims="kind"), observed=[10, 20, 70])
        away, held = mapfit.find_hessian({"p": [0.2, 0.3, 0.5]}), mapfit.fit(fixed={"p[b]": 0.3})
    assert list(away.index) == ["p[a]", "p[b]"]
    np.testing.assert_allclose(away, np.diag([10 / 0.2**2, 20 / 0.3**2]) + 70 / 0.5**2)
    np.testing.assert_allclose(held.params, [0.7 / 8, 0.3, 4.9 / 8])
    assert held.bse["p[a]"] == pytest.approx(0.7 * np.sqrt(7 / 64 / 80))


@pytest.mark.parametrize("empty", range(3))
def test_part_of_a_simplex_fixed_on_its_edge(empty):
    counts = np.roll([0, 1, 5], empty)
    with pm.Model():
        pm.Multinomial("y", 6, pm.Dirichlet("p", np.ones(3)), observed=counts)
        fit = mapfit.fit(fixed={f"p[{empty}]": 0})
    np.testing.assert_allclose(fit.params, counts / 6)
    np.testing.assert_allclose(fit.bse.dropna(), [np.sqrt(5 / 6**3)] * 2, rtol=1e-6)
    assert fit.llf == pytest.approx(5 * np.log(5 / 6))


@pytest.mark.parametrize("named_dims", [False, True])
def test_zero_sum(named_dims):
    with pm.Model(coords={"column": range(3)}):
        effect = pmd.ZeroSumNormal("e", core_dims="column").values if named_dims else pm.ZeroSumNormal("e", shape=3)
        pm.Normal("y", pm.Flat("level") + effect, 1, observed=DATA)
        fit = mapfit.fit(priors=False)
    np.testing.assert_allclose(fit.params[:3], MEANS - MEANS.mean())
    np.testing.assert_allclose(fit.cov_params().iloc[:3, :3], (np.eye(3) - 1 / 3) / N)
    assert fit.n_params == 3


@pytest.mark.parametrize("size", [3, 6])
@pytest.mark.parametrize("form", ["cholesky", "correlation", "wishart"])
def test_covariance_matrices(form, size):
    data = np.random.default_rng(1).normal(size=(60, size)) @ np.triu(np.ones((size, size)))
    with pm.Model():
        if form == "cholesky":
            chol = pm.LKJCholeskyCov("L", n=size, eta=2, sd_dist=pm.Exponential.dist(1, shape=size))[0]
        elif form == "correlation":
            chol = pm.HalfFlat("sd", shape=size)[:, None] * pm.LKJCorr("L", n=size, eta=2)
        cov = pm.Wishart("W", nu=size + 3, V=np.eye(size)) if form == "wishart" else chol @ chol.T
        pm.MvNormal("y", np.zeros(size), cov=pm.Deterministic("cov", cov), observed=data)
        fit = mapfit.fit(priors=False)
    sample, table = data.T @ data / 60, fit.summary("cov").table
    np.testing.assert_allclose(table.estimate, sample.ravel(), rtol=1e-7)
    errors = np.sqrt((sample**2 + np.outer(sample.diagonal(), sample.diagonal())) / 60)
    np.testing.assert_allclose(table.std_error, errors.ravel(), rtol=1e-6)
    information = fit.information
    assert len(information) == fit.n_params == size * (size + 1) // 2
    free = fit.cov_params().loc[information.index, information.index]
    np.testing.assert_allclose(information @ free, np.eye(len(free)), atol=1e-5)


def test_a_circular_mean():
    angles = np.array([3.0, -3.0, 2.8, -2.7, -2.9])
    with pm.Model():
        pm.VonMises("y", pm.Flat("mu", transform=transforms.circular), 4, observed=angles)
        fit = mapfit.fit()
    resultant = np.exp(1j * angles).sum()
    assert (fit.params["mu"], fit.bse["mu"]) == pytest.approx((np.angle(resultant), (4 * abs(resultant)) ** -0.5))


def test_a_bound_that_is_another_parameter():
    with pm.Model():
        low = pm.Flat("low")
        high = pm.Uniform("high", low, 10)
        pm.Normal("y", pm.math.stack([low, high]), 1, observed=DATA[:, :2])
        fit = mapfit.fit(priors=False, random=())
        held = mapfit.fit(priors=False, random=(), fixed={"low": 0.5})
    np.testing.assert_allclose([fit.params, fit.bse], [MEANS[:2], [N**-0.5] * 2])
    np.testing.assert_allclose(held.params, [0.5, MEANS[1]])


@pytest.fixture(scope="module")
def every_kind():
    with pm.Model():
        level, scale, share = pm.Flat("level"), pm.HalfFlat("scale"), pm.Uniform("share", -1, 3)
        pm.Normal("y", level, scale, observed=DATA[:, 0])
        pm.Normal("z", share, 1, observed=DATA[:, 0])
        pm.Multinomial("counts", 100, pm.Dirichlet("p", np.ones(4)), observed=[10, 20, 30, 40])
        return mapfit.fit()._estimate.target


def differences(function, x, step=1e-5):
    return np.array([function(x + h) - function(x - h) for h in step * np.eye(len(x))]).T / (2 * step)


def test_each_coordinate_has_a_kind(every_kind):
    transform = every_kind.transform
    assert list(transform.kinds) == [Kind.IDENTITY, Kind.LOG, Kind.LOGIT] + [Kind.JOINT] * 3
    assert list(transform.coupled) == [False] * 3 + [True] * 4


class Product:
    """A curved constraint, on scale * p[1]."""

    def values(self, theta):
        return theta[[1]] * theta[4]

    def jacobian(self, theta):
        return theta @ self.hessian[None]

    def total(self, theta, order, *, weights):
        return Evaluation(weights @ self.values(theta), weights @ self.jacobian(theta), weights * self.hessian)

    hessian = np.zeros((7, 7))
    hessian[1, 4] = hessian[4, 1] = 1


@pytest.mark.parametrize("constraint", [None, Parameters(np.array([4])), Product()])
def test_a_transforms_derivatives_and_volume_match_differences(every_kind, constraint):
    random, transform = np.random.default_rng(0), every_kind.transform
    if constraint:
        transform = ConstrainedTransform(transform, constraint, np.array([0.3]), np.zeros(6), np.ones(6))
    gaps, weights = [], random.normal(size=7)
    for x in 0.2 * random.normal(size=(3, transform.size)):
        theta, jacobian = transform.backward(x), differences(transform.backward, x)
        np.testing.assert_allclose(transform.forward(theta), x, atol=1e-10)
        np.testing.assert_allclose(every_kind.transform.backward(transform.lift(x)), theta)
        np.testing.assert_allclose(transform.jvp(x, np.eye(len(x))), jacobian, atol=1e-7)
        np.testing.assert_allclose(transform.vjp(x, weights), weights @ jacobian, atol=1e-7)
        second = differences(lambda x: transform.vjp(x, weights), x)
        np.testing.assert_allclose(transform.hessian_term(x, weights), second, atol=1e-7)

        volume = transform.log_jac_det(x, 2)
        first = differences(lambda x: transform.log_jac_det(x, 0).value, x)
        np.testing.assert_allclose(volume.gradient, first, atol=1e-7)
        if constraint is None:
            second = differences(lambda x: transform.log_jac_det(x, 1).gradient, x)
            np.testing.assert_allclose(volume.hessian, second, atol=1e-7)
        # Given the constraint, p[1] follows from the rest, and so does p[3] from the simplex.
        direct = np.linalg.slogdet(np.delete(jacobian, [4, 6] if constraint else [6], axis=0))[1]
        if constraint:
            direct -= np.log(constraint.jacobian(theta)[0, 4])
        gaps.append(volume.value - direct)
    assert np.ptp(gaps) < 1e-7
