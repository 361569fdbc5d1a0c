"""Models from theses in medicine, marketing, engineering and the earth sciences, with every sort of response."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import bell, curve, kind, log_uniform, states_before, unit


@kind
def knowledge_tracing(random, declare):
    values = known, learn, guess, slip = random.uniform([0.1, 0.1, 0.1, 0.04], [0.4, 0.3, 0.3, 0.15])
    knows = np.logical_or.accumulate(random.random((10, 80)) < np.append(known, np.full(9, learn))[:, None])
    y = (random.random((10, 80)) < np.where(knows, 1 - slip, guess)) * 1.0
    known, learn, guess, slip = map(declare.share, ("known", "learn", "guess", "slip"), values)

    def step(y, p, learn, guess, slip):
        mine, other = p * pt.where(y, 1 - slip, slip), (1 - p) * pt.where(y, guess, 1 - guess)
        return learn + (1 - learn) * mine / (mine + other)

    p = states_before(step, [y], known * np.ones(80), learn, guess, slip)
    pm.Bernoulli("y", p * (1 - slip) + (1 - p) * guess, observed=y)


@kind
def fitness_and_fatigue(random, declare):
    load = random.gamma(2, 50, 150) * (np.arange(150) % 40 < 28)
    days, gains = random.uniform([30, 4], [55, 12]), random.uniform([0.03, 0.08], [0.06, 0.15])
    mean = sum(
        k * np.convolve(load, np.exp(-np.arange(150) / t))[:149] for k, t in zip(gains * [1, -1], days, strict=True)
    )
    states = states_before(lambda w, x, t: x * pt.exp(-1 / t) + w, [load], np.zeros(2), declare("days", days, 200))
    level = declare("base", 500.0, 2e3) + states @ (declare("gains", gains, 5) * [1, -1])
    pm.Normal("y", level, declare.positive("sigma", 5.0), observed=random.normal(500 + np.append(0, mean), 5))


@kind
def advertising_carryover(random, declare):
    v = log_uniform(random, 1, 1e5)
    spend = random.gamma(0.5, 40, 104) * v
    keep, half, lift = random.uniform([0.4, 30 * v, 20], [0.85, 90 * v, 50])
    stock = np.append(0, np.convolve(spend, keep ** np.arange(104))[:103])
    y = random.normal(100 + lift * stock**2 / (half**2 + stock**2), 2)
    stock = states_before(lambda x, last, k: k * last + x, [spend], 0.0, declare.share("keep", keep))
    base, lift, half = declare.each([100.0, lift, half], base=500, lift=500, half=1e3 * v)
    pm.Normal("y", base + lift * stock**2 / (half**2 + stock**2), declare.positive("sigma", 2.0), observed=y)


@kind
def early_and_late_relapse(random, declare):
    u = unit(random)
    a, b, c, d = values = random.uniform([1.2, 4, 3, 0.15], [2.5, 10, 6, 0.3]) * [1, u, 1, 1]
    late = random.uniform(40, 80) * u
    t = np.where(random.random(300) < d, b * random.weibull(a, 300), late * np.exp(random.logistic(size=300) / c))
    seen, t = t < 90 * u, np.minimum(t, 90 * u)
    a, b, c, late = declare.each([*values[:3], late], a=20, b=300 * u, c=30, late=300 * u)
    first, second, d = (t / b) ** a, (t / late) ** c, declare.share("d", d)
    density = (d * a * first * pt.exp(-first) + (1 - d) * c * second / (1 + second) ** 2) / t
    pm.Potential("y", pt.log(pt.where(seen, density, d * pt.exp(-first) + (1 - d) / (1 + second))))


@kind
def coverage_with_errors(random, declare):
    depth, junk, alpha = random.uniform([20, 1, 30], [70, 3, 80])
    w = np.array([0.3, 0.2, 0.5])
    source = random.choice(3, 400, p=w)
    y = np.where(
        source, random.poisson(depth * source * random.gamma(alpha, 1 / alpha, 400)), random.poisson(junk, 400)
    )
    depth, junk, alpha = declare.each([depth, junk, alpha], depth=500, junk=500, alpha=1e3)
    components = [pm.Poisson.dist(junk), *(pm.NegativeBinomial.dist(mu=k * depth, alpha=alpha) for k in (1, 2))]
    pm.Mixture("y", declare.simplex("w", w), components, observed=y)


@kind
def two_flood_seasons(random, declare):
    u = unit(random)
    values = random.uniform([100, 15, 6, 30], [160, 30, 14, 60]) * [u, u, 1, u]
    y = np.where(random.random(250) < 0.7, random.gumbel(*values[:2], 250), random.gamma(*values[2:], 250) + 0.0)
    mu, beta, shape, scale = declare.each(values, mu=2e3 * u, beta=1e3 * u, shape=200, scale=1e3 * u)
    components = [pm.Gumbel.dist(mu, beta), pm.Gamma.dist(shape, 1 / scale)]
    pm.Mixture("y", declare.simplex("w", np.array([0.7, 0.3])), components, observed=y)


@kind
def cluster_in_a_field(random, declare):
    centre, width = random.uniform(6, 14, 2), random.uniform(0.2, 0.6)
    y = np.where(random.random((300, 1)) < 0.15, random.normal(centre, width, (300, 2)), random.normal(10, 4, (300, 2)))
    cluster = pm.logp(pm.Normal.dist(declare("centre", centre, 30), declare.positive("width", width)), y).sum(axis=1)
    field = pm.Normal.dist(declare("mean", np.full(2, 10.0), 30), declare.positive("spread", 4.0))
    share = declare.share("share", 0.15)
    pm.Potential("y", pt.logaddexp(pt.log(share) + cluster, pt.log1p(-share) + pm.logp(field, y).sum(axis=1)))


@kind
def mixture_of_experts(random, declare):
    x = random.uniform(0, 10, 200)
    a, b, gate = random.uniform([1, 8], [3, 12]), random.uniform([0.8, 0.1], [1.5, 0.3]), random.uniform(3, 7)
    k = (random.random(200) < special.expit(1.5 * (x - gate))) * 1
    y = a[k] + b[k] * x + 0.5 * random.standard_t(4, 200)
    p = pt.sigmoid(declare("steep", 1.5, 30) * (x - declare("gate", gate, 10)))
    experts = pm.StudentT.dist(4, mu=declare("a", a, 50) + declare("b", b, 10) * x[:, None], sigma=declare("s", 0.5, 9))
    pm.Mixture("y", pt.stack([1 - p, p], axis=1), experts, observed=y)


@kind
def guessers_and_knowers(random, declare):
    ease, share = random.uniform(0.7, 0.97, 4), random.uniform(0.2, 0.4)
    y = random.binomial(6, np.where(random.random((200, 1)) < share, 0.3, ease))
    knowing = pm.logp(pm.Binomial.dist(6, declare.share("ease", ease)), y).sum(axis=1)
    guessing = pm.logp(pm.Binomial.dist(6, pt.sigmoid(-declare("luck", 0.85, 10))), y).sum(axis=1)
    share = declare.share("share", share)
    pm.Potential("y", pt.log(share * pt.exp(guessing) + (1 - share) * pt.exp(knowing)))


@kind
def heavy_tailed_growth(random, declare):
    u, v = unit(random), unit(random)
    hours = np.linspace(0, 48, 60) * u

    def density(m, blank, top, rate, lag, death):
        return blank + top * m.exp(-m.exp(rate * (lag - hours) + 1) - death * hours)

    values = random.uniform([0.05, 0.8, 0.3, 4, 0.005], [0.1, 1.5, 0.9, 20, 0.02]) * [v, v, 1 / u, u, 1 / u]
    mean = density(pt, *declare.each(values, blank=v, top=10 * v, rate=10 / u, lag=48 * u, death=1 / u))
    y = density(np, *values) + 0.015 * v * random.standard_t(2, 60)
    pm.StudentT("y", declare("nu", 2.0, 50), mu=mean, sigma=declare.positive("sigma", 0.015 * v), observed=y)


@kind
def median_allometry(random, declare):
    mass = log_uniform(random, 1e-2, 1e4, 90)

    def rate(m, a, b, c, knee):
        return m.log(a * mass**b * (1 + mass / knee) ** c)

    values = log_uniform(random, [0.5, 0.5, 0.3, 1], [5, 0.7, 0.6, 300])
    mean = rate(pt, *declare.each(values, a=100, b=3, c=3, knee=1e4))
    pm.Laplace("y", mean, declare.positive("s", 0.1), observed=random.laplace(rate(np, *values), 0.1))


@kind
def heat_and_cold_deaths(random, declare):
    celsius = random.normal(14, 8, 400)

    def deaths(m, base, cold, low, heat, high):
        return base * m.exp(cold * m.maximum(low - celsius, 0) + heat * m.maximum(celsius - high, 0))

    values = random.uniform([60, 0.015, 5, 0.04, 19], [200, 0.03, 13, 0.09, 25])
    p = declare.each(values, base=1e3, cold=1, low=40, heat=1, high=40)
    pm.Poisson("y", deaths(pt, *p), observed=random.poisson(deaths(np, *values)))


@kind
def change_in_waiting_times(random, declare):
    u = unit(random)
    event = np.arange(150.0)
    when, shape, scale = random.uniform(20, 130), np.array([1.0, 3]), np.array([1, random.uniform(1.5, 3)]) * u
    k = (event > when) * 1
    y = scale[k] * random.weibull(shape[k])
    after = pt.sigmoid((event - declare("when", when, 150)) / 2)
    shape, scale = declare("shape", shape, 20), declare("scale", scale, 50 * u)
    pm.Weibull("y", *((1 - after) * x[0] + after * x[1] for x in (shape, scale)), observed=y)


@kind
def cover_along_a_gradient(random, declare):
    metres = random.uniform(200, 2600, 100)

    def cover(m, top, rise, low, fall, high):
        return 0.01 + top / (1 + m.exp(rise * (low - metres))) / (1 + m.exp(fall * (metres - high)))

    values = random.uniform([0.4, 0.006, 600, 0.01, 1600], [0.85, 0.015, 1200, 0.03, 2200])
    y = random.beta(80 * cover(np, *values), 80 * (1 - cover(np, *values))).clip(1e-9)
    mean = cover(pt, *declare.each(values, top=0.98, rise=1, low=3e3, fall=1, high=3e3))
    pm.Beta("y", mu=mean, nu=declare.positive("phi", 80.0), observed=y)


@kind
def genotype_by_environment(random, declare):
    rain, frost = random.normal(600, 150, 120), random.normal(20, 8, 120)
    line = np.arange(120) % 4

    def crop(m, mean, response, weight, best):
        return mean[line] - response[line] * ((rain - weight * frost - best) / 100) ** 2

    a, b, c, d = random.uniform(5, 8, 4), random.uniform(0.05, 0.3, 4), random.uniform(3, 12), random.uniform(350, 550)
    curve(random, declare, crop, 0.4, mean=(a, 30), response=(b, 5), weight=(c, 100), best=(d, 2e3))


@kind
def ordered_dose_response(random, declare):
    dose = np.repeat([1.0, 3, 10, 30, 100, 300, 1000], 50)

    def relief(top, half, harm):
        return top * dose / (half + dose) - harm * dose

    values, cuts = log_uniform(random, [3, 5, 1e-3], [6, 60, 4e-3]), np.array([1.0, 2.5])
    y = np.searchsorted(cuts, random.logistic(relief(*values)))
    first, gap = declare.free("first", 1.0), declare.positive("gap", 1.5)
    eta = relief(*declare.each(values, top=30, half=2e3, harm=1))
    pm.OrderedLogistic("y", eta, pt.stack([first, first + gap]), compute_p=False, observed=y)


@kind
def grain_size_fractions(random, declare):
    sieves = np.geomspace(1, 2000, 24)

    def fractions(m, share, fine, n, coarse, spread):
        erf = special.erf if m is np else pt.erf
        passing = (
            share * (1 - m.exp(-((sieves / fine) ** n))) + (1 - share) * (1 + erf(m.log(sieves / coarse) / spread)) / 2
        )
        return 100 * (passing[1:] - passing[:-1])

    a, b, c, d, e = random.uniform([0.2, 8, 1, 120, 0.4], [0.6, 30, 1.6, 500, 0.8])
    curve(random, declare, fractions, 0.2, share=(a, 1), fine=(b, 2e3), n=(c, 10), coarse=(d, 2e3), spread=(e, 5))


@kind
def battery_knee(random, declare):
    cycle = np.arange(10.0, 1500, 20)

    def capacity(m, new, film, power, plating, onset):
        return new - film * cycle**power - plating * m.exp(cycle / onset)

    a, b, c = random.uniform([1e-3, 0.4, 150], [3e-3, 0.6, 260])
    knee = {"plating": (0.15 * np.exp(-1500 / c), 1), "onset": (c, 5e3)}
    curve(random, declare, capacity, 1e-3, new=(1.1, 5), film=(a, 1), power=(b, 3), **knee)


@kind
def postseismic_motion(random, declare):
    year = 2010 + np.arange(1, 200) / 26

    def east(m, speed, slip, quick, flow, slow, annual, phase):
        t = year - 2010
        return (
            speed * t + slip * m.log1p(t / quick) + flow * -m.expm1(-t / slow) + annual * m.cos(2 * np.pi * t - phase)
        )

    a, b, c = random.uniform([0.01, 1, 0.3], [0.08, 2.5, 6])
    rest = {"flow": (0.15, 2), "slow": (b, 50), "annual": (3e-3, 0.1), "phase": (c, 2 * np.pi)}
    curve(random, declare, east, 1e-3, speed=(-0.02, None), slip=(0.04, 1), quick=(a, 10), **rest)


@kind
def viral_decay_by_patient(random, declare):
    day, patient = np.tile([0.0, 2, 4, 7, 10, 14, 21, 28, 42, 56], 12), np.repeat(np.arange(12), 10)

    def load(m, share, fast, slow):
        return m.log10((1 - share) * m.exp(-fast * day) + share * m.exp(-slow * day))

    values = log_uniform(random, [3e-3, 0.35, 0.02], [5e-2, 0.8, 0.06])
    y = random.normal(random.normal(5, 0.6, 12)[patient] + load(np, *values), 0.15)
    first = pm.Normal("u", declare("mu", 5.0, 10), declare.positive("tau", 0.6), shape=12)
    mean = first[patient] + load(pt, *declare.each(values, share=1, fast=10, slow=10))
    pm.Normal("y", mean, declare.positive("sigma", 0.15), observed=y)


@kind
def attentional_blink_by_person(random, declare):
    lag, person = np.tile(np.arange(1.0, 11) * 100, 10), np.repeat(np.arange(10), 10)
    depth, when, width = values = random.uniform([1.2, 220, 70], [2.5, 420, 150])
    y = random.binomial(30, special.expit(random.normal(1.5, 0.5, 10)[person] - depth * bell(np, lag, when, width)))
    depth, when, width = declare.each(values, depth=10, when=1e3, width=1e3)
    skill = declare("mu", 1.5, 10) + declare.positive("tau", 0.5) * pm.Normal("z", shape=10)
    pm.Binomial("y", 30, logit_p=skill[person] - depth * bell(pt, lag, when, width), observed=y)
