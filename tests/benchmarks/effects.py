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

from tests.benchmarks.core import numbers
from tests.benchmarks.harness import Job, Timed

SCRIPT = """
suppressMessages(library({package})); d <- read.csv("{file}"); d$a <- factor(d$a); d$b <- factor(d$b)
seconds <- system.time({{ fit <- {function}({formula}, d, family = {family}); v <- vcov(fit) }})[["elapsed"]]
part <- function(x) if ("{package}" == "glmmTMB") x$cond else x
sds <- sapply(part(VarCorr(fit)), function(m) sqrt(m[1]))
found <- c(part(fixef(fit)), sds[order(names(sds))], sqrt(diag(as.matrix(part(v)))))
cat(sprintf("[[%s], %f]", paste(sprintf("%.12g", found), collapse = ","), seconds))
"""


def has_r():
    check = ["Rscript", "-e", "library(glmmTMB); library(lme4)"]
    return shutil.which("Rscript") is not None and subprocess.run(check, capture_output=True).returncode == 0


def in_r(package, frame, formula, family):
    """The coefficients, the effects' standard deviations, and the coefficients' standard errors."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(file := Path(folder) / "data.csv", index=False)
        function = {"lme4": "glmer"}.get(package, package)
        script = SCRIPT.format(package=package, file=file, function=function, formula=formula, family=family)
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
    for rows in (50_000, 500_000):
        model = simulated(rows, rows // 50)[2]
        name = f"growth: Poisson random intercept, {rows:,} rows, {rows // 50:,} groups"
        yield Job(name, lambda model=model: numbers(model)[0], expected=[0.3, 0.5, 0.7], atol=0.08)
