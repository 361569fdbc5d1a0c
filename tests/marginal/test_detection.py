"""random="auto" takes what is plainly an effect, leaves what is plainly a prior, and asks about the rest."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.signal import convolve1d
from scipy import special, stats

import mapfit
from mapfit.model.effects import with_effects
from mapfit.model.problem import problem_of
from tests.benchmarks import effects
from tests.benchmarks.maxima import KINDS, Declare

GROUP, X = np.arange(24) % 6, np.linspace(-1, 1, 24)
RING = np.roll(np.eye(6, dtype=int), 1, 0) + np.roll(np.eye(6, dtype=int), -1, 0)


def z(**keywords):
    return pm.Normal("z", shape=keywords.pop("shape", 6), **keywords)


def tau():
    return pm.HalfFlat("tau")


def detected(mean):
    with pm.Model() as model:
        noise = pm.HalfFlat("noise")
        pm.StudentT("y", nu=4, mu=mean(noise), sigma=noise, observed=X)
    return with_effects(problem_of(model), "auto").random


@pytest.mark.parametrize(
    "mean",
    [
        lambda s: z(sigma=tau())[GROUP],
        lambda s: z(mu=pm.Flat("m"), tau=tau())[GROUP],
        lambda s: z(sigma=s * tau())[GROUP],
        lambda s: (z() * tau())[GROUP],
        lambda s: (z() / pt.sqrt(tau()))[GROUP],
        lambda s: (lambda v: tau() * (v[GROUP] - v[5 - GROUP]))(z()),
        lambda s: (lambda v: tau() * (v - v.mean())[GROUP])(z()),
        lambda s: tau() * pt.concatenate([[0.0], z()[1:]])[GROUP],
        lambda s: tau() * (np.eye(6)[GROUP] * z()).sum(axis=1),
        lambda s: X * z()[GROUP] * pt.exp(pm.Flat("log_tau")),
        lambda s: np.eye(6)[GROUP] @ (tau() * z()),
        lambda s: (z(shape=(6, 2)) * pm.HalfNormal("sd", shape=2))[GROUP, 0],
        lambda s: (pm.LKJCholeskyCov("L", n=2, eta=1, sd_dist=pm.HalfNormal.dist())[0] @ z(shape=(2, 6)))[1, GROUP],
        lambda s: pm.MvNormal("z", np.zeros(2), tau() * np.eye(2), shape=(6, 2))[GROUP, 0],
        lambda s: z(mu=pm.Flat("m"))[GROUP],
        lambda s: pm.StudentT("z", 3, sigma=tau(), shape=6)[GROUP],
        lambda s: pm.Gamma("z", tau(), 1, shape=6)[GROUP],
        lambda s: pm.HalfNormal("z", shape=24) * tau(),
        lambda s: z(sigma=2)[GROUP] * tau(),
        lambda s: tau() * pt.where(X > 0, z()[GROUP], 0),
        lambda s: tau() * pt.cumsum(z())[GROUP],
        lambda s: z()[GROUP] * pt.exp(pm.Flat("a") + pm.Flat("b") * X),
        lambda s: pm.ZeroSumNormal("z", tau(), shape=6)[GROUP],
        lambda s: pm.ZeroSumNormal("z", shape=6)[GROUP] * tau(),
        lambda s: pm.GaussianRandomWalk("z", sigma=tau(), init_dist=pm.Normal.dist(), shape=6)[GROUP],
        lambda s: pm.AR("z", pm.Uniform("rho", -1, 1, shape=1), init_dist=pm.Normal.dist(), shape=6)[GROUP],
        lambda s: pm.CAR("z", np.zeros(6), W=RING, alpha=0.9, tau=tau())[GROUP],
        lambda s: pm.ICAR("z", W=RING)[GROUP] * tau(),
        lambda s: (pt.linalg.cholesky(tau() * pt.exp(-RING / pm.HalfFlat("ell")) + np.eye(6)) @ z())[GROUP],
        lambda s: pytensor.scan(lambda e, x, t: x / 2 + t * e, z(), pt.zeros(()), tau(), return_updates=False)[GROUP],
        lambda s: np.vander(X, 30) @ z(sigma=pm.HalfNormal("relevance", shape=30), shape=30),
        lambda s: (lambda v, t: pt.stack([t * v[i] for i in range(6)]))(z(), tau())[GROUP],
        lambda s: z()[GROUP] * 10 ** pm.Flat("log_tau"),
        lambda s: pt.exp(z())[GROUP] ** tau(),
        lambda s: pm.LogNormal("z", shape=6)[GROUP] ** tau(),
        lambda s: tau() * sum([z()[GROUP]]),
        lambda s: tau() * (pt.zeros(24) + z()[GROUP]),
        lambda s: tau() * (np.zeros(24) + z()[GROUP]),
        lambda s: tau() * convolve1d(z(), np.ones(2))[GROUP],
        lambda s: (lambda v: tau() * (v - v[0])[GROUP])(z()),
        lambda s: (pt.linalg.cholesky(pm.Uniform("rho", 0, 0.4) ** (2 - RING - 2 * np.eye(6))) @ z())[GROUP],
        lambda s: tau() * pt.clip(z(), -5, 5)[GROUP],
        lambda s: tau() * (z() + pm.Flat("a"))[GROUP],
        lambda s: z()[GROUP] * pt.exp(np.vander(X, 2) @ pm.Flat("b", shape=2)),
        lambda s: (lambda t: t[0] * z()[GROUP] + t[1] * X)(pm.HalfFlat("t", shape=2)),
        lambda s: (lambda t: z(sigma=t[0])[GROUP] + t[1] * X)(pt.exp(pm.Flat("t", shape=2))),
        lambda s: tau() * pm.Uniform("z", -1, 1, shape=6)[GROUP],
        lambda s: z()[GROUP] * pt.sqrt(pm.Dirichlet("shares", np.ones(2))[0]),
        lambda s: pm.icdf(pm.Normal.dist(0, tau()), pm.Uniform("z", 0, 1, shape=6))[GROUP],
        lambda s: (lambda t: pt.exp(t * z() - t**2 / 2)[GROUP])(tau()),
        lambda s: (lambda v, t: pt.exp(t) * v[GROUP] - pt.exp(t) * v[5 - GROUP])(z(), pm.Flat("log_tau")),
        lambda s: pt.linalg.det(tau()[None, None]) * z()[GROUP],
        lambda s: sum((pm.Flat(f"b{i}") * X**i for i in range(100)), pm.Flat("a") + tau() * z()[GROUP]),
        # These have no hyperparameter, and grow with the data.
        lambda s: z(shape=24, mu=3, sigma=2) * pm.Flat("slope"),
        lambda s: pt.cumsum(z(shape=24)),
        lambda s: z(shape=24, sigma=s),
        lambda s: pm.Uniform("z", X - 1, X + 1),
    ],
)
def test_effects(mean):
    assert detected(mean) == ("z",)


@pytest.mark.parametrize(
    "mean",
    [
        lambda s: z()[GROUP] + pm.Normal("intercept"),
        lambda s: z()[0] * pt.exp(-pm.HalfNormal("rate") * X),
        lambda s: z()[GROUP] * pt.exp(-pm.HalfNormal("rate") * X),
        lambda s: z(mu=5)[GROUP] * X / (pm.HalfNormal("half") + X),
        lambda s: pm.Flat("z", shape=6)[GROUP] * tau(),
        lambda s: z(sigma=10)[GROUP] * pm.Normal("gain"),
        lambda s: z(shape=(), sigma=pt.sqrt(s)),
        lambda s: np.vander(X, 6) @ z(sigma=10 * s),
        lambda s: np.vander(X, 6) @ (s * z()),
        lambda s: np.vander(X, 30) @ z(shape=30),
        lambda s: (lambda a: a + X * pm.Uniform("z", 0, 1 - a))(pm.Uniform("a", 0, 1)),
        lambda s: pm.math.sigmoid((0.5 - np.vander(X, 6) @ z()) / tau()),
        lambda s: pt.tanh(np.vander(X, 2) @ z(shape=(2, 3))) @ pm.Normal("out", shape=3),
        lambda s: pm.Flat("z", shape=24),
        lambda s: pytensor.scan(
            lambda x, level, k: k * level + x, np.vander(X, 6) @ z(), pt.zeros(()), tau(), return_updates=False
        ),
        lambda s: z()[GROUP] * (X + 2) ** tau(),
        lambda s: (lambda curve: pm.Normal("a") * curve + pm.Normal("b") * X * curve)(tau() ** X),
        lambda s: np.vander(X, 3) @ z(shape=3) / pt.exp(np.vander(X, 2) @ pm.Flat("b", shape=2)),
        lambda s: (lambda b: tau() * (b[0] * X / (b[1] + X)))(z(shape=2)),
        lambda s: (pt.linalg.expm(tau() * RING[:2, :2]) @ pt.stack([pm.Normal("a"), pm.Normal("b")]))[GROUP % 2],
        lambda s: pytensor.scan(
            lambda x, level, k: k * level + x,
            pm.Normal("a") * X + pm.Normal("b") * X**2,
            pt.zeros(()),
            tau(),
            return_updates=False,
        ),
        lambda s: X * pm.LogNormal("a") * pm.LogNormal("b") * pm.LogNormal("c"),
        lambda s: (lambda b: (b[0] + b[1] * X) / tau())(z(shape=2)),
        lambda s: (pm.Normal("a") + pm.Normal("b") * X) / tau(),
        lambda s: (pm.Normal("a", 5) * X + pm.Normal("b", 2) * X**2) / tau(),
        lambda s: s * pm.Normal("a") + s * pm.Normal("b") * X,
        lambda s: (pm.LogNormal("z", shape=6)[GROUP] * (X + 2)) ** tau(),
        lambda s: (lambda line: pt.where(X > 0, tau() * line, line))(np.vander(X, 6) @ z()),
        lambda s: pytensor.scan(
            lambda x, level, b, t: b[0] * level + b[1] * x + t, X, pt.zeros(()), [z(), tau()], return_updates=False
        ),
        lambda s: (lambda v: pt.exp(-pm.LogNormal("z", shape=6)[GROUP] / v * X) / v)(pm.LogNormal("volume")),
        # A factor that is fixed for some rows, or that shapes a curve, lets the data tell the vector's size.
        lambda s: z()[GROUP] * pt.concatenate([[1.0], pm.HalfNormal("speed", shape=3)])[np.arange(24) // 6],
        lambda s: z()[GROUP] * pt.where(X > 0, tau(), 1),
        lambda s: z()[GROUP] * (X - tau()) ** 2,
        lambda s: (lambda w: z()[GROUP] * (w[0] * X + w[1] * X**2))(pm.Dirichlet("w", np.ones(2))),
        lambda s: (lambda k: z()[GROUP] * k / (k + X**2))(tau()),
        lambda s: (lambda k: z()[GROUP] * (k * X + (1 - k) * X**2))(pm.Beta("k", 1, 1)),
        lambda s: (lambda a, b: z()[GROUP] * (a - b) * pt.exp((b - a) * X))(tau(), pm.HalfFlat("b")),
        lambda s: (lambda k: z()[GROUP] * pt.exp(k)[GROUP] * pt.exp(-X * pt.exp(-k)[GROUP]))(pm.Flat("k", shape=6)),
        lambda s: (pt.linalg.expm(tau() * RING[:2, :2] * X[:, None, None]) @ z(shape=2))[:, 0],
        # These are relative sizes, whose spread is fixed.
        lambda s: tau() * pm.LogNormal("z", shape=6)[GROUP],
        lambda s: tau() * z(mu=1, sigma=0.2)[GROUP],
        lambda s: tau() * (1 + z(sigma=0.2))[GROUP],
    ],
)
def test_priors(mean):
    assert detected(mean) == ()


@pytest.mark.parametrize(
    ("mean", "first"),
    [
        (lambda s: z(sigma=10 * s)[GROUP], r"\(\)"),
        (lambda s: (s * z())[GROUP], r"\(\)"),
        (lambda s: z()[GROUP] * pm.Flat("loading"), r"\['z'\]"),
        (lambda s: pm.Exponential("z", 1, shape=6)[GROUP] * tau(), r"\(\)"),
        (lambda s: pm.Uniform("z", -5, 5, shape=24) * pm.Flat("slope"), r"\['z'\]"),
        (lambda s: pm.Dirichlet("z", np.ones(2), shape=(24, 2)) @ pm.Flat("ends", shape=2), r"\['z'\]"),
        (lambda s: tau() * pt.stack([pm.Exponential(name, 1) for name in "abc"])[GROUP % 3], r"\['a', 'b', 'c'\]"),
        (lambda s: with_potential(tau() * np.linspace(1, 2, 4))[GROUP % 4], r"\['effect'\]"),
        (lambda s: z(sigma=10)[GROUP] * pm.HalfNormal("speed", shape=4)[np.arange(24) // 6], r"\(\)"),
    ],
)
def test_the_likelier_reading_is_offered_first(mean, first):
    with pytest.raises(mapfit.ModelError, match=f"Pass random={first}"):
        detected(mean)


@pytest.mark.parametrize("form", ["wide", "long", "dummies"])
def test_abilities_grow_with_the_data_and_items_do_not(form):
    person, item = np.divmod(np.arange(240), 6)
    with pm.Model() as model:
        ability, hardness = pm.Normal("ability", shape=40), pm.Normal("hardness", shape=6)
        if form == "wide":
            eta = (ability[:, None] - hardness).ravel()
        else:
            eta = (ability[person] if form == "long" else np.eye(40)[person] @ ability) - hardness[item]
        pm.Bernoulli("y", logit_p=eta, observed=item % 2)
    assert with_effects(problem_of(model), "auto").random == ("ability",)


def test_vectors_that_are_joined_share_their_scale():
    def mean(noise):
        return tau() * pt.concatenate([z(shape=23), pm.Normal("last", shape=1)]) + pm.Flat("a")

    assert detected(mean) == ("z", "last")


def test_the_means_of_a_mixture_are_parameters():
    with pm.Model() as model:
        pm.NormalMixture("y", [0.5, 0.5], z(shape=2, sigma=5), pm.HalfNormal("sigma", shape=2), observed=X)
    assert with_effects(problem_of(model), "auto").random == ()


def test_scalars_from_one_population_are_effects():
    def mean(noise):
        scale = tau()
        return pt.stack([pm.Normal(name, 0, scale) for name in "abc"])[GROUP % 3]

    assert detected(mean) == ("a", "b", "c")


def test_true_values_behind_a_noisy_predictor():
    """Given x, y is normal with mean slope * x / 1.25, so the marginal MLE is a least-squares slope."""
    rng = np.random.default_rng(1)
    truth = rng.normal(size=60)
    x, y = truth + rng.normal(0, 0.5, 60), truth + rng.normal(0, 1.4, 60)
    with pm.Model():
        x_true = pm.Normal("x_true", shape=60)
        y_true = pm.Normal("y_true", pm.Flat("slope") * x_true, pm.HalfFlat("sigma"), shape=60)
        pm.Normal("x", x_true, 0.5, observed=x)
        pm.Normal("y", y_true, 0.8, observed=y)
        fit = mapfit.fit(priors=False)
    assert fit.params["slope"] == pytest.approx(1.25 * (x @ y) / (x @ x), rel=1e-6)


@pytest.mark.filterwarnings("ignore:Data in")
def test_an_imputed_predictor_is_integrated_out():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    y = x + rng.normal(size=40)
    seen = np.arange(40) >= 8
    with pm.Model():
        whole = pm.Normal("x", pm.Flat("mean"), 1, observed=np.where(seen, x, np.nan))
        pm.Normal("y", pm.Flat("slope") * whole, 1, observed=y)
        fit = mapfit.fit()
    mean, slope = fit.params
    complete = stats.norm.logpdf(x[seen], mean).sum() + stats.norm.logpdf(y[seen], slope * x[seen]).sum()
    assert fit.llf == pytest.approx(complete + stats.norm.logpdf(y[~seen], slope * mean, np.hypot(1, slope)).sum())


def test_a_matrix_of_prior_scales():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(40, 2)), rng.normal(size=(40, 3))
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("B", 0, np.full((2, 3), 2.0)), 1, observed=y)
        fit = mapfit.fit()
    np.testing.assert_allclose(fit.params, np.linalg.solve(design.T @ design + np.eye(2) / 4, design.T @ y).ravel())


def test_quadrature_is_refused_for_crossed_effects():
    with pytest.raises(mapfit.ModelError, match="nested in two levels"):
        mapfit.fit(effects.simulated(600, 20, 10)[2], quadrature=5)


def test_a_crossed_logit_against_glmmtmb():
    """glmmTMB 1.1.5 gave these, through `effects.in_r`."""
    found = effects.as_r_reports(effects.simulated(3000, 60, 25)[2])
    np.testing.assert_allclose(
        found, [-0.04227535, 0.51894648, 0.73004902, 0.50680082, 0.14441689, 0.04376722], rtol=1e-6
    )


@pytest.mark.parametrize("spread", [1, 2])
@pytest.mark.parametrize("shape", [(6, 1), ()])
def test_difficulties_do_not_take_the_discriminations_for_their_scale(shape, spread):
    with pm.Model() as model:
        gap = pm.Normal("ability", shape=40) - pm.Normal("difficulty", 0, spread, shape=(6, 1))
        pm.Bernoulli("y", logit_p=pm.LogNormal("a", shape=shape) * gap, observed=np.eye(6, 40))
    assert with_effects(problem_of(model), "auto").random == ("ability",)


def test_states_declared_in_a_loop_are_effects():
    rng, steps = np.random.default_rng(0), np.arange(1, 9)
    y = np.cumsum(rng.normal(0, 2, 8)) + rng.normal(size=8)
    with pm.Model():
        sd, states = pm.HalfFlat("sd"), [0.0]
        for step in steps:
            states.append(pm.Normal(f"state{step}", states[-1], sd))
        pm.Normal("y", pt.stack(states[1:]), 1, observed=y)
        fit = mapfit.fit()
    assert list(fit.params.index) == ["sd"]
    covariance = fit.params["sd"] ** 2 * np.minimum.outer(steps, steps) + np.eye(8)
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y, cov=covariance))


def with_potential(scale, effect=None, total=lambda terms: terms):
    effect = pm.Flat("effect", shape=4) if effect is None else effect
    pm.Potential("density", total(pm.logp(pm.Normal.dist(0, scale), effect)))
    return effect


def with_zeros(scale):
    effect = pm.Flat("effect", shape=4)
    pm.Normal("density", effect, scale, observed=np.zeros(4))
    return effect


@pytest.mark.parametrize(
    "written",
    [
        lambda sd: sd * pt.stack([pm.Normal(name) for name in "abcd"]),
        lambda sd: pt.concatenate([sd * pm.Normal(name, shape=1) for name in "abcd"]),
        lambda sd: sd * pt.concatenate([z(shape=3), pm.Normal("last")[None]]),
        with_potential,
        lambda sd: sd * with_potential(1),
        lambda sd: with_potential(sd * np.ones(4), total=pt.sum),
        lambda sd: with_potential(sd, pt.stack([pm.Flat(name) for name in "abcd"])),
        with_zeros,
        lambda sd: sd * with_zeros(1),
    ],
)
def test_ways_to_write_group_effects_give_the_closed_form(written):
    """With unit noise, the mean of six rows has the variance sd² + 1 / 6."""
    y = np.random.default_rng(0).normal([[-2], [0], [1], [3]], size=(4, 6))
    with pm.Model():
        pm.Normal("y", written(pm.HalfFlat("sd"))[:, None], 1, observed=y)
        fit = mapfit.fit()
    assert dict(fit.params) == pytest.approx({"sd": np.sqrt(np.mean(y.mean(axis=1) ** 2) - 1 / 6)})
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y, cov=fit.params["sd"] ** 2 + np.eye(6)).sum())
    assert fit.nobs == 4


def test_a_vague_prior_beside_a_written_density_only_adds_a_constant():
    y = np.random.default_rng(0).normal([[-2], [0], [1], [3]], size=(4, 6))
    with pm.Model():
        effect = with_potential(pm.HalfFlat("sd"), pm.Normal("effect", 0, 1e4, shape=4))
        pm.Normal("y", effect[:, None], 1, observed=y)
        fit = mapfit.fit()
    assert dict(fit.params) == pytest.approx({"sd": np.sqrt(np.mean(y.mean(axis=1) ** 2) - 1 / 6)})


@pytest.mark.parametrize("centred", [True, False])
def test_a_variance_that_is_split_in_two_gives_the_analysis_of_variance(centred):
    y = np.random.default_rng(0).normal([[-2], [0], [1], [3]], size=(4, 6))
    with pm.Model():
        total, share = pm.HalfFlat("total"), pm.Uniform("share", 0, 1)
        sd = pt.sqrt(total * share)
        effect = z(sigma=sd, shape=(4, 1)) if centred else sd * z(shape=(4, 1))
        pm.Normal("y", effect, pt.sqrt(total * (1 - share)), observed=y)
        fit = mapfit.fit()
    within = y.var(axis=1, ddof=1).mean()
    between = np.mean(y.mean(axis=1) ** 2) - within / 6
    assert dict(fit.params) == pytest.approx({"total": between + within, "share": between / (between + within)})


@pytest.mark.parametrize(
    ("potential", "first"),
    [
        (lambda mu, sigma: -(mu**2), r"\['extra'\]"),
        (lambda mu, sigma: pm.logcdf(pm.Normal.dist(mu, sigma), X).sum(), r"\(\)"),
        (lambda mu, sigma: 3 * pm.logcdf(pm.Normal.dist(mu, sigma), -1), r"\(\)"),
    ],
)
def test_the_likelier_reading_of_a_scalar_potential_is_offered_first(potential, first):
    with pm.Model():
        mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
        pm.Normal("y", mu, sigma, observed=X)
        pm.Potential("extra", potential(mu, sigma))
        with pytest.raises(mapfit.ModelError, match=f"Pass penalties={first}"):
            mapfit.fit()


@pytest.mark.parametrize(
    "constraint",
    [
        lambda mu: pt.switch(mu[1] < mu[0], -np.inf, 0) + pt.switch(mu < 9, 0, -np.inf).sum(),
        lambda mu: pt.log(pt.switch(mu[0] < mu[1], 1, 0)),
        lambda mu: pt.log((mu[0] < mu[1]) * (mu < 9)).sum(),
    ],
)
def test_a_constraint_is_neither_a_question_nor_a_row(constraint):
    with pm.Model():
        mu = pm.Flat("mu", shape=2, initval=[-1, 1])
        pm.Potential("order", constraint(mu))
        pm.Normal("y", mu[(X > 0) * 1], 1, observed=X)
        fit = mapfit.fit()
    np.testing.assert_allclose(fit.params, [X[:12].mean(), X[12:].mean()])
    assert fit.nobs == 24


def test_a_few_true_values_with_centres_of_their_own_are_effects():
    dose, y = np.array([1.0, 3, 5]), np.array([2.0, 7, 9])
    with pm.Model():
        pm.Normal("y", pm.Flat("a") + 2 * pm.Normal("true_dose", dose, 0.5), 1, observed=y)
        fit = mapfit.fit()
    assert fit.llf == pytest.approx(stats.norm.logpdf(y, 2 * dose + np.mean(y - 2 * dose), np.sqrt(2)).sum())


def test_an_outside_estimate_of_one_coefficient_is_no_density_of_them_all():
    with pm.Model() as model:
        b = pm.Flat("b", shape=3)
        pm.Potential("outside", pm.logp(pm.Normal.dist(b[0] + pm.Normal("bias"), 1), 0.3))
        pm.Normal("y", np.vander(X, 3) @ b, observed=X)
    assert with_effects(problem_of(model, ()), "auto").random == ()


class WithPriors(Declare):
    """Normal priors, and half-normal ones on the parameters that are named as `positives`."""

    def __init__(self, *positives):
        self.positives = positives

    def __call__(self, name, truth, upper=None):
        family = pm.HalfNormal if name in self.positives else pm.Normal
        return family(name, sigma=5, shape=np.shape(truth))

    free = __call__

    def positive(self, name, truth):
        return pm.HalfNormal(name, 5, shape=np.shape(truth))


@pytest.mark.parametrize(
    ("kind", "positives"),
    [
        ("yield_curve", ["tau"]),
        ("titration", ["pk"]),
        ("mortality_by_age_and_year", ["b"]),
        ("genotype_by_environment", ["weight", "best"]),
        ("impedance", ["r"]),
        ("two_vibration_modes", ["mode", "damping"]),
    ],
)
def test_what_shapes_a_curve_is_no_scale_of_its_amplitudes(kind, positives):
    with pm.Model() as model:
        KINDS[kind](np.random.default_rng(0), WithPriors(*positives))
    assert with_effects(problem_of(model, (), None), "auto").random == ()


@pytest.mark.parametrize(
    "potential",
    [
        lambda b, sigma: pm.logcdf(pm.Normal.dist(b[GROUP], sigma), 0),
        lambda b, sigma: pm.logcdf(pm.Normal.dist(b[GROUP] + pm.Flat("shift"), sigma), 0),
        lambda b, sigma: -pm.logcdf(pm.Normal.dist(b[GROUP], sigma), pm.Flat("limit")),
        lambda b, sigma: pt.logaddexp(pm.Flat("inflation"), -pt.exp(b[GROUP])),
        lambda b, sigma: pt.log(pt.sigmoid(pm.Flat("home") + b[GROUP] - b[GROUP[::-1]])).sum(),
        lambda b, sigma: pt.special.log_softmax(b / tau(), axis=0)[GROUP],
        lambda b, sigma: pm.logp(pm.Normal.dist(0, sigma), b),
        lambda b, sigma: pt.switch(abs(b) < tau(), 0, -np.inf),
        lambda b, sigma: -tau() * (b.sum() - 1) ** 2,
        lambda b, sigma: -tau() * ((b**2).sum() - 1) ** 2,
    ],
)
def test_events_constraints_and_conjugate_priors_are_no_densities_of_effects(potential):
    with pm.Model() as model:
        b, sigma = pm.Flat("b", shape=6), pm.HalfFlat("sigma")
        pm.Normal("y", b[GROUP], sigma, observed=X)
        pm.Potential("extra", potential(b, sigma))
    assert with_effects(problem_of(model, ()), "auto").random == ()


def test_the_size_of_a_closed_population_solves_darrochs_equation():
    caught = np.random.default_rng(0).random((200, 4)) < [0.2, 0.3, 0.25, 0.4]
    caught = caught[caught.any(axis=1)]
    with pm.Model():
        p, unseen = pm.Uniform("p", 0, 1, shape=4), pm.HalfFlat("unseen")
        pm.Bernoulli("caught", p, observed=caught)
        orders = pt.gammaln(unseen + len(caught) + 1) - pt.gammaln(unseen + 1)
        pm.Potential("never_caught", orders + unseen * pt.log1p(-p).sum())
        fit = mapfit.fit(penalties=())
    size = fit.params["unseen"] + len(caught)
    missed = np.log1p(-caught.sum(axis=0) / size).sum()
    assert special.digamma(size - len(caught) + 1) - special.digamma(size + 1) == pytest.approx(missed)


@pytest.mark.parametrize(
    ("lower", "upper", "family"),
    [(0, 1, lambda: pm.Beta.dist(tau(), pm.HalfFlat("b"))), (-9, 9, lambda: pm.Normal.dist(0, tau()))],
)
def test_a_bounded_vector_may_have_a_written_density(lower, upper, family):
    with pm.Model() as model:
        u = pm.Uniform("u", lower, upper, shape=6)
        pm.Potential("density", pm.logp(family(), u))
        pm.Normal("y", u[GROUP], observed=X)
    assert with_effects(problem_of(model, ()), "auto").random == ("u",)


def test_coefficients_that_many_rows_measure_are_no_true_values_of_a_few_others():
    with pm.Model() as model:
        b = pm.Flat("b", shape=2)
        pm.Normal("y", b[0] + b[1] * X, observed=X)
        pm.Normal("outside", b, tau(), observed=[1.0, 2.0])
    assert with_effects(problem_of(model, ()), "auto").random == ()


def test_shares_under_a_potential_with_a_parameter_of_its_own_are_a_question():
    with pm.Model() as model:
        shares, error = pm.Dirichlet("shares", np.ones(6)), pm.Uniform("error", 0, 1)
        pm.Categorical("exact", shares, observed=GROUP)
        pm.Potential("misread", pt.log((1 - error) * shares + error / 6)[GROUP])
    with pytest.raises(mapfit.ModelError, match="could be a random effect"):
        with_effects(problem_of(model, ()), "auto")
