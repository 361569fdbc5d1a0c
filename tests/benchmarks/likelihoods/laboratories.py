"""Models as they are written in laboratories and surveys, from biophysics and optics to hydrology and psychology."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import bell, curve, kind, log_uniform, unit


@kind
def tight_binding(random, declare):
    u, v = unit(random), unit(random)
    ligand = np.linspace(0, 40, 30) * u

    def signal(m, free, change, protein, kd):
        total = protein + ligand + kd
        return free + change * (total - m.sqrt(total**2 - 4 * protein * ligand)) / (2 * protein)

    curve(
        random,
        declare,
        signal,
        0.015 * v,
        free=(2 * v, None),
        change=(v, 30 * v),
        protein=(random.uniform(6, 20) * u, 100 * u),
        kd=(log_uniform(random, 0.3, 2) * u, 100 * u),
    )


@kind
def folding_chevron(random, declare):
    urea = np.linspace(0.5, 9, 35)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, kf, mf, ku, mu: m.log(kf * m.exp(-mf * urea) + ku * m.exp(mu * urea)),
        0.1,
        kf=(log_uniform(random, 50, 1000) * v, 1e4 * v),
        mf=(random.uniform(1, 2), 10),
        ku=(log_uniform(random, 1e-3, 5e-2) * v, 10 * v),
        mu=(random.uniform(0.5, 1), 10),
    )


@kind
def fluorescence_correlation(random, declare):
    u = unit(random)
    lag = np.geomspace(1e-7, 1, 80) * u
    curve(
        random,
        declare,
        lambda m, n, dark, triplet, transit: (
            1
            + (1 + dark / (1 - dark) * m.exp(-lag / triplet))
            / (n * (1 + lag / transit) * m.sqrt(1 + lag / transit / 25))
        ),
        0.003,
        n=(random.uniform(2, 8), 100),
        dark=(random.uniform(0.15, 0.35), 1),
        triplet=(log_uniform(random, 1e-6, 8e-6) * u, 1e-3 * u),
        transit=(log_uniform(random, 1e-4, 1e-2) * u, u),
    )


@kind
def stretched_polymer(random, declare):
    u, v = unit(random), unit(random)
    contour = random.uniform(320, 380) * u
    x = np.linspace(20, 300, 60) * u
    curve(
        random,
        declare,
        lambda m, offset, stiffness, length: offset + stiffness * (0.25 / (1 - x / length) ** 2 - 0.25 + x / length),
        0.15 * v,
        offset=(0.3 * v, None),
        stiffness=(v, 50 * v),
        length=(contour, 2000 * u),
    )


@kind
def channel_activation(random, declare):
    u, v = unit(random), unit(random)
    volts = np.linspace(-90, 70, 33) * u
    curve(
        random,
        declare,
        lambda m, g, reversal, half, slope: g * (volts - reversal) / (1 + m.exp((half - volts) / slope)),
        1.5 * v,
        g=(v / u, 30 * v / u),
        reversal=(random.uniform(35, 60) * u, 200 * u),
        half=(random.uniform(-45, -10) * u, None),
        slope=(random.uniform(4, 9) * u, 100 * u),
    )


@kind
def receptive_field(random, declare):
    u, v = unit(random), unit(random)
    x = np.linspace(0, 30, 120) * u
    curve(
        random,
        declare,
        lambda m, gain, surround, at, width, ratio: (
            gain * (bell(m, x, at, width) - surround * bell(m, x, at, ratio * width))
        ),
        0.04 * v,
        gain=(v, 30 * v),
        surround=(random.uniform(0.3, 0.5), 1),
        at=(random.uniform(6, 24) * u, 30 * u),
        width=(random.uniform(0.5, 1.2) * u, 20 * u),
        ratio=(random.uniform(2.5, 4), 15),
    )


@kind
def two_blackbodies(random, declare):
    microns = np.geomspace(0.4, 100, 40)
    v = unit(random)
    hot, cold = random.uniform([3500, 100], [8000, 400])
    curve(
        random,
        declare,
        lambda m, area, kelvin: m.log10(
            sum(area[k] / microns**3 / m.expm1(14388 / (microns * kelvin[k])) for k in range(2))
        ),
        0.03,
        area=(np.array([1, 0.05 * (hot / cold) ** 4]) * v, 1e7 * v),
        kelvin=(np.array([hot, cold]), 3e4),
    )


@kind
def galaxy_profile(random, declare):
    u, v = unit(random), unit(random)
    r = np.linspace(0.5, 60, 70) * u
    curve(
        random,
        declare,
        lambda m, bulge, half, n, disc, length: (
            -2.5 * m.log10(bulge * m.exp(-(2 * n - 1 / 3) * ((r / half) ** (1 / n) - 1)) + disc * m.exp(-r / length))
        ),
        0.03,
        bulge=(v, 50 * v),
        half=(random.uniform(2, 5) * u, 100 * u),
        n=(random.uniform(1.5, 3), 10),
        disc=(random.uniform(0.3, 0.8) * v, 50 * v),
        length=(random.uniform(10, 20) * u, 200 * u),
    )


@kind
def avoided_crossing(random, declare):
    u, v = unit(random), unit(random)
    flux = np.tile(np.linspace(2, 3, 30), 2) * u
    branch = np.repeat([-1, 1], 30)

    def frequency(m, cavity, slope, crossing, coupling):
        detuning = slope * (flux - crossing)
        return cavity + detuning / 2 + branch * m.sqrt(detuning**2 / 4 + coupling**2)

    curve(
        random,
        declare,
        frequency,
        0.004 * v,
        cavity=(7 * v, 20 * v),
        slope=(random.uniform(0.5, 2) * v / u, 20 * v / u),
        crossing=(random.uniform(2.2, 2.8) * u, 10 * u),
        coupling=(random.uniform(0.03, 0.1) * v, 2 * v),
    )


@kind
def muon_precession(random, declare):
    u = unit(random)
    t = np.linspace(0.05, 8, 200) * u

    def counts(m, n, asymmetry, relaxation, omega, phase):
        return (
            n * m.exp(-t / (2.197 * u)) * (1 + asymmetry * m.exp(-((relaxation * t) ** 2)) * m.cos(omega * t + phase))
        )

    truth = 5000, 0.22, random.uniform(0.15, 0.5) / u, random.uniform(4, 30) / u, random.uniform(0.2, 6)
    declared = map(declare, ("n", "asymmetry", "relaxation", "omega", "phase"), truth, (1e5, 1, 5 / u, 70 / u, 6.3))
    pm.Poisson("y", counts(pt, *declared), observed=random.poisson(counts(np, *truth)))


@kind
def rating_curve(random, declare):
    u, v = unit(random), unit(random)
    stage = random.uniform(101, 105, 60) * u
    curve(
        random,
        declare,
        lambda m, a, zero, b, plain, bank: m.log(
            a * ((stage - zero) / u) ** b + plain * (m.maximum(stage - bank, 0) / u) ** 1.67
        ),
        0.04,
        a=(v, 50 * v),
        zero=(random.uniform(100.2, 100.8) * u, 200 * u),
        b=(random.uniform(1.4, 2), 6),
        plain=(random.uniform(4, 10) * v, 100 * v),
        bank=(random.uniform(102.5, 104) * u, 200 * u),
    )


@kind
def spherical_variogram(random, declare):
    u, v = unit(random), unit(random)
    lag = np.linspace(5, 300, 40) * u
    curve(
        random,
        declare,
        lambda m, nugget, sill, reach: (
            nugget + sill * m.where(lag < reach, 1.5 * lag / reach - 0.5 * (lag / reach) ** 3, 1)
        ),
        0.06 * v,
        nugget=(0.3 * v, 10 * v),
        sill=(v, 10 * v),
        reach=(random.uniform(40, 220) * u, 1000 * u),
    )


@kind
def wave_spectrum(random, declare):
    u, v = unit(random), unit(random)
    hertz = np.linspace(0.06, 0.5, 200) * u

    def density(m, floor, level, peak, enhancement):
        x = hertz / peak
        return floor + level * x**-5 * m.exp(-1.25 * x**-4) * enhancement ** m.exp(-((x - 1) ** 2) / 0.0128)

    truth = 0.003 * v, v, random.uniform(0.08, 0.25) * u, random.uniform(2, 6)
    declared = map(declare, ("floor", "level", "peak", "enhancement"), truth, (v, 50 * v, u, 20))
    pm.Gamma("y", 8, 8 / density(pt, *declared), observed=random.gamma(8, density(np, *truth) / 8))


@kind
def leaf_photosynthesis(random, declare):
    dioxide = np.linspace(50, 1500, 30)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, carboxylation, transport, respiration: (
            (dioxide - 42.75) * m.minimum(carboxylation / (dioxide + 710), transport / (4 * dioxide + 342))
            - respiration
        ),
        0.4 * v,
        carboxylation=(80 * v, 500 * v),
        transport=(random.uniform(120, 190) * v, 1000 * v),
        respiration=(1.5 * v, 20 * v),
    )


@kind
def dome_shaped_selectivity(random, declare):
    u = unit(random)
    length = np.linspace(20, 90, 36) * u

    def retained(m, most, mode, left, right):
        return most * bell(m, length, mode, m.where(length < mode, left, right))

    truth = 0.7, random.uniform(35, 70) * u, random.uniform(3, 6) * u, random.uniform(6, 14) * u
    declared = map(declare, ("most", "mode", "left", "right"), truth, (1, 200 * u, 100 * u, 100 * u))
    pm.Binomial("y", 60, retained(pt, *declared), observed=random.binomial(60, retained(np, *truth)))


@kind
def catalytic_with_an_intervention(random, declare):
    age = np.arange(1.0, 61)

    def positive(m, now, before, since):
        return 1 - m.exp(-now * m.minimum(age, since) - before * m.maximum(age - since, 0))

    truth = random.uniform(0.003, 0.01), random.uniform(0.05, 0.12), random.uniform(8, 35)
    declared = map(declare, ("now", "before", "since"), truth, (1, 1, 60))
    pm.Binomial("y", 40, positive(pt, *declared), observed=random.binomial(40, positive(np, *truth)))


@kind
def ideal_point(random, declare):
    u = unit(random)
    price, sweetness = random.uniform(0, 10, (2, 300)) * u

    def utility(m, top, weight, ideal):
        return top - weight * m.sqrt((price - ideal[0]) ** 2 + (sweetness - ideal[1]) ** 2)

    truth = 3.0, random.uniform(0.8, 1.5) / u, random.uniform(2, 8, 2) * u
    declared = map(declare, ("top", "weight", "ideal"), truth, (20, 20 / u, 10 * u))
    pm.Bernoulli("y", logit_p=utility(pt, *declared), observed=random.random(300) < special.expit(utility(np, *truth)))


@kind
def substitution_in_production(random, declare):
    u, v = unit(random), unit(random)
    capital, labour = random.lognormal(0, 1, (2, 80)) * u
    curve(
        random,
        declare,
        lambda m, efficiency, share, rho: m.log(
            efficiency * (share * capital**-rho + (1 - share) * labour**-rho) ** (-1 / rho)
        ),
        0.08,
        efficiency=(v, 50 * v),
        share=(random.uniform(0.25, 0.6), 1),
        rho=(random.uniform(0.4, 2), 10),
    )


@kind
def fatigue_limit(random, declare):
    u = unit(random)
    stress = np.repeat(np.linspace(320, 600, 10), 5) * u
    curve(
        random,
        declare,
        lambda m, a, b, limit: a - b * m.log((stress - limit) / u),
        0.25,
        a=(22.0, 100),
        b=(random.uniform(1.5, 2.5), 20),
        limit=(random.uniform(240, 310) * u, 600 * u),
    )


@kind
def dna_histogram(random, declare):
    u = unit(random)
    first, share = random.uniform(150, 300) * u, random.uniform(0.55, 0.8)
    copies = np.array([1.0, 2.0])
    y = random.choice(copies, 200, p=[share, 1 - share]) * first * random.normal(1, 0.05, 200)
    means = declare("first", first, 1000 * u) * copies
    weights = declare.simplex("w", np.array([share, 1 - share]))
    pm.NormalMixture("y", weights, means, declare.positive("cv", 0.05) * means, observed=y)


@kind
def infusion_and_washout(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(0.25, 24, 48) * u
    curve(
        random,
        declare,
        lambda m, clearance, volume, duration: (
            (100 / (duration * clearance) * -m.expm1(-clearance / volume * m.minimum(t, duration)))
            * m.exp(-clearance / volume * m.maximum(t - duration, 0))
        ),
        0.08 / v,
        clearance=(random.uniform(3, 8) * v / u, 100 * v / u),
        volume=(random.uniform(20, 40) * v, 500 * v),
        duration=(random.uniform(2, 8) * u, 24 * u),
    )
