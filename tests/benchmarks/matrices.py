"""Likelihoods with one covariance, each against the package that specialises in it."""

import json
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from tests.benchmarks.core import numbers
from tests.benchmarks.harness import Job, Timed

LAVAAN = """
suppressMessages(library(lavaan)); d <- read.csv("{file}", header = FALSE)
run <- function() {call}("{model}", d, meanstructure = TRUE, information = "observed"{options})
fit <- run(); seconds <- min(replicate(3, system.time(run())[["elapsed"]]))
found <- abs(c(coef(fit)[{chosen}], sqrt(diag(vcov(fit)))[{chosen}]))
cat(sprintf("[[%s], %f]", paste(sprintf("%.12g", found), collapse = ","), seconds))
"""


def against_lavaan(name, ours, count, data, chosen=None, options="", **script):
    """The first `count` of our estimates and errors, and lavaan's at the positions `chosen`, by default the same."""

    def peer():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "data.csv"
            np.savetxt(file, data, delimiter=",")
            text = LAVAAN.format(file=file, chosen=chosen or f"1:{count}", options=options, **script)
            done = subprocess.run(["Rscript", "-e", text], capture_output=True, check=True)
        return Timed(*json.loads(done.stdout))

    return Job(name, lambda: np.abs(numbers(ours)[:, :count]).ravel(), {"lavaan": peer}, target=2)


def columns(first, count):
    return " + ".join(f"V{first + j + 1}" for j in range(count))


def gaussian_process(points):
    random = np.random.default_rng(0)
    X = random.uniform(0, 10, (points, 2))
    y = np.sin(X[:, 0]) * np.cos(X[:, 1] / 2) + 0.3 * random.normal(size=points)
    with pm.Model() as model:
        kernel = pm.HalfFlat("variance") * pm.gp.cov.Matern52(2, ls=pm.HalfFlat("length", shape=2))
        pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", X, y, sigma=pm.HalfFlat("sigma"))

    def peer():
        kernel = kernels.ConstantKernel() * kernels.Matern([1.0, 1.0], nu=2.5) + kernels.WhiteKernel()
        return np.exp(GaussianProcessRegressor(kernel).fit(X, y).kernel_.theta[:3])

    name = f"Gaussian process, {points:,} points"
    peers = {"scikit-learn, with no errors": peer}
    return Job(name, lambda: numbers(model)[0, :3], peers, 2e-3, target=2, memory=False)


def process_on_a_grid(height, width):
    """The peer has the whole covariance. A product of squared exponentials is one of the distance."""
    a, b = np.linspace(0, 10, height)[:, None], np.linspace(0, 10, width)[:, None]
    y = (np.sin(a) * np.cos(b.T / 2)).ravel() + 0.3 * np.random.default_rng(0).normal(size=height * width)
    with pm.Model() as model:
        variance, lengths = pm.HalfFlat("variance"), pm.HalfFlat("length", shape=2)
        factors = [variance * pm.gp.cov.ExpQuad(1, lengths[0]), pm.gp.cov.ExpQuad(1, lengths[1])]
        pm.gp.MarginalKron(cov_funcs=factors).marginal_likelihood("y", [a, b], y, sigma=pm.HalfFlat("sigma"))

    def peer():
        kernel = kernels.ConstantKernel() * kernels.RBF([1.0, 1.0]) + kernels.WhiteKernel()
        return np.exp(GaussianProcessRegressor(kernel).fit(pm.math.cartesian(a, b), y).kernel_.theta[:3])

    name, peers = f"Gaussian process on a grid, {height} x {width}", {"scikit-learn, with no errors": peer}
    return Job(name, lambda: numbers(model)[0, :3], peers, 2e-3, target=2)


def one_factor(rows, items, missing=0.0):
    random = np.random.default_rng(0)
    y = 1 + random.normal(size=(rows, 1)) * random.uniform(0.5, 1, items) + random.normal(0, 0.7, (rows, items))
    y[random.random(y.shape) < missing] = np.nan
    with pm.Model() as model, warnings.catch_warnings(action="ignore", category=pm.exceptions.ImputationWarning):
        loadings = pm.Flat("loadings", shape=items, initval=np.ones(items))
        covariance = pt.outer(loadings, loadings) + pt.diag(pm.HalfFlat("uniqueness", shape=items))
        pm.MvNormal("y", pm.Flat("mu", shape=items), covariance, observed=y)

    name, text = f"one factor and {items} items, {rows:,} rows", f"f =~ {columns(0, items)}"
    options = ", std.lv = TRUE"
    if missing:
        name, options = f"{name}, {missing:.0%} missing", f'{options}, missing = "ml"'
    return against_lavaan(name, model, items, y, call="cfa", model=text, options=options)


def correlated_factors(rows, factors, each):
    random = np.random.default_rng(0)
    items, pattern = factors * each, np.repeat(np.eye(factors), each, axis=0)
    truth = pattern * random.uniform(0.5, 1, (items, 1))
    y = random.multivariate_normal(
        np.ones(items), truth @ (0.4 + 0.6 * np.eye(factors)) @ truth.T + np.eye(items), rows
    )
    pairs = np.triu_indices(factors, 1)
    with pm.Model() as model:
        loadings = pm.Flat("loadings", shape=items, initval=np.ones(items))[:, None] * pattern
        above = pt.zeros((factors, factors))[pairs].set(pm.Uniform("rho", -1, 1, shape=len(pairs[0])))
        common = loadings @ (above + above.T + np.eye(factors)) @ loadings.T
        pm.MvNormal("y", pm.Flat("mu", shape=items), common + pt.diag(pm.HalfFlat("own", shape=items)), observed=y)
    text = "; ".join(f"f{j} =~ {columns(j * each, each)}" for j in range(factors))
    name = f"{factors} factors and {items} items, {rows:,} rows"
    return against_lavaan(name, model, items, y, call="cfa", model=text, options=", std.lv = TRUE")


def growth_curve(rows, waves):
    random = np.random.default_rng(0)
    Z = np.vander(np.arange(waves), 2, increasing=True)
    y = random.multivariate_normal([1, 0.5], [[1, 0.1], [0.1, 0.2]], rows) @ Z.T + random.normal(0, 0.7, (rows, waves))
    with pm.Model() as model:
        mean, sd = Z @ pm.Flat("mean", shape=2), pm.HalfFlat("sd", shape=2)
        effects = pt.outer(sd, sd) * (np.eye(2) + pm.Uniform("rho", -1, 1) * (1 - np.eye(2)))
        pm.MvNormal("y", mean, Z @ effects @ Z.T + pt.diag(pm.HalfFlat("noise", shape=waves)), observed=y)
    level, slope = (" + ".join(f"{z} * V{t + 1}" for t, z in enumerate(column)) for column in Z.T)
    name, text = f"growth curve, {waves} waves, {rows:,} rows", f"i =~ {level}; s =~ {slope}"
    return against_lavaan(name, model, 2, y, 'c("i~1", "s~1")', call="growth", model=text)


def unrelated_regressions(rows, equations):
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, equations, 2))
    errors = random.multivariate_normal(np.zeros(equations), 0.5 + 0.5 * np.eye(equations), rows)
    y = 1 + (X * random.normal(size=(equations, 2))).sum(axis=2) + errors
    below = np.tril_indices(equations, -1)
    with pm.Model() as model:
        slopes, levels = pm.Flat("slopes", shape=(equations, 2)), pm.Flat("levels", shape=equations)
        factor = pt.diag(pm.HalfFlat("diagonal", shape=equations))[below].set(pm.Flat("below", shape=len(below[0])))
        means = pt.stack([levels[j] + X[:, j] @ slopes[j] for j in range(equations)], axis=1)
        pm.MvNormal("y", means, chol=factor, observed=y)
    text = "; ".join(f"V{j + 1} ~ {columns(equations + 2 * j, 2)}" for j in range(equations))
    name = f"{equations} seemingly unrelated regressions, {rows:,} rows"
    return against_lavaan(name, model, 2 * equations, np.hstack([y, X.reshape(rows, -1)]), call="sem", model=text)


def has_lavaan():
    check = ["Rscript", "-e", "library(lavaan)"]
    return shutil.which("Rscript") is not None and subprocess.run(check, capture_output=True).returncode == 0


def jobs():
    yield from map(gaussian_process, (100, 300, 800))
    yield process_on_a_grid(30, 20)
    if has_lavaan():
        yield one_factor(2000, 20)
        yield one_factor(500, 6)
        yield one_factor(2000, 50)
        yield one_factor(1000, 10, missing=0.05)
        yield correlated_factors(1000, 3, 4)
        for size in (4, 6):
            yield growth_curve(500, size)
        for size in (3, 6):
            yield unrelated_regressions(1000, size)
