"""Verdicts do not depend on the size, units or origin of the data, or on which parameters are fixed."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from scipy import special, stats

import mapfit
from mapfit.distributions.hurdle import HurdleNegativeBinomial
from tests.estimate.support import assert_agrees, elements, fitted


@pytest.mark.parametrize("mean", [1e6, 1e8, 1e10, 1e12])
@pytest.mark.parametrize("link", ["log", "identity"])
def test_huge_counts_have_a_smooth_maximum(mean, link):
    for seed in range(6):
        y = np.random.default_rng(seed).poisson(mean, 3).astype(float)
        with pm.Model():
            pm.Poisson("y", pt.exp(pm.Flat("a")) if link == "log" else pm.HalfFlat("a"), observed=pm.Data("counts", y))
            fit = fitted()
        exact = y.sum() ** -0.5 if link == "log" else np.sqrt(y.mean() / 3)
        assert fit.bse["a"] == pytest.approx(exact, rel=1e-5)


def test_a_start_far_below_the_maximum_is_no_spike():
    random = np.random.default_rng(11)
    exposure = random.exponential(150, 300)
    y = random.poisson(exposure / 50) * (random.random(300) < 0.7)
    with pm.Model():
        pm.ZeroInflatedPoisson("y", pm.Uniform("psi", 0, 1), pt.exp(pm.Flat("a") + exposure), observed=y)
        fit = fitted(allow=["boundary"])
    # Each zero's mean is next to nothing, so the Poisson's score equation holds.
    assert fit.params["a"] == pytest.approx(np.log(y.sum()) - special.logsumexp(exposure), abs=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_an_exact_fit_is_unbounded_in_any_units(scale):
    x = np.arange(8.0)
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, pm.HalfFlat("sigma"), observed=scale * (0.1 + 0.7 * x))
        fitted({"no_finite_optimum": ["sigma"]})


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_a_spike_is_laid_to_the_prior_or_the_likelihood_in_any_units(scale):
    with pm.Model():
        pm.Normal("y", pm.Gamma("m", 0.9, 1 / scale), scale, observed=scale * np.array([-1.0, -2.0]))
        assert "The prior's density" in fitted({"no_finite_optimum": ["m"]}).diagnostics[0].message
    with pm.Model():
        pm.Normal("y", pm.Normal("m", 0, scale), pm.HalfNormal("s", scale), observed=np.full(3, scale))
        assert "fitted exactly" in fitted({"no_finite_optimum": ["s"]}).diagnostics[0].message


def cells(counts):
    pm.Multinomial("y", sum(counts), pm.Dirichlet("p", np.ones(len(counts))), observed=counts)


@pytest.mark.parametrize("counts", [[40, 20, 0, 10], [0, 20, 40, 10], [4, 2, 7, 0], [0, 300, 0, 5, 90], [3, 9, 0]])
def test_a_simplex_with_a_fixed_element_and_empty_cells(counts):
    counts = np.array(counts)
    with pm.Model():
        cells(counts)
        for j in range(len(counts)):
            rest = np.delete(np.arange(len(counts)), j)
            empty, filled = rest[counts[rest] == 0], rest[counts[rest] > 0]
            edge = {"boundary": elements("p", empty) if len(filled) > 1 else None}
            fit = fitted(edge if len(empty) else None, fixed={f"p[{j}]": 0.3})
            total = counts[rest].sum()
            shares = counts[filled] / total
            assert (fit.params[elements("p", empty)] == 0).all()
            if len(filled) > 1:
                assert_agrees(fit, elements("p", filled), 0.7 * shares, 0.7 * np.sqrt(shares * (1 - shares) / total))


def test_one_cell_of_a_simplex_is_tested_and_held_beside_an_empty_one():
    with pm.Model():
        cells([40, 20, 0, 10])
        test = fitted({"boundary": ["p[2]"]}).lr_test({"p[1]": 0.3})
        held = fitted({"boundary": ["p[2]"]}, fixed={"p[1]": 0.3})
    assert test["p_value"] == pytest.approx(stats.power_divergence([20, 50], [21, 49], lambda_=0).pvalue)
    draws = held.sample(draws=300, chains=2, random_seed=1, progressbar=False).idata["posterior"]["p"]
    assert draws.mean(["chain", "draw"]).values == pytest.approx(
        [0.7 * 41 / 53, 0.3, 0.7 / 53, 0.7 * 11 / 53], abs=0.01
    )


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("L-BFGS-B", {"bounds": [(0, 1)]}, "pm.Uniform"),
        ("SLSQP", {"constraints": {"type": "ineq", "fun": lambda x: 1 - x[0]}}, "pm.Potential"),
        ("basinhopping", {"minimizer_kwargs": {"bounds": [(0, 1)]}}, "pm.Uniform"),
        ("BFGS", {"vars": ["m"]}, "fixed="),
        ("BFGS", {"maxitre": 3}, "maxitre"),
    ],
)
def test_an_option_that_would_not_hold_is_refused(method, options, words):
    with pm.Model():
        pm.Normal("y", pm.Flat("m"), 1, observed=[2.0, 3.0])
        with pytest.raises(mapfit.ModelError, match=words):
            mapfit.fit(method=method, options=options)


def test_the_remedy_for_a_constraint_works():
    with pm.Model():
        m = pm.Flat("m")
        pm.Normal("y", m, 1, observed=[2.0, 3.0])
        pm.Potential("limit", pm.math.switch(m < 1, 0, -np.inf))
        fit = fitted({"boundary": ["m"]}, penalties=["limit"], method="BFGS", options={"bounds": None})
    assert fit.params["m"] == 1


@pytest.mark.parametrize("mu", [1e-12, 1e-6, 3.0])
def test_a_hurdle_keeps_its_digits_at_a_small_mean(mu):
    psi, alpha = 0.6, 2.0
    y = np.arange(1, 400)
    # With alpha = 2 the count's mass is proportional to (y + 1) q ** y.
    logs = np.log(y + 1) + y * np.log(mu / (mu + alpha))
    exact = np.log(psi) + logs - special.logsumexp(logs)
    hurdle = HurdleNegativeBinomial.dist(psi, mu, alpha)
    assert pm.logp(hurdle, y[:3]).eval(mode="FAST_COMPILE") == pytest.approx(exact[:3], abs=1e-12)
    below = np.cumsum([1 - psi, *np.exp(exact[:2])])
    assert np.exp(pm.logcdf(hurdle, np.arange(3)).eval(mode="FAST_COMPILE")) == pytest.approx(below, abs=1e-12)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_a_black_box_is_differenced_in_its_own_units(scale):
    times = np.linspace(0, 3, 20)
    y = np.exp(-times) + np.random.default_rng(0).normal(0, 0.05, 20)

    @wrap_py(itypes=[pt.dscalar], otypes=[pt.dvector])
    def decay(rate):
        return np.exp(-rate / scale * times)

    with pm.Model():
        pm.Normal("y", decay(pm.HalfFlat("rate", initval=scale)), 0.05, observed=y)
        fit = fitted()
    curve = np.exp(-fit.params["rate"] / scale * times)
    assert (y - curve) @ (times * curve) == pytest.approx(0, abs=1e-7)
    assert fit.bse["rate"] / scale == pytest.approx(0.05 / np.sqrt(times**2 @ (curve * (2 * curve - y))), rel=1e-5)


def test_a_null_at_infinity_is_recognised_in_any_units():
    y = np.random.default_rng(3).negative_binomial(10, 0.7, 200)
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("mu"), observed=y)
        null = fitted()
    for scale in (1e-12, 1.0, 1e12):
        with pm.Model():
            pm.NegativeBinomial("y", mu=pm.HalfFlat("mu"), alpha=pm.HalfFlat("a", initval=scale) / scale, observed=y)
            full = fitted()
        half = stats.chi2.sf(2 * (full.llf - null.llf), 1) / 2
        assert full.lr_test(null)["p_value"] == pytest.approx(half)


def test_a_start_is_judged_alike_in_any_units():
    x = np.linspace(0, 1, 30)
    y = 40 + 10 * x + np.random.default_rng(0).normal(size=30)
    evaluations = set()
    for scale in (1e-30, 1.0, 1e30):
        with pm.Model():
            pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, scale, observed=scale * y / 20)
            evaluations.add(fitted().optimizer.evaluations)
    assert len(evaluations) == 1


@pytest.mark.parametrize(("scale", "origin"), [(1e-8, 0.0), (1e8, 0.0), (1e12, 0.0), (1.0, 1e9)])
def test_the_ends_of_a_uniform_in_any_units(scale, origin):
    y = origin + scale * np.random.default_rng(2).random(40)
    with pm.Model():
        pm.Uniform("y", pm.Flat("a"), pm.Flat("b"), observed=y)
        assert list(fitted({"non_regular": ["a", "b"]}).params) == [y.min(), y.max()]


@pytest.mark.parametrize("seed", range(3))
def test_huge_overdispersed_counts_have_a_smooth_maximum(seed):
    y = np.random.default_rng(seed).negative_binomial(5, 1e-8, 30).astype(float)
    with pm.Model():
        pm.NegativeBinomial("y", mu=pt.exp(pm.Flat("a")), alpha=pm.HalfFlat("alpha"), observed=y)
        fit = fitted()
    assert fit.params["a"] == pytest.approx(np.log(y.mean()), abs=1e-5)
    assert fit.bse["a"] == pytest.approx(np.sqrt((1 / y.mean() + 1 / fit.params["alpha"]) / 30), rel=1e-5)
