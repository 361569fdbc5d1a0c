"""Models from materials, process and electrical engineering, agronomy and medicine, in the units of their authors."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform


@kind
def creep_strain(random, declare):
    t = np.linspace(3600, 7.2e6, 60)

    def strain(m, primary, decay, tertiary, growth):
        return primary * (1 - m.exp(-decay * t)) + tertiary * (m.exp(growth * t) - 1)

    a, b, c, d = log_uniform(random, [5e-3, 1e-6, 2e-4, 3e-7], [2e-2, 6e-6, 2e-3, 6e-7])
    curve(random, declare, strain, 2e-4, primary=(a, 1), decay=(b, 1e-3), tertiary=(c, 1), growth=(d, 1e-5))


@kind
def crack_growth(random, declare):
    k = np.geomspace(5e6, 6e7, 50)

    def rate(m, c, n, threshold, toughness):
        return m.log10(c * (k - threshold) ** n / (1 - k / toughness))

    n, low, high = random.uniform([2.2, 3e6, 6.3e7], [3.6, 4.7e6, 8e7])
    c = 1e-11 * 1e-6**n
    curve(random, declare, rate, 0.05, c=(c, 1e-15), n=(n, 8), threshold=(low, 2e7), toughness=(high, 3e8))


@kind
def glass_viscosity(random, declare):
    kelvin = np.linspace(800, 1700, 25)

    def log_viscosity(m, limit, glass, fragility):
        exponent = (fragility / (12 - limit) - 1) * (glass / kelvin - 1)
        return limit + (12 - limit) * glass / kelvin * m.exp(exponent)

    a, b, c = random.uniform([-3.5, 760, 25], [-2, 900, 55])
    curve(random, declare, log_viscosity, 0.05, limit=(a, None), glass=(b, 3000), fragility=(c, 200))


@kind
def dielectric_loss(random, declare):
    w = 2 * np.pi * np.geomspace(0.1, 1e7, 70)

    def loss(m, strength, tau, alpha, beta, conductivity):
        z, turn = (w * tau) ** alpha, np.pi * alpha / 2
        angle = m.arctan(m.sin(turn) / (1 / z + m.cos(turn)))
        peak = strength * (1 + 2 * z * m.cos(turn) + z**2) ** (-beta / 2) * m.sin(beta * angle)
        return m.log(peak + conductivity / (8.854e-12 * w))

    a, b, c, d, e = log_uniform(random, [2, 1e-6, 0.6, 0.4, 1e-12], [30, 1e-3, 0.9, 0.8, 1e-10])
    shape = {"alpha": (c, 1), "beta": (d, 1)}
    curve(random, declare, loss, 0.03, strength=(a, 500), tau=(b, 1), conductivity=(e, 1e-6), **shape)


@kind
def fuel_cell(random, declare):
    i = np.linspace(100, 14000, 45)

    def volts(m, open_circuit, tafel, resistance, transport, onset):
        return open_circuit - tafel * m.log(i) - resistance * i - transport * m.exp(onset * i)

    a, b, c, d = log_uniform(random, [0.02, 1e-5, 3e-5, 5e-4], [0.04, 2e-5, 1e-4, 6e-4])
    losses = {"tafel": (a, 1), "resistance": (b, 1e-2), "transport": (c, 1), "onset": (d, 1e-2)}
    curve(random, declare, volts, 0.003, open_circuit=(1.1, 2), **losses)


@kind
def transistor_transfer(random, declare):
    gate = np.linspace(0, 3, 61)

    def current(m, gain, threshold, ideality, mobility, leak):
        drive = 2 * ideality * 0.0259 * m.log(1 + m.exp((gate - threshold) / (2 * ideality * 0.0259)))
        return m.log(gain * drive**2 / (1 + mobility * drive) + leak)

    a, b, c, d, e = log_uniform(random, [1e-5, 0.6, 1.2, 0.2, 1e-13], [1e-3, 1.3, 1.8, 1, 1e-11])
    rest = {"ideality": (c, 5), "mobility": (d, 10), "leak": (e, 1e-8)}
    curve(random, declare, current, 0.04, gain=(a, 0.1), threshold=(b, 3), **rest)


@kind
def hysteresis_loop(random, declare):
    field = np.tile(np.linspace(-8e5, 8e5, 50), 2)
    branch = np.repeat([1, -1], 50)

    def moment(m, soft, hard, hc1, hc2, w1, w2):
        return soft * m.tanh((field - branch * hc1) / w1) + hard * m.tanh((field - branch * hc2) / w2)

    a, b, c, d, e, f = log_uniform(random, [1e-6, 1e-6, 1e4, 2e5, 3e4, 5e4], [4e-6, 4e-6, 5e4, 5e5, 8e4, 2e5])
    fields = {"hc1": (c, 1e6), "hc2": (d, 1e6), "w1": (e, 1e6), "w2": (f, 1e6)}
    curve(random, declare, moment, 6e-8, soft=(a, 1e-4), hard=(b, 1e-4), **fields)


@kind
def dual_site_adsorption(random, declare):
    pascal = np.tile(np.geomspace(50, 1e6, 20), 3)
    rt = 8.314 * np.repeat([273.0, 303.0, 343.0], 20)

    def loading(m, q1, b1, h1, q2, b2, h2):
        k1, k2 = b1 * m.exp(h1 / rt) * pascal, b2 * m.exp(h2 / rt) * pascal
        return q1 * k1 / (1 + k1) + q2 * k2 / (1 + k2)

    q1, q2, h1, h2 = random.uniform([1, 2, 3.5e4, 1.8e4], [3, 5, 4.5e4, 2.6e4])
    b1, b2 = log_uniform(random, [5e-4, 4e-6], [2e-3, 2e-5]) * np.exp(-np.array([h1, h2]) / 2520)
    sites = {"q1": (q1, 20), "b1": (b1, 1e-5), "h1": (h1, 1e5), "q2": (q2, 20), "b2": (b2, 1e-5), "h2": (h2, 1e5)}
    curve(random, declare, loading, 0.03, **sites)


@kind
def shear_thinning(random, declare):
    rate = np.geomspace(1e-2, 1e5, 40)

    def viscosity(m, zero, infinite, time, a, n):
        return m.log(infinite + (zero - infinite) * (1 + (time * rate) ** a) ** ((n - 1) / a))

    zero, time, a, n = log_uniform(random, [1, 0.1, 0.7, 0.2], [1000, 5, 2.5, 0.45])
    rest = {"time": (time, 1e3), "a": (a, 10), "n": (n, 1)}
    curve(random, declare, viscosity, 0.03, zero=(zero, 1e5), infinite=(zero * 3e-3, 100), **rest)


@kind
def cure_kinetics(random, declare):
    cured = np.tile(np.linspace(0.02, 0.9, 25), 3)
    rt = 8.314 * np.repeat([393.0, 413.0, 433.0], 25)

    def rate(m, a1, e1, a2, e2, p, n):
        return (a1 * m.exp(-e1 / rt) + a2 * m.exp(-e2 / rt) * cured**p) * (1 - cured) ** n

    e1, e2, p, n = random.uniform([6e4, 4.5e4, 0.7, 1.2], [8e4, 6e4, 1.4, 2])
    a1, a2 = np.array([4e-4, 4e-3]) * np.exp(np.array([e1, e2]) / 3434)
    steps = {"a1": (a1, 1e9), "e1": (e1, 2e5), "a2": (a2, 1e9), "e2": (e2, 2e5)}
    curve(random, declare, rate, 2e-5, p=(p, 5), n=(n, 5), **steps)


@kind
def neutron_reflectivity(random, declare):
    q = np.linspace(0.02, 0.25, 120)

    def reflected(m, top, bottom, thickness, roughness, background):
        fringes = top**2 + bottom**2 + 2 * top * bottom * m.cos(q * thickness)
        return m.log(16 * np.pi**2 / q**4 * fringes * m.exp(-((q * roughness) ** 2)) + background)

    a, b, c, d = random.uniform([3e-6, 1e-6, 80, 3], [5e-6, 2e-6, 500, 8])
    rest = {"thickness": (c, 1000), "roughness": (d, 30), "background": (3e-7, 1e-4)}
    curve(random, declare, reflected, 0.06, top=(a, 2e-5), bottom=(b, 2e-5), **rest)


@kind
def sellmeier_index(random, declare):
    metres = np.geomspace(2.5e-7, 3.5e-6, 40)

    def index(m, b1, l1, b2, l2):
        return m.sqrt(1 + b1 * metres**2 / (metres**2 - l1**2) + b2 * metres**2 / (metres**2 - l2**2))

    a, b, c, d = random.uniform([0.9, 8e-8, 0.6, 6e-6], [1.8, 1.8e-7, 1.2, 1.1e-5])
    curve(random, declare, index, 3e-5, b1=(a, 10), l1=(b, 1e-6), b2=(c, 10), l2=(d, 1e-4))


@kind
def lactation_in_phases(random, declare):
    day = np.arange(5.0, 305, 5)

    def milk(m, a1, b1, c1, a2, b2, c2):
        return a1 * b1 * (1 - m.tanh(b1 * (day - c1)) ** 2) + a2 * b2 * (1 - m.tanh(b2 * (day - c2)) ** 2)

    a, b, c, d, e, f = random.uniform([500, 0.014, 35, 4000, 0.004, 150], [900, 0.022, 65, 6000, 0.006, 210])
    phases = {"a1": (a, 2e4), "b1": (b, 1), "c1": (c, 305), "a2": (d, 2e4), "b2": (e, 1), "c2": (f, 305)}
    curve(random, declare, milk, 0.3, **phases)


@kind
def germination_counts(random, declare):
    hours, potential = (x.ravel() for x in np.meshgrid(np.arange(24.0, 300, 24), [0, -3e5, -6e5, -9e5]))
    h, base, spread, viable = random.uniform([3e7, 8e5, 1.5e5, 0.8], [8e7, 1.3e6, 3e5, 0.95])
    y = random.binomial(50, viable * special.ndtr((potential - h / hours + base) / spread))
    z = (potential - declare("hydrotime", h, 1e9) / hours + declare("base", base, 5e6)) / declare("spread", spread, 5e6)
    pm.Binomial("y", 50, declare("viable", viable, 1) * pm.math.invprobit(z), observed=y)


@kind
def tissue_complications(random, declare):
    doses = random.uniform(20, 75, (400, 1)) * random.beta(*random.uniform(0.6, 4, (2, 400, 1)), (400, 6))
    n, td50, slope = random.uniform([0.1, 35, 0.12], [0.5, 45, 0.25])
    y = random.random(400) < special.ndtr((np.mean(doses ** (1 / n), axis=1) ** n - td50) / (slope * td50))
    n, td50, slope = declare("n", n, 2), declare("td50", td50, 200), declare("slope", slope, 2)
    pm.Bernoulli("y", pm.math.invprobit((pt.mean(doses ** (1 / n), axis=1) ** n - td50) / (slope * td50)), observed=y)


@kind
def exchange_saturation(random, declare):
    hertz = np.linspace(-1800, 1800, 91)

    def spectrum(m, water, w0, shift, amide, w1, offset, solid, w2):
        pools = (water, w0, shift), (amide, w1, offset), (solid, w2, -300)
        return 1 - sum(a * (w**2 / 4) / (w**2 / 4 + (hertz - c) ** 2) for a, w, c in pools)

    a, b, c, d, e, f = random.uniform([0.7, 200, -40, 0.03, 150, 450], [0.8, 350, 40, 0.07, 300, 1100])
    pools = {"water": (a, 1), "w0": (b, 2e3), "shift": (c, None), "amide": (d, 1), "w1": (e, 2e3), "offset": (f, 2e3)}
    curve(random, declare, spectrum, 0.003, solid=(0.12, 1), w2=(3500, 2e4), **pools)


@kind
def oxygen_uptake(random, declare):
    t = np.arange(0.0, 480, 4)

    def uptake(m, rest, a1, d1, tau1, a2, d2, tau2):
        fast = a1 * (1 - m.exp(-(t - d1) / tau1)) * (t > d1)
        return rest + fast + a2 * (1 - m.exp(-(t - d2) / tau2)) * (t > d2)

    a, b, c, d, e, f = random.uniform([1500, 10, 18, 300, 110, 80], [2400, 25, 35, 600, 190, 180])
    phases = {"a1": (a, 5e3), "d1": (b, 480), "tau1": (c, 1e3), "a2": (d, 5e3), "d2": (e, 480), "tau2": (f, 1e3)}
    curve(random, declare, uptake, 35, rest=(800, 3e3), **phases)


@kind
def bathtub_failures(random, declare):
    a, b, c, d = random.uniform([2e5, 0.4, 4e4, 4], [8e5, 0.7, 7e4, 8])
    hours = np.minimum(a * random.weibull(b, 300), c * random.weibull(d, 300))
    failed, hours = hours < 6e4, np.minimum(hours, 6e4)
    a, b, c, d = declare("a", a, 1e7), declare("b", b, 20), declare("c", c, 1e7), declare("d", d, 20)

    def logp(t, a, b, c, d):
        hazard = b / a * (t / a) ** (b - 1) + d / c * (t / c) ** (d - 1)
        return failed * pt.log(hazard) - (t / a) ** b - (t / c) ** d

    pm.CustomDist("y", a, b, c, d, logp=logp, observed=hours)


@kind
def traffic_flow(random, declare):
    density = random.uniform(0.003, 0.13, 150)

    def flow(m, speed, wave, jam, softness):
        return -softness * m.log(m.exp(-speed * density / softness) + m.exp(-wave * (jam - density) / softness))

    a, b, c, d = random.uniform([22, 4, 0.135, 0.03], [34, 6.5, 0.17, 0.1])
    curve(random, declare, flow, 0.02, speed=(a, 80), wave=(b, 30), jam=(c, 1), softness=(d, 2))


@kind
def clock_stability(random, declare):
    hertz = np.arange(1, 301) * 20.0
    a, b, c, d, e = log_uniform(random, [1e-19, 1.2, 1e-24, 800, 8], [1e-18, 2.2, 1e-23, 5000, 30])

    def power(flicker, slope, floor, height, centre, q):
        return flicker / hertz**slope + floor + height / ((1 - (hertz / centre) ** 2) ** 2 + (hertz / centre / q) ** 2)

    y = random.exponential(power(a, b, c, c, d, e))
    noise = declare("flicker", a, 1e-15), declare("slope", b, 4), declare("floor", c, 1e-20)
    mode = declare("height", c, 1e-20), declare("centre", d, 6e3), declare("q", e, 500)
    pm.Exponential("y", 1 / power(*noise, *mode), observed=y)


@kind
def language_model_scaling(random, declare):
    size, tokens = log_uniform(random, 5e7, 2e10, 100), log_uniform(random, 1e9, 5e11, 100)
    e, alpha, beta = random.uniform([1.5, 0.28, 0.25], [1.9, 0.4, 0.38])
    a, b = 0.5 * 5e8**alpha, 0.5 * 2e10**beta
    y = np.log(e + a / size**alpha + b / tokens**beta) + 0.005 * random.standard_t(4, 100)
    loss = declare("e", e, 5) + declare("a", a, 1e5) / size ** declare("alpha", alpha, 2)
    loss += declare("b", b, 1e5) / tokens ** declare("beta", beta, 2)
    pm.StudentT("y", nu=4, mu=pt.log(loss), sigma=declare.positive("sigma", 0.005), observed=y)
