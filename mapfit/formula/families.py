"""The families that `regression` knows, one entry each. Parameters have PyMC's names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import normal_lcdf
from scipy.special import xlog1py, xlogy

from mapfit.distributions import hurdle
from mapfit.distributions.base import TensorFunction
from mapfit.distributions.extremes import GEV
from mapfit.distributions.loglogistic import LogLogistic
from mapfit.distributions.ordinal import ORDERED
from mapfit.errors import ModelError
from mapfit.formula import supports

# Each is written so that its logarithm stays accurate far into both tails.
INVERSE_LINKS: dict[str, TensorFunction] = {
    "identity": lambda eta: eta,
    "log": pt.exp,
    "inverse": pt.reciprocal,
    "logit": pt.sigmoid,
    "probit": lambda eta: pt.exp(normal_lcdf(0, 1, eta)),
    "cloglog": lambda eta: 1 - pt.exp(-pt.exp(eta)),
}


@dataclass(frozen=True)
class Family:
    """A response distribution.

    Attributes
    ----------
    distribution : callable
        Takes the main parameter, then by keyword the others and `size`.
    support : ResponseSupport
        What the response may hold.
    links : tuple of str
        The links of the main parameter, the default first.
    others : mapping
        The link that each other parameter has when it is given a formula, which also implies its range.
    deviance, variance : callable, optional
        The unit deviance of (y, mean) and the variance function of the mean, as in a generalised linear
        model. Both also take, by keyword, the trials and the other parameters.
    main : str
        The name of the main parameter.
    main_is_logarithm : bool
        Whether that is in the units of the response's logarithm.
    """

    distribution: Callable[..., Any]
    support: supports.ResponseSupport
    links: tuple[str, ...]
    others: Mapping[str, str] = field(default_factory=dict)
    deviance: Callable[..., np.ndarray] | None = None
    variance: Callable[..., np.ndarray] | None = None
    main: str = "mu"
    main_is_logarithm: bool = False

    @property
    def has_trials(self) -> bool:
        """Whether the response counts successes, and `distribution` takes `trials`."""
        return self.support is supports.SUCCESSES

    @property
    def has_cutpoints(self) -> bool:
        """Whether the response is ordered, and `distribution` takes `cutpoints` and `link`."""
        return self.support is supports.ORDERED

    @property
    def has_equation_per_level(self) -> bool:
        """Whether the response is categorical, with a linear predictor for each level but the first."""
        return self.support is supports.UNORDERED


def _binomial_deviance(y: Any, mean: Any, trials: Any = 1.0) -> np.ndarray:
    return 2 * (xlogy(y, y) - xlogy(y, mean) + xlogy(trials - y, trials - y) - xlogy(trials - y, trials - mean))


def _binomial_variance(mean: Any, trials: Any = 1.0) -> np.ndarray:
    return mean * (1 - mean / np.maximum(trials, 1))


def _gamma_deviance(y: Any, mean: Any) -> np.ndarray:
    return 2 * ((y - mean) / mean - np.log(y / mean))


def _negative_binomial_deviance(y: Any, mean: Any, alpha: Any) -> np.ndarray:
    return 2 * (xlogy(y, y / mean) - xlog1py(y + alpha, (y - mean) / (mean + alpha)))


def _categorical(eta: Any, size: Any) -> Any:
    return pm.Categorical.dist(logit_p=pt.concatenate([pt.zeros((eta.shape[0], 1)), eta], axis=1), size=size)


PROBABILITY = ("logit", "probit", "cloglog")
MEAN = ("log", "identity")
# A name this similar to a family's is a slip of the keys. "Quasipoisson" is less like "poisson", and is not one.
MISSPELT = 0.8

_ordered = Family(
    lambda eta, cutpoints, link, size: ORDERED[link].rv_op(eta, cutpoints, size=size),
    supports.ORDERED,
    PROBABILITY,
    main="eta",
)

FAMILIES = {
    "normal": Family(
        pm.Normal.dist,
        supports.REAL,
        ("identity", "log", "inverse"),
        {"sigma": "log"},
        deviance=lambda y, mean, sigma: (y - mean) ** 2,
        variance=lambda mean, sigma: np.ones_like(mean),
    ),
    "studentt": Family(
        lambda mu, **rest: pm.StudentT.dist(mu=mu, **rest),
        supports.REAL,
        ("identity", "log"),
        {"sigma": "log", "nu": "log"},
    ),
    "lognormal": Family(pm.LogNormal.dist, supports.POSITIVE, ("identity",), {"sigma": "log"}, main_is_logarithm=True),
    "gamma": Family(
        lambda mu, alpha, size: pm.Gamma.dist(alpha, alpha / mu, size=size),
        supports.POSITIVE,
        (*MEAN, "inverse"),
        {"alpha": "log"},
        deviance=lambda y, mean, alpha: _gamma_deviance(y, mean),
        variance=lambda mean, alpha: mean**2,
    ),
    "beta": Family(lambda mu, **rest: pm.Beta.dist(mu=mu, **rest), supports.PROPORTION, PROBABILITY, {"nu": "log"}),
    "weibull": Family(
        lambda scale, alpha, size: pm.Weibull.dist(alpha, scale, size=size),
        supports.POSITIVE,
        ("log",),
        {"alpha": "log"},
        main="beta",
    ),
    "exponential": Family(
        lambda scale, size: pm.Exponential.dist(scale=scale, size=size),
        supports.POSITIVE,
        (*MEAN, "inverse"),
        deviance=_gamma_deviance,
        variance=lambda mean: mean**2,
        main="scale",
    ),
    "loglogistic": Family(LogLogistic.dist, supports.POSITIVE, ("log",), {"alpha": "log"}, main="scale"),
    "gumbel": Family(
        lambda mu, sigma, size: pm.Gumbel.dist(mu, sigma, size=size),
        supports.REAL,
        ("identity", "log"),
        {"sigma": "log"},
    ),
    "gev": Family(GEV.dist, supports.REAL, ("identity", "log"), {"sigma": "log", "xi": "identity"}),
    "bernoulli": Family(
        pm.Bernoulli.dist,
        supports.BINARY,
        (*PROBABILITY, "log", "identity"),
        deviance=_binomial_deviance,
        variance=_binomial_variance,
        main="p",
    ),
    "binomial": Family(
        lambda p, trials, size: pm.Binomial.dist(trials.astype("int64"), p, size=size),
        supports.SUCCESSES,
        (*PROBABILITY, "log", "identity"),
        deviance=_binomial_deviance,
        variance=_binomial_variance,
        main="p",
    ),
    "poisson": Family(
        pm.Poisson.dist,
        supports.COUNT,
        MEAN,
        deviance=lambda y, mean: 2 * (xlogy(y, y) - xlogy(y, mean) - (y - mean)),
        variance=lambda mean: mean,
    ),
    "negativebinomial": Family(
        pm.NegativeBinomial.dist,
        supports.COUNT,
        MEAN,
        {"alpha": "log"},
        deviance=_negative_binomial_deviance,
        variance=lambda mean, alpha: mean + mean**2 / alpha,
    ),
    "zeroinflatedpoisson": Family(
        lambda mu, **rest: pm.ZeroInflatedPoisson.dist(mu=mu, **rest), supports.COUNT, MEAN, {"psi": "logit"}
    ),
    "zeroinflatednegativebinomial": Family(
        lambda mu, **rest: pm.ZeroInflatedNegativeBinomial.dist(mu=mu, **rest),
        supports.COUNT,
        MEAN,
        {"psi": "logit", "alpha": "log"},
    ),
    "zeroinflatedbinomial": Family(
        lambda p, trials, **rest: pm.ZeroInflatedBinomial.dist(n=trials.astype("int64"), p=p, **rest),
        supports.SUCCESSES,
        PROBABILITY,
        {"psi": "logit"},
        main="p",
    ),
    "hurdlepoisson": Family(
        lambda mu, **rest: hurdle.HurdlePoisson.dist(mu=mu, **rest), supports.COUNT, MEAN, {"psi": "logit"}
    ),
    "hurdlenegativebinomial": Family(
        lambda mu, **rest: hurdle.HurdleNegativeBinomial.dist(mu=mu, **rest),
        supports.COUNT,
        MEAN,
        {"psi": "logit", "alpha": "log"},
    ),
    "hurdlegamma": Family(
        lambda mu, psi, alpha, size: pm.HurdleGamma.dist(psi, alpha, alpha / mu, size=size),
        supports.NOT_NEGATIVE,
        MEAN,
        {"psi": "logit", "alpha": "log"},
    ),
    "hurdlelognormal": Family(
        lambda mu, **rest: pm.HurdleLogNormal.dist(mu=mu, **rest),
        supports.NOT_NEGATIVE,
        ("identity",),
        {"psi": "logit", "sigma": "log"},
        main_is_logarithm=True,
    ),
    "ordered": _ordered,
    "orderedlogistic": replace(_ordered, links=("logit",)),
    "orderedprobit": replace(_ordered, links=("probit",)),
    "categorical": Family(_categorical, supports.UNORDERED, ("logit",), main="logit_p"),
}


def family_key(name: object) -> str:
    """The table's key for a name in any case, with or without underscores."""
    key = "".join(filter(str.isalnum, str(name).lower()))
    key = {"gaussian": "normal", "multinomial": "categorical"}.get(key, key)
    if key not in FAMILIES:
        close = get_close_matches(key, FAMILIES, n=1, cutoff=MISSPELT)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ModelError(
            f"Unknown name {name!r} in `family`.{hint} The families are {', '.join(FAMILIES)}. Any other can be "
            "written as a PyMC model."
        )
    return key
