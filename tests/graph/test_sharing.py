"""Forms that share an exponential keep the digits of the separate ones, out to infinity."""

import numpy as np
import pytest
from scipy import special

from mapfit.graph.backends.numpy import generate
from mapfit.graph.backends.sharing import with_shared_exponentials
from mapfit.graph.expression import algebra as a
from mapfit.graph.expression.node import input_slot, walk
from mapfit.numerics.special import log_sum_exp

SIZES = np.array([0, 1e-300, 1e-9, 0.3, 1, 20, 40, 700, 800, 1e300, np.inf])
VALUES = np.concatenate([SIZES, -SIZES, [np.nan]])


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_sigmoids_and_softpluses_share_one_exponential(sign):
    x = input_slot(0, rows=True)
    outputs = tuple(a.call(op, a.scale(x, side)) for op in ("sigmoid", "softplus") for side in (sign, -sign))
    assert sum(step.op == "exp" for step in walk(with_shared_exponentials(outputs, [x]))) == 1
    with np.errstate(all="ignore"):
        expected = [f(side * VALUES) for f in (special.expit, lambda v: np.logaddexp(0, v)) for side in (sign, -sign)]
        np.testing.assert_allclose(generate((x,), outputs)(VALUES), expected, rtol=1e-15)


@np.errstate(all="ignore")
def test_the_logarithm_of_a_sum_of_two():
    np.testing.assert_allclose(log_sum_exp(VALUES, VALUES[:, None]), np.logaddexp(VALUES, VALUES[:, None]), rtol=1e-15)
