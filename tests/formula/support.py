"""Evaluation without a compiler, and one simulated frame with a response for every family."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from pytensor.compile import Mode
from pytensor.graph.replace import graph_replace

PYTHON = Mode("py", "fast_compile")


def evaluate(graph):
    with pytensor.config.change_flags(cxx="", mode=PYTHON), np.errstate(all="ignore"):
        return pytensor.function([], graph, mode=PYTHON)()


def draw(variable, seed=0):
    with pytensor.config.change_flags(cxx="", mode=PYTHON), np.errstate(all="ignore"):
        return pm.draw(variable, random_seed=seed, mode=PYTHON)


def at(model, graph, point):
    values = {model[name]: pytensor.tensor.as_tensor(np.asarray(v, float)) for name, v in point.items()}
    return graph_replace(graph, values, strict=False)


def log_likelihoods(model, **point):
    """PyMC's own log density of each row, at a point on the natural scale."""
    [observed] = model.observed_RVs
    return evaluate(pm.logp(at(model, observed, point), model.rvs_to_values[observed]))


def simulated(n=300, seed=1):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    eta, passed = 0.4 + 0.5 * x, rng.random(n) < 1 / (1 + np.exp(-0.8 - 0.6 * z))
    p, mu, trials = 1 / (1 + np.exp(-eta)), np.exp(eta), rng.integers(3, 12, n)
    overdispersed = rng.negative_binomial(2, 2 / (2 + 3 * mu))
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "group": rng.choice(["a", "b", "c"], n),
            "n": trials,
            "real": eta + rng.standard_t(4, n),
            "maximum": eta + rng.gumbel(size=n),
            "positive": rng.gamma(3, mu / 3),
            "amount": passed * rng.gamma(3, mu / 3),
            "share": rng.beta(8 * p, 8 * (1 - p)),
            "binary": rng.binomial(1, p),
            "successes": rng.binomial(trials, p),
            "some_successes": passed * rng.binomial(trials, p),
            "count": overdispersed,
            "some_count": passed * overdispersed,
            "rating": np.digitize(eta + rng.logistic(size=n), [-1, 0.3, 1.5]),
        }
    )
