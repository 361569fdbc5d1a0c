"""The search for the effects' mode from far away, and the passes that it repeats until they are compiled."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import mapfit
from mapfit.api.fit import prepare
from mapfit.graph.backends import repeated
from mapfit.marginal.integrands import CoupledIntegrand, RowIntegrand

GROUP = np.arange(60) // 5
X = np.random.default_rng(0).normal(size=(60, 10))
Y = np.random.default_rng(1).normal(size=12)[GROUP] + np.random.default_rng(2).standard_t(4, 60)


class _Built(BaseException):
    pass


def marginal_of(declare, monkeypatch):
    """The `Marginal` that a fit would use, with no search."""

    def stop(marginal, *_):
        raise _Built(marginal)

    with monkeypatch.context() as patch, pm.Model():
        patch.setattr("mapfit.marginal.laplace.Marginal.evaluate", stop)
        declare()
        with pytest.raises(_Built) as built:
            mapfit.fit(random=["u"])
    return built.value.args[0]


def robust():
    u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=12)
    pm.StudentT("y", 4, mu=pm.Flat("a") + u[GROUP], sigma=1, observed=Y)


def binary():
    u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=12)
    pm.Bernoulli("y", logit_p=pm.Flat("a") + u[GROUP], observed=np.arange(60) % 5 <= GROUP % 4)


def slopes():
    u = pm.HalfFlat("sd", shape=2) * pm.Normal("u", shape=(12, 2))
    mean = pt.exp(pm.Flat("a") + u[GROUP, 0] + u[GROUP, 1] * X[:, 0])
    pm.NegativeBinomial("y", mean, pm.HalfFlat("shape"), observed=np.abs(Y).round())


def dense_design():
    pm.Bernoulli("y", logit_p=X @ pm.Normal("u", 0, pm.HalfFlat("sd"), shape=10), observed=Y > 0)


def with_a_sum():
    u = pm.ZeroSumNormal("u", pm.HalfFlat("sd"), shape=12)
    pm.Poisson("y", pt.exp(pm.Flat("a") + u[GROUP]), observed=np.abs(Y).round())


def ordered():
    cuts = pm.Flat("cuts", shape=2)
    eta = pm.HalfFlat("sd") * pm.Normal("u", shape=12)[GROUP]
    cutpoints = pt.stack([cuts[0] - pt.exp(cuts[1]) * (1 + GROUP % 2), cuts[0] + 0 * GROUP], axis=1)
    pm.OrderedLogistic("y", eta, cutpoints, observed=np.digitize(Y, [-1, 1]), compute_p=False)


def coupled():
    u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=10)
    pm.Normal("y", X @ pt.tanh(u + pm.Flat("a")), pm.HalfFlat("sigma"), observed=Y)


@pytest.mark.parametrize("declare", [robust, slopes, dense_design, with_a_sum, ordered, coupled])
@np.errstate(all="ignore")
def test_compiled_passes_agree_with_numpy(declare, monkeypatch):
    marginal = marginal_of(declare, monkeypatch)
    random = np.random.default_rng(0)
    mode = marginal.mode(random.uniform(0.5, 1, len(marginal.others)))
    point = mode.point + random.uniform(0, 0.1, len(mode.point))

    def results(integrand):
        gradient = integrand.integral(mode, 1, 1).gradient[marginal.others]
        return np.hstack([*integrand.expand(point), integrand.score(point), integrand.by_block(point), gradient])

    expected = results(marginal.integrand.without_history())
    monkeypatch.setattr(repeated, "CALLS_BEFORE_COMPILING", 1)
    integrand = marginal.integrand.without_history()
    results(integrand)
    assert isinstance(integrand, CoupledIntegrand if declare is coupled else RowIntegrand)
    assert all(x._routine is not None for x in integrand._passes.values())
    np.testing.assert_allclose(results(integrand), expected, rtol=1e-8, atol=1e-10)


def learners():
    """Six subjects, each with a rate and a level of their own, which lie apart among the effects."""
    u = pm.HalfFlat("sd", shape=(2, 1)) * pm.Normal("u", shape=(2, 6))
    rates = pt.sigmoid(pm.Flat("a") + u[0])
    beliefs = pytensor.scan(
        lambda x, belief, rate: belief + rate * (x - belief),
        pt.as_tensor(X[:10, :6]),
        u[1],
        rates,
        return_updates=False,
    )
    pm.Bernoulli("y", logit_p=beliefs, observed=Y.reshape(10, 6) > 0)


@pytest.mark.parametrize("declare", [coupled, learners])
@np.errstate(all="ignore")
def test_the_gradient_over_coupled_effects_takes_no_hessian(declare, monkeypatch):
    marginal = marginal_of(declare, monkeypatch)
    assert isinstance(marginal.integrand, CoupledIntegrand)
    theta = np.random.default_rng(0).uniform(0.7, 1, len(marginal.others))
    ends = [[marginal.evaluate(theta + side * step, 0).value for step in np.eye(len(theta))] for side in (1e-5, -1e-5)]
    marginal.evaluate(1.01 * theta, 1)  # the first finds the blocks
    marginal.mode(theta)
    monkeypatch.delattr(CoupledIntegrand, "expand")
    np.testing.assert_allclose(marginal.evaluate(theta, 1).gradient, np.subtract(*ends) / 2e-5, atol=1e-5)


def test_a_result_that_is_not_finite_is_left_to_numpy(monkeypatch):
    monkeypatch.setattr(repeated, "CALLS_BEFORE_COMPILING", 1)
    in_numpy = []

    def function(x, y):
        in_numpy.append(isinstance(x, np.ndarray))
        return (x / y).sum(), x * y

    wrapped = repeated.Repeated(function)
    with np.errstate(all="ignore"):
        totals = [wrapped(np.ones(3), np.full(3, y))[0] for y in (1.0, 2.0, 0.0)]
    assert totals == [3.0, 1.5, np.inf]
    assert sum(in_numpy) == 2


@pytest.mark.parametrize("declare", [robust, binary])
@pytest.mark.parametrize(("sd", "a"), [(30.0, 40.0), (1e3, -300.0), (1e5, 2e3)])
def test_a_distant_mode_takes_few_steps(declare, sd, a, monkeypatch):
    marginal = marginal_of(declare, monkeypatch)
    calls, expand = [], RowIntegrand.expand
    monkeypatch.setattr(RowIntegrand, "expand", lambda *given: calls.append(1) or expand(*given))
    with np.errstate(all="ignore"):
        mode = marginal.mode(np.array([sd, a]))
    assert len(calls) < 30

    def loss(eta, g):
        signs = np.where(np.arange(5) <= g % 4, 1, -1)
        rows = stats.t.logpdf(Y[g == GROUP] - eta, 4) if declare is robust else special.log_expit(signs * eta)
        return -rows.sum() + ((eta - a) / sd) ** 2 / 2

    found = a + mode.point[marginal.integrand.effects]
    for g in (0, 5, 10):
        assert found[g] == pytest.approx(optimize.minimize_scalar(loss, (-1, 1), args=(g,)).x, abs=1e-5)


@pytest.mark.parametrize("a", [1e-7, 1e-6, 1e-5])
def test_a_solve_from_beside_a_saddle_ends_at_the_mode(a, monkeypatch):
    y = np.array([4.0, 5.0, 6.0])

    def squared():
        pm.Normal("y", pm.Normal("u", pm.Flat("a"), 1, shape=3) ** 2, 0.5, observed=y)

    marginal = marginal_of(squared, monkeypatch)
    with np.errstate(all="ignore"):
        mode = marginal.mode(np.array([a]))
    np.testing.assert_allclose(mode.point[marginal.integrand.effects] ** 2, y - 1 / 8, rtol=1e-4)


@pytest.mark.slow
def test_a_maximum_under_a_spike_is_not_passed_over_in_silence():
    random = np.random.default_rng(1)
    design = random.normal(size=(100, 10))
    y = 85 + design[:, :3] @ [8, -5, 4] + random.normal(0, 15, 100)
    with pm.Model():
        sigma = pm.HalfNormal("sigma", 25)
        scale = pm.HalfStudentT("overall", 2, sigma / 10) * pm.HalfStudentT("local", 5, shape=10)
        slab = pm.InverseGamma("slab", 1, 0.1)
        beta = pm.Normal("z", shape=10) * scale * pt.sqrt(slab / (slab + scale**2))
        pm.Normal("y", pm.Normal("a", 100, 25) + design @ beta, sigma, observed=y)
        with pytest.warns(mapfit.FitWarning):
            fit = mapfit.fit(random=["overall", "z"])
    # The first maximum explains nothing, with sigma = 19.3. Least squares on the three true predictors leaves 15.
    assert fit.params["sigma"] < 17
    assert "approximation" in {finding.kind for finding in fit.diagnostics}


def test_the_slope_in_a_coupling_that_is_exactly_zero():
    random = np.random.default_rng(0)
    with pm.Model() as model:
        u = pm.Normal("u", 0, pm.HalfFlat("sd"), shape=8)
        spread = pt.linalg.solve(np.eye(8) - pm.Flat("rho") * random.uniform(size=(8, 8)) / 4, u)
        pm.Poisson("y", pt.exp(spread), observed=random.poisson(2, 8))
    marginal = prepare(model, False, None, None, random="auto").full.marginal
    slope = marginal.evaluate(np.array([0.8, 0.0]), 1).gradient[1]
    ahead, behind = (marginal.evaluate(np.array([0.8, rho]), 0).value for rho in (1e-4, -1e-4))
    assert slope == pytest.approx((ahead - behind) / 2e-4, rel=1e-5)
