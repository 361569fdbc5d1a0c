"""Models as they are written in engineering, medicine, agriculture, finance and the social sciences."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import bell, curve, kind, log_uniform, unit


@kind
def knife_edges(random, declare):
    u, v = unit(random), unit(random)
    x = np.linspace(10, 14, 150) * u

    def power(m, dark, full, middle, slit, waist):
        erf = special.erf if m is np else pt.erf
        return dark + full / 2 * (erf((x - middle + slit / 2) / waist) - erf((x - middle - slit / 2) / waist))

    curve(
        random,
        declare,
        power,
        0.08 * v,
        dark=(0.2 * v, None),
        full=(v, 30 * v),
        middle=(random.uniform(10.7, 13.3) * u, 25 * u),
        slit=(random.uniform(0.3, 1) * u, 5 * u),
        waist=(random.uniform(0.04, 0.1) * u, 2 * u),
    )


@kind
def coincidence_dip(random, declare):
    u = unit(random)
    delay = np.linspace(100, 160, 120) * u

    def counts(m, rate, visibility, zero, coherence):
        return rate * (1 - visibility * m.exp(-(((delay - zero) / coherence) ** 2)))

    truth = log_uniform(random, 100, 5000), random.uniform(0.5, 0.9), random.uniform(105, 155) * u, 1.5 * u
    declared = map(declare, ("rate", "visibility", "zero", "coherence"), truth, (1e5, 1, 300 * u, 50 * u))
    pm.Poisson("y", counts(pt, *declared), observed=random.poisson(counts(np, *truth)))


@kind
def two_vibration_modes(random, declare):
    u, v = unit(random), unit(random)
    hertz = np.linspace(5, 200, 200) * u

    def decibels(m, a, mode, damping):
        terms = [a[k] / ((1 - (hertz / mode[k]) ** 2) ** 2 + (2 * damping[k] * hertz / mode[k]) ** 2) for k in range(2)]
        return 10 * m.log10(terms[0] + terms[1])

    curve(
        random,
        declare,
        decibels,
        1.0,
        a=(np.array([1, 0.1]) * v, 50 * v),
        mode=(random.uniform([20, 90], [60, 180]) * u, 400 * u),
        damping=(random.uniform(0.02, 0.06, 2), 1),
    )


@kind
def relaxation_spectrum(random, declare):
    u, v = unit(random), unit(random)
    omega = np.geomspace(1e-2, 1e5, 50) / u
    curve(
        random,
        declare,
        lambda m, g, tau: m.log(sum(g[k] * omega * tau[k] / (1 + (omega * tau[k]) ** 2) for k in range(3))),
        0.05,
        g=(random.uniform(0.5, 2, 3) * v, 50 * v),
        tau=(log_uniform(random, [1e-4, 1e-2, 2], [5e-4, 1e-1, 20]) * u, 200 * u),
    )


@kind
def building_energy(random, declare):
    v = unit(random)
    outside = random.uniform(10, 100, 120)
    curve(
        random,
        declare,
        lambda m, base, heat, cool, low, band: (
            base + heat * m.maximum(low - outside, 0) + cool * m.maximum(outside - low - band, 0)
        ),
        4 * v,
        base=(100 * v, 1000 * v),
        heat=(random.uniform(0.7, 2) * v, 30 * v),
        cool=(random.uniform(0.7, 3) * v, 30 * v),
        low=(random.uniform(35, 55), 100),
        band=(random.uniform(10, 25), 100),
    )


@kind
def limiting_nutrient(random, declare):
    u, v = unit(random), unit(random)
    nitrogen, phosphorus = random.uniform(0, [[250], [80]], (2, 100)) * u
    curve(
        random,
        declare,
        lambda m, top, a, b: m.minimum(top, m.minimum(a[0] + b[0] * nitrogen, a[1] + b[1] * phosphorus)),
        0.3 * v,
        top=(9 * v, 50 * v),
        a=(random.uniform(2, 4, 2) * v, 50 * v),
        b=(random.uniform([0.04, 0.12], [0.07, 0.25]) * v / u, 2 * v / u),
    )


@kind
def cardinal_temperatures(random, declare):
    celsius = np.repeat(np.linspace(8, 40, 17), 3)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, b, least, c, most: b * (celsius - least) * (1 - m.exp(c * (celsius - most))),
        0.03 * v,
        b=(0.035 * v, v),
        least=(random.uniform(2, 7), 30),
        c=(random.uniform(0.15, 0.5), 5),
        most=(random.uniform(41, 45), 70),
    )


@kind
def inversion_recovery(random, declare):
    u, v = unit(random), unit(random)
    wait = np.geomspace(30, 5000, 25) * u
    curve(
        random,
        declare,
        lambda m, a, b, t1: abs(a - b * m.exp(-wait / t1)),
        0.02 * v,
        a=(v, 20 * v),
        b=(random.uniform(1.7, 2) * v, 40 * v),
        t1=(log_uniform(random, 200, 2000) * u, 1e4 * u),
    )


@kind
def crossing_fibres(random, declare):
    angle = np.linspace(0, np.pi, 60, endpoint=False)
    v = unit(random)
    first = random.uniform(0.1, 1.4)
    curve(
        random,
        declare,
        lambda m, s, d, axis: sum(s[k] * m.exp(-3000 * d * m.cos(angle - axis[k]) ** 2) for k in range(2)),
        0.02 * v,
        s=(random.uniform(0.3, 0.7, 2) * v, 10 * v),
        d=(0.0017, 0.01),
        axis=(np.array([first, first + random.uniform(0.8, 1.5)]), np.pi),
    )


@kind
def evoked_response(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(0, 800, 200) * u
    curve(
        random,
        declare,
        lambda m, dip, crest, latency, lag, width: (
            crest * bell(m, t, latency + lag, 2 * width) - dip * bell(m, t, latency, width)
        ),
        0.15 * v,
        dip=(v, 30 * v),
        crest=(random.uniform(0.7, 1.5) * v, 30 * v),
        latency=(random.uniform(80, 300) * u, 800 * u),
        lag=(random.uniform(100, 350) * u, 800 * u),
        width=(random.uniform(12, 25) * u, 200 * u),
    )


@kind
def cured_fraction(random, declare):
    u = unit(random)
    cured, shape, scale = random.uniform(0.2, 0.5), random.uniform(1.2, 3), random.uniform(200, 600) * u
    event = np.where(random.random(200) < cured, np.inf, scale * random.weibull(shape, 200))
    censoring = random.uniform(300, 2000, 200) * u
    t, seen = np.minimum(event, censoring), event < censoring
    p, k, s = declare("cured", cured, 1), declare("shape", shape, 20), declare("scale", scale, 1e4 * u)
    survival = pt.exp(-((t / s) ** k))
    density = k / s * (t / s) ** (k - 1) * survival
    pm.Potential("y", pt.log(pt.where(seen, (1 - p) * density, p + (1 - p) * survival)))


@kind
def product_adoption(random, declare):
    u, v = unit(random), unit(random)
    t = np.arange(1.0, 61) * u

    def sales(m, market, p, q):
        decay = m.exp(-(p + q) * t)
        return market * (p + q) ** 2 / p * decay / (1 + q / p * decay) ** 2

    curve(
        random,
        declare,
        sales,
        0.004 * v / u,
        market=(v, 50 * v),
        p=(log_uniform(random, 2e-4, 1e-2) / u, 0.5 / u),
        q=(random.uniform(0.15, 0.5) / u, 3 / u),
    )


@kind
def volatility_smile(random, declare):
    moneyness = np.linspace(-0.6, 0.6, 40)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, a, b, rho, shift, s: a + b * (rho * (moneyness - shift) + m.sqrt((moneyness - shift) ** 2 + s**2)),
        0.001 * v,
        a=(0.02 * v, None),
        b=(0.2 * v, 5 * v),
        rho=(random.uniform(-0.8, -0.2), None),
        shift=(random.uniform(-0.2, 0.2), None),
        s=(random.uniform(0.05, 0.25), 2),
    )


@kind
def risky_choices(random, declare):
    u = unit(random)
    gain, loss = random.uniform(5, 50, (2, 400)) * u
    chance = random.uniform(0.1, 0.9, 400)

    def utility(m, sharpness, curvature, aversion, weighting):
        weight = m.exp(-((-np.log(chance)) ** weighting))
        return sharpness * (weight * gain**curvature - aversion * (1 - weight) * loss**curvature)

    curvature = random.uniform(0.6, 0.95)
    truth = 5 / (25 * u) ** curvature, curvature, random.uniform(1, 2.2), random.uniform(0.5, 0.9)
    declared = map(declare, ("sharpness", "curvature", "aversion", "weighting"), truth, (50 * truth[0], 2, 10, 3))
    pm.Bernoulli("y", logit_p=utility(pt, *declared), observed=random.random(400) < special.expit(utility(np, *truth)))


@kind
def migration_by_age(random, declare):
    age = np.arange(0.0, 80)

    def rate(m, child, fall, labour, peak, descent, ascent, c):
        return child * m.exp(-fall * age) + labour * m.exp(-descent * (age - peak) - m.exp(-ascent * (age - peak))) + c

    truth = 0.02, 0.1, 0.06, random.uniform(17, 28), random.uniform(0.08, 0.15), random.uniform(0.25, 0.5), 0.003
    names = "child", "fall", "labour", "peak", "descent", "ascent", "c"
    declared = map(declare, names, truth, (1, 2, 1, 80, 2, 3, 1))
    pm.Poisson("y", 2e4 * rate(pt, *declared), observed=random.poisson(2e4 * rate(np, *truth)))


@kind
def cohorts_of_fish(random, declare):
    u = unit(random)
    limit, k = random.uniform(70, 100) * u, random.uniform(0.2, 0.35)
    ages, shares = np.arange(1, 5), np.array([0.4, 0.3, 0.2, 0.1])
    y = random.normal(limit * (1 - np.exp(-k * random.choice(ages, 200, p=shares))), 1.8 * u)
    means = declare("limit", limit, 300 * u) * (1 - pt.exp(-declare("k", k, 2) * ages))
    pm.NormalMixture("y", declare.simplex("w", shares), means, declare.positive("sigma", 1.8 * u), observed=y)


@kind
def dispersed_pulse(random, declare):
    u, v = unit(random), unit(random)
    t, megahertz = (x.ravel() for x in np.meshgrid(np.linspace(0, 1, 50) * u, np.linspace(400, 800, 6)))
    curve(
        random,
        declare,
        lambda m, a, arrival, measure, width: a * bell(m, t, arrival + 4149 * measure / megahertz**2, width),
        0.15 * v,
        a=(v, 30 * v),
        arrival=(random.uniform(0.05, 0.4) * u, u),
        measure=(random.uniform(5, 20) * u, 100 * u),
        width=(0.025 * u, 0.5 * u),
    )


@kind
def diode_with_two_currents(random, declare):
    volts = np.linspace(0.05, 0.7, 50)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, leak, saturation, ideality: m.log(
            leak * volts + sum(saturation[k] * m.expm1(volts / (0.02585 * ideality[k])) for k in range(2))
        ),
        0.03,
        leak=(log_uniform(random, 1e-6, 1e-5) * v, 1e-3 * v),
        saturation=(log_uniform(random, [3e-13, 5e-9], [3e-12, 3e-8]) * v, 1e-5 * v),
        ideality=(np.array([1.0, 2.0]), 6),
    )


@kind
def orbit_with_harmonic(random, declare):
    u, v = unit(random), unit(random)
    t = np.sort(random.uniform(0, 200, 70)) * u

    def velocity(m, drift, k, period, passage, e):
        anomaly = 2 * np.pi * (t - passage) / period
        return drift + k * m.cos(anomaly + 2 * e * m.sin(anomaly))

    curve(
        random,
        declare,
        velocity,
        0.15 * v,
        drift=(v, None),
        k=(v, 30 * v),
        period=(log_uniform(random, 8, 60) * u, 200 * u),
        passage=(random.uniform(1, 8) * u, 200 * u),
        e=(random.uniform(0.1, 0.3), 0.9),
    )


@kind
def tracer_with_bypass(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(0.5, 100, 100) * u

    def outflow(m, mass, mean, tanks):
        return sum(mass[k] * m.exp(tanks[k] * (m.log(t / mean[k]) + 1 - t / mean[k])) for k in range(2))

    curve(
        random,
        declare,
        outflow,
        0.04 * v,
        mass=(random.uniform(0.5, 1, 2) * v, 20 * v),
        mean=(random.uniform([4, 35], [12, 70]) * u, 200 * u),
        tanks=(random.uniform(5, 25, 2), 200),
    )


@kind
def wind_power(random, declare):
    u, v = unit(random), unit(random)
    wind = random.uniform(0, 20, 150) * u
    curve(
        random,
        declare,
        lambda m, top, start, rated: top * m.clip((wind**3 - start**3) / (rated**3 - start**3), 0, 1),
        0.05 * v,
        top=(v, 20 * v),
        start=(random.uniform(3, 5) * u, 20 * u),
        rated=(random.uniform(10, 14) * u, 40 * u),
    )
