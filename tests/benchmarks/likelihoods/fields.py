"""Models as they are printed in the papers of physics, chemistry, earth science, biology and economics."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform, unit


@kind
def microlensing(random, declare):
    day = 8000 + np.sort(random.uniform(0, 300, 200))
    v = unit(random)

    def flux(m, source, blend, t0, crossing, impact):
        u = m.sqrt(impact**2 + ((day - t0) / crossing) ** 2)
        return source * (u**2 + 2) / (u * m.sqrt(u**2 + 4)) + blend

    curve(
        random,
        declare,
        flux,
        0.05 * v,
        source=(v, 30 * v),
        blend=(0.4 * v, None),
        t0=(random.uniform(8040, 8260), 1e4),
        crossing=(random.uniform(8, 30), 300),
        impact=(random.uniform(0.1, 0.5), 3),
    )


@kind
def supernova(random, declare):
    day = 59000 + np.sort(random.uniform(0, 250, 90))
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, a, t0, fall, rise, b: a * m.exp(-(day - t0) / fall) / (1 + m.exp(-(day - t0) / rise)) + b,
        0.04 * v,
        a=(v, 50 * v),
        t0=(random.uniform(59030, 59170), 7e4),
        fall=(random.uniform(15, 40), 300),
        rise=(random.uniform(2, 5), 100),
        b=(0.1 * v, None),
    )


@kind
def spin_resonance(random, declare):
    u, v = unit(random), unit(random)
    field = np.linspace(3300, 3500, 250) * u
    curve(
        random,
        declare,
        lambda m, a, centre, width: -2 * a * width**3 * (field - centre) / ((field - centre) ** 2 + width**2) ** 2,
        0.06 * v,
        a=(v, 50 * v),
        centre=(random.uniform(3320, 3480) * u, 5000 * u),
        width=(random.uniform(2, 8) * u, 100 * u),
    )


@kind
def moessbauer_doublet(random, declare):
    speed = np.linspace(-4, 4, 256)

    def counts(level, depth, shift, splitting, width):
        lines = sum(1 / (1 + (2 * (speed - shift + side * splitting / 2) / width) ** 2) for side in (-1, 1))
        return level * (1 - depth * lines)

    truth = log_uniform(random, 1e4, 1e6), 0.08, random.uniform(0.1, 1.3), random.uniform(0.6, 3), 0.3
    declared = map(declare, ("level", "depth", "shift", "splitting", "width"), truth, (1e7, 0.5, 4, 6, 3))
    pm.Poisson("y", counts(*declared), observed=random.poisson(counts(*truth)))


@kind
def tailing_chromatogram(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(0, 20, 200) * u

    def signal(m, area, retention, width, tail):
        erfc = special.erfc if m is np else pt.erfc
        z = (width / tail - (t - retention) / width) / 2**0.5
        return area / (2 * tail) * m.exp(width**2 / (2 * tail**2) - (t - retention) / tail) * erfc(z)

    curve(
        random,
        declare,
        signal,
        0.02 * v,
        area=(u * v, 100 * u * v),
        retention=(random.uniform(2, 16) * u, 20 * u),
        width=(random.uniform(0.15, 0.3) * u, 5 * u),
        tail=(random.uniform(0.3, 0.8) * u, 5 * u),
    )


@kind
def sphere_scattering(random, declare):
    u, v = unit(random), unit(random)
    q = np.linspace(0.01, 0.3, 150) / u

    def log_intensity(m, forward, radius, background):
        x = q * radius
        return m.log(forward * (3 * (m.sin(x) - x * m.cos(x)) / x**3) ** 2 + background)

    curve(
        random,
        declare,
        log_intensity,
        0.1,
        forward=(v, 100 * v),
        radius=(random.uniform(25, 120) * u, 300 * u),
        background=(2e-5 * v, v),
    )


@kind
def soil_water_retention(random, declare):
    u = unit(random)
    head = np.geomspace(1, 1e5, 50) * u

    def content(m, saturated, share, alpha, n):
        pores = [(1 + (alpha[k] * head) ** (1 + n[k])) ** (1 / (1 + n[k]) - 1) for k in range(2)]
        return saturated * (share * pores[0] + (1 - share) * pores[1])

    curve(
        random,
        declare,
        content,
        0.004,
        saturated=(0.45, 1),
        share=(random.uniform(0.3, 0.6), 1),
        alpha=(log_uniform(random, [0.03, 2e-4], [0.2, 1e-3]) / u, 2 / u),
        n=(random.uniform(0.8, 2, 2), 10),
    )


@kind
def inflating_volcano(random, declare):
    u = unit(random)
    east, north = (random.uniform(0, 40, (2, 70)) + np.array([[500], [4100]])) * u
    curve(
        random,
        declare,
        lambda m, volume, e, n, depth: volume * depth / ((east - e) ** 2 + (north - n) ** 2 + depth**2) ** 1.5,
        0.02,
        volume=(20 * u**2, 2000 * u**2),
        e=(random.uniform(505, 535) * u, 1000 * u),
        n=(random.uniform(4105, 4135) * u, 1e4 * u),
        depth=(random.uniform(2.5, 6) * u, 50 * u),
    )


@kind
def refracted_arrivals(random, declare):
    u = unit(random)
    offset = np.linspace(2, 200, 60) * u

    def first_arrival(m, slow, fast, delay):
        return m.minimum(m.minimum(offset / slow, delay[0] + offset / fast[0]), delay[1] + offset / fast[1])

    first = random.uniform(0.02, 0.04)
    curve(
        random,
        declare,
        first_arrival,
        0.001,
        slow=(500 * u, 1e4 * u),
        fast=(np.array([1500, 4000]) * u, 1e4 * u),
        delay=(np.array([first, first + random.uniform(0.03, 0.06)]), 1),
    )


@kind
def aftershocks(random, declare):
    day = np.arange(1.0, 121)

    def rate(m, k, second, onset, c, p):
        return k / (day + c) ** p + m.where(day > onset, second / (m.abs(day - onset) + c) ** p, 0)

    truth = 300, random.uniform(60, 200), random.integers(15, 100) + 0.5, 1.5, 1.1
    declared = map(declare, ("k", "second", "onset", "c", "p"), truth, (5000, 5000, 120, 20, 3))
    pm.Poisson("y", rate(pt, *declared), observed=random.poisson(rate(np, *truth)))


@kind
def yield_curve(random, declare):
    u = unit(random)
    maturity = np.geomspace(0.1, 30, 50) * u

    def rate(m, level, slope, hump, second, tau):
        x, z = maturity / tau[0], maturity / tau[1]
        short, long = (1 - m.exp(-x)) / x, (1 - m.exp(-z)) / z
        return level + slope * short + hump * (short - m.exp(-x)) + second * (long - m.exp(-z))

    curve(
        random,
        declare,
        rate,
        0.02,
        level=(4.0, 20),
        slope=(random.uniform(-3, -1), None),
        hump=(random.uniform(-5, 5), None),
        second=(random.uniform(2, 6), None),
        tau=(random.uniform([0.4, 5], [1.5, 12]) * u, 40 * u),
    )


@kind
def smooth_transition(random, declare):
    u, v = unit(random), unit(random)
    state, x = random.normal(20, 4, 200) * u, random.normal(size=200)
    curve(
        random,
        declare,
        lambda m, a, b, jump, gamma, c: a + b * x + (jump[0] + jump[1] * x) * (1 - m.exp(-gamma * (state - c) ** 2)),
        0.4 * v,
        a=(v, None),
        b=(0.8 * v, None),
        jump=(random.uniform(-1.5, 1.5, 2) * v + np.array([0, -2 * v]), None),
        gamma=(log_uniform(random, 0.05, 1) / u**2, 20 / u**2),
        c=(random.uniform(15, 25) * u, 100 * u),
    )


@kind
def bubble(random, declare):
    t = np.linspace(0, 2, 250)

    def log_price(m, a, b, c, ahead, power, omega, phase):
        left = 2 + ahead - t
        return a - b * left**power * (1 + c * m.cos(omega * m.log(left) + phase))

    curve(
        random,
        declare,
        log_price,
        0.02,
        a=(7.0, None),
        b=(0.6, 5),
        c=(random.uniform(0.08, 0.15), 1),
        ahead=(random.uniform(0.05, 0.25), 2),
        power=(random.uniform(0.3, 0.7), 2),
        omega=(random.uniform(6, 12), 25),
        phase=(random.uniform(0.5, 5.5), None),
    )


@kind
def adolescent_growth(random, declare):
    age = np.linspace(2, 20, 45)
    v = unit(random)

    def height(m, adult, at_spurt, slow, fast, spurt):
        return adult - 2 * (adult - at_spurt) / (m.exp(slow * (age - spurt)) + m.exp(fast * (age - spurt)))

    curve(
        random,
        declare,
        height,
        0.5 * v,
        adult=(175 * v, 300 * v),
        at_spurt=(162 * v, 300 * v),
        slow=(0.11, 3),
        fast=(random.uniform(0.9, 1.4), 5),
        spurt=(random.uniform(11, 15), 25),
    )


@kind
def hormesis(random, declare):
    u, v = unit(random), unit(random)
    dose = np.repeat(np.geomspace(0.01, 300, 12), 4) * u
    curve(
        random,
        declare,
        lambda m, low, top, f, b, e: low + (top - low + f * dose) / (1 + m.exp(b * (m.log(dose) - m.log(e)))),
        0.04 * v,
        low=(0.1 * v, None),
        top=(v, 20 * v),
        f=(random.uniform(0.2, 0.6) * v / u, 50 * v / u),
        b=(random.uniform(1.8, 3.5), 15),
        e=(random.uniform(1, 4) * u, 300 * u),
    )


@kind
def oxygen_response(random, declare):
    second = np.arange(0.0, 480, 4)
    v = unit(random)

    def uptake(m, rest, gain, delay, tau):
        return rest + sum(gain[k] * (1 - m.exp(-m.maximum(second - delay[k], 0) / tau[k])) for k in range(2))

    curve(
        random,
        declare,
        uptake,
        0.03 * v,
        rest=(0.8 * v, None),
        gain=(np.array([1.8, 0.6]) * v, 20 * v),
        delay=(random.uniform([10, 130], [30, 220]), 480),
        tau=(random.uniform([15, 60], [30, 120]), 1000),
    )


@kind
def seasonal_fish_growth(random, declare):
    age = random.uniform(0.3, 5, 120)
    v = unit(random)

    def length(m, limit, k, t0, c, summer):
        season = c * k / (2 * np.pi) * (m.sin(2 * np.pi * (age - summer)) - m.sin(2 * np.pi * (t0 - summer)))
        return limit * (1 - m.exp(-k * (age - t0) - season))

    curve(
        random,
        declare,
        length,
        0.8 * v,
        limit=(50 * v, 500 * v),
        k=(random.uniform(0.3, 0.8), 5),
        t0=(-0.2, None),
        c=(random.uniform(0.5, 1), 2),
        summer=(random.uniform(0.1, 0.9), 1),
    )


@kind
def fast_guesses(random, declare):
    u = unit(random)
    mu, sigma, tail = random.uniform(400, 700) * u, 40 * u, random.uniform(60, 200) * u
    guess = random.random(200) < 0.15
    y = np.where(guess, random.normal(200 * u, 30 * u, 200), random.normal(mu, sigma, 200))
    y += ~guess * random.exponential(tail, 200)
    components = [
        pm.Normal.dist(declare("guess", 200 * u, 2000 * u), declare.positive("spread", 30 * u)),
        pm.ExGaussian.dist(
            declare("mu", mu, 2000 * u), declare.positive("sigma", sigma), nu=declare("nu", tail, 2000 * u)
        ),
    ]
    pm.Mixture("y", declare.simplex("w", np.array([0.15, 0.85])), components, observed=y)


@kind
def quantal_release(random, declare):
    u = unit(random)
    size, mean = random.uniform(0.3, 0.6) * u, random.uniform(1.5, 3)
    y = random.normal(size * random.poisson(mean, 200), 0.15 * size)
    quanta = np.arange(12)
    weights = pm.logp(pm.Poisson.dist(declare("m", mean, 10)), quanta)
    peaks = pm.Normal.dist(declare("q", size, 3 * u) * quanta, declare.positive("sigma", 0.15 * size))
    pm.Mixture("y", pt.special.softmax(weights), peaks, observed=y)


@kind
def hybrid_zone(random, declare):
    u = unit(random)
    km = np.sort(random.uniform(0, 500, 40)) * u

    def frequency(m, low, high, centre, width):
        return low + (high - low) * (1 + m.tanh(2 * (km - centre) / width)) / 2

    truth = 0.15, 0.7, random.uniform(60, 440) * u, random.uniform(20, 80) * u
    declared = map(declare, ("low", "high", "centre", "width"), truth, (1, 1, 500 * u, 1000 * u))
    pm.Binomial("y", 30, frequency(pt, *declared), observed=random.binomial(30, frequency(np, *truth)))


@kind
def tyre_force(random, declare):
    slip = np.linspace(-0.6, 0.6, 80)
    v = unit(random)
    curve(
        random,
        declare,
        lambda m, b, c, d, e: d * m.sin(c * m.arctan(b * slip - e * (b * slip - m.arctan(b * slip)))),
        0.02 * v,
        b=(random.uniform(6, 14), 50),
        c=(random.uniform(1.4, 2.2), 4),
        d=(v, 10 * v),
        e=(random.uniform(0.1, 0.8), 1),
    )
