"""Random effects, beside R's glmmTMB and lme4. R's own clock times its fits, so its start-up is left out."""

import json
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import special

import mapfit
from tests.benchmarks.core import numbers
from tests.benchmarks.harness import Job, Timed

SCRIPT = """
suppressMessages(library({package})); d <- read.csv("{file}"); d$a <- factor(d$a); d$b <- factor(d$b)
seconds <- system.time({{ fit <- {call}; v <- vcov(fit) }})[["elapsed"]]
part <- function(x) if ("{package}" == "glmmTMB") x$cond else x
sds <- lapply(part(VarCorr(fit)), function(m) sqrt(diag(m)))
found <- c(part(fixef(fit)), unlist(sds[order(names(sds))]), sqrt(diag(as.matrix(part(v)))))
cat(sprintf("[[%s], %f]", paste(sprintf("%.12g", found), collapse = ","), seconds))
"""


def has_r():
    check = ["Rscript", "-e", "library(glmmTMB); library(lme4)"]
    return shutil.which("Rscript") is not None and subprocess.run(check, capture_output=True).returncode == 0


def in_r(package, frame, formula, family=None, reml=False):
    """The coefficients, the effects' standard deviations, and the coefficients' standard errors."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(file := Path(folder) / "data.csv", index=False)
        function = {"lme4": "glmer"}.get(package, package)
        call = f"lmer({formula}, d, REML = {str(reml).upper()})"
        if family:
            call = f"{function}({formula}, d, family = {family})"
        script = SCRIPT.format(package=package, file=file, call=call)
        return Timed(*json.loads(subprocess.run(["Rscript", "-e", script], capture_output=True, check=True).stdout))


def simulated(rows, groups, crossed_with=0):
    """A Poisson random intercept, or a logit with two crossed factors: the data, R's formula, and the model."""
    random = np.random.default_rng(rows)
    x, a, b = (
        random.normal(size=rows),
        random.integers(groups, size=rows),
        random.integers(crossed_with or 1, size=rows),
    )
    eta = 0.3 + 0.5 * x + random.normal(0, 0.7, groups)[a]
    if crossed_with:
        y = (random.random(rows) < special.expit(eta + random.normal(0, 0.5, crossed_with)[b])).astype(int)
    else:
        y = random.poisson(np.exp(eta))
    with pm.Model() as model:
        beta = pm.Flat("beta", shape=2)
        eta = beta[0] + beta[1] * x + pm.Normal("u", 0, pm.HalfFlat("sd_a"), shape=groups)[a]
        if crossed_with:
            pm.Bernoulli("y", logit_p=eta + pm.Normal("v", 0, pm.HalfFlat("sd_b"), shape=crossed_with)[b], observed=y)
        else:
            pm.Poisson("y", pm.math.exp(eta), observed=y)
    formula = ("y ~ x + (1|a) + (1|b)", "binomial") if crossed_with else ("y ~ x + (1|a)", "poisson")
    return pd.DataFrame({"y": y, "x": x, "a": a, "b": b}), formula, model


def as_r_reports(model):
    estimates, errors = numbers(model)
    return [*estimates, *errors[:2]]


def linear(rows, groups, covariates=1, crossed_with=0, slopes=False):
    """A linear mixed model: the data, R's formula, and the model."""
    random = np.random.default_rng(rows)
    X = random.normal(size=(rows, covariates))
    a, b = random.integers(groups, size=rows), random.integers(crossed_with or 1, size=rows)
    effects = random.multivariate_normal([0, 0], [[0.5, 0.1], [0.1, 0.25]], groups)
    y = 3 + X @ random.normal(size=covariates) + effects[a, 0] + slopes * effects[a, 1] * X[:, 0]
    y += random.normal(0, 0.5, crossed_with or 1)[b] + random.normal(size=rows)
    frame = pd.DataFrame(X).add_prefix("x")
    formula = f"y ~ {' + '.join(frame)} + {'(x0|a)' if slopes else '(1|a)'}"
    with pm.Model() as model:
        mean = pm.Flat("intercept") + X @ pm.Flat("beta", shape=covariates)
        if slopes:
            chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=pm.Exponential.dist(1))
            u = pm.MvNormal("u", np.zeros(2), chol=chol, shape=(groups, 2))
            mean += u[a, 0] + u[a, 1] * X[:, 0]
        else:
            mean += pm.Normal("u", 0, pm.HalfFlat("sd_a"), shape=groups)[a]
        if crossed_with:
            mean += pm.Normal("v", 0, pm.HalfFlat("sd_b"), shape=crossed_with)[b]
            formula += " + (1|b)"
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y)
    return frame.assign(y=y, a=a, b=b), formula, model


def as_lmer_reports(model, reml=False):
    fit = mapfit.fit(model, priors=False, reml=reml, progressbar=False)
    coefficients = fit.params.index.str.match("intercept|beta")
    sds = fit.params.filter(like="sd_").to_numpy()
    if "chol" in fit.point:
        first, cross, second = fit.point["chol"]
        sds = first, np.hypot(cross, second)
    return [*fit.params[coefficients], *sds, *fit.bse[coefficients]]


def by_formula(formula, frame, reml):
    fit = mapfit.fit(mapfit.regression(formula, frame), reml=reml, progressbar=False)
    return [*fit.params.filter(like="beta"), *fit.params.filter(like="sd_"), *fit.bse.filter(like="beta")]


def nested(rows):
    """Classes of 10 rows in schools of 10 classes."""
    random = np.random.default_rng(rows)
    x, classes = random.normal(size=rows), np.arange(rows) // 10
    y = 0.3 + 0.5 * x + random.normal(0, 0.7, rows // 100)[classes // 10] + random.normal(0, 0.4, rows // 10)[classes]
    with pm.Model() as model:
        mean = pm.Flat("intercept") + pm.Flat("slope") * x
        mean += pm.Normal("school", 0, pm.HalfFlat("sd_school"), shape=rows // 100)[classes // 10]
        mean += pm.Normal("class", 0, pm.HalfFlat("sd_class"), shape=rows // 10)[classes]
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=y + random.normal(size=rows))
    return model


def jobs():
    if not (peers_present := has_r()):
        print(
            "R with glmmTMB and lme4 is absent, so the random effects have no peer. Debian: r-cran-glmmtmb r-cran-lme4"
        )
    for name, sizes in [
        ("Poisson random intercept, 50,000 rows, 1,000 groups", (50_000, 1000)),
        ("crossed logit, 20,000 rows, 500 x 100 groups", (20_000, 500, 100)),
    ]:
        frame, formula, model = simulated(*sizes)
        if peers_present:
            peers = {package: partial(in_r, package, frame, *formula) for package in ("glmmTMB", "lme4")}
            yield Job(name, partial(as_r_reports, model), peers, rtol=5e-3, target=2)
    for name, sizes in [
        ("linear, correlated slopes, 50,000 rows, 2,000 groups", {"rows": 50_000, "groups": 2000, "slopes": True}),
        ("linear, 40 covariates, 20,000 rows, 500 groups", {"rows": 20_000, "groups": 500, "covariates": 40}),
        ("linear, crossed, 73,000 rows, 3,000 x 1,100 groups", {"rows": 73_000, "groups": 3000, "crossed_with": 1100}),
    ]:
        frame, formula, model = linear(**sizes)
        if peers_present:
            for method, reml in [("ML", False), ("REML", True)]:
                peers = {"lme4": partial(in_r, "lme4", frame, formula, reml=reml)}
                for way, ours in [
                    ("by hand", partial(as_lmer_reports, model, reml)),
                    ("by formula", partial(by_formula, formula, frame, reml)),
                ]:
                    yield Job(f"{method} {way}, {name}", ours, peers, rtol=2e-3, target=2)
    for rows in (50_000, 500_000):
        name = f"growth: linear, nested, {rows:,} rows, {rows // 10:,} and {rows // 100:,} groups"
        model = nested(rows)
        yield Job(name, lambda model=model: numbers(model)[0], expected=[0.3, 0.5, 0.7, 0.4, 1], atol=0.08)
    for rows in (50_000, 500_000):
        model = simulated(rows, rows // 50)[2]
        name = f"growth: Poisson random intercept, {rows:,} rows, {rows // 50:,} groups"
        yield Job(name, lambda model=model: numbers(model)[0], expected=[0.3, 0.5, 0.7], atol=0.08)
