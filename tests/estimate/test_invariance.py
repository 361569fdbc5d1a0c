"""Sound fits raise no alarm, and do not depend on units, origins, order, transforms or the declared support."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import special, stats

import mapfit
from tests.estimate.support import assert_agrees, design, fitted, least_squares

# For each family: the response given its linear predictor, and its likelihood given that and two positive parameters.
FAMILIES = {
    "normal": (lambda r, eta: r.normal(eta), lambda eta, p, y: pm.Normal("y", eta, p("s"), observed=y)),
    "logit": (
        lambda r, eta: r.random(len(eta)) < special.expit(eta),
        lambda eta, p, y: pm.Bernoulli("y", logit_p=eta, observed=y),
    ),
    "poisson": (lambda r, eta: r.poisson(np.exp(eta + 4)), lambda eta, p, y: pm.Poisson("y", pt.exp(eta), observed=y)),
    "negative binomial": (
        lambda r, eta: r.poisson(np.exp(eta + 2) * r.gamma(2, 0.5, len(eta))),
        lambda eta, p, y: pm.NegativeBinomial("y", mu=pt.exp(eta), alpha=p("s"), observed=y),
    ),
    "zero-inflated": (
        lambda r, eta: r.poisson(np.exp(eta + 1)) * (r.random(len(eta)) < 0.7),
        lambda eta, p, y: pm.ZeroInflatedPoisson("y", psi=1 / (1 + p("s")), mu=pt.exp(eta), observed=y),
    ),
    "gamma": (
        lambda r, eta: r.gamma(3, np.exp(eta + 9)),
        lambda eta, p, y: pm.Gamma("y", s := p("s"), s / pt.exp(eta), observed=y),
    ),
    "weibull": (
        lambda r, eta: np.exp(eta - 9) * r.weibull(1.5, len(eta)),
        lambda eta, p, y: pm.Weibull("y", p("s"), pt.exp(eta), observed=y),
    ),
    "student": (
        lambda r, eta: 1e4 + 50 * (eta + r.standard_t(2.5, len(eta))),
        lambda eta, p, y: pm.StudentT("y", mu=eta, sigma=p("s"), nu=p("nu"), observed=y),
    ),
    "beta": (
        lambda r, eta: r.beta(9 * special.expit(eta), 9 * special.expit(-eta)),
        lambda eta, p, y: pm.Beta("y", (s := p("s")) * pt.sigmoid(eta), s * pt.sigmoid(-eta), observed=y),
    ),
}
POSITIVE = {
    "Flat": pm.Flat,
    "untransformed": lambda name: pm.HalfFlat(name, default_transform=None),
    "softplus": lambda name: pm.HalfFlat(name, default_transform=pm.distributions.transforms.log_exp_m1),
    "interval": lambda name: pm.Uniform(name, 0, 1e5),
}


def simulated(random, family):
    x = random.normal(size=200)
    return x, FAMILIES[family][0](random, 0.3 + 0.5 * x)


def regress(family, x, y, positive=pm.HalfFlat, order="ab"):
    with pm.Model():
        v = {name: pm.Flat(name) for name in order}
        FAMILIES[family][1](v["a"] + v["b"] * x, positive, y)
        return fitted()


@pytest.mark.parametrize("family", FAMILIES)
def test_units_and_origin_of_a_predictor(random, family):
    x, y = simulated(random, family)
    base = regress(family, x, y).to_frame().drop("a")
    for unit, origin in [(1e-6, 0), (1e6, 0), (10, 2000), (3600, 1.7e9), (3.6e12, 1.7e18)]:
        factors = np.where(base.index == "b", 1 / unit, 1)
        fit = regress(family, origin + unit * x, y)
        assert_agrees(fit, base.index, base.estimate * factors, base.std_error * factors)


@pytest.mark.parametrize("family", ["normal", "student"])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_of_the_response(random, family, unit):
    x, y = simulated(random, family)
    base = regress(family, x, y)
    factors = np.where(base.params.index == "nu", 1, unit)
    assert_agrees(regress(family, x, y * unit), None, base.params * factors, base.bse * factors)


@pytest.mark.parametrize("family", FAMILIES)
def test_order_and_transforms(random, family):
    x, y = simulated(random, family)
    base, rows = regress(family, x, y), random.permutation(len(x))
    for positive in POSITIVE.values():
        assert_agrees(regress(family, x[rows], y[rows], positive, "ba"), base.params.index, base.params, base.bse)


# Each support holds the maximum, which is positive and below 20, well inside it.
SUPPORTS = {
    "HalfFlat": pm.HalfFlat,
    "narrow Uniform": lambda name: pm.Uniform(name, 0, 20),
    "wide Uniform": lambda name: pm.Uniform(name, -1e4, 1e5),
    "bounded above": lambda name: pm.Flat(name, default_transform=pm.distributions.transforms.Interval(None, 50)),
}
# Likelihoods with one maximum in the location and the scale, and SciPy's distribution for each.
LOCATION_SCALE = {"Normal": stats.norm, "Logistic": stats.logistic, "Gumbel": stats.gumbel_r, "Moyal": stats.moyal}


@pytest.mark.parametrize("family", LOCATION_SCALE)
def test_the_declared_support_of_a_location(random, family):
    y = LOCATION_SCALE[family].rvs(7, 2, 60, random_state=random)

    def fit_with(support):
        with pm.Model():
            getattr(pm, family)("y", support("location"), pm.HalfFlat("scale"), observed=y)
            return fitted()

    base = fit_with(pm.Flat)
    np.testing.assert_allclose(base.params, LOCATION_SCALE[family].fit(y), rtol=1e-4)  # SciPy's own tolerance
    limits = base.conf_int(method="profile")
    for support in SUPPORTS.values():
        fit = fit_with(support)
        assert_agrees(fit, None, base.params, base.bse)
        assert fit.llf == pytest.approx(base.llf, rel=1e-10)
        np.testing.assert_allclose(fit.conf_int(method="profile"), limits, rtol=1e-5)


def test_summary_and_derived_agree_on_a_positive_deterministic():
    with pm.Model():
        log_odds = pm.Flat("log_odds")
        pm.Deterministic("odds", pt.exp(log_odds))
        pm.Binomial("y", n=100, logit_p=log_odds, observed=60)
        fit = fitted()
    error = 1.5 * np.sqrt(1 / 60 + 1 / 40)
    expected = [[1.5, error, *stats.norm.interval(0.9, 1.5, error)]]
    for table in (fit.summary("odds", alpha=0.1).table, fit.derived("odds", alpha=0.1)):
        np.testing.assert_allclose(table[["estimate", "std_error", "lower", "upper"]], expected, rtol=1e-6)


@pytest.mark.parametrize("seconds", [60, 3600, 1e7])
def test_timestamps(random, seconds):
    t = np.sort(random.integers(0, seconds, 100)).astype(float)
    y = 5 + t / seconds + random.normal(size=100)
    estimates, errors = least_squares(np.column_stack([np.ones(100), t]), y)
    assert_agrees(regress("normal", 1.7e9 + t, y), ["b", "s"], estimates[1:], errors[1:])


@pytest.mark.parametrize("gap", [1, 1e-2, 1e-4, 1e-7])
@pytest.mark.parametrize("rows", [8, 200])
def test_one_row_short_of_separation(random, rows, gap):
    x = np.append(np.sort(random.normal(size=rows)) + np.repeat([-1, 1], rows // 2), [gap, -gap])
    y = np.append(x[:-2] > 0, [0, 1])
    expected = sm.GLM(y * 1.0, sm.add_constant(x), sm.families.Binomial())
    fit = regress("logit", x, y)
    p = special.expit(eta := expected.exog @ fit.params.to_numpy())
    covariance = np.linalg.inv(expected.exog.T * (p * special.expit(-eta)) @ expected.exog)
    score = expected.exog.T @ (y - p)
    assert_agrees(fit, None, fit.params + covariance @ score, np.sqrt(covariance.diagonal()))


@pytest.mark.parametrize("mean", [1e-1, 1e-2, 1e-3])
def test_a_maximum_just_inside_an_edge(mean):
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("mean"), 1, observed=[mean - 1, mean + 1])
        assert_agrees(fitted(), None, [mean], [0.5**0.5])


@pytest.mark.parametrize(("rows", "columns"), [(2, 1), (3, 2), (11, 10), (400, 150), (100_000, 3)])
@pytest.mark.parametrize("noise", [1e-7, 1, 1e3])
def test_least_squares_of_any_size(random, rows, columns, noise):
    X = design(random, rows, columns)
    y = X @ random.normal(size=columns) + noise * random.normal(size=rows)
    with pm.Model():
        pm.Normal("y", X @ pm.Flat("b", shape=columns), pm.HalfFlat("sigma"), observed=y)
        assert_agrees(fitted(), None, *least_squares(X, y))


@pytest.mark.parametrize("degree", [4, 7])
def test_a_raw_polynomial(random, degree):
    X = np.vander(np.linspace(10, 20, 60), degree + 1)
    y = np.sin(X[:, -2]) + random.normal(size=60) / 10
    with pm.Model():
        pm.Normal("y", X @ pm.Flat("b", shape=degree + 1), pm.HalfFlat("sigma"), observed=y)
        assert_agrees(fitted(), None, *least_squares(X, y))


def test_a_rare_dummy_that_a_subsample_misses(random):
    X = np.column_stack([design(random, 100_000, 2), np.arange(100_000) < 12, np.arange(100_000) % 9000 == 50])
    y = random.random(100_000) < special.expit(X[:, 1] / 2)
    expected = sm.Logit(y, X).fit(disp=0, tol=1e-13)
    with pm.Model():
        pm.Bernoulli("y", logit_p=X @ pm.Flat("b", shape=4), observed=y)
        assert_agrees(fitted(), None, expected.params, expected.bse)


@pytest.mark.parametrize("unit", [1e16, 6e23])
def test_a_positive_parameter_whose_start_is_too_small_to_matter(unit):
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("molecules") / unit, 1, observed=[2.0, 3.0])
        fit = mapfit.fit()
    np.testing.assert_allclose([fit.params.item(), fit.bse.item()], [2.5 * unit, 0.5**0.5 * unit], rtol=1e-6)
