"""Models from finance, sport, spectroscopy, hydraulics, genetics and the clinic, in the units of their authors."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform


@kind
def equation_of_state(random, declare):
    volume = np.linspace(1.4e-29, 2.3e-29, 21)

    def energy(m, least, modulus, slope, relaxed):
        strain = (relaxed / volume) ** (2 / 3) - 1
        return least + 9 * relaxed * modulus / 16 * (strain**3 * slope + strain**2 * (2 - 4 * strain))

    a, b, c = random.uniform([6e10, 3.5, 1.6e-29], [2e11, 5.5, 2.1e-29])
    curve(random, declare, energy, 1e-22, least=(-6e-19, None), modulus=(a, 1e12), slope=(b, 20), relaxed=(c, 1e-28))


@kind
def kinetic_fragility(random, declare):
    kelvin = np.linspace(205, 300, 30)

    def seconds(m, attempt, strength, vogel, fast, barrier):
        return m.log10(attempt * m.exp(strength * vogel / (kelvin - vogel)) + fast * m.exp(barrier / kelvin))

    a, b, c = random.uniform([9, 150, 2500], [12, 165, 3000])
    local = {"fast": (1e-11, 1e-6), "barrier": (c, 2e4)}
    curve(random, declare, seconds, 0.04, attempt=(1e-14, 1e-8), strength=(a, 100), vogel=(b, 300), **local)


@kind
def rubber_stress(random, declare):
    stretch = np.linspace(1.05, 7, 45)

    def stress(m, mu1, a1, mu2, a2):
        return sum(mu * (stretch ** (a - 1) - stretch ** (-a / 2 - 1)) for mu, a in ((mu1, a1), (mu2, a2)))

    a, b, c, d = log_uniform(random, [4e5, 1.1, 300, 5], [9e5, 1.7, 2000, 6])
    curve(random, declare, stress, 2e4, mu1=(a, 1e7), a1=(b, 15), mu2=(c, 1e7), a2=(d, 15))


@kind
def pump_probe(random, declare):
    t = np.linspace(-1e-12, 8e-12, 150)

    def signal(m, fast, tau1, slow, tau2, zero, pulse):
        def decay(tau):
            return m.exp(pulse**2 / (2 * tau**2) - (t - zero) / tau) * erfc((pulse / tau - (t - zero) / pulse) / 2**0.5)

        erfc = special.erfc if m is np else pt.erfc
        return fast * decay(tau1) + slow * decay(tau2)

    a, b, c, d = random.uniform([2e-13, 2e-12, 1e-13, 6e-14], [6e-13, 8e-12, 8e-13, 1.5e-13])
    rest = {"slow": (4e-4, 0.1), "tau2": (b, 1e-10), "zero": (c, 5e-12), "pulse": (d, 2e-12)}
    curve(random, declare, signal, 1.5e-5, fast=(1e-3, 0.1), tau1=(a, 1e-10), **rest)


@kind
def relaxation_dispersion(random, declare):
    hertz, field = np.tile(np.geomspace(25, 2000, 16), 2), np.repeat([60.8e6, 81.1e6], 16)

    def rate(m, intrinsic, variance, exchange):
        broadening = variance * (2 * np.pi * field) ** 2 / exchange
        return intrinsic + broadening * (1 - 4 * hertz / exchange * m.tanh(exchange / (4 * hertz)))

    a, b = log_uniform(random, [5e-14, 500], [3e-13, 4000])
    curve(random, declare, rate, 0.25, intrinsic=(12.0, 100), variance=(a, 1e-10), exchange=(b, 1e5))


@kind
def protein_melting(random, declare):
    kelvin = np.linspace(283, 368, 70)

    def ellipticity(m, native, tilt, unfolded, drift, enthalpy, melting):
        k = m.exp(-enthalpy * (1 - kelvin / melting) / (8.314 * kelvin))
        return -(native - tilt * kelvin + (unfolded + drift * kelvin) * k) / (1 + k)

    a, b = random.uniform([2e5, 310], [5e5, 350])
    lines = {"native": (3e4, 1e5), "tilt": (35.0, 500), "unfolded": (1e3, 1e5), "drift": (8.0, 500)}
    curve(random, declare, ellipticity, 200, enthalpy=(a, 2e6), melting=(b, 400), **lines)


@kind
def langmuir_probe(random, declare):
    volts = np.linspace(-60, 40, 100)

    def amperes(m, ions, sheath, electrons, plasma, temperature):
        below = m.minimum(volts - plasma, 0)
        return electrons * m.exp(below / temperature) - ions * (1 - sheath * below)

    a, b, c = random.uniform([2e-3, 5, 2], [8e-3, 28, 6])
    rest = {"electrons": (a, 0.1), "plasma": (b, 100), "temperature": (c, 50)}
    curve(random, declare, amperes, 2e-5, ions=(1e-4, 0.01), sheath=(0.02, 1), **rest)


@kind
def superconducting_resonator(random, declare):
    hertz = np.linspace(6.1230e9, 6.1236e9, 150)

    def decibels(m, gain, loaded, coupling, centre, angle):
        x, depth = 2 * loaded * (hertz / centre - 1), loaded / coupling
        return gain + 10 * m.log10(1 + (depth**2 - 2 * depth * (m.cos(angle) + x * m.sin(angle))) / (1 + x**2))

    a, b, c, d = random.uniform([1e5, 1.3, 6.1231e9, -0.5], [3e5, 2.5, 6.1235e9, 0.5])
    rest = {"coupling": (a * b, 1e7), "centre": (c, 8e9), "angle": (d, None)}
    curve(random, declare, decibels, 0.1, gain=(-35.0, None), loaded=(a, 1e7), **rest)


@kind
def well_decline(random, declare):
    day = np.arange(15.0, 3000, 30)

    def barrels(m, initial, terminal, decline, n, cleanup):
        return m.log(initial * (1 - m.exp(-day / cleanup))) - terminal * day - decline * day**n

    a, b, c, d = log_uniform(random, [1e-4, 0.1, 0.3, 20], [5e-4, 0.3, 0.45, 70])
    rest = {"decline": (b, 10), "n": (c, 1), "cleanup": (d, 1e3)}
    curve(random, declare, barrels, 0.04, initial=(3e3, 1e5), terminal=(a, 0.01), **rest)


@kind
def rainfall_intensity(random, declare):
    hours = np.repeat([1 / 12, 1 / 4, 1, 3, 12, 24, 72], 40)
    a, b, c, d, e = values = random.uniform([2.5, 5, 0.05, 0.05, 0.6], [4, 12, 0.25, 0.4, 0.85])
    y = b / (hours + d) ** e * (a + (random.exponential(size=280) ** -c - 1) / c)

    def logp(y, location, scale, shape, offset, exponent):
        sigma = scale / (hours + offset) ** exponent
        z = 1 + shape * (y / sigma - location)
        return pt.switch(z > 0, -pt.log(sigma) - (1 + 1 / shape) * pt.log(z) - z ** (-1 / shape), -np.inf)

    p = declare.each(values, location=20, scale=200, shape=1, offset=10, exponent=1)
    pm.CustomDist("y", *p, logp=logp, observed=y)


@kind
def sediment_transport(random, declare):
    stress, grain = log_uniform(random, 2, 80, 90), log_uniform(random, 2e-3, 6e-2, 90)

    def flux(m, a, critical, hiding, power):
        ratio = stress / (critical * 16200 * grain * (grain / 0.02) ** -hiding)
        return m.log(a * stress**1.5 / (1 + ratio**-power))

    a, b, c = random.uniform([0.03, 0.5, 5], [0.06, 0.9, 12])
    curve(random, declare, flux, 0.3, a=(1e-5, 0.01), critical=(a, 1), hiding=(b, 2), power=(c, 40))


@kind
def sprint_power(random, declare):
    t = np.geomspace(1, 14400, 45)

    def watts(m, reserve, peak, critical, fade, endurance):
        aerobic = critical * (1 - m.exp(-t * (peak - critical) / reserve))
        return reserve / t * (1 - m.exp(-t * peak / reserve)) + aerobic - fade * m.maximum(m.log(t / endurance), 0)

    a, b, c, d = random.uniform([1.2e4, 900, 220, 1200], [3e4, 1500, 380, 3600])
    rest = {"critical": (c, 1e3), "fade": (35.0, 300), "endurance": (d, 2e4)}
    curve(random, declare, watts, 5, reserve=(a, 1e5), peak=(b, 3e3), **rest)


@kind
def rain_delayed_innings(random, declare):
    balls, wickets = random.integers(6, 301, 300), random.integers(0, 9, 300)

    def runs(m, most, loss, bend, rate):
        share = m.exp(-loss * wickets**bend)
        return most * share * (1 - m.exp(-rate * balls / share))

    values = random.uniform([260, 0.05, 1.3, 0.004], [340, 0.1, 1.7, 0.008])
    y = random.gamma(10, runs(np, *values) / 10)
    mean = runs(pt, *declare.each(values, most=2e3, loss=2, bend=5, rate=1))
    shape = declare.positive("shape", 10.0)
    pm.Gamma("y", shape, shape / mean, observed=y)


@kind
def price_jumps(random, declare):
    values = random.uniform([0.006, 0.05, 0.005, 0.02], [0.012, 0.2, 0.03, 0.04])
    jumps = random.poisson(values[1], 700)
    y = random.normal(4e-4 - jumps * values[2], np.sqrt(values[0] ** 2 + jumps * values[3] ** 2))
    sigma, rate, fall, spread = declare.each(values, sigma=1, rate=5, fall=1, spread=1)
    k = np.arange(5)
    weights = rate**k / special.factorial(k)
    mean = declare.free("drift", 4e-4) - k * fall
    pm.NormalMixture("y", weights / weights.sum(), mean, pt.sqrt(sigma**2 + k * spread**2), observed=y)


@kind
def advertising_response(random, declare):
    search, television = log_uniform(random, 2e3, 2e5, 150), log_uniform(random, 2e4, 3e6, 150)

    def sales(m, base, a, half, b, knee, steep):
        return base + a * (1 - m.exp(-search / half)) + b * television**steep / (knee**steep + television**steep)

    a, b, c = log_uniform(random, [1e4, 1.5e5, 1.5], [8e4, 9e5, 4])
    media = {"a": (8e5, 1e7), "half": (a, 1e6), "b": (1.5e6, 1e7), "knee": (b, 1e7), "steep": (c, 10)}
    curve(random, declare, sales, 1e5, base=(5e6, 2e7), **media)


@kind
def gravity_of_trade(random, declare):
    km, origin, target = log_uniform(random, [50, 1e4, 1e4], [5e3, 1e7, 1e7], (250, 3)).T

    def trips(m, k, a, b, near, power, cutoff):
        return k * origin**a * target**b * (km + near) ** -power * m.exp(-km / cutoff)

    a, b, near, power, cutoff = random.uniform([0.6, 0.6, 40, 1, 1500], [1, 1, 200, 1.8, 4000])
    values = 300 * 600**power / 3e5 ** (a + b), a, b, near, power, cutoff
    p = declare.each(values, k=100, a=3, b=3, near=5e3, power=5, cutoff=1e5)
    pm.Poisson("y", trips(pt, *p), observed=random.poisson(trips(np, *values)))


@kind
def admixture_dating(random, declare):
    pairs = np.linspace(5e4, 2e7, 120)

    def covariance(m, recent, young, ancient, old, affine):
        return recent * m.exp(-young * 1e-8 * pairs) + ancient * (1 + old * 1e-8 * pairs / 4) ** -4 + affine

    a, b = random.uniform([8, 120], [25, 400])
    rest = {"ancient": (6e-4, 0.1), "old": (b, 5e3), "affine": (3e-6, None)}
    curve(random, declare, covariance, 3e-6, recent=(2e-4, 0.1), young=(a, 5e3), **rest)


@kind
def amplification_curve(random, declare):
    cycle = np.arange(1.0, 46)

    def glow(m, baseline, drift, plateau, slope, middle, asymmetry):
        return baseline + drift * cycle + plateau / (1 + m.exp(-slope * (m.log(cycle) - m.log(middle)))) ** asymmetry

    a, b, c = random.uniform([10, 16, 0.5], [20, 33, 2])
    shape = {"plateau": (2e6, 1e7), "slope": (a, 100), "middle": (b, 60), "asymmetry": (c, 20)}
    curve(random, declare, glow, 4e3, baseline=(4e5, 1e7), drift=(600.0, None), **shape)


@kind
def tumour_regrowth(random, declare):
    day = np.arange(0.0, 500, 14)

    def size(m, initial, growth, kill, resistance):
        return m.log(initial * m.exp(growth * day - kill / resistance * (1 - m.exp(-resistance * day))))

    a, b, c = log_uniform(random, [2e-3, 0.015, 6e-3], [6e-3, 0.04, 0.02])
    curve(random, declare, size, 0.06, initial=(3e10, 1e12), growth=(a, 1), kill=(b, 1), resistance=(c, 1))


@kind
def radiation_survival(random, declare):
    gray = np.repeat([0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 1.5, 2, 3, 4, 6], 4)

    def colonies(m, plated, resistant, sensitive, induction, beta):
        alpha = resistant * (1 + (sensitive / resistant - 1) * m.exp(-gray / induction))
        return plated * m.exp(-alpha * gray - beta * gray**2)

    values = random.uniform([2000, 0.1, 1.5, 0.15, 0.02], [4000, 0.3, 3, 0.4, 0.05])
    p = declare.each(values, plated=1e4, resistant=5, sensitive=20, induction=10, beta=1)
    pm.Poisson("y", colonies(pt, *p), observed=random.poisson(colonies(np, *values)))


@kind
def decision_times(random, declare):
    values = random.uniform([1.5e-3, 0.8, 200, 0.02], [4e-3, 1.5, 400, 0.08])
    drift, bound, delay, lapse = values
    y = np.where(random.random(300) < lapse, random.uniform(0, 3e3, 300), delay + random.wald(bound / drift, 1e3, 300))

    def logp(y, drift, bound, delay, lapse):
        t = pt.maximum(y - delay, 1e-9)
        passage = bound / pt.sqrt(2 * np.pi * 1e-3 * t**3) * pt.exp(-((bound - drift * t) ** 2) / (2e-3 * t))
        return pt.log((1 - lapse) * passage * (y > delay) + lapse / 3e3)

    p = declare.each(values[:3], drift=0.1, bound=10, delay=2e3)
    declare.truth["lapse"] = lapse
    pm.CustomDist("y", *p, pm.Uniform("lapse", 0, 1), logp=logp, observed=y)
