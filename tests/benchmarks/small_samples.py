"""How often 95% limits cover in small samples, and what r* costs beside a profile.

python -m tests.benchmarks.small_samples [replicates [part of a study's name]]
"""

import sys
import time

import numpy as np
import pymc as pm

import mapfit

REPLICATES = 5000
METHODS = ("wald", "profile", "rstar")
# r* should cover within this of 95%. A shorter run is allowed three of its Monte Carlo errors, if that is more.
ALLOWED_MISS = 0.01
TIMED_FITS = 21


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


def milliseconds(study, method):
    """The median CPU time, over fits to new data, of a fit's first interval and of its second.

    For the first, r* also sets up the tangent model.
    """
    times = np.empty((TIMED_FITS, 2))
    for seed, row in enumerate(times):
        model, _, quantity = study(seed)
        fit = mapfit.fit(model, progressbar=False)
        for call in range(2):
            began = time.process_time()
            fit.derived(quantity, method=method)
            row[call] = time.process_time() - began
    return 1000 * np.median(times, axis=0)


def run(name, replicates):
    """Print one study, and return whether r* covered as it should."""
    model, truth, quantity = STUDIES[name]()
    table = mapfit.coverage(
        model, truth, replicates, METHODS, params=[], derived=quantity, random_seed=1, progressbar=False
    ).loc[quantity]
    table[["first_ms", "next_ms"]] = [milliseconds(STUDIES[name], method) for method in METHODS]
    print(f"{name}, {replicates:,} replicates\n{table.round(4).to_string()}\n", flush=True)
    allowed = ALLOWED_MISS if replicates >= REPLICATES else max(ALLOWED_MISS, 3 * np.sqrt(0.95 * 0.05 / replicates))
    return abs(table.loc["rstar", "coverage"] - 0.95) <= allowed


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else REPLICATES
    chosen = [name for name in STUDIES if all(part in name for part in sys.argv[2:])]
    missed = [name for name in chosen if not run(name, count)]
    sys.exit(f"r* missed its level for: {missed}" if missed else 0)
