"""Maxima at kinks and walls, against linear programming and grids, and likelihoods with several maxima."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytest import approx  # noqa: PT013
from scipy import optimize, stats
from sklearn.linear_model import Lasso

import mapfit
from tests.estimate.support import assert_agrees, design, elements, fitted, least_squares


def least_check_loss(X, y, q):
    return -optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=(q - 1, q)).fun


def best_over(grid, columns, y):
    """The highest Normal log-likelihood of y on `columns(value)` over a grid."""
    squares = min(np.sum((y - (X := columns(value)) @ np.linalg.lstsq(X, y)[0]) ** 2) for value in grid)
    return -len(y) / 2 * (np.log(2 * np.pi * squares / len(y)) + 1)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("rows", [21, 20])
def test_the_median(random, rows, unit):
    y = random.laplace(5, 2, rows) * unit
    with pm.Model():
        pm.Laplace("y", pm.Flat("mu"), pm.HalfFlat("b"), observed=y)
        fit = fitted({"non_regular": ["mu"]})
    spread = np.abs(y - np.median(y)).mean()
    assert_agrees(fit, ["b"], [spread], [spread / rows**0.5])


@pytest.mark.parametrize(("rows", "columns", "unit"), [(51, 2, 1e6), (200, 4, 1), (2000, 10, 1e-6)])
@pytest.mark.parametrize("q", [0.5, 0.9])
def test_quantile_regression(random, rows, columns, unit, q):
    X = design(random, rows, columns)
    y = X @ random.normal(size=columns) + random.standard_t(4, rows)
    with pm.Model():
        mu, b = X @ pm.Flat("beta", shape=columns), pm.HalfFlat("b")
        if q == 0.5:
            pm.Laplace("y", mu, b, observed=y * unit)
        else:
            pm.AsymmetricLaplace("y", mu=mu, b=b, q=q, observed=y * unit)
        fit = fitted({"non_regular": elements("beta", range(columns))})
    residuals = y - X @ fit.point["beta"] / unit
    assert np.sum(residuals * (q - (residuals < 0))) == approx(least_check_loss(X, y, q), rel=1e-9)
    assert fit.bse["b"] == approx(fit.params["b"] / rows**0.5, rel=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("form", ["ends", "centre"])
def test_both_ends_of_a_uniform(random, unit, form):
    y = random.uniform(3, 8, 30) * unit
    with pm.Model():
        a, b = pm.Flat("a"), pm.Flat("b")
        pm.Uniform("y", *((a, b) if form == "ends" else (a - b, a + b)), observed=y)
        fit = fitted({"non_regular": ["a", "b"]})
    assert fit.llf == approx(-30 * np.log(np.ptp(y)), abs=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_shifted_exponential(random, unit):
    y = (10 + random.exponential(2, 40)) * unit
    with pm.Model():
        pm.Potential("y", pm.logp(pm.Exponential.dist(pm.HalfFlat("rate")), y - pm.Flat("shift")))
        fit = fitted({"non_regular": ["shift"]})
    assert fit.params["shift"] == approx(y.min())
    assert_agrees(fit, ["rate"], [rate := 1 / (y - y.min()).mean()], [rate / 40**0.5])


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_pareto(random, unit):
    y = 3 * (1 + random.pareto(2.5, 40)) * unit
    with pm.Model():
        pm.Pareto("y", pm.HalfFlat("alpha"), pm.HalfFlat("m"), observed=y)
        fit = fitted({"non_regular": ["m"]})
    assert fit.params["m"] == approx(y.min())
    assert_agrees(fit, ["alpha"], [alpha := 1 / np.log(y / y.min()).mean()], [alpha / 40**0.5])


@pytest.mark.parametrize(("columns", "unit"), [(2, 1e6), (3, 1), (6, 1e-6)])
def test_regression_with_one_sided_errors(random, columns, unit):
    X = design(random, 100, columns)
    y = X @ random.normal(size=columns) + random.exponential(1, 100)
    with pm.Model():
        errors = y * unit - X @ pm.Flat("b", shape=columns)
        pm.Potential("y", pm.logp(pm.Exponential.dist(pm.HalfFlat("rate")), errors))
        fit = fitted({"non_regular": elements("b", range(columns))})
    frontier = optimize.linprog(-X.sum(axis=0), A_ub=X, b_ub=y, bounds=(None, None)).x
    assert fit.point["b"] / unit == approx(frontier, abs=1e-6)
    assert_agrees(fit, ["rate"], [rate := 1 / (y - X @ frontier).mean() / unit], [rate / 10])


@pytest.mark.parametrize("origin", [0, 1990])
def test_a_broken_stick(random, origin):
    x = origin + np.linspace(0, 10, 60)
    y = 100 + 0.5 * (x - origin) - 2 * np.maximum(x - origin - 6, 0) + random.normal(0, 0.4, 60)
    with pm.Model():
        mu = pm.Flat("a") + pm.Flat("b") * x + pm.Flat("c") * pt.maximum(x - pm.Flat("knot"), 0)
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=y)
        fit = fitted(allow=("non_regular", "multimodal"))
    grid = np.append(x[1:-1], origin + np.linspace(5, 7, 2001))
    best = best_over(grid, lambda knot: np.column_stack([x**0, x, np.maximum(x - knot, 0)]), y)
    assert fit.llf == approx(best, abs=1e-3)


@pytest.mark.parametrize("declare", [pm.Flat, lambda name: pm.Uniform(name, 1900, 1999)])
def test_a_change_point(random, declare):
    year = np.arange(1900, 2000)
    y = random.poisson(np.where(year < 1930, 6, 2))
    with pm.Model():
        pm.Poisson("y", pt.switch(year < declare("change"), pm.HalfFlat("early"), pm.HalfFlat("late")), observed=y)
        fit = fitted({"non_regular": ["change"]})
    splits = [sum(stats.poisson.logpmf(part, part.mean()).sum() for part in np.split(y, [k])) for k in range(1, 100)]
    assert fit.llf == approx(max(splits))


@pytest.mark.parametrize("start", [None, 1.0, 2.6])
def test_a_sinusoid(random, start):
    t = np.sort(random.uniform(0, 20, 80))
    y = 2 * np.sin(2.1 * t + 0.4) + random.normal(0, 0.5, 80)
    with pm.Model():
        w = pm.Uniform("w", 0.1, 5)
        pm.Normal("y", pm.Flat("a") * pt.sin(w * t) + pm.Flat("b") * pt.cos(w * t), pm.HalfFlat("sigma"), observed=y)
        fit = fitted(initvals=start and {"w": start})
    best = best_over(np.linspace(2, 2.2, 2001), lambda w: np.column_stack([np.sin(w * t), np.cos(w * t)]), y)
    assert fit.llf == approx(best, abs=1e-3)


def test_a_narrow_peak_with_no_start(random):
    x = np.linspace(400, 700, 300)
    y = 2 + 5 * np.exp(-(((x - 610) / 6) ** 2) / 2) + random.normal(0, 0.3, 300)
    with pm.Model():
        peak = pm.Flat("height") * pt.exp(-(((x - pm.Flat("centre")) / pm.HalfFlat("width")) ** 2) / 2)
        pm.Normal("y", pm.Flat("base") + peak, pm.HalfFlat("sigma"), observed=y)
        fit = fitted()
    expected = optimize.curve_fit(lambda x, h, c, w, b: b + h * np.exp(-(((x - c) / w) ** 2) / 2), x, y, [5, 610, 6, 2])
    assert list(fit.params.iloc[:4]) == approx(expected[0], rel=1e-5)


CURVES = {
    "logistic": (lambda x, a, b, c, m: a / (1 + m.exp(-(x - b) / c)), (1900, 2000), (300, 1960, 8)),
    "decay": (lambda x, a, b, c, m: a * m.exp(-b * x) + c, (0, 5000), (80, 1e-3, 20)),
    "hill": (lambda x, a, b, c, m: a * x**c / (b**c + x**c), (1e-7, 1e-5), (100, 2e-6, 2)),
    "power": (lambda x, a, b, c, m: a * x**b + c, (1, 100), (3, 0.7, 10)),
    "gompertz": (lambda x, a, b, c, m: a * m.exp(-b * m.exp(-c * x)), (0, 100), (200, 5, 0.08)),
    "growth": (lambda x, a, b, c, m: a * (1 - m.exp(-b * (x - c))), (1, 15), (90, 0.25, -1)),
}


@pytest.mark.parametrize("name", CURVES)
def test_common_curves_with_no_start(random, name):
    curve, ends, truth = CURVES[name]
    x = np.linspace(*ends, 80)
    y = curve(x, *truth, np) + random.normal(0, 2, 80)
    with pm.Model():
        pm.Normal("y", curve(x, *map(pm.Flat, "abc"), pt), pm.HalfFlat("sigma"), observed=y)
        fit = fitted()
    best = optimize.least_squares(lambda b: curve(x, *b * truth, np) - y, np.ones(3), xtol=1e-14, ftol=1e-14)
    assert fit.params["sigma"] == approx(np.mean(best.fun**2) ** 0.5, rel=1e-8)


def test_three_components_with_no_start(random):
    parts = [random.normal(mean, 1, size) for mean, size in ((100, 150), (112, 40), (125, 90))]
    with pm.Model():
        w, mu, sigma = pm.Dirichlet("w", np.ones(3)), pm.Flat("mu", shape=3), pm.HalfFlat("sigma", shape=3)
        pm.NormalMixture("y", w=w, mu=mu, sigma=sigma, observed=np.concatenate(parts))
        fit = fitted()
    assert sorted(fit.point["mu"]) == approx([part.mean() for part in parts], abs=1e-4)


def test_two_equal_maxima_that_are_not_a_relabelling():
    with pm.Model():
        pm.Cauchy("y", pm.Flat("location"), 1, observed=[-4.0, 4.0])
        assert abs(fitted({"multimodal": ["location"]}).params["location"]) == approx(15**0.5)


def test_the_sign_of_a_square_follows_the_start(random):
    y = random.normal(0, 2, 30)
    with pm.Model():
        pm.Normal("y", 0, pt.sqrt(pm.Flat("s") ** 2), observed=y)
        fit = fitted(initvals={"s": -30})
    estimates, errors = least_squares(np.zeros((30, 0)), y)
    assert_agrees(fit, None, -estimates, errors)


def test_a_mixture_of_regressions(random):
    x, first = random.uniform(0, 10, 200), random.random(200) < 0.4
    y = np.where(first, 20 + 3 * x, 60 - 2 * x) + random.normal(size=200)
    with pm.Model():
        mu = pm.Flat("a", shape=2) + pm.Flat("b", shape=2) * x[:, None]
        pm.NormalMixture("y", w=pm.Dirichlet("w", np.ones(2)), mu=mu, sigma=pm.HalfFlat("sigma"), observed=y)
        assert sorted(fitted().point["b"]) == approx([-2, 3], abs=0.2)


def test_a_mixture_of_poissons(random):
    y = random.poisson(np.repeat([2, 15, 60], 100))
    with pm.Model():
        pm.Mixture("y", pm.Dirichlet("w", np.ones(3)), pm.Poisson.dist(pm.HalfFlat("rate", shape=3)), observed=y)
        assert sorted(fitted().point["rate"]) == approx(y.reshape(3, 100).mean(axis=1), rel=0.05)


@pytest.mark.parametrize("declare", [pm.Flat, pm.HalfFlat])
def test_two_decays_with_no_start(random, declare):
    t = np.geomspace(1, 2000, 80)
    y = (mean := 500 * np.exp(-t / 10) + 100 * np.exp(-t / 400)) + random.normal(0, 2, 80)
    with pm.Model():
        mu = sum(declare(f"a{k}") * pt.exp(-declare(f"rate{k}") * t) for k in range(2))
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=y)
        assert 0 < fitted().llf - stats.norm.logpdf(y, mean, 2).sum() < 12


def test_a_peak_in_counts_with_no_start(random):
    energy = np.linspace(100, 160, 120)
    y = random.poisson(mean := 200 * np.exp(-energy / 50) + 40 * np.exp(-(((energy - 125) / 2) ** 2) / 2))
    with pm.Model():
        peak = pm.HalfFlat("signal") * pt.exp(-(((energy - pm.Flat("mass")) / pm.HalfFlat("width")) ** 2) / 2)
        pm.Poisson("y", pt.exp(pm.Flat("a") + pm.Flat("b") * energy) + peak, observed=y)
        assert 0 < fitted().llf - stats.poisson.logpmf(y, mean).sum() < 12


def test_a_psychometric_curve_with_no_start(random):
    level = np.linspace(400, 600, 21)
    y = random.binomial(200, p := 0.5 + 0.45 * stats.norm.cdf((level - 510) / 15))
    with pm.Model():
        seen = pm.math.invprobit((level - pm.Flat("threshold")) / pm.HalfFlat("width"))
        pm.Binomial("y", 200, 0.5 + (0.5 - pm.Uniform("lapse", 0, 0.5)) * seen, observed=y)
        assert 0 < fitted().llf - stats.binom.logpmf(y, 200, p).sum() < 10


def test_a_skew_normal_leaves_its_stationary_point_at_zero(random):
    y = stats.skewnorm.rvs(-3, 100, 10, size=400, random_state=random)
    with pm.Model():
        pm.SkewNormal("y", mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), alpha=pm.Flat("alpha"), observed=y)
        assert fitted().llf == approx(stats.skewnorm.logpdf(y, *stats.skewnorm.fit(y, -3)).sum(), abs=1e-4)


@pytest.mark.parametrize("family", ["Weibull", "Gamma", "LogNormal"])
def test_a_threshold_with_an_interior_maximum(random, family):
    frozen = {"Weibull": stats.weibull_min(2.5), "Gamma": stats.gamma(4), "LogNormal": stats.lognorm(0.5)}[family]
    y = 1000 + 30 * (z := frozen.rvs(400, random_state=random))
    with pm.Model():
        first = pm.Flat("a") if family == "LogNormal" else pm.HalfFlat("a")
        pm.Potential("y", pm.logp(getattr(pm, family).dist(first, pm.HalfFlat("b")), y - pm.Flat("shift")))
        assert 0 < fitted().llf - (frozen.logpdf(z) - np.log(30)).sum() < 10


def test_a_triangular_mode(random):
    y = random.triangular(0, 0.3, 1, 60)
    with pm.Model():
        pm.Triangular("y", lower=0, upper=1, c=pm.Uniform("c", 0, 1), observed=y)
        assert fitted({"non_regular": ["c"]}).llf == approx(max(stats.triang.logpdf(y, c).sum() for c in y))


def test_exchangeable_priors_do_not_make_a_relabelling_a_rival(random):
    y = np.append(random.normal(-2, 1, 40), random.normal(3, 1, 30))
    with pm.Model():
        w, mu, sigma = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", 0, 5, shape=2), pm.HalfNormal("s", 2, shape=2)
        pm.NormalMixture("y", w=w, mu=mu, sigma=sigma, observed=y)
        assert sorted(fitted().point["mu"]) == approx([y[:40].mean(), y[40:].mean()], abs=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_a_lasso_has_corners_at_its_zeros(seed):
    random = np.random.default_rng(seed)
    X = random.normal(size=(60, 8))
    y = X[:, :2] @ [1, 0.5] + random.normal(size=60)
    with pm.Model(), pytest.warns(mapfit.FitWarning):  # noqa: PT031
        pm.Normal("y", X @ pm.Laplace("b", 0, 0.1, shape=8), 1, observed=y)
        fit = mapfit.fit(progressbar=False)
    expected = Lasso(10 / 60, fit_intercept=False, tol=1e-12).fit(X, y).coef_
    np.testing.assert_allclose(fit.params, expected, atol=1e-6)
    assert [finding.kind for finding in fit.diagnostics] == ["non_regular"]
    assert fit.bse[expected == 0].isna().all()


@pytest.mark.parametrize("seed", [1, 7, 9, 10])
def test_latent_classes_do_not_stick_where_a_probability_rounds_to_one(seed):
    random = np.random.default_rng(seed)
    y = 1 * (np.where(random.random((400, 1)) < 0.4, [0.85, 0.99, 0.85, 0.85], 0.2) > random.random((400, 4)))
    with pm.Model():
        p, shares = pm.Uniform("p", shape=(2, 4)), pm.Dirichlet("shares", np.ones(2))
        pm.Potential("y", pt.logsumexp(pt.log(shares) + y @ pt.log(p).T + (1 - y) @ pt.log1p(-p).T, axis=1))
        fit = mapfit.fit(progressbar=False)
    p, shares = np.array([[0.8] * 4, [0.2] * 4]), np.full(2, 0.5)
    for _ in range(2000):  # EM
        joint = shares * np.exp(y @ np.log(p).T + (1 - y) @ np.log1p(-p).T)
        belongs = joint / joint.sum(axis=1, keepdims=True)
        p, shares = belongs.T @ y / belongs.sum(axis=0)[:, None], belongs.mean(axis=0)
    assert fit.llf == pytest.approx(np.log(joint.sum(axis=1)).sum())


def test_two_change_points():
    t = np.arange(150.0)
    y = np.random.default_rng(2).normal(np.select([t < 45.5, t < 105.5], [0, 2], 0.5))
    with pm.Model(), pytest.warns(mapfit.FitWarning, match="kink"):  # noqa: PT031
        at, level = pm.Uniform("at", 0, 150, shape=2), pm.Flat("level", shape=3)
        pm.Normal("y", pt.where(t < at[0], level[0], pt.where(t < at[1], level[1], level[2])), 1, observed=y)
        fit = mapfit.fit(progressbar=False)
    pairs = ((i, j) for i in range(1, 149) for j in range(i + 1, 150))
    least = min(sum(len(part) * part.var() for part in np.split(y, pair)) for pair in pairs)
    assert fit.llf == pytest.approx(-least / 2 - 75 * np.log(2 * np.pi))


@pytest.mark.parametrize("empty", [1, 3])
def test_a_prior_that_is_infinite_in_an_empty_cell(empty):
    with pm.Model(), pytest.warns(mapfit.FitWarning):  # noqa: PT031
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.full(4, 0.5)), observed=np.insert([5, 3, 2], empty, 0))
        fit = mapfit.fit(progressbar=False)
    assert [finding.kind for finding in fit.diagnostics] == ["no_finite_optimum"]


@pytest.mark.parametrize("seed", range(3))
def test_an_onset_that_is_pressed_against_a_jump(seed):
    day = np.arange(1.0, 61)

    def rate(module, first, second, delay, onset):
        return first / (day + delay) + module.where(day > onset, second / (abs(day - onset) + delay), 0)

    # The true onset lies beyond the end of its gap, so the maximum is at that end.
    y = np.random.default_rng(seed).poisson(rate(np, 300, 200, 1.5, 17.99) * np.where(day == 18, 1.5, 1))
    best = optimize.minimize(
        lambda logs: -stats.poisson.logpmf(y, rate(np, *np.exp(logs), 18 - 1e-9)).sum(), np.log([300, 200, 1.5])
    )
    with pm.Model():
        pm.Poisson("y", rate(pt, *map(pm.HalfFlat, ("first", "second", "delay", "onset"))), observed=y)
        fit = fitted({"non_regular": None})
    assert fit.llf == approx(-best.fun, abs=1e-4)


@pytest.mark.parametrize("step", [lambda d: pt.floor(d / 10 + 1), lambda d: (d - d % 10) / 10 + 1])
def test_a_step_that_is_written_by_rounding_is_searched_as_any_other(step):
    random = np.random.default_rng(0)
    x = random.uniform(0, 10, 20)
    y = (x >= 3.3) + (x - 3.3) / 5 + 0.7 * random.normal(size=20)
    with pm.Model():
        distance = x - pm.Uniform("c", 0, 10)
        pm.Normal("y", step(distance) + distance / 5, pm.HalfFlat("sigma"), observed=y)
        fit = fitted({"non_regular": None})
    grid = np.concatenate([np.linspace(0, 10, 1001), x - 1e-9, x + 1e-9])[:, None]
    variance = np.mean((y - (x >= grid) - (x - grid) / 5) ** 2, axis=1).min()
    assert fit.llf == approx(-10 * (np.log(2 * np.pi * variance) + 1), abs=1e-4)


def test_the_root_of_a_square_has_a_corner():
    y = np.random.default_rng(0).laplace(size=21)
    with pm.Model():
        pm.Potential("y", -pt.sqrt((y - pm.Flat("mu")) ** 2))
        assert fitted({"non_regular": ["mu"]}).params["mu"] == approx(np.median(y))


def test_an_angle_jumps_where_it_wraps_round():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 30)
    y = np.arctan2(x - 0.2, -1) + 1.5 * random.normal(size=30)
    with pm.Model():
        pm.Normal("y", pt.arctan2(x - pm.Uniform("c", -1, 1), -1.0), 1.5, observed=y)
        fit = fitted(allow=["non_regular", "multimodal"])
    grid = np.linspace(-1, 1, 2001)[:, None]
    assert fit.llf >= stats.norm.logpdf(y, np.arctan2(x - grid, -1), 1.5).sum(axis=1).max()
