"""Link functions, each written so that its logarithm stays accurate far into both tails."""

from dataclasses import dataclass

import pytensor.tensor as pt
from pymc.distributions.dist_math import normal_lccdf, normal_lcdf

from mapfit.distributions.base import Function

INVERSE_LINKS: dict[str, Function] = {
    "identity": lambda eta: eta,
    "log": pt.exp,
    "inverse": pt.reciprocal,
    "logit": pt.sigmoid,
    "probit": lambda eta: pt.exp(normal_lcdf(0, 1, eta)),
    "cloglog": lambda eta: 1 - pt.exp(-pt.exp(eta)),
}


@dataclass(frozen=True)
class Latent:
    """The standard distribution whose distribution function is the inverse of a link."""

    log_cdf: Function
    log_sf: Function


LATENT = {
    "logit": Latent(lambda x: -pt.softplus(-x), lambda x: -pt.softplus(x)),
    "probit": Latent(lambda x: normal_lcdf(0, 1, x), lambda x: normal_lccdf(0, 1, x)),
    "cloglog": Latent(lambda x: pt.log1mexp(-pt.exp(x)), lambda x: -pt.exp(x)),
}
