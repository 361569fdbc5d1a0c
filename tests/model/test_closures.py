"""Functions and Ops that read more than their arguments."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
import pytest
from scipy import optimize, signal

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


@pytest.mark.parametrize("times", [Times, lambda factor: pt.elemwise.Elemwise(ScalarTimes(factor))])
def test_an_op_is_not_taken_for_an_equal_one_of_another_model(times):
    for factor in (1.0, 4.0):
        with pm.Model():
            pm.Normal("y", times(factor)(pm.Flat("b")), observed=[1.0, 3.0])
            assert mapfit.fit().params["b"] == pytest.approx(2 / factor)
