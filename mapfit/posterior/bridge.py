"""The integral of a density, from draws of it, by bridge sampling.

With q the unnormalised density, g a normal one, and r times as many draws from g as from q, the integral Z solves

    sum over g's draws of q / (q + r Z g)  =  sum over q's draws of r Z g / (q + r Z g)

(Meng and Wong 1996, Statistica Sinica 6). Both fractions lie between 0 and 1, so the estimate has a finite variance
whatever the tails are. That of log Z is the sum of the two means' squared relative errors (Frühwirth-Schnatter 2004,
The Econometrics Journal 7).
"""

import math

import numpy as np
from scipy import linalg, optimize, special

from mapfit.graph.backends.routines import Routine
from mapfit.posterior.importance import LogIntegral
from mapfit.posterior.mixing import ess_of_mean

# The first third of each chain fits g. Using the same draws for the estimate would bias it.
FITTING_SHARE = 1 / 3
# This is r. A draw from g costs one evaluation of q, and one from q about ten.
DRAWS_FROM_G = 6
# With fewer draws than this for each dimension, estimated correlations add more noise than they remove.
DRAWS_FOR_CORRELATIONS = 40


def bridge(log_density: Routine, draws: np.ndarray, random: np.random.Generator) -> LogIntegral:
    """The log of the integral of ``exp(log_density)``, from Markov chains of it, `draws` (chains, draws, n)."""
    chains, length, size = draws.shape
    split = int(FITTING_SHARE * length)
    fitting = draws[:, :split].reshape(-1, size)
    from_q = draws[:, split:].reshape(-1, size)
    mean = fitting.mean(axis=0)
    cov_factor = np.diag(fitting.std(axis=0))
    if len(fitting) >= DRAWS_FOR_CORRELATIONS * size:
        cov_factor = np.linalg.cholesky(np.atleast_2d(np.cov(fitting.T)))
    from_g = mean + random.normal(size=(DRAWS_FROM_G * len(from_q), size)) @ cov_factor.T
    log_normaliser = np.log(cov_factor.diagonal()).sum() + size * math.log(2 * math.pi) / 2

    def log_ratios(points: np.ndarray) -> np.ndarray:
        """log(q / g). Outside its support q is zero."""
        standard = linalg.solve_triangular(cov_factor, (points - mean).T, lower=True)
        log_q = log_density.at_rows(points)[0]
        return np.where(np.isfinite(log_q), log_q, -np.inf) + (standard**2).sum(axis=0) / 2 + log_normaliser

    at_q = log_ratios(from_q)
    at_g = log_ratios(from_g)
    both = np.concatenate([at_q, at_g])
    finite = both[np.isfinite(both)]
    if len(finite) <= len(at_q):
        return LogIntegral(math.nan, math.inf)

    def imbalance(log_rz: float) -> float:
        return special.expit(at_g - log_rz).sum() - special.expit(log_rz - at_q).sum()

    margin = math.log(2 * len(both))  # this far beyond every ratio, one of the two sums is sure to be the larger
    log_rz = optimize.brentq(imbalance, finite.min() - margin, finite.max() + margin)
    by_g = special.expit(at_g - log_rz)
    by_q = special.expit(log_rz - at_q)
    effective = ess_of_mean(by_q.reshape(chains, -1))
    variance = by_g.var() / by_g.mean() ** 2 / len(by_g) + by_q.var() / by_q.mean() ** 2 / effective
    return LogIntegral(log_rz - math.log(DRAWS_FROM_G), math.sqrt(variance))
