"""Small models whose evidence is known, from a conjugate form or by quadrature. Each function gives the two."""

import itertools

import numpy as np
import pymc as pm
from scipy import special, stats

from tests.posterior.support import SCHOOLS


def on_grid(log_density, *grids):
    """The log of the integral, by the midpoint rule. `log_density` has an axis for each of the even `grids`."""
    return special.logsumexp(log_density) + sum(np.log(grid[1] - grid[0]) for grid in grids)


def midpoints(low, high, count):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def over_labels(y, components, log_marginal):
    """The sum over every assignment of the rows, with Dirichlet(2) weights. `log_marginal` is one component's."""
    labels = np.array(list(itertools.product(range(components), repeat=len(y))))
    members = labels[..., None] == np.arange(components)
    counts = members.sum(axis=1)
    shares = special.gammaln(2 + counts).sum(axis=1) + special.gammaln(2 * components)
    shares -= special.gammaln(2 * components + len(y))
    return special.logsumexp(shares + log_marginal(counts, y @ members, y**2 @ members).sum(axis=1))


def normal_mixture(components, gap):
    y = np.random.default_rng(0).normal(gap * (np.arange(8) % components - (components - 1) / 2))
    with pm.Model() as model:
        weights = pm.Dirichlet("w", np.full(components, 2.0))
        pm.NormalMixture("y", weights, pm.Normal("mu", 0, 8, shape=components), 1, observed=y)

    def log_marginal(n, total, squares):
        return -(n * np.log(2 * np.pi) + np.log1p(64 * n) + squares - 64 * total**2 / (1 + 64 * n)) / 2

    return model, over_labels(y, components, log_marginal)


def mixture_with_spreads(components, gap):
    y = np.random.default_rng(1).normal(gap * (np.arange(9) % components - (components - 1) / 2))
    with pm.Model() as model:
        sd = pm.InverseGamma("variance", 3, 3, shape=components) ** 0.5
        weights = pm.Dirichlet("w", np.full(components, 2.0))
        pm.NormalMixture("y", weights, pm.Normal("mu", 0, 6 * sd, shape=components), sd, observed=y)

    def log_marginal(n, total, squares):
        rate = 3 + (squares - 36 * total**2 / (1 + 36 * n)) / 2
        gammas = special.gammaln(3 + n / 2) - special.gammaln(3) + 3 * np.log(3) - (3 + n / 2) * np.log(rate)
        return gammas - (n * np.log(2 * np.pi) + np.log1p(36 * n)) / 2

    return model, over_labels(y, components, log_marginal)


def poisson_mixture():
    y = np.array([0, 1, 2, 1, 0, 3, 9, 12, 7, 14, 2, 10])
    with pm.Model() as model:
        rates = pm.Gamma("rate", 1, 0.2, shape=2)
        pm.Mixture("y", pm.Dirichlet("w", np.full(2, 2.0)), pm.Poisson.dist(rates), observed=y)

    def log_marginal(n, total, _):
        return np.log(0.2) + special.gammaln(1 + total) - (1 + total) * np.log(0.2 + n)

    return model, over_labels(y, 2, log_marginal) - special.gammaln(y + 1).sum()


def longer_mixture(gap):
    random = np.random.default_rng(2)
    y = random.normal(gap * (random.random(80) < 0.4))
    with pm.Model() as model:
        pm.NormalMixture("y", pm.Dirichlet("w", np.full(2, 2.0)), pm.Normal("mu", 0, 2, shape=2), 1, observed=y)
    w, mu = midpoints(0, 1, 60), midpoints(-7, 8, 150)
    log_prior = stats.norm.logpdf(mu, 0, 2)
    total = stats.beta.logpdf(w, 2, 2)[:, None, None] + log_prior[:, None] + log_prior
    for density in stats.norm.pdf(y[:, None], mu):
        total += np.log(np.multiply.outer(w, density)[..., None] + np.multiply.outer(1 - w, density)[:, None])
    return model, on_grid(total, w, mu, mu)


def schools(centred):
    y, errors = SCHOOLS
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Normal("theta", mu, tau, shape=8) if centred else mu + tau * pm.Normal("z", shape=8)
        pm.Normal("y", theta, errors, observed=y)
    tau = midpoints(0, 100, 1000)
    given = [stats.multivariate_normal(cov=25 + np.diag(errors**2 + t**2)).logpdf(y) for t in tau]
    return model, on_grid(given + stats.halfcauchy.logpdf(tau, 0, 5), tau)


def beta_binomial():
    random = np.random.default_rng(3)
    y = random.binomial(20, random.beta(2, 10, 20))
    with pm.Model() as model:
        mean, size = pm.Uniform("mean", 0, 1), pm.LogNormal("size", 2, 1)
        pm.Binomial("y", 20, pm.Beta("p", mean * size, (1 - mean) * size, shape=20), observed=y)
    mean, log_size = midpoints(0, 1, 200)[:, None], midpoints(-3, 8, 110)
    rows = stats.betabinom.logpmf(y[:, None, None], 20, mean * np.exp(log_size), (1 - mean) * np.exp(log_size))
    return model, on_grid(rows.sum(axis=0) + stats.norm.logpdf(log_size, 2, 1), mean.ravel(), log_size)


def poisson_groups(count):
    random = np.random.default_rng(4)
    y = random.poisson(np.exp(random.normal(0.5, 0.7, count)))
    with pm.Model() as model:
        effects = pm.Normal("u", pm.Normal("mu"), pm.HalfNormal("tau"), shape=count)
        pm.Poisson("y", pm.math.exp(effects), observed=y)
    mu, tau, z = midpoints(-2, 3, 80)[:, None], midpoints(0, 3.5, 70), midpoints(-6, 6, 120)
    total = stats.norm.logpdf(mu) + stats.halfnorm.logpdf(tau)
    for value, repeats in zip(*np.unique(y, return_counts=True), strict=True):
        given = stats.poisson.pmf(value, np.exp(mu[..., None] + tau[:, None] * z))
        total += repeats * np.log(given @ stats.norm.pdf(z) * (z[1] - z[0]))
    return model, on_grid(total, mu.ravel(), tau)


def two_variances():
    random = np.random.default_rng(5)
    groups = np.repeat(np.arange(12), 3)
    y = random.normal(random.normal(0, 0.7, 12)[groups])
    with pm.Model() as model:
        effects = pm.Normal("u", pm.Normal("mu", 0, 3), pm.HalfNormal("tau", 2), shape=12)
        pm.Normal("y", effects[groups], pm.HalfNormal("sigma", 2), observed=y)
    tau, sigma = midpoints(0, 4, 80), midpoints(0.3, 2.5, 44)
    same = np.equal.outer(groups, groups)
    given = [[stats.multivariate_normal(cov=9 + t**2 * same + s**2 * np.eye(36)).logpdf(y) for s in sigma] for t in tau]
    return model, on_grid(
        given + stats.halfnorm.logpdf(tau, 0, 2)[:, None] + stats.halfnorm.logpdf(sigma, 0, 2), tau, sigma
    )


def skewed():
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 0.1, 0.1), observed=[0, 0])
    return model, 0.1 * np.log(0.1 / 2.1)


def heavy_tailed():
    with pm.Model() as model:
        pm.Cauchy("y", pm.Cauchy("mu", 0, 1), 1, observed=[6.0])
    return model, stats.cauchy.logpdf(6, 0, 2)


def edge_set_by_the_data():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Pareto("top", 2, 1), observed=[0.8, 2.5, 3.1])
    return model, np.log(2 / 5 / 3.1**5)


def constrained():
    with pm.Model() as model:
        a, b = pm.Uniform("a", 0, 1), pm.Uniform("b", 0, 1)
        pm.Multinomial("y", 5, pm.math.stack([a, b, 1 - a - b]), observed=[3, 2, 0])
    return model, -np.log(2 * 21)  # half the prior is possible, and there all 21 outcomes are alike


def ridge():
    with pm.Model() as model:
        pm.Binomial("y", 500, pm.Uniform("p", 0, 1) * pm.Uniform("q", 0, 1), observed=100)
    return model, np.log((special.psi(502) - special.psi(101)) / 501)  # the product has the density -log x


def julian_date():
    y = np.random.default_rng(0).normal(2459000.5, 3e-5, 6)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("day", 2459000.5, 0.01), 3e-5, observed=y)
    return model, stats.multivariate_normal(cov=1e-4 + 9e-10 * np.eye(6)).logpdf(y - 2459000.5)


def change_point(count, jump):
    """Also the posterior probability of each gap between two rows."""
    x = np.arange(count)
    y = np.random.default_rng(9).normal(jump * (x > count / 2))
    with pm.Model() as model:
        pm.Normal("y", pm.math.switch(x > pm.Uniform("c", 0, count - 1), pm.Normal("b", 0, 4), 0), 1, observed=y)
    n, total = x[:0:-1], np.cumsum(y[:0:-1])[::-1]
    given = stats.norm.logpdf(y).sum() + (16 * total**2 / (1 + 16 * n) - np.log1p(16 * n)) / 2
    return model, special.logsumexp(given) - np.log(count - 1), special.softmax(given)


CASES = {
    "two components": lambda: normal_mixture(2, 6),
    "three components": lambda: normal_mixture(3, 7),
    "three components that overlap": lambda: normal_mixture(3, 2),
    "four components": lambda: normal_mixture(4, 8),
    "two components with spreads": lambda: mixture_with_spreads(2, 6),
    "three components with spreads": lambda: mixture_with_spreads(3, 8),
    "a Poisson mixture": poisson_mixture,
    "a mixture of 80 rows": lambda: longer_mixture(3),
    "a mixture of 80 rows that overlaps": lambda: longer_mixture(1),
    "eight schools": lambda: schools(True),
    "eight schools, non-centred": lambda: schools(False),
    "a beta-binomial hierarchy": beta_binomial,
    "a Poisson hierarchy of 10": lambda: poisson_groups(10),
    "a Poisson hierarchy of 50": lambda: poisson_groups(50),
    "two variances": two_variances,
    "a skewed rate": skewed,
    "heavy tails": heavy_tailed,
    "an edge set by the data": edge_set_by_the_data,
    "a constraint": constrained,
    "a ridge": ridge,
    "a change point": lambda: change_point(12, 1.5)[:2],
    "a date to eleven digits": julian_date,
}
