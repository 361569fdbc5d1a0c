"""Latent series, fields and Gaussian processes."""

import warnings
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import statsmodels.api as sm
from scipy import signal, special
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

from tests.benchmarks.core import numbers
from tests.benchmarks.harness import Job

# statsmodels starts its filter from this variance, and leaves the first row out of the likelihood.
DIFFUSE_VARIANCE = 1e6


def estimates(model, *effects):
    """Laplace's estimates, which are what the peers give too. Over thousands of effects their small bias is noticed."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Laplace's approximation is poor")
        warnings.filterwarnings("ignore", "The likelihood has another maximum")  # the classifier's has two
        return numbers(model, random=effects)[0]


def poisson_states(way, steps=10_000):
    """AR(1) states under counts, and the true parameters. A cumulative sum is the case rho = 1."""
    random = np.random.default_rng(steps)
    truth = [1.0, 0.02] if way == "cumsum" else [1.0, 0.3, 0.9]
    states = signal.lfilter([truth[1]], [1, -1 if way == "cumsum" else -truth[2]], random.normal(size=steps))
    y = random.poisson(np.exp(truth[0] + states))
    with pm.Model() as model:
        level, sd = pm.Flat("level"), pm.HalfFlat("sd")
        if way == "cumsum":
            states = pt.cumsum(sd * pm.Normal("u", shape=steps))
        elif way == "centred":
            states = pm.AR("u", pm.Uniform("rho", -1, 1, shape=1), sd, init_dist=pm.Normal.dist(0, sd), shape=steps)
        else:
            states = pytensor.scan(
                lambda innovation, state, rho, sd: rho * state + sd * innovation,
                sequences=[pm.Normal("u", shape=steps)],
                outputs_info=[pt.zeros(())],
                non_sequences=[pm.Uniform("rho", -1, 1), sd],
                return_updates=False,
            )
        pm.Poisson("y", pt.exp(level + states), observed=y)
    return model, truth


def bym(height=40, width=50):
    """Counts on a grid whose areas are numbered at random, and the true parameters."""
    random = np.random.default_rng(0)
    count = height * width
    row, column = np.divmod(random.permutation(count), width)
    W = (abs(row[:, None] - row) + abs(column[:, None] - column) == 1).astype(int)
    values, vectors = np.linalg.eigh(np.diag(W.sum(axis=1)) - W)
    # The symmetric root does not depend on the eigenvectors' signs, which differ between BLAS kernels.
    field = vectors[:, 1:] @ (random.normal(size=count) @ vectors[:, 1:] / np.sqrt(values[1:]))
    x, expected = random.normal(size=count), random.uniform(20, 100, count)
    y = random.poisson(expected * np.exp(0.3 * x + 0.5 * field + 0.2 * random.normal(size=count)))
    with pm.Model() as model:
        eta = pm.Flat("intercept") + pm.Flat("slope") * x
        eta += pm.HalfFlat("sd_shared") * pm.ICAR("shared", W=W) + pm.HalfFlat("sd_own") * pm.Normal("own", shape=count)
        pm.Poisson("y", expected * pt.exp(eta), observed=y)
    return model, [0.0, 0.3, 0.5, 0.2]


def classification(points=500):
    random = np.random.default_rng(0)
    X = random.uniform(0, 10, (points, 1))
    f = np.linalg.cholesky(4 * np.exp(-((X - X.T) ** 2) / 2) + 1e-6 * np.eye(points)) @ random.normal(size=points)
    y = (random.random(points) < special.expit(f)).astype(int)
    with pm.Model() as model:
        covariance = pm.HalfFlat("eta") ** 2 * pm.gp.cov.ExpQuad(1, pm.HalfFlat("ell"))
        pm.Bernoulli("y", logit_p=pm.gp.Latent(cov_func=covariance).prior("f", X=X), observed=y)

    def peer():
        kernel = GaussianProcessClassifier(kernels.ConstantKernel() * kernels.RBF()).fit(X, y).kernel_
        return np.exp(kernel.theta * [0.5, 1])

    return model, peer


def local_level(steps=5000):
    random = np.random.default_rng(0)
    y = random.normal(0, 0.5, steps).cumsum() + random.normal(size=steps)
    with pm.Model() as model:
        noise, step = pm.HalfFlat("noise"), pm.HalfFlat("step")
        level = pm.GaussianRandomWalk("u", 0, step, init_dist=pm.Normal.dist(0, DIFFUSE_VARIANCE**0.5), shape=steps)
        pm.Normal("y", level, noise, observed=y)

    def peer():
        fit = sm.tsa.UnobservedComponents(y, "local level").fit(disp=False, cov_type="approx")
        return np.array([np.sqrt(fit.params), fit.bse / (2 * np.sqrt(fit.params))])

    return model, peer


def jobs():
    for way in ("centred", "cumsum", "Scan"):
        model, truth = poisson_states(way)
        name = f"latent: AR(1) states under counts, 10,000 steps, {way}"
        yield Job(name, partial(estimates, model, "u"), expected=truth, rtol=0.25)
    model, truth = bym()
    yield Job("latent: BYM, 2,000 areas", partial(estimates, model, "shared", "own"), expected=truth, atol=0.06)
    model, peer = classification()
    name = "latent: Gaussian process classification, 500 points"
    yield Job(name, partial(estimates, model, "f_rotated_"), {"scikit-learn": peer}, rtol=2e-3, target=2)
    model, peer = local_level()
    name = "latent: local level, 5,000 steps"
    yield Job(name, partial(numbers, model, random=["u"]), {"statsmodels": peer}, rtol=2e-3, target=2)
