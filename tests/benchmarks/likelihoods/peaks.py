"""Peaks, which a fit does not feel until it is on them."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import bell, curve, kind, log_uniform, unit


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
def lognormal_peak(random, declare):
    u = unit(random)
    x = np.geomspace(1, 1000, 120) * u
    curve(
        random,
        declare,
        lambda m, a, c, w: a * m.exp(-(m.log(x / c) ** 2) / w),
        0.1,
        a=(random.uniform(1, 3), 20),
        c=(log_uniform(random, 2, 500) * u, 1000 * u),
        w=(log_uniform(random, 0.02, 1), 10),
    )


@kind
def three_peaks_on_a_slope(random, declare):
    u, v = unit(random), unit(random)
    x = np.linspace(1000, 1300, 240) * u
    curve(
        random,
        declare,
        lambda m, b, s, a, c, w: b + s * x + sum(a[k] / (1 + ((x - c[k]) / w[k]) ** 2) for k in range(3)),
        0.08 * v,
        b=(random.normal() * v, None),
        s=(random.normal() * v / u / 300, None),
        a=(random.uniform(0.7, 3, 3) * v, 20 * v),
        c=(random.uniform([1010, 1110, 1210], [1090, 1190, 1290]) * u, 2000 * u),
        w=(log_uniform(random, 2, 12, 3) * u, 300 * u),
    )


@kind
def peak_by_variance(random, declare):
    u, v = unit(random), unit(random)
    x = np.linspace(-50, 150, 160) * u
    curve(
        random,
        declare,
        lambda m, b, area, c, var: b + area / m.sqrt(2 * np.pi * var) * m.exp(-((x - c) ** 2) / (2 * var)),
        0.1 * v,
        b=(5 * v, None),
        area=(random.uniform(15, 30) * u * v, 500 * u * v),
        c=(random.uniform(5, 140) * u, 150 * u),
        var=(log_uniform(random, 4, 50) * u**2, 1e4 * u**2),
    )


@kind
def two_epidemic_waves(random, declare):
    day = 737000 + np.arange(150.0)
    size, middle, rate = (
        random.uniform(500, 5000, 2),
        737000 + random.uniform([20, 85], [60, 135]),
        random.uniform(0.12, 0.4, 2),
    )

    def cases(m, size, middle, rate):
        return 2 + sum(size[k] * rate[k] / 4 / m.cosh(rate[k] * (day - middle[k]) / 2) ** 2 for k in range(2))

    y = random.negative_binomial(20, 20 / (20 + cases(np, size, middle, rate)))
    mu = cases(pt, declare("size", size, 1e5), declare("middle", middle, 8e5), declare("rate", rate, 3))
    pm.NegativeBinomial("y", mu=mu, alpha=declare.positive("alpha", 20.0), observed=y)


@kind
def resonance(random, declare):
    u, v = unit(random), unit(random)
    w = np.linspace(1, 100, 200) * u
    w0, gamma = random.uniform(10, 90) * u, log_uniform(random, 1, 5) * u
    curve(
        random,
        declare,
        lambda m, b, force, w0, gamma: b + force / m.sqrt((w0**2 - w**2) ** 2 + (gamma * w) ** 2),
        0.05 * v,
        b=(v, None),
        force=(w0 * gamma * v, 1e4 * u**2 * v),
        w0=(w0, 200 * u),
        gamma=(gamma, 100 * u),
    )


@kind
def niche(random, declare):
    u = unit(random)
    x = random.uniform(500, 3000, 300) * u
    best, tolerance = random.uniform(700, 2800) * u, random.uniform(60, 200) * u

    def chance(m, top, best, tolerance):
        return 0.05 + top * bell(m, x, best, tolerance)

    y = random.random(300) < chance(np, 0.75, best, tolerance)
    p = chance(
        pt, declare("top", 0.75, 0.95), declare("best", best, 5000 * u), declare("tolerance", tolerance, 3000 * u)
    )
    pm.Bernoulli("y", p, observed=y)


@kind
def spot_in_an_image(random, declare):
    u = unit(random)
    east, north = (np.mgrid[:18, :18].reshape(2, -1) + np.array([[500], [40]])) * u
    truth = (
        random.uniform(40, 100),
        random.uniform(502, 515) * u,
        random.uniform(42, 55) * u,
        random.uniform(0.7, 1.5) * u,
    )

    def light(m, b, a, x0, y0, s):
        return b + a * m.exp(-((east - x0) ** 2 + (north - y0) ** 2) / (2 * s**2))

    y = random.poisson(light(np, 20.0, *truth))
    declared = map(declare, ("a", "x0", "y0", "s"), truth, (1000, 1000 * u, 1000 * u, 20 * u))
    pm.Poisson("y", light(pt, declare("b", 20.0, 1000), *declared), observed=y)


@kind
def arrhenius_peak(random, declare):
    kelvin = np.linspace(300, 700, 150)
    v = unit(random)

    def glow(m, height, energy, top):
        z = energy / (8.617e-5 * kelvin) * (kelvin - top) / top
        return height * m.exp(1 + z - (kelvin / top) ** 2 * m.exp(z))

    curve(
        random,
        declare,
        glow,
        0.05 * v,
        height=(v, 20 * v),
        energy=(random.uniform(0.8, 2), 5),
        top=(random.uniform(350, 650), 1000),
    )


@kind
def peak_in_logarithms(random, declare):
    u, v = unit(random), unit(random)
    x = np.linspace(200, 400, 150) * u
    curve(
        random,
        declare,
        lambda m, b, log_a, c, log_w: b + m.exp(log_a) * m.exp(-(((x - c) / m.exp(log_w)) ** 2)),
        0.1 * v,
        b=(3 * v, 50 * v),
        log_a=(np.log(random.uniform(0.7, 2) * v), None),
        c=(random.uniform(210, 390) * u, 1000 * u),
        log_w=(np.log(log_uniform(random, 2, 15) * u), None),
    )


@kind
def flare(random, declare):
    t = 58000 + np.sort(random.uniform(0, 200, 150))
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, b, a, t0, rise, fall: b + a * m.exp(-(t - t0) / fall) / (1 + m.exp(-(t - t0) / rise)),
        0.08 * v,
        b=(v, None),
        a=(random.uniform(1, 3) * v, 50 * v),
        t0=(58000 + random.uniform(20, 160), 60000),
        rise=(random.uniform(1, 3), 100),
        fall=(random.uniform(8, 30), 300),
    )


@kind
def peak_in_each_group(random, declare):
    u = unit(random)
    x, group = np.tile(np.linspace(100, 200, 50), 5) * u, np.repeat(np.arange(5), 50)
    curve(
        random,
        declare,
        lambda m, a, c, w: a * bell(m, x, c[group], w),
        0.15,
        a=(1.5, 20),
        c=(random.uniform(105, 195, 5) * u, 300 * u),
        w=(random.uniform(2.5, 6) * u, 100 * u),
    )


@kind
def doublet(random, declare):
    u = unit(random)
    x = np.linspace(580, 600, 220) * u

    def lines(m, b, a, ratio, c, split, w):
        return b + a * (bell(m, x, c, w) + ratio * bell(m, x, c + split, w))

    curve(
        random,
        declare,
        lines,
        0.08,
        b=(1.0, None),
        a=(random.uniform(1, 2), 20),
        ratio=(random.uniform(0.4, 0.9), 5),
        c=(random.uniform(582, 590) * u, 1000 * u),
        split=(random.uniform(1.5, 8) * u, 20 * u),
        w=(random.uniform(0.12, 0.4) * u, 10 * u),
    )


@kind
def five_peaks(random, declare):
    u = unit(random)
    x = np.linspace(20, 70, 300) * u
    curve(
        random,
        declare,
        lambda m, b, a, c, w: b + (a * bell(m, x[:, None], c, w)).sum(axis=1),
        0.08,
        b=(1.0, None),
        a=(random.uniform(0.6, 3, 5), 20),
        c=((24 + 10 * np.arange(5) + random.uniform(-3, 3, 5)) * u, 100 * u),
        w=(random.uniform(0.3, 1.2, 5) * u, 20 * u),
    )


@kind
def pseudo_voigt(random, declare):
    u, v = unit(random), unit(random)
    x = np.linspace(900, 1100, 200) * u
    curve(
        random,
        declare,
        lambda m, b, a, c, g, h, eta: b + a * (eta / (1 + ((x - c) / h) ** 2) + (1 - eta) * bell(m, x, c, g)),
        0.02 * v,
        b=(v, None),
        a=(2 * v, 50 * v),
        c=(random.uniform(920, 1080) * u, 2000 * u),
        g=(random.uniform(2, 4) * u, 100 * u),
        h=(random.uniform(6, 12) * u, 100 * u),
        eta=(random.uniform(0.3, 0.7), 1),
    )


@kind
def magnetic_anomaly(random, declare):
    x = 6.1e5 + np.linspace(0, 2000, 150)
    depth = random.uniform(25, 100)
    curve(
        random,
        declare,
        lambda m, b, k, x0, z, angle: b + k * ((x - x0) * m.sin(angle) + z * m.cos(angle)) / ((x - x0) ** 2 + z**2),
        3.0,
        b=(48000.0, 1e5),
        k=(random.uniform(50, 100) * depth, 1e5),
        x0=(6.1e5 + random.uniform(150, 1850), 1e6),
        z=(depth, 1000),
        angle=(random.uniform(0.3, 6), 2 * np.pi),
    )


@kind
def fano_line(random, declare):
    u, v = unit(random), unit(random)
    energy = np.linspace(58, 64, 180) * u

    def section(m, level, q, e0, gamma):
        reduced = 2 * (energy - e0) / gamma
        return level * (q + reduced) ** 2 / (1 + reduced**2)

    curve(
        random,
        declare,
        section,
        0.15 * v,
        level=(v, 20 * v),
        q=(random.uniform(0.5, 3), 20),
        e0=(random.uniform(58.5, 63.5) * u, 100 * u),
        gamma=(log_uniform(random, 0.08, 0.5) * u, 10 * u),
    )


@kind
def edge_and_line(random, declare):
    u = unit(random)
    x = np.linspace(7050, 7250, 160) * u
    curve(
        random,
        declare,
        lambda m, b, jump, edge, blur, a, c, w: b + jump * m.arctan((x - edge) / blur) + a * bell(m, x, c, w),
        0.05,
        b=(random.normal(), None),
        jump=(random.uniform(0.3, 0.6), 10),
        edge=(random.uniform(7080, 7140) * u, 8000 * u),
        blur=(random.uniform(2, 6) * u, 200 * u),
        a=(random.uniform(0.4, 1), 10),
        c=(random.uniform(7160, 7235) * u, 8000 * u),
        w=(random.uniform(2, 7) * u, 200 * u),
    )


@kind
def mortality_hump(random, declare):
    age = np.arange(1.0, 91)

    def deaths(m, child, fade, hump, spread, mode, old, ageing):
        hazard = child * m.exp(-fade * age) + hump * m.exp(-spread * m.log(age / mode) ** 2) + old * ageing**age
        return 2e5 * hazard

    truth = (
        2e-3,
        random.uniform(0.4, 0.9),
        random.uniform(5e-4, 1.5e-3),
        random.uniform(8, 20),
        random.uniform(18, 28),
        4e-5,
        1.1,
    )
    names = ("child", "fade", "hump", "spread", "mode", "old", "ageing")
    declared = map(declare, names, truth, (1, 10, 1, 200, 90, 1, 2))
    pm.Poisson("y", deaths(pt, *declared), observed=random.poisson(deaths(np, *truth)))
