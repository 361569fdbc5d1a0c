import mpmath
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.distributions.distribution import support_point
from pymc.distributions.moments.means import mean
from pymc.logprob.utils import ParameterValueError
from scipy import stats

from mapfit import GEV, GenPareto
from tests.formula.support import PYTHON, draw, evaluate

PEERS = [
    (GEV, lambda xi: stats.genextreme(-xi, 1.0, 2.0)),
    (GenPareto, lambda xi: stats.genpareto(xi, 1.0, 2.0)),
]
SHAPES = np.array([-0.7, -0.2, -1e-9, 0.0, 1e-4, 0.3, 1.5])


@pytest.mark.parametrize(("distribution", "peer"), PEERS)
def test_functions_match_scipy_inside_and_outside_the_support(distribution, peer):
    variable, peer = distribution.dist(1.0, 2.0, SHAPES), peer(SHAPES)
    y = np.array([-np.inf, -9, -0.3, 1, 1.001, 2.5, 8, 40, np.inf])[:, None]
    q = np.array([0, 1e-9, 0.2, 0.5, 0.99, 1])[:, None]
    with np.errstate(all="ignore"):
        expected = [peer.logpdf(y[1:-1]), peer.logcdf(y), peer.logsf(y), peer.ppf(q), peer.median()]
    graphs = [
        pm.logp(variable, y[1:-1]),
        pm.logcdf(variable, y),
        pm.logccdf(variable, y),
        pm.icdf(variable, q),
    ]
    for got, wanted in zip(evaluate([*graphs, support_point(variable)]), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize(("distribution", "peer"), PEERS)
def test_mean(distribution, peer):
    shapes = np.array([-0.7, 0.0, 9e-4, 0.3])
    np.testing.assert_allclose(evaluate(mean(distribution.dist(1.0, 2.0, shapes))), peer(shapes).mean())
    assert evaluate(mean(distribution.dist(1.0, 2.0, 1.5))) == np.inf


@pytest.mark.parametrize(("distribution", "peer"), PEERS)
@pytest.mark.parametrize("xi", [-0.3, 0.0, 0.4])
def test_draws(distribution, peer, xi):
    assert stats.kstest(draw(distribution.dist(1.0, 2.0, xi, size=4000)), peer(xi).cdf).pvalue > 0.01


@pytest.mark.parametrize("distribution", [GEV, GenPareto])
def test_derivatives_are_right_through_a_shape_of_zero(distribution):
    def exact(mu, sigma, xi):
        z = (3.0 - mu) / sigma
        reduced = mpmath.log1p(xi * z) / xi if xi else z
        return -mpmath.log(sigma) - (1 + xi) * reduced - (mpmath.exp(-reduced) if distribution is GEV else 0)

    point = [pt.dscalar() for _ in range(3)]
    gradient = pytensor.grad(pm.logp(distribution.dist(*point), 3.0), point)
    hessian = [pytensor.grad(entry, point) for entry in gradient]
    function = pytensor.function(point, [pt.stack(gradient), pt.stacklists(hessian)], mode=PYTHON)
    unit = np.eye(3, dtype=int)
    for xi in [0.0, 1e-12, -1e-7, 0.999e-3, 1.001e-3, -1.001e-3, 0.02, -0.4]:
        with mpmath.workdps(60):
            first = [float(mpmath.diff(exact, (1, 2, xi), tuple(a))) for a in unit]
            second = [[float(mpmath.diff(exact, (1, 2, xi), tuple(a + b))) for a in unit] for b in unit]
        got = function(1.0, 2.0, xi)
        np.testing.assert_allclose(got[0], first, atol=1e-11)
        np.testing.assert_allclose(got[1], second, atol=2e-9)


def test_a_scale_must_be_positive():
    with pytest.raises(ParameterValueError, match="sigma > 0"):
        evaluate(pm.logp(GEV.dist(0.0, -1.0, 0.1), 0.5))


def test_one_variable_may_be_two_parameters():
    both = pt.as_tensor(0.5) * 1
    assert draw(GenPareto.dist(both, both, 0.0, size=100)).min() >= 0.5
