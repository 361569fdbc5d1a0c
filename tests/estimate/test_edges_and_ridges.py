"""Maxima on an edge of the parameter space, and likelihoods that are flat along a direction."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from pytest import approx  # noqa: PT013
from scipy import optimize, stats

import mapfit
from mapfit.estimate.solve import solve
from tests.estimate.support import assert_agrees, design, elements, fitted, least_squares

ORDERED = pm.distributions.transforms.ordered


@pytest.mark.parametrize("declare", [pm.Flat, lambda name: pm.Uniform(name, 0, 1)])
@pytest.mark.parametrize("successes", [0, 20])
def test_a_probability_at_either_edge(declare, successes):
    with pm.Model():
        pm.Binomial("y", 20, declare("p"), observed=successes)
        assert fitted({"boundary": ["p"]}).params["p"] == successes / 20


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_an_upper_edge(random, unit):
    x = random.normal(size=50)
    y = (1 + 3 * x + random.normal(size=50)) * unit
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.Uniform("b", -unit, 2 * unit) * x, pm.HalfFlat("sigma"), observed=y)
        fit = fitted({"boundary": ["b"]})
    assert fit.params["b"] == 2 * unit
    assert_agrees(fit, ["a", "sigma"], *least_squares(np.ones((50, 1)), y - 2 * unit * x))


@pytest.mark.parametrize("columns", [6, 60])
def test_nonnegative_least_squares(random, columns):
    X = random.normal(size=(300, columns)) + 0.5
    y = X @ random.normal(size=columns) + random.normal(size=300)
    inside = optimize.nnls(X, y)[0] > 0
    with pm.Model():
        pm.Normal("y", X @ pm.HalfFlat("b", shape=columns), pm.HalfFlat("sigma"), observed=y)
        fit = fitted({"boundary": elements("b", np.flatnonzero(~inside))})
    assert_agrees(fit, [*elements("b", np.flatnonzero(inside)), "sigma"], *least_squares(X[:, inside], y))


def test_an_edge_where_the_slope_is_zero_too():
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("mean"), 1, observed=[-1.0, 1.0])
        assert fitted({"boundary": ["mean"]}).params["mean"] == 0


def test_a_ray_that_overflows_does_not_make_infinity_an_edge(monkeypatch):
    def with_long_rays(*arguments):
        found = solve(*arguments)
        longer = [replace(d, ray_point=found.x + 1e4 * np.eye(3)[2]) for d in found.directions]
        return replace(found, directions=longer)

    monkeypatch.setattr("mapfit.estimate.estimate.solve", with_long_rays)
    y = np.linspace(-1, 1, 40)
    with pm.Model(), pytest.warns(mapfit.FitWarning, match="keeps rising as nu"):  # noqa: PT031
        pm.StudentT("y", mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), nu=pm.HalfFlat("nu"), observed=y)
        fit = mapfit.fit()
    assert np.isfinite(fit.params["nu"])
    assert fit.bse["mu"] == approx(y.std() / np.sqrt(40), rel=1e-4)


def test_a_variance_component_at_zero():
    y, known = np.array([0.1, -0.2, 0.3, 0.0]), np.array([1.0, 2, 1, 0.5])
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pt.sqrt(known**2 + pm.HalfFlat("tau") ** 2), observed=y)
        fit = fitted({"boundary": ["tau"]})
    assert_agrees(fit, ["mu"], [np.average(y, weights=known**-2)], [np.sum(known**-2) ** -0.5])


@pytest.mark.parametrize("scale", ["probability", "logit"])
def test_no_excess_of_zeros(random, scale):
    X = design(random, 200, 2)
    y = np.maximum(random.poisson(np.exp(X @ [0.7, 0.3])), np.arange(200) % 3 > 0)
    with pm.Model():
        psi = pm.Uniform("psi", 0, 1) if scale == "probability" else pt.sigmoid(pm.Flat("psi"))
        pm.ZeroInflatedPoisson("y", psi=psi, mu=pt.exp(X @ pm.Flat("b", shape=2)), observed=y)
        fit = fitted({"boundary" if scale == "probability" else "no_finite_optimum": ["psi"]})
    poisson = sm.Poisson(y, X).fit(disp=0, tol=1e-13)
    assert_agrees(fit, ["b[0]", "b[1]"], poisson.params, poisson.bse)


@pytest.mark.parametrize("counts", [[0, 20, 80], [20, 0, 80], [20, 80, 0], [0, 5, 0, 10, 85, 0]])
def test_a_simplex_with_empty_cells(counts):
    p = np.array(counts) / 100
    with pm.Model():
        pm.Multinomial("y", 100, pm.Dirichlet("p", np.ones(len(p))), observed=counts)
        fit = fitted({"boundary": elements("p", np.flatnonzero(p == 0))})
    assert (fit.point["p"][p == 0] == 0).all()
    assert_agrees(fit, elements("p", np.flatnonzero(p)), p[p > 0], np.sqrt(p * (1 - p) / 100)[p > 0])


def test_ordered_means_that_tie():
    with pm.Model():
        mu = pm.Flat("mu", shape=4, transform=ORDERED, initval=np.arange(4.0))
        pm.Normal("y", mu, 1, observed=[0.0, 3, 2, 6])
        fit = fitted({"boundary": ["mu[1]", "mu[2]"]})
    assert list(fit.params) == approx([0, 2.5, 2.5, 6], abs=1e-7)
    assert list(fit.bse[["mu[0]", "mu[3]"]]) == approx([1, 1])


@pytest.mark.parametrize(
    ("counts", "kind", "named"),
    [
        ([10, 20, 0, 30, 40], "boundary", [1, 2]),
        ([10, 20, 30, 40, 0], "no_finite_optimum", [3]),
        ([0, 10, 20, 30, 40], "no_finite_optimum", [0]),
    ],
)
def test_an_empty_ordered_category(counts, kind, named):
    with pm.Model():
        cuts = pm.Flat("c", shape=4, transform=ORDERED, initval=np.arange(4.0))
        pm.OrderedLogistic("y", eta=0.0, cutpoints=cuts, observed=np.repeat(range(5), counts))
        fit = fitted({kind: elements("c", named)})
    rest = np.setdiff1d(range(4), named)
    p = np.cumsum(counts)[rest] / 100
    assert_agrees(fit, elements("c", rest), np.log(p / (1 - p)), (100 * p * (1 - p)) ** -0.5)


SLOPES = {
    "product": lambda: pm.Flat("b") * pm.Flat("c"),
    "positive product": lambda: pm.HalfFlat("b") * pm.HalfFlat("c"),
    "ratio": lambda: pm.Flat("b") / pm.HalfFlat("c"),
    "sum": lambda: pm.Flat("b") + pm.Flat("c"),
    "positive sum": lambda: pm.HalfFlat("b") + pm.HalfFlat("c"),
    "exponential": lambda: pm.Flat("b") * pt.exp(pm.Flat("c")),
    "bounded": lambda: pm.Flat("b") * pm.Uniform("c", 0, 1),
}


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("slope", SLOPES)
def test_two_parameters_for_one_slope(random, slope, unit):
    X = design(random, 40, 2) + np.array([0, 1])
    y = (X @ [1, 2] + random.normal(size=40)) * unit
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + SLOPES[slope]() * X[:, 1], pm.HalfFlat("sigma"), observed=y)
        fit = fitted({"not_identified": ["b", "c"]})
    estimates, errors = least_squares(X, y)
    assert_agrees(fit, ["a", "sigma"], estimates[::2], errors[::2])


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("prior", [pm.HalfFlat, pm.Flat])
def test_two_variances_for_one(random, prior, unit):
    y = random.normal(3, 2, 50) * unit
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pt.sqrt(prior("s1") ** 2 + prior("s2") ** 2), observed=y)
        fit = fitted({"not_identified": ["s1", "s2"]})
    assert_agrees(fit, ["mu"], [y.mean()], [y.std() / 50**0.5])


@pytest.mark.parametrize("groups", [3, 300])
def test_the_dummy_trap(random, groups):
    group, x = np.arange(4 * groups) % groups, random.normal(size=4 * groups)
    y = group % 3 + x + random.normal(size=len(x))
    with pm.Model():
        mu = pm.Flat("intercept") + pm.Flat("a", shape=groups)[group] + pm.Flat("slope") * x
        pm.Normal("y", mu, pm.HalfFlat("sigma"), observed=y)
        fit = fitted({"not_identified": ["intercept", *elements("a", range(groups))]})
    estimates, errors = least_squares(np.column_stack([np.eye(groups)[group], x]), y)
    assert_agrees(fit, ["slope", "sigma"], estimates[-2:], errors[-2:])


def test_many_levels_with_no_rows(random):
    group, y = 2 * (np.arange(600) % 200), random.normal(size=600)
    with pm.Model():
        pm.Normal("y", pm.Flat("a", shape=400)[group], 1, observed=y)
        fit = fitted({"not_identified": elements("a", range(1, 400, 2))})
    assert_agrees(fit, elements("a", range(0, 400, 2)), y.reshape(3, 200).mean(axis=0), np.full(200, 3**-0.5))


def test_a_softmax_with_no_reference_category(random):
    with pm.Model():
        pm.Categorical("y", logit_p=pm.Flat("a", shape=3), observed=random.integers(0, 3, 50))
        fitted({"not_identified": elements("a", range(3))})


def test_the_scale_of_a_probit(random):
    X = design(random, 200, 2)
    y = X @ [0.5, 1] + random.normal(size=200) > 0
    with pm.Model():
        pm.Bernoulli("y", p=pm.math.invprobit(X @ pm.Flat("b", shape=2) / pm.HalfFlat("s")), observed=y)
        fit = fitted({"not_identified": ["b[0]", "b[1]", "s"]})
    assert fit.llf == approx(sm.Probit(y, X).fit(disp=0).llf)


def test_an_edge_at_which_another_parameter_drops_out(random):
    x = np.linspace(0, 5, 40)
    y = -0.5 - np.abs(random.normal(size=40))
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("height") * pt.exp(-pm.Uniform("rate", 0, 1) * x), pm.HalfFlat("sigma"), observed=y)
        fit = fitted({"boundary": ["height"], "not_identified": ["rate"]})
    assert_agrees(fit, ["sigma"], [np.mean(y**2) ** 0.5], [np.mean(y**2 / 80) ** 0.5])


def test_weights_that_vanish_together_keep_their_ratio():
    with pm.Model():
        weights = pm.Exponential("weights", 1, shape=2)
        pm.Binomial("y", 30, (weights[0] + 1e-30) / (weights.sum() + 2e-30), observed=25)
        fit = fitted({"boundary": None})
    assert fit.params.iloc[0] / fit.params.sum() == approx(25 / 30, rel=1e-4)
    assert fit.llf == approx(stats.binom.logpmf(25, 30, 25 / 30))
