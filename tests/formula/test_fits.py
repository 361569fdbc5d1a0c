"""Formulas, extremes and survival against answers that were computed without mapfit or PyMC."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import mapfit
from mapfit import GEV, GenPareto, Survival, regression
from tests.reference import assert_matches, load

COUNTS = "female + married + kid5 + phd + ment"
FORMULAS = {
    "ucla_logit_rank": ("admit ~ gre + gpa + C(rank)", "bernoulli", {}),
    "longley_linear": ("totemp ~ .", "normal", {}),
    "swisslabor_probit": ("participation ~ .", "bernoulli", {"link": "probit"}),
    "ships_poisson_offset": ("incidents ~ .", "poisson", {"exposure": "service"}),
    "quine_negbin": ("days ~ .", "negativebinomial", {}),
    "biochemists_zip": (f"art ~ {COUNTS}", "zeroinflatedpoisson", {"psi": COUNTS}),
    "biochemists_zinb": (f"art ~ {COUNTS}", "zeroinflatednegativebinomial", {"psi": COUNTS}),
    "lung_weibull_aft": ("time ~ age + female", "weibull", {"event": "event"}),
    "lung_lognormal_aft": ("time ~ age + female", "lognormal", {"event": "event"}),
    "bcdeter_weibull_interval": ("lower ~ chemo", "weibull", {"upper": "upper"}),
    "portpirie_gev": ("sea_level ~ 1", "gev", {}),
    "affairs_tobit": ("affairs ~ .", "normal", {"censored": (0, None)}),
    "wine_ordered_logit": ("rating ~ warm + contact", "ordered", {}),
    "capm_student_t": ("rfood ~ rmrf", "studentt", {}),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(name):
    case, data = load(name)
    formula, family, arguments = FORMULAS[name]
    fit = mapfit.fit(regression(formula, data, family, **arguments))
    table = fit.to_frame()
    # The references model the chance of a structural zero, and list the cutpoints first.
    table.loc[table.index.str.startswith("beta_psi"), "estimate"] *= -1
    table = table.sort_index(key=lambda labels: ~labels.str.startswith("cutpoints"), kind="stable")
    assert_matches(case, table.estimate, table.std_error, fit.llf)
    assert fit.nobs == case["nobs"]


def maxima(y):
    with pm.Model() as model:
        GEV("y", mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma"), xi=pm.Flat("xi"), observed=y)
    return model


def exceedances(y, threshold):
    with pm.Model() as model:
        GenPareto("y", mu=threshold, sigma=pm.HalfFlat("sigma"), xi=pm.Flat("xi"), observed=y)
    return model


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-6, 0), (1e6, 0), (1, -1e4), (1e3, 1e6)])
def test_extremes_in_any_units(unit, origin):
    case, data = load("portpirie_gev")
    fit, units = mapfit.fit(maxima(origin + unit * data.sea_level)), np.array([unit, unit, 1])
    assert_matches(case, (fit.params - [origin, 0, 0]) / units, fit.bse / units, fit.llf + fit.nobs * np.log(unit))

    case, data = load("rain_gpd")
    fit, units = mapfit.fit(exceedances(origin + unit * data.rain, origin + unit * 30.0)), np.array([unit, 1])
    assert_matches(case, fit.params / units, fit.bse / units, fit.llf + fit.nobs * np.log(unit))


def weibull(time, event):
    with pm.Model() as model:
        lam, rho = pm.HalfFlat("lam"), pm.HalfFlat("rho")
        Survival("time", cumulative_hazard=lambda t: (t / lam) ** rho, event=event, observed=time)
    return model


def accelerated(predictors, **times):
    with pm.Model() as model:
        matrix = np.column_stack([np.ones(len(predictors)), predictors])
        scale, rho = pt.exp(matrix @ pm.Flat("beta", shape=matrix.shape[1])), pm.HalfFlat("rho")
        Survival("time", lambda t: (t / scale) ** rho, **times)
    return model


@pytest.mark.parametrize("unit", [1, 1e-6, 1e6])
def test_survival_in_any_units(unit):
    case, data = load("lung_weibull")
    fit, units = mapfit.fit(weibull(unit * data.time, data.event)), np.array([unit, 1])
    assert_matches(case, fit.params / units, fit.bse / units, fit.llf + data.event.sum() * np.log(unit))


def test_survival_with_covariates():
    case, data = load("lung_weibull_aft")
    fit = mapfit.fit(accelerated(data[["age", "female"]], observed=data.time, event=data.event))
    assert_matches(case, fit.params, fit.bse, fit.llf)


def test_survival_with_intervals():
    case, data = load("bcdeter_weibull_interval")
    fit = mapfit.fit(accelerated(data.chemo, observed=data.lower, upper=data.upper))
    assert_matches(case, fit.params, fit.bse, fit.llf)


def test_a_lognormal_from_its_cumulative_hazard():
    case, data = load("lung_lognormal_aft")
    with pm.Model() as model:
        mu = np.column_stack([np.ones(len(data)), data.age, data.female]) @ pm.Flat("beta", shape=3)
        normal = pm.Normal.dist(mu, pm.HalfFlat("sigma"))
        Survival("time", lambda t: -pm.logccdf(normal, pt.log(t)), event=data.event, observed=data.time)
    fit = mapfit.fit(model)
    assert_matches(case, fit.params, fit.bse, fit.llf)


def test_delayed_entry():
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        Survival("time", lambda t: rate * t, entry=[0, 0, 1, 4], observed=[2, 3, 5, 10])
    fit = mapfit.fit(model)
    np.testing.assert_allclose([fit.params["rate"], fit.bse["rate"]], [4 / 15, 2 / 15])


def test_incomplete_rows_are_left_out():
    case, data = load("lung_weibull")
    fit = mapfit.fit(weibull(np.append([np.nan, 5], data.time), np.append([1, np.nan], data.event)))
    assert_matches(case, fit.params, fit.bse, fit.llf)
    assert fit.nobs == case["nobs"]
