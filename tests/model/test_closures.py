"""Functions and Ops that read more than their arguments."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from scipy import optimize, signal, stats

import mapfit

X = np.random.default_rng(0).normal(size=40)
Y = signal.lfilter([2.0], [1, -0.5], X) + 0.3 * np.random.default_rng(1).normal(size=40)


def loop(step, *constants):
    return pytensor.scan(step, [pt.as_tensor(X)], [pt.zeros((), "float64")], list(constants), return_updates=False)


def nested(a, b):
    def step(x, last):
        inner = pytensor.scan(lambda total: total + b * x / 2, [], [a * last], n_steps=2, return_updates=False)
        return inner[-1]

    return loop(step)


LOOPS = {
    "both": lambda a, b: loop(lambda x, last: a * last + b * x),
    "one passed": lambda a, b: loop(lambda x, last, given: given * last + b * x, a),
    "an expression": lambda a, b: loop(lambda x, last: pt.stack([a, b]) @ pt.stack([last, x])),
    "with an array": lambda a, b: loop(lambda x, last: a * last + (b * np.array([0.25, 0.75])).sum() * x),
    "nested": nested,
}
PRIORS = (pm.Flat, lambda name: pm.Truncated(name, pm.Gamma.dist(2, np.ones(())), upper=9))


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("name", LOOPS)
def test_a_scan_may_read_parameters_from_outside(name, prior):
    with pm.Model():
        pm.Normal("y", LOOPS[name](prior("a"), prior("b")), 0.3, observed=Y)
        fit = mapfit.fit(priors=False, initvals={"a": 0.3})
    best = optimize.least_squares(lambda t: (Y - signal.lfilter(t[1:], [1, -t[0]], X)) / 0.3, [0.5, 1.0], xtol=1e-12)
    np.testing.assert_allclose(fit.params, best.x, rtol=1e-6)


@pytest.mark.parametrize("steps", [40, 80])
@pytest.mark.parametrize("is_nested", [False, True])
def test_an_array_that_a_step_reads_is_read_at_each_fit_and_only_then(steps, is_nested):
    x, y, shares = np.resize(X, steps), np.resize(Y, steps), np.array([0.25, 0.75])

    def inner(b):
        return (b * shares).sum()

    def step(x, b):
        return x * (
            pytensor.scan(inner, [], [None], [b], n_steps=1, return_updates=False)[0] if is_nested else inner(b)
        )

    with pm.Model() as model:
        mean = pytensor.scan(step, [pt.as_tensor(x)], [None], [pm.Flat("b")], return_updates=False)
        pm.Normal("y", mean, observed=y)
    slope = x @ y / (x @ x)
    first = mapfit.fit(model)
    shares *= 2
    assert mapfit.fit(model).params["b"] == pytest.approx(slope / 2)
    assert first.refit({"y": -y}).params["b"] == pytest.approx(-slope)
    np.testing.assert_allclose(first.predict()["estimate"], slope * x)


@pytest.mark.slow
def test_threads_may_share_pymcs_solver():
    rate, times = [1.0], np.arange(1, 41) / 10
    equation = pm.ode.DifferentialEquation(lambda y, t, p: [p[0] - rate[0] * y[0]], times, n_states=1, n_theta=1)
    rate[0] = 2.0  # so that only PyMC still has the equation as it was declared
    with pm.Model():
        pm.Normal("y", equation([0.0], [pm.Flat("b")])[:, 0], observed=Y)
        fit = mapfit.fit()
    inflows, curve = np.linspace(1, 2, 200), -np.expm1(-times)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda b: fit.loglike([b]), inflows))
    np.testing.assert_allclose(found, stats.norm.logpdf(Y, inflows[:, None] * curve).sum(axis=1), 1e-6)


def test_a_scan_that_draws_is_refused():
    noise = pm.Normal.dist()
    with pm.Model() as model:
        pm.Normal("y", loop(lambda x, last, b: noise * last + b * x, pm.Flat("b")), observed=Y)
    with pytest.raises(mapfit.ModelError, match="random draw"):
        mapfit.fit(model)


def test_a_changed_closure_inside_a_truncated_is_read_again():
    y, shift = np.array([1.0, 2.0, 3.0]), [0.0]
    with pm.Model() as model:
        base = pm.CustomDist.dist(
            pm.Flat("a"),
            logp=lambda v, a: pm.logp(pm.Normal.dist(a + shift[0]), v),
            logcdf=lambda v, a: pm.logcdf(pm.Normal.dist(a + shift[0]), v),
        )
        pm.Truncated("y", base, lower=-50, observed=y)
    for value in (0.0, 1.0):
        shift[0] = value
        assert mapfit.fit(model).params["a"] == pytest.approx(2 - value)


class Times(pytensor.graph.Op):
    __props__, itypes, otypes = (), [pt.dscalar], [pt.dscalar]

    def __init__(self, factor):
        self.factor = factor

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.asarray(inputs[0] * self.factor)


class ScalarTimes(ps.UnaryScalarOp):
    output_types_preference = staticmethod(ps.upgrade_to_float)

    def __init__(self, factor):
        self.factor = factor

    def impl(self, x):
        return x * self.factor


def test_an_op_of_the_data_is_not_taken_for_an_equal_one():
    with pm.Model():
        x = pm.Data("x", [1.0, 3.0])
        once, four_times = (pt.elemwise.Elemwise(ScalarTimes(factor))(x) for factor in (1.0, 4.0))
        pm.Normal("y", pm.Flat("b") * (once + four_times), observed=[5.0, 15.0])
        assert mapfit.fit().params["b"] == pytest.approx(1)


@pytest.mark.parametrize("times", [Times, lambda factor: pt.elemwise.Elemwise(ScalarTimes(factor))])
def test_an_op_is_not_taken_for_an_equal_one_of_another_model(times):
    for factor in (1.0, 4.0):
        with pm.Model():
            pm.Normal("y", times(factor)(pm.Flat("b")), observed=[1.0, 3.0])
            assert mapfit.fit().params["b"] == pytest.approx(2 / factor)
