"""Curves and mixtures from several sciences, each in the parameters that its own field uses."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import bell, curve, kind, log_uniform, unit


@kind
def skewed_peak(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(300, 420, 160) * u
    curve(
        random,
        declare,
        lambda m, b, a, c, w, skew: b + a * bell(m, t, c, w) * (1 + m.tanh(skew * (t - c) / w)),
        0.05 * v,
        b=(v, None),
        a=(random.uniform(1, 2) * v, 50 * v),
        c=(random.uniform(310, 400) * u, 1000 * u),
        w=(random.uniform(3, 9) * u, 200 * u),
        skew=(random.uniform(1, 4), 20),
    )


@kind
def absorption_lines(random, declare):
    u, v = unit(random), unit(random)
    x = np.linspace(6500, 6620, 200) * u
    curve(
        random,
        declare,
        lambda m, level, depth, c, w: level * m.exp(-sum(depth[k] * bell(m, x, c[k], w[k]) for k in range(2))),
        0.03 * v,
        level=(v, 20 * v),
        depth=(random.uniform(0.3, 2, 2), 20),
        c=(random.uniform([6510, 6570], [6550, 6610]) * u, 1e4 * u),
        w=(random.uniform(1, 4, 2) * u, 100 * u),
    )


@kind
def heat_capacity_bump(random, declare):
    kelvin = np.linspace(290, 370, 120)
    v = unit(random)

    def capacity(m, b, size, enthalpy, melting):
        constant = m.exp(enthalpy / 8.314 * (1 / melting - 1 / kelvin))
        return b + size * constant / (1 + constant) ** 2

    curve(
        random,
        declare,
        capacity,
        0.02 * v,
        b=(v, None),
        size=(2 * v, 100 * v),
        enthalpy=(random.uniform(2e5, 6e5), 2e6),
        melting=(random.uniform(300, 360), 500),
    )


@kind
def substrate_inhibition(random, declare):
    u, v = unit(random), unit(random)
    s = np.repeat(np.geomspace(0.05, 500, 15), 3) * u
    curve(
        random,
        declare,
        lambda m, top, km, ki: top * s / (km + s + s**2 / ki),
        0.02 * v,
        top=(v, 20 * v),
        km=(log_uniform(random, 0.3, 3) * u, 500 * u),
        ki=(log_uniform(random, 20, 200) * u, 5000 * u),
    )


@kind
def titration(random, declare):
    ph = np.linspace(2, 12, 60)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, acid, neutral, base, pk: (
            (acid * 10 ** (pk[0] - ph) + neutral + base * 10 ** (ph - pk[1]))
            / (10 ** (pk[0] - ph) + 1 + 10 ** (ph - pk[1]))
        ),
        0.03 * v,
        acid=(random.uniform(0.1, 0.4) * v, 10 * v),
        neutral=(v, 10 * v),
        base=(random.uniform(0.1, 0.5) * v, 10 * v),
        pk=(random.uniform([3.5, 8], [6, 10.5]), 14),
    )


@kind
def thermal_performance(random, declare):
    celsius = np.repeat(np.linspace(5, 45, 21), 3)
    v = unit(random)

    def rate(m, at_20, energy, loss, limit):
        kelvin = celsius + 273.15
        rising = at_20 * m.exp(energy / 8.617e-5 * (1 / 293.15 - 1 / kelvin))
        return rising / (1 + m.exp(loss / 8.617e-5 * (1 / limit - 1 / kelvin)))

    curve(
        random,
        declare,
        rate,
        0.08 * v,
        at_20=(v, 20 * v),
        energy=(random.uniform(0.4, 0.9), 5),
        loss=(random.uniform(3, 6), 30),
        limit=(random.uniform(300, 311), 400),
    )


@kind
def fringes(random, declare):
    u, v = unit(random), unit(random)
    wavelength = np.linspace(400, 800, 200) * u
    curve(
        random,
        declare,
        lambda m, top, finesse, thickness: top / (1 + finesse * m.sin(2 * np.pi * 1.5 * thickness / wavelength) ** 2),
        0.04 * v,
        top=(v, 20 * v),
        finesse=(random.uniform(0.5, 4), 50),
        thickness=(random.uniform(500, 4000) * u, 6000 * u),
    )


@kind
def interrupted_series(random, declare):
    u, v = unit(random), unit(random)
    t = (600 + np.arange(100.0)) * u
    curve(
        random,
        declare,
        lambda m, b, jump, start, tau: b + jump * (t > start) * m.exp(-m.maximum(t - start, 0) / tau),
        0.2 * v,
        b=(5 * v, None),
        jump=(random.uniform(1.5, 3) * v, 50 * v),
        start=(t[random.integers(10, 75)] + u / 2, 1000 * u),
        tau=(random.uniform(4, 15) * u, 200 * u),
    )


@kind
def hockey_stick_recruits(random, declare):
    u, v = unit(random), unit(random)
    stock = random.uniform(5, 100, 50) * u
    slope, limit = v / u, random.uniform(25, 75) * u
    y = random.lognormal(np.log(slope * np.minimum(stock, limit)), 0.25)
    mean = declare("slope", slope, 50 * v / u) * pt.minimum(stock, declare("limit", limit, 200 * u))
    pm.LogNormal("y", pt.log(mean), declare.positive("sigma", 0.25), observed=y)


@kind
def psychometric_with_lapses(random, declare):
    u = unit(random)
    level = np.geomspace(1, 100, 15) * u

    def correct(m, lapse, threshold, steepness):
        return 0.5 + (0.5 - lapse) * (1 - m.exp(-((level / threshold) ** steepness)))

    truth = 0.04, log_uniform(random, 4, 40) * u, random.uniform(1.5, 4)
    declared = map(declare, ("lapse", "threshold", "steepness"), truth, (0.5, 200 * u, 30))
    pm.Binomial("y", 80, correct(pt, *declared), observed=random.binomial(80, correct(np, *truth)))


@kind
def negative_binomial_mixture(random, declare):
    means = np.array([random.uniform(2, 6), random.uniform(40, 400)])
    share = random.uniform(0.15, 0.85)
    y = random.negative_binomial(8, 8 / (8 + means[(random.random(120) > share).astype(int)]))
    components = pm.NegativeBinomial.dist(mu=declare("mu", means, 2000), alpha=declare.positive("alpha", 8.0))
    pm.Mixture("y", declare.simplex("w", np.array([share, 1 - share])), components, observed=y)


@kind
def gumbel_mixture(random, declare):
    u = unit(random)
    places, scales = np.array([300, random.uniform(450, 800)]) * u, random.uniform([15, 30], [30, 70]) * u
    labels = (random.random(150) < 0.25).astype(int)
    y = random.gumbel(places[labels], scales[labels])
    components = pm.Gumbel.dist(declare("mu", places, 3000 * u), declare("beta", scales, 1000 * u))
    pm.Mixture("y", declare.simplex("w", np.array([0.75, 0.25])), components, observed=y)


@kind
def line_among_clutter(random, declare):
    u, v = unit(random), unit(random)
    x = random.uniform(50, 150, 100) * u
    a, b = random.uniform(10, 40) * v, random.uniform(0.05, 0.4) * v / u
    y = np.where(random.random(100) < 0.45, a + b * x + random.normal(0, v, 100), random.normal(50 * v, 25 * v, 100))
    line = declare("a", a, 200 * v) + declare("b", b, 5 * v / u) * x
    components = [pm.Normal.dist(line, declare.positive("sigma", v)), pm.Normal.dist(50 * v, 25 * v)]
    pm.Mixture("y", declare.simplex("w", np.array([0.45, 0.55])), components, observed=y)


@kind
def plume(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(1, 200, 100) * u

    def concentration(m, mass, speed, dispersion):
        return mass / m.sqrt(4 * np.pi * dispersion * t) * m.exp(-((100 - speed * t) ** 2) / (4 * dispersion * t))

    curve(
        random,
        declare,
        concentration,
        0.04 * v,
        mass=(20 * v, 1000 * v),
        speed=(random.uniform(0.7, 2.5) / u, 20 / u),
        dispersion=(random.uniform(0.2, 1) / u, 50 / u),
    )
