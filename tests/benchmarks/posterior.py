"""The time for 1,000 effective draws: from the call to the result, over the smallest bulk ESS.

Every contestant runs four chains of 1,000 draws with its own default tuning. A peer's best turn counts, so it has
its compiled code in the cache. It is also given the estimate to start from, free of charge: from PyMC's jittered
start a chain gets stuck on the logit and on the GEV.
"""

import logging
import os
import time
from functools import cache

import arviz as az
import numpy as np
import pymc as pm

import mapfit
from tests import reference, reference_models
from tests.benchmarks.core import normal_regression
from tests.benchmarks.harness import Job, Timed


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


def job(name, model, target):
    """The answers are the posterior quartiles, in standard deviations of one more run."""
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
        return {name: value * (1 + 1e-6) for name, value in mapfit.fit(model, progressbar=False).point.items()}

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

    peers = {f"pm.sample, {sampler}": timed(peer(sampler)) for sampler in ("nutpie", "pymc")}
    # A quartile's Monte Carlo error is 0.05 standard deviations at an ESS of 750.
    return Job(f"1,000 effective draws, {name}", timed(ours), peers, rtol=0, atol=0.2, target=target, memory=False)


def jobs():
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    yield job("normal regression, 10,000 rows", normal_regression()[0], 5)
    if reference.has_data("ucla_logit"):
        yield job("admissions logit", reference_models.build("ucla_logit")[2], 2)
    yield job("GEV", gev(), 2)
    yield job("zero-inflated Poisson", zero_inflated(), 2)
    yield job("Poisson with 200 random effects", mixed(), None)
