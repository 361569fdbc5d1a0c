"""Which densities are searched, and that the search finds the highest maximum."""

import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import mapfit
from mapfit.optimize import nonsmooth
from mapfit.starts import policy
from tests.benchmarks.maxima import KINDS, MISS, SUPPORTS, shortfall
from tests.estimate.support import fitted


@pytest.mark.parametrize(
    ("number", "name"),
    [pytest.param(number, name, marks=[pytest.mark.slow] if number % 4 else []) for number, name in enumerate(KINDS)],
)
def test_each_kind_reaches_the_maximum_at_its_truth(number, name):
    assert shortfall(name, SUPPORTS[number % 3], seed=0)[0] < MISS


@pytest.mark.parametrize(
    ("name", "support", "seed"),
    [
        ("lognormal_peak", "Flat", 3),  # a place under a logarithm, in tiny units
        ("resonance", "HalfFlat", 0),  # a place that is squared
        ("transit", "HalfFlat", 1),  # a place that is measured from another
        ("resonance", "Flat", 1),  # a curve that is small beside its residual
        ("variance_change", "Uniform", 0),  # a threshold between two scales
        ("trilateration", "HalfFlat", 10),  # bends that are few, and far from the origin
        ("three_lifetimes", "Flat", 10),  # amplitudes that meet no data
        ("bump_in_a_background", "Flat", 1),  # a mean that is linear where its component has all the weight
        ("microlensing", "HalfFlat", 3),  # a term that is in several sums
        ("moessbauer_doublet", "Flat", 4),  # two places that are written as a centre and a distance
        ("moessbauer_doublet", "HalfFlat", 0),  # an amplitude that is a share of another
        ("refracted_arrivals", "HalfFlat", 3),  # terms that meet the data through a switch
        ("sphere_scattering", "HalfFlat", 5),  # a frequency that also shapes its curve
        ("chirp", "HalfFlat", 0),
        ("plane_wave", "Flat", 1),
        ("rating_curve", "HalfFlat", 3),  # a power of zero in some rows
        ("rating_curve", "Flat", 0),  # a place that must be outside the data
        ("wave_spectrum", "HalfFlat", 6),  # the base of a power whose exponents vanish
        ("leaf_photosynthesis", "Flat", 2),  # amplitudes under a factor of data
        ("fast_guesses", "HalfFlat", 5),  # unlike components in each other's places
        ("fast_guesses", "HalfFlat", 56),  # and with each other's weights
        ("sir_epidemic", "Flat", 56),  # two negative rates in a loop
        ("germination_counts", "Flat", 4),  # a curve that passes for concave everywhere but at its maximum
        ("fast_guesses", "HalfFlat", 300),  # unlike components, which only scattered points put right
        ("insurance_claims", "Flat", 5),
        ("skewed_and_sharp", "Flat", 0),  # a component's width that passes for the scale of the noise
        ("kinetic_fragility", "HalfFlat", 1),  # a scale whose residuals are all of one sign at the start
        ("wavelet", "HalfFlat", 49),  # a place within a wave, one cycle from the highest maximum
        pytest.param("crack_growth", "HalfFlat", 1, marks=pytest.mark.slow),  # a coefficient of 1e-27 on a power
        pytest.param("dielectric_loss", "Flat", 3, marks=pytest.mark.slow),  # a regular maximum with other signs
        pytest.param("glow_curve", "HalfFlat", 4, marks=pytest.mark.slow),  # a parameter above all of its range
    ],
)
def test_a_maximum_that_hides_from_a_plain_search(name, support, seed):
    assert shortfall(name, support, seed)[0] < MISS


@pytest.mark.parametrize(("name", "seed"), [("quantal_release", 5), ("simultaneity_window", 4)])
def test_a_first_run_that_is_astray_is_not_pursued(monkeypatch, name, seed):
    monkeypatch.setattr(nonsmooth, "_interior_point", lambda *_: pytest.fail("A stray run was pursued to an edge."))
    assert shortfall(name, "Flat", seed)[0] < MISS


RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=120)
GROUP = np.arange(120) % 8
Y = X + np.sin(GROUP) + RANDOM.normal(size=120)
COUNTS = RANDOM.poisson(np.exp(Y))


def line():
    return pm.Flat("a") + pm.Flat("b") * X


def effects():
    return pm.Normal("u", 0, pm.HalfFlat("tau"), shape=8)[GROUP]


# Each model with the scales given which it is concave, or None if it is not.
SHAPES = {
    "normal": (lambda: pm.Normal("y", line(), pm.HalfFlat("s"), observed=Y), []),
    "precision": (lambda: pm.Normal("y", line(), tau=pt.exp(pm.Flat("s")), observed=Y), []),
    "logit": (lambda: pm.Bernoulli("y", logit_p=line(), observed=Y > 0), []),
    "weibull": (lambda: pm.Weibull("y", pm.HalfFlat("s"), pt.exp(line()), observed=np.exp(Y)), []),
    "tobit": (lambda: pm.Censored("y", pm.Normal.dist(line(), pm.HalfFlat("s")), 0, None, observed=Y.clip(0)), []),
    "counts": (lambda: pm.NegativeBinomial("y", pt.exp(line()), pm.HalfFlat("s"), observed=COUNTS), ["s"]),
    "prior": (lambda: pm.Normal("y", pm.Normal("a", 0, 5), pm.HalfFlat("s"), observed=Y), ["s"]),
    "mixed": (lambda: pm.Normal("y", line() + effects(), pm.HalfFlat("s"), observed=Y), ["s", "tau"]),
    "positive location": (lambda: pm.Cauchy("y", pm.HalfFlat("a"), 1, observed=Y + 9), None),
    "product": (lambda: pm.Normal("y", pm.Flat("a") * (1 + pm.Flat("b") * X), 1, observed=Y + 9), None),
    "divided predictor": (lambda: pm.Poisson("y", pt.exp(pt.exp(X / pm.HalfFlat("s"))), observed=COUNTS), None),
    "monotonic": (
        lambda: pm.Normal(
            "y",
            pm.HalfFlat("a") + pm.Flat("b") * pt.cumsum(pm.Dirichlet("d", np.full(8, 2.0)))[GROUP],
            1,
            observed=Y + 5,
        ),
        None,
    ),
    "step": (lambda: pm.Normal("y", pm.Flat("a") * (pm.Flat("b") < X), 1, observed=Y), None),
    "curve with effects": (lambda: pm.Normal("y", pt.tanh(line()) + effects(), 1, observed=Y), None),
}


@pytest.mark.filterwarnings("ignore::mapfit.FitWarning")
@pytest.mark.parametrize("name", SHAPES)
def test_only_what_is_not_concave_is_surveyed(monkeypatch, name):
    build, scales = SHAPES[name]
    shapes, shape_of = [], policy.Search.shape.func
    monkeypatch.setattr(policy.Search.shape, "func", lambda search: shapes.append(shape_of(search)) or shapes[-1])
    with pm.Model():
        build()
        fit = mapfit.fit(progressbar=False)
    if not shapes:  # its form proved it concave, so no search was prepared
        assert scales == []
    else:
        assert (sorted(fit.params.index[shapes[0].scales]) if shapes[0].concave else None) == scales


@pytest.mark.parametrize("centre", [30, 150, 970])
def test_a_peak_near_either_end(random, centre):
    x = np.linspace(0, 1000, 400)
    y = np.exp(-0.5 * ((x - centre) / 40) ** 2) + random.normal(0, 0.05, 400)
    expected, _ = optimize.curve_fit(
        lambda x, b, a, c, w: b + a * np.exp(-0.5 * ((x - c) / w) ** 2), x, y, [0, 1, centre, 40]
    )
    with pm.Model():
        mean = pm.Flat("b") + pm.Flat("a") * pt.exp(-0.5 * ((x - pm.Flat("c")) / pm.HalfFlat("w")) ** 2)
        pm.Normal("y", mean, pm.HalfFlat("s"), observed=y)
        assert list(fitted().params[["a", "c", "w"]]) == pytest.approx(expected[1:], rel=1e-5)


@pytest.mark.parametrize("declare", [pm.Flat, pm.HalfFlat, lambda name: pm.Uniform(name, 0, 40)])
def test_a_cauchy_location_whatever_its_support(declare):
    y = np.array([10.2, 10.4, 10.2, 9.3, 10.5, 21.3, 18.4, 30.3, 30.2, 30.1, 30.0, 30.3, 29.6])
    with pm.Model():
        pm.Cauchy("y", declare("mu"), 1, observed=y)
        fit = fitted()
    assert fit.llf == pytest.approx(
        stats.cauchy.logpdf(y[:, None], np.linspace(0, 40, 40_001)).sum(axis=0).max(), abs=1e-4
    )


@pytest.mark.parametrize("centre", [5.0, 8.0, 12.0])
def test_a_prior_in_conflict_with_the_data(centre):
    y = centre + np.array([-0.02, -0.01, 0.0, 0.01, 0.02, 0.005])
    with pm.Model():
        pm.Normal("y", pm.Normal("mu", 0, 1), pm.HalfFlat("s"), observed=y)
        fit = fitted(allow=["multimodal"])
    grid = np.linspace(0, 13, 26_001)
    profile = -(grid**2) / 2 - len(y) / 2 * np.log(np.mean((y[:, None] - grid) ** 2, axis=0))
    assert fit.params["mu"] == pytest.approx(grid[profile.argmax()], abs=1e-3)


def test_absorption_and_elimination_are_told_apart_by_their_effects(random):
    t, subject = np.tile([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], 8), np.repeat(np.arange(8), 10)

    def concentration(m, ke, ka, dose):
        return dose * ka * ke / (ka - ke) * (m.exp(-ke * t) - m.exp(-ka * t))

    y = concentration(np, 0.08, np.exp(np.linspace(-0.5, 1.5, 8))[subject], 120) + random.normal(0, 0.4, 80)
    with pm.Model():
        ka = pt.exp(pm.Flat("log_ka") + pm.Normal("u", 0, pm.HalfFlat("tau"), shape=8)[subject])
        mean = concentration(pt, pt.exp(pm.Flat("log_ke")), ka, pt.exp(pm.Flat("log_dose")))
        pm.Normal("y", mean, pm.HalfFlat("s"), observed=y)
        fit = fitted(initvals={"log_ka": -2.5, "log_ke": 0.5, "log_dose": 4.8})
    assert list(fit.params[["log_ke", "log_ka"]]) == pytest.approx([np.log(0.08), 0.5], abs=0.15)


def test_a_subsample_keeps_the_rare_events(random):
    x, y = random.normal(size=100_000), np.zeros(100_000, int)
    y[[5, 50_001, 99_000]] = 1
    with pm.Model():
        pm.Bernoulli("y", logit_p=pm.Flat("a") + pm.Flat("b") * x, observed=y)
        fit = fitted()
    residuals = y - 1 / (1 + np.exp(-fit.params["a"] - fit.params["b"] * x))
    assert [residuals.sum(), residuals @ x] == pytest.approx([0, 0], abs=1e-6)
    assert fit.optimizer.evaluations < 40


def test_an_amplitude_that_starts_at_zero_does_not_pass_for_concave():
    assert shortfall("source_location", "Flat", seed=216)[0] < MISS


@pytest.mark.parametrize("declare", [pm.Flat, pm.HalfFlat])
def test_the_direction_of_a_plane_wave_is_not_taken_for_a_frequency(declare):
    random = np.random.default_rng(0)
    east, north = 3 * random.normal(size=(2, 120))

    def wave(module, height, angle):
        return height * module.cos(2 * (east * module.cos(angle) + north * module.sin(angle)))

    y = wave(np, 1.0, 1.9) + random.normal(0, 0.3, 120)
    best = optimize.least_squares(lambda theta: wave(np, *theta) - y, [1.0, 1.9])
    with pm.Model():
        pm.Normal("y", wave(pt, declare("height"), declare("angle")), pm.HalfFlat("s"), observed=y)
        assert fitted().params["s"] == pytest.approx(np.sqrt(2 * best.cost / 120))


@pytest.mark.parametrize("has_a_phase", [True, False])
@pytest.mark.parametrize(("origin", "seed"), [(1e8, 0), (1.7e9, 0), (1.7e9, 1)])
def test_the_error_of_a_period_does_not_depend_on_the_origin_of_time(origin, seed, has_a_phase):
    random = np.random.default_rng(seed)
    t = np.sort(random.uniform(0, 60, 80))

    def wave(t, height, period, phase, module=np):
        return height * module.sin(2 * np.pi * t / period + phase)

    y = wave(t, 2, 7, 1) + random.normal(0, 0.3, 80)
    best, cov = optimize.curve_fit(wave, t, y, [2, 7, 1])
    error = np.sqrt(cov[1, 1] * 77 / 80)
    with pm.Model():
        period = pm.HalfFlat("period")
        mean = wave(origin + t, pm.Flat("height"), period, pm.Flat("phase") if has_a_phase else 0, pt)
        if not has_a_phase:
            mean += pm.Flat("other") * pt.cos(2 * np.pi * (origin + t) / period)
        pm.Normal("y", mean, pm.HalfFlat("s"), observed=y)
        fit = fitted()
    assert fit.params["period"] == pytest.approx(best[1], abs=1e-3 * error)
    # SciPy leaves out the residuals' part of the curvature.
    assert fit.bse["period"] == pytest.approx(error, rel=0.03)


@pytest.mark.parametrize("seed", [12, 15, 22, 28])
def test_a_sine_on_timestamps_is_not_multimodal_for_its_change_of_sign(seed):
    random = np.random.default_rng(seed)
    t = np.sort(random.uniform(0, 60, 80))
    y = 2 * np.sin(2 * np.pi * t / 7 + 1) + random.normal(0, 0.3, 80)
    with pm.Model():
        mean = pm.Flat("a") * pt.sin(2 * np.pi * (t + 1.7e9) / pm.HalfFlat("period") + pm.Flat("phase"))
        pm.Normal("y", mean, pm.HalfFlat("s"), observed=y)
        assert fitted().params["period"] == pytest.approx(7, abs=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_a_value_whose_digits_have_cancelled_is_no_maximum(seed):
    # At a tiny shape the log of the scale is huge, and it enters the density twice, with opposite signs.
    y = 50 * np.random.default_rng(seed).weibull(1.5, 9)
    with pm.Model():
        shape = pt.exp(pm.Flat("log_shape"))
        pm.Weibull("y", shape, pm.HalfFlat("ninth_decile") / np.log(10) ** (1 / shape), observed=y)
        fit = fitted()
    assert fit.llf == pytest.approx(stats.weibull_min.logpdf(y, *stats.weibull_min.fit(y, floc=0)).sum(), abs=1e-6)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_concave_density_on_a_region_that_is_not_convex(side):
    y = side * 0.3 + np.array([-2.0, -1, 0, 1, 2])
    with pm.Model():
        a = pm.Flat("a")
        pm.Potential("y", pm.distributions.dist_math.check_parameters(-((y - a) ** 2), abs(a) > 1))
        with pytest.warns(mapfit.FitWarning):
            assert mapfit.fit().params["a"] == pytest.approx(side)


@pytest.mark.parametrize("level", [9, 900, 90_000])
@pytest.mark.parametrize("seed", range(2))
def test_states_that_are_summed_by_hand_are_found_at_any_level(level, seed):
    random = np.random.default_rng([level, seed])
    rates = level + 4 * np.sqrt(level) * np.arange(3)
    y = random.poisson(rates[np.cumsum(random.random(200) < 0.1) % 3])
    with pm.Model() as model:
        rows = pm.logp(pm.Poisson.dist(pm.HalfFlat("rates", shape=3)), y[:, None])
        forward = pytensor.scan(
            lambda row, before, moves: pt.logsumexp(before[:, None] + moves, 0) + row,
            sequences=[rows[1:]],
            outputs_info=[rows[0]],
            non_sequences=[pt.log(pm.Dirichlet("moves", np.ones((3, 3))))],
            return_updates=False,
        )
        pm.Potential("y", pt.logsumexp(forward[-1]))
    with warnings.catch_warnings(action="ignore", category=mapfit.FitWarning):  # some moves never happen
        found = np.sort(mapfit.fit(model).params[:3])
    np.testing.assert_allclose(found, rates, atol=np.sqrt(level))
