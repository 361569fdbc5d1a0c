"""Models that miss the row-wise path or sit at its edge, and growth with the number of rows."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.sparse
import pytensor.tensor as pt
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy import optimize, sparse, special
from sklearn.mixture import GaussianMixture

from tests.benchmarks.core import numbers, pymc_find_map
from tests.benchmarks.harness import Job


def estimates(model, **keywords):
    return lambda: numbers(model, **keywords)[0]


def glum_estimates(family, X, y):
    """It also computes the covariance, since that is part of the job."""
    fit = GeneralizedLinearRegressor(family=family, alpha=0, fit_intercept=False, gradient_tol=1e-8).fit(X, y)
    fit.covariance_matrix(X, y, robust=False, dispersion=1)
    return fit.coef_


def nonlinear_mean(random, rows):
    x = random.uniform(0, 10, rows)
    y = 1 + 3 * np.exp(-0.4 * x) + 0.3 * random.normal(size=rows)
    with pm.Model() as model:
        b = pm.Flat("b", shape=3)
        pm.Normal("y", b[0] + b[1] * pt.exp(-b[2] * x), pm.HalfFlat("sigma"), observed=y)
    peers = {"scipy curve_fit": lambda: optimize.curve_fit(lambda x, a, b, c: a + b * np.exp(-c * x), x, y)[0]}
    return Job(f"nonlinear mean, {rows:,} rows", lambda: numbers(model, initvals={"b": 1})[0, :3], peers)


def mixture(random, rows):
    y = np.where(random.random(rows) < 0.3, random.normal(-1, 1, rows), random.normal(3, 1.5, rows))
    with pm.Model() as model:
        mu = pm.Flat("mu", shape=2)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), mu, pm.HalfFlat("sigma", shape=2), observed=y)
    peer = GaussianMixture(2, tol=1e-10, max_iter=2000, reg_covar=0, random_state=0)
    peers = {"scikit-learn, with no errors": lambda: np.sort(peer.fit(y[:, None]).means_.ravel())}
    return Job(f"normal mixture, {rows:,} rows", lambda: np.sort(numbers(model)[0, :2]), peers, 1e-3)


def multivariate_normal(random, size):
    y = random.normal(size=(2000, size)) @ np.triu(np.ones((size, size))) + 5
    with pm.Model() as model:
        mu = pm.Flat("mu", shape=size)
        chol = pm.LKJCholeskyCov("L", n=size, eta=1, sd_dist=pm.HalfNormal.dist(100, shape=size))[0]
        pm.MvNormal("y", mu, chol=chol, observed=y)
    peers = {"pm.find_MAP, repeated": lambda: pymc_find_map(model)["posterior"]["mu"].values.ravel()}
    return Job(f"multivariate normal, 2,000 x {size}", lambda: numbers(model, priors=False)[0, :size], peers, 1e-3)


def multinomial_logit(random, rows):
    X = np.column_stack([np.ones(rows), random.normal(size=(rows, 7))])
    y = (X @ random.normal(0, 0.3, (8, 5)) + random.gumbel(size=(rows, 5))).argmax(axis=1)
    with pm.Model() as model:
        eta = pt.concatenate([np.zeros((rows, 1)), X @ pm.Flat("B", shape=(8, 4))], axis=1)
        pm.Categorical("y", logit_p=eta, observed=y)

    def peer():
        fit = sm.MNLogit(y, X).fit(disp=False)
        return np.array([fit.params.ravel(), fit.bse.ravel()])

    return Job(f"multinomial logit, {rows:,} x 8, 5 classes", lambda: numbers(model), {"statsmodels": peer})


def garch(random, rows):
    y, variance = np.zeros(rows), 1.0
    for t in range(rows):
        y[t] = np.sqrt(variance) * random.normal()
        variance = 0.1 + 0.15 * y[t] ** 2 + 0.75 * variance
    with pm.Model() as model:
        weights = {"omega": pm.HalfFlat("omega"), "alpha_1": pm.Uniform("alpha"), "beta_1": pm.Uniform("beta")}
        pm.GARCH11("y", **weights, initial_vol=1.0, observed=y)

    def peer():
        posterior = pymc_find_map(model)["posterior"]
        return [posterior[name].item() for name in ("omega", "alpha", "beta")]

    return Job(f"GARCH (a Scan), {rows:,} steps", estimates(model), {"pm.find_MAP, repeated": peer}, 1e-3)


def logit(random, rows, width, one_by_one):
    X = random.normal(size=(rows, width))
    y = (random.random(rows) < special.expit(X @ random.normal(0, width**-0.5, width))).astype(int)
    with pm.Model() as model:
        terms = (pm.Flat(f"b{j}") * X[:, j] for j in range(width))
        pm.Bernoulli("y", logit_p=sum(terms) if one_by_one else X @ pm.Flat("b", shape=width), observed=y)

    def statsmodels():
        fit = sm.Logit(y, X).fit(disp=False)
        return np.array([fit.params, fit.bse])[0]

    name = f"logit, {rows:,} rows, {width} {'scalars declared one by one' if one_by_one else 'parameters'}"
    peers = {"statsmodels": statsmodels, "glum": lambda: glum_estimates("binomial", X, y)}
    return Job(name, estimates(model), peers, atol=1e-6)


def dummies(random):
    group, x = random.permutation(100_000) % 2000, random.normal(size=100_000)
    y = random.poisson(np.exp(random.normal(1, 0.3, 2000)[group] + 0.2 * x))
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Flat("level", shape=2000)[group] + pm.Flat("b") * x), observed=y)
    frame = pd.DataFrame({"group": pd.Categorical(group), "x": x})
    peers = {"glum": lambda: glum_estimates("poisson", frame, y)}
    return Job("Poisson, 100,000 rows, 2,000 dummies by indexing", estimates(model), peers, atol=1e-5)


def sparse_design(random):
    X = sparse.csr_matrix(sparse.random_array((100_000, 300), density=0.02, rng=random))
    y = random.poisson(np.exp(X @ random.normal(0, 0.3, 300)))
    with pm.Model() as model:
        eta = pytensor.sparse.structured_dot(X, pm.Flat("b", shape=300)[:, None])[:, 0]
        pm.Poisson("y", pt.exp(eta), observed=y)
    peers = {"glum": lambda: glum_estimates("poisson", X.tocsc(), y)}
    return Job("Poisson, sparse design 100,000 x 300", estimates(model), peers, atol=1e-5)


def growth(random, rows):
    X, truth = random.standard_normal((rows, 20)), np.linspace(-0.3, 0.3, 20)
    with pm.Model() as model:
        y = random.random(rows) < special.expit(X @ truth)
        pm.Bernoulli("y", logit_p=X @ pm.Flat("b", shape=20), observed=y)
    return Job(f"growth: logit, {rows:,} x 20", estimates(model), expected=truth, atol=10 / rows**0.5)


def jobs():
    def random():
        return np.random.default_rng(7)

    for rows in (200, 10_000, 1_000_000):
        yield nonlinear_mean(random(), rows)
    for rows in (10_000, 200_000):
        yield mixture(random(), rows)
        yield multinomial_logit(random(), rows)
    yield from (multivariate_normal(random(), size) for size in (3, 6))
    yield garch(random(), 1000)
    yield logit(random(), 20_000, 500, one_by_one=False)
    yield logit(random(), 10_000, 50, one_by_one=True)
    yield dummies(random())
    yield sparse_design(random())
    yield from (growth(random(), rows) for rows in (100_000, 1_000_000))
