"""Likelihoods with one large covariance, each against the package that specialises in it."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from tests.benchmarks.core import numbers
from tests.benchmarks.harness import Job, Timed

LAVAAN = """
suppressMessages(library(lavaan)); d <- read.csv("{file}", header = FALSE)
model <- paste("f =~", paste(names(d), collapse = " + "))
run <- function() cfa(model, d, std.lv = TRUE, meanstructure = TRUE, information = "observed")
fit <- run(); seconds <- system.time(run())[["elapsed"]]
found <- abs(c(coef(fit)[seq_along(d)], sqrt(diag(vcov(fit)))[seq_along(d)]))
cat(sprintf("[[%s], %f]", paste(sprintf("%.12g", found), collapse = ","), seconds))
"""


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


def one_factor(rows, items):
    random = np.random.default_rng(0)
    y = 1 + random.normal(size=(rows, 1)) * random.uniform(0.5, 1, items) + random.normal(0, 0.7, (rows, items))
    with pm.Model() as model:
        loadings = pm.Flat("loadings", shape=items, initval=np.ones(items))
        covariance = pt.outer(loadings, loadings) + pt.diag(pm.HalfFlat("uniqueness", shape=items))
        pm.MvNormal("y", pm.Flat("mu", shape=items), covariance, observed=y)

    def peer():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "data.csv"
            np.savetxt(file, y, delimiter=",")
            done = subprocess.run(["Rscript", "-e", LAVAAN.format(file=file)], capture_output=True, check=True)
        return Timed(*json.loads(done.stdout))

    name = f"one factor and {items} items, {rows:,} rows"
    return Job(name, lambda: np.abs(numbers(model)[:, :items]).ravel(), {"lavaan": peer}, target=2)


def has_lavaan():
    check = ["Rscript", "-e", "library(lavaan)"]
    return shutil.which("Rscript") is not None and subprocess.run(check, capture_output=True).returncode == 0


def jobs():
    yield gaussian_process(800)
    if has_lavaan():
        yield one_factor(2000, 20)
