"""Models from earth science, ecology, physiology, nuclear physics and the social sciences, in their authors' units."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform


@kind
def fault_slip(random, declare):
    east = np.sort(random.uniform(3.5e5, 6.5e5, 70))

    def velocity(m, frame, slip, trace, locking, creep, shallow):
        return frame + slip / np.pi * m.arctan((east - trace) / locking) + creep * m.arctan((east - trace) / shallow)

    a, b, c, d = random.uniform([0.02, 4.4e5, 1.5e4, 1e3], [0.04, 5.6e5, 3e4, 3e3])
    fault = {"slip": (a, 1), "trace": (b, 1e6), "locking": (c, 2e5), "creep": (0.003, 1), "shallow": (d, 2e5)}
    curve(random, declare, velocity, 3e-4, frame=(0.01, None), **fault)


@kind
def source_spectrum(random, declare):
    hertz = np.geomspace(0.2, 60, 80)

    def amplitude(m, moment, corner, fall, quality):
        return m.log10(moment / 4e19 / (1 + (hertz / corner) ** fall) * m.exp(-np.pi * hertz * 8 / quality))

    a, b, c, d = log_uniform(random, [1e13, 1, 1.8, 200], [1e16, 6, 2.6, 900])
    curve(random, declare, amplitude, 0.05, moment=(a, 1e18), corner=(b, 100), fall=(c, 6), quality=(d, 1e4))


@kind
def depth_of_exposure(random, declare):
    depth = np.linspace(0, 900, 24)

    def atoms(m, age, erosion, inherited):
        paths = [(rate, 5e-7 + 2.2 * erosion / length, length) for rate, length in ((12, 160), (0.3, 1500))]
        return inherited + sum(p / k * m.exp(-2.2 * depth / z) * (1 - m.exp(-k * age)) for p, k, z in paths)

    a, b, c = log_uniform(random, [1e5, 3e-4, 2e4], [5e5, 2e-3, 1e5])
    curve(random, declare, atoms, 2e3, age=(a, 1e7), erosion=(b, 0.1), inherited=(c, 1e6))


@kind
def glow_curve(random, declare):
    kelvin = np.linspace(320, 600, 120)

    def peak(m, height, energy, top):
        z = energy / (8.617e-5 * kelvin) * (kelvin - top) / top
        tail = (kelvin / top) ** 2 * m.exp(z) * (1 - 2 * 8.617e-5 * kelvin / energy)
        return height * m.exp(1 + z - tail - 2 * 8.617e-5 * top / energy)

    values = random.uniform([2e3, 0.9, 380, 4e3, 1.3, 460], [6e3, 1.2, 430, 1e4, 2, 530])
    y = random.poisson(50 + peak(np, *values[:3]) + peak(np, *values[3:]))
    names = ("h1", "e1", "t1", "h2", "e2", "t2")
    p = [declare(*x) for x in zip(names, values, (1e5, 5, 700) * 2, strict=True)]
    pm.Poisson("y", declare("dark", 50.0, 1e3) + peak(pt, *p[:3]) + peak(pt, *p[3:]), observed=y)


@kind
def nuclear_form_factor(random, declare):
    radius = np.linspace(0.2e-15, 9e-15, 45)

    def density(m, central, half, skin, wine):
        return central * (1 + wine * (radius / half) ** 2) / (1 + m.exp((radius - half) / skin))

    a, b, c = random.uniform([3e-15, 4e-16, -0.2], [6.5e-15, 6e-16, 0.4])
    shape = {"half": (a, 2e-14), "skin": (b, 5e-15), "wine": (c, None)}
    curve(random, declare, density, 1e42, central=(7e43, 1e45), **shape)


@kind
def interfering_resonances(random, declare):
    mev = np.linspace(600, 1000, 140)

    def section(m, a, mass, width, b, mass2, width2, phase):
        x1, y1, x2, y2 = mass**2 - mev**2, mass * width, mass2**2 - mev**2, mass2 * width2
        one, two = a * y1 / m.sqrt(x1**2 + y1**2), b * y2 / m.sqrt(x2**2 + y2**2)
        return one**2 + two**2 + 2 * one * two * m.cos(m.arctan2(y1, x1) - m.arctan2(y2, x2) - phase)

    a, b, c, d, e = random.uniform([740, 120, 720, 8, 0.5], [800, 170, 880, 16, 5.5])
    narrow = {"b": (6.0, 100), "mass2": (c, 1500), "width2": (d, 500), "phase": (e, 2 * np.pi)}
    curve(random, declare, section, 15, a=(35.0, 200), mass=(a, 1500), width=(b, 500), **narrow)


@kind
def rotation_curve(random, declare):
    parsec = np.linspace(300, 3e4, 50)

    def speed(m, disc, length, density, core):
        stars = 4.3e-3 * disc * parsec**2 / (parsec**2 + length**2) ** 1.5
        return m.sqrt(stars + 4 * np.pi * 4.3e-3 * density * core**2 * (1 - core / parsec * m.arctan(parsec / core)))

    a, b, c, d = log_uniform(random, [2e10, 1500, 0.008, 5e3], [8e10, 3500, 0.03, 1e4])
    curve(random, declare, speed, 3, disc=(a, 1e12), length=(b, 5e4), density=(c, 5), core=(d, 1e5))


@kind
def luminosity_function(random, declare):
    watts = np.geomspace(1e34, 3e38, 40)

    def galaxies(m, bright, knee, slope, faint, steep):
        return (bright * (watts / knee) ** slope + faint * (watts / knee) ** -steep) * m.exp(-watts / knee)

    values = log_uniform(random, [500, 1e37, 0.3, 30, 0.35], [2000, 6e37, 0.8, 100, 0.6])
    names = ("bright", "knee", "slope", "faint", "steep")
    p = [declare(*x) for x in zip(names, values, (1e5, 1e39, 3, 1e5, 3), strict=True)]
    pm.Poisson("y", galaxies(pt, *p), observed=random.poisson(galaxies(np, *values)))


@kind
def insect_development(random, declare):
    kelvin = np.repeat(np.arange(281.0, 313, 2), 3)

    def rate(m, rho, activation, low, cold, high, hot):
        enzyme = 1 + m.exp(low / 1.987 * (1 / cold - 1 / kelvin)) + m.exp(high / 1.987 * (1 / hot - 1 / kelvin))
        return rho * kelvin / 298.15 * m.exp(activation / 1.987 * (1 / 298.15 - 1 / kelvin)) / enzyme

    a, b, c, d, e = random.uniform([1e4, -8e4, 284, 7e4, 304], [1.6e4, -5e4, 288, 1.2e5, 308])
    limits = {"low": (b, None), "cold": (c, 350), "high": (d, 5e5), "hot": (e, 350)}
    curve(random, declare, rate, 0.002, rho=(0.12, 2), activation=(a, 1e5), **limits)


@kind
def predator_feeding(random, declare):
    prey, predators = np.tile([2, 4, 8, 16, 32, 64, 128, 256, 512], 12), np.repeat([1, 2, 4, 8], 27)

    def eaten(attack, hill, handling, interference):
        rate = attack * prey**hill
        return 86400 * predators * rate / (1 + rate * handling + interference * (predators - 1))

    values = log_uniform(random, [3e-7, 1.2, 1500, 0.1], [2e-6, 2, 6000, 0.8])
    p = [declare(*x) for x in zip(("attack", "hill", "handling", "w"), values, (1e-3, 4, 1e5, 10), strict=True)]
    y = random.negative_binomial(15, 15 / (15 + eaten(*values)))
    pm.NegativeBinomial("y", mu=eaten(*p), alpha=declare.positive("alpha", 15.0), observed=y)


@kind
def seed_shadow(random, declare):
    metres = np.hypot(*(random.uniform(0, 300, (2, 150, 1)) - random.uniform(0, 300, (2, 1, 4))))

    def rain(m, seeds, u, p, stray):
        return stray + 0.5 * m.sum(seeds * p / (np.pi * u * (1 + metres**2 / u) ** (p + 1)), axis=1)

    values = log_uniform(random, [5e4, 200, 0.8, 0.2], [3e5, 1500, 2.5, 1])
    p = [declare(*x) for x in zip(("seeds", "u", "p", "stray"), values, (1e7, 1e5, 20, 50), strict=True)]
    pm.Poisson("y", rain(pt, *p), observed=random.poisson(rain(np, *values)))


@kind
def stomatal_limits(random, declare):
    light, deficit, celsius = random.uniform([20, 300, 5], [2000, 3500, 38], (150, 3)).T

    def conductance(m, most, half, closing, best, breadth):
        return most * light / (light + half) * m.exp(-closing * deficit - ((celsius - best) / breadth) ** 2)

    a, b, c, d = random.uniform([100, 2e-4, 18, 8], [400, 6e-4, 28, 16])
    limits = {"half": (a, 5e3), "closing": (b, 0.01), "best": (c, 50), "breadth": (d, 100)}
    curve(random, declare, conductance, 3e-4, most=(0.012, 1), **limits)


@kind
def melatonin_rhythm(random, declare):
    hours = np.arange(0, 48, 0.5)

    def level(m, base, height, phase, skew, cut):
        angle = 2 * np.pi * (hours - phase) / 24
        wave = m.cos(angle + skew * m.cos(angle)) - cut
        return base + height / (2 * (1 - cut)) * (wave + m.abs(wave))

    a, b, c = random.uniform([1, -0.5, 0.05], [23, 0.5, 0.5])
    curve(random, declare, level, 4, base=(5.0, 100), height=(80.0, 500), phase=(a, 24), skew=(b, None), cut=(c, 1))


@kind
def tracer_in_tissue(random, declare):
    seconds = np.arange(0.0, 420, 5)

    def tissue(m, transfer, space, plasma, arrival):
        t, k = m.maximum(seconds - arrival, 0), transfer / space
        inputs = ((4.0, 0.02), (1.2, 4e-4))
        uptake = sum(a * (m.exp(-b * t) - m.exp(-k * t)) / (k - b) for a, b in inputs)
        return transfer * uptake + plasma * (1 - m.exp(-t / 4)) * sum(a * m.exp(-b * t) for a, b in inputs)

    a, b, c, d = random.uniform([1e-3, 0.2, 0.02, 20], [4e-3, 0.5, 0.08, 70])
    curve(random, declare, tissue, 0.008, transfer=(a, 0.1), space=(b, 1), plasma=(c, 1), arrival=(d, 400))


@kind
def drug_synergy(random, declare):
    one, two = (x.ravel() for x in np.meshgrid(np.geomspace(1e-10, 1e-6, 8), np.geomspace(1e-7, 1e-3, 8)))

    def viable(m, c1, h1, c2, h2, e1, e2, e3, potency):
        u, v = (one / c1) ** h1, (two / c2) ** h2
        return (1 + e1 * u + e2 * v + e3 * potency * u * v) / (1 + u + v + potency * u * v)

    a, b, c, d, e = log_uniform(random, [3e-9, 0.8, 3e-6, 0.8, 2], [5e-8, 2, 5e-5, 2, 15])
    drugs = {"c1": (a, 1e-5), "h1": (b, 6), "c2": (c, 1e-2), "h2": (d, 6), "potency": (e, 200)}
    curve(random, declare, viable, 0.015, e1=(0.5, 1), e2=(0.35, 1), e3=(0.08, 1), **drugs)


@kind
def contrast_sensitivity(random, declare):
    cycles, contrast = log_uniform(random, 0.3, 30, 600), log_uniform(random, 1e-3, 1, 600)

    def correct(m, gain, best, octaves, slope):
        sensitivity = gain * 10 ** (-0.301 * (m.log10(cycles / best) / (0.301 * octaves / 2)) ** 2)
        return 0.25 + 0.73 * (1 - m.exp(-((contrast * sensitivity) ** slope)))

    values = random.uniform([50, 1.5, 2, 1.5], [250, 5, 3.5, 3])
    p = [declare(*x) for x in zip(("gain", "best", "octaves", "slope"), values, (2e3, 40, 10, 10), strict=True)]
    pm.Bernoulli("y", correct(pt, *p), observed=random.random(600) < correct(np, *values))


@kind
def present_bias(random, declare):
    soon, wait = random.choice([0, 0, 30, 180], 500), log_uniform(random, 7, 1500, 500)
    small = random.uniform(100, 5000, 500)
    large = small * log_uniform(random, 1.02, 4, 500)

    def index(m, beta, rate, curvature, noise):
        later = beta * m.exp(-rate * (soon + wait)) * large**curvature
        return (later - beta ** (soon > 0) * m.exp(-rate * soon) * small**curvature) / noise

    beta, rate, curvature = random.uniform([0.6, 5e-4, 0.6], [0.9, 2e-3, 0.95])
    values = beta, rate, curvature, 0.1 * 2000**curvature
    p = [declare(*x) for x in zip(("beta", "rate", "curvature", "noise"), values, (2, 0.1, 2, 1e4), strict=True)]
    pm.Bernoulli("y", logit_p=index(pt, *p), observed=random.random(500) < special.expit(index(np, *values)))


@kind
def household_incomes(random, declare):
    a, b, p, q = random.uniform([2, 3e4, 0.5, 0.7], [4, 9e4, 1.3, 1.8])
    y = b * (random.gamma(p, size=600) / random.gamma(q, size=600)) ** (1 / a)

    def logp(y, a, b, p, q):
        beta = pt.gammaln(p) + pt.gammaln(q) - pt.gammaln(p + q)
        return pt.log(a) + (a * p - 1) * pt.log(y) - a * p * pt.log(b) - beta - (p + q) * pt.log1p((y / b) ** a)

    shapes = declare("a", a, 30), declare("b", b, 1e6), declare("p", p, 30), declare("q", q, 30)
    pm.CustomDist("y", *shapes, logp=logp, observed=y)


@kind
def energy_substitution(random, declare):
    year = np.arange(1900.0, 2021, 2)

    def output(m, total, peak, rate, later, peak2, rate2):
        cycles = (total, peak, rate), (later, peak2, rate2)
        return sum(q * r * m.exp(-r * (year - t)) / (1 + m.exp(-r * (year - t))) ** 2 for q, t, r in cycles)

    a, b, c, d = random.uniform([1950, 0.05, 2005, 0.15], [1975, 0.09, 2025, 0.3])
    second = {"later": (5e10, 1e12), "peak2": (c, 2100), "rate2": (d, 2)}
    curve(random, declare, output, 1e8, total=(2e11, 1e12), peak=(a, 2100), rate=(b, 2), **second)


@kind
def citation_history(random, declare):
    days = np.arange(1, 81) * 91.0

    def cumulative(m, cdf, fitness, immediacy, longevity, t):
        return 30 * (m.exp(fitness * cdf((m.log(t) - immediacy) / longevity)) - 1)

    def expected(m, cdf, *p):
        return cumulative(m, cdf, *p, days + 91) - cumulative(m, cdf, *p, days)

    values = random.uniform([2, 6.5, 0.7], [4.5, 8, 1.4])
    p = [declare(*x) for x in zip(("fitness", "immediacy", "longevity"), values, (20, 20, 10), strict=True)]
    pm.Poisson("y", expected(pt, pm.math.invprobit, *p), observed=random.poisson(expected(np, special.ndtr, *values)))


@kind
def room_decay(random, declare):
    sample = np.arange(0.0, 96000, 800)

    def decibels(m, early, short, late, long, floor):
        return 10 * m.log10(early * m.exp(-13.8 * sample / short) + late * m.exp(-13.8 * sample / long) + floor)

    a, b, c, d = log_uniform(random, [1.5e4, 1e-6, 7e4, 1e-10], [3e4, 1e-5, 1.3e5, 1e-9])
    slopes = {"short": (a, 1e6), "late": (b, 1), "long": (c, 1e6), "floor": (d, 1e-3)}
    curve(random, declare, decibels, 0.7, early=(1e-3, 1), **slopes)
