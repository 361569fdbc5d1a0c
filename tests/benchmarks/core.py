"""Estimates and standard errors for the common models, from a declared model to the numbers."""

import contextlib
import inspect
import json
import subprocess
import sys
import time
from functools import cache

import numpy as np
import pymc as pm
import statsmodels.api as sm
from glum import GeneralizedLinearRegressor
from scipy import special, stats
from statsmodels.base.model import GenericLikelihoodModel

import mapfit
from tests import reference, reference_models
from tests.benchmarks.harness import Job, Timed

SIZES = (200, 10_000, 1_000_000)


def numbers(model, **keywords):
    fit = mapfit.fit(model, progressbar=False, **keywords)
    return np.array([fit.params, fit.bse])


@cache
def bounded_caches():
    """The package's caches of structures. Those with no bound hold constants, which a process makes once."""
    modules = [module for name, module in sys.modules.items() if name.startswith("mapfit.")]
    members = [member for module in modules for member in vars(module).values() if hasattr(member, "cache_info")]
    return {member for member in members if member.cache_info().maxsize}


def unseen(model, **keywords):
    """A fit with everything that was remembered about structures forgotten."""
    for cached in bounded_caches():
        cached.cache_clear()
    return numbers(model, **keywords)


def normal_regression():
    rng = np.random.default_rng(1)
    x = 10 + 2 * rng.normal(size=10_000)
    y = 5 + x + rng.normal(size=10_000)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, pm.HalfFlat("sigma"), observed=y)
    return model, x, y


def pymc_find_map(model, **keywords):
    return pm.find_MAP(
        model=model, compute_hessian=True, return_inferencedata=True, jitter=False, progressbar=False, **keywords
    )


def pymc_numbers(model):
    """The estimates and errors of the normal regression, with sigma's taken off the log scale."""
    fit = pymc_find_map(model)["fit"]
    values, errors = fit["mean_vector"].values, np.sqrt(np.diag(fit["covariance_matrix"]))
    return np.array([[*values[:2], np.exp(values[2])], errors * [1, 1, np.exp(values[2])]])


class GenericNormal(GenericLikelihoodModel):
    def loglikeobs(self, params):
        return stats.norm.logpdf(self.endog, self.exog @ params[:2], params[2])


def generic_numbers(x, y):
    fit = GenericNormal(y, sm.add_constant(x), extra_params_names=["sigma"]).fit([1.0, 1.0, 1.0], disp=False)
    return np.array([fit.params, fit.bse])


FIRST_FIT = """
import gc, json, time, warnings, numpy as np, pymc as pm, mapfit
warnings.simplefilter("ignore")
{sources}
model = normal_regression()[0]
gc.collect()
began = time.perf_counter()
print(json.dumps([{function}(model).tolist(), time.perf_counter() - began]))
"""


def in_new_process(function):
    """The time of the first call, with whatever it imports, after the model's declaration."""
    sources = "\n".join(map(inspect.getsource, (normal_regression, numbers, pymc_find_map, pymc_numbers)))
    script = FIRST_FIT.format(sources=sources, function=function)
    return Timed(*json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout))


@cache
def regression_data(rows):
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, 20 if rows > 200 else 5))
    X[:, 0] = 1
    eta = X @ rng.normal(0, 0.15, X.shape[1])
    counts = {"Poisson": rng.poisson(np.exp(eta)), "negative binomial": rng.poisson(rng.gamma(2, np.exp(eta) / 2))}
    return X, counts | {"logit": (rng.random(rows) < special.expit(eta)).astype(int)}


def regression_model(family, rows):
    X, y = regression_data(rows)
    with pm.Model() as model:
        eta = X @ pm.Flat("beta", shape=X.shape[1])
        if family == "logit":
            pm.Bernoulli("y", logit_p=eta, observed=y[family])
        elif family == "Poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=y[family])
        else:
            pm.NegativeBinomial("y", mu=pm.math.exp(eta), alpha=pm.HalfFlat("alpha"), observed=y[family])
    return model


def regression_job(family, rows):
    X, y = regression_data(rows)
    model, width = regression_model(family, rows), X.shape[1]

    def statsmodels():
        kind = {"logit": sm.Logit, "Poisson": sm.Poisson, "negative binomial": sm.NegativeBinomial}[family]
        fit = kind(y[family], X).fit(disp=False)
        return np.array([fit.params, fit.bse])[:, :width]

    def glum():
        fit = GeneralizedLinearRegressor(
            family={"logit": "binomial"}.get(family, "poisson"), alpha=0, fit_intercept=False
        )
        covariance = fit.fit(X, y[family]).covariance_matrix(X, y[family], robust=False, dispersion=1)
        return np.array([fit.coef_, np.sqrt(np.diag(covariance) * (rows - width) / rows)])

    # glum cannot estimate a negative binomial's dispersion, so it does not do that job.
    peers = {"statsmodels": statsmodels} | ({} if family == "negative binomial" else {"glum": glum})
    target = 3 if rows == SIZES[-1] else None
    return Job(f"fit: {family}, {rows:,} x {width}", lambda: numbers(model)[:, :width], peers, 1e-3, 1e-4, target)


def reference_jobs(name):
    """Our first fit against pm.find_MAP's first call and its repeat. Its answer is often wrong, and is not compared."""
    case, _, model, keywords = reference_models.build(name)
    expected = np.array(list(case["params"].values()))
    start = {"portpirie_gev": {"xi": 0.1, "mu": 4}, "rain_gpd": {"xi": 0.1}}.get(name)

    def peer():
        began = time.perf_counter()
        with contextlib.suppress(Exception):  # on some of these it fails, and its time until then counts
            pymc_find_map(model, initvals=start)
        return Timed(expected, time.perf_counter() - began)

    def ours():
        return unseen(model, **keywords)[0]

    for call, timed, target in (("first call", cache(peer), 10), ("repeated", peer, 1)):
        yield Job(f"reference: {name}", ours, {f"pm.find_MAP, {call}": timed}, 1e-5, 1e-7, target, memory=False)


def jobs():
    model, x, y = normal_regression()
    name, loose = "normal regression, 10,000 rows", {"rtol": 2e-3}
    yield Job(
        f"first fit in a process: {name}",
        lambda: in_new_process("numbers"),
        {"pm.find_MAP, cache warm": lambda: in_new_process("pymc_numbers")},
        target=20,
        memory=False,
        **loose,
    )
    generic = {"GenericLikelihoodModel": lambda: generic_numbers(x, y)}
    yield Job(
        f"new structure: {name}",
        lambda: unseen(model),
        {"pm.find_MAP, repeated": lambda: pymc_numbers(model)},
        target=10,
        **loose,
    )
    yield Job(f"new structure: {name}", lambda: unseen(model), generic, target=2, **loose)
    yield Job(f"cell run again: {name}", lambda: numbers(model), generic, **loose)
    for family in ("logit", "Poisson", "negative binomial"):
        for rows in SIZES:
            yield regression_job(family, rows)
    for name in reference_models.MODELS:
        if reference.has_data(name):
            yield from reference_jobs(name)
