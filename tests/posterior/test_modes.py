"""Each mode of a posterior gets its share of the draws, or else there is a finding."""

import warnings

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import mapfit
from tests.posterior.support import assert_follows, grid_cdf, sampled


def draws_of(model, name, **keywords):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The (likelihood|posterior density) (has another maximum|is highest)")
        fit = sampled(model, **keywords)
    assert "R-hat up to" not in str(fit)
    return fit.idata["posterior"][name].values


@pytest.mark.parametrize(("centre", "scale"), [(1.0, 1.0), (0.0, 1.0), (2.0, 1e-6)])
def test_a_mirrored_mode_has_the_weight_that_its_prior_gives_it(centre, scale):
    with pm.Model() as model:
        pm.Normal("y", (pm.Normal("a", centre * scale, 3 * scale) / scale) ** 2, 1, observed=[9.0, 8, 10])
    grid = np.linspace(-5, 5, 20001)
    density = np.exp(-1.5 * (grid**2 - 9) ** 2 - (grid - centre) ** 2 / 18)
    assert_follows(draws_of(model, "a") / scale, grid_cdf(grid, density))


@pytest.mark.parametrize(("lower", "direction"), [(-np.pi, 3.12), (0.0, 0.03), (0.0, 0.0)])
def test_an_angle_at_the_seam_of_its_range(lower, direction):
    y = direction + np.linspace(-0.5, 0.5, 20)
    with pm.Model() as model:
        pm.Potential("y", 10 * pt.cos(y - pm.Uniform("angle", lower, lower + 2 * np.pi)))
    grid = np.linspace(lower, lower + 2 * np.pi, 20001)
    density = np.exp(10 * (np.cos(y - grid[:, None]) - 1).sum(axis=1))
    draws = draws_of(model, "angle")
    assert_follows(draws, grid_cdf(grid, density))
    assert az.ess(np.sin(draws), method="mean") > 600


def test_a_low_wide_mode_beside_a_high_narrow_one():
    with pm.Model() as model:
        m = pm.Flat("m")
        narrow, wide = pm.logp(pm.Normal.dist(m, 0.05), np.zeros(1)), pm.logp(pm.Normal.dist(m, 1), np.full(1, 8.0))
        pm.Potential("y", pt.logaddexp(narrow, wide))
    fit = mapfit.fit(model, initvals={"m": 8.0})
    draws = fit.sample(chains=2, random_seed=1, progressbar=False).idata["posterior"]["m"].values
    assert not fit.diagnostics  # the wide mode is 3 lower, and no competitor
    assert_follows(draws, lambda x: (stats.norm.cdf(x, 0, 0.05) + stats.norm.cdf(x, 8, 1)) / 2)


def mixture(prior_means):
    y = np.random.default_rng(0).normal(np.repeat([-4.0, 4.0], 30))
    with pm.Model() as model:
        means = pm.Normal("m", prior_means, 5, initval=[-3, 3], shape=2)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), means, 1, observed=y)
    return model, y


def test_a_mixture_with_alike_priors_keeps_its_labels():
    assert (draws_of(mixture([0, 0])[0], "m", draws=300)[..., 0] < 0).all()


@pytest.mark.slow
def test_a_relabelling_that_the_prior_tells_apart_is_weighed():
    model, y = mixture([-1, 1])
    spread = np.sqrt(25 + 1 / 30)
    groups = y.reshape(2, 30).mean(axis=1)
    odds = stats.norm.pdf(groups[::-1], [-1, 1], spread).prod() / stats.norm.pdf(groups, [-1, 1], spread).prod()
    assert (draws_of(model, "m", draws=600)[..., 0] > 0).mean() == pytest.approx(odds / (1 + odds), abs=0.05)


def test_the_components_of_a_mixture_may_be_separate_scalars():
    y = np.random.default_rng(14).normal(np.repeat([-2.0, 3.0], [7, 3]))
    with pm.Model() as model:
        pm.NormalMixture("y", [0.6, 0.4], pt.stack([pm.Normal("a", 0, 4), pm.Normal("b", 1, 3)]), 1, observed=y)
    grid = np.linspace(-9, 9, 400)
    rows = stats.norm.pdf(y, grid[:, None])
    density = (0.6 * rows[:, None] + 0.4 * rows).prod(axis=2) @ stats.norm.pdf(grid, 1, 3) * stats.norm.pdf(grid, 0, 4)
    share = density[grid > 0].sum() / density.sum()
    assert (draws_of(model, "a") > 0).mean() == pytest.approx(share, rel=0.3)


def test_two_factors_may_change_their_signs_together():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0.1, 1) * pm.Normal("b", 0.1, 1), 0.3, observed=[9.0])
    grid = np.linspace(-7, 7, 20001)
    density = stats.norm.pdf(grid, 0.1) * stats.norm.pdf(9, 0.1 * grid, np.hypot(grid, 0.3))
    assert_follows(draws_of(model, "a"), grid_cdf(grid, density))


@pytest.mark.parametrize(("far", "width"), [(3.0, 0.3), (6.0, 0.01), (-25.0, 2.0)])
def test_the_modes_of_a_prior(far, width):
    with pm.Model() as model:
        pm.Normal("y", pm.NormalMixture("a", [0.5, 0.5], [0, far], [0.2, width]), abs(far), observed=[0.4 * far])
    grid = np.linspace(-40, 10, 100_001)
    prior = stats.norm.pdf(grid, 0, 0.2) + stats.norm.pdf(grid, far, width)
    assert_follows(draws_of(model, "a"), grid_cdf(grid, prior * stats.norm.pdf(0.4 * far, grid, abs(far))))


def squares(count, centre=0.5):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", centre, 3, shape=count) ** 2, 0.5, observed=np.full(count, 9.0))
    return model


@pytest.mark.parametrize("centre", [0.0, 0.5])
def test_the_modes_of_several_parameters_are_combined(centre):
    signs = draws_of(squares(2, centre), "a", draws=500) < 0
    share = 1 / (1 + np.exp(2 * centre / 3))
    assert signs.all(axis=-1).mean() == pytest.approx(share**2, abs=0.04)


def test_too_many_modes_are_a_finding():
    with pytest.warns(mapfit.FitWarning, match="The draws may miss a mode"):
        fit = sampled(squares(5), draws=50)
    assert "multimodal" in {finding.kind for finding in fit.diagnostics}


def test_a_second_mode_beside_random_effects_is_a_finding():
    group = np.repeat(np.arange(8), 4)
    random = np.random.default_rng(0)
    y = 9 + random.normal(size=8)[group] + random.normal(size=32)
    with pm.Model() as model:
        effects = pm.Normal("u", 0, pm.HalfNormal("tau", 2), shape=8)
        pm.Normal("y", pm.Normal("a", 1, 3) ** 2 + effects[group], 1, observed=y)
    with pytest.warns(mapfit.FitWarning) as caught:
        fit = sampled(model, draws=100, random="u")
    assert any("miss a mode of the posterior, at a = -" in str(warning.message) for warning in caught)
    assert ("multimodal", ("a",)) in {(finding.kind, finding.parameters) for finding in fit.diagnostics}


@pytest.mark.parametrize(("width", "is_lost"), [(0.2, True), (2.0, False)])
def test_an_effect_that_could_be_in_either_component_of_its_prior(width, is_lost):
    with pm.Model() as model:
        effects = pm.NormalMixture("u", [0.5, 0.5], pm.Normal("m", 0, 0.1) + np.array([0, 6]), width, shape=3)
        pm.Normal("y", effects, 3, observed=[2.0, 3.5, 5])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mapfit.FitWarning)
        fit = sampled(model, draws=100, random="u")
    assert ("multimodal" in {finding.kind for finding in fit.diagnostics}) == is_lost
    if is_lost:
        with pytest.raises(mapfit.ModelError, match="another component of its prior"):
            fit.evidence()
