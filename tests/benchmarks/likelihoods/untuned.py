"""Kinds that were first run once the search had been written, and to which it has not been tuned."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import bell, curve, kind, log_uniform, unit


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


@kind
def beta_mixture(random, declare):
    means, sizes = random.uniform([0.05, 0.4, 0.8], [0.2, 0.6, 0.95]), random.uniform(30, 100, 3)
    weights = 0.1 + 0.7 * random.dirichlet(np.ones(3))
    labels = random.choice(3, 150, p=weights)
    y = random.beta((means * sizes)[labels], ((1 - means) * sizes)[labels])
    components = pm.Beta.dist(declare("a", means * sizes, 1000), declare("b", (1 - means) * sizes, 1000))
    pm.Mixture("y", declare.simplex("w", weights), components, observed=y)


@kind
def mixture_of_decays(random, declare):
    u, v = unit(random), unit(random)
    t = random.uniform(0, 10, 160) * u
    heights, rates = random.uniform(5, 12, 2) * v, random.uniform([0.05, 0.5], [0.15, 1.2]) / u
    labels = (random.random(160) < 0.35).astype(int)
    y = heights[labels] * np.exp(-rates[labels] * t) + random.normal(0, 0.3 * v, 160)
    mu = declare("a", heights, 100 * v) * pt.exp(-declare("k", rates, 10 / u) * t[:, None])
    w = declare.simplex("w", np.array([0.65, 0.35]))
    pm.NormalMixture("y", w, mu, sigma=declare.positive("sigma", 0.3 * v), observed=y)


@kind
def photon_peaks(random, declare):
    u = unit(random)
    offset, gain, weights = (
        random.uniform(100, 300) * u,
        random.uniform(8, 20) * u,
        np.array([0.3, 0.35, 0.2, 0.1, 0.05]),
    )
    y = random.normal(offset + gain * random.choice(5, 200, p=weights), 1.5 * u)
    mu = declare("offset", offset, 1000 * u) + declare("gain", gain, 100 * u) * np.arange(5)
    pm.NormalMixture("y", weights, mu, sigma=declare.positive("sigma", 1.5 * u), observed=y)


@kind
def circular_regression(random, declare):
    u = unit(random)
    x = random.uniform(0, 10, 80) * u
    start, turn = random.uniform(0.3, 6), random.uniform(0.3, 3) / u
    y = random.vonmises(start + turn * x, 4.0)
    mu = declare("start", start, 2 * np.pi) + declare("turn", turn, 5 / u) * x
    pm.VonMises("y", mu, declare.positive("kappa", 4.0), observed=y)


@kind
def circle_with_outliers(random, declare):
    u = unit(random)
    x0, y0, radius = np.array([random.uniform(200, 300), random.uniform(500, 600), random.uniform(10, 30)]) * u
    angles = random.uniform(0, 2 * np.pi, 60)
    points = np.array([x0 + radius * np.cos(angles), y0 + radius * np.sin(angles)]) + random.normal(0, 0.4 * u, (2, 60))
    points[:, :20] = [[x0], [y0]] + random.uniform(-30, 70, (2, 20)) * u
    distance = pt.sqrt((points[0] - declare("x0", x0, 1000 * u)) ** 2 + (points[1] - declare("y0", y0, 1000 * u)) ** 2)
    errors = pm.Cauchy.dist(declare("radius", radius, 200 * u), declare.positive("s", 0.4 * u))
    pm.Potential("y", pm.logp(errors, distance))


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


@kind
def runoff_with_a_threshold(random, declare):
    v = unit(random)
    rain = random.gamma(0.7, 10, 100) * v
    loss, share, keep = random.uniform(3, 12) * v, random.uniform(0.3, 0.7), random.uniform(0.5, 0.9)
    flow = np.convolve(share * np.maximum(rain - loss, 0), keep ** np.arange(100))[:100]
    declare.truth["keep"] = keep
    flows = pytensor.scan(
        lambda push, last, k: k * last + push,
        sequences=[declare("share", share, 2) * pt.maximum(rain - declare("loss", loss, 100 * v), 0)],
        outputs_info=[pt.zeros((), "float64")],
        non_sequences=[pm.Uniform("keep", 0, 1)],
        return_updates=False,
    )
    pm.Normal("y", flows, declare.positive("sigma", 0.5 * v), observed=random.normal(flow, 0.5 * v))
