"""Simplifying changes neither a function nor where it has a value."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit
from mapfit.hessian.density import density_of
from mapfit.model.problem import problem_of

X = np.array([0.5, 1.0, 2.0])
FORMS = {
    "squared root": lambda v: pt.sqrt(v) ** 2,
    "product of roots": lambda v: pt.sqrt(v) * pt.sqrt(v) + 1,
    "exponential of a logarithm": lambda v: pt.exp(pt.log(v)),
    "logarithms that cancel": lambda v: pt.log(v) + v - pt.log(v),
    "sum that cancels": lambda v: pt.stack([pt.log(v), v, -pt.log(v)]).sum(axis=0),
    "complement of a logarithm": lambda v: pt.log1mexp(pt.log(v)),
    "complement twice": lambda v: pt.log1mexp(pt.log1mexp(v)),
    "logarithm of an even power": lambda v: pt.log(v ** np.array([2, 4, 0])),
    "maximum": lambda v: pt.maximum(0.1, pt.arcsin(v)),
    "minimum": lambda v: pt.minimum(pt.arcsin(v / 9), pt.arccosh(v)),
    "root is a number": lambda v: pt.switch(pt.isnan(pt.sqrt(v)), 7.0, v),
    "root is not negative": lambda v: pt.switch(pt.sqrt(v) >= 0, v, 7.0),
    "branch not taken": lambda v: pt.switch(v > 0, pt.sqrt(v) ** 2, 7.0),
    "elementary incomplete beta": lambda v: pt.betainc(2.0, 1.0, v),
    "increment that cancels": lambda v: pt.sqrt(v)[:].inc(v - pt.sqrt(v)),
    "last pivot": lambda v: pt.linalg.cholesky(pt.stacklists([[v[2], 1.0], [1.0, 9.0]]))[1, 1] + v,
    "infinite factor": lambda v: pt.arctan(np.inf * (v - 1)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_form_has_pytensors_value_or_none(name):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("b"), observed=X)
    problem = problem_of(model)
    function = density_of(problem).function(problem.graph(FORMS[name](model["b"] * X)))
    b = pt.dscalar()
    exact = pytensor.function([b], FORMS[name](b * X), mode=pytensor.Mode("py", None))
    with np.errstate(all="ignore"):
        for value in (-1.3, -0.2, 0.3, 0.7, 3.0):
            np.testing.assert_allclose(function.values(np.array([value])), exact(value), 1e-12, err_msg=str(value))


def test_a_squared_root_keeps_its_bound():
    se = np.linspace(1, 2, 30)
    y = 0.8 * se * np.random.default_rng(1).normal(size=30)
    with pm.Model() as model:
        tau = pt.sqrt(pm.Flat("v"))
        pm.Normal("y", pm.Flat("mu"), pt.sqrt(tau**2 + se**2), observed=y)
    with pytest.warns(mapfit.FitWarning):
        fit = mapfit.fit(model)
    np.testing.assert_allclose(fit.params, [0, np.average(y, weights=se**-2)], atol=1e-7)
    assert [finding.kind for finding in fit.diagnostics] == ["boundary"]


def test_scalars_that_are_taken_out_of_a_product_keep_their_domain():
    with pm.Model() as model:
        root, z = pt.sqrt(pm.Flat("v")), pm.Flat("z", shape=2)
        pm.Normal("y", np.vander(X, 2) @ (root * (root * z)), observed=X)
    assert density_of(problem_of(model)).bounds.lower[0] == 0


def test_a_row_of_weight_zero_sets_no_bound_through_a_long_sum():
    times = np.arange(300).reshape(3, 100) / 10
    y = np.log(np.abs(25.05 - times)).sum(axis=1)
    with pm.Model():
        pm.Normal("y", pt.log(pm.Flat("end", initval=40.0) - times).sum(axis=1), 0.1, observed=y)
        assert mapfit.fit(weights=[1, 1, 0]).params["end"] == pytest.approx(25.05)


def test_an_even_power_may_have_a_negative_base():
    t, k = np.linspace(-3, 1, 40), np.tile([2, 4], 20)
    y = np.random.default_rng(0).poisson(t**k)
    with pm.Model():
        pm.Poisson("y", (pm.Flat("a") + pm.Flat("b", initval=0.5) * t) ** k, observed=y)
        fit = mapfit.fit()
    truth = stats.poisson.logpmf(y, t**k).sum()
    assert fit.loglike([0, 1]) == pytest.approx(truth)
    assert fit.llf >= truth


@pytest.mark.parametrize("is_zero", [lambda xi: pt.eq(xi, 0), lambda xi: xi <= 0, lambda xi: ~(xi > 0)])
@pytest.mark.parametrize("seed", [0, 3])
def test_a_positive_parameter_may_be_asked_whether_it_is_zero(is_zero, seed):
    y = np.random.default_rng(seed).exponential(size=60)
    with pm.Model() as model:
        xi, scale = pm.HalfFlat("xi"), pm.HalfFlat("scale")
        tail = pt.switch(is_zero(xi), y / scale, (1 + 1 / xi) * pt.log1p(xi * y / scale))
        pm.Potential("y", -pt.log(scale) - tail)
    exponential = stats.expon(scale=y.mean()).logpdf(y).sum()
    null = mapfit.fit(model, fixed={"xi": 0})
    assert (null.params["scale"], null.llf) == pytest.approx((y.mean(), exponential))
    with warnings.catch_warnings(action="ignore", category=mapfit.FitWarning):
        fit = mapfit.fit(model)
    assert [finding.kind for finding in fit.diagnostics] == ([] if y.std() > y.mean() else ["boundary"])
    assert fit.loglike([0, y.mean()]) == pytest.approx(exponential)
    assert fit.lr_test({"xi": 0})["statistic"] == pytest.approx(2 * (fit.llf - exponential), abs=1e-7)


def test_some_element_equals_the_maximum():
    x = np.random.default_rng(0).normal(size=70)
    with pm.Model() as model:
        t = pm.Flat("t", shape=2)
        eta = t[0] + t[1] * x
        pm.Normal("y", eta, observed=x)
    problem = problem_of(model)
    is_top = density_of(problem).function(problem.graph(pt.switch(eta - eta.max() >= 0, 1.0, 0.0)))
    for theta in np.random.default_rng(1).normal(size=(20, 2)):
        assert is_top.values(theta).sum() == 1
