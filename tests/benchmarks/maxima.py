"""How often the search misses the highest maximum: python -m tests.benchmarks.maxima [seeds [first seed [kind...]]]

Each kind of likelihood has many maxima, and draws its truth at random. It is declared with each support in turn and
fitted with no start. A miss is a fit that ends below the maximum that Newton's method reaches from the truth.
"""

import sys
import time
import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import mapfit
from mapfit.estimate.estimate import estimate
from mapfit.estimate.solve import SearchSettings

SUPPORTS = ("Flat", "HalfFlat", "Uniform")
# A fit this far below the oracle is at another maximum, and not merely short of the same one.
MISS = 0.01
KINDS = {}


def kind(build):
    KINDS[build.__name__] = build
    return build


class Declare:
    """Declares a parameter whose true value is positive and below `upper`, and remembers that value."""

    def __init__(self, support):
        self.support = support
        self.truth = {}

    def __call__(self, name, truth, upper):
        self.truth[name] = truth
        if self.support == "Uniform":
            return pm.Uniform(name, 0, upper, shape=np.shape(truth))
        return getattr(pm, self.support)(name, shape=np.shape(truth))

    def free(self, name, truth):
        self.truth[name] = truth
        return pm.Flat(name, shape=np.shape(truth))

    def positive(self, name, truth):
        self.truth[name] = truth
        return pm.HalfFlat(name, shape=np.shape(truth))

    def simplex(self, name, truth):
        self.truth[name] = truth
        return pm.Dirichlet(name, np.ones(len(truth)))


def log_uniform(random, low, high, size=None):
    return np.exp(random.uniform(np.log(low), np.log(high), size))


def curve(random, declare, formula, noise, **parameters):
    """A normal regression on ``formula(module, **values)``. A parameter is its truth and its upper bound, if any."""
    mean = formula(np, **{name: truth for name, (truth, _) in parameters.items()})
    declared = {
        name: declare(name, truth, upper) if upper else declare.free(name, truth)
        for name, (truth, upper) in parameters.items()
    }
    y = mean + random.normal(0, noise, len(mean))
    pm.Normal("y", formula(pt, **declared), declare.positive("sigma", noise), observed=y)


def bell(m, x, centre, width):
    return m.exp(-0.5 * ((x - centre) / width) ** 2)


@kind
def peak(random, declare):
    span = log_uniform(random, 0.01, 1e4)
    x = np.linspace(0, span, 200)
    curve(
        random,
        declare,
        lambda m, b, a, c, w: b + a * bell(m, x, c, w),
        random.uniform(0.03, 0.2),
        b=(random.normal(), None),
        a=(1.0, 20),
        c=(random.uniform(0.03, 0.97) * span, span),
        w=(log_uniform(random, 0.007, 0.1) * span, span),
    )


@kind
def two_peaks(random, declare):
    x = np.linspace(400, 700, 200)
    curve(
        random,
        declare,
        lambda m, b, a, c, w: b + a[0] * bell(m, x, c[0], w[0]) + a[1] * bell(m, x, c[1], w[1]),
        0.1,
        b=(random.normal(), None),
        a=(random.uniform(0.7, 3, 2), 20),
        c=(random.uniform([410, 560], [540, 690]), 1000),
        w=(log_uniform(random, 3, 20, 2), 300),
    )


@kind
def peak_in_counts(random, declare):
    x = np.linspace(100, 160, 120)
    height, centre, width = random.uniform(25, 60), random.uniform(103, 157), log_uniform(random, 0.6, 4)
    y = random.poisson(np.exp(5 - x / 50) + height * bell(np, x, centre, width))
    background = pt.exp(declare.free("a", 5.0) + declare.free("b", -0.02) * x)
    signal = declare("h", height, 500) * bell(pt, x, declare("c", centre, 200), declare("w", width, 50))
    pm.Poisson("y", background + signal, observed=y)


@kind
def sinusoid(random, declare):
    t = np.sort(random.uniform(0, 100, 100))
    curve(
        random,
        declare,
        lambda m, b, a, period, phase: b + a * m.sin(2 * np.pi * t / period + phase),
        0.6,
        b=(random.normal(), None),
        a=(1.0, 10),
        period=(log_uniform(random, 2.5, 60), 100),
        phase=(random.uniform(0.3, 6), 2 * np.pi),
    )


@kind
def cauchy_location(random, declare):
    centres = random.uniform(5, 95, 4) * log_uniform(random, 1, 30)
    y = np.repeat(centres, [7, 5, 4, 2]) + random.normal(0, 0.4, 18)
    pm.Cauchy("y", declare("mu", centres[0], 3000), 1, observed=y)


@kind
def change_point(random, declare):
    year = np.arange(1900, 2020)
    change = random.integers(1905, 2015) + 0.5
    rates = random.permutation([3.0, 6.0])
    y = random.poisson(np.where(year < change, *rates))
    rate = pt.switch(year < declare("change", change, 2100), declare("a", rates[0], 50), declare("b", rates[1], 50))
    pm.Poisson("y", rate, observed=y)


@kind
def broken_stick(random, declare):
    x = np.sort(random.uniform(0, 10, 80))
    curve(
        random,
        declare,
        lambda m, a, b, c, knot: a + b * x + c * m.maximum(x - knot, 0),
        0.4,
        a=(random.normal(), None),
        b=(random.normal(), None),
        c=(random.uniform(0.5, 2), 20),
        knot=(random.uniform(1.5, 8.5), 10),
    )


@kind
def normal_mixture(random, declare):
    means = 10 + np.cumsum(random.uniform(4, 12, 3))
    sigmas = random.uniform(0.5, 1.5, 3)
    weights = 0.07 + 0.79 * random.dirichlet(np.ones(3))
    labels = random.choice(3, 200, p=weights)
    y = random.normal(means[labels], sigmas[labels])
    mu = declare("mu", means, 100)
    pm.NormalMixture("y", declare.simplex("w", weights), mu, sigma=declare.positive("sigma", sigmas), observed=y)


@kind
def two_sigmas(random, declare):
    sizes = random.integers(4, 15, 2)
    sigmas = log_uniform(random, 0.2, 2, 2)
    samples = [
        random.normal(mean, s, n) for mean, s, n in zip((20, random.uniform(24, 35)), sigmas, sizes, strict=True)
    ]
    # The truth is the better of the two fits that follow one sample and ignore the other.
    fits = [(sample.mean(), [np.sqrt(np.mean((y - sample.mean()) ** 2)) for y in samples]) for sample in samples]
    mean, spreads = min(fits, key=lambda fit: sizes @ np.log(fit[1]))
    mu = declare("mu", mean, 100)
    for k, y in enumerate(samples):
        pm.Normal(f"y{k}", mu, declare(f"sigma{k}", spreads[k], 100), observed=y)


@kind
def monotonic_effect(random, declare):
    level = random.choice(5, 400, p=[0.04, 0.1, 0.26, 0.3, 0.3])
    y = np.array([random.uniform(0.8, 1.6), 0, 0, 0.15, 0.3])[level] + 5 + random.normal(size=400)
    declare.truth["d"] = np.array([0.85, 0.05, 0.05, 0.05])
    share = pt.cumsum(pt.concatenate([pt.zeros(1), pm.Dirichlet("d", np.full(4, 2.0))]))
    mean = declare("a", 6.0, 20) + declare.free("b", -1.0) * share[level]
    pm.Normal("y", mean, declare("sigma", 1.0, 10), observed=y)


@kind
def two_decays(random, declare):
    t = np.geomspace(1, 3000, 80)
    curve(
        random,
        declare,
        lambda m, a, k: a[0] * m.exp(-k[0] * t) + a[1] * m.exp(-k[1] * t),
        2.0,
        a=(random.uniform(100, 500, 2), 5000),
        k=(log_uniform(random, [0.03, 0.001], [0.3, 0.008]), 5),
    )


@kind
def regression_mixture(random, declare):
    x = random.uniform(0, 10, 150)
    a, b = random.uniform(10, 60, 2), random.uniform([0.5, 3], [2, 6])
    labels = (random.random(150) < 0.3).astype(int)
    y = a[labels] + b[labels] * x + random.normal(size=150)
    mu = declare("a", a, 200) + declare("b", b, 20) * x[:, None]
    w = declare.simplex("w", np.array([0.7, 0.3]))
    pm.NormalMixture("y", w, mu, sigma=declare.positive("sigma", 1.0), observed=y)


# The kinds below were first run once the search had been written.


@kind
def lorentzian_dip(random, declare):
    x = np.linspace(2.8e9, 2.95e9, 150)
    curve(
        random,
        declare,
        lambda m, level, depth, c, w: level * (1 - depth / (1 + ((x - c) / w) ** 2)),
        10.0,
        level=(1000.0, 1e4),
        depth=(random.uniform(0.06, 0.3), 1),
        c=(random.uniform(2.81e9, 2.94e9), 5e9),
        w=(log_uniform(random, 1e6, 1e7), 1e8),
    )


@kind
def damped_oscillation(random, declare):
    t = np.linspace(0, 10, 150)
    curve(
        random,
        declare,
        lambda m, a, k, w, phase: a * m.exp(-k * t) * m.cos(w * t + phase),
        0.2,
        a=(random.uniform(1, 3), 20),
        k=(log_uniform(random, 0.1, 0.8), 10),
        w=(log_uniform(random, 2, 30), 45),
        phase=(random.uniform(0.3, 6), 2 * np.pi),
    )


@kind
def two_steps(random, declare):
    x = np.linspace(0, 50, 150)
    curve(
        random,
        declare,
        lambda m, b, up, down, c, k: b + up * m.tanh(k[0] * (x - c[0])) - down * m.tanh(k[1] * (x - c[1])),
        0.15,
        b=(random.normal(), None),
        up=(random.uniform(0.5, 2), 20),
        down=(random.uniform(0.5, 2), 20),
        c=(random.uniform([5, 28], [22, 45]), 50),
        k=(log_uniform(random, 0.3, 1.2, 2), 20),
    )


@kind
def poisson_mixture(random, declare):
    rates = np.cumprod(random.uniform([1, 3.5, 2], [3, 6, 4]))
    weights = 0.1 + 0.7 * random.dirichlet(np.ones(3))
    y = random.poisson(random.choice(rates, 200, p=weights))
    pm.Mixture("y", declare.simplex("w", weights), pm.Poisson.dist(declare("rate", rates, 500)), observed=y)


@kind
def robust_line(random, declare):
    x = random.uniform(10, 20, 40)
    a, b = random.uniform(5, 20), random.uniform(0.5, 3)
    y = a + b * x + random.normal(0, 0.3, 40)
    x[:12] = random.normal(30, 1, 12)
    y[:12] = random.normal(random.uniform(0, 15), 1, 12)
    pm.StudentT("y", 1.5, mu=declare("a", a, 200) + declare("b", b, 20) * x, sigma=0.3, observed=y)


@kind
def peak_with_outliers(random, declare):
    x = np.linspace(0, 100, 150)
    centre, width = random.uniform(5, 95), log_uniform(random, 1.2, 8)
    y = 3 + 2 * bell(np, x, centre, width) + 0.2 * random.standard_t(3, 150)
    mean = declare("b", 3.0, 20) + declare("a", 2.0, 20) * bell(
        pt, x, declare("c", centre, 100), declare("w", width, 100)
    )
    pm.StudentT("y", 3, mu=mean, sigma=declare.positive("sigma", 0.2), observed=y)


@kind
def source_location(random, declare):
    sensors = random.uniform(0, 100, (2, 120))
    curve(
        random,
        declare,
        lambda m, a, east, north: a / (25 + (sensors[0] - east) ** 2 + (sensors[1] - north) ** 2),
        0.3,
        a=(random.uniform(200, 500), 1e4),
        east=(random.uniform(5, 95), 100),
        north=(random.uniform(5, 95), 100),
    )


@kind
def sinc_pattern(random, declare):
    x = np.linspace(0.013, 20, 160)
    curve(
        random,
        declare,
        lambda m, a, c, k: a * m.sin(k * (x - c)) / (k * (x - c)),
        0.08,
        a=(random.uniform(1, 2), 20),
        c=(random.uniform(2, 18), 20),
        k=(log_uniform(random, 1, 8), 20),
    )


@kind
def peak_with_random_effects(random, declare):
    x, group = np.tile(np.linspace(0, 100, 40), 6), np.repeat(np.arange(6), 40)
    centre, width = random.uniform(5, 95), random.uniform(2.5, 8)
    y = 2 * bell(np, x, centre, width) + random.normal(0, 0.7, 6)[group] + random.normal(0, 0.3, 240)
    effects = pm.Normal("u", 0, declare.positive("tau", 0.7), shape=6)
    signal = declare("a", 2.0, 20) * bell(pt, x, declare("c", centre, 100), declare("w", width, 100))
    pm.Normal("y", declare.free("b", 0.0) + effects[group] + signal, declare.positive("sigma", 0.3), observed=y)


@kind
def pulse_through_a_filter(random, declare):
    t = np.arange(60.0)
    centre, keep = random.uniform(5, 50), random.uniform(0.4, 0.8)
    state = np.convolve(3 * bell(np, t, centre, 1.5), keep**t)[:60]
    pulse = declare("a", 3.0, 30) * bell(pt, t, declare("c", centre, 60), 1.5)
    declare.truth["keep"] = keep
    states = pytensor.scan(
        lambda push, last, k: k * last + push,
        sequences=[pulse],
        outputs_info=[pt.zeros((), "float64")],
        non_sequences=[pm.Uniform("keep", 0, 1)],
        return_updates=False,
    )
    pm.Normal("y", states, declare.positive("sigma", 0.3), observed=state + random.normal(0, 0.3, 60))


def shortfall(name, support, seed):
    """How far a fit with no start ends below the maximum nearest the truth, and the seconds that its search took."""
    declare = Declare(support)
    with pm.Model(), warnings.catch_warnings(action="ignore"):
        KINDS[name](np.random.default_rng([seed, SUPPORTS.index(support)]), declare)
        began = time.process_time()
        found = mapfit.fit(progressbar=False)._estimate
        seconds = time.process_time() - began
    truth = found.target.checked(declare.truth, "the truth")
    oracle = estimate(found.target, truth, SearchSettings(restarts=False))
    return oracle.value - found.value, seconds


def main(seeds="10", first="0", *names):
    print("| kind | fits | misses | median time | the misses (support, seed, shortfall) |\n" + "| --- " * 5 + "|")
    for name in names or KINDS:
        cases = [(support, seed) for support in SUPPORTS for seed in range(int(first), int(first) + int(seeds))]
        gaps, seconds = np.transpose([shortfall(name, *case) for case in cases])
        misses = [f"{case[0]} {case[1]} {gap:.2f}" for case, gap in zip(cases, gaps, strict=True) if not gap < MISS]
        print(
            f"| {name} | {len(cases)} | {len(misses)} | {np.median(seconds):.3f} s | {', '.join(misses)} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
