"""Values and derivatives far in the tails, against 60-digit arithmetic."""

import mpmath as mp
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def negative_binomial(y, mu, alpha):
    ways = mp.loggamma(y + alpha) - mp.loggamma(alpha) - mp.loggamma(y + 1)
    return ways - alpha * mp.log1p(mu / alpha) - y * mp.log1p(alpha / mu)


def student(y, nu):
    return mp.loggamma((nu + 1) / 2) - mp.loggamma(nu / 2) - mp.log(nu * mp.pi) / 2 - (nu + 1) / 2 * mp.log1p(y**2 / nu)


def both(p):
    return pm.Bernoulli("y", p=p, observed=[0, 1])


def censored(dist):
    return pm.Censored("y", dist, lower=None, upper=[1.0, 1.0], observed=[1.0, 1.0])


def logit_pair(t):
    return mp.log(sigmoid(t) * sigmoid(-t))


FAR, CUTS = (-800, -40, -6, 0, 6, 40, 800), np.array([-1.0, 1.0])
CASES = {
    "logit": (lambda t: both(pt.sigmoid(t)), logit_pair, FAR),
    "sigmoid by hand": (lambda t: both(1 / (1 + pt.exp(-t))), logit_pair, FAR),
    "odds by hand": (lambda t: both(pt.exp(t) / (1 + pt.exp(t))), logit_pair, FAR),
    "indexed sigmoid": (lambda t: both(pt.sigmoid(pt.stack([t, t, 2 * t]))[[1, 0]]), logit_pair, FAR),
    "probit": (lambda t: both(pm.math.invprobit(t)), lambda t: mp.log(mp.ncdf(t) * mp.ncdf(-t)), FAR),
    "probit by erf": (lambda t: both(0.5 + 0.5 * pt.erf(t / 2**0.5)), lambda t: mp.log(mp.ncdf(t) * mp.ncdf(-t)), FAR),
    "cloglog": (
        lambda t: both(1 - pt.exp(-pt.exp(t))),
        lambda t: mp.log(-mp.expm1(-mp.exp(t))) - mp.exp(t),
        (-40, 4, 8),
    ),
    "binomial": (lambda t: pm.Binomial("y", 1, logit_p=t, observed=[0, 1]), logit_pair, FAR),
    "poisson": (lambda t: pm.Poisson("y", pt.exp(t), observed=[0, 1]), lambda t: t - 2 * mp.exp(t), (-800, -40, 40)),
    "categorical": (lambda t: pm.Categorical("y", logit_p=pt.stack([0.0, t]), observed=[0, 1]), logit_pair, FAR),
    "ordered logit": (
        lambda t: pm.OrderedLogistic("y", eta=t, cutpoints=CUTS, observed=[0, 1, 2]),
        lambda t: mp.log(sigmoid(-1 - t) * sigmoid(t - 1) * (sigmoid(1 - abs(t)) - sigmoid(-1 - abs(t)))),
        (-800, -40, -28, 6, 40, 800),
    ),
    "ordered probit": (
        lambda t: pm.OrderedProbit("y", eta=t, cutpoints=CUTS, observed=[0, 1, 2]),
        lambda t: mp.log(mp.ncdf(-1 - t) * mp.ncdf(t - 1) * (mp.ncdf(1 - abs(t)) - mp.ncdf(-1 - abs(t)))),
        (-40, -9, 9, 40),
    ),
    "censored exponential": (
        lambda t: censored(pm.Exponential.dist(pt.exp(t))),
        lambda t: -2 * mp.exp(t),
        (-40, 6, 7, 20),
    ),
    "censored weibull": (
        lambda t: censored(pm.Weibull.dist(2, pt.exp(-t))),
        lambda t: -2 * mp.exp(2 * t),
        (-20, 3, 10),
    ),
    "censored normal": (lambda t: censored(pm.Normal.dist(t)), lambda t: 2 * mp.log(mp.ncdf(t - 1)), (-40, 1, 6)),
    "truncated normal": (
        lambda t: pm.TruncatedNormal("y", t, 1, lower=-1, upper=1, observed=[0.0]),
        lambda t: mp.log(mp.npdf(t) / (mp.ncdf(1 - abs(t)) - mp.ncdf(-1 - abs(t)))),
        (-30, 18, 30),
    ),
    "zero inflation": (
        lambda t: pm.ZeroInflatedPoisson("y", psi=pt.sigmoid(t), mu=1, observed=[0, 1]),
        lambda t: mp.log(sigmoid(-t) + sigmoid(t) / mp.e) + mp.log(sigmoid(t)) - 1,
        FAR,
    ),
    "hurdle": (
        lambda t: pm.HurdlePoisson("y", psi=0.5, mu=pt.exp(t), observed=[1]),
        lambda t: t - mp.log(2 * mp.expm1(mp.exp(t))),
        (-10, 7),
    ),
    "large dispersion": (
        lambda t: pm.NegativeBinomial("y", mu=3, alpha=pt.exp(t), observed=[0, 7]),
        lambda t: negative_binomial(0, 3, mp.exp(t)) + negative_binomial(7, 3, mp.exp(t)),
        (-10, 4, 14, 18),
    ),
    "nearly normal tails": (
        lambda t: pm.StudentT("y", nu=pt.exp(t), observed=[3.0]),
        lambda t: student(3, mp.exp(t)),
        (0, 5, 14, 18),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_tails(name):
    declare, exact, points = CASES[name]
    with pm.Model() as model:
        declare(pm.Flat("t"))
    density = density_of(problem_of(model))
    for t in points:
        with np.errstate(all="ignore"), mp.workdps(60):
            found = [np.asarray(part).item() for part in density.evaluate(np.array([float(t)]), 2)]
            expected = [float(part) for part in mp.diffs(exact, mp.mpf(t), 2)]
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-14, err_msg=f"at {t}")
