"""Hurdle distributions for counts.

PyMC's own truncate the count through its CDF and draw in a rejection loop. They have no closed-form mean, so
a prediction would sum over the counts of every row. Here, with p0 the count's chance of a zero in closed form,

    P(0) = 1 - psi,    P(y) = psi f(y) / (1 - p0),    E[Y] = psi mu / (1 - p0),

and a count known to be positive is drawn as one arrival plus those that follow it.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters
from pymc.distributions.distribution import Discrete
from pymc.distributions.shape_utils import maybe_resize
from pytensor.tensor import TensorVariable

from mapfit.compat.pymc import mean_methods, printed_as
from mapfit.distributions.base import DrawnRV, broadcast_point

# Beyond this, as in PyMC, a negative binomial is taken for a Poisson, since its log-gammas would cancel to noise.
POISSON_ALPHA = 1e10


def _log_zero(mu: Any, alpha: Any = None) -> TensorVariable:
    """The log probability of a zero: Poisson without alpha, and negative binomial with it."""
    return -mu if alpha is None else -alpha * pt.log1p(mu / alpha)


def _log_count(value: Any, mu: Any, alpha: Any = None) -> TensorVariable:
    """log f(value). PyMC's negative binomial forms alpha / (mu + alpha), which loses the digits of a small mu."""
    poisson = pm.logp(pm.Poisson.dist(mu), value)
    if alpha is None:
        return poisson
    ways = pt.gammaln(value + alpha) - pt.gammaln(alpha) - pt.gammaln(value + 1)
    result = ways + value * (pt.log(mu) - pt.log(alpha)) - (value + alpha) * pt.log1p(mu / alpha)
    result = pt.switch(alpha > POISSON_ALPHA, poisson, pt.switch(value < 0, -np.inf, result))
    return check_parameters(result, mu > 0, alpha > 0, msg="mu > 0, alpha > 0")


def _count_above(value: Any, mu: Any, alpha: Any = None) -> TensorVariable:
    """The count's chance of exceeding `value`, with its digits however small it is."""
    least = pt.maximum(pt.floor(value), 0) + 1
    above = pt.gammainc(least, mu) if alpha is None else pt.betainc(least, alpha, mu / (mu + alpha))
    return pt.switch(pt.isinf(value), 0.0, above)


def _checked(result: TensorVariable, psi: Any) -> TensorVariable:
    return check_parameters(result, psi >= 0, psi <= 1, msg="0 <= psi <= 1")


class HurdleRV(DrawnRV):
    """The Op of a hurdle, with the parameters psi and mu, and alpha for a negative binomial."""

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        psi, mu, *dispersion = parameters
        rng, passed = pt.random.bernoulli(psi, size=size, rng=rng, return_next_rng=True)
        rng, uniform = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
        # The cumulative hazard of the first arrival, given that it comes before time 1.
        hazard = -pt.log1p(uniform * pt.expm1(_log_zero(mu, *dispersion)))
        first, rate = hazard / mu, mu
        if dispersion:
            [alpha] = dispersion
            first = pt.expm1(hazard / alpha) * alpha / mu
            rng, gamma = pt.random.gamma(alpha + 1, scale=1.0, size=size, rng=rng, return_next_rng=True)
            rate = gamma / (alpha / mu + first)
        rng, later = pt.random.poisson(rate * pt.maximum(1 - first, 0), rng=rng, return_next_rng=True)
        return rng, passed * (1 + later)


@printed_as("HurdlePoisson")
class HurdlePoissonRV(HurdleRV):
    """The Op of `HurdlePoisson`."""

    name = "hurdle_poisson"
    extended_signature = "[rng],[size],(),()->[rng],()"


@printed_as("HurdleNegativeBinomial")
class HurdleNegativeBinomialRV(HurdleRV):
    """The Op of `HurdleNegativeBinomial`."""

    name = "hurdle_negative_binomial"
    extended_signature = "[rng],[size],(),(),()->[rng],()"


def _support_point(rv: Any, size: Any, psi: Any, mu: Any, *dispersion: Any) -> TensorVariable:
    return broadcast_point(pt.switch(psi < 0.5, 0, pt.ceil(mu)), size)


def _logp(value: Any, psi: Any, *count: Any) -> TensorVariable:
    positive = pt.log(psi) + _log_count(value, *count) - pt.log1mexp(_log_zero(*count))
    return _checked(pt.switch(pt.eq(value, 0), pt.log(1 - psi), positive), psi)


def _logcdf(value: Any, psi: Any, *count: Any) -> TensorVariable:
    beyond = -_count_above(value, *count) / pt.expm1(_log_zero(*count))
    return _checked(pt.switch(value < 0, -np.inf, pt.log1p(-psi * beyond)), psi)


@mean_methods.register(HurdleRV)
def _hurdle_mean(op: Any, rv: Any, rng: Any, size: Any, psi: Any, *count: Any) -> TensorVariable:
    return maybe_resize(-psi * count[0] / pt.expm1(_log_zero(*count)), size)


class HurdlePoisson(Discrete):
    """Zero with probability 1 - psi, and otherwise a positive Poisson count."""

    rv_type = HurdlePoissonRV
    rv_op = HurdlePoissonRV.rv_op
    support_point, logp, logcdf = _support_point, _logp, _logcdf

    @classmethod
    def dist(cls, psi: Any, mu: Any, **kwargs: Any) -> TensorVariable:
        """The distribution outside a model."""
        return super().dist([psi, mu], **kwargs)


class HurdleNegativeBinomial(Discrete):
    """Zero with probability 1 - psi, and otherwise a positive negative binomial count."""

    rv_type = HurdleNegativeBinomialRV
    rv_op = HurdleNegativeBinomialRV.rv_op
    support_point, logp, logcdf = _support_point, _logp, _logcdf

    @classmethod
    def dist(cls, psi: Any, mu: Any, alpha: Any, **kwargs: Any) -> TensorVariable:
        """The distribution outside a model."""
        return super().dist([psi, mu, alpha], **kwargs)
