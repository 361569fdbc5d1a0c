"""The time for 1,000 effective draws: from the call to the result, over the smallest bulk ESS.

Every contestant runs four chains of 1,000 draws with its own default tuning. A peer's best turn counts, so it has
its compiled code in the cache. It is also given the estimate to start from, and a draw of any effects, free of charge:
from PyMC's jittered start a chain gets stuck on the logit and on the GEV.
"""

import logging
import os
import time
import warnings
from functools import cache

import arviz as az
import numpy as np
import pymc as pm

import mapfit
from tests import reference, reference_models
from tests.benchmarks.core import normal_regression
from tests.benchmarks.harness import Job, Timed
from tests.posterior.evidences import CASES


def gev():
    _, data = reference.load("portpirie_gev")
    with pm.Model() as model:
        mapfit.GEV("y", mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), xi=pm.Flat("xi"), observed=data.sea_level)
    return model


def zero_inflated():
    """The inflation has a prior: with flat ones, its posterior is improper."""
    _, data = reference.load("biochemists_zip")
    X = np.column_stack([np.ones(len(data)), data.iloc[:, 1:]])
    with pm.Model() as model:
        mu, inflation = pm.math.exp(X @ pm.Flat("b", shape=6)), X @ pm.Normal("g", 0, 2.5, shape=6)
        pm.ZeroInflatedPoisson("art", psi=pm.math.sigmoid(-inflation), mu=mu, observed=data.art)
    return model


def mixed():
    random = np.random.default_rng(0)
    group, x = np.arange(2000) % 200, random.normal(size=2000)
    y = random.poisson(np.exp(0.5 * x + 0.5 * random.normal(size=200)[group]))
    with pm.Model() as model:
        effects = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=200)
        pm.Poisson("y", pm.math.exp(pm.Flat("a") + pm.Flat("b") * x + effects[group]), observed=y)
    return model


def radon():
    """Simulated like Gelman and Hill's 919 houses in 85 counties. It is non-centred, which suits the peer."""
    random = np.random.default_rng(0)
    shares = random.lognormal(0, 1, 85)
    county = np.concatenate([np.arange(85), random.choice(85, 919 - 85, p=shares / shares.sum())])
    floor = (random.random(919) < 0.17).astype(float)
    y = random.normal(1.5, 0.33, 85)[county] + random.normal(-0.65, 0.3, 85)[county] * floor
    with pm.Model() as model:
        a = pm.Normal("mu_a", 0, 10) + pm.Exponential("sigma_a", 1) * pm.Normal("a", shape=85)
        b = pm.Normal("mu_b", 0, 10) + pm.Exponential("sigma_b", 1) * pm.Normal("b", shape=85)
        pm.Normal("y", a[county] + b[county] * floor, pm.Exponential("sigma", 1), observed=random.normal(y, 0.72))
    return model


def stochastic_volatility(days=500):
    """PyMC's example. The scale of the walk's step is the slowest to mix."""
    random = np.random.default_rng(0)
    returns = np.exp(np.cumsum(random.normal(0, 0.1, days))) * random.standard_t(8, days)
    with pm.Model() as model:
        step = pm.Exponential("step", 10)
        level = pm.GaussianRandomWalk("level", sigma=step, init_dist=pm.Normal.dist(0, 10), shape=days)
        pm.StudentT("returns", nu=pm.Exponential("nu", 0.1), sigma=pm.math.exp(level), observed=returns)
    return model


def job(name, model, target, samplers=("nutpie", "pymc"), peer_ess=750):
    """The answers are the posterior quartiles, in standard deviations of one more run.

    They must agree to four Monte Carlo errors of a quartile at `peer_ess`, about the least that a peer reaches.
    """
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    names = [rv.name for rv in model.free_RVs]

    def matrix(idata):
        return np.concatenate([idata.posterior[name].values.reshape(4, 1000, -1) for name in names], axis=-1)

    def ours():
        return mapfit.fit(model, mcmc=True, random_seed=1, progressbar=False).idata

    def peer(sampler):
        still = {"compile_kwargs": {"jitter_rvs": set()}} if sampler == "nutpie" else {"init": "adapt_diag"}
        keywords = {"chains": 4, "cores": min(4, os.cpu_count()), "random_seed": 1, "progressbar": False, **still}
        return lambda: pm.sample(model=model, nuts_sampler=sampler, initvals=start(), **keywords)

    @cache
    def start():
        # nutpie refuses a start at which a gradient is exactly zero, as it may be at the maximum.
        point = {name: value * (1 + 1e-6) for name, value in mapfit.fit(model, progressbar=False).point.items()}
        return {name: x.values[0, -1] for name, x in ours().posterior.data_vars.items() if name in names} | point

    @cache
    def spread():
        return matrix(ours()).std(axis=(0, 1))

    def timed(sample):
        def call():
            began = time.perf_counter()
            draws = matrix(sample())
            seconds = time.perf_counter() - began
            ess = min(az.ess(draws[..., j], method="bulk") for j in range(draws.shape[-1]))
            return Timed(np.quantile(draws, [0.25, 0.5, 0.75], axis=(0, 1)) / spread(), 1000 * seconds / ess)

        return call

    peers = {f"pm.sample, {sampler}": timed(peer(sampler)) for sampler in samplers}
    atol = 4 * 1.36 / np.sqrt(peer_ess)
    return Job(f"1,000 effective draws, {name}", timed(ours), peers, rtol=0, atol=atol, target=target, memory=False)


def evidence(name):
    """Against the exact value, to four times the Monte Carlo error that is promised."""
    model, expected = CASES[name]()
    with warnings.catch_warnings(action="ignore"):  # an estimate may be on an edge
        fit = mapfit.fit(model, progressbar=False)
    return Job(
        f"evidence, {name}", lambda: fit.evidence().log_evidence, rtol=0, atol=0.08, expected=expected, memory=False
    )


def jobs():
    yield job("normal regression, 10,000 rows", normal_regression()[0], 5)
    if reference.has_data("ucla_logit"):
        yield job("admissions logit", reference_models.build("ucla_logit")[2], 2)
    yield job("GEV", gev(), 2)
    yield job("zero-inflated Poisson", zero_inflated(), 2)
    yield job("Poisson with 200 random effects", mixed(), None)
    yield job("radon, 85 intercepts and slopes", radon(), 2, ["nutpie"], peer_ess=500)
    yield job("stochastic volatility, 500 days", stochastic_volatility(), 2, ["nutpie"], peer_ess=50)
    yield from map(evidence, ["three components", "four components", "eight schools", "a Poisson hierarchy of 50"])
