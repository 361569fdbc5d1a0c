"""How often 95% limits cover in small samples, and what r* costs beside a profile.

python -m tests.benchmarks.small_samples [replicates [part of a study's name]]
python -m tests.benchmarks.small_samples costs
"""

import sys
import time
from functools import partial

import numpy as np
import pymc as pm
from scipy import stats

import mapfit

REPLICATES = 5000
METHODS = ("wald", "profile", "rstar")
# r* should cover within this of 95%. A shorter run is allowed three of its Monte Carlo errors, if that is more.
ALLOWED_MISS = 0.01
TIMED_FITS, TIMED_LARGE_FITS = 11, 4
MOST_PROFILES = 3


def gamma_shape(seed=1):
    with pm.Model() as model:
        y = np.random.default_rng(seed).gamma(2.0, size=8)
        pm.Gamma("y", pm.HalfFlat("shape"), pm.HalfFlat("rate"), observed=y)
    return model, {"shape": 2.0, "rate": 1.0}, "shape"


def weibull_slope(seed=2):
    x = np.linspace(-1, 1, 15)
    with pm.Model() as model:
        y = np.exp(1 + 0.5 * x) * np.random.default_rng(seed).weibull(1.5, 15)
        pm.Weibull("y", pm.HalfFlat("shape"), pm.math.exp(pm.Flat("intercept") + pm.Flat("slope") * x), observed=y)
    return model, {"shape": 1.5, "intercept": 1.0, "slope": 0.5}, "slope"


def weibull_quantile(seed=3):
    with pm.Model() as model:
        shape, scale = pm.HalfFlat("shape"), pm.HalfFlat("scale")
        pm.Weibull("y", shape, scale, observed=50 * np.random.default_rng(seed).weibull(1.5, 10))
        pm.Deterministic("quantile", scale * np.log(10) ** (1 / shape))
    return model, {"shape": 1.5, "scale": 50.0}, "quantile"


STUDIES = {
    "gamma shape, 8 rows": gamma_shape,
    "Weibull slope, 15 rows": weibull_slope,
    "Weibull 90% quantile, 10 rows": weibull_quantile,
}


FAMILIES = ("Weibull", "gamma", "beta", "skew normal", "logit", "Poisson", "zero-inflated Poisson", "negative binomial")


def regression(family, n, k, seed):
    random = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), random.normal(size=(n, k - 1))])
    mean = np.exp(X @ np.linspace(0.5, -0.3, k))
    share = mean / (1 + mean)
    with pm.Model() as model:
        eta = X @ pm.Flat("b", shape=k)
        if family == "logit":
            pm.Bernoulli("y", logit_p=eta, observed=random.binomial(1, share))
        elif family == "Poisson":
            pm.Poisson("y", pm.math.exp(eta), observed=random.poisson(mean))
        elif family == "Weibull":
            pm.Weibull("y", pm.HalfFlat("shape"), pm.math.exp(eta), observed=mean * random.weibull(1.5, n))
        elif family == "gamma":
            pm.Gamma("y", pm.HalfFlat("shape"), pm.math.exp(-eta), observed=mean * random.gamma(2, size=n))
        elif family == "beta":
            shares = random.beta(8 * share, 8 * (1 - share))
            pm.Beta("y", mu=pm.math.sigmoid(eta), nu=pm.HalfFlat("nu"), observed=shares)
        elif family == "skew normal":  # which has no CDF
            y = np.log(mean) + stats.skewnorm.rvs(2, size=n, random_state=random)
            pm.SkewNormal("y", mu=eta, sigma=pm.HalfFlat("sigma"), alpha=2, observed=y)
        elif family == "zero-inflated Poisson":
            counts = random.poisson(2 * mean) * (random.random(n) < 0.6)
            pm.ZeroInflatedPoisson("y", pm.Uniform("psi", 0, 1), pm.math.exp(eta), observed=counts)
        else:
            counts = random.negative_binomial(1.5, 1 / (1 + 2 * mean))
            pm.NegativeBinomial("y", pm.math.exp(eta), pm.HalfFlat("alpha"), observed=counts)
    return model, None, "b[1]"


def first_intervals(study, fits):
    """The median milliseconds of a new fit's first profile interval, and of another's first r* interval."""
    times = np.empty((fits, 2))
    for seed, row in enumerate(times):
        model, _, quantity = study(seed)
        for column, method in enumerate(("profile", "rstar")):
            fit = mapfit.fit(model, progressbar=False)
            began = time.perf_counter()
            interval = fit.derived(quantity, method=method).iloc[0]
            row[column] = time.perf_counter() - began
            assert interval["lower"] < interval["estimate"] < interval["upper"]
    return 1000 * np.median(times[1:], axis=0)  # the first builds the graphs that all models of its form share


def costs():
    """Print the cost of a first interval, in the studies and in regressions of three sizes."""
    studies = {name: (study, TIMED_FITS) for name, study in STUDIES.items()}
    for family in FAMILIES:
        for n, k, fits in [(40, 2, TIMED_FITS), (2000, 5, TIMED_FITS), (100_000, 10, TIMED_LARGE_FITS)]:
            studies[f"{family}, {n:,} x {k}"] = partial(regression, family, n, k), fits
    print("| first interval | profile, ms | r*, ms | profiles |\n" + "| --- " * 4 + "|")
    for name, (study, fits) in studies.items():
        profile, rstar = first_intervals(study, fits)
        verdict = "" if rstar <= MOST_PROFILES * profile else ", missed"
        print(f"| {name} | {profile:.3g} | {rstar:.3g} | {rstar / profile:.1f}{verdict} |", flush=True)


def run(name, replicates):
    """Print one study, and return whether r* covered as it should."""
    model, truth, quantity = STUDIES[name]()
    table = mapfit.coverage(
        model, truth, replicates, METHODS, params=[], derived=quantity, random_seed=1, progressbar=False
    ).loc[quantity]
    print(f"{name}, {replicates:,} replicates\n{table.round(4).to_string()}\n", flush=True)
    allowed = ALLOWED_MISS if replicates >= REPLICATES else max(ALLOWED_MISS, 3 * np.sqrt(0.95 * 0.05 / replicates))
    return abs(table.loc["rstar", "coverage"] - 0.95) <= allowed


if __name__ == "__main__":
    if sys.argv[1:] == ["costs"]:
        sys.exit(costs())
    count = int(sys.argv[1]) if len(sys.argv) > 1 else REPLICATES
    chosen = [name for name in STUDIES if all(part in name for part in sys.argv[2:])]
    missed = [name for name in chosen if not run(name, count)]
    sys.exit(f"r* missed its level for: {missed}" if missed else 0)
