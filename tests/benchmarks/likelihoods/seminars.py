"""Models from courses and papers on behaviour, risk and ecology: mixtures, heavy tails, changes, products and loops."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import special

from tests.benchmarks.likelihoods.declare import curve, kind, log_uniform, states_before, unit


@kind
def two_learning_rates(random, declare):
    up, down, beta = random.uniform([0.3, 0.05, 3], [0.7, 0.25, 8])
    q, rows = np.full(2, 0.5), []
    for trial in range(240):
        arm = int(random.random() < special.expit(beta * (q[1] - q[0])))
        reward = float(random.random() < (0.75 if arm == trial // 40 % 2 else 0.25))
        q[arm] += (up if reward else down) * (reward - q[arm])
        rows.append((arm, reward))
    arms, rewards = np.array(rows).T

    def step(arm, reward, q, up, down):
        return q + pt.stack([1 - arm, arm]) * pt.switch(reward > 0, up, down) * (reward - q)

    values = states_before(step, [arms, rewards], np.full(2, 0.5), declare.share("up", up), declare.share("down", down))
    pm.Bernoulli("y", logit_p=declare("beta", beta, 30) * (values[:, 1] - values[:, 0]), observed=arms)


@kind
def motor_adaptation(random, declare):
    push = np.repeat([0.0, 30, -30, 0], [10, 90, 12, 38])
    seen = (np.arange(150) < 112) * 1.0
    keep, learn = random.uniform([0.5, 0.985], [0.8, 0.998]), random.uniform([0.2, 0.02], [0.4, 0.06])

    def step(push, seen, state, keep, learn):
        return keep * state + learn * seen * (push - state.sum())

    path = [np.zeros(2)]
    for row in zip(push[:-1], seen, strict=False):
        path.append(step(*row, path[-1], keep, learn))
    states = states_before(step, [push, seen], np.zeros(2), declare("keep", keep, 1), declare("learn", learn, 1))
    pm.Normal("y", states.sum(axis=1), declare.positive("sigma", 1.5), observed=random.normal(np.sum(path, 1), 1.5))


@kind
def switching_volatility(random, declare):
    sigma, stay = np.array([0.006, random.uniform(0.015, 0.03)]), random.uniform(0.92, 0.98, 2)
    states = [0]
    for _ in range(249):
        states.append(states[-1] if random.random() < stay[states[-1]] else 1 - states[-1])
    y = 5e-4 + sigma[states] * random.standard_t(6, 250)
    regimes = pm.StudentT.dist(6, mu=declare.free("mu", 5e-4), sigma=declare("sigma", sigma, 1))
    densities = pt.exp(pm.logp(regimes, y[:, None]))

    def step(density, calm, stay):
        now = calm * density[0] / (calm * density[0] + (1 - calm) * density[1])
        return now * stay[0] + (1 - now) * (1 - stay[1])

    calm = states_before(step, [densities], 0.5, declare.share("stay", stay))
    pm.Potential("y", pt.log(calm * densities[:, 0] + (1 - calm) * densities[:, 1]))


@kind
def swap_errors(random, declare):
    target, other = random.uniform(-np.pi, np.pi, (2, 300))
    kappa, bias, w = random.uniform(5, 25), random.uniform(0.05, 0.5), random.dirichlet([14, 4, 4])
    source = random.choice(3, 300, p=w)
    y = np.choose(source, [target + bias, other + bias, random.uniform(0, 7, 300)]) + random.vonmises(0, kappa, 300)
    k, b, w = declare("kappa", kappa, 200), declare("bias", bias, 3), declare.simplex("w", w)
    near = [pt.exp(k * pt.cos(y - place - b)) / pt.i0(k) for place in (target, other)]
    pm.Potential("y", pt.log((w[0] * near[0] + w[1] * near[1] + w[2]) / (2 * np.pi)))


@kind
def simultaneity_window(random, declare):
    lag = np.linspace(-400, 400, 21)

    def share(m, early, late, rise, fall, top):
        return 0.01 + top / (1 + m.exp(-(lag + early) / rise)) / (1 + m.exp((lag - late) / fall))

    values = random.uniform([40, 100, 15, 30, 0.8], [180, 280, 40, 70, 0.97])
    p = declare.each(values, early=500, late=500, rise=300, fall=300, top=0.99)
    pm.Binomial("y", 30, share(pt, *p), observed=random.binomial(30, share(np, *values)))


@kind
def insurance_claims(random, declare):
    u = log_uniform(random, 1, 1e4)
    shape, scale, mu, sigma = random.uniform([2, 0.2, 1.8, 0.4], [5, 0.5, 3, 0.9])
    y = u * np.where(random.random(400) < 0.7, random.gamma(shape, scale, 400), random.lognormal(mu, sigma, 400))
    small = pm.Gamma.dist(declare("shape", shape, 50), 1 / declare("scale", scale * u, 100 * u))
    large = pm.LogNormal.dist(declare("mu", mu + np.log(u), 20), declare("sigma", sigma, 5))
    pm.Mixture("y", declare.simplex("w", np.array([0.7, 0.3])), [small, large], observed=y)


@kind
def step_lengths(random, declare):
    u = unit(random)
    rest, shape, stride = random.uniform([5, 2, 150], [20, 4, 600]) * [u, 1, u]
    y = np.where(random.random(300) < 0.4, random.exponential(rest, 300), stride * random.weibull(shape, 300))
    resting = pm.Exponential.dist(scale=declare("rest", rest, 2e3 * u))
    moving = pm.Weibull.dist(declare("shape", shape, 20), declare("stride", stride, 2e3 * u))
    pm.Mixture("y", declare.simplex("w", np.array([0.4, 0.6])), [resting, moving], observed=y)


@kind
def skewed_and_sharp(random, declare):
    u = unit(random)
    mu, sigma, alpha, centre, b = random.uniform([50, 8, 3, 70, 1], [55, 14, 6, 95, 2.5]) * [u, u, 1, u, u]
    skewed = (alpha * np.abs(random.normal(size=350)) + random.normal(size=350)) / np.hypot(1, alpha)
    y = np.where(random.random(350) < 0.75, mu + sigma * skewed, random.laplace(centre, b, 350))
    p = declare.each([mu, sigma, alpha, centre, b], mu=200 * u, sigma=99 * u, alpha=50, centre=200 * u, b=99 * u)
    components = [pm.SkewNormal.dist(mu=p[0], sigma=p[1], alpha=p[2]), pm.Logistic.dist(p[3], p[4])]
    pm.Mixture("y", declare.simplex("w", np.array([0.75, 0.25])), components, observed=y)


@kind
def three_student_clusters(random, declare):
    u = unit(random)
    mu, w = (20 + np.cumsum(random.uniform(4, 15, 3))) * u, random.dirichlet([8, 5, 3])
    y = mu[random.choice(3, 250, p=w)] + u * random.standard_t(2.5, 250)
    clusters = pm.StudentT.dist(declare("nu", 2.5, 50), mu=declare("mu", mu, 99 * u), sigma=declare("s", u, 50 * u))
    pm.Mixture("y", declare.simplex("w", w), clusters, observed=y)


@kind
def robust_saturation(random, declare):
    u, v = unit(random), unit(random)
    dose = np.repeat(np.geomspace(0.01, 100, 12), 3) * u

    def effect(bottom, top, half, hill):
        return bottom + top / (1 + (half / dose) ** hill)

    values = log_uniform(random, [5, 60, 0.1, 0.8], [15, 100, 10, 3]) * [v, v, u, 1]
    mean = effect(*declare.each(values, bottom=200 * v, top=500 * v, half=1e3 * u, hill=10))
    y = effect(*values) + 2 * v * random.standard_cauchy(36)
    pm.Cauchy("y", mean, declare.positive("beta", 2 * v), observed=y)


@kind
def overdispersed_joinpoint(random, declare):
    year = np.arange(1975.0, 2021)

    def cases(m, level, rise, fall, turn):
        return level * m.exp(rise * (year - 1975) - fall * m.maximum(year - turn, 0))

    values = random.uniform([100, 0.01, 0.05, 1983], [900, 0.05, 0.12, 2012])
    mean = cases(pt, *declare.each(values, level=1e4, rise=1, fall=1, turn=2100))
    y = random.negative_binomial(80, 80 / (80 + cases(np, *values)))
    pm.NegativeBinomial("y", mu=mean, alpha=declare.positive("alpha", 80.0), observed=y)


@kind
def robust_level_shift(random, declare):
    u = unit(random)
    day = 19000 + np.arange(120.0)

    def level(m, before, jump, when, recovery):
        return before + m.where(day > when, jump * m.exp(-(day - when) / recovery), 0)

    values = random.uniform([20, 4, 19015, 15], [50, 9, 19095, 60]) * [u, u, 1, 1]
    mean = level(pt, *declare.each(values, before=100 * u, jump=50 * u, when=2e4, recovery=500))
    y = level(np, *values) + u * random.standard_t(3, 120)
    pm.StudentT("y", 3, mu=mean, sigma=declare.positive("sigma", u), observed=y)


@kind
def mortality_by_age_and_year(random, declare):
    level, speed = np.linspace(-6, -2, 5), np.append(1, random.uniform(0.2, 1.5, 4))
    index = np.append(0, np.cumsum(random.normal(-0.08, 0.08, 7)))
    deaths = random.poisson(5e4 * np.exp(level[:, None] + np.outer(speed, index)))
    b, k = pt.concatenate([[1.0], declare("b", speed[1:], 10)]), pt.concatenate([[0.0], declare.free("k", index[1:])])
    pm.Poisson("y", 5e4 * pt.exp(declare.free("a", level)[:, None] + pt.outer(b, k)), observed=deaths)


@kind
def single_index(random, declare):
    x = random.normal(size=(150, 3))

    def response(m, base, height, a, b, c):
        index = a * x[:, 0] + b * x[:, 1] + c * x[:, 2]
        return base + height * index * m.exp(-(index**2))

    a, b, c = random.uniform([0.3, 0.3, -1], [1.2, 1.2, 1])
    curve(random, declare, response, 0.3, base=(4.0, 20), height=(3.0, 20), a=(a, 5), b=(b, 5), c=(c, None))


@kind
def raters_without_a_standard(random, declare):
    hit, alarm, share = random.uniform(0.7, 0.95, 5), random.uniform(0.03, 0.25, 5), random.uniform(0.15, 0.4)
    age = random.normal(50, 12, 400)
    ill = random.random(400) < special.expit(special.logit(share) + 0.05 * (age - 50))
    y = random.random((400, 5)) < np.where(ill[:, None], hit, alarm)
    prevalence = pt.sigmoid(declare.free("a", special.logit(share) - 2.5) + declare("b", 0.05, 1) * age)
    given = [pt.where(y, p, 1 - p).prod(axis=1) for p in (declare.share("hit", hit), declare.share("alarm", alarm))]
    pm.Potential("y", pt.log(prevalence * given[0] + (1 - prevalence) * given[1]))


@kind
def classes_of_travellers(random, declare):
    cost, minutes = random.normal(0, 4, (120, 8)), random.normal(0, 20, (120, 8))
    price, time = random.uniform([0.5, 0.03], [0.9, 0.15]), random.uniform([0.005, 0.08], [0.03, 0.15])
    who = (random.random((120, 1)) < 0.4) * 1
    sign = np.where(random.random((120, 8)) < special.expit(-price[who] * cost - time[who] * minutes), 1, -1)
    utility = -declare("price", price, 5) * cost[..., None] - declare("time", time, 5) * minutes[..., None]
    given = -pt.softplus(-sign[..., None] * utility).sum(axis=1)
    pm.Potential("y", pt.logsumexp(pt.log(declare.simplex("w", np.array([0.6, 0.4]))) + given, axis=1))


@kind
def trajectories_of_offending(random, declare):
    age = np.arange(10.0, 26, 2)
    height, peak = random.uniform([0.3, 2, 4], [0.8, 4, 7]), random.uniform([14, 13, 19], [20, 16, 23])
    w = np.array([0.55, 0.3, 0.15])

    def rates(m, height, peak, width):
        return height[:, None] * m.exp(-(((age - peak[:, None]) / width) ** 2))

    y = random.poisson(rates(np, height, peak, 5.0)[random.choice(3, 150, p=w)])
    mean = rates(pt, declare("height", height, 30), declare("peak", peak, 40), declare("width", 5.0, 30))
    given = pm.logp(pm.Poisson.dist(mean), y[:, None]).sum(axis=2)
    pm.Potential("y", pt.logsumexp(pt.log(declare.simplex("w", w)) + given, axis=1))


@kind
def practice_with_random_effects(random, declare):
    trial, person = np.tile(np.arange(1.0, 31), 8), np.repeat(np.arange(8), 30)

    def gain(m, a, rate, insight, when):
        return a * m.exp(-rate * trial) + insight / (1 + m.exp(trial - when))

    values = random.uniform([200, 0.15, 80, 10], [400, 0.5, 200, 25])
    y = 500 + random.normal(0, 60, 8)[person] + random.normal(gain(np, *values), 30)
    floor = pm.Normal("u", declare("floor", 500.0, 2e3), declare.positive("tau", 60.0), shape=8)
    mean = floor[person] + gain(pt, *declare.each(values, a=2e3, rate=5, insight=2e3, when=30))
    pm.Normal("y", mean, declare.positive("sigma", 30.0), observed=y)


@kind
def flight_season_by_site(random, declare):
    day, site = np.tile(np.arange(100.0, 280, 9), 8), np.repeat(np.arange(8), 20)

    def broods(m, first, gap, width, second):
        return m.exp(-(((day - first) / width) ** 2)) + second * m.exp(-(((day - first - gap) / width) ** 2)) + 0.01

    values = random.uniform([125, 50, 10, 0.3], [170, 85, 18, 2])
    y = random.poisson(np.exp(random.normal(3, 0.6, 8))[site] * broods(np, *values))
    size = pm.Normal("u", declare.free("mu", 3.0), declare.positive("tau", 0.6), shape=8)
    p = declare.each(values, first=365, gap=200, width=100, second=20)
    pm.Poisson("y", pt.exp(size[site]) * broods(pt, *p), observed=y)


@kind
def forgetting_with_a_bump(random, declare):
    years = np.arange(1.0, 66)

    def memories(m, recent, decay, bump, age, spread):
        return recent * years**-decay + bump * m.exp(-(m.log((70 - years) / age) ** 2) / (2 * spread**2))

    values = random.uniform([80, 0.6, 15, 14, 0.2], [200, 1.1, 40, 26, 0.4])
    p = declare.each(values, recent=1e3, decay=5, bump=1e3, age=70, spread=3)
    pm.Poisson("y", memories(pt, *p), observed=random.poisson(memories(np, *values)))


@kind
def lactate_and_drift(random, declare):
    u = unit(random)
    watts = np.linspace(50, 400, 30) * u

    def lactate(m, rest, dip, surge, threshold, power):
        return rest - dip * watts + surge * (m.maximum(watts - threshold, 1e-9 * u) / (100 * u)) ** power

    a, b, c = random.uniform([1, 150 * u, 1.4], [3, 300 * u, 2.4])
    rise = {"surge": (a, 50), "threshold": (b, 500 * u), "power": (c, 6)}
    curve(random, declare, lactate, 0.12, rest=(1.4, 10), dip=(1e-3 / u, None), **rise)
