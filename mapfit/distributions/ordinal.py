"""The cumulative link distribution, for an ordered response.

PyMC's OrderedLogistic subtracts probabilities, which cancels in the tails, and forms every level's for
every row. This one takes only the two cutpoints beside the observed level, on the log scale.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.dist_math import check_parameters, normal_lccdf, normal_lcdf
from pytensor.tensor import TensorVariable

from mapfit.compat.pymc import logcdf_methods, logp_methods, printed_as, support_point_methods
from mapfit.distributions.base import DrawnRV, broadcast_point, log_between


@printed_as("Ordered")
class OrderedRV(DrawnRV):
    """A level from 0 up, with P(level <= j) = F(cutpoints[j] - eta). A subclass gives log F and log(1 - F)."""

    name = "ordered"
    extended_signature = "[rng],[size],(),(k)->[rng],()"

    @staticmethod
    def log_cdf(x: TensorVariable) -> TensorVariable:
        """log F(x)."""
        raise NotImplementedError

    @staticmethod
    def log_sf(x: TensorVariable) -> TensorVariable:
        """log(1 - F(x))."""
        raise NotImplementedError

    @classmethod
    def draw(cls, rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        eta, cutpoints = parameters
        rng, uniform = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
        below = cls.log_cdf(cutpoints - eta[..., None]) < pt.log(uniform)[..., None]
        return rng, below.sum(axis=-1)


class OrderedLogitRV(OrderedRV):
    """F is the logistic distribution: proportional odds."""

    @staticmethod
    def log_cdf(x: TensorVariable) -> TensorVariable:
        return -pt.softplus(-x)

    @staticmethod
    def log_sf(x: TensorVariable) -> TensorVariable:
        return -pt.softplus(x)


class OrderedProbitRV(OrderedRV):
    """F is the standard normal distribution."""

    @staticmethod
    def log_cdf(x: TensorVariable) -> TensorVariable:
        return normal_lcdf(0, 1, x)

    @staticmethod
    def log_sf(x: TensorVariable) -> TensorVariable:
        return normal_lccdf(0, 1, x)


class OrderedCloglogRV(OrderedRV):
    """F(x) = 1 - exp(-exp(x)): proportional hazards."""

    @staticmethod
    def log_cdf(x: TensorVariable) -> TensorVariable:
        return pt.log1mexp(-pt.exp(x))

    @staticmethod
    def log_sf(x: TensorVariable) -> TensorVariable:
        return -pt.exp(x)


ORDERED = {"logit": OrderedLogitRV, "probit": OrderedProbitRV, "cloglog": OrderedCloglogRV}


def _cut(level: Any, eta: Any, cutpoints: Any) -> TensorVariable:
    """The upper cutpoint of a level, less the linear predictor."""
    return cutpoints[pt.clip(level, 0, cutpoints.shape[0] - 1).astype("int64")] - eta


def _checked(result: TensorVariable, cutpoints: Any) -> TensorVariable:
    return check_parameters(result, cutpoints[1:] > cutpoints[:-1], msg="the cutpoints increase")


@logp_methods.register(OrderedRV)
def _ordered_logp(op: Any, values: Any, rng: Any, size: Any, eta: Any, cutpoints: Any, **_: Any) -> Any:
    [value] = values
    top = cutpoints.shape[0]
    lower, upper = _cut(value - 1, eta, cutpoints), _cut(value, eta, cutpoints)
    # The first and last levels have one cutpoint. A stand-in for the other keeps reverse-mode gradients finite.
    at_an_end = pt.eq(value, 0) | pt.eq(value, top)
    between = log_between(op.log_cdf, op.log_sf, lower, upper + at_an_end)
    ends = pt.switch(pt.eq(value, 0), op.log_cdf(upper), op.log_sf(lower))
    result = pt.switch(at_an_end, ends, between)
    return _checked(pt.switch((value < 0) | (value > top), -np.inf, result), cutpoints)


@logcdf_methods.register(OrderedRV)
def _ordered_logcdf(op: Any, value: Any, rng: Any, size: Any, eta: Any, cutpoints: Any) -> TensorVariable:
    result = pt.switch(value >= cutpoints.shape[0], 0.0, op.log_cdf(_cut(value, eta, cutpoints)))
    return _checked(pt.switch(value < 0, -np.inf, result), cutpoints)


@support_point_methods.register(OrderedRV)
def _ordered_support_point(op: Any, rv: Any, rng: Any, size: Any, eta: Any, cutpoints: Any) -> Any:
    return broadcast_point((cutpoints < eta[..., None]).sum(axis=-1), size)
