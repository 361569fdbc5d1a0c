"""Curves that repeat themselves."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform, unit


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
def chirp(random, declare):
    u = log_uniform(random, 1e-3, 1e3)
    t = np.linspace(0, 10, 200) * u
    curve(
        random,
        declare,
        lambda m, a, f, rate, phase: a * m.sin(2 * np.pi * (f * t + rate * t**2 / 2) + phase),
        0.4,
        a=(1.0, 10),
        f=(random.uniform(0.3, 2) / u, 5 / u),
        rate=(random.uniform(0.02, 0.2) / u**2, 0.5 / u**2),
        phase=(random.uniform(0.3, 6), 2 * np.pi),
    )


@kind
def two_damped_waves(random, declare):
    u = unit(random)
    t = np.linspace(0, 10, 200) * u
    curve(
        random,
        declare,
        lambda m, a, tau, f, phase: sum(
            a[k] * m.exp(-t / tau[k]) * m.cos(2 * np.pi * f[k] * t + phase[k]) for k in range(2)
        ),
        0.15,
        a=(random.uniform(1, 3, 2), 20),
        tau=(log_uniform(random, 1.5, 8, 2) * u, 100 * u),
        f=(random.uniform([0.5, 3], [2.5, 6]) / u, 9 / u),
        phase=(random.uniform(0.3, 6, 2), 2 * np.pi),
    )


@kind
def tuning_curve(random, declare):
    degrees = np.repeat(np.arange(0.0, 360, 10), 3)
    gain, best, kappa = random.uniform(10, 40), random.uniform(5, 355), log_uniform(random, 3, 40)

    def rate(m, base, gain, best, kappa):
        return base + gain * m.exp(kappa * (m.cos((degrees - best) * np.pi / 180) - 1))

    y = random.poisson(rate(np, 4.0, gain, best, kappa))
    mu = rate(
        pt,
        declare("base", 4.0, 100),
        declare("gain", gain, 200),
        declare("best", best, 360),
        declare("kappa", kappa, 200),
    )
    pm.Poisson("y", mu, observed=y)


@kind
def plane_wave(random, declare):
    u = unit(random)
    east, north = random.uniform(0, 10, (2, 200)) * u
    curve(
        random,
        declare,
        lambda m, a, kx, ky, phase: a * m.cos(kx * east + ky * north + phase),
        0.5,
        a=(1.0, 10),
        kx=(random.uniform(0.5, 4) / u, 6 / u),
        ky=(random.uniform(0.5, 4) / u, 6 / u),
        phase=(random.uniform(0.3, 6), 2 * np.pi),
    )


@kind
def wavelet(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(500, 600, 250) * u
    curve(
        random,
        declare,
        lambda m, a, t0, tau, f: a * m.exp(-(((t - t0) / tau) ** 2)) * m.cos(2 * np.pi * f * (t - t0)),
        0.15 * v,
        a=(v, 10 * v),
        t0=(random.uniform(510, 590) * u, 1000 * u),
        tau=(random.uniform(3, 10) * u, 100 * u),
        f=(random.uniform(0.15, 0.6) / u, 1.2 / u),
    )


@kind
def sawtooth(random, declare):
    u = unit(random)
    t = np.sort(random.uniform(0, 100, 150)) * u
    curve(
        random,
        declare,
        lambda m, b, a, period: b + a * (t % period) / period,
        0.2,
        b=(random.normal(), None),
        a=(2.0, 20),
        period=(random.uniform(6, 40) * u, 100 * u),
    )


@kind
def pulsar(random, declare):
    u = unit(random)
    t = np.sort(random.uniform(0, 100, 200)) * u
    period, phase = random.uniform(3, 25) * u, random.uniform(0.3, 6)

    def rate(m, b, a, period, phase, kappa):
        return b + a * m.exp(kappa * (m.cos(2 * np.pi * t / period - phase) - 1))

    y = random.poisson(rate(np, 5.0, 20.0, period, phase, 5.0))
    declared = map(
        declare,
        ("b", "a", "period", "phase", "kappa"),
        (5.0, 20.0, period, phase, 5.0),
        (100, 200, 50 * u, 2 * np.pi, 100),
    )
    pm.Poisson("y", rate(pt, *declared), observed=y)


@kind
def beats_on_a_trend(random, declare):
    year = 1960 + np.arange(240) / 12

    def level(m, a, b, h, p, phase):
        return a + b * (year - 1960) + sum(h[k] * m.sin(2 * np.pi * (year - 1960) / p[k] + phase[k]) for k in range(2))

    curve(
        random,
        declare,
        level,
        0.5,
        a=(315.0, None),
        b=(1.2, None),
        h=(np.array([3.0, 0.7]), 20),
        p=(np.array([1.0, random.uniform(1.3, 7)]), 30),
        phase=(random.uniform(0.3, 6, 2), 2 * np.pi),
    )


@kind
def rabi_spectrum(random, declare):
    u = unit(random)
    drive = np.linspace(480, 520, 160) * u

    def excited(m, centre, rabi):
        squared = rabi**2 + (drive - centre) ** 2
        return 0.02 + 0.95 * rabi**2 / squared * m.sin(m.sqrt(squared) * 1.5 / u) ** 2

    centre, rabi = random.uniform(485, 515) * u, random.uniform(0.8, 3.5) * u
    y = random.binomial(50, excited(np, centre, rabi))
    pm.Binomial("y", 50, excited(pt, declare("centre", centre, 1000 * u), declare("rabi", rabi, 20 * u)), observed=y)


@kind
def ringing_step(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(0, 20, 150) * u

    def response(m, gain, w, decay):
        return gain * (1 - m.exp(-decay * t) * (m.cos(w * t) + decay / w * m.sin(w * t)))

    curve(
        random,
        declare,
        response,
        0.08 * v,
        gain=(v, 20 * v),
        w=(random.uniform(1, 10) / u, 20 / u),
        decay=(random.uniform(0.1, 0.5) / u, 5 / u),
    )


@kind
def circular_regression(random, declare):
    u = unit(random)
    x = random.uniform(0, 10, 80) * u
    start, turn = random.uniform(0.3, 6), random.uniform(0.3, 3) / u
    y = random.vonmises(start + turn * x, 4.0)
    mu = declare("start", start, 2 * np.pi) + declare("turn", turn, 5 / u) * x
    pm.VonMises("y", mu, declare.positive("kappa", 4.0), observed=y)
