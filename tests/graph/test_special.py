import mpmath as mp
import numpy as np
import pytest
from scipy import special as scipy_special

from mapfit.numerics import special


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
    assert special.difference(special.log_gammaincc, 0, order, np.float64(shape), x) == pytest.approx(
        expected, rel=1e-7
    )


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("copies", [1, 100])
def test_derivatives_of_log_gamma_below_zero(order, copies):
    x = np.tile([-40.3, -11.6, -1.25, -0.4, 2.0], copies)
    np.testing.assert_allclose(special.log_gamma(order, x), scipy_special.polygamma(order - 1, x), rtol=1e-11)


def test_trigamma_far_below_zero():
    assert special.log_gamma(2, np.float64(-1e14 - 0.5)) == pytest.approx(np.pi**2)
