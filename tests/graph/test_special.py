from dataclasses import replace
from functools import reduce

import mpmath as mp
import numpy as np
import pytest
from scipy import special as scipy_special

from mapfit.graph.backends.numpy import generate
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.derivatives import Derivative, placeholders
from mapfit.graph.expression.node import data_slot
from mapfit.numerics import special


def derivatives(name, wanted, *point):
    """The derivatives of a function at a point, each in the arguments at some positions in turn."""
    arguments = placeholders(len(point))
    outputs = [reduce(lambda y, i: Derivative(arguments[i])(y), way, a.call(name, *arguments)) for way in wanted]
    return generate(arguments, tuple(outputs))(*map(np.float64, point))


@pytest.mark.parametrize("order", [0, 1, 2, 3])
@pytest.mark.parametrize("x", [0.01, 3.0, 47.0, 49.0, 1e4, 1e9])
def test_log_rising_keeps_its_digits(order, x):
    steps = np.tile([0.0, 1, 2, 17], 100)
    function = mp.loggamma if order == 0 else lambda v: mp.polygamma(order - 1, v)
    with mp.workdps(50):
        expected = [float(function(mp.mpf(x) + step) - function(mp.mpf(x))) for step in steps[:4]]
    rtol = 1e-6 if order == 3 else 1e-11  # only Laplace's gradient uses the third, by a plain difference
    np.testing.assert_allclose(special.log_rising(order, np.float64(x), steps)[:4], expected, rtol=rtol)
    np.testing.assert_allclose(special.log_rising(order, np.full(400, x), steps)[:4], expected, rtol=rtol)


def test_trigamma():
    x = np.geomspace(1e-6, 1e9, 1000)
    np.testing.assert_allclose(special.log_gamma(2, x), scipy_special.polygamma(1, x), rtol=1e-14)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("shape", [0.05, 1.0, 30.0, 1e4])
def test_differences_in_the_shape_of_an_incomplete_gamma(order, shape):
    x = 1.02 * shape
    expected = mp.diff(lambda a: mp.log(mp.gammainc(a, x, mp.inf, regularized=True)), shape, order)
    (result,) = derivatives("log_gammaincc", [(0,) * order], shape, x)
    assert result == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("point", [(0.3, 0.8, 0.2), (2.0, 2.0, 0.97), (40.0, 3.0, 0.9), (300.0, 500.0, 0.36)])
def test_mixed_differences_in_the_shapes_of_an_incomplete_beta(point):
    wanted = [(0, 1), (1, 0), (0, 2), (0, 1, 2), (0, 0, 1)]
    with mp.workdps(30):
        expected = [
            float(
                mp.diff(lambda a, b, x: mp.log(mp.betainc(a, b, 0, x, True)), point, np.bincount(way, None, 3).tolist())
            )
            for way in wanted
        ]
    np.testing.assert_allclose(derivatives("log_betainc", wanted, *point), expected, 1e-6)


def test_a_censored_fit_takes_the_tail_only_in_censored_rows_and_once_for_each_shape(monkeypatch):
    counts = []

    def counted(shape, x):
        counts.append(np.count_nonzero(~np.isnan(x)))
        return special.log_gammaincc(shape, x)

    monkeypatch.setitem(a.FUNCTIONS, "log_gammaincc", replace(a.FUNCTIONS["log_gammaincc"], value=counted))
    shape, x = placeholders(2)
    censored = data_slot(0, boolean=True)
    value = a.switch(censored, a.call("log_gammaincc", shape, x), a.multiply(shape, x))
    slope = Derivative(shape)(value)
    outputs = value, slope, Derivative(shape)(slope), Derivative(x)(slope)
    rows = np.arange(10) < 3
    results = generate.__wrapped__((shape, x, censored), outputs)(2.0, np.full(10, 1.5), rows)
    assert counts == [3] * 9
    np.testing.assert_allclose(results[0], np.where(rows, np.log(scipy_special.gammaincc(2.0, 1.5)), 3.0))
    assert np.isfinite(results).all()


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("copies", [1, 100])
def test_derivatives_of_log_gamma_below_zero(order, copies):
    x = np.tile([-40.3, -11.6, -1.25, -0.4, 2.0], copies)
    np.testing.assert_allclose(special.log_gamma(order, x), scipy_special.polygamma(order - 1, x), rtol=1e-11)


def test_trigamma_far_below_zero():
    assert special.log_gamma(2, np.float64(-1e14 - 0.5)) == pytest.approx(np.pi**2)
