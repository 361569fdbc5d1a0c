"""The reference cases, as first declared and then in other ways that a user might write."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit
from tests import reference, reference_models
from tests.estimate.support import assert_agrees, fitted


def answers(case):
    errors = case.get("se_penalized", case["se"])
    return np.array(list(case["params"].values())), np.array([errors[name] for name in case["params"]])


@pytest.mark.parametrize("scales", ["HalfFlat", "Flat", "log"])
@pytest.mark.parametrize("name", reference_models.MODELS)
def test_reference_case(name, scales):
    declare = {"HalfFlat": pm.HalfFlat, "Flat": pm.Flat, "log": lambda n, **k: pt.exp(pm.Flat(f"log_{n}", **k))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pm, "HalfFlat", declare[scales])
        case, _, model, keywords = reference_models.build(name)
    fit, (estimates, errors) = fitted(model=model, **keywords), answers(case)
    logged = fit.params.index.str.startswith("log_")
    estimates, errors = np.where(logged, np.log(np.abs(estimates)), estimates), errors / np.where(logged, estimates, 1)
    assert_agrees(fit, None, estimates, errors, case["rtol"])
    assert fit.llf == pytest.approx(case["loglik"], rel=case["rtol"])


@pytest.mark.parametrize("form", ["vector", "scalars"])
def test_cut_points_that_are_not_declared_ordered(form):
    case, d = reference.load("wine_ordered_logit")
    with pm.Model():
        cuts = pm.Flat("c", shape=4) if form == "vector" else pt.stack([pm.Flat(f"c{k}") for k in range(4)])
        eta = pm.Flat("warm") * d.warm.to_numpy() + pm.Flat("contact") * d.contact.to_numpy()
        pm.OrderedLogistic("rating", eta=eta, cutpoints=cuts, observed=d.rating - 1)
        assert_agrees(fitted(), None, *answers(case))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("form", ["Dirichlet", "Flat", "scalars", "started"])
def test_the_mixture(form, unit):
    case, d = reference.load("faithful_normal_mixture")
    with pm.Model():
        w = pm.Dirichlet("w", np.ones(2)) if form == "Dirichlet" else pt.stack([p := pm.Flat("w"), 1 - p])
        if form == "scalars":
            mu, sigma = (pt.stack([pm.Flat(f"{name}[{k}]") for k in range(2)]) for name in ("mu", "sigma"))
        else:
            mu, sigma = pm.Flat("mu", shape=2), pm.HalfFlat("sigma", shape=2)
        pm.NormalMixture("y", w=w, mu=mu, sigma=sigma, observed=d.waiting * unit)
        fit = fitted(initvals={"mu": [50 * unit, 90 * unit]} if form == "started" else None)
    order = np.argsort(fit.params[["mu[0]", "mu[1]"]].to_numpy())
    assert form != "started" or list(order) == [0, 1]
    assert_agrees(fit, [f"{n}[{k}]" for n in ("mu", "sigma") for k in order], *(a[1:] * unit for a in answers(case)))


def gev(y, mu, sigma, xi):
    t = 1 + xi * (y - mu) / sigma
    return t, -pt.log(sigma) - (1 + 1 / xi) * pt.log(t) - t ** (-1 / xi)


def gpd(y, sigma, xi):
    t = 1 + xi * y / sigma
    return t, -pt.log(sigma) - (1 + 1 / xi) * pt.log(t)


@pytest.mark.parametrize("unit", [1e-6, 1e-2, 1, 1e3, 1e6])
@pytest.mark.parametrize("form", ["switch", "bare", "Potential", "library"])
@pytest.mark.parametrize("name", ["portpirie_gev", "rain_gpd"])
def test_extremes_in_any_unit(name, form, unit):
    case, d = reference.load(name)
    density, y = (gev, d.sea_level.to_numpy() * unit) if "gev" in name else (gpd, (d.rain.to_numpy() - 30) * unit)

    def logp(*arguments):
        t, inside = density(*arguments)
        return pt.switch(t > 0, inside, -np.inf) if form == "switch" else inside

    with pm.Model():
        v = {n: pm.Flat(n) for n in (["mu"] * (density is gev) + ["sigma", "xi"])}
        if form == "Potential":
            pm.Potential("y", logp(y, *v.values()))
        elif form == "library":
            (mapfit.GEV if density is gev else mapfit.GenPareto)("y", **({"mu": 0} | v), observed=y)
        else:
            pm.CustomDist("y", *v.values(), logp=logp, observed=y)
        assert_agrees(fitted(), None, *(a * np.append([unit] * (len(v) - 1), 1) for a in answers(case)))


@pytest.mark.parametrize("xi", [-0.3, 0.0, 0.4, 0.9])
@pytest.mark.parametrize(("mu", "sigma"), [(0, 1), (-1e4, 30), (3e-5, 1e-6)])
def test_a_trend_in_extremes(random, mu, sigma, xi):
    year = np.arange(1900.0, 2020)
    y = mu + sigma * (0.01 * (year - 1900) + (errors := stats.genextreme.rvs(-xi, size=120, random_state=random)))
    with pm.Model():
        mapfit.GEV("y", mu=pm.Flat("a") + pm.Flat("b") * year, sigma=pm.HalfFlat("s"), xi=pm.Flat("xi"), observed=y)
        fit = fitted()
    assert 0 < fit.llf - stats.genextreme.logpdf(errors * sigma, -xi, 0, sigma).sum() < 12
