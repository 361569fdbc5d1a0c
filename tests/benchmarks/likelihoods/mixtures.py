"""Mixtures and heavy tails, in which a maximum follows some of the rows."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from tests.benchmarks.likelihoods.declare import bell, kind, log_uniform, unit


@kind
def cauchy_location(random, declare):
    centres = random.uniform(5, 95, 4) * log_uniform(random, 1, 30)
    y = np.repeat(centres, [7, 5, 4, 2]) + random.normal(0, 0.4, 18)
    pm.Cauchy("y", declare("mu", centres[0], 3000), 1, observed=y)


@kind
def normal_mixture(random, declare):
    means = 10 + np.cumsum(random.uniform(4, 12, 3))
    sigmas = random.uniform(0.5, 1.5, 3)
    weights = 0.07 + 0.79 * random.dirichlet(np.ones(3))
    labels = random.choice(3, 200, p=weights)
    y = random.normal(means[labels], sigmas[labels])
    mu = declare("mu", means, 100)
    pm.NormalMixture("y", declare.simplex("w", weights), mu, sigma=declare.positive("sigma", sigmas), observed=y)


@kind
def two_sigmas(random, declare):
    sizes = random.integers(4, 15, 2)
    sigmas = log_uniform(random, 0.2, 2, 2)
    samples = [
        random.normal(mean, s, n) for mean, s, n in zip((20, random.uniform(24, 35)), sigmas, sizes, strict=True)
    ]
    # The truth is the better of the two fits that follow one sample and ignore the other.
    fits = [(sample.mean(), [np.sqrt(np.mean((y - sample.mean()) ** 2)) for y in samples]) for sample in samples]
    mean, spreads = min(fits, key=lambda fit: sizes @ np.log(fit[1]))
    mu = declare("mu", mean, 100)
    for k, y in enumerate(samples):
        pm.Normal(f"y{k}", mu, declare(f"sigma{k}", spreads[k], 100), observed=y)


@kind
def regression_mixture(random, declare):
    x = random.uniform(0, 10, 150)
    a, b = random.uniform(10, 60, 2), random.uniform([0.5, 3], [2, 6])
    labels = (random.random(150) < 0.3).astype(int)
    y = a[labels] + b[labels] * x + random.normal(size=150)
    mu = declare("a", a, 200) + declare("b", b, 20) * x[:, None]
    w = declare.simplex("w", np.array([0.7, 0.3]))
    pm.NormalMixture("y", w, mu, sigma=declare.positive("sigma", 1.0), observed=y)


@kind
def poisson_mixture(random, declare):
    rates = np.cumprod(random.uniform([1, 3.5, 2], [3, 6, 4]))
    weights = 0.1 + 0.7 * random.dirichlet(np.ones(3))
    y = random.poisson(random.choice(rates, 200, p=weights))
    pm.Mixture("y", declare.simplex("w", weights), pm.Poisson.dist(declare("rate", rates, 500)), observed=y)


@kind
def robust_line(random, declare):
    x = random.uniform(10, 20, 40)
    a, b = random.uniform(5, 20), random.uniform(0.5, 3)
    y = a + b * x + random.normal(0, 0.3, 40)
    x[:12] = random.normal(30, 1, 12)
    y[:12] = random.normal(random.uniform(0, 15), 1, 12)
    pm.StudentT("y", 1.5, mu=declare("a", a, 200) + declare("b", b, 20) * x, sigma=0.3, observed=y)


@kind
def von_mises_mixture(random, declare):
    means = random.uniform(0.1, 1.4) + np.array([0, random.uniform(1, 1.7)])
    kappas = log_uniform(random, 5, 40, 2)
    share = random.uniform(0.15, 0.85)
    labels = (random.random(150) > share).astype(int)
    y = random.vonmises(means[labels], kappas[labels])
    components = pm.VonMises.dist(declare("mu", means, np.pi), declare("kappa", kappas, 500))
    pm.Mixture("y", declare.simplex("w", np.array([share, 1 - share])), components, observed=y)


@kind
def four_normals(random, declare):
    u = unit(random)
    means = (1000 + np.cumsum(random.uniform(4, 12, 4))) * u
    sigmas = random.uniform(0.5, 1.5, 4) * u
    weights = 0.07 + 0.72 * random.dirichlet(np.ones(4))
    labels = random.choice(4, 250, p=weights)
    y = random.normal(means[labels], sigmas[labels])
    mu, sigma = declare("mu", means, 2000 * u), declare("sigma", sigmas, 100 * u)
    pm.NormalMixture("y", declare.simplex("w", weights), mu, sigma=sigma, observed=y)


@kind
def three_regressions(random, declare):
    u, v = unit(random), unit(random)
    x = random.uniform(20, 30, 180) * u
    a, b = random.uniform(10, 60, 3) * v, random.uniform([0.3, 1.5, 3], [1, 2.5, 5]) * v / u
    weights = np.array([0.5, 0.3, 0.2])
    labels = random.choice(3, 180, p=weights)
    y = a[labels] + b[labels] * x + random.normal(0, v, 180)
    mu = declare("a", a, 200 * v) + declare("b", b, 20 * v / u) * x[:, None]
    pm.NormalMixture("y", declare.simplex("w", weights), mu, sigma=declare.positive("sigma", np.full(3, v)), observed=y)


@kind
def weibull_mixture(random, declare):
    u = unit(random)
    shapes, scales = random.uniform([0.8, 3], [2, 8]), log_uniform(random, [1, 15], [5, 60]) * u
    share = random.uniform(0.15, 0.6)
    labels = (random.random(200) > share).astype(int)
    y = scales[labels] * random.weibull(shapes[labels])
    components = pm.Weibull.dist(declare("k", shapes, 50), declare("scale", scales, 500 * u))
    pm.Mixture("y", declare.simplex("w", np.array([share, 1 - share])), components, observed=y)


@kind
def bump_in_a_background(random, declare):
    u = unit(random)
    centre, width, share = random.uniform(20, 120) * u, random.uniform(1, 3) * u, random.uniform(0.1, 0.2)
    y = np.where(random.random(300) < share, random.normal(centre, width, 300), random.exponential(60 * u, 300))
    components = [
        pm.Normal.dist(declare("m", centre, 500 * u), declare("width", width, 50 * u)),
        pm.Exponential.dist(declare("slope", 1 / (60 * u), 1 / u)),
    ]
    pm.Mixture("y", declare.simplex("w", np.array([share, 1 - share])), components, observed=y)


@kind
def lighthouse(random, declare):
    u = unit(random)
    centres, widths = (
        (random.uniform(100, 130) + np.array([0, random.uniform(8, 60)])) * u,
        log_uniform(random, 0.5, 2, 2) * u,
    )
    labels = (random.random(120) < 0.3).astype(int)
    y = centres[labels] + widths[labels] * random.standard_cauchy(120)
    components = pm.Cauchy.dist(declare("c", centres, 500 * u), declare("s", widths, 100 * u))
    pm.Mixture("y", declare.simplex("w", np.array([0.7, 0.3])), components, observed=y)


@kind
def regression_mixture_by_matrix(random, declare):
    u, v = unit(random), unit(random)
    X = np.column_stack([np.ones(200), random.normal(50, 10, 200) * u, random.uniform(0, 1, 200)])
    beta = random.uniform(1, 10, (3, 2)) * [[5 * v], [0.1 * v / u], [v]]
    labels = (random.random(200) < 0.3).astype(int)
    y = (X @ beta)[np.arange(200), labels] + random.normal(0, 0.7 * v, 200)
    mu = X @ declare("beta", beta, 10 * beta.max(axis=1, keepdims=True))
    pm.NormalMixture(
        "y", declare.simplex("w", np.array([0.7, 0.3])), mu, sigma=declare.positive("sigma", 0.7 * v), observed=y
    )


@kind
def poisson_regression_mixture(random, declare):
    year = random.uniform(1990, 2020, 200)
    slopes = random.uniform([0.005, 0.06], [0.03, 0.1])
    levels = random.uniform(1, 3, 2) - slopes * 1990
    labels = (random.random(200) < 0.35).astype(int)
    y = random.poisson(np.exp(levels[labels] + slopes[labels] * year))
    rates = pt.exp(declare.free("a", levels) + declare("b", slopes, 1) * year[:, None])
    pm.Mixture("y", declare.simplex("w", np.array([0.65, 0.35])), pm.Poisson.dist(rates), observed=y)


@kind
def gamma_mixture(random, declare):
    u = unit(random)
    shapes, means = random.uniform([2, 15, 30], [5, 30, 80]), np.cumprod(random.uniform([1, 3, 2], [2, 5, 3])) * u
    weights = 0.12 + 0.64 * random.dirichlet(np.ones(3))
    labels = random.choice(3, 200, p=weights)
    y = random.gamma(shapes[labels], (means / shapes)[labels])
    components = pm.Gamma.dist(declare("shape", shapes, 500), declare("rate", shapes / means, 200 / u))
    pm.Mixture("y", declare.simplex("w", weights), components, observed=y)


@kind
def lognormal_mixture(random, declare):
    centres = np.log(unit(random)) + 25 + np.cumsum(random.uniform(1, 3, 3))
    sigmas = random.uniform(0.1, 0.35, 3)
    weights = 0.08 + 0.76 * random.dirichlet(np.ones(3))
    labels = random.choice(3, 200, p=weights)
    y = random.lognormal(centres[labels], sigmas[labels])
    components = pm.LogNormal.dist(declare("mu", centres, 100), declare("sigma", sigmas, 10))
    pm.Mixture("y", declare.simplex("w", weights), components, observed=y)


@kind
def bivariate_mixture(random, declare):
    u = np.array([unit(random), unit(random)])
    means = (np.array([[100, 40], [108, 42], [103, 49]]) + random.uniform(-1.5, 1.5, (3, 2))) * u
    weights = 0.08 + 0.76 * random.dirichlet(np.ones(3))
    y = means[random.choice(3, 150, p=weights)] + random.normal(size=(150, 2)) * u
    mu, sigma = declare("mu", means, 200 * u), declare.positive("sigma", u)
    each = pm.logp(pm.Normal.dist(mu, sigma), y[:, None]).sum(axis=2)
    pm.Potential("y", pt.logsumexp(pt.log(declare.simplex("w", weights)) + each, axis=1))


@kind
def binomial_mixture(random, declare):
    chances = random.uniform([0.01, 0.1, 0.4], [0.04, 0.25, 0.9])
    weights = 0.08 + 0.76 * random.dirichlet(np.ones(3))
    trials = random.integers(60, 200, 120)
    y = random.binomial(trials, random.choice(chances, 120, p=weights))
    components = pm.Binomial.dist(trials[:, None], declare("p", chances, 1))
    pm.Mixture("y", declare.simplex("w", weights), components, observed=y)


@kind
def exponential_mixture(random, declare):
    u = unit(random)
    means = log_uniform(random, [0.05, 1, 30], [0.1, 3, 100]) * u
    weights = 0.15 + 0.55 * random.dirichlet(np.ones(3))
    y = random.exponential(random.choice(means, 300, p=weights))
    components = pm.Exponential.dist(declare("rate", 1 / means, 1000 / u))
    pm.Mixture("y", declare.simplex("w", weights), components, observed=y)


@kind
def mixture_by_hand(random, declare):
    u = unit(random)
    share, centres, sigmas = (
        random.uniform(0.1, 0.4),
        np.array([500, random.uniform(507, 530)]) * u,
        random.uniform(1, 2.5, 2) * u,
    )
    labels = (random.random(150) > share).astype(int)
    y = random.normal(centres[labels], sigmas[labels])
    declare.truth["p"] = share
    p = pm.Uniform("p", 0, 1)
    first, second = (
        bell(pt, y, declare(f"mu{k}", centres[k], 1000 * u), s := declare.positive(f"s{k}", sigmas[k])) / s
        for k in (0, 1)
    )
    pm.Potential("y", pt.log(p * first + (1 - p) * second))


@kind
def latent_classes(random, declare):
    chances = np.where(random.random((3, 6)) < 0.5, 0.15, 0.85)
    weights = np.array([0.5, 0.3, 0.2])
    y = random.random((200, 6)) < chances[random.choice(3, 200, p=weights)]
    each = pm.logp(pm.Bernoulli.dist(declare("p", chances, 1)), y[:, None].astype(int)).sum(axis=2)
    pm.Potential("y", pt.logsumexp(pt.log(declare.simplex("w", weights)) + each, axis=1))


@kind
def cauchy_decay(random, declare):
    u, v = unit(random), unit(random)
    t = np.linspace(0, 10, 50) * u
    rate = random.uniform(0.3, 1.5) / u
    y = (1 + 5 * np.exp(-rate * t) + 0.05 * random.standard_cauchy(50)) * v
    y[random.choice(50, 10, replace=False)] = random.uniform(5, 30, 10) * v
    mean = declare("b", v, 50 * v) + declare("a", 5 * v, 100 * v) * pt.exp(-declare("k", rate, 50 / u) * t)
    pm.Cauchy("y", mean, declare.positive("s", 0.05 * v), observed=y)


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
def circle_with_outliers(random, declare):
    u = unit(random)
    x0, y0, radius = np.array([random.uniform(200, 300), random.uniform(500, 600), random.uniform(10, 30)]) * u
    angles = random.uniform(0, 2 * np.pi, 60)
    points = np.array([x0 + radius * np.cos(angles), y0 + radius * np.sin(angles)]) + random.normal(0, 0.4 * u, (2, 60))
    points[:, :20] = [[x0], [y0]] + random.uniform(-30, 70, (2, 20)) * u
    distance = pt.sqrt((points[0] - declare("x0", x0, 1000 * u)) ** 2 + (points[1] - declare("y0", y0, 1000 * u)) ** 2)
    errors = pm.Cauchy.dist(declare("radius", radius, 200 * u), declare.positive("s", 0.4 * u))
    pm.Potential("y", pm.logp(errors, distance))
