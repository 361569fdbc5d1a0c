"""Small inputs of the kinds that go wrong in other fitters."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytest import approx  # noqa: PT013

import mapfit

X5, Y5 = np.arange(-2.0, 3), np.array([36.5, 37.5, 40.5, 41.5, 44])
TIMES, LIMITS = np.array([20.0, 35, 50, 65, 80, 80]), 80.0


def doubtful(kind, **keywords):
    """Fit the enclosing model, which must have exactly one finding, of this kind."""
    with pytest.warns(mapfit.FitWarning) as caught:
        fit = mapfit.fit(**keywords)
    assert [finding.kind for finding in fit.diagnostics] == [kind]
    assert [str(warning.message) for warning in caught] == [fit.diagnostics[0].message]
    assert fit.converged == (kind not in ("not_converged", "no_finite_optimum"))
    return fit, fit.diagnostics[0]


def assert_row(fit, label, estimate, error, rel=1e-4):
    assert (fit.params[label], fit.bse[label]) == approx((estimate, error), rel=rel)


def test_errors_are_on_the_declared_scale():
    with pm.Model():
        pm.Binomial("y", 20, pm.Uniform("p", 0, 1), observed=14)
        assert_row(mapfit.fit(), "p", 0.7, 0.10247)


def test_a_uniform_prior_gives_the_mle_with_no_jacobian():
    with pm.Model():
        pm.Normal("y", pm.Uniform("mean", 1, 8), 1, observed=[1.5, 2.5])
        fit = mapfit.fit()
    assert_row(fit, "mean", 2.0, 0.70711)
    assert fit.llf == approx(-2.0879, abs=1e-4)
    assert "MAP" not in str(fit)


def test_an_informative_prior_gives_a_map_that_says_so():
    with pm.Model():
        pm.Normal("y", pm.Normal("mean", 0, 1), 1, observed=[1.5, 2.5])
        fit, without = mapfit.fit(), mapfit.fit(priors=False)
    assert_row(fit, "mean", 4 / 3, 0.57735)
    assert "MAP" in str(fit)
    assert np.isnan(fit.pvalues["mean"])
    assert_row(without, "mean", 2.0, 0.70711)
    assert "MAP" not in str(without)


@pytest.mark.parametrize("scale_prior", [pm.Flat, pm.HalfFlat])
@pytest.mark.parametrize("order", list(itertools.permutations(["intercept", "slope", "sigma"])))
def test_labels_follow_declaration_order(order, scale_prior):
    with pm.Model():
        v = {name: (scale_prior if name == "sigma" else pm.Flat)(name) for name in order}
        pm.Normal("y", v["intercept"] + v["slope"] * X5, v["sigma"], observed=Y5)
        fit = mapfit.fit()
    assert tuple(fit.params.index) == tuple(fit.information.columns) == order
    assert_row(fit, "intercept", 40, 0.18974)
    assert_row(fit, "slope", 1.9, 0.13416)
    assert_row(fit, "sigma", 0.42426, 0.13416)
    assert tuple(fit.to_frame().loc["slope", ["lower", "upper"]]) == approx((1.6370, 2.1630), abs=1e-4)


def test_a_simplex_has_an_error_for_each_element():
    with pm.Model():
        pm.Multinomial("y", 100, pm.Dirichlet("p", np.ones(3)), observed=[10, 20, 70])
        fit = mapfit.fit()
    assert list(fit.bse) == approx([0.03, 0.04, 0.045826], rel=1e-5)
    assert fit.n_params == 2
    assert "MAP" not in str(fit)


def test_information_criteria():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=[2, 4, 4, 5, 7, 8])
        fit = mapfit.fit()
    assert (fit.llf, fit.aic, fit.bic) == approx((-12.6725, 29.3450, 28.9285), abs=1e-4)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_a_missing_response_is_left_out_and_counted():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=np.array([1, 2, np.nan, 4, 6, 7]))
        fit = mapfit.fit()
    assert dict(fit.params) == approx({"mu": 4, "sigma": np.std([1, 2, 4, 6, 7])})
    assert fit.nobs == 5
    assert "1 left out" in str(fit)


def test_two_potentials_share_their_rows():
    with pm.Model():
        rate = pm.HalfFlat("rate")
        pm.Potential("hazard", np.array([1, 1, 1, 0]) * pt.log(rate))
        pm.Potential("survival", -rate * np.array([2, 3, 5, 10]))
        fit = mapfit.fit()
    assert fit.nobs == 4
    assert fit.params["rate"] == approx(0.15)


@pytest.mark.parametrize("unit", [1, 1e6, 1e-6])
@pytest.mark.parametrize(
    ("family", "power", "expected"),
    [(pm.Weibull, 1, (1.8548, 0.8114, 73.18, 19.96)), (pm.Gamma, -1, (2.7934, 1.9067, 0.041905, 0.03463))],
)
def test_censored_times_in_any_unit(family, power, expected, unit):
    with pm.Model():
        dist = family.dist(pm.HalfFlat("shape"), pm.HalfFlat("other"))
        pm.Censored("t", dist, lower=None, upper=LIMITS * unit, observed=TIMES * unit)
        fit = mapfit.fit()
    assert_row(fit, "shape", *expected[:2])
    assert_row(fit, "other", *np.multiply(expected[2:], float(unit) ** power), rel=3e-4)
    assert ("differenced" in str(fit)) == (family is pm.Gamma)


def test_a_start_on_a_saddle():
    with pm.Model():
        pm.NormalMixture("y", w=[0.5, 0.5], mu=pm.Flat("mu", shape=2), sigma=1, observed=[-3.2, -2.8, 2.9, 3.1])
        fit = mapfit.fit()
    assert sorted(fit.params) == approx([-3, 3], abs=1e-4)
    assert list(fit.bse) == approx([0.7071] * 2, abs=1e-4)


def test_a_local_maximum_is_left_for_the_best_and_reported():
    with pm.Model():
        pm.Cauchy("y", pm.Flat("location"), 1, observed=[-2.6, -2.4, 1.5, 2.5, 3.5])
        fit, finding = doubtful("multimodal", initvals={"location": -2.5})
    assert fit.params["location"] == approx(2.0498, abs=1e-4)
    assert "-2.13" in finding.message
    assert np.isfinite(fit.bse["location"])


def test_delayed_entry_at_exactly_zero():
    with pm.Model():
        dist = pm.Exponential.dist(pm.HalfFlat("rate"))
        pm.Truncated("t", dist, lower=np.array([0.0, 0, 1, 4]), observed=[2.0, 3, 5, 10])
        assert_row(mapfit.fit(), "rate", 0.26667, 0.13333)


def test_complete_separation():
    with pm.Model():
        eta = pm.Flat("intercept") + pm.Flat("slope") * np.array([-3, -2, -1, 1, 2, 3])
        pm.Bernoulli("y", logit_p=eta, observed=[0, 0, 0, 1, 1, 1])
        fit, finding = doubtful("no_finite_optimum")
    assert finding.parameters == ("slope",)
    assert "separation" in finding.message
    assert fit.bse.isna().all()


def test_separation_in_one_group_spares_the_other():
    with pm.Model():
        eta = pm.Flat("intercept") + pm.Flat("B") * np.repeat([0, 1], [8, 6])
        pm.Bernoulli("y", logit_p=eta, observed=np.repeat([1, 0, 1], [3, 5, 6]))
        fit, finding = doubtful("no_finite_optimum")
    assert finding.parameters == ("B",)
    assert_row(fit, "intercept", -0.5108, 0.7303)


@pytest.mark.parametrize("prior", [pm.HalfFlat, pm.Flat])
def test_a_dispersion_that_runs_off(prior):
    with pm.Model():
        pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=prior("alpha"), observed=[2, 3, 3, 4, 3, 2, 4, 3])
        fit, finding = doubtful("no_finite_optimum")
    assert finding.parameters == ("alpha",)
    assert "Poisson" in finding.message
    assert_row(fit, "mu", 3, 0.6124)
    assert fit.llf == approx(-12.5427, abs=1e-4)


def test_a_maximum_on_the_boundary():
    with pm.Model():
        pm.Normal("y", pm.HalfFlat("mean"), 1, observed=[-0.9, -0.1, 0.2, -0.4])
        fit, finding = doubtful("boundary")
    assert finding.parameters == ("mean",)
    assert fit.params["mean"] == 0
    assert np.isnan(fit.bse["mean"])


def test_collinear_predictors():
    x1 = np.repeat([0, 1], 8)
    with pm.Model():
        eta = pm.Flat("intercept") + pm.Flat("b1") * x1 + pm.Flat("b2") * (2 * x1)
        pm.Bernoulli("y", logit_p=eta, observed=np.repeat([1, 0, 1, 0], [3, 5, 6, 2]))
        fit, finding = doubtful("not_identified")
    assert finding.parameters == ("b1", "b2")
    assert_row(fit, "intercept", -0.5108, 0.7303)


def test_an_unused_parameter():
    with pm.Model():
        pm.Flat("unused")
        pm.Normal("y", pm.Flat("mu"), 1, observed=[1.5, 2.5])
        fit, finding = doubtful("not_identified")
    assert finding.parameters == ("unused",)
    assert_row(fit, "mu", 2.0, 0.70711)


@pytest.mark.parametrize("prior", [pm.HalfFlat, pm.Flat])
def test_the_end_of_a_uniform(prior):
    with pm.Model():
        pm.Uniform("y", 0, prior("theta"), observed=[0.8, 2.5, 3.1])
        fit, finding = doubtful("non_regular")
    assert fit.params["theta"] == approx(3.1)
    assert finding.parameters == ("theta",)
    assert np.isnan(fit.bse["theta"])


def test_three_parameter_weibull():
    y = np.repeat([1.0, 2, 3, 4, 6], [5, 6, 4, 2, 1])
    with pm.Model():
        dist = pm.Weibull.dist(pm.HalfFlat("shape"), pm.HalfFlat("scale"))
        pm.Potential("y", pm.logp(dist, y - pm.Flat("location")))
        fit, finding = doubtful("no_finite_optimum")
    assert "location" in finding.parameters
    assert fit.bse.isna().all()


def test_a_joint_mode_of_effects_collapses():
    with pm.Model():
        effects = pm.Normal("u", pm.Flat("mu"), pm.HalfFlat("tau"), shape=4)
        pm.Normal("y", effects, 1, observed=[-1.2, 0.3, 0.8, 2.1])
        with pytest.warns(mapfit.FitWarning, match="tau"):
            mapfit.find_MAP()
