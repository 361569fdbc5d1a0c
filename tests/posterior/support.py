"""Sampling quickly, and comparing draws with exact distributions to within their Monte Carlo error."""

import arviz as az
import numpy as np
import pymc as pm

import mapfit

LEVELS = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
SCHOOLS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def sampled(model, draws=1000, **keywords):
    return mapfit.fit(model, mcmc={"draws": draws, "chains": 2}, random_seed=1, progressbar=False, **keywords)


def assert_follows(draws, cdf):
    """The share of draws below each of five exact quantiles is within four standard errors of its level."""
    uniform = cdf(np.asarray(draws))
    for level in LEVELS:
        below = (uniform < level).astype(float)
        ess = az.ess(below, method="mean")
        assert ess > 100
        assert abs(below.mean() - level) < 4 * np.sqrt(level * (1 - level) / ess), (level, below.mean())


def grid_cdf(grid, density):
    total = np.concatenate([[0], np.cumsum(np.diff(grid) * (density[1:] + density[:-1]))])
    return lambda x: np.interp(x, grid, total / total[-1])


def binomial(successes=14, trials=20, prior=None):
    with pm.Model() as model:
        p = pm.Uniform("p", 0, 1) if prior is None else pm.Beta("p", *prior)
        pm.Deterministic("odds", p / (1 - p))
        pm.Binomial("y", n=trials, p=p, observed=successes)
    return model


def regression(rows=40, terms=("Intercept", "x"), prior=None):
    random = np.random.default_rng(0)
    X = np.column_stack([np.ones(rows), random.normal(5, 1, (rows, len(terms) - 1))])
    y = X.sum(axis=1) + random.normal(size=rows)
    with pm.Model(coords={"term": list(terms), "row": range(rows)}) as model:
        beta = pm.Flat("beta", dims="term") if prior is None else pm.Normal("beta", 0, prior, dims="term")
        mu = pm.Deterministic("mu", pm.Data("X", X, dims=("row", "term")) @ beta, dims="row")
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=y, dims="row")
    return model, X, y


def schools(centred=True, y=SCHOOLS[0], errors=SCHOOLS[1]):
    with pm.Model() as model:
        mu, tau = pm.Flat("mu"), pm.HalfCauchy("tau", 5)
        if centred:
            theta = pm.Normal("theta", mu, tau, shape=len(y))
        else:
            theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", shape=len(y)))
        pm.Normal("y", theta, errors, observed=y)
    return model
