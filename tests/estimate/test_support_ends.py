"""A support that ends at a parameter makes a fit irregular by how its density vanishes, however it is written."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit
from tests.estimate.support import fitted

UNITS = [(1.0, 0.0), (1e-6, 0.0), (1e5, 1e9)]


def gev_logp(y, mu, sigma, xi):
    t = 1 + xi * (y - mu) / sigma
    return -pt.log(sigma) - (1 + 1 / xi) * pt.log(t) - t ** (-1 / xi)


def guarded_gev_logp(y, mu, sigma, xi):
    return pt.switch(1 + xi * (y - mu) / sigma > 0, gev_logp(y, mu, sigma, xi), -np.inf)


def gev_by_sums(y, mu, sigma, xi):
    t = 1 + xi * (y - mu) / sigma
    return -len(y) * pt.log(sigma) - (1 + 1 / xi) * pt.log(t).sum() - (t ** (-1 / xi)).sum()


GEV_FORMS = {
    "class": lambda y, *parameters: mapfit.GEV("y", *parameters, observed=y),
    "custom": lambda y, *parameters: pm.CustomDist("y", *parameters, logp=guarded_gev_logp, observed=y),
    "potential": lambda y, *parameters: pm.Potential("y", gev_logp(y, *parameters)),
    "sum": lambda y, *parameters: pm.Potential("y", guarded_gev_logp(y, *parameters).sum()),
    "sums": lambda y, *parameters: pm.Potential("y", gev_by_sums(y, *parameters)),
}


@pytest.mark.parametrize("form", GEV_FORMS)
@pytest.mark.parametrize(("scale", "origin"), UNITS)
@pytest.mark.parametrize("xi", [-0.7, -0.3])
def test_a_gev_is_irregular_below_minus_a_half(form, scale, origin, xi):
    y = origin + scale * stats.genextreme(-xi).rvs(200, random_state=1)
    with pm.Model():
        mu, sigma = pm.Flat("mu", initval=origin), pm.HalfFlat("sigma", initval=scale)
        GEV_FORMS[form](y, mu, sigma, pm.Flat("xi", initval=-0.1))
        fit = fitted({"non_regular": ["mu", "sigma", "xi"]} if xi < -0.5 else None)
    assert fit.params["xi"] == pytest.approx(xi, abs=0.1)
    if xi < -0.5:
        assert f"power {-1 / fit.params['xi'] - 1:.2g} " in fit.diagnostics[0].message


@pytest.mark.parametrize(("scale", "origin"), UNITS)
@pytest.mark.parametrize("shape", [1.5, 3.0])
@pytest.mark.parametrize("family", ["weibull", "gamma"])
def test_a_threshold_is_irregular_below_a_shape_of_two(family, shape, scale, origin):
    y = origin + scale * (stats.weibull_min if family == "weibull" else stats.gamma)(shape).rvs(300, random_state=2)
    with pm.Model():
        start = pm.Flat("start", initval=origin - scale / 10)
        k, size = pm.HalfFlat("k", initval=2), pm.HalfFlat("size", initval=scale)
        excess = pm.Weibull.dist(k, size) if family == "weibull" else pm.Gamma.dist(k, 1 / size)
        pm.Potential("y", pm.logp(excess, y - start))
        fitted({"non_regular": ["start", "k", "size"]} if shape < 2 else None)
        fitted(fixed={"start": origin})


@pytest.mark.parametrize("rows", [200, 5000])
def test_a_generalised_pareto_by_hand(rows):
    y = stats.genpareto(-0.7).rvs(rows, random_state=1)
    with pm.Model():
        sigma, xi = pm.HalfFlat("sigma"), pm.Flat("xi", initval=0.1)
        pm.Potential("y", -pt.log(sigma) - (1 + 1 / xi) * pt.log1p(xi * y / sigma))
        pm.Normal("other", pm.Flat("m"), 1, observed=[1.0, 2.0])
        fit = fitted({"non_regular": ["sigma", "xi"]})
    assert fit.bse["m"] == pytest.approx(2**-0.5)


def test_a_semicircle_has_two_steep_ends():
    y = stats.semicircular(3, 2).rvs(200, random_state=1)
    with pm.Model():
        centre, radius = pm.Flat("centre", initval=3), pm.HalfFlat("radius", initval=3)
        pm.Potential("y", pt.log(pt.sqrt(radius**2 - (y - centre) ** 2) / radius**2))
        fitted({"non_regular": ["centre", "radius"]})


def test_a_shifted_log_normal_vanishes_faster_than_any_power():
    y = 5 + stats.lognorm(1.0).rvs(300, random_state=1)
    with pm.Model():
        excess = pm.LogNormal.dist(pm.Flat("mu"), pm.HalfFlat("sigma"))
        pm.Potential("y", pm.logp(excess, y - pm.Flat("start", initval=4.5)))
        fitted()


@pytest.mark.parametrize("form", ["observed", "potential", "counts", "tempered"])
def test_the_zero_of_a_rate_is_no_end_of_the_support(form):
    random = np.random.default_rng(0)
    x = random.uniform(0, 1, 300)
    with pm.Model():
        rate = pm.Flat("a", initval=1) + pm.Flat("b") * x
        y = random.gamma(0.5, 1 / (1 + 2 * x))
        if form == "observed":
            pm.Gamma("y", 0.5, rate, observed=y)
        elif form == "potential":
            pm.Potential("y", 0.5 * pt.log(rate) - rate * y)
        else:
            weight = 1.0 if form == "counts" else 0.5
            pm.Potential("y", weight * (random.poisson(1 + 2 * x) * pt.log(rate) - rate))
        fitted()


def test_a_density_that_is_multiplied_out_before_its_logarithm():
    y = 3 + np.random.default_rng(0).weibull(1.5, 150)
    with pm.Model():
        k, size = pm.HalfFlat("k"), pm.HalfFlat("size")
        z = (y - pm.Flat("start", initval=2)) / size
        pm.Potential("y", pt.log(k / size * z ** (k - 1) * pt.exp(-(z**k))))
        fitted({"non_regular": ["start", "k", "size"]})


@pytest.mark.parametrize(("xi", "rows"), [(0.2, 200), (2.0, 12)])
def test_a_heavy_tail_has_its_zero_outside_the_support(xi, rows):
    y = 30 + stats.genpareto(xi).rvs(rows, random_state=1)
    with pm.Model():
        mapfit.GenPareto("y", 30, pm.HalfFlat("sigma"), pm.Flat("xi"), observed=y)
        assert fitted().params["xi"] > 0


def test_an_end_beyond_a_truncation_is_not_reached():
    y = stats.genpareto(-0.7).ppf(np.linspace(0, 0.8, 500))
    with pm.Model():
        excess = mapfit.GenPareto.dist(0, pm.HalfFlat("sigma"), pm.Flat("xi", initval=-0.1))
        pm.Truncated("y", excess, upper=y.max(), observed=y)
        assert fitted().params["xi"] < -0.5
