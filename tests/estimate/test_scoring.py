"""The search for normal vectors by scoring: its sums, where it takes the place of a survey, and what it must find."""

import warnings

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_fprime

import mapfit
from mapfit.graph.tracing import retrace
from mapfit.hessian.density import density_of
from mapfit.hessian.normal_vectors import NormalVectors
from mapfit.hessian.objective import TransformedDensity
from mapfit.model.problem import problem_of
from mapfit.starts import survey


def covariance(k):
    factor = pt.diag(pm.HalfFlat("diagonal", shape=k))[np.tril_indices(k, -1)].set(
        pm.Flat("below", shape=k * (k - 1) // 2)
    )
    return factor @ factor.T


def system(random, rows=150, crossed=0.0, mean=lambda b, x: b * x, prior=pm.Flat, family=pm.MvNormal):
    """Two regressions with correlated errors. Each response may also follow the predictor that its equation lacks."""
    x = random.normal(size=(rows, 2))
    y = x + crossed * x[:, ::-1] * [1, -1] + random.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], rows)
    b, a = prior("b", shape=2), prior("a", shape=2)
    family("y", pt.stack([a[j] + mean(b[j], x[:, j]) for j in range(2)], axis=1), covariance(2), observed=y)
    return x - x.mean(axis=0), y - y.mean(axis=0)


def growth(random, waves, correlation=lambda: pm.Uniform("rho", -1, 1)):
    Z = np.vander(np.arange(waves), 2)
    y = random.multivariate_normal([0.5, 1], [[0.2, 0.3], [0.3, 1]], 300) @ Z.T + random.normal(0, 0.7, (300, waves))
    sd = pm.HalfFlat("sd", shape=2)
    effects = pt.outer(sd, sd) * (np.eye(2) + correlation() * (1 - np.eye(2)))
    pm.MvNormal("y", Z @ pm.Flat("b", shape=2), Z @ effects @ Z.T + pm.HalfFlat("noise") * np.eye(waves), observed=y)


def factor(random):
    y = random.normal(size=(300, 1)) + random.normal(size=(300, 5))
    loadings = pm.HalfFlat("loadings", shape=5)
    pm.MvNormal("y", pm.Flat("mu", shape=5), pt.outer(loadings, loadings) + np.eye(5), observed=y)


def student(name, mu, scale, observed):
    pm.MvStudentT(name, 8, mu=mu, scale=scale, observed=observed)


SCORED = {
    "a system": system,
    "normal priors": lambda random: system(random, prior=lambda name, shape: pm.Normal(name, 0, 10, shape=shape)),
    "a growth curve": lambda random: growth(random, 5),
    "a short one": lambda random: growth(random, 3),
    "a factor": factor,
    "a prior on the covariance": lambda random: growth(random, 5, lambda: pm.Normal("rho", 0.5, 1)),
}
SURVEYED = {
    "few rows": lambda random: system(random, 12),
    "a poor fit": lambda random: system(random, crossed=2.0),
    "a curve": lambda random: system(random, mean=lambda b, x: pt.exp(b * x / 20) * 20),
    "heavy tails": lambda random: system(random, family=student),
    "heavy priors": lambda random: system(random, prior=lambda name, shape: pm.Cauchy(name, 0, 1, shape=shape)),
    "pieces": lambda random: growth(random, 5, lambda: 0.9 - abs(pm.Uniform("a", -1, 1) + 0.5)),
}


def fitted(build, monkeypatch):
    """The fit, what `build` returns, and whether it was spared a survey."""
    around, surveys = survey.Survey.around, []
    monkeypatch.setattr(survey.Survey, "around", lambda *args: surveys.append(args) or around(*args))
    with pm.Model(), warnings.catch_warnings(action="ignore"):
        data = build()
        return mapfit.fit(progressbar=False), data, not surveys


@pytest.mark.parametrize("name", SCORED | SURVEYED)
def test_scoring_replaces_the_survey_only_for_plain_normal_vectors(name, monkeypatch):
    build = (SCORED | SURVEYED)[name]
    assert fitted(lambda: build(np.random.default_rng(0)), monkeypatch)[2] == (name in SCORED)


def test_a_system_that_is_not_searched_has_no_higher_point_on_a_grid(monkeypatch):
    """Two seemingly unrelated regressions can have two maxima (Drton and Richardson 2004, Biometrika 91, 383-392)."""
    spared = []
    for seed in range(6):
        random = np.random.default_rng(seed)
        fit, (x, y), is_spared = fitted(lambda r=random: system(r, 60, r.uniform(0, 0.4)), monkeypatch)
        grid = np.stack(np.meshgrid(*[np.linspace(-3, 5, 41)] * 2), axis=-1).reshape(-1, 2)
        residuals = y - x * np.vstack([fit.params.to_numpy()[:2], grid])[:, None]
        profile = -30 * (np.linalg.slogdet(residuals.mT @ residuals / 60)[1] + 2 + 2 * np.log(2 * np.pi))
        assert_allclose(fit.llf, profile.max(), rtol=1e-9)
        spared.append(is_spared)
    assert 0 < sum(spared) < len(spared)


@pytest.mark.parametrize("seed", [20, 61, 88])
def test_one_factor_for_two_sets_of_items_takes_the_set_that_it_explains_better(seed):
    """The oracle is the EM algorithm of Rubin and Thayer (1982, Psychometrika 47, 69-76), started at each set."""
    random = np.random.default_rng(seed)
    unit, k = 10 ** random.uniform(-3, 3), int(random.choice([6, 8]))
    sets = np.repeat(np.eye(2), k // 2, axis=1)
    common = random.normal(size=(400, 2)) @ (random.uniform(0.3, 1, (2, k)) * sets)
    y = unit * (1 + common + random.normal(0, 0.6, (400, k)))
    scatter, maxima = np.cov(y.T, bias=True), []
    for loadings in 0.6 * unit * sets:
        own = scatter.diagonal() / 2
        for _ in range(2000):
            weights = loadings / own / (1 + loadings @ (loadings / own))
            products = scatter @ weights
            loadings = products / (1 - weights @ loadings + weights @ products)
            own = scatter.diagonal() - loadings * products
        maxima.append(stats.multivariate_normal.logpdf(y, y.mean(0), np.outer(loadings, loadings) + np.diag(own)).sum())
    with pm.Model():
        loadings, own = pm.Flat("loadings", shape=k), pm.HalfFlat("own", shape=k)
        pm.MvNormal("y", pm.Flat("mu", shape=k), pt.outer(loadings, loadings) + pt.diag(own), observed=y)
        assert_allclose(mapfit.fit(progressbar=False).llf, max(maxima), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("far", "decay"), [(1e3, lambda d: np.e**-d), (1e5, lambda d: 1 / (1 + d**2))])
def test_a_covariance_that_is_linear_only_near_one_maximum_is_searched(far, decay):
    """Two pairs of times are so far apart that at a short range only the correlation within a pair moves."""
    times = np.array([0, 1, far, far + 1])
    lags = np.abs(times[:, None] - times)
    y = np.random.default_rng(0).multivariate_normal(
        np.zeros(4), np.select([lags == 0, lags == 1], [1, 0.35], 0.25), 1000
    )
    with pm.Model():
        correlation = (decay(lags / pm.HalfFlat("range")) + np.eye(4)) / 2
        pm.MvNormal("y", pm.Flat("mu", shape=4), pm.HalfFlat("variance") * correlation, observed=y)
        fit = mapfit.fit(progressbar=False)
    grid = (decay(lags / np.logspace(-1, 6, 5000)[:, None, None]) + np.eye(4)) / 2
    variances = np.linalg.solve(grid, np.cov(y.T, bias=True)).trace(axis1=1, axis2=2) / 4
    profile = -500 * (np.linalg.slogdet(grid)[1] + 4 * np.log(2 * np.pi * np.e * variances))
    assert_allclose(fit.llf, profile.max(), atol=0.01)


@pytest.mark.parametrize("k", [3, 5])
def test_priors_at_odds_with_the_data_have_their_way_if_that_is_higher(k):
    random = np.random.default_rng(0)
    y, centre = random.multivariate_normal(np.zeros(k), (1 + np.eye(k)) / 2, 100), random.normal(size=k)
    centre *= 70 / np.linalg.norm(centre)
    with pm.Model():
        pm.MvNormal("y", pm.Normal("mu", centre, 2), covariance(k), observed=y)
        fit = mapfit.fit(progressbar=False)

    def loss(mu):
        return 50 * np.linalg.slogdet((y - mu).T @ (y - mu))[1] + ((mu - centre) ** 2).sum() / 8

    near, far = (optimize.minimize(loss, start) for start in (np.zeros(k), centre))
    assert far.fun < near.fun - 5
    assert_allclose(fit.params.to_numpy()[:k], far.x, atol=1e-2)


@pytest.mark.parametrize("seed", [1, 2, 7])
def test_a_covariance_that_fits_poorly_is_searched(seed):
    """With variances that are held too high, a common correlation has a maximum near each end of its range."""
    random = np.random.default_rng(seed)
    y = random.normal(size=(60, 4)) @ (np.eye(4) + 0.3 * random.normal(size=(4, 4))) * random.uniform(0.15, 0.6)
    with pm.Model():
        pm.MvNormal("y", np.zeros(4), np.eye(4) + pm.Uniform("rho", -1, 1) * (1 - np.eye(4)), observed=y)
        fit = mapfit.fit(progressbar=False)
    grid = np.eye(4) + np.linspace(-1 / 3, 1, 20_000)[1:-1, None, None] * (1 - np.eye(4))
    deviances = 60 * np.linalg.slogdet(2 * np.pi * grid)[1] + np.linalg.solve(grid, y.T @ y).trace(axis1=1, axis2=2)
    assert_allclose(fit.llf, -deviances.min() / 2, atol=0.01)


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.TruncatedNormal("variance", 60, 2.4, lower=0),
        lambda: pm.NormalMixture("variance", [1e-30, 1], [1.0, 2.5], sigma=[1, 0.02], initval=1.0),
    ],
    ids=["a narrow one", "one with two peaks"],
)
def test_a_prior_on_the_covariance_has_its_way_if_that_is_higher(prior):
    y = np.random.default_rng(0).normal(size=(40, 2))
    with pm.Model():
        variance = prior()
        pm.MvNormal("y", np.zeros(2), variance * np.eye(2), observed=y)
        fit = mapfit.fit(progressbar=False)
    grid = np.geomspace(0.5, 100, 5000)
    heights = pm.logp(variance, grid).eval(mode="FAST_COMPILE") - 40 * np.log(grid) - (y**2).sum() / grid / 2
    assert grid[heights.argmax()] > 2
    assert_allclose(fit.params, grid[heights.argmax()], rtol=1e-3)


def test_a_curve_that_vanishes_at_ordinary_rates_is_still_a_curve():
    x = np.linspace(1000, 9000, 40)[:, None]
    y = 5 * np.exp(-x / 2500) + np.random.default_rng(0).normal(0, 0.1, (40, 2))
    with pm.Model():
        mean = pm.Flat("a", shape=2) + pm.Flat("b", shape=2) * pt.exp(-pm.HalfFlat("rate") * x)
        pm.MvNormal("y", mean, covariance(2), observed=y)
        target = mapfit.fit(progressbar=False)._estimate.target
    assert TransformedDensity(target.density, target.transform).may_have_curves()


def test_a_prior_chooses_the_sign_of_loadings():
    random = np.random.default_rng(0)
    y = random.normal(size=(300, 1)) * [2, -0.9, -0.9] + random.normal(size=(300, 3))
    centre = np.array([0.3, 0.1, 0.1])
    with pm.Model():
        loadings, own = pm.Normal("loadings", centre, 1), pm.Uniform("own", 0, 5, shape=3)
        pm.MvNormal("y", pm.Flat("mu", shape=3), pt.outer(loadings, loadings) + pt.diag(own), observed=y)
        with pytest.warns(mapfit.FitWarning, match="maxim"):
            fit = mapfit.fit(progressbar=False)
    assert fit.params.to_numpy()[:3] @ centre > 0


@pytest.mark.parametrize("seed", [6, 13, 21])
def test_two_samples_that_disagree_about_a_common_mean_are_searched(seed):
    """The Behrens-Fisher problem, for each of two responses. Every choice of a sample to follow is a maximum."""
    random = np.random.default_rng(seed)
    samples = random.normal(0, 3, (2, 1, 2)) + random.normal(size=(2, 30, 2)) * random.uniform(0.3, 1.5, (2, 1, 2))
    with pm.Model(), warnings.catch_warnings(action="ignore"):
        mean = pm.Flat("mean", shape=2)
        for group, y in enumerate(samples):
            pm.MvNormal(f"y{group}", mean, pt.diag(pm.HalfFlat(f"variances{group}", shape=2)), observed=y)
        fit = mapfit.fit(progressbar=False)
    variances = ((samples - np.linspace(-10, 10, 4001)[:, None, None, None]) ** 2).mean(axis=2)
    assert_allclose(fit.llf, (-15 * np.log(2 * np.pi * np.e * variances)).sum(axis=1).max(axis=0).sum(), atol=0.01)


X = np.random.default_rng(1).normal(size=(60, 6))
# From parameters (8,) and an order, in NumPy or in PyTensor.
MEANS = {
    "shared": lambda t, k: t[:k] * t[0],
    "fixed": lambda t, k: X[:, :k],
    "by group": lambda t, k: t[np.arange(60)[:, None] % 2 + np.arange(k)],
    "a predictor each": lambda t, k: 1 + t[:k] * X[:, :k] + t[7],
    "common predictors": lambda t, k: (X[:, :2] @ t[:2])[:, None] + t[2 : 2 + k] * X[:, 2:3],
}


@pytest.mark.parametrize("k", [2, 5])
@pytest.mark.parametrize("name", MEANS)
def test_the_few_vectors_have_the_sum_the_score_and_the_information_of_all(name, k):
    random = np.random.default_rng(0)
    y, thetas = random.normal(size=(60, k)), random.uniform(0.5, 1, (3, 8))

    def moments(t):
        return MEANS[name](t, k) + np.zeros((60, k)), t[:k, None] * t[:k] + np.eye(k) * t[-k:] ** 2

    def log_likelihood(t):
        mean, spread = moments(t)
        return stats.multivariate_normal.logpdf(y - mean, cov=spread).sum()

    with pm.Model() as model:
        t = pm.Flat("t", shape=8)
        pm.MvNormal("y", MEANS[name](t, k), moments(t)[1], observed=y)
    function = density_of(problem_of(model)).likelihood.terms[0].function
    assert function.shortest.size < 20
    scores = NormalVectors(function, thetas[0]).at(thetas)
    for theta, value, gradient, information in zip(thetas, *scores[:3], strict=True):
        assert_allclose(value - 30 * k * np.log(2 * np.pi), log_likelihood(theta), rtol=1e-12)
        assert_allclose(gradient, approx_fprime(theta, log_likelihood, centered=True), rtol=1e-6, atol=1e-6)
        for short, whole in zip(function.total(theta, 2), function.total(theta, 2, None, np.ones(60)), strict=True):
            assert_allclose(short, whole, rtol=1e-9, atol=1e-9)
        precision = np.linalg.inv(moments(theta)[1])
        of_mean, of_spread = (approx_fprime(theta, lambda t, i=i: moments(t)[i].ravel(), centered=True) for i in (0, 1))
        expected = of_mean.T @ np.kron(np.eye(60), precision) @ of_mean
        expected += 30 * of_spread.T @ np.kron(precision, precision) @ of_spread
        assert_allclose(information, expected, rtol=1e-6, atol=1e-6)


def test_a_covariance_that_is_given_by_its_factor_is_not_factorised_twice():
    y = np.random.default_rng(0).normal(size=(40, 6))
    with pm.Model() as model:
        pm.MvNormal("y", 0, chol=pt.linalg.cholesky(np.eye(6) + pm.Flat("common")), observed=y)
    function = density_of(problem_of(model)).likelihood.terms[0].function
    assert len(function.program) == 3
    assert_allclose(function.values(np.array([0.4])), stats.multivariate_normal.logpdf(y, cov=np.eye(6) + 0.4))
    assert not function.total(np.array([-0.4]), 0).finite


def test_a_model_that_places_its_parameters_by_indices_keeps_its_trace(monkeypatch):
    trace, traced = retrace.trace, []
    monkeypatch.setattr(retrace, "trace", lambda *args, **more: traced.append(1) or trace(*args, **more))
    for seed in range(4):
        y = np.random.default_rng(seed).normal(size=(40, 5))
        with pm.Model() as model:
            pm.MvNormal("y", pm.Flat("mu", shape=5), covariance(5), observed=y)
        traced.clear()
        fit = mapfit.fit(model, progressbar=False)
        assert_allclose(fit.llf, stats.multivariate_normal.logpdf(y, y.mean(axis=0), np.cov(y.T, bias=True)).sum())
    assert not traced
