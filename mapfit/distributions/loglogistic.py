"""The log-logistic distribution, whose logarithm is logistic: S(t) = 1 / (1 + (t / scale) ** alpha)."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.continuous import PositiveContinuous
from pymc.distributions.dist_math import check_icdf_parameters, check_icdf_value, check_parameters
from pymc.distributions.shape_utils import maybe_resize
from pytensor.tensor import TensorVariable

from mapfit.compat.pymc import mean_methods, printed_as
from mapfit.distributions.base import DrawnRV, broadcast_point

_POSITIVE = "scale > 0, alpha > 0"


def _log_odds(value: Any, scale: Any, alpha: Any) -> TensorVariable:
    """log(F / S) at a positive value. Any other gets a finite stand-in, which keeps gradients finite."""
    return alpha * (pt.log(pt.switch(value > 0, value, 1.0)) - pt.log(scale))


def _where_positive(value: Any, inside: Any, outside: float, scale: Any, alpha: Any) -> TensorVariable:
    return check_parameters(pt.switch(value > 0, inside, outside), scale > 0, alpha > 0, msg=_POSITIVE)


@printed_as("LogLogistic")
class LogLogisticRV(DrawnRV):
    """The Op of `LogLogistic`."""

    name = "loglogistic"
    extended_signature = "[rng],[size],(),()->[rng],()"

    @staticmethod
    def draw(rng: Any, size: Any, *parameters: Any) -> tuple[Any, TensorVariable]:
        scale, alpha = parameters
        rng, log_odds = pt.random.logistic(0.0, 1.0, size=size, rng=rng, return_next_rng=True)
        return rng, scale * pt.exp(log_odds / alpha)


class LogLogistic(PositiveContinuous):
    """The distribution with the median `scale` and the shape `alpha`. It has a mean only if alpha > 1."""

    rv_type = LogLogisticRV
    rv_op = LogLogisticRV.rv_op

    @classmethod
    def dist(cls, scale: Any, alpha: Any, **kwargs: Any) -> TensorVariable:
        """The distribution outside a model."""
        return super().dist([scale, alpha], **kwargs)

    def support_point(rv: Any, size: Any, scale: Any, alpha: Any) -> TensorVariable:
        """The median."""
        return broadcast_point(pt.broadcast_arrays(scale, alpha)[0], size)

    def logp(value: Any, scale: Any, alpha: Any) -> TensorVariable:
        """The log density: f = alpha F S / t."""
        log_odds = _log_odds(value, scale, alpha)
        density = pt.log(alpha) - pt.log(pt.switch(value > 0, value, 1.0)) + log_odds - 2 * pt.softplus(log_odds)
        return _where_positive(value, density, -np.inf, scale, alpha)

    def logcdf(value: Any, scale: Any, alpha: Any) -> TensorVariable:
        """log P(Y <= value)."""
        return _where_positive(value, -pt.softplus(-_log_odds(value, scale, alpha)), -np.inf, scale, alpha)

    def logccdf(value: Any, scale: Any, alpha: Any) -> TensorVariable:
        """log P(Y > value)."""
        return _where_positive(value, -pt.softplus(_log_odds(value, scale, alpha)), 0.0, scale, alpha)

    def icdf(value: Any, scale: Any, alpha: Any) -> TensorVariable:
        """The quantile at the probability `value`."""
        quantile = scale * pt.exp((pt.log(value) - pt.log1p(-value)) / alpha)
        return check_icdf_parameters(check_icdf_value(quantile, value), scale > 0, alpha > 0, msg=_POSITIVE)


@mean_methods.register(LogLogisticRV)
def _mean(op: Any, rv: Any, rng: Any, size: Any, scale: Any, alpha: Any) -> TensorVariable:
    angle = np.pi / alpha
    return maybe_resize(pt.switch(alpha > 1, scale * angle / pt.sin(angle), np.inf), size)
