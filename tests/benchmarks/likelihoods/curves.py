"""Sums of decays and of steps, and other curves with no peak."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform, unit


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
def three_lifetimes(random, declare):
    u = unit(random)
    t = np.geomspace(0.05, 500, 120) * u
    a, tau = random.uniform(2000, 8000, 3), log_uniform(random, [0.3, 4, 50], [0.8, 10, 120]) * u
    y = random.poisson(10 + np.exp(-t[:, None] / tau) @ a)
    decays = declare("a", a, 1e5) * pt.exp(-t[:, None] / declare("tau", tau, 1000 * u))
    pm.Poisson("y", declare("b", 10.0, 1000) + decays.sum(axis=1), observed=y)


@kind
def biphasic_dose_response(random, declare):
    u = unit(random)
    dose = np.repeat(np.geomspace(1e-3, 1e3, 25), 3) * u
    curve(
        random,
        declare,
        lambda m, b, up, down, k1, k2, n1, n2: b + up / (1 + (k1 / dose) ** n1) - down / (1 + (k2 / dose) ** n2),
        3.0,
        b=(10.0, None),
        up=(random.uniform(40, 100), 500),
        down=(random.uniform(40, 100), 500),
        k1=(log_uniform(random, 0.01, 0.2) * u, 1000 * u),
        k2=(log_uniform(random, 5, 100) * u, 1000 * u),
        n1=(random.uniform(1, 2.5), 10),
        n2=(random.uniform(1, 2.5), 10),
    )


@kind
def broken_power_law(random, declare):
    u = unit(random)
    x = np.geomspace(1, 1e4, 80) * u
    curve(
        random,
        declare,
        lambda m, level, knee, first, second: level - m.log((x / knee) ** first + (x / knee) ** second),
        0.15,
        level=(random.normal(0, 10), None),
        knee=(log_uniform(random, 10, 1000) * u, 1e4 * u),
        first=(random.uniform(0.2, 1), 10),
        second=(random.uniform(2, 3.5), 10),
    )


@kind
def two_compartments(random, declare):
    u, v = log_uniform(random, 0.04, 3600), unit(random)
    t = np.tile(np.geomspace(0.1, 48, 14), 3) * u
    truth = {
        "log_a": np.log(30 * v),
        "log_b": np.log(random.uniform(3, 10) * v),
        "alpha": random.uniform(1, 3) / u,
        "beta": random.uniform(0.03, 0.15) / u,
    }

    def level(m, log_a, log_b, alpha, beta):
        return m.log(m.exp(log_a - alpha * t) + m.exp(log_b - beta * t))

    y = np.exp(level(np, **truth) + random.normal(0, 0.1, len(t)))
    declared = {k: declare.free(k, x) if "log" in k else declare(k, x, 20 / u) for k, x in truth.items()}
    pm.LogNormal("y", level(pt, **declared), declare.positive("sigma", 0.1), observed=y)


@kind
def two_neurons(random, declare):
    u = unit(random)
    x = random.uniform(100, 200, 150) * u
    slopes, places = random.uniform(0.15, 0.5, 2) / u, random.uniform([115, 160], [140, 185]) * u
    curve(
        random,
        declare,
        lambda m, c, v, w, b: c + v[0] * m.tanh(w[0] * x + b[0]) + v[1] * m.tanh(w[1] * x + b[1]),
        0.15,
        c=(0.0, None),
        v=(np.array([1.0, -random.uniform(0.5, 2)]), None),
        w=(slopes, 5 / u),
        b=(-slopes * places, None),
    )


@kind
def trilateration(random, declare):
    origin = np.array([4.5e5, 5.3e6])
    east, north = origin[:, None] + random.uniform(0, 1000, (2, 6)) * [[1], [0.15]]
    x0, y0 = origin + random.uniform([100, 150], [900, 500])
    curve(
        random,
        declare,
        lambda m, x0, y0: m.sqrt((east - x0) ** 2 + (north - y0) ** 2),
        3.0,
        x0=(x0, 1e6),
        y0=(y0, 1e7),
    )


@kind
def viscosity(random, declare):
    kelvin = np.linspace(250, 400, 40)
    curve(
        random,
        declare,
        lambda m, a, b, t0: a + b / (kelvin - t0),
        0.05,
        a=(random.normal(-5, 3), None),
        b=(random.uniform(300, 1500), 1e4),
        t0=(random.uniform(130, 230), 500),
    )


@kind
def impedance(random, declare):
    u, v = unit(random), unit(random)
    w = np.geomspace(1e-2, 1e5, 70) * u
    curve(
        random,
        declare,
        lambda m, r, c: sum(w * r[k] ** 2 * c[k] / (1 + (w * r[k] * c[k]) ** 2) for k in range(2)),
        2 * v,
        r=(random.uniform(100, 500, 2) * v, 1e4 * v),
        c=(log_uniform(random, [1e-6, 1e-3], [1e-5, 1e-2]) / u / v, 1 / u / v),
    )


@kind
def light_response(random, declare):
    u, v = unit(random), unit(random)
    light = np.repeat(np.linspace(10, 2000, 20), 3) * u
    curve(
        random,
        declare,
        lambda m, top, alpha, beta: top * (1 - m.exp(-alpha * light / top)) * m.exp(-beta * light / top),
        0.2 * v,
        top=(random.uniform(8, 15) * v, 100 * v),
        alpha=(random.uniform(0.04, 0.1) * v / u, v / u),
        beta=(random.uniform(0.002, 0.01) * v / u, v / u),
    )


@kind
def double_logistic_season(random, declare):
    day = 19000 + np.arange(0.0, 365, 5)
    curve(
        random,
        declare,
        lambda m, low, gain, spring, autumn, r1, r2: (
            low + gain * (1 / (1 + m.exp(-r1 * (day - spring))) + 1 / (1 + m.exp(r2 * (day - autumn))) - 1)
        ),
        0.04,
        low=(0.2, 1),
        gain=(random.uniform(0.3, 0.6), 2),
        spring=(19000 + random.uniform(60, 160), 20000),
        autumn=(19000 + random.uniform(220, 320), 20000),
        r1=(random.uniform(0.06, 0.2), 3),
        r2=(random.uniform(0.05, 0.15), 3),
    )


@kind
def two_gompertz_phases(random, declare):
    u, v = log_uniform(random, 0.01, 3600), unit(random)
    t = np.linspace(0, 48, 97) * u
    curve(
        random,
        declare,
        lambda m, top, rate, lag: sum(
            top[k] * m.exp(-m.exp(np.e * rate[k] / top[k] * (lag[k] - t) + 1)) for k in range(2)
        ),
        0.03 * v,
        top=(random.uniform(0.6, 1.5, 2) * v, 20 * v),
        rate=(random.uniform(0.15, 0.4, 2) * v / u, 5 * v / u),
        lag=(random.uniform([3, 22], [10, 35]) * u, 48 * u),
    )
