"""The generalised extreme value and generalised Pareto distributions.

Both are written through the reduced variate log(1 + xi z) / xi, with z = (y - mu) / sigma, which is a
standard Gumbel for the first and a standard exponential for the second.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value, check_parameters
from pymc.distributions.distribution import Continuous
from pymc.distributions.shape_utils import maybe_resize
from pytensor.tensor import TensorVariable
from scipy.special import zeta

from mapfit.compat.pymc import mean_methods, printed_as
from mapfit.distributions.base import DrawnRV, TensorFunction, broadcast_point

# The second derivative of f(u) / u loses eps / u^2 to cancellation, and that of a series of six terms
# is off by about 4 u^4. Changing over here keeps both below 1e-9.
SERIES_RADIUS = 1e-3
LOG1P_SERIES = [(-1) ** k / (k + 1) for k in range(6)]
EXPM1_SERIES = [1 / math.factorial(k + 1) for k in range(6)]
LOG_GAMMA_SERIES = [np.euler_gamma, *(float(zeta(k)) / k for k in range(2, 7))]


def _over_shape(function: TensorFunction, series: Sequence[float], xi: Any, z: Any) -> TensorVariable:
    """function(xi z) / xi, with its derivatives right through xi = 0."""
    u = xi * z
    # The first test is usually one for all rows, and then spares them the series.
    near = (pt.abs(xi) < SERIES_RADIUS) & (pt.abs(u) < SERIES_RADIUS)
    polynomial = series[-1]
    for coefficient in reversed(series[:-1]):
        polynomial = coefficient + u * polynomial
    # A reverse-mode gradient, as in pm.sample, passes through the unused branch too.
    return pt.switch(near, z * polynomial, function(u) / pt.switch(near, 1.0, xi))


def to_reduced(value: Any, mu: Any, sigma: Any, xi: Any) -> tuple[TensorVariable, TensorVariable]:
    """The reduced variate of a value, and whether it has one."""
    z = (value - mu) / sigma
    return _over_shape(pt.log1p, LOG1P_SERIES, xi, z), 1 + xi * z > 0


def from_reduced(reduced: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
    """The value mu + sigma (exp(xi reduced) - 1) / xi of a finite reduced variate."""
    return mu + sigma * _over_shape(pt.expm1, EXPM1_SERIES, xi, reduced)


def _at_any_reduced(reduced: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
    """As from_reduced, with an infinite variate at the end of the support."""
    end = pt.switch(pt.sign(reduced) * xi < 0, mu - sigma / pt.switch(pt.eq(xi, 0), 1, xi), reduced)
    return pt.switch(pt.isinf(reduced), end, from_reduced(reduced, mu, sigma, xi))


def _tail(inner: Any, inside: Any, above: Any, value: Any, ends: tuple[float, float]) -> TensorVariable:
    """A log tail probability, which has the values `ends` below and above the support."""
    return pt.switch(inside & ~pt.isinf(value), inner, pt.switch(above, ends[1], ends[0]))


def _checked(result: TensorVariable, sigma: Any) -> TensorVariable:
    return check_parameters(result, sigma > 0, msg="sigma > 0")


def _checked_quantile(reduced: Any, value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
    quantile = check_icdf_value(_at_any_reduced(reduced, mu, sigma, xi), value)
    return check_icdf_parameters(quantile, sigma > 0, msg="sigma > 0")


class ExtremeRV(DrawnRV):
    """The Op of a distribution with the parameters mu, sigma and xi."""

    extended_signature = "[rng],[size],(),(),()->[rng],()"

    @staticmethod
    def reduced_level(n: np.ndarray) -> np.ndarray:
        """The reduced variate that is exceeded once in `n` observations."""
        raise NotImplementedError


@printed_as("GEV")
class GEVRV(ExtremeRV):
    """The Op of `GEV`, whose reduced variate is a standard Gumbel."""

    name = "gev"

    @staticmethod
    def reduced_level(n: np.ndarray) -> np.ndarray:
        return -np.log(-np.log1p(-1 / n))

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        rng, reduced = pt.random.gumbel(0.0, 1.0, size=size, rng=rng, return_next_rng=True)
        return rng, from_reduced(reduced, *parameters)


class GEV(Continuous):
    """The generalised extreme value distribution, for block maxima.

    Its distribution function is ``exp(-(1 + xi * (y - mu) / sigma) ** (-1 / xi))``.

    Parameters
    ----------
    mu : tensor_like
        Location.
    sigma : tensor_like
        Scale, positive.
    xi : tensor_like
        Shape. Positive is a heavy tail, zero is the Gumbel, and negative has an upper end. It is
        minus the ``c`` of ``scipy.stats.genextreme``.

    Examples
    --------
    >>> import pymc as pm
    >>> maximum = GEV.dist(mu=0, sigma=1, xi=0)
    >>> float(pm.logp(maximum, 0.0).eval(mode="FAST_COMPILE"))
    -1.0
    """

    rv_type = GEVRV
    rv_op = GEVRV.rv_op

    @classmethod
    def dist(cls, mu: Any = 0.0, sigma: Any = 1.0, xi: Any = 0.0, **kwargs: Any) -> TensorVariable:
        """The distribution outside a model."""
        return super().dist([mu, sigma, xi], **kwargs)

    def support_point(rv: Any, size: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """The median."""
        return broadcast_point(from_reduced(-math.log(math.log(2)), mu, sigma, xi), size)

    def logp(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """The log density."""
        reduced, inside = to_reduced(value, mu, sigma, xi)
        density = -pt.log(sigma) - (1 + xi) * reduced - pt.exp(-reduced)
        return _checked(pt.switch(inside, density, -np.inf), sigma)

    def logcdf(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """log P(Y <= value)."""
        reduced, inside = to_reduced(value, mu, sigma, xi)
        return _checked(_tail(-pt.exp(-reduced), inside, value > mu, value, (-np.inf, 0.0)), sigma)

    def logccdf(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """log P(Y > value)."""
        reduced, inside = to_reduced(value, mu, sigma, xi)
        inner = pt.log1mexp(-pt.exp(-reduced))
        return _checked(_tail(inner, inside, value > mu, value, (0.0, -np.inf)), sigma)

    def icdf(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """The quantile at the probability `value`."""
        return _checked_quantile(-pt.log(-pt.log(value)), value, mu, sigma, xi)


@mean_methods.register(GEVRV)
def _gev_mean(op: Any, rv: Any, rng: Any, size: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
    # (gamma(1 - xi) - 1) / xi is the value of the reduced variate log(gamma(1 - xi)) / xi.
    reduced = _over_shape(lambda u: pt.gammaln(1 - u), LOG_GAMMA_SERIES, xi, 1.0)
    return maybe_resize(pt.switch(xi < 1, from_reduced(reduced, mu, sigma, xi), np.inf), size)


@printed_as("GenPareto")
class GenParetoRV(ExtremeRV):
    """The Op of `GenPareto`, whose reduced variate is a standard exponential."""

    name = "genpareto"

    @staticmethod
    def reduced_level(n: np.ndarray) -> np.ndarray:
        return np.log(n)

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        rng, reduced = pt.random.exponential(1.0, size=size, rng=rng, return_next_rng=True)
        return rng, from_reduced(reduced, *parameters)


class GenPareto(Continuous):
    """The generalised Pareto distribution, for the values above a threshold.

    The probability of exceeding ``y`` is ``(1 + xi * (y - mu) / sigma) ** (-1 / xi)``.

    Parameters
    ----------
    mu : tensor_like
        The threshold, where the support starts.
    sigma : tensor_like
        Scale, positive.
    xi : tensor_like
        Shape. Positive is a heavy tail, zero is the exponential, and negative has an upper end.

    Examples
    --------
    >>> import pymc as pm
    >>> exceedance = GenPareto.dist(mu=30, sigma=2, xi=1)
    >>> round(float(pm.icdf(exceedance, 0.5).eval(mode="FAST_COMPILE")), 6)
    32.0
    """

    rv_type = GenParetoRV
    rv_op = GenParetoRV.rv_op

    @classmethod
    def dist(cls, mu: Any = 0.0, sigma: Any = 1.0, xi: Any = 0.0, **kwargs: Any) -> TensorVariable:
        """The distribution outside a model."""
        return super().dist([mu, sigma, xi], **kwargs)

    def support_point(rv: Any, size: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """The median."""
        return broadcast_point(from_reduced(math.log(2), mu, sigma, xi), size)

    def logp(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """The log density."""
        reduced, inside = to_reduced(value, mu, sigma, xi)
        density = pt.switch(inside, -pt.log(sigma) - (1 + xi) * reduced, -np.inf)
        return _checked(pt.switch(value >= mu, density, -np.inf), sigma)

    def logcdf(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """log P(Y <= value)."""
        reduced, inside = to_reduced(value, mu, sigma, xi)
        above = value > mu
        return _checked(_tail(pt.log1mexp(-reduced), inside & above, above, value, (-np.inf, 0.0)), sigma)

    def logccdf(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """log P(Y > value)."""
        reduced, inside = to_reduced(value, mu, sigma, xi)
        above = value > mu
        return _checked(_tail(-reduced, inside & above, above, value, (0.0, -np.inf)), sigma)

    def icdf(value: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
        """The quantile at the probability `value`."""
        return _checked_quantile(-pt.log1p(-value), value, mu, sigma, xi)


@mean_methods.register(GenParetoRV)
def _genpareto_mean(op: Any, rv: Any, rng: Any, size: Any, mu: Any, sigma: Any, xi: Any) -> TensorVariable:
    return maybe_resize(pt.switch(xi < 1, mu + sigma / (1 - xi), np.inf), size)
