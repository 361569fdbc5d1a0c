"""Small models from a course in statistics. Each function declares one, and returns its exact log evidence."""

import itertools

import numpy as np
import pymc as pm
from scipy import special, stats

from tests.posterior.evidences import midpoints, on_grid


def integral(log_joint, *ranges, count=200):
    """The log of the integral over a box. `log_joint` gets each coordinate with a last axis to broadcast over rows."""
    grids = [midpoints(low, high, count) for low, high in ranges]
    with np.errstate(all="ignore"):
        prior, rows = log_joint(*(x[..., None] for x in np.meshgrid(*grids, indexing="ij", sparse=True)))
    return on_grid(prior[..., 0] + rows.sum(axis=-1), *grids)


def given_normal(y, covariance):
    """log N(y; 0, covariance) for a stack of covariances (..., n, n), with a last axis of one."""
    solved = np.linalg.solve(covariance, y[:, None])[..., 0]
    return -(np.linalg.slogdet(2 * np.pi * covariance).logabsdet + solved @ y)[..., None] / 2


def two_proportions():
    n, y = np.array([30, 28]), np.array([0, 9])
    pm.Binomial("y", n, pm.Beta("p", 0.5, 0.5, shape=2), observed=y)
    return stats.betabinom.logpmf(y, n, 0.5, 0.5).sum()


def a_loaded_die():
    y = np.array([3, 0, 5, 2, 4, 16])
    pm.Multinomial("y", 30, pm.Dirichlet("p", np.ones(6)), observed=y)
    return stats.dirichlet_multinomial.logpmf(y, np.ones(6), 30)


def the_default_t_test():
    y = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
    sigma = pm.HalfCauchy("sigma", 2)
    pm.Normal("y", pm.Cauchy("effect", 0, 0.707) * sigma, sigma, observed=y)
    return integral(
        lambda d, s: (
            stats.cauchy.logpdf(d, 0, 0.707) + stats.halfcauchy.logpdf(s, 0, 2),
            stats.norm.logpdf(y, d * s, s),
        ),
        (-2, 5),
        (0, 8),
    )


def a_conjugate_regression():
    random = np.random.default_rng(0)
    X = np.column_stack([np.ones(15), random.normal(size=(15, 5))])
    y = X[:, 1] + random.normal(size=15)
    sigma = pm.InverseGamma("variance", 2, 2) ** 0.5
    pm.Normal("y", X @ pm.Normal("b", 0, 3 * sigma, shape=6), sigma, observed=y)
    return stats.multivariate_t(shape=np.eye(15) + 9 * X @ X.T, df=4).logpdf(y)


def a_bioassay():
    dose, deaths = np.array([-0.86, -0.3, -0.05, 0.73]), np.array([0, 1, 3, 5])
    pm.Binomial("y", 5, logit_p=pm.Normal("a", 0, 5) + pm.Normal("b", 0, 20) * dose, observed=deaths)
    return integral(
        lambda a, b: (
            stats.norm.logpdf(a, 0, 5) + stats.norm.logpdf(b, 0, 20),
            stats.binom.logpmf(deaths, 5, special.expit(a + b * dose)),
        ),
        (-6, 14),
        (-5, 70),
    )


def a_separated_probit():
    x = np.array([-2.0, -1, -0.5, 0.5, 1, 2])
    pm.Bernoulli("y", pm.math.invprobit(pm.Normal("a", 0, 2) + pm.Cauchy("b", 0, 2.5) * x), observed=x > 0)
    # The slope is 2.5 tan(angle), and the angle is uniform.
    return integral(
        lambda a, angle: (
            stats.norm.logpdf(a, 0, 2) - np.log(np.pi),
            special.log_ndtr(np.sign(x) * (a + 2.5 * np.tan(angle) * x)),
        ),
        (-10, 10),
        (-np.pi / 2, np.pi / 2),
    )


def censored_weibull_times():
    y = np.array([0.4, 1.1, 1.9, 2.3, 3, 3, 0.7, 3])
    times = pm.Weibull.dist(pm.Gamma("shape", 2, 1), pm.LogNormal("scale", 1, 1))
    pm.Censored("y", times, None, 3, observed=y)
    return integral(
        lambda k, u: (
            stats.gamma.logpdf(k, 2) + stats.norm.logpdf(u, 1),
            np.where(y < 3, np.log(k / y) + k * (np.log(y) - u), 0) - (y / np.exp(u)) ** k,
        ),
        (0, 8),
        (-3, 6),
    )


def a_censored_gamma():
    y = np.array([0.5, 1.2, 2, 2, 0.8, 2])
    pm.Censored("y", pm.Gamma.dist(pm.Gamma("a", 4, 2), pm.Exponential("b", 1)), None, 2, observed=y)
    return integral(
        lambda a, b: (
            stats.gamma.logpdf(a, 4, 0, 0.5) - b,
            np.where(y < 2, stats.gamma.logpdf(y, a, 0, 1 / b), stats.gamma.logsf(2, a, 0, 1 / b)),
        ),
        (0, 9),
        (0, 6),
        count=100,
    )


def a_truncated_t():
    y = np.array([0.3, 1.4, 0.9, 2.8, 0.1, 5.5, 1.1])
    spread = pm.StudentT.dist(4, mu=pm.Normal("m", 0, 2), sigma=pm.Gamma("s", 3, 2))
    pm.Truncated("y", spread, lower=0, observed=y)
    return integral(
        lambda m, s: (
            stats.norm.logpdf(m, 0, 2) + stats.gamma.logpdf(s, 3, 0, 0.5),
            stats.t.logpdf(y, 4, m, s) - stats.t.logsf(0, 4, m, s),
        ),
        (-9, 6),
        (0, 7),
    )


def robust_location():
    y = np.array([28, 26, 33, 24, 34, -44, 27, 16, 40, -2, 29, 22.0])
    nu, mu, sigma = pm.Gamma("nu", 2, 0.1), pm.Normal("mu", 20, 20), pm.HalfNormal("sigma", 20)
    pm.StudentT("y", nu=nu, mu=mu, sigma=sigma, observed=y)
    return integral(
        lambda u, m, s: (
            stats.gamma.logpdf(np.exp(u), 2, 0, 10)
            + u
            + stats.norm.logpdf(m, 20, 20)
            + stats.halfnorm.logpdf(s, 0, 20),
            stats.t.logpdf(y, np.exp(u), m, s),
        ),
        (-2, 5.5),
        (-10, 50),
        (0, 55),
        count=60,
    )


def overdispersed_counts():
    y = np.array([0, 0, 1, 7, 2, 0, 15, 3, 0, 1])
    pm.NegativeBinomial("y", mu=pm.LogNormal("mu", 1, 1), alpha=pm.Exponential("alpha", 0.5), observed=y)
    return integral(
        lambda u, a: (stats.norm.logpdf(u, 1) + np.log(0.5) - a / 2, stats.nbinom.logpmf(y, a, a / (a + np.exp(u)))),
        (-3, 5),
        (0, 6),
    )


def the_coal_mines():
    y, year = np.array([4, 5, 4, 1, 3, 4, 0, 6, 3, 1, 1, 0, 2, 0, 1, 0, 0, 1, 2, 0]), np.arange(20)
    rates = pm.Exponential("rates", 1, shape=2)
    pm.Poisson("y", pm.math.switch(year < pm.DiscreteUniform("change", 1, 19), rates[0], rates[1]), observed=y)
    before, n = np.cumsum(y)[:-1], year[1:]
    given = special.gammaln(before + 1) - (before + 1) * np.log(n + 1)
    given += special.gammaln(y.sum() - before + 1) - (y.sum() - before + 1) * np.log(21 - n)
    return special.logsumexp(given) - np.log(19) - special.gammaln(y + 1).sum()


def a_saturating_curve():
    x, y = np.array([0.1, 0.2, 0.4, 0.8, 1.0]), np.array([0.9, 2.2, 3.1, 6.3, 7.0])
    pm.Normal("y", pm.LogNormal("top", 3, 1.5) * x / (pm.LogNormal("half", 0, 1.5) + x), 0.3, observed=y)
    # In the logs of the half-way point and of top / half, along which the ridge lies.
    return integral(
        lambda h, r: (
            stats.norm.logpdf(h + r, 3, 1.5) + stats.norm.logpdf(h, 0, 1.5),
            stats.norm.logpdf(y, np.exp(h + r) * x / (np.exp(h) + x), 0.3),
        ),
        (-2, 8),
        (1.5, 3.5),
    )


def an_imperfect_test():
    prevalence, false_positive = pm.Uniform("prevalence", 0, 1), pm.Beta("false_positive", 3, 400)
    pm.Binomial("y", 3330, 0.85 * prevalence + (1 - prevalence) * false_positive, observed=50)
    return integral(
        lambda p, f: (stats.beta.logpdf(f, 3, 400), stats.binom.logpmf(50, 3330, 0.85 * p + (1 - p) * f)),
        (0, 0.04),
        (0, 0.04),
    )


def a_correlation():
    y = np.random.default_rng(1).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 12)
    rho = pm.Uniform("rho", -1, 1)
    pm.MvNormal("y", np.zeros(2), np.eye(2) + rho * (1 - np.eye(2)), observed=y)
    u, v = y.T
    return integral(
        lambda r: (0 * r - np.log(2), stats.norm.logpdf(u) + stats.norm.logpdf(v, r * u, np.sqrt(1 - r * r))), (-1, 1)
    )


def pairs_with_a_gap():
    K, y = np.array([[1, 0.7], [0.7, 2]]), np.random.default_rng(2).normal(size=(5, 2))
    y[1, 0] = np.nan
    pm.MvNormal("y", pm.MvNormal("m", np.zeros(2), K), pm.HalfNormal("s") ** 2 * K, observed=y)
    seen = ~np.isnan(y.ravel())
    between, within = (np.kron(x, K)[seen][:, seen] for x in (np.ones((5, 5)), np.eye(5)))
    return integral(
        lambda s: (stats.halfnorm.logpdf(s), given_normal(y.ravel()[seen], between + s[..., None] ** 2 * within)),
        (0, 5),
    )


def an_autoregression():
    y = np.random.default_rng(3).normal(size=30).cumsum() / 2
    rho, sigma = pm.Uniform("rho", -1, 1, shape=1), pm.HalfNormal("sigma")
    pm.AR("y", rho, sigma=sigma, init_dist=pm.Normal.dist(0, 2), observed=y)
    return integral(
        lambda r, s: (
            stats.halfnorm.logpdf(s) - np.log(2) + stats.norm.logpdf(y[0], 0, 2),
            stats.norm.logpdf(y[1:], r * y[:-1], s),
        ),
        (-1, 1),
        (0, 2),
    )


def a_gaussian_process():
    x = np.linspace(0, 5, 12)
    y = np.sin(x) + np.random.default_rng(4).normal(0, 0.3, 12)
    kernel = pm.gp.cov.ExpQuad(1, pm.Gamma("length", 3, 2))
    pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, pm.HalfNormal("noise", 0.5))

    def log_joint(length, noise):
        covariance = np.exp(-((x[:, None] - x) ** 2) / 2 / length[..., None] ** 2)
        rows = given_normal(y, covariance + (noise[..., None] ** 2 + 1e-6) * np.eye(12))
        return stats.gamma.logpdf(length, 3, 0, 0.5) + stats.halfnorm.logpdf(noise, 0, 0.5), rows

    return integral(log_joint, (0, 6), (0, 1.5), count=100)


def a_meta_analysis():
    y, errors = np.array([-0.9, -1.6, -1.3, -0.2, 0.1, -0.8]), np.array([0.6, 0.45, 0.15, 0.25, 0.06, 0.3])
    pm.Normal("y", pm.Normal("studies", pm.Normal("mu"), pm.HalfNormal("tau", 0.5), shape=6), errors, observed=y)
    return integral(
        lambda t: (stats.halfnorm.logpdf(t, 0, 0.5), given_normal(y, 1 + (errors**2 + t[..., None] ** 2) * np.eye(6))),
        (0, 3),
    )


def pump_failures():
    hours, y = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5]), [5, 1, 5, 14, 3, 19, 1, 1, 4, 22]
    rates = pm.Gamma("rates", pm.Exponential("a", 1), pm.Gamma("b", 0.1, 1), shape=10)
    pm.Poisson("y", rates * hours, observed=y)
    return integral(
        lambda a, u: (stats.loggamma.logpdf(u, 0.1) - a, stats.nbinom.logpmf(y, a, 1 / (1 + hours / np.exp(u)))),
        (0, 4),
        (-8, 3),
    )


def heavy_tailed_effects():
    y = np.array([0, 3, 3, 1, 0, 2, 3, 0, 1, 3, 2, 0])
    pm.Binomial("y", 3, logit_p=pm.StudentT("u", 4, mu=0, sigma=pm.HalfNormal("t", 2), shape=12), observed=y)
    z = stats.t.ppf(midpoints(0, 1, 2000), 4)[:, None, None]
    return integral(
        lambda t: (stats.halfnorm.logpdf(t, 0, 2), np.log(stats.binom.pmf(y, 3, special.expit(t * z)).mean(axis=0))),
        (0, 9),
        count=60,
    )


def a_spike_and_slab():
    pm.Normal("y", pm.NormalMixture("a", [0.5, 0.5], [0, 0], [0.01, 3]), 1, observed=[2.5])
    return np.log(stats.norm.pdf(2.5, 0, np.hypot(1, [0.01, 3])).mean())


def variable_selection():
    random = np.random.default_rng(5)
    X = random.normal(size=(20, 3))
    y = X @ [1, 0.4, 0] + random.normal(size=20)
    pm.Normal("y", X @ pm.NormalMixture("b", [0.5, 0.5], [0, 0], [0.02, 2], shape=3), 1, observed=y)
    spreads = np.array(list(itertools.product([0.02, 2], repeat=3)))[:, None]
    return special.logsumexp(given_normal(y, np.eye(20) + (X * spreads**2) @ X.T)) - np.log(8)


def a_horseshoe():
    y = np.array([0.2, -0.7, 3.5, 1.5])
    pm.Normal("y", pm.Normal("z", shape=4) * pm.HalfCauchy("local", 0.5, shape=4), 1, observed=y)
    local = 0.5 * np.tan(midpoints(0, np.pi / 2, 4000))[:, None]
    return np.log(stats.norm.pdf(y, 0, np.hypot(1, local)).mean(axis=0)).sum()


def a_wind_direction():
    y = np.random.default_rng(6).vonmises(3.1, 2, 12)
    pm.VonMises("y", pm.VonMises("mu", 0, 0.5), pm.Gamma("kappa", 2, 1), observed=y)
    return integral(
        lambda m, k: (stats.vonmises.logpdf(m, 0.5) + stats.gamma.logpdf(k, 2), stats.vonmises.logpdf(y, k, m)),
        (-np.pi, np.pi),
        (0, 12),
    )


def a_rating_scale():
    y = np.array([0, 0, 1, 2, 2, 2, 1, 2, 0, 2])
    cuts = pm.Normal("cuts", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
    pm.OrderedLogistic("y", 0, cuts, observed=y, compute_p=False)

    def log_joint(first, gap):
        low, high = special.expit(first), special.expit(first + gap)
        prior = np.log(2) + stats.norm.logpdf(first, 0, 2) + stats.norm.logpdf(first + gap, 0, 2)
        return prior, np.log(np.where(y == 0, low, np.where(y == 1, high - low, 1 - high)))

    return integral(log_joint, (-6, 4), (0, 6))


MODELS = [
    two_proportions,
    a_loaded_die,
    the_default_t_test,
    a_conjugate_regression,
    a_bioassay,
    a_separated_probit,
    censored_weibull_times,
    a_censored_gamma,
    a_truncated_t,
    robust_location,
    overdispersed_counts,
    the_coal_mines,
    a_saturating_curve,
    an_imperfect_test,
    a_correlation,
    pairs_with_a_gap,
    an_autoregression,
    a_gaussian_process,
    a_meta_analysis,
    pump_failures,
    heavy_tailed_effects,
    a_spike_and_slab,
    variable_selection,
    a_horseshoe,
    a_wind_direction,
    a_rating_scale,
]


def declared(case):
    """The model that one of these functions declares, and its log evidence."""
    with pm.Model() as model:
        return model, case()
