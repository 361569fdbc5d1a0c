"""Thresholds, knots and delays, at which the density has corners or jumps."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform, unit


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
def oral_dose_with_lag(random, declare):
    u, v = log_uniform(random, 0.04, 3600), unit(random)
    t = np.tile([0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 18, 24], 3) * u

    def concentration(m, volume, ka, ke, lag):
        since = m.maximum(t - lag, 0)
        return 100 * ka / (volume * (ka - ke)) * (m.exp(-ke * since) - m.exp(-ka * since))

    curve(
        random,
        declare,
        concentration,
        0.15 / v,
        volume=(random.uniform(10, 30) * v, 500 * v),
        ka=(log_uniform(random, 0.8, 3) / u, 20 / u),
        ke=(log_uniform(random, 0.05, 0.25) / u, 5 / u),
        lag=(random.uniform(0.3, 1.4) * u, 10 * u),
    )


@kind
def two_knots(random, declare):
    year = np.arange(1900.0, 2020)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, a, b, up, down, k: (
            a + b * (year - 1900) + up * m.maximum(year - k[0], 0) - down * m.maximum(year - k[1], 0)
        ),
        2 * v,
        a=(50 * v, None),
        b=(random.normal(0, 0.2) * v, None),
        up=(random.uniform(0.5, 1) * v, 20 * v),
        down=(random.uniform(0.5, 1.5) * v, 20 * v),
        k=(random.uniform([1915, 1965], [1950, 2005]), 2100),
    )


@kind
def transit(random, declare):
    t = 2459000 + np.linspace(0, 3, 200)

    def flux(m, level, depth, middle, duration):
        return level - depth / (1 + m.exp((m.abs(t - middle) - duration / 2) / 0.01))

    curve(
        random,
        declare,
        flux,
        2e-4,
        level=(1.0, 2),
        depth=(random.uniform(8e-4, 3e-3), 0.1),
        middle=(2459000 + random.uniform(0.3, 2.7), 2.5e6),
        duration=(random.uniform(0.1, 0.4), 3),
    )


@kind
def variance_change(random, declare):
    t = 1.7e9 + 60 * np.arange(150.0)
    v = unit(random)
    change = t[random.integers(15, 135)] + 30
    sigmas = random.permutation([1.0, 3.0]) * v
    y = random.normal(100 * v, np.where(t < change, *sigmas))
    sigma = pt.switch(
        t < declare("change", change, 2e9), declare("s1", sigmas[0], 50 * v), declare("s2", sigmas[1], 50 * v)
    )
    pm.Normal("y", declare("mu", 100 * v, 1000 * v), sigma, observed=y)


@kind
def epidemic_interval(random, declare):
    u = unit(random)
    t = (2000 + np.arange(120.0)) * u
    start = random.integers(5, 80)
    ends = t[[start, start + random.integers(6, 35)]] + u / 2
    curve(
        random,
        declare,
        lambda m, b, a, on, off: b + a * ((on < t) & (t < off)),
        0.5,
        b=(random.normal(), None),
        a=(random.uniform(1, 2), 20),
        on=(ends[0], 3000 * u),
        off=(ends[1], 3000 * u),
    )


@kind
def threshold_autoregression(random, declare):
    v = unit(random)
    y = np.zeros(200)
    for i in range(1, 200):
        y[i] = (1 + 0.5 * y[i - 1] if y[i - 1] < 0.6 else -0.5 - 0.3 * y[i - 1]) + random.normal(0, 0.7)
    y = (y + 100) * v
    a, b = declare.free("a", np.array([51, 129.5]) * v), declare.free("b", np.array([0.5, -0.3]))
    mean = pt.switch(y[:-1] < declare("r", 100.6 * v, 200 * v), a[0] + b[0] * y[:-1], a[1] + b[1] * y[:-1])
    pm.Normal("y", mean, declare.positive("sigma", 0.7 * v), observed=y[1:])


@kind
def gamma_variate(random, declare):
    u, v = unit(random), unit(random)
    t = np.arange(1.0, 81) * u

    def bolus(m, b, a, t0, shape, scale):
        since = m.maximum(t - t0, 1e-9 * u) / scale
        return b + a * since**shape * m.exp(-since)

    curve(
        random,
        declare,
        bolus,
        0.05 * v,
        b=(v, None),
        a=(v, 50 * v),
        t0=(random.uniform(8, 45) * u, 80 * u),
        shape=(random.uniform(2, 3.5), 20),
        scale=(random.uniform(1.5, 4) * u, 50 * u),
    )


@kind
def three_rates(random, declare):
    day = 18262 + np.arange(150.0)
    changes = day[[random.integers(15, 60), random.integers(80, 135)]] + 0.5
    rates = random.permutation([4.0, 9.0, 16.0])
    y = random.poisson(rates[np.searchsorted(changes, day)])
    tau, rate = declare("tau", changes, 20000), declare("rate", rates, 100)
    pm.Poisson("y", pt.switch(day < tau[0], rate[0], pt.switch(day < tau[1], rate[1], rate[2])), observed=y)


@kind
def hazard_with_a_change(random, declare):
    u = unit(random)
    change, early, late = random.uniform(1, 4) * u, 0.3 / u, 0.06 / u
    load = random.exponential(size=200)
    t = np.where(load < early * change, load / early, change + (load - early * change) / late)
    tau, a, b = declare("tau", change, 10 * u), declare("a", early, 10 / u), declare("b", late, 10 / u)
    hazard = pt.switch(t < tau, a, b)
    pm.Potential("y", pt.log(hazard) - a * pt.minimum(t, tau) - b * pt.maximum(t - tau, 0))


@kind
def plateau_then_decline(random, declare):
    u, v = unit(random), unit(random)
    x = random.uniform(100, 300, 90) * u
    curve(
        random,
        declare,
        lambda m, top, rise, fall, first, second: (
            top + rise * m.minimum(x - first, 0) - fall * m.maximum(x - second, 0)
        ),
        0.4 * v,
        top=(10 * v, 100 * v),
        rise=(random.uniform(0.08, 0.2) * v / u, 5 * v / u),
        fall=(random.uniform(0.08, 0.2) * v / u, 5 * v / u),
        first=(random.uniform(130, 180) * u, 500 * u),
        second=(random.uniform(220, 270) * u, 500 * u),
    )


@kind
def threshold_in_a_logit(random, declare):
    u = unit(random)
    dose = random.lognormal(3, 0.6, 250) * u
    cut = np.quantile(dose, random.uniform(0.2, 0.8))
    y = random.random(250) < 1 / (1 + np.exp(1 - 2 * (dose > cut)))
    eta = declare.free("a", -1.0) + declare("b", 2.0, 20) * (dose > declare("cut", cut, 200 * u))
    pm.Bernoulli("y", logit_p=eta, observed=y)
