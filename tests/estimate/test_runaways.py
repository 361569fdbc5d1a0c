"""Likelihoods with no finite maximum. What is not affected must match the limiting model."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from pytest import approx  # noqa: PT013
from scipy import special, stats

from tests.estimate.support import assert_agrees, design, elements, fitted, least_squares

LINKS = {
    "logit": (lambda eta: {"logit_p": eta}, sm.Logit),
    "probit": (lambda eta: {"p": pm.math.invprobit(eta)}, sm.Probit),
    "cloglog": (lambda eta: {"p": 1 - pt.exp(-pt.exp(eta))}, None),
}


def binary(X, y, link="logit"):
    pm.Bernoulli("y", **LINKS[link][0](X @ pm.Flat("b", shape=X.shape[1])), observed=y)


def limiting(model, y, X):
    result = model(y, X).fit(disp=0, tol=1e-13, maxiter=100)
    return result.params, result.bse


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(("rows", "columns", "unit"), [(30, 2, 1e6), (40, 3, 1), (200, 6, 1e-6), (60, 25, 1)])
def test_complete_separation(random, link, rows, columns, unit):
    X = design(random, rows, columns)
    with pm.Model():
        binary(X * unit, X @ np.append(0.2, random.normal(size=columns - 1) + 1) > 0, link)
        fit = fitted({"no_finite_optimum": None})
    assert fit.bse.isna().all()
    assert fit.llf == approx(0, abs=1e-7)
    assert "separation" in fit.diagnostics[0].message


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_dummy_that_separates(random, link, unit):
    X, dummy = design(random, 150, 3), np.arange(150) < 12
    y = dummy | (random.random(150) < special.expit(X @ [0, 1, -0.5]))
    with pm.Model():
        binary(np.column_stack([X, dummy * unit]), y, link)
        fit = fitted({"no_finite_optimum": ["b[3]"]})
    assert_agrees(fit, elements("b", range(3)), *limiting(LINKS[link][1], y[~dummy], X[~dummy]))
    assert "b[3] goes to +infinity" in fit.diagnostics[0].message


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_separation_of_the_reference_level(random, link):
    group, x = np.arange(160) % 4, random.normal(size=160)
    y, X = (group > 0) & (random.random(160) < special.expit(x)), np.column_stack([np.eye(4)[group], x])
    with pm.Model():
        binary(np.column_stack([np.ones(160), X[:, 1:]]), y, link)
        fit = fitted({"no_finite_optimum": elements("b", range(4))})
    estimates, errors = limiting(LINKS[link][1], y[group > 0], X[group > 0, 1:])
    assert_agrees(fit, ["b[4]"], estimates[-1:], errors[-1:])
    assert "b[0] goes to -infinity, b[1] goes to +infinity" in fit.diagnostics[0].message


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_quasi_separation_along_a_combination(random, link):
    u, v, z = random.integers(0, 4, 240), random.integers(0, 4, 240), random.normal(size=240)
    tied = u + v == 3
    y = np.where(tied, random.random(240) < special.expit(z), u + v > 3)
    with pm.Model():
        binary(np.column_stack([np.ones(240), u, v, z]), y, link)
        fit = fitted({"no_finite_optimum": elements("b", range(3))})
    estimates, errors = limiting(LINKS[link][1], y[tied], np.column_stack([np.ones(240), u, z])[tied])
    assert_agrees(fit, ["b[3]"], estimates[-1:], errors[-1:])


def test_separation_within_one_group(random):
    x, inside = random.normal(size=120), np.arange(120) < 30
    y = np.where(inside, x > 0.5, random.random(120) < special.expit(x))
    X = np.column_stack([np.ones(120), x, inside, inside * x])
    with pm.Model():
        binary(X, y)
        fit = fitted({"no_finite_optimum": ["b[2]", "b[3]"]})
    assert_agrees(fit, ["b[0]", "b[1]"], *limiting(sm.Logit, y[~inside], X[~inside, :2]))


@pytest.mark.parametrize("groups", [20, 200, 600])
@pytest.mark.parametrize("family", ["logit", "poisson"])
def test_many_separated_groups(random, groups, family):
    group, x = np.arange(5 * groups) // 5, random.normal(size=5 * groups)
    eta = random.normal(-1, 1, groups)[group] + 0.3 * x
    with pm.Model():
        predictor = pm.Flat("a", shape=groups)[group] + pm.Flat("slope") * x
        if family == "logit":
            pm.Bernoulli("y", logit_p=predictor, observed=(y := random.random(len(x)) < special.expit(eta)))
        else:
            pm.Poisson("y", pt.exp(predictor), observed=(y := random.poisson(np.exp(eta))))
        totals = np.bincount(group, y)
        apart = (totals == 0) | ((totals == 5) & (family == "logit"))
        fit = fitted({"no_finite_optimum": elements("a", np.flatnonzero(apart))})
    assert fit.optimizer.evaluations < 400
    if groups <= 200:
        X = np.column_stack([np.eye(groups)[group][:, ~apart], x])[~apart[group]]
        expected = limiting(sm.Logit if family == "logit" else sm.Poisson, y[~apart[group]], X)
        assert_agrees(fit, [*elements("a", np.flatnonzero(~apart)), "slope"], *expected)


def test_an_empty_cell_of_a_table():
    X = np.array([[1.0, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 1, 1]])
    with pm.Model():
        pm.Poisson("y", pt.exp(X @ pm.Flat("b", shape=4)), observed=[10, 20, 5, 0])
        fit = fitted({"no_finite_optimum": ["b[3]"]})
    assert_agrees(fit, elements("b", range(3)), np.log([10, 2, 0.5]), np.sqrt([0.1, 0.15, 0.3]))


def test_a_group_with_no_events(random):
    treated, time = np.arange(60) < 15, random.exponential(3, 60)
    with pm.Model():
        eta = pm.Flat("a") + pm.Flat("b") * treated
        pm.Potential("y", ~treated * eta - pt.exp(eta) * time)
        fit = fitted({"no_finite_optimum": ["b"]})
    assert_agrees(fit, ["a"], -np.log([time[~treated].mean()]), [45**-0.5])


DECLARATIONS = {"HalfFlat": pm.HalfFlat, "Flat": pm.Flat, "log": lambda name: pt.exp(pm.Flat(name))}


@pytest.mark.parametrize("declare", DECLARATIONS)
@pytest.mark.parametrize("rows", [40, 3000])
def test_tails_no_heavier_than_normal(random, declare, rows):
    X = design(random, rows, 2)
    y = X @ [50, 3] + random.uniform(-4, 4, rows)
    with pm.Model():
        mu, sigma = X @ pm.Flat("b", shape=2), pm.HalfFlat("sigma")
        pm.StudentT("y", mu=mu, sigma=sigma, nu=DECLARATIONS[declare]("nu"), observed=y)
        fit = fitted({"no_finite_optimum": ["nu"]})
    assert_agrees(fit, ["b[0]", "b[1]", "sigma"], *least_squares(X, y))
    assert "Normal" in fit.diagnostics[0].message


@pytest.mark.parametrize("declare", [*DECLARATIONS, "inverse"])
@pytest.mark.parametrize("rows", [60, 3000])
def test_counts_no_more_dispersed_than_poisson(random, declare, rows):
    X = design(random, rows, 2)
    y = random.binomial(12, special.expit(X @ [0, 0.3]))
    with pm.Model():
        alpha = 1 / pm.HalfFlat("alpha") if declare == "inverse" else DECLARATIONS[declare]("alpha")
        pm.NegativeBinomial("y", mu=pt.exp(X @ pm.Flat("b", shape=2)), alpha=alpha, observed=y)
        fit = fitted({"boundary" if declare == "inverse" else "no_finite_optimum": ["alpha"]})
    assert_agrees(fit, ["b[0]", "b[1]"], *limiting(sm.Poisson, y, X))


def test_proportions_no_more_dispersed_than_binomial():
    with pm.Model():
        pm.BetaBinomial("y", n=10, alpha=pm.HalfFlat("a"), beta=pm.HalfFlat("b"), observed=[3, 4, 3, 4, 3, 4, 2, 4])
        fit = fitted({"no_finite_optimum": ["a", "b"]})
    assert fit.llf == approx(stats.binom.logpmf([3, 4, 3, 4, 3, 4, 2, 4], 10, 27 / 80).sum(), abs=1e-5)
    assert "Binomial" in fit.diagnostics[0].message


@pytest.mark.parametrize("prior", [pm.HalfFlat, pm.Flat])
@pytest.mark.parametrize("data", ["constant", "zeros", "line", "single", "saturated"])
def test_an_exact_fit_is_unbounded(random, prior, data):
    X = design(random, *{"line": (12, 2), "single": (1, 1), "saturated": (4, 4)}.get(data, (6, 1)))
    with pm.Model():
        y = X @ (random.normal(size=X.shape[1]) * (data != "zeros"))
        pm.Normal("y", X @ pm.Flat("b", shape=X.shape[1]), prior("sigma"), observed=y)
        fit = fitted({"no_finite_optimum": ["sigma"]})
    assert fit.bse.isna().all()


@pytest.mark.parametrize("family", [pm.Gamma, pm.Weibull, pm.Beta, pm.LogNormal])
def test_constant_data_are_unbounded(family):
    with pm.Model():
        family("y", (pm.Flat if family is pm.LogNormal else pm.HalfFlat)("a"), pm.HalfFlat("b"), observed=[0.3] * 5)
        assert fitted({"no_finite_optimum": None}).bse.isna().all()


def test_one_constant_group_is_unbounded(random):
    group = np.arange(30) % 3
    with pm.Model():
        y = np.where(group == 1, 4.2, random.normal(size=30))
        pm.Normal("y", pm.Flat("mu", shape=3)[group], pt.exp(pm.Flat("log_sigma", shape=3))[group], observed=y)
        assert fitted({"no_finite_optimum": ["log_sigma[1]"]}).bse.isna().all()


def test_a_mixture_prefers_an_ordinary_maximum_to_a_spike(random):
    y = np.concatenate([random.normal(0, 1, 60), random.normal(6, 1, 40)])
    with pm.Model():
        w, mu, sigma = pm.Dirichlet("w", np.ones(2)), pm.Flat("mu", shape=2), pm.HalfFlat("sigma", shape=2)
        pm.NormalMixture("y", w=w, mu=mu, sigma=sigma, observed=y)
        fit = fitted(initvals={"mu": [y[0], 3], "sigma": [1e-4, 3]})
    assert sorted(fit.point["mu"]) == approx([y[:60].mean(), y[60:].mean()], abs=0.15)


def test_a_saturating_curve_on_a_straight_line(random):
    x = np.linspace(1, 10, 30)
    y = 2 * x + 0.05 * x**2 + random.normal(0, 0.2, 30)
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("top") * x / (pm.HalfFlat("half") + x), pm.HalfFlat("sigma"), observed=y)
        fit = fitted({"no_finite_optimum": ["top", "half"]})
    estimates, errors = least_squares(x[:, None], y)
    assert_agrees(fit, ["sigma"], estimates[1:], errors[1:])


def test_separation_with_collinearity_and_a_boundary(random):
    X, dummy = design(random, 150, 2), np.arange(150) < 12
    y, z = dummy | (random.random(150) < special.expit(X @ [0, 1])), random.normal(size=150)
    with pm.Model():
        eta = X @ pm.Flat("b", shape=2) + pm.Flat("d") * dummy + pm.Flat("c1") * z + pm.Flat("c2") * (3 * z)
        pm.Bernoulli("y", logit_p=eta, observed=y)
        pm.Normal("other", pm.HalfFlat("mean"), 1, observed=[-0.9, -0.1])
        fit = fitted({"no_finite_optimum": ["d"], "not_identified": ["c1", "c2"], "boundary": ["mean"]})
    estimates, errors = limiting(sm.Logit, y[~dummy], np.column_stack([X, z])[~dummy])
    assert_agrees(fit, ["b[0]", "b[1]"], estimates[:2], errors[:2])


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_too_few_iterations(random, limit):
    X = design(random, 200, 3)
    with pm.Model():
        binary(X, random.random(200) < special.expit(X @ [1, 2, -1]))
        fit = fitted({"not_converged": elements("b", range(3))}, options={"maxiter": limit})
    assert fit.optimizer.iterations == limit


@pytest.mark.parametrize("limit", [100, 10_000])
def test_a_generous_limit_changes_nothing(limit):
    with pm.Model():
        binary(np.column_stack([np.ones(6), [-3, -2, -1, 1, 2, 3]]), [0, 0, 0, 1, 1, 1])
        assert fitted({"no_finite_optimum": ["b[1]"]}, options={"maxiter": limit}).optimizer.iterations < 100
